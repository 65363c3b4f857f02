"""The contract of the HTTP API: its errors, its JSON bodies, the limits on a request, and its OpenAPI description.

Each limit is checked before the memory or the work that it bounds is spent. So a body is first measured as text
(`weigh_query`), then parsed (`read_query`), and then checked against the plan (`check_selection`, `check_answer`).
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json
from starlette.responses import Response

from fulmen.errors import ConflictError, FulmenError, InputError, NotFoundError, suggestion
from fulmen.operators.types import MAX_LIST_LENGTH
from fulmen.planner.buffer import Budget, OverBudgetError
from fulmen.planner.plan import Plan
from fulmen.planner.references import is_glob
from fulmen.platform.scoring import NoScoreError
from fulmen.platform.settings import Settings
from fulmen.serve.encoding import ARROW_STREAM, LAYOUT_HEADER, BatchReport

KEY_HEADER = "Idempotency-Key"
MAX_KEY_CHARACTERS = 255
SECURITY_SCHEMES = {"token": {"type": "http", "scheme": "bearer", "description": "From `fulmen token create`."}}

_FIELD_FORMS = (
    f"A list is an array of up to {MAX_LIST_LENGTH:,} items. "
    'A nested field is given as {"props": {"price": 1}} or as {"props.price": 1}.'
)
_RETRY_SOON = {"Retry-After": "1"}
_STATUSES = ((NotFoundError, 404), (ConflictError, 409), (InputError, 422))
_STATUS_DESCRIPTIONS = {
    400: "The body is not JSON.",
    401: "The server requires a token, and got none that it knows.",
    403: "The token lacks the scope.",
    404: "Nothing has that name.",
    408: "The body did not arrive in time.",
    409: "The key was used before, with another body.",
    413: "The request is over one of the server's limits.",
    415: "The body's encoding is not one that the server takes.",
    422: "A name or a field is missing, unknown or of the wrong type.",
    503: "The replica is overloaded, or a store is down. Try again after Retry-After.",
    504: "The request's deadline has passed.",
}
# An error may quote what the caller sent, so its length is bounded.
_MAX_DETAIL_CHARACTERS = 4_000
_MAX_ERRORS_LISTED = 5
_MAX_PATH_CHARACTERS = 200

#: Far more than a query has, so that a misspelt field still gets its suggestion.
_MAX_QUERY_FIELDS = 100
_MAX_NAME_CHARACTERS = 1_000
#: A body this short costs less to parse than to measure.
_SHORT_BODY_BYTES = 2_048
#: A query that takes more than this once parsed is a `LargeQuery`.
_MAX_KEPT_BYTES = 8 << 20
_BYTES_PER_PARSED_VALUE = 64
#: What each object, and each field of one, takes in addition to the values.
_BYTES_PER_OBJECT_OR_FIELD = 112
#: In the units of `Budget.work`: compiling one character of a glob, and comparing a glob with one name.
_WORK_PER_GLOB_CHARACTER = 500
_WORK_PER_MATCH = 100
#: JSON takes up to 24 characters for the eight bytes of a number.
_JSON_GROWTH = 3

# `measure_json` looks only at the punctuation of a text, a block of marks at a time.
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1
_MARKS_PER_BLOCK = 1 << 18


class HTTPError(FulmenError):
    """An error that arises only over HTTP, with its status."""

    def __init__(self, status: int, cause: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(cause)
        self.status, self.headers = status, dict(headers or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return HTTPError, (self.status, str(self), self.headers)


def over_limit(excess: str, setting: str, limit: int) -> HTTPError:
    return HTTPError(413, f"{excess}, and the server's {setting} setting allows {limit:,}.")


def error_response(error: FulmenError) -> Response:
    status, cause = _status_of(error), str(error)
    headers = (_RETRY_SOON if status in (503, 504) else {}) | (error.headers if isinstance(error, HTTPError) else {})
    if len(cause) > _MAX_DETAIL_CHARACTERS:
        half = _MAX_DETAIL_CHARACTERS // 2
        cause = f"{cause[:half]} ... {cause[-half:]}"
    # json.dumps escapes all but ASCII. The caller's text may hold lone surrogates, which UTF-8 cannot encode.
    body = {"detail": cause} | ({"not_ready": error.causes} if isinstance(error, NoScoreError) else {})
    return Response(json.dumps(body), status, headers, "application/json")


def _status_of(error: FulmenError) -> int:
    if isinstance(error, HTTPError):
        return error.status
    if isinstance(error, NoScoreError) and error.is_lasting:
        return 422
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 503)


class QuerySelection(NamedTuple):
    """Which features a query asks for, as the engine takes them."""

    features: tuple[str, ...] | None
    model: str | None


class Query(BaseModel):
    """Which features to compute, for what and as of when. An optional field that is null or empty is left out."""

    model_config = ConfigDict(strict=True, extra="forbid", json_schema_extra={"examples": [{"request": {}}]})
    wants_score: ClassVar[bool] = False
    #: Whether it takes too much memory to be kept for the canary or the request log.
    is_large: ClassVar[bool] = False

    request: dict[str, Any] = Field(description=f"The request's fields, by name. {_FIELD_FORMS}")
    candidates: list[dict[str, Any]] | None = Field(
        default=None, description=f"Each candidate's fields, by name. {_FIELD_FORMS}", fail_fast=True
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
        return _selection_of(self)


class LargeQuery(Query):
    is_large = True


class ScoreQuery(Query):
    """A query for the outputs of its model's ONNX file."""

    wants_score = True


class LargeScoreQuery(ScoreQuery):
    is_large = True


def _as_in_query(name: str) -> Any:
    return Query.model_fields[name]


class BatchEntry(BaseModel):
    """One request of many."""

    model_config = ConfigDict(strict=True, extra="forbid")

    request: dict[str, Any] = _as_in_query("request")
    candidates: list[dict[str, Any]] | None = _as_in_query("candidates")
    at: str | None = Field(default=None, description="An ISO time. By default, the batch's.")


class BatchQuery(BaseModel):
    """Many requests for the same features. An optional field that is null or empty is left out."""

    model_config = ConfigDict(
        strict=True, extra="forbid", json_schema_extra={"examples": [{"requests": [{"request": {}}]}]}
    )
    is_large: ClassVar[bool] = False

    requests: list[BatchEntry] = Field(fail_fast=True)
    features: list[str] | None = _as_in_query("features")
    model: str | None = _as_in_query("model")
    at: str | None = Field(default=None, description="The time of the requests that have none. By default, now.")
    keep_empty: bool | None = _as_in_query("keep_empty")

    @property
    def selection(self) -> QuerySelection:
        return _selection_of(self)

    @property
    def rows(self) -> int:
        """Its candidates, among which a request that has none counts as one."""
        return sum(len(entry.candidates or ()) or 1 for entry in self.requests)

    def query(self, number: int) -> Query:
        """One of its requests, as it would be sent alone."""
        entry = self.requests[number]
        shared: dict[str, Any] = {"features": self.features, "model": self.model, "keep_empty": self.keep_empty}
        return Query.model_construct(
            request=entry.request, candidates=entry.candidates, at=entry.at or self.at, **shared
        )


class LargeBatchQuery(BatchQuery):
    is_large = True


AnyQuery = Query | BatchQuery
_Query = TypeVar("_Query", Query, BatchQuery)


def _selection_of(query: AnyQuery) -> QuerySelection:
    features = query.features if query.keep_empty else query.features or None
    return QuerySelection(None if features is None else tuple(features), query.model or None)


class Answer(BaseModel):
    plan: str = Field(description="The ID of the plan that computed every value here.")
    at: datetime
    features: dict[str, Any]
    errors: dict[str, str] = Field(description="The cause for each feature that is null because it is not ready.")


class ScoreAnswer(BaseModel):
    plan: str = Field(description="The ID of the plan that holds both the weights and the features.")
    at: datetime
    model: str
    outputs: dict[str, list[Any]] = Field(description="Each output, with an entry for each candidate or else one.")


class BatchAnswer(BaseModel):
    results: list[Answer] = Field(description="One for each request, in their order.")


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
    not_ready: dict[str, str] = Field({}, description="Only where a model gives no score: the cause for each value.")


@dataclass(frozen=True)
class JsonSize:
    """The counts are exact for valid JSON. For other text they hold up to the first error, where a parser stops."""

    nesting: int
    #: Commas, lists and objects: about one for each value.
    values: int
    #: The commas directly inside an outermost list or object.
    outer_commas: int
    #: How many objects stand inside none, one and two lists or objects.
    objects: tuple[int, int, int]
    #: How many stand deeper.
    deep_objects: int
    #: The fields of all objects together.
    fields: int


def measure_json(text: bytes) -> JsonSize:
    """Measures a JSON text without building its values, which can take twenty times its size."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Most strings hold no punctuation, and so leave an empty pair of quotes, which can be dropped.
    marks = np.frombuffer(text.translate(None, _NOT_PUNCTUATION).replace(b'""', b""), np.uint8)
    depth = nesting = values = outer_commas = fields = 0
    objects, is_in_string = np.zeros(5, np.int64), False
    for start in range(0, len(marks), _MARKS_PER_BLOCK):
        block = marks[start : start + _MARKS_PER_BLOCK]
        is_quote = block == ord('"')
        is_text = np.logical_xor.accumulate(is_quote) ^ is_in_string
        is_in_string = bool(is_text[-1])
        is_colon = block == ord(":")
        fields += int(np.count_nonzero(is_colon & ~is_text))
        block = block[~(is_text | is_quote | is_colon)]
        if not len(block):
            continue
        steps = _DEPTH_CHANGES[block]
        depths = steps.cumsum(dtype=np.int32) + depth
        depth, nesting = int(depths[-1]), max(nesting, int(depths.max()))
        values += int(np.count_nonzero(steps >= 0))
        outer_commas += int(np.count_nonzero((steps == 0) & (depths == 1)))
        objects += np.bincount(depths[block == ord("{")].clip(0, 4), minlength=5)
    _, first, second, third, deeper = objects.tolist()
    return JsonSize(nesting, values, outer_commas, (first, second, third), deeper, fields)


def weigh_query(body: bytes, settings: Settings, kind: type[AnyQuery] = Query) -> int:
    """Checks a body against the limits, and estimates its bytes once parsed. That is 0 for a short body."""
    if len(body) <= _SHORT_BODY_BYTES and body.count(b"{") + body.count(b"[") <= settings.max_nesting:
        return 0
    size = _checked_json(body, settings)
    if size.outer_commas >= _MAX_QUERY_FIELDS:
        raise InputError(f"The body has to be one object, with no fields but {', '.join(kind.model_fields)}.")
    if kind is BatchQuery:
        _check_batch(size.objects[2], settings)
    # Candidates are the objects at depth two. So are the parents of a request's nested fields, of which there are few.
    if size.objects[2] > settings.max_candidates + _MAX_QUERY_FIELDS:
        _check_candidates(size.objects[2], settings)
    return len(body) + _parsed_bytes(size.values, sum(size.objects) + size.deep_objects + size.fields, settings)


def read_query(body: bytes, weight: int, settings: Settings) -> Query:
    """Parses a body. `weight` is what `weigh_query` returned for it."""
    query = _parse_query(body, LargeQuery if weight > _MAX_KEPT_BYTES else Query)
    _check_candidates(len(query.candidates or ()), settings)
    return query


def read_score_query(model: str, body: bytes, weight: int, settings: Settings) -> Query:
    """As `read_query`, for the model that the path names."""
    query = _parse_query(body, LargeScoreQuery if weight > _MAX_KEPT_BYTES else ScoreQuery)
    _check_candidates(len(query.candidates or ()), settings)
    if query.model and query.model != model:
        raise InputError("The body names another model than the path. Leave it out of the body.")
    query.model = model
    return query


def read_batch_query(body: bytes, weight: int, settings: Settings) -> BatchQuery:
    """As `read_query`."""
    batch = _parse_query(body, LargeBatchQuery if weight > _MAX_KEPT_BYTES else BatchQuery)
    _check_batch(batch.rows, settings)
    return batch


def _parse_query(body: bytes, kind: type[_Query]) -> _Query:
    try:
        # model_validate_json builds a second tree of the values first, which would double a large query's memory.
        return kind.model_validate(from_json(body)) if kind.is_large else kind.model_validate_json(body)
    except ValidationError as error:
        problems = error.errors()
    except ValueError as error:
        raise HTTPError(400, f"The body is not JSON: {error}.") from None
    if problems[0]["type"] == "json_invalid":
        raise HTTPError(400, f"The body is not JSON: {problems[0]['ctx']['error']}.")
    sentences = []
    for problem in problems[:_MAX_ERRORS_LISTED]:
        path = ".".join(map(str, problem["loc"]))[:_MAX_PATH_CHARACTERS]
        if problem["type"] == "extra_forbidden":
            known = (kind if len(problem["loc"]) == 1 else BatchEntry).model_fields
            hint = suggestion(str(problem["loc"][-1])[:_MAX_PATH_CHARACTERS], known)
            sentences.append(f'The body has an unknown field "{path}".{hint}')
        else:
            sentences.append(f"{path or 'The body'}: {problem['msg']}.")
    raise InputError(" ".join(sentences))


def check_selection(query: AnyQuery, plan: Plan, settings: Settings) -> int:
    """Estimates the work of matching the query's names against the plan, and raises if it is over a limit."""
    names = query.features or [query.model or ""]
    if (longest := max(map(len, names))) > _MAX_NAME_CHARACTERS:
        raise InputError(f"A name has {longest:,} characters, and may have {_MAX_NAME_CHARACTERS:,}.")
    globs, live_features = list(filter(is_glob, names)), len(plan.names)
    if (pairs := len(globs) * live_features) > settings.max_values:
        excess = f"{len(globs):,} globs over {live_features:,} features make {pairs:,} names to match"
        raise over_limit(excess, "max_values", settings.max_values)
    distinct = set(globs)
    work = sum(map(len, distinct)) * _WORK_PER_GLOB_CHARACTER
    if work <= settings.max_request_work:
        work += plan.names_to_match(distinct) * _WORK_PER_MATCH
    if work > settings.max_request_work:
        excess = f"Matching {len(distinct):,} globs with {live_features:,} features takes {work:,} units of work"
        raise over_limit(excess, "max_request_work", settings.max_request_work)
    return work


def check_answer(features: int, per_candidate: int, candidates: int, settings: Settings) -> None:
    """Raises if the answer would have too many values. A feature that does not vary by candidate counts once."""
    values = features + per_candidate * (max(candidates, 1) - 1)
    if values > settings.max_values:
        asked = f"{per_candidate:,} features times {candidates:,} candidates" if candidates else "The features"
        raise over_limit(f"{asked} make an answer of {values:,} values", "max_values", settings.max_values)


def check_scores(width: int, candidates: int, settings: Settings) -> None:
    """A model's inputs repeat the values of the request for each candidate, so all count. So do its outputs."""
    if (values := width * candidates) > settings.max_values:
        excess = f"The model's inputs and outputs for {candidates:,} candidates have {values:,} values"
        raise over_limit(excess, "max_values", settings.max_values)


def check_batch_answer(features: int, per_candidate: int, batch: BatchQuery, settings: Settings) -> None:
    """As `check_answer`, for all requests together."""
    values = (features - per_candidate) * len(batch.requests) + per_candidate * batch.rows
    if values > settings.max_values:
        excess = f"{features:,} features for {len(batch.requests):,} requests make an answer of {values:,} values"
        raise over_limit(excess, "max_values", settings.max_values)


def request_budget(settings: Settings, *, dense: bool) -> Budget:
    return Budget(settings.max_request_work, (settings.max_answer_megabytes << 20) // (1 if dense else _JSON_GROWTH))


def budget_error(error: OverBudgetError, settings: Settings, *, dense: bool) -> HTTPError | None:
    """The 413 for a run that went over its budget. None if that budget was smaller than the settings allow."""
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
    """Checks a batch of rows, as a JSON list or JSON Lines, against the limits before it is parsed."""
    size = _checked_json(body, settings)
    rows = size.objects[0] or size.objects[1]
    check_row_count(rows, settings)
    # The rows' objects and fields do not count, since they are freed block by block as they are read.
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
    size = values * _BYTES_PER_PARSED_VALUE + parts * _BYTES_PER_OBJECT_OR_FIELD
    if size > settings.max_parsed_megabytes << 20:
        excess = f"The body's {values:,} values would take about {size / 2**20:,.1f} MB once parsed"
        raise over_limit(excess, "max_parsed_megabytes", settings.max_parsed_megabytes)
    return size


def _check_candidates(candidates: int, settings: Settings) -> None:
    if candidates > settings.max_candidates:
        raise over_limit(f"The request has {candidates:,} candidates", "max_candidates", settings.max_candidates)


def _check_batch(rows: int, settings: Settings) -> None:
    if rows > settings.max_candidates:
        excess = f"The batch has {rows:,} candidates, counting a request that has none as one"
        raise over_limit(excess, "max_candidates", settings.max_candidates)


def route_docs(*errors: int, answers: dict[int, dict[str, Any]] | None = None, **extra: Any) -> dict[str, Any]:
    """FastAPI's arguments that describe a route which takes a token, and may fail with these statuses."""
    statuses = sorted({*errors, 401, 403, 503, 504})
    responses = {status: {"model": Fault, "description": _STATUS_DESCRIPTIONS[status]} for status in statuses}
    # The empty requirement stands for a server that has no tokens.
    return {"responses": (answers or {}) | responses, "openapi_extra": {"security": [{"token": []}, {}], **extra}}


def _header(name: str, description: str, **bounds: int) -> dict[str, Any]:
    return {"name": name, "in": "header", "schema": {"type": "string", **bounds}, "description": description}


# These routes read their bodies and headers by hand, because FastAPI's handling of parameters costs as much as
# computing the features. So the OpenAPI schema has to be told of them here.
_BINARY = {"schema": {"type": "string", "format": "binary"}}


def _features_docs(query: type[AnyQuery], answer: type[BaseModel]) -> dict[str, Any]:
    schema = query.model_json_schema()
    # A reference to the schema's own definitions would point nowhere in the OpenAPI document.
    if definitions := schema.pop("$defs", None):
        schema["properties"]["requests"]["items"] = definitions[BatchEntry.__name__]
    layout = 'The layout that you hold, or "none". A dense answer in any other carries its names.'
    return route_docs(
        *(400, 404, 408, 413, 415, 422),
        answers={200: {"model": answer, "content": {ARROW_STREAM: _BINARY}}},
        requestBody={"required": True, "content": {"application/json": {"schema": schema}}},
        parameters=[_header(LAYOUT_HEADER, layout)],
    )


FEATURES_DOCS = _features_docs(Query, Answer)
BATCH_DOCS = _features_docs(BatchQuery, BatchAnswer)
PREDICT_DOCS = _features_docs(Query, ScoreAnswer)
# A score always comes with its names.
PREDICT_DOCS["openapi_extra"]["parameters"] = []
ROWS_DOCS = route_docs(
    *(404, 408, 409, 413, 415, 422),
    answers={
        200: {"model": BatchReport, "description": "The rows are durable, and every replica sees them."},
        202: {
            "model": BatchReport,
            "description": "The rows are durable, and will be seen once the online store is back.",
        },
    },
    requestBody={
        "required": True,
        "content": {
            "application/json": {"schema": {"type": "array", "items": {"type": "object"}}},
            "application/x-ndjson": _BINARY,
            ARROW_STREAM: _BINARY,
        },
    },
    parameters=[_header(KEY_HEADER, "A batch counts once for each key.", minLength=1, maxLength=MAX_KEY_CHARACTERS)],
)
