"""Plans, selections, batches and results."""

import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.planner.config import load_config
from fulmen.planner.plan import build_plan
from fulmen.planner.reader import CachedTile, TileCache, Unavailable
from fulmen.platform.engine import Engine
from tests.oracle.values import INT_MAX
from tests.support.harness import FAILED, Workbench, configs_of, exactly, outcomes, plan_of, run_batch, second

request = fm.request({"user": int, "n": int, "x": float, "word": str, "flag": bool})


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path)


@pytest.fixture
def events(bench):
    return bench.declare(fm.events, "events", {"user": int, "n": int, "word": str}, "ts", ["user"])


def add_events(bench, rows):
    users, times, numbers = zip(*rows, strict=True)
    columns = {"user": users, "ts": [second(time) for time in times], "n": numbers, "word": [f"w{n}" for n in numbers]}
    bench.ingest("events", pa.table(columns))


class Relay:
    """Passes reads on to a real reader, noting their sources, and lets a test alter the answers."""

    def __init__(self, reader, alter=lambda fetch, history: history):
        self.reader, self.alter, self.calls = reader, alter, []

    def read(self, fetches):
        self.calls.append(sorted(fetch.lookup.source for fetch in fetches))
        return list(map(self.alter, fetches, self.reader.read(fetches)))


def with_last_node(**changes):
    return lambda config: json.dumps(config | {"nodes": [*config["nodes"][:-1], config["nodes"][-1] | changes]})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda config: json.dumps(config)[:-9], "not JSON"),
        (lambda config: b"\xff", "not JSON"),
        (lambda config: "[]", "malformed"),
        (lambda config: "{}", "malformed"),
        (lambda config: json.dumps(config | {"format": 99}), "format 99"),
        (lambda config: json.dumps(config | {"output": "0" * 32}), "output"),
        (lambda config: json.dumps(config | {"nodes": config["nodes"][1:]}), "reads (a )?node"),
        (with_last_node(op="teleport"), 'no operator "teleport"'),
        (with_last_node(op="multiply"), "altered"),
        (with_last_node(type="float"), "altered"),
        (with_last_node(type="tensor"), "malformed"),
        (with_last_node(inputs=[]), "not valid"),
        (with_last_node(params={"extra": 1}), "not valid"),
    ],
)
def test_a_config_that_cannot_be_loaded_is_left_out_and_the_rest_serve(bench, damage, cause):
    # The sound ones on both sides have the same nodes, which must neither mend it nor be harmed by it.
    configs = configs_of(dict.fromkeys(["before", "damaged", "later"], request.n - 1))
    configs["damaged"] = damage(json.loads(configs["damaged"]))
    engine = Engine(build_plan(configs), bench.store)
    assert list(engine.plan.skipped) == ["damaged"]
    assert re.search(cause, engine.plan.skipped["damaged"])
    assert engine.get({"n": 3}).to_dict() == {"before": 2, "later": 2}
    with pytest.raises(fm.NotFoundError, match="left out"):
        engine.get({"n": 3}, features=["damaged"])
    with pytest.raises(fm.ConfigError, match=cause):
        load_config(configs["damaged"])


def test_a_config_whose_nodes_are_out_of_order_does_not_load_alone():
    config = json.loads(configs_of({"feature": request.n - 1})["feature"])
    with pytest.raises(fm.ConfigError, match="does not come before"):
        load_config(json.dumps(config | {"nodes": config["nodes"][::-1]}))


def test_features_come_in_the_order_asked_for_or_else_by_name(bench):
    engine = bench.engine({"ctr": 1, "clicks_7d": 2, "clicks_1d": 3})
    assert engine.get({}).names == ["clicks_1d", "clicks_7d", "ctr"]
    result = engine.get({}, features=["ctr", "clicks_7d", "clicks_*"])
    assert (result.names, result.to_numpy().tolist()) == (["ctr", "clicks_7d", "clicks_1d"], [[1, 2, 3]])
    with pytest.raises(fm.NotFoundError, match='Did you mean "clicks_7d"'):
        engine.get({}, features=["click_7d"])
    with pytest.raises(fm.NotFoundError, match="matches"):
        engine.get({}, features=["views_*"])


def test_no_features_give_an_empty_result(bench):
    for result in (bench.engine({}).get({}), bench.engine({"one": 1}).get({}, features=[])):
        assert (result.to_dict(), result.errors, result.to_arrow().num_columns) == ({}, {}, 0)
        assert result.to_numpy().shape == result.ready.shape == (1, 0)


def test_a_selection_runs_only_its_own_steps_and_reads_once_for_each_depth(bench, events):
    staff = bench.declare(fm.table, "staff", {"user": int, "boss": int}, "user")
    bench.ingest("staff", [{"user": 1, "boss": 2}])
    boss = staff.lookup(user=request.user).boss
    features = {"own": events.lookup(user=request.user).count(), "of_boss": events.lookup(user=boss).sum("n")}
    plan = plan_of(features | {"next": request.n + 1})

    def reads(selection):
        with bench.store.snapshot() as reader:
            relay = Relay(reader)
            run_batch(plan.select(selection), [{"user": 1}, {"user": 3}], [0, 0], relay)
        return relay.calls

    def steps(program):
        return [line for step, _ in program.steps for line in step.describe()]

    assert reads(None) == [["events", "staff"], ["events"]]
    assert reads(["own"]) == [["events"]]
    assert reads(["next"]) == []
    assert steps(plan.select(["own"])) == steps(plan_of({"own": features["own"]}).select())
    assert plan.select(["own"]) is plan.select(["own"])


def test_a_plan_keeps_the_programs_that_were_used_last(monkeypatch):
    monkeypatch.setattr("fulmen.planner.plan._MAX_CACHED_BYTES", 2**20)
    plan = plan_of({f"plus_{number}": request.n + number for number in range(300)})
    favourite = plan.select(["plus_0"])
    for name in plan.names:
        plan.select([name])
        assert plan.cached(["plus_0"]) is favourite
    assert sum(plan.cached([name]) is not None for name in plan.names) == 256
    # A selection that outweighs the whole cache is still kept, alone.
    huge = ["plus_1"] * 300_000
    assert plan.select(huge) is plan.cached(huge)
    assert plan.cached(["plus_0"]) is None


def test_lists_that_take_turns_mostly_stay_cached_though_not_all_fit(monkeypatch):
    monkeypatch.setattr("fulmen.planner.plan._MAX_CACHED_PROGRAMS", 32)
    monkeypatch.setattr("fulmen.planner.plan.random", random.Random(0))
    plan, found = plan_of({f"plus_{number}": request.n + number for number in range(36)}), []
    for name in plan.names * 5:
        found.append(plan.cached([name]) is not None)
        plan.select([name])
    assert sum(found[36:]) > len(found[36:]) / 2


def test_a_tile_that_is_larger_than_the_cache_evicts_nothing():
    cache, small = TileCache(10_000), CachedTile(np.zeros(1, np.int64), [])
    cache.put((b"sum", b"1"), small)
    cache.put((b"sum", b"2"), CachedTile(np.zeros(10_000, np.int64), []))
    assert cache.get((b"sum", b"1")) is small
    assert cache.get((b"sum", b"2")) is None


def test_only_a_field_that_is_read_has_to_fit_its_type(bench):
    engine = bench.engine({"number": request.n, "text": request.word})
    assert engine.get({"n": "seven", "word": "a", "other": []}, features=["text"]).to_dict() == {"text": "a"}
    assert engine.get({"n": "7"}, features=["number"]).to_dict() == {"number": 7}
    with pytest.raises(fm.InputError, match='"n"'):
        engine.get({"n": "seven", "word": "a"})


def test_a_failure_leaves_its_siblings_ready_and_the_next_request_clean(bench):
    overflows = request.n + 2
    features = {"a": request.n + 1, "b": overflows, "c": overflows.fill_null(0), "d": request.user + 1}
    engine = bench.engine(features | {"e": request.word.cast(int), "f": request.n // 0})
    result = engine.get({"n": INT_MAX - 1, "word": "many"})
    assert result.to_dict() == dict.fromkeys("bcdef") | {"a": INT_MAX}
    assert result.ready.tolist() == [[True, False, False, False, False, True]]
    causes = {"b": "overflow", "c": "overflow", "d": '"user"', "e": "cast"}
    assert result.errors.keys() == causes.keys()
    assert all(cause in result.errors[name] for name, cause in causes.items())
    assert engine.get({"n": 1, "word": "2", "user": None}).errors == {}


def test_each_of_very_many_missing_fields_is_named(bench):
    names = [f"field{number}" for number in range(400)]
    wide = fm.request(dict.fromkeys(names, int))
    errors = bench.engine({name: wide[name] for name in names}).get({}).errors
    assert all(f'"{name}"' in errors[name] for name in names)


def test_a_source_that_cannot_be_read_fails_only_its_own_features(bench, events):
    unknown = fm.events("unknown", {"user": int}, "ts", ["user"])
    lost = unknown.lookup(user=request.user).count()
    history = events.lookup(user=request.user)
    features = {"kept": history.count(), "lost": lost.fill_null(0), "via": history.where(events.n > lost).count()}
    result = bench.engine(features).get({"user": 1})
    assert outcomes(result) == [{"kept": 0, "lost": FAILED, "via": FAILED}]
    assert "unknown" in result.errors["via"]

    program = plan_of({"count": history.count()}).select()
    relay = Relay(bench.log_reader(program), lambda fetch, history: Unavailable("the store is down"))
    result = run_batch(program, [{"user": 1}, {"user": None}], [0, 0], relay)
    assert (outcomes(result), result.errors) == ([{"count": FAILED}, {"count": 0}], {"count": "the store is down"})


def test_rows_past_the_watermark_are_invisible(bench, events):
    chance, rows, positions = random.Random(0), [], {}
    for size in (1500, 40, 700):
        batch = [(1, chance.randrange(500), len(rows) + number) for number in range(size)]
        add_events(bench, batch)
        rows += batch
        positions[len(rows)] = bench.log.position()
    history = events.lookup(user=request.user)
    features = {"count": history.count(), "last": history.last("word"), "sum": history.within("100s").sum("n")}
    program = plan_of(features).select()
    for count, position in positions.items():
        with bench.store.snapshot() as reader:
            relay = Relay(reader, lambda fetch, history: history._replace(watermark=position))
            found = outcomes(run_batch(program, [{"user": 1}] * 2, [second(250), second(500)], relay))
        for at, values in zip((250, 500), found, strict=True):
            seen = sorted(row for row in rows[:count] if row[1] < at)
            recent = sum(n for _, time, n in seen if time >= at - 100)
            assert values == {"count": len(seen), "last": f"w{seen[-1][2]}", "sum": recent}


def test_a_batch_with_more_events_than_one_slice_holds(bench, events):
    generator = np.random.default_rng(0)
    # One user has half of the events, and so more than a slice by herself.
    users = generator.integers(-200, 200, 120_000).clip(0)
    times, numbers = generator.integers(0, 1000, len(users)), generator.integers(0, 5000, len(users))
    add_events(bench, zip(users.tolist(), times.tolist(), numbers.tolist(), strict=True))
    history = events.lookup(user=request.user)
    features = {
        "above": history.where(events.n > request.n).within("300s").count(),
        "risky": history.within("10s").sum(events.n * request.n * 2**40),
        "sum": history.within("300s", offset="50s").sum("n"),
        "words": history.n_unique("word"),
    }
    asked = [(int(user), int(generator.integers(1100)), int(generator.integers(3000))) for user in range(-10, 210)] * 2
    asked += [(0, at, at) for at in range(0, 1100, 100)]

    def expected(user, at, n):
        ages, own = at - times[users == user], numbers[users == user]
        risky = int(own[(ages > 0) & (ages <= 10)].sum()) * n * 2**40
        return {
            "above": int(((ages > 0) & (ages <= 300) & (own > n)).sum()),
            "risky": risky if risky <= INT_MAX else FAILED,
            "sum": int(own[(ages > 50) & (ages <= 350)].sum()),
            "words": len(np.unique(own[ages > 0])),
        }

    program = plan_of(features).select()
    requests, ats = [{"user": user, "n": n} for user, _, n in asked], [second(at) for _, at, _ in asked]
    assert outcomes(run_batch(program, requests, ats, bench.log_reader(program))) == [expected(*row) for row in asked]


def test_very_deep_graphs(bench, events):
    add_events(bench, [(user, 0, user + 1) for user in range(400)])
    value, row_value, user = request.n, events.n, request.user
    for _ in range(5000):
        value, row_value = value + 1, row_value + 1
    for _ in range(300):
        user = events.lookup(user=user).last("n")
    features = {"chained": user, "rows": events.lookup(user=request.user).sum(row_value), "values": value}
    assert bench.values(features, {"user": 0, "n": 7}, second(1)) == {"chained": 300, "rows": 5001, "values": 5007}


def test_a_graph_that_doubles_at_every_level_is_walked_once(bench, events):
    add_events(bench, [(1, 0, 1), (1, 0, -1)])
    value, condition = events.n, events.n > 0
    for _ in range(60):
        value, condition = value + value, condition & condition
    total = events.lookup(user=request.user).where(condition).sum(value)
    assert bench.values({"total": total}, {"user": 1}, second(1)) == {"total": 2**60}


def test_one_name_under_two_types_is_two_fields(bench):
    features = {"number": request.n, "text": fm.request({"n": str}).n}
    assert bench.engine(features).get({"n": "7"}).to_dict() == {"number": 7, "text": "7"}


def test_threads_share_an_engine_that_sees_later_ingests(bench, events):
    history = events.lookup(user=request.user)
    engine = bench.engine({"sum": history.sum("n"), "last": history.last("word"), "echo": request.word})
    assert engine.get({"user": 1, "word": ""}).to_dict() == {"echo": "", "last": None, "sum": 0}
    add_events(bench, [(user, time, user * time) for user in range(20) for time in range(200)])

    def ask(number):
        user, at, word = number % 20, 1 + number % 199, "x" * number
        values = engine.get({"user": user, "word": word}, at=second(at), features=["*", "s*", "l*"][number % 3 :])
        expected = {"echo": word, "last": f"w{user * (at - 1)}", "sum": user * at * (at - 1) // 2}
        return values.to_dict() == {name: expected[name] for name in values.names}

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(ask, range(2000)))


MIXED = {"a": request.n, "b": request.x, "c": request.flag, "d": fm.now(), "e": request.word, "f": request.n - 1}
NUMBERS = ["a", "b", "c", "d", "f"]
GIVEN = {"n": 2**53 + 1, "x": 0.5, "flag": True, "word": "é"}
VALUES = {"a": 2**53 + 1, "b": 0.5, "c": True, "d": second(1.5), "e": "é", "f": 2**53}


def test_the_forms_of_a_result(bench):
    engine = bench.engine(MIXED)
    result = engine.get(GIVEN, at="1970-01-01T01:00:01.5+01:00")
    assert exactly(result.to_dict()) == exactly(VALUES)
    assert exactly(result.to_arrow().to_pylist()) == exactly([VALUES])
    types = [pa.int64(), pa.float64(), pa.bool_(), pa.timestamp("us", "UTC"), pa.string(), pa.int64()]
    assert result.to_arrow().schema.types == types
    assert (result.at, result.plan, result.errors) == (second(1.5), engine.plan.id, {})
    with pytest.raises(fm.InputError, match='"e" is text'):
        result.to_numpy()
    matrix = engine.get(GIVEN, at=second(1.5), features=NUMBERS).to_numpy()
    assert (matrix.dtype, matrix.tolist()) == (np.float64, [[2.0**53, 0.5, 1.0, 1.5, 2.0**53]])


def test_null_in_each_form(bench):
    engine = bench.engine(MIXED)
    nulls = dict.fromkeys(GIVEN) | {"x": math.nan}
    result = engine.get(nulls, at=second(0))
    assert result.to_dict() == result.to_arrow().to_pylist()[0] == dict.fromkeys(MIXED) | {"d": second(0)}
    assert result.ready.all()
    assert np.isnan(engine.get(nulls, features=NUMBERS).to_numpy()).tolist() == [[True, True, True, False, True]]


def test_the_dense_form_of_a_batch_has_a_list_for_each_type():
    result = run_batch(plan_of(MIXED).select(), [GIVEN, dict.fromkeys(GIVEN) | {"n": 5}], [1_500_000, 0], reader=None)
    dense = result.to_dense()
    dense.validate(full=True)
    assert dense.to_pydict() == {
        "int": [[2**53 + 1, 2**53], [5, 4]],
        "float": [[0.5], [None]],
        "bool": [[True], [None]],
        "str": [["é"], [None]],
        "datetime": [[second(1.5)], [second(0)]],
    }


def test_at_defaults_to_now(bench):
    engine = bench.engine({"now": fm.now()})
    before, result, after = datetime.now(UTC), engine.get({}), datetime.now(UTC)
    assert before <= result.at == result.to_dict()["now"] <= after


def test_a_result_owns_its_memory(bench):
    engine = bench.engine(MIXED | {"g": request.user})
    result, numbers = (engine.get(GIVEN, at=second(1.5), features=names) for names in (None, NUMBERS))
    table, dense, matrix = result.to_arrow(), result.to_dense(), numbers.to_numpy()
    dense_before, matrix_before = dense.to_pydict(), matrix.tolist()
    for word in ("other", "long" * 1000):
        for names in (None, NUMBERS):
            engine.get({"user": 1, "x": None, "flag": False, "word": word}, features=names)
    assert result.to_dict() == table.to_pylist()[0] == VALUES | {"g": None}
    assert (dense.to_pydict(), matrix.tolist()) == (dense_before, matrix_before)
    assert result.errors == {"g": 'the request has no int field "user"'}
    matrix[:] = 0
    assert numbers.to_numpy().tolist() == matrix_before


@pytest.mark.parametrize("block_sizes", [(7, 7), (7, 40), (2048, 65536)])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_one_row_of_floats_has_each_feature_in_its_place(bench, monkeypatch, block_sizes, is_shuffled):
    for name, size in zip(("_SMALL_BLOCK", "_LARGE_BLOCK"), block_sizes, strict=True):
        monkeypatch.setattr(f"fulmen.planner.outputs.{name}", size)
    features, expected = {}, {}
    for n in range(30):
        features |= {f"int_{n}": request.n + n, f"float_{n}": request.x / n, f"same_{n}": request.n + 1}
        expected |= {f"int_{n}": 5 + n, f"float_{n}": 1.5 / n if n else math.nan, f"same_{n}": 6}
    names = random.Random(0).sample(sorted(features), len(features)) if is_shuffled else sorted(features)
    matrix = bench.engine(features).get({"n": 5, "x": 1.5}, features=names).to_numpy()
    np.testing.assert_array_equal(matrix, [[expected[name] for name in names]])
