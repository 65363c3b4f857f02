"""Sends a backfill off as a job that outlives the command."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from fulmen import errors
from fulmen.errors import FulmenError, InputError, StorageError
from fulmen.jobs.backfill import submission
from fulmen.jobs.backfill.cluster import is_connected
from fulmen.jobs.backfill.job import BackfillJob
from fulmen.jobs.backfill.options import BackfillOptions, BackfillReport, FeatureSelection, Progress, Watcher
from fulmen.jobs.backfill.plan import planned, was_planned_here
from fulmen.jobs.backfill.run import computed
from fulmen.jobs.backfill.scheduler import TaskContextSpec
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.replicas import LostError
from fulmen.platform.runtime.process import child_environment
from fulmen.platform.scratch import recorded
from fulmen.platform.settings import Settings

# What runs as a backfill's own job: `python -m fulmen.jobs.backfill.submission ORDER`.
#
# It reports in lines of JSON on its standard output, which is the job's log.

PREFIX = "fulmen backfill: "

_SECONDS_BETWEEN_LINES = 1


@dataclass(frozen=True)
class JobOrder:
    job: BackfillJob
    address: TaskContextSpec
    #: Through the Jobs API, which has set RAY_ADDRESS. Any other job finds its Ray as a command would.
    is_on_cluster: bool


def _say(kind: str, content: object) -> None:
    print(PREFIX + json.dumps({kind: content}), flush=True)


def _carry_out(order: JobOrder) -> BackfillReport:
    destination, said_at = order.job.destination, 0.0
    assert destination is not None

    def show(progress: Progress) -> None:
        nonlocal said_at
        if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
            said_at = time.monotonic()
            _say("progress", asdict(progress))

    if not was_planned_here(destination):
        raise InputError(f"The cluster does not see {destination.place}. Write to a bucket, or to a shared folder.")
    with destination.claimed(), closing(order.address.open()) as site, ExitStack() as stack:
        for folder in {site.shelf.folder, destination.work.folder}:
            stack.enter_context(recorded(site.settings, folder, order.job.manifest.sources))
        if order.is_on_cluster:
            from fulmen.platform.runtime.ray import join

            join("auto")
        run = computed(order.job, site, show)
        run.write(None)
    return run.report


def _main(path: Path) -> int:
    order: JobOrder = pickle.loads(path.read_bytes())
    if not order.is_on_cluster:
        path.unlink()
    try:
        _say("report", _carry_out(order).to_dict())
    except FulmenError as error:
        _say("error", [type(error).__name__, str(error)])
        return 1
    return 0


# Sends a backfill off as a job that outlives the command, once its rows have been checked and laid out.

_ORDER_FILE = "backfill.order"
_SECONDS_BETWEEN_LOOKS = 0.5
_LAST_LINES = 3


class _Submitted(Protocol):
    #: Its ID, or where its log is.
    name: str

    def has_ended(self) -> bool: ...

    def log(self) -> str: ...


def submit_backfill(
    settings: Settings,
    log: EventLog,
    selection: FeatureSelection,
    rows: object,
    options: BackfillOptions,
    *,
    wait: bool,
) -> BackfillReport:
    """Without `wait`, the report tells only what the job is going to do."""
    if options.ray is False:
        raise InputError("A backfill that is submitted runs on Ray. Leave out --no-ray (ray=False).")
    cluster = None if settings.ray_dashboard_url is None else _OnCluster(settings)
    with planned(settings, log, selection, rows, replace(options, ray=True)) as (job, site, _):
        site.mark()
        address = site.address()
    if cluster is None and is_connected():
        own_ray = {"ray_address": sys.modules["ray"].get_runtime_context().gcs_address}
        address = replace(address, settings=settings.model_copy(update=own_ray))
    order = JobOrder(job, address, is_on_cluster=cluster is not None)
    started: _Submitted = cluster.submit(order) if cluster else _Detached(settings, order)
    return replace(_follow(started, options.progress) if wait else job.report, job=started.name)


def _follow(job: _Submitted, watcher: Watcher | None) -> BackfillReport:
    while True:
        has_ended, lines = job.has_ended(), job.log().split("\n")[:-1]
        said: dict[str, Any] = next(
            (json.loads(line[len(PREFIX) :]) for line in reversed(lines) if line.startswith(PREFIX)), {}
        )
        if "report" in said:
            return BackfillReport(**said["report"])
        if "error" in said:
            raise getattr(errors, said["error"][0], FulmenError)(said["error"][1])
        if has_ended:
            ending = " ".join(line for line in lines[-_LAST_LINES:] if not line.startswith(PREFIX))
            raise LostError(f"The backfill's job ({job.name}) ended early. Submitting it again resumes it. {ending}")
        if watcher and "progress" in said:
            watcher(Progress(**said["progress"]))
        time.sleep(_SECONDS_BETWEEN_LOOKS)


class _OnCluster:
    """Constructing one shows that the dashboard answers."""

    def __init__(self, settings: Settings) -> None:
        from fulmen.platform.runtime.ray import JobsApi

        self._api, self.name = JobsApi(settings), ""

    def submit(self, order: JobOrder) -> "_OnCluster":
        with tempfile.TemporaryDirectory(prefix="fulmen-") as folder:
            Path(folder, _ORDER_FILE).write_bytes(pickle.dumps(order))
            try:
                self.name = self._api.submit(submission.__name__, _ORDER_FILE, Path(folder), kind="backfill")
            except (OSError, RuntimeError, ValueError) as error:
                raise LostError(f"The cluster did not take the backfill: {error}") from None
        return self

    def has_ended(self) -> bool:
        try:
            return self._api.client.get_job_status(self.name).is_terminal()
        except (OSError, RuntimeError) as error:
            raise self._unreachable(error) from None

    def log(self) -> str:
        try:
            return self._api.client.get_job_logs(self.name)
        except (OSError, RuntimeError) as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> LostError:
        return LostError(f"The Ray dashboard no longer answers. The job {self.name} may still be running. {error}")


class _Detached:
    """Without a dashboard, the job's driver is a process on this machine, in a session of its own."""

    def __init__(self, settings: Settings, order: JobOrder) -> None:
        self._log = settings.data_dir / "jobs" / f"backfill-{uuid.uuid4().hex[:12]}.log"
        self.name, path = str(self._log), self._log.with_suffix(".order")
        try:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                pickle.dump(order, file)
            with self._log.open("wb") as output:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", submission.__name__, path],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env=child_environment(),
                    start_new_session=True,
                )
        except OSError as error:
            raise StorageError(f"Cannot start the backfill's job in {self._log.parent}: {error}") from None

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def log(self) -> str:
        return self._log.read_text(errors="replace")


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1])))
