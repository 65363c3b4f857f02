"""Lays a graph out as a flat list of steps over dense slots.

A node's place is (stage, depth). A lookup starts a new stage, one past its key's, so that all lookups of one stage are
fetched together. Within a stage, a node stands one deeper than its inputs.

Every step runs on a frame. Frame 0 has the requests and frame 1 the candidates, so `Node.per_candidate` is the number
of a node's frame. Each join adds a frame of its own.

After a release, a schedule is made from the one before. It takes over each scan whose aggregates are the same. Where
the release changes only a few nodes of a large graph, it extends the last schedule that was laid out whole: it takes
over all its steps, and those of the new nodes follow them. `unused.py` deals with the nodes that have lost their use.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count, repeat
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.aggregator import TIME_SLOT, Aggregate
from fulmen.operators.elementwise import UDF, Elementwise
from fulmen.operators.joins import is_value
from fulmen.operators.node import CANDIDATE, FIELD, Node, in_order, is_field
from fulmen.operators.streams import ALL_HISTORY, LOOKUP
from fulmen.operators.types import DType
from fulmen.planner.buffer import CANDIDATES, FIRST_JOIN, REQUESTS
from fulmen.planner.fetch import FetchStep, TimeRange
from fulmen.planner.join_steps import FormRows, Join, ListKeys, SplitAtChanges, SpreadTimeStatus
from fulmen.planner.joins import NOW_FIELD, REQUEST_TIME, JoinRewriter
from fulmen.planner.scan.inputs import Inputs, RequestInputs
from fulmen.planner.scan.step import MovableScan, ScanStep
from fulmen.planner.steps import Broadcast, Constants, Field, SlotMap, Step, constant_steps, elementwise_steps
from fulmen.planner.tables import TableRead, is_table_column
from fulmen.planner.unused import are_harmless, shed_scans

Place = tuple[int, int]
_Scans = dict[Hashable, list[tuple[Node, Inputs]]]

#: A program keeps the texts of the one before until they have doubled, and grown by this many more.
_SPARE_TEXTS = 256
#: A smaller graph is laid out anew in a few milliseconds.
MIN_EXTENDED_NODES = 5_000
#: Added aggregates read their events a second time, so they may only be this share of a graph.
MAX_ADDED_SHARE = 1 / 16


class OutputTable(NamedTuple):
    """A row for each output, in their order."""

    types: NDArray[np.object_]
    per_candidate: NDArray[np.bool_]
    slots: NDArray[np.uint32]


@dataclass
class _Work:
    """The nodes at one place in one frame."""

    lookups: list[Node] = dataclasses.field(default_factory=list)
    elementwise: list[Node] = dataclasses.field(default_factory=list)
    scans: _Scans = dataclasses.field(default_factory=lambda: defaultdict(list))
    #: The columns of tables' rows, by the ID of their lookup.
    table_columns: dict[str, list[Node]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    #: The scans that list the keys of a join, and the joins that take their keys from this frame.
    listings: _Scans = dataclasses.field(default_factory=lambda: defaultdict(list))
    joins: list[Join] = dataclasses.field(default_factory=list)

    def operands(self) -> Iterable[Node]:
        """What its steps read from their frame. A scan keeps the constants of its expressions in a frame of its own."""
        read = [source for node in (*self.lookups, *self.elementwise) for source in node.inputs]
        read += [node for inputs in self._scan_inputs() for node in inputs.arguments]
        return read + [part for join in self.joins if not join.original.row_source for part in join.parts]

    def scanned(self) -> Iterable[Node]:
        for inputs in self._scan_inputs():
            yield from (inputs.stream.lookup, *inputs.values)

    def _scan_inputs(self) -> Iterable[Inputs]:
        return [inputs for scan in (*self.scans.values(), *self.listings.values()) for _, inputs in scan]


class Schedule:
    def __init__(self, outputs: Sequence[Node], earlier: "Schedule | None" = None) -> None:
        if earlier and len(earlier.constants.texts) > 2 * earlier._fresh_texts + _SPARE_TEXTS:
            earlier = None
        #: All that the outputs need, each node after its inputs.
        self.nodes, self._output_nodes = in_order(outputs), outputs
        #: By the number of their frame.
        self.slots = [SlotMap(), SlotMap()]
        # The tables of a scan hold the codes of texts, so those have to stay.
        self.constants: Constants = Constants(earlier.constants.texts) if earlier else Constants()
        #: Each with the number of its frame.
        self.steps: list[tuple[Step, int]] = []
        self.joins: list[Join] = []
        self.fields: list[Field] = []
        #: Each field's name with the ID of a lookup that has it in its key, or with None for any other use.
        self.field_uses: frozenset[tuple[str, str | None]] = frozenset()
        #: How far the windows of each lookup go, by its ID.
        self.reach: dict[str, TimeRange] = defaultdict(TimeRange)
        #: The schedule that this one extends, if it does.
        self._base: Schedule | None = None
        #: The types of the nodes that its steps compute.
        self.types: frozenset[DType] = frozenset()
        self.udf_calls: tuple[Node, ...] = ()
        self._lay_out(self.nodes, outputs, [], earlier.steps if earlier else [])
        self.outputs = self._table_of(outputs)
        #: How many texts there were when none was last taken over.
        self._fresh_texts: int = earlier._fresh_texts if earlier else len(self.constants.texts)

    def updated(self, outputs: Sequence[Node]) -> "Schedule":
        """Nodes are compared by identity, since successive plans share theirs."""
        return (self._base or self)._extended(outputs) or Schedule(outputs, self)

    def _extended(self, outputs: Sequence[Node]) -> "Schedule | None":
        """None unless the outputs add few nodes and no lookup, and those that they no longer use do no harm."""
        if len(self.nodes) < MIN_EXTENDED_NODES:
            return None
        positions = np.fromiter(map(self._positions.get, outputs, repeat(-1)), np.intp, len(outputs))
        new_positions = np.flatnonzero(positions < 0)
        new_outputs = [outputs[position] for position in new_positions.tolist()]
        needed = in_order(new_outputs, lambda node: not self._has_slot(node))
        added = [node for node in needed if not self._has_slot(node)]
        if len(added) > len(self.nodes) * MAX_ADDED_SHARE or any(node.op is LOOKUP for node in added):
            return None
        unused = self._unused_without(self._outputs_not_at(positions), {node.id for node in needed})
        if not are_harmless(unused.values()) or (self.joins and any(map(_is_join, in_order(unused.values())))):
            return None

        extended = copy(self)
        extended._base = self
        is_used = np.ones(len(self.nodes), np.bool_)
        is_used[[self._node_numbers[id] for id in unused]] = False
        extended.nodes = list(compress(self.nodes, is_used.tolist()))
        extended.nodes += [node for node in added if node.id not in self._node_numbers]
        extended.slots, extended.constants = list(map(copy, self.slots)), Constants(self.constants.texts)
        extended.reach = defaultdict(TimeRange, {id: copy(reach) for id, reach in self.reach.items()})
        extended.steps, extended.fields = [], list(self.fields)
        extended._lay_out(added, new_outputs, list(filter(self._has_slot, needed)), [])
        extended.steps[:0] = [
            (step.widened(extended.reach, extended.nodes) if isinstance(step, FetchStep) else step, frame)
            for step, frame in self.steps
        ]
        if unused and not shed_scans(extended.steps, unused, has_joins=bool(self.joins)):
            return None
        extended.outputs = OutputTable._make(column[positions] for column in self.outputs)
        for column, new_rows in zip(extended.outputs, extended._table_of(new_outputs), strict=True):
            column[new_positions] = new_rows
        return extended

    def _table_of(self, outputs: Sequence[Node]) -> OutputTable:
        return OutputTable(
            np.fromiter([node.type for node in outputs], object, len(outputs)),
            np.array([node.per_candidate for node in outputs], np.bool_),
            np.array([self.slots[node.per_candidate][node.id] for node in outputs], np.uint32),
        )

    def _outputs_not_at(self, positions: NDArray[np.intp]) -> list[Node]:
        # The entry past the end takes the position -1 of new outputs.
        is_kept = np.zeros(len(self._output_nodes) + 1, np.bool_)
        is_kept[positions] = True
        others = [self._output_nodes[position] for position in np.flatnonzero(~is_kept[:-1]).tolist()]
        return [node for node in dict.fromkeys(others) if not is_kept[self._positions[node]]]

    def _unused_without(self, outputs: Sequence[Node], needed: Container[str]) -> dict[str, Node]:
        """By ID, the nodes that only these outputs use, unless they are `needed` in any case."""
        unused, lost_uses, waiting = {}, Counter[str](), list(outputs)
        while waiting:
            node = waiting.pop()
            lost_uses[node.id] += 1
            if lost_uses[node.id] == self._uses[node.id] and node.id not in needed:
                unused[node.id] = node
                waiting += node.inputs
        return unused

    @cached_property
    def _positions(self) -> dict[Node, int]:
        """Of each output. One that several features share has the last."""
        return dict(zip(self._output_nodes, count()))

    @cached_property
    def _uses(self) -> Counter[str]:
        """How often each node is an input or an output, by its ID."""
        used = chain(self._positions, chain.from_iterable(map(attrgetter("inputs"), self.nodes)))
        return Counter(map(attrgetter("id"), used))

    @cached_property
    def _node_numbers(self) -> dict[str, int]:
        return {node.id: number for number, node in enumerate(self.nodes)}

    def _has_slot(self, node: Node) -> bool:
        return node.id in self.slots[node.per_candidate]

    def _lay_out(
        self, nodes: Sequence[Node], outputs: Sequence[Node], computed: Sequence[Node], earlier: list[tuple[Step, int]]
    ) -> None:
        """Adds steps for the nodes, which may read those that are `computed` by then."""
        # Nodes that are rewritten for a join belong to one schedule, so their scans are never found here.
        built = {frozenset(step.movable.nodes): step.movable for step, _ in earlier if isinstance(step, ScanStep)}
        self.work: dict[Place, dict[int, _Work]] = defaultdict(lambda: defaultdict(_Work))
        self.fields += [
            Field(node.params["name"], node.type, self.slots[node.per_candidate].add([node]), node.per_candidate)
            for node in nodes
            if node.op is FIELD or node.op is CANDIDATE
        ]
        self.field_uses |= {(node.params["name"], None) for node in outputs if is_field(node)} | {
            (source.params["name"], node.id if node.op is LOOKUP else None)
            for node in nodes
            for source in node.inputs
            if source.op is FIELD or source.op is CANDIDATE
        }
        self.types |= {node.type for node in nodes}
        self.udf_calls += tuple(node for node in nodes if node.op is UDF)
        _SchedulePlacer(self, computed=computed).place(nodes)
        for slots in self.slots:
            slots[REQUEST_TIME.id] = TIME_SLOT
        self._add_constants(REQUESTS, outputs)
        self._add_constants(CANDIDATES)
        for _, by_frame in sorted(self.work.items()):
            if CANDIDATES in by_frame:
                self._broadcast([*by_frame[CANDIDATES].operands(), *by_frame[CANDIDATES].scanned()])
            self._add_fetch(by_frame)
            for frame, work in sorted(by_frame.items()):
                slots = self.slots[frame]
                self._add([TableRead(columns, slots) for columns in work.table_columns.values()], frame)
                for aggregates in work.scans.values():
                    scan = built.get(frozenset(map(itemgetter(0), aggregates))) if built else None
                    self._add([ScanStep(scan or MovableScan(aggregates, self.constants), slots)], frame)
                self._add([ListKeys(windows, slots, self.constants) for windows in work.listings.values()], frame)
                self._add(elementwise_steps(work.elementwise, slots, self.constants), frame)
        del self.work

    def _add(self, steps: Iterable[Step], frame: int) -> None:
        self.steps += [(step, int(frame)) for step in steps]

    def _add_constants(self, frame: int, outputs: Sequence[Node] = ()) -> None:
        read = [node for by_frame in self.work.values() if frame in by_frame for node in by_frame[frame].operands()]
        self._add(constant_steps([*read, *outputs], self.slots[frame], self.constants), frame)

    def _broadcast(self, read: Iterable[Node]) -> None:
        slots = self.slots[CANDIDATES]
        if absent := {node.id: node for node in read if node.id not in slots}:
            self._add([Broadcast(list(absent.values()), self.slots[REQUESTS], slots)], CANDIDATES)

    def _add_fetch(self, by_frame: dict[int, _Work]) -> None:
        """One read of the store, between the steps that give the joins among its lookups their rows."""
        forming = []
        for frame, work in by_frame.items():
            for join in work.joins:
                forming.append(FormRows(join, self.slots[join.home], self.slots[frame]))
                self._add(forming[-1:], frame)
        if lookups := [(node, frame) for frame, work in sorted(by_frame.items()) for node in work.lookups]:
            keyed_by_events = {rows.join.lookup.id for rows in forming if rows.join.original.row_source}
            self._add([FetchStep(lookups, self.reach, self.slots, keyed_by_events, self.nodes)], REQUESTS)
        for rows in forming:
            join = rows.join
            if join.time_part >= 0:
                self._add([SpreadTimeStatus(join)], join.number)
            if join.shares_times:
                self._add([SplitAtChanges(rows, self.slots[join.home])], join.home)
            self._add_constants(join.number)


def _is_join(node: Node) -> bool:
    return node.op is LOOKUP and (node.row_source is not None or "as_of" in node.params)


class _SchedulePlacer:
    """Finds the places of the nodes of a join's frame, or of those of the requests and the candidates."""

    def __init__(self, schedule: Schedule, join: Join | None = None, computed: Sequence[Node] = ()) -> None:
        self._schedule, self._frame = schedule, join.number if join else REQUESTS
        self._start = (join.stage - 1, 0) if join else (0, 0)
        self._places = dict.fromkeys([node.id for node in (join.fields if join else computed)], self._start)
        #: The sets of events and the row expressions that have a join beneath them. They run only once rewritten.
        self._holding_joins: set[str] = set()
        self._earliest: dict[str, Place] = {}
        self._request_inputs = RequestInputs()
        #: By the ID of a stream, the last inputs over it that its lookup's reach was made to cover.
        self._covered: dict[str, Inputs] = {}

    @cached_property
    def _rewriter(self) -> JoinRewriter:
        return JoinRewriter(self, REQUEST_TIME if self._frame == REQUESTS else NOW_FIELD)

    def place(self, nodes: Sequence[Node]) -> None:
        places, holding_joins, start = self._places, self._holding_joins, self._start
        work, frame = self._schedule.work, self._frame
        for node in nodes:
            if node.id in places:
                continue
            if _is_join(node) or (holding_joins and any(source.id in holding_joins for source in node.inputs)):
                if not is_value(node):
                    places[node.id] = start
                    holding_joins.add(node.id)
                    continue
                node = self._rewriter.rewrite(node)
            place = self._earliest.get(node.id, start) if holding_joins else start
            for source in node.inputs:
                if places[source.id] > place:
                    place = places[source.id]
            if isinstance(node.op, Aggregate):
                place = place[0], place[1] + 1
                self._add_aggregate(node, work[place][frame or node.per_candidate])
            elif isinstance(node.op, Elementwise) and node.row_source is None:
                place = place[0], place[1] + 1
                work[place][frame or node.per_candidate].elementwise.append(node)
            elif node.op is LOOKUP:
                place = place[0] + 1, 0
                work[place][frame or node.per_candidate].lookups.append(node)
            places[node.id] = place

    def _add_aggregate(self, node: Node, work: _Work) -> None:
        stream = node.inputs[0]
        if stream.op is LOOKUP and is_table_column(node):
            self._schedule.reach[stream.id].longest = ALL_HISTORY
            work.table_columns[stream.id].append(node)
            return
        inputs = self._request_inputs.of(node)
        if self._covered.get(stream.id) is not inputs:
            self._covered[stream.id] = inputs
            inputs.cover(self._schedule.reach[inputs.stream.lookup.id])
        if "join" in node.params:
            work.listings[node.params["join"], inputs.scan_key].append((node, inputs))
        else:
            work.scans[inputs.scan_key].append((node, inputs))

    def place_of(self, node: Node) -> Place:
        self.place(in_order([node], lambda part: part.id not in self._places))
        return self._places[node.id]

    def place_no_earlier(self, node: Node, place: Place) -> None:
        self._earliest[node.id] = place

    def open_join(self, make: Callable[[int, int], Join]) -> tuple[Join, "_SchedulePlacer"]:
        schedule = self._schedule
        join = make(FIRST_JOIN + len(schedule.joins), self._frame)
        schedule.joins.append(join)
        schedule.slots.append(join.slots)
        varies = not join.original.row_source and any(part.per_candidate for part in join.parts)
        schedule.work[join.stage, 0][self._frame or int(varies)].joins.append(join)
        self._places[join.joined_at.id] = join.stage, 0
        return join, _SchedulePlacer(schedule, join)
