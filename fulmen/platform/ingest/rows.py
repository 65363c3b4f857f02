"""Rows as they came from one file or table, before any column has been read as a type."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

import pyarrow as pa

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.platform.ingest.columns import BadValue, RawColumn, first_true, read_column

_NEARLY_THE_SAME = 0.8
_MOST_NAMES = 20
_LONGEST_NAME = 60


def row_number(row: int) -> str:
    return f"row {row + 1}"


@dataclass(frozen=True)
class RawRows:
    #: What errors call the input.
    name: str
    columns: dict[str, RawColumn]
    count: int
    #: A table has typed columns. CSV has only text. Records (dicts, JSON) may each leave fields out.
    form: Literal["table", "csv", "records"] = "table"
    #: Where a row stands in the input, such as "line 12". It may be slow: only errors ask.
    place: Callable[[int], str] = row_number

    def require(self, names: Collection[str], needed_by: str, known: Collection[str] = ()) -> None:
        """Refuses input that lacks any of these columns. `known` columns are not offered as misspellings."""
        missing = [name for name in names if name not in self.columns]
        if not missing or not (self.columns or self.count):
            return
        alike = self.misspelling_of(missing[0], known=[*names, *known])
        hint = f'Did you mean "{alike}"?' if alike else f"It has {_listed(list(self.columns)) or 'no columns'}."
        noun = "column" if len(missing) == 1 else "columns"
        raise InputError(f"{self.name} lacks the {noun} {_listed(missing)}, needed {needed_by}. {hint}")

    def misspelling_of(self, name: str, known: Collection[str]) -> str | None:
        """The column, other than the `known` ones, whose name is nearly this one."""
        others = {_loosely(other): other for other in self.columns if other not in known}
        nearest = get_close_matches(_loosely(name), others, n=1, cutoff=_NEARLY_THE_SAME)
        return others[nearest[0]] if nearest else None

    def read(self, name: str, dtype: DType) -> pa.ChunkedArray:
        """One column in its canonical type; all null if it is absent."""
        column = self.columns[name] if name in self.columns else pa.chunked_array([pa.nulls(self.count)])
        try:
            return read_column(column, dtype)
        except BadValue as bad:
            raise self.error_at(bad.row, name, str(bad)) from None

    def read_time(self, name: str) -> pa.ChunkedArray:
        times = self.read(name, DType.DATETIME)
        if times.null_count:
            raise self.error_at(first_true(times.is_null()), name, "the time is missing, and every row needs one")
        return times

    def error_at(self, row: int, column: str, text: str) -> InputError:
        return InputError(f'{self.name}, {self.place(row)}, column "{column}": {text}')


def from_table(name: str, table: pa.Table) -> RawRows:
    refuse_repeats(name, table.column_names)
    return RawRows(name, dict(zip(table.column_names, table.columns, strict=True)), table.num_rows)


def from_records(name: str, records: Sequence[object], place: Callable[[int], str] = row_number) -> RawRows:
    rows: list[Mapping[object, object]] = []
    fields: dict[object, object] = {}
    for record in records:
        if not isinstance(record, Mapping):
            raise InputError(f"{name}, {place(len(rows))}: a row must be a dict of fields, not {type(record).__name__}")
        rows.append(record)
        fields.update(record)
    refuse_repeats(name, [str(field) for field in fields])
    columns: dict[str, RawColumn] = {str(field): [row.get(field) for row in rows] for field in fields}
    return RawRows(name, columns, len(rows), "records", place)


def refuse_repeats(name: str, columns: Sequence[str]) -> None:
    seen = set()
    for column in columns:
        if column in seen:
            raise InputError(f'{name} has two columns named "{column}".')
        seen.add(column)


def _loosely(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(f'"{name[:_LONGEST_NAME]}"' for name in names[:_MOST_NAMES])
    return shown if len(names) <= _MOST_NAMES else f"{shown} and {len(names) - _MOST_NAMES} more"
