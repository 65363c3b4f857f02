"""Runs a backfill: for a table, for a file alone, as a submitted job, or to replay logged requests."""

import logging
import sys
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import InputError, NotReadyError, listed
from fulmen.jobs.backfill.options import (
    BackfillOptions,
    BackfillReport,
    FeatureSelection,
    Progress,
    ProgressCallback,
    ProgressMeter,
)
from fulmen.jobs.backfill.output import OutputPlan, ready_matrix, write_result, writing_work
from fulmen.jobs.backfill.plan import BackfillJob, PlannedBackfill, plan_backfill, reopen_plan
from fulmen.jobs.backfill.scheduler import TaskContextSpec, TaskResult, TaskScheduler, task_workers
from fulmen.jobs.backfill.shuffle import MemoryBudget
from fulmen.jobs.backfill.sources import StageInput, check_not_deleted
from fulmen.jobs.backfill.stage_run import ComputedValues, StageRun, compute_across_lookups, work_of
from fulmen.jobs.backfill.stages import Stage
from fulmen.operators.types import INT_MIN, DType
from fulmen.planner.arrow import arrow_type
from fulmen.planner.config import Config
from fulmen.planner.reader import Index
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.runtime.executor import is_ray_connected
from fulmen.platform.runtime.job import follow_job, report_progress, submit_job
from fulmen.platform.runtime.process import LostError
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores

_REPLAY_TIME_COLUMN = "__at"
_PROGRESS_SECONDS = 1
#: Stages that run side by side shuffle at most one part in so many of the store's memory.
_SIDE_BY_SIDE_DIVISOR = 2
#: A shuffle adds about a quarter to a stage's work, so one task may take that much more than a thread's even share.
_UNEVEN_SHARE = 1.25

_StageWithInputs = tuple[Stage, Mapping[Index, StageInput]]

_logger = logging.getLogger("fulmen.backfill")


class BackfillResult(NamedTuple):
    report: BackfillReport
    #: These two are None unless they were asked for. `ready` is indexed [row, computed feature].
    table: pa.Table | None
    ready: NDArray[np.bool_] | None


def run_backfill(
    planning: AbstractContextManager[PlannedBackfill],
    on_progress: ProgressCallback | None,
    *,
    with_table: bool = False,
    with_ready: bool = False,
) -> BackfillResult:
    """Plans, shuffles, computes and writes. `planning` is `plan_backfill`, or `reopen_plan` in a submitted job."""
    # 1. Plan: check the rows, take a snapshot of each source, and split the features into stages.
    with planning as (job, context, private_store):
        values = ComputedValues(job.blocks, job.fields)
        meter = ProgressMeter(on_progress, job.blocks.count, _total_work(job))
        require_ready = partial(_require_ready, job.output) if job.output.strict else None

        with task_workers(context, on_ray=job.report.on_ray) as submit:
            scheduler = TaskScheduler(context, submit, meter, require_ready)
            for together in _side_by_side(job, context.budget):
                # 2. Shuffle: bring the rows and the events of each key together.
                # 3. Compute: run the stage's program over each partition.
                runs = [StageRun(scheduler, stage, inputs, values) for stage, inputs in together]
                # How many tasks a cluster runs at once is not known.
                share = (
                    0 if job.report.on_ray else _UNEVEN_SHARE * sum(run.work for run in runs) / context.budget.threads
                )
                scheduler.run(*((run.activity, run.flow(share)) for run in sorted(runs, key=lambda run: -run.work)))
                for run in runs:
                    run.add_values()
            if job.stages.last.outputs:
                scheduler.run(("features across lookups", compute_across_lookups(job.stages.last, values)))
        _check_sources(job, context.log)
        ready = ready_matrix(job.output, values, context.store) if with_ready else None

        # 4. Write: put the values of all stages beside the input's columns.
        table = write_result(job.output, values, context, meter, private_store if with_table else None)
    return BackfillResult(_final_report(job, values, scheduler), table, ready)


def _side_by_side(job: BackfillJob, budget: MemoryBudget) -> list[list[_StageWithInputs]]:
    """Small stages have too few tasks to keep all cores busy, so those that fit in memory together run together.

    A stage runs after those that it reads, and alone if it has joins, whose indexes are shared by all tasks.
    """
    sets: list[list[_StageWithInputs]] = []
    free, computed = 0, set[str]()
    for stage, inputs in zip(job.stages.in_order, job.stage_inputs, strict=True):
        nbytes = sum(read.count * read.event_bytes for read in inputs.values())
        nbytes += job.blocks.count * stage.before_shuffle.layout.nbytes
        if nbytes >= free or stage.joined or not computed.isdisjoint(stage.before_shuffle.inputs):
            sets.append([])
            free, computed = 0 if stage.joined else budget.store_bytes // _SIDE_BY_SIDE_DIVISOR, set()
        sets[-1].append((stage, inputs))
        free, computed = free - nbytes, computed | {*stage.after_shuffle.layout.ids}
    return sets


def _check_sources(job: BackfillJob, log: EventLog) -> None:
    """Checks each source once, for the stage that has read furthest back."""
    checked = set()
    reads = [(read.events, read.snapshot) for inputs in job.stage_inputs for read in inputs.values() if read.events]
    for events, snapshot in sorted(reads, key=lambda read: INT_MIN if read[0].since is None else read[0].since):
        if events.source.name not in checked:
            checked.add(events.source.name)
            check_not_deleted(snapshot, events.source, log, events.since)


def _total_work(job: BackfillJob) -> float:
    rows, stages = job.blocks.count, job.stages
    values = len(stages.last.outputs) + sum(len(stage.after_shuffle.outputs) for stage in stages.in_order)
    events = sum(
        inputs[index].count
        for stage, inputs in zip(stages.in_order, job.stage_inputs, strict=True)
        for index in stage.indexes
    )
    return max(1, work_of(events, rows * values) + writing_work(job.output, rows))


def _require_ready(output: OutputPlan, result: TaskResult) -> None:
    if failed := [column for column in output.computed if column.id in result.failures]:
        failure = result.failures[failed[0].id]
        also = f" Also not ready: {listed([column.name for column in failed[1:]])}." if failed[1:] else ""
        kept = " What is finished is kept for the next run." if output.destination else ""
        raise NotReadyError(
            f"{failed[0].name} is not ready for row {failure.row + 1}: {failure.cause.rstrip('.')}.{also} "
            f"A backfill that is not strict stores such values as null.{kept}"
        )


def _final_report(job: BackfillJob, values: ComputedValues, scheduler: TaskScheduler) -> BackfillReport:
    not_ready, notes = job.output.not_ready(values), [*job.report.notes, *scheduler.warnings]
    if not_ready:
        counts = listed([f"{name} ({count} of {job.blocks.count} rows)" for name, count in not_ready.items()])
        notes.append(f"Values that were not ready are null: {counts}.")
    return replace(
        job.report, not_ready=not_ready, notes=notes, tasks=scheduler.tasks_run, resumed_tasks=scheduler.tasks_reused
    )


def backfill(
    settings: Settings, log: EventLog, selection: FeatureSelection, rows: object, options: BackfillOptions
) -> pa.Table:
    """Every row in its order, with its own columns and then one per feature. Also written to `out`, if given."""
    result = run_backfill(plan_backfill(settings, log, selection, rows, options), options.progress, with_table=True)
    for note in result.report.notes:
        _logger.warning(note)
    return result.table


def write_backfill(
    settings: Settings, log: EventLog, selection: FeatureSelection, rows: object, options: BackfillOptions
) -> BackfillReport:
    return run_backfill(plan_backfill(settings, log, selection, rows, options), options.progress).report


def replay(
    stores: Stores, configs: Mapping[str, Config], rows: pa.Table, times: NDArray[np.int64], position: int | None = None
) -> tuple[pa.Table, NDArray[np.bool_]]:
    """The values for some requests, computed in this process, and which are ready, indexed [row, feature]."""
    with stores.registry.read() as registry:
        # The columns get temporary names, since a feature may have the name of a request field.
        outputs = {f"__{number}": config.output for number, config in enumerate(configs.values())}
        selection = FeatureSelection(outputs, registry.sources())
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    timed = pa.table(columns | {_REPLAY_TIME_COLUMN: pa.array(times, arrow_type(DType.DATETIME))})
    options = BackfillOptions(_REPLAY_TIME_COLUMN, strict=False, position=position, ray=False)
    planning = plan_backfill(stores.settings, stores.log, selection, timed, options)
    _, table, ready = run_backfill(planning, None, with_table=True, with_ready=True)
    assert table is not None
    assert ready is not None
    return table.select(list(outputs)).rename_columns(list(configs)), ready


def submit_backfill(
    settings: Settings,
    log: EventLog,
    selection: FeatureSelection,
    rows: object,
    options: BackfillOptions,
    *,
    wait: bool,
) -> BackfillReport:
    """Plans here, and leaves the rest to a job. Without `wait`, the report tells only what the job is going to do."""
    if options.ray is False:
        raise InputError("A backfill that is submitted runs on Ray. Leave out --no-ray (ray=False).")
    if settings.ray_dashboard_url is not None:
        from fulmen.platform.runtime.ray import jobs_client

        # Fail before the rows are read if the dashboard does not answer.
        jobs_client(settings.ray_dashboard_url)
    with plan_backfill(settings, log, selection, rows, replace(options, ray=True)) as (job, context, _):
        spec = context.export()
    if settings.ray_dashboard_url is None and is_ray_connected():
        this_ray = {"ray_address": sys.modules["ray"].get_runtime_context().gcs_address}
        spec = replace(spec, settings=settings.model_copy(update=this_ray))
    started = submit_job(settings, "backfill", partial(_run_submitted, job, spec))
    if not wait:
        return replace(job.report, job=started.name)
    try:
        report = follow_job(
            started, lambda progress: options.progress(Progress(**progress)) if options.progress else None
        )
    except LostError as error:
        raise LostError(f"{error} Submitting the backfill again resumes it.") from None
    return replace(BackfillReport(**report), job=started.name)


def _run_submitted(job: BackfillJob, spec: TaskContextSpec) -> dict[str, Any]:
    reported_at = 0.0

    def on_progress(progress: Progress) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > _PROGRESS_SECONDS:
            reported_at = time.monotonic()
            report_progress(asdict(progress))

    return run_backfill(reopen_plan(job, spec), on_progress).report.to_dict()
