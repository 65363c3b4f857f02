"""A job: a call that outlives its command, in a process on this machine or on a Ray cluster."""

import json
import os
import pickle
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from fulmen import errors
from fulmen.errors import FulmenError, StorageError
from fulmen.platform.runtime.process import Channel, LostError, start_detached
from fulmen.platform.settings import Settings

_JOB_FILE = "fulmen.job"
#: Starts each line of a job's log that is meant for `follow_job`.
_REPORT_PREFIX = "fulmen job: "
_JOB_POLL_SECONDS = 0.25
_LAST_LINES = 3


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
