"""Joins a Ray cluster, and runs tasks and jobs on it. Importing this imports Ray."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

import ray
from ray.exceptions import RayError
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.job_config import JobConfig
from ray.job_submission import JobStatus, JobSubmissionClient

from fulmen.errors import InputError
from fulmen.platform.runtime.process import CallOutcome, LostError
from fulmen.platform.runtime.ray_access import RayAccess, TaskOptions
from fulmen.platform.settings import ALL_STORES, Settings, require_shared

P = ParamSpec("P")
T = TypeVar("T")

_CONNECT_SECONDS = 10
_JOB_START_SECONDS = 120
_ADDRESS_VARIABLE = "RAY_API_SERVER_ADDRESS"
_RETRIES = 3
#: How many tasks that reserve a CPU are submitted at once: for each CPU of the cluster, and at the least.
_TASKS_PER_CPU = 3
_MIN_TASKS = 8
_STARVED_SECONDS = 10
_POLL_SECONDS = 0.25


def join(address: str, **options: Any) -> None:
    """As a driver, which has to run on one of the cluster's nodes."""
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():
            # Ray itself would keep trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:
        raise InputError(f"Cannot join the Ray at {address}: {error}") from None


def join_as_job(access: RayAccess, kind: str) -> None:
    """For a process that imported Ray with `access.variables()` set."""
    # The workers of a server's own Ray would otherwise start in its private home.
    runtime_env = {"env_vars": {"HOME": str(Path.home())}} if access.environment else None
    join(access.address, job_config=JobConfig(metadata={"fulmen": kind}), runtime_env=runtime_env)


def refuse_embedded(settings: Settings, needed: Sequence[str] = ALL_STORES) -> None:
    """Raises if the joined cluster has, or may come to have, a node that cannot reach one of the `needed` stores."""
    if (nodes := sum(node["Alive"] for node in ray.nodes())) > 1:  # type: ignore[no-untyped-call]
        require_shared(settings, f"This Ray cluster has {nodes} nodes", needed)
    elif can_grow():
        require_shared(settings, "This Ray cluster has an autoscaler that may add nodes", needed)


def can_grow() -> bool:
    """Ray's autoscaler and KubeRay give each node that they manage the ID of its instance."""
    client: Any = internal_kv_get_gcs_client()  # type: ignore[no-untyped-call]
    return any(node.instance_id for node in client.get_all_node_info().values())


def this_node() -> dict[str, str]:
    """A `label_selector` for work that needs this machine's files."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


@dataclass(eq=False)
class _QueuedTask:
    call: Callable[[], object]
    future: Future[Any]


class RayExecutor(Executor):
    """Runs each call as a Ray task. Shutting it down kills the tasks that have not finished.

    Replicas may hold every CPU of a cluster. So whenever no task that reserves a CPU has finished for a while, one at a
    time also runs without one, and whichever copy finishes first counts.
    """

    def __init__(self, options: TaskOptions) -> None:
        self._options = options
        self._waiting: SimpleQueue[_QueuedTask] = SimpleQueue()
        self._running: dict[Any, _QueuedTask] = {}
        self._is_closed = False
        self._has_news = threading.Event()
        self._dispatcher = threading.Thread(target=self._dispatch, name="fulmen-ray-tasks", daemon=True)
        self._dispatcher.start()

    def submit(self, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        if self._is_closed:
            raise LostError(f"The {self._options.kind} has lost its Ray.")
        future = Future[T]()
        future.set_running_or_notify_cancel()
        self._waiting.put(_QueuedTask(partial(function, *arguments, **keywords), future))
        self._has_news.set()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_closed = True
        self._has_news.set()
        self._dispatcher.join()

    def _dispatch(self) -> None:
        cause: object = "it was given up"
        try:
            self._run_until_closed()
        except Exception as error:
            cause = error
        self._is_closed = True
        unfinished = set(self._running.values())
        while not self._waiting.empty():
            unfinished.add(self._waiting.get())
        for reference in self._running:
            _kill(reference)
        for task in unfinished:
            task.future.set_exception(LostError(f"A task of the {self._options.kind} did not finish: {cause}"))

    def _run_until_closed(self) -> None:
        spare, is_starved, last_progress = None, False, time.monotonic()
        while not self._is_closed:
            if not self._running:
                last_progress = time.monotonic()
            self._start_waiting()
            is_starved = is_starved or time.monotonic() - last_progress > _STARVED_SECONDS
            if self._options.reserves_cpu and is_starved and self._running and spare not in self._running:
                # The last to be submitted is the least likely to have begun.
                spare = self._start(next(reversed(self._running.values())), cpus=0)
            self._has_news.wait(_POLL_SECONDS)
            self._has_news.clear()
            finished, _ = ray.wait(list(self._running), num_returns=len(self._running), timeout=0)
            for reference in finished:
                if reference in self._running:
                    self._finish(reference)
                    is_starved, last_progress = reference == spare, time.monotonic()

    def _start_waiting(self) -> None:
        room = math.inf
        if self._options.reserves_cpu and not self._waiting.empty():
            room = max(_MIN_TASKS, _TASKS_PER_CPU * int(ray.cluster_resources().get("CPU", 0)))
        while len(self._running) < room and not self._waiting.empty():
            self._start(self._waiting.get(), cpus=int(self._options.reserves_cpu))

    def _start(self, task: _QueuedTask, cpus: int) -> Any:
        selector = this_node() if self._options.on_this_node else {}
        remote = _remote_call.options(num_cpus=cpus, name=f"fulmen {self._options.kind}", label_selector=selector)
        context = self._options.context
        reference = remote.remote(task.call if context is None else partial(context.run, task.call))
        self._running[reference] = task
        reference.future().add_done_callback(lambda _: self._has_news.set())
        return reference

    def _finish(self, reference: Any) -> None:
        task = self._running.pop(reference)
        for copy in [other for other, its_task in self._running.items() if its_task is task]:
            _kill(copy)
            del self._running[copy]
        try:
            ray.get(reference).settle(task.future)
        except RayError as error:
            cause = f"Ray could not run a task of the {self._options.kind}, in up to {_RETRIES + 1} tries."
            advice = "Every node needs this version of Fulmen, and enough memory."
            task.future.set_exception(LostError(f"{cause} {advice} {error}"))


def _call(call: Callable[[], object]) -> CallOutcome:
    return CallOutcome.of(call)


_remote_call: Any = ray.remote(max_retries=_RETRIES)(_call)


def _kill(reference: Any) -> None:
    """By force, or the task might write files after they have been cleared away."""
    with suppress(Exception):
        ray.cancel(reference, force=True)


class RayJob:
    """A job that runs `entrypoint` in a copy of `folder`, submitted through Ray's Jobs API."""

    def __init__(self, url: str, entrypoint: str, folder: Path, kind: str) -> None:
        self._client = jobs_client(url)
        try:
            self.name = self._client.submit_job(
                entrypoint=entrypoint, runtime_env={"working_dir": str(folder)}, metadata={"fulmen": kind}
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise LostError(f"The cluster did not take the {kind}: {error}") from None
        self._start_deadline = time.monotonic() + _JOB_START_SECONDS

    def has_ended(self) -> bool:
        with self._asking():
            status = self._client.get_job_status(self.name)
            if status == JobStatus.PENDING and time.monotonic() > self._start_deadline:
                self._client.stop_job(self.name)
                raise LostError(f"The job {self.name} did not start within {_JOB_START_SECONDS} seconds.")
        return status.is_terminal()

    def log(self) -> str:
        with self._asking():
            return self._client.get_job_logs(self.name)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            raise LostError(f"The Ray dashboard no longer answers. {self.name} may still be running. {error}") from None


def jobs_client(url: str) -> JobSubmissionClient:
    """Raises InputError unless the dashboard answers."""
    before = os.environ.get(_ADDRESS_VARIABLE)
    # Else RAY_ADDRESS would win over the argument, and may name another cluster.
    os.environ[_ADDRESS_VARIABLE] = url
    try:
        return JobSubmissionClient(url)
    except Exception as error:
        raise InputError(f"Cannot use the Ray dashboard at {url}: {error}") from None
    finally:
        del os.environ[_ADDRESS_VARIABLE]
        if before is not None:
            os.environ[_ADDRESS_VARIABLE] = before
