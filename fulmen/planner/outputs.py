"""The values of one run: gathered from its frames, and given in their forms for Python, NumPy, Arrow and the wire."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.jit import Bytes, Cells, Floats, Ints, Kernel, Ranks, Slots, Statuses, inline
from fulmen.operators.machine import float_from_cell, load_word, multiply_checked, shift_right, store_word
from fulmen.operators.types import NULL, SECOND, VALID, VALUE_TYPES, DType, Kind, from_micros
from fulmen.operators.values import WORD_BYTES
from fulmen.planner.arrow import arrow_type, pool_to_arrow, to_array
from fulmen.planner.buffer import Frame, Strings
from fulmen.planner.result import CANDIDATES_PREFIX, Places, Result, Results, not_a_number
from fulmen.planner.tensors import to_tensor

OutputPlaces = NDArray[np.intp]
_ShortPlaces = Annotated[NDArray[np.uint16], np.uint16, 1, True]

#: Multiplying by this gathers the lowest bit of each of a word's bytes in its highest byte.
_BYTES_TO_BITS = 0x0102040810204080
_CELL = np.dtype(np.int64)
_TYPE_ORDER = {dtype: place for place, dtype in enumerate(VALUE_TYPES)}

_STR, _FLOAT = DType.STR, DType.FLOAT
_FROM_CELL: dict[DType, Callable[[int], object]] = {DType.INT: int, DType.BOOL: bool, DType.DATETIME: from_micros}

_LAYOUT_DIGITS = 16
#: Up to so many values of one row are quicker to convert one by one than with NumPy or Arrow.
_FEW_VALUES = 64
#: The columns in a block of `_FloatBlocks`. Large ones are for an order that would cut small ones into short runs.
_SMALL_BLOCK, _LARGE_BLOCK, _MIN_RUN_LENGTH = 1 << 11, 1 << 16, 16
#: Converting a few slots that are not wanted costs less than starting another run.
_MAX_STEP_IN_A_RUN = 8


@Kernel
def _gather(cells: Cells, status: Statuses, slots: Slots, out_cells: Cells, out_status: Statuses) -> None:
    for column in range(len(slots)):
        slot = slots[column]
        for row in range(cells.shape[1]):
            out_cells[column, row], out_status[column, row] = cells[slot, row], status[slot, row]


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


class _FloatBlocks(NamedTuple):
    """How the features of a frame with one row become floats, a block of columns at a time.

    The slots of a block are converted in their own order, where no branch depends on a value, and only then put in the
    order of the columns. A small block stays in the processor's nearest cache between the two.
    """

    #: Neighbouring slots of one block and one kind: the first, their number, and whether they hold floats.
    runs: Ranks
    #: The first run and the first column of each block, and of the one after the last.
    starts: Ranks
    #: For each column, its place among the converted slots of its block.
    places: _ShortPlaces


def _float_blocks(slots: Slots, is_float: Bytes, block_size: int, max_step: int) -> _FloatBlocks:
    """A run takes in the unwanted slots between two that are at most `max_step` apart."""
    block_of = np.arange(len(slots)) // block_size
    # With this stride, the slots of two blocks are never in one run.
    stride = len(is_float) + max_step
    distinct, place_of = np.unique(block_of * stride + slots, return_inverse=True)
    own, steps = distinct % stride, np.diff(distinct, prepend=-stride)
    starts_run = (steps > max_step) | (np.diff(is_float[own], prepend=0) != 0)
    firsts = np.flatnonzero(starts_run)
    if len(firsts) * _MIN_RUN_LENGTH > len(slots) > block_size < _LARGE_BLOCK:
        return _float_blocks(slots, is_float, _LARGE_BLOCK, 1)
    # Each slot's place among those that all blocks convert, and then their number.
    converted = np.append(np.where(starts_run, 1, steps), 1).cumsum() - 1
    runs = np.column_stack([own[firsts], np.diff(converted[firsts], append=converted[-1]), is_float[own[firsts]]])
    columns = np.append(np.arange(0, len(slots), block_size), len(slots))
    block_places = distinct.searchsorted(np.arange(len(columns)) * stride)
    starts = np.column_stack([firsts.searchsorted(block_places), columns])
    places = converted[place_of] - converted[block_places[block_of]]
    return _FloatBlocks(runs.astype(np.uint32), starts.astype(np.uint32), places.astype(np.uint16))


@Kernel
def _one_row_to_floats(cells: Cells, status: Statuses, blocks: _FloatBlocks, spare: Ints, matrix: Floats) -> None:
    words, states, converted = cells.flat, status.flat, spare.view(np.float64)
    for block in range(len(blocks.starts) - 1):
        end: Any = 0
        for run in range(blocks.starts[block, 0], blocks.starts[block + 1, 0]):
            first, length, is_float = blocks.runs[run, 0], np.int64(blocks.runs[run, 1]), blocks.runs[run, 2]
            for offset in range(length):
                slot = first + offset
                converted[np.uint64(end + offset)] = _as_float(words[slot], states[slot], is_float)
            end += length
        start, stop = blocks.starts[block, 1], blocks.starts[block + 1, 1]
        row, places = matrix[0][start:stop], blocks.places[start:stop]
        for column in range(len(row)):
            row[column] = converted[places[column]]


@Kernel
def _row_by_row(cells: Cells, status: Statuses, slots: Slots, values: Ints, validity: Bytes) -> None:
    """Lays some slots out as Arrow does a fixed-size list for each row. `validity` has a byte for each, and more."""
    rows = cells.shape[1]
    words, states = cells.flat, status.flat
    for row in range(rows):
        row_values, flags = values[row * len(slots) :], validity[row * len(slots) :]
        for place in range(len(slots)):
            source = slots[place] * rows + row
            row_values[place], flags[place] = words[source], states[source] == VALID
    store_word(validity, len(values), 0)
    for byte in range((len(values) + 7) >> 3):
        validity[byte] = shift_right(multiply_checked(load_word(validity, 8 * byte), _BYTES_TO_BITS)[0], 56)


OUTPUT_KERNELS: tuple[Kernel[Any], ...] = (_gather, _to_floats, _one_row_to_floats, _row_by_row)


class _Arrangement:
    """Where the features stand in a block of cells."""

    def __init__(
        self, slots: Slots, is_float: NDArray[np.bool_], places: Mapping[DType, OutputPlaces], size: int
    ) -> None:
        self.slots = slots
        self.of_type = {dtype: slots[of_type] for dtype, of_type in places.items()}
        self.is_float = np.zeros(size, np.uint8)
        self.is_float[slots] = is_float

    @cached_property
    def float_blocks(self) -> tuple[_FloatBlocks, int]:
        """With the words of spare memory that they need."""
        blocks = _float_blocks(self.slots, self.is_float, _SMALL_BLOCK, _MAX_STEP_IN_A_RUN)
        return blocks, int(blocks.places.max(initial=0)) + 1


class Outputs:
    """The features of a program that one frame holds."""

    def __init__(self, positions: OutputPlaces, types: NDArray[np.object_], slots: Slots, frame_slots: int) -> None:
        #: Where they stand among all the program's features.
        self.positions = positions
        #: Where those of each type stand among these.
        self.places = {
            dtype: np.flatnonzero(types == dtype)
            for dtype in sorted(
                set(types.tolist()), key=lambda dtype: (_TYPE_ORDER.get(dtype, len(_TYPE_ORDER)), dtype)
            )
        }
        self.pooled = [dtype for dtype in self.places if dtype.is_pooled]
        #: The size of one row's values, but for text, lists and maps, whose sizes are known only once computed.
        self.row_bytes = WORD_BYTES * sum(
            len(of_type) * (dtype.width if dtype.kind is Kind.VECTOR else dtype.length or 1)
            for dtype, of_type in self.places.items()
        )
        self._has_few_texts = self.pooled == [DType.STR] and len(self.places[DType.STR]) <= _FEW_VALUES
        #: The slot and the type of each, if they are few.
        self.few = list(zip(slots.tolist(), types.tolist(), strict=True)) if len(slots) <= _FEW_VALUES else None
        self.times = self.places.get(DType.DATETIME)
        is_float = np.zeros(len(slots), np.bool_)
        is_float[self.places.get(DType.FLOAT, [])] = True
        self.slots = slots
        self._in_frame = _Arrangement(self.slots, is_float, self.places, frame_slots)
        self.in_order = _Arrangement(np.arange(len(slots), dtype=np.uint32), is_float, self.places, len(slots))

    def gather(self, frame: Frame, strings: Strings) -> "Values":
        if self._has_few_texts and frame.cells.shape[1] == 1:
            cells, status = frame.give_away()
            texts = [
                strings.text_of(cells.item(slot)) if status.item(slot) == VALID else None
                for slot in self._in_frame.of_type[DType.STR].tolist()
            ]
            return Values(self, self._in_frame, cells, status, texts)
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
    out_cells, out_status = np.empty(shape, np.int64), np.empty(shape, np.uint8)
    _gather.run(cells, status, slots, out_cells, out_status)
    return out_cells, out_status


class Values:
    """The values of the `Outputs` of one frame, in memory of their own."""

    def __init__(
        self,
        outputs: Outputs,
        arrangement: _Arrangement,
        cells: Cells,
        status: Statuses,
        pooled: dict[DType, pa.Array] | list[str | None],
    ) -> None:
        """If all pooled values are a few texts, they may be given as a list."""
        self.outputs, self._arrangement, self._cells, self._status = outputs, arrangement, cells, status
        self._pooled = pooled
        self.rows: int = cells.shape[1]

    @property
    def pooled(self) -> dict[DType, pa.Array]:
        """Text, lists, maps and vectors: for each such type, its features' values one after another."""
        if isinstance(pooled := self._pooled, list):
            pooled = self._pooled = {DType.STR: pa.array(pooled, arrow_type(DType.STR))}
        return pooled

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

    def take(self, rows: Ints) -> "Values":
        pooled = {
            dtype: values.take((np.arange(len(self.outputs.places[dtype]))[:, None] * self.rows + rows).ravel())
            for dtype, values in self.pooled.items()
        }
        return Values(self.outputs, self.outputs.in_order, self.cells.take(rows, 1), self.status.take(rows, 1), pooled)

    def may_have_failed(self) -> bool:
        return bool(self._status.max(initial=VALID) > NULL)

    def to_floats(self) -> Floats:
        """Indexed [row, feature]."""
        cells, arrangement = self._cells, self._arrangement
        matrix = np.empty((self.rows, len(arrangement.slots)))
        if self.rows == 1:
            blocks, spare_words = arrangement.float_blocks
            _one_row_to_floats.run(cells, self._status, blocks, np.empty(spare_words, _CELL), matrix)
        else:
            _to_floats.run(cells, self._status, arrangement.slots, arrangement.is_float, matrix)
        if self.outputs.times is not None:
            matrix[:, self.outputs.times] /= SECOND
        return matrix

    def to_list(self) -> list[Any]:
        """Python's values for the only row."""
        pooled = self._pooled
        if self.outputs.few is None or self._arrangement is self.outputs.in_order or (pooled and type(pooled) is dict):
            return self.to_objects()[:, 0].tolist()  # type: ignore[no-any-return]
        texts, states, raw = iter(pooled), self._status.tobytes(), self._cells.data.cast("B")
        words, floats, values = raw.cast("q"), raw.cast("d"), list[Any]()
        for slot, dtype in self.outputs.few:
            if dtype is _STR:
                values.append(next(texts))
            elif states[slot] != VALID:
                values.append(None)
            else:
                values.append(floats[slot] if dtype is _FLOAT else _FROM_CELL[dtype](words[slot]))
        return values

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
                step = max(1, piece_bytes // (self.rows * WORD_BYTES))
                for piece in np.split(places, range(step, len(places), step)):
                    objects = self._objects_of(dtype, self.cells[piece]).astype(object)
                    objects[self.status[piece] != VALID] = None
                    yield from zip(piece.tolist(), objects.tolist(), strict=True)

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


class Columns:
    """What all results of one program have in common."""

    def __init__(
        self, plan_id: str, names: tuple[str, ...], types: tuple[DType, ...], per_candidate: Sequence[str]
    ) -> None:
        self.plan_id, self.names, self.types = plan_id, names, types
        self.layout = hashlib.sha256(orjson.dumps([names, types, per_candidate])).hexdigest()[:_LAYOUT_DIGITS]
        self.first_pooled = min((types.index(dtype) for dtype in set(types) if dtype.is_pooled), default=None)

    @cached_property
    def name_array(self) -> NDArray[np.object_]:
        return np.array(self.names, object)


class RunResult(Result):
    """The result of a program that ran in this process."""

    def __init__(
        self,
        columns: Columns,
        shared: Values,
        varying: Values | None,
        causes: tuple[str, ...],
        at: int,
        candidate_count: int | None,
        watermarks: Mapping[str, int],
    ) -> None:
        self._columns = columns
        # The values of the request are held once, however many candidates there are.
        self._shared, self._varying = shared, varying
        self._parts = (shared,) if varying is None else (shared, varying)
        self._causes = causes
        self._at = at
        self.candidate_count = candidate_count
        #: How far into the event log each lookup could see, by its node's ID.
        self.watermarks = watermarks
        self._rows = shared.rows if candidate_count is None else candidate_count

    @property
    def names(self) -> list[str]:
        return list(self._columns.names)

    @property
    def plan(self) -> str:
        return self._columns.plan_id

    @property
    def layout(self) -> str:
        """The same for all results with these names and types."""
        return self._columns.layout

    @property
    def at(self) -> datetime:
        return from_micros(self._at)

    @property
    def nbytes(self) -> int:
        return sum([part.nbytes for part in self._parts])

    @property
    def ready(self) -> NDArray[np.bool_]:
        return self._side_by_side([part.status.T <= NULL for part in self._parts])

    @cached_property
    def errors(self) -> dict[str, str]:
        if not (self._shared.may_have_failed() or (self._varying is not None and self._varying.may_have_failed())):
            return {}
        worst = np.empty(len(self._columns.names), np.uint8)
        for part in self._parts:
            worst[part.outputs.positions] = part.status.max(axis=1, initial=VALID)
        failed = worst > NULL
        return dict(zip(self._columns.name_array[failed], np.array(self._causes, object)[worst[failed]], strict=True))

    def _side_by_side(self, matrices: Sequence[NDArray[Any]]) -> NDArray[Any]:
        if self._varying is None and len(matrices[0]) == self._rows:
            return matrices[0]
        if not matrices[0].shape[-1] and self._varying is not None:
            return matrices[1]
        whole = np.empty((self._rows, len(self._columns.names)), matrices[0].dtype)
        for part, matrix in zip(self._parts, matrices, strict=True):
            whole[:, part.outputs.positions] = matrix
        return whole

    def to_numpy(self) -> NDArray[np.float64]:
        if (place := self._columns.first_pooled) is not None:
            raise not_a_number(self._columns.names[place], self._columns.types[place])
        if self._varying is None and self._shared.rows == self._rows:
            return self._shared.to_floats()
        return self._side_by_side([part.to_floats() for part in self._parts])

    def to_dict(self) -> dict[str, Any]:
        if self._varying is None and self._shared.rows == 1:
            return dict(zip(self._columns.names, self._shared.to_list(), strict=True))
        listed = np.empty(len(self._columns.names), object)
        for part in self._parts:
            objects = part.to_objects()
            is_single = part.rows == 1 and (part is self._shared or self.candidate_count is None)
            listed[part.outputs.positions] = objects[:, 0] if is_single else np.fromiter(objects.tolist(), object)
        return dict(zip(self._columns.names, listed.tolist(), strict=True))

    def to_dict_in_pieces(self, piece_bytes: int, join: Callable[[Iterator[list[Any]]], Any]) -> dict[str, Any]:
        """`to_dict` for a request with candidates, in which `join` makes each list by candidate from its pieces.

        A `join` that encodes them never has more than about `piece_bytes` of those values as Python's objects.
        """
        listed = np.empty(len(self._columns.names), object)
        listed[self._shared.outputs.positions] = self._shared.to_objects()[:, 0]
        if self._varying is not None:
            for place, pieces in groupby(self._varying.to_object_pieces(piece_bytes), itemgetter(0)):
                listed[self._varying.outputs.positions[place]] = join(map(itemgetter(1), pieces))
        return dict(zip(self._columns.names, listed.tolist(), strict=True))

    def to_arrow(self) -> pa.Table:
        rows, arrays = self._rows, [None] * len(self._columns.names)
        for part in self._parts:
            for dtype, places in part.outputs.places.items():
                values = part.of_type(dtype, "C")
                if part.rows != rows:
                    values = values.take(np.arange(len(places)).repeat(rows))
                for number, position in enumerate(part.outputs.positions[places].tolist()):
                    arrays[position] = values.slice(number * rows, rows)
        return pa.Table.from_arrays(arrays, names=self.names)

    def to_tensors(self) -> dict[str, NDArray[Any]]:
        """Converts all features of one type at once, which costs little more than converting one."""
        names, tensors = self._columns.names, list[Any]([None] * len(self._columns.names))
        for part in self._parts:
            for dtype, places in part.outputs.places.items():
                values, positions = part.of_type(dtype, "C"), part.outputs.positions[places].tolist()
                # A null makes floats of its own feature's ints or bools, and of no other's.
                step = 1 if values.null_count and dtype not in (_FLOAT, _STR) else len(places)
                for start in range(0, len(places), step):
                    block = to_tensor(names[positions[start]], values.slice(start * part.rows, step * part.rows))
                    block = block.reshape(step, part.rows, *block.shape[1:])
                    if part.rows != self._rows:
                        block = block.repeat(self._rows, axis=1)
                    for position, tensor in zip(positions[start : start + step], block, strict=True):
                        tensors[position] = tensor
        return dict(zip(names, tensors, strict=True))

    def to_dense(self, offsets: Ints | None = None) -> pa.RecordBatch:
        """A row for the request, with one fixed-size list for each type, its features in the order of `names`.

        Features that vary by candidate stand apart, in a list that holds such a list for each candidate. For many
        requests, `offsets` tells which candidates are whose.
        """
        if offsets is None:
            offsets = np.arange(self._shared.rows + 1) * (self._parts[-1].rows // max(self._shared.rows, 1))
        lists = {}
        for part in self._parts:
            for dtype, places in part.outputs.places.items():
                values = pa.FixedSizeListArray.from_arrays(part.of_type(dtype, "F"), len(places))
                if part is self._shared:
                    lists[dtype.value] = values
                else:
                    lists[CANDIDATES_PREFIX + dtype] = pa.ListArray.from_arrays(offsets.astype(np.int32), values)
        return pa.RecordBatch.from_arrays(list(lists.values()), names=list(lists))

    def dense_buffers(self) -> list[tuple[NDArray[np.int64], NDArray[np.uint8]]] | None:
        """The values and validity bits of each list of `to_dense`, if those hold one request's numbers and times."""
        shared = self._shared
        if self._varying is not None or shared.rows != 1 or shared.pooled or DType.BOOL in shared.outputs.places:
            return None
        return list(map(shared.dense_buffers, shared.outputs.places))

    def dense_ready(self) -> dict[str, NDArray[np.bool_]]:
        """For each list of `to_dense`, which of its values are ready, in their order."""
        return {
            ("" if part is self._shared else CANDIDATES_PREFIX) + dtype: part.status[places].ravel("F") <= NULL
            for part in self._parts
            for dtype, places in part.outputs.places.items()
        }

    def _dense_form(self) -> tuple[pa.RecordBatch, Places]:
        return self.to_dense(), {
            ("" if part is self._shared else CANDIDATES_PREFIX) + dtype: part.outputs.positions[places]
            for part in self._parts
            for dtype, places in part.outputs.places.items()
        }


class RunResults(Results):
    """The results of many requests that ran as one batch. A request's own is copied out when it is asked for."""

    def __init__(self, batch: RunResult, times: Sequence[int], candidate_counts: Sequence[int | None]) -> None:
        super().__init__(candidate_counts)
        self._batch = batch
        #: Each request's, in microseconds.
        self.times = times
        self.plan, self.layout, self.nbytes = batch.plan, batch.layout, batch.nbytes

    def result(self, number: int) -> RunResult:
        batch, rows = self._batch, np.arange(self.offsets[number], self.offsets[number + 1])
        values = batch._shared.take(np.array([number])), batch._varying and batch._varying.take(rows)
        at, count = self.times[number], self.candidate_counts[number]
        return RunResult(batch._columns, *values, batch._causes, at, count, batch.watermarks)

    def _stack(self, owners: Ints) -> RunResult:
        batch = self._batch
        return RunResult(batch._columns, batch._shared.take(owners), batch._varying, batch._causes, 0, None, {})

    @cached_property
    def errors(self) -> dict[int, dict[str, str]]:
        if not self._batch.errors:
            return {}
        shared, *varying = (
            np.flatnonzero(part.status.max(axis=0, initial=VALID) > NULL) for part in self._batch._parts
        )
        failed = set(shared.tolist()).union(*(self.offsets.searchsorted(rows, "right") - 1 for rows in varying))
        return {number: self.result(number).errors for number in sorted(map(int, failed))}

    def to_dicts(self) -> list[dict[str, Any]]:
        names, shared, varying = self._batch._columns.names, self._batch._shared, self._batch._varying
        listed = np.empty((len(self), len(names)), object)
        listed[:, shared.outputs.positions] = shared.to_objects().T
        if varying is not None:
            blocks = np.split(varying.to_objects(), self.offsets[1:-1], axis=1)
            for row, block, count in zip(listed, blocks, self.candidate_counts, strict=False):
                row[varying.outputs.positions] = block[:, 0] if count is None else np.fromiter(block.tolist(), object)
        return [dict(zip(names, row, strict=True)) for row in listed.tolist()]

    def to_dense(self) -> pa.RecordBatch:
        """As `RunResult.to_dense`, with a row for each request."""
        return self._batch.to_dense(self.offsets)
