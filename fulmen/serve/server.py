"""Starts and stops a server, on Ray Serve or in this process.

The calling process never imports Ray. A supervised child, the driver, starts or joins Ray, deploys the replicas and
hosts the queue workers. It answers with the URL once the replicas serve, or with the error that ended it.
"""

import math
import os
import random
import resource
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import psutil

from fulmen.errors import FulmenError
from fulmen.platform.runtime.executor import DaemonThreads, ray_tasks
from fulmen.platform.runtime.network import LOOPBACK, free_address, listen, url_of
from fulmen.platform.runtime.process import Channel
from fulmen.platform.runtime.ray_access import RayAccess, TaskOptions, ray_of_server, sharing_ray, start_local_ray
from fulmen.platform.runtime.sql import keep_connections_open
from fulmen.platform.runtime.supervisor import end_descendants, supervised
from fulmen.platform.runtime.threads import wait_until
from fulmen.platform.settings import Settings

REPLICA = "fulmen.serve.replica:Replica"

#: The usual soft limit is 1,024, which a few callers with idle connections would use up. macOS allows no more.
_OPEN_FILES = 10_240
#: Below the ports that Linux hands to outgoing connections.
_REPLICA_PORTS = range(20_000, 32_000, 1000)
_START_SECONDS = 300
_RAY_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Server:
    """A deployment that is answering."""

    url: str
    _driver: Channel

    def wait(self) -> NoReturn:
        """Blocks until interrupted, or raises if Ray fails."""
        while True:
            _receive(self._driver)


@contextmanager
def serving(settings: Settings, replica: str = REPLICA) -> Iterator[Server]:
    """Serves on Ray for the length of the block, which is entered once every replica answers.

    `replica` names the class to deploy. Each actor calls it with the settings and its own name, and serves its `app`.
    """
    # A joined cluster may rightly hold the port already.
    if settings.ray_address is None or settings.port == 0:
        host, port = free_address(settings.host, settings.port)
        settings = settings.model_copy(update={"host": host, "port": port})
    with supervised(f"{__name__}:drive", settings, replica) as driver:
        yield Server(_receive(driver), driver)


def _receive(driver: Channel) -> str:
    message: str | FulmenError = FulmenError("Ray stopped unexpectedly.")
    with suppress(EOFError, ConnectionError):
        message = driver.receive()
    if isinstance(message, FulmenError):
        raise message
    return message


def serve_without_ray(settings: Settings, on_ready: Callable[[str], None]) -> None:
    """Serves the same app in this process until SIGINT or SIGTERM. `on_ready` gets the URL."""
    import uvicorn

    from fulmen.jobs.release.hosts import hosting_workers
    from fulmen.serve.consumers import consumer_processes
    from fulmen.serve.middleware import HeaderTimeoutProtocol
    from fulmen.serve.replica import Replica

    keep_connections_open()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    with listen(settings.host, settings.port) as listener:
        # Containers that share a registry may have the same process ID.
        replica = Replica(settings, f"process-{os.getpid()}-{secrets.token_hex(3)}")
        protocol: Any = partial(HeaderTimeoutProtocol, settings.receive_timeout)
        server = uvicorn.Server(uvicorn.Config(replica.app, http=protocol, log_level="warning", access_log=False))
        # Validation would slow this process's requests, so commands do their own.
        workers = hosting_workers(settings, DaemonThreads(), takes_commands=False)
        with closing(replica), workers, consumer_processes(settings):
            on_ready(url_of(*listener.getsockname()[:2]))
            server.run([listener])


def fast_http_environment(folder: Path, receive_timeout: float) -> dict[str, str]:
    """HAProxy straight to the replicas, with no file or port shared with another server on this machine."""
    first_replica_port = random.choice(_REPLICA_PORTS) + random.randrange(500)
    seconds = math.ceil(receive_timeout)
    rules = [
        f"timeout http-request {seconds}s",
        # With this header, Serve starts no tasks to watch for a caller that hangs up. The defaults can add one only
        # as a request's ID.
        "unique-id-header x-request-disconnect-disabled",
        "unique-id-format ?1",
    ]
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
        # Serve has no variable for these rules, but copies this one into HAProxy's defaults.
        "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": "\n    ".join(["leastconn", *rules]),
        "RAY_SERVE_HAPROXY_METRICS_PORT": "0",
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(folder / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(folder),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(folder / "state"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(folder / "admin"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(folder / "export"),
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": str(folder / "metrics"),
        "RAY_SERVE_HAPROXY_LOG_TARGET": str(folder / "syslog"),
    }


def drive(command: Channel, folder: Path, settings: Settings, replica: str) -> None:
    """The driver's entry point."""
    keep_connections_open()
    on_stop = ExitStack()
    stopper = threading.Thread(target=_stop_with, args=(command, folder, on_stop))
    stopper.start()
    try:
        if settings.ray_address is None:
            _serve_locally(command, settings, replica, folder, on_stop)
        else:
            _serve_on_cluster(command, settings, replica, on_stop)
    except Exception as error:
        with suppress(OSError):
            command.send(error if isinstance(error, FulmenError) else FulmenError(f"Ray could not serve: {error}"))
    stopper.join()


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


def _serve_locally(command: Channel, settings: Settings, replica: str, folder: Path, on_stop: ExitStack) -> NoReturn:
    # Replicas bind the same host as HAProxy, which looks for them on loopback.
    if sys.platform == "linux" and settings.host in (LOOPBACK, "0.0.0.0"):
        os.environ.update(fast_http_environment(folder, settings.receive_timeout))
    else:
        print(f"HAProxy needs Linux and host {LOOPBACK} or 0.0.0.0: using Serve's slower proxy.", file=sys.stderr)
    # Serve kills a proxy that is slow to start, which on a busy machine they all are.
    os.environ["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "60"
    vital = start_local_ray(folder)
    from fulmen.serve import deployment

    with _starting_workers(settings, replica, on_stop):
        url = deployment.deploy(settings, replica)
        on_stop.callback(deployment.remove)
    command.send(url)
    with suppress(psutil.NoSuchProcess):
        wait_until(
            lambda: any(process.status() == psutil.STATUS_ZOMBIE for process in vital), interval=_RAY_POLL_SECONDS
        )
    on_stop.pop_all()
    raise FulmenError("Ray stopped unexpectedly.")


def _serve_on_cluster(command: Channel, settings: Settings, replica: str, on_stop: ExitStack) -> None:
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    from fulmen.serve import deployment

    deployment.join_cluster(settings)
    # The cluster outlives this process, so even a deployment that is half started has to go.
    on_stop.callback(deployment.remove)
    with _starting_workers(settings, replica, on_stop):
        url = deployment.deploy(settings, replica)
    command.send(url)


@contextmanager
def _starting_workers(settings: Settings, replica: str, on_stop: ExitStack) -> Iterator[None]:
    """Warms up while the block deploys the replicas. Workers start after it, so that a rollout finds their gates."""
    if replica != REPLICA:
        # Another class of replica, such as a benchmark's empty one, takes no releases.
        yield
        return
    import ray

    from fulmen.jobs.release.hosts import hosting_workers, import_ahead

    # Only this node is sure to have embedded stores and holdouts.
    executor = on_stop.enter_context(ray_tasks(None, TaskOptions("release", on_this_node=True)))
    executor.submit(_warm_ray_worker, settings)
    importing = DaemonThreads().submit(import_ahead)
    yield
    importing.result()
    variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
    access = RayAccess(settings.ray_address or ray.get_runtime_context().gcs_address, variables)
    on_stop.enter_context(sharing_ray(settings, access))
    on_stop.enter_context(hosting_workers(settings, executor, takes_commands=True))


def _warm_ray_worker(settings: Settings) -> None:
    from fulmen.jobs.release.hosts import import_ahead
    from fulmen.jobs.release.model_checks import warm_kernels
    from fulmen.platform.stores import Stores

    import_ahead()
    warm_kernels(Stores(settings))
    # Ray would take an idle worker for one of Serve's actors, and the first release would wait for a new one.
    wait_until(lambda: ray_of_server(settings), _START_SECONDS)
