"""Bounds the work that a replica holds, so that overload is refused at once instead of making every answer late."""

import time

from fulmen.platform.settings import Settings
from fulmen.serve.api.call import Call
from fulmen.serve.api.refusals import Refusal

_BACK_TO_BACK_SECONDS = 0.0001


class Admission:
    """Used on the event loop alone."""

    def __init__(self, settings: Settings) -> None:
        self.requests = 0
        self._bytes = 0
        self._most_requests = settings.max_pending_requests
        self._most_bytes = settings.max_pending_megabytes << 20
        self._last_left = 0.0

    def enter(self) -> bool:
        """Whether others may be waiting in the event loop, where they are not counted until this one gives way."""
        if self.requests >= self._most_requests:
            raise _overloaded(f"{self.requests:,} requests", "max_pending_requests")
        self.requests += 1
        return self.requests > 1 or time.perf_counter() - self._last_left < _BACK_TO_BACK_SECONDS

    def hold(self, call: Call, size: int) -> None:
        # One that is alone always fits, or it would be told to try again for ever.
        if self._bytes + size > self._most_bytes and self._bytes > call.held_bytes:
            raise _overloaded(f"{self._bytes >> 20:,} MB of bodies", "max_pending_megabytes")
        self._bytes += size
        call.held_bytes += size

    def leave(self, held: int) -> None:
        self.requests -= 1
        self._bytes -= held
        self._last_left = time.perf_counter()


def _overloaded(load: str, setting: str) -> Refusal:
    return Refusal(503, f"The replica is overloaded: it holds {load}, which is its {setting}. Try again shortly.")
