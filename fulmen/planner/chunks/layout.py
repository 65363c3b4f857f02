"""The stored form of a chunk. Changing it changes the online store's format version.

A chunk is little-endian 64-bit words: a header, the rows' times, an entry for each column, then the columns' bodies.
Places count words from the start of the chunk, so chunks can be laid end to end. A column's values are its base plus
an unsigned number of 0, 1, 2 or 4 bytes, or else whole cells. Text and vectors number the chunk's own dictionary.
"""

import hashlib
from collections.abc import Iterable
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.types import TIME_MIN, DType

TIME = "__time"
SEQUENCE = "__sequence"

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


def stored_columns(columns: Iterable[tuple[str, DType]], first_slot: int) -> StoredColumns:
    """The tag covers the type too, so that cells are never read as another type."""
    described = []
    for slot, (name, dtype) in enumerate(columns, first_slot):
        digest = hashlib.sha256(f"{dtype.value}:{name}".encode()).digest()
        described.append((int.from_bytes(digest[:WORD_BYTES], "little", signed=True), slot, dtype.is_pooled))
    return np.array(described, STORED_COLUMN)
