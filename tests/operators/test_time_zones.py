"""The parts of a datetime, against zoneinfo and Polars, around the changes of awkward clocks."""

import pickle
import zoneinfo
from datetime import UTC, datetime, timedelta, timezone
from functools import cache
from importlib.resources import files
from zoneinfo import ZoneInfo

import polars as pl
import pytest

import fulmen as fm
from fulmen.operators.temporal import load_zone, zone_table
from tests.support.harness import FAILED, compute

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
    ("Atlantic/Azores", 2024),
    # Went back from 00:01 to 23:01 of the day before.
    ("America/St_Johns", 1990),
    # Had one date for two days.
    ("Pacific/Apia", 1892),
    # Changes by half an hour.
    ("Australia/Lord_Howe", 2021),
    # Skipped a whole day.
    ("Pacific/Apia", 2011),
]
SHORTEST = timedelta(microseconds=1)


@cache
def around_changes(name, year):
    zone, start, step = load_zone(name), datetime(year, 1, 1, tzinfo=UTC), timedelta(minutes=30)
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
    clocks = [time.astimezone(load_zone(zone)) for time in times]
    assert part(lambda dt: dt.hour(tz=zone), times) == [clock.hour for clock in clocks]
    assert part(lambda dt: dt.weekday(tz=zone), times) == [clock.isoweekday() for clock in clocks]


@pytest.mark.parametrize(("zone", "year"), ZONES)
def test_a_day_starts_when_the_clock_first_shows_its_date(zone, year):
    times = around_changes(zone, year)
    starts = {}
    for time, start in zip(times, part(lambda dt: dt.floor("1d", tz=zone), times), strict=True):
        clock, first, before = (each.astimezone(load_zone(zone)) for each in (time, start, start - SHORTEST))
        assert start <= time
        assert before.date() < first.date() == clock.date(), time
        assert starts.setdefault(clock.date(), start) == start, time


@pytest.mark.parametrize("every", ["15m", "1h", "2h", "6h", "1d", "1w"])
@pytest.mark.parametrize(("zone", "year"), [(zone, year) for zone, year in ZONES if 2000 < year < 2022])
def test_floor_is_like_polars(zone, year, every):
    times = around_changes(zone, year)
    if zone == "America/Havana" and every in ("2h", "6h", "1d"):
        # Polars starts these periods again at the second midnight.
        times = [time for time in times if time < datetime(2021, 11, 7, 5, tzinfo=UTC)]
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
        # Midnight came twice, at 00:00 and 01:00 in UTC. Only the periods that fit in that hour start twice.
        ("2024-10-27T12:00Z", "1d", "Atlantic/Azores", "2024-10-27T00:00Z"),
        ("2024-10-27T03:00Z", "6h", "Atlantic/Azores", "2024-10-27T00:00Z"),
        ("2024-10-27T00:30Z", "1h", "Atlantic/Azores", "2024-10-27T00:00Z"),
        ("2024-10-27T01:30Z", "1h", "Atlantic/Azores", "2024-10-27T01:00Z"),
        # The same on a Monday.
        ("2001-09-26T12:00Z", "1w", "Asia/Jerusalem", "2001-09-24T00:00+03:00"),
        ("0001-01-01T00:00Z", "1d", "America/New_York", FAILED),
    ],
)
def test_floor(time, every, zone, start):
    expected = start if start is FAILED else datetime.fromisoformat(start)
    assert part(lambda dt: dt.floor(every, tz=zone), [datetime.fromisoformat(time)]) == [expected]


def test_the_systems_zone_files_are_not_read(tmp_path):
    (tmp_path / "Asia").mkdir()
    for name in ("Asia/Tokyo", "Asia/Atlantis"):
        (tmp_path / name).write_bytes(files("tzdata").joinpath("zoneinfo/UTC").read_bytes())
    zoneinfo.reset_tzpath([tmp_path])
    for forget in (ZoneInfo.clear_cache, load_zone.cache_clear, zone_table.cache_clear):
        forget()
    try:
        noon = datetime(2026, 1, 1, 12, tzinfo=UTC)
        assert noon.astimezone(ZoneInfo.no_cache("Asia/Tokyo")).hour == 12
        assert part(lambda dt: dt.hour(tz="Asia/Tokyo"), [noon]) == [21]
        assert noon.astimezone(pickle.loads(pickle.dumps(load_zone("Asia/Tokyo")))).hour == 21
        with pytest.raises(fm.DefinitionError, match="no time zone"):
            fm.now().dt.hour(tz="Asia/Atlantis")
    finally:
        zoneinfo.reset_tzpath()
