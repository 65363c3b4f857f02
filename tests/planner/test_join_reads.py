"""What a join asks of the store, what it costs, and where its failures go."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import fulmen as fm
from fulmen.planner.buffer import Budget, OverBudgetError, UdfResult, limited_to
from fulmen.planner.explain import explain_feature, explain_plan
from fulmen.planner.reader import Unavailable
from fulmen.platform.engine import Engine
from fulmen.platform.online.index import CHUNK_ROWS, LONG_HISTORY_CHUNKS
from tests.support.harness import FAILED, Workbench, outcomes, plan_of, run_batch, second

CLICKS = 100
NOW = second(CLICKS)
request, ad = fm.request({"user": int}), fm.candidate({"category": int})


class RecordingStore:
    """Passes reads on to a real store. `calls` has, for each, the keys that were asked of each source."""

    def __init__(self, store, broken=None):
        self._store, self._broken, self.calls = store, broken, []

    def snapshot(self):
        return self

    def __enter__(self):
        self._snapshot = self._store.snapshot()
        self._reader = self._snapshot.__enter__()
        return self

    def __exit__(self, *details):
        self._snapshot.__exit__(*details)

    def read(self, fetches):
        asked = {}
        for fetch in fetches:
            asked.setdefault(fetch.lookup.source, []).extend(int.from_bytes(key, "big") for key in fetch.keys)
        self.calls.append({source: sorted(keys) for source, keys in asked.items()})
        answers = zip(fetches, self._reader.read(fetches), strict=True)
        return [Unavailable("it is down") if fetch.lookup.source == self._broken else ok for fetch, ok in answers]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Click `n` is at second `n`, on item `n // 2`. Item `i` has seller `i // 5`, and its code is "x" if `i` is 10."""
    bench = Workbench(tmp_path_factory.mktemp("shop"))
    bench.clicks = bench.declare(
        fm.events, "clicks", {"user": int, "item": int, "n": int}, "ts", ["user"], with_all=True
    )
    columns = {"item": int, "seller": int, "category": int, "code": str}
    bench.items = bench.declare(fm.table, "items", columns, "item")
    bench.sellers = bench.declare(fm.table, "sellers", {"seller": int, "rating": int}, "seller")
    bench.returns = bench.declare(fm.events, "returns", {"item": int}, "ts", ["item"])
    bench.ingest("clicks", [{"user": 1, "item": n // 2, "n": n, "ts": second(n)} for n in range(CLICKS)])
    items = [{"item": i, "seller": i // 5, "category": i % 2, "code": "x" if i == 10 else "1"} for i in range(CLICKS)]
    bench.ingest("items", items)
    bench.ingest("sellers", [{"seller": number, "rating": number} for number in range(10)])
    bench.ingest("returns", [{"item": 49, "ts": second(0)}])
    bench.mine, bench.item = bench.clicks.lookup(user=request.user), bench.items.lookup(item=bench.clicks.item)
    return bench


def served(shop, features, broken=None, candidates=None):
    store = RecordingStore(shop.store, broken)
    return outcomes(Engine(plan_of(features), store).get({"user": 1}, candidates, NOW))[0], store.calls


def test_each_depth_is_one_call_with_each_key_once(shop):
    recent, item, clicks = shop.mine.within("10s"), shop.item, shop.clicks
    features = {f"sum{number}": shop.mine.within(f"{number}s").sum(item.seller) for number in range(1, 11)}
    features |= {
        "then": recent.sum(shop.items.as_of(clicks.ts).lookup(item=clicks.item).category),
        "matching": recent.where(item.category == ad.category).count(),
        "rating": recent.sum(shop.sellers.lookup(seller=item.seller).rating),
        "returned": recent.sum(shop.returns.lookup(item=clicks.item).count()),
    }
    values, calls = served(shop, features, candidates=[{"category": number} for number in range(30)])
    items = list(range(45, 50))
    assert calls == [{"clicks": [1]}, {"items": items, "returns": items}, {"sellers": [9]}]
    assert [values[name] for name in ("sum10", "then", "matching", "rating", "returned")] == [90, 6, 4, 90, 2]


@pytest.mark.parametrize(
    ("feature", "items"),
    [
        (lambda mine, clicks, item: mine.within("4s", offset="10s").sum(item.seller), [43, 44]),
        (lambda mine, clicks, item: mine.where(clicks.n % 40 == 0).sum(item.seller), [0, 20, 40]),
        (lambda mine, clicks, item: mine.where(clicks.n < 4, item.category == 1).count(), [0, 1]),
        (lambda mine, clicks, item: mine.last_n(item.seller, 5), [47, 48, 49]),
        (lambda mine, clicks, item: mine.last(item.seller) + mine.first(item.seller), [0, 49]),
        (lambda mine, clicks, item: mine.tail(4).where(item.category == 1).count(), [48, 49]),
        (lambda mine, clicks, item: mine.within("6s").where(item.category == 1).tail(1).count(), [47, 48, 49]),
        (lambda mine, clicks, item: mine.where(item.category == 1).since(second(97)).count(), [48, 49]),
    ],
)
def test_only_the_events_that_are_kept_are_joined(shop, feature, items):
    _, calls = served(shop, {"feature": feature(shop.mine, shop.clicks, shop.item)})
    assert calls[1:] == [{"items": items}]


def test_a_join_filters_the_next_one(shop):
    rating = shop.sellers.lookup(seller=shop.item.seller).rating
    values, calls = served(shop, {"rating": shop.mine.where(shop.item.item < 7).sum(rating)})
    assert (values, calls[2:]) == ({"rating": 4}, [{"sellers": [0, 1]}])


def test_no_event_no_call(shop):
    values, calls = served(shop, {"sum": shop.mine.where(shop.clicks.n < 0).sum(shop.item.seller)})
    assert (values, calls) == ({"sum": 0}, [{"clicks": [1]}])


def test_a_join_of_all_events(shop):
    before = shop.clicks.as_of(shop.clicks.ts).all().count()
    assert shop.values({"before": shop.mine.last_n(before, 3)}, {"user": 1}, NOW) == {"before": [99, 98, 97]}


def test_a_failure_reaches_only_the_windows_that_hold_its_event(shop):
    mine, code = shop.mine, shop.item.code.cast(int)
    rating = shop.sellers.lookup(seller=code).rating
    features = {
        "short": mine.within("78s").sum(code),
        "long": mine.within("79s").sum(code),
        "key_short": mine.within("78s").sum(rating),
        "key_long": mine.within("79s").sum(rating),
        "condition": mine.where(rating == 1).count(),
        "dropped": mine.where(rating == 1, shop.clicks.item != 10).count(),
        "time": mine.sum(shop.items.as_of(fm.when(code > 0).then(NOW).otherwise(NOW)).lookup(item=1).item),
    }
    wanted = {"short": 78, "key_short": 78, "dropped": 98}
    assert shop.values(features, {"user": 1}, NOW) == dict.fromkeys(features, FAILED) | wanted


def test_a_udf_that_gives_another_key_the_second_time_fails_its_windows(shop):
    @fm.udf(returns=int)
    def key_of(numbers):
        return numbers

    class Runner:
        calls = 0

        def run(self, code, columns):
            self.calls += 1
            return UdfResult(pc.add(columns[0], 1000 * self.calls), np.zeros(len(columns[0]), np.uint8), [])

    engine = Engine(
        plan_of({"sum": shop.mine.sum(shop.items.lookup(item=key_of(shop.clicks.n)).seller)}), shop.store, Runner()
    )
    assert "a UDF in the key of a join" in engine.get({"user": 1}, at=NOW).errors["sum"]


def test_long_histories_on_both_sides(tmp_path):
    bench, count = Workbench(tmp_path), 2 * LONG_HISTORY_CHUNKS * CHUNK_ROWS
    sales = bench.declare(fm.events, "sales", {"shop": int, "n": int}, "ts", ["shop"])
    rates = bench.declare(fm.table, "rates", {"shop": int, "rate": int}, "shop", "ts")
    numbers = np.arange(count)
    times = pa.array(numbers, pa.timestamp("s", "UTC"))
    bench.ingest("sales", pa.table({"shop": np.ones(count, int), "n": numbers, "ts": times}))
    bench.ingest("rates", pa.table({"shop": np.ones(count // 2, int), "rate": numbers[::2], "ts": times[::2]}))
    mine, halfway = sales.lookup(shop=request.user), second(count // 2)
    features = {
        "rate_then": mine.sum(rates.as_of(sales.ts).lookup(shop=sales.shop).rate),
        "rate_now": mine.max(rates.lookup(shop=sales.shop).rate),
        "total_now": mine.last(sales.lookup(shop=sales.shop).sum("n")),
        "total_then": mine.last_n(sales.as_of(sales.ts).lookup(shop=sales.shop).sum("n"), 2),
        "total_halfway": sales.as_of(halfway).lookup(shop=request.user).sum("n"),
        "tail_halfway": sales.as_of(halfway).lookup(shop=request.user).tail(3).sum("n"),
    }

    def expected(seen):
        return {
            "rate_then": sum((n - 1) // 2 * 2 for n in range(1, seen)),
            "rate_now": (seen - 1) // 2 * 2,
            "total_now": sum(range(seen)),
            "total_then": [sum(range(seen - 1)), sum(range(seen - 2))],
            "total_halfway": sum(range(min(seen, count // 2))),
            "tail_halfway": 3 * min(seen, count // 2) - 6,
        }

    moments = [count - 5, 100, count]
    for seen in moments:
        assert bench.values(features, {"user": 1}, second(seen)) == expected(seen)
        # Alone, this join shares its fetch with none that needs the rows, so tiles serve it.
        alone = bench.values({"total_now": features["total_now"]}, {"user": 1}, second(seen))
        assert alone == {"total_now": expected(seen)["total_now"]}
    assert bench.store.cache.nbytes > 0
    rows = pa.table({"user": [1] * len(moments), "at": list(map(second, moments))})
    found = bench.backfill(plan_of(features).select(), rows, megabytes=4).select(list(features))
    assert found.to_pylist() == list(map(expected, moments))


def test_a_source_that_is_down_fails_the_windows_that_have_events(shop):
    features = {
        "joined": shop.mine.sum(shop.item.seller),
        "empty": shop.mine.within("1s", offset="1d").sum(shop.item.seller),
        "own": shop.mine.count(),
    }
    assert served(shop, features, broken="items")[0] == {"joined": FAILED, "empty": 0, "own": CLICKS}


def test_a_batch_shares_its_keys(shop):
    program, store = plan_of({"sum": shop.mine.within("4s").sum(shop.item.seller)}).select(), RecordingStore(shop.store)
    with store as reader:
        result = run_batch(program, [{"user": 1}] * 3, [second(10), second(12), second(90)], reader)
    assert [row["sum"] for row in outcomes(result)] == [0, 2, 32]
    assert store.calls == [{"clicks": [1]}, {"items": [3, 4, 5, 43, 44]}]


def test_a_batch_whose_joins_are_too_large_runs_in_pieces(shop, monkeypatch):
    monkeypatch.setattr("fulmen.planner.program._MAX_JOIN_BYTES", 20_000)
    program, times = plan_of({"sum": shop.mine.within("4s").sum(shop.item.item)}).select(), np.arange(4, CLICKS, 2)
    with shop.store.snapshot() as reader:
        pieces = list(program.run_batches({"user": pa.array([1] * len(times))}, times * 1_000_000, reader, None))
    assert len(pieces) > 1
    assert [row["sum"] for _, result in pieces for row in outcomes(result)] == (2 * times - 6).tolist()


def test_the_work_of_a_join_is_counted(shop):
    own, joined = (shop.engine({"sum": shop.mine.sum(x)}) for x in (shop.clicks.item, shop.item.seller))
    with limited_to(Budget(work=5000, answer_bytes=1000)):
        assert own.get({"user": 1}, at=NOW).errors == {}
        with pytest.raises(OverBudgetError):
            joined.get({"user": 1}, at=NOW)


def test_explain_shows_a_shared_join(shop):
    plan = plan_of({f"sum{days}": shop.mine.within(f"{days}d").sum(shop.item.seller) for days in range(1, 21)})
    steps = [step["step"] for step in explain_plan(plan)["steps"]]
    assert steps.count("fetch items[item]") == steps.count("items: read the latest row") == 1
    explained = explain_feature(plan, "sum1")
    assert [node["shared"] for node in explained["graph"] if node["text"] == "join items by item"] == [19]
    assert explained["must_scan"] == ["sum() joins its events to items, whose rows may change, so no tile can be kept"]
    is_odd = shop.item.category == 1
    plan = plan_of({"all": shop.mine.where(is_odd).tail(5).count(), "few": shop.mine.tail(5).where(is_odd).count()})
    assert [len(explain_feature(plan, name)["must_scan"]) for name in ("all", "few")] == [1, 0]


def test_a_joined_sequence_reads_only_the_newest_events(shop):
    sequence, newest = shop.mine.last_n(shop.item.seller, 5), shop.mine.last(shop.item.seller)
    plan = plan_of({"sequence": sequence, "newest": newest})
    assert [explain_feature(plan, name)["must_scan"] for name in plan.names] == [[], []]
    assert repr(sequence) == repr(shop.mine.tail(5).last_n(shop.item.seller, 5))


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("mine.sum(items.seller)", "items.lookup(key=clicks.column)"),
        ("mine.sum(sellers.lookup(seller=items.seller).rating)", "items.lookup(key=clicks.column)"),
        ("mine.where(returns.lookup(item=clicks.item).where(clicks.n > 1).count() > 0)", "no column of clicks"),
        ("items.as_of(returns.ts).lookup(item=clicks.item)", "come from one source"),
        ("items.as_of(clicks.n)", "as_of() takes a datetime"),
        ("items.as_of('ts')", "such as clicks.ts"),
        ("items.as_of(clicks.ts).seller", ".as_of(...).lookup(item=...)"),
        ("items.as_of(clicks.ts).all()", "one key at a time"),
        ("items.lookup(item=clicks.item).as_of(clicks.ts)", "items.as_of(...).lookup(...)"),
        ("mine.as_of(clicks.ts)", "clicks.as_of(...).lookup(...)"),
        ("mine.sum(returns.lookup(item=clicks.item))", "Aggregate the events first"),
        ("items.lookup(item=clicks.ts)", ".cast(int)"),
        ("fm.testing.value(item.seller)", "a value for each row of clicks"),
    ],
)
def test_a_mistake_is_told_the_right_way(shop, mistake, advice):
    with pytest.raises(fm.DefinitionError) as error:
        eval(mistake, {"fm": fm}, vars(shop))
    assert advice in str(error.value)


def test_a_column_named_as_of_hides_the_method():
    rates = fm.table("rates", {"day": int, "as_of": int}, "day")
    assert repr(rates.as_of) == repr(rates["as_of"])
    assert fm.testing.value(rates.lookup(day=1).as_of, rows={rates: [{"day": 1, "as_of": 7}]}) == 7
