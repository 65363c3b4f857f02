"""Bounds the work that a replica holds, so that overload is refused at once instead of making every answer late.

A caller that stalls must not use up what others need. So a request counts only once its body has arrived, and a slow
transfer loses its memory when another request needs it.
"""

import time

from fulmen.platform.settings import Settings
from fulmen.serve.api.call import Call
from fulmen.serve.api.refusals import Refusal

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
        self._held: dict[Call, int] = {}

    def hold(self, call: Call, size: int) -> None:
        if self._bytes + size > self._max_bytes:
            self._make_room(call, size)
        self._bytes += size
        self._held[call] = self._held.get(call, 0) + size

    def release(self, call: Call) -> None:
        self._bytes -= self._held.pop(call, 0)

    def _make_room(self, call: Call, size: int) -> None:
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


def _overloaded(load: str, setting: str) -> Refusal:
    return Refusal(
        503, f"The replica is overloaded: it holds {load}, all that its {setting} allows. Try again shortly."
    )
