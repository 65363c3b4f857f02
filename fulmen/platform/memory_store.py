"""Reads events that are held in memory, in the same chunks as the online store holds them.

`MemoryReader` serves a backfill's partitions, a release's checks on a small log, `verify` and `fm.testing`. They differ
only in where their events come from.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import InputError, suggestion
from fulmen.operators.types import INT_MAX, INT_MIN, DType
from fulmen.planner.arrow import arrow_type, concat_tables
from fulmen.planner.chunks import encode_chunks
from fulmen.planner.grouping import cut, group_by_key
from fulmen.planner.layout import SEQUENCE, STATIC_TIME, TIME, Located
from fulmen.planner.ordering import time_order
from fulmen.planner.reader import Fetch, History, Index, Outline, Reader, Unavailable
from fulmen.platform.eventlog.files import progress_of
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.ingest.pipeline import prepare
from fulmen.platform.online.index import CHUNK_ROWS
from fulmen.platform.source import INGESTED, Source
from fulmen.platform.versions import (
    bounding_columns,
    find_bounds,
    linking_columns,
    part_columns,
    stored_part,
    stored_rows,
)


@dataclass(frozen=True)
class SourceStats:
    """What a plan needs to know of a source, beside its rows."""

    purged_before: int | None = None
    newest: int | None = None
    #: Rows with a later sequence number are invisible.
    watermark: int = INT_MAX
    #: Why the source cannot be read at all.
    unavailable: str | None = None
    has_versions: bool | None = None

    @staticmethod
    def unregistered(source: str) -> "SourceStats":
        return SourceStats(unavailable=f"the source {source} is not registered")

    def history(
        self, chunks: Located, spans: NDArray[np.int64], outlines: Mapping[int, Outline]
    ) -> History | Unavailable:
        if self.unavailable is not None:
            return Unavailable(self.unavailable)
        return History(
            chunks, spans, self.watermark, outlines, self.purged_before, self.newest, False, self.has_versions
        )


@dataclass(frozen=True)
class ChunkDirectory:
    """Which chunks each key has, and their times."""

    numbers: dict[bytes, int]
    #: Key `k` has the chunks from `key_bounds[k]` up to `key_bounds[k + 1]`. A last, empty key stands for any other.
    key_bounds: NDArray[np.int64]
    first_times: NDArray[np.int64]
    last_times: NDArray[np.int64]
    #: How many events come before each chunk, and then their total.
    event_bounds: NDArray[np.int64]

    @staticmethod
    def of(keys: pa.Array, key_bounds: NDArray[np.int64], *chunks: NDArray[np.int64]) -> "ChunkDirectory":
        numbers = {key: number for number, key in enumerate(keys.to_pylist())}
        return ChunkDirectory(numbers, np.append(key_bounds, key_bounds[-1]), *chunks)

    def spans(self, fetch: Fetch) -> NDArray[np.int64]:
        """The range of chunks that each key of the fetch needs."""
        numbers = np.fromiter(map(self.numbers.get, fetch.keys, repeat(len(self.numbers))), np.int64, len(fetch.keys))
        low, high = self.key_bounds[numbers], self.key_bounds[numbers + 1]
        since = np.array(fetch.since, np.int64)
        if fetch.with_previous:
            start = np.maximum(low, _search(self.first_times, since, low, high) - 1)
        else:
            start = _search(self.last_times, since, low, high)
        stop = _search(self.first_times, np.array(fetch.until, np.int64), start, high)
        return np.column_stack([start, stop])


@dataclass(frozen=True)
class ChunkedEvents:
    """Every chunk of some events, in one buffer."""

    directory: ChunkDirectory
    data: NDArray[np.uint8]
    offsets: NDArray[np.int64]

    @staticmethod
    def of(tables: Sequence[pa.Table], key: Sequence[str], unread: Sequence[str] = ()) -> "ChunkedEvents":
        """`tables` are in sequence order, and need SEQUENCE only if a watermark is to hide some rows.

        The chunks lack the columns that are `unread`.
        """
        if not sum(map(len, tables)):
            none, zero = np.zeros(0, np.int64), np.zeros(1, np.int64)
            return ChunkedEvents(ChunkDirectory.of(pa.array([]), zero, none, none, zero), none.view(np.uint8), zero)
        events = concat_tables(tables).combine_chunks()
        groups = group_by_key(events, key, time_order(events))
        events = pc.take(events.drop_columns(list(unread)), groups.order, boundscheck=False)
        if SEQUENCE not in events.column_names:
            events = events.append_column(SEQUENCE, pa.array(np.zeros(len(events), np.int64)))
        bounds, key_bounds = cut(groups.bounds, np.full(len(groups.keys), CHUNK_ROWS))
        times = events[TIME].to_numpy()
        directory = ChunkDirectory.of(groups.keys, key_bounds, times[bounds[:-1]], times[bounds[1:] - 1], bounds)
        return ChunkedEvents(directory, *encode_chunks(events, bounds))

    @cached_property
    def located(self) -> Located:
        return Located(self.data.ctypes.data + self.offsets[:-1], self.data)


class MemoryReader:
    """Answers each fetch from the events that `load` gives for it."""

    def __init__(self, load: Callable[[Fetch], tuple[ChunkedEvents, SourceStats]]) -> None:
        self._load = load

    @staticmethod
    def of(events: ChunkedEvents, stats: SourceStats) -> "MemoryReader":
        """A reader of one lookup."""
        return MemoryReader(lambda _: (events, stats))

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        return [self._history(fetch) for fetch in fetches]

    def _history(self, fetch: Fetch) -> History | Unavailable:
        events, stats = self._load(fetch)
        if fetch.with_previous and stats.watermark < INT_MAX:
            # The last rows before `since` may be invisible, so the previous row can lie in any earlier chunk.
            fetch = fetch._replace(since=[INT_MIN] * len(fetch.keys))
        return stats.history(events.located, events.directory.spans(fetch), {})


def scan_stored(log: EventLog, source: Source, columns: Mapping[str, DType], position: int) -> Iterator[pa.Table]:
    """A source's rows as requests read them, in sequence order and a file at a time. See `versions.py`."""
    bounds = None
    if linking_columns(source) and (narrow := list(log.scan(source, bounding_columns(source), position=position))):
        bounds = find_bounds(source, pa.concat_tables(narrow))
        del narrow
    for rows in log.scan(source, part_columns(source, columns), position=position):
        if len(stored := stored_part(source, rows, columns, bounds)):
            yield stored


class LogReader(MemoryReader):
    """Loads the columns that `lookups` name from the event log. What is ingested after that stays invisible."""

    def __init__(
        self, log: EventLog, sources: Mapping[str, Source], lookups: Mapping[Index, Mapping[str, DType]]
    ) -> None:
        self.position, loaded = log.position(), {}
        for index, columns in lookups.items():
            source, tables = sources.get(index.source), []
            stats = SourceStats() if source else SourceStats.unregistered(index.source)
            if source and (contents := log.contents(source.name)):
                contents.check(source)
                tables = list(scan_stored(log, source, columns, self.position))
                # Asked again, since a purge may have come just before the scan.
                contents = log.contents(source.name) or contents
                stats = SourceStats(contents.purged_before, log.newest(source.name, self.position))
            loaded[index] = ChunkedEvents.of(tables, index.key), stats
        super().__init__(lambda fetch: loaded[fetch.lookup])


class MemoryStore:
    """Stands in for an online store that holds some literal rows. They are checked as `ingest` checks them."""

    def __init__(self, sources: Mapping[str, Source], rows: Mapping[str, object]) -> None:
        self._rows = {name: _stored(source, rows[name]) for name, source in sources.items()}

    def snapshot(self) -> AbstractContextManager[Reader]:
        return nullcontext(MemoryReader(self._load))

    def _load(self, fetch: Fetch) -> tuple[ChunkedEvents, SourceStats]:
        rows, newest = self._rows[fetch.lookup.source]
        return ChunkedEvents.of([rows], fetch.lookup.key), SourceStats(newest=newest)


def _search(
    times: NDArray[np.int64], wanted: NDArray[np.int64], low: NDArray[np.int64], high: NDArray[np.int64]
) -> NDArray[np.int64]:
    """`bisect_left(times, wanted[i], low[i], high[i])` for every `i` at once."""
    low, high = low.copy(), high.copy()
    while len(searching := np.flatnonzero(low < high)):
        middle = (low[searching] + high[searching]) // 2
        is_before = times[middle] < wanted[searching]
        low[searching[is_before]] = middle[is_before] + 1
        high[searching[~is_before]] = middle[~is_before]
    return low


@dataclass(frozen=True)
class SourceWithArrival(Source):
    """A source whose rows may say when they were ingested."""

    @property
    def input_columns(self) -> dict[str, DType]:
        return super().input_columns | {INGESTED: DType.DATETIME}


def as_read(source: Source) -> Source:
    """How to read a source's literal rows. Where the time of ingest matters, they may give it as INGESTED."""
    if INGESTED not in source.columns and source.time is not None:
        return source
    options: dict[str, Any] = {option: None for option, value in source.meaning.items() if value == INGESTED}
    return SourceWithArrival(**vars(source) | options)


def _stored(source: Source, given: object) -> tuple[pa.Table, int | None]:
    """The rows as an online store would hold them, and the time up to which the source has progressed."""
    rows = _checked(source, given)
    if source.id is not None and source.updated_at is None:
        rows = rows.take(pa.array(_first_of_each(rows[source.id].to_pylist()), pa.int64()))
    elif source.updated_at not in (None, INGESTED):
        rows = rows.take(pa.array(_without_repeats(source, rows), pa.int64()))
    newest, times = None, pa.array(np.full(len(rows), STATIC_TIME))
    if source.time is not None:
        # For the source's progress, a row that does not say when it was ingested is ingested now.
        ingested = pa.repeat(pa.scalar(time.time_ns() // 1000, arrow_type(DType.DATETIME)), len(rows))
        if INGESTED in rows.column_names:
            ingested = pc.coalesce(rows[INGESTED], ingested)
        newest, times = progress_of(rows[source.time], ingested), rows[source.time].cast(pa.int64())
    logged = rows.append_column(TIME, times).append_column(SEQUENCE, pa.array(np.arange(1, len(rows) + 1)))
    rows = stored_rows(source, logged, source.columns)
    if source.available_at == INGESTED:
        available = pc.coalesce(rows[INGESTED], rows[TIME].cast(arrow_type(DType.DATETIME)))
        rows = rows.set_column(rows.column_names.index(INGESTED), INGESTED, available)
    return rows, newest


def _checked(source: Source, given: object) -> pa.Table:
    """The rows as `ingest` reads them. Where the time of ingest matters they have INGESTED, which may be null."""
    read_as = as_read(source)
    prepared = prepare(read_as, given, optional=[INGESTED])
    if prepared.ignored and isinstance(given, list | tuple):
        stray = prepared.ignored[0]
        raise InputError(f'{source.name} has no column "{stray}".{suggestion(stray, source.input_columns)}')
    if isinstance(prepared.part.rows, pa.Table):
        return prepared.part.rows
    return pa.schema({name: arrow_type(dtype) for name, dtype in read_as.input_columns.items()}).empty_table()


def _first_of_each(ids: Sequence[object]) -> list[int]:
    """The positions of the first row of each ID, and of all rows that have none."""
    firsts: dict[object, int] = {}
    return [row for row, id in enumerate(ids) if id is None or firsts.setdefault(id, row) == row]


def _without_repeats(source: Source, rows: pa.Table) -> list[int]:
    """The positions of the versions that differ from the last one with the same id and `updated_at`."""
    last: dict[object, object] = {}
    kept = []
    for number, row in enumerate(rows.select(list(source.input_columns)).to_pylist()):
        version = row[source.id], row[source.updated_at]
        if row[source.id] is None or last.get(version) != row:
            kept.append(number)
        last[version] = row
    return kept
