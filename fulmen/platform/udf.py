"""Runs users' functions in a pool of worker processes, where one that hangs or crashes fails alone.

A `UdfWorker` is the handle on one process, which runs `udf_worker.py`. A `UdfPool` lends workers to callers. A
`UdfRunner` sets the deadlines, switches off a UDF that hangs or crashes, and retries it until it recovers.
"""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import pyarrow as pa

from fulmen.operators.elementwise import UdfCode
from fulmen.planner.arrow import arrow_type
from fulmen.planner.buffer import UdfResult
from fulmen.planner.steps import all_failed
from fulmen.platform.runtime.process import ChildExitedError, ChildProcess
from fulmen.platform.runtime.threads import Periodic
from fulmen.platform.settings import Settings
from fulmen.platform.udf_worker import decode, encode

#: The time allowed for a process to start, and for the first imports of a function.
_SECONDS_TO_START = 60

#: With two workers, other UDFs carry on while one hangs.
_WARM_WORKERS = 2

_DEFAULT_TIMEOUT = Settings.model_fields["udf_timeout"].default
_DEFAULT_WORKERS = Settings.model_fields["udf_workers"].default
#: These words are in the cause of every call that fails because its UDF is switched off.
SWITCHED_OFF = "is switched off until it recovers"

#: The deadline grows by one timeout for this many rows. A backfill gets more time, since no caller is waiting.
_ROWS_PER_TIMEOUT = 100_000
_ROWS_PER_TIMEOUT_IN_BACKFILL = 5_000

_FIRST_PAUSE = 1
_MAX_PAUSE = 30
# A UDF that nobody asks for may have been retired, so its retries stop until someone asks again.
_SECONDS_UNTIL_RETRIES_STOP = 600

_logger = logging.getLogger("fulmen.udf")


class WorkerLostError(Exception):
    """The worker hung or died, and has been ended. The text follows the UDF's name."""


class UdfWorker:
    """For one thread at a time. The process ends with this object, or with this process however that ends."""

    def __init__(self) -> None:
        self._numbers: dict[UdfCode, int] = {}
        try:
            self._process = ChildProcess("fulmen.platform.udf_worker:serve")
            self._exchange(_SECONDS_TO_START)
        except (OSError, WorkerLostError) as error:
            raise WorkerLostError(f"has no worker process, because starting one failed: {error}") from None

    def end(self) -> None:
        self._process.close()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive

    def has(self, code: UdfCode) -> bool:
        return code in self._numbers

    def load(self, code: UdfCode) -> None:
        if code not in self._numbers:
            number = len(self._numbers)
            self._exchange(_SECONDS_TO_START, ("load", number, code.name, code.source, arrow_type(code.returns)))
            self._numbers[code] = number

    def call(self, code: UdfCode, arguments: pa.Buffer, seconds: float) -> UdfResult:
        self.load(code)
        # The search for the rows that raise gets half the time, so that its last try is not taken for a hang.
        body, causes = self._exchange(seconds, ("call", self._numbers[code], seconds / 2, arguments))
        values, failures = decode(body)
        return UdfResult(values, failures.to_numpy(), [f"the UDF {code.name} {why}" for why in causes])

    def _exchange(self, seconds: float, message: object = None) -> Any:
        """Sends the message, if there is one, and waits for the answer. Each first import restarts the clock."""
        imports_end = time.monotonic() + _SECONDS_TO_START
        try:
            if message is not None:
                self._process.send(message, seconds)
            while (answer := self._process.receive(seconds)) == "importing":
                if time.monotonic() > imports_end + seconds:
                    raise TimeoutError
        except TimeoutError:
            self.end()
            raise WorkerLostError(f"timed out: it was cut off at its deadline of {seconds:.3g} s") from None
        except ChildExitedError as ending:
            raise WorkerLostError(f"crashed its process, which {ending}") from None
        except BaseException:
            # After Ctrl-C, the answer that is still to come would be taken for that of the next call.
            self.end()
            raise
        return answer


class NoWorkerError(Exception):
    """No worker can be had, which is not the UDF's fault. The text follows the UDF's name."""


class UdfPool:
    """Thread-safe. Workers start in the background, and a caller takes whichever is free first."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._max_per_udf = max(1, size // 2)
        self._changed = threading.Condition()
        self._workers: list[UdfWorker] = []
        self._idle: list[UdfWorker] = []
        self._busy = Counter[UdfCode]()
        self._starting = 0
        self._min_workers = 0
        self._failed_starts, self._start_failure = 0, ""
        self._closed = False

    @contextmanager
    def lend(self, code: UdfCode, check: Callable[[], None]) -> Iterator[UdfWorker]:
        """One UDF gets at most half of the workers, so that it cannot hang in all. `check` raises to end the wait."""
        with self._changed:
            failed_starts = self._failed_starts
            while True:
                check()
                self._drop_dead()
                if self._busy[code] < self._max_per_udf:
                    if self._idle:
                        break
                    if self._closed or self._failed_starts > failed_starts:
                        raise NoWorkerError(self._start_failure)
                    if not self._starting and len(self._workers) < self._size:
                        self._start_one()
                self._changed.wait()
            worker = next((worker for worker in reversed(self._idle) if worker.has(code)), self._idle[-1])
            self._idle.remove(worker)
            self._busy[code] += 1
        try:
            yield worker
        finally:
            with self._changed:
                self._busy -= Counter([code])
                self._give_back(worker)

    def lend_in_turn(self) -> Iterator[UdfWorker]:
        """Starts the warm workers, and lends every worker in turn while the others serve."""
        with self._changed:
            self._min_workers = min(_WARM_WORKERS, self._size)
            self._drop_dead()
            self._top_up()
            self._changed.wait_for(lambda: not self._starting)
            workers = list(self._workers)
        for worker in workers:
            with self._changed:
                while worker in self._workers and worker not in self._idle:
                    self._changed.wait()
                if worker not in self._idle:
                    continue
                self._idle.remove(worker)
            try:
                yield worker
            finally:
                with self._changed:
                    self._give_back(worker)

    def close(self) -> None:
        with self._changed:
            self._closed, self._start_failure = True, "has no worker process: they have been shut down"
            for worker in self._idle:
                worker.end()
            self._drop_dead()
            self._changed.notify_all()

    def _give_back(self, worker: UdfWorker) -> None:
        if self._closed:
            worker.end()
        self._idle.append(worker)
        self._drop_dead()
        self._changed.notify_all()

    def _drop_dead(self) -> None:
        """Replaces the workers that died while idle, so that no UDF is blamed for them."""
        for worker in [worker for worker in self._idle if not worker.is_alive]:
            worker.end()
            self._idle.remove(worker)
            self._workers.remove(worker)
            self._top_up()

    def _top_up(self) -> None:
        while not self._closed and len(self._workers) + self._starting < self._min_workers:
            self._start_one()

    def _start_one(self) -> None:
        threading.Thread(target=self._start, name="fulmen-udf-start", daemon=True).start()
        self._starting += 1

    def _start(self) -> None:
        worker, failure = None, "has no worker process, because starting one failed"
        try:
            worker = UdfWorker()
        except WorkerLostError as error:
            failure = str(error)
        finally:
            with self._changed:
                self._starting -= 1
                if worker is None:
                    self._failed_starts, self._start_failure = self._failed_starts + 1, failure
                    self._changed.notify_all()
                else:
                    self._workers.append(worker)
                    self._give_back(worker)


class _UdfCall(NamedTuple):
    arguments: pa.Buffer
    seconds: float
    asked_at: float


@dataclass
class _Outage:
    cause: str
    #: What the next retry runs. Not the call that failed, or one bad value would keep the UDF off for ever.
    latest: _UdfCall | None
    retries: Periodic | None = None

    def stop_retrying(self) -> None:
        if self.retries:
            self.retries.stop()
        self.latest = self.retries = None


class _SwitchedOffError(Exception):
    pass


class UdfRunner:
    """Thread-safe. It starts no process until a UDF is warmed or called."""

    def __init__(
        self, timeout: float = _DEFAULT_TIMEOUT, workers: int = _DEFAULT_WORKERS, *, for_backfill: bool = False
    ) -> None:
        self._timeout, self._size = timeout, workers
        self._rows_per_timeout = _ROWS_PER_TIMEOUT_IN_BACKFILL if for_backfill else _ROWS_PER_TIMEOUT
        self._begin()

    def _begin(self) -> None:
        self._pool = UdfPool(self._size)
        self._outages: dict[UdfCode, _Outage] = {}
        self._lock, self._is_closed = threading.Lock(), False
        self._owner = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pool = self._process_pool()
        with self._lock:
            self._is_closed = True
            for outage in self._outages.values():
                outage.stop_retrying()
        pool.close()

    def another(self) -> "UdfRunner":
        """A runner for serving, with the same limits, but with workers and outages of its own."""
        return UdfRunner(self._timeout, self._size)

    def warm(self, codes: Iterable[UdfCode]) -> None:
        """Starts workers and has each import what the UDFs need. It calls none of them."""
        for code in codes:
            for worker in self._process_pool().lend_in_turn():
                try:
                    if code not in self._outages:
                        worker.load(code)
                except WorkerLostError as error:
                    self._switch_off(code, str(error), None)

    def run(self, code: UdfCode, columns: Sequence[pa.Array]) -> UdfResult:
        rows = len(columns[0])
        call = _UdfCall(encode(columns), self._timeout * (1 + rows / self._rows_per_timeout), time.monotonic())
        try:
            with self._process_pool().lend(code, lambda: self._refuse_if_off(code, call)) as worker:
                try:
                    return worker.call(code, call.arguments, call.seconds)
                except WorkerLostError as error:
                    # Before the worker goes back, which wakes the calls that wait for their turn.
                    raise _SwitchedOffError(self._switch_off(code, str(error), call)) from None
        except (_SwitchedOffError, NoWorkerError) as error:
            return all_failed(code, rows, f"the UDF {code.name} {error}")

    def _process_pool(self) -> UdfPool:
        # After a fork, two processes on one socket would read each other's answers.
        if self._owner != os.getpid():
            self._begin()
        return self._pool

    def _refuse_if_off(self, code: UdfCode, call: _UdfCall) -> None:
        with self._lock:
            if outage := self._outages.get(code):
                outage.latest = call
                self._keep_retrying(code, outage)
                raise _SwitchedOffError(outage.cause)

    def _switch_off(self, code: UdfCode, why: str, call: _UdfCall | None) -> str:
        cause = f"{why}, and {SWITCHED_OFF}"
        with self._lock:
            if code not in self._outages:
                _logger.warning("The UDF %s %s.", code.name, cause)
                self._outages[code] = _Outage(cause, call)
                self._keep_retrying(code, self._outages[code])
        return cause

    def _keep_retrying(self, code: UdfCode, outage: _Outage) -> None:
        if outage.retries is None and not self._is_closed:
            outage.retries = Periodic(partial(self._retry, code, outage), _FIRST_PAUSE)

    def _retry(self, code: UdfCode, outage: _Outage) -> None:
        with self._lock:
            call, retries = outage.latest, outage.retries
            if call is None or retries is None or time.monotonic() - call.asked_at > _SECONDS_UNTIL_RETRIES_STOP:
                outage.stop_retrying()
                return
        if not _answers(code, call):
            retries.seconds = min(2 * retries.seconds, _MAX_PAUSE)
            return
        with self._lock:
            del self._outages[code]
            outage.stop_retrying()
        _logger.warning("The UDF %s has recovered and is switched on again.", code.name)


def _answers(code: UdfCode, call: _UdfCall) -> bool:
    """Tries the call in a new worker, so that no request waits for it. An exception counts as an answer."""
    try:
        worker = UdfWorker()
        worker.call(code, call.arguments, call.seconds)
    except WorkerLostError:
        return False
    worker.end()
    return True
