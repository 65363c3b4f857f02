"""The routes that the console reads. Each does all its work, the encoding too, off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any
from weakref import WeakKeyDictionary

import orjson
from fastapi import APIRouter, Query, Response

from fulmen.errors import InputError
from fulmen.operators.node import Node, in_order
from fulmen.platform.descriptions import checked_name, describe_model
from fulmen.platform.engine import Engine
from fulmen.platform.request_log import RequestLog
from fulmen.serve.api.bodies import Query as FeatureQuery
from fulmen.serve.api.limits import check_selection
from fulmen.serve.api.schema import guarded
from fulmen.serve.console.catalog import Catalog, fields_of
from fulmen.serve.console.distribution import summarise
from fulmen.serve.console.feature import describe_page
from fulmen.serve.console.files import file_routes
from fulmen.serve.console.served import served_values
from fulmen.serve.console.status import Status
from fulmen.serve.console.stored import example_requests, stored_values
from fulmen.serve.giving_way import giving_way

if TYPE_CHECKING:
    from fulmen.serve.replica import Replica

#: With fewer logged values than this, stored rows give the better picture.
_FEW_VALUES = 100
_NOT_STORED = {"Cache-Control": "no-store"}


def console_routes(replica: "Replica") -> APIRouter:
    """They may change with the page, so the API's reference leaves them out."""
    router = APIRouter(include_in_schema=False)
    router.include_router(file_routes())
    router.include_router(data_routes(replica))
    return router


def data_routes(replica: "Replica") -> APIRouter:
    router, stores = APIRouter(prefix="/v1/console"), replica.stores
    state = Status(stores, replica.state)
    # One thread each, apart from those of requests: the console can neither crowd them out nor multiply its memory.
    describing, sampling = ThreadPoolExecutor(1, "fulmen-console"), ThreadPoolExecutor(1, "fulmen-console-sample")
    catalogs: WeakKeyDictionary[Engine, Catalog] = WeakKeyDictionary()

    def catalog_of(engine: Engine) -> Catalog:
        if engine not in catalogs:
            catalogs[engine] = Catalog(engine, stores.settings.root.name)
        return catalogs[engine]

    @router.get("/catalog", **guarded())
    async def catalog() -> Response:
        """Every feature, label and model of this replica's plan."""
        return await _answer(describing, lambda: catalog_of(replica.live.engine).body)

    @router.get("/status", **guarded())
    async def status() -> Response:
        """The release queue, and each replica's plan."""
        return Response(orjson.dumps(await state.get()), media_type="application/json", headers=_NOT_STORED)

    @router.get("/features/{name}", **guarded(404, 422))
    async def feature_page(name: str) -> Response:
        """A feature's versions, models, cost and graph."""
        engine = replica.live.engine
        return await _answer(
            describing, lambda: describe_page(stores.registry, engine.plan, catalog_of(engine).users, name)
        )

    @router.get("/features/{name}/values", **guarded(404, 422))
    async def feature_values(name: str, origin: str = "") -> Response:
        """A feature's distribution. Its `origin` is "served" or "stored", or else whichever has enough values."""
        return await _answer(sampling, lambda: _values(replica, name, origin))

    @router.get("/models/{name}", **guarded(404, 422))
    async def model_page(name: str) -> Response:
        """A model's columns and versions."""
        return await _answer(describing, lambda: describe_model(stores.registry, name))

    @router.get("/form", **guarded(404, 413, 422))
    async def form(features: Annotated[list[str], Query(default_factory=list)], model: str = "") -> Response:
        """The fields that some features or a model read, and a few requests made from stored rows."""

        def describe() -> dict[str, Any]:
            nodes = _nodes_of(replica, features, model)
            return {"fields": fields_of(nodes), "examples": example_requests(stores, nodes)}

        return await _answer(sampling, describe)

    return router


async def _answer(thread: ThreadPoolExecutor, work: Callable[[], object]) -> Response:
    def encoded() -> bytes:
        with giving_way():
            answer = work()
            return answer if isinstance(answer, bytes) else orjson.dumps(answer, option=orjson.OPT_UTC_Z)

    body = await asyncio.get_running_loop().run_in_executor(thread, encoded)
    return Response(body, media_type="application/json", headers=_NOT_STORED)


def _nodes_of(replica: "Replica", features: list[str], model: str) -> list[Node]:
    """Builds no program, so that typing in the form pushes none that is in use out of the plan's cache."""
    plan = replica.live.engine.plan
    if not (features or model):
        return plan.select().nodes
    check_selection(FeatureQuery(request={}, features=features), plan, replica.stores.settings)
    configs = plan.for_training(features or None, model or None)
    return in_order(config.output for config in configs.values() if not config.is_label)


def _values(replica: "Replica", name: str, origin: str) -> dict[str, Any]:
    if origin not in ("", "served", "stored"):
        raise InputError('origin is "served" or "stored".')
    stores, engine = replica.stores, replica.live.engine
    output = engine.plan.config(checked_name(name)).output
    served = None if origin == "stored" else served_values(RequestLog(stores.settings), engine, output)
    if origin != "served" and (served is None or len(served.values) < _FEW_VALUES):
        stored = stored_values(stores, engine, output)
        if stored or not served:
            return {"origin": "stored", "summary": stored and summarise(stored, output.type)}
    return {"origin": "served", "summary": served and summarise(served, output.type)}
