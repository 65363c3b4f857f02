"""Runs scripts on the shards, with all nodes at work at once and one deadline for the lot.

redis-py's own clients retry each command by themselves and hide which connection answered. Here a request has one
time-out, and each answer has to come with the life of the server that gave it.
"""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from redis import RedisError, exceptions

from fulmen.errors import StorageError
from fulmen.platform.online.redis.address import Address, Endpoint
from fulmen.platform.online.redis.link import Command, Link
from fulmen.platform.online.redis.node import Node
from fulmen.platform.online.redis.scripts import Script

#: A dead connection, a redirection, and a dead connection at its end.
_ATTEMPTS = 4
_KEYS_IN_A_SCAN = 5_000
#: Refusals that a new connection may not meet: it loads the scripts, and looks the primary's name up again.
_OF_THE_CONNECTION = (exceptions.NoScriptError, exceptions.ReadOnlyError)


class Call(NamedTuple):
    shard: int
    script: Script
    key: bytes
    #: The script gets the server's life before these.
    arguments: Sequence[bytes | str | int] = ()


class Reply(NamedTuple):
    value: Any
    #: The server's, after the script ran.
    life: bytes


class Client:
    """Thread-safe. It connects on first use, and learns a cluster's layout from its redirections."""

    def __init__(self, address: Address, read_timeout: float, write_timeout: float) -> None:
        self.address, self.read_timeout, self._write_timeout = address, read_timeout, write_timeout
        self._start_afresh()

    def ask(self, calls: Sequence[Call], seconds: float) -> list[Reply | str]:
        """For requests. A call that fails gives its cause, and does so at once if its node is down."""
        return self._run(calls, seconds, is_patient=False)

    def run(self, calls: Sequence[Call]) -> list[Reply]:
        """For writers. A call may run twice, and if one fails the others may have run."""
        return self.all_of(self._run(calls, self._write_timeout, is_patient=True))

    def all_of(self, outcomes: Sequence[Reply | str]) -> list[Reply]:
        for outcome in outcomes:
            if isinstance(outcome, str):
                raise self.error(outcome)
        return [outcome for outcome in outcomes if isinstance(outcome, Reply)]

    def error(self, cause: str) -> StorageError:
        return StorageError(f"The online store {self.address.name} cannot be used: {cause}.")

    def primaries(self) -> list[Node]:
        """Those of the shards that have been called."""
        return list(dict.fromkeys(self._owners.copy().values()))

    def command(self, node: Node, command: Command) -> Any:
        deadline = time.monotonic() + self._write_timeout
        try:
            link = node.take_idle() or node.connect(deadline)
            link.send([command], deadline)
            (answer,) = link.receive(1, deadline)
            node.give_back(link)
            if isinstance(answer, RedisError):
                raise answer
        except RedisError as error:
            raise self.error(node.describe(error)) from None
        return answer

    def scan(self, pattern: bytes) -> Iterator[list[bytes]]:
        """A key may come twice."""
        for node in self.primaries():
            cursor = None
            while cursor != b"0":
                cursor, keys = self.command(node, ("SCAN", cursor or b"0", "MATCH", pattern, "COUNT", _KEYS_IN_A_SCAN))
                if keys:
                    yield keys

    def _start_afresh(self) -> None:
        self._nodes = {endpoint: Node(self.address, endpoint, self.read_timeout) for endpoint in self.address.endpoints}
        self._owners: dict[int, Node] = {}
        self._process = os.getpid()

    def _run(self, calls: Sequence[Call], seconds: float, *, is_patient: bool) -> list[Reply | str]:
        if self._process != os.getpid():
            self._start_afresh()
        deadline = time.monotonic() + seconds
        outcomes: list[Reply | str] = ["its slots keep moving"] * len(calls)
        targets = {number: self._route(call.shard) for number, call in enumerate(calls)}
        for _ in range(_ATTEMPTS):
            by_node: dict[Node, list[int]] = {}
            for number, node in targets.items():
                if not is_patient and (cause := node.failure()):
                    outcomes[number] = cause
                else:
                    by_node.setdefault(node, []).append(number)
            targets = self._exchange(calls, by_node, outcomes, deadline)
            if not targets:
                break
        return outcomes

    def _exchange(
        self, calls: Sequence[Call], by_node: dict[Node, list[int]], outcomes: list[Reply | str], deadline: float
    ) -> dict[int, Node]:
        """Fills in the outcomes. Returns the calls to make again, and where."""
        again: dict[int, Node] = {}
        sent: list[tuple[Node, Link, bool]] = []

        def fail(node: Node, error: RedisError, was_idle: bool) -> None:
            cause, is_late = node.describe(error), isinstance(error, exceptions.TimeoutError)
            if is_late:
                cause = node.describe(RedisError("no answer in time"))
            for number in by_node[node]:
                outcomes[number] = cause
            if was_idle and not is_late:
                node.close_idle()
                again.update(dict.fromkeys(by_node[node], node))
            else:
                # A late answer may be the fault of this request alone, so only a probe can count the node as down.
                node.suspect(None if is_late else cause)
                # Its calls now go to the others, which the same fault may have cut off.
                for other in self._nodes.copy().values():
                    other.suspect(None)

        for node, numbers in by_node.items():
            idle = node.take_idle()
            try:
                link = idle or node.connect(deadline)
                link.send([_command(calls[number], link.life) for number in numbers], deadline)
                sent.append((node, link, idle is not None))
            except RedisError as error:
                fail(node, error, idle is not None)
        for node, link, was_idle in sent:
            try:
                answers = link.receive(len(by_node[node]), deadline)
                for number, answer in zip(by_node[node], answers, strict=True):
                    if not isinstance(answer, RedisError):
                        outcomes[number] = Reply(answer, link.life)
                        self._owners[calls[number].shard] = node
                    elif isinstance(answer, exceptions.MovedError):
                        again[number] = self._node((answer.host or node.endpoint[0], answer.port))
                    elif isinstance(answer, _OF_THE_CONNECTION):
                        link.close()
                        raise answer
                    else:
                        outcomes[number] = node.describe(answer)
                node.give_back(link)
            except RedisError as error:
                fail(node, error, was_idle)
        return again

    def _route(self, shard: int) -> Node:
        owner = self._owners.get(shard)
        if owner is not None and owner.failure() is None:
            return owner
        # Any node of a cluster says who has the shard now.
        nodes = list(self._nodes.values())
        return next((node for node in nodes if node.failure() is None), owner or nodes[0])

    def _node(self, endpoint: Endpoint) -> Node:
        return self._nodes.get(endpoint) or self._nodes.setdefault(
            endpoint, Node(self.address, endpoint, self.read_timeout)
        )


def _command(call: Call, life: bytes) -> Command:
    return b"EVALSHA", call.script.digest, 1, call.key, life, *call.arguments
