"""Time zones, and the parts of a datetime as a clock in one of them shows it.

A zone is read from the tzdata package, and laid out as a table of integers that a kernel can search. `ZoneInfo(name)`,
Arrow and pandas prefer the system's zone files, whose age differs from machine to machine. A server and a backfill must
agree, so every zone comes from `load_zone`.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from importlib.resources import files
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from fulmen.errors import DefinitionError, suggestion
from fulmen.operators.elementwise import Elementwise, Overload, ToCell
from fulmen.operators.jit import Ints, inline
from fulmen.operators.node import Node, Params
from fulmen.operators.scalar import checked_time, count_below
from fulmen.operators.streams import LONGEST_WINDOW
from fulmen.operators.types import DAY, HOUR, INT_MIN, SECOND, VALID, DType, from_micros, to_micros

# No zone changed before the first of these. From 2100 on each follows a yearly rule, and so repeats with the calendar.
_FIRST = to_micros(datetime(1840, 1, 1, tzinfo=UTC))
_DAYS_IN_400_YEARS = 146_097
_CALENDAR_CYCLE = _DAYS_IN_400_YEARS * DAY
_LAST = to_micros(datetime(2100, 1, 1, tzinfo=UTC)) + _CALENDAR_CYCLE
# zoneinfo cannot list a zone's changes, so its offset is sampled. No zone has changed twice within this time.
_PROBE_EVERY = 3 * DAY
_OFFSET = re.compile(r"([+-])([01][0-9]|2[0-3]):([0-5][0-9])")


class _PackagedZone(ZoneInfo):
    def __reduce__(self) -> tuple[Callable[[str], ZoneInfo], tuple[str]]:
        """A plain ZoneInfo that was read from a file cannot be pickled, and a backfill sends zones to its workers."""
        return load_zone, (self.key,)


@cache
def zone_names() -> frozenset[str]:
    return frozenset(files("tzdata").joinpath("zones").read_text(encoding="utf-8").split())


@cache
def load_zone(name: str) -> ZoneInfo:
    """The IANA zone as the tzdata package has it. Raises ZoneInfoNotFoundError for any other name."""
    if name not in zone_names():
        raise ZoneInfoNotFoundError(name)
    with files("tzdata").joinpath(f"zoneinfo/{name}").open("rb") as file:
        return _PackagedZone.from_file(file, key=name)


def find_zone(name: str) -> tzinfo:
    """By its name in the IANA database, or as an offset like "+02:00"."""
    if offset := _OFFSET.fullmatch(name):
        return timezone(timedelta(hours=int(offset[2]), minutes=int(offset[3])) * (-1 if offset[1] == "-" else 1))
    if name == "localtime":
        raise DefinitionError('"localtime" differs from machine to machine: name the zone, as in "Europe/Paris"')
    try:
        return load_zone(name)
    except ZoneInfoNotFoundError:
        raise DefinitionError(f'there is no time zone "{name}".{suggestion(name, zone_names())}') from None


@cache
def zone_table(name: str) -> tuple[int, ...]:
    """The instants at which the zone's offset changes, and then the offset that holds from each of them."""
    if name == "UTC":
        return INT_MIN, 0
    zone = find_zone(name)

    def offset_at(micros: int) -> int:
        offset = from_micros(micros).astimezone(zone).utcoffset()
        return round(offset.total_seconds() * SECOND) if offset else 0

    starts, offsets = [INT_MIN], [offset_at(_FIRST)]
    for probe in range(_FIRST, _LAST + _PROBE_EVERY, _PROBE_EVERY):
        if offset_at(probe) != offsets[-1]:
            before, after = (probe - _PROBE_EVERY) // SECOND, probe // SECOND
            while after - before > 1:
                middle = (before + after) // 2
                before, after = (middle, after) if offset_at(middle * SECOND) == offsets[-1] else (before, middle)
            starts.append(after * SECOND)
            offsets.append(offset_at(probe))
    return (*starts, *offsets)


@inline
def _find_change(micros: int, zone: Ints) -> tuple[int, int]:
    """The number of the last change at or before an instant, and how far the instant was moved to find it.

    An instant past the end of the table is moved back by whole cycles of 400 years.
    """
    wound = max(0, (micros - _LAST) // _CALENDAR_CYCLE + 1) * _CALENDAR_CYCLE
    return count_below(zone[: len(zone) // 2], micros - wound + 1) - 1, wound


@inline
def utc_offset(micros: int, zone: Ints) -> int:
    return int(zone[len(zone) // 2 + _find_change(micros, zone)[0]])


@inline
def last_change(micros: int, zone: Ints) -> int:
    change, wound = _find_change(micros, zone)
    return int(zone[change] + wound)


#: 5 January 1970, from which weeks are counted.
FIRST_MONDAY = 4 * DAY
#: The days from 1 March of the year 0 to 1970. In a year that starts in March, the leap day comes last.
_DAYS_BEFORE_1970 = 719_468
_MARCH_OF_YEAR_0 = 2 - 1970 * 12
_MAX_MONTHS = 9999 * 12

_NEEDS_DATETIME = "It works on a datetime, such as fm.now() or a source's time column."


def _check(params: Params, dtype: DType) -> None:
    if "tz" in params:
        find_zone(params["tz"])
    lengths = [value for value in params.values() if isinstance(value, int)]
    is_too_long = any(abs(length) > LONGEST_WINDOW for length in lengths)
    if params.get("every", 1) <= 0 or is_too_long or not 0 < params.get("months", 1) <= _MAX_MONTHS:
        raise DefinitionError("a length of time is more than 0 and at most 9,999 years")


def _zone(node: Node, to_cell: ToCell) -> tuple[int, ...]:
    return zone_table(node.params["tz"])


@inline
def _hour(time: int, zone: Ints) -> tuple[int, int]:
    return (time + utc_offset(time, zone)) % DAY // HOUR, VALID


@inline
def _weekday(time: int, zone: Ints) -> tuple[int, int]:
    return (time + utc_offset(time, zone) - FIRST_MONDAY) // DAY % 7 + 1, VALID


@inline
def _minute(time: int, zone: Ints) -> tuple[int, int]:
    return (time + utc_offset(time, zone)) % HOUR // (60 * SECOND), VALID


@inline
def _first_day_of(month: int) -> int:
    """The days from 1970 to the start of a month, which is counted from January 1970."""
    year, since_march = divmod(month - _MARCH_OF_YEAR_0, 12)
    # From March on, every five months have 153 days.
    return year * 365 + year // 4 - year // 100 + year // 400 + (since_march * 153 + 2) // 5 - _DAYS_BEFORE_1970


@inline
def _month_and_day(time: int, zone: Ints) -> tuple[int, int]:
    """The month, counted from January 1970, and the day of that month."""
    days = (time + utc_offset(time, zone)) // DAY
    # By the mean length of a month, this is at most one off.
    month = days * 400 * 12 // _DAYS_IN_400_YEARS
    month += int(_first_day_of(month + 1) <= days) - int(_first_day_of(month) > days)
    return month, days - _first_day_of(month) + 1


@inline
def _floor(time: int, table: Ints) -> tuple[int, int]:
    every, origin, zone = table[0], table[1], table[2:]
    local = time + utc_offset(time, zone)
    return _start_of_period(time, local - (local - origin) % every, every, zone)


@inline
def _floor_months(time: int, table: Ints) -> tuple[int, int]:
    months, zone = table[0], table[1:]
    month = _month_and_day(time, zone)[0]
    return _start_of_period(time, _first_day_of(month - month % months) * DAY, DAY, zone)


@inline
def _start_of_period(time: int, local: int, every: int, zone: Ints) -> tuple[int, int]:
    """The instant at which the zone's clock showed `local`, for the period of length `every` that holds `time`."""
    # No offset is as long as a day, so these two hold before and after that instant.
    before, after = utc_offset(local - DAY, zone), utc_offset(local + DAY, zone)
    if before == after:
        return checked_time(local - before)
    first, second = local - before, local - after
    shows_first, shows_second = utc_offset(first, zone) == before, utc_offset(second, zone) == after
    if shows_first and shows_second:
        # The clock was set back and showed it twice. Only a part of a day that was repeated whole starts again.
        starts_again = every < DAY and every <= before - after and second <= time
        return checked_time(second if starts_again else first)
    # If the clock skipped it, the period starts with the change.
    return checked_time(first if shows_first else second if shows_second else last_change(first, zone))


def _temporal(
    name: str,
    gives: DType,
    rule: Callable[[int, Ints], tuple[int, int]],
    table: Callable[[Node, ToCell], tuple[int, ...]],
    **params: type,
) -> Elementwise:
    return Elementwise(
        name=name,
        spelling=f".dt.{name.removesuffix('_months')}()",
        advice=_NEEDS_DATETIME,
        params=params,
        check_params=_check,
        table=table,
        overloads=[Overload((DType.DATETIME,), gives, rule)],
    )


HOUR_OF_DAY = _temporal("hour", DType.INT, _hour, _zone, tz=str)
WEEKDAY = _temporal("weekday", DType.INT, _weekday, _zone, tz=str)
MINUTE = _temporal("minute", DType.INT, _minute, _zone, tz=str)
DAY_OF_MONTH = _temporal(
    "day", DType.INT, inline(lambda time, zone: (_month_and_day(time, zone)[1], VALID)), _zone, tz=str
)
MONTH = _temporal(
    "month", DType.INT, inline(lambda time, zone: (_month_and_day(time, zone)[0] % 12 + 1, VALID)), _zone, tz=str
)
YEAR = _temporal(
    "year", DType.INT, inline(lambda time, zone: (_month_and_day(time, zone)[0] // 12 + 1970, VALID)), _zone, tz=str
)
FLOOR_MONTHS = _temporal(
    "floor_months",
    DType.DATETIME,
    _floor_months,
    lambda node, to_cell: (node.params["months"], *_zone(node, to_cell)),
    months=int,
    tz=str,
)
FLOOR = _temporal(
    "floor",
    DType.DATETIME,
    _floor,
    lambda node, to_cell: (node.params["every"], node.params["origin"], *_zone(node, to_cell)),
    every=int,
    origin=int,
    tz=str,
)
SHIFT = _temporal(
    "shift",
    DType.DATETIME,
    inline(lambda time, table: checked_time(time + table[0])),
    lambda node, to_cell: (node.params["by"],),
    by=int,
)
