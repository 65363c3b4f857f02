"""Nine of the flights example's features for its training rows, by Polars' rolling windows."""

from pathlib import Path

import polars as pl


def backfill(data, rows):
    """A column for each feature, in the order of `rows`, an Arrow table. `data` is the example's data folder."""
    delay = pl.col("delay")

    def window(size):
        return {"by": "ts", "window_size": size, "closed": "left"}

    def roll(file, time, key, **columns):
        events = (
            pl.scan_parquet(Path(data) / f"{file}.parquet")
            .rename({time: "ts"})
            .select(*key, "ts", delay.cast(pl.Float64))
        )
        asked = pl.from_arrow(rows).lazy().with_row_index("row").select("row", *key, "ts")
        both = pl.concat([events, asked], how="diagonal").sort(*key, "ts")
        return (
            both.select("row", **{name: x.over(key) for name, x in columns.items()})
            .drop_nulls("row")
            .sort("row")
            .drop("row")
        )

    route = ["origin", "dest"]
    by_carrier = {f"carrier_departure_delay_{w}": delay.rolling_mean_by(**window(w)) for w in ("3h", "1d", "7d")}
    by_route = {f"route_arrival_delay_{w}": delay.rolling_mean_by(**window(w)) for w in ("1d", "7d", "30d")}
    parts = [
        roll("departures", "departed_at", ["carrier"], **by_carrier),
        roll("departures", "departed_at", ["origin"], airport_departure_delay_1h=delay.rolling_mean_by(**window("1h"))),
        roll(
            "arrivals",
            "arrived_at",
            route,
            **by_route,
            route_arrival_delay_std_30d=delay.rolling_std_by(**window("30d")),
        ),
        roll("departures", "departed_at", route, route_worst_departure_delay_1d=delay.rolling_max_by(**window("1d"))),
    ]
    return pl.concat(parts, how="horizontal").collect()
