"""Decides how far back a scan by position reads, since that is known only once the events have been seen.

It reads what the windows are known to hold, and a guessed number of events before that, its *depth*. If some window
then turns out to need more (see `positions.py`), the scan tries again with a greater depth. The tries grow fast enough
that the last one costs about as much as all of them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fulmen.errors import StorageError
from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Bytes, Cells, FrozenInts, Ints, Kernel, Slots, Statuses, inline
from fulmen.operators.scalar import count_below
from fulmen.operators.streams import SINCE, parts_of
from fulmen.operators.types import VALID
from fulmen.planner.buffer import Buffer, Frame, Groups
from fulmen.planner.chunks import chunk_at, count_events, times_of
from fulmen.planner.layout import Located, locate
from fulmen.planner.reader import History
from fulmen.planner.scan.events import group_rows
from fulmen.planner.scan.inputs import Inputs
from fulmen.planner.steps import SlotMap

#: Each try reads so many times as far as the last.
GROWTH = 8
#: A group of many requests reads this much further for each, since a second try would cost them all.
_DEPTH_FOR_A_ROW = 16
#: A guess at the rows in a chunk of a long history.
_ROWS_IN_A_CHUNK = 1024


@inline
def _times_at(address: int) -> FrozenInts:
    return times_of(chunk_at(address))


@inline
def _chunks_before(chunks: Ints, low: int, high: int, time: int) -> int:
    """The end of those among `chunks[low:high]` that hold a row before this time."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if _times_at(chunks[middle])[0] < time else (low, middle)
    return low


@Kernel
def _form_short_groups(
    cells: Cells,
    status: Statuses,
    rows: Ints,
    shared: Slots,
    ages: Ints,
    chunks: Ints,
    spans: Cells,
    watermark: int,
    groups: Groups,
    wanted: Ints,
    depth: int,
    is_partial: Bytes,
) -> tuple[int, int, bool]:
    """As `form_groups`, but a group starts `depth` events before the earliest time that one of its rows has `wanted`.

    A key that `is_partial` has older chunks than those given.
    """
    count, failed = group_rows(cells, status, rows, shared, ages, spans, groups)
    for number in range(count):
        group = groups[number]
        own = rows[group["first_position"] : groups[number + 1]["first_position"]]
        time, left = group["until"], depth + _DEPTH_FOR_A_ROW * (len(own) - 1)
        for row in own:
            time = min(time, wanted[row])
        low, stop = group["start"], _chunks_before(chunks, group["start"], group["stop"], group["until"])
        if status[shared[0], own[0]] == VALID and is_partial[cells[shared[0], own[0]]]:
            # An older chunk may end with rows of the same time as the first row given.
            group["since"] = max(group["since"], _times_at(chunks[low])[0] + 1 if low < stop else group["until"])
        for chunk in range(_chunks_before(chunks, low, stop, time) - 1, low - 1, -1):
            times = _times_at(chunks[chunk])
            older = count_below(times, time)
            if older >= left or times[0] < group["since"]:
                group["since"] = max(group["since"], times[max(0, older - left)])
                break
            left -= older
        group["start"], group["stop"] = max(low, _chunks_before(chunks, low, stop, group["since"]) - 1), stop
    return count, count_events(chunks, groups[: count + 1], watermark), failed


class LookBack:
    def __init__(self, inputs: Sequence[Inputs], shared: Slots, slots: SlotMap) -> None:
        streams = [stream for own in inputs for stream in (own.stream, *own.earlier)]
        streams += [parts_of(cut.inputs[0]) for own in inputs for cut in own.cuts]
        longest = max(stream.oldest for own in inputs for stream in (own.stream, *own.earlier))
        self._shared, self._ages = shared, np.array([min(stream.newest for stream in streams), longest])
        self.first_depth = max(1, *(own.last_rows for own in inputs))
        #: Windows are known to hold the events of this age, and those from the times in these slots on.
        self._known_age = max(own.stream.newest if own.stream.cuts else own.stream.oldest for own in inputs)
        by_time = (own.stream.cuts for own in inputs if all(cut.op is SINCE for cut in own.stream.cuts))
        self._since_slots = sorted({slots[cuts[-1].inputs[1].id] for cuts in by_time if cuts})

    def wanted(self, frame: Frame) -> Ints:
        """For each row, a time from which on all events are needed."""
        wanted: Ints = frame.cells[TIME_SLOT] - self._known_age
        for slot in self._since_slots:
            np.minimum(wanted, frame.cells[slot], out=wanted, where=frame.status[slot] == VALID)
        return wanted

    def form_groups(
        self, frame: Frame, buffer: Buffer, history: History, rows: Ints, wanted: Ints, depth: int, is_partial: Bytes
    ) -> tuple[Groups, int, bool]:
        """The groups, the number of their events, and whether any shared value has failed."""
        groups = buffer.groups.at_least(len(rows) + 1)
        stored = history.chunks.addresses, history.spans, history.watermark
        count, events, failed = _form_short_groups.run(
            frame.cells,
            frame.status,
            rows,
            self._shared,
            self._ages,
            *stored,
            groups,
            wanted,
            depth,
            is_partial,
        )
        return groups[: count + 1], events, failed

    def deepened(
        self, frame: Frame, buffer: Buffer, history: History, rows: Ints, wanted: Ints, depth: int, is_partial: Bytes
    ) -> History:
        """With the chunks that these rows need of the keys that have an outline. It updates `is_partial`."""
        keys, key_status = frame.cells[self._shared[0]], frame.status[self._shared[0]]
        spans, located = history.spans.copy(), [history.chunks]
        end = len(history.chunks.addresses)
        for key, outline in history.outlines.items():
            own = rows[(keys[rows] == key) & (key_status[rows] == VALID)]
            if not len(own) or not is_partial[key]:
                continue
            stop = int(outline.first_times.searchsorted(frame.cells[TIME_SLOT, own].max() - self._ages[0]))
            start = min(stop, int(outline.last_times.searchsorted(wanted[own].min())))
            oldest = int(outline.last_times.searchsorted(frame.cells[TIME_SLOT, own].min() - self._ages[1]))
            start = max(start - 1 - depth // _ROWS_IN_A_CHUNK, min(stop, oldest))
            if buffer.meter:
                buffer.meter.add_work((stop - start) * _ROWS_IN_A_CHUNK)
            try:
                located.append(locate(outline.read(range(start, stop))))
            except StorageError as error:
                key_status[own] = buffer.status_for(str(error))
                continue
            spans[key], is_partial[key] = (end, end + stop - start), start > oldest
            end += stop - start
        chunks = Located(np.concatenate([some.addresses for some in located]), located)
        return history._replace(chunks=chunks, spans=spans)

    def kernels(self) -> list[Kernel[Any]]:
        return [_form_short_groups]
