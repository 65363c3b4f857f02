"""The work that a running server or a long-lived engine does by itself."""

import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fulmen.errors import FulmenError
from fulmen.platform.children import ForkLock
from fulmen.platform.eventlog import Contents, compaction
from fulmen.platform.eventlog.reshaping import lags_behind
from fulmen.platform.maintenance.tidying import conform, registered_sources, tidy
from fulmen.platform.online.levelling import is_level
from fulmen.platform.online.state import State
from fulmen.platform.source import Source

if TYPE_CHECKING:
    from fulmen.platform.maintenance.sync_process import SyncProcess
    from fulmen.platform.stores import Stores

LOOK_SECONDS = 1.0
TIDY_SECONDS = 10.0

#: Retention moves on even where nothing is ingested.
_IDLE_TIDY_SECONDS = 600
_SWEEP_SECONDS = 3600
_LONGEST_PAUSE_SECONDS = 15

_logger = logging.getLogger("fulmen.storage")

_looking = ForkLock()


def keep_level(stores: "Stores", stop: threading.Event, *, tidies: Callable[[], bool] = lambda: True) -> None:
    """Until `stop`: finishes what dead writers left, rebuilds a lost online store, compacts and purges.

    It never raises, and any number of processes may run it. A fork waits for that work, so this is for Fulmen's own
    processes, which never fork.
    """
    _Keeper(stores, tidies, None).run(stop)


def keep_level_for(owner: object, stores: "Stores") -> None:
    """In a thread, for as long as `owner` lives. It removes nothing, and leaves all writing to a child process."""
    # That module is also the child's program, so importing this package must not import it.
    from fulmen.platform.maintenance.sync_process import SyncProcess

    stop = threading.Event()
    keeper = _Keeper(stores, lambda: False, SyncProcess(stores.settings))
    threading.Thread(target=keeper.run, args=(stop,), name="fulmen-keep-level", daemon=True).start()
    weakref.finalize(owner, stop.set)


class _Keeper:
    def __init__(self, stores: "Stores", tidies: Callable[[], bool], process: "SyncProcess | None") -> None:
        self._stores, self._tidies, self._process = stores, tidies, process
        #: Of the sources that were behind at the last look.
        self._behind: dict[str, State | None] = {}
        self._tidied: dict[str, Contents] = {}
        self._tidied_at = self._swept_at = -math.inf
        self._faults: set[str] = set()
        self._told: set[str] = set()

    def run(self, stop: threading.Event) -> None:
        pause = LOOK_SECONDS
        while not stop.wait(pause):
            start = time.monotonic()
            self._look()
            # What fails slowly, as a large batch does on a full disk, is not tried again at once.
            spent = time.monotonic() - start if self._faults else 0
            pause = LOOK_SECONDS + min(spent, _LONGEST_PAUSE_SECONDS)
            if self._process is not None:
                self._process.close_if_idle()
        if self._process is not None:
            self._process.close()

    def _look(self) -> None:
        self._told, self._faults = self._faults, set()
        with self._surviving():
            self._stores.refresh_staleness()
            with _looking:
                sources = registered_sources(self._stores)
                stored = self._stores.log.all_contents() if sources else {}
            for source in sources.values():
                with self._surviving():
                    if self._is_stuck(source, stored.get(source.name)):
                        self._sync(source)
            if self._tidies() and stored:
                with _looking:
                    self._tidy(sources, stored)
        if self._told and not self._faults:
            _logger.warning("The stores are kept level again.")

    def _is_stuck(self, source: Source, contents: Contents | None) -> bool:
        """A live writer catches up by itself, away from the requests, so it gets one look's time to show progress."""
        name = source.name
        with _looking:
            state = self._stores.online.state(name)
        if is_level(state, contents, source) and not lags_behind(contents, source):
            self._behind.pop(name, None)
            return False
        is_stuck = name in self._behind and self._behind[name] == state
        self._behind[name] = state
        return is_stuck

    def _sync(self, source: Source) -> None:
        if self._process is not None:
            self._process.sync(source)
            return
        with _looking:
            conform(self._stores, [source])
            self._stores.online.catch_up(self._stores.log, [source])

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
            if str(error) not in self._told | self._faults:
                is_foreseen = isinstance(error, FulmenError)
                _logger.warning("The stores cannot be kept level for now. %s", error, exc_info=not is_foreseen)
            self._faults.add(str(error))
