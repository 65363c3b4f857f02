"""Backfills with half of all events on one key, against the same events on even keys.

Two million events over 90 days, and a row for every tenth. Each feature has windows of 1, 7 and 30 days. The 100,000
items are as uneven as Zipf's law has them. A tenth of the events are known, or are corrected, up to three days later.
"""

import math
import time

import numpy as np
import pyarrow as pa

import fulmen as fm
from benchmarks.measure import duration, show_target, side_by_side
from benchmarks.yardsticks.ads_limit import NOW_US
from fulmen.operators.types import DAY
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.stores import Stores

EVENTS, USERS, ITEMS, CATEGORIES = 2_000_000, 2000, 100_000, 20
EVENTS_FOR_A_ROW, CHECKED_ROWS, ROUNDS = 10, 8, 3
DAYS = (1, 7, 30)
KEYS = ("even", "skewed")
MOMENT = pa.timestamp("us", "UTC")

DEFINITIONS = f"""
import fulmen as fm

request = fm.request({{"even": int, "skewed": int}})
columns = {{"id": int, "even": int, "skewed": int, "item": int, "category": str, "price": float}}
options = {{"plain": {{}}, "late": {{"available_at": "changed"}}, "corrected": {{"id": "id", "updated_at": "changed"}}}}
aggregates = {{
    "n_unique": ["item"],
    "top_k": ["item", 10],
    "counts_by": ["category"],
    "quantile": ["price", 0.95],
    "entropy": ["item"],
    "mean": ["price"],
}}
for name, own in options.items():
    source = fm.events(name, columns, "ts", {list(KEYS)}, **own)
    for key in {KEYS}:
        for days in {DAYS}:
            window = source.lookup(**{{key: request[key]}}).within(f"{{days}}d")
            for method, given in aggregates.items():
                fm.feature(lambda: getattr(window, method)(*given), name=f"{{name}}_{{key}}_{{method}}_{{days}}")
"""


def top_k(items):
    values, counts = np.unique(items, return_counts=True)
    return values[np.argsort(-counts, kind="stable")[:10]].tolist()


def entropy(items):
    shares = np.unique(items, return_counts=True)[1] / len(items)
    return -math.fsum(shares * np.log(shares)) if len(items) else None


def counts_by(categories):
    return [(f"c{category:02}", count) for category, count in enumerate(np.bincount(categories).tolist()) if count]


BY_NUMPY = {
    "n_unique": ("item", lambda items: len(np.unique(items))),
    "top_k": ("item", top_k),
    "counts_by": ("category", counts_by),
    "quantile": ("price", lambda prices: np.quantile(prices, 0.95) if len(prices) else None),
    "entropy": ("item", entropy),
    "mean": ("price", lambda prices: prices.mean() if len(prices) else None),
}


def generate():
    random = np.random.default_rng(0)
    users, times = random.integers(0, USERS, EVENTS), NOW_US - random.integers(1, 90 * DAY, EVENTS)
    return {
        "id": np.arange(EVENTS),
        "even": users,
        "skewed": np.where(users % 2, users, 0),
        "item": (ITEMS ** random.random(EVENTS)).astype(np.int64),
        "category": random.integers(0, CATEGORIES, EVENTS),
        "price": random.lognormal(3, 1, EVENTS),
        "ts": times,
        "changed": times + random.integers(1, 3 * DAY, EVENTS) * (random.random(EVENTS) < 0.1),
    }


def as_first_told(events):
    """A corrected event first comes with other values."""
    is_wrong = events["changed"] > events["ts"]
    wrong = {"item": events["item"] + is_wrong, "price": events["price"] + 100 * is_wrong, "changed": events["ts"]}
    return events | wrong | {"category": (events["category"] + is_wrong) % CATEGORIES}


def as_table(events):
    names = pa.array([f"c{category:02}" for category in range(CATEGORIES)])
    times = {name: pa.array(events[name], MOMENT) for name in ("ts", "changed")}
    return pa.table(events | times | {"category": names.take(events["category"])})


def make_project(root, events):
    """The events go to the log alone, since a backfill reads no online store."""
    (root / "features").mkdir(parents=True)
    (root / "features" / "skew.py").write_text(DEFINITIONS)
    project, table = fm.Project(root), as_table(events)
    assert not project.release().rejected
    stores = Stores(project.settings)
    with stores.registry.read() as registry:
        sources = registry.sources()
    corrections = table.filter(events["changed"] > events["ts"])
    batches = [("plain", table.drop_columns("changed")), ("late", table)]
    for name, batch in [*batches, ("corrected", as_table(as_first_told(events))), ("corrected", corrections)]:
        stores.log.append(sources[name], [BatchPart([batch])])
    return project


def check(events, source, key, aggregate, table):
    column, by_numpy = BY_NUMPY[aggregate]
    earlier = as_first_told(events)[column] if source == "corrected" else events[column]
    for number, row in enumerate(table[:CHECKED_ROWS].to_pylist()):
        at = events["ts"][number]
        mine = np.flatnonzero((events[key] == row[key]) & (events["ts"] < at))
        is_known = events["changed"][mine] < at
        values, is_seen = np.where(is_known, events[column][mine], earlier[mine]), is_known | (source != "late")
        for days in DAYS:
            expected = by_numpy(values[is_seen & (events["ts"][mine] >= at - days * DAY)])
            found = row[f"{source}_{key}_{aggregate}_{days}"]
            assert math.isclose(found, expected) if isinstance(expected, float) else found == expected, (row, days)


def compare(project, events, source, aggregate, clock=time.perf_counter):
    rows = as_table({name: column[: EVENTS // EVENTS_FOR_A_ROW] for name, column in events.items()})
    assert 0 < np.count_nonzero(events["skewed"][:CHECKED_ROWS]) < CHECKED_ROWS
    backfills = {
        key: lambda _, key=key: project.backfill(rows.select([key, "ts"]), features=[f"{source}_{key}_{aggregate}_*"])
        for key in KEYS
    }
    for key, backfill in backfills.items():
        check(events, source, key, aggregate, backfill(0))
    even, skewed = side_by_side(backfills, ROUNDS, 1, clock).values()
    show_target(f"{aggregate}, {source}: {duration(skewed)} against {duration(even)}", skewed / even, at_most=3)


def run(workload):
    events = generate()
    project = make_project(workload.folder / "skew", events)
    for source in ("plain", "late", "corrected"):
        for aggregate in BY_NUMPY:
            compare(project, events, source, aggregate)
