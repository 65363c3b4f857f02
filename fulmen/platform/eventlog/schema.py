"""The tables of the event log's manifest. `manifest.py` creates, upgrades, reads and writes them."""

import sqlalchemy as sa

tables = sa.MetaData()

head = sa.Table(
    "log",
    tables,
    # Random. It starts the name of every file, so that no log ever deletes another's.
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("format", sa.Integer, nullable=False),
    # The sequence number of the last row committed.
    sa.Column("position", sa.BigInteger, nullable=False),
    # How often orphans have been set aside, and how often an entity has been erased.
    sa.Column("sweeps", sa.BigInteger, nullable=False),
    sa.Column("erasures", sa.BigInteger, nullable=False),
    # Until this time, one process has claimed the compaction of all sources.
    sa.Column("claimed_until", sa.BigInteger, nullable=False),
    # The position at which a log of format 1 was upgraded.
    sa.Column("upgraded_at", sa.BigInteger, nullable=False, server_default="0"),
)
sources = sa.Table(
    "log_sources",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("time", sa.Text),
    sa.Column("id", sa.Text),
    sa.Column("columns", sa.JSON, nullable=False),
    sa.Column("batch", sa.Text, nullable=False),
    sa.Column("last_sequence", sa.BigInteger, nullable=False),
    sa.Column("rows", sa.BigInteger, nullable=False),
    sa.Column("newest", sa.BigInteger),
    sa.Column("generation", sa.BigInteger, nullable=False),
    sa.Column("purged_before", sa.BigInteger),
    sa.Column("purged_at", sa.BigInteger),
    sa.Column("dropped_before", sa.BigInteger),
    sa.Column("versioning", sa.JSON(none_as_null=True)),
    sa.Column("batch_count", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("ingested_at", sa.BigInteger),
)
# The erasures that have begun and not ended.
erasures = sa.Table(
    "log_erasures",
    tables,
    # A hash of the two other columns, since a value may be too long for an index.
    sa.Column("id", sa.LargeBinary, primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    # A JSON object of columns and their values as text.
    sa.Column("entity", sa.Text, nullable=False),
)
batches = sa.Table(
    "log_batches",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("last_sequence", sa.BigInteger, primary_key=True),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("committed_at", sa.BigInteger, nullable=False),
    # Null for a commit that is no ingest, such as an undo.
    sa.Column("number", sa.BigInteger),
    sa.Column("rows", sa.BigInteger),
    sa.Column("undone_at", sa.BigInteger),
    # The rows that did not count. The batch has a sequence number for each of these and of `rows`, up to its last.
    sa.Column("left_out", sa.BigInteger, nullable=False, server_default="0"),
)
# The files of a source's shadowed rows are listed here too, under the name that `files.shadow_of` gives.
files = sa.Table(
    "log_files",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("last_sequence", sa.BigInteger, primary_key=True),
    sa.Column("first_sequence", sa.BigInteger, nullable=False),
    sa.Column("path", sa.Text, nullable=False),
    sa.Column("rows", sa.BigInteger, nullable=False),
    sa.Column("memory_bytes", sa.BigInteger, nullable=False),
    sa.Column("min_time", sa.BigInteger),
    sa.Column("max_time", sa.BigInteger),
    sa.Column("ingested_at", sa.BigInteger),
    sa.Column("deleted", sa.LargeBinary),
    # The rows of a small batch, until a compaction moves them into Parquet. `files.LogFile` explains the columns.
    sa.Column("content", sa.LargeBinary),
)
# Each undo, replaced load, erase and drop. `deletion.Removal` explains the columns.
removals = sa.Table(
    "log_removals",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("sequence", sa.BigInteger, primary_key=True),
    sa.Column("cause", sa.Text, nullable=False),
    sa.Column("first_removed", sa.BigInteger, nullable=False),
    sa.Column("files", sa.Text),
    sa.Column("added", sa.LargeBinary),
    sa.Column("traces", sa.Text),
)
# Digests of the entities that were erased, which erased.py reads and writes.
erased = sa.Table(
    "log_erased",
    tables,
    sa.Column("piece", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("columns", sa.JSON, nullable=False),
    sa.Column("digests", sa.LargeBinary, nullable=False),
)
# Files that were listed once. They wait out a grace period, since a standby or a backup may still list them.
replaced = sa.Table(
    "log_replaced",
    tables,
    sa.Column("path", sa.Text, primary_key=True),
    sa.Column("replaced_at", sa.BigInteger, nullable=False),
    sa.Index("log_replaced_by_time", "replaced_at"),
)
# The files, tables and snapshots that each source has taken. `loads.Load` explains the columns.
loads = sa.Table(
    "log_loads",
    tables,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("batch", sa.BigInteger, nullable=False),
    sa.Column("ingested_at", sa.BigInteger, nullable=False),
    sa.Column("name", sa.Text),
    sa.Column("place", sa.LargeBinary),
    sa.Column("folder", sa.LargeBinary),
    sa.Column("digest", sa.LargeBinary),
    sa.Column("size", sa.BigInteger),
    sa.Column("head", sa.LargeBinary),
    sa.Column("version", sa.Text),
    sa.Column("reading", sa.JSON, nullable=False),
    sa.Column("as_of", sa.BigInteger),
    sa.Column("snapshot_at", sa.BigInteger),
    sa.Column("rows", sa.LargeBinary, nullable=False),
    sa.Column("reserved", sa.LargeBinary, nullable=False),
    sa.Column("replaced", sa.JSON, nullable=False),
    sa.Column("followed_by", sa.BigInteger),
    sa.Column("counts", sa.Boolean, nullable=False),
    *(sa.Index(f"log_loads_by_{name}", "source", name) for name in ("batch", "place", "folder", "digest", "head")),
)
# The idempotency keys that each source has taken, and the files that it took in format 1.
receipts = sa.Table(
    "log_receipts",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("receipt", sa.LargeBinary, primary_key=True),
    sa.Column("digest", sa.LargeBinary),
    sa.Column("rows", sa.BigInteger, nullable=False),
    # Null for one that is kept for ever.
    sa.Column("expires_at", sa.BigInteger),
    # The number of the batch that brought it. Null in format 1, and if there was no row.
    sa.Column("batch", sa.BigInteger),
    sa.Index("log_receipts_by_expiry", "expires_at"),
    sqlite_with_rowid=False,
)
# The index of stored ids, which dedup.py reads and writes.
ids = sa.Table(
    "log_ids",
    tables,
    sa.Column("piece", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("bucket", sa.Integer, nullable=False),
    sa.Column("entries", sa.LargeBinary, nullable=False),
    # A word for each entry, which tells its row. Null in format 1.
    sa.Column("sequences", sa.LargeBinary),
    sa.Index("log_ids_by_bucket", "source", "bucket"),
)
# The repeats that equal a stored row, and the rows that have another turn than their own. repeats.py explains both.
copies = sa.Table(
    "log_copies",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("last_sequence", sa.BigInteger, primary_key=True),
    sa.Column("first_sequence", sa.BigInteger, nullable=False),
    sa.Column("first_original", sa.BigInteger, nullable=False),
    sa.Column("last_original", sa.BigInteger, nullable=False),
    sa.Column("copies", sa.LargeBinary, nullable=False),
)
ranks = sa.Table(
    "log_ranks",
    tables,
    sa.Column("piece", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("rank", sa.BigInteger, nullable=False),
    sa.Column("rows", sa.LargeBinary, nullable=False),
)
# How far each partition of a source's topic has been read. It moves in the transaction that commits those rows.
stream_offsets = sa.Table(
    "log_stream_offsets",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("partition", sa.Integer, primary_key=True),
    # The topic's name, and the ID of its cluster.
    sa.Column("topic", sa.Text, nullable=False),
    sa.Column("next_offset", sa.BigInteger, nullable=False),
    # The partition's end, as a consumer last saw it.
    sa.Column("end_offset", sa.BigInteger, nullable=False),
    # The last message that was read, by which a topic that was made anew is told from the old one.
    sa.Column("last_offset", sa.BigInteger),
    sa.Column("last_checksum", sa.BigInteger),
    # How many messages have been read in all, and how many of them were set aside.
    sa.Column("messages", sa.BigInteger, nullable=False),
    sa.Column("rejected", sa.BigInteger, nullable=False),
)
# The consumers that share out a source's partitions. One that ended with an error stays until another takes over.
stream_consumers = sa.Table(
    "log_stream_consumers",
    tables,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("expires_at", sa.BigInteger, nullable=False),
    # Messages a second.
    sa.Column("rate", sa.Double, nullable=False),
    sa.Column("error", sa.Text),
)
# The messages that could not be read as rows, until they are loaded, discarded or erased.
stream_rejects = sa.Table(
    "log_stream_rejects",
    tables,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("partition", sa.Integer, nullable=False),
    sa.Column("offset", sa.BigInteger, nullable=False),
    # Kafka's, in milliseconds.
    sa.Column("timestamp", sa.BigInteger),
    sa.Column("key", sa.LargeBinary),
    sa.Column("value", sa.LargeBinary),
    # The value as JSON, if it could be decoded.
    sa.Column("document", sa.Text),
    sa.Column("cause", sa.Text, nullable=False),
    sa.Column("rejected_at", sa.BigInteger, nullable=False),
    sa.Index("log_stream_rejects_by_time", "source", "rejected_at"),
)
