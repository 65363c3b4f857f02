"""Writes the commonest dense answer, one request's numbers, into the frame of an earlier one.

Between two requests the processor's caches go cold, and building a record batch then takes far longer than its copying.
Answers of one layout differ only in their time, their buffers, and the counts of nulls that the header states.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

#: Arrow's FieldNode: an array's length, and how many of its values are null.
_NODE = struct.Struct("<qq")
_ALIGNMENT = 8


class Stencil(NamedTuple):
    #: The schema's message, on either side of the time.
    before_time: bytes
    after_time: bytes
    #: The header of the batch's message, around the FieldNode of each list's values.
    around_nodes: list[bytes]

    @classmethod
    def cut(cls, schema: pa.Schema) -> Self:
        """`schema` has only fixed-size lists of 64-bit values, and the time among its metadata."""
        time = schema.metadata[b"at"]
        before_time, after_time = schema.serialize().to_pybytes().split(time)
        # All null, so that each list has its validity bits, and a FieldNode that no other part of the header spells.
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
        """The pieces of both messages. A list is its values and their validity bits. `time` is as long as before."""
        header: list[Any] = [self.before_time, time, self.after_time]
        body: list[Any] = []
        for before, (values, validity) in zip(self.around_nodes, lists, strict=False):
            bits = validity.tobytes()
            header += before, _NODE.pack(len(values), len(values) - int.from_bytes(bits).bit_count())
            body += bits, bytes(-len(bits) % _ALIGNMENT), values
        return [*header, self.around_nodes[-1], *body]
