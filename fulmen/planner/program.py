"""A program: the steps that compute one list of features, and nothing else."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.jit import Cells, Kernel, Slots, Statuses
from fulmen.operators.leaves import FIELD
from fulmen.operators.machine import cell_from_float
from fulmen.operators.node import Node, in_order
from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import DType, Scalar
from fulmen.operators.windows import TIME_SLOT
from fulmen.planner import strings
from fulmen.planner.arrow import dtype_of, load_column, pool_to_arrow, to_array
from fulmen.planner.buffer import Buffer
from fulmen.planner.config import Needs, needs_of
from fulmen.planner.reader import Reader
from fulmen.planner.result import RESULT_KERNELS, Columns, Result
from fulmen.planner.scan.step import Scan
from fulmen.planner.schedule import Field, schedule

_CELLS_IN_A_BATCH = 1 << 22
_MOST_ROWS_IN_A_BATCH = 100_000
# A buffer that a large batch or a long history has stretched past this is dropped after use.
_MOST_POOLED_BYTES = 64 << 20


@Kernel
def _gather(cells: Cells, status: Statuses, slots: Slots, own_cells: Cells, own_status: Statuses) -> None:
    if cells.shape[1] == 1:
        # The loop over rows would cost more than its one turn.
        for column in range(len(slots)):
            own_cells[column, 0], own_status[column, 0] = cells[slots[column], 0], status[slots[column], 0]
        return
    for column in range(len(slots)):
        for row in range(cells.shape[1]):
            own_cells[column, row], own_status[column, row] = cells[slots[column], row], status[slots[column], row]


class Program:
    """Thread-safe: every run takes a buffer of its own from the pool."""

    def __init__(self, plan_id: str, outputs: Mapping[str, Node]) -> None:
        self._outputs = outputs
        self._nodes = in_order(outputs.values())
        self.fields, self.steps, slots, constants = schedule(self._nodes, list(outputs.values()))
        self._texts = list(constants.texts)
        self._slot_count = slots.size
        self._output_slots = np.array([slots[node.id] for node in outputs.values()], np.uint32)
        self._columns = Columns(plan_id, tuple(outputs), tuple(node.type for node in outputs.values()))
        self._buffers: list[Buffer] = []
        self.names, self.types, self.layout = self._columns.names, self._columns.types, self._columns.layout
        self.node_count = len(self._nodes)

    @cached_property
    def needs(self) -> Needs:
        return needs_of(self._nodes)

    @cached_property
    def passthrough(self) -> frozenset[str]:
        """The features that are just the request field of their own name."""
        return frozenset(
            name for name, node in self._outputs.items() if node.op is FIELD and node.params["name"] == name
        )

    @property
    def batch_rows(self) -> int:
        """How many rows fill a buffer of modest size. Odd, so that the slots of one row spread over the cache."""
        cuts = max((step.cut_count for step in self.steps if isinstance(step, Scan)), default=0)
        return min(_MOST_ROWS_IN_A_BATCH, _CELLS_IN_A_BATCH // (self._slot_count + cuts)) | 1

    def warm(self) -> None:
        """Compiles or loads every kernel that a run may call."""
        kernels: list[Kernel[Any]] = [*strings.KERNELS, _gather, *RESULT_KERNELS]
        for kernel in kernels + [kernel for step in self.steps for kernel in step.kernels()]:
            kernel.load()

    def run_one(self, values: Mapping[Field, Scalar], at: int, reader: Reader) -> Result:
        """Runs one request. `values` has the fields that were given, each already of its type."""
        buffer = self._take_buffer(1, reader)
        cells, status = buffer.requests.cells, buffer.requests.status
        cells[TIME_SLOT, 0], status[TIME_SLOT, 0] = at, VALID
        for field in self.fields:
            value = values.get(field)
            if value is None:
                cell, state = 0, NULL if field in values else buffer.status_for(_missing(field))
            elif isinstance(value, str):
                cell, state = buffer.strings.code_of(value.encode()), VALID
            else:
                cell, state = cell_from_float(value) if isinstance(value, float) else value, VALID
            cells[field.slot, 0], status[field.slot, 0] = cell, state
        return self._run(buffer, at)

    def run_batch(self, fields: Mapping[str, pa.Array], times: NDArray[np.int64], reader: Reader) -> Result:
        """Runs a request for each time, with its fields in columns of `ARROW_TYPES`."""
        buffer = self._take_buffer(len(times), reader)
        cells, status = buffer.requests.cells, buffer.requests.status
        cells[TIME_SLOT], status[TIME_SLOT] = times, VALID
        for field in self.fields:
            column = fields.get(field.name)
            if column is None or dtype_of(column) is not field.type:
                cells[field.slot], status[field.slot] = 0, buffer.status_for(_missing(field))
            else:
                load_column(column, cells[field.slot], status[field.slot], buffer.strings)
        return self._run(buffer, int(times.max()) if len(times) else 0)

    def _take_buffer(self, rows: int, reader: Reader) -> Buffer:
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = Buffer(self._texts)
        buffer.requests.resize(self._slot_count, rows)
        buffer.reader = reader
        return buffer

    def _run(self, buffer: Buffer, at: int) -> Result:
        frame = buffer.requests
        for step in self.steps:
            step.run(frame, buffer)
        shape = len(self._output_slots), frame.cells.shape[1]
        cells, status = np.empty(shape, np.int64), np.empty(shape, np.uint8)
        _gather.run(frame.cells, frame.status, self._output_slots, cells, status)
        texts = None
        if (places := self._columns.places.get(DType.STR)) is not None:
            pool = pool_to_arrow(buffer.strings, pa.large_string())
            texts = to_array(DType.STR, cells[places].ravel(), status[places].ravel(), pool)
        result = Result(self._columns, cells, status, texts, buffer.causes, at)
        buffer.reset()
        if buffer.nbytes <= _MOST_POOLED_BYTES:
            self._buffers.append(buffer)
        return result


def _missing(field: Field) -> str:
    return f'the request has no {field.type} field "{field.name}"'
