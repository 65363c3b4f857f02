"""Writes and reads chunks, which hold the rows of one key in time order, and encodes the keys that name them.

`layout.py` describes a chunk. A key is its parts in turn: text as a 4-byte length and its UTF-8, and anything else as
its cell, both big-endian. Requests and ingests encode keys with the same kernel, so they cannot disagree.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Bytes, Cells, FrozenInts, Ints, Kernel, Statuses, inline
from fulmen.operators.machine import float_from_cell, subtract_checked, words_at
from fulmen.operators.scalar import count_below
from fulmen.operators.types import INT_MAX, INT_MIN, NULL, VALID, DType, Kind
from fulmen.operators.values import FULL, NO_CODE, SIZE, Pool, canonical_float, intern, reserve, text_of
from fulmen.planner import layout
from fulmen.planner.arrow import dtype_of, load_frame, packed_bytes, pool_to_arrow, take_pooled, to_array
from fulmen.planner.buffer import GROUP, Frame, Groups, Strings
from fulmen.planner.layout import ENTRY_WORDS, HEADER_WORDS, WORD_BYTES, StoredColumns, locate, split

# Rows are encoded this many at a time, which bounds the memory that it takes.
_ROWS_AT_ONCE = 1 << 16
# Equal vectors are pooled once, so no more room than this is made for them in advance.
_MAX_RESERVED_BYTES = 1 << 24

KEY_PART = np.dtype([("slot", np.uint32), ("is_text", np.bool_), ("is_float", np.bool_)], align=True)
KeyParts = Annotated[NDArray[np.void], KEY_PART, 1, True]

_CELL_BYTES = 8
_LENGTH_BYTES = 4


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


@inline
def write_chunk(
    chunk: Ints,
    cells: Cells,
    status: Statuses,
    start: int,
    stop: int,
    columns: StoredColumns,
    pool: Pool,
    renumbered: Ints,
    texts: Ints,
) -> int:
    """Writes some rows of a frame into zeroed words, and returns how many it took."""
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
    chunk[layout.CHUNK_WORDS] = end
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
        sizes[number] = write_chunk(chunk, cells, status, start, stop, columns, pool, renumbered, texts)
        chunk = chunk[sizes[number] :]


@Kernel
def _make_room(pool: Pool, size: int) -> None:
    reserve(pool, size)


def _encode_part(rows: pa.Table, bounds: Ints, sizes: Ints) -> Ints:
    names = [layout.SEQUENCE, *(name for name in rows.column_names if name not in (layout.TIME, layout.SEQUENCE))]
    types = [dtype_of(rows[name]) for name in names]
    text_bytes = sum(
        packed_bytes(dtype, rows[name]) for name, dtype in zip(names, types, strict=True) if dtype.is_pooled
    )
    strings = Strings()
    if any(dtype.kind is not Kind.PLAIN for dtype in types):
        # A pool that grows on the way hashes and copies its lists and vectors again each time.
        strings.fill(_make_room.run, min(text_bytes, _MAX_RESERVED_BYTES))
    frame = load_frame([rows[layout.TIME], *(rows[name] for name in names)], len(rows), strings)
    # At worst a cell, a null flag and a dictionary offset for each value, and four words of slack for each column.
    max_words = (
        3 * frame.cells.size + text_bytes // WORD_BYTES + len(sizes) * (HEADER_WORDS + len(names) * (ENTRY_WORDS + 4))
    )
    words = np.zeros(max_words, np.int64)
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
    """The most that each chunk's text, lists and vectors take once decoded. It stores a repeated value only once."""
    sizes = np.zeros(len(chunks), np.int64)
    bounds = np.cumsum([0, *map(len, chunks)]) // WORD_BYTES
    _measure_text.run(np.frombuffer(b"".join(chunks), np.int64, bounds[-1]), bounds, sizes)
    return sizes


@inline
def _widen(source: NDArray[np.integer], base: int, cells: Ints) -> None:
    for row in range(len(cells)):
        cells[row] = base + np.int64(source[row])


@inline
def _read_values(chunk: FrozenInts, entry: FrozenInts, start: int, cells: Ints) -> None:
    body, base, width = chunk[entry[layout.VALUES] :], entry[layout.BASE], entry[layout.WIDTH]
    if width == 8:
        _widen(body[start:], base, cells)
    elif width == 4:
        _widen(body.view(np.uint32)[start:], base, cells)
    elif width == 2:
        _widen(body.view(np.uint16)[start:], base, cells)
    elif width == 1:
        _widen(body.view(np.uint8)[start:], base, cells)
    else:
        for row in range(len(cells)):
            cells[row] = base


@inline
def chunk_at(address: int) -> FrozenInts:
    return words_at(address, words_at(address, HEADER_WORDS)[layout.CHUNK_WORDS])


@inline
def _entries(chunk: FrozenInts) -> FrozenInts:
    return chunk[HEADER_WORDS + chunk[layout.ROW_COUNT] :]


@inline
def times_of(chunk: FrozenInts) -> FrozenInts:
    return chunk[HEADER_WORDS : HEADER_WORDS + chunk[layout.ROW_COUNT]]


@inline
def _rows_between(chunk: FrozenInts, since: int, until: int) -> tuple[int, int]:
    times = times_of(chunk)
    start = 0 if times[0] >= since else count_below(times, since)
    return start, len(times) if times[-1] < until else count_below(times, until)


@inline
def next_visible(chunk: FrozenInts, start: int, stop: int, watermark: int, scratch: Ints) -> tuple[int, int]:
    """The first unbroken run of rows, from `start` on, that the watermark has reached."""
    if chunk[layout.LAST_SEQUENCE] <= watermark:
        return start, stop
    end = start
    while end < stop:
        _read_values(chunk, _entries(chunk), end, scratch[:1])
        if scratch[0] > watermark:
            if end > start:
                break
            start += 1
        end += 1
    return start, end


@inline
def _translate(pool: Pool, chunk: FrozenInts, entry: FrozenInts, cells: Ints, status: Bytes, codes: Ints) -> None:
    """Turns the chunk's text codes into the pool's."""
    count = entry[layout.TEXT_COUNT]
    offsets = chunk[entry[layout.DICTIONARY] :]
    heap = offsets[count + 1 :].view(np.uint8)
    whole_dictionary = count <= len(cells)
    for place in range(count if whole_dictionary else len(cells)):
        number = place if whole_dictionary else cells[place]
        codes[number] = intern(pool, heap[offsets[number] : offsets[number + 1]])
    for row in range(len(cells)):
        cells[row] = codes[np.uint32(cells[row])] if status[row] == VALID else 0


@inline
def read_column(pool: Pool, chunk: FrozenInts, tag: int, start: int, cells: Ints, status: Bytes, scratch: Ints) -> None:
    entry, left = _entries(chunk), chunk[layout.COLUMN_COUNT]
    while left and entry[layout.TAG] != tag:
        entry, left = entry[ENTRY_WORDS:], left - 1
    if not left:
        for row in range(len(cells)):
            cells[row], status[row] = 0, NULL
        return
    _read_values(chunk, entry, start, cells)
    if entry[layout.NULLS]:
        nulls = chunk[entry[layout.NULLS] :].view(np.uint8)[start:]
        for row in range(len(cells)):
            cells[row], status[row] = (0, NULL) if nulls[row] else (cells[row], VALID)
    else:
        for row in range(len(cells)):
            status[row] = VALID
    if entry[layout.DICTIONARY]:
        _translate(pool, chunk, entry, cells, status, scratch)


@inline
def count_events(chunks: Ints, groups: Groups, watermark: int, scratch: Ints) -> int:
    """Sets every group's `first_event`, and returns the total."""
    total = 0
    for group in groups[:-1]:
        group["first_event"] = total
        for address in chunks[group["start"] : group["stop"]]:
            chunk = chunk_at(address)
            start, stop = _rows_between(chunk, group["since"], group["until"])
            while start < stop:
                first, start = next_visible(chunk, start, stop, watermark, scratch)
                total += start - first
    groups[-1]["first_event"] = total
    return total


@Kernel
def measure_groups(chunks: Ints, groups: Groups, watermark: int, scratch: Ints) -> int:
    return count_events(chunks, groups, watermark, scratch)


@Kernel
def read_events(
    pool: Pool,
    chunks: Ints,
    groups: Groups,
    watermark: int,
    columns: StoredColumns,
    cells: Cells,
    status: Statuses,
    scratch: Ints,
) -> None:
    """Unpacks the visible rows of each group in turn into a frame. `scratch` has a word for each row of a chunk."""
    event = 0
    for group in groups[:-1]:
        for address in chunks[group["start"] : group["stop"]]:
            if pool.counters[FULL]:
                return
            chunk = chunk_at(address)
            start, stop = _rows_between(chunk, group["since"], group["until"])
            while start < stop:
                first, start = next_visible(chunk, start, stop, watermark, scratch)
                end = event + start - first
                _widen(times_of(chunk)[first:], 0, cells[TIME_SLOT][event:end])
                time_status = status[TIME_SLOT][event:end]
                for row in range(len(time_status)):
                    time_status[row] = VALID
                for column in columns:
                    slot = column["slot"]
                    read_column(
                        pool, chunk, column["tag"], first, cells[slot][event:end], status[slot][event:end], scratch
                    )
                event = end


def decode_chunks(data: bytes, columns: Mapping[str, DType]) -> pa.Table:
    """The rows of some chunks laid end to end: the columns named, then TIME and SEQUENCE."""
    located, scratch = locate(split(data)), np.empty(layout.MAX_CHUNK_ROWS, np.int64)
    groups = np.array([(0, len(located.addresses), INT_MIN, INT_MAX, 0, 0)] * 2, GROUP)
    stored = {layout.SEQUENCE: DType.INT, **columns}
    frame, strings = Frame(len(stored) + 1, measure_groups.run(located.addresses, groups, INT_MAX, scratch)), Strings()
    wanted = layout.stored_columns(stored.items(), TIME_SLOT + 1)
    strings.fill(read_events.run, located.addresses, groups, INT_MAX, wanted, frame.cells, frame.status, scratch)
    texts = pool_to_arrow(strings, pa.large_binary())
    arrays = {
        name: to_array(dtype, frame.cells[slot], frame.status[slot], texts)
        for slot, (name, dtype) in enumerate({layout.TIME: DType.INT, **stored}.items())
    }
    return pa.table({name: arrays[name] for name in (*columns, layout.TIME, layout.SEQUENCE)})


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
        # The key is built in the pool's free space, where it stays if it is new.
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
