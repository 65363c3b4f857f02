"""Limits on size, overload and deadlines."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fulmen as fm
from fulmen.serve.api import json_size, limits
from tests.api import new_project, samples, served
from tests.servers import PATIENCE, wait_until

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
        connection.sendall(b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (path, length, sent))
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


def test_overload_gets_503_and_passes(client):
    with ExitStack() as held:
        for _ in range(4):
            held.enter_context(unfinished(client, 10))
        wait_until(lambda: pending(client) == 4)
        refusal = client.post("/v1/features", json=QUERY)
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
        assert client.get("/healthz").status_code == 200
    wait_until(lambda: pending(client) == 0)
    with unfinished(client, 2**20, b" " * (2**20 - 1)):
        wait_until(lambda: "max_pending_megabytes" in client.post("/v1/features", json=QUERY).text)
    wait_until(lambda: client.post("/v1/features", json=QUERY).status_code == 200)


def test_parsed_values_count_as_load(client):
    heavy = QUERY | {"request": {"x": [0] * 10_000}}
    with unfinished(client, 2**20, b" " * 2**19):
        wait_until(lambda: client.post("/v1/features", json=heavy).status_code == 503)
        assert client.post("/v1/features", json=QUERY).status_code == 200
    wait_until(lambda: client.post("/v1/features", json=heavy).status_code == 200)


def test_a_route_that_needs_no_token_reads_no_body(client):
    with unfinished(client, 2**20, path=b"/docs") as connection:
        assert connection.recv(12) == b"HTTP/1.1 405"


def test_the_defaults_are_above_real_use(project):
    settings = project.settings
    assert limits.check_answer(30_000, 30_000, 600, settings) == 18_000_000
    names = [f"clicks_in_category_{number}_7d" for number in range(20_000)]
    body = json.dumps({"request": {}, "features": names, "candidates": [{"taste": [0.5] * 1_536}] * 500}).encode()
    query = limits.read_query(body, limits.weigh_query(body, settings), settings)
    limits.check_selection(query, 20_000, settings)
    assert (query.features, len(query.candidates)) == (names, 500)


def test_long_lists_of_names_do_not_pile_up(client):
    plan, lists = client.replica.live.engine.plan, [["count"] * size for size in (100_001, 100_002)]
    for names in lists:
        plan.select(names)
    assert [plan.cached(names) is not None for names in lists] == [False, True]


def test_requests_that_wait_in_the_event_loop_count_as_load(client, monkeypatch):
    monkeypatch.setattr("fulmen.serve.api.admission._BACK_TO_BACK_SECONDS", PATIENCE)
    client.post("/v1/features", json=QUERY)
    wait_until(lambda: pending(client) == 0)

    async def burst():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(client.replica.app), base_url="http://x") as caller:
            return await asyncio.gather(*(caller.post("/v1/features", json=QUERY) for _ in range(10)))

    assert [answer.status_code for answer in asyncio.run(burst())] == [200] * 4 + [503] * 6


def test_deadlines(project):
    with served(project, request_timeout=0.3) as client:
        with unfinished(client, 10) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"
        # Other large work has the threads that a large body waits for.
        release, service = threading.Event(), client.replica.service
        with ThreadPoolExecutor() as others:
            started = threading.Barrier(3)
            for _ in range(2):
                others.submit(asyncio.run, service.in_thread(lambda: (started.wait(), release.wait()), is_large=True))
            started.wait()
            try:
                late = client.post("/v1/features", content=json.dumps(QUERY).ljust(2**19))
            finally:
                release.set()
        assert (late.status_code, "request_timeout" in late.text) == (504, True)
        assert samples(client, "fulmen_stage_seconds_count", stage="parse")[0].value == 0
        wait_until(lambda: client.post("/v1/features", json=QUERY).status_code == 200)


def test_a_large_request_is_answered_and_not_kept(project):
    with served(project) as client:
        for unread in (1, [1] * 200_000):
            answer = client.post("/v1/features", json=QUERY | {"request": {"user_id": 1, "unread": unread}})
            assert answer.json()["features"] == {"count": 0}
        assert [query.request["unread"] for query in client.replica._traffic.queries()] == [1]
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
        patch.setattr(json_size, "_MARKS_IN_A_BLOCK", block)
        size = json_size.measure_json(json.dumps(value).encode())
    assert size.nesting == max((depth for _, depth in found), default=0)
    assert size.values == sum(max(len(one), 1) for one, _ in found)
    assert size.fields == sum(len(one) for one, _ in found if isinstance(one, dict))
    assert size.deep_objects == sum(isinstance(one, dict) and depth > 3 for one, depth in found)
    assert list(size.objects) == [
        sum(isinstance(one, dict) and at == depth for one, at in found) for depth in (1, 2, 3)
    ]
