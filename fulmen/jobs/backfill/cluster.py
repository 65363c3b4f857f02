"""Which Ray a backfill uses, and Ray Datasets in and out."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any

import pyarrow as pa

from fulmen.errors import InputError
from fulmen.jobs.backfill.scheduler import TaskCall, TaskContext, TaskContextSpec, TaskResult, TaskWorkers, site_at
from fulmen.platform.replicas import find_ray
from fulmen.platform.runtime.executor import LostError, TaskOptions, is_ray_connected, ray_tasks
from fulmen.platform.settings import Settings

# Which Ray a backfill uses, and reaching it without loading Ray into the caller's process.


_NICENESS = 5


def wants_ray(settings: Settings, asked: bool | None, work: int) -> bool:
    """A Ray of its own would only be slower than this machine's threads, so size alone never starts one."""
    if asked is not None:
        return asked
    return work > settings.backfill_local_values and (is_ray_connected() or find_ray(settings) is not None)


@contextmanager
def workers_for(site: TaskContext, *, on_ray: bool) -> Iterator[TaskWorkers]:
    if not on_ray:
        threads = ThreadPoolExecutor(site.budget.threads, "fulmen-backfill")
        try:
            yield lambda group, call: threads.submit(call.task, site, group, *call.arguments)
        finally:
            threads.shutdown(cancel_futures=True)
        return
    site.mark()
    access, address = find_ray(site.settings), site.address()
    if access is None and not is_ray_connected() and site.settings.ray_dashboard_url is not None:
        raise InputError("From this machine the cluster takes only whole jobs: use --submit, or set ray_address.")
    try:
        with ray_tasks(access, TaskOptions("backfill", reserves_cpu=True)) as executor:
            yield lambda group, call: executor.submit(_run_on_a_node, address, group, call)
    except LostError as error:
        raise LostError(f"{error} With an output file, running the backfill again resumes it.") from None


def _run_on_a_node(address: TaskContextSpec, group: str, call: TaskCall) -> TaskResult:
    """A replica on this node comes first. Only Linux can lower one thread, and the process may go on to other work."""

    def work() -> TaskResult:
        if sys.platform == "linux":
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, thread)))
        return call.task(site_at(address), group, *call.arguments)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


# Ray Datasets in and out. Whoever has one has loaded Ray already.


def is_dataset(rows: object) -> bool:
    return "ray.data" in sys.modules and isinstance(rows, sys.modules["ray.data"].Dataset)


def stream_of(dataset: Any) -> pa.RecordBatchReader | list[object]:
    """Its blocks, in their order, one at a time."""
    # A dataset that is derived has a context of its own, so the caller's keeps its options.
    ordered = type(dataset).copy(dataset)
    ordered.context.execution_options.preserve_order = True
    tables = (table for table in ordered.iter_batches(batch_size=None, batch_format="pyarrow") if table.num_columns)
    if (first := next(tables, None)) is None:
        return []

    def batches() -> Iterator[pa.RecordBatch]:
        for table in chain([first], tables):
            try:
                yield from table.select(first.column_names).cast(first.schema).to_batches()
            except (KeyError, pa.ArrowException) as error:
                raise InputError(
                    f"The blocks of the dataset do not all have the columns of its first: {error}"
                ) from None

    return pa.RecordBatchReader.from_batches(first.schema, batches())


def require_ray() -> None:
    if not is_ray_connected():
        raise InputError("A Ray Dataset lives in this process's Ray: call ray.init() first.")


def dataset_of(table: pa.Table) -> Any:
    """A block at a time goes to the object store, which spills what it cannot hold."""
    import ray.data

    dataset = ray.data.from_arrow([pa.Table.from_batches([batch]) for batch in table.to_batches()] or [table])
    dataset.context.execution_options.preserve_order = True
    return dataset
