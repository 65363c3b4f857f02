"""Connections to the PostgreSQL of `registry_url`, for whatever keeps tables there."""

import os
from functools import cache

from sqlalchemy import Connection, Engine, create_engine

from fulmen.platform.extras import require_extra
from fulmen.platform.urls import check_url


@cache
def postgres_engine(url: str, timeout: float) -> Engine:
    """One pool for each process. It connects on first use, and replaces connections that have died."""
    check_url(url, "registry_url", ("postgresql", "postgres"))
    require_extra("psycopg", "postgres", "registry_url")
    from fulmen.platform.postgres.connection import connector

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
