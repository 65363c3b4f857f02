"""Moves columns between Arrow and a frame."""

from collections.abc import Sequence

import pyarrow as pa

from fulmen.operators.jit import Bytes, Ints
from fulmen.operators.types import NULL, VALID, DType, list_of, map_of, vector_of
from fulmen.planner.buffer import Frame, Strings
from fulmen.planner.packing import (
    ARROW_TYPES,
    arrow_type,
    from_words,
    is_valid,
    pack,
    parts_of_binary,
    unpack,
    words_of,
)

__all__ = [
    "ARROW_TYPES",
    "arrow_type",
    "dtype_of",
    "load_column",
    "load_frame",
    "pool_to_arrow",
    "take_pooled",
    "to_array",
]

_DTYPES = {**{known: dtype for dtype, known in ARROW_TYPES.items()}, pa.large_string(): DType.STR}


def dtype_of(column: pa.Array | pa.ChunkedArray) -> DType:
    """The reverse of `arrow_type`, for which large strings and large lists count too. Raises KeyError for any other."""
    return _dtype_for(column.type)


def _dtype_for(given: pa.DataType) -> DType:
    if pa.types.is_list(given) or pa.types.is_large_list(given):
        return list_of(_dtype_for(given.value_type))
    if pa.types.is_map(given) and given.item_type == pa.int64():
        return map_of(_DTYPES[given.key_type])
    if pa.types.is_fixed_size_list(given) and given.value_type == pa.float64():
        return vector_of(given.list_size)
    return _DTYPES[given]


def load_column(column: pa.Array | pa.ChunkedArray, cells: Ints, status: Bytes, strings: Strings) -> None:
    """Copies a column of a type that `dtype_of` knows into a slot. NaN is null, and so is a vector with one in it."""
    if not len(cells):
        return
    dtype = dtype_of(column)
    if dtype is DType.STR:
        column = column.cast(pa.large_string())
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if dtype.is_pooled:
        array = pack(dtype, array)
        strings.add_all(*parts_of_binary(array), cells)
        valid = is_valid(array) if array.null_count else None
    else:
        cells[:], valid = words_of(array)
    status[:] = VALID
    if valid is not None and not valid.all():
        cells[~valid], status[~valid] = 0, NULL


def load_frame(columns: Sequence[pa.Array | pa.ChunkedArray], rows: int, strings: Strings) -> Frame:
    frame = Frame(len(columns), rows)
    for slot, column in enumerate(columns):
        load_column(column, frame.cells[slot], frame.status[slot], strings)
    return frame


def pool_to_arrow(strings: Strings, kind: pa.DataType) -> pa.Array:
    """The pool as a large-binary or large-string array, by code. It shares the pool's memory: take from it at once."""
    buffers = [None, pa.py_buffer(strings.pool.offsets), pa.py_buffer(strings.pool.heap)]
    return pa.Array.from_buffers(kind, len(strings), buffers)


def take_pooled(cells: Ints, status: Bytes, pool: pa.Array) -> pa.Array:
    """A copy of the byte strings that the cells stand for."""
    return pool.take(from_words(DType.INT, cells, status == VALID))


def to_array(dtype: DType, cells: Ints, status: Bytes, pool: pa.Array | None = None) -> pa.Array:
    """Cells as an array of `arrow_type(dtype)`, null where not valid.

    Numbers and times share the cells' memory. Pooled values are copied out of `pool`, which is from `pool_to_arrow`.
    """
    if dtype.is_pooled:
        return unpack(dtype, take_pooled(cells, status, pool))
    return from_words(dtype, cells, status == VALID)
