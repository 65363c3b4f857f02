"""What every request passes on its way to a route: its token, the replica's load, its size and its deadline."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fulmen.errors import FulmenError
from fulmen.platform.auth import ADMIN, INGEST, READ
from fulmen.serve.access import CALL, RequestContext
from fulmen.serve.metrics import FEATURES, OTHER, ROWS
from fulmen.serve.schemas import HTTPError, over_limit, response_for
from fulmen.serve.service import Service

# What nginx made usual for a caller that hung up. It is counted, and never sent.
_HUNG_UP = 499
_SECONDS_BETWEEN_LOGGED_FAULTS = 1
_BYTES_SENT_AT_ONCE = 1 << 20
_CLOSE = {"Connection": "close"}

_logger = logging.getLogger("fulmen.http")


class _Route(NamedTuple):
    #: Its label in the metrics.
    route: str
    #: None if it needs no token.
    scope: str | None
    #: Whether it is answered under overload too, when it is needed most.
    is_vital: bool = False


_FEATURES, _ROWS = _Route(FEATURES, READ), _Route(ROWS, INGEST)
_TOKENS, _DOCS, _OTHER = _Route(OTHER, ADMIN), _Route(OTHER, None), _Route(OTHER, READ)
_DOORS = {
    "/v1/features": _FEATURES,
    "/healthz": _Route(OTHER, None, is_vital=True),
    "/metrics": _Route(OTHER, READ, is_vital=True),
    "/": _DOCS,
    "/docs": _DOCS,
    "/openapi.json": _DOCS,
}


class Middleware:
    """The ASGI app of a replica. It passes all but `POST /v1/features` on to `routes`."""

    def __init__(
        self, routes: ASGIApp, features: Callable[[RequestContext], Awaitable[Response]], service: Service
    ) -> None:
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
        started, call, fault = time.perf_counter(), RequestContext(dict(scope["headers"])), None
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
            fault = HTTPError(500, f"The server failed with {type(error).__name__}. Its log has the details.")
        if fault is not None and call.status is None:
            await self._respond(call, response_for(fault), send)
        status, seconds = call.status or _HUNG_UP, time.perf_counter() - started
        self._metrics.note_request(door.route, status, seconds)
        if self._settings.access_log or (status >= 500 and self._is_time_to_log(status)):
            _log(scope, call, status, seconds, fault)

    async def _answer_in_time(
        self, door: _Route, call: RequestContext, scope: Scope, receive: Receive, send: Send
    ) -> None:
        seconds = self._settings.ingest_timeout if door is _ROWS else self._settings.request_timeout
        call.deadline = time.monotonic() + seconds
        call.task = task = asyncio.current_task()
        assert task is not None
        # One timer serves both time limits, in a tenth of the calls that asyncio.timeout makes for one.
        first_check = min(seconds, self._settings.receive_timeout)
        call.alarm = task.get_loop().call_later(first_check, self._check_time, door, call)
        try:
            # No open route takes a body, and a caller without a token must not fill the replica with them.
            is_post = scope["method"] == "POST" and door.scope is not None
            call.body = await self._read_body(door, call, receive) if is_post else b""
            should_give_way = self._admission.enter()
            try:
                if should_give_way:
                    await asyncio.sleep(0)
                if not (is_post and door is _FEATURES):
                    await self._route(call, scope, receive, send)
                    return
                response = await self._features(call)
            finally:
                self._admission.leave()
            if len(response.body) <= _BYTES_SENT_AT_ONCE:
                await self._respond(call, response, send)
            else:
                await self._respond_in_pieces(call, response, send)
        except asyncio.CancelledError:
            if call.aborted is None or task.uncancel():
                raise
            raise call.aborted from None
        finally:
            call.alarm.cancel()
            self._admission.bodies.release(call)

    def _check_time(self, door: _Route, call: RequestContext) -> None:
        now, silence = time.monotonic(), self._settings.receive_timeout
        if now >= call.deadline:
            setting = "ingest_timeout" if door is _ROWS else "request_timeout"
            limit = f"the server's {setting} of {getattr(self._settings, setting):g} s"
            if call.body is None:
                call.abort(HTTPError(408, f"The body did not arrive within {limit}.", _CLOSE))
            else:
                call.abort(HTTPError(504, f"There was no answer within {limit}.{call.if_late}"))
        elif now >= call.transfer_moved + silence:
            call.abort(HTTPError(408, f"The body stalled for the server's receive_timeout of {silence:g} s.", _CLOSE))
        else:
            next_check = min(call.deadline, min(call.transfer_moved, now) + silence) - now
            call.alarm = asyncio.get_running_loop().call_later(next_check, self._check_time, door, call)

    async def _respond(self, call: RequestContext, response: Response, send: Send) -> None:
        call.status = response.status_code
        await send(
            {"type": "http.response.start", "status": call.status, "headers": [*response.raw_headers, self._name]}
        )
        await send({"type": "http.response.body", "body": bytes(response.body)})

    async def _respond_in_pieces(self, call: RequestContext, response: Response, send: Send) -> None:
        """The server would buffer a whole answer for as long as its caller does not read it. A piece has to wait."""
        body, status = response.body, response.status_code
        self._admission.answers.hold(call, len(body))
        # An answer that is being read is not cut short: each piece is a transfer of its own.
        call.deadline = math.inf
        try:
            await self._send_named(
                call, send, {"type": "http.response.start", "status": status, "headers": response.raw_headers}
            )
            for start in range(0, len(body), _BYTES_SENT_AT_ONCE):
                stop = start + _BYTES_SENT_AT_ONCE
                piece = bytes(body[start:stop])
                call.begin_transfer()
                await send({"type": "http.response.body", "body": piece, "more_body": stop < len(body)})
        finally:
            self._admission.answers.release(call)

    async def _route(self, call: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        scope[CALL] = call
        await self._routes(scope, receive, partial(self._send_named, call, send))

    async def _send_named(self, call: RequestContext, send: Send, message: Message) -> None:
        if message["type"] == "http.response.start":
            call.status = message["status"]
            message["headers"] = [*message.get("headers", ()), self._name]
        await send(message)

    async def _read_body(self, door: _Route, call: RequestContext, receive: Receive) -> bytes:
        encoding = call.headers.get(b"content-encoding", b"identity").lower()
        if encoding != b"identity" and (encoding, door) != (b"gzip", _ROWS):
            raise HTTPError(415, "The only Content-Encoding that the server takes is gzip, and only for rows.")
        megabytes = self._settings.max_body_megabytes
        declared = call.headers.get(b"content-length", b"")
        if declared.isdigit() and float(declared) > megabytes << 20:
            raise over_limit(f"The body has {float(declared) / 2**20:,.1f} MB", "max_body_megabytes", megabytes)
        pieces, size = [], 0
        call.begin_transfer()
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            piece = message.get("body", b"")
            size += len(piece)
            if size > megabytes << 20:
                raise over_limit(f"The body has over {megabytes:,} MB", "max_body_megabytes", megabytes)
            self._admission.bodies.hold(call, len(piece))
            pieces.append(piece)
            if not message.get("more_body"):
                call.end_transfer()
                return b"".join(pieces)
            call.transfer_moved = time.monotonic()

    def _is_time_to_log(self, status: int) -> bool:
        """A line for each refusal would deepen the overload that caused it."""
        now = time.monotonic()
        if now < self._last_logged.get(status, float("-inf")) + _SECONDS_BETWEEN_LOGGED_FAULTS:
            return False
        self._last_logged[status] = now
        return True


class HeaderTimeoutProtocol(HttpToolsProtocol):
    """Uvicorn's protocol, which by itself waits for ever for a request's headers."""

    def __init__(self, receive_timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._receive_timeout = receive_timeout
        self._alarm: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_waiting()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # Any byte ends uvicorn's wait on an idle connection. Headers that arrive whole need no timer.
        if self._alarm is None and self.cycle is not None and self.cycle.response_complete:
            self._start_waiting()

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _start_waiting(self) -> None:
        self._alarm = self.loop.call_later(self._receive_timeout, self._time_out)

    def _stop_waiting(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None

    def _time_out(self) -> None:
        cause = f"The headers did not arrive within the server's receive_timeout of {self._receive_timeout:g} s."
        response = response_for(HTTPError(408, cause, _CLOSE))
        headers = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
        self.transport.write(b"HTTP/1.1 408 Request Timeout\r\n%b\r\n%b" % (headers, bytes(response.body)))
        self.transport.close()


def _door_of(scope: Scope) -> _Route:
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


def _log(scope: Scope, call: RequestContext, status: int, seconds: float, fault: FulmenError | None) -> None:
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
