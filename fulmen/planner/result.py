"""The values of one run, and their forms for Python, NumPy, Arrow and the wire."""

import hashlib
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import InputError
from fulmen.operators.jit import Bytes, Cells, Floats, Kernel, Statuses
from fulmen.operators.machine import float_from_cell
from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import SECOND, DType, from_micros
from fulmen.planner.arrow import ARROW_TYPES, to_array

_LAYOUT_DIGITS = 16


class Columns:
    """What all results of one program have in common."""

    def __init__(self, plan_id: str, names: tuple[str, ...], types: tuple[DType, ...]) -> None:
        self.plan_id, self.names, self.types = plan_id, names, types
        self.layout = hashlib.sha256(orjson.dumps([names, types])).hexdigest()[:_LAYOUT_DIGITS]
        self.name_array = np.array(names, object)
        kinds = np.array(types, object)
        #: Where the features of each type stand.
        self.places = {dtype: np.flatnonzero(kinds == dtype) for dtype in ARROW_TYPES if dtype in types}
        self.is_float = (kinds == DType.FLOAT).astype(np.uint8)


@Kernel
def _to_floats(cells: Cells, status: Statuses, is_float: Bytes, matrix: Floats) -> None:
    for row in range(cells.shape[1]):
        for column in range(len(is_float)):
            cell = cells[column, row]
            number = float_from_cell(cell) if is_float[column] else float(cell)
            matrix[row, column] = number if status[column, row] == VALID else np.nan


RESULT_KERNELS = (_to_floats,)


class Result:
    """The features of one request. It owns its memory: later calls do not change it."""

    def __init__(
        self, columns: Columns, cells: Cells, status: Statuses, texts: pa.Array | None, causes: tuple[str, ...], at: int
    ) -> None:
        self._columns = columns
        # Indexed [feature, row]. `texts` holds the values of the text features in that order too.
        self._cells, self._status, self._texts = cells, status, texts
        self._causes = causes
        self._at = at

    @property
    def names(self) -> list[str]:
        return list(self._columns.names)

    @property
    def plan(self) -> str:
        """The ID of the plan that computed it."""
        return self._columns.plan_id

    @property
    def layout(self) -> str:
        """The same for all results with these names and types."""
        return self._columns.layout

    @property
    def at(self) -> datetime:
        return from_micros(self._at)

    @property
    def ready(self) -> NDArray[np.bool_]:
        """Shaped like `to_numpy()`: false where a value could not be computed. A null that was computed is ready."""
        return self._status.T <= NULL

    @cached_property
    def errors(self) -> dict[str, str]:
        """The cause for each feature that is not ready."""
        if self._status.max(initial=VALID) <= NULL:
            return {}
        worst = self._status.max(axis=1)
        failed = worst > NULL
        return dict(zip(self._columns.name_array[failed], np.array(self._causes, object)[worst[failed]], strict=True))

    def to_numpy(self) -> NDArray[np.float64]:
        """A row for the request and a column for each feature. Null is NaN, and a datetime is seconds since 1970."""
        columns = self._columns
        if DType.STR in columns.places:
            name = columns.names[columns.places[DType.STR][0]]
            raise InputError(
                f'to_numpy() cannot hold text, and "{name}" is text: use to_dict() or to_arrow(), '
                "leave it out with features=, or define it with .hash_bucket(n)"
            )
        matrix = np.empty(self._cells.shape[::-1])
        _to_floats.run(self._cells, self._status, columns.is_float, matrix)
        if DType.DATETIME in columns.places:
            matrix[:, columns.places[DType.DATETIME]] /= SECOND
        return matrix

    def to_dict(self) -> dict[str, Any]:
        """Each feature's value, with None for null. The result of a batch has a list for each."""
        values = np.empty(self._cells.shape, object)
        for dtype, places in self._columns.places.items():
            values[places] = self._python_values(dtype, self._cells[places])
        values[self._status != VALID] = None
        listed = values[:, 0].tolist() if self._cells.shape[1] == 1 else values.tolist()
        return dict(zip(self._columns.names, listed, strict=True))

    def _python_values(self, dtype: DType, cells: Cells) -> Any:
        if dtype is DType.STR and self._texts is not None:
            return self._texts.to_numpy(zero_copy_only=False).reshape(cells.shape)
        if dtype is DType.DATETIME:
            return np.add(np.array(from_micros(0), object), cells.view("m8[us]").astype(object))
        if dtype is DType.BOOL:
            return cells != 0
        return cells.view(np.float64) if dtype is DType.FLOAT else cells

    def _typed(self, dtype: DType, order: Any) -> pa.Array:
        """All values of one type: feature after feature in "C" order, row after row in "F" order."""
        places = self._columns.places[dtype]
        if dtype is DType.STR and self._texts is not None:
            positions = np.arange(len(self._texts)).reshape(len(places), self._cells.shape[1])
            return self._texts.take(positions.ravel(order)).cast(ARROW_TYPES[dtype])
        cells, status = self._cells, self._status
        if len(places) < len(cells):
            cells, status = cells.take(places, axis=0), status.take(places, axis=0)
        return to_array(dtype, cells.ravel(order), status.ravel(order))

    def to_arrow(self) -> pa.Table:
        """A column for each feature."""
        rows = self._cells.shape[1]
        arrays = [None] * len(self._cells)
        for dtype, places in self._columns.places.items():
            values = self._typed(dtype, "C")
            for number, place in enumerate(places.tolist()):
                arrays[place] = values.slice(number * rows, rows)
        return pa.Table.from_arrays(arrays, names=self.names)

    def to_dense(self) -> pa.RecordBatch:
        """One fixed-size list for each type, named after it, with that type's features in the order of `names`."""
        lists = {
            dtype.value: pa.FixedSizeListArray.from_arrays(self._typed(dtype, "F"), len(places))
            for dtype, places in self._columns.places.items()
        }
        return pa.RecordBatch.from_arrays(list(lists.values()), names=list(lists))

    def __repr__(self) -> str:
        return f"Result({len(self._columns.names)} features at {self.at.isoformat()}, {len(self.errors)} not ready)"
