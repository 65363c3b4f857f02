"""Parses a column of text with Arrow, and raises ArrowInvalid unless that reads it as `values.convert` would."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.operators.types import DType
from fulmen.platform.ingest.time_columns import from_epoch, from_temporal
from fulmen.platform.input_spelling import INFINITE_TIMES, NULL_WORDS, Spelling
from fulmen.platform.time_text import DAY_FIRST
from fulmen.platform.time_values import NANOSECONDS

_TRIAL_ROWS = 100
_YEAR_LAST = (
    r"^(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P<again>[-/.])(?P<year>\d{4})"
    r"(?:,? (?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d{1,6})?)?)(?: ?(?P<half>[AP])M)?)?$"
)


def parse_plain(column: pa.ChunkedArray, dtype: DType, spelling: Spelling) -> pa.ChunkedArray:
    parse = _PARSERS[dtype]
    try:
        # A cast that fails still goes through every value, so a few rows try it first.
        if len(column) > _TRIAL_ROWS:
            parse(column[:_TRIAL_ROWS], spelling)
        return parse(column, spelling)
    except pa.ArrowInvalid:
        return parse(_tidied(column, dtype, spelling), spelling)


def finite(column: pa.ChunkedArray) -> pa.ChunkedArray:
    is_finite = pc.is_finite(column)
    return column if pc.all(is_finite).as_py() else pc.if_else(is_finite, column, None)


def _tidied(column: pa.ChunkedArray, dtype: DType, spelling: Spelling) -> pa.ChunkedArray:
    column = pc.ascii_trim_whitespace(column)
    if spelling.in_rows:
        words = NULL_WORDS + (INFINITE_TIMES if dtype is DType.DATETIME else ())
        column = pc.if_else(pc.is_in(pc.ascii_lower(column), pa.array(words, column.type)), None, column)
    if dtype is DType.INT:
        return pc.replace_substring_regex(column, rf"^(-?\d+)[{spelling.decimal_mark}]0*$", r"\1")
    if dtype is DType.DATETIME:
        if spelling.date_order is not None:
            parts = pc.extract_regex(column.cast(pa.string()), _YEAR_LAST)
            if parts.null_count == column.null_count:
                return _as_iso(parts, spelling.date_order)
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


def _ints(column: pa.ChunkedArray, spelling: Spelling) -> pa.ChunkedArray:
    if pc.any(pc.or_(pc.starts_with(column, "0x"), pc.starts_with(column, "0X"))).as_py():
        raise pa.ArrowInvalid("Arrow would read hexadecimal, and wrap it around")
    return column.cast(pa.int64())


def _floats(column: pa.ChunkedArray, spelling: Spelling) -> pa.ChunkedArray:
    if pc.any(pc.ends_with(column, ")")).as_py():
        raise pa.ArrowInvalid("Arrow would read nan(anything)")
    if spelling.decimal_mark == ",":
        if pc.any(pc.match_substring(column, ".")).as_py():
            raise pa.ArrowInvalid("Arrow would read a point between thousands as the decimal mark")
        column = pc.replace_substring(column, ",", ".")
    return finite(column.cast(pa.float64()))


def _bools(column: pa.ChunkedArray, spelling: Spelling) -> pa.ChunkedArray:
    return column.cast(pa.bool_())


def _times(column: pa.ChunkedArray, spelling: Spelling) -> pa.ChunkedArray:
    sample = pc.drop_null(column)[:1].to_pylist()
    if spelling.time_numbers in NANOSECONDS or (spelling.per_value and all(map(str.isdigit, sample))):
        return from_epoch(_ints(column, spelling), spelling)
    if spelling.time_pattern is not None:
        raise pa.ArrowInvalid("Arrow's strptime would read 31 February as a day in March")
    # Arrow parses times that all have a zone, or that all have none.
    has_zone = any(sign in text[len("2024-05-17") :] for text in sample for sign in "Z+-")
    problems: dict[int, str] = {}
    times = from_temporal(column.cast(pa.timestamp("us", "UTC" if has_zone else None)), spelling.zone, problems)
    if problems:
        raise pa.ArrowInvalid("the rules quote a bad time as it was written")
    return times


_PARSERS: dict[DType, Callable[[pa.ChunkedArray, Spelling], pa.ChunkedArray]] = {
    DType.INT: _ints,
    DType.FLOAT: _floats,
    DType.BOOL: _bools,
    DType.DATETIME: _times,
}
