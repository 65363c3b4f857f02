"""Lookups, windows and aggregates at their edges. Every value is both served and computed from the event log."""

import random
import statistics
from datetime import timedelta

import pytest

import fulmen as fm
from tests.oracle.values import INT_MAX, INT_MIN
from tests.support.harness import FAILED, Workbench, exactly, second

request = fm.request({"user": int, "limit": int})


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path)


def stream(bench, dtype, values):
    """User 1's events, with one of the values in `x` at each second from 0 on."""
    events = bench.declare(fm.events, "events", {"user": int, "x": dtype}, "ts", ["user"])
    bench.ingest("events", [{"user": 1, "x": x, "ts": second(time)} for time, x in enumerate(values)])
    return events, events.lookup(user=request.user)


def check(bench, at, *pairs, **fields):
    """Each pair is a feature and its value."""
    features = {f"f{number:02}": feature for number, (feature, _) in enumerate(pairs)}
    found = bench.values(features, {"user": 1} | fields, second(at))
    assert exactly(list(found.values())) == exactly([expected for _, expected in pairs])


@pytest.mark.parametrize(
    ("name", "over_nothing", "over_nulls", "over_one", "over_all"),
    [
        ("sum", 0, 0, 4, 9),
        ("mean", None, None, 4.0, 3.0),
        ("min", None, None, 4, 1),
        ("max", None, None, 4, 4),
        ("var", None, None, None, 3.0),
        ("std", None, None, None, 3**0.5),
        ("n_unique", 0, 0, 1, 2),
        ("first", None, None, 4, 1),
        ("last", None, None, None, None),
    ],
)
def test_nothing_and_nulls(bench, name, over_nothing, over_nulls, over_one, over_all):
    _, history = stream(bench, int, [1, None, 4, 4, None, None])
    streams = [history.within("1ms"), history.within("2s"), history.within("3s"), history]
    features = [getattr(each, name)("x") for each in streams]
    check(bench, 6, *zip(features, [over_nothing, over_nulls, over_one, over_all], strict=True))


@pytest.mark.parametrize("dtype", [int, float])
def test_folds_that_share_a_walk_each_keep_their_own_windows(bench, dtype):
    """Under none to five conditions, so over many events and over few."""
    chance = random.Random(0)
    values = [None if chance.random() < 0.2 else dtype(chance.randrange(-50, 50)) for _ in range(300)]
    events, history = stream(bench, dtype, values)
    folds = {"sum": (sum, 0), "min": (min, 1), "max": (max, 1), "mean": (statistics.fmean, 1)}
    folds |= {"var": (statistics.variance, 2), "std": (statistics.stdev, 2)}
    features, expected = {}, {}
    for number in range(200):
        name, window, offset = chance.choice(list(folds)), chance.choice([1, 3, 20, 90, 400]), chance.choice([0, 0, 7])
        bounds = [30, 0, -20, -30, -40][: chance.randrange(6)]
        kept = history.where(*(events.x < bound for bound in bounds)) if bounds else history
        features[f"f{number}"] = getattr(kept.within(f"{window}s", offset=timedelta(seconds=offset)), name)("x")
        inside = values[max(0, 305 - offset - window) : 305 - offset]
        inside, (fold, fewest) = [x for x in inside if x is not None and x < min(bounds, default=50)], folds[name]
        expected[f"f{number}"] = fold(inside) if len(inside) >= fewest else None
    assert bench.values(features, {"user": 1}, second(305)) == pytest.approx(expected)


def test_a_window_holds_its_old_edge_and_not_its_new_one(bench):
    _, history = stream(bench, int, [1, 2, 4, 8, 16, 32])
    shortest = timedelta(microseconds=1)
    check(
        bench,
        4,
        (history.sum("x"), 15),
        (history.within("2s").sum("x"), 12),
        (history.within(timedelta(seconds=2) - shortest).sum("x"), 8),
        (history.within("2s", offset="1s").sum("x"), 6),
        (history.within("2s", offset=timedelta(seconds=1) - shortest).sum("x"), 12),
        (history.within("3s").within("9s", offset="1s").sum("x"), 6),
        (history.within("1s").within("1s", offset="2s").count(), 0),
        (history.within("9s", offset="2s").seconds_since_last(), 3.0),
        (history.within(shortest).seconds_since_last(), None),
    )


def test_ties_stand_in_the_order_ingested_even_when_they_come_late(bench):
    _, history = stream(bench, int, [1, 2])
    bench.ingest("events", [{"user": 1, "x": x, "ts": second(time)} for time, x in [(1, 9), (0, 7), (1, 3)]])
    early = history.within("1s", offset="1s")
    check(bench, 2, (history.first("x"), 1), (history.last("x"), 3), (early.last("x"), 7))


def test_a_sum_of_ints_is_exact_and_fails_only_if_its_result_does_not_fit(bench):
    _, history = stream(bench, int, [INT_MIN, INT_MIN, INT_MAX, INT_MAX])
    sums = [history.within(f"{length}s").sum("x") for length in (1, 2, 3, 4)]
    means = [(history.within("2s").mean("x"), 2.0**63), (history.mean("x"), -0.5)]
    check(bench, 4, *zip(sums, [INT_MAX, FAILED, INT_MAX - 1, -2], strict=True), *means)


def test_a_value_that_has_left_the_window_leaves_no_trace(bench):
    _, history = stream(bench, float, [1e300, 1e9 + 1, 1e9 + 2, 1e9 + 3])
    recent = history.within("3s")
    check(bench, 4, (recent.sum("x"), 3e9 + 6), (recent.var("x"), 1.0), (history.sum("x"), 1e300))


def test_equal_values_have_no_variance(bench):
    _, history = stream(bench, float, [0.1] * 100)
    check(bench, 100, (history.var("x"), 0.0), (history.std("x"), 0.0))


def test_floats_that_are_not_finite_are_null_and_the_zeros_are_one_value(bench):
    events, history = stream(bench, float, [float("nan"), 0.0, -0.0, float("inf"), 3.0])
    check(
        bench,
        5,
        (history.count(), 5),
        (history.mean("x"), 1.0),
        (history.n_unique("x"), 2),
        (history.where(x=0).count(), 2),
        (history.where(events.x != 0).count(), 1),
        (history.sum(1 / events.x), 1 / 3),
    )


def test_empty_text_is_not_null(bench):
    _, history = stream(bench, str, [None, "é", "", "z", None])
    features = [history.where(x="").count(), history.n_unique("x"), history.min("x"), history.max("x")]
    check(bench, 5, *zip(features, [1, 3, "", "é"], strict=True))


def test_an_event_that_fails_counts_only_where_it_is_kept(bench):
    events, history = stream(bench, int, [10**6, 2, 3])
    power = events.x**5
    check(
        bench,
        3,
        (history.sum(power), FAILED),
        (history.n_unique(power), FAILED),
        (history.within("2s").sum(power), 275),
        (history.where(events.x < 1000).sum(power), 275),
        (history.where(power > 100).count(), FAILED),
        (history.where(power > 100).within("2s").count(), 1),
        (history.where((power > 100) & (events.x < 1000)).count(), 1),
        (history.where((power > 100) | (events.x > 1000)).count(), FAILED),
        (history.first(power), FAILED),
        (history.last(power), 243),
    )


@pytest.mark.parametrize(("user", "count"), [(1, 2), (404, 0), (None, 0)])
def test_a_missing_field_fails_an_aggregate_with_or_without_events(bench, user, count):
    events, history = stream(bench, int, [1, 2])
    above = history.where(events.x > request.limit).count()
    check(bench, 2, (above, FAILED), (history.sum(request.limit), FAILED), (history.count(), count), user=user)


def test_row_expressions_read_the_request_its_time_and_other_aggregates(bench):
    events, history = stream(bench, int, [1, 2, 3, 10])
    check(
        bench,
        5,
        (history.where(events.x > history.mean("x")).count(), 1),
        (history.where(x=request.limit).last("ts"), second(2)),
        (history.sum(fm.now() - events.ts), 14.0),
        (history.sum(request.limit), 12),
        (history.sum(2), 8),
        (history.sum(events.x > 1), 3),
        (history.where(request.limit > 5).count(), 0),
        limit=3,
    )


def test_equalities_with_constants_far_apart(bench):
    values = [INT_MIN, -1, 0, 0, 5, None, INT_MAX]
    _, history = stream(bench, int, values)
    for constants in ([INT_MIN, 0, 4, INT_MAX], [-1, 0, 4, 5], [INT_MAX - 1, INT_MAX], [INT_MIN, INT_MIN + 2]):
        check(bench, 9, *[(history.where(x=constant).count(), values.count(constant)) for constant in constants])


@pytest.mark.parametrize(("at", "boss", "grand_boss"), [(0, None, None), (1, 2, None), (6, 2, 3), (10, None, None)])
def test_a_table_gives_its_latest_row_before_the_request(bench, at, boss, grand_boss):
    staff = bench.declare(fm.table, "staff", {"user": int, "boss": int}, "user", "ts")
    rows = [(1, None, 9), (1, 4, 0), (1, 2, 0), (2, 3, 5), (0, 8, 0), (None, 8, 0)]
    bench.ingest("staff", [{"user": user, "boss": own, "ts": second(time)} for user, own, time in rows])
    first = staff.lookup(user=request.user).boss
    check(bench, at, (first, boss), (staff.lookup(user=first).boss, grand_boss))


def test_a_static_table_gives_its_first_row_before_any_ingest_and_then_its_last(bench):
    names = bench.declare(fm.table, "names", {"user": int, "name": str}, "user")
    bench.ingest("names", [{"user": 1, "name": "old"}])
    bench.ingest("names", [{"user": 1, "name": "newer"}, {"user": 1, "name": "newest"}])
    for at, name in [(-62_135_596_800, "old"), (100_000_000_000, "newest")]:
        check(bench, at, (names.lookup(user=request.user).name, name), (names.lookup(user=2).name, None))


def test_the_parts_of_a_key_do_not_run_together(bench):
    pairs = bench.declare(fm.events, "pairs", {"a": str, "b": str}, "ts", [("a", "b")])
    keys = [("ab", ""), ("a", "b"), ("", "ab"), ("", "")]
    rows = [{"a": a, "b": b, "ts": second(0)} for count, (a, b) in enumerate(keys, 1) for _ in range(count)]
    bench.ingest("pairs", [*rows, {"a": "", "b": None, "ts": second(0)}])
    counts = [(pairs.lookup(a=a, b=b).count(), count) for count, (a, b) in enumerate(keys, 1)]
    check(bench, 1, *counts, (pairs.lookup(a="", b=None).count(), 0))


def test_a_constant_is_the_value_of_every_event(bench):
    _, history = stream(bench, int, [1, None, 3])
    check(
        bench,
        3,
        (history.max(1), 1),
        (history.within("1ms").max(1), None),
        (history.min(7), 7),
        (history.mean(7), 7.0),
        (history.std(7), 0.0),
        (history.n_unique(7), 1),
        (history.counts_by(7), [(7, 3)]),
        (history.top_k(3, 5), [3]),
        (history.quantile(0.5, 0.9), 0.5),
    )
