"""Quantiles, sketches, decayed sums, lists and maps: at their edges, and within their stated errors."""

import sys
from collections import Counter
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.planner.explain import explain_feature, explain_plan
from tests.operators.test_aggregates import check, request, stream
from tests.support.harness import FAILED, Workbench, outcomes, plan_of, run_batch, second


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path)


@pytest.mark.parametrize(
    ("aggregate", "over_nothing", "over_nulls", "over_all"),
    [
        (lambda rows: rows.quantile("x", 0.25), None, None, 2.5),
        (lambda rows: rows.approx_quantile("x", 0.25), None, None, 2.5),
        (lambda rows: rows.approx_n_unique("x"), 0, 0, 2),
        (lambda rows: rows.decayed_sum("x", "1s"), 0.0, 0.0, 1 / 64 + 4 / 16 + 4 / 8),
        (lambda rows: rows.last_n("x", 9), [], [None, None], [None, None, 4, 4, None, 1]),
        (lambda rows: rows.top_k("x", 9), [], [], [4, 1]),
        (lambda rows: rows.counts_by("x"), [], [], [(1, 1), (4, 2)]),
    ],
)
def test_nothing_and_nulls(bench, aggregate, over_nothing, over_nulls, over_all):
    _, history = stream(bench, int, [1, None, 4, 4, None, None])
    features = {"a": history.within("1ms"), "b": history.within("2s"), "c": history}
    found = bench.values({name: aggregate(rows) for name, rows in features.items()}, {"user": 1}, second(6))
    assert [found["a"], found["b"]] == [over_nothing, over_nulls]
    assert found["c"] == (pytest.approx(over_all, rel=1e-14) if isinstance(over_all, float) else over_all)


def test_reading_lists_and_maps(bench):
    _, history = stream(bench, str, ["b", "", "é", "b", "a", None, ""])
    newest, top, counts = history.last_n("x", 3), history.top_k("x", 3), history.counts_by("x")
    check(
        bench,
        7,
        (top, ["", "b", "a"]),
        (newest.len(), 3),
        (counts.len(), 4),
        *zip(map(newest.get, [0, 1, 2, 3, -1, -3, -4, None]), ["", None, "a", None, "a", "", None, None], strict=True),
        *zip(map(counts.get, ["", "é", "z", None]), [2, 1, None, None], strict=True),
        *zip(map(newest.contains, ["a", "b", None]), [True, False, None], strict=True),
        (history.within("2s", "1s").last_n("x", 1).contains(""), False),
        (history.last("x").is_in(top), True),
    )


def test_a_failure_counts_in_last_n_only_among_the_last_n(bench):
    events, history = stream(bench, int, [2**62, 1, 2])
    doubled = events.x * 2
    check(bench, 3, (history.last_n(doubled, 2), [4, 2]), (history.last_n(doubled, 3), FAILED))


def test_quantiles_of_the_largest_floats(bench):
    most = sys.float_info.max
    _, history = stream(bench, float, [-most, most])
    check(bench, 2, (history.quantile("x", 0.5), 0.0), (history.quantile("x", 1), most))
    assert bench.values({"q": history.approx_quantile("x", 1)}, {"user": 1}, second(2))["q"] / most > 0.992


def test_old_events_fade_without_overflow_or_underflow(bench):
    _, history = stream(bench, float, [1e300, *[None] * 1499, 1e-160])
    features = {"fast": history.decayed_sum("x", "1ms"), "slow": history.decayed_sum("x", "1s")}
    served = bench.values(features, {"user": 1}, second(1500.001))
    assert served["fast"] == pytest.approx(0.5e-160, rel=1e-12, abs=0)
    assert served["slow"] == pytest.approx((1e300 * 2.0**-750 * 2.0**-750 + 1e-160) * 0.5**0.001, rel=1e-12, abs=0)
    assert bench.values(features, {"user": 1}, second(2e11)) == {"fast": 0.0, "slow": 0.0}


def test_a_map_that_twenty_features_read_is_computed_once(bench):
    _, history = stream(bench, int, [1, 2, 2])
    features = {f"f{key:02}": history.counts_by("x").get(key) for key in range(20)}
    steps = {line["step"]: line["nodes"] for line in explain_plan(plan_of(features))["steps"]}
    assert (steps["events: counts_by(int)"], steps["get(map[int], int)"]) == (1, 20)
    assert list(bench.values(features, {"user": 1}, second(3)).values()) == [None, 1, 2, *[None] * 17]


EVENTS = 120_000


@pytest.fixture(scope="module")
def hot(tmp_path_factory):
    """One event a second for one key: long enough to be served from tiles, while a backfill scans."""
    bench, chance = Workbench(tmp_path_factory.mktemp("hot")), np.random.default_rng(0)
    columns = {"user": int, "n": int, "x": float, "word": str, "look": fm.vector(2)}
    events = bench.declare(fm.events, "events", columns, "ts", ["user"])
    rows = {
        "user": np.ones(EVENTS, np.int64),
        "n": np.arange(EVENTS),
        "x": chance.lognormal(0, 3, EVENTS) * chance.choice([-1, 1, 1], EVENTS),
        "word": [f"w{number}" for number in chance.zipf(1.2, EVENTS)],
        "ts": pa.array(np.arange(EVENTS) * 10**6, pa.timestamp("us")),
        "look": pa.FixedSizeListArray.from_arrays(chance.normal(size=2 * EVENTS), 2),
    }
    bench.ingest("events", pa.table(rows))
    return bench, events.lookup(user=request.user), rows


def test_the_error_of_approx_n_unique(hot):
    bench, history, _ = hot
    events, errors = fm.events("events", {"user": int, "n": int}, "ts", ["user"]), []
    for size in (10, 100, 1000, 10_000, 100_000):
        # Each salt gives other values, and so another trial.
        window = history.within(timedelta(seconds=size))
        features = {f"f{salt}": window.approx_n_unique(events.n + salt * EVENTS) for salt in range(20)}
        errors.append(np.array([*bench.values(features, {"user": 1}, second(EVENTS)).values()]) / size - 1)
    # Two of ten values share a register in one trial of ninety, and then count as one.
    assert np.abs(errors[0] * 10).sum().round() <= 1
    assert np.sqrt(np.mean(np.square(errors[1:]))) < 0.0163
    assert np.abs(errors[1:]).max() < 0.05


def test_quantiles_against_numpy_and_the_error_of_the_approximate_one(hot):
    bench, history, rows = hot
    shares = [0, 0.001, 0.25, 1 / 3, 0.5, 0.95, 0.999, 1]
    features = {
        f"{name}_{q}": getattr(history, name)("x", q) for name in ("quantile", "approx_quantile") for q in shares
    }
    served = bench.values(features, {"user": 1}, second(EVENTS))
    for q in shares:
        exact = np.quantile(rows["x"], q)
        assert served[f"quantile_{q}"] == pytest.approx(exact, rel=1e-12)
        assert served[f"approx_quantile_{q}"] == pytest.approx(exact, rel=2**-7)


def test_tiles_give_what_a_scan_gives(hot):
    bench, history, rows = hot
    window = history.within("100000s")
    exact = {"distinct": window.approx_n_unique("word"), "newest": window.last_n("word", 3000)}
    exact["median"] = window.approx_quantile("x", 0.5)
    rounded = {"decayed": window.decayed_sum("n", "6h"), "mean": window.mean("look")}
    engine = bench.engine(exact | rounded)
    assert not any(explain_feature(engine.plan, name)["must_scan"] for name in exact | rounded)
    for at in (110_000, 110_001, 60_000):
        (served,) = outcomes(engine.get({"user": 1}, at=second(at)))
        program = engine.plan.select()
        (scanned,) = outcomes(run_batch(program, [{"user": 1}], [second(at)], bench.log_reader(program)))
        assert served == scanned | {name: pytest.approx(scanned[name], rel=1e-9) for name in rounded}
        assert served["newest"] == rows["word"][at - 3000 : at][::-1]


def test_counts_of_many_distinct_values(hot):
    bench, history, rows = hot
    served = bench.values(
        {"all": history.counts_by("word"), "top": history.top_k("word", 500)}, {"user": 1}, second(EVENTS)
    )
    counts = sorted(Counter(rows["word"]).items())
    assert served == {"all": counts, "top": [word for word, _ in sorted(counts, key=lambda pair: -pair[1])[:500]]}
