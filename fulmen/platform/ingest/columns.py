"""Reads a whole column as its declared type.

Arrow converts the columns whose every value is plain. Any other goes through `values.convert`, which has the rules.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.operators.types import DAY, SECOND, TIME_MAX, TIME_MIN, DType, Kind, Scalar
from fulmen.planner.arrow import ARROW_TYPES, arrow_type
from fulmen.platform.ingest.vectors import read_plain_vectors, vectors_from_bytes
from fulmen.platform.values import EXACT_INTEGER_LIMITS, TIME_RANGE_REASON, Refused, convert, show

#: A column as it came: Arrow data, or Python objects.
RawColumn: TypeAlias = pa.ChunkedArray | list[object]

_PYTHON_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.large_string()}
_UNIT_MICROS = {"s": SECOND, "ms": 1000, "us": 1}
_TRIAL_ROWS = 100
_TEXT_CHUNK_ROWS = 2**16


class BadValue(Exception):
    """The first value of a column that is not of its type. The text quotes the value and gives the reason."""

    def __init__(self, row: int, text: str) -> None:
        super().__init__(text)
        self.row = row


def read_column(column: RawColumn, dtype: DType) -> pa.ChunkedArray:
    """The column in the canonical Arrow type of `dtype`. Raises BadValue."""
    if dtype.kind is Kind.VECTOR:
        return _read_vectors(column if isinstance(column, list) else _unwrap(column), dtype)
    if isinstance(column, list):
        typed = _from_uniform_objects(column)
        if typed is None:
            return _convert_each(column, dtype)
        column = typed
    column = _unwrap(column)
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), ARROW_TYPES[dtype])])
    if dtype is DType.DATETIME and (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
        return _read_times(column)
    try:
        converted = _read_text(column, dtype) if _is_text(column.type) else _read_typed(column, dtype)
    except pa.ArrowInvalid:
        converted = None
    return _convert_distinct(column, dtype) if converted is None else converted


def first_true(mask: pa.ChunkedArray) -> int:
    return int(pc.index(mask, True).as_py())


def _read_vectors(column: RawColumn, dtype: DType) -> pa.ChunkedArray:
    if not isinstance(column, list) and column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), arrow_type(dtype))])
    vectors = read_plain_vectors(column, dtype)
    if vectors is not None:
        return vectors
    try:
        return _convert_each(column if isinstance(column, list) else column.to_pylist(), dtype)
    except (ValueError, OverflowError):
        raise BadValue(
            0, f"a value of the Arrow type {getattr(column, 'type', '')} cannot be read as {dtype}"
        ) from None


def _from_uniform_objects(values: list[object]) -> pa.ChunkedArray | None:
    # Left to itself, Arrow would blend types: True among floats as 1.0, or a datetime among dates as its day.
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) != 1 or not kinds <= _PYTHON_TYPES.keys():
        return None
    try:
        return pa.chunked_array([pa.array(values, _PYTHON_TYPES[kinds.pop()])])
    except (OverflowError, UnicodeError, pa.ArrowException):
        return None


def _unwrap(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The same values without an encoding that Arrow's kernels lack."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        chunks = [_unwrap(pa.chunked_array([chunk.dictionary])).take(chunk.indices) for chunk in column.chunks]
        return pa.chunked_array([part for chunk in chunks for part in chunk.chunks] or [pa.nulls(0)])
    if pa.types.is_run_end_encoded(kind):
        return _unwrap(pc.run_end_decode(column))
    if pa.types.is_string_view(kind):
        return column.cast(pa.large_string())
    if pa.types.is_binary_view(kind):
        return column.cast(pa.large_binary())
    return column


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _read_typed(column: pa.ChunkedArray, dtype: DType) -> pa.ChunkedArray | None:
    kind = column.type
    if pa.types.is_floating(kind):
        column = _finite(column.cast(pa.float64()))
    elif pa.types.is_decimal(kind):
        return _read_text(column.cast(pa.string()), dtype) if dtype in (DType.INT, DType.FLOAT) else None
    elif not pa.types.is_integer(kind):
        is_plain = pa.types.is_boolean(kind) if dtype is DType.BOOL else dtype is DType.STR and _is_binary(kind)
        return column.cast(ARROW_TYPES[dtype]) if is_plain else None

    if dtype is DType.FLOAT:
        return column.cast(pa.float64(), safe=False)
    if dtype is DType.INT:
        is_exact = (
            pa.types.is_integer(kind) or (pc.max(pc.abs(column)).as_py() or 0) < EXACT_INTEGER_LIMITS[kind.byte_width]
        )
        return column.cast(pa.int64()) if is_exact else None
    return None


def _finite(column: pa.ChunkedArray) -> pa.ChunkedArray:
    is_finite = pc.is_finite(column)
    return column if pc.all(is_finite).as_py() else pc.if_else(is_finite, column, None)


def _read_text(column: pa.ChunkedArray, dtype: DType) -> pa.ChunkedArray | None:
    if dtype is DType.STR:
        try:
            # Arrow does not check the bytes of a table that was made in memory.
            column.validate(full=True)
        except pa.ArrowInvalid:
            return _convert_each(column.cast(pa.large_binary()).to_pylist(), dtype)
        return _as_string(column)
    parse, surplus = _TEXT_PARSERS[dtype]
    try:
        # A cast that fails still goes through every value, so a few rows try it first.
        parse(column[:_TRIAL_ROWS])
        return parse(column)
    except pa.ArrowInvalid:
        tidied = pc.utf8_trim_whitespace(column)
        return parse(pc.replace_substring_regex(tidied, surplus, r"\1\2") if surplus else tidied)


def _as_string(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_string(column.type):
        return column
    # One chunk of the canonical type holds 2 GB of text. Concatenating a slice alone restarts its offsets.
    starts = range(0, len(column), _TEXT_CHUNK_ROWS)
    slices = (pa.concat_arrays(column.slice(start, _TEXT_CHUNK_ROWS).chunks) for start in starts)
    return pa.chunked_array([part.cast(pa.string()) for part in slices], pa.string())


def _parse_ints(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pc.any(pc.or_(pc.starts_with(column, "0x"), pc.starts_with(column, "0X"))).as_py():
        raise pa.ArrowInvalid("Arrow would read hexadecimal, and wrap it around")
    return column.cast(pa.int64())


def _parse_floats(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pc.any(pc.ends_with(column, ")")).as_py():
        raise pa.ArrowInvalid("Arrow would read nan(anything)")
    return _finite(column.cast(pa.float64()))


def _parse_bools(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.bool_())


def _parse_times(column: pa.ChunkedArray) -> pa.ChunkedArray:
    # Arrow parses times that all have a zone, or that all have none.
    sample = pc.drop_null(column)[:1].to_pylist()
    has_zone = any(sign in text[len("2024-05-17") :] for text in sample for sign in "Z+-")
    micros = column.cast(pa.timestamp("us", "UTC" if has_zone else None)).cast(pa.int64())
    if pc.any(_outside(micros, TIME_MIN, TIME_MAX)).as_py():
        raise pa.ArrowInvalid(TIME_RANGE_REASON)
    return micros.cast(ARROW_TYPES[DType.DATETIME])


#: For each type, its parser and a pattern of what may be dropped (all but groups 1 and 2) for a second try.
_TEXT_PARSERS: dict[DType, tuple[Callable[[pa.ChunkedArray], pa.ChunkedArray], str]] = {
    DType.INT: (_parse_ints, r"^(-?)(\d+)\.0*$"),
    DType.FLOAT: (_parse_floats, ""),
    DType.BOOL: (_parse_bools, ""),
    DType.DATETIME: (_parse_times, r"(\.)(\d{6})\d+"),
}


def _read_times(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = column.type
    if pa.types.is_date32(kind):
        counts, unit = column.cast(pa.int32()).cast(pa.int64()), "day"
    else:
        counts, unit = column.cast(pa.int64()), "ms" if pa.types.is_date64(kind) else kind.unit
    if unit == "ns":
        # Arrow's division rounds towards zero, which before 1970 is up.
        micros = pc.divide(counts, 1000)
        micros = pc.subtract(micros, pc.greater(pc.multiply(micros, 1000), counts).cast(pa.int64()))
    else:
        factor = _UNIT_MICROS.get(unit, DAY)
        outside = _outside(counts, TIME_MIN // factor, TIME_MAX // factor)
        if pc.any(outside).as_py():
            row = first_true(outside)
            raise BadValue(row, f"{counts[row].as_py()} ({unit} since 1970) {TIME_RANGE_REASON}")
        micros = pc.multiply(counts, factor)
    return micros.cast(ARROW_TYPES[DType.DATETIME])


def _outside(column: pa.ChunkedArray, low: int, high: int) -> pa.ChunkedArray:
    return pc.or_(pc.less(column, low), pc.greater(column, high))


def _convert_distinct(column: pa.ChunkedArray, dtype: DType) -> pa.ChunkedArray:
    kind = column.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if not (is_number or _is_text(kind) or _is_binary(kind) or pa.types.is_boolean(kind)):
        row = first_true(column.is_valid())
        raise BadValue(row, f"a value of the Arrow type {kind} cannot be read as {dtype}")
    # Arrow cannot hash its narrowest floats and decimals.
    if pa.types.is_floating(kind):
        column = column.cast(pa.float64())
    elif pa.types.is_decimal(kind):
        column = column.cast(pa.decimal256(kind.precision, kind.scale))
    distinct = pc.unique(column).drop_null()
    positions = pc.index_in(column, distinct)
    # NumPy's floats keep their width, which says up to where they are exact.
    values = (
        list(distinct.to_numpy().astype(f"f{kind.byte_width}")) if pa.types.is_floating(kind) else distinct.to_pylist()
    )
    try:
        return _convert_each(values, dtype).take(positions)
    except BadValue as bad:
        raise BadValue(first_true(pc.equal(positions, bad.row)), str(bad)) from None


def _convert_each(values: Sequence[object], dtype: DType) -> pa.ChunkedArray:
    converted: list[Scalar] = []
    try:
        for value in values:
            converted.append(convert(value, dtype))
    except Refused as reason:
        row = len(converted)
        raise BadValue(row, f"{show(values[row])} {reason}") from None
    is_vector = dtype.kind is Kind.VECTOR
    array = vectors_from_bytes(converted, dtype) if is_vector else pa.array(converted, ARROW_TYPES[dtype])
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
