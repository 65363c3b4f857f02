import os
import pickle
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import sqlalchemy as sa

import fulmen as fm
from fulmen.operators.types import HOUR, SECOND, DType
from fulmen.planner.layout import SEQUENCE, TIME
from fulmen.platform.eventlog import append as appending
from fulmen.platform.eventlog import compaction, dedup, hashing
from fulmen.platform.eventlog import log as reading
from fulmen.platform.eventlog.append import BatchPart, PartOutcome
from fulmen.platform.eventlog.files import MAX_CLOCK_SKEW
from fulmen.platform.eventlog.hashing import hash_values
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import LOG_FORMAT
from fulmen.platform.source import INGESTED
from tests.support.storage import EVENTS, Storage, erase_in_log, events, has_load_key


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path)


def test_rows_are_numbered_in_commit_order_across_sources(storage):
    log = storage.log
    log.append(EVENTS, [BatchPart(events(["a", "b"], [9, 3], [1, 2])), BatchPart(events(["c"], [5], [3]))])
    log.append(replace(EVENTS, name="../other"), [BatchPart(events(["a"], [0], [0]))])
    log.append(EVENTS, [BatchPart(events(["a"], [1], [4]))])

    assert log.position() == 5
    assert storage.logged().select(["value", TIME, SEQUENCE]).to_pydict() == {
        "value": [1, 2, 3, 4],
        TIME: [9, 3, 5, 1],
        SEQUENCE: [1, 2, 3, 5],
    }
    assert [file.rows for file in log.files("events", position=4)] == [3]
    assert [file.first_sequence for file in log.files("events", after=3, position=5)] == [5]
    assert len(list(log.path.glob("rows/*/*.parquet"))) == 3


def test_a_load_key_counts_once_for_each_source_and_leaves_no_second_file(storage):
    part = BatchPart(events(["a"], [1], [1]), "key")
    first, again = PartOutcome(True, rows=1, first_rows=1), PartOutcome(False, first_rows=1)
    assert storage.log.append(EVENTS, [part, part]).parts == [first, again]
    assert storage.log.append(EVENTS, [part]).parts == [again]
    assert storage.log.append(replace(EVENTS, name="other"), [part]).parts == [first]
    assert storage.log.position() == len(list(storage.log.path.glob("rows/*/*"))) == 2


def test_a_new_column_is_null_in_old_rows(storage):
    wider = replace(EVENTS, columns=EVENTS.columns | {"price": DType.FLOAT})
    storage.ingest(events(["a"], [1], [1]))
    storage.ingest(events(["a"], [2], [2]).append_column("price", pa.array([2.5])), wider)
    assert storage.logged(wider)["price"].to_pylist() == [None, 2.5]


def test_a_changed_type_or_time_is_refused(storage):
    rows = events(["a"], [1], [1])
    storage.ingest(rows)
    as_float = replace(EVENTS, columns=EVENTS.columns | {"value": DType.FLOAT})
    with pytest.raises(fm.InputError, match='"value" of events is stored as int but declared as float'):
        storage.log.append(as_float, [BatchPart(rows)])
    with pytest.raises(fm.InputError, match="stored with time='ts'"):
        storage.ingest(rows, replace(EVENTS, time=None))
    assert storage.log.position() == len(list(storage.log.path.glob("rows/*/*"))) == 1


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("file://mnt/log", "three slashes"),
        ("ftp://127.0.0.1/log", "s3://"),
        ("s3://bucket?region=x&secret=hush", "options"),
    ],
)
def test_a_bad_log_url_is_explained_without_its_secrets(tmp_path, url, cause):
    with pytest.raises(fm.InputError, match=f"log_url.*{cause}") as raised:
        EventLog(tmp_path, url)
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_erase_keeps_the_other_rows_of_orphans_wherever_the_log_is(tmp_path, request, is_remote):
    log = EventLog(tmp_path, request.getfixturevalue("s3_url") if is_remote else (tmp_path / "shared").as_uri())
    with log.manifest.transaction() as manifest:
        log_id = manifest.head.id
    for users in (["a", "b"], ["a"], ["c"]):
        log.folder.write(log_id, "events", events(users, [1] * len(users), [1] * len(users)), "ts")
    erase_in_log(log, user="a")
    found = [
        [log.folder.read_stored(path)["user"].to_pylist() for path in log.folder.listing(parent)]
        for parent in ("rows", "orphans")
    ]
    assert found == [[["c"]], [["b"]]]


def test_a_newer_format_is_refused(storage):
    with closing(sqlite3.connect(storage.log.path / "manifest.sqlite")) as manifest, manifest:
        manifest.execute("UPDATE log SET format = ?", (LOG_FORMAT + 1,))
    with pytest.raises(fm.StorageError, match=rf"has format {LOG_FORMAT + 1}.*Upgrade Fulmen"):
        EventLog(storage.log.path)


def test_a_lost_manifest_is_not_an_empty_log(storage):
    storage.ingest(events(["a"], [1], [1]))
    (storage.log.path / "manifest.sqlite").unlink()
    with pytest.raises(fm.StorageError, match="lost its manifest"):
        EventLog(storage.log.path)


def test_a_damaged_file_is_named(storage):
    storage.ingest(events(["a"] * 100, range(100), range(100)))
    [path] = storage.log.path.glob("rows/*/*.parquet")
    content = bytearray(path.read_bytes())
    content[300] ^= 1
    path.write_bytes(content)
    with pytest.raises(fm.StorageError, match=path.name):
        storage.logged()


def values(log, source=EVENTS, **options):
    tables = log.scan(source, source.columns, **{"position": log.position()} | options)
    return [value for table in tables for value in table["value"].to_pylist()]


def test_a_load_key_with_other_content_is_a_conflict_and_stores_nothing(storage):
    log = storage.log
    log.append(EVENTS, [BatchPart(events([], [], []), "key", "nothing")])
    with pytest.raises(fm.ConflictError, match="new key"):
        log.append(EVENTS, [BatchPart(events(["a"], [1], [1])), BatchPart(events(["a"], [2], [2]), "key", "a row")])
    assert (log.position(), log.contents("events")) == (0, None)


def test_a_stream_that_fails_leaves_nothing(storage, monkeypatch):
    monkeypatch.setattr(appending, "FILE_BYTES", 100)

    def tables():
        yield events(["a"] * 20, range(20), range(20))
        assert list(storage.log.path.glob("rows/*/*"))
        raise fm.InputError("a bad row")

    with pytest.raises(fm.InputError, match="a bad row"):
        storage.log.append(EVENTS, [BatchPart(tables(), "file")])
    assert (has_load_key(storage.log, "file"), list(storage.log.path.glob("rows/*/*"))) == (False, [])


def test_a_part_whose_load_key_another_writer_brings_meanwhile_is_left_out_with_its_ids(storage):
    log, source = storage.log, replace(EVENTS, id="value")
    parts = [BatchPart(events(["a"], [number], [number]), f"key {number}") for number in range(3)]
    appended = log.append(source, parts, lambda: log.append(source, [BatchPart(events(["a"], [9], [9]), "key 1")]))
    assert [part.counted for part in appended.parts] == [True, False, True]
    assert log.append(source, [BatchPart(parts[1].rows)]).rows == 1
    assert values(log, source) == [9, 0, 2, 1]


def test_of_each_id_the_first_row_wins_as_in_a_dict(storage, monkeypatch):
    # Few buckets, so that they are merged; small files and partitions, so that a batch has several of each.
    for module, name, value in [
        (dedup, "_BUCKET_BITS", 8),
        (hashing.HashPartitions.partitions, "__defaults__", (50,)),
        (appending, "FILE_BYTES", 4000),
    ]:
        monkeypatch.setattr(module, name, value)
    source, random = replace(EVENTS, id="user"), np.random.default_rng(0)
    names = [None, "", "\0", *(f"{number}" * (number % 12 + 1) for number in range(5000))]
    first, expected = {}, []
    for size in [1, 300, 5, *[200] * 20]:
        users = [names[number] for number in random.integers(0, random.choice([6, len(names)]), size)]
        numbers = random.choice([None, 0, 1], size).tolist()
        repeats, before = [], len(expected)
        for user, number in zip(users, numbers, strict=True):
            if user is not None and user in first:
                repeats.append((user, first[user] != number))
            else:
                first[user] = number
                expected.append({"user": user, "value": number})
        rows = events(users, [0] * size, numbers)
        appended = storage.log.append(source, [BatchPart(rows[: size // 2]), BatchPart([rows[size // 2 :]])])
        differing = [user for user, differs in repeats if differs]
        assert (appended.rows, appended.repeated_ids) == (len(expected) - before, len(repeats))
        assert (appended.differing_ids, appended.differing_examples) == (len(differing), differing[:10])
    assert storage.logged().select(["user", "value"]).to_pylist() == expected
    assert storage.log.contents("events").rows == len(expected)


def test_a_repeat_does_not_differ_by_a_new_column_that_it_leaves_null(storage):
    source = replace(EVENTS, id="value")
    storage.log.append(source, [BatchPart(events(["a", "a"], [1, 1], [1, 2]))])
    rows = events(["a", "a"], [1, 1], [1, 2]).append_column("price", pa.array([None, 2.5]))
    appended = storage.log.append(replace(source, columns=source.columns | {"price": DType.FLOAT}), [BatchPart(rows)])
    assert (appended.rows, appended.repeated_ids, appended.differing_examples) == (0, 2, [2])


def test_values_that_nearly_agree_have_different_hashes():
    texts = [start + "\0" * zeros + end for start in ("", "a" * 8, "b" * 8) for zeros in range(18) for end in ("", "a")]
    texts = sorted({*texts, "a" * 8 + "b" * 8, "b" * 8 + "a" * 8})
    hashes = hash_values(pa.chunked_array([texts]), "seed").tolist()
    assert len(set(hashes)) == len(texts)
    assert [hash_values(pa.chunked_array([[text]]), "seed")[0] for text in texts] == hashes


@pytest.mark.parametrize(
    "values",
    [
        pa.array([0, 1, -1, 2**63 - 1, -(2**63), None]),
        pa.array([0.0, -0.0, 1.5, -1e308, 5e-324, float("inf"), float("nan"), None]),
        pa.array([True, False, None]),
        pa.array([0, -1, 1_700_000_000_000_000, None], pa.timestamp("us", "UTC")),
        pa.array(["", "\0", "a", "1234567", "12345678", "123456789", "ü€" * 20, None]),
    ],
    ids=lambda values: str(values.type),
)
def test_a_value_has_the_same_hash_among_few_and_among_many(values):
    for seed in map(str, range(20)):
        among_many = hash_values(pa.chunked_array([values] * 100), seed)
        assert hash_values(pa.chunked_array([values]), seed).tolist() == among_many[: len(values)].tolist()


def test_writers_at_once_store_each_id_once(storage):
    source = replace(EVENTS, id="value")

    def write(number):
        log = EventLog(storage.log.path)
        batches = [range(start, start + 20) for start in range(number, 100, 10)]
        return sum(log.append(source, [BatchPart(events(["a"] * 20, batch, batch))]).rows for batch in batches)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(write, range(4))) == 113
    assert sorted(values(storage.log, source)) == list(range(113))


def test_the_time_of_the_commit_is_a_column_that_compaction_keeps(storage):
    source = replace(EVENTS, columns=EVENTS.columns | {INGESTED: DType.DATETIME}, available_at=INGESTED)
    moments = [time.time_ns() // 1000]
    for _ in range(2):
        storage.log.append(source, [BatchPart(events(["a"], [1], [1]))])
        moments.append(time.time_ns() // 1000)
    stamps = storage.logged(source)[INGESTED]
    first, second = stamps.cast(pa.int64()).to_pylist()
    assert moments[0] <= first <= moments[1] <= second <= moments[2]
    assert compaction.compact(storage.log, "events", fully=True) == 1
    assert storage.logged(source)[INGESTED] == stamps


def test_compaction_keeps_every_position_and_disturbs_no_reader(storage):
    log, positions = storage.log, []
    for number in range(compaction.FILES_TO_MERGE):
        assert compaction.compact(log, "events") == 0
        log.append(EVENTS, [BatchPart(events(["a", "b"], [number, -number], [2 * number, 2 * number + 1]))])
        log.append(replace(EVENTS, name="other"), [BatchPart(events(["a"], [0], [0]))])
        positions.append(log.position())
    before, contents, listed = storage.logged(), log.contents("events"), log.files("events", position=positions[5])
    under_way = log.scan(EVENTS, EVENTS.columns, position=log.position())
    tables = [next(under_way)]

    assert compaction.compact(log, "events") == compaction.FILES_TO_MERGE - 1
    compaction.remove_replaced(log, 0)
    assert len(list(log.path.glob("rows/source=events/*"))) == 1
    assert storage.logged() == pa.concat_tables([*tables, *under_way]) == before
    assert pickle.loads(pickle.dumps(log)).read(contents, listed[::2], EVENTS.columns) == before.take(
        [0, 1, 4, 5, 8, 9]
    )
    for number, position in enumerate(positions):
        assert values(log, position=position) == list(range(2 * number + 2))
        assert values(log, after=position) == list(range(2 * number + 2, len(before)))
        assert log.newest("events", position) == number
    assert values(log, since=-1, until=2) == [0, 1, 2, 3]


def test_a_row_dated_after_its_ingest_is_no_progress_at_any_position_merged_or_not(storage, monkeypatch):
    log, random = storage.log, np.random.default_rng(0)
    newest, expected = None, {}
    for now in range(HOUR, 13 * HOUR, HOUR):
        monkeypatch.setattr(appending, "time", SimpleNamespace(time_ns=lambda now=now: now * 1000))
        # The first batch has only such rows, and the clock soon passes most of them.
        times = [now + HOUR // 2, 10**15] if now == HOUR else (now + HOUR // 2 * random.integers(-6, 5, 3)).tolist()
        log.append(EVENTS, [BatchPart(events(["a"] * len(times), times, times))])
        newest = max([moment for moment in (newest, *times) if moment is not None and moment <= now], default=None)
        expected[log.position()] = newest
        assert log.contents("events").newest == newest
    assert {position: log.newest("events", position) for position in expected} == expected
    compaction.compact(log, "events", fully=True)
    assert {position: log.newest("events", position) for position in expected} == expected


def test_a_row_that_is_a_little_ahead_counts_as_dated_at_its_ingest(storage, monkeypatch):
    log, expected = storage.log, {}
    for second, offsets, newest in [
        (100, [SECOND // 2], 100),
        (101, [MAX_CLOCK_SKEW], 101),
        (102, [SECOND // 2], 102),
        (103, [MAX_CLOCK_SKEW + 1], 102),
        (104, [10**15, SECOND], 104),
        (106, [10**15, -SECOND], 105),
    ]:
        monkeypatch.setattr(appending, "time", SimpleNamespace(time_ns=lambda second=second: second * 10**9))
        times = [second * SECOND + offset for offset in offsets]
        log.append(EVENTS, [BatchPart(events(["a"] * len(times), times, times))])
        assert log.contents("events").newest == newest * SECOND
        expected[log.position()] = newest * SECOND
    assert {position: log.newest("events", position) for position in expected} == expected
    compaction.compact(log, "events", fully=True)
    assert {position: log.newest("events", position) for position in expected} == expected


@pytest.fixture
def small_files(monkeypatch):
    for module in (appending, reading, compaction):
        monkeypatch.setattr(module, "FILE_BYTES", 100_000)
    return 100_000


def test_skewed_text_makes_no_file_larger_than_the_limit_but_for_one_huge_row(storage, small_files):
    users = ["a"] * 5000 + ["b" * 10_000] * 50 + ["c" * 150_000, "d"]
    storage.log.append(EVENTS, [BatchPart(events(users, range(len(users)), range(len(users))))])
    files = storage.log.files("events", position=len(users))
    assert [file.rows for file in files if file.memory_bytes > small_files] == [1]
    assert storage.logged()["user"].to_pylist() == users


@pytest.mark.parametrize(("rows", "text"), [(1000, "a"), (40, "a"), (40, "a" * 800)])
def test_a_later_vector_column_fills_no_file_or_read_beyond_the_limit(storage, small_files, rows, text):
    log, wide = storage.log, replace(EVENTS, columns=EVENTS.columns | {"taste": DType("vector[100]")})
    for start in range(0, 4 * rows, rows):
        log.append(EVENTS, [BatchPart(events([text] * rows, range(rows), range(start, start + rows)))])
        taste = pa.array([[1.0] * 100], pa.list_(pa.float64(), 100))
        if start == rows:
            log.append(wide, [BatchPart(events(["a"], [0], [-1]).append_column("taste", taste))])
    expected = [*range(2 * rows), -1, *range(2 * rows, 4 * rows)]
    for _ in range(2):
        tables = list(log.scan(wide, wide.columns, position=log.position()))
        assert max(table["taste"].nbytes for table in tables) <= small_files
        assert max(file.memory_bytes for file in log.files("events", position=log.position())) <= small_files
        assert (values(log, wide), storage.logged(wide)["taste"].drop_null().combine_chunks()) == (expected, taste)
        compaction.compact(log, "events", fully=True)


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize(("wrong", "is_erased"), [(150 * HOUR, False), (10**16, False), (10**16, True)])
def test_a_log_whose_writer_took_such_a_row_for_progress_is_put_right_when_opened(
    storage, monkeypatch, is_merged, wrong, is_erased
):
    log = storage.log
    for now, times in [(100 * HOUR, [90, wrong]), (200 * HOUR, [80])]:
        monkeypatch.setattr(appending, "time", SimpleNamespace(time_ns=lambda now=now: now * 1000))
        log.append(EVENTS, [BatchPart(events(["a"] * len(times), times, times))])
    if is_merged:
        compaction.compact(log, "events", fully=True)
    if is_erased:
        erase_in_log(log, value=wrong)
    with closing(sqlite3.connect(log.path / "manifest.sqlite")) as manifest, manifest:
        manifest.execute("DROP TABLE log_replaced")
        manifest.execute("UPDATE log SET format = 1")
        manifest.execute("UPDATE log_sources SET newest = ?", (wrong,))
    assert EventLog(log.path).contents("events").newest == 90


def test_a_replaced_file_stays_for_its_grace_period_however_old_it_is(storage, monkeypatch):
    log = storage.log
    for number in range(3):
        log.append(EVENTS, [BatchPart(events(["a"], [number], [number]))])
    for path in log.path.glob("rows/*/*"):
        os.utime(path, (0, 0))
    compaction.compact(log, "events", fully=True)
    for seconds, files in [(3590, 4), (4000, 1)]:
        monkeypatch.setattr(compaction.time, "time_ns", lambda s=seconds: int((time.time() + s) * 1e9))
        compaction.remove_replaced(log, 3600)
        assert (compaction.remove_orphans(log), len(list(log.path.glob("rows/*/*")))) == (0, files)
    with log.manifest.transaction() as manifest:
        assert (manifest.replaced_paths(), values(log)) == ([], [0, 1, 2])


def test_a_trickle_of_batches_keeps_few_files_and_leaves_a_large_one_alone(storage):
    log = storage.log
    log.append(EVENTS, [BatchPart(events(["a"] * 5000, range(5000), range(5000)))])
    [large] = log.files("events", position=log.position())
    for number in range(5000, 5050):
        log.append(EVENTS, [BatchPart(events(["a"], [number], [number]))])
        compaction.compact(log, "events")
    files = log.files("events", position=log.position())
    assert files[0] == large
    assert len(files) <= compaction.FILES_TO_MERGE + 2
    assert values(log) == list(range(5050))


def test_only_this_logs_old_orphans_are_set_aside_and_its_old_drafts_deleted(storage):
    storage.log.append(EVENTS, [BatchPart(events(["a"], [1], [1]))])
    [listed] = storage.log.path.glob("rows/*/*")
    old, new, foreign = (listed.with_stem(stem) for stem in (f"{listed.stem}a", f"{listed.stem}b", "another-log"))
    draft = listed.with_name(f".{listed.name}.0.tmp")
    for path in (old, new, foreign, draft):
        path.write_bytes(b"half a file")
    for path in (listed, old, foreign, draft):
        os.utime(path, (0, 0))
    assert compaction.remove_orphans(storage.log) == 2
    assert [path.name for path in storage.log.path.glob("orphans/source=events/*")] == [old.name]
    assert set(listed.parent.iterdir()) == {listed, new, foreign}


@pytest.mark.parametrize("holds", [False, True])
def test_a_commit_that_fails_keeps_its_file_only_if_it_held(storage, monkeypatch, holds):
    def fail_once(connection):
        monkeypatch.undo()
        if holds:
            connection.commit()
        raise sqlite3.OperationalError("no answer")

    with pytest.raises(fm.StorageError, match="no answer"):
        storage.log.append(
            EVENTS,
            [BatchPart(events(["a"], [1], [1]))],
            lambda: monkeypatch.setattr(sa.Connection, "commit", fail_once),
        )
    assert len(values(storage.log)) == len(list(storage.log.path.glob("rows/*/*"))) == holds


def test_a_writer_whose_file_was_swept_commits_nothing(storage):
    log = storage.log
    with pytest.raises(fm.StorageError, match="cleared away before the commit"):
        log.append(
            EVENTS,
            [BatchPart(events(["a"], [1], [1]), "key")],
            lambda: log.sweep(log.unlisted_files()),
        )
    assert (log.position(), has_load_key(log, "key")) == (0, False)
