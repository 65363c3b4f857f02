"""Finds the events that pass each filter of a scan, and where its windows' bounds fall among them.

1. `inputs.py` finds the request's values that a filter reads, and picks one equality with such a value as a match.
2. `Masks` turns each other condition into a bitmap over the events.
3. `group_by_match` groups the events by the matched column, so that each request gathers its own.
4. `FilteredEvents` lists the events of each filter once, as the AND of its bitmaps, and ranks every bound in that list.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Bytes, Cells, Ints, Kernel, Ranks, Slots, Statuses, inline
from fulmen.operators.machine import cell_from_float, count_ones, float_from_cell, subtract_checked, trailing_zeros
from fulmen.operators.node import COLUMN, LITERAL, Node
from fulmen.operators.scalar import EQUAL, LESS, LESS_EQUAL, count_below
from fulmen.operators.streams import StreamParts
from fulmen.operators.types import INT_MAX, NULL, VALID, DType
from fulmen.operators.values import mix
from fulmen.planner.buffer import Buffer, Groups
from fulmen.planner.steps import Constants, SlotMap
from fulmen.planner.tape import FrameView, Recorder, Register, View

# Bitmaps.

#: A word of a bitmap covers 2 ** WORD_SHIFT events.
WORD_SHIFT = 6
WORD_BITS = 1 << WORD_SHIFT

#: The mask that keeps every event. It also takes the bits of those that match no constant, which spares a branch.
EVERY_EVENT = 0
_MAX_UNUSED_ENTRIES = 1024

#: With so few constants, a vectorised pass for each beats one pass that looks each event up.
_FEW_CONSTANTS = 4

#: A column, and the constants that it is compared with: `constants[start:stop]`, sorted, with their masks in `targets`.
#: Where `dense`, they are consecutive, so a subtraction finds the entry.
_MATCHED = np.dtype([("slot", np.uint32), ("start", np.uint32), ("stop", np.uint32), ("dense", np.uint32)])
_Matched = Annotated[NDArray[np.void], _MATCHED, 1, True]

#: A column that is compared with a constant: the mask is `value < bound`, or its opposite, where the value is valid.
_BOUNDED = np.dtype([(name, np.int64) for name in ("slot", "mask", "bound", "is_float", "opposite")])
_Bounded = Annotated[NDArray[np.void], _BOUNDED, 1, True]


@inline
def bits_below(event: int) -> int:
    """The bits of the events that come before this one in its word."""
    return ~(-1 << (event & (WORD_BITS - 1)))


@inline
def _mask_equal(values: Ints, states: Bytes, constant: int, mask: Ints) -> None:
    for word in range(len(mask)):
        some_values, some_states, bits = values[word * WORD_BITS :], states[word * WORD_BITS :], 0
        for bit in range(min(WORD_BITS, len(some_values))):
            bits |= int((some_values[bit] == constant) & (some_states[bit] == VALID)) << bit
        mask[word] = bits


@inline
def _mask_each(values: Ints, states: Bytes, wanted: Ints, dense: int, targets: Slots, masks: Cells) -> None:
    low, last, words = wanted[0], np.uint64(len(wanted) - 1), masks.shape[1]
    for event in range(len(values)):
        value = values[event]
        place = np.uint64(subtract_checked(value, low)[0] if dense else count_below(wanted, value))
        entry = min(place, last)
        found = (place == entry if dense else wanted[entry] == value) & (states[event] == VALID)
        masks.flat[targets[entry] * words + (event >> WORD_SHIFT)] |= np.int64(found) << (event & (WORD_BITS - 1))


@Kernel
def write_masks(
    cells: Cells, status: Statuses, matched: _Matched, constants: Ints, targets: Slots, computed: Slots, masks: Cells
) -> bool:
    """Returns whether a condition failed for some event. Such an event is kept, so that its windows can tell."""
    for mask in range(len(masks)):
        for word in range(masks.shape[1]):
            masks[mask, word] = -1 if mask == EVERY_EVENT else 0
    masks[EVERY_EVENT, masks.shape[1] - 1] = bits_below(cells.shape[1])
    for column in matched:
        values, states = cells[column["slot"]], status[column["slot"]]
        wanted, target = constants[column["start"] : column["stop"]], targets[column["start"] : column["stop"]]
        if len(wanted) > _FEW_CONSTANTS:
            _mask_each(values, states, wanted, column["dense"], target, masks)
        else:
            for entry in range(len(wanted)):
                _mask_equal(values, states, wanted[entry], masks[target[entry]])
    worst = VALID
    for number in range(len(computed)):
        values, states = cells[computed[number]], status[computed[number]]
        for word in range(masks.shape[1]):
            some_values, some_states, bits = values[word * WORD_BITS :], states[word * WORD_BITS :], 0
            for bit in range(min(WORD_BITS, len(some_values))):
                worst = max(worst, some_states[bit])
                bits |= (some_values[bit] | (some_states[bit] > NULL)) << bit
            masks[len(masks) - len(computed) + number, word] = bits
    return worst > NULL


@Kernel
def write_bounded_masks(cells: Cells, status: Statuses, bounded: _Bounded, masks: Cells) -> None:
    for test in bounded:
        values, states, mask = cells[test["slot"]], status[test["slot"]], masks[test["mask"]]
        bound, is_float, opposite = test["bound"], test["is_float"] != 0, test["opposite"] != 0
        for word in range(len(mask)):
            some_values, some_states, bits = values[word * WORD_BITS :], states[word * WORD_BITS :], 0
            for bit in range(min(WORD_BITS, len(some_values))):
                cell = some_values[bit]
                below = float_from_cell(cell) < float_from_cell(bound) if is_float else cell < bound
                bits |= int((below != opposite) & (some_states[bit] == VALID)) << bit
            mask[word] = bits


def compared_column(condition: Node) -> Node | None:
    """The column, if the condition only compares it with a constant. Such a condition needs no slot."""
    found = _column_equality(condition) or _column_bound(condition)
    return found[0] if found else None


def _column_bound(condition: Node) -> tuple[Node, int, bool] | None:
    """The column, and the `bound` and `opposite` of its test."""
    if condition.op is not LESS and condition.op is not LESS_EQUAL:
        return None
    opposite = condition.inputs[0].op is LITERAL
    column, constant = condition.inputs[::-1] if opposite else condition.inputs
    if column.op is not COLUMN or constant.op is not LITERAL or column.type is not constant.type:
        return None
    value, counts_as_below = constant.params["value"], (condition.op is LESS_EQUAL) != opposite
    if isinstance(value, float):
        return column, cell_from_float(math.nextafter(value, math.inf) if counts_as_below else value), opposite
    return (column, value + counts_as_below, opposite) if isinstance(value, int) and value < INT_MAX else None


def _column_equality(condition: Node) -> tuple[Node, Node] | None:
    """The column and the constant, if the condition only compares those two."""
    if condition.op is not EQUAL:
        return None
    column, constant = condition.inputs if condition.inputs[0].op is COLUMN else condition.inputs[::-1]
    if column.op is not COLUMN or constant.op is not LITERAL or constant.params["value"] is None:
        return None
    return (column, constant) if column.type is constant.type is not DType.FLOAT else None


class Masks:
    """All equalities on one column share one pass over it, and a bound on a column goes straight to its bitmap.

    Any other condition is computed in a slot of its own.
    """

    def __init__(self, conditions: Iterable[Node], slots: SlotMap, constants: Constants) -> None:
        #: Each condition's mask, by ID.
        self.numbers: dict[str, int] = {}
        by_column: dict[int, dict[int, int]] = defaultdict(dict)
        others, bounded = [], []
        self._count = EVERY_EVENT + 1
        for condition in conditions:
            if bound := _column_bound(condition):
                self.numbers[condition.id] = self._count
                bounded.append((slots[bound[0].id], self._count, bound[1], bound[0].type is DType.FLOAT, bound[2]))
                self._count += 1
            elif pair := _column_equality(condition):
                cell = constants.to_cell(pair[1].params["value"], pair[1].type)
                self.numbers[condition.id] = by_column[slots[pair[0].id]].setdefault(cell, self._count)
                self._count += 1
            else:
                others.append(condition)
        self.numbers.update((condition.id, mask) for mask, condition in enumerate(others, self._count))
        self._count += len(others)
        self._bounded = np.array(bounded, _BOUNDED)
        self._computed = np.array([slots[condition.id] for condition in others], np.uint32)

        matched, entries = [], list[tuple[int, int]]()
        for slot, masks in by_column.items():
            dense = len(masks) > _FEW_CONSTANTS and max(masks) - min(masks) < len(masks) + _MAX_UNUSED_ENTRIES
            cells = range(min(masks), max(masks) + 1) if dense else sorted(masks)
            matched.append((slot, len(entries), len(entries) + len(cells), dense))
            entries += [(cell, masks.get(cell, EVERY_EVENT)) for cell in cells]
        self._matched = np.array(matched, _MATCHED)
        self._constants = np.array([cell for cell, _ in entries], np.int64)
        self._targets = np.array([mask for _, mask in entries], np.uint32)

    def write(self, buffer: Buffer, events: int) -> tuple[Cells, bool]:
        """The bitmaps, with room for one bit past the last event, and whether a condition failed."""
        masks = buffer.masks.shaped(self._count, (events >> WORD_SHIFT) + 1)
        frame = buffer.events
        failed = write_masks.run(
            frame.cells, frame.status, self._matched, self._constants, self._targets, self._computed, masks
        )
        if len(self._bounded):
            write_bounded_masks.run(frame.cells, frame.status, self._bounded, masks)
        return masks, failed

    def record(self, tape: Recorder, events: FrameView, count: Register | int) -> View:
        masks = tape.shaped(tape.masks, self._count, tape.compute(count, shift=WORD_SHIFT, plus=1))
        failed, *_ = tape.call(
            write_masks, events, self._matched, self._constants, self._targets, self._computed, masks
        )
        tape.require_at_most(failed, 0)
        if len(self._bounded):
            tape.call(write_bounded_masks, events, self._bounded, masks)
        return masks

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [write_masks, write_bounded_masks] if len(self._bounded) else [write_masks]


# `where(column=value)` for a value of the request: one grouping of the events, and a gather for each request.

SCRATCH_PER_POSITION = 16


@inline
def _find(values: Ints, taken: Ints, value: int) -> int:
    bucket = mix(value) & (len(values) - 1)
    while taken[bucket] and values[bucket] != value:
        bucket = (bucket + 1) & (len(values) - 1)
    return bucket


@inline
def _move(column: Ints | Bytes, places: Ints, spare: Ints) -> None:
    for event in range(len(places)):
        spare[places[event]] = column[event]
    for event in range(len(places)):
        column[event] = spare[event]


@Kernel
def group_by_match(
    cells: Cells,
    status: Statuses,
    loaded_slots: int,
    column: int,
    wanted: Ints,
    wanted_status: Bytes,
    rows: Ints,
    groups: Groups,
    matches: Ints,
    scratch: Ints,
) -> None:
    """Reorders each group's events so that those with one wanted value stand together, still in time order.

    `matches` receives the start and the stop of each position's events.
    """
    base = groups[0]
    for number in range(len(groups) - 1):
        group, following = groups[number], groups[number + 1]
        start, stop = group["first_event"] - base["first_event"], following["first_event"] - base["first_event"]
        first, last = group["first_position"] - base["first_position"], following["first_position"]
        last -= base["first_position"]
        size = 2
        while size < 2 * (last - first):
            size *= 2
        # Events that nobody wants go to one more bucket, after the others.
        values, taken, ends = scratch[:size], scratch[size : 2 * size], scratch[2 * size : 3 * size + 1]
        places = scratch[3 * size + 1 :][: stop - start]
        for place in range(3 * size + 1):
            scratch[place] = 0

        for row in rows[first:last]:
            if wanted_status[row] == VALID:
                bucket = _find(values, taken, wanted[row])
                values[bucket], taken[bucket] = wanted[row], 1
        for event in range(stop - start):
            bucket = _find(values, taken, cells[column, start + event])
            places[event] = bucket if taken[bucket] and status[column, start + event] == VALID else size
            ends[places[event]] += 1
        total = 0
        for bucket in range(size + 1):
            ends[bucket], total = total, total + ends[bucket]
        for event in range(stop - start):
            bucket = places[event]
            places[event] = ends[bucket]
            ends[bucket] += 1

        spare = scratch[3 * size + 1 + len(places) :]
        for slot in range(loaded_slots):
            _move(cells[slot][start:stop], places, spare)
            _move(status[slot][start:stop], places, spare)
        for position in range(first, last):
            matches[2 * position] = matches[2 * position + 1] = start
            if wanted_status[rows[position]] == VALID:
                bucket = _find(values, taken, wanted[rows[position]])
                matches[2 * position] += ends[bucket - 1] if bucket else 0
                matches[2 * position + 1] += ends[bucket]


# Lists the events that pass each filter, once, and finds where every window's edges fall in those lists.

#: A filter is the AND of `filter_masks[first_mask:stop_mask]`. Its bounds are `bound_edges[first_bound:stop_bound]`.
_FILTER = np.dtype([(name, np.uint32) for name in ("first_mask", "stop_mask", "first_bound", "stop_bound")])
_Filters = Annotated[NDArray[np.void], _FILTER, 1, True]

# Events are written in bursts, needed or not: most filters are sparse, and a wrong branch costs more than the writes.
_BURST = 4
# One loop joins this many masks, so a filter with fewer is filled up with the one that keeps every event.
_MASKS_AT_ONCE = 3
# A binary search of so many steps has no branch, and finds an edge that is this near to the one before.
_NEARBY_STEPS = 4
_NEARBY = (1 << _NEARBY_STEPS) - 1
#: For each word of a filter: its bits, and the rank of its first event.
_SCRATCH_PER_WORD = 2


@inline
def _find_edges(times: Ints, at: Ints, rows: Ints, groups: Groups, matches: Ints, ages: Ints, edges: Ints) -> None:
    """For each position and age, the first event that is not older: among its matches, or else in its group."""
    base = groups[0]
    for number in range(len(groups) - 1):
        group, following = groups[number], groups[number + 1]
        start, stop = group["first_event"] - base["first_event"], following["first_event"] - base["first_event"]
        first = group["first_position"] - base["first_position"]
        last = following["first_position"] - base["first_position"]
        searched = last if len(matches) else min(first + 1, last)
        for position in range(first, searched):
            if len(matches):
                start, stop = matches[2 * position], matches[2 * position + 1]
            for edge in range(len(ages)):
                time = at[rows[position]] - ages[edge]
                edges[np.uint64(position * len(ages) + edge)] = start + count_below(times[start:stop], time)
        # A group's positions are in time order, so each edge is mostly close to that of the position before.
        for position in range(searched, last):
            now, place = at[np.uint64(rows[np.uint64(position)])], position * len(ages)
            for edge in range(len(ages)):
                time, low = now - ages[edge], edges[np.uint64(place + edge - len(ages))]
                if low + _NEARBY < stop and times[np.uint64(low + _NEARBY)] >= time:
                    for step in range(_NEARBY_STEPS - 1, -1, -1):
                        low += (times[np.uint64(low + (1 << step) - 1)] < time) << step
                else:
                    low += count_below(times[low:stop], time)
                edges[np.uint64(place + edge)] = low


@inline
def _three_masks(masks: Cells, numbers: Slots, spare: Ints) -> tuple[Ints, Ints, Ints]:
    """Masks whose AND is that of all the numbered ones."""
    first = masks[numbers[0]]
    for place in range(_MASKS_AT_ONCE, len(numbers)):
        for word in range(len(spare)):
            spare[word] = first[word] & masks[numbers[place], word]
        first = spare
    return first, masks[numbers[1]], masks[numbers[2]]


@inline
def _list_events(bits: int, first_event: int, selected: Slots, end: int) -> None:
    while True:
        for offset in range(_BURST):
            selected[np.uint64(end + offset)] = first_event + trailing_zeros(bits)
            bits &= subtract_checked(bits, 1)[0]
        end += _BURST
        if not bits:
            break


@Kernel
def select_events(
    cells: Cells,
    at: Ints,
    rows: Ints,
    groups: Groups,
    matches: Ints,
    ages: Ints,
    masks: Cells,
    filters: _Filters,
    filter_masks: Slots,
    bound_edges: Slots,
    selected: Slots,
    ranks: Ranks,
    scratch: Ints,
) -> bool:
    """Returns false if `selected` is too short."""
    events, words = cells.shape[1], masks.shape[1]
    kept, before, edges, count = scratch[:words], scratch[words : 2 * words], scratch[2 * words :], 0
    _find_edges(cells[TIME_SLOT], at, rows, groups, matches, ages, edges)
    for filter_ in filters:
        if count + events + _BURST > len(selected):
            return False
        first, second, third = _three_masks(masks, filter_masks[filter_["first_mask"] : filter_["stop_mask"]], kept)
        for start in range(0, words, WORD_BITS):
            # A bit for each of these words that has events. A list of them would take a write to a computed place.
            filled: Any = 0
            for offset in range(min(WORD_BITS, words - start)):
                word = np.uint64(start + offset)
                bits = first[word] & second[word] & third[word]
                kept[word] = bits
                filled |= np.int64(bits != 0) << offset
            for offset in range(min(WORD_BITS, words - start)):
                before[np.uint64(start + offset)] = count
                count += count_ones(kept[np.uint64(start + offset)])
            while filled:
                place = start + trailing_zeros(filled)
                _list_events(kept[np.uint64(place)], place << WORD_SHIFT, selected, before[np.uint64(place)])
                filled &= subtract_checked(filled, 1)[0]
        first_bound = np.int64(filter_["first_bound"])
        filter_edges = bound_edges[first_bound : filter_["stop_bound"]]
        for position in range(len(rows)):
            for bound in range(len(filter_edges)):
                event = edges[np.uint64(position * len(ages) + filter_edges[bound])]
                holder = np.uint64(event >> WORD_SHIFT)
                rank = before[holder] + count_ones(kept[holder] & bits_below(event))
                ranks[position, np.uint64(first_bound + bound)] = rank
    return True


class FilteredEvents:
    def __init__(self, streams: Sequence[StreamParts], mask_numbers: Mapping[str, int]) -> None:
        ages = sorted({age for stream in streams for age in (stream.newest, stream.oldest)})
        edge_of = {age: edge for edge, age in enumerate(ages)}
        by_filter: dict[str, tuple[StreamParts, set[int]]] = {}
        for stream in streams:
            by_filter.setdefault(stream.filtered.id, (stream, set()))[1].update((stream.newest, stream.oldest))

        #: The number of each bound, by the filter's ID and the edge's age.
        self.bounds: dict[tuple[str, int], int] = {}
        filters, filter_masks = [], list[int]()
        for filter_id, (stream, filter_ages) in by_filter.items():
            first_mask, first_bound = len(filter_masks), len(self.bounds)
            # The condition that a scan matches on has no mask.
            filter_masks += [mask_numbers[node.id] for node in stream.predicates if node.id in mask_numbers]
            filter_masks += [EVERY_EVENT] * (first_mask + _MASKS_AT_ONCE - len(filter_masks))
            self.bounds.update(((filter_id, age), bound) for bound, age in enumerate(sorted(filter_ages), first_bound))
            filters.append((first_mask, len(filter_masks), first_bound, len(self.bounds)))
        self.ages = np.array(ages, np.int64)
        self.filter_count = len(filters)
        #: Each bound's place in `ages`.
        self.bound_edges = np.array([edge_of[age] for _, age in self.bounds], np.uint32)
        #: For each bound, its filter's stream, and the range of that filter's bounds.
        self.streams = [by_filter[filter_id][0] for filter_id, _ in self.bounds]
        ranges = np.array(filters, np.int64)[:, 2:]
        self.filter_bounds = ranges.repeat(ranges[:, 1] - ranges[:, 0], axis=0)
        self._tables = np.array(filters, _FILTER), np.array(filter_masks, np.uint32), self.bound_edges

    def run(
        self, buffer: Buffer, at: Ints, rows: Ints, groups: Groups, matches: Ints, masks: Cells
    ) -> tuple[Slots, Ranks]:
        cells = buffer.events.cells
        ranks = buffer.ranks.shaped(len(rows), len(self.bounds))
        scratch = buffer.scratch.at_least(_SCRATCH_PER_WORD * masks.shape[1] + len(rows) * len(self.ages))
        selected = buffer.selected.at_least(2 * cells.shape[1] + _BURST)
        while not select_events.run(
            cells, at, rows, groups, matches, self.ages, masks, *self._tables, selected, ranks, scratch
        ):
            if buffer.meter:
                buffer.meter.add_work(len(selected))
            selected = buffer.selected.at_least(2 * len(selected))
        return selected, ranks

    def record(self, tape: Recorder, events: FrameView, positions: tuple[object, ...], masks: View) -> View:
        """For one row. `positions` are the `at`, `rows`, `groups` and `matches` of `run`. Returns the ranks."""
        ranks = tape.shaped(tape.ranks, 1, len(self.bounds))
        scratch = tape.at_least(tape.scratch, tape.compute(masks.shape[1], _SCRATCH_PER_WORD, plus=len(self.ages)))
        given = events.cells, positions, self.ages, masks, self._tables
        fits, *_ = tape.call(select_events, given, tape.selected, ranks, scratch)
        tape.require_at_most(1, fits)
        return ranks
