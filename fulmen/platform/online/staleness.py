"""`max_staleness`: a source is not ready once the online store has lacked an acknowledged batch for that long.

1. A batch is acknowledged when its sender stops waiting for it: the ingest returns, fails or dies. Until then the
   ingest writes heartbeats. So the batch was acknowledged at its last heartbeat, or at its commit if it has none, and
   recording that needs no write after a failure, when the disk may be full.
2. Each process that serves reads those times in the background, for the batches that are overdue or soon could be.
3. A request compares them with the watermark that it has read from the store anyway. It makes no call of its own, and
   is ready again as soon as the store has caught up.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NamedTuple, Self

import sqlalchemy as sa

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MAX, SECOND
from fulmen.planner.reader import Fetch, History, RequestHistories, SourceFacts, Unavailable
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Batch
from fulmen.platform.eventlog.schema import batches, sources
from fulmen.platform.online.store import OnlineStore, seconds_left
from fulmen.platform.runtime.sql import postgres_engine
from fulmen.platform.runtime.threads import ForkLock, Periodic

HEARTBEAT_SECONDS = 0.25

_HEARTBEATS_FILE = "heartbeats.sqlite"
_HEARTBEAT_RETENTION_SECONDS = 86_400
#: After the manifest has failed to answer, no request waits for it for this long.
_OUTAGE_SECONDS = 30
#: How old a reading of the manifest may get before a request starts another in the background, and before a request
#: waits for one. Both are shares of `max_staleness`, since no batch that came later can be overdue before that is over.
_REFRESH_SHARE, _EXPIRY_SHARE = 0.4, 0.75

_logger = logging.getLogger("fulmen.storage")
_reading_manifest = ForkLock()

_heartbeats = sa.Table(
    "log_heartbeats",
    sa.MetaData(),
    sa.Column("last_sequence", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("beat_at", sa.BigInteger, nullable=False, index=True),
)
_RECENT_HEARTBEATS = sa.select(_heartbeats).where(_heartbeats.c.beat_at > sa.bindparam("overdue"))

_sources, _batches, _older = sources.c, batches.c, batches.alias().c
_LAST_OVERDUE = (
    sa.select(_older.last_sequence)
    .where(_older.source == _sources.source, _older.committed_at <= sa.bindparam("overdue"))
    .where(_older.last_sequence < sa.bindparam("first_waiting", type_=sa.BigInteger))
    .order_by(_older.last_sequence.desc())
    .limit(1)
    .scalar_subquery()
)
_FIRST_DUE = sa.select(_sources.source, _sources.batch, _sources.last_sequence, _LAST_OVERDUE)
_DUE = (
    sa.select(_batches.last_sequence, _batches.committed_at)
    .where(_batches.source == sa.bindparam("name"), _batches.last_sequence >= sa.bindparam("first"))
    .where(_batches.committed_at <= sa.bindparam("soon_overdue"))
    .order_by(_batches.last_sequence)
)


class Heartbeats:
    """When the sender of each slow batch was last known to be waiting for it.

    Another writer may hold the manifest's lock for minutes, so heartbeats do not take it. In PostgreSQL they have a
    table beside the manifest's, and in SQLite, which locks a whole file, a file of their own. The first one creates it.
    """

    def __init__(self, log: EventLog) -> None:
        database_url, timeout = log.database_url, log.timeout
        self._file = None if database_url else log.path / _HEARTBEATS_FILE
        if database_url:
            self._engine = postgres_engine(database_url, timeout)
        else:
            url = sa.URL.create("sqlite", database=str(self._file))
            self._engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args={"timeout": timeout})

    def beat(self, batch: Batch) -> None:
        now, columns = time.time(), _heartbeats.c
        is_expired = columns.beat_at < _micros(now - _HEARTBEAT_RETENTION_SECONDS)
        with self._transaction() as connection:
            _heartbeats.create(connection, checkfirst=True)
            connection.execute(_heartbeats.delete().where((columns.last_sequence == batch.last_sequence) | is_expired))
            connection.execute(_heartbeats.insert(), {"last_sequence": batch.last_sequence, "beat_at": _micros(now)})

    def after(self, moment: int) -> dict[int, int]:
        """The heartbeats later than a time, by the last sequence number of their batch."""
        if self._file is None or self._file.exists():
            # If they cannot be read, batches count from their commits, so that a stale store is still noticed.
            with suppress(StorageError), self._transaction() as connection:
                if connection.dialect.has_table(connection, _heartbeats.name):
                    return dict(connection.execute(_RECENT_HEARTBEATS, {"overdue": moment}).all())
        return {}

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.SQLAlchemyError as error:
            raise StorageError(f"Cannot use the heartbeats of ingests: {getattr(error, 'orig', error)}") from error


class _Senders:
    """Those of this process that wait. One thread beats for all, since starting one costs a tenth of a small batch."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        #: By a lock that is held during a heartbeat: since when the sender has waited, and for what.
        self._waiting: dict[threading.Lock, tuple[float, EventLog, Batch]] = {}
        self._lock = threading.Lock()
        self._thread: Periodic | None = None

    @contextmanager
    def waiting(self, log: EventLog, batch: Batch) -> Iterator[None]:
        beating = threading.Lock()
        with self._lock:
            self._waiting[beating] = time.monotonic(), log, batch
            self._thread = self._thread or Periodic(self._beat, HEARTBEAT_SECONDS)
        try:
            yield
        finally:
            with beating, self._lock:
                self._waiting.pop(beating, None)

    def _beat(self) -> None:
        with self._lock:
            waiting = dict(self._waiting)
            if not waiting and self._thread is not None:
                self._thread.stop()
                self._thread = None
        for beating, (since, log, batch) in waiting.items():
            with beating, suppress(StorageError):
                if beating in self._waiting and time.monotonic() - since >= HEARTBEAT_SECONDS / 2:
                    Heartbeats(log).beat(batch)


_senders = _Senders()


def unacknowledged(log: EventLog, batch: Batch | None) -> AbstractContextManager[None]:
    """The batch's sender waits while this block runs, so a large batch may take as long as it needs to be applied."""
    return nullcontext() if batch is None else _senders.waiting(log, batch)


class _DueBatch(NamedTuple):
    last_sequence: int
    #: From this `time.time()` on, a store without the batch is stale.
    due_at: float


class StalenessGuard:
    """The online store as requests read it. Thread-safe."""

    def __init__(self, store: OnlineStore, log: EventLog, max_staleness: float, timeout: float) -> None:
        """A request waits for the manifest for `timeout` at most."""
        self._store, self._log, self._max_staleness, self._timeout = store, log, max_staleness, timeout
        self._heartbeats = Heartbeats(log)
        self._due: dict[str, list[_DueBatch]] = {}
        #: What is due of each idle source, by the ID of its last batch. It is not read again.
        self._overdue: dict[str, list[_DueBatch]] = {}
        self._complete: tuple[object, object] = None, None
        self._read_at = self._refresh_at = self._expires_at = self._wait_until = 0.0
        self._refresher = threading.Thread()

    def snapshot(self) -> "_GuardedSnapshot":
        return _GuardedSnapshot(self, self._store)

    def refresh(self) -> None:
        """Reads the manifest. If that cannot be reached, requests go by what was last read."""
        now, limit = time.time(), self._max_staleness
        try:
            self._due = self._read_due(now - limit, now - limit + limit * _EXPIRY_SHARE)
            self._read_at, self._expires_at = now, now + limit * _EXPIRY_SHARE
        except StorageError as error:
            _logger.debug("The online store cannot be compared with the event log. %s", error)
            now = time.time()
            self._read_at, self._expires_at = math.inf, now + _OUTAGE_SECONDS
        self._refresh_at = now + limit * _REFRESH_SHARE

    def checked(self, source: str, history: History, now: float) -> History | Unavailable:
        if now > self._refresh_at:
            self._refresh_for_request(wait=now > self._expires_at)
        due_at = self._due_at(source, history.watermark)
        if self._read_at < due_at <= now:
            # The batch was not overdue when the manifest was read, and its sender may have gone on waiting since.
            self._refresh_for_request(wait=True)
            due_at = self._due_at(source, history.watermark)
        if now < due_at:
            return history
        return Unavailable(
            f"the online store has lacked rows of {source} for longer than max_staleness ({self._max_staleness:g} s). "
            "They are safe in the event log. The store may be full: `fulmen doctor` says why it cannot catch up."
        )

    def lacks_nothing(self, facts: SourceFacts, now: float) -> bool:
        """Whether these sources have every batch that is or soon will be due. It compares the same facts only once."""
        due, (known_facts, known_due) = self._due, self._complete
        if facts is not known_facts or due is not known_due:
            if any(self._due_at(source, own.watermark) < math.inf for source, own in facts.by_source.items()):
                return False
            self._complete = facts, due
        return now <= self._refresh_at

    def _due_at(self, source: str, watermark: int) -> float:
        due = self._due.get(source)
        if not due or watermark >= due[-1].last_sequence:
            return math.inf
        return min(batch.due_at for batch in due if batch.last_sequence > watermark)

    def _refresh_for_request(self, *, wait: bool) -> None:
        """For when the background task is busy, the process was suspended, or a fork has left it without threads."""
        if not self._refresher.is_alive():
            refresher = threading.Thread(target=self.refresh, name="fulmen-staleness", daemon=True)
            self._wait_until = time.monotonic() + self._timeout
            refresher.start()
            self._refresher = refresher
        if wait:
            self._refresher.join(max(0, min(self._wait_until - time.monotonic(), seconds_left())))

    def _read_due(self, overdue: float, soon_overdue: float) -> dict[str, list[_DueBatch]]:
        """Of each source, the last batch acknowledged by the time `overdue`, and the later ones by `soon_overdue`."""
        due, limits = {}, {"overdue": _micros(overdue), "soon_overdue": _micros(soon_overdue)}
        overdue_batches = {}
        with _reading_manifest:
            beats = self._heartbeats.after(limits["overdue"])
            with self._log.manifest.transaction() as manifest:
                execute = manifest.connection.execute
                firsts = execute(_FIRST_DUE, limits | {"first_waiting": min(beats, default=INT_MAX)}).all()
                for source, latest, position, first in firsts:
                    if first == position and latest in self._overdue:
                        due[source] = overdue_batches[latest] = self._overdue[latest]
                        continue
                    rows = execute(_DUE, limits | {"name": source, "first": first or 0})
                    acknowledged = {last: max(committed_at, beats.get(last, 0)) for last, committed_at in rows}
                    due[source] = [
                        _DueBatch(last, moment / SECOND + self._max_staleness)
                        for last, moment in acknowledged.items()
                        if moment <= limits["soon_overdue"]
                    ]
                    if first == position:
                        overdue_batches[latest] = due[source]
            self._overdue = overdue_batches
        return due


def _micros(seconds: float) -> int:
    return int(max(seconds, 0) * SECOND)


class _GuardedSnapshot:
    """A Reader inside a `with` block."""

    __slots__ = ("_guard", "_now", "_reader", "_snapshot")

    def __init__(self, guard: StalenessGuard, store: OnlineStore) -> None:
        # The time is taken first, so that a slow request is not held to batches that came after its snapshot.
        self._guard, self._now, self._snapshot = guard, time.time(), store.snapshot()

    def __enter__(self) -> Self:
        self._reader = self._snapshot.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._snapshot.__exit__(None, None, None)

    def read(self, fetches: Sequence[Fetch]) -> Sequence[History | Unavailable]:
        given = self._reader.read(fetches)
        if type(given) is RequestHistories:
            if self._guard.lacks_nothing(given.facts, self._now):
                return given
            for source, facts in given.facts.by_source.items():
                if self._guard.checked(source, facts, self._now) is not facts:
                    break
            else:
                return given
        answers = list(given)
        for number, answer in enumerate(answers):
            if isinstance(answer, History):
                answers[number] = self._guard.checked(fetches[number].lookup.source, answer, self._now)
        return answers
