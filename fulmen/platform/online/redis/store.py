"""The online store in Redis: opening it, and who may write to it when."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from fulmen.planner.cache import SummaryCache
from fulmen.planner.reader import Reader
from fulmen.platform.eventlog import EventLog
from fulmen.platform.online import levelling
from fulmen.platform.online.protocol import Writer
from fulmen.platform.online.redis.address import read_address
from fulmen.platform.online.redis.claim import Claim, DeposedError
from fulmen.platform.online.redis.client import Call, Client
from fulmen.platform.online.redis.keyspace import ANY_NAME, Keyspace, name_hash
from fulmen.platform.online.redis.lock import BusyError, locked
from fulmen.platform.online.redis.markers import FOREIGN, Marker, are_sound, read_marker
from fulmen.platform.online.redis.scripts import SURVEY
from fulmen.platform.online.redis.snapshot import Snapshot
from fulmen.platform.online.redis.writer import RedisWriter
from fulmen.platform.online.state import State
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source

_RESTARTS = 2
#: The longest that deleting waits for requests under way.
_LINGER_SECONDS = 0.5


class RedisStore:
    """An OnlineStore. Nothing connects before its first use."""

    def __init__(self, url: str, settings: Settings) -> None:
        self.client = Client(read_address(url), settings.online_timeout, settings.online_write_timeout)
        self.cache = SummaryCache(settings.cache_megabytes << 20)
        self.log_id: bytes | None = None
        self._lease = settings.lease_seconds
        self._sync_bytes = settings.sync_megabytes << 20
        self._keyspaces: dict[str, Keyspace] = {}
        self._spaces: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"RedisStore({self.client.address.name!r})"

    def keyspace(self, source: str) -> Keyspace:
        if source not in self._keyspaces:
            self._keyspaces[source] = Keyspace(self.client.address, name_hash(source))
        return self._keyspaces[source]

    def snapshot(self) -> AbstractContextManager[Reader]:
        return Snapshot(self)

    def state(self, source: str) -> State | None:
        """None also while its shards disagree, or a server that holds some has restarted."""
        return self._state(source, hurry=False)

    def writing(self, source: str) -> AbstractContextManager[Writer]:
        return self._writing(self.keyspace(source))

    def catch_up(self, log: EventLog, sources: Iterable[Source]) -> None:
        self._join(log)
        for source in sources:
            self._catch_up(log, source, hurry=False)

    def try_catch_up(self, log: EventLog, source: Source) -> None:
        """For an engine, which has to start whatever ails the server. It waits for no other writer."""
        self._join(log)
        self._catch_up(log, source, hurry=True)

    def rebuild(self, log: EventLog, sources: Iterable[Source]) -> None:
        """It also replaces the rows of another event log."""
        self._join(log)
        for source in sources:
            with self._writing(self.keyspace(source.name), mends=True) as writer:
                levelling.rebuild(writer, log, source)

    def scrub(self) -> None:
        """The server's own snapshots and append-only file are beyond its reach."""
        everything = Keyspace(self.client.address, ANY_NAME)
        # Finds every primary.
        self._survey(everything, hurry=False)
        for name in {key[-len(ANY_NAME) :] for keys in self.client.scan(everything.any_marker) for key in keys}:
            keyspace = Keyspace(self.client.address, name)
            if not any(marker.is_foreign(self.log_id) for marker in self._survey(keyspace, hurry=False)):
                with self._writing(keyspace) as writer:
                    writer.scrub()

    def _join(self, log: EventLog) -> None:
        if self.log_id is None:
            with log.manifest.transaction() as manifest:
                self.log_id = manifest.head.id.encode()

    def _survey(self, keyspace: Keyspace, *, hurry: bool) -> list[Marker]:
        client, calls = self.client, [Call(shard, SURVEY, marker) for shard, marker in enumerate(keyspace.markers)]
        replies = client.all_of(client.ask(calls, client.read_timeout)) if hurry else client.run(calls)
        return [read_marker(*reply) for reply in replies]

    def _state(self, source: str, *, hurry: bool) -> State | None:
        markers = self._survey(self.keyspace(source), hurry=hurry)
        if any(marker.is_foreign(self.log_id) for marker in markers):
            raise self.client.error(FOREIGN.format(source))
        state = markers[0].state if are_sound(markers) else None
        if state is not None and self._spaces.setdefault(source, state.space) != state.space:
            # Rows may have been erased.
            self._spaces[source], self.cache = state.space, SummaryCache(self.cache.most_bytes)
        return state

    def _catch_up(self, log: EventLog, source: Source, *, hurry: bool) -> None:
        """In a hurry, it waits for the server only as a request would, and leaves the work to whoever is at it."""

        def attempt() -> None:
            if not levelling.is_level(self._state(source.name, hurry=hurry), log.contents(source.name), source):
                with suppress(BusyError), self._writing(self.keyspace(source.name), mends=True, wait=not hurry) as one:
                    levelling.catch_up_source(one, log, source)
                    one.finish()

        for _ in range(_RESTARTS):
            with suppress(DeposedError):
                return attempt()
        return attempt()

    @contextmanager
    def _writing(self, keyspace: Keyspace, *, mends: bool = False, wait: bool = True) -> Iterator[RedisWriter]:
        token = secrets.token_hex(16)
        with locked(self.client, keyspace, token, self._lease, wait=wait):
            linger = min(self.client.read_timeout, _LINGER_SECONDS)
            yield RedisWriter(Claim(self.client, keyspace, token), self.log_id, linger, self._sync_bytes, mends=mends)
