"""Rows as they came from one file or table, before any column has been read as a type."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from fulmen.errors import InputError, listed
from fulmen.operators.types import DType
from fulmen.platform.ingest.coerce import RawColumn
from fulmen.platform.ingest.values import show

#: Says in a file of rejects what was wrong with each row. It is never data.
PROBLEM_COLUMN = "fulmen_problem"
MAX_BLOCK_ROWS = 2**20

_BETWEEN_WORDS = re.compile(r"(?<=[^\W_])[\s_.-]+(?=[^\W_])|[\s\ufeff]+")
_NEARLY_THE_SAME = 0.8
_MAX_NAMES = 20
_MAX_NAMES_COMPARED = 1000
_MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that a reader is asked for, and how the titles in an input are matched to them."""

    types: Mapping[str, DType]
    #: Whether the values of undeclared columns are read too, and not only their names.
    keep_others: bool = False
    #: About how much is read at once.
    block_bytes: int = 32 * 2**20

    @cached_property
    def _by_loose_name(self) -> dict[str, str]:
        counts = Counter(map(_loosely, self.types))
        return {_loosely(name): name for name in self.types if counts[_loosely(name)] == 1}

    @cached_property
    def parents(self) -> dict[str, str]:
        """The objects that may hold a nested column, such as `a` and `a.b` for `a.b.c`, by name and in lower case."""
        paths = {name[:end] for name in self.types if "." in name for end, mark in enumerate(name) if mark == "."}
        return {path.casefold(): path for path in sorted(paths)} | {path: path for path in paths}

    def parent_named(self, title: str) -> str | None:
        return self.parents.get(title) or self.parents.get(title.casefold())

    def below(self, parent: str) -> list[str]:
        return [name for name in self.types if name.startswith(f"{parent}.")]

    def meant_by(self, title: str) -> str | None:
        """The declared column that a title spells, in any case and with or without spaces."""
        return title if title in self.types else self._by_loose_name.get(_loosely(title))

    def named(self, input_name: str, titles: Sequence[str]) -> list[str]:
        """The titles, with each declared column under its own name. An exact title goes before one that is not."""
        exact = set(titles)
        names = []
        earlier: dict[str, str] = {}
        for title in titles:
            meant = self.meant_by(title)
            name = title if meant is None or meant in exact else meant
            if name in earlier and self.keeps(name):
                spelled = "" if earlier[name] == title else f': "{earlier[name]}" and "{title}"'
                raise InputError(f'{input_name} has two columns named "{name[:_MAX_NAME_LENGTH]}"{spelled}.')
            earlier[name] = title
            names.append(name)
        return names

    def keeps(self, name: str) -> bool:
        if name in self.types or (self.keep_others and name != PROBLEM_COLUMN):
            return True
        return self.parent_named(name) is not None


class BrokenRow(NamedTuple):
    """A row that cannot be split into columns."""

    number: int
    problem: str
    text: str


@dataclass(frozen=True)
class RawRows:
    """One block of an input."""

    #: The names of all its columns, in order.
    names: Sequence[str]
    #: The values of the wanted columns.
    columns: dict[str, RawColumn]
    count: int
    #: A row's line or number in the input, from 1. It may be slow: only errors ask.
    number: Callable[[int], int] = (1).__add__
    unit: Literal["line", "row"] = "row"
    #: A table has typed columns. CSV has only text. Records (dicts, JSON) may each leave fields out.
    form: Literal["table", "csv", "records"] = "table"
    #: What stands between the cells of CSV.
    separator: str = ""
    #: CSV has a column with no title. It counts only in the blocks where it has a value.
    has_untitled: bool = False
    #: These rows are not included in `count`.
    broken: Sequence[BrokenRow] = ()
    #: The rows in the whole input, if they are known without reading it.
    total: int | None = None
    #: The columns that were taken out of structs or objects, and are none of the input's own.
    nested: Collection[str] = ()
    #: Nested columns that `names` may lack only because no object of this block has that field.
    unseen: Collection[str] = ()


@dataclass(frozen=True)
class Input:
    """A file, a table or a request's body."""

    #: What errors call it.
    name: str
    #: Reads it from the start, each time that it is called. There is at least one block, which may be empty.
    blocks: Callable[[], Iterator[RawRows]]
    #: What a reader found out that the user should hear of. Readers add to it.
    notes: dict[str, None]
    #: Senders cut their batches anywhere, so each value in a request is read alone. Elsewhere a column is read whole.
    origin: Literal["file", "memory", "request"] = "file"


def from_table(name: str, table: pa.Table, wanted: ColumnSelection, first: int = 1) -> RawRows:
    names = wanted.named(name, table.column_names)
    columns = {title: table.column(index) for index, title in enumerate(names) if wanted.keeps(title)}
    return RawRows(names, columns, table.num_rows, first.__add__)


def from_batches(
    name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], wanted: ColumnSelection
) -> Iterator[RawRows]:
    """Gives an empty block with the columns, and then the rows, with small batches joined and large ones cut."""
    # Not `empty_table`, which cannot build some types.
    yield from_table(name, pa.Table.from_batches([], schema), wanted)
    first = 1
    for table in _blocks(schema, batches, wanted.block_bytes):
        yield from_table(name, table, wanted, first)
        first += table.num_rows


def _blocks(schema: pa.Schema, batches: Iterable[pa.RecordBatch], block_bytes: int) -> Iterator[pa.Table]:
    pending, size = [], 0
    for batch in batches:
        row_bytes = max(8, batch.nbytes // max(1, batch.num_rows))
        step = max(1, min(MAX_BLOCK_ROWS, block_bytes // row_bytes))
        for start in range(0, batch.num_rows, step):
            pending.append(batch.slice(start, step))
            size += pending[-1].num_rows * row_bytes
            if 2 * size >= block_bytes:
                yield pa.Table.from_batches(pending, schema)
                pending, size = [], 0
    if pending:
        yield pa.Table.from_batches(pending, schema)


def from_records(
    name: str,
    records: Sequence[Any],
    wanted: ColumnSelection,
    numbers: Sequence[int],
    unit: Literal["line", "row"] = "row",
    broken: Sequence[BrokenRow] = (),
) -> RawRows:
    if not all(issubclass(kind, Mapping) for kind in set(map(type, records))):
        numbered = list(zip(numbers, records, strict=True))
        broken = [*broken, *(_not_a_record(number, row) for number, row in numbered if not isinstance(row, Mapping))]
        numbers = [number for number, record in numbered if isinstance(record, Mapping)]
        records = [record for record in records if isinstance(record, Mapping)]
    fields = dict.fromkeys(chain.from_iterable(records))
    if not all(isinstance(field, str) and wanted.meant_by(field) in (None, field) for field in fields):
        # Record by record, so that what one spells does not depend on its neighbours.
        renamed = {titles: wanted.named(name, list(map(str, titles))) for titles in set(map(tuple, records))}
        records = [dict(zip(renamed[tuple(record)], record.values(), strict=True)) for record in records]
        fields = dict.fromkeys(chain.from_iterable(records))
    columns: dict[str, RawColumn] = {
        field: [row.get(field) for row in records] for field in fields if wanted.keeps(field)
    }
    return RawRows(list(fields), columns, len(records), numbers.__getitem__, unit, "records", broken=broken)


def lacks_columns(
    name: str, missing: Sequence[str], needed_by: str, names: Collection[str], known: Collection[str]
) -> InputError:
    alike = misspelling_of(missing[0], names, known)
    hint = f'Did you mean "{alike}"?' if alike else f"It has {_quoted(list(names)) or 'no columns'}."
    noun = "column" if len(missing) == 1 else "columns"
    return InputError(f"{name} lacks the {noun} {_quoted(missing)}, needed {needed_by}. {hint}")


def misspelling_of(name: str, names: Collection[str], known: Collection[str]) -> str | None:
    """The one of `names`, other than the `known` ones, that is nearly this name."""
    others = {_loosely(other): other for other in list(names)[:_MAX_NAMES_COMPARED] if other not in known}
    for nearest in get_close_matches(_loosely(name), others, n=_MAX_NAMES, cutoff=_NEARLY_THE_SAME):
        # The long name of a parent must not make its fields look alike.
        (parent, _, field), (other_parent, _, other) = name.rpartition("."), others[nearest].rpartition(".")
        is_sibling = bool(parent) and parent == other_parent
        if not is_sibling or get_close_matches(_loosely(field), [_loosely(other)], cutoff=_NEARLY_THE_SAME):
            return others[nearest]
    return None


def _not_a_record(number: int, value: object) -> BrokenRow:
    return BrokenRow(number, f"a row must be a dict of fields, not {type(value).__name__}", show(value))


def _loosely(name: str) -> str:
    # Marks at the ends stay, since `_id` is not `id`.
    return _BETWEEN_WORDS.sub("", unicodedata.normalize("NFKC", name[: 4 * _MAX_NAME_LENGTH]).casefold())


def _quoted(names: Sequence[str]) -> str:
    return listed([f'"{name[:_MAX_NAME_LENGTH]}"' for name in names], _MAX_NAMES)
