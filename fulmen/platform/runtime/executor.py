"""Where work runs: in threads, as Ray tasks, or as a job that outlives its command. Importing this loads no Ray.

Threads and Ray tasks stand behind the standard `concurrent.futures.Executor`. A function for Ray has to be defined at
the top of a module, with arguments that pickle, and may run twice.
"""

import fcntl
import json
import logging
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
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar

from fulmen import errors
from fulmen.errors import FulmenError, StorageError
from fulmen.platform.runtime.local_ray import start_local_ray
from fulmen.platform.runtime.process import Channel, start_detached, supervised
from fulmen.platform.settings import Settings

P = ParamSpec("P")
T = TypeVar("T")

#: In `data_dir`. It holds a private file for each running server, which says how to join its Ray.
_SERVERS_FOLDER = "servers"
_JOB_FILE = "fulmen.job"
#: Starts each line of a job's log that is meant for `follow_job`.
_REPORT_PREFIX = "fulmen job: "
_JOB_POLL_SECONDS = 0.25
_LAST_LINES = 3

_logger = logging.getLogger("fulmen.tasks")


class LostError(FulmenError):
    """The process that was doing the work went away before it answered."""


@dataclass(frozen=True)
class CallOutcome:
    """A call's value or exception, in a form that crosses to another process as it is."""

    value: Any = None
    error: Exception | None = None

    @staticmethod
    def of(function: Callable[..., object], *arguments: object) -> "CallOutcome":
        try:
            return CallOutcome(function(*arguments))
        except FulmenError as error:
            return CallOutcome(error=error)
        except Exception as error:
            _logger.exception("A call from another process failed.")
            # Not every exception survives pickling, and the caller may not have loaded its library.
            return CallOutcome(error=FulmenError(f"{type(error).__name__} in process {os.getpid()}: {error}"))

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value

    def settle(self, future: Future[Any]) -> None:
        if self.error is None:
            future.set_result(self.value)
        else:
            future.set_exception(self.error)


@dataclass(frozen=True)
class RayAccess:
    """How to join a running Ray."""

    address: str
    #: The variables with which to join it. They name the token's file, and may hold the token.
    environment: dict[str, str] = field(repr=False)

    def variables(self) -> dict[str, str]:
        """What a process has to have before it imports Ray. Under `uv run`, Ray would upload the working folder."""
        return {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", **self.environment}


def find_ray(settings: Settings) -> RayAccess | None:
    """The Ray of the project's server on this machine, or else the one that its settings name."""
    if access := ray_of_server(settings):
        return access
    return None if settings.ray_address is None else RayAccess(settings.ray_address, {})


def ray_of_server(settings: Settings) -> RayAccess | None:
    """Only of a server in this Python environment: another may hold another Fulmen, or lack what tasks import."""
    for path in sorted((settings.data_dir / _SERVERS_FOLDER).glob("*.json")):
        with suppress(OSError, ValueError, KeyError):
            if path.stat().st_uid == os.getuid() and _is_locked(path):
                record = json.loads(path.read_bytes())
                if record["python"] == sys.prefix:
                    return RayAccess(record["address"], record["environment"])
    return None


@contextmanager
def sharing_ray(settings: Settings, access: RayAccess) -> Iterator[None]:
    """Lets this user's commands find a server's Ray, for the length of the block.

    The server locks its file. So one that a killed server left, or that was copied with the project, is ignored.
    """
    folder = settings.data_dir / _SERVERS_FOLDER
    path = folder / f"{uuid.uuid4().hex[:12]}.json"
    with ExitStack() as leaving:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for other in folder.glob("*.json"):
                with suppress(OSError):
                    if other.stat().st_size and not _is_locked(other):
                        other.unlink()
            file = leaving.enter_context(open(path, "x", opener=partial(os.open, mode=0o600)))
            leaving.callback(path.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            json.dump(asdict(access) | {"python": sys.prefix}, file)
            file.flush()
        except OSError as error:
            raise StorageError(f"The server cannot leave its record in {folder}: {error}") from None
        yield


def _is_locked(path: Path) -> bool:
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@dataclass(frozen=True)
class ProcessContext:
    """The environment variables and the working folder of the process that made this."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    folder: str = field(default_factory=os.getcwd)

    def run(self, call: Callable[[], T]) -> T:
        """For a Ray worker, which runs one task at a time, and keeps Ray's own variables."""
        before = dict(os.environ)
        _set_environment(self.environment | {name: value for name, value in before.items() if name.startswith("RAY_")})
        try:
            # A command that did not wait may have left a folder that is gone by now.
            with chdir(self.folder) if os.access(self.folder, os.X_OK) else nullcontext():
                return call()
        finally:
            _set_environment(before)


def _set_environment(environment: Mapping[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


@dataclass(frozen=True)
class TaskOptions:
    #: Names the job and its tasks in Ray's dashboard, and in errors: "backfill" or "release".
    kind: str
    #: A task that reserves a CPU makes the autoscaler add nodes while it waits. One that does not starts at once.
    reserves_cpu: bool = False
    #: For tasks that need this machine's files.
    on_this_node: bool = False
    #: For tasks on this node that run users' code, which expects the variables and the folder of its command.
    context: ProcessContext | None = None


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
