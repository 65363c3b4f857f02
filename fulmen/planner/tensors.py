"""Turns Arrow columns of features into NumPy arrays, in the same way for a request and for a backfill."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import InputError
from fulmen.operators.types import SECOND


def to_tensors(table: pa.Table | pa.RecordBatch) -> dict[str, NDArray[Any]]:
    """An array for each column, with a row for each of the table's. Padded lists and vectors have a further axis.

    Ints and bools keep their type, unless one is null: then they are floats, with NaN for null. A datetime is float
    seconds since 1970, and texts are objects. The arrays are writable copies, as `torch.from_numpy` wants them.
    """
    if not isinstance(table, pa.Table | pa.RecordBatch):
        raise InputError(f"to_tensors() takes the Arrow table of a backfill, not a {type(table).__name__}.")
    return {name: to_tensor(name, column) for name, column in zip(table.schema.names, table.columns, strict=True)}


def from_tensor(values: NDArray[Any]) -> pa.Array:
    """The column of which `to_tensors` would give this array: a fixed-size list for each axis after the first."""
    column = pa.array(values.ravel(), pa.string() if values.dtype.kind == "O" else None)
    for length in reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length) if length else pa.array([], pa.list_(column.type, 0))
    return column


def to_tensor(name: str, column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """`name` is for the error if the column is no tensor."""
    shape, values = [len(column)], column
    while pa.types.is_fixed_size_list(values.type):
        shape.append(values.type.list_size)
        if values.null_count:
            values = values.fill_null(pa.scalar([None] * shape[-1], values.type))
        values = pc.list_flatten(values)
    if pa.types.is_nested(values.type):
        raise InputError(
            f'"{name}" differs in length from row to row, so it is no tensor. '
            "Define a list with .pad(n, value), take a map's values with .get(key), or leave the column out."
        )
    if pa.types.is_timestamp(values.type):
        micros = values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        values = pc.divide(micros.cast(pa.float64(), safe=False), float(SECOND))
    elif pa.types.is_boolean(values.type) and values.null_count:
        values = values.cast(pa.float64())
    flat: NDArray[Any] = np.require(values.to_numpy(zero_copy_only=False), requirements="W")
    return flat.reshape(shape)
