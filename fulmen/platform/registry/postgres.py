"""The registry as tables in PostgreSQL."""

from sqlalchemy import Connection, text

from fulmen.masking import masked_url
from fulmen.platform.postgres import postgres_engine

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
        if not writing:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            return
        # Under a stricter level the view would date from before the wait for the lock.
        connection.exec_driver_sql(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL idle_in_transaction_session_timeout = '{_SILENT_WRITER_SECONDS}s'; "
            f"SELECT pg_advisory_xact_lock({_WRITERS_LOCK})"
        )

    def create(self) -> None:
        from fulmen.platform.registry.migrations import upgrade

        with self.engine.connect() as connection:
            self.begin(connection, writing=True)
            upgrade(connection)
            connection.commit()
