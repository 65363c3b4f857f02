"""Keys with so many chunks that they are served from cached tiles."""

import tracemalloc
from datetime import datetime, timedelta
from itertools import cycle

import numpy as np
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.operators.types import INT_MIN
from fulmen.planner.explain import explain_feature
from fulmen.planner.scan.tiles import TileBuilder
from fulmen.platform.online.lmdb import LmdbStore
from tests.support.harness import FAILED, Workbench, outcomes, plan_of, run_batch, second

EVENTS = 100_000
WINDOWS = [1, 1023, 1024, 1025, 50_000, 99_999]
request = fm.request({"ad": int})
candidate = fm.candidate({"other": int})


def rows(seconds, values, ad=1):
    times = pa.array(np.asarray(seconds, np.int64) * 10**6, pa.timestamp("us", "UTC"))
    return pa.table({"ad": np.full(len(times), ad), "n": values, "word": [f"w{n}" for n in values], "ts": times})


class Hot:
    """One event a second, whose `n` is its second."""

    def __init__(self, path, **store_options):
        self.bench = bench = Workbench(path)
        bench.store = LmdbStore(path / "online", **store_options)
        self.events = bench.declare(fm.events, "events", {"ad": int, "n": int, "word": str}, "ts", ["ad"])
        bench.ingest("events", rows(range(EVENTS), np.arange(EVENTS)))
        self.history = self.events.lookup(ad=request.ad)
        self.engine = bench.engine(
            {
                f"{name}_{window}": aggregate(self.history.within(timedelta(seconds=window)))
                for window in WINDOWS
                for name, aggregate in {
                    "count": lambda rows: rows.count(),
                    "sum": lambda rows: rows.sum("n"),
                    "first": lambda rows: rows.first("word"),
                    "var": lambda rows: rows.var("n"),
                }.items()
            }
        )

    def check(self, at):
        served = self.engine.get({"ad": 1}, at=second(at)).to_dict()
        for window in WINDOWS:
            inside = np.arange(max(0, at - window), min(at, EVENTS))
            assert served[f"count_{window}"] == len(inside)
            assert served[f"sum_{window}"] == inside.sum()
            assert served[f"first_{window}"] == (f"w{inside[0]}" if len(inside) else None)
            assert served[f"var_{window}"] == (
                pytest.approx(inside.var(ddof=1), rel=1e-12) if len(inside) > 1 else None
            )


@pytest.fixture(scope="module")
def hot(tmp_path_factory):
    return Hot(tmp_path_factory.mktemp("hot"))


@pytest.mark.parametrize("at", [0, 1, 30_720, 30_721, 51_200, 77_777, EVENTS - 1, EVENTS, EVENTS + 1024, 3 * EVENTS])
def test_window_edges_are_exact_cold_and_warm(hot, at):
    hot.check(at)
    hot.check(at)


def chunks_read(hot, engine, at):
    """The chunks' IDs decide how they are grouped into tiles, and a store numbers them from a random start.

    Here they count from 1, so that every run reads the same chunks. Only this function warms the cache for those IDs.
    """
    read = []

    class Recording:
        def read(self, fetches):
            (history,) = reader.read(fetches)
            (outline,) = history.outlines.values()
            recorded = outline._replace(
                ids=outline.ids - outline.ids[0] + 1,
                read=lambda positions: read.extend(positions) or outline.read(positions),
            )
            return [history._replace(outlines={0: recorded})]

    program = engine.plan.select()
    with hot.bench.store.snapshot() as reader:
        program.run_one({program.fields[0]: 1}, at * 10**6, Recording())
    return len(read)


def test_a_warm_request_reads_only_the_chunks_at_its_edges(hot):
    engine = hot.bench.engine({"mean": hot.history.within(timedelta(seconds=90_000)).mean("n")})
    assert chunks_read(hot, engine, 95_000) > 80
    assert chunks_read(hot, engine, 95_001) == 2


def test_another_program_builds_only_the_tiles_that_none_has_cached(tmp_path, monkeypatch):
    hot, built = Hot(tmp_path), []
    odd, build = hot.history.where(hot.events.n % 2 == 1), TileBuilder.build

    def recording(builder, buffer, chunks, watermark, parts, at):
        if parts[0].since == INT_MIN:
            built.append(len(builder.layout.names))
        return build(builder, buffer, chunks, watermark, parts, at)

    def tiles_built(*names):
        """How many tiles it has built of each run of whole chunks, having checked the values."""
        built.clear()
        engine = hot.bench.engine({name: features[name][0] for name in names})
        for at in (EVENTS, EVENTS + 1):
            assert engine.get({"ad": 1}, at=second(at)).to_dict() == {name: features[name][1] for name in names}
        return set(built)

    monkeypatch.setattr(TileBuilder, "build", recording)
    features = {
        "sum": (hot.history.sum("n"), sum(range(EVENTS))),
        "first": (hot.history.first("word"), "w0"),
        "odd_sum": (odd.sum("n"), sum(range(1, EVENTS, 2))),
        "odd_first": (odd.first("word"), "w1"),
        "odd_last": (odd.last_n("word", 2), ["w99999", "w99997"]),
        "odd_sum_of_a_year": (odd.within("365d").sum("n"), sum(range(1, EVENTS, 2))),
    }
    assert tiles_built("sum", "first") == {2}
    assert tiles_built("sum", "first", "odd_first") == {1}
    assert tiles_built("odd_sum", "odd_last") == {2}
    assert tiles_built("first") == tiles_built("odd_sum_of_a_year") == tiles_built(*features) == set()


def test_a_borrowed_tile_holds_only_while_the_same_rows_are_available(tmp_path):
    bench, seconds = Workbench(tmp_path), np.arange(40_000)
    columns = {"ad": int, "n": int, "word": str, "known": datetime}
    events = bench.declare(fm.events, "events", columns, "ts", ["ad"], available_at="known")
    known = np.where(seconds % 5000 == 0, seconds + 50_000, seconds)
    bench.ingest("events", rows(seconds, seconds).append_column("known", rows(known, known)["ts"]))
    own = events.lookup(ad=request.ad)
    engine = bench.engine({"count": own.count(), "sum": own.sum("n"), "first": own.first("word")})
    selections = cycle([["count"], ["sum", "count"], ["first"], None, ["sum"]])
    for at in (45_000, 45_001, 62_000, 62_001, 62_002, 45_002, 99_000, 62_003, 99_001, 45_003, 70_000, 99_002):
        seen = seconds[known < at]
        expected = {"count": len(seen), "sum": seen.sum(), "first": f"w{seen[0]}"}
        served = engine.get({"ad": 1}, at=second(at), features=next(selections)).to_dict()
        assert served == {name: expected[name] for name in served}
    assert len(bench.store.cache.layouts()) >= 5


def test_a_late_row_in_an_old_chunk_counts_at_once(tmp_path):
    hot = Hot(tmp_path)
    hot.check(EVENTS)
    assert chunks_read(hot, hot.engine, EVENTS) > 80
    hot.bench.ingest("events", rows([60_000], [1_000_000]))
    assert chunks_read(hot, hot.engine, EVENTS) < 20
    served = hot.engine.get({"ad": 1}, at=second(EVENTS)).to_dict()
    assert (served["count_50000"], served["sum_50000"]) == (50_001, sum(range(50_000, EVENTS)) + 1_000_000)
    assert served["count_1025"] == 1025


def test_appending_rewrites_no_old_chunk(tmp_path):
    hot = Hot(tmp_path)
    hot.check(EVENTS)
    assert chunks_read(hot, hot.engine, EVENTS) > 80
    hot.bench.ingest("events", rows(range(EVENTS, EVENTS + 2000), np.zeros(2000, np.int64)))
    assert chunks_read(hot, hot.engine, EVENTS) < 10


@pytest.mark.parametrize("cap", [0, 10_000])
def test_the_cache_keeps_under_its_cap_and_the_values_hold(tmp_path, cap):
    hot = Hot(tmp_path, cache_bytes=cap)
    for at in (EVENTS, 80_000, EVENTS):
        hot.check(at)
        assert cap // 2 <= hot.bench.store.cache.nbytes <= cap


def test_an_exact_aggregate_scans_beside_tiled_ones_and_says_so(hot):
    features = {"count": hot.history.count(), "distinct": hot.history.within("2000s").n_unique("word")}
    assert hot.bench.values(features, {"ad": 1}, second(90_000)) == {"count": 90_000, "distinct": 2000}
    plan = plan_of(features | {"above": hot.history.where(hot.events.n > request.ad).count()})
    assert explain_feature(plan, "count")["must_scan"] == []
    assert "n_unique() is exact" in explain_feature(plan, "distinct")["must_scan"][0]
    assert "depend on the request" in explain_feature(plan, "above")["must_scan"][0]


def test_a_failure_deep_in_the_history_counts_only_in_its_windows(hot):
    # Overflows for n = 40,000 alone.
    risky = (hot.events.n == 40_000).cast(int) * 2**62 * 2
    features = {
        f"{name}_{window}": aggregate(hot.history.within(window))
        for window in ("59999s", "70000s")
        for name, aggregate in {
            "sum": lambda own: own.sum(risky),
            "count": lambda own: own.where(risky == 0).count(),
        }.items()
    }
    expected = {"sum_59999s": 0, "count_59999s": 59_999, "sum_70000s": FAILED, "count_70000s": FAILED}
    for _ in range(2):
        assert hot.bench.values(features, {"ad": 1}, second(EVENTS)) == expected


def test_long_and_short_histories_among_the_candidates(tmp_path):
    hot = Hot(tmp_path)
    hot.bench.ingest("events", rows([5, 6], [10, 20], ad=2))
    engine = hot.bench.engine({"sum": hot.events.lookup(ad=candidate.other).sum("n")})
    result = engine.get({}, [{"other": ad} for ad in (2, 1, None, 3, 1)], at=second(EVENTS))
    assert [row["sum"] for row in outcomes(result)] == [30, sum(range(EVENTS)), 0, 0, sum(range(EVENTS))]


def test_a_backfill_of_many_long_windows_agrees_with_serving(hot):
    risky = (hot.events.n == 40_000).cast(int) * 2**62 * 2
    odd = hot.history.where(hot.events.n % 2 == 1)
    engine = hot.bench.engine(
        {
            f"{name}_{number}": aggregate(own)
            for number, own in enumerate([odd, odd.within("4097s"), odd.within("20000s", offset="17s"), hot.history])
            for name, aggregate in {
                "sum": lambda own: own.sum("n"),
                "min": lambda own: own.min("n"),
                "std": lambda own: own.std("n"),
                "decayed": lambda own: own.decayed_sum("n", "1h"),
                "risky": lambda own: own.sum(risky),
            }.items()
        }
    )
    program, times = engine.plan.select(), [second(at) for at in (0, 16, 256, 65_536, *range(1, 110_000, 997))]
    backfilled = outcomes(run_batch(program, [{"ad": 1}] * len(times), times, hot.bench.log_reader(program)))
    assert backfilled[-1]["sum_3"] == sum(range(EVENTS))
    for at, row in zip(times, backfilled, strict=True):
        for name, served in outcomes(engine.get({"ad": 1}, at=at))[0].items():
            assert row[name] == (pytest.approx(served, rel=1e-11) if isinstance(served, float) else served), (name, at)


def test_selections_share_their_working_memory(hot):
    engine = hot.bench.engine({f"distinct_{n}": hot.history.within(f"{90_000 + n}s").n_unique("n") for n in range(8)})
    tracemalloc.start()
    try:
        held = []
        for name in engine.plan.names:
            engine.get({"ad": 1}, at=second(EVENTS), features=[name])
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] - held[0] < 2**20
