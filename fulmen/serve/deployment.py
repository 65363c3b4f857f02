"""The Ray Serve application. Importing this imports Ray, so only the driver does."""

import asyncio
import logging
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.schema import LoggingConfig

from fulmen.errors import FulmenError, InputError
from fulmen.jobs.release.cluster import on_ray
from fulmen.platform.servers import Outcome
from fulmen.platform.settings import Settings
from fulmen.serve.ports import port_in_use, url_of

APPLICATION = "fulmen"

# A replica that reserved a whole CPU would leave none for tasks on a small machine.
_REPLICA_CPUS = 0.25
_MOST_ONGOING_REQUESTS = 256
# Long enough to compile every kernel on a busy machine.
_SECONDS_FOR_A_CALL = 600


class Actor:
    """Holds one replica. Its methods are what a deployment handle can call."""

    def __init__(self, settings: Settings, replica: str) -> None:
        name = serve.get_replica_context().replica_id.unique_id
        self._replica = pkgutil.resolve_name(replica)(settings, name)

    def __serve_build_asgi_app__(self) -> Any:
        return self._replica.app

    async def control(self, only: str | None, method: str, arguments: Sequence[object]) -> Any:
        # This loop is the one that answers requests.
        return await asyncio.to_thread(self._replica.control, only, method, arguments)


def join(settings: Settings) -> None:
    on_ray.join(str(settings.ray_address))
    if APPLICATION in serve.status().applications:
        raise InputError(f'The Ray at {settings.ray_address} already serves an application named "{APPLICATION}".')


def deploy(settings: Settings, replica: str) -> str:
    """Returns the URL, once every replica takes requests."""
    quiet = LoggingConfig(log_level="ERROR", enable_access_log=False)
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=quiet)
    except Exception as error:
        if "already in use" in str(error) and f":{settings.port}" in str(error):
            raise port_in_use(settings.host, settings.port) from None
        raise FulmenError(f"Ray Serve could not start: {_last_cause(str(error))}") from None
    deployment = serve.deployment(
        serve.ingress()(Actor),
        name="replica",
        num_replicas=settings.replicas,
        max_ongoing_requests=_MOST_ONGOING_REQUESTS,
        ray_actor_options={"num_cpus": _replica_cpus(settings)},
        # A local Ray's own logs go with its temporary folder.
        logging_config=quiet.model_copy(update={"logs_dir": str(settings.data_dir / "logs")}),
    )
    try:
        serve.run(deployment.bind(settings, replica), name=APPLICATION)
    except RuntimeError as error:
        application = serve.status().applications.get(APPLICATION)
        reports = [status.message for status in application.deployments.values()] if application else []
        raise FulmenError(f"A replica could not start: {_last_cause(''.join(reports) or str(error))}") from None
    # Where Serve was already running it keeps its own host and port, and only its client can tell which.
    client: Any = _get_global_client()
    return url_of(client.http_config.host or settings.host, client.http_config.port)


def control_of_replicas() -> Callable[[str | None, str, Sequence[object]], dict[str, Outcome]]:
    """`Replica.control` on every running replica at once. One that dies gives no answer."""
    handle = serve.get_app_handle(APPLICATION)

    def control(only: str | None, method: str, arguments: Sequence[object]) -> dict[str, Outcome]:
        try:
            call = handle.broadcast("control", only, method, arguments)
            answers = call.results(timeout_s=_SECONDS_FOR_A_CALL, return_exceptions=True)
        except DeploymentUnavailableError:
            return {}
        return {name: outcome for answer in answers if isinstance(answer, dict) for name, outcome in answer.items()}

    return control


def _last_cause(report: str) -> str:
    """Ray's reports end in a traceback, whose last unindented line names the exception."""
    return next((line for line in reversed(report.splitlines()) if line[:1].strip()), report)


def remove() -> None:
    """Lets the requests in flight finish, and leaves the rest of the cluster alone."""
    serve.delete(APPLICATION)


def _replica_cpus(settings: Settings) -> float:
    if settings.ray_address is not None:
        return _REPLICA_CPUS
    # A local Ray cannot grow, so all the replicas have to fit in half of it.
    cpus: float = ray.cluster_resources()["CPU"]
    return min(_REPLICA_CPUS, round(cpus / 2 / settings.replicas, 3))
