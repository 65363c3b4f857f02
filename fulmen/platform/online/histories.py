"""From the stored heads of some keys to the chunks that a plan reads of them, alike for every store.

One kernel reads all heads, so no Python runs for a key unless it has a long history. The store is then asked once for
all chunks that are not tails. `index.py` describes a head.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fulmen.operators.jit import Cells, FrozenInts, Ints, Kernel, inline
from fulmen.operators.machine import words_at
from fulmen.operators.objects import BUFFER_TYPES, bytes_of_item
from fulmen.operators.types import INT_MIN
from fulmen.planner.chunks import tags_of, word_count
from fulmen.planner.layout import (
    HEADER_WORDS,
    NO_SCHEMA,
    SCHEMAS_ADDRESS,
    WORD_BYTES,
    DamagedRecordError,
    Located,
)
from fulmen.planner.reader import Fetch, FetchList, History, Outline, SourceFacts, TileCache
from fulmen.platform.online import index
from fulmen.platform.online.index import (
    FIRST_TIME,
    HEAD_ENTRY_WORDS,
    ID,
    LAST_SEQUENCE,
    LAST_TIME,
    ROWS,
    TAIL_ID,
    WORD,
    Head,
    checked_tail_at,
    entries,
    tail,
)
from fulmen.platform.online.store import SourceState, refusal

_ABSENT = -1
#: Stands for the head of a key that has no rows. An empty record is a damaged one.
NO_HEAD = WORD.pack(_ABSENT)

#: `read(keys, ids)` gives stored chunks by the numbers of their keys and their IDs, or raises StorageError.
ReadChunks = Callable[[list[int], list[int]], list[Any]]

# What is wanted of a key, as in `Fetch`.
_SINCE, _UNTIL, _ROWS_SINCE, _LAST_ROWS, _WITH_PREVIOUS, _WATERMARK = range(6)
_NO_OUTLINE = INT_MIN
# The rows of the kernel's result. The first has the address of each chunk that is a tail. The next three have the key
# and the ID of each other chunk, and its place in the first. The last two have each outline's key and first entry.
_ADDRESSES, _KEYS, _IDS, _PLACES, _OUTLINED_KEYS, _OUTLINED_FROM = range(6)
_DAMAGED, _UNKNOWN_SCHEMA = -1, -2

_WORD = np.dtype(np.int64)


@inline
def _word(head: FrozenInts, entry: int, word: int) -> int:
    value: int = head[1 + entry * HEAD_ENTRY_WORDS + word]
    return value


@inline
def _entries_before(head: FrozenInts, word: int, time: int) -> int:
    low, high = 0, head[0]
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if _word(head, middle, word) < time else (low, middle)
    return low


@inline
def _wanted_entries(head: FrozenInts, wanted: Ints, at: int, long_history: int) -> tuple[int, int, int]:
    """The range of entries whose rows are needed, and where the outline starts, if there is to be one."""
    since, until = wanted[_SINCE] + at, wanted[_UNTIL] + at
    stop = _entries_before(head, FIRST_TIME, until)
    if wanted[_WITH_PREVIOUS]:
        first = max(0, _entries_before(head, FIRST_TIME, since) - 1)
        # The rows before `since` in such a chunk may all be invisible.
        while first and _word(head, first, LAST_SEQUENCE) > wanted[_WATERMARK]:
            first -= 1
    else:
        first = _entries_before(head, LAST_TIME, since)
    if stop - first <= long_history or wanted[_ROWS_SINCE] == _NO_OUTLINE:
        return first, stop, _NO_OUTLINE
    rows_since = wanted[_ROWS_SINCE] + at
    start = _entries_before(head, LAST_TIME, rows_since) if rows_since < until else stop
    if wanted[_LAST_ROWS]:
        entry, rows = _entries_before(head, LAST_TIME, until), 0
        while entry and rows < wanted[_LAST_ROWS]:
            entry -= 1
            rows += _word(head, entry, ROWS)
        start = max(first, min(start, entry))
    return start, stop, first


@Kernel
def _choose_chunks(
    heads: int, types: Ints, wanted: Cells, at: int, long_history: int, schemas: int, spans: Cells, chosen: Cells
) -> tuple[int, int, int]:
    """Returns the numbers of chunks, of stored chunks and of outlines. `chosen` is filled only if all chunks fit.

    `heads` is the `id` of a tuple of them.
    """
    count, stored, outlines = 0, 0, 0
    for key in range(len(spans)):
        address, size = bytes_of_item(heads, key, types)
        head = words_at(address, size // WORD_BYTES)
        spans[key, 0] = spans[key, 1] = count
        if size == WORD_BYTES and head[0] == _ABSENT:
            continue
        tail_at = checked_tail_at(head)
        if size % WORD_BYTES or tail_at < 0:
            return _DAMAGED, 0, 0
        if tail_at < len(head) and not len(tags_of(head[tail_at:], schemas)):
            return _UNKNOWN_SCHEMA, 0, 0
        # A tail alone has no entry, and the kernel that reads it cuts it by time anyway.
        start, stop, outlined = _wanted_entries(head, wanted[key], at, long_history) if tail_at else (0, 1, _NO_OUTLINE)
        if outlined != _NO_OUTLINE:
            chosen[_OUTLINED_KEYS, outlines], chosen[_OUTLINED_FROM, outlines] = key, outlined
            outlines += 1
        place, count = count, count + max(0, stop - start)
        spans[key, 1] = count
        for entry in range(start, stop if count <= chosen.shape[1] else start):
            chosen[_ADDRESSES, place] = address + tail_at * WORD_BYTES
            if tail_at and _word(head, entry, ID) != TAIL_ID:
                chosen[_KEYS, stored], chosen[_IDS, stored] = key, _word(head, entry, ID)
                chosen[_PLACES, stored] = place
                stored += 1
            place += 1
    return count, stored, outlines


@Kernel
def _place_chunks(chunks: int, count: int, types: Ints, schemas: int, chosen: Cells) -> int:
    """`chunks` is the `id` of a tuple of the stored chunks. Returns 0 if all are sound."""
    for number in range(count):
        address, size = bytes_of_item(chunks, number, types)
        chunk = words_at(address, size // WORD_BYTES)
        if len(chunk) <= HEADER_WORDS or size % WORD_BYTES or word_count(chunk) != len(chunk):
            return _DAMAGED
        if not len(tags_of(chunk, schemas)):
            return _UNKNOWN_SCHEMA
        chosen[_ADDRESSES, chosen[_PLACES, number]] = address
    return 0


def wanted_of(fetch: Fetch, watermark: int) -> Cells:
    """A row for each of its keys."""
    wanted = np.empty((len(fetch.since), _WATERMARK + 1), np.int64)
    rows_since = _NO_OUTLINE if fetch.rows_since is None else fetch.rows_since
    wanted[:] = 0, 0, rows_since, fetch.last_rows, fetch.with_previous, watermark
    wanted[:, _SINCE], wanted[:, _UNTIL] = fetch.since, fetch.until
    return wanted


def find_chunks(
    heads: Sequence[Head], wanted: Cells, at: int, read: ReadChunks, cache: TileCache
) -> tuple[Located, Cells, dict[int, Outline]]:
    """The chunks, spans and outlines of a `History`. The wanted times count from `at`. Raises StorageError."""
    heads, keys, limit = tuple(heads), len(heads), index.LONG_HISTORY_CHUNKS
    spans, room, count = np.empty((keys, 2), _WORD), 0, 2 * keys + limit
    while count > room:
        room, chosen = count, np.empty((_OUTLINED_FROM + 1, count), _WORD)
        count, stored, long = _choose_chunks.run(
            id(heads), BUFFER_TYPES, wanted, at, limit, SCHEMAS_ADDRESS, spans, chosen
        )
    chunks, outlines = None, {}
    if stored:
        chunks = tuple(read(*chosen[_KEYS:_PLACES, :stored].tolist()))
        assert len(chunks) == stored
        count = _place_chunks.run(id(chunks), stored, BUFFER_TYPES, SCHEMAS_ADDRESS, chosen) or count
    if count < 0:
        raise DamagedRecordError() if count == _DAMAGED else DamagedRecordError(NO_SCHEMA)
    for key, first in chosen[_OUTLINED_KEYS:, :long].T.tolist() if long else ():
        watermark = wanted.item(key, _WATERMARK)
        outlines[key] = _outline(heads[key], first, watermark, partial(_read_of_one, read, key), cache)
    return Located(chosen[_ADDRESSES, :count], (heads, chunks)), spans, outlines


def _read_of_one(read: ReadChunks, key: int, ids: list[int]) -> list[bytes]:
    return read([key] * len(ids), ids) if ids else []


def _outline(
    head: Head, first: int, watermark: int, read: Callable[[list[int]], list[bytes]], cache: TileCache
) -> Outline:
    columns = entries(head)[first:].T
    ids = columns[ID].copy()
    is_open = (ids == TAIL_ID) | (columns[LAST_SEQUENCE] > watermark)

    def read_at(positions: Iterable[int]) -> list[bytes]:
        wanted = [int(ids[position]) for position in positions]
        chunks = iter(read([chunk_id for chunk_id in wanted if chunk_id != TAIL_ID]))
        return [bytes(tail(head)) if chunk_id == TAIL_ID else next(chunks) for chunk_id in wanted]

    closed = int(is_open.argmax()) if is_open.any() else len(ids)
    return Outline(columns[FIRST_TIME], columns[LAST_TIME], ids, closed, read_at, cache)


class RequestRead(NamedTuple):
    """What all requests with one `FetchList` have in common, until a source's state changes."""

    facts: SourceFacts
    wanted: Cells


def request_read(listed: FetchList, states: Mapping[str, SourceState | None]) -> RequestRead | None:
    """`states` is by source. None if some fetch has to be refused, which a store explains fetch by fetch."""
    if any(refusal(states[fetch.lookup.source], fetch) for fetch in listed.fetches):
        return None
    nothing: Any = None
    by_source = {
        source: History(nothing, nothing, state.applied.last_sequence, {}, state.whole_since, *state.traits)
        for source, state in states.items()
        if state is not None
    }
    by_fetch = [by_source[fetch.lookup.source] for fetch in listed.fetches]
    wanted = map(wanted_of, listed.fetches, [history.watermark for history in by_fetch])
    return RequestRead(SourceFacts(by_source, by_fetch), np.concatenate(list(wanted)))


READ_KERNELS: tuple[Kernel[Any], ...] = (_choose_chunks, _place_chunks)
