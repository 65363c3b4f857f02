"""Answering queries from one plan."""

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


def compute(engine: Engine, query: Query) -> Result:
    return engine.get(
        query.request,
        query.candidates,
        at=query.at or None,
        features=query.features or None,
        model=query.model or None,
    )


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

    async def answer(self, query: Query, *, dense: bool, known_layout: str | None) -> Response:
        """On the event loop if the selection is built and waits on no UDF, which saves a hop to a thread and back."""
        program = self.engine.cached(query.features or None, query.model or None)
        if program is None or program.udfs:
            return await run_in_threadpool(self._answer, query, dense, known_layout)
        return self._answer(query, dense, known_layout)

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
