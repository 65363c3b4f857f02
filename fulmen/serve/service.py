"""How a replica answers a query.

`Service` holds what lasts as long as the replica: its threads, tokens, load, metrics and request log. `LoadedPlan` is
the plan of one release, ready to answer, and decides whether a query runs on the event loop or in a thread.
"""

import asyncio
import logging
import random
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeVar

import orjson
from cachetools import FIFOCache
from prometheus_client import Metric
from starlette.responses import Response

from fulmen.errors import FulmenError
from fulmen.operators.types import from_micros
from fulmen.planner.buffer import BUDGET, Budget, OverBudgetError
from fulmen.planner.explain import explain_plan
from fulmen.planner.outputs import RunResult, RunResults
from fulmen.planner.program import Program
from fulmen.platform.engine import Engine, scorer_of
from fulmen.platform.online.store import reading_until
from fulmen.platform.registry.replicas import ReplicaState
from fulmen.platform.request_log import RequestLog, Served, Session, carriers_in, to_rows
from fulmen.platform.runtime.threads import Periodic, yielding_gil
from fulmen.platform.stores import Stores
from fulmen.serve.encoding import ARROW_STREAM, encode_dense, encode_dense_batch, encode_scores
from fulmen.serve.ingest import RowWriter
from fulmen.serve.metrics import Metrics, peers_of_this_process, start_logging
from fulmen.serve.middleware import Admission, TokenCache
from fulmen.serve.schemas import (
    AnyQuery,
    BatchEntry,
    BatchQuery,
    LargeBatchQuery,
    LargeQuery,
    LargeScoreQuery,
    Query,
    QuerySelection,
    ScoreQuery,
    budget_error,
    check_answer,
    check_batch_answer,
    check_scores,
    check_selection,
    request_budget,
)

#: A query starts with the first budget, which is a few milliseconds of work. See `LoadedPlan.answer`.
_LOOP_BUDGET = Budget(work=2_000_000, answer_bytes=1 << 20, cached_work=2_000_000)
#: All ordinary threads can spend this much at once without running out of memory.
_THREAD_BUDGET = Budget(work=16_000_000, answer_bytes=8 << 20, cached_work=16_000_000)
#: Most of these threads wait, for a UDF's process or for a store.
_THREADS = 32
#: Large work gets few threads, which bounds the memory that it takes.
_LARGE_WORK_THREADS = 2
#: The rest of the deadline is left for answering with the features that do not need the store.
_STORE_SHARE_OF_DEADLINE = 0.8
#: A larger result is turned into JSON piece by piece.
_MAX_BYTES_ENCODED_AT_ONCE = 2 << 20
_JSON_PIECE_BYTES = 64 << 10
_TOKEN_REFRESH_SECONDS = 0.5

#: Beyond this, requests go unlogged until the next write, so that a slow disk cannot use up the memory.
_MAX_UNWRITTEN_BYTES = 32 << 20
_BYTES_PER_REQUEST = 2048
_BYTES_PER_CANDIDATE = 256

_RECENT_QUERIES = 32
_RECENT_QUERY_SECONDS = 60
_RECENT_SELECTIONS = 32
_RECENT_SELECTION_SECONDS = 900

_Value = TypeVar("_Value")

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
        if random.random() < self._share:
            self._keep(engine, query, result)

    def note_batch(self, engine: Engine, batch: BatchQuery, results: RunResults) -> None:
        """Each request has the same chance as one that came alone, and is logged as such a one."""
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


class RecentRequests:
    """What a replica has been asked lately. The next plan is warmed for its selections, and tried on its queries."""

    def __init__(self) -> None:
        self._queries: deque[tuple[float, Query]] = deque(maxlen=_RECENT_QUERIES)
        #: Keyed by their hashes, because the cache compares a key several times, and one may hold thousands of names.
        self._selections: FIFOCache[int, tuple[float, QuerySelection]] = FIFOCache(_RECENT_SELECTIONS)
        self._lock = threading.Lock()

    def note(self, query: AnyQuery) -> None:
        """Records a query that was answered. One request stands for a batch, so that the canary stays short."""
        now, selection = time.monotonic(), query.selection
        with self._lock:
            self._selections[hash(selection)] = now, selection
            if type(query) is Query or type(query) is ScoreQuery:
                self._queries.append((now, query))
            elif type(query) is BatchQuery and query.requests:
                self._queries.append((now, query.query(random.randrange(len(query.requests)))))

    def queries(self, since: float = float("-inf")) -> list[Query]:
        """The latest first. `since` is on the monotonic clock."""
        oldest = max(since, time.monotonic() - _RECENT_QUERY_SECONDS)
        with self._lock:
            return [query for asked, query in reversed(self._queries) if asked >= oldest]

    def selections(self) -> list[QuerySelection]:
        """The latest first."""
        oldest = time.monotonic() - _RECENT_SELECTION_SECONDS
        with self._lock:
            entries = sorted(self._selections.values(), key=itemgetter(0), reverse=True)
        return [selection for asked, selection in entries if asked >= oldest]


class Service:
    """What a replica's routes and plans share for as long as it runs."""

    def __init__(self, stores: Stores, name: str) -> None:
        settings = stores.settings
        self.settings, self.name = settings, name
        self.peers = peers_of_this_process()
        # Under Ray the log goes to a file too, because Ray keeps a replica's stderr in a temporary folder.
        start_logging(settings, name, to_file=self.peers is not None)
        self.tokens = TokenCache(settings, stores.registry)
        self._token_refresher = Periodic(
            self.tokens.refresh, _TOKEN_REFRESH_SECONDS, "The tokens stay as they were last read:"
        )
        self.admission = Admission(settings)
        self.metrics = Metrics()
        self.sampler = RequestSampler(stores, name)
        self.rows = RowWriter(settings, name)
        self._threads = ThreadPoolExecutor(_THREADS, "fulmen-request")
        self._large_threads = ThreadPoolExecutor(_LARGE_WORK_THREADS, "fulmen-large-request")

    async def in_thread(self, work: Callable[[], _Value], *, is_large: bool = False) -> _Value:
        """Runs work off the event loop. If the request's deadline passes before a thread is free, it never starts."""
        loop = asyncio.get_running_loop()
        if is_large:
            return await loop.run_in_executor(self._large_threads, yielding_gil()(work))
        return await loop.run_in_executor(self._threads, work)

    def close(self) -> None:
        self._token_refresher.stop()
        self.rows.close()
        self.sampler.close()


def compute(engine: Engine, query: Query) -> RunResult:
    return engine.get(query.request, _candidates_of(query, query, engine), query.at or None, *query.selection)


def _compute_batch(engine: Engine, batch: BatchQuery) -> RunResults:
    requests = [entry.request for entry in batch.requests]
    candidates = [_candidates_of(entry, batch, engine) for entry in batch.requests]
    times = [entry.at or batch.at or None for entry in batch.requests]
    return engine.get_many(requests, candidates, times, *batch.selection)


def _candidates_of(entry: Query | BatchEntry, query: AnyQuery, engine: Engine) -> list[dict[str, Any]] | None:
    if entry.candidates != [] or query.keep_empty:
        return entry.candidates
    # An empty list means that there is nothing to rank, unless the request itself holds a candidate's fields.
    fields = engine.plan.select(*query.selection).fields
    return None if any(field.per_candidate and field.name in entry.request for field in fields) else []


class LoadedPlan:
    """A plan with its kernels warm. Constructing one is slow, so do it off the event loop."""

    def __init__(self, engine: Engine, service: Service, in_use: Iterable[QuerySelection] = ()) -> None:
        engine.warm()
        for selection in in_use:
            # This release may have retired a feature that the selection names.
            with suppress(FulmenError):
                engine.plan.select(*selection).warm(engine.udfs)
                if selection.model is not None:
                    scorer_of(engine.plan, selection.model)
        self.engine = engine
        self.release = engine.release
        self._service = service
        settings = service.settings
        # Waiting for a store across the network would block the event loop.
        self._may_use_loop = settings.online_url is None
        #: The first is for an answer as JSON, and the second for a dense one.
        self._loop_budgets = [_within(_LOOP_BUDGET, request_budget(settings, dense=dense)) for dense in (False, True)]

    async def answer(self, query: AnyQuery, *, dense: bool, known_layout: str | None) -> Response:
        """Quick work runs on the event loop, which saves a hop to a thread and back. Slow work must not block it.

        Nothing in a request tells how long its keys' histories are. So it starts with a small budget. If that runs out,
        it starts again with a larger one: first in an ordinary thread, and then in one of the few threads for large
        work. A run counts each cost before it spends it, so little work is done twice.
        """
        start, service = time.monotonic(), self._service
        cached = self.engine.plan.cached(*query.selection)
        program = cached or await self._select(query)
        if isinstance(query, Query):
            check_answer(len(program.names), len(program.per_candidate), len(query.candidates or ()), service.settings)
            # Nothing tells how long a model's own work takes.
            is_small = not (query.candidates or query.wants_score)
        else:
            check_batch_answer(len(program.names), len(program.per_candidate), query, service.settings)
            is_small = False
        describe = program if dense and known_layout not in (None, program.layout) else None
        if self._may_use_loop and is_small and not (cached is None or program.udfs):
            response = self._answer_within(self._loop_budgets[dense], query, dense, describe)
            if response is not None:
                return response
        whole = request_budget(service.settings, dense=dense)._replace(
            deadline=start + service.settings.request_timeout
        )
        in_thread = partial(self._answer_in_thread, query, dense, describe, start)
        response = await service.in_thread(partial(in_thread, _within(_THREAD_BUDGET, whole)))
        if response is None:
            response = await service.in_thread(partial(in_thread, whole), is_large=True)
        assert response is not None
        return response

    async def _select(self, query: AnyQuery) -> Program:
        service = self._service
        work = await service.in_thread(partial(check_selection, query, self.engine.plan, service.settings))
        select = partial(self.engine.plan.select, *query.selection)
        return await service.in_thread(select, is_large=work > _THREAD_BUDGET.work)

    def _answer_in_thread(
        self, query: AnyQuery, dense: bool, describe: Program | None, start: float, budget: Budget
    ) -> Response | None:
        self._service.metrics.wait.observe(time.monotonic() - start)
        with reading_until(start + self._service.settings.request_timeout * _STORE_SHARE_OF_DEADLINE):
            return self._answer_within(budget, query, dense, describe)

    def _answer_within(self, budget: Budget, query: AnyQuery, dense: bool, describe: Program | None) -> Response | None:
        """None if the budget ran out, but the settings allow a larger one."""
        token = BUDGET.set(budget)
        try:
            if isinstance(query, Query):
                return self._answer_score(query, dense) if query.wants_score else self._answer(query, dense, describe)
            return self._answer_batch(query, dense, describe)
        except OverBudgetError as error:
            refusal = budget_error(error, self._service.settings, dense=dense)
        finally:
            BUDGET.reset(token)
        # Raised inside the except block, it would keep the stopped run's memory alive through its __context__.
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
            response = Response(_json_answer(result), media_type="application/json")
        metrics.encode.observe(time.perf_counter() - computed)
        metrics.compute.observe(computed - start)
        if type(query) is not LargeQuery:
            self._service.sampler.note(self.engine, query, result)
        if result.errors:
            metrics.count_not_ready(len(result.errors))
        return response

    def _answer_score(self, query: Query, dense: bool) -> Response:
        service, metrics = self._service, self._service.metrics
        scorer = scorer_of(self.engine.plan, query.model)
        check_scores(scorer.width, len(query.candidates or ()), service.settings)
        start = time.perf_counter()
        result = compute(self.engine, query)
        computed = time.perf_counter()
        metrics.compute.observe(computed - start)
        if type(query) is not LargeScoreQuery:
            service.sampler.note(self.engine, query, result)
        if result.errors:
            metrics.count_not_ready(len(result.errors))
        outputs = scorer.predict(result)
        scored = time.perf_counter()
        metrics.score.observe(scored - computed)
        size = sum(values.nbytes for values in outputs.values())
        if size > request_budget(service.settings, dense=dense).answer_bytes:
            raise OverBudgetError(0, size)
        if dense:
            response = Response(encode_scores(outputs, result), media_type=ARROW_STREAM)
        else:
            lists = {name: values.tolist() for name, values in outputs.items()}
            answer = {"plan": result.plan, "at": result.at, "model": query.model, "outputs": lists}
            response = Response(_to_json(answer), media_type="application/json")
        metrics.encode.observe(time.perf_counter() - scored)
        return response

    def _answer_batch(self, batch: BatchQuery, dense: bool, describe: Program | None) -> Response:
        start, metrics = time.perf_counter(), self._service.metrics
        results = _compute_batch(self.engine, batch)
        computed = time.perf_counter()
        if dense:
            response = Response(encode_dense_batch(results, describe), media_type=ARROW_STREAM)
        else:
            response = Response(_json_answers(results), media_type="application/json")
        metrics.encode.observe(time.perf_counter() - computed)
        metrics.compute.observe(computed - start)
        metrics.batched.inc(len(results))
        if type(batch) is not LargeBatchQuery:
            self._service.sampler.note_batch(self.engine, batch, results)
        for errors in results.errors.values():
            metrics.count_not_ready(len(errors))
        return response

    @cached_property
    def description(self) -> bytes:
        """The body of /v1/plan."""
        program = self.engine.plan.select()
        types = dict(zip(program.names, program.types, strict=True))
        served = {
            "release": self.release,
            "types": types,
            "per_candidate": program.per_candidate,
            "request": program.needs.fields,
            "candidate_fields": sorted(program.needs.per_candidate),
        }
        return orjson.dumps(explain_plan(self.engine.plan) | served)


class ServingReplica(Protocol):
    """What the routes need of the replica that they belong to."""

    @property
    def stores(self) -> Stores: ...
    @property
    def service(self) -> Service: ...
    @property
    def live(self) -> LoadedPlan: ...
    def state(self) -> ReplicaState: ...
    def metrics(self) -> list[Metric]: ...
    async def answer(self, query: AnyQuery, *, dense: bool, known_layout: str | None) -> Response: ...


def _within(share: Budget, whole: Budget) -> Budget:
    return Budget(
        min(share.work, whole.work), min(share.answer_bytes, whole.answer_bytes), share.cached_work, whole.deadline
    )


def _json_answer(result: RunResult) -> bytes:
    return _to_json({"plan": result.plan, "at": result.at, "features": _json_values(result), "errors": result.errors})


def _json_answers(results: RunResults) -> bytes:
    if results.nbytes > _MAX_BYTES_ENCODED_AT_ONCE:
        return b'{"results":[%b]}' % b",".join([_json_answer(results.result(number)) for number in range(len(results))])
    answers = [
        {"plan": results.plan, "at": from_micros(at), "features": values, "errors": results.errors.get(number, {})}
        for number, (at, values) in enumerate(zip(results.times, results.to_dicts(), strict=True))
    ]
    return _to_json({"results": answers})


def _json_values(result: RunResult) -> dict[str, Any]:
    """Converted at once, a large answer would hold the GIL for seconds, and take gigabytes as Python's objects."""
    if result.candidate_count and result.nbytes > _MAX_BYTES_ENCODED_AT_ONCE:
        return result.to_dict_in_pieces(_JSON_PIECE_BYTES, _json_list)
    return result.to_dict()


def _json_list(pieces: Iterator[list[Any]]) -> orjson.Fragment:
    return orjson.Fragment(b"[%b]" % b",".join([_to_json(values)[1:-1] for values in pieces]))


def _to_json(answer: object) -> bytes:
    try:
        return orjson.dumps(answer, option=orjson.OPT_UTC_Z)
    except TypeError:
        # The answer has a map whose keys are not text. The option slows every key down, so it is not the default.
        return orjson.dumps(answer, option=orjson.OPT_UTC_Z | orjson.OPT_NON_STR_KEYS)
