"""Computes a backfill's windows by going along the events once, where walking would visit them again for every row.

| loop | is for |
|---|---|
| the slide by halves | an aggregate that merges |
| the sweep | the same, while events are in flux (see `loaded.py`) |
| the slide by retraction | an aggregate with a `SlidingAggregator`, in flux or not |

`kernels.py` explains the words *bound*, *nest* and *partial*.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.aggregator import Context, Reads
from fulmen.operators.jit import Cells, Ints, Kernel, Ranks, Slots, inline
from fulmen.operators.multisets import Multiset, multiset_for
from fulmen.operators.scalar import count_below
from fulmen.operators.types import LAST_STATUS, NULL, VALID
from fulmen.operators.values import FULL, writer_for
from fulmen.planner.scan.kernels import Nests, Partial, Partials, Scanned, Signature, WindowKernel, event_reader_for
from fulmen.planner.scan.loaded import FIRST, MARKS, NEVER, STOP, EventSlice, is_seen, signed
from fulmen.planner.scan.windows import Aggregation, Pass

#: A batch with fewer events than this is always walked.
EVENTS_WORTH_SLIDING = 4096
# Putting one window together from its halves costs about as much as walking so many events.
_EVENTS_WORTH_A_WINDOW = 12
#: A window from the sweep costs about so many times as much.
_SWEEP_COST = 16
#: The length of the windows is judged from about so many positions.
_POSITIONS_SAMPLED = 128

#: A leaf of the sweep's tree covers 2 ** _LEAF_SHIFT events.
_LEAF_SHIFT = 3
_LEAF = 1 << _LEAF_SHIFT

_POSITION_BITS = 32
_NO_MARKS = np.empty((MARKS, 0), np.int64)


class VisibilityChanges(NamedTuple):
    """The moments at which an event in flux appears or disappears, in the order of their positions."""

    marks: Cells
    positions: Ints
    events: Ints


class Slides:
    """Computes those passes over one slice that gain by sliding."""

    def __init__(self, loaded: EventSlice, selected: Slots, ranks: Ranks, marks: Cells) -> None:
        self._loaded, self._selected = loaded, selected
        self._rows, self._ranks, self._marks = loaded.rows, ranks, marks if loaded.is_in_flux else _NO_MARKS
        if len(loaded.matches):
            self._order_by_match(*loaded.matches.reshape(-1, 2).T)

    def _order_by_match(self, starts: Ints, stops: Ints) -> None:
        """Windows slide only along the events of one value, so its positions are put together."""
        keys = np.sort((starts + stops) << _POSITION_BITS | np.arange(len(starts)))
        order = keys & (1 << _POSITION_BITS) - 1
        self._rows, self._ranks, self._marks = self._rows[order], self._ranks[order], self._marks.copy()
        for mark in self._marks[FIRST], self._marks[STOP]:
            events = np.flatnonzero((mark > 0) & (mark < NEVER))
            # Only the positions that match an event ever ask whether they see it.
            matching = order[stops[order].searchsorted(events, "right").clip(max=len(order) - 1)]
            mark[events] = keys.searchsorted((starts + stops)[matching] << _POSITION_BITS | mark[events])

    def compute(self, passes: Sequence[Pass]) -> list[Pass]:
        """Returns the passes that are left to walk."""
        walked = []
        for walking in passes:
            siblings = walking.aggregations
            if all(map(self._can_slide, siblings)) and any(map(self._gains, siblings)):
                for aggregation in siblings:
                    self._slide(aggregation)
            else:
                walked.append(walking)
        return walked

    def _sweeps(self, aggregation: Aggregation) -> bool:
        return self._loaded.is_in_flux and not aggregation.signature.aggregator.slide_with

    def _can_slide(self, aggregation: Aggregation) -> bool:
        """Not where each merge would leave another value in the pool, or where the edges alone tell the value."""
        aggregator = aggregation.signature.aggregator
        reads = (Reads.ALL, Reads.NONE, Reads.OLDEST) if self._loaded.is_in_flux else (Reads.ALL,)
        return bool(aggregator.slide_with or (aggregator.merge and not aggregator.save and aggregator.reads in reads))

    @cached_property
    def _rank_totals(self) -> NDArray[np.float64]:
        """An estimate of each bound's sum over all positions."""
        sample = self._ranks[:: len(self._ranks) // _POSITIONS_SAMPLED | 1]
        totals: NDArray[np.float64] = sample.sum(axis=0) * (len(self._ranks) / len(sample))
        return totals

    def _gains(self, aggregation: Aggregation) -> bool:
        ranks, totals = self._ranks, self._rank_totals
        nests, far_bounds, longest = aggregation.nests, aggregation.far_bounds, aggregation.nests["stop"] - 1
        walks = totals[aggregation.by_window["near_bound"]] - totals[far_bounds]
        spanned = ranks[-1, nests["near_bound"]].astype(np.int64) - ranks[0, far_bounds[longest]]
        slid = np.minimum(walks, 2 * np.repeat(spanned, aggregation.window_counts)).sum()
        window_cost = _EVENTS_WORTH_A_WINDOW * (_SWEEP_COST if self._sweeps(aggregation) else 1)
        return bool(walks[longest].sum() > slid + window_cost * len(ranks) * len(walks))

    @cached_property
    def _changes(self) -> VisibilityChanges:
        marks = self._marks
        changing = [(marks[FIRST], np.flatnonzero(marks[FIRST])), (marks[STOP], np.flatnonzero(marks[STOP] < NEVER))]
        packed = np.concatenate([positions[events] << _POSITION_BITS | events for positions, events in changing])
        packed.sort()
        return VisibilityChanges(marks, packed >> _POSITION_BITS, packed & (1 << _POSITION_BITS) - 1)

    def _slide(self, aggregation: Aggregation) -> None:
        loaded, signature = self._loaded, aggregation.signature
        frame, events, strings = loaded.requests, loaded.buffer.events, loaded.buffer.strings
        count = events.cells.shape[1]
        kernel: Kernel[Any]
        memory: tuple[object, ...]
        if signature.aggregator.slide_with:
            progress = np.zeros(_FAILURES + LAST_STATUS + 1, np.int64)
            kernel, memory = retraction_kernel(signature), (self._changes, multiset_for(count), progress)
        elif loaded.is_in_flux:
            tree = np.empty(4 * ((count >> _LEAF_SHIFT) + 1) * Partials.of(signature).words, np.int64)
            kernel, memory = sweep_kernel(signature), (self._changes, tree)
        else:
            kernel, memory = slide_kernel(signature), ()
        given = frame.cells, frame.status, self._rows, loaded.at, events.cells, events.status, self._selected
        run: Callable[..., None] = kernel.run
        strings.fill(lambda pool: run(Scanned(*given, self._ranks, loaded.scratch, pool), *memory, *aggregation.tables))


# The slide by halves computes many windows of one length along the same events.
#
# 1. Take a run of windows that all hold one point, the pivot. Each is an older half and a newer half.
# 2. The older halves nest, so one walk back from the pivot gives them all. They are kept in the scratch space.
# 3. One walk forward from the pivot gives the newer halves, and each is merged with its older half.
#
# An event is visited at most twice for each window length, however many requests see it. Where requests are about as
# dense as events, the halves are kept for every rank. That spares the mispredicted branch at the end of each stretch.

#: The first position of a run and the one after its last, its far and its near bound, and the pivot.
_Run = tuple[int, int, int, int, int]
_RANKS_FOR_A_POSITION = 6


@cache
def slide_kernel(signature: Signature) -> WindowKernel:
    return Kernel(_slider(signature, Partials.of(signature).between), signature.name)


@cache
def tile_slide_kernel(signature: Signature) -> WindowKernel:
    """Slides along tiles in place of events. `scan.cells` has a row for each, and a nest's input is its first word."""
    empty, _, _, load, join, _, _ = Partials.of(signature)

    @inline
    def merge_tiles(scan: Scanned, inputs: Ints, far: int, near: int, context: Context) -> Partial:
        partial = empty
        for tile in range(near - 1, far - 1, -1):
            partial = join(partial, load(scan.cells[tile], inputs[0]), context)
        return partial

    return Kernel(_slider(signature, merge_tiles), f"tiles_{signature.name}")


def _slider(signature: Signature, between: Callable[..., Any]) -> Callable[..., Any]:
    """`between(scan, inputs, far, near, context)` gives the partial aggregate of what lies between two ranks."""
    empty, words, store, load, join, result_of, _ = Partials.of(signature)

    @inline
    def put(scan: Scanned, slot: int, position: int, newer: Partial, older: Partial, context: Context) -> None:
        row = np.uint32(scan.rows[np.uint32(position)])
        of_row = Context(context.param, scan.at[row], context.scratch, context.pool)
        scan.results[slot, row], scan.result_status[slot, row] = result_of(join(newer, older, context), of_row)

    @inline
    def by_position(scan: Scanned, inputs: Ints, slot: int, run: _Run, context: Context) -> None:
        ranks, halves, (start, stop, far_bound, near_bound, pivot) = scan.ranks, scan.scratch, run
        older, edge = empty, pivot
        for position in range(stop - 1, start - 1, -1):
            far = signed(ranks[np.uint32(position), far_bound])
            if far < edge:
                older, edge = join(older, between(scan, inputs, far, edge, context), context), far
            store(halves, (position - start) * words, older)
        newer, edge = empty, pivot
        for position in range(start, stop):
            near = signed(ranks[np.uint32(position), near_bound])
            if near > edge:
                newer, edge = join(between(scan, inputs, edge, near, context), newer, context), near
            put(scan, slot, position, newer, load(halves, (position - start) * words), context)

    @inline
    def by_rank(scan: Scanned, inputs: Ints, slot: int, run: _Run, context: Context) -> None:
        """The half that ends at the pivot is empty on either side."""
        ranks, halves, (start, stop, far_bound, near_bound, pivot) = scan.ranks, scan.scratch, run
        low, older, newer = signed(ranks[start, far_bound]), empty, empty
        store(halves, (pivot - low) * words, empty)
        for rank in range(pivot - 1, low - 1, -1):
            older = join(older, between(scan, inputs, rank, rank + 1, context), context)
            store(halves, (rank - low) * words, older)
        for rank in range(pivot, signed(ranks[stop - 1, near_bound])):
            newer = join(between(scan, inputs, rank, rank + 1, context), newer, context)
            store(halves, (rank + 1 - low) * words, newer)
        for position in range(start, stop):
            far, near = signed(ranks[np.uint32(position), far_bound]), signed(ranks[np.uint32(position), near_bound])
            put(scan, slot, position, load(halves, (near - low) * words), load(halves, (far - low) * words), context)

    @inline
    def slide_window(scan: Scanned, nest: np.void, inputs: Ints, far_bound: int, slot: int) -> None:
        ranks, room, near_bound = scan.ranks, len(scan.scratch) // words, nest["near_bound"]
        context, start = Context(nest["param"], 0, scan.scratch[:0], scan.pool), 0
        while start < len(ranks):
            low, pivot = signed(ranks[start, far_bound]), signed(ranks[start, near_bound])
            far, near, stop = low, pivot, start + 1
            while stop < min(len(ranks), start + room):
                next_far, next_near = ranks[np.uint32(stop), far_bound], ranks[np.uint32(stop), near_bound]
                if (next_far < far) | (next_far > pivot) | (next_near < near):
                    break
                far, near, stop = signed(next_far), signed(next_near), stop + 1
            if low <= pivot and near - low < min(room, _RANKS_FOR_A_POSITION * (stop - start)):
                by_rank(scan, inputs, slot, (start, stop, far_bound, near_bound, pivot), context)
            else:
                by_position(scan, inputs, slot, (start, stop, far_bound, near_bound, pivot), context)
            start = stop

    def slide(scan: Scanned, first_slot: int, nests: Nests, inputs: Cells, far_bounds: Slots) -> None:
        for number in range(len(nests)):
            for window in range(nests[number]["start"], nests[number]["stop"]):
                slide_window(scan, nests[number], inputs[number], far_bounds[window], first_slot + window)

    return slide


# The sweep keeps a tree of partial aggregates along the events, and mends it as the positions pass each change.


@inline
def _rank_of(selected: Any, low: int, high: int, event: int) -> int:
    """The first rank from `low` up to `high` that holds this event or a later one."""
    return low + count_below(selected[low:high], event)


@cache
def sweep_kernel(signature: Signature) -> Kernel[Callable[..., None]]:
    """Node 1 of the tree is the root, the children of node `n` are `2n` and `2n + 1`, and the second is the newer."""
    empty, words, store, load, join, result_of, between = Partials.of(signature)

    @inline
    def fold(scan: Scanned, marks: Cells, inputs: Ints, far: int, near: int, position: int, context: Context) -> Any:
        """The partial aggregate of the events between two ranks that the position sees."""
        partial = empty
        while near > far:
            start = near
            while start > far and is_seen(marks, scan.selected[np.uint64(start - 1)], position):
                start -= 1
            if start < near:
                partial = join(partial, between(scan, inputs, start, near, context), context)
            near = start - 1
        return partial

    @inline
    def mend(tree: Ints, node: int, context: Context) -> None:
        store(tree, node * words, join(load(tree, (2 * node + 1) * words), load(tree, 2 * node * words), context))

    @inline
    def add_nodes(tree: Ints, left: int, right: int, newer: Partial, older: Partial, context: Context) -> Any:
        """Joins two partial aggregates with the leaves that lie between them."""
        while left < right:
            if left & 1:
                older = join(load(tree, left * words), older, context)
            if right & 1:
                newer = join(newer, load(tree, (right - 1) * words), context)
            left, right = (left + 1) >> 1, right >> 1
        return join(newer, older, context)

    def sweep(
        scan: Scanned,
        changes: VisibilityChanges,
        tree: Ints,
        first_slot: int,
        nests: Nests,
        inputs: Cells,
        far_bounds: Slots,
    ) -> None:
        marks, ranks = changes.marks, scan.ranks
        for number in range(len(nests)):
            nest, slots = nests[number], inputs[number]
            context = Context(nest["param"], 0, tree[:0], scan.pool)
            low, high, longest = NEVER, 0, 0
            for position in range(len(ranks)):
                far = signed(ranks[position, far_bounds[nest["stop"] - 1]])
                near = signed(ranks[position, nest["near_bound"]])
                low, high, longest = min(low, far), max(high, near), max(longest, near - far)
            leaves = 1
            while leaves << _LEAF_SHIFT < high - low:
                leaves *= 2
            # A node that is longer than every window is never read.
            top = max(1, leaves // max(1, longest >> _LEAF_SHIFT))
            for leaf in range(leaves):
                start = low + (leaf << _LEAF_SHIFT)
                store(
                    tree, (leaves + leaf) * words, fold(scan, marks, slots, start, min(start + _LEAF, high), 0, context)
                )
            for node in range(leaves - 1, top - 1, -1):
                mend(tree, node, context)

            change = 0
            for position in range(len(ranks)):
                mended = -1
                while change < len(changes.positions) and changes.positions[change] <= position:
                    event = changes.events[change]
                    change += 1
                    rank = _rank_of(scan.selected, low, high, event)
                    leaf = (rank - low) >> _LEAF_SHIFT
                    if rank == high or scan.selected[rank] != event or leaf == mended:
                        continue
                    start, node, mended = low + (leaf << _LEAF_SHIFT), leaves + leaf, leaf
                    store(
                        tree, node * words, fold(scan, marks, slots, start, min(start + _LEAF, high), position, context)
                    )
                    while node >> 1 >= top:
                        node >>= 1
                        mend(tree, node, context)

                row, near, partial = (
                    np.uint32(scan.rows[position]),
                    signed(ranks[position, nest["near_bound"]]),
                    empty,
                )
                of_row = Context(context.param, scan.at[row], context.scratch, context.pool)
                for window in range(nest["start"], nest["stop"]):
                    far = signed(ranks[position, far_bounds[window]])
                    left, right = (far - low + _LEAF - 1) >> _LEAF_SHIFT, (near - low) >> _LEAF_SHIFT
                    newer_edge = low + (right << _LEAF_SHIFT) if left < right else far
                    partial = join(partial, fold(scan, marks, slots, newer_edge, near, position, context), context)
                    if left < right:
                        older = fold(scan, marks, slots, far, low + (left << _LEAF_SHIFT), position, context)
                        partial = add_nodes(tree, leaves + left, leaves + right, partial, older, context)
                    near, slot = far, np.uint32(first_slot + window)
                    scan.results[slot, row], scan.result_status[slot, row] = result_of(partial, of_row)

    return Kernel(sweep, signature.name)


# The slide by retraction keeps one state for each window length. From one position to the next it adds the events that
# have entered the window or appeared in it, and retracts those that have left or disappeared.

# The places in `progress`, which lets the kernel go on where it found the pool full. The state holds the events from
# _FAR up to _NEAR, of which _COUNT are valid and _FAILED have failed. From _FAILURES on they are counted by status.
_WINDOW, _POSITION, _CHANGE, _FAR, _NEAR, _COUNT, _FAILED, _FAILURES = range(8)


@cache
def retraction_kernel(signature: Signature) -> Kernel[Callable[..., None]]:
    aggregator = signature.aggregator
    assert aggregator.slide_with
    update, finalize = aggregator.slide_with
    (load_slots, read), as_cell = event_reader_for(aggregator, signature.given), writer_for(aggregator.gives)

    @inline
    def change(scan: Scanned, state: Multiset, progress: Ints, slots: Any, event: Any, sign: int, context: Any) -> None:
        values, status = read(scan.cells, scan.status, slots, event)
        if status == VALID:
            progress[_COUNT] += sign
            update(state, values, signed(event), sign, context)
        elif status > NULL:
            progress[_FAILED] += sign
            progress[_FAILURES + status] += sign

    @inline
    def move(
        scan: Scanned,
        changes: VisibilityChanges,
        state: Multiset,
        progress: Ints,
        slots: Any,
        bounds: tuple[int, int],
        context: Context,
    ) -> None:
        """Brings the state to the window between two ranks, as the current position sees it."""
        marks, selected, position = changes.marks, scan.selected, progress[_POSITION]
        (far, near), old_far, old_near = bounds, progress[_FAR], progress[_NEAR]
        while progress[_CHANGE] < len(changes.positions) and changes.positions[progress[_CHANGE]] <= position:
            event = changes.events[progress[_CHANGE]]
            progress[_CHANGE] += 1
            sign = int(is_seen(marks, event, position)) - int(is_seen(marks, event, position - 1))
            if sign and old_far < old_near and selected[old_far] <= event <= selected[old_near - 1]:
                # Unless the filter has dropped some events here, all are in its list.
                is_whole = signed(selected[old_near - 1]) - signed(selected[old_far]) == old_near - 1 - old_far
                if is_whole or selected[_rank_of(selected, old_far, old_near, event)] == event:
                    change(scan, state, progress, slots, np.uint32(event), sign, context)
        left = (old_far, min(far, old_near), -1), (max(near, old_far), old_near, -1)
        for start, stop, sign in (*left, (far, min(old_far, near), 1), (max(old_near, far), near, 1)):
            for rank in range(start, stop):
                listed = selected[np.uint64(rank)]
                if marks.shape[1] == 0 or is_seen(marks, listed, position):
                    change(scan, state, progress, slots, listed, sign, context)
        progress[_FAR], progress[_NEAR] = bounds

    def retract(
        scan: Scanned,
        changes: VisibilityChanges,
        state: Multiset,
        progress: Ints,
        first_slot: int,
        nests: Nests,
        inputs: Cells,
        far_bounds: Slots,
    ) -> None:
        for number in range(len(nests)):
            nest, slots = nests[number], load_slots(inputs[number], 0)
            context = Context(nest["param"], 0, scan.scratch, scan.pool)
            for window in range(progress[_WINDOW], signed(nest["stop"])):
                for position in range(progress[_POSITION], len(scan.rows)):
                    near = signed(scan.ranks[position, nest["near_bound"]])
                    far = min(signed(scan.ranks[position, far_bounds[window]]), near)
                    move(scan, changes, state, progress, slots, (far, near), context)
                    value, status = finalize(state, progress[_COUNT], context)
                    if scan.pool.counters[FULL]:
                        return
                    for failure in range(LAST_STATUS + 1 if progress[_FAILED] else 0):
                        status = max(status, failure if progress[_FAILURES + failure] else VALID)
                    slot, row = first_slot + window, scan.rows[position]
                    scan.results[slot, row], scan.result_status[slot, row] = as_cell(value, status)
                    progress[_POSITION] += 1
                for place in range(len(progress)):
                    progress[place] = 0
                for place in range(len(state.totals)):
                    state.totals[place] = 0
                progress[_WINDOW] = window + 1

    return Kernel(retract, signature.name)
