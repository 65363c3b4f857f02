"""The manifest, in SQLite or PostgreSQL. A Parquet file is part of the log only while it is listed here."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MAX, DType
from fulmen.platform.eventlog.files import LogFolder
from fulmen.platform.eventlog.records import Batch, Contents, Erasure, LogFile
from fulmen.platform.runtime.sql import DatabaseOptions, open_database

# The manifest's tables. Ids and receipts are hashed, so it holds no row's values but times and unfinished erasures.
#
# Every transaction reads the table `log` and refuses a newer `format`, so a migration also stops the older processes
# that are running. A later format has to keep that table's columns, or they would fail with a worse message.

LOG_FORMAT = 1

tables = sa.MetaData()

head = sa.Table(
    "log",
    tables,
    # Random. It starts the name of every file, so that no log ever deletes another's.
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("sweeps", sa.BigInteger, nullable=False),
    sa.Column("erasures", sa.BigInteger, nullable=False),
    # Until when some process has taken maintenance upon itself.
    sa.Column("claimed_until", sa.BigInteger, nullable=False),
)
sources = sa.Table(
    "log_sources",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("time", sa.Text),
    sa.Column("id", sa.Text),
    sa.Column("columns", sa.JSON, nullable=False),
    sa.Column("batch", sa.Text, nullable=False),
    sa.Column("last_sequence", sa.BigInteger, nullable=False),
    sa.Column("rows", sa.BigInteger, nullable=False),
    sa.Column("newest", sa.BigInteger),
    sa.Column("generation", sa.BigInteger, nullable=False),
    sa.Column("purged_before", sa.BigInteger),
    sa.Column("purged_at", sa.BigInteger),
    sa.Column("dropped_before", sa.BigInteger),
)
# Those that have begun and not ended.
erasures = sa.Table(
    "log_erasures",
    tables,
    # A hash of the two other columns, since a value may be too long for an index.
    sa.Column("id", sa.LargeBinary, primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    # A JSON object of columns and their values as text.
    sa.Column("entity", sa.Text, nullable=False),
)
batches = sa.Table(
    "log_batches",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("last_sequence", sa.BigInteger, primary_key=True),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("committed_at", sa.BigInteger, nullable=False),
)
files = sa.Table(
    "log_files",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("last_sequence", sa.BigInteger, primary_key=True),
    sa.Column("first_sequence", sa.BigInteger, nullable=False),
    sa.Column("path", sa.Text, nullable=False),
    sa.Column("rows", sa.BigInteger, nullable=False),
    sa.Column("memory_bytes", sa.BigInteger, nullable=False),
    sa.Column("min_time", sa.BigInteger),
    sa.Column("max_time", sa.BigInteger),
    sa.Column("ingested_at", sa.BigInteger),
)
# Files that were listed once. They wait out a grace period, since a standby or a backup may still list them.
# Older processes can do without this table, so it came with no new format: a log that lacks it gets it when opened.
replaced = sa.Table(
    "log_replaced",
    tables,
    sa.Column("path", sa.Text, primary_key=True),
    sa.Column("replaced_at", sa.BigInteger, nullable=False),
    sa.Index("log_replaced_by_time", "replaced_at"),
)
receipts = sa.Table(
    "log_receipts",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("receipt", sa.LargeBinary, primary_key=True),
    sa.Column("digest", sa.LargeBinary),
    sa.Column("rows", sa.BigInteger, nullable=False),
    # Null for one that is kept for ever.
    sa.Column("expires_at", sa.BigInteger),
    sa.Index("log_receipts_by_expiry", "expires_at"),
    sqlite_with_rowid=False,
)
ids = sa.Table(
    "log_ids",
    tables,
    sa.Column("piece", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("bucket", sa.Integer, nullable=False),
    sa.Column("entries", sa.LargeBinary, nullable=False),
    sa.Index("log_ids_by_bucket", "source", "bucket"),
)


MANIFEST_FILE = "manifest.sqlite"
_OPTIONS = DatabaseOptions(
    "The event log's manifest", wal=False, marker_table="log", writer_lock=int.from_bytes(b"fulmen:l"), idle_seconds=600
)

# The manifest's transactions. A Parquet file is part of the log only while it is listed here.

_HASH_BYTES = 16

_files, _batches, _receipts, _erasures = files.c, batches.c, receipts.c, erasures.c
_replaced = replaced.c
_NAME = sa.bindparam("name", type_=sa.Text)

# Those of an append are built once, since building a statement costs more than running it.
_HEAD = sa.select(head)
_SET_HEAD = head.update()
_CONTENTS = sa.select(sources).where(sources.c.source == _NAME)
_SET_CONTENTS = sources.update().where(sources.c.source == _NAME)
_ADD_BATCH, _ADD_FILES, _ADD_RECEIPTS = batches.insert(), files.insert(), receipts.insert()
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


class LoadReceipt(NamedTuple):
    digest: bytes | None
    rows: int
    expires_at: int | None = None


def hashed(text: str) -> bytes:
    """A key that a caller has chosen may name a person, and may hold any character."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:_HASH_BYTES]


def new_generation() -> int:
    """Random, so that a log restored from a backup does not come to the same number by another way."""
    return 1 + secrets.randbits(62)


class ManifestTransaction:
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
        return {row.source: _contents(row._asdict()) for row in self.connection.execute(sa.select(sources))}

    def put_contents(self, contents: Contents) -> None:
        values = vars(contents) | {"batch": contents.latest.id, "last_sequence": contents.latest.last_sequence}
        del values["latest"]
        if not self.connection.execute(_SET_CONTENTS, values | {"name": contents.source}).rowcount:
            self.connection.execute(sources.insert(), values)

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
            old = batches.delete().where(_batches.source == source, _batches.last_sequence <= last)
            self.connection.execute(old)

    def receipt(self, source: str, receipt: str) -> LoadReceipt | None:
        row = self.connection.execute(_RECEIPT, {"name": source, "hash": hashed(receipt)}).first()
        return None if row is None else LoadReceipt(*row)

    def add_receipts(self, source: str, receipts: dict[str, LoadReceipt]) -> None:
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
        self.connection.execute(receipts.delete().where(_receipts.expires_at <= expired_by))

    def unfinished_erasures(self) -> list[Erasure]:
        stored = sa.select(_erasures.source, _erasures.entity).order_by(_erasures.source, _erasures.entity)
        return [Erasure(source, json.loads(entity)) for source, entity in self.connection.execute(stored)]

    def add_erasure(self, erasure: Erasure) -> None:
        # The same one may have been begun before.
        self.drop_erasure(erasure)
        self.connection.execute(erasures.insert(), _erasure_row(erasure))

    def drop_erasure(self, erasure: Erasure) -> None:
        self.connection.execute(erasures.delete().where(_erasures.id == _erasure_row(erasure)["id"]))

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
        self.connection.execute(files.delete().where(_files.source == source, span))
        self.add_files(source, new)
        now = time.time_ns() // 1000
        self.connection.execute(replaced.insert(), [{"path": file.path, "replaced_at": now} for file in old])

    def replaced_paths(self, replaced_by: int = INT_MAX, limit: int | None = None) -> list[str]:
        """The files that were replaced at or before a time, oldest first. An erase may have deleted some already."""
        paths = sa.select(_replaced.path).where(_replaced.replaced_at <= replaced_by)
        return list(self.connection.scalars(paths.order_by(_replaced.replaced_at).limit(limit)))

    def forget_replaced(self, paths: Sequence[str]) -> None:
        self.connection.execute(replaced.delete().where(_replaced.path.in_(paths)))


def _contents(row: dict[str, Any]) -> Contents:
    latest = Batch(row.pop("batch"), row.pop("last_sequence"))
    columns = {name: DType(kind) for name, kind in row.pop("columns").items()}
    return Contents(latest=latest, columns=columns, **row)


def _erasure_row(erasure: Erasure) -> dict[str, Any]:
    entity = json.dumps(erasure.entity, sort_keys=True)
    return {"id": hashed(json.dumps([erasure.source, entity])), "source": erasure.source, "entity": entity}


class LogManifest:
    def __init__(self, location: Path | str, timeout: float, folder: LogFolder) -> None:
        """Creates the tables, unless there are files that a lost manifest must have listed."""
        self._database, self._place = open_database(location, _OPTIONS, timeout), folder.name
        with self._database.transaction() as connection:
            if _exists(connection, replaced) and _exists(connection, head):
                return
        with self._database.transaction(write=True) as connection:
            # Another process may have created or upgraded it while this one waited for the lock.
            if not _exists(connection, head):
                self._create(connection, folder)
            elif not _exists(connection, replaced):
                _upgrade(self._begin(connection), folder)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[ManifestTransaction]:
        """Commits when the block ends without an error. Writers take turns, across processes too."""
        with self._database.transaction(write=write) as connection:
            yield self._begin(connection)

    def _create(self, connection: sa.Connection, folder: LogFolder) -> None:
        if folder.listing():
            raise StorageError(
                f"The event log at {folder.name} has data files but has lost its manifest, which should be in "
                f"{self._database.name}. Restore that or the setting that named it, or move the files away and ingest "
                "again."
            )
        tables.create_all(connection)
        counters = dict.fromkeys(("position", "sweeps", "erasures", "claimed_until"), 0)
        connection.execute(head.insert(), counters | {"id": secrets.token_hex(4), "format": LOG_FORMAT})

    def _begin(self, connection: sa.Connection) -> ManifestTransaction:
        transaction = ManifestTransaction(connection)
        if transaction.head.format > LOG_FORMAT:
            raise StorageError(
                f"The event log at {self._place} has format {transaction.head.format}, and this Fulmen reads up "
                f"to {LOG_FORMAT}. Upgrade Fulmen."
            )
        return transaction


def _exists(connection: sa.Connection, table: sa.Table) -> bool:
    return connection.dialect.has_table(connection, table.name)


def _upgrade(manifest: ManifestTransaction, folder: LogFolder) -> None:
    """For a log with no table of replaced files. Its writers also took rows dated after their ingest for progress."""
    replaced.create(manifest.connection)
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
