"""Kills writers, or fills their disk. It forks, so it has a process to itself: python -m tests.crashes KIND DIR."""

import itertools
import json
import os
import random
import resource
import signal
import sys
import time
import traceback
from collections import Counter
from dataclasses import replace

import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.planner.chunks import SEQUENCE
from fulmen.platform.eventlog import Part, appending, compaction
from fulmen.platform.eventlog.checking import check_files
from fulmen.platform.online import records, writer
from fulmen.platform.online.checking import check
from tests.storage import EVENTS, Storage, events, rows_of

WRITERS = 3
USERS = ["a", "b", "c", "d"]
ROWS = 40
#: One counts a retry once by its receipt, and the other by its ids.
SOURCES = [EVENTS, replace(EVENTS, name="with_ids", id="value")]


def send(storage, batch, rows=ROWS):
    table = events(USERS * (rows // len(USERS)), range(rows), range(batch * 10**6, batch * 10**6 + rows))
    source = SOURCES[batch % 2]
    storage.log.append(source, [Part(table, None if source.id else f"batch {batch}")])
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


def kill_writers(storage, kills=100):
    # A batch takes several files, and several of the online store's transactions.
    appending.FILE_BYTES, records.TRANSACTION_BYTES, writer._SLAB_KEYS, compaction.FILES_TO_MERGE = 600, 1, 2, 4
    acknowledged, running = {0, 1}, {}
    for batch in (0, 1, 0, 1):
        send(storage, batch)
    compaction.compact(storage.log, "events", fully=True)

    def start(first, seed):
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                write_until_killed(storage, itertools.count(first, WRITERS), writing, seed)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        os.close(writing)
        running[child] = reading

    for number in range(WRITERS):
        start(2 + number, number)
    for kill in range(kills):
        child, status = os.wait()
        assert os.waitstatus_to_exitcode(status) == -signal.SIGALRM
        reading = running.pop(child)
        with os.fdopen(reading) as pipe:
            own = [int(line) for line in pipe]
        acknowledged.update(own)
        assert {batch for batch in acknowledged if batch % 2 == 0} <= batches_in(served(storage))
        # Its successor sends again the batch that was not acknowledged.
        if kill < kills - WRITERS:
            start(own[-1] + WRITERS, kill + WRITERS)
    assert acknowledged <= batches_in(logged(storage))
    assert_stores_agree(storage)
    return {"kills": kills, "acknowledged": len(acknowledged)}


def fill_disk(storage):
    """No file may grow past a limit, which rises until the batch fits: first the log fails, then the online store."""
    rows, failures = 4000, Counter()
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


if __name__ == "__main__":
    print(json.dumps({"kills": kill_writers, "full": fill_disk}[sys.argv[1]](Storage(sys.argv[2]))))
