"""The flights example's 22 measured features from one hand-written pass: the limit for a small request of many lookups.

It reads the Parquet files that `fulmen init DIR --example flights` writes. It finds each key in a dict, holds every
row in memory, and skips the store and failures. The manufacturer and the local hour are left out.
"""

import math
from pathlib import Path

import numba
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

NAMES = [
    "plane_seats", "plane_age", "plane_departures_7d", "plane_hours_since_departure", "plane_last_arrival_delay",
    "carrier_departure_delay_3h", "carrier_departure_delay_1d", "carrier_departure_delay_7d", "carrier_delay_trend",
    "carrier_late_share_7d", "carrier_cancelled_share_7d", "airport_departure_delay_1h", "weather_wind_speed",
    "weather_visibility", "weather_freezing", "weather_precipitation_6h", "route_arrival_delay_1d",
    "route_arrival_delay_7d", "route_arrival_delay_30d", "route_arrival_delay_std_30d",
    "route_worst_departure_delay_1d", "route_carriers_7d",
]  # fmt: skip
HOUR = 3600 * 10**6
DAY = 24 * HOUR
# Each index: its file, time column, key, and up to four values.
INDEXES = [
    ("planes", None, ["tailnum"], ["seats", "year"]),
    ("departures", "departed_at", ["tailnum"], []),
    ("arrivals", "arrived_at", ["tailnum"], ["delay"]),
    ("departures", "departed_at", ["carrier"], ["delay"]),
    ("arrivals", "arrived_at", ["carrier"], ["delay"]),
    ("cancellations", "known_at", ["carrier"], []),
    ("departures", "departed_at", ["origin"], ["delay"]),
    ("weather", "known_at", ["origin"], ["wind_speed", "visib", "temp", "precip"]),
    ("arrivals", "arrived_at", ["origin", "dest"], ["delay"]),
    ("departures", "departed_at", ["origin", "dest"], ["delay", "carrier"]),
]


def limit_for(data):
    """A function of a request and its time in microseconds, which gives the values of NAMES with NaN for null."""
    times, values, spans, count = [], [], [], 0
    for file, time, key, columns in INDEXES:
        rows = pq.read_table(Path(data) / f"{file}.parquet").to_pandas().dropna(subset=key)
        rows = rows.sort_values(key + [time] * bool(time), kind="stable").reset_index(drop=True)
        groups = rows.groupby(key if len(key) > 1 else key[0]).indices
        spans.append({k: (count + int(at[0]), count + int(at[-1]) + 1) for k, at in groups.items()})
        micros = (
            pa.array(rows[time]).cast(pa.timestamp("us", "UTC")).cast(pa.int64()) if time else pa.array([0] * len(rows))
        )
        block = np.full((4, len(rows)), np.nan)
        for place, name in enumerate(columns):
            block[place] = rows[name].factorize()[0] if name == "carrier" else rows[name].astype(float)
        times.append(micros.to_numpy())
        values.append(block)
        count += len(rows)
    times, values = np.concatenate(times), np.concatenate(values, axis=1)

    def compute(request, at):
        tail, carrier, origin = request["tailnum"], request["carrier"], request["origin"]
        route = origin, request["dest"]
        keys = tail, tail, tail, carrier, carrier, carrier, origin, origin, route, route
        found = np.array([index.get(key, (0, 0)) for index, key in zip(spans, keys, strict=False)])
        return single_pass(times, values, found, at, np.empty(len(NAMES)))

    return compute


@numba.njit(inline="always")
def window(times, span, at, length):
    own = times[span[0] : span[1]]
    return span[0] + np.searchsorted(own, at - length), span[0] + np.searchsorted(own, at)


@numba.njit(inline="always", error_model="numpy")
def mean(times, column, span, at, length):
    start, stop = window(times, span, at, length)
    return column[start:stop].sum() / (stop - start)


@numba.njit(error_model="numpy")
def single_pass(times, values, spans, at, out):
    out[:] = np.nan
    first = values[0]
    if spans[0, 1]:
        out[0], out[1] = first[spans[0, 1] - 1], 2013 - values[1, spans[0, 1] - 1]
    start, stop = window(times, spans[1], at, 7 * DAY)
    out[2] = stop - start
    if stop > spans[1, 0]:
        out[3] = (at - times[stop - 1]) / HOUR
    start, stop = window(times, spans[2], at, DAY)
    if stop > start:
        out[4] = first[stop - 1]
    out[5] = mean(times, first, spans[3], at, 3 * HOUR)
    out[6] = mean(times, first, spans[3], at, DAY)
    out[7] = mean(times, first, spans[3], at, 7 * DAY)
    out[8] = out[5] - out[7]
    start, stop = window(times, spans[4], at, 7 * DAY)
    late = 0
    for delay in first[start:stop]:
        late += delay >= 15
    out[9] = late / (stop - start)
    start, stop = window(times, spans[5], at, 7 * DAY)
    lost = stop - start
    start, stop = window(times, spans[3], at, 7 * DAY)
    out[10] = lost / (lost + stop - start)
    out[11] = mean(times, first, spans[6], at, HOUR)
    start, stop = window(times, spans[7], at, 3 * HOUR)
    if stop > start:
        out[12], out[13] = first[stop - 1], values[1, stop - 1]
        if not math.isnan(values[2, stop - 1]):
            out[14] = values[2, stop - 1] <= 32
    start, stop = window(times, spans[7], at, 6 * HOUR)
    out[15] = np.nansum(values[3, start:stop])
    out[16] = mean(times, first, spans[8], at, DAY)
    out[17] = mean(times, first, spans[8], at, 7 * DAY)
    out[18] = mean(times, first, spans[8], at, 30 * DAY)
    start, stop = window(times, spans[8], at, 30 * DAY)
    if stop - start > 1:
        squares = 0.0
        for delay in first[start:stop]:
            squares += (delay - out[18]) ** 2
        out[19] = math.sqrt(squares / (stop - start - 1))
    start, stop = window(times, spans[9], at, DAY)
    if stop > start:
        out[20] = first[start:stop].max()
    start, stop = window(times, spans[9], at, 7 * DAY)
    seen = 0
    for carrier in values[1, start:stop]:
        seen |= 1 << int(carrier)
    out[21] = 0
    while seen:
        seen &= seen - 1
        out[21] += 1
    return out
