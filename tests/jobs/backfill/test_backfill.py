import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.jobs.backfill.inputs import stream_rows
from fulmen.jobs.backfill.manifest import NOT_READY_KEY
from fulmen.jobs.backfill.options import BackfillOptions, FeatureSelection
from fulmen.jobs.backfill.run import backfill
from fulmen.platform.memory_store import LogReader
from fulmen.platform.stores import Stores
from tests.support.storage import EVENTS, Storage, events, fetch, rows_of

DEFINITIONS = """
    import fulmen as fm

    orders = fm.events("orders", {"user": str, "shop": int, "amount": int}, time="ts", keys=["user"])
    shops = fm.table("shops", {"shop": int, "city": str}, key="shop")
    tiers = fm.table("tiers", {"user": str, "tier": int}, key="user", time="since")
    request = fm.request({"user": str, "factor": int})
    history = orders.lookup(user=request.user)

    fm.feature(lambda: history.count(), name="orders")
    fm.feature(lambda: history.within("100s").sum("amount"), name="recent")
    fm.feature(lambda: shops.lookup(shop=history.last("shop")).city, name="city")
    fm.feature(lambda: tiers.lookup(user=request.user).tier, name="tier")
    fm.feature(lambda: history.sum("amount") * request.factor, name="scaled")
    fm.feature(lambda: request.factor, name="factor")
"""


def at(seconds):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(seconds=int(seconds))


@pytest.fixture
def project(make_project):
    project = make_project(DEFINITIONS)
    assert project.release().rejected == {}
    project.ingest("orders", [{"user": "007", "shop": 1, "amount": 5, "ts": at(second)} for second in (1, 2)])
    return project


def test_many_batches_match_a_direct_count_and_serving(project):
    random = np.random.default_rng(0)
    seconds, changes = random.permutation(5000), np.arange(10, 5000, 2)
    project.ingest("orders", [{"user": "a", "shop": second % 2, "amount": 1, "ts": at(second)} for second in seconds])
    project.ingest("tiers", [{"user": "a", "tier": second, "since": at(second)} for second in changes])
    project.ingest("shops", [{"shop": 0, "city": "Oslo"}, {"shop": 1, "city": "Bonn"}, {"shop": 1, "city": "Rome"}])
    features = ["orders", "recent", "city", "tier"]
    count = 2 * project.engine().plan.select(features).batch_rows + 1
    asked = random.integers(11, 5000, count).tolist()
    rows = pa.table({"user": ["a"] * count, "ts": [at(second) for second in asked]})

    table = project.backfill(rows, time="ts", features=features)

    assert table.select(["user", "ts"]) == rows
    assert table.select(features).to_pydict() == {
        "orders": asked,
        "recent": [min(second, 100) for second in asked],
        "city": ["Oslo" if second % 2 else "Rome" for second in asked],
        "tier": [(second - 1) // 2 * 2 for second in asked],
    }
    engine = project.engine()
    for row in table[:50].to_pylist():
        assert engine.get({"user": "a"}, at=row["ts"], features=features).to_dict().items() <= row.items()


def test_typed_columns_pass_through_unchanged(project):
    rows = pa.table(
        {
            "tags": [["x"], None],
            "ts": pa.array([at(2), at(3)], pa.timestamp("ms", "Asia/Tokyo")),
            "user": pa.array(["007", None]).dictionary_encode(),
        }
    )
    table = project.backfill(rows, time="ts", features=["recent", "orders"])
    assert table == rows.append_column("recent", [[5, 0]]).append_column("orders", [[1, 0]])


@pytest.mark.parametrize(("count", "indices"), [(60, pa.int8()), (100, pa.int32())])
def test_categories_get_wider_indices_only_if_they_need_them(project, tmp_path, count, indices):
    days = [[f"{day}{number}" for number in range(count)] for day in "ab"]
    kind = pa.dictionary(pa.int8(), pa.string())
    parts = [pa.table({"user": ["a"] * count, "ts": [at(0)] * count, "x": pa.array(day, kind)}) for day in days]

    table = project.backfill(pa.concat_tables(parts), features=["orders"], out=tmp_path / "out.parquet")

    assert table["x"].type.index_type == indices
    assert table["x"].to_pylist() == pq.read_table(tmp_path / "out.parquet")["x"].to_pylist() == days[0] + days[1]


def test_csv_columns_become_numbers_only_if_plainly_spelled(project, tmp_path):
    header = "label,user,zip,score,id,ok,ts\n"
    (tmp_path / "a.csv").write_text(header + "1,007,1234,2,1,true,2024-01-02\n")
    (tmp_path / "b.csv").write_text(header + f"NA,7,01234,0.5,{2**64},False,2024-01-02\n")
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    table = project.backfill(paths, time="ts", features=["orders"], null_values=["NA"])
    assert list(table.to_pydict().items()) == [
        ("label", [1, None]),
        ("user", ["007", "7"]),
        ("zip", ["1234", "01234"]),
        ("score", [2.0, 0.5]),
        ("id", ["1", str(2**64)]),
        ("ok", [True, False]),
        ("ts", [at(86_400)] * 2),
        ("orders", [2, 0]),
    ]


@pytest.mark.parametrize("others", [{}, {"day": "2024-01-01", "id": 2**63 - 1}])
def test_records_keep_their_fields_in_order(project, tmp_path, others):
    records = [{"ts": at(2).isoformat(), **others, "user": "007"}]
    path = tmp_path / "rows.jsonl"
    path.write_text(json.dumps(records[0]))
    for rows in (records, path):
        [row] = project.backfill(rows, time="ts", features=["orders"]).to_pylist()
        assert list(row.items()) == [("ts", at(2)), *others.items(), ("user", "007"), ("orders", 1)]


def test_a_feature_that_is_just_a_field_stands_once(project):
    frame = pd.DataFrame({"factor": [3.0, None], "user": "007", "ts": at(9)})
    table = project.backfill(frame, time="ts", features=["scaled", "factor"])
    assert table.column_names == ["factor", "user", "ts", "scaled"]
    assert table.select(["factor", "scaled"]) == pa.table({"factor": [3, None], "scaled": [30, None]})


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"user": "a", "when": at(0)}], 'lacks the column "ts", needed as the time'),
        ([{"users": "a", "ts": at(0)}], 'lacks the column "user".*Did you mean "users"'),
        ([{"user": "a", "ts": at(0), "orders": 1}], 'the name of a feature: "orders"'),
        ([{"user": "a", "ts": at(0)}, {"user": "a"}], 'row 2, column "ts": the time is missing'),
        ([{"user": 7, "ts": at(0)}], 'row 1, column "user": 7 is not a str'),
        ([{"user": "a", "ts": at(0), "x": x} for x in (1, "a")], r'column "x": its values \(int and str\)'),
    ],
)
def test_bad_rows_are_refused_and_write_nothing(project, tmp_path, rows, cause):
    with pytest.raises(fm.InputError, match=cause):
        project.backfill(rows, time="ts", features=["orders"], out=tmp_path / "new" / "out.parquet")
    assert not (tmp_path / "new").exists()


def test_a_time_column_that_features_read_as_another_type_is_refused(project):
    with pytest.raises(fm.InputError, match='"factor" cannot be the time of each row, since features read it as int'):
        project.backfill([{"user": "a", "factor": 1704067200}], time="factor", features=["scaled"], epoch_unit="s")


def test_a_value_that_is_not_ready_fails_or_is_counted(project, tmp_path, caplog):
    rows = [{"user": "007", "factor": factor, "ts": at(9 - row)} for row, factor in enumerate([2, 2**62, None, 2**61])]
    out = tmp_path / "out" / "rows.parquet"
    options = {"time": "ts", "features": ["scaled", "orders"], "out": out, "overwrite": True}
    project.backfill(rows[:1], **options)

    with pytest.raises(fm.NotReadyError, match=r"scaled is not ready for row 2: .*overflow"):
        project.backfill(rows, **options)
    assert pq.read_table(out).num_rows == 1

    table = project.backfill(rows, **options, strict=False)
    assert table.select(["scaled", "orders"]).to_pydict() == {"scaled": [20, None, None, None], "orders": [2] * 4}
    assert json.loads(pq.read_schema(out).metadata[NOT_READY_KEY]) == {"scaled": 2}
    assert "scaled (2 of 4 rows)" in caplog.text
    assert pq.read_table(out) == table
    assert list(out.parent.iterdir()) == [out]


def test_an_unusable_output_is_refused_and_a_failed_write_leaves_the_old_file(project, tmp_path):
    out = tmp_path / "out" / "rows.parquet"
    rows = [{"user": "a", "ts": at(0)}]
    before = project.backfill(rows, time="ts", features=["orders"], out=out)
    for unusable in (tmp_path, out / "inside.parquet"):
        with pytest.raises(fm.InputError, match="Cannot write"):
            project.backfill(rows, time="ts", features=["orders"], out=unusable)
    with pytest.raises(fm.InputError, match="Parquet cannot hold a column"):
        project.backfill([rows[0] | {"parquet has no empty struct": {}}], time="ts", features=["orders"], out=out)
    assert pq.read_table(out) == before
    assert list(out.parent.iterdir()) == [out]


def test_an_unregistered_source_is_not_ready(project):
    stores = Stores(project.settings)
    selection = FeatureSelection({"orders": stores.plan().config("orders").output}, sources={})
    with pytest.raises(fm.NotReadyError, match="orders is not registered"):
        backfill(project.settings, stores.log, selection, [{"user": "a", "ts": at(0)}], BackfillOptions())


def test_the_reader_stays_at_one_log_position(tmp_path):
    storage = Storage(tmp_path)
    storage.ingest(events(["a"], [5], [1]))
    reader = LogReader(storage.log, {"events": EVENTS}, {EVENTS.indexes[0]: EVENTS.columns})
    storage.ingest(events(["a"], [0], [2]))
    assert rows_of(reader.read([fetch("a")])[0])["value"].to_pylist() == [1]


@pytest.mark.parametrize("batch_bytes", [1, 2**20])
def test_a_csv_column_that_is_only_carried_is_a_float_only_if_that_loses_nothing(tmp_path, batch_bytes):
    texts = [
        ["1.1", "1.10"],
        ["2", "2.50"],
        ["1,5", "1,50"],
        ["1", "1.0"],
        ["3.10", "3.11"],
        ["1.100", "1.1"],
        ["12e3", "45e6"],
        ["0.5", "1e+999"],
        ["0.5", "1e-999"],
        ["0.5", "20240101.123456789"],
        ["0.5", "0.1234567890123456789"],
        ["0.5", "20240101.123456789012"],
    ]
    floats = [["1", "0.25"], ["1.0", "-2.5"], ["0.30000000000000004", "1e-05"], ["1.2345678901234568e-05", "100"]]
    floats += [["0.5", "1.50e+03"], ["1e5", "2.0E10"], ["1e-300", "0"]]
    floats += [[format(number, spec) for number in (1, 0.1)] for spec in (".18e", ".17g", ".6f", ".20f")]
    columns = {f"c{number}": cells for number, cells in enumerate(texts + floats)} | {"ts": ["2024-01-01"] * 2}
    path = tmp_path / "rows.csv"
    path.write_text("".join(";".join(line) + "\n" for line in [columns, *zip(*columns.values(), strict=True)]))

    stream = stream_rows(path, "ts", {}, None, batch_bytes)
    table = pa.concat_tables(rows.table for rows in stream)

    assert list(table.drop_columns("ts").to_pydict().values()) == texts + [list(map(float, cells)) for cells in floats]
    assert stream.notes[0].startswith("These columns stay text, since a float would not keep how their numbers are")
    assert '"c0", "c1"' in stream.notes[0]


def test_a_carried_csv_column_is_a_number_if_another_file_has_it_as_one(tmp_path):
    (tmp_path / "a.csv").write_text("ts,price\n2024-01-01,1.10\n")
    pq.write_table(pa.table({"ts": [at(0)], "price": [2.5]}), tmp_path / "b.parquet")
    stream = stream_rows([tmp_path / "a.csv", tmp_path / "b.parquet"], "ts", {})
    assert [rows.table["price"].to_pylist() for rows in stream] == [[1.1], [2.5]]


@pytest.mark.parametrize("batch_bytes", [1, 2**20])
@pytest.mark.parametrize(("score", "regions"), [("2", ["NA", None, "EU"]), ("NA", [None, None, "EU"])])
def test_na_in_a_carried_csv_column_is_text_unless_the_file_shows_it_to_be_null(tmp_path, batch_bytes, score, regions):
    path = tmp_path / "rows.csv"
    path.write_text(f"ts,region,score\n2024-01-01,NA,1\n2024-01-01,,1\n2024-01-01,EU,{score}\n")
    table = pa.concat_tables(rows.table for rows in stream_rows(path, "ts", {}, None, batch_bytes))
    assert table["region"].to_pylist() == regions
    assert table["score"].type == pa.int64()
