"""Which requests a replica takes: their tokens, and the load that it can hold."""

import asyncio
import hmac
import logging
import math
import threading
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fulmen.errors import InputError
from fulmen.platform.auth import digest_of, in_registry, in_settings, scopes_of
from fulmen.platform.registry.database import Registry
from fulmen.platform.registry.transactions import TokenRecord
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores
from fulmen.serve.addresses import is_loopback
from fulmen.serve.schemas import HTTPError

# One HTTP request, as `Front` hands it to a route.

#: Where a route finds its `RequestContext` in the ASGI scope.
CALL = "fulmen.call"


@dataclass(slots=True, eq=False)
class RequestContext:
    #: By their names in lower case.
    headers: dict[bytes, bytes] = field(repr=False)
    #: None until it has been read.
    body: bytes | None = field(default=None, repr=False)
    #: The name of its token.
    holder: str | None = None
    #: What its route adds to the answer if the deadline passes.
    if_late: str = ""
    #: On the monotonic clock, as the next two are.
    deadline: float = math.inf
    #: While its body is being received or a piece of its answer sent: when that began, and when it last moved.
    transfer_began: float = math.inf
    transfer_moved: float = math.inf
    #: The task that answers it, and the timer that checks its time limits.
    task: "asyncio.Task[Any] | None" = None
    alarm: asyncio.TimerHandle | None = None
    #: Why its task was cancelled.
    aborted: HTTPError | None = None
    #: Set once the answer has begun.
    status: int | None = None

    def header(self, name: str) -> str | None:
        value = self.headers.get(name.lower().encode())
        return None if value is None else value.decode("latin-1")

    def begin_transfer(self) -> None:
        self.transfer_began = self.transfer_moved = time.monotonic()

    def end_transfer(self) -> None:
        self.transfer_began = self.transfer_moved = math.inf

    def abort(self, refusal: HTTPError) -> None:
        if self.task is not None and self.aborted is None:
            self.aborted = refusal
            self.task.cancel()


# Who may do what over HTTP.

_SECONDS_BETWEEN_POLLS = 0.5
_INDEX_BYTES = 8

_logger = logging.getLogger("fulmen.access")


def refuse_open_host(settings: Settings) -> None:
    """Raises if a server with these settings would face the network without a token."""
    if is_loopback(settings.host) or settings.insecure or settings.token_hashes:
        return
    if all(record.revoked_at is not None for record in in_registry(Stores(settings).registry)):
        raise InputError(
            f"Other machines can reach {settings.host}, and the project has no token, so anyone could read features "
            "and send rows. Create one with `fulmen token create NAME`, or serve all the same with --insecure."
        )


class _Holder(NamedTuple):
    name: str
    digest: bytes
    scopes: frozenset[str]


class Access:
    """The tokens as this replica last read them. No request waits for the registry, or fails with it."""

    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._settings, self._registry = settings, registry
        #: Never goes back to false, whatever becomes of the tokens or the registry.
        self.requires_token = not (is_loopback(settings.host) or settings.insecure)
        self._holders: dict[bytes, _Holder] = {}
        self._registered: list[TokenRecord] = []
        self._reading = threading.Lock()
        self.refresh()

    def keep_refreshing(self, stop: threading.Event) -> None:
        is_reported = False
        while not stop.wait(_SECONDS_BETWEEN_POLLS):
            try:
                self.refresh()
                is_reported = False
            except Exception as error:
                if not is_reported:
                    _logger.error("The tokens stay as they were last read: %s", error)
                is_reported = True

    def refresh(self) -> None:
        with self._reading:
            registered = in_registry(self._registry)
            # A registry whose file has gone reads as empty, and counts as down.
            if registered or not self._registered or self._registry.exists():
                self._registered = registered
            records = [*self._registered, *in_settings(self._settings)]
            holders = (
                _Holder(one.name, bytes.fromhex(one.digest), scopes_of(one)) for one in records if not one.revoked_at
            )
            self._holders = {holder.digest[:_INDEX_BYTES]: holder for holder in holders}
            self.requires_token = self.requires_token or bool(records)

    def admit(self, authorization: bytes, scope: str) -> str:
        """The name of the header's token, if that has the scope."""
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            cause = 'This server requires a token. Send the header "Authorization: Bearer TOKEN".'
            raise HTTPError(401, cause, {"WWW-Authenticate": "Bearer"})
        digest = digest_of(token.strip())
        # The lookup's time can tell only of a part of the hash, which says nothing of the token.
        holder = self._holders.get(digest[:_INDEX_BYTES])
        if holder is None or not hmac.compare_digest(holder.digest, digest):
            raise HTTPError(
                401, "The token is unknown or revoked.", {"WWW-Authenticate": 'Bearer error="invalid_token"'}
            )
        if scope not in holder.scopes:
            challenge = {"WWW-Authenticate": f'Bearer error="insufficient_scope", scope="{scope}"'}
            raise HTTPError(403, f'The token "{holder.name}" lacks the {scope} scope.', challenge)
        return holder.name


# Bounds the work that a replica holds, so that overload is refused at once instead of making every answer late.
#
# A caller that stalls must not use up what others need. So a request counts only once its body has arrived, and a slow
# transfer loses its memory when another request needs it.

_BACK_TO_BACK_SECONDS = 0.0001
_SLOW_TRANSFER_SECONDS = 1
#: How many answers of the largest size may be on their way to callers.
_ANSWERS_IN_TRANSFER = 2


class MemoryAllowance:
    """The bytes that calls hold for one purpose."""

    def __init__(self, max_bytes: int, contents: str, setting: str) -> None:
        self._max_bytes, self._contents, self._setting = max_bytes, contents, setting
        self._bytes = 0
        #: The oldest call first.
        self._held: dict[RequestContext, int] = {}

    def hold(self, call: RequestContext, size: int) -> None:
        if self._bytes + size > self._max_bytes:
            self._make_room(call, size)
        self._bytes += size
        self._held[call] = self._held.get(call, 0) + size

    def release(self, call: RequestContext) -> None:
        self._bytes -= self._held.pop(call, 0)

    def _make_room(self, call: RequestContext, size: int) -> None:
        refusal = f"{self._bytes >> 20:,} MB of {self._contents}", self._setting
        # One that is alone always fits, or it would be told to try again for ever.
        room = max(self._max_bytes - size, self._held.get(call, 0))
        since = time.monotonic() - _SLOW_TRANSFER_SECONDS
        slow = [other for other in self._held if other.transfer_began <= since and other is not call]
        if self._bytes - sum(self._held[other] for other in slow) > room:
            raise _overloaded(*refusal)
        for other in slow:
            if self._bytes > room:
                self.release(other)
                other.abort(_overloaded(*refusal))


class Admission:
    """Used on the event loop alone."""

    def __init__(self, settings: Settings) -> None:
        self.requests = 0
        self.bodies = MemoryAllowance(settings.max_pending_megabytes << 20, "bodies", "max_pending_megabytes")
        self.answers = MemoryAllowance(
            _ANSWERS_IN_TRANSFER * settings.max_answer_megabytes << 20, "unsent answers", "max_answer_megabytes"
        )
        self._most_requests = settings.max_pending_requests
        self._last_left = 0.0

    def enter(self) -> bool:
        """Whether others may be waiting in the event loop, where they are not counted until this one gives way."""
        if self.requests >= self._most_requests:
            raise _overloaded(f"{self.requests:,} requests", "max_pending_requests")
        self.requests += 1
        return self.requests > 1 or time.perf_counter() - self._last_left < _BACK_TO_BACK_SECONDS

    def leave(self) -> None:
        self.requests -= 1
        self._last_left = time.perf_counter()


def _overloaded(load: str, setting: str) -> HTTPError:
    return HTTPError(
        503, f"The replica is overloaded: it holds {load}, all that its {setting} allows. Try again shortly."
    )
