"""Declares what features read: `fm.events`, `fm.table`, `fm.request` and `fm.candidate`.

Users' columns and fields are attributes of the objects that these return. To stay out of their way, the objects keep
their own state under mangled names, and their helpers are plain functions.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NoReturn

from fulmen.errors import DefinitionError, suggestion
from fulmen.operators.node import CANDIDATE, FIELD, make_node
from fulmen.operators.streams import LOOKUP
from fulmen.operators.types import DType, Kind
from fulmen.platform.authoring.constants import read_constant, read_duration, read_type
from fulmen.platform.authoring.declarations import FieldsDeclared, Scope, SourceDeclared, announce, call_site
from fulmen.platform.authoring.diagnostics import NotAValue, UnknownNameError, no_such_method
from fulmen.platform.authoring.expression import Expression, as_operand, merge_sources
from fulmen.platform.authoring.streams import Stream, column_of
from fulmen.platform.source import INGESTED, Source

Key = str | Iterable[str]
Deleted = str | tuple[str, bool | int | str]

_MARKER_TYPES = DType.BOOL, DType.INT, DType.STR
_SOURCE_NAME = re.compile(r"\w[\w.\-]{0,127}")


class _Named(NotAValue):
    """Gives its expressions as `x.name` and `x["name"]`."""

    __slots__ = ()

    def __getitem__(self, name: str) -> Expression:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Expression:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]

    __iter__ = None


class Fields(_Named):
    """The fields of the request, or of a candidate."""

    __slots__ = ("__fields", "__scope")
    _advice = "Take one of its fields, as in request.user_id"

    def __init__(self, fields: Mapping[str, DType], scope: Scope) -> None:
        self.__fields, self.__scope = fields, scope

    def __getitem__(self, name: str) -> Expression:
        if name not in self.__fields:
            raise UnknownNameError(f'{self!r} has no field "{name}".{suggestion(str(name), self.__fields)}')
        op = CANDIDATE if self.__scope == "candidate" else FIELD
        return Expression(make_node(op, (), self.__fields[name], name=name))

    def __dir__(self) -> Iterable[str]:
        return self.__fields

    def __repr__(self) -> str:
        return f"the {self.__scope}"


class Row(_Named):
    """A table's latest row before the request's time. Every column is null if there is none."""

    __slots__ = ("__rows",)
    _advice = "Take one of its columns, as in .lookup(...).column"

    def __init__(self, rows: Stream) -> None:
        self.__rows = rows

    def __getitem__(self, name: str) -> Expression:
        source = self.__rows._source
        if name == "as_of" and name not in source.input_columns:
            raise UnknownNameError(f"as_of() comes before the lookup, as in {source.name}.as_of(...).lookup(...)")
        if name not in source.input_columns and hasattr(Stream, str(name)):
            raise UnknownNameError(
                f"{source.name} is a table, so a lookup gives one row and has no .{name}(). Take one of its columns. "
                f"Whether there is a row is ~row.{source.keys[0][0]}.is_null()"
            )
        return self.__rows.last(column_of(source, name))

    def __dir__(self) -> Iterable[str]:
        return self.__rows._source.input_columns

    def __repr__(self) -> str:
        return f"a row of {self.__rows._source.name}"


class _Stored(_Named):
    __slots__ = ("__source",)
    _advice = "Look it up first, as in .lookup(key=request.key)"

    def __init__(self, source: Source) -> None:
        self.__source = source

    def __getitem__(self, name: str) -> Expression:
        source = self.__source
        is_column = name in source.columns or name == source.time
        if not is_column and name == "all" and source.kind == "table":
            raise UnknownNameError(
                f"{source.name} is a table, which is read one key at a time. "
                "To aggregate all its rows, declare them with fm.events"
            )
        if not is_column and name in ("join", "join_asof", "merge"):
            raise no_such_method(source.name, Stream, name)
        if not is_column and (hasattr(Stream, str(name)) or name in ("filter", "group_by", "groupby")):
            key = ", ".join(f"{column}=..." for column in source.keys[0])
            raise UnknownNameError(f"look {source.name} up before .{name}(), as in .lookup({key})")
        return column_of(source, name)

    @property
    def as_of(self) -> Any:
        """`as_of(x).lookup(...)` sees the rows before the earlier of the datetime `x` and the request's time.

        Windows under it count back from there. It sees none if `x` is null. A column named `as_of` hides this method.
        """
        source = self.__source
        return column_of(source, "as_of") if "as_of" in source.input_columns else partial(SourceAsOf, source)

    def __dir__(self) -> Iterable[str]:
        return {*self.__source.input_columns, *(name for name in dir(type(self)) if not name.startswith("_"))}

    def __repr__(self) -> str:
        return f"the source {self.__source.name}"


class Events(_Stored):
    """A source of things that happened. Its attributes are its columns."""

    __slots__ = ()

    def lookup(self, /, **key: object) -> Stream:
        """The events of one key. An unknown or null key has none."""
        return _look_up(source_of(self), key)

    def all(self) -> Stream:
        """Every event, whatever its keys and even if they are null: for a global prior."""
        return _stream(source_of(self), {})


class Table(_Stored):
    """A source with one current row for each key."""

    __slots__ = ()

    def lookup(self, /, **key: object) -> Row:
        """The key's latest row before the request's time."""
        return Row(_look_up(source_of(self), key))


class SourceAsOf(NotAValue):
    """A source as it was at some time."""

    __slots__ = ("_source", "_time")
    _advice = "Look it up first, as in .lookup(key=request.key)"

    def __init__(self, source: Source, time: object, /) -> None:
        try:
            self._source, self._time = source, as_operand(time, DType.DATETIME)
        except DefinitionError as error:
            raise DefinitionError(f"as_of() takes a datetime, such as clicks.ts or request.then: {error}") from None
        if (dtype := self._time._node.type) is not DType.DATETIME:
            raise DefinitionError(f"as_of() takes a datetime, such as clicks.ts or request.then, not {dtype}")

    def lookup(self, /, **key: object) -> Any:
        """As the source's own `lookup`."""
        rows = _look_up(self._source, key, self._time)
        return Row(rows) if self._source.kind == "table" else rows

    def all(self) -> Stream:
        if self._source.kind == "table":
            raise DefinitionError(f"{self._source.name} is a table, which is read one key at a time: use .lookup(...)")
        return _stream(self._source, {}, self._time)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        key = ", ".join(f"{column}=..." for column in self._source.keys[0])
        raise UnknownNameError(f"look {self._source.name} up before .{name}, as in .as_of(...).lookup({key})")

    def __repr__(self) -> str:
        return f"the source {self._source.name} as of a time"


def source_of(handle: object) -> Source:
    """What `fm.events` or `fm.table` declared."""
    if not isinstance(handle, _Stored):
        raise DefinitionError(f"{handle!r:.60} is not a source. Use what fm.events or fm.table returned, or its name")
    source: Source = handle._Stored__source  # type: ignore[assignment]
    return source


def _look_up(source: Source, given: Mapping[str, object], as_of: Expression | None = None) -> Stream:
    key = tuple(sorted(given))
    if key not in source.keys:
        declared = " or ".join(f"({', '.join(known)})" for known in source.keys)
        fix = ""
        if source.kind == "events" and set(key) <= set(source.columns):
            fix = " Add the key to its keys=." if key else " For every event, use .all()."
        raise DefinitionError(f"{source.name} is looked up by {declared}, not by ({', '.join(key)}).{fix}")
    return _stream(source, {column: _key_value(source, column, given[column]) for column in key}, as_of)


def _stream(source: Source, key: Mapping[str, Expression], as_of: Expression | None = None) -> Stream:
    values = [*key.values(), *([] if as_of is None else [as_of])]
    optional = {
        "as_of": None if as_of is None else True,
        "id": source.id,
        "available_at": source.available_at,
        "updated_at": source.updated_at,
        "deleted": source.deleted and [*source.deleted],
    }
    node = make_node(
        LOOKUP,
        [value._node for value in values],
        source=source.name,
        kind=source.kind,
        time=source.time,
        key=[*key],
        **{name: column for name, column in optional.items() if column is not None},
    )
    return Stream(node, source, merge_sources((source,), *(value._sources for value in values)))


def _key_value(source: Source, column: str, given: object) -> Expression:
    dtype = source.columns[column]
    value = as_operand(given, dtype)
    if dtype is DType.FLOAT and value._node.type is DType.INT:
        return value.cast(float)
    if value._node.type.kind is Kind.LIST:
        raise DefinitionError(
            f"{source.name}.{column} is looked up with a list, which cannot be a key. Take one item with .get(), "
            "or keep the events whose column is in the list with .where(column.is_in(items))"
        )
    if value._node.type is not dtype:
        raise DefinitionError(
            f"{source.name}.{column} is {dtype}, and is looked up with {value._node.type}. "
            f"Declare both alike, or use .cast({dtype})"
        )
    return value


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
        if columns[name].kind is not Kind.PLAIN:
            raise DefinitionError(f'"{name}" is a {columns[name].kind.value}, so it cannot be part of a key of {owner}')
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


def _with_datetime(source: Source, column: object, option: str, moment: str) -> Source:
    """Adds the column that an option names, which need not be listed."""
    if column != INGESTED:
        _check_column_name(column, f"the {option} column of {source.name}")
    if source.columns.get(str(column), DType.DATETIME) is not DType.DATETIME:
        raise DefinitionError(
            f'"{column}" says when a row of {source.name} {moment}, so its type is datetime. It need not be listed'
        )
    return source if column == source.time else replace(source, columns=source.columns | {str(column): DType.DATETIME})


def _with_availability(source: Source, column: object) -> Source:
    if column is None or column == source.time:
        return source
    return replace(_with_datetime(source, column, "available_at", "became available"), available_at=str(column))


def _with_versions(source: Source, column: object) -> Source:
    if column is None:
        return source
    if source.id is None:
        raise DefinitionError(
            f"updated_at orders the versions of one event, so {source.name} needs an id that says which event a row "
            'is a version of, as in id="payment_id"'
        )
    return replace(_with_datetime(source, column, "updated_at", "was updated"), updated_at=str(column))


def _with_deletes(source: Source, given: object) -> Source:
    if given is None:
        return source
    if source.kind == "events" and source.updated_at is None:
        raise DefinitionError(
            f"a delete is a version of an event, so with deleted, {source.name} needs id and updated_at too, as in "
            'id="payment_id", updated_at=fm.INGESTED'
        )
    pair = (given, True) if isinstance(given, str) else given
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
        raise DefinitionError(
            f'deleted of {source.name} is a bool column, as in "gone", or a column and a value, as in ("op", "d"), '
            f"not {given!r:.60}"
        )
    column, value = pair
    identity = source.keys[0] if source.kind == "table" else (source.id,)
    fitting = [name for name, dtype in source.columns.items() if dtype in _MARKER_TYPES and name not in identity]
    if column not in fitting:
        raise DefinitionError(
            f"deleted of {source.name} names one of its bool, int or str columns other than its "
            f'{"key" if source.kind == "table" else "id"}, and "{column}" is not one.{suggestion(column, fitting)}'
        )
    dtype = source.columns[column]
    value, value_type = read_constant(value)
    if value_type is not dtype or not isinstance(value, int | str):
        raise DefinitionError(
            f'"{column}" of {source.name} is {dtype}, so give the {dtype} in it that marks a delete, as in '
            f'deleted=("{column}", ...), not {given!r:.60}'
        )
    return replace(source, deleted=(column, value))


def _with_online_retention(source: Source, duration: str | timedelta | None) -> Source:
    if duration is None:
        return source
    return replace(source, online_retention=read_duration(duration, "the online_retention"))


def _with_path(source: Source, path: object) -> Source:
    if path is None:
        return source
    if not isinstance(path, str | os.PathLike) or not str(path):
        raise DefinitionError(f"the path of {source.name} names a Parquet file, a folder or a URL, not {path!r}")
    if INGESTED in source.columns:
        raise DefinitionError(
            f"{source.name} is read in place from its path, where no row has a time of ingest. "
            f"Give {'available_at' if source.available_at == INGESTED else 'updated_at'} the name of a column"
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
    updated_at: str | None = None,
    deleted: Deleted | None = None,
    retention: str | timedelta | None = None,
    online_retention: str | timedelta | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Events:
    """Things that happened, each at its `time`. Each of `keys` is a column, or a tuple of columns, to look up by.

    Of the rows with one `id`, the first counts. With `updated_at` (a column, or `fm.INGESTED`) they are versions of one
    event, and a request sees the latest before its time, unless `deleted` (a bool column, or a column and a value)
    marks that as a delete. A request sees a row only once its `available_at` (a column, or `fm.INGESTED`) has passed.

    No window is longer than `retention`, and older rows may be purged. `online_retention` bounds the online store
    alone. With `path`, backfill reads that Parquet in place.
    """
    listed = keys if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    source = _with_availability(_with_id(_describe(name, "events", columns, time, listed), id), available_at)
    source = _with_online_retention(_with_deletes(_with_versions(source, updated_at), deleted), online_retention)
    if retention is not None:
        source = replace(source, retention=read_duration(retention, "the retention"))
    return Events(_declare(_with_path(source, path)))


def table(
    name: str,
    columns: Mapping[str, type | DType],
    key: Key,
    time: str | None = None,
    *,
    deleted: Deleted | None = None,
    online_retention: str | timedelta | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Table:
    """One current row for each key, which holds from its `time`.

    With no `time`, a key's first row holds from the beginning of time, and a later one from its ingest. A row that
    `deleted` marks (a bool column, or a column and a value) leaves its key with no row. The online store answers
    requests as far back as `online_retention`. With `path`, backfill reads that Parquet in place.
    """
    source = _with_deletes(_describe(name, "table", columns, time, [key]), deleted)
    return Table(_declare(_with_path(_with_online_retention(source, online_retention), path)))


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
