"""The online store in Redis or Valkey. Importing it needs the extra "redis".

Each shard has its own copy of the source's state, which it loses or keeps together with its rows. A writer puts a
batch's rows into all shards before it puts the new state into any. So a watermark that one shard shows holds for all,
and a request goes by the lowest that it meets.

The server's epoch is stored with the state. After a restart or a failover the shard may be an older copy, so it is not
served until a writer has synced it again.

Writers of a source take turns by a lock, which only saves work. What keeps a stalled writer from doing harm is its
fencing token, which every script that writes checks first.
"""

import random
import secrets
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from fulmen.errors import StorageError
from fulmen.planner.layout import check_lengths, locate
from fulmen.planner.reader import Fetch, History, Index, Reader, TileCache, Unavailable
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.online.index import ONLY_TAIL_AT, TAIL_ID, WORD, check_head, choose, outline, stored_key, tail
from fulmen.platform.online.redis_client import RedisClient, Reply, ScriptCall, read_address
from fulmen.platform.online.redis_layout import (
    ANY_NAME,
    BYTES_OF_A_KEY,
    CLAIM,
    CLUSTER_SHARDS,
    CONFIRM,
    DELETE,
    FENCED,
    FORMAT,
    GET,
    INVALIDATE,
    LOCK,
    LOST,
    PUT_STATE,
    READ,
    READ_CHUNKS,
    SURVEY,
    WRITE,
    Argument,
    Keyspace,
    Script,
    name_hash,
    place_of,
)
from fulmen.platform.online.store import (
    REMEDY,
    Changes,
    SourceState,
    SourceWriter,
    lost_chunk,
    read_state,
    refusal,
    seconds_left,
)
from fulmen.platform.online.sync import catch_up_source, is_synced, rebuild
from fulmen.platform.runtime.threads import Periodic
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source

#: How long a request that has seen a chunk's ID can still read the chunk, once it is replaced.
RETIRED_MILLISECONDS = 30_000
#: The longest that deleting waits for requests under way.
_LINGER_SECONDS = 0.5

_RENEWALS_IN_A_LEASE = 4
_MAX_LOCK_POLL_SECONDS = 0.1
#: How often a sync starts again after it was fenced.
_RESTARTS = 2

# Requests wait while a writer's script runs, so each call is kept to about a millisecond.
_WRITE_CALL_BYTES = 256 << 10
_MIN_ITEM_BYTES = 1 << 10
_WRITE_TRIP_BYTES = 8 << 20
_HEADS_AT_ONCE = 4096
_CHUNKS_AT_ONCE = 512

# Redis serves one client at a time, so a heavy request takes many short round trips and others get their turns between.
_READ_TRIP_BYTES = 2 << 20
_MIN_READ_CALL_BYTES = 256 << 10
_KEYS_IN_A_CALL = _READ_TRIP_BYTES // BYTES_OF_A_KEY

_HEAD = b"head"
_UNREADABLE = "the online store cannot be read: {}"
_FOREIGN = (
    "it holds {} from another event log. Give each project's online_url its own ?prefix=NAME, "
    "or replace those rows with `fulmen doctor --rebuild`"
)


class Marker(NamedTuple):
    """What a shard says of itself."""

    state: SourceState | None
    #: Whether the state was put in the epoch of the server that answered.
    is_verified: bool
    #: Counts the states that were put, so that the oldest copy can be told.
    serial: int
    #: The ID of the event log that the rows came from.
    log: bytes | None
    #: False if the state was put by a release that did not list its keys. Only a rebuild lists them all.
    lists_keys: bool

    def is_foreign(self, log: bytes | None) -> bool:
        return log is not None and self.log not in (None, log)


def read_marker(fields: Sequence[bytes | None], epoch: bytes) -> Marker:
    stamp, record, verified, serial, log, listed = fields
    if stamp not in (None, FORMAT):
        raise StorageError(
            f"The online store has format {(stamp or b'').decode(errors='replace')}, and this Fulmen reads "
            f"{FORMAT.decode()}. Upgrade Fulmen, or give online_url another prefix to have it built again."
        )
    state = None if record is None else read_state(record)
    lists_keys = listed is not None and listed.partition(b" ")[2] == serial
    is_verified = verified is not None and verified.partition(b" ")[0] == epoch
    return Marker(state, is_verified, int(serial or 0), log, lists_keys)


def are_consistent(markers: Sequence[Marker]) -> bool:
    """Whether all shards are served, and from one state."""
    return all(marker.is_verified and marker.lists_keys and marker == markers[0] for marker in markers)


def oldest_state(markers: Sequence[Marker]) -> SourceState | None:
    """The state from which replaying the log repairs every shard. None if only a rebuild will."""
    by_age = sorted(markers, key=lambda marker: marker.serial)
    states = [marker.state for marker in by_age if marker.state and marker.lists_keys]
    if len(states) < len(markers) or any(state.space != states[0].space for state in states):
        return None
    return replace(states[0], begun=max((state.begun for state in states), key=lambda batch: batch.last_sequence))


class BusyError(StorageError):
    """Another writer is at work, and this one was not to wait."""


@contextmanager
def locked(client: RedisClient, keys: Keyspace, token: str, lease: float, *, wait: bool) -> Iterator[None]:
    """A holder that dies, or stalls, loses the lock within `lease` seconds."""

    def hold(seconds: float) -> bool:
        return bool(client.run([ScriptCall(0, LOCK, keys.markers[0], (token, round(seconds * 1000)))])[0].value)

    started = time.monotonic()
    while not hold(lease):
        if not wait:
            raise BusyError("Another process is writing to the online store.")
        time.sleep(min(0.002 + (time.monotonic() - started) / 10, _MAX_LOCK_POLL_SECONDS) * random.uniform(0.5, 1))
    try:
        with Periodic(partial(hold, lease), lease / _RENEWALS_IN_A_LEASE):
            yield
    finally:
        with suppress(StorageError):
            hold(0)


class FencedError(StorageError):
    """The writer stalled and lost its turn, or the server lost the writer's claim. Starting again is safe."""


class FencingToken:
    """A writer's claim on all shards of a source. Once another has claimed a shard, this one cannot change it."""

    def __init__(self, client: RedisClient, keys: Keyspace, token: str) -> None:
        self.keys, self._client, self._token = keys, client, token
        #: As they stood when they were claimed.
        self.markers = [read_marker(*reply) for reply in self.run_everywhere(CLAIM)]
        # The claim comes first, since it invalidates the shards that have lost keys before a restart can hide that.
        self._refuse_eviction()

    def run(self, script: Script, calls: Iterable[tuple[int, Sequence[Argument]]]) -> list[Reply]:
        """Each call is a shard and arguments."""
        markers = self.keys.markers
        try:
            return self._client.run(
                [ScriptCall(shard, script, markers[shard], (self._token, *arguments)) for shard, arguments in calls]
            )
        except StorageError as error:
            if FENCED not in str(error):
                raise
            cause = "another writer took over, or a server lost data, during a write"
            raise FencedError(str(self._client.error(cause))) from None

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
            size = max(size, _MIN_ITEM_BYTES)
            call, filled = filling.get(shard, ([], _WRITE_CALL_BYTES))
            if filled >= _WRITE_CALL_BYTES:
                call, filled = list(first), 0
                calls.append((shard, call))
            call += arguments
            filling[shard] = call, filled + size
            total += size
            if total >= _WRITE_TRIP_BYTES:
                self.run(script, calls)
                calls, filling, total = [], {}, 0
        if calls:
            self.run(script, calls)

    def scan(self, start: bytes) -> Iterator[list[tuple[int, bytes]]]:
        """The shard of each key that goes on with `start` after its marker, and all that follows the marker."""
        for names in self._client.scan(self.keys.any_marker + start + b"*"):
            yield list(filter(None, map(self.keys.split, names)))
        self.run_everywhere(CONFIRM)

    def _refuse_eviction(self) -> None:
        for node in self._client.primaries():
            policy = self._client.command(node, "INFO", "memory").get("maxmemory_policy", "noeviction")
            if policy != "noeviction":
                raise self._client.error(
                    f"its maxmemory-policy is {policy}, under which it would drop rows once it is full. "
                    "Set it to noeviction"
                )


class RedisRecords:
    """An IndexRecords."""

    def __init__(self, fence: FencingToken, space: str, index: Index) -> None:
        self._fence = fence
        self._place = space.encode(), name_hash(*index.key)
        # Among 2**62, the ranges that writers draw do not meet, and no counter can be lost with a server.
        self._next_id = 1 + secrets.randbits(62)

    def keys(self) -> Iterator[list[bytes]]:
        start = b":%s:%s:" % self._place
        # A scan may repeat keys. Those that were seen go to a temporary database, which spills to disk as it grows.
        try:
            with closing(sqlite3.connect("")) as seen:
                seen.execute("CREATE TABLE keys (key BLOB PRIMARY KEY) WITHOUT ROWID")
                for found in self._fence.scan(start):
                    keys = sorted(suffix[len(start) :] for _, suffix in found)
                    insert = "INSERT OR IGNORE INTO keys VALUES (?)"
                    if new_keys := [key for key in keys if seen.execute(insert, (key,)).rowcount]:
                        yield new_keys
        except sqlite3.Error as error:
            raise StorageError(f"Cannot list the online store's keys in a temporary file: {error}") from error

    def heads(self, keys: Sequence[bytes]) -> list[bytes | None]:
        heads = self._get([(key, _HEAD) for key in keys], _HEADS_AT_ONCE)
        for head in heads:
            if head is not None:
                check_head(head)
        return heads

    def chunks(self, wanted: Sequence[tuple[bytes, int]]) -> list[bytes | None]:
        chunks = self._get([(key, WORD.pack(chunk_id)) for key, chunk_id in wanted], _CHUNKS_AT_ONCE)
        check_lengths([chunk for chunk in chunks if chunk is not None])
        return chunks

    def new_ids(self, count: int) -> int:
        self._next_id += count
        return self._next_id - count

    def write(self, changes: Changes) -> None:
        removed: dict[bytes, list[bytes]] = defaultdict(list)
        added: dict[bytes, list[bytes]] = defaultdict(list)
        for key, chunk_id in changes.removed:
            removed[key].append(WORD.pack(chunk_id))
        for key, chunk_id, chunk in changes.added:
            added[key] += WORD.pack(chunk_id), chunk

        def items() -> Iterator[tuple[int, Sequence[Argument], int]]:
            for key, head in changes.heads:
                old, new = removed.get(key, ()), added.get(key, ())
                arguments: list[Argument] = [key, head or b"", len(old), len(new) // 2, *old, *new]
                yield self._fence.keys.shard_of(key), arguments, len(head or b"") + sum(map(len, new))

        self._fence.run_for_each(WRITE, (*self._place, RETIRED_MILLISECONDS), items())

    def _get(self, fields: Sequence[tuple[bytes, bytes]], at_once: int) -> list[bytes | None]:
        values: list[bytes | None] = [None] * len(fields)
        for start in range(0, len(fields), at_once):
            batch = fields[start : start + at_once]
            shards = self._fence.keys.by_shard([key for key, _ in batch])
            calls = [
                (shard, (*self._place, *(part for number in numbers for part in batch[number])))
                for shard, numbers in shards.items()
            ]
            for numbers, reply in zip(shards.values(), self._fence.run(GET, calls), strict=True):
                for number, value in zip(numbers, reply.value, strict=True):
                    values[start + number] = value
        return values


class RedisWriter:
    """A SourceWriter. Shards that disagree, or are not verified, have no state unless this writer is to repair them.

    A repair starts from the oldest copy of the state, and publishes no state before `finish`. Otherwise the shards that
    are ahead would fall back to it, and those that are behind would be served.
    """

    def __init__(
        self, fence: FencingToken, log: bytes | None, linger: float, sync_bytes: int, *, repairs: bool
    ) -> None:
        self.sync_bytes = sync_bytes
        self._fence, self._log, self._linger = fence, log, linger
        is_consistent = are_consistent(fence.markers)
        self._state = oldest_state(fence.markers) if is_consistent or repairs else None
        self._is_repairing = self._state is not None and not is_consistent
        self._serial = max(marker.serial for marker in fence.markers)

    def state(self) -> SourceState | None:
        return self._state

    def put_state(self, state: SourceState) -> None:
        if self._state is None or state.space != self._state.space:
            self._is_repairing = False
        self._state = state
        if not self._is_repairing:
            self._publish(state)

    def finish(self) -> None:
        """Ends a repair, once the source is synced with the log."""
        if self._is_repairing and self._state is not None:
            self._publish(self._state)

    def records(self, space: str, index: Index) -> RedisRecords:
        return RedisRecords(self._fence, space, index)

    def flush(self) -> None:
        """Every write has been sent and answered."""

    def keep_only(self, space: str | None) -> None:
        self._delete_all_but(space, retired_too=False)

    def scrub(self) -> None:
        """Deletes all that is not served: replaced chunks, and what a writer that was killed left behind."""
        self._delete_all_but(None if self._state is None else self._state.space, retired_too=True)

    def _delete_all_but(self, space: str | None, *, retired_too: bool) -> None:
        live = (space or "").encode()
        kept = {None, (live, False)} if retired_too else {None, (live, False), (live, True)}
        linger = self._linger
        for found in self._fence.scan(b":"):
            if unused := [(shard, (suffix,), 0) for shard, suffix in found if place_of(suffix) not in kept]:
                # A request under way may still want chunks that were served until now.
                time.sleep(linger)
                linger = 0
                self._fence.run_for_each(DELETE, (), unused)

    def _publish(self, state: SourceState) -> None:
        self._serial += 1
        self._fence.run_everywhere(PUT_STATE, state.to_bytes(), state.space, self._serial, self._log or b"")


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
    #: For each key: None, a head that holds all its rows, or a list of its head and the ID and bytes of some chunks.
    found: list[Any]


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

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        keys = [list(map(stored_key, fetch.keys)) for fetch in fetches]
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
                part = self._part(fetches[place].lookup, shard, numbers, outcome)
                if isinstance(part, Unavailable):
                    answers[place] = part
                    continue
                parts.append(part)
                if (count := len(part.found)) < len(numbers):
                    # Few more keys than were answered are sent again, since the others would only make the trip long.
                    waiting.append(_Unread(place, shard, numbers[count:], min(2 * count, _KEYS_IN_A_CALL)))
        self._pin(fetches, answers)
        histories: list[History | Unavailable] = []
        for fetch, fetch_keys, parts in zip(fetches, keys, answers, strict=True):
            try:
                histories.append(parts if isinstance(parts, Unavailable) else self._history(fetch, fetch_keys, parts))
            except StorageError as error:
                histories.append(Unavailable(str(error)))
        return histories

    def _call(self, fetch: Fetch, keys: list[bytes], unread: _Unread, budget: int) -> ScriptCall:
        numbers = unread.numbers[: unread.at_once]
        since = min(map(fetch.since.__getitem__, numbers), default=0)
        until = max(map(fetch.until.__getitem__, numbers), default=0)
        rows_since = b"" if fetch.rows_since is None else fetch.rows_since
        first = name_hash(*fetch.lookup.key), int(fetch.with_previous), since, until, rows_since, budget
        marker = self._store.keyspace(fetch.lookup.source).markers[unread.shard]
        return ScriptCall(unread.shard, READ, marker, (*first, *map(keys.__getitem__, numbers)))

    def _run(self, calls: Sequence[ScriptCall]) -> Sequence[Reply | str]:
        seconds = min(self._seconds_left, seconds_left())
        if seconds <= 0:
            return ["the request has no time left to wait for it: see online_timeout"] * len(calls)
        start = time.monotonic()
        outcomes = self._store.client.try_run(calls, seconds)
        self._seconds_left -= time.monotonic() - start
        return outcomes

    def _part(self, index: Index, shard: int, numbers: list[int], outcome: Reply | str) -> _ShardRead | Unavailable:
        if isinstance(outcome, str):
            return Unavailable(_UNREADABLE.format(outcome))
        try:
            marker = read_marker(outcome.value[0], outcome.epoch)
        except StorageError as error:
            return Unavailable(str(error))
        if marker.is_foreign(self._store.log_id):
            return Unavailable(_UNREADABLE.format(_FOREIGN.format(index.source)))
        state, found = marker.state if marker.is_verified else None, outcome.value[1:]
        if refused := refusal(state, index):
            return refused
        assert state is not None
        # A marker that names no space has the script answer no key, and asking again would never end.
        if LOST in found or (numbers and not found):
            self._run(
                [ScriptCall(shard, INVALIDATE, self._store.keyspace(index.source).markers[shard], (state.space,))]
            )
            return Unavailable(f"the online store has lost keys of {index.source}, as by an eviction. {REMEDY}")
        if not marker.lists_keys and None in found:
            return Unavailable(f"the online store does not list the keys of {index.source} yet. {REMEDY}")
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
        pieces: list[bytes | memoryview] = []
        spans = [(0, 0)] * len(keys)
        outlines = {}
        for state, numbers, found in parts:
            if state.space != pinned.space and state.applied.last_sequence < watermark:
                return Unavailable(f"the online store is switching to rebuilt rows of {fetch.lookup.source}")
            for number, record in zip(numbers, found, strict=True):
                if record is None:
                    continue
                start = len(pieces)
                if isinstance(record, bytes):
                    pieces.append(record[ONLY_TAIL_AT:])
                    spans[number] = start, start + 1
                    continue
                head = record[0]
                read = partial(self._chunks, fetch.lookup, state.space, keys[number])
                ids, outlined = choose(head, fetch, number, watermark)
                pieces += _chosen(record, ids, read)
                spans[number] = start, len(pieces)
                if outlined is not None:
                    outlines[number] = outline(head, outlined, watermark, read, self._store.cache)
        # Each shard's rows are as far purged as its own state says.
        purges = [state.purged_before for state, _, _ in parts if state.purged_before is not None]
        bounds = np.array(spans, np.int64).reshape(-1, 2)
        return History(locate(pieces), bounds, watermark, outlines, max(purges, default=None), pinned.newest)

    def _chunks(self, index: Index, space: str, key: bytes, ids: list[int]) -> list[bytes]:
        """A chunk never changes, so whichever server has one of that ID has the right one."""
        keyspace = self._store.keyspace(index.source)
        shard = keyspace.shard_of(key)
        first: list[bytes | int] = [space.encode(), name_hash(*index.key), key, _READ_TRIP_BYTES]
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


def _chosen(found: list[Any], ids: list[int], read: Callable[[list[int]], list[bytes]]) -> list[bytes | memoryview]:
    """The script knows no watermark, so a table's last visible row may lie further back than the chunks it sent."""
    chunks: dict[int, Any] = {TAIL_ID: tail(found[0])}
    for at in range(1, len(found), 2):
        chunks[WORD.unpack(found[at])[0]] = found[at + 1]
    if missing := [chunk_id for chunk_id in ids if chunks.get(chunk_id) is None]:
        chunks.update(zip(missing, read(missing), strict=True))
    return [chunks[chunk_id] for chunk_id in ids]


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
        self._spaces: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"RedisStore({self.client.address.name!r})"

    def keyspace(self, source: str) -> Keyspace:
        if source not in self._keyspaces:
            self._keyspaces[source] = self._keyspace(name_hash(source))
        return self._keyspaces[source]

    def snapshot(self) -> AbstractContextManager[Reader]:
        return RedisSnapshot(self)

    def state(self, source: str) -> SourceState | None:
        """None also while its shards disagree, or a server that holds some has restarted."""
        return self._state(source, fail_fast=False)

    def writing(self, source: str) -> AbstractContextManager[SourceWriter]:
        return self._writing(self.keyspace(source))

    def catch_up(self, log: EventLog, sources: Iterable[Source]) -> None:
        self._read_log_id(log)
        for source in sources:
            self._catch_up(log, source, fail_fast=False)

    def try_catch_up(self, log: EventLog, source: Source) -> None:
        """For an engine, which has to start even if the server is down. It waits for no other writer."""
        self._read_log_id(log)
        self._catch_up(log, source, fail_fast=True)

    def rebuild(self, log: EventLog, sources: Iterable[Source]) -> None:
        """It also replaces the rows of another event log."""
        self._read_log_id(log)
        for source in sources:
            with self._writing(self.keyspace(source.name), repairs=True) as writer:
                rebuild(writer, log, source)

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
        if state is not None and self._spaces.setdefault(source, state.space) != state.space:
            # The source was rebuilt, perhaps by an erase, so no tile of its old rows may stay in memory.
            self._spaces[source], self.cache = state.space, TileCache(self.cache.max_bytes)
        return state

    def _catch_up(self, log: EventLog, source: Source, *, fail_fast: bool) -> None:
        """With `fail_fast`, it waits for the server only as a request would, and not for another writer."""

        def attempt() -> None:
            if not is_synced(self._state(source.name, fail_fast=fail_fast), log.contents(source.name), source):
                writing = self._writing(self.keyspace(source.name), repairs=True, wait=not fail_fast)
                with suppress(BusyError), writing as writer:
                    catch_up_source(writer, log, source)
                    writer.finish()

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
