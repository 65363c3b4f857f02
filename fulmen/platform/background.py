"""The background tasks of a running server or a long-lived engine.

About once a second they read the manifest for `max_staleness`, and sync each source whose online store is behind and
has no live writer. Of the sources that have not changed, they check only a few each time. They see to it that a scrub
that is due has a process. A server's tasks also compact and purge, and flush the online store once its writers
pause. Any number of processes may run them at once.
"""

import logging
import math
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Self

from fulmen.errors import FulmenError, StorageError
from fulmen.platform.eventlog import compaction
from fulmen.platform.eventlog.compaction import lags_behind
from fulmen.platform.eventlog.manifest import Contents
from fulmen.platform.maintenance import compact_source
from fulmen.platform.online.store import SourceState
from fulmen.platform.online.sync import is_synced
from fulmen.platform.runtime.process import Channel, ChildExitedError, ChildProcess
from fulmen.platform.runtime.threads import ForkLock, Periodic
from fulmen.platform.scrub import resume_scrub
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores

SYNC_SECONDS = 1.0
COMPACT_SECONDS = 10.0
#: How long the writers of the online store have to pause before it is flushed.
FLUSH_SECONDS = 5.0

#: Rows pass their retention even where nothing is ingested.
_IDLE_COMPACT_SECONDS = 600
_ORPHAN_SECONDS = 3600
_MAX_BACKOFF_SECONDS = 15
#: How many sources are checked in a round although nothing has changed. If one is not in sync, all are checked.
_SPOT_CHECKS = 4
#: How long the child process stays after its last sync.
IDLE_SECONDS = 60.0

_logger = logging.getLogger("fulmen.storage")

_working = ForkLock()


def sync_while_alive(owner: object, stores: Stores) -> None:
    """Runs the tasks for as long as `owner` lives. They remove nothing, and leave all writing to a child process."""
    tasks = BackgroundTasks(stores, compacts=lambda: False, process=SyncProcess(stores.settings))
    weakref.finalize(owner, tasks.stop)


class BackgroundTasks:
    """They start at once, in a thread, and never raise.

    With no `process` to sync in, a fork waits for their work. That is for Fulmen's own processes, which never fork.
    """

    def __init__(
        self, stores: Stores, *, compacts: Callable[[], bool] = lambda: True, process: "SyncProcess | None" = None
    ) -> None:
        self._stores, self._compacts, self._process = stores, compacts, process
        #: The states of the sources that were behind in the last round.
        self._behind: dict[str, SourceState | None] = {}
        #: What the others were in sync with, the least recently checked first.
        self._synced: dict[str, tuple[Source, Contents | None]] = {}
        self._compacted: dict[str, Contents] = {}
        self._compacted_at = self._all_compacted_at = self._orphans_removed_at = -math.inf
        self._errors: set[str] = set()
        self._last_errors: set[str] = set()
        self._is_stopping = False
        self._periodic = Periodic(self._tick, SYNC_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._periodic.stop(wait=True)
        with self._logging_errors():
            self._stores.online.flush()

    def stop(self) -> None:
        """Does not wait. The thread ends the child process, which may be in the middle of a sync."""
        self._is_stopping = True
        self._periodic.wake()

    def _tick(self) -> None:
        if self._is_stopping:
            self._periodic.stop()
            if self._process is not None:
                self._process.close()
            return
        start = time.monotonic()
        self._run_round()
        # What fails slowly, as a large batch does on a full disk, is not tried again at once.
        backoff = min(time.monotonic() - start, _MAX_BACKOFF_SECONDS) if self._errors else 0
        self._periodic.seconds = SYNC_SECONDS + backoff
        if self._process is not None:
            self._process.close_if_idle()

    def _run_round(self) -> None:
        self._last_errors, self._errors = self._errors, set()
        with self._logging_errors():
            self._stores.refresh_staleness()
            with _working:
                sources = self._stores.registry.current_sources()
                stored = self._stores.log.all_contents() if sources else {}
            self._check_sources(sources, stored)
            with self._logging_errors(), _working:
                resume_scrub(self._stores)
            if self._process is None and stored:
                with self._logging_errors(), _working:
                    self._stores.online.flush(FLUSH_SECONDS)
            if self._compacts() and stored:
                with _working:
                    self._compact(sources, stored)
        if self._last_errors and not self._errors:
            _logger.warning("The stores are in sync again.")

    def _check_sources(self, sources: Mapping[str, Source], stored: dict[str, Contents]) -> None:
        unchanged = [name for name, seen in self._synced.items() if seen == (sources.get(name), stored.get(name))]
        self._synced = {name: self._synced[name] for name in unchanged[_SPOT_CHECKS:]}
        checked = unchanged[:_SPOT_CHECKS]
        for name in checked:
            self._check_source(sources[name], stored.get(name))
        if any(name not in self._synced for name in checked):
            # The online store has lost one source, or cannot be read, and so it may be with the others.
            self._synced = {}
        for name, source in sources.items():
            if name not in self._synced and name not in checked:
                self._check_source(source, stored.get(name))

    def _check_source(self, source: Source, contents: Contents | None) -> None:
        with self._logging_errors():
            if self._is_stuck(source, contents):
                self._sync(source)
            elif source.name not in self._behind:
                self._synced[source.name] = source, contents

    def _is_stuck(self, source: Source, contents: Contents | None) -> bool:
        """A live writer catches up by itself, away from the requests, so it gets one round's time to show progress."""
        name = source.name
        with _working:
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
        with _working:
            self._stores.apply_schema_change([source])
            self._stores.online.catch_up(self._stores.log, [source])

    def _compact(self, sources: Mapping[str, Source], stored: dict[str, Contents]) -> None:
        now, log = time.monotonic(), self._stores.log
        is_all_due = now - self._all_compacted_at > _IDLE_COMPACT_SECONDS
        due = [name for name in sources if name in stored and (is_all_due or stored[name] != self._compacted.get(name))]
        if not (
            due and now - self._compacted_at > COMPACT_SECONDS and compaction.claim_maintenance(log, COMPACT_SECONDS)
        ):
            return
        self._compacted, self._compacted_at = stored, now
        if is_all_due:
            self._all_compacted_at = now
        for name in sorted(due):
            with self._logging_errors():
                # The declaration is read again, since rows are about to be deleted by its retention.
                compact_source(self._stores, self._stores.registered_sources()[name], fully=False)
        compaction.forget_expired_load_keys(log)
        if now - self._orphans_removed_at > _ORPHAN_SECONDS:
            self._orphans_removed_at = now
            compaction.remove_orphans(log)

    @contextmanager
    def _logging_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if str(error) not in self._last_errors | self._errors:
                is_foreseen = isinstance(error, FulmenError)
                _logger.warning("The stores cannot be kept in sync for now. %s", error, exc_info=not is_foreseen)
            self._errors.add(str(error))


class SyncProcess:
    """Syncs in a child process, for an engine that lives in its user's program. One thread may use it.

    That program may fork or exit at any moment. A thread in the middle of a rebuild holds locks in Python, LMDB, SQLite
    and Numba, so a fork would have to wait for the whole rebuild, or leave its child with locks that nobody releases.
    The process starts on first use, and stays a while, since more work tends to follow.
    """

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
            stores.apply_schema_change([source])
            stores.online.catch_up(stores.log, [source])
        except Exception as error:
            failure = str(error) if isinstance(error, FulmenError) else traceback.format_exc()
        channel.send(failure)
