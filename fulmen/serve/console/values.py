"""The distribution of a feature's values, and example requests for the form.

The values come from the request log (`served_values`), or are computed for requests that are made from stored rows, as
a release's model checks make them (`stored_values`). All of this is slow work, for a thread.
"""

import time
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import NotFoundError, listed
from fulmen.jobs.release.sample import Requests, Sampler, varies
from fulmen.operators.node import CANDIDATE, FIELD, Node, in_order
from fulmen.operators.streams import AFTER, LOOKUP
from fulmen.operators.types import DType, Kind, from_micros, utc_text
from fulmen.planner.program import Program
from fulmen.planner.result import CANDIDATES_PREFIX
from fulmen.platform.engine import Engine
from fulmen.platform.request_log import NOT_READY, VALUES, RequestLog
from fulmen.platform.stores import Stores

# The chart of a feature's values.
_BINS = 24
_MAX_CATEGORIES = 8
_MAX_CATEGORY_CHARACTERS = 200
_QUANTILES = {"min": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "max": 1}

# How much of the request log is read.
_ENOUGH_VALUES = 5000
_MAX_LOG_FILES = 100
_MAX_LOG_BYTES = 64 << 20

# Requests that are made from stored rows.
_SAMPLED_REQUESTS = 1000
_REQUESTS_PER_BATCH = 100
#: Sampling stops after this long, so keys with long histories get a smaller sample.
_MAX_SAMPLING_SECONDS = 2
_MAX_CAUSES = 3
_EXAMPLES = 12


class ValueSample(NamedTuple):
    """Some values of one feature."""

    values: pa.Array
    ready: NDArray[np.bool_]
    #: The time of each value's request.
    times: NDArray[np.int64]
    causes: list[str]


def summarise(sample: ValueSample, dtype: DType) -> dict[str, Any]:
    """The data of a chart. A list or a map is measured by its length, and a vector or a padded list by its items."""
    computed = sample.values.filter(pa.array(sample.ready))
    values, measure = computed.drop_null(), "value"
    while dtype.kind is Kind.VECTOR or dtype.length is not None:
        values, dtype, measure = pc.list_flatten(values).drop_null(), dtype.element, "element"
    if dtype.kind is not Kind.PLAIN:
        lists = values.cast(pa.list_(values.type.field(0))) if dtype.kind is Kind.MAP else values
        values, dtype, measure = pc.list_value_length(lists).cast(pa.int64()), DType.INT, "length"
    summary = {
        "count": len(sample.values),
        "nulls": computed.null_count,
        "not_ready": len(sample.values) - len(computed),
        "causes": sample.causes,
        "since": from_micros(int(sample.times.min())),
        "until": from_micros(int(sample.times.max())),
        "measure": measure,
    }
    if measure == "element":
        summary["items"] = len(values)
    if not len(values):
        return summary
    if dtype in (DType.STR, DType.BOOL):
        return summary | _categories(values)
    return summary | _histogram(
        np.sort((values if dtype is DType.FLOAT else values.cast(pa.int64())).to_numpy()), dtype
    )


def _categories(values: pa.Array) -> dict[str, Any]:
    counted = pa.Table.from_struct_array(pc.value_counts(values))
    top = counted.sort_by([("counts", "descending"), ("values", "ascending")]).slice(0, _MAX_CATEGORIES).to_pylist()
    categories = [{"value": _truncated(row["values"]), "count": row["counts"]} for row in top]
    return {"categories": categories, "distinct": len(counted)}


def _truncated(value: object) -> object:
    is_long = isinstance(value, str) and len(value) > _MAX_CATEGORY_CHARACTERS
    return f"{str(value)[:_MAX_CATEGORY_CHARACTERS]}..." if is_long else value


def _histogram(ordered: NDArray[Any], dtype: DType) -> dict[str, Any]:
    """A bin runs from `low` up to `high`. Of floats, only the last one includes its `high`."""
    low, high = ordered[0].item(), ordered[-1].item()
    if dtype is DType.FLOAT:
        # The edges are interpolated, because high - low may overflow.
        inner = (low * (1 - share / _BINS) + high * (share / _BINS) for share in range(1, _BINS))
        starts = sorted({low, *(edge for edge in inner if low < edge < high)})
        ends = [*starts[1:], high]
    else:
        # Python's integers neither round nor overflow.
        width = (high - low) // _BINS + 1
        starts = list(range(low, high + 1, width))
        ends = [min(start + width - 1, high) for start in starts]
    counts = np.diff([*ordered.searchsorted(np.array(starts, ordered.dtype)), len(ordered)]).tolist()
    shown = from_micros if dtype is DType.DATETIME else lambda number: number
    bins = zip(starts, ends, counts, strict=True)
    return {
        "bins": [{"low": shown(start), "high": shown(end), "count": count} for start, end, count in bins],
        "quantiles": {name: shown(ordered[round(q * (len(ordered) - 1))].item()) for name, q in _QUANTILES.items()},
    }


def served_values(log: RequestLog, engine: Engine, output: Node) -> ValueSample | None:
    """The newest logged values that this plan served. To read those of another plan, it would have to be built."""
    parts, size = [], 0
    for file in log.files()[: -_MAX_LOG_FILES - 1 : -1]:
        if (found := log.read(file)) is None:
            continue
        session, rows = found
        # A selection may name a version that this replica is not allowed to serve.
        with suppress(NotFoundError):
            program = engine.plan.select(session.features, session.model) if session.plan == engine.plan.id else None
            if program and program.layout == session.layout and (part := _values_in(rows, program, output)):
                parts.append(part)
        size += rows.nbytes
        if size > _MAX_LOG_BYTES or sum(len(part.values) for part in parts) >= _ENOUGH_VALUES:
            break
    if not parts:
        return None
    values, ready, times, _ = zip(*parts, strict=True)
    return ValueSample(pa.concat_arrays(values), np.concatenate(ready), np.concatenate(times), [])


def _values_in(rows: pa.Table, program: Program, output: Node) -> ValueSample | None:
    """Each row has one list for the features of a type and scope, in which the candidates follow each other."""
    listed = [
        node.id for node in program.outputs if node.type is output.type and node.per_candidate == output.per_candidate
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
    return ValueSample(values, ~np.isin(places, failures), rows["at"].cast(pa.int64()).to_numpy().repeat(counts), [])


def stored_values(stores: Stores, engine: Engine, output: Node) -> ValueSample | None:
    """Values computed for sampled requests. None if there are no rows, or no column to take some field from."""
    program, sampler = Program(engine.plan.id, {"value": output}), _sampler(stores, _SAMPLED_REQUESTS)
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


def why_unsampled(stores: Stores, output: Node) -> str:
    """The cause when `stored_values` gives None."""
    if (sampler := _sampler(stores, _SAMPLED_REQUESTS)) is None:
        return "No source has rows yet."
    nodes = in_order([output])
    lookups = [node for node in nodes if node.op is LOOKUP]
    stored = {name for name, contents in stores.log.all_contents().items() if contents.rows}
    if empty := sorted({node.params["source"] for node in lookups} - stored):
        return f"There are no rows in {listed(empty)}."
    keys = {part.id for lookup in lookups for part in lookup.inputs}
    fields = (node for node in nodes if node.op in (FIELD, CANDIDATE) and node.id not in keys)
    if names := sorted(f'"{node.params["name"]}"' for node in fields if sampler.recipe([node]) is None):
        return f"No stored column has the name and the type of {listed(names)}, so no request can be made from rows."
    return "It reads no source, no field and no time, so it has the same value for every request."


def _compute(stores: Stores, engine: Engine, program: Program, requests: Requests) -> ValueSample:
    fields, times = requests
    results, deadline = [], time.monotonic() + _MAX_SAMPLING_SECONDS
    # UDFs get separate workers. Otherwise a UDF that hangs on a sampled row would be switched off for real requests.
    with engine.udfs.another() as udfs:
        for start in range(0, len(times), _REQUESTS_PER_BATCH):
            part = slice(start, start + _REQUESTS_PER_BATCH)
            batch = {name: values[part] for name, values in fields.items()}
            with stores.online.snapshot() as reader:
                results += [result for _, result in program.run_batches(batch, times[part], reader, udfs)]
            if time.monotonic() > deadline:
                break
    values = pa.concat_tables(result.to_arrow() for result in results)["value"].combine_chunks()
    causes = sorted({cause for result in results for cause in result.errors.values()})[:_MAX_CAUSES]
    return ValueSample(values, np.concatenate([result.ready[:, 0] for result in results]), times[: len(values)], causes)


def example_requests(stores: Stores, nodes: list[Node]) -> list[dict[str, Any]]:
    """A few requests for the form, with values as text. Only keys are given if some field matches no column."""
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
