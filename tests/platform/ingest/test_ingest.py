import gzip
import io
import json
import zipfile
from dataclasses import replace
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.jobs.backfill.inputs import stream_rows
from fulmen.operators.types import DType
from fulmen.planner.layout import STATIC_TIME, TIME
from fulmen.platform.ingest.http import Body
from fulmen.platform.ingest.pipeline import IngestReport
from tests.support.storage import EVENTS, Storage, events

BIG = 2**63 - 1
CLEAN = {"user": ["007", 'é, "x"', None], "value": [BIG, None, -3], TIME: [1_000_000, 2_000_000, 3_000_000]}
TABLE = events(CLEAN["user"], CLEAN[TIME], CLEAN["value"])
RECORDS = [row | {"ts": row["ts"].isoformat()} for row in TABLE.to_pylist()]
CSV = f'''user,value,ts
007,{BIG},1970-01-01T00:00:01Z
"é, ""x""",NA,1970-01-01T00:00:02Z
NA,-3,1970-01-01T00:00:03Z
'''
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
HEADER = "user,value,ts\n"


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "data")


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def arrow(new_writer):
    sink = io.BytesIO()
    with new_writer(sink, TABLE.schema) as writer:
        writer.write(TABLE)
    return sink.getvalue()


def zipped(**members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return sink.getvalue()


FILES = {
    "plain.csv": CSV,
    "no-extension": CSV,
    "bom.csv": "\ufeff" + CSV,
    "crlf.CSV": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "utf16.csv": CSV.encode("utf-16"),
    "blank-lines.csv": "\n" + CSV.replace("\n", "\n\n"),
    "space-lines.csv": CSV.replace("\n", "\n  \n"),
    "empty-rows.csv": CSV.replace("\n", "\n,,\n"),
    "trailing-comma.csv": CSV.replace("\n", ",\n"),
    "no-final-newline.csv": CSV.rstrip(),
    "semicolons.csv": CSV.replace(",", ";").replace("é;", "é,"),
    "tabs.tsv": CSV.replace(",", "\t").replace("é\t", "é,"),
    "spaces.csv": CSV.replace(",", ", ").replace("é, ", "é,"),
    "whole-floats.csv": CSV.replace(",-3,", ",-3.0,"),
    "quoted-null.csv": CSV.replace(",NA,", ',"",').replace("NA,", ","),
    "rows.csv.gz": gzip.compress(CSV.encode()),
    "rows.csv.zip": zipped(rows=CSV),
    "rows.jsonl": JSON_LINES,
    "json-without-extension": JSON_LINES,
    "loose.jsonl": "\ufeff" + JSON_LINES.replace("-3", "-3.0").replace('"value": null, ', "").replace("\n", "\r\n\r\n"),
    "nan.jsonl": JSON_LINES.replace('"value": null', '"value": NaN'),
    "list.json": json.dumps(RECORDS, indent=2),
    "rows.parquet": parquet(TABLE),
    "spark.parquet": parquet(TABLE, use_deprecated_int96_timestamps=True),
    "rows.arrow": arrow(pa.ipc.new_file),
    "rows.arrows": arrow(pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_a_file_gives_the_same_rows(storage, write, name):
    report = storage.ingest(write(name, FILES[name]))
    assert (report.rows, report.ignored_columns) == (3, [])
    assert storage.logged().select(list(CLEAN)).to_pydict() == CLEAN
    assert storage.served("007") == [BIG]


FRAME = pd.DataFrame(
    {"user": CLEAN["user"], "value": pd.array(CLEAN["value"], "Int64"), "ts": pd.to_datetime([1, 2, 3], unit="s")}
)
IN_MEMORY = {
    "table": TABLE,
    "batch": TABLE.to_batches()[0],
    "dicts": TABLE.to_pylist(),
    "dicts with text times": RECORDS,
    "pandas": FRAME,
    "pandas objects": FRAME.astype(object),
    "pandas categories": FRAME.astype({"user": "category"}),
    "pandas index": FRAME.set_index("ts"),
    "polars": pl.from_arrow(TABLE),
}


@pytest.mark.parametrize("name", IN_MEMORY)
def test_data_in_memory_gives_the_same_rows_and_counts_each_time(storage, name):
    storage.ingest(IN_MEMORY[name])
    assert storage.logged().select(list(CLEAN)).to_pydict() == CLEAN
    storage.ingest(IN_MEMORY[name])
    assert storage.served("007") == [BIG, BIG]


def test_quotes_keep_csv_text_from_being_null(storage, write):
    cells = ["", '""', "NA", '"NA"', "null", "None", " a ", '"a\nb"', '5" disk']
    storage.ingest(write("rows.csv", HEADER + "".join(f"{cell},1,2024-01-01\n" for cell in cells)))
    assert storage.logged()["user"].to_pylist() == [None, "", None, "NA", None, "None", " a ", "a\nb", '5" disk']


def test_a_file_counts_once_by_its_content(storage, write):
    first, copy = write("first.csv", CSV), write("copy.csv.gz", gzip.compress(CSV.encode()))
    assert storage.ingest([first, copy]) == IngestReport("events", 3, [], [], [str(copy)], batch=1)
    report = storage.ingest(str(first))
    assert (report.rows, report.skipped_files) == (0, [str(first)])
    assert storage.ingest(write("first.csv", HEADER + "007,1,2024-01-01")).rows == 1
    assert storage.served("007") == [BIG, 1]


def test_one_bad_file_stops_the_whole_call(storage, write):
    good, bad = write("good.csv", CSV), write("bad.csv", HEADER + "a,x,2024-01-01")
    commits = []
    with pytest.raises(fm.InputError, match=r"bad\.csv"):
        storage.ingest([good, bad], before_commit=lambda ignored: commits.append(1))
    assert (commits, storage.log.position(), list(storage.log.path.glob("rows/*"))) == ([], 0, [])
    assert storage.ingest([good], before_commit=lambda ignored: commits.append(1)).rows == 3
    assert commits == [1]


ROW = '{"user": "a", "value": 1, "ts": "2024-01-01"}\n'
BAD_FILES = {
    "value.csv": (HEADER + '\n"a\nb",1,2024-01-01\n,,\na,7.5,2024-01-01', """line 6, column "value": '7.5' is not"""),
    "no-time.csv": (HEADER + "a,1,2024-01-01\na,1,NA", 'line 3, column "ts": the time is missing'),
    "short.csv": (HEADER + "a,1,2024-01-01\na,1", "line 3: 2 values, but the header has 3"),
    "long.csv": (HEADER + "a,1,000,2024-01-01", "line 2: 4 values"),
    "open-quote.csv": ('ts,value,user\n2024-01-01,1,"a\n2024-01-02,2,b\n', "line 2: a quote is not closed"),
    "two-open-quotes.csv": ('ts,value,user\n2024-01-01,1,"a\n2024-01-02,2,"b\n', "line 2: a quote is not closed"),
    "missing.csv": ("user,ts\na,2024-01-01", 'lacks the column "value", needed by events. It has "user", "ts"'),
    "typo.csv": ("user,Values,ts\na,1,2024-01-01", 'Did you mean "Values"?'),
    "twice.csv": ("user,value,value,ts\na,1,2,2024-01-01", 'two columns named "value"'),
    "headless.csv": ("a,1,2024-01-01", "names none of the columns"),
    "value.jsonl": (ROW + "\n" + ROW.replace("1,", "true,"), 'line 3, column "value": True is not an int'),
    "time.jsonl": (ROW + "\n" + ROW.replace("01-01", "13-01"), 'line 3, column "ts"'),
    "huge.jsonl": (ROW.replace("1,", f"{BIG + 1},"), f"{BIG + 1} does not fit"),
    "cut.jsonl": (ROW + ROW[:20], "line 2: not valid JSON"),
    "null.jsonl": ("null\n" + ROW, "line 1: a row must be a dict"),
    "twice.jsonl": (ROW.replace("{", '{"value": 2, '), '"value" stands twice'),
    "typo.jsonl": (ROW.replace("value", "valeu"), 'Did you mean "valeu"?'),
    "no-key.jsonl": (ROW.replace('"user": "a", ', ""), 'lacks the column "user"'),
    "deep.json": ("[" * 100_000, "cannot read the JSON"),
    "deep.jsonl": (ROW.replace("{", '{"deep": ' + "[" * 200_000 + "]" * 200_000 + ", "), "cannot read the JSON"),
    "type.parquet": (parquet(TABLE.set_column(0, "user", [[None, 7, 8]])), 'row 2, column "user": 7 is not a str'),
    "cut.parquet": (parquet(TABLE)[:-20], "not a readable Parquet file"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-10], "Cannot read"),
    "two.zip": (zipped(a=CSV, b=CSV), "holds 2 files"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause_and_stores_nothing(storage, write, name):
    content, cause = BAD_FILES[name]
    with pytest.raises(fm.InputError) as caught:
        storage.ingest(write(name, content))
    assert name in str(caught.value)
    assert cause in str(caught.value)
    assert storage.log.position() == 0


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("nowhere.csv", "Cannot read nowhere.csv: No such file"),
        ("", "is empty"),
        (None, "not NoneType"),
        (RECORDS[0], "Put one row in a list"),
        ([RECORDS[0], 5], "row 2: a row must be a dict"),
        (pa.chunked_array([[1]]), "as a table"),
        (FRAME.assign(value=[1, None, 2**53 + 1]), 'the DataFrame, row 3, column "value".*too large to be an exact'),
        (FRAME.assign(ts=pd.NaT), "row 1.*the time is missing"),
    ],
)
def test_bad_data_is_refused(storage, data, cause):
    with pytest.raises(fm.InputError, match=cause):
        storage.ingest(data)
    assert storage.log.position() == 0


def test_a_folder_of_parquet_is_one_table_with_the_columns_of_its_folders(storage, tmp_path):
    folder = tmp_path / "rows"
    for name in ("user=007/split=a", "user=b%20c/split=b"):
        (folder / name).mkdir(parents=True)
        pq.write_table(TABLE.drop_columns("user")[2:], folder / name / "0.parquet")
    (folder / "_SUCCESS").touch()
    assert storage.ingest(folder).rows == 2
    assert storage.logged()["user"].to_pylist() == ["007", "b c"]
    assert len(storage.ingest(folder).skipped_files) == 2
    shown = pa.concat_tables(rows.table for rows in stream_rows(folder, "ts", EVENTS.columns))
    assert shown.select(["user", "split"]).to_pydict() == {"user": ["007", "b c"], "split": ["a", "b"]}


def test_a_folder_counts_once_though_the_columns_of_its_folders_are_declared_later(storage, tmp_path):
    (path := tmp_path / "rows/shop=a/split=b/0.parquet").parent.mkdir(parents=True)
    pq.write_table(TABLE, path)
    with_split = replace(EVENTS, columns={**EVENTS.columns, "split": DType.STR})
    with_both = replace(EVENTS, columns={**with_split.columns, "shop": DType.STR})
    assert storage.ingest(tmp_path / "rows").rows == len(TABLE)
    for source in (with_split, with_both):
        assert storage.ingest(tmp_path / "rows", source).replaced_rows == len(TABLE)
        assert storage.ingest(tmp_path / "rows", source).skipped_files == [str(path)]
    assert storage.logged(with_both).select(["shop", "split"]).to_pylist() == [{"shop": "a", "split": "b"}] * len(TABLE)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("_SUCCESS", "a folder with no Parquet"), ("_delta_log/0.json", "Delta Lake")],
)
def test_a_folder_of_anything_else_is_refused(storage, tmp_path, name, cause):
    (path := tmp_path / "rows" / name).parent.mkdir(parents=True)
    path.write_text(CSV)
    with pytest.raises(fm.InputError, match=cause):
        storage.ingest(tmp_path / "rows")


def test_a_retry_is_known_by_its_values_or_by_its_bytes(storage):
    def send(text, source=EVENTS, media_type=""):
        return storage.ingest(Body(text.encode(), media_type), source, idempotency_key="one")

    body = '{"user": "a", "value": 1, "ts": "2024-01-01", "shop": "x"}'
    assert send(body).rows == 1
    assert send("ts,value,user\n2024-01-01T01:00+01:00,1.0,a\n", media_type="text/csv").replayed
    assert send(body, replace(EVENTS, columns={**EVENTS.columns, "shop": DType.STR})).replayed
    with pytest.raises(fm.ConflictError):
        send(body.replace('"a"', '"b"'))


def test_empty_input_ingests_nothing(storage, write):
    files = {"a.csv": "", "b.csv": HEADER, "c.csv": HEADER.strip(), "d.jsonl": "\n", "e.json": "[]", "f.parquet": ""}
    paths = [write(name, content) for name, content in (files | {"g.parquet": parquet(TABLE[:0])}).items()]
    for data in [*paths, [], TABLE[:0], pa.table({}), pd.DataFrame(), FRAME[:0]]:
        assert storage.ingest(data).rows == 0
    assert storage.log.position() == 0
    assert storage.served("007") == []


def test_ignored_and_absent_columns_are_reported(storage, write):
    extra = TABLE.append_column("note", pa.array([[1], [2], None]))
    files = [write("a.parquet", parquet(extra)), write("b.jsonl", ROW.replace("{", '{"tag": {"a": 1}, '))]
    assert storage.ingest(files).ignored_columns == ["note", "tag"]
    report = storage.ingest([{"user": "b", "ts": datetime(2024, 1, 1, tzinfo=UTC), "other": object()}])
    assert (report.ignored_columns, report.absent_columns) == (["other"], ["value"])
    assert storage.served("b") == [None]


def test_a_static_table_needs_no_time(storage, write):
    static = replace(EVENTS, kind="table", time=None, columns={"user": DType.STR})
    storage.ingest(write("users.csv", "user\na\n\nb\n"), static)
    assert storage.logged(static).select(["user", TIME]).to_pydict() == {"user": ["a", "b"], TIME: [STATIC_TIME] * 2}


def test_a_table_may_lack_only_optional_columns(storage):
    rows = TABLE.drop_columns("value")
    with pytest.raises(fm.InputError, match='lacks the column "value"'):
        storage.ingest(rows)
    assert storage.ingest(rows, optional=["value"]).absent_columns == ["value"]
    assert storage.served("007") == [None]
