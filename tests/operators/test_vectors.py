"""Vectors: read from every kind of input, stored, compared and averaged."""

import json
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from tests.operators.test_operators import assert_table
from tests.support.harness import Workbench, compute, second

VECTOR = fm.vector(2)
request = fm.request({"item": int, "taste": VECTOR})
item = fm.candidate({"look": VECTOR})

GIVEN = [[1.0, 2.5], None, [-3.0, 0.0], [math.nan, 1.0], [None, 1.0]]
READ = [[1.0, 2.5], None, [-3.0, 0.0], None, None]


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path)


def records(values):
    return [{"item": number, "look": value} for number, value in enumerate(values)]


def table(values, kind):
    return pa.table({"item": range(len(values)), "look": pa.array(values, kind)})


def written(path, text):
    path.write_text(text)
    return path


def parquet(path, values):
    pq.write_table(table(values, pa.list_(pa.float32())), path / "rows.parquet")
    return path / "rows.parquet"


def as_text(value):
    return "" if value is None else json.dumps(value)


FORMS = {
    "dicts": lambda path, values: records(values),
    "tuples": lambda path, values: records([value and tuple(value) for value in values]),
    "list": lambda path, values: table(values, pa.list_(pa.float64())),
    "large list": lambda path, values: table(values, pa.large_list(pa.float32())),
    "list view": lambda path, values: table(values, pa.list_view(pa.float64())),
    "sliced": lambda path, values: table([[9.0], *values], pa.list_(pa.float64()))[1:].set_column(
        0, "item", [range(len(values))]
    ),
    "pandas": lambda path, values: pd.DataFrame(records(values)),
    "pandas of arrays": lambda path, values: pd.DataFrame(
        records([math.nan if value is None else np.array(value, np.float32) for value in values])
    ),
    "parquet": parquet,
    "json": lambda path, values: written(path / "rows.json", json.dumps(records(values))),
    "json lines": lambda path, values: written(path / "rows.jsonl", "\n".join(map(json.dumps, records(values)))),
    "csv": lambda path, values: written(
        path / "rows.csv", "item,look\n" + "".join(f'{n},"{as_text(value)}"\n' for n, value in enumerate(values))
    ),
}


def stored(bench, items, count):
    return [
        bench.values({"v": items.lookup(item=request.item).look}, {"item": n}, second(1))["v"] for n in range(count)
    ]


@pytest.mark.parametrize("count", [3, 5], ids=["whole", "with holes"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_ingested(bench, tmp_path, form, count):
    items = bench.declare(fm.table, "items", {"item": int, "look": VECTOR}, "item")
    bench.ingest("items", FORMS[form](tmp_path, GIVEN[:count]))
    assert stored(bench, items, count) == READ[:count]


def test_fixed_size_lists_of_ints_and_a_column_that_is_left_out(bench):
    items = bench.declare(fm.table, "items", {"item": int, "look": VECTOR}, "item")
    bench.ingest("items", table([[1, 2], None], pa.list_(pa.int8(), 2)))
    bench.ingest("items", [{"item": 2}])
    assert stored(bench, items, 3) == [[1.0, 2.0], None, None]


@pytest.mark.parametrize("form", FORMS)
def test_a_wrong_length_is_refused_and_nothing_is_stored(bench, tmp_path, form):
    bench.declare(fm.table, "items", {"item": int, "look": VECTOR}, "item")
    with pytest.raises(fm.InputError, match=r'(row|line) [23], column "look": .* has length 3, .* declared with 2'):
        bench.ingest("items", FORMS[form](tmp_path, [[1.0, 2.0], [1.0, 2.0, 3.0]]))
    assert bench.log.position() == 0


@pytest.mark.parametrize(
    "bad",
    [
        [],
        [1.0],
        [True, 1.0],
        ["a", 1],
        [[1.0], [2.0]],
        5,
        "1,2",
        "[1,2]]",
        {"a": 1, "b": 2},
        np.ones((2, 2)),
        b"x" * 16,
    ],
)
def test_what_is_no_vector_is_refused_by_name(bench, bad):
    engine = bench.engine({"dot": request.taste.dot(item.look)})
    with pytest.raises(fm.InputError, match='"taste"'):
        engine.get({"taste": bad}, [{"look": [1, 2]}])
    with pytest.raises(fm.InputError, match='"look"'):
        engine.get({"taste": [1, 2]}, [{"look": [1.0, 2.0]}, {"look": bad}])


def test_requests_and_candidates_take_lists_arrays_and_text(bench):
    engine = bench.engine({"dot": request.taste.dot(item.look), "taste": request.taste})
    candidates = [{"look": look} for look in ([1, 0], np.array([0.5, 0.5]), "[0, 2]", None, [math.inf, 0])]
    for taste in ([3, 4], (3.0, 4.0), np.array([3, 4], np.float32), "[3, 4e0]"):
        served = engine.get({"taste": taste}, candidates).to_dict()
        assert served == {"dot": [3.0, 3.5, 8.0, None, None], "taste": [3.0, 4.0]}


def test_a_backfill_takes_and_writes_vectors(bench, tmp_path):
    program = bench.engine({"same": request.taste.fill_null([0, 0])}).plan.select()
    rows = [{"taste": taste, "at": second(0)} for taste in ([1, 2], None)]
    bench.backfill(program, rows, out=tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["same"].to_pylist() == [[1.0, 2.0], [0.0, 0.0]]
    assert bench.backfill(program, [])["same"].type == pa.list_(pa.float64(), 2)


def test_cosine_at_its_edges():
    table = [
        ([3.0, 4.0], [6.0, 8.0], 1.0),
        ([3.0, 4.0], [-4.0, 3.0], 0.0),
        ([1e300, 0.0], [-1e-300, 0.0], -1.0),
        ([5e-324, 0.0], [3.0, 4.0], 0.6),
        ([0.0, 0.0], [1.0, 2.0], None),
        (None, [1.0, 2.0], None),
    ]
    assert_table(lambda left, right: left.cosine(right), [VECTOR, VECTOR], table)
    assert compute(lambda vector: vector.dot(vector), [VECTOR], [([1e200, 0.0],)]) == [None]


def test_wide_vectors_over_many_chunks(bench):
    wide = fm.vector(300)
    events = bench.declare(fm.events, "events", {"item": int, "look": wide}, "ts", ["item"])
    numbers = np.random.default_rng(0).normal(size=(3000, 300))
    looks = pa.FixedSizeListArray.from_arrays(numbers.ravel(), 300)
    rows = pa.table({"item": [1] * 3000, "look": looks, "ts": [second(time) for time in range(3000)]})
    bench.ingest("events", rows[1000:])
    bench.ingest("events", rows[:1000])
    history = events.lookup(item=request.item)
    features = {
        "mean": history.mean("look"),
        "newest": history.last_n("look", 2),
        "none": history.within("1ms").mean("look"),
    }
    served = bench.values(features, {"item": 1}, second(2999))
    assert served["mean"] == pytest.approx(numbers[:2999].mean(axis=0), abs=1e-12)
    assert (served["newest"], served["none"]) == (numbers[[2998, 2997]].tolist(), None)
