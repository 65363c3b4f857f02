"""The stored form of a chunk, and where chunks lie in memory. Changing the form changes the online store's format.

A chunk is little-endian 64-bit words: a header, the rows' times, an entry for each column, then the columns' bodies.
Positions count words from the start of the chunk, so chunks can be laid end to end. A column's values are its base plus
an unsigned number of 0, 1, 2 or 4 bytes, or else whole cells. Text and vectors are numbers in the chunk's dictionary.
"""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import attrgetter, or_
from typing import Annotated, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.operators.jit import Ints
from fulmen.operators.types import TIME_MIN, DType

TIME = "__time"
SEQUENCE = "__sequence"
#: True in a row that deletes its key or its id.
TOMBSTONE = "__deleted"
#: Of a version of an event, the `updated_at` of the next version. Null in the last one.
SUPERSEDED = "__superseded"

#: The time of every row of a static table: before any request.
STATIC_TIME = TIME_MIN - 1
MAX_CHUNK_ROWS = 65_535

WORD_BYTES = 8

# The header.
CHUNK_WORDS, ROW_COUNT, COLUMN_COUNT, LAST_SEQUENCE = range(4)
HEADER_WORDS = 4

# A column's entry. The first column is the sequence number. NULLS is the place of a byte for each row, or 0 if none is
# null. DICTIONARY is the place of TEXT_COUNT + 1 byte offsets, followed by the bytes that they divide.
TAG, WIDTH, BASE, VALUES, NULLS, DICTIONARY, TEXT_COUNT = range(7)
ENTRY_WORDS = 7

#: A column of chunks, and its slot in a frame.
STORED_COLUMN = np.dtype([("tag", np.int64), ("slot", np.uint32), ("is_pooled", np.bool_)], align=True)
StoredColumns = Annotated[NDArray[np.void], STORED_COLUMN, 1, True]

_DAMAGED = "the online store has a record of the wrong length. Run `fulmen doctor --rebuild`."
_ADDRESS_OF = attrgetter("address")
_read_word_count = struct.Struct(f"={CHUNK_WORDS * WORD_BYTES}xq").unpack_from


def stored_columns(columns: Iterable[tuple[str, DType]], first_slot: int) -> StoredColumns:
    """The tag covers the type too, so that cells are never read as another type."""
    described = []
    for slot, (name, dtype) in enumerate(columns, first_slot):
        digest = hashlib.sha256(f"{dtype.value}:{name}".encode()).digest()
        described.append((int.from_bytes(digest[:WORD_BYTES], "little", signed=True), slot, dtype.is_pooled))
    return np.array(described, STORED_COLUMN)


class DamagedRecordError(StorageError, ValueError):
    """A stored record is not as long as it says. A kernel that read it would run past its end."""

    def __init__(self, message: str = _DAMAGED) -> None:
        super().__init__(message)


class Located(NamedTuple):
    """Kernels read chunks where they lie, in the store's map or in a reader's buffer, and so take addresses."""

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
    """Raises DamagedRecordError unless each chunk is as long as its header says. Its `len` has to count bytes."""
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
