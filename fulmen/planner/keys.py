"""The bytes that name a key in a store. Requests and ingests use one kernel, so they cannot disagree.

Each part in turn: text as a 4-byte length and its UTF-8, anything else as its cell, both big-endian.
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.cells import canonical_float
from fulmen.operators.jit import Bytes, Cells, Kernel, Statuses, inline
from fulmen.operators.machine import float_from_cell
from fulmen.operators.status import VALID
from fulmen.operators.text import FULL, SIZE, Pool, intern, text_of
from fulmen.operators.types import DType
from fulmen.planner.arrow import dtype_of, load_frame, pool_to_arrow, take_pooled
from fulmen.planner.strings import Strings

KEY_PART = np.dtype([("slot", np.uint32), ("is_text", np.bool_), ("is_float", np.bool_)], align=True)
KeyParts = Annotated[NDArray[np.void], KEY_PART, 1, True]

_CELL_BYTES = 8
_LENGTH_BYTES = 4


def key_parts(slots: Sequence[int], types: Sequence[DType]) -> KeyParts:
    parts = [(slot, dtype is DType.STR, dtype is DType.FLOAT) for slot, dtype in zip(slots, types, strict=True)]
    return np.array(parts, KEY_PART)


@inline
def _put(heap: Bytes, end: int, value: int, size: int) -> int:
    for place in range(size):
        heap[end + place] = (value >> (8 * (size - 1 - place))) & 0xFF
    return end + size


@Kernel
def number_keys(keys: Pool, strings: Pool, cells: Cells, status: Statuses, parts: KeyParts, slot: int) -> None:
    """Gives each row, in `slot`, the code of its key in `keys`. A key with a null or failed part takes that status."""
    for row in range(cells.shape[1]):
        worst, size = VALID, 0
        for part in parts:
            worst = max(worst, status[part["slot"], row])
            if worst == VALID:
                cell = cells[part["slot"], row]
                size += _LENGTH_BYTES + len(text_of(strings, cell)) if part["is_text"] else _CELL_BYTES
        cells[slot, row], status[slot, row] = 0, worst
        if worst != VALID:
            continue
        # Spelled out in the pool's free space, which is where it stays if it is new.
        start = end = keys.offsets[keys.counters[SIZE]]
        if start + size > len(keys.heap):
            keys.counters[FULL] = 1
            return
        for part in parts:
            cell = cells[part["slot"], row]
            if part["is_text"]:
                text = text_of(strings, cell)
                end = _put(keys.heap, end, len(text), _LENGTH_BYTES)
                for place in range(len(text)):
                    keys.heap[end + place] = text[place]
                end += len(text)
            else:
                cell = canonical_float(float_from_cell(cell)) if part["is_float"] else cell
                end = _put(keys.heap, end, cell, _CELL_BYTES)
        cells[slot, row] = intern(keys, keys.heap[start:end])
        if keys.counters[FULL]:
            return


def encode_keys(columns: Sequence[pa.Array | pa.ChunkedArray]) -> pa.LargeBinaryArray:
    """The key of each row, from the key's columns in the order of their names. Null where any part is null."""
    strings, keys = Strings(), Strings()
    frame = load_frame([*columns, pa.nulls(len(columns[0]), pa.int64())], len(columns[0]), strings)
    parts = key_parts(range(len(columns)), [dtype_of(column) for column in columns])
    keys.fill(number_keys.run, strings.pool, frame.cells, frame.status, parts, len(columns))
    return take_pooled(frame.cells[-1], frame.status[-1], pool_to_arrow(keys, pa.large_binary()))
