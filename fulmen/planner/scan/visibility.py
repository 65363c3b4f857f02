"""Which events a request sees, in a source with `available_at` or `updated_at`.

An event is visible for an interval of time, and so to an interval of its group's positions (see `loaded.py`).

1. `Visibility` finds those intervals as the events are read, and drops the events that no request sees. If none is left
   in flux, as is always so for one request, the scan goes on as for any other source.
2. Otherwise the events are still filtered only once. In a backfill, long windows then slide: see `slides.py`.
3. For all other windows, `visible_lists` copies out the events that each request sees, for the usual kernels to walk.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fulmen.operators.aggregator import TIME_SLOT, Reads
from fulmen.operators.jit import Cells, Ints, Kernel, Ranks, Slots, Statuses, inline
from fulmen.operators.node import Params
from fulmen.operators.scalar import count_below
from fulmen.operators.types import VALID, DType
from fulmen.planner.buffer import Groups
from fulmen.planner.chunks import read_events
from fulmen.planner.layout import SUPERSEDED, StoredColumns, stored_columns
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
from fulmen.planner.scan.windows import Aggregation
from fulmen.planner.tape import HistoryView, Recorder, Register, View

# The columns that decide when an event is visible, as they stand after the others. A source may lack the last.
_UPDATED, _SUPERSEDED, _AVAILABLE = range(3)

#: The lists of visible events are made this many entries at a time, which fit the processor's cache.
_LISTED_AT_ONCE = 1 << 16


@inline
def _interval(cells: Cells, status: Statuses, slot: int, event: int) -> tuple[int, int]:
    """Requests see the event after the first of these times, and up to the second."""
    # A row that was stored before its source had versions has no `updated_at`.
    begins = cells[slot + _UPDATED, event] if status[slot + _UPDATED, event] == VALID else -NEVER
    ends = cells[slot + _SUPERSEDED, event] if status[slot + _SUPERSEDED, event] == VALID else NEVER
    if slot + _AVAILABLE < len(cells):
        is_known = status[slot + _AVAILABLE, event] == VALID
        begins = max(begins, cells[slot + _AVAILABLE, event] if is_known else NEVER)
    return begins, ends


@Kernel
def _keep_visible(cells: Cells, status: Statuses, slot: int, at: int, groups: Groups, kept: Ints) -> int:
    """For one request: turns the frame, in its own memory, into one of the visible events. Returns their number."""
    count, events = 0, cells.shape[1]
    for event in range(events):
        begins, ends = _interval(cells, status, slot, event)
        kept[count] = event
        count += (begins < at) & (ends >= at)
    words, states = cells.flat, status.flat
    for column in range(slot if count < events else 0):
        for event in range(count):
            source, target = column * events + kept[event], column * count + event
            words[target], states[target] = words[source], states[source]
    groups[1]["first_event"] = groups[0]["first_event"] + count
    return count


@Kernel
def _mark_visible(
    cells: Cells, status: Statuses, slot: int, longest: int, times: Ints, groups: Groups, marks: Cells, validity: Cells
) -> tuple[int, bool]:
    """Marks the events that some request sees, and makes the groups count only those.

    Returns their number, and whether any is in flux. Their ORDER is their place in `cells`.
    """
    count, is_in_flux, (start, _), base = 0, False, events_of(groups, 0), groups[0]["first_event"]
    for number in range(len(groups) - 1):
        stop, (low, high) = groups[number + 1]["first_event"] - base, positions_of(groups, number)
        groups[number]["first_event"] = count
        own, earliest, after, until = times[low:high], 0, -NEVER, NEVER
        latest = own[-1]
        for event in range(start, stop):
            time = cells[TIME_SLOT, event]
            while own[earliest] <= time and earliest < len(own) - 1:
                earliest += 1
            begins, ends = _interval(cells, status, slot, event)
            for bound in (begins, ends):
                after, until = (
                    max(after, bound if bound < latest else after),
                    min(until, bound if bound >= latest else until),
                )
            first, end = 0, NEVER
            if begins >= own[earliest] or ends < latest:
                if begins >= min(latest, time + longest) or ends < own[earliest]:
                    continue
                if begins >= own[earliest]:
                    first = low + count_below(own, begins + 1)
                if ends < min(latest, time + longest):
                    end = low + count_below(own, ends + 1)
                if first >= end:
                    continue
                is_in_flux |= first > 0 or end < NEVER
            marks[ORDER, count], marks[FIRST, count], marks[STOP, count] = event, first, end
            count += 1
        validity[number, 0], validity[number, 1], start = after, until, stop
    groups[-1]["first_event"] = count
    return count, is_in_flux


class Visibility:
    """Fills a frame with the visible events: their times and columns, and from `marks_slot` on their marks."""

    def __init__(self, lookup_params: Params, columns: StoredColumns, marks_slot: int) -> None:
        # A column that a chunk lacks is read as null.
        names = [lookup_params.get("updated_at", SUPERSEDED + "_never"), SUPERSEDED]
        names += [lookup_params["available_at"]] if "available_at" in lookup_params else []
        bounds = stored_columns([(name, DType.DATETIME) for name in names], marks_slot)
        self._columns = np.array([*columns.tolist(), *bounds.tolist()], columns.dtype)
        self._marks_slot, self.column_count = marks_slot, len(names)

    def load(self, loaded: EventSlice, chunks: Ints, watermark: int, events: int, longest: int, slots: int) -> None:
        """A change that comes more than `longest` after an event's time matters to no window."""
        buffer, slot, groups = loaded.buffer, self._marks_slot, loaded.groups
        shape = slot + self.column_count, events
        cells, status, marks = np.empty(shape, np.int64), np.empty(shape, np.uint8), np.empty((MARKS, events), np.int64)
        buffer.strings.fill(read_events.run, chunks, groups, watermark, self._columns, cells, status, loaded.scratch)
        loaded.validity = np.empty((len(groups) - 1, 2), np.int64)
        count, loaded.is_in_flux = _mark_visible.run(
            cells, status, slot, longest, loaded.times, groups, marks, loaded.validity
        )
        if len(loaded.rows) == 1:
            # A tape reads all events into this frame, and finds room for them the next time.
            buffer.events.resize(slots, events)
        buffer.events.resize(slots, count)
        gather_events.run(cells, status, marks[ORDER], slot, buffer.events.cells, buffer.events.status)
        buffer.events.cells[slot : slot + MARKS] = marks[:, :count]

    def record(self, tape: Recorder, history: HistoryView, groups: View, events: Register, scratch: View) -> Register:
        """As `load` for one request, whose events need no marks. Returns their number."""
        frame = tape.events(self._marks_slot + self.column_count, events)
        tape.call(read_events, tape.strings, history.chunks, groups, history.watermark, self._columns, frame, scratch)
        return tape.call(_keep_visible, frame, self._marks_slot, tape.at, groups, scratch)[0]

    def kernels(self) -> list[Kernel[Any]]:
        return [_keep_visible, _mark_visible, gather_events, _list_visible]


@Kernel
def gather_events(old: Cells, old_status: Statuses, sources: Ints, slots: int, cells: Cells, status: Statuses) -> None:
    """Fills the first slots of each event from its source in another frame."""
    for slot in range(slots):
        for event in range(cells.shape[1]):
            source = np.uint64(sources[event])
            cells[slot, event], status[slot, event] = old[slot, source], old_status[slot, source]


# What one nest needs listed: its filter's bounds, its own near and far bound, and how many of the newest it reads.
_FIRST_BOUND, _STOP_BOUND, _NEAR, _FAR, _LIMIT = range(5)


@Kernel
def _list_visible(
    marks: Cells, selected: Slots, ranks: Ranks, needs: Cells, start: int, listed: Slots, new_ranks: Ranks
) -> int:
    """Lists for the positions from `start` on, and returns the first that did not fit. `needs` is sorted by filter."""
    end = 0
    for position in range(start, len(ranks)):
        own, oldest, newest = ranks[position], NEVER, 0
        for number in range(len(needs)):
            need = needs[number]
            far, rank, left = signed(own[need[_FAR]]), signed(own[need[_NEAR]]), need[_LIMIT]
            newest = max(newest, rank)
            if left >= rank - far:
                rank = far
            while rank > far and left:
                rank -= 1
                left -= is_seen(marks, selected[rank], position)
            oldest = min(oldest, rank)
            if number + 1 < len(needs) and needs[number + 1, _FIRST_BOUND] == need[_FIRST_BOUND]:
                continue
            if end + newest - oldest >= len(listed):
                return position
            for bound in range(need[_STOP_BOUND] - 1, need[_FIRST_BOUND] - 1, -1):
                while oldest < min(signed(own[bound]), newest):
                    event = selected[np.uint64(oldest)]
                    listed[np.uint64(end)] = event
                    end += is_seen(marks, event, position)
                    oldest += 1
                new_ranks[position, bound] = end
            oldest, newest = NEVER, 0
    return len(ranks)


def visible_lists(
    marks: Cells, selected: Slots, ranks: Ranks, aggregations: Sequence[Aggregation], filter_bounds: Cells
) -> Iterator[tuple[slice, Slots, Ranks]]:
    """Some positions at a time, with a `selected` and `ranks` for the aggregations that hold only what each one sees.

    `filter_bounds` has, for each bound, the range of its filter's bounds.
    """
    tables = []
    for aggregation in aggregations:
        nests, reads = aggregation.nests, aggregation.signature.aggregator.reads
        limit = (
            nests["param"] if reads is Reads.NEWEST_N else np.full(len(nests), 1 if reads is Reads.NEWEST else NEVER)
        )
        near, far = nests["near_bound"], aggregation.far_bounds[nests["stop"] - 1]
        tables.append(np.column_stack([filter_bounds[near], near, far, limit]))
    if not tables:
        return
    needs = np.concatenate(tables)
    needs = needs[np.argsort(needs[:, _FIRST_BOUND])]
    start, listed, new_ranks = 0, np.empty(_LISTED_AT_ONCE, np.uint32), np.zeros_like(ranks)
    while start < len(ranks):
        stop = _list_visible.run(marks, selected, ranks, needs, start, listed, new_ranks)
        if stop == start:
            listed = np.empty(4 * len(listed), np.uint32)
            continue
        yield slice(start, stop), listed, new_ranks[start:stop]
        start = stop
