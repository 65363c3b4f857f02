"""The read path: one consistent view of the store, for one request."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, cast

import lmdb
import numpy as np

from fulmen.errors import StorageError
from fulmen.planner.cache import SummaryCache
from fulmen.planner.chunks.memory import locate
from fulmen.planner.reader import Fetch, History, Index, Outline, Unavailable
from fulmen.platform.online.environment import Environment
from fulmen.platform.online.layout import (
    CHUNK_ID,
    ENTRY_WORDS,
    FIRST_TIME,
    ID,
    LAST_TIME,
    TAIL_ID,
    WORD,
    head_key,
    index_keys,
)

_REMEDY = "The next ingest, release or engine start builds it from the event log."
#: Up to this many chunks, reading them all costs no more than working from summaries.
LONG_HISTORY_CHUNKS = 24

_INT64 = np.dtype(np.int64)
_NO_SPANS = np.empty((0, 2), _INT64)


class Snapshot:
    """A Reader inside a `with` block. A store that cannot be read gives Unavailable, not an exception."""

    __slots__ = ("_cache", "_environment", "_failure", "_find_environment", "_transaction")

    def __init__(self, find_environment: Callable[[], Environment], cache: SummaryCache) -> None:
        self._cache = cache
        self._find_environment = find_environment
        self._transaction: lmdb.Transaction | None = None
        self._failure = "its snapshot is closed"

    def __enter__(self) -> Self:
        try:
            self._environment = self._find_environment()
            self._transaction = self._environment.begin_read(self)
        except (lmdb.Error, StorageError) as error:
            self._failure = str(error)
        return self

    def __exit__(self, *_: object) -> None:
        if self._transaction is not None:
            self._environment.end_read(self, self._transaction)
            self._transaction = None

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        failure = self._failure
        if self._transaction is not None:
            try:
                return [_answer(self._transaction, fetch, self._cache) for fetch in fetches]
            except lmdb.Error as error:
                failure = str(error)
        return [Unavailable(f"the online store cannot be read: {failure}")] * len(fetches)


def _answer(transaction: lmdb.Transaction, fetch: Fetch, cache: SummaryCache) -> History | Unavailable:
    index, keys, since, until, with_previous, rows_since = fetch
    watermark_key, built_key, heads, chunks = index_keys(index)
    get = transaction.get
    watermark = get(watermark_key)
    if watermark is None:
        return Unavailable(f"the online store does not hold {index.source}. {_REMEDY}")
    if get(built_key) is None:
        return Unavailable(f"the online store has no index of {index.source} by {', '.join(index.key)}. {_REMEDY}")

    pieces: list[memoryview] = []
    spans = []
    outlines = {}
    for number, key in enumerate(keys):
        start = len(pieces)
        head = get(head_key(heads, key))
        if head is not None:
            words = head.cast("q")
            end = 1 + words[0] * ENTRY_WORDS
            first = _first_entry(words, end, since[number], with_previous)
            if words[0] - first > LONG_HISTORY_CHUNKS and rows_since is not None:
                outlines[number] = _outline(get, index, head, first, cache)
                first = _first_entry(words, end, rows_since, False) if rows_since < until[number] else words[0]
            for entry in range(1 + first * ENTRY_WORDS, end, ENTRY_WORDS):
                if words[entry + FIRST_TIME] >= until[number]:
                    break
                chunk_id = words[entry + ID]
                piece = head[end * WORD.size :] if chunk_id == TAIL_ID else get(chunks + CHUNK_ID.pack(chunk_id))
                if piece is None:
                    return Unavailable(_lost_chunk(index))
                pieces.append(piece)
        spans.append((start, len(pieces)))
    return History(
        locate(pieces), np.array(spans, _INT64) if spans else _NO_SPANS, WORD.unpack_from(watermark)[0], outlines
    )


def _lost_chunk(index: Index) -> str:
    return f"the online store has lost a chunk of {index.source}. Delete it to rebuild it."


def _outline(get: Callable[[bytes], Any], index: Index, head: memoryview, first: int, cache: SummaryCache) -> Outline:
    """A batch is applied in one transaction, so no row here is past the watermark, and only the tail is open."""
    tail_at = (1 + WORD.unpack_from(head)[0] * ENTRY_WORDS) * WORD.size
    entries = np.frombuffer(head[WORD.size : tail_at], _INT64).reshape(-1, ENTRY_WORDS)[first:].T.copy()
    ids, prefix = entries[ID], index_keys(index).chunks

    def read(positions: Iterable[int]) -> list[bytes]:
        try:
            chunks = [
                head[tail_at:] if ids[at] == TAIL_ID else get(prefix + CHUNK_ID.pack(ids[at])) for at in positions
            ]
        except lmdb.Error as error:
            raise StorageError(f"the online store cannot be read: {error}") from error
        if any(chunk is None for chunk in chunks):
            raise StorageError(_lost_chunk(index))
        return cast(list[bytes], chunks)

    return Outline(entries[FIRST_TIME], entries[LAST_TIME], ids, len(ids) - int(ids[-1] == TAIL_ID), read, cache)


def _first_entry(words: memoryview, end: int, since: int, with_previous: bool) -> int:
    if with_previous:
        return max(0, bisect_left(words[1 + FIRST_TIME : end : ENTRY_WORDS], since) - 1)
    if words[1 + LAST_TIME] >= since:
        return 0
    return bisect_left(words[1 + LAST_TIME : end : ENTRY_WORDS], since)
