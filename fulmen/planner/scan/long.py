"""Serves a long history from summaries, with exact window edges.

The edges of a scan's windows cut the history into stretches. A stretch is the whole chunks inside it, whose summary is
cached, and the rows in the chunks that its two edges fall in, which are read every time.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from fulmen.errors import StorageError
from fulmen.operators.jit import Cells, Ints, Kernel
from fulmen.operators.sliding import kernel_over_parts
from fulmen.operators.status import VALID
from fulmen.operators.summaries import STATE_WORDS, summary_kernels
from fulmen.operators.types import INT_MAX, INT_MIN
from fulmen.operators.windows import TIME_SLOT, Scanned
from fulmen.planner.buffer import Buffer, Frame
from fulmen.planner.chunks.decode import measure_groups
from fulmen.planner.chunks.layout import MAX_CHUNK_ROWS
from fulmen.planner.chunks.memory import locate
from fulmen.planner.reader import History, Outline
from fulmen.planner.scan.chains import Aggregation
from fulmen.planner.scan.events import Events
from fulmen.planner.scan.failures import spread_event_failures_to_summaries
from fulmen.planner.scan.selection import Selection
from fulmen.planner.scan.summariser import Part, Summariser

#: A run of at most this many chunks is read. A longer one is merged from about as many shorter runs.
_FAN_OUT = 8
#: Of a batch: how many words of summaries it holds at once, and about how many chunks.
_MOST_WORDS = 1 << 20
_CHUNKS_READ_AT_ONCE = 32
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def _divide(ids: Ints) -> list[int]:
    """Where to cut a run of chunks. The IDs decide, not the positions, so that a late row moves no other cut."""
    scattered = (ids[1:].view(np.uint64) * _GOLDEN_RATIO | np.uint64(1)) / 2.0**64
    heights = np.floor(-np.log(scattered) / np.log(_FAN_OUT))
    return [0, *(np.flatnonzero(heights == heights.max()) + 1).tolist(), len(ids)]


class LongHistories:
    """Computes, for the keys that were answered with an outline, those aggregates of a scan that have a summary."""

    def __init__(self, events: Events, selection: Selection, aggregations: Sequence[Aggregation]) -> None:
        self._events, self._selection = events, selection
        self._aggregations = [(each, own) for each in aggregations if (own := summary_kernels(each.op, each.given))]

    def __bool__(self) -> bool:
        return bool(self._aggregations)

    @cached_property
    def _summariser(self) -> Summariser:
        return Summariser(self._events, self._aggregations)

    def run(self, frame: Frame, buffer: Buffer, lookup_slot: int, history: History) -> bool:
        """Returns whether a lookup has failed on the way."""
        at, failed = int(frame.cells[TIME_SLOT, 0]), False
        for key, outline in history.outlines.items():
            rows = np.flatnonzero((frame.cells[lookup_slot] == key) & (frame.status[lookup_slot] == VALID))
            try:
                if buffer.requests.cells.shape[1] > 1:
                    self._run_batch(frame, buffer, rows, outline, history.watermark)
                    continue
                states, newer_parts = self._stretches(buffer, outline, history.watermark, at - self._selection.ages)
            except StorageError as error:
                frame.status[lookup_slot, rows], failed = buffer.status_for(str(error)), True
                continue
            newer_parts = newer_parts[self._selection.cut_edges]
            for aggregation, kernels, first_word, _ in self._summariser.aggregations:
                windows = aggregation.chains, aggregation.far_cuts, newer_parts
                outputs = rows, aggregation.first_slot, frame.cells, frame.status
                buffer.strings.fill(kernels.finish.run, states, first_word, *windows, at, *outputs)
        return failed

    def _run_batch(self, frame: Frame, buffer: Buffer, rows: Ints, outline: Outline, watermark: int) -> None:
        """The edges of all rows' windows cut the history into parts, along whose summaries the windows slide."""
        at, ages, cut_edges = frame.cells[TIME_SLOT], self._selection.ages, self._selection.cut_edges
        rows, size = rows[np.argsort(at[rows])], max(1, _MOST_WORDS // (len(ages) * self._summariser.words))
        for some in (rows[start : start + size] for start in range(0, len(rows), size)):
            edges, places = np.unique(at[some][:, None] - ages, return_inverse=True)
            opened, closed = (np.bincount(places[:, edge], minlength=len(edges)) for edge in (-1, 0))
            states = self._parts(buffer, outline, watermark, edges, np.flatnonzero(np.cumsum(opened - closed)))
            ranks, scratch = places[:, cut_edges].astype(np.uint32, order="C"), buffer.scratch.at_least(MAX_CHUNK_ROWS)
            while True:
                results, pool = (frame.cells, frame.status, some, at), buffer.strings.pool
                scanned = Scanned(*results, states, frame.status, cut_edges, ranks, scratch, pool)
                for aggregation, _, first_word, _ in self._summariser.aggregations:
                    chains = aggregation.chains.copy()
                    chains["value"] = first_word + STATE_WORDS * np.arange(len(chains))
                    kernel = kernel_over_parts(aggregation.op, aggregation.given)
                    kernel.run(scanned, aggregation.first_slot, chains, aggregation.far_cuts)
                if not buffer.strings.grow_if_full():
                    break

    def _parts(self, buffer: Buffer, outline: Outline, watermark: int, edges: Ints, needed: Ints) -> Cells:
        """The summaries of what lies from each edge to the next, oldest first. Those not `needed` are left empty."""
        ended, begun = outline.last_times.searchsorted(edges).tolist(), outline.first_times.searchsorted(edges).tolist()
        times, states = edges.tolist(), np.zeros((len(edges), self._summariser.words), np.int64)
        short: dict[int, dict[int, tuple[range, int, int]]] = defaultdict(dict)
        for part in needed.tolist():
            chunks, span = range(ended[part], begun[part + 1]), (times[part], times[part + 1])
            if len(chunks) > _FAN_OUT and (start := begun[part]) < (stop := min(ended[part + 1], outline.closed)):
                ends = [(range(stop, chunks.stop), *span), (range(chunks.start, start), *span)]
                newer, older = self._read(buffer, outline, watermark, ends)
                whole = self._whole_chunks(buffer, outline, watermark, start, stop)
                states[part] = self._summariser.combine(buffer, [newer, whole, older])
            elif chunks:
                short[chunks.start // _CHUNKS_READ_AT_ONCE][part] = (chunks, *span)
        for parts in short.values():
            states[list(parts)] = self._read(buffer, outline, watermark, list(parts.values()))
        return states

    def _stretches(self, buffer: Buffer, outline: Outline, watermark: int, edges: Ints) -> tuple[Cells, Ints]:
        """The summaries of the parts between the edges, newest first, and how many are newer than each edge."""
        # The chunks before `ended` lie wholly before an edge, and those from `begun` on lie wholly after it.
        ended, begun = outline.last_times.searchsorted(edges).tolist(), outline.first_times.searchsorted(edges).tolist()
        times = edges.tolist()
        read: list[tuple[range, int, int]] = []
        cached: dict[int, Ints] = {}
        newer_parts = [0]
        for near, far in pairwise(range(len(times))):
            start, stop = begun[far], min(ended[near], outline.closed)
            if start < stop:
                read.append((range(stop, begun[near]), times[far], times[near]))
                cached[len(read) + len(cached)] = self._whole_chunks(buffer, outline, watermark, start, stop)
                read.append((range(ended[far], start), times[far], times[near]))
            else:
                read.append((range(ended[far], begun[near]), times[far], times[near]))
            newer_parts.append(len(read) + len(cached))

        states = np.empty((newer_parts[-1], self._summariser.words), np.int64)
        if read:
            fresh = [part for part in range(len(states)) if part not in cached]
            states[fresh] = self._read(buffer, outline, watermark, read)
        for part, words in cached.items():
            states[part] = words
        return states, np.array(newer_parts)

    def _read(self, buffer: Buffer, outline: Outline, watermark: int, parts: Sequence[tuple[range, int, int]]) -> Cells:
        positions = sorted({position for chunks, _, _ in parts for position in chunks})
        located = locate(outline.read(positions))
        number = {position: number for number, position in enumerate(positions)}
        spans = [
            Part(number[own[0]], number[own[-1]] + 1, since, until) if own else Part(0, 0, 0, 0)
            for own, since, until in parts
        ]
        return self._summariser.summarise(buffer, located.addresses, watermark, spans)

    def _whole_chunks(self, buffer: Buffer, outline: Outline, watermark: int, start: int, stop: int) -> Ints:
        summariser, ids = self._summariser, outline.ids[start:stop]
        key = summariser.id, ids.tobytes()
        if (cached := outline.cache.get(key)) is not None:
            return summariser.from_cached(buffer, cached)
        if len(ids) <= _FAN_OUT:
            with buffer.meter.caching() if buffer.meter else nullcontext():
                words: Ints = self._read(buffer, outline, watermark, [(range(start, stop), INT_MIN, INT_MAX)])[0]
        else:
            runs = [(start + first, start + last) for first, last in pairwise(_divide(ids))]
            words = summariser.combine(
                buffer, [self._whole_chunks(buffer, outline, watermark, *run) for run in runs[::-1]]
            )
        if summariser.outlasts_the_run(buffer, words):
            outline.cache.put(key, summariser.to_cached(buffer, words))
        return words

    def kernels(self) -> Iterable[Kernel[Any]]:
        yield measure_groups
        if self._events.computed:
            yield spread_event_failures_to_summaries
        for _, own in self._aggregations:
            yield from (own.summarise, own.combine, own.finish)
