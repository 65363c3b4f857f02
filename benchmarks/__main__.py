"""usage: python -m benchmarks [NAME ...]"""

import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

from benchmarks.workload import Workload

NAMES = (
    "flights",
    "request",
    "selections",
    "independence",
    "build",
    "memory",
    "over_http",
    "throughput",
    "soak",
    "live_ingest",
    "kafka",
    "long_stream",
    "idle",
    "rebuild",
    "rollout",
    "queue_trace",
    "ranking",
    "predict",
    "hot_keys",
    "tail",
    "irregular",
    "ingest",
    "sync_memory",
    "small_keys",
    "backfill",
    "skew",
    "corrections",
    "joins",
    "refreshes",
    "erase",
    "from_redis",
    "console",
    "first_run",
)


def main(names):
    if unknown := set(names) - set(NAMES):
        sys.exit(f"No such benchmark: {', '.join(sorted(unknown))}. Choose from: {', '.join(NAMES)}.")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    # An engine that is still alive rebuilds its online store while the folder is being removed.
    with tempfile.TemporaryDirectory(prefix="fulmen-bench-", ignore_cleanup_errors=True) as folder:
        workload = Workload(Path(folder))
        for name in names or NAMES:
            module = importlib.import_module(f"benchmarks.{name}")
            print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
            module.run(workload)


main(sys.argv[1:])
