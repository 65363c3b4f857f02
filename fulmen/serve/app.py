"""The HTTP routes. The middleware has checked the token and read the body before any of them runs."""

import time
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import Response

from fulmen.errors import InputError
from fulmen.platform.auth import describe_tokens, revoke_token
from fulmen.platform.registry.views import describe_feature, describe_model, describe_releases
from fulmen.serve.access import CALL, RequestContext
from fulmen.serve.console.routes import console_routes
from fulmen.serve.encoding import ARROW_STREAM, LAYOUT_HEADER
from fulmen.serve.ingest import UNSURE, PostedBatch
from fulmen.serve.metrics import Scraper
from fulmen.serve.middleware import Middleware
from fulmen.serve.openapi import FEATURES, KEY_HEADER, MAX_CHARACTERS_OF_A_KEY, ROWS, SECURITY_SCHEMES, guarded
from fulmen.serve.schemas import Health, HTTPError, LivePlan, Query, Token, read_query, weigh_query
from fulmen.serve.service import Service

if TYPE_CHECKING:
    from fulmen.serve.replica import Replica


# POST /v1/features. `Front` calls it directly: FastAPI's layers would cost as much as computing the features.

_BYTES_PARSED_ON_THE_LOOP = 256 << 10
_ARROW = ARROW_STREAM.encode()
_LAYOUT = LAYOUT_HEADER.lower().encode()


async def answer_features(replica: "Replica", call: RequestContext) -> Response:
    body, service = call.body or b"", replica.service
    if len(body) <= _BYTES_PARSED_ON_THE_LOOP:
        if weight := weigh_query(body, service.settings):
            service.admission.bodies.hold(call, weight)
        query = _parse(body, weight, service)
    else:
        weight = await service.in_thread(partial(weigh_query, body, service.settings), is_large=True)
        service.admission.bodies.hold(call, weight)
        query = await service.in_thread(partial(_parse, body, weight, service), is_large=True)
    accept, layout = call.headers.get(b"accept", b""), call.headers.get(_LAYOUT)
    dense = accept == _ARROW or _prefers_arrow(accept.decode("latin-1"))
    return await replica.answer(query, dense=dense, known_layout=None if layout is None else layout.decode("latin-1"))


def _parse(body: bytes, weight: int, service: Service) -> Query:
    start = time.perf_counter()
    query = read_query(body, weight, service.settings)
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


# The HTTP routes. `Middleware` has checked the token and read the body before any of them runs.


def create_app(replica: "Replica") -> Middleware:
    """No route runs code or changes a plan. That takes `Replica.control`, which HTTP does not reach."""
    # The plain FastAPI's /docs would load its scripts from another host.
    app = FastAPIOffline(
        title="Fulmen",
        version=version("fulmen"),
        redoc_url=None,
        static_url="/docs/static",
        # Generated clients name their methods after these.
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_exception_handler(Exception, _leave_to_the_front)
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
    return Middleware(app, partial(answer_features, replica), replica.service)


async def _leave_to_the_front(_: Request, error: Exception) -> Response:
    """Starlette would answer with a 500 of its own first."""
    raise error


def _add_data_routes(app: FastAPI, replica: "Replica") -> None:
    service = replica.service

    # `Middleware` takes a short cut to the same function.
    @app.post("/v1/features", **FEATURES)
    async def compute_features(request: Request) -> Response:
        """Computes features, as JSON or, on `Accept: application/vnd.apache.arrow.stream`, in the dense Arrow form."""
        return await answer_features(replica, request.scope[CALL])

    @app.post("/v1/sources/{name}/rows", **ROWS)
    async def send_rows(name: str, request: Request) -> Response:
        """Stores a JSON list of rows, JSON Lines or Arrow: all of the batch or none. Needs the ingest scope."""
        call: RequestContext = request.scope[CALL]
        _refuse_other_sites(call)
        key = call.header(KEY_HEADER)
        if key is not None and not 0 < len(key) <= MAX_CHARACTERS_OF_A_KEY:
            raise InputError(f"{KEY_HEADER} has {len(key):,} characters, and may have 1 to {MAX_CHARACTERS_OF_A_KEY}.")
        call.if_late = UNSURE
        stored = await service.rows.write(PostedBatch(name, call.body or b"", call.header("Content-Type") or "", key))
        if not stored.replayed:
            service.metrics.rows.labels(name).inc(stored.rows)
        return Response(stored.model_dump_json(), 200 if stored.served else 202, media_type="application/json")


def _add_descriptions(app: FastAPI, replica: "Replica") -> None:
    @app.get("/v1/plan", **guarded(answers={200: {"model": LivePlan}}))
    def get_plan() -> Response:
        """The plan that this replica serves, and the live features that it had to leave out."""
        return Response(replica.live.description, media_type="application/json")

    @app.get("/v1/releases", **guarded())
    def get_releases() -> dict[str, Any]:
        """The live release, the latest ones, and the queue."""
        return describe_releases(replica.stores.registry)

    @app.get("/v1/features/{name}", **guarded(404, 422))
    def get_feature(name: str) -> dict[str, Any]:
        """A feature's live version, its other versions, and the models that read it."""
        return describe_feature(replica.stores.registry, name)

    @app.get("/v1/models/{name}", **guarded(404, 422))
    def get_model(name: str) -> dict[str, Any]:
        """A model's columns, in their order, and its versions."""
        return describe_model(replica.stores.registry, name)


def _add_operations(app: FastAPI, replica: "Replica") -> None:
    stores = replica.stores
    scraper = Scraper(stores, replica.metrics, replica.service.peers)
    replica.service.metrics.skipped.set_function(lambda: len(replica.live.engine.plan.skipped))

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz")
    async def get_health() -> Health:
        """Answers only once the plan is built and warm."""
        return Health(status="ok", plan=replica.live.engine.plan.id)

    @app.get("/metrics", response_class=Response, **guarded(answers={200: {"content": {"text/plain": {}}}}))
    async def get_metrics() -> Response:
        """Prometheus metrics of all replicas, whichever answers, and of the queue and the sources."""
        return Response(await scraper.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/tokens", **guarded())
    def list_tokens() -> list[Token]:
        """Each token's name and scopes. Needs the admin scope."""
        return [Token(**token) for token in describe_tokens(stores.registry, stores.settings)]

    @app.delete("/v1/tokens/{name}", status_code=204, **guarded(404, 422))
    def delete_token(name: str) -> None:
        """Has every replica refuse a token within a second. Needs the admin scope."""
        revoke_token(stores.registry, stores.settings, name)
        replica.service.access.refresh()


def _refuse_other_sites(call: RequestContext) -> None:
    """Any page in a browser may post to a server on loopback, and would need no token where none is required."""
    origin = call.header("Origin")
    if call.holder is None and origin is not None and origin.partition("://")[2] != call.header("Host"):
        raise HTTPError(403, "A server that has no tokens takes no rows from another site's page.")
