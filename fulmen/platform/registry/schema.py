"""The registry's tables. Only `head` and `live_features` are ever updated; the rest are only added to."""

from sqlalchemy import Boolean, Column, DateTime, ForeignKey, ForeignKeyConstraint, Integer, MetaData, Table, Text

#: The newest revision in migrations/versions. Alembic's stamp is the registry's format version.
FORMAT = 1

metadata = MetaData()

#: One row. A reader that holds release N needs only the `changes` after N, up to this row's release.
head = Table(
    "head",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("release", Integer, nullable=False),
    # Counts write transactions, so that a writer can tell whether what it read earlier still holds.
    Column("edits", Integer, nullable=False),
)

releases = Table(
    "releases",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("author", Text, nullable=False),
    Column("forced", Boolean, nullable=False),
)

feature_versions = Table(
    "feature_versions",
    metadata,
    Column("name", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("output_id", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("file", Text, nullable=False),
    Column("line", Integer),
    Column("config", Text, nullable=False),
)

#: What each release did to each feature. A null version means that the feature was, or is, not live.
changes = Table(
    "changes",
    metadata,
    Column("release", Integer, ForeignKey("releases.number"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("old_version", Integer),
    Column("new_version", Integer),
)

#: The sum of all changes up to the head's release.
live_features = Table(
    "live_features",
    metadata,
    Column("name", Text, primary_key=True),
    Column("version", Integer, nullable=False),
    ForeignKeyConstraint(["name", "version"], ["feature_versions.name", "feature_versions.version"]),
)

source_versions = Table(
    "source_versions",
    metadata,
    Column("name", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("definition", Text, nullable=False),
)

request_fields = Table(
    "request_fields",
    metadata,
    Column("name", Text, primary_key=True),
    Column("type", Text, nullable=False),
    Column("file", Text, nullable=False),
    Column("line", Integer),
)
