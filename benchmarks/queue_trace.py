"""Time to live over a trace of 60 changes: the queue against an all-or-nothing release.

Both sides really run the trace, one after the other, each on its own copy of one project, with the same validators
and no server. A change is one file with one feature, and its time runs from its arrival until it is live. The order
and the arrivals are seeded. The ratio depends on the assumptions, which are printed beside it: above all on how long
a model check takes, against the gap between changes.

Serving CPU is the process time of one request for all features, on the plans that the two sides end with.
"""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import fulmen as fm
from benchmarks.all_or_nothing import release_together
from benchmarks.measure import duration, show, show_target, show_times, side_by_side
from benchmarks.yardsticks.ads_limit import NOW, generate
from fulmen.platform.stores import Stores

CHANGES = 60
MEAN_GAP_SECONDS = 0.75
CHECK_SECONDS = 10
USERS = 200

SOURCES = """
import fulmen as fm
events = fm.events("ad_events", {"user_id": int, "action": str, "price": float}, time="ts", keys=["user_id"])
history = events.lookup(user_id=fm.request({"user_id": int}).user_id)
"""
MODEL = """
import time
import fulmen as fm
def check(old, new):
    time.sleep({seconds})
    return new.num_rows == old.num_rows > 0
fm.model("model_{name}", ["{name}"], holdout="holdout.csv", check=check)
"""
#: The first is caught as it is compiled, and the second on the sample of stored rows.
FAULTS = ('history.sum("pric")', 'history.last("action").cast(int)')


class Arrival(NamedTuple):
    name: str
    kind: str
    seconds: float
    body: str

    @property
    def file(self):
        return f"features/{self.name}.py"


def spend(number):
    return f'history.within("{number + 1}d").sum("price")'


def make_trace():
    chance = random.Random(0)
    kinds = ["broken"] * (CHANGES // 10) + ["checked"] * (CHANGES // 5)
    kinds += ["plain"] * (CHANGES - len(kinds))
    chance.shuffle(kinds)
    moments = sorted(chance.uniform(0, CHANGES * MEAN_GAP_SECONDS) for _ in kinds)
    trace = []
    for number, (kind, seconds) in enumerate(zip(kinds, moments, strict=True)):
        fault = FAULTS[kinds[:number].count("broken") % len(FAULTS)]
        body = {"plain": spend(number), "checked": f"{spend(number)} * 1.01", "broken": fault}[kind]
        trace.append(Arrival(f"f{number}", kind, seconds, body))
    return trace


def write_feature(root, arrival):
    text = f'from sources import fm, history\nfm.feature(lambda: {arrival.body}, name="{arrival.name}")\n'
    (root / arrival.file).write_text(text)


def make_project(root, trace):
    """With each checked change's feature live, and read by a model of its own."""
    (root / "features").mkdir(parents=True)
    (root / "features/sources.py").write_text(SOURCES)
    (root / "holdout.csv").write_text("user_id,ts\n" + "".join(f"{user},{NOW.isoformat()}\n" for user in range(USERS)))
    for number, arrival in enumerate(trace):
        if arrival.kind == "checked":
            write_feature(root, arrival._replace(body=spend(number)))
            model = MODEL.format(name=arrival.name, seconds=CHECK_SECONDS)
            (root / f"features/model_{arrival.name}.py").write_text(model)
    project = fm.Project(root)
    project.ingest("ad_events", generate(USERS, 100))
    assert not project.release().rejected
    for arrival in trace:
        write_feature(root, arrival)
    # So that neither side pays for loading kernels.
    project.check(*(arrival.file for arrival in trace if arrival.kind != "checked"))
    return project


def through_the_queue(project, trace):
    """Each change is released by its own author as it arrives. The seconds to live, by name."""
    start = time.monotonic()

    def release(arrival):
        time.sleep(max(0, start + arrival.seconds - time.monotonic()))
        return project.release(arrival.file).released, time.monotonic() - start - arrival.seconds

    with ThreadPoolExecutor(len(trace)) as authors:
        return {name: seconds for released, seconds in authors.map(release, trace) for name in released}


def all_or_nothing(project, trace):
    stores, start = Stores(project.settings), time.monotonic()
    pending, waits = list(trace), {}
    while pending:
        time.sleep(max(0, start + pending[0].seconds - time.monotonic()))
        batch = [pending[0], *(arrival for arrival in pending[1:] if start + arrival.seconds <= time.monotonic())]
        failed = release_together(stores, [arrival.file for arrival in batch])
        if not failed:
            waits |= {arrival.name: time.monotonic() - start - arrival.seconds for arrival in batch}
        pending = [arrival for arrival in pending if arrival.name not in failed and arrival.name not in waits]
    return waits


def run(workload):
    trace = make_trace()
    sides = {"the queue": through_the_queue, "all or nothing": all_or_nothing}
    projects = {name: make_project(workload.folder / side.__name__, trace) for name, side in sides.items()}
    waits = {name: side(projects[name], trace) for name, side in sides.items()}
    good = {arrival.name: arrival.kind for arrival in trace if arrival.kind != "broken"}
    assert all(own.keys() == good.keys() for own in waits.values())

    show("assumed: changes, arriving at random", f"{CHANGES}, {MEAN_GAP_SECONDS} s apart on average")
    show("assumed: broken, half in compiling and half on the sample", CHANGES // 10)
    show("assumed: read by a model, each by another", f"{CHANGES // 5}, with a check that waits {CHECK_SECONDS} s")
    for name, own in waits.items():
        show(f"{name}: median time to live", duration(statistics.median(own.values())))
        for kind, label in (("plain", "no model reads"), ("checked", "need a model check")):
            times = [seconds for feature, seconds in own.items() if good[feature] == kind]
            show(
                f"  of those that {label}: median, longest",
                f"{duration(statistics.median(times))}, {duration(max(times))}",
            )
    queue, baseline = (statistics.median(own.values()) for own in waits.values())
    show_target("all or nothing / the queue", baseline / queue, at_least=3.6)

    engines = {name: project.engine() for name, project in projects.items()}
    ours, theirs = engines.values()
    assert ours.plan.id == theirs.plan.id
    assert ours.get({"user_id": 7}, at=NOW).to_dict() == theirs.get({"user_id": 7}, at=NOW).to_dict()
    requests = {
        f"{name}: serving CPU, on the same plan": lambda number, engine=engine: engine.get(
            {"user_id": number % USERS}, at=NOW
        )
        for name, engine in engines.items()
    }
    show_times(side_by_side(requests, rounds=10, calls=200, clock=time.process_time))
