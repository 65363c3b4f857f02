"""Appends batches to the log and reads them back."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MAX, INT_MIN, DType
from fulmen.planner.arrow import arrow_type
from fulmen.planner.chunks import SEQUENCE, STATIC_TIME, TIME
from fulmen.platform.eventlog.appending import append
from fulmen.platform.eventlog.database import PostgresDatabase, SqliteDatabase
from fulmen.platform.eventlog.folder import Folder
from fulmen.platform.eventlog.manifest import Manifest
from fulmen.platform.eventlog.records import Appended, Batch, Contents, LogFile, Part
from fulmen.platform.source import Source


class EventLog:
    """Safe to share among threads, to pickle, and to open in several processes at once.

    Its files are at `files_url` and its manifest in the PostgreSQL at `database_url`. Either is in `path` by default.
    """

    def __init__(
        self, path: Path, files_url: str | None = None, database_url: str | None = None, timeout: float = 5
    ) -> None:
        self.path = path.absolute()
        self._arguments = self.path, files_url, database_url, timeout
        self.folder = Folder(self.path, files_url)
        database = SqliteDatabase(self.path) if database_url is None else PostgresDatabase(database_url, timeout)
        self.manifest = Manifest(database, self.folder)
        # Refuses a newer format before anyone depends on it.
        self.position()

    def __reduce__(self) -> tuple[Any, ...]:
        return EventLog, self._arguments

    def position(self) -> int:
        """The sequence number of the last row committed to any source; 0 for an empty log."""
        with self.manifest.transaction() as manifest:
            return int(manifest.head.position)

    def erasures(self) -> int:
        """Grows with every erase, whether or not that finds a row."""
        with self.manifest.transaction() as manifest:
            return int(manifest.head.erasures)

    def contents(self, source: str) -> Contents | None:
        """None for a source that has never had a row."""
        with self.manifest.transaction() as manifest:
            return manifest.contents(source)

    def all_contents(self) -> dict[str, Contents]:
        with self.manifest.transaction() as manifest:
            return manifest.all_contents()

    def has_batch(self, source: str, batch: Batch) -> bool:
        """False also for one so old that it has been forgotten."""
        with self.manifest.transaction() as manifest:
            return manifest.has_batch(source, batch)

    def has_receipt(self, source: str, receipt: str) -> bool:
        with self.manifest.transaction() as manifest:
            return manifest.receipt(source, receipt) is not None

    def files(self, source: str, *, after: int = 0, position: int) -> list[LogFile]:
        """The files with the rows committed between two log positions, in order, and clipped to those rows."""
        with self.manifest.transaction() as manifest:
            return manifest.files(source, after, position)

    def newest(self, source: str, position: int) -> int | None:
        """What `Contents.newest` was at a position."""
        with self.manifest.transaction() as manifest:
            contents = manifest.contents(source)
            if contents is None or contents.time is None:
                return None
            if position >= contents.latest.last_sequence:
                return contents.newest
            files = manifest.files(source, 0, position)
        try:
            return self.folder.newest(files, contents.time)
        except StorageError:
            if files == self.files(source, position=position):
                raise
        # A file was replaced and deleted meanwhile.
        return self.newest(source, position)

    def append(
        self, source: Source, parts: Sequence[Part], before_commit: Callable[[], object] | None = None
    ) -> Appended:
        """Commits the parts as one batch, or nothing. They are read in order, but for those whose receipt is known.

        `before_commit` runs once all have been written.
        """
        return append(self.manifest, self.folder, source, parts, before_commit)

    def scan(
        self,
        source: Source,
        columns: Mapping[str, DType],
        *,
        position: int,
        after: int = 0,
        since: int | None = None,
        until: int | None = None,
    ) -> Iterator[pa.Table]:
        """What `read` gives, a file at a time, of the rows whose time is from `since` up to but excluding `until`."""
        with self.manifest.transaction() as manifest:
            contents = manifest.contents(source.name)
            files = manifest.files(source.name, after, position)
        if contents is not None:
            contents.check(source)
            times = INT_MIN if since is None else since, INT_MAX if until is None else until
            yield from self.tables(contents, files, columns, times)

    def read(self, contents: Contents, files: Sequence[LogFile], columns: Mapping[str, DType]) -> pa.Table:
        """The files' rows in sequence order: `columns`, TIME and SEQUENCE. A column that a file lacks is null."""
        tables = list(self.tables(contents, files, columns))
        return pa.concat_tables(tables or [_schema(columns).empty_table()])

    def tables(
        self,
        contents: Contents,
        files: Iterable[LogFile],
        columns: Mapping[str, DType],
        times: tuple[int, int] = (INT_MIN, INT_MAX),
    ) -> Iterator[pa.Table]:
        """None is empty. A file that has been replaced since it was listed is read from whichever now has its rows."""
        for name, dtype in columns.items():
            if contents.columns.get(name, dtype) != dtype:
                raise StorageError(
                    f'Column "{name}" of {contents.source} is stored as {contents.columns[name]}, not as {dtype}.'
                )
        since, until = times
        waiting = deque(files)
        # One merged file takes the place of many, and is not read again for each.
        read = lru_cache(maxsize=1)(partial(self._read_file, columns=columns, time=contents.time))
        while waiting:
            file = waiting.popleft()
            first, last = _times(file)
            if last < since or first >= until:
                continue
            try:
                rows = file.clipped(read(replace(file, clip=None)))
            except StorageError:
                if not self._follow(contents, file, waiting, since):
                    raise
                continue
            if first < since or last >= until:
                moments = rows[TIME].to_numpy()
                rows = rows.filter((moments >= since) & (moments < until))
            if rows.num_rows:
                yield rows

    def _follow(self, contents: Contents, file: LogFile, waiting: deque[LogFile], since: int) -> bool:
        """Puts first in `waiting` the files that have taken the place of one. False if it is still listed."""
        first, last = file.span
        with self.manifest.transaction() as manifest:
            now, successors = manifest.contents(contents.source), manifest.files(contents.source, first - 1, last)
            if now is None or any(other.path == file.path for other in successors):
                return False
        waiting.extendleft(reversed(successors))
        known = max(since, contents.whole_since)
        if not (now.time == contents.time and (now.dropped_before is None or now.dropped_before <= known)):
            raise StorageError(f"Rows of {contents.source} were purged or retimed while they were read. Try again.")
        return True

    def _read_file(self, file: LogFile, columns: Mapping[str, DType], time: str | None) -> pa.Table:
        stored = self.folder.read(file, {*columns} if time is None else {*columns, time})
        count, present = stored.num_rows, set(stored.column_names)
        arrays = [
            stored[name] if name in present else pa.nulls(count, arrow_type(dtype)) for name, dtype in columns.items()
        ]
        arrays += [np.full(count, STATIC_TIME) if time is None else stored[time].cast(pa.int64()), stored[SEQUENCE]]
        return pa.Table.from_arrays(arrays, schema=_schema(columns))


def _schema(columns: Mapping[str, DType]) -> pa.Schema:
    return pa.schema(
        {name: arrow_type(dtype) for name, dtype in columns.items()} | {TIME: pa.int64(), SEQUENCE: pa.int64()}
    )


def _times(file: LogFile) -> tuple[int, int]:
    if file.min_time is None or file.max_time is None:
        return STATIC_TIME, STATIC_TIME
    return file.min_time, file.max_time
