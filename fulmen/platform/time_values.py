"""Reads one value as a time: text, a number, or one of Python's and NumPy's own types."""

import math
import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any

import numpy as np

from fulmen.operators.types import DAY, SECOND, TIME_MAX, TIME_MIN, to_micros
from fulmen.platform.input_spelling import Refused, Spelling
from fulmen.platform.time_text import DATE_DIGITS, in_zone, parse_time

TIME_RANGE_REASON = "is outside the years 1 to 9999"
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
EXCEL, AS_DIGITS = "excel", "digits"
#: A time as a number. Java's 1.7407872E9 has every digit that it needs, but see _SHORTENED_COUNT.
COUNT = r"-?\d+(?:\.\d*|,\d{1,2}|,\d{4,})?|-?\d{4,},\d{3}|-?\d(?:(?:\.\d+)?[eE]|\.\d{6,}[eE]\+)\d\d?"
_PLAUSIBLE_SECONDS = [datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (1980, 2100)]
#: By unit, the counts that lie from 1980 up to 2100. The ranges do not overlap, so such a count shows its unit.
PLAUSIBLE_COUNTS = {
    unit: [seconds * 1e9 / nanoseconds for seconds in _PLAUSIBLE_SECONDS] for unit, nanoseconds in NANOSECONDS.items()
}

_COUNT = re.compile(COUNT, re.ASCII)
#: Spreadsheets and C's %g round to six digits, as in 1.71595E+12, which may be hours off.
_SHORTENED_COUNT = re.compile(r"-?\d(?:[.,]\d{1,5})?[eE]\+\d+", re.ASCII)
_EXCEL_START = datetime.fromisoformat("1899-12-30")
#: Excel counts a 29 February 1900, so its days before this one are off by one.
_FIRST_EXCEL_DAY = 61
_BEYOND_ANY_UNIT = 10**21
_EXACT = Context(prec=60, rounding=ROUND_FLOOR, traps=[])


def read_time(value: Any, spelling: Spelling) -> int:
    """In UTC microseconds. Raises Refused."""
    if isinstance(value, str):
        moment = _from_text(value, spelling)
    elif isinstance(value, datetime):
        moment = _plain_datetime(value)
    elif isinstance(value, date):
        moment = datetime.combine(value, time())
    elif isinstance(value, np.datetime64):
        moment = _from_numpy(value)
    else:
        raise Refused("is not a datetime")
    return _in_range(moment, spelling)


def read_time_number(value: Any, spelling: Spelling) -> int:
    """`read_time` for a finite number."""
    if not spelling.in_rows:
        raise Refused("is not a datetime: a number has no unit. Give a datetime, or ISO text like 2024-05-17T09:30:00Z")
    if isinstance(value, np.number):
        value = value.item()
    if abs(value) >= _BEYOND_ANY_UNIT:
        raise Refused(TIME_RANGE_REASON)
    # By its shortest text, since the float nearest to 0.123 lies below it.
    return read_time(str(int(value)) if value == math.floor(value) else f"{Decimal(str(value)):f}", spelling)


def unit_by_size(count: float) -> str | None:
    """The epoch unit in which a count is a plausible time, if there is one."""
    return next((unit for unit, (low, high) in PLAUSIBLE_COUNTS.items() if low <= count < high), None)


def _from_text(text: str, spelling: Spelling) -> datetime | int:
    text = text.strip()
    if not spelling.in_rows:
        return parse_time(text, spelling)
    if _COUNT.fullmatch(text):
        count = _EXACT.create_decimal(text.replace(",", "."))
        unit = unit_by_size(float(count)) if spelling.per_value else spelling.time_numbers
        if unit is not None and unit != AS_DIGITS:
            return _counted(count, unit)
        if spelling.time_pattern is None and not DATE_DIGITS.fullmatch(text):
            advice = "Outside 1980 to 2100, send ISO text" if spelling.per_value else "Give that with --epoch-unit"
            raise Refused(f"is not a datetime: a number has no unit. {advice}")
    elif _SHORTENED_COUNT.fullmatch(text):
        raise Refused("is not a datetime: it has lost its last digits, as in a spreadsheet. Export it in full")
    return parse_time(text, spelling)


def _counted(count: Decimal, unit: str) -> datetime | int:
    if not count.is_finite() or count.copy_abs() >= _BEYOND_ANY_UNIT:
        raise Refused(TIME_RANGE_REASON)
    if unit in NANOSECONDS:
        return math.floor(_EXACT.multiply(count, NANOSECONDS[unit])) // 1000
    if count < _FIRST_EXCEL_DAY:
        raise Refused("is not an Excel date from March 1900 on")
    try:
        # A spreadsheet keeps milliseconds, as a fraction of a day that is never exact.
        return _EXCEL_START + timedelta(milliseconds=round(_EXACT.multiply(count, DAY * 1000 // SECOND)))
    except OverflowError:
        raise Refused(TIME_RANGE_REASON) from None


def _in_range(moment: datetime | int, spelling: Spelling) -> int:
    micros = moment if isinstance(moment, int) else to_micros(in_zone(moment, spelling.zone))
    if not TIME_MIN <= micros <= TIME_MAX:
        raise Refused(TIME_RANGE_REASON)
    return micros


def _plain_datetime(value: Any) -> datetime:
    """Drops the nanoseconds of a pandas Timestamp, whose own arithmetic overflows far from 1970."""
    try:
        plain: datetime = value.to_pydatetime(warn=False) if hasattr(value, "to_pydatetime") else value
    except (ValueError, OverflowError):
        raise Refused(TIME_RANGE_REASON) from None
    return plain


def _from_numpy(value: np.datetime64) -> datetime:
    # NumPy wraps around when a distant time is cast to a finer unit, so the year is checked first.
    is_finer = np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as")
    if not is_finer and not 1 <= int(value.astype("datetime64[Y]").astype(np.int64)) + 1970 <= 9999:
        raise Refused(TIME_RANGE_REASON)
    moment: Any = value.astype("datetime64[us]").item()
    return _plain_datetime(moment)
