"""The sources that a stage joins. Any task may need any of their keys, so each is stored once as an index.

The source is shuffled by its key, as a stage's own events are. `index_partition` turns each partition into a table of
chunks, sorted by the hash of their key. `JoinedReader` searches those tables. If they fit in memory, they stay
mapped, and chunks are read where they lie. Otherwise it maps one table at a time, and copies what a batch needs.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.jobs.backfill.partitioning import Partitioner, ShuffleKeys, hash_encoded_keys
from fulmen.jobs.backfill.scheduler import TaskContext, TaskResult
from fulmen.jobs.backfill.shuffle import ShufflePart
from fulmen.operators.jit import Ints
from fulmen.operators.types import INT_MAX, DType
from fulmen.planner.arrow import bounds_of, parts_of_binary
from fulmen.planner.layout import Located
from fulmen.planner.reader import Fetch, History, Index, Reader, Unavailable
from fulmen.platform.memory_store import ChunkedEvents, SourceStats

#: The joins of one batch get one part in so many of a task's memory.
JOIN_DIVISOR = 4
#: Joined sources fit in memory if they take at most one part in so many of the store's, which all tasks share.
_STORE_DIVISOR = 2


class JoinedSource(NamedTuple):
    lookup: Index
    #: The types of the key's columns.
    key_types: tuple[DType, ...]
    stats: SourceStats
    partitioner: Partitioner
    #: What `index_partition` stored for each partition that has rows, by its number, in order.
    tables: tuple[tuple[int, ShufflePart], ...]
    nbytes: int


def index_partition(
    context: TaskContext, group: str, index: Index, types: Sequence[DType], is_table: bool, rows: Sequence[ShufflePart]
) -> TaskResult:
    """Stores a row for each chunk."""
    chunked = ChunkedEvents.of([context.store.take(part) for part in rows], index.key)
    directory, count = chunked.directory, len(chunked.offsets) - 1
    keys, key_bounds = pa.array(list(directory.numbers), pa.large_binary()), directory.key_bounds[:-1]
    owners = np.repeat(np.arange(len(keys)), np.diff(key_bounds))
    ends = directory.last_times
    if is_table:
        # A table's last row in a chunk holds until the key's next chunk begins.
        ends = np.roll(directory.first_times, -1)
        ends[key_bounds[1:] - 1] = INT_MAX
    buffers = [None, pa.py_buffer(chunked.offsets), pa.py_buffer(chunked.data)]
    hashes = hash_encoded_keys(keys, types)[owners]
    table = pa.table(
        {
            "hash": hashes,
            "key": keys.take(owners),
            "start": directory.first_times,
            "end": ends,
            "chunk": pa.Array.from_buffers(pa.large_binary(), count, buffers),
        }
    ).take(np.argsort(hashes, kind="stable"))
    return TaskResult((context.store.put(group, table),), nbytes=table.nbytes)


class JoinedReader:
    """Answers the fetches of joins from their sources' indexes, and passes the others on to the partition's reader."""

    def __init__(self, context: TaskContext, sources: Sequence[JoinedSource], own: Reader) -> None:
        self._tables, self._own = context.mapped, own
        self._sources = {source.lookup: source for source in sources}
        self._max_bytes = context.budget.task_bytes // JOIN_DIVISOR
        self._fits = sum(source.nbytes for source in sources) <= context.budget.store_bytes // _STORE_DIVISOR
        self._tables.keep_only({part for source in sources for _, part in source.tables})

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        return [self._history(fetch) if fetch.is_join else self._own.read([fetch])[0] for fetch in fetches]

    def _history(self, fetch: Fetch) -> History | Unavailable:
        source, keys = self._sources[fetch.lookup], pa.array(fetch.keys, pa.large_binary())
        hashes = hash_encoded_keys(keys, source.key_types)
        since, until = np.array(fetch.since, np.int64), np.array(fetch.until, np.int64)
        owners, addresses, held = [hashes[:0]], [hashes[:0]], []
        for part, wanted in _partitions_of(source, hashes):
            table = self._tables.get(part, keep=self._fits)
            stored_hashes, starts, ends = (table[name].chunk(0).to_numpy() for name in ("hash", "start", "end"))
            firsts, stops = (stored_hashes.searchsorted(hashes[wanted], side) for side in ("left", "right"))
            asking = np.repeat(wanted, stops - firsts)
            found = np.arange(len(asking)) + np.repeat(firsts - bounds_of(stops - firsts)[:-1], stops - firsts)
            is_needed = (starts[found] < until[asking]) & (ends[found] >= since[asking])
            is_needed &= pc.equal(table["key"].chunk(0).take(found), keys.take(asking)).to_numpy(zero_copy_only=False)
            found, chunks = found[is_needed], table["chunk"].chunk(0)
            offsets, data = parts_of_binary(chunks)
            # More than its share stays in the file, whose pages the system can take back.
            if not self._fits and (offsets[found + 1] - offsets[found]).sum() * len(source.tables) <= self._max_bytes:
                (offsets, data), found = parts_of_binary(chunks.take(found)), np.arange(len(found))
            owners.append(asking[is_needed])
            addresses.append(data.ctypes.data + offsets[found])
            held.append(data)
        by_key = np.concatenate(owners)
        bounds = bounds_of(np.bincount(by_key, minlength=len(keys)))
        located = Located(np.concatenate(addresses)[np.argsort(by_key, kind="stable")], held)
        return source.stats.history(located, np.column_stack([bounds[:-1], bounds[1:]]), {})


def _partitions_of(source: JoinedSource, hashes: Ints) -> Iterator[tuple[ShufflePart, Ints]]:
    """Each table that may have some of the keys, with their places in order of hash. A hot key is in several."""
    partitioner, order = source.partitioner, np.argsort(hashes)
    zeros = np.zeros(len(order), np.int64)
    numbers = partitioner.assign(ShuffleKeys(hashes[order], zeros, zeros))
    for number, part in source.tables:
        if number < partitioner.cold:
            wanted = order[numbers == number]
        else:
            hot = bisect_right(partitioner.firsts, number - partitioner.cold) - 1
            wanted = np.flatnonzero(hashes == partitioner.hot[hot])
        if len(wanted):
            yield part, wanted
