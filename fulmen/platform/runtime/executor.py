"""Where work runs: in threads, as Ray tasks, or as a job that outlives its command. Importing this loads no Ray.

Threads and Ray tasks stand behind the standard `concurrent.futures.Executor`. A function for Ray has to be defined at
the top of a module, with arguments that pickle, and may run twice.
"""

import json
import os
import pickle
import shutil
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar

from fulmen import errors
from fulmen.errors import FulmenError, StorageError
from fulmen.platform.runtime.process import CallOutcome, Channel, LostError, start_detached, supervised
from fulmen.platform.runtime.ray_access import RayAccess, TaskOptions, start_local_ray
from fulmen.platform.settings import Settings

P = ParamSpec("P")
T = TypeVar("T")

_JOB_FILE = "fulmen.job"
#: Starts each line of a job's log that is meant for `follow_job`.
_REPORT_PREFIX = "fulmen job: "
_JOB_POLL_SECONDS = 0.25
_LAST_LINES = 3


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


class Job(Protocol):
    #: Its ID on the cluster, or the path of its log on this machine.
    name: str

    def has_ended(self) -> bool: ...

    def log(self) -> str: ...


def submit_job(settings: Settings, kind: str, call: Callable[[], object], files: Mapping[str, Path] = {}) -> Job:
    """Starts a call that pickles and returns what JSON can hold. It goes on after this process has ended.

    With `ray_dashboard_url` it runs on that cluster, connected to Ray, in a working folder with copies of `files` under
    their keys. Otherwise it runs in a process on this machine.
    """
    if settings.ray_dashboard_url is None:
        return _LocalJob(settings.data_dir / "jobs" / f"{kind}-{uuid.uuid4().hex[:12]}.log", call)
    from fulmen.platform.runtime.ray import RayJob

    with tempfile.TemporaryDirectory(prefix="fulmen-") as folder:
        # The call goes in a file, since the dashboard shows a job's command and variables, and URLs hold passwords.
        Path(folder, _JOB_FILE).write_bytes(pickle.dumps(call))
        for name, source in files.items():
            target = Path(folder, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)
        entrypoint = f'python -P -c "from {__name__} import _run_cluster_job; _run_cluster_job()"'
        return RayJob(settings.ray_dashboard_url, entrypoint, Path(folder), kind)


def report_progress(progress: object) -> None:
    """Called in a job, with what JSON can hold, for whoever follows it."""
    _report("progress", progress)


def follow_job(job: Job, on_progress: Callable[[Any], None] = lambda _: None) -> Any:
    """Waits for the job, and returns or raises what its call did. Raises LostError if it ended in another way."""
    while True:
        has_ended, lines = job.has_ended(), job.log().split("\n")[:-1]
        reports = (line.removeprefix(_REPORT_PREFIX) for line in reversed(lines) if line.startswith(_REPORT_PREFIX))
        match json.loads(next(reports, "null")):
            case ["result", result]:
                return result
            case ["error", [kind, text]]:
                raise getattr(errors, kind, FulmenError)(text)
            case ["progress", progress] if not has_ended:
                on_progress(progress)
        if has_ended:
            ending = " ".join(line for line in lines[-_LAST_LINES:] if not line.startswith(_REPORT_PREFIX))
            raise LostError(f"The job {job.name} ended early. {ending}")
        time.sleep(_JOB_POLL_SECONDS)


class _LocalJob:
    def __init__(self, log: Path, call: Callable[[], object]) -> None:
        self.name, self._log = str(log), log
        try:
            self._process = start_detached(f"{__name__}:_run_job", call, log=log)
        except OSError as error:
            raise StorageError(f"Cannot start a job in {log.parent}: {error}") from None

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def log(self) -> str:
        return self._log.read_text(errors="replace")


@cache
def job_folder() -> Path:
    """In a job on a cluster, the folder with the copies of its `files`."""
    return Path.cwd()


def _run_cluster_job() -> None:
    from fulmen.platform.runtime.ray import join

    def call() -> object:
        # This comes first: once the job has joined, a node that shares this disk may unpack the folder anew.
        pickled = (job_folder() / _JOB_FILE).read_bytes()
        join(os.environ["RAY_ADDRESS"])
        return pickle.loads(pickled)()

    _run_job(None, call)


def _run_job(_: Channel | None, call: Callable[[], object]) -> None:
    try:
        _report("result", call())
    except FulmenError as error:
        _report("error", [type(error).__name__, str(error)])
        sys.exit(1)


def _report(kind: str, content: object) -> None:
    print(_REPORT_PREFIX + json.dumps([kind, content]), flush=True)
