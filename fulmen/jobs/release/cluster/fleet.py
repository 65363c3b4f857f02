"""The replicas of all a project's running servers, moved to a release one at a time."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from fulmen.errors import FulmenError
from fulmen.platform.fleet import GateFailure, Probe, ReplicaState
from fulmen.platform.servers import LostError, Outcome, RunningServer, running_servers
from fulmen.platform.settings import Settings

_RENEWALS_IN_A_LEASE = 5
_SECONDS_FOR_A_REPLACEMENT = 120
_SECONDS_BETWEEN_LOOKS = 0.25


class ServerFleet:
    """Looks for servers at every call, so it may outlive any of them. With none, every call succeeds at once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def replicas(self) -> list[ReplicaState]:
        return [state for _, state in sorted(self._ask("state").items())]

    def roll_out(self, release: int, probes: Sequence[Probe], changed: Sequence[str]) -> GateFailure | None:
        """Raises for a fault that is no feature's. Then too, every replica is back on the committed release."""
        if not running_servers(self._settings):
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
        settings = self._settings
        # Building disturbs no request, so all replicas do it at once.
        self._ask("prepare", release, settings)
        moved: set[str] = set()
        lost: set[str] = set()
        while name := self._next_replica(moved, lost):
            answers = self._ask("activate", release, settings, probes, changed, only=name)
            if changed and answers == {name: None}:
                time.sleep(settings.gate_seconds)
                answers = self._ask("review", release, settings, changed, only=name)
            failure: GateFailure | None = answers.get(name)
            if failure:
                return failure
            (moved if name in answers else lost).add(name)
            if len(lost) > 1:
                # One may be chance. Going on after two could take down every replica in turn.
                return GateFailure(f"the replicas {' and '.join(sorted(lost))} died as they tried the new plan")
        return None

    def _next_replica(self, moved: set[str], lost: set[str]) -> str | None:
        """Asks afresh, so that a replica which started in mid-rollout gets its turn too."""
        deadline = time.monotonic() + _SECONDS_FOR_A_REPLACEMENT
        while not (waiting := self._ask("state").keys() - moved - lost):
            if moved or not running_servers(self._settings):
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
            while not finished.wait(self._settings.lease_seconds / _RENEWALS_IN_A_LEASE):
                with suppress(FulmenError):
                    self._ask("renew", release)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    def _ask(self, method: str, *arguments: object, only: str | None = None) -> dict[str, Any]:
        """Calls a method of `Replica` on all replicas, or on one. Those that have died are missing from the answers."""

        def ask(server: RunningServer) -> dict[str, Outcome]:
            try:
                outcomes: dict[str, Outcome] = server.call("replicas", only, method, arguments)
            except LostError:
                return {}
            return outcomes

        with ThreadPoolExecutor() as threads:
            by_server = list(threads.map(ask, running_servers(self._settings)))
        answers = {}
        for outcomes in by_server:
            for name, outcome in outcomes.items():
                if outcome.error is not None:
                    raise FulmenError(f"The replica {name} failed: {outcome.error}")
                answers[name] = outcome.value
        return answers
