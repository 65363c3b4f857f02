"""A run's outputs, gathered from one frame into memory of their own."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.jit import Bytes, Cells, Floats, Ints, Kernel, Slots, Statuses, inline
from fulmen.operators.machine import float_from_cell, load_word, multiply_checked, shift_right, store_word
from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import SECOND, VALUE_TYPES, DType, Kind, from_micros
from fulmen.planner.arrow import arrow_type, pool_to_arrow, to_array
from fulmen.planner.buffer import Frame
from fulmen.planner.strings import Strings

Places = NDArray[np.intp]

#: Multiplying by this gathers the lowest bit of each of a word's bytes in its highest byte.
_BYTES_TO_BITS = 0x0102040810204080
_CELL_BYTES = 8
_TYPE_ORDER = {dtype: place for place, dtype in enumerate(VALUE_TYPES)}


@Kernel
def _gather(cells: Cells, status: Statuses, slots: Slots, own_cells: Cells, own_status: Statuses) -> None:
    for column in range(len(slots)):
        slot = slots[column]
        for row in range(cells.shape[1]):
            own_cells[column, row], own_status[column, row] = cells[slot, row], status[slot, row]


@inline
def _as_float(cell: int, status: int, is_float: int) -> float:
    number = float_from_cell(cell) if is_float else float(cell)
    return number if status == VALID else np.nan


@Kernel
def _to_floats(cells: Cells, status: Statuses, slots: Slots, is_float: Bytes, matrix: Floats) -> None:
    for row in range(cells.shape[1]):
        for column in range(len(slots)):
            slot = slots[column]
            matrix[row, column] = _as_float(cells[slot, row], status[slot, row], is_float[slot])


@Kernel
def _one_row_to_floats(
    cells: Cells, status: Statuses, slots: Slots, runs: Slots, floats: Floats, matrix: Floats
) -> None:
    """Converts in the order of the slots, where no branch depends on a value, and only then puts them in order.

    `runs` are the bounds of runs of slots that hold, in turn, words and floats.
    """
    words, states = cells.reshape(len(cells)), status.reshape(len(status))
    for run in range(len(runs) - 1):
        start, stop = runs[run], runs[run + 1]
        source, source_states, target = words[start:stop], states[start:stop], floats[0][start:stop]
        for slot in range(len(target)):
            target[slot] = _as_float(source[slot], source_states[slot], run & 1)
    converted, row = floats[0], matrix[0]
    for column in range(len(slots)):
        row[column] = converted[slots[column]]


@Kernel
def _row_by_row(cells: Cells, status: Statuses, slots: Slots, values: Ints, validity: Bytes) -> None:
    """Lays some slots out as Arrow does a fixed-size list for each row. `validity` has a byte for each, and more."""
    rows = cells.shape[1]
    words, states = cells.reshape(cells.size), status.reshape(status.size)
    for row in range(rows):
        own_values, flags = values[row * len(slots) :], validity[row * len(slots) :]
        for place in range(len(slots)):
            source = np.uint64(slots[place] * rows + row)
            own_values[place], flags[place] = words[source], states[source] == VALID
    store_word(validity, len(values), 0)
    for byte in range((len(values) + 7) >> 3):
        validity[byte] = shift_right(multiply_checked(load_word(validity, 8 * byte), _BYTES_TO_BITS)[0], 56)


KERNELS: tuple[Kernel[Any], ...] = (_gather, _to_floats, _one_row_to_floats, _row_by_row)


class _Arrangement:
    """Where the features stand in a block of cells."""

    def __init__(self, slots: Slots, is_float: NDArray[np.bool_], places: Mapping[DType, Places], size: int) -> None:
        self.slots = slots
        self.of_type = {dtype: slots[own] for dtype, own in places.items()}
        self.is_float = np.zeros(size, np.uint8)
        self.is_float[slots] = is_float
        used = np.unique(slots)
        changes = used[np.flatnonzero(np.diff(self.is_float[used], prepend=0))]
        self.runs = np.array([0, *changes, size], np.uint32)


class Outputs:
    """The features of a program that one frame holds."""

    def __init__(
        self, positions: Sequence[int], types: Sequence[DType], slots: Sequence[int], frame_slots: int
    ) -> None:
        #: Where they stand among all the program's features.
        self.positions = np.array(positions, np.intp)
        kinds = np.array(types, object)
        #: Where those of each type stand among these.
        self.places = {
            dtype: np.flatnonzero(kinds == dtype)
            for dtype in sorted(set(types), key=lambda dtype: (_TYPE_ORDER.get(dtype, len(_TYPE_ORDER)), dtype))
        }
        self.pooled = [dtype for dtype in self.places if dtype.is_pooled]
        #: The size of one row's values, but for text, lists and maps, whose sizes are known only once computed.
        self.row_bytes = _CELL_BYTES * sum(
            len(own) * (dtype.width if dtype.kind is Kind.VECTOR else 1) for dtype, own in self.places.items()
        )
        self.times = self.places.get(DType.DATETIME)
        is_float = kinds == DType.FLOAT
        self.slots = np.array(slots, np.uint32)
        self._in_frame = _Arrangement(self.slots, is_float, self.places, frame_slots)
        self.in_order = _Arrangement(np.arange(len(slots), dtype=np.uint32), is_float, self.places, len(slots))

    def gather(self, frame: Frame, strings: Strings) -> "Values":
        pooled = {}
        for dtype in self.pooled:
            slots, pool = self._in_frame.of_type[dtype], pool_to_arrow(strings, pa.large_binary())
            cells, status = frame.cells[slots], frame.status[slots]
            if strings.meter and dtype.kind is not Kind.VECTOR:
                # Lists and maps are copied out of the pool, and once more into Arrow's layout.
                strings.meter.add_to_answer(strings.bytes_of(cells, status) * (1 if dtype is DType.STR else 2))
            pooled[dtype] = to_array(dtype, cells.ravel(), status.ravel(), pool)
        # One row is kept whole, and put in order only for the form that is asked for.
        if frame.cells.shape[1] == 1:
            return Values(self, self._in_frame, *frame.give_away(), pooled)
        return Values(self, self.in_order, *_picked(frame.cells, frame.status, self._in_frame.slots), pooled)


def _picked(cells: Cells, status: Statuses, slots: Slots) -> tuple[Cells, Statuses]:
    shape = len(slots), cells.shape[1]
    own_cells, own_status = np.empty(shape, np.int64), np.empty(shape, np.uint8)
    _gather.run(cells, status, slots, own_cells, own_status)
    return own_cells, own_status


class Values:
    def __init__(
        self, outputs: Outputs, arrangement: _Arrangement, cells: Cells, status: Statuses, pooled: dict[DType, pa.Array]
    ) -> None:
        self.outputs, self._arrangement, self._cells, self._status = outputs, arrangement, cells, status
        #: Text, lists, maps and vectors: for each such type, its features' values one after another.
        self.pooled = pooled
        self.rows: int = cells.shape[1]

    @cached_property
    def _in_order(self) -> tuple[Cells, Statuses]:
        if self._arrangement is self.outputs.in_order:
            return self._cells, self._status
        return _picked(self._cells, self._status, self._arrangement.slots)

    @property
    def cells(self) -> Cells:
        """Indexed [feature, row], as `status` is."""
        return self._in_order[0]

    @property
    def status(self) -> Statuses:
        return self._in_order[1]

    @property
    def nbytes(self) -> int:
        return int(self._cells.nbytes + self._status.nbytes + sum([values.nbytes for values in self.pooled.values()]))

    def may_have_failed(self) -> bool:
        return bool(self._status.max(initial=VALID) > NULL)

    def to_floats(self) -> Floats:
        """Indexed [row, feature]."""
        cells, own = self._cells, self._arrangement
        matrix = np.empty((self.rows, len(own.slots)))
        if self.rows == 1:
            _one_row_to_floats.run(cells, self._status, own.slots, own.runs, np.empty((1, len(cells))), matrix)
        else:
            _to_floats.run(cells, self._status, own.slots, own.is_float, matrix)
        if self.outputs.times is not None:
            matrix[:, self.outputs.times] /= SECOND
        return matrix

    def to_objects(self) -> NDArray[np.object_]:
        """Python's values, indexed [feature, row]."""
        objects = np.empty(self.cells.shape, object)
        for dtype, places in self.outputs.places.items():
            objects[places] = self._objects_of(dtype, self.cells[places])
        objects[self.status != VALID] = None
        return objects

    def to_object_pieces(self, piece_bytes: int) -> Iterator[tuple[int, list[Any]]]:
        """`to_objects`, converted about so many bytes at a time: a feature's place, and the next of its rows."""
        for dtype, places in self.outputs.places.items():
            if dtype.is_pooled:
                for number, place in enumerate(places.tolist()):
                    values = self.pooled[dtype].slice(number * self.rows, self.rows)
                    step = max(1, self.rows * piece_bytes // values.nbytes)
                    for start in range(0, self.rows, step):
                        yield place, values.slice(start, step).to_pylist(maps_as_pydicts="strict")
            else:
                step = max(1, piece_bytes // (self.rows * _CELL_BYTES))
                for some in np.split(places, range(step, len(places), step)):
                    objects = self._objects_of(dtype, self.cells[some]).astype(object)
                    objects[self.status[some] != VALID] = None
                    yield from zip(some.tolist(), objects.tolist(), strict=True)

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
            in_order = order == "C" or self.rows == 1 or len(places) == 1
            return (
                values if in_order else values.take(np.arange(len(values)).reshape(len(places), self.rows).ravel("F"))
            )
        if order == "F" and dtype is not DType.BOOL:
            values, validity = self.dense_buffers(dtype)
            return pa.Array.from_buffers(arrow_type(dtype), len(values), [pa.py_buffer(validity), pa.py_buffer(values)])
        cells, status = self.cells, self.status
        if len(places) < len(cells):
            cells, status = cells.take(places, axis=0), status.take(places, axis=0)
        return to_array(dtype, cells.ravel(order), status.ravel(order))

    def dense_buffers(self, dtype: DType) -> tuple[Ints, Bytes]:
        """The cells of one type row after row, and their validity bits."""
        slots = self._arrangement.of_type[dtype]
        size = len(slots) * self.rows
        values, validity = np.empty(size, np.int64), np.empty(size + 8, np.uint8)
        _row_by_row.run(self._cells, self._status, slots, values, validity)
        return values, validity[: (size + 7) // 8]
