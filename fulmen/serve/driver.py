"""The process that starts or joins Ray and deploys the replicas. `server.serving` runs it under a supervisor.

It answers with the URL once the replicas serve, or with the error that ended it.
"""

import math
import os
import random
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from fulmen.errors import FulmenError
from fulmen.platform.replicas import Methods, listening
from fulmen.platform.runtime.executor import RayAccess
from fulmen.platform.runtime.local_ray import start_local_ray
from fulmen.platform.runtime.process import Channel, end_descendants
from fulmen.platform.settings import Settings
from fulmen.serve.addresses import LOOPBACK, free_address
from fulmen.serve.server import REPLICA

if TYPE_CHECKING:
    from fulmen.jobs.release.on_ray import WarmActor

# Below the ports that Linux hands to outgoing connections.
_REPLICA_PORTS = range(20_000, 32_000, 1000)


def fast_http_environment(folder: Path, receive_timeout: float) -> dict[str, str]:
    """HAProxy straight to the replicas, with no file or port shared with another server on this machine."""
    first_replica_port = random.choice(_REPLICA_PORTS) + random.randrange(500)
    seconds = math.ceil(receive_timeout)
    return {
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(first_replica_port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(first_replica_port + _REPLICA_PORTS.step),
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(free_address()[1]),
        # Later than a replica gives up on a stalled body, since HAProxy would answer 400 and not 408.
        "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": str(seconds + 5),
        # Serve has no variable for the time that headers may take, but copies this one into HAProxy's defaults.
        "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": f"leastconn\n    timeout http-request {seconds}s",
        "RAY_SERVE_HAPROXY_METRICS_PORT": "0",
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(folder / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(folder),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(folder / "state"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(folder / "admin"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(folder / "export"),
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": str(folder / "metrics"),
        "RAY_SERVE_HAPROXY_LOG_TARGET": str(folder / "syslog"),
    }


def _serve_locally(command: Channel, settings: Settings, replica: str, folder: Path, on_stop: ExitStack) -> NoReturn:
    # Replicas bind the same host as HAProxy, which looks for them on loopback.
    if sys.platform == "linux" and settings.host in (LOOPBACK, "0.0.0.0"):
        os.environ.update(fast_http_environment(folder, settings.receive_timeout))
    else:
        print(f"HAProxy needs Linux and host {LOOPBACK} or 0.0.0.0: using Serve's slower proxy.", file=sys.stderr)
    # Serve kills a proxy that is slow to start, which on a busy machine they all are.
    os.environ["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "60"
    vital = start_local_ray(folder)
    actor = _start_release_actor(settings, replica)
    from fulmen.serve import deployment

    url = deployment.deploy(settings, replica)
    on_stop.callback(deployment.remove)
    _take_releases(settings, actor, folder, on_stop)
    command.send(url)
    with suppress(psutil.NoSuchProcess):
        while all(process.status() != psutil.STATUS_ZOMBIE for process in vital):
            time.sleep(0.5)
    on_stop.pop_all()
    raise FulmenError("Ray stopped unexpectedly.")


def _serve_on_cluster(command: Channel, settings: Settings, replica: str, folder: Path, on_stop: ExitStack) -> None:
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    from fulmen.serve import deployment

    deployment.join_cluster(settings)
    # The cluster outlives this process, so even a deployment that is half started has to go.
    on_stop.callback(deployment.remove)
    actor = _start_release_actor(settings, replica)
    url = deployment.deploy(settings, replica)
    _take_releases(settings, actor, folder, on_stop)
    command.send(url)


def _start_release_actor(settings: Settings, replica: str) -> "WarmActor | None":
    """Another class of replica, such as a benchmark's empty one, takes no releases."""
    if replica != REPLICA:
        return None
    from fulmen.jobs.release.on_ray import WarmActor

    return WarmActor(settings)


def _take_releases(settings: Settings, actor: "WarmActor | None", folder: Path, on_stop: ExitStack) -> None:
    """Lets the project's commands reach the replicas, the warm actor and Ray."""
    if actor is None:
        return
    import ray

    from fulmen.serve import deployment

    control = deployment.control_of_replicas()
    variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
    access = RayAccess(settings.ray_address or ray.get_runtime_context().gcs_address, variables)
    methods: Methods = {"replicas": control, "run": actor.run, "leave": actor.leave}
    on_stop.enter_context(listening(settings, methods, folder, access))
    # A release that was committed during the start had no way to wait for these replicas.
    control(None, "follow", ())


def _stop_with(command: Channel, folder: Path, on_stop: ExitStack) -> NoReturn:
    """Runs in a thread of its own, since the main one may be deep in a call to Ray that cannot be interrupted."""
    supervisor = os.getppid()
    try:
        command.poll(None)
        on_stop.close()
    finally:
        if os.getppid() != supervisor:
            end_descendants(folder)
        os._exit(0)


def drive(command: Channel, folder: Path, settings: Settings, replica: str) -> None:
    on_stop = ExitStack()
    stopper = threading.Thread(target=_stop_with, args=(command, folder, on_stop))
    stopper.start()
    try:
        if settings.ray_address is None:
            _serve_locally(command, settings, replica, folder, on_stop)
        else:
            _serve_on_cluster(command, settings, replica, folder, on_stop)
    except Exception as error:
        with suppress(OSError):
            command.send(error if isinstance(error, FulmenError) else FulmenError(f"Ray could not serve: {error}"))
    stopper.join()
