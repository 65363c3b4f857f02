"""An index holds the rows of a source by one lookup key, in the same records in every online store.

A key's rows lie in chunks, which never change, and its head lists them. A head is int64 words: the number of entries,
an entry for each chunk in time order, and then the tail, if the key has one. The tail is a small chunk of the newest
rows, and the last entry describes it. A table's wide rows have no tail: a key's newest row is a chunk of its own, so
that neither a request nor the next refresh touches the earlier ones.

Most keys have only a tail, and that chunk is all that is stored as their head. Its first word tells it apart, since the
high half has the number of its rows. Requests read it so, while `SlabReader` gives it its entry and takes that away
again, so that a writer meets heads of one form.

`histories.py` reads heads for a request. This module groups rows by key (backfill shares that), and merges new rows in.
To bound their memory, syncing, trimming and checking work on one slab of rows at a time.
"""

import hashlib
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.operators.jit import FrozenInts, inline
from fulmen.operators.types import DType, Kind
from fulmen.planner import layout
from fulmen.planner.arrow import packed_sizes, varies_in_size, whole
from fulmen.planner.chunks import decode_chunks, encode_chunks, encode_keys, text_bytes_of_chunks, word_count
from fulmen.planner.layout import (
    COLUMN_BYTES,
    ROWS_SHIFT,
    SEQUENCE,
    TIME,
    WORD_BYTES,
    DamagedRecordError,
    Schema,
)
from fulmen.planner.ordering import order_by, time_order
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
_ONE_ENTRY = struct.Struct(f"={1 + HEAD_ENTRY_WORDS}q")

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

_SLAB_KEYS = 2**12

#: Runs are gathered as plain words, because an object for each of a million keys would keep the garbage collector
#: busier than the merge. A run replaces its key's entries from `start` up to `stop`.
_RUN = np.dtype([(name, np.int64) for name in ("start", "stop", "old_rows", "new_rows", "is_last")])
_Run = tuple[int, int, int, int, bool]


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
        return _ONE_ENTRY.pack(1, first, last, rows, TAIL_ID, last_sequence) + head
    end, size = 1 + words[0] * HEAD_ENTRY_WORDS, len(words)
    if not HEAD_ENTRY_WORDS < end <= size:
        raise DamagedRecordError
    has_tail = words[end - HEAD_ENTRY_WORDS + ID] == TAIL_ID
    if (end < size) != has_tail or (has_tail and words[end] % (1 << ROWS_SHIFT) != size - end):
        raise DamagedRecordError
    return head


def _as_stored(head: bytes | None) -> bytes | None:
    return head[_ONE_ENTRY.size :] if head is not None and lists_only_tail(head) else head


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


@dataclass(frozen=True)
class Groups:
    """The rows of key `k` are `order[bounds[k]:bounds[k + 1]]`, by (time, sequence). A null key is in no group."""

    keys: pa.LargeBinaryArray
    order: NDArray[np.int64]
    bounds: NDArray[np.int64]


def group_by_key(rows: pa.Table, key: Sequence[str], by_time: NDArray[np.int64]) -> Groups:
    """`by_time` is `time_order(rows)`, which all keys of a source share. A dictionary column may give empty groups."""
    if not key:
        # `all()`: every row has the empty key.
        keys = pa.array([b""][: len(rows)], pa.large_binary())
        return Groups(keys, by_time, bounds_of([len(rows)] * len(keys)))
    values, distinct = _distinct([rows[name] for name in key])
    # Values that differ may still be one key, as 0.0 and -0.0 are, or none.
    encoded = encode_keys(distinct).dictionary_encode()
    key_order = pc.sort_indices(encoded.dictionary).to_numpy()
    # Keys are numbered from 1 in sorted order, which a B-tree takes fastest. Null keys are 0, and so come first.
    numbers = np.empty(len(key_order), np.int64)
    numbers[key_order] = np.arange(1, len(key_order) + 1)
    codes = pa.array(numbers).take(encoded.indices).fill_null(0).to_numpy().take(values)
    del values
    order, sizes = order_by(codes, len(numbers) + 1, by_time)
    return Groups(encoded.dictionary.take(key_order), order[sizes[0] :], bounds_of(sizes[1:]))


def _distinct(columns: list[pa.ChunkedArray]) -> tuple[NDArray[np.integer], list[pa.Array]]:
    """Each row's number among the distinct rows of some columns, and those rows. Only they are then spelled as keys."""
    numbers, first = _distinct_values(columns[0])
    distinct = [first]
    for column in columns[1:]:
        own, values = _distinct_values(column)
        pairs = numbers.astype(np.int64)
        pairs *= len(values)
        pairs += own
        numbers, present = _distinct_numbers(pairs, len(distinct[0]) * len(values))
        earlier, latest = np.divmod(present, max(1, len(values)))
        distinct = [*(known.take(earlier) for known in distinct), values.take(latest)]
    return numbers, distinct


def _distinct_values(column: pa.ChunkedArray) -> tuple[NDArray[np.integer], pa.Array]:
    """Of a dictionary column, the values may include some that no row has."""
    # Large strings, since the pieces of a column may add up to more than a plain string array holds.
    array = whole(column.cast(pa.large_string()) if column.num_chunks > 1 and column.type == pa.string() else column)
    if pa.types.is_dictionary(array.type):
        values = array.dictionary
        indices = array.indices.fill_null(len(values)) if array.null_count else array.indices
        return indices.to_numpy(), pa.concat_arrays([values, pa.nulls(1, values.type)])
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary


def _distinct_numbers(numbers: NDArray[np.integer], limit: int) -> tuple[NDArray[np.integer], NDArray[np.int64]]:
    """All are below `limit`. Where that is low, a table is quicker than hashing."""
    if limit > len(numbers):
        encoded = pa.array(numbers).dictionary_encode()
        return encoded.indices.to_numpy(), encoded.dictionary.to_numpy()
    is_present = np.zeros(limit, np.bool_)
    is_present[numbers] = True
    return (is_present.cumsum() - 1).take(numbers), np.flatnonzero(is_present)


def bounds_of(sizes: NDArray[np.int64 | np.bool_] | Sequence[int]) -> NDArray[np.int64]:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def cut(bounds: NDArray[np.int64], steps: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Cuts each run of rows into chunks of its step.

    Returns the chunks' bounds among the rows, and the runs' bounds among the chunks.
    """
    counts = -(-np.diff(bounds) // steps)
    run_bounds = bounds_of(counts)
    runs = np.repeat(np.arange(len(counts)), counts)
    starts = bounds[runs] + (np.arange(len(runs)) - run_bounds[runs]) * steps[runs]
    return np.append(starts, bounds[-1]), run_bounds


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
            stored = list(map(stored_key, keys[start : start + _SLAB_KEYS].to_pylist()))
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


@dataclass(frozen=True)
class Chunks:
    """The chunks of run `r` are numbered from `run_bounds[r]` up to `run_bounds[r + 1]`."""

    run_bounds: NDArray[np.int64]
    entries: NDArray[np.int64]
    data: bytes
    offsets: list[int]

    def blob(self, number: int) -> bytes:
        return self.data[self.offsets[number] : self.offsets[number + 1]]

    def added(self, keys: Sequence[bytes]) -> list[tuple[bytes, int, bytes]]:
        """Those that are no tails, as `Changes` lists them. `keys` has the key of each run."""
        runs = np.repeat(np.arange(len(keys)), np.diff(self.run_bounds))
        ids = self.entries[:, ID]
        return [(keys[runs[at]], int(ids[at]), self.blob(at)) for at in np.flatnonzero(ids != TAIL_ID).tolist()]


def add_rows(reader: SlabReader, rows: pa.Table, groups: Groups, *, is_table: bool = False) -> None:
    """Merges rows of the log into the chunks of their keys, by time and then by sequence number.

    1. The new rows, by key and time, are taken a slab at a time. A key with more than a slab goes on in the next.
    2. A slab's rows are divided into runs. A run is some neighbouring entries of one key that are written again, with
       the new rows that belong among them. A key's last run, and no other, reaches the end of its history.
    3. As many runs as fill a slab, with the stored rows that they reopen, are merged and written with their heads.

    A key may thus be written several times, and its head is whole each time. Rows that it has already are left out, so
    a writer that takes over after a kill can repeat the call.
    """
    sizes = row_bytes(rows, reader.columns)
    is_wide = is_table and _are_wide(reader, rows)
    start = 0
    while start < len(groups.order):
        # The slab has the rows from `start` up to `stop` in the groups' order, of the keys from `first` up to `end`.
        first = int(groups.bounds.searchsorted(start, "right")) - 1
        end = min(first + _SLAB_KEYS, len(groups.keys))
        candidates = groups.order[start : groups.bounds[end]][: reader.slab_bytes // reader.fixed_row_bytes]
        stop = start + max(1, int(sizes.take(candidates).cumsum().searchsorted(reader.slab_bytes, "right")))
        end = max(first + 1, int(groups.bounds.searchsorted(stop, "right")) - 1)
        keys = list(map(stored_key, groups.keys[first:end].to_pylist()))
        heads = reader.first_heads(keys)
        bounds = groups.bounds[first : first + len(heads) + 1].clip(start, stop)
        slab = rows.take(groups.order[start : bounds[-1]])
        _add_slab(reader, keys[: len(heads)], heads, slab, bounds - start, is_wide)
        start = int(bounds[-1])


def _are_wide(reader: SlabReader, rows: pa.Table) -> bool:
    pooled = (rows[name] for name, dtype in reader.columns.items() if dtype.is_pooled)
    size: float = sum(column.nbytes * (1 - column.null_count / max(1, len(rows))) for column in pooled)
    return size > len(rows) * (WIDE_ROW_BYTES + reader.chunk_overhead)


def _add_slab(
    reader: SlabReader,
    keys: list[bytes],
    heads: list[bytes | None],
    rows: pa.Table,
    bounds: NDArray[np.int64],
    is_wide: bool,
) -> None:
    directories = [b"" if head is None else head[WORD.size : tail_start(head)] for head in heads]
    listed = np.frombuffer(b"".join(directories), np.int64).reshape(-1, HEAD_ENTRY_WORDS)
    are_newest = not len(listed) or listed[:, LAST_SEQUENCE].max() < rows[SEQUENCE].to_numpy().min()
    if not are_newest:
        rows, bounds = _unseen(reader, keys, heads, rows, bounds)
    times, sizes = rows[TIME].to_numpy(), row_bytes(rows, reader.columns)
    limits = _row_limits(sizes)
    run_words, reopened_rows = array("q"), array("q")
    reopened: list[ChunkRef] = []
    for key, head, directory, (first_row, end_row) in zip(
        keys, heads, directories, pairwise(bounds.tolist()), strict=True
    ):
        if head is None:
            run_words.extend((0, 0, 0, end_row - first_row, True))
            continue
        words = memoryview(directory).cast("q")
        if words[ID] == TAIL_ID:
            run_words.extend((0, 1, words[ROWS], end_row - first_row, True))
            reopened.append(head[_ONE_ENTRY.size :])
            reopened_rows.append(words[ROWS])
            continue
        places: NDArray[np.int64] = times[first_row:end_row]
        ends: Sequence[int] = words[LAST_TIME::HEAD_ENTRY_WORDS]
        if not are_newest:
            places, ends = np.arange(len(places)), _rows_before_ends(reader, key, head, rows[first_row:end_row])
        for run in _find_runs(words, places, ends, *limits, is_wide):
            run_words.extend(run)
            reopened_rows.extend(words[ROWS::HEAD_ENTRY_WORDS][run[0] : run[1]])
            for chunk_id in words[ID::HEAD_ENTRY_WORDS][run[0] : run[1]]:
                reopened.append(head[WORD.size + len(directory) :] if chunk_id == TAIL_ID else (key, chunk_id))

    runs = np.frombuffer(run_words, _RUN)
    owners = bounds_of(runs["is_last"])[:-1].tolist()
    row_bounds, chunk_bounds = bounds_of(runs["new_rows"]), bounds_of(runs["stop"] - runs["start"])
    new_bytes = np.diff(bounds_of(sizes)[row_bounds]) + reader.chunk_overhead
    splicer = _HeadSplicer(keys, heads, directories)
    for first, end, old in reader.decoded(reopened, np.array(reopened_rows, np.int64), chunk_bounds, new_bytes):
        merged, slab_runs = rows[row_bounds[first] : row_bounds[end]], runs[first:end]
        if old is not None:
            merged = _interleave(old, merged, slab_runs, are_newest)
        counts = slab_runs["old_rows"] + slab_runs["new_rows"]
        chunks = encode(reader, merged, counts, slab_runs["is_last"] != 0, is_wide=is_wide)
        added = chunks.added([keys[owner] for owner in owners[first:end]])
        removed = [chunk for chunk in reopened[chunk_bounds[first] : chunk_bounds[end]] if isinstance(chunk, tuple)]
        reader.write(Changes(list(splicer.heads(slab_runs, chunks)), added, removed))


def _unseen(
    reader: SlabReader, keys: list[bytes], heads: list[bytes | None], rows: pa.Table, bounds: NDArray[np.int64]
) -> tuple[pa.Table, NDArray[np.int64]]:
    """Without the rows that a writer who was killed has already given to some keys."""
    numbers, times = rows[SEQUENCE].to_numpy(), rows[TIME].to_numpy()
    suspects: list[ChunkRef] = []
    row_counts = []
    for key, head, (start, stop) in zip(keys, heads, pairwise(bounds.tolist()), strict=True):
        if head is not None:
            listed = entries(head)
            overlaps = (listed[:, FIRST_TIME] <= times[stop - 1]) & (listed[:, LAST_TIME] >= times[start])
            for entry in listed[overlaps & (listed[:, LAST_SEQUENCE] >= numbers[start:stop].min())].tolist():
                suspects.append(chunk_ref(key, head, entry[ID]))
                row_counts.append(entry[ROWS])
    is_new = np.ones(len(numbers), np.bool_)
    for _, _, stored in reader.decoded(suspects, np.array(row_counts, np.int64)):
        assert stored is not None
        is_new &= ~np.isin(numbers, stored[SEQUENCE].to_numpy())
    return rows.filter(is_new), bounds_of(is_new)[bounds]


def _rows_before_ends(reader: SlabReader, key: bytes, head: bytes, rows: pa.Table) -> list[int]:
    """For each of a key's entries, how many of its new rows belong before the last row of that chunk."""
    listed, times, numbers = entries(head), rows[TIME].to_numpy(), rows[SEQUENCE].to_numpy()
    counts, stops = times.searchsorted(listed[:, LAST_TIME]), times.searchsorted(listed[:, LAST_TIME], "right")
    for entry in np.flatnonzero(counts < stops).tolist():
        tied = numbers[counts[entry] : stops[entry]]
        # The entry has only the chunk's greatest sequence number, which need not be that of its last row.
        if tied[0] < listed[entry, LAST_SEQUENCE]:
            for _, _, stored in reader.decoded([chunk_ref(key, head, int(listed[entry, ID]))], listed[[entry], ROWS]):
                assert stored is not None
                counts[entry] += tied.searchsorted(stored[SEQUENCE][-1].as_py())
    ends: list[int] = counts.tolist()
    return ends


def _row_limits(sizes: NDArray[np.int64]) -> tuple[int, int]:
    """How many rows of the mean of these sizes a chunk holds, and how many a tail."""
    mean = max(1, int(sizes.sum()) // max(1, len(sizes)))
    return min(CHUNK_ROWS, max(1, CHUNK_BYTES // mean)), min(TAIL_ROWS, TAIL_BYTES // mean)


def _find_runs(
    words: memoryview,
    times: NDArray[np.int64],
    last_times: Sequence[int],
    chunk_rows: int,
    tail_rows: int,
    is_wide: bool,
) -> list[_Run]:
    """Which of a key's entries must be written again to take rows of these sorted times.

    `last_times` has that of each entry. Any other numbers that order the rows among the entries do as well as times.
    """
    sizes = words[ROWS::HEAD_ENTRY_WORDS]
    count = len(sizes)
    closed = count - 1 if words[ID::HEAD_ENTRY_WORDS][-1] == TAIL_ID else count
    # A tail that overflows tops up the last chunk, so that a trickle of rows still ends in full chunks. Large rows
    # stop at two tails, which is a large chunk already, since each top-up writes all of it again.
    full = chunk_rows if tail_rows == TAIL_ROWS else 2 * tail_rows
    if is_wide:
        # A long run of single rows is joined, once, so that a key that changes often keeps a short head.
        if min(closed, chunk_rows) >= TAIL_ROWS and sum(sizes[closed - TAIL_ROWS : closed]) == TAIL_ROWS:
            closed -= TAIL_ROWS
    elif closed and sizes[closed - 1] < full and sum(sizes[closed:]) + len(times) > tail_rows:
        closed -= 1

    runs = []
    placed = 0
    while closed and placed < len(times) and times[placed] < last_times[closed - 1]:
        # A late row goes after the rows of its own time, so into the first chunk that ends later.
        entry = bisect_right(last_times, int(times[placed]))
        end = int(times.searchsorted(last_times[entry]))
        runs.append((entry, entry + 1, sizes[entry], end - placed, False))
        placed = end
    runs.append((closed, count, sum(sizes[closed:]), len(times) - placed, True))
    return runs


def _interleave(old: pa.Table, new: pa.Table, runs: NDArray[np.void], are_newest: bool) -> pa.Table:
    numbers = np.arange(len(runs))
    old_runs = np.repeat(numbers, runs["old_rows"])
    new_runs = np.repeat(numbers, runs["new_rows"])
    rows = pa.concat_tables([old.select(new.column_names), new])
    # Old rows stand first, so stable sorts keep equal times in sequence order if the new rows are the newest.
    if are_newest:
        by_time = time_order(rows)
    else:
        by_time = rows[SEQUENCE].to_numpy().argsort()
        by_time = by_time[time_order(rows.select([TIME]).take(by_time))]
    return rows.take(order_by(np.concatenate([old_runs, new_runs]), len(runs), by_time)[0])


def encode(
    reader: SlabReader, rows: pa.Table, sizes: NDArray[np.int64], is_last: NDArray[np.bool_], *, is_wide: bool = False
) -> Chunks:
    """Cuts runs of these sizes into chunks. A few rows at the end of a key's last run become its tail.

    If the rows are wide, the last of them becomes a chunk of its own instead.
    """
    widths, row_bounds = row_bytes(rows, reader.columns), bounds_of(sizes)
    byte_bounds, (full, _) = bounds_of(widths), _row_limits(widths)
    # An old chunk that overflows splits evenly, or each further late row would chip a tiny chunk off it.
    even_steps = np.ceil(sizes / np.maximum(1, np.ceil(sizes / full))).astype(np.int64)
    bounds, _ = cut(row_bounds, np.where(is_last | (sizes == 0), full, even_steps))
    if is_wide:
        bounds = np.union1d(bounds, row_bounds[1:][is_last & (sizes > 0)] - 1)
    # Rows with long text may still make a chunk too large, and it is halved until they do not.
    while (is_large := (np.diff(byte_bounds[bounds]) > CHUNK_BYTES) & (np.diff(bounds) > 1)).any():
        bounds = np.union1d(bounds, (bounds[:-1] + bounds[1:])[is_large] // 2)
    run_bounds, chunk_rows = bounds.searchsorted(row_bounds), np.diff(bounds)

    is_stored = np.ones(len(chunk_rows), np.bool_)
    final_chunks = run_bounds[1:][is_last & (sizes > 0)] - 1
    is_small = (chunk_rows <= TAIL_ROWS) & (np.diff(byte_bounds[bounds]) <= TAIL_BYTES)
    is_stored[final_chunks] = is_wide | ~is_small[final_chunks]
    ids = np.full(len(chunk_rows), TAIL_ID)
    if count := int(is_stored.sum()):
        ids[is_stored] = reader.records.new_ids(count) + np.arange(count)

    times, starts = rows[TIME].to_numpy(), bounds[:-1]
    lasts = np.maximum.reduceat(rows[SEQUENCE].to_numpy(), starts)
    data, offsets = encode_chunks(rows, bounds, reader.schema)
    listed = np.column_stack([times[starts], times[bounds[1:] - 1], chunk_rows, ids, lasts])
    return Chunks(run_bounds, listed, data.tobytes(), offsets.tolist())


class _HeadSplicer:
    """Makes the new heads of a slab's keys from their runs, which come in order and some at a time."""

    def __init__(self, keys: list[bytes], heads: list[bytes | None], directories: list[bytes]) -> None:
        self._keys, self._heads, self._directories = keys, heads, directories
        #: The key that the next run belongs to, its new entries so far, and the first old entry that those leave.
        self._state = 0, bytearray(), 0

    def heads(self, runs: NDArray[np.void], chunks: Chunks) -> Iterator[tuple[bytes, bytes]]:
        """Each key's old entries, with those of each run replaced by the run's new chunks."""
        columns = (runs[name].tolist() for name in ("start", "stop", "is_last"))
        new, ids = chunks.entries.tobytes(), chunks.entries[:, ID].tolist()
        key, listed, kept_from = self._state
        for start, stop, is_last, (first, end) in zip(*columns, pairwise(chunks.run_bounds.tolist()), strict=True):
            if start:
                listed += self._directories[key][kept_from * ENTRY_BYTES : start * ENTRY_BYTES]
            listed += new[first * ENTRY_BYTES : end * ENTRY_BYTES]
            kept_from = stop
            if is_last:
                new_tail = chunks.blob(end - 1) if end > first and ids[end - 1] == TAIL_ID else b""
                yield self._keys[key], WORD.pack(len(listed) // ENTRY_BYTES) + listed + new_tail
                key, listed, kept_from = key + 1, bytearray(), 0
        self._state = key, listed, kept_from
        if listed and (old := self._heads[key]):
            # The key has runs to come, and keeps the rest of its old head until then.
            count = (len(listed) + len(self._directories[key])) // ENTRY_BYTES - kept_from
            yield self._keys[key], WORD.pack(count) + listed + old[WORD.size + kept_from * ENTRY_BYTES :]
