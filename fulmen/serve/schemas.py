"""The bodies of the HTTP API, the limits on them, and the statuses of its errors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json
from starlette.responses import Response

from fulmen.errors import ConflictError, FulmenError, InputError, NotFoundError, suggestion
from fulmen.planner.budget import Budget, OverBudgetError
from fulmen.planner.plan import Plan
from fulmen.planner.references import is_glob
from fulmen.platform.settings import Settings

# How a fault becomes an HTTP status.

_RETRY_SOON = {"Retry-After": "1"}
# A cause may quote what the caller sent.
_MAX_CHARACTERS_OF_A_CAUSE = 4_000
_STATUSES = ((NotFoundError, 404), (ConflictError, 409), (InputError, 422))


class HTTPError(FulmenError):
    """A fault that only HTTP has, with its status."""

    def __init__(self, status: int, cause: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(cause)
        self.status, self.headers = status, dict(headers or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return HTTPError, (self.status, str(self), self.headers)


def over_limit(excess: str, setting: str, limit: int) -> HTTPError:
    return HTTPError(413, f"{excess}, and the server's {setting} setting allows {limit:,}.")


def status_of(error: FulmenError) -> int:
    if isinstance(error, HTTPError):
        return error.status
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 503)


def response_for(error: FulmenError) -> Response:
    status, cause = status_of(error), str(error)
    headers = (_RETRY_SOON if status in (503, 504) else {}) | (error.headers if isinstance(error, HTTPError) else {})
    if len(cause) > _MAX_CHARACTERS_OF_A_CAUSE:
        half = _MAX_CHARACTERS_OF_A_CAUSE // 2
        cause = f"{cause[:half]} ... {cause[-half:]}"
    # In ASCII, since the caller's text may be none that UTF-8 can hold.
    return Response(json.dumps({"detail": cause}), status, headers, "application/json")


# The JSON bodies of the HTTP API. They are both its OpenAPI schema and the check on what callers send.

_MAX_FAULTS_LISTED = 5
_MAX_CHARACTERS_OF_A_PLACE = 200


class QuerySelection(NamedTuple):
    """Which features a query asks for, as the engine takes them."""

    features: tuple[str, ...] | None
    model: str | None


class Query(BaseModel):
    """Which features to compute, for what and as of when. An optional field that is null or empty is left out."""

    model_config = ConfigDict(strict=True, extra="forbid", json_schema_extra={"examples": [{"request": {}}]})

    request: dict[str, Any] = Field(description="The request's fields, by name.")
    candidates: list[dict[str, Any]] | None = Field(
        default=None, description="Each candidate's fields, by name.", fail_fast=True
    )
    features: list[str] | None = Field(
        default=None, description='Names, globs or versions ("name@3"). By default, every live feature.', fail_fast=True
    )
    model: str | None = Field(default=None, description='The model whose features to compute: "ranker" or "ranker@4".')
    at: str | None = Field(default=None, description="An ISO time, UTC unless it has an offset. By default, now.")
    keep_empty: bool | None = Field(
        default=None, description="If true, an empty list of features or of candidates means none, and is not left out."
    )

    @property
    def selection(self) -> QuerySelection:
        features = self.features if self.keep_empty else self.features or None
        return QuerySelection(None if features is None else tuple(features), self.model or None)


class LargeQuery(Query):
    """One that takes too much memory to be kept once it is answered."""


class FeaturesResponse(BaseModel):
    plan: str = Field(description="The ID of the plan that computed every value here.")
    at: datetime
    features: dict[str, Any]
    errors: dict[str, str] = Field(description="The cause for each feature that is null because it is not ready.")


class LivePlan(BaseModel):
    plan: str
    release: int
    features: int
    nodes_before_merge: int
    nodes: int
    cost: int = Field(description="An estimate, in nanoseconds, of one request for every feature.")
    steps: list[dict[str, Any]] = Field(description="For people to read: they change as the engine does.")
    labels: list[str] = Field(description="The live labels, which only backfill computes.")
    skipped: dict[str, str] = Field(description="The cause for each live feature whose config could not be loaded.")
    types: dict[str, str] = Field(description="The type of each feature.")
    per_candidate: list[str] = Field(description="The features that vary by candidate.")
    request: dict[str, str] = Field(description="The type of each field that a feature reads.")
    candidate_fields: list[str] = Field(description="Those of the fields that belong to a candidate.")


class BatchResponse(BaseModel):
    source: str
    rows: int = Field(description="How many the batch added, at its first arrival.")
    replayed: bool = Field(description="It had arrived before, under the same key, and was not stored again.")
    served: bool = Field(description="False if the rows are durable, but the online store has yet to take them.")
    ignored_columns: list[str] = Field(description="In the batch, but not declared.")
    absent_columns: list[str] = Field(description="Declared, but not in the batch, and so stored as null.")
    repeated_ids: int = Field(description="Rows left out because their id was stored already.")
    differing_ids: int = Field(description="Those among them that differ from the stored row.")


class Token(BaseModel):
    name: str
    scopes: list[str]
    kept_in: str = Field(description='"registry" or "settings".')
    created_at: str | None
    revoked_at: str | None


class Health(BaseModel):
    status: str
    plan: str


class Fault(BaseModel):
    detail: str


def parse_query(body: bytes, kind: type[Query] = Query) -> Query:
    try:
        # Pydantic's own way builds a second tree of the values first.
        return kind.model_validate(from_json(body)) if kind is LargeQuery else kind.model_validate_json(body)
    except ValidationError as error:
        faults = error.errors()
    except ValueError as error:
        raise HTTPError(400, f"The body is not JSON: {error}.") from None
    if faults[0]["type"] == "json_invalid":
        raise HTTPError(400, f"The body is not JSON: {faults[0]['ctx']['error']}.")
    sentences = []
    for fault in faults[:_MAX_FAULTS_LISTED]:
        place = ".".join(map(str, fault["loc"]))[:_MAX_CHARACTERS_OF_A_PLACE]
        if fault["type"] == "extra_forbidden":
            sentences.append(f'The body has an unknown field "{place}".{suggestion(place, Query.model_fields)}')
        else:
            sentences.append(f"{place or 'The body'}: {fault['msg']}.")
    raise InputError(" ".join(sentences))


# Measures a JSON text without building its values, which can take twenty times its size.

_STRUCTURE = b'"[]{},:'
_THE_REST = bytes(set(range(256)) - set(_STRUCTURE))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_MARKS_IN_A_BLOCK = 1 << 18


@dataclass(frozen=True)
class JsonSize:
    """Exact for sound JSON. For any other text it holds up to the first fault, where a parser stops."""

    nesting: int
    #: Commas, lists and objects: about one for each value.
    values: int
    #: The commas directly inside an outermost list or object.
    outer_commas: int
    #: How many objects stand inside none, one and two lists or objects.
    objects: tuple[int, int, int]
    #: How many stand deeper.
    deep_objects: int
    #: Those of all objects.
    fields: int


def measure_json(text: bytes) -> JsonSize:
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Two quotes in a row change nothing about what is inside a string, and most strings leave just those.
    marks = np.frombuffer(text.translate(None, _THE_REST).replace(b'""', b""), np.uint8)
    depth = nesting = values = outer_commas = fields = 0
    objects, is_in_string = np.zeros(5, np.int64), False
    for start in range(0, len(marks), _MARKS_IN_A_BLOCK):
        block = marks[start : start + _MARKS_IN_A_BLOCK]
        is_quote = block == ord('"')
        is_text = np.logical_xor.accumulate(is_quote) ^ is_in_string
        is_in_string = bool(is_text[-1])
        is_colon = block == ord(":")
        fields += int(np.count_nonzero(is_colon & ~is_text))
        block = block[~(is_text | is_quote | is_colon)]
        if not len(block):
            continue
        steps = _STEPS[block]
        depths = steps.cumsum(dtype=np.int32) + depth
        depth, nesting = int(depths[-1]), max(nesting, int(depths.max()))
        values += int(np.count_nonzero(steps >= 0))
        outer_commas += int(np.count_nonzero((steps == 0) & (depths == 1)))
        objects += np.bincount(depths[block == ord("{")].clip(0, 4), minlength=5)
    _, first, second, third, deeper = objects.tolist()
    return JsonSize(nesting, values, outer_commas, (first, second, third), deeper, fields)


# The limits on what a request may hold and ask for, each checked before the memory for it is spent.

# Far more than a query has, so that a misspelt field still gets its suggestion.
_MAX_FIELDS_OF_A_QUERY = 100
_MAX_CHARACTERS_OF_A_NAME = 1_000
#: A body this short costs less to parse than to measure.
_SHORT_BYTES = 2_048
_MAX_KEPT_BYTES = 8 << 20
_BYTES_OF_A_PARSED_VALUE = 64
#: Of an object, or of a field's name and place, beyond that of the values.
_BYTES_OF_A_PARSED_PART = 112
#: In the units of `planner.budget`: compiling one character of a glob, and comparing a glob with one name.
_WORK_OF_A_GLOB_CHARACTER = 500
_WORK_OF_A_MATCH = 100
#: JSON spells the eight bytes of a number in up to 24.
_JSON_GROWTH = 3


def weigh_query(body: bytes, settings: Settings) -> int:
    """About how many bytes it will take once parsed. 0 for one too short to matter."""
    if len(body) <= _SHORT_BYTES and body.count(b"{") + body.count(b"[") <= settings.max_nesting:
        return 0
    size = _checked_json(body, settings)
    if size.outer_commas >= _MAX_FIELDS_OF_A_QUERY:
        raise InputError(f"The body has to be one object, with no fields but {', '.join(Query.model_fields)}.")
    # The request's own fields may hold objects too, which no feature can read.
    _check_candidates(size.objects[2], settings)
    return len(body) + _parsed_bytes(size.values, sum(size.objects) + size.deep_objects + size.fields, settings)


def read_query(body: bytes, weight: int, settings: Settings) -> Query:
    """Of a body that has been weighed."""
    query = parse_query(body, LargeQuery if weight > _MAX_KEPT_BYTES else Query)
    _check_candidates(len(query.candidates or ()), settings)
    return query


def check_selection(query: Query, plan: Plan, settings: Settings) -> int:
    """The work of matching its names against the plan, before that is done."""
    names = query.features or [query.model or ""]
    if (longest := max(map(len, names))) > _MAX_CHARACTERS_OF_A_NAME:
        raise InputError(f"A name has {longest:,} characters, and may have {_MAX_CHARACTERS_OF_A_NAME:,}.")
    globs, live_features = list(filter(is_glob, names)), len(plan.names)
    if (pairs := len(globs) * live_features) > settings.max_values:
        excess = f"{len(globs):,} globs over {live_features:,} features make {pairs:,} names to match"
        raise over_limit(excess, "max_values", settings.max_values)
    distinct = set(globs)
    work = sum(map(len, distinct)) * _WORK_OF_A_GLOB_CHARACTER
    if work <= settings.max_request_work:
        work += plan.names_to_match(distinct) * _WORK_OF_A_MATCH
    if work > settings.max_request_work:
        excess = f"Matching {len(distinct):,} globs with {live_features:,} features takes {work:,} units of work"
        raise over_limit(excess, "max_request_work", settings.max_request_work)
    return work


def check_answer(features: int, per_candidate: int, candidates: int, settings: Settings) -> None:
    """A feature that does not vary by candidate is held once."""
    values = features + per_candidate * (max(candidates, 1) - 1)
    if values > settings.max_values:
        asked = f"{per_candidate:,} features times {candidates:,} candidates" if candidates else "The features"
        raise over_limit(f"{asked} make an answer of {values:,} values", "max_values", settings.max_values)


def request_budget(settings: Settings, *, dense: bool) -> Budget:
    return Budget(settings.max_request_work, (settings.max_answer_megabytes << 20) // (1 if dense else _JSON_GROWTH))


def refusal_for(error: OverBudgetError, settings: Settings, *, dense: bool) -> HTTPError | None:
    """None if the run was stopped by a smaller budget than the settings allow."""
    budget = request_budget(settings, dense=dense)
    if error.answer_bytes > budget.answer_bytes:
        megabytes = error.answer_bytes / 2**20
        size = f"{megabytes:,.1f} MB" if dense else f"{megabytes * _JSON_GROWTH:,.1f} MB as JSON"
        return over_limit(
            f"The answer would take {size} or more", "max_answer_megabytes", settings.max_answer_megabytes
        )
    if error.work > budget.work:
        excess = f"The request would take {error.work:,} units of work or more, each about one event visited"
        return over_limit(excess, "max_request_work", settings.max_request_work)
    return None


def check_json_rows(body: bytes, settings: Settings) -> None:
    """A list of objects, or one on each line."""
    size = _checked_json(body, settings)
    rows = size.objects[0] or size.objects[1]
    check_row_count(rows, settings)
    # The rows' own objects and fields are let go block by block.
    _parsed_bytes(size.values, sum(size.objects) + size.deep_objects - rows, settings)


def check_row_count(rows: int, settings: Settings) -> None:
    if rows > settings.max_rows:
        raise over_limit(f"The batch has {rows:,} rows", "max_rows", settings.max_rows)


def _checked_json(body: bytes, settings: Settings) -> JsonSize:
    size = measure_json(body)
    if size.nesting > settings.max_nesting:
        raise over_limit(
            f"The body's lists and objects nest {size.nesting:,} deep", "max_nesting", settings.max_nesting
        )
    return size


def _parsed_bytes(values: int, parts: int, settings: Settings) -> int:
    size = values * _BYTES_OF_A_PARSED_VALUE + parts * _BYTES_OF_A_PARSED_PART
    if size > settings.max_parsed_megabytes << 20:
        excess = f"The body's {values:,} values would take about {size / 2**20:,.1f} MB once parsed"
        raise over_limit(excess, "max_parsed_megabytes", settings.max_parsed_megabytes)
    return size


def _check_candidates(candidates: int, settings: Settings) -> None:
    if candidates > settings.max_candidates:
        raise over_limit(f"The request has {candidates:,} candidates", "max_candidates", settings.max_candidates)
