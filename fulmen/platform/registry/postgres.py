"""The registry as tables in PostgreSQL."""

from sqlalchemy import Connection, text

from fulmen.masking import masked_url
from fulmen.platform.postgres import begin_reading, begin_writing, postgres_engine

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
