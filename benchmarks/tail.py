"""`tail(50)` on a key with 1,000,000 events against one with 1,000, and long histories of rows that change.

Each request is ten seconds after the last. The backfill has one key, with a row for every tenth event.
"""

import time
from contextlib import ExitStack
from datetime import timedelta

import numpy as np
import pyarrow as pa

import fulmen as fm
from benchmarks.measure import show, show_target, show_times, side_by_side
from benchmarks.yardsticks.ads_limit import NOW
from fulmen.operators.types import DAY, to_micros
from fulmen.platform.stores import Stores
from tests.support.backends import MissingServerError, Redis

DEFINITIONS = """
import fulmen as fm

request = fm.request({"user": int})
columns = {"id": int, "user": int, "item": int, "price": int}
plain = fm.events("plain", columns, "ts", ["user"])
late = fm.events("late", columns, "ts", ["user"], available_at="changed")
corrected = fm.events("corrected", columns, "ts", ["user"], id="id", updated_at="changed")

mine = plain.lookup(user=request.user)
fm.feature(lambda: mine.tail(50).sum("price"), name="tail_sum")
fm.feature(lambda: mine.tail(50).last_n("item", 50), name="tail_items")
fm.feature(lambda: mine.session("1s").count(), name="session_count")
fm.feature(lambda: mine.last(plain.price - mine.previous("price")), name="previous_step")
for name, source in {"late": late, "corrected": corrected}.items():
    for days in (1, 7, 30):
        window = source.lookup(user=request.user).within(f"{days}d")
        for aggregate in ("sum", "max", "mean"):
            fm.feature(lambda: getattr(window, aggregate)("price"), name=f"{name}_{aggregate}_{days}")
"""
ORDINARY, HOT, WARM = 0, 1, 2
SIZES = {ORDINARY: 1000, HOT: 1_000_000, WARM: 100_000}
ROUNDS, CALLS = 10, 100
END = to_micros(NOW)


def generate():
    """Thirty days of events, oldest first. A tenth are known, or are corrected, up to three days later."""
    random, users = np.random.default_rng(1), np.repeat(list(SIZES), list(SIZES.values()))
    times = np.sort(END - random.integers(1, 30 * DAY, len(users)))
    delays = random.integers(1, 3 * DAY, len(users)) * (random.random(len(users)) < 0.1)
    values = {name: random.integers(1, 1000, len(users)) for name in ("item", "price")}
    return {
        "id": np.arange(len(users)),
        "user": random.permutation(users),
        **values,
        "ts": times,
        "changed": times + delays,
    }


def as_table(columns):
    return pa.table(
        {n: pa.array(v, pa.timestamp("us", "UTC") if n in ("ts", "changed") else None) for n, v in columns.items()}
    )


def time_of(number):
    return NOW + timedelta(seconds=10 * number)


def compare_keys(title, engine, features, limit, clock):
    labels = {user: f"{title}, {SIZES[user]:,} events" for user in (ORDINARY, HOT)}
    contenders = {
        label: lambda number, user=user: engine.get({"user": user}, at=time_of(number), features=features).to_dict()
        for user, label in labels.items()
    }
    seconds = side_by_side(contenders, ROUNDS, CALLS, clock)
    show_times(seconds)
    show_target(
        f"{title}, the long history against the short", seconds[labels[HOT]] / seconds[labels[ORDINARY]], at_most=limit
    )


def check(events, user, at, values):
    micros = to_micros(at)
    is_mine = (events["user"] == user) & (events["ts"] < micros)
    prices, items = events["price"][is_mine], events["item"][is_mine]
    if "tail_sum" in values:
        assert values["tail_sum"] == prices[-50:].sum()
        assert values["tail_items"] == items[::-1][:50].tolist()
        assert len(prices) < 2 or values["previous_step"] == prices[-1] - prices[-2]
    if "late_sum_7" in values:
        is_inside, is_known = events["ts"][is_mine] >= micros - 7 * DAY, events["changed"][is_mine] < micros
        assert values["late_sum_7"] == prices[is_inside & is_known].sum()
        assert values["corrected_sum_7"] == np.where(is_known, prices, 100 * prices)[is_inside].sum()


def run(workload, clock=time.perf_counter):
    (workload.folder / "tail" / "features").mkdir(parents=True)
    (workload.folder / "tail" / "features" / "tail.py").write_text(DEFINITIONS)
    project, events = fm.Project(workload.folder / "tail"), generate()
    assert not project.release().rejected
    is_changed, rows = events["changed"] > events["ts"], as_table(events)
    project.ingest("plain", rows.drop_columns("changed"))
    project.ingest("late", rows)
    wrong = np.where(is_changed, 100 * events["price"], events["price"])
    project.ingest("corrected", as_table(events | {"price": wrong, "changed": events["ts"]}))
    project.ingest("corrected", rows.filter(is_changed))

    engines = {"LMDB": project.engine()}
    with ExitStack() as stack:
        try:
            # The first request for a long history reads all of it.
            settings = {"online_url": stack.enter_context(Redis()).new_url(), "online_timeout": 60}
            stores = Stores(project.settings.model_copy(update=settings))
            with stores.registry.read() as registry:
                stores.online.catch_up(stores.log, registry.sources().values())
            engines["Redis"] = stores.engine()
        except MissingServerError as error:
            show("Redis", f"not measured: {error}")
        for store, engine in engines.items():
            engine.warm()
            for user in (ORDINARY, HOT):
                for at in (time_of(0), time_of(ROUNDS * CALLS)):
                    check(events, user, at, engine.get({"user": user}, at=at).to_dict())
            compare_keys(f"tail(50) on {store}", engine, ["tail_*"], 2, clock)
            compare_keys(f"available_at on {store}", engine, ["late_*"], 20, clock)
            compare_keys(f"updated_at on {store}", engine, ["corrected_*"], 20, clock)

    requests = {user: rows.filter(events["user"] == user).select(["user", "ts"]) for user in (WARM, HOT)}
    requests = {user: own.take(np.arange(0, len(own), 10)) for user, own in requests.items()}
    for title, features in {
        "by position": ["tail_*", "session_*", "previous_*"],
        "rows that change": ["late_*", "corrected_*"],
    }.items():
        for row in project.backfill(requests[WARM], features=features).take([0, 5000, 9999]).to_pylist():
            check(events, WARM, row["ts"], row)
        labels = {user: f"a backfill {title}, {SIZES[user]:,} events" for user in requests}
        backfills = {
            label: lambda _, user=user, features=features: project.backfill(requests[user], features=features)
            for user, label in labels.items()
        }
        seconds = side_by_side(backfills, 3, 1, clock)
        show_times(seconds)
        show_target("ten times the size", seconds[labels[HOT]] / seconds[labels[WARM]], at_most=12)
