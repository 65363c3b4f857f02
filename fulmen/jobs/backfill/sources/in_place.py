"""Reads a `path=` source where it lies. Its rows are numbered by file name and then by row, as the log would."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from fulmen.errors import InputError, suggestion
from fulmen.operators.types import DType
from fulmen.planner.chunks import SEQUENCE, STATIC_TIME, TIME
from fulmen.platform.ingest.arrow_rows import open_parquet
from fulmen.platform.ingest.columns import read_column
from fulmen.platform.ingest.conventions import Conventions, needs_clues
from fulmen.platform.ingest.folders import data_files, folder_columns
from fulmen.platform.ingest.options import ReadOptions
from fulmen.platform.ingest.problems import BadValue
from fulmen.platform.ingest.rows import Input, RawRows
from fulmen.platform.locations import Location
from fulmen.platform.source import Source

_FILES_OPENED_AT_ONCE = 16
_BATCH_ROWS = 1 << 16


@dataclass(frozen=True)
class PinnedFile:
    #: Below the source's path; empty if that is the file itself.
    name: str
    bytes: int
    modified_ns: int | None
    rows: int
    #: None without rows.
    min_time: int | None
    max_time: int | None

    def overlaps(self, since: int | None, until: int | None) -> bool:
        return (
            self.min_time is not None
            and self.max_time is not None
            and _meets(self.min_time, self.max_time, since, until)
        )


def _meets(first: int, last: int, since: int | None, until: int | None) -> bool:
    return (since is None or last >= since) and (until is None or first < until)


def list_files(source: Source, root: Location, columns: Mapping[str, DType]) -> tuple[PinnedFile, ...]:
    """Reads every footer, so that a file that is no Parquet, or lacks a column, is an error before any work."""
    info = root.info()
    if info.type == fs.FileType.NotFound:
        raise InputError(f"The source {source.name} is read from {root}, which does not exist.")
    infos = [info]
    if info.type == fs.FileType.Directory:
        with root.blamed("list"):
            infos = root.filesystem.get_file_info(fs.FileSelector(root.path, recursive=True))
    named = {one.path[len(root.path) + 1 :]: one for one in infos if one.type == fs.FileType.File}
    names = data_files(root, named)
    with ThreadPoolExecutor(_FILES_OPENED_AT_ONCE) as threads:
        return tuple(threads.map(partial(_pin, source, root, columns), names, map(named.get, names)))


def _pin(source: Source, root: Location, columns: Mapping[str, DType], name: str, info: fs.FileInfo) -> PinnedFile:
    with _open(source, root, name, {}) as file:
        file.require([*columns, *filter(None, [source.time, source.id])])
        spans = [file.span(group) for group in range(file.parquet.num_row_groups)]
        times = [time for span in spans if span for time in span]
        rows = file.parquet.metadata.num_rows
    return PinnedFile(name, info.size, info.mtime_ns, rows, min(times, default=None), max(times, default=None))


def check_unchanged(source: Source, root: Location, pinned: PinnedFile) -> None:
    info = (place := _place(root, pinned.name)).info()
    if (info.size, info.mtime_ns) != (pinned.bytes, pinned.modified_ns):
        fate = "is gone" if info.type == fs.FileType.NotFound else "has changed"
        raise InputError(f"{place} of the source {source.name} {fate} since the backfill listed it.")


def read_file(
    source: Source,
    root: Location,
    pinned: PinnedFile,
    first_sequence: int,
    rows: range,
    columns: Mapping[str, DType],
    since: int | None,
    until: int | None,
) -> Iterator[pa.Table]:
    """The events of [since, until) in the row groups that begin within `rows`."""
    with _open(source, root, pinned.name, columns) as file:
        check_unchanged(source, root, pinned)
        stop = 0
        for group in range(file.parquet.num_row_groups):
            start, stop = stop, stop + file.parquet.metadata.row_group(group).num_rows
            span = file.stated_span(group) if start in rows and start < stop else None
            if start in rows and start < stop and (span is None or _meets(*span, since, until)):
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


@contextmanager
def _open(source: Source, root: Location, name: str, columns: Mapping[str, DType]) -> Iterator["_File"]:
    place = _place(root, name)
    try:
        with place.filesystem.open_input_file(place.path) as stream:
            parquet = open_parquet(stream)
            yield _File(source, f"{place} of the source {source.name}", name, parquet, columns)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {place} of the source {source.name} as Parquet: {error}") from error


class _File:
    def __init__(
        self, source: Source, label: str, name: str, parquet: pq.ParquetFile, columns: Mapping[str, DType]
    ) -> None:
        self.parquet, self._time, self._label, self._schema = parquet, source.time, label, parquet.schema_arrow
        self._types = {**columns, **({source.time: DType.DATETIME} if source.time else {})}
        self._constants = {key: value for key, value in folder_columns(name).items() if key not in self._schema.names}
        self._stored = [name for name in self._types if name not in self._constants]

    def require(self, columns: list[str]) -> None:
        known = [*self._schema.names, *self._constants]
        if missing := [name for name in columns if name not in known]:
            raise InputError(f'{self._label} lacks the column "{missing[0]}".{suggestion(missing[0], known)}')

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
        metadata = self.parquet.metadata.row_group(group)
        chunks = (metadata.column(number) for number in range(metadata.num_columns))
        stated = next((chunk.statistics for chunk in chunks if chunk.path_in_schema == self._time), None)
        if stated is None or not stated.has_min_max or stated.null_count != 0:
            return None
        kind = self._schema.field(self._time).type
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
        for batch in self.parquet.iter_batches(_BATCH_ROWS, [group], self._stored, use_threads=False):
            columns = {name: pa.chunked_array([self._column(batch, name)]) for name in self._types}
            yield RawRows(list(columns), columns, len(batch), first.__add__)
            first += len(batch)

    def _column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        if name in self._constants:
            return pa.repeat(pa.scalar(self._constants[name], pa.string()), len(batch))
        return batch[name]

    @cached_property
    def _conventions(self) -> Conventions:
        def blocks() -> Iterator[RawRows]:
            for group in range(self.parquet.num_row_groups):
                yield from self._blocks(group)

        conventions = Conventions(Input(self._label, blocks, {}), self._types, ReadOptions())
        # A task reads a part of the file, and a spelling is settled by all of it. The time was judged when pinned.
        others = [name for name in self._stored if name != self._time]
        if any(needs_clues(self._schema.field(name).type, self._types[name]) for name in others):
            conventions.read_ahead()
        return conventions

    def _typed(self, block: RawRows, name: str) -> pa.ChunkedArray:
        try:
            column = read_column(block.columns[name], self._types[name], self._conventions.spelling(block, name))
            if name == self._time and column.null_count:
                raise BadValue(pc.index(column.is_null(), True).as_py(), "the time is missing, and every row needs one")
        except BadValue as bad:
            raise InputError(f'{self._label}, row {block.number(bad.row)}, column "{name}": {bad}') from None
        except InputError as error:
            raise InputError(f"{error} Those options do not reach a path= source: ingest it instead.") from None
        return column
