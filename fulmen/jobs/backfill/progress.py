"""How far a backfill has come."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    activity: str
    #: The share of the work that is done, in rows. Until they have all been read, those read so far.
    rows: int
    #: None until they have all been read.
    total: int | None
    #: Of this run alone, without what an earlier one had finished.
    rows_per_second: float | None = None
    seconds_left: float | None = None


Watcher = Callable[[Progress], None]


class Meter:
    """Work is counted in any unit, the same for `total` and for `advance`."""

    def __init__(self, watcher: Watcher | None, rows: int, total: float) -> None:
        self._watcher, self._rows, self._total = watcher, rows, total
        self._started, self._done, self._found_done, self._activity = time.monotonic(), 0.0, 0.0, ""

    def begin(self, activity: str) -> None:
        self._activity = activity
        self.advance(0)

    def advance(self, work: float, *, was_done: bool = False) -> None:
        self._done += work
        self._found_done += work if was_done else 0
        if self._watcher is None:
            return
        rows = min(self._rows, round(self._rows * self._done / self._total))
        rate = self._rows * (self._done - self._found_done) / self._total / (time.monotonic() - self._started)
        left = (self._rows - rows) / rate if rate else None
        self._watcher(Progress(self._activity, rows, self._rows, rate or None, left))
