"""Reads a column of vectors in bulk. Where it cannot vouch for every value, it leaves them to `values.convert`."""

from collections.abc import Sequence
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.operators.types import DType
from fulmen.planner.packing import arrow_type, bits, is_valid, unpack

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_JSON_NUMBER = r"\s*-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?\s*"
_JSON_NUMBERS = rf"^\[{_JSON_NUMBER}(,{_JSON_NUMBER})*\]$"


def read_plain_vectors(column: pa.ChunkedArray | list[object], dtype: DType) -> pa.ChunkedArray | None:
    """None unless each value is null, or a list of the right count of numbers, or such a list as JSON text."""
    try:
        chunks = [_from_objects(column)] if isinstance(column, list) else column.chunks
        return pa.chunked_array([_from_lists(_as_lists(chunk), dtype) for chunk in chunks], arrow_type(dtype))
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None


def holds_flat_lists(kind: pa.DataType) -> bool:
    """Whether the type is a list of what might be numbers, so that its values are worth reading one by one."""
    if isinstance(kind, pa.FixedShapeTensorType):
        kind = kind.storage_type if len(kind.shape) == 1 else kind
    if not isinstance(kind, _LIST_TYPES):
        return False
    item = kind.value_type
    is_number = pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_decimal(item)
    return bool(is_number or item in (pa.null(), pa.bool_(), pa.string(), pa.large_string()))


def vectors_from_bytes(values: Sequence[object], dtype: DType) -> pa.Array:
    """From what `values.convert` gives."""
    return unpack(dtype, pa.array(values, pa.large_binary()))


def _from_objects(values: list[Any]) -> pa.Array:
    # Left to itself, Arrow would read True among floats as 1.0.
    kinds = set(map(type, values)) - {NoneType}
    if kinds <= {list, tuple}:
        items = chain.from_iterable(filter(None, values))
        if set(map(type, items)) <= {float, int, NoneType}:
            return pa.array(values, pa.large_list(pa.float64()))
    elif kinds == {str}:
        return pa.array(values, pa.large_string())
    elif kinds == {np.ndarray}:
        dtypes = {value.dtype for value in values if isinstance(value, np.ndarray)}
        if len(dtypes) == 1 and dtypes.pop().kind in "iuf":
            return pa.array(values)
    raise pa.ArrowInvalid("not plain vectors")


def _as_lists(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.FixedShapeTensorArray) and len(array.type.shape) == 1:
        return array.storage
    is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
    if is_text and pc.all(pc.match_substring_regex(array, _JSON_NUMBERS), min_count=0).as_py():
        pieces = pc.split_pattern(pc.replace_substring_regex(array, r"[\[\]\s]", ""), ",")
        return pieces.cast(pa.large_list(pa.float64()))
    return array


def _from_lists(lists: pa.Array, dtype: DType) -> pa.Array:
    item = lists.type.value_type if isinstance(lists.type, _LIST_TYPES) else pa.null()
    if not (pa.types.is_floating(item) or pa.types.is_integer(item)):
        raise pa.ArrowInvalid("not lists of numbers")
    if pc.any(pc.not_equal(pc.list_value_length(lists), dtype.width)).as_py():
        raise pa.ArrowInvalid("a list of another length")
    valid, numbers = is_valid(lists), np.zeros((len(lists), dtype.width))
    numbers[valid] = lists.flatten().cast(pa.float64(), safe=False).to_numpy(False).reshape(-1, dtype.width)
    valid = valid & np.isfinite(numbers).all(axis=1)
    return pa.Array.from_buffers(arrow_type(dtype), len(lists), [bits(valid)], children=[pa.array(numbers.ravel())])
