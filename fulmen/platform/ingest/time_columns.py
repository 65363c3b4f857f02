"""Brings columns of timestamps, dates and epoch numbers to UTC microseconds."""

from datetime import UTC, datetime, timedelta, tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.operators.types import DAY, SECOND, TIME_MAX, TIME_MIN, DType, from_micros, to_micros
from fulmen.planner.arrow import ARROW_TYPES
from fulmen.platform.ingest.problems import Problems, flag
from fulmen.platform.input_spelling import Refused, Spelling
from fulmen.platform.time_text import in_zone
from fulmen.platform.time_values import NANOSECONDS, TIME_RANGE_REASON, unit_by_size

_UNIT_MICROS = {"day": DAY, "s": SECOND, "ms": 1000, "us": 1}


def from_temporal(column: pa.ChunkedArray, zone: tzinfo, problems: Problems) -> pa.ChunkedArray:
    """Dates, and timestamps that have no zone, are in `zone`."""
    counts, unit = counts_of(column)
    micros = _as_micros(counts, unit, problems)
    if zone is not UTC and getattr(column.type, "tz", None) is None:
        micros = _as_micros(_from_local(micros, zone, problems), "us", problems)
    return micros.cast(ARROW_TYPES[DType.DATETIME])


def from_epoch(counts: pa.ChunkedArray, spelling: Spelling) -> pa.ChunkedArray:
    """Raises ArrowInvalid unless the unit is known and every count is a time in it."""
    problems: dict[int, str] = {}
    unit = spelling.time_numbers
    if spelling.per_value:
        lowest, highest = (unit_by_size(extreme or 0) for extreme in pc.min_max(counts).as_py().values())
        unit = lowest if lowest == highest else None
    if unit in NANOSECONDS:
        micros = _as_micros(counts, unit, problems)
        if not problems:
            return micros.cast(ARROW_TYPES[DType.DATETIME])
    raise pa.ArrowInvalid("not plain epoch numbers")


def without_infinities(column: pa.ChunkedArray) -> pa.ChunkedArray:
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
        except Refused as reason:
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
