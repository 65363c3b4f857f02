"""The step that calls a UDF."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fulmen.operators.jit import Kernel
from fulmen.operators.node import Node
from fulmen.operators.status import NULL
from fulmen.operators.udf import call_of, code_of
from fulmen.planner.arrow import load_column, pool_to_arrow, to_array
from fulmen.planner.buffer import Buffer, Frame
from fulmen.planner.runner import all_failed

if TYPE_CHECKING:
    from fulmen.planner.steps import SlotMap


class CallUdf:
    """Passes the inputs of nodes of one UDF at one depth in one call, end to end, but for rows not ready."""

    def __init__(self, nodes: Sequence[Node], slots: "SlotMap") -> None:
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
        own_cells, own_status = np.empty(len(ready), np.int64), np.empty(len(ready), np.uint8)
        load_column(outcome.values, own_cells, own_status, buffer.strings)
        for number, cause in enumerate(outcome.causes, 1):
            own_status[outcome.failures == number] = buffer.status_for(cause)
        cells[ready], status[ready] = own_cells, own_status

    def kernels(self) -> Iterable[Kernel[Any]]:
        return []

    def describe(self) -> Iterable[tuple[str, int]]:
        return [(f"udf {self._code.name}({', '.join(self._types)})", self._inputs.shape[1])]


def udf_steps(nodes: Iterable[Node], slots: "SlotMap") -> list[CallUdf]:
    """A step for each UDF and its constants, among nodes of one depth and one list of input types."""
    by_call: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        by_call[call_of(node)].append(node)
    return [CallUdf(same, slots) for same in by_call.values()]
