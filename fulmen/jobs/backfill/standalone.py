"""`fm.backfill`: a backfill with no project.

Each source's rows go into an event log in a temporary folder, read as an ingest reads them. From there on it is the
backfill of any project.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError, suggestion
from fulmen.jobs.backfill import run
from fulmen.jobs.backfill.options import BackfillOptions, FeatureSelection
from fulmen.operators.types import TIME_MIN, DType
from fulmen.planner.arrow import arrow_type
from fulmen.platform.authoring.expression import Expression
from fulmen.platform.authoring.features import Feature
from fulmen.platform.authoring.objects import merged_sources, named_expressions, rows_by_name
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.ingest.formats import ReadArguments, ReadOptions
from fulmen.platform.ingest.pipeline import IngestBatch
from fulmen.platform.ingest.readers import files_in, from_memory, is_pandas
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.memory_store import SourceWithArrival, as_read
from fulmen.platform.settings import Settings, load_settings
from fulmen.platform.source import INGESTED, Source

#: The settings that are taken from the environment. Any other may name the stores or the cluster of a real project.
_SETTINGS = {"backfill_megabytes", "udf_timeout"}


def backfill(
    features: Iterable[Feature] | Mapping[str, Feature | Expression],
    rows: object,
    time: str = "ts",
    sources: Mapping[Any, object] | None = None,
    *,
    strict: bool = True,
    **reading: Unpack[ReadArguments],
) -> pa.Table:
    """Every row, in its order, and then each feature or label as it stood at the row's `time`. It needs no project.

    `sources` has each source that the features read, or its name, with its rows. Those and `rows` are anything that
    `Project.ingest` takes, with the same reading options. A value that is not ready is an error, or null with
    `strict=False`. If `rows` is a pandas DataFrame, the result's `to_pandas()` has its index.
    """
    if unknown := sorted(reading.keys() - ReadArguments.__optional_keys__):
        hint = suggestion(unknown[0], [*ReadArguments.__optional_keys__, "time", "sources", "strict"])
        raise InputError(f'fm.backfill has no argument "{unknown[0]}".{hint}')
    if not (outputs := named_expressions(features)):
        raise InputError("fm.backfill needs at least one feature.")
    declared = merged_sources(source for output in outputs.values() for source in output._sources)
    given = rows_by_name("sources", {} if sources is None else sources, declared, in_place=True)
    declared |= {name: replace(declared[name], path=None) for name in given}
    selection = FeatureSelection({name: output._node for name, output in outputs.items()}, declared)
    options = BackfillOptions(time, strict=strict, ray=False, reading=ReadOptions(**reading))
    index = _PandasIndex(rows) if is_pandas(rows) else None

    with TemporaryDirectory(prefix="fulmen-", ignore_cleanup_errors=True) as folder:
        tuned = load_settings(Path(folder)).model_dump(include=_SETTINGS)
        settings = Settings(root=Path(os.path.realpath(os.curdir)), data_dir=Path(folder), **tuned)
        log = EventLog(settings.data_dir / "log")
        for name, data in given.items():
            try:
                _append(log, declared[name], data, options.reading)
            except InputError as error:
                raise InputError(f"The rows of {name} cannot be read. {error}") from None
        table = run.backfill(settings, log, selection, rows, options)
    return index.added_to(table) if index else table


class _PandasIndex:
    """Keeps a DataFrame's index as Arrow does: in columns, which the schema's metadata names."""

    def __init__(self, frame: Any) -> None:
        """Raises before any work if Arrow cannot hold the index."""
        self._names = [name if isinstance(name, str | int | None) else str(name) for name in frame.index.names]
        #: Each level as a table, or None if the backfill reads it as one of the rows' columns.
        self._levels = [
            None if name is not None and name not in frame.columns else _level_as_table(frame, number)
            for number, name in enumerate(frame.index.names)
        ]

    def added_to(self, table: pa.Table) -> pa.Table:
        levels, described, columns = list[object](), [], iter(table.column_names)
        for number, (name, level) in enumerate(zip(self._names, self._levels, strict=True)):
            if level is None:
                # Such levels are the result's first columns.
                field, types = next(columns), {"pandas_type": "object", "numpy_type": "object", "metadata": None}
            elif level.num_columns:
                field, (types,) = f"__index_level_{number}__", level.schema.pandas_metadata["columns"]
                while field in table.column_names:
                    field = f"_{field}"
                table = table.append_column(field, level[0])
            else:
                # A range needs no column.
                levels += [level.schema.pandas_metadata["index_columns"][0] | {"name": name}]
                continue
            levels.append(field)
            described.append(types | {"name": name, "field_name": field})
        metadata = json.dumps({"index_columns": levels, "columns": described, "column_indexes": []})
        return table.replace_schema_metadata(table.schema.metadata | {b"pandas": metadata})


def _level_as_table(frame: Any, number: int) -> pa.Table:
    try:
        return pa.Table.from_pandas(frame.iloc[:, :0].set_axis(frame.index.get_level_values(number).rename(None)))
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise InputError(
            f"The result cannot keep the index of the rows: {error.args[0]}. Drop it with reset_index(drop=True)."
        ) from None


def _append(log: EventLog, source: Source, data: object, options: ReadOptions) -> None:
    read_as = as_read(source)
    tables = _read(read_as, data, options)
    if read_as is source:
        log.append(source, [BatchPart(tables)])
    elif read := list(tables):
        log.append(SourceWithArrival(**vars(source)), [BatchPart(_with_arrivals(source, pa.concat_tables(read)))])


def _read(source: Source, data: object, options: ReadOptions) -> Iterator[pa.Table]:
    batch, wanted = IngestBatch(source, [INGESTED], options), ColumnSelection(source.input_columns)
    if (files := files_in(data, wanted, options)) is None:
        yield from batch.read(from_memory(data, wanted))
        return
    for file, headers in files.items():
        yield from batch.read(file.input(wanted, options), headers)


def _with_arrivals(source: Source, rows: pa.Table) -> pa.Table:
    """As in `fm.testing`, a row that does not say when it was ingested was there from its own time.

    Were it ingested now, no row of the past could see it.
    """
    if source.updated_at == INGESTED:
        # Of an id's versions that have no time of ingest, only the last ever holds.
        is_kept = rows[INGESTED].is_valid().to_numpy(zero_copy_only=False).copy()
        undated = pa.table({"id": rows[source.id], "row": np.arange(len(rows))}).filter(~is_kept)
        is_kept[undated.group_by("id").aggregate([("row", "max")])["row_max"].to_numpy()] = True
        rows = rows.filter(is_kept)
    always = pa.scalar(TIME_MIN, arrow_type(DType.DATETIME))
    arrivals = pc.coalesce(rows[INGESTED], *([rows[source.time]] if source.time else []), always)
    return rows.set_column(rows.column_names.index(INGESTED), INGESTED, arrivals)
