"""The queue worker, which takes submissions through validation to their rollout.

Any number of workers run at once. Each validates and checks the changes of the submissions that it owns, as tasks of an
executor, so one's slow check keeps no other waiting. Any of them may be the coordinator, which rolls out everyone's
ready changes. A worker runs in a command (`api.finish`), or in a job or a server (`hosts.py`).
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import partial

from fulmen.jobs.release.diff import ReleaseDiff
from fulmen.jobs.release.groups import group_faults
from fulmen.jobs.release.report import NOT_SAMPLED, WARNED, ReleaseReport, completed
from fulmen.jobs.release.rollout import Coordinator, WorkerLease, next_batch
from fulmen.jobs.release.sources import with_meaning_of
from fulmen.jobs.release.validate import (
    Case,
    ModelUnderCheck,
    ValidationResult,
    misfits,
    models_under_check,
    plan_validation,
    sources_as_proposed,
)
from fulmen.planner.config import collector_paused
from fulmen.platform.registry.order import OpenQueue
from fulmen.platform.registry.records import Change, ChangeState
from fulmen.platform.registry.registry import RegistryReader, RegistryWriter
from fulmen.platform.runtime.threads import poll_pause
from fulmen.platform.settings import Settings, on_this_node
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores

#: For this long a new submission is left to the command that made it.
_GRACE_SECONDS = 5
#: A process's death, a lapsed lease and a change's age show in no edit of the registry.
_FULL_POLL_SECONDS = 1
#: A command opens the registry anew for each poll, which takes processor time from the rollout that it waits for.
_MIN_WAIT_SECONDS = 0.015
_CHANGES_IN_A_TASK = 5_000
_MAX_VALIDATIONS = 4
_MAX_MODEL_CHECKS = 8


def unattended(registry: RegistryReader, grace: float) -> list[int]:
    """The submissions with open changes and no worker."""
    owners = registry.queue.open_submissions()
    alive = registry.workers.alive() if owners else set()
    orphans = registry.queue.submissions(id for id, owner in owners.items() if owner not in alive)
    return [id for id, orphan in sorted(orphans.items()) if orphan.owner or orphan.created_at <= time.time() - grace]


def needs_worker(registry: RegistryReader, grace: float = _GRACE_SECONDS) -> bool:
    return bool(unattended(registry, grace)) or _has_orphaned_proposal(registry)


def _has_orphaned_proposal(registry: RegistryReader) -> bool:
    return bool(registry.releases.proposed()) and not registry.workers.has_coordinator()


def validate(
    settings: Settings, sources: Mapping[str, Source], cases: Sequence[Case], accept: bool, is_dry_run: bool
) -> ValidationResult:
    """Runs the cases on a sample of stored rows, and compares those that models read with their live versions."""
    stores = Stores(on_this_node(settings))
    if not is_dry_run:
        # A new key is indexed before a feature can ask for it. That can take long, so the coordinator does not do it.
        stores.online.catch_up(stores.log, sources.values())
    if not settings.sample_size:
        return ValidationResult({}, {})
    # A holdout needs no stored rows: its features may read only the request, or a source in place.
    if not (stores.has_rows() or any(limits.holdout for case in cases for limits in case.limits)):
        return ValidationResult({}, {case.id: WARNED + NOT_SAMPLED for case in cases if case.live_config})
    from fulmen.jobs.release.model_checks import try_on_sample

    return try_on_sample(stores, sources, cases, accept=accept, is_indexed=not is_dry_run)


def check_models(
    settings: Settings,
    sources: Mapping[str, Source],
    models: Sequence[ModelUnderCheck],
    configs: Mapping[int, str],
    accept: bool,
) -> ValidationResult:
    """Puts each changed feature, given by the ID of its change, before each model's `check=` or its score."""
    from fulmen.jobs.release.model_checks import run_checks

    return run_checks(Stores(on_this_node(settings)), sources, models, configs, accept=accept)


@dataclass
class _Task:
    stage: ChangeState
    changes: Sequence[Change]
    start: Callable[[], Future[ValidationResult]]
    future: Future[ValidationResult] | None = None
    was_lost: bool = False


class QueueWorker:
    def __init__(self, stores: Stores, executor: Executor) -> None:
        self._stores, self._executor = stores, executor
        self._lease = WorkerLease(stores.registry, stores.settings.lease_seconds)
        self._coordinator = Coordinator(stores, self._lease)
        self._tasks: list[_Task] = []
        #: The models with a check, for each change that has yet to go before them.
        self._checked_by: dict[int, tuple[str, ...]] = {}
        #: The queue, and the registry's count of edits when it was read.
        self._last_read: tuple[int, OpenQueue] | None = None
        self._has_ready_changes = False
        self._woken = threading.Event()

    def adopt(self, submission: int, holder: str) -> None:
        """Call it before `run`, for a submission that a command has handed over."""
        with self._lease.write() as registry:
            registry.queue.hand_over(submission, holder, self._lease.token)

    def run(self, submission: int | None = None) -> None:
        """Works, or waits for another worker, until the submission is live on every replica or rejected.

        With no submission, it takes over all that is unattended, and sees that through.
        """
        seen, full_poll_at, active_at = None, 0.0, time.monotonic()
        with self._lease:
            while True:
                self._woken.clear()
                self._collect()
                step = None
                with self._stores.registry.read() as registry:
                    edits = registry.edits()
                    if edits != seen or time.monotonic() > full_poll_at:
                        if self._is_done(registry, submission):
                            return
                        step = self._next_step(registry, submission)
                        full_poll_at = time.monotonic() + _FULL_POLL_SECONDS
                if edits != seen:
                    seen, active_at = edits, time.monotonic()
                if step is not None:
                    step()
                elif self._tasks and not self._has_ready_changes:
                    # The end of a task wakes it.
                    self._woken.wait(_FULL_POLL_SECONDS)
                else:
                    self._woken.wait(max(_MIN_WAIT_SECONDS, poll_pause(time.monotonic() - active_at)))

    def _is_done(self, registry: RegistryReader, submission: int | None) -> bool:
        owners = registry.queue.open_submissions()
        if submission is None:
            return self._lease.token not in owners.values() and not needs_worker(registry, grace=0)
        if submission in owners:
            return False
        # With no release of its own, another command may just have done the same.
        return registry.replicas.have_reached(registry.releases.last_of(submission) or registry.live_release())

    @collector_paused()
    def _next_step(self, registry: RegistryReader, submission: int | None) -> Callable[[], None] | None:
        if self._to_take_over(registry, submission):
            return partial(self._take_over, submission)
        if self._lease.token not in registry.queue.open_submissions().values():
            return partial(self._coordinator.ship, []) if _has_orphaned_proposal(registry) else None
        queue = self._open_queue(registry)
        ordered = queue.in_order()
        owned = [change for change in ordered if queue.submissions[change.submission].owner == self._lease.token]
        self._has_ready_changes = any(change.state == ChangeState.ROLLING_OUT for change in owned)
        waits = queue.waits()
        startable = [change for change in owned if change.state == ChangeState.QUEUED and change.id not in waits]
        if startable and self._has_room(ChangeState.VALIDATING, _MAX_VALIDATIONS):
            together = [change for change in startable if change.submission == startable[0].submission]
            return partial(self._validate, together[:_CHANGES_IN_A_TASK])
        unchecked = [change for change in owned if change.state == ChangeState.MODEL_CHECKS and change.trial is None]
        if unchecked and self._has_room(ChangeState.MODEL_CHECKS, _MAX_MODEL_CHECKS):
            group = unchecked[0].submission, self._checked_by[unchecked[0].id]
            together = [change for change in unchecked if (change.submission, self._checked_by[change.id]) == group]
            return partial(self._check, together)
        if registry.workers.has_coordinator() and registry.workers.coordinator() != self._lease.token:
            return None
        batch = next_batch(queue, ordered)
        return partial(self._coordinator.ship, batch) if batch or registry.releases.proposed() else None

    def _open_queue(self, registry: RegistryReader) -> OpenQueue:
        edits = registry.edits()
        if self._last_read is None or self._last_read[0] != edits:
            self._last_read = edits, OpenQueue.read(registry, time.time())
        return replace(self._last_read[1], now=time.time())

    def _has_room(self, stage: ChangeState, limit: int) -> bool:
        return sum(task.stage is stage for task in self._tasks) < limit

    def _to_take_over(self, registry: RegistryReader, submission: int | None) -> list[int]:
        orphans = unattended(registry, grace=0)
        if submission is None or not orphans:
            return orphans
        past_grace = unattended(registry, _GRACE_SECONDS)
        return [id for id in orphans if id == submission or id in past_grace]

    def _take_over(self, submission: int | None) -> None:
        with self._lease.write() as registry:
            owners = registry.queue.open_submissions()
            for id in self._to_take_over(registry, submission):
                # Its own lease may have lapsed while the process was suspended. The write renews it.
                if owners[id] != self._lease.token:
                    registry.queue.take_over(id, self._lease.token)
                    self._tasks = [task for task in self._tasks if task.changes[0].submission != id]

    def _owns(self, registry: RegistryWriter, changes: Sequence[Change]) -> bool:
        id = changes[0].submission
        return registry.queue.submissions([id])[id].owner == self._lease.token

    @collector_paused()
    def _validate(self, changes: Sequence[Change]) -> None:
        with self._stores.registry.read() as reading:
            submission = reading.queue.submissions([changes[0].submission])[changes[0].submission]
            configs = reading.queue.configs(change.id for change in changes)
            plan = plan_validation(
                reading, submission, changes, configs, reading.readers([change.name for change in changes])
            )
            sources = sources_as_proposed(reading, submission, changes)
            judged_at = reading.live_release()
        with self._lease.write() as registry:
            if not self._owns(registry, changes):
                return
            ids = [change.id for change in changes]
            registry.queue.update(ids, state=ChangeState.VALIDATING, judged_at=judged_at, started_at=time.time())
            registry.queue.reject(changes, plan.faults)
            registry.queue.update(plan.redundant, reason="the same definition had gone live meanwhile")
            registry.queue.finish(plan.redundant, ChangeState.LIVE)
            _make_ready(registry, plan.passed)
        if plan.cases:
            running = {case.id for case in plan.cases}
            self._checked_by = {id: models for id, models in self._checked_by.items() if id not in running}
            self._checked_by |= plan.checked_by
            arguments = (
                self._stores.settings.model_copy(update=submission.settings),
                sources,
                plan.cases,
                submission.accept,
                False,
            )
            start = partial(self._executor.submit, validate, *arguments)
            self._start(_Task(ChangeState.VALIDATING, [change for change in changes if change.id in running], start))

    def _check(self, changes: Sequence[Change]) -> None:
        ids = [change.id for change in changes]
        with self._lease.write() as registry:
            if not self._owns(registry, changes):
                return
            registry.queue.update(ids, trial=ids[0])
            submission = registry.queue.submissions([changes[0].submission])[changes[0].submission]
            sources = sources_as_proposed(registry, submission, changes)
            models = models_under_check(registry, self._checked_by[ids[0]])
            configs = registry.queue.configs(ids)
        arguments = (
            self._stores.settings.model_copy(update=submission.settings),
            sources,
            models,
            {id: configs[id] for id in ids},
            submission.accept,
        )
        self._start(_Task(ChangeState.MODEL_CHECKS, changes, partial(self._executor.submit, check_models, *arguments)))

    def _start(self, task: _Task) -> None:
        task.future = task.start()
        task.future.add_done_callback(lambda _: self._woken.set())
        self._tasks.append(task)

    def _collect(self) -> None:
        for task in [task for task in self._tasks if task.future and task.future.done()]:
            assert task.future is not None
            self._tasks.remove(task)
            error = task.future.exception()
            if error is None:
                self._record(task, task.future.result())
            elif not task.was_lost:
                task.was_lost = True
                self._start(task)
            else:
                # Left in the queue, it would fail every worker that took it over.
                cause = f"it could not be judged, which may be no fault of its own: {error}"
                self._record(task, ValidationResult({change.id: cause for change in task.changes}, {}))

    def _record(self, task: _Task, result: ValidationResult) -> None:
        passed = {change.id for change in task.changes} - result.faults.keys()
        to_check = passed & self._checked_by.keys() if task.stage is ChangeState.VALIDATING else set()
        with self._lease.write() as registry:
            if self._owns(registry, task.changes):
                registry.queue.reject(task.changes, result.faults)
                registry.queue.update_each("accepted", result.accepted)
                registry.queue.update(to_check, state=ChangeState.MODEL_CHECKS)
                _make_ready(registry, passed - to_check)


def _make_ready(registry: RegistryWriter, ids: Iterable[int]) -> None:
    registry.queue.update(ids, state=ChangeState.ROLLING_OUT, ready_at=time.time())


def dry_run(stores: Stores, executor: Executor, diff: ReleaseDiff) -> ReleaseReport:
    """What would become of the changes, by the worker's own checks. Nothing is stored, and no gate is passed."""
    changes = [change._replace(id=number) for number, change in enumerate(diff.changes, 1)]
    leaving = [change._replace(id=number) for number, change in enumerate(diff.retirements, len(changes) + 1)]
    configs = {change.id: diff.configs[change.name] for change in changes}
    # The stored rows keep their meaning in a dry run, so a forced source is tried as they have it.
    proposed = diff.submission.sources
    as_stored = {name: _as_registered(source, diff.redefined.get(name, source)) for name, source in proposed.items()}
    settings, submission = stores.settings, replace(diff.submission, sources=as_stored)
    with stores.registry.read() as registry:
        plan = plan_validation(registry, submission, changes, configs, _readers_left(registry, changes), leaving)
        sources = sources_as_proposed(registry, submission, changes)
        # A source whose types change has no rows, so it can be tried with the new ones.
        for name, new in proposed.items():
            sources[name] = replace(
                sources[name], columns=sources[name].columns | sources[name].changed_types(new.columns)
            )
        models = {names: models_under_check(registry, names) for names in set(plan.checked_by.values())}
        history = registry.versions(change.name for change in changes)

    faults = plan.faults
    accepted: dict[int, str] = {}
    if plan.cases:
        found, accepted = executor.submit(validate, settings, sources, plan.cases, submission.accept, True).result()
        faults |= found
    groups: dict[tuple[str, ...], dict[int, str]] = defaultdict(dict)
    for change in sorted(changes, key=lambda change: change.cost):
        if change.id in plan.checked_by and change.id not in faults:
            groups[plan.checked_by[change.id]][change.id] = configs[change.id]
    for future in [
        executor.submit(check_models, settings, sources, models[names], group, submission.accept)
        for names, group in groups.items()
    ]:
        faults |= future.result().faults
        accepted |= future.result().accepted
    with stores.registry.read() as registry:
        while True:
            faults |= group_faults(changes + leaving, faults)
            going = [change for change in changes + leaving if change.id not in faults]
            if not (unfit := misfits(registry, going, sync=True)):
                break
            faults |= unfit
    versions = {change.id: len(history.get(change.name, ())) + 1 for change in changes}

    ended = [
        change._replace(state=ChangeState.REJECTED, reason=change.because(faults[change.id]))
        if change.id in faults
        else change._replace(state=ChangeState.LIVE, version=versions.get(change.id), accepted=accepted.get(change.id))
        for change in changes + leaving
    ]
    return completed(diff.report, ended, {source.name for source in diff.sources_at_once})


def _as_registered(source: Source, registered: Source) -> Source:
    source = with_meaning_of(source, registered)
    return replace(source, columns=source.columns | source.changed_types(registered.columns))


def _readers_left(registry: RegistryReader, changes: Sequence[Change]) -> dict[str, list[str]]:
    """A model that drops or pins a feature is released before it, and then has no say."""
    readers = registry.readers([change.name for change in changes])
    first = OpenQueue(changes, {}, readers, now=0).models_going_first()
    return {
        change.name: left
        for change in changes
        if (left := [model for model in readers.get(change.name, ()) if model not in first.get(change.id, ())])
    }
