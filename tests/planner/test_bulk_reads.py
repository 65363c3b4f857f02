"""Many keys read at once give what each gives alone."""

import random

import fulmen as fm
from tests.support.harness import Workbench, second


def test_events_and_tables_with_tails_chunks_both_or_neither(tmp_path):
    bench, rng = Workbench(tmp_path), random.Random(0)
    sizes = [rng.choice([0, 1, 100, 200, 1050, 2100]) for _ in range(30)]
    rows = [{"ad": ad, "n": n, "ts": second(n + ad)} for ad, size in enumerate(sizes) for n in range(size)]
    events = bench.declare(fm.events, "events", {"ad": int, "n": int}, "ts", "ad")
    table = bench.declare(fm.table, "table", {"ad": int, "n": int}, "ad", "ts")
    for source in ("events", "table"):
        bench.ingest(source, rows)
    ad = fm.candidate({"ad": int}).ad
    engine = bench.engine({"sum": events.lookup(ad=ad).within("30s").sum("n"), "latest": table.lookup(ad=ad).n})

    for at in (0, 15, 150, 1024, 1035, 1070, 2060, 9000):
        seen = [range(min(size, at - ad)) for ad, size in enumerate(sizes)]
        assert engine.get({}, [{"ad": ad} for ad in range(len(sizes))], second(at)).to_dict() == {
            "latest": [own[-1] if own else None for own in seen],
            "sum": [sum(n for n in own if n + ad >= at - 30) for ad, own in enumerate(seen)],
        }
