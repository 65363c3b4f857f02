"""Opening the registry's database: checking its format, and its transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, text, update
from sqlalchemy.exc import DBAPIError

from fulmen.errors import StorageError
from fulmen.platform.registry import schema
from fulmen.platform.registry.postgres import PostgresDatabase
from fulmen.platform.registry.sqlite import SqliteDatabase, sqlite_engine
from fulmen.platform.registry.transactions import Reading, Writing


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
    def read(self) -> Iterator[Reading]:
        """One consistent view, which waits for no writer. A registry not yet created reads as empty."""
        with self._explaining():
            if self._database.is_created():
                with self._transaction(writing=False) as connection:
                    yield Reading(connection)
                return
            with sqlite_engine(":memory:").connect() as connection:
                schema.metadata.create_all(connection)
                connection.execute(schema.head.insert().values(id=1, release=0, settled=0, edits=0))
                yield Reading(connection)

    @contextmanager
    def write(self, *, is_news: bool = True) -> Iterator[Writing]:
        """One transaction, all or nothing. Writers take turns. Only news wakes those who watch `edits`."""
        with self._explaining():
            if not self._database.is_created():
                self._database.create()
            with self._transaction(writing=True) as connection:
                yield Writing(connection)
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
