"""The two ways to a project's replicas: its servers' sockets on this machine, or the mailbox of a shared registry."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from pydantic_core import to_json

from fulmen.errors import FulmenError
from fulmen.platform.fleet import SECONDS_FOR_A_CALL, GateFailure, ReplicaState
from fulmen.platform.servers import LostError, Outcome, RunningServer, running_servers
from fulmen.platform.settings import Settings

_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 0.25


class Reach(Protocol):
    def is_served(self) -> bool:
        """Whether the project has replicas, or will have as soon as those that died are replaced."""

    def states(self) -> list[ReplicaState]: ...

    def call(self, only: str | None, method: str, arguments: Sequence[object]) -> dict[str, Outcome]:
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

    def call(self, only: str | None, method: str, arguments: Sequence[object]) -> dict[str, Outcome]:
        def ask(server: RunningServer) -> dict[str, Outcome]:
            try:
                outcomes: dict[str, Outcome] = server.call("replicas", only, method, arguments)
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

    def call(self, only: str | None, method: str, arguments: Sequence[object]) -> dict[str, Outcome]:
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


def _outcome(answer: str) -> Outcome:
    fields = json.loads(answer)
    if fields["error"] is not None:
        return Outcome(error=FulmenError(fields["error"]))
    # The gate's verdict is the only value that a call has.
    return Outcome(fields["value"] and GateFailure(fields["value"]["cause"], tuple(fields["value"]["guilty"])))
