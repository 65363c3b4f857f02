"""The event log: every row ever ingested, as Parquet files that a manifest lists. The other stores derive from it."""
