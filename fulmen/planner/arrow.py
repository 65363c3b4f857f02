"""Moves columns between Arrow and a frame."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.jit import Bytes, Ints
from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import DType
from fulmen.planner.buffer import Frame
from fulmen.planner.strings import Strings

ARROW_TYPES = {
    DType.INT: pa.int64(),
    DType.FLOAT: pa.float64(),
    DType.BOOL: pa.bool_(),
    DType.STR: pa.string(),
    DType.DATETIME: pa.timestamp("us", "UTC"),
}
_DTYPES = {**{arrow_type: dtype for dtype, arrow_type in ARROW_TYPES.items()}, pa.large_string(): DType.STR}


def dtype_of(column: pa.Array | pa.ChunkedArray) -> DType:
    return _DTYPES[column.type]


def load_column(column: pa.Array | pa.ChunkedArray, cells: Ints, status: Bytes, strings: Strings) -> None:
    """Copies a column of one of `ARROW_TYPES` into a slot."""
    if not len(cells):
        return
    dtype = dtype_of(column)
    if dtype is DType.STR:
        column = column.cast(pa.large_string())
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    start, stop = array.offset, array.offset + len(array)
    if dtype is DType.STR:
        _, offsets, data = array.buffers()
        strings.add_all(np.frombuffer(offsets, np.int64, stop + 1)[start:], np.frombuffer(data or b"", np.uint8), cells)
    elif dtype is DType.BOOL:
        cells[:] = array.fill_null(False).to_numpy(zero_copy_only=False)
    else:
        cells[:] = np.frombuffer(array.buffers()[1], np.int64, stop)[start:]
    status[:] = VALID
    if array.null_count or dtype is DType.FLOAT:
        null = array.is_null().to_numpy(zero_copy_only=False)
        if dtype is DType.FLOAT:
            null = null | ~np.isfinite(cells.view(np.float64))
        cells[null], status[null] = 0, NULL


def load_frame(columns: Sequence[pa.Array | pa.ChunkedArray], rows: int, strings: Strings) -> Frame:
    frame = Frame(len(columns), rows)
    for slot, column in enumerate(columns):
        load_column(column, frame.cells[slot], frame.status[slot], strings)
    return frame


def pool_to_arrow(strings: Strings, arrow_type: pa.DataType) -> pa.Array:
    """The pool as a large-string or large-binary array, by code. It shares the pool's memory: take from it at once."""
    buffers = [None, pa.py_buffer(strings.pool.offsets), pa.py_buffer(strings.pool.heap)]
    return pa.Array.from_buffers(arrow_type, len(strings), buffers)


def to_array(dtype: DType, cells: Ints, status: Bytes, texts: pa.Array | None = None) -> pa.Array:
    """Cells as an Arrow array, null where not valid. Numbers and times are not copied. Text cells index `texts`."""
    validity = _bits(status == VALID)
    if dtype is DType.BOOL:
        return pa.Array.from_buffers(pa.bool_(), len(cells), [validity, _bits(cells != 0)])
    if texts is not None and dtype is DType.STR:
        codes = pa.Array.from_buffers(pa.int64(), len(cells), [validity, pa.py_buffer(cells)])
        return texts.take(codes)
    return pa.Array.from_buffers(ARROW_TYPES[dtype], len(cells), [validity, pa.py_buffer(cells)])


def _bits(mask: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))
