"""What the release queue asks of the replicas that serve a project, and of wherever its work runs."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol, TypeVar

from fulmen.platform.settings import Settings

T = TypeVar("T")

#: Long enough for a replica to compile every kernel on a busy machine.
SECONDS_FOR_A_CALL = 600


@dataclass(frozen=True)
class ReplicaState:
    name: str
    release: int
    #: The ID of its plan.
    plan: str


@dataclass(frozen=True)
class Probe:
    """A request made from a stored row. Candidate fields stand in the request."""

    request: Mapping[str, object]
    at: datetime


@dataclass(frozen=True)
class GateRules:
    """Those of a command's settings that its rollout holds the replicas to."""

    lease_seconds: float
    error_rate: float
    latency_ms: float

    @staticmethod
    def of(settings: Settings) -> "GateRules":
        return GateRules(settings.lease_seconds, settings.gate_error_rate, settings.gate_latency_ms)


@dataclass(frozen=True)
class GateFailure:
    cause: str
    #: The changed features to blame, where the gate can tell.
    guilty: tuple[str, ...] = ()


class Fleet(Protocol):
    def replicas(self) -> list[ReplicaState]: ...

    def roll_out(self, release: int, probes: Sequence[Probe], changed: Sequence[str]) -> GateFailure | None:
        """Activates a proposed release one replica at a time, gating the `changed` features.

        Raises for a fault that is no feature's. After that or a failure, every replica is on the committed release.
        """

    def settle(self, release: int) -> None:
        """Returns once every replica is on this committed release, or a later one."""


class Workers(Protocol):
    def submit(self, function: Callable[..., T], /, *arguments: Any) -> Future[T]:
        """Starts a module-level function on arguments that pickle. A slow call must not keep others waiting."""
