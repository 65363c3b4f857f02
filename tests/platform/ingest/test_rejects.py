"""Bad rows are set aside in a form that can be mended and loaded, and what ingest reports."""

import csv
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import fulmen as fm
from fulmen.cli.app import app
from fulmen.errors import ConflictError
from fulmen.jobs.backfill.inputs import stream_rows
from fulmen.operators.types import DType, to_micros, vector_of
from fulmen.planner.layout import TIME
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.http import Body
from tests.support.reading import COLUMNS, SALES, utc, written
from tests.support.storage import Storage

MESSY = """Sales
user_id;count;price;ts
a;1;2,5;13/04/2025 02:00
"NA";one;1,234;03/04/2025 02:00

"b
c";3;1;30/03/2025 02:30
d;4
"e;5;1;14/04/2025 02:00
f;6;1;15/04/2025 02:00
"""
PARIS = ReadOptions(timezone="Europe/Paris")
HEADER = "user_id,count,price,ts\n"


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "data")


def logged(storage, source=SALES):
    return [tuple(row.values()) for row in storage.logged(source).select([*source.columns, TIME]).to_pylist()]


def rows_in(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


@pytest.mark.parametrize("name", ["bad.csv", "bad.jsonl"])
def test_mended_rejects_add_just_the_missing_rows(storage, tmp_path, name):
    path, aside = written(tmp_path, MESSY), tmp_path / name
    report = storage.ingest(path, SALES, options=PARIS, rejects=aside)
    assert (report.rows, report.rejected_rows) == (2, 4)
    places = [row["fulmen_problem"].removeprefix(f"{path}, ").split(":")[0] for row in rows_in(aside)]
    assert places == ['line 4, column "count"', 'line 6, column "ts"', "line 8", "line 9"]
    assert rows_in(aside)[2]["fulmen_problem"].endswith("d;4")

    before = aside.read_text()
    assert storage.ingest(path, SALES, options=PARIS, rejects=aside).skipped_files == [str(path)]
    assert aside.read_text() == before

    aside.write_text(before.replace("one", "2").replace("30/03/2025 02:30", "2025-03-30 03:30+02:00"))
    report = storage.ingest(aside, SALES, rejects=tmp_path / "still-bad.csv")
    assert (report.rows, report.rejected_rows, report.ignored_columns) == (2, 2, [])
    assert logged(storage) == [
        ("a", 1, 2.5, to_micros(utc(2025, 4, 13))),
        ("f", 6, 1.0, to_micros(utc(2025, 4, 15))),
        ("NA", 2, 1.234, to_micros(utc(2025, 4, 3))),
        ("b\nc", 3, 1.0, to_micros(utc(2025, 3, 30, 1, 30))),
    ]


def test_rejects_read_the_same_under_the_options_that_made_them(storage, tmp_path):
    options = ReadOptions(decimal_mark=",", time_format="%d.%m.%Y", timezone="+02:00")
    path, aside = written(tmp_path, "user_id;count;price;ts\na;one;1,234;03.04.2025"), tmp_path / "bad.csv"
    storage.ingest(path, SALES, options=options, rejects=aside)
    aside.write_text(aside.read_text().replace("one", "1"))
    storage.ingest(aside, SALES, options=options)
    assert logged(storage) == [("a", 1, 1.234, to_micros(utc(2025, 4, 2, 22)))]


@pytest.mark.parametrize("batch_bytes", [1, 2**20])
def test_backfill_rows_are_set_aside_alike(storage, tmp_path, batch_bytes):
    path = written(tmp_path, MESSY)
    storage.ingest(path, SALES, options=PARIS, rejects=tmp_path / "ingest.csv")
    stream = stream_rows(path, "ts", COLUMNS, PARIS, batch_bytes, rejects=tmp_path / "backfill.csv")
    assert [user for rows in stream for user in rows.table["user_id"].to_pylist()] == ["a", "f"]
    assert stream.rejected == 4
    assert (tmp_path / "backfill.csv").read_text() == (tmp_path / "ingest.csv").read_text()


def test_backfill_rejects_keep_the_other_columns(tmp_path):
    path = written(tmp_path, "label,count,ts\n1,x,2025-01-01\n0,1,2025-01-01\n")
    (rows,) = stream_rows(path, "ts", {"count": DType.INT}, rejects=tmp_path / "bad.csv")
    assert rows.table["label"].to_pylist() == [0]
    assert [(row["label"], row["count"]) for row in rows_in(tmp_path / "bad.csv")] == [("1", "x")]


def test_typed_values_and_records_are_set_aside(storage, tmp_path):
    source = replace(SALES, columns={"user_id": DType.STR, "taste": vector_of(2)})
    table = pa.table(
        {
            "user_id": pa.array([b"a", b"\xff", b"c", b"d"]).view(pa.string()),
            "taste": [[1.0, 2.0], None, [1.0], [3.0, 4.0]],
            "ts": pa.array([0, 0, 0, 2**62], pa.timestamp("ms")),
        }
    )
    pq.write_table(table, tmp_path / "rows.parquet")
    lines = written(tmp_path, '{"user_id": "e", "ts": "2025-01-01"}\n{"user_id": \n7\n{"user_id": "f"}', "rows.jsonl")
    report = storage.ingest([tmp_path / "rows.parquet", lines], source, rejects=tmp_path / "bad.jsonl")
    assert (report.rows, report.rejected_rows) == (2, 6)
    rejects = rows_in(tmp_path / "bad.jsonl")
    assert [row["user_id"] for row in rejects[1:]] == ["c", "d", None, None, "f"]
    assert (rejects[1]["taste"], rejects[2]["ts"]) == ([1.0], f"{2**62} ms since 1970")


def test_no_file_is_overwritten(storage, tmp_path):
    aside, precious = tmp_path / "bad.csv", written(tmp_path, "keep me", "notes.csv")
    for user in "ab":
        path = written(tmp_path, f"{HEADER}{user},x,1,2025-01-01\nc,1,1,2025-01-01")
        report = storage.ingest(path, SALES, rejects=aside)
    assert [rows_in(file)[0]["user_id"] for file in (tmp_path / "bad.1.csv", aside)] == ["a", "b"]
    assert "bad.1.csv" in report.notes[0]
    for unusable in (aside, precious, tmp_path, tmp_path / "bad.parquet", 5):
        with pytest.raises(fm.InputError, match=r"[Rr]ejects"):
            storage.ingest(aside, SALES, rejects=unusable)
    assert precious.read_text() == "keep me"


def test_a_call_that_fails_leaves_no_rejects(storage, tmp_path):
    unclear = written(tmp_path, HEADER + "a,1,1,2025-01-01\n" * 300_000 + "a,1,1,03/04/2025", "unclear.csv")
    with pytest.raises(fm.InputError, match=r"line 300002.*--time-format"):
        storage.ingest([written(tmp_path, MESSY), unclear], SALES, rejects=tmp_path / "out" / "bad.csv")
    assert (storage.log.position(), list((tmp_path / "out").iterdir())) == (0, [])


def test_a_file_with_no_good_row_can_be_tried_again(storage, tmp_path):
    path = written(tmp_path, HEADER + "a,1,1,03/04/25")
    assert storage.ingest(path, SALES, rejects=tmp_path / "bad.csv").rejected_rows == 1
    assert storage.ingest(path, SALES, options=ReadOptions(time_format="%d/%m/%y")).rows == 1


@pytest.mark.parametrize("cell", ["", "soon"])
def test_a_row_needs_its_available_at(storage, tmp_path, cell):
    source = replace(SALES, columns={"user_id": DType.STR, "seen": DType.DATETIME}, available_at="seen")
    path = written(tmp_path, f"user_id,seen,ts\na,2025-01-02,2025-01-01\nb,{cell},2025-01-01")
    with pytest.raises(fm.InputError, match='line 3, column "seen"'):
        storage.ingest(path, source)
    assert storage.ingest(path, source, rejects=tmp_path / "bad.csv").rows == 1


def test_repeated_and_differing_ids_are_reported(storage, tmp_path):
    path = written(tmp_path, HEADER + "a,1,1,2025-01-01\na,1,1,2025-01-01\na,2,1,2025-01-01\na,2,9,2025-01-01")
    report = storage.ingest(path, replace(SALES, id="count"))
    assert (report.rows, report.repeated_ids, report.differing_ids, report.differing_examples) == (2, 2, 1, [2])


@pytest.mark.parametrize("form", ["list", "body", "file"])
def test_an_idempotency_key_counts_once_and_only_for_its_content(storage, tmp_path, form):
    def load(user, key):
        rows = [{"user_id": user, "count": None, "price": 1.5, "ts": "2025-01-01"}]
        forms = {"list": rows, "body": Body(json.dumps(rows).encode(), "application/json")}
        data = written(tmp_path, json.dumps(rows), "rows.json") if form == "file" else forms[form]
        report = storage.ingest(data, SALES, idempotency_key=key)
        return report.rows, report.replayed

    assert [load("a", "first"), load("a", "first"), load("b", "second")] == [(1, False), (0, True), (1, False)]
    with pytest.raises(ConflictError):
        load("c", "first")
    assert [row[0] for row in logged(storage)] == ["a", "b"]


def test_progress_rises_to_the_end(storage, tmp_path):
    files = [written(tmp_path, HEADER + f"{user},1,1,2025-01-01\n" * 3, f"{user}.csv") for user in "ab"]
    heard = []
    storage.ingest(files, SALES, progress=lambda rows, share: heard.append((rows, share)))
    assert heard == [(3, 0.5), (6, 0.99), (6, 1.0)]


def test_the_commands_take_the_options(make_project, tmp_path):
    project = make_project("""
        import fulmen as fm

        sales = fm.events("sales", {"user_id": str, "price": float}, time="ts", keys=["user_id"])
        fm.feature(lambda: sales.lookup(user_id=fm.request({"user_id": str}).user_id).sum("price"), name="spend")
    """)
    project.release()
    options = ["--time-format", "day-first", "--timezone", "-05:00", "--decimal-mark", ",", "--encoding", "cp1251"]

    def run(*arguments):
        result = CliRunner().invoke(app, ["--project", str(project.settings.root), *map(str, arguments), *options])
        assert result.exit_code == 0, result.exception
        return result.output

    sales = written(tmp_path, "user_id;price;ts\nЯ;1,250;03/04/2025 10:00\nЯ;x;03/04/2025".encode("cp1251"))
    assert "Set 1 bad row aside" in run("ingest", "sales", sales, "--rejects", tmp_path / "bad.csv")
    times = ["03/04/2025 10:00", "03/04/2025 10:01", "never", "2025-04-03T14:59Z"]
    rows = written(tmp_path, "\n".join(["user_id;ts", *(f"Я;{time}" for time in times)]).encode("cp1251"), "ask.csv")
    run("backfill", rows, "--time", "ts", "--out", tmp_path / "out.parquet", "--rejects", tmp_path / "unasked.csv")
    assert pq.read_table(tmp_path / "out.parquet")["spend"].to_pylist() == [0, 1.25, 0]
    assert [row["ts"] for row in rows_in(tmp_path / "unasked.csv")] == ["never"]


@pytest.mark.parametrize(("words", "counts"), [("", [1, 1]), ("NA, x", [0, 1])])
def test_the_commands_take_null_values_and_quoting(make_project, tmp_path, words, counts):
    project = make_project("""
        import fulmen as fm

        sales = fm.events("sales", {"country": str}, time="ts", keys=["country"])
        fm.feature(lambda: sales.lookup(country=fm.request({"country": str}).country).count(), name="orders")
    """)
    project.release()
    for command, day in [
        (["ingest", "sales"], 1),
        (["backfill", "--time", "ts", "--out", tmp_path / "out.parquet"], 2),
    ]:
        path = written(tmp_path, f'country,ts\nNA,2025-01-0{day}\n"FR,2025-01-0{day}\n')
        arguments = ["--project", project.settings.root, *command, path, "--null-values", words, "--quoting", "none"]
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.exception
    assert pq.read_table(tmp_path / "out.parquet")["orders"].to_pylist() == counts


def test_text_that_spells_null_survives_the_rejects(storage, tmp_path):
    path, aside = written(tmp_path, HEADER + '"\\N",one,1,2025-01-01'), tmp_path / "bad.csv"
    storage.ingest(path, SALES, rejects=aside)
    aside.write_text(aside.read_text().replace("one", "1"))
    storage.ingest(aside, SALES)
    assert logged(storage)[0][0] == "\\N"
