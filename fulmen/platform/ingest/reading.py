"""Reads one input by its declared types, block by block, and stops at a bad row or sets it aside."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.platform.ingest.columns import RawColumn, read_column
from fulmen.platform.ingest.conventions import Conventions
from fulmen.platform.ingest.options import ReadOptions
from fulmen.platform.ingest.problems import BadValue, flag
from fulmen.platform.ingest.rejects import Reject, cells_of
from fulmen.platform.ingest.rows import Input, RawRows
from fulmen.platform.values import show


@dataclass(frozen=True)
class Block:
    raw: RawRows
    #: Every declared column in its canonical type, for each row of `raw`. One that is absent is null.
    columns: dict[str, pa.ChunkedArray]
    #: The rows that were not set aside, unless that is all.
    kept: pa.Array | None

    def good(self, table: pa.Table) -> pa.Table:
        return table if self.kept is None else table.filter(self.kept)


def read_blocks(
    source: Input,
    blocks: Iterator[RawRows],
    types: Mapping[str, DType],
    never_null: Collection[str],
    options: ReadOptions,
    set_aside: Callable[[list[Reject]], None] | None,
) -> Iterator[Block]:
    """`blocks` are those of `source`. Gives only the ones that have a good row."""
    conventions = Conventions(source, types, options)
    for raw in blocks:
        if not (raw.count or raw.broken):
            continue
        columns = {}
        problems: dict[int, dict[str, str]] = defaultdict(dict)
        for name, dtype in types.items():
            given = raw.columns[name] if name in raw.columns else pa.chunked_array([pa.nulls(raw.count)])
            found: dict[int, str] = {}
            try:
                collected = None if set_aside is None else found
                columns[name] = read_column(given, dtype, conventions.spelling(raw, name), collected)
                if name in never_null and columns[name].null_count:
                    flag(collected, columns[name].is_null(), partial(_missing_time, given))
            except BadValue as bad:
                found[bad.row] = str(bad)
            for row, text in found.items():
                problems[row][name] = text
        if not problems and not raw.broken:
            yield Block(raw, columns, None)
            continue
        if set_aside is None:
            raise _first_error(source.name, raw, problems)
        set_aside(_rejected(source.name, raw, columns, problems))
        if len(problems) < raw.count:
            yield Block(raw, columns, pa.array(np.isin(np.arange(raw.count), list(problems), invert=True)))


def _missing_time(given: RawColumn, row: int) -> str:
    (value,) = cells_of(given, [row])
    cause = f": {show(value)} counts as null" if isinstance(value, str) and value else ""
    return f"the time is missing, and every row needs one{cause}"


def _first_error(name: str, raw: RawRows, problems: Mapping[int, Mapping[str, str]]) -> InputError:
    errors = [(row.number, f"{name}, {raw.unit} {row.number}: {row.problem}") for row in raw.broken]
    errors += [(raw.number(row), _describe(name, raw, row, texts)) for row, texts in sorted(problems.items())]
    return InputError(min(errors, key=lambda error: error[0])[1])


def _rejected(
    name: str, raw: RawRows, columns: Mapping[str, pa.ChunkedArray], problems: Mapping[int, Mapping[str, str]]
) -> list[Reject]:
    rows = sorted(problems)
    given = {column: cells_of(values, rows) for column, values in raw.columns.items()}
    read = {column: cells_of(values, rows) for column, values in columns.items()}
    found = [
        (row.number, Reject(f"{name}, {raw.unit} {row.number}: {row.problem}. It reads: {row.text}", {}, {}))
        for row in raw.broken
    ]
    for position, row in enumerate(rows):
        good = {column: cells[position] for column, cells in read.items() if column not in problems[row]}
        others = {column: cells[position] for column, cells in given.items() if column not in good}
        found.append((raw.number(row), Reject(_describe(name, raw, row, problems[row]), good, others)))
    return [reject for _, reject in sorted(found, key=lambda each: each[0])]


def _describe(name: str, raw: RawRows, row: int, texts: Mapping[str, str]) -> str:
    causes = "; ".join(f'column "{column}": {text}' for column, text in texts.items())
    return f"{name}, {raw.unit} {raw.number(row)}, {causes}"


def names_in(source: Input, first: RawRows, sought: Collection[str]) -> list[str] | None:
    """The input's columns, or None if it is empty. Records are read on for as long as a `sought` field is missing."""
    names = dict.fromkeys(first.names)
    has_rows = bool(first.count)
    if first.form == "records" and not all(name in names for name in sought):
        for block in source.blocks():
            names |= dict.fromkeys(block.names)
            has_rows |= bool(block.count)
            if all(name in names for name in sought):
                break
    return list(names) if names or has_rows else None
