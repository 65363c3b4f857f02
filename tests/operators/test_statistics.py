"""`min_by`, `max_by`, `skew`, `kurtosis` and `corr`: at their edges, and against Polars on every path."""

from datetime import timedelta

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.planner.explain import explain_feature
from fulmen.planner.scan.slides import Slides, tile_slide_kernel
from fulmen.platform.request_log import carriers_in
from tests.operators.test_aggregates import check, request, stream
from tests.support.harness import FAILED, Workbench, outcomes, plan_of, run_batch, second

LONG, SHORT = 1, 2
EVENTS = {LONG: 40_000, SHORT: 6000}
#: Polars gets the values without it. It is a power of two and they are eighths, so adding it rounds nothing.
OFFSET = 2.0**40
LENGTHS = [3, 700, 35_000]

candidate = fm.candidate({"other": int, "least": float})


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path)


def about(values, **tolerance):
    return {
        name: pytest.approx(value, **tolerance) if isinstance(value, float) else value for name, value in values.items()
    }


def pairs(bench, x_type, y_type, rows):
    """User 1's events, with one pair of `x` and `y` at each second from 0 on."""
    events = bench.declare(fm.events, "events", {"user": int, "x": x_type, "y": y_type}, "ts", ["user"])
    bench.ingest("events", [{"user": 1, "x": x, "y": y, "ts": second(time)} for time, (x, y) in enumerate(rows)])
    return events, events.lookup(user=request.user)


def test_max_by_skips_a_null_by_keeps_a_null_value_and_takes_the_newest_of_ties(bench):
    rows = [(None, 9.0), ("old high", 5.0), ("old low", -0.0), ("high", 5.0), ("low", 0.0), ("skipped", None)]
    _, history = pairs(bench, str, float, rows)
    check(
        bench,
        6,
        (history.within("1ms").max_by("x", "y"), None),
        (history.within("1s").max_by("x", "y"), None),
        (history.within("2s").max_by("x", "y"), "low"),
        (history.within("5s").max_by("x", "y"), "high"),
        (history.max_by("x", "y"), None),
        (history.within("5s").max_by("ts", "y"), second(3)),
    )


def test_min_by_orders_text_and_takes_the_later_ingested_of_events_at_one_time(bench):
    _, history = pairs(bench, int, str, [(1, ""), (2, "é"), (3, "z")])
    bench.ingest("events", [{"user": 1, "x": 4, "y": "z", "ts": second(2)}])
    check(bench, 3, (history.min_by("x", "y"), 1), (history.within("2s").min_by("x", "y"), 4))


def test_a_failure_counts_in_any_by_but_only_in_the_chosen_value(bench):
    events, history = pairs(bench, int, int, [(2**62, 1), (3, 2)])
    doubled = events.x * 2
    check(
        bench,
        2,
        (history.max_by(doubled, "y"), 6),
        (history.max_by(doubled, -events.y), FAILED),
        (history.max_by("y", doubled), FAILED),
        (history.within("1s").max_by("y", doubled), 2),
        (history.max_by("x", events.y * request.limit), FAILED),
        (history.corr("y", doubled), FAILED),
    )


@pytest.mark.parametrize(
    ("values", "skew", "kurtosis"),
    [
        ([None], None, None),
        ([4.0, None], None, None),
        ([0.1] * 7, None, None),
        ([0.3, 0.1 + 0.2], None, None),
        ([1.0, None, 2.0], 0.0, -2.0),
        ([0.0, 0.0, 0.0, 4.0], 2 / 3**0.5, -2 / 3),
        ([1e15, 1e15, 1e15 - 4, 1e15], -2 / 3**0.5, -2 / 3),
        ([0.0, 1e-100, 0.0], None, None),
        ([1e308, -1e308, 0.0], None, None),
    ],
)
def test_the_shape_of_few_equal_and_extreme_values(bench, values, skew, kurtosis):
    _, history = stream(bench, float, values)
    found = bench.values({"skew": history.skew("x"), "kurtosis": history.kurtosis("x")}, {"user": 1}, second(9))
    assert found == about({"skew": skew, "kurtosis": kurtosis}, rel=1e-14)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(1.0, None), (None, 2)], None),
        ([(1.0, 2)], None),
        ([(0.1, 1), (0.1, 2), (0.1, 3), (5.0, None)], None),
        ([(1.0, 6), (2.0, 4), (None, 9), (3.0, 2), (7.0, None)], -1.0),
        ([(1.0, 1), (2.0, 3), (3.0, 2)], 0.5),
        ([(1e15 + 1, 10**15 + 1), (1e15 + 2, 10**15 + 3), (1e15 + 3, 10**15 + 2)], 0.5),
        ([(1e308, 1), (-1e308, 2)], None),
    ],
)
def test_the_correlation_of_few_equal_and_extreme_pairs(bench, rows, expected):
    _, history = pairs(bench, float, int, rows)
    assert bench.values({"r": history.corr("x", "y")}, {"user": 1}, second(9)) == about({"r": expected}, rel=1e-14)


def test_values_of_the_wrong_type_and_constants_that_look_like_a_count_are_refused(bench):
    events, history = pairs(bench, str, float, [("a", 1.0)])
    for write, message in [
        (lambda: history.corr("y", "x"), r"corr\(\) does not take float and str. It works on numbers"),
        (lambda: history.skew("ts"), r"skew\(\) does not take datetime"),
        (lambda: history.max_by("y", events.x.str.split()), "Take one value from it first"),
        (lambda: history.max_by("x", 3), "not the constant 3. It gives the value of one event"),
        (lambda: history.min_by(3, "y"), "not the constant 3"),
    ]:
        with pytest.raises(fm.DefinitionError, match=message):
            write()


def test_the_request_log_knows_that_max_by_quotes_its_value(bench):
    _, history = pairs(bench, str, float, [("a", 1.0)])
    program = plan_of({"best": history.max_by("x", "y"), "skew": history.skew("y")}).select()
    assert carriers_in(program) == {"user": ["request.user"], "x": ["values.str"]}


def test_fm_testing_computes_them():
    orders = fm.events("orders", {"user": int, "item": str, "price": float}, "ts", ["user"])
    rows = [{"user": 1, "item": item, "price": price, "ts": second(0)} for item, price in [("tea", 2.0), ("pot", 8.0)]]
    mine = orders.lookup(user=request.user)
    features = [mine.max_by("item", "price"), mine.skew("price"), mine.kurtosis("price"), mine.corr("price", "price")]
    found = [fm.testing.value(feature, {"user": 1}, rows={orders: rows}, at=second(1)) for feature in features]
    assert found == ["pot", 0.0, -2.0, 1.0]


class Shop:
    """One event a second for each of two users. The long history is served from tiles."""

    def __init__(self, path):
        self.bench, chance, size = Workbench(path), np.random.default_rng(0), sum(EVENTS.values())
        columns = {"user": int, "x": float, "y": float, "n": int, "word": str}
        self.events = self.bench.declare(fm.events, "events", columns, "ts", ["user"])
        x = np.round(chance.lognormal(2, 1, size) * 8) / 8
        seconds = np.concatenate([np.arange(count) for count in EVENTS.values()])
        rows = {
            "user": np.repeat(list(EVENTS), list(EVENTS.values())),
            "x": pa.array(x, mask=chance.random(size) < 0.1),
            "y": pa.array(np.round(x + chance.normal(0, 20, size)), mask=chance.random(size) < 0.1),
            "n": np.arange(size),
            "word": pa.array([f"w{n}" for n in chance.integers(0, 500, size)], mask=chance.random(size) < 0.1),
            "ts": pa.array(seconds * 10**6, pa.timestamp("us")),
        }
        self.frame = pl.DataFrame({**rows, "second": seconds})
        self.bench.ingest("events", pa.table(rows))

    def engine(self, history):
        x, y = self.events.x + OFFSET, self.events.y - OFFSET
        features = {}
        for length in LENGTHS:
            window = history.within(timedelta(seconds=length))
            features |= {
                f"skew_{length}": window.skew(x),
                f"kurtosis_{length}": window.kurtosis(x),
                f"corr_{length}": window.corr(x, y),
                f"max_by_{length}": window.max_by("word", y),
                f"min_by_{length}": window.min_by("n", "word"),
            }
        return self.bench.engine(features)

    def by_polars(self, user, at, *conditions):
        expected = {}
        for length in LENGTHS:
            inside = pl.col("second").is_between(at - length, at, closed="left")
            # Polars takes the first of ties, so the newest comes first.
            window = self.frame.filter(inside, *conditions, user=user).reverse()
            row = window.select(
                skew=pl.col("x").skew().fill_nan(None),
                kurtosis=pl.col("x").kurtosis().fill_nan(None),
                corr=pl.corr("x", "y").fill_nan(None),
                max_by=pl.col("word").filter(pl.col("y") == pl.col("y").max()).first(),
                min_by=pl.col("n").filter(pl.col("word") == pl.col("word").min()).first(),
            ).row(0, named=True)
            expected |= {f"{name}_{length}": value for name, value in row.items()}
        return about(expected, rel=1e-10, abs=1e-12)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("shop"))


@pytest.mark.slow
def test_serving_from_events_and_from_tiles_agrees_with_polars(shop):
    engine = shop.engine(shop.events.lookup(user=request.user))
    assert not any(explain_feature(engine.plan, name)["must_scan"] for name in engine.plan.names)
    for user, at in [(SHORT, 0), (SHORT, 5000), (LONG, 39_000), (LONG, 39_001), (LONG, 40_400)]:
        assert outcomes(engine.get({"user": user}, at=second(at))) == [shop.by_polars(user, at)]
    assert shop.bench.store.cache.nbytes


def test_candidates_agree_with_polars(shop):
    users = [SHORT, LONG, 404, SHORT]
    engine = shop.engine(shop.events.lookup(user=candidate.other))
    ranked = outcomes(engine.get({}, [{"other": user} for user in users], at=second(36_000)))
    assert ranked == [shop.by_polars(user, 36_000) for user in users]

    floors = [0.0, 30.0, 1e9]
    engine = shop.engine(shop.events.lookup(user=request.user).where(shop.events.x > candidate.least))
    ranked = outcomes(engine.get({"user": SHORT}, [{"least": floor} for floor in floors], at=second(5000)))
    assert ranked == [shop.by_polars(SHORT, 5000, pl.col("x") > floor) for floor in floors]


@pytest.mark.slow
@pytest.mark.parametrize("user", [SHORT, LONG])
def test_a_backfill_slides_and_agrees_with_polars(shop, user, monkeypatch):
    walked, compute = [], Slides.compute

    def recording(slides, passes):
        walked.append(compute(slides, passes))
        return walked[-1]

    monkeypatch.setattr(Slides, "compute", recording)
    program, times = shop.engine(shop.events.lookup(user=request.user)).plan.select(), range(0, EVENTS[user], 149)
    requests, reader = [{"user": user}] * len(times), shop.bench.log_reader(program)
    backfilled = outcomes(run_batch(program, requests, [second(at) for at in times], reader))
    assert walked == [[]]
    assert backfilled[::7] == [shop.by_polars(user, at) for at in times[::7]]


@pytest.mark.slow
def test_a_backfill_with_little_memory_slides_along_tiles_and_agrees_with_polars(shop, caplog):
    program, times = shop.engine(shop.events.lookup(user=request.user)).plan.select(), range(0, EVENTS[LONG], 149)
    before = tile_slide_kernel.cache_info()
    table = shop.bench.backfill(program, [{"user": LONG, "at": second(at)} for at in times], megabytes=1)
    assert tile_slide_kernel.cache_info() != before
    assert table.select(program.names).to_pylist()[::7] == [shop.by_polars(LONG, at) for at in times[::7]]
    assert "took more memory" not in caplog.text
