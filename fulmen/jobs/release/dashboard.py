"""Hands queued changes to a cluster through Ray's Jobs API. Importing this imports Ray."""

import os
from functools import partial
from pathlib import Path
from uuid import uuid4

from fulmen.errors import FulmenError
from fulmen.jobs.release.validate import specs_of_readers
from fulmen.platform.registry.records import ItemKind
from fulmen.platform.runtime.executor import Job, LostError, follow_job, submit_job
from fulmen.platform.runtime.ray import jobs_client
from fulmen.platform.settings import Settings, in_working_folder
from fulmen.platform.source import ModelSpec
from fulmen.platform.stores import Stores

_SECONDS_TO_START = 120


def _finish(settings: Settings, submission: int) -> None:
    from fulmen.jobs.release.fleet import ServerFleet
    from fulmen.jobs.release.on_ray import RayWorkers
    from fulmen.jobs.release.worker import QueueWorker

    settings = in_working_folder(settings)
    worker = QueueWorker(Stores(settings), ServerFleet(settings), RayWorkers(None))
    worker.adopt(submission)
    worker.run(submission)


class Dashboard:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        jobs_client(str(stores.settings.ray_dashboard_url))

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
                follow_job(job)
            is_left_to_the_job = not wait
        except (OSError, FulmenError) as error:
            raise LostError(f"The release's Ray job failed: {error}") from None
        finally:
            if not is_left_to_the_job:
                with registry.write() as writing:
                    writing.runners.leave(token)

    def _submit(self, submission: int) -> Job:
        settings = self._stores.settings
        # A holdout outside the project is not sent, and the model's check reports one that is missing.
        paths = (Path(os.path.normpath(settings.root / holdout)) for holdout in self._holdouts(submission))
        sent = [path for path in paths if path.is_relative_to(settings.root) and path.exists()]
        files = {str(path.relative_to(settings.root)): path for path in sent}
        return submit_job(settings, "release", partial(_finish, settings, submission), files)

    def _holdouts(self, submission: int) -> set[str]:
        """Of the models that may have a say: those that read a changed feature, and those that come with it."""
        with self._stores.registry.read() as registry:
            changes = [change for change in registry.queue.changes_of(submission) if change.is_open]
            readers = registry.readers([change.name for change in changes])
            specs = list(specs_of_readers(registry, readers).values())
            coming = registry.queue.configs(change.id for change in changes if change.kind == ItemKind.MODEL)
        specs += map(ModelSpec.from_json, coming.values())
        return {spec.holdout for spec in specs if spec.holdout is not None and spec.check}
