"""What a plan asks of whatever holds the rows: the online store, or a part of the event log.

Every command imports this module for `Index`, so it does not load NumPy.
"""

from __future__ import annotations

import threading
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast
from weakref import WeakValueDictionary

from cachetools import LRUCache

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from fulmen.planner.layout import Located


#: What is aggregated, and the IDs of the chunks. A late row makes a new chunk ID, so an entry is never out of date.
TileKey = tuple[bytes, bytes]

# The bytes that Python's objects add to an entry of the tile cache, and to each of its texts or chunks.
_ENTRY_OVERHEAD = 500
_TEXT_OVERHEAD = 48
_CHUNK_OVERHEAD = 128


class Index(NamedTuple):
    """One way to look a source up. The key's columns are sorted by name."""

    source: str
    key: tuple[str, ...]


class Fetch(NamedTuple):
    """The rows of some distinct keys, each from its `since` up to but excluding its `until`."""

    lookup: Index
    keys: list[bytes]
    since: list[int]
    until: list[int]
    #: A table also needs the last row before `since`, however old.
    with_previous: bool
    #: If set, a key with a long history may be answered with an outline, and with its rows only from this time on.
    rows_since: int | None = None
    #: For a batch of many times: how long after each key's `since` tiles may stand in for rows, to save memory.
    tiled_span: int = 0
    #: Whether the keys come from events. A backfill's partition does not hold such keys.
    is_join: bool = False
    #: A key that is answered with an outline also gets the chunks that hold so many of its last rows before `until`.
    last_rows: int = 0


class FetchList:
    """What every request of a program fetches at one depth, with no keys, and as for a request at time zero.

    It is hashed by identity, so a store can cache what it derives from one.
    """

    def __init__(self, fetches: Sequence[Fetch]) -> None:
        self.fetches = fetches
        self.sources = tuple(dict.fromkeys(fetch.lookup.source for fetch in fetches))
        #: For a store: whose data it last read and in which version, and what it derived from that.
        self.last_read: tuple[tuple[object, Any], Any] = ("", None), None


class RequestFetches(Sequence[Fetch]):
    """The fetches of one request, each with one key. A store may answer them with `RequestHistories`.

    Then no object is made for each. To any other reader, this is a list of fetches.
    """

    __slots__ = ("at", "keys", "listed")

    def __init__(self, listed: FetchList, keys: list[bytes], at: int) -> None:
        self.listed, self.keys, self.at = listed, keys, at

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, number: Any) -> Any:
        index, _, (since,), (until,), with_previous, rows_since, *others = self.listed.fetches[number]
        times = [since + self.at], [until + self.at]
        rows_since = None if rows_since is None else rows_since + self.at
        return Fetch(index, [self.keys[number]], *times, with_previous, rows_since, *others)


@dataclass(frozen=True, eq=False)
class TileLayout:
    """Which tile stands where in a row of words."""

    #: Equal for rows that are interchangeable, in any program of any plan.
    id: bytes
    lookup_id: str
    #: For each tile, a hash of its aggregate and its filter. It has the words from its bound up to the next.
    names: NDArray[np.bytes_]
    bounds: NDArray[np.int64]
    #: The words that are codes in a pool.
    pooled: NDArray[np.int64]


class CachedTile(NamedTuple):
    """The partial aggregates of some chunks."""

    words: NDArray[np.int64]
    #: The texts that some of the words stand for. Their codes mean nothing outside the request that made them.
    texts: list[bytes]
    layout: TileLayout | None = None


class CachedChunks(NamedTuple):
    """Some chunks of one key."""

    by_id: dict[int, bytes]
    #: Those IDs as words, end to end.
    ids: bytes


_NO_CHUNKS = CachedChunks({}, b"")


class TileCache:
    """Keeps tiles between requests, under a cap on memory. It is thread-safe, and evicts the least recently used.

    A store across the network keeps chunks here too, by their index and their key.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._tiles: LRUCache[TileKey, tuple[Any, int]] = LRUCache(max_bytes, getsizeof=itemgetter(1))
        #: A layout is listed for as long as some tile has it.
        self._layouts: WeakValueDictionary[bytes, TileLayout] = WeakValueDictionary()
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return int(self._tiles.currsize)

    def get(self, key: TileKey) -> CachedTile | None:
        with self._lock:
            try:
                return cast(CachedTile, self._tiles[key][0])
            except KeyError:
                return None

    def get_chunks(self, keys: Iterable[TileKey]) -> list[CachedChunks]:
        tiles = self._tiles
        with self._lock:
            return [tiles[key][0] if key in tiles else _NO_CHUNKS for key in keys]

    def put_chunks(self, key: TileKey, by_id: dict[int, bytes]) -> None:
        size = _ENTRY_OVERHEAD + len(key[1]) + sum(map(len, by_id.values())) + _CHUNK_OVERHEAD * len(by_id)
        if size <= self.max_bytes:
            with self._lock:
                self._tiles[key] = CachedChunks(by_id, array("q", by_id).tobytes()), size

    def put(self, key: TileKey, tile: CachedTile) -> None:
        texts = sum(map(len, tile.texts)) + _TEXT_OVERHEAD * len(tile.texts)
        size = _ENTRY_OVERHEAD + len(key[1]) + tile.words.nbytes + texts
        if size <= self.max_bytes:
            with self._lock:
                if tile.layout is not None:
                    tile = tile._replace(layout=self._layouts.setdefault(tile.layout.id, tile.layout))
                self._tiles[key] = tile, size

    def layouts(self) -> list[TileLayout]:
        """Those of the cached tiles, the latest first."""
        with self._lock:
            return list(self._layouts.values())[::-1]


class Outline(NamedTuple):
    """The chunks of a long history, in time order, without their rows."""

    first_times: NDArray[np.int64]
    last_times: NDArray[np.int64]
    #: No other rows ever get the ID of a closed chunk.
    ids: NDArray[np.int64]
    #: How many chunks, from the first, are closed: unchanging, and wholly before the watermark.
    closed: int
    #: The chunks at some positions. May raise StorageError.
    read: Callable[[Iterable[int]], list[bytes]]
    #: Where the tiles of these chunks are kept.
    cache: TileCache


class History(NamedTuple):
    """The answer to a fetch. It may hold more rows than were asked for, never fewer.

    Key `k` has the chunks from `spans[k, 0]` up to `spans[k, 1]`, in order, and an unknown key has none. Rows whose
    sequence number is past `watermark` are invisible. It holds for as long as its reader is open.
    """

    chunks: Located
    spans: NDArray[np.int64]
    watermark: int
    #: By the key's place in the fetch.
    outlines: Mapping[int, Outline] = MappingProxyType({})
    #: Rows before this time may be gone, so a window that reaches them is not ready. None: all are here.
    purged_before: int | None = None
    #: The time of the source's newest row. A label is null until this has passed the end of its window.
    newest: int | None = None
    #: Whether `purged_before` is the horizon of `online_retention`, so that the event log still has earlier rows.
    is_trimmed: bool = False
    #: Whether the rows are versions of events, so that only a lookup with `updated_at` can read them. None: not known.
    has_versions: bool | None = None
    #: The columns that once had another type, each with the one that the rows have.
    retyped: tuple[tuple[str, str], ...] = ()


class SourceFacts(NamedTuple):
    """What the answers to a `FetchList` say apart from their rows, as histories with no `chunks` or `spans`."""

    by_source: Mapping[str, History]
    by_fetch: Sequence[History]


class RequestHistories(Sequence[History]):
    """The answers to `RequestFetches`. Each fetch has one row of `spans`."""

    __slots__ = ("chunks", "facts", "outlines", "spans")

    def __init__(
        self, facts: SourceFacts, chunks: Located, spans: NDArray[np.int64], outlines: Mapping[int, Outline]
    ) -> None:
        self.facts, self.chunks, self.spans, self.outlines = facts, chunks, spans, outlines

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, number: Any) -> Any:
        facts, spans = self.facts.by_fetch[number], self.spans[number : number + 1]
        outlines = {0: self.outlines[number]} if number in self.outlines else {}
        return History(self.chunks, spans, facts.watermark, outlines, *facts[4:])


class Unavailable(NamedTuple):
    """A fetch that cannot be answered. What depends on it is not ready, for this cause."""

    cause: str


class Reader(Protocol):
    def read(self, fetches: Sequence[Fetch]) -> Sequence[History | Unavailable]:
        """One answer for each fetch. A plan calls this once for each depth of lookups."""
