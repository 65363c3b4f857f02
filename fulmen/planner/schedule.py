"""Lays a graph out as a flat list of steps over dense slots.

A node's place is (stage, level). A lookup starts a new stage, one past its key's, so that all lookups of one depth
are fetched together. Within a stage, a node stands one level past its inputs. Nodes that vary by candidate have a
frame of their own, and all others run once for the request. Pairs here are indexed by `Node.per_candidate`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fulmen.operators.elementwise import Elementwise
from fulmen.operators.leaves import CANDIDATE, FIELD, NOW
from fulmen.operators.node import Node
from fulmen.operators.streams import LOOKUP
from fulmen.operators.summaries import summary_kernels
from fulmen.operators.types import DType
from fulmen.operators.windows import TIME_SLOT, Aggregate, value_type
from fulmen.planner.broadcast import Broadcast
from fulmen.planner.fetch import FetchStep, Reach
from fulmen.planner.scan.request import Inputs, RequestInputs
from fulmen.planner.scan.step import Scan
from fulmen.planner.steps import Constants, SlotMap, Step, constant_steps, elementwise_steps

Place = tuple[int, int]


class Field(NamedTuple):
    name: str
    type: DType
    slot: int
    per_candidate: bool


@dataclass
class _Work:
    """The nodes at one place in one frame."""

    lookups: list[Node] = field(default_factory=list)
    elementwise: list[Node] = field(default_factory=list)
    #: Aggregates that read no value of the request scan apart: more rows can share their events, and summaries serve.
    scans: dict[tuple[str, bool, str], list[tuple[Node, Inputs]]] = field(default_factory=lambda: defaultdict(list))

    def operands(self) -> Iterable[Node]:
        """What its steps read from their frame, but for the scans, which keep constants in a frame of their own."""
        return (source for node in (*self.lookups, *self.elementwise) for source in node.inputs)

    def scanned(self) -> Iterable[Node]:
        for aggregates in self.scans.values():
            for _, inputs in aggregates:
                yield from (inputs.stream.lookup, *inputs.values, *([inputs.match.value] if inputs.match else []))


class Schedule:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        """`nodes` is all that the outputs need, each node after its inputs."""
        self.slots, self.constants = (SlotMap(), SlotMap()), Constants()
        #: Each with whether it runs on the frame of the candidates.
        self.steps: list[tuple[Step, bool]] = []
        self.fields: list[Field] = []
        for node in nodes:
            if node.op is NOW:
                self.slots[False][node.id] = self.slots[True][node.id] = TIME_SLOT
            elif node.op is FIELD or node.op is CANDIDATE:
                slot = self.slots[node.per_candidate].add([node])
                self.fields.append(Field(node.params["name"], node.type, slot, node.per_candidate))

        work, reach = _place(nodes)
        #: By the ID of each lookup.
        self.reach = reach
        for per_candidate in (False, True):
            read = [node for both in work.values() for node in both[per_candidate].operands()]
            read += [] if per_candidate else outputs
            self._add(constant_steps(read, self.slots[per_candidate], self.constants), per_candidate)
        for _, (once, each) in sorted(work.items()):
            self._broadcast([*each.operands(), *each.scanned()])
            if once.lookups or each.lookups:
                self._add([FetchStep(once.lookups + each.lookups, reach, self.slots)], False)
            for per_candidate, own in ((False, once), (True, each)):
                slots = self.slots[per_candidate]
                self._add([Scan(aggregates, slots, self.constants) for aggregates in own.scans.values()], per_candidate)
                self._add(elementwise_steps(own.elementwise, slots, self.constants), per_candidate)

    def _add(self, steps: Iterable[Step], per_candidate: bool) -> None:
        self.steps += [(step, per_candidate) for step in steps]

    def _broadcast(self, read: Iterable[Node]) -> None:
        request_slots, slots = self.slots
        if absent := {node.id: node for node in read if node.id not in slots}:
            self._add([Broadcast(list(absent.values()), request_slots, slots)], True)


def _place(nodes: Sequence[Node]) -> tuple[dict[Place, tuple[_Work, _Work]], dict[str, Reach]]:
    places: dict[str, Place] = {}
    work: dict[Place, tuple[_Work, _Work]] = defaultdict(lambda: (_Work(), _Work()))
    reach: dict[str, Reach] = defaultdict(Reach)
    request_inputs = RequestInputs()
    for node in nodes:
        place = 0, 0
        for source in node.inputs:
            if places[source.id] > place:
                place = places[source.id]
        if isinstance(node.op, Aggregate):
            place = place[0], place[1] + 1
            stream, match, values = inputs = request_inputs.of(node)
            by_rows = bool(match or values) or summary_kernels(node.op, value_type(node)) is None
            reach[stream.lookup.id].cover(stream, by_rows)
            scan = stream.lookup.id, bool(values), match.condition.id if match else ""
            work[place][node.per_candidate].scans[scan].append((node, inputs))
        elif isinstance(node.op, Elementwise) and node.row_source is None:
            place = place[0], place[1] + 1
            work[place][node.per_candidate].elementwise.append(node)
        elif node.op is LOOKUP:
            place = place[0] + 1, 0
            work[place][node.per_candidate].lookups.append(node)
        places[node.id] = place
    return work, reach
