"""Inputs that have broken other feature platforms, each both served and backfilled. Bare times are seconds."""

import json
import shutil
import time
import uuid
from datetime import UTC, date, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from tests.support.api import served

DEFINITIONS = """
    import fulmen as fm

    events = fm.events("events", {"key": str, "value": int}, time="ts", keys=["key"])
    history = events.lookup(key=fm.request({"key": str}).key)
    fm.feature(lambda: history.count(), name="count")
    fm.feature(lambda: history.last("value"), name="last")
    fm.feature(lambda: history.sum("value"), name="sum")
    fm.feature(lambda: history.within("10s").sum("value"), name="sum_10s")
    fm.feature(lambda: history.within("1h").count(), name="count_1h")
    fm.feature(lambda: history.where(value=1).count() / history.where(value=0).count(), name="ctr")
"""
COUNT_BY = """
    import fulmen as fm

    events = fm.events("events", {0}, time="ts", keys=[tuple({0})])
    request = fm.request({0})
    fm.feature(lambda: events.lookup(**{{name: getattr(request, name) for name in {0}}}).count(), name="count")
"""


def at(seconds):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def event(seconds, value=0, key="a"):
    return {"key": key, "value": value, "ts": at(seconds)}


def row(seconds, key="a", **others):
    return {"key": key, "ts": at(seconds), **others}


@pytest.fixture(scope="module")
def released():
    """By their definitions, the folders of projects that are released and have no rows."""
    return {}


@pytest.fixture
def load(make_project, released, tmp_path_factory):
    def load(events, definitions=DEFINITIONS):
        if definitions not in released:
            project = make_project(definitions)
            assert project.release().rejected == {}
            released[definitions] = project.settings.root
        project = fm.Project(shutil.copytree(released[definitions], tmp_path_factory.mktemp("case") / "project"))
        project.ingest("events", events)
        return project

    return load


def on_both_paths(project, feature, rows):
    """The feature's value for each row, on which serving and backfill agree."""
    backfilled = project.backfill(rows, time="ts", features=[feature])[feature].to_pylist()
    engine = project.engine()
    online = []
    for fields in rows.to_pylist() if isinstance(rows, pa.Table) else rows:
        request = {name: value for name, value in fields.items() if name not in ("ts", "label")}
        result = engine.get(request, at=fields["ts"], features=[feature])
        assert result.errors == {}
        online.append(result.to_dict()[feature])
    assert online == backfilled
    return online


def test_repeated_rows(load):
    project = load([event(1)])
    rows = [row(5, label=0), row(5, label=1), row(5, "b")]
    assert on_both_paths(project, "count", rows) == [1, 1, 0]
    assert project.backfill(rows, time="ts")["label"].to_pylist() == [0, 1, None]


def test_row_order(load, tmp_path):
    project = load([event(1), event(2), event(1, key="b")])
    rows = [row(3), row(2, "b"), row(2)]
    assert on_both_paths(project, "count", rows) == [2, 1, 1]
    project.backfill(rows, time="ts", out=tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["count"].to_pylist() == [2, 1, 1]


def test_unknown_keys_in_a_batch(load):
    project = load([event(1), event(1, key="b"), event(2, key="b")])
    rows = [row(5, key) for key in "bxay"]
    assert on_both_paths(project, "count", rows) == [2, 0, 1, 0]
    for size in (1, 2, 3, project.engine().plan.select(["count"]).batch_rows + 3):
        table = project.backfill((rows * size)[:size], time="ts", features=["count"])
        assert table["count"].to_pylist() == ([2, 0, 1, 0] * size)[:size]


@pytest.mark.parametrize("together", [True, False])
def test_unsorted_events(load, together):
    events = [{"key": "a", "value": 1, "ts": "2023-06-01"}, {"key": "a", "value": 3, "ts": "2022-06-01"}]
    project = load(events if together else events[:1])
    project.ingest("events", [] if together else events[1:])
    rows = [{"key": "a", "ts": "2023-01-15"}, {"key": "a", "ts": "2024-01-15"}]
    assert on_both_paths(project, "last", rows) == [3, 1]


def test_equal_times(load):
    project = load([event(0, 100), event(0, 200), event(40, 10)])
    assert on_both_paths(project, "sum", [row(0), row(0), row(40)]) == [0, 0, 300]
    assert on_both_paths(project, "last", [row(40)]) == [200]
    project.ingest("events", [event(0, 50)])
    assert on_both_paths(project, "last", [row(40)]) == [50]


def test_both_edges(load):
    assert on_both_paths(load([event(0, 1), event(5, 2), event(10, 4)]), "sum_10s", [row(10)]) == [3]


def test_the_future(load):
    project = load([event(2, 5), event(3, 6)])
    assert on_both_paths(project, "count", [row(1)]) == [0]
    assert on_both_paths(project, "last", [row(2.5)]) == [5]


@pytest.mark.parametrize(("option", "sums"), [("", [30, 70, 70]), (', available_at="seen"', [10, 50, 70])])
def test_late_rows(load, option, sums):
    definitions = DEFINITIONS.replace('keys=["key"]', f'keys=["key"]{option}')
    project = load([event(0, 10) | {"seen": at(0)}, event(8, 40) | {"seen": at(8)}], definitions)
    project.ingest("events", [event(1, 20) | {"seen": at(9)}])
    assert on_both_paths(project, "sum", [row(5), row(9), row(10)]) == sums


@pytest.fixture(params=["UTC", "America/Los_Angeles", "Asia/Kolkata"])
def machine_zone(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("machine_zone")
def test_zones(load):
    ten = "2024-01-01T10:00:00"
    project = load([{"key": "a", "value": 0, "ts": ten}])
    project.ingest("events", [{"key": "b", "value": 0, "ts": datetime.fromisoformat(ten)}])
    rows = [{"key": key, "ts": f"2024-01-01T{clock}+02:00"} for key in "ab" for clock in ("11:30", "12:30")]
    assert on_both_paths(project, "count_1h", rows) == [0, 1, 0, 1]


def test_time_units(load):
    midnight = int(at(0).timestamp())
    nanoseconds = [midnight * 10**9 + offset for offset in (-1, 0, 999, 10**6 - 1, 10**6)]
    project = load(pa.table({"key": ["a"] * 5, "value": [0] * 5, "ts": pa.array(nanoseconds, pa.timestamp("ns"))}))
    milliseconds = pa.array([midnight * 1000 + offset for offset in (0, 1, 2)], pa.timestamp("ms"))
    assert on_both_paths(project, "count", pa.table({"key": ["a"] * 3, "ts": milliseconds})) == [1, 4, 5]
    days = [date(2023, 12, 31), date(2024, 1, 1), date(2024, 1, 2)]
    assert on_both_paths(project, "count", pa.table({"key": ["a"] * 3, "ts": days})) == [0, 1, 5]


def test_leading_zeros(load, tmp_path):
    (tmp_path / "events.csv").write_text("key,value,ts\n007,0,2023-01-01\n7,0,2023-01-01\n7,0,2023-01-02\n")
    (tmp_path / "rows.csv").write_text("key,ts\n007,2024-01-01\n7,2024-01-01\n")
    project = load(tmp_path / "events.csv")
    assert on_both_paths(project, "count", [row(0, "007"), row(0, "7")]) == [1, 2]
    assert project.backfill(tmp_path / "rows.csv", time="ts")["count"].to_pylist() == [1, 2]


def test_key_types(load, tmp_path):
    pq.write_table(pa.table({"key": pa.array([7], pa.int32()), "ts": [at(0)]}), tmp_path / "events.parquet")
    project = load(tmp_path / "events.parquet", COUNT_BY.format('{"key": int}'))
    assert on_both_paths(project, "count", [row(1, key) for key in json.loads('[7, 7.0, "7"]')]) == [1, 1, 1]
    with pytest.raises(fm.InputError, match=r"key.*7\.5"):
        project.engine().get({"key": 7.5})
    with pytest.raises(fm.InputError, match=r"key.*7\.5"):
        project.backfill([row(1, 7.5)], time="ts")


def test_uuid_keys(load):
    keys = [uuid.UUID(int=number) for number in (1, 2)]
    table = pa.table({"key": pa.array([key.bytes for key in keys], pa.uuid()), "value": [3, 4], "ts": [at(0), at(1)]})
    project = load(table)
    assert on_both_paths(project, "sum", [row(5, keys[0]), row(5, str(keys[1]))]) == [3, 4]
    assert on_both_paths(project, "sum", table.select(["key"]).append_column("ts", [[at(5)] * 2])) == [3, 4]


@pytest.mark.parametrize("kind", [int, str])
def test_composite_keys(load, kind):
    keys = [{"a": kind(a), "b": kind(b)} for a, b in [(1, 11), (1, 12), (11, 1)]]
    events = [key | {"ts": at(0)} for count, key in enumerate(keys, start=1) for _ in range(count)]
    project = load(events, COUNT_BY.format(f'{{"a": {kind.__name__}, "b": {kind.__name__}}}'))
    assert on_both_paths(project, "count", [key | {"ts": at(1)} for key in keys]) == [1, 2, 3]


def test_a_null_in_a_key(load):
    keys = [{"user": "u1", "item": None}, {"user": "u1", "item": ""}]
    project = load([key | {"ts": at(0)} for key in keys], COUNT_BY.format('{"user": str, "item": str}'))
    assert on_both_paths(project, "count", [key | {"ts": at(1)} for key in keys]) == [0, 1]


def test_zero_over_zero(load):
    project = load([event(0, 1, "clicked")])
    assert on_both_paths(project, "ctr", [row(1), row(1, "clicked")]) == [None, None]
    with served(project) as client:
        response = client.post("/v1/features", json={"request": {"key": "a"}, "features": ["ctr"]})
    assert response.status_code == 200
    answer = json.loads(response.text, parse_constant=pytest.fail)
    assert (answer["features"], answer["errors"]) == ({"ctr": None}, {})


def test_two_files_that_declare_one_name_differently(make_project):
    declare = 'import fulmen as fm\nfrom sources import history\nfm.feature(lambda: history.{}, name="clicks")'
    files = {"sources.py": DEFINITIONS, "a.py": declare.format("count()"), "b.py": declare.format('sum("value")')}
    project = make_project(files)
    rejected = project.release().rejected
    assert list(rejected) == ["clicks"]
    assert "a.py:3" in rejected["clicks"]
    assert "b.py:3" in rejected["clicks"]
    assert on_both_paths(project, "count", [row(1)]) == [0]


def test_a_row_column_named_like_a_feature(load):
    with pytest.raises(fm.InputError, match='name of a feature: "count"'):
        load([event(0)]).backfill([row(1, count=3)], time="ts")


def test_columns_named_time_and_lookup(load):
    definitions = """
        import fulmen as fm

        events = fm.events("events", {"lookup": str, "time": int}, time="ts", keys=["lookup"])
        history = events.lookup(lookup=fm.request({"lookup": str}).lookup)
        fm.feature(lambda: history.where(events["time"] > 1, lookup="a").sum("time"), name="total")
    """
    project = load([{"lookup": "a", "time": number, "ts": at(0)} for number in (1, 2, 3)], definitions)
    assert on_both_paths(project, "total", [{"lookup": "a", "ts": at(1)}]) == [5]


def test_a_missing_key(load):
    project = load([], COUNT_BY.format('{"user_id": int}') + '    fm.request({"ad_id": int})\n')
    result = project.engine().get({"ad_id": 1})
    assert result.to_dict() == {"count": None}
    assert "user_id" in result.errors["count"]
    with pytest.raises(fm.InputError, match='"user_id"'):
        project.backfill([{"ad_id": 1, "ts": at(0)}], time="ts")


def test_no_rows(load, tmp_path):
    schema = pa.schema({"key": pa.string(), "value": pa.int64(), "ts": pa.timestamp("us", "UTC")})
    (tmp_path / "header.csv").write_text("key,value,ts\n")
    (tmp_path / "nothing.csv").write_text("")
    pq.write_table(schema.empty_table(), tmp_path / "empty.parquet")
    project = load([])
    with_columns = [schema.empty_table(), tmp_path / "header.csv", tmp_path / "empty.parquet"]
    for empty in [*with_columns, tmp_path / "nothing.csv", []]:
        assert project.ingest("events", empty).rows == 0
        table = project.backfill(empty, time="ts", features=["count", "ctr"])
        given = ["key", "value", "ts"] if any(empty is data for data in with_columns) else ["key", "ts"]
        assert (table.num_rows, table.column_names) == (0, [*given, "count", "ctr"])
        assert table.schema.types[-2:] == [pa.int64(), pa.float64()]
    assert on_both_paths(project, "count", [row(1)]) == [0]
