"""The queue worker, which takes submissions through validation to their rollout."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import partial

from fulmen.jobs.release.report import NOT_SAMPLED, WARNED
from fulmen.jobs.release.rollout import (
    SECONDS_OF_GRACE,
    Coordinator,
    Lease,
    has_coordinator,
    needs_a_runner,
    next_batch,
    unattended,
)
from fulmen.jobs.release.validate import (
    Case,
    ModelUnderCheck,
    ValidationResult,
    models_under_check,
    open_docket,
    sources_as_proposed,
)
from fulmen.planner.config import collector_paused
from fulmen.platform.registry.records import Change, ChangeState
from fulmen.platform.registry.transactions import RegistryReader, RegistryWriter
from fulmen.platform.registry.views import OpenQueue
from fulmen.platform.replicas import Fleet
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores

# What the queue gives to its workers. Each task imports the engine only where, and if, it has rows to run on.


def validate(
    settings: Settings, sources: Mapping[str, Source], cases: Sequence[Case], accept: bool, dry_run: bool
) -> ValidationResult:
    """Runs the cases on a sample of stored rows, and compares those that models read with their live versions."""
    stores = Stores(settings)
    if not dry_run:
        # A new key is indexed before a feature can ask for it. That can take long, so the coordinator does not do it.
        stores.online.catch_up(stores.log, sources.values())
    if not settings.sample_size:
        return ValidationResult({}, {})
    # A holdout needs no stored rows: its features may read only the request, or a source in place.
    if not (stores.has_rows() or any(limits.holdout for case in cases for limits in case.limits)):
        return ValidationResult({}, {case.id: WARNED + NOT_SAMPLED for case in cases if case.live_config})
    from fulmen.jobs.release.model_checks import try_on_sample

    return try_on_sample(stores, sources, cases, accept=accept, is_indexed=not dry_run)


def check_models(
    settings: Settings, sources: Mapping[str, Source], models: Sequence[ModelUnderCheck], configs: Mapping[int, str]
) -> ValidationResult:
    """Puts each changed feature, given by the ID of its change, before the `check=` of each model."""
    from fulmen.jobs.release.model_checks import run_checks

    return ValidationResult(run_checks(Stores(settings), sources, models, configs), {})


# Takes submissions through the queue.
#
# Any number of runners work at once. Each validates and checks the changes of the submissions that it owns, so one's
# slow check keeps no other waiting. Any of them may be the coordinator, which rolls out everyone's ready changes.

_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 0.2
#: A runner's death and a change's age show in no edit of the registry.
_SECONDS_BETWEEN_FULL_LOOKS = 1
_CHANGES_IN_A_TASK = 5_000
_MAX_VALIDATIONS = 4
_MAX_MODEL_CHECKS = 8


@dataclass
class _Task:
    stage: ChangeState
    changes: Sequence[Change]
    start: Callable[[], Future[ValidationResult]]
    future: Future[ValidationResult] | None = None
    was_lost: bool = False


class QueueWorker:
    def __init__(self, stores: Stores, fleet: Fleet, workers: Executor) -> None:
        self._stores, self._workers = stores, workers
        self._lease = Lease(stores.registry, stores.settings.lease_seconds)
        self._coordinator = Coordinator(stores, fleet, self._lease)
        self._tasks: list[_Task] = []
        #: The models with a check, for each change that has yet to go before them.
        self._checked_by: dict[int, tuple[str, ...]] = {}
        #: The queue, and the registry's count of edits when it was read.
        self._last_read: tuple[int, OpenQueue] | None = None
        self._has_ready_changes = False
        self._woken = threading.Event()

    def adopt(self, submission: int) -> None:
        """Before `run`, for a submission that was held for this runner."""
        with self._lease.write() as registry:
            registry.queue.take_over(submission, self._lease.token)

    def run(self, submission: int | None = None) -> None:
        """Until the submission is live on every replica or rejected. With none, until all that it took over is."""
        seen, look_at, stepped_at = None, 0.0, time.monotonic()
        with self._lease:
            while True:
                self._woken.clear()
                self._collect()
                with self._stores.registry.read() as registry:
                    edits = registry.edits()
                    is_due = edits != seen or time.monotonic() > look_at
                    if is_due and self._is_done(registry, submission):
                        return
                    step = self._next_step(registry, submission) if is_due else None
                if is_due:
                    seen, look_at = edits, time.monotonic() + _SECONDS_BETWEEN_FULL_LOOKS
                if step is None:
                    self._woken.wait(self._pause(time.monotonic() - stepped_at))
                else:
                    step()
                    stepped_at = time.monotonic()

    def _pause(self, idle: float) -> float:
        """Many runners may wait at once, and their looking must not slow the ones that work."""
        if self._tasks and not self._has_ready_changes:
            # The end of a task wakes it.
            return _SECONDS_BETWEEN_FULL_LOOKS
        return min(_LONGEST_PAUSE, _SHORTEST_PAUSE + idle / 10)

    def _is_done(self, registry: RegistryReader, submission: int | None) -> bool:
        owners = registry.queue.open_submissions()
        if submission is None:
            return self._lease.token not in owners.values() and not needs_a_runner(registry, grace=0)
        return submission not in owners and (registry.releases.last_of(submission) or 0) <= registry.releases.settled()

    @collector_paused()
    def _next_step(self, registry: RegistryReader, submission: int | None) -> Callable[[], None] | None:
        if self._to_take_over(registry, submission):
            return partial(self._take_over, submission)
        queue = self._open_queue(registry)
        ordered = queue.in_order()
        own = [change for change in ordered if queue.submissions[change.submission].owner == self._lease.token]
        self._has_ready_changes = any(change.state == ChangeState.ROLLING_OUT for change in own)
        waits = queue.waits()
        startable = [change for change in own if change.state == ChangeState.QUEUED and change.id not in waits]
        if startable and self._has_room(ChangeState.VALIDATING, _MAX_VALIDATIONS):
            together = [change for change in startable if change.submission == startable[0].submission]
            return partial(self._validate, together[:_CHANGES_IN_A_TASK])
        unchecked = [change for change in own if change.state == ChangeState.MODEL_CHECKS and change.trial is None]
        if unchecked and self._has_room(ChangeState.MODEL_CHECKS, _MAX_MODEL_CHECKS):
            peers = unchecked[0].submission, self._checked_by[unchecked[0].id]
            return partial(
                self._check, [one for one in unchecked if (one.submission, self._checked_by[one.id]) == peers]
            )
        if has_coordinator(registry):
            return None
        batch = next_batch(queue, ordered)
        return partial(self._coordinator.ship, batch) if batch or not registry.releases.is_settled() else None

    def _open_queue(self, registry: RegistryReader) -> OpenQueue:
        edits = registry.edits()
        if self._last_read is None or self._last_read[0] != edits:
            self._last_read = edits, OpenQueue.read(registry, time.time())
        return replace(self._last_read[1], now=time.time())

    def _has_room(self, stage: ChangeState, most: int) -> bool:
        return sum(task.stage is stage for task in self._tasks) < most

    def _to_take_over(self, registry: RegistryReader, submission: int | None) -> list[int]:
        orphans = unattended(registry)
        if submission is None or not orphans:
            return orphans
        ripe = unattended(registry, SECONDS_OF_GRACE)
        return [id for id in orphans if id == submission or id in ripe]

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
            docket = open_docket(reading, submission, changes, configs, reading.readers([one.name for one in changes]))
            sources = sources_as_proposed(reading, submission, changes)
            judged_at = reading.live_release()
        with self._lease.write() as registry:
            if not self._owns(registry, changes):
                return
            ids = [change.id for change in changes]
            registry.queue.update(ids, state=ChangeState.VALIDATING, judged_at=judged_at, started_at=time.time())
            registry.queue.reject(changes, docket.faults)
            registry.queue.update(docket.redundant, reason="the same definition had gone live meanwhile")
            registry.queue.finish(docket.redundant, ChangeState.LIVE)
            _make_ready(registry, docket.passed)
        if docket.cases:
            running = {case.id for case in docket.cases}
            self._checked_by = {id: models for id, models in self._checked_by.items() if id not in running}
            self._checked_by |= docket.checked_by
            arguments = self._stores.settings, sources, docket.cases, submission.accept, False
            start = partial(self._workers.submit, validate, *arguments)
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
        arguments = self._stores.settings, sources, models, {id: configs[id] for id in ids}
        self._start(_Task(ChangeState.MODEL_CHECKS, changes, partial(self._workers.submit, check_models, *arguments)))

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
                # Left in the queue, it would fail every runner that took it over.
                cause = f"it could not be judged, which may be no fault of its own: {error}"
                self._record(task, ValidationResult({change.id: cause for change in task.changes}, {}))

    def _record(self, task: _Task, findings: ValidationResult) -> None:
        passed = {change.id for change in task.changes} - findings.faults.keys()
        to_check = passed & self._checked_by.keys() if task.stage is ChangeState.VALIDATING else set()
        with self._lease.write() as registry:
            if self._owns(registry, task.changes):
                registry.queue.reject(task.changes, findings.faults)
                registry.queue.update_each("accepted", findings.accepted)
                registry.queue.update(to_check, state=ChangeState.MODEL_CHECKS)
                _make_ready(registry, passed - to_check)


def _make_ready(registry: RegistryWriter, ids: Iterable[int]) -> None:
    registry.queue.update(ids, state=ChangeState.ROLLING_OUT, ready_at=time.time())
