"""The steps that need no store: constants, elementwise operators, broadcasts to candidates, and UDFs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any, Protocol, TypeGuard

import numpy as np
import pyarrow as pa

from fulmen.operators.collections import CONTAINS, LIST_MAX, LIST_MEAN, LIST_MIN, LIST_SUM
from fulmen.operators.elementwise import UDF, ArrowOverload, Elementwise, UdfCode, call_of, code_of, kernel_for
from fulmen.operators.jit import Bytes, Cells, Ints, Kernel, Slots, Statuses
from fulmen.operators.machine import cell_from_float
from fulmen.operators.node import CANDIDATE, COLUMN, FIELD, LITERAL, Node, in_order
from fulmen.operators.types import BAD_CAST, NULL, VALID, DType, Kind, Scalar
from fulmen.operators.values import ENTRY_BYTES
from fulmen.planner.arrow import arrow_type, load_column, pack, parts_of_binary, pool_to_arrow, to_array
from fulmen.planner.buffer import Buffer, Frame, UdfResult
from fulmen.planner.tape import FrameView, Recorder


class Step(Protocol):
    """One call that computes many nodes, for all rows of a frame."""

    def run(self, frame: Frame, buffer: Buffer) -> None: ...

    def kernels(self) -> Iterable[Kernel[Any]]:
        """Every kernel that `run` may call."""

    def describe(self) -> Iterable[tuple[str, int]]:
        """What it does, and to how many nodes."""


class RecordedStep(Step, Protocol):
    """A step that can go on the tape of a single request."""

    def record(self, frame: FrameView, tape: Recorder) -> None:
        """Records the kernel calls of `run`, or else nothing at all."""


def is_recorded(step: object) -> TypeGuard[RecordedStep]:
    return getattr(step, "can_record", False)


@dataclass(frozen=True, slots=True, eq=False)
class Field:
    name: str
    type: DType
    slot: int
    per_candidate: bool


class Constants:
    """Turns a program's constants into cells. Its texts get the first codes of every buffer's pool."""

    def __init__(self, texts: Iterable[str] = ("",)) -> None:
        """A cell that is not valid holds 0, so that code has to exist."""
        self.texts = {text: code for code, text in enumerate(texts)}

    def to_cell(self, value: Scalar, dtype: DType) -> int:
        """The cell by which a constant is matched, so -0.0 is 0.0."""
        if isinstance(value, str):
            return self.texts.setdefault(value, len(self.texts))
        return cell_from_float(value + 0.0) if isinstance(value, float) else int(value or 0)


class SlotMap(dict[str, int]):
    """Each node's slot in one frame, by ID. The first slot is the time: the request's, or the event's."""

    def __init__(self) -> None:
        super().__init__()
        self.size = 1

    def __copy__(self) -> "SlotMap":
        """Many times as fast as the default, which sets each item."""
        other = SlotMap()
        other.update(self)
        other.size = self.size
        return other

    def add(self, nodes: Sequence[Node]) -> int:
        """Gives the nodes consecutive slots, and returns the first."""
        first = self.size
        self.size += len(nodes)
        self.update(zip([node.id for node in nodes], range(first, self.size), strict=True))
        return first


@Kernel
def _fill(cells: Cells, status: Statuses, first_slot: int, values: Ints, states: Bytes) -> None:
    for number in range(len(values)):
        for row in range(cells.shape[1]):
            cells[first_slot + number, row], status[first_slot + number, row] = values[number], states[number]


class Fill:
    """Writes the constants."""

    def __init__(self, literals: Sequence[Node], slots: SlotMap, constants: Constants) -> None:
        self._first_slot = slots.add(literals)
        values = [node.params["value"] for node in literals]
        cells, places, packed = [], [], []
        for place, (node, value) in enumerate(zip(literals, values, strict=True)):
            if isinstance(value, list):
                places.append(place)
                packed.append(pack(node.type, pa.array([value], arrow_type(node.type))))
                value = None
            cells.append(cell_from_float(value) if isinstance(value, float) else constants.to_cell(value, node.type))
        #: The lists and vectors among them, which get their codes in each run.
        self._packed_places = np.array(places, np.int64)
        self._packed = parts_of_binary(pa.concat_arrays(packed)) if packed else None
        self.can_record = not packed
        self._values = np.array(cells, np.int64)
        self._states = np.array([NULL if value is None else VALID for value in values], np.uint8)

    def run(self, frame: Frame, buffer: Buffer) -> None:
        values = self._values
        if self._packed is not None:
            values, codes = values.copy(), np.empty_like(self._packed_places)
            buffer.strings.add_all(*self._packed, codes)
            values[self._packed_places] = codes
        _fill.run(frame.cells, frame.status, self._first_slot, values, self._states)

    def record(self, frame: FrameView, tape: Recorder) -> None:
        tape.call(_fill, frame, self._first_slot, self._values, self._states)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [_fill]

    def describe(self) -> Iterable[tuple[str, int]]:
        return [("constants", len(self._values))]


_LIST_WALKS = (CONTAINS, LIST_SUM, LIST_MEAN, LIST_MIN, LIST_MAX)
#: Reading four items takes about as long as visiting one event.
_LIST_BYTES_PER_UNIT = 4 * ENTRY_BYTES


def _reads_given_list(node: Node) -> bool:
    return node.op in _LIST_WALKS and any(
        below.op in (FIELD, CANDIDATE, COLUMN) and below.type.kind is Kind.LIST for below in in_order(node.inputs[:1])
    )


class Apply:
    """Runs one operator's kernel over all its nodes at one depth."""

    can_record = True

    def __init__(self, op: Elementwise, nodes: Sequence[Node], slots: SlotMap, constants: Constants) -> None:
        given = tuple(source.type for source in nodes[0].inputs)
        self._label = f"{op.name}({', '.join(given)})"
        self._kernel = kernel_for(op, given)
        self._may_fill_pool = nodes[0].type.is_pooled
        self._count = len(nodes)
        self._inputs = np.array([slots[source.id] for node in nodes for source in node.inputs], np.uint32)
        tables = [tuple(op.table(node, constants.to_cell)) for node in nodes] if op.table else []
        distinct = dict.fromkeys(tables)
        spans = dict(zip(distinct, pairwise(accumulate(map(len, distinct), initial=2 * len(tables))), strict=True))
        self._tables = np.fromiter(chain(*map(spans.__getitem__, tables), *distinct), np.int64)
        #: The lists that are read item by item, and whose length the caller or the data decides.
        self._long_lists = [slots[node.inputs[0].id] for node in nodes if _reads_given_list(node)]
        self._first_slot = slots.add(nodes)

    def run(self, frame: Frame, buffer: Buffer) -> None:
        kernel, strings = self._kernel.run, buffer.strings
        if self._long_lists and buffer.meter:
            size = strings.bytes_of(frame.cells[self._long_lists], frame.status[self._long_lists])
            buffer.meter.add_work(size // _LIST_BYTES_PER_UNIT)
        if self._may_fill_pool:
            strings.fill(kernel, frame.cells, frame.status, self._first_slot, self._inputs, self._tables)
        else:
            kernel(strings.pool, frame.cells, frame.status, self._first_slot, self._inputs, self._tables)

    def record(self, frame: FrameView, tape: Recorder) -> None:
        if self._long_lists:
            tape.require_at_most(tape.has_budget, 0)
        tape.call(self._kernel, tape.strings, frame, self._first_slot, self._inputs, self._tables)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [self._kernel]

    def describe(self) -> Iterable[tuple[str, int]]:
        return [(self._label, self._count)]


class Convert:
    """Passes the inputs of all its nodes to Arrow as one array."""

    def __init__(self, overload: ArrowOverload, nodes: Sequence[Node], slots: SlotMap) -> None:
        self._overload, self._params = overload, nodes[0].params
        self._label = f"{nodes[0].op.name}({overload.takes[0]})"
        self._inputs = np.array([slots[node.inputs[0].id] for node in nodes])
        first_slot = slots.add(nodes)
        self._outputs = slice(first_slot, first_slot + len(nodes))

    def run(self, frame: Frame, buffer: Buffer) -> None:
        if self._overload.takes[0].is_pooled:
            buffer.count_copy(frame, self._inputs)
        given = frame.status[self._inputs].ravel()
        texts = pool_to_arrow(buffer.strings, pa.large_binary())
        values = to_array(self._overload.takes[0], frame.cells[self._inputs].ravel(), given, texts)
        converted = self._overload.convert(values, **self._params)
        cells, status = frame.cells[self._outputs].reshape(-1), frame.status[self._outputs].reshape(-1)
        load_column(converted, cells, status, buffer.strings)
        status[converted.is_null().to_numpy(zero_copy_only=False)] = BAD_CAST
        skipped = given != VALID
        cells[skipped], status[skipped] = 0, given[skipped]

    def kernels(self) -> Iterable[Kernel[Any]]:
        return []

    def describe(self) -> Iterable[tuple[str, int]]:
        return [(self._label, len(self._inputs))]


@Kernel
def _repeat(
    requests: Cells, request_status: Statuses, sources: Slots, first_slot: int, cells: Cells, status: Statuses
) -> None:
    # In a backfill, every row is a request with one candidate.
    stride = 0 if requests.shape[1] == 1 else 1
    for number in range(len(sources)):
        for row in range(cells.shape[1]):
            cells[first_slot + number, row] = requests[sources[number], row * stride]
            status[first_slot + number, row] = request_status[sources[number], row * stride]


class Broadcast:
    """Repeats values of the request beside each of its candidates."""

    can_record = True

    def __init__(self, nodes: Sequence[Node], request_slots: SlotMap, slots: SlotMap) -> None:
        self._sources = np.array([request_slots[node.id] for node in nodes], np.uint32)
        self._first_slot = slots.add(nodes)

    def run(self, frame: Frame, buffer: Buffer) -> None:
        requests = buffer.requests
        if buffer.owners is not None:
            picked = np.ix_(self._sources, buffer.owners)
            slots = slice(self._first_slot, self._first_slot + len(self._sources))
            frame.cells[slots], frame.status[slots] = requests.cells[picked], requests.status[picked]
            return
        _repeat.run(requests.cells, requests.status, self._sources, self._first_slot, frame.cells, frame.status)

    def record(self, frame: FrameView, tape: Recorder) -> None:
        tape.call(_repeat, tape.requests, self._sources, self._first_slot, frame)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [_repeat]

    def describe(self) -> Iterable[tuple[str, int]]:
        return [("repeat the request's values", len(self._sources))]


def all_failed(code: UdfCode, rows: int, cause: str) -> UdfResult:
    return UdfResult(pa.nulls(rows, arrow_type(code.returns)), np.ones(rows, np.uint8), [cause])


class CallUdf:
    """Calls a UDF once for all its nodes at one depth, their inputs end to end. It skips rows that are not ready."""

    def __init__(self, nodes: Sequence[Node], slots: SlotMap) -> None:
        self._code = code_of(nodes[0])
        self._types = [source.type for source in nodes[0].inputs]
        #: Indexed [argument, node].
        self._inputs = np.array([[slots[source.id] for source in node.inputs] for node in nodes]).T
        first_slot = slots.add(nodes)
        self._outputs = slice(first_slot, first_slot + len(nodes))

    def run(self, frame: Frame, buffer: Buffer) -> None:
        cells, status = frame.cells[self._outputs].reshape(-1), frame.status[self._outputs].reshape(-1)
        given = frame.status[self._inputs].reshape(len(self._types), len(cells))
        cells[:], status[:] = 0, given.max(axis=0)
        ready = np.flatnonzero(status <= NULL)
        if not len(ready):
            return
        for dtype, slots in zip(self._types, self._inputs, strict=True):
            if dtype.is_pooled:
                buffer.count_copy(frame, slots)
        pool = pool_to_arrow(buffer.strings, pa.large_binary())
        columns = [
            to_array(dtype, frame.cells[slots].ravel()[ready], states[ready], pool)
            for dtype, slots, states in zip(self._types, self._inputs, given, strict=True)
        ]
        if buffer.runner is None:
            outcome = all_failed(self._code, len(ready), f"nothing was given to run the UDF {self._code.name}")
        else:
            outcome = buffer.runner.run(self._code, columns)
        ready_cells, ready_status = np.empty(len(ready), np.int64), np.empty(len(ready), np.uint8)
        load_column(outcome.values, ready_cells, ready_status, buffer.strings)
        for number, cause in enumerate(outcome.causes, 1):
            ready_status[outcome.failures == number] = buffer.status_for(cause)
        cells[ready], status[ready] = ready_cells, ready_status

    def kernels(self) -> Iterable[Kernel[Any]]:
        return []

    def describe(self) -> Iterable[tuple[str, int]]:
        return [(f"udf {self._code.name}({', '.join(self._types)})", self._inputs.shape[1])]


def udf_steps(nodes: Iterable[Node], slots: SlotMap) -> list[CallUdf]:
    """A step for each UDF and its constants, among nodes of one depth and one list of input types."""
    by_call: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        by_call[call_of(node)].append(node)
    return [CallUdf(same, slots) for same in by_call.values()]


@dataclass(frozen=True, kw_only=True, eq=False)
class PlannedOperator(Elementwise):
    """An operator that only the planner makes, and no config holds. It brings its own steps."""

    steps: Callable[[Sequence[Node], SlotMap], list[Step]]


def constant_steps(read: Iterable[Node], slots: SlotMap, constants: Constants) -> list[Step]:
    """A step for the constants among the nodes that a frame's other steps read."""
    literals = list({node.id: node for node in read if node.op is LITERAL}.values())
    return [Fill(literals, slots, constants)] if literals else []


def elementwise_steps(nodes: Iterable[Node], slots: SlotMap, constants: Constants) -> list[Step]:
    """The steps for nodes of one depth: one for each operator and its input types."""
    alike: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
    for node in nodes:
        alike[node.op, *[source.type for source in node.inputs]].append(node)
    steps: list[Step] = []
    for (op, *given), group in alike.items():
        if op is UDF:
            steps += udf_steps(group, slots)
            continue
        if isinstance(op, PlannedOperator):
            steps += op.steps(group, slots)
            continue
        overload = op.overload_for(tuple(given))
        if isinstance(overload, ArrowOverload):
            by_params: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
            for node in group:
                by_params[tuple(node.params.values())].append(node)
            steps += [Convert(overload, same, slots) for same in by_params.values()]
        else:
            steps.append(Apply(op, group, slots, constants))
    return steps
