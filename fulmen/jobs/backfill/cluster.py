"""Which Ray a backfill uses, and Ray Datasets in and out."""

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from multiprocessing.connection import Connection
from typing import Any

import pyarrow as pa

from fulmen.errors import InputError
from fulmen.jobs.backfill.scheduler import TaskCall, TaskContext, TaskResult, TaskWorkers, Threads
from fulmen.platform.replicas import LostError, RayAccess, running_servers, server_with_ray
from fulmen.platform.runtime.local_ray import kept
from fulmen.platform.settings import Settings

# Which Ray a backfill uses, and reaching it without loading Ray into the caller's process.


def is_connected() -> bool:
    """Whether this process has initialised Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def ray_of(settings: Settings) -> RayAccess | None:
    """That of the project's server on this machine, or else the one that its settings name."""
    if server := server_with_ray(running_servers(settings)):
        return server.ray
    return None if settings.ray_address is None else RayAccess(settings.ray_address, {})


def wants_ray(settings: Settings, asked: bool | None, work: int) -> bool:
    """A Ray of its own would only be slower than this machine's threads, so size alone never starts one."""
    if asked is not None:
        return asked
    return work > settings.backfill_local_values and (is_connected() or ray_of(settings) is not None)


@contextmanager
def workers_for(site: TaskContext, *, on_ray: bool) -> Iterator[TaskWorkers]:
    if not on_ray:
        yield Threads(site)
        return
    site.mark()
    if is_connected():
        from fulmen.jobs.backfill.on_ray import RayTasks

        yield RayTasks(site.address())
        return
    access = ray_of(site.settings)
    if access is None and site.settings.ray_dashboard_url is not None:
        raise InputError("From this machine the cluster takes only whole jobs: use --submit, or set ray_address.")
    with kept(f"{__package__}.bridge") as connection:
        yield _Bridged(connection, site, access)


class _Bridged:
    """Ray reads its token and its switches as it is imported, so a process of its own joins or starts it."""

    def __init__(self, connection: Connection, site: TaskContext, access: RayAccess | None) -> None:
        self._connection = connection
        self._send((access, site.address()))
        self._receive()

    def run(self, group: str, calls: Sequence[TaskCall]) -> Generator[tuple[int, TaskResult], None, None]:
        self._send((group, calls))
        for _ in calls:
            finished = self._receive()
            assert finished is not None
            yield finished

    def _send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise _lost() from None

    def _receive(self) -> tuple[int, TaskResult] | None:
        try:
            outcome = self._connection.recv()
        except (EOFError, OSError):
            raise _lost() from None
        finished: tuple[int, TaskResult] | None = outcome.result()
        return finished


def _lost() -> LostError:
    return LostError("The backfill has lost its Ray. With an output file, running it again resumes it.")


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
    if not is_connected():
        raise InputError("A Ray Dataset lives in this process's Ray: call ray.init() first.")


def dataset_of(table: pa.Table) -> Any:
    """A block at a time goes to the object store, which spills what it cannot hold."""
    import ray.data

    dataset = ray.data.from_arrow([pa.Table.from_batches([batch]) for batch in table.to_batches()] or [table])
    dataset.context.execution_options.preserve_order = True
    return dataset
