"""How a replica answers a query.

`Service` holds what lasts as long as the replica: its threads, tokens, load, metrics and request log. `LoadedPlan` is
the plan of one release, ready to answer, and decides whether a query runs on the event loop or in a thread.
"""

import asyncio
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, Protocol, TypeVar

import orjson
from cachetools import FIFOCache
from numpy.typing import NDArray
from prometheus_client import Metric
from starlette.responses import Response

from fulmen.errors import FulmenError
from fulmen.operators.types import from_micros
from fulmen.planner.buffer import BUDGET, Budget, OverBudgetError
from fulmen.planner.explain import explain_plan
from fulmen.planner.outputs import RunResult, RunResults
from fulmen.planner.program import Program
from fulmen.platform.engine import Engine
from fulmen.platform.online.store import reading_until
from fulmen.platform.plans import scorer_of
from fulmen.platform.registry.replicas import ReplicaState
from fulmen.platform.runtime.threads import Periodic, yielding_gil
from fulmen.platform.scoring import Scorer
from fulmen.platform.stores import Stores
from fulmen.serve.encoding import ARROW_STREAM, encode_dense, encode_dense_batch, encode_scores
from fulmen.serve.ingest import RowWriter
from fulmen.serve.logs import start_logging
from fulmen.serve.metrics import Metrics, peers_of_this_process
from fulmen.serve.middleware import Admission, TokenCache
from fulmen.serve.sampler import RequestSampler
from fulmen.serve.schemas import (
    AnyQuery,
    BatchEntry,
    BatchQuery,
    Query,
    QuerySelection,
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

_RECENT_QUERIES = 32
_RECENT_QUERY_SECONDS = 60
_RECENT_SELECTIONS = 32
_RECENT_SELECTION_SECONDS = 900

_Value = TypeVar("_Value")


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
            if query.is_large:
                return
            if isinstance(query, Query):
                self._queries.append((now, query))
            elif query.requests:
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
            return self._answer(query, dense, describe)
        except OverBudgetError as error:
            refusal = budget_error(error, self._service.settings, dense=dense)
        finally:
            BUDGET.reset(token)
        # Raised inside the except block, it would keep the stopped run's memory alive through its __context__.
        if refusal is not None:
            raise refusal
        return None

    def _answer(self, query: AnyQuery, dense: bool, describe: Program | None) -> Response:
        """Computes, scores and encodes, and times each of those stages."""
        metrics = self._service.metrics
        scorer = self._scorer_for(query) if isinstance(query, Query) and query.wants_score else None
        start = time.perf_counter()
        result = self._compute(query)
        computed = time.perf_counter()
        metrics.compute.observe(computed - start)
        if not isinstance(result, RunResult):
            body = encode_dense_batch(result, describe) if dense else _json_answers(result)
        elif scorer is None:
            body = encode_dense(result, describe) if dense else _json_answer(result)
        else:
            outputs = self._score(scorer, result, dense)
            start, computed = computed, time.perf_counter()
            metrics.score.observe(computed - start)
            body = encode_scores(outputs, result) if dense else _json_scores(outputs, result, query.model)
        metrics.encode.observe(time.perf_counter() - computed)
        return Response(body, media_type=ARROW_STREAM if dense else "application/json")

    def _compute(self, query: AnyQuery) -> RunResult | RunResults:
        """Also samples the requests for the log, and counts those with features that are not ready."""
        sampler, metrics = self._service.sampler, self._service.metrics
        if isinstance(query, Query):
            result = compute(self.engine, query)
            sampler.note(self.engine, query, result)
            if result.errors:
                metrics.count_not_ready(len(result.errors))
            return result
        results = _compute_batch(self.engine, query)
        sampler.note_batch(self.engine, query, results)
        metrics.batched.inc(len(results))
        for errors in results.errors.values():
            metrics.count_not_ready(len(errors))
        return results

    def _scorer_for(self, query: Query) -> Scorer:
        scorer = scorer_of(self.engine.plan, query.model)
        check_scores(scorer.width, len(query.candidates or ()), self._service.settings)
        return scorer

    def _score(self, scorer: Scorer, result: RunResult, dense: bool) -> dict[str, NDArray[Any]]:
        outputs = scorer.predict(result)
        size = sum(values.nbytes for values in outputs.values())
        if size > request_budget(self._service.settings, dense=dense).answer_bytes:
            raise OverBudgetError(0, size)
        return outputs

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


def _json_scores(outputs: dict[str, NDArray[Any]], result: RunResult, model: str | None) -> bytes:
    lists = {name: values.tolist() for name, values in outputs.items()}
    return _to_json({"plan": result.plan, "at": result.at, "model": model, "outputs": lists})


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
