"""`POST /v1/features/batch`, and `get_many` on the clients."""

import asyncio

import numpy as np
import pytest

import fulmen as fm
from fulmen.platform.auth import create_token
from fulmen.serve import schemas, service
from tests.support.api import new_project, row, samples, served
from tests.support.harness import exactly

ROUTE, AT = "/v1/features/batch", "2024-06-01T00:00:00Z"
REQUESTS = [
    {"user_id": 1, "device": "phone", "taste": [1, 2]},
    {"user_id": 2, "action": "view", "price": 3},
    {"user_id": 1},
    {"user_id": None, "device": "tv", "taste": [0, 0]},
]
CANDIDATES = [
    [{"action": "click", "price": 2}, {"action": "view", "price": 5}],
    None,
    [],
    [{"price": 1}, {"action": "x"}],
]
TIMES = [AT, AT, "2023-01-01T00:00:00Z", AT]
ENTRIES = [
    {"request": request, "candidates": candidates, "at": at}
    for request, candidates, at in zip(REQUESTS, CANDIDATES, TIMES, strict=True)
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = new_project(tmp_path_factory)
    project.ingest("events", [row(1), row(1, "view", 4), row(2, "view", 7)])
    return project


@pytest.fixture(scope="module")
def server(project):
    with served(project, max_candidates=300, max_values=1000, max_request_work=10**6) as client:
        yield client


@pytest.mark.parametrize("is_large", [False, True])
def test_json_lists_the_answers_of_single_calls(server, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(service, "_MAX_BYTES_ENCODED_AT_ONCE", 0)
        monkeypatch.setattr(schemas, "_MAX_KEPT_BYTES", -1)
    alone = [server.post("/v1/features", json=entry).json() for entry in ENTRIES]
    assert server.post(ROUTE, json={"requests": ENTRIES}).json() == {"results": alone}


def test_the_batch_has_a_time_for_requests_without_one(server):
    entries = [{"request": {"user_id": 1}}, {"request": {"user_id": 1}, "at": "2020-01-01"}]
    answer = server.post(ROUTE, json={"requests": entries, "at": AT, "features": ["count"]}).json()
    assert [(one["at"], one["features"]) for one in answer["results"]] == [
        (AT, {"count": 2}),
        ("2020-01-01T00:00:00Z", {"count": 0}),
    ]
    assert server.post(ROUTE, json={"requests": []}).json() == {"results": []}


@pytest.mark.parametrize("features", [None, ["count", "now", "item_*"], ["total"], ["item_half"], []])
@pytest.mark.parametrize("count", [0, 1, 4])
def test_the_clients_give_what_the_engine_gives(project, server, features, count):
    arguments = REQUESTS[:count], CANDIDATES[:count], TIMES[:count], features

    async def ask():
        async with fm.AsyncClient(server.url) as client:
            return await client.get_many(*arguments)

    expected = project.engine().get_many(*arguments)
    with fm.Client(server.url) as client:
        # The second answer comes without its names.
        answers = [client.get_many(*arguments), client.get_many(*arguments), asyncio.run(ask())]
    for results in answers:
        assert isinstance(results, fm.Results)
        assert exactly(results.to_dicts()) == exactly(expected.to_dicts())
        assert (results.errors, results.names) == (expected.errors, expected.names)
        assert results.to_arrow().equals(expected.to_arrow())
        assert np.array_equal(results.ready, expected.ready)
        if features is not None:
            np.testing.assert_array_equal(results.to_numpy(), expected.to_numpy())
        for ours, theirs in zip(results, expected, strict=True):
            assert ours.to_arrow().equals(theirs.to_arrow())
            assert (ours.at, ours.plan, ours.replica) == (theirs.at, theirs.plan, "tested")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (
            {"requests": [{"request": {}}, {"request": {"user_id": "x"}}]},
            422,
            'requests[1]: the request field "user_id"',
        ),
        ({"requests": [{"request": {}}, {"request": {}, "at": "soon"}]}, 422, 'requests[1]: "at"'),
        ({"requests": [{"request": {}, "candidate": []}]}, 422, '"requests.0.candidate". Did you mean "candidates"'),
        ({"requests": [{"request": {}}, {}]}, 422, "requests.1.request: Field required"),
        ({"request": {}}, 422, 'Did you mean "requests"'),
        ({"requests": [{"request": {}}], "features": ["nothing"]}, 404, "nothing"),
        ({"requests": [{"request": {}}] * 301}, 413, "The batch has 301 candidates"),
        ({"requests": [{"request": {}, "candidates": [{}] * 200}] * 2}, 413, "The batch has 400 candidates"),
        ({"requests": [{"request": {}}] * 100}, 413, "14 features for 100 requests make an answer of 1,400 values"),
    ],
)
def test_refusals(server, body, status, words):
    response = server.post(ROUTE, json=body)
    assert response.status_code == status
    assert words in response.json()["detail"]


def test_a_client_names_the_request_that_it_cannot_send(server):
    with fm.Client(server.url) as client, pytest.raises(fm.InputError, match=r"requests\[1\]: A value cannot be sent"):
        client.get_many([{}, {"user_id": object()}])


def test_the_limit_on_work_holds_for_the_whole_batch(project):
    body = {"requests": [{"request": {"user_id": 1}}], "features": ["total"]}
    with served(project, max_request_work=1000) as client:
        assert client.post(ROUTE, json=body).status_code == 200
        response = client.post(ROUTE, json=body | {"requests": body["requests"] * 2000})
    assert response.status_code == 413
    assert "max_request_work" in response.json()["detail"]


def test_scopes_metrics_and_the_request_log(tmp_path_factory):
    project = new_project(tmp_path_factory)
    project.ingest("events", [row(1), row(2, "view", 7)])
    registry = project._stores.registry
    tokens = {scope: create_token(registry, project.settings, scope, [scope]) for scope in ("read", "ingest")}
    with served(project, request_log_share=1) as client:
        statuses = [client.post(ROUTE, json={"requests": ENTRIES}).status_code]
        for scope in ("ingest", "read"):
            client.headers["Authorization"] = f"Bearer {tokens[scope]}"
            statuses.append(client.post(ROUTE, json={"requests": ENTRIES}).status_code)
        assert statuses == [401, 403, 200]
        assert [one.value for one in samples(client, "fulmen_requests_total", route="batch", status="200")] == [1]
        assert [one.value for one in samples(client, "fulmen_batched_requests_total")] == [4]
        assert [one.value for one in samples(client, "fulmen_not_ready_answers_total")] == [3]
    report = project.verify()
    assert (report.mismatched, report.requests) == ([], 4)


def test_openapi_describes_each_request(server):
    operation = server.get("/openapi.json").json()["paths"][ROUTE]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    assert list(schema["properties"]["requests"]["items"]["properties"]) == ["request", "candidates", "at"]
    assert "$defs" not in str(operation)
