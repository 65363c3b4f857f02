"""Training data: the serving plan, run over the event log as of each row's own time."""

from fulmen.jobs.backfill.run import NOT_READY_KEY, backfill

__all__ = ["NOT_READY_KEY", "backfill"]
