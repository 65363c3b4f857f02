"""Reads a whole column as its declared type.

Arrow converts the columns whose every value is plain. Any other goes through `values.convert`, which has the rules.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.operators.types import DType, Kind, Scalar
from fulmen.planner.arrow import ARROW_TYPES, arrow_type
from fulmen.platform.ingest.plain_text import finite, parse_plain
from fulmen.platform.ingest.problems import BadValue, Problems, flag
from fulmen.platform.ingest.time_columns import from_epoch, from_temporal, without_infinities
from fulmen.platform.ingest.vectors import holds_flat_lists, read_plain_vectors, vectors_from_bytes
from fulmen.platform.input_spelling import IN_REQUEST, Refused, Spelling
from fulmen.platform.values import EXACT_INTEGER_LIMITS, convert, show

__all__ = [
    "FEW_VALUES",
    "BadValue",
    "RawColumn",
    "as_null",
    "decoded",
    "is_number",
    "is_text",
    "is_utf8",
    "read_column",
    "unwrap",
]

#: A column as it came: Arrow data, or Python objects.
RawColumn: TypeAlias = pa.ChunkedArray | list[object]

#: Python reads this many values in less time than it takes to start Arrow's kernels.
FEW_VALUES = 16

_PYTHON_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.large_string()}
_TEXT_CHUNK_ROWS = 2**16
#: Where the dashes stand among the 32 hexadecimal digits of a UUID.
_UUID_DASHES = (8, 12, 16, 20)


def read_column(
    column: RawColumn, dtype: DType, spelling: Spelling = IN_REQUEST, problems: Problems = None
) -> pa.ChunkedArray:
    """The column in the canonical Arrow type of `dtype`. A bad value raises BadValue, or is null and in `problems`."""
    if isinstance(column, list):
        if len(column) <= FEW_VALUES:
            return _convert_each(column, dtype, spelling, problems)
        is_vector = dtype.kind is Kind.VECTOR
        typed = read_plain_vectors(column, dtype) if is_vector else _from_uniform_objects(column)
        if typed is None:
            return _convert_each(column, dtype, spelling, problems)
        if is_vector:
            return typed
        column = typed
    column = unwrap(column)
    kind = column.type
    if column.null_count == len(column):
        return _nulls(column, dtype)
    if dtype is DType.DATETIME and (pa.types.is_timestamp(kind) or pa.types.is_date(kind)):
        return from_temporal(without_infinities(column) if spelling.in_rows else column, spelling.zone, problems)
    if is_text(kind) and not is_utf8(column):
        return _convert_each(decoded(column), dtype, spelling, problems)
    try:
        converted = _read_plain(column, dtype, spelling)
    except pa.ArrowInvalid:
        converted = None
    if converted is None:
        return _convert_distinct(column, dtype, spelling, problems)
    return as_null(converted, spelling.null_values) if dtype is DType.STR else converted


def as_null(text: pa.ChunkedArray, words: Sequence[str]) -> pa.ChunkedArray:
    """The text with null for each of the words."""
    return pc.if_else(pc.is_in(text, pa.array(words, text.type)), None, text) if words else text


def unwrap(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The same values without an encoding that Arrow's kernels lack."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        chunks = [unwrap(pa.chunked_array([chunk.dictionary])).take(chunk.indices) for chunk in column.chunks]
        return pa.chunked_array([part for chunk in chunks for part in chunk.chunks] or [pa.nulls(0)])
    if pa.types.is_run_end_encoded(kind):
        return unwrap(pc.run_end_decode(column))
    if pa.types.is_string_view(kind):
        return column.cast(pa.large_string())
    if pa.types.is_binary_view(kind):
        return column.cast(pa.large_binary())
    if isinstance(kind, pa.JsonType):
        return unwrap(pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type))
    if isinstance(kind, pa.UuidType):
        return pa.chunked_array([_uuid_text(chunk.storage) for chunk in column.chunks], pa.large_string())
    return column


def _uuid_text(uuids: pa.Array) -> pa.Array:
    """As `str` spells a `uuid.UUID`, without making one for each row."""
    content = memoryview(uuids.buffers()[1] or b"")[16 * uuids.offset :][: 16 * len(uuids)]
    digits = np.frombuffer(content.hex().encode(), np.uint8).reshape(-1, 32)
    text = np.insert(digits, _UUID_DASHES, ord("-"), axis=1).view("S36").ravel()
    return pa.array(text, pa.large_binary(), mask=uuids.is_null().to_numpy(False)).cast(pa.large_string())


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def is_utf8(text: pa.ChunkedArray) -> bool:
    """Arrow does not check the bytes of a table that was made in memory, or read from Parquet."""
    try:
        text.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def decoded(text: pa.ChunkedArray) -> list[object]:
    """Text with bytes that are not UTF-8, which become lone surrogates."""
    values = text.cast(pa.large_binary()).to_pylist()
    return [None if value is None else value.decode(errors="surrogateescape") for value in values]


def _nulls(column: pa.ChunkedArray, dtype: DType) -> pa.ChunkedArray:
    return pa.chunked_array([pa.nulls(len(column), arrow_type(dtype))])


def _from_uniform_objects(values: list[object]) -> pa.ChunkedArray | None:
    # Left to itself, Arrow would blend types: True among floats as 1.0, or a datetime among dates as its day.
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) != 1 or not kinds <= _PYTHON_TYPES.keys():
        return None
    try:
        return pa.chunked_array([pa.array(values, _PYTHON_TYPES[kinds.pop()])])
    except (OverflowError, UnicodeError, pa.ArrowException):
        return None


def _read_plain(column: pa.ChunkedArray, dtype: DType, spelling: Spelling) -> pa.ChunkedArray | None:
    if dtype.kind is Kind.VECTOR:
        return read_plain_vectors(column, dtype)
    if is_text(column.type):
        return _as_string(column) if dtype is DType.STR else parse_plain(column, dtype, spelling)
    if dtype is DType.DATETIME:
        counts = _read_typed(column, DType.INT)
        return None if counts is None else from_epoch(counts, spelling)
    return _read_typed(column, dtype)


def _read_typed(column: pa.ChunkedArray, dtype: DType) -> pa.ChunkedArray | None:
    kind = column.type
    if pa.types.is_floating(kind):
        column = finite(column.cast(pa.float64()))
    elif pa.types.is_decimal(kind):
        return parse_plain(column.cast(pa.string()), dtype, IN_REQUEST) if dtype in (DType.INT, DType.FLOAT) else None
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


def _as_string(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_string(column.type):
        return column
    # One chunk of the canonical type holds 2 GB of text. Concatenating a slice alone restarts its offsets.
    starts = range(0, len(column), _TEXT_CHUNK_ROWS)
    slices = (pa.concat_arrays(column.slice(start, _TEXT_CHUNK_ROWS).chunks) for start in starts)
    return pa.chunked_array([part.cast(pa.string()) for part in slices], pa.string())


def _convert_distinct(column: pa.ChunkedArray, dtype: DType, spelling: Spelling, problems: Problems) -> pa.ChunkedArray:
    kind = column.type
    if dtype.kind is Kind.VECTOR and holds_flat_lists(kind):
        return _convert_each(column.to_pylist(), dtype, spelling, problems)
    if not (is_number(kind) or is_text(kind) or _is_binary(kind) or pa.types.is_boolean(kind)):
        flag(problems, column.is_valid(), lambda _: f"a value of the Arrow type {kind} cannot be read as {dtype}")
        return _nulls(column, dtype)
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
    refused: dict[int, str] = {}
    try:
        converted = _convert_each(values, dtype, spelling, None if problems is None else refused)
    except BadValue as bad:
        raise BadValue(pc.index(positions, bad.row).as_py(), str(bad)) from None
    if refused:
        is_refused = pc.is_in(positions, pa.array(list(refused), positions.type))
        flag(problems, is_refused, lambda row: refused[positions[row].as_py()])
    return converted.take(positions)


def _convert_each(values: Sequence[object], dtype: DType, spelling: Spelling, problems: Problems) -> pa.ChunkedArray:
    converted: list[Scalar] = []
    for row, value in enumerate(values):
        try:
            converted.append(convert(value, dtype, spelling))
        except Refused as reason:
            if problems is None:
                raise BadValue(row, f"{show(value)} {reason}") from None
            problems[row] = f"{show(value)} {reason}"
            converted.append(None)
    is_vector = dtype.kind is Kind.VECTOR
    array = vectors_from_bytes(converted, dtype) if is_vector else pa.array(converted, ARROW_TYPES[dtype])
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
