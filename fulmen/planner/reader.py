"""What a plan asks of whatever holds the rows: the online store, or a part of the event log."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from fulmen.planner.layout import Located


# Keeps summaries of chunks between requests, under a cap on memory.

#: What is summed up, and the IDs of the chunks. A late row makes a new chunk ID, so an entry is never out of date.
Key = tuple[bytes, bytes]

# The Python objects around one entry, and around one of its texts.
_ENTRY_OVERHEAD = 500
_TEXT_OVERHEAD = 48


class CachedTile(NamedTuple):
    words: NDArray[np.int64]
    #: The bytes of the words that are codes: those mean nothing outside the request that made them.
    texts: list[bytes]


def _size(key: Key, entry: CachedTile) -> int:
    texts = sum(map(len, entry.texts)) + _TEXT_OVERHEAD * len(entry.texts)
    return _ENTRY_OVERHEAD + len(key[1]) + entry.words.nbytes + texts


class TileCache:
    """Thread-safe. The entry that was used longest ago goes first."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.nbytes = 0
        self._entries: OrderedDict[Key, CachedTile] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> CachedTile | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None:
                self._entries.move_to_end(key)
        return entry

    def put(self, key: Key, entry: CachedTile) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = entry
                self.nbytes += _size(key, entry)
            while self.nbytes > self.most_bytes:
                self.nbytes -= _size(*self._entries.popitem(last=False))


# What a plan asks of whatever holds the rows: the online store, or a part of the event log.

# Every command needs Index, and most need no NumPy.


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
    #: The same for a batch of many times, as the time from each key's `since` on. It pays only to save memory.
    summarised_span: int = 0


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
    #: Where summaries of these chunks are kept.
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
    #: Rows before this time may have been purged, so a window that reaches them is not ready. None: none were.
    purged_before: int | None = None
    #: The time of the source's newest row. A label is null until this has passed the end of its window.
    newest: int | None = None


class Unavailable(NamedTuple):
    """A fetch that cannot be answered. What depends on it is not ready, for this cause."""

    cause: str


class Reader(Protocol):
    def read(self, fetches: Sequence[Fetch]) -> Sequence[History | Unavailable]:
        """One answer for each fetch. A plan calls this once for each depth of lookups."""
