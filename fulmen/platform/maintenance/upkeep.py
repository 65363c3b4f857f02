"""The work that a running server or a long-lived engine does by itself."""

import atexit
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from fulmen.errors import FulmenError
from fulmen.platform.eventlog import Contents, compaction
from fulmen.platform.eventlog.reshaping import lags_behind
from fulmen.platform.maintenance.tidying import conform, registered_sources, tidy
from fulmen.platform.online.levelling import is_level
from fulmen.platform.online.state import State
from fulmen.platform.source import Source

if TYPE_CHECKING:
    from fulmen.platform.stores import Stores

LOOK_SECONDS = 1.0
TIDY_SECONDS = 10.0

#: Retention moves on even where nothing is ingested.
_IDLE_TIDY_SECONDS = 600
_SWEEP_SECONDS = 3600
_LONGEST_PAUSE_SECONDS = 15
_EXIT_WAIT_SECONDS = 5

_logger = logging.getLogger("fulmen.storage")

# A forked child must not inherit the locks that a look holds, since no thread of its own would release them. Nor may
# Python go down around a thread that is inside Arrow or LMDB.
_looking = threading.RLock()
atexit.register(lambda: _looking.acquire(timeout=_EXIT_WAIT_SECONDS))


def _renew_lock() -> None:
    global _looking
    _looking = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _looking.acquire(), after_in_parent=lambda: _looking.release(), after_in_child=_renew_lock
    )


def keep_level(stores: "Stores", stop: threading.Event, *, tidies: Callable[[], bool] = lambda: True) -> None:
    """Until `stop`: finishes what dead writers left, rebuilds a lost online store, compacts and purges.

    It never raises, and any number of processes may run it.
    """
    keeper = _Keeper(stores, tidies)
    pause = LOOK_SECONDS
    while not stop.wait(pause):
        start = time.monotonic()
        with _looking:
            keeper.look()
        # What fails slowly, as a large batch does on a full disk, is not tried again at once.
        spent = time.monotonic() - start if keeper.faults else 0
        pause = LOOK_SECONDS + min(spent, _LONGEST_PAUSE_SECONDS)


def keep_level_for(owner: object, stores: "Stores") -> None:
    """In a thread, for as long as `owner` lives. It removes nothing."""
    stop = threading.Event()
    keep = partial(keep_level, stores, stop, tidies=lambda: False)
    threading.Thread(target=keep, name="fulmen-keep-level", daemon=True).start()
    weakref.finalize(owner, stop.set)


class _Keeper:
    def __init__(self, stores: "Stores", tidies: Callable[[], bool]) -> None:
        self._stores, self._tidies = stores, tidies
        #: Of the sources that were behind at the last look.
        self._behind: dict[str, State | None] = {}
        self._tidied: dict[str, Contents] = {}
        self._tidied_at = self._swept_at = -math.inf
        self.faults: set[str] = set()
        self._told: set[str] = set()

    def look(self) -> None:
        self._told, self.faults = self.faults, set()
        with self._surviving():
            sources = registered_sources(self._stores)
            stored = self._stores.log.all_contents() if sources else {}
            for source in sources.values():
                with self._surviving():
                    self._level(source, stored.get(source.name))
            if self._tidies() and stored:
                self._tidy(sources, stored)
        if self._told and not self.faults:
            _logger.warning("The stores are kept level again.")

    def _level(self, source: Source, contents: Contents | None) -> None:
        stores, name = self._stores, source.name
        state = stores.online.state(name)
        if is_level(state, contents, source) and not lags_behind(contents, source):
            self._behind.pop(name, None)
        # A live writer does this work itself, away from the requests, so it gets one look's time to show progress.
        elif name in self._behind and self._behind[name] == state:
            conform(stores, [source])
            stores.online.catch_up(stores.log, [source])
        else:
            self._behind[name] = state

    def _tidy(self, sources: dict[str, Source], stored: dict[str, Contents]) -> None:
        now, log = time.monotonic(), self._stores.log
        is_due = now - self._tidied_at > (_IDLE_TIDY_SECONDS if stored == self._tidied else TIDY_SECONDS)
        if not (is_due and compaction.claim_maintenance(log, TIDY_SECONDS)):
            return
        self._tidied, self._tidied_at = stored, now
        for name in sorted(sources.keys() & stored.keys()):
            with self._surviving():
                # Read again, since rows are about to go by its retention.
                tidy(self._stores, registered_sources(self._stores)[name], fully=False)
        compaction.forget_expired_receipts(log)
        if now - self._swept_at > _SWEEP_SECONDS:
            self._swept_at = now
            compaction.remove_orphans(log)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if str(error) not in self._told | self.faults:
                is_foreseen = isinstance(error, FulmenError)
                _logger.warning("The stores cannot be kept level for now. %s", error, exc_info=not is_foreseen)
            self.faults.add(str(error))
