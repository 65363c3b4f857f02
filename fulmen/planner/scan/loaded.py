"""One slice of a scan: some groups of requests, and their events in the frame of events.

A request's *position* is its place in the slice. The requests of one group are neighbours, in time order.

Where events have versions or are read by position, three slots of the frame mark each event. ORDER grows along the
events of a group, and stays with an event when the frame is reordered. The requests that see the event are those at the
positions from FIRST up to STOP. Most events are seen by every request whose windows could hold them, and have 0 and
NEVER there. The others are *in flux*.
"""

from typing import Any

import numpy as np

from fulmen.operators.jit import Cells, Ints, inline
from fulmen.operators.types import INT_MIN, VALID
from fulmen.planner.buffer import Buffer, Frame, Groups

ORDER, FIRST, STOP = range(3)
MARKS = 3
#: Later than any time or position, and yet safe to add a time to.
NEVER = 2**62


class EventSlice:
    #: Rows before this time may be gone, and a value that needs them gets this status.
    purged = INT_MIN, VALID

    # These are filled in as the events are loaded.
    scratch: Ints
    #: See `group_by_match`.
    matches: Ints = np.empty(0, np.int64)
    is_in_flux = False
    #: For each group of a source with versions, the times (after, until] at which a request sees the same events.
    validity: Cells | None = None

    def __init__(self, buffer: Buffer, requests: Frame, rows: Ints, at: Ints, groups: Groups) -> None:
        """`rows` has the row of `requests` for each position, and `at` has the time of each row."""
        self.buffer, self.requests, self.rows, self.at, self.groups = buffer, requests, rows, at, groups
        #: What each cut has found, by its ID. See `positions.py`.
        self.cuts: dict[str, Cells] = {}

    @property
    def times(self) -> Ints:
        """Of each position."""
        return self.at.take(self.rows)


@inline
def signed(number: Any) -> int:
    """A rank or a status as a plain int. In a kernel, a difference of unsigned numbers is unsigned."""
    return int(np.int64(number))


@inline
def events_of(groups: Groups, number: int) -> tuple[int, int]:
    base = groups[0]["first_event"]
    return groups[number]["first_event"] - base, groups[number + 1]["first_event"] - base


@inline
def positions_of(groups: Groups, number: int) -> tuple[int, int]:
    base = groups[0]["first_position"]
    return groups[number]["first_position"] - base, groups[number + 1]["first_position"] - base


@inline
def is_seen(marks: Cells, event: int, position: int) -> bool:
    return bool((marks[FIRST, event] <= position) & (position < marks[STOP, event]))
