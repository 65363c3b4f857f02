"""The tasks that shuffle and compute a stage. `stage_run.py` says in which order they run.

Every task reads from the store or from a source, puts new files in its group, and may run twice.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.jobs.backfill.hot_keys import HotKeyReader
from fulmen.jobs.backfill.joins import JOIN_DIVISOR, JoinedReader, JoinedSource
from fulmen.jobs.backfill.partitioning import (
    Partitioner,
    ShuffleKeys,
    hash_columns,
    keys_of_records,
    sampled,
    sampled_range,
)
from fulmen.jobs.backfill.records import ROW, Headers, RecordLayout, Records, RecordView, statuses_in
from fulmen.jobs.backfill.scheduler import NotReadyRows, TaskContext, TaskResult
from fulmen.jobs.backfill.shuffle import ShuffleFile, ShufflePart
from fulmen.jobs.backfill.sources import InputSplit, StageEvents
from fulmen.jobs.backfill.stages import Graph, merges_sketches, run_graph
from fulmen.operators.jit import Ints
from fulmen.operators.types import NULL, DType
from fulmen.planner.arrow import concat_tables, decode_dictionaries
from fulmen.planner.layout import SEQUENCE, TIME
from fulmen.planner.ordering import number_distinct, order_by, time_order
from fulmen.planner.reader import Fetch, History, Index, Reader, Unavailable
from fulmen.platform.memory_store import ChunkedEvents, MemoryReader, SourceStats

#: Events are partitioned in tables that take one part in so many of a task's memory.
_PARTITIONING_DIVISOR = 8
#: Text stays dictionary-encoded in a shuffle if a partition gets so many events for each value of the dictionary.
_MIN_EVENTS_FOR_A_VALUE = 8

#: A batch of ordinary keys is smaller than `Program.batch_rows`, so that its frame stays in the processor's cache.
_COLD_BATCH_ROWS = 32767
_COLD_BATCH_DIVISOR = 3
#: The values of a busy key's batch take one part in so many of a task's memory. Their pool may take more.
_BATCH_DIVISOR = 16
#: Batches that merge lists or sketches are small, since each merge leaves a value in the pool until the batch ends.
_BATCH_ROWS_WITH_SKETCHES = 31

#: The ID and the type of each of a key's values.
_Key = Sequence[tuple[str, DType]]


class BlockRecords(NamedTuple):
    """The records that one graph has computed for one block."""

    layout: RecordLayout
    parts: Sequence[ShufflePart]

    def read(self, get: Callable[[ShufflePart], pa.Table]) -> RecordView:
        return RecordView.of([Records.from_table(self.layout, get(part)) for part in self.parts])

    def whole(self, context: TaskContext) -> Records:
        """Of records that have not been shuffled, and so are one section."""
        (part,) = self.parts
        return Records.from_table(self.layout, context.store.get(part))


class Partition(NamedTuple):
    """The input of one compute task."""

    rows: Sequence[ShufflePart]
    #: Those of each of the stage's indexes.
    events: Sequence[Sequence[ShufflePart]]
    #: For a hot key, in place of `events`: for each index, what `sort_time_range` made of each time range, in order.
    time_ranges: Sequence[Sequence[Sequence[ShuffleFile]]] = ()


class LookupSpec(NamedTuple):
    """One of the indexes that a stage looks up by its key."""

    lookup: Index
    unread: Sequence[str]
    stats: SourceStats
    #: How many of its events a task can hold at once.
    max_events: int


class ComputeSpec(NamedTuple):
    """What all compute tasks of a stage have in common."""

    graph: Graph
    key: _Key
    lookups: Sequence[LookupSpec]
    row_layout: RecordLayout
    block_rows: int
    blocks: int
    joined: Sequence[JoinedSource]


@dataclass(frozen=True)
class EventRead:
    """The events that one shuffle task reads."""

    events: StageEvents
    split: InputSplit
    key: Sequence[str]
    #: If given, only the keys whose hashes this file lists.
    wanted: ShuffleFile | None

    def tables(self, context: TaskContext, min_bytes: int) -> Iterator[tuple[pa.Table, ShuffleKeys]]:
        hashes = self.wanted and context.store.get_all(self.wanted)[0]["hashes"].chunk(0)
        for table in _concatenated(self.events.scan(context.log, context.store, self.split), min_bytes):
            ties = table[SEQUENCE].to_numpy()
            keys = ShuffleKeys(hash_columns([table[name] for name in self.key], ties), table[TIME].to_numpy(), ties)
            if hashes is not None:
                kept = np.flatnonzero(pc.is_in(keys.hashes, hashes).to_numpy(zero_copy_only=False))
                if len(kept) < len(table):
                    table, keys = table.take(kept), keys.take(kept)
            yield table, keys

    def whole(self, context: TaskContext) -> list[pa.Table]:
        """Their order stands for their sequence numbers."""
        if self.wanted:
            return [table.drop_columns([SEQUENCE]) for table, _ in self.tables(context, 0)]
        return [table.drop_columns([SEQUENCE]) for table in self.events.scan(context.log, context.store, self.split)]


def _concatenated(tables: Iterable[pa.Table], min_bytes: int) -> Iterator[pa.Table]:
    waiting, size = [], 0
    for table in tables:
        waiting.append(table)
        if (size := size + table.nbytes) >= min_bytes:
            yield concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield concat_tables(waiting)


def compute_block(context: TaskContext, group: str, graph: Graph, inputs: Sequence[BlockRecords]) -> TaskResult:
    views = [given.read(context.store.get) for given in inputs]
    records = run_graph(graph, views, views[0].headers(), context.udfs)
    return TaskResult((context.store.put(group, records.to_table()),), _failures_in(records))


def list_keys(context: TaskContext, group: str, blocks: Sequence[BlockRecords], key: _Key) -> TaskResult:
    hashes = keys_of_records([block.whole(context) for block in blocks], key).hashes
    return TaskResult((context.store.put(group, pa.table({"hashes": pc.unique(hashes)})),))


def sample_rows(context: TaskContext, group: str, block: BlockRecords, key: _Key, stride: int) -> TaskResult:
    records = block.whole(context)
    sample = replace(records, words=records.words[sampled_range(records.words[0, ROW], len(records.words), stride)])
    return TaskResult((context.store.put(group, keys_of_records([sample], key).to_table()),))


def sample_events(context: TaskContext, group: str, read: EventRead, stride: int) -> TaskResult:
    key_columns = replace(read, events=read.events.only(read.key))
    samples = [keys.take(sampled(keys.ties, stride)).to_table() for _, keys in key_columns.tables(context, 0)]
    return TaskResult((context.store.put(group, pa.concat_tables(samples)),) if samples else ())


def partition_rows(
    context: TaskContext, group: str, block: BlockRecords, layout: RecordLayout, key: _Key, partitioner: Partitioner
) -> TaskResult:
    records = block.whole(context)
    order, sizes = order_by(partitioner.assign(keys_of_records([records], key)), partitioner.count)
    table = records.select(layout, order).to_table(sizes.tolist())
    return TaskResult((context.store.put(group, table, sizes.tolist()),))


def partition_events(context: TaskContext, group: str, read: EventRead, partitioner: Partitioner) -> TaskResult:
    files = []
    for table, keys in read.tables(context, context.budget.task_bytes // _PARTITIONING_DIVISOR):
        order, sizes = order_by(partitioner.assign(keys), partitioner.count)
        # From here on, their order stands for their sequence numbers.
        table = table.drop_columns([SEQUENCE])
        table = table.combine_chunks() if sizes.max() == len(table) else pc.take(table, order, boundscheck=False)
        # Each section is read with the whole of its table's dictionaries.
        table = decode_dictionaries(table, max_values=len(table) // partitioner.count // _MIN_EVENTS_FOR_A_VALUE)
        files.append(context.store.put(group, table, sizes.tolist()))
    return TaskResult(tuple(files))


class _StageReader(NamedTuple):
    by_index: Mapping[Index, Reader]

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        return [self.by_index[fetch.lookup].read([fetch])[0] for fetch in fetches]


class _SortedRows(NamedTuple):
    """The rows whose keys have one hash are together, and in time order."""

    records: RecordView
    headers: Headers
    #: Where each row was before, and where the rows of each hash end.
    places: Ints
    key_ends: list[int]

    @staticmethod
    def of(sections: Sequence[Records], key: _Key) -> "_SortedRows":
        hashes, times, rows = keys_of_records(sections, key)
        order, sizes = order_by(*number_distinct(hashes), time_order(pa.table({TIME: times})))
        headers = Headers(rows.take(order), times.take(order))
        return _SortedRows(RecordView.of(sections, order), headers, order, sizes.cumsum().tolist())


def _reader_of(lookup: LookupSpec, events: Sequence[pa.Table]) -> Reader:
    return MemoryReader.of(ChunkedEvents.of(events, lookup.lookup.key, lookup.unread), lookup.stats)


def _take_rows(context: TaskContext, spec: ComputeSpec, partition: Partition) -> _SortedRows:
    sections = [Records.from_table(spec.row_layout, context.store.take(part)) for part in partition.rows]
    return _SortedRows.of(sections, spec.key)


def compute_partition(context: TaskContext, group: str, spec: ComputeSpec, partition: Partition) -> TaskResult:
    events = ([context.store.take(part) for part in parts] for parts in partition.events)
    readers = list(map(_reader_of, spec.lookups, events))
    return _compute_cold(context, group, spec, _take_rows(context, spec, partition), readers)


def compute_unshuffled(
    context: TaskContext,
    group: str,
    spec: ComputeSpec,
    blocks: Sequence[BlockRecords],
    reads: Sequence[Sequence[EventRead]],
) -> TaskResult:
    """A whole stage. `reads` has those of each of its indexes."""
    events = ([table for read in of_index for table in read.whole(context)] for of_index in reads)
    readers = list(map(_reader_of, spec.lookups, events))
    rows = _SortedRows.of([block.whole(context) for block in blocks], spec.key)
    return _compute_cold(context, group, spec, rows, readers)


def _compute_cold(
    context: TaskContext, group: str, spec: ComputeSpec, rows: _SortedRows, readers: Sequence[Reader]
) -> TaskResult:
    size = min(_COLD_BATCH_ROWS, spec.graph.program.batch_rows // _COLD_BATCH_DIVISOR | 1)
    bounds = _bounds_between_keys(rows.key_ends, size, _rows_of_one_key(context, spec))
    by_index = {own.lookup: reader for own, reader in zip(spec.lookups, readers, strict=True)}
    return _compute_rows(context, group, spec, rows, _StageReader(by_index), bounds)


def _rows_of_one_key(context: TaskContext, spec: ComputeSpec) -> int:
    """How many a batch takes. It is as many as fit, since each batch reads its windows' events anew."""
    rows = spec.graph.program.batch_rows
    return rows if spec.joined else max(rows, context.budget.task_bytes // _BATCH_DIVISOR // spec.graph.row_bytes | 1)


def _bounds_between_keys(ends: Sequence[int], size: int, max_rows: int) -> list[int]:
    """Cuts rows into batches of about `size`. A key is cut only to keep within `max_rows`."""
    bounds = [0]
    while (start := bounds[-1]) < ends[-1]:
        bounds.append(min(ends[min(bisect_left(ends, start + size), len(ends) - 1)], start + max_rows))
    return bounds


def compute_hot_key(context: TaskContext, group: str, spec: ComputeSpec, partition: Partition) -> TaskResult:
    hot = {
        own.lookup: HotKeyReader(context, time_ranges, own.stats, own.max_events)
        for own, time_ranges in zip(spec.lookups, partition.time_ranges, strict=True)
        if time_ranges
    }
    readers = {own.lookup: hot.get(own.lookup) or _reader_of(own, []) for own in spec.lookups}
    rows, size = _take_rows(context, spec, partition), _rows_of_one_key(context, spec)
    if any(reader.is_too_long for reader in hot.values()) and any(map(merges_sketches, spec.graph.nodes)):
        size = min(size, _BATCH_ROWS_WITH_SKETCHES)
    cuts = [cut for reader in hot.values() for cut in reader.batch_cuts(rows.headers.times)]
    bounds = sorted({*range(0, len(rows.records), size), *cuts, len(rows.records)})
    result = _compute_rows(context, group, spec, rows, _StageReader(readers), bounds)
    warnings = tuple(
        f"A key of {index.source} has windows that hold more events than backfill_megabytes leaves room for, "
        "under an aggregate or a condition that needs them all at once. The backfill took more memory."
        for index, reader in hot.items()
        if reader.took_more_memory
    )
    return replace(result, warnings=warnings)


def _compute_rows(
    context: TaskContext, group: str, spec: ComputeSpec, rows: _SortedRows, reader: Reader, bounds: Sequence[int]
) -> TaskResult:
    """Stores the values in the order in which the rows came, which has a section for each block."""
    sizes = [0] * spec.blocks
    for words in rows.records.owners:
        sizes[words[0, ROW] // spec.block_rows] = len(words)
    records = run_graph(
        spec.graph,
        [rows.records],
        rows.headers,
        context.udfs,
        reader=JoinedReader(context, spec.joined, reader) if spec.joined else reader,
        bounds=bounds,
        positions=rows.places,
        max_join_bytes=context.budget.task_bytes // JOIN_DIVISOR,
    )
    return TaskResult((context.store.put(group, records.to_table(sizes), sizes),), _failures_in(records))


def _failures_in(records: Records) -> dict[str, NotReadyRows]:
    statuses, failures = statuses_in(records.words, records.layout), {}
    for place in np.flatnonzero(statuses.max(axis=0) > NULL).tolist() if records.may_have_failed else ():
        failed = np.flatnonzero(statuses[:, place] > NULL)
        first = failed[records.words[failed, ROW].argmin()]
        cause = records.causes[statuses[first, place]]
        failures[records.layout.ids[place]] = NotReadyRows(int(records.words[first, ROW]), cause, len(failed))
    return failures
