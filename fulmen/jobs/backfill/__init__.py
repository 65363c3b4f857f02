"""Training data: the serving plan, run over the event log as of each row's own time."""

from fulmen.jobs.backfill.options import BackfillReport, Options, Selection
from fulmen.jobs.backfill.output.manifest import MANIFEST_KEY, NOT_READY_KEY
from fulmen.jobs.backfill.progress import Progress
from fulmen.jobs.backfill.run import backfill, replay, write_backfill

__all__ = [
    "MANIFEST_KEY",
    "NOT_READY_KEY",
    "BackfillReport",
    "Options",
    "Progress",
    "Selection",
    "backfill",
    "replay",
    "write_backfill",
]
