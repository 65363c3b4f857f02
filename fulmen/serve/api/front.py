"""What every request passes on its way to a route: its token, the replica's load, its size and its deadline."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fulmen.errors import FulmenError
from fulmen.platform.tokens import ADMIN, INGEST, READ
from fulmen.serve.api.call import CALL, Call
from fulmen.serve.api.refusals import Refusal, over_limit, response_for
from fulmen.serve.monitoring.metrics import FEATURES, OTHER, ROWS
from fulmen.serve.service import Service

# What nginx made usual for a caller that hung up. It is counted, and never sent.
_HUNG_UP = 499
_SECONDS_BETWEEN_LOGGED_FAULTS = 1

_logger = logging.getLogger("fulmen.http")


class _Door(NamedTuple):
    #: Its label in the metrics.
    route: str
    #: None if it needs no token.
    scope: str | None
    #: Whether it is answered under overload too, when it is needed most.
    is_vital: bool = False


_FEATURES, _ROWS = _Door(FEATURES, READ), _Door(ROWS, INGEST)
_TOKENS, _DOCS, _OTHER = _Door(OTHER, ADMIN), _Door(OTHER, None), _Door(OTHER, READ)
_DOORS = {
    "/v1/features": _FEATURES,
    "/healthz": _Door(OTHER, None, is_vital=True),
    "/metrics": _Door(OTHER, READ, is_vital=True),
    "/": _DOCS,
    "/docs": _DOCS,
    "/openapi.json": _DOCS,
}


class Front:
    """The ASGI app of a replica. It passes all but `POST /v1/features` on to `routes`."""

    def __init__(self, routes: ASGIApp, features: Callable[[Call], Awaitable[Response]], service: Service) -> None:
        self._routes, self._features, self._access = routes, features, service.access
        self._settings, self._metrics = service.settings, service.metrics
        self._admission = service.admission
        self._metrics.pending.set_function(lambda: self._admission.requests)
        self._name = (b"fulmen-replica", service.name.encode())
        self._last_logged: dict[int, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._routes(scope, receive, send)
            return
        started, call, fault = time.perf_counter(), Call(dict(scope["headers"])), None
        door = _DOORS.get(scope["path"]) or _door_of(scope)
        try:
            if door.scope is not None and self._access.requires_token:
                call.holder = self._access.admit(call.headers.get(b"authorization", b""), door.scope)
            if door.is_vital:
                await self._route(call, scope, receive, send)
            else:
                await self._answer_in_time(door, call, scope, receive, send)
        except ClientDisconnect:
            call.status = _HUNG_UP
        except FulmenError as error:
            fault = error
        except Exception as error:
            _logger.exception("%s %r failed.", scope["method"], scope["path"])
            fault = Refusal(500, f"The server failed with {type(error).__name__}. Its log has the details.")
        if fault is not None and call.status is None:
            await self._respond(call, response_for(fault), send)
        status, seconds = call.status or _HUNG_UP, time.perf_counter() - started
        self._metrics.note_request(door.route, status, seconds)
        if self._settings.access_log or (status >= 500 and self._is_time_to_log(status)):
            _log(scope, call, status, seconds, fault)

    async def _answer_in_time(self, door: _Door, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        seconds = self._settings.ingest_timeout if door is _ROWS else self._settings.request_timeout
        task = asyncio.current_task()
        assert task is not None
        should_give_way = self._admission.enter()
        # What asyncio.timeout does, in a tenth of the calls.
        alarm = task.get_loop().call_later(seconds, call.expire, task)
        try:
            if should_give_way:
                await asyncio.sleep(0)
            # No open route takes a body, and a caller without a token must not fill the replica with them.
            is_post = scope["method"] == "POST" and door.scope is not None
            call.body = await self._read_body(door, call, receive) if is_post else b""
            if is_post and door is _FEATURES:
                await self._respond(call, await self._features(call), send)
            else:
                await self._route(call, scope, receive, send)
        except asyncio.CancelledError:
            if not call.is_late or task.uncancel():
                raise
            limit = f"the server's {'ingest' if door is _ROWS else 'request'}_timeout of {seconds:g} s"
            if call.body is None:
                raise Refusal(408, f"The body did not arrive within {limit}.", {"Connection": "close"}) from None
            raise Refusal(504, f"There was no answer within {limit}.{call.if_late}") from None
        finally:
            alarm.cancel()
            self._admission.leave(call.held_bytes)

    async def _respond(self, call: Call, response: Response, send: Send) -> None:
        call.status = response.status_code
        await send(
            {"type": "http.response.start", "status": call.status, "headers": [*response.raw_headers, self._name]}
        )
        await send({"type": "http.response.body", "body": response.body})

    async def _route(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        scope[CALL] = call
        await self._routes(scope, receive, partial(self._send_named, call, send))

    async def _send_named(self, call: Call, send: Send, message: Message) -> None:
        if message["type"] == "http.response.start":
            call.status = message["status"]
            message["headers"] = [*message.get("headers", ()), self._name]
        await send(message)

    async def _read_body(self, door: _Door, call: Call, receive: Receive) -> bytes:
        encoding = call.headers.get(b"content-encoding", b"identity").lower()
        if encoding != b"identity" and (encoding, door) != (b"gzip", _ROWS):
            raise Refusal(415, "The only Content-Encoding that the server takes is gzip, and only for rows.")
        megabytes = self._settings.max_body_megabytes
        declared = call.headers.get(b"content-length", b"")
        if declared.isdigit() and float(declared) > megabytes << 20:
            raise over_limit(f"The body has {float(declared) / 2**20:,.1f} MB", "max_body_megabytes", megabytes)
        pieces = []
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            piece = message.get("body", b"")
            if call.held_bytes + len(piece) > megabytes << 20:
                raise over_limit(f"The body has over {megabytes:,} MB", "max_body_megabytes", megabytes)
            self._admission.hold(call, len(piece))
            pieces.append(piece)
            if not message.get("more_body"):
                return b"".join(pieces)

    def _is_time_to_log(self, status: int) -> bool:
        """A line for each refusal would deepen the overload that caused it."""
        now = time.monotonic()
        if now < self._last_logged.get(status, float("-inf")) + _SECONDS_BETWEEN_LOGGED_FAULTS:
            return False
        self._last_logged[status] = now
        return True


def _door_of(scope: Scope) -> _Door:
    """Whatever is not listed needs the read scope, so a new route is never open by mistake."""
    path, root = scope["path"], scope.get("root_path")
    # As the router does it.
    if root and path.startswith(root + "/"):
        path = path[len(root) :]
    if door := _DOORS.get(path):
        return door
    if path.startswith("/v1/sources/"):
        return _ROWS
    if path.startswith("/v1/tokens"):
        return _TOKENS
    return _DOCS if path.startswith(("/docs/static/", "/console/")) else _OTHER


def _log(scope: Scope, call: Call, status: int, seconds: float, fault: FulmenError | None) -> None:
    fields = {
        "method": scope["method"],
        "path": scope["path"],
        "status": status,
        "milliseconds": round(seconds * 1000, 3),
        "token_name": call.holder,
        "request_id": call.header("X-Request-Id"),
        # The cause of a 4xx may quote the caller's data.
        "cause": str(fault) if fault and status >= 500 else None,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    _logger.log(logging.WARNING if status >= 500 else logging.INFO, "request", extra={"fields": given})
