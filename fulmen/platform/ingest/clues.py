"""Finds the values in a column that show how it is spelled, and those that can be read only once that is known."""

import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from decimal import Decimal
from types import NoneType
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.platform.ingest.columns import RawColumn, decoded, is_number, is_text, is_utf8, unwrap
from fulmen.platform.input_spelling import GROUP_MARKS, MINUS, OTHER_MARK
from fulmen.platform.time_text import DAY_FIRST, DIGITS, MONTH_FIRST, WEEKDAY
from fulmen.platform.time_values import AS_DIGITS, COUNT, PLAUSIBLE_COUNTS

#: Kinds of clue that answer nothing. The first two need an answer, and the last says that times are also written out.
UNCLEAR, UNCLEAR_COMMA, WRITTEN_TIME = "unclear", "unclear comma", "written time"
#: A number such as 17.000, and one with no mark at all.
POINT_AND_ZEROS, ONLY_DIGITS = "point and zeros", "only digits"
#: A count since 1970 whose digits also spell a date and a clock, and one whose digits do not.
COUNT_OR_DATE, SURE_COUNT = "count or date", "sure count"
#: One of the first kind that, as a count, is close to the present.
RECENT_COUNT_OR_DATE = "recent count or date"

#: Each kind of clue, which is otherwise an answer, with a mask of the rows that give it.
Clues: TypeAlias = Iterator[tuple[str, pa.ChunkedArray]]

_NUMBERS = (int, float, Decimal, np.integer, np.floating)
_SIGN = f"[+{MINUS}-]?"
_HEAD = r"[1-9]\d{0,2}"
_DAY, _MONTH, _SIXTY = r"(?:0[1-9]|[12]\d|3[01])", r"(?:0[1-9]|1[0-2])", r"[0-5]\d"
#: Meters and weather stations count hours from 1 to 24. One such hour must not pass for proof that all are counts.
_HOUR = r"(?:[01]\d|2[0-4])"
_SHORT_DATE = rf"(?:\d\d{_MONTH}{_DAY}|{_DAY}{_MONTH}\d\d|{_MONTH}{_DAY}\d\d)"
#: Like 2024051709, 2405170930 and 990517093000, which are also plausible counts.
_DATE_AND_CLOCK = rf"(?:19|20)\d\d{_MONTH}{_DAY}{_HOUR}|{_SHORT_DATE}{_HOUR}{_SIXTY}(?:{_SIXTY})?"
_RECENT_SECONDS = 30 * 86_400
_TRIAL_ROWS = 100


@dataclass(frozen=True)
class Question:
    #: The field of Spelling that its answer sets.
    setting: str
    #: Gets the kinds of clue that the column has given already, and need not look for those.
    clues: Callable[[pa.ChunkedArray, Container[str]], Clues]
    #: Continues a sentence that starts with an unclear value.
    doubt: str
    advice: str
    #: Each answer, as what a value has.
    answers: dict[str, str]


def examined(column: RawColumn, with_numbers: bool) -> pa.ChunkedArray | None:
    """The column's trimmed text, or its numbers. None if it has nothing that could be a clue."""
    if isinstance(column, list):
        kinds = set(map(type, column)) - {NoneType}
        if not any(issubclass(kind, (str, *_NUMBERS) if with_numbers else str) for kind in kinds):
            return None
        column = pa.chunked_array([pa.array([_as_text(value, with_numbers) for value in column], pa.large_string())])
    column = unwrap(column)
    if is_text(column.type):
        return pc.utf8_trim_whitespace(column) if is_utf8(column) else examined(decoded(column), with_numbers)
    return column if with_numbers and is_number(column.type) else None


def _as_text(value: object, with_numbers: bool) -> str | None:
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if not with_numbers or not isinstance(value, _NUMBERS) or isinstance(value, bool | np.timedelta64):
        return None
    try:
        return f"{float(value):.0f}" if float(value).is_integer() else f"{float(value):f}"
    except (OverflowError, ValueError):
        return None


def _matches(text: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def _bytes_of(text: pa.ChunkedArray) -> bytes:
    """At least those of all its values. Searching them takes a fraction of the time of any kernel."""
    return b"".join(chunk.buffers()[2] or b"" for chunk in text.chunks)


def _is_iso(text: pa.ChunkedArray) -> bool:
    """Whether each value has its first dash where ISO has. No count does, nor any valid date that ends in its year."""
    return bool(pc.all(pc.equal(pc.find_substring(text, "-"), len("2025"))).as_py())


def _decimal_marks(text: pa.ChunkedArray, known: Container[str]) -> Clues:
    if ONLY_DIGITS not in known:
        yield ONLY_DIGITS, pc.ascii_is_decimal(text)
    content = _bytes_of(text)
    if b"." not in content and b"," not in content:
        return
    for mark, other in OTHER_MARK.items():
        if mark in known and other.encode() not in content and pc.max(pc.count_substring(text, mark)).as_py() in (0, 1):
            return
    unclear = _matches(text, rf"{_SIGN}{_HEAD}[.,]\d{{3}}")
    for mark, other in OTHER_MARK.items():
        decimals = rf"(?:\d+[{mark}]\d*|[{mark}]\d+)(?:[eE][+-]?\d+)?"
        grouped = rf"{_HEAD}(?:[{other}{GROUP_MARKS}]\d{{3}})+[{mark}]\d*|{_HEAD}(?:[{other}]\d{{3}})+"
        yield mark, pc.and_not(_matches(text, f"{_SIGN}(?:{decimals}|{grouped})"), unclear)
    yield UNCLEAR, unclear
    yield POINT_AND_ZEROS, pc.and_(unclear, pc.ends_with(text, ".000"))
    yield UNCLEAR_COMMA, pc.and_(unclear, pc.match_substring(text, ","))


def _date_orders(text: pa.ChunkedArray, known: Container[str]) -> Clues:
    if not is_text(text.type) or _is_iso(text):
        return
    small, large = r"(?:0?[1-9]|1[0-2])", r"(?:1[3-9]|2\d|3[01])"
    yield DAY_FIRST, _dates(text, f"{large}[-/.]{small}")
    yield MONTH_FIRST, _dates(text, f"{small}[-/.]{large}")
    if DAY_FIRST not in known and MONTH_FIRST not in known:
        same = "|".join(f"0?{number}[-/.]0?{number}" for number in range(1, 13))
        yield UNCLEAR, pc.and_not(_dates(text, f"{small}[-/.]{small}"), _dates(text, same))


def _dates(text: pa.ChunkedArray, day_and_month: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(text, rf"(?i)^{WEEKDAY}(?:{day_and_month})[-/.]\d{{4}}(?:\D|$)")


def _time_numbers(column: pa.ChunkedArray, known: Container[str]) -> Clues:
    if is_text(column.type):
        if WRITTEN_TIME not in known:
            yield WRITTEN_TIME, pc.match_substring_regex(column, r"\d[-/: ]\w")
        if _is_iso(column):
            return
        is_count = _matches(column, COUNT)
        if not pc.any(is_count).as_py():
            return
        column = pc.replace_substring(pc.if_else(is_count, column, None), ",", ".")
    numbers = column.cast(pa.float64(), safe=False)
    is_left = pc.is_finite(numbers)
    # Only numbers that start with 19 or 20 can be dates, and few counts do.
    may_be_date = pc.or_(
        _between(numbers, 19e6, 21e6), pc.or_(_between(numbers, 19e10, 21e10), _between(numbers, 19e12, 21e12))
    )
    if pc.any(may_be_date).as_py():
        is_date = _matches(_digits(numbers, may_be_date), DIGITS)
        yield AS_DIGITS, is_date
        is_left = pc.and_not(is_left, is_date)
    for unit, (low, high) in PLAUSIBLE_COUNTS.items():
        is_plausible = _between(numbers, low, high)
        if pc.any(is_plausible).as_py():
            yield unit, is_plausible
            # The first few rows nearly always tell.
            for rows in (_TRIAL_ROWS, len(numbers)):
                if SURE_COUNT not in known:
                    yield from _counts_or_dates(numbers[:rows], is_plausible[:rows])
            is_left = pc.and_not(is_left, is_plausible)
    yield UNCLEAR, is_left


def _counts_or_dates(numbers: pa.ChunkedArray, is_count: pa.ChunkedArray) -> Clues:
    is_short_and_whole = pc.and_(_between(numbers, 0, 1e12), pc.equal(pc.floor(numbers), numbers))
    # A date that was kept as a number has lost its leading zero.
    is_date = _matches(pc.utf8_lpad(_digits(numbers, is_short_and_whole), 10, "0"), _DATE_AND_CLOCK)
    is_recent = _between(numbers, time.time() - _RECENT_SECONDS, time.time() + _RECENT_SECONDS)
    yield SURE_COUNT, pc.and_not(is_count, is_date)
    yield COUNT_OR_DATE, pc.and_not(pc.and_(is_count, is_date), is_recent)
    yield RECENT_COUNT_OR_DATE, pc.and_(pc.and_(is_count, is_date), is_recent)


def _digits(numbers: pa.ChunkedArray, is_wanted: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.floor(pc.if_else(is_wanted, numbers, 0)).cast(pa.int64()).cast(pa.string())


def _between(numbers: pa.ChunkedArray, low: float, high: float) -> pa.ChunkedArray:
    return pc.and_(pc.greater_equal(numbers, low), pc.less(numbers, high))


DECIMAL_MARK = Question(
    "decimal_mark",
    _decimal_marks,
    "has a mark that may stand for thousands or decimals",
    "Say which with --decimal-mark '.' or --decimal-mark ','",
    {".": "a decimal point", ",": "a decimal comma"},
)
DATE_ORDER = Question(
    "date_order",
    _date_orders,
    "is ambiguous: the day or the month may come first",
    "Say which with --time-format day-first or month-first, or with a pattern such as '%d/%m/%Y'",
    {DAY_FIRST: "the day first", MONTH_FIRST: "the month first"},
)
TIME_NUMBERS = Question(
    "time_numbers",
    _time_numbers,
    "is a number whose unit as a time is unclear",
    "Give it with --epoch-unit s, ms, us, ns or excel, or describe the digits with --time-format",
    {
        "s": "seconds since 1970",
        "ms": "milliseconds since 1970",
        "us": "microseconds since 1970",
        "ns": "nanoseconds since 1970",
        AS_DIGITS: "the digits of a date",
    },
)
