"""Where tasks run: in threads, or on Ray. Importing this loads no Ray.

Threads and Ray tasks stand behind the standard `concurrent.futures.Executor`. A function for Ray has to be defined at
the top of a module, with arguments that pickle, and may run twice.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from fulmen.platform.runtime.process import CallOutcome, Channel, LostError
from fulmen.platform.runtime.ray_access import RayAccess, TaskOptions, start_local_ray
from fulmen.platform.runtime.supervisor import supervised

P = ParamSpec("P")
T = TypeVar("T")


class DaemonThreads(Executor):
    """A thread for each call, so that a slow call keeps neither the others nor the end of the program waiting."""

    def submit(self, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        future = Future[T]()

        def run() -> None:
            try:
                future.set_result(function(*arguments, **keywords))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


def is_ray_connected() -> bool:
    """Whether this process has initialised Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def ray_tasks(access: RayAccess | None, options: TaskOptions) -> Iterator[Executor]:
    """Runs calls on the Ray that this process has joined, else on the one at `access`, else on a new local one.

    Tasks that have not finished when the block ends are killed.
    """
    if is_ray_connected():
        from fulmen.platform.runtime.ray import RayExecutor

        with RayExecutor(options) as executor:
            yield executor
    else:
        with (
            supervised(f"{__name__}:_drive_tasks", access, options) as driver,
            _DriverExecutor(driver, options) as executor,
        ):
            yield executor


class _DriverExecutor(Executor):
    """Ray reads its token and its switches as it is imported, so a child process joins it and submits the tasks."""

    def __init__(self, driver: Channel, options: TaskOptions) -> None:
        self._driver, self._lost = driver, LostError(f"The {options.kind} has lost its Ray.")
        self._futures: dict[int, Future[Any]] = {}
        self._numbers, self._lock, self._is_lost = count(), threading.Lock(), False
        try:
            driver.receive().result()
        except (EOFError, OSError):
            raise self._lost from None
        self._receiver = threading.Thread(target=self._receive, daemon=True)
        self._receiver.start()

    def submit(self, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        future, number = Future[T](), next(self._numbers)
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._is_lost:
                raise self._lost
            self._futures[number] = future
        # If the driver is gone, the receiver fails the future.
        with suppress(OSError):
            self._driver.send((number, partial(function, *arguments, **keywords)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with suppress(OSError):
            self._driver.send(None)
        self._receiver.join()

    def _receive(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while (finished := self._driver.receive()) is not None:
                    number, outcome = finished
                    outcome.settle(self._futures.pop(number))
        finally:
            with self._lock:
                self._is_lost = True
            for future in self._futures.values():
                future.set_exception(self._lost)


def _drive_tasks(parent: Channel, folder: Path, access: RayAccess | None, options: TaskOptions) -> None:
    def connect() -> None:
        if access is None:
            start_local_ray(folder)
        else:
            os.environ.update(access.variables())
            from fulmen.platform.runtime.ray import join_as_job

            join_as_job(access, options.kind)

    def answer(number: int, future: Future[Any]) -> None:
        with suppress(OSError):
            parent.send((number, CallOutcome.of(future.result)))

    parent.send(connected := CallOutcome.of(connect))
    if connected.error is None:
        with ray_tasks(None, options) as executor:
            while (message := parent.receive()) is not None:
                number, call = message
                executor.submit(call).add_done_callback(partial(answer, number))
        parent.send(None)
