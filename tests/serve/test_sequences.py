"""Joined, padded sequences and maps of floats, on each way out of Fulmen and through each check on the way."""

import json
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import schemathesis

import fulmen as fm
from fulmen.platform.registry.replicas import GateRules
from fulmen.platform.stores import Stores
from fulmen.serve.canary import judge
from fulmen.serve.schemas import Query
from tests.planner.test_tensors import assert_tensors
from tests.support.api import served

DEFINITIONS = """
import fulmen as fm

views = fm.events("views", {"user": int, "item": int, "seconds": float}, "ts", "user")
items = fm.table("items", {"item": int, "brand": int, "kind": str, "embedding": fm.vector(2)}, key="item")
request, ad = fm.request({"user": int, "scale": int}), fm.candidate({"item": int})
mine, viewed = views.lookup(user=request.user), items.lookup(item=views.item)
seconds = views.seconds
alike = mine.where(viewed.brand == items.lookup(item=ad.item).brand)
for name, expression in {
    "seq_items": mine.last_n("item", 4).pad(4, 0),
    "seq_brands": mine.last_n(viewed.brand, 4).pad(4, 0),
    "seq_embeddings": mine.last_n(viewed.embedding, 4).pad(4, 0),
    "seq_seconds": mine.last_n(seconds, 4).pad(4, -1),
    "seq_long": mine.last_n(views.seconds > 1, 4).pad(4, False),
    "seq_times": mine.last_n("ts", 4).pad(4, None),
    "seq_alike": alike.last_n("item", 2).pad(2, 0),
    "kinds": mine.last_n(viewed.kind, 4).pad(4, ""),
    "map_sums": mine.sum_by(seconds, viewed.kind),
    "map_means": alike.mean_by("seconds", "item"),
    "scaled": mine.last_n(views.item * request.scale, 4).pad(4, 0),
    "scaled_embeddings": mine.last_n(viewed.embedding * (views.item * request.scale), 4).pad(4, 0),
}.items():
    fm.feature(lambda: expression, name=name)
fm.model("ranker", ["seq_*", "kinds", "map_*"])
"""
AT, CANDIDATES = "2025-01-01", [{"item": 1}, {"item": 2}]
TENSORS = {
    "seq_items": np.array([[3, 2, 1, 0]] * 2),
    "seq_brands": np.array([[0, 20, 10, 0]] * 2),
    "seq_embeddings": np.array([[[0.0, 0], [2, 1], [1, 1], [0, 0]]] * 2),
    "seq_seconds": np.array([[1.5, 1, 0.5, -1]] * 2),
    "seq_long": np.array([[True, False, False, False]] * 2),
    "seq_times": np.array([[3, 2, 1, np.nan]] * 2),
    "seq_alike": np.array([[1, 0], [2, 0]]),
    "kinds": np.array([["", "toy", "hat", ""]] * 2, object),
}
NAMES = list(TENSORS)
MAPS = {"map_sums": {"hat": 0.5, "toy": 1.0}, "map_means": [{1: 0.5}, {2: 1.0}]}
#: Times an item of 2 or more, this overflows.
HUGE = 2**62


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("sequences")
    (root / "features").mkdir()
    (root / "features" / "all.py").write_text(DEFINITIONS)
    project = fm.Project(root)
    kinds = {1: "hat", 2: "toy"}
    project.ingest("items", [{"item": n, "brand": 10 * n, "kind": kinds[n], "embedding": [n, 1]} for n in kinds])
    views = [(user, n) for user in range(1, 40) for n in (1, 2, 3)]
    project.ingest(
        "views",
        [{"user": user, "item": n, "seconds": user * n / 2, "ts": f"1970-01-01T00:00:0{n}Z"} for user, n in views],
    )
    assert not project.release().rejected
    return project


@pytest.fixture(scope="module")
def server(project):
    with served(project) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with fm.Client(server.url) as client:
        yield client


def test_an_engine_a_client_and_a_backfill_give_the_same_tensors(project, client, tmp_path):
    for asked in (project.engine(), client, client):
        assert_tensors(asked.get({"user": 1}, CANDIDATES, AT, NAMES).to_tensors(), TENSORS)
        alone = asked.get({"user": 1, "item": 1}, at=AT, features=NAMES).to_tensors()
        assert_tensors(alone, {name: tensor[:1] for name, tensor in TENSORS.items()})
        assert_tensors(asked.get({"user": 1}, [], AT, NAMES).to_tensors(), {n: t[:0] for n, t in TENSORS.items()})
        assert asked.get({"user": 1}, CANDIDATES, AT, list(MAPS)).to_dict() == MAPS
    rows, out = [{"user": 1, "ts": AT, **candidate} for candidate in CANDIDATES], tmp_path / "out.parquet"
    table = project.backfill(rows, model="ranker", out=out)
    for found in (table, pq.read_table(out), next(pq.ParquetFile(out).iter_batches())):
        assert_tensors(fm.to_tensors(found.select(NAMES)), TENSORS)
        assert_tensors(fm.to_tensors(found.select(NAMES).slice(1)), {n: t[1:] for n, t in TENSORS.items()})
        assert found["map_means"].to_pylist(maps_as_pydicts="strict") == MAPS["map_means"]


def test_values_that_are_not_ready_keep_their_shape(project, client, tmp_path):
    names, out = ["scaled", "scaled_embeddings"], tmp_path / "out.parquet"
    missing = {"scaled": np.full((1, 4), np.nan), "scaled_embeddings": np.full((1, 4, 2), np.nan)}
    for asked in (project.engine(), client):
        result = asked.get({"user": 1, "scale": HUGE}, at=AT, features=names)
        assert list(result.errors) == names
        assert_tensors(result.to_tensors(), missing)
        some = asked.get({"user": 1}, [{"item": 2}, {}], AT, ["seq_alike"]).to_tensors()
        assert_tensors(some, {"seq_alike": np.array([[2, 0], [np.nan, np.nan]])})
    rows = [{"user": 1, "scale": scale, "ts": AT} for scale in (1, HUGE, 1)]
    table = project.backfill(rows, features=names, strict=False, out=out)
    ready = {"scaled": [[3, 2, 1, 0]], "scaled_embeddings": [[[0, 0], [4, 2], [1, 1], [0, 0]]]}
    expected = {name: np.concatenate([ready[name], missing[name], ready[name]]) for name in names}
    for found in (table, pq.read_table(out)):
        assert_tensors(fm.to_tensors(found.select(names)), expected)


def test_the_json_answer_has_them_and_fits_the_schema(server):
    body = {"request": {"user": 1}, "candidates": CANDIDATES, "at": AT, "model": "ranker"}
    schema = schemathesis.openapi.from_dict(server.get("/openapi.json").json())
    answer, plan = server.post("/v1/features", json=body), server.get("/v1/plan")
    schema["/v1/features"]["POST"].validate_response(answer)
    schema["/v1/plan"]["GET"].validate_response(plan)
    features = answer.json()["features"]
    for name in set(NAMES) - {"seq_times", "seq_alike"}:
        assert features[name] == TENSORS[name][0].tolist()
    assert features["seq_alike"] == TENSORS["seq_alike"].tolist()
    assert features["seq_times"][2:] == ["1970-01-01T00:00:01Z", None]
    assert {name: features[name] for name in MAPS} == json.loads(json.dumps(MAPS))


def test_logged_requests_verify_and_show_in_the_console(project):
    with served(project, request_log_share=1) as server, fm.Client(server.url) as client:
        for user in range(30):
            client.get({"user": user, "scale": HUGE if user % 3 else 1}, [*CANDIDATES, {}][: 2 + user % 2])
        server.post("/v1/features", json={"request": {"user": 1, "item": 1, "scale": 1}}).raise_for_status()
    report = project.verify(since="1d", baseline_since="2d")
    assert (report.requests, report.mismatched, report.skipped) == (31, [], {})
    assert report.features["map_sums"].values == 31
    assert report.features["scaled"].failure_rate > 0.5
    assert {feature.drift for feature in report.features.values()} == {0}
    with served(project) as server:
        for name in [*NAMES, *MAPS]:
            page = f"/v1/console/features/{name}"
            server.get(page).raise_for_status()
            logged, stored = (server.get(f"{page}/values?origin={origin}").json() for origin in ("served", "stored"))
            assert (logged["summary"]["count"], stored["summary"]["count"]) == (report.features[name].values, 117)
            assert logged["summary"]["measure"] == ("length" if name in MAPS else "element")
        kinds = server.get("/v1/console/features/kinds/values?origin=served").json()["summary"]
        assert {kind["value"]: kind["count"] for kind in kinds["categories"]} == {"": 64, "hat": 30, "toy": 30}
        assert kinds["items"] == 31 * 4
        form = server.get("/v1/console/form?model=ranker").json()
        assert [field["name"] for field in form["fields"]] == ["item", "user"]


def test_the_canary_and_a_models_checks_compare_them(project):
    stores, file = Stores(project.settings), project.settings.root / "features" / "all.py"
    queries = [Query(request={"user": user, "scale": 1}, candidates=CANDIDATES) for user in range(5)]
    old = stores.engine()
    try:
        file.write_text(DEFINITIONS.replace("seconds = views.seconds", "seconds = views.seconds * 100"))
        rejected = project.release().rejected
        assert sorted(rejected) == ["map_sums", "seq_seconds"]
        assert all("standard deviations" in cause for cause in rejected.values())
        file.write_text(DEFINITIONS.replace('"item", 4).pad(4, 0)', '"item", 4).pad(5, 0)'))
        assert "type" in project.release().rejected["seq_items"]
        file.write_text(DEFINITIONS.replace("seconds = views.seconds", "seconds = views.seconds.abs()"))
        changed = project.release().released
        assert sorted(changed) == ["map_sums", "seq_seconds"]
    finally:
        file.write_text(DEFINITIONS)
    rules = GateRules.of(project.settings)
    assert judge(old, stores.engine(None, old), queries, changed, rules) is None


def lines_run(function):
    """How many lines of Python it runs in this thread."""
    count, earlier = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(earlier)
    return count


def test_no_python_runs_for_each_value(tmp_path):
    (tmp_path / "features").mkdir()
    long = DEFINITIONS.replace(", 4).pad(4,", ", 2000).pad(2000,")
    (tmp_path / "features" / "all.py").write_text(long)
    project = fm.Project(tmp_path)
    project.ingest("items", [{"item": n, "brand": n % 9, "kind": "toy", "embedding": [n, 1]} for n in range(2000)])
    views = [{"user": user, "item": n, "seconds": 1, "ts": "2024-01-01"} for user in (20, 2000) for n in range(user)]
    project.ingest("views", views)
    assert not project.release().rejected
    engine = project.engine()
    with served(project) as server, fm.Client(server.url) as client:
        for asked in (engine, client):

            def lines(user, asked=asked):
                return lines_run(lambda: asked.get({"user": user}, CANDIDATES, AT, NAMES).to_tensors())

            lines(20), lines(2000)
            assert lines(2000) < lines(20) + 1000 < 16_000
