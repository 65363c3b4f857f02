"""Checks what a function returned, and gives it the declared type."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.operators.types import TIME_MAX, TIME_MIN


class WrongResultError(Exception):
    """Its text follows the UDF's name."""


class WrongLengthError(WrongResultError):
    """No row is to blame. Smaller batches are not tried, since for some the length may be right by chance."""


def conform(result: object, wanted: pa.DataType, rows: int) -> pa.Array:
    array = _as_array(result)
    if len(array) != rows:
        raise WrongLengthError(f"returned the wrong length: {len(array)} values for {rows} rows")
    if not _fits(array.type, wanted):
        raise WrongResultError(f"returned the wrong type: {array.type}, where {wanted} is declared")
    if array.null_count == rows:
        return pa.nulls(rows, wanted)
    array.validate(full=True)
    if pa.types.is_timestamp(array.type) and array.type.unit == "ns":
        array = pc.floor_temporal(array.cast(pa.timestamp("ns")), unit="microsecond")
    # An int too large for a float to hold exactly is rounded, as everywhere else.
    array = array.cast(wanted, safe=not pa.types.is_floating(wanted))
    _check_times(array)
    return array


def _as_array(result: object) -> pa.Array:
    if isinstance(result, np.ndarray) and result.ndim == 1:
        result = pa.array(result)
    elif isinstance(result, np.ndarray) and result.ndim == 2 and result.shape[1]:
        result = pa.FixedSizeListArray.from_arrays(pa.array(result.ravel()), result.shape[1])
    elif isinstance(result, pa.ChunkedArray):
        result = result.combine_chunks()
    if not isinstance(result, pa.Array):
        raise WrongResultError(f"returned the wrong type: {type(result).__name__}, not an Arrow array")
    return result.dictionary_decode() if pa.types.is_dictionary(result.type) else result


def _fits(given: pa.DataType, wanted: pa.DataType) -> bool:
    """By type alone, so that no value decides it: a float is never an int, even if it is whole."""
    types = pa.types
    if types.is_null(given) or given == wanted:
        return True
    if types.is_integer(given):
        return bool(types.is_integer(wanted) or types.is_floating(wanted))
    if types.is_map(given) and types.is_map(wanted):
        return _fits(given.key_type, wanted.key_type) and _fits(given.item_type, wanted.item_type)
    if types.is_fixed_size_list(given) and types.is_fixed_size_list(wanted) and given.list_size != wanted.list_size:
        return False
    if _is_list(given) and _is_list(wanted):
        return _fits(given.value_type, wanted.value_type)
    return any(kind(given) and kind(wanted) for kind in (types.is_floating, types.is_timestamp, _is_text))


def _is_text(given: pa.DataType) -> bool:
    return given in (pa.string(), pa.large_string(), pa.string_view())


def _is_list(given: pa.DataType) -> bool:
    return isinstance(given, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _check_times(array: pa.Array) -> None:
    while pa.types.is_nested(array.type):
        array = array.keys if pa.types.is_map(array.type) else array.flatten()
    if pa.types.is_timestamp(array.type) and array.null_count < len(array):
        extremes = pc.min_max(array.cast(pa.int64())).as_py()
        if extremes["min"] < TIME_MIN or extremes["max"] > TIME_MAX:
            raise OverflowError("the result is a time outside the years 1 to 9999")
