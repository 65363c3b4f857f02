"""Opens the registry's database, in SQLite or PostgreSQL, and checks its format."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, text, update
from sqlalchemy.exc import DBAPIError

from fulmen.errors import StorageError
from fulmen.masking import masked_url
from fulmen.platform.registry import schema
from fulmen.platform.registry.transactions import RegistryReader, RegistryWriter
from fulmen.platform.runtime.sql import begin_reading, begin_writing, postgres_engine

# The registry as a SQLite file.

_SECONDS_TO_WAIT_FOR_A_WRITER = 300


class SqliteDatabase:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = str(path)
        self.engine = sqlite_engine(str(path))

    def is_created(self) -> bool:
        return os.path.lexists(self._path)

    def begin(self, connection: Connection, *, writing: bool) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")

    def create(self) -> None:
        from filelock import FileLock

        from fulmen.platform.registry.migrations import upgrade

        # Built aside and then moved, so that nobody ever opens half a registry.
        draft = self._path.with_name(f"{self._path.name}.{uuid4().hex}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._path.with_suffix(".lock")):
                if self.is_created():
                    return
                with sqlite_engine(str(draft)).connect() as connection:
                    self.begin(connection, writing=True)
                    upgrade(connection)
                    connection.commit()
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                draft.rename(self._path)
        except (OSError, DBAPIError, sqlite3.Error) as error:
            with suppress(OSError):
                draft.unlink()
            cause = error.orig if isinstance(error, DBAPIError) else error
            raise StorageError(f"The registry {self._path} cannot be created: {cause}.") from None


def sqlite_engine(database: str) -> Engine:
    # No pool, so no connection outlives its use or crosses a fork. The driver must begin no transaction of its own:
    # it would leave reads and schema changes outside.
    return create_engine(
        URL.create("sqlite", database=database),
        poolclass=NullPool,
        connect_args={"isolation_level": None, "timeout": _SECONDS_TO_WAIT_FOR_A_WRITER},
    )


# The registry as tables in PostgreSQL.

#: The advisory lock by which writers take turns.
_WRITERS_LOCK = int.from_bytes(b"fulmen:r")
#: The server ends a write whose process has gone silent for this long, or a frozen machine would stop every release.
_SILENT_WRITER_SECONDS = 60


class PostgresDatabase:
    def __init__(self, url: str, timeout: float) -> None:
        self.name = masked_url(url)
        self.engine = postgres_engine(url, timeout)
        self._was_seen = False

    def is_created(self) -> bool:
        """Tables that vanish later are an error, and not an empty registry."""
        if not self._was_seen:
            with self.engine.connect() as connection:
                self._was_seen = bool(connection.scalar(text("SELECT to_regclass('alembic_version') IS NOT NULL")))
        return self._was_seen

    def begin(self, connection: Connection, *, writing: bool) -> None:
        if writing:
            begin_writing(connection, _WRITERS_LOCK, _SILENT_WRITER_SECONDS)
        else:
            begin_reading(connection)

    def create(self) -> None:
        from fulmen.platform.registry.migrations import upgrade

        with self.engine.connect() as connection:
            self.begin(connection, writing=True)
            upgrade(connection)
            connection.commit()


# Opening the registry's database: checking its format, and its transactions.


class Registry:
    """Safe to share between threads, and to open from many processes. Only a write creates the database."""

    def __init__(self, location: Path | str, timeout: float = 3) -> None:
        """`location` is a SQLite file, or the URL of a PostgreSQL database. Nothing connects before the first use."""
        self._database = SqliteDatabase(location) if isinstance(location, Path) else PostgresDatabase(location, timeout)
        #: Where it is, fit to show.
        self.name = self._database.name

    def exists(self) -> bool:
        """Asks no server: a registry that a URL names is taken to exist."""
        return isinstance(self._database, PostgresDatabase) or self._database.is_created()

    @contextmanager
    def read(self) -> Iterator[RegistryReader]:
        """One consistent view, which waits for no writer. A registry not yet created reads as empty."""
        with self._explaining():
            if self._database.is_created():
                with self._transaction(writing=False) as connection:
                    yield RegistryReader(connection)
                return
            with sqlite_engine(":memory:").connect() as connection:
                schema.metadata.create_all(connection)
                connection.execute(schema.head.insert().values(id=1, release=0, settled=0, edits=0))
                yield RegistryReader(connection)

    @contextmanager
    def write(self, *, is_news: bool = True) -> Iterator[RegistryWriter]:
        """One transaction, all or nothing. Writers take turns. Only news wakes those who watch `edits`."""
        with self._explaining():
            if not self._database.is_created():
                self._database.create()
            with self._transaction(writing=True) as connection:
                yield RegistryWriter(connection)
                if is_news:
                    connection.execute(update(schema.head).values(edits=schema.head.c.edits + 1))
                connection.commit()

    def scrub(self) -> None:
        """Leaves no overwritten text in a SQLite file or in its write-ahead log. PostgreSQL's files are its own."""
        if isinstance(self._database, SqliteDatabase):
            with self._explaining(), self._database.engine.connect() as connection:
                connection.exec_driver_sql("VACUUM")
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error) as error:
            # The driver's own words, without the statement and parameters that SQLAlchemy adds.
            cause = str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]
            raise StorageError(f"The registry {self.name} cannot be used: {cause}.") from None

    @contextmanager
    def _transaction(self, *, writing: bool) -> Iterator[Connection]:
        with self._database.engine.connect() as connection:
            self._database.begin(connection, writing=writing)
            if self._format(connection) < schema.FORMAT:
                connection.rollback()
                self._migrate(connection)
                self._database.begin(connection, writing=writing)
            yield connection

    def _format(self, connection: Connection) -> int:
        stamp = str(connection.scalar(text("SELECT version_num FROM alembic_version")))
        if not stamp.isdecimal():
            raise StorageError(
                f"{self.name} holds another application's tables, at Alembic revision {stamp}. "
                "Give the registry a database or a schema of its own."
            )
        if int(stamp) > schema.FORMAT:
            raise StorageError(
                f"The registry {self.name} has format {stamp}, and this Fulmen reads formats up to {schema.FORMAT}. "
                "A newer Fulmen wrote it: upgrade this one."
            )
        return int(stamp)

    def _migrate(self, connection: Connection) -> None:
        from fulmen.platform.registry.migrations import upgrade

        self._database.begin(connection, writing=True)
        upgrade(connection)
        connection.commit()
