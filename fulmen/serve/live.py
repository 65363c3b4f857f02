"""Answering queries from one plan."""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import orjson
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from fulmen.errors import FulmenError
from fulmen.planner.explain import explain_plan
from fulmen.planner.result import Result
from fulmen.platform.engine import Engine
from fulmen.serve.bodies import Query
from fulmen.serve.dense import ARROW_STREAM, encode_dense
from fulmen.serve.traffic import Selection

_SLOW_SECONDS = 0.05
_THREADED_SECONDS = 10


def compute(engine: Engine, query: Query) -> Result:
    features, model, candidates = query.features or None, query.model or None, query.candidates
    if candidates == []:
        # Like any empty field it may mean "left out", which it must if the request holds a candidate's fields itself.
        fields = engine.select(features, model).fields
        candidates = None if any(field.per_candidate and field.name in query.request for field in fields) else []
    return engine.get(query.request, candidates, at=query.at or None, features=features, model=model)


class Live:
    """A plan with its kernels warm. Constructing one is long work."""

    def __init__(self, engine: Engine, in_use: Iterable[Selection] = ()) -> None:
        engine.warm()
        for selection in in_use:
            # The release may have retired what it names.
            with suppress(FulmenError):
                engine.select(*selection).warm(engine.udfs)
        self.engine = engine
        self.release = engine.release
        self._threaded_until = 0.0

    async def answer(self, query: Query, *, dense: bool, known_layout: str | None) -> Response:
        """Quick work runs on the event loop, which saves a hop to a thread and back. The rest must not block it."""
        program = self.engine.cached(query.features or None, query.model or None)
        start = time.monotonic()
        if program is None or program.udfs or query.candidates or start < self._threaded_until:
            response = await run_in_threadpool(self._answer, query, dense, known_layout)
        else:
            response = self._answer(query, dense, known_layout)
            # Nothing in a request tells that its key has a long history to scan, but more such requests tend to follow.
            if time.monotonic() - start > _SLOW_SECONDS:
                self._threaded_until = start + _THREADED_SECONDS
        return response

    def _answer(self, query: Query, dense: bool, known_layout: str | None) -> Response:
        result = compute(self.engine, query)
        if dense:
            is_known = known_layout in (None, result.layout)
            describe = None if is_known else self.engine.select(query.features or None, query.model or None)
            return Response(encode_dense(result, describe), media_type=ARROW_STREAM)
        answer = {"plan": result.plan, "at": result.at, "features": result.to_dict(), "errors": result.errors}
        return Response(_to_json(answer), media_type="application/json")

    @cached_property
    def description(self) -> bytes:
        """The body of /v1/plan."""
        program = self.engine.select()
        types = dict(zip(program.names, program.types, strict=True))
        served = {"release": self.release, "types": types, "request": dict(program.needs.fields)}
        return orjson.dumps(explain_plan(self.engine.plan) | served)


def _to_json(answer: object) -> bytes:
    try:
        return orjson.dumps(answer, option=orjson.OPT_UTC_Z)
    except TypeError:
        # A map whose keys are not text. The option slows every key down, so other answers go without it.
        return orjson.dumps(answer, option=orjson.OPT_UTC_Z | orjson.OPT_NON_STR_KEYS)
