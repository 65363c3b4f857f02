"""Reads a `path=` source in place: some columns of a time range, converted as ingest converts them.

The rows are numbered by file and then by row, as the event log would number them.
"""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.planner.layout import SEQUENCE, STATIC_TIME, TIME
from fulmen.platform.ingest.coerce import BadValue, RawColumn, read_column
from fulmen.platform.ingest.connectors.connector import Connector, Split
from fulmen.platform.ingest.connectors.parquet import ParquetReader
from fulmen.platform.ingest.folders import missing_columns
from fulmen.platform.ingest.formats import ColumnFormats, ReadOptions, needs_inference
from fulmen.platform.ingest.nested import with_nested
from fulmen.platform.ingest.rows import ColumnSelection, Input, RawRows, lacks_columns
from fulmen.platform.source import Source
from fulmen.platform.versions import deciding_columns, is_delete

_FILES_OPENED_AT_ONCE = 16
_BATCH_ROWS = 1 << 16


@dataclass(frozen=True)
class FileSnapshot(Split):
    #: Deleted rows count too.
    rows: int
    #: None if the file has no rows.
    min_time: int | None
    max_time: int | None

    def overlaps(self, since: int | None, until: int | None) -> bool:
        return self.min_time is not None and overlap(self.min_time, self.max_time, since, until)


def overlap(first: int | None, last: int | None, since: int | None, until: int | None) -> bool:
    """Whether [first, last] meets [since, until). None is an open end."""
    return (since is None or last is None or last >= since) and (until is None or first is None or first < until)


@dataclass(frozen=True)
class SourceFiles:
    source: Source
    connector: Connector

    @property
    def _whose(self) -> str:
        return f" of the source {self.source.name}"

    def snapshot(self, columns: Mapping[str, DType]) -> tuple[FileSnapshot, ...]:
        """Reads every footer, so that a file that is not Parquet, or lacks a column, is an error before any work."""
        source = self.source
        with ThreadPoolExecutor(_FILES_OPENED_AT_ONCE) as threads:
            listed = list(threads.map(self._snapshot_file, self.connector.splits(self._whose)))
        # Each distinct header is checked once, under the name of the first file that has it.
        labels: dict[tuple[str, ...], str] = {}
        for file, header in listed:
            labels.setdefault(header, self._label(file))
        deciding = [name for name in deciding_columns(source) if name in source.input_columns]
        needed = dict.fromkeys([*columns, *deciding, *filter(None, [source.id])])
        for header, label in labels.items():
            if missing := missing_columns(needed, header, labels, source):
                raise lacks_columns(label, missing, "by the features", header, source.input_columns)
        return tuple(file for file, _ in listed)

    def check_unchanged(self, files: Iterable[FileSnapshot]) -> None:
        with ThreadPoolExecutor(_FILES_OPENED_AT_ONCE) as threads:
            list(threads.map(partial(self.connector.check_unchanged, whose=self._whose), files))

    def newest_time(self, files: Iterable[FileSnapshot], now: int) -> int | None:
        """How far the source has progressed: the time of its newest row, of those that are not dated after `now`."""
        times = []
        for file in files:
            if file.max_time is not None and file.max_time <= now:
                times.append(file.max_time)
            elif file.overlaps(None, now + 1):
                tables = self.read(file, 0, range(file.rows), {}, None, now + 1)
                times += [int(table[TIME].to_numpy().max()) for table in tables if len(table)]
        return max(times, default=None)

    def read(
        self,
        file: FileSnapshot,
        first_sequence: int,
        rows: range,
        columns: Mapping[str, DType],
        since: int | None,
        until: int | None,
    ) -> Iterator[pa.Table]:
        """The events of [since, until) in the row groups that begin within `rows`."""
        with self._open(file, columns) as opened:
            for group, start in enumerate(opened.starts[:-1]):
                if start in rows and ((span := opened.stated_span(group)) is None or overlap(*span, since, until)):
                    for table in opened.read(group):
                        sequences = np.arange(len(table)) + first_sequence + start
                        start += len(table)
                        yield _between(table.append_column(SEQUENCE, pa.array(sequences)), since, until)

    def _snapshot_file(self, split: Split) -> tuple[FileSnapshot, tuple[str, ...]]:
        """Also returns the names of the file's columns."""
        with self._open(split, {}) as file:
            times = [time for group in range(len(file.starts) - 1) for time in file.span(group)]
        first, last = min(times, default=None), max(times, default=None)
        return FileSnapshot(**vars(split), rows=file.starts[-1], min_time=first, max_time=last), file.header

    def _label(self, split: Split) -> str:
        """All files of a table that has a schema have the same columns."""
        return f"{self.connector.label(split) if self.connector.schema is None else self.connector}{self._whose}"

    @contextmanager
    def _open(self, split: Split, columns: Mapping[str, DType]) -> Iterator["_SourceFile"]:
        with self.connector.open(split, self._whose) as reader:
            yield _SourceFile(self.source, self.connector.label(split) + self._whose, reader, columns)


def _between(events: pa.Table, since: int | None, until: int | None) -> pa.Table:
    times, kept = events[TIME].to_numpy(), np.ones(len(events), np.bool_)
    if since is not None:
        kept &= times >= since
    if until is not None:
        kept &= times < until
    return events if kept.all() else events.filter(kept)


class _SourceFile:
    def __init__(self, source: Source, label: str, reader: ParquetReader, columns: Mapping[str, DType]) -> None:
        self._source, self._time, self._label, self._reader = source, source.time, label, reader
        self.starts, self._given = reader.starts, [name for name in columns if name != source.time]
        self._types = {**columns, **({source.time: DType.DATETIME} if source.time else {})}
        if source.kind == "events" and source.deleted:
            self._types[source.deleted[0]] = source.columns[source.deleted[0]]
        wanted, given = ColumnSelection(source.input_columns | self._types), reader.folder_columns
        #: What the file calls each column, which may differ in case or spacing from its declared name.
        self._titles = dict(zip(wanted.named(label, reader.schema.names), reader.schema.names, strict=True))
        self._constants = dict(zip(wanted.named(label, list(given)), given.values(), strict=True))
        self._wanted = ColumnSelection(self._types)
        self._stored = {name: title for name, title in self._titles.items() if self._wanted.keeps(name)}
        self.header = tuple(self._titles | self._constants)
        if wanted.parents:
            head = self._no_rows(wanted)
            self.header = tuple(dict.fromkeys([*head.names, *sorted(head.unseen), *self._constants]))
        if self._time is not None and self._time not in self.header:
            raise lacks_columns(label, [self._time], "as the time of each row", self.header, wanted.types)

    def span(self, group: int) -> Iterable[int]:
        """Times that include a row group's first and last. It is read if its statistics do not tell."""
        if self.starts[group] == self.starts[group + 1]:
            return ()
        return self.stated_span(group) or [
            time for table in self.read(group) for time in pc.min_max(table[TIME]).as_py().values()
        ]

    def stated_span(self, group: int) -> tuple[int, int] | None:
        if self._time is None:
            return STATIC_TIME, STATIC_TIME
        title = self._titles.get(self._time)
        if title is None or (bounds := self._reader.time_bounds(title, group)) is None:
            return None
        try:
            first, last = read_column(pa.chunked_array([bounds]), DType.DATETIME).cast(pa.int64()).to_pylist()
        except BadValue:
            return None
        return first, last

    def read(self, group: int) -> Iterator[pa.Table]:
        for block in self._blocks(group):
            typed = {name: self._typed(block, name) for name in self._types}
            times = self._times(block, typed) if self._time else np.full(block.count, STATIC_TIME)
            yield pa.table({name: typed[name] for name in self._given} | {TIME: times})

    def _times(self, block: RawRows, typed: dict[str, pa.ChunkedArray]) -> pa.ChunkedArray:
        times = typed[str(self._time)].cast(pa.int64())
        if not times.null_count:
            return times
        is_missing = times.is_null().to_numpy()
        if self._source.kind == "events":
            # The delete of an event needs no time.
            is_missing = is_missing & ~is_delete(self._source, pa.table(typed))
        if is_missing.any():
            bad = BadValue(int(is_missing.argmax()), "the time is missing, and every row needs one")
            raise self._error(block, str(self._time), bad)
        return times.fill_null(STATIC_TIME)

    def _blocks(self, group: int) -> Iterator[RawRows]:
        first = 1 + self.starts[group]
        for batch, count in self._reader.batches(list(self._stored.values()), _BATCH_ROWS, group):
            stored: dict[str, RawColumn] = {
                name: pa.chunked_array([batch[title]]) for name, title in self._stored.items()
            }
            block = with_nested(RawRows(list(stored), stored, count, first.__add__), self._wanted)
            others = {name: self._constant(name, count) for name in self._types if name not in block.columns}
            yield replace(block, columns=block.columns | others)
            first += count

    def _no_rows(self, wanted: ColumnSelection) -> RawRows:
        """An empty block, for the names and types of the columns, nested ones too."""
        kept = {name: self._reader.schema.field(title) for name, title in self._titles.items() if wanted.keeps(name)}
        columns: dict[str, RawColumn] = {name: pa.chunked_array([], field.type) for name, field in kept.items()}
        return with_nested(RawRows(list(self._titles), columns, 0), wanted)

    def _constant(self, name: str, count: int) -> RawColumn:
        """A column that neither the file nor its path gives is null."""
        return pa.chunked_array([pa.repeat(pa.scalar(self._constants.get(name), pa.string()), count)])

    @cached_property
    def _formats(self) -> ColumnFormats:
        def blocks() -> Iterator[RawRows]:
            for group in range(len(self.starts) - 1):
                yield from self._blocks(group)

        formats = ColumnFormats(Input(self._label, blocks, {}), self._types, ReadOptions())
        # A task reads only a part of the file, but formats are inferred from all of it. The snapshot checked the times.
        head = self._no_rows(self._wanted)
        # A field of JSON text may hold anything.
        kinds = dict.fromkeys(head.unseen, pa.string())
        kinds |= {name: getattr(column, "type", pa.string()) for name, column in head.columns.items()}
        if any(needs_inference(kind, self._types[name]) for name, kind in kinds.items() if name != self._time):
            formats.read_ahead()
        return formats

    def _typed(self, block: RawRows, name: str) -> pa.ChunkedArray:
        try:
            return read_column(block.columns[name], self._types[name], self._formats.infer(block, name))
        except BadValue as bad:
            raise self._error(block, name, bad) from None
        except InputError as error:
            raise InputError(f"{error} Those options do not reach a path= source: ingest it instead.") from None

    def _error(self, block: RawRows, name: str, bad: BadValue) -> InputError:
        return InputError(f'{self._label}, row {block.number(bad.row)}, column "{name}": {bad}')
