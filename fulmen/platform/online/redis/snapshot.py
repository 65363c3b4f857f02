"""The read path: one request's view of the store, in one round trip for each depth of lookups."""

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
from fulmen.platform.online.redis.scripts import READ, READ_CHUNKS
from fulmen.platform.online.state import State, lost_chunk, refusal

_CANNOT = "the online store cannot be read: {}"


class Store(Protocol):
    client: Client
    cache: SummaryCache
    #: The ID of the event log that it is to hold, once that is known.
    log_id: bytes | None

    def keyspace(self, source: str) -> Keyspace: ...


class _Part(NamedTuple):
    """What one shard has of a fetch."""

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
        calls, layouts = [], []
        for fetch in fetches:
            keyspace, keys = self._store.keyspace(fetch.lookup.source), list(map(stored_key, fetch.keys))
            shards = keyspace.by_shard(keys) or {0: []}
            layouts.append((keys, shards))
            times = min(fetch.since, default=0), max(fetch.until, default=0)
            rows_since = b"" if fetch.rows_since is None else fetch.rows_since
            first = name_hash(*fetch.lookup.key), int(fetch.with_previous), *times, rows_since
            for shard, numbers in shards.items():
                calls.append(Call(shard, READ, keyspace.markers[shard], (*first, *map(keys.__getitem__, numbers))))
        outcomes = iter(self._ask(calls))
        answers = [
            self._parts(fetch.lookup, [(numbers, next(outcomes)) for numbers in shards.values()])
            for fetch, (_, shards) in zip(fetches, layouts, strict=True)
        ]
        self._pin(fetches, answers)
        return [
            parts if isinstance(parts, Unavailable) else self._history(fetch, keys, parts)
            for fetch, (keys, _), parts in zip(fetches, layouts, answers, strict=True)
        ]

    def _ask(self, calls: Sequence[Call]) -> Sequence[Reply | str]:
        seconds = min(self._patience, seconds_left())
        if seconds <= 0:
            return ["the request has no time left to wait for it"] * len(calls)
        start = time.monotonic()
        outcomes = self._store.client.ask(calls, seconds)
        self._patience -= time.monotonic() - start
        return outcomes

    def _parts(self, index: Index, outcomes: list[tuple[list[int], Reply | str]]) -> list[_Part] | Unavailable:
        parts = []
        for numbers, outcome in outcomes:
            if isinstance(outcome, str):
                return Unavailable(_CANNOT.format(outcome))
            try:
                marker = read_marker(outcome.value[0], outcome.life)
            except StorageError as error:
                return Unavailable(str(error))
            if marker.is_foreign(self._store.log_id):
                return Unavailable(_CANNOT.format(FOREIGN.format(index.source)))
            state = marker.state if marker.is_vouched else None
            if refused := refusal(state, index):
                return refused
            assert state is not None
            parts.append(_Part(state, numbers, outcome.value[1:]))
        return parts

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
                try:
                    pieces += _chosen(own, ids, read)
                except StorageError as error:
                    return Unavailable(str(error))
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
        arguments = space.encode(), name_hash(*index.key), key, *map(heads.WORD.pack, ids)
        (outcome,) = self._ask([Call(shard, READ_CHUNKS, keyspace.markers[shard], arguments)])
        if isinstance(outcome, str):
            raise StorageError(_CANNOT.format(outcome))
        if None in outcome.value:
            raise StorageError(f"rows were rebuilt or purged under the request, or else {lost_chunk(index)}")
        return list(outcome.value)


def _chosen(found: list[Any], ids: list[int], read: Callable[[list[int]], list[bytes]]) -> list[bytes | memoryview]:
    """The script knows no watermark, so a table's last visible row may lie further back than the chunks it sent."""
    chunks: dict[int, Any] = {heads.TAIL_ID: heads.tail(found[0])}
    for at in range(1, len(found), 2):
        chunks[heads.WORD.unpack(found[at])[0]] = found[at + 1]
    if missing := [chunk_id for chunk_id in ids if chunks.get(chunk_id) is None]:
        chunks.update(zip(missing, read(missing), strict=True))
    return [chunks[chunk_id] for chunk_id in ids]
