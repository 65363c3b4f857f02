"""The replicas of a project's running servers, moved to a release one at a time."""

import json
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from pydantic_core import to_json

from fulmen.errors import FulmenError
from fulmen.platform.replicas import (
    SECONDS_FOR_A_CALL,
    GateFailure,
    GateRules,
    Probe,
    ReplicaState,
    RunningServer,
    running_servers,
)
from fulmen.platform.runtime.executor import CallOutcome, LostError
from fulmen.platform.settings import Settings

# The two ways to a project's replicas: its servers' sockets on this machine, or the mailbox of a shared registry.

_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 0.25


class Reach(Protocol):
    def is_served(self) -> bool:
        """Whether the project has replicas, or will have as soon as those that died are replaced."""

    def states(self) -> list[ReplicaState]: ...

    def call(self, only: str | None, method: str, arguments: Sequence[object]) -> dict[str, CallOutcome]:
        """A method of `Replica`, on all replicas at once or on one. Those that die are missing from the answers."""


def reach_of(settings: Settings) -> Reach:
    return _BySocket(settings) if settings.registry_url is None else _ByMailbox(settings)


class _BySocket:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def is_served(self) -> bool:
        return bool(running_servers(self._settings))

    def states(self) -> list[ReplicaState]:
        return [outcome.result() for outcome in self.call(None, "state", ()).values()]

    def call(self, only: str | None, method: str, arguments: Sequence[object]) -> dict[str, CallOutcome]:
        def ask(server: RunningServer) -> dict[str, CallOutcome]:
            try:
                outcomes: dict[str, CallOutcome] = server.call("replicas", only, method, arguments)
            except LostError:
                return {}
            return outcomes

        with ThreadPoolExecutor() as threads:
            by_server = list(threads.map(ask, running_servers(self._settings)))
        return {name: outcome for outcomes in by_server for name, outcome in outcomes.items()}


class _ByMailbox:
    def __init__(self, settings: Settings) -> None:
        from fulmen.platform.mailbox import Mailbox

        self._mailbox = Mailbox(settings)

    def is_served(self) -> bool:
        return self._mailbox.expects_replicas()

    def states(self) -> list[ReplicaState]:
        return self._mailbox.alive()

    def call(self, only: str | None, method: str, arguments: Sequence[object]) -> dict[str, CallOutcome]:
        replicas = [state.name for state in self.states()] if only is None else [only]
        if not replicas:
            return {}
        sent = self._mailbox.send(replicas, method, to_json(arguments).decode())
        started = time.monotonic()
        try:
            while None in (answers := self._mailbox.answers(sent.keys())).values():
                if (waited := time.monotonic() - started) > SECONDS_FOR_A_CALL:
                    break
                time.sleep(min(_LONGEST_PAUSE, _SHORTEST_PAUSE + waited / 10))
        finally:
            self._mailbox.forget(sent.keys())
        return {sent[id]: _outcome(answer) for id, answer in answers.items() if answer is not None}


def _outcome(answer: str) -> CallOutcome:
    fields = json.loads(answer)
    if fields["error"] is not None:
        return CallOutcome(error=FulmenError(fields["error"]))
    # The gate's verdict is the only value that a call has.
    return CallOutcome(fields["value"] and GateFailure(fields["value"]["cause"], tuple(fields["value"]["guilty"])))


# The replicas of all a project's running servers, moved to a release one at a time.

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
