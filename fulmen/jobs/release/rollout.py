"""Rolls ready changes out. One worker at a time does so, and is called the coordinator.

1. It proposes the changes as a release, which replicas can load from then on.
2. It makes that release the target of one replica, and waits for the replica's canary result.
3. Once one replica has passed, all build the plan at once, and then take their turns.
4. It commits the release. If a canary failed it abandons the release instead, finds the feature at fault, by halves if
   need be, and starts again without it.

A rollback or a retirement is not gated, so it is committed at once, and every replica catches up by itself.

Each step is one transaction, and the next coordinator abandons whatever proposal it finds. So one may be killed at any
point: the changes are then either live, or still ready.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self
from uuid import uuid4

import orjson

from fulmen.errors import FulmenError, StorageError
from fulmen.jobs.release.fields import field_conflict
from fulmen.jobs.release.validate import fields_of, revived_versions, screen
from fulmen.planner.config import ConfigLoader, collector_paused
from fulmen.platform.registry.order import OpenQueue, change_groups
from fulmen.platform.registry.records import Action, Change, ChangeState, ItemKind
from fulmen.platform.registry.registry import Registry, RegistryWriter
from fulmen.platform.registry.replicas import CanaryState, Gate, GateFailure, GateRules, Probe, ReplicaRecord
from fulmen.platform.runtime.threads import Periodic, poll_pause
from fulmen.platform.source import weights_in
from fulmen.platform.stores import Stores

_RENEWALS_IN_A_LEASE = 4
_LONG_WRITE_SECONDS = 0.25
#: After this many, a change keeps others from changing its models under it.
_ATTEMPTS_BEFORE_PRECEDENCE = 2
#: A gate that fails whatever it is given must not be asked about each of 20,000 features.
_MAX_FAILED_HALVES = 64
_MAX_FAULTS = 3
_SECONDS_AFTER_A_FAULT = 1
_FEATURES_PROBED = 200
#: Long enough for a replica to compile every kernel on a busy machine.
_CANARY_TIMEOUT_SECONDS = 600
_REPLACEMENT_TIMEOUT_SECONDS = 120
#: On a busy machine a replica may miss its lease and yet live. A release is blamed only after this much more silence.
_COMEBACK_SECONDS = 30
#: A replica's death or silence shows in no edit of the registry.
_FULL_POLL_SECONDS = 0.1


class WorkerLease:
    """A worker's lease, held for the length of a `with` block. Whoever finds it lapsed takes over the worker's work."""

    def __init__(self, registry: Registry, seconds: float) -> None:
        self.token = uuid4().hex
        self._registry, self._seconds = registry, seconds
        self._workspace: str | None = None
        self._renewer: Periodic | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._renewer is not None:
            self._renewer.stop(wait=True)
            if self._registry.exists():
                with suppress(StorageError), self._registry.write() as registry:
                    registry.workers.leave(self.token)

    def offer(self, workspace: str) -> None:
        """Lets the commands of that workspace find this worker, as soon as the registry can be written."""
        self._workspace = workspace
        self._keep_renewing()
        with suppress(StorageError):
            self._renew()

    @contextmanager
    def write(self) -> Iterator[RegistryWriter]:
        """The first write takes the lease, so a worker that finds nothing to do leaves no trace."""
        with self._registry.write() as registry:
            started = time.monotonic()
            yield registry
            # These come last, since a long transaction keeps every renewal and heartbeat out.
            registry.workers.renew(self.token, self._seconds, self._workspace)
            if (seconds := time.monotonic() - started) > _LONG_WRITE_SECONDS:
                registry.replicas.extend_leases(seconds)
        self._keep_renewing()

    def _keep_renewing(self) -> None:
        self._renewer = self._renewer or Periodic(self._renew, self._seconds / _RENEWALS_IN_A_LEASE)

    def _renew(self) -> None:
        # A write would create an empty registry in the place of one that was removed.
        if self._registry.exists():
            with self._registry.write(is_news=False) as registry:
                registry.workers.renew(self.token, self._seconds, self._workspace)


class _ReplacedError(Exception):
    """This coordinator's lease lapsed, and another has taken its place."""


class _PreemptedError(Exception):
    """A rollback is waiting, and must not wait for any replica's canary."""


def next_batch(queue: OpenQueue, ordered: Sequence[Change]) -> list[Change]:
    """The first ready change, and those that may share its rollout."""
    # Validation is quick, so a submission waits for its own, and then goes out as one release.
    validating = {change.submission for change in ordered if change.state == ChangeState.VALIDATING}
    reserved = {
        model
        for change in ordered
        if change.state == ChangeState.MODEL_CHECKS and change.attempts >= _ATTEMPTS_BEFORE_PRECEDENCE
        for model in queue.readers.get(change.name, ())
    }
    # A sync's retirements wait for its other changes, which may take a model off the feature.
    releasing = {change.submission for change in ordered if change.action == Action.RELEASE}
    ready = [
        change
        for change in ordered
        if change.state == ChangeState.ROLLING_OUT
        and (change.ready_at or 0) <= queue.now
        and change.submission not in validating
        and (change.is_gated or change.submission not in releasing)
        and (change.trial is None or reserved.isdisjoint(queue.readers.get(change.name, ())))
    ]
    for group in change_groups(ordered):
        if not (ids := {change.id for change in group}) <= {change.id for change in ready}:
            ready = [change for change in ready if change.id not in ids]
    if not ready:
        return []
    first = ready[0]
    # A revert goes alone. So does a submission whose rollout broke off, so that it takes no other along again.
    if not first.is_gated or first.faults:
        return [change for change in ready if change.submission == first.submission]
    leader = queue.submissions[first.submission]
    sharing = [
        change
        for change in ready
        if change.is_gated
        and not change.faults
        and queue.priority(change) >= leader.priority
        and queue.submissions[change.submission].settings == leader.settings
    ]
    return sorted(sharing, key=lambda change: change.attempts < _ATTEMPTS_BEFORE_PRECEDENCE)


class Coordinator:
    def __init__(self, stores: Stores, lease: WorkerLease) -> None:
        self._stores, self._lease = stores, lease

    def ship(self, batch: Sequence[Change]) -> None:
        """Does nothing if another coordinator is at work."""
        with self._lease.write() as registry:
            if registry.workers.coordinator() in registry.workers.alive() - {self._lease.token}:
                return
            registry.workers.set_coordinator(self._lease.token)
            registry.releases.abandon("its coordinator died or went silent")
        reason = "its coordinator was interrupted"
        try:
            self._bisect([change.id for change in batch])
        except _PreemptedError:
            reason = "a rollback went first"
        except _ReplacedError:
            pass
        finally:
            with suppress(StorageError, _ReplacedError), self._write() as registry:
                registry.releases.abandon(reason)
                registry.workers.set_coordinator(None)

    @contextmanager
    def _write(self) -> Iterator[RegistryWriter]:
        with self._lease.write() as registry:
            if registry.workers.coordinator() != self._lease.token:
                raise _ReplacedError
            yield registry

    def _bisect(self, ids: list[int]) -> None:
        groups, failed_halves = [ids], 0
        while groups:
            tried, failure = self._attempt(groups.pop())
            if failure is None:
                continue
            guilty = [change for change in tried if change.name in failure.guilty]
            suspects = self._gated(tried) or tried
            # The changes of a group cannot be tried apart.
            together = change_groups(tried)
            grouped = {change.id for group in together for change in group}
            parts = together + [[change] for change in suspects if change.id not in grouped]
            if not guilty and (len(parts) == 1 or failed_halves >= _MAX_FAILED_HALVES):
                guilty = [change for part in parts for change in part]
            if guilty:
                cause = f"it failed the rollout's gate, and every replica was put back: {failure.cause}"
                with self._write() as registry:
                    registry.queue.reject(guilty, {change.id: cause for change in guilty})
                groups.append([change.id for change in tried])
            else:
                failed_halves += 1
                half = {change.id for part in parts[: len(parts) // 2] for change in part}
                groups.append([change.id for change in tried if change.id not in half])
                groups.append([change.id for change in tried if change.id in half])

    def _attempt(self, ids: Sequence[int]) -> tuple[list[Change], GateFailure | None]:
        """Commits those of the changes that are still ready, unless the gate fails them."""
        with self._write() as registry:
            current = {change.id: change for change in registry.queue.changes(ids)}
            ready = [current[id] for id in ids if current[id].state == ChangeState.ROLLING_OUT]
            batch = screen(registry, ready) if ready else []
            if not batch:
                return [], None
            release = registry.releases.propose(batch)
            if not batch[0].is_gated or not _expects_replicas(registry.replicas.records()):
                _commit(registry, batch, release)
                return batch, None
        try:
            failure = self._roll_out(release, batch)
        except FulmenError as error:
            self._put_off(batch, error)
            return [], None
        with self._write() as registry:
            if failure is None:
                _commit(registry, batch, release)
            else:
                registry.releases.abandon("it failed the gate")
        return batch, failure

    def _put_off(self, batch: Sequence[Change], error: FulmenError) -> None:
        """For a fault that is no feature's. It may pass; but a command has to end, and the queue to move on."""
        with self._write() as registry:
            registry.releases.abandon(f"its rollout broke off: {error}")
            until = time.time() + _SECONDS_AFTER_A_FAULT * 2 ** batch[0].faults
            registry.queue.put_off([change.id for change in batch], f"its rollout broke off: {error}", until)
            cause = f"its rollout broke off {_MAX_FAULTS + 1} times, which may be no fault of its own: {error}"
            registry.queue.reject(batch, {change.id: cause for change in batch if change.faults >= _MAX_FAULTS})

    def _store_gate(self, release: int, submission_id: int, gated: Sequence[Change]) -> Gate:
        with self._stores.registry.read() as registry:
            (submission,) = registry.queue.submissions([submission_id]).values()
        rules = GateRules.of(self._stores.settings.model_copy(update=submission.settings))
        features = [change for change in gated if change.kind == ItemKind.FEATURE]
        gate = Gate(rules, [change.name for change in gated], self._probes(features))
        with self._write() as registry:
            registry.releases.set_gate(release, gate.to_json())
        return gate

    def _gated(self, batch: Sequence[Change]) -> list[Change]:
        """The changes that bring something for a replica to run: features, and models with weights."""
        batch = [change for change in batch if change.action == Action.RELEASE]
        with self._stores.registry.read() as registry:
            specs = registry.queue.configs(change.id for change in batch if change.kind == ItemKind.MODEL)
        return [change for change in batch if change.kind == ItemKind.FEATURE or weights_in(specs.get(change.id, ""))]

    def _probes(self, features: Sequence[Change]) -> list[Probe]:
        stores = self._stores
        if not (features and stores.has_rows()):
            return []
        from fulmen.jobs.release.sample import make_probes

        # One feature for each set of fields and sources.
        distinct = list({change.needs: change.id for change in features}.values())[:_FEATURES_PROBED]
        with stores.registry.read() as registry:
            configs, sources = registry.queue.configs(distinct), registry.sources()
        loader = ConfigLoader()
        return make_probes(stores.log, sources, [loader.load(text)[0].output for text in configs.values()])

    def _roll_out(self, release: int, batch: Sequence[Change]) -> GateFailure | None:
        """Gives each replica its turn. Raises FulmenError for a fault that is no feature's."""
        passed: set[str] = set()
        lost: set[str] = set()
        given_up: set[str] = set()
        gated, gate = self._gated(batch), None
        while name := self._next_replica(passed | given_up, is_one_needed=bool(gated) and not passed):
            with self._write() as registry:
                # The rest build it all at once, as soon as one has shown that building it kills no replica.
                registry.replicas.set_target(release, swapping=name, build_everywhere=bool(passed))
            # The probes are made while the first replica builds the plan.
            gate = gate or self._store_gate(release, batch[0].submission, gated)
            record = self._await_canary(name, _CANARY_TIMEOUT_SECONDS + gate.rules.seconds)
            canary = record and record.canary
            if record is not None and record.is_alive and not _has_result(record):
                given_up.add(name)
            if not canary:
                # It left, or went with its node, and never saw the plan.
                continue
            if canary.state == CanaryState.ERROR:
                raise FulmenError(f"The replica {name} failed: {canary.cause}")
            if canary.state == CanaryState.FAILED:
                return GateFailure(canary.cause, canary.guilty)
            if canary.state == CanaryState.PASSED:
                passed.add(name)
                lost.discard(name)
                continue
            lost.add(name)
            # One may be chance. Going on after two could take down every replica in turn.
            if gate.changed and len(lost) > 1:
                lost -= self._await_comeback(lost - given_up)
                if len(lost) > 1:
                    return GateFailure(f"the replicas {' and '.join(sorted(lost))} died as they tried the new plan")
        return None

    def _next_replica(self, done: Collection[str], *, is_one_needed: bool) -> str | None:
        """Looks afresh, so that a replica which started or came back in mid-rollout gets its turn too."""
        for records in self._watch_replicas(_REPLACEMENT_TIMEOUT_SECONDS):
            if waiting := [
                record.state.name for record in records if record.is_alive and record.state.name not in done
            ]:
                return waiting[0]
            if not (is_one_needed and _expects_replicas(records)):
                return None
        raise FulmenError("The project's server is running, but has no replica on which to try the release.")

    def _await_canary(self, name: str, timeout: float) -> ReplicaRecord | None:
        """Returns the replica's record once it has a result, has gone silent or has run out of time."""
        record = None
        for records in self._watch_replicas(timeout):
            record = next((record for record in records if record.state.name == name), None)
            if record is None or not record.is_alive or _has_result(record):
                break
        return record

    def _await_comeback(self, silent: set[str]) -> set[str]:
        """Returns those of the replicas that are heard from again, as soon as there is one."""
        for records in self._watch_replicas(_COMEBACK_SECONDS):
            running = [record for record in records if record.state.name in silent and not record.has_exited]
            if (back := {record.state.name for record in running if record.is_alive}) or not running:
                return back
        return set()

    def _watch_replicas(self, timeout: float) -> Iterator[list[ReplicaRecord]]:
        started, seen, full_poll_at = time.monotonic(), None, 0.0
        while (waited := time.monotonic() - started) < timeout:
            records = None
            with self._stores.registry.read() as registry:
                if (edits := registry.edits()) != seen or waited > full_poll_at:
                    seen, full_poll_at = edits, waited + _FULL_POLL_SECONDS
                    if registry.workers.coordinator() != self._lease.token:
                        raise _ReplacedError
                    if registry.queue.has_rollback():
                        raise _PreemptedError
                    records = registry.replicas.records()
            if records is not None:
                yield records
            time.sleep(poll_pause(waited))


def _expects_replicas(records: Sequence[ReplicaRecord]) -> bool:
    return any(record.is_expected for record in records)


def _has_result(record: ReplicaRecord) -> bool:
    return record.canary is not None and record.canary.state != CanaryState.RUNNING


@collector_paused()
def _commit(registry: RegistryWriter, batch: Sequence[Change], release: int) -> None:
    moves = [
        move for move in registry.releases.moves(registry.live_release(), release) if move.kind == ItemKind.FEATURE
    ]
    uses = _node_uses(registry.configs({move.name: move.new_version for move in moves if move.new_version}))
    uses.subtract(_node_uses(registry.configs({move.name: move.old_version for move in moves if move.old_version})))

    undone = {change.name: change.base for change in batch if change.action == Action.ROLLBACK}
    earlier = [change for change in registry.queue.changes_to(undone) if change.state == ChangeState.LIVE]
    latest = {change.name: change for change in earlier if change.release is not None}
    registry.queue.update([change.id for change in latest.values()], state=ChangeState.ROLLED_BACK)

    submissions = registry.queue.submissions(change.submission for change in batch)
    read = {(change.submission, change.reads.fields) for change in batch}
    fields = {name: submissions[id].fields[name] for id, names in read for name in names}
    for _, reference, config in revived_versions(registry, batch):
        fields = dict(fields_of(reference, config)) | fields
    known = registry.request_fields()
    registry.put_request_fields(
        {name: field for name, field in fields.items() if name not in known or field_conflict(name, field, known[name])}
    )
    registry.releases.commit({id: count for id, count in uses.items() if count})


def _node_uses(configs: dict[str, str]) -> Counter[str]:
    uses: Counter[str] = Counter()
    for text in configs.values():
        # A damaged config must not keep its feature from being replaced.
        with suppress(ValueError, KeyError, TypeError):
            uses.update([node["id"] for node in orjson.loads(text)["nodes"]])
    return uses
