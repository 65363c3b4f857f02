"""How many replicas to run, and what each reserves. Imports Ray."""

import time
import warnings
from typing import Any

import ray
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from fulmen.errors import InputError
from fulmen.platform.cluster import can_grow
from fulmen.platform.settings import Settings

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
    """The options of a deployment that say it."""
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
    """It cannot grow, so all the replicas have to fit in half of it."""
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
