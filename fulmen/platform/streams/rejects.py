"""The messages that were set aside. They are rows of the manifest, stored in the transaction that passes their offsets.

A user has them written to a file of JSON Lines, mends that, and loads it. Each line has its message's ID, and loading
deletes the message in the transaction that commits its row, so no line counts twice.
"""

import json
import re
import time
import uuid
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import sqlalchemy as sa

from fulmen.errors import ConflictError, InputError, StorageError
from fulmen.masking import masked
from fulmen.operators.types import DType
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.schema import stream_rejects
from fulmen.platform.ingest.nested import ABSENT, value_at
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.ingest.times import EACH_ALONE, ParseError
from fulmen.platform.ingest.values import convert
from fulmen.platform.runtime.fs import atomic_write
from fulmen.platform.runtime.sql import batches, execute_for_each
from fulmen.platform.source import Source
from fulmen.platform.streams.decoding import Decoder, Undecodable

_MAX_CAUSE_LENGTH = 1000
#: How many are read in one transaction. A message may be a megabyte, and SQLite's writers wait for readers.
_READ_AT_ONCE = 200
#: A document that is nested deeper is kept only as bytes, so that whoever reads it has stack enough.
_MAX_DEPTH = 100
_INTEGER = re.compile(rb"(?<!\d)\d{1,19}(?!\d)")

_rejects = stream_rejects.c


@dataclass(frozen=True)
class RejectedMessage:
    """A row of `stream_rejects`, which describes the fields."""

    source: str
    partition: int
    offset: int
    timestamp: int | None
    key: bytes | None
    value: bytes | None
    document: str | None
    cause: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    rejected_at: int = field(default_factory=lambda: time.time_ns() // 1000)


def stored_document(document: object) -> str | None:
    if isinstance(document, Undecodable) or next(islice(_levels(document), _MAX_DEPTH, None), None):
        return None
    try:
        return json.dumps(document, default=_as_text)
    except ValueError:
        return None


def _levels(document: object) -> Iterator[list[Any]]:
    """The objects and lists at each depth."""
    level = [document]
    while level := [part for part in level if isinstance(part, dict | list)]:
        yield level
        level = [inner for part in level for inner in (part.values() if isinstance(part, dict) else part)]


def _as_text(value: object) -> str:
    """For what Avro has and JSON lacks."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.isoformat() if isinstance(value, date) else str(value)


def stored_cause(cause: str) -> str:
    """As a sentence. It may quote the names of a message's fields, which a database or a terminal need not take."""
    text = masked(cause[:_MAX_CAUSE_LENGTH])
    text += "" if text.endswith((".", "?")) else "."
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def add_rejects(connection: sa.Connection, messages: Sequence[RejectedMessage]) -> None:
    execute_for_each(connection, stream_rejects.insert(), map(vars, messages))


def remove_rejects(connection: sa.Connection, ids: Sequence[str]) -> int:
    return sum(
        connection.execute(stream_rejects.delete().where(_rejects.id.in_(some))).rowcount for some in batches(ids)
    )


def take_rejects(connection: sa.Connection, ids: Sequence[str]) -> None:
    """Removes them all, or fails."""
    if remove_rejects(connection, ids) != len(ids):
        raise ConflictError("Some of these messages were loaded or erased meanwhile, so none was loaded. Try again.")


def summarise_rejects(connection: sa.Connection, source: str) -> tuple[int, str | None]:
    """How many are set aside, and where and why the last one was."""
    count = connection.execute(sa.select(sa.func.count()).where(_rejects.source == source)).scalar_one()
    newest = sa.select(_rejects.partition, _rejects.offset, _rejects.cause).where(_rejects.source == source)
    last = connection.execute(newest.order_by(_rejects.rejected_at.desc(), _rejects.offset.desc()).limit(1)).first()
    return count, None if last is None else f"partition {last.partition}, offset {last.offset}: {last.cause}"


def read_rejects(log: EventLog, source: str) -> Iterator[RejectedMessage]:
    """In the order in which they were read."""
    order = (_rejects.rejected_at, _rejects.partition, _rejects.offset)
    with log.manifest.transaction() as manifest:
        ids = iter(manifest.connection.scalars(sa.select(_rejects.id).filter_by(source=source).order_by(*order)).all())
    while some := list(islice(ids, _READ_AT_ONCE)):
        with log.manifest.transaction() as manifest:
            rows = manifest.connection.execute(sa.select(stream_rejects).where(_rejects.id.in_(some)).order_by(*order))
            messages = [RejectedMessage(**row._asdict()) for row in rows]
        yield from messages


def write_rejects(log: EventLog, source: str, path: Path) -> int:
    """Returns how many it wrote."""
    count = 0
    try:
        if path.exists():
            raise InputError(f"{path} exists, and may hold messages that were mended. Name another file.")
        with atomic_write(path) as file:
            for message in read_rejects(log, source):
                file.write(json.dumps(_line(message), ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
                count += 1
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from None
    return count


def _line(message: RejectedMessage) -> dict[str, object]:
    line: dict[str, object] = {name: getattr(message, name) for name in ("id", "partition", "offset", "cause")}
    if message.key is not None:
        line["key"] = message.key.decode(errors="backslashreplace")
    if message.document is not None:
        return line | {"value": _with_all_digits(json.loads(message.document), message.value or b"")}
    content = message.value or b""
    if (text := _text_of(content)) is None:
        return line | {"base64": b64encode(content).decode()}
    return line | {"text": text}


def _with_all_digits(document: object, content: bytes) -> object:
    """The decoder reads an integer of more than 64 bits as a float, and a user who mends it needs its digits."""
    with suppress(ValueError, RecursionError):
        if orjson.loads(content) == document:
            return json.loads(content)
    return document


def _text_of(content: bytes) -> str | None:
    try:
        return None if b"\0" in content else content.decode()
    except UnicodeDecodeError:
        return None


def read_mended(path: Path, decoder: Decoder) -> dict[str, tuple[int, Any]]:
    """By message ID, the number of its line in the file, and its document."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    mended: dict[str, tuple[int, Any]] = {}
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            id, document = _read_line(json.loads(line), decoder)
            if id in mended:
                raise ValueError(f"it has the id of line {mended[id][0]}")
        except (ValueError, RecursionError) as error:
            cause = f"it is not valid JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{path}, line {number}: {cause}. Nothing was loaded.") from None
        mended[id] = number, document
    return mended


def _read_line(line: object, decoder: Decoder) -> tuple[str, Any]:
    match line:
        case {"id": str(id), "value": document}:
            return id, document
        case {"id": str(id), "text": str(text)}:
            return id, decoder.decode([text.encode(errors="surrogatepass")])[0]
        case {"id": str(id), "base64": str(text)}:
            return id, decoder.decode([b64decode(text, validate=True)])[0]
    raise ValueError('it needs the "id" that `fulmen stream rejects` wrote, and a "value", "text" or "base64"')


def erase_rejects(log: EventLog, source: Source, entities: pa.Table, *event_ids: pa.Table) -> int:
    """Removes the messages that may be an entity's, and the versions of its events. Returns how many."""
    tests = [_matcher(source, entities, guesses=True), *(_matcher(source, ids, guesses=False) for ids in event_ids)]
    ids = [message.id for message in read_rejects(log, source.name) if any(test(message) for test in tests)]
    if not ids:
        return 0
    with log.manifest.transaction(write=True) as manifest:
        return remove_rejects(manifest.connection, ids)


def _matcher(source: Source, entities: pa.Table, *, guesses: bool) -> Callable[[RejectedMessage], bool]:
    """Tells whether a message has all the values of one of these rows, or with `guesses` whether it may have."""
    types = {name: source.input_columns[name] for name in entities.column_names}
    wanted = ColumnSelection(types)

    @cache
    def entities_by_value(column: str) -> dict[Any, set[int]]:
        places = defaultdict(set)
        for place, value in enumerate(entities[column].to_pylist()):
            places[convert(value, types[column])].add(place)
        return places

    def may_name_one(message: RejectedMessage) -> bool:
        given = defaultdict(list)
        # At any depth, so that both rows of a change event count.
        for part in chain.from_iterable(_levels(json.loads(message.document or "null"))):
            for title, value in _fields_of(part, types):
                given[wanted.meant_by(title)].append(value)
        named = []
        for column, dtype in types.items():
            places = entities_by_value(column)
            held = _values_read(given[column], dtype) or (_values_guessed(message, dtype, places) if guesses else ())
            named.append({place for value in held for place in places.get(value, ())})
        return bool(set.intersection(*named))

    return may_name_one


def _fields_of(part: object, columns: Iterable[str]) -> Iterator[tuple[str, object]]:
    if isinstance(part, dict):
        yield from part.items()
        yield from ((name, value) for name in columns if "." in name and (value := value_at(part, name)) is not ABSENT)


def _values_read(given: Sequence[object], dtype: DType) -> list[Any]:
    """None of them if any cannot be read."""
    try:
        return [convert(value, dtype, EACH_ALONE) for value in given if value is not None]
    except ParseError:
        return []


def _values_guessed(message: RejectedMessage, dtype: DType, sought: Iterable[Any]) -> Iterable[Any]:
    """It searches the bytes, and errs towards erasing."""
    content = b" ".join([message.key or b"", message.value or b"", (message.document or "").encode()])
    if dtype is DType.STR:
        return [text for text in sought if text.encode() in content or json.dumps(text)[1:-1].encode() in content]
    is_binary = message.document is None and _text_of(message.value or b"") is None
    if dtype is DType.INT and not is_binary:
        return [sign * int(digits) for digits in _INTEGER.findall(content) for sign in (1, -1)]
    return sought
