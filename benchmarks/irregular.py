"""20,000 features with nothing regular about them, against the hand-written limit of ads-20k.

There are 300 unrelated range, set and null conditions that each keep about half of a user's 1,000 events, ten odd
windows, and nulls in every column. Each feature is a random aggregate of a random column, filter and window.
"""

import numpy as np
import pyarrow as pa

import fulmen as fm
from benchmarks.measure import show, show_target, show_times, side_by_side
from benchmarks.workload import request
from benchmarks.yardsticks.ads_limit import NOW_US, limit_for
from fulmen.operators.types import to_micros

USERS, EVENTS_PER_USER, FEATURES, CONDITIONS = 200, 1000, 20_000, 300
ROUNDS, CALLS = 10, 50
MINUTES = [47, 311, 1009, 2903, 7919, 15_013, 27_449, 51_287, 86_243, 127_031]
NUMBERS, CODES, SPARSE = ["x0", "x1", "x2", "x3"], ["code0", "code1"], [f"sparse{n}" for n in range(6)]
WORDS = [f"w{n}" for n in range(40)]
BY_NUMPY = {
    "sum": np.sum,
    "mean": lambda values: values.mean() if len(values) else np.nan,
    "min": lambda values: values.min() if len(values) else np.nan,
    "max": lambda values: values.max() if len(values) else np.nan,
    "std": lambda values: values.std(ddof=1) if len(values) > 1 else np.nan,
    "n_unique": lambda values: len(np.unique(values)),
}
FULMEN, LIMIT = "engine.get(...).to_numpy()", "the hand-written limit of ads-20k"


def generate(rng):
    size = USERS * EVENTS_PER_USER
    columns = {name: pa.array(rng.random(size), mask=rng.random(size) < 0.05) for name in NUMBERS}
    columns |= {name: pa.array(rng.integers(0, 40, size), mask=rng.random(size) < 0.05) for name in CODES}
    columns |= {name: pa.array(rng.random(size), mask=rng.random(size) < 0.5) for name in SPARSE}
    columns["word"] = pa.array(WORDS).take(pa.array(rng.integers(0, 40, size), mask=rng.random(size) < 0.05))
    times = pa.array(NOW_US - rng.integers(1, 90 * 86400 * 10**6, size), pa.timestamp("us", "UTC"))
    return pa.table({"user_id": np.repeat(np.arange(USERS), EVENTS_PER_USER), **columns, "ts": times})


def conditions(rng):
    """Each as its source text, and as a function of a user's rows in pandas."""
    made = {}
    while len(made) < CONDITIONS:
        kind = rng.choice(["range", "set", "null"], p=[0.5, 0.4, 0.1])
        if kind == "range":
            column, low = str(rng.choice(NUMBERS)), round(rng.uniform(0, 0.47), 4)
            high = round(low + 0.53, 4)
            text = f"(events.{column} >= {low}) & (events.{column} < {high})"
            made[text] = lambda rows, c=column, low=low, high=high: (rows[c] >= low) & (rows[c] < high)
        elif kind == "set":
            column, chosen = str(rng.choice([*CODES, "word"])), sorted(rng.choice(40, 21, replace=False).tolist())
            members = [WORDS[n] for n in chosen] if column == "word" else chosen
            made[f"events.{column}.is_in({members})"] = lambda rows, c=column, own=members: rows[c].isin(own)
        else:
            column, wanted = str(rng.choice(SPARSE)), bool(rng.integers(2))
            text = f"{'' if wanted else '~'}events.{column}.is_null()"
            made[text] = lambda rows, c=column, wanted=wanted: rows[c].isna() == wanted
    return made


def choose_features(rng):
    """(condition, window, aggregate, column), no two alike."""
    chosen = set()
    while len(chosen) < FEATURES:
        aggregate = str(rng.choice(["count", *BY_NUMPY]))
        column = "" if aggregate == "count" else str(rng.choice(CODES if aggregate == "n_unique" else NUMBERS))
        chosen.add((int(rng.integers(CONDITIONS)), int(rng.choice(MINUTES)), aggregate, column))
    return [tuple(feature) for feature in rng.permutation(np.array(sorted(chosen), object))]


def definitions(texts, features):
    columns = ", ".join(f'"{name}": float' for name in NUMBERS + SPARSE) + "".join(f', "{c}": int' for c in CODES)
    return f"""
import fulmen as fm

events = fm.events("events", {{"user_id": int, "word": str, {columns}}}, time="ts", keys=["user_id"])
history = events.lookup(user_id=fm.request({{"user_id": int}}).user_id)
filtered = [history.where(condition) for condition in [{", ".join(texts)}]]
for number, (condition, minutes, aggregate, column) in enumerate({features}):
    method = getattr(filtered[condition].within(f"{{minutes}}m"), aggregate)
    fm.feature(lambda: method(column) if column else method(), name=f"f{{number:05}}")
"""


def by_brute_force(events, user, at, tests, features):
    rows = events.slice(user * EVENTS_PER_USER, EVENTS_PER_USER)
    minutes_old, rows = (to_micros(at) - rows["ts"].cast(pa.int64()).to_numpy()) / 60e6, rows.to_pandas()
    passing, columns = [test(rows).to_numpy() for test in tests], {c: rows[c].to_numpy() for c in NUMBERS + CODES}
    for condition, minutes, aggregate, column in features:
        kept = passing[condition] & (minutes_old <= minutes)
        yield BY_NUMPY[aggregate](columns[column][kept & ~np.isnan(columns[column])]) if column else kept.sum()


def run(workload):
    rng = np.random.default_rng(0)
    events, made, features = generate(rng), conditions(rng), choose_features(rng)
    root = workload.folder / "irregular"
    (root / "features").mkdir(parents=True)
    (root / "features" / "irregular.py").write_text(definitions(made, features))
    project = fm.Project(root)
    assert len(project.release().released) == FEATURES
    project.ingest("events", events)
    engine, limit = project.engine(), limit_for(workload.events, 0)
    requests = [({"user_id": fields["user_id"] % USERS}, at) for fields, at in map(request, range(ROUNDS * CALLS))]

    def get(number):
        fields, at = requests[number]
        return engine.get(fields, at=at).to_numpy()

    for number in (1, 2, 3):
        fields, at = requests[number]
        expected = list(by_brute_force(events, fields["user_id"], at, made.values(), features))
        np.testing.assert_allclose(get(number)[0], expected, rtol=1e-9)
    limit()
    seconds = side_by_side({FULMEN: get, LIMIT: lambda _: limit()}, ROUNDS, CALLS)
    show("nodes after merging", f"{engine.plan.node_count:,}")
    show_times(seconds)
    show_target("against the limit", seconds[FULMEN] / seconds[LIMIT], at_most=150)
