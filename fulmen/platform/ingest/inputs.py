"""Tells apart the kinds of data that ingest and backfill take."""

import os
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from fulmen.errors import InputError
from fulmen.platform.ingest.arrow_rows import DAMAGE, read_batches, read_ipc
from fulmen.platform.ingest.columns import RawColumn
from fulmen.platform.ingest.conventions import needs_clues
from fulmen.platform.ingest.files import File, files_at
from fulmen.platform.ingest.folders import refuse_files_of_tables
from fulmen.platform.ingest.options import ReadOptions
from fulmen.platform.ingest.rows import Input, RawRows, Wanted, from_records, from_table
from fulmen.platform.locations import Location

_TABLE = "the table"


class FolderHeaders:
    """The distinct lists of columns that the files of one folder have. They are read when first iterated."""

    def __init__(self, files: Sequence[File], wanted: Wanted, options: ReadOptions) -> None:
        self._files, self._wanted, self._options = files, wanted, options

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        return iter(self._headers)

    @cached_property
    def _headers(self) -> set[tuple[str, ...]]:
        return {tuple(next(file.input(self._wanted, self._options).blocks()).names) for file in self._files}


def files_in(data: object, wanted: Wanted, options: ReadOptions) -> dict[File, FolderHeaders] | None:
    """The files that `data` names, each with the headers of its folder. None if it holds the rows itself."""
    paths: Any = data if isinstance(data, list | tuple) else [data]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return None
    if "" in paths:
        raise InputError("The path of the rows is empty.")
    files: dict[File, FolderHeaders] = {}
    for path in paths:
        found = files_at(Path(path))
        files |= dict.fromkeys(found, FolderHeaders(found, wanted, options))
    refuse_files_of_tables(Location(str(file.path)) for file in files)
    return files


def from_memory(data: object, wanted: Wanted) -> Input:
    if isinstance(data, list | tuple):
        return _whole("the list", from_records("the list", data, wanted, range(1, len(data) + 1)))
    if _is_pandas(data):
        return _whole("the DataFrame", _from_pandas(data, wanted))
    if isinstance(data, pa.RecordBatchReader):
        return _from_stream(data, wanted)
    if hasattr(data, "__arrow_c_stream__"):
        table = _as_table(data)
        return Input(_TABLE, lambda: _slices(table, wanted), {}, "memory")
    hint = " Put one row in a list, or columns in pyarrow.table()." if isinstance(data, Mapping) else ""
    raise InputError(
        "Rows must be a path, a list of paths, an Arrow table, a DataFrame or a list of dicts, "
        f"not {type(data).__name__}.{hint}"
    )


def whole_table(data: object) -> RawRows:
    """A table's or a DataFrame's columns, under their exact names."""
    every = Wanted({}, keep_others=True)
    return _from_pandas(data, every) if _is_pandas(data) else from_table(_TABLE, _as_table(data), every)


def _is_pandas(data: object) -> bool:
    # Whoever holds a DataFrame has imported pandas. Others should not pay for that.
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def _as_table(data: object) -> pa.Table:
    try:
        return data if isinstance(data, pa.Table) else pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the {type(data).__name__} as a table: {error}") from error


def _from_pandas(frame: Any, wanted: Wanted) -> RawRows:
    # A named index is data, as after `set_index("ts")`.
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    series = [(str(level), frame.index.get_level_values(level)) for level in levels]
    series += [(str(label), values) for label, values in frame.items()]
    names = wanted.named("the DataFrame", [label for label, _ in series])
    columns = {
        name: _from_series(values) for name, (_, values) in zip(names, series, strict=True) if wanted.keeps(name)
    }
    return RawRows(names, columns, len(frame))


def _whole(name: str, rows: RawRows) -> Input:
    return Input(name, [replace(rows, total=rows.count + len(rows.broken))].__iter__, {}, "memory")


def _slices(table: pa.Table, wanted: Wanted) -> Iterator[RawRows]:
    for block in read_batches(_TABLE, table.schema, table.to_batches(), wanted):
        yield replace(block, total=table.num_rows)


def _from_stream(reader: pa.RecordBatchReader, wanted: Wanted) -> Input:
    """A stream can be read only once. If its spelling may have to be settled by reading ahead, it goes to a file."""
    kinds = dict(zip(wanted.named(_TABLE, reader.schema.names), reader.schema.types, strict=True))
    if not any(needs_clues(kinds.get(name, pa.null()), dtype) for name, dtype in wanted.types.items()):
        return Input(_TABLE, lambda: read_batches(_TABLE, reader.schema, _batches(reader), wanted), {}, "memory")

    def blocks() -> Iterator[RawRows]:
        with pa.OSFile(path) as file:
            yield from read_ipc(_TABLE, file, False, wanted)

    descriptor, path = tempfile.mkstemp(prefix="fulmen-")
    weakref.finalize(blocks, Path(path).unlink, missing_ok=True)
    try:
        with os.fdopen(descriptor, "wb") as file, pa.ipc.new_stream(file, reader.schema) as writer:
            for batch in _batches(reader):
                writer.write_batch(batch)
    except DAMAGE as error:
        raise InputError(f"Cannot copy the stream of rows to {path}: {error}") from error
    return Input(_TABLE, blocks, {}, "memory")


def _batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    try:
        yield from reader
    except DAMAGE as error:
        raise InputError(f"Cannot read the stream of rows: {error}") from error


def _from_series(series: Any) -> RawColumn:
    if series.dtype != object:
        try:
            array = pa.array(series, from_pandas=True)
            return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
        except (pa.ArrowException, TypeError, ValueError, OverflowError):
            # Such as categories of mixed types, which are then read one by one.
            pass
    return [None if is_missing else value for value, is_missing in zip(series.tolist(), series.isna(), strict=True)]
