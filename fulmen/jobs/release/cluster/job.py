"""A release as a Ray job of its own: it joins the cluster, and runs the steps that its command sends. Imports Ray."""

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from fulmen.jobs.release.cluster.command_step import Surroundings
from fulmen.jobs.release.cluster.on_ray import RayWorkers
from fulmen.platform.children import connection_to_parent
from fulmen.platform.cluster import join_as_job, refuse_embedded
from fulmen.platform.servers import Outcome, RayAccess
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores


def _join(settings: Settings, access: RayAccess) -> None:
    join_as_job(access, "release")
    refuse_embedded(settings)


def _main(command: Connection) -> None:
    settings, access = command.recv()
    joined = Outcome.of(_join, settings, access)
    command.send(joined)
    if joined.error:
        return
    stores, workers = Stores(settings), RayWorkers(Surroundings())
    while True:
        step, is_awaited = command.recv()
        if not is_awaited:
            break
        command.send(Outcome.of(step.run, stores, workers))
    command.send(Outcome())
    _let_go_of_output()
    step.run(stores, workers)


def _let_go_of_output() -> None:
    """Whoever reads the command's output must not have to wait for this process too."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(nowhere, stream.fileno())


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _main(connection_to_parent())
    _let_go_of_output()
