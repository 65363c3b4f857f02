"""The manifest's tables. A Parquet file is part of the log only once a transaction here has listed it."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

from fulmen.errors import InputError, StorageError
from fulmen.operators.types import DType, to_micros
from fulmen.platform.source import Source

LOG_FORMAT = 1
ROWS_FOLDER = "rows"

_LOCK_WAIT_SECONDS = 120

_tables = sa.MetaData()
_log = sa.Table(
    "log",
    _tables,
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("position", sa.BigInteger, nullable=False),
)
_sources = sa.Table(
    "log_sources",
    _tables,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("time", sa.Text),
    sa.Column("columns", sa.JSON, nullable=False),
)
_batches = sa.Table(
    "log_batches",
    _tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("last_sequence", sa.BigInteger, primary_key=True),
    sa.Column("first_sequence", sa.BigInteger, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("committed_at", sa.BigInteger, nullable=False),
)
_files = sa.Table(
    "log_files",
    _tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("first_sequence", sa.BigInteger, primary_key=True),
    sa.Column("path", sa.Text, nullable=False),
    sa.Column("rows", sa.BigInteger, nullable=False),
    sa.Column("memory_bytes", sa.BigInteger, nullable=False),
    sa.Column("min_time", sa.BigInteger),
    sa.Column("max_time", sa.BigInteger),
)
_receipts = sa.Table(
    "log_receipts",
    _tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("receipt", sa.Text, primary_key=True),
    sa.Column("batch", sa.Text, nullable=False),
)


@dataclass(frozen=True)
class Batch:
    """One commit. Its random ID tells it from a batch that another log has at the same position."""

    id: str
    last_sequence: int


@dataclass(frozen=True)
class LogFile:
    #: Relative to the log, with forward slashes.
    path: str
    rows: int
    memory_bytes: int
    min_time: int | None
    max_time: int | None
    #: Row `i` has the sequence number `first_sequence + i`. Zero until the file is committed.
    first_sequence: int = 0


@dataclass(frozen=True)
class Contents:
    """What the log holds of one source."""

    source: str
    time: str | None
    #: Every column that any batch has had, but the time column.
    columns: dict[str, DType]
    latest: Batch

    def check(self, source: Source) -> None:
        """Refuses a declaration under which the stored rows would mean something else."""
        advice = "Restore the declaration, or declare a source under a new name and ingest into that."
        if source.time != self.time:
            raise InputError(
                f"{source.name} is stored with time={self.time!r} but declared with time={source.time!r}. {advice}"
            )
        for name, dtype in source.columns.items():
            if self.columns.get(name, dtype) != dtype:
                raise InputError(
                    f'Column "{name}" of {source.name} is stored as {self.columns[name]} but declared as {dtype}. '
                    + advice
                )


class Transaction:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def position(self) -> int:
        return int(self._connection.execute(sa.select(_log.c.position)).scalar_one())

    def contents(self, source: str) -> Contents | None:
        stored = self._connection.execute(sa.select(_sources).where(_sources.c.name == source)).first()
        if stored is None:
            return None
        batches = sa.select(_batches.c.id, _batches.c.last_sequence).where(_batches.c.source == source)
        latest = self._connection.execute(batches.order_by(_batches.c.last_sequence.desc()).limit(1)).one()
        columns = {name: DType(dtype) for name, dtype in stored.columns.items()}
        return Contents(source, stored.time, columns, Batch(*latest))

    def has_batch(self, source: str, batch: Batch) -> bool:
        query = sa.select(_batches.c.id).filter_by(source=source, last_sequence=batch.last_sequence)
        return self._connection.execute(query).scalar() == batch.id

    def has_receipt(self, source: str, receipt: str) -> bool:
        query = sa.select(_receipts.c.batch).filter_by(source=source, receipt=receipt)
        return self._connection.execute(query).first() is not None

    def files(self, source: str, after: int, position: int) -> list[LogFile]:
        query = (
            sa.select(*(column for column in _files.c if column is not _files.c.source))
            .where(_files.c.source == source, _files.c.first_sequence > after, _files.c.first_sequence <= position)
            .order_by(_files.c.first_sequence)
        )
        return [LogFile(**row._asdict()) for row in self._connection.execute(query)]

    def add_batch(self, source: Source, files: Sequence[LogFile], receipts: Sequence[str]) -> None:
        """Numbers the files' rows on from the log's position."""
        self._widen(source)
        batch_id = uuid.uuid4().hex
        position = self.position()
        first_sequence = position + 1
        for file in files:
            values = asdict(file) | {"source": source.name, "first_sequence": position + 1}
            self._connection.execute(_files.insert(), values)
            position += file.rows
        for receipt in receipts:
            self._connection.execute(_receipts.insert(), {"source": source.name, "receipt": receipt, "batch": batch_id})
        self._connection.execute(
            _batches.insert().values(
                source=source.name,
                first_sequence=first_sequence,
                last_sequence=position,
                id=batch_id,
                committed_at=to_micros(datetime.now(UTC)),
            )
        )
        self._connection.execute(_log.update().values(position=position))

    def _widen(self, source: Source) -> None:
        stored = self.contents(source.name)
        if stored is None:
            self._connection.execute(
                _sources.insert().values(name=source.name, time=source.time, columns=source.columns)
            )
            return
        stored.check(source)
        columns = stored.columns | source.columns
        self._connection.execute(_sources.update().where(_sources.c.name == source.name).values(columns=columns))


class Manifest:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # No pool: a kept connection would outlive a fork, or the deletion of its file.
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(folder / "manifest.sqlite")),
            poolclass=sa.NullPool,
            connect_args={"timeout": _LOCK_WAIT_SECONDS, "isolation_level": None},
        )

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Transaction]:
        """Commits when the block ends without an error. Writers take turns, across processes too."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._engine.connect() as connection:
                # FULL would leave the journal's removal, which is the commit, unsynced.
                connection.exec_driver_sql("PRAGMA synchronous = EXTRA")
                self._check_format(connection)
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                yield Transaction(connection)
                connection.commit()
        except (sa.exc.SQLAlchemyError, OSError) as error:
            cause = getattr(error, "orig", error)
            raise StorageError(f"Cannot use the event log at {self._folder}: {cause}") from error

    def _check_format(self, connection: sa.Connection) -> None:
        if not _exists(connection):
            self._create(connection)
        found = connection.execute(sa.select(_log.c.format)).scalar_one()
        if found > LOG_FORMAT:
            raise StorageError(
                f"The event log at {self._folder} has format {found}, and this Fulmen reads up to {LOG_FORMAT}. "
                "Upgrade Fulmen."
            )

    def _create(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        # Another process may have created it while this one waited for the lock.
        if not _exists(connection):
            if any((self._folder / ROWS_FOLDER).glob("*/*.parquet")):
                raise StorageError(
                    f"The event log at {self._folder} has data files but has lost its manifest. "
                    "Restore manifest.sqlite, or move the folder away and ingest again."
                )
            _tables.create_all(connection)
            connection.execute(_log.insert().values(format=LOG_FORMAT, position=0))
        connection.commit()


def _exists(connection: sa.Connection) -> bool:
    return connection.dialect.has_table(connection, _log.name)
