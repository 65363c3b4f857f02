"""Reads Debezium's change events as rows of a source.

An event is an envelope with the row `before` and `after` the change, an `op`, and a `source` with the time of the
change in the database. It may stand in a wrapper with its schema, which says which numbers are times and which bytes
are decimals. Functions raise ValueError with the cause for which a message is set aside.
"""

from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, partial
from itertools import chain, repeat
from typing import Any

from fulmen.operators.types import DAY, TIME_MAX, DType, from_micros
from fulmen.planner.layout import TOMBSTONE
from fulmen.platform.ingest.nested import ABSENT, value_at
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.ingest.times import EACH_ALONE, ParseError
from fulmen.platform.ingest.values import convert, show
from fulmen.platform.source import Source

#: By field of a row, what gives its value as text.
LogicalTypes = Mapping[str, Callable[[Any], object]]

_NANOSECONDS = {
    "io.debezium.time.Date": DAY * 1000,
    "io.debezium.time.Timestamp": 10**6,
    "io.debezium.time.MicroTimestamp": 1000,
    "io.debezium.time.NanoTimestamp": 1,
    "org.apache.kafka.connect.data.Date": DAY * 1000,
    "org.apache.kafka.connect.data.Timestamp": 10**6,
}
_DECIMAL, _VARIABLE_DECIMAL = "org.apache.kafka.connect.data.Decimal", "io.debezium.data.VariableScaleDecimal"
_IMAGES = ("before", "after")
#: PostgreSQL leaves a large value out of an update that does not change it.
_UNAVAILABLE = "__debezium_unavailable_value"
#: What Debezium puts in its place in a text, an hstore's two forms, an array of texts, and an array of integers.
_TEXT_PLACEHOLDERS = (_UNAVAILABLE, f'{{"{_UNAVAILABLE}":"{_UNAVAILABLE}"}}')
_PLACEHOLDERS = (*_TEXT_PLACEHOLDERS, {_UNAVAILABLE: _UNAVAILABLE}, [_UNAVAILABLE], list(_UNAVAILABLE.encode()))
#: The timestamps that stand for PostgreSQL's `infinity` and `-infinity`, which are null as they are in a file.
_INFINITE_TIMES = (9223372036825200000, -9223372036832400000)
#: With no schema, a number up to this in a datetime column is a DATE. As a timestamp it would be in the first hour.
_MAX_DAYS = 3_000_000


def unwrapped(document: Any) -> object:
    """The envelope of a JSON message. If it comes with its schema, the logical types are applied."""
    if not (isinstance(document, dict) and document.keys() == {"schema", "payload"}):
        return document
    try:
        images = (part for part in (document["schema"] or {}).get("fields", ()) if part["field"] in _IMAGES)
        types = {
            field["field"]: reader
            for field in next((image["fields"] for image in images), ())
            if "name" in field and (reader := _reader(field["name"], field.get("parameters", {}).get("scale")))
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError("its schema is not one that Kafka Connect writes") from None
    return with_logical_types(document["payload"], types)


def avro_logical_types(schemas: Sequence[Any]) -> LogicalTypes:
    """Those that Avro itself does not know. The last schema is an envelope's, and refers to the others."""

    def members(field: dict[str, Any]) -> Iterator[Any]:
        return iter(field["type"] if isinstance(field["type"], list) else [field["type"]])

    parts = schemas[-1].get("fields", ()) if isinstance(schemas[-1], dict) else ()
    images = chain(*(members(part) for part in parts if part["name"] in _IMAGES), reversed(schemas[:-1]))
    fields = next((image["fields"] for image in images if isinstance(image, dict) and "fields" in image), ())
    return {
        field["name"]: reader
        for field in fields
        for member in members(field)
        if (reader := _reader(member.get("connect.name") if isinstance(member, dict) else member, None))
    }


def with_logical_types(envelope: Any, types: LogicalTypes) -> object:
    """A value that does not fit its type stays, and is a fault only if its column is declared."""
    for row in map(envelope.get, _IMAGES) if isinstance(envelope, dict) else ():
        if not isinstance(row, dict):
            continue
        for name in types.keys() & row.keys():
            if row[name] is not None:
                with suppress(ArithmeticError, KeyError, TypeError, ValueError):
                    row[name] = types[name](row[name])
    return envelope


@lru_cache(maxsize=256)
def _reader(name: str | None, scale: str | None) -> Callable[[Any], object] | None:
    if name in _NANOSECONDS:
        return partial(_count_as_time, _NANOSECONDS[name])
    if name == _DECIMAL and scale is not None:
        return partial(_decimal, int(scale))
    return (lambda value: _decimal(value["scale"], value["value"])) if name == _VARIABLE_DECIMAL else None


def _count_as_time(nanoseconds: int, count: object) -> object:
    return _time_text(count * nanoseconds // 1000) if type(count) is int else count


def _time_text(micros: int) -> str:
    return from_micros(micros).isoformat(timespec="microseconds")


def _decimal(scale: int, value: str | bytes) -> str:
    unscaled = int.from_bytes(b64decode(value, validate=True) if isinstance(value, str) else value, signed=True)
    number = Decimal(f"{unscaled}e{-scale}")
    return f"{number:f}" if abs(scale) < 1000 else str(number)


class ChangeReader:
    """Makes the row of a source that a change event stands for."""

    def __init__(self, source: Source) -> None:
        self._source = source
        columns = source.input_columns
        self._wanted = ColumnSelection(columns)
        self._declared = lru_cache(maxsize=1024)(self._wanted.meant_by)
        self._placeholders = lru_cache(maxsize=1024)(self._placeholders_in)
        self._identity = source.keys[-1] if source.kind == "table" else (source.id,)
        #: The column that orders the rows of one key or id, unless the time of ingest does.
        order = source.time if source.kind == "table" else source.updated_at
        self._order = order if order in columns else None
        self._nested = [name for name in columns if "." in name]
        self._times = [name for name, dtype in columns.items() if dtype is DType.DATETIME]

    def row(self, envelope: Any) -> dict[str, Any] | None:
        """None for a message that changes nothing, such as the tombstone that follows a delete."""
        if envelope is None:
            return None
        op = envelope.get("op") if isinstance(envelope, dict) else None
        if op == "m":
            return None
        self._check_can_hold(op)
        image = "before" if op == "d" else "after"
        if not isinstance(envelope.get(image), dict):
            raise ValueError(f'its op is "{op}", and it has no row in "{image}"')
        row = self._declared_columns(envelope[image])
        if op == "d":
            return self._delete(row, envelope)
        self.check_is_whole(envelope[image])
        if self._order is not None and row.get(self._order) is None:
            row.pop(self._order, None)
            if (changed_at := _changed_at(envelope)) is not None:
                row[self._order] = _time_text(changed_at)
        return {"op": op} | row if self._source.columns.get("op") is DType.STR else row

    def check_is_whole(self, row: dict[str, Any]) -> None:
        """Raises if a declared column has Debezium's placeholder, which stays in an event that was flattened."""
        for title, value in row.items():
            if value in self._placeholders(title):
                raise ValueError(f'Debezium left out the value of "{title}". Give the table REPLICA IDENTITY FULL')

    def are_whole(self, rows: Sequence[dict[str, Any]], titles: Iterable[str]) -> bool:
        """Whether all rows pass `check_is_whole`, with no Python for each. `titles` has those of all their fields."""
        for title in filter(self._placeholders, titles):
            values = list(map(dict.get, rows, repeat(title)))
            if any(map(values.__contains__, self._placeholders(title))):
                return False
        return True

    def _placeholders_in(self, title: str) -> tuple[object, ...]:
        """Those that would be taken for a value of this field."""
        if self._wanted.parent_named(title):
            return _PLACEHOLDERS
        if (name := self._declared(title)) is None:
            return ()
        dtype = self._wanted.types[name]
        return _TEXT_PLACEHOLDERS if dtype is DType.STR else _PLACEHOLDERS if dtype.is_pooled else ()

    def _check_can_hold(self, op: object) -> None:
        source = self._source
        if op == "t":
            raise ValueError(f"it truncates the table, which no row of {source.name} can say")
        if op not in ("c", "r", "u", "d"):
            raise ValueError(f'it is not a change event of Debezium\'s: its "op" is {show(op)}, not c, r, u or d')
        if source.kind == "events" and op == "u" and source.updated_at is None:
            raise ValueError(f"it is an update, which {source.name} cannot hold. Declare it with id and updated_at")
        if source.kind == "events" and op == "d" and source.deleted is None:
            raise ValueError(
                f"it is a delete, which {source.name} cannot hold. Declare it with id, updated_at and deleted"
            )

    def _declared_columns(self, image: dict[str, Any]) -> dict[str, Any]:
        # An exact name goes before one in another case. No message may set the log's own columns.
        row = {name: value for title, value in image.items() if (name := self._declared(title)) and name != TOMBSTONE}
        row |= {name: image[name] for name in row.keys() & image.keys()}
        row |= {name: value for name in self._nested if (value := value_at(image, name)) is not ABSENT}
        for name in self._times:
            if row.get(name) in _INFINITE_TIMES:
                row[name] = None
            elif type(days := row.get(name)) is int and days and abs(days) < _MAX_DAYS:
                with suppress(OverflowError):
                    row[name] = _time_text(days * DAY)
        return row

    def _delete(self, before: dict[str, Any], envelope: dict[str, Any]) -> dict[str, Any]:
        """The other columns of `before` are left out, since PostgreSQL fills them with made-up values."""
        source = self._source
        if lacking := [name for name in self._identity if before.get(str(name)) is None]:
            raise ValueError(
                f'it is a delete with no "{lacking[0]}" in "before". Make that the primary key, or give the table '
                "REPLICA IDENTITY FULL"
            )
        row = {name: before.get(name) for name in chain(map(str, self._identity), *source.keys)}
        marker, value = source.deleted or (TOMBSTONE, True)
        if self._order is not None and (moment := _changed_at(envelope)) is not None:
            if self._order in before:
                moment = _after_own_time(moment, before[self._order])
            row[self._order] = _time_text(moment)
        return row | {marker: value}


def _after_own_time(changed_at: int, value: object) -> int:
    """The time of a delete whose row has a time of its own. Of equal times, the later ingested counts."""
    with suppress(ParseError):
        if isinstance(own := convert(value, DType.DATETIME, EACH_ALONE), int) and own > 0:
            # It may come from a clock that is ahead.
            return max(changed_at, own)
    # PostgreSQL has not sent it, and it may lie anywhere in a millisecond that `ts_ms` has cut off.
    return changed_at if changed_at % 1000 else changed_at + 999


def _changed_at(envelope: dict[str, Any]) -> int | None:
    """When the database made the change, in microseconds. Some connectors give 0 for the rows of a snapshot."""
    for holder in (envelope.get("source"), envelope):
        for field, micros in (("ts_us", 1), ("ts_ms", 1000)):
            if isinstance(holder, dict) and type(count := holder.get(field)) is int and 0 < count * micros <= TIME_MAX:
                return count * micros
    return None
