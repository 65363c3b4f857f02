"""A program: the flat list of steps, over dense slots, that computes one list of features.

A `Schedule` lays the graph out. A node's place in it is (stage, depth). A lookup starts a new stage, one past its
key's, so that all lookups of one stage are fetched together. Within a stage, a node stands one deeper than its inputs.

Nodes that vary by candidate have a frame of their own, and all others run once for the request. Every pair in this
module is indexed by `Node.per_candidate`.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.aggregator import TIME_SLOT, Aggregate
from fulmen.operators.elementwise import UDF, Elementwise, UdfCode, code_of
from fulmen.operators.jit import Kernel
from fulmen.operators.machine import cell_from_float
from fulmen.operators.node import CANDIDATE, FIELD, NOW, Node, in_order
from fulmen.operators.streams import LOOKUP
from fulmen.operators.types import NULL, VALID, DType, Kind, Scalar
from fulmen.planner.arrow import dtype_of, load_column, read_entries
from fulmen.planner.buffer import BUDGET, POOL_KERNELS, Buffer, Meter, UdfExecutor, give_back, take_buffer, work_of_row
from fulmen.planner.config import Needs, index_of, needs_of
from fulmen.planner.fetch import FetchStep, TimeRange
from fulmen.planner.outputs import OUTPUT_KERNELS, Columns, Outputs, RunResult
from fulmen.planner.reader import Index, Reader
from fulmen.planner.scan.filters import Inputs, RequestInputs
from fulmen.planner.scan.step import Scan
from fulmen.planner.steps import Broadcast, Constants, SlotMap, Step, constant_steps, elementwise_steps

Place = tuple[int, int]

_CELLS_PER_BATCH = 1 << 22
# A guess at the size of a list, map or vector: the pool keeps each row's until the batch ends.
_CELLS_PER_PACKED_VALUE = 512
_MAX_BATCH_ROWS = 100_000


class Field(NamedTuple):
    name: str
    type: DType
    slot: int
    per_candidate: bool


@dataclass
class _Work:
    """The nodes at one place in one frame."""

    lookups: list[Node] = dataclasses.field(default_factory=list)
    elementwise: list[Node] = dataclasses.field(default_factory=list)
    scans: dict[Hashable, list[tuple[Node, Inputs]]] = dataclasses.field(default_factory=lambda: defaultdict(list))

    def operands(self) -> Iterable[Node]:
        """What its steps read from their frame. A scan keeps the constants of its expressions in a frame of its own."""
        yield from (source for node in (*self.lookups, *self.elementwise) for source in node.inputs)
        yield from (node for scan in self.scans.values() for _, inputs in scan for node in inputs.arguments)

    def scanned(self) -> Iterable[Node]:
        for aggregates in self.scans.values():
            for _, inputs in aggregates:
                yield from (inputs.stream.lookup, *inputs.values)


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
        #: How far the windows of each lookup go, by its ID.
        self.reach = reach
        for per_candidate in (False, True):
            read = [node for both in work.values() for node in both[per_candidate].operands()]
            read += [] if per_candidate else outputs
            self._add(constant_steps(read, self.slots[per_candidate], self.constants), per_candidate)
        for _, (shared, varying) in sorted(work.items()):
            self._broadcast([*varying.operands(), *varying.scanned()])
            if shared.lookups or varying.lookups:
                self._add([FetchStep(shared.lookups + varying.lookups, reach, self.slots)], False)
            for per_candidate, part in ((False, shared), (True, varying)):
                slots = self.slots[per_candidate]
                self._add(
                    [Scan(aggregates, slots, self.constants) for aggregates in part.scans.values()], per_candidate
                )
                self._add(elementwise_steps(part.elementwise, slots, self.constants), per_candidate)

    def _add(self, steps: Iterable[Step], per_candidate: bool) -> None:
        self.steps += [(step, per_candidate) for step in steps]

    def _broadcast(self, read: Iterable[Node]) -> None:
        request_slots, slots = self.slots
        if absent := {node.id: node for node in read if node.id not in slots}:
            self._add([Broadcast(list(absent.values()), request_slots, slots)], True)


def _place(nodes: Sequence[Node]) -> tuple[dict[Place, tuple[_Work, _Work]], dict[str, TimeRange]]:
    places: dict[str, Place] = {}
    work: dict[Place, tuple[_Work, _Work]] = defaultdict(lambda: (_Work(), _Work()))
    reach: dict[str, TimeRange] = defaultdict(TimeRange)
    request_inputs = RequestInputs()
    for node in nodes:
        place = 0, 0
        for source in node.inputs:
            if places[source.id] > place:
                place = places[source.id]
        if isinstance(node.op, Aggregate):
            place = place[0], place[1] + 1
            inputs = request_inputs.of(node)
            inputs.cover(reach[inputs.stream.lookup.id], node)
            work[place][node.per_candidate].scans[inputs.scan_key].append((node, inputs))
        elif isinstance(node.op, Elementwise) and node.row_source is None:
            place = place[0], place[1] + 1
            work[place][node.per_candidate].elementwise.append(node)
        elif node.op is LOOKUP:
            place = place[0] + 1, 0
            work[place][node.per_candidate].lookups.append(node)
        places[node.id] = place
    return work, reach


class Candidates(NamedTuple):
    size: int
    #: The fields that any candidate has, each already of its type.
    columns: Mapping[Field, pa.Array]
    #: For a field that only some have, which candidates lack it.
    lacking: Mapping[Field, NDArray[np.bool_]]


class Program:
    """Thread-safe: every run takes a buffer of its own from the pool."""

    def __init__(self, plan_id: str, features: Mapping[str, Node]) -> None:
        self.outputs = tuple(features.values())
        self.nodes = in_order(self.outputs)
        schedule = Schedule(self.nodes, self.outputs)
        self.fields, self.steps, self._reach = schedule.fields, schedule.steps, schedule.reach
        self._texts = [text.encode() for text in schedule.constants.texts]
        self._slot_counts = [slots.size for slots in schedule.slots]
        self.names, self.types = tuple(features), tuple([node.type for node in self.outputs])
        varies = np.array([node.per_candidate for node in self.outputs], np.bool_)
        #: The features that vary by candidate.
        self.per_candidate = tuple(compress(self.names, varies.tolist()))
        self._outputs = []
        for slots, in_frame in zip(schedule.slots, (~varies, varies), strict=True):
            mask = in_frame.tolist()
            output_slots = [slots[node.id] for node in compress(self.outputs, mask)]
            types = list(compress(self.types, mask))
            self._outputs.append(Outputs(np.flatnonzero(in_frame).tolist(), types, output_slots, slots.size))
        self._columns = Columns(plan_id, self.names, self.types, self.per_candidate)
        self.layout, self.node_count = self._columns.layout, len(self.nodes)

    @cached_property
    def needs(self) -> Needs:
        return needs_of(self.nodes)

    @cached_property
    def reach(self) -> dict[Index, tuple[int, int]]:
        """How far back and ahead of a request each index is read, in microseconds. A table goes all the way back."""
        reach: dict[Index, tuple[int, int]] = {}
        for node in self.nodes:
            if node.op is LOOKUP:
                windows, (back, ahead) = self._reach[node.id], reach.get(index_of(node), (0, 0))
                reach[index_of(node)] = max(back, windows.longest), max(ahead, windows.ahead)
        return reach

    @cached_property
    def udfs(self) -> tuple[UdfCode, ...]:
        """If there are any, a run waits on other processes and does not belong on an event loop."""
        return tuple(dict.fromkeys(code_of(node) for node in self.nodes if node.op is UDF))

    @cached_property
    def batch_rows(self) -> int:
        """How many rows fill a buffer of modest size. Odd, so that the slots of one row spread over the cache."""
        cuts = max((step.bound_count for step, _ in self.steps if isinstance(step, Scan)), default=0)
        packed = sum(node.type.kind is not Kind.PLAIN for node in self.nodes) * _CELLS_PER_PACKED_VALUE
        return min(_MAX_BATCH_ROWS, _CELLS_PER_BATCH // (sum(self._slot_counts) + cuts + packed)) | 1

    @cached_property
    def _work_of_candidate(self) -> int:
        """Apart from the events that its scans read."""
        return work_of_row(
            node for node in self.nodes if node.per_candidate and not node.row_source and node.type is not DType.EVENTS
        )

    def warm(self, runner: UdfExecutor | None = None) -> None:
        """Compiles or loads every kernel that a run may call, and readies its UDFs."""
        if self.udfs and runner:
            runner.warm(self.udfs)
        kernels: list[Kernel[Any]] = [*POOL_KERNELS, *OUTPUT_KERNELS]
        if any(node.type.kind in (Kind.LIST, Kind.MAP) for node in self.nodes):
            kernels.append(read_entries)
        for kernel in kernels + [kernel for step, _ in self.steps for kernel in step.kernels()]:
            kernel.load()

    def run_one(
        self,
        values: Mapping[Field, Scalar | bytes],
        at: int,
        reader: Reader,
        candidates: Candidates | None = None,
        runner: UdfExecutor | None = None,
    ) -> RunResult:
        """Runs one request. `values` has the fields that were given, each already of its type.

        Without `candidates` it also holds the fields of the one candidate.
        """
        buffer = self._take_buffer(1, candidates.size if candidates else 1, at, reader, runner)
        for field in self.fields:
            if field.per_candidate and candidates:
                _load_field(buffer, field, candidates.columns.get(field), candidates.lacking.get(field))
                continue
            value = values.get(field)
            if value is None:
                cell, state = 0, NULL if field in values else buffer.status_for(_missing(field))
            elif isinstance(value, int):
                cell, state = value, VALID
            elif isinstance(value, float):
                cell, state = cell_from_float(value), VALID
            else:
                cell, state = buffer.strings.code_of(value.encode() if isinstance(value, str) else value), VALID
            frame = buffer.candidates if field.per_candidate else buffer.requests
            frame.cells[field.slot, 0], frame.status[field.slot, 0] = cell, state
        return self._run(buffer, at, candidates.size if candidates else None)

    def run_batch(
        self,
        fields: Mapping[str, pa.Array],
        times: NDArray[np.int64],
        reader: Reader,
        runner: UdfExecutor | None = None,
    ) -> RunResult:
        """Runs a request with one candidate for each time. The fields are columns of their own Arrow types."""
        buffer = self._take_buffer(len(times), len(times), times, reader, runner)
        for field in self.fields:
            _load_field(buffer, field, fields.get(field.name), None)
        return self._run(buffer, int(times.max()) if len(times) else 0, None)

    @contextmanager
    def batch(self, times: NDArray[np.int64], reader: Reader, runner: UdfExecutor | None) -> Iterator[Buffer]:
        """For a program with no candidates: the caller fills the slots of `fields`, and then calls `run_steps`."""
        buffer = self._take_buffer(len(times), 0, times, reader, runner)
        yield buffer
        give_back(buffer)

    def run_steps(self, buffer: Buffer) -> NDArray[np.uint32]:
        """Returns the slot of each feature in the frame of the requests."""
        for step, _ in self.steps:
            step.run(buffer.requests, buffer)
        return self._outputs[False].slots

    def _take_buffer(
        self, rows: int, candidate_rows: int, times: int | NDArray[np.int64], reader: Reader, runner: UdfExecutor | None
    ) -> Buffer:
        meter = None
        if budget := BUDGET.get():
            meter, (shared, varying) = Meter(budget), self._outputs
            meter.add_to_answer(rows * shared.row_bytes + candidate_rows * varying.row_bytes)
            if self.per_candidate:
                meter.add_work(candidate_rows * self._work_of_candidate)
        buffer = take_buffer(self._texts)
        buffer.meter = buffer.strings.meter = buffer.keys.meter = meter
        buffer.reader, buffer.runner, buffer.at = reader, runner, times if isinstance(times, int) else None
        buffer.requests.prepare(self._slot_counts[False], rows, times)
        if self.per_candidate:
            buffer.candidates.prepare(self._slot_counts[True], candidate_rows, times)
        return buffer

    def _run(self, buffer: Buffer, at: int, candidate_count: int | None) -> RunResult:
        frames = buffer.requests, buffer.candidates
        for step, per_candidate in self.steps:
            step.run(frames[per_candidate], buffer)
        shared = self._outputs[False].gather(buffer.requests, buffer.strings)
        varying = self._outputs[True].gather(buffer.candidates, buffer.strings) if self.per_candidate else None
        watermarks = {lookup: history.watermark for lookup, history in buffer.histories.items()}
        result = RunResult(self._columns, shared, varying, buffer.causes, at, candidate_count, watermarks)
        give_back(buffer)
        return result


def _load_field(buffer: Buffer, field: Field, column: pa.Array | None, lacking: NDArray[np.bool_] | None) -> None:
    frame = buffer.candidates if field.per_candidate else buffer.requests
    cells, status = frame.cells[field.slot], frame.status[field.slot]
    if column is None or dtype_of(column) is not field.type:
        cells[:], status[:] = 0, buffer.status_for(_missing(field))
        return
    load_column(column, cells, status, buffer.strings)
    if lacking is not None:
        status[lacking] = buffer.status_for(_missing(field))


def _missing(field: Field) -> str:
    return f'{"a candidate" if field.per_candidate else "the request"} has no {field.type} field "{field.name}"'
