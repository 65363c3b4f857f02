"""Windows by position and events that change, against a brute force, in serving and in backfills."""

import random
from datetime import datetime, timedelta

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.planner.scan import inputs, lookback, slides, step, visibility
from fulmen.platform.online import index
from tests.oracle.terms import kept_by
from tests.support.harness import Workbench, outcomes, run_batch, second

SECOND = 10**6
SPAN = 300
COLUMNS = {"id": int, "user": int, "kind": int, "n": int}
TIMES = ("ts", "changed", "seen", "start", "at")
request = fm.request({"user": int, "length": int, "start": datetime})
candidate = fm.candidate({"kind": int})


def table(rows):
    types = {name: pa.timestamp("us", "UTC") if name in TIMES else pa.int64() for name in rows[0]}
    return pa.Table.from_pylist(rows, pa.schema(types))


class Listed:
    """The brute force: a stream as a list of rows, with the methods that the features below use."""

    def __init__(self, rows, at, everything=None):
        self.rows, self.at, self.everything = rows, at, rows if everything is None else everything

    def keep(self, rows):
        return Listed(rows, self.at, self.everything)

    def where(self, test=None, kind=...):
        return self.keep(
            [row for row in self.rows if (test(row) if test else kind is not None and row["kind"] == kind)]
        )

    def within(self, window, offset=timedelta(0)):
        newest, oldest = (int(age.total_seconds()) * SECOND for age in (offset, offset + window))
        return self.keep([row for row in self.rows if newest < self.at - row["ts"] <= oldest])

    def tail(self, n):
        return self.keep(kept_by("tail", n, self.rows, self.at))

    def session(self, gap):
        return self.keep(kept_by("session", gap.total_seconds(), self.rows, self.at))

    def since(self, x):
        return self.keep(kept_by("since", x, self.rows, self.at))

    def previous(self, x):
        kept, latest, found = set(map(id, self.rows)), None, {}
        for row in self.everything:
            found[id(row)] = latest
            latest = self.keep([row]).values(x)[0] if id(row) in kept else latest
        return lambda row: found[id(row)]

    def values(self, x):
        return [row[x] if isinstance(x, str) else x(row) for row in self.rows]

    def count(self):
        return len(self.rows)

    def sum(self, x):
        return sum(filter(None, self.values(x)))

    def first(self, x):
        return next(iter(self.values(x)), None)

    def last(self, x):
        return next(reversed(self.values(x)), None)

    def last_n(self, x, n):
        return self.values(x)[::-1][:n]

    def max_by(self, x, by):
        rows = [row for row in reversed(self.rows) if row[by] is not None]
        return self.keep([max(rows, key=lambda row: row[by])]).last(x) if rows else None

    def n_unique(self, x):
        return len(set(self.values(x)) - {None})


def seconds(count):
    return timedelta(seconds=count)


def features_of(mine, length, start, kind, equals):
    streams = {
        "all": mine,
        "minute": mine.within(seconds(60)),
        "offset": mine.where(kind=1).within(seconds(100), seconds(20)),
        "matched": mine.where(kind=kind).within(seconds(150)),
        "tail": mine.tail(7),
        "tail_of_request": mine.tail(length),
        "tail_of_aggregate": mine.tail(mine.within(seconds(9)).count()),
        "filter_then_tail": mine.where(kind=3).tail(4),
        "tail_then_filter": mine.tail(20).where(kind=1),
        "match_then_tail": mine.where(kind=kind).tail(3),
        "tail_then_match": mine.tail(15).where(kind=kind),
        "match_between_tails": mine.tail(30).where(kind=kind).tail(2),
        "offset_then_tail": mine.within(seconds(50), seconds(10)).tail(6),
        "tail_then_offset": mine.tail(25).within(seconds(50), seconds(5)),
        "session": mine.session(seconds(2)),
        "long_session": mine.where(kind=1).session(seconds(12)),
        "session_in_tail": mine.tail(9).session(seconds(3)),
        "since": mine.since(start),
        "since_then_offset": mine.where(kind=0).since(start).within(seconds(90), seconds(3)),
        "since_then_tail": mine.since(start).tail(30),
        "after_a_match": mine.within(seconds(40)).where(equals(mine.previous("kind"), kind)),
        "tail_of_repeats": mine.where(equals(mine.previous("kind"), 1)).tail(3),
    }
    found = {}
    for name, own in streams.items():
        found |= {f"{name}_count": own.count(), f"{name}_sum": own.sum("n"), f"{name}_first": own.first("n")}
        found |= {f"{name}_list": own.last_n("n", 5), f"{name}_best": own.max_by("n", "kind")}
        found |= {f"{name}_distinct": own.n_unique("n")}
    earlier = {
        "any": mine.previous("n"),
        "rare": mine.where(kind=3).previous("n"),
        "recent": mine.where(kind=1).within(seconds(45)).previous("n"),
        "second": mine.previous(mine.where(kind=0).previous("n")),
        "in_session": mine.session(seconds(4)).previous("n"),
        "offset": mine.within(seconds(50), seconds(10)).previous("n"),
    }
    for name, value in earlier.items():
        found |= {
            f"previous_{name}_sum": mine.within(seconds(70)).sum(value),
            f"previous_{name}_last": mine.last(value),
        }
        found |= {f"previous_{name}_list": mine.where(kind=1).tail(9).last_n(value, 4)}
    return found


def visible(rows, user, at, options):
    if "updated_at" in options:
        rows = {row["id"]: row for row in sorted(rows, key=lambda row: row["changed"]) if row["changed"] < at}.values()
    if "available_at" in options:
        rows = [row for row in rows if row["seen"] < at]
    return sorted(
        (row for row in rows if row["user"] == user and row["ts"] < at), key=lambda row: (row["ts"], row["order"])
    )


def random_rows(chance, options):
    rows = []
    for number in range(420):
        time = chance.randrange(SPAN) * SECOND
        changed = time + chance.choice([0, 0, 0, 5, 80]) * SECOND
        for _ in range(chance.choice([1, 1, 1, 2, 3]) if "updated_at" in options else 1):
            values = {"user": chance.choice([1, 1, 1, 1, 2]), "kind": chance.choice([0, 0, 0, 1, 1, 1, 1, 2, 2, None])}
            values["kind"] = 3 if chance.random() < 0.02 else values["kind"]
            known = {"changed": changed} if "updated_at" in options else {"seen": changed} if options else {}
            rows.append({"id": number, **values, "n": chance.choice([None, *range(50)]), "ts": time, **known})
            changed += chance.choice([1, 2, 10, 100]) * SECOND
    chance.shuffle(rows)
    return rows


@pytest.fixture
def small_limits(monkeypatch):
    """A few hundred events are then a long history, take many tries to read, and are worth sliding along."""
    for module, limits in {
        index: {"CHUNK_ROWS": 6, "TAIL_ROWS": 2, "LONG_HISTORY_CHUNKS": 1},
        inputs: {"_ROWS_FOR_PREVIOUS": 1, "_ROWS_FOR_SESSION": 1, "_ROWS_FOR_FILTER": 1, "_FILTER_RATIO": 1},
        lookback: {"_ROWS_IN_A_CHUNK": 4},
        step: {"EVENTS_WORTH_SLIDING": 50, "_MIN_EVENTS_IN_A_SLICE": 1, "_CELLS_IN_A_SLICE": 4000},
        visibility: {"_LISTED_AT_ONCE": 64},
        slides: {"_EVENTS_WORTH_A_WINDOW": 1},
    }.items():
        for name, value in limits.items():
            monkeypatch.setattr(module, name, value)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("options", [{}, {"available_at": "seen"}, {"id": "id", "updated_at": "changed"}], ids=str)
def test_every_window_agrees_with_the_brute_force(tmp_path, options):
    chance, bench = random.Random(len(options)), Workbench(tmp_path)
    events, rows = bench.declare(fm.events, "events", COLUMNS, "ts", ["user"], **options), random_rows(chance, options)
    bench.ingest("events", table(rows[:350]))
    bench.ingest("events", table(rows[350:]))
    rows = [row | {"order": order} for order, row in enumerate(rows)]
    mine = events.lookup(user=request.user)
    engine = bench.engine(features_of(mine, request.length, request.start, candidate.kind, lambda a, b: a == b))

    def expected(asked):
        def equals(value, wanted):
            return lambda row: wanted is not None and value(row) == wanted

        own = Listed(visible(rows, asked["user"], asked["at"], options), asked["at"])
        return features_of(own, asked["length"], asked["start"], asked["kind"], equals)

    requests = [
        {
            "user": chance.choice([1] * 12 + [2, 2, 3, None]),
            "length": chance.choice([None, -1, 0, 1, 12, 1000]),
            "start": chance.choice([None, chance.randrange(SPAN) * SECOND, 40 * SECOND, 40 * SECOND]),
            "kind": chance.choice([0, 1, 1, 3, None]),
            "at": chance.randrange(SPAN + 60) * SECOND + chance.choice([0, 0, 1]),
        }
        for _ in range(150)
    ]
    program, times = engine.plan.select(), [asked["at"] for asked in requests]
    backfilled = outcomes(run_batch(program, requests, times, bench.log_reader(program)))
    for asked, found in zip(requests, backfilled, strict=True):
        assert found == expected(asked), asked
    for asked in requests[:20]:
        start = None if asked["start"] is None else second(asked["start"] / SECOND)
        fields, kinds = {"user": asked["user"], "length": asked["length"], "start": start}, [0, 3, None, 1, 0]
        served = engine.get(fields, [{"kind": kind} for kind in kinds], at=second(asked["at"] / SECOND))
        assert outcomes(served) == [expected(asked | {"kind": kind}) for kind in kinds], asked

    # Alone, these need no rows but those at their edges.
    tiled = [
        name for name in program.names if name.startswith(("all_", "offset_", "since_")) and "distinct" not in name
    ]
    for asked in requests[:60]:
        start = None if asked["start"] is None else second(asked["start"] / SECOND)
        served = engine.get({"user": asked["user"], "start": start}, at=second(asked["at"] / SECOND), features=tiled)
        assert outcomes(served)[0].items() <= expected(asked).items(), asked
    assert bench.store.cache.nbytes
