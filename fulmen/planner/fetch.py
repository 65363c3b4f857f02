"""The step that reads: all lookups of one depth go to the reader in one call, each distinct key once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fulmen.errors import StorageError
from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Cells, Ints, Kernel, Statuses
from fulmen.operators.node import Node
from fulmen.operators.streams import StreamParts
from fulmen.operators.types import INT_MAX, INT_MIN, VALID
from fulmen.planner.buffer import Buffer, Frame
from fulmen.planner.chunks import KeyParts, key_parts, number_keys
from fulmen.planner.config import index_of
from fulmen.planner.layout import locate
from fulmen.planner.reader import Fetch, History, Index, Unavailable
from fulmen.planner.steps import SlotMap

NO_HISTORY = History(locate([]), np.zeros((0, 2), np.int64), 0)


@dataclass
class TimeRange:
    """How far the windows of a lookup go from the request's time, in microseconds."""

    longest: int = 0
    #: The longest of those that need the rows themselves, and cannot work from tiles.
    by_rows: int = 0
    #: The same in a batch, where tiles cannot stand in for rows that its requests see differently.
    by_rows_in_batch: int = 0
    #: How many of the last rows before the request are likely needed, however old they are.
    last_rows: int = 0
    #: Only the windows of a label reach past the request's time.
    ahead: int = 0

    def cover(self, stream: StreamParts, by_rows: bool) -> None:
        if stream.oldest > self.longest:
            self.longest = stream.oldest
        if by_rows and stream.oldest > self.by_rows:
            self.by_rows = stream.oldest
        if -stream.newest > self.ahead:
            self.ahead = -stream.newest


class _FetchedLookup(NamedTuple):
    id: str
    by: Index
    parts: KeyParts
    #: Receives the number of each row's key among the keys fetched.
    slot: int
    reach: TimeRange
    is_table: bool
    per_candidate: bool


@Kernel
def _time_ranges(
    cells: Cells, status: Statuses, slot: int, back: int, ahead: int, key_count: int, ranges: Ints
) -> None:
    """Writes every key's `since`, then every key's `until`."""
    for key in range(key_count):
        ranges[key], ranges[key_count + key] = INT_MAX, INT_MIN
    for row in range(cells.shape[1]):
        if status[slot, row] == VALID:
            key, time = cells[slot, row], cells[TIME_SLOT, row]
            ranges[key] = min(ranges[key], time - back)
            ranges[key_count + key] = max(ranges[key_count + key], time + ahead)


class FetchStep:
    """Works on the frame of the requests and that of the candidates at once. `slots` is by `Node.per_candidate`."""

    def __init__(self, lookups: Sequence[Node], reach: Mapping[str, TimeRange], slots: Sequence[SlotMap]) -> None:
        self._lookups = []
        for node in lookups:
            frame_slots, is_table = slots[node.per_candidate], node.params["kind"] == "table"
            parts = key_parts([frame_slots[part.id] for part in node.inputs], [part.type for part in node.inputs])
            time_range = TimeRange() if is_table else reach[node.id]
            self._lookups.append(
                _FetchedLookup(
                    node.id, index_of(node), parts, frame_slots.add([node]), time_range, is_table, node.per_candidate
                )
            )

    def run(self, frame: Frame, buffer: Buffer) -> None:
        fetches, asked = [], []
        for lookup in self._lookups:
            frame = buffer.candidates if lookup.per_candidate else buffer.requests
            buffer.histories[lookup.id] = NO_HISTORY
            if fetch := _fetch_for(lookup, frame, buffer):
                fetches.append(fetch)
                asked.append((lookup, frame))
        if not fetches:
            return
        try:
            answers = buffer.reader.read(fetches)
        except StorageError as error:
            answers = [Unavailable(str(error))] * len(fetches)
        for (lookup, frame), answer in zip(asked, answers, strict=True):
            if isinstance(answer, Unavailable):
                status = frame.status[lookup.slot]
                status[status == VALID] = buffer.status_for(answer.cause)
            else:
                buffer.histories[lookup.id] = answer

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [number_keys, _time_ranges]

    def describe(self) -> Iterable[tuple[str, int]]:
        indexes = sorted({lookup.by for lookup in self._lookups})
        return [("fetch " + ", ".join(f"{source}[{', '.join(key)}]" for source, key in indexes), len(self._lookups))]


def _fetch_for(lookup: _FetchedLookup, frame: Frame, buffer: Buffer) -> Fetch | None:
    buffer.keys.forget_after(0)
    buffer.keys.fill(number_keys.run, buffer.strings.pool, frame.cells, frame.status, lookup.parts, lookup.slot)
    keys, reach = buffer.keys.to_list(), lookup.reach
    # Even with no key, a label has to know how far the source has come.
    if not keys and not reach.ahead:
        return None
    is_batch = buffer.requests.cells.shape[1] > 1
    count, at = len(keys), buffer.at
    span = reach.longest - max(reach.by_rows, reach.by_rows_in_batch if is_batch else 0)
    if at is None:
        ranges = buffer.scratch.at_least(2 * count)
        _time_ranges.run(frame.cells, frame.status, lookup.slot, reach.longest, reach.ahead, count, ranges)
        since, until = ranges[:count].tolist(), ranges[count : 2 * count].tolist()
    else:
        since, until = [at - reach.longest] * count, [at + reach.ahead] * count
    # A batch of many times is quicker to compute from the rows.
    may_use_tiles = span > 0 and not reach.ahead and not is_batch
    return Fetch(
        lookup.by, keys, since, until, lookup.is_table, until[0] - reach.by_rows if may_use_tiles else None, span
    )
