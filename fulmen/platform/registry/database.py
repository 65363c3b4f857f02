"""Opens the registry's database, in SQLite or PostgreSQL, and brings it to the current format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, NullPool, create_engine, text, update

from fulmen.errors import StorageError
from fulmen.platform.registry import schema
from fulmen.platform.registry.transactions import RegistryReader, RegistryWriter
from fulmen.platform.runtime.sql import DatabaseOptions, PostgresDatabase, open_database

_OPTIONS = DatabaseOptions(
    "The registry", wal=True, marker_table="alembic_version", writer_lock=int.from_bytes(b"fulmen:r"), idle_seconds=60
)


class Registry:
    """Safe to share between threads, and to open from many processes. Only a write creates the database."""

    def __init__(self, location: Path | str, timeout: float = 3) -> None:
        """`location` is a SQLite file, or the URL of a PostgreSQL database. Nothing connects before the first use."""
        self._database = open_database(location, _OPTIONS, timeout)
        #: Where it is, without any password.
        self.name = self._database.name

    def exists(self) -> bool:
        """Asks no server: a registry that a URL names is taken to exist."""
        return isinstance(self._database, PostgresDatabase) or self._database.is_created()

    @contextmanager
    def read(self) -> Iterator[RegistryReader]:
        """One consistent view, which waits for no writer. A registry not yet created reads as empty."""
        if self._database.is_created():
            with self._transaction(write=False) as connection:
                yield RegistryReader(connection)
            return
        with create_engine("sqlite://", poolclass=NullPool).connect() as connection:
            schema.metadata.create_all(connection)
            connection.execute(schema.head.insert().values(id=1, release=0, settled=0, edits=0))
            yield RegistryReader(connection)

    @contextmanager
    def write(self, *, is_news: bool = True) -> Iterator[RegistryWriter]:
        """One transaction, all or nothing. Writers take turns. With `is_news`, it wakes those who watch `edits`."""
        if not self._database.is_created():
            self._database.create(_migrate)
        with self._transaction(write=True) as connection:
            yield RegistryWriter(connection)
            if is_news:
                connection.execute(update(schema.head).values(edits=schema.head.c.edits + 1))

    def scrub(self) -> None:
        """Leaves no overwritten text in a SQLite file or in its write-ahead log. PostgreSQL's files are its own."""
        self._database.scrub()

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Connection]:
        with self._database.transaction(write=write) as connection:
            if self._format(connection) == schema.FORMAT:
                yield connection
                return
        with self._database.transaction(write=True) as connection:
            _migrate(connection)
        with self._database.transaction(write=write) as connection:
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


def _migrate(connection: Connection) -> None:
    # Alembic is slow to import, and a registry of the current format does not need it.
    from fulmen.platform.registry.migrations import upgrade

    upgrade(connection)
