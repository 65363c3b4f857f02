"""Limits on size, overload and deadlines."""

import asyncio
import copy
import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse

import httpx
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fulmen as fm
from fulmen.planner.buffer import Budget, OverBudgetError, limited_to
from fulmen.planner.plan import Plan
from fulmen.platform.engine import Engine
from fulmen.platform.registry.replicas import GateRules
from fulmen.serve import schemas, service
from fulmen.serve.encoding import decode_dense, dense_headers
from fulmen.serve.replica import _PendingPlan
from fulmen.serve.schemas import HTTPError, Query
from tests.support.api import new_project, samples, served
from tests.support.servers import PATIENCE, fulmen_serve, wait_until

LIMITS = {
    "max_body_megabytes": 1,
    "max_nesting": 6,
    "max_candidates": 400,
    "max_parsed_megabytes": 1,
    "max_values": 1_000,
    "max_pending_requests": 4,
    "max_pending_megabytes": 1,
}
QUERY = {"request": {"user_id": 1}, "features": ["count"]}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return new_project(tmp_path_factory)


@pytest.fixture(scope="module")
def client(project):
    with served(project, **LIMITS) as client:
        yield client


@contextmanager
def unfinished(client, length, sent=b"", path=b"/v1/features"):
    """A request whose body has not all been sent."""
    with socket.create_connection(("127.0.0.1", client.base_url.port), PATIENCE) as connection:
        connection.sendall(
            b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (path, length, sent)
        )
        yield connection


def pending(client):
    return samples(client, "fulmen_pending_requests")[0].value


@pytest.mark.parametrize(
    ("setting", "most", "query"),
    [
        ("max_nesting", 4, lambda size: {"request": {"x": json.loads("[" * size + "]" * size)}}),
        ("max_candidates", 400, lambda size: {"candidates": [{}] * size}),
        ("max_values", 250, lambda size: {"candidates": [{}] * size, "features": ["*item*"]}),
        ("max_values", 71, lambda size: {"features": ["c*"] * size}),
        ("max_parsed_megabytes", 16_371, lambda size: {"request": {"x": [10] * size}}),
        ("max_parsed_megabytes", 8_185, lambda size: {"request": {"x": [[]] * size}}),
        ("max_parsed_megabytes", 5_954, lambda size: {"request": dict.fromkeys(range(size))}),
    ],
)
def test_a_limit_is_exact_and_names_its_setting(client, setting, most, query):
    assert client.post("/v1/features", json=QUERY | query(most)).status_code == 200
    refusal = client.post("/v1/features", json=QUERY | query(most + 1))
    assert refusal.status_code == 413
    assert setting in refusal.json()["detail"]


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_passes_the_limit(client):
    with unfinished(client, 2**40) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    refusal = client.post("/v1/features", content=iter([b" " * 2**19] * 3))
    assert (refusal.status_code, "max_body_megabytes" in refusal.text) == (413, True)
    assert client.post("/v1/features", content=json.dumps(QUERY).ljust(2**20)).status_code == 200


@pytest.mark.parametrize(
    "query", [{"features": ["x" * 100_000]}, {"model": "x" * 100_000}, {"x" * 100_000: 1}, dict.fromkeys(range(500))]
)
def test_long_names_and_many_fields_get_a_short_answer(client, query):
    refusal = client.post("/v1/features", json={"request": {}} | query)
    assert (refusal.status_code, len(refusal.text) < 500) == (422, True)


@contextmanager
def large_threads_taken(client):
    release, started, in_thread = threading.Event(), threading.Barrier(3), client.replica.service.in_thread
    with ThreadPoolExecutor() as others:
        for _ in range(2):
            others.submit(asyncio.run, in_thread(lambda: (started.wait(), release.wait()), is_large=True))
        started.wait()
        try:
            yield
        finally:
            release.set()


@contextmanager
def waiting(client, *sizes):
    """Requests with large bodies that have arrived, and wait for a thread."""
    with ExitStack() as held, large_threads_taken(client):
        bodies = [json.dumps(QUERY).ljust(size).encode() for size in sizes]
        connections = [held.enter_context(unfinished(client, len(body), body)) for body in bodies]
        wait_until(lambda: pending(client) == len(sizes))
        yield connections
    wait_until(lambda: pending(client) == 0)


def test_overload_gets_503_and_passes(project):
    with served(project, max_pending_requests=4) as client:
        with waiting(client, *[2**19] * 4):
            refusal = client.post("/v1/features", json=QUERY)
            assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
            assert "max_pending_requests" in refusal.text
            assert client.get("/healthz").status_code == 200
        assert client.post("/v1/features", json=QUERY).status_code == 200


def test_bodies_and_their_parsed_values_count_as_load(client):
    heavy = QUERY | {"request": {"x": [0] * 10_000}}
    with waiting(client, 2**20):
        assert "max_pending_megabytes" in client.post("/v1/features", json=QUERY).text
    with waiting(client, 2**19):
        assert client.post("/v1/features", json=heavy).status_code == 503
        assert client.post("/v1/features", json=QUERY).status_code == 200
    assert client.post("/v1/features", json=heavy).status_code == 200


def test_stalled_bodies_take_neither_the_places_nor_the_memory_of_others(project, monkeypatch):
    monkeypatch.setattr("fulmen.serve.middleware._SLOW_TRANSFER_SECONDS", 0)
    with served(project, **LIMITS, receive_timeout=PATIENCE, request_timeout=PATIENCE) as client, ExitStack() as held:
        holding = client.replica.service.admission.bodies._held
        large = held.enter_context(unfinished(client, 2**20, b" " * (2**20 - 20)))
        wait_until(lambda: list(holding.values()) == [2**20 - 20])
        small = [held.enter_context(unfinished(client, 15, b"{")) for _ in range(10)]
        wait_until(lambda: len(holding) == 11)
        assert client.post("/v1/features", json=QUERY).status_code == 200
        assert large.recv(12) == b"HTTP/1.1 503"
        small[0].sendall(b'"request": {}}')
        assert small[0].recv(12) == b"HTTP/1.1 200"


def test_stalled_headers_and_bodies_time_out(project):
    with served(project, receive_timeout=0.3, request_timeout=PATIENCE) as client:
        assert_stalls_time_out(client.base_url.port)


def test_a_body_that_trickles_in_outlasts_the_receive_timeout_but_not_the_deadline(project):
    with served(project, receive_timeout=1, request_timeout=1.5) as client, unfinished(client, 2**20) as connection:
        wait_until(lambda: select.select([connection], [], [], 0)[0] or not connection.send(b" "))
        answer = HTTPResponse(connection)
        answer.begin()
        assert (answer.status, b"did not arrive within the server's request_timeout" in answer.read()) == (408, True)


def test_a_request_whose_body_has_arrived_may_wait_longer_than_the_receive_timeout(project):
    with (
        served(project, receive_timeout=1, request_timeout=PATIENCE) as client,
        waiting(client, 2**19) as (connection,),
        unfinished(client, 10) as stalled,
    ):
        assert stalled.recv(12) == b"HTTP/1.1 408"
        assert not select.select([connection], [], [], 0)[0]


def assert_stalls_time_out(port):
    with ExitStack() as held:
        silent, headers, body, later, trickling = (
            held.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE)) for _ in range(5)
        )
        headers.sendall(b"POST /v1/features HTTP/1.1\r\nHost: localhost\r\n")
        body.sendall(b"POST /v1/features HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        later.sendall(b"HEAD /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert later.recv(4096).startswith(b"HTTP/1.1 200")
        later.sendall(b"GET /hea")
        trickling.sendall(b"GET /healthz HTTP/1.1\r\nX: ")
        with suppress(ConnectionError):
            wait_until(lambda: select.select([trickling], [], [], 0)[0] or not trickling.send(b"x"))
        for connection in (silent, headers, body, later):
            with connection.makefile("rb") as answer:
                # It reads until the server closes the connection.
                assert answer.read().startswith(b"HTTP/1.1 408")


@pytest.mark.ray
def test_stalls_time_out_behind_haproxy_and_take_no_place_in_serve(project):
    settings = {"FULMEN_RECEIVE_TIMEOUT": "3", "FULMEN_MAX_PENDING_REQUESTS": "2"}
    with fulmen_serve(project.settings.root, **settings) as command, ExitStack() as held:
        client = command.client
        stalled = [held.enter_context(unfinished(client, 10)) for _ in range(20)]
        assert client.post("/v1/features", json=QUERY).status_code == 200
        assert {connection.recv(12) for connection in stalled} == {b"HTTP/1.1 408"}
        assert_stalls_time_out(client.base_url.port)


def test_a_route_that_needs_no_token_reads_no_body(client):
    with unfinished(client, 2**20, path=b"/docs") as connection:
        assert connection.recv(12) == b"HTTP/1.1 405"


def test_the_defaults_are_above_real_use(project):
    settings = project.settings
    schemas.check_answer(30_000, 30_000, 600, settings)
    assert schemas.request_budget(settings, dense=True).answer_bytes > 30_000 * 600 * 8
    names = [f"clicks_in_category_{number}_7d" for number in range(20_000)]
    body = json.dumps({"request": {}, "features": names, "candidates": [{"taste": [0.5] * 1_536}] * 500}).encode()
    query = schemas.read_query(body, schemas.weigh_query(body, settings), settings)
    plan = Plan(dict.fromkeys(names, fm.Project(settings.root).engine().plan.config("count")))
    schemas.check_selection(query, plan, settings)
    schemas.check_selection(
        Query(request={}, features=[f"clicks_in_category_{n}_*" for n in range(999)]), plan, settings
    )
    with pytest.raises(HTTPError, match=r"999 globs.*max_request_work"):
        schemas.check_selection(Query(request={}, features=[f"*_{n}_*" for n in range(999)]), plan, settings)
    assert (query.features, len(query.candidates)) == (names, 500)


def test_long_lists_of_names_do_not_pile_up(client, monkeypatch):
    monkeypatch.setattr("fulmen.planner.plan._MAX_CACHED_BYTES", 10 * 2**20)
    plan, lists = client.replica.live.engine.plan, [["count"] * size for size in (100_001, 100_002)]
    for names in lists:
        plan.select(names)
    assert [plan.cached(names) is not None for names in lists] == [False, True]


def test_requests_that_wait_in_the_event_loop_count_as_load(client, monkeypatch):
    monkeypatch.setattr("fulmen.serve.middleware._BACK_TO_BACK_SECONDS", PATIENCE)
    client.post("/v1/features", json=QUERY)
    wait_until(lambda: pending(client) == 0)

    async def burst():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(client.replica.app), base_url=client.url) as caller:
            return await asyncio.gather(*(caller.post("/v1/features", json=QUERY) for _ in range(10)))

    assert [answer.status_code for answer in asyncio.run(burst())] == [200] * 4 + [503] * 6


def test_deadlines(project):
    with served(project, request_timeout=0.3) as client:
        with unfinished(client, 10) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"
        # Other large work has the threads that a large body waits for.
        with large_threads_taken(client):
            late = client.post("/v1/features", content=json.dumps(QUERY).ljust(2**19))
        assert (late.status_code, "request_timeout" in late.text) == (504, True)
        assert samples(client, "fulmen_stage_seconds_count", stage="parse")[0].value == 0
        wait_until(lambda: client.post("/v1/features", json=QUERY).status_code == 200)


HEAVY = """
import fulmen as fm

events = fm.events("events", {"user_id": int, "shop": int, "amount": int}, time="ts", keys=["user_id"])
request = fm.request({"user_id": int, "note": str, "taste": fm.vector(64)})
item = fm.candidate({"price": int, "shop": int, "owner": int})
history = events.lookup(user_id=request.user_id)

fm.feature(lambda: history.sum("amount"), name="total")
fm.feature(lambda: history.n_unique("amount"), name="distinct")
fm.feature(lambda: history.where(events.amount > item.price).count(), name="dearer")
fm.feature(lambda: history.where(shop=item.shop).sum("amount"), name="in_shop")
fm.feature(lambda: history.where(shop=item.shop).last_n("amount", 2), name="last_two")
fm.feature(lambda: events.lookup(user_id=item.owner).last_n("amount", 1000), name="last_many")
fm.feature(lambda: fm.when(item.price >= 0).then(request.taste).otherwise(None), name="vector")
fm.feature(lambda: fm.when(item.price >= 0).then(request.note).otherwise(None), name="text")
fm.feature(lambda: fm.when(item.price >= 0).then(request.note).otherwise(None).str.lower() == "a", name="converted")
"""
EVENTS, EVENTS_OF_A_LONG_HISTORY = 20_000, 200_000


@pytest.fixture(scope="module")
def heavy_project(tmp_path_factory):
    root = tmp_path_factory.mktemp("heavy")
    (root / "features").mkdir()
    (root / "features" / "features.py").write_text(HEAVY)
    project = fm.Project(root)
    assert not project.release().rejected
    for user, numbers in ((0, np.arange(EVENTS)), (2, np.arange(EVENTS_OF_A_LONG_HISTORY))):
        columns = {"user_id": numbers * 0 + user, "shop": numbers * 0, "amount": numbers}
        project.ingest("events", pa.table(columns | {"ts": (1_700_000_000 + numbers).astype("M8[s]")}))
    return project


@pytest.fixture(scope="module")
def heavy(heavy_project):
    with served(heavy_project, max_answer_megabytes=4, max_request_work=1_000_000) as client:
        yield client


def ranking(feature, candidates):
    request = {"user_id": 0, "note": "n" * 10_000, "taste": [0.5] * 64}
    items = [{"price": price, "shop": 0, "owner": 0} for price in range(candidates)]
    return {"request": request, "candidates": items, "features": [feature]}


@pytest.mark.parametrize(
    ("feature", "few", "many", "setting"),
    [
        ("vector", 2_000, 9_000, "max_answer_megabytes"),
        ("last_many", 40, 150, "max_answer_megabytes"),
        ("text", 100, 500, "max_answer_megabytes"),
        ("dearer", 5, 50, "max_request_work"),
        ("in_shop", 20, 60, "max_request_work"),
        ("converted", 100, 500, "max_request_work"),
    ],
)
@pytest.mark.parametrize("headers", [{}, dense_headers()])
def test_the_bytes_of_an_answer_and_the_work_for_it_are_limited(heavy, feature, few, many, setting, headers):
    assert heavy.post("/v1/features", json=ranking(feature, few), headers=headers).status_code == 200
    refusal = heavy.post("/v1/features", json=ranking(feature, many), headers=headers)
    assert (refusal.status_code, setting in refusal.text) == (413, True)


def test_json_counts_as_larger_and_a_list_only_as_long_as_it_is(heavy):
    query = ranking("vector", 4_000)
    assert "as JSON" in heavy.post("/v1/features", json=query).json()["detail"]
    answer = heavy.post("/v1/features", json=query, headers=dense_headers())
    assert decode_dense(answer.content).to_dict() == {"vector": [[0.5] * 64] * 4_000}
    answer = heavy.post("/v1/features", json=ranking("last_two", 5_000))
    assert answer.json()["features"] == {"last_two": [[EVENTS - 1, EVENTS - 2]] * 5_000}


def test_work_is_refused_before_it_is_done_and_only_under_a_budget(heavy, monkeypatch):
    engine, query = heavy.replica.live.engine, Query(**ranking("dearer", 50))
    assert service.compute(engine, query).to_dict() == {"dearer": [EVENTS - 1 - price for price in range(50)]}
    with limited_to(Budget(10**9, 10**9, deadline=0)), pytest.raises(fm.UnavailableError, match="deadline"):
        service.compute(engine, query)
    monkeypatch.delattr("fulmen.planner.scan.events.EventFrame.load")
    with limited_to(Budget(10**6, 10**9)), pytest.raises(OverBudgetError):
        service.compute(engine, query)


def test_heavy_work_leaves_the_loop_and_the_ordinary_threads_to_others(heavy_project, monkeypatch):
    monkeypatch.setattr(service, "_LOOP_BUDGET", Budget(1_000, 1_000))
    monkeypatch.setattr(service, "_THREAD_BUDGET", Budget(10_000, 10_000))
    light, hot = ({"request": {"user_id": user}, "features": ["distinct"]} for user in (1, 0))
    with served(heavy_project) as client, ThreadPoolExecutor(4) as callers:
        assert client.post("/v1/features", json=light).status_code == 200
        with large_threads_taken(client):
            answers = [callers.submit(client.post, "/v1/features", json=hot) for _ in range(4)]
            wait_until(lambda: pending(client) == 4 or any(answer.done() for answer in answers))
            assert client.get("/healthz").status_code == 200
            assert client.post("/v1/features", json=light).json()["features"] == {"distinct": 0}
            assert client.post("/v1/features", json=ranking("vector", 2)).status_code == 200
            assert not any(answer.done() for answer in answers)
        assert [answer.result().json()["features"] for answer in answers] == [{"distinct": EVENTS}] * 4


def test_building_the_tiles_of_a_long_history_is_not_refused(heavy_project):
    with served(heavy_project, max_request_work=EVENTS_OF_A_LONG_HISTORY // 2) as client:
        tiled, scanned = (
            client.post("/v1/features", json={"request": {"user_id": 2}, "features": [name]})
            for name in ("total", "distinct")
        )
    assert tiled.json()["features"] == {"total": sum(range(EVENTS_OF_A_LONG_HISTORY))}
    assert scanned.status_code == 413


def test_the_gate_fails_a_plan_that_takes_a_recent_request_over_a_limit(heavy, monkeypatch):
    replica = heavy.replica
    whole, query = replica.live, Query(**ranking("*", 50) | {"features": ["d*"]})
    before = Engine(Plan({"distinct": whole.engine.plan.config("distinct")}), replica.stores.online)
    trial = _PendingPlan(copy.copy(whole), lease_seconds=1)
    monkeypatch.setattr(whole, "engine", before)
    failure = replica._judge(trial, [query], ["dearer"], GateRules.of(replica.service.settings))
    assert "over the limits on a request" in failure.cause


def test_an_answer_that_is_not_read_is_let_go(heavy_project):
    body = json.dumps(ranking("text", 3_000)).encode()
    with served(heavy_project, receive_timeout=1) as client, unfinished(client, len(body), body) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not client.replica.service.admission.answers._held)
        with connection.makefile("rb") as rest:
            assert len(rest.read()) < 3_000 * 10_000


@pytest.mark.parametrize("headers", [{}, dense_headers()])
def test_an_answer_that_is_encoded_as_a_large_one_is_the_same(client, monkeypatch, headers):
    items = [{"action": "ü", "price": 2**62}, {"action": None, "price": 3}, {}] * 5
    query = {"request": {"user_id": 1, "taste": [1, 2]}, "candidates": items, "at": "2024-01-02"}
    whole = client.post("/v1/features", json=query, headers=headers).raise_for_status().content
    monkeypatch.setattr(service, "_MAX_BYTES_ENCODED_AT_ONCE", 0)
    monkeypatch.setattr(service, "_JSON_PIECE_BYTES", 16)
    monkeypatch.setattr("fulmen.serve.encoding._MAX_JOINED_BYTES", 0)
    assert client.post("/v1/features", json=query, headers=headers).content == whole


def test_a_large_request_is_answered_and_not_kept(project):
    with served(project) as client:
        for unread in (1, [1] * 200_000):
            answer = client.post("/v1/features", json=QUERY | {"request": {"user_id": 1, "unread": unread}})
            assert answer.json()["features"] == {"count": 0}
        assert [query.request["unread"] for query in client.replica._recent_requests.queries()] == [1]
        large = json.dumps({"request": {"unread": [float("nan"), 2**70] * 100_000}, "features": 7})
        assert [client.post("/v1/features", content=body).status_code for body in (large, large[:-1])] == [422, 400]


def test_a_release_keeps_to_the_size_of_a_graph_and_of_the_queue(make_project, monkeypatch):
    monkeypatch.setenv("FULMEN_MAX_FEATURE_NODES", "10")
    monkeypatch.setenv("FULMEN_MAX_QUEUED_CHANGES", "1")
    monkeypatch.setenv("FULMEN_SAMPLE_SIZE", "0")
    project = make_project(
        """
        import fulmen as fm
        request = fm.request({"x": int})
        for name, terms in (("a_small", 1), ("a_large", 20), ("b_small", 2)):
            fm.feature(lambda: sum(request.x * n for n in range(2, terms + 2)), name=name)
        """
    )
    with pytest.raises(fm.InputError, match=r"2 changes.*max_queued_changes"):
        project.release()
    report = project.release("a_*")
    assert report.released == ["a_small"]
    assert "max_feature_nodes" in report.rejected["a_large"]


_TEXT = st.text('"\\[]{},:a', max_size=4)
_JSON = st.recursive(_TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner), max_leaves=12)


@given(_JSON, st.integers(1, 9))
def test_json_is_measured_whatever_its_text_holds(value, block):
    def containers(value, depth):
        if isinstance(value, list | dict):
            yield value, depth
            for item in value.values() if isinstance(value, dict) else value:
                yield from containers(item, depth + 1)

    found = list(containers(value, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schemas, "_MARKS_PER_BLOCK", block)
        size = schemas.measure_json(json.dumps(value).encode())
    assert size.nesting == max((depth for _, depth in found), default=0)
    assert size.values == sum(max(len(container), 1) for container, _ in found)
    assert size.fields == sum(len(container) for container, _ in found if isinstance(container, dict))
    assert size.deep_objects == sum(isinstance(container, dict) and depth > 3 for container, depth in found)
    assert list(size.objects) == [
        sum(isinstance(container, dict) and at == depth for container, at in found) for depth in (1, 2, 3)
    ]
