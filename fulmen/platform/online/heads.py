"""A key's head, which is the same in every online store, and what a fetch needs of it.

A head is int64 words: the number of entries, an entry for each chunk in time order, then the tail, if the key has one.
The tail is a small chunk of the newest rows, and the last entry describes it.
"""

import struct
from bisect import bisect_left
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from fulmen.planner.cache import SummaryCache
from fulmen.planner.chunks.memory import DamagedRecordError, check_lengths
from fulmen.planner.reader import Fetch, Outline

WORD = struct.Struct("=q")

#: The words of an entry.
FIRST_TIME, LAST_TIME, ROWS, ID, LAST_SEQUENCE = range(5)
ENTRY_WORDS = 5
ENTRY_BYTES = ENTRY_WORDS * WORD.size
TAIL_ID = 0
TAIL_ROWS = 128
#: Where the tail starts in a head that has no other entry.
ONLY_TAIL_AT = WORD.size + ENTRY_BYTES

#: Up to this many chunks, reading them all costs no more than working from summaries.
LONG_HISTORY_CHUNKS = 24

_FIRST_ID = slice((1 + ID) * WORD.size, (2 + ID) * WORD.size)
_PACKED_TAIL_ID = WORD.pack(TAIL_ID)

Head = bytes | memoryview


def has_only_tail(head: Head) -> bool:
    return head[_FIRST_ID] == _PACKED_TAIL_ID


def check_head(head: Head) -> None:
    """Raises DamagedRecordError unless it is as long as its entries and its tail say."""
    if len(head) < ONLY_TAIL_AT or not ONLY_TAIL_AT <= (start := tail_start(head)) <= len(head):
        raise DamagedRecordError
    if WORD.unpack_from(head, start - ENTRY_BYTES + ID * WORD.size)[0] == TAIL_ID:
        check_lengths([memoryview(head)[start:]])
    elif start != len(head):
        raise DamagedRecordError


def tail_start(head: Head) -> int:
    count: int = WORD.unpack_from(head)[0]
    return WORD.size + count * ENTRY_BYTES


def tail(head: Head) -> memoryview:
    return memoryview(head)[tail_start(head) :]


def entries(head: Head) -> NDArray[np.int64]:
    """A row for each. It shares the head's memory."""
    return np.frombuffer(memoryview(head)[WORD.size : tail_start(head)], np.int64).reshape(-1, ENTRY_WORDS)


def choose(head: Head, fetch: Fetch, number: int, watermark: int) -> tuple[list[int], int | None]:
    """The IDs of the chunks that the fetch needs of its key `number`, and the first entry of its outline, if any."""
    check_head(head)
    words = memoryview(head).cast("q")
    count, until = words[0], fetch.until[number]
    end = 1 + count * ENTRY_WORDS
    if fetch.with_previous:
        first = max(0, bisect_left(words[1 + FIRST_TIME : end : ENTRY_WORDS], fetch.since[number]) - 1)
        # The rows before `since` in such a chunk may all be invisible.
        while first and words[1 + first * ENTRY_WORDS + LAST_SEQUENCE] > watermark:
            first -= 1
    else:
        first = _first_reaching(words, end, fetch.since[number])
    outlined = None
    if count - first > LONG_HISTORY_CHUNKS and fetch.rows_since is not None:
        outlined = first
        first = _first_reaching(words, end, fetch.rows_since) if fetch.rows_since < until else count
    if words[end - ENTRY_WORDS + FIRST_TIME] >= until:
        end = 1 + bisect_left(words[1 + FIRST_TIME : end : ENTRY_WORDS], until) * ENTRY_WORDS
    return words[1 + first * ENTRY_WORDS + ID : end : ENTRY_WORDS].tolist(), outlined


def outline(
    head: Head, first: int, watermark: int, read: Callable[[list[int]], list[bytes]], cache: SummaryCache
) -> Outline:
    """`read` gives chunks by their IDs, never the tail, or raises StorageError."""
    columns = entries(head)[first:].T.copy()
    ids = columns[ID]
    is_open = (ids == TAIL_ID) | (columns[LAST_SEQUENCE] > watermark)

    def read_at(positions: Iterable[int]) -> list[bytes]:
        wanted = [int(ids[position]) for position in positions]
        stored = [chunk_id for chunk_id in wanted if chunk_id != TAIL_ID]
        chunks = iter(read(stored) if stored else ())
        return [bytes(tail(head)) if chunk_id == TAIL_ID else next(chunks) for chunk_id in wanted]

    closed = int(is_open.argmax()) if is_open.any() else len(ids)
    return Outline(columns[FIRST_TIME], columns[LAST_TIME], ids, closed, read_at, cache)


def _first_reaching(words: memoryview, end: int, since: int) -> int:
    if words[1 + LAST_TIME] >= since:
        return 0
    return bisect_left(words[1 + LAST_TIME : end : ENTRY_WORDS], since)
