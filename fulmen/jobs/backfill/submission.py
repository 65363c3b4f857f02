"""Sends a backfill off as a job that outlives the command."""

import sys
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from fulmen.errors import InputError
from fulmen.jobs.backfill.job import BackfillJob
from fulmen.jobs.backfill.options import BackfillOptions, BackfillReport, FeatureSelection, Progress
from fulmen.jobs.backfill.plan import planned, was_planned_here
from fulmen.jobs.backfill.run import computed
from fulmen.jobs.backfill.scheduler import TaskContextSpec
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.runtime.executor import LostError, follow_job, is_ray_connected, report_progress, submit_job
from fulmen.platform.scratch import recorded
from fulmen.platform.settings import Settings

_REPORT_SECONDS = 1


def submit_backfill(
    settings: Settings,
    log: EventLog,
    selection: FeatureSelection,
    rows: object,
    options: BackfillOptions,
    *,
    wait: bool,
) -> BackfillReport:
    """Without `wait`, the report tells only what the job is going to do."""
    if options.ray is False:
        raise InputError("A backfill that is submitted runs on Ray. Leave out --no-ray (ray=False).")
    if settings.ray_dashboard_url is not None:
        from fulmen.platform.runtime.ray import jobs_client

        # A dashboard that does not answer is found before the rows are read.
        jobs_client(settings.ray_dashboard_url)
    with planned(settings, log, selection, rows, replace(options, ray=True)) as (job, site, _):
        site.mark()
        address = site.address()
    if settings.ray_dashboard_url is None and is_ray_connected():
        own_ray = {"ray_address": sys.modules["ray"].get_runtime_context().gcs_address}
        address = replace(address, settings=settings.model_copy(update=own_ray))
    started = submit_job(settings, "backfill", partial(_carry_out, job, address))
    if not wait:
        return replace(job.report, job=started.name)
    try:
        report = follow_job(
            started, lambda progress: options.progress(Progress(**progress)) if options.progress else None
        )
    except LostError as error:
        raise LostError(f"{error} Submitting the backfill again resumes it.") from None
    return replace(BackfillReport(**report), job=started.name)


def _carry_out(job: BackfillJob, address: TaskContextSpec) -> dict[str, Any]:
    destination, reported_at = job.destination, 0.0
    assert destination is not None

    def show(progress: Progress) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            reported_at = time.monotonic()
            report_progress(asdict(progress))

    if not was_planned_here(destination):
        raise InputError(f"The cluster does not see {destination.place}. Write to a bucket, or to a shared folder.")
    with destination.claimed(), closing(address.open()) as site, ExitStack() as stack:
        for folder in {site.shelf.folder, destination.work.folder}:
            stack.enter_context(recorded(site.settings, folder, job.manifest.sources))
        run = computed(job, site, show)
        run.write(None)
    return run.report.to_dict()
