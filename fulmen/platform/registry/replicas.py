"""The `replicas` table, which is all that passes between a rollout and the processes that serve.

The coordinator of a rollout writes each replica's target. The replica reconciles against it, and writes the rest of its
row with every heartbeat: the release that it serves, its canary result, and two times.

- Until `expires_at` it counts as alive, and a rollout waits for its canary.
- Until `answers_until` it may answer requests without looking at the registry. Only a heartbeat that finds it on a
  current release moves this time on.

Heartbeats and commits take turns. So after a commit, a command has only to wait until each replica has either reported
the new release or passed its `answers_until`, which takes one lease at the most.
"""

import json
import os
from dataclasses import asdict, dataclass
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

from pydantic_core import to_jsonable_python
from sqlalchemy import Connection, bindparam, delete, insert, select, update

from fulmen.platform.registry.queue import database_time, has_exited, this_machine
from fulmen.platform.registry.releases import ABANDONED
from fulmen.platform.registry.schema import head, releases, replicas
from fulmen.platform.runtime.sql import Prepared
from fulmen.platform.settings import Settings

#: For this long after its lease ran out, a replica is expected back, or another in its place.
_EXPECTED_BACK_SECONDS = 60

_IS_OURS = replicas.c.registry_file == bindparam("file")
_RECORDS = select(replicas).where(_IS_OURS).order_by(replicas.c.name)
_TARGET = Prepared(
    select(head.c.release, replicas.c.target, replicas.c.may_swap).select_from(
        head.outerjoin(replicas, replicas.c.name == bindparam("replica"))
    )
)


@dataclass(frozen=True)
class ReplicaState:
    name: str
    release: int
    #: The ID of its plan.
    plan: str


@dataclass(frozen=True)
class Probe:
    """A request made from a stored row. Candidate fields stand in the request."""

    request: dict[str, object]
    at: datetime


@dataclass(frozen=True)
class GateRules:
    """The thresholds of the gate, from the settings of the command that asked for the release."""

    seconds: float
    error_rate: float
    latency_ms: float

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.gate_seconds, settings.gate_error_rate, settings.gate_latency_ms)


@dataclass(frozen=True)
class Gate:
    """What a proposed release has to pass on each replica. It is stored with the release until that has ended."""

    rules: GateRules
    #: The changed features. With none, a replica swaps as soon as it has built the plan.
    changed: list[str]
    probes: list[Probe]

    def to_json(self) -> str:
        probes = [(probe.request, probe.at) for probe in self.probes]
        return json.dumps([asdict(self.rules), self.changed, probes], default=to_jsonable_python)

    @classmethod
    def from_json(cls, text: str) -> Self:
        rules, changed, probes = json.loads(text)
        return cls(GateRules(**rules), changed, [Probe(request, datetime.fromisoformat(at)) for request, at in probes])


@dataclass(frozen=True)
class GateFailure:
    cause: str
    #: The changed features to blame, where the gate can tell.
    guilty: tuple[str, ...] = ()


class CanaryState(StrEnum):
    RUNNING = "running"
    PASSED = "passed"
    #: The release is at fault.
    FAILED = "failed"
    #: The replica could not try the release, for a cause that is no feature's.
    ERROR = "error"


class CanaryResult(NamedTuple):
    """How a replica has fared with its target."""

    state: CanaryState
    cause: str = ""
    guilty: tuple[str, ...] = ()


class ReplicaTarget(NamedTuple):
    """What one replica should serve."""

    committed: int
    #: A proposed release to build beside the committed one.
    proposed: int | None = None
    #: Whether it is this replica's turn to pass the gate and serve that release.
    may_swap: bool = False


class ReplicaRecord(NamedTuple):
    state: ReplicaState
    canary: CanaryResult | None
    is_alive: bool
    #: Whether its process is known to be gone, and not merely silent.
    has_exited: bool
    #: Whether it is alive, or fell silent so lately that it may come back or be replaced.
    is_expected: bool


class Replicas:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def records(self) -> list[ReplicaRecord]:
        """Sorted by name. A replica on this machine is dead as soon as its process is gone."""
        now, records = database_time(self._connection), []
        for row in self._connection.execute(_RECORDS, {"file": self._registry_file()}):
            is_gone = has_exited(row.machine, row.pid)
            is_alive = row.expires_at > now and not is_gone
            is_expected = is_alive or (
                row.expires_at > now - _EXPECTED_BACK_SECONDS and not has_exited(row.machine, row.server_pid)
            )
            state = ReplicaState(row.name, row.release, row.plan)
            records.append(ReplicaRecord(state, _read_canary(row.canary), is_alive, is_gone, is_expected))
        return records

    def alive(self) -> list[ReplicaState]:
        return [record.state for record in self.records() if record.is_alive]

    def have_reached(self, release: int) -> bool:
        """Whether no replica can answer from a release before this one any more, nor from an abandoned one."""
        is_outdated = (replicas.c.release < release) | (releases.c.state == ABANDONED)
        query = (
            select(replicas.c.machine, replicas.c.pid)
            .outerjoin(releases, releases.c.number == replicas.c.release)
            .where(_IS_OURS, is_outdated, replicas.c.answers_until > database_time(self._connection))
        )
        rows = self._connection.execute(query, {"file": self._registry_file()}).all()
        return all(has_exited(machine, pid) for machine, pid in rows)

    def target_of(self, name: str) -> ReplicaTarget:
        ((committed, proposed, may_swap),) = _TARGET.run(self._connection, {"replica": name}).fetchall()
        return ReplicaTarget(committed, proposed, bool(may_swap))

    def set_target(self, release: int, *, swapping: str, build_everywhere: bool) -> None:
        """Gives one replica its turn. The release's commit or abandonment clears every target."""
        if build_everywhere:
            self._connection.execute(update(replicas).where(replicas.c.target.is_(None)).values(target=release))
        turn = update(replicas).where(replicas.c.name == swapping).values(target=release, may_swap=True)
        self._connection.execute(turn)

    def heartbeat(
        self, state: ReplicaState, canary: CanaryResult | None, seconds: float, *, is_current: bool, server_pid: int
    ) -> None:
        """Registers the replica, or renews its lease for that many seconds."""
        now = database_time(self._connection)
        row = {
            "registry_file": self._registry_file(),
            "machine": this_machine(),
            "pid": os.getpid(),
            "server_pid": server_pid,
            "expires_at": now + seconds,
            "release": state.release,
            "plan": state.plan,
            "canary": canary and json.dumps(canary),
        }
        if is_current:
            row["answers_until"] = now + seconds
        if not self._connection.execute(update(replicas).where(replicas.c.name == state.name).values(row)).rowcount:
            self._connection.execute(delete(replicas).where(replicas.c.expires_at < now - _EXPECTED_BACK_SECONDS))
            self._connection.execute(
                insert(replicas), {"name": state.name, "answers_until": 0, "may_swap": False} | row
            )

    def deregister(self, name: str) -> None:
        self._connection.execute(delete(replicas).where(replicas.c.name == name))

    def extend_leases(self, seconds: float) -> None:
        """For the end of a transaction that took so long. No heartbeat could get in, which is no replica's fault."""
        started = database_time(self._connection) - seconds
        for column in (replicas.c.expires_at, replicas.c.answers_until):
            self._connection.execute(update(replicas).where(column > started).values({column: column + seconds}))

    def _registry_file(self) -> str:
        """The inode of a SQLite file. A copy of a project has the rows of replicas that do not serve the copy."""
        if self._connection.dialect.name != "sqlite":
            return ""
        path = self._connection.exec_driver_sql("PRAGMA database_list").all()[0].file
        return path and str(Path(path).stat().st_ino)


def _read_canary(text: str | None) -> CanaryResult | None:
    if text is None:
        return None
    state, cause, guilty = json.loads(text)
    return CanaryResult(CanaryState(state), cause, tuple(guilty))
