"""The rows of the request log: one for each request, with its answer as one list for each type.

A column for each feature would cost a replica a second for every file of a 20,000-feature plan.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.operators.streams import LOOKUP
from fulmen.operators.types import DType, Kind
from fulmen.planner.arrow import arrow_type
from fulmen.planner.forms import CANDIDATES_PREFIX
from fulmen.planner.program import Program
from fulmen.planner.result import Result
from fulmen.planner.schedule import Field
from fulmen.platform.ingest.columns import read_column

REQUEST_LOG_FORMAT = 1
#: The starts of the columns' names. A list of values is named as in the dense form.
REQUEST, CANDIDATE, VALUES, NOT_READY, WATERMARK = "request.", "candidate.", "values.", "not_ready.", "watermark."

_SESSION_KEY = b"fulmen"


@dataclass(frozen=True)
class Session:
    """What the requests of one file have in common: enough to select their program again."""

    release: int
    plan: str
    layout: str
    #: The models that the server was kept to.
    only: tuple[str, ...]
    features: tuple[str, ...] | None
    model: str | None
    #: That of each source read. It changes when stored rows are erased or rewritten.
    generations: dict[str, Any]
    #: For a source's column, the columns here that may hold its values.
    carriers: dict[str, list[str]]

    def to_metadata(self) -> dict[bytes, bytes]:
        return {_SESSION_KEY: orjson.dumps({"format": REQUEST_LOG_FORMAT, **asdict(self)})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[bytes, bytes] | None) -> Self:
        if _SESSION_KEY not in (metadata or {}):
            raise StorageError("it is not a file of the request log")
        fields = orjson.loads((metadata or {})[_SESSION_KEY])
        if (found := fields.pop("format")) > REQUEST_LOG_FORMAT:
            raise StorageError(f"it has format {found}, and this Fulmen reads up to {REQUEST_LOG_FORMAT}")
        features = None if fields["features"] is None else tuple(fields["features"])
        return cls(**fields | {"only": tuple(fields["only"]), "features": features})


class Served(NamedTuple):
    """One request as it was asked, and its answer."""

    request: Mapping[str, object]
    candidates: Sequence[Mapping[str, object]] | None
    result: Result


def to_rows(program: Program, served: Sequence[Served], replica: str) -> pa.Table:
    """Only the fields that the program reads are kept."""
    results = [one.result for one in served]
    listed = [[one.request] if one.result.candidate_count is None else one.candidates or [] for one in served]
    columns = {
        "at": pa.array([result.at for result in results], arrow_type(DType.DATETIME)),
        "replica": pa.array([replica] * len(served)),
        "candidates": pa.array(map(len, listed), pa.int32()),
        "causes": pa.array([sorted(set(result.errors.values())) for result in results], pa.list_(pa.string())),
    }
    for field in program.fields:
        if field.per_candidate:
            columns[CANDIDATE + field.name] = _lists([_typed(field, candidates) for candidates in listed])
        else:
            columns[REQUEST + field.name] = _typed(field, [one.request for one in served])
    dense, ready = [result.to_dense() for result in results], [result.dense_ready() for result in results]
    for name in ready[0]:
        flat = [
            one[name].flatten().flatten() if name.startswith(CANDIDATES_PREFIX) else one[name].flatten()
            for one in dense
        ]
        columns[VALUES + name] = _lists([_storable(values) for values in flat])
        columns[NOT_READY + name] = _lists([pa.array(np.flatnonzero(~one[name])) for one in ready])
    lookups = [node for node in program.nodes if node.op is LOOKUP]
    for source in {node.params["source"] for node in lookups}:
        own = [node.id for node in lookups if node.params["source"] == source]
        columns[WATERMARK + source] = pa.array([max(result.watermarks[id] for id in own) for result in results])
    return pa.table(columns)


def _typed(field: Field, given: Sequence[Mapping[str, object]]) -> pa.Array:
    return _storable(read_column([one.get(field.name) for one in given], field.type).combine_chunks())


def _lists(arrays: Sequence[pa.Array]) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), pa.concat_arrays(arrays))


def _storable(values: pa.Array) -> pa.Array:
    """Parquet cannot give back a fixed-size list that is null."""
    return values.cast(_without_sizes(values.type))


def _without_sizes(given: pa.DataType) -> pa.DataType:
    if pa.types.is_fixed_size_list(given) or pa.types.is_list(given) or pa.types.is_large_list(given):
        return pa.large_list(_without_sizes(given.value_type))
    return given


@dataclass(frozen=True)
class Logged:
    """The features of one scope, with a row for each request or else for each candidate."""

    fields: dict[str, pa.Array]
    times: NDArray[np.int64]
    #: For each row, its request's row in the log.
    requests: NDArray[np.int64]
    values: dict[str, pa.Array]
    ready: dict[str, NDArray[np.bool_]]

    @classmethod
    def read(cls, rows: pa.Table, program: Program, per_candidate: bool) -> Self:
        counts = rows["candidates"].to_numpy() if per_candidate else np.ones(len(rows), np.int64)
        requests = np.repeat(np.arange(len(rows)), counts)
        fields = {}
        for field in program.fields:
            if not field.per_candidate:
                fields[field.name] = _restored(rows[REQUEST + field.name].take(requests), field.type)
            elif per_candidate:
                fields[field.name] = _restored(pc.list_flatten(rows[CANDIDATE + field.name]), field.type)

        varying = set(program.per_candidate)
        by_type: dict[DType, list[str]] = {}
        for name, dtype in zip(program.names, program.types, strict=True):
            if (name in varying) == per_candidate:
                by_type.setdefault(dtype, []).append(name)
        values, ready = {}, {}
        for dtype, names in by_type.items():
            column, width = (CANDIDATES_PREFIX if per_candidate else "") + dtype, len(names)
            by_feature = np.arange(len(requests) * width).reshape(-1, width).ravel("F")
            flat = _restored(pc.list_flatten(rows[VALUES + column]), dtype).take(by_feature)
            failed = rows[NOT_READY + column].combine_chunks()
            starts = (np.cumsum(counts) - counts) * width
            mask = np.ones(len(flat), np.bool_)
            mask[starts[pc.list_parent_indices(failed).to_numpy()] + failed.flatten().to_numpy()] = False
            for place, name in enumerate(names):
                values[name], ready[name] = flat.slice(place * len(requests), len(requests)), mask[place::width]
        return cls(fields, rows["at"].cast(pa.int64()).to_numpy()[requests], requests, values, ready)


def _restored(column: pa.ChunkedArray, dtype: DType) -> pa.Array:
    if dtype.kind in (Kind.PLAIN, Kind.MAP):
        return column.combine_chunks().cast(arrow_type(dtype))
    # Through Python, since Arrow cannot cast a list that is null to a fixed size.
    return pa.array(column.to_pylist(), arrow_type(dtype))
