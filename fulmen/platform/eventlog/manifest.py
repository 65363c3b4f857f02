"""The manifest: the SQL tables that say what is in the log. A Parquet file is part of it only while it is listed here.

Ids and load keys are hashed. Beside times, the only values of rows here are those of write-ahead files, of a stream's
bad messages and of unfinished erasures.

Every transaction reads the table `log` and refuses a newer `format`, so a migration also stops the older processes
that are running. A later format has to keep that table's columns, or they would fail with a worse message.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from fulmen.errors import InputError, StorageError
from fulmen.operators.types import INT_MAX, INT_MIN, DType
from fulmen.platform.eventlog.files import WRITE_AHEAD_PREFIX, LogFile, LogFolder
from fulmen.platform.eventlog.schema import (
    batches,
    erasures,
    files,
    head,
    receipts,
    replaced,
    sources,
    stream_rejects,
    tables,
)
from fulmen.platform.runtime.sql import DatabaseOptions, Prepared, open_database
from fulmen.platform.source import INGESTED, Source

LOG_FORMAT = 2
#: How many of a source's batches are remembered. An online store that is further behind is rebuilt.
BATCHES_KEPT = 100_000
MANIFEST_FILE = "manifest.sqlite"

_HASH_BYTES = 16
_OPTIONS = DatabaseOptions(
    "The event log's manifest", "log", writer_lock=int.from_bytes(b"fulmen:l"), idle_seconds=600, holds_rows=True
)

_files, _batches, _loads, _erasures, _replaced = files.c, batches.c, receipts.c, erasures.c, replaced.c
_NAME = sa.bindparam("name", type_=sa.Text)

#: The paths of the listed files that lie in the log's folder. It is a query that every format can answer.
PATHS = sa.select(_files.path).where(~_files.path.startswith(WRITE_AHEAD_PREFIX))

# It names no column, so that it reads the head of any format.
_HEAD = Prepared(sa.text(f"SELECT * FROM {head.name}"))
_SET_HEAD = Prepared(head.update())
_SOURCE_ROWS = sa.select(
    *(sa.cast(column, sa.Text) if isinstance(column.type, sa.JSON) else column for column in sources.c)
)
_ALL_CONTENTS, _CONTENTS = Prepared(_SOURCE_ROWS), Prepared(_SOURCE_ROWS.where(sources.c.source == _NAME))
_SET_CONTENTS = Prepared(sources.update().where(sources.c.source == _NAME))
_ADD_BATCH, _ADD_FILES, _ADD_LOADS = Prepared(batches.insert()), Prepared(files.insert()), Prepared(receipts.insert())
_BATCH = Prepared(
    sa.select(_batches.id).where(_batches.source == _NAME, _batches.last_sequence == sa.bindparam("last"))
)
_LOAD = Prepared(
    sa.select(_loads.digest, _loads.rows, _loads.expires_at, _loads.batch).where(
        _loads.source == _NAME, _loads.receipt == sa.bindparam("hash")
    )
)
_SOURCE_FIELDS = sources.c.keys()
_FILE_FIELDS = [field.name for field in fields(LogFile) if field.name in _files]
_FILE_ROWS = (
    sa.select(*(_files[name] for name in _FILE_FIELDS))
    .where(_files.source == _NAME, _files.last_sequence > sa.bindparam("after"))
    .where(_files.first_sequence <= sa.bindparam("position"))
    .order_by(_files.last_sequence)
)
_FILES, _FILE_VERSIONS = Prepared(_FILE_ROWS), Prepared(_FILE_ROWS.with_only_columns(_files.path, _files.deleted))


class LogHead(NamedTuple):
    """The row of the table `log`, which `schema.py` explains."""

    id: str
    format: int
    position: int
    sweeps: int
    erasures: int
    claimed_until: int
    upgraded_at: int = 0


@dataclass(frozen=True)
class Batch:
    """One commit. Its random ID tells it from a batch that another log has at the same position."""

    id: str
    last_sequence: int


@dataclass(frozen=True)
class Erasure:
    """An erase that has begun."""

    source: str
    #: By column, each value as it would be written on the command line.
    entity: dict[str, str]


@dataclass(frozen=True)
class Contents:
    """What the log holds of one source."""

    source: str
    time: str | None
    #: Every column that any batch has had, except the time column.
    columns: dict[str, DType]
    latest: Batch
    id: str | None = None
    rows: int = 0
    #: How far the source has come: see `progress_of`.
    newest: int | None = None
    #: Changes when stored rows are erased or given another meaning, so that what derives from them is rebuilt.
    generation: int = 0
    #: Rows before this time may be gone. None: all are here.
    purged_before: int | None = None
    #: When `purged_before` last moved.
    purged_at: int | None = None
    #: What `purged_before` was when rows were last removed.
    dropped_before: int | None = None
    #: The options that make its rows versions or deletes. None if it has none: see `versioning_of`.
    versioning: dict[str, Any] | None = None
    #: The number of its last batch of rows, and when that was committed.
    batch_count: int = 0
    ingested_at: int | None = None

    @property
    def updated_at(self) -> str | None:
        return (self.versioning or {}).get("updated_at")

    @property
    def whole_since(self) -> int:
        """`purged_before`, in a form that can be compared with any time."""
        return INT_MIN if self.purged_before is None else self.purged_before

    def has_shape_of(self, source: Source) -> bool:
        return (self.time, self.id, self.versioning) == (source.time, source.id, versioning_of(source))

    def with_shape_of(self, source: Source) -> "Contents":
        return replace(self, time=source.time, id=source.id, versioning=versioning_of(source))

    def with_columns_of(self, source: Source) -> "Contents":
        """A new column is null in the old rows. Gaining the time of ingest needs a rebuild, and so does a new type."""
        if source.columns.items() <= self.columns.items():
            return self
        gains_ingested = INGESTED in source.columns and INGESTED not in self.columns
        generation = new_generation() if gains_ingested or source.changed_types(self.columns) else self.generation
        return replace(self, columns=self.columns | source.columns, generation=generation)

    def has_other_type(self, column: str, dtype: DType) -> bool:
        """With no rows it has none: the next batch brings the types."""
        return self.rows > 0 and self.columns.get(column, dtype) != dtype

    def check(self, source: Source) -> None:
        """Refuses a declaration under which the stored rows would mean something else."""
        stored_options = {"time": self.time, "id": self.id} | (self.versioning or {})
        options = {"time": source.time, "id": source.id} | (versioning_of(source) or {})
        for option in stored_options | options:
            if (stored := stored_options.get(option)) != (declared := options.get(option)):
                raise InputError(
                    f"{source.name} is stored with {option}={stored!r} but declared with {option}={declared!r}. "
                    "If a release has just changed that, try again, after `fulmen compact` if it was interrupted."
                )
        for name, dtype in source.input_columns.items():
            if self.has_other_type(name, dtype):
                raise InputError(
                    f'Column "{name}" of {source.name} is stored as {self.columns[name]} but declared as {dtype}. '
                    "Restore the declaration, or declare a source under a new name and ingest into that."
                )


class LoadRecord(NamedTuple):
    """What is remembered under a load key."""

    digest: bytes | None
    rows: int
    expires_at: int | None = None
    batch: int | None = None


def versioning_of(source: Source) -> dict[str, Any] | None:
    """The options, beside the time and the id, on which the rows of the online store depend, as JSON."""
    options = {
        "updated_at": source.updated_at,
        "deleted": source.deleted and list(source.deleted),
        "available_at": source.updated_at and source.available_at,
    }
    return {name: value for name, value in options.items() if value is not None} or None


def hashed(text: str) -> bytes:
    """A key that a caller has chosen may name a person, and may hold any character."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:_HASH_BYTES]


def new_generation() -> int:
    """Random, so that a log restored from a backup does not come to the same number by another way."""
    return 1 + secrets.randbits(62)


class ManifestTransaction:
    """The statements on the log's head, sources, batches, files and load keys. Other tables have their own modules."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        #: As it was when the transaction began.
        self.head = LogHead(*_HEAD.run(connection).fetchall()[0][: len(LogHead._fields)])

    def set_head(self, **values: int) -> None:
        _SET_HEAD.run(self.connection, values)

    def contents(self, source: str) -> Contents | None:
        stored = _CONTENTS.run(self.connection, {"name": source}).fetchall()
        return _contents(*stored[0]) if stored else None

    def all_contents(self) -> dict[str, Contents]:
        return {row[0]: _contents(*row) for row in _ALL_CONTENTS.run(self.connection).fetchall()}

    def put_contents(self, contents: Contents, stored: Contents | None = None) -> None:
        """Given what is `stored`, it writes only the fields that differ."""
        known = {} if stored is None else vars(stored)
        values = {name: value for name, value in vars(contents).items() if name not in known or value != known[name]}
        values |= {"batch": contents.latest.id, "last_sequence": contents.latest.last_sequence}
        values.pop("latest", None)
        if not _SET_CONTENTS.run(self.connection, values | {"name": contents.source}).rowcount:
            self.connection.execute(sources.insert(), values)

    def has_batch(self, source: str, batch: Batch) -> bool:
        return (batch.id,) in _BATCH.run(self.connection, {"name": source, "last": batch.last_sequence}).fetchall()

    def has_forgotten(self, source: str, batch: Batch) -> bool:
        """Whether the batch is older than all that are remembered."""
        oldest = self.connection.scalar(sa.select(sa.func.min(_batches.last_sequence)).filter_by(source=source))
        return oldest is not None and batch.last_sequence < oldest

    def next_commit_time(self, source: str, position: int) -> int | None:
        """When the source's first batch after a position was committed. None if there is none."""
        later = sa.select(_batches.committed_at).where(_batches.source == source, _batches.last_sequence > position)
        moment: int | None = self.connection.scalar(later.order_by(_batches.last_sequence).limit(1))
        return moment

    def add_batch(
        self, source: str, batch: Batch, now: int, number: int | None = None, rows: int = 0, left_out: int = 0
    ) -> None:
        """Only an ingest has a `number`."""
        values = {"source": source, "committed_at": now, "number": number, "rows": rows, "left_out": left_out}
        _ADD_BATCH.run(self.connection, vars(batch) | values)
        self.set_head(position=batch.last_sequence)

    def forget_batches(self, source: str, keep: int) -> None:
        newest_first = (
            sa.select(_batches.last_sequence).filter_by(source=source).order_by(_batches.last_sequence.desc())
        )
        last = self.connection.scalar(newest_first.offset(keep).limit(1))
        if last is not None:
            old = batches.delete().where(_batches.source == source, _batches.last_sequence <= last)
            self.connection.execute(old)

    def load(self, source: str, load_key: str) -> LoadRecord | None:
        stored = _LOAD.run(self.connection, {"name": source, "hash": hashed(load_key)}).fetchall()
        return LoadRecord(*stored[0]) if stored else None

    def add_loads(self, source: str, records: dict[str, LoadRecord]) -> None:
        if records:
            rows = [{"source": source, "receipt": hashed(key)} | record._asdict() for key, record in records.items()]
            _ADD_LOADS.run(self.connection, rows)

    def last_expiry(self, now: int, limit: int) -> int | None:
        """The latest expiry among the `limit` load keys that expired first. None if none has expired."""
        expired = sa.select(_loads.expires_at).where(_loads.expires_at <= now)
        oldest = expired.order_by(_loads.expires_at).limit(limit).subquery()
        last: int | None = self.connection.scalar(sa.select(sa.func.max(oldest.c.expires_at)))
        return last

    def forget_loads(self, expired_by: int) -> None:
        self.connection.execute(receipts.delete().where(_loads.expires_at <= expired_by))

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
        """The files with the rows between two positions, in order, and clipped to those rows."""
        files = []
        for row in _FILES.run(
            self.connection, {"name": source, "after": int(after), "position": int(position)}
        ).fetchall():
            file = LogFile(**dict(zip(_FILE_FIELDS, row, strict=True)))
            span = max(after + 1, file.first_sequence), min(position, file.last_sequence)
            if span[0] <= span[1]:
                files.append(file if span == file.span else replace(file, clip=span))
        return files

    def lists(self, source: str, neighbours: Sequence[LogFile]) -> bool:
        """Whether it still has just these files for their rows. It reads no content, since writers may be waiting."""
        span = {"name": source, "after": neighbours[0].first_sequence - 1, "position": neighbours[-1].last_sequence}
        listed = _FILE_VERSIONS.run(self.connection, span).fetchall()
        return list(map(tuple, listed)) == [(file.path, file.deleted) for file in neighbours]

    def written_ahead(self, source: str) -> tuple[int, int, int]:
        """How many write-ahead files the source has, the size of their rows, and when the first was committed."""
        totals = sa.select(sa.func.count(), sa.func.sum(_files.memory_bytes), sa.func.min(_files.ingested_at))
        stored = self.connection.execute(totals.where(_files.source == source, _files.content.is_not(None)))
        count, size, oldest = stored.one()
        return count, int(size or 0), oldest or 0

    def file_count(self) -> int:
        return int(self.connection.execute(sa.select(sa.func.count()).select_from(files)).scalar_one())

    def paths(self) -> set[str]:
        return set(self.connection.scalars(PATHS))

    def add_files(self, source: str, files: Sequence[LogFile]) -> None:
        if files:
            rows = [{name: getattr(file, name) for name in _FILE_FIELDS} for file in files]
            _ADD_FILES.run(self.connection, [row | {"source": source} for row in rows])

    def replace_files(self, source: str, old: Sequence[LogFile], new: Sequence[LogFile]) -> None:
        """The old files are neighbours, and all are listed. The grace period of the Parquet ones starts here."""
        span = _files.last_sequence.between(old[0].last_sequence, old[-1].last_sequence)
        self.connection.execute(files.delete().where(_files.source == source, span))
        self.add_files(source, new)
        now = time.time_ns() // 1000
        if waiting := [{"path": file.path, "replaced_at": now} for file in old if file.content is None]:
            self.connection.execute(replaced.insert(), waiting)

    def replaced_paths(self, replaced_by: int = INT_MAX, limit: int | None = None) -> list[str]:
        """The files that were replaced at or before a time, oldest first. An erase may have deleted some already."""
        paths = sa.select(_replaced.path).where(_replaced.replaced_at <= replaced_by)
        return list(self.connection.scalars(paths.order_by(_replaced.replaced_at).limit(limit)))

    def forget_replaced(self, paths: Sequence[str]) -> None:
        self.connection.execute(replaced.delete().where(_replaced.path.in_(paths)))


@lru_cache(maxsize=4096)
def _contents(*values: Any) -> Contents:
    """It is cached, since every server reads those of all sources once a second."""
    row = dict(zip(_SOURCE_FIELDS, values, strict=True))
    latest = Batch(row.pop("batch"), row.pop("last_sequence"))
    columns, versioning = _column_types(row.pop("columns")), json.loads(row.pop("versioning") or "null")
    return Contents(latest=latest, columns=columns, versioning=versioning, **row)


@lru_cache(maxsize=1024)
def _column_types(text: str) -> dict[str, DType]:
    return {name: DType(kind) for name, kind in json.loads(text).items()}


def _erasure_row(erasure: Erasure) -> dict[str, Any]:
    entity = json.dumps(erasure.entity, sort_keys=True)
    return {"id": hashed(json.dumps([erasure.source, entity])), "source": erasure.source, "entity": entity}


class LogManifest:
    def __init__(self, location: Path | str, timeout: float, folder: LogFolder) -> None:
        """Creates the tables, unless there are files that a lost manifest must have listed."""
        self._database, self._place = open_database(location, _OPTIONS, timeout), folder.root
        with self._database.transaction() as connection:
            if _exists(connection, head) and self._begin(connection).head.format == LOG_FORMAT:
                return
        with self._database.transaction(write=True) as connection:
            # Another process may have created or upgraded it while this one waited for the lock.
            if not _exists(connection, head):
                self._create(connection, folder)
            elif (manifest := self._begin(connection)).head.format < LOG_FORMAT:
                _upgrade(manifest, folder)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[ManifestTransaction]:
        """Commits when the block ends without an error. Writers take turns, across processes too."""
        with self._database.transaction(write=write) as connection:
            yield self._begin(connection)

    def scrub(self) -> None:
        """Leaves nothing of removed write-ahead files and bad messages in SQLite's pages or in its journal."""
        self._database.scrub_tables(files, stream_rejects)

    def empty_journal(self) -> None:
        self._database.empty_journal()

    def _create(self, connection: sa.Connection, folder: LogFolder) -> None:
        if folder.listing():
            raise StorageError(
                f"The event log at {folder.root} has data files but has lost its manifest, which should be in "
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
    """Brings a log of format 1 to the present one. A column that is added has to be nullable, or have a default."""
    connection = manifest.connection
    counted_wrong_dates = not _exists(connection, replaced)
    tables.create_all(connection)
    for table in tables.sorted_tables:
        present = {column["name"] for column in sa.inspect(connection).get_columns(table.name)}
        for column in table.columns:
            if column.name not in present:
                definition = sa.schema.CreateColumn(column).compile(connection)
                connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {definition}")
    _number_batches(manifest)
    if counted_wrong_dates:
        _recount_progress(manifest, folder)
    manifest.set_head(format=LOG_FORMAT, upgraded_at=manifest.head.position)


def _number_batches(manifest: ManifestTransaction) -> None:
    """Each batch of format 1 has the sequence numbers after those of the batch before it, of whatever source."""
    order = _batches.last_sequence
    numbered = sa.select(
        _batches.source,
        order,
        sa.func.row_number().over(partition_by=_batches.source, order_by=order).label("number"),
        sa.func.count().over(partition_by=_batches.source).label("remembered"),
        (order - sa.func.lag(order, 1, sa.literal_column("0")).over(order_by=order)).label("rows"),
    ).subquery()
    # The oldest batch of a source that has forgotten some would seem to have their rows too.
    is_known = sa.or_(numbered.c.number > 1, numbered.c.remembered < BATCHES_KEPT)
    update = batches.update().where(_batches.source == numbered.c.source, order == numbered.c.last_sequence, is_known)
    manifest.connection.execute(update.values(number=numbered.c.number, rows=numbered.c.rows))
    last = sa.select(sa.func.max(_batches.number), sa.func.max(_batches.committed_at))
    for name, contents in manifest.all_contents().items():
        count, ingested_at = manifest.connection.execute(last.where(_batches.source == name)).one()
        manifest.put_contents(replace(contents, batch_count=count or 0, ingested_at=ingested_at))


def _recount_progress(manifest: ManifestTransaction, folder: LogFolder) -> None:
    """The writers of a log with no table of replaced files counted wrongly dated rows as progress."""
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
