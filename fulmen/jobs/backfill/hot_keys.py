"""The events of a hot key, which may not fit in one task.

`sort_time_range` turns each of the key's time ranges into chunks in the store. `HotKeyReader` then reads only those
that a batch of rows needs.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from fulmen.jobs.backfill.scheduler import TaskContext, TaskResult
from fulmen.jobs.backfill.shuffle import SLACK, ShuffleFile, ShufflePart
from fulmen.jobs.backfill.stages import digest_of
from fulmen.operators.jit import Ints
from fulmen.planner.arrow import bounds_of
from fulmen.planner.layout import locate
from fulmen.planner.reader import Fetch, History, Outline, Unavailable
from fulmen.platform.memory_store import ChunkDirectory, ChunkedEvents, SourceStats

#: A batch of a hot key's rows spans at most one part in so many of the events that a task can hold.
_HOT_BATCH_DIVISOR = 4
_CHUNKS_IN_A_SECTION = 16
_SECTIONS_CACHED = 4
_CHUNK_ID_DIGITS = 15


def sort_time_range(
    context: TaskContext, group: str, key: Sequence[str], unread: Sequence[str], events: Sequence[ShufflePart]
) -> TaskResult:
    """Stores a table that describes each chunk of the events, and then the chunks."""
    chunked = ChunkedEvents.of([context.store.take(part) for part in events], key, unread)
    directory, count = chunked.directory, len(chunked.offsets) - 1
    keys = pa.array(list(directory.numbers), pa.large_binary())
    described = {
        "key": keys.take(np.repeat(np.arange(len(keys)), np.diff(directory.key_bounds[:-1]))),
        "first_time": directory.first_times,
        "last_time": directory.last_times,
        "events": np.diff(directory.event_bounds),
    }
    buffers = [None, pa.py_buffer(chunked.offsets), pa.py_buffer(chunked.data)]
    chunks = pa.table({"chunk": pa.Array.from_buffers(pa.large_binary(), count, buffers)})
    sizes = np.diff([*range(0, count, _CHUNKS_IN_A_SECTION), count]).tolist()
    return TaskResult((context.store.put(group, pa.table(described)), context.store.put(group, chunks, sizes)))


class HotKeyReader:
    """Reads a hot key's chunks from the store as batches need them. Windows too long for memory are served by tiles."""

    def __init__(
        self, context: TaskContext, time_ranges: Sequence[Sequence[ShuffleFile]], stats: SourceStats, max_events: int
    ) -> None:
        self._cache, self._stats, self._max_events, store = context.cache, stats, max_events, context.store
        #: The most events that one batch needed at once.
        self._peak_events = 0
        chunks = pa.concat_tables([table for described, _ in time_ranges for table in store.get_all(described)])
        parts = [part for _, file in time_ranges for _, part in file.parts()]
        sizes = np.array([part.rows for part in parts])
        # Keys that have the same hash are in the same time ranges, so the chunks are put in order of their key.
        keys = chunks["key"].combine_chunks().dictionary_encode()
        order = np.argsort(keys.indices.to_numpy(), kind="stable")
        self._sections = np.repeat(np.arange(len(sizes)), sizes)[order]
        self._places = order - bounds_of(sizes)[self._sections]
        self._ids = order + int(digest_of(time_ranges)[:_CHUNK_ID_DIGITS], 16)
        first, last, events = (chunks[name].to_numpy()[order] for name in ("first_time", "last_time", "events"))
        key_bounds = bounds_of(np.bincount(keys.indices.to_numpy()))
        self._directory = ChunkDirectory.of(keys.dictionary, key_bounds, first, last, bounds_of(events))
        self._section = lru_cache(_SECTIONS_CACHED)(lambda number: store.get(parts[number])["chunk"].chunk(0))

    @property
    def is_too_long(self) -> bool:
        return bool(self._directory.event_bounds[-1] > self._max_events)

    @property
    def took_more_memory(self) -> bool:
        return self._peak_events > SLACK * self._max_events

    def batch_cuts(self, times: Ints) -> list[int]:
        """Where to cut rows, which are in time order, so that no batch spans too many events."""
        by_time = np.argsort(self._directory.first_times)
        before = bounds_of(np.diff(self._directory.event_bounds)[by_time])
        shares = before * _HOT_BATCH_DIVISOR // self._max_events
        starts = self._directory.first_times[by_time][np.flatnonzero(np.diff(shares))]
        cuts: list[int] = times.searchsorted(starts, "right").tolist()
        return cuts

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        return [self._history(fetch) for fetch in fetches]

    def _history(self, fetch: Fetch) -> History | Unavailable:
        directory, outlines, needed = self._directory, {}, []
        for number, (start, stop) in enumerate(directory.spans(fetch).tolist()):
            if fetch.tiled_span and self._events_in(start, stop) > self._max_events:
                outlines[number] = self._outline(start, stop)
                start += int(directory.last_times[start:stop].searchsorted(fetch.since[number] + fetch.tiled_span))
            needed.append(range(start, stop))
            self._peak_events = max(self._peak_events, self._events_in(start, stop))
        bounds = bounds_of([len(chunks) for chunks in needed])
        located = locate(self._chunks(chunk for chunks in needed for chunk in chunks))
        return self._stats.history(located, np.column_stack([bounds[:-1], bounds[1:]]), outlines)

    def _events_in(self, start: int, stop: int) -> int:
        return int(self._directory.event_bounds[stop] - self._directory.event_bounds[start])

    def _outline(self, start: int, stop: int) -> Outline:
        def read(positions: Iterable[int]) -> list[bytes]:
            return self._chunks(start + position for position in positions)

        span, times = slice(start, stop), self._directory
        return Outline(
            times.first_times[span], times.last_times[span], self._ids[span], stop - start, read, self._cache
        )

    def _chunks(self, numbers: Iterable[int]) -> list[pa.Buffer]:
        return [self._section(int(self._sections[number]))[self._places[number]].as_buffer() for number in numbers]
