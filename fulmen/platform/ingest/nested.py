"""Finds a nested field by its path: `props.price` is the field `price` of its *parent*, the object `props`.

A parent is an Arrow struct or map, a dict, or the JSON text of an object. A flat column may have the whole path as its
name. Where a row has a value in both places, the two have to agree, which `values.convert` checks.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from types import NoneType
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.platform.ingest.coerce import RawColumn, cells_of, unwrap
from fulmen.platform.ingest.rows import ColumnSelection, Input, RawRows
from fulmen.platform.ingest.values import NULL_WORDS, GivenTwice, NoObject, is_missing

#: What `value_at` gives for a field that is left out.
ABSENT: Any = object()


def value_at(record: Mapping[str, object], path: str, above: str = "") -> object:
    """The value of a field, flat or nested, for `values.convert` to read. Under a null parent it is None."""
    value, end = record.get(path, ABSENT), path.find(".")
    while end >= 0:
        if (title := path[:end]) in record:
            parent = _as_object(record[title], above + title)
            inner = value_at(parent, path[end + 1 :], f"{above}{title}.") if isinstance(parent, Mapping) else parent
            value = inner if value is ABSENT else value if inner is ABSENT else _either(value, inner)
        end = path.find(".", end + 1)
    return value


def has_field(record: Mapping[str, object], path: str) -> bool:
    return value_at(record, path) is not ABSENT


def values_at(records: Sequence[Mapping[str, object]], path: str) -> list[object]:
    """As `value_at`, with None for a field that is left out."""
    if "." not in path:
        return [record.get(path) for record in records]
    return [None if (value := value_at(record, path)) is ABSENT else value for record in records]


def _as_object(value: object, name: str) -> Mapping[str, object] | NoObject | None:
    if value is None or isinstance(value, Mapping | NoObject):
        return value
    if isinstance(value, str):
        if value.strip().lower() in NULL_WORDS:
            return None
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(value), dict):
                return parsed
    return None if is_missing(value) else NoObject(value, name)


def _either(first: object, second: object) -> object:
    """Beside a flat column, another that only has its parent's name is no fault."""
    if isinstance(second, NoObject) or second is None:
        return first
    return second if first is None or isinstance(first, NoObject) else GivenTwice(first, second)


def input_with_nested(given: Input, wanted: ColumnSelection) -> Input:
    if not wanted.parents:
        return given
    return replace(given, blocks=lambda: map(partial(with_nested, wanted=wanted), given.blocks()))


def with_nested(block: RawRows, wanted: ColumnSelection) -> RawRows:
    """The block with a column for each declared field of its parents.

    Among its names, a parent gives way to its fields, so that those which are not declared are reported as ignored.
    """
    if not wanted.parents:
        return block
    names, columns, unseen = list[str](), dict(block.columns), set[str]()
    for title in block.names:
        if (parent := wanted.parent_named(title)) is None or title not in block.columns:
            names.append(title)
            continue
        is_kept = wanted.keep_others or title in wanted.types
        if not is_kept:
            del columns[title]
        found: dict[str, None] = {}
        for name, column in _fields_below(parent, block.columns[title], wanted, unseen):
            if name in block.names and _holds_no_object(column):
                continue
            found[name] = None
            if column is not None:
                columns[name] = _merged(columns[name], column) if name in columns else column
        is_unused = not found and all(name in block.names for name in wanted.below(parent))
        names += [title, *found] if is_kept or is_unused else found
    if wanted.keep_others:
        # Nothing reports on these rows' absent columns, so such a field is simply null.
        names += sorted(unseen)
    nested = frozenset(name for name in columns if name not in block.columns)
    return replace(block, names=list(dict.fromkeys(names)), columns=columns, nested=nested, unseen=frozenset(unseen))


def _fields_below(
    parent: str, column: RawColumn, wanted: ColumnSelection, unseen: set[str]
) -> Iterator[tuple[str, RawColumn | None]]:
    """Each field's path, with its values if it is declared. Adds to `unseen` those that only other rows may have."""
    column = column if isinstance(column, list) else unwrap(column)
    is_struct = not isinstance(column, list) and pa.types.is_struct(column.type)
    if not is_struct:
        unseen.update(wanted.below(parent))
    fields, faults = _fields_of(column, parent)
    exact = {f"{parent}.{title}" for title, _ in fields}
    for title, values in fields:
        path = f"{parent}.{title}"
        name, inner = wanted.meant_by(path), wanted.parent_named(path)
        # In a struct, an exact name goes first. Objects may each spell it their own way.
        is_hidden = is_struct and name != path and name in exact
        if name is not None and name.startswith(f"{parent}.") and not is_hidden:
            yield name, values()
        elif inner is None:
            yield path, None
        if inner is not None:
            yield from _fields_below(inner, values(), wanted, unseen)
    if faults is not None:
        yield from ((name, faults) for name in wanted.below(parent))


def _fields_of(column: RawColumn, name: str) -> tuple[list[tuple[str, Callable[[], RawColumn]]], list[object] | None]:
    """Each field's title and a way to get its values. Also, if some parents are no objects, a column with those."""
    if not isinstance(column, list):
        kind = column.type
        if pa.types.is_struct(kind):
            return [(field.name, partial(pc.struct_field, column, [place])) for place, field in enumerate(kind)], None
        if pa.types.is_map(kind) and kind.key_type in (pa.string(), pa.large_string()):
            keys = pc.unique(pa.chunked_array([chunk.keys for chunk in column.chunks], kind.key_type))
            return [(key.as_py(), partial(pc.map_lookup, column, key, "last")) for key in keys], None
    objects: list[Any] = _objects(column)
    faults = None
    if not set(map(type, objects)) <= {dict, NoneType}:
        objects = [_as_object(value, name) for value in objects]
        if NoObject in set(map(type, objects)):
            faults = [value if isinstance(value, NoObject) else None for value in objects]
            objects = [None if isinstance(value, NoObject) else value for value in objects]

    def values_of(title: object) -> RawColumn:
        return [value.get(title) if value else None for value in objects]

    titles = dict.fromkeys(chain.from_iterable(filter(None, objects)))
    return [(str(title), partial(values_of, title)) for title in titles], faults  # type: ignore[return-value]


def _holds_no_object(column: RawColumn | None) -> bool:
    return isinstance(column, list) and set(map(type, column)) - {NoneType} == {NoObject}


def _merged(first: RawColumn, second: RawColumn) -> RawColumn:
    if not isinstance(first, list) and not isinstance(second, list) and first.equals(second):
        return first
    pairs = zip(_objects(first), _objects(second), strict=True)
    return [other if value is None else _either(value, other) for value, other in pairs]


def _objects(column: RawColumn) -> list[object]:
    if isinstance(column, list):
        return column
    return cells_of(column, list(range(len(column)))) if len(column) else []
