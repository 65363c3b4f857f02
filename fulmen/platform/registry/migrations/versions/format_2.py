"""Replicas, and what a rollout and its worker need to know: the registry becomes the only channel between them."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, LargeBinary

from fulmen.platform.runtime.sql import Integer, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "replicas",
        Column("name", Text, primary_key=True),
        Column("registry_file", Text, nullable=False),
        Column("machine", Text, nullable=False),
        Column("pid", Integer, nullable=False),
        Column("server_pid", Integer, nullable=False),
        Column("expires_at", Double, nullable=False),
        Column("answers_until", Double, nullable=False),
        Column("release", Integer, nullable=False),
        Column("plan", Text, nullable=False),
        Column("target", Integer),
        Column("may_swap", Boolean, nullable=False),
        Column("canary", Text),
    )
    op.create_table(
        "model_files",
        Column("sha256", Text, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("content", LargeBinary, nullable=False),
    )
    op.create_table(
        "released_commits",
        Column("folder", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("scope", Text),
        Column("ancestors", Text, nullable=False),
    )
    op.add_column("runners", Column("workspace", Text))
    op.add_column("submissions", Column("settings", Text))
    op.add_column("submissions", Column("revision", Text))
    op.add_column("submissions", Column("sync", Boolean))
    op.add_column("source_versions", Column("revision", Text))
    op.add_column("releases", Column("gate", Text))
    op.add_column("releases", Column("reason", Text))
    with op.batch_alter_table("head") as head:
        head.drop_column("settled")
    # In format 1, the first replica of a registry in PostgreSQL created these. They held nothing that lasts.
    op.execute("DROP TABLE IF EXISTS fleet_calls")
    op.execute("DROP TABLE IF EXISTS fleet_replicas")
