import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fulmen as fm
from fulmen.operators.types import DType
from fulmen.planner.chunks import encode_keys
from fulmen.planner.grouping import group_by_key
from fulmen.planner.layout import SEQUENCE, TIME
from fulmen.planner.ordering import time_order
from fulmen.planner.reader import Unavailable
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.memory_store import LogReader
from fulmen.platform.online import lmdb, lmdb_files
from fulmen.platform.online.check import check
from fulmen.platform.online.index import CHUNK_ROWS, TAIL_ROWS
from fulmen.platform.online.lmdb import LmdbStore, state_key
from fulmen.platform.online.lmdb_files import FORMAT_KEY
from tests.support.remote import history
from tests.support.servers import wait_until
from tests.support.storage import EVENTS, Storage, events, fetch, index_keys, rows_of

BY_VALUE_TOO = replace(EVENTS, keys=(("user",), ("value",)))


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path)


def edit(storage, change):
    storage.store.files.current()[0].write(change)


def chunks(storage):
    """{chunk ID: chunk}, tails aside."""
    records = {}
    edit(storage, lambda transaction: records.update(iter(transaction.cursor())))
    prefix = index_keys(storage.store).chunks
    return {key.removeprefix(prefix): value for key, value in records.items() if key.startswith(prefix)}


SIZES = st.sampled_from([1, 3, TAIL_ROWS, TAIL_ROWS + 1, CHUNK_ROWS, CHUNK_ROWS + 1, 3 * CHUNK_ROWS])
BATCHES = st.tuples(SIZES, st.integers(-50, 50), st.sampled_from([1, 3, 60]), st.sampled_from([1, 4]), st.booleans())


@settings(max_examples=40)
@given(st.lists(BATCHES, min_size=1, max_size=6), st.integers(-55, 55), st.integers(0, 40))
def test_both_readers_hold_every_row_in_order(batches, since, length):
    random = np.random.default_rng(0)
    names = ["a", "b", "", None]
    every_row = []
    with tempfile.TemporaryDirectory() as folder:
        storage = Storage(folder)
        for size, start, spread, user_count, is_live in batches:
            users = [names[number] for number in random.integers(0, user_count, size)]
            times = (start + random.integers(0, spread, size)).tolist()
            sequences = range(len(every_row) + 1, len(every_row) + 1 + size)
            (storage.commit if is_live else storage.ingest)(events(users, times, sequences))
            every_row += zip(users, times, sequences, sequences, strict=True)

        offline = LogReader(storage.log, {"events": EVENTS}, {EVENTS.indexes[0]: EVENTS.columns})
        keys = ["b", "unknown", "a", ""]
        window = {"since": since, "until": since + length}
        fetches = [fetch(*keys), fetch(*keys, **window), fetch(*keys, **window, with_previous=True)]
        with storage.store.snapshot() as online:
            answers = [reader.read(fetches) for reader in (online, offline)]

    for number, key in enumerate(keys):
        expected = sorted(row for row in every_row if row[0] == key)
        inside = [row for row in expected if since <= row[1] < since + length]
        previous = [row for row in expected if row[1] < since][-1:]
        for answer in answers:
            tables = [rows_of(each, number).select(["user", TIME, SEQUENCE, "value"]) for each in answer]
            whole, windowed, with_previous = (list(zip(*table.to_pydict().values(), strict=True)) for table in tables)
            assert whole == expected
            assert set(inside) <= set(windowed)
            assert set(previous + inside) <= set(with_previous)
    assert answers[0][0].watermark == offline.position == len(every_row)


def test_a_stream_extends_tails_of_distinct_texts_through_a_new_column(storage):
    random, users, batches = np.random.default_rng(0), [str(number) for number in range(30)], []
    source = replace(EVENTS, columns=EVENTS.columns | {"note": DType.STR})
    for number in range(20):
        rows = events(random.choice(users, 250), random.integers(number * 10, number * 10 + 15, 250), range(250))
        rows = rows.append_column("note", [[f"{number} {row}" * (row % 40) or None for row in range(250)]])
        if number >= 8:
            source = replace(source, columns=source.columns | {"price": DType.FLOAT})
            rows = rows.append_column("price", [random.random(250)])
        storage.commit(rows, source)
        batches.append(rows)
    every_row = pa.concat_tables(batches, promote_options="default").sort_by("ts").drop_columns("ts").to_pylist()
    for user in users:
        served = rows_of(storage.read(user), columns=source.columns).select(list(source.columns))
        assert served.to_pylist() == [row for row in every_row if row["user"] == user]


@pytest.mark.parametrize("rows", [3, CHUNK_ROWS + 3])
def test_a_stream_does_not_extend_a_head_that_is_cut_short(storage, rows):
    storage.ingest(history(range(rows)))
    key = index_keys(storage.store).heads + fetch("a").keys[0]
    with storage.store.files.current()[0].reading() as transaction:
        head = bytes(transaction.get(key))
    for length in (0, 1, 8, 40, -8, -1):
        edit(storage, lambda transaction, length=length: transaction.put(key, head[:length]))
        with pytest.raises(fm.StorageError, match="wrong length"):
            storage.commit(history([rows]))
    edit(storage, lambda transaction: transaction.put(key, head))
    storage.store.catch_up(storage.log, [EVENTS])
    assert storage.served("a") == [*range(rows), *[rows] * 6]


def test_thousands_of_keys_survive_a_second_batch(storage):
    users = [str(number) for number in range(10_000)]
    storage.ingest(events(users, [2] * len(users), range(len(users))))
    storage.ingest(events(users[::-1], [1] * len(users), range(len(users))))
    for number in (0, 4095, 4096, 9999):
        assert storage.served(str(number)) == [9999 - number, number]


def test_the_file_keeps_room_for_the_pages_of_one_batch_only(storage):
    users = [str(number) for number in range(5000)]
    for number in range(5):
        storage.ingest(events(users, [number] * len(users), range(len(users))))
    environment = storage.store.files.current()[0]
    with environment.reading() as transaction:
        leaves = transaction.stat()["leaf_pages"]
    # Each batch copies every leaf.
    assert environment.used_bytes() < 2.2 * leaves * environment.page_size


def test_the_prefixes_of_dropped_indexes_are_used_again_until_none_is_free(storage, monkeypatch):
    monkeypatch.setattr(lmdb, "_NUMBERS", range(1, 3))
    first, last = replace(EVENTS, name="first"), replace(EVENTS, name="last")
    storage.ingest(events(["a", "b"], [1, 1], [1, 1]), first)
    storage.ingest(events(["c"], [2], [2]), last)
    with pytest.raises(fm.StorageError, match="at most 2 indexes"):
        storage.ingest(events(["a"], [3], [3]))
    storage.store.drop("first")
    storage.store.catch_up(storage.log, [EVENTS])
    assert [storage.served(user) for user in "abc"] == [[3], [], []]
    assert check(storage.store, storage.log, last) == []


def test_only_the_chunks_that_overlap_are_fetched(storage):
    storage.ingest(history(range(10 * CHUNK_ROWS + 5)))
    third = list(range(2 * CHUNK_ROWS, 3 * CHUNK_ROWS))
    assert storage.served("a", since=third[0], until=third[-1] + 1) == third
    assert storage.served("a", since=third[-1] + 1, until=third[-1] + 1, with_previous=True) == third
    assert storage.served("a", since=10**9) == storage.served("a", until=0) == []


def test_appending_leaves_old_chunks_alone_and_a_late_row_replaces_one(storage):
    end = 10 * CHUNK_ROWS
    storage.ingest(history(range(end)))
    before = chunks(storage)
    assert len(before) == 10

    storage.ingest(history([end]))
    assert chunks(storage) == before

    storage.ingest(history([3 * CHUNK_ROWS + 7]))
    after = chunks(storage)
    assert len(before.keys() - after.keys()) == 1
    assert all(after[key] == before[key] for key in before.keys() & after.keys())
    assert storage.served("a") == sorted([*range(end + 1), 3 * CHUNK_ROWS + 7])


def test_a_trickle_of_rows_fills_whole_chunks(storage):
    for start in range(0, 2 * CHUNK_ROWS, 64):
        storage.ingest(history(range(start, start + 64)))
    assert len(chunks(storage)) == 2
    assert storage.served("a") == list(range(2 * CHUNK_ROWS))


def test_a_snapshot_does_not_see_later_ingests(storage):
    storage.ingest(history([1]))
    with storage.store.snapshot() as reader:
        storage.ingest(history([2]))
        [answer] = reader.read([fetch("a")])
        assert rows_of(answer)["value"].to_pylist() == [1]
    assert storage.served("a") == [1, 2]


def test_it_catches_up_once_after_a_crash(storage):
    storage.ingest(history([1]))
    storage.log.append(EVENTS, [BatchPart(history([2]))])
    assert storage.served("a") == [1]
    for _ in range(2):
        storage.store.catch_up(storage.log, [EVENTS])
        assert storage.served("a") == [1, 2]


@pytest.mark.parametrize("spread", [3, 2**40, 2**58])
def test_rows_are_grouped_by_key_then_time_then_place(spread):
    random, count = np.random.default_rng(0), 6000
    times = random.integers(-spread, spread, 40)[random.integers(0, 40, count)] + random.integers(0, 3, count)
    names, numbers = random.choice(["a", "", None], count), random.choice([0.0, -0.0, 1.5, None], count)
    rows = pa.table({"name": names.tolist(), "number": numbers.tolist(), TIME: times})
    groups = group_by_key(pa.concat_tables([rows[:7], rows[7:]]), ["name", "number"], time_order(rows))
    keys = encode_keys([rows["name"], rows["number"]]).to_pylist()
    expected = sorted((key, moment, row) for row, (key, moment) in enumerate(zip(keys, times, strict=True)) if key)
    assert groups.order.tolist() == [row for *_, row in expected]
    assert groups.keys.take(np.repeat(range(4), np.diff(groups.bounds))).to_pylist() == [key for key, *_ in expected]


def test_a_batch_that_is_half_written_is_invisible_and_then_counts_once(storage, monkeypatch):
    storage.ingest(history(range(0, 4000, 2)))
    monkeypatch.setattr(lmdb, "TRANSACTION_BYTES", 1)
    storage.store = LmdbStore(storage.store.path, sync_bytes=2**17)
    for rows in (history(range(1, 4000, 2)), history([1], "b"), history([4000])):
        storage.log.append(EVENTS, [BatchPart(rows)])
    last = storage.log.path / storage.log.files("events", position=storage.log.position())[-1].path
    aside = last.rename(last.with_suffix(".aside"))
    with pytest.raises(fm.StorageError, match=last.name):
        storage.store.catch_up(storage.log, [EVENTS])
    answer = storage.read("a")
    assert answer.watermark == 2000 < len(rows_of(answer))

    aside.rename(last)
    storage.store.catch_up(storage.log, [EVENTS])
    assert (storage.served("a"), storage.served("b")) == (list(range(4001)), [1])


def test_a_source_with_a_path_is_unavailable_until_something_is_ingested(storage):
    source = replace(EVENTS, path="events.parquet")
    storage.store.catch_up(storage.log, [source])
    assert "only backfill reads" in storage.read("a").cause
    storage.ingest(history([1]), source)
    assert storage.served("a") == [1]


def test_a_source_without_rows_is_unavailable_until_it_is_known_to_be_empty(storage):
    assert isinstance(storage.read("a"), Unavailable)
    storage.store.catch_up(storage.log, [EVENTS])
    assert storage.served("a") == []


def test_a_lost_watermark_is_unavailable_until_the_rebuild(storage):
    storage.ingest(history(range(2000)))
    old_chunks = chunks(storage)
    edit(storage, lambda transaction: transaction.delete(state_key("events")))
    assert "does not hold events" in storage.read("a").cause
    storage.store.catch_up(storage.log, [EVENTS])
    assert storage.served("a") == list(range(2000))
    assert not old_chunks.keys() & chunks(storage).keys()


def test_a_new_key_is_indexed_from_the_log(storage):
    storage.ingest(events(["a", "b"], [1, 2], [7, 7]))
    storage.log.append(EVENTS, [BatchPart(events(["c"], [3], [7]))])
    assert "no index of events by value" in storage.read(7, column="value").cause
    storage.store.catch_up(storage.log, [BY_VALUE_TOO])
    assert rows_of(storage.read(7, column="value"))["user"].to_pylist() == ["a", "b", "c"]
    assert storage.served("a") == [7]


def test_a_writer_with_an_older_declaration_keeps_newer_keys_and_columns(storage):
    newer = replace(BY_VALUE_TOO, columns=EVENTS.columns | {"price": DType.FLOAT})
    storage.ingest(events(["a"], [1], [7]).append_column("price", pa.array([2.5])), newer)
    storage.ingest(events(["a"], [2], [7]), EVENTS)
    for answer in (storage.read("a"), storage.read(7, column="value")):
        assert rows_of(answer, columns=newer.columns)["price"].to_pylist() == [2.5, None]


def test_the_rows_of_another_log_are_dropped(storage, tmp_path):
    storage.ingest(history([1]))
    other = EventLog(tmp_path / "other")
    other.append(EVENTS, [BatchPart(history([2])), BatchPart(history([3]))])
    storage.store.catch_up(other, [EVENTS])
    assert storage.served("a") == [2, 3]


def test_long_keys_that_differ_only_at_the_end_stay_apart(storage):
    users = ["x" * length + end for length in (250, 251, 600, 70_000) for end in "ab"]
    storage.ingest(events(users, [1] * len(users), range(len(users))))
    assert [storage.served(user) for user in users] == [[number] for number in range(len(users))]


def test_a_newer_format_is_refused(storage, tmp_path):
    storage.ingest(history([1]))
    edit(storage, lambda transaction: transaction.put(FORMAT_KEY, b"99"))
    shutil.copytree(storage.store.path, tmp_path / "copy")
    with pytest.raises(fm.StorageError, match=r"has format 99.*Upgrade Fulmen"):
        LmdbStore(tmp_path / "copy").catch_up(storage.log, [EVENTS])


@pytest.mark.parametrize("damage", [lambda data: b"not a database" * 1000, lambda data: data[: len(data) // 2]])
def test_a_damaged_store_says_how_to_rebuild_it_and_can_be(storage, tmp_path, damage):
    storage.ingest(history(range(100 * CHUNK_ROWS)))
    shutil.copytree(storage.store.path, tmp_path / "copy")
    [file] = tmp_path.glob("copy/*/data.mdb")
    file.write_bytes(damage(file.read_bytes()))
    storage.store = LmdbStore(tmp_path / "copy")
    assert "fulmen doctor --rebuild" in storage.read("a").cause
    with pytest.raises(fm.StorageError, match="fulmen doctor --rebuild"):
        storage.store.catch_up(storage.log, [EVENTS])
    storage.store.rebuild(storage.log, [EVENTS])
    assert storage.served("a") == list(range(100 * CHUNK_ROWS))
    assert not file.exists()


def test_one_folder_opens_many_times_and_again_after_it_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(lmdb_files, "_FILE_CHECK_SECONDS", 0.05)
    first = Storage(tmp_path / "data")
    first.ingest(history([1]))
    (tmp_path / "link").symlink_to(tmp_path / "data")
    assert Storage(tmp_path / "link").served("a") == [1]

    shutil.rmtree(tmp_path / "data")
    second = Storage(tmp_path / "data")
    second.ingest(history([2]))
    assert second.served("a") == [2]
    wait_until(lambda: first.served("a") == [2])


def test_hundreds_of_snapshots_may_be_open_at_once(storage):
    storage.ingest(history([1]))
    with ExitStack() as stack:
        readers = [stack.enter_context(storage.store.snapshot()) for _ in range(500)]
        assert {reader.read([fetch("a")])[0].watermark for reader in readers} == {1}


_READ_AS_PID_1 = """
import sys
from pathlib import Path
from fulmen.platform.online.lmdb import LmdbStore
store = LmdbStore(Path(sys.argv[1]))
print(store.state("events").applied.last_sequence, flush=True)
sys.stdin.read()
"""


def test_a_second_container_with_the_same_process_id_is_told_the_cause(storage):
    container = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"], check=False).returncode:
        pytest.skip("needs PID namespaces")
    storage.ingest(history([1]))
    command = [*container, sys.executable, "-c", _READ_AS_PID_1, storage.store.path]
    options = {"cwd": Path(__file__).parents[3], "text": True}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as first:
        assert first.stdout.readline() == "1\n"
        second = subprocess.run(command, input="", capture_output=True, check=False, **options)
    assert "another container has it open under the same process ID (1)" in second.stderr
    assert "damaged" not in second.stderr
