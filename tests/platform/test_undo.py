"""Undoing a batch and dropping a source, as requests, backfills, `verify` and `doctor` see it."""

import json
import random
import shutil
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa

import fulmen as fm
from fulmen.operators.types import DAY, DType
from fulmen.planner.layout import TIME
from fulmen.platform.eventlog import compaction, deletion, schema
from fulmen.platform.maintenance import compact_source
from fulmen.platform.source import INGESTED
from fulmen.platform.undo import drop, undo
from fulmen.serve.sampler import RequestSampler
from fulmen.serve.schemas import Query
from tests.stored.make import RECEIPT, START, order
from tests.support.harness import second
from tests.support.projects import Registered, holding, killed_at_each_write, release_once
from tests.support.remote import Deployment, batch
from tests.support.storage import EVENTS, events

DEFINITIONS = """
    import fulmen as fm

    payments = fm.events(
        "payments", {"id": str, "card": int, "amount": int, "gone": bool}, time="ts", keys=["card"],
        id="id", updated_at="changed", deleted="gone",
    )
    clicks = fm.events("clicks", {"card": int}, time="ts", keys=["card"])
    cards = fm.table("cards", {"card": int, "tier": str}, key="card")
    request = fm.request({"card": int})

    fm.feature(lambda: payments.lookup(card=request.card).sum("amount"), name="paid")
    fm.feature(lambda: clicks.lookup(card=request.card).count(), name="clicked")
    fm.feature(lambda: cards.lookup(card=request.card).tier, name="tier")
    fm.label(lambda: clicks.lookup(card=request.card).after("10s").count(), name="will_click")
"""
WITH_ID = replace(EVENTS, id="value")


@pytest.fixture(scope="module")
def copy_released(tmp_path_factory):
    return release_once(tmp_path_factory, DEFINITIONS)


@pytest.fixture
def project(copy_released, tmp_path, monkeypatch):
    monkeypatch.setenv("FULMEN_REQUEST_LOG_SHARE", "1")
    monkeypatch.setenv("FULMEN_REQUEST_LOG_SECONDS", "3600")
    return copy_released(tmp_path)


def payment(id, changed, card=1, amount=0, gone=False):
    return {"id": id, "card": card, "amount": amount, "gone": gone, "ts": second(1), "changed": second(changed)}


def clicks(*times, card=1):
    return [{"card": card, "ts": second(time)} for time in times]


def backfilled(project, feature, *times, card=1):
    rows = [{"card": card, "ts": second(time)} for time in times]
    return project.backfill(rows, features=[feature])[feature].to_pylist()


def test_after_undos_in_any_order_the_values_are_those_of_the_other_batches(project, monkeypatch):
    monkeypatch.setattr(deletion, "SMALL_FILE_BYTES", 0)
    chance, engine, batches = random.Random(3), project.engine(), {}
    moments = iter(chance.sample(range(2, 500), 200))

    def expected(card, time):
        seen = sorted((row for rows in batches.values() for row in rows), key=lambda row: row["changed"])
        last = {row["id"]: row for row in seen if row["changed"] < second(time)}
        return sum(row["amount"] for row in last.values() if row["card"] == card and not row["gone"])

    for turn in range(24):
        if turn < 8 or chance.random() < 0.5:
            rows = [
                payment(chance.choice("abcdef"), next(moments), chance.randrange(2), turn + 1, chance.random() < 0.2)
                for _ in range(3)
            ]
            batches[project.ingest("payments", rows).batch] = rows
        else:
            number = chance.choice(list(batches))
            assert project.undo("payments", number).rows == len(batches.pop(number))
        if turn % 8 == 7:
            compaction.compact(project._stores.log, "payments", fully=True)
        for card, time in [(0, 200), (1, 300), (1, 600)]:
            assert engine.get({"card": card}, at=second(time), features=["paid"]).to_dict()["paid"] == expected(
                card, time
            )
    assert backfilled(project, "paid", *range(0, 600, 50)) == [expected(1, time) for time in range(0, 600, 50)]
    assert project.doctor().problems == []


def test_a_version_that_passes_to_a_grown_file_wins_a_tie_with_one_that_came_between(project, tmp_path):
    file, engine = tmp_path / "payments.csv", project.engine()
    file.write_text(f"id,card,amount,gone,ts,changed\na,1,10,false,{second(1)},{second(2)}\n")
    project.ingest("payments", file)
    project.ingest("payments", [payment("a", 2, amount=500)])
    file.write_text(file.read_text() + f"b,1,1,false,{second(1)},{second(2)}\n")
    project.ingest("payments", file)
    assert backfilled(project, "paid", 3) == [501]
    assert project.undo("payments", 1).rows == 0
    assert [engine.get({"card": 1}, at=second(3)).to_dict()["paid"]] == backfilled(project, "paid", 3) == [11]


def test_an_undo_opens_labels_again_and_lets_the_next_row_of_a_key_be_its_first(project):
    project.ingest("clicks", clicks(5))
    later = project.ingest("clicks", clicks(8, 100))
    assert backfilled(project, "will_click", 0) == [2]
    project.undo("clicks", later.batch)
    assert backfilled(project, "will_click", 0) == [None]

    for tier in ("wrong", "gold"):
        project.ingest("cards", [{"card": 1, "tier": tier}])
    engine = project.engine()
    assert engine.get({"card": 1}, at=second(0)).to_dict()["tier"] == "wrong"
    project.undo("cards", 1)
    assert [engine.get({"card": 1}, at=second(0)).to_dict()["tier"]] == backfilled(project, "tier", 0) == ["gold"]


def test_the_file_the_ids_and_the_key_of_an_undone_batch_count_again(tmp_path):
    stored = Registered(tmp_path, WITH_ID)
    pq.write_table(events(["a"], [1], [1]), file := tmp_path / "rows.parquet")

    def load():
        return [
            stored.ingest(file, stored.source),
            stored.ingest(events(["a"], [2], [2]), stored.source, idempotency_key="k"),
        ]

    assert [report.batch for report in load() + load()] == [1, 2, None, None]
    stored.project.compact()
    assert stored.command("undo", "events", "1").stdout == "Undid batch 1 of events, which removed 1 row.\n"
    answer = json.loads(stored.command("undo", "events", "2", "--json").stdout)
    assert (answer, stored.served("a")) == ({"source": "events", "batch": 2, "rows": 1, "notes": []}, [])
    assert ([report.batch for report in load()], stored.served("a")) == ([3, 4], [1, 2])

    for source, number, cause in [
        ("events", 1, "already been undone"),
        ("events", 5, "no batch 5"),
        ("events", 2**70, "no batch"),
        ("events", None, "stored nothing"),
        ("events", True, "by its number"),
        ("event", 1, 'Did you mean "events"'),
    ]:
        with pytest.raises(fm.FulmenError, match=cause):
            stored.project.undo(source, number)
    assert (stored.served("a"), stored.project.doctor().problems) == ([1, 2], [])


def test_repeats_count_in_their_own_order_once_the_rows_before_them_are_undone(tmp_path):
    stored = Registered(tmp_path, WITH_ID)
    stored.add(["a", "a", "b"], [0, 0, 0], [1, 2, 3])
    stored.commit(events(["a"] * 4, [0] * 4, [4, 3, 2, 5]), WITH_ID)
    assert stored.add(["b", "a"], [0, 0], [2, 3]).batch == 3
    assert (stored.served("a"), stored.served("b")) == ([1, 2, 4, 5], [3])
    report = stored.project.undo("events", 1)
    assert (report.rows, report.notes[0].endswith("now count: 2.")) == (3, True)
    assert (stored.served("a"), stored.served("b")) == ([4, 3, 2, 5], [])
    stored.project.compact()
    stored.project.undo("events", 2)
    assert (stored.served("a"), stored.served("b"), stored.project.doctor().problems) == ([3], [2], [])


def test_a_repeat_is_available_from_its_own_ingest(tmp_path):
    source = replace(WITH_ID, columns=EVENTS.columns | {INGESTED: DType.DATETIME}, available_at=INGESTED)
    stored = Registered(tmp_path, source)
    for users in ["a", "a"], ["a", "b"]:
        stored.add(users, [0, 0], [1, 2])
    stored.project.undo("events", 1)
    assert stored.logged(source)[INGESTED].to_pylist() == [stored.project.batches("events")[1]["at"]] * 2


def test_repeats_follow_a_new_time_column_and_only_equal_ones_outlast_a_new_id(tmp_path):
    stored = Registered(tmp_path, WITH_ID)
    for users in ["a", "b"], ["a", "c"], ["a", "d"]:
        stored.add(users, [5, 6], [1, 2])
    for number, source, left in [(1, replace(WITH_ID, time="at"), "ac"), (2, replace(EVENTS, time="at"), "a")]:
        stored.register(source)
        stored.project.undo("events", number)
        rows = stored.logged(source)
        assert (rows["user"].to_pylist(), rows[TIME].to_pylist()) == (list(left), [5, 6][: len(left)])
        assert stored.project.doctor().problems == []


def test_sending_the_same_rows_again_and_again_takes_next_to_no_room(tmp_path):
    stored, count = Registered(tmp_path, WITH_ID), 2000
    stored.add(["a"] * count, range(count), range(count))

    def room():
        with stored.log.manifest.transaction() as manifest:
            columns = schema.copies.c.copies, schema.ids.c.entries
            blobs = sum(len(blob) for column in columns for blob in manifest.connection.scalars(sa.select(column)))
        return blobs + sum(path.stat().st_size for path in stored.path.rglob("*.parquet"))

    sizes = []
    for _ in range(3):
        assert stored.add(["a", "b"] * (count // 2), range(count), range(count)).differing_ids == count // 2
        sizes.append(room())
    assert sizes[2] - sizes[0] < 500
    for number in (1, 3, 2):
        stored.project.undo("events", number)
    assert stored.served("b") == list(range(1, count, 2))


@pytest.mark.parametrize("is_written_ahead", [False, True])
def test_an_erase_reaches_repeats_and_leaves_none_of_an_erased_row(tmp_path, is_written_ahead):
    stored = Registered(tmp_path, WITH_ID)
    send = stored.commit if is_written_ahead else stored.ingest
    send(events(["a", "the first secret", "a"], [0] * 3, [1, 2, 3]), WITH_ID)
    send(events(["the second secret", "its repeat", "b"], [0] * 3, [1, 2, 3]), WITH_ID)
    send(events(["the second secret", "the first secret"], [0] * 2, [1, 2]), WITH_ID)
    assert [stored.project.erase("events", user=f"the {which} secret").rows for which in ("second", "first")] == [0, 1]
    assert holding(stored.path, "secret") + holding(stored.path, "its repeat") == []
    stored.project.undo("events", 1)
    assert (stored.logged().select(["user", "value"]).to_pylist(), stored.project.doctor().problems) == (
        [{"user": "b", "value": 3}],
        [],
    )


def test_repeats_are_merged_checked_purged_and_dropped_with_their_source(tmp_path, monkeypatch):
    monkeypatch.setenv("FULMEN_LOG_GRACE_SECONDS", "0")
    stored = Registered(tmp_path, replace(WITH_ID, retention=DAY))
    stored.add(["a"] * 3, [0, 9 * DAY, 9 * DAY], [1, 2, 3])
    for user, time, value in [("of an old row", 9, 1), ("old itself", 0, 2), ("stays", 9, 3), ("stays too", 9, 3)]:
        stored.add([user], [time * DAY], [value])
    report = stored.project.compact()
    assert (report.files_before, report.files_after, report.purged_rows) == (5, 2, {"events": 1})
    assert holding(stored.path, "old row") + holding(stored.path, "old itself") == []

    (file,) = holding(stored.path, "stays")
    content = file.read_bytes()
    file.write_bytes(content[:-9])
    assert file.name in stored.project.doctor().problems[0]
    with pytest.raises(fm.StorageError, match=file.name):
        stored.project.undo("events", 1)
    file.write_bytes(content)
    stored.project.undo("events", 1)
    assert (stored.logged()["user"].to_pylist(), stored.project.doctor().problems) == (["stays"], [])
    stored.project.drop("events")
    assert stored.project.compact().files_after == 0


def test_undoing_the_batch_that_brought_a_purge_about_calls_it_off(tmp_path):
    stored = Registered(tmp_path, replace(EVENTS, retention=DAY))
    stored.add(["a"], [0], [0])
    stored.add(["a"], [900 * DAY], [1])
    compact_source(stored.stores, stored.source, fully=False)
    assert stored.read("a").purged_before is not None
    stored.project.undo("events", 2)
    assert (stored.read("a").purged_before, stored.project.compact().purged_rows, stored.served("a")) == (None, {}, [0])


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "postgres+s3+redis"])
def test_readers_see_a_batch_whole_or_not_at_all_while_it_is_undone(tmp_path, request, is_remote):
    urls = {"registry_url": "postgres_url", "log_url": "s3_url", "online_url": "redis_url"} if is_remote else {}
    deployed = Deployment(tmp_path, **{setting: request.getfixturevalue(name) for setting, name in urls.items()})
    with deployed.stores.registry.write() as registry:
        registry.add_sources([EVENTS])
    for number in range(1, 5):
        deployed.ingest(batch(number))
    compaction.compact(deployed.log, "events", fully=True)
    reader, done = deployed.another_process(), threading.Event()

    def read():
        seen = [reader.batches()]
        while not done.wait(0.005):
            seen.append(reader.batches())
        return seen

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            for number in (2, 4, 1):
                undo(deployed.stores, "events", number)
        finally:
            done.set()
    assert all(seen in ([1, 2, 3, 4], [1, 3, 4], [1, 3], [3]) for seen in reading.result())
    assert (reader.batches(), drop(deployed.stores, "events").rows) == ([3], 24)
    assert (reader.batches(), deployed.stores.registered_sources(), deployed.log.all_contents()) == (None, {}, {})


@pytest.mark.slow
def test_an_undo_or_a_drop_that_is_killed_at_any_write_is_done_whole_or_not_at_all(tmp_path):
    (tmp_path / "project").mkdir()
    stored = Registered(tmp_path / "project", WITH_ID)
    stored.add(["a", "b"], [1, 2], [1, 2])
    stored.add(["a", "b", "c"], [3, 4, 5], [3, 4, 5])
    stored.add(["a", "c"], [3, 4], [3, 4])
    stored.project.compact()
    with killed_at_each_write(stored.project) as copies:
        stored.project.undo("events", 2)
        stored.project.drop("events")
    counts = []
    for project in copies:
        report = project.doctor()
        counts.append(report.rows.get("events"))
        assert report.problems == []
        if counts[-1] is not None:
            project.drop("events")
        assert (project._stores.online.state("events"), project.doctor().rows) == (None, {})
    assert list(dict.fromkeys(counts)) == [5, 4, None]


def test_a_project_of_format_1_can_undo_erase_and_drop(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "format-1.zip", tmp_path)
    project, at = fm.Project(tmp_path), START + timedelta(hours=1003)
    engine = project.engine()

    def orders():
        return engine.get({"user": 1}, at=at, features=["orders"]).to_dict()["orders"]

    before = orders()
    assert project.ingest("orders", [order(1002)]).repeated_ids == 1
    assert (project.undo("orders", 3).rows, orders()) == (1, before)
    assert (project.undo("orders", 4).rows, orders()) == (1, before - 1)
    assert (project.undo("orders", 1).rows > 0, orders()) == (True, 0)
    assert project.ingest("orders", [order(number) for number in range(1000)], idempotency_key=RECEIPT).rows == 1000
    assert (project.erase("orders", user=1).rows, orders()) == (1000, 0)
    project.retire("visits")
    assert (project.drop("visits").rows, project.doctor().problems) == (1, [])


def test_a_drop_waits_for_its_readers_frees_the_name_and_bars_the_way_back(project):
    project.ingest("clicks", clicks(1, 2))
    file = project.settings.root / "features" / "features.py"
    with pytest.raises(fm.InputError, match="read by clicked, will_click"):
        project.drop("clicks")
    with pytest.raises(fm.NotFoundError, match='Did you mean "clicks"'):
        project.drop("click")
    for name in ("clicked", "will_click"):
        project.retire(name)
    assert project.drop("clicks").to_dict() == {"source": "clicks", "rows": 2}
    assert "clicks, which has been dropped" in project.rollback("clicked", to=1).rejected["clicked"]

    file.write_text(
        textwrap.dedent("""
            import fulmen as fm
            clicks = fm.table("clicks", {"card": int, "ts": str}, key="card")
            fm.feature(lambda: clicks.lookup(card=fm.request({"card": int}).card).ts, name="clicked")
            fm.model("old", ["clicked@1"])
        """)
    )
    report = project.release()
    assert (report.released, "which has been dropped" in report.rejected["old"]) == (["clicked"], True)
    assert project.ingest("clicks", [{"card": 1, "ts": "noon"}]).batch == 1
    assert project.engine().get({"card": 1}).to_dict()["clicked"] == "noon"
    assert "which has been dropped" in project.rollback("clicked", to=1).rejected["clicked"]
    assert project.doctor().problems == []


def test_a_source_that_takes_a_dropped_name_has_nothing_of_the_old_one(tmp_path):
    stored = Registered(tmp_path, replace(EVENTS, id="value", keys=(("user",), ("value",))))
    stored.ingest(events(["a"], [1], [1]), stored.source, idempotency_key="k")
    assert stored.command("drop", "events").stdout == "Dropped events, with 1 row.\n"
    stored.register(new := replace(EVENTS, columns=EVENTS.columns | {"new": DType.INT}, id="value"))
    rows = [{"user": "a", "value": 1, "new": 2, "ts": second(2)}]
    assert (stored.ingest(rows, new, idempotency_key="k").rows, stored.served("a")) == (1, [1])
    assert (stored.store.state("events").keys, stored.project.doctor().problems) == ((("user",),), [])


def test_verify_calls_no_value_wrong_that_was_right_and_says_what_it_could_not_compare(project):
    engine, sampler = project.engine(), RequestSampler(project._stores, "replica")

    def ask(time):
        query = Query(request={"card": 1})
        sampler.note(engine, query, engine.get(query.request, at=second(time)))
        sampler.flush()

    def figures():
        report = project.verify()
        assert report.mismatched == []
        found = {name: (feature.late, feature.unverifiable) for name, feature in report.features.items()}
        return {name: counts for name, counts in found.items() if any(counts)}, report.unverifiable

    project.ingest("payments", [payment("a", 2, amount=1000), payment("b", 2, amount=5)])
    project.ingest("cards", [{"card": 1, "tier": "gold"}])
    project.ingest("clicks", clicks(1))
    ask(10)
    project.ingest("payments", [payment("a", 20, amount=10)])
    project.ingest("cards", [{"card": 1, "tier": "blocked"}])
    project.ingest("clicks", clicks(15))
    ask(30)
    assert figures() == ({}, {})

    # A correction that is dated before both requests, and moves the payment to another card.
    project.ingest("payments", [payment("b", 5, card=2, amount=5)])
    project.undo("clicks", 2)
    ask(40)
    assert figures() == ({"paid": (2, 0), "clicked": (0, 1)}, {"rows of clicks were undone after they were served": 1})
    project.retire("tier")
    project.drop("cards")
    assert figures()[1]["rows of cards were dropped with their source after they were served"] == 3
    sampler.close()


def test_a_backfill_is_repeated_exactly_or_fails_with_the_cause(project, tmp_path):
    rows, out = [{"card": 1, "ts": second(50)}], tmp_path / "first.parquet"
    project.ingest("clicks", clicks(1, 2))
    project.write_backfill(rows, out, features=["clicked"])
    project.undo("clicks", project.ingest("clicks", clicks(3)).batch)
    project.write_backfill(rows, tmp_path / "again.parquet", repeat=out)
    assert pq.read_table(tmp_path / "again.parquet")["clicked"].to_pylist() == [2]

    def undo_meanwhile(progress):
        if progress.activity == "clicks by card" and project._stores.log.contents("clicks").rows:
            project.undo("clicks", 1)

    with pytest.raises(fm.StorageError, match="clicks were undone while the backfill read them"):
        project.write_backfill(rows, tmp_path / "overtaken.parquet", features=["clicked"], progress=undo_meanwhile)
    with pytest.raises(fm.InputError, match="some were undone"):
        project.write_backfill(rows, tmp_path / "third.parquet", repeat=out)


def test_a_replaced_load_is_named_by_verify_and_by_a_repeat_and_a_snapshot_disturbs_neither(project, tmp_path):
    file, first, rows = tmp_path / "clicks.csv", tmp_path / "first.parquet", [{"card": 1, "ts": second(50)}]
    file.write_text(f"card,ts\n1,{second(1)}\n1,{second(2)}\n")
    project.ingest("clicks", file)
    project.ingest("cards", [{"card": 1, "tier": "gold"}, {"card": 2, "tier": "gold"}], snapshot=True)
    sampler, query = RequestSampler(project._stores, "replica"), Query(request={"card": 1})
    sampler.note(engine := project.engine(), query, engine.get(query.request))
    sampler.close()
    position = project.write_backfill(rows, first, features=["clicked", "tier"]).position

    project.ingest("cards", [{"card": 2, "tier": "gold"}], snapshot=True)
    project.write_backfill(rows, tmp_path / "again.parquet", repeat=first)
    assert pq.read_table(tmp_path / "again.parquet").to_pylist() == pq.read_table(first).to_pylist()

    file.write_text(f"card,ts\n1,{second(3)}\n")
    project.ingest("clicks", file, replace=True)
    report = project.verify()
    assert (report.mismatched, report.features["tier"].late) == ([], 0)
    assert report.unverifiable == {"rows of clicks were replaced by a later load after they were served": 1}
    for options in ({"repeat": first}, {"position": position, "features": ["clicked"]}):
        with pytest.raises(fm.InputError, match="replaced by a later load"):
            project.write_backfill(rows, tmp_path / "third.parquet", **options)
    assert project.doctor().problems == []
