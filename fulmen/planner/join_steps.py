"""The steps of a join, which `joins.py` plans.

1. `ListKeys` is a scan that computes no aggregate. It lists the *parts* of each event that a window keeps: its key, its
   `as_of` time, and the request's values that the joined aggregates read.
2. `FormRows` makes a frame with a row for each distinct *record*: some parts, and the time that they are joined at.
3. The frame's lookup is fetched with all others of its depth, and ordinary steps compute the joined values.
4. `ReadJoined` is a row expression. It finds each event's record in the frame, and copies the values from there.

Each request joins at its own time, so in a batch no two requests could share their events. But a joined value mostly
holds for a long interval. So `FormRows` joins the whole batch at its earliest time. After the fetch, `SplitAtChanges`
moves a request to a later time only where a row that it needs has changed. A scan groups requests by that time.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fulmen.operators.aggregator import TIME_SLOT, Reads
from fulmen.operators.elementwise import UDF
from fulmen.operators.jit import Cells, Ints, Kernel, Ranks, Slots, Statuses, inline
from fulmen.operators.joins import stays_in_scope, time_of
from fulmen.operators.machine import add_checked
from fulmen.operators.node import Node, in_order
from fulmen.operators.scalar import count_below
from fulmen.operators.streams import lookup_of
from fulmen.operators.types import INT_MAX, INT_MIN, NULL, VALID, DType
from fulmen.operators.values import mix
from fulmen.planner.buffer import GROUP, REQUESTS, Buffer, Frame
from fulmen.planner.chunks import measure_groups, read_events
from fulmen.planner.layout import MAX_CHUNK_ROWS, SUPERSEDED, stored_columns
from fulmen.planner.reader import History
from fulmen.planner.scan.inputs import Inputs
from fulmen.planner.scan.step import Scan
from fulmen.planner.steps import Constants, SlotMap, Step

# A record has a cell and a status for each part, and then its time. A listed event has the same parts, and then the
# first and the last position whose windows keep it.
_WORDS_OF_A_PART = 2
_NO_ROW = -1
#: The time at which to join when every event has an earlier one of its own.
_LATEST = INT_MAX
_UNSTEADY_KEY = "a UDF in the key of a join failed, or gave two results for one event"

# In the units of the work meter: finding a record, and reading one key from the store.
_WORK_OF_A_RECORD = 8
_WORK_OF_A_KEY = 200
#: What Python's objects for one key of a fetch take.
_BYTES_OF_A_KEY = 200


class BatchTooLargeError(Exception):
    """The joins of a batch need more than `Buffer.max_join_bytes`. Fewer requests at once will fit."""


@dataclass(eq=False)
class Join:
    """One lookup, joined to the events of another, or made by the requests themselves at another time."""

    #: The number of its frame.
    number: int
    stage: int
    #: As the feature has it, and as it runs on the join's frame.
    original: Node
    lookup: Node
    #: The lookup's inputs and then the request's values, and the fields that hold them in the join's frame.
    parts: Sequence[Node]
    fields: Sequence[Node]
    #: The time of each request, and the time at which the request is joined. Both are in the frame `home`.
    now: Node
    joined_at: Node
    home: int
    #: Whether `as_of` is the time of the event, which is before that of any request that sees it.
    is_at_event: bool
    #: How long after its own time a row may change the joined values. None if they also change between such moments.
    ages: set[int] | None
    #: The aggregates that list its keys.
    listings: list[Node] = field(default_factory=list)
    slots: SlotMap = field(default_factory=SlotMap)

    @property
    def shares_times(self) -> bool:
        """Whether the requests of a batch may be joined at earlier times than their own."""
        if self.ages is None or self.is_at_event or self.home != REQUESTS or not self.listings:
            return False
        return not any(listing.per_candidate for listing in self.listings)

    @property
    def time_part(self) -> int:
        """The place of the `as_of` time among the parts, or -1."""
        return len(self.original.inputs) - 1 if time_of(self.original) else -1

    @property
    def label(self) -> str:
        return f"join {self.original.params['source']}"


@Kernel
def _list_events(
    cells: Cells,
    status: Statuses,
    parts: Slots,
    selected: Slots,
    ranks: Ranks,
    windows: Cells,
    first_position: int,
    firsts: Ints,
    lasts: Ints,
    listed: Cells,
) -> int:
    """Returns the number of events listed. A window is its near and far bound, and how many oldest or newest it reads.

    From one position to the next, only the events that enter or leave a window are visited.
    """
    for event in range(len(firsts)):
        firsts[event], lasts[event] = INT_MAX, _NO_ROW
    for window in windows:
        old_far = old_near = np.int64(0)
        for position in range(len(ranks) + 1):
            far = near = np.int64(0)
            if position < len(ranks):
                far, near = np.int64(ranks[position, window[1]]), np.int64(ranks[position, window[0]])
                near = far + max(0, min(near - far, window[2]))
                far = max(far, near - window[3])
            for start, stop in ((far, min(near, old_far)), (max(far, old_near), near)):
                for rank in range(start, stop):
                    firsts[selected[rank]] = min(firsts[selected[rank]], position)
            for start, stop in ((old_far, min(old_near, far)), (max(old_far, near), old_near)):
                for rank in range(start, stop):
                    lasts[selected[rank]] = max(lasts[selected[rank]], position - 1)
            old_far, old_near = far, near
    count = 0
    for event in range(len(firsts)):
        if lasts[event] != _NO_ROW:
            _write_parts(cells, status, parts, event, listed[count])
            listed[count, -2], listed[count, -1] = first_position + firsts[event], first_position + lasts[event]
            count += 1
    return count


@inline
def _write_parts(cells: Cells, status: Statuses, parts: Slots, row: int, words: Ints) -> None:
    for number in range(len(parts)):
        words[_WORDS_OF_A_PART * number] = cells[parts[number], row]
        words[_WORDS_OF_A_PART * number + 1] = status[parts[number], row]


class ListKeys(Scan):
    """Its aggregates all take the parts of one join. Of each, only its window and `Aggregator.reads` matter."""

    def __init__(self, aggregates: Sequence[tuple[Node, Inputs]], slots: SlotMap, constants: Constants) -> None:
        super().__init__(aggregates, slots, constants)
        self._join: Join = aggregates[0][0].params["join"]
        self._parts = np.array([self.events.slots[part.id] for part in self._join.parts], np.uint32)
        windows = []
        for aggregation in self._aggregations:
            reads = aggregation.signature.aggregator.reads
            for nest, far in zip(aggregation.by_window, aggregation.far_bounds.tolist(), strict=True):
                newest = nest["param"] if reads is Reads.NEWEST_N else 1 if reads is Reads.NEWEST else INT_MAX
                windows.append((nest["near_bound"], far, 1 if reads is Reads.OLDEST else INT_MAX, newest))
        self._windows, self._passes = np.array(windows, np.int64), []

    def compute(self, frame: Frame, buffer: Buffer, rows: Ints, selected: Slots, ranks: Ranks, *_: Any) -> None:
        events, joined = buffer.events, buffer.join_frame(self._join.number)
        count = events.cells.shape[1]
        spans = np.empty((2, count), np.int64)
        listed = np.empty((count, _WORDS_OF_A_PART * len(self._parts) + 2), np.int64)
        given = events.cells, events.status, self._parts, selected, ranks, self._windows, joined.position_count
        kept = _list_events.run(*given, spans[0], spans[1], listed)
        joined.listed.append(listed[:kept] if 2 * kept > count else listed[:kept].copy())
        joined.positions.append(buffer.requests_of(frame, rows))
        joined.position_count += len(rows)
        _reserve(buffer, listed[:kept].nbytes)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [*super().kernels(), _list_events]

    def describe(self) -> Iterable[tuple[str, int]]:
        return [(f"{self._join.label}: list the keys of windows", len(self._windows))]


def _reserve(buffer: Buffer, nbytes: int) -> None:
    if buffer.max_join_bytes is not None and buffer.requests.cells.shape[1] > 1:
        buffer.max_join_bytes -= nbytes
        if buffer.max_join_bytes < 0:
            raise BatchTooLargeError


@Kernel
def _count_records(listed: Cells, times: Ints, run_ends: Ints, runs: Ints) -> int:
    """Equal times of neighbouring positions form a run. An event has a record for each run that keeps it."""
    for position in range(len(times) - 1, -1, -1):
        ends_run = position == len(times) - 1 or times[position] != times[position + 1]
        run_ends[position] = position + 1 if ends_run else run_ends[position + 1]
        runs[position] = (0 if position == len(times) - 1 else runs[position + 1]) + ends_run
    count = 0
    for event in listed:
        count += runs[event[-2]] - runs[event[-1]] + 1
    return count


@inline
def _find_record(records: Cells, buckets: Ints, parts: Ints, time: int) -> int:
    """The bucket that holds the record's row, or else the empty one where it belongs."""
    size, state = records.shape[1] - 1, time
    for word in range(0, size, _WORDS_OF_A_PART):
        state = mix(add_checked(mix(state), parts[word])[0])
    bucket = state & (len(buckets) - 1)
    while buckets[bucket] != _NO_ROW:
        row = buckets[bucket]
        differences = int(records[row, size] != time)
        for word in range(size):
            differences += records[row, word] != parts[word]
        if not differences:
            break
        bucket = (bucket + 1) & (len(buckets) - 1)
    return bucket


@Kernel
def _number_records(
    listed: Cells, times: Ints, run_ends: Ints, buckets: Ints, records: Cells, rows: Ints, events: Ints
) -> int:
    """Returns how many are distinct. Also gives each event the row of its last record, and each row an event."""
    for bucket in range(len(buckets)):
        buckets[bucket] = _NO_ROW
    count = 0
    for number in range(len(listed)):
        event = listed[number]
        position = event[-2]
        while position <= event[-1]:
            bucket = _find_record(records, buckets, event, times[position])
            if buckets[bucket] == _NO_ROW:
                for word in range(records.shape[1] - 1):
                    records[count, word] = event[word]
                records[count, -1], buckets[bucket], events[count] = times[position], count, number
                count += 1
            rows[number], position = buckets[bucket], run_ends[position]
    return count


@Kernel
def _fill_frame(records: Cells, time_part: int, first_slot: int, cells: Cells, status: Statuses) -> None:
    for row in range(cells.shape[1]):
        record = records[row]
        for part in range(len(record) // _WORDS_OF_A_PART):
            cells[first_slot + part, row] = record[_WORDS_OF_A_PART * part]
            status[first_slot + part, row] = record[_WORDS_OF_A_PART * part + 1]
        cells[TIME_SLOT, row], status[TIME_SLOT, row] = record[-1], VALID
        if time_part >= 0 and status[first_slot + time_part, row] == VALID:
            cells[TIME_SLOT, row] = min(record[-1], cells[first_slot + time_part, row])


class FormRows:
    """Runs on the join's home frame, or for a lookup of the requests themselves on the frame that has its parts."""

    def __init__(self, join: Join, home_slots: SlotMap, part_slots: SlotMap) -> None:
        self.join, self._shares_times = join, join.shares_times
        self.now_slot, self.joined_at_slot = home_slots[join.now.id], home_slots.add([join.joined_at])
        self._first_slot = join.slots.add(join.fields)
        self._own_parts = None if join.original.row_source else [part_slots[part.id] for part in join.parts]

    def run(self, frame: Frame, buffer: Buffer) -> None:
        joined, home = buffer.join_frame(self.join.number), buffer.frames[self.join.home]
        if self._own_parts is not None:
            rows = np.arange(frame.cells.shape[1])
            words = [values[slot] for slot in self._own_parts for values in (frame.cells, frame.status)]
            joined.listed, joined.positions = [np.column_stack([*words, rows, rows])], [buffer.requests_of(frame, rows)]
        if len(joined.listed) != 1:
            none = np.empty((0, _WORDS_OF_A_PART * len(self.join.parts) + 2), np.int64)
            joined.listed = [np.concatenate([none, *joined.listed])]
            joined.positions = [np.concatenate([none[:, 0], *joined.positions])]

        times = home.cells[self.now_slot]
        if self.join.is_at_event:
            times = _LATEST
        elif self._shares_times and len(times) > 1:
            times, joined.span = times.min(), int(times.max() - times.min())
        home.cells[self.joined_at_slot], home.status[self.joined_at_slot] = times, VALID
        self.form(buffer)
        if buffer.meter:
            buffer.meter.add_work(joined.cells.shape[1] * _WORK_OF_A_KEY)
        times = joined.cells[TIME_SLOT]
        if buffer.at is not None and self.join.time_part < 0:
            joined.at = buffer.at
        elif len(times) and not joined.span and times.min() == times.max():
            joined.at = int(times[0])

    def form(self, buffer: Buffer) -> Ints:
        """Gives the frame its rows, for the times in the home frame. Returns a listed event for each."""
        join, joined = self.join, buffer.join_frame(self.join.number)
        (listed,), (positions,) = joined.listed, joined.positions
        # All candidates of one request have its time.
        times = buffer.frames[join.home].cells[self.joined_at_slot].take(positions, mode="clip")
        runs = np.empty((2, len(times)), np.int64)
        count = _count_records.run(listed, times, runs[0], runs[1])
        if buffer.meter:
            buffer.meter.add_work(count * (_WORK_OF_A_RECORD + listed.shape[1]))
        _reserve(buffer, count * (listed.shape[1] + 4) * listed.itemsize)
        joined.buckets, joined.rows = np.empty(2 << count.bit_length(), np.int64), np.empty(len(listed), np.int64)
        joined.records, events = np.empty((count, listed.shape[1] - 1), np.int64), np.empty(count, np.int64)
        count = _number_records.run(listed, times, runs[0], joined.buckets, joined.records, joined.rows, events)
        _reserve(buffer, count * (join.slots.size * (listed.itemsize + 1) + _BYTES_OF_A_KEY))
        joined.resize(join.slots.size, count)
        _fill_frame.run(joined.records, join.time_part, self._first_slot, joined.cells, joined.status)
        return events[:count]

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [_count_records, _number_records, _fill_frame]

    def describe(self) -> Iterable[tuple[str, int]]:
        return [(f"{self.join.label}: number the distinct keys", 1)]


@Kernel
def _find_last_changes(
    listed: Cells, keys: Ints, time_part: int, times: Ints, bounds: Ints, changes: Ints, last_changes: Ints
) -> None:
    """Notes each change of an event's key at the first position that both keeps the event and sees the change."""
    for number in range(len(listed)):
        if keys[number] == _NO_ROW:
            continue
        event, own = listed[number], changes[bounds[keys[number]] : bounds[keys[number] + 1]]
        if time_part >= 0:
            own = own[: count_below(own, event[_WORDS_OF_A_PART * time_part]) if len(own) else 0]
        position = event[-2]
        while len(own) and position <= event[-1]:
            seen = count_below(own, times[position])
            if seen:
                last_changes[position] = max(last_changes[position], own[seen - 1])
            own = own[seen:]
            if len(own):
                position += count_below(times[position : event[-1] + 1], own[0] + 1)


@Kernel
def _choose_times(order: Ints, keys: Ints, times: Ints, last_changes: Ints, joined_at: Ints) -> None:
    """`joined_at` comes filled with the earliest time. A request keeps that of the one before, unless it is too old."""
    earliest = current = joined_at[0]
    for place in range(len(order)):
        row = order[place]
        if place and keys[row] != keys[order[place - 1]]:
            current = earliest
        if last_changes[row] >= current:
            current = times[row]
        joined_at[row] = current


class SplitAtChanges:
    """Runs after the fetch of a join whose requests share their times, on its home frame."""

    def __init__(self, rows: FormRows, slots: SlotMap) -> None:
        self._rows, join = rows, rows.join
        #: Has the key of each request's own events.
        self._key_slot = slots[lookup_of(join.listings[0]).id]
        self._lookup_slot, self._ages = join.slots[join.lookup.id], sorted(join.ages or ())
        params = join.lookup.params
        # When a row becomes available, and when a version begins and ends.
        names = [params[option] for option in ("available_at", "updated_at") if option in params]
        names += [SUPERSEDED] if "updated_at" in params else []
        self._columns = stored_columns([(name, DType.DATETIME) for name in names], TIME_SLOT + 1)

    def run(self, frame: Frame, buffer: Buffer) -> None:
        join = self._rows.join
        joined, history = buffer.join_frame(join.number), buffer.histories[join.lookup.id]
        if not joined.span:
            return
        times, joined_at = frame.cells[self._rows.now_slot], frame.cells[self._rows.joined_at_slot]
        earliest = int(joined_at[0])
        keys, states = joined.cells[self._lookup_slot, joined.rows], joined.status[self._lookup_slot, joined.rows]
        if history.purged_before is not None and earliest - self._ages[-1] < history.purged_before:
            joined_at[:] = times
        else:
            bounds, changes = self._changes(buffer, history, earliest, earliest + joined.span)
            if not len(changes):
                return
            (listed,), (positions,) = joined.listed, joined.positions
            by_position, by_row = np.full(len(positions), INT_MIN), np.full(len(times), INT_MIN)
            events = listed, np.where(states == VALID, keys, _NO_ROW), join.time_part
            _find_last_changes.run(*events, times[positions], bounds, changes, by_position)
            np.maximum.at(by_row, positions, by_position)
            own_keys = frame.cells[self._key_slot]
            # Of requests with one time, that which has seen the latest change decides for all.
            _choose_times.run(np.lexsort((~by_row, times, own_keys)), own_keys, times, by_row, joined_at)
        of_rows = self._rows.form(buffer)
        joined.cells[self._lookup_slot], joined.status[self._lookup_slot] = keys[of_rows], states[of_rows]

    def _changes(self, buffer: Buffer, history: History, since: int, until: int) -> tuple[Ints, Ints]:
        """The moments in [since, until) after which a value may differ, by key and in order, and each key's bounds."""
        count, chunks, watermark = len(history.spans), history.chunks.addresses, history.watermark
        groups, scratch = np.zeros(count + 1, GROUP), buffer.scratch.at_least(MAX_CHUNK_ROWS)
        groups["start"][:-1], groups["stop"][:-1] = history.spans.T
        # With no window, an old row can still change by one of its columns.
        groups["since"], groups["until"] = INT_MIN if len(self._columns) else since - self._ages[-1], until
        size = measure_groups.run(chunks, groups, watermark)
        _reserve(buffer, size * (len(self._ages) + len(self._columns)) * GROUP.itemsize)
        rows = Frame(1 + len(self._columns), size)
        buffer.strings.fill(read_events.run, chunks, groups, watermark, self._columns, rows.cells, rows.status, scratch)
        keys = np.repeat(np.arange(count), np.diff(groups["first_event"]))
        shifted = [rows.cells[TIME_SLOT] + age for age in self._ages]
        moments = np.array([*shifted, *np.where(rows.status[1:] == VALID, rows.cells[1:], INT_MIN)])
        is_change = (moments >= since) & (moments < until)
        keys, moments = np.broadcast_to(keys, moments.shape)[is_change], moments[is_change]
        order = np.lexsort((moments, keys))
        return keys[order].searchsorted(np.arange(count + 1)), moments[order]

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [measure_groups, read_events, _find_last_changes, _choose_times]

    def describe(self) -> Iterable[tuple[str, int]]:
        return []


class SpreadTimeStatus:
    """Runs after the fetch, on the join's frame. As with a key, a null time finds no rows, and a failed one fails."""

    def __init__(self, join: Join) -> None:
        self._lookup_slot, self._time_slot = join.slots[join.lookup.id], join.slots[join.fields[join.time_part].id]

    def run(self, frame: Frame, buffer: Buffer) -> None:
        status = frame.status[self._lookup_slot]
        np.maximum(status, frame.status[self._time_slot], out=status)
        frame.cells[self._lookup_slot, status != VALID] = 0

    def kernels(self) -> Iterable[Kernel[Any]]:
        return []

    def describe(self) -> Iterable[tuple[str, int]]:
        return []


@Kernel
def _read_joined(
    records: Cells,
    buckets: Ints,
    joined: Cells,
    joined_status: Statuses,
    sources: Slots,
    parts: Slots,
    time_slot: int,
    first_slot: int,
    missing: int,
    cells: Cells,
    status: Statuses,
    words: Ints,
) -> None:
    """An event with no record, which is one that no window keeps, gets the status `missing`."""
    for event in range(cells.shape[1]):
        _write_parts(cells, status, parts, event, words)
        row = buckets[_find_record(records, buckets, words, cells[time_slot, event])]
        for number in range(len(sources)):
            if row == _NO_ROW:
                cells[first_slot + number, event], status[first_slot + number, event] = 0, missing
            else:
                cells[first_slot + number, event] = joined[sources[number], row]
                status[first_slot + number, event] = joined_status[sources[number], row]


class ReadJoined:
    """Copies values of one join. Each node has the inputs `joined_at` and the parts, and names its value's node."""

    def __init__(self, join: Join, nodes: Sequence[Node], slots: SlotMap) -> None:
        self._join, self._time_slot = join, slots[join.joined_at.id]
        self._parts = np.array([slots[part.id] for part in join.parts], np.uint32)
        self._sources = np.array([join.slots[node.params["value"]] for node in nodes], np.uint32)
        self._first_slot = slots.add(nodes)
        self._has_udf = any(node.op is UDF for node in in_order(join.parts, stays_in_scope))

    @staticmethod
    def for_each_join(nodes: Sequence[Node], slots: SlotMap) -> list[Step]:
        by_join: dict[Join, list[Node]] = defaultdict(list)
        for node in nodes:
            by_join[node.params["join"]].append(node)
        return [ReadJoined(join, same, slots) for join, same in by_join.items()]

    def run(self, frame: Frame, buffer: Buffer) -> None:
        joined = buffer.join_frame(self._join.number)
        found = joined.records, joined.buckets, joined.cells, joined.status, self._sources
        words = np.empty(joined.records.shape[1], np.int64)
        # A key is computed once for the listing and once here, and a UDF may fail only one of those times.
        missing = buffer.status_for(_UNSTEADY_KEY) if self._has_udf else NULL
        slots = self._parts, self._time_slot, self._first_slot
        _read_joined.run(*found, *slots, missing, frame.cells, frame.status, words)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [_read_joined]

    def describe(self) -> Iterable[tuple[str, int]]:
        return [(f"{self._join.label}: read the joined values", len(self._sources))]
