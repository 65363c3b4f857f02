"""Reads the fields, the candidates and the time of a request, as a program takes them."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import repeat
from operator import contains
from typing import Any

import numpy as np
import pyarrow as pa

from fulmen.errors import InputError
from fulmen.operators.types import INT_MAX, INT_MIN, TIME_MAX, TIME_MIN, DType, to_micros
from fulmen.planner.program import Candidates, Field, Program
from fulmen.planner.requests import Rows
from fulmen.platform.ingest.coerce import BadValue, RawColumn, read_column
from fulmen.platform.ingest.nested import ABSENT, has_field, value_at, values_at, with_nested
from fulmen.platform.ingest.readers import whole_table
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.ingest.values import NoObject, read_value

_PLAIN_TYPES: dict[type, DType] = {int: DType.INT, float: DType.FLOAT, str: DType.STR}


def read_fields(
    program: Program, request: Mapping[str, object], candidates: Rows | None
) -> tuple[dict[Field, Any], Candidates | None]:
    if type(request) is not dict and not isinstance(request, Mapping):
        raise InputError(f'a request is a dict of fields, as in {{"user_id": 7}}, not a {type(request).__name__}')
    listed = None if candidates is None else read_candidates(candidates, program.fields, request)
    values = {}
    for field in program.fields:
        value: Any = value_at(request, field.name) if "." in field.name else request.get(field.name, ABSENT)
        if value is ABSENT:
            continue
        if not (listed and field.per_candidate):
            # The commonest values skip the general reader, whose checks would slow every request.
            kind = type(value)
            is_plain = _PLAIN_TYPES.get(kind) is field.type and (
                value.isascii() if kind is str else INT_MIN <= value <= INT_MAX
            )
            values[field] = value if is_plain else read_value(value, field.type, f'the request field "{field.name}"')
        # An older version of a feature, which a model still pins, may read that name from the request.
        elif (
            listed.size
            and _is_given(request, field.name)
            and not any(other.name == field.name and not other.per_candidate for other in program.fields)
        ):
            raise InputError(
                f'"{field.name}" is a field of each candidate, but the request has it beside `candidates`. '
                "Move it into every candidate, or leave `candidates` out to ask for this one alone."
            )
    return values, listed


def read_candidates(given: Any, fields: Sequence[Field], request: Mapping[str, object]) -> Candidates:
    """From a list of dicts or a table. Only the fields that features read are looked at."""
    wanted = [field for field in fields if field.per_candidate]
    nested = {field.name: field.type for field in fields if "." in field.name}
    if hasattr(given, "__arrow_c_stream__"):
        table = whole_table(given)
        if nested:
            table = with_nested(table, ColumnSelection(nested, keep_others=True))
        for field in _request_fields_among(table.columns, fields):
            _require_repeated(table.columns[field.name], field, request)
        present = [field for field in wanted if field.name in table.columns]
        return Candidates(
            table.count, {field: _read_candidate_column(table.columns[field.name], field) for field in present}, {}
        )
    if not isinstance(given, list | tuple) or not all(issubclass(kind, Mapping) for kind in set(map(type, given))):
        raise InputError('candidates is a list of dicts, as in [{"ad_id": 1}, {"ad_id": 2}], or a table')
    for field in _request_fields_among(set().union(nested, *given), fields):
        if repeats := [candidate for candidate in given if _is_given(candidate, field.name)]:
            _require_repeated(values_at(repeats, field.name), field, request)
    columns, lacking = {}, {}
    for field in wanted:
        columns[field] = _read_candidate_column(values_at(given, field.name), field)
        if columns[field].null_count:
            has = map(has_field if field.name in nested else contains, given, repeat(field.name))
            lacking[field] = ~np.fromiter(has, np.bool_, len(given))
    return Candidates(len(given), columns, lacking)


def _is_given(record: Mapping[str, object], name: str) -> bool:
    """A null parent does not count, since a request and its candidates may each have some of that object's fields."""
    if name in record:
        return True
    value = value_at(record, name)
    return not (value is None or value is ABSENT or isinstance(value, NoObject))


def _request_fields_among(names: Collection[str], fields: Sequence[Field]) -> list[Field]:
    return [field for field in fields if not field.per_candidate and field.name in names]


def _require_repeated(column: RawColumn, field: Field, request: Mapping[str, object]) -> None:
    """Candidates may hold a field of the request only if they repeat its value, as the rows of a join do."""
    if has_field(request, field.name):
        with suppress(BadValue):
            values, expected = (
                read_column(column, field.type),
                read_column(values_at([request], field.name), field.type),
            )
            if values.equals(expected.take(np.zeros(len(values), np.intp))):
                return
    raise InputError(
        f'"{field.name}" is a field of the request, and was given in candidates with a value that the request does not '
        "have. Give it once, in the request. If it differs between candidates, declare it with fm.candidate."
    )


def _read_candidate_column(column: RawColumn, field: Field) -> pa.ChunkedArray:
    try:
        return read_column(column, field.type)
    except BadValue as error:
        raise InputError(f'the field "{field.name}" of candidates[{error.row}]: {error}') from None


def read_at(at: object) -> int:
    if at is None:
        return time.time_ns() // 1000
    # A plain datetime skips the general reader, whose checks would slow every request.
    if type(at) is datetime and TIME_MIN <= (plain := to_micros(at)) <= TIME_MAX:
        return plain
    micros = read_value(at, DType.DATETIME, '"at"')
    if not isinstance(micros, int):
        raise InputError(f'"at" is a datetime or ISO text, not {at!r}')
    return micros
