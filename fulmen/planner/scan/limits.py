"""Windows that reach past the rows at hand: back into purged history, or ahead of the newest row."""

from collections.abc import Sequence

import numpy as np

from fulmen.operators.jit import Ints
from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import from_micros
from fulmen.operators.windows import TIME_SLOT
from fulmen.planner.buffer import Buffer, Frame
from fulmen.planner.scan.chains import Aggregation


class Limits:
    def __init__(self, source: str, lookup_slot: int, aggregations: Sequence[Aggregation], cut_ages: Ints) -> None:
        self._source, self._lookup_slot = source, lookup_slot
        self._slots = np.concatenate([each.first_slot + np.arange(len(each.far_cuts)) for each in aggregations])
        self._oldest = cut_ages[np.concatenate([each.far_cuts for each in aggregations]), None]
        self._ahead = -cut_ages[np.concatenate([each.by_window["near_cut"] for each in aggregations]), None]
        self._longest = int(self._oldest.max())
        self.looks_ahead = bool(self._ahead.max() > 0)

    def blank_unfinished(self, frame: Frame, newest: int | None) -> None:
        """A window after the request is null until the source has a row at or past its end."""
        ends = frame.cells[TIME_SLOT] + self._ahead
        self._overwrite(frame, (self._ahead > 0) & (ends > newest if newest is not None else True), NULL)

    def fail_purged(self, frame: Frame, buffer: Buffer, purged_before: int) -> None:
        times = frame.cells[TIME_SLOT]
        if not len(times) or times.min() - self._longest >= purged_before:
            return
        since = from_micros(purged_before).isoformat()
        status = buffer.status_for(f"its window reaches rows of {self._source} that were purged, those before {since}")
        # A null key never had any rows.
        reaches = (times - self._oldest < purged_before) & (frame.status[self._lookup_slot] == VALID)
        self._overwrite(frame, reaches, status)

    def _overwrite(self, frame: Frame, where: np.ndarray, status: int) -> None:
        frame.cells[self._slots] = np.where(where, 0, frame.cells[self._slots])
        frame.status[self._slots] = np.where(where, status, frame.status[self._slots])
