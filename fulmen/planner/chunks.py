"""Writes and reads chunks, which hold the rows of one key in time order, and encodes the keys that name them.

`layout.py` describes a chunk. A key is its parts in turn: text as its length and its UTF-8, and anything else as its
cell. A length is one byte, or from 255 on that byte and four more. Numbers are big-endian. Requests and ingests encode
keys with the same kernel. Only where a single request's fields are its keys does `encode_key_part` take its place.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Blob, Bytes, Cells, FrozenInts, Ints, Kernel, Statuses, inline
from fulmen.operators.machine import (
    float_from_cell,
    load_word,
    shift_right,
    store_word,
    subtract_checked,
    words_at,
)
from fulmen.operators.scalar import count_below
from fulmen.operators.types import INT_MAX, INT_MIN, NULL, VALID, DType, Kind
from fulmen.operators.values import (
    FULL,
    NO_CODE,
    SCHEMAS,
    SIZE,
    Pool,
    canonical_float,
    copy_bytes,
    intern,
    reserve,
    text_of,
)
from fulmen.planner import layout
from fulmen.planner.arrow import dtype_of, load_frame, packed_bytes, pool_to_arrow, take_pooled, to_array
from fulmen.planner.buffer import GROUP, Frame, Groups, Strings
from fulmen.planner.layout import (
    BASE_SHIFT,
    HAS_NULLS,
    HEADER_WORDS,
    IS_POOLED,
    SCHEMA_BUCKETS,
    SCHEMA_WORDS,
    WIDTH_BITS,
    WORD_BYTES,
    Schema,
    StoredColumns,
    locate,
    split,
)

# Rows are encoded this many at a time, which bounds the memory that it takes.
_ROWS_AT_ONCE = 1 << 16
# Equal vectors are pooled once, so no more room than this is made for them in advance.
_MAX_RESERVED_BYTES = 1 << 24

KEY_PART = np.dtype([("slot", np.uint32), ("is_text", np.bool_), ("is_float", np.bool_)], align=True)
KeyParts = Annotated[NDArray[np.void], KEY_PART, 1, True]

_CELL_BYTES = 8
_LONG_TEXT, _LONG_LENGTH_BYTES = 255, 4

# A chunk with more rows rounds its differences up to 1, 2, 4 or 8 bytes, which vector instructions can unpack.
_FEW_ROWS = 16


@inline
def _offset_bytes(size: int) -> int:
    """Of each offset in a chunk or a body of this size."""
    return 1 if size < 1 << 8 else 2 if size < 1 << 16 else 4 if size < 1 << 32 else 8


@inline
def _size_with_offsets(size: int, count: int, unit: int) -> int:
    """The least size, in whole units, that also holds so many offsets of the width that goes with it."""
    total, width = 0, 0
    while _offset_bytes(total) > width:
        width = _offset_bytes(total)
        total = (size + count * width + unit - 1) // unit * unit
    return total


@inline
def _narrow(target: NDArray[np.integer], cells: Ints, status: Bytes, base: int) -> None:
    for row in range(len(cells)):
        target[row] = base - cells[row] if status[row] == VALID else 0


@inline
def _renumber(codes: Ints, status: Bytes, renumbered: Ints, texts: Ints) -> int:
    """Turns the codes of the pool into those of the chunk, lists the former in `texts`, and returns their number."""
    count = 0
    for row in range(len(codes)):
        if status[row] == VALID:
            if renumbered[codes[row]] == NO_CODE:
                renumbered[codes[row]], texts[count] = count, codes[row]
                count += 1
            codes[row] = renumbered[codes[row]]
    for code in texts[:count]:
        renumbered[code] = NO_CODE
    return count


@inline
def _write_dictionary(data: Bytes, start: int, end: int, pool: Pool, texts: Ints) -> int:
    """Adds it to the body that lies from `start` up to `end`, and returns the new end."""
    size = 0
    for code in texts:
        size += len(text_of(pool, code))
    width = _offset_bytes(_size_with_offsets(end - start + size, len(texts) - 1, 1))
    size = 0
    for code in texts[:-1]:
        size += len(text_of(pool, code))
        store_word(data, end, size)
        end += width
    for code in texts:
        text = text_of(pool, code)
        copy_bytes(text, data[end:])
        end += len(text)
    return end


@inline
def _difference_bytes(low: int, high: int, rows: int) -> int:
    spread, overflowed = subtract_checked(high, low)
    if overflowed or spread >> 48:
        return 8
    width = 0
    while spread >> (8 * width):
        width += 1
    return _offset_bytes(spread) if width and rows > _FEW_ROWS else width


@inline
def _write_values(data: Bytes, start: int, cells: Ints, status: Bytes, text_count: int, is_sequence: bool) -> int:
    """Returns where they end. A number is stored as a whole word, and whatever comes next overwrites the excess."""
    low, high, rows, nulls = INT_MAX, INT_MIN, len(cells), 0
    for row in range(rows):
        if status[row] == VALID:
            low, high = min(low, cells[row]), max(high, cells[row])
        else:
            nulls += 1
    if nulls == rows:
        return start
    width = 0 if text_count == rows else _difference_bytes(low, high, rows)
    base, base_bytes = 0 if width == 8 and not is_sequence else high, 0
    while base and base_bytes < 8 and (not base_bytes or (base >> (8 * base_bytes - 1)) != (base >> 63)):
        base_bytes += 1
    at = start + 1 + base_bytes
    end = at + rows * (width + (nulls > 0))
    if not (text_count or nulls or is_sequence) and end - start >= rows * WORD_BYTES:
        plain = data[start : start + rows * WORD_BYTES].view(np.int64)
        for row in range(rows):
            plain[row] = cells[row]
        return start + rows * WORD_BYTES
    data[start] = min(width, WIDTH_BITS) | (HAS_NULLS if nulls else 0) | base_bytes << BASE_SHIFT
    store_word(data, start + 1, base)
    body = data[at : at + rows * width]
    if rows <= _FEW_ROWS:
        for row in range(rows if width else 0):
            store_word(data, at + row * width, base - cells[row] if status[row] == VALID else 0)
    elif width == 8:
        _narrow(body.view(np.int64), cells, status, base)
    elif width == 4:
        _narrow(body.view(np.uint32), cells, status, base)
    elif width == 2:
        _narrow(body.view(np.uint16), cells, status, base)
    elif width == 1:
        _narrow(body, cells, status, base)
    if nulls:
        flags = data[end - rows :]
        for row in range(rows):
            flags[row] = status[row] != VALID
    if not text_count and end - start == rows * WORD_BYTES:
        # A body of that length would be taken for plain cells.
        data[end] = 0
        end += 1
    return end


@inline
def write_chunk(
    chunk: Ints,
    cells: Cells,
    status: Statuses,
    start: int,
    stop: int,
    columns: StoredColumns,
    schema_id: int,
    pool: Pool,
    renumbered: Ints,
    texts: Ints,
) -> int:
    """Writes some rows of a frame into words that `max_words` has counted, and returns how many it took.

    `columns` are as their schema has arranged them. If `schema_id` is 0, the chunk has their tags itself.
    """
    for row in range(start, stop):
        chunk[HEADER_WORDS + row - start] = cells[TIME_SLOT, row]
    end = HEADER_WORDS + stop - start
    for column in columns[: 0 if schema_id else len(columns)]:
        chunk[end] = column["tag"]
        end += 1
    # The offsets wait at the far end until their width is known.
    data, offsets = chunk.view(np.uint8), chunk[len(chunk) - len(columns) - 1 :]
    offsets[0] = end = end * WORD_BYTES
    for number in range(len(columns)):
        slot = columns[number]["slot"]
        if slot != TIME_SLOT:
            values, states = cells[slot][start:stop], status[slot][start:stop]
            count = _renumber(values, states, renumbered, texts) if columns[number]["tag"] & IS_POOLED else 0
            end = _write_values(data, end, values, states, count, number == 0)
            end = _write_dictionary(data, offsets[number], end, pool, texts[:count]) if count else end
        offsets[number + 1] = end
    size = _size_with_offsets(end, len(offsets), WORD_BYTES)
    width = _offset_bytes(size)
    store_word(data, end, 0)
    for number in range(len(columns), -1, -1):
        store_word(data, size - (number + 1) * width, offsets[number])
    chunk[layout.SHAPE] = (stop - start) << layout.ROWS_SHIFT | size // WORD_BYTES
    chunk[layout.SCHEMA] = schema_id or len(columns)
    return size // WORD_BYTES


@inline
def max_words(chunks: int, rows: int, columns: int, text_bytes: int) -> int:
    """Enough to write so many chunks in turn. A value is at worst a code, a null flag and an offset in a dictionary."""
    fixed = HEADER_WORDS + (columns + 1) * layout.COLUMN_BYTES // WORD_BYTES
    return (chunks + 1) * fixed + rows * (1 + 2 * columns) + text_bytes // WORD_BYTES


@Kernel
def _write_chunks(
    words: Ints,
    sizes: Ints,
    cells: Cells,
    status: Statuses,
    bounds: Ints,
    columns: StoredColumns,
    schema_id: int,
    pool: Pool,
    renumbered: Ints,
    texts: Ints,
) -> None:
    chunk = words
    for number in range(len(sizes)):
        start, stop = bounds[number], bounds[number + 1]
        sizes[number] = write_chunk(chunk, cells, status, start, stop, columns, schema_id, pool, renumbered, texts)
        chunk = chunk[sizes[number] :]


@Kernel
def _make_room(pool: Pool, size: int) -> None:
    reserve(pool, size)


def _encode_part(rows: pa.Table, bounds: Ints, sizes: Ints, schema: Schema | None) -> Ints:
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
    columns = layout.stored_columns(zip(names, types, strict=True), TIME_SLOT + 1)
    columns, schema_id = (columns, 0) if schema is None else (schema.arrange(columns), schema.id)
    words = np.empty(max_words(len(sizes), len(rows), len(columns), text_bytes), np.int64)
    scratch = np.full(len(strings), NO_CODE), np.empty(len(strings), np.int64)
    _write_chunks.run(words, sizes, frame.cells, frame.status, bounds, columns, schema_id, strings.pool, *scratch)
    return words[: sizes.sum()]


def encode_chunks(
    rows: pa.Table, bounds: NDArray[np.int64], schema: Schema | None = None
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Makes a chunk of each `rows[bounds[i]:bounds[i + 1]]`, which is in (TIME, SEQUENCE) order.

    Returns the chunks end to end, and the byte offsets that divide them. Without a schema, each has its own tags.
    """
    bounds = np.asarray(bounds, np.int64)
    counts = np.diff(bounds)
    if len(counts) and not (counts.min() > 0 and counts.max() <= layout.MAX_CHUNK_ROWS and bounds[-1] <= len(rows)):
        raise ValueError(f"a chunk holds from 1 to {layout.MAX_CHUNK_ROWS} of the rows given")
    sizes = np.zeros(len(counts) + 1, np.int64)
    written, first = pa.BufferOutputStream(), 0
    while first < len(counts):
        last = int(np.searchsorted(bounds, bounds[first] + _ROWS_AT_ONCE, "right")) - 1
        part = rows.slice(bounds[first], bounds[last] - bounds[first])
        written.write(_encode_part(part, bounds[first : last + 1] - bounds[first], sizes[first + 1 : last + 1], schema))
        first = last
    return np.frombuffer(written.getvalue(), np.uint8), np.cumsum(sizes) * WORD_BYTES


@inline
def word_count(chunk: FrozenInts) -> int:
    words: int = chunk[layout.SHAPE] & ((1 << layout.ROWS_SHIFT) - 1)
    return words


@inline
def row_count(chunk: FrozenInts) -> int:
    rows: int = chunk[layout.SHAPE] >> layout.ROWS_SHIFT
    return rows


@inline
def chunk_at(address: int) -> FrozenInts:
    return words_at(address, word_count(words_at(address, HEADER_WORDS)))


@inline
def times_of(chunk: FrozenInts) -> FrozenInts:
    return chunk[HEADER_WORDS : HEADER_WORDS + row_count(chunk)]


@inline
def tags_of(chunk: FrozenInts, schemas: int) -> FrozenInts:
    """`schemas` is the address of the process's table of them. `check_lengths` refuses a chunk of any other."""
    schema = chunk[layout.SCHEMA]
    if schema < layout.MIN_SCHEMA_ID:
        return chunk[HEADER_WORDS + row_count(chunk) :][:schema]
    address = words_at(schemas, SCHEMA_BUCKETS)[schema & (SCHEMA_BUCKETS - 1)]
    while address:
        entry = words_at(address, SCHEMA_WORDS)
        if entry[layout.SCHEMA_ID] == schema:
            return words_at(address + SCHEMA_WORDS * WORD_BYTES, entry[layout.TAG_COUNT])
        address = entry[layout.NEXT]
    return chunk[:0]


@inline
def _number_before(data: Blob, end: int, width: int) -> int:
    """It loads the word that ends there, which the header keeps within the chunk."""
    return shift_right(load_word(data, end - WORD_BYTES), 64 - 8 * width)


@inline
def _body(data: Blob, position: int) -> tuple[int, int]:
    width = _offset_bytes(len(data))
    end = len(data) - position * width
    return _number_before(data, end, width), _number_before(data, end - width, width)


@inline
def _flags(data: Blob, start: int) -> tuple[int, int, int, bool]:
    """Of the body at `start`: its base, where its differences start, their width, and whether any row is null."""
    flags = int(data[start])
    base_bytes, width = flags >> BASE_SHIFT, flags & WIDTH_BITS
    at = start + 1 + base_bytes
    base = load_word(data, at - WORD_BYTES) >> (64 - 8 * base_bytes) if base_bytes else 0
    return base, at, WORD_BYTES if width == WIDTH_BITS else width, bool(flags & HAS_NULLS)


@inline
def last_sequence_of(chunk: FrozenInts) -> int:
    data = chunk.view(np.uint8)
    return _flags(data, _body(data, 0)[0])[0]


@Kernel
def _measure_text(words: FrozenInts, bounds: Ints, schemas: int, sizes: Ints) -> None:
    for number in range(len(sizes)):
        chunk = words[bounds[number] : bounds[number + 1]]
        if len(chunk) < HEADER_WORDS:
            continue
        data, rows, tags = chunk.view(np.uint8), row_count(chunk), tags_of(chunk, schemas)
        # The limits here keep every read within a chunk that is damaged.
        for position in range(min(len(tags), (len(data) - WORD_BYTES) // _offset_bytes(len(data)) - 1)):
            start, stop = _body(data, position)
            if not (tags[position] & IS_POOLED and WORD_BYTES <= start < stop <= len(data)):
                continue
            if start + (data[start] >> BASE_SHIFT) >= stop:
                continue
            last, at, width, has_nulls = _flags(data, start)
            at, width = min(stop, max(at, at + rows * (width + has_nulls))), _offset_bytes(stop - start)
            last = max(0, min(last, (stop - at) // width))
            total, previous, longest = stop - at - last * width, 0, 0
            for text in range(last + 1):
                end = _number_before(data, at + (text + 1) * width, width) if text < last else total
                previous, longest = end, max(longest, end - previous)
            sizes[number] += max(0, total + (rows - last - 1) * longest)


def text_bytes_of_chunks(chunks: Sequence[bytes]) -> NDArray[np.int64]:
    """The most that each chunk's text, lists and vectors take once decoded. It stores a repeated value only once."""
    sizes = np.zeros(len(chunks), np.int64)
    bounds = np.cumsum([0, *map(len, chunks)]) // WORD_BYTES
    _measure_text.run(np.frombuffer(b"".join(chunks), np.int64, bounds[-1]), bounds, layout.SCHEMAS_ADDRESS, sizes)
    return sizes


@inline
def _copy(source: FrozenInts, cells: Ints) -> None:
    for row in range(len(cells)):
        cells[row] = source[row]


@inline
def _widen(source: NDArray[np.integer], base: int, cells: Ints) -> None:
    for row in range(len(cells)):
        cells[row] = base - np.int64(source[row])


@inline
def _read_values(data: Blob, at: int, width: int, base: int, cells: Ints) -> None:
    body = data[at : at + len(cells) * width]
    if width == 8:
        _widen(body.view(np.int64), base, cells)
    elif width == 4:
        _widen(body.view(np.uint32), base, cells)
    elif width == 2:
        _widen(body.view(np.uint16), base, cells)
    elif width == 1:
        _widen(body, base, cells)
    elif width:
        for row in range(len(cells)):
            cells[row] = base - _number_before(data, at + (row + 1) * width, width)
    else:
        for row in range(len(cells)):
            cells[row] = base


@inline
def _sequence_of(chunk: FrozenInts, row: int) -> int:
    data = chunk.view(np.uint8)
    base, at, width, _ = _flags(data, _body(data, 0)[0])
    return base - _number_before(data, at + (row + 1) * width, width) if width else base


@inline
def _rows_between(chunk: FrozenInts, since: int, until: int) -> tuple[int, int]:
    times = times_of(chunk)
    start = 0 if times[0] >= since else count_below(times, since)
    return start, len(times) if times[-1] < until else count_below(times, until)


@inline
def next_visible(chunk: FrozenInts, start: int, stop: int, watermark: int) -> tuple[int, int]:
    """The first unbroken run of rows, from `start` on, that the watermark has reached."""
    if last_sequence_of(chunk) <= watermark:
        return start, stop
    end = start
    while end < stop:
        if _sequence_of(chunk, end) > watermark:
            if end > start:
                break
            start += 1
        end += 1
    return start, end


@inline
def _translate(pool: Pool, data: Blob, at: int, width: int, last: int, cells: Ints, codes: Ints) -> None:
    """Turns the codes of the dictionary that fills `data` from `at` on into the pool's. `last` is its last code."""
    heap, whole_dictionary = data[at + last * width :], last < len(cells)
    for place in range(last + 1 if whole_dictionary else len(cells)):
        number = place if whole_dictionary else cells[place]
        start = _number_before(data, at + number * width, width) if number else 0
        end = _number_before(data, at + (number + 1) * width, width) if number < last else len(heap)
        codes[number] = intern(pool, heap[start:end])
    for row in range(len(cells)):
        cells[row] = codes[np.uint64(cells[row])]


@inline
def read_column(pool: Pool, chunk: FrozenInts, tag: int, first: int, cells: Ints, status: Bytes, scratch: Ints) -> None:
    """Unpacks as many rows as there are cells, from row `first` on. A column that the chunk lacks is null."""
    tags, position = tags_of(chunk, pool.counters[SCHEMAS]), 0
    while position < len(tags) and tags[np.uint32(position)] != tag:
        position += 1
    data, rows, is_pooled = chunk.view(np.uint8), row_count(chunk), tag & IS_POOLED
    start, stop = _body(data, position) if position < len(tags) else (0, 0)
    if start == stop:
        for row in range(len(cells)):
            cells[row], status[row] = 0, NULL
        return
    is_plain = not is_pooled and stop - start == rows * WORD_BYTES
    base, at, width, has_nulls = (0, start, WORD_BYTES, False) if is_plain else _flags(data, start)
    if is_plain:
        _copy(data[start + first * WORD_BYTES : stop].view(np.int64), cells)
    elif is_pooled and base and not width:
        for row in range(len(cells)):
            cells[row] = first + row
    else:
        _read_values(data, at + first * width, width, base, cells)
    at += rows * width
    if is_pooled:
        # A null row has the last code until it is set to zero.
        _translate(pool, data[:stop], at + rows * has_nulls, _offset_bytes(stop - start), base, cells, scratch)
    if has_nulls:
        nulls = data[at + first :]
        for row in range(len(cells)):
            cells[row], status[row] = (0, NULL) if nulls[row] else (cells[row], VALID)
    else:
        for row in range(len(cells)):
            status[row] = VALID


@inline
def count_events(chunks: Ints, groups: Groups, watermark: int) -> int:
    """Sets every group's `first_event`, and returns the total."""
    total = 0
    for group in groups[:-1]:
        group["first_event"] = total
        for address in chunks[group["start"] : group["stop"]]:
            chunk = chunk_at(address)
            start, stop = _rows_between(chunk, group["since"], group["until"])
            while start < stop:
                first, start = next_visible(chunk, start, stop, watermark)
                total += start - first
    groups[-1]["first_event"] = total
    return total


@Kernel
def measure_groups(chunks: Ints, groups: Groups, watermark: int) -> int:
    return count_events(chunks, groups, watermark)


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
                first, start = next_visible(chunk, start, stop, watermark)
                end = event + start - first
                _copy(times_of(chunk)[first:], cells[TIME_SLOT][event:end])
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
    frame, strings = Frame(len(stored) + 1, measure_groups.run(located.addresses, groups, INT_MAX)), Strings()
    wanted = layout.stored_columns(stored.items(), TIME_SLOT + 1)
    strings.fill(read_events.run, located.addresses, groups, INT_MAX, wanted, frame.cells, frame.status, scratch)
    texts = pool_to_arrow(strings, pa.large_binary())
    arrays = {
        name: to_array(dtype, frame.cells[slot], frame.status[slot], texts)
        for slot, (name, dtype) in enumerate({layout.TIME: DType.INT, **stored}.items())
    }
    return pa.table({name: arrays[name] for name in (*columns, layout.TIME, layout.SEQUENCE)})


def encode_key_part(value: str | int) -> bytes:
    """As `number_keys` has it, for any type but a float."""
    if isinstance(value, str):
        text = value.encode()
        if len(text) < _LONG_TEXT:
            return len(text).to_bytes() + text
        return _LONG_TEXT.to_bytes() + len(text).to_bytes(_LONG_LENGTH_BYTES) + text
    return value.to_bytes(_CELL_BYTES, signed=True)


def key_parts(slots: Sequence[int], types: Sequence[DType]) -> KeyParts:
    parts = [(slot, dtype is DType.STR, dtype is DType.FLOAT) for slot, dtype in zip(slots, types, strict=True)]
    return np.array(parts, KEY_PART)


@inline
def _put(heap: Bytes, end: int, value: int, size: int) -> int:
    for place in range(size):
        heap[end + place] = (value >> (8 * (size - 1 - place))) & 0xFF
    return end + size


@inline
def read_key_number(data: Blob, at: int, is_text: bool) -> tuple[int, int]:
    """The cell or the length of text that starts here in a key, and where it ends."""
    size = _CELL_BYTES
    if is_text:
        at, size = (at, 1) if data[at] < _LONG_TEXT else (at + 1, _LONG_LENGTH_BYTES)
    number = 0
    for place in range(at, at + size):
        number = number << 8 | int(np.int64(data[place]))
    return number, at + size


@inline
def _repeats_key(cells: Cells, status: Statuses, parts: KeyParts, row: int) -> bool:
    """A backfill's rows are sorted by key."""
    differences, this, last = 0, np.uint64(row), np.uint64(row - 1)
    for part in parts:
        slot = part["slot"]
        differences += (cells[slot, this] != cells[slot, last]) | (status[slot, this] != status[slot, last])
    return differences == 0


@Kernel
def number_keys(keys: Pool, strings: Pool, cells: Cells, status: Statuses, parts: KeyParts, slot: int) -> None:
    """Gives each row, in `slot`, the code of its key in `keys`. A key with a null or failed part takes that status."""
    codes, states, code, worst = cells[slot], status[slot], 0, VALID
    for row in range(len(codes)):
        if row and _repeats_key(cells, status, parts, row):
            codes[row], states[row] = code, worst
            continue
        code, worst, size = 0, VALID, 0
        for part in parts:
            worst = max(worst, status[part["slot"], row])
            if worst == VALID:
                cell = cells[part["slot"], row]
                size += 1 + _LONG_LENGTH_BYTES + len(text_of(strings, cell)) if part["is_text"] else _CELL_BYTES
        codes[row], states[row] = code, worst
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
                end = _put(keys.heap, end, min(len(text), _LONG_TEXT), 1)
                end = _put(keys.heap, end, len(text), 0 if len(text) < _LONG_TEXT else _LONG_LENGTH_BYTES)
                for place in range(len(text)):
                    keys.heap[end + place] = text[place]
                end += len(text)
            else:
                cell = canonical_float(float_from_cell(cell)) if part["is_float"] else cell
                end = _put(keys.heap, end, cell, _CELL_BYTES)
        codes[row] = code = intern(keys, keys.heap[start:end])
        if keys.counters[FULL]:
            return


def encode_keys(columns: Sequence[pa.Array | pa.ChunkedArray]) -> pa.LargeBinaryArray:
    """The key of each row, from the key's columns in the order of their names. Null where any part is null."""
    strings, keys = Strings(), Strings()
    frame = load_frame([*columns, pa.nulls(len(columns[0]), pa.int64())], len(columns[0]), strings)
    parts = key_parts(range(len(columns)), [dtype_of(column) for column in columns])
    keys.fill(number_keys.run, strings.pool, frame.cells, frame.status, parts, len(columns))
    return take_pooled(frame.cells[-1], frame.status[-1], pool_to_arrow(keys, pa.large_binary()))
