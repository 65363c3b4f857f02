"""The console's static files, and the routes under /v1/console that its page reads.

These routes do all their work, the encoding too, in threads apart from those of requests.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import orjson
from fastapi import APIRouter, Query, Request, Response

from fulmen.errors import FulmenError, InputError, NotFoundError
from fulmen.operators.node import in_order
from fulmen.planner.config import Config
from fulmen.planner.plan import Plan
from fulmen.platform.engine import Engine
from fulmen.platform.registry.registry import Registry
from fulmen.platform.registry.views import checked_name, describe_finished, describe_releases
from fulmen.platform.request_log import RequestLog
from fulmen.platform.runtime.threads import yielding_gil
from fulmen.platform.settings import Settings
from fulmen.platform.source_status import describe_sources
from fulmen.platform.streams.status import describe_streams
from fulmen.serve.console import views
from fulmen.serve.console.values import example_requests, served_values, stored_values, summarise, why_unsampled
from fulmen.serve.console.views import Catalog
from fulmen.serve.metrics import SharedRead
from fulmen.serve.schemas import Query as FeatureQuery
from fulmen.serve.schemas import check_selection, route_docs
from fulmen.serve.service import ServingReplica

_FOLDER = Path(__file__).parent / "static"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors")),
    # With these the browser refuses to read any text as markup, whatever a script asks.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # A browser asks each time, so an upgrade never leaves it with old and new modules mixed.
    "Cache-Control": "no-cache",
}
_NOT_STORED = {"Cache-Control": "no-store"}

_MAX_QUEUED_LISTED = 100
_CHANGES_IN_A_PAGE = 20
_STATUS_TIMEOUT_SECONDS = 3
_STATUS_FRESH_SECONDS = 0.5
#: A long queue is read less often, so that reading it takes at most this share of a core.
_STATUS_CPU_SHARE = 0.05
#: With fewer logged values than this, stored rows give the better picture.
_MIN_SERVED_VALUES = 100


def console_routes(replica: ServingReplica) -> APIRouter:
    """These routes may change with the page, so the API's reference leaves them out."""
    router = APIRouter(include_in_schema=False)
    router.include_router(file_routes())
    router.include_router(data_routes(replica))
    return router


def file_routes() -> APIRouter:
    """The page and its files, which hold nothing of the project and so need no token.

    They are read here, once, so that no path from a request reaches the disk.
    """
    router = APIRouter()
    contents = {path.name: path.read_bytes() for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}
    tags = {name: f'"{hashlib.sha256(content).hexdigest()[:16]}"' for name, content in contents.items()}

    @router.get("/console/{name}")
    async def file(name: str, request: Request) -> Response:
        if name not in contents:
            raise NotFoundError("The console has no such file. Its page is at /.")
        headers = _HEADERS | {"ETag": tags[name]}
        if request.headers.get("If-None-Match") == tags[name]:
            return Response(status_code=304, headers=headers)
        return Response(contents[name], headers=headers, media_type=_MEDIA_TYPES[Path(name).suffix])

    @router.get("/")
    async def page(request: Request) -> Response:
        return await file("index.html", request)

    return router


class _StatusPart:
    """A part of the status, which every open page polls. They all share one recent reading of it."""

    def __init__(self, read: Callable[[], object]) -> None:
        self._read = read
        self._shared = SharedRead(self._read_and_time)
        self._fresh_until = 0.0

    async def get(self) -> dict[str, Any]:
        """The result has either `value` or `error`."""
        part = await self._shared.get(_STATUS_TIMEOUT_SECONDS, reuse=time.monotonic() <= self._fresh_until)
        return part or {"error": f"There was no answer within {_STATUS_TIMEOUT_SECONDS} s."}

    def _read_and_time(self) -> dict[str, Any]:
        started = time.thread_time()
        try:
            with yielding_gil():
                return {"value": self._read()}
        except FulmenError as error:
            return {"error": str(error)}
        finally:
            pause = max(_STATUS_FRESH_SECONDS, (time.thread_time() - started) / _STATUS_CPU_SHARE)
            self._fresh_until = time.monotonic() + pause


def data_routes(replica: ServingReplica) -> APIRouter:
    router, stores = APIRouter(prefix="/v1/console"), replica.stores
    # These are read separately, so that the replicas stay fresh while a long queue is read less often.
    releases_part = _StatusPart(lambda: describe_releases(stores.registry, _MAX_QUEUED_LISTED))
    replicas_part = _StatusPart(lambda: _replicas(stores.registry))
    streams_part = _StatusPart(lambda: describe_streams(stores) if stores.settings.streams else [])
    sources_part = _StatusPart(lambda: describe_sources(stores))
    # With one thread for each kind of work, the console can neither crowd out requests nor take much memory.
    describing, sampling = ThreadPoolExecutor(1, "fulmen-console"), ThreadPoolExecutor(1, "fulmen-console-sample")
    catalogs: WeakKeyDictionary[Engine, Catalog] = WeakKeyDictionary()

    def catalog_of(engine: Engine) -> Catalog:
        if engine not in catalogs:
            catalogs[engine] = Catalog(engine, stores.settings.root.name)
        return catalogs[engine]

    @router.get("/catalog", **route_docs())
    async def catalog() -> Response:
        """Every feature, label and model of this replica's plan."""
        return await _answer(describing, lambda: catalog_of(replica.live.engine).body)

    @router.get("/status", **route_docs())
    async def status() -> Response:
        """The release queue, each replica's plan, and the streams."""
        releases, replicas, streams = await asyncio.gather(releases_part.get(), replicas_part.get(), streams_part.get())
        answer = {
            "answered_by": asdict(replica.state()),
            "releases": releases,
            "replicas": replicas,
            "streams": streams,
        }
        return _json(orjson.dumps(answer))

    @router.get("/changes", **route_docs(422))
    async def changes(skip: Annotated[int, Query(ge=0, lt=2**31)] = 0, state: str = "", name: str = "") -> Response:
        """A page of the changes that have ended, which a state or a part of their name may narrow."""
        wanted = _CHANGES_IN_A_PAGE, skip, checked_name(state), checked_name(name)
        return await _answer(describing, lambda: describe_finished(stores.registry, *wanted) | {"size": wanted[0]})

    @router.get("/sources", **route_docs())
    async def sources() -> Response:
        """Each source's rows, freshness, lag and stream."""
        return _json(orjson.dumps(await sources_part.get()))

    @router.get("/sources/{name}", **route_docs(404, 422))
    async def source_page(name: str) -> Response:
        """A source's declaration and last batches."""
        return await _answer(describing, lambda: views.source_page(stores, name))

    @router.get("/nodes/{name}", **route_docs(422))
    async def node_users(name: str) -> Response:
        """The features that use the node with this ID."""
        engine = replica.live.engine
        return await _answer(describing, lambda: views.node_users(engine.plan, catalog_of(engine).users, name))

    @router.get("/features/{name}", **route_docs(404, 422))
    async def feature_page(name: str) -> Response:
        """A feature's versions, models, cost and graph."""
        engine = replica.live.engine
        return await _answer(
            describing, lambda: views.feature_page(stores.registry, engine.plan, catalog_of(engine).users, name)
        )

    @router.get("/features/{name}/values", **route_docs(404, 422))
    async def feature_values(name: str, origin: str = "") -> Response:
        """A feature's distribution. Its `origin` is "served" or "stored", or else whichever has enough values."""
        return await _answer(sampling, lambda: _values(replica, name, origin))

    @router.get("/models/{name}", **route_docs(404, 422))
    async def model_page(name: str) -> Response:
        """A model's columns and versions."""
        return await _answer(describing, lambda: views.model_page(stores.registry, name))

    @router.get("/form", **route_docs(404, 413, 422))
    async def form(features: Annotated[list[str], Query(default_factory=list)], model: str = "") -> Response:
        """The fields that some features or a model read, and a few requests made from stored rows."""

        def describe() -> dict[str, Any]:
            plan = replica.live.engine.plan
            configs = _selected(plan, stores.settings, features, model)
            nodes = plan.select().nodes if configs is plan.configs else in_order(one.output for one in configs.values())
            return {
                "fields": views.fields_of(nodes),
                "examples": example_requests(stores, nodes),
                "per_candidate": [column for column, config in configs.items() if config.output.per_candidate],
                **(views.model_in_form(stores.registry, model) if model else {}),
            }

        return await _answer(sampling, describe)

    return router


async def _answer(thread: ThreadPoolExecutor, work: Callable[[], object]) -> Response:
    def encoded() -> bytes:
        with yielding_gil():
            answer = work()
            return answer if isinstance(answer, bytes) else orjson.dumps(answer, option=orjson.OPT_UTC_Z)

    return _json(await asyncio.get_running_loop().run_in_executor(thread, encoded))


def _json(body: bytes) -> Response:
    return Response(body, media_type="application/json", headers=_NOT_STORED)


def _replicas(registry: Registry) -> list[dict[str, Any]]:
    """Those that are alive, and those that have lately fallen silent without being known to have exited."""
    with registry.read() as reading:
        records = reading.replicas.records()
    return [
        asdict(record.state) | {"is_silent": not record.is_alive}
        for record in records
        if record.is_expected and not record.has_exited
    ]


def _selected(plan: Plan, settings: Settings, features: list[str], model: str) -> dict[str, Config]:
    """This builds no program, so that typing in the form evicts none from the plan's cache."""
    if not (features or model):
        return plan.configs
    check_selection(FeatureQuery(request={}, features=features), plan, settings)
    configs = plan.for_training(features or None, model or None)
    return {column: config for column, config in configs.items() if not config.is_label}


def _values(replica: ServingReplica, name: str, origin: str) -> dict[str, Any]:
    if origin not in ("", "served", "stored"):
        raise InputError('origin is "served" or "stored".')
    stores, engine = replica.stores, replica.live.engine
    output = engine.plan.config(checked_name(name)).output
    served = None if origin == "stored" else served_values(RequestLog(stores.settings), engine, output)
    if origin != "served" and (served is None or len(served.values) < _MIN_SERVED_VALUES):
        stored = stored_values(stores, engine, output)
        if stored:
            return {"origin": "stored", "summary": summarise(stored, output.type)}
        if not served:
            return {"origin": "stored", "summary": None, "cause": why_unsampled(stores, output)}
    return {"origin": "served", "summary": served and summarise(served, output.type)}
