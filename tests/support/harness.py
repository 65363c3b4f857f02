"""Declares features and runs them in this process, on real stores, without a project's files or registry."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

import fulmen as fm
from fulmen.jobs.backfill.options import BackfillOptions, FeatureSelection
from fulmen.jobs.backfill.run import backfill
from fulmen.planner.arrow import arrow_type
from fulmen.planner.plan import build_plan
from fulmen.platform.authoring.declarations import FeatureDeclared, SourceDeclared, collecting
from fulmen.platform.engine import Engine
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.ingest.pipeline import ingest
from fulmen.platform.memory_store import LogReader
from fulmen.platform.online.lmdb import LmdbStore
from fulmen.platform.settings import Settings

#: Stands for a value that is not ready.
FAILED = Ellipsis


def second(number):
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=number)


def config_of(expression, name="feature", **metadata):
    with collecting() as declared:
        fm.feature(lambda: expression, name=name, **metadata)
    (feature,) = declared
    assert isinstance(feature, FeatureDeclared)
    assert feature.error is None
    return feature.config


def configs_of(features):
    return {name: config_of(expression, name).to_json() for name, expression in features.items()}


def plan_of(features):
    plan = build_plan(configs_of(features))
    assert plan.skipped == {}
    return plan


def outcomes(result):
    """A result's rows, each as {name: value}, with FAILED where a value is not ready."""
    rows = result.to_arrow().to_pylist()
    for number, place in np.argwhere(~result.ready):
        name = result.names[place]
        assert rows[number][name] is None
        assert result.errors[name]
        rows[number][name] = FAILED
    return rows


def exactly(value):
    """For comparisons in which 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if isinstance(value, dict):
        return {name: exactly(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [exactly(item) for item in value]
    return repr(value.astimezone(UTC) if isinstance(value, datetime) else value)


def run_batch(program, requests, times, reader, runner=None):
    """All requests leave out the same fields. A datetime may be given as microseconds, as may the times."""
    types = {name: arrow_type(dtype) for name, dtype in program.needs.fields.items() if name in requests[0]}
    fields = {name: pa.array([request[name] for request in requests], dtype) for name, dtype in types.items()}
    micros = pa.array(times, pa.timestamp("us", "UTC")).cast(pa.int64()).to_numpy()
    return program.run_batch(fields, micros, reader, runner)


def compute(function, types, rows):
    """The value of `function(*operands)` for each row of operands, which it reads as request fields."""
    names = [f"operand{place}" for place in range(len(types))]
    request = fm.request(dict(zip(names, types, strict=True)))
    program = plan_of({"value": function(*(request[name] for name in names))}).select()
    requests = [dict(zip(names, row, strict=True)) for row in rows]
    return [row["value"] for row in outcomes(run_batch(program, requests, [0] * len(rows), reader=None))]


class Workbench:
    def __init__(self, path):
        self.log, self.store = EventLog(path / "log"), LmdbStore(path / "online")
        self.settings, self.sources = Settings(root=path, data_dir=path), {}

    def declare(self, kind, *arguments, with_all=False, **options):
        """Calls `fm.events` or `fm.table`, and gives the source its place in the online store."""
        with collecting() as declared:
            handle = kind(*arguments, **options)
        (declaration,) = declared
        assert isinstance(declaration, SourceDeclared)
        source = declaration.source.with_all() if with_all else declaration.source
        self.sources[source.name] = source
        self.store.catch_up(self.log, [source])
        return handle

    def ingest(self, source, rows):
        ingest(self.sources[source], rows, self.log, self.store)

    def engine(self, features):
        return Engine(plan_of(features), self.store)

    def log_reader(self, program):
        return LogReader(self.log, self.sources, program.needs.lookups)

    def backfill(self, program, rows, megabytes=None, **options):
        selection = FeatureSelection(dict(zip(program.names, program.outputs, strict=True)), self.sources)
        settings = self.settings.model_copy(update={"backfill_megabytes": megabytes})
        return backfill(settings, self.log, selection, rows, BackfillOptions("at", **options))

    def values(self, features, request, at):
        """The features as they are served, having checked that a backfill computes the same."""
        engine = self.engine(features)
        (served,) = outcomes(engine.get(request, at=at))
        program = engine.plan.select()
        (backfilled,) = outcomes(run_batch(program, [request], [at], self.log_reader(program)))
        assert exactly(served) == exactly(backfilled)
        return served
