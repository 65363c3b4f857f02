"""Sums up parts of a history for all the chains of one scan, and merges such summaries."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fulmen.operators.jit import Cells, Ints
from fulmen.operators.status import CAUSES
from fulmen.operators.streams import ALL_HISTORY, parts_of
from fulmen.operators.summaries import STATE_WORDS, WORST, A, SummaryKernels
from fulmen.operators.text import text_of
from fulmen.operators.types import TIME_MAX
from fulmen.operators.windows import CHAIN, Chains, Scanned
from fulmen.planner.buffer import GROUP, Buffer
from fulmen.planner.cache import Cached
from fulmen.planner.chunks.decode import measure_groups
from fulmen.planner.scan.chains import Aggregation, ScanWork
from fulmen.planner.scan.events import Events
from fulmen.planner.scan.failures import FILTERED, spread_event_failures_to_summaries
from fulmen.planner.scan.selection import Selection

_NO_STATUSES = np.empty((0, 0), np.uint8)


class Part(NamedTuple):
    """The events in `chunks[start:stop]` with a time in [since, until)."""

    start: int
    stop: int
    since: int
    until: int


class Summarised(NamedTuple):
    aggregation: Aggregation
    kernels: SummaryKernels
    first_word: int
    #: The aggregation's chains, cut at the ends of a part.
    whole_chains: Chains


def _one_window_each(chains: Chains) -> Chains:
    chains = chains.copy()
    chains["start"], chains["stop"] = np.arange(len(chains)), np.arange(len(chains)) + 1
    return chains


class Summariser:
    def __init__(self, events: Events, aggregations: Sequence[tuple[Aggregation, SummaryKernels]]) -> None:
        self._events = events
        streams = [[parts_of(node.inputs[0]) for node in aggregation.heads] for aggregation, _ in aggregations]
        whole = [stream._replace(newest=0, oldest=ALL_HISTORY) for own in streams for stream in own]
        self._selection = Selection(whole, events.masks.numbers)

        self.aggregations: list[Summarised] = []
        self.words, pooled, filtered, meaning = 0, [], [], hashlib.sha256()
        for (aggregation, kernels), own in zip(aggregations, streams, strict=True):
            chains = aggregation.chains.copy()
            chains["near_cut"] = [self._selection.cuts[stream.filtered.id, 0] for stream in own]
            self.aggregations.append(Summarised(aggregation, kernels, self.words, chains))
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

    def summarise(self, buffer: Buffer, chunks: Ints, watermark: int, parts: Sequence[Part]) -> Cells:
        """A row of words for each part."""
        rows = np.arange(len(parts))
        groups = np.array([(*part, 0, number) for number, part in enumerate([*parts, Part(0, 0, 0, 0)])], GROUP)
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

    def to_cached(self, buffer: Buffer, words: Ints) -> Cached:
        pool = buffer.strings.pool
        return Cached(words, [text_of(pool, code).tobytes() for code in words[self._pooled].tolist()])

    def from_cached(self, buffer: Buffer, cached: Cached) -> Ints:
        if not cached.texts:
            return cached.words
        words = cached.words.copy()
        words[self._pooled] = buffer.strings.add_list(cached.texts)
        return words
