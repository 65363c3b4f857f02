"""Where a backfill's work lies, and how much of it may be in memory."""
