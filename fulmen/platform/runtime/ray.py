"""Joining a Ray cluster and submitting jobs to it. Importing this imports Ray."""

import logging
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.job_config import JobConfig
from ray.job_submission import JobSubmissionClient

from fulmen.errors import InputError
from fulmen.platform.replicas import RayAccess
from fulmen.platform.settings import ALL_STORES, Settings, require_shared

# Joining a Ray cluster, and what kind of cluster it is. Imports Ray.

_CONNECT_SECONDS = 10


def join(address: str, **options: Any) -> None:
    """As a driver, which has to run on one of the cluster's nodes."""
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():
            # Ray itself would keep trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:
        raise InputError(f"Cannot join the Ray at {address}: {error}") from None


def join_as_job(access: RayAccess, kind: str) -> None:
    """For a process that imported Ray with `access.variables()` set."""
    # The workers of a server's own Ray would otherwise start in its private home.
    runtime_env = {"env_vars": {"HOME": str(Path.home())}} if access.environment else None
    join(access.address, job_config=JobConfig(metadata={"fulmen": kind}), runtime_env=runtime_env)


def refuse_embedded(settings: Settings, needed: Sequence[str] = ALL_STORES) -> None:
    """Raises if the joined cluster has, or may come to have, a node that cannot reach one of the `needed` stores."""
    if (nodes := sum(node["Alive"] for node in ray.nodes())) > 1:  # type: ignore[no-untyped-call]
        require_shared(settings, f"This Ray cluster has {nodes} nodes", needed)
    elif can_grow():
        require_shared(settings, "This Ray cluster has an autoscaler that may add nodes", needed)


def can_grow() -> bool:
    """Ray's autoscaler and KubeRay give each node that they manage the ID of its instance."""
    client: Any = internal_kv_get_gcs_client()  # type: ignore[no-untyped-call]
    return any(node.instance_id for node in client.get_all_node_info().values())


def this_node() -> dict[str, str]:
    """A `label_selector` for work that needs this machine's files."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


# Running one of Fulmen's modules as a job on a cluster, through Ray's Jobs API. Imports Ray.


class JobsApi:
    """Constructing one shows that the dashboard answers."""

    def __init__(self, settings: Settings) -> None:
        url = str(settings.ray_dashboard_url)
        try:
            # Else RAY_ADDRESS would win over the argument, and may name another cluster.
            with _variable("RAY_API_SERVER_ADDRESS", url):
                self.client = JobSubmissionClient(url)
        except Exception as error:
            raise InputError(f"Cannot use the Ray dashboard at {url}: {error}") from None

    def submit(self, module: str, argument: object, folder: Path, *, kind: str) -> str:
        """Starts `python -m MODULE ARGUMENT` in a copy of the folder, and returns the job's ID.

        Settings belong in the folder: the dashboard shows a job's command and variables, and URLs hold passwords.
        """
        return self.client.submit_job(
            entrypoint=f"python -P -m {module} {argument}",
            runtime_env={"working_dir": str(folder)},
            metadata={"fulmen": kind},
        )


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before
