"""What keys with one to three events take in LMDB's file and in Redis's memory, against the same rows as Arrow."""

import shutil

import numpy as np
import pyarrow as pa

import fulmen as fm
from benchmarks.measure import show, show_target
from fulmen.platform.stores import Stores
from tests.support.backends import MissingServerError, Redis

DEFINITIONS = """
import fulmen as fm

events = fm.events("events", {columns}, time="ts", keys=["user"])
history = events.lookup(user=fm.request({{"user": str}}).user)
fm.feature(lambda: history.count(), name="count")
fm.feature(lambda: history.sum("amount"), name="total")
fm.feature(lambda: history.last("{last}"), name="last")
"""
TYPES = {pa.string(): "str", pa.int64(): "int", pa.float64(): "float"}
NARROW_KEYS, WIDE_KEYS, WIDE_COLUMNS = 100_000, 5_000, 300
#: Keys that come in many batches and in no order leave LMDB's pages less full than one load does.
BATCHES = 200
CHECKED_KEYS = 1000


def _events(keys, chance):
    users = chance.permutation(np.repeat(chance.choice(10**8, keys, replace=False), chance.integers(1, 4, keys)))
    times = np.sort(chance.integers(1_700_000_000 * 10**6, 1_730_000_000 * 10**6, len(users)))
    return {
        "ts": pa.array(times, pa.timestamp("us", "UTC")),
        "user": [f"u{user:08}" for user in users],
        "amount": chance.random(len(users)),
    }


def narrow_rows():
    chance = np.random.default_rng(0)
    columns = _events(NARROW_KEYS, chance)
    count = len(columns["ts"])
    columns |= {
        "item": chance.integers(0, 10**7, count),
        "country": chance.choice(["Austria", "Brazil", "India", "Japan", "Portugal"], count),
        "seconds": chance.random(count),
        "shop": [f"shop {number}" for number in chance.integers(0, 5000, count)],
    }
    return pa.table(columns)


def wide_rows():
    """Random floats, which no encoding makes smaller."""
    chance = np.random.default_rng(1)
    columns = _events(WIDE_KEYS, chance)
    return pa.table(columns | {f"x{number}": chance.random(len(columns["ts"])) for number in range(WIDE_COLUMNS - 2)})


def _check(engine, rows):
    last = rows.column_names[-1]
    totals = rows.group_by("user", use_threads=False).aggregate([([], "count_all"), ("amount", "sum"), (last, "last")])
    for row in totals.slice(0, CHECKED_KEYS).to_pylist():
        served = engine.get({"user": row["user"]}).to_dict()
        assert (served["count"], served["last"]) == (row["count_all"], row[f"{last}_last"])
        assert np.isclose(served["total"], row["amount_sum"], rtol=1e-12)


def _project(root, rows):
    (root / "features").mkdir(parents=True)
    columns = ", ".join(f'"{field.name}": {TYPES[field.type]}' for field in rows.schema if field.name != "ts")
    text = DEFINITIONS.format(columns=f"{{{columns}}}", last=rows.column_names[-1])
    (root / "features" / "events.py").write_text(text)
    project = fm.Project(root)
    assert len(project.release().released) == 3
    return project


def _in_lmdb(root, rows, batches):
    """The whole file, with its free pages."""
    project, size = _project(root, rows), -(-len(rows) // batches)
    for start in range(0, len(rows), size):
        project.ingest("events", rows.slice(start, size))
    _check(project.engine(), rows)
    return project, sum(file.stat().st_size for file in root.glob(".fulmen/online/*/data.mdb"))


def _in_redis(project, rows):
    """All that the server has allocated since it was empty."""
    with Redis() as server:
        before = server.client.info("memory")["used_memory"]
        _check(Stores(project.settings.model_copy(update={"online_url": server.new_url()})).engine(), rows)
        return server.client.info("memory")["used_memory"] - before


def _sizes(folder, rows):
    project, loaded = _in_lmdb(folder / "loaded", rows, 1)
    sizes = {"LMDB, one load": loaded, f"LMDB, {BATCHES} batches": _in_lmdb(folder / "batches", rows, BATCHES)[1]}
    try:
        sizes["Redis"] = _in_redis(project, rows)
    except MissingServerError as error:
        show("Redis", f"not measured: {error}")
    shutil.rmtree(folder)
    return sizes


def run(workload):
    rows = narrow_rows()
    show(f"six columns, {NARROW_KEYS:,} keys: as Arrow", f"{rows.nbytes / len(rows):,.0f} bytes a row")
    for label, size in _sizes(workload.folder / "small-keys", rows).items():
        show_target(f"  {label}", size / len(rows), at_most=150, unit=" bytes a row")
    rows = wide_rows()
    show(f"{WIDE_COLUMNS} columns, {WIDE_KEYS:,} keys: as Arrow", f"{rows.nbytes / len(rows):,.0f} bytes a row")
    for label, size in _sizes(workload.folder / "small-keys", rows).items():
        show_target(f"  {label}", size / rows.nbytes, at_most=1.5)
