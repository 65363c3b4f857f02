"""Carries a planned backfill out, stage by stage. That may happen in another process."""

import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import NotReadyError, listed
from fulmen.jobs.backfill.inputs import Blocks
from fulmen.jobs.backfill.manifest import MANIFEST_KEY, NOT_READY_KEY, BackfillManifest
from fulmen.jobs.backfill.options import BackfillReport, ProgressMeter, Watcher
from fulmen.jobs.backfill.output import Column, Destination, ahead, assemble, by_column
from fulmen.jobs.backfill.reader import SourceStats, unregistered
from fulmen.jobs.backfill.scheduler import (
    Failure,
    TaskCall,
    TaskContext,
    TaskResult,
    TaskScheduler,
    TaskWorkers,
    together,
)
from fulmen.jobs.backfill.shuffle import (
    Items,
    Partitioner,
    ShuffleFile,
    ShufflePart,
    by_section,
    divide,
    hash_columns,
    order_by,
    stride_for,
)
from fulmen.jobs.backfill.sources import SourceSnapshot, check_still_there
from fulmen.jobs.backfill.stages import Graph, Lineup, RecordLayout, Stage, Stages, digest_of
from fulmen.jobs.backfill.tasks import (
    Carried,
    InputSplit,
    StageEvents,
    Sweep,
    compute_block,
    order_stretch,
    prepare_block,
    route_events,
    route_rows,
    sample_events,
    share_out,
    sweep_hot_key,
    sweep_partition,
)
from fulmen.operators.types import NULL
from fulmen.planner.layout import SEQUENCE
from fulmen.platform.scratch import scratch_of

# Finds the rows of a `path=` source whose ID came earlier. The event log drops those at ingest; files cannot.


def without_repeats(
    foreman: TaskScheduler, group: str, events: StageEvents, id: str, shares: Sequence[InputSplit]
) -> list[InputSplit]:
    ids = replace(events, columns={id: events.source.columns[id]}, since=None, until=None)
    count = len(shares)
    routed = foreman.run(
        group, [TaskCall(_route_ids, (ids, share, number, count)) for number, share in enumerate(shares)]
    )
    partitions = by_section(together(routed).pieces, count)
    found = foreman.run(group, [TaskCall(_find_repeats, (parts, count)) for parts in partitions if parts])
    by_share = by_section(together(found).pieces, count)
    return [replace(share, repeats=tuple(parts)) for share, parts in zip(shares, by_share, strict=True)]


def _route_ids(
    site: TaskContext, group: str, events: StageEvents, share: InputSplit, number: int, count: int
) -> TaskResult:
    (id,) = events.columns
    tables = [table.select([id, SEQUENCE]).drop_null() for table in events.scan(site, share)]
    if not sum(map(len, tables)):
        return TaskResult()
    table = pa.concat_tables(tables).rename_columns(["id", SEQUENCE])
    sequences = table[SEQUENCE].to_numpy()
    items = Items(hash_columns([table["id"]], sequences), sequences, sequences)
    order, sizes = order_by(Partitioner(count).assign(items), count)
    table = table.take(order).append_column("share", pa.array(np.full(len(table), number)))
    return TaskResult((site.shelf.put(group, table, sizes.tolist()),))


def _find_repeats(site: TaskContext, group: str, parts: Sequence[ShufflePart], count: int) -> TaskResult:
    """The parts are in sequence order. The piece has a section for each share."""
    table = pa.concat_tables(map(site.shelf.get, parts)).combine_chunks()
    codes = table["id"].chunk(0).dictionary_encode().indices.to_numpy()
    is_repeat = np.ones(len(codes), np.bool_)
    is_repeat[np.unique(codes, return_index=True)[1]] = False
    repeats = table.filter(is_repeat)
    sizes = np.bincount(repeats["share"].to_numpy(), minlength=count)
    return TaskResult((site.shelf.put(group, repeats.select([SEQUENCE]), sizes.tolist()),))


# Sees one stage through: rows and events are divided by key, and each partition is swept in time order.

#: With no more rows than this, their keys are listed, and the events of all others are dropped as they are read.
_MAX_ROWS_LISTED = 1 << 16
#: What a value and an event cost, roughly, in the same unit. They decide only what progress shows, and where it runs.
_WORK_OF_A_VALUE = 1
_WORK_OF_AN_EVENT = 10
_SHARE_OF_READING = 0.4


@dataclass(frozen=True)
class StageInput:
    """How one stage reads its events."""

    #: None if the source is not registered.
    events: StageEvents | None
    pin: SourceSnapshot
    shares: tuple[InputSplit, ...] = ()
    event_bytes: int = 1

    @staticmethod
    def plan(site: TaskContext, events: StageEvents, pin: SourceSnapshot, runs: Sequence[InputSplit]) -> "StageInput":
        name = f"shares-{digest_of(events, pin, site.budget)}"
        # Kept, since a compaction would change the shares, and with them the names of all that is finished.
        if (known := site.shelf.recall(name, _Splits) if site.shelf.lasts else None) is None:
            event_bytes = events.bytes_of_one(site, runs)
            size = site.budget.partition_events(sum(run.rows for run in runs), event_bytes)
            known = _Splits(share_out(runs, size), event_bytes)
            if site.shelf.lasts:
                site.shelf.note(name, known)
        return StageInput(events, pin, *known)

    @property
    def count(self) -> int:
        return sum(share.rows for share in self.shares)


class _Splits(NamedTuple):
    shares: tuple[InputSplit, ...]
    event_bytes: int


def work_of(events: int, values: int) -> int:
    return events * _WORK_OF_AN_EVENT + values * _WORK_OF_A_VALUE


class StageRun:
    def __init__(self, foreman: TaskScheduler, stage: Stage, reading: StageInput, blocks: Blocks) -> None:
        self._foreman, self._stage, self._reading, self._blocks = foreman, stage, reading, blocks
        self._shelf, budget = foreman.site.shelf, foreman.site.budget
        self._most_rows = budget.partition_rows(blocks.count, stage.before.form.nbytes + stage.sweep.form.nbytes)
        self._most_events = budget.partition_events(reading.count, reading.event_bytes)
        self._reading_work = work_of(reading.count, 0) * _SHARE_OF_READING
        self._work = work_of(reading.count, blocks.count * len(stage.sweep.outputs))

    def run(self, inputs: Sequence[Sequence[Carried]]) -> TaskResult:
        """`inputs` is by block. Each piece of the receipt has a section for each block."""
        foreman, stage = self._foreman, self._stage
        parts = [[carried.parts for carried in block] for block in inputs]
        group = f"stage-{digest_of(stage.id, self._reading, self._blocks, parts, foreman.site.budget)}"
        foreman.meter.begin(f"{stage.index.source} by {', '.join(stage.index.key) or 'all'}")
        if done := foreman.recall(f"{group}/done"):
            foreman.meter.advance(self._work, was_done=True)
            return done
        before = foreman.tasks_run + foreman.tasks_reused
        calls = self._divide(passing := f"{group}/passing", inputs)
        done = together(foreman.run(f"{group}/values", calls, self._work - self._reading_work))
        foreman.note(f"{group}/done", replace(done, tasks=foreman.tasks_run + foreman.tasks_reused - before))
        self._shelf.clear(passing)
        return done

    def _divide(self, group: str, inputs: Sequence[Sequence[Carried]]) -> list[TaskCall]:
        """Returns the sweeps."""
        foreman, stage, events, shares = self._foreman, self._stage, self._reading.events, self._reading.shares
        listed = bool(stage.key) and self._blocks.count <= _MAX_ROWS_LISTED
        options = stage.key, stride_for(self._most_rows), listed
        prepared = foreman.run(group, [TaskCall(prepare_block, (stage.before, one, *options)) for one in inputs])
        wanted = None
        if listed:
            wanted = foreman.run(group, [TaskCall(_list_keys, ([one.pieces[2] for one in prepared],))])[0].pieces[0]
        if events and events.place and events.source.id and shares:
            shares = tuple(without_repeats(foreman, group, events, events.source.id, shares))
        reads = [(events, share, stage.index.key, wanted) for share in shares]

        sampled, stride = [], stride_for(self._most_events)
        if self._reading.count > self._most_events:
            sampled = foreman.run(group, [TaskCall(sample_events, (*read, stride)) for read in reads])
        of_rows, of_events = self._items([one.pieces[1] for one in prepared]), self._items(together(sampled).pieces)
        by_rows, by_events = divide(of_rows, self._most_rows, of_events, self._most_events)

        calls = [TaskCall(route_events, (*read, by_events), read[1].rows) for read in reads]
        calls += [TaskCall(route_rows, (stage.before.form, one.pieces[0], by_rows)) for one in prepared]
        routed = foreman.run(group, calls, self._reading_work)
        rows = by_section(together(routed[len(reads) :]).pieces, by_rows.count)
        own_events = by_section(together(routed[: len(reads)]).pieces, by_events.count)
        return self._sweeps(group, by_rows, rows, by_events, own_events)

    def _items(self, samples: Sequence[ShuffleFile]) -> Items:
        return Items.of([table for piece in samples for table in self._shelf.whole(piece)])

    def _sweeps(
        self,
        group: str,
        by_rows: Partitioner,
        rows: list[list[ShufflePart]],
        by_events: Partitioner,
        events: list[list[ShufflePart]],
    ) -> list[TaskCall]:
        stage, pin = self._stage, self._reading.pin
        facts = SourceStats(pin.purged_before, pin.newest) if self._reading.events else unregistered(stage.index.source)
        sweep = Sweep(stage.sweep, stage.index, facts, stage.before.form, self._blocks.size, len(self._blocks.own))
        asked = [key for key in range(len(by_rows.hot)) if any(rows[one] for one in by_rows.stretches_of(key))]
        filled = [one for key in asked for one in by_events.stretches_of(key) if events[one]]
        ordered = self._foreman.run(group, [TaskCall(order_stretch, (stage.index.key, events[n])) for n in filled])
        stretches = {
            one: receipt.pieces for one, receipt in zip(filled, ordered, strict=True) if any(receipt.pieces[0].rows)
        }

        def call(task: Callable[..., TaskResult], own: list[ShufflePart], *more: object) -> TaskCall:
            return TaskCall(task, (sweep, own, *more), sum(part.rows for part in own))

        calls, most = [], self._foreman.site.budget.most_events(self._reading.event_bytes)
        for key in asked:
            history = [stretches[one] for one in by_events.stretches_of(key) if one in stretches]
            # The latest rows have the longest history behind them, so they start first.
            for own in filter(None, (rows[one] for one in reversed(by_rows.stretches_of(key)))):
                calls.append(call(sweep_hot_key, own, history, most) if history else call(sweep_partition, own, []))
        return calls + [call(sweep_partition, rows[one], events[one]) for one in range(by_rows.cold) if rows[one]]


def _list_keys(site: TaskContext, group: str, pieces: Sequence[ShuffleFile]) -> TaskResult:
    hashes = np.concatenate([site.shelf.whole(piece)[0]["hashes"].to_numpy() for piece in pieces])
    return TaskResult((site.shelf.put(group, pa.table({"hashes": np.unique(hashes)})),))


# A backfill that has been checked and planned, and carrying it out. That may happen in another process.

#: Of writing a value, in the unit of `work_of`.
_WORK_IN_MEMORY, _WORK_TO_PARQUET = 0.25, 1.0


@dataclass(frozen=True)
class BackfillJob:
    #: Those to compute. The report names those that are kept from the result that is at the destination.
    columns: Sequence[Column]
    stages: Stages
    readings: Sequence[StageInput]
    blocks: Blocks
    fields: RecordLayout
    schema: pa.Schema
    own_columns: Sequence[str]
    strict: bool
    destination: Destination | None
    #: Of the manifest of the result that columns are kept from.
    earlier_id: str
    #: Both lack what only the run can tell.
    manifest: BackfillManifest
    report: BackfillReport


class BackfillRun:
    def __init__(self, job: BackfillJob, site: TaskContext, watcher: Watcher | None) -> None:
        self._job, self._site, self.report = job, site, job.report
        rows, stages = job.blocks.count, job.stages
        self._last_work = work_of(0, rows * len(stages.last.outputs))
        self._writing_work = rows * len(job.schema) * (_WORK_TO_PARQUET if job.destination else _WORK_IN_MEMORY)
        pairs = zip(stages.in_order, job.readings, strict=True)
        work = sum(work_of(reading.count, rows * len(stage.sweep.outputs)) for stage, reading in pairs)
        self._meter = ProgressMeter(watcher, rows, max(1, work + self._last_work + self._writing_work))
        #: What has been computed: its form, and its parts for each block.
        self._values: list[tuple[RecordLayout, list[list[ShufflePart]]]] = []
        self._failures: dict[str, Failure] = {}

    def compute(self, workers: TaskWorkers) -> None:
        job = self._job
        if not job.blocks.count:
            return
        foreman = TaskScheduler(self._site, workers, self._meter, self._judge, strict=job.strict)
        for stage, reading in zip(job.stages.in_order, job.readings, strict=True):
            done = StageRun(foreman, stage, reading, job.blocks).run(self._inputs(stage.before))
            self._values.append((stage.sweep.form, by_section(done.pieces, len(job.blocks.own))))
            self._failures |= done.failures
        if (last := job.stages.last).outputs:
            self._meter.begin("features across lookups")
            calls = [TaskCall(compute_block, (last, inputs)) for inputs in self._inputs(last)]
            done = together(foreman.run("last", calls, self._last_work))
            self._values.append((last.form, _of_each(done.pieces)))
            self._failures |= done.failures
        for reading in job.readings:
            if reading.events:
                check_still_there(reading.pin, reading.events.source, self._site.log, reading.events.since)
        not_ready = {name: self._failures[id].count for name, id, _ in job.columns if id in self._failures}
        notes = [*self.report.notes, *foreman.warnings]
        if not_ready:
            counts = listed([f"{name} ({count} of {job.blocks.count} rows)" for name, count in not_ready.items()])
            notes.append(f"Values that were not ready are null: {counts}.")
        self.report = replace(
            self.report, not_ready=not_ready, notes=notes, tasks=foreman.tasks_run, resumed_tasks=foreman.tasks_reused
        )

    def _inputs(self, graph: Graph) -> list[list[Carried]]:
        """For each block. The fields always come first, since they bring each row's number and time."""
        read = [(form, parts) for form, parts in self._values if not form.places.keys().isdisjoint(graph.inputs)]
        read.insert(0, (self._job.fields, _of_each(self._job.blocks.fields)))
        return [[Carried(form, parts[block]) for form, parts in read] for block in range(len(self._job.blocks.own))]

    def _judge(self, receipt: TaskResult) -> None:
        if self._job.strict and (failed := [one for one in self._job.columns if one.id in receipt.failures]):
            failure = receipt.failures[failed[0].id]
            also = f" Also not ready: {listed([one.name for one in failed[1:]])}." if failed[1:] else ""
            kept = " What is finished is kept for the next run." if self._job.destination else ""
            raise NotReadyError(
                f"{failed[0].name} is not ready for row {failure.row + 1}: {failure.cause.rstrip('.')}.{also} "
                f"A backfill that is not strict stores such values as null.{kept}"
            )

    def _values_of(self, block: int, read: Callable[[ShufflePart], pa.Table]) -> Iterator[Lineup]:
        return (Lineup.of(form, map(read, parts[block])).by_row() for form, parts in self._values)

    def ready(self) -> NDArray[np.bool_]:
        """Indexed [row, computed column]. To be asked before `write`, which uses the values up."""
        job = self._job
        ready = np.ones((job.blocks.count, len(job.columns)), np.bool_)
        for block in range(len(job.blocks.own)) if self._failures else ():
            for rows in self._values_of(block, self._site.shelf.get):
                own = [number for number, column in enumerate(job.columns) if column.id in rows.form.places]
                status = by_column(rows, [job.columns[number] for number in own])[1]
                ready[block * job.blocks.size :][: len(rows), own] = status.T <= NULL
        return ready

    def schema(self) -> pa.Schema:
        manifest, not_ready = self._job.manifest, self.report.not_ready
        features = manifest.features | {
            name: replace(manifest.features[name], not_ready=n) for name, n in not_ready.items()
        }
        metadata: Mapping[bytes, bytes] = {MANIFEST_KEY: replace(manifest, features=features).to_json()}
        counts = {} if self._job.strict else {NOT_READY_KEY: json.dumps(not_ready).encode()}
        return self._job.schema.with_metadata({**metadata, **counts})

    def write(self, keep: Callable[[pa.Table], pa.Table] | None) -> list[pa.Table]:
        """Writes to the destination, if there is one. Returns what `keep` makes of each block, if that is given."""
        job, site, blocks = self._job, self._site, self._job.blocks

        def make(item: tuple[int, pa.Table | None]) -> tuple[pa.Table, pa.Table | None]:
            block, earlier = item
            given = [site.shelf.get(blocks.own_part(block)), *([] if earlier is None else [earlier])]
            table = assemble(job.schema, job.columns, self._values_of(block, site.shelf.take), *given)
            return table, keep and keep(table)

        self._meter.begin("writing")
        results, write = [], None
        with ExitStack() as stack:
            if job.destination:
                writing = job.destination.writing(self.schema(), job.own_columns, scratch_of(site.settings))
                write = stack.enter_context(writing)
            items = enumerate(stack.enter_context(closing(self._kept_columns())))
            for table, kept in stack.enter_context(closing(ahead(site.budget.threads, make, items))):
                if write:
                    write(table)
                results += [] if kept is None else [kept]
                self._meter.advance(self._writing_work * len(table) / blocks.count)
        if job.destination:
            site.shelf.folder.remove_folder()
            job.destination.work.folder.remove_folder()
        return results

    def _kept_columns(self) -> Generator[pa.Table | None, None, None]:
        """For each block."""
        job = self._job
        if job.destination and job.report.kept:
            yield from job.destination.blocks_of(job.report.kept, job.blocks.size, job.earlier_id)
        else:
            yield from [None] * len(job.blocks.own)


def _of_each(pieces: Sequence[ShuffleFile]) -> list[list[ShufflePart]]:
    return [[part for _, part in piece.parts()] for piece in pieces]
