"""SQL that works alike in SQLite and PostgreSQL."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection, Engine, Executable, Select, create_engine

from fulmen.platform.settings import check_url, require_extra

# Statements over more rows than one statement takes.

#: Keeps a statement below every database's limit on parameters, and a bulk write's memory small.
_BATCH = 5_000

T = TypeVar("T")


def batches(items: Iterable[T]) -> Iterator[list[T]]:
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


# Column types that hold the same values, in the same order, in SQLite and in PostgreSQL.


class _PostgresText(sa.TypeDecorator[str]):
    """PostgreSQL refuses NUL. A reason that quotes one would else fail every runner that tried to record it."""

    impl = sa.Text(collation="C")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\0", "\N{REPLACEMENT CHARACTER}")


Integer = sa.Integer().with_variant(sa.BigInteger(), "postgresql")
Text = sa.Text().with_variant(_PostgresText(), "postgresql")


# Connections to the PostgreSQL of `registry_url`, for whatever keeps tables there.


@cache
def postgres_engine(url: str, timeout: float) -> Engine:
    """One pool for each process. It connects on first use, and replaces connections that have died."""
    check_url(url, "registry_url", ("postgresql", "postgres"))
    require_extra("psycopg", "postgres", "registry_url")
    from fulmen.platform.runtime.postgres import connector

    engine = create_engine(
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


def begin_reading(connection: Connection) -> None:
    connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")


def begin_writing(connection: Connection, lock: int, silent_seconds: int) -> None:
    """Waits for an advisory lock. The server ends the transaction if this process is silent for that long."""
    connection.exec_driver_sql(
        # Under a stricter level the view would date from before the wait for the lock.
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
        f"SET LOCAL idle_in_transaction_session_timeout = '{silent_seconds}s'; "
        # A server that is tuned for speed would acknowledge commits that its crash can still undo.
        "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'; "
        f"SELECT pg_advisory_xact_lock({lock})"
    )
