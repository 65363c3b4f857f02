"""Finds the requests of a batch that can share their events.

Requests share when they have the same key, and the same values for everything of theirs that a filter or a row
expression reads. Such a group's events are read, computed on and filtered once.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fulmen.operators.jit import Cells, Ints, Kernel, Slots, Statuses, inline
from fulmen.operators.status import NULL, VALID
from fulmen.operators.windows import TIME_SLOT
from fulmen.planner.buffer import Frame, Groups
from fulmen.planner.chunks.decode import count_events

_ONLY_ROW = np.zeros(1, np.int64)


def sort_rows(frame: Frame, shared: Slots) -> Ints:
    """The frame's rows, those of one group together and in time order."""
    if frame.cells.shape[1] == 1:
        return _ONLY_ROW
    return np.lexsort((frame.cells[TIME_SLOT], *frame.cells[shared], *frame.status[shared]))


@inline
def _agree(cells: Cells, status: Statuses, shared: Slots, row: int, other: int) -> bool:
    differences = 0
    for slot in shared:
        differences += cells[slot, row] != cells[slot, other] or status[slot, row] != status[slot, other]
    return differences == 0


@Kernel
def form_groups(
    cells: Cells,
    status: Statuses,
    rows: Ints,
    shared: Slots,
    ages: Ints,
    chunks: Ints,
    spans: Cells,
    watermark: int,
    groups: Groups,
    scratch: Ints,
) -> tuple[int, int, bool]:
    """Returns the number of groups, the number of their events, and whether any shared value has failed.

    `shared` starts with the lookup's slot. `ages` are the edges of all windows, in ascending order.
    """
    count, failed = 0, False
    for position in range(len(rows)):
        row = rows[position]
        since = cells[TIME_SLOT, row] - ages[-1]
        # After a gap longer than every window there is nothing to share, and the events in it need not be read.
        if (
            not count
            or since > groups[count - 1]["until"]
            or not _agree(cells, status, shared, row, rows[position - 1])
        ):
            group = groups[count]
            count += 1
            group["since"], group["first_position"], group["start"], group["stop"] = since, position, 0, 0
            if status[shared[0], row] == VALID:
                key = cells[shared[0], row]
                group["start"], group["stop"] = spans[key, 0], spans[key, 1]
            for slot in shared:
                failed |= status[slot, row] > NULL
        groups[count - 1]["until"] = cells[TIME_SLOT, row] - ages[0]
    groups[count]["first_position"] = len(rows)
    return count, count_events(chunks, groups[: count + 1], watermark, scratch), failed


def slices(groups: Groups, most_events: int) -> Iterator[tuple[Groups, int, Sequence[int]]]:
    """Runs of groups with at most so many events, or of one group: each with its event count and its positions."""
    events, positions = groups["first_event"].copy(), groups["first_position"]
    start = 0
    while start < len(groups) - 1:
        stop = max(start + 1, int(events.searchsorted(events[start] + most_events, "right")) - 1)
        yield groups[start : stop + 1], int(events[stop] - events[start]), (positions[start], positions[stop])
        start = stop


@Kernel
def spread_values(
    requests: Cells,
    request_status: Statuses,
    rows: Ints,
    groups: Groups,
    sources: Slots,
    first_slot: int,
    cells: Cells,
    status: Statuses,
) -> None:
    """Repeats each group's own values beside its events."""
    for number in range(len(groups) - 1):
        row = rows[groups[number]["first_position"] - groups[0]["first_position"]]
        start = groups[number]["first_event"] - groups[0]["first_event"]
        stop = groups[number + 1]["first_event"] - groups[0]["first_event"]
        for offset in range(len(sources)):
            for event in range(start, stop):
                cells[first_slot + offset, event] = requests[sources[offset], row]
                status[first_slot + offset, event] = request_status[sources[offset], row]
