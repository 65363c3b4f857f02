"""A backfill that has been checked and planned, and carrying it out. That may happen in another process."""

import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import NotReadyError, listed
from fulmen.jobs.backfill.options import BackfillReport
from fulmen.jobs.backfill.output.assembly import Column, ahead, assemble, by_column
from fulmen.jobs.backfill.output.destination import Destination
from fulmen.jobs.backfill.output.manifest import MANIFEST_KEY, NOT_READY_KEY, Manifest
from fulmen.jobs.backfill.progress import Meter, Watcher
from fulmen.jobs.backfill.rows.blocks import Blocks
from fulmen.jobs.backfill.sources.pins import check_still_there
from fulmen.jobs.backfill.space.shelf import Part, Piece, by_section
from fulmen.jobs.backfill.space.site import Site
from fulmen.jobs.backfill.sweeps.graphs import Graph
from fulmen.jobs.backfill.sweeps.receipts import Failure, Receipt, together
from fulmen.jobs.backfill.sweeps.records import Form, Lineup
from fulmen.jobs.backfill.sweeps.stages import Stages
from fulmen.jobs.backfill.sweeps.sweeping import Reading, StageRun, work_of
from fulmen.jobs.backfill.sweeps.tasks import Carried, compute_block
from fulmen.jobs.backfill.sweeps.workers import Call, Foreman, Workers
from fulmen.operators.status import NULL
from fulmen.platform.scratch import scratch_of

#: Of writing a value, in the unit of `work_of`.
_WORK_IN_MEMORY, _WORK_TO_PARQUET = 0.25, 1.0


@dataclass(frozen=True)
class Job:
    #: Those to compute. The report names those that are kept from the result that is at the destination.
    columns: Sequence[Column]
    stages: Stages
    readings: Sequence[Reading]
    blocks: Blocks
    fields: Form
    schema: pa.Schema
    own_columns: Sequence[str]
    strict: bool
    destination: Destination | None
    #: Of the manifest of the result that columns are kept from.
    earlier_id: str
    #: Both lack what only the run can tell.
    manifest: Manifest
    report: BackfillReport


class Run:
    def __init__(self, job: Job, site: Site, watcher: Watcher | None) -> None:
        self._job, self._site, self.report = job, site, job.report
        rows, stages = job.blocks.count, job.stages
        self._last_work = work_of(0, rows * len(stages.last.outputs))
        self._writing_work = rows * len(job.schema) * (_WORK_TO_PARQUET if job.destination else _WORK_IN_MEMORY)
        pairs = zip(stages.in_order, job.readings, strict=True)
        work = sum(work_of(reading.count, rows * len(stage.sweep.outputs)) for stage, reading in pairs)
        self._meter = Meter(watcher, rows, max(1, work + self._last_work + self._writing_work))
        #: What has been computed: its form, and its parts for each block.
        self._values: list[tuple[Form, list[list[Part]]]] = []
        self._failures: dict[str, Failure] = {}

    def compute(self, workers: Workers) -> None:
        job = self._job
        if not job.blocks.count:
            return
        foreman = Foreman(self._site, workers, self._meter, self._judge, strict=job.strict)
        for stage, reading in zip(job.stages.in_order, job.readings, strict=True):
            done = StageRun(foreman, stage, reading, job.blocks).run(self._inputs(stage.before))
            self._values.append((stage.sweep.form, by_section(done.pieces, len(job.blocks.own))))
            self._failures |= done.failures
        if (last := job.stages.last).outputs:
            self._meter.begin("features across lookups")
            calls = [Call(compute_block, (last, inputs)) for inputs in self._inputs(last)]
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

    def _judge(self, receipt: Receipt) -> None:
        if self._job.strict and (failed := [one for one in self._job.columns if one.id in receipt.failures]):
            failure = receipt.failures[failed[0].id]
            also = f" Also not ready: {listed([one.name for one in failed[1:]])}." if failed[1:] else ""
            kept = " What is finished is kept for the next run." if self._job.destination else ""
            raise NotReadyError(
                f"{failed[0].name} is not ready for row {failure.row + 1}: {failure.cause.rstrip('.')}.{also} "
                f"A backfill that is not strict stores such values as null.{kept}"
            )

    def _values_of(self, block: int, read: Callable[[Part], pa.Table]) -> Iterator[Lineup]:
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


def _of_each(pieces: Sequence[Piece]) -> list[list[Part]]:
    return [[part for _, part in piece.parts()] for piece in pieces]
