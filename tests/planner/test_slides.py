"""Windows that slide by retraction have exactly the values that are served, which are those of a brute force."""

import random
from types import SimpleNamespace

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.planner.scan import slides, step
from tests.oracle import aggregates as oracle
from tests.oracle.values import FAILED, About
from tests.planner.test_positions import SECOND, Listed, seconds, visible
from tests.support.harness import Workbench, exactly, outcomes, run_batch, second

SPAN = 300
COLUMNS = {"id": int, "user": int, "kind": int, "n": int, "x": float, "word": str}
#: Doubling it overflows. Sums of the other two leave 64 bits and come back.
FAILING, LARGE = 2**62, (2**63 - 1, -(2**63))
request = fm.request({"user": int, "kind": int, "length": int})


class Counted(Listed):
    """The brute force, by the oracle's definitions."""

    def keep(self, rows):
        return Counted(rows, self.at)

    def __getattr__(self, name):
        meaning = {
            "top_k": oracle.top_k,
            "quantile": oracle.quantile,
            "approx_quantile": lambda q: oracle.quantile(q, oracle.to_seven_bits),
            "counts_by": lambda: oracle.skipping_nulls(oracle.counts_by),
            "entropy": lambda: oracle.skipping_nulls(oracle.entropy, fewest=1),
            "approx_n_unique": lambda: oracle.skipping_nulls(oracle.hyperloglog),
        }[name]
        return lambda x, *parameters: meaning(*parameters)(self.values(x))

    def sum_by(self, x, by):
        return oracle.by_group(is_mean=False)(list(zip(self.values(x), self.values(by), strict=True)))


def features_of(mine, asked, doubled):
    streams = {
        "all": mine,
        "short": mine.within(seconds(4)),
        "minute": mine.within(seconds(60)),
        "offset": mine.where(kind=1).within(seconds(100), seconds(20)),
        "matched": mine.where(kind=asked.kind).within(seconds(150)),
        "tail": mine.tail(asked.length),
    }
    found = {}
    for name, own in streams.items():
        values = {
            "distinct": own.n_unique("x"),
            "top": own.top_k("word", 3),
            "top_of_all": own.top_k("word", 1000),
            "counts": own.counts_by("word"),
            "entropy": own.entropy("word"),
            "sums": own.sum_by("n", "word"),
            "estimate": own.approx_n_unique("word"),
            "rounded": own.approx_quantile("x", 0.3),
            "failing": own.top_k(doubled, 2),
            **{f"quantile_{number}": own.quantile("x", q) for number, q in enumerate([0, 0.5, 0.9, 1])},
        }
        found |= {f"{name}_{aggregate}": value for aggregate, value in values.items()}
    return found


def random_rows(chance, options):
    rows = []
    for number in range(700):
        time = chance.randrange(SPAN) * SECOND
        changed = time + chance.choice([0, 0, 0, 5, 80]) * SECOND
        for _ in range(chance.choice([1, 1, 2, 3]) if "updated_at" in options else 1):
            row = {"id": number, "user": chance.choice([1, 1, 1, 1, 2]), "kind": chance.choice([0, 1, 1, 2, None])}
            row["n"] = chance.choice([FAILING, *LARGE] if chance.random() < 0.02 else [None, *range(-5, 9)])
            row["x"] = chance.choice([None, 0.0, -0.0, 1.5, 1e300, chance.gauss(0, 9), chance.gauss(0, 9), time / 7])
            row["word"] = chance.choice(
                [None, "", "é", f"w{int(chance.expovariate(0.2))}", f"w{chance.randrange(200)}"]
            )
            rows.append(row | {"ts": time} | {name: changed for name in options.values() if name != "id"})
            changed += chance.choice([1, 2, 10, 100]) * SECOND
    return rows


def doubled(row):
    return None if row["n"] is None else FAILED if abs(row["n"]) >= FAILING else 2 * row["n"]


@pytest.mark.parametrize("count", [15, 1500], ids=["sparse", "dense"])
def test_halves_give_the_values_of_a_walk_however_dense_the_requests(tmp_path, monkeypatch, count):
    chance, bench = random.Random(count), Workbench(tmp_path)
    events = bench.declare(fm.events, "events", COLUMNS, "ts", ["user"])
    table = pa.Table.from_pylist(random_rows(chance, {}))
    bench.ingest("events", table.drop_columns("ts").append_column("ts", table["ts"].cast(pa.timestamp("us", "UTC"))))
    features = {}
    for length in (2, 40, 5000):
        own = events.lookup(user=request.user).within(seconds(length), seconds(1))
        features |= {
            f"sum_{length}": own.sum("n"),
            f"max_{length}": own.max("x"),
            f"failing_{length}": own.sum(events.n * 2),
        }
    program = bench.engine(features).plan.select()
    requests = [{"user": chance.choice([1, 1, 2, None])} for _ in range(count)]
    times = [chance.randrange(SPAN + 90) * SECOND for _ in requests]

    walked = outcomes(run_batch(program, requests, times, bench.log_reader(program)))
    monkeypatch.setattr(step, "EVENTS_WORTH_SLIDING", 0)
    monkeypatch.setattr(slides.Slides, "_gains", lambda *_: True)
    assert outcomes(run_batch(program, requests, times, bench.log_reader(program))) == walked


@pytest.mark.parametrize("options", [{}, {"available_at": "seen"}, {"id": "id", "updated_at": "changed"}], ids=str)
def test_a_backfill_slides_to_the_values_that_are_served(tmp_path, monkeypatch, options):
    chance, bench, walked, compute = random.Random(len(options)), Workbench(tmp_path), [], slides.Slides.compute
    monkeypatch.setattr(step, "EVENTS_WORTH_SLIDING", 0)
    monkeypatch.setattr(slides.Slides, "_gains", lambda *_: True)
    monkeypatch.setattr(slides.Slides, "compute", lambda *given: walked.append(compute(*given)) or walked[-1])
    # A new pool is small, so the kernels have to stop for more room and go on.
    monkeypatch.setattr("fulmen.planner.buffer._idle", [])
    events, rows = bench.declare(fm.events, "events", COLUMNS, "ts", ["user"], **options), random_rows(chance, options)
    table = pa.Table.from_pylist(rows)
    for name in {"ts", "seen", "changed"} & set(table.column_names):
        table = table.drop_columns(name).append_column(name, table[name].cast(pa.timestamp("us", "UTC")))
    bench.ingest("events", table)
    rows = [row | {"order": order} for order, row in enumerate(rows)]
    engine = bench.engine(features_of(events.lookup(user=request.user), request, events.n * 2))
    requests = [
        {
            "user": chance.choice([1] * 12 + [2, 2, 3, None]),
            "kind": chance.choice([0, 1, 1, 3, None]),
            "length": chance.choice([None, 0, 1, 40, 40, 1000]),
            "at": chance.randrange(SPAN + 90) * SECOND + chance.choice([0, 0, 1]),
        }
        for _ in range(120)
    ]

    program, times = engine.plan.select(), [asked.pop("at") for asked in requests]
    backfilled = outcomes(run_batch(program, requests, times, bench.log_reader(program)))

    assert walked
    assert not any(walked)
    for asked, at, found in zip(requests, times, backfilled, strict=True):
        assert exactly(found) == exactly(outcomes(engine.get(asked, at=second(at / SECOND)))[0]), (asked, at)
        own = Counted(visible(rows, asked["user"], at, options), at)
        for name, expected in features_of(own, SimpleNamespace(**asked), doubled).items():
            assert expected.admits(found[name]) if isinstance(expected, About) else found[name] == expected, (name, at)
