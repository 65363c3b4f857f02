"""The event log: every row ever ingested, as Parquet files that a manifest lists. The other stores derive from it."""

from fulmen.platform.eventlog.log import EventLog, Part
from fulmen.platform.eventlog.manifest import LOG_FORMAT, Batch, Contents, LogFile

__all__ = ["LOG_FORMAT", "Batch", "Contents", "EventLog", "LogFile", "Part"]
