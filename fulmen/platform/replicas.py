"""The replicas that serve a project, and the Ray on which they run."""

from fulmen.platform.registry.replicas import GateFailure, GateRules, Probe, ReplicaState
from fulmen.platform.runtime.executor import find_ray

__all__ = ["GateFailure", "GateRules", "Probe", "ReplicaState", "find_ray"]
