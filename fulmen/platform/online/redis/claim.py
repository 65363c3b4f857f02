"""A writer's hold on all shards of a source. Once another has claimed a shard, nothing from this one touches it."""

from collections.abc import Iterable, Iterator, Sequence

from fulmen.errors import StorageError
from fulmen.platform.online.redis.client import Call, Client, Reply
from fulmen.platform.online.redis.keyspace import Keyspace
from fulmen.platform.online.redis.link import read_info
from fulmen.platform.online.redis.markers import read_marker
from fulmen.platform.online.redis.scripts import CLAIM, CONFIRM, DEPOSED, Script

Argument = bytes | str | int

# Requests wait while a script runs, so each is kept to about a millisecond.
_BYTES_IN_A_CALL = 256 << 10
_LEAST_BYTES_OF_AN_ITEM = 1 << 10
_BYTES_IN_A_ROUND_TRIP = 8 << 20


class DeposedError(StorageError):
    """The writer stalled and lost its turn, or the server lost the writer's claim. Starting again is safe."""


class Claim:
    def __init__(self, client: Client, keys: Keyspace, token: str) -> None:
        self.keys, self._client, self._token = keys, client, token
        #: As they stood when they were claimed.
        self.markers = [read_marker(*reply) for reply in self.run_everywhere(CLAIM)]
        # After the claim, which writes off the shards that have lost keys, lest a restart hide their loss.
        self._refuse_eviction()

    def run(self, script: Script, calls: Iterable[tuple[int, Sequence[Argument]]]) -> list[Reply]:
        """Each call is a shard and arguments."""
        markers = self.keys.markers
        try:
            return self._client.run([Call(shard, script, markers[shard], (self._token, *own)) for shard, own in calls])
        except StorageError as error:
            if DEPOSED not in str(error):
                raise
            cause = "another writer took over, or a server lost data, during a write"
            raise DeposedError(str(self._client.error(cause))) from None

    def run_everywhere(self, script: Script, *arguments: Argument) -> list[Reply]:
        return self.run(script, [(shard, arguments) for shard in range(len(self.keys.markers))])

    def run_for_each(
        self, script: Script, first: Sequence[Argument], items: Iterable[tuple[int, Sequence[Argument], int]]
    ) -> None:
        """An item is a shard, arguments that go into one call, and their bytes. Every call starts with `first`."""
        calls: list[tuple[int, list[Argument]]] = []
        filling: dict[int, tuple[list[Argument], int]] = {}
        total = 0
        for shard, arguments, size in items:
            size = max(size, _LEAST_BYTES_OF_AN_ITEM)
            own, filled = filling.get(shard, ([], _BYTES_IN_A_CALL))
            if filled >= _BYTES_IN_A_CALL:
                own, filled = list(first), 0
                calls.append((shard, own))
            own += arguments
            filling[shard] = own, filled + size
            total += size
            if total >= _BYTES_IN_A_ROUND_TRIP:
                self.run(script, calls)
                calls, filling, total = [], {}, 0
        if calls:
            self.run(script, calls)

    def scan(self, start: bytes) -> Iterator[list[tuple[int, bytes]]]:
        """The shard of each key that goes on with `start` after its marker, and all that follows the marker."""
        for names in self._client.scan(self.keys.pattern(start)):
            yield list(filter(None, map(self.keys.split, names)))
        self.run_everywhere(CONFIRM)

    def _refuse_eviction(self) -> None:
        for node in self._client.primaries():
            facts = read_info(self._client.command(node, ("INFO", "memory")))
            policy = facts.get("maxmemory_policy", "noeviction")
            if policy != "noeviction":
                raise self._client.error(
                    f"its maxmemory-policy is {policy}, under which it would drop rows once it is full. "
                    "Set it to noeviction"
                )
