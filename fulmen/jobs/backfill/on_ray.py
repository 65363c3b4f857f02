"""A backfill's tasks as Ray tasks. Imports Ray.

Each asks for a CPU, so that those which wait make the autoscaler add nodes. Replicas may hold every CPU there is, so
whenever nothing has finished for a while, one task at a time also runs without one.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import RayError

from fulmen.jobs.backfill.scheduler import TaskCall, TaskContextSpec, TaskResult, site_at
from fulmen.platform.replicas import CallOutcome, LostError

_RETRIES = 3
#: Submitted at once, for each CPU of the cluster, and at the least.
_TASKS_FOR_A_CPU = 3
_MIN_TASKS = 8
_SECONDS_UNTIL_STARVED = 10
_SECONDS_BETWEEN_LOOKS = 0.25
_NICENESS = 5


def _work(address: TaskContextSpec, group: str, call: TaskCall) -> TaskResult:
    # A replica on this node comes first. Only Linux can lower one thread, and the process may go on to other work.
    if sys.platform == "linux":
        thread = threading.get_native_id()
        os.setpriority(os.PRIO_PROCESS, thread, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, thread)))
    return call.task(site_at(address), group, *call.arguments)


def _in_a_thread(address: TaskContextSpec, group: str, call: TaskCall) -> CallOutcome:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(CallOutcome.of, _work, address, group, call).result()


_task: Any = ray.remote(max_retries=_RETRIES)(_in_a_thread)


class RayTasks:
    def __init__(self, address: TaskContextSpec, is_abandoned: Callable[[], bool] = lambda: False) -> None:
        self._address, self._is_abandoned, self._is_starved = address, is_abandoned, False

    def run(self, group: str, calls: Sequence[TaskCall]) -> Generator[tuple[int, TaskResult], None, None]:
        waiting, running, spare = deque(range(len(calls))), dict[Any, int](), None
        last_finished = time.monotonic()
        try:
            while waiting or running:
                room = max(_MIN_TASKS, _TASKS_FOR_A_CPU * int(ray.cluster_resources().get("CPU", 0)))
                while waiting and len(running) < room:
                    number = waiting.popleft()
                    running[self._submit(group, calls[number], cpus=1)] = number
                if spare not in running and (
                    self._is_starved or time.monotonic() - last_finished > _SECONDS_UNTIL_STARVED
                ):
                    # The last to be submitted is the least likely to have begun.
                    number = next(reversed(running.values()))
                    running[spare := self._submit(group, calls[number], cpus=0)] = number
                ready, _ = ray.wait(list(running), timeout=_SECONDS_BETWEEN_LOOKS)
                if self._is_abandoned():
                    raise LostError("The backfill's command has ended.")
                for reference in ready:
                    number, self._is_starved = running.pop(reference), reference == spare
                    for twin in [other for other, its_number in running.items() if its_number == number]:
                        _give_up(twin)
                        del running[twin]
                    yield number, _receipt_of(reference)
                    last_finished = time.monotonic()
        finally:
            for reference in running:
                _give_up(reference)

    def _submit(self, group: str, call: TaskCall, cpus: int) -> Any:
        name = f"fulmen backfill: {call.task.__name__.strip('_')}"
        return _task.options(num_cpus=cpus, name=name).remote(self._address, group, call)


def _give_up(reference: Any) -> None:
    """By force, or it might write to the shelf after that has been cleared away."""
    ray.cancel(reference, force=True)


def _receipt_of(reference: Any) -> TaskResult:
    try:
        receipt: TaskResult = ray.get(reference).result()
    except RayError as error:
        raise LostError(
            f"Ray could not run a task of the backfill, in up to {_RETRIES + 1} tries. Every node needs this version "
            f"of Fulmen, and room for backfill_megabytes. {error}"
        ) from None
    return receipt
