"""Answering queries from one plan."""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial

import orjson
from starlette.responses import Response

from fulmen.errors import FulmenError
from fulmen.planner.explain import explain_plan
from fulmen.planner.program import Program
from fulmen.planner.result import Result
from fulmen.platform.deadline import reading_until
from fulmen.platform.engine import Engine
from fulmen.serve.api.bodies import LargeQuery, Query, Selection
from fulmen.serve.api.dense import ARROW_STREAM, encode_dense
from fulmen.serve.api.limits import check_answer, check_selection
from fulmen.serve.service import Service

_SLOW_SECONDS = 0.05
_THREADED_SECONDS = 10
_VALUES_OF_A_LARGE_ANSWER = 1_000_000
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
        # A store across the network makes every request wait.
        self._threaded_until = 0.0 if service.settings.online_url is None else float("inf")

    async def answer(self, query: Query, *, dense: bool, known_layout: str | None) -> Response:
        """Quick work runs on the event loop, which saves a hop to a thread and back. The rest must not block it."""
        start, service = time.monotonic(), self._service
        cached = self.engine.cached(*query.selection)
        program = cached or await service.in_thread(partial(self._select, query))
        values = check_answer(
            len(program.names), len(program.per_candidate), len(query.candidates or ()), service.settings
        )
        describe = program if dense and known_layout not in (None, program.layout) else None
        if cached is None or program.udfs or query.candidates or start < self._threaded_until:
            work = partial(self._answer_in_thread, query, dense, describe, start)
            return await service.in_thread(work, is_large=values > _VALUES_OF_A_LARGE_ANSWER)
        response = self._answer(query, dense, describe)
        # Nothing in a request tells that its key has a long history to scan, but more such requests tend to follow.
        if time.monotonic() - start > _SLOW_SECONDS:
            self._threaded_until = start + _THREADED_SECONDS
        return response

    def _select(self, query: Query) -> Program:
        check_selection(query, len(self.engine.plan.names), self._service.settings)
        return self.engine.select(*query.selection)

    def _answer_in_thread(self, query: Query, dense: bool, describe: Program | None, start: float) -> Response:
        self._service.metrics.wait.observe(time.monotonic() - start)
        with reading_until(start + self._service.settings.request_timeout * _SHARE_OF_THE_DEADLINE_FOR_A_STORE):
            return self._answer(query, dense, describe)

    def _answer(self, query: Query, dense: bool, describe: Program | None) -> Response:
        start, metrics = time.perf_counter(), self._service.metrics
        result = compute(self.engine, query)
        computed = time.perf_counter()
        if dense:
            response = Response(encode_dense(result, describe), media_type=ARROW_STREAM)
        else:
            answer = {"plan": result.plan, "at": result.at, "features": result.to_dict(), "errors": result.errors}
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


def _to_json(answer: object) -> bytes:
    try:
        return orjson.dumps(answer, option=orjson.OPT_UTC_Z)
    except TypeError:
        # A map whose keys are not text. The option slows every key down, so other answers go without it.
        return orjson.dumps(answer, option=orjson.OPT_UTC_Z | orjson.OPT_NON_STR_KEYS)
