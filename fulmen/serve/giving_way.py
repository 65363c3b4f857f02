"""Long work in a thread of a replica, done so that requests hardly notice it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCH_SECONDS = 0.0002

_lock = threading.Lock()
#: For each block that is running, the interval from before any of them.
_before: list[float] = []


@contextmanager
def giving_way() -> Iterator[None]:
    """A request lets go of the GIL at each of its steps, and would wait 5 ms each time to win it back."""
    with _lock:
        _before.append(_before[0] if _before else sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        with _lock:
            before = _before.pop()
            if not _before:
                sys.setswitchinterval(before)
