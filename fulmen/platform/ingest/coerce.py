"""Reads a whole column as its declared type.

`values.convert` has the rules for one value. Arrow's kernels convert a column only where they are known to give the
same values: plain numbers and times, typed columns, lists and vectors. Each such fast path raises ArrowInvalid or
returns None if it meets anything else, and the column's distinct values then go through `convert`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import chain
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.operators.types import (
    DAY,
    MAX_LIST_LENGTH,
    SECOND,
    TIME_MAX,
    TIME_MIN,
    DType,
    Kind,
    Scalar,
    from_micros,
    to_micros,
)
from fulmen.planner.arrow import ARROW_TYPES, arrow_type, bits, is_valid, unpack
from fulmen.platform.ingest.lists import TOO_LONG, parse_plain_lists
from fulmen.platform.ingest.times import (
    DAY_FIRST,
    IN_REQUEST,
    NANOSECONDS,
    TIME_RANGE_REASON,
    ParseError,
    ParseOptions,
    in_zone,
    unit_by_size,
)
from fulmen.platform.ingest.values import (
    EXACT_INTEGER_LIMITS,
    INFINITE_TIMES,
    NULL_WORDS,
    PLAIN_ITEMS,
    convert,
    is_flat_array,
    show,
)

#: Collects, by row, a text that quotes the value and gives the reason. With None, the first bad value raises.
Problems: TypeAlias = dict[int, str] | None
#: A column as it came: Arrow data, or Python objects.
RawColumn: TypeAlias = pa.ChunkedArray | list[object]

#: Python reads this many values in less time than it takes to start Arrow's kernels.
FEW_VALUES = 16

_PYTHON_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.large_string()}
_TEXT_CHUNK_ROWS = 2**16
#: Where the dashes stand among the 32 hexadecimal digits of a UUID.
_UUID_DASHES = (8, 12, 16, 20)
_UNIT_MICROS = {"day": DAY, "s": SECOND, "ms": 1000, "us": 1}
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_JSON_NUMBER = r"\s*-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?\s*"
_JSON_NUMBERS = rf"^\[{_JSON_NUMBER}(,{_JSON_NUMBER})*\]$"
_TRIAL_ROWS = 100
_YEAR_LAST = (
    r"^(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P<again>[-/.])(?P<year>\d{4})"
    r"(?:,? (?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d{1,6})?)?)(?: ?(?P<half>[AP])M)?)?$"
)


class BadValue(Exception):
    """The first value of a column that is not of its type. The text quotes the value and gives the reason."""

    def __init__(self, row: int, text: str) -> None:
        super().__init__(text)
        self.row = row


def flag(problems: Problems, is_bad: pa.ChunkedArray, describe: Callable[[int], str]) -> None:
    """Reports the rows where `is_bad` is true. A row keeps the first problem that it was given."""
    if not pc.any(is_bad).as_py():
        return
    if problems is None:
        row = pc.index(is_bad, True).as_py()
        raise BadValue(row, describe(row))
    for row in pc.indices_nonzero(is_bad).to_pylist():
        problems.setdefault(row, describe(row))


def read_column(
    column: RawColumn, dtype: DType, options: ParseOptions = IN_REQUEST, problems: Problems = None
) -> pa.ChunkedArray:
    """The column in the canonical Arrow type of `dtype`. A bad value raises BadValue, or is null and in `problems`."""
    if isinstance(column, list) and len(column) <= FEW_VALUES:
        return _convert_each(column, dtype, options, problems)
    if dtype.kind is Kind.LIST and (lists := _as_arrow_lists(column, dtype)) is not None:
        return _read_lists(lists, dtype, problems)
    if isinstance(column, list):
        is_vector = dtype.kind is Kind.VECTOR
        typed = _read_plain_vectors(column, dtype) if is_vector else _from_uniform_objects(column)
        if typed is None:
            return _convert_each(column, dtype, options, problems)
        if is_vector:
            return typed
        column = typed
    column = unwrap(column)
    kind = column.type
    if column.null_count == len(column):
        return _nulls(column, dtype)
    if dtype is DType.DATETIME and (pa.types.is_timestamp(kind) or pa.types.is_date(kind)):
        return _from_temporal(_without_infinities(column) if options.in_rows else column, options.zone, problems)
    if is_text(kind) and not is_utf8(column):
        return _convert_each(decoded(column), dtype, options, problems)
    try:
        converted = _read_plain(column, dtype, options)
    except pa.ArrowInvalid:
        converted = None
    if converted is None:
        return _convert_distinct(column, dtype, options, problems)
    return as_null(converted, options.null_values) if dtype is DType.STR else converted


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


def cells_of(column: RawColumn, rows: list[int]) -> list[Any]:
    """Some of a column's values as Python objects, even those that Python cannot hold."""
    if isinstance(column, list):
        return [column[row] for row in rows]
    values = unwrap(column).take(pa.array(rows, pa.int64()))
    if is_text(values.type):
        return decoded(values)
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        counts, unit = counts_of(values)
        outside: dict[int, str] = {}
        times = read_column(values, DType.DATETIME, problems=outside).cast(pa.timestamp("us")).to_pylist()
        zone = "" if getattr(values.type, "tz", None) is None else "Z"
        return [
            f"{counts[row]} {unit} since 1970" if row in outside else time and time.isoformat() + zone
            for row, time in enumerate(times)
        ]
    try:
        return list(values.to_pylist())
    except (ValueError, OverflowError):
        return [values[row : row + 1].to_string() for row in range(len(values))]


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


def _read_plain(column: pa.ChunkedArray, dtype: DType, options: ParseOptions) -> pa.ChunkedArray | None:
    if dtype.kind is Kind.VECTOR:
        return _read_plain_vectors(column, dtype)
    if dtype.kind is Kind.LIST:
        return None
    if is_text(column.type):
        return _as_string(column) if dtype is DType.STR else _parse_plain(column, dtype, options)
    if dtype is DType.DATETIME:
        counts = _read_typed(column, DType.INT)
        return None if counts is None else _from_epoch(counts, options)
    return _read_typed(column, dtype)


def _read_typed(column: pa.ChunkedArray, dtype: DType) -> pa.ChunkedArray | None:
    kind = column.type
    if pa.types.is_floating(kind):
        column = _finite(column.cast(pa.float64()))
    elif pa.types.is_decimal(kind):
        return _parse_plain(column.cast(pa.string()), dtype, IN_REQUEST) if dtype in (DType.INT, DType.FLOAT) else None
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


def _convert_distinct(
    column: pa.ChunkedArray, dtype: DType, options: ParseOptions, problems: Problems
) -> pa.ChunkedArray:
    kind = column.type
    if dtype.kind is Kind.VECTOR and _holds_flat_lists(kind):
        return _convert_each(column.to_pylist(), dtype, options, problems)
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
        converted = _convert_each(values, dtype, options, None if problems is None else refused)
    except BadValue as bad:
        raise BadValue(pc.index(positions, bad.row).as_py(), str(bad)) from None
    if refused:
        is_refused = pc.is_in(positions, pa.array(list(refused), positions.type))
        flag(problems, is_refused, lambda row: refused[positions[row].as_py()])
    return converted.take(positions)


def _convert_each(values: Sequence[object], dtype: DType, options: ParseOptions, problems: Problems) -> pa.ChunkedArray:
    converted: list[Scalar] = []
    for row, value in enumerate(values):
        try:
            converted.append(convert(value, dtype, options))
        except ParseError as reason:
            if problems is None:
                raise BadValue(row, f"{show(value)} {reason}") from None
            problems[row] = f"{show(value)} {reason}"
            converted.append(None)
    is_plain = dtype.kind is Kind.PLAIN
    array = (
        pa.array(converted, ARROW_TYPES[dtype]) if is_plain else unpack(dtype, pa.array(converted, pa.large_binary()))
    )
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def _from_temporal(column: pa.ChunkedArray, zone: tzinfo, problems: Problems) -> pa.ChunkedArray:
    """Timestamps or dates as UTC microseconds. Dates, and timestamps that have no zone, are in `zone`."""
    counts, unit = counts_of(column)
    micros = _as_micros(counts, unit, problems)
    if zone is not UTC and getattr(column.type, "tz", None) is None:
        micros = _as_micros(_from_local(micros, zone, problems), "us", problems)
    return micros.cast(ARROW_TYPES[DType.DATETIME])


def _from_epoch(counts: pa.ChunkedArray, options: ParseOptions) -> pa.ChunkedArray:
    """Raises ArrowInvalid unless the unit is known and every count is a time in it."""
    problems: dict[int, str] = {}
    unit = options.time_numbers
    if options.per_value:
        lowest, highest = (unit_by_size(extreme or 0) for extreme in pc.min_max(counts).as_py().values())
        unit = lowest if lowest == highest else None
    if unit in NANOSECONDS:
        micros = _as_micros(counts, unit, problems)
        if not problems:
            return micros.cast(ARROW_TYPES[DType.DATETIME])
    raise pa.ArrowInvalid("not plain epoch numbers")


def _without_infinities(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Databases export `infinity` and `-infinity` as the extremes of the integer under a timestamp or a date."""
    counts, unit = counts_of(column)
    largest = 2 ** (column.type.bit_width - 1) - 1
    # In nanoseconds those extremes are ordinary times, in 1677 and 2262.
    if unit == "ns" or all(abs(extreme or 0) < largest for extreme in pc.min_max(counts).as_py().values()):
        return column
    return pc.if_else(pc.or_(pc.greater_equal(counts, largest), pc.less_equal(counts, -largest)), None, column)


def counts_of(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, str]:
    """Timestamps or dates as the integers that they are, and their unit."""
    kind = column.type
    if pa.types.is_date32(kind):
        return column.cast(pa.int32()).cast(pa.int64()), "day"
    return column.cast(pa.int64()), "ms" if pa.types.is_date64(kind) else kind.unit


def _as_micros(counts: pa.ChunkedArray, unit: str, problems: Problems) -> pa.ChunkedArray:
    if unit == "ns":
        # Arrow's division rounds towards zero, which before 1970 is up.
        micros = pc.divide(counts, 1000)
        return pc.subtract(micros, pc.greater(pc.multiply(micros, 1000), counts).cast(pa.int64()))
    factor = _UNIT_MICROS[unit]
    low, high = TIME_MIN // factor, TIME_MAX // factor
    inside = counts
    if not all(low <= (extreme or 0) <= high for extreme in pc.min_max(counts).as_py().values()):
        is_outside = pc.or_(pc.less(counts, low), pc.greater(counts, high))
        flag(problems, is_outside, lambda row: f"{counts[row].as_py()} ({unit} since 1970) {TIME_RANGE_REASON}")
        inside = pc.if_else(is_outside, None, counts)
    return inside if factor == 1 else pc.multiply(inside, factor)


def _from_local(local: pa.ChunkedArray, zone: tzinfo, problems: Problems) -> pa.ChunkedArray:
    """Asks the zone once for each day, and once for each time only on the days when its clocks change.

    Arrow's own kernel knows no rule past 2037, and does not say which time it refused.
    """
    is_null = local.is_null().to_numpy()
    micros = pc.fill_null(local, 0).to_numpy()
    days, day_of = np.unique(micros // DAY, return_inverse=True)
    offsets = [_offset_all_day(day * DAY, zone) for day in days.tolist()]
    utc = micros - np.array([offset or 0 for offset in offsets], np.int64)[day_of]
    is_changing = np.array([offset is None for offset in offsets], np.bool_)[day_of]
    refused = {}
    for row in np.flatnonzero(is_changing & ~is_null).tolist():
        moment = _naive(int(micros[row]))
        try:
            utc[row] = to_micros(in_zone(moment, zone))
        except ParseError as reason:
            refused[row] = f"'{moment}' {reason}"
    is_refused = np.isin(np.arange(len(utc)), list(refused))
    flag(problems, pa.chunked_array([is_refused], pa.bool_()), refused.__getitem__)
    return pa.chunked_array([pa.array(utc, mask=is_null | is_refused)])


def _offset_all_day(start: int, zone: tzinfo) -> int | None:
    ends = (_naive(start), _naive(start + DAY - 1))
    offset, *others = {zone.utcoffset(end.replace(fold=fold)) for end in ends for fold in (0, 1)}
    return None if others or offset is None else offset // timedelta(microseconds=1)


def _naive(micros: int) -> datetime:
    return from_micros(micros).replace(tzinfo=None)


def _as_arrow_lists(column: RawColumn, dtype: DType) -> pa.ChunkedArray | None:
    """The column as Arrow's lists, whose items may have any type. None if its values have to be read one by one."""
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        if isinstance(column, list):
            kinds = set(map(type, column)) - {NoneType}
            if kinds != {str}:
                return _lists_from_objects(column, kinds, dtype)
            column = pa.chunked_array([pa.array(column, pa.large_string())])
        column = unwrap(column)
        if isinstance(column.type, pa.FixedShapeTensorType) and len(column.type.shape) == 1:
            return pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
        if is_text(column.type) and column.null_count < len(column):
            return parse_plain_lists(column, dtype)
        if isinstance(column.type, LIST_TYPES):
            return column
    return None


def _lists_from_objects(values: list[Any], kinds: set[type], dtype: DType) -> pa.ChunkedArray | None:
    if np.ndarray in kinds:
        values = [value.tolist() if is_flat_array(value) else value for value in values]
        kinds = set(map(type, values)) - {NoneType}
    # Left to itself, Arrow would read True among floats as 1.0, and 1.5 among ints as 1.
    if kinds <= {list, tuple}:
        items = set(map(type, chain.from_iterable(filter(None, values))))
        # pandas makes floats of the ints in a column of lists that has a null item.
        for element in (dtype.element, DType.FLOAT) if dtype.element is DType.INT else (dtype.element,):
            if items <= PLAIN_ITEMS[element]:
                kind = pa.large_string() if element is DType.STR else ARROW_TYPES[element]
                return pa.chunked_array([pa.array(values, pa.large_list(kind))])
    return None


def _read_lists(column: pa.ChunkedArray, dtype: DType, problems: Problems) -> pa.ChunkedArray:
    """Reads the items of many lists as one column."""
    chunks = []
    for start in range(0, len(column), _TEXT_CHUNK_ROWS):
        lists = column.slice(start, _TEXT_CHUNK_ROWS)
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        refused = dict.fromkeys(np.flatnonzero(lengths > MAX_LIST_LENGTH).tolist(), f"the list {TOO_LONG}")
        if refused and problems is None:
            raise BadValue(start + min(refused), refused[min(refused)])
        offsets, is_null = np.append(0, lengths.cumsum()), lists.is_null().to_numpy().copy()
        bad_items: dict[int, str] = {}
        try:
            items = read_column(pc.list_flatten(lists), dtype.element, problems=None if problems is None else bad_items)
        except BadValue as bad:
            row = int(offsets.searchsorted(bad.row, "right")) - 1
            raise BadValue(start + row, f"the list has a bad item: {bad}") from None
        for item, text in sorted(bad_items.items()):
            refused.setdefault(int(offsets.searchsorted(item, "right")) - 1, f"the list has a bad item: {text}")
        if problems is not None:
            problems.update({start + row: text for row, text in refused.items()})
        read = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items.combine_chunks(), mask=pa.array(is_null))
        if refused:
            is_null[list(refused)] = True
            read = read.take(pa.array(np.arange(len(read)), mask=is_null))
        chunks.append(read)
    return pa.chunked_array(chunks, arrow_type(dtype))


def _read_plain_vectors(column: pa.ChunkedArray | list[object], dtype: DType) -> pa.ChunkedArray | None:
    """None unless each value is null, or a list of the right count of numbers, or such a list as JSON text."""
    try:
        chunks = [_from_objects(column)] if isinstance(column, list) else column.chunks
        return pa.chunked_array([_from_lists(_as_lists(chunk), dtype) for chunk in chunks], arrow_type(dtype))
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None


def _holds_flat_lists(kind: pa.DataType) -> bool:
    """Whether the type is a list of what might be numbers, so that its values are worth reading one by one."""
    if isinstance(kind, pa.FixedShapeTensorType):
        kind = kind.storage_type if len(kind.shape) == 1 else kind
    if not isinstance(kind, LIST_TYPES):
        return False
    item = kind.value_type
    return is_number(item) or is_text(item) or item in (pa.null(), pa.bool_())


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
    if is_text(array.type) and pc.all(pc.match_substring_regex(array, _JSON_NUMBERS), min_count=0).as_py():
        pieces = pc.split_pattern(pc.replace_substring_regex(array, r"[\[\]\s]", ""), ",")
        return pieces.cast(pa.large_list(pa.float64()))
    return array


def _from_lists(lists: pa.Array, dtype: DType) -> pa.Array:
    item = lists.type.value_type if isinstance(lists.type, LIST_TYPES) else pa.null()
    if not (pa.types.is_floating(item) or pa.types.is_integer(item)):
        raise pa.ArrowInvalid("not lists of numbers")
    if pc.any(pc.not_equal(pc.list_value_length(lists), dtype.width)).as_py():
        raise pa.ArrowInvalid("a list of another length")
    valid, numbers = is_valid(lists), np.zeros((len(lists), dtype.width))
    numbers[valid] = lists.flatten().cast(pa.float64(), safe=False).to_numpy(False).reshape(-1, dtype.width)
    valid = valid & np.isfinite(numbers).all(axis=1)
    return pa.Array.from_buffers(arrow_type(dtype), len(lists), [bits(valid)], children=[pa.array(numbers.ravel())])


def _parse_plain(column: pa.ChunkedArray, dtype: DType, options: ParseOptions) -> pa.ChunkedArray:
    """Parses text with Arrow. Raises ArrowInvalid unless that reads it as `values.convert` would."""
    parse = _PARSERS[dtype]
    try:
        # A cast that fails still goes through every value, so a few rows try it first.
        if len(column) > _TRIAL_ROWS:
            parse(column[:_TRIAL_ROWS], options)
        return parse(column, options)
    except pa.ArrowInvalid:
        return parse(_normalized(column, dtype, options), options)


def _finite(column: pa.ChunkedArray) -> pa.ChunkedArray:
    is_finite = pc.is_finite(column)
    return column if pc.all(is_finite).as_py() else pc.if_else(is_finite, column, None)


def _normalized(column: pa.ChunkedArray, dtype: DType, options: ParseOptions) -> pa.ChunkedArray:
    """The text without padding or null words, and with its numbers and times in the forms that Arrow parses."""
    column = pc.ascii_trim_whitespace(column)
    if options.in_rows:
        words = NULL_WORDS + (INFINITE_TIMES if dtype is DType.DATETIME else ())
        column = pc.if_else(pc.is_in(pc.ascii_lower(column), pa.array(words, column.type)), None, column)
    if dtype is DType.INT:
        return pc.replace_substring_regex(column, rf"^(-?\d+)[{options.decimal_mark}]0*$", r"\1")
    if dtype is DType.DATETIME:
        if options.date_order is not None:
            parts = pc.extract_regex(column.cast(pa.string()), _YEAR_LAST)
            if parts.null_count == column.null_count:
                return _as_iso(parts, options.date_order)
        return pc.replace_substring_regex(column, r"(\.\d{6})\d+", r"\1")
    return column


def _as_iso(parts: pa.ChunkedArray, order: str) -> pa.ChunkedArray:
    first, mark, second, again, year, hour, rest, half = parts.flatten()
    hours = pc.utf8_lpad(hour, 1, "0").cast(pa.int64())
    has_half = pc.not_equal(half, "")
    is_no_hour = pc.and_(has_half, pc.or_(pc.less(hours, 1), pc.greater(hours, 12)))
    if pc.any(pc.or_(is_no_hour, pc.not_equal(mark, again))).as_py():
        raise pa.ArrowInvalid("not a plain date and clock")
    hours = pc.if_else(pc.and_(has_half, pc.equal(hours, 12)), 0, hours)
    hours = pc.if_else(pc.equal(half, "P"), pc.add(hours, 12), hours)
    day, month = (first, second) if order == DAY_FIRST else (second, first)
    day, month, hour = (pc.utf8_lpad(digits, 2, "0") for digits in (day, month, hours.cast(pa.string())))
    return pc.binary_join_element_wise(year, "-", month, "-", day, "T", hour, rest, "")


def _ints(column: pa.ChunkedArray, options: ParseOptions) -> pa.ChunkedArray:
    if pc.any(pc.or_(pc.starts_with(column, "0x"), pc.starts_with(column, "0X"))).as_py():
        raise pa.ArrowInvalid("Arrow would read hexadecimal, and wrap it around")
    return column.cast(pa.int64())


def _floats(column: pa.ChunkedArray, options: ParseOptions) -> pa.ChunkedArray:
    if pc.any(pc.ends_with(column, ")")).as_py():
        raise pa.ArrowInvalid("Arrow would read nan(anything)")
    if options.decimal_mark == ",":
        if pc.any(pc.match_substring(column, ".")).as_py():
            raise pa.ArrowInvalid("Arrow would read a point between thousands as the decimal mark")
        column = pc.replace_substring(column, ",", ".")
    return _finite(column.cast(pa.float64()))


def _bools(column: pa.ChunkedArray, options: ParseOptions) -> pa.ChunkedArray:
    return column.cast(pa.bool_())


def _times(column: pa.ChunkedArray, options: ParseOptions) -> pa.ChunkedArray:
    sample = pc.drop_null(column)[:1].to_pylist()
    if options.time_numbers in NANOSECONDS or (options.per_value and all(map(str.isdigit, sample))):
        return _from_epoch(_ints(column, options), options)
    if options.time_pattern is not None:
        raise pa.ArrowInvalid("Arrow's strptime would read 31 February as a day in March")
    # Arrow parses times that all have a zone, or that all have none.
    has_zone = any(sign in text[len("2024-05-17") :] for text in sample for sign in "Z+-")
    problems: dict[int, str] = {}
    times = _from_temporal(column.cast(pa.timestamp("us", "UTC" if has_zone else None)), options.zone, problems)
    if problems:
        raise pa.ArrowInvalid("the error should quote the bad time as it was written")
    return times


_PARSERS: dict[DType, Callable[[pa.ChunkedArray, ParseOptions], pa.ChunkedArray]] = {
    DType.INT: _ints,
    DType.FLOAT: _floats,
    DType.BOOL: _bools,
    DType.DATETIME: _times,
}
