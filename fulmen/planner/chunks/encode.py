"""Writes rows as chunks, and measures the text in chunks."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.operators.jit import Bytes, Cells, FrozenInts, Ints, Kernel, Statuses, inline
from fulmen.operators.machine import subtract_checked
from fulmen.operators.status import VALID
from fulmen.operators.text import NO_CODE, Pool, reserve, text_of
from fulmen.operators.types import INT_MAX, INT_MIN, DType, Kind
from fulmen.operators.windows import TIME_SLOT
from fulmen.planner.arrow import dtype_of, load_frame
from fulmen.planner.chunks import layout
from fulmen.planner.chunks.layout import ENTRY_WORDS, HEADER_WORDS, WORD_BYTES, StoredColumns
from fulmen.planner.strings import Strings

# Bounds the frame that the rows pass through.
_ROWS_AT_ONCE = 1 << 16
# Equal vectors are pooled once, so no more room than this is made for them in advance.
_MAX_RESERVED_BYTES = 1 << 24


@inline
def _words_for(size: int) -> int:
    return (size + WORD_BYTES - 1) // WORD_BYTES


@inline
def _write_dictionary(
    chunk: Ints, entry: Ints, end: int, codes: Ints, status: Bytes, pool: Pool, renumbered: Ints, texts: Ints
) -> int:
    """Also turns the codes of the pool into those of the chunk."""
    count = 0
    for row in range(len(codes)):
        if status[row] == VALID:
            if renumbered[codes[row]] == NO_CODE:
                renumbered[codes[row]], texts[count] = count, codes[row]
                count += 1
            codes[row] = renumbered[codes[row]]
    entry[layout.DICTIONARY], entry[layout.TEXT_COUNT] = end, count
    offsets, heap = chunk[end:], chunk[end + count + 1 :].view(np.uint8)
    for number in range(count):
        text = text_of(pool, texts[number])
        for place in range(len(text)):
            heap[offsets[number] + place] = text[place]
        offsets[number + 1] = offsets[number] + len(text)
        renumbered[texts[number]] = NO_CODE
    return end + count + 1 + _words_for(offsets[count])


@inline
def _narrow(target: NDArray[np.integer], cells: Ints, status: Bytes, base: int) -> None:
    for row in range(len(cells)):
        target[row] = cells[row] - base if status[row] == VALID else 0


@inline
def _write_values(chunk: Ints, entry: Ints, end: int, cells: Ints, status: Bytes) -> int:
    low, high, nulls = INT_MAX, INT_MIN, 0
    for row in range(len(cells)):
        if status[row] == VALID:
            low, high = min(low, cells[row]), max(high, cells[row])
        else:
            nulls += 1
    if nulls == len(cells):
        low = high = 0
    spread, overflowed = subtract_checked(high, low)
    body = chunk[end:]
    if overflowed or spread >> 32:
        width, low = 8, 0
        _narrow(body, cells, status, low)
    elif spread >> 16:
        width = 4
        _narrow(body.view(np.uint32), cells, status, low)
    elif spread >> 8:
        width = 2
        _narrow(body.view(np.uint16), cells, status, low)
    elif spread:
        width = 1
        _narrow(body.view(np.uint8), cells, status, low)
    else:
        width = 0
    entry[layout.WIDTH], entry[layout.BASE], entry[layout.VALUES] = width, low, end
    end += _words_for(width * len(cells))
    if nulls:
        entry[layout.NULLS] = end
        flags = chunk[end:].view(np.uint8)
        for row in range(len(cells)):
            flags[row] = status[row] != VALID
        end += _words_for(len(cells))
    return end


@Kernel
def _write_chunks(
    words: Ints,
    sizes: Ints,
    cells: Cells,
    status: Statuses,
    bounds: Ints,
    columns: StoredColumns,
    pool: Pool,
    renumbered: Ints,
    texts: Ints,
) -> None:
    chunk = words
    for number in range(len(sizes)):
        start, stop = bounds[number], bounds[number + 1]
        chunk[layout.ROW_COUNT], chunk[layout.COLUMN_COUNT] = stop - start, len(columns)
        for row in range(start, stop):
            chunk[HEADER_WORDS + row - start] = cells[TIME_SLOT, row]
            chunk[layout.LAST_SEQUENCE] = max(chunk[layout.LAST_SEQUENCE], cells[columns[0]["slot"], row])
        entry = chunk[HEADER_WORDS + stop - start :]
        end = HEADER_WORDS + stop - start + len(columns) * ENTRY_WORDS
        for column in columns:
            values, states = cells[column["slot"]][start:stop], status[column["slot"]][start:stop]
            entry[layout.TAG] = column["tag"]
            if column["is_pooled"]:
                end = _write_dictionary(chunk, entry, end, values, states, pool, renumbered, texts)
            end = _write_values(chunk, entry, end, values, states)
            entry = entry[ENTRY_WORDS:]
        chunk[layout.CHUNK_WORDS] = sizes[number] = end
        chunk = chunk[end:]


@Kernel
def _make_room(pool: Pool, size: int) -> None:
    reserve(pool, size)


def _encode_part(rows: pa.Table, bounds: Ints, sizes: Ints) -> Ints:
    names = [layout.SEQUENCE, *(name for name in rows.column_names if name not in (layout.TIME, layout.SEQUENCE))]
    types = [dtype_of(rows[name]) for name in names]
    vector_bytes = sum(dtype.width * WORD_BYTES * len(rows) for dtype in types if dtype.kind is Kind.VECTOR)
    strings = Strings()
    if vector_bytes:
        # A pool that grows on the way hashes and copies its vectors again each time.
        strings.fill(_make_room.run, min(vector_bytes, _MAX_RESERVED_BYTES))
    frame = load_frame([rows[layout.TIME], *(rows[name] for name in names)], len(rows), strings)
    texts = [rows[name] for name, dtype in zip(names, types, strict=True) if dtype is DType.STR]
    text_bytes = vector_bytes + sum(pc.sum(pc.binary_length(column)).as_py() or 0 for column in texts)
    # At worst a cell, a null flag and a dictionary offset for each value, and four words of slack for each column.
    most = (
        3 * frame.cells.size + text_bytes // WORD_BYTES + len(sizes) * (HEADER_WORDS + len(names) * (ENTRY_WORDS + 4))
    )
    words = np.zeros(most, np.int64)
    columns = layout.stored_columns(zip(names, types, strict=True), TIME_SLOT + 1)
    scratch = np.full(len(strings), NO_CODE), np.empty(len(strings), np.int64)
    _write_chunks.run(words, sizes, frame.cells, frame.status, bounds, columns, strings.pool, *scratch)
    return words[: sizes.sum()].copy()


def encode_chunks(rows: pa.Table, bounds: NDArray[np.int64]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Makes a chunk of each `rows[bounds[i]:bounds[i + 1]]`, which is in (TIME, SEQUENCE) order.

    Returns the chunks end to end, and the byte offsets that divide them.
    """
    bounds = np.asarray(bounds, np.int64)
    counts = np.diff(bounds)
    if len(counts) and not (counts.min() > 0 and counts.max() <= layout.MAX_CHUNK_ROWS and bounds[-1] <= len(rows)):
        raise ValueError(f"a chunk holds from 1 to {layout.MAX_CHUNK_ROWS} of the rows given")
    sizes = np.zeros(len(counts) + 1, np.int64)
    parts, first = [np.empty(0, np.int64)], 0
    while first < len(counts):
        last = int(np.searchsorted(bounds, bounds[first] + _ROWS_AT_ONCE, "right")) - 1
        part = rows.slice(bounds[first], bounds[last] - bounds[first])
        parts.append(_encode_part(part, bounds[first : last + 1] - bounds[first], sizes[first + 1 : last + 1]))
        first = last
    return np.concatenate(parts).view(np.uint8), np.cumsum(sizes) * WORD_BYTES


@Kernel
def _measure_text(words: FrozenInts, bounds: Ints, sizes: Ints) -> None:
    # Every place is reached by a slice, which cannot leave a chunk that is damaged.
    for number in range(len(sizes)):
        chunk = words[bounds[number] : bounds[number + 1]]
        if len(chunk) < HEADER_WORDS:
            continue
        rows = chunk[layout.ROW_COUNT]
        entries = chunk[HEADER_WORDS + rows :][: chunk[layout.COLUMN_COUNT] * ENTRY_WORDS]
        for column in range(len(entries) // ENTRY_WORDS):
            entry = entries[column * ENTRY_WORDS :]
            offsets = chunk[entry[layout.DICTIONARY] :][: entry[layout.TEXT_COUNT] + 1]
            total, longest = 0, 0
            for text in range(len(offsets) - 1):
                length = offsets[text + 1] - offsets[text]
                total, longest = total + length, max(longest, length)
            sizes[number] += max(0, total + (rows - entry[layout.TEXT_COUNT]) * longest)


def text_bytes_of_chunks(chunks: Sequence[bytes]) -> NDArray[np.int64]:
    """The most that the text and vectors of each chunk take once decoded. A chunk stores a repeated value only once."""
    sizes = np.zeros(len(chunks), np.int64)
    bounds = np.cumsum([0, *map(len, chunks)]) // WORD_BYTES
    _measure_text.run(np.frombuffer(b"".join(chunks), np.int64, bounds[-1]), bounds, sizes)
    return sizes
