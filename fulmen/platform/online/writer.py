"""Merges new rows into the chunks of their keys. Python runs per key; the rows move in bulk."""

import secrets
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import lmdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.operators.types import DType
from fulmen.planner.chunks import TIME, decode_chunks, encode_chunks
from fulmen.planner.reader import Index
from fulmen.platform.grouping import CHUNK_ROWS, Groups, bounds_of, cut, regroup, time_order
from fulmen.platform.online.layout import (
    CHUNK_ID,
    ENTRY_WORDS,
    ID,
    LAST_TIME,
    NEXT_CHUNK_KEY,
    ROWS,
    TAIL_ID,
    TAIL_ROWS,
    WORD,
    head_key,
    index_keys,
)

_ENTRY_BYTES = ENTRY_WORDS * WORD.size

# A slab of keys is merged at once. These bound its new rows, and the stored chunks that it may reopen.
_SLAB_ROWS = 2**19
_SLAB_KEYS = 2**12

#: A run is some neighbouring entries of one key that are written again, with the new rows that belong among them.
#: A key's last run, and no other, reaches the end of its history. Runs are gathered as plain words, because an object
#: for each of a million keys would keep the garbage collector busier than the merge.
_RUN = np.dtype([(name, np.int64) for name in ("start", "stop", "old_rows", "new_rows", "is_last")])
_Run = tuple[int, int, int, int, bool]


@dataclass(frozen=True)
class _Chunks:
    """The chunks of run `r` are numbered from `run_bounds[r]` up to `run_bounds[r + 1]`."""

    run_bounds: list[int]
    entries: bytes
    ids: list[int]
    data: bytes
    offsets: list[int]

    def blob(self, number: int) -> bytes:
        return self.data[self.offsets[number] : self.offsets[number + 1]]


def add_rows(
    transaction: lmdb.Transaction, index: Index, columns: Mapping[str, DType], rows: pa.Table, groups: Groups
) -> None:
    """Every one of `rows` has a later sequence number than any row stored."""
    prefix = index_keys(index).heads
    first = 0
    while first < len(groups.keys):
        start = groups.bounds[first]
        end = min(int(np.searchsorted(groups.bounds, start + _SLAB_ROWS)), first + _SLAB_KEYS, len(groups.keys))
        records = [head_key(prefix, key) for key in groups.keys[first:end].to_pylist()]
        slab = rows.take(groups.order[start : groups.bounds[end]])
        _add_slab(transaction, index, columns, records, slab, (groups.bounds[first : end + 1] - start).tolist())
        first = end


def _add_slab(
    transaction: lmdb.Transaction,
    index: Index,
    columns: Mapping[str, DType],
    records: list[bytes],
    rows: pa.Table,
    bounds: list[int],
) -> None:
    times = rows[TIME].to_numpy()
    directories = []
    run_words = array("q")
    reopened: list[bytes] = []
    for record, (first_row, end_row) in zip(records, pairwise(bounds), strict=True):
        head = transaction.get(record)
        if head is None:
            directories.append(b"")
            run_words.extend((0, 0, 0, end_row - first_row, True))
            continue
        tail_at = WORD.size + WORD.unpack_from(head)[0] * _ENTRY_BYTES
        directories.append(head[WORD.size : tail_at])
        words = memoryview(directories[-1]).cast("q")
        for run in _find_runs(words, times[first_row:end_row]):
            run_words.extend(run)
            start, stop = run[:2]
            for chunk_id in words[ID::ENTRY_WORDS][start:stop]:
                reopened.append(head[tail_at:] if chunk_id == TAIL_ID else _pop_chunk(transaction, index, chunk_id))

    runs = np.frombuffer(run_words, _RUN)
    if reopened:
        rows = _interleave(decode_chunks(b"".join(reopened), columns), rows, runs)
    chunks = _encode(transaction, rows, runs)
    prefix = index_keys(index).chunks
    for number, chunk_id in enumerate(chunks.ids):
        if chunk_id != TAIL_ID:
            transaction.put(prefix + CHUNK_ID.pack(chunk_id), chunks.blob(number))
    for record, head in zip(records, _heads(directories, runs, chunks), strict=True):
        transaction.put(record, head)


def _find_runs(words: memoryview, times: NDArray[np.int64]) -> list[_Run]:
    """Which of a key's entries must be written again to take rows of these sorted times."""
    last_times = words[LAST_TIME::ENTRY_WORDS]
    sizes = words[ROWS::ENTRY_WORDS]
    count = len(sizes)
    closed = count - 1 if words[ID::ENTRY_WORDS][-1] == TAIL_ID else count
    # A tail that overflows tops up the last chunk, so that a trickle of rows still ends in full chunks.
    if closed and sizes[closed - 1] < CHUNK_ROWS and sum(sizes[closed:]) + len(times) > TAIL_ROWS:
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


def _pop_chunk(transaction: lmdb.Transaction, index: Index, chunk_id: int) -> bytes:
    chunk: bytes | None = transaction.pop(index_keys(index).chunks + CHUNK_ID.pack(chunk_id))
    if chunk is None:
        raise StorageError(
            f"The online store has lost a chunk of {index.source}. Delete its folder to have it rebuilt from the log."
        )
    return chunk


def _interleave(old: pa.Table, new: pa.Table, runs: NDArray[np.void]) -> pa.Table:
    numbers = np.arange(len(runs))
    old_runs = np.repeat(numbers, runs["old_rows"])
    new_runs = np.repeat(numbers, runs["new_rows"])
    # Old rows stand first, so stable sorts keep equal times in sequence order.
    rows = pa.concat_tables([old.select(new.column_names), new])
    return rows.take(regroup(np.concatenate([old_runs, new_runs]), time_order(rows)))


def _encode(transaction: lmdb.Transaction, rows: pa.Table, runs: NDArray[np.void]) -> _Chunks:
    sizes = runs["old_rows"] + runs["new_rows"]
    is_last = runs["is_last"] != 0
    # An old chunk that overflows splits evenly, or each further late row would chip a tiny chunk off it.
    even_steps = np.ceil(sizes / np.maximum(1, np.ceil(sizes / CHUNK_ROWS))).astype(np.int64)
    bounds, run_bounds = cut(bounds_of(sizes), np.where(is_last, CHUNK_ROWS, even_steps))
    chunk_rows = np.diff(bounds)

    ids = _new_ids(transaction, len(chunk_rows))
    final_chunks = run_bounds[1:][is_last & (sizes > 0)] - 1
    ids[final_chunks[chunk_rows[final_chunks] <= TAIL_ROWS]] = TAIL_ID

    times = rows[TIME].to_numpy()
    entries = np.column_stack([times[bounds[:-1]], times[bounds[1:] - 1], chunk_rows, ids])
    data, offsets = encode_chunks(rows, bounds)
    return _Chunks(run_bounds.tolist(), entries.tobytes(), ids.tolist(), data.tobytes(), offsets.tolist())


def _new_ids(transaction: lmdb.Transaction, count: int) -> NDArray[np.int64]:
    record = transaction.get(NEXT_CHUNK_KEY)
    # A random start keeps a rebuilt store from giving an old ID to other rows.
    first = 1 + secrets.randbits(62) if record is None else WORD.unpack(record)[0]
    transaction.put(NEXT_CHUNK_KEY, WORD.pack(first + count))
    return np.arange(count, dtype=np.int64) + first


def _heads(directories: list[bytes], runs: NDArray[np.void], chunks: _Chunks) -> Iterator[bytes]:
    """Each key's head: its old entries, with those of each run replaced by the run's new chunks."""
    spans = zip(
        *(runs[name].tolist() for name in ("start", "stop", "is_last")), pairwise(chunks.run_bounds), strict=True
    )
    for old in directories:
        entries = bytearray()
        kept_from, is_last = 0, False
        while not is_last:
            start, stop, is_last, (first, end) = next(spans)
            entries += old[kept_from * _ENTRY_BYTES : start * _ENTRY_BYTES]
            entries += chunks.entries[first * _ENTRY_BYTES : end * _ENTRY_BYTES]
            kept_from = stop
        has_tail = end > first and chunks.ids[end - 1] == TAIL_ID
        yield WORD.pack(len(entries) // _ENTRY_BYTES) + entries + (chunks.blob(end - 1) if has_tail else b"")
