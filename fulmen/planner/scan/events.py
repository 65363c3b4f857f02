"""Groups the requests of a batch that can share their events, and fills a scan's frame with those events.

Requests share when they have the same key, and the same values for everything of theirs that a filter or a row
expression reads. Such a group's events are read, computed on and filtered once.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fulmen.operators.aggregator import SCRATCH_PER_EVENT, TIME_SLOT
from fulmen.operators.elementwise import Elementwise
from fulmen.operators.jit import Cells, Ints, Kernel, Slots, Statuses, inline
from fulmen.operators.node import COLUMN, LITERAL, ROW_TIME, Node, in_order
from fulmen.operators.types import NULL, VALID
from fulmen.planner.buffer import Buffer, Frame, Groups, work_of_row
from fulmen.planner.chunks import count_events, read_events
from fulmen.planner.layout import MAX_CHUNK_ROWS, stored_columns
from fulmen.planner.scan.filters import SCRATCH_PER_POSITION, Masks, Match, compared_column, group_by_match
from fulmen.planner.steps import Constants, SlotMap, constant_steps, elementwise_steps

_ONLY_ROW = np.zeros(1, np.int64)
_NO_MATCHES = np.empty(0, np.int64)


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


class LoadedEvents(NamedTuple):
    masks: Cells
    #: Whether a condition failed for some event.
    failed: bool
    #: See `group_by_match`. Empty without a match.
    matches: Ints
    scratch: Ints


class EventFrame:
    """Loads a scan's events: stored columns, the request's values, row expressions, and the conditions' masks."""

    def __init__(
        self,
        conditions: Sequence[Node],
        values: Iterable[Node],
        match: Match | None,
        request_slots: SlotMap,
        constants: Constants,
    ) -> None:
        compared = {node.id: column for node in conditions if (column := compared_column(node))}
        #: The conditions that have a slot of their own. Only those can fail.
        self.computed = {node.id for node in conditions if node.id not in compared}
        expressions = [
            *(compared.get(node.id, node) for node in conditions),
            *values,
            *([match.column] if match else []),
        ]
        nodes = in_order(expressions, lambda node: node.row_source is not None)

        #: The work of loading one event, with its time.
        self.work = 1 + work_of_row(nodes)
        self.slots = SlotMap()
        self.slots.update((node.id, TIME_SLOT) for node in nodes if node.op is ROW_TIME)
        columns = [node for node in nodes if node.op is COLUMN]
        self._columns = stored_columns([(node.params["name"], node.type) for node in columns], self.slots.add(columns))
        self._match = (self.slots[match.column.id], request_slots[match.value.id]) if match else None

        spread = [node for node in nodes if node.row_source is None and node.op is not LITERAL]
        self.spread_from = np.array([request_slots[node.id] for node in spread], np.uint32)
        self._spread_to = self.slots.add(spread)

        depths: dict[str, int] = {}
        by_depth: dict[int, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.row_source and isinstance(node.op, Elementwise):
                depths[node.id] = 1 + max(depths.get(source.id, 0) for source in node.inputs)
                by_depth[depths[node.id]].append(node)
        self.steps = constant_steps(nodes, self.slots, constants)
        for depth in sorted(by_depth):
            self.steps += elementwise_steps(by_depth[depth], self.slots, constants)
        self.masks = Masks(conditions, self.slots, constants)

    def load(
        self, buffer: Buffer, chunks: Ints, watermark: int, groups: Groups, events: int, requests: Frame, rows: Ints
    ) -> LoadedEvents:
        frame = buffer.events
        frame.resize(self.slots.size, events)
        cells, status = frame.cells, frame.status
        per_position = SCRATCH_PER_POSITION if self._match else 0
        scratch = buffer.scratch.at_least(MAX_CHUNK_ROWS + SCRATCH_PER_EVENT * events + per_position * len(rows))
        buffer.strings.fill(read_events.run, chunks, groups, watermark, self._columns, cells, status, scratch)
        matches = _NO_MATCHES
        if self._match:
            column, value = self._match
            matches = buffer.matches.shaped(2 * len(rows))
            wanted = requests.cells[value], requests.status[value]
            group_by_match.run(cells, status, self._spread_to, column, *wanted, rows, groups, matches, scratch)
        if len(self.spread_from):
            sources = requests.cells, requests.status, rows, groups, self.spread_from
            spread_values.run(*sources, self._spread_to, cells, status)
        for step in self.steps:
            step.run(frame, buffer)
        return LoadedEvents(*self.masks.write(buffer, events), matches, scratch)

    def kernels(self) -> Iterable[Kernel[Any]]:
        yield from (read_events, *self.masks.kernels())
        if self._match:
            yield group_by_match
        if len(self.spread_from):
            yield spread_values
        for step in self.steps:
            yield from step.kernels()

    def describe(self) -> Iterable[tuple[str, int]]:
        yield "read columns", len(self._columns)
        yield "group by a column and gather", int(self._match is not None)
        for step in self.steps:
            yield from step.describe()
        yield "conditions", len(self.masks.numbers)
