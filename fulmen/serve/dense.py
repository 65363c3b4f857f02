"""The dense Arrow form of an answer: one fixed-size list per type, and names only for a caller that lacks them."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

import orjson
import pyarrow as pa

from fulmen.errors import InputError
from fulmen.planner.outputs import CANDIDATES_PREFIX

if TYPE_CHECKING:
    from fulmen.planner.program import Program
    from fulmen.planner.result import Result

ARROW_STREAM = "application/vnd.apache.arrow.stream"
#: The request header that names the layout that the caller holds. An answer in any other layout describes itself.
LAYOUT_HEADER = "Fulmen-Layout"

_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"


@dataclass(frozen=True)
class Layout:
    """Which feature each position in the lists holds."""

    id: str
    #: Each feature's type, which is also the name of its list, in the answer's order.
    types: dict[str, str]
    #: The features that vary by candidate. Their lists are named "candidates.<type>", and hold one for each.
    per_candidate: frozenset[str] = frozenset()


@dataclass(frozen=True)
class DenseAnswer:
    plan: str
    at: datetime
    errors: dict[str, str]
    layout: Layout
    lists: pa.RecordBatch
    #: How many the request had. None if it had no list of them.
    candidates: int | None

    def to_dict(self) -> dict[str, Any]:
        """As `Result.to_dict`."""
        values: dict[str, Iterator[Any]] = {}
        for name in self.lists.schema.names:
            listed = self.lists[name].to_pylist(maps_as_pydicts="strict")[0]
            if name.startswith(CANDIDATES_PREFIX) and self.candidates is None:
                listed = listed[0]
            elif name.startswith(CANDIDATES_PREFIX):
                width = self.lists[name].type.value_type.list_size
                listed = [[row[place] for row in listed] for place in range(width)]
            values[name] = iter(listed)
        prefixes = dict.fromkeys(self.layout.per_candidate, CANDIDATES_PREFIX)
        return {name: next(values[prefixes.get(name, "") + dtype]) for name, dtype in self.layout.types.items()}


def dense_headers(known: Layout | None = None) -> dict[str, str]:
    """The headers that ask for the dense form, with its names unless they are those of `known`."""
    return {"Accept": ARROW_STREAM, LAYOUT_HEADER: known.id if known else "none"}


def encode_dense(result: "Result", describe: "Program | None" = None) -> bytes:
    """An IPC stream of one batch. With `describe`, the program behind the result, it carries names and types."""
    metadata = {
        "plan": result.plan,
        "at": result.at.isoformat().replace("+00:00", "Z"),
        "layout": result.layout,
        "errors": orjson.dumps(result.errors),
        "candidates": orjson.dumps(result.candidate_count),
    }
    if describe is not None:
        metadata["names"] = orjson.dumps(describe.names)
        metadata["types"] = orjson.dumps(describe.types)
        metadata["per_candidate"] = orjson.dumps(describe.per_candidate)
    lists = result.to_dense()
    # The same bytes as a stream writer gives, without its growing buffer.
    return b"".join((lists.schema.with_metadata(metadata).serialize(), lists.serialize(), _END_OF_STREAM))


def decode_dense(body: bytes, known: Layout | None = None) -> DenseAnswer:
    """Reads the answer to a request that was sent with `dense_headers(known)`."""
    lists = pa.ipc.open_stream(body).read_next_batch()
    metadata = lists.schema.metadata
    layout_id = metadata[b"layout"].decode()
    if b"names" in metadata:
        names, types = orjson.loads(metadata[b"names"]), orjson.loads(metadata[b"types"])
        known = Layout(
            layout_id, dict(zip(names, types, strict=True)), frozenset(orjson.loads(metadata[b"per_candidate"]))
        )
    if known is None or known.id != layout_id:
        raise InputError(f"The answer has layout {layout_id} and no names. Ask with the {LAYOUT_HEADER} header.")
    at = datetime.fromisoformat(metadata[b"at"].decode())
    errors, candidates = orjson.loads(metadata[b"errors"]), orjson.loads(metadata[b"candidates"])
    return DenseAnswer(metadata[b"plan"].decode(), at, errors, known, lists, candidates)
