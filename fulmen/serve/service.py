"""What a replica's routes share: its loaded plan, its recent requests and its request log."""

import asyncio
import logging
import random
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import orjson
from starlette.responses import Response

from fulmen.errors import FulmenError
from fulmen.planner.budget import BUDGET, Budget, OverBudgetError
from fulmen.planner.explain import explain_plan
from fulmen.planner.program import Program
from fulmen.planner.result import RunResult
from fulmen.platform.engine import PlanEngine
from fulmen.platform.online.store import reading_until
from fulmen.platform.request_log import RequestLog, Served, Session, carriers_in, to_rows
from fulmen.platform.stores import Stores
from fulmen.serve.access import Access, Admission
from fulmen.serve.encoding import ARROW_STREAM, encode_dense
from fulmen.serve.ingest import RowWriter
from fulmen.serve.metrics import Metrics, peers_of_this_process, start_logging
from fulmen.serve.schemas import (
    LargeQuery,
    Query,
    QuerySelection,
    check_answer,
    check_selection,
    refusal_for,
    request_budget,
)

# Long work in a thread of a replica, done so that requests hardly notice it.

_SWITCH_SECONDS = 0.0002

_lock = threading.Lock()
#: For each block that is running, the interval from before any of them.
_before: list[float] = []


@contextmanager
def giving_way() -> Iterator[None]:
    """A request lets go of the GIL at each of its steps, and would wait 5 ms each time to win it back."""
    with _lock:
        _before.append(_before[0] if _before else sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        with _lock:
            before = _before.pop()
            if not _before:
                sys.setswitchinterval(before)


# Samples a replica's requests. The request only appends to a list: a thread writes them.

#: Beyond this, requests go unlogged until the next write, so that a slow disk costs no memory.
_MAX_WAITING_BYTES = 32 << 20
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
        self._waiting: list[tuple[PlanEngine, Query, RunResult]] = []
        self._waiting_bytes = 0
        self._adding, self._writing = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        #: As it was before any waiting request was answered. None if that is not known.
        self._epoch: _Epoch | None = None
        if self._share:
            with suppress(FulmenError):
                self._epoch = self._read_epoch()
            threading.Thread(target=self._keep_writing, daemon=True).start()

    def note(self, engine: PlanEngine, query: Query, result: RunResult) -> None:
        if random.random() >= self._share or query.selection.features == ():
            return
        if self._waiting_bytes < _MAX_WAITING_BYTES:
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
        groups: dict[tuple[PlanEngine, QuerySelection], list[Served]] = defaultdict(list)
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

    def _session(
        self, engine: PlanEngine, selection: QuerySelection, program: Program, generations: dict[str, Any]
    ) -> Session:
        features, model = selection
        read = {index.source: generations.get(index.source) for index in program.reach}
        only = self._stores.settings.models
        return Session(
            engine.release, engine.plan.id, program.layout, only, features, model, read, carriers_in(program)
        )


# What a replica has been asked lately: the next plan is warmed for it and tried on it.

_QUERIES_KEPT = 32
_SECONDS_A_QUERY_IS_KEPT = 60
_SELECTIONS_WARMED = 32
_SELECTIONS_KEPT = 256
_SECONDS_A_SELECTION_IS_IN_USE = 900


class RecentRequests:
    """Written on the event loop alone. Other threads read a copy, which one C call takes whole."""

    def __init__(self) -> None:
        self._queries: deque[tuple[float, Query]] = deque(maxlen=_QUERIES_KEPT)
        self._last_used: dict[QuerySelection, float] = {}

    def note(self, query: Query) -> None:
        """Call it for a query that was answered."""
        now = time.monotonic()
        if type(query) is not LargeQuery:
            self._queries.append((now, query))
        self._last_used[query.selection] = now
        if len(self._last_used) > _SELECTIONS_KEPT:
            self._last_used = {selection: self._last_used[selection] for selection in self.selections()}

    def queries(self, since: float = float("-inf")) -> list[Query]:
        """The latest first. `since` is on the monotonic clock."""
        oldest = max(since, time.monotonic() - _SECONDS_A_QUERY_IS_KEPT)
        return [query for asked, query in reversed(list(self._queries)) if asked >= oldest]

    def selections(self) -> list[QuerySelection]:
        """The latest first."""
        last_used = self._last_used.copy()
        oldest = time.monotonic() - _SECONDS_A_SELECTION_IS_IN_USE
        latest = sorted(last_used, key=last_used.__getitem__, reverse=True)[:_SELECTIONS_WARMED]
        return [selection for selection in latest if last_used[selection] >= oldest]


# What a replica's routes and plans share for as long as it runs.

_Value = TypeVar("_Value")

# Most of them wait: for a UDF's process, or for a store.
_THREADS = 32
# So that the largest requests cannot multiply their memory by the number of threads.
_THREADS_FOR_LARGE_WORK = 2


class Service:
    def __init__(self, stores: Stores, name: str) -> None:
        settings = stores.settings
        self.settings, self.name = settings, name
        self.peers = peers_of_this_process()
        # Ray keeps a replica's stderr in a temporary folder.
        start_logging(settings, name, to_file=self.peers is not None)
        self._closed = threading.Event()
        self.access = Access(settings, stores.registry)
        threading.Thread(target=self.access.keep_refreshing, args=(self._closed,), daemon=True).start()
        self.admission = Admission(settings)
        self.metrics = Metrics()
        self.sampler = RequestSampler(stores, name)
        self.rows = RowWriter(settings, name)
        self._threads = ThreadPoolExecutor(_THREADS, "fulmen-request")
        self._large_threads = ThreadPoolExecutor(_THREADS_FOR_LARGE_WORK, "fulmen-large-request")

    async def in_thread(self, work: Callable[[], _Value], *, is_large: bool = False) -> _Value:
        """Work whose deadline passes while it waits for a thread is never started."""
        loop = asyncio.get_running_loop()
        if is_large:
            return await loop.run_in_executor(self._large_threads, giving_way()(work))
        return await loop.run_in_executor(self._threads, work)

    def close(self) -> None:
        self._closed.set()
        self.rows.close()
        self.sampler.close()


# Answering queries from one plan.

#: A few milliseconds.
_ON_THE_LOOP = Budget(work=2_000_000, answer_bytes=1 << 20, cached_work=2_000_000)
#: What all the ordinary threads can take at once without running out of memory.
_IN_A_THREAD = Budget(work=16_000_000, answer_bytes=8 << 20, cached_work=16_000_000)
_BYTES_ENCODED_AT_ONCE = 2 << 20
_BYTES_OF_A_JSON_PIECE = 64 << 10
#: The rest is for answering with the features that do not need the store.
_SHARE_OF_THE_DEADLINE_FOR_A_STORE = 0.8


def compute(engine: PlanEngine, query: Query) -> RunResult:
    (features, model), candidates = query.selection, query.candidates
    if candidates == [] and not query.keep_empty:
        # Like any empty field it may mean "left out", which it must if the request holds a candidate's fields itself.
        fields = engine.select(features, model).fields
        candidates = None if any(field.per_candidate and field.name in query.request for field in fields) else []
    return engine.get(query.request, candidates, at=query.at or None, features=features, model=model)


class LoadedPlan:
    """A plan with its kernels warm. Constructing one is long work."""

    def __init__(self, engine: PlanEngine, service: Service, in_use: Iterable[QuerySelection] = ()) -> None:
        engine.warm()
        for selection in in_use:
            # The release may have retired what it names.
            with suppress(FulmenError):
                engine.select(*selection).warm(engine.udfs)
        self.engine = engine
        self.release = engine.release
        self._service = service
        settings = service.settings
        # A store across the network makes every request wait.
        self._may_use_loop = settings.online_url is None
        #: By whether the answer is dense.
        self._loop_budgets = [_within(_ON_THE_LOOP, request_budget(settings, dense=dense)) for dense in (False, True)]

    async def answer(self, query: Query, *, dense: bool, known_layout: str | None) -> Response:
        """Quick work runs on the event loop, which saves a hop to a thread and back. The rest must not block it.

        Nothing in a request tells how long its keys' histories are. So it starts with a small budget, and starts again
        in a place with a larger one if that runs out: from the loop to a thread, and from there to one of the few
        threads for large work. Costs are counted ahead, so little is done twice.
        """
        start, service = time.monotonic(), self._service
        cached = self.engine.cached(*query.selection)
        program = cached or await self._select(query)
        check_answer(len(program.names), len(program.per_candidate), len(query.candidates or ()), service.settings)
        describe = program if dense and known_layout not in (None, program.layout) else None
        if self._may_use_loop and not (cached is None or program.udfs or query.candidates):
            response = self._answer_within(self._loop_budgets[dense], query, dense, describe)
            if response is not None:
                return response
        whole = request_budget(service.settings, dense=dense)._replace(
            deadline=start + service.settings.request_timeout
        )
        in_thread = partial(self._answer_in_thread, query, dense, describe, start)
        response = await service.in_thread(partial(in_thread, _within(_IN_A_THREAD, whole)))
        if response is None:
            response = await service.in_thread(partial(in_thread, whole), is_large=True)
        assert response is not None
        return response

    async def _select(self, query: Query) -> Program:
        service = self._service
        work = await service.in_thread(partial(check_selection, query, self.engine.plan, service.settings))
        return await service.in_thread(partial(self.engine.select, *query.selection), is_large=work > _IN_A_THREAD.work)

    def _answer_in_thread(
        self, query: Query, dense: bool, describe: Program | None, start: float, budget: Budget
    ) -> Response | None:
        self._service.metrics.wait.observe(time.monotonic() - start)
        with reading_until(start + self._service.settings.request_timeout * _SHARE_OF_THE_DEADLINE_FOR_A_STORE):
            return self._answer_within(budget, query, dense, describe)

    def _answer_within(self, budget: Budget, query: Query, dense: bool, describe: Program | None) -> Response | None:
        """None if it needs a larger budget, and the settings may allow that."""
        token = BUDGET.set(budget)
        try:
            return self._answer(query, dense, describe)
        except OverBudgetError as error:
            refusal = refusal_for(error, self._service.settings, dense=dense)
        finally:
            BUDGET.reset(token)
        # It is raised out here, so that it does not keep the stopped run's memory alive as its context.
        if refusal is not None:
            raise refusal
        return None

    def _answer(self, query: Query, dense: bool, describe: Program | None) -> Response:
        start, metrics = time.perf_counter(), self._service.metrics
        result = compute(self.engine, query)
        computed = time.perf_counter()
        if dense:
            response = Response(encode_dense(result, describe), media_type=ARROW_STREAM)
        else:
            answer = {"plan": result.plan, "at": result.at, "features": _json_values(result), "errors": result.errors}
            response = Response(_to_json(answer), media_type="application/json")
        metrics.encode.observe(time.perf_counter() - computed)
        metrics.compute.observe(computed - start)
        if type(query) is not LargeQuery:
            self._service.sampler.note(self.engine, query, result)
        if result.errors:
            metrics.note_not_ready(len(result.errors))
        return response

    @cached_property
    def description(self) -> bytes:
        """The body of /v1/plan."""
        program = self.engine.select()
        types = dict(zip(program.names, program.types, strict=True))
        served = {
            "release": self.release,
            "types": types,
            "per_candidate": program.per_candidate,
            "request": program.needs.fields,
            "candidate_fields": sorted(program.needs.per_candidate),
        }
        return orjson.dumps(explain_plan(self.engine.plan) | served)


def _within(share: Budget, whole: Budget) -> Budget:
    return Budget(
        min(share.work, whole.work), min(share.answer_bytes, whole.answer_bytes), share.cached_work, whole.deadline
    )


def _json_values(result: RunResult) -> dict[str, Any]:
    """Converted at once, a large answer would hold the GIL for seconds, and take gigabytes as Python's objects."""
    if result.candidate_count and result.nbytes > _BYTES_ENCODED_AT_ONCE:
        return result.to_dict_in_pieces(_BYTES_OF_A_JSON_PIECE, _json_list)
    return result.to_dict()


def _json_list(pieces: Iterator[list[Any]]) -> orjson.Fragment:
    return orjson.Fragment(b"[%b]" % b",".join([_to_json(values)[1:-1] for values in pieces]))


def _to_json(answer: object) -> bytes:
    try:
        return orjson.dumps(answer, option=orjson.OPT_UTC_Z)
    except TypeError:
        # A map whose keys are not text. The option slows every key down, so other answers go without it.
        return orjson.dumps(answer, option=orjson.OPT_UTC_Z | orjson.OPT_NON_STR_KEYS)
