"""A request that is played from a tape has to get exactly what the steps give it in Python."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from itertools import product

import numpy as np
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.planner import buffer, program
from fulmen.planner.buffer import Budget, OverBudgetError, limited_to
from fulmen.planner.scan.step import Scan
from fulmen.planner.steps import Apply
from fulmen.planner.tables import TableRead
from fulmen.platform.online import index
from tests.support.harness import FAILED, Workbench, exactly, outcomes, second

request = fm.request({"user": str, "word": str, "limit": int})
candidate = fm.candidate({"item": int})
#: The number of each user's events, one a second.
SIZES = {"none": 0, "few": 5, "some": 1500, "many": 6000}


class Shop:
    def __init__(self, path):
        self.bench = bench = Workbench(path)
        events = bench.declare(fm.events, "events", {"user": str, "item": int, "word": str}, "ts", ["user", "item"])
        users = bench.declare(fm.table, "users", {"user": str, "favourite": int, "town": str}, "user")
        seconds = np.concatenate([np.arange(size) for size in SIZES.values()])
        columns = {"user": np.repeat(list(SIZES), list(SIZES.values())), "item": seconds % 7}
        times = pa.array(seconds * 10**6, pa.timestamp("us", "UTC"))
        bench.ingest("events", pa.table({**columns, "word": [f"word {n % 500}" for n in seconds], "ts": times}))
        bench.ingest("users", pa.table({"user": ["few", "some"], "favourite": [3, 4], "town": ["Oslo", None]}))
        # Every fifth event is a later version of the one before it, and all are known up to 90 seconds late.
        changing = {"id": int, "user": str, "item": int, "word": str}
        options = {"id": "id", "updated_at": "changed", "available_at": "known"}
        versions = bench.declare(fm.events, "versions", changing, "ts", ["user"], **options)
        ids, delays = np.arange(len(seconds)) - (seconds % 5 == 4), seconds % 4 * 30
        late = {"id": ids, "changed": times, "known": pa.array((seconds + delays) * 10**6, times.type)}
        words = [f"word {n % 50}" for n in seconds]
        bench.ingest("versions", pa.table({**columns, **late, "word": words, "ts": times}))
        own, user = events.lookup(user=request.user), users.lookup(user=request.user)
        changed = versions.lookup(user=request.user).within("10m")
        self.native = {
            "count": own.within("1h").count(),
            "mean": own.within("10m").where(events.item > 2).mean("item") * 2,
            "words": own.n_unique("word"),
            "last": own.last("word"),
            "matching": own.where(word=request.word).count(),
            "above": own.where(events.item * 2 > request.limit).sum("item"),
            "town": user.town,
            "changed": changed.where(versions.item * 2 > request.limit).sum("item"),
            "changed_words": changed.n_unique("word"),
            "changed_matching": changed.where(word=request.word).count(),
            "of_favourite": events.lookup(item=user.favourite).within("1m").count(),
        }
        self.others = {
            "overflowing": own.where(events.item * 2**62 > request.limit).count(),
            "by_position": own.tail(3).sum("item"),
            "of_item": events.lookup(item=candidate.item).within("1m").count() + own.count(),
            "item_and_limit": candidate.item + request.limit,
        }


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("tape"))


@contextmanager
def taped(is_on):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "RUNS_BEFORE_TAPE", 0 if is_on else float("inf"))
        yield


def both_ways(engine, *arguments, **options):
    answers = []
    for is_on in (True, False):
        with taped(is_on):
            result = engine.get(*arguments, **options)
        answers.append((exactly(outcomes(result)), result.errors, result.watermarks))
    assert answers[0] == answers[1]
    return outcomes(result)


@pytest.mark.parametrize("long_history_chunks", [1, 24])
@pytest.mark.parametrize("with_others", [False, True])
def test_a_tape_gives_what_the_steps_give(shop, monkeypatch, with_others, long_history_chunks):
    monkeypatch.setattr(index, "LONG_HISTORY_CHUNKS", long_history_chunks)
    engine = shop.bench.engine(shop.native | (shop.others if with_others else {}))
    candidates = [{"item": 1}, {"item": None}, {"item": 2}] if with_others else None
    for user, at, is_new in product([*SIZES, None], [3, 1200, 9000], [True, False]):
        if is_new:
            # Every array of a new buffer is too small.
            buffer._idle.clear()
        (row, *_) = both_ways(engine, {"user": user, "word": "word 2", "limit": 5}, candidates, at=second(at))
        seen = np.arange(min(at, SIZES.get(user, 0)))
        if user:
            assert (row["count"], row["words"]) == ((seen >= at - 3600).sum(), min(len(seen), 500))
    (row, *_) = both_ways(engine, {"user": "some"}, candidates, at=second(9000))
    assert (row["matching"], row["above"], row["last"]) == (FAILED, FAILED, "word 499")


def test_threads_share_a_tape_from_its_recording_on(shop, monkeypatch):
    monkeypatch.setattr(buffer, "_MAX_IDLE", 2)
    features = shop.native | shop.others
    cases = list(product([*SIZES, None], ["word 2", "x" * 5000], [3, 1200, 9000]))

    def ask(engine, case):
        user, word, at = case
        result = engine.get({"user": user, "word": word, "limit": at % 7}, [{"item": at % 5}], at=second(at))
        return exactly(outcomes(result)), result.errors

    with taped(False):
        expected = list(map(partial(ask, shop.bench.engine(features)), cases))
    with taped(True), ThreadPoolExecutor(8) as threads:
        assert list(threads.map(partial(ask, shop.bench.engine(features)), cases * 8)) == expected * 8


def test_fields_give_the_keys_that_an_ingest_gave(tmp_path):
    types = {"text": str, "number": int, "flag": bool, "time": datetime, "real": float}
    rows = [("", -(2**63), False, second(-1.5), -0.0), ("é" * 300, 2**63 - 1, True, second(7), 1.5)]
    bench, fields, keys = Workbench(tmp_path), fm.request(types), [*((name,) for name in types), tuple(types)[:4]]
    events = bench.declare(fm.events, "events", types, "ts", keys, with_all=True)
    rows = [dict(zip(types, row, strict=True)) for row in rows]
    bench.ingest("events", pa.Table.from_pylist([row | {"ts": second(0)} for row in rows]))
    counts = {"_".join(key): events.lookup(**{name: fields[name] for name in key}).count() for key in keys}
    engine = bench.engine(counts | {"all": events.all().count(), "echo": fields.text})
    for row, names in product(rows, [["text"], ["text*", "number", "flag", "time", "all", "echo"], None]):
        (served,) = both_ways(engine, row, at=second(1), features=names)
        assert served == {name: {"all": 2, "echo": row["text"]}.get(name, 1) for name in served}


def test_a_usual_request_runs_no_step_in_python(shop, monkeypatch):
    engine, fields = shop.bench.engine(shop.native), {"user": "some", "word": "word 2", "limit": 5}
    expected = both_ways(engine, fields, at=second(9000))
    for step in (Scan, TableRead, Apply):
        monkeypatch.delattr(step, "run")
    with taped(True), limited_to(Budget(10**9, 10**9)):
        assert outcomes(engine.get(fields, at=second(9000))) == expected


@pytest.mark.parametrize("user", ["few", "some", "many"])
def test_a_tape_is_stopped_by_the_same_budget(shop, user):
    engine, fields = shop.bench.engine(shop.native), {"user": user, "word": "word 2", "limit": 5}
    both_ways(engine, fields, at=second(9000))

    def work_when_stopped(is_on):
        """Raises the budget to what each stopped run had counted, until the request gets through."""
        counted = [0]
        while True:
            engine.get(fields, at=second(9000))
            try:
                with taped(is_on), limited_to(Budget(counted[-1], 10**9)):
                    engine.get(fields, at=second(9000))
                return counted
            except OverBudgetError as error:
                counted.append(error.work)

    assert work_when_stopped(True) == work_when_stopped(False) != [0]
