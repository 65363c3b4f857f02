"""What the release queue asks of the replicas that serve a project, and of wherever its work runs."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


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
