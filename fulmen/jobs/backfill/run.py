"""Runs a backfill in this process."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import InputError, NotReadyError, StorageError
from fulmen.jobs.backfill.reader import LogReader
from fulmen.jobs.backfill.rows import Rows, read_rows
from fulmen.planner.arrow import arrow_type
from fulmen.planner.program import Program
from fulmen.planner.reader import Reader
from fulmen.planner.result import Result
from fulmen.planner.runner import Runner
from fulmen.platform.eventlog import EventLog
from fulmen.platform.eventlog.parquet import write_parquet
from fulmen.platform.source import Source
from fulmen.platform.udf.runner import DEFAULT_TIMEOUT, UdfRunner

#: In the result's schema metadata when `strict=False`: {feature: values that were not ready}, as JSON.
NOT_READY_KEY = b"fulmen.not_ready"

_MOST_FEATURES_LISTED = 5

_logger = logging.getLogger("fulmen.backfill")


def backfill(
    program: Program,
    sources: Mapping[str, Source],
    log: EventLog,
    rows: object,
    *,
    time: str,
    out: str | os.PathLike[str] | None = None,
    strict: bool = True,
    udf_timeout: float = DEFAULT_TIMEOUT,
) -> pa.Table:
    """Every row in its order, with its own columns and then one per feature. Also written to `out`, if given."""
    if not isinstance(time, str):
        raise InputError(f"time= names the column that holds each row's time. It cannot be {type(time).__name__}.")
    destination = None if out is None else _check_destination(out, log)
    given = read_rows(rows, time, program.needs.fields)
    _refuse_clashes(program, given.table.column_names)

    if len(given.times):
        reader = LogReader(log, sources, program.needs.lookups)
        # Workers of its own, so that a bad row here switches nothing off for an engine in this process.
        with UdfRunner(udf_timeout, for_backfill=True) as runner:
            features, not_ready = _compute(program, given, reader, runner, strict)
    else:
        features, not_ready = [pa.array([], arrow_type(dtype)) for dtype in program.types], {}

    # A feature that is just a request field takes the place of that column.
    columns = dict(zip(given.table.column_names, given.table.columns, strict=True))
    columns.update(zip(program.names, features, strict=True))
    table = pa.table(columns, metadata=None if strict else {NOT_READY_KEY: json.dumps(not_ready)})
    if not_ready:
        counts = _listed([f"{name} ({count} of {table.num_rows} rows)" for name, count in not_ready.items()])
        _logger.warning("Values that were not ready are null: %s.", counts)
    if destination is not None:
        try:
            write_parquet(table, destination)
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"Cannot write {destination}: {error}") from error
    return table


def _check_destination(out: object, log: EventLog) -> Path:
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"out= is the path of a Parquet file. It cannot be {type(out).__name__}.")
    try:
        # Through links, because the file is replaced and not written into.
        path = Path(out).resolve()
        if path.is_relative_to(log.path.resolve()):
            raise InputError(f"Cannot write {out}: that folder is the event log's.")
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {out}: it is a folder or a device. Name a Parquet file.")
        folder = next(parent for parent in path.parents if parent.exists())
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot write {out}: {error}") from error
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {out}: {folder} is not a writable folder.")
    return path


def _refuse_clashes(program: Program, columns: list[str]) -> None:
    features = set(program.names) - program.passthrough
    clashes = [f'"{name}"' for name in columns if name in features]
    if clashes:
        raise InputError(
            f"The rows have a column with the name of a feature: {_listed(clashes)}. "
            "Rename or drop the column, or leave the feature out."
        )


def _compute(
    program: Program, rows: Rows, reader: Reader, runner: Runner, strict: bool
) -> tuple[list[pa.ChunkedArray], dict[str, int]]:
    # Rows that are close in time need few of their keys' chunks.
    order = np.argsort(rows.times, kind="stable")
    batches = []
    counts = np.zeros(len(program.names), np.int64)
    for start in range(0, len(order), program.batch_rows):
        batch = order[start : start + program.batch_rows]
        fields = {name: column.take(batch) for name, column in rows.fields.items()}
        result = program.run_batch(fields, rows.times[batch], reader, runner)
        if result.errors:
            if strict:
                raise _not_ready(result, batch)
            counts += np.count_nonzero(~result.ready, axis=0)
        batches.append(result.to_arrow())

    restored = np.empty_like(order)
    restored[order] = np.arange(len(order))
    columns = pa.concat_tables(batches).columns
    batches.clear()
    # One column at a time, so that the whole result is never in memory twice.
    for number, column in enumerate(columns):
        columns[number] = column.take(restored)
    return columns, {name: count for name, count in zip(program.names, counts.tolist(), strict=True) if count}


def _not_ready(result: Result, batch: NDArray[np.int64]) -> NotReadyError:
    name, cause = next(iter(result.errors.items()))
    row = batch[~result.ready[:, list(result.names).index(name)]].min() + 1
    others = [other for other in result.errors if other != name]
    also = f" Also not ready: {_listed(others)}." if others else ""
    return NotReadyError(
        f"{name} is not ready for row {row}: {cause.rstrip('.')}.{also} "
        "A backfill that is not strict stores such values as null."
    )


def _listed(items: list[str]) -> str:
    more = len(items) - _MOST_FEATURES_LISTED
    return ", ".join(items[:_MOST_FEATURES_LISTED]) + (f" and {more} more" if more > 0 else "")
