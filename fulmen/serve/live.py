"""Answering queries from one plan."""

from functools import cached_property

import orjson
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from fulmen.planner.explain import explain_plan
from fulmen.platform.engine import Engine
from fulmen.serve.bodies import Query
from fulmen.serve.dense import ARROW_STREAM, encode_dense


class Live:
    """A plan with its kernels warm. Constructing one is long work."""

    def __init__(self, engine: Engine) -> None:
        engine.plan.select().warm(engine.udfs)
        self.engine = engine

    async def answer(self, query: Query, *, dense: bool, known_layout: str | None) -> Response:
        """On the event loop if the selection is built and waits on no UDF, which saves a hop to a thread and back."""
        program = self.engine.plan.cached(query.features or None)
        if program is None or program.udfs:
            return await run_in_threadpool(self._answer, query, dense, known_layout)
        return self._answer(query, dense, known_layout)

    def _answer(self, query: Query, dense: bool, known_layout: str | None) -> Response:
        features = query.features or None
        result = self.engine.get(
            query.request, query.candidates, at=query.at or None, features=features, model=query.model or None
        )
        if dense:
            describe = None if known_layout in (None, result.layout) else self.engine.plan.select(features)
            return Response(encode_dense(result, describe), media_type=ARROW_STREAM)
        answer = {"plan": result.plan, "at": result.at, "features": result.to_dict(), "errors": result.errors}
        return Response(orjson.dumps(answer, option=orjson.OPT_UTC_Z), media_type="application/json")

    @cached_property
    def description(self) -> bytes:
        """The body of /v1/plan."""
        program = self.engine.plan.select()
        types = dict(zip(program.names, program.types, strict=True))
        return orjson.dumps(explain_plan(self.engine.plan) | {"types": types, "request": dict(program.needs.fields)})
