"""Answering queries from one plan."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import orjson
from starlette.responses import Response

from fulmen.errors import FulmenError
from fulmen.planner.budget import BUDGET, Budget, OverBudgetError
from fulmen.planner.explain import explain_plan
from fulmen.planner.program import Program
from fulmen.planner.result import Result
from fulmen.platform.deadline import reading_until
from fulmen.platform.engine import Engine
from fulmen.serve.api.bodies import LargeQuery, Query, Selection
from fulmen.serve.api.dense import ARROW_STREAM, encode_dense
from fulmen.serve.api.limits import check_answer, check_selection, refusal_for, request_budget
from fulmen.serve.service import Service

#: A few milliseconds.
_ON_THE_LOOP = Budget(work=2_000_000, answer_bytes=1 << 20, cached_work=2_000_000)
#: What all the ordinary threads can take at once without running out of memory.
_IN_A_THREAD = Budget(work=16_000_000, answer_bytes=8 << 20, cached_work=16_000_000)
_BYTES_ENCODED_AT_ONCE = 2 << 20
_BYTES_OF_A_JSON_PIECE = 64 << 10
#: The rest is for answering with the features that do not need the store.
_SHARE_OF_THE_DEADLINE_FOR_A_STORE = 0.8


def compute(engine: Engine, query: Query) -> Result:
    (features, model), candidates = query.selection, query.candidates
    if candidates == [] and not query.keep_empty:
        # Like any empty field it may mean "left out", which it must if the request holds a candidate's fields itself.
        fields = engine.select(features, model).fields
        candidates = None if any(field.per_candidate and field.name in query.request for field in fields) else []
    return engine.get(query.request, candidates, at=query.at or None, features=features, model=model)


class Live:
    """A plan with its kernels warm. Constructing one is long work."""

    def __init__(self, engine: Engine, service: Service, in_use: Iterable[Selection] = ()) -> None:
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


def _json_values(result: Result) -> dict[str, Any]:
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
