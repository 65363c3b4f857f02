"""A release as a Ray job of its own: it joins the cluster, and runs the steps that its command sends. Imports Ray."""

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from ray.job_config import JobConfig

from fulmen.jobs.release.cluster.on_ray import RayWorkers
from fulmen.jobs.release.cluster.steps import Surroundings
from fulmen.platform.cluster import join, refuse_embedded
from fulmen.platform.servers import Outcome
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores


def _join(settings: Settings, address: str) -> None:
    # A local Ray's workers would otherwise start in its private home.
    runtime_env = {"env_vars": {"HOME": str(Path.home())}}
    join(address, job_config=JobConfig(metadata={"fulmen": "release"}), runtime_env=runtime_env)
    refuse_embedded(settings)


def _main(command: Connection) -> None:
    settings, address = command.recv()
    joined = Outcome.of(_join, settings, address)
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
    os.set_inheritable(int(sys.argv[1]), False)
    with suppress(EOFError, ConnectionError):
        _main(Connection(int(sys.argv[1])))
    _let_go_of_output()
