"""Lists, maps and vectors on their way between Arrow and the pool."""

import math
import pickle
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from fulmen.operators.types import DType, list_of, vector_of
from fulmen.planner.arrow import arrow_type, dtype_of, load_frame, pool_to_arrow, to_array
from fulmen.planner.buffer import Strings


def through_the_pool(column):
    strings = Strings()
    frame = load_frame([column], len(column), strings)
    array = to_array(dtype_of(column), frame.cells[0], frame.status[0], pool_to_arrow(strings, pa.large_binary()))
    strings.pool.heap[:] = 0xFF
    array.validate(full=True)
    return array


@pytest.mark.parametrize(
    ("spelling", "values"),
    [
        ("str", ["a", None, "", "é"]),
        ("list[int]", [[1, None, -(2**63)], None, [], [7]]),
        ("list[bool]", [[True, None, False], [], None]),
        ("list[float]", [[0.5], [None, -2.0]]),
        ("list[datetime]", [[], [datetime(2020, 1, 1, tzinfo=UTC), None]]),
        ("list[str]", [["a", None, "", "héllo wörld"], None, [], [""], [None], ["x", "yz"]]),
        ("list[vector[2]]", [[[1.0, 2.0], None, [3.0, 4.0]], [], None, [[5.0, 6.0]]]),
        ("list[list[str]]", [[["a", "b"], None, []], [[None, "c"]]]),
        ("map[str]", [[("", 1), ("a", 0), ("b", 3)], None, [], [("z", 9)]]),
        ("map[int]", [[(-1, 2), (5, 1)], []]),
        ("map[bool]", [[(False, 2), (True, 1)], None]),
        ("vector[3]", [[1.0, 2.0, 3.0], None, [0.0, 0.0, 0.0]]),
    ],
)
def test_every_slice_comes_back_as_it_was(spelling, values):
    column = pa.array(values, arrow_type(DType(spelling)))
    assert dtype_of(column) is DType(spelling)
    for start in range(len(values) + 1):
        for stop in range(start, len(values) + 1):
            assert through_the_pool(column[start:stop]).equals(column[start:stop])


def test_what_is_not_finite_is_null():
    vectors = pa.array([[1.0, math.nan], [None, 1.0], [math.inf, 0.0], [1.0, 2.0]], arrow_type(vector_of(2)))
    assert through_the_pool(vectors).to_pylist() == [None, None, None, [1.0, 2.0]]
    assert through_the_pool(pa.array([[1.0, math.nan]])).to_pylist() == [[1.0, None]]


def test_a_map_is_sorted_and_has_each_key_once():
    entries = [(2.0, 1), (-0.0, 5), (math.nan, 1), (-3.0, 2), (0.0, 6), (9.0, None)]
    maps = pa.array([entries], arrow_type(DType("map[float]")))
    assert through_the_pool(maps).to_pylist() == [[(-3.0, 2), (0.0, 6), (2.0, 1)]]


def test_a_composite_type_is_one_object():
    dtype = list_of(vector_of(4))
    assert dtype is DType("list[vector[4]]") is pickle.loads(pickle.dumps(dtype))
    assert (dtype.element.width, dtype.is_pooled, f"{dtype}") == (4, True, "list[vector[4]]")


@pytest.mark.parametrize("spelling", ["vector[0]", "vector[04]", "vector[x]", "list[events]", "map[list[int]]", "list"])
def test_other_spellings_are_no_type(spelling):
    with pytest.raises(ValueError, match=r"DType|invalid literal"):
        DType(spelling)
