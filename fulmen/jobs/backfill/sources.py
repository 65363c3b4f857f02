"""The events that a backfill reads: from the event log, or in place from the Parquet files of a `path=` source.

A snapshot fixes the state of a source for a whole run, and tells whether an earlier run's work is still right. Tasks
read a snapshot in splits, which are ranges of sequence numbers. The rows of a `path=` source are numbered by file name
and then by row, as the log would number them.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from fulmen.errors import InputError, StorageError
from fulmen.jobs.backfill.shuffle import ShufflePart, ShuffleStore
from fulmen.jobs.backfill.stages import WORD_BYTES
from fulmen.operators.types import DType
from fulmen.planner.layout import SEQUENCE, STATIC_TIME, TIME
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Batch
from fulmen.platform.ingest.coerce import BadValue, read_column
from fulmen.platform.ingest.folders import data_files, folder_columns, missing_columns, refuse_files_of_tables
from fulmen.platform.ingest.formats import ColumnFormats, ReadOptions, needs_inference
from fulmen.platform.ingest.readers import open_parquet
from fulmen.platform.ingest.rows import ColumnSelection, Input, RawRows, lacks_columns
from fulmen.platform.runtime.fs import Location
from fulmen.platform.source import Source
from fulmen.platform.versions import (
    deciding_columns,
    holds_before,
    linking_columns,
    log_columns,
    part_columns,
    stored_part,
)

_FILES_OPENED_AT_ONCE = 16
_BATCH_ROWS = 1 << 16
#: The text of fewer events than this is too small to be worth measuring.
_MIN_EVENTS_MEASURED = 1024


@dataclass(frozen=True)
class FileSnapshot:
    #: Relative to the source's path. Empty if that path is the file itself.
    name: str
    bytes: int
    modified_ns: int | None
    rows: int
    #: None if the file has no rows.
    min_time: int | None
    max_time: int | None

    def overlaps(self, since: int | None, until: int | None) -> bool:
        return self.min_time is not None and _overlap(self.min_time, self.max_time, since, until)


def _overlap(first: int | None, last: int | None, since: int | None, until: int | None) -> bool:
    """Whether [first, last] meets [since, until). None is an open end."""
    return (since is None or last is None or last >= since) and (until is None or first is None or first < until)


def list_files(source: Source, root: Location, columns: Mapping[str, DType]) -> tuple[FileSnapshot, ...]:
    """Reads every footer, so that a file that is not Parquet, or lacks a column, is an error before any work."""
    info = root.info()
    if info.type == fs.FileType.NotFound:
        raise InputError(f"The source {source.name} is read from {root}, which does not exist.")
    infos = [info]
    if info.type == fs.FileType.Directory:
        with root.blamed("list"):
            infos = root.filesystem.get_file_info(fs.FileSelector(root.path, recursive=True))
    named = {entry.path[len(root.path) + 1 :]: entry for entry in infos if entry.type == fs.FileType.File}
    names = data_files(root, named)
    # Only on a disk can a file below the root be a link to another place.
    refuse_files_of_tables([root] if root.url else [_place(root, name) for name in names])
    if not names:
        raise InputError(f"The source {source.name} is read from {root}, which is a folder with no Parquet file in it.")
    with ThreadPoolExecutor(_FILES_OPENED_AT_ONCE) as threads:
        files, headers = zip(
            *threads.map(partial(_snapshot_file, source, root), names, map(named.get, names)), strict=True
        )
    # Each distinct header is checked once, under the name of the first file that has it.
    first_names: dict[tuple[str, ...], str] = {}
    for header, name in zip(headers, names, strict=True):
        first_names.setdefault(header, name)
    needed = dict.fromkeys([*columns, *filter(None, [source.id])])
    for header, name in first_names.items():
        if missing := missing_columns(needed, header, first_names, source):
            raise lacks_columns(_label(source, root, name), missing, "by the features", header, source.input_columns)
    return files


def _snapshot_file(
    source: Source, root: Location, name: str, info: fs.FileInfo
) -> tuple[FileSnapshot, tuple[str, ...]]:
    """Also returns the names of the file's columns."""
    with _open(source, root, name, {}) as file:
        spans = [file.span(group) for group in range(file.parquet.num_row_groups)]
        times = [time for span in spans if span for time in span]
        rows = file.parquet.metadata.num_rows
    snapshot = FileSnapshot(name, info.size, info.mtime_ns, rows, min(times, default=None), max(times, default=None))
    return snapshot, file.header


def newest_time(source: Source, root: Location, files: Iterable[FileSnapshot], now: int) -> int | None:
    """How far the source has progressed: the time of its newest row, of those that are not dated after `now`."""
    times = []
    for snapshot in files:
        if snapshot.max_time is not None and snapshot.max_time <= now:
            times.append(snapshot.max_time)
        elif snapshot.overlaps(None, now + 1):
            tables = read_file(source, root, snapshot, 0, range(snapshot.rows), {}, None, now + 1)
            times += [int(table[TIME].to_numpy().max()) for table in tables if len(table)]
    return max(times, default=None)


def check_unchanged(source: Source, root: Location, snapshot: FileSnapshot) -> None:
    info = (place := _place(root, snapshot.name)).info()
    if (info.size, info.mtime_ns) != (snapshot.bytes, snapshot.modified_ns):
        fate = "is gone" if info.type == fs.FileType.NotFound else "has changed"
        raise InputError(f"{place} of the source {source.name} {fate} since the backfill listed it.")


def read_file(
    source: Source,
    root: Location,
    snapshot: FileSnapshot,
    first_sequence: int,
    rows: range,
    columns: Mapping[str, DType],
    since: int | None,
    until: int | None,
) -> Iterator[pa.Table]:
    """The events of [since, until) in the row groups that begin within `rows`."""
    with _open(source, root, snapshot.name, columns) as file:
        check_unchanged(source, root, snapshot)
        stop = 0
        for group in range(file.parquet.num_row_groups):
            start, stop = stop, stop + file.parquet.metadata.row_group(group).num_rows
            span = file.stated_span(group) if start in rows and start < stop else None
            if start in rows and start < stop and (span is None or _overlap(*span, since, until)):
                for table in file.read(group):
                    sequences = np.arange(len(table)) + first_sequence + start
                    start += len(table)
                    yield _between(table.append_column(SEQUENCE, pa.array(sequences)), since, until)


def _between(events: pa.Table, since: int | None, until: int | None) -> pa.Table:
    times, kept = events[TIME].to_numpy(), np.ones(len(events), np.bool_)
    if since is not None:
        kept &= times >= since
    if until is not None:
        kept &= times < until
    return events if kept.all() else events.filter(kept)


def _place(root: Location, name: str) -> Location:
    return root / name if name else root


def _label(source: Source, root: Location, name: str) -> str:
    return f"{_place(root, name)} of the source {source.name}"


@contextmanager
def _open(source: Source, root: Location, name: str, columns: Mapping[str, DType]) -> Iterator["_SourceFile"]:
    place, label = _place(root, name), _label(source, root, name)
    try:
        with place.filesystem.open_input_file(place.path) as stream:
            yield _SourceFile(source, label, name, open_parquet(stream), columns)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {label} as Parquet: {error}") from error


class _SourceFile:
    def __init__(
        self, source: Source, label: str, name: str, parquet: pq.ParquetFile, columns: Mapping[str, DType]
    ) -> None:
        self.parquet, self._time, self._label, self._schema = parquet, source.time, label, parquet.schema_arrow
        self._types = {**columns, **({source.time: DType.DATETIME} if source.time else {})}
        wanted, given = ColumnSelection(source.input_columns | self._types), folder_columns(name)
        #: What the file calls each column, which may differ in case or spacing from its declared name.
        self._titles = dict(zip(wanted.named(label, self._schema.names), self._schema.names, strict=True))
        self._constants = dict(zip(wanted.named(label, list(given)), given.values(), strict=True))
        self._stored = {name: self._titles[name] for name in self._types if name in self._titles}
        self.header = tuple(self._titles | self._constants)
        if self._time is not None and self._time not in self.header:
            raise lacks_columns(label, [self._time], "as the time of each row", self.header, wanted.types)

    def span(self, group: int) -> tuple[int, int] | None:
        """The first and last time of a row group, which is read if its statistics do not tell."""
        if not self.parquet.metadata.row_group(group).num_rows:
            return None
        if stated := self.stated_span(group):
            return stated
        spans = [pc.min_max(table[TIME]).as_py() for table in self.read(group)]
        return min(span["min"] for span in spans), max(span["max"] for span in spans)

    def stated_span(self, group: int) -> tuple[int, int] | None:
        if self._time is None:
            return STATIC_TIME, STATIC_TIME
        metadata, title = self.parquet.metadata.row_group(group), self._titles.get(self._time)
        chunks = (metadata.column(number) for number in range(metadata.num_columns))
        stated = next((chunk.statistics for chunk in chunks if chunk.path_in_schema == title), None)
        if stated is None or not stated.has_min_max or stated.null_count != 0:
            return None
        kind = self._schema.field(title).type
        if not (pa.types.is_timestamp(kind) or pa.types.is_date32(kind)) or not isinstance(stated.min_raw, int):
            return None
        raw = pa.array([stated.min_raw, stated.max_raw], kind)
        try:
            first, last = read_column(pa.chunked_array([raw]), DType.DATETIME).cast(pa.int64()).to_pylist()
        except BadValue:
            return None
        return first, last

    def read(self, group: int) -> Iterator[pa.Table]:
        for block in self._blocks(group):
            typed = {name: self._typed(block, name) for name in self._types}
            times = typed.pop(self._time).cast(pa.int64()) if self._time else np.full(block.count, STATIC_TIME)
            yield pa.table(typed | {TIME: times})

    def _blocks(self, group: int) -> Iterator[RawRows]:
        first = 1 + sum(self.parquet.metadata.row_group(earlier).num_rows for earlier in range(group))
        for batch in self.parquet.iter_batches(_BATCH_ROWS, [group], list(self._stored.values()), use_threads=False):
            columns = {name: pa.chunked_array([self._column(batch, name)]) for name in self._types}
            yield RawRows(list(columns), columns, len(batch), first.__add__)
            first += len(batch)

    def _column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        if name in self._stored:
            return batch[self._stored[name]]
        # A column that neither the file nor its path gives is null.
        return pa.repeat(pa.scalar(self._constants.get(name), pa.string()), len(batch))

    @cached_property
    def _formats(self) -> ColumnFormats:
        def blocks() -> Iterator[RawRows]:
            for group in range(self.parquet.num_row_groups):
                yield from self._blocks(group)

        formats = ColumnFormats(Input(self._label, blocks, {}), self._types, ReadOptions())
        # A task reads only a part of the file, but formats are inferred from all of it. The snapshot checked the times.
        others = [name for name in self._stored if name != self._time]
        if any(needs_inference(self._schema.field(self._stored[name]).type, self._types[name]) for name in others):
            formats.read_ahead()
        return formats

    def _typed(self, block: RawRows, name: str) -> pa.ChunkedArray:
        try:
            column = read_column(block.columns[name], self._types[name], self._formats.infer(block, name))
            if name == self._time and column.null_count:
                raise BadValue(pc.index(column.is_null(), True).as_py(), "the time is missing, and every row needs one")
        except BadValue as bad:
            raise InputError(f'{self._label}, row {block.number(bad.row)}, column "{name}": {bad}') from None
        except InputError as error:
            raise InputError(f"{error} Those options do not reach a path= source: ingest it instead.") from None
        return column


@dataclass(frozen=True)
class SourceSnapshot:
    #: The sequence number of the last row that is read from the log.
    position: int = 0
    #: The log's ID and the source's latest batch tell this log from another, or from a restored copy that has diverged.
    #: Both are None if the source has no rows.
    log: str | None = None
    batch: Batch | None = None
    generation: int = 0
    purged_before: int | None = None
    newest: int | None = None
    #: For a source that is read in place.
    path: str | None = None
    files: tuple[FileSnapshot, ...] = ()


def snapshot_source(
    source: Source, columns: Mapping[str, DType], log: EventLog, position: int, root: Path
) -> SourceSnapshot:
    if source.path is not None:
        place = Location.of(source.path, root)
        files = list_files(source, place, columns)
        return SourceSnapshot(
            newest=newest_time(source, place, files, time.time_ns() // 1000), path=str(place), files=files
        )
    contents = log.contents(source.name)
    if contents is None:
        return SourceSnapshot()
    contents.check(source)
    last_read = min(position, contents.latest.last_sequence)
    with log.manifest.transaction() as manifest:
        log_id = manifest.head.id
    return SourceSnapshot(
        last_read,
        log_id,
        contents.latest,
        contents.generation,
        contents.purged_before,
        log.newest(source.name, last_read),
    )


def gives_same_values(
    old: SourceSnapshot, new: SourceSnapshot, source: Source, log: EventLog, until: int, *, looks_ahead: bool
) -> bool:
    """Whether rows that read events from before `until` get the same values from both."""
    if old == new:
        return True
    if (
        looks_ahead
        and old.newest != new.newest
        and any(snapshot.newest is None or snapshot.newest < until for snapshot in (old, new))
    ):
        return False
    if old.path is not None or new.path is not None:
        # A file of any time may hold the first row or the last version of some ID.
        old_files, new_files = (
            [file for file in snapshot.files if source.id or file.overlaps(None, until)] for snapshot in (old, new)
        )
        return old.path == new.path and old_files == new_files
    if old.batch is None or not _is_same_history(old, new, source, log) or old.purged_before != new.purged_before:
        return False
    after, position = sorted((old.position, new.position))
    if source.updated_at is None:
        return not any(map(len, log.scan(source, {}, position=position, after=after, until=until)))
    added = log.scan(source, deciding_columns(source), position=position, after=after)
    # A label sees each event's last version, whenever that was made.
    return not any(looks_ahead or holds_before(source, rows, until) for rows in added)


def _is_same_history(old: SourceSnapshot, new: SourceSnapshot, source: Source, log: EventLog) -> bool:
    if old.batch is None:
        return True
    with log.manifest.transaction() as manifest:
        is_known = manifest.has_batch(source.name, old.batch) or manifest.has_forgotten(source.name, old.batch)
    return is_known and (old.log, old.generation) == (new.log, new.generation)


def snapshot_for_repeat(old: SourceSnapshot, source: Source, log: EventLog, root: Path) -> SourceSnapshot:
    """Checks an earlier run's snapshot. Raises if the rows that it read are no longer there."""
    if source.path is not None and old.path is not None:
        for file in old.files:
            check_unchanged(source, Location.of(source.path, root), file)
        return old
    if source.path is not None or old.path is not None:
        raise InputError(f"The source {source.name} has gained or lost its path since, so the run cannot be repeated.")
    now = snapshot_source(source, {}, log, old.position, root)
    if not _is_same_history(old, now, source, log):
        raise InputError(
            f"The event log no longer holds the rows of {source.name} that this run read: "
            "some were erased, or it is another log."
        )
    return replace(old, purged_before=now.purged_before)


def check_not_deleted(snapshot: SourceSnapshot, source: Source, log: EventLog, since: int | None) -> None:
    """Called at the end of a run, whose tasks may have read some files before an erasure or a purge and some after."""
    if snapshot.batch is None:
        return
    contents = log.contents(source.name)
    if contents is None or contents.generation != snapshot.generation:
        raise StorageError(f"Rows of {source.name} were erased while the backfill read them. Run it again.")
    dropped = contents.dropped_before
    if dropped is not None and all(edge is None or edge < dropped for edge in (snapshot.purged_before, since)):
        raise StorageError(f"Rows of {source.name} were purged while the backfill read them. Run it again.")


@dataclass(frozen=True)
class InputSplit:
    """The events with a sequence number past `after`, and not past `position`."""

    after: int
    position: int
    rows: int
    #: For a source that is read in place: the sequence number of each file's first row, and the file.
    files: tuple[tuple[int, FileSnapshot], ...] = ()
    #: Its rows that other rows bound or repeat: see `versions.py`.
    resolved: tuple[ShufflePart, ...] = ()
    #: The size of one event with all its columns, or 0 if that is not known.
    event_bytes: int = 0


@dataclass(frozen=True)
class StageEvents:
    """The columns and the time range of one source that a stage reads."""

    source: Source
    #: None for the event log.
    place: Location | None
    columns: Mapping[str, DType]
    since: int | None
    until: int | None

    def only(self, names: Sequence[str]) -> "StageEvents":
        return replace(self, columns={name: self.columns[name] for name in names})

    @property
    def has_linked_rows(self) -> bool:
        """Whether a row may depend on one in any other file, whatever their times."""
        return bool(linking_columns(self.source) if self.source.path is None else self.source.id)

    def scan(self, log: EventLog, store: ShuffleStore, split: InputSplit) -> Iterator[pa.Table]:
        """Tables of the stored rows with `columns`, TIME and SEQUENCE, none of them empty, in sequence order."""
        found = pa.concat_tables(map(store.get, split.resolved)).sort_by(SEQUENCE) if split.resolved else None
        for table in self.as_logged(log, split, part_columns(self.source, self.columns)):
            if found is not None and not linking_columns(self.source):
                table = table.filter(~np.isin(table[SEQUENCE].to_numpy(), found[SEQUENCE].to_numpy()))
            if len(table := stored_part(self.source, table, self.columns, found)):
                yield table

    def as_logged(self, log: EventLog, split: InputSplit, columns: Mapping[str, DType]) -> Iterator[pa.Table]:
        """The split's rows as they came, with every version and delete."""
        source, since, until = self.source, self.since, self.until
        if self.place is None:
            yield from log.scan(source, columns, position=split.position, after=split.after, since=since, until=until)
            return
        for first, file in split.files:
            rows = range(split.after + 1 - first, split.position + 1 - first)
            yield from read_file(source, self.place, file, first, rows, columns, since, until)

    def file_splits(self, snapshot: SourceSnapshot, log: EventLog) -> list[InputSplit]:
        """A split for each file that may hold some of these events."""
        if self.place is not None:
            firsts = accumulate([file.rows for file in snapshot.files], initial=1)
            return [
                InputSplit(first - 1, first - 1 + file.rows, file.rows, ((first, file),))
                for first, file in zip(firsts, snapshot.files, strict=False)
                if file.rows and (self.has_linked_rows or file.overlaps(self.since, self.until))
            ]
        files = log.files(self.source.name, position=snapshot.position)
        return [
            InputSplit(file.span[0] - 1, file.span[1], file.rows, event_bytes=file.memory_bytes // file.rows)
            for file in files
            if file.rows and (self.has_linked_rows or _overlap(file.min_time, file.max_time, self.since, self.until))
        ]

    def event_bytes(self, log: EventLog, store: ShuffleStore, files: Sequence[InputSplit]) -> int:
        """The size of one event in memory. With text columns it is an estimate."""
        columns = log_columns(self.source, self.columns)
        cells = WORD_BYTES * (2 + sum(getattr(dtype, "width", 1) for dtype in columns.values()))
        if DType.STR not in columns.values() or sum(file.rows for file in files) <= _MIN_EVENTS_MEASURED:
            return cells
        if self.place is None:
            return max(cells, *(file.event_bytes for file in files))
        table = next(replace(self, since=None, until=None).as_logged(log, files[0], columns), None)
        return cells if table is None or not len(table) else max(cells, int(table.nbytes // len(table)))


def make_splits(files: Sequence[InputSplit], size: int) -> tuple[InputSplit, ...]:
    """Makes splits of about `size` rows. Small files are combined, and large ones cut, except those of the log."""
    splits: list[InputSplit] = []
    for file in files:
        count = max(1, round(file.rows / size)) if file.files else 1
        if splits and count == 1 and (last := splits[-1]).rows + file.rows <= size:
            splits[-1] = InputSplit(last.after, file.position, last.rows + file.rows, last.files + file.files)
            continue
        edges = [*(file.after + file.rows * number // count for number in range(count)), file.position]
        splits += [
            InputSplit(edges[number], edges[number + 1], file.rows // count, file.files) for number in range(count)
        ]
    return tuple(splits)


@dataclass(frozen=True)
class StageInput:
    """How one stage reads its events."""

    #: None if the source is not registered.
    events: StageEvents | None
    snapshot: SourceSnapshot
    splits: tuple[InputSplit, ...] = ()
    event_bytes: int = 1

    @property
    def count(self) -> int:
        return sum(split.rows for split in self.splits)
