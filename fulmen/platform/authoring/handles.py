"""What `fm.events`, `fm.table`, `fm.request` and `fm.candidate` return.

Users' columns and fields are these objects' attributes. So their own state has mangled names, and their helpers are
plain functions.
"""

from collections.abc import Iterable, Mapping

from fulmen.errors import DefinitionError, suggestion
from fulmen.operators.leaves import CANDIDATE, FIELD
from fulmen.operators.node import make_node
from fulmen.operators.streams import LOOKUP
from fulmen.operators.types import DType
from fulmen.platform.authoring.declarations import Scope
from fulmen.platform.authoring.expression import Expression, as_operand, merge_sources
from fulmen.platform.authoring.mistakes import NotAValue, UnknownNameError
from fulmen.platform.authoring.streams import Stream, column_of
from fulmen.platform.source import Source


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
        return self.__rows.last(column_of(self.__rows._source, name))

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
        if not is_column and hasattr(Stream, str(name)):
            key = ", ".join(f"{column}=..." for column in source.keys[0])
            raise UnknownNameError(f"look {source.name} up before .{name}(), as in .lookup({key})")
        return column_of(source, name)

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


def source_of(handle: object) -> Source:
    """What `fm.events` or `fm.table` declared."""
    if not isinstance(handle, _Stored):
        raise DefinitionError(f"{handle!r:.60} is not a source. Use what fm.events or fm.table returned, or its name")
    source: Source = handle._Stored__source  # type: ignore[assignment]
    return source


def _look_up(source: Source, given: Mapping[str, object]) -> Stream:
    key = tuple(sorted(given))
    if key not in source.keys:
        declared = " or ".join(f"({', '.join(known)})" for known in source.keys)
        fix = ""
        if source.kind == "events" and set(key) <= set(source.columns):
            fix = " Add the key to its keys=." if key else " For every event, use .all()."
        raise DefinitionError(f"{source.name} is looked up by {declared}, not by ({', '.join(key)}).{fix}")
    return _stream(source, {column: _key_value(source, column, given[column]) for column in key})


def _stream(source: Source, key: Mapping[str, Expression]) -> Stream:
    optional = {"id": source.id, "available_at": source.available_at}
    node = make_node(
        LOOKUP,
        [value._node for value in key.values()],
        source=source.name,
        kind=source.kind,
        time=source.time,
        key=[*key],
        **{name: column for name, column in optional.items() if column is not None},
    )
    return Stream(node, source, merge_sources((source,), *(value._sources for value in key.values())))


def _key_value(source: Source, column: str, given: object) -> Expression:
    dtype = source.columns[column]
    value = as_operand(given, dtype)
    if dtype is DType.FLOAT and value._node.type is DType.INT:
        return value.cast(float)
    if value._node.type is not dtype:
        raise DefinitionError(
            f"{source.name}.{column} is {dtype}, and is looked up with {value._node.type}. "
            f"Declare both alike, or use .cast({dtype})"
        )
    return value
