"""The driver of a backfill's Ray job: it joins or starts a Ray, and passes tasks and receipts on."""

import os
import sys
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from fulmen.platform.replicas import CallOutcome, RayAccess
from fulmen.platform.runtime.local_ray import start_local_ray


def _connect(access: RayAccess | None, folder: Path) -> None:
    if access is None:
        start_local_ray(folder)
        return
    os.environ.update(access.variables())
    from fulmen.platform.runtime.ray import join_as_job

    join_as_job(access, "backfill")


def _main(command: Connection, folder: Path) -> None:
    access, address = command.recv()
    command.send(connected := CallOutcome.of(_connect, access, folder))
    if connected.error:
        return
    from fulmen.jobs.backfill.on_ray import RayTasks

    # The command says nothing while tasks run, so anything to read is the end of the connection.
    tasks = RayTasks(address, is_abandoned=command.poll)
    while True:
        group, calls = command.recv()
        with closing(tasks.run(group, calls)) as finished:
            for _ in calls:
                command.send(outcome := CallOutcome.of(partial(next, finished)))
                if outcome.error:
                    return


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    with suppress(EOFError, ConnectionError):
        _main(Connection(int(sys.argv[1])), Path(sys.argv[2]))
