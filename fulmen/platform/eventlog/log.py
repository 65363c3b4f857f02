"""The event log as others use it: append a batch, read the rows up to a position, and check its files.

Every row has a sequence number. The numbers run across all sources, so one number is a position in the whole log, and
reading at a position gives the same rows however the files have been merged since.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MAX, INT_MIN, DType
from fulmen.planner.arrow import TEXT_DICTIONARY, arrow_type
from fulmen.planner.layout import SEQUENCE, STATIC_TIME, TIME
from fulmen.platform.eventlog.append import Appended, BatchPart, BatchRules, append_ahead, append_batch
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex
from fulmen.platform.eventlog.deletion import removals
from fulmen.platform.eventlog.files import FILE_BYTES, LogFile, LogFolder, null_row_bytes, schema_bytes, shadow_of
from fulmen.platform.eventlog.loads import list_batches
from fulmen.platform.eventlog.manifest import MANIFEST_FILE, Batch, Contents, LogManifest, ManifestTransaction
from fulmen.platform.eventlog.repeats import CopyTable
from fulmen.platform.source import Source

_RUN_BYTES = 2**20
#: A scan that need not be exact keeps all rows of a file if this share of them is within its times.
_MIN_SHARE_WITHIN = 0.9


class EventLog:
    """Safe to share among threads, to pickle, and to open in several processes at once.

    Its files are at `files_url` and its manifest in the PostgreSQL at `database_url`. Either is in `path` by default.
    """

    def __init__(
        self, path: Path, files_url: str | None = None, database_url: str | None = None, timeout: float = 5
    ) -> None:
        self.path = path.absolute()
        self.files_url, self.database_url, self.timeout = files_url, database_url, timeout
        self.folder = LogFolder(self.path, files_url)
        self.manifest = LogManifest(database_url or self.path / MANIFEST_FILE, timeout, self.folder)
        # This refuses a newer format before anyone depends on the log.
        self.position()

    def __reduce__(self) -> tuple[Any, ...]:
        return EventLog, (self.path, self.files_url, self.database_url, self.timeout)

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

    def batches(self, source: str) -> list[dict[str, Any]]:
        with self.manifest.transaction() as manifest:
            return list_batches(manifest, source)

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
        self,
        source: Source,
        parts: Sequence[BatchPart],
        before_commit: Callable[[], object] | None = None,
        in_transaction: Callable[[ManifestTransaction], object] | None = None,
        rules: BatchRules | None = None,
    ) -> Appended:
        """Commits the parts as one batch, or nothing. They are read in order, unless their load key is known.

        `before_commit` runs once all have been written. `in_transaction` runs first in the transaction that commits,
        even if there is no row. An exception from either aborts the batch.
        """
        return append_batch(self.manifest, self.folder, source, parts, before_commit, in_transaction, rules)

    def append_ahead(
        self,
        source: Source,
        parts: Sequence[BatchPart],
        in_transaction: Callable[[ManifestTransaction], object] | None = None,
    ) -> Appended:
        """As `append`, for a writer of many batches. A small one stays in the manifest until the next compaction."""
        return append_ahead(self.manifest, self.folder, source, parts, in_transaction)

    def scan(
        self,
        source: Source,
        columns: Mapping[str, DType],
        *,
        position: int,
        after: int = 0,
        since: int | None = None,
        until: int | None = None,
        encoded: Collection[str] = (),
        exact: bool = True,
    ) -> Iterator[pa.Table]:
        """What `read` gives, at most a file at a time, of the rows whose time is from `since` to before `until`.

        The text columns in `encoded` come as dictionary arrays from the files in which they have few distinct values.
        Unless it is `exact`, it may give a few rows of other times too, which saves copying all the rest.
        """
        with self.manifest.transaction() as manifest:
            contents = manifest.contents(source.name)
            files = manifest.files(source.name, after, position)
        if contents is not None:
            contents.check(source)
            times = INT_MIN if since is None else since, INT_MAX if until is None else until
            yield from self.tables(contents, files, columns, times, encoded, exact=exact)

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
        encoded: Collection[str] = (),
        *,
        exact: bool = True,
    ) -> Iterator[pa.Table]:
        """The files' rows within `times`, in tables that are not empty.

        A file that has been replaced and deleted since it was listed is read from the files that now have its rows.
        """
        for name, dtype in columns.items():
            if contents.has_other_type(name, dtype):
                raise StorageError(
                    f'Column "{name}" of {contents.source} is stored as {contents.columns[name]}, not as {dtype}.'
                )
        since, until = times
        waiting = deque(files)
        # One merged file takes the place of many, and is not read again for each.
        read = lru_cache(maxsize=1)(partial(self._read_files, columns=columns, time=contents.time, encoded=encoded))
        while waiting:
            file, *others = run = _next_run(waiting)
            first, last = min(_times(one)[0] for one in run), max(_times(one)[1] for one in run)
            if last < since or first >= until:
                continue
            try:
                rows = file.clipped(read((file if file.clip is None else replace(file, clip=None), *others)))
            except StorageError:
                if file.content is not None or not self._follow(contents, file, waiting, since):
                    raise
                continue
            if first < since or last >= until or (contents.updated_at is not None and since > STATIC_TIME):
                moments = rows[TIME].to_numpy()
                is_within = (moments >= since) & (moments < until)
                if np.count_nonzero(is_within) < len(rows) * (1 if exact else _MIN_SHARE_WITHIN):
                    rows = rows.filter(is_within)
            yield from _with_nulls(rows, columns)

    def unlisted_files(self) -> dict[str, float]:
        """This log's files that the manifest does not list, with the time at which each was written."""
        found = self.folder.listing()
        with self.manifest.transaction() as manifest:
            listed, prefix = manifest.paths(), f"{manifest.head.id}-"
        return {
            path: written
            for path, written in found.items()
            if path not in listed and path.rpartition("/")[2].lstrip(".").startswith(prefix)
        }

    def orphans(self) -> dict[str, float]:
        """The unlisted files that were not replaced: their writers are at work or were killed, or lost their commit."""
        unlisted = self.unlisted_files()
        with self.manifest.transaction() as manifest:
            replaced = set(manifest.replaced_paths())
        return {path: written for path, written in unlisted.items() if path not in replaced}

    def missing_files(self) -> set[str]:
        """The files that are listed and not there. An unlisted file may then have the only copy of their rows."""
        with self.manifest.transaction() as manifest:
            listed = manifest.paths()
        if missing := self.folder.absent(listed):
            # Some may have been replaced and deleted meanwhile.
            with self.manifest.transaction() as manifest:
                missing &= manifest.paths()
        return missing

    def sweep(self, paths: Iterable[str]) -> int:
        """Sets aside those of the files that are still unlisted, and counts them. A writer that needs one fails."""
        unlisted = set(paths)
        if not unlisted:
            return 0
        with self.manifest.transaction(write=True) as manifest:
            manifest.set_head(sweeps=manifest.head.sweeps + 1)
        with self.manifest.transaction(write=True) as manifest:
            unlisted -= manifest.paths()
            self.folder.set_aside(unlisted)
        return len(unlisted)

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

    def _read_files(
        self, files: Sequence[LogFile], columns: Mapping[str, DType], time: str | None, encoded: Collection[str]
    ) -> pa.Table:
        """Those of the columns that the files have, TIME and SEQUENCE. A delete with no time has STATIC_TIME."""
        wanted = {*columns} if time is None else {*columns, time}
        stored = self.folder.read_many(files, wanted) if files[1:] else self.folder.read(files[0], wanted, encoded)
        names = set(stored.column_names)
        present = {name: dtype for name, dtype in columns.items() if name in names}
        times = pa.array(np.full(stored.num_rows, STATIC_TIME)) if time is None else stored[time].cast(pa.int64())
        if times.null_count:
            times = times.fill_null(STATIC_TIME)
        arrays = [*(stored[name] for name in present), times, stored[SEQUENCE]]
        return pa.Table.from_arrays(arrays, schema=_schema(present, stored))


def _next_run(waiting: deque[LogFile]) -> list[LogFile]:
    """Takes the first file. Whole write-ahead files of one schema are read together, since each has so few rows."""
    run = [waiting.popleft()]
    if (content := run[0].content) is None or run[0].clip is not None:
        return run
    size, schema = run[0].memory_bytes, schema_bytes(content)
    while waiting and (file := waiting[0]).clip is None and (file.content or b"").startswith(schema):
        if (size := size + file.memory_bytes) > _RUN_BYTES:
            break
        run.append(waiting.popleft())
    return run


def _with_nulls(rows: pa.Table, columns: Mapping[str, DType]) -> Iterator[pa.Table]:
    """Adds the columns that the rows lack. Their nulls may be far larger than the rows, so it does that in pieces."""
    if not rows.num_rows:
        return
    if rows.num_columns == len({*columns, TIME, SEQUENCE}):
        yield rows
        return
    absent = {name: dtype for name, dtype in columns.items() if name not in rows.column_names}
    step = min(rows.num_rows, max(1, FILE_BYTES // null_row_bytes(absent.values())))
    nulls, schema = {name: pa.nulls(step, arrow_type(dtype)) for name, dtype in absent.items()}, _schema(columns, rows)
    for start in range(0, rows.num_rows, step):
        piece = rows.slice(start, step)
        arrays = [nulls[name][: piece.num_rows] if name in nulls else piece[name] for name in schema.names]
        yield pa.Table.from_arrays(arrays, schema=schema)


def _schema(columns: Mapping[str, DType], read: pa.Table | None = None) -> pa.Schema:
    """A column that is dictionary-encoded in the rows that were `read` stays so."""
    types = {name: arrow_type(dtype) for name, dtype in columns.items()} | {TIME: pa.int64(), SEQUENCE: pa.int64()}
    encoded = [] if read is None else [field.name for field in read.schema if field.type == TEXT_DICTIONARY]
    return pa.schema(types | dict.fromkeys(encoded, TEXT_DICTIONARY))


def _times(file: LogFile) -> tuple[int, int]:
    if file.min_time is None or file.max_time is None:
        return STATIC_TIME, STATIC_TIME
    return file.min_time, file.max_time


def check_files(log: EventLog, source: str) -> list[str]:
    """Reads a source's files in full and compares them with the manifest. Returns what is wrong, as sentences."""
    with log.manifest.transaction() as manifest:
        contents, files, position = manifest.contents(source), manifest.files(source), manifest.head.position
        listed_as = dict.fromkeys(files, source) | dict.fromkeys(manifest.files(shadow_of(source)), shadow_of(source))
    if contents is None:
        return []
    faults = []
    spans = [number for file in files for number in (file.first_sequence - 0.5, file.last_sequence)]
    if spans != sorted(spans) or max([*spans, contents.latest.last_sequence]) > position:
        faults.append(
            f"The manifest gives files of {source} sequence numbers that overlap, or pass the log's position."
        )
    if (listed := sum(file.rows for file in files)) != contents.rows:
        faults.append(f"The manifest counts {contents.rows:,} rows of {source}, and lists files with {listed:,}.")
    with BatchIds.of(contents) as ids:
        for file, name in listed_as.items():
            try:
                rows = log.folder.read(file)
                _compare(file, rows, contents)
                if name == source:
                    ids.add(rows.select(list({contents.id, contents.updated_at}.intersection(rows.column_names))))
            except StorageError as error:
                # It is no fault if the file has been merged into another meanwhile.
                if file in log.files(name, after=file.first_sequence - 1, position=file.last_sequence):
                    faults.append(f"{str(error).rstrip('.')}. Restore that file of {source} from a backup.")
        missing = 0
        for entries in ids.partitions():
            with log.manifest.transaction() as manifest:
                now = manifest.contents(source)
                if now is not None and _has_lost_no_rows(manifest, contents, now):
                    missing += IdIndex(manifest.connection, source).count_missing(entries)
    with log.manifest.transaction() as manifest:
        CopyTable(manifest, source).check()
    if missing:
        faults.append(f"The manifest lacks {missing:,} of the ids of {source}, so their repeats would count again.")
    return faults


def _has_lost_no_rows(manifest: ManifestTransaction, before: Contents, now: Contents) -> bool:
    is_unchanged = (now.generation, now.dropped_before) == (before.generation, before.dropped_before)
    return is_unchanged and not removals(manifest, before.source, before.latest.last_sequence)


def _compare(file: LogFile, rows: pa.Table, contents: Contents) -> None:
    if file.deleted is not None:
        # The rows that were removed may have been the first or the last, so the manifest's figures are only bounds.
        return
    numbers = rows[SEQUENCE].to_numpy() if SEQUENCE in rows.column_names else np.zeros(1, np.int64)
    is_sound = (numbers[0], numbers[-1]) == file.span and bool((np.diff(numbers) > 0).all())
    if is_sound and contents.time is not None:
        times = pc.min_max(rows[contents.time].cast(pa.int64())).as_py() if contents.time in rows.column_names else None
        is_sound = times == {"min": file.min_time, "max": file.max_time}
    if not is_sound:
        raise StorageError(f"{file.path} of the event log has other rows than were committed")
