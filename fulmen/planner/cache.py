"""Keeps summaries of chunks between requests, under a cap on memory."""

import threading
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: What is summed up, and the IDs of the chunks. A late row makes a new chunk ID, so an entry is never out of date.
Key = tuple[bytes, bytes]

# The Python objects around one entry, and around one of its texts.
_ENTRY_OVERHEAD = 500
_TEXT_OVERHEAD = 48


class Cached(NamedTuple):
    words: NDArray[np.int64]
    #: The bytes of the words that are codes: those mean nothing outside the request that made them.
    texts: list[bytes]


def _size(key: Key, entry: Cached) -> int:
    texts = sum(map(len, entry.texts)) + _TEXT_OVERHEAD * len(entry.texts)
    return _ENTRY_OVERHEAD + len(key[1]) + entry.words.nbytes + texts


class SummaryCache:
    """Thread-safe. The entry that was used longest ago goes first."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.nbytes = 0
        self._entries: OrderedDict[Key, Cached] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Cached | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None:
                self._entries.move_to_end(key)
        return entry

    def put(self, key: Key, entry: Cached) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = entry
                self.nbytes += _size(key, entry)
            while self.nbytes > self.most_bytes:
                self.nbytes -= _size(*self._entries.popitem(last=False))
