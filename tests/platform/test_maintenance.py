import gc
import json
import os
import shlex
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.operators.types import DAY, DType
from fulmen.planner.layout import TIME
from fulmen.planner.reader import CachedTile
from fulmen.platform import background, erase
from fulmen.platform.background import BackgroundTasks
from fulmen.platform.erase import erase_requests
from fulmen.platform.eventlog import append as appending
from fulmen.platform.eventlog import compaction, deletion, erasure, schema
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.eventlog.files import MAX_CLOCK_SKEW
from fulmen.platform.ingest.http import Body
from fulmen.platform.ingest.pipeline import prepare
from fulmen.platform.maintenance import compact_source
from fulmen.platform.online.lmdb import LmdbStore
from fulmen.platform.request_log import RequestLog, Session
from fulmen.platform.stores import Stores
from fulmen.serve import metrics
from tests.support.projects import Registered, holding
from tests.support.servers import wait_until
from tests.support.storage import EVENTS, Storage, events, has_load_key, index_keys, rows_of

SECRET = "forget-me-7f3a"
BOTH_KEYS = replace(EVENTS, keys=((), ("user",), ("value",)), id="value")


@pytest.fixture
def quickly(monkeypatch):
    monkeypatch.setattr(background, "SYNC_SECONDS", 0.02)
    monkeypatch.setattr(background, "COMPACT_SECONDS", 0.05)


def is_served(storage, key, values):
    answer = storage.read(key)
    return not hasattr(answer, "cause") and rows_of(answer)["value"].to_pylist() == values


def test_servers_catch_up_rebuild_compact_and_outlast_an_outage(tmp_path, quickly, caplog):
    stored = Registered(tmp_path)
    stored.add(["a"], [0], [0])
    count = compaction.FILES_TO_MERGE + 1
    with BackgroundTasks(stored.stores), BackgroundTasks(Stores(stored.project.settings)):
        for number in range(1, count):
            stored.log.append(EVENTS, [BatchPart(events(["a"], [number], [number]))])
        wait_until(lambda: is_served(stored, "a", list(range(count))))
        wait_until(lambda: len(stored.log.files("events", position=count)) < 3)

        with background._working:
            rows = (stored.log.path / "rows").rename(tmp_path / "unmounted")
            shutil.rmtree(stored.store.path)
        wait_until(lambda: "cannot be kept in sync" in caplog.text)
        wait_until(lambda: hasattr(stored.read("a"), "cause"))
        rows.rename(stored.log.path / "rows")
        wait_until(lambda: is_served(stored, "a", list(range(count))))
    assert stored.project.doctor().problems == []


def test_an_engine_catches_up_by_itself_for_as_long_as_it_lives(tmp_path, quickly):
    stored, before = Registered(tmp_path), set(threading.enumerate())
    engine = stored.project.engine()
    stored.log.append(EVENTS, [BatchPart(events(["a"], [1], [1]))])
    wait_until(lambda: is_served(stored, "a", [1]))
    [thread] = set(threading.enumerate()) - before
    del engine
    gc.collect()
    wait_until(lambda: not thread.is_alive())


def test_a_purge_counts_back_from_the_newest_row_and_is_announced_before_rows_go(tmp_path):
    stored = Registered(tmp_path, replace(BOTH_KEYS, retention=10 * DAY))
    times = np.random.default_rng(0).integers(0, 30 * DAY, 9000).tolist()
    users = [["hot", "hot", f"user {number % 500}"][number % 3] for number in range(len(times))]
    stored.add(["gone", "hot"], [0, 10 * DAY], [-1, -2])
    assert (stored.project.compact().purged_rows, stored.read("hot").purged_before) == ({}, None)

    stored.add([*users, "hot"], [*times, 30 * DAY], range(len(times) + 1))
    assert compact_source(stored.stores, stored.source, fully=False) == 0
    contents = stored.log.contents("events")
    assert (contents.rows, contents.purged_before, stored.read("hot").purged_before) == (9003, 19 * DAY, 19 * DAY)

    kept = [moment for moment in [*times, 30 * DAY] if moment >= 19 * DAY]
    assert json.loads(stored.command("compact", "--json").stdout)["purged_rows"] == {"events": 9003 - len(kept)}
    assert stored.logged()[TIME].to_pylist() == kept
    names = sorted({*users, "gone"})
    answer = stored.read(*names)
    assert sorted(moment for key in range(len(names)) for moment in rows_of(answer, key)[TIME].to_pylist()) == sorted(
        kept
    )
    assert stored.add(["hot", "hot"], [25 * DAY] * 2, [-1, len(times)]).repeated_ids == 1
    assert stored.project.doctor().problems == []


@pytest.mark.parametrize(("retention", "cut", "kept"), [(None, None, [0, 5, 9]), (5 * DAY, 3 * DAY, [5, 9])])
def test_a_longer_retention_calls_off_a_purge_whose_rows_are_still_there(tmp_path, retention, cut, kept):
    stored = Registered(tmp_path, replace(EVENTS, retention=DAY))
    stored.add(["a"] * 3, [0, 5 * DAY, 9 * DAY], [0, 5, 9])
    compact_source(stored.stores, stored.source, fully=False)
    assert stored.read("a").purged_before == 7 * DAY
    compact_source(stored.stores, replace(EVENTS, retention=retention), fully=True)
    assert (stored.read("a").purged_before, stored.served("a")) == (cut, kept)
    assert stored.logged()["value"].to_pylist() == kept

    # What is gone stays gone, and readers go on knowing it.
    compact_source(stored.stores, EVENTS, fully=True)
    assert stored.read("a").purged_before == cut


def test_a_row_from_the_future_purges_nothing_of_the_present(tmp_path):
    stored, now = Registered(tmp_path, replace(EVENTS, retention=DAY)), time.time_ns() // 1000
    stored.add(["a"] * 3, [now - 4 * DAY, now - DAY, now + 900 * DAY], [1, 2, 3])
    assert stored.project.compact().purged_rows == {"events": 1}
    assert stored.served("a") == [2, 3]


def test_a_row_from_the_future_purges_no_history_and_makes_no_source_look_fresh(tmp_path):
    stored, now = Registered(tmp_path, replace(EVENTS, retention=30 * DAY)), time.time_ns() // 1000
    stored.add(["a"] * 2, [now - 370 * DAY, now - 365 * DAY], [1, 2])
    stored.add(["b"], [now + 13_000 * DAY], [3])
    assert (stored.project.compact().purged_rows, stored.served("a")) == ({}, [1, 2])
    [[age]] = [family.samples for family in metrics._sources(stored.stores)]
    assert age.value // 86_400 == 365


def test_a_sender_whose_clock_is_a_little_ahead_moves_retention_on(tmp_path):
    stored, now = Registered(tmp_path, replace(EVENTS, retention=DAY)), time.time_ns() // 1000
    stored.add(["a"], [now - 9 * DAY], [1])
    stored.add(["a"], [now + MAX_CLOCK_SKEW], [2])
    assert now <= stored.log.contents("events").newest <= time.time_ns() // 1000
    assert (stored.project.compact().purged_rows, stored.project.doctor().notes) == ({"events": 1}, [])


def test_the_doctor_tells_of_a_sender_whose_clock_is_far_ahead(tmp_path):
    stored = Registered(tmp_path)
    stored.add(["a"], [time.time_ns() // 1000 + DAY], [1])
    report = stored.project.doctor()
    assert report.ok
    assert "events has rows that are dated more than 60 s after their own ingest" in report.notes[0]


def test_a_row_from_the_future_is_no_progress_under_a_new_time_column(tmp_path):
    stored = Registered(tmp_path, replace(EVENTS, columns=EVENTS.columns | {"due": DType.DATETIME}))
    rows = events(["a", "a"], [1, 2], [1, 2])
    stored.ingest(rows.append_column("due", pa.array([7, 10**16], rows["ts"].type)), stored.source)
    stored.register(replace(EVENTS, columns=EVENTS.columns | {"ts": DType.DATETIME}, time="due"))
    stored.project.compact()
    assert stored.log.contents("events").newest == 7


@contextmanager
def missed_by_the_manifest(stored):
    """Afterwards the manifest and the registry are as they were before, like those of a standby that lagged."""
    copies = {}
    for path in (stored.log.path / "manifest.sqlite", stored.path / "registry.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            database.backup(copies.setdefault(path, sqlite3.connect(":memory:")))
    yield
    for path, copy in copies.items():
        with closing(copy), closing(sqlite3.connect(path)) as database:
            copy.backup(database)
    # Long enough ago for any file that is not listed to pass for an orphan.
    for path in stored.log.path.glob("rows/*/*"):
        os.utime(path, (0, 0))


@pytest.mark.parametrize("change", [{}, {"retention": DAY}, {"id": "value"}], ids=["merge", "purge", "new id"])
def test_a_manifest_that_missed_a_rewrite_still_has_its_files(tmp_path, change):
    stored = Registered(tmp_path)
    for day in (0, 5, 9):
        stored.add(["a", "b"], [day * DAY, 9 * DAY], [day, 100 + day])
    with missed_by_the_manifest(stored):
        stored.register(replace(EVENTS, **change))
        assert stored.project.compact().files_after == 1
    assert stored.project.compact().orphans_deleted > 0
    assert stored.logged()["value"].to_pylist() == [0, 100, 5, 105, 9, 109]
    assert (stored.project.doctor(rebuild=True).problems, stored.served("a")) == ([], [0, 5, 9])


def with_lost_batch(root):
    stored = Registered(root)
    stored.add(["a"], [1], [1])
    with missed_by_the_manifest(stored):
        stored.add(["a", SECRET], [2, 3], [2, 3])
    return stored


def test_a_batch_whose_commit_was_lost_is_set_aside_and_can_be_ingested_again(tmp_path, caplog):
    stored = with_lost_batch(tmp_path)
    assert [stored.project.compact().orphans_deleted for _ in range(2)] == [1, 0]
    [file] = stored.log.path.glob("orphans/source=events/*")
    report = stored.project.doctor()
    assert (report.ok, stored.served("a")) == (True, [1])
    assert f"set aside in {file.parents[1]}: source=events/{file.name}." in report.notes[-1]
    assert caplog.text.count("were set aside") == 1

    assert (stored.ingest(file).rows, stored.served("a"), stored.served(SECRET)) == (2, [1, 2], [3])
    file.unlink()
    assert stored.project.doctor().notes == []


@pytest.mark.parametrize("is_set_aside", [False, True])
def test_an_erase_takes_only_its_entity_out_of_a_batch_whose_commit_was_lost(tmp_path, is_set_aside):
    stored = with_lost_batch(tmp_path)
    if is_set_aside:
        stored.project.compact()
        [file] = stored.log.path.glob("orphans/*/*")
        # What an erase of another user leaves if it is killed while it writes that file again.
        shutil.copy(file, file.with_name(f".{file.name}.0.tmp"))
    stored.project.erase("events", user=SECRET)
    [file] = stored.log.path.glob("orphans/*/*")
    assert (holding(stored.path, SECRET), pq.ParquetFile(file).read()) == ([], events(["a"], [2], [2]))


def test_nothing_is_swept_while_a_listed_file_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("FULMEN_LOG_GRACE_SECONDS", "0")
    stored = Registered(tmp_path)
    for number in range(2):
        stored.add(["a"], [number], [number])
    compaction.compact(stored.log, "events", fully=True)
    [listed] = stored.log.files("events", position=2)
    backup = (stored.log.path / listed.path).rename(tmp_path / "backup")
    orphan = shutil.copy(backup, (stored.log.path / f"{listed.path}.copy.parquet"))
    os.utime(orphan, (0, 0))
    assert (stored.project.compact().orphans_deleted, len(list(stored.log.path.glob("rows/*/*")))) == (0, 3)
    assert "Nothing is swept" in stored.project.doctor().problems[-1]

    backup.rename(stored.log.path / listed.path)
    assert (stored.project.compact().orphans_deleted, len(list(stored.log.path.glob("rows/*/*")))) == (1, 1)
    assert stored.project.doctor().ok


def test_ingests_alone_delete_replaced_files(make_project, monkeypatch):
    monkeypatch.setenv("FULMEN_LOG_GRACE_SECONDS", "0")
    monkeypatch.setattr(compaction, "FILES_TO_MERGE", 2)
    project = make_project('import fulmen as fm\nfm.events("events", {"user": str}, time="ts", keys=["user"])')
    for number in range(2):
        project.ingest("events", [{"user": "a", "ts": f"2025-01-0{number + 1}"}])
    assert len(list(project.settings.data_dir.glob("log/rows/*/*"))) == 1


@pytest.mark.parametrize("by_time", [False, True])
def test_an_erase_reaches_the_files_that_wait_out_their_grace_period(tmp_path, by_time):
    stored = Registered(tmp_path, replace(EVENTS, retention=DAY))
    for user, day in [(SECRET, 9 if by_time else 0), (SECRET, 9), ("other", 9)]:
        stored.add([user], [day * DAY], [day])
    stored.project.compact()
    stored.register(replace(stored.source, columns=EVENTS.columns | {"ts": DType.DATETIME}, time="renamed"))
    stored.project.compact()
    assert len(holding(stored.log.path, SECRET)) == 4
    stored.project.erase("events", {"user": SECRET} | ({"renamed": "1970-01-10"} if by_time else {}))
    assert holding(stored.path, SECRET) == []
    assert (stored.served("other"), stored.project.doctor().problems) == ([9], [])


def test_a_reader_that_a_purge_overtakes_fails_and_does_not_miss_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("FULMEN_LOG_GRACE_SECONDS", "0")
    stored = Registered(tmp_path, replace(EVENTS, retention=DAY))
    for day in (0, 1, 9):
        stored.add(["a"], [day * DAY], [day])
    reading = stored.log.scan(stored.source, EVENTS.columns, position=3)
    next(reading)
    stored.project.compact()
    with pytest.raises(fm.StorageError, match="purged"):
        next(reading)


def test_an_id_that_stored_rows_share_is_known_until_the_last_of_them_goes(tmp_path):
    stored = Registered(tmp_path)
    stored.add(["a", "b", "b", "c"], [0, 9 * DAY, 9 * DAY, 9 * DAY], [5] * 4)
    stored.source = replace(EVENTS, id="value", retention=DAY)
    with stored.stores.registry.write() as registry:
        registry.add_sources([stored.source])
    assert stored.project.compact().purged_rows == {"events": 1}
    for user, rows in (("b", 2), ("c", 1)):
        assert (stored.add(["d"], [9 * DAY], [5]).rows, stored.project.doctor().problems) == (0, [])
        assert stored.project.erase("events", user=user).rows == rows
    assert stored.add(["d"], [9 * DAY], [5]).rows == 1


def with_secret(root):
    stored = Registered(root, BOTH_KEYS)
    users = [SECRET if number % 3 == 0 else "other" for number in range(3000)]
    stored.add(users, range(3000), range(3000))
    stored.log.append(BOTH_KEYS, [BatchPart(events([SECRET], [5], [3000]), f"key of {SECRET}")])
    stored.store.catch_up(stored.log, [BOTH_KEYS])
    return stored


def assert_erased(stored):
    assert holding(stored.path, SECRET) == []
    assert (stored.served(SECRET), stored.served("other")) == ([], [number for number in range(3000) if number % 3])
    assert len(rows_of(stored.read(3, column="value"))) == 0
    assert stored.project.doctor().problems == []


def test_an_erase_leaves_no_byte_behind_while_readers_and_writers_go_on(tmp_path):
    stored = with_secret(tmp_path)
    [listed, _] = sorted(stored.log.path.glob("rows/*/*"), key=lambda path: -path.stat().st_size)
    shutil.copy(listed, listed.with_stem(f"{listed.stem}orphan"))
    assert {path.suffix for path in holding(stored.path, SECRET)} == {".parquet", ".mdb"}
    torn = listed.with_stem(f"{listed.stem}torn")
    torn.write_bytes(SECRET.encode())
    # So old that the erase does not wait for its writer.
    os.utime(torn, (time.time() - 60,) * 2)
    (stored.path / "scratch" / "of-a-killed-backfill").mkdir(parents=True)
    (stored.path / "scratch" / "of-a-killed-backfill" / "events").write_text(SECRET)
    server = Storage(stored.path)
    server.store.cache.put((b"", b""), CachedTile(np.zeros(1, np.int64), [SECRET.encode()]))
    done = threading.Event()

    def serve():
        number = 0
        while not (number and done.is_set()):
            assert len(server.served(SECRET)) in (0, 1001)
            number += 1
            stored.add(["newcomer"], [number], [-number])
            assert len(server.served("newcomer")) == number
            done.wait(0.05)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            answer = stored.command("erase", "events", f"user={SECRET}")
        finally:
            done.set()
        serving.result()
    assert answer.stdout == "Erased 1,001 rows of events, and 0 logged requests.\n"
    assert_erased(stored)
    assert (server.served(SECRET), server.store.cache.nbytes) == ([], 0)
    # Its ids are forgotten, and those of others are not.
    assert stored.add([SECRET, "other"], [0, 1], [0, 1]).rows == 1


def die(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (Stores, "apply_schema_change"),
        (deletion, "record_removal"),
        (LmdbStore, "catch_up"),
        (LmdbStore, "scrub"),
        (erasure, "forget_traces"),
        (erase, "erase_unlisted"),
        (erasure, "_erase_set_aside"),
        (erase, "erase_requests"),
    ],
)
def test_an_erase_that_is_cut_short_is_reported_and_can_be_finished(tmp_path, monkeypatch, owner, step):
    stored = with_secret(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, die)
        with pytest.raises(KeyboardInterrupt):
            stored.project.erase("events", user=SECRET)
    assert len(stored.served(SECRET)) in (0, 1001)
    unfinished = f"An erase has not finished. Run `fulmen erase events user={SECRET}` again."
    assert stored.project.doctor().problems[0] == unfinished
    stored.project.erase("events", user="another")
    assert stored.project.doctor().problems == [unfinished]
    stored.project.erase("events", {"user": SECRET})
    assert_erased(stored)


def test_the_commands_that_the_doctor_names_finish_erasures_of_any_value_from_a_source_without_rows(
    tmp_path, monkeypatch
):
    stored = Registered(tmp_path, replace(EVENTS, columns=EVENTS.columns | {"new": DType.BOOL, "price": DType.FLOAT}))
    with monkeypatch.context() as patch:
        patch.setattr(erase, "erase_requests", die)
        for entity in ({"user": "it's a=b"}, {"value": -7, "new": True, "price": 0.1, "ts": "2025-01-01T01:00+01:00"}):
            with pytest.raises(KeyboardInterrupt):
                stored.project.erase("events", entity)
    for left in (2, 1):
        problems = stored.project.doctor().problems
        assert len(problems) == left
        assert stored.command(*shlex.split(problems[0].split("`")[1])[1:]).exit_code == 0
    assert stored.project.doctor().problems == []


VISITS = replace(
    EVENTS,
    columns={"user": DType.INT, "email": DType.STR, "device": DType.STR, "ad": DType.INT},
    keys=(("ad",), ("device",), ("user",)),
)
REQUESTS = {
    "2 in full": {"user": 2, "email": "2@x", "device": "ios"},
    "2 by email": {"user": 2, "email": "2@x"},
    "4 in full": {"user": 4, "email": "4@x", "device": "ios"},
    "ios": {"device": "ios"},
    "7": {"user": 7},
    "7 and ad 7": {"user": 7, "ad": 7},
    "8 and ad 7": {"user": 8, "ad": 7},
    "ad 7": {"ad": 7},
    "9 on tv": {"user": 9, "device": "tv"},
    "4 on tv": {"user": 4, "device": "tv"},
}


def with_requests(root, visits):
    """A project whose request log has REQUESTS, and a function that tells which of them are gone."""
    stored, log = Registered(root, VISITS), RequestLog(fm.Project(root).settings)
    if visits:
        rows = [{"user": user, "email": f"{user}@x", "device": device, "ad": ad} for user, device, ad in visits]
        stored.ingest([row | {"ts": "2025-01-01"} for row in rows], VISITS)
    fields = {f"request.{name}": [request.get(name) for request in REQUESTS.values()] for name in VISITS.columns}
    session = Session(1, "", "", (), None, None, {}, {name: [f"request.{name}"] for name in VISITS.columns})
    log.write(session, pa.table({"at": range(len(REQUESTS)), "name": list(REQUESTS)} | fields))
    return (
        stored,
        lambda: set(REQUESTS) - {name for file in log.files() for name in log.read(file)[1]["name"].to_pylist()},
    )


@pytest.mark.parametrize(
    ("entity", "gone", "kept_with"),
    [
        ({"email": "2@x", "device": "ios"}, {"2 in full", "2 by email"}, "device"),
        ({"user": 7, "ad": 7}, {"7", "7 and ad 7"}, "ad"),
        ({"user": 9, "device": "tv"}, {"9 on tv"}, None),
        ({"user": 8, "ad": 7}, {"8 and ad 7"}, "ad"),
        ({"user": 4, "device": "ios"}, {"4 in full"}, "device"),
        ({"user": 4}, {"4 in full", "4 on tv"}, None),
    ],
)
@pytest.mark.parametrize("is_resumed", [False, True])
def test_an_erase_takes_a_request_with_some_of_its_values_only_if_no_other_row_has_them(
    tmp_path, monkeypatch, entity, gone, kept_with, is_resumed
):
    # There are more ads than users, and only user 9 has a tv.
    visits = [(2, "ios", 1), (2, "ios", 2), (4, "ios", 3), (4, "web", 4), (7, "web", 7), (8, "web", 7), (8, "web", 5)]
    stored, missing = with_requests(tmp_path, [*visits, (9, "tv", 6)])
    if is_resumed:
        with monkeypatch.context() as patch:
            patch.setattr(erase, "erase_requests", die)
            with pytest.raises(KeyboardInterrupt):
                stored.project.erase("events", entity)
    report = stored.project.erase("events", entity)
    assert (missing(), report.logged_requests) == (gone, len(gone))
    assert [f"only the given {kept_with} were kept" in note for note in report.notes] == [True] * bool(kept_with)


def test_without_rows_in_the_log_an_erase_takes_only_the_requests_with_all_its_values(tmp_path):
    stored, missing = with_requests(tmp_path, [])
    notes = stored.project.erase("events", email="2@x", device="ios").notes
    assert (missing(), len(notes)) == ({"2 in full"}, 2)


def test_an_erase_finds_the_copy_of_a_request_log_file_that_a_killed_erase_left_meanwhile(tmp_path, monkeypatch):
    stores, read = Registered(tmp_path).project._stores, RequestLog.read
    log = RequestLog(stores.settings)
    session = Session(1, "", "", (), None, None, {}, {"user": ["request.user"]})
    log.write(session, pa.table({"at": [0, 0, 0], "request.user": [1, 2, 3]}))

    def read_and_be_overtaken(reader, file):
        monkeypatch.undo()
        _, rows = found = read(reader, file)
        # An erase of user 3 that is killed before it deletes the old file.
        log.write(session, rows.slice(0, 2), file.written_at)
        return found

    monkeypatch.setattr(RequestLog, "read", read_and_be_overtaken)
    erase_requests(stores, pa.table({"user": [1]}))
    assert sorted(log.read(file)[1]["request.user"].to_pylist() for file in log.files()) == [[2], [2, 3]]


def test_keys_that_came_over_http_are_forgotten_after_a_week_and_no_others_are(tmp_path, monkeypatch, quickly):
    stored, rows = Registered(tmp_path), events(["a"], [1], [1])
    pq.write_table(rows, tmp_path / "rows.parquet")
    monkeypatch.setattr(compaction, "_DELETES_AT_ONCE", 1)

    def post(key, days_ago=0):
        body = Body(b'[{"user": "a", "value": 1, "ts": "2025-01-01"}]', "application/json", 1000)
        with days_back(days_ago):
            return stored.log.append(EVENTS, [prepare(EVENTS, body, idempotency_key=key).part]).rows

    @contextmanager
    def days_back(days):
        with monkeypatch.context() as patch:
            patch.setattr(appending, "time", SimpleNamespace(time_ns=lambda: time.time_ns() - int(days * DAY * 1000)))
            yield

    def load():
        return stored.ingest(rows, idempotency_key="own").rows + stored.ingest(tmp_path / "rows.parquet").rows

    with days_back(1000):
        assert load() == 2
    assert post("older", 8) + post("old", 7.1) + post("recent", 6.9) == 3
    stored.project.compact()
    assert (load(), post("recent"), post("old"), post("older", 8)) == (0, 0, 1, 1)
    with BackgroundTasks(stored.stores):
        wait_until(lambda: not has_load_key(stored.log, "key:older"))
    assert post("old") == 0


def test_an_erase_strikes_the_entity_out_of_a_rejection(make_project):
    project = make_project("""
        import fulmen as fm
        events = fm.events("events", {"user": str, "value": int}, time="ts", keys=["user"])
        request = fm.request({"user": str})
        fm.feature(lambda: events.lookup(user=request.user).sum("value") * 2**62, name="overflows")
    """)
    project.ingest("events", events([SECRET], [1], [4]))
    assert SECRET in project.release().rejected["overflows"]
    project.erase("events", user=SECRET)
    assert "(user=(erased) at 1970" in str(project.history("overflows"))
    assert holding(project.settings.data_dir, SECRET) == []


def test_an_erase_names_what_is_wrong_and_what_it_leaves(tmp_path):
    stored = Registered(tmp_path, replace(EVENTS, path="own/events.parquet"))
    stored.add(["a", "a", "b"], [1, 2, 3], [1, 2, 1])
    for source, entity, cause in [
        ("event", {"user": "a"}, 'Did you mean "events"'),
        ("events", {}, "as in user=VALUE"),
        ("events", {"users": "a"}, 'Did you mean "user"'),
        ("events", {"user": None}, "names no entity"),
        ("events", {"value": "x"}, "not an int"),
    ]:
        with pytest.raises(fm.FulmenError, match=cause):
            stored.project.erase(source, entity)
    report = stored.project.erase("events", user="a", value="1")
    assert (report.rows, stored.served("a"), stored.served("b")) == (1, [2], [1])
    assert "own/events.parquet are yours and were not touched" in report.notes[0]


def _edit_online(stored, kind, change):
    prefix = getattr(index_keys(stored.store), kind)

    def edit(transaction):
        cursor = transaction.cursor()
        cursor.set_range(prefix)
        change(transaction, cursor.key(), cursor.value())

    stored.store.files.current()[0].write(edit)


def _change_a_value(transaction, key, chunk):
    transaction.put(key, chunk[:-9] + bytes([chunk[-9] ^ 1]) + chunk[-8:])


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda stored: shutil.rmtree(stored.store.path), "does not hold events"),
        (lambda stored: _edit_online(stored, "heads", lambda writing, key, _: writing.delete(key)), "has 0 rows where"),
        (lambda stored: _edit_online(stored, "chunks", lambda writing, key, _: writing.delete(key)), "lost a chunk"),
        (lambda stored: _edit_online(stored, "chunks", _change_a_value), "with other values"),
    ],
)
def test_the_doctor_finds_a_faulty_online_store_and_rebuilds_it(tmp_path, damage, said):
    stored = Registered(tmp_path)
    stored.add(["a"] * 2048, range(2048), range(2048))
    assert stored.command("doctor").stdout == "events  2,048 rows\nThe stores agree.\n"
    damage(stored)
    answer = stored.command("doctor", "--json")
    [problem] = json.loads(answer.stdout)["problems"]
    assert (answer.exit_code, said in problem, "fulmen doctor --rebuild" in problem) == (1, True, True)
    assert stored.command("doctor", "--rebuild").exit_code == 0
    stored.store = LmdbStore(stored.store.path)
    assert stored.served("a") == list(range(2048))


def test_the_doctor_finishes_what_a_killed_writer_left_and_calls_it_no_problem(tmp_path):
    stored = Registered(tmp_path)
    stored.add(["a"], [1], [1])
    stored.log.append(EVENTS, [BatchPart(events(["a"], [2], [2]))])
    answer = stored.command("doctor")
    assert (answer.exit_code, "has caught up" in answer.stdout, stored.served("a")) == (0, True, [1, 2])


def test_the_doctor_finds_a_faulty_log_and_keeps_the_online_store_that_it_cannot_rebuild(tmp_path):
    stored = Registered(tmp_path, BOTH_KEYS)
    stored.add(["a"], [1], [1])
    stored.log.append(replace(EVENTS, name="stray"), [BatchPart(events(["a"], [1], [1]))])
    with stored.log.manifest.transaction(write=True) as manifest:
        manifest.connection.execute(schema.ids.delete())
    ids, stray = stored.project.doctor().problems
    assert ("lacks 1 of the ids of events" in ids, "stray, which is not registered" in stray) == (True, True)

    [file] = stored.log.path.glob("rows/source=events/*")
    pq.write_table(events(["a"], [2], [1]).cast(pa.schema(pq.read_schema(file))), file)
    assert f"{file.name} of the event log has other rows" in stored.project.doctor().problems[0]
    file.unlink()
    report = stored.project.doctor(rebuild=True)
    assert (report.rebuilt, file.name in report.problems[0], stored.served("a")) == (False, True, [1])
