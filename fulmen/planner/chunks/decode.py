"""Reads chunks into a frame of events: only the columns, the times and the visible rows asked for."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.comparison import count_below
from fulmen.operators.jit import Bytes, Cells, FrozenInts, Ints, Kernel, Statuses, inline
from fulmen.operators.machine import words_at
from fulmen.operators.status import NULL, VALID
from fulmen.operators.text import FULL, Pool, intern
from fulmen.operators.types import INT_MAX, INT_MIN, DType
from fulmen.operators.windows import TIME_SLOT
from fulmen.planner.arrow import pool_to_arrow, to_array
from fulmen.planner.buffer import GROUP, Frame, Groups
from fulmen.planner.chunks import layout
from fulmen.planner.chunks.layout import ENTRY_WORDS, HEADER_WORDS, StoredColumns
from fulmen.planner.chunks.memory import locate, split
from fulmen.planner.strings import Strings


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
def _chunk_at(address: int) -> FrozenInts:
    return words_at(address, words_at(address, HEADER_WORDS)[layout.CHUNK_WORDS])


@inline
def _entries(chunk: FrozenInts) -> FrozenInts:
    return chunk[HEADER_WORDS + chunk[layout.ROW_COUNT] :]


@inline
def _times(chunk: FrozenInts) -> FrozenInts:
    return chunk[HEADER_WORDS : HEADER_WORDS + chunk[layout.ROW_COUNT]]


@inline
def _rows_between(chunk: FrozenInts, since: int, until: int) -> tuple[int, int]:
    times = _times(chunk)
    start = 0 if times[0] >= since else count_below(times, since)
    return start, len(times) if times[-1] < until else count_below(times, until)


@inline
def _next_visible(chunk: FrozenInts, start: int, stop: int, watermark: int, scratch: Ints) -> tuple[int, int]:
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
def _read_column(
    pool: Pool, chunk: FrozenInts, tag: int, start: int, cells: Ints, status: Bytes, scratch: Ints
) -> None:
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
            chunk = _chunk_at(address)
            start, stop = _rows_between(chunk, group["since"], group["until"])
            while start < stop:
                first, start = _next_visible(chunk, start, stop, watermark, scratch)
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
    """Fills the time slot and the columns' slots, group after group. `scratch` has a word for each row of a chunk."""
    event = 0
    for group in groups[:-1]:
        for address in chunks[group["start"] : group["stop"]]:
            if pool.counters[FULL]:
                return
            chunk = _chunk_at(address)
            start, stop = _rows_between(chunk, group["since"], group["until"])
            while start < stop:
                first, start = _next_visible(chunk, start, stop, watermark, scratch)
                end = event + start - first
                _widen(_times(chunk)[first:], 0, cells[TIME_SLOT][event:end])
                time_status = status[TIME_SLOT][event:end]
                for row in range(len(time_status)):
                    time_status[row] = VALID
                for column in columns:
                    slot = column["slot"]
                    _read_column(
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
