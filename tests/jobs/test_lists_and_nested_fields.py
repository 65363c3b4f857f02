"""Lists and nested fields through every way in, and through a release, the stores, serving and backfill."""

import json
import shutil
import textwrap
import uuid
from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.operators.types import DType
from fulmen.platform.ingest.http import Body
from fulmen.platform.ingest.pipeline import prepare
from fulmen.platform.source import Source
from tests.jobs.test_verify import Server
from tests.streams.test_formats import read as read_messages
from tests.support.api import served
from tests.support.harness import second
from tests.support.lakehouse import Iceberg

DEFINITIONS = """
    import pyarrow.compute as pc

    import fulmen as fm

    columns = {"id": int, "user.id": str, "item": int, "tags": list[str]}
    columns |= {"props.price": float, "props.deep.ids": list[int]}
    clicks = fm.events("clicks", columns, time="meta.ts", keys=["user.id"], id="id", updated_at="meta.at")
    items = fm.table("items", {"item": int, "tags": list[str], "scores": list[float]}, key="item")
    request = fm.request({"user.id": str, "items": list[int]})
    ad = fm.candidate({"ad.tags": list[str]})
    mine = clicks.lookup(**{"user.id": request["user.id"]})

    @fm.udf(returns=int)
    def length(lists):
        return pc.list_value_length(lists)

    fm.feature(lambda: mine.sum(clicks["props.price"]), name="spent")
    fm.feature(lambda: mine.last_n("props.deep.ids", 3), name="ids")
    fm.feature(lambda: mine.where(clicks.item.is_in(request["items"])).count(), name="among")
    fm.feature(lambda: mine.where(ad["ad.tags"].contains(clicks.tags.get(0))).count(), name="alike")
    fm.feature(lambda: mine.sum(items.lookup(item=clicks.item).scores.sum()), name="scored")
    fm.feature(lambda: items.lookup(item=request["items"].get(0)).tags, name="first_tags")
    fm.feature(lambda: length(request["items"]), name="asked")
"""
USER = uuid.UUID("6b1f2c1e-9d0a-4c55-8a3e-0f6d2f1f7a11")
ITEMS = [{"item": 1, "tags": ["x", None], "scores": [0.5, 1.0]}, {"item": 2, "tags": [], "scores": None}]
REQUEST = {"user": {"id": USER}, "items": [1, 3, None], "ad": {"tags": ["b", "a"]}}
EXPECTED = {
    "alike": 1,
    "among": 2,
    "asked": 3,
    "first_tags": ["x", None],
    "ids": [None, [], [1, None]],
    "scored": 1.5,
    "spent": 3.5,
}


def at(minute):
    return datetime(2025, 1, 1, 0, minute, tzinfo=UTC)


def click(id, tags, props, user=USER, updated=None):
    meta = {"ts": at(id), "at": at(updated or id)}
    return {"id": id, "user": {"id": user}, "item": id, "tags": tags, "props": props, "meta": meta}


CLICKS = [
    click(1, ["a", "b"], {"price": 1.5, "color": "red", "deep": {"ids": [1, None]}}),
    click(2, [], {"price": 2.0, "color": None, "deep": {"ids": []}}),
    click(3, None, None),
]


def as_json(value):
    return json.dumps(value, default=str)


def as_arrow(rows, uuids=True):
    table = pa.Table.from_pylist([row | {"user": {"id": str(row["user"]["id"])}} for row in rows])
    ids = pa.array([row["user"]["id"].bytes for row in rows], pa.binary(16)).cast(pa.uuid())
    return table.set_column(1, "user", pa.StructArray.from_arrays([ids], ["id"])) if uuids else table


def written(path, text):
    path.write_text(text)
    return path


def in_parquet(folder):
    pq.write_table(as_arrow(CLICKS), folder / "clicks.parquet")
    return folder / "clicks.parquet"


def in_csv(folder):
    cells = [{name: value and as_json(value) for name, value in row.items()} for row in CLICKS]
    pd.DataFrame(cells).to_csv(folder / "clicks.csv", index=False)
    return folder / "clicks.csv"


def in_delta(folder):
    pytest.importorskip("deltalake").write_deltalake(folder / "delta", as_arrow(CLICKS, uuids=False))
    return folder / "delta"


def in_iceberg(folder):
    table = Iceberg(folder / "iceberg", first=as_arrow(CLICKS))
    table.table.append(as_arrow(CLICKS))
    return table.table.metadata_location


WAYS = {
    "dicts": lambda _: CLICKS,
    "pandas": lambda _: pd.DataFrame(CLICKS),
    "arrow": lambda _: as_arrow(CLICKS),
    "stream": lambda _: as_arrow(CLICKS).to_reader(),
    "flat": lambda _: as_arrow(CLICKS).flatten().flatten(),
    "parquet": in_parquet,
    "json": lambda folder: written(folder / "clicks.json", as_json(CLICKS)),
    "many lines": lambda folder: written(folder / "clicks.jsonl", "\n".join(map(as_json, CLICKS * 20))),
    "csv": in_csv,
    "delta": in_delta,
    "iceberg": in_iceberg,
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    root = tmp_path_factory.mktemp("nested")
    (root / "features").mkdir()
    (root / "features" / "features.py").write_text(textwrap.dedent(DEFINITIONS))
    project = fm.Project(root)
    project.ingest("items", ITEMS)
    assert sorted(project.release().released) == list(EXPECTED)
    return root


@pytest.fixture
def project(released, tmp_path, monkeypatch):
    monkeypatch.setenv("FULMEN_REQUEST_LOG_SHARE", "1")
    project = fm.Project(shutil.copytree(released, tmp_path / "project", ignore=shutil.ignore_patterns("online")))
    project.doctor(rebuild=True)
    return project


WITHOUT_UDF = [name for name in EXPECTED if name != "asked"]


def answer(project, minute=30, **request):
    return project.engine().get(REQUEST | request, at=at(minute), features=WITHOUT_UDF).to_dict() | {"asked": 3}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_in(project, tmp_path, way):
    report = project.ingest("clicks", WAYS[way](tmp_path))
    assert (report.rows, report.ignored_columns, report.absent_columns) == (3, ["props.color"], [])
    assert answer(project) == EXPECTED


def test_a_query_on_postgres(project, postgres_url):
    query = f"""
        SELECT 1 AS id, '{USER}'::uuid AS "user.id", 1 AS item, ARRAY['a', NULL] AS tags,
        '{{"price": 2, "deep": {{"ids": [4]}}}}'::jsonb AS props,
        json_build_object('ts', '2025-01-01'::timestamptz, 'at', '2025-01-01'::timestamptz) AS meta
    """
    project.ingest("clicks", postgres_url, query=query)
    assert answer(project) == EXPECTED | {"among": 1, "ids": [[4]], "spent": 2.0}


def test_from_redis(make_project, redis_url, monkeypatch):
    monkeypatch.setenv("FULMEN_ONLINE_URL", redis_url)
    project = make_project(DEFINITIONS)
    project.ingest("items", ITEMS)
    project.ingest("clicks", CLICKS)
    assert project.release().rejected == {}
    assert answer(project) == EXPECTED


def test_versions_snapshots_and_compaction(project):
    project.ingest("clicks", CLICKS)
    corrected = click(1, ["c"], {"price": 1.5, "deep": {"ids": [7] * 5000}}, updated=40)
    assert project.ingest("clicks", [*CLICKS, corrected]).rows == 1
    assert project.ingest("items", ITEMS, snapshot=True).rows == 0
    assert project.ingest("items", [ITEMS[0] | {"tags": ["x"]}], snapshot=True).deleted_keys == 1
    project.compact()
    later = EXPECTED | {"alike": 0, "ids": [None, [], [7] * 5000]}
    assert [answer(project), answer(project, 50)] == [EXPECTED, later]
    table = project.backfill([REQUEST | {"ts": at(30)}, REQUEST | {"ts": at(50)}])
    assert table.select(list(EXPECTED)).to_pylist() == [EXPECTED, later]
    assert project.doctor().problems == []


def test_backfill_reads_structs_in_place_and_carries_them(make_project, tmp_path):
    project = make_project(DEFINITIONS.replace('id="id",', f'id="id", path="{in_parquet(tmp_path)}",'))
    project.ingest("items", ITEMS)
    assert project.release().rejected == {}
    rows = pa.Table.from_pylist([REQUEST | {"user": {"id": str(USER)}, "when": {"ts": at(30)}}])
    project.write_backfill(rows, tmp_path / "out.parquet", time="when.ts")
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == [rows.to_pylist()[0] | EXPECTED]


def test_a_file_is_read_again_for_a_nested_column_that_is_declared_later(make_project, tmp_path):
    text = 'import fulmen as fm\nfm.events("clicks", {"item": int, "props.price": float}, time="meta.ts", keys="item")'
    project, path = make_project(text), WAYS["json"](tmp_path)
    assert "props.color" in project.ingest("clicks", path).ignored_columns
    definitions = project.settings.root / "features" / "features.py"
    definitions.write_text(text.replace("float}", 'float, "props.size": int}'))
    assert fm.Project(project.settings.root).ingest("clicks", path).skipped_files == [str(path)]
    definitions.write_text(text.replace("float}", 'float, "props.size": int, "props.color": str}'))
    report = fm.Project(project.settings.root).ingest("clicks", path)
    assert (report.rows, report.replaced_rows, report.absent_columns) == (3, 3, ["props.size"])


def test_requests_and_candidates(project, fulmen):
    project.ingest("clicks", CLICKS)
    engine, request = project.engine(), {"user.id": str(USER), "items": []}
    ads = [{"ad": {"tags": ["a"]}}, {"ad": {"tags": []}}, {"ad": None}]
    for candidates in (ads, pa.Table.from_pylist(ads), pd.DataFrame(ads), [*ads[:2], {"ad.tags": None}]):
        result = engine.get(request, candidates, features=["alike", "among"])
        assert (result.to_dict(), result.errors) == ({"alike": [1, 0, 0], "among": 0}, {})
    assert list(engine.get(request, [*ads, {"ad": {}}], features=["alike"]).errors) == ["alike"]
    assert engine.get({"user": None}, features=["spent"]).to_dict() == {"spent": 0}
    with pytest.raises(fm.InputError, match='7 is the value of "user", which has to be an object'):
        engine.get({"user": 7}, features=["spent"])
    with pytest.raises(fm.InputError, match="given twice"):
        engine.get(request | {"user": {"id": "other"}}, features=["spent"])
    status, out, _ = fulmen("--project", project.settings.root, "get", f"user.id={USER}", "items=[1,2]", "-f", "among")
    assert (status, "2" in out) == (0, True)


def test_the_request_log_verify_and_erase(project):
    project.ingest("clicks", CLICKS)
    server = Server(project)
    for user, items in ((USER, [1]), ("other", []), ("other", None)):
        server.ask(
            2**31 - 10**8 * 4, [{"ad": {"tags": ["a"]}}, {"ad": None}], WITHOUT_UDF, user={"id": user}, items=items
        )
    server.sampler.close()
    report = project.verify()
    assert (report.requests, report.mismatched) == (3, [])
    erased = project.erase("clicks", [{"user": {"id": USER}}])
    assert (erased.rows, erased.logged_requests) == (3, 1)
    assert project.erase("items", item=1).rows == 1


def test_over_http(project):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, as_arrow(CLICKS).schema) as writer:
        writer.write_table(as_arrow(CLICKS[:2]))
    with served(project, max_request_work=100_000, max_candidates=1) as http, fm.Client(http.url) as client:
        http.post("/v1/sources/clicks/rows", content=sink.getvalue().to_pybytes()).raise_for_status()
        client.ingest("clicks", CLICKS[2:])
        assert client.get(REQUEST).to_dict() == EXPECTED
        request = {"user": REQUEST["user"], "items": list(range(1000))}
        assert client.get(request, [{"ad": {"tags": ["a"]}}], features=["alike"]).to_dict() == {"alike": [1]}
        example = http.get("/v1/console/form", params={"features": "spent"}).json()["examples"][0]
        assert example["fields"] == {"user.id": str(USER)}
        with pytest.raises(fm.InputError, match="65,536 items"):
            client.get(REQUEST | {"items": [0] * 70_000})
        client.ingest("clicks", [click(id, [], None) for id in range(4, 20)])
        with pytest.raises(fm.FulmenError, match="max_request_work"):
            client.get(REQUEST | {"items": [0] * 60_000}, features=["among"])


def test_testing(released):
    features = fm.testing.load(released / "features" / "features.py")
    rows = {"clicks": [click(1, ["a"], {"price": 2, "deep": {"ids": [5]}})], "items": ITEMS}
    found = fm.testing.values([features["ids"], features["among"]], REQUEST, rows=rows, at=at(30))
    assert found == {"ids": [[5]], "among": 1}


PRICES = Source("prices", "events", {"user.id": DType.INT, "props.price": DType.FLOAT}, "meta.ts", (("user.id",),))


def prices(*rows, form=list):
    batch = prepare(PRICES, form([{"user.id": 1, "meta.ts": second(0)} | row for row in rows]))
    return batch.part.rows["props.price"].to_pylist(), batch.ignored, batch.absent


@pytest.mark.parametrize("form", [list, pd.DataFrame, pa.Table.from_pylist])
def test_flat_columns_and_bad_parents(form):
    assert prices({"props.price": 1, "props": "unrelated"}, form=form) == ([1.0], ["props"], [])
    assert prices({"props.price": 1, "props": {"price": "1.0"}}, form=form) == ([1.0], [], [])
    assert prices({"Props": {"Price": 2}}, {"Props": None}, form=form) == ([2.0, None], [], [])
    assert prices({"props": None}, form=form) == ([None], [], ["props.price"])
    with pytest.raises(fm.InputError, match=r'row 2, column "props\.price": 1 differs from 2'):
        prices(*({"props.price": 1, "props": {"price": price}} for price in (1, 2)), form=form)
    with pytest.raises(fm.InputError, match=r'row 2, column "props\.price": .* is the value of "props"'):
        prices({"props": None}, {"props": 5}, form=form)


def test_a_map_is_a_parent_too():
    props = pa.array([[("price", 2.0), ("size", 1.0)], [], None], pa.map_(pa.string(), pa.float64()))
    table, sink = pa.table({"user.id": [1] * 3, "meta.ts": [second(0)] * 3, "props": props}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    for data in (table, Body(sink.getvalue().to_pybytes(), "")):
        batch = prepare(PRICES, data)
        assert (batch.part.rows["props.price"].to_pylist(), batch.ignored) == ([2.0, None, None], ["props.size"])


def test_kafka_messages():
    source = Source("a", "events", {"user.id": DType.INT, "props.ids": DType("list[int]")}, "meta.ts", (("user.id",),))
    row = {"user": {"id": 1}, "props": {"ids": [1, None]}, "meta": {"ts": "2025-01-01"}}
    whole, untimed, keyless, bad = read_messages(
        [row, row | {"meta": {}}, row | {"user": {}}, row | {"props": 3}], source
    )
    assert whole == {"user.id": 1, "props.ids": [1, None], "meta.ts": at(0)}
    assert untimed["meta.ts"].year == 2023
    assert 'lacks the column "user.id"' in keyless
    assert "has to be an object" in bad
    assert read_messages([{"op": "c", "after": row}], source, format="debezium") == [whole]
