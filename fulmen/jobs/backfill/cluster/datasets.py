"""Ray Datasets in and out. Whoever has one has loaded Ray already."""

import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from fulmen.errors import InputError
from fulmen.jobs.backfill.cluster.access import is_connected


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
