"""Rounding, choosing, replacing, the calendar, and reductions of lists: against Polars, and at their edges."""

import math
import random
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

import fulmen as fm
from tests.operators.test_operators import FLOATS, INTS, TEXTS, assert_like_polars, assert_table
from tests.oracle.values import INT_MAX, INT_MIN
from tests.support.harness import FAILED

HALVES = [0.5, 1.5, 2.5, -0.5, -2.5, 0.125, 0.375, 2.675, 1234.5678]
VECTOR = fm.vector(2)


@pytest.mark.parametrize("values", [INTS, FLOATS + HALVES], ids=["int", "float"])
@pytest.mark.parametrize("name", ["floor", "ceil", "round"])
def test_whole_numbers_are_like_polars(name, values):
    assert_like_polars(lambda x: getattr(x, name)(), values)


def test_digits_and_logarithms_are_like_polars():
    assert_like_polars(lambda x: x.round(2), FLOATS + HALVES)
    assert_like_polars(lambda x: x.log(), FLOATS)


@pytest.mark.parametrize("values", [INTS, FLOATS, TEXTS], ids=["int", "float", "str"])
def test_least_greatest_and_coalesce_are_like_polars(values):
    for ours, theirs in ((fm.least, pl.min_horizontal), (fm.greatest, pl.max_horizontal), (fm.coalesce, pl.coalesce)):
        assert_like_polars(ours, values, values, values[-3:], polars_function=theirs)


@pytest.mark.parametrize("mapping", [{"a": 1, "é": None}, {"a": "b", None: "none"}, {"": 0.5, "B": 2.0}])
def test_replace_is_like_polars(mapping):
    for default in (None, next(iter(mapping.values()))):
        theirs = lambda x: x.replace_strict(mapping, default=default)  # noqa: E731
        assert_like_polars(lambda x: x.replace(mapping, default), TEXTS, polars_function=theirs)


def test_replace_fits_its_constants_to_the_types():
    assert_table(lambda x: x.replace({1.0: 0.5, 2.5: 7}, default=x), [int], [(1, 0.5), (2, 2.0), (None, None)])
    assert_table(lambda x: x.replace({}, "none"), [int], [(1, "none")])


def test_texts_are_like_polars():
    assert_like_polars(lambda a, b: "<" + a + b, TEXTS, TEXTS, polars_function=lambda a, b: pl.lit("<") + a + b)
    assert_like_polars(lambda x: x.str.len(), TEXTS, polars_function=lambda x: x.str.len_chars())
    assert_like_polars(lambda a, b: a.str.starts_with(b), TEXTS, TEXTS)
    assert_like_polars(lambda a, b: a.str.ends_with(b), TEXTS, TEXTS)


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Asia/Kathmandu"])
def test_the_calendar_is_like_polars(zone):
    chance = random.Random(1)
    starts = [datetime(chance.randrange(1930, 2036), chance.randrange(1, 13), 1, tzinfo=UTC) for _ in range(600)]
    times = [start + timedelta(minutes=chance.choice([0, -1, chance.randrange(-900, 900)])) for start in starts]
    for part in ("minute", "day", "month", "year"):
        local = lambda x: getattr(x.dt.convert_time_zone(zone).dt, part)()  # noqa: E731
        assert_like_polars(lambda x: getattr(x.dt, part)(zone), times, polars_function=local)
    for every in ("1mo", "1q", "1y") if zone != "Asia/Kathmandu" else ():
        start = lambda x: x.dt.convert_time_zone(zone).dt.truncate(every).dt.epoch()  # noqa: E731
        assert_like_polars(lambda x: x.dt.floor(every, zone).cast(int), times, polars_function=start)


def test_the_calendar_holds_in_all_years():
    days = [datetime(year, 3, 1, tzinfo=UTC) - timedelta(back) for year in range(1, 10_000, 3) for back in (0, 1, 59)]
    table = [(day, day.year * 10_000 + day.month * 100 + day.day) for day in days]
    assert_table(lambda x: x.dt.year() * 10_000 + x.dt.month() * 100 + x.dt.day(), [datetime], table)


def test_a_month_whose_first_midnight_was_skipped_starts_with_the_change():
    asked, change = datetime(2017, 10, 15, tzinfo=UTC), datetime(2017, 10, 1, 4, tzinfo=UTC)
    assert fm.testing.value(fm.now().dt.floor("1mo", "America/Asuncion"), {}, at=asked) == change


def test_haversine():
    def between(*degrees):
        return fm.testing.value(fm.haversine(*degrees), {})

    assert between(48.8567, 2.3508, 45.7597, 4.8422) == pytest.approx(392.2172595594006)
    assert between(0, 179.5, 0, -179.5) == pytest.approx(6371.0088 * math.pi / 180)
    assert between(10, 20, -10, -160) == pytest.approx(6371.0088 * math.pi)
    assert (between(1, 2, 1, 2), between(1, None, 1, 2)) == (0, None)


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([3, None, -1], [2, 1.0, -1, 3]),
        ([True, False, True], [2, 2 / 3, False, True]),
        ([INT_MAX, 1, INT_MIN], [0, 0.0, INT_MIN, INT_MAX]),
        ([None], [0.0, None, None, None]),
        ([], [0.0, None, None, None]),
    ],
)
def test_reductions_of_a_list(items, expected):
    assert [fm.testing.value(getattr(fm.lit(items), name)(), {}) for name in ("sum", "mean", "min", "max")] == expected


def test_a_lists_sum_that_overflows_is_not_ready():
    assert_table(lambda x: fm.lit([INT_MAX, 1]).sum() + x, [int], [(0, FAILED)])


def test_arithmetic_on_vectors():
    request = fm.request({"taste": VECTOR, "n": int})
    taste, n = request.taste, request.n
    expressions = [taste + taste, [1, 1] - taste, n * taste, taste / n, -taste, taste / (n - 2), taste * 1e308]
    found = [fm.testing.value(expression, {"taste": [3, 4], "n": 2}) for expression in expressions]
    assert found == [[6, 8], [-2, -3], [6, 8], [1.5, 2], [-3, -4], None, None]


def test_only_the_branch_that_is_taken_can_fail():
    def parsed(text):
        return fm.when(text != "n/a").then(text.cast(int)).otherwise(-1)

    assert_table(parsed, [str], [("7", 7), ("n/a", -1), (None, -1), ("x", FAILED)])
    assert_table(lambda x: fm.when(x.cast(int) > 0).then("a").otherwise("b"), [str], [("1", "a"), ("x", FAILED)])
    assert_table(lambda x: fm.when(x == "x").then("a").otherwise(x.cast(int).cast(str)), [str], [("x", "a")])


REQUEST = fm.request({"n": int, "word": str, "taste": VECTOR, "wide": fm.vector(3)})
MINE = fm.events("orders", {"user": int}, "ts", "user").lookup(user=REQUEST.n)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: REQUEST.n.log10, "Instead, divide .log"),
        (lambda: REQUEST.n.asin, 'no method "asin". The operator reference'),
        (lambda: REQUEST.n.fill_nul, 'Did you mean "fill_null"'),
        (lambda: REQUEST.word.str.startswith, 'Did you mean "starts_with"'),
        (lambda: REQUEST.word.str.upper, "Instead, compare"),
        (lambda: MINE.argmax, "max_by"),
        (lambda: MINE.first_n, "oldest"),
        (lambda: MINE.cuont, 'Did you mean "count"'),
        (lambda: fm.max, "fm.greatest"),
        (lambda: REQUEST.n.sum(), "To aggregate events"),
        (lambda: REQUEST.word + 1, "joins two texts"),
        (lambda: REQUEST.taste + REQUEST.wide, "one length"),
        (lambda: REQUEST.n.round(-1), "For tens"),
        (lambda: REQUEST.word.replace({"a": 1, "b": "c"}), "one type"),
        (lambda: REQUEST.word.replace({"a": 1}, REQUEST.word), "default is no int"),
        (lambda: REQUEST.word.replace({1: 1}), "takes values of that type"),
        (lambda: REQUEST.word.replace("a", "b"), "takes a dict"),
        (lambda: fm.now().dt.floor("0mo"), "more than 0"),
        (lambda: fm.least(), "one or more"),
    ],
)
def test_a_mistake_names_the_right_way(mistake, message):
    with pytest.raises((fm.DefinitionError, AttributeError), match=message):
        mistake()
