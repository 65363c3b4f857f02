"""Proposing a release, and then committing or abandoning it. Replicas can load it from the moment it is proposed."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, bindparam, delete, func, insert, select, update

from fulmen.planner.references import split_reference
from fulmen.platform.registry.records import (
    LOCK_FILE,
    Action,
    Change,
    ChangeState,
    GitRevision,
    ItemKind,
    Move,
    PastMove,
    config_digest,
    read_revision,
)
from fulmen.platform.registry.schema import (
    changes,
    head,
    live,
    live_nodes,
    model_columns,
    moves,
    queued_configs,
    releases,
    replicas,
    submissions,
    versions,
)
from fulmen.platform.runtime.sql import batches, execute_for_each, rows_among
from fulmen.platform.source import weights_in

PROPOSED, COMMITTED, ABANDONED = "proposed", "committed", "abandoned"

_RELEASES = select(*(column for column in releases.c if column.name != "gate"))
_MOVES = select(moves).join(releases).order_by(moves.c.release, moves.c.name)


class Release(NamedTuple):
    number: int
    submission: int
    state: str
    created_at: float
    size: int
    #: Why it was abandoned.
    reason: str | None = None


class Releases:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get(self, number: int) -> Release | None:
        row = self._connection.execute(_RELEASES.where(releases.c.number == number)).first()
        return None if row is None else Release(*row)

    def state(self, number: int) -> str | None:
        return release.state if (release := self.get(number)) else None

    def latest(self, count: int) -> list[Release]:
        query = _RELEASES.order_by(releases.c.number.desc()).limit(count)
        return [Release(*row) for row in self._connection.execute(query).all()]

    def last_of(self, submission: int) -> int | None:
        """The last release that was committed for it."""
        is_its = releases.c.submission == submission, releases.c.state == COMMITTED
        last: int | None = self._connection.scalar(select(func.max(releases.c.number)).where(*is_its))
        return last

    def moves(self, after: int, until: int) -> list[Move]:
        """In order, leaving out those of abandoned releases."""
        query = _MOVES.where(moves.c.release > after, moves.c.release <= until, releases.c.state != ABANDONED)
        return list(map(Move._make, self._connection.execute(query).all()))

    def moves_of(self, submission: int) -> list[Move]:
        """The committed ones."""
        query = _MOVES.where(releases.c.submission == submission, releases.c.state == COMMITTED)
        return list(map(Move._make, self._connection.execute(query).all()))

    def moves_to(self, names: Iterable[str]) -> dict[str, list[PastMove]]:
        """The committed ones, in order. A name that was never live is left out."""
        query = (
            select(moves.c.name, moves.c.release, changes.c.action, moves.c.old_version, moves.c.new_version)
            .add_columns(submissions.c.revision)
            .select_from(moves.join(releases).join(changes, changes.c.id == moves.c.change))
            .join(submissions, submissions.c.id == releases.c.submission)
            .where(releases.c.state == COMMITTED)
            .order_by(moves.c.release)
        )
        found: dict[str, list[PastMove]] = {}
        for name, release, action, old, new, revision in rows_among(self._connection, query, moves.c.name, names):
            found.setdefault(name, []).append(PastMove(release, action, old, new, read_revision(revision)))
        return found

    def revisions(self, numbers: Iterable[int]) -> dict[int, GitRevision | None]:
        """The checkout from which each release came."""
        query = select(releases.c.number, submissions.c.revision).join(submissions)
        rows = rows_among(self._connection, query, releases.c.number, set(numbers))
        return {number: read_revision(revision) for number, revision in rows}

    def touched(self, after: int, until: int) -> set[str]:
        """The names that these releases move, abandoned ones too, and the features that their models pin."""
        moved = select(moves.c.name).where(moves.c.release > after, moves.c.release <= until)
        return {*self._connection.scalars(moved), *self._connection.scalars(_pinned_by(moved))}

    def gate(self, number: int) -> str | None:
        """The Gate of a release that is being rolled out, as JSON."""
        gate: str | None = self._connection.scalar(select(releases.c.gate).where(releases.c.number == number))
        return gate

    def set_gate(self, number: int, gate: str) -> None:
        self._connection.execute(update(releases).where(releases.c.number == number).values(gate=gate))

    def propose(self, batch: Sequence[Change]) -> int:
        """Makes a release for each submission, so that no one's is reverted with another's. Returns the last."""
        by_submission: dict[int, list[Change]] = {}
        for change in batch:
            by_submission.setdefault(change.submission, []).append(change)
        first = number = self._connection.scalar(select(func.max(releases.c.number))) or 0
        for submission, members in by_submission.items():
            number += 1
            release = Release(number, submission, PROPOSED, time.time(), len(members))
            self._connection.execute(insert(releases), release._asdict())
            self._add_moves(number, members)
        self._pin_unchecked_columns(self.moves(first, number))
        return number

    def _add_moves(self, release: int, members: Sequence[Change]) -> None:
        names = [change.name for change in members]
        old = _numbers(rows_among(self._connection, select(live.c.name, live.c.version), live.c.name, names))
        query = select(versions.c.name, func.max(versions.c.version)).group_by(versions.c.name)
        last = _numbers(rows_among(self._connection, query, versions.c.name, names))
        new = {change.id: last.get(change.name, 0) + 1 for change in members if change.action == Action.RELEASE}
        rows = (
            Move(
                release, change.name, change.kind, change.id, old.get(change.name), new.get(change.id, change.version)
            )._asdict()
            for change in members
        )
        execute_for_each(self._connection, insert(moves), rows)

        copied = [changes.c[name] for name in ("name", "kind", "output_id", "digest", "type", "file", "line")]
        arriving = (
            select(moves.c.new_version, moves.c.release, *copied, queued_configs.c.config)
            .select_from(moves.join(changes).join(queued_configs))
            .where(moves.c.release == release)
        )
        columns = ["version", "release", *(column.name for column in copied), "config"]
        self._connection.execute(insert(versions).from_select(columns, arriving))
        for model in members:
            if model.kind == ItemKind.MODEL and model.id in new:
                self._add_columns(model, new[model.id], release)

    def _add_columns(self, model: Change, version: int, release: int) -> None:
        rows, pins = [], model.reads.pins
        for position, reference in enumerate(model.reads.columns):
            feature, pin = split_reference(reference)
            if reference in pins:
                pin = self._version_for(feature, pin, pins[reference], release)
            place = {"model": model.name, "version": version, "position": position}
            rows.append(place | {"reference": reference, "feature": feature, "pin": pin})
        execute_for_each(self._connection, insert(model_columns), rows)

    def _version_for(self, feature: str, pin: int | None, config: str, release: int) -> int:
        """A version that computes what a pinned config does. If there is none, one is stored without going live."""
        document = json.loads(config)
        output, dtype = document["output"], document["nodes"][-1]["type"]
        query = select(versions.c.version, versions.c.output_id, versions.c.type).where(versions.c.name == feature)
        stored = self._connection.execute(query.order_by(versions.c.version)).all()
        # The type tells a feature from a label of the same graph.
        if equal := [int(row.version) for row in stored if (row.output_id, row.type) == (output, dtype)]:
            return pin if pin is not None and pin in equal else equal[-1]
        row = {
            "name": feature,
            "version": len(stored) + 1,
            "kind": ItemKind.FEATURE,
            "release": release,
            "output_id": output,
            "digest": config_digest(config),
            "type": dtype,
            "file": LOCK_FILE,
            "config": config,
        }
        self._connection.execute(insert(versions), row)
        return len(stored) + 1

    def _pin_unchecked_columns(self, proposed: Sequence[Move]) -> None:
        """Only a model's live version checks a change. So its other versions pin a feature that it does not read,
        and those with other weights pin any.
        """
        features = {move.name: move for move in proposed if move.kind == ItemKind.FEATURE}
        column = model_columns.c
        query = select(column.model, column.version, column.position, column.feature).where(column.pin.is_(None))
        following = rows_among(self._connection, query, column.feature, features)
        models = select(live.c.name, live.c.version).where(live.c.kind == ItemKind.MODEL)
        serving: dict[str, int | None] = {**_numbers(self._connection.execute(models).all())}
        serving |= {move.name: move.new_version for move in proposed if move.kind == ItemKind.MODEL}
        weights = cache(self._weights)
        checked = {(row.model, row.feature) for row in following if serving.get(row.model) == row.version}
        for model, version, position, feature in following:
            own = weights(model, version)
            if (model, feature) not in checked or (own and own != weights(model, serving[model])):
                move = features[feature]
                place = column.model == model, column.version == version, column.position == position
                pinning = update(model_columns).where(*place).values(pin=move.old_version, pinned_in=move.release)
                self._connection.execute(pinning)

    def _weights(self, model: str, version: int | None) -> str | None:
        query = select(versions.c.config).where(versions.c.name == model, versions.c.version == version)
        return weights_in(self._connection.execute(query).scalar_one())

    def commit(self, node_uses: Mapping[str, int]) -> None:
        """Makes the proposed releases live. `node_uses` is how many more features, or fewer, then hold each node."""
        now = time.time()
        for number in self.proposed():
            in_release = moves.c.release == number
            arriving = select(moves.c.name, moves.c.new_version, moves.c.kind).where(
                in_release, moves.c.new_version > 0
            )
            self._connection.execute(delete(live).where(live.c.name.in_(select(moves.c.name).where(in_release))))
            self._connection.execute(insert(live).from_select(["name", "version", "kind"], arriving))
            ids = select(moves.c.change).where(in_release)
            version = select(moves.c.new_version).where(in_release, moves.c.name == changes.c.name).scalar_subquery()
            ending = {
                "state": ChangeState.LIVE,
                "reason": None,
                "release": number,
                "version": version,
                "finished_at": now,
            }
            self._connection.execute(update(changes).where(changes.c.id.in_(ids)).values(**ending))
            self._connection.execute(delete(queued_configs).where(queued_configs.c.change.in_(ids)))
            self._end(number, COMMITTED)
            self._connection.execute(update(head).values(release=number))
        self._count_nodes(node_uses)

    def _count_nodes(self, differences: Mapping[str, int]) -> None:
        for ids in batches(differences):
            among = live_nodes.c.id.in_(ids)
            before = _numbers(self._connection.execute(select(live_nodes).where(among)).all())
            self._connection.execute(delete(live_nodes).where(among))
            rows = [{"id": id, "uses": uses} for id in ids if (uses := before.get(id, 0) + differences[id]) > 0]
            execute_for_each(self._connection, insert(live_nodes), rows)

    def abandon(self, reason: str) -> None:
        """Withdraws the proposed releases. Their changes are left as they were, ready for another rollout."""
        for number in self.proposed():
            column = model_columns.c
            unpinning = update(model_columns).where(column.pinned_in == number).values(pin=None, pinned_in=None)
            self._connection.execute(unpinning)
            moved = select(moves.c.name).where(moves.c.release == number)
            brought = versions.c.name.in_(_pinned_by(moved)), versions.c.release == number
            self._connection.execute(delete(versions).where(*brought))
            in_release = versions.c.name.in_(moved), versions.c.release == number
            models = select(versions.c.name, versions.c.version).where(*in_release, versions.c.kind == ItemKind.MODEL)
            dropping = delete(model_columns).where(
                column.model == bindparam("name"), column.version == bindparam("number")
            )
            rows = [{"name": name, "number": version} for name, version in self._connection.execute(models).all()]
            execute_for_each(self._connection, dropping, rows)
            self._connection.execute(delete(versions).where(*in_release))
            self._end(number, ABANDONED, reason)

    def _end(self, number: int, state: str, reason: str | None = None) -> None:
        """The gate and the canary results go, since they may quote stored rows."""
        ending = update(releases).where(releases.c.number == number).values(state=state, reason=reason, gate=None)
        self._connection.execute(ending)
        self._connection.execute(update(replicas).values(target=None, may_swap=False, canary=None))

    def proposed(self) -> list[int]:
        later = releases.c.number > select(head.c.release).scalar_subquery()
        query = select(releases.c.number).where(later, releases.c.state == PROPOSED).order_by(releases.c.number)
        return list(self._connection.scalars(query))


def _pinned_by(models: Select[Any]) -> Select[Any]:
    """A model's release may have stored a version of each of these, from the lock file."""
    column = model_columns.c
    return select(column.feature).where(column.model.in_(models), column.pin.is_not(None))


def _numbers(rows: Iterable[Any]) -> dict[str, int]:
    return dict(rows)
