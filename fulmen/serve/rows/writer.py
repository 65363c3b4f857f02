"""A replica's side of the process that stores its batches.

In a thread, reading and storing a batch would hold the GIL, which a feature request lets go at each of its steps.
"""

import asyncio
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue

from fulmen.errors import FulmenError
from fulmen.platform.children import start_connected
from fulmen.platform.settings import Settings
from fulmen.serve.api.bodies import BatchReport
from fulmen.serve.api.refusals import Refusal

UNSURE = " The rows may be stored or not. Sent again with the same Idempotency-Key, they count once."

_BYTES_IN_A_GROUP = 4 << 20
#: The first start on a machine compiles kernels, and is worth finishing even when its caller has given up.
_SECONDS_OF_GRACE = 300


@dataclass(frozen=True)
class Batch:
    source: str
    body: bytes = field(repr=False)
    media_type: str
    idempotency_key: str | None


class RowWriter:
    """The batches that arrive during one commit go into the next together. The process starts with the first."""

    def __init__(self, settings: Settings, replica: str) -> None:
        self._settings, self._replica = settings, replica
        self._waiting: SimpleQueue[tuple[Batch, Future[BatchReport]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._child: _Child | None = None

    async def write(self, batch: Batch) -> BatchReport:
        if self._thread.ident is None:
            self._thread.start()
        future = Future[BatchReport]()
        self._waiting.put((batch, future))
        return await asyncio.wrap_future(future)

    def has_process(self) -> bool:
        return self._child is not None and self._child.is_alive()

    def close(self) -> None:
        if self._child is not None:
            self._child.end()

    def _keep_writing(self) -> None:
        while True:
            self._write_group()

    def _write_group(self) -> None:
        batches: list[Batch] = []
        futures, size = [], 0
        while not batches or (size < _BYTES_IN_A_GROUP and not self._waiting.empty()):
            batch, future = self._waiting.get()
            # One whose deadline has passed is dropped.
            if future.set_running_or_notify_cancel():
                batches.append(batch)
                futures.append(future)
                size += len(batch.body)
        for future, outcome in zip(futures, self._store(batches), strict=True):
            if isinstance(outcome, BatchReport):
                future.set_result(outcome)
            else:
                future.set_exception(outcome)

    def _store(self, batches: list[Batch]) -> list[BatchReport | FulmenError]:
        try:
            if self._child is None or not self._child.is_alive():
                self.close()
                self._child = _Child(self._settings, self._replica)
            return self._child.store(batches, self._settings.ingest_timeout + _SECONDS_OF_GRACE)
        except Exception as error:
            # Whatever it was, the thread must go on, and no later group may get this one's answer.
            self.close()
            cause = "it ended" if isinstance(error, EOFError) else str(error)
            return [Refusal(503, f"The process that stores rows failed: {cause}.{UNSURE}") for _ in batches]


class _Child:
    """It ends by itself when the replica does, and a kill at any instant tears no batch."""

    def __init__(self, settings: Settings, replica: str) -> None:
        self._process, self._channel = start_connected("fulmen.serve.rows.child")
        self._channel.send((settings, replica))

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def store(self, batches: list[Batch], seconds: float) -> list[BatchReport | FulmenError]:
        self._channel.send(batches)
        if not self._channel.poll(seconds):
            raise TimeoutError(f"it gave no answer in {seconds:g} s")
        outcomes: list[BatchReport | FulmenError] = self._channel.recv()
        return outcomes

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
