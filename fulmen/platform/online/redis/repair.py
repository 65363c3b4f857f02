"""Mends a source in the background as soon as a request finds it lost."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from fulmen.errors import FulmenError
from fulmen.platform.source import Source

_SECONDS_BETWEEN_ATTEMPTS = 0.5

_logger = logging.getLogger("fulmen.online")


class Repairs:
    """One at a time. Requests that still find a loss start the next."""

    def __init__(self, sources: Mapping[str, Source], mend: Callable[[Source], None]) -> None:
        self._sources, self._mend = sources, mend
        self._running = threading.Lock()
        self._lost: set[str] = set()
        self._last_failure = ""

    def report_loss(self, source: str) -> None:
        if source in self._sources:
            self._lost.add(source)
            if self._running.acquire(blocking=False):
                threading.Thread(target=self._run, daemon=True).start()

    def attempt(self, source: Source) -> None:
        """A failure is logged, and not again while its cause stays the same."""
        try:
            self._mend(source)
        except FulmenError as error:
            if str(error) != self._last_failure:
                _logger.warning("Features that read the online store may not be ready. %s", error)
            self._last_failure = str(error)

    def _run(self) -> None:
        try:
            lost, self._lost = self._lost, set()
            for name in lost.copy():
                self.attempt(self._sources[name])
            time.sleep(_SECONDS_BETWEEN_ATTEMPTS)
        finally:
            self._running.release()
