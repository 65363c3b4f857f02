"""The Ray Serve deployment and its autoscaling. Importing this imports Ray, so no command does."""

import asyncio
import logging
import pkgutil
import time
import warnings
from typing import Any

import ray
from ray import serve
from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy
from ray.serve.context import _get_global_client
from ray.serve.schema import LoggingConfig

from fulmen.errors import FulmenError, InputError
from fulmen.platform.runtime.network import is_loopback, port_in_use, url_of
from fulmen.platform.runtime.ray import can_grow, join, refuse_embedded, this_node
from fulmen.platform.runtime.sql import keep_connections_open
from fulmen.platform.settings import Settings, embedded, on_this_node
from fulmen.serve.consumers import ConsumerHost, consumer_count
from fulmen.serve.middleware import refuse_open_host

APPLICATION = "fulmen"

_SECONDS_BETWEEN_HEALTH_CHECKS = 2
#: More than Serve's proxies pass on to one replica.
_CONNECTIONS = 100_000
_QUIET = LoggingConfig(log_level="ERROR", enable_access_log=False)
_LOAD = "fulmen_load"
#: Requests that wait, as for a UDF's process, show in no CPU time of the replica's.
_ONGOING_REQUESTS = 8
#: A replica that reserved a whole CPU would leave none for tasks on a small machine.
_CPUS_ON_ONE_MACHINE = 0.25


class LoadMeter:
    """A replica's CPU time since it was last asked, as a share of its target.

    Serve's own measure is the requests in progress. A quick one holds the event loop from start to end, so that loop
    counts almost none however busy it is.
    """

    def __init__(self, target_cpu: float) -> None:
        self._target_cpu = target_cpu
        self._last = time.monotonic(), time.process_time()

    def read(self) -> dict[str, float]:
        (then, used_then), (now, used) = self._last, (time.monotonic(), time.process_time())
        self._last = now, used
        return {_LOAD: (used - used_then) / (now - then) / self._target_cpu}


def replicas_wanted(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Serve rounds it up, and applies the bounds and the delays."""
    loads = (context.aggregated_metrics or {}).get(_LOAD)
    if not loads:
        return context.target_num_replicas, {}
    # A replica that has yet to report is taken to be as busy as the others.
    by_cpu = sum(loads.values()) / len(loads) * context.current_num_replicas
    return max(by_cpu, context.total_num_requests / _ONGOING_REQUESTS), {}


def replica_count(settings: Settings) -> dict[str, Any]:
    """The options of a deployment that set its number of replicas."""
    fewest, most = settings.replica_range
    if fewest == most:
        return {"num_replicas": fewest}
    with warnings.catch_warnings():
        # The variable that is to replace `metrics_interval_s` is not read yet.
        warnings.simplefilter("ignore", DeprecationWarning)
        config = AutoscalingConfig(
            min_replicas=fewest,
            max_replicas=most,
            upscale_delay_s=settings.upscale_seconds,
            downscale_delay_s=settings.downscale_seconds,
            # Shorter than the delay, so that the building of one release adds no replica.
            look_back_period_s=settings.upscale_seconds / 2,
            metrics_interval_s=settings.upscale_seconds / 4,
            policy=AutoscalingPolicy(policy_function=replicas_wanted),  # type: ignore[no-untyped-call]
        )
    return {"autoscaling_config": config}


def cpus_on_one_machine(settings: Settings) -> float:
    """What each replica reserves. One machine cannot grow, so all of them have to fit in half of it."""
    cpus: float = ray.cluster_resources().get("CPU", 0)
    return min(_CPUS_ON_ONE_MACHINE, round(cpus / 2 / settings.replica_range[1], 3))


def require_room(settings: Settings) -> None:
    """Serve would wait for ever for CPUs that the cluster will never have."""
    fewest, cpus = settings.replica_range[0], ray.cluster_resources().get("CPU", 0)
    if fewest * settings.replica_cpus > cpus and not can_grow():
        raise InputError(
            f"{fewest} replicas reserve {fewest * settings.replica_cpus:g} CPUs, and this Ray cluster has {cpus:g}. "
            "Add nodes, or lower the replicas or the replica_cpus setting."
        )


class ReplicaActor:
    """Holds one replica, which Serve sends no request until it is constructed."""

    def __init__(self, settings: Settings, replica: str, *_companions: object) -> None:
        """A deployment belongs to the application by being among the arguments of this one."""
        keep_connections_open()
        name = serve.get_replica_context().replica_id.unique_id
        self._replica = pkgutil.resolve_name(replica)(on_this_node(settings), name)
        self._meter = LoadMeter(settings.target_cpu)

    def __serve_build_asgi_app__(self) -> Any:
        return self._replica.app

    async def metrics(self) -> Any:
        """The replica that is scraped calls this on all the others."""
        # This loop is the one that answers requests.
        return await asyncio.to_thread(self._replica.metrics)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._meter.read()

    def __del__(self) -> None:
        """Serve calls it once the last request is answered."""
        if hasattr(self, "_replica"):
            self._replica.close()


def replicas(settings: Settings, placement: dict[str, Any], logs: LoggingConfig = _QUIET) -> serve.Deployment:
    """Bind it to the settings and the name of the class to serve."""
    deployment: serve.Deployment = serve.deployment(
        serve.ingress()(ReplicaActor),
        name="replica",
        # The app has its own limit. Serve's would count requests whose bodies have stalled, and queue /healthz too.
        max_ongoing_requests=settings.max_pending_requests + _CONNECTIONS,
        health_check_period_s=_SECONDS_BETWEEN_HEALTH_CHECKS,
        ray_actor_options=placement,
        logging_config=logs,
        **replica_count(settings),
    )
    return deployment


def consumers(settings: Settings, placement: dict[str, Any], logs: LoggingConfig = _QUIET) -> list[serve.Application]:
    """The deployment that consumes the streams, if there are any. Give it to the replicas as a companion."""
    if not consumer_count(settings):
        return []
    deployment = serve.deployment(
        ConsumerHost,
        name="consumer",
        num_replicas=consumer_count(settings),
        health_check_period_s=_SECONDS_BETWEEN_HEALTH_CHECKS,
        # With CPUs of their own, they could keep replicas or tasks from being placed.
        ray_actor_options=placement | {"num_cpus": 0},
        logging_config=logs,
    )
    return [deployment.bind(settings)]


def join_cluster(settings: Settings) -> None:
    join(str(settings.ray_address))
    refuse_embedded(settings)
    if not embedded(settings):
        require_room(settings)
    if APPLICATION in serve.status().applications:
        raise InputError(f'The Ray at {settings.ray_address} already serves an application named "{APPLICATION}".')
    node_address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if RAY_SERVE_ENABLE_HA_PROXY and is_loopback(settings.host) and not is_loopback(node_address):
        raise InputError(
            f"HAProxy looks for replicas at their nodes' addresses, not {settings.host}. Use --host 0.0.0.0."
        )


def deploy(settings: Settings, replica: str) -> str:
    """Returns the URL, once every replica takes requests."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=_QUIET)
    except Exception as error:
        if "already in use" in str(error) and f":{settings.port}" in str(error):
            raise port_in_use(settings.host, settings.port) from None
        raise FulmenError(f"Ray Serve could not start: {_last_cause(str(error))}") from None
    # Where Serve was already running it keeps its own host and port, and only its client can tell which.
    client: Any = _get_global_client()
    settings = settings.model_copy(update={"host": client.http_config.host or settings.host})
    refuse_open_host(settings)
    try:
        place = _place(settings)
        serve.run(replicas(settings, *place).bind(settings, replica, *consumers(settings, *place)), name=APPLICATION)
    except RuntimeError as error:
        application = serve.status().applications.get(APPLICATION)
        reports = [status.message for status in application.deployments.values()] if application else []
        raise FulmenError(f"A replica could not start: {_last_cause(''.join(reports) or str(error))}") from None
    return url_of(settings.host, client.http_config.port)


def _place(settings: Settings) -> tuple[dict[str, Any], LoggingConfig]:
    """The placement of the actors, and where Ray logs for them."""
    if settings.ray_address is not None and not embedded(settings):
        return {"num_cpus": settings.replica_cpus}, _QUIET
    # Held to this node, since one that joins later would not have the stores.
    placement = {"num_cpus": cpus_on_one_machine(settings), "label_selector": this_node()}
    # A local Ray's own logs go with its temporary folder.
    return placement, _QUIET.model_copy(update={"logs_dir": str(settings.data_dir / "logs")})


def _last_cause(report: str) -> str:
    """Ray's reports end in a traceback, whose last unindented line names the exception."""
    return next((line for line in reversed(report.splitlines()) if line[:1].strip()), report)


def remove() -> None:
    """Lets the requests in flight finish, and leaves the rest of the cluster alone."""
    serve.delete(APPLICATION)
