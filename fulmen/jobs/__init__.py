"""Work that runs to an end: release and backfill."""
