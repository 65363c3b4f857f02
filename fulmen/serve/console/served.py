"""The values of one feature that the request log holds."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import NotFoundError
from fulmen.operators.node import Node
from fulmen.planner.forms import CANDIDATES_PREFIX
from fulmen.planner.program import Program
from fulmen.platform.engine import Engine
from fulmen.platform.request_log import RequestLog
from fulmen.platform.request_log.records import NOT_READY, VALUES
from fulmen.serve.console.distribution import Sample

_ENOUGH_VALUES = 5000
_MOST_FILES = 100
_MOST_BYTES = 64 << 20


def served_values(log: RequestLog, engine: Engine, output: Node) -> Sample | None:
    """From the newest files that this plan wrote. Reading another plan's would mean building it."""
    parts, size = [], 0
    for file in log.files()[: -_MOST_FILES - 1 : -1]:
        if (found := log.read(file)) is None:
            continue
        session, rows = found
        # A selection may name a version that this replica is not allowed to serve.
        with suppress(NotFoundError):
            program = engine.select(session.features, session.model) if session.plan == engine.plan.id else None
            if program and program.layout == session.layout and (part := _values_in(rows, program, output)):
                parts.append(part)
        size += rows.nbytes
        if size > _MOST_BYTES or sum(len(part.values) for part in parts) >= _ENOUGH_VALUES:
            break
    if not parts:
        return None
    values, ready, times, _ = zip(*parts, strict=True)
    return Sample(pa.concat_arrays(values), np.concatenate(ready), np.concatenate(times), [])


def _values_in(rows: pa.Table, program: Program, output: Node) -> Sample | None:
    """Each row has one list for the features of a type and scope, in which the candidates follow each other."""
    listed = [
        one.id for one in program.outputs if one.type is output.type and one.per_candidate == output.per_candidate
    ]
    counts = rows["candidates"].to_numpy() if output.per_candidate else np.ones(len(rows), np.int64)
    if output.id not in listed or not counts.sum():
        return None
    column, width = (CANDIDATES_PREFIX if output.per_candidate else "") + output.type, len(listed)
    places = np.arange(counts.sum()) * width + listed.index(output.id)
    failed = rows[NOT_READY + column].combine_chunks()
    starts = (np.cumsum(counts) - counts) * width
    failures = starts[pc.list_parent_indices(failed).to_numpy()] + failed.flatten().to_numpy()
    values = pc.list_flatten(rows[VALUES + column]).take(places).combine_chunks()
    return Sample(values, ~np.isin(places, failures), rows["at"].cast(pa.int64()).to_numpy().repeat(counts), [])
