"""Chunks are read where they lie, in the store's map or in a reader's buffer, so kernels take their addresses."""

from collections.abc import Sequence
from functools import reduce
from operator import attrgetter, or_
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fulmen.operators.jit import Ints
from fulmen.planner.chunks.layout import CHUNK_WORDS, WORD_BYTES

_ADDRESS_OF = attrgetter("address")


class Located(NamedTuple):
    addresses: Ints
    #: Keeps the chunks alive.
    owner: Any


def locate(chunks: Sequence[bytes | memoryview]) -> Located:
    """Only a chunk that is not aligned to a word is copied."""
    buffers = list(map(pa.py_buffer, chunks))
    addresses = list(map(_ADDRESS_OF, buffers))
    if reduce(or_, addresses, 0) % WORD_BYTES:
        for number in [number for number, address in enumerate(addresses) if address % WORD_BYTES]:
            buffers[number] = pa.py_buffer(np.frombuffer(chunks[number], np.int64).copy())
            addresses[number] = buffers[number].address
    return Located(np.array(addresses, np.int64), buffers)


def split(data: bytes) -> list[memoryview]:
    """The chunks that lie end to end in `data`."""
    words, chunks = memoryview(data).cast("q"), []
    while len(words):
        size = words[CHUNK_WORDS]
        if not 0 < size <= len(words):
            raise ValueError("these bytes are not whole chunks")
        chunks.append(words[:size])
        words = words[size:]
    return chunks
