"""Late rows, refreshes of a table, a check and a rebuild over vectors of 768 floats, each under a cap of 2 GB.

usage: python -m benchmarks.sync_memory [SCALE ...]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import fulmen as fm
from benchmarks.measure import duration, peak_bytes, show, show_target
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.stores import Stores
from tests.support.backends import MissingServerError, Redis

CAP_BYTES = 2 * 10**9
WIDTH = 768
EVENTS, USERS, LATE_ROWS = 200_000, 200, 200
ITEMS, REFRESHES = 5_000, 21
BATCH_ROWS = 10_000
START = int(datetime(2025, 1, 1, tzinfo=UTC).timestamp()) * 10**6

_BASE = np.random.default_rng(0).random(WIDTH)
_DEFINITIONS = f"""
import fulmen as fm

views = fm.events("views", {{"user": int, "number": int, "vector": fm.vector({WIDTH})}}, time="ts", keys=["user"])
items = fm.table("items", {{"item": int, "number": int, "vector": fm.vector({WIDTH})}}, key="item", time="ts")
request = fm.request({{"key": int}})
mine = views.lookup(user=request.key)
fm.feature(lambda: mine.sum("number"), name="total")
fm.feature(lambda: mine.mean("vector"), name="mean")
fm.feature(lambda: items.lookup(item=request.key).vector, name="latest")
"""


def _rows(key, keys, numbers, seconds):
    """The vector of each row is `_BASE` plus its number, so no two are equal and none compresses."""
    vectors = pa.FixedSizeListArray.from_arrays((numbers[:, None] + _BASE).ravel(), WIDTH)
    times = pa.array(START + seconds * 10**6, pa.timestamp("us", "UTC"))
    return pa.table({key: keys, "number": numbers, "vector": vectors, "ts": times})


def _log_history(project, scale):
    """Into the log alone, as if the online store had been down: the events, and the refreshes before the last 21."""
    assert not project.release().rejected
    stores = Stores(project.settings)
    with stores.registry.read() as registry:
        sources = registry.sources()
    for start in range(0, EVENTS * scale, BATCH_ROWS):
        numbers = np.arange(start, start + BATCH_ROWS)
        stores.log.append(sources["views"], [BatchPart(_rows("user", numbers % USERS, numbers, numbers))])
    for refresh in range(REFRESHES * (scale - 1)):
        stores.log.append(sources["items"], [BatchPart(_items(refresh))])


def _items(refresh):
    items = np.arange(ITEMS)
    return _rows("item", items, refresh * ITEMS + items, np.full(ITEMS, refresh))


def _catch_up(source, project, _):
    stores = Stores(project.settings)
    with stores.registry.read() as registry:
        sources = registry.sources()
    stores.online.catch_up(stores.log, [sources[source]])


def _ingest_late_rows(project, scale):
    """One for each user, spread over the whole history."""
    late = np.arange(LATE_ROWS)
    project.ingest("views", _rows("user", late % USERS, EVENTS * scale + late, late * (EVENTS * scale // LATE_ROWS)))


def _refresh(project, scale):
    for refresh in range(REFRESHES * (scale - 1), REFRESHES * scale):
        project.ingest("items", _items(refresh))


def _check(project, _):
    report = project.doctor()
    assert report.ok, report.problems


def _rebuild(project, _):
    report = project.doctor(rebuild=True)
    assert report.ok, report.problems


STAGES = {
    "catch up with the events": partial(_catch_up, "views"),
    "ingest the late rows": _ingest_late_rows,
    "catch up with the table": partial(_catch_up, "items"),
    "refresh the table": _refresh,
    "doctor": _check,
    "doctor --rebuild": _rebuild,
}
#: The others read the whole history again, as catching up has, and a rebuild needs room for a second store.
STAGES_AT_ANY_SCALE = tuple(STAGES)[:4]
#: After these, both sources have all their rows in a store that has just been written.
CHECKED_STAGES = ("refresh the table", "doctor --rebuild")


def _measure_here(stage, root, scale):
    # It counts the heap and all other private memory, but not the pages of LMDB's file, which the system can drop.
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    start, cpu = time.perf_counter(), time.process_time()
    STAGES[stage](fm.Project(root), int(scale))
    print(json.dumps({"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu, "peak": peak_bytes()}))


def _check_values(project, scale):
    engine = project.engine()
    for key in (0, 7, USERS - 1):
        numbers = np.append(np.arange(key, EVENTS * scale, USERS), EVENTS * scale + key)
        served = engine.get({"key": key}).to_dict()
        assert served["total"] == numbers.sum()
        np.testing.assert_allclose(served["mean"], _BASE + numbers.mean(), rtol=1e-12)
        np.testing.assert_array_equal(served["latest"], _BASE + ((REFRESHES * scale - 1) * ITEMS + key))


def measure(folder, scale, online_url=None):
    store = "Redis" if online_url else "LMDB"
    show(store, f"{EVENTS * scale:,} events, {LATE_ROWS} late rows, {REFRESHES * scale} refreshes of {ITEMS:,} items")
    with tempfile.TemporaryDirectory(dir=folder) as name:
        root = Path(name)
        (root / "features").mkdir()
        (root / "features" / "vectors.py").write_text(_DEFINITIONS)
        (root / "fulmen.toml").write_text(f'online_url = "{online_url}"\n' if online_url else "")
        _log_history(fm.Project(root), scale)
        for stage in STAGES if scale == 1 else STAGES_AT_ANY_SCALE:
            command = [sys.executable, "-m", "benchmarks.sync_memory", stage, root, str(scale)]
            figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            show(f"  {stage}", f"{duration(figures['seconds'])}, {duration(figures['cpu'])} of CPU")
            show_target("    peak resident memory", figures["peak"] / 1e9, at_most=CAP_BYTES / 1e9, unit=" GB")
            if stage in CHECKED_STAGES:
                _check_values(fm.Project(root), scale)
                show("    values", "as expected")


def measure_all(folder, scales=(1, 10)):
    """Redis holds its rows in memory, so it is measured only at the smallest scale."""
    for scale in scales:
        measure(folder, scale)
        if scale == 1:
            with ExitStack() as stack:
                try:
                    server = stack.enter_context(Redis())
                except MissingServerError as error:
                    show("Redis", f"not measured: {error}")
                else:
                    measure(folder, scale, server.new_url())


def run(workload):
    measure_all(workload.folder)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in STAGES:
        _measure_here(*sys.argv[1:])
    else:
        measure_all(None, tuple(map(int, sys.argv[1:])) or (1, 10))
