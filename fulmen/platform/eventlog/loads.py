"""What the log remembers of batches and of the files, tables and snapshots that they brought.

A load lists the sequence numbers of its input's rows. Some of those may have been stored by an earlier batch, as when a
file has grown or a snapshot repeats a row. The load reserves a number for each such row, the one that it would have
stored it under, and the row moves there if the earlier batch is undone. No load keeps a value or a hash of any row.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from numpy.typing import NDArray

from fulmen.operators.types import DType, from_micros
from fulmen.planner.arrow import arrow_type
from fulmen.platform.eventlog import schema
from fulmen.platform.eventlog.manifest import ManifestTransaction
from fulmen.platform.eventlog.spans import Numbers, Renumbering, Spans
from fulmen.platform.runtime.sql import execute_for_each, rows_among
from fulmen.platform.source import INGESTED, Source

_loads, _batches, _receipts = schema.loads.c, schema.batches.c, schema.receipts.c
_MOMENT = arrow_type(DType.DATETIME)
_ERASED = "(erased)"
_RECENT_LOADS = 1000
_LOADS_AT_ONCE = 16


class Reading(TypedDict):
    """How an input was read."""

    #: The columns that were declared, and those of them that it lacked.
    columns: list[str]
    absent: list[str]
    #: A digest of the reading options.
    options: str
    #: Whether the call named an `as_of`. Otherwise the load may have that of the one which it replaced.
    has_as_of: NotRequired[bool]
    #: Of a snapshot, the numbers reserved for earlier deletes of the keys that it lacked, as `Spans.to_bytes` in hex.
    still_missing: NotRequired[str]
    #: Likewise for the rows that it left out although it gave them another time, and the source's time column then.
    misdated: NotRequired[str]
    time: NotRequired[str | None]


class Replaced(TypedDict):
    """What an undo needs to bring back the rows that a batch removed. Each set of rows is `Spans.to_bytes` in hex."""

    rows: str
    #: By the ID of each load that the batch changed, those of them that it had.
    by_load: dict[str, str]
    #: The source's time column then.
    time: str | None


@dataclass(frozen=True, eq=False)
class Load:
    """One input of a batch."""

    #: The batch's number. A load that changed nothing goes with the last batch that has its rows, or with 0.
    batch: int
    ingested_at: int
    reading: Reading
    #: The input's rows in the log, with its repeats. Some may have been erased or purged since.
    rows: Spans
    #: What `batches` calls it.
    name: str | None = None
    #: Hashes of its path, of the folder that it was found in, and of its content.
    place: bytes | None = None
    folder: bytes | None = None
    digest: bytes | None = None
    #: The length of a text file's content, and a hash of its start, by which a file that begins with it finds it.
    size: int | None = None
    head: bytes | None = None
    #: The snapshot of a Delta or Iceberg table that was read.
    version: str | None = None
    as_of: int | None = None
    #: For a snapshot, the time from which its deletes hold.
    snapshot_at: int | None = None
    #: For each row that the log had already, the sequence number that is reserved for it, as `Renumbering.to_bytes`.
    reserved: bytes = Renumbering().to_bytes()
    #: What its batch took the place of. Only the batch's first load has it.
    replaced: Replaced | None = None
    #: The batch that read its input's next content.
    followed_by: int | None = None
    #: False once it has been undone or replaced. It is then only remembered.
    counts: bool = True
    id: int = 0

    def reservations(self) -> Renumbering:
        return Renumbering.from_bytes(self.reserved)


def uses_ingest_time(source: Source) -> bool:
    """Whether a row's time of ingest decides when it is seen."""
    return source.time is None or INGESTED in source.columns


class LoadTable:
    """The loads of one source."""

    def __init__(self, manifest: ManifestTransaction, source: str) -> None:
        self._connection, self._source = manifest.connection, source
        self._all = sa.select(schema.loads).where(_loads.source == source)

    def seen(self, column: str, values: Iterable[object]) -> set[Any]:
        """Those of the values that any load has had, whether or not it counts."""
        query = self._all.with_only_columns(_loads[column]).distinct()
        return {row[0] for row in rows_among(self._connection, query, _loads[column], set(values) - {None})}

    def latest(self, column: str, values: Iterable[object]) -> dict[Any, Load]:
        """For each of the values, the last load with it that counts."""
        query = self._all.with_only_columns(sa.func.max(_loads.id)).where(_loads.counts).group_by(_loads[column])
        ids = [row[0] for row in rows_among(self._connection, query, _loads[column], set(values) - {None})]
        return {getattr(load, column): load for load in self.among("id", ids)}

    def among(self, column: str, values: Iterable[object], *conditions: sa.ColumnElement[bool]) -> list[Load]:
        """Those that count and have one of the values, oldest first."""
        query = self._all.where(_loads.counts, *conditions)
        rows = rows_among(self._connection, query, _loads[column], set(values) - {None})
        return sorted(map(_from_row, rows), key=lambda load: load.id)

    def of_batch(self, number: int) -> list[Load]:
        """Whether or not they count."""
        return list(map(_from_row, self._connection.execute(self._all.where(_loads.batch == number))))

    def with_ids(self, ids: Iterable[int]) -> list[Load]:
        """Whether or not they count, oldest first."""
        rows = rows_among(self._connection, self._all, _loads.id, set(ids))
        return sorted(map(_from_row, rows), key=lambda load: load.id)

    def with_heads(self, heads: Iterable[bytes]) -> list[Load]:
        """Of a file that has grown again and again, only the recent loads are given."""
        last = self._connection.scalar(self._all.with_only_columns(sa.func.max(_loads.id))) or 0
        return self.among("head", heads, sa.or_(_loads.followed_by.is_(None), _loads.id > last - _RECENT_LOADS))

    def unfollowed_in(self, folders: Iterable[bytes | None]) -> list[Load]:
        return self.among("folder", folders, _loads.followed_by.is_(None))

    def counting(self) -> Iterator[Load]:
        """All that count, oldest first. They are read a few at a time, since a snapshot's may be large."""
        query = self._all.with_only_columns(_loads.id).where(_loads.counts).order_by(_loads.id)
        ids = self._connection.scalars(query).all()
        for start in range(0, len(ids), _LOADS_AT_ONCE):
            yield from self.among("id", ids[start : start + _LOADS_AT_ONCE])

    def replacements(self) -> list[tuple[int, Replaced]]:
        """Each batch that took the place of rows, even if it has been undone or replaced itself, oldest first."""
        query = self._all.with_only_columns(_loads.batch, _loads.replaced).order_by(_loads.id)
        return [(batch, replaced) for batch, replaced in self._connection.execute(query) if replaced]

    def last_snapshot(self) -> tuple[int, int] | None:
        """Its batch and its time."""
        query = self._all.with_only_columns(_loads.batch, _loads.snapshot_at)
        query = query.where(_loads.counts, _loads.snapshot_at.is_not(None)).order_by(_loads.id.desc()).limit(1)
        row = self._connection.execute(query).first()
        return None if row is None else (row.batch, row.snapshot_at)

    def state(self) -> tuple[Any, ...]:
        """It changes when a load is added or undone."""
        query = self._all.with_only_columns(sa.func.count(), sa.func.max(_loads.id)).where(_loads.counts)
        return tuple(self._connection.execute(query).one())

    def add(self, loads: Iterable[Load]) -> None:
        rows = (_to_row({name: value for name, value in vars(load).items() if name != "id"}) for load in loads)
        execute_for_each(self._connection, schema.loads.insert(), (row | {"source": self._source} for row in rows))

    def change(self, load: Load, **values: Any) -> None:
        self._connection.execute(schema.loads.update().where(_loads.id == load.id), _to_row(values))


def _from_row(row: sa.Row[Any]) -> Load:
    values = row._asdict()
    values["rows"] = Spans.from_bytes(values["rows"])
    del values["source"]
    return Load(**values)


def _to_row(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value.to_bytes() if isinstance(value, Spans) else value for name, value in values.items()}


def _is_unrecorded_file(source: str) -> sa.ColumnElement[bool]:
    # Every idempotency key has a digest.
    return sa.and_(_receipts.source == source, _receipts.digest.is_(None), _receipts.batch.is_(None))


def unrecorded_files(manifest: ManifestTransaction, source: str) -> dict[bytes, int]:
    """The files that were loaded in format 1, which kept only a hash of their content and a count of their rows."""
    query = sa.select(_receipts.receipt, _receipts.rows).where(_is_unrecorded_file(source))
    return {row.receipt: row.rows for row in manifest.connection.execute(query)}


def batch_spans(manifest: ManifestTransaction, source: str, first: int, last: int) -> list[Spans]:
    """The rows of each batch that has any between two sequence numbers."""
    query = sa.select(_batches.last_sequence + 1, _batches.rows).where(_batches.source == source, _batches.rows > 0)
    query = query.where(_batches.last_sequence >= first, _batches.last_sequence - _batches.rows < last)
    return [Spans([stop - rows, stop]) for stop, rows in manifest.connection.execute(query)]


def rows_of(batch: sa.Row[Any]) -> Spans:
    """A batch's sequence numbers, with those of its repeats and those that it reserved."""
    return Spans([batch.last_sequence - batch.rows - batch.left_out + 1, batch.last_sequence + 1])


def start_of(batch: sa.Row[Any]) -> int:
    """A batch's first sequence number. One with no rows has one too."""
    return int(batch.last_sequence - max(1, batch.rows + batch.left_out) + 1)


def live_batches(manifest: ManifestTransaction, source: str, numbers: Iterable[int]) -> dict[int, sa.Row[Any]]:
    """Those of some batches that are remembered and have not been undone."""
    query = sa.select(schema.batches).where(_batches.source == source, _batches.undone_at.is_(None))
    return {row.number: row for row in rows_among(manifest.connection, query, _batches.number, set(numbers))}


def list_batches(manifest: ManifestTransaction, source: str, after: int = 0) -> list[dict[str, Any]]:
    """The batches that are remembered, oldest first, from the one whose number follows `after`."""
    names: dict[int, list[str]] = {}
    named = sa.select(_loads.batch, _loads.name).where(_loads.source == source, _loads.name.is_not(None))
    for number, name in manifest.connection.execute(named.where(_loads.batch > after).order_by(_loads.id)):
        names.setdefault(number, []).append(name)
    query = sa.select(schema.batches).where(_batches.source == source, _batches.number > after)
    return [
        {
            "batch": row.number,
            "at": from_micros(row.committed_at),
            "rows": row.rows,
            "files": names.get(row.number, []),
            "undone": row.undone_at is not None,
        }
        for row in manifest.connection.execute(query.order_by(_batches.last_sequence))
    ]


def redact_names(manifest: ManifestTransaction, source: str, entities: pa.Table) -> None:
    """Strikes erased values out of the names of loads, as out of user=7/part-0.csv.

    A number or a short word is struck out only as the value of a folder: the 7 in day-7.csv is not the entity's.
    """
    values = {str(value) for column in entities.columns for value in column.to_pylist()}
    texts = [value for value in values if len(value) > 3 and not (value.isdigit() and len(value) < 5)]
    named = sa.select(_loads.id, _loads.name).where(_loads.source == source, _loads.name.is_not(None))
    folder_value = re.compile(r"([^/\\=]+)=([^/\\]+)(?=[/\\])")
    in_text = re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "$^")
    for load, name in manifest.connection.execute(named).all():
        redacted = folder_value.sub(
            lambda found: f"{found[1]}={_ERASED}" if unquote(found[2]) in values else found[0], name
        )
        if (redacted := in_text.sub(_ERASED, redacted)) != name:
            manifest.connection.execute(schema.loads.update().where(_loads.id == load), {"name": redacted})


def with_time(rows: pa.Table, name: str, where: NDArray[np.bool_], moment: int | Numbers | None) -> pa.Table:
    """The rows with a time in a column where a mask is true. If they lack the column, it is null in the others.

    `moment` is one for all rows, or has one for each.
    """
    if not where.any():
        return rows
    if name not in rows.column_names:
        rows = rows.append_column(name, pa.nulls(len(rows), _MOMENT))
    moments = pa.array(moment, _MOMENT) if isinstance(moment, np.ndarray) else pa.scalar(moment, _MOMENT)
    return rows.set_column(rows.column_names.index(name), name, pc.if_else(where, moments, rows[name]))
