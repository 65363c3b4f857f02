"""What one serving process holds, and how it goes from one release to the next.

A replica hears of releases only through its row in the registry (see `registry/replicas.py`). Five threads share the
work, so that neither a long build nor a registry that hangs stops the others:

- the poller reads the replica's target, and makes the swaps that need no build;
- the follower builds a committed release that the replica lacks, even while a proposal is still being built;
- the reconciler builds the proposal that the target names, and runs its canary;
- the heartbeat reports what is served, and renews the lease under which requests are answered;
- the watchdog never touches the registry, and acts when that has been silent for too long.
"""

import asyncio
import gc
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import chain, zip_longest

from prometheus_client import Metric
from starlette.responses import Response

from fulmen.errors import FulmenError, NotFoundError, StorageError
from fulmen.planner.buffer import limited_to
from fulmen.platform.background import BackgroundTasks
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.registry.releases import COMMITTED
from fulmen.platform.registry.replicas import (
    CanaryResult,
    CanaryState,
    Gate,
    GateFailure,
    GateRules,
    ReplicaState,
    ReplicaTarget,
)
from fulmen.platform.runtime.executor import DaemonThreads
from fulmen.platform.runtime.sql import is_server_process
from fulmen.platform.runtime.threads import MAX_POLL_SECONDS, Periodic, poll_pause, yielding_gil
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores
from fulmen.serve.app import create_app
from fulmen.serve.canary import judge
from fulmen.serve.consumers import consumer_count
from fulmen.serve.schemas import AnyQuery, HTTPError, Query, request_budget
from fulmen.serve.service import LoadedPlan, RecentRequests, Service

_RETRY_SECONDS = 2
_HEARTBEATS_IN_A_LEASE = 4
_WATCHES_IN_A_LEASE = 10
_HELD_REQUEST_POLL_SECONDS = 0.01

_RUNNING = CanaryResult(CanaryState.RUNNING)

_logger = logging.getLogger("fulmen.replica")


class ServingLease:
    """Whether a replica may answer from the plan that it holds. Times are the wall clock's, which counts a suspension.

    It may for one lease after a heartbeat that found the plan current, since a command waits that long for it. It also
    may while its heartbeats get no answer, because a registry that is down or read-only must not stop serving. That
    does not hold for a replica that was itself frozen, nor for one that can read that there is a later release.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._valid_until = self._cut_off_until = self._behind_until = 0.0
        self._heard_at = self._thawed_at = -math.inf
        self._watched_at = math.inf

    def is_valid(self) -> bool:
        now = time.time()
        return now < self._valid_until or self._behind_until <= now < self._cut_off_until

    def note_heartbeat(self, started: float, *, is_current: bool) -> None:
        self._heard_at, self._cut_off_until = started, 0
        if is_current:
            self._valid_until = started + self._seconds

    def note_read(self, *, is_current: bool) -> None:
        self._behind_until = 0 if is_current else time.time() + self._seconds / 2

    def revoke(self) -> None:
        self._valid_until = 0

    def watch(self) -> None:
        """Call it many times in a lease. A long gap between two calls means that the process was frozen."""
        now, half = time.time(), self._seconds / 2
        if now - self._watched_at > half:
            self._thawed_at = now
        self._watched_at = now
        if now - self._heard_at > half and now - self._thawed_at > half / 2:
            self._cut_off_until = now + half


@dataclass
class _PendingPlan:
    """A proposed release. It is dropped once the registry has not named it as the target for `lease_seconds`."""

    live: LoadedPlan
    lease_seconds: float
    expires: float = 0
    #: It was committed, and so was a later release.
    is_committed: bool = False
    #: From its swap on: the gate that it passed, and when, on the monotonic clock.
    gate: Gate | None = None
    swapped_at: float = 0

    def renew(self) -> None:
        self.expires = time.time() + self.lease_seconds


class Replica:
    """Built from the settings alone, and warm on the committed release by the time that it is constructed."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.name = name
        self.stores = Stores(settings)
        self.service = Service(self.stores, name)
        if is_server_process():
            # It warms up while the plan is built.
            self.service.rows.start()
        self._recent_requests = RecentRequests()
        self._lease = ServingLease(settings.lease_seconds)
        #: Guards the target, the plans and the canary result. It is never held over a build or a query.
        self._lock = threading.Lock()
        self._committed = LoadedPlan(self.stores.engine(), self.service)
        #: A request reads this once, so that assigning it changes the plan between requests.
        self.live = self._committed
        self._pending: _PendingPlan | None = None
        self._canary: CanaryResult | None = None
        self._target = ReplicaTarget(self._committed.release)
        #: The last target that the reconciler worked on. If that failed, it tries again only after a pause.
        self._attempted = self._target
        #: Likewise the last committed release that the follower worked on.
        self._followed = self._target.committed
        #: When the target was read and when the registry was last seen to change, on the monotonic clock.
        self._read_at = self._edited_at = -math.inf
        self._edits: int | None = None
        #: One heartbeat at a time.
        self._reporting = threading.Lock()
        self._reported: tuple[ReplicaState, CanaryResult | None] | None = None
        self._closed = threading.Event()
        self.app = create_app(self)
        # Arrow imports pandas at its first conversion, which would hold up a request for a third of a second.
        import_module("pandas")
        if self.stores.registered_sources():
            self.service.rows.wait_until_ready()
        # Builds set off full collections, each of which would hold up requests while it walked all that is here by now.
        gc.collect()
        gc.freeze()
        self._leaving = ExitStack()
        self._leaving.callback(self._flush_online_store)
        self._leaving.callback(self.service.close)
        self._join()
        self._start_threads()

    def _join(self) -> None:
        """The first build is long, and may have missed a release. Later releases wait for this replica."""
        while True:
            try:
                self._within_a_lease(self._report)
            except (StorageError, TimeoutError):
                # A registry that cannot be written is followed all the same. The heartbeat logs why, and keeps trying.
                with self.stores.registry.read() as registry:
                    self._read_target(registry, time.monotonic())
            if self._is_current():
                return self._lease.watch()
            self._catch_up()

    def _start_threads(self) -> None:
        name, lease_seconds = self.name, self.service.settings.lease_seconds
        self._reconciler = Periodic(self._reconcile, _RETRY_SECONDS, f"Replica {name} cannot try a release.", _logger)
        self._follower = Periodic(self._follow, _RETRY_SECONDS, f"Replica {name} cannot catch up.", _logger)
        self._heartbeat = Periodic(
            self._report, lease_seconds / _HEARTBEATS_IN_A_LEASE, f"Replica {name} can pass no gate for now.", _logger
        )
        # The poller sets its own pause, so it has to be assigned before its first call.
        self._poller = Periodic(self._poll, _RETRY_SECONDS, f"Replica {name} stays on its release.", _logger)
        self._poller.wake()
        watchdog = Periodic(self._watch, lease_seconds / _WATCHES_IN_A_LEASE)
        self._leaving.callback(self._leave)
        for thread in (self._reconciler, self._follower, self._heartbeat, self._poller, watchdog):
            self._leaving.callback(thread.stop)
        # Consumers, and the process that stores rows once there is one, compact them too, away from the requests.
        has_consumers = consumer_count(self.service.settings) > 0
        background_tasks = BackgroundTasks(
            self.stores, compacts=lambda: not (has_consumers or self.service.rows.has_process())
        )
        self._leaving.callback(background_tasks.stop)

    def close(self) -> None:
        self._closed.set()
        self._leaving.close()

    def _within_a_lease(self, write: Callable[[], None]) -> None:
        """A store that is locked must not keep a replica from starting or stopping. The write goes on meanwhile."""
        DaemonThreads().submit(write).result(self.service.settings.lease_seconds)

    def _leave(self) -> None:
        """Deregisters, so that no rollout waits. If that fails, the replica is missed when its lease runs out."""
        with suppress(StorageError, TimeoutError):
            self._within_a_lease(self._deregister)

    def _flush_online_store(self) -> None:
        """The process that stores rows has been killed by now, and may have left commits unflushed."""
        try:
            self._within_a_lease(self.stores.online.flush)
        except (StorageError, TimeoutError) as error:
            _logger.warning("The online store is not flushed, so a reboot may cost a rebuild: %r", error)

    def _deregister(self) -> None:
        registry = self.stores.registry
        with self._reporting:
            if self._reported is not None and registry.exists():
                with registry.write() as writing:
                    writing.replicas.deregister(self.name)

    def state(self) -> ReplicaState:
        live = self.live
        return ReplicaState(self.name, live.release, live.engine.plan.id)

    def metrics(self) -> list[Metric]:
        return self.service.metrics.families(self.state())

    async def answer(self, query: AnyQuery, *, dense: bool, known_layout: str | None) -> Response:
        if not self._lease.is_valid():
            await self._wait_for_lease()
        live, committed = self.live, self._committed
        try:
            response = await live.answer(query, dense=dense, known_layout=known_layout)
        except Exception as error:
            if live.release <= committed.release or isinstance(error, NotFoundError):
                raise
            # A plan on trial fails no request that the committed one can answer. The gate will see this one.
            try:
                response = await committed.answer(query, dense=dense, known_layout=known_layout)
            except FulmenError:
                raise error from None
        self._recent_requests.note(query)
        return response

    async def _wait_for_lease(self) -> None:
        """A command may have returned without this replica, so its plan may be one that was rolled back."""
        deadline = time.monotonic() + self.service.settings.request_timeout / 2
        while not (self._lease.is_valid() or self._closed.is_set()):
            if time.monotonic() > deadline:
                cause = f"The replica {self.name} is still on release {self.live.release}, and is catching up."
                raise HTTPError(503, cause, {"Retry-After": "1"})
            await asyncio.sleep(_HELD_REQUEST_POLL_SECONDS)

    def _is_current(self) -> bool:
        return self._committed.release >= self._target.committed

    def _poll(self) -> None:
        started, before = time.monotonic(), (self.live, self._canary)
        self._poller.seconds = MAX_POLL_SECONDS
        with self.stores.registry.read() as registry:
            if (edits := registry.edits()) != self._edits:
                self._edits, self._edited_at = edits, started
            self._read_target(registry, started)
        self._poller.seconds = poll_pause(started - self._edited_at)
        if not self._is_current() and self._target.committed != self._followed:
            self._follower.wake()
        if self._target != self._attempted or self._canary == _RUNNING:
            self._reconciler.wake()
        if before != (self.live, self._canary):
            self._heartbeat.wake()

    def _read_target(self, registry: RegistryReader, read_at: float) -> None:
        """Follows the target as far as that takes no build: commits the pending plan, or drops it."""
        target = registry.replicas.target_of(self.name)
        is_orphaned = target.proposed is not None and not registry.workers.has_coordinator()
        if is_orphaned:
            target = ReplicaTarget(target.committed)
        # A later release may have been committed too since the last look. Dropping this one would be a step back.
        if (pending := self._pending) and pending.live.release < target.committed:
            pending.is_committed = registry.releases.state(pending.live.release) == COMMITTED
        with self._lock:
            if read_at < self._read_at:
                return
            if target.proposed != self._target.proposed:
                self._canary = None
            self._target, self._read_at = target, read_at
            if is_orphaned and self.live is not self._committed:
                # The coordinator may yet wake up and commit, in the belief that this replica serves its release.
                self._lease.revoke()
            self._follow_target()

    def _follow_target(self) -> None:
        """Call it under the lock."""
        pending = self._pending
        if pending is not None and pending.live.release == self._target.proposed:
            pending.renew()
        elif pending is not None:
            was_committed = pending.is_committed or pending.live.release == self._target.committed
            if was_committed and pending.live.release > self._committed.release:
                self._committed = pending.live
            self._pending, self.live = None, self._committed
        self._lease.note_read(is_current=self._is_current())

    def _report(self) -> None:
        """A heartbeat. It reads the target in the same transaction, so that no commit can come between the two."""
        registry, settings = self.stores.registry, self.service.settings
        with self._reporting:
            if self._closed.is_set():
                return
            if self._reported is not None and not registry.exists():
                raise StorageError(f"The registry {registry.name} is gone.")
            is_news = self._reported != (self.state(), self._canary)
            # A replica that freezes here holds the writers' lock, so PostgreSQL takes that from it after a lease.
            with registry.write(is_news=is_news, idle_seconds=settings.lease_seconds) as writing:
                started = time.time()
                self._read_target(writing, time.monotonic())
                with self._lock:
                    report, is_current = (self.state(), self._canary), self._is_current()
                # Under Ray Serve the parent is the node's raylet, which starts another replica if this one dies.
                server_pid = os.getpid() if self.service.peers is None else os.getppid()
                writing.replicas.heartbeat(
                    *report, settings.lease_seconds, is_current=is_current, server_pid=server_pid
                )
            self._reported = report
            self._lease.note_heartbeat(started, is_current=is_current)

    def _watch(self) -> None:
        self._lease.watch()
        with self._lock:
            if self._pending is not None and time.time() > self._pending.expires:
                self._target, self._canary = ReplicaTarget(self._target.committed), None
                self._follow_target()

    def _reconcile(self) -> None:
        target = self._attempted = self._target
        if target.proposed is not None and self._is_current() and self._canary in (None, _RUNNING):
            try:
                self._try_proposal(target.proposed, may_swap=target.may_swap)
            except Exception as error:
                self._set_canary(target.proposed, CanaryResult(CanaryState.ERROR, str(error) or repr(error)))
        if self._reported != (self.state(), self._canary):
            self._heartbeat.wake()

    def _follow(self) -> None:
        self._followed = self._target.committed
        if not self._is_current():
            self._catch_up()
            self._heartbeat.wake()
            self._reconciler.wake()

    def _catch_up(self) -> None:
        plan = self._build(None)
        with self._lock:
            if plan.release > self._committed.release:
                self._committed = plan
            if plan.release > self.live.release:
                self.live = plan
            self._follow_target()

    def _build(self, release: int | None) -> LoadedPlan:
        with yielding_gil():
            engine = self.stores.engine(release, self._committed.engine)
            return LoadedPlan(engine, self.service, self._recent_requests.selections())

    def _try_proposal(self, release: int, *, may_swap: bool) -> None:
        """Takes the steps that are due: build, pass the gate, swap, and after `gate_seconds` pass the gate again."""
        if may_swap and self._canary is None:
            # The coordinator has to know that this replica has begun, in case the plan kills it.
            self._set_canary(release, _RUNNING)
            self._report()
        pending = self._pending or self._prepare(release)
        if not may_swap or self._pending is not pending:
            return
        if pending.gate is None and (failure := self._swap_through_gate(pending)):
            return self._set_canary(release, CanaryResult(CanaryState.FAILED, failure.cause, failure.guilty))
        gate = pending.gate
        if gate is None or (gate.changed and time.monotonic() < pending.swapped_at + gate.rules.seconds):
            return
        has_served = bool(self._recent_requests.queries(since=pending.swapped_at))
        if has_served and (failure := self._judge(pending, self._recent_requests.queries(), gate.changed, gate.rules)):
            return self._set_canary(release, CanaryResult(CanaryState.FAILED, failure.cause, failure.guilty))
        self._set_canary(release, CanaryResult(CanaryState.PASSED))

    def _prepare(self, release: int) -> _PendingPlan:
        if release <= self._committed.release:
            raise FulmenError(f"it holds release {self._committed.release}, from another registry. Restart it.")
        pending = _PendingPlan(self._build(release), self.service.settings.lease_seconds)
        with self._lock:
            self._pending = pending
            # The release may have been committed or abandoned during the build.
            self._follow_target()
        return pending

    def _swap_through_gate(self, pending: _PendingPlan) -> GateFailure | None:
        with self.stores.registry.read() as registry:
            stored = registry.releases.gate(pending.live.release)
        if stored is None:
            # The coordinator is still making the probes, or the release has just ended. The next poll tries again.
            return None
        gate = Gate.from_json(stored)
        probes = [Query(request=probe.request, at=probe.at.isoformat()) for probe in gate.probes]
        # In turns, so that both kinds are tried even if the gate runs out of time.
        queries = list(filter(None, chain.from_iterable(zip_longest(self._recent_requests.queries(), probes))))
        if failure := self._judge(pending, queries, gate.changed, gate.rules):
            return failure
        with self._lock:
            if self._pending is pending:
                pending.gate, pending.swapped_at, self.live = gate, time.monotonic(), pending.live
        return None

    def _judge(
        self, pending: _PendingPlan, queries: Sequence[Query], changed: Sequence[str], rules: GateRules
    ) -> GateFailure | None:
        """Under the limits on a request, which a new plan may make one of the queries pass."""
        if not changed:
            return None
        with limited_to(request_budget(self.service.settings, dense=True)):
            return judge(self._committed.engine, pending.live.engine, queries, changed, rules)

    def _set_canary(self, release: int, result: CanaryResult) -> None:
        with self._lock:
            if self._target.proposed == release:
                self._canary = result
