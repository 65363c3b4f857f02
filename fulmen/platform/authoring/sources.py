"""Declares what features read: events, tables and the request."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal

from fulmen.errors import DefinitionError, suggestion
from fulmen.operators.types import DType, Kind
from fulmen.platform.authoring.constants import read_duration, read_type
from fulmen.platform.authoring.declarations import FieldsDeclared, Scope, SourceDeclared, announce, call_site
from fulmen.platform.authoring.handles import Events, Fields, Table
from fulmen.platform.source import INGESTED, Source

Key = str | Iterable[str]

_SOURCE_NAME = re.compile(r"\w[\w.\-]{0,127}")


def _read_types(columns: object, owner: str) -> dict[str, DType]:
    if not isinstance(columns, Mapping):
        raise DefinitionError(f'{owner} takes names and types, as in {{"user_id": int}}, not {columns!r}')
    for name in columns:
        _check_column_name(name, owner)
    return {name: read_type(dtype, f'the type of "{name}" in {owner}') for name, dtype in columns.items()}


def _check_column_name(name: object, owner: str) -> None:
    if not isinstance(name, str) or not name or name.startswith("__") or not name.isprintable():
        raise DefinitionError(f'{owner} cannot have the name {name!r}: a name is text that does not start with "__"')


def _read_key(key: Any, columns: Mapping[str, DType], owner: str) -> tuple[str, ...]:
    names = list(key) if isinstance(key, tuple | list) else [key]
    for name in names:
        if not isinstance(name, str) or name not in columns:
            raise DefinitionError(
                f"a key of {owner} is made of its columns other than the time, and {name!r} is not one."
                f"{suggestion(str(name), columns)}"
            )
        if columns[name].kind is Kind.VECTOR:
            raise DefinitionError(f'"{name}" is a vector, so it cannot be part of a key of {owner}')
    if not names or len(set(names)) < len(names):
        raise DefinitionError(f"a key of {owner} names one or more columns, each once, not {key!r}")
    return tuple(sorted(names))


def _describe(
    name: object, kind: Literal["events", "table"], columns: object, time: str | None, keys: Iterable[Key]
) -> Source:
    if not isinstance(name, str) or not _SOURCE_NAME.fullmatch(name):
        raise DefinitionError(f'a source is named with up to 128 letters, digits, "_", "." and "-", not {name!r}')
    types = _read_types(columns, name)
    if time is not None or kind == "events":
        _check_column_name(time, f"the time column of {name}")
        if types.pop(str(time), DType.DATETIME) is not DType.DATETIME:
            raise DefinitionError(f'"{time}" is the time of {name}, so its type is datetime. It need not be listed')
    read_keys = sorted({_read_key(key, types, name) for key in keys})
    if not read_keys:
        raise DefinitionError(f'{name} needs something to be looked up by, as in keys=["user_id"]')
    return Source(name, kind, types, time, tuple(read_keys))


def _with_id(source: Source, id: object) -> Source:
    if id is None:
        return source
    if not isinstance(id, str) or source.columns.get(id) not in (DType.INT, DType.STR):
        fitting = [name for name, dtype in source.columns.items() if dtype in (DType.INT, DType.STR)]
        raise DefinitionError(
            f"the id of {source.name} is one of its int or str columns, and {id!r} is not."
            f"{suggestion(str(id), fitting)}"
        )
    return replace(source, id=id)


def _with_availability(source: Source, column: object) -> Source:
    if column is None or column == source.time:
        return source
    if column != INGESTED:
        _check_column_name(column, f"the available_at column of {source.name}")
    if source.columns.get(str(column), DType.DATETIME) is not DType.DATETIME:
        raise DefinitionError(
            f'"{column}" says when a row of {source.name} became available, so its type is datetime. '
            "It need not be listed"
        )
    return replace(source, columns=source.columns | {str(column): DType.DATETIME}, available_at=str(column))


def _with_path(source: Source, path: object) -> Source:
    if path is None:
        return source
    if not isinstance(path, str | os.PathLike) or not str(path):
        raise DefinitionError(f"the path of {source.name} names a Parquet file, a folder or a URL, not {path!r}")
    if source.available_at == INGESTED:
        raise DefinitionError(
            f"{source.name} is read in place from its path, where no row has a time of ingest. "
            "Give available_at the name of a column"
        )
    return replace(source, path=str(path))


def _declare(source: Source) -> Source:
    announce(SourceDeclared(*call_site(), source))
    return source


def events(
    name: str,
    columns: Mapping[str, type | DType],
    time: str,
    keys: str | Iterable[Key],
    *,
    id: str | None = None,
    available_at: str | None = None,
    retention: str | timedelta | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Events:
    """Things that happened, each at its `time`. Each of `keys` is a column, or a tuple of columns, to look up by.

    Of the rows with one `id`, the first counts. A request sees a row only once its `available_at` (a column, or
    `fm.INGESTED`) has passed too. No window is longer than `retention`, and older rows may be purged. With `path`,
    backfill reads that Parquet in place.
    """
    listed = keys if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    source = _with_availability(_with_id(_describe(name, "events", columns, time, listed), id), available_at)
    if retention is not None:
        source = replace(source, retention=read_duration(retention, "the retention"))
    return Events(_declare(_with_path(source, path)))


def table(
    name: str,
    columns: Mapping[str, type | DType],
    key: Key,
    time: str | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
) -> Table:
    """One current row for each key. With `time` its history is kept; without, the row ingested last always holds."""
    return Table(_declare(_with_path(_describe(name, "table", columns, time, [key]), path)))


def _declare_fields(fields: object, scope: Scope) -> Fields:
    types = _read_types(fields, f"the {scope}")
    announce(FieldsDeclared(*call_site(), types, scope))
    return Fields(types, scope)


def request(fields: Mapping[str, type | DType]) -> Fields:
    """What the caller sends: one value of each field for a request, or for a row of a backfill."""
    return _declare_fields(fields, "request")


def candidate(fields: Mapping[str, type | DType]) -> Fields:
    """What the caller sends for each of the things to rank. A feature that reads one has a value for each."""
    return _declare_fields(fields, "candidate")
