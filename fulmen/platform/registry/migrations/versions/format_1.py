"""Features, releases, sources and request fields."""

from alembic import op
from sqlalchemy import Boolean, Column, DateTime, ForeignKey, ForeignKeyConstraint, Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    head = op.create_table(
        "head",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("release", Integer, nullable=False),
        Column("edits", Integer, nullable=False),
    )
    op.bulk_insert(head, [{"id": 1, "release": 0, "edits": 0}])
    op.create_table(
        "releases",
        Column("number", Integer, primary_key=True, autoincrement=False),
        Column("created_at", DateTime(timezone=True), nullable=False),
        Column("author", Text, nullable=False),
        Column("forced", Boolean, nullable=False),
    )
    op.create_table(
        "feature_versions",
        Column("name", Text, primary_key=True),
        Column("version", Integer, primary_key=True),
        Column("output_id", Text, nullable=False),
        Column("digest", Text, nullable=False),
        Column("file", Text, nullable=False),
        Column("line", Integer),
        Column("config", Text, nullable=False),
    )
    op.create_table(
        "changes",
        Column("release", Integer, ForeignKey("releases.number"), primary_key=True),
        Column("name", Text, primary_key=True),
        Column("old_version", Integer),
        Column("new_version", Integer),
    )
    op.create_table(
        "live_features",
        Column("name", Text, primary_key=True),
        Column("version", Integer, nullable=False),
        ForeignKeyConstraint(["name", "version"], ["feature_versions.name", "feature_versions.version"]),
    )
    op.create_table(
        "source_versions",
        Column("name", Text, primary_key=True),
        Column("version", Integer, primary_key=True),
        Column("created_at", DateTime(timezone=True), nullable=False),
        Column("definition", Text, nullable=False),
    )
    op.create_table(
        "request_fields",
        Column("name", Text, primary_key=True),
        Column("type", Text, nullable=False),
        Column("file", Text, nullable=False),
        Column("line", Integer),
    )
