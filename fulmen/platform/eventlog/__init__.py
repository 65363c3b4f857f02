"""The event log: every row ever ingested, as Parquet files that a manifest lists. The other stores derive from it."""

from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.records import Appended, Batch, Contents, LogFile, Part, PartOutcome
from fulmen.platform.eventlog.schema import LOG_FORMAT

__all__ = ["LOG_FORMAT", "Appended", "Batch", "Contents", "EventLog", "LogFile", "Part", "PartOutcome"]
