"""The manifest's transactions. A Parquet file is part of the log only while it is listed here."""

import hashlib
import json
import secrets
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MAX, DType
from fulmen.platform.eventlog import schema
from fulmen.platform.eventlog.database import Database
from fulmen.platform.eventlog.folder import Folder
from fulmen.platform.eventlog.records import Batch, Contents, Erasure, LogFile

_HASH_BYTES = 16

_files, _batches, _receipts, _erasures = schema.files.c, schema.batches.c, schema.receipts.c, schema.erasures.c
_replaced = schema.replaced.c
_NAME = sa.bindparam("name", type_=sa.Text)

# Those of an append are built once, since building a statement costs more than running it.
_HEAD = sa.select(schema.head)
_SET_HEAD = schema.head.update()
_CONTENTS = sa.select(schema.sources).where(schema.sources.c.source == _NAME)
_SET_CONTENTS = schema.sources.update().where(schema.sources.c.source == _NAME)
_ADD_BATCH, _ADD_FILES, _ADD_RECEIPTS = schema.batches.insert(), schema.files.insert(), schema.receipts.insert()
_BATCH = sa.select(_batches.id).where(_batches.source == _NAME, _batches.last_sequence == sa.bindparam("last"))
_RECEIPT = sa.select(_receipts.digest, _receipts.rows, _receipts.expires_at).where(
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
    expires_at: int | None = None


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

    def next_commit_time(self, source: str, position: int) -> int | None:
        """When the source's first batch after a position was committed. None if there is none."""
        later = sa.select(_batches.committed_at).where(_batches.source == source, _batches.last_sequence > position)
        moment: int | None = self.connection.scalar(later.order_by(_batches.last_sequence).limit(1))
        return moment

    def add_batch(self, source: str, batch: Batch, now: int) -> None:
        self.connection.execute(_ADD_BATCH, vars(batch) | {"source": source, "committed_at": now})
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
            rows = [{"source": source, "receipt": hashed(text)} | one._asdict() for text, one in receipts.items()]
            self.connection.execute(_ADD_RECEIPTS, rows)

    def last_expiry(self, now: int, most: int) -> int | None:
        """The latest expiry among the `most` receipts that expired first. None if none has."""
        expired = sa.select(_receipts.expires_at).where(_receipts.expires_at <= now)
        oldest = expired.order_by(_receipts.expires_at).limit(most).subquery()
        last: int | None = self.connection.scalar(sa.select(sa.func.max(oldest.c.expires_at)))
        return last

    def forget_receipts(self, expired_by: int) -> None:
        self.connection.execute(schema.receipts.delete().where(_receipts.expires_at <= expired_by))

    def unfinished_erasures(self) -> list[Erasure]:
        stored = sa.select(_erasures.source, _erasures.entity).order_by(_erasures.source, _erasures.entity)
        return [Erasure(source, json.loads(entity)) for source, entity in self.connection.execute(stored)]

    def add_erasure(self, erasure: Erasure) -> None:
        # The same one may have been begun before.
        self.drop_erasure(erasure)
        self.connection.execute(schema.erasures.insert(), _erasure_row(erasure))

    def drop_erasure(self, erasure: Erasure) -> None:
        self.connection.execute(schema.erasures.delete().where(_erasures.id == _erasure_row(erasure)["id"]))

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
        """The old files are neighbours, and all are listed. Their grace period starts here."""
        span = _files.last_sequence.between(old[0].last_sequence, old[-1].last_sequence)
        self.connection.execute(schema.files.delete().where(_files.source == source, span))
        self.add_files(source, new)
        now = time.time_ns() // 1000
        self.connection.execute(schema.replaced.insert(), [{"path": file.path, "replaced_at": now} for file in old])

    def replaced_paths(self, replaced_by: int = INT_MAX, limit: int | None = None) -> list[str]:
        """The files that were replaced at or before a time, oldest first. An erase may have deleted some already."""
        paths = sa.select(_replaced.path).where(_replaced.replaced_at <= replaced_by)
        return list(self.connection.scalars(paths.order_by(_replaced.replaced_at).limit(limit)))

    def forget_replaced(self, paths: Sequence[str]) -> None:
        self.connection.execute(schema.replaced.delete().where(_replaced.path.in_(paths)))


def _contents(row: dict[str, Any]) -> Contents:
    latest = Batch(row.pop("batch"), row.pop("last_sequence"))
    columns = {name: DType(kind) for name, kind in row.pop("columns").items()}
    return Contents(latest=latest, columns=columns, **row)


def _erasure_row(erasure: Erasure) -> dict[str, Any]:
    entity = json.dumps(erasure.entity, sort_keys=True)
    return {"id": hashed(json.dumps([erasure.source, entity])), "source": erasure.source, "entity": entity}


class Manifest:
    def __init__(self, database: Database, folder: Folder) -> None:
        """Creates the tables, unless there are files that a lost manifest must have listed."""
        self._database, self._place = database, folder.name
        with self._connection(write=False) as connection:
            if _exists(connection, schema.replaced) and _exists(connection, schema.head):
                return
        with self._connection(write=True) as connection:
            # Another process may have created or upgraded it while this one waited for the lock.
            if _exists(connection, schema.head):
                if not _exists(connection, schema.replaced):
                    _upgrade(self._begin(connection), folder)
                    connection.commit()
                return
            if folder.listing():
                raise StorageError(
                    f"The event log at {folder.name} has data files but has lost its manifest, which should be in "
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
            yield self._begin(connection)
            connection.commit()

    def _begin(self, connection: sa.Connection) -> Transaction:
        transaction = Transaction(connection)
        if transaction.head.format > schema.LOG_FORMAT:
            raise StorageError(
                f"The event log at {self._place} has format {transaction.head.format}, and this Fulmen reads up "
                f"to {schema.LOG_FORMAT}. Upgrade Fulmen."
            )
        return transaction

    @contextmanager
    def _connection(self, *, write: bool) -> Iterator[sa.Connection]:
        try:
            with self._database.begin(write=write) as connection:
                yield connection
        except (sa.exc.SQLAlchemyError, sqlite3.Error, OSError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StorageError(f"Cannot use the event log's manifest in {self._database.name}: {cause}") from error


def _exists(connection: sa.Connection, table: sa.Table) -> bool:
    return connection.dialect.has_table(connection, table.name)


def _upgrade(manifest: Transaction, folder: Folder) -> None:
    """For a log with no table of replaced files. Its writers also took rows dated after their ingest for progress."""
    schema.replaced.create(manifest.connection)
    for name, contents in manifest.all_contents().items():
        if contents.time is None or contents.newest is None:
            continue
        files = manifest.files(name)
        last_commit = manifest.next_commit_time(name, contents.latest.last_sequence - 1) or 0
        if contents.newest <= last_commit and all(file.max_time != contents.newest for file in files):
            # That row has been erased or purged, and nothing shows that its time was wrong.
            continue
        newest = None
        for file in sorted(files, key=lambda file: file.max_time or 0, reverse=True):
            # The log has to open for the doctor to name a damaged file. Too early a time closes no label and purges
            # no row, and the next batch moves it on.
            with suppress(StorageError):
                newest = folder.newest([file], contents.time, newest)
        manifest.put_contents(replace(contents, newest=newest))
