"""The background tasks of a running server or a long-lived engine."""

import logging
import math
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fulmen.errors import FulmenError, StorageError
from fulmen.platform.eventlog import compaction
from fulmen.platform.eventlog.compaction import lags_behind
from fulmen.platform.eventlog.records import Contents
from fulmen.platform.maintenance import apply_schema_change, registered_sources, tidy
from fulmen.platform.online.store import SourceState
from fulmen.platform.online.sync import is_synced
from fulmen.platform.runtime.process import Channel, ChildExitedError, ChildProcess
from fulmen.platform.runtime.threads import ForkLock
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores

# The work that a running server or a long-lived engine does by itself.

LOOK_SECONDS = 1.0
TIDY_SECONDS = 10.0

#: Retention moves on even where nothing is ingested.
_IDLE_TIDY_SECONDS = 600
_SWEEP_SECONDS = 3600
_LONGEST_PAUSE_SECONDS = 15

_logger = logging.getLogger("fulmen.storage")

_looking = ForkLock()


def run_background_tasks(stores: "Stores", stop: threading.Event, *, tidies: Callable[[], bool] = lambda: True) -> None:
    """Until `stop`: finishes what dead writers left, rebuilds a lost online store, compacts and purges.

    It never raises, and any number of processes may run it. A fork waits for that work, so this is for Fulmen's own
    processes, which never fork.
    """
    _BackgroundTasks(stores, tidies, None).run(stop)


def keep_level_for(owner: object, stores: "Stores") -> None:
    """In a thread, for as long as `owner` lives. It removes nothing, and leaves all writing to a child process."""

    stop = threading.Event()
    keeper = _BackgroundTasks(stores, lambda: False, SyncProcess(stores.settings))
    threading.Thread(target=keeper.run, args=(stop,), name="fulmen-keep-level", daemon=True).start()
    weakref.finalize(owner, stop.set)


class _BackgroundTasks:
    def __init__(self, stores: "Stores", tidies: Callable[[], bool], process: "SyncProcess | None") -> None:
        self._stores, self._tidies, self._process = stores, tidies, process
        #: Of the sources that were behind at the last look.
        self._behind: dict[str, SourceState | None] = {}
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
        if is_synced(state, contents, source) and not lags_behind(contents, source):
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
            apply_schema_change(self._stores, [source])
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


# Applies what the online store lacks in a child process, for an engine that lives in its user's program.
#
# That program may fork or exit at any moment. A thread in the middle of a rebuild holds locks in Python, LMDB, SQLite
# and Numba, so the fork would have to wait for the whole rebuild, or leave its child with locks that nobody releases.

IDLE_SECONDS = 60.0


class SyncProcess:
    """For one thread. The process starts on first use, and stays a while, since more work tends to follow."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._child: ChildProcess | None = None
        self._used_at = 0.0

    def sync(self, source: Source) -> None:
        if self._child is None:
            self._child = ChildProcess(f"{__name__}:_sync_on_demand", self._settings)
        try:
            self._child.send(source)
            failure = self._child.receive()
        except ChildExitedError as ending:
            self.close()
            failure = f"The process that updates the online store {ending}."
        self._used_at = time.monotonic()
        if failure is not None:
            raise StorageError(failure)

    def close_if_idle(self) -> None:
        if time.monotonic() > self._used_at + IDLE_SECONDS:
            self.close()

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None


def _sync_on_demand(channel: Channel, settings: Settings) -> None:
    stores = Stores(settings)
    while True:
        source, failure = channel.receive(), None
        try:
            apply_schema_change(stores, [source])
            stores.online.catch_up(stores.log, [source])
        except Exception as error:
            failure = str(error) if isinstance(error, FulmenError) else traceback.format_exc()
        channel.send(failure)
