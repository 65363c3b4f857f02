"""What passes between a worker and its parent: a JSON header, then a body in Arrow's IPC format.

to the worker                                    from the worker
                                                 ready       once, when it has started
load   {number, name, source}, result's schema   ready
call   {number, seconds}, the arguments          done        {causes}, each row's value and cause
                                                 importing   at any time: a module is imported for the first time
"""

import json
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

_LENGTHS = struct.Struct("<QQ")


class Message(NamedTuple):
    header: dict[str, Any]
    body: pa.Buffer


def send(channel: socket.socket, body: pa.Buffer | bytes = b"", **header: object) -> None:
    text = json.dumps(header).encode()
    channel.sendall(b"".join([_LENGTHS.pack(len(text), len(body)), text, body]))


def receive(channel: socket.socket) -> Message:
    """Raises EOFError once the other side is gone."""
    header_length, body_length = _LENGTHS.unpack(_read(channel, _LENGTHS.size))
    return Message(json.loads(_read(channel, header_length).to_pybytes()), _read(channel, body_length))


def _read(channel: socket.socket, length: int) -> pa.Buffer:
    data = pa.allocate_buffer(length)
    rest = memoryview(data)
    while len(rest):
        count = channel.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data


def encode(columns: Sequence[pa.Array]) -> pa.Buffer:
    batch = pa.RecordBatch.from_arrays(columns, names=[str(place) for place in range(len(columns))])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return sink.getvalue()


def decode(body: pa.Buffer) -> list[pa.Array]:
    # Through a read-only view: a function that wrote to its arguments would change what a second try is given.
    return list(pa.ipc.open_stream(pa.py_buffer(memoryview(body).toreadonly())).read_next_batch().columns)
