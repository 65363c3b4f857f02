"""SQL that works alike in SQLite and PostgreSQL: transactions, their errors, column types and bulk statements.

The registry and the event log's manifest each keep their tables in a `Database`. That is a SQLite file of its own, or
the PostgreSQL of `registry_url`, which they share.
"""

import os
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast
from uuid import uuid4

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection, Engine, Executable, Select
from sqlalchemy.dialects import sqlite

from fulmen.errors import StorageError
from fulmen.masking import masked_url
from fulmen.platform.runtime.threads import wait_until
from fulmen.platform.settings import check_url, require_extra

T = TypeVar("T")

#: In PostgreSQL, `fulmen migrate` creates this table before it copies anything, and all others when it has finished.
MIGRATION_TABLE = "fulmen_migration"

#: Keeps a statement below every database's limit on parameters, and a bulk write's memory small.
_BATCH = 5_000
_SQLITE_LOCK_WAIT_SECONDS = 600
_SQLITE_RETRY_SECONDS = 0.005
_SQL_ERRORS = (sa.exc.SQLAlchemyError, sqlite3.Error)
_MAX_IDLE_CONNECTIONS = 8
_SQLITE = sqlite.dialect(paramstyle="named")

_keeps_connections = False


@dataclass(frozen=True)
class DatabaseOptions:
    #: Starts every error message, as in "The registry".
    title: str
    #: PostgreSQL: a table that exists once the schema has been created.
    marker_table: str
    #: PostgreSQL: the advisory lock by which writers take turns.
    writer_lock: int
    #: PostgreSQL: the server ends a write whose process is silent for this long, so a frozen machine frees the lock.
    idle_seconds: int
    #: SQLite: it holds users' rows, so what is deleted is overwritten at once, and `scrub_tables` can do the rest.
    holds_rows: bool = False


class Prepared:
    """A statement that runs for each small batch, where SQLAlchemy would take ten times as long as SQLite does.

    For SQLite it is compiled once and handed straight to the driver, so it may select only numbers, text and bytes.
    """

    def __init__(self, statement: Any) -> None:
        self._statement = statement
        self._compiled = cache(self._compile)

    def run(self, connection: Connection, values: Mapping[str, Any] | Sequence[Mapping[str, Any]] = ()) -> Any:
        """Runs it once, or once for each in a list. The result has `fetchall`, `fetchone` and `rowcount`."""
        if connection.dialect.name != _SQLITE.name:
            return connection.execute(self._statement, values or None)
        rows = [values] if isinstance(values, Mapping) else values or [{}]
        text, converters = self._compiled(tuple(rows[0]))
        if converters:
            rows = [{**row, **{name: convert(row[name]) for name, convert in converters}} for row in rows]
        driver = _driver(connection)
        return driver.execute(text, rows[0]) if len(rows) == 1 else driver.executemany(text, rows)

    def _compile(self, names: tuple[str, ...]) -> tuple[str, list[tuple[str, Callable[[Any], Any]]]]:
        compiled = self._statement.compile(dialect=_SQLITE, column_keys=names)
        converters = {name: compiled.binds[name].type.dialect_impl(_SQLITE).bind_processor(_SQLITE) for name in names}
        return str(compiled), [(name, convert) for name, convert in converters.items() if convert is not None]


def _driver(connection: Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.dbapi_connection)


class Database(ABC):
    """Safe to share between threads and across a fork. Nothing connects before the first use."""

    def __init__(self, name: str, engine: Engine, options: DatabaseOptions) -> None:
        #: Where it is, without any password.
        self.name = name
        self.engine = engine
        self._options = options

    @abstractmethod
    def transaction(
        self, *, write: bool = False, idle_seconds: float | None = None
    ) -> AbstractContextManager[Connection]:
        """One consistent view, committed if the block ends without an error. Writers take turns, across processes.

        `idle_seconds` takes the place of the database's option of that name.
        """

    @abstractmethod
    def is_created(self) -> bool: ...

    @abstractmethod
    def create(self, build_schema: Callable[[Connection], None]) -> None:
        """Others see all of the schema or none. `build_schema` may find that another process has just built it."""

    @abstractmethod
    def scrub(self) -> None:
        """Removes deleted values from the database's files, where those are ours."""

    @abstractmethod
    def scrub_tables(self, *tables: sa.Table) -> None:
        """As `scrub`, for a database that `holds_rows`. It takes time only by the size of these tables."""

    @abstractmethod
    def empty_journal(self) -> None:
        """Removes the earlier copies of pages that a journal has, where that is ours."""

    @contextmanager
    def _explaining(self, verb: str = "used", errors: tuple[type[Exception], ...] = _SQL_ERRORS) -> Iterator[None]:
        try:
            yield
        except errors as error:
            raise self._error(error, verb) from None

    def _error(self, error: Exception, verb: str = "used") -> StorageError:
        # These are the driver's own words, without the statement and parameters that SQLAlchemy adds.
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        return StorageError(f"{self._options.title} {self.name} cannot be {verb}: {cause}.")


class SqliteDatabase(Database):
    def __init__(self, path: Path, options: DatabaseOptions) -> None:
        super().__init__(str(path), _sqlite_engine(path), options)
        if options.holds_rows:
            sa.event.listen(self.engine, "connect", _configure_for_rows)
        self._path = path
        #: The process and the inode that the idle connections belong to.
        self._pid = os.getpid()
        self._inode: int | None = None
        self._writer_queue = threading.Lock()
        self._idle: list[Connection] = []
        # Even an idle connection holds a lock on a write-ahead log. A fork, or a copy of the folder made by this
        # process, would drop that lock unnoticed, so only a server keeps any.
        self._max_idle = _MAX_IDLE_CONNECTIONS if _keeps_connections else 0

    def is_created(self) -> bool:
        return os.path.lexists(self._path)

    def create(self, build_schema: Callable[[Connection], None]) -> None:
        from filelock import FileLock

        with self._explaining("created", (OSError, *_SQL_ERRORS)):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._path.with_suffix(".lock")):
                if self.is_created():
                    return
                draft = self._path.with_name(f"{self._path.name}.{uuid4().hex}")
                try:
                    self._build(draft, build_schema)
                    draft.rename(self._path)
                finally:
                    draft.unlink(missing_ok=True)

    def scrub(self) -> None:
        with self._explaining(), self.engine.connect() as connection:
            connection.exec_driver_sql("VACUUM")
        self.empty_journal()

    def scrub_tables(self, *tables: sa.Table) -> None:
        # A row that has moved to another page may have left a copy in the unused part of the old one.
        with self.transaction(write=True) as connection:
            for table in tables:
                # The rows wait in SQLite's temporary file, since they may not fit in memory.
                connection.exec_driver_sql(f"CREATE TEMP TABLE kept AS SELECT * FROM {table.name}")
                connection.execute(table.delete())
                connection.exec_driver_sql(f"INSERT INTO {table.name} SELECT * FROM kept")
                connection.exec_driver_sql("DROP TABLE kept")
        self.empty_journal()

    def empty_journal(self) -> None:
        """SQLite waits for readers and writers here, but not for another process's checkpoint."""
        with self._explaining(), self.engine.connect() as connection:
            checkpoint = partial(connection.exec_driver_sql, "PRAGMA wal_checkpoint(TRUNCATE)")
            if not wait_until(lambda: not checkpoint().scalar(), _SQLITE_LOCK_WAIT_SECONDS, _SQLITE_RETRY_SECONDS):
                raise sqlite3.OperationalError("another process keeps its write-ahead log in use")

    def _build(self, draft: Path, build_schema: Callable[[Connection], None]) -> None:
        # The file is closed before it is renamed.
        with _sqlite_engine(draft).connect() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            build_schema(connection)
            connection.commit()
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")

    @contextmanager
    def transaction(self, *, write: bool = False, idle_seconds: float | None = None) -> Iterator[Connection]:
        self._drop_stale_connections()
        idle = self._idle
        try:
            # SQLite waits for its lock by polling, so the threads of one process queue here instead.
            with self._writer_queue if write else nullcontext():
                connection = self._connection()
                try:
                    driver = _driver(connection)
                    driver.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    yield connection
                    # SQLAlchemy knows of the transaction only if it has run a statement in it.
                    (connection if connection.in_transaction() else driver).commit()
                except BaseException:
                    connection.close()
                    raise
            if len(idle) < self._max_idle:
                idle.append(connection)
            else:
                connection.close()
        except _SQL_ERRORS as error:
            raise self._error(error) from None

    def _connection(self) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            return self.engine.connect()

    def _drop_stale_connections(self) -> None:
        """An idle connection must outlive neither a fork nor the deletion of its file."""
        if self._pid != os.getpid():
            self._pid, self._inode, self._writer_queue = os.getpid(), None, threading.Lock()
        try:
            inode = os.stat(self.name).st_ino  # noqa: PTH116  (it is four times as quick)
        except OSError:
            inode = None
            with self._explaining(errors=(OSError,)):
                self._path.parent.mkdir(parents=True, exist_ok=True)
        if inode is None or inode != self._inode:
            stale, self._idle = self._idle, []
            for connection in stale:
                connection.close()
            self._inode = inode


class PostgresDatabase(Database):
    def __init__(self, url: str, options: DatabaseOptions, timeout: float) -> None:
        super().__init__(masked_url(url), postgres_engine(url, timeout), options)
        self._was_seen = False

    def is_created(self) -> bool:
        """Stays true, so that tables which vanish later are an error and not an empty database."""
        if not self._was_seen:
            with self._explaining(), self.engine.connect() as connection:
                tests = (f"to_regclass('{name}') IS NOT NULL" for name in (self._options.marker_table, MIGRATION_TABLE))
                self._was_seen, is_migrating = connection.execute(sa.text(f"SELECT {', '.join(tests)}")).one()
            if is_migrating and not self._was_seen:
                raise StorageError(
                    f"A project has not finished moving to {self.name}. Run `fulmen migrate` where its files are."
                )
        return self._was_seen

    def create(self, build_schema: Callable[[Connection], None]) -> None:
        with self.transaction(write=True) as connection:
            build_schema(connection)

    def scrub(self) -> None:
        """The files are the server's."""

    def scrub_tables(self, *tables: sa.Table) -> None:
        """The files are the server's."""

    def empty_journal(self) -> None:
        """The files are the server's."""

    @contextmanager
    def transaction(self, *, write: bool = False, idle_seconds: float | None = None) -> Iterator[Connection]:
        with self._explaining(), self.engine.connect() as connection:
            if write:
                begin_writing(connection, self._options.writer_lock, idle_seconds or self._options.idle_seconds)
            else:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield connection
            connection.commit()


def open_database(location: Path | str, options: DatabaseOptions, timeout: float) -> Database:
    """`location` is a SQLite file or the URL of a PostgreSQL database, which has `timeout` seconds to answer."""
    if isinstance(location, Path):
        return SqliteDatabase(location, options)
    return PostgresDatabase(location, options, timeout)


def keep_connections_open() -> None:
    """For a server's process, which polls, and neither forks nor copies the files. Call it before opening any store.

    Closing a connection to a write-ahead log locks the file for an instant, and a process that is frozen just then
    would block every other.
    """
    global _keeps_connections
    _keeps_connections = True


def is_server_process() -> bool:
    return _keeps_connections


def _sqlite_engine(path: Path) -> Engine:
    url = sa.URL.create("sqlite", database=str(path))
    # The driver must begin no transaction of its own, since it would leave reads and schema changes outside.
    arguments = {"isolation_level": None, "timeout": _SQLITE_LOCK_WAIT_SECONDS, "check_same_thread": False}
    return sa.create_engine(url, poolclass=sa.NullPool, connect_args=arguments, hide_parameters=True)


def _configure_for_rows(connection: sqlite3.Connection, _: object) -> None:
    def has_write_ahead_log() -> bool:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
        except sqlite3.OperationalError as error:
            # Of two processes that change the mode at once, SQLite refuses one without waiting.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            return False
        return True

    if not wait_until(has_write_ahead_log, _SQLITE_LOCK_WAIT_SECONDS, _SQLITE_RETRY_SECONDS):
        raise sqlite3.OperationalError("database is locked")
    # With FULL each commit is synced, whatever default SQLite was built with.
    connection.executescript(
        "PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; "
        "PRAGMA cache_size = -65536; PRAGMA journal_size_limit = 16777216"
    )


@cache
def postgres_engine(url: str, timeout: float) -> Engine:
    """One pool for each process. It connects on first use, and replaces connections that have died."""
    check_url(url, "registry_url", ("postgresql", "postgres"))
    require_extra("psycopg", "postgres", "registry_url")
    from fulmen.platform.runtime.postgres import connector

    engine = sa.create_engine(
        "postgresql+psycopg://",
        creator=connector(url, timeout),
        pool_pre_ping=True,
        pool_size=2,
        max_overflow=-1,
        hide_parameters=True,
        use_native_hstore=False,
    )
    os.register_at_fork(after_in_child=lambda: engine.dispose(close=False))
    return engine


def begin_writing(connection: Connection, lock: int, idle_seconds: float) -> None:
    """Begins a PostgreSQL transaction that waits for an advisory lock."""
    connection.exec_driver_sql(
        # Under a stricter level the view would date from before the wait for the lock.
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
        f"SET LOCAL idle_in_transaction_session_timeout = {round(idle_seconds * 1000)}; "
        # A server that is tuned for speed would acknowledge commits that its crash can still undo.
        "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'; "
        f"SELECT pg_advisory_xact_lock({lock})"
    )


class _PostgresText(sa.TypeDecorator[str]):
    """PostgreSQL refuses NUL, so a rejection that quotes one could never be recorded without replacing it."""

    impl = sa.Text(collation="C")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\0", "\N{REPLACEMENT CHARACTER}")


#: Column types that hold the same values, in the same order, in both databases.
Integer = sa.Integer().with_variant(sa.BigInteger(), "postgresql")
Text = sa.Text().with_variant(_PostgresText(), "postgresql")


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Cuts items into lists that one statement can take."""
    remaining = iter(items)
    while batch := list(islice(remaining, _BATCH)):
        yield batch


def rows_among(
    connection: Connection, query: "Select[*tuple[Any, ...]]", column: ColumnElement[Any], values: Iterable[Any] | None
) -> list[Any]:
    """The rows whose `column` is among `values`; all of them for None."""
    if values is None:
        return list(connection.execute(query).all())
    return [row for batch in batches(values) for row in connection.execute(query.where(column.in_(batch))).all()]


def execute_for_each(connection: Connection, statement: Executable, rows: Iterable[Mapping[str, Any]]) -> None:
    for batch in batches(rows):
        connection.execute(statement, batch)
