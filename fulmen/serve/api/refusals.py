"""How a fault becomes an HTTP status."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from fulmen.errors import ConflictError, FulmenError, InputError, NotFoundError

_RETRY_SOON = {"Retry-After": "1"}
# A cause may quote what the caller sent.
_MOST_CHARACTERS_OF_A_CAUSE = 4_000
_STATUSES = ((NotFoundError, 404), (ConflictError, 409), (InputError, 422))


class Refusal(FulmenError):
    """A fault that only HTTP has, with its status."""

    def __init__(self, status: int, cause: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(cause)
        self.status, self.headers = status, dict(headers or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Refusal, (self.status, str(self), self.headers)


def over_limit(excess: str, setting: str, limit: int) -> Refusal:
    return Refusal(413, f"{excess}, and the server's {setting} setting allows {limit:,}.")


def status_of(error: FulmenError) -> int:
    if isinstance(error, Refusal):
        return error.status
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 503)


def response_for(error: FulmenError) -> Response:
    status, cause = status_of(error), str(error)
    headers = (_RETRY_SOON if status in (503, 504) else {}) | (error.headers if isinstance(error, Refusal) else {})
    if len(cause) > _MOST_CHARACTERS_OF_A_CAUSE:
        half = _MOST_CHARACTERS_OF_A_CAUSE // 2
        cause = f"{cause[:half]} ... {cause[-half:]}"
    # In ASCII, since the caller's text may be none that UTF-8 can hold.
    return Response(json.dumps({"detail": cause}), status, headers, "application/json")
