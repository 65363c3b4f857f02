"""The event log: appends batches, reads them back, and checks them against the manifest."""

import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import ConflictError, StorageError
from fulmen.operators.types import INT_MAX, INT_MIN, DType
from fulmen.planner.layout import SEQUENCE, STATIC_TIME, TIME
from fulmen.planner.packing import arrow_type
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex, Repeats
from fulmen.platform.eventlog.files import FILE_BYTES, LogFolder, null_row_bytes, split_into_files
from fulmen.platform.eventlog.manifest import (
    MANIFEST_FILE,
    LoadReceipt,
    LogManifest,
    ManifestTransaction,
    hashed,
    new_generation,
)
from fulmen.platform.eventlog.records import MAX_EXAMPLES, Appended, Batch, BatchPart, Contents, LogFile, PartOutcome
from fulmen.platform.source import INGESTED, Source

# Files that are written but not yet listed.


class PendingFiles:
    def __init__(self, folder: LogFolder, source: str, log_id: str, sweeps: int) -> None:
        self.folder, self.source = folder, source
        self._log_id, self._sweeps = log_id, sweeps
        self.unlisted: set[str] = set()
        self.kept: set[str] = set()

    def write(self, rows: pa.Table, time: str | None) -> LogFile:
        file = self.folder.write(self._log_id, self.source, rows, time)
        self.unlisted.add(file.path)
        return file

    def keep(self, manifest: ManifestTransaction, files: Iterable[LogFile]) -> None:
        """The last step of the transaction that lists them."""
        paths = {file.path for file in files}
        # A sweep counts itself before it deletes, and deletes under the lock that is held here.
        if manifest.head.sweeps != self._sweeps and not all(map(self.folder.exists, paths)):
            raise StorageError(
                f"Nothing of {self.source} was changed: its new files were cleared away before the commit, by an erase "
                "that met them or because they had waited for a day. Try again."
            )
        self.unlisted -= paths
        self.kept |= paths


@contextmanager
def drafting(
    manifest: LogManifest, folder: LogFolder, source: str, begun: ManifestTransaction
) -> Iterator[PendingFiles]:
    """`begun` is any transaction from before the first file. What is not kept by the end is deleted."""
    draft = PendingFiles(folder, source, begun.head.id, begun.head.sweeps)
    try:
        yield draft
    except StorageError:
        # A commit that fails may have held all the same, and only the next writer can be sure. Without this look,
        # each retry on a nearly full disk would fill it further.
        if draft.kept:
            with suppress(StorageError), manifest.transaction(write=True) as writing:
                draft.unlisted |= draft.kept - writing.paths()
        raise
    finally:
        folder.discard(draft.unlisted)


def unlisted_files(manifest: LogManifest, folder: LogFolder) -> dict[str, float]:
    """When each was last written. They were replaced, or their writers were killed or are still at work."""
    found = folder.listing()
    with manifest.transaction() as reading:
        listed, mark = reading.paths(), f"{reading.head.id}-"
    return {
        path: (one.mtime_ns or 0) / 1e9
        for path, one in found.items()
        if path not in listed and one.base_name.startswith(mark)
    }


def orphans(manifest: LogManifest, folder: LogFolder) -> dict[str, float]:
    """The unlisted files that the manifest has never listed, with when each was last written."""
    unlisted = unlisted_files(manifest, folder)
    with manifest.transaction() as reading:
        replaced = set(reading.replaced_paths())
    return {path: written for path, written in unlisted.items() if path not in replaced}


def missing_files(manifest: LogManifest, folder: LogFolder) -> set[str]:
    """Those that are listed and not there. An unlisted file may then have the only copy of their rows."""
    with manifest.transaction() as reading:
        listed = reading.paths()
    if missing := folder.absent(listed):
        # Some may have been replaced and deleted meanwhile.
        with manifest.transaction() as reading:
            missing &= reading.paths()
    return missing


def sweep(manifest: LogManifest, folder: LogFolder, paths: Iterable[str]) -> int:
    """Deletes those of some files that are still not listed. A writer that wanted one fails, and commits nothing."""
    doomed = set(paths)
    if not doomed:
        return 0
    with manifest.transaction(write=True) as writing:
        writing.set_head(sweeps=writing.head.sweeps + 1)
    with manifest.transaction(write=True) as writing:
        doomed -= writing.paths()
        folder.delete(doomed)
    return len(doomed)


# Commits a batch: its files are written first, and one transaction then decides what counts and lists them.


def append(
    manifest: LogManifest,
    folder: LogFolder,
    source: Source,
    parts: Sequence[BatchPart],
    before_commit: Callable[[], object] | None,
) -> Appended:
    with manifest.transaction() as begun:
        _checked_contents(begun, source)
        known = _known_parts(begun, source.name, parts)
    with drafting(manifest, folder, source.name, begun) as draft, BatchIds(source.id) as ids:
        #: Part `p` has the batch's rows from `bounds[p]` up to `bounds[p + 1]`.
        bounds = [0]
        files = []
        for rows in split_into_files(_tables(source, parts, known, bounds), FILE_BYTES):
            files.append(draft.write(rows, source.time))
            ids.add(rows)
        if before_commit is not None:
            before_commit()
        with manifest.transaction(write=True) as writing:
            return _commit(writing, draft, source, parts, bounds, files, ids)


def _commit(
    manifest: ManifestTransaction,
    draft: PendingFiles,
    source: Source,
    parts: Sequence[BatchPart],
    bounds: list[int],
    files: list[LogFile],
    ids: BatchIds,
) -> Appended:
    contents = _checked_contents(manifest, source)
    # Looked up again, since another writer may have brought the same receipt meanwhile.
    known = _known_parts(manifest, source.name, parts)
    spans = list(pairwise(bounds))
    skipped = np.array([span for span, was in zip(spans, known, strict=True) if was is not None], np.int64).ravel()
    repeats = IdIndex(manifest.connection, source.name).add(ids, skipped)
    differing = repeats.rows[repeats.differs]
    examples = [differing[slice(*differing.searchsorted(span))][:MAX_EXAMPLES].tolist() for span in spans]
    values = _ids_at(draft.folder, source, files, [row for rows in examples for row in rows])
    files = _without(draft, source, files, skipped, repeats)

    now = time.time_ns() // 1000
    outcomes, receipts = [], dict[str, LoadReceipt]()
    for part, was, span, shown in zip(parts, known, spans, examples, strict=True):
        if was is not None:
            outcomes.append(PartOutcome(False, first_rows=receipts.get(part.receipt or "", was).rows))
            continue
        first, end = repeats.rows.searchsorted(span).tolist()
        rows, differ = span[1] - span[0] - (end - first), int(repeats.differs[first:end].sum())
        outcomes.append(PartOutcome(True, rows, end - first, differ, [values[row] for row in shown], rows))
        if part.receipt is not None:
            expires_at = None if part.receipt_lifetime is None else now + part.receipt_lifetime
            receipts[part.receipt] = LoadReceipt(_digest(part), rows, expires_at)
    manifest.add_receipts(source.name, receipts)
    batch = _list(manifest, draft.folder, source, contents, files, now) if files else None
    draft.keep(manifest, files)
    return Appended(outcomes, batch)


def _checked_contents(manifest: ManifestTransaction, source: Source) -> Contents | None:
    contents = manifest.contents(source.name)
    if contents is not None:
        contents.check(source)
    return contents


def _digest(part: BatchPart) -> bytes | None:
    return b"".join(_hashes(part)) or None


def _hashes(part: BatchPart) -> list[bytes]:
    return [hashed(digest) for digest in (part.digest, part.bytes_digest) if digest is not None]


def _is_repeat(part: BatchPart, was: LoadReceipt) -> bool:
    return was.digest == _digest(part) or any(one in (was.digest or b"") for one in _hashes(part))


def _known_parts(manifest: ManifestTransaction, source: str, parts: Sequence[BatchPart]) -> list[LoadReceipt | None]:
    seen: dict[str, LoadReceipt] = {}
    known: list[LoadReceipt | None] = []
    for part in parts:
        was = None
        if part.receipt is not None:
            was = seen.get(part.receipt) or manifest.receipt(source, part.receipt)
            seen[part.receipt] = was or LoadReceipt(_digest(part), 0)
        if was is not None and not _is_repeat(part, was):
            raise ConflictError(
                f"{source} has already taken other rows under this idempotency key, so these were not stored. "
                "Send new rows under a new key."
            )
        known.append(was)
    return known


def _tables(
    source: Source, parts: Sequence[BatchPart], known: list[LoadReceipt | None], bounds: list[int]
) -> Iterator[pa.Table]:
    """Adds to `bounds` as each part ends."""
    schema = pa.schema({name: arrow_type(dtype) for name, dtype in source.input_columns.items()})
    count = 0
    for part, was in zip(parts, known, strict=True):
        if was is None:
            for rows in [part.rows] if isinstance(part.rows, pa.Table) else part.rows:
                count += rows.num_rows
                chosen = rows.select(schema.names).replace_schema_metadata()
                yield chosen if chosen.schema == schema else chosen.cast(schema)
        bounds.append(count)


def _placed(files: list[LogFile]) -> Iterator[tuple[int, LogFile]]:
    """Each file, after the place in the batch of its first row."""
    start = 0
    for file in files:
        yield start, file
        start += file.rows


def _ids_at(folder: LogFolder, source: Source, files: list[LogFile], rows: list[int]) -> dict[int, Any]:
    values: dict[int, Any] = {}
    for start, file in _placed(files):
        own = [row for row in rows if start <= row < start + file.rows]
        if own and source.id is not None:
            column = folder.read_stored(file.path, [source.id])[source.id]
            values |= {row: column[row - start].as_py() for row in own}
    return values


def _without(
    draft: PendingFiles, source: Source, files: list[LogFile], skipped: NDArray[np.int64], repeats: Repeats
) -> list[LogFile]:
    """Writes again each file that has both rows that count and rows that do not."""
    if not (len(skipped) or len(repeats.rows)):
        return files
    kept_files = []
    for start, file in _placed(files):
        kept = skipped.searchsorted(np.arange(start, start + file.rows), "right") % 2 == 0
        kept[repeats.rows[slice(*repeats.rows.searchsorted([start, start + file.rows]))] - start] = False
        if kept.all():
            kept_files.append(file)
        elif kept.any():
            kept_files.append(draft.write(draft.folder.read_stored(file.path).filter(kept), source.time))
    return kept_files


def _list(
    manifest: ManifestTransaction,
    folder: LogFolder,
    source: Source,
    contents: Contents | None,
    files: list[LogFile],
    now: int,
) -> Batch:
    """Numbers the files' rows on from the log's position."""
    first = manifest.head.position + 1
    numbered = [
        replace(file, first_sequence=first + start, last_sequence=first + start + file.rows - 1, ingested_at=now)
        for start, file in _placed(files)
    ]
    batch = Batch(uuid.uuid4().hex, numbered[-1].last_sequence)
    manifest.add_files(source.name, numbered)
    manifest.add_batch(source.name, batch, now)
    contents = widened(contents or Contents(source.name, source.time, source.columns, batch, source.id), source)
    newest = None if source.time is None else folder.newest(numbered, source.time, contents.newest)
    rows = contents.rows + sum(file.rows for file in files)
    manifest.put_contents(replace(contents, latest=batch, rows=rows, newest=newest))
    return batch


def widened(contents: Contents, source: Source) -> Contents:
    """Any other new column is null in old rows, but the log knows when it took them, and the online store does not."""
    gains_ingested = INGESTED in source.columns and INGESTED not in contents.columns
    generation = new_generation() if gains_ingested else contents.generation
    return replace(contents, columns=contents.columns | source.columns, generation=generation)


# Appends batches to the log and reads them back.


class EventLog:
    """Safe to share among threads, to pickle, and to open in several processes at once.

    Its files are at `files_url` and its manifest in the PostgreSQL at `database_url`. Either is in `path` by default.
    """

    def __init__(
        self, path: Path, files_url: str | None = None, database_url: str | None = None, timeout: float = 5
    ) -> None:
        self.path = path.absolute()
        self._arguments = self.path, files_url, database_url, timeout
        self.folder = LogFolder(self.path, files_url)
        self.manifest = LogManifest(database_url or self.path / MANIFEST_FILE, timeout, self.folder)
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
        self, source: Source, parts: Sequence[BatchPart], before_commit: Callable[[], object] | None = None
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
            yield from _with_nulls(rows, columns)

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
        """Those of the columns that the file has, TIME and SEQUENCE."""
        stored = self.folder.read(file, {*columns} if time is None else {*columns, time})
        names = set(stored.column_names)
        present = {name: dtype for name, dtype in columns.items() if name in names}
        times = np.full(stored.num_rows, STATIC_TIME) if time is None else stored[time].cast(pa.int64())
        arrays = [*(stored[name] for name in present), times, stored[SEQUENCE]]
        return pa.Table.from_arrays(arrays, schema=_schema(present))


def _with_nulls(rows: pa.Table, columns: Mapping[str, DType]) -> Iterator[pa.Table]:
    """Adds the columns that the rows lack. Their nulls may be far larger than the rows, so it does that in pieces."""
    if not rows.num_rows:
        return
    names = set(rows.column_names)
    absent = {name: dtype for name, dtype in columns.items() if name not in names}
    if not absent:
        yield rows
        return
    step = min(rows.num_rows, max(1, FILE_BYTES // null_row_bytes(absent.values())))
    nulls, schema = {name: pa.nulls(step, arrow_type(dtype)) for name, dtype in absent.items()}, _schema(columns)
    for start in range(0, rows.num_rows, step):
        piece = rows.slice(start, step)
        arrays = [nulls[name][: piece.num_rows] if name in nulls else piece[name] for name in schema.names]
        yield pa.Table.from_arrays(arrays, schema=schema)


def _schema(columns: Mapping[str, DType]) -> pa.Schema:
    return pa.schema(
        {name: arrow_type(dtype) for name, dtype in columns.items()} | {TIME: pa.int64(), SEQUENCE: pa.int64()}
    )


def _times(file: LogFile) -> tuple[int, int]:
    if file.min_time is None or file.max_time is None:
        return STATIC_TIME, STATIC_TIME
    return file.min_time, file.max_time


# Reads a source's files in full, and compares them with what the manifest says of them.


def check_files(log: EventLog, source: str) -> list[str]:
    """What is wrong, as sentences."""
    with log.manifest.transaction() as manifest:
        contents, files, position = manifest.contents(source), manifest.files(source), manifest.head.position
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
    with BatchIds(contents.id) as ids:
        for file in files:
            try:
                rows = log.folder.read(file)
                _compare(file, rows, contents)
                ids.add(rows.select([name for name in rows.column_names if name == contents.id]))
            except StorageError as error:
                # Unless it has been merged into another meanwhile.
                if file in log.files(source, after=file.first_sequence - 1, position=file.last_sequence):
                    faults.append(f"{str(error).rstrip('.')}. Restore that file of {source} from a backup.")
        missing = 0
        for entries in ids.in_shares():
            with log.manifest.transaction() as manifest:
                now = manifest.contents(source)
                if now is not None and _has_lost_no_rows(contents, now):
                    missing += IdIndex(manifest.connection, source).count_missing(entries)
    if missing:
        faults.append(f"The manifest lacks {missing:,} of the ids of {source}, so their repeats would count again.")
    return faults


def _has_lost_no_rows(before: Contents, now: Contents) -> bool:
    return (now.generation, now.dropped_before) == (before.generation, before.dropped_before)


def _compare(file: LogFile, rows: pa.Table, contents: Contents) -> None:
    numbers = rows[SEQUENCE].to_numpy() if SEQUENCE in rows.column_names else np.zeros(1, np.int64)
    is_sound = (numbers[0], numbers[-1]) == file.span and bool((np.diff(numbers) > 0).all())
    if is_sound and contents.time is not None:
        times = rows[contents.time].cast(pa.int64()).to_numpy() if contents.time in rows.column_names else None
        is_sound = times is not None and (times.min(), times.max()) == (file.min_time, file.max_time)
    if not is_sound:
        raise StorageError(f"{file.path} of the event log has other rows than were committed")
