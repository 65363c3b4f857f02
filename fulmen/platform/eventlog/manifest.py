"""The manifest's transactions. A Parquet file is part of the log only while it is listed here."""

import hashlib
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MAX, DType
from fulmen.platform.eventlog import schema
from fulmen.platform.eventlog.database import Database
from fulmen.platform.eventlog.records import Batch, Contents, LogFile

_HASH_BYTES = 16

_files, _batches, _receipts = schema.files.c, schema.batches.c, schema.receipts.c
_NAME = sa.bindparam("name", type_=sa.Text)

# Those of an append are built once, since building a statement costs more than running it.
_HEAD = sa.select(schema.head)
_SET_HEAD = schema.head.update()
_CONTENTS = sa.select(schema.sources).where(schema.sources.c.source == _NAME)
_SET_CONTENTS = schema.sources.update().where(schema.sources.c.source == _NAME)
_ADD_BATCH, _ADD_FILES, _ADD_RECEIPTS = schema.batches.insert(), schema.files.insert(), schema.receipts.insert()
_BATCH = sa.select(_batches.id).where(_batches.source == _NAME, _batches.last_sequence == sa.bindparam("last"))
_RECEIPT = sa.select(_receipts.digest, _receipts.rows).where(
    _receipts.source == _NAME, _receipts.receipt == sa.bindparam("hash")
)
_FILES = (
    sa.select(*(column for column in _files if column is not _files.source))
    .where(_files.source == _NAME, _files.last_sequence > sa.bindparam("after"))
    .where(_files.first_sequence <= sa.bindparam("position"))
    .order_by(_files.last_sequence)
)


class Receipt(NamedTuple):
    digest: bytes | None
    rows: int


def hashed(text: str) -> bytes:
    """A key that a caller has chosen may name a person, and may hold any character."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:_HASH_BYTES]


def new_generation() -> int:
    """Random, so that a log restored from a backup does not come to the same number by another way."""
    return 1 + secrets.randbits(62)


class Transaction:
    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        #: As it was when the transaction began.
        self.head = connection.execute(_HEAD).one()

    def set_head(self, **values: int) -> None:
        self.connection.execute(_SET_HEAD, values)

    def contents(self, source: str) -> Contents | None:
        stored = self.connection.execute(_CONTENTS, {"name": source}).first()
        return None if stored is None else _contents(stored._asdict())

    def all_contents(self) -> dict[str, Contents]:
        return {row.source: _contents(row._asdict()) for row in self.connection.execute(sa.select(schema.sources))}

    def put_contents(self, contents: Contents) -> None:
        values = vars(contents) | {"batch": contents.latest.id, "last_sequence": contents.latest.last_sequence}
        del values["latest"]
        if not self.connection.execute(_SET_CONTENTS, values | {"name": contents.source}).rowcount:
            self.connection.execute(schema.sources.insert(), values)

    def has_batch(self, source: str, batch: Batch) -> bool:
        return bool(self.connection.scalar(_BATCH, {"name": source, "last": batch.last_sequence}) == batch.id)

    def has_forgotten(self, source: str, batch: Batch) -> bool:
        """Whether it is older than all that are remembered."""
        oldest = self.connection.scalar(sa.select(sa.func.min(_batches.last_sequence)).filter_by(source=source))
        return oldest is not None and batch.last_sequence < oldest

    def add_batch(self, source: str, batch: Batch) -> None:
        self.connection.execute(_ADD_BATCH, {"source": source, "last_sequence": batch.last_sequence, "id": batch.id})
        self.set_head(position=batch.last_sequence)

    def forget_batches(self, source: str, keep: int) -> None:
        newest_first = (
            sa.select(_batches.last_sequence).filter_by(source=source).order_by(_batches.last_sequence.desc())
        )
        last = self.connection.scalar(newest_first.offset(keep).limit(1))
        if last is not None:
            old = schema.batches.delete().where(_batches.source == source, _batches.last_sequence <= last)
            self.connection.execute(old)

    def receipt(self, source: str, receipt: str) -> Receipt | None:
        row = self.connection.execute(_RECEIPT, {"name": source, "hash": hashed(receipt)}).first()
        return None if row is None else Receipt(*row)

    def add_receipts(self, source: str, receipts: dict[str, Receipt]) -> None:
        if receipts:
            shared = {"source": source, "taken_at": time.time_ns() // 1000}
            rows = [shared | {"receipt": hashed(text)} | one._asdict() for text, one in receipts.items()]
            self.connection.execute(_ADD_RECEIPTS, rows)

    def files(self, source: str, after: int = 0, position: int = INT_MAX) -> list[LogFile]:
        files = []
        for row in self.connection.execute(_FILES, {"name": source, "after": after, "position": position}):
            file = LogFile(**row._asdict())
            span = max(after + 1, file.first_sequence), min(position, file.last_sequence)
            if span[0] <= span[1]:
                files.append(file if span == file.span else replace(file, clip=span))
        return files

    def paths(self) -> set[str]:
        return set(self.connection.scalars(sa.select(_files.path)))

    def add_files(self, source: str, files: Sequence[LogFile]) -> None:
        if files:
            rows = [{name: value for name, value in vars(file).items() if name in _files} for file in files]
            self.connection.execute(_ADD_FILES, [row | {"source": source} for row in rows])

    def replace_files(self, source: str, old: Sequence[LogFile], new: Sequence[LogFile]) -> None:
        """The old files are neighbours, and all are listed."""
        span = _files.last_sequence.between(old[0].last_sequence, old[-1].last_sequence)
        self.connection.execute(schema.files.delete().where(_files.source == source, span))
        self.add_files(source, new)


def _contents(row: dict[str, Any]) -> Contents:
    latest = Batch(row.pop("batch"), row.pop("last_sequence"))
    columns = {name: DType(kind) for name, kind in row.pop("columns").items()}
    return Contents(latest=latest, columns=columns, **row)


class Manifest:
    def __init__(self, database: Database, has_files: Callable[[], bool], place: str) -> None:
        """Creates the tables, unless there are files that a lost manifest must have listed."""
        self._database, self._place = database, place
        with self._connection(write=False) as connection:
            if _exists(connection):
                return
        with self._connection(write=True) as connection:
            # Another process may have created it while this one waited for the lock.
            if _exists(connection):
                return
            if has_files():
                raise StorageError(
                    f"The event log at {place} has data files but has lost its manifest, which should be in "
                    f"{database.name}. Restore that or the setting that named it, or move the files away and ingest "
                    "again."
                )
            schema.tables.create_all(connection)
            counters = dict.fromkeys(("position", "sweeps", "erasures", "claimed_until"), 0)
            connection.execute(
                schema.head.insert(), counters | {"id": secrets.token_hex(4), "format": schema.LOG_FORMAT}
            )
            connection.commit()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Transaction]:
        """Commits when the block ends without an error. Writers take turns, across processes too."""
        with self._connection(write=write) as connection:
            transaction = Transaction(connection)
            if transaction.head.format > schema.LOG_FORMAT:
                raise StorageError(
                    f"The event log at {self._place} has format {transaction.head.format}, and this Fulmen reads up "
                    f"to {schema.LOG_FORMAT}. Upgrade Fulmen."
                )
            yield transaction
            connection.commit()

    @contextmanager
    def _connection(self, *, write: bool) -> Iterator[sa.Connection]:
        try:
            with self._database.begin(write=write) as connection:
                yield connection
        except (sa.exc.SQLAlchemyError, sqlite3.Error, OSError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StorageError(f"Cannot use the event log's manifest in {self._database.name}: {cause}") from error


def _exists(connection: sa.Connection) -> bool:
    return connection.dialect.has_table(connection, schema.head.name)
