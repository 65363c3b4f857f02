"""Chunks are read where they lie, in the store's map or in a reader's buffer, so kernels take their addresses."""

import struct
from collections.abc import Sequence
from functools import reduce
from operator import attrgetter, or_
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.operators.jit import Ints
from fulmen.planner.chunks.layout import CHUNK_WORDS, HEADER_WORDS, WORD_BYTES

_DAMAGED = "the online store has a record of the wrong length. Run `fulmen doctor --rebuild`."
_ADDRESS_OF = attrgetter("address")
_read_word_count = struct.Struct(f"={CHUNK_WORDS * WORD_BYTES}xq").unpack_from


class DamagedRecordError(StorageError, ValueError):
    """A stored record is not as long as it says. A kernel that read it would run past its end."""

    def __init__(self, message: str = _DAMAGED) -> None:
        super().__init__(message)


class Located(NamedTuple):
    addresses: Ints
    #: Keeps the chunks alive.
    owner: Any


def locate(chunks: Sequence[bytes | memoryview]) -> Located:
    """Only a chunk that is not aligned to a word is copied. Raises DamagedRecordError."""
    buffers = list(map(pa.py_buffer, chunks))
    check_lengths(buffers)
    addresses = list(map(_ADDRESS_OF, buffers))
    if reduce(or_, addresses, 0) % WORD_BYTES:
        for number in [number for number, address in enumerate(addresses) if address % WORD_BYTES]:
            buffers[number] = pa.py_buffer(np.frombuffer(chunks[number], np.int64).copy())
            addresses[number] = buffers[number].address
    return Located(np.array(addresses, np.int64), buffers)


def check_lengths(chunks: Sequence[bytes | memoryview | pa.Buffer]) -> None:
    """The `len` of each has to count bytes."""
    try:
        for chunk in chunks:
            if _read_word_count(chunk)[0] * WORD_BYTES != len(chunk):
                raise DamagedRecordError
    except struct.error:
        raise DamagedRecordError from None


def split(data: bytes) -> list[memoryview]:
    """The chunks that lie end to end in `data`."""
    if len(data) % WORD_BYTES:
        raise DamagedRecordError
    words, chunks = memoryview(data).cast("q"), []
    while len(words):
        size = words[CHUNK_WORDS]
        if not HEADER_WORDS < size <= len(words):
            raise DamagedRecordError
        chunks.append(words[:size])
        words = words[size:]
    return chunks
