"""Release work on Ray. Importing this imports Ray."""

import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import chdir, nullcontext
from functools import lru_cache
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from fulmen.errors import FulmenError
from fulmen.jobs.release.background import keep_resuming
from fulmen.jobs.release.command_step import CommandStep, Surroundings
from fulmen.platform.replicas import running_servers
from fulmen.platform.runtime.executor import CallOutcome, LostError, RayAccess
from fulmen.platform.runtime.process import Channel
from fulmen.platform.runtime.ray import join_as_job, refuse_embedded, this_node
from fulmen.platform.settings import Settings, on_this_node
from fulmen.platform.stores import Stores

# Release work on Ray: tasks as workers, and an actor that stays warm for small releases. Imports Ray.

_MAX_STEPS_AT_ONCE = 256
_SETTINGS_KEPT = 8
_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_FOR_A_SERVER_TO_START = 300


class RayWorkers(Executor):
    """A Ray task for each call: on this node and in the surroundings of a command, or with None on any node."""

    def __init__(self, surroundings: Surroundings | None) -> None:
        self._surroundings = surroundings
        # Only the command's node is sure to have its definition files and holdouts.
        self._task = _task if surroundings is None else _task.options(label_selector=this_node())

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **_: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def finish(task: Future[CallOutcome]) -> None:
            try:
                future.set_result(task.result().result())
            except RayError as error:
                future.set_exception(LostError(f"A Ray task was lost: {error}"))
            except Exception as error:
                future.set_exception(error)

        self._task.remote(self._surroundings, function, arguments).future().add_done_callback(finish)
        return future


# Replicas may hold every CPU of a cluster, and a release must not wait for one. The queue bounds how many tasks run.
@ray.remote(num_cpus=0, max_retries=1)
def _task(surroundings: Surroundings | None, function: Callable[..., Any], arguments: Sequence[Any]) -> CallOutcome:
    if surroundings is None:
        return CallOutcome.of(function, *(on_this_node(one) if isinstance(one, Settings) else one for one in arguments))
    # A worker runs one task at a time, so the process's variables and folder are this task's to change.
    before = dict(os.environ)
    rays_own = {name: value for name, value in before.items() if name.startswith("RAY_")}
    _replace_environment(surroundings.environment | rays_own)
    try:
        # A command that did not wait may have left a folder that is gone by now.
        with chdir(surroundings.folder) if os.access(surroundings.folder, os.X_OK) else nullcontext():
            return CallOutcome.of(function, *arguments)
    finally:
        _replace_environment(before)


def _replace_environment(environment: Mapping[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


def _import_ahead() -> None:
    """The queue imports these as it needs them, and Arrow imports pandas. The first release would wait for that."""
    for module in ("api", "worker", "sample"):
        importlib.import_module(f"fulmen.jobs.release.{module}")
    importlib.import_module("pandas")


def _wait_for_server(settings: Settings, pid: int) -> None:
    """Not for ever: a Ray that runs as another user than the server cannot read its record."""
    deadline = time.monotonic() + _SECONDS_FOR_A_SERVER_TO_START
    while time.monotonic() < deadline and not any(server.pid == pid for server in running_servers(settings)):
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _warm_worker(settings: Settings, server_pid: int) -> None:
    from fulmen.jobs.release.model_checks import warm_kernels

    _import_ahead()
    warm_kernels(Stores(settings))
    # An idle worker would be taken for one of Serve's actors, and the first release would wait for a new one.
    _wait_for_server(settings, server_pid)


def _resume_once_served(settings: Settings, server_pid: int, workers: RayWorkers) -> None:
    """Any sooner, a rollout would find no replica whose gate it has to pass."""
    _wait_for_server(settings, server_pid)
    keep_resuming(settings, workers)


class _ReleaseActor:
    """Ray restarts it if it dies. All that it was doing is in the registry, where the next one finds it."""

    def __init__(self, settings: Settings, server_pid: int) -> None:
        self._stores = lru_cache(_SETTINGS_KEPT)(Stores)
        workers = RayWorkers(Surroundings())
        workers.submit(_warm_worker, settings, server_pid)
        _import_ahead()
        threading.Thread(target=_resume_once_served, args=(settings, server_pid, workers), daemon=True).start()

    def run(self, settings: Settings, surroundings: Surroundings, step: CommandStep) -> CallOutcome:
        return CallOutcome.of(lambda: step.run(self._stores(settings), RayWorkers(surroundings)))


class WarmActor:
    """Runs the steps of many commands at once, each with its own settings. The actor lasts as long as this.

    Make it in the process that is going to listen for commands, and before the replicas: it warms up while they start.
    """

    def __init__(self, settings: Settings) -> None:
        remote: Any = ray.remote
        actor = remote(num_cpus=0, max_restarts=-1, max_concurrency=_MAX_STEPS_AT_ONCE)(_ReleaseActor)
        self._actor = actor.options(label_selector=this_node()).remote(settings, os.getpid())

    def run(self, settings: Settings, surroundings: Surroundings, step: CommandStep) -> Any:
        try:
            return ray.get(self._actor.run.remote(settings, surroundings, step)).result()
        except RayActorError:
            raise LostError("The process that coordinates releases died, and is being restarted.") from None
        except RayError as error:
            raise FulmenError(f"Ray could not run the release: {error}") from None

    def leave(self, settings: Settings, surroundings: Surroundings, step: CommandStep) -> None:
        self._actor.run.remote(settings, surroundings, step)


# A release as a Ray job of its own: it joins the cluster, and runs the steps that its command sends. Imports Ray.


def _join(settings: Settings, access: RayAccess) -> None:
    join_as_job(access, "release")
    refuse_embedded(settings)


def run_steps(command: Channel) -> None:
    settings, access = command.receive()
    joined = CallOutcome.of(_join, settings, access)
    command.send(joined)
    if joined.error:
        return
    stores, workers = Stores(settings), RayWorkers(Surroundings())
    while True:
        try:
            step, is_awaited = command.receive()
        except EOFError:
            return _let_go_of_output()
        if not is_awaited:
            break
        command.send(CallOutcome.of(step.run, stores, workers))
    command.send(CallOutcome())
    _let_go_of_output()
    step.run(stores, workers)


def _let_go_of_output() -> None:
    """Whoever reads the command's output must not have to wait for this process too."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(nowhere, stream.fileno())
