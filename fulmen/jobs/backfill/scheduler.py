"""Runs tasks in threads or on Ray, but for those that an earlier run has finished."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fulmen.errors import InputError
from fulmen.jobs.backfill.options import ProgressMeter
from fulmen.jobs.backfill.shuffle import MemoryBudget, ShuffleFile, ShuffleStore
from fulmen.jobs.backfill.stages import ROW, Records, digest_of, statuses_in
from fulmen.operators.types import NULL
from fulmen.planner.reader import TileCache
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.runtime.fs import Location
from fulmen.platform.settings import Settings, on_this_node, require_shared
from fulmen.platform.stores import Stores
from fulmen.platform.udf import UdfRunner

# What a task finds wherever it runs. A Ray worker makes its own from the settings, once for each job.

_MARKER = "marker"
_CACHE_SHARE = 8


@dataclass
class TaskContext:
    settings: Settings
    budget: MemoryBudget
    shelf: ShuffleStore
    log: EventLog
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        # Workers of its own, so that a bad row here switches nothing off for an engine in this process.
        self.udfs = UdfRunner(self.settings.udf_timeout, 2 * self.budget.threads, for_backfill=True)
        self.cache = TileCache(self.budget.task_bytes // _CACHE_SHARE)

    def close(self) -> None:
        self.udfs.__exit__()

    def mark(self) -> None:
        """Lets other machines tell whether they see the same shelf."""
        self.shelf.note(_MARKER, self.id)

    def address(self) -> "TaskContextSpec":
        return TaskContextSpec(self.id, self.settings, self.budget, self.shelf.folder, self.shelf.lasts)


@dataclass(frozen=True)
class TaskContextSpec:
    """All that another process needs to open a site."""

    id: str
    settings: Settings
    budget: MemoryBudget
    folder: Location
    lasts: bool

    def open(self) -> TaskContext:
        settings, shelf = on_this_node(self.settings), ShuffleStore(self.folder, lasts=self.lasts)
        if not self.settings.data_dir.is_dir():
            require_shared(self.settings, "A Ray node does not see the project's folder", ("registry_url", "log_url"))
        if shelf.recall(_MARKER, str) != self.id:
            raise InputError(
                f"A Ray node does not see this backfill's work in {self.folder}. "
                "Set scratch_url to a bucket, or to a folder that all nodes share."
            )
        return TaskContext(settings, self.budget, shelf, Stores(settings).log, self.id)


_opened: dict[str, TaskContext] = {}


def site_at(address: TaskContextSpec) -> TaskContext:
    """For a Ray worker, which runs one task at a time."""
    if address.id not in _opened:
        while _opened:
            _opened.popitem()[1].close()
        _opened[address.id] = address.open()
    return _opened[address.id]


# What a task hands back: small, and plain enough to be kept as JSON for a run that resumes.


@dataclass(frozen=True, order=True)
class Failure:
    """The rows for which one value is not ready."""

    #: The first of them, from 0.
    row: int
    cause: str
    count: int


@dataclass(frozen=True)
class TaskResult:
    pieces: tuple[ShuffleFile, ...] = ()
    #: By the ID of the node.
    failures: dict[str, Failure] = field(default_factory=dict)
    #: For the user to read.
    warnings: tuple[str, ...] = ()
    #: How many it stands for.
    tasks: int = 1


def failures_in(records: Records) -> dict[str, Failure]:
    statuses, failures = statuses_in(records.words, records.form), {}
    for place in np.flatnonzero(statuses.max(axis=0, initial=0) > NULL).tolist():
        failed = np.flatnonzero(statuses[:, place] > NULL)
        first = failed[records.words[failed, ROW].argmin()]
        cause = records.causes[statuses[first, place]]
        failures[records.form.ids[place]] = Failure(int(records.words[first, ROW]), cause, len(failed))
    return failures


def together(receipts: Iterable[TaskResult]) -> TaskResult:
    """Of tasks that had different rows."""
    pieces, failures, warnings = list[ShuffleFile](), dict[str, Failure](), list[str]()
    for receipt in receipts:
        pieces += receipt.pieces
        warnings += receipt.warnings
        for id, failure in receipt.failures.items():
            if known := failures.get(id):
                first = min(known, failure)
                failure = Failure(first.row, first.cause, known.count + failure.count)
            failures[id] = failure
    return TaskResult(tuple(pieces), failures, tuple(warnings))


# Runs tasks, in threads or on Ray, but for those that an earlier run has finished.


class TaskCall(NamedTuple):
    #: Takes the site, the group to put its pieces in, and the arguments.
    task: Callable[..., TaskResult]
    arguments: tuple[Any, ...]
    #: Its part of the work, against that of the calls beside it.
    weight: int = 1


#: Starts a call, in a thread or on Ray, with the group to put its files in.
TaskWorkers = Callable[[str, TaskCall], Future[TaskResult]]


class TaskScheduler:
    """A task is known by its arguments, which name the pieces that it reads. So nothing stale is ever taken over."""

    def __init__(
        self,
        site: TaskContext,
        workers: TaskWorkers,
        meter: ProgressMeter,
        judge: Callable[[TaskResult], None],
        *,
        strict: bool,
    ) -> None:
        """`judge` sees every receipt, and raises to end the run."""
        self.site, self.meter = site, meter
        self._workers, self._judge, self._strict = workers, judge, strict
        self.tasks_run = self.tasks_reused = 0
        self.warnings: list[str] = []

    def recall(self, name: str) -> TaskResult | None:
        """A strict run tries again what was not ready: a UDF may have failed for a passing reason."""
        receipt = self.site.shelf.recall(name, TaskResult) if self.site.shelf.lasts else None
        if receipt is None or (receipt.failures and self._strict):
            return None
        self.tasks_reused += receipt.tasks
        return receipt

    def note(self, name: str, receipt: TaskResult) -> None:
        if self.site.shelf.lasts:
            self.site.shelf.note(name, receipt)

    def run(self, group: str, calls: Sequence[TaskCall], work: float = 0) -> list[TaskResult]:
        """The receipts, in the order of the calls. They are together so much of the meter's work."""
        lasts = self.site.shelf.lasts
        names = [f"{group}/{digest_of(call.task.__name__, call.arguments) if lasts else ''}" for call in calls]
        receipts = {number: receipt for number, name in enumerate(names) if (receipt := self.recall(name))}
        unit = work / max(1, sum(call.weight for call in calls))
        self.meter.advance(unit * sum(calls[number].weight for number in receipts) if calls else work, was_done=True)
        started = {self._workers(group, call): number for number, call in enumerate(calls) if number not in receipts}
        for future in as_completed(started):
            number, receipt = started[future], future.result()
            self.note(names[number], receipt)
            receipts[number], self.tasks_run = receipt, self.tasks_run + 1
            self.warnings += sorted({*receipt.warnings} - {*self.warnings})
            self._judge(receipt)
            self.meter.advance(unit * calls[number].weight)
        return [receipts[number] for number in range(len(calls))]
