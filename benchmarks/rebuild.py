"""What a replica does for a release of one feature among 20,000: it loads that, and brings its steps up to date."""

import shutil
import statistics
import time

import pyarrow as pa
import pyarrow.compute as pc

import fulmen as fm
from benchmarks.measure import show, show_times
from benchmarks.workload import request
from fulmen.planner.plan import Plan
from fulmen.platform.stores import Stores

ROUNDS = 5
FEATURE = """
import fulmen as fm

columns = {{"ad_id": int, "user_id": int, "price": float}}
ad_events = fm.events("ad_events", columns, time="ts", keys=["ad_id", "user_id"])
history = ad_events.lookup({key}=fm.request({{"user_id": int}}).user_id)
fm.feature(lambda: history.where(ad_events.price > {price}).count(), name="{name}")
"""
ANEW = "laying out all steps anew"
#: The name and the key of the feature that each case releases.
CASES = {
    "a changed feature in another scan": ("of_an_ad", "ad_id"),
    "a changed feature in the scan of all others": ("of_a_user", "user_id"),
    "a new feature in the scan of all others": ("dearer_{}", "user_id"),
}


def _release(project, name, key, price):
    (project.settings.root / "features" / f"{name}.py").write_text(FEATURE.format(name=name, key=key, price=price))
    assert len(project.release(f"features/{name}.py").released) == 1


def _check(workload, engine, name, key, price):
    fields, at = request(0)
    events, values = workload.events, engine.get(fields, at=at).to_dict()
    own = (pc.field(key) == fields["user_id"]) & (pc.field("ts") < pa.scalar(at, events["ts"].type))
    assert values[name] == events.filter(own & (pc.field("price") > price)).num_rows
    workload.check(0, list(workload.declared), [values[name] for name in workload.declared])


def run(workload):
    # A copy, since the other benchmarks count on exactly 20,000 features.
    root = workload.folder / "rebuild"
    shutil.copytree(workload.project.settings.root, root)
    project = fm.Project(root)
    _release(project, "of_a_user", "user_id", 0)
    stores, seconds = Stores(project.settings), {label: [] for label in (*CASES, ANEW)}
    engine = stores.engine()
    engine.warm()
    for label, (pattern, key) in CASES.items():
        for price in range(1, ROUNDS + 1):
            name = pattern.format(price)
            _release(project, name, key, price)
            started = time.perf_counter()
            engine = stores.engine(previous=engine)
            engine.warm()
            seconds[label].append(time.perf_counter() - started)
            _check(workload, engine, name, key, price)
            started = time.perf_counter()
            Plan(engine.plan.configs).select().warm()
            seconds[ANEW].append(time.perf_counter() - started)
    medians = {label: statistics.median(times) for label, times in seconds.items()}
    show_times(medians)
    for label in CASES:
        show(f"{label}, against anew", f"{medians[label] / medians[ANEW]:.2f}x")
