"""The README's ingest, release and get on a machine that has compiled no kernel, and then a warm `fulmen get`."""

import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import orjson

from benchmarks.measure import duration, show, show_target

README = Path(__file__).parents[1] / "README.md"
EVENTS, WARM_RUNS = 1000, 5
GET = ("get", "user_id=7", "category=cars", "--json")


def write_project(root):
    """Returns what `GET` should answer."""
    (root / "features").mkdir(parents=True)
    (root / "features" / "ads.py").write_text(re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1])
    now = datetime.now(UTC)
    events = [
        (n % 10, "view" if n % 7 == 0 else "click", "toys" if n % 3 else "cars", now - timedelta(minutes=n + 1))
        for n in range(EVENTS)
    ]
    lines = [f"{user},{action},{category},{ts.isoformat()}" for user, action, category, ts in events]
    (root / "events.csv").write_text("\n".join(["user_id,action,category,ts", *lines]))
    clicked = [category for user, action, category, _ in events if (user, action) == (7, "click")]
    return {"clicks_7d": len(clicked), "category_share_7d": clicked.count("cars") / len(clicked)}


def _cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(root, *command):
    """The command's output, its seconds, and the CPU seconds of all its processes."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(root / "kernels")}
    cpu, started = _cpu_of_children(), time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "fulmen", *command], cwd=root, env=environment, stdout=subprocess.PIPE, check=True
    )
    return done.stdout, time.perf_counter() - started, _cpu_of_children() - cpu


def measure(root):
    expected, total = write_project(root), 0
    for command in (("ingest", "ad_events", "events.csv"), ("release",), GET):
        output, seconds, cpu = timed(root, *command)
        show(f"the first {command[0]}", f"{duration(seconds)}, {duration(cpu)} of CPU")
        total += seconds
    assert orjson.loads(output)["features"] == expected
    show_target("all three", total, at_most=20, unit=" s")
    outputs, seconds, cpu = zip(*(timed(root, *GET) for _ in range(WARM_RUNS)), strict=True)
    assert all(orjson.loads(output)["features"] == expected for output in outputs)
    show_target("a warm get", statistics.median(seconds), at_most=2, unit=" s")
    show("its CPU", duration(statistics.median(cpu)))


def run(workload):
    measure(workload.folder / "first-run")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fulmen-bench-") as folder:
        measure(Path(folder))
