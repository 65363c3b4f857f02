"""Alembic's scripts for the registry. Imported only when a registry is created or is of an older format."""

import threading
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection

# Alembic keeps the migration under way in a global.
_upgrading = threading.Lock()


def upgrade(connection: Connection) -> None:
    """Brings the database to the newest format, inside the caller's transaction."""
    config = Config(attributes={"connection": connection})
    # Alembic reads its options through configparser, to which "%" is special.
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _upgrading:
        command.upgrade(config, "head")
