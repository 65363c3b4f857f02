"""The shuffle and compute steps of a stage, and the tasks that they consist of.

1. `prepare_block` computes the key of each row, and `sample_events` samples the events' keys.
2. From the samples the driver chooses the partitions. `partition_rows` and `partition_events` write them.
3. `compute_partition` sorts a partition by key and time, and runs the stage's program over it.

A hot key's events may not fit in one task. So `sort_time_range` turns each of its time ranges into chunks in the store,
and `compute_hot_key` reads only those that a batch of rows needs.

Every task reads from the store or from a source, puts new files in its group, and may run twice.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.jobs.backfill.inputs import Blocks
from fulmen.jobs.backfill.joins import JOIN_DIVISOR, JoinedReader, JoinedSource, index_partition
from fulmen.jobs.backfill.records import AT, HASH, ROW, RecordLayout, Records, RecordView, statuses_in
from fulmen.jobs.backfill.scheduler import Flow, NotReadyRows, Round, TaskCall, TaskContext, TaskResult, TaskScheduler
from fulmen.jobs.backfill.shuffle import (
    SLACK,
    Partitioner,
    ShuffleFile,
    ShuffleKeys,
    ShufflePart,
    by_section,
    choose_partitioners,
    hash_columns,
    order_by,
    stride_for,
)
from fulmen.jobs.backfill.sources import InputSplit, StageEvents, StageInput
from fulmen.jobs.backfill.stages import Graph, Stage, digest_of, run_graph
from fulmen.jobs.backfill.versions import resolved_splits
from fulmen.operators.aggregator import Aggregate, aggregator_of
from fulmen.operators.jit import Cells, Ints
from fulmen.operators.types import NULL
from fulmen.planner.layout import COLUMN_BYTES, SEQUENCE, TIME, locate
from fulmen.planner.reader import Fetch, History, Index, Outline, Reader, Unavailable
from fulmen.platform.memory_store import ChunkDirectory, ChunkedEvents, MemoryReader, SourceStats
from fulmen.platform.online.index import bounds_of, regroup, time_order

#: What a value and an event cost, roughly, in one unit. This decides only the progress shown, and where a job runs.
_WORK_OF_A_VALUE = 1
_WORK_OF_AN_EVENT = 10
#: The fraction of an event's work that is done in the shuffle.
_SHUFFLE_FRACTION = 0.4

#: With no more rows than this, their keys are listed, and the events of all other keys are dropped as they are read.
_MAX_ROWS_LISTED = 1 << 16
#: Events are partitioned in tables that take one part in so many of a task's memory.
_PARTITIONING_DIVISOR = 8

_SORTED_HASH_BITS = (1 << 31) - 1
#: A batch of ordinary keys is smaller than `Program.batch_rows`, so that its frame stays in the processor's cache.
_COLD_BATCH_ROWS = 8191
_COLD_BATCH_DIVISOR = 8
#: The values of a busy key's batch take one part in so many of a task's memory. Their pool may take more.
_BATCH_DIVISOR = 16
#: Batches that merge lists or sketches are small, since each merge leaves a value in the pool until the batch ends.
_BATCH_ROWS_WITH_SKETCHES = 31

#: A batch of a hot key's rows spans at most one part in so many of the events that a task can hold.
_HOT_BATCH_DIVISOR = 4
_CHUNKS_IN_A_SECTION = 16
_SECTIONS_CACHED = 4
_CHUNK_ID_DIGITS = 15


def work_of(events: int, values: int) -> int:
    return events * _WORK_OF_AN_EVENT + values * _WORK_OF_A_VALUE


class BlockRecords(NamedTuple):
    """The records that one graph has computed for one block."""

    layout: RecordLayout
    parts: Sequence[ShufflePart]

    def read(self, get: Callable[[ShufflePart], pa.Table]) -> RecordView:
        return RecordView.of(self.layout, map(get, self.parts)).by_row()


class ComputedValues:
    """Where in the store the values are that a run has computed so far."""

    def __init__(self, blocks: Blocks, fields: RecordLayout) -> None:
        self.blocks = blocks
        self.failures: dict[str, NotReadyRows] = {}
        self._fields = [BlockRecords(fields, parts) for parts in _by_file(blocks.fields)]
        #: For each graph that has run, the records of each block.
        self._computed: list[list[BlockRecords]] = []

    def add(self, graph: Graph, by_block: Iterable[Sequence[ShufflePart]], failures: dict[str, NotReadyRows]) -> None:
        self._computed.append([BlockRecords(graph.layout, parts) for parts in by_block])
        self.failures |= failures

    def inputs_of(self, graph: Graph) -> list[tuple[BlockRecords, ...]]:
        """What the graph reads, for each block. The fields come first, since they bring each row's number and time."""
        read = [blocks for blocks in self._computed if not blocks[0].layout.places.keys().isdisjoint(graph.inputs)]
        return list(zip(self._fields, *read, strict=True))

    def of_block(self, block: int, get: Callable[[ShufflePart], pa.Table]) -> Iterator[RecordView]:
        return (blocks[block].read(get) for blocks in self._computed)


def _by_file(files: Iterable[ShuffleFile]) -> list[list[ShufflePart]]:
    return [[part for _, part in file.parts()] for file in files]


class _Partition(NamedTuple):
    """The input of one compute task."""

    rows: Sequence[ShufflePart]
    events: Sequence[ShufflePart] = ()
    #: For a hot key, in place of `events`: what `sort_time_range` made of each time range, in order.
    time_ranges: Sequence[Sequence[ShuffleFile]] = ()


class _ComputeSpec(NamedTuple):
    """What all compute tasks of a stage have in common."""

    graph: Graph
    lookup: Index
    unread: Sequence[str]
    stats: SourceStats
    row_layout: RecordLayout
    block_rows: int
    blocks: int
    #: How many events a task can hold at once.
    max_events: int
    joined: Sequence[JoinedSource]


@dataclass(frozen=True)
class _EventRead:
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
                    table, keys = table.take(kept), ShuffleKeys(*(values[kept] for values in keys))
            yield table, keys


def _concatenated(tables: Iterable[pa.Table], min_bytes: int) -> Iterator[pa.Table]:
    waiting, size = [], 0
    for table in tables:
        waiting.append(table)
        if (size := size + table.nbytes) >= min_bytes:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


class StageRun:
    """Lists the tasks of one stage, and adds what they compute to `values`."""

    def __init__(
        self,
        scheduler: TaskScheduler,
        stage: Stage,
        stage_input: StageInput,
        joined: Mapping[Index, StageInput],
        values: ComputedValues,
    ) -> None:
        self._scheduler, self._stage, self._input, self._values = scheduler, stage, stage_input, values
        self._joined = joined
        self._store, self._budget, self._blocks = scheduler.context.store, scheduler.context.budget, values.blocks
        self._block_inputs = values.inputs_of(stage.before_shuffle)
        parts = [[records.parts for records in block] for block in self._block_inputs]
        self._group = f"stage-{digest_of(stage.id, stage_input, *joined.values(), self._blocks, parts, self._budget)}"
        self._shuffle_group = f"{self._group}/shuffle"
        self._work = work_of(stage_input.count, self._blocks.count * len(stage.after_shuffle.outputs))
        self._shuffle_work = work_of(stage_input.count, 0) * _SHUFFLE_FRACTION
        self._result = TaskResult()
        self.activity = f"{stage.index.source} by {', '.join(stage.index.key) or 'all'}"

    def flow(self) -> Flow[None]:
        """It takes the values of an earlier run that finished this stage, if there was one."""
        scheduler, name = self._scheduler, f"{self._group}/done"
        if result := scheduler.reuse(name):
            scheduler.meter.advance(self._work, resumed=True)
        else:
            partitions = yield from self._shuffle()
            result = yield from self._compute(partitions)
            scheduler.checkpoint(name, replace(result, tasks=scheduler.tasks_in(self._group)))
            scheduler.context.mapped.keep_only(())
            self._store.clear(self._shuffle_group)
        self._result = result

    def add_values(self) -> None:
        by_block = by_section(self._result.files, len(self._blocks.columns))
        self._values.add(self._stage.after_shuffle, by_block, self._result.failures)

    def _shuffle(self) -> Flow[list[_Partition]]:
        """Returns the partitions that have rows, those that take longest first."""
        stage, layout, event_count = self._stage, self._stage.before_shuffle.layout, self._input.count
        max_rows = self._budget.partition_rows(self._blocks.count, layout.nbytes + stage.after_shuffle.layout.nbytes)
        max_events = self._budget.partition_events(event_count, self._input.event_bytes)

        lists_keys = bool(stage.key) and self._blocks.count <= _MAX_ROWS_LISTED
        options = stage.key, stride_for(max_rows), lists_keys
        prepared = yield self._round(
            prepare_block, [(stage.before_shuffle, inputs, *options) for inputs in self._block_inputs]
        )
        wanted = None
        if lists_keys:
            (merged,) = yield self._round(merge_key_lists, [([result.files[2] for result in prepared],)])
            (wanted,) = merged.files
        reads = yield from self._event_reads(self._input, stage.index, wanted)

        event_sample = yield from self._sample_events(reads if event_count > SLACK * max_events else [], max_events)
        row_sample = self._read_sample([result.files[1] for result in prepared])
        by_rows, by_events = choose_partitioners(row_sample, max_rows, event_sample, max_events)

        calls = [TaskCall(partition_events, (read, by_events), read.split.rows) for read in reads]
        calls += [TaskCall(partition_rows, (layout, result.files[0], by_rows)) for result in prepared]
        results = yield Round(self._shuffle_group, calls, self._shuffle_work)
        events = by_section(TaskResult.merge(results[: len(reads)]).files, by_events.count)
        rows = by_section(TaskResult.merge(results[len(reads) :]).files, by_rows.count)
        cold = [_Partition(rows[number], events[number]) for number in range(by_rows.cold) if rows[number]]
        return (yield from self._hot_partitions(by_rows, rows, by_events, events)) + cold

    def _compute(self, partitions: Sequence[_Partition]) -> Flow[TaskResult]:
        stage, joined = self._stage, []
        for index, read in self._joined.items():
            joined.append((yield from self._index_joined(index, read)))
        spec = _ComputeSpec(
            graph=stage.after_shuffle,
            lookup=stage.index,
            unread=stage.after_shuffle.unread(stage.index),
            stats=_stats_of(self._input, stage.index),
            row_layout=stage.before_shuffle.layout,
            block_rows=self._blocks.size,
            blocks=len(self._blocks.columns),
            max_events=self._budget.max_events(self._input.event_bytes),
            joined=joined,
        )
        calls = []
        for partition in partitions:
            task = compute_hot_key if partition.time_ranges else compute_partition
            calls.append(TaskCall(task, (spec, partition), sum(part.rows for part in partition.rows)))
        return TaskResult.merge((yield Round(f"{self._group}/values", calls, self._work - self._shuffle_work)))

    def _round(self, task: Callable[..., TaskResult], calls: Iterable[tuple[object, ...]]) -> Round:
        return Round.of(self._shuffle_group, task, calls)

    def _read_sample(self, files: Iterable[ShuffleFile]) -> ShuffleKeys:
        return ShuffleKeys.of([table for file in files for table in self._store.get_all(file)])

    def _sample_events(self, reads: Sequence[_EventRead], max_events: int) -> Flow[ShuffleKeys]:
        sampled = yield self._round(sample_events, [(read, stride_for(max_events)) for read in reads])
        return self._read_sample(TaskResult.merge(sampled).files)

    def _event_reads(self, read: StageInput, index: Index, wanted: ShuffleFile | None) -> Flow[list[_EventRead]]:
        if read.events is None or not read.splits:
            return []
        splits = yield from resolved_splits(self._shuffle_group, self._budget, read)
        return [_EventRead(read.events, split, index.key, wanted) for split in splits]

    def _index_joined(self, index: Index, read: StageInput) -> Flow[JoinedSource]:
        """Every batch of rows searches every partition, so these are as few as memory allows."""
        reads = yield from self._event_reads(read, index, None)
        columns = self._stage.after_shuffle.program.needs.lookups[index]
        # A key may have a single row, whose chunk still describes each column.
        max_events = self._budget.max_events(read.event_bytes + COLUMN_BYTES * (1 + len(columns)))
        sample = yield from self._sample_events(reads if read.count > max_events else [], max_events)
        _, partitioner = choose_partitioners(ShuffleKeys.of([]), 1, sample, max_events)
        shuffled = TaskResult.merge((yield self._round(partition_events, [(part, partitioner) for part in reads])))
        filled = {number: parts for number, parts in enumerate(by_section(shuffled.files, partitioner.count)) if parts}
        types = tuple(columns[column] for column in index.key)
        is_table = read.events is not None and read.events.source.kind == "table"
        results = yield self._round(index_partition, [(index, types, is_table, parts) for parts in filled.values()])
        tables = [
            (number, part) for number, done in zip(filled, results, strict=True) for _, part in done.files[0].parts()
        ]
        nbytes = sum(result.nbytes for result in results)
        return JoinedSource(index, types, _stats_of(read, index), partitioner, tuple(tables), nbytes)

    def _hot_partitions(
        self,
        by_rows: Partitioner,
        rows: list[list[ShufflePart]],
        by_events: Partitioner,
        events: list[list[ShufflePart]],
    ) -> Flow[list[_Partition]]:
        """Sorts the events of the hot keys that have rows. Each time range of a key's rows gets all of its events."""
        keys = [key for key in range(len(by_rows.hot)) if any(rows[number] for number in by_rows.time_ranges_of(key))]
        filled = [number for key in keys for number in by_events.time_ranges_of(key) if events[number]]
        index = self._stage.index
        columns = index.key, self._stage.after_shuffle.unread(index)
        results = yield self._round(sort_time_range, [(*columns, events[number]) for number in filled])
        chunked = {
            number: result.files for number, result in zip(filled, results, strict=True) if any(result.files[0].rows)
        }
        partitions = []
        for key in keys:
            history = [chunked[number] for number in by_events.time_ranges_of(key) if number in chunked]
            # The latest rows have the longest history behind them, so they start first.
            latest_first = reversed(by_rows.time_ranges_of(key))
            partitions += [_Partition(rows[number], time_ranges=history) for number in latest_first if rows[number]]
        return partitions


def _stats_of(read: StageInput, index: Index) -> SourceStats:
    if read.events is None:
        return SourceStats.unregistered(index.source)
    has_versions = read.events.source.updated_at is not None
    return SourceStats(read.snapshot.purged_before, read.snapshot.newest, has_versions=has_versions)


def compute_across_lookups(graph: Graph, values: ComputedValues) -> Flow[None]:
    """Computes the outputs that belong to no stage. That needs no shuffle."""
    calls = [TaskCall(compute_block, (graph, inputs)) for inputs in values.inputs_of(graph)]
    result = TaskResult.merge((yield Round("last", calls, work_of(0, values.blocks.count * len(graph.outputs)))))
    values.add(graph, _by_file(result.files), result.failures)


def prepare_block(
    context: TaskContext,
    group: str,
    graph: Graph,
    inputs: Sequence[BlockRecords],
    key: Sequence[str],
    stride: int,
    lists_keys: bool,
) -> TaskResult:
    """Stores the rows' records, a sample of their shuffle keys and, if `lists_keys`, the hashes of all their keys."""
    records = run_graph(graph, [given.read(context.store.get) for given in inputs], context.udfs, key=key)
    tables = [records.to_table(), _shuffle_keys(records.words).sample(stride)]
    if lists_keys:
        tables.append(pa.table({"hashes": np.unique(records.words[:, HASH])}))
    return TaskResult(tuple(context.store.put(group, table) for table in tables), _failures_in(records))


def merge_key_lists(context: TaskContext, group: str, files: Sequence[ShuffleFile]) -> TaskResult:
    hashes = np.concatenate([context.store.get_all(file)[0]["hashes"].to_numpy() for file in files])
    return TaskResult((context.store.put(group, pa.table({"hashes": np.unique(hashes)})),))


def sample_events(context: TaskContext, group: str, read: _EventRead, stride: int) -> TaskResult:
    key_columns = replace(read, events=read.events.only(read.key))
    samples = [keys.sample(stride) for _, keys in key_columns.tables(context, 0)]
    return TaskResult((context.store.put(group, pa.concat_tables(samples)),) if samples else ())


def partition_rows(
    context: TaskContext, group: str, layout: RecordLayout, file: ShuffleFile, partitioner: Partitioner
) -> TaskResult:
    (table,) = context.store.get_all(file)
    records = Records.from_table(layout, table)
    order, sizes = order_by(partitioner.assign(_shuffle_keys(records.words)), partitioner.count)
    return TaskResult((context.store.put(group, records.take(order).to_table(sizes.tolist()), sizes.tolist()),))


def partition_events(context: TaskContext, group: str, read: _EventRead, partitioner: Partitioner) -> TaskResult:
    files = []
    for table, keys in read.tables(context, context.budget.task_bytes // _PARTITIONING_DIVISOR):
        order, sizes = order_by(partitioner.assign(keys), partitioner.count)
        files.append(
            context.store.put(group, table if sizes.max() == len(table) else table.take(order), sizes.tolist())
        )
    return TaskResult(tuple(files))


def sort_time_range(
    context: TaskContext, group: str, key: Sequence[str], unread: Sequence[str], events: Sequence[ShufflePart]
) -> TaskResult:
    """Stores a table that describes each chunk of the events, and then the chunks."""
    chunked = ChunkedEvents.of([context.store.take(part) for part in events], key, unread)
    directory, count = chunked.directory, len(chunked.offsets) - 1
    keys = pa.array(list(directory.numbers), pa.large_binary())
    described = {
        "key": keys.take(np.repeat(np.arange(len(keys)), np.diff(directory.key_bounds[:-1]))),
        "first_time": directory.first_times,
        "last_time": directory.last_times,
        "events": np.diff(directory.event_bounds),
    }
    buffers = [None, pa.py_buffer(chunked.offsets), pa.py_buffer(chunked.data)]
    chunks = pa.table({"chunk": pa.Array.from_buffers(pa.large_binary(), count, buffers)})
    sizes = np.diff([*range(0, count, _CHUNKS_IN_A_SECTION), count]).tolist()
    return TaskResult((context.store.put(group, pa.table(described)), context.store.put(group, chunks, sizes)))


def compute_partition(context: TaskContext, group: str, spec: _ComputeSpec, partition: _Partition) -> TaskResult:
    events = ChunkedEvents.of([context.store.take(part) for part in partition.events], spec.lookup.key, spec.unread)
    rows = _sorted_rows(context, spec, partition)
    size = min(_COLD_BATCH_ROWS, spec.graph.program.batch_rows // _COLD_BATCH_DIVISOR | 1)
    bounds = _bounds_between_keys(rows.headers.hashes, size, _rows_of_one_key(context, spec))
    return _compute_rows(context, group, spec, rows, MemoryReader.of(events, spec.stats), bounds)


def _rows_of_one_key(context: TaskContext, spec: _ComputeSpec) -> int:
    """How many a batch takes. It is as many as fit, since each batch reads its windows' events anew."""
    rows = spec.graph.program.batch_rows
    return rows if spec.joined else max(rows, context.budget.task_bytes // _BATCH_DIVISOR // spec.graph.row_bytes | 1)


def _bounds_between_keys(hashes: Ints, size: int, max_rows: int) -> list[int]:
    """Cuts rows into batches of about `size`. A key is cut only to keep within `max_rows`."""
    bounds, ends = [0], [*(np.flatnonzero(hashes[1:] != hashes[:-1]) + 1).tolist(), len(hashes)]
    while (start := bounds[-1]) < len(hashes):
        bounds.append(min(ends[min(bisect_left(ends, start + size), len(ends) - 1)], start + max_rows))
    return bounds


def compute_hot_key(context: TaskContext, group: str, spec: _ComputeSpec, partition: _Partition) -> TaskResult:
    reader = _HotKeyReader(context, partition.time_ranges, spec.stats, spec.max_events)
    rows, size = _sorted_rows(context, spec, partition), _rows_of_one_key(context, spec)
    if reader.is_too_long and _merges_sketches(spec.graph):
        size = min(size, _BATCH_ROWS_WITH_SKETCHES)
    result = _compute_rows(context, group, spec, rows, reader, reader.batch_bounds(rows.headers.times, size))
    if reader.peak_events <= 2 * spec.max_events:
        return result
    warning = (
        f"A key of {spec.lookup.source} has windows that hold more events than backfill_megabytes leaves room for, "
        "under an aggregate or a condition that needs them all at once. The backfill took more memory."
    )
    return replace(result, warnings=(warning,))


def compute_block(context: TaskContext, group: str, graph: Graph, inputs: Sequence[BlockRecords]) -> TaskResult:
    records = run_graph(graph, [given.read(context.store.get) for given in inputs], context.udfs)
    return TaskResult((context.store.put(group, records.to_table()),), _failures_in(records))


def _shuffle_keys(words: Cells) -> ShuffleKeys:
    return ShuffleKeys(words[:, HASH], words[:, AT], words[:, ROW])


def _sorted_rows(context: TaskContext, spec: _ComputeSpec, partition: _Partition) -> RecordView:
    rows = RecordView.of(spec.row_layout, map(context.store.take, partition.rows))
    _, times, hashes = rows.headers
    order = time_order(pa.table({TIME: times}))
    # Two keys that share these bits are mixed, which costs a scan some time and nothing else.
    return rows.take(order if partition.time_ranges else regroup(hashes & _SORTED_HASH_BITS, order))


def _compute_rows(
    context: TaskContext, group: str, spec: _ComputeSpec, rows: RecordView, reader: Reader, bounds: Sequence[int]
) -> TaskResult:
    """Stores the values with a section for each block."""
    order, sizes = order_by(rows.headers.rows // spec.block_rows, spec.blocks)
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    records = run_graph(
        spec.graph,
        [rows],
        context.udfs,
        reader=JoinedReader(context, spec.joined, reader) if spec.joined else reader,
        bounds=bounds,
        positions=positions,
        max_join_bytes=context.budget.task_bytes // JOIN_DIVISOR,
    )
    return TaskResult(
        (context.store.put(group, records.to_table(sizes.tolist()), sizes.tolist()),), _failures_in(records)
    )


def _failures_in(records: Records) -> dict[str, NotReadyRows]:
    statuses, failures = statuses_in(records.words, records.layout), {}
    for place in records.failed_places():
        failed = np.flatnonzero(statuses[:, place] > NULL)
        first = failed[records.words[failed, ROW].argmin()]
        cause = records.causes[statuses[first, place]]
        failures[records.layout.ids[place]] = NotReadyRows(int(records.words[first, ROW]), cause, len(failed))
    return failures


def _merges_sketches(graph: Graph) -> bool:
    aggregators = {aggregator_of(node) for node in graph.nodes if isinstance(node.op, Aggregate)}
    return any(aggregator.merge and aggregator.has_large_tiles for aggregator in aggregators)


class _HotKeyReader:
    """Reads a hot key's chunks from the store as batches need them. Windows too long for memory are served by tiles."""

    def __init__(
        self, context: TaskContext, time_ranges: Sequence[Sequence[ShuffleFile]], stats: SourceStats, max_events: int
    ) -> None:
        self._cache, self._stats, self._max_events, store = context.cache, stats, max_events, context.store
        #: The most events that one batch needed at once.
        self.peak_events = 0
        chunks = pa.concat_tables([table for described, _ in time_ranges for table in store.get_all(described)])
        parts = [part for _, file in time_ranges for _, part in file.parts()]
        sizes = np.array([part.rows for part in parts])
        # Keys that have the same hash are in the same time ranges, so the chunks are put in order of their key.
        keys = chunks["key"].combine_chunks().dictionary_encode()
        order = np.argsort(keys.indices.to_numpy(), kind="stable")
        self._sections = np.repeat(np.arange(len(sizes)), sizes)[order]
        self._places = order - bounds_of(sizes)[self._sections]
        self._ids = order + int(digest_of(time_ranges)[:_CHUNK_ID_DIGITS], 16)
        first, last, events = (chunks[name].to_numpy()[order] for name in ("first_time", "last_time", "events"))
        key_bounds = bounds_of(np.bincount(keys.indices.to_numpy()))
        self._directory = ChunkDirectory.of(keys.dictionary, key_bounds, first, last, bounds_of(events))
        self._section = lru_cache(_SECTIONS_CACHED)(lambda number: store.get(parts[number])["chunk"].chunk(0))

    @property
    def is_too_long(self) -> bool:
        return bool(self._directory.event_bounds[-1] > self._max_events)

    def batch_bounds(self, times: Ints, max_rows: int) -> list[int]:
        """Where to cut rows, which are in time order, so that no batch spans too many events."""
        by_time = np.argsort(self._directory.first_times)
        before = bounds_of(np.diff(self._directory.event_bounds)[by_time])
        spans = before[self._directory.first_times[by_time].searchsorted(times)]
        changes = np.flatnonzero(np.diff(spans * _HOT_BATCH_DIVISOR // self._max_events)) + 1
        return sorted({*range(0, len(times), max_rows), *changes.tolist(), len(times)})

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        return [self._history(fetch) for fetch in fetches]

    def _history(self, fetch: Fetch) -> History | Unavailable:
        directory, outlines, needed = self._directory, {}, []
        for number, (start, stop) in enumerate(directory.spans(fetch).tolist()):
            if fetch.tiled_span and self._events_in(start, stop) > self._max_events:
                outlines[number] = self._outline(start, stop)
                start += int(directory.last_times[start:stop].searchsorted(fetch.since[number] + fetch.tiled_span))
            needed.append(range(start, stop))
            self.peak_events = max(self.peak_events, self._events_in(start, stop))
        bounds = bounds_of([len(chunks) for chunks in needed])
        located = locate(self._chunks(chunk for chunks in needed for chunk in chunks))
        return self._stats.history(located, np.column_stack([bounds[:-1], bounds[1:]]), outlines)

    def _events_in(self, start: int, stop: int) -> int:
        return int(self._directory.event_bounds[stop] - self._directory.event_bounds[start])

    def _outline(self, start: int, stop: int) -> Outline:
        def read(positions: Iterable[int]) -> list[bytes]:
            return self._chunks(start + position for position in positions)

        span, times = slice(start, stop), self._directory
        return Outline(
            times.first_times[span], times.last_times[span], self._ids[span], stop - start, read, self._cache
        )

    def _chunks(self, numbers: Iterable[int]) -> list[pa.Buffer]:
        return [self._section(int(self._sections[number]))[self._places[number]].as_buffer() for number in numbers]
