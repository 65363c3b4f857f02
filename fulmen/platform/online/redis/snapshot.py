"""The read path: one request's view of the store, as a rule in one round trip for each depth of lookups."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from fulmen.errors import StorageError
from fulmen.planner.cache import SummaryCache
from fulmen.planner.chunks.memory import locate
from fulmen.planner.reader import Fetch, History, Index, Unavailable
from fulmen.platform.deadline import seconds_left
from fulmen.platform.online import heads
from fulmen.platform.online.layout import stored_key
from fulmen.platform.online.redis.client import Call, Client, Reply
from fulmen.platform.online.redis.keyspace import Keyspace, name_hash
from fulmen.platform.online.redis.markers import FOREIGN, read_marker
from fulmen.platform.online.redis.scripts import BYTES_OF_A_KEY, LOST, READ, READ_CHUNKS, WRITE_OFF
from fulmen.platform.online.state import REMEDY, State, lost_chunk, refusal

_CANNOT = "the online store cannot be read: {}"

# Redis serves one client at a time, so a heavy request takes many short round trips and others get their turns between.
_BYTES_IN_A_TRIP = 2 << 20
_MIN_BYTES_IN_A_CALL = 256 << 10
_KEYS_IN_A_CALL = _BYTES_IN_A_TRIP // BYTES_OF_A_KEY


class Store(Protocol):
    client: Client
    cache: SummaryCache
    #: The ID of the event log that it is to hold, once that is known.
    log_id: bytes | None

    def keyspace(self, source: str) -> Keyspace: ...


class _Unread(NamedTuple):
    """The keys of a fetch that one shard has yet to answer."""

    #: Of the fetch, among those that are read together.
    place: int
    shard: int
    numbers: list[int]
    #: How many of them the next call sends.
    at_once: int


class _Part(NamedTuple):
    """What one call has answered of a fetch."""

    state: State
    #: The places of its keys in the fetch.
    numbers: list[int]
    #: For each key: None, a head that holds all its rows, or a list of its head and the ID and bytes of some chunks.
    found: list[Any]


class Snapshot:
    """A Reader. It keeps to the watermark at which it first read each source, and waits one time-out in all."""

    __slots__ = ("_patience", "_pinned", "_store")

    def __init__(self, store: Store) -> None:
        self._store = store
        self._patience = store.client.read_timeout
        self._pinned: dict[str, State] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """It holds no connection between reads."""

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        keys = [list(map(stored_key, fetch.keys)) for fetch in fetches]
        answers: list[list[_Part] | Unavailable] = [[] for _ in fetches]
        waiting = [
            _Unread(place, shard, numbers, _KEYS_IN_A_CALL)
            for place, fetch in enumerate(fetches)
            for shard, numbers in (self._store.keyspace(fetch.lookup.source).by_shard(keys[place]) or {0: []}).items()
        ]
        while waiting:
            budget = max(_BYTES_IN_A_TRIP // len(waiting), _MIN_BYTES_IN_A_CALL)
            calls = [self._call(fetches[unread.place], keys[unread.place], unread, budget) for unread in waiting]
            asked, waiting = waiting, []
            for (place, shard, numbers, _), outcome in zip(asked, self._ask(calls), strict=True):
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
        for fetch, own_keys, parts in zip(fetches, keys, answers, strict=True):
            try:
                histories.append(parts if isinstance(parts, Unavailable) else self._history(fetch, own_keys, parts))
            except StorageError as error:
                histories.append(Unavailable(str(error)))
        return histories

    def _call(self, fetch: Fetch, keys: list[bytes], unread: _Unread, budget: int) -> Call:
        numbers = unread.numbers[: unread.at_once]
        since = min(map(fetch.since.__getitem__, numbers), default=0)
        until = max(map(fetch.until.__getitem__, numbers), default=0)
        rows_since = b"" if fetch.rows_since is None else fetch.rows_since
        first = name_hash(*fetch.lookup.key), int(fetch.with_previous), since, until, rows_since, budget
        marker = self._store.keyspace(fetch.lookup.source).markers[unread.shard]
        return Call(unread.shard, READ, marker, (*first, *map(keys.__getitem__, numbers)))

    def _ask(self, calls: Sequence[Call]) -> Sequence[Reply | str]:
        seconds = min(self._patience, seconds_left())
        if seconds <= 0:
            return ["the request has no time left to wait for it: see online_timeout"] * len(calls)
        start = time.monotonic()
        outcomes = self._store.client.ask(calls, seconds)
        self._patience -= time.monotonic() - start
        return outcomes

    def _part(self, index: Index, shard: int, numbers: list[int], outcome: Reply | str) -> _Part | Unavailable:
        if isinstance(outcome, str):
            return Unavailable(_CANNOT.format(outcome))
        try:
            marker = read_marker(outcome.value[0], outcome.life)
        except StorageError as error:
            return Unavailable(str(error))
        if marker.is_foreign(self._store.log_id):
            return Unavailable(_CANNOT.format(FOREIGN.format(index.source)))
        state, found = marker.state if marker.is_vouched else None, outcome.value[1:]
        if refused := refusal(state, index):
            return refused
        assert state is not None
        # A marker that names no space has the script answer no key, and asking again would never end.
        if LOST in found or (numbers and not found):
            self._ask([Call(shard, WRITE_OFF, self._store.keyspace(index.source).markers[shard], (state.space,))])
            return Unavailable(f"the online store has lost keys of {index.source}, as by an eviction. {REMEDY}")
        return _Part(state, numbers[: len(found)], found)

    def _pin(self, fetches: Sequence[Fetch], answers: Sequence[list[_Part] | Unavailable]) -> None:
        """The shards were read at different instants, so only the lowest watermark among them holds for all."""
        lowest: dict[str, State] = {}
        for fetch, parts in zip(fetches, answers, strict=True):
            for state, _, _ in () if isinstance(parts, Unavailable) else parts:
                if state.applied.last_sequence < lowest.setdefault(fetch.lookup.source, state).applied.last_sequence:
                    lowest[fetch.lookup.source] = state
        self._pinned = lowest | self._pinned

    def _history(self, fetch: Fetch, keys: list[bytes], parts: list[_Part]) -> History | Unavailable:
        pinned = self._pinned[fetch.lookup.source]
        watermark = pinned.applied.last_sequence
        pieces: list[bytes | memoryview] = []
        spans = [(0, 0)] * len(keys)
        outlines = {}
        for state, numbers, found in parts:
            if state.space != pinned.space and state.applied.last_sequence < watermark:
                return Unavailable(f"the online store is switching to rebuilt rows of {fetch.lookup.source}")
            for number, own in zip(numbers, found, strict=True):
                if own is None:
                    continue
                start = len(pieces)
                if isinstance(own, bytes):
                    pieces.append(own[heads.ONLY_TAIL_AT :])
                    spans[number] = start, start + 1
                    continue
                head = own[0]
                read = partial(self._chunks, fetch.lookup, state.space, keys[number])
                ids, outlined = heads.choose(head, fetch, number, watermark)
                pieces += _chosen(own, ids, read)
                spans[number] = start, len(pieces)
                if outlined is not None:
                    outlines[number] = heads.outline(head, outlined, watermark, read, self._store.cache)
        # Each shard's rows are as far purged as its own state says.
        purges = [state.purged_before for state, _, _ in parts if state.purged_before is not None]
        bounds = np.array(spans, np.int64).reshape(-1, 2)
        return History(locate(pieces), bounds, watermark, outlines, max(purges, default=None), pinned.newest)

    def _chunks(self, index: Index, space: str, key: bytes, ids: list[int]) -> list[bytes]:
        """A chunk never changes, so whichever server has one of that ID has the right one."""
        keyspace = self._store.keyspace(index.source)
        shard = keyspace.shard_of(key)
        first: list[bytes | int] = [space.encode(), name_hash(*index.key), key, _BYTES_IN_A_TRIP]
        chunks: list[bytes] = []
        while len(chunks) < len(ids):
            arguments = [*first, *map(heads.WORD.pack, ids[len(chunks) : len(chunks) + _KEYS_IN_A_CALL])]
            (outcome,) = self._ask([Call(shard, READ_CHUNKS, keyspace.markers[shard], arguments)])
            if isinstance(outcome, str):
                raise StorageError(_CANNOT.format(outcome))
            if None in outcome.value:
                raise StorageError(f"rows were rebuilt or purged under the request, or else {lost_chunk(index)}")
            chunks += outcome.value
        return chunks


def _chosen(found: list[Any], ids: list[int], read: Callable[[list[int]], list[bytes]]) -> list[bytes | memoryview]:
    """The script knows no watermark, so a table's last visible row may lie further back than the chunks it sent."""
    chunks: dict[int, Any] = {heads.TAIL_ID: heads.tail(found[0])}
    for at in range(1, len(found), 2):
        chunks[heads.WORD.unpack(found[at])[0]] = found[at + 1]
    if missing := [chunk_id for chunk_id in ids if chunks.get(chunk_id) is None]:
        chunks.update(zip(missing, read(missing), strict=True))
    return [chunks[chunk_id] for chunk_id in ids]
