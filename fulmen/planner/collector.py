"""Keeping the garbage collector out of bulk work."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

#: One token for each block that has switched the collector off.
_pauses: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Building makes many objects and no cycles, so each collection would walk the whole heap for nothing.

    Only a block that will switch the collector on again switches it off, so no order of threads leaves it off.
    """
    if not gc.isenabled():
        yield
        return
    _pauses.add(token := object())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pauses.discard(token)


def _end_pauses() -> None:
    """A forked child lacks the thread that would have ended the pause."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_end_pauses)
