"""Requests made from stored rows, as a release's checks make them: for a feature's values, and for the form."""

import time
from datetime import datetime
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from fulmen.jobs.release.checks.sample import Requests, Sampler
from fulmen.jobs.release.checks.shift import varies
from fulmen.operators.leaves import CANDIDATE, FIELD
from fulmen.operators.node import Node
from fulmen.operators.streams import AFTER, LOOKUP
from fulmen.operators.types import from_micros
from fulmen.planner.program import Program
from fulmen.platform.engine import Engine
from fulmen.platform.stores import Stores
from fulmen.platform.utc_text import utc_text
from fulmen.serve.console.distribution import Sample

_REQUESTS = 1000
_REQUESTS_AT_ONCE = 100
#: Keys with long histories get a smaller sample.
_SECONDS = 2
_MOST_CAUSES = 3
_EXAMPLES = 12


def stored_values(stores: Stores, engine: Engine, output: Node) -> Sample | None:
    """None if there are no rows, or a field has no column to come from."""
    program, sampler = Program(engine.plan.id, {"value": output}), _sampler(stores, _REQUESTS)
    if sampler is None or (recipe := sampler.recipe(program.nodes)) is None:
        return None
    samples = sampler.samples(recipe)
    # A label looks ahead, so at a row's own time it would always count that row.
    is_label = any(node.op is AFTER for node in program.nodes)
    computed = []
    for requests in samples[-1:] if is_label else samples:
        computed.append(_compute(stores, engine, program, requests))
        if varies(computed[-1].values):
            return computed[-1]
    return computed[0]


def _compute(stores: Stores, engine: Engine, program: Program, requests: Requests) -> Sample:
    fields, times = requests
    results, deadline = [], time.monotonic() + _SECONDS
    # With workers of its own, lest a row on which a UDF hangs switch that off for the real requests.
    with engine.udfs.another() as udfs:
        for start in range(0, len(times), _REQUESTS_AT_ONCE):
            part = slice(start, start + _REQUESTS_AT_ONCE)
            with stores.online.snapshot() as reader:
                results.append(
                    program.run_batch({name: one[part] for name, one in fields.items()}, times[part], reader, udfs)
                )
            if time.monotonic() > deadline:
                break
    values = pa.concat_tables(result.to_arrow() for result in results)["value"].combine_chunks()
    causes = sorted({cause for result in results for cause in result.errors.values()})[:_MOST_CAUSES]
    return Sample(values, np.concatenate([result.ready[:, 0] for result in results]), times[: len(values)], causes)


def example_requests(stores: Stores, nodes: list[Node]) -> list[dict[str, Any]]:
    """Every value is text, as the form holds it. If some field has no column to come from, only keys are given."""
    if (sampler := _sampler(stores, _EXAMPLES)) is None:
        return []
    lookups = [node for node in nodes if node.op is LOOKUP]
    keys = [part for lookup in lookups for part in lookup.inputs if part.op in (FIELD, CANDIDATE)]
    if (recipe := sampler.recipe(nodes) or sampler.recipe([*keys, *lookups])) is None:
        return []
    fields, times = sampler.samples(recipe)[0]
    return [
        {"at": from_micros(micros), "fields": {name: _as_text(values[row].as_py()) for name, values in fields.items()}}
        for row, micros in enumerate(times.tolist())
    ]


def _sampler(stores: Stores, size: int) -> Sampler | None:
    if not stores.has_rows():
        return None
    with stores.registry.read() as registry:
        sources = registry.sources()
    return Sampler(stores.log, sources, size)


def _as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return utc_text(value) if isinstance(value, datetime) else orjson.dumps(value).decode()
