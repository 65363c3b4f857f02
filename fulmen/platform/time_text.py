"""Parses the usual spellings of a time. Where a spelling has two readings, it takes neither."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo

from fulmen.platform.input_spelling import Refused, Spelling

DAY_FIRST, MONTH_FIRST = "day-first", "month-first"
WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
#: A date, or a date and a clock, with nothing between the digits.
DIGITS = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])(?:(?:[01]\d|2[0-3])[0-5]\d(?:[0-5]\d)?)?"

_FLAGS = re.ASCII | re.IGNORECASE
_LONGEST = 200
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


def parse_time(text: str, spelling: Spelling) -> datetime:
    """With no zone, if the text names none. Raises Refused."""
    text = text.strip()
    try:
        if spelling.time_pattern is not None:
            return _by_pattern(text, spelling.time_pattern)
        return datetime.fromisoformat(text) if ISO.fullmatch(text) else _parse_usual(text, spelling)
    except ValueError as error:
        raise Refused(f"is not a datetime: {error}") from None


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
    raise Refused(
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
        raise Refused(f"is not a datetime in the --time-format {pattern!r}") from None


def _parse_usual(text: str, spelling: Spelling) -> datetime:
    if len(text) > _LONGEST:
        raise Refused(_NOT_A_TIME)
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
        raise Refused(_NOT_A_TIME + (", or describe it with --time-format" if spelling.in_rows else ""))
    return datetime.combine(_date(parts.groupdict(), spelling), _clock(text[parts.end() :], spelling))


def _date(parts: dict[str, str], spelling: Spelling) -> date:
    if len(parts["year"]) == 2:
        advice = "Describe it with --time-format, as in '%d/%m/%y'" if spelling.in_rows else "Write it in ISO form"
        raise Refused(f"is not a clear datetime: its year has two digits. {advice}")
    if "first" in parts:
        day, month = _day_and_month(int(parts["first"]), int(parts["second"]), spelling.date_order)
        return date(int(parts["year"]), month, day)
    name = parts["month"].lower()
    if not name.isdigit() and name not in _MONTHS:
        raise Refused(f"is not a datetime: {parts['month']} is not the English name of a month")
    return date(int(parts["year"]), _MONTHS.get(name) or int(name), int(parts["day"]))


def _day_and_month(first: int, second: int, order: str | None) -> tuple[int, int]:
    if order is None and first != second and min(first, second) >= 1 and max(first, second) <= 12:
        raise Refused("is not a clear datetime: the day or the month may come first. Write it in ISO form")
    is_day_first = first > second if order is None else order == DAY_FIRST
    return (first, second) if is_day_first else (second, first)


def _clock(text: str, spelling: Spelling) -> time:
    if not text:
        return time()
    parts = _CLOCK.fullmatch(text)
    if parts is None:
        raise Refused(_NOT_A_TIME)
    zone = parse_offset(parts["zone"]) if parts["zone"] else None
    if parts["zone"] and zone is None:
        if not parts["zone"].isalpha():
            raise Refused(_NOT_A_TIME)
        advice = ", or name the zone with --timezone and spell its letters out in --time-format" * spelling.in_rows
        raise Refused(f"is not a clear datetime: letters do not fix a zone. Write an offset such as +02:00{advice}")
    hour = int(parts["hour"])
    if parts["half"]:
        if not 1 <= hour <= 12:
            raise Refused("is not a datetime: with AM or PM, the hour is from 1 to 12")
        hour = hour % 12 + (12 if parts["half"] in "pP" else 0)
    micros = int((parts["fraction"] or "")[:6].ljust(6, "0"))
    return time(hour, int(parts["minute"] or 0), int(parts["second"] or 0), micros, zone)
