"""Where the manifest lives: in SQLite beside the files, or in the PostgreSQL of `registry_url`."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

import sqlalchemy as sa

from fulmen.masking import masked_url
from fulmen.platform.postgres import begin_reading, begin_writing, postgres_engine

MANIFEST_FILE = "manifest.sqlite"

_LOCK_WAIT_SECONDS = 600
_WRITERS_LOCK = int.from_bytes(b"fulmen:l")


class Database(Protocol):
    name: str

    def begin(self, *, write: bool) -> AbstractContextManager[sa.Connection]:
        """One consistent view. Writers take turns, across processes too. Nothing is kept without a commit."""


class SqliteDatabase:
    """It keeps a rollback journal, not a write-ahead log, so an idle connection holds no lock.

    A fork, or a copy of the folder made by this process, would otherwise drop that lock unnoticed.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / MANIFEST_FILE
        self.name = str(self._path)
        url = sa.URL.create("sqlite", database=self.name)
        options = {"timeout": _LOCK_WAIT_SECONDS, "isolation_level": None, "check_same_thread": False}
        self._engine = sa.create_engine(url, pool_size=2, max_overflow=-1, connect_args=options, hide_parameters=True)
        sa.event.listen(self._engine, "connect", _configure)
        weakref.finalize(self, self._engine.dispose)
        self._opened: tuple[int, int | None] | None = None
        self._turn = threading.Lock()

    @contextmanager
    def begin(self, *, write: bool) -> Iterator[sa.Connection]:
        self._follow_file()
        # SQLite's own wait polls, so threads queue here.
        with self._turn if write else nullcontext(), self._engine.connect() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def _follow_file(self) -> None:
        """A kept connection must outlive neither a fork nor the deletion of its file."""
        try:
            opened = os.getpid(), self._path.stat().st_ino
        except FileNotFoundError:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._engine.dispose()
            return
        if opened != self._opened:
            if self._opened is not None and self._opened[0] != opened[0]:
                self._turn = threading.Lock()
            self._engine.dispose()
            self._opened = opened


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # FULL would leave the journal's removal, which is the commit, unsynced.
    connection.execute("PRAGMA synchronous = EXTRA")
    connection.execute("PRAGMA secure_delete = ON")
    # Readers are shut out from the moment that a transaction outgrows its cache.
    connection.execute("PRAGMA cache_size = -65536")


class PostgresDatabase:
    def __init__(self, url: str, timeout: float) -> None:
        self.name = masked_url(url)
        self._engine = postgres_engine(url, timeout)

    @contextmanager
    def begin(self, *, write: bool) -> Iterator[sa.Connection]:
        with self._engine.connect() as connection:
            if write:
                begin_writing(connection, _WRITERS_LOCK, _LOCK_WAIT_SECONDS)
            else:
                begin_reading(connection)
            yield connection
