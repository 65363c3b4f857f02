"""Lists the events that pass each filter, once, and finds where every window's edges fall in those lists."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.comparison import count_below
from fulmen.operators.jit import Cells, Ints, Kernel, Ranks, Slots, inline
from fulmen.operators.machine import count_ones, subtract_checked, trailing_zeros
from fulmen.operators.streams import StreamParts
from fulmen.operators.windows import TIME_SLOT
from fulmen.planner.buffer import Buffer, Groups
from fulmen.planner.scan.masks import EVERY_EVENT, WORD_SHIFT, bits_below

#: A filter is the AND of `filter_masks[first_mask:stop_mask]`, and is cut at `cut_edges[first_cut:stop_cut]`.
_FILTER = np.dtype([(name, np.uint32) for name in ("first_mask", "stop_mask", "first_cut", "stop_cut")])
_Filters = Annotated[NDArray[np.void], _FILTER, 1, True]

# Events are written in bursts, needed or not: most filters are sparse, and a wrong branch costs more than the writes.
_BURST = 4
# One loop joins this many masks, so a filter with fewer is filled up with the one that keeps every event.
_MASKS_AT_ONCE = 3


@inline
def _find_edges(times: Ints, at: Ints, rows: Ints, groups: Groups, matches: Ints, ages: Ints, edges: Ints) -> None:
    """For each position and age, the first event that is not older: among its matches, or else in its group."""
    base = groups[0]
    for number in range(len(groups) - 1):
        group, following = groups[number], groups[number + 1]
        start, stop = group["first_event"] - base["first_event"], following["first_event"] - base["first_event"]
        for absolute in range(group["first_position"], following["first_position"]):
            position = absolute - base["first_position"]
            if len(matches):
                start, stop = matches[2 * position], matches[2 * position + 1]
            for edge in range(len(ages)):
                older = count_below(times[start:stop], at[rows[position]] - ages[edge])
                edges[position * len(ages) + edge] = start + older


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
    cut_edges: Slots,
    selected: Slots,
    ranks: Ranks,
    scratch: Ints,
) -> bool:
    """Returns false if `selected` is too short."""
    events, words = cells.shape[1], masks.shape[1]
    kept, before, filled = scratch[:words], scratch[words : 2 * words], scratch[2 * words : 3 * words]
    edges, count = scratch[3 * words :], 0
    _find_edges(cells[TIME_SLOT], at, rows, groups, matches, ages, edges)
    for own in filters:
        if count + events + _BURST > len(selected):
            return False
        first, second, third = _three_masks(masks, filter_masks[own["first_mask"] : own["stop_mask"]], kept)
        found = 0
        for word in range(words):
            bits = first[word] & second[word] & third[word]
            kept[word], before[word], filled[np.uint64(found)] = bits, count, word
            count += count_ones(bits)
            found += bits != 0
        for place in range(found):
            word = filled[place]
            _list_events(kept[np.uint64(word)], word << WORD_SHIFT, selected, before[np.uint64(word)])
        own_edges = cut_edges[own["first_cut"] : own["stop_cut"]]
        for position in range(len(rows)):
            for cut in range(len(own_edges)):
                event = edges[np.uint64(position * len(ages) + own_edges[cut])]
                holder = np.uint64(event >> WORD_SHIFT)
                rank = before[holder] + count_ones(kept[holder] & bits_below(event))
                ranks[position, np.uint64(own["first_cut"] + cut)] = rank
    return True


class Selection:
    def __init__(self, streams: Sequence[StreamParts], mask_numbers: Mapping[str, int]) -> None:
        ages = sorted({age for stream in streams for age in (stream.newest, stream.oldest)})
        edge_of = {age: edge for edge, age in enumerate(ages)}
        by_filter: dict[str, tuple[StreamParts, set[int]]] = {}
        for stream in streams:
            by_filter.setdefault(stream.filtered.id, (stream, set()))[1].update((stream.newest, stream.oldest))

        #: The number of each cut, by the filter's ID and the edge's age.
        self.cuts: dict[tuple[str, int], int] = {}
        filters, filter_masks = [], list[int]()
        for filter_id, (stream, own_ages) in by_filter.items():
            first_mask, first_cut = len(filter_masks), len(self.cuts)
            # The condition that a scan matches on has no mask.
            filter_masks += [mask_numbers[node.id] for node in stream.predicates if node.id in mask_numbers]
            filter_masks += [EVERY_EVENT] * (first_mask + _MASKS_AT_ONCE - len(filter_masks))
            self.cuts.update(((filter_id, age), cut) for cut, age in enumerate(sorted(own_ages), first_cut))
            filters.append((first_mask, len(filter_masks), first_cut, len(self.cuts)))
        self.ages = np.array(ages, np.int64)
        self.filter_count = len(filters)
        #: Each cut's place in `ages`.
        self.cut_edges = np.array([edge_of[age] for _, age in self.cuts], np.uint32)
        self._tables = np.array(filters, _FILTER), np.array(filter_masks, np.uint32), self.cut_edges

    def run(
        self, buffer: Buffer, at: Ints, rows: Ints, groups: Groups, matches: Ints, masks: Cells
    ) -> tuple[Slots, Ranks]:
        cells = buffer.events.cells
        ranks = buffer.ranks.shaped(len(rows), len(self.cuts))
        scratch = buffer.scratch.at_least(3 * masks.shape[1] + len(rows) * len(self.ages))
        selected = buffer.selected.at_least(2 * cells.shape[1] + _BURST)
        while not select_events.run(
            cells, at, rows, groups, matches, self.ages, masks, *self._tables, selected, ranks, scratch
        ):
            if buffer.meter:
                buffer.meter.add_work(len(selected))
            selected = buffer.selected.at_least(2 * len(selected))
        return selected, ranks
