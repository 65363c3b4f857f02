"""The application that a Serve config names as `fulmen.serve.application:build`. Imports Ray."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ray import serve

from fulmen.platform.runtime.executor import ray_tasks
from fulmen.platform.runtime.ray_access import TaskOptions
from fulmen.platform.settings import Settings, load_settings, on_this_node, require_shared
from fulmen.serve.deployment import consumers, replicas
from fulmen.serve.middleware import refuse_open_host
from fulmen.serve.server import REPLICA

# So that it keeps no worker node from being removed.
_ON_THE_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


class QueueHost:
    """Hosts the cluster's queue workers, in a process of its own so that they disturb no request."""

    def __init__(self, settings: Settings) -> None:
        from fulmen.jobs.release.hosts import hosting_workers

        self._running = ExitStack()
        executor = self._running.enter_context(ray_tasks(None, TaskOptions("release", on_this_node=True)))
        self._running.enter_context(hosting_workers(on_this_node(settings), executor, takes_commands=False))


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are settings. They override a fulmen.toml in the working folder, and FULMEN_* variables override them."""
    settings = load_settings(Path.cwd(), args)
    require_shared(settings, "Replicas that a Serve config deploys may run on any node")
    # The host is the Serve config's, which may change without a new build. So it counts as open.
    settings = settings.model_copy(update={"host": "0.0.0.0"})
    refuse_open_host(settings)
    queue = serve.deployment(QueueHost, name="queue", ray_actor_options=_ON_THE_HEAD).bind(settings)
    placement = {"num_cpus": settings.replica_cpus}
    return replicas(settings, placement).bind(settings, REPLICA, queue, *consumers(settings, placement))
