"""Schemathesis on the OpenAPI schema: no request gets a 5xx, or an answer that the schema does not describe."""

import json

import pytest
import schemathesis
from fastapi.openapi.utils import get_openapi
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from fulmen.serve.console.routes import data_routes
from tests.support.api import new_project, row, served

pytestmark = pytest.mark.slow

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
# Without these, nearly every request would end at an unknown name.
NAMES = ["events", "orders", "count", "count@1"]
FIELDS = ["user_id", "action", "amount", "ts", "device", "taste", "price"]
ANY_VALUE = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with served(new_project(tmp_path_factory)) as client:
        yield client


@pytest.mark.parametrize("mode", GenerationMode)
def test_every_operation(client, mode):
    tried, public = set(), client.get("/openapi.json").json()
    assert not any("console" in path for path in public["paths"])
    console = get_openapi(title="Console", version="", routes=data_routes(client.replica).routes)
    public["paths"] |= console["paths"]
    public["components"]["schemas"] |= console["components"]["schemas"]
    for found in schemathesis.openapi.from_dict(public).get_all_operations():
        operation = found.ok()
        if mode is GenerationMode.NEGATIVE and operation.method != "post":
            continue

        @settings(max_examples=20 if operation.method == "post" else 4)
        @given(operation.as_strategy(generation_mode=mode), st.none() | st.sampled_from(NAMES))
        def check(case, name):
            if name and case.path_parameters:
                case.path_parameters["name"] = name
            case.call_and_validate(base_url=client.url, checks=CHECKS)
            tried.add(case.operation.label)

        check()
    assert len(tried) == (4 if mode is GenerationMode.NEGATIVE else 22)


@settings(max_examples=30)
@given(st.dictionaries(st.sampled_from(FIELDS), ANY_VALUE, min_size=1, max_size=2))
def test_any_value_in_a_declared_field(client, fields):
    bodies = {
        "/v1/features": {"request": fields, "candidates": [fields]},
        "/v1/sources/events/rows": [row(1), row(1) | fields],
    }
    for path, body in bodies.items():
        answer = client.post(path, content=json.dumps(body))
        assert answer.status_code in (200, 422), answer.text
