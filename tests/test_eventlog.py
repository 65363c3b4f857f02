import random
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.operators.types import DType
from fulmen.planner.chunks import SEQUENCE, TIME
from fulmen.platform.eventlog import LOG_FORMAT, EventLog, Part, PartOutcome
from tests.storage import EVENTS, Storage, events


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path)


def test_rows_are_numbered_in_commit_order_across_sources(storage):
    log = storage.log
    log.append(EVENTS, [Part(events(["a", "b"], [9, 3], [1, 2])), Part(events(["c"], [5], [3]))])
    log.append(replace(EVENTS, name="../other"), [Part(events(["a"], [0], [0]))])
    log.append(EVENTS, [Part(events(["a"], [1], [4]))])

    assert log.position() == 5
    assert storage.logged().select(["value", TIME, SEQUENCE]).to_pydict() == {
        "value": [1, 2, 3, 4],
        TIME: [9, 3, 5, 1],
        SEQUENCE: [1, 2, 3, 5],
    }
    assert [file.rows for file in log.files("events", position=4)] == [3]
    assert [file.first_sequence for file in log.files("events", after=3, position=5)] == [5]
    assert len(list(log.path.glob("rows/*/*.parquet"))) == 3


def test_a_receipt_counts_once_for_each_source_and_leaves_no_second_file(storage):
    part = Part(events(["a"], [1], [1]), "receipt")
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
        storage.log.append(as_float, [Part(rows)])
    with pytest.raises(fm.InputError, match="stored with time='ts'"):
        storage.ingest(rows, replace(EVENTS, time=None))
    assert storage.log.position() == len(list(storage.log.path.glob("rows/*/*"))) == 1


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


def test_writers_killed_at_random_lose_double_and_tear_nothing(storage):
    size = 50
    storage.ingest(events(["a"] * size, range(size), [0] * size))
    writers = [
        storage.start(f"""
            for batch in range({number} * 10**6, {number + 1} * 10**6):
                storage.ingest(events(["a"] * {size}, range({size}), [batch] * {size}))
                print(batch, flush=True)
        """)
        for number in (1, 2, 3)
    ]
    acknowledged = {0}
    delays = random.Random(0)
    try:
        for writer in writers:
            acknowledged |= {int(writer.stdout.readline()) for _ in range(3)}
        for writer in writers:
            time.sleep(delays.uniform(0, 0.1))
            writer.kill()
    finally:
        for writer in writers:
            writer.kill()
            with writer:
                acknowledged |= {int(line) for line in writer.stdout}

    storage.store.catch_up(storage.log, [EVENTS])
    logged = storage.logged()
    batches = logged["value"].to_pylist()[::size]
    assert logged["value"].to_pylist() == [batch for batch in batches for _ in range(size)]
    assert logged[SEQUENCE].to_pylist() == list(range(1, len(logged) + 1))
    assert len(set(batches)) == len(batches)
    assert acknowledged <= set(batches)
    assert storage.served("a") == batches * size
