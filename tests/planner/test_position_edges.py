"""Windows by position beside SQL's, on huge keys, among purged rows and failures, and their errors."""

from datetime import UTC, datetime, timedelta

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.errors import DefinitionError
from fulmen.planner.buffer import Budget, OverBudgetError, limited_to
from fulmen.planner.explain import explain_feature
from fulmen.planner.spelling import spell
from tests.support.harness import FAILED, Workbench, outcomes, plan_of, second

EVENTS = 100_000
COLUMNS = {"user": int, "n": int}
request = fm.request({"user": int, "length": int, "start": datetime})


def times(seconds):
    return pa.array(np.asarray(seconds, np.int64) * 10**6, pa.timestamp("us", "UTC"))


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    """User 1 has an event a second, whose `n` is its second, but for a pause of ten seconds in every hundred."""
    bench = Workbench(tmp_path_factory.mktemp("huge"))
    bench.events = bench.declare(fm.events, "events", COLUMNS, "ts", ["user"])
    bench.seconds = np.array([n for n in range(EVENTS) if n % 100 >= 10])
    bench.ingest("events", pa.table({"user": [1] * len(bench.seconds), "n": bench.seconds, "ts": times(bench.seconds)}))
    bench.mine = bench.events.lookup(user=request.user)
    return bench


def served(bench, features, at, change=lambda history: history, **fields):
    """The values, and how many chunks were read for them. `change` alters what the store answers."""
    program, read = plan_of(features).select(), []

    class Recording:
        def read(self, fetches):
            (history,) = reader.read(fetches)
            read.extend(history.chunks.addresses)
            outlines = {
                key: own._replace(read=lambda positions, own=own: read.extend(positions) or own.read(positions))
                for key, own in history.outlines.items()
            }
            return [change(history._replace(outlines=outlines))]

    given = {"user": 1} | fields
    with bench.store.snapshot() as reader:
        result = program.run_one({field: given[field.name] for field in program.fields}, at * 10**6, Recording())
    found = result.to_arrow().to_pylist()[0]
    return {
        name: found[name] if ready else FAILED for name, ready in zip(program.names, result.ready[0], strict=True)
    }, len(read)


def test_row_windows_agree_with_sql(tmp_path):
    random, bench = np.random.default_rng(1), Workbench(tmp_path)
    events = bench.declare(fm.events, "events", COLUMNS, "ts", ["user"])
    values = pa.array(random.integers(0, 100, 3000), mask=random.random(3000) < 0.1)
    rows = pa.table({"user": random.integers(0, 5, 3000), "n": values, "ts": times(random.integers(0, 900, 3000))})
    bench.ingest("events", rows)
    numbered = rows.append_column("number", pa.array(range(len(rows))))
    # A request just after some events stands where the last of them does.
    expected = (
        duckdb.connect()
        .sql(
            """
        WITH lagged AS (
            SELECT *, n - lag(n) OVER byUser AS step, epoch(ts) - lag(epoch(ts)) OVER byUser AS pause FROM numbered
            WINDOW byUser AS (PARTITION BY "user" ORDER BY ts, number)
        ), sessions AS (
            SELECT *, count(*) FILTER (pause > 3) OVER (PARTITION BY "user" ORDER BY ts, number) AS session FROM lagged
        )
        SELECT "user", epoch_us(ts) + 1 AS micros, step, coalesce(sum(n) OVER five, 0)::BIGINT AS total,
            count(*) FILTER (n > 50) OVER five AS large, max(pause) OVER five AS longest_pause,
            count(*) OVER (PARTITION BY "user", session ORDER BY ts, number) AS in_session
        FROM sessions
        WINDOW five AS (PARTITION BY "user" ORDER BY ts, number ROWS 4 PRECEDING)
        QUALIFY number = max(number) OVER (PARTITION BY "user", ts)
        """
        )
        .to_arrow_table()
    )
    assert len(numbered) > len(expected) > 2000

    mine = events.lookup(user=request.user)
    features = {
        "step": mine.last(events.n - mine.previous("n")),
        "total": mine.tail(5).sum("n"),
        "large": mine.tail(5).where(events.n > 50).count(),
        "longest_pause": mine.tail(5).max(events.ts - mine.previous("ts")),
        "in_session": mine.session("3s").count(),
    }
    asked = pa.table({"user": expected["user"], "at": expected["micros"].cast(pa.timestamp("us", "UTC"))})
    found = bench.backfill(plan_of(features).select(), asked)
    assert found.select(list(features)).to_pylist() == expected.select(list(features)).to_pylist()


@pytest.mark.parametrize("at", [50_050, EVENTS])
def test_a_huge_key_is_read_only_as_far_as_needed(huge, at):
    mine, before = huge.mine, huge.seconds[huge.seconds < at]
    features = {
        "tail": mine.tail(50).sum("n"),
        "session": mine.session("5s").first("n"),
        "step": mine.last(huge.events.n - mine.previous("n")),
    }
    values, chunks = served(huge, features, at)
    assert values == {"tail": before[-50:].sum(), "session": (at - 1) // 100 * 100 + 10, "step": 1}
    assert chunks <= 2

    values, chunks = served(huge, {"rare": mine.where(huge.events.n % 1000 == 550).tail(3).last_n("n", 5)}, at)
    assert values == {"rare": before[before % 1000 == 550][:-4:-1].tolist()}
    assert chunks < 25


def test_since_is_served_from_tiles(huge):
    features = {"sum": huge.mine.since(request.start).sum("n")}
    cold, warm = (served(huge, features, EVENTS, start=start * 10**6) for start in (20_015, 20_016))
    assert [cold[0]["sum"], warm[0]["sum"]] == [huge.seconds[huge.seconds >= start].sum() for start in (20_015, 20_016)]
    assert warm[1] <= 3 < cold[1]


def test_only_what_reaches_purged_rows_is_not_ready(huge):
    mine, step = huge.mine, huge.events.n - huge.mine.previous("n")
    # From the purge on there are 90 events, after a pause.
    ready = {
        "tail": (mine.tail(90).count(), 90),
        "recent_tail": (mine.tail(500).within("95s").count(), 90),
        "session": (mine.session("5s").count(), 90),
        "since": (mine.since(second(EVENTS - 100)).count(), 90),
        "previous": (mine.tail(89).sum(step), 89),
    }
    reaching = {
        "longer_tail": mine.tail(91).count(),
        "rare_tail": mine.where(n=10).tail(1).count(),
        "longer_session": mine.session("20s").count(),
        "earlier_since": mine.since(second(EVENTS - 101)).count(),
        "earlier_previous": mine.tail(90).sum(step),
    }
    features = {name: feature for name, (feature, _) in ready.items()} | reaching

    def purged(history):
        return history._replace(purged_before=(EVENTS - 100) * 10**6)

    expected = {name: value for name, (_, value) in ready.items()} | dict.fromkeys(reaching, FAILED)
    assert served(huge, features, EVENTS, purged)[0] == expected


def test_retention_bounds_every_window_by_position(tmp_path):
    bench = Workbench(tmp_path)
    events = bench.declare(fm.events, "events", COLUMNS, "ts", ["user"], retention="1000w")
    now = datetime.now(UTC).timestamp()
    bench.ingest("events", pa.table({"user": [1] * 3, "n": [1, 2, 4], "ts": times([now - 100, now - 50, now - 10])}))
    mine = events.lookup(user=request.user)
    features = {"tail": mine.tail(5).sum("n"), "previous": mine.last_n(mine.previous("n"), 5)}
    later = second(now - 70) + timedelta(weeks=1000)
    assert bench.values(features, {"user": 1}, later) == {"tail": 6, "previous": [2, None]}
    with pytest.raises(DefinitionError, match="keeps its rows for only"):
        mine.within("1001w").tail(5).count()


def test_a_failure_counts_only_where_it_could_change_the_value(huge):
    mine, n = huge.mine, huge.events.n
    # Overflows for the tenth event from the end alone.
    risky = (n == EVENTS - 10).cast(int) * 2**62 * 2
    features = {
        "short": mine.where(risky == 0).tail(9).count(),
        "long": mine.where(risky == 0).tail(10).count(),
        "dropped_later": mine.where(risky == 0).tail(10).where(n % 2 == 1).count(),
        "out_of_the_window": mine.where(risky == 0).tail(10).within("9s").count(),
        "out_of_the_next_tail": mine.where(risky == 0).tail(10).tail(3).count(),
        "before": mine.tail(8).sum(mine.previous(risky)),
        "just_before": mine.tail(9).sum(mine.previous(risky)),
        "matched": mine.tail(9).where(risky == request.user - 1).count(),
        "failed_match": mine.tail(10).where(risky == request.user).count(),
        "no_length": mine.tail(request.length).count(),
        "branch_not_taken": mine.tail(3).sum(fm.when(n > 0).then(1).otherwise(request.length)),
    }
    failed = dict.fromkeys(["long", "dropped_later", "just_before", "failed_match", "no_length"], FAILED)
    ready = {"short": 9, "out_of_the_window": 9, "out_of_the_next_tail": 3, "before": 0, "matched": 9}
    assert huge.values(features, {"user": 1}, second(EVENTS)) == failed | ready | {"branch_not_taken": 3}


def test_a_request_is_charged_for_the_events_that_it_reads(huge):
    engine = huge.engine({"count": huge.mine.tail(request.length).count()})
    with limited_to(Budget(work=20_000, answer_bytes=2**20)):
        assert outcomes(engine.get({"user": 1, "length": 50}, at=second(EVENTS))) == [{"count": 50}]
        with pytest.raises(OverBudgetError):
            engine.get({"user": 1, "length": EVENTS}, at=second(EVENTS))


def test_a_backfill_divides_a_huge_key_by_time(huge):
    mine, at = huge.mine, np.arange(0, EVENTS, 7)
    features = {
        "tail": mine.tail(50).sum("n"),
        "session": mine.session("5s").count(),
        "since": mine.since(fm.now().dt.floor("1h")).count(),
        "pause": mine.tail(1).max(huge.events.ts - mine.previous("ts")),
    }
    found = huge.backfill(plan_of(features).select(), pa.table({"user": [1] * len(at), "at": times(at)}), megabytes=4)
    ends, totals = huge.seconds.searchsorted(at), np.cumsum([0, *huge.seconds])
    assert found["tail"].to_pylist() == (totals[ends] - totals[np.maximum(0, ends - 50)]).tolist()
    assert found["since"].to_pylist() == (ends - huge.seconds.searchsorted(at // 3600 * 3600)).tolist()
    sessions = np.where(at % 100 > 10, at % 100 - 10, np.where(at % 100 <= 4, 90, 0))
    assert found["session"].to_pylist()[1:] == sessions[1:].tolist()
    assert found["pause"].to_pylist()[2:] == np.where(at % 100 == 11, 11, 1)[2:].tolist()


def test_a_backfill_of_a_busy_key_that_changes_agrees_with_serving(tmp_path):
    random, bench, count = np.random.default_rng(1), Workbench(tmp_path), 40_000
    events = bench.declare(fm.events, "events", COLUMNS | {"id": int}, "ts", ["user"], id="id", updated_at="changed")
    ids = np.concatenate([np.arange(count), random.choice(count, count // 5)])
    delays = np.where(np.arange(len(ids)) < count, 0, random.integers(1, count, len(ids)))
    values = {"id": ids, "user": [1] * len(ids), "n": random.integers(0, 10**6, len(ids))}
    bench.ingest("events", pa.table(values | {"ts": times(ids), "changed": times(ids + delays)}))
    mine = events.lookup(user=request.user)
    features = {}
    for name, own in {"all": mine, "window": mine.within("9000s", offset="7s"), "tail": mine.tail(5000)}.items():
        features |= {f"{name}_sum": own.sum("n"), f"{name}_first": own.first("n"), f"{name}_count": own.count()}
        features |= {f"{name}_decayed": own.decayed_sum("n", "1h")}
    engine, at = bench.engine(features), np.arange(0, 2 * count, 40)
    found = bench.backfill(engine.plan.select(), pa.table({"user": [1] * len(at), "at": times(at)}))
    for row in found.to_pylist()[::53]:
        for name, value in engine.get({"user": 1}, at=row["at"]).to_dict().items():
            assert row[name] == (pytest.approx(value, rel=1e-12) if isinstance(value, float) else value), name


def test_they_are_spelled_as_written_and_share_their_work(huge):
    stream = huge.mine.session("30m").where(n=1).tail(5).since(request.start)
    assert spell(stream.sum(huge.mine.previous("n"))._node) == (
        'events.lookup(user=request.user).session("30m").where(events.n == 1).tail(5).since(request.start)'
        '.sum(events.lookup(user=request.user).previous("n"))'
    )
    plan = plan_of({f"list_{n}": huge.mine.tail(200).last_n(huge.events.n + n, 200) for n in range(4)})
    assert [label for own, _ in plan.select().steps for label, _ in own.describe()].count("events: tail") == 1
    assert explain_feature(plan, "list_0")["must_scan"] == []


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda mine, events: mine.tail(0), "whole number from 1 up"),
        (lambda mine, events: mine.tail(request.start), "takes a whole number of events, not datetime"),
        (lambda mine, events: mine.tail(events.n), "one value for the request"),
        (lambda mine, events: mine.session(30), "the gap is 30"),
        (lambda mine, events: mine.since(request.length), "takes a datetime, not int"),
        (lambda mine, events: mine.after("1h").tail(5), "does not go with after"),
        (lambda mine, events: mine.session("1h").where(n=1).after("1h"), "does not go with after"),
        (lambda mine, events: mine.after("1h").sum(mine.previous("n")), "does not go with after"),
        (lambda mine, events: mine.after("1h").where(mine.previous("n") > 0).count(), "does not go with after"),
        (lambda mine, events: events.all().sum(mine.previous("n")), "same lookup of events"),
    ],
)
def test_a_wrong_use_is_named(huge, write, message):
    with pytest.raises(DefinitionError, match=message):
        write(huge.mine, huge.events)
