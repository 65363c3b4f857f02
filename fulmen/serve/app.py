"""The HTTP routes of a replica. `Middleware` has checked the token and read the body before any of them runs."""

import time
from functools import partial
from importlib.metadata import version
from typing import Any

import orjson
from fastapi import FastAPI, Request
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import Response

from fulmen.errors import InputError
from fulmen.platform.auth import describe_tokens, revoke_token
from fulmen.platform.registry.views import describe_feature, describe_model, describe_releases
from fulmen.serve.console.routes import console_routes
from fulmen.serve.encoding import ARROW_STREAM, LAYOUT_HEADER
from fulmen.serve.ingest import UNSURE, PostedBatch
from fulmen.serve.metrics import Scraper
from fulmen.serve.middleware import CONTEXT, Middleware, RequestContext
from fulmen.serve.schemas import (
    BATCH_DOCS,
    FEATURES_DOCS,
    KEY_HEADER,
    MAX_KEY_CHARACTERS,
    PREDICT_DOCS,
    ROWS_DOCS,
    SECURITY_SCHEMES,
    AnyQuery,
    BatchQuery,
    Health,
    HTTPError,
    LivePlan,
    Query,
    Token,
    read_batch_query,
    read_query,
    read_score_query,
    route_docs,
    weigh_query,
)
from fulmen.serve.service import Service, ServingReplica

#: A larger body is parsed in a thread.
_MAX_BYTES_PARSED_ON_LOOP = 256 << 10
_ARROW = ARROW_STREAM.encode()
_LAYOUT = LAYOUT_HEADER.lower().encode()


def create_app(replica: ServingReplica) -> Middleware:
    """The replica's ASGI app. No route runs a caller's code or changes a plan."""
    # The plain FastAPI's /docs would load its scripts from another host.
    app = FastAPIOffline(
        title="Fulmen",
        version=version("fulmen"),
        redoc_url=None,
        static_url="/docs/static",
        # Generated clients name their methods after these.
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_exception_handler(Exception, _raise_to_middleware)
    _add_data_routes(app, replica)
    _add_descriptions(app, replica)
    _add_operations(app, replica)
    app.include_router(console_routes(replica))
    plain_schema = app.openapi

    def openapi() -> dict[str, Any]:
        described = plain_schema()
        described["components"]["securitySchemes"] = SECURITY_SCHEMES
        return described

    app.openapi = openapi  # type: ignore[method-assign]
    service = replica.service
    return Middleware(
        app,
        partial(_answer_features, replica),
        partial(_answer_score, replica),
        partial(_store_rows, service),
        replica_name=service.name,
        settings=service.settings,
        tokens=service.tokens,
        admission=service.admission,
        metrics=service.metrics,
    )


async def _raise_to_middleware(_: Request, error: Exception) -> Response:
    """Lets `Middleware` answer an error. Starlette would otherwise send a 500 of its own first."""
    raise error


def _add_data_routes(app: FastAPI, replica: ServingReplica) -> None:
    service = replica.service

    # `Middleware` calls their functions directly. These routes are here for OpenAPI and for a wrong method.
    @app.post("/v1/features", **FEATURES_DOCS)
    async def compute_features(request: Request) -> Response:
        """Computes features, as JSON or, on `Accept: application/vnd.apache.arrow.stream`, in the dense Arrow form."""
        return await _answer_features(replica, request.scope[CONTEXT], is_batch=False)

    @app.post("/v1/features/batch", **BATCH_DOCS)
    async def compute_batch(request: Request) -> Response:
        """Computes the same features for many requests, each with its own fields, candidates and time."""
        return await _answer_features(replica, request.scope[CONTEXT], is_batch=True)

    @app.post("/v1/models/{name}/predict", **PREDICT_DOCS)
    async def predict(name: str, request: Request) -> Response:
        """Runs the ONNX file of a model, or of `name@4`, on its features. In Arrow, each output is a column."""
        return await _answer_score(replica, name, request.scope[CONTEXT])

    @app.post("/v1/sources/{name}/rows", **ROWS_DOCS)
    async def send_rows(name: str, request: Request) -> Response:
        """Stores a JSON list of rows, JSON Lines or Arrow: all of the batch or none. Needs the ingest scope."""
        return await _store_rows(service, name, request.scope[CONTEXT])


def _add_descriptions(app: FastAPI, replica: ServingReplica) -> None:
    @app.get("/v1/plan", **route_docs(answers={200: {"model": LivePlan}}))
    def get_plan() -> Response:
        """The plan that this replica serves, and the live features that it had to leave out."""
        return Response(replica.live.description, media_type="application/json")

    @app.get("/v1/releases", **route_docs())
    def get_releases() -> dict[str, Any]:
        """The live release, the latest ones, and the queue."""
        return describe_releases(replica.stores.registry)

    @app.get("/v1/features/{name}", **route_docs(404, 422))
    def get_feature(name: str) -> dict[str, Any]:
        """A feature's live version, its other versions, and the models that read it."""
        return describe_feature(replica.stores.registry, name)

    @app.get("/v1/models/{name}", **route_docs(404, 422))
    def get_model(name: str) -> dict[str, Any]:
        """A model's columns, in their order, and its versions."""
        return describe_model(replica.stores.registry, name)


def _add_operations(app: FastAPI, replica: ServingReplica) -> None:
    stores = replica.stores
    scraper = Scraper(stores, replica.metrics, replica.service.peers)
    replica.service.metrics.pending.set_function(lambda: replica.service.admission.requests)
    replica.service.metrics.skipped.set_function(lambda: len(replica.live.engine.plan.skipped))

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz")
    async def get_health() -> Health:
        """Answers only once the plan is built and warm."""
        return Health(status="ok", plan=replica.live.engine.plan.id)

    @app.get("/metrics", response_class=Response, **route_docs(answers={200: {"content": {"text/plain": {}}}}))
    async def get_metrics() -> Response:
        """Prometheus metrics of all replicas, whichever answers, and of the queue and the sources."""
        return Response(await scraper.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/tokens", **route_docs())
    def list_tokens() -> list[Token]:
        """Each token's name and scopes. Needs the admin scope."""
        return [Token(**token) for token in describe_tokens(stores.registry, stores.settings)]

    @app.delete("/v1/tokens/{name}", status_code=204, **route_docs(404, 422))
    def delete_token(name: str) -> None:
        """Has every replica refuse a token within a second. Needs the admin scope."""
        revoke_token(stores.registry, stores.settings, name)
        replica.service.tokens.refresh()


async def _answer_score(replica: ServingReplica, model: str, context: RequestContext) -> Response:
    return await _answer_features(replica, context, is_batch=False, scored=model)


async def _answer_features(
    replica: ServingReplica, context: RequestContext, is_batch: bool, scored: str | None = None
) -> Response:
    body, service, kind = context.body or b"", replica.service, BatchQuery if is_batch else Query
    if len(body) <= _MAX_BYTES_PARSED_ON_LOOP:
        if weight := weigh_query(body, service.settings, kind):
            service.admission.bodies.hold(context, weight)
        query = _parse(body, weight, service, is_batch, scored)
    else:
        weight = await service.in_thread(partial(weigh_query, body, service.settings, kind), is_large=True)
        service.admission.bodies.hold(context, weight)
        query = await service.in_thread(partial(_parse, body, weight, service, is_batch, scored), is_large=True)
    accept, layout = context.headers.get(b"accept", b""), context.headers.get(_LAYOUT)
    dense = accept == _ARROW or _prefers_arrow(accept.decode("latin-1"))
    return await replica.answer(query, dense=dense, known_layout=None if layout is None else layout.decode("latin-1"))


async def _store_rows(service: Service, source: str, context: RequestContext) -> Response:
    _refuse_cross_origin(context)
    key = context.header(KEY_HEADER)
    if key is not None and not 0 < len(key) <= MAX_KEY_CHARACTERS:
        raise InputError(f"{KEY_HEADER} has {len(key):,} characters, and may have 1 to {MAX_KEY_CHARACTERS}.")
    context.timeout_advice = UNSURE
    batch = PostedBatch(source, context.body or b"", context.header("Content-Type") or "", key)
    stored = await service.rows.write(batch)
    if not stored.replayed:
        service.metrics.rows.labels(source).inc(stored.rows)
    return Response(orjson.dumps(stored), 200 if stored.served else 202, media_type="application/json")


def _parse(body: bytes, weight: int, service: Service, is_batch: bool, scored: str | None) -> AnyQuery:
    start = time.perf_counter()
    read = partial(read_score_query, scored) if scored else read_batch_query if is_batch else read_query
    query: AnyQuery = read(body, weight, service.settings)
    service.metrics.parse.observe(time.perf_counter() - start)
    return query


def _prefers_arrow(accept: str) -> bool:
    weights = {}
    for offer in accept.lower().replace(" ", "").split(","):
        media_type, _, weight = offer.partition(";q=")
        try:
            weights[media_type] = float(weight or 1)
        except ValueError:
            continue
    arrow = weights.get(ARROW_STREAM, 0)
    return arrow > 0 and arrow >= weights.get("application/json", 0)


def _refuse_cross_origin(context: RequestContext) -> None:
    """Any web page can make a browser post to loopback, so a server without tokens has to check the origin."""
    origin = context.header("Origin")
    if context.token_name is None and origin is not None and origin.partition("://")[2] != context.header("Host"):
        raise HTTPError(403, "A server that has no tokens takes no rows from another site's page.")
