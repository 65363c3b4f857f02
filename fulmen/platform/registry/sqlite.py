"""The registry as a SQLite file."""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from fulmen.errors import StorageError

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
