"""What one serving process holds, and how it goes from one release to the next."""

import gc
import json
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from typing import Any

from prometheus_client import Metric
from pydantic import validate_call
from pydantic_core import to_jsonable_python
from starlette.responses import Response

from fulmen.errors import FulmenError, NotFoundError, StorageError
from fulmen.planner.budget import limited_to
from fulmen.platform.background import run_background_tasks
from fulmen.platform.mailbox import Mailbox, ReplicaCall
from fulmen.platform.replicas import GateFailure, GateRules, Probe, ReplicaState
from fulmen.platform.runtime.executor import CallOutcome
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores
from fulmen.serve.app import create_app
from fulmen.serve.canary import judge
from fulmen.serve.schemas import Query, request_budget
from fulmen.serve.service import LoadedPlan, RecentRequests, Service, giving_way

# A replica's end of the mailbox: it says that it is alive, and carries out the calls of whoever coordinates.

_SECONDS_BETWEEN_LOOKS = 0.25
#: In a rollout one call follows another, so for a while after each the replica looks more often.
_SECONDS_BETWEEN_EAGER_LOOKS = 0.03
_SECONDS_EAGER = 0.6
_REPORTS_IN_A_LEASE = 4

_logger = logging.getLogger("fulmen.replica")


class Member:
    """Commands see the replica from the moment that this is constructed."""

    def __init__(
        self, settings: Settings, state: Callable[[], ReplicaState], methods: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._mailbox, self._lease_seconds, self._state = Mailbox(settings), settings.lease_seconds, state
        # Their annotations turn the JSON back into what was sent.
        self._methods = {name: validate_call(method) for name, method in methods.items()}
        self._started: set[int] = set()
        #: Kept until the database has them.
        self._answers: dict[int, str] = {}
        self._woken, self._left = threading.Event(), threading.Event()
        self._eager_until = self._report_at = 0.0
        self._reported: ReplicaState | None = None
        self._mailbox.create()
        self._report()
        self._thread = threading.Thread(target=self._attend, daemon=True)
        self._thread.start()

    def leave(self) -> None:
        self._left.set()
        self._woken.set()
        self._thread.join()
        # Else it is missed when its lease runs out.
        with suppress(StorageError):
            self._mailbox.leave(self._state().name)

    def _attend(self) -> None:
        is_cut_off = False
        while not self._left.is_set():
            try:
                self._report()
                self._start_calls()
                is_cut_off = False
            except Exception as error:
                if not is_cut_off:
                    _logger.error("Replica %s can take part in no rollout for now: %s", self._state().name, error)
                is_cut_off = True
            is_eager = time.monotonic() < self._eager_until
            self._woken.wait(_SECONDS_BETWEEN_EAGER_LOOKS if is_eager else _SECONDS_BETWEEN_LOOKS)
            self._woken.clear()

    def _report(self) -> None:
        answers = self._answers.copy()
        state, now = self._state(), time.monotonic()
        if answers or state != self._reported or now >= self._report_at:
            self._mailbox.report(state, self._lease_seconds, answers)
            self._reported, self._report_at = state, now + self._lease_seconds / _REPORTS_IN_A_LEASE
            for id in answers:
                del self._answers[id]
                self._started.remove(id)

    def _start_calls(self) -> None:
        for call in self._mailbox.unanswered(self._state().name):
            if call.id not in self._started:
                self._started.add(call.id)
                threading.Thread(target=self._carry_out, args=(call,), daemon=True).start()

    def _carry_out(self, call: ReplicaCall) -> None:
        outcome = CallOutcome.of(lambda: to_jsonable_python(self._methods[call.method](*json.loads(call.arguments))))
        self._answers[call.id] = json.dumps({"value": outcome.value, "error": outcome.error and str(outcome.error)})
        self._eager_until = time.monotonic() + _SECONDS_EAGER
        self._woken.set()


# What one serving process holds, under Ray Serve or without it, and how it goes from one release to the next.

_SECONDS_BETWEEN_POLLS = 0.5
_SECONDS_AFTER_A_FAILED_POLL = 2


@dataclass
class _PendingPlan:
    """A proposed release, held until `expires` unless its coordinator renews the lease."""

    live: LoadedPlan
    lease_seconds: float
    expires: float = 0
    swapped_at: float | None = None

    def renew(self) -> None:
        self.expires = time.monotonic() + self.lease_seconds


class Replica:
    """Built from the settings alone, and warm on the committed release by the time that it is constructed."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.name = name
        self.stores = Stores(settings)
        self.service = Service(self.stores, name)
        self._traffic = RecentRequests()
        #: Held for a whole build, so that there is one at a time. Taken before `_swapping`.
        self._building = threading.Lock()
        self._swapping = threading.Lock()
        self._trial: _PendingPlan | None = None
        self._committed = LoadedPlan(self.stores.engine(), self.service)
        #: A request reads this once, so that assigning it changes the plan between requests.
        self.live = self._committed
        self.app = create_app(self)
        self._leaving = ExitStack()
        self._leaving.callback(self.service.close)
        if settings.registry_url is not None:
            self._join(settings)
        # The first build is long, and may have missed a release. Later ones wait for this replica.
        self.follow()
        # Builds set off full collections, each of which would hold up requests while it walked all that is here by now.
        gc.collect()
        gc.freeze()
        self._closed = threading.Event()
        self._leaving.callback(self._closed.set)
        # The process that stores rows, once there is one, compacts them too, away from the requests.
        upkeep = partial(
            run_background_tasks, self.stores, self._closed, tidies=lambda: not self.service.rows.has_process()
        )
        for duty in (self._poll, self._expire, upkeep):
            threading.Thread(target=duty, daemon=True).start()

    def _join(self, settings: Settings) -> None:

        methods = self.prepare, self.activate, self.review, self.renew, self.put_back, self.follow
        self._leaving.callback(Member(settings, self.state, {method.__name__: method for method in methods}).leave)

    def close(self) -> None:
        """Takes its leave, so that no rollout waits for it."""
        self._leaving.close()

    async def answer(self, query: Query, *, dense: bool, known_layout: str | None) -> Response:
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
        self._traffic.note(query)
        return response

    def control(self, only: str | None, method: str, arguments: Sequence[object]) -> dict[str, CallOutcome]:
        """The fleet's way in to the methods below. A call reaches every replica, and `only` may name the one to act."""
        return {self.name: CallOutcome.of(getattr(self, method), *arguments)} if only in (None, self.name) else {}

    def state(self) -> ReplicaState:
        live = self.live
        return ReplicaState(self.name, live.release, live.engine.plan.id)

    def metrics(self) -> list[Metric]:
        return self.service.metrics.families(self.state())

    def prepare(self, release: int, rules: GateRules) -> None:
        """Builds and warms a proposed release beside the plan that serves."""
        self._prepared(release, rules)

    def activate(
        self, release: int, rules: GateRules, probes: Sequence[Probe], changed: Sequence[str]
    ) -> GateFailure | None:
        """Swaps to a proposed release if it passes the gate, or if nothing in it is to be gated."""
        trial = self._prepared(release, rules)
        made_up = [Query(request=dict(probe.request), at=probe.at.isoformat()) for probe in probes]
        # In turns, so that both kinds are tried even if the gate runs out of time.
        queries = list(filter(None, chain.from_iterable(zip_longest(self._traffic.queries(), made_up))))
        if changed and (failure := self._judge(trial, queries, changed, rules)):
            return failure
        with self._swapping:
            if self._trial is not trial:
                raise FulmenError(f"release {release} was withdrawn, or its lease ran out, during the gate.")
            trial.swapped_at = time.monotonic()
            self.live = trial.live
        return None

    def review(self, release: int, rules: GateRules, changed: Sequence[str]) -> GateFailure | None:
        """The gate once more, if requests have come in since the swap."""
        trial = self._trial
        if trial is None or trial.live.release != release or trial.swapped_at is None:
            raise FulmenError(f"release {release} was withdrawn, or its lease ran out, during the gate.")
        if not self._traffic.queries(since=trial.swapped_at):
            return None
        return self._judge(trial, self._traffic.queries(), changed, rules)

    def _judge(
        self, trial: _PendingPlan, queries: Sequence[Query], changed: Sequence[str], rules: GateRules
    ) -> GateFailure | None:
        """Under the limits on a request, which a new plan may make one of the queries pass."""
        with limited_to(request_budget(self.service.settings, dense=True)):
            return judge(self._committed.engine, trial.live.engine, queries, changed, rules)

    def renew(self, release: int) -> None:
        trial = self._trial
        if trial is not None and trial.live.release == release:
            trial.renew()

    def put_back(self, release: int) -> None:
        with self._swapping:
            if self._trial is not None and self._trial.live.release == release:
                self._trial, self.live = None, self._committed

    def follow(self) -> None:
        """Returns once this replica has the committed release."""
        while (release := self._committed_release()) > self._committed.release:
            with self._building:
                if release <= self._committed.release:
                    continue
                trial = self._trial
                live = trial.live if trial is not None and trial.live.release == release else self._build(None)
                with self._swapping:
                    self._committed = live
                    if self._trial is not None and self._trial.live.release <= live.release:
                        self._trial = None
                    if self._trial is None or self._trial.swapped_at is None:
                        self.live = live

    def _committed_release(self) -> int:
        with self.stores.registry.read() as registry:
            return registry.live_release()

    def _prepared(self, release: int, rules: GateRules) -> _PendingPlan:
        self.follow()
        with self._building:
            trial = self._trial
            if trial is not None and trial.live.release == release:
                trial.renew()
                return trial
            if release <= self._committed.release or (trial is not None and release < trial.live.release):
                raise FulmenError(f"a later release has overtaken release {release}.")
            trial = _PendingPlan(self._build(release), rules.lease_seconds)
            trial.renew()
            with self._swapping:
                self._trial, self.live = trial, self._committed
        return trial

    def _build(self, release: int | None) -> LoadedPlan:
        with giving_way():
            engine = self.stores.engine(release, self._committed.engine)
            return LoadedPlan(engine, self.service, self._traffic.selections())

    def _poll(self) -> None:
        """Catches the releases that no coordinator told this replica about."""
        reported = None
        while not self._closed.wait(_SECONDS_AFTER_A_FAILED_POLL if reported else _SECONDS_BETWEEN_POLLS):
            try:
                self.follow()
                reported = None
            except Exception as error:
                if str(error) != reported:
                    _logger.error("Replica %s stays on release %s: %s", self.name, self.live.release, error)
                reported = str(error)

    def _expire(self) -> None:
        """Apart from `_poll`, so that a lease runs out on time even while the registry cannot be read."""
        while not self._closed.wait(_SECONDS_BETWEEN_POLLS):
            trial = self._trial
            if trial is not None and time.monotonic() > trial.expires:
                self.put_back(trial.live.release)
