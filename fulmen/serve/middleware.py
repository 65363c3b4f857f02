"""What every request passes on its way to a route.

1. `TokenCache` checks its bearer token. A server that has none checks that it was addressed as loopback.
2. Its body is read, within a size limit and a time-out.
3. `Admission` counts it as load, or refuses it at once, which is better than making every answer late.
4. Its route runs under a deadline. An error becomes a JSON answer, and the outcome is counted and logged.

A caller that stalls must not use up what others need. So a request counts as load only once its body has arrived, and a
slow transfer is aborted when another request needs its memory.
"""

import asyncio
import hmac
import logging
import math
import re
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fulmen.errors import FulmenError, InputError
from fulmen.platform.auth import ADMIN, INGEST, READ, digest_of, in_registry, in_settings, scopes_of
from fulmen.platform.registry.registry import Registry, TokenRecord
from fulmen.platform.runtime.network import is_loopback
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores
from fulmen.serve.metrics import BATCH, FEATURES, OTHER, PREDICT, ROWS, Metrics
from fulmen.serve.schemas import HTTPError, error_response, over_limit

#: The key under which a route finds its `RequestContext` in the ASGI scope.
CONTEXT = "fulmen.context"

#: Tokens are looked up by this many bytes of their hash.
_TOKEN_INDEX_BYTES = 8
#: A request that starts this soon after another has ended was probably waiting in the event loop.
_BACK_TO_BACK_SECONDS = 0.0001
_SLOW_TRANSFER_SECONDS = 1
#: How many answers of the largest size may be on their way to callers.
_MAX_ANSWERS_IN_TRANSFER = 2
_SEND_CHUNK_BYTES = 1 << 20
_SECONDS_BETWEEN_LOGGED_ERRORS = 1
#: nginx's status for a caller that hung up. It is counted, but never sent.
_CLIENT_CLOSED = 499
_CLOSE = {"Connection": "close"}
_PORT = re.compile(r":\d*$")
_ROWS_PATH = re.compile("/v1/sources/([^/]+)/rows")
_PREDICT_PATH = re.compile("/v1/models/([^/]+)/predict")

_logger = logging.getLogger("fulmen.http")


class _Policy(NamedTuple):
    """How the requests to some paths are treated."""

    #: The `route` label in the metrics.
    label: str
    #: The scope that the token needs. None if no token is needed.
    scope: str | None
    #: The setting that gives the deadline. With None there is none, and the request is answered under overload too.
    timeout_setting: str | None = "request_timeout"


_FEATURES = _Policy(FEATURES, READ)
_BATCH = _Policy(BATCH, READ)
_PREDICT = _Policy(PREDICT, READ)
_ROWS = _Policy(ROWS, INGEST, "ingest_timeout")
_PUBLIC = _Policy(OTHER, None)
_POLICIES = {
    "/v1/features": _FEATURES,
    "/v1/features/batch": _BATCH,
    "/healthz": _Policy(OTHER, None, None),
    "/metrics": _Policy(OTHER, READ, None),
    "/": _PUBLIC,
    "/docs": _PUBLIC,
    "/openapi.json": _PUBLIC,
}


@dataclass(slots=True, eq=False)
class RequestContext:
    """One request, as the middleware hands it to a route. Its times are on the monotonic clock."""

    #: By their names in lower case.
    headers: dict[bytes, bytes] = field(repr=False)
    #: None until it has been read.
    body: bytes | None = field(default=None, repr=False)
    token_name: str | None = None
    #: What the route wants added to the error if the deadline passes.
    timeout_advice: str = ""
    #: Set once the answer has begun.
    status: int | None = None
    deadline: float = math.inf
    #: When the receiving of the body, or the sending of a chunk of the answer, began, and when it last made progress.
    #: Both are infinite between transfers.
    transfer_began: float = math.inf
    transfer_moved: float = math.inf
    #: The task that answers the request, the timer that checks its time limits, and why the task was cancelled.
    task: "asyncio.Task[Any] | None" = None
    timer: asyncio.TimerHandle | None = None
    aborted_with: HTTPError | None = None

    def header(self, name: str) -> str | None:
        value = self.headers.get(name.lower().encode())
        return None if value is None else value.decode("latin-1")

    def begin_transfer(self) -> None:
        self.transfer_began = self.transfer_moved = time.monotonic()

    def end_transfer(self) -> None:
        self.transfer_began = self.transfer_moved = math.inf

    def abort(self, error: HTTPError) -> None:
        if self.task is not None and self.aborted_with is None:
            self.aborted_with = error
            self.task.cancel()


def refuse_open_host(settings: Settings) -> None:
    """Raises if a server with these settings would face the network without a token."""
    if is_loopback(settings.host) or settings.insecure or settings.token_hashes:
        return
    if all(record.revoked_at is not None for record in in_registry(Stores(settings).registry)):
        raise InputError(
            f"Other machines can reach {settings.host}, and the project has no token, so anyone could read features "
            "and send rows. Create one with `fulmen token create NAME`, or serve all the same with --insecure."
        )


@lru_cache(16)
def _require_loopback_name(host: bytes) -> None:
    """A web page whose own name has been pointed at loopback could otherwise read all that an open server has."""
    if not is_loopback(_PORT.sub("", host.decode("latin-1"))):
        raise HTTPError(
            403,
            "A server that has no tokens answers only to localhost and loopback addresses. To reach it by another "
            "name or through a proxy, create a token with `fulmen token create NAME`, or serve with --insecure.",
        )


class _KnownToken(NamedTuple):
    name: str
    digest: bytes
    scopes: frozenset[str]


class TokenCache:
    """The tokens as this replica last read them, so that no request waits for the registry or fails with it."""

    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._settings, self._registry = settings, registry
        #: Once true, it stays true, even if all tokens are deleted.
        self.requires_token = not (is_loopback(settings.host) or settings.insecure)
        self._tokens: dict[bytes, _KnownToken] = {}
        self._registered: list[TokenRecord] = []
        self._refreshing = threading.Lock()
        self.refresh()

    def refresh(self) -> None:
        with self._refreshing:
            registered = in_registry(self._registry)
            # A registry whose file has gone reads as empty. That counts as an outage, and the old tokens stay.
            if registered or not self._registered or self._registry.exists():
                self._registered = registered
            records = [*self._registered, *in_settings(self._settings)]
            tokens = (
                _KnownToken(record.name, bytes.fromhex(record.digest), scopes_of(record))
                for record in records
                if not record.revoked_at
            )
            self._tokens = {token.digest[:_TOKEN_INDEX_BYTES]: token for token in tokens}
            self.requires_token = self.requires_token or bool(records)

    def authorize(self, authorization: bytes, scope: str) -> str:
        """The name of the token in an Authorization header. Raises unless that token has the scope."""
        scheme, _, secret = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            cause = 'This server requires a token. Send the header "Authorization: Bearer TOKEN".'
            raise HTTPError(401, cause, {"WWW-Authenticate": "Bearer"})
        digest = digest_of(secret.strip())
        # The timing of this lookup can reveal only a part of the hash, which says nothing about the token.
        token = self._tokens.get(digest[:_TOKEN_INDEX_BYTES])
        if token is None or not hmac.compare_digest(token.digest, digest):
            raise HTTPError(
                401, "The token is unknown or revoked.", {"WWW-Authenticate": 'Bearer error="invalid_token"'}
            )
        if scope not in token.scopes:
            challenge = {"WWW-Authenticate": f'Bearer error="insufficient_scope", scope="{scope}"'}
            raise HTTPError(403, f'The token "{token.name}" lacks the {scope} scope.', challenge)
        return token.name


class MemoryQuota:
    """Bounds the bytes that all requests together hold for one purpose. `contents` and `setting` go into its error."""

    def __init__(self, max_bytes: int, contents: str, setting: str) -> None:
        self._max_bytes, self._contents, self._setting = max_bytes, contents, setting
        self._bytes = 0
        #: The oldest request comes first.
        self._held: dict[RequestContext, int] = {}

    def hold(self, context: RequestContext, size: int) -> None:
        if self._bytes + size > self._max_bytes:
            self._make_room(context, size)
        self._bytes += size
        self._held[context] = self._held.get(context, 0) + size

    def release(self, context: RequestContext) -> None:
        self._bytes -= self._held.pop(context, 0)

    def _make_room(self, context: RequestContext, size: int) -> None:
        """Aborts slow transfers, the oldest first. Raises instead if aborting them all would not free enough."""
        load = f"{self._bytes >> 20:,} MB of {self._contents}"
        # A request that is alone always fits. Otherwise it would be told to try again for ever.
        target = max(self._max_bytes - size, self._held.get(context, 0))
        since = time.monotonic() - _SLOW_TRANSFER_SECONDS
        slow = [other for other in self._held if other.transfer_began <= since and other is not context]
        if self._bytes - sum(self._held[other] for other in slow) > target:
            raise _overloaded(load, self._setting)
        for other in slow:
            if self._bytes > target:
                self.release(other)
                other.abort(_overloaded(load, self._setting))


class Admission:
    """The load that a replica holds: requests, their bodies, and unsent answers. Use it on the event loop only."""

    def __init__(self, settings: Settings) -> None:
        self.requests = 0
        self.bodies = MemoryQuota(settings.max_pending_megabytes << 20, "bodies", "max_pending_megabytes")
        self.answers = MemoryQuota(
            _MAX_ANSWERS_IN_TRANSFER * settings.max_answer_megabytes << 20, "unsent answers", "max_answer_megabytes"
        )
        self._max_requests = settings.max_pending_requests
        self._last_left = 0.0

    def enter(self) -> bool:
        """Counts a request, or refuses it. Returns whether other requests may be waiting in the event loop."""
        if self.requests >= self._max_requests:
            raise _overloaded(f"{self.requests:,} requests", "max_pending_requests")
        self.requests += 1
        return self.requests > 1 or time.perf_counter() - self._last_left < _BACK_TO_BACK_SECONDS

    def leave(self) -> None:
        self.requests -= 1
        self._last_left = time.perf_counter()


class Middleware:
    """The ASGI app of a replica.

    It hands `POST /v1/features` and `/v1/features/batch` straight to `features`, telling it whether it has a batch, and
    likewise to `predict` and `rows`. FastAPI's layers would cost as much as the work. All else goes on to `routes`.
    """

    def __init__(
        self,
        routes: ASGIApp,
        features: Callable[[RequestContext, bool], Awaitable[Response]],
        predict: Callable[[str, RequestContext], Awaitable[Response]],
        rows: Callable[[str, RequestContext], Awaitable[Response]],
        *,
        replica_name: str,
        settings: Settings,
        tokens: TokenCache,
        admission: Admission,
        metrics: Metrics,
    ) -> None:
        self._routes, self._features, self._predict, self._rows = routes, features, predict, rows
        self._settings, self._tokens, self._admission, self._metrics = settings, tokens, admission, metrics
        self._replica_header = (b"fulmen-replica", replica_name.encode())
        self._last_logged: dict[int, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._routes(scope, receive, send)
            return
        started, context, failure = time.perf_counter(), RequestContext(dict(scope["headers"])), None
        policy = _POLICIES.get(scope["path"]) or _policy_of(scope)
        send = partial(self._send, context, send)
        try:
            if policy.scope is not None and self._tokens.requires_token:
                context.token_name = self._tokens.authorize(context.headers.get(b"authorization", b""), policy.scope)
            elif policy.scope is not None and not self._settings.insecure:
                _require_loopback_name(context.headers.get(b"host", b"localhost"))
            if policy.timeout_setting is None:
                await self._routes(scope, receive, send)
            else:
                await self._answer_in_time(policy, policy.timeout_setting, context, scope, receive, send)
        except ClientDisconnect:
            context.status = _CLIENT_CLOSED
        except FulmenError as error:
            failure = error
        except Exception as error:
            _logger.exception("%s %r failed.", scope["method"], scope["path"])
            failure = HTTPError(500, f"The server failed with {type(error).__name__}. Its log has the details.")
        if failure is not None and context.status is None:
            await error_response(failure)(scope, receive, send)
        status, seconds = context.status or _CLIENT_CLOSED, time.perf_counter() - started
        self._metrics.count_request(policy.label, status, seconds)
        if self._settings.access_log or (status >= 500 and self._is_time_to_log(status)):
            _log(scope, context, status, seconds, failure)

    async def _answer_in_time(
        self, policy: _Policy, setting: str, context: RequestContext, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """One timer checks both the deadline and stalled transfers.

        With `asyncio.timeout`, which has to be rescheduled once the body has arrived, a request for 20,000 features
        takes 3 to 8% more CPU time.
        """
        seconds = getattr(self._settings, setting)
        context.deadline = time.monotonic() + seconds
        context.task = task = asyncio.current_task()
        assert task is not None
        first_check = min(seconds, self._settings.receive_timeout)
        context.timer = task.get_loop().call_later(first_check, self._check_time, setting, context)
        try:
            await self._answer(policy, context, scope, receive, send)
        except asyncio.CancelledError:
            # A cancellation from outside, as when the server stops, is passed on.
            if context.aborted_with is None or task.uncancel():
                raise
            raise context.aborted_with from None
        finally:
            context.timer.cancel()
            self._admission.bodies.release(context)

    def _check_time(self, setting: str, context: RequestContext) -> None:
        now, silence = time.monotonic(), self._settings.receive_timeout
        if now >= context.deadline:
            limit = f"the server's {setting} of {getattr(self._settings, setting):g} s"
            if context.body is None:
                context.abort(HTTPError(408, f"The body did not arrive within {limit}.", _CLOSE))
            else:
                context.abort(HTTPError(504, f"There was no answer within {limit}.{context.timeout_advice}"))
        elif now >= context.transfer_moved + silence:
            cause = f"The body stalled for the server's receive_timeout of {silence:g} s."
            context.abort(HTTPError(408, cause, _CLOSE))
        else:
            next_check = min(context.deadline, min(context.transfer_moved, now) + silence) - now
            context.timer = asyncio.get_running_loop().call_later(next_check, self._check_time, setting, context)

    async def _answer(
        self, policy: _Policy, context: RequestContext, scope: Scope, receive: Receive, send: Send
    ) -> None:
        # No public route takes a body, and a caller without a token must not be able to fill the replica's memory.
        has_body = scope["method"] == "POST" and policy.scope is not None
        context.body = await self._read_body(policy, context, receive) if has_body else b""
        others_may_wait = self._admission.enter()
        try:
            if others_may_wait:
                # Requests that wait in the event loop are counted as load only once they get a turn.
                await asyncio.sleep(0)
            if has_body and (policy is _FEATURES or policy is _BATCH):
                response = await self._features(context, policy is _BATCH)
            elif has_body and policy is _PREDICT and (path := _PREDICT_PATH.fullmatch(scope["path"])):
                response = await self._predict(path[1], context)
            elif has_body and policy is _ROWS and (path := _ROWS_PATH.fullmatch(scope["path"])):
                response = await self._rows(path[1], context)
            else:
                scope[CONTEXT] = context
                await self._routes(scope, receive, send)
                return
        finally:
            self._admission.leave()
        if len(response.body) > _SEND_CHUNK_BYTES:
            await self._send_in_chunks(context, response, send)
        else:
            await send(_start_of(response))
            await send({"type": "http.response.body", "body": bytes(response.body)})

    async def _read_body(self, policy: _Policy, context: RequestContext, receive: Receive) -> bytes:
        encoding = context.headers.get(b"content-encoding", b"identity").lower()
        if encoding != b"identity" and (encoding, policy) != (b"gzip", _ROWS):
            raise HTTPError(415, "The only Content-Encoding that the server takes is gzip, and only for rows.")
        megabytes = self._settings.max_body_megabytes
        declared = context.headers.get(b"content-length", b"")
        if declared.isdigit() and float(declared) > megabytes << 20:
            raise over_limit(f"The body has {float(declared) / 2**20:,.1f} MB", "max_body_megabytes", megabytes)
        chunks, size = [], 0
        context.begin_transfer()
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk = message.get("body", b"")
            size += len(chunk)
            if size > megabytes << 20:
                raise over_limit(f"The body has over {megabytes:,} MB", "max_body_megabytes", megabytes)
            self._admission.bodies.hold(context, len(chunk))
            chunks.append(chunk)
            if not message.get("more_body"):
                context.end_transfer()
                return b"".join(chunks)
            context.transfer_moved = time.monotonic()

    async def _send_in_chunks(self, context: RequestContext, response: Response, send: Send) -> None:
        """Given a whole answer, the server would buffer it until the caller reads it. With chunks, `send` waits."""
        body = response.body
        self._admission.answers.hold(context, len(body))
        # An answer that is being read is not cut short. Each chunk has its own time-out instead.
        context.deadline = math.inf
        try:
            await send(_start_of(response))
            for start in range(0, len(body), _SEND_CHUNK_BYTES):
                stop = start + _SEND_CHUNK_BYTES
                chunk = bytes(body[start:stop])
                context.begin_transfer()
                await send({"type": "http.response.body", "body": chunk, "more_body": stop < len(body)})
        finally:
            self._admission.answers.release(context)

    def _send(self, context: RequestContext, send: Send, message: Message) -> Awaitable[None]:
        """Records the status of an answer, and adds the replica's name to its headers."""
        if message["type"] == "http.response.start":
            context.status = message["status"]
            message["headers"] = [*message.get("headers", ()), self._replica_header]
        return send(message)

    def _is_time_to_log(self, status: int) -> bool:
        """Limits how often each status is logged, since a line for every refusal would deepen an overload."""
        now = time.monotonic()
        if now < self._last_logged.get(status, -math.inf) + _SECONDS_BETWEEN_LOGGED_ERRORS:
            return False
        self._last_logged[status] = now
        return True


class HeaderTimeoutProtocol(HttpToolsProtocol):
    """Adds a time-out to uvicorn's protocol, which would wait for ever for a request's headers."""

    def __init__(self, receive_timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._receive_timeout = receive_timeout
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_waiting()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # Any byte cancels uvicorn's timer for an idle connection, so ours takes over if the headers are incomplete.
        if self._timer is None and self.cycle is not None and self.cycle.response_complete:
            self._start_waiting()

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _start_waiting(self) -> None:
        self._timer = self.loop.call_later(self._receive_timeout, self._time_out)

    def _stop_waiting(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _time_out(self) -> None:
        cause = f"The headers did not arrive within the server's receive_timeout of {self._receive_timeout:g} s."
        response = error_response(HTTPError(408, cause, _CLOSE))
        headers = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
        self.transport.write(b"HTTP/1.1 408 Request Timeout\r\n%b\r\n%b" % (headers, bytes(response.body)))
        self.transport.close()


def _policy_of(scope: Scope) -> _Policy:
    """A path that is not listed needs the read scope, so that a new route is never public by mistake."""
    path, root = scope["path"], scope.get("root_path")
    # Starlette's router strips the prefix in the same way.
    if root and path.startswith(root + "/"):
        path = path[len(root) :]
    if policy := _POLICIES.get(path):
        return policy
    if _PREDICT_PATH.fullmatch(path):
        return _PREDICT
    if path.startswith("/v1/sources/"):
        return _ROWS
    if path.startswith("/v1/tokens"):
        return _Policy(OTHER, ADMIN)
    return _PUBLIC if path.startswith(("/docs/static/", "/console/")) else _Policy(OTHER, READ)


def _start_of(response: Response) -> Message:
    return {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}


def _overloaded(load: str, setting: str) -> HTTPError:
    return HTTPError(
        503, f"The replica is overloaded: it holds {load}, all that its {setting} allows. Try again shortly."
    )


def _log(scope: Scope, context: RequestContext, status: int, seconds: float, failure: FulmenError | None) -> None:
    fields = {
        "method": scope["method"],
        "path": scope["path"],
        "status": status,
        "milliseconds": round(seconds * 1000, 3),
        "token_name": context.token_name,
        "request_id": context.header("X-Request-Id"),
        # The cause of a 4xx may quote the caller's data.
        "cause": str(failure) if failure and status >= 500 else None,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    _logger.log(logging.WARNING if status >= 500 else logging.INFO, "request", extra={"fields": given})
