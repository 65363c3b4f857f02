"""Windows by position: the cuts `tail`, `session` and `since`, and the row expression `previous`.

A cut finds, for each request, the ORDER of the first event that it keeps. The windows after it are then filtered and
ranked like any other, and `ClipWindows` moves their bounds up to that event.

A scan reads only the newest events of a key, those from its group's `since` on (see `lookback.py`). So each cut also
finds its *reach*, the oldest time whose events decide it. A window is known if its reach lies within what was read, and
it is not ready if its reach lies among purged rows.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Bytes, Cells, Ints, Kernel, Ranks, Slots, Statuses, inline
from fulmen.operators.machine import float_from_cell
from fulmen.operators.node import Node
from fulmen.operators.scalar import count_below
from fulmen.operators.streams import CUTS, LONGEST_WINDOW, SESSION, SINCE, TAIL, StreamParts
from fulmen.operators.types import NULL, SECOND, VALID
from fulmen.planner.buffer import Groups
from fulmen.planner.scan.inputs import visible_parts
from fulmen.planner.scan.loaded import (
    FIRST,
    MARKS,
    NEVER,
    ORDER,
    STOP,
    EventSlice,
    events_of,
    is_seen,
    positions_of,
    signed,
)
from fulmen.planner.scan.visibility import gather_events
from fulmen.planner.scan.windows import Aggregation
from fulmen.planner.steps import SlotMap

# What a cut finds for each position. A condition that failed for an event makes the cut uncertain from that event back,
# so the last three describe the newest such event that it keeps.
_START, _REACH, _FAILURE, _FAILED_ORDER, _FAILED_TIME = range(5)
_UNCUT = np.array([[0, -NEVER, VALID, -NEVER, -NEVER]])

_TAIL, _SESSION, _SINCE = map(CUTS.index, (TAIL, SESSION, SINCE))

# The rows of a cut's scratch space. For each event, how many before it pass the conditions, and then the list of those.
# The others remember, by rank, where the session that ends there starts: for which gap, and until which position.
_BEFORE, _KEPT, _KNOWN_START, _KNOWN_GAP, _KNOWN_UNTIL = range(5)


def _cut_of(loaded: EventSlice, cut_id: str | None) -> Cells:
    """The findings of a cut that has run, or those of no cut at all."""
    return _UNCUT.repeat(len(loaded.rows), 0) if cut_id is None else loaded.cuts[cut_id]


def _last_cut(stream: StreamParts) -> str | None:
    return stream.cuts[-1].id if stream.cuts else None


@inline
def _verdict(cells: Cells, status: Statuses, conditions: Slots, event: int) -> int:
    """VALID if the event passes the conditions, NULL if it does not, or else the failure that leaves this open."""
    worst = VALID
    for slot in conditions:
        if status[slot, event] <= NULL and not cells[slot, event]:
            return NULL
        worst = max(worst, signed(status[slot, event]))
    return worst


@inline
def _next_change(marks: Cells, event: int, position: int) -> int:
    """The first later position that sees the event otherwise than this one does."""
    first, stop = marks[FIRST, event], marks[STOP, event]
    return int(first if first > position else stop if stop > position else NEVER)


@inline
def _tail_start(marks: Cells, kept: Ints, low: int, near: int, length: int, position: int, is_in_flux: bool) -> int:
    """The rank of the oldest of the last so many events, or -1 if there are fewer."""
    if near - low < length:
        return -1
    if not is_in_flux:
        return near - length
    while near > low and length:
        near -= 1
        length -= is_seen(marks, kept[near], position)
    return -1 if length else near


@inline
def _session_start(
    times: Ints, marks: Cells, words: Cells, low: int, near: int, at: int, gap: int, position: int
) -> int:
    """The rank of the session's oldest event, or `near` if it has none."""
    start, newest, until = near, -1, NEVER
    for rank in range(near - 1, low - 1, -1):
        event = words[_KEPT, rank]
        is_visible = is_seen(marks, event, position)
        if is_visible and at - times[event] > gap:
            until = min(until, _next_change(marks, event, position))
            break
        if newest >= 0:
            until = min(until, _next_change(marks, event, position))
        if not is_visible:
            continue
        start, at, newest = rank, times[event], max(newest, rank)
        if words[_KNOWN_GAP, rank] == gap and words[_KNOWN_UNTIL, rank] > position:
            start, until = words[_KNOWN_START, rank], min(until, words[_KNOWN_UNTIL, rank])
            break
    if newest >= 0:
        words[_KNOWN_START, newest], words[_KNOWN_GAP, newest], words[_KNOWN_UNTIL, newest] = start, gap, until
    return start


@inline
def _note_failure(
    cells: Cells, status: Statuses, marks: Cells, conditions: Slots, events: Ints, position: int, found: Ints
) -> None:
    for place in range(len(events) - 1, -1, -1):
        event = events[place]
        verdict = _verdict(cells, status, conditions, event)
        if verdict > NULL and is_seen(marks, event, position) and marks[ORDER, event] > found[_FAILED_ORDER]:
            found[_FAILURE], found[_FAILED_ORDER] = verdict, marks[ORDER, event]
            found[_FAILED_TIME] = cells[TIME_SLOT, event]
            break


@Kernel
def _find_cut(
    cells: Cells,
    status: Statuses,
    marks_slot: int,
    is_in_flux: bool,
    conditions: Slots,
    kind: int,
    newest: int,
    arguments: Ints,
    argument_status: Bytes,
    at: Ints,
    rows: Ints,
    groups: Groups,
    matches: Ints,
    words: Cells,
    found: Cells,
) -> None:
    """`found` comes with the findings of the cut before this one."""
    times, marks, before, kept = cells[TIME_SLOT], cells[marks_slot:], words[_BEFORE], words[_KEPT]
    count, worst = 0, VALID
    for event in range(cells.shape[1]):
        verdict = _verdict(cells, status, conditions, event)
        before[event], kept[count], words[_KNOWN_UNTIL, count] = count, event, 0
        count, worst = count + (verdict != NULL), max(worst, verdict)
    before[cells.shape[1]] = count

    for number in range(len(groups) - 1):
        start, stop = events_of(groups, number)
        first_position, stop_position = positions_of(groups, number)
        for position in range(first_position, stop_position):
            if len(matches):
                start, stop = matches[2 * position], matches[2 * position + 1]
            row, own = rows[position], found[position]
            low = before[start + count_below(marks[ORDER][start:stop], own[_START])]
            near = max(low, before[start + count_below(times[start:stop], at[row] - newest)])
            # The rank of the first event that is kept. It is negative if the cut drops none of what it was given.
            rank, reach = near, NEVER
            if argument_status[row] != VALID:
                pass
            elif kind == _SINCE:
                reach = arguments[row]
                rank = before[start + count_below(times[start:stop], reach)]
            elif kind == _TAIL and arguments[row] > 0:
                rank = _tail_start(marks, kept, low, near, arguments[row], position, is_in_flux)
                reach = times[kept[rank]] if rank >= 0 else -NEVER
            elif kind == _SESSION:
                gap = round(max(0.0, min(float_from_cell(arguments[row]) * SECOND, float(LONGEST_WINDOW))))
                rank = _session_start(times, marks, words, before[start], near, at[row], gap, position)
                reach = (times[kept[rank]] if rank < near else at[row]) - gap
                rank = -1 if rank <= low < near else rank
            if rank >= near:
                own[_START] = NEVER
            elif rank >= 0:
                own[_START] = max(own[_START], marks[ORDER, kept[rank]])
            own[_REACH] = max(own[_REACH], reach)

            if own[_FAILED_ORDER] < own[_START] and (rank < near or kind != _SESSION):
                own[_FAILURE], own[_FAILED_ORDER], own[_FAILED_TIME] = VALID, -NEVER, -NEVER
            if worst > NULL:
                _note_failure(cells, status, marks, conditions, kept[max(low, rank) : near], position, own)


class FindCut:
    """Runs once the conditions before the cut, and the cut before it, have been computed."""

    def __init__(
        self, cut: Node, conditions: Iterable[Node], slots: SlotMap, marks_slot: int, request_slots: SlotMap
    ) -> None:
        stream = visible_parts(cut.inputs[0])
        self._id, self._inner_id, self._name, self._marks_slot = cut.id, _last_cut(stream), cut.op.name, marks_slot
        self._argument_slot = request_slots[cut.inputs[1].id]
        self._settings = np.array([slots[node.id] for node in conditions], np.uint32), CUTS.index(cut.op), stream.newest

    def run(self, loaded: EventSlice) -> None:
        frame, requests, slot = loaded.buffer.events, loaded.requests, self._argument_slot
        found = loaded.cuts[self._id] = _cut_of(loaded, self._inner_id).copy()
        words = np.empty((_KNOWN_UNTIL + 1, frame.cells.shape[1] + 1), np.int64)
        events = frame.cells, frame.status, self._marks_slot, loaded.is_in_flux
        arguments, groups = (requests.cells[slot], requests.status[slot]), (loaded.groups, loaded.matches)
        _find_cut.run(*events, *self._settings, *arguments, loaded.at, loaded.rows, *groups, words, found)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [_find_cut]

    def describe(self) -> Iterable[tuple[str, int]]:
        return [(self._name, 1)]


# An event's predecessor may change between the requests of a group: when a version is replaced, or when it leaves the
# window of its stream. The event is then split into *pieces*, copies that are each seen by some of those requests. A
# piece has marks, with the event that it copies in the place of ORDER, and then its predecessor, or minus a status.
_PREDECESSOR = MARKS


@Kernel
def _find_predecessors(
    cells: Cells,
    status: Statuses,
    marks_slot: int,
    conditions: Slots,
    newest: int,
    oldest: int,
    longest: int,
    cut: Cells,
    at: Ints,
    groups: Groups,
    purged_before: int,
    purged: int,
    kept: Ints,
    pieces: Cells,
    new_groups: Groups,
) -> int:
    """Returns the number of pieces, even if they do not all fit.

    A group's `since` moves past the events whose predecessor may not have been read. If the stream has a cut or an
    offset, the requests of a group have one time.
    """
    times, marks, count = cells[TIME_SLOT], cells[marks_slot:], 0
    for number in range(len(groups) - 1):
        (start, stop), (low, high) = events_of(groups, number), positions_of(groups, number)
        new_groups[number]["first_event"], own, size, earliest = count, cut[low], 0, low
        for event in range(start, stop):
            while at[earliest] <= times[event] and earliest < high - 1:
                earliest += 1
            first, end = marks[FIRST, event], min(marks[STOP, event], high)
            position = max(first, earliest)
            while True:
                change, rank = end, size - 1
                while rank >= 0:
                    change = min(change, _next_change(marks, kept[rank], position))
                    if is_seen(marks, kept[rank], position):
                        break
                    rank -= 1
                edge, predecessor = at[position] - oldest, -NULL
                reach = max(edge, own[_REACH], times[kept[rank]] if rank >= 0 else -NEVER)
                if rank >= 0 and times[kept[rank]] >= edge:
                    verdict = _verdict(cells, status, conditions, kept[rank])
                    predecessor = kept[rank] if verdict == VALID else -verdict
                    if times[kept[rank]] < at[end - 1] - oldest:
                        change = min(change, count_below(at[low:high], times[kept[rank]] + oldest + 1) + low)
                if own[_FAILURE] != VALID and own[_FAILED_TIME] >= edge:
                    predecessor = -own[_FAILURE]
                if reach < purged_before:
                    predecessor = -purged
                    change = min(change, count_below(at[low:high], purged_before + oldest) + low)
                if reach < groups[number]["since"]:
                    new_groups[number]["since"] = max(new_groups[number]["since"], times[event] + 1)
                is_last = change >= end or at[change] - longest > times[event]
                if count < pieces.shape[1]:
                    pieces[ORDER, count], pieces[FIRST, count], pieces[_PREDECESSOR, count] = event, first, predecessor
                    pieces[STOP, count] = marks[STOP, event] if is_last else change
                count += 1
                if is_last:
                    break
                first = position = change
            is_inside = marks[ORDER, event] >= own[_START] and times[event] < at[high - 1] - newest
            if is_inside and _verdict(cells, status, conditions, event) != NULL:
                kept[size] = event
                size += 1
    new_groups[-1]["first_event"] = count
    return count


@Kernel
def _take_previous(
    old: Cells, old_status: Statuses, predecessors: Ints, sources: Slots, slot: int, cells: Cells, status: Statuses
) -> None:
    for number in range(len(sources)):
        for event in range(cells.shape[1]):
            other = predecessors[event]
            cells[slot + number, event] = old[sources[number], other] if other >= 0 else 0
            status[slot + number, event] = old_status[sources[number], other] if other >= 0 else -other


class TakePrevious:
    """Computes the `previous` nodes of one stream. No window of the scan is longer than `longest`."""

    def __init__(self, nodes: Sequence[Node], slots: SlotMap, marks_slot: int, longest: int) -> None:
        stream = visible_parts(nodes[0].inputs[0])
        conditions = np.array([slots[node.id] for node in stream.predicates], np.uint32)
        self._settings = marks_slot, conditions, stream.newest, stream.oldest, longest
        self._cut_id, self._marks_slot = _last_cut(stream), marks_slot
        self._sources = np.array([slots[node.inputs[1].id] for node in nodes], np.uint32)
        self._first_slot = slots.add(nodes)

    def run(self, loaded: EventSlice) -> None:
        frame = loaded.buffer.events
        cells, status, (slots, events) = frame.cells, frame.status, frame.cells.shape
        given = cells, status, *self._settings, _cut_of(loaded, self._cut_id), loaded.times, loaded.groups
        kept, groups, count = np.empty(events, np.int64), loaded.groups.copy(), events
        while True:
            pieces = np.empty((_PREDECESSOR + 1, count), np.int64)
            count = _find_predecessors.run(*given, *loaded.purged, kept, pieces, groups)
            if count <= pieces.shape[1]:
                break
        loaded.groups = groups
        if count > events:
            cells, status = cells[: self._first_slot].copy(), status[: self._first_slot].copy()
            frame.resize(slots, count)
            gather_events.run(cells, status, pieces[ORDER], self._first_slot, frame.cells, frame.status)
            frame.cells[self._marks_slot + FIRST : self._marks_slot + MARKS] = pieces[FIRST:MARKS]
            loaded.is_in_flux = True
        taken = pieces[_PREDECESSOR], self._sources, self._first_slot
        _take_previous.run(cells, status, *taken, frame.cells, frame.status)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [_find_predecessors, _take_previous, gather_events]

    def describe(self) -> Iterable[tuple[str, int]]:
        return [("previous", len(self._sources))]


@Kernel
def _judge_windows(
    cut: Cells,
    ages: Ints,
    at: Ints,
    rows: Ints,
    groups: Groups,
    purged_before: int,
    purged: int,
    failures: Statuses,
) -> tuple[bool, bool]:
    """For the windows after one cut, by their oldest age: whether all are known, and whether any is not ready."""
    worst = VALID
    for number in range(len(groups) - 1):
        low, high = positions_of(groups, number)
        for position in range(low, high):
            for window in range(len(ages)):
                edge = at[rows[position]] - ages[window]
                reach = max(edge, cut[position, _REACH])
                if reach < groups[number]["since"]:
                    return False, False
                failure = cut[position, _FAILURE] if cut[position, _FAILED_TIME] >= edge else VALID
                failures[window, position] = purged if reach < purged_before else failure
                worst = max(worst, signed(failures[window, position]))
    return True, worst > NULL


@Kernel
def _clip_ranks(cut: Cells, order: Ints, selected: Slots, filters: Cells, ranks: Ranks) -> None:
    """Each of `filters` is the range of its bounds, which stand newest first."""
    for position in range(len(ranks)):
        own = ranks[position]
        for bounds in filters:
            low, high = signed(own[bounds[1] - 1]), signed(own[bounds[0]])
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if order[selected[middle]] < cut[position, _START] else (low, middle)
            for bound in range(bounds[0], bounds[1]):
                own[bound] = max(signed(own[bound]), low)


#: The slots of some windows, and a status for each position, by which some of them are not ready.
Failures = tuple[Ints, Bytes]


class ClipWindows:
    """Applies to a scan's windows what its cuts have found."""

    def __init__(
        self, aggregations: Sequence[Aggregation], streams: Sequence[StreamParts], ages: Ints, filter_bounds: Cells
    ) -> None:
        """`streams`, `ages` and `filter_bounds` are by bound."""
        slots: dict[str | None, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        filters = defaultdict(set)
        for aggregation in aggregations:
            for slot, bound in enumerate(aggregation.far_bounds.tolist(), aggregation.first_slot):
                slots[_last_cut(streams[bound])][int(ages[bound])].append(slot)
                filters[_last_cut(streams[bound])].add(tuple(filter_bounds[bound].tolist()))
        self._windows = [(id, np.array([*by_age]), [*map(np.array, by_age.values())]) for id, by_age in slots.items()]
        self._filters = [(id, np.array(sorted(bounds))) for id, bounds in filters.items() if id is not None]

    def judge(self, loaded: EventSlice) -> list[Failures] | None:
        """None if some window needs events that were not read."""
        found: list[Failures] = []
        for cut_id, ages, slots in self._windows:
            failures = np.empty((len(ages), len(loaded.rows)), np.uint8)
            given = _cut_of(loaded, cut_id), ages, loaded.at, loaded.rows, loaded.groups
            are_known, any_failed = _judge_windows.run(*given, *loaded.purged, failures)
            if not are_known:
                return None
            found += zip(slots, failures, strict=True) if any_failed else ()
        return found

    def clip(self, loaded: EventSlice, order: Ints, selected: Slots, ranks: Ranks) -> None:
        for cut_id, filters in self._filters:
            _clip_ranks.run(loaded.cuts[cut_id], order, selected, filters, ranks)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [_judge_windows, _clip_ranks]
