"""One slice of a scan: some groups of requests, and their events in the frame of events.

A request's *position* is its place in the slice. The requests of one group are neighbours, in time order.

Where events have versions or are read by position, three slots of the frame mark each event. ORDER grows along the
events of a group, and stays with an event when the frame is reordered. The requests that see the event are those at the
positions from FIRST up to STOP. Most events are seen by every request whose windows could hold them, and have 0 and
NEVER there. The others are *in flux*.
"""

from dataclasses import dataclass, field

import numpy as np

from fulmen.operators.jit import Cells, Ints, inline
from fulmen.operators.types import INT_MIN, VALID
from fulmen.planner.buffer import Buffer, Frame, Groups

ORDER, FIRST, STOP = range(3)
MARKS = 3
#: Later than any time or position, and yet safe to add a time to.
NEVER = 2**62

NO_MATCHES = np.empty(0, np.int64)


@dataclass(slots=True)
class EventSlice:
    buffer: Buffer
    #: The frame of the requests, and its row for each position.
    requests: Frame
    rows: Ints
    #: The time of each row of that frame.
    at: Ints
    groups: Groups
    #: Rows before this time may be gone, and a value that needs them gets this status.
    purged: tuple[int, int] = (INT_MIN, VALID)

    # The rest is filled in as the events are loaded.
    scratch: Ints = field(init=False)
    #: See `group_by_match`.
    matches: Ints = field(default_factory=lambda: NO_MATCHES)
    is_in_flux: bool = False
    #: For each group of a source with versions, the times (after, until] at which a request sees the same events.
    validity: Cells | None = None
    #: What each cut has found, by its ID. See `positions.py`.
    cuts: dict[str, Cells] = field(default_factory=dict)

    @property
    def times(self) -> Ints:
        """Of each position."""
        return self.at.take(self.rows)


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
