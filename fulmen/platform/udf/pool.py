"""The worker processes that all UDFs share."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fulmen.operators.udf import Code
from fulmen.platform.udf.worker import Worker, WorkerLostError

# One to work, and one to carry on while a UDF hangs in the first.
_WARM_WORKERS = 2


class NoWorkerError(Exception):
    """No worker can be had, which is not the UDF's fault. The text follows the UDF's name."""


class Pool:
    """Thread-safe. Workers start in the background, and a caller takes whichever is free first."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._most_for_one = max(1, size // 2)
        self._changed = threading.Condition()
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []
        self._busy = Counter[Code]()
        self._starting = 0
        self._fewest = 0
        self._failed_starts, self._start_failure = 0, ""
        self._closed = False

    @contextmanager
    def lend(self, code: Code, check: Callable[[], None]) -> Iterator[Worker]:
        """One UDF gets at most half of the workers, so that it cannot hang in all. `check` raises to end the wait."""
        with self._changed:
            failed_starts = self._failed_starts
            while True:
                check()
                self._drop_dead()
                if self._busy[code] < self._most_for_one:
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

    def each(self) -> Iterator[Worker]:
        """Starts the warm workers, and lends every worker in turn while the others serve."""
        with self._changed:
            self._fewest = min(_WARM_WORKERS, self._size)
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

    def _give_back(self, worker: Worker) -> None:
        if self._closed:
            worker.end()
        self._idle.append(worker)
        self._drop_dead()
        self._changed.notify_all()

    def _drop_dead(self) -> None:
        """One that was killed while it was idle is no UDF's fault."""
        for worker in [worker for worker in self._idle if not worker.is_alive]:
            worker.end()
            self._idle.remove(worker)
            self._workers.remove(worker)
            self._top_up()

    def _top_up(self) -> None:
        while not self._closed and len(self._workers) + self._starting < self._fewest:
            self._start_one()

    def _start_one(self) -> None:
        threading.Thread(target=self._start, name="fulmen-udf-start", daemon=True).start()
        self._starting += 1

    def _start(self) -> None:
        worker, failure = None, "has no worker process, because starting one failed"
        try:
            worker = Worker()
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
