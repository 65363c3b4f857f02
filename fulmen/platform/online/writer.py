"""Merges new rows into the chunks of their keys. Python runs per key; the rows move in bulk."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.operators.types import DType
from fulmen.planner.chunks import SEQUENCE, TIME, decode_chunks, encode_chunks
from fulmen.planner.reader import Index
from fulmen.platform.grouping import CHUNK_ROWS, Groups, bounds_of, cut, regroup, time_order
from fulmen.platform.online.heads import (
    ENTRY_BYTES,
    ENTRY_WORDS,
    ID,
    LAST_SEQUENCE,
    LAST_TIME,
    ONLY_TAIL_AT,
    ROWS,
    TAIL_ID,
    TAIL_ROWS,
    WORD,
    tail_start,
)
from fulmen.platform.online.layout import stored_key
from fulmen.platform.online.protocol import Changes, Records
from fulmen.platform.online.state import lost_chunk

# A slab of keys is merged at once. These bound its new rows, and the stored chunks that it may reopen.
_SLAB_ROWS = 2**18
_SLAB_BYTES = 2**25
_SLAB_KEYS = 2**12

#: A run is some neighbouring entries of one key that are written again, with the new rows that belong among them.
#: A key's last run, and no other, reaches the end of its history. Runs are gathered as plain words, because an object
#: for each of a million keys would keep the garbage collector busier than the merge.
_RUN = np.dtype([(name, np.int64) for name in ("start", "stop", "old_rows", "new_rows", "is_last")])
_Run = tuple[int, int, int, int, bool]


@dataclass(frozen=True)
class Chunks:
    """The chunks of run `r` are numbered from `run_bounds[r]` up to `run_bounds[r + 1]`."""

    run_bounds: NDArray[np.int64]
    entries: NDArray[np.int64]
    data: bytes
    offsets: list[int]

    def blob(self, number: int) -> bytes:
        return self.data[self.offsets[number] : self.offsets[number + 1]]


def add_rows(records: Records, index: Index, columns: Mapping[str, DType], rows: pa.Table, groups: Groups) -> None:
    """`rows` are a stretch of the log, and the store has all before it. What a key already has of it is left out."""
    slab_rows = max(1, min(_SLAB_ROWS, rows.num_rows * _SLAB_BYTES // max(1, rows.nbytes)))
    first = 0
    while first < len(groups.keys):
        start = int(groups.bounds[first])
        end = min(int(np.searchsorted(groups.bounds, start + slab_rows, "right")) - 1, first + _SLAB_KEYS)
        keys = list(map(stored_key, groups.keys[first : max(end, first + 1)].to_pylist()))
        first += len(keys)
        slab = rows.take(groups.order[start : groups.bounds[first]])
        _add_slab(records, index, columns, keys, slab, groups.bounds[first - len(keys) : first + 1] - start)


def read_chunks(records: Records, index: Index, wanted: Sequence[tuple[bytes, int]]) -> list[bytes]:
    chunks = [chunk for chunk in records.chunks(wanted) if chunk is not None] if wanted else []
    if len(chunks) != len(wanted):
        raise StorageError(lost_chunk(index))
    return chunks


def _add_slab(
    records: Records,
    index: Index,
    columns: Mapping[str, DType],
    keys: list[bytes],
    rows: pa.Table,
    bounds: NDArray[np.int64],
) -> None:
    heads = records.heads(keys)
    directories = [b"" if head is None else head[WORD.size : tail_start(head)] for head in heads]
    rows, bounds = _unseen(directories, rows, bounds)
    times = rows[TIME].to_numpy()
    run_words = array("q")
    #: None stands for the next of `removed`.
    reopened: list[bytes | None] = []
    removed = []
    for key, head, directory, (first_row, end_row) in zip(
        keys, heads, directories, pairwise(bounds.tolist()), strict=True
    ):
        if head is None:
            run_words.extend((0, 0, 0, end_row - first_row, True))
            continue
        words = memoryview(directory).cast("q")
        if words[ID] == TAIL_ID:
            run_words.extend((0, 1, words[ROWS], end_row - first_row, True))
            reopened.append(head[ONLY_TAIL_AT:])
            continue
        for run in _find_runs(words, times[first_row:end_row]):
            run_words.extend(run)
            for chunk_id in words[ID::ENTRY_WORDS][run[0] : run[1]]:
                reopened.append(head[WORD.size + len(directory) :] if chunk_id == TAIL_ID else None)
                if chunk_id != TAIL_ID:
                    removed.append((key, chunk_id))

    runs = np.frombuffer(run_words, _RUN)
    if reopened:
        stored = iter(read_chunks(records, index, removed))
        rows = _interleave(decode_chunks(b"".join([one or next(stored) for one in reopened]), columns), rows, runs)
    chunks = encode(records, rows, runs["old_rows"] + runs["new_rows"], runs["is_last"] != 0)
    owners = np.repeat(bounds_of(runs["is_last"])[:-1], np.diff(chunks.run_bounds))
    ids = chunks.entries[:, ID]
    added = [(keys[owners[at]], int(ids[at]), chunks.blob(at)) for at in np.flatnonzero(ids != TAIL_ID).tolist()]
    records.write(Changes(list(zip(keys, _heads(directories, runs, chunks), strict=True)), added, removed))


def _unseen(directories: list[bytes], rows: pa.Table, bounds: NDArray[np.int64]) -> tuple[pa.Table, NDArray[np.int64]]:
    """Without the rows that a writer who was killed has already given to some keys."""
    stored = np.frombuffer(b"".join(directories), np.int64)[LAST_SEQUENCE::ENTRY_WORDS]
    numbers = rows[SEQUENCE].to_numpy()
    if not len(stored) or stored.max() < numbers.min():
        return rows, bounds
    lasts = np.zeros(len(directories), np.int64)
    np.maximum.at(lasts, np.repeat(np.arange(len(lasts)), [len(one) // ENTRY_BYTES for one in directories]), stored)
    is_new = numbers > np.repeat(lasts, np.diff(bounds))
    return rows.filter(is_new), bounds_of(is_new)[bounds]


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


def _interleave(old: pa.Table, new: pa.Table, runs: NDArray[np.void]) -> pa.Table:
    numbers = np.arange(len(runs))
    old_runs = np.repeat(numbers, runs["old_rows"])
    new_runs = np.repeat(numbers, runs["new_rows"])
    # Old rows stand first, so stable sorts keep equal times in sequence order.
    rows = pa.concat_tables([old.select(new.column_names), new])
    return rows.take(regroup(np.concatenate([old_runs, new_runs]), time_order(rows)))


def encode(records: Records, rows: pa.Table, sizes: NDArray[np.int64], is_last: NDArray[np.bool_]) -> Chunks:
    """Cuts runs of these sizes into chunks. A few rows at the end of a key's last run become its tail."""
    # An old chunk that overflows splits evenly, or each further late row would chip a tiny chunk off it.
    even_steps = np.ceil(sizes / np.maximum(1, np.ceil(sizes / CHUNK_ROWS))).astype(np.int64)
    bounds, run_bounds = cut(bounds_of(sizes), np.where(is_last, CHUNK_ROWS, even_steps))
    chunk_rows = np.diff(bounds)

    is_stored = np.ones(len(chunk_rows), np.bool_)
    final_chunks = run_bounds[1:][is_last & (sizes > 0)] - 1
    is_stored[final_chunks[chunk_rows[final_chunks] <= TAIL_ROWS]] = False
    ids = np.full(len(chunk_rows), TAIL_ID)
    if count := int(is_stored.sum()):
        ids[is_stored] = records.new_ids(count) + np.arange(count)

    times, starts = rows[TIME].to_numpy(), bounds[:-1]
    lasts = np.maximum.reduceat(rows[SEQUENCE].to_numpy(), starts)
    data, offsets = encode_chunks(rows, bounds)
    entries = np.column_stack([times[starts], times[bounds[1:] - 1], chunk_rows, ids, lasts])
    return Chunks(run_bounds, entries, data.tobytes(), offsets.tolist())


def _heads(directories: list[bytes], runs: NDArray[np.void], chunks: Chunks) -> Iterator[bytes]:
    """Each key's head: its old entries, with those of each run replaced by the run's new chunks."""
    columns = (runs[name].tolist() for name in ("start", "stop", "is_last"))
    spans = zip(*columns, pairwise(chunks.run_bounds.tolist()), strict=True)
    new, ids = chunks.entries.tobytes(), chunks.entries[:, ID].tolist()
    for old in directories:
        entries = bytearray()
        kept_from, is_last = 0, False
        while not is_last:
            start, stop, is_last, (first, end) = next(spans)
            if start:
                entries += old[kept_from * ENTRY_BYTES : start * ENTRY_BYTES]
            entries += new[first * ENTRY_BYTES : end * ENTRY_BYTES]
            kept_from = stop
        has_tail = end > first and ids[end - 1] == TAIL_ID
        yield WORD.pack(len(entries) // ENTRY_BYTES) + entries + (chunks.blob(end - 1) if has_tail else b"")
