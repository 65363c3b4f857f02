"""ads-200 on a source with a tenth of its events corrected, against the same events on a plain source.

A corrected event first comes with a price a hundred times too high, and is put right within a day. The corrections
are ingested as a second batch. The plain source has no id, and only the right prices.
"""

import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import fulmen as fm
from benchmarks.backfill import rows_from, shuffled
from benchmarks.measure import show, show_target, show_times, side_by_side
from benchmarks.workload import DEFINITIONS, EVENTS_PER_USER, request
from benchmarks.yardsticks.ads_limit import NOW, generate
from fulmen.operators.types import DAY, to_micros

FEATURES = 200
USERS = 1000
CORRECTED_SHARE = 0.1
ROUNDS, CALLS = 20, 50
BACKFILL_ROUNDS = 5
CHECKED = 20
PLAIN, CORRECTED = "plain", "a tenth corrected"


def make_project(folder, *batches):
    text = DEFINITIONS.read_text().replace("for category in CATEGORIES:", "for category in CATEGORIES[:1]:")
    if "event_id" in batches[0].column_names:
        text = text.replace('{"user_id": int, "ad_id"', '{"event_id": int, "user_id": int, "ad_id"')
        text = text.replace('time="ts",', 'time="ts", id="event_id", updated_at="changed_at",')
    (folder / "features").mkdir(parents=True)
    (folder / "features" / DEFINITIONS.name).write_text(text)
    project = fm.Project(folder)
    assert len(project.release("any_any_*").released) == FEATURES
    for batch in batches:
        project.ingest("ad_events", batch)
    return project


def with_price(events, is_wrong):
    price = pc.if_else(is_wrong, pc.multiply(events["price"], 100), events["price"])
    return events.set_column(events.column_names.index("price"), "price", price)


def run(workload, clock=time.perf_counter):
    events, random = shuffled(generate(USERS, EVENTS_PER_USER)), np.random.default_rng(1)
    times = events["ts"].cast(pa.int64()).to_numpy()
    is_corrected = random.random(len(events)) < CORRECTED_SHARE
    corrected_at = np.minimum(times + random.integers(1, DAY, len(events)), to_micros(NOW))
    numbered = events.append_column("event_id", pa.array(np.arange(len(events))))
    firsts = with_price(numbered, is_corrected).append_column("changed_at", events["ts"])
    corrections = numbered.append_column("changed_at", pa.array(corrected_at, events["ts"].type)).filter(is_corrected)
    projects = {
        PLAIN: make_project(workload.folder / "plain", events),
        CORRECTED: make_project(workload.folder / "corrected", firsts, corrections),
    }

    def check(label, user, at, values):
        is_mine = (events["user_id"].to_numpy() == user) & (times < to_micros(at))
        is_wrong = is_corrected[is_mine] & (corrected_at[is_mine] >= to_micros(at)) & (label == CORRECTED)
        as_known = with_price(events.filter(is_mine), is_wrong)
        names = [name for name in values if name.startswith("any_any_")]
        workload.compare(as_known, user, at, names, [values[name] for name in names])

    def user_and_time(number):
        fields, at = request(number + 1)
        return fields["user_id"] % USERS, at

    def getter(engine):
        def get(number):
            user, at = user_and_time(number)
            return engine.get({"user_id": user}, at=at)

        return get

    getters = {label: getter(project.engine()) for label, project in projects.items()}
    rows = rows_from(events)
    for label, project in projects.items():
        for number in range(CHECKED):
            check(label, *user_and_time(number), getters[label](number).to_dict())
        for row in project.backfill(rows).slice(0, CHECKED).to_pylist():
            check(label, row["user_id"], row["ts"], row)

    show(f"{FEATURES} features, {len(events):,} events, {len(corrections):,} corrections, {len(rows):,} rows", "")
    serving = {label: lambda number, get=get: get(number).to_dense() for label, get in getters.items()}
    # The first read of a user maps its pages, so each is read once beforehand.
    side_by_side(serving, ROUNDS, CALLS)
    seconds = side_by_side(serving, ROUNDS, CALLS, clock)
    show_times({f"a request, {label}": taken for label, taken in seconds.items()})
    show_target("a request, against the plain source", seconds[CORRECTED] / seconds[PLAIN], at_most=1.5)
    backfills = {label: lambda _, project=project: project.backfill(rows) for label, project in projects.items()}
    seconds = side_by_side(backfills, BACKFILL_ROUNDS, 1, clock)
    show_times({f"a backfill, {label}": taken for label, taken in seconds.items()})
    show_target("a backfill, against the plain source", seconds[CORRECTED] / seconds[PLAIN], at_most=2)
