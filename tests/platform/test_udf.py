"""UDFs in a plan: their values, and what one that raises or returns nonsense takes along."""

import math
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import fulmen as fm
from fulmen.platform.engine import Engine
from fulmen.platform.udf import UdfRunner
from tests.support.harness import FAILED, Workbench, outcomes, plan_of, second

request = fm.request({"user": int, "x": float, "text": str})
item = fm.candidate({"n": int, "word": str})


@fm.udf(returns=float)
def scaled(x: pa.Array, by: pa.Array) -> pa.Array:
    print("what a UDF prints is not part of its answer")
    return pc.multiply(x, by)


@fm.udf(returns=int)
def parsed(text):
    return pa.array([None if each is None else int(each) for each in text.to_pylist()])


@fm.udf(returns=int)
def batch_size(x):
    return np.full(len(x), len(x))


@pytest.fixture(scope="module")
def runner():
    with UdfRunner(timeout=60) as runner:
        yield runner


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path)


@pytest.fixture
def engine(bench, runner):
    return lambda **features: Engine(plan_of(features), bench.store, runner)


def column(result, name):
    return [row[name] for row in outcomes(result)]


def test_request_candidate_and_row_values_are_served_and_backfilled_alike(bench, engine):
    events = bench.declare(fm.events, "events", {"user": int, "code": str}, time="ts", keys=["user"])
    codes = ["1", None, "20", "300"]
    bench.ingest("events", [{"user": 1, "code": code, "ts": second(at)} for at, code in enumerate(codes)])
    history = events.lookup(user=request.user)
    served = engine(
        once=scaled(request.x, by=2),
        each=scaled(item.n, request.x),
        rows=history.sum(parsed(events.code)),
        filtered=history.where(parsed(events.code) > 5).count(),
        mixed=history.sum(scaled(parsed(events.code), item.n)),
        as_key=events.lookup(user=parsed(request.text)).count(),
    )
    given = {"user": 1, "x": 1.5, "text": "1"}
    result = served.get(given, [{"n": 2}, {"n": None}], at=second(3))
    expected = {"once": 3.0, "each": [3.0, None], "rows": 21, "filtered": 1, "mixed": [42.0, 0.0], "as_key": 3}
    assert (result.to_dict(), result.errors) == (expected, {})
    rows = [given | {"n": n, "at": second(3)} for n in (2, None)]
    assert bench.backfill(served.plan.select(), rows).select(result.names).to_pylist() == outcomes(result)


def test_all_nodes_of_one_depth_share_a_call_without_the_rows_that_are_not_ready(engine):
    served = engine(a=batch_size(item.n + 1), b=batch_size(item.n - 1))
    result = served.get({}, [{"n": 1}, {"n": None}, {"n": 2**63 - 1}])
    assert (column(result, "a"), column(result, "b")) == ([5, 5, FAILED], [5, 5, 5])
    assert result.errors["a"].startswith("overflow")


def test_a_constant_is_the_same_in_every_row_of_a_call(engine):
    @fm.udf(returns=str)
    def without(text, pattern):
        return pc.replace_substring_regex(text, pattern[0].as_py(), "")

    served = engine(no_a=without(request.text, "a"), no_b=without(request.text, "b"))
    assert served.get({"text": "ab"}).to_dict() == {"no_a": "b", "no_b": "a"}


def test_a_failure_that_has_passed_is_not_kept_in_a_long_history(bench, engine, tmp_path):
    @fm.udf(returns=int)
    def flaky(n, outage):
        from pathlib import Path

        if Path(outage[0].as_py()).exists() and 20_000 in n.to_pylist():
            raise ValueError("down")
        return n

    count, outage = 60_000, tmp_path / "outage"
    events = bench.declare(fm.events, "events", {"user": int, "n": int}, time="ts", keys=["user"])
    times = pa.array(np.arange(count) * 1_000_000, pa.timestamp("us", "UTC"))
    bench.ingest("events", pa.table({"user": [1] * count, "n": np.arange(count), "ts": times}))
    one, value = events.lookup(user=request.user).where(events.n == 20_000), flaky(events.n, str(outage))
    for feature in (one.first(value), one.last(value), one.last_n(value, 2).get(0)):
        served = engine(value=feature)
        outage.touch()
        for _ in range(2):
            assert served.get({"user": 1}, at=second(count)).errors == {
                "value": "the UDF flaky raised ValueError: down"
            }
        outage.unlink()
        assert served.get({"user": 1}, at=second(count)).to_dict() == {"value": 20_000}


def test_a_bad_value_fails_only_its_own_candidate(engine):
    words = [str(number) if number % 7 else f"bad{number % 300}" for number in range(500)]
    result = engine(value=parsed(item.word).fill_null(0), other=item.word).get({}, [{"word": word} for word in words])
    assert column(result, "value") == [number if number % 7 else FAILED for number in range(500)]
    assert list(result.errors) == ["value"]
    assert result.errors["value"].startswith("the UDF parsed raised ValueError")


@pytest.mark.parametrize("count", [100, 30_000])
def test_a_bad_event_fails_only_the_windows_that_hold_it(bench, engine, count):
    events = bench.declare(fm.events, "events", {"user": int, "code": str}, time="ts", keys=["user"])
    codes = ["bad" if at < count // 2 else "2" for at in range(count)]
    times = pa.array(np.arange(count) * 1_000_000, pa.timestamp("us", "UTC"))
    bench.ingest("events", pa.table({"user": [1] * count, "code": codes, "ts": times}))
    history, value = events.lookup(user=request.user), parsed(events.code)
    served = engine(
        clean=history.within(f"{count // 2}s").sum(value),
        touched=history.within(f"{count // 2 + 1}s").sum(value),
        everything=history.sum(value),
        dropped=history.where(events.code != "bad").sum(value),
        echo=request.text,
    )
    # Twice, since a long history is then answered from what the first request left in the cache.
    for given in ({"user": 1}, {"user": 1, "text": "a"}):
        result = served.get(given, at=second(count))
        assert [column(result, name) for name in ("clean", "dropped")] == [[count], [count]]
        assert result.errors["touched"] == result.errors["everything"]
        assert "invalid literal for int() with base 10: 'bad'" in result.errors["everything"]


def test_the_search_for_bad_rows_ends_in_time_and_is_no_hang(bench):
    @fm.udf(returns=int)
    def slow_to_refuse(n):
        import time

        time.sleep(0.01)
        raise ValueError("no")

    with UdfRunner(timeout=2) as runner:
        result = Engine(plan_of({"value": slow_to_refuse(item.n)}), bench.store, runner).get(
            {}, [{"n": n} for n in range(1000)]
        )
    assert not result.ready.any()
    assert "raised ValueError: no (for some row of a batch that there was no time" in result.errors["value"]


def returning(expression, returns):
    """A UDF that returns what a Python expression over `x` gives."""

    def evaluate(x, code):
        import sys

        return eval(code[0].as_py() if len(code) else "x", {"x": x, "pa": pa, "np": np, "sys": sys})

    return fm.udf(evaluate, returns=returns)(item.n, expression)


@pytest.mark.parametrize(
    ("expression", "returns", "values"),
    [
        ("x", float, [1.0, 2.0]),
        ("x.cast('int8')", int, [1, 2]),
        ("np.array([np.nan, -np.inf], 'float32')", float, [None, None]),
        ("pa.array([n if n == 1 else 2.5 for n in x.to_pylist()])", int, [1, FAILED]),
        ("pa.array([None, None])", str, [None, None]),
        ("pa.chunked_array([['é'], ['']]).dictionary_encode()", str, ["é", ""]),
        ("pa.array([True, False, None])[1:]", bool, [False, None]),
        ("pa.array([-1, 10**9 + 999], pa.timestamp('ns'))", datetime, [second(-1e-6), second(1)]),
        ("pa.array([['a', None], []])", list[str], [["a", None], []]),
        ("np.array([[1, 2], [np.nan, 4]])", fm.vector(2), [[1.0, 2.0], None]),
    ],
)
def test_a_result_takes_the_declared_type(engine, expression, returns, values):
    assert column(engine(value=returning(expression, returns)).get({}, [{"n": 1}, {"n": 2}]), "value") == values


@pytest.mark.parametrize(
    ("expression", "returns", "cause"),
    [
        ("x[:1]", int, "wrong length: 1 values for 2 rows"),
        ("x.cast('float64')", int, "wrong type: double, where int64 is declared"),
        ("x.cast('string')", float, "wrong type: string"),
        ("x.to_pylist()", int, "wrong type: list, not an Arrow array"),
        ("None", int, "wrong type: NoneType"),
        ("np.zeros((len(x), 3))", fm.vector(2), "wrong type"),
        ("np.full(len(x), 2**63, 'uint64')", int, "not in range"),
        ("pa.array([2**62] * len(x), pa.timestamp('us'))", datetime, "outside the years 1 to 9999"),
        ("pa.array([b'\\xff'] * len(x)).view(pa.string())", str, "UTF8"),
        ("sys.exit(3)", int, "raised SystemExit: 3"),
        ("__import__('absent_module')", int, "raised ModuleNotFoundError: No module named 'absent_module'"),
    ],
)
def test_a_wrong_result_fails_only_its_downstream(engine, expression, returns, cause):
    served = engine(value=returning(expression, returns).is_null(), fine=scaled(item.n, 2))
    result = served.get({}, [{"n": 1}, {"n": 2}])
    assert outcomes(result) == [{"fine": 2.0, "value": FAILED}, {"fine": 4.0, "value": FAILED}]
    assert cause in result.errors["value"]


def test_every_type_reaches_the_function(engine):
    @fm.udf(returns=str)
    def shown(*columns):
        return pa.array([repr([column[row].as_py() for column in columns]) for row in range(len(columns[0]))])

    @fm.udf(returns=datetime)
    def same(time):
        return time

    served = engine(shown=shown(request.x, request.x > 0, request.text.str.split(" "), None), time=same(fm.now()))
    result = served.get({"x": math.pi, "text": "a é"}, at=second(5))
    assert result.to_dict() == {"shown": f"[{math.pi}, True, ['a', 'é'], None]", "time": second(5)}


def test_a_project_serves_and_backfills_without_the_definition_files(make_project):
    project = make_project("""
    import fulmen as fm
    import pyarrow.compute as pc

    @fm.udf(returns=int)
    def hundred_over(n):
        return pc.divide(100, n)

    fm.feature(lambda: hundred_over(fm.request({"n": int}).n), name="share")
    """)
    assert project.release().released == ["share"]
    (project.settings.root / "features" / "features.py").unlink()
    assert project.engine().get({"n": 4}).to_dict() == {"share": 25}
    rows = [{"n": n, "ts": second(n)} for n in (5, 0, 50)]
    assert project.backfill(rows, strict=False)["share"].to_pylist() == [20, None, 2]
    with pytest.raises(fm.NotReadyError, match=r"row 2: the UDF hundred_over raised ArrowInvalid: divide by zero"):
        project.backfill(rows)
