"""Samples the requests that a replica answers, for the request log."""

import logging
import random
import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from fulmen.errors import FulmenError
from fulmen.planner.outputs import RunResult, RunResults
from fulmen.planner.program import Program
from fulmen.platform.engine import Engine
from fulmen.platform.request_log import RequestLog, Served, Session, carriers_in, to_rows
from fulmen.platform.runtime.threads import Periodic
from fulmen.platform.stores import Stores
from fulmen.serve.schemas import BatchQuery, Query, QuerySelection

#: Beyond this, requests go unlogged until the next write, so that a slow disk cannot use up the memory.
_MAX_UNWRITTEN_BYTES = 32 << 20
_BYTES_PER_REQUEST = 2048
_BYTES_PER_CANDIDATE = 256

_logger = logging.getLogger("fulmen.request_log")


class _LogState(NamedTuple):
    """How many erasures the event log has had, and the generation of each source."""

    erasures: int
    generations: dict[str, Any]


class RequestSampler:
    """Writes a share of the requests to the request log. A request only appends to a list, and a thread writes it."""

    def __init__(self, stores: Stores, replica: str) -> None:
        self._stores, self._replica = stores, replica
        self._share = stores.settings.request_log_share
        self._log = RequestLog(stores.settings)
        self._waiting: list[tuple[Engine, Query, RunResult]] = []
        self._waiting_bytes = 0
        self._adding, self._writing = threading.Lock(), threading.Lock()
        self._flusher: Periodic | None = None
        #: The event log's state from before any waiting request was answered. None if it could not be read.
        self._log_state: _LogState | None = None
        if self._share:
            with suppress(FulmenError):
                self._log_state = self._read_log_state()
            self._flusher = Periodic(self.flush, stores.settings.request_log_seconds)

    def note(self, engine: Engine, query: Query, result: RunResult) -> None:
        if random.random() < self._share and not query.is_large:
            self._keep(engine, query, result)

    def note_batch(self, engine: Engine, batch: BatchQuery, results: RunResults) -> None:
        """Each request has the same chance as one that came alone, and is logged as such a one."""
        if batch.is_large:
            return
        for number in range(len(results)):
            if random.random() < self._share:
                self._keep(engine, batch.query(number), results.result(number))

    def _keep(self, engine: Engine, query: Query, result: RunResult) -> None:
        if self._waiting_bytes < _MAX_UNWRITTEN_BYTES and query.selection.features != ():
            size = result.nbytes + _BYTES_PER_REQUEST + _BYTES_PER_CANDIDATE * (result.candidate_count or 0)
            with self._adding:
                self._waiting.append((engine, query, result))
                self._waiting_bytes += size

    def close(self) -> None:
        if self._flusher is not None:
            self._flusher.stop()
        if self._waiting:
            self.flush()
        # Wait for a write that is under way, since its thread would die with the process.
        with self._writing:
            pass

    def flush(self) -> None:
        """Writes what is waiting. A sample is not worth an outage, so what cannot be written is dropped."""
        with self._writing:
            try:
                self._write()
            except FulmenError as error:
                _logger.warning("Some sampled requests were not logged: %s", error)

    def _read_log_state(self) -> _LogState:
        log = self._stores.log
        return _LogState(log.erasures(), {name: contents.generation for name, contents in log.all_contents().items()})

    def _write(self) -> None:
        before, self._log_state = self._log_state, None
        try:
            now = self._log_state = self._read_log_state()
        finally:
            with self._adding:
                waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        # After an erasure the waiting requests are dropped, since they may name the erased entity.
        if before is None or before.erasures != now.erasures:
            return
        groups: dict[tuple[Engine, QuerySelection], list[Served]] = defaultdict(list)
        for engine, query, result in waiting:
            groups[engine, query.selection].append(Served(query.request, query.candidates, result))
        written = []
        for (engine, selection), served in groups.items():
            program = engine.plan.select(*selection)
            # An old version may read a field in another way than a live one, and a file has one column for it.
            if len({field.name for field in program.fields}) < len(program.fields):
                continue
            session = self._session(engine, selection, program, now.generations | before.generations)
            written.append(self._log.write(session, to_rows(program, served, self._replica)))
        if written and self._stores.log.erasures() != now.erasures:
            for file in written:
                self._log.delete(file)
        self._log.trim()

    def _session(
        self, engine: Engine, selection: QuerySelection, program: Program, generations: dict[str, Any]
    ) -> Session:
        features, model = selection
        read = {index.source: generations.get(index.source) for index in program.reach}
        only = self._stores.settings.models
        return Session(
            engine.release, engine.plan.id, program.layout, only, features, model, read, carriers_in(program)
        )
