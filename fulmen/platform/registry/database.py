"""Opening the registry's database: creating it, checking its format, and its transactions."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, text, update
from sqlalchemy.exc import DBAPIError

from fulmen.errors import StorageError
from fulmen.platform.registry import schema
from fulmen.platform.registry.transactions import Reading, Writing

_SECONDS_TO_WAIT_FOR_A_WRITER = 300


class Registry:
    """Safe to share between threads, and to open from many processes. Only a write creates the database."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._engine = _sqlite(str(path))

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    @contextmanager
    def read(self) -> Iterator[Reading]:
        """One consistent view, which waits for no writer. A registry not yet created reads as empty."""
        if not self.exists():
            with _sqlite(":memory:").connect() as connection:
                schema.metadata.create_all(connection)
                connection.execute(schema.head.insert().values(id=1, release=0, settled=0, edits=0))
                yield Reading(connection)
            return
        with self._transaction("BEGIN") as connection:
            yield Reading(connection)

    @contextmanager
    def write(self, *, is_news: bool = True) -> Iterator[Writing]:
        """One transaction, all or nothing. Writers take turns. Only news wakes those who watch `edits`."""
        if not self.exists():
            self._create()
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield Writing(connection)
            if is_news:
                connection.execute(update(schema.head).values(edits=schema.head.c.edits + 1))
            connection.commit()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                connection.exec_driver_sql(begin)
                if self._format(connection) < schema.FORMAT:
                    connection.rollback()
                    _migrate(connection)
                    connection.exec_driver_sql(begin)
                yield connection
        except (DBAPIError, sqlite3.Error) as error:
            raise StorageError(f"The registry {self.path} cannot be used: {_cause(error)}.") from None

    def _format(self, connection: Connection) -> int:
        stamp = str(connection.scalar(text("SELECT version_num FROM alembic_version")))
        if not stamp.isdecimal() or int(stamp) > schema.FORMAT:
            raise StorageError(
                f"The registry {self.path} has format {stamp}, and this Fulmen reads formats up to {schema.FORMAT}. "
                "A newer Fulmen wrote it: upgrade this one."
            )
        return int(stamp)

    def _create(self) -> None:
        from filelock import FileLock

        # Built aside and then moved, so that nobody ever opens half a registry.
        draft = self.path.with_name(f"{self.path.name}.{uuid4().hex}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock")):
                if self.exists():
                    return
                with _sqlite(str(draft)).connect() as connection:
                    _migrate(connection)
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                draft.rename(self.path)
        except (OSError, DBAPIError, sqlite3.Error) as error:
            with suppress(OSError):
                draft.unlink()
            raise StorageError(f"The registry {self.path} cannot be created: {_cause(error)}.") from None


def _sqlite(database: str) -> Engine:
    # No pool, so no connection outlives its use or crosses a fork. The driver must begin no transaction of its own:
    # it would leave reads and schema changes outside.
    return create_engine(
        URL.create("sqlite", database=database),
        poolclass=NullPool,
        connect_args={"isolation_level": None, "timeout": _SECONDS_TO_WAIT_FOR_A_WRITER},
    )


def _migrate(connection: Connection) -> None:
    from fulmen.platform.registry.migrations import upgrade

    connection.exec_driver_sql("BEGIN IMMEDIATE")
    upgrade(connection)
    connection.commit()


def _cause(error: Exception) -> object:
    """The driver's own words, without the statement and parameters that SQLAlchemy adds."""
    return error.orig if isinstance(error, DBAPIError) else error
