"""The places other than a command where a queue worker runs: a job, and a server."""

import importlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from fulmen.jobs.release.rollout import WorkerLease
from fulmen.jobs.release.worker import QueueWorker, needs_worker
from fulmen.platform.registry.queue import this_machine
from fulmen.platform.runtime.executor import DaemonThreads, is_ray_connected, ray_tasks
from fulmen.platform.runtime.job import job_folder
from fulmen.platform.runtime.process import ProcessContext
from fulmen.platform.runtime.ray_access import TaskOptions, find_ray
from fulmen.platform.runtime.threads import Periodic, poll_pause
from fulmen.platform.settings import Settings, in_folder
from fulmen.platform.stores import Stores

#: How often an idle server looks whether a command has handed it a submission.
_HANDOVER_POLL_SECONDS = 0.1
#: How often it looks for work that nobody attends to.
_RESUME_POLL_SECONDS = 1

_logger = logging.getLogger("fulmen.release")


def finish_in_job(settings: Settings, submission: int, holder: str) -> None:
    """The entry point of a job that a command has submitted for its changes."""
    stores = Stores(in_folder(settings, job_folder()) if is_ray_connected() else settings)
    with _job_executor(settings) as executor:
        worker = QueueWorker(stores, executor)
        worker.adopt(submission, holder)
        worker.run(submission)
        _resume(stores, executor)


def resume_in_job(settings: Settings) -> None:
    """The entry point of a job on this machine, for the changes that nobody attends to."""
    _resume(Stores(settings), DaemonThreads())


def _resume(stores: Stores, executor: Executor) -> None:
    with stores.registry.read() as registry:
        is_needed = needs_worker(registry)
    if is_needed:
        # One worker is enough: while it waits for a slow model check, it goes on taking over other work.
        QueueWorker(stores, executor).run()


def _job_executor(settings: Settings) -> AbstractContextManager[Executor]:
    if is_ray_connected():
        # The job is on a cluster, which gives every node a copy of its working folder.
        return ray_tasks(None, TaskOptions("release"))
    if settings.ray_address is None:
        return nullcontext(DaemonThreads())
    return ray_tasks(find_ray(settings), TaskOptions("release", on_this_node=True, context=ProcessContext()))


def workspace_of(settings: Settings) -> str:
    """The same for a command and a server that have the same Fulmen, the same packages and the same holdouts."""
    return f"{this_machine()} {sys.prefix} {settings.root}"


@contextmanager
def hosting_workers(settings: Settings, executor: Executor, *, takes_commands: bool) -> Iterator[None]:
    """For a server. In threads, it takes over whatever nobody attends to, such as the work of a killed command.

    With `takes_commands`, the commands of its workspace also hand it their submissions, since it is warm.
    """
    # The queue is the whole project's, whichever models this server is kept to.
    stores = Stores(settings.model_copy(update={"models": ()}))
    failure = "The release queue cannot go on."
    with WorkerLease(stores.registry, settings.lease_seconds) as lease:
        seen, edited_at = None, 0.0

        def accept_handovers() -> None:
            nonlocal seen, edited_at
            handovers.seconds = _HANDOVER_POLL_SECONDS
            with stores.registry.read() as registry:
                edits = registry.edits()
                owners = {} if edits == seen else registry.queue.open_submissions()
            for submission in [id for id, owner in owners.items() if owner == lease.token]:
                worker = QueueWorker(stores, executor)
                worker.adopt(submission, lease.token)
                threading.Thread(target=worker.run, args=(submission,), daemon=True).start()
            if edits != seen:
                seen, edited_at = edits, time.monotonic()
            handovers.seconds = poll_pause(time.monotonic() - edited_at, _HANDOVER_POLL_SECONDS)

        threads = [Periodic(partial(_resume, stores, executor), _RESUME_POLL_SECONDS, failure, _logger)]
        if takes_commands:
            # It sets its own pause, so it has to be assigned before its first call.
            threads.append(handovers := Periodic(accept_handovers, _RESUME_POLL_SECONDS, failure, _logger))
            handovers.wake()
            lease.offer(workspace_of(settings))
        try:
            yield
        finally:
            for thread in threads:
                thread.stop()


def import_ahead() -> None:
    """A worker imports these as it needs them, and Arrow imports pandas. A server's first release would wait for it."""
    for module in ("fulmen.jobs.release.sample", "pandas"):
        importlib.import_module(module)
