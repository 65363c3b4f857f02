"""Padded lists, maps of sums and means, and tensors: the same from a request, a backfill and its Parquet file."""

import math
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.planner.program import Program
from tests.oracle.values import INT_MAX

DEFINITIONS = """
import fulmen as fm

columns = {"user": int, "item": int, "kind": str, "price": float, "taste": fm.vector(2)}
clicks = fm.events("clicks", columns, "ts", "user")
mine = clicks.lookup(user=fm.request({"user": int}).user)
ad = fm.candidate({"item": int})
for name, expression in {
    "items": mine.last_n("item", 3).pad(3, 0),
    "kinds": mine.last_n("kind", 9).pad(2, "none"),
    "prices": mine.last_n("price", 3).pad(4, -1),
    "tastes": mine.last_n("taste", 3).pad(3, 0),
    "taste": mine.last("taste"),
    "seen": mine.where(item=ad.item).count(),
    "same_prices": mine.where(item=ad.item).last_n("price", 2).pad(2, None),
    "newest": mine.max("ts"),
    "spend": mine.sum_by("price", "kind"),
}.items():
    fm.feature(lambda: expression, name=name)
"""
CLICKS = [
    {"user": 1, "item": 5, "kind": "toy", "price": 2.5, "taste": [1, 2], "ts": "1970-01-01T00:00:01Z"},
    {"user": 1, "item": None, "kind": None, "price": None, "taste": None, "ts": "1970-01-01T00:00:02Z"},
    {"user": 1, "item": 6, "kind": "car", "price": 4.0, "taste": [3, 4], "ts": "1970-01-01T00:00:03Z"},
]
EXPECTED = {
    "items": np.array([[6, 0, 5]] * 2),
    "kinds": np.array([["car", "none"]] * 2, object),
    "prices": np.array([[4, -1, 2.5, -1]] * 2),
    "tastes": np.array([[[3.0, 4], [0, 0], [1, 2]]] * 2),
    "taste": np.array([[3.0, 4]] * 2),
    "seen": np.array([1, 0]),
    "same_prices": np.array([[2.5, math.nan], [math.nan, math.nan]]),
    "newest": np.array([3.0, 3.0]),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("sequences")
    (root / "features").mkdir()
    (root / "features" / "all.py").write_text(DEFINITIONS)
    project = fm.Project(root)
    project.ingest("clicks", CLICKS)
    assert not project.release().rejected
    return project


def assert_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        np.testing.assert_array_equal(tensor, expected[name], strict=True, err_msg=name)
        assert tensor.flags.writeable


def test_a_request_and_a_backfill_give_the_same_tensors(project, tmp_path):
    names, rows = list(EXPECTED), [{"user": 1, "item": item, "ts": "2025-01-01"} for item in (5, 7)]
    assert_tensors(project.engine().get({"user": 1}, [{"item": 5}, {"item": 7}], features=names).to_tensors(), EXPECTED)
    table = project.backfill(rows, features=names, out=tmp_path / "out.parquet")
    for result in (table, pq.read_table(tmp_path / "out.parquet")):
        assert result["items"].type.list_size == 3
        assert_tensors(fm.to_tensors(result.select(names)), EXPECTED)


def test_a_null_makes_floats_of_its_own_feature_alone():
    item = fm.candidate({"a": int, "b": int})
    outputs = {"a": item.a._node, "b": item.b._node}
    fields = {"a": pa.array([1, None]), "b": pa.array([2**60 + 1, 3])}
    tensors = Program("plan", outputs).run_batch(fields, np.zeros(2, np.int64), None).to_tensors()
    assert_tensors(tensors, {"a": np.array([1, np.nan]), "b": np.array([2**60 + 1, 3])})


def test_an_unknown_key_is_all_padding(project):
    tensors = project.engine().get({"user": 2}, features=["items", "taste"]).to_tensors()
    assert_tensors(tensors, {"items": np.zeros((1, 3), int), "taste": np.full((1, 2), math.nan)})


def test_no_candidates_give_no_rows(project):
    tensors = project.engine().get({"user": 1}, [], features=["items", "same_prices"]).to_tensors()
    assert [tensor.shape for tensor in tensors.values()] == [(0, 3), (0, 2)]


def test_a_padded_list_that_is_not_ready_keeps_its_shape(project, tmp_path):
    result = project.engine().get({}, features=["prices", "kinds"])
    assert result.to_dict() == {"prices": None, "kinds": None}
    assert result.to_tensors()["prices"].shape == (1, 4)
    assert "not ready" in repr(result)


def test_a_map_of_floats_on_both_paths(project):
    result = project.engine().get({"user": 1}, features=["spend"])
    assert result.to_dict() == {"spend": {"car": 4.0, "toy": 2.5}}
    assert "map[str,float]" in repr(result)
    table = project.backfill([{"user": 1, "ts": "2025-01-01"}], features=["spend"])
    assert table["spend"].to_pylist() == [[("car", 4.0), ("toy", 2.5)]]
    with pytest.raises(fm.InputError, match=r'"spend" differs in length.*\.pad'):
        result.to_tensors()


def test_nulls_become_nan():
    table = pa.table({"n": [1, None], "flag": [True, None], "at": [datetime.fromisoformat("1970-01-02T00:00Z"), None]})
    nan = math.nan
    expected = {"n": np.array([1, nan]), "flag": np.array([1, nan]), "at": np.array([86_400, nan])}
    assert_tensors(fm.to_tensors(table), expected)


def test_a_padded_list_is_a_list():
    padded, longer = fm.lit([1, None, 3]).pad(2, 9), fm.lit([1]).pad(3, 0)
    expressions = [padded.len(), padded.sum(), padded.contains(9), padded.pad(3, 7), padded.fill_null([1])]
    expressions += [fm.when(False).then(padded).otherwise(longer), fm.when(False).then(padded).pad(1, 4)]
    found = [fm.testing.value(expression, {}) for expression in expressions]
    assert found == [2, 10, True, [1, 9, 7], [1, 9], [1, 0, 0], [4]]
    for mistake, message in ((lambda: padded.pad(0, 1), "from 1"), (lambda: padded.pad(2, "a"), "type of its items")):
        with pytest.raises(fm.DefinitionError, match=message):
            mistake()


def test_sums_and_means_by_a_group():
    orders = fm.events("orders", {"user": int, "shop": str, "n": int}, "ts", "user")
    given = [("a", INT_MAX), ("a", 1), ("a", -2), ("b", None), (None, 4), ("c", 1), ("c", 2)]
    rows = [{"user": 1, "shop": shop, "n": n, "ts": f"2025-01-0{day}"} for day, (shop, n) in enumerate(given, 1)]
    mine = orders.lookup(user=1)

    def value(expression):
        return fm.testing.value(expression, {}, rows={orders: rows}, at="2025-02-01")

    assert value(mine.sum_by("n", "shop")) == {"a": INT_MAX - 1, "b": 0, "c": 3}
    assert value(mine.mean_by("n", "shop")) == {"a": pytest.approx(INT_MAX / 3), "c": 1.5}
    assert value(mine.mean_by("n", "shop").get("c")) == 1.5
    assert value(mine.entropy("shop")) == pytest.approx(-sum(n / 6 * math.log(n / 6) for n in (3, 1, 2)))
    assert [value(mine.where(n=99).any(orders.n > 0)), value(mine.where(n=99).all(orders.n > 0))] == [False, True]
    with pytest.raises(fm.NotReadyError, match="overflow"):
        value(mine.where(orders.n > 0).sum_by("n", "shop"))
