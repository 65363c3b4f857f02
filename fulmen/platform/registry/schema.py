"""The registry's tables. Features and models share one set of names. The queue's times are seconds since 1970."""

from sqlalchemy import (
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    LargeBinary,
    MetaData,
    Table,
)

from fulmen.platform.runtime.sql import Integer, Text

#: The newest revision in migrations/versions. Alembic's stamp is the registry's format version.
FORMAT = 2

metadata = MetaData()

#: One row.
head = Table(
    "head",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    # The committed release.
    Column("release", Integer, nullable=False),
    # Counts write transactions, so that a reader can tell whether what it read earlier still holds.
    Column("edits", Integer, nullable=False),
    # The worker that may propose and commit releases.
    Column("coordinator", Text),
)

#: The lease of each queue worker.
runners = Table(
    "runners",
    metadata,
    Column("token", Text, primary_key=True),
    Column("machine", Text, nullable=False),
    Column("pid", Integer, nullable=False),
    Column("expires_at", Double, nullable=False),
    # Only for a server's worker: the commands that share this machine, Python and folder hand their work to it.
    Column("workspace", Text),
)

#: The processes that serve. replicas.py explains how a rollout uses it.
replicas = Table(
    "replicas",
    metadata,
    Column("name", Text, primary_key=True),
    # Tells a SQLite file from a copy of it.
    Column("registry_file", Text, nullable=False),
    Column("machine", Text, nullable=False),
    Column("pid", Integer, nullable=False),
    # While this process runs, a replica that died is replaced.
    Column("server_pid", Integer, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("answers_until", Double, nullable=False),
    # What it serves.
    Column("release", Integer, nullable=False),
    Column("plan", Text, nullable=False),
    # The proposed release that it should build, and whether it is its turn to pass the gate and serve that.
    Column("target", Integer),
    Column("may_swap", Boolean, nullable=False),
    # Its CanaryResult for the target, as JSON.
    Column("canary", Text),
)

#: One for each command that asked for changes.
submissions = Table(
    "submissions",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("created_at", Double, nullable=False),
    Column("author", Text, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("force", Boolean, nullable=False),
    Column("accept", Boolean, nullable=False),
    # The sources and request fields that its features read, as JSON.
    Column("declarations", Text, nullable=False),
    # The worker that validates and checks its changes.
    Column("owner", Text),
    # The command's settings for validation and the gate, as JSON. Null if the worker's own apply.
    Column("settings", Text),
    # The GitRevision of the command's checkout, as JSON. It is that of each version that the submission brings.
    Column("revision", Text),
    # Whether it also retires what no file declares. Null in format 1.
    Column("sync", Boolean),
)

#: The queue, and its history. `Change` explains the columns.
changes = Table(
    "changes",
    metadata,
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

#: Apart from `changes`, whose rows are rewritten at every step. A config leaves when its change ends.
queued_configs = Table(
    "queued_configs",
    metadata,
    Column("change", Integer, ForeignKey("changes.id"), primary_key=True, autoincrement=False),
    Column("config", Text, nullable=False),
)

#: The changes of one submission that rolled out together. A number is never used again.
releases = Table(
    "releases",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("submission", Integer, ForeignKey("submissions.id"), nullable=False),
    # "proposed", "committed" or "abandoned".
    Column("state", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("size", Integer, nullable=False),
    # While it is rolled out: its Gate, as JSON.
    Column("gate", Text),
    # Why it was abandoned.
    Column("reason", Text),
)

#: What each release does to each name. A null version means that the name was, or is, not live.
moves = Table(
    "moves",
    metadata,
    Column("release", Integer, ForeignKey("releases.number"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("change", Integer, ForeignKey("changes.id"), nullable=False),
    Column("old_version", Integer),
    Column("new_version", Integer),
    Index("moves_by_name", "name"),
)

#: Never changed. Those of a proposed release are deleted if it is abandoned.
versions = Table(
    "versions",
    metadata,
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

#: The sum of the committed moves.
live = Table(
    "live",
    metadata,
    Column("name", Text, primary_key=True),
    Column("version", Integer, nullable=False),
    Column("kind", Text, nullable=False),
    ForeignKeyConstraint(["name", "version"], ["versions.name", "versions.version"]),
    Index("live_by_kind", "kind"),
)

#: How many live features hold each node, so that a change is priced without loading the plan.
live_nodes = Table(
    "live_nodes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("uses", Integer, nullable=False),
)

model_columns = Table(
    "model_columns",
    metadata,
    Column("model", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("reference", Text, nullable=False),
    Column("feature", Text, nullable=False),
    # The feature's version; null while the column follows its releases.
    Column("pin", Integer),
    # Set if the pin is not the author's: the release that changed the feature without this model's checks.
    Column("pinned_in", Integer),
    Index("model_columns_by_feature", "feature"),
)

#: The ONNX files that models' configs name, in pieces, so that no statement is large. Never changed.
model_files = Table(
    "model_files",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

source_versions = Table(
    "source_versions",
    metadata,
    Column("name", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("definition", Text, nullable=False),
    # As in `submissions`.
    Column("revision", Text),
)

#: The newest commits that were released, even if that changed nothing. commits.py explains the columns.
released_commits = Table(
    "released_commits",
    metadata,
    Column("folder", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("scope", Text),
    Column("ancestors", Text, nullable=False),
)

#: `TokenRecord` explains the columns.
tokens = Table(
    "tokens",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("scopes", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
)

request_fields = Table(
    "request_fields",
    metadata,
    Column("name", Text, primary_key=True),
    Column("type", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("file", Text, nullable=False),
    Column("line", Integer),
)
