"""Readers over events that are held in memory: one partition of a backfill, or the whole of a small log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.types import INT_MAX, DType
from fulmen.planner.chunks import encode_chunks
from fulmen.planner.layout import TIME, Located
from fulmen.planner.reader import Fetch, History, Index, Outline, Unavailable
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.online.index import CHUNK_ROWS, cut, group_by_key, time_order
from fulmen.platform.source import Source


@dataclass(frozen=True)
class SourceStats:
    """What a plan needs to know of a source, beside its rows."""

    purged_before: int | None = None
    newest: int | None = None
    #: Why it cannot be read at all.
    unavailable: str | None = None

    def answer(
        self, chunks: Located, spans: NDArray[np.int64], outlines: Mapping[int, Outline]
    ) -> History | Unavailable:
        if self.unavailable is not None:
            return Unavailable(self.unavailable)
        # Rows past the log's position were never loaded.
        return History(chunks, spans, INT_MAX, outlines, self.purged_before, self.newest)


def unregistered(source: str) -> SourceStats:
    return SourceStats(unavailable=f"the source {source} is not registered")


@dataclass(frozen=True)
class Directory:
    """Which chunks each key has, and their times."""

    numbers: dict[bytes, int]
    #: Key `k` has the chunks from `key_bounds[k]` up to `key_bounds[k + 1]`. One more key, with none, is the unknown.
    key_bounds: NDArray[np.int64]
    first_times: NDArray[np.int64]
    last_times: NDArray[np.int64]
    #: The events before each chunk, and then all of them.
    event_bounds: NDArray[np.int64]

    @staticmethod
    def of(keys: pa.Array, key_bounds: NDArray[np.int64], *chunks: NDArray[np.int64]) -> "Directory":
        numbers = {key: number for number, key in enumerate(keys.to_pylist())}
        return Directory(numbers, np.append(key_bounds, key_bounds[-1]), *chunks)

    def spans(self, fetch: Fetch) -> NDArray[np.int64]:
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
class Chunked:
    """Every chunk of some events, in one buffer."""

    directory: Directory
    data: NDArray[np.uint8]
    offsets: NDArray[np.int64]

    @staticmethod
    def of(tables: Sequence[pa.Table], key: Sequence[str]) -> "Chunked":
        """`tables` are in sequence order."""
        if not sum(map(len, tables)):
            none, zero = np.zeros(0, np.int64), np.zeros(1, np.int64)
            return Chunked(Directory.of(pa.array([]), zero, none, none, zero), none.view(np.uint8), zero)
        events = pa.concat_tables(tables).combine_chunks()
        groups = group_by_key(events, key, time_order(events))
        events = events.take(groups.order)
        bounds, key_bounds = cut(groups.bounds, np.full(len(groups.keys), CHUNK_ROWS))
        times = events[TIME].to_numpy()
        directory = Directory.of(groups.keys, key_bounds, times[bounds[:-1]], times[bounds[1:] - 1], bounds)
        return Chunked(directory, *encode_chunks(events, bounds))

    def by_key(self) -> dict[bytes, list[memoryview]]:
        chunks = [self.data.data[start:stop] for start, stop in pairwise(self.offsets)]
        bounds = self.directory.key_bounds
        return {key: chunks[bounds[number] : bounds[number + 1]] for key, number in self.directory.numbers.items()}


class PartitionReader:
    def __init__(self, chunked: Chunked, facts: SourceStats) -> None:
        self._directory, self._facts = chunked.directory, facts
        self._chunks = Located(chunked.data.ctypes.data + chunked.offsets[:-1], chunked.data)

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        return [self._facts.answer(self._chunks, self._directory.spans(fetch), {}) for fetch in fetches]


class LogReader:
    """Holds in memory the columns that `lookups` name. What is ingested after it is made stays invisible."""

    def __init__(
        self, log: EventLog, sources: Mapping[str, Source], lookups: Mapping[Index, Mapping[str, DType]]
    ) -> None:
        self.position = log.position()
        self._readers = {index: self._load(log, sources, index, columns) for index, columns in lookups.items()}

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        return [self._readers[fetch.lookup].read([fetch])[0] for fetch in fetches]

    def _load(
        self, log: EventLog, sources: Mapping[str, Source], index: Index, columns: Mapping[str, DType]
    ) -> PartitionReader:
        source, tables = sources.get(index.source), []
        facts = SourceStats() if source else unregistered(index.source)
        if source and (contents := log.contents(source.name)):
            contents.check(source)
            tables = list(log.scan(source, columns, position=self.position))
            # Asked again, since a purge may have come just before the scan.
            contents = log.contents(source.name) or contents
            facts = SourceStats(contents.purged_before, log.newest(source.name, self.position))
        return PartitionReader(Chunked.of(tables, index.key), facts)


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
