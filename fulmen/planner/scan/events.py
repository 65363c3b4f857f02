"""Groups the requests of a batch that can share their events, and fills a scan's frame with those events.

Requests share when they have the same key, and the same values for everything of theirs that a filter or a row
expression reads. Such a group's events are read, computed on and filtered once.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fulmen.operators.aggregator import SCRATCH_PER_EVENT, TIME_SLOT
from fulmen.operators.elementwise import Elementwise
from fulmen.operators.jit import Cells, Ints, Kernel, Slots, Statuses, inline
from fulmen.operators.node import COLUMN, ROW_TIME, Node
from fulmen.operators.streams import CUTS, PREVIOUS, SINCE
from fulmen.operators.types import NULL, VALID
from fulmen.planner.buffer import Frame, Groups, work_of_row
from fulmen.planner.chunks import count_events, read_events
from fulmen.planner.layout import MAX_CHUNK_ROWS, stored_columns
from fulmen.planner.scan.filters import SCRATCH_PER_POSITION, Masks, compared_column, group_by_match
from fulmen.planner.scan.inputs import Inputs, is_request_value, row_nodes, visibility_columns, visible_parts
from fulmen.planner.scan.loaded import FIRST, MARKS, NEVER, ORDER, STOP, EventSlice
from fulmen.planner.scan.positions import FindCut, TakePrevious
from fulmen.planner.scan.visibility import Visibility
from fulmen.planner.steps import Constants, SlotMap, Step, constant_steps, elementwise_steps, is_recorded
from fulmen.planner.tape import FrameView, HistoryView, Recorder, Register, View

ONLY_ROW = np.zeros(1, np.int64)


def sort_rows(frame: Frame, shared: Slots, may_be_sorted: bool) -> Ints:
    """The frame's rows, those of one group together and in time order."""
    if frame.cells.shape[1] == 1:
        return ONLY_ROW
    if may_be_sorted and _is_sorted.run(frame.cells, frame.status, shared):
        return np.arange(frame.cells.shape[1])
    return np.lexsort((frame.cells[TIME_SLOT], *frame.cells[shared], *frame.status[shared]))


@inline
def _agree(cells: Cells, status: Statuses, shared: Slots, row: Any, other: Any) -> bool:
    differences = 0
    for slot in shared:
        differences += (cells[slot, row] != cells[slot, other]) | (status[slot, row] != status[slot, other])
    return differences == 0


@Kernel
def _is_sorted(cells: Cells, status: Statuses, shared: Slots) -> bool:
    """A backfill's rows mostly are. Their keys are numbered as they come, and `shared` starts with that number."""
    keys, times = cells[shared[0]], cells[TIME_SLOT]
    for number in range(1, len(keys)):
        row, last = np.uint64(number), np.uint64(number - 1)
        if keys[row] <= keys[last] and not (_agree(cells, status, shared, row, last) and times[row] >= times[last]):
            return False
    return True


@inline
def group_rows(
    cells: Cells, status: Statuses, rows: Ints, shared: Slots, ages: Ints, spans: Cells, groups: Groups
) -> tuple[int, bool]:
    """Returns the number of groups, and whether any shared value has failed.

    `shared` starts with the lookup's slot. `ages` are the edges of all windows, in ascending order.
    """
    count, failed, last_time, newest, oldest = 0, False, 0, ages[0], ages[-1]
    for position in range(len(rows)):
        row = np.uint64(rows[position])
        time = cells[TIME_SLOT, row]
        # After a gap longer than every window there is nothing to share, and the events in it need not be read.
        if (
            not count
            or time - oldest > last_time - newest
            or not _agree(cells, status, shared, row, np.uint64(rows[np.uint64(position - 1)]))
        ):
            group = groups[count]
            count += 1
            group["since"], group["first_position"], group["start"], group["stop"] = time - oldest, position, 0, 0
            if status[shared[0], row] == VALID:
                key = cells[shared[0], row]
                group["start"], group["stop"] = spans[key, 0], spans[key, 1]
            for slot in shared:
                failed |= status[slot, row] > NULL
        groups[np.uint64(count - 1)]["until"], last_time = time - newest, time
    groups[count]["first_position"] = len(rows)
    return count, failed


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
) -> tuple[int, int, bool]:
    """Returns the number of groups, the number of their events, and whether any shared value has failed."""
    count, failed = group_rows(cells, status, rows, shared, ages, spans, groups)
    return count, count_events(chunks, groups[: count + 1], watermark), failed


def slices(groups: Groups, max_events: int) -> Iterator[tuple[Groups, int, Sequence[int]]]:
    """Runs of groups with at most so many events, or of one group: each with its event count and its positions."""
    events, positions = groups["first_event"].copy(), groups["first_position"]
    start = 0
    while start < len(groups) - 1:
        stop = max(start + 1, int(events.searchsorted(events[start] + max_events, "right")) - 1)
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


class EventFrame:
    """Loads a scan's events: stored columns, the request's values, row expressions, and what its cuts keep."""

    def __init__(
        self, inputs: Sequence[Inputs], values: Iterable[Node], request_slots: SlotMap, constants: Constants
    ) -> None:
        """`inputs` share a scan. `values` are what its aggregates take from each event."""
        stream, match = inputs[0].stream, inputs[0].match
        by_filter = {own.stream.filtered.id: own for own in inputs}.values()
        conditions = list({node.id: node for own in by_filter for node in own.conditions}.values())
        compared = {node.id: column for node in conditions if (column := compared_column(node))}
        #: The conditions that have a slot of their own. Only those can fail.
        self.computed = {node.id for node in conditions if node.id not in compared}
        cuts = {cut.id: cut for own in by_filter for cut in own.stream.cuts}
        self._matched_early = match.condition.id if match and match.is_early else None
        expressions = [
            *(compared.get(node.id, node) for node in conditions),
            *(node for cut in cuts.values() for node in self._conditions_before(cut)),
            *values,
            *([match.column] if match else []),
        ]
        nodes = row_nodes(expressions)
        #: No window of the scan is longer.
        self.longest = max(part.oldest for own in inputs for part in (own.stream, *own.earlier))

        self.slots = SlotMap()
        self.slots.update((node.id, TIME_SLOT) for node in nodes if node.op is ROW_TIME)
        columns = [node for node in nodes if node.op is COLUMN]
        self._columns = stored_columns([(node.params["name"], node.type) for node in columns], self.slots.add(columns))
        self._marks_slot, self._is_positional = self.slots.size, inputs[0].is_positional
        self.visibility = None
        if visibility_columns(stream):
            self.visibility = Visibility(stream.lookup.params, self._columns, self._marks_slot)
        self.slots.size += MARKS if self.visibility or self._is_positional else 0
        #: The work of loading one event, with its time.
        self.work = 1 + work_of_row([*nodes, *cuts.values()]) + (self.visibility.column_count if self.visibility else 0)

        spread = list(filter(is_request_value, nodes))
        self.spread_from = np.array([request_slots[node.id] for node in spread], np.uint32)
        self._spread_to = self.slots.add(spread)

        self.steps: list[Step | FindCut | TakePrevious] = [*constant_steps(nodes, self.slots, constants)]
        for level in _by_depth(nodes):
            self.steps += elementwise_steps([n for n in level if isinstance(n.op, Elementwise)], self.slots, constants)
            self.steps += [self._cut_step(cuts.pop(n.id, n), request_slots) for n in level if n.op in CUTS]
            by_stream = defaultdict(list)
            for node in level:
                if node.op is PREVIOUS:
                    by_stream[node.inputs[0].id].append(node)
            self.steps += [TakePrevious(own, self.slots, self._marks_slot, self.longest) for own in by_stream.values()]
        #: The cuts that no row expression needs, each after the one before it.
        self._cut_steps = [self._cut_step(cut, request_slots) for cut in cuts.values()]
        self._match = (self.slots[match.column.id], request_slots[match.value.id]) if match else None
        #: The slot of the match's column, if the events are grouped by it after all else.
        self.late_match_slot = self._match[0] if self._match and not self._matched_early else None
        self.masks = Masks(conditions, self.slots, constants)

    def _conditions_before(self, cut: Node) -> list[Node]:
        """Those that decide which events the cut counts."""
        predicates = () if cut.op is SINCE else visible_parts(cut.inputs[0]).predicates
        return [node for node in predicates if node.id != self._matched_early]

    def _cut_step(self, cut: Node, request_slots: SlotMap) -> FindCut:
        return FindCut(cut, self._conditions_before(cut), self.slots, self._marks_slot, request_slots)

    def marks(self, frame: Frame) -> Cells:
        """See `loaded.py`."""
        return frame.cells[self._marks_slot : self._marks_slot + MARKS]

    def load(self, loaded: EventSlice, chunks: Ints, watermark: int, events: int, longest: int) -> None:
        buffer, requests, frame = loaded.buffer, loaded.requests, loaded.buffer.events
        self._reserve_scratch(loaded, events)
        if self.visibility:
            # Its groups count fewer events, and the last of them is also the first of the next slice.
            loaded.groups = loaded.groups.copy()
            self.visibility.load(loaded, chunks, watermark, events, longest, self.slots.size)
        else:
            frame.resize(self.slots.size, events)
            stored = chunks, loaded.groups, watermark, self._columns
            buffer.strings.fill(read_events.run, *stored, frame.cells, frame.status, loaded.scratch)
            if self._is_positional:
                _mark_in_order.run(self.marks(frame))
        if self._matched_early:
            self.group_by_match(loaded, self._spread_to)
        if len(self.spread_from):
            sources = requests.cells, requests.status, loaded.rows, loaded.groups, self.spread_from
            spread_values.run(*sources, self._spread_to, frame.cells, frame.status)
        for step in self.steps:
            if isinstance(step, FindCut | TakePrevious):
                step.run(loaded)
                self._reserve_scratch(loaded, frame.cells.shape[1])
            else:
                step.run(frame, buffer)

    @property
    def can_record(self) -> bool:
        is_plain = not self._is_positional and self.late_match_slot is None
        return is_plain and all(map(is_recorded, self.steps))

    def record(
        self, tape: Recorder, requests: FrameView, history: HistoryView, groups: View, count: Register
    ) -> tuple[FrameView, View]:
        """As `load`, for one request. Returns the events and the matches."""
        scratch = tape.at_least(tape.scratch, tape.compute(count, SCRATCH_PER_EVENT, plus=self._fixed_scratch(1)))
        if self.visibility:
            frame = tape.events(self.slots.size, self.visibility.record(tape, history, groups, count, scratch))
        else:
            frame, stored = tape.events(self.slots.size, count), (history.chunks, groups, history.watermark)
            tape.call(read_events, tape.strings, stored, self._columns, frame, scratch)
        matches = tape.shaped(tape.matches, 2 if self._match else 0)
        if self._match:
            column, wanted = self._match[0], requests.slot(self._match[1])
            tape.call(group_by_match, frame, self._spread_to, column, wanted, ONLY_ROW, groups, matches, scratch)
        if len(self.spread_from):
            tape.call(spread_values, requests, ONLY_ROW, groups, self.spread_from, self._spread_to, frame)
        for step in self.steps:
            assert is_recorded(step)
            step.record(frame, tape)
        return frame, matches

    def find_cuts(self, loaded: EventSlice) -> None:
        for step in self._cut_steps:
            step.run(loaded)

    def _reserve_scratch(self, loaded: EventSlice, events: int) -> None:
        """Its length must not depend on earlier runs, since it decides how a slide groups its sums."""
        size = self._fixed_scratch(len(loaded.rows)) + SCRATCH_PER_EVENT * events
        loaded.scratch = loaded.buffer.scratch.at_least(size)[:size]

    def _fixed_scratch(self, positions: int) -> int:
        return MAX_CHUNK_ROWS + (SCRATCH_PER_POSITION * positions if self._match else 0)

    def group_by_match(self, loaded: EventSlice, filled_slots: int) -> None:
        assert self._match
        (column, value), frame, requests = self._match, loaded.buffer.events, loaded.requests
        loaded.matches = loaded.buffer.matches.shaped(2 * len(loaded.rows))
        wanted = requests.cells[value], requests.status[value], loaded.rows, loaded.groups
        group_by_match.run(frame.cells, frame.status, filled_slots, column, *wanted, loaded.matches, loaded.scratch)

    def kernels(self) -> Iterable[Kernel[Any]]:
        yield from (read_events, *self.masks.kernels())
        if self.visibility:
            yield from self.visibility.kernels()
        elif self._is_positional:
            yield _mark_in_order
        if self._match:
            yield group_by_match
        if len(self.spread_from):
            yield spread_values
        for step in (*self.steps, *self._cut_steps):
            yield from step.kernels()

    def describe(self) -> Iterable[tuple[str, int]]:
        yield "read columns", len(self._columns)
        yield "keep what is visible", int(self.visibility is not None)
        yield "group by a column and gather", int(self._match is not None)
        for step in (*self.steps, *self._cut_steps):
            yield from step.describe()
        yield "conditions", len(self.masks.numbers)


@Kernel
def _mark_in_order(marks: Cells) -> None:
    for event in range(marks.shape[1]):
        marks[ORDER, event], marks[FIRST, event], marks[STOP, event] = event, 0, NEVER


def _by_depth(nodes: Sequence[Node]) -> list[list[Node]]:
    """The nodes that a step computes, each in a later list than all that it reads."""
    depths: dict[str, int] = {}
    levels: dict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.inputs and not is_request_value(node):
            is_step = node.row_source is not None or node.op in CUTS
            depths[node.id] = is_step + max(depths.get(source.id, 0) for source in node.inputs)
            if is_step:
                levels[depths[node.id]].append(node)
    return [levels[depth] for depth in sorted(levels)]
