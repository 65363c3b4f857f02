"""Tells apart the kinds of data that ingest and backfill take."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from fulmen.errors import InputError
from fulmen.platform.ingest.columns import RawColumn
from fulmen.platform.ingest.rows import RawRows, from_records, from_table, refuse_repeats


def paths_in(data: object) -> list[Path] | None:
    """The files that `data` names, or None if it holds the rows itself."""
    if isinstance(data, str | os.PathLike):
        return [Path(data)]
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return [Path(item) for item in data]
    return None


def from_memory(data: object) -> RawRows:
    if isinstance(data, list | tuple):
        return from_records("the list", data)
    # Whoever holds a DataFrame has imported pandas. Others should not pay for that.
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        return _from_pandas(data)
    if hasattr(data, "__arrow_c_stream__"):
        try:
            return from_table("the table", data if isinstance(data, pa.Table) else pa.table(data))
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise InputError(f"Cannot read the {type(data).__name__} as a table: {error}") from error
    hint = " Put one row in a list, or columns in pyarrow.table()." if isinstance(data, Mapping) else ""
    raise InputError(
        "Rows must be a path, a list of paths, an Arrow table, a DataFrame or a list of dicts, "
        f"not {type(data).__name__}.{hint}"
    )


def _from_pandas(frame: Any) -> RawRows:
    name = "the DataFrame"
    # A named index is data, as after `set_index("ts")`.
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    series = [(str(level), frame.index.get_level_values(level)) for level in levels]
    series += [(str(label), values) for label, values in frame.items()]
    refuse_repeats(name, [label for label, _ in series])
    return RawRows(name, {label: _from_series(values) for label, values in series}, len(frame))


def _from_series(series: Any) -> RawColumn:
    if series.dtype != object:
        try:
            array = pa.array(series, from_pandas=True)
            return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
        except (pa.ArrowException, TypeError, ValueError, OverflowError):
            # Such as categories of mixed types, which are then read one by one.
            pass
    return [None if is_missing else value for value, is_missing in zip(series.tolist(), series.isna(), strict=True)]
