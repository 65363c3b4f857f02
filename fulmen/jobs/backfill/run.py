"""The ways to run a backfill: for a table, for a file alone, or to replay requests."""

import logging
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.jobs.backfill.cluster import workers_for
from fulmen.jobs.backfill.job import BackfillJob, BackfillRun
from fulmen.jobs.backfill.options import BackfillOptions, BackfillReport, FeatureSelection, Watcher
from fulmen.jobs.backfill.plan import planned
from fulmen.jobs.backfill.scheduler import TaskContext
from fulmen.jobs.backfill.shuffle import ShuffleStore
from fulmen.operators.types import DType
from fulmen.planner.config import Config
from fulmen.planner.packing import arrow_type
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores

_REPLAYED_AT = "__at"

_logger = logging.getLogger("fulmen.backfill")


def backfill(
    settings: Settings, log: EventLog, selection: FeatureSelection, rows: object, options: BackfillOptions
) -> pa.Table:
    """Every row in its order, with its own columns and then one per feature. Also written to `out`, if given."""
    with planned(settings, log, selection, rows, options) as (job, site, private):
        run = computed(job, site, options.progress)
        for note in run.report.notes:
            _logger.warning(note)
        return _table_of(run, private)


def write_backfill(
    settings: Settings, log: EventLog, selection: FeatureSelection, rows: object, options: BackfillOptions
) -> BackfillReport:
    with planned(settings, log, selection, rows, options) as (job, site, _):
        run = computed(job, site, options.progress)
        run.write(None)
    return run.report


def computed(job: BackfillJob, site: TaskContext, watcher: Watcher | None) -> BackfillRun:
    run = BackfillRun(job, site, watcher)
    with workers_for(site, on_ray=job.report.on_ray) as workers:
        run.compute(workers)
    return run


def _table_of(run: BackfillRun, private: ShuffleStore) -> pa.Table:
    """The blocks that do not fit in memory are mapped from files, which the system drops with the table."""

    def keep(block: pa.Table) -> pa.Table:
        (kept,) = private.whole(private.put("result", block))
        return kept

    blocks, schema = run.write(keep), run.schema()
    return pa.concat_tables(blocks).replace_schema_metadata(schema.metadata) if blocks else schema.empty_table()


def replay(
    stores: Stores, configs: Mapping[str, Config], rows: pa.Table, times: NDArray[np.int64], position: int | None = None
) -> tuple[pa.Table, NDArray[np.bool_]]:
    """The values for some requests, computed in this process, and which are ready, indexed [row, feature]."""
    with stores.registry.read() as registry:
        # Under names of their own, since a feature may have that of a field.
        outputs = {f"__{number}": config.output for number, config in enumerate(configs.values())}
        selection = FeatureSelection(outputs, registry.sources())
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    timed = pa.table(columns | {_REPLAYED_AT: pa.array(times, arrow_type(DType.DATETIME))})
    options = BackfillOptions(_REPLAYED_AT, strict=False, position=position, ray=False)
    with planned(stores.settings, stores.log, selection, timed, options) as (job, site, private):
        run = computed(job, site, None)
        ready = run.ready()
        return _table_of(run, private).select(list(outputs)).rename_columns(list(configs)), ready
