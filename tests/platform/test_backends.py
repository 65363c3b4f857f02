"""One contract, held against the event log and the online store on every back end."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.errors import ConflictError
from fulmen.operators.types import DAY, TIME_MAX, TIME_MIN
from fulmen.planner.chunks import decode_chunks
from fulmen.planner.layout import SEQUENCE, TIME
from fulmen.planner.reader import Index
from fulmen.platform.engine import Engine
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.eventlog.compaction import compact, forget_expired_load_keys, remove_replaced
from fulmen.platform.eventlog.erasure import erasing
from fulmen.platform.eventlog.retention import purge
from fulmen.platform.online.check import check
from fulmen.platform.online.index import CHUNK_ROWS, ID, LONG_HISTORY_CHUNKS, TAIL_ROWS, entries, with_entries
from fulmen.platform.online.store import Changes
from fulmen.platform.online.sync import lag_seconds
from tests.support.harness import Workbench, plan_of, second
from tests.support.remote import USERS, Deployment, batch, history, stored_bytes, visible
from tests.support.storage import EVENTS, erase_in_log, events, fetch, has_load_key, rows_of

#: The fixture that gives each setting.
ONLINE_STORES = {"lmdb": {}, "redis": {"online_url": "redis_url"}, "cluster": {"online_url": "redis_cluster_url"}}
ALL_REMOTE = {"registry_url": "postgres_url", "log_url": "s3_url", "online_url": "redis_cluster_url"}
LOGS = {"local": {}, "postgres+s3": ALL_REMOTE}


def deploy(request, root, fixtures):
    return Deployment(root, **{setting: request.getfixturevalue(name) for setting, name in fixtures.items()})


@pytest.fixture(params=ONLINE_STORES)
def online(request, tmp_path):
    return deploy(request, tmp_path, ONLINE_STORES[request.param])


@pytest.fixture(params=LOGS)
def logged(request, tmp_path):
    return deploy(request, tmp_path, LOGS[request.param])


def scanned(log, **options):
    tables = log.scan(EVENTS, EVENTS.columns, **{"position": log.position()} | options)
    return [(row[SEQUENCE], row["value"]) for table in tables for row in table.to_pylist()]


def leftovers(request, deployment):
    url = deployment.settings.online_url
    if url is None:
        return b"".join(path.read_bytes() for path in deployment.store.path.rglob("*") if path.is_file())
    return stored_bytes(request.getfixturevalue("redis_cluster_server" if "+cluster" in url else "redis_server"), url)


def test_a_log_keeps_order_positions_and_load_keys_through_compaction(logged):
    log = logged.log
    log.append(EVENTS, [BatchPart(history([30, 10]), load_key="key:a\0", digest="one")])
    assert log.append(EVENTS, [BatchPart(history([30, 10]), load_key="key:a\0", digest="one")]).rows == 0
    with pytest.raises(ConflictError):
        log.append(EVENTS, [BatchPart(history([99]), load_key="key:a\0", digest="another")])
    logged.append(history([20]))
    for _ in range(2):
        assert scanned(log) == scanned(pickle.loads(pickle.dumps(log))) == [(1, 30), (2, 10), (3, 20)]
        assert (scanned(log, position=2), scanned(log, after=2)) == ([(1, 30), (2, 10)], [(3, 20)])
        assert scanned(log, since=10, until=30) == [(2, 10), (3, 20)]
        compact(log, "events", fully=True)
    remove_replaced(log, 0, fully=True)
    assert len(log.files("events", position=3)) == len(log.folder.listing()) == 1
    logged.catch_up()
    assert logged.served("a") == [[10, 20, 30]]


def test_a_log_forgets_expired_load_keys_and_ended_erasures_and_knows_its_lag(logged):
    log = logged.log
    log.append(
        EVENTS, [BatchPart(history([1]), str(lifetime), load_key_lifetime=lifetime) for lifetime in (None, -DAY, DAY)]
    )
    forget_expired_load_keys(log)
    assert [has_load_key(log, str(lifetime)) for lifetime in (None, -DAY, DAY)] == [True, False, True]
    assert lag_seconds(logged.store, log, "events") > 0

    def unfinished():
        with log.manifest.transaction() as manifest:
            return [erasure.entity["user"] for erasure in manifest.unfinished_erasures()]

    with erasing(log, "events", pa.table({"user": ["a\0" * 5000]})):
        with erasing(log, "events", pa.table({"user": ["b"]})):
            assert len(unfinished()) == 2
        assert unfinished() == ["a\0" * 5000]
    assert unfinished() == []


def test_a_batch_that_fails_leaves_nothing_in_the_log(logged):
    def tables():
        yield history([2])
        raise fm.InputError("a bad row")

    logged.append(history([1]))
    with pytest.raises(fm.InputError):
        logged.log.append(EVENTS, [BatchPart(history([3])), BatchPart(tables(), load_key="file:b")])
    assert (scanned(logged.log), has_load_key(logged.log, "file:b")) == ([(1, 1)], False)


def test_concurrent_writers_of_a_log_count_each_id_once(logged):
    source = replace(EVENTS, id="value")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: logged.append(history([number, number + 1]), source), range(4)))
    rows = pa.concat_tables(logged.log.scan(source, source.columns, position=logged.log.position()))
    assert sorted(rows["value"].to_pylist()) == list(range(5))


@pytest.mark.usefixtures("short_linger")
def test_erased_rows_leave_the_files_of_a_log(logged):
    logged.ingest(events(["a", "forgotten", "a"], [1, 2, 3], [1, 2, 3]))
    (before,) = logged.log.folder.listing()
    assert erase_in_log(logged.log, user="forgotten") == 1
    assert (scanned(logged.log), before in logged.log.folder.listing()) == ([(1, 1), (3, 3)], False)
    logged.catch_up()
    assert logged.served("a", "forgotten") == [[1, 3], []]


def test_a_store_holds_every_row_in_order(online):
    random = np.random.default_rng(0)
    keys = ["a", "", "{b}*\0", "x" * 300 + "1", "x" * 300 + "2", "unknown"]
    every_row = []
    for size in (1, TAIL_ROWS, 8 * CHUNK_ROWS, 3, 5 * TAIL_ROWS, 4 * CHUNK_ROWS, 1):
        users = random.choice(np.array([*keys[:-1], "a", "a", None], object), size).tolist()
        times = random.integers(*sorted(random.choice(range(-50, 50), 2, replace=False)), size).tolist()
        values = range(len(every_row), len(every_row) + size)
        online.ingest(events(users, times, values))
        every_row += zip(times, values, users, strict=True)
    every_row.sort()

    assert online.served(*keys) == [[value for _, value, user in every_row if user == key] for key in keys]
    for since in range(-55, 55, 9):
        inside = {value for time, value, user in every_row if user == "a" and since <= time < since + 5}
        previous = [value for time, value, user in every_row if user == "a" and time < since][-1:]
        assert inside <= set(online.served("a", since=since, until=since + 5)[0])
        assert inside.union(previous) <= set(online.served("a", since=since, until=since + 5, with_previous=True)[0])
    assert check(online.store, online.log, EVENTS) == []


@pytest.mark.parametrize("start", [TIME_MIN, TIME_MAX - 4 * CHUNK_ROWS])
def test_only_the_chunks_that_overlap_are_fetched_at_the_ends_of_time(online, start):
    times = list(range(start, start + 4 * CHUNK_ROWS))
    online.ingest(history(times))
    third = times[2 * CHUNK_ROWS : 3 * CHUNK_ROWS]
    assert online.served("a", since=third[0], until=third[-1] + 1) == [third]
    assert online.served("a", since=third[-1] + 1, until=third[-1] + 1, with_previous=True) == [third]


def test_a_source_or_index_is_not_ready_until_it_is_built(online):
    assert "builds it from the event log" in online.served("a")
    online.catch_up()
    assert online.served("a") == [[]]
    online.ingest(events(["a", "b"], [1, 2], [7, 7]))
    assert "no index of events by value" in online.served(7, column="value")
    online.catch_up(replace(EVENTS, keys=(("value",),)))
    online.ingest(events(["c"], [3], [7]))
    assert (online.served(7, column="value"), online.served("c")) == ([[7, 7, 7]], [[7]])
    with online.store.snapshot() as reader:
        assert reader.read([fetch("a")._replace(keys=[], since=[], until=[])])[0].newest == 3


def test_a_request_keeps_to_the_batches_that_it_first_saw(online):
    online.ingest(history([0] * CHUNK_ROWS))
    with online.store.snapshot() as reader:
        reader.read([fetch("b")])
        online.ingest(history([1] * 3 * CHUNK_ROWS))
        whole, latest = reader.read([fetch("a"), fetch("a", since=5, until=5, with_previous=True)])
        assert visible(whole) == visible(latest) == [[0] * CHUNK_ROWS]


def test_an_outline_keeps_its_chunks_and_closes_none_with_an_invisible_row(online):
    count = LONG_HISTORY_CHUNKS + 2
    online.ingest(history(range(count * CHUNK_ROWS)))
    outlined = fetch("a")._replace(rows_since=TIME_MAX)
    with online.store.snapshot() as reader:
        (before,) = reader.read([outlined])
        online.ingest(history([3 * CHUNK_ROWS + 7]))
        (after,) = reader.read([outlined])
        assert (len(rows_of(before)), before.outlines[0].closed) == (0, count)
        for answer in (before, after):
            outline = answer.outlines[0]
            rows = decode_chunks(b"".join(outline.read(range(outline.closed))), EVENTS.columns)
            assert rows[TIME].to_pylist() == list(range(len(rows)))
            assert len(rows) >= 3 * CHUNK_ROWS


def test_readers_see_whole_batches_of_concurrent_writers(online):
    online.ingest(batch(0))
    with ThreadPoolExecutor(3) as threads:
        writes = [threads.submit(online.another_process().ingest, batch(number)) for number in range(1, 7)]
        while not all(write.done() for write in writes):
            assert 0 in online.batches()
            time.sleep(0.01)
    assert [write.result() for write in writes] == [None] * 6
    assert online.batches() == list(range(7))


@pytest.mark.usefixtures("short_linger")
def test_erased_and_purged_rows_leave_no_bytes_in_a_store(request, online):
    day, now = 86_400 * 10**6, time.time_ns() // 1000
    source = replace(EVENTS, retention=day)
    for user, start in (("forgotten", now), ("forgotten", now - 5), ("expired", now - 3 * day), ("kept", now)):
        online.ingest(history(range(start, start + 2 * TAIL_ROWS), user), source)
    assert all(word in leftovers(request, online) for word in (b"forgotten", b"expired"))

    erase_in_log(online.log, user="forgotten")
    online.catch_up(source)
    purge(online.log, source, delay=0)
    online.catch_up(source)
    online.store.scrub()
    assert [word in leftovers(request, online) for word in (b"forgotten", b"expired", b"kept")] == [False, False, True]
    assert list(map(len, online.served("forgotten", "expired", "kept"))) == [0, 0, 2 * TAIL_ROWS]
    with online.store.snapshot() as reader:
        assert now - 3 * day < reader.read([fetch("kept")])[0].purged_before < now
    assert check(online.store, online.log, source) == []


@pytest.mark.usefixtures("short_linger")
def test_a_rebuild_serves_the_same_rows(online):
    online.ingest(batch(1))
    online.store.rebuild(online.log, [EVENTS])
    online.ingest(batch(2))
    assert online.batches() == [1, 2]


@pytest.mark.parametrize("rows", [3, 2 * CHUNK_ROWS, 2 * CHUNK_ROWS + 3])
def test_a_record_that_is_cut_short_is_not_read(online, rows):
    online.ingest(history(range(rows)))
    (key,), space = fetch("a").keys, online.store.state("events").space

    def records(writer):
        return writer.records(space, Index("events", ("user",)))

    with online.store.writing("events") as writer:
        (head,) = records(writer).heads([key])
        chunk_id = int(entries(with_entries(head))[0, ID])
        (chunk,) = records(writer).chunks([(key, chunk_id)])
    lengths = [1, 8, 24, 40, 48, -48, -8, -1]
    damages = [Changes([(key, head[:length])], [], []) for length in lengths]
    damages += [Changes([(key, head)], [(key, chunk_id, chunk[:length])], []) for length in lengths if chunk]
    for damage in damages:
        with online.store.writing("events") as writer:
            records(writer).write(damage)
            writer.flush()
        # Many keys are read in another way than few.
        for keys in (["a"], [*USERS, "a"], ["a", *USERS]):
            assert "wrong length" in online.served(*keys)
        assert online.served("b") == [[]]
    with pytest.raises(fm.StorageError, match="wrong length"):
        online.ingest(history([0]))


def test_a_candidates_field_in_the_request_is_refused_beside_candidates(tmp_path):
    ad = fm.candidate({"ad": int}).ad
    engine = Workbench(tmp_path).engine({"twice": ad * 2})
    assert engine.get({"ad": 1}).to_dict() == {"twice": 2}
    with pytest.raises(fm.InputError, match='"ad" is a field of each candidate'):
        engine.get({"ad": 1}, [{"ad": 2}])


def test_an_engine_answers_from_a_long_history_and_for_candidates(online, tmp_path):
    source = Workbench(tmp_path / "unused").declare(fm.events, "events", {"user": str, "value": int}, "ts", ["user"])
    own, other = source.lookup(user=fm.request({"me": str}).me), source.lookup(user=fm.candidate({"you": str}).you)
    size = 40 * CHUNK_ROWS
    online.ingest(events(["a"] * size, np.arange(size) * 10**6, range(size)))
    online.ingest(batch(5))
    features = {"all": own.sum("value"), "hour": own.within("1h").count(), "yours": other.sum("value")}
    engine = Engine(plan_of(features), online.store)
    for at in (size, 30_000, size):
        result = engine.get({"me": "a"}, [{"you": user} for user in [*USERS, "nobody"]], at=second(at))
        assert result.to_dict() == {"all": sum(range(at)), "hour": 3600, "yours": [5] * len(USERS) + [0]}
    assert online.store.cache.nbytes > 0
