"""Small batches that lie in the manifest: how they are read, stored, flushed and removed."""

import json
import random
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.planner.layout import SEQUENCE
from fulmen.platform import background
from fulmen.platform.eventlog import compaction, schema
from fulmen.platform.eventlog.log import check_files
from fulmen.platform.ingest import flat
from fulmen.platform.ingest.http import Body
from fulmen.platform.ingest.pipeline import commit, essential_columns, prepare
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.maintenance import compact_source
from fulmen.platform.online.check import check
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores
from fulmen.serve.ingest import PostedBatch, store_batches
from tests.support.api import new_project, row, served
from tests.support.remote import Deployment
from tests.support.servers import PATIENCE, wait_until
from tests.support.storage import EVENTS, events

COLUMNS = {"user": DType.STR, "value": DType.INT, "price": DType.FLOAT, "ok": DType.BOOL, "seen": DType.DATETIME}
PLAIN = Source("events", "events", COLUMNS, "ts", (("user",),))
SPELLINGS = {
    "user": ["a", "", "ü\u0000\n", "NA", None, 7],
    "value": [1, -(2**63), "12", 3.0, "n/a", None, 2**63],
    "price": [0.1, -0.0, 2**70, "1e3", float("nan"), None, True],
    "ok": [True, False, "yes", 0, None, 2],
    "seen": ["2024-01-01", 1_700_000_000_000, "infinity", None, 5],
    "ts": ["2024-01-01T10:00:00.5+02:00", 1_700_000_000, "2024-01-02 03:04", None],
    "other": [1, "x", None, {"a": 1}],
    "Price": [1],
}
LATER = datetime(2025, 1, 1, tzinfo=UTC)


@pytest.fixture(params=["embedded", "servers"])
def urls(request):
    if request.param == "embedded":
        return {}
    return {"registry_url": request.getfixturevalue("postgres_url"), "online_url": request.getfixturevalue("redis_url")}


def project_at(tmp_path_factory, urls):
    project = new_project(tmp_path_factory)
    if urls:
        move(project, urls)
    return fm.Project(project.settings.root)


def move(project, urls):
    (project.settings.root / "fulmen.toml").write_text("".join(f'{name} = "{url}"\n' for name, url in urls.items()))
    fm.Project(project.settings.root).migrate()


def post(stores, *rows):
    (report,) = store_batches(stores, [PostedBatch("events", json.dumps(rows).encode(), "", None)])
    assert (report.rows, report.served) == (len(rows), True)


def listed(log):
    return log.files("events", position=log.position())


def totals(project, users):
    table = project.backfill([{"user_id": user, "ts": LATER} for user in users], time="ts", features=["total"])
    return table["total"].to_pylist()


def outcome(content):
    try:
        optional = COLUMNS.keys() - essential_columns(PLAIN)
        batch = prepare(PLAIN, Body(content, ""), optional=optional, idempotency_key="key")
    except InputError as error:
        return str(error)
    return batch.part.rows, batch.part.digest, batch.ignored, batch.absent, batch.rows_read


def test_a_small_body_reads_as_any_other(monkeypatch):
    chance = random.Random(0)

    def record():
        names = [name for name in SPELLINGS if chance.random() < (0.03 if name == "Price" else 0.9)]
        return {name: chance.choice(SPELLINGS[name][: -1 if chance.random() < 0.9 else None] or [1]) for name in names}

    bodies = [json.dumps([record() for _ in range(chance.choice([1, 2, 3]))]).encode() for _ in range(150)]
    bodies += [json.dumps(record(), indent=indent).encode() for indent in (None, 1) for _ in range(10)]
    good = b'"user": "a", "ts": "2024-01-01"'
    bodies += [b'{%b, "user": "b"}' % good, b'{"value": 1,\n%b}' % good, b"[{%b}, 1]" % good, b"[[{%b}]]" % good]
    is_flat = [flat.read_flat(Body(body, ""), ColumnSelection(PLAIN.input_columns), ["ts"]) for body in bodies]
    assert sum(map(bool, is_flat)) > 50
    quick = list(map(outcome, bodies))
    monkeypatch.setattr(flat, "MAX_FLAT_BYTES", 0)
    assert quick == list(map(outcome, bodies))


@pytest.mark.parametrize(
    "source",
    [
        replace(PLAIN, keys=((), ("ok", "value"), ("user",))),
        replace(PLAIN, id="value"),
        replace(PLAIN, id="value", updated_at="seen", deleted=("ok", False)),
        replace(PLAIN, kind="table", deleted=("ok", False)),
        replace(PLAIN, kind="table", time=None),
    ],
    ids=["plain", "id", "versions", "table", "timeless"],
)
def test_small_batches_are_stored_as_the_log_has_them(tmp_path, urls, source):
    deployment, chance = Deployment(tmp_path, **urls), random.Random(1)
    for number in range(20):
        rows = [
            {
                "user": chance.choice(["a", "a", "a", "a", "b", f"rare {number}", None]),
                "value": chance.randrange(200),
                "price": chance.choice([None, chance.random()]),
                "ok": chance.choice([True, True, True, False, None]),
                "seen": 1_700_000_000 + chance.randrange(50),
                "ts": 1_700_000_000 + number - chance.choice([0, 0, 0, 0, 1, 15]),
            }
            for _ in range(chance.choice([1, 3, 40]))
        ]
        batch = prepare(source, Body(json.dumps(rows).encode(), ""))
        assert commit(source, [batch], deployment.log, lambda: deployment.store)[0].sync_error is None
    assert all(file.content for file in listed(deployment.log))
    assert check_files(deployment.log, "events") + check(deployment.store, deployment.log, source) == []


def test_rows_of_one_time_keep_their_order_in_a_tail(tmp_path):
    deployment, times = Deployment(tmp_path), [5, 3, 5, 3, 4, 9] * 30
    for value, moment in enumerate(times):
        commit(EVENTS, [prepare(EVENTS, events(["a"], [moment], [value]))], deployment.log, lambda: deployment.store)
    assert deployment.served("a") == [sorted(range(len(times)), key=times.__getitem__)]


def test_a_flush_leaves_only_parquet_and_no_reader_misses_a_row(tmp_path_factory, urls):
    project = project_at(tmp_path_factory, urls)
    stores = Stores(project.settings)
    for amount in range(20):
        post(stores, row(1, amount=amount))
    log, source = stores.log, stores.registered_sources()["events"]
    before, halfway = listed(log), listed(log)[9].last_sequence
    assert not log.folder.listing()
    assert compaction.compact(log, "events") == 19
    assert [file.content for file in listed(log)] == [None]
    assert list(log.folder.listing()) == [listed(log)[0].path]
    assert log.read(log.contents("events"), before, source.columns)["amount"].to_pylist() == list(range(20))
    assert pa.concat_tables(log.scan(source, source.columns, position=halfway))["amount"].to_pylist() == list(range(10))


@pytest.mark.parametrize("limit", [{"FLUSH_FILES": 20}, {"FLUSH_BYTES": 100}, {"FLUSH_SECONDS": 0}], ids=str)
def test_a_server_flushes_once_the_batches_are_many_or_large_or_old(tmp_path, urls, monkeypatch, limit):
    deployment = Deployment(tmp_path, **urls)
    for moment in range(20):
        deployment.log.append_ahead(EVENTS, [prepare(EVENTS, events(["a"], [moment], [moment])).part])
    compact_source(deployment.stores, EVENTS, fully=False)
    assert (len(listed(deployment.log)), deployment.log.folder.listing()) == (20, {})
    monkeypatch.setattr(compaction, *limit, *limit.values())
    compact_source(deployment.stores, EVENTS, fully=False)
    assert [(file.rows, file.content) for file in listed(deployment.log)] == [(20, None)]


def test_a_flush_reads_batches_of_several_schemas_between_those_of_another_source(tmp_path):
    log, wider = Deployment(tmp_path).log, replace(PLAIN, columns=COLUMNS | {"more": DType.INT})
    for number, source in enumerate([PLAIN, PLAIN, wider, wider, PLAIN]):
        body = Body(json.dumps([{"user": "a", "value": number, "more": 7, "ts": "2024-01-01"}] * 2).encode(), "")
        for own in (source, replace(source, name="other")):
            log.append_ahead(own, prepare(own, body, optional=COLUMNS).parts * 2)
    compaction.compact(log, "events", fully=True)
    rows = log.read(log.contents("events"), listed(log), wider.columns).to_pydict()
    assert rows[SEQUENCE] == [8 * batch + row for batch in range(5) for row in range(1, 5)]
    assert rows["value"] == [batch for batch in range(5) for _ in range(4)]
    assert rows["more"] == [None] * 8 + [7] * 8 + [None] * 4


def test_undo_erase_and_backfill_race_a_writer_and_its_flushes(tmp_path_factory, urls):
    project, stop = project_at(tmp_path_factory, urls), threading.Event()
    stores, sent = Stores(project.settings), []
    for user in range(1, 7):
        post(stores, row(user, amount=10), row(0, amount=0))

    def write_and_flush():
        for number in count():
            post(stores, row(9), row(9))
            sent.append(2)
            if number % 2:
                compaction.compact(stores.log, "events", fully=True)
            if stop.wait(0.05):
                return

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(write_and_flush)
        try:
            for user in (1, 3):
                assert project.undo("events", user).rows == 2
                assert project.erase("events", user_id=user + 1).rows == 1
                least = sum(sent)
                *kept, streamed = totals(project, [user, user + 1, user + 2, 9])
                assert kept == [0, 0, 10]
                assert (streamed or 0) % 2 == 0
                assert least <= (streamed or 0) <= sum(sent) + 2
        finally:
            stop.set()
    writing.result()
    assert stores.engine().get({"user_id": 9}, features=["total"]).to_dict() == {"total": sum(sent)}
    assert project.doctor().problems == []


@pytest.mark.parametrize("is_flushed", [False, True])
def test_an_erased_value_is_in_no_page_and_no_journal(tmp_path_factory, is_flushed):
    project, secret = new_project(tmp_path_factory), "7f3a-a-secret"
    stores, folder = Stores(project.settings), project.settings.data_dir

    def files_with_secret():
        # Another process reads them, since closing a file would drop this one's locks on it.
        found = subprocess.run(["grep", "-rlaF", secret, folder], capture_output=True, text=True, check=False)
        return {Path(path).name for path in found.stdout.split()}

    post(stores, row(2))
    # As a server's does, this connection keeps the journal from being removed.
    with closing(sqlite3.connect(folder / "log" / "manifest.sqlite")) as server:
        server.execute("SELECT * FROM log").fetchall()
        for number in range(30):
            post(stores, *[row(1, secret)] * (1 + number % 3 * 100), *[row(2)] * (number % 2))
        assert "manifest.sqlite-wal" in files_with_secret()
        if is_flushed:
            compaction.compact(stores.log, "events")
        assert project.erase("events", action=secret).rows == 3030
        assert not files_with_secret()
    assert totals(project, [1, 2]) == [0, 16]


def test_doctor_names_a_damaged_batch(tmp_path_factory):
    project = new_project(tmp_path_factory)
    stores = Stores(project.settings)
    post(stores, row(1, "click"))
    (file,) = listed(stores.log)
    with stores.log.manifest.transaction(write=True) as manifest:
        manifest.connection.execute(schema.files.update(), {"content": file.content.replace(b"click", b"clock")})
    assert any(file.path in problem and "checksum" in problem for problem in project.doctor().problems)


def test_rows_that_are_not_flushed_move_with_a_migration(tmp_path_factory, postgres_url, redis_url):
    project = new_project(tmp_path_factory)
    post(Stores(project.settings), row(1, amount=5))
    move(project, {"registry_url": postgres_url, "online_url": redis_url})
    moved = fm.Project(project.settings.root)
    assert Stores(moved.settings).engine().get({"user_id": 1}, features=["total"]).to_dict() == {"total": 5}
    assert moved.doctor().problems == []


@pytest.mark.slow
def test_no_kill_tears_loses_or_doubles_a_batch(tmp_path, urls):
    settings, kills = json.dumps(urls | {"lease_seconds": 1} if urls else {}), 8 if urls else 30
    command = [sys.executable, "-m", "tests.support.killed_writers", tmp_path, settings, str(kills)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=10 * PATIENCE, check=False)
    assert ended.returncode == 0, ended.stderr
    assert int(ended.stdout) >= 2 * kills


def test_a_source_does_not_wait_for_another(tmp_path_factory):
    project = new_project(tmp_path_factory)
    with served(project) as client, ThreadPoolExecutor(1) as thread:
        stores, order = client.replica.stores, {"user_id": 1, "order_id": "x", "ts": "2024-01-01"}
        with stores.online.writing("events"):
            waiting = thread.submit(client.post, "/v1/sources/events/rows", json=[row(1)])
            wait_until(lambda: stores.log.contents("events"))
            assert client.post("/v1/sources/orders/rows", json=[order]).json()["served"]
            assert not waiting.done()
        assert waiting.result().json()["served"]


def test_idle_sources_are_checked_a_few_at_a_time_and_all_once_one_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "SYNC_SECONDS", 3600)
    deployment, sources = Deployment(tmp_path), [replace(EVENTS, name=f"events_{number}") for number in range(12)]
    with deployment.stores.registry.write() as registry:
        registry.add_sources(sources)
    for source in sources:
        deployment.ingest(events(["a"], [1], [1]), source)
    asked, state = [], deployment.store.state
    monkeypatch.setattr(deployment.store, "state", lambda name: asked.append(name) or state(name))
    with background.BackgroundTasks(deployment.stores, compacts=lambda: False) as tasks:
        tasks._run_round()
        asked.clear()
        for _ in range(3):
            tasks._run_round()
        assert sorted(asked) == sorted(source.name for source in sources)
        deployment.append(events(["a"], [2], [2]), sources[-1])
        for _ in range(2):
            tasks._run_round()
        assert state(sources[-1].name).applied.last_sequence == deployment.log.position()
        for source in sources:
            deployment.store.drop(source.name)
        for _ in range(2):
            tasks._run_round()
    assert all(state(source.name) for source in sources)
