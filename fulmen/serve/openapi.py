"""What the OpenAPI schema says of the routes.

Bodies and headers are declared here and read by hand, because FastAPI's handling of parameters costs as much as
computing the features.
"""

from typing import Any

from fulmen.serve.encoding import ARROW_STREAM, LAYOUT_HEADER
from fulmen.serve.schemas import BatchResponse, Fault, FeaturesResponse, Query

KEY_HEADER = "Idempotency-Key"
MAX_CHARACTERS_OF_A_KEY = 255
SECURITY_SCHEMES = {"token": {"type": "http", "scheme": "bearer", "description": "From `fulmen token create`."}}

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_FAULTS = {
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


def guarded(*faults: int, answers: dict[int, dict[str, Any]] | None = None, **extra: Any) -> dict[str, Any]:
    """The arguments that describe a route which takes a token."""
    statuses = sorted({*faults, 401, 403, 503, 504})
    responses = {status: {"model": Fault, "description": _FAULTS[status]} for status in statuses}
    # The empty requirement stands for a server that has no tokens.
    return {"responses": (answers or {}) | responses, "openapi_extra": {"security": [{"token": []}, {}], **extra}}


def _header(name: str, description: str, **bounds: int) -> dict[str, Any]:
    return {"name": name, "in": "header", "schema": {"type": "string", **bounds}, "description": description}


FEATURES = guarded(
    *(400, 404, 408, 413, 415, 422),
    answers={200: {"model": FeaturesResponse, "content": {ARROW_STREAM: _BINARY}}},
    requestBody={"required": True, "content": {"application/json": {"schema": Query.model_json_schema()}}},
    parameters=[
        _header(LAYOUT_HEADER, 'The layout that you hold, or "none". A dense answer in any other carries its names.')
    ],
)
ROWS = guarded(
    *(404, 408, 409, 413, 415, 422),
    answers={
        200: {"model": BatchResponse, "description": "The rows are durable, and every replica sees them."},
        202: {
            "model": BatchResponse,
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
    parameters=[
        _header(KEY_HEADER, "A batch counts once for each key.", minLength=1, maxLength=MAX_CHARACTERS_OF_A_KEY)
    ],
)
