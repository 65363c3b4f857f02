"""Rows that arrive over HTTP. A child process stores them, so that the replica stays free to serve."""

import asyncio
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from queue import SimpleQueue

import pyarrow as pa

from fulmen.errors import ConflictError, FulmenError, InputError, NotFoundError, StorageError, listed, suggestion
from fulmen.platform.background import run_background_tasks
from fulmen.platform.ingest.http import Body, TooLargeError, is_json, unpacked
from fulmen.platform.ingest.pipeline import Prepared, essential_columns, prepare
from fulmen.platform.ingest.readers import GZIP
from fulmen.platform.ingest.rows import lacks_columns, misspelling_of
from fulmen.platform.online.staleness import unacknowledged
from fulmen.platform.runtime.process import Channel, ChildExitedError, ChildProcess
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores
from fulmen.serve.metrics import start_logging
from fulmen.serve.schemas import BatchResponse, HTTPError, check_json_rows, check_row_count

# A replica's side of the process that stores its batches.
#
# In a thread, reading and storing a batch would hold the GIL, which a feature request lets go at each of its steps.

UNSURE = " The rows may be stored or not. Sent again with the same Idempotency-Key, they count once."

_BYTES_IN_A_GROUP = 4 << 20
#: The first start on a machine compiles kernels, and is worth finishing even when its caller has given up.
_SECONDS_OF_GRACE = 300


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
        self._waiting: SimpleQueue[tuple[PostedBatch, Future[BatchResponse]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._child: ChildProcess | None = None

    async def write(self, batch: PostedBatch) -> BatchResponse:
        if self._thread.ident is None:
            self._thread.start()
        future = Future[BatchResponse]()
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
        while not batches or (size < _BYTES_IN_A_GROUP and not self._waiting.empty()):
            batch, future = self._waiting.get()
            # One whose deadline has passed is dropped.
            if future.set_running_or_notify_cancel():
                batches.append(batch)
                futures.append(future)
                size += len(batch.body)
        for future, outcome in zip(futures, self._store(batches), strict=True):
            if isinstance(outcome, BatchResponse):
                future.set_result(outcome)
            else:
                future.set_exception(outcome)

    def _store(self, batches: list[PostedBatch]) -> list[BatchResponse | FulmenError]:
        seconds = self._settings.ingest_timeout + _SECONDS_OF_GRACE
        try:
            if self._child is None or not self._child.is_alive:
                self.close()
                self._child = ChildProcess(f"{__name__}:_store_on_demand", self._settings, self._replica)
            self._child.send(batches)
            outcomes: list[BatchResponse | FulmenError] = self._child.receive(seconds)
            return outcomes
        except Exception as error:
            # Whatever it was, the thread must go on, and no later group may get this one's answer.
            self.close()
            causes = {ChildExitedError: "it ended", TimeoutError: f"it gave no answer in {seconds:g} s"}
            cause = causes.get(type(error), str(error))
            return [HTTPError(503, f"The process that stores rows failed: {cause}.{UNSURE}") for _ in batches]


# Stores a group of batches, with one commit for each source. Each batch is whole, and fails alone.

#: How much larger than the largest body its rows may be once decoded: "0," becomes eight bytes, and a null as many.
_GROWTH = 8
_MAX_CHARACTERS_LOGGED = 500

_logger = logging.getLogger("fulmen.rows")


def store_batches(stores: Stores, batches: Sequence[PostedBatch]) -> list[BatchResponse | FulmenError]:
    try:
        # Read each time, since a column that was released a moment ago must not be dropped.
        with stores.registry.read() as registry:
            sources = registry.sources()
    except StorageError as error:
        return [error] * len(batches)
    outcomes: dict[int, BatchResponse | FulmenError] = {}
    ready: dict[str, dict[int, Prepared]] = defaultdict(dict)
    for number, batch in enumerate(batches):
        try:
            prepared = _read(batch, _source(batch.source, sources), stores.settings)
        except Exception as error:
            outcomes[number] = _as_outcome(error)
        else:
            ready[batch.source][number] = prepared
    for name, own in ready.items():
        outcomes.update(zip(own, _commit(stores, sources[name], list(own.values())), strict=True))
    return [outcomes[number] for number in range(len(batches))]


def _source(name: str, sources: Mapping[str, Source]) -> Source:
    if name not in sources:
        hint = suggestion(name, sources)
        raise NotFoundError(f'No source "{name}" is registered.{hint} `fulmen release` registers a new one.')
    return sources[name]


def _read(batch: PostedBatch, source: Source, settings: Settings) -> Prepared:
    most_bytes, declared = settings.max_body_megabytes << 20, source.input_columns
    optional = declared.keys() - essential_columns(source)
    try:
        body = Body(unpacked(Body(batch.body, batch.media_type, most_bytes)), batch.media_type, most_bytes * _GROWTH)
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
    if isinstance(prepared.part.rows, pa.Table):
        check_row_count(prepared.part.rows.num_rows, settings)
    return prepared


def _commit(stores: Stores, source: Source, batches: Sequence[Prepared]) -> list[BatchResponse | FulmenError]:
    try:
        appended = stores.log.append(source, [batch.part for batch in batches])
    except StorageError as error:
        return [HTTPError(503, f"{error}{UNSURE}")] * len(batches)
    except (ConflictError, InputError) as error:
        if len(batches) == 1:
            return [error]
        # Nothing was stored, and the log does not say whose fault it was.
        return [outcome for batch in batches for outcome in _commit(stores, source, [batch])]
    except Exception as error:
        return [_as_outcome(error)] * len(batches)
    with unacknowledged(stores.log, source.name, appended.batch):
        is_served = _catch_up(stores, source)
    for batch in batches:
        if batch.ignored:
            _warn_of_ignored(source.name, listed(batch.ignored)[:_MAX_CHARACTERS_LOGGED])
    return [
        BatchResponse(
            source=source.name,
            rows=part.rows if part.counted else part.first_rows,
            replayed=not part.counted,
            served=is_served,
            ignored_columns=batch.ignored,
            absent_columns=batch.absent,
            repeated_ids=part.repeated_ids,
            differing_ids=part.differing_ids,
        )
        for batch, part in zip(batches, appended.parts, strict=True)
    ]


@lru_cache(maxsize=256)
def _warn_of_ignored(source: str, columns: str) -> None:
    """Cached, so that it is logged once. Many senders never read the answer, which lists them each time."""
    _logger.warning("Rows of %s have columns that no release declares, which are not stored: %r", source, columns)


def _catch_up(stores: Stores, source: Source) -> bool:
    """The rows are durable by now, and an error would only have their sender double them."""
    try:
        stores.online.catch_up(stores.log, [source])
    except Exception as error:
        is_foreseen = isinstance(error, FulmenError)
        _logger.warning("Rows of %s are stored, but not served yet: %s", source.name, error, exc_info=not is_foreseen)
        return False
    return True


def _as_outcome(error: Exception) -> FulmenError:
    if isinstance(error, FulmenError):
        return error
    _logger.error("A batch of rows failed.", exc_info=error)
    return HTTPError(500, f"The server failed with {type(error).__name__}. Its log has the details.")


# The process that stores a replica's batches. It gets the settings, and then answers each group until it is let go.

# Not the lowest, since it holds locks that other writers wait for.
_NICENESS = 5


def _store_on_demand(replica: Channel, settings: Settings, name: str) -> None:
    """It is killed when the replica ends, and a kill at any instant tears no batch."""
    # Serving comes first.
    os.nice(_NICENESS)
    pa.set_cpu_count(1)
    start_logging(settings, name, to_file=False)
    stores = Stores(settings)
    threading.Thread(target=run_background_tasks, args=(stores, threading.Event()), daemon=True).start()
    while True:
        replica.send(store_batches(stores, replica.receive()))
