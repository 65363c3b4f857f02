"""Runs a backfill's tasks in threads or on Ray, and skips those that an earlier run has finished.

A task is identified by its function and its arguments, which name the files that it reads. Those names are never
reused, so a checkpoint can never stand for stale work.
"""

import mmap
import os
import shutil
import sys
import tempfile
import threading
import uuid
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, NamedTuple, TypeVar

import pyarrow as pa

from fulmen.errors import InputError
from fulmen.jobs.backfill.options import ProgressMeter
from fulmen.jobs.backfill.shuffle import MemoryBudget, ShuffleFile, ShufflePart, ShuffleStore
from fulmen.jobs.backfill.stages import digest_of
from fulmen.planner.reader import TileCache
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.runtime.executor import is_ray_connected, ray_tasks
from fulmen.platform.runtime.fs import Location
from fulmen.platform.runtime.process import LostError
from fulmen.platform.runtime.ray_access import TaskOptions, find_ray
from fulmen.platform.scratch import scratch_of
from fulmen.platform.settings import Settings, on_this_node, require_shared
from fulmen.platform.stores import Stores
from fulmen.platform.udf import UdfRunner

#: The checkpoint by which another machine can tell that it sees the same store.
_MARKER = "marker"
#: The tile cache gets one part in so many of a task's memory.
_CACHE_DIVISOR = 8
_NICENESS = 5
_COPIED_BYTES = 1 << 23

T = TypeVar("T")
R = TypeVar("R")


class MappedTables:
    """Maps the tables that many tasks of this process search, so that they share one copy. It is thread-safe."""

    def __init__(self, store: ShuffleStore, scratch: Path) -> None:
        self._store, self._scratch, self._lock = store, scratch, threading.Lock()
        self._kept: dict[ShufflePart, pa.Table] = {}
        #: A bucket cannot be mapped. These files have no name, so nothing of them is left behind.
        self._copies: dict[ShufflePart, IO[bytes]] = {}

    def get(self, part: ShufflePart, *, keep: bool) -> pa.Table:
        """Unless the table is kept, the pages that are read of it go back to the system when it is dropped."""
        with self._lock:
            table = self._kept[part] if part in self._kept else self._map(part)
            if keep:
                self._kept[part] = table
            return table

    def keep_only(self, parts: Collection[ShufflePart]) -> None:
        with self._lock:
            self._kept = {part: table for part, table in self._kept.items() if part in parts}
            for part in self._copies.keys() - set(parts):
                self._copies.pop(part).close()

    def _map(self, part: ShufflePart) -> pa.Table:
        if self._store.is_private:
            return self._store.get(part)
        place = self._store.folder / part.name
        with place.blamed("read"):
            if place.url is None:
                with pa.memory_map(place.path) as file:
                    return pa.Table.from_batches([pa.ipc.open_file(file).get_batch(part.number)])
            if part not in self._copies:
                copy = tempfile.TemporaryFile(dir=self._scratch if self._scratch.is_dir() else None)  # noqa: SIM115
                with place.filesystem.open_input_stream(place.path) as stream:
                    shutil.copyfileobj(stream, copy, _COPIED_BYTES)
                copy.flush()
                self._copies[part] = copy
            mapped = pa.py_buffer(mmap.mmap(self._copies[part].fileno(), 0, access=mmap.ACCESS_READ))
        return pa.Table.from_batches([pa.ipc.open_file(mapped).get_batch(part.number)])


@dataclass
class TaskContext:
    """What every task is given, wherever it runs."""

    settings: Settings
    budget: MemoryBudget
    store: ShuffleStore
    log: EventLog
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        # With its own UDF workers, a bad row here cannot switch a UDF off for an engine in this process.
        self.udfs = UdfRunner(self.settings.udf_timeout, 2 * self.budget.threads, for_backfill=True)
        self.cache = TileCache(self.budget.task_bytes // _CACHE_DIVISOR)
        self.mapped = MappedTables(self.store, scratch_of(self.settings))

    def close(self) -> None:
        self.mapped.keep_only(())
        self.udfs.__exit__()

    def export(self) -> "TaskContextSpec":
        """Marks the store, and returns what another process needs to open this context."""
        self.store.save_checkpoint(_MARKER, self.id)
        return TaskContextSpec(self.id, self.settings, self.budget, self.store.folder, self.store.durable)


@dataclass(frozen=True)
class TaskContextSpec:
    id: str
    settings: Settings
    budget: MemoryBudget
    folder: Location
    durable: bool

    def open(self) -> TaskContext:
        settings, store = on_this_node(self.settings), ShuffleStore(self.folder, durable=self.durable)
        if not self.settings.data_dir.is_dir():
            require_shared(self.settings, "A Ray node does not see the project's folder", ("registry_url", "log_url"))
        if store.load_checkpoint(_MARKER, str) != self.id:
            raise InputError(
                f"A Ray node does not see this backfill's work in {self.folder}. "
                "Set scratch_url to a bucket, or to a folder that all nodes share."
            )
        return TaskContext(settings, self.budget, store, Stores(settings).log, self.id)


@dataclass(frozen=True, order=True)
class NotReadyRows:
    """The rows for which one value is not ready."""

    #: The first of them, counted from 0, and its cause.
    row: int
    cause: str
    count: int


@dataclass(frozen=True)
class TaskResult:
    """What a task returns. It is small, and is kept as JSON for a run that resumes."""

    files: tuple[ShuffleFile, ...] = ()
    #: By the ID of the value's node.
    failures: dict[str, NotReadyRows] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    #: How many tasks this result stands for.
    tasks: int = 1
    #: The size of its files in memory, if the task tells it.
    nbytes: int = 0

    @staticmethod
    def merge(results: Iterable["TaskResult"]) -> "TaskResult":
        """Combines the results of tasks that had different rows."""
        files, failures, warnings = list[ShuffleFile](), dict[str, NotReadyRows](), list[str]()
        for result in results:
            files += result.files
            warnings += result.warnings
            for id, failure in result.failures.items():
                if known := failures.get(id):
                    first = min(known, failure)
                    failure = NotReadyRows(first.row, first.cause, known.count + failure.count)
                failures[id] = failure
        return TaskResult(tuple(files), failures, tuple(warnings))


class TaskCall(NamedTuple):
    #: It takes the context, the group to put its files in, and then the arguments.
    task: Callable[..., TaskResult]
    arguments: tuple[Any, ...]
    #: Its work, relative to that of the calls that run beside it. Only the progress shown depends on this.
    weight: int = 1


class Round(NamedTuple):
    """Tasks that may run at once."""

    group: str
    calls: Sequence[TaskCall]
    #: By how much they advance the meter together.
    work: float = 0

    @staticmethod
    def of(group: str, task: Callable[..., TaskResult], calls: Iterable[tuple[object, ...]]) -> "Round":
        """One task for each list of arguments."""
        return Round(group, [TaskCall(task, arguments) for arguments in calls])


#: Work of several rounds. It yields each, and is sent their results in the order of the calls.
Flow = Generator[Round, list[TaskResult], T]


class _OpenRound(NamedTuple):
    activity: str
    flow: Flow[None]
    tasks: Round
    #: The work of a call of weight 1.
    unit: float
    #: For each call, the name of its checkpoint, and its result once there is one.
    names: Sequence[str]
    results: list[TaskResult | None]

    def missing(self) -> list[int]:
        return [number for number, result in enumerate(self.results) if result is None]


#: Starts a call, with the group to put its files in.
SubmitTask = Callable[[str, TaskCall], Future[TaskResult]]


class TaskScheduler:
    def __init__(
        self,
        context: TaskContext,
        submit: SubmitTask,
        meter: ProgressMeter,
        require_ready: Callable[[TaskResult], None] | None,
    ) -> None:
        """A strict run has `require_ready`, which sees every new result and raises to end the run."""
        self.context, self.meter = context, meter
        self._submit, self._require_ready = submit, require_ready
        self.tasks_run = self.tasks_reused = 0
        self._tasks_by_group: Counter[str] = Counter()
        self.warnings: list[str] = []

    def run(self, *flows: tuple[str, Flow[None]]) -> None:
        """Runs flows side by side. Each comes with the activity that is shown as its progress."""
        started: dict[Future[TaskResult], tuple[_OpenRound, int]] = {}
        finished: SimpleQueue[Future[TaskResult]] = SimpleQueue()

        def go_on(activity: str, flow: Flow[None], results: Any) -> None:
            with suppress(StopIteration):
                while not (opened := self._open(activity, flow, flow.send(results))).missing():
                    results = opened.results
                for number in opened.missing():
                    future = self._submit(opened.tasks.group, opened.tasks.calls[number])
                    started[future] = opened, number
                    future.add_done_callback(finished.put)

        for activity, flow in flows:
            self.meter.begin(activity)
            go_on(activity, flow, None)
        while started:
            opened, number = started.pop(future := finished.get())
            self._record(opened, number, future.result())
            if all(opened.results):
                go_on(opened.activity, opened.flow, opened.results)

    def _open(self, activity: str, flow: Flow[None], tasks: Round) -> _OpenRound:
        (group, calls, work), durable = tasks, self.context.store.durable
        names = [f"{group}/{digest_of(call.task.__name__, call.arguments) if durable else ''}" for call in calls]
        results, unit = list(map(self.reuse, names)), work / max(1, sum(call.weight for call in calls))
        self._tasks_by_group[group.partition("/")[0]] += len(calls)
        reused = sum(call.weight for call in compress(calls, results))
        self.meter.advance(unit * reused if calls else work, resumed=True)
        return _OpenRound(activity, flow, tasks, unit, names, results)

    def _record(self, opened: _OpenRound, number: int, result: TaskResult) -> None:
        self.checkpoint(opened.names[number], result)
        opened.results[number], self.tasks_run = result, self.tasks_run + 1
        self.warnings += sorted({*result.warnings} - {*self.warnings})
        if self._require_ready:
            self._require_ready(result)
        self.meter.activity = opened.activity
        self.meter.advance(opened.unit * opened.tasks.calls[number].weight)

    def tasks_in(self, group: str) -> int:
        """How many have been asked for in a group and in those under it."""
        return self._tasks_by_group[group]

    def checkpoint(self, name: str, result: TaskResult) -> None:
        if self.context.store.durable:
            self.context.store.save_checkpoint(name, result)

    def reuse(self, name: str) -> TaskResult | None:
        """An earlier run's result. A strict run retries what was not ready, since a UDF may have failed only once."""
        store = self.context.store
        result = store.load_checkpoint(name, TaskResult) if store.durable else None
        if result is None or (result.failures and self._require_ready):
            return None
        self.tasks_reused += result.tasks
        return result


def wants_ray(settings: Settings, asked: bool | None, work: int) -> bool:
    """Size alone never starts a Ray, since on one machine it would be slower than threads."""
    if asked is not None:
        return asked
    return work > settings.backfill_local_values and (is_ray_connected() or find_ray(settings) is not None)


@contextmanager
def task_workers(context: TaskContext, *, on_ray: bool) -> Iterator[SubmitTask]:
    if not on_ray:
        threads = ThreadPoolExecutor(context.budget.threads, "fulmen-backfill")
        try:
            yield lambda group, call: threads.submit(call.task, context, group, *call.arguments)
        finally:
            threads.shutdown(cancel_futures=True)
        return
    spec, access = context.export(), find_ray(context.settings)
    if access is None and not is_ray_connected() and context.settings.ray_dashboard_url is not None:
        raise InputError("From this machine the cluster takes only whole jobs: use --submit, or set ray_address.")
    try:
        with ray_tasks(access, TaskOptions("backfill", reserves_cpu=True)) as executor:
            yield lambda group, call: executor.submit(_run_on_ray_worker, spec, group, call)
    except LostError as error:
        raise LostError(f"{error} With an output file, running the backfill again resumes it.") from None


#: A Ray worker runs one task at a time, and keeps the context of the last backfill that it worked for.
_worker_contexts: dict[str, TaskContext] = {}


def _run_on_ray_worker(spec: TaskContextSpec, group: str, call: TaskCall) -> TaskResult:
    """Runs the task at a low priority, so that replicas on this node come first.

    A priority cannot be raised again, and the worker may go on to other work. So the task gets a thread of its own, and
    is lowered only on Linux, where priorities are by thread.
    """

    def work() -> TaskResult:
        if sys.platform == "linux":
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, thread)))
        if spec.id not in _worker_contexts:
            while _worker_contexts:
                _worker_contexts.popitem()[1].close()
            _worker_contexts[spec.id] = spec.open()
        return call.task(_worker_contexts[spec.id], group, *call.arguments)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def map_ahead(threads: int, function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """`map` in threads. Unlike an executor's, it takes only as many items at once as it has threads."""
    with ThreadPoolExecutor(threads, "fulmen-backfill") as pool:
        started: deque[Future[R]] = deque()
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) == threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
