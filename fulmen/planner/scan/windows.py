"""Computes a scan's aggregates over nested windows, and marks the windows that cannot be answered."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.aggregates import LAST_N
from fulmen.operators.aggregator import (
    CHAIN,
    SCRATCH_PER_EVENT,
    TIME_SLOT,
    Aggregate,
    AggregateKernels,
    AggregateState,
    Chains,
    Fold,
    Scanned,
    fill_results,
    packing,
    sliding_kernel,
    value_type,
)
from fulmen.operators.jit import Bytes, Cells, Ints, Kernel, Ranks, Slots, Statuses, inline
from fulmen.operators.node import Node
from fulmen.operators.streams import StreamParts
from fulmen.operators.types import NULL, VALID, DType, from_micros
from fulmen.operators.values import Pool, reader_for, writer_for
from fulmen.planner.budget import work_of_value
from fulmen.planner.buffer import Buffer, Frame
from fulmen.planner.config import OPERATORS
from fulmen.planner.steps import SlotMap

# Orders a scan's aggregates into chains, gives them their slots, and counts the work of walking them.

# A filter is an AND of bitmaps, which takes many events at once.
_FILTERS_PER_UNIT = 32


class Aggregation(NamedTuple):
    """All nodes of one aggregate over one type of value."""

    op: Aggregate
    given: DType | None
    first_slot: int
    chains: Chains
    far_cuts: Slots
    #: One node of each chain.
    heads: list[Node]

    @property
    def by_window(self) -> Chains:
        """The chain of each window."""
        return np.repeat(self.chains, self.chains["stop"] - self.chains["start"])


def chain_up(
    aggregates: Sequence[Node],
    streams: Mapping[str, StreamParts],
    cuts: Mapping[tuple[str, int], int],
    event_slots: SlotMap,
    slots: SlotMap,
) -> list[Aggregation]:
    """Puts the nested windows of one aggregate next to each other, shortest first. `streams` is by stream ID."""
    alike: dict[tuple[Any, DType | None], dict[tuple[int, int, int], list[tuple[int, Node]]]]
    alike = defaultdict(lambda: defaultdict(list))
    for node in aggregates:
        op, given, stream = node.op, value_type(node), streams[node.inputs[0].id]
        assert isinstance(op, Aggregate)
        value = event_slots[node.inputs[1].id] if given else TIME_SLOT
        chain = cuts[stream.filtered.id, stream.newest], value, op.param(node.params) if op.param else 0
        alike[op, given][chain].append((cuts[stream.filtered.id, stream.oldest], node))

    aggregations = []
    for (op, given), by_chain in alike.items():
        chains, heads, windows = [], [], list[tuple[int, Node]]()
        for (near_cut, value, param), own in sorted(by_chain.items()):
            chains.append((value, near_cut, len(windows), len(windows) + len(own), param))
            heads.append(own[0][1])
            windows += sorted(own, key=lambda window: window[0])
        far_cuts = np.array([cut for cut, _ in windows], np.uint32)
        first_slot = slots.add([node for _, node in windows])
        aggregations.append(Aggregation(op, given, first_slot, np.array(chains, CHAIN), far_cuts, heads))
    return aggregations


class ScanWork:
    """Counts a scan's work in the units of `planner.budget`, before it is done."""

    def __init__(self, aggregations: Sequence[Aggregation], event_work: int, filters: int, cuts: int) -> None:
        self._event_work, self._cuts = event_work + filters // _FILTERS_PER_UNIT, cuts
        #: A window's length is the rank of its near cut minus that of its far cut, so all walks are one dot product.
        self._weights = np.zeros(cuts, np.int64)
        #: For each `last_n`: the cuts of its windows, their `n`, and the work of one item.
        self._lists = []
        longest: dict[tuple[int, int], int] = {}
        for each in aggregations:
            form, taken = each.op.form_for(each.given)
            if isinstance(form.build, Fold):
                # The folds of one value share one walk, which serves the shorter windows on its way.
                for value, near_cut, _, stop, _ in each.chains.tolist():
                    longest[value, near_cut] = max(longest.get((value, near_cut), 0), int(each.far_cuts[stop - 1]))
            elif form.walks:
                chains, work = each.by_window, 1 + work_of_value(taken)
                if each.op is LAST_N:
                    self._lists.append((chains["near_cut"], each.far_cuts, chains["param"], work))
                else:
                    np.add.at(self._weights, chains["near_cut"], work)
                    np.subtract.at(self._weights, each.far_cuts, work)
        for (_, near_cut), far_cut in longest.items():
            self._weights[near_cut] += 1
            self._weights[far_cut] -= 1
        self.walks = bool(self._lists or self._weights.any())

    def of_loading(self, events: int, rows: int) -> int:
        """Reading and filtering the events, and finding the edges of each row's windows."""
        return events * self._event_work + rows * self._cuts

    def of_walking(self, ranks: Ranks) -> int:
        work = sum(ranks.dot(self._weights).tolist())
        for near_cuts, far_cuts, lengths, item_work in self._lists:
            work += item_work * int(np.minimum(ranks[:, near_cuts] - ranks[:, far_cuts], lengths).sum())
        return int(work)


# The kernel that computes all folds of one value together: sums, means, extremes and deviations.
#
# A *walk* goes back from a window's near edge through the events of one filter, and notes its state on the way. Each
# window that holds events then picks its note. Most hold none, and those are written beforehand, all at once.

#: `value` is a slot of the events. The windows of all its folds are `far_cuts[start:stop]`, shortest first.
#: `wanted` has the bits, from `Walker.bits`, of those folds.
WALK = np.dtype([(name, np.uint32) for name in ("value", "near_cut", "start", "stop", "wanted")])
Walks = Annotated[NDArray[np.void], WALK, 1, True]

#: In place of the slot of a fold that is not wanted for some window.
NO_SLOT = 0

# Stopping at a window's edge costs a mispredicted branch, so a walk over fewer events notes the state after each.
_FEW_EVENTS_A_WINDOW = 8
# A note's first word holds the count and the worst status.
_STATUS_BITS = 8
_STATUS_MASK = (1 << _STATUS_BITS) - 1

_Function = Callable[..., Any]


class Walker(NamedTuple):
    """`kernel(scan, walks, far_cuts, slots, spans)` writes fold `f` of window `w` to slot `slots[w, f]`.

    Those of one fold are the slots from `spans[f, 0]` up to `spans[f, 1]`.
    """

    kernel: Kernel[Callable[[Scanned, Walks, Slots, Ranks, Ranks], None]]
    #: The number of each aggregate's fold.
    folds: dict[Aggregate, int]
    bits: list[int]


class _States(NamedTuple):
    """Several running states as one: a pair of the last one and all the others."""

    empty: Any
    #: `(states, cell, count, wanted, pool)` gives the next states.
    update: _Function
    #: `(notes, place, states)`
    note: _Function
    words: int


class _Results(NamedTuple):
    #: `(scan, spans)` writes what each fold gives over no events.
    blank: _Function
    #: `(scan, row, slots, window, place, count, worst)` writes one window's, from the note at `place`.
    write: _Function


_NO_STATES = _States(
    0, inline(lambda states, cell, count, wanted, pool: 0), inline(lambda notes, place, states: None), 1
)
_NO_RESULTS = _Results(
    inline(lambda scan, spans: None), inline(lambda scan, row, slots, window, place, count, worst: None)
)


@cache
def walker_for(given: DType) -> Walker:
    """One kernel serves any choice among the folds that take a type, so a new feature compiles nothing."""
    states, results, folds, bits = _NO_STATES, _NO_RESULTS, dict[Aggregate, int](), []
    #: Each state's bit, and its first word in a note.
    known: dict[AggregateState, tuple[int, int]] = {}
    for op, form, fold, taken in _folds_of(given):
        if fold.running not in known:
            known[fold.running] = 1 << len(known), states.words
            states = _with_state(states, fold.running, reader_for(given, taken), known[fold.running][0])
        bit, word = known[fold.running]
        results = _with_result(results, len(folds), fold, writer_for(form.gives), word)
        folds[op] = len(folds)
        bits.append(bit)
    assert states.words <= SCRATCH_PER_EVENT
    return Walker(Kernel(_build(states, results)), folds, bits)


def _folds_of(given: DType) -> Sequence[tuple[Aggregate, AggregateKernels, Fold, DType]]:
    aggregates = [op for _, op in sorted(OPERATORS.items()) if isinstance(op, Aggregate) and op.takes(given)]
    forms = [(op, *op.form_for(given)) for op in aggregates]
    return [(op, form, form.build, taken) for op, form, taken in forms if isinstance(form.build, Fold)]


def _with_state(others: _States, running: AggregateState, read: _Function, bit: int) -> _States:
    update_others, note_others, first_word = others.update, others.note, others.words
    update_own, keep, is_cheap = running.update, running.kept, not running.costly
    pack, is_pair = packing(keep(running.empty))[0], isinstance(keep(running.empty), tuple)

    @inline
    def update(states: Any, cell: int, count: int, wanted: int, pool: Pool) -> Any:
        own = update_own(states[0], read(cell), count, pool) if is_cheap or wanted & bit else states[0]
        return own, update_others(states[1], cell, count, wanted, pool)

    @inline
    def note(notes: Ints, place: int, states: Any) -> None:
        notes[np.uint64(place + first_word)], second = pack(keep(states[0]))
        if is_pair:
            notes[np.uint64(place + first_word + 1)] = second
        note_others(notes, place, states[1])

    return _States((running.empty, others.empty), update, note, first_word + 1 + is_pair)


def _with_result(others: _Results, number: int, fold: Fold, as_cell: _Function, word: int) -> _Results:
    blank_others, write_others = others
    nothing, finish = fold.running.kept(fold.running.empty), fold.finish
    unpack = packing(nothing)[1]

    @inline
    def blank(scan: Scanned, spans: Ranks) -> None:
        value, outcome = finish(nothing, 0)
        fill_results(scan, spans[number, 0], spans[number, 1], as_cell(value, outcome))
        blank_others(scan, spans)

    @inline
    def write(scan: Scanned, row: Any, slots: Ranks, window: Any, place: int, count: int, worst: int) -> None:
        slot = slots[window, number]
        if slot != NO_SLOT:
            state = unpack(scan.scratch[np.uint64(place + word)], scan.scratch[np.uint64(place + word + 1)])
            value, outcome = finish(state, count)
            scan.results[slot, row], scan.result_status[slot, row] = as_cell(value, max(outcome, worst))
        write_others(scan, row, slots, window, place, count, worst)

    return _Results(blank, write)


def _build(states: _States, results: _Results) -> Callable[[Scanned, Walks, Slots, Ranks, Ranks], None]:
    empty, update, note_states, words = states
    blank, write = results

    @inline
    def take(scan: Scanned, cells: Ints, status: Bytes, wanted: Any, rank: int, so_far: Any) -> Any:
        event, (state, count, worst) = scan.selected[np.uint64(rank)], so_far
        if status[event] == VALID:
            return update(state, cells[event], count + 1, wanted, scan.pool), count + 1, worst
        return state, count, max(worst, np.int64(status[event]) if status[event] > NULL else 0)

    @inline
    def note(notes: Ints, place: int, so_far: Any) -> None:
        state, count, worst = so_far
        notes[np.uint64(place)] = count << _STATUS_BITS | worst
        note_states(notes, place, state)

    @inline
    def go_back(scan: Scanned, walk: Any, ranks: Slots, own_cuts: Slots, near: Any, oldest: Any) -> None:
        cells, status, wanted = scan.cells[walk["value"]], scan.status[walk["value"]], np.int64(walk["wanted"])
        so_far, rank = (empty, np.int64(0), np.int64(VALID)), near
        if near - oldest <= _FEW_EVENTS_A_WINDOW * len(own_cuts):
            while rank > oldest:
                rank -= 1
                so_far = take(scan, cells, status, wanted, rank, so_far)
                note(scan.scratch, (near - rank) * words, so_far)
            return
        for cut in own_cuts:
            far = np.int64(ranks[cut])
            while rank > far:
                rank -= 1
                so_far = take(scan, cells, status, wanted, rank, so_far)
            note(scan.scratch, (near - rank) * words, so_far)

    def walk_folds(scan: Scanned, walks: Walks, far_cuts: Slots, slots: Ranks, spans: Ranks) -> None:
        blank(scan, spans)
        for position in range(len(scan.rows)):
            row, ranks = np.uint32(scan.rows[position]), scan.ranks[position]
            for walk in walks:
                near, start, window = np.int64(ranks[walk["near_cut"]]), walk["start"], np.int64(walk["stop"]) - 1
                oldest = np.int64(ranks[far_cuts[np.uint64(window)]])
                if oldest == near:
                    continue
                go_back(scan, walk, ranks, far_cuts[start : walk["stop"]], near, oldest)
                while window >= start:
                    place = (near - np.int64(ranks[far_cuts[np.uint64(window)]])) * words
                    if not place:
                        break
                    tally = scan.scratch[np.uint64(place)]
                    write(scan, row, slots, np.uint64(window), place, tally >> _STATUS_BITS, tally & _STATUS_MASK)
                    window -= 1

    return walk_folds


# Chooses the kernel calls that compute a scan's aggregates.

EVENTS_WORTH_SLIDING = 4096
# About what putting one window together from its halves costs, in events walked.
_EVENTS_WORTH_A_WINDOW = 12

_kernel_for = cache(Aggregate.build_kernel)


class Pass(NamedTuple):
    """One call, `kernel.run(scanned, *tables)`, and what it computes."""

    kernel: Kernel[Any]
    tables: tuple[Any, ...]
    aggregations: Sequence[Aggregation]


def passes_for(aggregations: Sequence[Aggregation]) -> list[Pass]:
    """All folds over one type of value share a pass. Any other aggregate has its own."""
    passes, folds = [], defaultdict(list)
    for each in aggregations:
        if kernel := _kernel_for(each.op, each.given):
            passes.append(_alone(kernel, each))
        else:
            assert each.given is not None
            folds[each.given].append(each)
    return passes + [_together(given, siblings) for given, siblings in folds.items()]


def sliding_where_quicker(passes: Sequence[Pass], ranks: Ranks) -> list[Pass]:
    """For a batch, in which walking every window may visit the same events again and again."""
    chosen, totals = [], ranks.sum(axis=0, dtype=np.int64)
    for walking in passes:
        sliding = [_alone(own, each) for each in walking.aggregations if (own := sliding_kernel(each.op, each.given))]
        all_can = len(sliding) == len(walking.aggregations)
        slides = all_can and any(_gains_by_sliding(each, ranks, totals) for each in walking.aggregations)
        chosen += sliding if slides else [walking]
    return chosen


def _gains_by_sliding(aggregation: Aggregation, ranks: Ranks, totals: np.ndarray) -> bool:
    chains, far_cuts = aggregation.chains, aggregation.far_cuts
    windows, longest = chains["stop"] - chains["start"], chains["stop"] - 1
    walks = totals[aggregation.by_window["near_cut"]] - totals[far_cuts]
    spanned = ranks[-1, chains["near_cut"]].astype(np.int64) - ranks[0, far_cuts[longest]]
    slid = np.minimum(walks, 2 * np.repeat(spanned, windows)).sum()
    return bool(walks[longest].sum() > slid + _EVENTS_WORTH_A_WINDOW * len(ranks) * len(walks))


def _alone(kernel: Kernel[Any], aggregation: Aggregation) -> Pass:
    return Pass(kernel, (aggregation.first_slot, aggregation.chains, aggregation.far_cuts), [aggregation])


def _together(given: DType, siblings: Sequence[Aggregation]) -> Pass:
    """Chains with one filter, near edge and value become one walk, which has the windows of them all."""
    walker = walker_for(given)
    spans, nodes = np.zeros((len(walker.folds), 2), np.uint32), []
    for each in siblings:
        fold, chains = walker.folds[each.op], each.by_window
        spans[fold] = each.first_slot, each.first_slot + len(each.far_cuts)
        own = chains["near_cut"], chains["value"], each.far_cuts, np.full(len(chains), fold), np.arange(*spans[fold])
        nodes.append(np.array(own, np.int64))
    listed = np.concatenate(nodes, axis=1)
    near_cuts, values, far_cuts, folds, node_slots = listed[:, np.lexsort(listed[2::-1])]

    starts_walk = (np.diff(near_cuts, prepend=-1) != 0) | (np.diff(values, prepend=-1) != 0)
    starts_window = starts_walk | (np.diff(far_cuts, prepend=-1) != 0)
    window_of, firsts = np.cumsum(starts_window) - 1, np.flatnonzero(starts_walk)
    slots = np.full((window_of[-1] + 1, len(walker.folds)), NO_SLOT, np.uint32)
    slots[window_of, folds] = node_slots

    walks = np.empty(len(firsts), WALK)
    walks["value"], walks["near_cut"] = values[firsts], near_cuts[firsts]
    walks["start"], walks["stop"] = window_of[firsts], [*window_of[firsts[1:]], len(slots)]
    walks["wanted"] = np.bitwise_or.reduceat(np.array(walker.bits)[folds], firsts)
    return Pass(walker.kernel, (walks, far_cuts[starts_window].astype(np.uint32), slots, spans), siblings)


# Windows that reach past the rows at hand: back into purged history, or ahead of the newest row.


class HistoryBounds:
    def __init__(self, source: str, lookup_slot: int, aggregations: Sequence[Aggregation], cut_ages: Ints) -> None:
        self._source, self._lookup_slot = source, lookup_slot
        self._slots = np.concatenate([each.first_slot + np.arange(len(each.far_cuts)) for each in aggregations])
        self._oldest = cut_ages[np.concatenate([each.far_cuts for each in aggregations]), None]
        self._ahead = -cut_ages[np.concatenate([each.by_window["near_cut"] for each in aggregations]), None]
        self._longest = int(self._oldest.max())
        self.looks_ahead = bool(self._ahead.max() > 0)

    def blank_unfinished(self, frame: Frame, newest: int | None) -> None:
        """A window after the request is null until the source has a row at or past its end."""
        ends = frame.cells[TIME_SLOT] + self._ahead
        self._overwrite(frame, (self._ahead > 0) & (ends > newest if newest is not None else True), NULL)

    def fail_purged(self, frame: Frame, buffer: Buffer, purged_before: int) -> None:
        times = frame.cells[TIME_SLOT]
        if not len(times) or times.min() - self._longest >= purged_before:
            return
        since = from_micros(purged_before).isoformat()
        status = buffer.status_for(f"its window reaches rows of {self._source} that were purged, those before {since}")
        # A null key never had any rows.
        reaches = (times - self._oldest < purged_before) & (frame.status[self._lookup_slot] == VALID)
        self._overwrite(frame, reaches, status)

    def _overwrite(self, frame: Frame, where: np.ndarray, status: int) -> None:
        frame.cells[self._slots] = np.where(where, 0, frame.cells[self._slots])
        frame.status[self._slots] = np.where(where, status, frame.status[self._slots])


# Marks the aggregates that are downstream of a failure. These kernels run only when something has failed.

#: A chain's slots, and the slot of a value of the request that it depends on, with or without events.
DEPENDENCY = np.dtype([(name, np.uint32) for name in ("start", "stop", "source")])
Dependencies = Annotated[NDArray[np.void], DEPENDENCY, 1, True]

#: An aggregate's slot and window, and the slot among the events of a condition that filters it.
FILTERED = np.dtype([(name, np.uint32) for name in ("slot", "near_cut", "far_cut", "condition")])
Filtered = Annotated[NDArray[np.void], FILTERED, 1, True]


@Kernel
def spread_request_failures(cells: Cells, status: Statuses, dependencies: Dependencies) -> None:
    for dependency in dependencies:
        source = dependency["source"]
        for row in range(cells.shape[1]):
            if status[source, row] > NULL:
                for slot in range(dependency["start"], dependency["stop"]):
                    cells[slot, row], status[slot, row] = 0, max(status[slot, row], status[source, row])


@Kernel
def spread_event_failures(scan: Scanned, filtered: Filtered) -> None:
    """A condition that fails for an event counts in the windows that hold it, unless another condition drops it."""
    for aggregate in filtered:
        slot, states = aggregate["slot"], scan.status[aggregate["condition"]]
        for position in range(len(scan.rows)):
            row, ranks = scan.rows[position], scan.ranks[position]
            for event in scan.selected[ranks[aggregate["far_cut"]] : ranks[aggregate["near_cut"]]]:
                if states[event] > NULL:
                    scan.results[slot, row] = 0
                    scan.result_status[slot, row] = max(scan.result_status[slot, row], states[event])


@Kernel
def spread_event_failures_to_summaries(scan: Scanned, filtered: Filtered) -> None:
    """The same for summaries, where `slot` is the word of a part's row that holds the worst failure."""
    for chain in filtered:
        word, states = chain["slot"], scan.status[chain["condition"]]
        for part in range(len(scan.rows)):
            for event in scan.selected[scan.ranks[part, chain["far_cut"]] : scan.ranks[part, chain["near_cut"]]]:
                if states[event] > NULL:
                    scan.results[part, word] = max(scan.results[part, word], states[event])
