"""Serves a long history from cached tiles, each the state of the aggregates over a stretch of events."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fulmen.errors import StorageError
from fulmen.operators.aggregator import (
    CHAIN,
    STATE_WORDS,
    TIME_SLOT,
    WORST,
    A,
    Chains,
    Scanned,
    TileKernels,
    kernel_over_parts,
    summary_kernels,
)
from fulmen.operators.jit import Cells, Ints, Kernel
from fulmen.operators.streams import ALL_HISTORY, parts_of
from fulmen.operators.types import CAUSES, INT_MAX, INT_MIN, TIME_MAX, VALID
from fulmen.operators.values import text_of
from fulmen.planner.buffer import GROUP, Buffer, Frame
from fulmen.planner.chunks import measure_groups
from fulmen.planner.layout import MAX_CHUNK_ROWS, locate
from fulmen.planner.reader import CachedTile, History, Outline
from fulmen.planner.scan.events import EventFrame
from fulmen.planner.scan.filters import FilteredEvents
from fulmen.planner.scan.windows import FILTERED, Aggregation, ScanWork, spread_event_failures_to_summaries

# Sums up parts of a history for all the chains of one scan, and merges such summaries.

_NO_STATUSES = np.empty((0, 0), np.uint8)


class HistoryPart(NamedTuple):
    """The events in `chunks[start:stop]` with a time in [since, until)."""

    start: int
    stop: int
    since: int
    until: int


class Tile(NamedTuple):
    aggregation: Aggregation
    kernels: TileKernels
    first_word: int
    #: The aggregation's chains, cut at the ends of a part.
    whole_chains: Chains


def _one_window_each(chains: Chains) -> Chains:
    chains = chains.copy()
    chains["start"], chains["stop"] = np.arange(len(chains)), np.arange(len(chains)) + 1
    return chains


class TileBuilder:
    def __init__(self, events: EventFrame, aggregations: Sequence[tuple[Aggregation, TileKernels]]) -> None:
        self._events = events
        streams = [[parts_of(node.inputs[0]) for node in aggregation.heads] for aggregation, _ in aggregations]
        whole = [stream._replace(newest=0, oldest=ALL_HISTORY) for own in streams for stream in own]
        self._selection = FilteredEvents(whole, events.masks.numbers)

        self.aggregations: list[Tile] = []
        self.words, pooled, filtered, meaning = 0, [], [], hashlib.sha256()
        for (aggregation, kernels), own in zip(aggregations, streams, strict=True):
            chains = aggregation.chains.copy()
            chains["near_cut"] = [self._selection.cuts[stream.filtered.id, 0] for stream in own]
            self.aggregations.append(Tile(aggregation, kernels, self.words, chains))
            for node, stream, chain in zip(aggregation.heads, own, chains, strict=True):
                value_id = node.inputs[1].id if aggregation.given else ""
                meaning.update(
                    f"{node.op.name} {node.op.version} {chain['param']} {stream.filtered.id} {value_id},".encode()
                )
                if kernels.pooled:
                    pooled.append(self.words + A)
                window = chain["near_cut"], chain["near_cut"] + 1
                computed = [condition.id for condition in stream.predicates if condition.id in events.computed]
                filtered += [(self.words + WORST, *window, events.slots[condition]) for condition in computed]
                self.words += STATE_WORDS
        #: Equal for scans whose summaries are interchangeable, in any program of any plan.
        self.id = meaning.digest()
        self._pooled, self._filtered = np.array(pooled, np.intp), np.array(filtered, FILTERED)
        # In a part, each chain has one window.
        in_a_part = [
            each._replace(chains=_one_window_each(chains), far_cuts=chains["near_cut"] + 1)
            for each, _, _, chains in self.aggregations
        ]
        self._work = ScanWork(in_a_part, events.work, self._selection.filter_count, len(self._selection.cuts))

    def summarise(self, buffer: Buffer, chunks: Ints, watermark: int, parts: Sequence[HistoryPart]) -> Cells:
        """A row of words for each part."""
        rows = np.arange(len(parts))
        groups = np.array([(*part, 0, number) for number, part in enumerate([*parts, HistoryPart(0, 0, 0, 0)])], GROUP)
        count = measure_groups.run(chunks, groups, watermark, buffer.scratch.at_least(1))
        if buffer.meter:
            buffer.meter.add_work(self._work.of_loading(count, len(parts)))
        masks, failed, matches, scratch = self._events.load(
            buffer, chunks, watermark, groups, count, buffer.requests, rows
        )
        after_all = np.full(len(parts), TIME_MAX + 1)
        selected, ranks = self._selection.run(buffer, after_all, rows, groups, matches, masks)
        if buffer.meter:
            buffer.meter.add_work(self._work.of_walking(ranks))
        states, own = np.empty((len(parts), self.words), np.int64), buffer.events
        given = states, _NO_STATUSES, rows, after_all, own.cells, own.status, selected, ranks, scratch
        while True:
            scanned = Scanned(*given, buffer.strings.pool)
            for _, kernels, first_word, chains in self.aggregations:
                kernels.summarise.run(scanned, first_word, chains)
            if not buffer.strings.grow_if_full():
                break
        if failed:
            spread_event_failures_to_summaries.run(scanned, self._filtered)
        return states

    def combine(self, buffer: Buffer, newest_first: Sequence[Ints]) -> Ints:
        states, merged = np.array(newest_first), np.empty(self.words, np.int64)
        for _, kernels, first_word, chains in self.aggregations:
            buffer.strings.fill(kernels.combine.run, states, first_word, chains, merged)
        return merged

    def outlasts_the_run(self, buffer: Buffer, words: Ints) -> bool:
        """Not if it holds a UDF's failure, which may pass, and whose status has a meaning only in this run."""
        if len(buffer.causes) == len(CAUSES):
            return True
        # `first`, `last` and `last_n` keep a failure with its value, so only finishing a summary shows them all.
        cells, status, rows = np.empty((1, 1), np.int64), np.empty((1, 1), np.uint8), np.zeros(1, np.int64)
        whole, far_cuts, newer_parts = np.array([(0, 0, 0, 1, 0)], CHAIN), np.ones(1, np.uint32), np.arange(2)
        for _, kernels, first_word, chains in self.aggregations:
            for number, param in enumerate(chains["param"]):
                whole["param"] = param
                summary = words[np.newaxis], first_word + number * STATE_WORDS, whole, far_cuts, newer_parts
                buffer.strings.fill(kernels.finish.run, *summary, TIME_MAX, rows, 0, cells, status)
                if status[0, 0] >= len(CAUSES):
                    return False
        return True

    def to_cached(self, buffer: Buffer, words: Ints) -> CachedTile:
        pool = buffer.strings.pool
        return CachedTile(words, [text_of(pool, code).tobytes() for code in words[self._pooled].tolist()])

    def from_cached(self, buffer: Buffer, cached: CachedTile) -> Ints:
        if not cached.texts:
            return cached.words
        words = cached.words.copy()
        words[self._pooled] = buffer.strings.add_list(cached.texts)
        return words


# Serves a long history from summaries, with exact window edges.
#
# The edges of a scan's windows cut the history into stretches. A stretch is the whole chunks inside it, whose summary
# is cached, and the rows in the chunks that its two edges fall in, which are read every time.

#: A run of at most this many chunks is read. A longer one is merged from about as many shorter runs.
_FAN_OUT = 8
#: Of a batch: how many words of summaries it holds at once, and about how many chunks.
_MAX_WORDS = 1 << 20
_CHUNKS_READ_AT_ONCE = 32
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def _divide(ids: Ints) -> list[int]:
    """Where to cut a run of chunks. The IDs decide, not the positions, so that a late row moves no other cut."""
    scattered = (ids[1:].view(np.uint64) * _GOLDEN_RATIO | np.uint64(1)) / 2.0**64
    heights = np.floor(-np.log(scattered) / np.log(_FAN_OUT))
    return [0, *(np.flatnonzero(heights == heights.max()) + 1).tolist(), len(ids)]


class LongHistories:
    """Computes, for the keys that were answered with an outline, those aggregates of a scan that have a summary."""

    def __init__(self, events: EventFrame, selection: FilteredEvents, aggregations: Sequence[Aggregation]) -> None:
        self._events, self._selection = events, selection
        self._aggregations = [(each, own) for each in aggregations if (own := summary_kernels(each.op, each.given))]

    def __bool__(self) -> bool:
        return bool(self._aggregations)

    @cached_property
    def _summariser(self) -> TileBuilder:
        return TileBuilder(self._events, self._aggregations)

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
        rows, size = rows[np.argsort(at[rows])], max(1, _MAX_WORDS // (len(ages) * self._summariser.words))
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
            HistoryPart(number[own[0]], number[own[-1]] + 1, since, until) if own else HistoryPart(0, 0, 0, 0)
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
