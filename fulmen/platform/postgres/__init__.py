"""Connections to the PostgreSQL of `registry_url`, for whatever keeps tables there."""

import os
from functools import cache

from sqlalchemy import Engine, create_engine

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
