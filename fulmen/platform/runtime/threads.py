"""Background threads: work that repeats, waiting for a condition, and living with forks."""

import atexit
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

from fulmen.errors import FulmenError

T = TypeVar("T")

_EXIT_WAIT_SECONDS = 5
_GIL_SWITCH_SECONDS = 0.0002
_MIN_POLL_SECONDS = 0.005
_POLL_BACKOFF = 0.04
MAX_POLL_SECONDS = 0.25

_logger = logging.getLogger("fulmen.background")

_switch_lock = threading.Lock()
#: For each `yielding_gil` block that is running, the switch interval from before the first of them.
_saved_intervals: list[float] = []


class Periodic:
    """Calls a function in a daemon thread, with a pause before each call, until it is stopped.

    A call that raises does not end the thread. Its error is logged after `failure`, once for as long as it stays the
    same. With no `failure`, a FulmenError is expected and is not logged. Use it in a `with` block, or call `stop`.
    """

    def __init__(
        self,
        function: Callable[[], object],
        seconds: float,
        failure: str | None = None,
        logger: logging.Logger = _logger,
    ) -> None:
        #: The pause. The function may change it.
        self.seconds = seconds
        self._function, self._failure, self._logger = function, failure, logger
        self._is_stopped = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fulmen-periodic", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(wait=True)

    def wake(self) -> None:
        """Cuts the present or the next pause short."""
        self._woken.set()

    def stop(self, *, wait: bool = False) -> None:
        """No further call begins. With `wait`, this returns once the present one has ended."""
        self._is_stopped = True
        self._woken.set()
        if wait:
            self._thread.join()

    def _run(self) -> None:
        last_error = None
        while not self._is_stopped:
            self._woken.wait(self.seconds)
            self._woken.clear()
            if self._is_stopped:
                return
            try:
                self._function()
                last_error = None
            except Exception as error:
                is_foreseen = isinstance(error, FulmenError)
                if str(error) != last_error and (self._failure or not is_foreseen):
                    failure = self._failure or "A background task failed."
                    self._logger.warning("%s %s", failure, error, exc_info=not is_foreseen)
                last_error = str(error)


def wait_until(condition: Callable[[], T], timeout: float = math.inf, interval: float = 0.05) -> T:
    """Calls `condition` until it gives something true or the time is up, and returns what it gave last."""
    deadline = time.monotonic() + timeout
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(interval)
    return result


def poll_pause(idle_seconds: float, longest: float = MAX_POLL_SECONDS) -> float:
    """One event tends to follow another, so a poller looks often after each, and then ever less."""
    return min(longest, _MIN_POLL_SECONDS + idle_seconds * _POLL_BACKOFF)


class ForkLock:
    """A background thread holds it for a short piece of work, and a fork or the end of Python waits for that.

    A forked child must not inherit the locks that the work takes, since no thread of its own would release them. Nor
    may Python go down around a thread that is inside Arrow, LMDB or SQLite. Make one only at the top of a module.
    """

    def __init__(self) -> None:
        self._renew()
        atexit.register(lambda: self._lock.acquire(timeout=_EXIT_WAIT_SECONDS))
        os.register_at_fork(before=self.__enter__, after_in_parent=self.__exit__, after_in_child=self._renew)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _renew(self) -> None:
        self._lock = threading.RLock()


@contextmanager
def yielding_gil() -> Iterator[None]:
    """Wraps long work in a thread, so that it hardly delays requests.

    A request releases the GIL at each of its steps, and by default would wait 5 ms each time to get it back. So the
    interpreter switches threads more often for as long as any such block runs.
    """
    with _switch_lock:
        _saved_intervals.append(_saved_intervals[0] if _saved_intervals else sys.getswitchinterval())
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    try:
        yield
    finally:
        with _switch_lock:
            saved = _saved_intervals.pop()
            if not _saved_intervals:
                sys.setswitchinterval(saved)
