"""Backfill against Polars and DuckDB, at ten times the size, with a hot key, and with 20,000 features.

Each row has the user and the time of an event, so a key that has half of the events has half of the rows too. Fulmen
reads its events from the log's Parquet files, while the others are handed them in memory.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import fulmen as fm
from benchmarks.measure import duration, peak_bytes, show, show_target, show_times, side_by_side
from benchmarks.workload import DEFINITIONS, EVENTS_PER_USER, USERS
from benchmarks.yardsticks.ads_limit import generate
from benchmarks.yardsticks.ads_windows import NAMES, with_duckdb, with_polars
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.stores import Stores

EVENTS_FOR_A_ROW = 10
WIDE_ROWS = 10_000
ROUNDS = 3
CAP_MEGABYTES = 4096
#: At ten times the size, the rows of every so many users are checked.
CHECKED_USERS = 100


def shuffled(events, seed=0):
    return events.take(np.random.default_rng(seed).permutation(len(events)))


def rows_from(events):
    return events.select(["user_id", "ts"]).slice(0, len(events) // EVENTS_FOR_A_ROW).combine_chunks()


def make_project(folder, batches):
    """With ads-200 released. The events go to the log alone, since a backfill reads no online store."""
    (folder / "features").mkdir(parents=True)
    shutil.copy(DEFINITIONS, folder / "features")
    project = fm.Project(folder)
    assert len(project.release("any_any_*").released) == 200
    stores = Stores(project.settings)
    with stores.registry.read() as registry:
        stores.log.append(registry.sources()["ad_events"], [BatchPart(batches)])
    return project


def check(table, expected):
    for name in NAMES:
        # Polars takes a window as a difference of running totals, so it is the less accurate side.
        ours, theirs = (side[name].cast(pa.float64()).to_numpy() for side in (table, expected))
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6, err_msg=name)


def against_the_others(workload):
    events = shuffled(workload.events)
    users = events["user_id"].to_numpy()
    skewed = events.set_column(0, "user_id", pa.array(np.where(users % 2, users, 0)))
    even, hot = make_project(workload.folder / "even", [events]), make_project(workload.folder / "hot", [skewed])
    rows, hot_rows, results = rows_from(events), rows_from(skewed), {}

    def keeping(label, function):
        return {label: lambda _: results.update({label: function()})}

    ours, with_hot_key, polars = "Fulmen", "Fulmen, half of all events on one key", "Polars, rolling_*_by().over()"
    contenders = keeping(ours, lambda: even.backfill(rows, features=NAMES))
    contenders |= keeping(with_hot_key, lambda: hot.backfill(hot_rows, features=NAMES))
    side_by_side(contenders, 1, 1)
    seconds = side_by_side(contenders | keeping(polars, lambda: with_polars(events, rows)), ROUNDS, 1)
    seconds |= side_by_side(keeping("DuckDB, window functions", lambda: with_duckdb(events, rows)), 1, 1)
    check(results[ours], results[polars])
    check(results[ours], results["DuckDB, window functions"])
    check(results[with_hot_key], with_polars(skewed, hot_rows))
    show(f"{len(NAMES)} features, {len(events):,} events, {len(rows):,} rows", "")
    show_times(seconds)
    show_target("as fast as Polars", seconds[polars] / seconds[ours], at_least=2)
    show_target("the time with a hot key", seconds[with_hot_key] / seconds[ours], at_most=2)
    pq.write_table(rows, even.settings.root / "rows.parquet")
    return even


def at_ten_times(workload, small):
    checked, rows = [], []

    def batches():
        for seed in range(10):
            events = shuffled(generate(USERS, EVENTS_PER_USER, seed), seed)
            events = events.set_column(0, "user_id", pc.add(events["user_id"], seed * USERS))
            checked.append(events.filter(events["user_id"].to_numpy() % CHECKED_USERS == 0))
            rows.append(shuffled(rows_from(events)))
            yield events

    large = make_project(workload.folder / "large", batches())
    root, rows = large.settings.root, shuffled(pa.concat_tables(rows))
    pq.write_table(rows, root / "rows.parquet")
    command = [sys.executable, "-m", __name__, small.settings.root, root]
    readings = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    expected = with_polars(pa.concat_tables(checked), _of_checked_users(rows))
    check(pq.read_table(root / "checked.parquet"), expected)
    check(pa.concat_tables(_checked_groups(root / "out.parquet")), expected)
    shutil.rmtree(root)
    for form in ("to a table", "to Parquet"):
        once, tenfold = readings[form]
        labels = f"{form}, and at ten times the events and rows", "of CPU, in the process", "of CPU, in the system"
        for label, *seconds in zip(labels, once, tenfold, strict=True):
            show(label, ", ".join(map(duration, seconds)))
        show_target("the time at ten times", tenfold[0] / once[0], at_most=12)
    show_target("peak resident memory", readings["megabytes"], at_most=CAP_MEGABYTES, unit=" MB")


def _of_checked_users(table):
    return table.filter(table["user_id"].to_numpy() % CHECKED_USERS == 0)


def _checked_groups(path):
    with pq.ParquetFile(path) as file:
        return [_of_checked_users(file.read_row_group(group)) for group in range(file.num_row_groups)]


def _median_run(function, project):
    """Its elapsed, user and system seconds."""
    runs = []
    for _ in range(ROUNDS):
        before = time.perf_counter(), *os.times()[:2]
        function(project)
        runs.append(np.subtract((time.perf_counter(), *os.times()[:2]), before).tolist())
    return sorted(runs)[ROUNDS // 2]


def _measure_under_the_cap(*roots):
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_MEGABYTES << 20, CAP_MEGABYTES << 20))
    small, large = [fm.Project(root) for root in roots]

    def to_table(project):
        return project.backfill(project.settings.root / "rows.parquet", features=NAMES)

    def to_parquet(project):
        root = project.settings.root
        project.write_backfill(root / "rows.parquet", root / "out.parquet", features=NAMES, overwrite=True)

    to_table(small)
    readings = {}
    for form, function in {"to a table": to_table, "to Parquet": to_parquet}.items():
        readings[form] = [_median_run(function, project) for project in (small, large)]
    readings["megabytes"] = peak_bytes() / 2**20
    pq.write_table(_of_checked_users(to_table(large)), large.settings.root / "checked.parquet")
    print(json.dumps(readings))


def all_features(workload):
    project, out = workload.project, workload.folder / "wide.parquet"
    rows = rows_from(shuffled(workload.events))[:WIDE_ROWS]
    project.backfill(rows[:10])
    start = time.perf_counter()
    table = project.backfill(rows)
    middle = time.perf_counter()
    project.write_backfill(rows, out)
    seconds = middle - start, time.perf_counter() - middle
    with pq.ParquetFile(out) as file:
        written = file.read_row_group(file.num_row_groups - 1)
    out.unlink()
    for row in (*table[:3].to_pylist(), *written[-3:].to_pylist()):
        user, at = row.pop("user_id"), row.pop("ts")
        # The hand-written pass takes every event that it is given.
        workload.compare(
            workload.events.filter(pc.less(workload.events["ts"], at)), user, at, list(row), list(row.values())
        )
    for form, taken in zip(("a table", "Parquet"), seconds, strict=True):
        show(f"{table.num_columns - 2:,} features for {len(rows):,} rows, to {form}", duration(taken))


def run(workload):
    at_ten_times(workload, against_the_others(workload))
    all_features(workload)


if __name__ == "__main__":
    _measure_under_the_cap(*sys.argv[1:])
