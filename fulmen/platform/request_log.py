"""The request log: a sample of the requests that replicas answered, with their answers, as Parquet.

A row is one request. Its answer is one list for each type, since a column for each feature would cost a replica a
second for every file of a 20,000-feature plan. The files lie beside the event log's, so that every replica and command
reaches them. Each file records which of its columns may hold a source's values, so that an entity can be erased.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import fs

from fulmen.errors import StorageError
from fulmen.operators.aggregator import Aggregate
from fulmen.operators.joins import key_of
from fulmen.operators.node import COLUMN, Node, is_field
from fulmen.operators.streams import LOOKUP
from fulmen.operators.types import DType, Kind
from fulmen.planner.arrow import arrow_type
from fulmen.planner.outputs import RunResult
from fulmen.planner.program import Field, Program
from fulmen.planner.result import CANDIDATES_PREFIX
from fulmen.platform.eventlog.files import log_location
from fulmen.platform.ingest.coerce import read_column
from fulmen.platform.ingest.nested import values_at
from fulmen.platform.runtime.fs import Location
from fulmen.platform.settings import Settings

REQUEST_LOG_FORMAT = 1
#: The prefixes of the columns' names. A list of values is named as in the dense form.
REQUEST_PREFIX, CANDIDATE_PREFIX = "request.", "candidate."
VALUES, NOT_READY, WATERMARK = "values.", "not_ready.", "watermark."

_SESSION_KEY = b"fulmen"
_FOLDER, _SUFFIX = "requests", ".parquet"
#: The files are listed again once a writer has added this share of the limit.
_SHARE_BETWEEN_TRIMS = 0.05
_SECONDS_UNTIL_ABANDONED = 3600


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
    #: The generation of each source that was read. It changes when stored rows are erased or rewritten.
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
    result: RunResult


def to_rows(program: Program, served: Sequence[Served], replica: str) -> pa.Table:
    """Only the fields that the program reads are kept."""
    results = [call.result for call in served]
    listed = [[call.request] if call.result.candidate_count is None else call.candidates or [] for call in served]
    columns = {
        "at": pa.array([result.at for result in results], arrow_type(DType.DATETIME)),
        "replica": pa.array([replica] * len(served)),
        "candidates": pa.array(map(len, listed), pa.int32()),
        "causes": pa.array([sorted(set(result.errors.values())) for result in results], pa.list_(pa.string())),
    }
    for field in program.fields:
        if field.per_candidate:
            columns[CANDIDATE_PREFIX + field.name] = _lists([_typed(field, candidates) for candidates in listed])
        else:
            columns[REQUEST_PREFIX + field.name] = _typed(field, [call.request for call in served])
    dense, ready = [result.to_dense() for result in results], [result.dense_ready() for result in results]
    for name in ready[0]:
        flat = [
            answer[name].flatten().flatten() if name.startswith(CANDIDATES_PREFIX) else answer[name].flatten()
            for answer in dense
        ]
        columns[VALUES + name] = _lists([_storable(values) for values in flat])
        columns[NOT_READY + name] = _lists([pa.array(np.flatnonzero(~flags[name])) for flags in ready])
    lookups = [node for node in program.nodes if node.op is LOOKUP]
    for source in {node.params["source"] for node in lookups}:
        ids = [node.id for node in lookups if node.params["source"] == source]
        columns[WATERMARK + source] = pa.array([max(result.watermarks[id] for id in ids) for result in results])
    return pa.table(columns)


def _typed(field: Field, given: Sequence[Mapping[str, object]]) -> pa.Array:
    return _storable(read_column(values_at(given, field.name), field.type).combine_chunks())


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
                fields[field.name] = _restored(rows[REQUEST_PREFIX + field.name].take(requests), field.type)
            elif per_candidate:
                fields[field.name] = _restored(pc.list_flatten(rows[CANDIDATE_PREFIX + field.name]), field.type)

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


class RequestLogFile(NamedTuple):
    #: In microseconds. It starts the file's name.
    written_at: int
    path: str
    size: int


class RequestLog:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._limit = settings.request_log_megabytes * 2**20
        self._written_since_trim = 0.0
        self._has_trimmed = False

    @cached_property
    def _folder(self) -> Location:
        url = self._settings.log_url
        return (log_location(url) if url else Location(self._settings.data_dir.as_posix())) / _FOLDER

    @contextmanager
    def _using(self) -> Iterator[fs.FileSystem]:
        try:
            yield self._folder.filesystem
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"Cannot use the request log: {error}") from error

    def files(self, *, drafts: bool = False) -> list[RequestLogFile]:
        """The finished files, or else the drafts, whose names start with a point. Oldest first."""
        with self._using():
            found = self._folder.files()
        files = []
        for name, info in found.items():
            stamp = name.removeprefix(".").partition("-")[0]
            if stamp.isdecimal() and name.startswith(".") == drafts and (drafts or name.endswith(_SUFFIX)):
                files.append(RequestLogFile(int(stamp), info.path, info.size))
        return sorted(files)

    def read(self, file: RequestLogFile) -> tuple[Session, pa.Table] | None:
        """None if it has been deleted since it was listed."""
        with self._using() as system, suppress(FileNotFoundError):
            try:
                with system.open_input_file(file.path) as source:
                    rows = pq.ParquetFile(source, page_checksum_verification=True).read()
                return Session.from_metadata(rows.schema.metadata), rows
            except (StorageError, pa.ArrowException) as error:
                raise StorageError(
                    f"Cannot read {file.path}: {error}. Delete it, or upgrade Fulmen if it is newer."
                ) from error
        return None

    def write(self, session: Session, rows: pa.Table, written_at: int | None = None) -> RequestLogFile:
        written_at = time.time_ns() // 1000 if written_at is None else written_at
        sink = pa.BufferOutputStream()
        pq.write_table(
            rows.replace_schema_metadata(session.to_metadata()),
            sink,
            use_dictionary=False,
            write_statistics=["at"],
            write_page_checksum=True,
        )
        content = sink.getvalue()
        with self._using():
            file = self._folder / f"{written_at}-{uuid.uuid4().hex}{_SUFFIX}"
            file.write(content)
        self._written_since_trim += content.size
        return RequestLogFile(written_at, file.path, content.size)

    def delete(self, file: RequestLogFile) -> None:
        with self._using() as system, suppress(FileNotFoundError):
            system.delete_file(file.path)

    def delete_drafts(self, older_than: float = 0) -> None:
        """Deletes the unfinished files of writers that were killed. `older_than` is in seconds."""
        for draft in self.files(drafts=True):
            if draft.written_at / 1e6 <= time.time() - older_than:
                self.delete(draft)

    def trim(self) -> None:
        """Deletes the oldest files beyond the limit."""
        if self._written_since_trim <= (self._limit * _SHARE_BETWEEN_TRIMS if self._has_trimmed else 0):
            return
        self._written_since_trim, self._has_trimmed = 0, True
        self.delete_drafts(_SECONDS_UNTIL_ABANDONED)
        total = 0
        for file in reversed(self.files()):
            total += file.size
            if total > self._limit:
                self.delete(file)


def carriers_in(program: Program) -> dict[str, list[str]]:
    """For each column of a source, the log's columns that may hold its values: as a key asked for, or in an answer."""
    fields: dict[str, frozenset[str]] = {}
    quoted: dict[str, frozenset[str]] = {}
    carriers: dict[str, set[str]] = defaultdict(set)

    def union(found: dict[str, frozenset[str]], nodes: tuple[Node, ...]) -> frozenset[str]:
        return frozenset().union(*[found[node.id] for node in nodes if node.id in found])

    for node in program.nodes:
        if is_field(node):
            column = (CANDIDATE_PREFIX if node.per_candidate else REQUEST_PREFIX) + node.params["name"]
            fields[node.id] = frozenset([column])
            carriers[node.params["name"]].add(column)
            quoted[node.id] = frozenset([node.params["name"]])
        elif node.op is COLUMN:
            quoted[node.id] = frozenset([node.params["name"]])
        elif node.op is LOOKUP:
            for column, part in key_of(node).items():
                carriers[column] |= fields.get(part.id, frozenset())
        elif isinstance(node.op, Aggregate):
            if node.op.quotes_events:
                quoted[node.id] = union(quoted, node.inputs[1:2])
        elif node.type.value != "events":
            for found in (fields, quoted):
                if inherited := union(found, node.inputs):
                    found[node.id] = inherited
    for node in program.outputs:
        for column in quoted.get(node.id, ()):
            carriers[column].add(VALUES + (CANDIDATES_PREFIX if node.per_candidate else "") + node.type)
    return {column: sorted(names) for column, names in carriers.items() if names}
