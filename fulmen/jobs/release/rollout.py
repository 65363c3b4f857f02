"""Rolls ready changes out: propose, pass the gate, commit. One coordinator works at a time."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self
from uuid import uuid4

import orjson

from fulmen.errors import FulmenError, StorageError
from fulmen.jobs.release.validate import screen
from fulmen.planner.config import ConfigLoader, collector_paused
from fulmen.platform.registry.database import Registry
from fulmen.platform.registry.records import Action, Change, ChangeState, ItemKind
from fulmen.platform.registry.transactions import RegistryReader, RegistryWriter
from fulmen.platform.registry.views import OpenQueue
from fulmen.platform.replicas import Fleet, GateFailure, Probe
from fulmen.platform.stores import Stores

# A runner's lease in the registry. Whoever finds it lapsed takes over the runner's work.

#: For this long a submission is left to the command that made it.
SECONDS_OF_GRACE = 5
_RENEWALS_IN_A_LEASE = 4


def unattended(registry: RegistryReader, grace: float = 0) -> list[int]:
    """The submissions with open changes and no runner."""
    owners = registry.queue.open_submissions()
    alive = registry.runners.alive() if owners else set()
    orphans = registry.queue.submissions(id for id, owner in owners.items() if owner not in alive)
    return [id for id, one in sorted(orphans.items()) if one.owner or one.created_at <= time.time() - grace]


def needs_a_runner(registry: RegistryReader, grace: float = SECONDS_OF_GRACE) -> bool:
    return bool(unattended(registry, grace)) or not (registry.releases.is_settled() or has_coordinator(registry))


def has_coordinator(registry: RegistryReader) -> bool:
    token = registry.runners.coordinator()
    return token is not None and token in registry.runners.alive()


class Lease:
    """Held for the length of a `with` block. Each write checks for itself that the work is still this runner's."""

    def __init__(self, registry: Registry, seconds: float) -> None:
        self.token = uuid4().hex
        self._registry, self._seconds = registry, seconds
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._renewer.ident is not None:
            self._renewer.join()
            with suppress(StorageError), self._registry.write() as registry:
                registry.runners.leave(self.token)

    @contextmanager
    def write(self) -> Iterator[RegistryWriter]:
        """The first write takes the lease, so a runner that finds nothing to do leaves no trace."""
        with self._registry.write() as registry:
            yield registry
            # Last, since a long transaction keeps the renewing thread out.
            registry.runners.renew(self.token, self._seconds)
        if self._renewer.ident is None:
            self._renewer.start()

    def _keep_renewing(self) -> None:
        while not self._ended.wait(self._seconds / _RENEWALS_IN_A_LEASE):
            with suppress(StorageError), self._registry.write(is_news=False) as registry:
                registry.runners.renew(self.token, self._seconds)


# Rolls ready changes out: propose, pass the gate, commit. One coordinator works at a time.
#
# Each step is one transaction, and the next coordinator abandons whatever proposal it finds. So one may be killed at
# any point: the changes are then either live, or still ready.

#: After this many, a change keeps others from changing its models under it.
_ATTEMPTS_BEFORE_PRECEDENCE = 2
#: A gate that fails whatever it is given must not be asked about each of 20,000 features.
_MAX_FAILED_HALVES = 64
_MAX_FAULTS = 3
_SECONDS_AFTER_A_FAULT = 1
_FEATURES_PROBED = 200

_logger = logging.getLogger("fulmen.release")


class _LostLeaseError(Exception):
    """This coordinator's lease lapsed, and another has taken it."""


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
    ready = [
        change
        for change in ordered
        if change.state == ChangeState.ROLLING_OUT
        and (change.ready_at or 0) <= queue.now
        and change.submission not in validating
        and (change.trial is None or reserved.isdisjoint(queue.readers.get(change.name, ())))
    ]
    if not ready:
        return []
    first = ready[0]
    # Reverts go as they were asked for. So does whatever broke a rollout off, lest it take others along again.
    if first.action != Action.RELEASE or first.faults:
        return [change for change in ready if change.submission == first.submission]
    least = queue.submissions[first.submission].priority
    sharing = [one for one in ready if one.action == Action.RELEASE and not one.faults and queue.priority(one) >= least]
    return sorted(sharing, key=lambda change: change.attempts < _ATTEMPTS_BEFORE_PRECEDENCE)


class Coordinator:
    def __init__(self, stores: Stores, fleet: Fleet, lease: Lease) -> None:
        self._stores, self._fleet, self._lease = stores, fleet, lease

    def ship(self, batch: Sequence[Change]) -> None:
        """Does nothing if another coordinator is at work."""
        with self._lease.write() as registry:
            if registry.runners.coordinator() in registry.runners.alive() - {self._lease.token}:
                return
            registry.runners.set_coordinator(self._lease.token)
            registry.releases.abandon()
        with suppress(_LostLeaseError):
            try:
                self._bisect([change.id for change in batch])
            except BaseException:
                with suppress(StorageError, _LostLeaseError), self._write() as registry:
                    registry.releases.abandon()
                raise
            self._settle()

    @contextmanager
    def _write(self) -> Iterator[RegistryWriter]:
        with self._lease.write() as registry:
            if registry.runners.coordinator() != self._lease.token:
                raise _LostLeaseError
            yield registry

    def _bisect(self, ids: list[int]) -> None:
        groups, failed_halves = [ids], 0
        while groups:
            tried, failure = self._attempt(groups.pop())
            if failure is None:
                continue
            guilty = [change for change in tried if change.name in failure.guilty]
            suspects = [change for change in tried if change.kind == ItemKind.FEATURE] or tried
            if not guilty and (len(suspects) == 1 or failed_halves >= _MAX_FAILED_HALVES):
                guilty = suspects
            if guilty:
                cause = f"it failed the rollout's gate, and every replica was put back: {failure.cause}"
                with self._write() as registry:
                    registry.queue.reject(guilty, {change.id: cause for change in guilty})
                groups.append([change.id for change in tried])
            else:
                failed_halves += 1
                half = {change.id for change in suspects[: len(suspects) // 2]}
                groups += [[one.id for one in tried if one.id not in half], [one.id for one in tried if one.id in half]]

    def _attempt(self, ids: Sequence[int]) -> tuple[list[Change], GateFailure | None]:
        """Commits those of the changes that are still ready, unless the gate fails them."""
        with self._write() as registry:
            current = {change.id: change for change in registry.queue.changes(ids)}
            ready = [current[id] for id in ids if current[id].state == ChangeState.ROLLING_OUT]
            batch = screen(registry, ready) if ready else []
            if not batch:
                return [], None
            release = registry.releases.propose(batch)
        gated = [change for change in batch if change.action == Action.RELEASE and change.kind == ItemKind.FEATURE]
        try:
            failure = self._fleet.roll_out(release, self._probes(gated), [change.name for change in gated])
        except FulmenError as error:
            self._put_off(batch, error)
            return [], None
        with self._write() as registry:
            if failure is None:
                _commit(registry, batch, release)
            else:
                registry.releases.abandon()
        return batch, failure

    def _put_off(self, batch: Sequence[Change], error: FulmenError) -> None:
        """For a fault that is no feature's. It may pass; but a command has to end, and the queue to move on."""
        with self._write() as registry:
            registry.releases.abandon()
            until = time.time() + _SECONDS_AFTER_A_FAULT * 2 ** batch[0].faults
            registry.queue.put_off([change.id for change in batch], f"its rollout broke off: {error}", until)
            cause = f"its rollout broke off {_MAX_FAULTS + 1} times, which may be no fault of its own: {error}"
            registry.queue.reject(batch, {one.id: cause for one in batch if one.faults >= _MAX_FAULTS})

    def _probes(self, features: Sequence[Change]) -> list[Probe]:
        stores = self._stores
        if not (features and stores.has_rows() and self._fleet.replicas()):
            return []
        from fulmen.jobs.release.sample import make_probes

        # One feature for each set of fields and sources.
        distinct = list({change.needs: change.id for change in features}.values())[:_FEATURES_PROBED]
        with stores.registry.read() as registry:
            configs, sources = registry.queue.configs(distinct), registry.sources()
        loader = ConfigLoader()
        return make_probes(stores.log, sources, [loader.load(text)[0].output for text in configs.values()])

    def _settle(self) -> None:
        with self._stores.registry.read() as reading:
            release, settled = reading.live_release(), reading.releases.settled()
        try:
            if release != settled:
                self._fleet.settle(release)
        except FulmenError as error:
            # It is committed, and each replica follows the committed release by itself.
            _logger.warning("Release %s is live, but not yet on every replica: %s", release, error)
        with self._write() as registry:
            registry.releases.mark_settled(release)
            registry.runners.set_coordinator(None)


@collector_paused()
def _commit(registry: RegistryWriter, batch: Sequence[Change], release: int) -> None:
    moves = [one for one in registry.releases.moves(registry.live_release(), release) if one.kind == ItemKind.FEATURE]
    uses = _node_uses(registry.configs({move.name: move.new_version for move in moves if move.new_version}))
    uses.subtract(_node_uses(registry.configs({move.name: move.old_version for move in moves if move.old_version})))

    undone = {change.name: change.base for change in batch if change.action == Action.ROLLBACK}
    earlier = [change for change in registry.queue.changes_to(undone) if change.state == ChangeState.LIVE]
    latest = {change.name: change for change in earlier if change.release is not None}
    registry.queue.update([change.id for change in latest.values()], state=ChangeState.ROLLED_BACK)

    submissions = registry.queue.submissions(change.submission for change in batch)
    read = {(change.submission, change.reads.fields) for change in batch}
    fields = {name: submissions[id].fields[name] for id, names in read for name in names}
    registered = registry.request_fields()
    registry.add_request_fields({name: field for name, field in fields.items() if name not in registered})
    registry.releases.commit({id: count for id, count in uses.items() if count})


def _node_uses(configs: dict[str, str]) -> Counter[str]:
    uses: Counter[str] = Counter()
    for text in configs.values():
        # A damaged config must not keep its feature from being replaced.
        with suppress(ValueError, KeyError, TypeError):
            uses.update([node["id"] for node in orjson.loads(text)["nodes"]])
    return uses
