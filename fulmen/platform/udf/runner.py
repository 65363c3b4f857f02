"""Runs UDFs for a plan: sets their deadlines, switches off one that hangs or crashes, and tries it again."""

import logging
import os
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import pyarrow as pa

from fulmen.operators.udf import Code
from fulmen.planner.runner import Outcome, all_failed
from fulmen.platform.settings import Settings
from fulmen.platform.udf.pool import NoWorkerError, Pool
from fulmen.platform.udf.wire import encode
from fulmen.platform.udf.worker import Worker, WorkerLostError

_DEFAULT_TIMEOUT = Settings.model_fields["udf_timeout"].default
_DEFAULT_WORKERS = Settings.model_fields["udf_workers"].default
#: In the cause of every call that an outage fails, whichever call brought it about.
SWITCHED_OFF = "is switched off until it recovers"

#: The deadline grows by one timeout for this many rows. Nobody waits on a backfill's single call.
_ROWS_PER_TIMEOUT = 100_000
_ROWS_PER_TIMEOUT_IN_BACKFILL = 5_000

_FIRST_PAUSE = 1
_LONGEST_PAUSE = 30
# A UDF that nobody asks for may have been retired, so its retries rest until someone does.
_SECONDS_UNTIL_REST = 600

_logger = logging.getLogger("fulmen.udf")


class _Call(NamedTuple):
    arguments: pa.Buffer
    seconds: float
    asked_at: float


@dataclass
class _Outage:
    cause: str
    #: What the next retry runs. Not the call that failed, or one bad value would keep the UDF off for ever.
    latest: _Call | None
    is_retrying: bool = False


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
        self._pool = Pool(self._size)
        self._outages: dict[Code, _Outage] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._owner = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        self._pool.close()

    def another(self) -> "UdfRunner":
        """For serving, with the same limits, but with workers and outages of its own."""
        return UdfRunner(self._timeout, self._size)

    def warm(self, codes: Iterable[Code]) -> None:
        """Starts workers and has each import what the UDFs need. It calls none of them."""
        for code in codes:
            for worker in self._own_pool().each():
                try:
                    if code not in self._outages:
                        worker.load(code)
                except WorkerLostError as error:
                    self._switch_off(code, str(error), None)

    def run(self, code: Code, columns: Sequence[pa.Array]) -> Outcome:
        rows = len(columns[0])
        call = _Call(encode(columns), self._timeout * (1 + rows / self._rows_per_timeout), time.monotonic())
        try:
            with self._own_pool().lend(code, lambda: self._refuse_if_off(code, call)) as worker:
                try:
                    return worker.call(code, call.arguments, call.seconds)
                except WorkerLostError as error:
                    # Before the worker goes back, which wakes the calls that wait for their turn.
                    raise _SwitchedOffError(self._switch_off(code, str(error), call)) from None
        except (_SwitchedOffError, NoWorkerError) as error:
            return all_failed(code, rows, f"the UDF {code.name} {error}")

    def _own_pool(self) -> Pool:
        # After a fork, two processes on one socket would read each other's answers.
        if self._owner != os.getpid():
            self._begin()
        return self._pool

    def _refuse_if_off(self, code: Code, call: _Call) -> None:
        with self._lock:
            if outage := self._outages.get(code):
                outage.latest = call
                self._keep_retrying(code, outage)
                raise _SwitchedOffError(outage.cause)

    def _switch_off(self, code: Code, why: str, call: _Call | None) -> str:
        cause = f"{why}, and {SWITCHED_OFF}"
        with self._lock:
            if code not in self._outages:
                _logger.warning("The UDF %s %s.", code.name, cause)
                self._outages[code] = _Outage(cause, call)
                self._keep_retrying(code, self._outages[code])
        return cause

    def _keep_retrying(self, code: Code, outage: _Outage) -> None:
        if not outage.is_retrying:
            threading.Thread(target=self._retry, args=(code, outage), name="fulmen-udf-retry", daemon=True).start()
            outage.is_retrying = True

    def _retry(self, code: Code, outage: _Outage) -> None:
        pause = _FIRST_PAUSE
        while not self._closed.wait(pause):
            with self._lock:
                call = outage.latest
                if call is None or time.monotonic() - call.asked_at > _SECONDS_UNTIL_REST:
                    outage.latest, outage.is_retrying = None, False
                    return
            if _answers(code, call):
                with self._lock:
                    del self._outages[code]
                _logger.warning("The UDF %s has recovered and is switched on again.", code.name)
                return
            pause = min(2 * pause, _LONGEST_PAUSE)


def _answers(code: Code, call: _Call) -> bool:
    """In a worker of its own, so that no request waits for it. Raising counts: that harms nothing else."""
    try:
        worker = Worker()
        worker.call(code, call.arguments, call.seconds)
    except WorkerLostError:
        return False
    worker.end()
    return True
