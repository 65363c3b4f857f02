"""The stored form of a chunk, and where chunks lie in memory. Changing the form changes the online store's format.

A chunk is a whole number of little-endian 64-bit words, so that chunks can be laid end to end:

1. The header, and a word for each row's time.
2. A tag for each column, unless the header names a `Schema` that has them. The first column is the sequence number.
3. The columns' bodies, with no padding between them.
4. From the chunk's end backwards, the byte offsets that divide the bodies.

A body is empty if the column is null throughout. If it has 8 bytes a row and is not text, it is the cells themselves.
Any other has a byte of flags, a base, how far each row is below the base, and a byte for each row if any is null.
The sequence numbers always have that form, so their base is the chunk's last sequence number.

Text, lists and vectors are numbers in a dictionary, which follows: where each text but the last ends, and then their
bytes. The base is the last number, and no differences are stored if every row has a text of its own. An offset has 1,
2, 4 or 8 bytes, by the size of its chunk or body.
"""

import hashlib
import struct
import threading
from collections.abc import Iterable, Sequence
from functools import cache
from operator import attrgetter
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

# The header. SHAPE has the number of words in its low half, and that of rows in its high half. SCHEMA is the ID of a
# schema, or else the number of tags that follow the times.
SHAPE, SCHEMA = range(2)
HEADER_WORDS = 2
ROWS_SHIFT = 32
MIN_SCHEMA_ID = 1 << 62

#: The most that a column takes in a chunk beside its values: its tag, its offset, its flags and its base.
COLUMN_BYTES = 32

# The flags of a body: the bytes of a difference (7 stands for 8), whether any row is null, and the bytes of the base.
WIDTH_BITS, HAS_NULLS, BASE_SHIFT = 0b111, 0b1000, 4

#: This bit of a tag is set if the column has a dictionary.
IS_POOLED = 1

# The words of a registered schema, before its tags. NEXT is the address of the next in its bucket, or 0.
SCHEMA_ID, NEXT, TAG_COUNT = range(3)
SCHEMA_WORDS = 3
SCHEMA_BUCKETS = 1024

#: A column of chunks, and its slot in a frame.
STORED_COLUMN = np.dtype([("tag", np.int64), ("slot", np.uint32)], align=True)
StoredColumns = Annotated[NDArray[np.void], STORED_COLUMN, 1, True]

_DAMAGED = "the online store has a record of the wrong length. Run `fulmen doctor --rebuild`."
NO_SCHEMA = "the online store has a chunk of unknown columns. Run `fulmen doctor --rebuild`."
_ADDRESS_OF = attrgetter("address")
_read_header = struct.Struct("=IIq").unpack_from
_read_time = struct.Struct("=q").unpack_from


@cache
def tag_of(name: str, dtype: DType) -> int:
    """It covers the type too, so that cells are never read as another type."""
    digest = hashlib.sha256(f"{dtype.value}:{name}".encode()).digest()
    return int.from_bytes(digest[:WORD_BYTES], "little", signed=True) & ~IS_POOLED | dtype.is_pooled


def stored_columns(columns: Iterable[tuple[str, DType]], first_slot: int) -> StoredColumns:
    return np.array([(tag_of(*column), slot) for slot, column in enumerate(columns, first_slot)], STORED_COLUMN)


class Schema(NamedTuple):
    """The tags that a store's chunks share. In each chunk, they would outweigh the values of a key with few rows."""

    id: int
    tags: tuple[int, ...]

    def arrange(self, columns: StoredColumns) -> StoredColumns:
        """The schema's columns, each with the slot that it has among `columns`. Slot 0 stands for one that is null."""
        slots = dict(columns.tolist())
        assert slots.keys() <= set(self.tags)
        return np.array([(tag, slots.get(tag, 0)) for tag in self.tags], STORED_COLUMN)


#: The schemas that this process has seen, as a hash table of addresses that kernels read. It only grows.
_buckets = np.zeros(SCHEMA_BUCKETS, np.int64)
_registered: dict[int, Ints] = {}
_registering = threading.Lock()
SCHEMAS_ADDRESS = _buckets.ctypes.data


def register_schema(packed_tags: bytes) -> Schema:
    """Lets kernels read the chunks of this schema. Its ID is a hash of its tags, so it means the same everywhere."""
    schema_id = MIN_SCHEMA_ID | int.from_bytes(hashlib.sha256(packed_tags).digest()) % MIN_SCHEMA_ID
    tags, bucket = np.frombuffer(packed_tags, np.int64).tolist(), schema_id % SCHEMA_BUCKETS
    if schema_id not in _registered:
        with _registering:
            words = np.array([schema_id, _buckets[bucket], len(tags), *tags], np.int64)
            if schema_id not in _registered:
                _buckets[bucket], _registered[schema_id] = words.ctypes.data, words
    return Schema(schema_id, tuple(tags))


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
    """A chunk need not be aligned to a word. Raises DamagedRecordError."""
    buffers = list(map(pa.py_buffer, chunks))
    check_lengths(buffers)
    return Located(np.array(list(map(_ADDRESS_OF, buffers)), np.int64), buffers)


def check_lengths(chunks: Sequence[bytes | memoryview | pa.Buffer]) -> None:
    """Raises DamagedRecordError unless each chunk is as long as its header says, and of a known schema.

    Its `len` has to count bytes.
    """
    try:
        for chunk in chunks:
            words, _, schema = _read_header(chunk)
            if words * WORD_BYTES != len(chunk):
                raise DamagedRecordError
            if schema >= MIN_SCHEMA_ID and schema not in _registered:
                raise DamagedRecordError(NO_SCHEMA)
    except struct.error:
        raise DamagedRecordError from None


def summary(chunk: bytes) -> tuple[int, int, int, int]:
    """Its first and last time, its number of rows, and its last sequence number. Raises DamagedRecordError."""
    try:
        words, rows, schema = _read_header(chunk)
        if words * WORD_BYTES != len(chunk) or not rows or schema < 0:
            raise DamagedRecordError
        end = (HEADER_WORDS + rows) * WORD_BYTES
        flags_at = end if schema >= MIN_SCHEMA_ID else end + schema * WORD_BYTES
        base = chunk[flags_at + 1 : flags_at + 1 + (chunk[flags_at] >> BASE_SHIFT)]
        (first,), (last,) = _read_time(chunk, HEADER_WORDS * WORD_BYTES), _read_time(chunk, end - WORD_BYTES)
    except (struct.error, IndexError):
        raise DamagedRecordError from None
    return first, last, rows, int.from_bytes(base[:WORD_BYTES], "little", signed=True)


def split(data: bytes) -> list[memoryview]:
    """The chunks that lie end to end in `data`."""
    if len(data) % WORD_BYTES:
        raise DamagedRecordError
    words, chunks = memoryview(data).cast("q"), []
    while len(words):
        size = words[SHAPE] % (1 << ROWS_SHIFT)
        if not HEADER_WORDS < size <= len(words):
            raise DamagedRecordError
        chunks.append(words[:size])
        words = words[size:]
    return chunks
