"""The online store in Redis or Valkey. Importing it needs the extra "redis".

Each shard has its own copy of the source's state, which it loses or keeps together with its rows. A writer puts a
batch's rows into all shards before it puts the new state into any. So a watermark that one shard shows holds for all,
and a request goes by the lowest that it meets.

The server's epoch is stored with the state. After a restart or a failover the shard may be an older copy, so it is not
served until a writer has synced it again.
"""

import secrets
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple, Self

from fulmen.errors import StorageError
from fulmen.planner.layout import check_lengths
from fulmen.planner.reader import (
    Fetch,
    FetchList,
    History,
    Index,
    Reader,
    RequestFetches,
    RequestHistories,
    TileCache,
    TileKey,
    Unavailable,
)
from fulmen.platform.eventlog.append import Listing
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.online.histories import NO_HEAD, RequestRead, find_chunks, request_read, wanted_of
from fulmen.platform.online.index import ID, WORD, entries, stored_key
from fulmen.platform.online.redis_client import RedisClient, Reply, ScriptCall, read_address
from fulmen.platform.online.redis_layout import (
    ANY_NAME,
    BYTES_OF_A_KEY,
    CLUSTER_SHARDS,
    INVALIDATE,
    LOST,
    READ,
    READ_CHUNKS,
    READ_REQUEST,
    REQUEST_FETCH,
    SURVEY,
    Keyspace,
    name_hash,
)
from fulmen.platform.online.redis_writer import (
    BusyError,
    FencedError,
    FencingToken,
    Marker,
    RedisWriter,
    are_consistent,
    locked,
    read_marker,
)
from fulmen.platform.online.store import (
    REMEDY,
    SourceState,
    SourceWriter,
    latest,
    lost_chunk,
    refusal,
    seconds_left,
)
from fulmen.platform.online.sync import catch_up_source, is_synced, rebuild, trim_source
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source

#: The longest that deleting waits for requests under way.
_LINGER_SECONDS = 0.5

#: How often a sync starts again after it was fenced.
_RESTARTS = 2
_SMALL_STORE_KEYS = 20_000


# Redis serves one client at a time, so a heavy request takes many short round trips and others get their turns between.
_READ_TRIP_BYTES = 2 << 20
_MIN_READ_CALL_BYTES = 256 << 10
_KEYS_IN_A_CALL = _READ_TRIP_BYTES // BYTES_OF_A_KEY

#: The chunks that are cached of one key. Each request sends their IDs.
_MAX_CACHED_CHUNKS = 128
_IDS_OF = attrgetter("ids")

_UNREADABLE = "the online store cannot be read: {}"
_FOREIGN = (
    "it holds {} from another event log. Give each project's online_url its own ?prefix=NAME, "
    "or replace those rows with `fulmen doctor --rebuild`"
)


class _Unread(NamedTuple):
    """The keys of a fetch that one shard has yet to answer."""

    #: The position of the fetch among those that are read together.
    place: int
    shard: int
    numbers: list[int]
    #: How many of them the next call sends.
    at_once: int


class _ShardRead(NamedTuple):
    """What one call has answered of a fetch."""

    state: SourceState
    #: The places of its keys in the fetch.
    numbers: list[int]
    #: For each key: None, its head, or a list of its head and the ID and bytes of some chunks.
    found: list[Any]


@lru_cache(maxsize=256)
def _request_arguments(listed: FetchList, prefix: str) -> tuple[bytes, list[bytes], list[bytes]]:
    """The fetches and markers for READ_REQUEST, and the name under which the chunks of each fetch are cached."""
    packed, names = b"", []
    for (source, key), _, (since,), (until,), with_previous, rows_since, _, _, last_rows in listed.fetches:
        times = rows_since is not None, since, until, rows_since or 0
        packed += REQUEST_FETCH.pack(
            listed.sources.index(source) + 1, with_previous, last_rows, *times, name_hash(*key)
        )
        names.append(name_hash(source, *key))
    return packed, [Keyspace(prefix, name_hash(source), 1).markers[0] for source in listed.sources], names


def _request_states(
    listed: FetchList, epoch: bytes, log_id: bytes | None, fields: Sequence[Sequence[bytes | None]]
) -> tuple[RequestRead, dict[str, SourceState]] | None:
    """Given the marker of each source. None unless all are served."""
    states = {}
    for source, marker in zip(listed.sources, (read_marker(own, epoch) for own in fields), strict=True):
        if marker.state is None or marker.is_foreign(log_id) or not are_consistent([marker]):
            return None
        states[source] = marker.state
    shared = request_read(listed, states)
    return shared and (shared, states)


def _cache_chunks(cache: TileCache, name: TileKey, head: bytes, chunks: dict[int, bytes]) -> None:
    """Keeps the last of them that the head still lists."""
    listed = set(entries(head)[:, ID].tolist())
    ids = [chunk_id for chunk_id in chunks if chunk_id in listed][-_MAX_CACHED_CHUNKS:]
    cache.put_chunks(name, {chunk_id: chunks[chunk_id] for chunk_id in ids})


class RedisSnapshot:
    """A Reader, which as a rule takes one round trip for each read.

    It keeps to the watermark at which it first read each source, and waits one time-out in all.
    """

    __slots__ = ("_pinned", "_seconds_left", "_store")

    def __init__(self, store: "RedisStore") -> None:
        self._store = store
        self._seconds_left = store.client.read_timeout
        self._pinned: dict[str, SourceState] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """It holds no connection between reads."""

    def read(self, fetches: Sequence[Fetch]) -> Sequence[History | Unavailable]:
        whole = None
        if type(fetches) is RequestFetches and not self._pinned and not self._store.client.address.is_cluster:
            with suppress(StorageError):
                whole = self._read_request(fetches)
        return whole or self._read_each(list(fetches))

    def _read_request(self, fetches: RequestFetches) -> Sequence[History | Unavailable] | None:
        """One call reads all heads. Chunks never change, so the server sends only those that are not cached."""
        store, listed, keys = self._store, fetches.listed, list(map(stored_key, fetches.keys))
        packed, markers, indexes = _request_arguments(listed, store.client.address.prefix)
        names = list(zip(indexes, keys, strict=True))
        cached = store.cache.get_chunks(names)
        budget = max(_READ_TRIP_BYTES // len(keys), _MIN_READ_CALL_BYTES)
        known = map(_IDS_OF, cached)
        last_version, served = listed.last_read
        known_version = last_version[1] if last_version[0] == store.log_id else b""
        arguments: Sequence[bytes | int] = fetches.at, budget, packed, known_version, *keys, *known, *markers
        (outcome,) = self._run([ScriptCall(0, READ_REQUEST, markers[0], arguments)])
        if isinstance(outcome, str):
            return [Unavailable(_UNREADABLE.format(outcome))] * len(keys)
        version, found, *fields = outcome.value
        if fields:
            served = _request_states(listed, outcome.epoch, store.log_id, fields)
            listed.last_read = (store.log_id, version), served
        if served is None or LOST in found:
            return None
        (facts, wanted), self._pinned = served
        cache, heads = store.cache_for(self._pinned), _heads(found)

        def read_key(number: int, ids: list[int]) -> list[bytes]:
            chunks, sent = cached[number].by_id, _sent_chunks(found[number])
            if missing := [chunk_id for chunk_id in ids if chunk_id not in chunks and chunk_id not in sent]:
                index = listed.fetches[number].lookup
                more = self._chunks(index, self._pinned[index.source].space, keys[number], missing)
                sent.update(zip(missing, more, strict=True))
            if sent:
                check_lengths(list(sent.values()))
                chunks = chunks | sent
                _cache_chunks(cache, names[number], heads[number], chunks)
            return [chunks[chunk_id] for chunk_id in ids]

        def read(numbers: list[int], ids: list[int]) -> list[bytes]:
            try:
                return [cached[number].by_id[chunk_id] for number, chunk_id in zip(numbers, ids, strict=True)]
            except KeyError:
                return _by_key(read_key, numbers, ids)

        return RequestHistories(facts, *find_chunks(heads, wanted, fetches.at, read, cache))

    def _read_each(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        keys = [list(map(stored_key, fetch.keys)) for fetch in fetches]
        answers, pinned_before = self._ask(fetches, keys), set(self._pinned)
        self._pin(fetches, answers)
        # A shard has answered as of its own watermark. If rows have changed since the lowest, it is asked again.
        for place, (fetch, parts) in enumerate(zip(fetches, answers, strict=True)):
            if fetch.lookup.source not in pinned_before and not isinstance(parts, Unavailable):
                watermark = self._pinned[fetch.lookup.source].applied.last_sequence
                if any(_has_changed_since(part.state, watermark) for part in parts):
                    answers[place] = self._ask([fetch], [keys[place]])[0]
        histories: list[History | Unavailable] = []
        for fetch, fetch_keys, parts in zip(fetches, keys, answers, strict=True):
            try:
                histories.append(parts if isinstance(parts, Unavailable) else self._history(fetch, fetch_keys, parts))
            except StorageError as error:
                histories.append(Unavailable(str(error)))
        return histories

    def _ask(self, fetches: Sequence[Fetch], keys: list[list[bytes]]) -> list[list[_ShardRead] | Unavailable]:
        answers: list[list[_ShardRead] | Unavailable] = [[] for _ in fetches]
        waiting = [
            _Unread(place, shard, numbers, _KEYS_IN_A_CALL)
            for place, fetch in enumerate(fetches)
            for shard, numbers in (self._store.keyspace(fetch.lookup.source).by_shard(keys[place]) or {0: []}).items()
        ]
        while waiting:
            budget = max(_READ_TRIP_BYTES // len(waiting), _MIN_READ_CALL_BYTES)
            calls = [self._call(fetches[unread.place], keys[unread.place], unread, budget) for unread in waiting]
            asked, waiting = waiting, []
            for (place, shard, numbers, _), outcome in zip(asked, self._run(calls), strict=True):
                parts = answers[place]
                if isinstance(parts, Unavailable):
                    continue
                part = self._part(fetches[place], shard, numbers, outcome)
                if isinstance(part, Unavailable):
                    answers[place] = part
                    continue
                parts.append(part)
                if (count := len(part.found)) < len(numbers):
                    # Few more keys than were answered are sent again, since the others would only make the trip long.
                    waiting.append(_Unread(place, shard, numbers[count:], min(2 * count, _KEYS_IN_A_CALL)))
        return answers

    def _call(self, fetch: Fetch, keys: list[bytes], unread: _Unread, budget: int) -> ScriptCall:
        numbers = unread.numbers[: unread.at_once]
        since = min(map(fetch.since.__getitem__, numbers), default=0)
        until = max(map(fetch.until.__getitem__, numbers), default=0)
        rows_since = b"" if fetch.rows_since is None else fetch.rows_since
        pinned = self._pinned.get(fetch.lookup.source)
        watermark = b"" if pinned is None else pinned.applied.last_sequence
        first = name_hash(*fetch.lookup.key), int(fetch.with_previous), since, until, rows_since, budget
        marker = self._store.keyspace(fetch.lookup.source).markers[unread.shard]
        asked = map(keys.__getitem__, numbers)
        return ScriptCall(unread.shard, READ, marker, (*first, watermark, fetch.last_rows, *asked))

    def _run(self, calls: Sequence[ScriptCall]) -> Sequence[Reply | str]:
        seconds = min(self._seconds_left, seconds_left())
        if seconds <= 0:
            return ["the request has no time left to wait for it: see online_timeout"] * len(calls)
        start = time.monotonic()
        outcomes = self._store.client.try_run(calls, seconds)
        self._seconds_left -= time.monotonic() - start
        return outcomes

    def _part(self, fetch: Fetch, shard: int, numbers: list[int], outcome: Reply | str) -> _ShardRead | Unavailable:
        index = fetch.lookup
        if isinstance(outcome, str):
            return Unavailable(_UNREADABLE.format(outcome))
        try:
            marker = read_marker(outcome.value[0], outcome.epoch)
        except StorageError as error:
            return Unavailable(str(error))
        if marker.is_foreign(self._store.log_id):
            return Unavailable(_UNREADABLE.format(_FOREIGN.format(index.source)))
        state, found = marker.state if marker.is_verified else None, outcome.value[1:]
        if refused := refusal(state, fetch):
            return refused
        assert state is not None
        # A marker that names no space has the script answer no key, and asking again would never end.
        if LOST in found or (numbers and not found):
            self._run(
                [ScriptCall(shard, INVALIDATE, self._store.keyspace(index.source).markers[shard], (state.space,))]
            )
            return Unavailable(f"the online store has lost keys of {index.source}, as by an eviction. {REMEDY}")
        return _ShardRead(state, numbers[: len(found)], found)

    def _pin(self, fetches: Sequence[Fetch], answers: Sequence[list[_ShardRead] | Unavailable]) -> None:
        """The shards were read at different instants, so only the lowest watermark among them holds for all."""
        lowest: dict[str, SourceState] = {}
        for fetch, parts in zip(fetches, answers, strict=True):
            for state, _, _ in () if isinstance(parts, Unavailable) else parts:
                if state.applied.last_sequence < lowest.setdefault(fetch.lookup.source, state).applied.last_sequence:
                    lowest[fetch.lookup.source] = state
        self._pinned = lowest | self._pinned

    def _history(self, fetch: Fetch, keys: list[bytes], parts: list[_ShardRead]) -> History | Unavailable:
        pinned = self._pinned[fetch.lookup.source]
        watermark = pinned.applied.last_sequence
        records: list[Any] = [None] * len(keys)
        spaces = [""] * len(keys)
        for state, numbers, found in parts:
            is_behind = state.applied.last_sequence < watermark
            if state.space != pinned.space and (is_behind or _has_changed_since(state, watermark)):
                return Unavailable(f"the online store is switching to rebuilt rows of {fetch.lookup.source}")
            for number, record in zip(numbers, found, strict=True):
                records[number], spaces[number] = record, state.space

        def read(number: int, ids: list[int]) -> list[bytes]:
            """The script knows no watermark, so a table's last visible row may lie before the chunks that it sent."""
            chunks = _sent_chunks(records[number])
            if missing := [chunk_id for chunk_id in ids if chunk_id not in chunks]:
                more = self._chunks(fetch.lookup, spaces[number], keys[number], missing)
                chunks.update(zip(missing, more, strict=True))
            return [chunks[chunk_id] for chunk_id in ids]

        wanted, cache = wanted_of(fetch, watermark), self._store.cache
        chunks, spans, outlines = find_chunks(_heads(records), wanted, 0, partial(_by_key, read), cache)
        # Each shard's rows are as far purged as its own state says.
        whole_since = latest(*(state.whole_since for state, _, _ in parts))
        return History(chunks, spans, watermark, outlines, whole_since, *pinned.traits)

    def _chunks(self, index: Index, space: str, key: bytes, ids: list[int]) -> list[bytes]:
        """A chunk never changes, so whichever server has one of that ID has the right one."""
        keyspace = self._store.keyspace(index.source)
        shard = keyspace.shard_of(key)
        watermark = self._pinned[index.source].applied.last_sequence
        first: list[bytes | int] = [space.encode(), name_hash(*index.key), key, _READ_TRIP_BYTES, watermark]
        chunks: list[bytes] = []
        while len(chunks) < len(ids):
            arguments = [*first, *map(WORD.pack, ids[len(chunks) : len(chunks) + _KEYS_IN_A_CALL])]
            (outcome,) = self._run([ScriptCall(shard, READ_CHUNKS, keyspace.markers[shard], arguments)])
            if isinstance(outcome, str):
                raise StorageError(_UNREADABLE.format(outcome))
            if None in outcome.value:
                raise StorageError(f"rows were rebuilt or purged under the request, or else {lost_chunk(index)}")
            chunks += outcome.value
        return chunks


def _has_changed_since(state: SourceState, watermark: int) -> bool:
    return min(state.changed, state.applied.last_sequence) > watermark


def _sent_chunks(found: Any) -> dict[int, bytes]:
    """Those that came with a head. The script sends None for a chunk that it did not find."""
    places = range(1, len(found), 2) if type(found) is list else ()
    return {WORD.unpack(found[at])[0]: found[at + 1] for at in places if found[at + 1] is not None}


def _heads(found: list[Any]) -> list[bytes]:
    return [record[0] if type(record) is list else NO_HEAD if record is None else record for record in found]


def _by_key(read: Callable[[int, list[int]], list[bytes]], keys: list[int], ids: list[int]) -> list[bytes]:
    """Reads the chunks of one key at a time. `keys` are in order."""
    chunks: list[bytes] = []
    while (start := len(chunks)) < len(ids):
        chunks += read(keys[start], ids[start : bisect_right(keys, keys[start], start)])
    return chunks


class RedisStore:
    """An OnlineStore. Nothing connects before its first use."""

    def __init__(self, url: str, settings: Settings) -> None:
        self.client = RedisClient(read_address(url), settings.online_timeout, settings.online_write_timeout)
        self.cache = TileCache(settings.cache_megabytes << 20)
        #: The ID of the event log that it is to hold, once that is known.
        self.log_id: bytes | None = None
        self._lease = settings.lease_seconds
        self._sync_bytes = settings.sync_megabytes << 20
        self._keyspaces: dict[str, Keyspace] = {}
        #: Of each source, the space and the last removal that the cached tiles have come after.
        self._tiled: dict[str, tuple[str, int]] = {}

    def __repr__(self) -> str:
        return f"RedisStore({self.client.address.name!r})"

    def keyspace(self, source: str) -> Keyspace:
        if source not in self._keyspaces:
            self._keyspaces[source] = self._keyspace(name_hash(source))
        return self._keyspaces[source]

    def snapshot(self) -> AbstractContextManager[Reader]:
        return RedisSnapshot(self)

    def cache_for(self, states: Mapping[str, SourceState]) -> TileCache:
        """The cache for rows of these states. After an erasure it is a new one, so that no trace stays in memory."""
        cache = self.cache
        for source, state in states.items():
            if self._tiled.setdefault(source, now := (state.space, state.removed)) != now:
                self._tiled[source] = now
                self.cache = cache = TileCache(cache.max_bytes)
        return cache

    def state(self, source: str) -> SourceState | None:
        """None also while its shards disagree, or a server that holds some has restarted."""
        return self._state(source, fail_fast=False)

    def writing(self, source: str) -> AbstractContextManager[SourceWriter]:
        return self._writing(self.keyspace(source))

    def catch_up(self, log: EventLog, sources: Iterable[Source], listing: Listing | None = None) -> None:
        self._read_log_id(log)
        for source in sources:
            self._catch_up(log, source, listing, fail_fast=False)

    def try_catch_up(self, log: EventLog, source: Source) -> None:
        """For an engine, which has to start even if the server is down. It waits for no other writer."""
        self._read_log_id(log)
        self._catch_up(log, source, None, fail_fast=True)

    def rebuild(self, log: EventLog, sources: Iterable[Source]) -> None:
        """It also replaces the rows of another event log."""
        self._read_log_id(log)
        for source in sources:
            with self._writing(self.keyspace(source.name), repairs=True) as writer:
                rebuild(writer, log, source)
                trim_source(writer, log, source)

    def drop(self, source: str) -> None:
        with self._writing(self.keyspace(source)) as writer:
            writer.drop()

    def flush(self, idle_seconds: float = 0) -> None:
        """The server's own settings decide what it keeps."""

    def is_small(self) -> bool:
        self._survey(self._keyspace(ANY_NAME), fail_fast=False)
        return bool(sum(self.client.command(node, "DBSIZE") for node in self.client.primaries()) <= _SMALL_STORE_KEYS)

    def scrub(self) -> None:
        """The server's own snapshots and append-only file are beyond its reach."""
        everything = self._keyspace(ANY_NAME)
        # This follows a cluster's redirections, so that the scan asks every primary.
        self._survey(everything, fail_fast=False)
        for name in {key[-len(ANY_NAME) :] for keys in self.client.scan(everything.any_marker) for key in keys}:
            keyspace = self._keyspace(name)
            if not any(marker.is_foreign(self.log_id) for marker in self._survey(keyspace, fail_fast=False)):
                with self._writing(keyspace) as writer:
                    writer.scrub()

    def _keyspace(self, name: bytes) -> Keyspace:
        address = self.client.address
        return Keyspace(address.prefix, name, CLUSTER_SHARDS if address.is_cluster else 1)

    def _read_log_id(self, log: EventLog) -> None:
        if self.log_id is None:
            with log.manifest.transaction() as manifest:
                self.log_id = manifest.head.id.encode()

    def _survey(self, keyspace: Keyspace, *, fail_fast: bool) -> list[Marker]:
        client = self.client
        calls = [ScriptCall(shard, SURVEY, marker) for shard, marker in enumerate(keyspace.markers)]
        replies = client.require_all(client.try_run(calls, client.read_timeout)) if fail_fast else client.run(calls)
        return [read_marker(*reply) for reply in replies]

    def _state(self, source: str, *, fail_fast: bool) -> SourceState | None:
        markers = self._survey(self.keyspace(source), fail_fast=fail_fast)
        if any(marker.is_foreign(self.log_id) for marker in markers):
            raise self.client.error(_FOREIGN.format(source))
        state = markers[0].state if are_consistent(markers) else None
        if state is not None:
            self.cache_for({source: state})
        return state

    def _catch_up(self, log: EventLog, source: Source, listing: Listing | None, *, fail_fast: bool) -> None:
        """With `fail_fast`, it waits for the server only as a request would, and not for another writer."""

        def attempt() -> None:
            state = self._state(source.name, fail_fast=fail_fast)
            if not is_synced(state, listing.contents if listing else log.contents(source.name), source):
                writing = self._writing(self.keyspace(source.name), repairs=True, wait=not fail_fast)
                with suppress(BusyError), writing as writer:
                    catch_up_source(writer, log, source, listing)
                    writer.finish()
                    trim_source(writer, log, source)

        for _ in range(_RESTARTS):
            with suppress(FencedError):
                return attempt()
        return attempt()

    @contextmanager
    def _writing(self, keyspace: Keyspace, *, repairs: bool = False, wait: bool = True) -> Iterator[RedisWriter]:
        token = secrets.token_hex(16)
        with locked(self.client, keyspace, token, self._lease, wait=wait):
            linger = min(self.client.read_timeout, _LINGER_SECONDS)
            yield RedisWriter(
                FencingToken(self.client, keyspace, token), self.log_id, linger, self._sync_bytes, repairs=repairs
            )
