"""The scan as one step of a program."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fulmen.operators.elementwise import Elementwise
from fulmen.operators.jit import Ints, Kernel, Slots
from fulmen.operators.leaves import COLUMN, LITERAL, ROW_TIME
from fulmen.operators.node import Node, in_order
from fulmen.operators.streams import StreamParts, parts_of
from fulmen.operators.types import DType
from fulmen.operators.windows import CHAIN, TIME_SLOT, Aggregate, AggregateKernel, Chains, Scanned
from fulmen.planner.buffer import Buffer, Frame, Groups
from fulmen.planner.chunks.decode import read_events
from fulmen.planner.chunks.layout import MAX_CHUNK_ROWS, stored_columns
from fulmen.planner.reader import History
from fulmen.planner.scan.failures import DEPENDENCY, FILTERED, spread_event_failures, spread_request_failures
from fulmen.planner.scan.groups import form_groups, slices, sort_rows, spread_values
from fulmen.planner.scan.masks import Masks, column_equality, write_masks
from fulmen.planner.scan.selection import Selection, select_events
from fulmen.planner.steps import Constants, SlotMap, constant_steps, elementwise_steps

# Groups are worked through in slices whose events fit the processor's cache.
_CELLS_IN_A_SLICE = 1 << 16
_FEWEST_EVENTS_IN_A_SLICE = 1 << 11
_SCRATCH_PER_EVENT = 8

_kernel_for = cache(Aggregate.build_kernel)


class _Aggregation(NamedTuple):
    label: str
    kernel: AggregateKernel
    first_slot: int
    chains: Chains
    far_cuts: Slots


class _EventFrame:
    """The slots of a scan's events, and the steps that compute row expressions in them."""

    def __init__(self, expressions: Sequence[Node], request_slots: SlotMap, constants: Constants) -> None:
        nodes = in_order(expressions, lambda node: node.row_source is not None)
        self.slots = SlotMap()
        self.slots.update((node.id, TIME_SLOT) for node in nodes if node.op is ROW_TIME)
        columns = [node for node in nodes if node.op is COLUMN]
        self.columns = stored_columns([(node.params["name"], node.type) for node in columns], self.slots.add(columns))

        spread = [node for node in nodes if node.row_source is None and node.op is not LITERAL]
        self.spread_from = np.array([request_slots[node.id] for node in spread], np.uint32)
        self.spread_to = self.slots.add(spread)

        depths: dict[str, int] = {}
        levels: dict[int, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.row_source and isinstance(node.op, Elementwise):
                depths[node.id] = 1 + max(depths.get(source.id, 0) for source in node.inputs)
                levels[depths[node.id]].append(node)
        self.steps = constant_steps(nodes, self.slots, constants)
        for depth in sorted(levels):
            self.steps += elementwise_steps(levels[depth], self.slots, constants)


class Scan:
    """`request_values` gives, by ID, the nodes of the request that each aggregate's row expressions read."""

    def __init__(
        self,
        aggregates: Sequence[Node],
        request_values: Mapping[str, frozenset[str]],
        slots: SlotMap,
        constants: Constants,
    ) -> None:
        streams = {stream.id: parts_of(stream) for stream in dict.fromkeys(node.inputs[0] for node in aggregates)}
        lookup = next(iter(streams.values())).lookup
        conditions = {node.id: node for stream in streams.values() for node in stream.predicates}
        matched = {node.id: pair[0] for node in conditions.values() if (pair := column_equality(node))}
        expressions = [matched.get(node.id, node) for node in conditions.values()]
        expressions += dict.fromkeys(node.inputs[1] for node in aggregates if len(node.inputs) > 1)

        self._source = lookup.params["source"]
        self._lookup_slot = slots[lookup.id]
        self._events = _EventFrame(expressions, slots, constants)
        self._shared = np.array([self._lookup_slot, *self._events.spread_from], np.uint32)
        self._masks = Masks(conditions.values(), self._events.slots, constants)
        self._selection = Selection(list(streams.values()), self._masks.numbers)
        self._slice_events = max(_FEWEST_EVENTS_IN_A_SLICE, _CELLS_IN_A_SLICE // self._events.slots.size)

        alike: dict[tuple[Any, DType | None], list[Node]] = defaultdict(list)
        for node in aggregates:
            alike[node.op, node.inputs[1].type if len(node.inputs) > 1 else None].append(node)
        self._aggregations = [self._chain(op, given, nodes, streams, slots) for (op, given), nodes in alike.items()]

        cuts, dependencies, filtered = self._selection.cuts, [], []
        for node in aggregates:
            slot, stream = slots[node.id], streams[node.inputs[0].id]
            dependencies += [(slot, slots[source]) for source in (lookup.id, *request_values[node.id])]
            for condition in stream.predicates:
                if condition.id not in matched:
                    window = cuts[stream.filtered.id, stream.newest], cuts[stream.filtered.id, stream.oldest]
                    filtered.append((slot, *window, self._events.slots[condition.id]))
        self._dependencies, self._filtered = np.array(dependencies, DEPENDENCY), np.array(filtered, FILTERED)

    def _chain(
        self, op: Aggregate, given: DType | None, nodes: list[Node], streams: Mapping[str, StreamParts], slots: SlotMap
    ) -> _Aggregation:
        """Puts the nested windows of one aggregate next to each other, shortest first."""
        cuts = self._selection.cuts
        windows: dict[tuple[int, int], dict[int, Node]] = defaultdict(dict)
        ordered, twins = list[Node](), []
        for node in nodes:
            stream = streams[node.inputs[0].id]
            value = self._events.slots[node.inputs[1].id] if given else TIME_SLOT
            chain = windows[cuts[stream.filtered.id, stream.newest], value]
            first = chain.setdefault(cuts[stream.filtered.id, stream.oldest], node)
            if first is not node:
                twins.append((node, first))
        chains, far_cuts = [], list[int]()
        for (near_cut, value), chain in sorted(windows.items()):
            chains.append((value, near_cut, len(far_cuts), len(far_cuts) + len(chain)))
            far_cuts += sorted(chain)
            ordered += [chain[cut] for cut in sorted(chain)]
        first_slot = slots.add(ordered)
        slots.update((node.id, slots[first.id]) for node, first in twins)
        label = f"{op.name}({given or ''})"
        return _Aggregation(
            label, _kernel_for(op, given), first_slot, np.array(chains, CHAIN), np.array(far_cuts, np.uint32)
        )

    @property
    def cut_count(self) -> int:
        return len(self._selection.cuts)

    def run(self, frame: Frame, buffer: Buffer) -> None:
        history = buffer.histories[self._lookup_slot]
        rows = sort_rows(frame, self._shared)
        groups = buffer.groups.at_least(len(rows) + 1)
        scratch = buffer.scratch.at_least(MAX_CHUNK_ROWS)
        count, events, failed = form_groups.run(
            frame.cells, frame.status, rows, self._shared, self._selection.ages, *history, groups, scratch
        )
        if count == 1 or events <= self._slice_events:
            self._run_slice(buffer, history, groups[: count + 1], events, rows)
        else:
            for some, own_events, (start, stop) in slices(groups[: count + 1], self._slice_events):
                self._run_slice(buffer, history, some, own_events, rows[start:stop])
        if failed:
            spread_request_failures.run(frame.cells, frame.status, self._dependencies)

    def _run_slice(self, buffer: Buffer, history: History, groups: Groups, events: int, rows: Ints) -> None:
        requests, frame, own = buffer.requests, buffer.events, self._events
        frame.resize(own.slots.size, events)
        cells, status = frame.cells, frame.status
        scratch = buffer.scratch.at_least(_SCRATCH_PER_EVENT * events)
        buffer.strings.fill(
            read_events.run, history.data, groups, history.watermark, own.columns, cells, status, scratch
        )
        if len(own.spread_from):
            spread_values.run(
                requests.cells, requests.status, rows, groups, own.spread_from, own.spread_to, cells, status
            )
        for step in own.steps:
            step.run(frame, buffer)
        masks, failed = self._masks.write(buffer, events)
        at = requests.cells[TIME_SLOT]
        selected, ranks = self._selection.run(buffer, at, rows, groups, masks)
        scanned = Scanned(
            requests.cells, requests.status, rows, at, cells, status, selected, ranks, scratch, buffer.strings.pool
        )
        for _, kernel, first_slot, chains, far_cuts in self._aggregations:
            kernel.run(scanned, first_slot, chains, far_cuts)
        if failed:
            spread_event_failures.run(scanned, self._filtered)

    def kernels(self) -> Iterable[Kernel[Any]]:
        yield from (form_groups, read_events, write_masks, select_events, spread_request_failures)
        if len(self._events.spread_from):
            yield spread_values
        if len(self._filtered):
            yield spread_event_failures
        for step in self._events.steps:
            yield from step.kernels()
        yield from (aggregation.kernel for aggregation in self._aggregations)

    def describe(self) -> Iterable[tuple[str, int]]:
        own = [("read columns", len(self._events.columns))]
        own += [line for step in self._events.steps for line in step.describe()]
        own += [("conditions", len(self._masks.numbers)), ("filters", self._selection.filter_count)]
        own += [(aggregation.label, len(aggregation.far_cuts)) for aggregation in self._aggregations]
        return [(f"{self._source}: {label}", count) for label, count in own if count]
