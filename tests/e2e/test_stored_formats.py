import json
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

import fulmen as fm
from fulmen.planner.reader import Fetch, Index
from fulmen.platform.online.index import ONLINE_FORMAT
from fulmen.platform.stores import Stores
from tests.stored.make import CHANGING, HISTORY, RECEIPT, ROWS, START, day, order, payment

ARCHIVES = sorted((Path(__file__).parents[1] / "stored").glob("format-*.zip"))
AT = START + timedelta(hours=1003)
HOURS = [*range(1003 - 30 * 24, 1000), 1002]
EXPECTED = {
    "orders": len(HOURS),
    "paid_7d": sum(hour / 2 for hour in HOURS if hour % 2 == 0 and hour >= 1003 - 7 * 24),
    "taste": [1002.0, 1.0],
    "last_here": "order 997",
    "all_orders": len(HOURS) + 1,
    "visits": 0,
    "city": "Graz",
}


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.stem)
def test_a_project_stored_in_each_format_opens_and_gives_the_same_values(tmp_path, archive):
    shutil.unpack_archive(archive, tmp_path)
    project, request = fm.Project(tmp_path), {"user": 1, "shop": "süd"}
    if archive.stem == f"format-{ONLINE_FORMAT}":
        # Before an engine could rebuild the online store, which would hide a change to its format.
        assert project.doctor().problems == []
        assert Stores(project.settings).online.state("orders").purged_before is not None

    engine = project.engine()
    assert engine.get(request, at=AT).to_dict() == EXPECTED
    assert project.backfill([request | {"ts": AT}]).to_pylist() == [request | {"ts": AT} | EXPECTED]
    assert engine.get(request, model="ranker", at=AT).names == ["orders", "paid_7d"]
    assert engine.get(request, features=["visits"]).to_dict() == {"visits": 1}
    assert "purged" in engine.get(request, at=START + timedelta(days=20)).errors["orders"]

    assert project.ingest("orders", [order(number) for number in range(1000)], idempotency_key=RECEIPT).replayed
    report = project.ingest("orders", [order(999), order(1000, user=5), order(1001)])
    assert (report.rows, report.repeated_ids, report.differing_ids) == (1, 2, 1)
    assert len(project.check().unchanged) == len(EXPECTED) + 1
    for batch in 2, 3:
        project.undo("orders", batch)
    counts = [engine.get({"user": user}, features=["orders"], at=AT).to_dict()["orders"] for user in (2, 4, 5)]
    # Format 1 kept no repeats.
    assert counts == ([0, 0, 1] if archive == ARCHIVES[0] else [1, 1, 0])
    assert project.doctor().problems == []


@pytest.mark.parametrize("archive", ARCHIVES[1:], ids=lambda archive: archive.stem)
def test_stored_versions_loads_streams_weights_requests_and_backfills_open(tmp_path, archive):
    shutil.unpack_archive(archive, tmp_path)
    project, names = fm.Project(root := tmp_path / CHANGING), ["spent", "tags", "tiers"]
    if archive.stem == f"format-{ONLINE_FORMAT}":
        assert project.doctor().problems == []

    engine, expected = project.engine(), [dict(zip(names, values, strict=True)) for values in HISTORY.values()]
    assert [engine.get({"card": 1}, at=row["ts"]).to_dict() for row in ROWS] == expected
    assert project.backfill(ROWS, repeat=root / "training.parquet").select(names).to_pylist() == expected
    assert project.write_backfill(ROWS, root / "training.parquet").kept == names
    assert engine.get({"card": 2}).to_dict()["tags"] is None
    assert engine.predict({"card": 1}, model="risk")["score"].tolist() == [522]
    verified = project.verify(since=START)
    assert (verified.requests, verified.mismatched, verified.skipped) == (1, [], {})
    assert sorted(project.check(sync=True).unchanged) == sorted([*names, "risk"])

    assert [batch["undone"] for batch in project.batches("payments")] == [False, False, True, False, False]
    assert len(project.ingest("payments", root / "payments.jsonl").skipped_files) == 1
    (root / "grown.jsonl").write_text((root / "payments.jsonl").read_text() + json.dumps(payment(7, 100)))
    report = project.ingest("payments", root / "grown.jsonl")
    assert (report.rows, report.repeated_ids) == (1, 2)
    project.undo("payments", 5)
    assert engine.get({"card": 1}, at=day(8)).to_dict()["spent"] == 114

    (root / "fulmen.toml").write_text('[streams.payments]\nurl = "kafka://127.0.0.1:1/payments"')
    assert fm.Project(root).write_rejects("payments", root / "bad.jsonl") == 1
    assert [(stream["messages"], stream["rejected"]) for stream in fm.Project(root).status()["streams"]] == [(2, 1)]
    assert project.doctor().problems == []


@pytest.mark.parametrize("first", ["doctor", "ingest"])
def test_the_rows_of_format_1_are_not_ready_until_a_command_has_rebuilt_them(tmp_path, first):
    shutil.unpack_archive(ARCHIVES[0], tmp_path)
    project = fm.Project(tmp_path)
    store = Stores(project.settings).online

    def read():
        with store.snapshot() as reader:
            return reader.read([Fetch(Index("orders", ("user",)), [(1).to_bytes(8)], [0], [2**62], False)])[0]

    assert "in the format of an earlier Fulmen" in read().cause
    if first == "doctor":
        assert project.doctor().problems == []
    else:
        assert project.ingest("orders", [order(1001, user=5)]).rows == 1
    assert read().spans[0, 1] > 0
    assert project.engine().get({"user": 1, "shop": "süd"}, features=["orders"], at=AT).to_dict() == {
        "orders": len(HOURS)
    }
