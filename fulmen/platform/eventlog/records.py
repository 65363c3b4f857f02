"""What goes into the event log, and what it tells of itself."""

from fulmen.platform.eventlog.append import MAX_EXAMPLES, Appended, BatchPart, PartOutcome
from fulmen.platform.eventlog.files import LogFile, progress_of
from fulmen.platform.eventlog.manifest import Batch, Contents

__all__ = ["MAX_EXAMPLES", "Appended", "Batch", "BatchPart", "Contents", "LogFile", "PartOutcome", "progress_of"]
