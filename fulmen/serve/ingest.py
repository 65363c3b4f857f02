"""Stores the rows that arrive over HTTP, through the same pipeline as files.

A child process of the replica does that. In a thread, reading and storing a batch would hold the GIL, which a feature
request gives up at each of its steps. `RowWriter` is the replica's side, and `store_batches` is the child's.

Each source has one group of batches with the child at a time, in a thread of its own there. The batches that arrive
meanwhile form its next group, and so share a commit. No source waits for another's group.
"""

import asyncio
import gc
import logging
import os
import pickle
import socket
import sys
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import fields
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from fulmen.errors import ConflictError, FulmenError, InputError, StorageError, listed
from fulmen.operators.types import DType
from fulmen.planner.arrow import read_entries
from fulmen.platform.background import BackgroundTasks
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.ingest.flat import MAX_FLAT_BYTES
from fulmen.platform.ingest.http import Body, TooLargeError, is_json, unpacked
from fulmen.platform.ingest.pipeline import IngestBatch, commit, essential_columns, prepare
from fulmen.platform.ingest.readers import GZIP
from fulmen.platform.ingest.rows import lacks_columns, misspelling_of
from fulmen.platform.online.index import TAIL_ROWS
from fulmen.platform.online.lmdb import LmdbStore
from fulmen.platform.online.lmdb_files import deferring_flushes
from fulmen.platform.registry.views import registered_source
from fulmen.platform.runtime.process import (
    MESSAGE_LENGTH,
    Channel,
    ChildExitedError,
    ChildProcess,
    avoid_huge_pages,
    framed,
)
from fulmen.platform.runtime.sql import keep_connections_open
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores
from fulmen.serve.encoding import BatchReport
from fulmen.serve.logs import start_logging
from fulmen.serve.schemas import HTTPError, check_json_rows, check_row_count

UNSURE = " The rows may be stored or not. Sent again with the same Idempotency-Key, they count once."

_MAX_GROUP_BYTES = 4 << 20
#: So few batches cost less than a further commit.
_SMALL_GROUP = 8
#: The first start on a machine compiles kernels, and is worth finishing even when its caller has given up.
_GRACE_SECONDS = 300
#: Not the lowest priority, since the child holds locks that other writers wait for.
_NICENESS = 5
#: How much larger than the largest body its rows may be once decoded: "0," becomes eight bytes, and a null as many.
_GROWTH = 8
_MAX_CHARACTERS_LOGGED = 500
_MAX_SOURCES_AT_ONCE = 64
_RECEIVE_BYTES = 1 << 16
_GIL_SWITCH_SECONDS = 0.0005

_logger = logging.getLogger("fulmen.rows")


Outcome = BatchReport | FulmenError


class PostedBatch(NamedTuple):
    source: str
    body: bytes
    media_type: str
    idempotency_key: str | None


class _WriterProcess:
    """The child, and the sockets to its threads. Each socket carries one group at a time, and then its outcomes."""

    def __init__(self, settings: Settings, replica: str) -> None:
        self.child = ChildProcess(f"{__name__}:_store_on_demand", settings, replica)
        self._idle: list[socket.socket] = []

    async def store(self, batches: list[PostedBatch]) -> list[Outcome]:
        loop, answer = asyncio.get_running_loop(), bytearray()
        end = self._idle.pop() if self._idle else self.child.connect()
        try:
            await loop.sock_sendall(end, framed(batches))
            head = MESSAGE_LENGTH.size
            while len(answer) < head or len(answer) < head + MESSAGE_LENGTH.unpack_from(answer)[0]:
                if not (piece := await loop.sock_recv(end, _RECEIVE_BYTES)):
                    raise EOFError("it ended")
                answer += piece
        except BaseException:
            # No later group may get this one's answer.
            end.close()
            raise
        self._idle.append(end)
        outcomes: list[Outcome] = pickle.loads(answer[head:])
        return outcomes

    def close(self) -> None:
        self.child.close()
        while self._idle:
            self._idle.pop().close()


class RowWriter:
    """Call `write` on one event loop. The process starts with the first batch, unless it was started ahead."""

    def __init__(self, settings: Settings, replica: str) -> None:
        self._settings, self._replica = settings, replica
        #: A source is here for as long as a task writes its batches.
        self._waiting: dict[str, deque[tuple[PostedBatch, asyncio.Future[BatchReport]]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns = asyncio.Semaphore(_MAX_SOURCES_AT_ONCE)
        self._process: _WriterProcess | None = None

    def start(self) -> _WriterProcess:
        """Starts the process, unless it is running."""
        if self._process is None or not self._process.child.is_alive:
            self.close()
            self._process = _WriterProcess(self._settings, self._replica)
        return self._process

    def wait_until_ready(self) -> None:
        """For a process that was started ahead. If it has failed, the first batch starts another."""
        if self._process is not None:
            with suppress(ChildExitedError, TimeoutError):
                self._process.child.receive(_GRACE_SECONDS)

    async def write(self, batch: PostedBatch) -> BatchReport:
        future: asyncio.Future[BatchReport] = asyncio.get_running_loop().create_future()
        if batch.source not in self._waiting:
            self._waiting[batch.source] = deque()
            task = asyncio.create_task(self._write_waiting(batch.source))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._waiting[batch.source].append((batch, future))
        return await future

    def has_process(self) -> bool:
        return self._process is not None and self._process.child.is_alive

    def close(self) -> None:
        if self._process is not None:
            self._process.close()

    async def _write_waiting(self, source: str) -> None:
        waiting, answered = self._waiting[source], 0
        try:
            while waiting:
                # A group takes at most half of the senders, counting those that were just answered. The child then
                # stores one half while this process talks to the other, and the two do not wait for each other in turn.
                max_batches = max(_SMALL_GROUP, (len(waiting) + answered + 1) // 2)
                group, size = list[tuple[PostedBatch, asyncio.Future[BatchReport]]](), 0
                while waiting and size < _MAX_GROUP_BYTES and len(group) < max_batches:
                    batch, future = waiting.popleft()
                    # A batch whose deadline has passed is dropped.
                    if not future.cancelled():
                        group.append((batch, future))
                        size += len(batch.body)
                outcomes = await self._store([batch for batch, _ in group]) if group else []
                answered = len(group)
                for (_, future), outcome in zip(group, outcomes, strict=True):
                    if future.cancelled():
                        continue
                    if isinstance(outcome, BatchReport):
                        future.set_result(outcome)
                    else:
                        future.set_exception(outcome)
        finally:
            del self._waiting[source]

    async def _store(self, batches: list[PostedBatch]) -> list[Outcome]:
        seconds, process = self._settings.ingest_timeout + _GRACE_SECONDS, None
        try:
            async with self._turns, asyncio.timeout(seconds):
                process = self.start()
                return await process.store(batches)
        except Exception as error:
            if process is not None:
                process.close()
            cause = f"it gave no answer in {seconds:g} s" if isinstance(error, TimeoutError) else str(error)
            return [HTTPError(503, f"The process that stores rows failed: {cause}.{UNSURE}") for _ in batches]


def store_batches(stores: Stores, batches: Sequence[PostedBatch]) -> list[Outcome]:
    """Stores a group of batches, with one commit for each source. Each batch is whole, and fails alone."""
    try:
        # It is asked each time, since a column that was released a moment ago must not be dropped.
        sources = stores.registry.current_sources()
    except StorageError as error:
        return [error] * len(batches)
    outcomes: dict[int, Outcome] = {}
    ready: dict[str, dict[int, IngestBatch]] = defaultdict(dict)
    for number, batch in enumerate(batches):
        try:
            prepared = _read(batch, registered_source(sources, batch.source), stores.settings)
        except Exception as error:
            outcomes[number] = _as_outcome(error)
        else:
            ready[batch.source][number] = prepared
    for name, numbered in ready.items():
        outcomes.update(zip(numbered, _commit(stores, sources[name], list(numbered.values())), strict=True))
    return [outcomes[number] for number in range(len(batches))]


def _read(batch: PostedBatch, source: Source, settings: Settings) -> IngestBatch:
    max_bytes, declared = settings.max_body_megabytes << 20, source.input_columns
    optional = declared.keys() - essential_columns(source)
    try:
        body = Body(unpacked(Body(batch.body, batch.media_type, max_bytes)), batch.media_type, max_bytes * _GROWTH)
        if body.content.startswith(GZIP):
            raise InputError("The body is compressed twice.")
        if is_json(body) and not _is_within_limits(body.content, settings):
            check_json_rows(body.content, settings)
        # The registry keeps every column that was ever declared, and a sender may be older or newer than any of them.
        prepared = prepare(source, body, optional=optional, idempotency_key=batch.idempotency_key)
    except TooLargeError as error:
        raise HTTPError(413, f"{error} The limit follows from the server's max_body_megabytes setting.") from None
    if prepared.ignored and (
        misspelt := [name for name in prepared.absent if misspelling_of(name, prepared.ignored, declared)]
    ):
        raise lacks_columns("the body", misspelt, f"by {source.name}", prepared.ignored, declared)
    check_row_count(prepared.rows_read, settings)
    return prepared


def _is_within_limits(text: bytes, settings: Settings) -> bool:
    """Whether JSON is so small that it need not be measured before it is parsed."""
    return len(text) <= MAX_FLAT_BYTES and text.count(b"[") + text.count(b"{") <= settings.max_nesting


def _commit(stores: Stores, source: Source, batches: Sequence[IngestBatch]) -> list[Outcome]:
    try:
        stores.require_fit_readers(source)
    except StorageError as error:
        return [HTTPError(503, str(error))] * len(batches)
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


@deferring_flushes()
def _store_on_demand(replica: Channel, settings: Settings, name: str) -> None:
    """The child process. It is killed when the replica ends, which at no instant leaves a part of a batch stored."""
    # Serving comes first.
    os.nice(_NICENESS)
    start_logging(settings, name, to_file=False)
    # A small batch would otherwise wait 5 ms at each of its steps while another thread compacts.
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    prepare_for_writing()
    stores = Stores(settings)
    # A store that cannot be reached is for the first batch to report.
    with suppress(FulmenError):
        for source in islice(stores.registry.current_sources(), 1):
            stores.log.contents(source)
            stores.online.state(source)
    gc.freeze()
    BackgroundTasks(stores)
    replica.send("ready")
    while True:
        threading.Thread(target=_store_groups, args=(replica.accept(), stores), daemon=True).start()


def _store_groups(channel: Channel, stores: Stores) -> None:
    with closing(channel), suppress(EOFError, OSError):
        while True:
            batches = channel.receive()
            try:
                channel.send(store_batches(stores, batches))
            except Exception as error:
                channel.send([_as_outcome(error)] * len(batches))


def prepare_for_writing() -> None:
    """Sets up a process of the server that does nothing but store rows."""
    pa.set_cpu_count(1)
    avoid_huge_pages()
    keep_connections_open()
    warm_up_writing()


def warm_up_writing() -> None:
    """Stores a few rows in a temporary folder, so that the first real batch waits for no import and no kernel."""
    read_entries.load()
    source = Source("warm", "events", {"key": DType.INT, "text": DType.STR}, "time", (("key",),))
    with suppress(OSError, StorageError), tempfile.TemporaryDirectory(prefix="fulmen-") as folder:
        log, store = EventLog(Path(folder, "log")), LmdbStore(Path(folder, "online"))
        for count in (1, 1, 2 * TAIL_ROWS):
            body = b"[%b]" % b",".join([b'{"key": 1, "text": "a", "time": "2024-01-01T00:00:00Z"}'] * count)
            commit(source, [prepare(source, Body(body, "application/json"))], log, lambda: store)
