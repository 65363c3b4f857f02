"""Reads a request's candidates, column by column."""

from collections.abc import Collection, Mapping, Sequence
from itertools import repeat
from operator import contains, methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

from fulmen.errors import InputError
from fulmen.planner.program import Candidates
from fulmen.planner.schedule import Field
from fulmen.platform.ingest.columns import BadValue, RawColumn, read_column
from fulmen.platform.ingest.inputs import whole_table


def read_candidates(given: Any, fields: Sequence[Field]) -> Candidates:
    """From a list of dicts or a table. Only the fields that features read are looked at."""
    wanted = [field for field in fields if field.per_candidate]
    if hasattr(given, "__arrow_c_stream__"):
        table = whole_table(given)
        _refuse_request_fields(table.columns, fields)
        present = [field for field in wanted if field.name in table.columns]
        return Candidates(table.count, {field: _read(table.columns[field.name], field) for field in present}, {})
    if not isinstance(given, list | tuple) or not all(issubclass(kind, Mapping) for kind in set(map(type, given))):
        raise InputError('candidates is a list of dicts, as in [{"ad_id": 1}, {"ad_id": 2}], or a table')
    _refuse_request_fields(set().union(*given), fields)
    columns, lacking = {}, {}
    for field in wanted:
        columns[field] = _read(list(map(methodcaller("get", field.name), given)), field)
        if columns[field].null_count:
            lacking[field] = ~np.fromiter(map(contains, given, repeat(field.name)), np.bool_, len(given))
    return Candidates(len(given), columns, lacking)


def _refuse_request_fields(names: Collection[str], fields: Sequence[Field]) -> None:
    for field in fields:
        if not field.per_candidate and field.name in names:
            raise InputError(
                f'"{field.name}" is a field of the request, and was given in candidates. Give it once, in the request. '
                "If it differs between candidates, declare it with fm.candidate."
            )


def _read(column: RawColumn, field: Field) -> pa.ChunkedArray:
    try:
        return read_column(column, field.type)
    except BadValue as error:
        raise InputError(f'the field "{field.name}" of candidates[{error.row}]: {error}') from None
