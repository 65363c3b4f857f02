"""A key with 1,000,000 events against one with 1,000, on the aggregates that have tiles.

Each request is ten seconds after the last, so every window edge keeps moving and crosses into other chunks.
"""

import time
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.measure import duration, show, show_target, show_times, side_by_side
from benchmarks.yardsticks.ads_limit import NOW, generate
from fulmen.platform.engine import Engine
from fulmen.platform.plans import load_plan
from fulmen.platform.stores import Stores

ORDINARY, HOT = 0, 1
ROUNDS, CALLS = 10, 100
#: The globs below match this name.
NEW_NAME = "dear_90d_click_count"
NEW_FEATURE = f"""
import fulmen as fm
from ads_features import ad_events, request

fm.feature(lambda: ad_events.lookup(user_id=request.user_id).where(ad_events.price > 3).count(), name="{NEW_NAME}")
"""


def _after_a_release(workload, project, engine, events, globs):
    """The first requests of the next plan. Only the new feature has to read the key's events."""
    (project.settings.root / "features" / "dear.py").write_text(NEW_FEATURE)
    assert len(project.release("features/dear.py").released) == 1
    plan, _ = load_plan(Stores(project.settings).registry, previous=engine.plan)
    engine, at = Engine(plan, engine.store), NOW + timedelta(seconds=10 * ROUNDS * CALLS)
    dear = events.filter((pc.field("user_id") == HOT) & (pc.field("price") > 3)).num_rows
    for label, features in {"after a release of one more": globs, "for another list of features": globs[::2]}.items():
        plan.select(features).warm()
        start = time.perf_counter()
        result = engine.get({"user_id": HOT}, at=at, features=features)
        show(f"ads-20k, 1,000,000 events, first {label}", duration(time.perf_counter() - start))
        values = dict(zip(result.names, result.to_numpy()[0], strict=True))
        if features is globs or NEW_NAME in values:
            assert values.pop(NEW_NAME) == dear
        workload.compare(events, HOT, at, list(values), list(values.values()))


def run(workload):
    hot = generate(1, 1_000_000, seed=1)
    events = pa.concat_tables([generate(1, 1000), hot.set_column(0, "user_id", pa.array(np.full(len(hot), HOT)))])
    project = workload.make_project("hot-keys", events)
    engine = project.engine()
    engine.warm()
    mergeable = [name for name in workload.declared if not name.endswith("ads_clicked")]
    for title, names in (("ads-200", mergeable[:192]), ("ads-20k", mergeable)):
        # Globs, since a list of thousands of names would cost more to look up than the short history to compute.
        globs = sorted({name.split("_", 3)[3] for name in names})
        globs = [f"{'any_any_' if title == 'ads-200' else ''}*[hd]_{ending}" for ending in globs]
        assert sorted(engine.plan.select(globs).names) == sorted(names)

        def get(user, number):
            return engine.get({"user_id": user}, at=NOW + timedelta(seconds=10 * number), features=globs)

        start = time.perf_counter()
        get(HOT, 0)
        cold = time.perf_counter() - start
        labels = {ORDINARY: f"{title}, 1,000 events", HOT: f"{title}, 1,000,000 events, warm"}
        contenders = {labels[user]: lambda number, user=user: get(user, number).to_numpy() for user in labels}
        seconds = side_by_side(contenders, ROUNDS, CALLS)
        for user in labels:
            result = get(user, ROUNDS * CALLS)
            workload.compare(events, user, result.at, result.names, result.to_numpy()[0])
        show_times(seconds)
        show(f"{title}, 1,000,000 events, cold", duration(cold))
        show_target("warm against 1,000 events", seconds[labels[HOT]] / seconds[labels[ORDINARY]], at_most=20)
    _after_a_release(workload, project, engine, events, globs)
