"""Kills writers of small batches at random points: python -m tests.support.killed_writers DIR SETTINGS KILLS."""

import itertools
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from fulmen.platform.eventlog import compaction
from fulmen.platform.eventlog.log import check_files
from fulmen.platform.online.check import check
from fulmen.platform.runtime.sql import keep_connections_open
from fulmen.platform.runtime.threads import Periodic
from fulmen.serve.ingest import PostedBatch, store_batches, warm_up_writing
from tests.support.crashes import ROWS, SOURCES, USERS, batches_in, exit_code, fork
from tests.support.remote import Deployment

WRITERS = 2


def send(deployment, batch):
    source = SOURCES[batch % 2]
    rows = [
        {"user": USERS[row % len(USERS)], "value": batch * 10**6 + row, "ts": 1_700_000_000 + batch + row}
        for row in range(ROWS)
    ]
    posted = PostedBatch(source.name, json.dumps(rows).encode(), "", None if source.id else f"batch {batch}")
    (report,) = store_batches(deployment.stores, [posted])
    assert report.served, report


def write_until_killed(deployment, first, pipe, seed):
    keep_connections_open()
    own = deployment.another_process()
    Periodic(lambda: [compaction.compact(own.log, source.name) for source in SOURCES], 0.01)
    # A writer sends to both sources in turn.
    for number, batch in enumerate(itertools.count(first)):
        start = time.monotonic()
        send(own, batch)
        os.write(pipe, b"%d\n" % batch)
        if number == 1:
            # The system ends it wherever it then is, inside a commit too: SIGALRM has no handler.
            seconds = random.Random(seed).random() * min(0.3, 4 * (time.monotonic() - start))
            signal.setitimer(signal.ITIMER_REAL, 1e-4 + seconds)


def served(deployment):
    return batches_in([value for values in deployment.served(*USERS) for value in values])


def kill_writers(deployment, kills):
    compaction.FILES_TO_MERGE = 3
    with deployment.stores.registry.write() as registry:
        registry.add_sources(SOURCES)
    acknowledged, running = {0, 1}, {}
    for batch in acknowledged:
        send(deployment, batch)

    def start(first, seed):
        reading, writing = os.pipe()
        running[fork(lambda: write_until_killed(deployment, first, writing, seed))] = reading
        os.close(writing)

    for number in range(WRITERS):
        start(2 + number * 10**4, number)
    for kill in range(kills):
        child = next(iter(running))
        assert exit_code(child) == -signal.SIGALRM
        with os.fdopen(running.pop(child)) as pipe:
            sent = [int(line) for line in pipe]
        acknowledged.update(sent)
        assert {batch for batch in acknowledged if batch % 2 == 0} <= served(deployment)
        # Its successor sends again the batch that was not acknowledged.
        if kill < kills - WRITERS:
            start(sent[-1] + 1, kill + WRITERS)
    log, logged = deployment.log, []
    for source in SOURCES:
        for rows in log.scan(source, source.columns, position=log.position()):
            logged += rows["value"].to_pylist()
        deployment.catch_up(source)
        assert check_files(log, source.name) + check(deployment.store, log, source) == []
    assert acknowledged <= batches_in(logged)
    return len(acknowledged)


if __name__ == "__main__":
    warm_up_writing()
    print(kill_writers(Deployment(Path(sys.argv[1]), **json.loads(sys.argv[2])), int(sys.argv[3])))
