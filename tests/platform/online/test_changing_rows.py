"""Versions, removals and retention in the online stores, against a model that is a list of rows."""

import itertools
import random
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa
import pytest

from fulmen.operators.types import DAY, DType
from fulmen.planner.arrow import arrow_type
from fulmen.planner.chunks import decode_chunks
from fulmen.planner.layout import SEQUENCE, STATIC_TIME, SUPERSEDED, TIME, TOMBSTONE
from fulmen.planner.reader import Unavailable
from fulmen.platform.eventlog import deletion
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.eventlog.pending import PendingFiles
from fulmen.platform.eventlog.promotion import RowChange
from fulmen.platform.eventlog.spans import Spans
from fulmen.platform.online import index, lmdb, redis_layout, sync
from fulmen.platform.online.check import check
from fulmen.platform.online.lmdb_files import Environment
from fulmen.platform.source import INGESTED, Source
from tests.platform.online.test_redis import Killed, restart
from tests.support.remote import Deployment
from tests.support.storage import chunks_of, fetch

pytestmark = pytest.mark.usefixtures("short_linger")

USERS = ["a", "b", "c", "d", "e"]
_COLUMNS = {"user": DType.STR, "value": DType.INT, "gone": DType.BOOL}
EVENTS = Source("events", "events", _COLUMNS, "ts", ((), ("user",)))
VERSIONS = replace(
    EVENTS,
    columns=_COLUMNS | {"id": DType.INT, "changed": DType.DATETIME},
    id="id",
    updated_at="changed",
    deleted=("gone", True),
)
TABLE = Source("events", "table", _COLUMNS, "ts", (("user",),), deleted=("gone", True))
STATIC = replace(TABLE, time=None)
SOURCES = {"events": EVENTS, "versions": VERSIONS, "table": TABLE, "static": STATIC}
_READ = {"user": DType.STR, "value": DType.INT, SUPERSEDED: DType.DATETIME, TOMBSTONE: DType.BOOL}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(index, "CHUNK_ROWS", 4)
    monkeypatch.setattr(index, "TAIL_ROWS", 2)


@pytest.fixture
def online(request, tmp_path):
    url = None if request.param == "lmdb" else request.getfixturevalue(f"{request.param}_url")
    return Deployment(tmp_path, online_url=url)


def stores(*names):
    return pytest.mark.parametrize("online", names, indirect=True)


def rows_in(answer, is_table=False):
    """(user, time, value, superseded) of the rows that a request can see."""
    assert not isinstance(answer, Unavailable), answer
    table = decode_chunks(b"".join(chunks_of(answer)), _READ)
    table = table.set_column(2, SUPERSEDED, table[SUPERSEDED].cast(pa.int64()))
    rows = [
        (row["user"], row[TIME], "deleted" if row[TOMBSTONE] else row["value"], row[SUPERSEDED])
        for row in table.to_pylist()
        if row[SEQUENCE] <= answer.watermark
    ]
    return within(rows, answer.purged_before, is_table)


def within(rows, horizon, is_table):
    if horizon is None:
        return rows
    last = {row[0]: place for place, row in enumerate(rows) if is_table and row[1] < horizon}
    return [row for place, row in enumerate(rows) if row[1] >= horizon or place in last.values()]


@contextmanager
def changing(log):
    with (
        log.manifest.transaction(write=True) as manifest,
        PendingFiles(log.manifest, log.folder, "events", manifest) as pending,
    ):
        yield manifest, pending, manifest.contents("events")


def remove_from_log(log, spans):
    with changing(log) as change:
        return deletion.remove_spans(*change, Spans([(first, last + 1) for first, last in spans]), deletion.UNDO).files


class Model:
    """Appends to the log and removes from it, and knows what the store should then hold."""

    def __init__(self, online, source, seed=0):
        self.online, self.source, self.random = online, source, random.Random(seed)
        #: By sequence number.
        self.rows, self.batches, self.values = {}, [], itertools.count()
        #: Of each removal, the files with its rows, and the rows.
        self.removed = []

    def random_row(self):
        draw = self.random.randrange
        row = {"user": self.random.choice(USERS), "ts": self.random.choice([draw(30), 25]) * DAY, "gone": draw(6) == 0}
        return row | {"id": draw(12), "changed": draw(30) * DAY}

    def append(self, rows=None):
        rows = rows or [self.random_row() for _ in range(self.random.choice([1, 2, 12]))]
        schema = pa.schema({name: arrow_type(dtype) for name, dtype in self.source.input_columns.items()})
        rows = {(value := next(self.values)): {"gone": False, "value": value} | row for row in rows}
        if self.source.updated_at:
            # A delete needs only its id and its `updated_at`.
            rows = {value: row | ({"user": None, "ts": None} if row["gone"] else {}) for value, row in rows.items()}
        log, before = self.online.log, self.online.log.position()
        log.append(self.source, [BatchPart(pa.Table.from_pylist(list(rows.values()), schema))])
        columns = {"value": DType.INT, INGESTED: DType.DATETIME}
        for table in log.scan(self.source, columns, after=before, position=log.position()):
            for value, at, number in zip(table["value"], table[INGESTED], table[SEQUENCE], strict=True):
                self.rows[number.as_py()] = rows[value.as_py()] | {"ingested": at.value}
            self.batches.append((before + 1, log.position()))

    def remove(self, *spans):
        files = remove_from_log(self.online.log, spans)
        going = [at for at in self.rows if any(low <= at <= high for low, high in spans)]
        self.removed.append((files, {at: self.rows.pop(at) for at in going}))

    def bring_back(self):
        files, rows = self.removed.pop(0)
        with changing(self.online.log) as arguments:
            change = RowChange(*arguments, deletion.UNDO)
            change.put_back(map(self.online.log.folder.read, files))
            change.finish()
        self.rows |= rows

    def change(self):
        choice = self.random.random()
        if self.removed and self.random.random() < 0.3:
            self.bring_back()
        if choice < 0.6 or len(self.batches) < 2:
            self.append()
        elif choice < 0.8:
            self.remove(self.batches.pop(self.random.randrange(len(self.batches))))
        else:
            numbers = sorted(self.random.sample(sorted(self.rows), min(2, len(self.rows))))
            self.remove(*zip(numbers, numbers, strict=True))

    def expected(self, horizon=None):
        found = []
        for number, row in self.rows.items():
            time, value, ends = row["ts"], row["value"], []
            if self.source.time is None:
                earlier = (other["ingested"] < row["ingested"] for other in self.of("user", row["user"]).values())
                time = row["ingested"] if any(earlier) else STATIC_TIME
            if self.source.updated_at:
                others = self.of("id", row["id"]).items()
                ends = [other["changed"] for at, other in others if (other["changed"], at) > (row["changed"], number)]
            if self.source.deleted and row["gone"]:
                value = "deleted"
            if row["user"] is not None:
                found.append((row["user"], time, number, value, min(ends, default=None)))
        rows = [(user, time, *rest) for user, time, _, *rest in sorted(found)]
        return within(rows, horizon, self.source.kind == "table")

    def of(self, column, value):
        return {number: row for number, row in self.rows.items() if row[column] == value}

    def served(self, reader=None):
        with self.online.store.snapshot() as own:
            return rows_in((reader or own).read([fetch(*USERS, since=STATIC_TIME)])[0], self.source.kind == "table")

    def sync(self):
        self.online.catch_up(self.source)

    def assert_synced(self):
        assert self.served() == self.expected(self.online.store.state("events").horizon)
        assert check(self.online.store, self.online.log, self.source) == []


@pytest.mark.parametrize("retention", [None, 10 * DAY])
@pytest.mark.parametrize("kind", SOURCES)
@stores("lmdb")
def test_batch_by_batch_in_long_strides_and_rebuilt_the_store_has_the_models_rows(online, kind, retention, monkeypatch):
    model = Model(online, replace(SOURCES[kind], online_retention=retention), seed=len(kind))
    for _ in range(7):
        for _ in range(model.random.choice([1, 1, 3])):
            model.change()
        model.sync()
        model.assert_synced()
    # With so little memory, every file is a step and every few rows are a partition.
    online.store._sync_bytes = 3000
    for _ in range(4):
        model.change()
    model.sync()
    assert model.served() == model.expected(online.store.state("events").horizon)
    online.store.rebuild(online.log, [model.source])
    model.assert_synced()


@pytest.mark.parametrize("kind", SOURCES)
@stores("lmdb")
def test_changes_and_removals_rebuild_nothing(online, kind, monkeypatch):
    model = Model(online, SOURCES[kind])
    model.append()
    model.sync()
    monkeypatch.setattr(sync, "rebuild", None)
    for _ in range(6):
        model.change()
        model.sync()
    model.assert_synced()
    for _ in range(3):
        model.append([model.random_row() | {"user": "a"} for _ in range(12)])
    model.remove(*model.batches[-3:-1])
    while model.removed:
        model.sync()
        model.bring_back()
    model.sync()
    model.assert_synced()


def before_each_write(online, monkeypatch, hook):
    """Gives another process's writer, whose every transaction or round trip comes after `hook(send_half)`."""
    writer = online.another_process(lease_seconds=0.01)
    if online.settings.online_url is None:
        write = Environment.write
        monkeypatch.setattr(lmdb, "TRANSACTION_BYTES", 1)
        monkeypatch.setattr(Environment, "write", lambda self, change: (hook(lambda: None), write(self, change)))
        return writer
    send = writer.store.client.run

    def run(calls):
        if calls[0].script in (redis_layout.WRITE, redis_layout.PUT_STATE):
            hook(lambda: send(calls[::2]))
        return send(calls)

    writer.store.client.run = run
    return writer


@pytest.mark.parametrize(
    ("online", "kind"),
    [("lmdb", "events"), ("lmdb", "static"), ("redis", "table"), ("redis_cluster", "versions")],
    indirect=["online"],
)
@pytest.mark.slow
def test_a_writer_killed_at_any_write_shows_all_or_nothing_and_the_next_ends_its_work(online, kind, monkeypatch):
    model = Model(online, SOURCES[kind], seed=1)
    for _ in range(3):
        model.append([model.random_row() for _ in range(8)])
    model.sync()
    for number in itertools.count():
        before, writes = model.expected(), itertools.count()
        model.append([model.random_row() for _ in range(8)])
        if number % 3:
            model.bring_back()
        model.remove(model.batches.pop(0))

        def die(send_half, number=number, writes=writes):
            if next(writes) == number:
                send_half()
                raise Killed

        with monkeypatch.context() as patch:
            try:
                before_each_write(online, patch, die).catch_up(model.source)
                break
            except Killed:
                assert model.served() in (before, model.expected())
        if number % 2:
            # Rows that the dead writer has half applied are taken out again.
            model.remove(model.batches.pop())
            model.append([model.random_row() for _ in range(8)])
        model.sync()
        assert model.served() == model.expected()
    assert number > 3
    model.assert_synced()


@pytest.mark.parametrize("kind", ["versions", "static"])
@stores("lmdb", "redis", "redis_cluster")
def test_a_request_that_spans_syncs_sees_the_rows_that_it_began_with(online, kind, monkeypatch):
    model, seen = Model(online, SOURCES[kind], seed=2), []
    for _ in range(3):
        model.append([model.random_row() for _ in range(12)])
    model.sync()
    first = model.expected()
    writer = before_each_write(online, monkeypatch, lambda _: seen.append(model.served()))
    with online.store.snapshot() as reader:
        assert model.served(reader) == first
        for _ in range(2):
            before = model.expected()
            model.append([model.random_row() for _ in range(12)])
            if model.removed:
                model.bring_back()
            model.remove(model.batches.pop(0))
            writer.catch_up(model.source)
            assert before in seen
            assert all(rows in (before, model.expected()) for rows in seen)
            assert model.served(reader) == first != model.served()
            seen.clear()


@stores("lmdb")
def test_the_journal_goes_with_its_sync_and_takes_the_old_chunks_along(online, monkeypatch):
    monkeypatch.setattr(lmdb, "TRANSACTION_BYTES", 1)
    model = Model(online, replace(EVENTS, keys=(("user",),)))
    for _ in range(2):
        model.append([model.random_row() for _ in range(40)])
        model.sync()
    for batch in model.batches:
        model.remove(batch)
        model.sync()
    with online.store.files.current()[0].reading() as transaction:
        # The format, the state, and the index's prefix and next chunk ID.
        assert transaction.stat()["entries"] == 4


@stores("redis")
def test_a_journal_stays_while_it_is_needed_and_then_expires(online, redis_server, monkeypatch):
    def lifetimes():
        prefix = online.settings.online_url.rpartition("=")[2]
        return [redis_server.client.pttl(key) for key in redis_server.client.scan_iter(f"{prefix}:*journal*")]

    model, open_ones = Model(online, EVENTS), []
    model.append([model.random_row() for _ in range(20)])
    model.sync()
    before = model.expected()
    model.remove((1, 5))
    with online.store.snapshot() as reader:
        assert model.served(reader) == before
        before_each_write(online, monkeypatch, lambda _: open_ones.extend(lifetimes())).catch_up(EVENTS)
        assert set(open_ones) == {-1}
        assert [0 < left <= 30_000 for left in lifetimes()] == [True]
        online.store.scrub()
        assert lifetimes() == []
        assert "changed or erased under the request" in reader.read([fetch("a")])[0].cause
    model.assert_synced()


@stores("lmdb", "redis")
def test_a_process_drops_its_tiles_once_it_sees_a_removal(online):
    model = Model(online, EVENTS)
    for _ in range(2):
        model.append()
        model.sync()
    cache = online.store.cache
    online.store.state("events")
    assert online.store.cache is cache
    model.remove((1, 1))
    online.another_process().catch_up(EVENTS)
    online.store.state("events")
    assert online.store.cache is not cache


@stores("lmdb")
def test_a_correction_reads_few_of_a_large_stores_records(online, monkeypatch):
    model = Model(online, VERSIONS)
    model.append([{"user": "a", "ts": number, "id": number, "changed": number} for number in range(2000)])
    model.sync()
    get, asked = lmdb.LmdbWriter.get, []
    monkeypatch.setattr(lmdb.LmdbWriter, "get", lambda self, keys: (asked.extend(keys), get(self, keys))[1])
    model.append([{"user": "b", "ts": 7, "id": 700, "changed": 5000}])
    model.sync()
    assert len(asked) < 20
    assert [row for row in model.served() if row[3] or row[0] == "b"] == [("a", 700, 700, 5000), ("b", 7, 2000, None)]


@stores("lmdb")
def test_a_store_that_has_missed_the_record_of_a_removal_rebuilds(online):
    model = Model(online, VERSIONS)
    for _ in range(3):
        model.append()
    model.sync()
    model.remove(model.batches[1])
    with online.log.manifest.transaction() as manifest:
        online.log.folder.delete(file.path for file in deletion.removals(manifest, "events")[0].files)
    model.sync()
    model.assert_synced()


@pytest.mark.parametrize("kind", ["events", "versions", "table"])
@stores("lmdb", "redis")
def test_older_rows_are_not_loaded_are_trimmed_and_come_back_with_a_longer_retention(online, kind):
    def stored_days():
        with online.store.snapshot() as reader:
            [answer] = reader.read([fetch("a")])
            return [time // DAY for _, time, _, _ in rows_in(answer._replace(purged_before=None))]

    def add(days):
        model.append([{"user": "a", "ts": day * DAY, "id": day, "changed": day * DAY} for day in days])
        model.sync()

    # All of it is decades old, so the retention counts back from the newest row.
    model, earlier = Model(online, replace(SOURCES[kind], online_retention=10 * DAY)), kind == "table"
    add(range(41))
    assert stored_days() == list(range(29 - earlier, 41))
    add([45])
    assert stored_days() == [*range(34 - earlier, 41), 45]
    for retention, first in ((20 * DAY, 24 - earlier), (None, 0), (10 * DAY, 34 - earlier)):
        model.source = replace(model.source, online_retention=retention)
        model.sync()
        assert stored_days() == [*range(first, 41), 45]
        model.assert_synced()


@stores("lmdb")
def test_a_version_from_before_the_horizon_still_ends_an_earlier_booking(online):
    def version(id, ts, changed):
        return {"user": "a", "id": id, "ts": ts * DAY, "changed": changed * DAY}

    model = Model(online, replace(VERSIONS, online_retention=10 * DAY))
    model.append([version(1, 40, 1), version(2, 40, 39)])
    model.sync()
    for later in ([version(1, 5, 3), version(2, 40, 41)], [version(1, 40, 42)]):
        model.append(later)
        model.sync()
        assert model.served()[0] == ("a", 40 * DAY, 0, 3 * DAY)
    model.remove((3, 3))
    model.sync()
    assert model.served()[0] == ("a", 40 * DAY, 0, 42 * DAY)
    model.assert_synced()


@stores("redis_cluster")
def test_a_node_that_missed_corrections_and_removals_is_given_just_those(online, redis_cluster_server, monkeypatch):
    model, node = Model(online, VERSIONS, seed=5), redis_cluster_server.nodes[1]
    for turn in range(4):
        model.append([model.random_row() for _ in range(12)])
        if turn > 1:
            model.remove(model.batches.pop(0))
        model.sync()
        if turn == 1:
            node.client.save()
    restart(redis_cluster_server, node)
    monkeypatch.setattr(sync, "rebuild", None)
    model.sync()
    model.assert_synced()


@stores("lmdb", "redis")
def test_a_refresh_of_wide_rows_neither_writes_nor_serves_the_earlier_ones(online, monkeypatch):
    monkeypatch.setattr(index, "TAIL_ROWS", 4)
    source = replace(TABLE, columns={"user": DType.STR, "value": DType.STR}, deleted=None)
    users = [str(number) for number in range(lmdb.MIN_KEYS)]

    def newest_chunks(at):
        with online.store.snapshot() as reader:
            [answer] = reader.read([fetch(*users, since=at, until=at, with_previous=True)])
            assert decode_chunks(b"".join(chunks_of(answer)), {})[TIME].to_pylist() == [at - 1] * len(users)
            return chunks_of(answer)

    def chunk_ids():
        with online.store.writing("events") as writer:
            records = writer.records(writer.state().space, source.indexes[0])
            return index.entries(records.heads(fetch(users[0]).keys)[0])[:, index.ID].tolist()

    ids = []
    for day in range(5):
        ts = pa.array([day] * len(users), arrow_type(DType.DATETIME))
        online.ingest(pa.table({"user": users, "value": [f"{day:01000d}"] * len(users), "ts": ts}), source)
        assert max(map(len, newest_chunks(day + 1))) < 1500
        ids.append(chunk_ids())
        if day == 3:
            newest_chunks(2)
    assert all(later[:-1] == earlier for earlier, later in itertools.pairwise(ids[:4]))
    # A long run of single rows has been joined.
    assert len(ids[4]) == 2
    assert check(online.store, online.log, source) == []


@stores("lmdb", "redis_cluster")
def test_a_dropped_source_leaves_no_rows_to_the_next_of_its_name(online):
    model = Model(online, VERSIONS)
    model.append()
    model.sync()
    with online.log.manifest.transaction(write=True) as manifest:
        deletion.remove_source(manifest, "events")
    online.store.drop("events")
    assert "does not hold events" in online.served("a")
    model = Model(online, TABLE)
    model.append()
    model.sync()
    model.assert_synced()
    assert online.store.state("events").keys == TABLE.keys


@stores("lmdb")
def test_check_finds_a_wrong_end_of_a_version_and_a_lost_one(online, monkeypatch):
    model = Model(online, VERSIONS)
    model.append([{"user": "a", "ts": 1, "id": 1, "changed": 1}])
    model.sync()
    monkeypatch.setattr("fulmen.platform.online.version_index.VersionIndex.add", lambda *_: None)
    model.append([{"user": "a", "ts": 1, "id": 1, "changed": 2}])
    model.sync()
    faults = check(online.store, online.log, VERSIONS)
    assert any("by user differs" in fault and "other values" in fault for fault in faults)
    assert any("by id differs" in fault for fault in faults)
