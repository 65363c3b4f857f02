"""Backfill on Ray: its tasks, the process that holds the connection, and submitting the whole as a job."""
