"""Bulk ingest of 10M Parquet rows, against PyArrow reading, sorting and writing them once for each lookup key.

usage: python -m benchmarks.ingest [ROWS [USERS]]
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import fulmen as fm
from benchmarks.measure import duration, peak_bytes, show, show_target

ROWS = 10_000_000
USERS = 100_000
ADS = 10_000
START = datetime(2025, 1, 1, tzinfo=UTC)

#: The lookup keys, and the source's other options.
CASES = {
    "one key": (["user_id"], {}),
    "two keys": (["user_id", "ad_id"], {}),
    "one key, and id=": (["user_id"], {"id": "event_id"}),
}

_DEFINITIONS = """
import fulmen as fm

columns = {{"event_id": int, "user_id": int, "ad_id": int, "action": str, "price": float}}
events = fm.events("events", columns, time="ts", keys={keys!r}, **{options!r})
request = fm.request({{"key": int}})
for key in {keys!r}:
    rows = events.lookup(**{{key: request.key}})
    fm.feature(lambda: rows.where(action="click").sum("event_id"), name=f"clicked_{{key}}")
    fm.feature(lambda: rows.last("ts"), name=f"last_{{key}}")
"""


def _write_rows(path, count, users):
    """In no order at all, which is the most work for both."""
    random = np.random.default_rng(0)
    times = int(START.timestamp() * 1e6) + random.integers(0, 90 * 86_400 * 10**6, count)
    columns = {
        "event_id": random.permutation(count),
        "user_id": random.integers(0, users, count),
        "ad_id": random.integers(0, ADS, count),
        "action": pa.array(["impression", "click", "purchase"]).take(random.choice(3, count, p=[0.9, 0.08, 0.02])),
        "price": random.lognormal(size=count).round(2),
        "ts": pa.array(times, pa.timestamp("us", "UTC")),
    }
    pq.write_table(pa.table(columns), path)


def _with_pyarrow(path, key):
    # Arrow sorts one piece faster than many.
    rows = pq.read_table(path).combine_chunks().sort_by([(key, "ascending"), ("ts", "ascending")])
    pq.write_table(rows, Path(path).with_name("sorted.parquet"))


def _with_fulmen(path, root):
    fm.Project(root).ingest("events", path)


def _in_a_process(*arguments):
    """Each has a fresh one, for its peak memory. Fulmen's time includes loading its libraries and the definitions."""
    done = subprocess.run([sys.executable, "-m", "benchmarks.ingest", *arguments], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def _measure_here(contender, *arguments):
    start, cpu = time.perf_counter(), time.process_time()
    {"pyarrow": _with_pyarrow, "fulmen": _with_fulmen}[contender](*arguments)
    print(json.dumps({"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu, "peak": peak_bytes()}))


def _check(project, path, keys):
    assert not project.release().rejected
    engine = project.engine()
    for key in keys:
        rows = pq.read_table(path, filters=pc.field(key).isin([0, 7, 4242]))
        for value in (0, 7, 4242):
            own = rows.filter(pc.field(key) == value)
            clicked = pc.sum(own.filter(pc.field("action") == "click")["event_id"], min_count=0).as_py()
            served = engine.get({"key": value}).to_dict()
            assert (served[f"clicked_{key}"], served[f"last_{key}"]) == (clicked, pc.max(own["ts"]).as_py())


def measure(folder, count=ROWS, users=USERS):
    path = folder / "events.parquet"
    _write_rows(path, count, users)
    show("rows, users and ads", f"{count:,}, {users:,} and {ADS:,}")
    yardstick = {key: _in_a_process("pyarrow", path, key) for key in ("user_id", "ad_id")}
    for key, figures in yardstick.items():
        show(f"PyArrow, by {key}", _figures(figures))
    for name, (keys, options) in CASES.items():
        root = folder / "project"
        (root / "features").mkdir(parents=True)
        (root / "features" / "events.py").write_text(_DEFINITIONS.format(keys=keys, options=options))
        figures = _in_a_process("fulmen", path, root)
        _check(fm.Project(root), path, keys)
        shutil.rmtree(root)
        show(f"Fulmen, {name}", _figures(figures))
        show_target("  times PyArrow", figures["seconds"] / sum(yardstick[key]["seconds"] for key in keys), at_most=5)
        show_target("  peak resident memory", figures["peak"] / 1e9, at_most=2, unit=" GB")


def _figures(figures):
    return f"{duration(figures['seconds'])}, {duration(figures['cpu'])} of CPU, {figures['peak'] / 1e9:.2f} GB"


def run(workload):
    with tempfile.TemporaryDirectory(dir=workload.folder) as folder:
        measure(Path(folder))


if __name__ == "__main__":
    if sys.argv[1:2] in (["pyarrow"], ["fulmen"]):
        _measure_here(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory(prefix="fulmen-bench-") as scratch:
            measure(Path(scratch), *map(int, sys.argv[1:]))
