"""Hands queued changes to a cluster through Ray's Jobs API. Importing this imports Ray."""

import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from ray.job_submission import JobStatus

from fulmen.jobs.release.validate import specs_of_readers
from fulmen.platform.registry.records import ItemKind
from fulmen.platform.replicas import LostError
from fulmen.platform.runtime.ray import JobsApi, join
from fulmen.platform.settings import Settings, in_working_folder
from fulmen.platform.source import ModelSpec
from fulmen.platform.stores import Stores

# What runs on the cluster when a release goes through the Jobs API. Imports Ray.
#
# Usage: `python -m fulmen.jobs.release.dashboard SUBMISSION`, in a folder with the settings and the holdouts.

SETTINGS_FILE = ".fulmen-settings.json"


def _main(submission: int) -> None:
    from fulmen.jobs.release.fleet import ServerFleet
    from fulmen.jobs.release.on_ray import RayWorkers
    from fulmen.jobs.release.worker import QueueWorker
    from fulmen.platform.stores import Stores

    settings = in_working_folder(Settings(**json.loads(Path(SETTINGS_FILE).read_text())))
    join(os.environ["RAY_ADDRESS"])
    runner = QueueWorker(Stores(settings), ServerFleet(settings), RayWorkers(None))
    runner.adopt(submission)
    runner.run(submission)


# Handing queued changes to a cluster through Ray's Jobs API, from any machine. Imports Ray.

_SECONDS_TO_START = 120
_SECONDS_BETWEEN_LOOKS = 0.25
_LAST_LINES = 3


class Dashboard:
    def __init__(self, stores: Stores) -> None:
        self._stores, self._jobs = stores, JobsApi(stores.settings)

    def finish(self, submission: int, *, wait: bool) -> None:
        """Raises LostError if the job fails. The changes are then free for another runner."""
        registry, token = self._stores.registry, uuid4().hex
        # Held for the job, or a server would take the changes over while it starts, without their holdouts.
        with registry.write() as writing:
            if submission not in writing.queue.open_submissions():
                return
            writing.runners.renew(token, _SECONDS_TO_START)
            writing.queue.take_over(submission, token)
        is_left_to_the_job = False
        try:
            job = self._submit(submission)
            if wait:
                self._wait_for(job)
            is_left_to_the_job = not wait
        except (OSError, RuntimeError, ValueError) as error:
            raise LostError(f"The release's Ray job failed: {error}") from None
        finally:
            if not is_left_to_the_job:
                with registry.write() as writing:
                    writing.runners.leave(token)

    def _submit(self, submission: int) -> str:
        settings = self._stores.settings
        with tempfile.TemporaryDirectory(prefix="fulmen-") as folder:
            Path(folder, SETTINGS_FILE).write_text(settings.model_dump_json())
            for holdout in self._holdouts(submission):
                _copy(settings.root, holdout, Path(folder))
            return self._jobs.submit(f"{__package__}.submitted", submission, Path(folder), kind="release")

    def _holdouts(self, submission: int) -> set[str]:
        """Of the models that may have a say: those that read a changed feature, and those that come with it."""
        with self._stores.registry.read() as registry:
            changes = [change for change in registry.queue.changes_of(submission) if change.is_open]
            readers = registry.readers([change.name for change in changes])
            specs = list(specs_of_readers(registry, readers).values())
            coming = registry.queue.configs(change.id for change in changes if change.kind == ItemKind.MODEL)
        specs += map(ModelSpec.from_json, coming.values())
        return {spec.holdout for spec in specs if spec.holdout is not None and spec.check}

    def _wait_for(self, job: str) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        while not (info := self._jobs.client.get_job_info(job)).status.is_terminal():
            if info.status == JobStatus.PENDING and time.monotonic() > deadline:
                self._jobs.client.stop_job(job)
                raise RuntimeError(f"{job} did not start within {_SECONDS_TO_START} seconds.")
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if info.status != JobStatus.SUCCEEDED:
            ending = " ".join((info.message or "").splitlines()[-_LAST_LINES:])
            raise RuntimeError(f"{job} is {info.status}. {ending}")


def _copy(root: Path, holdout: str, folder: Path) -> None:
    """A holdout outside the project is not sent: the cluster has to have it at the same path."""
    target = Path(os.path.normpath(folder / holdout))
    if target.is_relative_to(folder):
        target.parent.mkdir(parents=True, exist_ok=True)
        # The model's check reports one that is missing.
        with suppress(FileNotFoundError):
            if (root / holdout).is_dir():
                shutil.copytree(root / holdout, target, dirs_exist_ok=True)
            else:
                shutil.copyfile(root / holdout, target)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
