"""A table of 1,000 vectors of 768 floats: a request for all of them, and a refresh, at first and after 30 refreshes.

Every refresh changes every vector. A new table and one that has been refreshed take turns, so that drift touches both.
"""

import statistics
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

import fulmen as fm
from benchmarks.measure import duration, show, show_target, side_by_side
from tests.support.backends import MissingServerError, Redis

KEYS, WIDTH, REFRESHES = 1000, 768, 30
#: So many tables are each loaded once, for the first refresh.
NEW_TABLES = 5
ROUNDS, CALLS = 10, 3
START = datetime(2025, 1, 1, tzinfo=UTC)

DEFINITIONS = """
import fulmen as fm

item = fm.candidate({{"item_id": int}})
for name in {names}:
    table = fm.table(name, {{"item_id": int, "embedding": fm.vector({width})}}, key="item_id", time={time!r})
    fm.feature(lambda: table.lookup(item_id=item.item_id).embedding, name=f"{{name}}_embedding")
"""


def vectors(day):
    return np.random.default_rng(day).normal(size=(KEYS, WIDTH))


def refresh(project, table, day, has_time, clock):
    columns = {"item_id": np.arange(KEYS), "embedding": pa.FixedSizeListArray.from_arrays(vectors(day).ravel(), WIDTH)}
    rows = pa.table(columns | ({"ts": pa.repeat(START + timedelta(days=day), KEYS)} if has_time else {}))
    start = clock()
    assert project.ingest(table, rows).rows == KEYS
    return clock() - start


def measure(folder, online_url, has_time, clock):
    """The seconds of a request and of a refresh, each at first and after the refreshes."""
    new = [f"new_{number}" for number in range(NEW_TABLES)]
    (folder / "features").mkdir(parents=True)
    text = DEFINITIONS.format(names=["old", *new], width=WIDTH, time="ts" if has_time else None)
    (folder / "features" / "items.py").write_text(text)
    (folder / "fulmen.toml").write_text(f'online_url = "{online_url}"\nonline_timeout = 5\n' if online_url else "")
    project = fm.Project(folder)
    report = project.release()
    assert not report.rejected, report.rejected
    for day in range(1 + REFRESHES):
        refresh(project, "old", day, has_time, clock)
    firsts, laters = [], []
    for day, table in enumerate(new, 1 + REFRESHES):
        firsts.append(refresh(project, table, day, has_time, clock))
        laters.append(refresh(project, "old", day, has_time, clock))

    engine, candidates = project.engine(), [{"item_id": key} for key in range(KEYS)]

    def getter(table):
        return lambda _: engine.get({}, candidates, features=[f"{table}_embedding"]).to_arrow()

    getters = {table: getter(table) for table in (new[-1], "old")}
    for get in getters.values():
        served = get(0).column(0).combine_chunks().flatten().to_numpy().reshape(KEYS, WIDTH)
        np.testing.assert_array_equal(served, vectors(REFRESHES + NEW_TABLES))
    requests = side_by_side(getters, ROUNDS, CALLS, clock)
    return {"request": list(requests.values()), "refresh": list(map(statistics.median, (firsts, laters)))}


def run(workload, clock=time.perf_counter):
    with ExitStack() as servers:
        stores = {"LMDB": lambda: None}
        try:
            stores["Redis"] = servers.enter_context(Redis()).new_url
        except MissingServerError as error:
            show("Redis", f"not measured: {error}")
        for store, new_url in stores.items():
            for has_time in (True, False):
                case = f"{store}, {'with' if has_time else 'no'} time"
                seconds = measure(workload.folder / f"refreshes-{store}-{has_time}", new_url(), has_time, clock)
                for what, (first, later) in seconds.items():
                    label = f"{case}: a {what}, {duration(first)} and then {duration(later)}"
                    show_target(label, later / first, at_most=1.5)
