"""The conditions that have a quick way of their own, at the values where that way could differ."""

import math
import operator
import sys

import pytest

import fulmen as fm
from fulmen.operators.types import INT_MAX, INT_MIN
from tests.support.harness import Workbench, compute, second

INTS = [INT_MIN, INT_MIN + 1, -65, -1, 0, 1, 62, 63, 64, 65, 300, INT_MAX - 1, INT_MAX]
FLOATS = [-sys.float_info.max, -1.5, -5e-324, -0.0, 0.0, 5e-324, 1.5, math.nextafter(1.5, 2), sys.float_info.max]


@pytest.mark.parametrize(("dtype", "values"), [(int, INTS), (float, FLOATS)])
def test_a_column_against_a_constant(tmp_path, dtype, values):
    bench = Workbench(tmp_path)
    events = bench.declare(fm.events, "e", {"user": int, "x": dtype}, "ts", "user")
    bench.ingest("e", [{"user": 1, "x": x, "ts": second(0)} for x in [*values, None] * 7])
    cases = {
        f"{compare.__name__}{place}": (compare, bound)
        for compare in (operator.lt, operator.le, operator.gt, operator.ge)
        for place, bound in enumerate(values)
    }
    own = events.lookup(user=1)
    features = {name: own.where(compare(events.x, bound)).count() for name, (compare, bound) in cases.items()}
    assert bench.values(features, {}, second(1)) == {
        name: 7 * sum(compare(x, bound) for x in values) for name, (compare, bound) in cases.items()
    }


@pytest.mark.parametrize(
    "members", [[], [0], [0, 63], [-1, 63, 64], [1, 300], [INT_MIN, INT_MIN + 1], [INT_MAX], [INT_MIN, 0, INT_MAX]]
)
def test_members_that_lie_close_together_or_far_apart(members):
    found = compute(lambda x: x.is_in(members), [int], [(x,) for x in [*INTS, None]])
    assert found == [*(x in members for x in INTS), None]
