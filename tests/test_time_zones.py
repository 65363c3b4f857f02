"""The parts of a datetime, against zoneinfo and Polars, around the changes of awkward clocks."""

from datetime import UTC, datetime, timedelta, timezone
from functools import cache
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from tests.harness import FAILED, compute

ZONES = [
    ("America/New_York", 2021),
    # Before standard time, offsets were not whole minutes.
    ("America/New_York", 1883),
    ("America/New_York", 2500),
    ("America/New_York", 9001),
    # Skips midnight, and repeats the hour before it.
    ("America/Sao_Paulo", 2017),
    # Repeats midnight.
    ("America/Havana", 2021),
    # Changes by half an hour.
    ("Australia/Lord_Howe", 2021),
    # Skipped a whole day.
    ("Pacific/Apia", 2011),
]
SHORTEST = timedelta(microseconds=1)


@cache
def around_changes(name, year):
    zone, start, step = ZoneInfo(name), datetime(year, 1, 1, tzinfo=UTC), timedelta(minutes=30)
    grid = [start + number * step for number in range(365 * 48)]
    changes = [time for time in grid if time.astimezone(zone).utcoffset() != (time - step).astimezone(zone).utcoffset()]
    assert changes
    return [
        change + number * step - less
        for change in changes
        for number in range(-60, 60)
        for less in (0 * step, SHORTEST)
    ]


def part(function, times):
    return compute(lambda time: function(time.dt), [datetime], [(time,) for time in times])


@pytest.mark.parametrize(("zone", "year"), ZONES)
def test_hour_and_weekday_read_the_zones_clock(zone, year):
    times = around_changes(zone, year)
    clocks = [time.astimezone(ZoneInfo(zone)) for time in times]
    assert part(lambda dt: dt.hour(tz=zone), times) == [clock.hour for clock in clocks]
    assert part(lambda dt: dt.weekday(tz=zone), times) == [clock.isoweekday() for clock in clocks]


@pytest.mark.parametrize(("zone", "year"), ZONES)
def test_a_day_starts_when_the_clock_shows_its_midnight_or_skips_it(zone, year):
    times = around_changes(zone, year)
    for time, start in zip(times, part(lambda dt: dt.floor("1d", tz=zone), times), strict=True):
        clock, first, before = (each.astimezone(ZoneInfo(zone)) for each in (time, start, start - SHORTEST))
        assert start <= time
        assert first.date() == clock.date(), time
        assert before.date() < first.date() or first.time() == datetime.min.time(), time


@pytest.mark.parametrize("every", ["15m", "1h", "2h", "6h", "1d", "1w"])
@pytest.mark.parametrize(("zone", "year"), [(zone, year) for zone, year in ZONES if 2000 < year < 2100])
def test_floor_is_like_polars(zone, year, every):
    times = around_changes(zone, year)
    expected = pl.Series(times).dt.convert_time_zone(zone).dt.truncate(every).dt.convert_time_zone("UTC")
    assert part(lambda dt: dt.floor(every, tz=zone), times) == expected.to_list()


@pytest.mark.parametrize(
    ("time", "every", "zone", "start"),
    [
        ("2026-01-01T12:00Z", "1w", None, "2025-12-29T00:00Z"),
        ("2026-01-07T12:00Z", "7d", None, "2026-01-01T00:00Z"),
        ("1969-12-31T23:59:59.999999Z", "1h", None, "1969-12-31T23:00Z"),
        ("2026-01-01T12:00Z", "1h", "Asia/Kathmandu", "2026-01-01T11:15Z"),
        ("2026-07-01T23:00Z", "1d", "+02:00", "2026-07-02T00:00+02:00"),
        ("2026-07-01T03:00Z", "1d", "-0330", "2026-06-30T00:00-03:30"),
        ("2026-07-01T12:00Z", "1d", ZoneInfo("CET"), "2026-07-01T00:00+02:00"),
        # Whatever its name, this one has no summer time.
        ("2026-07-01T12:00Z", "1d", timezone(timedelta(hours=1), "CET"), "2026-07-01T00:00+01:00"),
        ("2026-07-01T12:00Z", "1d", "+00:00", "2026-07-01T00:00Z"),
        # 02:00 was skipped, so the period starts when the clock reaches 03:00.
        ("2021-03-14T03:30-04:00", "2h", "America/New_York", "2021-03-14T03:00-04:00"),
        # Here 02:45 became 03:45, so the hour that would have started at 03:00 starts then.
        ("2021-09-26T03:50+13:45", "1h", "Pacific/Chatham", "2021-09-26T03:45+13:45"),
        ("0001-01-01T00:00Z", "1d", "America/New_York", FAILED),
    ],
)
def test_floor(time, every, zone, start):
    expected = start if start is FAILED else datetime.fromisoformat(start)
    assert part(lambda dt: dt.floor(every, tz=zone), [datetime.fromisoformat(time)]) == [expected]
