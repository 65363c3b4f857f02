"""Each operator on values at its edges: against literal values, and against Polars where Fulmen does as it does."""

import itertools
import math
import operator
import random
import struct
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import fulmen as fm
from tests.oracle.operators import hash_bucket
from tests.oracle.values import INT_MAX, INT_MIN
from tests.support.harness import FAILED, compute, exactly, second

INTS = [0, 1, -1, 2, -2, 3, -7, 10, 2**53 + 1, INT_MAX, INT_MIN + 1, None]
FLOATS = [0.0, 1.0, -1.0, 0.1, 0.3, -2.5, 7.0, 1e16, 1e308, -1e-300, 5e-324, None]
BOOLS = [True, False, None]
TEXTS = ["", "a", "B", "ab", "a\0", "é", "\uffff", "\U0001f600", None]
POLARS_TYPES = {int: pl.Int64, float: pl.Float64, bool: pl.Boolean, str: pl.String, datetime: pl.Datetime("us", "UTC")}


def finite(value):
    return None if isinstance(value, float) and not math.isfinite(value) else value


def in_polars(function, types, rows):
    schema = {f"c{place}": POLARS_TYPES[dtype] for place, dtype in enumerate(types)}
    frame = pl.DataFrame(rows, schema, orient="row").select(function(*map(pl.col, schema)))
    return [finite(value) for value in frame.to_series()]


def assert_like_polars(function, *columns, polars_function=None):
    types = [type(column[0]) for column in columns]
    rows = list(itertools.product(*columns))
    expected = in_polars(polars_function or function, types, rows)
    found = compute(function, types, rows)
    assert [(row, a, b) for row, a, b in zip(rows, found, expected, strict=True) if exactly(a) != exactly(b)] == []


def assert_table(function, types, table):
    """Each line of the table is the operands and then the result."""
    found = compute(function, types, [line[:-1] for line in table])
    assert exactly(found) == exactly([line[-1] for line in table])


@pytest.mark.parametrize("function", [operator.truediv, operator.floordiv, operator.mod])
@pytest.mark.parametrize("values", [INTS, FLOATS], ids=["int", "float"])
def test_division_is_like_polars(function, values):
    assert_like_polars(function, values, values)


@pytest.mark.parametrize("function", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
@pytest.mark.parametrize("values", [INTS, [*FLOATS, -0.0], TEXTS], ids=["int", "float", "str"])
def test_comparison_is_like_polars(function, values):
    assert_like_polars(function, values, values)


def test_logic_is_like_polars():
    assert_like_polars(operator.and_, BOOLS, BOOLS)
    assert_like_polars(operator.or_, BOOLS, BOOLS)
    assert_like_polars(operator.invert, BOOLS)


@pytest.mark.parametrize(
    "choose",
    [
        lambda library, p, q: library.when(p).then(1),
        lambda library, p, q: library.when(p).then(1).otherwise(0.5),
        lambda library, p, q: library.when(p).then(1).when(q).then(2).otherwise(3),
        lambda library, p, q: library.when(p).then(None).when(q).then(2),
        lambda library, p, q: library.when(p).then(1).when(q).then(None),
        lambda library, p, q: library.when(p).then(None).when(q).then(None).otherwise(3),
        lambda library, p, q: library.when(p).then(q).otherwise(True),
    ],
)
def test_when_is_like_polars(choose):
    assert_like_polars(lambda p, q: choose(fm, p, q), BOOLS, BOOLS, polars_function=lambda p, q: choose(pl, p, q))


def test_clip_is_like_polars():
    assert_like_polars(lambda x, low, high: x.clip(low, high), INTS, [-2, 0, None], [0, 3, None])


@pytest.mark.parametrize(
    ("to", "values"),
    [
        (int, [0.9, -0.9, 2.5, -2.5, -(2.0**63), 2.0**63, 2.0**63 - 1024, 1e308, None]),
        (int, ["7", "-7", "+7", "007", "-0", "", "-", "+", " 7", "7 ", "7.0", "1e3", "0x10", "1_0", "\u0667", "+-1"]),
        (int, [str(INT_MAX), str(INT_MIN), str(INT_MAX + 1), str(INT_MIN - 1), "9" * 30, "0" * 30 + "1", None]),
        (int, BOOLS),
        (int, [second(1.5), second(-1), None]),
        (float, INTS),
        (
            float,
            ["1", "1.", ".5", "+1.5", "-.5e-3", "1E3", "1e+3", "-0", "1e999", "-1e999", "1e-999", "0.1" + "0" * 400],
        ),
        (
            float,
            ["nan", "NaN", "+nan", "-nan", "inf", "+inf", "-Infinity", "", ".", "e5", "1e", " 1", "1\n", "1,5", None],
        ),
        (bool, INTS),
        (bool, [*FLOATS, -0.0]),
        (str, INTS),
        (str, BOOLS),
        (str, [*FLOATS, -0.0, 1e15, 123456789012345680.0, 1e21, 1e-4, 1.5e-5, 1e-6, 1.5e-7]),
        (str, [second(0), second(-0.25), datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC), None]),
        (datetime, [0, -1, 1_700_000_000_000_000, None]),
    ],
)
def test_a_cast_is_like_polars_and_not_ready_where_polars_raises(to, values):
    types, rows = [type(values[0])], [(value,) for value in values]

    def expected(row):
        try:
            return in_polars(lambda x: x.cast(POLARS_TYPES[to]), types, [row])[0]
        except pl.exceptions.InvalidOperationError:
            return FAILED

    assert_table(lambda x: x.cast(to), types, [(*row, expected(row)) for row in rows])


def test_a_float_comes_back_from_its_text():
    chance = random.Random(0)
    values = [finite(struct.unpack("d", chance.randbytes(8))[0]) for _ in range(2000)]
    assert_table(lambda x: x.cast(str).cast(float), [float], [(value, value) for value in values])


@pytest.mark.parametrize(
    ("function", "table"),
    [
        (operator.add, [(INT_MAX - 1, 1, INT_MAX), (INT_MAX, 1, FAILED), (INT_MIN, -1, FAILED), (INT_MAX, None, None)]),
        (operator.sub, [(-1, INT_MAX, INT_MIN), (0, INT_MIN, FAILED), (2**53 + 1, 2**53, 1)]),
        (operator.mul, [(-(2**62), 2, INT_MIN), (2**62, 2, FAILED), (INT_MIN, -1, FAILED), (2**32, 2**32, FAILED)]),
        (operator.truediv, [(1, 2, 0.5), (4, 2, 2.0), (1, 0, None), (0, 0, None), (INT_MIN, -1, 2.0**63)]),
        (operator.floordiv, [(-7, 2, -4), (7, -2, -4), (1, 0, None), (INT_MIN, -1, FAILED), (INT_MIN, 1, INT_MIN)]),
        (operator.mod, [(-7, 2, 1), (7, -2, -1), (1, 0, None), (INT_MIN, -1, 0), (INT_MIN, INT_MAX, INT_MAX - 1)]),
        (operator.pow, [(0, 0, 1), (3, 39, 3**39), (3, 40, FAILED), (-2, 63, INT_MIN), (2, 63, FAILED)]),
        (operator.pow, [(-1, INT_MAX, -1), (0, INT_MAX, 0), (2, INT_MAX, FAILED), (2, -1, FAILED), (None, 0, None)]),
        (operator.neg, [(INT_MAX, -INT_MAX), (INT_MIN, FAILED), (None, None)]),
        (abs, [(-INT_MAX, INT_MAX), (INT_MIN, FAILED), (0, 0)]),
        (lambda a: 10 - a, [(3, 7)]),
        (lambda a: 7 // a, [(2, 3)]),
        (lambda a: 7 % a, [(4, 3)]),
        (lambda a: 2**a, [(5, 32)]),
        (lambda a: np.int64(10) - a, [(3, 7)]),
        (lambda a: a - 0.5, [(3, 2.5)]),
        (lambda a: a.normalize(1, 2), [(INT_MIN, -(2.0**62)), (4, 1.5)]),
        (lambda a: a.normalize(1, 0), [(4, None)]),
        (lambda a: a.clip(hi=3), [(5, 3), (INT_MIN, INT_MIN), (None, None)]),
        (lambda a: a.clip(0.5, 3), [(0, 0.5), (2, 2.0), (4, 3.0)]),
        (lambda a: a.bucketize([0, 10]), [(-1, 0), (0, 1), (9, 1), (10, 2), (None, None)]),
        (lambda a: a.bucketize([2**53 + 1]), [(2**53, 0), (2**53 + 1, 1)]),
        (lambda a: a.is_in([1, 2.0, 3.5, None]), [(1, True), (2, True), (3, False), (0, False), (None, None)]),
        (lambda a: a.is_in([]), [(0, False), (None, None)]),
        (lambda a: a.fill_null(0.5), [(1, 1.0), (None, 0.5)]),
        (lambda a: a.cast(datetime), [(1_500_000, second(1.5)), (INT_MAX, FAILED), (INT_MIN, FAILED)]),
    ],
)
def test_ints(function, table):
    assert_table(function, [int] * (len(table[0]) - 1), table)


@pytest.mark.parametrize(
    ("function", "table"),
    [
        (lambda a: a, [(math.nan, None), (math.inf, None), (-math.inf, None), (-0.0, -0.0)]),
        (lambda a: a.is_null(), [(math.nan, True), (0.0, False)]),
        (lambda a: (a * 10).fill_null(-1), [(1e308, -1.0), (2.0, 20.0)]),
        (lambda a: a + math.inf, [(1.0, None)]),
        (operator.truediv, [(1.0, 0.0, None), (0.0, -0.0, None), (1.0, 5e-324, None)]),
        (operator.floordiv, [(1.0, 0.1, 10.0), (-1.0, 3.0, -1.0), (1.0, 0.0, None)]),
        (operator.pow, [(-8.0, 0.5, None), (0.0, -1.0, None), (0.0, 0.0, 1.0), (-2.0, 3.0, -8.0), (2.0, -1.0, 0.5)]),
        (lambda a: a.log1p(), [(0.0, 0.0), (1e-300, 1e-300), (-1.0, None), (-2.0, None)]),
        (lambda a: a.sqrt(), [(9.0, 3.0), (0.0, 0.0), (-1e-300, None)]),
        (lambda a: a.exp(), [(0.0, 1.0), (710.0, None), (-1000.0, 0.0)]),
        (lambda a: a.sin(), [(0.0, 0.0), (math.pi / 2, 1.0)]),
        (lambda a: a.cos(), [(0.0, 1.0), (math.pi, -1.0)]),
        (fm.atan2, [(1.0, 0.0, math.pi / 2), (0.0, -1.0, math.pi), (0.0, 0.0, 0.0), (None, 1.0, None)]),
        (lambda a: a.bucketize([-1.5, 0, 2]), [(-2.0, 0), (-1.5, 1), (-0.0, 2), (2.0, 3)]),
        (lambda a: a.is_in([-0.0, -2, 0.5]), [(0.0, True), (-0.0, True), (-2.0, True), (2.0, False)]),
    ],
)
def test_floats(function, table):
    assert_table(function, [float] * (len(table[0]) - 1), table)


@pytest.mark.parametrize(
    ("function", "table"),
    [
        (lambda a: a - second(10), [(second(11.5), 1.5), (second(0), -10.0), (None, None)]),
        (lambda a: a < "1970-01-01T02:00:05+02:00", [(second(4), True), (second(5), False)]),
        (lambda a: a == second(5).replace(tzinfo=None), [(second(5), True), (second(4), False)]),
        (lambda a: timedelta(days=1) + a, [(second(0), second(86_400)), (datetime.max.replace(tzinfo=UTC), FAILED)]),
        (lambda a: a.bucketize([second(0), "1970-01-02"]), [(second(-1), 0), (second(0), 1), (second(86_400), 2)]),
        (lambda a: a.clip(second(0), second(5)), [(second(-1), second(0)), (second(9), second(5))]),
    ],
)
def test_datetimes(function, table):
    assert_table(function, [datetime], table)


@pytest.mark.parametrize(
    "hide",
    [
        lambda bad: bad.fill_null(0),
        lambda bad: bad.is_null(),
        lambda bad: bad.cast(str),
        lambda bad: fm.when(True).then(bad).otherwise(0),
        lambda bad: fm.when(bad > 0).then(1).otherwise(0),
        lambda bad: (bad > 0) & False,
        lambda bad: (bad > 0) | True,
        lambda bad: bad + bad.fill_null(0) // 0,
    ],
)
def test_nothing_hides_a_failure(hide):
    assert_table(lambda a: hide(a + 1), [int], [(INT_MAX, FAILED)])


@pytest.mark.parametrize(
    "values", [[0, 1, -1, 256, INT_MAX, INT_MIN], [0.0, -0.0, 1.0, -1e308], ["", "a", "é", "\U0001f600" * 500]]
)
@pytest.mark.parametrize("buckets", [1, 1000, INT_MAX])
def test_hash_bucket_follows_its_definition(values, buckets):
    table = [(value, hash_bucket(value, buckets)) for value in values]
    assert_table(lambda a: a.hash_bucket(buckets), [type(values[0])], [*table, (None, None)])


def test_hash_bucket_never_changes():
    assert_table(lambda a: a.hash_bucket(10**9), [str], [("", 633_026_203), ("fulmen", 417_999_074)])
    assert_table(lambda a: a.hash_bucket(10**9), [int], [(-7, 685_829_573)])
    assert_table(lambda a: a.hash_bucket(10**9), [float], [(0.5, 165_102_117)])
    assert_table(lambda a: a.hash_bucket(10**9), [datetime], [(second(1), 593_667_099)])
