"""Merges new rows into the chunks and heads of an index, which `index.py` describes."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.planner.arrow import bounds_of
from fulmen.planner.chunks import encode_chunks
from fulmen.planner.grouping import KeyGroups, cut
from fulmen.planner.layout import (
    SEQUENCE,
    TIME,
)
from fulmen.planner.ordering import order_by, time_order
from fulmen.platform.online import index
from fulmen.platform.online.index import (
    ENTRY_BYTES,
    FIRST_TIME,
    HEAD_ENTRY_WORDS,
    ID,
    LAST_SEQUENCE,
    LAST_TIME,
    ONE_ENTRY,
    ROWS,
    TAIL_ID,
    WORD,
    ChunkRef,
    SlabReader,
    chunk_ref,
    entries,
    row_bytes,
    stored_key,
    tail_start,
)
from fulmen.platform.online.store import Changes

#: Runs are gathered as plain words, because an object for each of a million keys would keep the garbage collector
#: busier than the merge. A run replaces its key's entries from `start` up to `stop`.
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

    def added(self, keys: Sequence[bytes]) -> list[tuple[bytes, int, bytes]]:
        """Those that are no tails, as `Changes` lists them. `keys` has the key of each run."""
        runs = np.repeat(np.arange(len(keys)), np.diff(self.run_bounds))
        ids = self.entries[:, ID]
        return [(keys[runs[at]], int(ids[at]), self.blob(at)) for at in np.flatnonzero(ids != TAIL_ID).tolist()]


def add_rows(reader: SlabReader, rows: pa.Table, groups: KeyGroups, *, is_table: bool = False) -> None:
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
        end = min(first + index.SLAB_KEYS, len(groups.keys))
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
    return size > len(rows) * (index.WIDE_ROW_BYTES + reader.chunk_overhead)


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
            reopened.append(head[ONE_ENTRY.size :])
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
    return min(index.CHUNK_ROWS, max(1, index.CHUNK_BYTES // mean)), min(index.TAIL_ROWS, index.TAIL_BYTES // mean)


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
    full = chunk_rows if tail_rows == index.TAIL_ROWS else 2 * tail_rows
    if is_wide:
        # A long run of single rows is joined, once, so that a key that changes often keeps a short head.
        if (
            min(closed, chunk_rows) >= index.TAIL_ROWS
            and sum(sizes[closed - index.TAIL_ROWS : closed]) == index.TAIL_ROWS
        ):
            closed -= index.TAIL_ROWS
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
    while (is_large := (np.diff(byte_bounds[bounds]) > index.CHUNK_BYTES) & (np.diff(bounds) > 1)).any():
        bounds = np.union1d(bounds, (bounds[:-1] + bounds[1:])[is_large] // 2)
    run_bounds, chunk_rows = bounds.searchsorted(row_bounds), np.diff(bounds)

    is_stored = np.ones(len(chunk_rows), np.bool_)
    final_chunks = run_bounds[1:][is_last & (sizes > 0)] - 1
    is_small = (chunk_rows <= index.TAIL_ROWS) & (np.diff(byte_bounds[bounds]) <= index.TAIL_BYTES)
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
