"""Time zones: read from the tzdata package, and laid out as a table of integers that a kernel can search.

`ZoneInfo(name)`, Arrow and pandas prefer the system's zone files, whose age differs from machine to machine. A server
and a backfill must agree, so every zone comes from `load_zone`.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from importlib.resources import files
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from fulmen.errors import DefinitionError, suggestion
from fulmen.operators.comparison import count_below
from fulmen.operators.jit import Ints, inline
from fulmen.operators.types import DAY, INT_MIN, SECOND, from_micros, to_micros

# No zone changed before the first of these. From 2100 on each follows a yearly rule, and so repeats with the calendar.
_FIRST = to_micros(datetime(1840, 1, 1, tzinfo=UTC))
_CALENDAR_CYCLE = 146_097 * DAY
_LAST = to_micros(datetime(2100, 1, 1, tzinfo=UTC)) + _CALENDAR_CYCLE
# Shorter than the time between any two changes of one zone.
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
    """The instants at which the zone's offset changes, then the offset from each on. zoneinfo lists none: we probe."""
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
    """The number of the last change at or before an instant, and how far the calendar was wound back to find it."""
    wound = max(0, (micros - _LAST) // _CALENDAR_CYCLE + 1) * _CALENDAR_CYCLE
    return count_below(zone[: len(zone) // 2], micros - wound + 1) - 1, wound


@inline
def utc_offset(micros: int, zone: Ints) -> int:
    return int(zone[len(zone) // 2 + _find_change(micros, zone)[0]])


@inline
def last_change(micros: int, zone: Ints) -> int:
    change, wound = _find_change(micros, zone)
    return int(zone[change] + wound)
