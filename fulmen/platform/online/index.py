"""An index holds the rows of a source by one lookup key, in the same records in every online store.

A key's rows lie in chunks, which never change, and its head lists them. A head is int64 words: the number of entries,
an entry for each chunk in time order, and then the tail, if the key has one. The tail is a small chunk of the newest
rows, and the last entry describes it. A table's wide rows have no tail: a key's newest row is a chunk of its own, so
that neither a request nor the next refresh touches the earlier ones.

Most keys have only a tail, and that chunk is all that is stored as their head. Its first word tells it apart, since the
high half has the number of its rows. Requests read it so, while `SlabReader` gives it its entry and takes that away
again, so that a writer meets heads of one form.

`histories.py` reads heads for a request, and `merging.py` adds rows. To bound their memory, syncing, trimming and
checking work on one slab of rows at a time.
"""

import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.operators.jit import FrozenInts, inline
from fulmen.operators.types import DType, Kind
from fulmen.planner import layout
from fulmen.planner.arrow import bounds_of, packed_sizes, varies_in_size
from fulmen.planner.chunks import decode_chunks, text_bytes_of_chunks, word_count
from fulmen.planner.layout import (
    COLUMN_BYTES,
    ROWS_SHIFT,
    WORD_BYTES,
    DamagedRecordError,
    Schema,
)
from fulmen.planner.reader import Index
from fulmen.platform.online.store import Changes, IndexRecords, lost_chunk

ONLINE_FORMAT = 2
#: A store of format 1 is stamped anew when it is opened or written. Each of its sources is then rebuilt.
READABLE_FORMATS = (b"1", b"%d" % ONLINE_FORMAT)
#: A longer key is stored with its hash. LMDB takes 511 bytes, prefixes included.
MAX_PLAIN_KEY_BYTES = 256

WORD = struct.Struct("=q")

#: The words of an entry.
FIRST_TIME, LAST_TIME, ROWS, ID, LAST_SEQUENCE = range(5)
HEAD_ENTRY_WORDS = 5
ENTRY_BYTES = HEAD_ENTRY_WORDS * WORD.size
TAIL_ID = 0
TAIL_ROWS = 128

#: Up to this many chunks, reading them all costs no more than working from tiles.
LONG_HISTORY_CHUNKS = 24

_FIRST_ID = slice((1 + ID) * WORD.size, (2 + ID) * WORD.size)
_PACKED_TAIL_ID = WORD.pack(TAIL_ID)
ONE_ENTRY = struct.Struct(f"={1 + HEAD_ENTRY_WORDS}q")

Head = bytes | bytearray | memoryview

CHUNK_ROWS = 1024

#: Rows of up to 1 KB reach the limits on a chunk's and a tail's rows before these.
CHUNK_BYTES = 2**20
TAIL_BYTES = 2**17
#: A row is wide if its text and vectors take this much more than a chunk of its own adds.
WIDE_ROW_BYTES = 256

_CHUNK_OBJECT_BYTES = 192

#: Decoding, merging and encoding hold a slab about a dozen times over, which comes to a fifth of the budget.
_SLABS_IN_BUDGET = 64
#: A larger slab is no faster.
_MAX_SLAB_BYTES = 2**24

#: A tail, or the key and ID of a stored chunk.
ChunkRef = bytes | tuple[bytes, int]

SLAB_KEYS = 2**12


def stored_key(key: bytes) -> bytes:
    if len(key) <= MAX_PLAIN_KEY_BYTES:
        return key
    # The result is longer than any plain key, so none can be mistaken for it.
    return key[:MAX_PLAIN_KEY_BYTES] + hashlib.sha256(key).digest()


def lists_only_tail(head: Head) -> bool:
    """Of a head with its entries."""
    return head[_FIRST_ID] == _PACKED_TAIL_ID


def with_entries(head: bytes) -> bytes:
    """A stored head, with an entry even if it has only a tail. Raises DamagedRecordError if its length is wrong."""
    if len(head) % WORD.size or not head:
        raise DamagedRecordError
    words = memoryview(head).cast("q")
    if words[0] >> ROWS_SHIFT:
        first, last, rows, last_sequence = layout.summary(head)
        return ONE_ENTRY.pack(1, first, last, rows, TAIL_ID, last_sequence) + head
    end, size = 1 + words[0] * HEAD_ENTRY_WORDS, len(words)
    if not HEAD_ENTRY_WORDS < end <= size:
        raise DamagedRecordError
    has_tail = words[end - HEAD_ENTRY_WORDS + ID] == TAIL_ID
    if (end < size) != has_tail or (has_tail and words[end] % (1 << ROWS_SHIFT) != size - end):
        raise DamagedRecordError
    return head


def _as_stored(head: bytes | None) -> bytes | None:
    return head[ONE_ENTRY.size :] if head is not None and lists_only_tail(head) else head


@inline
def checked_tail_at(head: FrozenInts) -> int:
    """The word of a stored head at which its entries end and any tail starts. Negative if its length is wrong."""
    if not len(head) or not head[0]:
        return -1
    at = 0 if head[0] >> ROWS_SHIFT else 1 + head[0] * HEAD_ENTRY_WORDS
    if at > len(head):
        return -1
    if at and head[at - HEAD_ENTRY_WORDS + ID] != TAIL_ID:
        return at if at == len(head) else -1
    return at if len(head) - at > layout.HEADER_WORDS and word_count(head[at:]) == len(head) - at else -1


def tail_start(head: Head) -> int:
    count: int = WORD.unpack_from(head)[0]
    return 0 if count >> ROWS_SHIFT else WORD.size + count * ENTRY_BYTES


def tail(head: Head) -> memoryview:
    return memoryview(head)[tail_start(head) :]


def entries(head: Head) -> NDArray[np.int64]:
    """A row for each. It shares the head's memory."""
    return np.frombuffer(memoryview(head)[WORD.size : tail_start(head)], np.int64).reshape(-1, HEAD_ENTRY_WORDS)


def chunk_ref(key: bytes, head: Head, chunk_id: int) -> ChunkRef:
    return bytes(tail(head)) if chunk_id == TAIL_ID else (key, chunk_id)


def fixed_row_bytes(columns: Mapping[str, DType]) -> int:
    """What a decoded row takes, with its time and sequence number but without text and lists. A null takes as much."""
    return WORD_BYTES * (2 + sum(dtype.width if dtype.kind is Kind.VECTOR else 1 for dtype in columns.values()))


def row_bytes(rows: pa.Table, columns: Mapping[str, DType]) -> NDArray[np.int64]:
    """What each row takes in memory. The table need not have the columns that are neither text nor lists."""
    sizes = np.full(rows.num_rows, fixed_row_bytes(columns))
    for name, dtype in columns.items():
        if varies_in_size(dtype):
            sizes += packed_sizes(dtype, rows[name])
    return sizes


def spans_within(sizes: NDArray[np.int64], limit: int) -> Iterator[tuple[int, int]]:
    """Cuts items into consecutive spans whose sizes add up to at most `limit`. A larger item is a span of its own."""
    bounds, start = bounds_of(sizes), 0
    while start < len(sizes):
        stop = max(start + 1, int(bounds.searchsorted(bounds[start] + limit, "right")) - 1)
        yield start, stop
        start = stop


class SlabReader:
    """Reads the heads and chunks of one index, a slab at a time.

    A head does not say how many bytes its chunks have, so the bound on memory comes from three rules:

    1. The writer keeps each chunk within `CHUNK_BYTES`, unless it is a single row, and each tail within `TAIL_BYTES`.
    2. So one read asks for only as many heads or chunks as would fill a slab if each were as large as it may be.
    3. What has been read is measured as it will be once decoded, and is decoded a slab at a time.
    """

    def __init__(
        self, records: IndexRecords, index: Index, columns: Mapping[str, DType], schema: Schema | None, sync_bytes: int
    ) -> None:
        self.records, self.index, self.columns, self.schema = records, index, columns, schema
        self.slab_bytes = max(1, min(_MAX_SLAB_BYTES, sync_bytes // _SLABS_IN_BUDGET))
        self.fixed_row_bytes = fixed_row_bytes(columns)
        #: What a chunk takes beside its rows, with Python's objects for it.
        self.chunk_overhead = _CHUNK_OBJECT_BYTES + (len(columns) + 1) * COLUMN_BYTES
        self._has_text = any(map(varies_in_size, columns.values()))

    def write(self, changes: Changes) -> None:
        self.records.write(changes._replace(heads=[(key, _as_stored(head)) for key, head in changes.heads]))

    def first_heads(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """The heads of the first keys, until they fill a slab. There is at least one."""
        return [None if head is None else with_entries(head) for head in self.first_stored_heads(keys)]

    def first_stored_heads(self, keys: Sequence[bytes]) -> list[bytes | None]:
        largest = max(TAIL_ROWS * self.fixed_row_bytes, TAIL_BYTES if self._has_text else 0) + self.chunk_overhead
        at_once = max(1, self.slab_bytes // largest)
        heads: list[bytes | None] = []
        size = 0
        while len(heads) < len(keys) and size < self.slab_bytes:
            found = self.records.heads(keys[len(heads) : len(heads) + at_once])
            size += sum(map(len, filter(None, found)))
            heads += found
        return heads

    def all_heads(self) -> Iterator[dict[bytes, bytes]]:
        """The head of every key. Keys that have been given may be changed or deleted meanwhile."""
        for keys in self.records.keys():  # noqa: SIM118
            while keys:
                heads = self.first_heads(keys)
                yield {key: head for key, head in zip(keys, heads, strict=False) if head is not None}
                keys = keys[len(heads) :]

    def heads_of(self, keys: pa.LargeBinaryArray) -> Iterator[tuple[list[int], dict[bytes, bytes]]]:
        """The heads that some distinct keys have, a slab at a time, and the places of those keys."""
        start = 0
        while start < len(keys):
            stored = list(map(stored_key, keys[start : start + SLAB_KEYS].to_pylist()))
            heads = self.first_heads(stored)
            places = [place for place, head in enumerate(heads, start) if head is not None]
            yield places, {key: head for key, head in zip(stored, heads, strict=False) if head is not None}
            start += len(heads)

    def rows_of(
        self, heads: Mapping[bytes, bytes], *, whole_keys: bool = False
    ) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64], pa.Table]]:
        """All rows of some keys, a slab at a time, after each chunk's key (its place in `heads`) and entry."""
        directories = [head[WORD.size : tail_start(head)] for head in heads.values()]
        listed = np.frombuffer(b"".join(directories), np.int64).reshape(-1, HEAD_ENTRY_WORDS)
        counts = [len(directory) // ENTRY_BYTES for directory in directories]
        owners, pairs = np.repeat(np.arange(len(heads)), counts), list(heads.items())
        ids = zip(owners.tolist(), listed[:, ID].tolist(), strict=True)
        chunks = [chunk_ref(*pairs[owner], chunk_id) for owner, chunk_id in ids]
        bounds = bounds_of(counts) if whole_keys else np.arange(len(chunks) + 1)
        for start, stop, rows in self.decoded(chunks, listed[:, ROWS], bounds) if chunks else ():
            assert rows is not None
            yield owners[bounds[start] : bounds[stop]], listed[bounds[start] : bounds[stop]], rows

    def decoded(
        self,
        chunks: Sequence[ChunkRef],
        row_counts: NDArray[np.int64],
        group_bounds: NDArray[np.int64] | None = None,
        added_bytes: NDArray[np.int64] | None = None,
    ) -> Iterator[tuple[int, int, pa.Table | None]]:
        """Yields `(start, stop, rows)`: the rows of `chunks[start:stop]`, which fit in a slab.

        With `group_bounds`, the chunks form groups that stay together, `start` and `stop` number those, and `rows` is
        None if they have no chunk. `added_bytes` is what the caller will add to each group, and counts towards a slab.
        """
        bounds = np.arange(len(chunks) + 1) if group_bounds is None else group_bounds
        sizes = np.diff(bounds_of(row_counts * self.fixed_row_bytes + self.chunk_overhead)[bounds])
        sizes += 0 if added_bytes is None else added_bytes
        held: list[bytes] = []
        first = 0
        for start, stop in spans_within(np.diff(bounds_of(self._largest(chunks, row_counts))[bounds]), self.slab_bytes):
            read = self._read(chunks[bounds[start] : bounds[stop]])
            held += read
            if self._has_text and read:
                sizes[start:stop] += np.diff(
                    bounds_of(text_bytes_of_chunks(read))[bounds[start : stop + 1] - bounds[start]]
                )
            if stop < len(sizes) and sizes[first:stop].sum() < self.slab_bytes:
                continue
            places = bounds[first : stop + 1] - bounds[first]
            for low, high in spans_within(sizes[first:stop], self.slab_bytes):
                slab = held[places[low] : places[high]]
                yield first + low, first + high, decode_chunks(b"".join(slab), self.columns) if slab else None
            held, first = [], stop

    def _largest(self, chunks: Sequence[ChunkRef], row_counts: NDArray[np.int64]) -> NDArray[np.int64]:
        """The most that reading each chunk may bring."""
        sizes = row_counts * self.fixed_row_bytes + self.chunk_overhead
        if self._has_text:
            sizes = np.maximum(sizes, np.where(row_counts == 1, self.slab_bytes, CHUNK_BYTES))
        return np.where([isinstance(chunk, tuple) for chunk in chunks], sizes, 0)

    def _read(self, chunks: Sequence[ChunkRef]) -> list[bytes]:
        wanted = [chunk for chunk in chunks if isinstance(chunk, tuple)]
        found = [chunk for chunk in self.records.chunks(wanted) if chunk is not None] if wanted else []
        if len(found) != len(wanted):
            raise StorageError(lost_chunk(self.index))
        stored = iter(found)
        return [next(stored) if isinstance(chunk, tuple) else chunk for chunk in chunks]
