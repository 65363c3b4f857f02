"""Reaching the other replicas of a Ray Serve deployment from inside one. Without Ray there are none."""

import sys
from typing import Any

from fulmen.platform.servers import Outcome


class Peers:
    def __init__(self, deployment: str, application: str) -> None:
        self._names = deployment, application
        self._handle: Any = None

    def call(self, method: str, seconds: float) -> list[Any]:
        """What a method of `Replica` returns on each, this one included: None where it fails or is late. It blocks."""
        from ray import serve

        if self._handle is None:
            self._handle = serve.get_deployment_handle(*self._names)
        answers = self._handle.broadcast("control", None, method, ()).results(timeout_s=seconds, return_exceptions=True)
        outcomes = (next(iter(answer.values())) if isinstance(answer, dict) else Outcome() for answer in answers)
        return [outcome.value for outcome in outcomes]


def peers_of_this_process() -> Peers | None:
    """None outside a Serve replica."""
    if "ray.serve" not in sys.modules:
        return None
    from ray import serve
    from ray.serve.exceptions import RayServeException

    try:
        context = serve.get_replica_context()
    except RayServeException:
        return None
    return Peers(context.deployment, context.app_name)
