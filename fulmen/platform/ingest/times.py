"""Reads one value as a time: text, a number, or one of Python's and NumPy's own types.

A spelling with two readings, such as 03/04/2025, is refused unless `ParseOptions` settles it. That is why dateutil and
pandas are not used: they pick a reading, fill in missing parts from today's date, and take GMT-5 for +05:00.
"""

import math
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any

import numpy as np

from fulmen.operators.types import DAY, SECOND, TIME_MAX, TIME_MIN, to_micros

DAY_FIRST, MONTH_FIRST = "day-first", "month-first"
WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
#: A date, or a date and a clock, with nothing between the digits.
DIGITS = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])(?:(?:[01]\d|2[0-3])[0-5]\d(?:[0-5]\d)?)?"

_FLAGS = re.ASCII | re.IGNORECASE
_MAX_LENGTH = 200
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}

ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:[0-5]\d)?)?", re.ASCII)
DATE_DIGITS = re.compile(DIGITS, re.ASCII)
_WEEK_DATE = re.compile(r"\d{4}-W\d\d-\d|\d{4}W\d{3}", re.ASCII)
_DATES = [
    re.compile(WEEKDAY + pattern + r"(?!\d)", _FLAGS)
    for pattern in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?|[a-z]{3,9})(?P=mark)(?P<day>\d\d?)",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)(?=[T _]\d)",
        r"(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)(?P<year>\d{4}|\d\d)",
        r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?(?P<month>[a-z]{3,9})\.?,?[-/ ]?(?P<year>\d{4}|\d\d)",
        r"(?P<month>[a-z]{3,9})\.?[-/ ] ?(?P<day>\d\d?)(?:st|nd|rd|th)?,?[-/ ](?P<year>\d{4}|\d\d)",
    )
]
#: As the `date` command prints it, with the year last.
_YEAR_LAST = re.compile(WEEKDAY + r"([a-z]{3} +\d\d?) (\d\d:\d\d:\d\d(?: \S+)?) (\d{4})", _FLAGS)
_CLOCK = re.compile(
    r"(?:[T_:]|,? +(?:at )?)(?P<hour>\d\d|\d(?=:| ?[ap]))"
    r"(?:(?P<colon>:?)(?P<minute>\d\d)(?:(?P=colon)(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r"(?: ?(?P<half>[ap])\.?m\.?)? *(?P<zone>.*)",
    _FLAGS,
)
_OFFSET = r"(?:Z|UTC?|GMT|(?:UTC|GMT)? ?(?P<sign>[+-])(?P<hours>[01]?\d|2[0-3])(?::?(?P<minutes>[0-5]\d))?)"
#: Go, Java and JavaScript add the zone's name to its offset.
_ZONE = re.compile(_OFFSET + r"(?(sign)(?: [a-z]{3,5}| ?\[[\w/+-]+\]| \([a-z ]+\))?|(?:\[UTC\])?)", _FLAGS)
_YEAR_DAY_MONTH = re.compile(r"%Y.*%d.*%m")
_NOT_A_TIME = "is not a datetime. Write it in ISO form, like 2024-05-17 or 2024-05-17T09:30:00Z"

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


class ParseError(Exception):
    """A value is not of the declared type. The text continues a sentence that starts with the value."""


@dataclass(frozen=True)
class ParseOptions:
    """How to read values, as an option or the rest of a column has settled. By default only plain ones are read."""

    #: Rows may hold what spreadsheets and databases write, such as `N/A`, `yes` and `1,234.5`. A request may not.
    in_rows: bool = False
    decimal_mark: str = "."
    #: "day-first" or "month-first".
    date_order: str | None = None
    #: For strptime.
    time_pattern: str | None = None
    #: An epoch unit, "excel", or "digits" for the likes of 20240517.
    time_numbers: str | None = None
    zone: tzinfo = UTC
    #: The user's words for null. They are null in text, and in other columns unless they spell a value there.
    null_values: tuple[str, ...] = ()
    #: Each value shows its own decimal mark and epoch unit, so that no row depends on its neighbours.
    per_value: bool = False


#: For a value of a message, which has no column around it to infer a format from.
EACH_ALONE = ParseOptions(in_rows=True, per_value=True)
#: For a field of a request, which has to be spelled plainly.
IN_REQUEST = ParseOptions()


def parse_time(text: str, options: ParseOptions) -> datetime:
    """The result has no zone if the text names none. Raises ParseError."""
    text = text.strip()
    try:
        if options.time_pattern is not None:
            return _by_pattern(text, options.time_pattern)
        return datetime.fromisoformat(text) if ISO.fullmatch(text) else _parse_usual(text, options)
    except ValueError as error:
        raise ParseError(f"is not a datetime: {error}") from None


def parse_offset(text: str) -> tzinfo | None:
    """The zone that `Z`, `UTC`, `+02:00` or `GMT-5` stands for."""
    parts = _ZONE.fullmatch(text)
    if parts is None:
        return None
    offset = timedelta(hours=int(parts["hours"] or 0), minutes=int(parts["minutes"] or 0))
    return timezone(-offset if parts["sign"] == "-" else offset) if offset else UTC


def in_zone(moment: datetime, zone: tzinfo) -> datetime:
    """Gives a zone to a time that has none, unless its clocks showed that time twice or never."""
    if zone is UTC or moment.utcoffset() is not None:
        return moment
    earlier, later = moment.replace(tzinfo=zone, fold=0), moment.replace(tzinfo=zone, fold=1)
    before, after = earlier.utcoffset() or timedelta(), later.utcoffset() or timedelta()
    if before == after:
        return earlier
    what = "occurs twice" if before > after else "does not exist"
    raise ParseError(
        f"{what} in {zone}, whose clocks went from {earlier:%z} to {later:%z} then. "
        "Write its offset after it, or give a fixed offset as --timezone"
    )


def _by_pattern(text: str, pattern: str) -> datetime:
    try:
        return datetime.strptime(text, pattern)  # noqa: DTZ007 (`in_zone` comes next)
    except ValueError:
        # One pattern serves all of a file's columns, and others may be in ISO form.
        if ISO.fullmatch(text) and (text.endswith("Z") or not _YEAR_DAY_MONTH.search(pattern)):
            return datetime.fromisoformat(text)
        raise ParseError(f"is not a datetime in the --time-format {pattern!r}") from None


def _parse_usual(text: str, options: ParseOptions) -> datetime:
    if len(text) > _MAX_LENGTH:
        raise ParseError(_NOT_A_TIME)
    # Recent browsers and phones put a narrow space before AM and PM.
    text = text.replace("\u202f", " ").replace("\u00a0", " ")
    if DATE_DIGITS.fullmatch(text):
        text = f"{text[:8]}T{text[8:] or '00'}"
    elif year_last := _YEAR_LAST.fullmatch(text):
        text = year_last.expand(r"\1 \3 \2")
    elif week := _WEEK_DATE.match(text):
        text = f"{date.fromisoformat(week[0])}{text[week.end() :]}"
    parts = next(filter(None, (pattern.match(text) for pattern in _DATES)), None)
    if parts is None:
        raise ParseError(_NOT_A_TIME + (", or describe it with --time-format" if options.in_rows else ""))
    return datetime.combine(_date(parts.groupdict(), options), _clock(text[parts.end() :], options))


def _date(parts: dict[str, str], options: ParseOptions) -> date:
    if len(parts["year"]) == 2:
        advice = "Describe it with --time-format, as in '%d/%m/%y'" if options.in_rows else "Write it in ISO form"
        raise ParseError(f"is not a clear datetime: its year has two digits. {advice}")
    if "first" in parts:
        day, month = _day_and_month(int(parts["first"]), int(parts["second"]), options.date_order)
        return date(int(parts["year"]), month, day)
    name = parts["month"].lower()
    if not name.isdigit() and name not in _MONTHS:
        raise ParseError(f"is not a datetime: {parts['month']} is not the English name of a month")
    return date(int(parts["year"]), _MONTHS.get(name) or int(name), int(parts["day"]))


def _day_and_month(first: int, second: int, order: str | None) -> tuple[int, int]:
    if order is None and first != second and min(first, second) >= 1 and max(first, second) <= 12:
        raise ParseError("is not a clear datetime: the day or the month may come first. Write it in ISO form")
    is_day_first = first > second if order is None else order == DAY_FIRST
    return (first, second) if is_day_first else (second, first)


def _clock(text: str, options: ParseOptions) -> time:
    if not text:
        return time()
    parts = _CLOCK.fullmatch(text)
    if parts is None:
        raise ParseError(_NOT_A_TIME)
    zone = parse_offset(parts["zone"]) if parts["zone"] else None
    if parts["zone"] and zone is None:
        if not parts["zone"].isalpha():
            raise ParseError(_NOT_A_TIME)
        advice = ", or name the zone with --timezone and spell its letters out in --time-format" * options.in_rows
        raise ParseError(f"is not a clear datetime: letters do not fix a zone. Write an offset such as +02:00{advice}")
    hour = int(parts["hour"])
    if parts["half"]:
        if not 1 <= hour <= 12:
            raise ParseError("is not a datetime: with AM or PM, the hour is from 1 to 12")
        hour = hour % 12 + (12 if parts["half"] in "pP" else 0)
    micros = int((parts["fraction"] or "")[:6].ljust(6, "0"))
    return time(hour, int(parts["minute"] or 0), int(parts["second"] or 0), micros, zone)


def read_time(value: Any, options: ParseOptions) -> int:
    """The time in UTC microseconds. Raises ParseError."""
    if isinstance(value, str):
        moment = _from_text(value, options)
    elif isinstance(value, datetime):
        moment = _plain_datetime(value)
    elif isinstance(value, date):
        moment = datetime.combine(value, time())
    elif isinstance(value, np.datetime64):
        moment = _from_numpy(value)
    else:
        raise ParseError("is not a datetime")
    return _in_range(moment, options)


def read_time_number(value: Any, options: ParseOptions) -> int:
    """`read_time` for a finite number."""
    if not options.in_rows:
        raise ParseError(
            "is not a datetime: a number has no unit. Give a datetime, or ISO text like 2024-05-17T09:30:00Z"
        )
    if isinstance(value, np.number):
        value = value.item()
    if abs(value) >= _BEYOND_ANY_UNIT:
        raise ParseError(TIME_RANGE_REASON)
    # A float is read by its shortest text, since the float nearest to 0.123 lies below it.
    return read_time(str(int(value)) if value == math.floor(value) else f"{Decimal(str(value)):f}", options)


def unit_by_size(count: float) -> str | None:
    """The epoch unit in which a count is a plausible time, if there is one."""
    return next((unit for unit, (low, high) in PLAUSIBLE_COUNTS.items() if low <= count < high), None)


def _from_text(text: str, options: ParseOptions) -> datetime | int:
    text = text.strip()
    if not options.in_rows:
        return parse_time(text, options)
    if _COUNT.fullmatch(text):
        count = _EXACT.create_decimal(text.replace(",", "."))
        unit = unit_by_size(float(count)) if options.per_value else options.time_numbers
        if unit is not None and unit != AS_DIGITS:
            return _counted(count, unit)
        if options.time_pattern is None and not DATE_DIGITS.fullmatch(text):
            advice = "Outside 1980 to 2100, send ISO text" if options.per_value else "Give that with --epoch-unit"
            raise ParseError(f"is not a datetime: a number has no unit. {advice}")
    elif _SHORTENED_COUNT.fullmatch(text):
        raise ParseError("is not a datetime: it has lost its last digits, as in a spreadsheet. Export it in full")
    return parse_time(text, options)


def _counted(count: Decimal, unit: str) -> datetime | int:
    if not count.is_finite() or count.copy_abs() >= _BEYOND_ANY_UNIT:
        raise ParseError(TIME_RANGE_REASON)
    if unit in NANOSECONDS:
        return math.floor(_EXACT.multiply(count, NANOSECONDS[unit])) // 1000
    if count < _FIRST_EXCEL_DAY:
        raise ParseError("is not an Excel date from March 1900 on")
    try:
        # A spreadsheet keeps milliseconds, as a fraction of a day that is never exact.
        return _EXCEL_START + timedelta(milliseconds=round(_EXACT.multiply(count, DAY * 1000 // SECOND)))
    except OverflowError:
        raise ParseError(TIME_RANGE_REASON) from None


def _in_range(moment: datetime | int, options: ParseOptions) -> int:
    micros = moment if isinstance(moment, int) else to_micros(in_zone(moment, options.zone))
    if not TIME_MIN <= micros <= TIME_MAX:
        raise ParseError(TIME_RANGE_REASON)
    return micros


def _plain_datetime(value: Any) -> datetime:
    """Drops the nanoseconds of a pandas Timestamp, whose own arithmetic overflows far from 1970."""
    try:
        plain: datetime = value.to_pydatetime(warn=False) if hasattr(value, "to_pydatetime") else value
    except (ValueError, OverflowError):
        raise ParseError(TIME_RANGE_REASON) from None
    return plain


def _from_numpy(value: np.datetime64) -> datetime:
    # NumPy wraps around when a distant time is cast to a finer unit, so the year is checked first.
    is_finer = np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as")
    if not is_finer and not 1 <= int(value.astype("datetime64[Y]").astype(np.int64)) + 1970 <= 9999:
        raise ParseError(TIME_RANGE_REASON)
    moment: Any = value.astype("datetime64[us]").item()
    return _plain_datetime(moment)
