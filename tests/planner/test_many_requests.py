"""`get_many` gives each request exactly what `get` gives it."""

import random
from contextlib import contextmanager
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.platform.engine import Engine
from tests.planner.test_joins import declare, define, make_requests, make_rows
from tests.support.harness import Workbench, exactly, outcomes, second


class WatchedStore:
    def __init__(self, store):
        self._store, self.reads = store, []

    @contextmanager
    def snapshot(self):
        with self._store.snapshot() as reader:

            def read(fetches):
                self.reads.append(reader.read(fetches))
                return self.reads[-1]

            yield SimpleNamespace(read=read)


def assert_as_alone(engine, requests, candidates, times):
    results = engine.get_many(requests, candidates, times)
    alone = [engine.get(*arguments) for arguments in zip(requests, candidates, times, strict=True)]
    for together, single in zip(results, alone, strict=True):
        assert exactly(outcomes(together)) == exactly(outcomes(single))
        assert (together.errors, together.at) == (single.errors, single.at)
        assert together.candidate_count == single.candidate_count
    assert exactly(results.to_dicts()) == exactly([single.to_dict() for single in alone])
    assert results.to_arrow().equals(pa.concat_tables([single.to_arrow() for single in alone]))
    assert np.array_equal(results.ready, np.concatenate([single.ready for single in alone]))
    assert results.errors == {number: single.errors for number, single in enumerate(alone) if single.errors}


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    bench = Workbench(tmp_path_factory.mktemp("many"))
    given = declare(bench.declare)
    for name, rows in make_rows(0).items():
        bench.ingest(name, rows)
    return bench.engine(define(given))


@pytest.mark.parametrize("one_time", [False, True])
def test_any_mix_of_candidates_through_joins(joined, one_time):
    rng, drawn = random.Random(0), make_requests(0, 20)
    ads = [{"category": row["category"], "ad_item": row["ad_item"]} for row in drawn]
    candidates = [rng.choice([None, rng.sample(ads, rng.randrange(4))]) for _ in drawn]
    requests = [
        {name: value for name, value in row.items() if own is None or name not in ads[0]}
        for row, own in zip(drawn, candidates, strict=True)
    ]
    del requests[3]["user"]
    candidates[5], requests[5] = [{"category": "a"}, ads[0]], {"user": 0, "region": "north", "then": None}
    assert_as_alone(joined, requests, candidates, [second(40) if one_time else row["at"] for row in drawn])


def test_the_store_is_asked_once_for_each_depth(joined):
    store, drawn = WatchedStore(joined.store), make_requests(1, 30)
    Engine(joined.plan, store).get_many(drawn, at=[row["at"] for row in drawn], features=["chain", "sum"])
    assert len(store.reads) == 3


@pytest.mark.parametrize("times", [[90_000] * 4, [90_000, 70_000, 90_000, 89_999]])
def test_long_histories_are_read_from_tiles(tmp_path, times):
    bench, rng, count = Workbench(tmp_path), np.random.default_rng(0), 100_000
    events = bench.declare(fm.events, "events", {"user": int, "amount": float}, "ts", ["user"])
    moments = pa.array(np.arange(count) * 10**6, pa.timestamp("us", "UTC"))
    users = np.where(np.arange(count) % 500, 1, 2)
    bench.ingest("events", pa.table({"user": users, "amount": rng.normal(size=count), "ts": moments}))
    request = fm.request({"user": int, "then": datetime})
    mine = events.lookup(user=request.user)
    features = {
        "sum": mine.sum("amount"),
        "recent": mine.within("1h").mean("amount"),
        "since": mine.since(request.then).count(),
        "tail": mine.tail(5).max("amount"),
    }
    store = WatchedStore(bench.store)
    engine = Engine(bench.engine(features).plan, store)
    requests = [{"user": user, "then": second(100 * number)} for number, user in enumerate([1, 1, 2, 1])]
    assert_as_alone(engine, requests, [None] * 4, list(map(second, times)))
    assert any(history.outlines for history in store.reads[0])


def test_tables_and_columns_of_times(joined):
    table, features = pa.Table.from_pylist(make_requests(2, 5)), ["sum", "chain"]
    alone = [joined.get(row, at=row["at"], features=features).to_numpy() for row in table.to_pylist()]
    for requests in (table, table.to_pandas()):
        results = joined.get_many(requests, at=requests["at"], features=features)
        np.testing.assert_array_equal(results.to_numpy(), np.concatenate(alone))
    assert [result.at for result in results[-2:]] == table["at"].to_pylist()[-2:]
    assert repr(results) == "Results: 2 features for 5 requests"
    assert len({result.at for result in joined.get_many(table, features=features)}) == 1


@pytest.mark.parametrize("count", [0, 1])
def test_the_smallest_batches(joined, count):
    drawn = make_requests(3, count)
    results = joined.get_many(drawn, at=second(50))
    assert (len(results), results.to_arrow().shape) == (count, (count, len(joined.plan.names)))
    assert results.to_dicts() == [joined.get(row, at=second(50)).to_dict() for row in drawn]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"requests": {"user": 1}}, "requests is a list of dicts"),
        ({"requests": [{}, 7]}, r"requests\[1\]: a request is a dict"),
        ({"requests": [{}, {"user": "x"}]}, r'requests\[1\]: the request field "user"'),
        ({"candidates": [None, [{}, {"ad_item": "x"}]]}, r'requests\[1\]: the field "ad_item" of candidates\[1\]'),
        ({"candidates": [[]]}, "an entry for each of the 2 requests"),
        ({"candidates": [{"ad_item": 1}, {"ad_item": 2}]}, r"requests\[0\]: candidates is a list of dicts"),
        ({"at": [None, "soon"]}, r'requests\[1\]: "at"'),
        ({"at": [None]}, "1 times for 2 requests"),
        ({"at": pa.array([second(1), None])}, r'requests\[1\]: "at" is null'),
    ],
)
def test_bad_input_names_its_request(joined, arguments, message):
    with pytest.raises(fm.InputError, match=message):
        joined.get_many(**{"requests": [{}, {}]} | arguments)


def test_one_row_of_few_values_reads_as_a_batch_does(tmp_path):
    request = fm.request({"name": str, "other": str, "count": int, "then": datetime})
    features = {"name": request.name, "half": request.count / 2, "other": request.other, "many": request.count > 1}
    engine = Workbench(tmp_path).engine(features | {"count": request.count, "then": request.then})
    requests = [{"name": "süd", "other": "", "count": -3, "then": second(5)}, {"other": "x", "count": None}, {}]
    assert_as_alone(engine, requests, [None] * 3, [second(0)] * 3)
