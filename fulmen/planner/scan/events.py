"""Fills a scan's frame of events: stored columns, the request's values, row expressions, and the conditions' masks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fulmen.operators.elementwise import Elementwise
from fulmen.operators.jit import Cells, Ints, Kernel
from fulmen.operators.leaves import COLUMN, LITERAL, ROW_TIME
from fulmen.operators.node import Node, in_order
from fulmen.operators.windows import SCRATCH_PER_EVENT, TIME_SLOT
from fulmen.planner.budget import work_of_row
from fulmen.planner.buffer import Buffer, Frame, Groups
from fulmen.planner.chunks.decode import read_events
from fulmen.planner.chunks.layout import MAX_CHUNK_ROWS, stored_columns
from fulmen.planner.scan import matching
from fulmen.planner.scan.groups import spread_values
from fulmen.planner.scan.masks import Masks, compared_column
from fulmen.planner.scan.request import Match
from fulmen.planner.steps import Constants, SlotMap, constant_steps, elementwise_steps

_NO_MATCHES = np.empty(0, np.int64)


class Loaded(NamedTuple):
    masks: Cells
    #: Whether a condition failed for some event.
    failed: bool
    #: See `matching.group_by_match`. Empty without a match.
    matches: Ints
    scratch: Ints


class Events:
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
        levels: dict[int, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.row_source and isinstance(node.op, Elementwise):
                depths[node.id] = 1 + max(depths.get(source.id, 0) for source in node.inputs)
                levels[depths[node.id]].append(node)
        self.steps = constant_steps(nodes, self.slots, constants)
        for depth in sorted(levels):
            self.steps += elementwise_steps(levels[depth], self.slots, constants)
        self.masks = Masks(conditions, self.slots, constants)

    def load(
        self, buffer: Buffer, chunks: Ints, watermark: int, groups: Groups, events: int, requests: Frame, rows: Ints
    ) -> Loaded:
        frame = buffer.events
        frame.resize(self.slots.size, events)
        cells, status = frame.cells, frame.status
        per_position = matching.SCRATCH_PER_POSITION if self._match else 0
        scratch = buffer.scratch.at_least(MAX_CHUNK_ROWS + SCRATCH_PER_EVENT * events + per_position * len(rows))
        buffer.strings.fill(read_events.run, chunks, groups, watermark, self._columns, cells, status, scratch)
        matches = _NO_MATCHES
        if self._match:
            column, value = self._match
            matches = buffer.matches.shaped(2 * len(rows))
            wanted = requests.cells[value], requests.status[value]
            matching.group_by_match.run(cells, status, self._spread_to, column, *wanted, rows, groups, matches, scratch)
        if len(self.spread_from):
            sources = requests.cells, requests.status, rows, groups, self.spread_from
            spread_values.run(*sources, self._spread_to, cells, status)
        for step in self.steps:
            step.run(frame, buffer)
        return Loaded(*self.masks.write(buffer, events), matches, scratch)

    def kernels(self) -> Iterable[Kernel[Any]]:
        yield from (read_events, *self.masks.kernels())
        if self._match:
            yield matching.group_by_match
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
