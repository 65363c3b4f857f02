"""The client against a real server, with the engine as the judge."""

import asyncio
import itertools
import socket
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from starlette.responses import Response

import fulmen as fm
from fulmen.platform.auth import create_token
from fulmen.platform.stores import Stores
from fulmen.serve.encoding import ARROW_STREAM
from tests.support.api import listening, new_project, row, samples, served
from tests.support.servers import PATIENCE, wait_until

AT = datetime(2024, 1, 2, tzinfo=UTC)
NUMBERS = ["item_half", "total", "now", "item_double", "mean", "regular", "on_phone", "item_count"]
# The second overflows, the third lacks its price, and that of the fourth is null.
ITEMS = [
    {"action": "click", "price": 3},
    {"action": "ü", "price": 2**62},
    {"action": ""},
    {"action": None, "price": None},
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return new_project(tmp_path_factory)


@pytest.fixture(scope="module")
def server(project):
    with served(project) as server, fm.Client(server.url) as client:
        client.ingest("events", [row(1, amount=2**62), row(1, "ü", 3)])
        yield server


@pytest.fixture(scope="module")
def client(server):
    with fm.Client(server.url, timeout=PATIENCE) as client:
        yield client


@pytest.mark.parametrize("features", [None, NUMBERS, ["total"], "item_*", []])
@pytest.mark.parametrize(
    ("request_", "candidates"),
    [
        ({"user_id": 1, "device": "phone", "taste": np.array([0.1, 2], np.float32)}, None),
        ({"user_id": np.int64(1), "action": "ü", "price": 4, "device": pd.NA}, None),
        ({"user_id": "1", "device": b"phone"}, ITEMS),
        ({"user_id": 2}, pa.Table.from_pylist(ITEMS)),
        ({"user_id": float("nan")}, pd.DataFrame({"action": ["click", None], "price": [1, np.nan]})),
        ({"user_id": 1}, ITEMS[:1]),
        ({}, []),
        ({"user_id": 1, "action": "click", "price": 4}, []),
    ],
)
def test_the_result_is_the_engines(server, client, request_, candidates, features):
    ours, theirs = (source.get(request_, candidates, AT, features) for source in (client, server.replica.live.engine))
    assert (ours.replica, theirs.replica) == (server.replica.name, None)
    assert isinstance(ours, fm.Result)
    assert isinstance(theirs, fm.Result)
    for name in ("names", "errors", "at", "plan"):
        assert getattr(ours, name) == getattr(theirs, name)
    for name in ("layout", "candidate_count"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert list(ours.to_dict().items()) == list(theirs.to_dict().items())
    assert (ours.to_arrow(), repr(ours)) == (theirs.to_arrow(), repr(theirs))
    assert ours.to_dense() == theirs.to_dense()
    np.testing.assert_array_equal(ours.ready, theirs.ready, strict=True)
    if features is not None:
        np.testing.assert_array_equal(ours.to_numpy(), theirs.to_numpy(), strict=True)
    else:
        with pytest.raises(fm.InputError, match='"text_amounts" is list'):
            ours.to_numpy()


@pytest.mark.parametrize(
    "at",
    [
        datetime.fromisoformat("2024-01-02"),
        AT.astimezone(timezone(timedelta(seconds=3601))),
        AT.date(),
        pd.Timestamp(AT).tz_convert("Asia/Tokyo"),
        np.datetime64("2024-01-02T00:00:00.000000999"),
        "2024-01-02T01:00+01:00",
    ],
)
def test_times(client, at):
    assert client.get({}, at=at, features=["now"]).at == AT


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda client: client.get({"user_id": "x"}), fm.InputError, "user_id"),
        (lambda client: client.get({"user_id": 2**64}), fm.InputError, "64-bit"),
        (lambda client: client.get({"user_id": object()}), fm.InputError, "object"),
        (lambda client: client.get({}, at=pd.NaT), fm.InputError, "NaT"),
        (lambda client: client.get({}, at=float("nan")), fm.InputError, "nan"),
        (lambda client: client.get({"device": b"\xff"}), fm.InputError, "bytes"),
        (lambda client: client.get([]), fm.InputError, "dict"),
        (lambda client: client.get({}, model=""), fm.InputError, "empty"),
        (lambda client: client.get({}, features=[], model="m"), fm.InputError, "not both"),
        (lambda client: client.get({}, features=[["a"]]), fm.InputError, "names"),
        (lambda client: client.get({}, features=["totl"]), fm.NotFoundError, 'Did you mean "total"'),
        (lambda client: client.get({}, [{}] * 20_001), fm.InputError, "max_candidates"),
        (lambda client: client.ingest("events", "rows.csv"), fm.InputError, "fulmen ingest"),
        (lambda client: client.ingest("a?b#c", []), fm.NotFoundError, r"a\?b#c"),
        (lambda client: client.ingest("events", [], idempotency_key="a\r\nb: c"), fm.InputError, "ASCII"),
        (lambda _: fm.Client("localhost:8000"), fm.InputError, "http://"),
    ],
)
def test_errors_are_fulmens(client, call, error, named):
    with pytest.raises(error, match=named):
        call(client)


def test_the_async_client_sends_tables_and_gets_many_at_once(server):
    async def run():
        async with fm.AsyncClient(server.url, timeout=PATIENCE) as client:
            frame = pd.DataFrame([row(100 + user, amount=user) for user in range(10)])
            assert (await client.ingest("events", frame, idempotency_key="frame")).rows == 10
            with pytest.raises(fm.ConflictError):
                await client.ingest("events", frame[:1], idempotency_key="frame")
            return await asyncio.gather(*(client.get({"user_id": 100 + user}, features="total") for user in range(10)))

    assert [result.to_dict() for result in asyncio.run(run())] == [{"total": user} for user in range(10)]


def test_a_retry_after_a_lost_answer_doubles_nothing_and_connections_are_kept(server, client):
    seen = []

    async def losing_the_first_answer(scope, receive, send):
        seen.append((scope["client"], dict(scope["headers"]).get(b"fulmen-layout")))
        if len(seen) > 1:
            return await server.replica.app(scope, receive, send)
        await server.replica.app(scope, receive, lambda _: asyncio.sleep(0))
        await Response("Bad gateway", 502)(scope, receive, send)

    with listening(losing_the_first_answer) as url, fm.Client(url, timeout=PATIENCE) as proxied:
        report = proxied.ingest("events", [row(7)])
        results = [proxied.get({"user_id": 7}, features="count") for _ in range(2)]
    assert (report.rows, report.replayed, results[1].to_dict()) == (1, True, {"count": 1})
    assert [layout for _, layout in seen[2:]] == [b"none", results[0].layout.encode()]
    assert len({connection for connection, _ in seen[1:]}) == 1


def test_a_field_in_the_wrong_place_is_refused_in_every_form(server, client):
    items = [{"price": 1}, {"price": 2, "user_id": 2}]
    for candidates in (items, pd.DataFrame(items), pa.table({"user_id": [2]})):
        with pytest.raises(fm.InputError, match='"user_id" is a field of the request'):
            client.get({"user_id": 1}, candidates)
    assert client.get({"user_id": 1}, [{"price": 2, "user_id": 1}]).to_dict()["item_double"] == [4]
    with pytest.raises(fm.InputError, match='"price" is a field of each candidate'):
        client.get({"user_id": 1, "price": 4}, ITEMS)
    # The longer bodies are parsed in a thread, and the longest in another way.
    for unread, accept in itertools.product((0, 100_000, 200_000), ("application/json", ARROW_STREAM)):
        query = {"request": {"user_id": 1, "unread": [10] * unread}, "candidates": items}
        refusal = server.post("/v1/features", json=query, headers={"Accept": accept})
        assert (refusal.status_code, "is a field of the request" in refusal.text) == (422, True)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_500_of_a_proxy_whose_replica_died_is_retried_and_a_replicas_own_is_not(server, is_async):
    keys, user = [], 20 + is_async

    async def dying_before_every_other_answer(scope, receive, send):
        keys.append(dict(scope["headers"]).get(b"idempotency-key"))
        if len(keys) % 2 == 0:
            return await server.replica.app(scope, receive, send)
        await server.replica.app(scope, receive, lambda _: asyncio.sleep(0))
        await Response("Internal Server Error", 500)(scope, receive, send)

    async def failing(scope, receive, send):
        keys.append(None)
        await Response('{"detail": "Broken."}', 500, {"Fulmen-Replica": "one"})(scope, receive, send)

    def call(url, method, *arguments, **options):
        async def in_a_loop():
            async with fm.AsyncClient(url, timeout=PATIENCE) as client:
                return await getattr(client, method)(*arguments, **options)

        if is_async:
            return asyncio.run(in_a_loop())
        with fm.Client(url, timeout=PATIENCE) as client:
            return getattr(client, method)(*arguments, **options)

    with listening(dying_before_every_other_answer) as url:
        report = call(url, "ingest", "events", [row(user)], idempotency_key=f"key-{user}")
        result = call(url, "get", {"user_id": user}, features="count")
    assert (report.rows, report.replayed, result.to_dict()) == (1, True, {"count": 1})
    assert keys == [f"key-{user}".encode()] * 2 + [None] * 2
    with listening(failing) as url, pytest.raises(fm.UnavailableError, match="Broken"):
        call(url, "get", {})
    assert len(keys) == 5


def test_a_server_that_is_down_silent_or_overloaded():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(fm.UnavailableError, match=r"2 tries.*idempotency_key="):
            fm.Client(url, retries=1).ingest("events", [])
        listener.listen()
        with pytest.raises(fm.UnavailableError, match="timed out"):
            fm.Client(url).get({}, timeout=0.1)
        with pytest.raises(fm.UnavailableError, match="timed out"):
            asyncio.run(fm.AsyncClient(url, timeout=0.1).get({}))
    overloaded = Response('{"detail": "overloaded"}', 503, {"Retry-After": str(PATIENCE)})
    with listening(overloaded) as url, pytest.raises(fm.UnavailableError, match="1 try: 503: overloaded"):
        fm.Client(url).get({})
    with listening(Response("Broken", 500)) as url, pytest.raises(fm.UnavailableError, match='idempotency_key="k"'):
        fm.Client(url, retries=1).ingest("events", [], idempotency_key="k")


def test_a_later_server_may_add_columns_metadata_and_types():
    def get(**metadata):
        lists = pa.table({"duration": pa.array([[3]], pa.list_(pa.int32(), 1)), "more": [1]})
        known = {"plan": "p", "at": "2024-01-02T00:00:00Z", "layout": "l", "errors": "{}", "candidates": "null"}
        described = {"names": '["wait"]', "types": '["duration"]', "per_candidate": "[]"}
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, lists.schema.with_metadata(known | described | metadata)) as writer:
            writer.write_table(lists)
        with listening(Response(sink.getvalue().to_pybytes())) as url, fm.Client(url) as client:
            return client.get({})

    result = get(format="1", more="yes")
    assert [result.to_dict()] == result.to_arrow().to_pylist() == [{"wait": 3}]
    with pytest.raises(fm.InputError, match='"duration" is newer'):
        result.to_numpy()
    with pytest.raises(fm.UnavailableError, match="format 2"):
        get(format="2")


def test_the_plan_says_what_belongs_to_a_candidate(server):
    plan = server.get("/v1/plan").json()
    assert plan["candidate_fields"] == ["action", "price"]
    assert plan["per_candidate"] == ["item_count", "item_double", "item_half", "text_item"]


def test_metrics_count_requests_and_name_no_feature(server, client):
    def value(name, **labels):
        return sum(sample.value for sample in samples(server, name, **labels))

    assert [sample.value for sample in samples(server, "fulmen_plan_skipped")] == [0]
    assert value("fulmen_queue_recent_changes", state="live") == value("fulmen_queue_recent_changes") == 14

    counted = [
        ("fulmen_requests_total", {"route": "features", "status": "200"}),
        ("fulmen_request_seconds_bucket", {"route": "features", "le": "+Inf"}),
        ("fulmen_stage_seconds_count", {"stage": "compute"}),
        ("fulmen_not_ready_features_total", {}),
    ]
    before = [value(name, **labels) for name, labels in counted]
    result = client.get({"user_id": 1}, features=["on_phone", "total"])
    wait_until(lambda: [value(name, **labels) - 1 for name, labels in counted] == before)
    assert value("fulmen_plan_info", plan=result.plan, replica="tested") == value("fulmen_live_release") == 1
    assert value("fulmen_queue_stage_seconds", stage="total") > 0
    assert value("fulmen_scrape_up") == 3
    assert "on_phone" not in server.get("/metrics").text


def test_a_release_that_changes_the_layout_is_followed(project, server, client):
    assert client.get({"user_id": 1}, features="*o*n*").names[:2] == ["count", "item_count"]
    release = project.retire("count").release
    wait_until(lambda: server.replica.live.release == release)
    result = client.get({"user_id": 1, "action": "ü"}, features="*o*n*")
    assert (result.names[0], result.to_dict()["item_count"]) == ("item_count", 1)


def test_tokens(tmp_path_factory, monkeypatch):
    project = new_project(tmp_path_factory)
    token = create_token(Stores(project.settings).registry, project.settings, "ranker", ["read"])
    with served(project) as server:
        with pytest.raises(fm.AccessError, match="requires a token"):
            fm.Client(server.url).get({})
        monkeypatch.setenv("FULMEN_TOKEN", token)
        with fm.Client(server.url, timeout=PATIENCE) as client:
            assert client.get({"user_id": 1}, features="count").to_dict() == {"count": 0}
            with pytest.raises(fm.AccessError, match="ingest scope"):
                client.ingest("events", [])


def test_it_loads_neither_ray_nor_numba(server):
    script = f"""
import sys, fulmen as fm
result = fm.Client({server.url!r}).get({{"user_id": 1}}, features="total")
print(result.to_dict(), result.to_numpy().shape, sorted(sys.modules.keys() & {{"ray", "llvmlite", "fastapi"}}))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed == f"{{'total': {2**62 + 3}}} (1, 1) []\n"
