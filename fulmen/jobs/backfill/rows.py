"""Reads the rows to backfill: the columns that features need, and the ones that only pass through."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.platform.ingest.files import open_file, read_file
from fulmen.platform.ingest.inputs import from_memory, paths_in
from fulmen.platform.ingest.options import ReadOptions
from fulmen.platform.ingest.rows import RawRows

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)

#: CSV text becomes the first of these types that every value spells plainly, so `007` and long IDs stay text.
_PLAIN_SPELLINGS = {
    pa.int64(): r"^(0|-?[1-9]\d*)$",
    pa.float64(): r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]\d\d?)?$",
    pa.bool_(): r"^(true|false|True|False|TRUE|FALSE)$",
}


@dataclass(frozen=True)
class Rows:
    #: The input's columns, as the output shows them.
    table: pa.Table
    #: The request fields, in their canonical types.
    fields: dict[str, pa.Array]
    times: NDArray[np.int64]


class RowStream:
    def __init__(self, rows: Rows, batch_bytes: int) -> None:
        self._rows = rows
        self._size = max(1, batch_bytes * len(rows.times) // max(1, rows.table.nbytes))
        self.schema: pa.Schema = rows.table.schema
        self.count: int | None = len(rows.times)
        self.rejected = 0
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[Rows]:
        rows = self._rows
        for start in range(0, len(rows.times), self._size):
            part = slice(start, start + self._size)
            yield Rows(rows.table[part], {name: column[part] for name, column in rows.fields.items()}, rows.times[part])


def stream_rows(
    data: object,
    time: str,
    fields: Mapping[str, DType],
    options: ReadOptions | None = None,
    batch_bytes: int = 64 * 2**20,
    *,
    rejects: object = None,
) -> RowStream:
    return RowStream(read_rows(data, time, fields), batch_bytes)


def read_rows(data: object, time: str, fields: Mapping[str, DType]) -> Rows:
    types = {**fields, time: DType.DATETIME}
    paths = paths_in(data)
    if paths is None:
        inputs = [from_memory(data)]
    else:
        inputs = [read_file(open_file(path), types, keep_others=True) for path in paths]
    for raw in inputs:
        raw.require([time], "as the time of each row", known=fields)
        raw.require(list(fields), "by the features", known=[time])
    inputs = [raw for raw in inputs if raw.columns] or inputs[:1]

    times = [raw.read_time(time) for raw in inputs]
    read = [{name: raw.read(name, dtype) for name, dtype in fields.items()} for raw in inputs]
    shown = [_shown(raw, columns | {time: when}) for raw, columns, when in zip(inputs, read, times, strict=True)]
    return Rows(
        _concatenate(inputs, shown, declared=list(types)),
        {name: _joined([columns[name] for columns in read]) for name in fields},
        _joined(times).cast(pa.int64()).to_numpy(),
    )


def _joined(columns: Sequence[pa.ChunkedArray]) -> pa.Array:
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks], columns[0].type).combine_chunks()


def _shown(raw: RawRows, declared: Mapping[str, pa.ChunkedArray]) -> pa.Table:
    """Typed columns stay as they came. Text and Python objects take their declared type, where they have one."""
    if not raw.columns:
        return pa.table(declared)
    columns = {}
    for name, column in raw.columns.items():
        if name in declared and (raw.form != "table" or isinstance(column, list)):
            columns[name] = declared[name]
        elif isinstance(column, list):
            columns[name] = _from_objects(raw, name, column)
        else:
            columns[name] = column
    return pa.table(columns)


def _from_objects(raw: RawRows, name: str, values: list[object]) -> pa.Array:
    values = [None if isinstance(value, float) and math.isnan(value) else value for value in values]
    kinds = {type(value) for value in values} - {type(None)}
    try:
        if {date, datetime} <= kinds or {bool, float} <= kinds:
            raise TypeError("Arrow would blend them")
        return pa.array(values)
    except _CONVERSION_ERRORS as error:
        held = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise InputError(
            f'{raw.name}, column "{name}": its values ({held}) do not fit one column type: {error}'
        ) from error


def _concatenate(inputs: Sequence[RawRows], tables: list[pa.Table], declared: Sequence[str]) -> pa.Table:
    # Files of CSV alone are typed together, so that a column is not a number in one and text in the next.
    all_csv = all(raw.form == "csv" for raw in inputs)
    if not all_csv:
        tables = [
            _typed(table, declared) if raw.form == "csv" else table for raw, table in zip(inputs, tables, strict=True)
        ]
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"The columns of {', '.join(raw.name for raw in inputs)} do not match: {error}") from error
    return _typed(table, declared) if all_csv else table


def _typed(table: pa.Table, declared: Sequence[str]) -> pa.Table:
    names = table.column_names
    return pa.table({name: table[name] if name in declared else _plainly_typed(table[name]) for name in names})


def _plainly_typed(text: pa.ChunkedArray) -> pa.ChunkedArray:
    for kind, spelling in _PLAIN_SPELLINGS.items():
        if pc.all(pc.match_substring_regex(text, spelling)).as_py():
            with suppress(pa.ArrowInvalid):
                return text.cast(kind)
    return text
