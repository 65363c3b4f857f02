"""Carries a request's deadline to a store that waits on the network."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


@contextmanager
def reading_until(deadline: float) -> Iterator[None]:
    """In this thread, what a store has not answered when `time.monotonic()` passes the deadline is not ready."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return _deadline.get() - time.monotonic()
