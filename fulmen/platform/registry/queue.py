"""The release queue's rows, and the leases of the workers that take them through it.

A command adds one submission, with a change for each name. One worker at a time owns the submission, for as long as it
renews its lease. One worker at a time is also the coordinator, which alone may propose and commit releases.
"""

import json
import os
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, delete, func, insert, select, text, update

from fulmen.operators.types import DType
from fulmen.platform.registry.model_files import ModelFiles
from fulmen.platform.registry.records import (
    OPEN_STATES,
    Action,
    Change,
    ChangeState,
    ItemKind,
    Place,
    RequestField,
    Submission,
    read_revision,
)
from fulmen.platform.registry.schema import changes, head, queued_configs, runners, submissions
from fulmen.platform.runtime.sql import Prepared, batches, execute_for_each, rows_among
from fulmen.platform.source import Source, weights_in

_CHANGES = select(*(changes.c[name] for name in Change._fields))
_IS_OPEN = changes.c.state.in_(OPEN_STATES)
_OWNERS = select(submissions.c.id, submissions.c.owner).where(
    submissions.c.id.in_(select(changes.c.submission).where(_IS_OPEN))
)
# A rollout polls these, and building a statement takes longer than running it.
_READY_ROLLBACK = (
    select(changes.c.id)
    .where(changes.c.state == ChangeState.ROLLING_OUT, changes.c.ready_at <= bindparam("now"))
    .where(changes.c.action == Action.ROLLBACK)
    .limit(1)
)
_COORDINATOR = Prepared(select(head.c.coordinator))
_ALIVE = Prepared(
    select(runners.c.token, runners.c.workspace, runners.c.machine, runners.c.pid).where(
        runners.c.expires_at > bindparam("now")
    )
)


class Queue:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def open_changes(self) -> list[Change]:
        """Oldest first."""
        rows = self._connection.execute(_CHANGES.where(_IS_OPEN)).all()
        return sorted(map(Change._make, rows), key=lambda change: change.id)

    def depth(self) -> int:
        return int(self._connection.execute(select(func.count()).select_from(changes).where(_IS_OPEN)).scalar_one())

    def open_submissions(self) -> dict[int, str | None]:
        """The owner of each submission that has an open change."""
        return {row[0]: row[1] for row in self._connection.execute(_OWNERS).all()}

    def has_rollback(self) -> bool:
        """Whether a rollback is ready to go."""
        return self._connection.scalar(_READY_ROLLBACK, {"now": time.time()}) is not None

    def changes_of(self, submission: int) -> list[Change]:
        query = _CHANGES.where(changes.c.submission == submission).order_by(changes.c.id)
        return list(map(Change._make, self._connection.execute(query).all()))

    def changes_to(self, names: Iterable[str]) -> list[Change]:
        """Each name's, oldest first."""
        rows = rows_among(self._connection, _CHANGES.order_by(changes.c.id), changes.c.name, names)
        return list(map(Change._make, rows))

    def changes(self, ids: Iterable[int]) -> list[Change]:
        rows = rows_among(self._connection, _CHANGES.order_by(changes.c.id), changes.c.id, ids)
        return list(map(Change._make, rows))

    def last_finished(self, count: int, *, skip: int = 0, state: str = "", name_part: str = "") -> list[Change]:
        """Newest first. `state` and `name_part` narrow them, unless they are empty."""
        query = _CHANGES.where(*_finished_with(name_part)).order_by(changes.c.id.desc()).offset(skip).limit(count)
        if state:
            query = query.where(changes.c.state == state)
        return list(map(Change._make, self._connection.execute(query).all()))

    def count_finished(self, name_part: str = "") -> dict[str, int]:
        """How many have ended in each state."""
        query = select(changes.c.state, func.count()).where(*_finished_with(name_part)).group_by(changes.c.state)
        return {row[0]: row[1] for row in self._connection.execute(query).all()}

    def configs(self, ids: Iterable[int]) -> dict[int, str]:
        rows = rows_among(self._connection, select(queued_configs), queued_configs.c.change, ids)
        return {row[0]: row[1] for row in rows}

    def submissions(self, ids: Iterable[int]) -> dict[int, Submission]:
        found = {}
        for row in rows_among(self._connection, select(submissions), submissions.c.id, set(ids)):
            values = row._asdict()
            sources, fields = json.loads(values.pop("declarations"))
            found[row.id] = Submission(
                sources={source["name"]: Source.from_json(source) for source in sources},
                fields={name: RequestField(DType(dtype), scope, Place(*place)) for name, dtype, scope, place in fields},
                settings=json.loads(values.pop("settings") or "{}"),
                revision=read_revision(values.pop("revision")),
                sync=bool(values.pop("sync")),
                **values,
            )
        return found

    def add(self, submission: Submission, new: Sequence[Change], configs: Mapping[str, str]) -> int:
        """Queues the changes, with the configs of those that bring one by name, and returns the submission's ID."""
        number = (self._connection.scalar(select(func.max(submissions.c.id))) or 0) + 1
        sources = [source.to_json() for source in submission.sources.values()]
        fields = [[name, *field] for name, field in submission.fields.items()]
        row = {
            "id": number,
            "created_at": time.time(),
            "author": submission.author,
            "priority": submission.priority,
            "force": submission.force,
            "accept": submission.accept,
            "declarations": json.dumps([sources, fields]),
            "settings": json.dumps(submission.settings),
            "revision": submission.revision and submission.revision.to_json(),
            "sync": submission.sync,
        }
        self._connection.execute(insert(submissions), row)
        first = (self._connection.scalar(select(func.max(changes.c.id))) or 0) + 1
        ids = range(first, first + len(new))
        rows = (change._asdict() | {"id": id, "submission": number} for id, change in zip(ids, new, strict=True))
        execute_for_each(self._connection, insert(changes), rows)
        waiting = (
            {"change": id, "config": configs[change.name]}
            for id, change in zip(ids, new, strict=True)
            if change.name in configs
        )
        execute_for_each(self._connection, insert(queued_configs), waiting)
        return number

    def update(self, ids: Iterable[int], **values: Any) -> None:
        for batch in batches(ids):
            self._connection.execute(update(changes).where(changes.c.id.in_(batch)).values(**values))

    def update_each(self, column: str, values: Mapping[int, object]) -> None:
        statement = update(changes).where(changes.c.id == bindparam("change")).values({column: bindparam("value")})
        execute_for_each(self._connection, statement, ({"change": id, "value": value} for id, value in values.items()))

    def finish(self, ids: Iterable[int], state: ChangeState) -> None:
        """For changes that end without a release. Their configs go, and the ONNX files that only those named."""
        for batch in batches(ids):
            self.update(batch, state=state, finished_at=time.time())
            is_ending = queued_configs.c.change.in_(batch)
            models = select(queued_configs.c.config).join(changes).where(is_ending, changes.c.kind == ItemKind.MODEL)
            files = set(filter(None, map(weights_in, self._connection.scalars(models))))
            self._connection.execute(delete(queued_configs).where(is_ending))
            ModelFiles(self._connection).delete_unnamed(files)

    def reject(self, among: Iterable[Change], causes: Mapping[int, str]) -> None:
        """Those changes that have a cause, by their ID."""
        reasons = {change.id: change.because(causes[change.id]) for change in among if change.id in causes}
        self.update_each("reason", reasons)
        self.finish(reasons, ChangeState.REJECTED)

    def reasons_with(self, text: str) -> list[str]:
        quoting = select(changes.c.reason).where(changes.c.reason.contains(text, autoescape=True))
        return list(self._connection.scalars(quoting.distinct()))

    def redact(self, text: str, replacement: str) -> None:
        quoting = changes.update().where(changes.c.reason.contains(text, autoescape=True))
        self._connection.execute(quoting.values(reason=func.replace(changes.c.reason, text, replacement)))

    def judge_again(self, ids: Iterable[int], reason: str) -> None:
        cleared = {"accepted": None, "trial": None, "ready_at": None}
        self.update(ids, state=ChangeState.QUEUED, reason=reason, attempts=changes.c.attempts + 1, **cleared)

    def put_off(self, ids: Iterable[int], reason: str, until: float) -> None:
        self.update(ids, reason=reason, ready_at=until, faults=changes.c.faults + 1)

    def hand_over(self, submission: int, holder: str | None, owner: str) -> None:
        """Does nothing unless `holder` still owns the submission. It must not have begun to work on it."""
        is_held = submissions.c.id == submission, submissions.c.owner == holder
        self._connection.execute(update(submissions).where(*is_held).values(owner=owner))

    def take_over(self, submission: int, owner: str) -> None:
        """The validation and checks that a dead owner left unfinished start again, with the new owner's settings."""
        self.hand_over(submission, None, owner)
        was_abandoned = submissions.c.id == submission, submissions.c.owner != owner
        self._connection.execute(update(submissions).where(*was_abandoned).values(owner=owner, settings=None))
        unfinished = (
            changes.c.state.in_([ChangeState.VALIDATING, ChangeState.MODEL_CHECKS]),
            changes.c.submission == submission,
        )
        self._connection.execute(update(changes).where(*unfinished).values(state=ChangeState.QUEUED, trial=None))


def _finished_with(name_part: str) -> list[ColumnElement[bool]]:
    return [~_IS_OPEN, changes.c.name.icontains(name_part, autoescape=True)] if name_part else [~_IS_OPEN]


class Workers:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def alive(self, workspace: str | None = None) -> set[str]:
        """The tokens of all that hold a lease, or of the servers' workers for one workspace."""
        rows = _ALIVE.run(self._connection, {"now": database_time(self._connection)}).fetchall()
        return {token for token, own, *process in rows if workspace in (None, own) and not has_exited(*process)}

    def renew(self, token: str, seconds: float, workspace: str | None = None) -> None:
        """The lease also ends with this process."""
        self._add(token, seconds, machine=this_machine(), pid=os.getpid(), workspace=workspace)

    def reserve(self, token: str, seconds: float) -> None:
        """A lease for a worker that has yet to start, and so has no process."""
        self._add(token, seconds, machine="", pid=0)

    def _add(self, token: str, seconds: float, **row: object) -> None:
        now = database_time(self._connection)
        self._connection.execute(delete(runners).where((runners.c.token == token) | (runners.c.expires_at < now)))
        self._connection.execute(insert(runners), {"token": token, "expires_at": now + seconds, **row})

    def leave(self, token: str) -> None:
        self._connection.execute(delete(runners).where(runners.c.token == token))

    def coordinator(self) -> str | None:
        """The worker that last took the role and has not given it back, alive or not."""
        token: str | None = _COORDINATOR.run(self._connection).fetchall()[0][0]
        return token

    def set_coordinator(self, token: str | None) -> None:
        self._connection.execute(update(head).values(coordinator=token))

    def has_coordinator(self) -> bool:
        token = self.coordinator()
        return token is not None and token in self.alive()


def database_time(connection: Connection) -> float:
    """The clocks of several machines differ, so a lease goes by that of the database."""
    if connection.dialect.name == "sqlite":
        return time.time()
    return float(connection.execute(text("SELECT extract(epoch FROM clock_timestamp())")).scalar_one())


@cache
def this_machine() -> str:
    """The same for processes that see each other's IDs. Machines and containers may share a host name."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def has_exited(machine: str, pid: int) -> bool:
    """Only a process on this machine can be known to have. Any other is missed when its lease runs out."""
    if machine != this_machine() or pid == os.getpid():
        return False
    import psutil

    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False
