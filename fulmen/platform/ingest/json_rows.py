"""Splits JSON Lines, or one JSON list of objects, into columns."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Literal

import pyarrow as pa
import pyarrow.json

from fulmen.errors import InputError
from fulmen.operators.types import DType, Kind
from fulmen.planner.arrow import ARROW_TYPES
from fulmen.platform.ingest.rows import BrokenRow, RawRows, Wanted, from_records
from fulmen.platform.ingest.text import Lines

_ADVICE = "Give one object on each line, or one list of objects"
#: A list, or objects that are spread over lines, as `jq` prints them.
_NOT_BY_LINE = re.compile(rb"\s*(?:\[|\{[ \t]*[\r\n])")
_SPACE = re.compile(r"[ \t\r\n]*")
_AFTER_ITEM = re.compile(r"[ \t\r\n]*(?:(,)[ \t\r\n]*|\][ \t\r\n]*\Z)")
_PLAIN_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_(), type(None): pa.null()}
#: Below this, starting Arrow's parser takes longer than Python's needs.
_FEWEST_LINES_FOR_ARROW = 50
_MOST_FIELDS_FOR_ARROW = 200


def read_json(name: str, blocks: Iterator[Lines], wanted: Wanted) -> Iterator[RawRows]:
    start = next((block for block in blocks if block.text.strip()), Lines(1, b""))
    if _NOT_BY_LINE.match(start.text):
        text = b"".join(block.text for block in chain([start], blocks)).decode()
        yield from _read_document(name, text, start.first, wanted)
    else:
        yield from (_read_lines(name, block, wanted) for block in chain([start], blocks))


def _read_lines(name: str, block: Lines, wanted: Wanted) -> RawRows:
    lines = list(map(bytes.strip, block.text.splitlines()))
    numbers: Sequence[int] = range(block.first, block.first + len(lines))
    if not all(lines):
        numbers = [number for number, line in zip(numbers, lines, strict=True) if line]
        lines = list(filter(None, lines))
    table = _parse_plain(name, block.text, lines, wanted) if len(lines) >= _FEWEST_LINES_FOR_ARROW else None
    if table is not None:
        columns = {title: table[title] for title in table.column_names if wanted.keeps(title)}
        return RawRows(table.column_names, columns, len(table), numbers.__getitem__, "line", "records")
    records, kept, broken = [], [], []
    for number, line in zip(numbers, lines, strict=True):
        try:
            records.append(_decoder.decode(line.decode()))
            kept.append(number)
        except (ValueError, RecursionError) as error:
            broken.append(BrokenRow(number, _problem(error), line.decode()))
    return from_records(name, records, wanted, kept, "line", broken)


def _parse_plain(name: str, text: bytes, lines: Sequence[bytes], wanted: Wanted) -> pa.Table | None:
    """Arrow's parser, for a block whose rows all have the declared types, and otherwise the fields of the first."""
    if {line[0] for line in lines} != set(b"{"):
        return None
    try:
        first = _decoder.decode(lines[0].decode())
        if len(first) > _MOST_FIELDS_FOR_ARROW:
            return None
        names = wanted.named(name, list(first))
        lacking = [declared for declared in wanted.types if declared not in names]
        fields = [*zip(first, names, first.values(), strict=True), *((each, each, None) for each in lacking)]
        schema = pa.schema({title: _spelled_as(wanted, column, value) for title, column, value in fields})
        table = pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
        ).rename_columns([*names, *lacking])
        table.validate(full=True)
    except (pa.ArrowException, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    # Arrow does not tell a field that is always null from one that no row has.
    empty = [column for column in lacking if table[column].null_count == len(table)]
    if len(table) != len(lines) or any(json.dumps(column).encode() in text for column in empty):
        return None
    return table.drop_columns(empty)


def _spelled_as(wanted: Wanted, column: str, sample: object) -> pa.DataType:
    dtype = wanted.types.get(column)
    if dtype is None:
        return _PLAIN_TYPES[type(sample)] if wanted.keep_others else pa.infer_type([sample])
    if isinstance(sample, str):
        return pa.string()
    if dtype is DType.DATETIME:
        return pa.int64() if isinstance(sample, int) else pa.string()
    return pa.list_(pa.float64()) if dtype.kind is Kind.VECTOR else ARROW_TYPES[dtype]


def _read_document(name: str, text: str, first_line: int, wanted: Wanted) -> Iterator[RawRows]:
    """Rows on one line are told apart by their numbers, and others by their lines."""
    unit: Literal["line", "row"] = "line" if "\n" in text.strip() else "row"
    records: list[object] = []
    numbers: list[int] = []
    line, counted, block_start = first_line, 0, 0
    for row, (start, record) in enumerate(_items(name, text, first_line), start=1):
        if start - block_start > wanted.block_bytes:
            yield from_records(name, records, wanted, numbers, unit)
            records, numbers, block_start = [], [], start
        if unit == "line":
            line, counted = line + text.count("\n", counted, start), start
        records.append(record)
        numbers.append(line if unit == "line" else row)
    yield from_records(name, records, wanted, numbers, unit)


def _items(name: str, text: str, first_line: int) -> Iterator[tuple[int, object]]:
    """Each value in a list, or in a sequence of values, with where it starts."""
    position = _after_space(text, 0)
    is_list = text[position] == "["
    try:
        if is_list:
            position = _after_space(text, position + 1)
            if text[position:].strip() == "]":
                return
        while is_list or position < len(text):
            record, end = _decoder.raw_decode(text, position)
            yield position, record
            if not is_list:
                position = _after_space(text, end)
            elif (after := _AFTER_ITEM.match(text, end)) is None:
                raise json.JSONDecodeError("Expecting ',' or the end of the list", text, _after_space(text, end))
            elif after[1] is None:
                return
            else:
                position = after.end()
    except (ValueError, RecursionError) as error:
        line = first_line + text.count("\n", 0, min(getattr(error, "pos", position), len(text.rstrip())))
        raise InputError(f"{name}, line {line}: {_problem(error)}.") from None


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return position if space is None else space.end()


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg} at character {error.colno}. {_ADVICE}"
    return f"cannot read the JSON: {'it is nested too deeply' if isinstance(error, RecursionError) else error}"


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(name for (name, _), first in zip(pairs, [*fields, None], strict=False) if name != first)
        raise ValueError(f'the field "{repeated[:60]}" stands twice in one object')
    return fields


# Not orjson, which rounds integers beyond 64 bits and refuses the NaN that Python writes.
_decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
