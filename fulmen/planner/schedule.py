"""Lays a graph out as a flat list of steps over dense slots.

A node's place is (stage, level). A lookup starts a new stage, one past its key's, so that all lookups of one depth
are fetched together. Within a stage, a node stands one level past its inputs.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fulmen.operators.elementwise import Elementwise
from fulmen.operators.leaves import FIELD, LITERAL, NOW
from fulmen.operators.node import Node
from fulmen.operators.streams import LOOKUP, parts_of
from fulmen.operators.types import DType
from fulmen.operators.windows import TIME_SLOT, Aggregate
from fulmen.planner.fetch import FetchStep
from fulmen.planner.scan.step import Scan
from fulmen.planner.steps import Constants, SlotMap, Step, constant_steps, elementwise_steps

Place = tuple[int, int]

_NOTHING = frozenset[str]()


class Field(NamedTuple):
    name: str
    type: DType
    slot: int


class Schedule(NamedTuple):
    fields: list[Field]
    steps: list[Step]
    slots: SlotMap
    constants: Constants


def _request_values(nodes: Sequence[Node]) -> dict[str, frozenset[str]]:
    """For each row expression, stream and aggregate: the values of the request that its work on events reads."""
    values: dict[str, frozenset[str]] = {}
    for node in nodes:
        if node.op is LOOKUP:
            values[node.id] = _NOTHING
        elif node.row_source or node.type is DType.EVENTS or isinstance(node.op, Aggregate):
            own = _NOTHING
            for source in node.inputs:
                if source.row_source or source.type is DType.EVENTS:
                    own = own | values[source.id] if own else values[source.id]
                elif source.op is not LITERAL:
                    own |= {source.id}
            values[node.id] = own
    return values


def schedule(nodes: Sequence[Node], outputs: Sequence[Node]) -> Schedule:
    """`nodes` is all that the outputs need, each node after its inputs."""
    request_values = _request_values(nodes)
    places: dict[str, Place] = {}
    reach: dict[str, int] = defaultdict(int)
    lookups: dict[Place, list[Node]] = defaultdict(list)
    elementwise: dict[Place, list[Node]] = defaultdict(list)
    # Aggregates that read no value of the request scan apart, since more requests can share their events.
    scans: dict[Place, dict[tuple[str, bool], list[Node]]] = defaultdict(lambda: defaultdict(list))
    read_in_frame = list(outputs)
    for node in nodes:
        stage, level = place = max([places[source.id] for source in node.inputs], default=(0, 0))
        if node.op is LOOKUP:
            place = stage + 1, 0
            lookups[place].append(node)
            read_in_frame += node.inputs
        elif isinstance(node.op, Aggregate):
            place = stage, level + 1
            stream = parts_of(node.inputs[0])
            reach[stream.lookup.id] = max(reach[stream.lookup.id], stream.oldest)
            scans[place][stream.lookup.id, bool(request_values[node.id])].append(node)
        elif isinstance(node.op, Elementwise) and node.row_source is None:
            place = stage, level + 1
            elementwise[place].append(node)
            read_in_frame += node.inputs
        places[node.id] = place

    slots, constants = SlotMap(), Constants()
    slots.update((node.id, TIME_SLOT) for node in nodes if node.op is NOW)
    fields = [Field(node.params["name"], node.type, slots.add([node])) for node in nodes if node.op is FIELD]
    steps = constant_steps(read_in_frame, slots, constants)
    for place in sorted({*lookups, *elementwise, *scans}):
        if place in lookups:
            steps.append(FetchStep(lookups[place], reach, slots))
        steps += [Scan(aggregates, request_values, slots, constants) for aggregates in scans[place].values()]
        steps += elementwise_steps(elementwise[place], slots, constants)
    return Schedule(fields, steps, slots, constants)
