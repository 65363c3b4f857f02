"""A Reader over the event log as it stood at one position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.types import DType
from fulmen.planner.chunks import TIME, encode_chunks
from fulmen.planner.chunks.memory import Located, locate
from fulmen.planner.reader import Fetch, History, Index, Unavailable
from fulmen.platform.eventlog import EventLog
from fulmen.platform.grouping import CHUNK_ROWS, cut, group_by_key, time_order
from fulmen.platform.source import Source


@dataclass(frozen=True)
class _Chunked:
    """Every chunk of one index, in one buffer."""

    numbers: dict[bytes, int]
    #: Key `k` has the chunks from `key_bounds[k]` up to `key_bounds[k + 1]`. One more key, with none, is the unknown.
    key_bounds: NDArray[np.int64]
    first_times: NDArray[np.int64]
    last_times: NDArray[np.int64]
    chunks: Located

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


class LogReader:
    """Holds in memory the columns that `lookups` name. What is ingested after it is made stays invisible."""

    def __init__(
        self, log: EventLog, sources: Mapping[str, Source], lookups: Mapping[Index, Mapping[str, DType]]
    ) -> None:
        self.position = log.position()
        self._indexes = {
            index: _load(log, self.position, sources[index.source], index, columns)
            for index, columns in lookups.items()
            if index.source in sources
        }

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        return [self._answer(fetch) for fetch in fetches]

    def _answer(self, fetch: Fetch) -> History | Unavailable:
        chunked = self._indexes.get(fetch.lookup)
        if chunked is None:
            return Unavailable(f"the source {fetch.lookup.source} is not registered")
        return History(chunked.chunks, chunked.spans(fetch), self.position)


def _load(log: EventLog, position: int, source: Source, index: Index, columns: Mapping[str, DType]) -> _Chunked:
    contents = log.contents(source.name)
    if contents is None:
        return _no_rows()
    contents.check(source)
    rows = log.read(contents, log.files(source.name, position=position), columns)
    groups = group_by_key(rows, index.key, time_order(rows))
    if len(groups.keys) == 0:
        return _no_rows()
    rows = rows.take(groups.order)
    bounds, key_bounds = cut(groups.bounds, np.full(len(groups.keys), CHUNK_ROWS))
    data, offsets = encode_chunks(rows, bounds)
    times = rows[TIME].to_numpy()
    return _Chunked(
        numbers={key: number for number, key in enumerate(groups.keys.to_pylist())},
        key_bounds=np.append(key_bounds, key_bounds[-1]),
        first_times=times[bounds[:-1]],
        last_times=times[bounds[1:] - 1],
        chunks=Located(data.ctypes.data + offsets[:-1], data),
    )


def _no_rows() -> _Chunked:
    no_times = np.zeros(0, np.int64)
    return _Chunked({}, np.zeros(2, np.int64), no_times, no_times, locate([]))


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
