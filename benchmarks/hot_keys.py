"""A key with 1,000,000 events against one with 1,000, on the aggregates that have summaries.

Each request is ten seconds after the last, so every window edge keeps moving and crosses into other chunks.
"""

import time
from datetime import timedelta

import numpy as np
import pyarrow as pa

from benchmarks.measure import duration, show, show_target, show_times, side_by_side
from benchmarks.yardsticks.ads_limit import NOW, generate

ORDINARY, HOT = 0, 1
ROUNDS, CALLS = 10, 100


def run(workload):
    hot = generate(1, 1_000_000, seed=1)
    events = pa.concat_tables([generate(1, 1000), hot.set_column(0, "user_id", pa.array(np.full(len(hot), HOT)))])
    engine = workload.make_project("hot-keys", events).engine()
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
