"""The HTTP API, mostly on the same app without Ray."""

import json
import re
import signal
import sqlite3
from datetime import UTC, datetime

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.serve.encoding import ARROW_STREAM, decode_dense, dense_headers
from tests.support.api import samples
from tests.support.servers import PATIENCE, fulmen_serve, wait_until

BIG = 2**63 - 1
DEFINITIONS = """
import fulmen as fm

events = fm.events("events", {"user_id": int, "action": str, "amount": int}, time="ts", keys=["user_id"])
request = fm.request({"user_id": int, "device": str})
history = events.lookup(user_id=request.user_id)

fm.feature(lambda: history.count(), name="count")
fm.feature(lambda: history.sum("amount"), name="total")
fm.feature(lambda: history.where(action="click").count() / history.count(), name="click_share")
fm.feature(lambda: history.last("action"), name="last_action")
fm.feature(lambda: history.count() > 1, name="regular")
fm.feature(lambda: fm.now(), name="now")
fm.feature(lambda: request.device == "phone", name="on_phone")
fm.feature(lambda: history.max("amount"), name="unloadable")
"""
QUERY = {"request": {"user_id": BIG, "device": "phone"}, "at": "2024-01-02T02:00:00+02:00"}
AT = datetime(2024, 1, 2, tzinfo=UTC)
EXPECTED = {
    "click_share": 0.5,
    "count": 2,
    "last_action": "vüe",
    "now": AT,
    "on_phone": True,
    "regular": True,
    "total": BIG,
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("http")
    (root / "features").mkdir()
    (root / "features" / "features.py").write_text(DEFINITIONS)
    project = fm.Project(root)
    # Before the rows, one of which makes "total" overflow and would have it rejected.
    assert not project.release().rejected
    project.ingest(
        "events",
        [
            {"user_id": BIG, "action": "click", "amount": BIG - 1, "ts": "2024-01-01T10:00:00Z"},
            {"user_id": BIG, "action": "vüe", "amount": 1, "ts": "2024-01-01T11:00:00Z"},
            {"user_id": BIG - 1, "action": "click", "amount": BIG, "ts": "2024-01-01T10:00:00Z"},
            {"user_id": BIG - 1, "action": "click", "amount": BIG, "ts": "2024-01-01T11:00:00Z"},
        ],
    )
    with sqlite3.connect(project.settings.data_dir / "registry.sqlite") as registry:
        registry.execute("UPDATE versions SET config = '{' WHERE name = 'unloadable'")
    return project


@pytest.fixture(scope="module")
def client(project):
    with fulmen_serve(project.settings.root, "--no-ray") as command:
        yield command.client
        command.process.send_signal(signal.SIGINT)
        assert command.process.wait(PATIENCE) == 0
        assert command.process.stdout.read() == ""


def ask(client, headers=None, **fields):
    return client.post("/v1/features", json=QUERY | fields, headers=headers)


def test_json_holds_every_type_and_all_64_bits(client):
    answer = ask(client).json()
    assert answer == {
        "plan": client.get("/healthz").json()["plan"],
        "at": "2024-01-02T00:00:00Z",
        "features": EXPECTED | {"now": "2024-01-02T00:00:00Z"},
        "errors": {},
    }
    assert list(answer["features"]) == list(EXPECTED)


def test_dense_holds_the_same(client):
    response = ask(client, dense_headers())
    answer = decode_dense(response.content)
    assert response.headers["content-type"] == ARROW_STREAM
    assert (answer.to_dict(), answer.at, answer.errors) == (EXPECTED, AT, {})
    assert answer.plan == client.get("/healthz").json()["plan"]


def test_dense_is_a_plain_arrow_stream_of_one_list_per_type(client):
    table = pa.ipc.open_stream(ask(client, {"Accept": ARROW_STREAM}, features=["total", "count"]).content).read_all()
    assert table.to_pylist() == [{"int": [BIG, 2]}]
    assert set(table.schema.metadata) == {b"format", b"plan", b"at", b"layout", b"errors", b"candidates"}


def test_names_travel_only_when_the_layout_is_new_to_the_caller(client):
    layout = decode_dense(ask(client, dense_headers()).content).layout
    again = ask(client, dense_headers(layout)).content
    assert b"click_share" not in again
    assert decode_dense(again, layout).to_dict() == EXPECTED
    with pytest.raises(fm.InputError, match="no names"):
        decode_dense(again)
    other = decode_dense(ask(client, dense_headers(layout), features=["total", "c*"]).content, layout)
    assert list(other.layout.types.items()) == [("total", "int"), ("click_share", "float"), ("count", "int")]


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", "application/json"),
        (f"{ARROW_STREAM}, application/json;q=0.5", ARROW_STREAM),
        (f"{ARROW_STREAM}; q=0.1, application/json", "application/json"),
        (f"{ARROW_STREAM};q=0", "application/json"),
        (f"{ARROW_STREAM};q=high", "application/json"),
    ],
)
def test_accept_chooses_the_form(client, accept, expected):
    assert ask(client, {"Accept": accept}).headers["content-type"] == expected


def test_zero_over_zero_is_strict_null(client):
    response = ask(client, request={"user_id": 1}, features=["click_share"])
    assert json.loads(response.text, parse_constant=pytest.fail)["features"] == {"click_share": None}
    assert response.json()["errors"] == {}


def test_not_ready_is_null_and_listed_in_both_forms(client):
    request = {"user_id": BIG - 1}
    answer = ask(client, request=request).json()
    dense = decode_dense(ask(client, dense_headers(), request=request).content)
    assert set(answer["errors"]) == {"total", "on_phone"}
    assert "device" in answer["errors"]["on_phone"]
    assert dense.errors == answer["errors"]
    for values in (answer["features"], dense.to_dict()):
        assert (values["total"], values["on_phone"], values["count"]) == (None, None, 2)


@pytest.mark.parametrize("key", [7, 7.0, "7"])
def test_a_key_may_be_spelt_in_several_ways_and_later_rows_are_seen(project, client, key):
    query = {"request": {"user_id": key}, "features": ["count"]}
    before = ask(client, **query).json()["features"]["count"]
    project.ingest("events", [{"user_id": 7, "action": repr(key), "amount": 1, "ts": "2024-01-01"}])
    assert ask(client, **query).json()["features"]["count"] == before + 1


def test_health_answers_head_and_times_end_in_z(client):
    assert client.head("/healthz").status_code == 200
    assert client.get("/v1/releases").json()["releases"][0]["at"].endswith("Z")


def test_empty_optional_fields_are_left_out(client):
    assert ask(client, features=[], keep_empty=True).json()["features"] == {}
    before = datetime.now(UTC)
    answer = ask(client, candidates=[], features=[], model="", at="").json()
    assert list(answer["features"]) == list(EXPECTED)
    assert before <= datetime.fromisoformat(answer["at"]) <= datetime.now(UTC)


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"", 400, "not JSON"),
        (b'{"request": {', 400, "not JSON"),
        (b"\xff\xfe{}", 400, "not JSON"),
        (b'{"request": {"device": "\\ud800"}}', 400, "not JSON"),
        pytest.param(b'{"request": {"device": ' + b"[" * 100_000, 413, "max_nesting", id="deep"),
        (b"[]", 422, "object"),
        (b"{}", 422, "request"),
        (b'{"request": []}', 422, "request"),
        (b'{"request": {}, "feature": ["count"]}', 422, 'Did you mean "features"'),
        (b'{"request": {}, "features": "count"}', 422, "features"),
        (b'{"request": {}, "features": [1]}', 422, "features.0"),
        (b'{"request": {}, "at": 1700000000}', 422, "at"),
        (b'{"request": {}, "at": "yesterday"}', 422, "yesterday"),
        (b'{"request": {}, "at": "0001-01-01T00:00:00+05:00"}', 422, "years"),
        (b'{"request": {"user_id": 7.5}}', 422, "user_id"),
        (b'{"request": {"user_id": true}}', 422, "user_id"),
        (b'{"request": {"user_id": [7]}}', 422, "user_id"),
        (b'{"request": {"user_id": 9223372036854775808}}', 422, "user_id"),
        (b'{"request": {"user_id": -9223372036854775809}}', 422, "user_id"),
        (b'{"request": {"device": 3}}', 422, "device"),
        (b'{"request": {}, "features": ["totl"]}', 404, 'Did you mean "total"'),
        (b'{"request": {}, "features": ["z*"]}', 404, "z*"),
        (b'{"request": {}, "features": ["[", "\\u0000"]}', 404, "["),
        (b'{"request": {}, "model": "ranker"}', 404, "ranker"),
    ],
)
def test_bad_input_gets_a_4xx_that_names_the_cause(client, body, status, named):
    response = client.post("/v1/features", content=body)
    assert response.status_code == status
    assert named in response.json()["detail"]
    assert response.headers["Fulmen-Replica"]


def test_a_wrong_value_in_a_field_that_is_not_read_does_no_harm(client):
    assert ask(client, request={"user_id": BIG, "device": 3}, features=["count"]).json()["features"] == {"count": 2}


def test_the_plan_lists_what_serves_and_what_was_skipped(client):
    plan = client.get("/v1/plan").json()
    assert list(plan["skipped"]) == ["unloadable"]
    assert list(plan["types"]) == list(EXPECTED)
    assert plan["request"] == {"user_id": "int", "device": "str"}
    assert plan["nodes"] < plan["nodes_before_merge"]


def test_the_api_describes_itself(client):
    schema = client.get("/openapi.json").json()
    body = schema["paths"]["/v1/features"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert {path for path in schema["paths"] if not path.startswith("/v1/console/")} == {
        "/v1/features",
        "/v1/features/batch",
        "/v1/features/{name}",
        "/v1/models/{name}",
        "/v1/models/{name}/predict",
        "/v1/releases",
        "/v1/plan",
        "/v1/sources/{name}/rows",
        "/v1/tokens",
        "/v1/tokens/{name}",
        "/metrics",
        "/healthz",
    }
    assert body["required"] == ["request"]
    assert set(schema["components"]["schemas"]["LivePlan"]["properties"]) == set(client.get("/v1/plan").json())


def test_the_reference_loads_nothing_from_another_host(client):
    page = client.get("/docs").text
    assert "/openapi.json" in page
    assert "://" not in page
    files = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert [client.get(file).status_code for file in files] == [200] * 3


@pytest.mark.ray
def test_on_ray_one_replica_reports_the_metrics_and_the_states_of_all(project):
    with fulmen_serve(project.settings.root, "--replicas", "2") as command:

        def reporting():
            return {sample.labels["replica"] for sample in samples(command.client, "fulmen_plan_info")}

        def listed():
            replicas = command.client.get("/v1/console/status").json()["replicas"]
            return {state["name"] for state in replicas.get("value", ())}

        # The module's server without Ray may be listed too.
        wait_until(lambda: len(names := reporting()) == 2 and names <= listed())
