"""Keeps the online store level with the event log."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import lmdb

from fulmen.errors import StorageError
from fulmen.planner.cache import SummaryCache
from fulmen.planner.reader import Index, Reader
from fulmen.platform.eventlog import Batch, Contents, EventLog, LogFile
from fulmen.platform.grouping import group_by_key, time_order
from fulmen.platform.online.environment import INITIAL_MAP_SIZE, Environment, open_environment
from fulmen.platform.online.layout import WATERMARK, index_keys, source_keys
from fulmen.platform.online.snapshot import Snapshot
from fulmen.platform.online.writer import add_rows
from fulmen.platform.source import Source

#: The watermark of a source that has no rows.
_NOTHING = Batch("", 0)

#: How much of the log is sorted at once. Under 2 GB, the most that one Arrow string column holds.
_STEP_BYTES = 2**30
_FILE_CHECK_SECONDS = 1.0


class OnlineStore:
    """Safe to share among threads, and to open any number of times in any number of processes."""

    def __init__(self, path: Path, map_size: int = INITIAL_MAP_SIZE, cache_bytes: int = 256 << 20) -> None:
        #: Summaries of long histories. They are keyed by chunk ID, so none is ever out of date.
        self.cache = SummaryCache(cache_bytes)
        self.path = path.absolute()
        self._map_size = map_size
        self._reopen(create=True)

    def snapshot(self) -> AbstractContextManager[Reader]:
        """The store as it is now, whatever is ingested while the block runs."""
        return Snapshot(self._current_environment, self.cache)

    def catch_up(self, log: EventLog, sources: Iterable[Source]) -> None:
        """Applies the batches that the store lacks and builds missing indexes, in one transaction per source."""
        environment = self._reopen(create=True)
        try:
            for source in sources:
                if not _is_level(environment, log, source):
                    environment.write(partial(_catch_up, log=log, source=source))
        except lmdb.Error as error:
            raise StorageError(f"Cannot update the online store at {self.path}: {error}") from error

    def _current_environment(self) -> Environment:
        # Deleted files stay readable, so a server would otherwise go on answering from a store that was rebuilt.
        if time.monotonic() > self._check_files_at:
            return self._reopen(create=False)
        return self._environment

    def _reopen(self, *, create: bool) -> Environment:
        self._environment = environment = open_environment(self.path, self._map_size, create=create)
        self._check_files_at = time.monotonic() + _FILE_CHECK_SECONDS
        return environment


def _is_level(environment: Environment, log: EventLog, source: Source) -> bool:
    contents = log.contents(source.name)
    reader = object()
    transaction = environment.begin_read(reader)
    try:
        applied = _watermark(transaction, source.name)
        built = _built_indexes(transaction, source.name)
    finally:
        environment.end_read(reader, transaction)
    return applied == (contents.latest if contents else _NOTHING) and set(source.indexes) <= set(built)


def _catch_up(transaction: lmdb.Transaction, log: EventLog, source: Source) -> None:
    # The columns come from the log and the indexes from the store, not from `source` alone: another process may
    # know a newer declaration, and what it added must not fall behind.
    contents = log.contents(source.name)
    built = _built_indexes(transaction, source.name)
    missing = [index for index in source.indexes if index not in built]
    applied = _watermark(transaction, source.name)
    if applied is None or (applied != _NOTHING and not log.has_batch(source.name, applied)):
        # Nothing says which rows are here, or they are another log's.
        _delete_all(transaction, source_keys(source.name).everything)
        applied = _NOTHING
    latest = contents.latest if contents else _NOTHING
    if contents is not None:
        if missing:
            _apply(transaction, log, contents, missing, log.files(source.name, position=applied.last_sequence))
        files = log.files(source.name, after=applied.last_sequence, position=latest.last_sequence)
        _apply(transaction, log, contents, built + missing, files)
    for index in built + missing:
        transaction.put(index_keys(index).built, json.dumps(index.key).encode())
    transaction.put(source_keys(source.name).watermark, WATERMARK.pack(latest.last_sequence, latest.id.encode()))


def _apply(
    transaction: lmdb.Transaction, log: EventLog, contents: Contents, indexes: list[Index], files: Sequence[LogFile]
) -> None:
    # A key with a column that no batch has had is null in every row.
    indexes = [index for index in indexes if set(index.key) <= set(contents.columns)]
    for step in _steps(files):
        rows = log.read(contents, step, contents.columns).combine_chunks()
        by_time = time_order(rows)
        for index in indexes:
            add_rows(transaction, index, contents.columns, rows, group_by_key(rows, index.key, by_time))


def _steps(files: Sequence[LogFile]) -> Iterator[list[LogFile]]:
    step: list[LogFile] = []
    size = 0
    for file in files:
        if step and size + file.memory_bytes > _STEP_BYTES:
            yield step
            step, size = [], 0
        step.append(file)
        size += file.memory_bytes
    if step:
        yield step


def _watermark(transaction: lmdb.Transaction, source: str) -> Batch | None:
    record = transaction.get(source_keys(source).watermark)
    if record is None:
        return None
    last_sequence, batch_id = WATERMARK.unpack(record)
    return Batch(batch_id.rstrip(b"\0").decode(), last_sequence)


def _built_indexes(transaction: lmdb.Transaction, source: str) -> list[Index]:
    prefix = source_keys(source).indexes
    indexes = []
    cursor = transaction.cursor()
    found = cursor.set_range(prefix)
    while found and bytes(cursor.key()).startswith(prefix):
        indexes.append(Index(source, tuple(json.loads(bytes(cursor.value())))))
        found = cursor.next()
    return indexes


def _delete_all(transaction: lmdb.Transaction, prefix: bytes) -> None:
    cursor = transaction.cursor()
    while cursor.set_range(prefix) and cursor.key().startswith(prefix):
        cursor.delete()
