"""`where(column=value)` for a value of the request: one grouping of the events, and a gather for each request."""

from fulmen.operators.jit import Bytes, Cells, Ints, Kernel, Statuses, inline
from fulmen.operators.status import VALID
from fulmen.operators.text import mix
from fulmen.planner.buffer import Groups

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
