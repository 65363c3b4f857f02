"""Features, models, the queue, releases, sources and request fields."""

from alembic import op
from sqlalchemy import Boolean, Column, DateTime, Double, ForeignKey, ForeignKeyConstraint, Index

from fulmen.platform.runtime.sql import Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    head = op.create_table(
        "head",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("release", Integer, nullable=False),
        Column("settled", Integer, nullable=False),
        Column("edits", Integer, nullable=False),
        Column("coordinator", Text),
    )
    op.create_table(
        "runners",
        Column("token", Text, primary_key=True),
        Column("machine", Text, nullable=False),
        Column("pid", Integer, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
    op.create_table(
        "submissions",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("created_at", Double, nullable=False),
        Column("author", Text, nullable=False),
        Column("priority", Integer, nullable=False),
        Column("force", Boolean, nullable=False),
        Column("accept", Boolean, nullable=False),
        Column("declarations", Text, nullable=False),
        Column("owner", Text),
    )
    op.create_table(
        "changes",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("submission", Integer, ForeignKey("submissions.id"), nullable=False),
        Column("name", Text, nullable=False),
        Column("kind", Text, nullable=False),
        Column("action", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("reason", Text),
        Column("accepted", Text),
        Column("base", Integer),
        Column("version", Integer),
        Column("release", Integer),
        Column("judged_at", Integer),
        Column("trial", Integer),
        Column("attempts", Integer, nullable=False),
        Column("faults", Integer, nullable=False),
        Column("cost", Double, nullable=False),
        Column("output_id", Text),
        Column("digest", Text),
        Column("type", Text),
        Column("file", Text),
        Column("line", Integer),
        Column("needs", Text, nullable=False),
        Column("started_at", Double),
        Column("ready_at", Double),
        Column("finished_at", Double),
        Index("changes_by_name", "name"),
        Index("changes_by_state", "state"),
        Index("changes_by_submission", "submission"),
    )
    op.create_table(
        "queued_configs",
        Column("change", Integer, ForeignKey("changes.id"), primary_key=True, autoincrement=False),
        Column("config", Text, nullable=False),
    )
    op.create_table(
        "releases",
        Column("number", Integer, primary_key=True, autoincrement=False),
        Column("submission", Integer, ForeignKey("submissions.id"), nullable=False),
        Column("state", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("size", Integer, nullable=False),
    )
    op.create_table(
        "moves",
        Column("release", Integer, ForeignKey("releases.number"), primary_key=True),
        Column("name", Text, primary_key=True),
        Column("kind", Text, nullable=False),
        Column("change", Integer, ForeignKey("changes.id"), nullable=False),
        Column("old_version", Integer),
        Column("new_version", Integer),
        Index("moves_by_name", "name"),
    )
    op.create_table(
        "versions",
        Column("name", Text, primary_key=True),
        Column("version", Integer, primary_key=True),
        Column("kind", Text, nullable=False),
        Column("release", Integer, ForeignKey("releases.number"), nullable=False),
        Column("output_id", Text, nullable=False),
        Column("digest", Text, nullable=False),
        Column("type", Text),
        Column("file", Text, nullable=False),
        Column("line", Integer),
        Column("config", Text, nullable=False),
    )
    op.create_table(
        "live",
        Column("name", Text, primary_key=True),
        Column("version", Integer, nullable=False),
        Column("kind", Text, nullable=False),
        ForeignKeyConstraint(["name", "version"], ["versions.name", "versions.version"]),
        Index("live_by_kind", "kind"),
    )
    op.create_table(
        "live_nodes",
        Column("id", Text, primary_key=True),
        Column("uses", Integer, nullable=False),
    )
    op.create_table(
        "model_columns",
        Column("model", Text, primary_key=True),
        Column("version", Integer, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("reference", Text, nullable=False),
        Column("feature", Text, nullable=False),
        Column("pin", Integer),
        Column("pinned_in", Integer),
        Index("model_columns_by_feature", "feature"),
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
        Column("scope", Text, nullable=False),
        Column("file", Text, nullable=False),
        Column("line", Integer),
    )
    op.create_table(
        "tokens",
        Column("digest", Text, primary_key=True),
        Column("name", Text, nullable=False),
        Column("scopes", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("revoked_at", Double),
    )
    op.bulk_insert(head, [{"id": 1, "release": 0, "settled": 0, "edits": 0}])
