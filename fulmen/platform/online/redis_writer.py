"""Writes a source to Redis, and reads from its shards' markers what they hold.

Writers of a source take turns by a lock, which only saves work. What keeps a stalled writer from doing harm is its
fencing token, which every script that writes checks first.
"""

import random
import secrets
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fulmen.errors import StorageError
from fulmen.planner.layout import check_lengths
from fulmen.planner.reader import Index
from fulmen.platform.online.index import READABLE_FORMATS, WORD
from fulmen.platform.online.redis_client import RedisClient, Reply, ScriptCall
from fulmen.platform.online.redis_layout import (
    CLAIM,
    CONFIRM,
    DELETE,
    FENCED,
    FORGET_STATE,
    FORMAT,
    GET,
    LIST_KEYS,
    LOCK,
    PUT_STATE,
    WRITE,
    Argument,
    Keyspace,
    Script,
    name_hash,
    place_of,
)
from fulmen.platform.online.store import (
    Changes,
    SourceState,
    read_state,
)
from fulmen.platform.runtime.threads import Periodic

#: How long a request that has seen a chunk's ID can still read the chunk, once it is replaced.
RETIRED_MILLISECONDS = 30_000

_RENEWALS_IN_A_LEASE = 4
_MAX_LOCK_POLL_SECONDS = 0.1

# Requests wait while a writer's script runs, so each call is kept to about a millisecond.
_WRITE_CALL_BYTES = 256 << 10
_MIN_ITEM_BYTES = 1 << 10
_WRITE_TRIP_BYTES = 8 << 20
_HEADS_AT_ONCE = 4096
_CHUNKS_AT_ONCE = 512
_KEYS_IN_A_SCAN = 1024

_HEAD = b"head"


class Marker(NamedTuple):
    """What a shard says of itself."""

    state: SourceState | None
    #: Whether the state was put in the epoch of the server that answered.
    is_verified: bool
    #: Counts the states that were put, so that the oldest copy can be told.
    serial: int
    #: The ID of the event log that the rows came from.
    log: bytes | None

    def is_foreign(self, log: bytes | None) -> bool:
        return log is not None and self.log not in (None, log)


def read_marker(fields: Sequence[bytes | None], epoch: bytes) -> Marker:
    stamp, record, verified, serial, log = fields
    if stamp not in (None, *READABLE_FORMATS):
        raise StorageError(
            f"The online store has format {(stamp or b'').decode(errors='replace')}, and this Fulmen reads "
            f"{FORMAT.decode()}. Upgrade Fulmen, or give online_url another prefix to have it built again."
        )
    state = None if record is None else read_state(record)
    is_verified = verified is not None and verified.partition(b" ")[0] == epoch
    return Marker(state, is_verified, int(serial or 0), log)


def are_consistent(markers: Sequence[Marker]) -> bool:
    """Whether all shards are served, and from one state."""
    return all(marker.is_verified and marker == markers[0] for marker in markers)


def oldest_state(markers: Sequence[Marker]) -> SourceState | None:
    """The state from which replaying the log repairs every shard. None if only a rebuild will."""
    by_age = sorted(markers, key=lambda marker: marker.serial)
    states = [marker.state for marker in by_age if marker.state]
    if len(states) < len(markers) or len({(state.space, state.schemas) for state in states}) > 1:
        return None
    begun = max((state.begun for state in states), key=lambda batch: batch.last_sequence)
    return replace(states[0], begun=begun, changed=max(state.changed for state in states))


class BusyError(StorageError):
    """Another writer is at work, and this one was not to wait."""


@contextmanager
def locked(client: RedisClient, keys: Keyspace, token: str, lease: float, *, wait: bool) -> Iterator[None]:
    """A holder that dies, or stalls, loses the lock within `lease` seconds.

    This is not redis-py's Lock, whose SET a full server refuses. Dropping a source to make room needs the lock too.
    """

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

    def __init__(self, fence: FencingToken, space: str, index: Index, journal_until: int) -> None:
        self._fence, self._journal_until = fence, journal_until
        self._place = space.encode(), name_hash(*index.key)
        # Among 2**62, the ranges that writers draw do not meet, and no counter can be lost with a server.
        self._next_id = 1 + secrets.randbits(62)

    def keys(self) -> Iterator[list[bytes]]:
        # A scan may repeat keys. Those that were seen go to a temporary database, which spills to disk as it grows.
        try:
            with closing(sqlite3.connect("")) as seen:
                seen.execute("CREATE TABLE keys (key BLOB PRIMARY KEY) WITHOUT ROWID")
                for keys in map(sorted, self._scan()):
                    insert = "INSERT OR IGNORE INTO keys VALUES (?)"
                    if new_keys := [key for key in keys if seen.execute(insert, (key,)).rowcount]:
                        yield new_keys
        except sqlite3.Error as error:
            raise StorageError(f"Cannot list the online store's keys in a temporary file: {error}") from error

    def heads(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return self._get([(key, _HEAD) for key in keys], _HEADS_AT_ONCE)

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

        self._fence.run_for_each(WRITE, (*self._place, RETIRED_MILLISECONDS, self._journal_until), items())

    def _scan(self) -> Iterator[list[bytes]]:
        cursors = dict.fromkeys(range(len(self._fence.keys.markers)), b"0")
        while cursors:
            count = _KEYS_IN_A_SCAN // len(cursors)
            calls = [(shard, (*self._place, cursor, count)) for shard, cursor in cursors.items()]
            found = [reply.value for reply in self._fence.run(LIST_KEYS, calls)]
            cursors = {shard: cursor for shard, (cursor, _) in zip(cursors, found, strict=True) if cursor != b"0"}
            yield [key for _, keys in found for key in keys]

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
        elif self._is_repairing and state.schemas != self._state.schemas:
            # The shards that are still served would get chunks of a schema that their readers do not know.
            self._fence.run_everywhere(FORGET_STATE)
            raise FencedError("The source has gained a column while its shards disagree, and has to be rebuilt.")
        self._state = state
        if not self._is_repairing:
            self._publish(state)

    def finish(self) -> None:
        """Ends a repair, once the source is synced with the log."""
        if self._is_repairing and self._state is not None:
            self._is_repairing = False
            self._publish(self._state)

    def drop(self) -> None:
        self._fence.run_everywhere(FORGET_STATE)
        self.keep_only(None)

    def records(self, space: str, index: Index) -> RedisRecords:
        state = self._state
        journal_until = state.changed if state and state.is_changing and state.serves(space, index) else 0
        return RedisRecords(self._fence, space, index, journal_until)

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
        arguments = state.to_bytes(), state.space, self._serial, self._log or b"", RETIRED_MILLISECONDS
        self._fence.run_everywhere(PUT_STATE, *arguments)
