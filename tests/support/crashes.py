"""Forks writers, kills them and fills their disk. It needs its own process: python -m tests.support.crashes DIR."""

import itertools
import json
import os
import random
import resource
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.operators.types import DType
from fulmen.planner.chunks import decode_chunks
from fulmen.planner.layout import SEQUENCE, SUPERSEDED
from fulmen.platform.eventlog import append, compaction
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.eventlog.files import LogFolder
from fulmen.platform.eventlog.log import check_files
from fulmen.platform.eventlog.manifest import ManifestTransaction
from fulmen.platform.online import index, lmdb
from fulmen.platform.online.check import check
from fulmen.platform.online.lmdb_files import Environment
from tests.support.projects import Registered
from tests.support.remote import history
from tests.support.storage import EVENTS, Storage, chunks_of, events, fetch, rows_of

WRITERS = 3
USERS = ["a", "b", "c", "d"]
ROWS = 40
#: One counts a retry once by its load key, and the other by its ids.
SOURCES = [EVENTS, replace(EVENTS, name="with_ids", id="value")]


def fork(work):
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return child


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def send(storage, batch, rows=ROWS):
    table = events(USERS * (rows // len(USERS)), range(rows), range(batch * 10**6, batch * 10**6 + rows))
    source = SOURCES[batch % 2]
    storage.log.append(source, [BatchPart(table, None if source.id else f"batch {batch}")])
    storage.store.catch_up(storage.log, [source])


def batches_in(values, rows=ROWS):
    """Having checked that none is torn or doubled."""
    counts = Counter(value // 10**6 for value in values)
    assert len(set(values)) == len(values)
    assert set(counts.values()) <= {rows}
    return set(counts)


def served(storage):
    answer = storage.read(*USERS)
    rows = pa.concat_tables(rows_of(answer, number) for number in range(len(USERS)))
    return rows.filter(rows[SEQUENCE].to_numpy() <= answer.watermark)["value"].to_pylist()


def logged(storage):
    return [value for source in SOURCES for value in storage.logged(source)["value"].to_pylist()]


def assert_stores_agree(storage):
    storage.store.catch_up(storage.log, SOURCES)
    for source in SOURCES:
        assert check_files(storage.log, source.name) + check(storage.store, storage.log, source) == []


def write_until_killed(storage, batches, pipe, seed):
    chance = random.Random(seed)
    send_time = time.monotonic()
    for number, batch in enumerate(batches):
        send(storage, batch)
        os.write(pipe, b"%d\n" % batch)
        if number == 0:
            # The system ends it wherever it then is, inside a commit too: SIGALRM has no handler.
            signal.setitimer(signal.ITIMER_REAL, 1e-4 + chance.random() * min(0.5, time.monotonic() - send_time))
        elif chance.random() < 0.1:
            storage.store.scrub()
        if chance.random() < 0.5:
            compaction.compact(storage.log, SOURCES[batch % 2].name)


def kill_writers(folder, kills=100):
    storage = Storage(folder)
    # A batch takes several files, and several of the online store's transactions.
    append.FILE_BYTES, lmdb.TRANSACTION_BYTES, index.SLAB_KEYS, compaction.FILES_TO_MERGE = 600, 1, 2, 4
    acknowledged, running = {0, 1}, {}
    for batch in (0, 1, 0, 1):
        send(storage, batch)
    compaction.compact(storage.log, "events", fully=True)

    def start(first, seed):
        reading, writing = os.pipe()
        child = fork(lambda: write_until_killed(storage, itertools.count(first, WRITERS), writing, seed))
        os.close(writing)
        running[child] = reading

    for number in range(WRITERS):
        start(2 + number, number)
    for kill in range(kills):
        child, status = os.wait()
        assert os.waitstatus_to_exitcode(status) == -signal.SIGALRM
        reading = running.pop(child)
        with os.fdopen(reading) as pipe:
            sent = [int(line) for line in pipe]
        acknowledged.update(sent)
        assert {batch for batch in acknowledged if batch % 2 == 0} <= batches_in(served(storage))
        # Its successor sends again the batch that was not acknowledged.
        if kill < kills - WRITERS:
            start(sent[-1] + WRITERS, kill + WRITERS)
    assert acknowledged <= batches_in(logged(storage))
    assert_stores_agree(storage)
    return {"kills": kills, "acknowledged": len(acknowledged)}


def kill_a_correction_at_each_write(folder):
    """Every event is corrected and moved to another user in each round. The process ends with no cleaning up."""
    columns = EVENTS.columns | {"id": DType.INT, "changed": DType.DATETIME}
    storage, source = Storage(folder), replace(EVENTS, columns=columns, id="id", updated_at="changed")

    def correct(version):
        users = USERS[version % 2 :] + USERS[: version % 2]
        rows = events(users, range(len(users)), [version] * len(users))
        changed = pa.array([version] * len(users), rows["ts"].type)
        rows = rows.append_column("id", [range(len(users))]).append_column("changed", changed)
        storage.log.append(source, [BatchPart(rows)])

    def last_versions():
        answer = storage.read(*USERS)
        rows = decode_chunks(b"".join(chunks_of(answer)), {"value": DType.INT, SUPERSEDED: DType.DATETIME}).to_pylist()
        return [row["value"] for row in rows if row[SEQUENCE] <= answer.watermark and row[SUPERSEDED] is None]

    def sync_until(last_write):
        write, writes = Environment.write, itertools.count(1)
        Environment.write = lambda *given: (write(*given), next(writes) < last_write or os._exit(9))
        lmdb.TRANSACTION_BYTES, index.SLAB_KEYS = 1, 2
        storage.store.catch_up(storage.log, [source])

    correct(0)
    storage.store.catch_up(storage.log, [source])
    for version in itertools.count(1):
        correct(version)
        was_killed = exit_code(fork(lambda: sync_until(version)))
        assert last_versions() in ([version - 1] * len(USERS), [version] * len(USERS))
        storage.store.catch_up(storage.log, [source])
        assert last_versions() == [version] * len(USERS)
        if not was_killed:
            return {"kills": version - 1, "faults": check(storage.store, storage.log, source)}


def killed_at(count, work, *places):
    """Runs `work` in a child that is killed at the `count`th call of any of the places. Returns whether it was."""

    def run():
        calls = itertools.count(1)

        def counted(function):
            def call(*arguments, **keywords):
                if next(calls) == count:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments, **keywords)

            return call

        for owner, name in places:
            setattr(owner, name, counted(getattr(owner, name)))
        work()

    code = exit_code(fork(run))
    assert code in (0, -signal.SIGKILL)
    return code != 0


def kill_an_undo_at_each_write(folder):
    """Each undo removes rows and makes both kinds of repeat count. Returns where the log and the store were left."""
    folder.mkdir()
    stored, seen = Registered(folder, source := replace(EVENTS, id="value")), {}
    places = (LogFolder, "put"), (ManifestTransaction, "put_contents"), (Environment, "write")

    def state(values, first):
        return {(0, 1, 2, 3): "before", (1, 3): "after"}[tuple(value - first for value in values if value >= first)]

    for count in itertools.count(1):
        first = 10 * count
        batch = stored.add(["a", "a", "a"], [0] * 3, range(first, first + 3)).batch
        stored.add(["a", "b", "a"], [0] * 3, range(first + 1, first + 4))
        was_killed = killed_at(count, partial(stored.project.undo, "events", batch), *places)
        in_log = [row["value"] for row in stored.logged(source).to_pylist() if row["user"] == "a"]
        seen[state(in_log, first), state(stored.served("a"), first)] = None
        assert (stored.project.doctor().problems, stored.served("a")) == ([], in_log)
        if not was_killed:
            return list(seen)


def fill_disk(folder):
    """No file may grow past a limit, which rises until the batch fits: first the log fails, then the online store."""
    storage, rows, failures = Storage(folder), 12_000, Counter()
    for batch in (0, 1):
        send(storage, batch, rows)
    for batch in (2, 3):
        for limit in itertools.count(1):
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(1000 * 1.5**limit), resource.RLIM_INFINITY))
            try:
                send(storage, batch, rows)
                break
            except StorageError as error:
                failures[next(place for place in ("manifest", "online store", "event log") if place in str(error))] += 1
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            assert set(range(batch)) <= batches_in(logged(storage), rows)
            assert batches_in(served(storage), rows) == set(range(0, batch, 2))
    assert batches_in(logged(storage), rows) == {0, 1, 2, 3}
    assert_stores_agree(storage)
    return failures


def ingest_in_a_child(folder):
    storage = Storage(folder, map_size=2**16)
    storage.ingest(history([1]))

    def ingest_and_read():
        storage.ingest(history([2]))
        assert storage.served("a") == [1, 2]

    assert exit_code(fork(ingest_and_read)) == 0
    return storage.served("a")


def outlive_the_parent(folder):
    """A child holds a snapshot after its parent has ended, while a third process writes every chunk again."""
    times = list(range(0, 8000, 2))
    (ready, say_ready), (written, say_written), (outcome, say_outcome) = os.pipe(), os.pipe(), os.pipe()

    def open_and_fork():
        storage = Storage(folder)
        storage.ingest(history(times))
        fork(lambda: hold_a_snapshot(storage))

    def hold_a_snapshot(storage):
        with storage.store.snapshot() as reader:
            os.write(say_ready, b"!")
            os.read(written, 1)
            [answer] = reader.read([fetch("a")])
            os.write(say_outcome, b"%d" % (rows_of(answer)["value"].to_pylist() == times))

    assert exit_code(fork(open_and_fork)) == 0
    os.close(say_ready)
    os.close(say_outcome)
    os.read(ready, 1)
    storage = Storage(folder)
    for _ in range(6):
        storage.ingest(history(range(1, 8000, 100)))
    os.write(say_written, b"!")
    return os.read(outcome, 1) == b"1"


def grow_the_map(folder, size=3000):
    def write(batches):
        writer = Storage(folder, map_size=2**16)
        for _ in range(batches):
            writer.ingest(history(range(size)))

    def read_until_written():
        seen, is_last = 0, False
        while not is_last:
            is_last = written.wait(0.01)
            answer = storage.read("a")
            assert len(rows_of(answer)) == answer.watermark >= seen
            assert answer.watermark % size == 0
            seen = answer.watermark
        return seen // size

    def write_when_told():
        os.read(waiting, 1)
        write(8)

    # Forked before the store is opened, so that the two share only its files.
    waiting, telling = os.pipe()
    other, written = fork(write_when_told), threading.Event()
    storage = Storage(folder, map_size=2**16)
    with ThreadPoolExecutor(8) as pool:
        try:
            storage.ingest(history(range(size)))
            readers = [pool.submit(read_until_written) for _ in range(8)]
        finally:
            os.write(telling, b"!")
        try:
            write(2)
            assert exit_code(other) == 0
        finally:
            written.set()
    return [reader.result() for reader in readers]


if __name__ == "__main__":
    # The last changes constants for good.
    scenes = ingest_in_a_child, outlive_the_parent, grow_the_map, kill_a_correction_at_each_write, fill_disk
    for scene in (*scenes, kill_an_undo_at_each_write, kill_writers):
        print(json.dumps({scene.__name__: scene(Path(sys.argv[1], scene.__name__))}), flush=True)
