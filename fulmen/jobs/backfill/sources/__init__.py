"""The events that a backfill reads: which state of each source, from the log or in place."""
