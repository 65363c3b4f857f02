"""Merges new rows into the chunks of their keys. Python runs per key; the rows move in bulk."""

import secrets
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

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


class _Run(NamedTuple):
    """Neighbouring entries of one key that are written again, with the new rows that belong among them."""

    start: int
    stop: int
    old_rows: int
    new_rows: int
    #: A key's last run, and no other, reaches the end of its history.
    is_last: bool


class _Key(NamedTuple):
    record: bytes
    entries: bytes
    runs: list[_Run]


@dataclass(frozen=True)
class _Chunks:
    """The chunks of run `r` are numbered from `run_bounds[r]` up to `run_bounds[r + 1]`."""

    run_bounds: list[int]
    entries: bytes
    ids: list[int]
    blobs: list[memoryview]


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
    keys = []
    reopened: list[bytes] = []
    for record, (start, stop) in zip(records, pairwise(bounds), strict=True):
        head = transaction.get(record)
        if head is None:
            keys.append(_Key(record, b"", [_Run(0, 0, 0, stop - start, is_last=True)]))
            continue
        tail_at = WORD.size + WORD.unpack_from(head)[0] * _ENTRY_BYTES
        entries = head[WORD.size : tail_at]
        words = memoryview(entries).cast("q")
        runs = _find_runs(words, times[start:stop])
        keys.append(_Key(record, entries, runs))
        for run in runs:
            for chunk_id in words[ID::ENTRY_WORDS][run.start : run.stop]:
                reopened.append(head[tail_at:] if chunk_id == TAIL_ID else _pop_chunk(transaction, index, chunk_id))

    runs = [run for key in keys for run in key.runs]
    if reopened:
        rows = _interleave(decode_chunks(b"".join(reopened), columns), rows, runs)
    _store(transaction, index, keys, _encode(transaction, rows, runs))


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
        runs.append(_Run(entry, entry + 1, sizes[entry], end - placed, is_last=False))
        placed = end
    runs.append(_Run(closed, count, sum(sizes[closed:]), len(times) - placed, is_last=True))
    return runs


def _pop_chunk(transaction: lmdb.Transaction, index: Index, chunk_id: int) -> bytes:
    chunk: bytes | None = transaction.pop(index_keys(index).chunks + CHUNK_ID.pack(chunk_id))
    if chunk is None:
        raise StorageError(
            f"The online store has lost a chunk of {index.source}. Delete its folder to have it rebuilt from the log."
        )
    return chunk


def _interleave(old: pa.Table, new: pa.Table, runs: list[_Run]) -> pa.Table:
    numbers = np.arange(len(runs))
    old_runs = np.repeat(numbers, [run.old_rows for run in runs])
    new_runs = np.repeat(numbers, [run.new_rows for run in runs])
    # Old rows stand first, so stable sorts keep equal times in sequence order.
    rows = pa.concat_tables([old.select(new.column_names), new])
    return rows.take(regroup(np.concatenate([old_runs, new_runs]), time_order(rows)))


def _encode(transaction: lmdb.Transaction, rows: pa.Table, runs: list[_Run]) -> _Chunks:
    sizes = np.array([run.old_rows + run.new_rows for run in runs], np.int64)
    is_last = np.array([run.is_last for run in runs])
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
    view = data.data
    blobs = [view[start:stop] for start, stop in pairwise(offsets.tolist())]
    return _Chunks(run_bounds.tolist(), entries.tobytes(), ids.tolist(), blobs)


def _new_ids(transaction: lmdb.Transaction, count: int) -> NDArray[np.int64]:
    record = transaction.get(NEXT_CHUNK_KEY)
    # A random start keeps a rebuilt store from giving an old ID to other rows.
    first = 1 + secrets.randbits(62) if record is None else WORD.unpack(record)[0]
    transaction.put(NEXT_CHUNK_KEY, WORD.pack(first + count))
    return np.arange(count, dtype=np.int64) + first


def _store(transaction: lmdb.Transaction, index: Index, keys: list[_Key], chunks: _Chunks) -> None:
    prefix = index_keys(index).chunks
    for chunk_id, blob in zip(chunks.ids, chunks.blobs, strict=True):
        if chunk_id != TAIL_ID:
            transaction.put(prefix + CHUNK_ID.pack(chunk_id), blob)

    chunks_of_runs = pairwise(chunks.run_bounds)
    for key in keys:
        pieces = []
        kept_from = 0
        for run in key.runs:
            first, end = next(chunks_of_runs)
            pieces.append(key.entries[kept_from * _ENTRY_BYTES : run.start * _ENTRY_BYTES])
            pieces.append(chunks.entries[first * _ENTRY_BYTES : end * _ENTRY_BYTES])
            kept_from = run.stop
        entries = b"".join(pieces)
        has_tail = end > first and chunks.ids[end - 1] == TAIL_ID
        tail = chunks.blobs[end - 1] if has_tail else b""
        transaction.put(key.record, WORD.pack(len(entries) // _ENTRY_BYTES) + entries + tail)
