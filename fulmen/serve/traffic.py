"""What a replica has been asked lately: the next plan is warmed for it and tried on it."""

import time
from collections import deque

from fulmen.serve.api.bodies import LargeQuery, Query, Selection

_QUERIES_KEPT = 32
_SECONDS_A_QUERY_IS_KEPT = 60
_SELECTIONS_WARMED = 32
_SELECTIONS_KEPT = 256
_SECONDS_A_SELECTION_IS_IN_USE = 900


class Traffic:
    """Written on the event loop alone. Other threads read a copy, which one C call takes whole."""

    def __init__(self) -> None:
        self._queries: deque[tuple[float, Query]] = deque(maxlen=_QUERIES_KEPT)
        self._last_used: dict[Selection, float] = {}

    def note(self, query: Query) -> None:
        """Call it for a query that was answered."""
        now = time.monotonic()
        if type(query) is not LargeQuery:
            self._queries.append((now, query))
        self._last_used[query.selection] = now
        if len(self._last_used) > _SELECTIONS_KEPT:
            self._last_used = {selection: self._last_used[selection] for selection in self.selections()}

    def queries(self, since: float = float("-inf")) -> list[Query]:
        """The latest first. `since` is on the monotonic clock."""
        oldest = max(since, time.monotonic() - _SECONDS_A_QUERY_IS_KEPT)
        return [query for asked, query in reversed(list(self._queries)) if asked >= oldest]

    def selections(self) -> list[Selection]:
        """The latest first."""
        last_used = self._last_used.copy()
        oldest = time.monotonic() - _SECONDS_A_SELECTION_IS_IN_USE
        latest = sorted(last_used, key=last_used.__getitem__, reverse=True)[:_SELECTIONS_WARMED]
        return [selection for selection in latest if last_used[selection] >= oldest]
