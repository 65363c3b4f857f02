"""The HTTP routes."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fulmen.errors import FulmenError, InputError, NotFoundError
from fulmen.platform.descriptions import describe_feature, describe_model, describe_releases
from fulmen.serve.bodies import Answer, Fault, Health, LivePlan, Query, parse_query
from fulmen.serve.dense import ARROW_STREAM, LAYOUT_HEADER

if TYPE_CHECKING:
    from fulmen.serve.replica import Replica

_FEATURES_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": Answer, "content": {ARROW_STREAM: {"schema": {"type": "string", "format": "binary"}}}},
    400: {"model": Fault, "description": "The body is not JSON."},
    404: {"model": Fault, "description": "There is no such feature or model."},
    422: {"model": Fault, "description": "A field is missing, unknown or of the wrong type."},
}
_NOT_FOUND: dict[int | str, dict[str, Any]] = {404: {"model": Fault, "description": "Nothing has that name."}}
# Declared here and read by hand, because FastAPI's handling of parameters costs as much as computing the features.
_FEATURES_REQUEST = {
    "requestBody": {"required": True, "content": {"application/json": {"schema": Query.model_json_schema()}}},
    "parameters": [
        {
            "name": LAYOUT_HEADER,
            "in": "header",
            "schema": {"type": "string"},
            "description": 'The layout that you hold, or "none". A dense answer in any other carries its names.',
        }
    ],
}


def create_app(replica: "Replica") -> FastAPI:
    """Every route only reads. Plans are changed through `Replica.control`, which HTTP does not reach."""
    # The plain FastAPI's /docs would load its scripts from another host.
    app = FastAPIOffline(title="Fulmen", version=version("fulmen"), redoc_url=None, static_url="/docs/static")
    app.add_middleware(_NameReplica, replica.name)
    app.add_exception_handler(FulmenError, _report_fault)

    @app.post("/v1/features", responses=_FEATURES_RESPONSES, openapi_extra=_FEATURES_REQUEST)
    async def features(request: Request) -> Response:
        """Computes features, as JSON or, on `Accept: application/vnd.apache.arrow.stream`, in the dense Arrow form."""
        try:
            query = parse_query(await request.body())
        except ClientDisconnect:
            return Response(status_code=400)
        headers = request.headers
        dense = _prefers_arrow(headers.get("accept", ""))
        return await replica.answer(query, dense=dense, known_layout=headers.get(LAYOUT_HEADER))

    @app.get("/v1/plan", responses={200: {"model": LivePlan}})
    def plan() -> Response:
        """The plan that this replica serves, and the live features that it had to leave out."""
        return Response(replica.live.description, media_type="application/json")

    @app.get("/v1/releases")
    def releases() -> dict[str, Any]:
        """The live release, the latest ones, and the queue."""
        return describe_releases(replica.stores.registry)

    @app.get("/v1/features/{name}", responses=_NOT_FOUND)
    def feature(name: str) -> dict[str, Any]:
        """A feature's live version, its other versions, and the models that read it."""
        return describe_feature(replica.stores.registry, name)

    @app.get("/v1/models/{name}", responses=_NOT_FOUND)
    def model(name: str) -> dict[str, Any]:
        """A model's columns, in their order, and its versions."""
        return describe_model(replica.stores.registry, name)

    @app.get("/healthz")
    async def health() -> Health:
        """Answers only once the plan is built and warm."""
        return Health(status="ok", plan=replica.live.engine.plan.id)

    return app


def _prefers_arrow(accept: str) -> bool:
    if accept == ARROW_STREAM:
        return True
    weights = {}
    for offer in accept.lower().replace(" ", "").split(","):
        media_type, _, weight = offer.partition(";q=")
        try:
            weights[media_type] = float(weight or 1)
        except ValueError:
            continue
    arrow = weights.get(ARROW_STREAM, 0)
    return arrow > 0 and arrow >= weights.get("application/json", 0)


async def _report_fault(_: Request, error: Exception) -> Response:
    status = 404 if isinstance(error, NotFoundError) else 422 if isinstance(error, InputError) else 503
    return JSONResponse({"detail": str(error)}, status)


class _NameReplica:
    """Adds the Fulmen-Replica header. Plain ASGI, since Starlette's middleware base class starts a task per request."""

    def __init__(self, app: ASGIApp, replica: str) -> None:
        self._app = app
        self._header = (b"fulmen-replica", replica.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), self._header]
            await send(message)

        await self._app(scope, receive, send_named)
