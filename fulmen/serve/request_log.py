"""Samples a replica's requests. The request only appends to a list: a thread writes them."""

import logging
import random
import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from fulmen.errors import FulmenError
from fulmen.planner.program import Program
from fulmen.planner.result import Result
from fulmen.platform.engine import Engine
from fulmen.platform.request_log import RequestLog, Served, Session
from fulmen.platform.request_log.erasure import carriers_in
from fulmen.platform.request_log.records import to_rows
from fulmen.platform.stores import Stores
from fulmen.serve.api.bodies import Query, Selection

#: Beyond this, requests go unlogged until the next write, so that a slow disk costs no memory.
_MOST_WAITING_BYTES = 32 << 20
_BYTES_OF_A_REQUEST = 2048
_BYTES_OF_A_CANDIDATE = 256

_logger = logging.getLogger("fulmen.request_log")


class _Epoch(NamedTuple):
    erasures: int
    generations: dict[str, Any]


class RequestSampler:
    def __init__(self, stores: Stores, replica: str) -> None:
        self._stores, self._replica = stores, replica
        self._share = stores.settings.request_log_share
        self._log = RequestLog(stores.settings)
        self._waiting: list[tuple[Engine, Query, Result]] = []
        self._waiting_bytes = 0
        self._adding, self._writing = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        #: As it was before any waiting request was answered. None if that is not known.
        self._epoch: _Epoch | None = None
        if self._share:
            with suppress(FulmenError):
                self._epoch = self._read_epoch()
            threading.Thread(target=self._keep_writing, daemon=True).start()

    def note(self, engine: Engine, query: Query, result: Result) -> None:
        if random.random() >= self._share or query.selection.features == ():
            return
        if self._waiting_bytes < _MOST_WAITING_BYTES:
            size = result.nbytes + _BYTES_OF_A_REQUEST + _BYTES_OF_A_CANDIDATE * (result.candidate_count or 0)
            with self._adding:
                self._waiting.append((engine, query, result))
                self._waiting_bytes += size

    def close(self) -> None:
        self._closed.set()
        if self._waiting:
            self.flush()
        # The thread may be in the middle of a write, and would die with the process.
        with self._writing:
            pass

    def flush(self) -> None:
        """Writes what is waiting. A sample is not worth an outage, so what cannot be written is dropped."""
        with self._writing:
            try:
                self._write()
            except FulmenError as error:
                _logger.warning("Some sampled requests were not logged: %s", error)

    def _keep_writing(self) -> None:
        while not self._closed.wait(self._stores.settings.request_log_seconds):
            self.flush()

    def _read_epoch(self) -> _Epoch:
        log = self._stores.log
        return _Epoch(log.erasures(), {name: contents.generation for name, contents in log.all_contents().items()})

    def _write(self) -> None:
        before, self._epoch = self._epoch, None
        try:
            now = self._epoch = self._read_epoch()
        finally:
            with self._adding:
                waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        # These requests may name an entity that has just been erased.
        if before is None or before.erasures != now.erasures:
            return
        groups: dict[tuple[Engine, Selection], list[Served]] = defaultdict(list)
        for engine, query, result in waiting:
            groups[engine, query.selection].append(Served(query.request, query.candidates, result))
        written = []
        for (engine, selection), served in groups.items():
            program = engine.select(*selection)
            session = self._session(engine, selection, program, now.generations | before.generations)
            written.append(self._log.write(session, to_rows(program, served, self._replica)))
        if written and self._stores.log.erasures() != now.erasures:
            for file in written:
                self._log.delete(file)
        self._log.trim()

    def _session(self, engine: Engine, selection: Selection, program: Program, generations: dict[str, Any]) -> Session:
        features, model = selection
        read = {index.source: generations.get(index.source) for index in program.reach}
        only = self._stores.settings.models
        return Session(
            engine.release, engine.plan.id, program.layout, only, features, model, read, carriers_in(program)
        )
