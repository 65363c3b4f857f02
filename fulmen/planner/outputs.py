"""A run's outputs, gathered from one frame into memory of their own."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.jit import Bytes, Cells, Floats, Kernel, Slots, Statuses
from fulmen.operators.machine import float_from_cell
from fulmen.operators.status import VALID
from fulmen.operators.types import SECOND, VALUE_TYPES, DType, from_micros
from fulmen.planner.arrow import pool_to_arrow, to_array
from fulmen.planner.buffer import Frame
from fulmen.planner.strings import Strings

#: In the dense form, starts the name of a list of features that vary by candidate.
CANDIDATES_PREFIX = "candidates."

_TYPE_ORDER = {dtype: place for place, dtype in enumerate(VALUE_TYPES)}


@Kernel
def _gather(cells: Cells, status: Statuses, slots: Slots, own_cells: Cells, own_status: Statuses) -> None:
    if cells.shape[1] == 1:
        # Flat, since the loop over rows would cost more than its one turn.
        source, source_status = cells.reshape(len(cells)), status.reshape(len(status))
        target, target_status = own_cells.reshape(len(slots)), own_status.reshape(len(slots))
        for column in range(len(slots)):
            slot = slots[column]
            target[column], target_status[column] = source[slot], source_status[slot]
        return
    for column in range(len(slots)):
        slot = slots[column]
        for row in range(cells.shape[1]):
            own_cells[column, row], own_status[column, row] = cells[slot, row], status[slot, row]


@Kernel
def _to_floats(cells: Cells, status: Statuses, is_float: Bytes, matrix: Floats) -> None:
    for row in range(cells.shape[1]):
        for column in range(len(is_float)):
            cell = cells[column, row]
            number = float_from_cell(cell) if is_float[column] else float(cell)
            matrix[row, column] = number if status[column, row] == VALID else np.nan


KERNELS: tuple[Kernel[Any], ...] = (_gather, _to_floats)


class Outputs:
    """The features of a program that one frame holds."""

    def __init__(self, positions: Sequence[int], types: Sequence[DType], slots: Sequence[int]) -> None:
        #: Where they stand among all the program's features.
        self.positions = np.array(positions, np.intp)
        kinds = np.array(types, object)
        #: Where those of each type stand among these.
        self.places = {
            dtype: np.flatnonzero(kinds == dtype)
            for dtype in sorted(set(types), key=lambda dtype: (_TYPE_ORDER.get(dtype, len(_TYPE_ORDER)), dtype))
        }
        self.pooled = [dtype for dtype in self.places if dtype.is_pooled]
        self.is_float = (kinds == DType.FLOAT).astype(np.uint8)
        self._slots = np.array(slots, np.uint32)

    def gather(self, frame: Frame, strings: Strings) -> "Values":
        shape = len(self._slots), frame.cells.shape[1]
        cells, status = np.empty(shape, np.int64), np.empty(shape, np.uint8)
        _gather.run(frame.cells, frame.status, self._slots, cells, status)
        pooled = {}
        for dtype in self.pooled:
            places, pool = self.places[dtype], pool_to_arrow(strings, pa.large_binary())
            pooled[dtype] = to_array(dtype, cells[places].ravel(), status[places].ravel(), pool)
        return Values(self, cells, status, pooled)


class Values(NamedTuple):
    outputs: Outputs
    #: Indexed [feature, row].
    cells: Cells
    status: Statuses
    #: Text, lists, maps and vectors: for each such type, its features' values in that order too.
    pooled: dict[DType, pa.Array]

    @property
    def rows(self) -> int:
        return int(self.cells.shape[1])

    def to_floats(self) -> Floats:
        """Indexed [row, feature]."""
        matrix = np.empty(self.cells.shape[::-1])
        _to_floats.run(self.cells, self.status, self.outputs.is_float, matrix)
        if DType.DATETIME in self.outputs.places:
            matrix[:, self.outputs.places[DType.DATETIME]] /= SECOND
        return matrix

    def to_objects(self) -> NDArray[np.object_]:
        """Python's values, indexed [feature, row]."""
        objects = np.empty(self.cells.shape, object)
        for dtype, places in self.outputs.places.items():
            objects[places] = self._objects_of(dtype, self.cells[places])
        objects[self.status != VALID] = None
        return objects

    def _objects_of(self, dtype: DType, cells: Cells) -> Any:
        if dtype is DType.STR:
            return self.pooled[dtype].to_numpy(zero_copy_only=False).reshape(cells.shape)
        if dtype.is_pooled:
            return np.fromiter(self.pooled[dtype].to_pylist(maps_as_pydicts="strict"), object).reshape(cells.shape)
        if dtype is DType.DATETIME:
            return np.add(np.array(from_micros(0), object), cells.view("m8[us]").astype(object))
        if dtype is DType.BOOL:
            return cells != 0
        return cells.view(np.float64) if dtype is DType.FLOAT else cells

    def of_type(self, dtype: DType, order: Literal["C", "F"]) -> pa.Array:
        """All values of one type: feature after feature in "C" order, row after row in "F" order."""
        places = self.outputs.places[dtype]
        if dtype.is_pooled:
            values = self.pooled[dtype]
            in_order = order == "C" or self.rows == 1
            return (
                values if in_order else values.take(np.arange(len(values)).reshape(len(places), self.rows).ravel("F"))
            )
        cells, status = self.cells, self.status
        if len(places) < len(cells):
            cells, status = cells.take(places, axis=0), status.take(places, axis=0)
        return to_array(dtype, cells.ravel(order), status.ravel(order))
