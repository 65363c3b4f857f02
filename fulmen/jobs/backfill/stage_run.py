"""The shuffle and compute steps of a stage, as rounds of the tasks in `tasks.py`.

1. `compute_block` computes what the rows need in their partition, unless that is only request fields.
2. `sample_rows` and `sample_events` sample the keys. From the samples the driver chooses the partitions.
3. `partition_rows` and `partition_events` write the partitions.
4. `compute_partition` sorts a partition by key and time, and runs the stage's program over it. A hot key takes
   `sort_time_range` and `compute_hot_key` instead.

A stage that one thread can do while the others are busy needs no partitions. `compute_unshuffled` is its steps 2 to 4.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice

import pyarrow as pa

from fulmen.errors import listed
from fulmen.jobs.backfill.hot_keys import sort_time_range
from fulmen.jobs.backfill.inputs import Blocks
from fulmen.jobs.backfill.joins import JoinedSource, index_partition
from fulmen.jobs.backfill.partitioning import (
    Partitioner,
    ShuffleKeys,
    choose_partitioners,
    stride_for,
)
from fulmen.jobs.backfill.records import RecordLayout, RecordView
from fulmen.jobs.backfill.scheduler import Flow, NotReadyRows, Round, TaskCall, TaskResult, TaskScheduler
from fulmen.jobs.backfill.shuffle import SLACK, MemoryBudget, ShuffleFile, ShufflePart, by_section
from fulmen.jobs.backfill.sources import StageInput
from fulmen.jobs.backfill.stages import Graph, Stage, digest_of
from fulmen.jobs.backfill.tasks import (
    BlockRecords,
    ComputeSpec,
    EventRead,
    LookupSpec,
    Partition,
    compute_block,
    compute_hot_key,
    compute_partition,
    compute_unshuffled,
    list_keys,
    partition_events,
    partition_rows,
    sample_events,
    sample_rows,
)
from fulmen.jobs.backfill.versions import resolved_splits
from fulmen.planner.layout import COLUMN_BYTES
from fulmen.planner.reader import Index
from fulmen.platform.memory_store import SourceStats

#: What a value and an event cost, roughly, in one unit. This decides only the progress shown, and where a job runs.
_WORK_OF_A_VALUE = 1
_WORK_OF_AN_EVENT = 10
#: The fraction of an event's work that is done in the shuffle.
_SHUFFLE_FRACTION = 0.4

#: With no more rows than this, their keys are listed, and the events of all other keys are dropped as they are read.
_MAX_ROWS_LISTED = 1 << 16

#: For each partition, its parts.
_Sections = Sequence[Sequence[ShufflePart]]


def work_of(events: int, values: int) -> int:
    return events * _WORK_OF_AN_EVENT + values * _WORK_OF_A_VALUE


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


class StageRun:
    """Lists the tasks of one stage, and adds what they compute to `values`."""

    def __init__(
        self, scheduler: TaskScheduler, stage: Stage, inputs: Mapping[Index, StageInput], values: ComputedValues
    ) -> None:
        self._scheduler, self._stage, self._inputs, self._values = scheduler, stage, inputs, values
        self._store, self._budget, self._blocks = scheduler.context.store, scheduler.context.budget, values.blocks
        self._own = {index: inputs[index] for index in stage.indexes}
        self._shares = _share_out(self._budget, self._own)
        self._block_inputs = values.inputs_of(stage.before_shuffle)
        parts = [[records.parts for records in block] for block in self._block_inputs]
        self._group = f"stage-{digest_of(stage.id, *inputs.values(), self._blocks, parts, self._budget)}"
        self._shuffle_group = f"{self._group}/shuffle"
        events = sum(read.count for read in self._own.values())
        self.work = work_of(events, self._blocks.count * len(stage.after_shuffle.outputs))
        self._shuffle_work = work_of(events, 0) * _SHUFFLE_FRACTION
        self._result = TaskResult()
        sources = listed(sorted({index.source for index in self._own}))
        self.activity = f"{sources} by {', '.join(stage.indexes[0].key) or 'all'}"

    def flow(self, max_task_work: float) -> Flow[None]:
        """It takes the values of an earlier run that finished this stage, if there was one."""
        scheduler, name = self._scheduler, f"{self._group}/done"
        if result := scheduler.reuse(name):
            scheduler.meter.advance(self.work, resumed=True)
        else:
            blocks = yield from self._blocks_to_shuffle()
            wanted = yield from self._wanted_keys(blocks)
            reads = []
            for index in self._own:
                reads.append((yield from self._event_reads(index, wanted)))
            if self.work <= max_task_work and self._fits_one_task():
                call = TaskCall(compute_unshuffled, ((yield from self._spec()), blocks, reads))
                (result,) = yield Round(f"{self._group}/values", [call], self.work)
            else:
                result = yield from self._compute((yield from self._shuffle(blocks, reads)))
            scheduler.checkpoint(name, replace(result, tasks=scheduler.tasks_in(self._group)))
            scheduler.context.mapped.keep_only(())
            self._store.clear(self._shuffle_group)
        self._result = result

    def add_values(self) -> None:
        by_block = by_section(self._result.files, len(self._blocks.columns))
        self._values.add(self._stage.after_shuffle, by_block, self._result.failures)

    @property
    def _row_bytes(self) -> int:
        return self._stage.before_shuffle.layout.nbytes + self._stage.after_shuffle.layout.nbytes

    def _fits_one_task(self) -> bool:
        return self._blocks.count <= self._budget.max_rows(self._row_bytes) // SLACK and all(
            read.count <= self._shares[index].max_events(read.event_bytes) // SLACK for index, read in self._own.items()
        )

    def _wanted_keys(self, blocks: Sequence[BlockRecords]) -> Flow[ShuffleFile | None]:
        if not self._stage.key or self._blocks.count > _MAX_ROWS_LISTED:
            return None
        return (yield self._round(list_keys, [(blocks, self._stage.key)]))[0].files[0]

    def _shuffle(self, blocks: Sequence[BlockRecords], reads: Sequence[Sequence[EventRead]]) -> Flow[list[Partition]]:
        """Returns the partitions that have rows, those that take longest first."""
        stage, layout = self._stage, self._stage.before_shuffle.layout
        max_rows = self._budget.partition_rows(self._blocks.count, self._row_bytes)
        results = yield self._round(sample_rows, [(block, stage.key, stride_for(max_rows)) for block in blocks])
        samples = [(self._read_sample(results), max_rows)]
        for (index, given), of_index in zip(self._own.items(), reads, strict=True):
            max_events = self._shares[index].partition_events(given.count, given.event_bytes)
            sample = yield from self._sample_events(of_index if given.count > SLACK * max_events else [], max_events)
            samples.append((sample, max_events))
        by_rows, *by_events = choose_partitioners(samples)

        calls = [
            TaskCall(partition_events, (read, partitioner), read.split.rows)
            for of_index, partitioner in zip(reads, by_events, strict=True)
            for read in of_index
        ]
        calls += [TaskCall(partition_rows, (block, layout, stage.key, by_rows)) for block in blocks]
        done = iter((yield Round(self._shuffle_group, calls, self._shuffle_work)))
        events = [
            by_section(TaskResult.merge(islice(done, len(of_index))).files, partitioner.count)
            for of_index, partitioner in zip(reads, by_events, strict=True)
        ]
        rows = by_section(TaskResult.merge(done).files, by_rows.count)
        cold = [
            Partition(rows[number], [sections[number] for sections in events])
            for number in range(by_rows.cold)
            if rows[number]
        ]
        cold.sort(key=lambda partition: -sum(part.rows for part in chain(partition.rows, *partition.events)))
        return (yield from self._hot_partitions(by_rows, rows, by_events, events)) + cold

    def _blocks_to_shuffle(self) -> Flow[list[BlockRecords]]:
        """For each block, records that hold the outputs of `before_shuffle`, and maybe more."""
        graph, fields = self._stage.before_shuffle, [inputs[0] for inputs in self._block_inputs]
        if fields[0].layout.places.keys() >= {*graph.layout.ids}:
            return fields
        results = yield self._round(compute_block, [(graph, inputs) for inputs in self._block_inputs])
        return [BlockRecords(graph.layout, parts) for parts in _by_file(TaskResult.merge(results).files)]

    def _spec(self) -> Flow[ComputeSpec]:
        stage, joined = self._stage, []
        for index in stage.joined:
            joined.append((yield from self._index_joined(index)))
        lookups = [
            LookupSpec(
                index,
                stage.after_shuffle.unread(index),
                _stats_of(read, index),
                self._shares[index].max_events(read.event_bytes),
            )
            for index, read in self._own.items()
        ]
        return ComputeSpec(
            graph=stage.after_shuffle,
            key=stage.key,
            lookups=lookups,
            row_layout=stage.before_shuffle.layout,
            block_rows=self._blocks.size,
            blocks=len(self._blocks.columns),
            joined=joined,
        )

    def _compute(self, partitions: Sequence[Partition]) -> Flow[TaskResult]:
        spec, calls = (yield from self._spec()), []
        for partition in partitions:
            task = compute_hot_key if any(partition.time_ranges) else compute_partition
            calls.append(TaskCall(task, (spec, partition), sum(part.rows for part in partition.rows)))
        return TaskResult.merge((yield Round(f"{self._group}/values", calls, self.work - self._shuffle_work)))

    def _round(self, task: Callable[..., TaskResult], calls: Iterable[tuple[object, ...]]) -> Round:
        return Round.of(self._shuffle_group, task, calls)

    def _read_sample(self, results: Iterable[TaskResult]) -> ShuffleKeys:
        files = TaskResult.merge(results).files
        return ShuffleKeys.of([table for file in files for table in self._store.get_all(file)])

    def _sample_events(self, reads: Sequence[EventRead], max_events: int) -> Flow[ShuffleKeys]:
        return self._read_sample((yield self._round(sample_events, [(read, stride_for(max_events)) for read in reads])))

    def _event_reads(self, index: Index, wanted: ShuffleFile | None) -> Flow[list[EventRead]]:
        read = self._inputs[index]
        if read.events is None or not read.splits:
            return []
        splits = yield from resolved_splits(self._shuffle_group, self._budget, read)
        return [EventRead(read.events, split, index.key, wanted) for split in splits]

    def _index_joined(self, index: Index) -> Flow[JoinedSource]:
        """Every batch of rows searches every partition, so these are as few as memory allows."""
        read, reads = self._inputs[index], (yield from self._event_reads(index, None))
        columns = self._stage.after_shuffle.program.needs.lookups[index]
        # A key may have a single row, whose chunk still describes each column.
        max_events = self._budget.max_events(read.event_bytes + COLUMN_BYTES * (1 + len(columns)))
        sample = yield from self._sample_events(reads if read.count > max_events else [], max_events)
        (partitioner,) = choose_partitioners([(sample, max_events)])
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
        self, by_rows: Partitioner, rows: _Sections, by_events: Sequence[Partitioner], events: Sequence[_Sections]
    ) -> Flow[list[Partition]]:
        """Sorts the events of the hot keys that have rows. Each time range of a key's rows gets all of its events."""
        keys = [key for key in range(len(by_rows.hot)) if any(rows[number] for number in by_rows.time_ranges_of(key))]
        histories: dict[int, list[list[Sequence[ShuffleFile]]]] = {key: [[] for _ in self._own] for key in keys}
        calls, owners = [], []
        for place, index in enumerate(self._own):
            unread = self._stage.after_shuffle.unread(index)
            for key in keys:
                for parts in filter(None, (events[place][number] for number in by_events[place].time_ranges_of(key))):
                    calls.append((index.key, unread, parts))
                    owners.append(histories[key][place])
        for history, result in zip(owners, (yield self._round(sort_time_range, calls)), strict=True):
            if any(result.files[0].rows):
                history.append(result.files)
        # The latest rows have the longest history behind them, so they start first.
        return [
            Partition(rows[number], [[]] * len(self._own), histories[key])
            for key in keys
            for number in reversed(by_rows.time_ranges_of(key))
            if rows[number]
        ]


def _share_out(budget: MemoryBudget, inputs: Mapping[Index, StageInput]) -> dict[Index, MemoryBudget]:
    """Divides a task's memory among the indexes of a stage: half of it evenly, and half by the size of their events."""
    sizes = {index: max(1, read.count * read.event_bytes) for index, read in inputs.items()}
    return {
        index: replace(budget, task_bytes=int(budget.task_bytes * (1 / len(sizes) + size / sum(sizes.values())) / 2))
        for index, size in sizes.items()
    }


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
