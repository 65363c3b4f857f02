"""Bounds the memory of syncing, trimming and checking: each works on one slab of rows at a time.

A head does not say how many bytes its chunks have, so the bound comes from three rules:

1. The writer keeps every chunk within `CHUNK_BYTES`, unless it is a single row, and every tail within `TAIL_BYTES`.
2. One read therefore asks for only as many heads or chunks as would fill a slab if each were as large as it may be.
3. What has been read is measured as it will be once decoded, and is decoded a slab at a time.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.operators.types import DType, Kind
from fulmen.planner.chunks import decode_chunks
from fulmen.planner.chunks.encode import text_bytes_of_chunks
from fulmen.planner.chunks.layout import ENTRY_WORDS, WORD_BYTES
from fulmen.planner.reader import Index
from fulmen.platform.grouping import bounds_of
from fulmen.platform.online.heads import TAIL_ROWS
from fulmen.platform.online.protocol import Records
from fulmen.platform.online.state import lost_chunk

#: Rows of up to 1 KB reach the limits on a chunk's and a tail's rows before these.
CHUNK_BYTES = 2**20
TAIL_BYTES = 2**17

#: Decoding, merging and encoding hold a slab about a dozen times over, which comes to a fifth of the budget.
_SLABS_IN_BUDGET = 64
#: A larger slab is no faster.
_MAX_SLAB_BYTES = 2**24

#: A tail, or the key and ID of a stored chunk.
ChunkRef = bytes | tuple[bytes, int]


def fixed_row_bytes(columns: Mapping[str, DType]) -> int:
    """What a decoded row takes, with its time and sequence number but without its text. A null takes as much."""
    return WORD_BYTES * (2 + sum(dtype.width if dtype.kind is Kind.VECTOR else 1 for dtype in columns.values()))


def row_bytes(rows: pa.Table, columns: Mapping[str, DType]) -> NDArray[np.int64]:
    """What each row takes in memory. The table need not have the columns that are not text."""
    sizes = np.full(rows.num_rows, fixed_row_bytes(columns))
    for name, dtype in columns.items():
        if dtype is DType.STR:
            sizes += pc.binary_length(rows[name]).fill_null(0).to_numpy()
    return sizes


def spans_within(sizes: NDArray[np.int64], limit: int) -> Iterator[tuple[int, int]]:
    """Cuts items into consecutive spans whose sizes add up to at most `limit`. A larger item is a span of its own."""
    bounds, start = bounds_of(sizes), 0
    while start < len(sizes):
        stop = max(start + 1, int(bounds.searchsorted(bounds[start] + limit, "right")) - 1)
        yield start, stop
        start = stop


class SlabReader:
    """Reads the heads and chunks of one index, a slab at a time."""

    def __init__(self, records: Records, index: Index, columns: Mapping[str, DType], sync_bytes: int) -> None:
        self.records, self.index, self.columns = records, index, columns
        self.slab_bytes = max(1, min(_MAX_SLAB_BYTES, sync_bytes // _SLABS_IN_BUDGET))
        self.fixed_row_bytes = fixed_row_bytes(columns)
        #: A chunk describes each of its columns, which outweighs the values of a key with few rows.
        self.chunk_overhead = (len(columns) + 2) * ENTRY_WORDS * WORD_BYTES
        self._has_text = DType.STR in columns.values()

    def first_heads(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """The heads of the first keys, until they fill a slab. There is at least one."""
        # Earlier versions limited a tail by its rows alone.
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
