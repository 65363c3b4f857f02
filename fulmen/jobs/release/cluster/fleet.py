"""The replicas of all a project's running servers, moved to a release one at a time."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from fulmen.errors import FulmenError
from fulmen.jobs.release.cluster.reach import reach_of
from fulmen.platform.fleet import GateFailure, GateRules, Probe, ReplicaState
from fulmen.platform.settings import Settings

_RENEWALS_IN_A_LEASE = 5
_SECONDS_FOR_A_REPLACEMENT = 120
_SECONDS_BETWEEN_LOOKS = 0.25


class ServerFleet:
    """Looks for replicas at every call, so it may outlive any of them. With none, every call succeeds at once."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._reach = settings, reach_of(settings)

    def replicas(self) -> list[ReplicaState]:
        return sorted(self._reach.states(), key=lambda state: state.name)

    def roll_out(self, release: int, probes: Sequence[Probe], changed: Sequence[str]) -> GateFailure | None:
        """Raises for a fault that is no feature's. Then too, every replica is back on the committed release."""
        if not self._reach.is_served():
            return None
        passed = False
        try:
            with self._renewing(release):
                failure = self._move_all(release, probes, changed)
            passed = failure is None
            return failure
        finally:
            if not passed:
                self._ask("put_back", release)

    def settle(self, release: int) -> None:
        # Each replica reads the committed release for itself, which is this one or a later one.
        self._ask("follow")

    def _move_all(self, release: int, probes: Sequence[Probe], changed: Sequence[str]) -> GateFailure | None:
        rules = GateRules.of(self._settings)
        moved: set[str] = set()
        lost: set[str] = set()
        gone: set[str] = set()
        while name := self._next_replica(moved | lost | gone, is_one_needed=bool(changed) and not moved):
            if lost and name not in self._ask("renew", release, only=name):
                # It went with the node of the last one, and never saw the plan.
                gone.add(name)
                continue
            answers = self._ask("activate", release, rules, probes, changed, only=name)
            if changed and answers == {name: None}:
                time.sleep(self._settings.gate_seconds)
                answers = self._ask("review", release, rules, changed, only=name)
            failure: GateFailure | None = answers.get(name)
            if failure:
                return failure
            if name in answers and not moved:
                # The rest build it all at once, now that one has shown that building it kills no replica.
                self._ask("prepare", release, rules)
            (moved if name in answers else lost).add(name)
            if changed and len(lost) > 1:
                # One may be chance. Going on after two could take down every replica in turn.
                return GateFailure(f"the replicas {' and '.join(sorted(lost))} died as they tried the new plan")
        return None

    def _next_replica(self, done: set[str], *, is_one_needed: bool) -> str | None:
        """Asks afresh, so that a replica which started in mid-rollout gets its turn too."""
        deadline = time.monotonic() + _SECONDS_FOR_A_REPLACEMENT
        while not (waiting := {state.name for state in self._reach.states()} - done):
            if not (is_one_needed and self._reach.is_served()):
                return None
            # No replica has passed the gate, and Serve is starting one.
            if time.monotonic() > deadline:
                raise FulmenError("The project's server is running, but has no replica on which to try the release.")
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return min(waiting)

    @contextmanager
    def _renewing(self, release: int) -> Iterator[None]:
        finished = threading.Event()

        def renew() -> None:
            with suppress(FulmenError):
                self._ask("renew", release)

        def keep_renewing() -> None:
            while not finished.wait(self._settings.lease_seconds / _RENEWALS_IN_A_LEASE):
                # Each in a thread, or the leases of all would run out while one replica did not answer.
                threading.Thread(target=renew, daemon=True).start()

        threading.Thread(target=keep_renewing, daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    def _ask(self, method: str, *arguments: object, only: str | None = None) -> dict[str, Any]:
        answers = {}
        for name, outcome in self._reach.call(only, method, arguments).items():
            if outcome.error is not None:
                raise FulmenError(f"The replica {name} failed: {outcome.error}")
            answers[name] = outcome.value
        return answers
