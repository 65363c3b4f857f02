"""The 144 per-action features of ads-200 for many rows, as a user of Polars or of DuckDB would compute them.

Both put the rows among the events of one action at a time, as events with no values, and run windows over that.
"""

import duckdb
import polars as pl
import pyarrow as pa

HOUR = 3600 * 10**6
ACTIONS = ["impression", "click", "purchase"]
WINDOW_HOURS = {"1h": 1, "6h": 6, "1d": 24, "3d": 72, "7d": 168, "14d": 336, "30d": 720, "90d": 2160}
MEASURES = ["count", "spend", "dwell_mean", "price_max", "dwell_std", "recency"]
NAMES = [f"any_any_{window}_{action}_{name}" for action in ACTIONS for window in WINDOW_HOURS for name in MEASURES]


def with_polars(events, rows):
    asked = pl.from_arrow(rows).lazy().with_row_index("row")
    frames = []
    for action in ACTIONS:
        own = pl.from_arrow(events).lazy().filter(pl.col("action") == action)
        own = own.select("user_id", "ts", "price", "dwell", one=pl.lit(1, pl.Int64), seen=pl.col("ts").dt.epoch("us"))
        columns = []
        for window, hours in WINDOW_HOURS.items():
            by = {"by": "ts", "window_size": f"{hours}h", "closed": "left"}
            columns += [
                measure.over("user_id").alias(f"any_any_{window}_{action}_{name}")
                for name, measure in {
                    "count": pl.col("one").rolling_sum_by(**by).fill_null(0),
                    "spend": pl.col("price").rolling_sum_by(**by).fill_null(0),
                    "dwell_mean": pl.col("dwell").rolling_mean_by(**by),
                    "price_max": pl.col("price").rolling_max_by(**by),
                    "dwell_std": pl.col("dwell").rolling_std_by(**by),
                    "recency": (pl.col("ts").dt.epoch("us") - pl.col("seen").rolling_max_by(**by)) / 1e6,
                }.items()
            ]
        both = pl.concat([own, asked], how="diagonal").sort("user_id", "ts")
        frames.append(both.select("row", *columns).drop_nulls("row").sort("row").drop("row").collect())
    return pl.concat(frames, how="horizontal").to_arrow()


def with_duckdb(events, rows):
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute("SET enable_progress_bar = false")
    database.register("events", events.set_column(events.column_names.index("ts"), "ts", events["ts"].cast(pa.int64())))
    database.register(
        "asked", pa.table({"n": range(len(rows)), "user_id": rows["user_id"], "ts": rows["ts"].cast(pa.int64())})
    )
    windows = ", ".join(
        f"w{window} AS (PARTITION BY user_id ORDER BY ts RANGE BETWEEN {hours * HOUR} PRECEDING AND 1 PRECEDING)"
        for window, hours in WINDOW_HOURS.items()
    )
    measures = ", ".join(
        f"count(seen) OVER w{window}, coalesce(sum(price) OVER w{window}, 0), avg(dwell) OVER w{window}, "
        f"max(price) OVER w{window}, stddev_samp(dwell) OVER w{window}, (ts - max(seen) OVER w{window}) / 1e6"
        for window in WINDOW_HOURS
    )
    query = f"""
        SELECT {measures} FROM (
            SELECT user_id, ts, price, dwell, ts AS seen FROM events WHERE action = ? UNION ALL BY NAME FROM asked
        ) WINDOW {windows} QUALIFY n IS NOT NULL ORDER BY n
    """
    tables = [database.sql(query, params=[action]).to_arrow_table() for action in ACTIONS]
    return pa.table([column for table in tables for column in table.columns], NAMES)
