"""The dense Arrow form of an answer, as the server writes it and the client reads it.

An answer is an IPC stream of one batch, with one fixed-size list for each type. Everything else is in the schema's
metadata. The features' names, its `Layout`, are sent only to a caller that does not have them yet. The answer to many
requests has a row for each, and lists under `requests` what the metadata says of a single one.
"""

import base64
import struct
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import orjson
import pyarrow as pa
from cachetools import FIFOCache
from numpy.typing import NDArray

from fulmen.errors import InputError, UnavailableError
from fulmen.operators.types import from_micros, utc_text
from fulmen.planner.result import CANDIDATES_PREFIX
from fulmen.planner.tensors import from_tensor, to_tensors

if TYPE_CHECKING:
    from fulmen.planner.outputs import RunResult, RunResults
    from fulmen.planner.program import Program

ARROW_STREAM = "application/vnd.apache.arrow.stream"
#: The request header that names the layout that the caller holds. An answer in any other layout describes itself.
LAYOUT_HEADER = "Fulmen-Layout"

#: Adding columns or metadata does not change the format. A caller must never get another format without asking for it.
_FORMAT = b"1"
_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"
#: A larger answer is written by Arrow's stream writer.
_MAX_JOINED_BYTES = 4 << 20
#: Arrow's FieldNode: an array's length, and how many of its values are null.
_NODE = struct.Struct("<qq")
_ALIGNMENT = 8

_templates: FIFOCache[tuple[object, ...], "_StreamTemplate"] = FIFOCache(1024)
_templates_lock = threading.Lock()


@dataclass(frozen=True)
class Layout:
    """Which feature each position in the lists holds."""

    id: str
    #: Each feature's type, which is also the name of its list, in the answer's order.
    types: dict[str, str]
    #: The features that vary by candidate. Their lists are named "candidates.<type>", and hold one for each.
    per_candidate: frozenset[str] = frozenset()

    @cached_property
    def places(self) -> dict[str, NDArray[np.intp]]:
        """For each list, where its features stand in the answer."""
        places: dict[str, list[int]] = {}
        for place, (name, dtype) in enumerate(self.types.items()):
            places.setdefault(CANDIDATES_PREFIX + dtype if name in self.per_candidate else dtype, []).append(place)
        return {name: np.array(positions, np.intp) for name, positions in places.items()}


@dataclass(frozen=True)
class DenseAnswer:
    """A decoded answer."""

    plan: str
    at: datetime
    errors: dict[str, str]
    layout: Layout
    lists: pa.RecordBatch
    #: How many the request had. None if it had no list of them.
    candidates: int | None
    #: For each list of candidates' values that has one that is not ready: a bit for each value, in Base64.
    ready_bits: dict[str, str]

    def values(self, name: str) -> pa.Array:
        """The values of one list, candidate after candidate."""
        values = self.lists[name].flatten()
        return values.flatten() if name.startswith(CANDIDATES_PREFIX) else values

    def to_dict(self) -> dict[str, Any]:
        """As `RunResult.to_dict`."""
        listed = np.empty(len(self.layout.types), object)
        for name, places in self.layout.places.items():
            objects = np.fromiter(self.values(name).to_pylist(maps_as_pydicts="strict"), object)
            if name.startswith(CANDIDATES_PREFIX) and self.candidates is not None:
                objects = np.fromiter(objects.reshape(-1, len(places)).T.tolist(), object)
            listed[places] = objects
        return dict(zip(self.layout.types, listed.tolist(), strict=True))


@dataclass(frozen=True)
class DenseBatchAnswer:
    """A decoded answer to many requests."""

    plan: str
    layout: Layout
    lists: pa.RecordBatch
    #: Each one's `at`, `errors` and `candidates`, and perhaps `ready`.
    requests: list[dict[str, Any]]

    def answer(self, number: int) -> DenseAnswer:
        own, row = self.requests[number], self.lists.slice(number, 1)
        at = datetime.fromisoformat(own["at"])
        return DenseAnswer(self.plan, at, own["errors"], self.layout, row, own["candidates"], own.get("ready", {}))

    def stacked(self, owners: NDArray[np.int64]) -> DenseAnswer:
        """The values of all rows, given the request of each, as if they were the candidates of one request."""
        columns = [
            pa.ListArray.from_arrays(np.arange(len(owners) + 1, dtype=np.int32), column.flatten())
            if name.startswith(CANDIDATES_PREFIX)
            else column.take(owners)
            for name, column in zip(self.lists.schema.names, self.lists.columns, strict=True)
        ]
        lists = pa.RecordBatch.from_arrays(columns, names=self.lists.schema.names)
        return DenseAnswer(self.plan, from_micros(0), {}, self.layout, lists, len(owners), {})


class _StreamTemplate(NamedTuple):
    """The bytes that all answers of one layout share, if they hold only one request's numbers and times.

    Such answers differ only in their time, their buffers, and the counts of nulls in the batch's header. Filling those
    in saves building and serialising a record batch, which would make a request for 20,000 features take 20 to 30%
    more CPU time.
    """

    #: The schema's message, on either side of the time.
    before_time: bytes
    after_time: bytes
    #: The header of the batch's message, around the FieldNode of each list's values.
    around_nodes: list[bytes]

    @classmethod
    def of(cls, schema: pa.Schema) -> Self:
        """`schema` has only fixed-size lists of 64-bit values, and the time among its metadata."""
        time = schema.metadata[b"at"]
        before_time, after_time = schema.serialize().to_pybytes().split(time)
        # With all values null, each list gets a validity buffer, and a FieldNode whose bytes are unique in the header.
        lists = [
            pa.FixedSizeListArray.from_arrays(pa.nulls(kind.list_size, kind.value_type), type=kind)
            for kind in schema.types
        ]
        message = pa.ipc.read_message(pa.RecordBatch.from_arrays(lists, schema=schema).serialize())
        header = message.serialize().to_pybytes()[: -message.body.size]
        nodes = b"".join(_NODE.pack(1, 0) + _NODE.pack(kind.list_size, kind.list_size) for kind in schema.types)
        start, end = header.split(nodes)
        around_nodes = [start + _NODE.pack(1, 0), *[_NODE.pack(1, 0)] * (len(lists) - 1), end]
        return cls(before_time, after_time, around_nodes)

    def fill(self, time: bytes, lists: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Any]:
        """The pieces of the stream, given each list's values and validity bits. `time` must keep its length."""
        header: list[Any] = [self.before_time, time, self.after_time]
        body: list[Any] = []
        for before, (values, validity) in zip(self.around_nodes, lists, strict=False):
            bits = validity.tobytes()
            header += before, _NODE.pack(len(values), len(values) - int.from_bytes(bits).bit_count())
            body += bits, bytes(-len(bits) % _ALIGNMENT), values
        return [*header, self.around_nodes[-1], *body, _END_OF_STREAM]


def dense_headers(known: Layout | None = None) -> dict[str, str]:
    """The headers that ask for the dense form, with its names unless they are those of `known`."""
    return {"Accept": ARROW_STREAM, LAYOUT_HEADER: known.id if known else "none"}


def encode_dense(result: "RunResult", describe: "Program | None" = None) -> bytes | memoryview:
    """An IPC stream of one batch. With `describe`, the program behind the result, it carries names and types."""
    at = utc_text(result.at).encode()
    if describe is None and not result.errors and (buffers := result.dense_buffers()):
        key = result.plan, result.layout, result.candidate_count, len(at)
        with _templates_lock:
            if (template := _templates.get(key)) is None:
                schema = result.to_dense().schema.with_metadata(_metadata(result, at, None))
                template = _templates[key] = _StreamTemplate.of(schema)
        return b"".join(template.fill(at, buffers))
    return _stream(result.to_dense(), _metadata(result, at, describe), result.nbytes)


def encode_dense_batch(results: "RunResults", describe: "Program | None" = None) -> bytes | memoryview:
    """As `encode_dense`, with a row for each request."""
    requests: list[dict[str, Any]] = [
        {"at": utc_text(from_micros(at)), "errors": {}, "candidates": count}
        for at, count in zip(results.times, results.candidate_counts, strict=True)
    ]
    for number, errors in results.errors.items():
        requests[number]["errors"] = errors
        if results.candidate_counts[number]:
            requests[number]["ready"] = _ready_bits(results.result(number))
    metadata = {"format": _FORMAT, "plan": results.plan, "layout": results.layout, "requests": orjson.dumps(requests)}
    return _stream(results.to_dense(), metadata | _names(describe), results.nbytes)


def encode_scores(outputs: Mapping[str, NDArray[Any]], result: "RunResult") -> bytes | memoryview:
    """A column for each output of a model, and a row for each candidate. `result` has the features that it ran on."""
    columns = pa.record_batch({name: from_tensor(values) for name, values in outputs.items()})
    return _stream(columns, {"format": _FORMAT, "plan": result.plan, "at": utc_text(result.at)}, columns.nbytes)


def decode_scores(body: bytes) -> dict[str, NDArray[Any]]:
    return to_tensors(_read_batch(body))


def _stream(lists: pa.RecordBatch, metadata: Mapping[str, object], nbytes: int) -> bytes | memoryview:
    schema = lists.schema.with_metadata(metadata)
    if nbytes > _MAX_JOINED_BYTES:
        # Arrow writes it with one copy, and without the GIL.
        stream = pa.allocate_buffer(schema.serialize().size + pa.ipc.get_record_batch_size(lists) + len(_END_OF_STREAM))
        with pa.ipc.new_stream(pa.FixedSizeBufferWriter(stream), schema) as writer:
            writer.write_batch(lists)
        return memoryview(stream)
    # This gives the same bytes as a stream writer, and is quicker for a small answer.
    return b"".join((schema.serialize(), lists.serialize(), _END_OF_STREAM))


def _metadata(result: "RunResult", at: bytes, describe: "Program | None") -> dict[str, str | bytes]:
    metadata: dict[str, str | bytes] = {
        "format": _FORMAT,
        "plan": result.plan,
        "at": at,
        "layout": result.layout,
        "errors": orjson.dumps(result.errors),
        "candidates": orjson.dumps(result.candidate_count),
    }
    if result.errors and result.candidate_count:
        metadata["ready"] = orjson.dumps(_ready_bits(result))
    return metadata | _names(describe)


def _names(program: "Program | None") -> dict[str, bytes]:
    if program is None:
        return {}
    parts = {"names": program.names, "types": program.types, "per_candidate": program.per_candidate}
    return {key: orjson.dumps(part) for key, part in parts.items()}


def _ready_bits(result: "RunResult") -> dict[str, str]:
    """Says for which candidates a feature failed, which `errors` does not."""
    return {
        name: base64.b64encode(np.packbits(ready).tobytes()).decode()
        for name, ready in result.dense_ready().items()
        if name.startswith(CANDIDATES_PREFIX) and not ready.all()
    }


def decode_dense(body: bytes, known: Layout | None = None) -> DenseAnswer:
    """Reads the answer to a request that was sent with `dense_headers(known)`."""
    lists, metadata, layout = _read_stream(body, known)
    at = datetime.fromisoformat(metadata[b"at"].decode())
    errors, candidates = orjson.loads(metadata[b"errors"]), orjson.loads(metadata[b"candidates"])
    ready_bits = orjson.loads(metadata.get(b"ready", b"{}"))
    return DenseAnswer(metadata[b"plan"].decode(), at, errors, layout, lists, candidates, ready_bits)


def decode_dense_batch(body: bytes, known: Layout | None = None) -> DenseBatchAnswer:
    """As `decode_dense`, for many requests."""
    lists, metadata, layout = _read_stream(body, known)
    return DenseBatchAnswer(metadata[b"plan"].decode(), layout, lists, orjson.loads(metadata[b"requests"]))


def _read_batch(body: bytes) -> pa.RecordBatch:
    batch = pa.ipc.open_stream(body).read_next_batch()
    if (format := batch.schema.metadata[b"format"]) != _FORMAT:
        raise UnavailableError(f"The answer has format {format.decode()}. Upgrade Fulmen to read it.")
    return batch


def _read_stream(body: bytes, known: Layout | None) -> tuple[pa.RecordBatch, dict[bytes, bytes], Layout]:
    lists = _read_batch(body)
    metadata = lists.schema.metadata
    layout_id = metadata[b"layout"].decode()
    if b"names" in metadata:
        names, types = orjson.loads(metadata[b"names"]), orjson.loads(metadata[b"types"])
        known = Layout(
            layout_id, dict(zip(names, types, strict=True)), frozenset(orjson.loads(metadata[b"per_candidate"]))
        )
    if known is None or known.id != layout_id:
        raise InputError(f"The answer has layout {layout_id} and no names. Ask with the {LAYOUT_HEADER} header.")
    return lists, metadata, known


@dataclass(frozen=True)
class BatchReport:
    """What a server did with a batch of rows."""

    source: str
    rows: int = field(metadata={"description": "How many the batch added, at its first arrival."})
    replayed: bool = field(
        metadata={"description": "It had arrived before, under the same key, and was not stored again."}
    )
    served: bool = field(
        metadata={"description": "False if the rows are durable, but the online store has yet to take them."}
    )
    ignored_columns: list[str] = field(metadata={"description": "In the batch, but not declared."})
    absent_columns: list[str] = field(
        metadata={"description": "Declared, but not in the batch, and so stored as null."}
    )
    repeated_ids: int = field(metadata={"description": "Rows left out because their id was stored already."})
    differing_ids: int = field(metadata={"description": "Those among them that differ from the stored row."})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
