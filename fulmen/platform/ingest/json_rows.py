"""Splits JSON Lines, or one JSON list of objects, into columns."""

import json
import re
from collections.abc import Mapping
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.json

from fulmen.errors import InputError
from fulmen.operators.types import DType, Kind
from fulmen.planner.arrow import ARROW_TYPES
from fulmen.platform.ingest.rows import RawRows, from_records

_BLOCK_BYTES = 4 * 2**20
_LIST_START = re.compile(rb"\s*\[")
_OBJECT_LINES = re.compile(rb"(?:[ \t\r\n]*+\{[^\n]*+)*+\s*+")


def read_json(name: str, text: bytes, types: Mapping[str, DType], *, keep_others: bool) -> RawRows:
    if _LIST_START.match(text):
        records = _load(name, text, first_line=1)
        assert isinstance(records, list), "the text starts with a bracket"
        return from_records(name, records)
    place = partial(_line_of, text)
    table = _parse_plain(text, types, keep_others)
    if table is not None:
        return RawRows(name, dict(zip(table.column_names, table.columns, strict=True)), len(table), "records", place)
    return from_records(name, [_load(name, line, number) for number, line in _lines(text)], place)


def _parse_plain(text: bytes, types: Mapping[str, DType], keep_others: bool) -> pa.Table | None:
    """Arrow's parser, for files in which every field has just the declared type."""
    if not _OBJECT_LINES.fullmatch(text):
        return None
    schema = pa.schema({name: _spelled_as(dtype) for name, dtype in types.items()})
    # The types that Arrow infers for other fields are guesses, good only for their names.
    options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error" if keep_others else "infer")
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(text), pyarrow.json.ReadOptions(block_size=_BLOCK_BYTES), options
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    # A column of nulls may be a field that no row has.
    if any(table[name].null_count == len(table) for name in types):
        return None
    if not keep_others:
        return table
    # Arrow puts the columns in the schema's order.
    first_line = text[: text.find(b"\n", text.index(b"{")) + 1 or None]
    try:
        return table.select(list(json.loads(first_line) | dict(types)))
    except ValueError:
        return None


def _spelled_as(dtype: DType) -> pa.DataType:
    if dtype.kind is Kind.VECTOR:
        return pa.list_(pa.float64())
    return pa.string() if dtype is DType.DATETIME else ARROW_TYPES[dtype]


def _lines(text: bytes) -> list[tuple[int, bytes]]:
    return [(number, line) for number, line in enumerate(text.splitlines(), start=1) if line.strip()]


def _line_of(text: bytes, row: int) -> str:
    for number, _ in islice(_lines(text), row, None):
        return f"line {number}"
    return f"row {row + 1}"


def _load(name: str, text: bytes, first_line: int) -> object:
    # Not orjson, which rounds integers beyond 64 bits and refuses the NaN that Python writes.
    try:
        return _decoder.decode(text.decode())
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {first_line + error.lineno - 1}: not valid JSON: {error.msg} at character {error.colno}. "
            "Give one object on each line, or one list of objects."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}, line {first_line}: cannot read the JSON that starts here: {error}") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f'the field "{max(fields, key=names.count)}" stands twice in one object')
    return fields


_decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
