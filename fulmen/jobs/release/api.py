"""`check`, `release`, `lock`, `rollback` and `retire`, as a command runs them.

The command compiles the definitions, compares them with the registry, and queues what has changed. A queue worker takes
it from there, and this module chooses which: a server's, one in a job, or one in the command.

The modules that read the registry and the operators are imported late, while a child process runs the definitions.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from fulmen.errors import FulmenError, InputError, StorageError
from fulmen.jobs.release.checkout import Checkout
from fulmen.jobs.release.loader import FOLDER, Target, definition_files, load_selection, refuse_nesting, split_targets
from fulmen.jobs.release.report import LockReport, ReleaseOptions, ReleaseReport, Ticket, current_user, report_of
from fulmen.platform.runtime.executor import DaemonThreads, ray_tasks
from fulmen.platform.runtime.job import follow_job, submit_job
from fulmen.platform.runtime.process import ProcessContext
from fulmen.platform.runtime.ray_access import TaskOptions, find_ray, ray_of_server
from fulmen.platform.runtime.threads import wait_until
from fulmen.platform.settings import Settings, require_shared

if TYPE_CHECKING:
    from fulmen.jobs.release.diff import ReleaseDiff
    from fulmen.platform.stores import Stores

#: Fewer definition files than this are run sooner than a Ray is joined.
_MIN_FILES_FOR_RAY = 32
_JOB_START_SECONDS = 120

_logger = logging.getLogger("fulmen.release")


def check(settings: Settings, targets: Sequence[Target], options: ReleaseOptions) -> ReleaseReport:
    """What a release would report. Stores nothing."""
    with _executor_for(settings, targets) as executor:
        stores, diff = compile_changes(settings, executor, targets, options)
        from fulmen.jobs.release.worker import dry_run

        return dry_run(stores, executor, diff)


def release(settings: Settings, targets: Sequence[Target], options: ReleaseOptions, *, wait: bool) -> ReleaseReport:
    """With `wait`, it returns once each change is rejected, or live on every replica."""
    if settings.ray_dashboard_url is not None:
        require_shared(settings, "The cluster at ray_dashboard_url has to reach this project's stores")
    with _executor_for(settings, targets) as executor:
        stores, diff = compile_changes(settings, executor, targets, options, may_write=True)
        from fulmen.jobs.release.submit import submit_release
        from fulmen.jobs.release.worker import QueueWorker

        if diff.earlier:
            _logger.warning("Earlier changes to these definitions are still queued, so this release waits for them.")
            for submission in diff.earlier:
                QueueWorker(stores, executor).run(submission)
            stores, diff = compile_changes(settings, executor, targets, options)
        ticket = submit_release(stores, diff)
        if (diff.changes or diff.retirements) and ticket.submission is not None:
            _choose_worker(stores, ticket.submission, wait=wait)
        return finish(stores, executor, ticket) if wait else report_of(stores, ticket)


def lock(stores: "Stores", expand: Sequence[str]) -> LockReport:
    """Writes the lock file, and stores nothing."""
    from fulmen.jobs.release.lock import write_lock

    root = _with_definitions(stores.settings.root, "Nothing was locked")
    definitions = load_selection(stores.settings, (), DaemonThreads()).definitions
    with stores.registry.read() as registry:
        return write_lock(root, definitions, registry, expand)


def _with_definitions(root: Path, outcome: str) -> Path:
    """A folder that only names a registry declares nothing, which must not be taken for a wish to have nothing."""
    if not (root / FOLDER).is_dir():
        raise InputError(f"{outcome}, since {root} has no {FOLDER} folder.")
    return root


def rollback(stores: "Stores", name: str | None, to: int | None, release: int | None) -> ReleaseReport:
    """It has nothing to validate, and has to work when Ray does not. So its worker is always in the command."""
    from fulmen.jobs.release.reverts import submit_rollback

    refuse_nesting()
    return finish(stores, DaemonThreads(), submit_rollback(stores, name, to, release, current_user()))


def retire(stores: "Stores", name: str) -> ReleaseReport:
    from fulmen.jobs.release.reverts import submit_retirement

    refuse_nesting()
    return finish(stores, DaemonThreads(), submit_retirement(stores, name, current_user()))


def compile_changes(
    settings: Settings,
    executor: Executor,
    targets: Sequence[Target],
    options: ReleaseOptions,
    *,
    may_write: bool = False,
) -> tuple["Stores", "ReleaseDiff"]:
    """Runs the definitions that the targets need, and compares them with the registry."""
    if options.sync:
        if targets:
            raise InputError("--sync (sync=True) takes the whole project, so name no feature or file beside it.")
        _with_definitions(settings.root, "Nothing can be synced")
    loading = DaemonThreads().submit(load_selection, settings, targets, executor)
    from fulmen.platform.stores import Stores

    stores = Stores(settings)
    if may_write and ray_of_server(settings) and stores.registry.exists():
        # An idle server polls seldom. After this empty edit, it polls often by the time that the changes are queued.
        with suppress(StorageError), stores.registry.write():
            pass
    from fulmen.jobs.release.diff import diff_definitions
    from fulmen.jobs.release.holds import record_commit

    checkout = Checkout(settings.root)
    selection = loading.result()
    if may_write:
        # An earlier commit's release that runs beside this one then either sees it, or is in the queue by the diff.
        record_commit(stores.registry, selection, checkout)
    diff, failing = diff_definitions(stores, selection, options, checkout, {}), dict[str, str]()
    # A column gets its new type ahead of its readers, so it may do so only if all of them are going to pass.
    while diff.retypes_a_read_column:
        from fulmen.jobs.release.worker import dry_run

        rejected = dry_run(stores, executor, diff).rejected
        if rejected.keys() <= failing.keys():
            break
        failing |= rejected
        diff = diff_definitions(stores, selection, options, checkout, failing)
    return stores, diff


def finish(stores: "Stores", executor: Executor, ticket: Ticket) -> ReleaseReport:
    """Waits for the ticket's changes, and works on them itself unless another worker does. Safe to call again."""
    from fulmen.jobs.release.worker import QueueWorker, needs_worker

    if ticket.submission is not None:
        QueueWorker(stores, executor).run(ticket.submission)
    elif stores.registry.exists():
        _await_replicas(stores)
    if stores.registry.exists():
        with stores.registry.read() as registry:
            is_work_left = needs_worker(registry)
        # Another command was killed, or this one took its work over and has not finished that.
        if is_work_left:
            _resume_in_background(stores.settings)
    return report_of(stores, ticket)


def _await_replicas(stores: "Stores") -> None:
    """A command that finds nothing to do may be the retry of one whose release the replicas are still building."""

    def have_reached() -> bool:
        with stores.registry.read() as registry:
            return registry.replicas.have_reached(live)

    with stores.registry.read() as registry:
        live = registry.live_release()
    wait_until(have_reached)


@contextmanager
def _executor_for(settings: Settings, targets: Sequence[Target]) -> Iterator[Executor]:
    """Ray tasks if there is much to compile, or if the command may have to validate on the Ray of `ray_address`."""
    refuse_nesting()
    files = definition_files(settings.root)
    chosen, globs = split_targets(targets, settings.root, files)
    has_much = len(files if globs else chosen) >= _MIN_FILES_FOR_RAY
    has_other_worker = settings.ray_dashboard_url is not None or ray_of_server(settings) is not None
    access = find_ray(settings)
    if access is None or (has_other_worker and not has_much):
        yield DaemonThreads()
        return
    # Only this node is sure to have the definition files and the holdouts.
    with ray_tasks(access, TaskOptions("release", on_this_node=True, context=ProcessContext())) as executor:
        executor.submit(_refuse_embedded, settings).result()
        yield executor


def _refuse_embedded(settings: Settings) -> None:
    from fulmen.platform.runtime.ray import refuse_embedded

    refuse_embedded(settings)


def _choose_worker(stores: "Stores", submission: int, *, wait: bool) -> None:
    """Hands the submission to a server or a job, or else leaves it to this command."""
    from fulmen.jobs.release.hosts import workspace_of
    from fulmen.jobs.release.validate import models_involved

    settings = stores.settings
    with stores.registry.read() as registry:
        servers, models = registry.workers.alive(workspace_of(settings)), models_involved(registry, submission)
    # A model's check is users' code, which may need the variables of the command. The registry must not hold those.
    if servers and not any(model.check for model in models):
        with stores.registry.write() as registry:
            registry.queue.hand_over(submission, None, min(servers))
    elif settings.ray_dashboard_url is not None or not wait:
        holdouts = {model.holdout for model in models if model.holdout is not None}
        try:
            _run_job(stores, submission, _files_to_send(settings.root, holdouts), wait=wait)
        except (OSError, FulmenError) as error:
            if settings.ray_dashboard_url is None:
                raise
            _logger.warning("The release's Ray job failed: %s This command goes on with the release.", error)
            if not wait:
                _resume_in_background(settings)


def _run_job(stores: "Stores", submission: int, files: dict[str, Path], *, wait: bool) -> None:
    """If the job fails, the submission is free for another worker."""
    from fulmen.jobs.release.hosts import finish_in_job

    # It is held for the job, or a server would take it over while the job starts, and without its holdouts.
    holder = uuid4().hex
    with stores.registry.write() as registry:
        registry.workers.reserve(holder, _JOB_START_SECONDS)
        registry.queue.hand_over(submission, None, holder)
    try:
        job = submit_job(stores.settings, "release", partial(finish_in_job, stores.settings, submission, holder), files)
        if wait:
            follow_job(job)
    except BaseException:
        with stores.registry.write() as registry:
            registry.workers.leave(holder)
        raise


def _files_to_send(root: Path, holdouts: set[str]) -> dict[str, Path]:
    """A holdout outside the project is not sent, and the model's check reports one that is missing."""
    paths = (Path(os.path.normpath(root / holdout)) for holdout in holdouts)
    return {str(path.relative_to(root)): path for path in paths if path.is_relative_to(root) and path.exists()}


def _resume_in_background(settings: Settings) -> None:
    from fulmen.jobs.release.hosts import resume_in_job

    on_this_machine = settings.model_copy(update={"ray_dashboard_url": None})
    submit_job(on_this_machine, "release", partial(resume_in_job, settings))
