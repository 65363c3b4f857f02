"""The read path over LMDB: one consistent view of the store, for one request."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import lmdb
import numpy as np

from fulmen.errors import StorageError
from fulmen.planner.cache import SummaryCache
from fulmen.planner.chunks.memory import DamagedRecordError, locate
from fulmen.planner.reader import Fetch, History, Index, Unavailable
from fulmen.platform.online.bulk import FEWEST_KEYS, read_in_bulk
from fulmen.platform.online.files import Files
from fulmen.platform.online.heads import ONLY_TAIL_AT, TAIL_ID, choose, has_only_tail, outline, tail
from fulmen.platform.online.layout import CHUNK_ID, MOVING_KEY, index_keys, state_key, stored_key
from fulmen.platform.online.state import State, lost_chunk, read_state, refusal

_INT64 = np.dtype(np.int64)
_NO_SPANS = np.empty((0, 2), _INT64)


class Snapshot:
    """A Reader inside a `with` block. A store that cannot be read gives Unavailable, not an exception."""

    __slots__ = ("_cache", "_environment", "_failure", "_files", "_transaction")

    def __init__(self, files: Files) -> None:
        self._files = files
        self._transaction: lmdb.Transaction | None = None
        self._failure = "its snapshot is closed"

    def __enter__(self) -> Self:
        try:
            self._environment, self._cache = self._files.recent()
            self._transaction = self._environment.begin_read(self)
            if self._transaction.get(MOVING_KEY) is not None:
                self.__exit__()
                self._environment, self._cache = self._files.current()
                self._transaction = self._environment.begin_read(self)
        except (lmdb.Error, StorageError) as error:
            self.__exit__()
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
                return [_answer(self._transaction.get, fetch, self._cache) for fetch in fetches]
            except lmdb.Error as error:
                failure = str(error)
        return [Unavailable(f"the online store cannot be read: {failure}")] * len(fetches)


def _answer(get: Callable[[bytes], Any], fetch: Fetch, cache: SummaryCache) -> History | Unavailable:
    index = fetch.lookup
    record = get(state_key(index.source))
    state = None if record is None else read_state(bytes(record))
    refused = refusal(state, index)
    if refused is not None:
        return refused
    assert state is not None
    try:
        return _history(get, fetch, state, cache)
    except DamagedRecordError as error:
        return Unavailable(str(error))


def _history(get: Callable[[bytes], Any], fetch: Fetch, state: State, cache: SummaryCache) -> History | Unavailable:
    index = fetch.lookup
    _, heads, chunks = prefixes = index_keys(state.space, index)
    watermark = state.applied.last_sequence
    if len(fetch.keys) >= FEWEST_KEYS and (bulk := read_in_bulk(get, prefixes, fetch, watermark)):
        return History(*bulk, watermark, {}, state.purged_before, state.newest)

    pieces: list[memoryview] = []
    spans = []
    outlines = {}
    for number, key in enumerate(fetch.keys):
        start = len(pieces)
        head = get(heads + stored_key(key))
        if head is None:
            pass
        elif has_only_tail(head):
            # Most keys have only a tail, and the kernel that reads it cuts it by time anyway.
            pieces.append(head[ONLY_TAIL_AT:])
        else:
            ids, first = choose(head, fetch, number, watermark)
            if first is not None:
                outlines[number] = outline(head, first, watermark, partial(_read_chunks, get, index, chunks), cache)
            for chunk_id in ids:
                piece = tail(head) if chunk_id == TAIL_ID else get(chunks + CHUNK_ID.pack(chunk_id))
                if piece is None:
                    return Unavailable(lost_chunk(index))
                pieces.append(piece)
        spans.append((start, len(pieces)))
    bounds = np.array(spans, _INT64) if spans else _NO_SPANS
    return History(locate(pieces), bounds, watermark, outlines, state.purged_before, state.newest)


def _read_chunks(get: Callable[[bytes], Any], index: Index, prefix: bytes, ids: list[int]) -> list[bytes]:
    try:
        chunks = [get(prefix + CHUNK_ID.pack(chunk_id)) for chunk_id in ids]
    except lmdb.Error as error:
        raise StorageError(f"the online store cannot be read: {error}") from error
    if any(chunk is None for chunk in chunks):
        raise StorageError(lost_chunk(index))
    return chunks
