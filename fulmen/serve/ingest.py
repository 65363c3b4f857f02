"""Stores the rows that arrive over HTTP, through the same pipeline as files.

A child process of the replica does that. In a thread, reading and storing a batch would hold the GIL, which a feature
request gives up at each of its steps. `RowWriter` is the replica's side, and `store_batches` is the child's.
"""

import asyncio
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from functools import lru_cache
from queue import SimpleQueue
from typing import Any

import pyarrow as pa

from fulmen.errors import ConflictError, FulmenError, InputError, NotFoundError, StorageError, listed, suggestion
from fulmen.platform.background import BackgroundTasks
from fulmen.platform.ingest.http import Body, TooLargeError, is_json, unpacked
from fulmen.platform.ingest.pipeline import IngestBatch, commit, essential_columns, prepare
from fulmen.platform.ingest.readers import GZIP
from fulmen.platform.ingest.rows import lacks_columns, misspelling_of
from fulmen.platform.runtime.process import Channel, ChildExitedError, ChildProcess
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores
from fulmen.serve.encoding import BatchReport
from fulmen.serve.metrics import start_logging
from fulmen.serve.schemas import HTTPError, check_json_rows, check_row_count

UNSURE = " The rows may be stored or not. Sent again with the same Idempotency-Key, they count once."

_MAX_GROUP_BYTES = 4 << 20
#: The first start on a machine compiles kernels, and is worth finishing even when its caller has given up.
_GRACE_SECONDS = 300
#: Not the lowest priority, since the child holds locks that other writers wait for.
_NICENESS = 5
#: How much larger than the largest body its rows may be once decoded: "0," becomes eight bytes, and a null as many.
_GROWTH = 8
_MAX_CHARACTERS_LOGGED = 500

_logger = logging.getLogger("fulmen.rows")


@dataclass(frozen=True)
class PostedBatch:
    source: str
    body: bytes = field(repr=False)
    media_type: str
    idempotency_key: str | None


class RowWriter:
    """The batches that arrive during one commit go into the next together. The process starts with the first."""

    def __init__(self, settings: Settings, replica: str) -> None:
        self._settings, self._replica = settings, replica
        self._waiting: SimpleQueue[tuple[PostedBatch, Future[BatchReport]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._child: ChildProcess | None = None

    async def write(self, batch: PostedBatch) -> BatchReport:
        if self._thread.ident is None:
            self._thread.start()
        future = Future[BatchReport]()
        self._waiting.put((batch, future))
        return await asyncio.wrap_future(future)

    def has_process(self) -> bool:
        return self._child is not None and self._child.is_alive

    def close(self) -> None:
        if self._child is not None:
            self._child.close()

    def _keep_writing(self) -> None:
        while True:
            self._write_group()

    def _write_group(self) -> None:
        batches: list[PostedBatch] = []
        futures, size = [], 0
        while not batches or (size < _MAX_GROUP_BYTES and not self._waiting.empty()):
            batch, future = self._waiting.get()
            # A batch whose deadline has passed is dropped.
            if future.set_running_or_notify_cancel():
                batches.append(batch)
                futures.append(future)
                size += len(batch.body)
        for future, outcome in zip(futures, self._store(batches), strict=True):
            if isinstance(outcome, BatchReport):
                future.set_result(outcome)
            else:
                future.set_exception(outcome)

    def _store(self, batches: list[PostedBatch]) -> list[BatchReport | FulmenError]:
        seconds = self._settings.ingest_timeout + _GRACE_SECONDS
        try:
            if self._child is None or not self._child.is_alive:
                self.close()
                self._child = ChildProcess(f"{__name__}:_store_on_demand", self._settings, self._replica)
            self._child.send(batches)
            outcomes: list[BatchReport | FulmenError] = self._child.receive(seconds)
            return outcomes
        except Exception as error:
            # Whatever it was, the thread must go on, and no later group may get this one's answer.
            self.close()
            causes = {ChildExitedError: "it ended", TimeoutError: f"it gave no answer in {seconds:g} s"}
            cause = causes.get(type(error), str(error))
            return [HTTPError(503, f"The process that stores rows failed: {cause}.{UNSURE}") for _ in batches]


def store_batches(stores: Stores, batches: Sequence[PostedBatch]) -> list[BatchReport | FulmenError]:
    """Stores a group of batches, with one commit for each source. Each batch is whole, and fails alone."""
    try:
        # Read each time, since a column that was released a moment ago must not be dropped.
        with stores.registry.read() as registry:
            sources = registry.sources()
    except StorageError as error:
        return [error] * len(batches)
    outcomes: dict[int, BatchReport | FulmenError] = {}
    ready: dict[str, dict[int, IngestBatch]] = defaultdict(dict)
    for number, batch in enumerate(batches):
        try:
            prepared = _read(batch, _source(batch.source, sources), stores.settings)
        except Exception as error:
            outcomes[number] = _as_outcome(error)
        else:
            ready[batch.source][number] = prepared
    for name, numbered in ready.items():
        outcomes.update(zip(numbered, _commit(stores, sources[name], list(numbered.values())), strict=True))
    return [outcomes[number] for number in range(len(batches))]


def _source(name: str, sources: Mapping[str, Source]) -> Source:
    if name not in sources:
        hint = suggestion(name, sources)
        raise NotFoundError(f'No source "{name}" is registered.{hint} `fulmen release` registers a new one.')
    return sources[name]


def _read(batch: PostedBatch, source: Source, settings: Settings) -> IngestBatch:
    max_bytes, declared = settings.max_body_megabytes << 20, source.input_columns
    optional = declared.keys() - essential_columns(source)
    try:
        body = Body(unpacked(Body(batch.body, batch.media_type, max_bytes)), batch.media_type, max_bytes * _GROWTH)
        if body.content.startswith(GZIP):
            raise InputError("The body is compressed twice.")
        if is_json(body):
            check_json_rows(body.content, settings)
        # The registry keeps every column that was ever declared, and a sender may be older or newer than any of them.
        prepared = prepare(source, body, optional=optional, idempotency_key=batch.idempotency_key)
    except TooLargeError as error:
        raise HTTPError(413, f"{error} The limit follows from the server's max_body_megabytes setting.") from None
    if misspelt := [name for name in prepared.absent if misspelling_of(name, prepared.ignored, declared)]:
        raise lacks_columns("the body", misspelt, f"by {source.name}", prepared.ignored, declared)
    check_row_count(prepared.rows_read, settings)
    return prepared


def _commit(stores: Stores, source: Source, batches: Sequence[IngestBatch]) -> list[BatchReport | FulmenError]:
    try:
        committed = commit(source, batches, stores.log, lambda: stores.online)
    except StorageError as error:
        return [HTTPError(503, f"{error}{UNSURE}")] * len(batches)
    except (ConflictError, InputError) as error:
        if len(batches) == 1:
            return [error]
        # Nothing was stored, and the log does not say whose fault it was.
        return [outcome for batch in batches for outcome in _commit(stores, source, [batch])]
    except Exception as error:
        return [_as_outcome(error)] * len(batches)
    if (cause := committed[0].sync_error) is not None:
        traceback = None if isinstance(cause, FulmenError) else cause
        _logger.warning("Rows of %s are stored, but not served yet: %s", source.name, cause, exc_info=traceback)
    for batch in batches:
        if batch.ignored:
            _warn_of_ignored(source.name, listed(batch.ignored)[:_MAX_CHARACTERS_LOGGED])
    # The response takes those fields of the report that apply to a request.
    reports: list[dict[str, Any]] = [
        vars(report) | {"rows": rows, "served": error is None} for report, rows, error in committed
    ]
    return [BatchReport(*(report[field.name] for field in fields(BatchReport))) for report in reports]


@lru_cache(maxsize=256)
def _warn_of_ignored(source: str, columns: str) -> None:
    """Cached, so that it is logged once. Many senders never read the answer, which lists them each time."""
    _logger.warning("Rows of %s have columns that no release declares, which are not stored: %r", source, columns)


def _as_outcome(error: Exception) -> FulmenError:
    if isinstance(error, FulmenError):
        return error
    _logger.error("A batch of rows failed.", exc_info=error)
    return HTTPError(500, f"The server failed with {type(error).__name__}. Its log has the details.")


def _store_on_demand(replica: Channel, settings: Settings, name: str) -> None:
    """The child process. It is killed when the replica ends, which at no instant leaves a part of a batch stored."""
    # Serving comes first.
    os.nice(_NICENESS)
    pa.set_cpu_count(1)
    start_logging(settings, name, to_file=False)
    stores = Stores(settings)
    BackgroundTasks(stores)
    while True:
        replica.send(store_batches(stores, replica.receive()))
