"""The events that a backfill reads: from the event log, or in place from the files of a `path=` source.

A snapshot fixes the state of a source for a whole run, and tells whether an earlier run's work is still right. Tasks
read a snapshot in splits, which are ranges of sequence numbers.
"""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

from fulmen.errors import InputError, StorageError
from fulmen.jobs.backfill.shuffle import ShufflePart, ShuffleStore
from fulmen.operators.types import DType
from fulmen.planner.arrow import varies_in_size
from fulmen.planner.layout import SEQUENCE, WORD_BYTES
from fulmen.platform.eventlog.deletion import REPLACE, removals
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Batch
from fulmen.platform.ingest.connectors.events import FileSnapshot, SourceFiles, overlap
from fulmen.platform.ingest.connectors.tables import connect, reconnect
from fulmen.platform.source import Source
from fulmen.platform.versions import (
    deciding_columns,
    holds_before,
    linking_columns,
    log_columns,
    part_columns,
    stored_part,
)

#: The text of fewer events than this is too small to be worth measuring.
_MIN_EVENTS_MEASURED = 1024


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
    #: The snapshot of a Delta or Iceberg table.
    table: str | None = None

    def source_files(self, source: Source, root: Path) -> SourceFiles | None:
        """None for the event log."""
        return None if source.path is None else SourceFiles(source, reconnect(source.path, root, self.table))


def snapshot_source(
    source: Source, columns: Mapping[str, DType], log: EventLog, position: int, root: Path
) -> SourceSnapshot:
    if source.path is not None:
        connector = connect(source.path, root)
        in_place = SourceFiles(source, connector)
        files = in_place.snapshot(columns)
        newest = in_place.newest_time(files, time.time_ns() // 1000)
        return SourceSnapshot(newest=newest, path=str(connector), files=files, table=connector.snapshot)
    contents = log.contents(source.name)
    if contents is None:
        return SourceSnapshot()
    contents.check(source)
    last_read = min(position, contents.latest.last_sequence)
    with log.manifest.transaction() as manifest:
        log_id, later = manifest.head.id, removals(manifest, source.name, position)
    if any(removal.cause == REPLACE and removal.changes(position) for removal in later):
        raise InputError(
            f"The event log no longer holds the rows that {source.name} had at position {position:,}: "
            "some were replaced by a later load."
        )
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
        return old.path == new.path and old_files == new_files and _is_readable(old, source)
    if old.batch is None or not _is_same_history(old, new, source, log) or old.purged_before != new.purged_before:
        return False
    after, position = sorted((old.position, new.position))
    if source.updated_at is None:
        return not any(map(len, log.scan(source, {}, position=position, after=after, until=until)))
    added = log.scan(source, deciding_columns(source), position=position, after=after)
    # A label sees each event's last version, whenever that was made.
    return not any(looks_ahead or holds_before(source, rows, until) for rows in added)


def _is_readable(snapshot: SourceSnapshot, source: Source) -> bool:
    """A table's log forgets its old snapshots."""
    if snapshot.table is None:
        return True
    # The snapshot has the absolute path, and only the source has the options of a URL.
    path = source.path if "://" in str(source.path) else snapshot.path
    try:
        reconnect(str(path), Path(), snapshot.table).splits()
    except InputError:
        return False
    return True


def _is_same_history(old: SourceSnapshot, new: SourceSnapshot, source: Source, log: EventLog) -> bool:
    if old.batch is None:
        return True
    with log.manifest.transaction() as manifest:
        is_known = manifest.has_batch(source.name, old.batch) or manifest.has_forgotten(source.name, old.batch)
    return is_known and (old.log, old.generation) == (new.log, new.generation) and not _fate_of_rows(old, source, log)


def _fate_of_rows(snapshot: SourceSnapshot, source: Source, log: EventLog) -> str | None:
    """What has become of some of the snapshot's rows, if they have been removed since it was taken."""
    if snapshot.batch is None:
        return None
    with log.manifest.transaction() as manifest:
        later = removals(manifest, source.name, snapshot.batch.last_sequence)
    return next((removal.fate for removal in later if removal.changes(snapshot.position)), None)


def snapshot_for_repeat(old: SourceSnapshot, source: Source, log: EventLog, root: Path) -> SourceSnapshot:
    """Checks an earlier run's snapshot. Raises if the rows that it read are no longer there."""
    if old.path is not None and (in_place := old.source_files(source, root)):
        in_place.check_unchanged(old.files)
        return old
    if source.path is not None or old.path is not None:
        raise InputError(f"The source {source.name} has gained or lost its path since, so the run cannot be repeated.")
    now = snapshot_source(source, {}, log, old.position, root)
    if not _is_same_history(old, now, source, log):
        fate = _fate_of_rows(old, source, log)
        cause = f"some were {fate}" if fate else "its declaration was changed, some were erased, or it is another log"
        raise InputError(f"The event log no longer holds the rows of {source.name} that this run read: {cause}.")
    return replace(old, purged_before=now.purged_before)


def check_not_deleted(snapshot: SourceSnapshot, source: Source, log: EventLog, since: int | None) -> None:
    """Called at the end of a run, whose tasks may have read some files before a removal or a purge and some after."""
    if snapshot.batch is None:
        return
    contents = log.contents(source.name)
    fate = _fate_of_rows(snapshot, source, log)
    if fate or contents is None or contents.generation != snapshot.generation:
        raise StorageError(
            f"Rows of {source.name} were {fate or 'changed'} while the backfill read them. Run it again."
        )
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
    files: SourceFiles | None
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
        """Tables of the stored rows with `columns`, TIME and SEQUENCE, none of them empty, in sequence order.

        Text may be dictionary-encoded, unless it takes part in settling which rows hold.
        """
        texts = {name for name, dtype in self.columns.items() if dtype is DType.STR and self.source.kind == "events"}
        encoded = texts - deciding_columns(self.source).keys()
        found = pa.concat_tables(map(store.get, split.resolved)).sort_by(SEQUENCE) if split.resolved else None
        for table in self.as_logged(log, split, part_columns(self.source, self.columns), encoded):
            if found is not None and not linking_columns(self.source):
                table = table.filter(~np.isin(table[SEQUENCE].to_numpy(), found[SEQUENCE].to_numpy()))
            if len(table := stored_part(self.source, table, self.columns, found)):
                yield table

    def as_logged(
        self, log: EventLog, split: InputSplit, columns: Mapping[str, DType], encoded: Collection[str] = ()
    ) -> Iterator[pa.Table]:
        """The split's rows as they came, with every version and delete. A few may be outside the time range."""
        source, since, until = self.source, self.since, self.until
        if self.files is None:
            yield from log.scan(
                source,
                columns,
                position=split.position,
                after=split.after,
                since=since,
                until=until,
                encoded=encoded,
                exact=False,
            )
            return
        for first, file in split.files:
            rows = range(split.after + 1 - first, split.position + 1 - first)
            yield from self.files.read(file, first, rows, columns, since, until)

    def file_splits(self, snapshot: SourceSnapshot, log: EventLog) -> list[InputSplit]:
        """A split for each file that may hold some of these events."""
        if self.files is not None:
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
            if file.rows and (self.has_linked_rows or overlap(file.min_time, file.max_time, self.since, self.until))
        ]

    def event_bytes(self, log: EventLog, store: ShuffleStore, files: Sequence[InputSplit]) -> int:
        """The size of one event in memory. With text or lists it is an estimate."""
        columns = log_columns(self.source, self.columns)
        cells = WORD_BYTES * (2 + sum(getattr(dtype, "width", 1) for dtype in columns.values()))
        if not any(map(varies_in_size, columns.values())) or sum(file.rows for file in files) <= _MIN_EVENTS_MEASURED:
            return cells
        if self.files is None:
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
