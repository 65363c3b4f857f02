"""A hot key's history: put in order a stretch at a time, left on the shelf, and read as far as a batch needs it."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from fulmen.jobs.backfill.reader import Chunked, Directory, Facts
from fulmen.jobs.backfill.space.shelf import Piece, Shelf
from fulmen.jobs.backfill.space.site import Site
from fulmen.jobs.backfill.sweeps.graphs import digest_of
from fulmen.operators.jit import Ints
from fulmen.planner.chunks.memory import locate
from fulmen.planner.reader import Fetch, History, Outline, Unavailable
from fulmen.platform.grouping import bounds_of

_CHUNKS_IN_A_SECTION = 16
_SECTIONS_KEPT = 4
_ID_DIGITS = 15
#: The rows of one batch lie among at most this share of the events that a task can hold.
_SHARE_OF_A_BATCH = 4


def put_stretch(shelf: Shelf, group: str, chunked: Chunked) -> tuple[Piece, Piece]:
    """A table that describes each chunk, and the chunks."""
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
    return shelf.put(group, pa.table(described)), shelf.put(group, chunks, sizes)


class HotReader:
    """`stretches` are what `put_stretch` gave, in time order, and at least one of them has events."""

    def __init__(self, site: Site, stretches: Sequence[Sequence[Piece]], facts: Facts, most_events: int) -> None:
        self._site, self._facts, self._most_events = site, facts, most_events
        #: The most events that one batch needed at once.
        self.most_held = 0
        chunks = pa.concat_tables([table for described, _ in stretches for table in site.shelf.whole(described)])
        self._parts = [part for _, piece in stretches for _, part in piece.parts()]
        sizes = np.array([part.rows for part in self._parts])
        keys = chunks["key"].combine_chunks().dictionary_encode()
        order = np.argsort(keys.indices.to_numpy(), kind="stable")
        self._sections = np.repeat(np.arange(len(sizes)), sizes)[order]
        self._places = order - bounds_of(sizes)[self._sections]
        self._ids = order + int(digest_of(stretches)[:_ID_DIGITS], 16)
        first, last, events = (chunks[name].to_numpy()[order] for name in ("first_time", "last_time", "events"))
        key_bounds = bounds_of(np.bincount(keys.indices.to_numpy()))
        self._directory = Directory.of(keys.dictionary, key_bounds, first, last, bounds_of(events))
        self._section = lru_cache(_SECTIONS_KEPT)(lambda number: site.shelf.get(self._parts[number])["chunk"].chunk(0))

    @property
    def is_too_long(self) -> bool:
        return bool(self._directory.event_bounds[-1] > self._most_events)

    def batches(self, times: Ints, most_rows: int) -> list[int]:
        """Where to cut rows, which are in time order, so that no batch spans too many events."""
        by_time = np.argsort(self._directory.first_times)
        before = bounds_of(np.diff(self._directory.event_bounds)[by_time])
        spans = before[self._directory.first_times[by_time].searchsorted(times)]
        changes = np.flatnonzero(np.diff(spans * _SHARE_OF_A_BATCH // self._most_events)) + 1
        return sorted({*range(0, len(times), most_rows), *changes.tolist(), len(times)})

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        return [self._answer(fetch) for fetch in fetches]

    def _answer(self, fetch: Fetch) -> History | Unavailable:
        directory, outlines, needed = self._directory, {}, []
        for number, (start, stop) in enumerate(directory.spans(fetch).tolist()):
            if fetch.summarised_span and self._events_in(start, stop) > self._most_events:
                outlines[number] = self._outline(start, stop)
                start += int(directory.last_times[start:stop].searchsorted(fetch.since[number] + fetch.summarised_span))
            needed.append(range(start, stop))
            self.most_held = max(self.most_held, self._events_in(start, stop))
        bounds = bounds_of([len(chunks) for chunks in needed])
        located = locate(self._chunks(chunk for chunks in needed for chunk in chunks))
        return self._facts.answer(located, np.column_stack([bounds[:-1], bounds[1:]]), outlines)

    def _events_in(self, start: int, stop: int) -> int:
        return int(self._directory.event_bounds[stop] - self._directory.event_bounds[start])

    def _outline(self, start: int, stop: int) -> Outline:
        def read(positions: Iterable[int]) -> list[bytes]:
            return self._chunks(start + position for position in positions)

        own, times = slice(start, stop), self._directory
        return Outline(
            times.first_times[own], times.last_times[own], self._ids[own], stop - start, read, self._site.cache
        )

    def _chunks(self, numbers: Iterable[int]) -> list[pa.Buffer]:
        return [self._section(int(self._sections[one]))[self._places[one]].as_buffer() for one in numbers]
