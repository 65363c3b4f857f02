"""Adds a batch from a server or a stream to the tails of its keys, without the way through Arrow of `add_rows`.

Most rows of a live stream are the newest of their key, and fit in its tail. One kernel reads each such head, puts the
rows in their places and writes it again. The rows of all other keys are left to `add_rows`.
"""

import math
from collections.abc import Mapping
from functools import lru_cache, reduce
from itertools import accumulate
from operator import itemgetter, or_
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Cells, FrozenInts, Ints, Kernel, Statuses, inline
from fulmen.operators.machine import float_from_cell, words_at
from fulmen.operators.types import INT_MIN, NULL, VALID, DType
from fulmen.operators.values import FULL, NO_CODE, Pool, intern
from fulmen.planner import layout
from fulmen.planner.arrow import load_column
from fulmen.planner.buffer import Strings
from fulmen.planner.chunks import (
    KeyParts,
    key_parts,
    last_sequence_of,
    max_words,
    number_keys,
    read_column,
    row_count,
    times_of,
    write_chunk,
)
from fulmen.planner.layout import SEQUENCE, TIME, WORD_BYTES, DamagedRecordError, Schema, StoredColumns
from fulmen.platform.online import index
from fulmen.platform.online.index import (
    FIRST_TIME,
    HEAD_ENTRY_WORDS,
    ID,
    LAST_SEQUENCE,
    LAST_TIME,
    ROWS,
    TAIL_ID,
    SlabReader,
    checked_tail_at,
    stored_key,
)
from fulmen.platform.online.store import Changes

_SEQUENCE_SLOT = TIME_SLOT + 1
_STRING = pa.string()
_WORD, _FLOAT, _BOOL, _TEXT = range(4)
_KINDS = {DType.INT: _WORD, DType.DATETIME: _WORD, DType.FLOAT: _FLOAT, DType.BOOL: _BOOL, DType.STR: _TEXT}


#: A column in its canonical type, or one number for all rows, or consecutive numbers.
Values: TypeAlias = pa.ChunkedArray | int | range


@inline
def _is_set(address: int, place: int) -> bool:
    return bool(words_at(address, place // 64 + 1).view(np.uint8)[place // 8] >> (place % 8) & 1)


@Kernel
def _load_plain(pool: Pool, arrays: Cells, cells: Cells, status: Statuses) -> None:
    """As `load_column`, for several columns at once. Each row of `arrays` describes the buffers of one."""
    for array in arrays:
        slot, kind, first, validity, values, texts = array[0], array[1], array[2], array[3], array[4], array[5]
        for row in range(cells.shape[1]):
            place = first + row
            cell, is_valid = 0, not validity or _is_set(validity, place)
            if is_valid and kind == _BOOL:
                cell = int(_is_set(values, place))
            elif is_valid and kind == _TEXT:
                offsets = words_at(values, place // 2 + 2).view(np.int32)
                heap = words_at(texts, offsets[place + 1] // WORD_BYTES + 1).view(np.uint8)
                cell = intern(pool, heap[offsets[place] : offsets[place + 1]])
            elif is_valid:
                cell = words_at(values, place + 1)[place]
                is_valid = kind != _FLOAT or math.isfinite(float_from_cell(cell))
            cells[slot, row], status[slot, row] = (cell, VALID) if is_valid else (0, NULL)


@Kernel
def _group_rows(cells: Cells, status: Statuses, order: Ints, bounds: Ints) -> None:
    """Sorts the rows stably by the codes of their keys, which are in the last slot. `bounds` comes with zeros."""
    codes, states = cells[len(cells) - 1], status[len(cells) - 1]
    for row in range(len(codes)):
        bounds[codes[row]] += states[row] == VALID
    for key in range(1, len(bounds)):
        bounds[key] += bounds[key - 1]
    for row in range(len(codes) - 1, -1, -1):
        if states[row] == VALID:
            bounds[codes[row]] -= 1
            order[bounds[codes[row]]] = row


@inline
def _count_closed(head: FrozenInts, schema: int, cells: Cells, rows: Ints, tail_rows: int) -> int:
    """How many of a head's entries are no tail. Negative if it is damaged, or if a row does not go in its tail."""
    tail_at = checked_tail_at(head)
    if tail_at < 0:
        return -1
    tail, closed, last_sequence, last_time = head[tail_at:], head[0] if tail_at else 1, 0, INT_MIN
    if len(tail):
        if tail[layout.SCHEMA] != schema:
            return -1
        closed, tail_rows, last_sequence = closed - 1, tail_rows - row_count(tail), last_sequence_of(tail)
    for number in range(closed):
        entry = head[1 + number * HEAD_ENTRY_WORDS :]
        last_sequence, last_time = max(last_sequence, entry[LAST_SEQUENCE]), entry[LAST_TIME]
    for row in rows:
        # A writer that was killed may have given the key some of the rows.
        if cells[TIME_SLOT, row] < last_time or cells[_SEQUENCE_SLOT, row] <= last_sequence:
            return -1
    return closed if len(rows) <= tail_rows else -1


@inline
def _insert(cells: Cells, status: Statuses, count: int, new_cells: Cells, new_status: Statuses, row: int) -> None:
    """Puts a new row among so many others, after those of its own time."""
    place = count
    while place and cells[TIME_SLOT, place - 1] > new_cells[TIME_SLOT, row]:
        place -= 1
    for slot in range(len(cells)):
        for later in range(count, place, -1):
            cells[slot, later], status[slot, later] = cells[slot, later - 1], status[slot, later - 1]
        cells[slot, place], status[slot, place] = new_cells[slot, row], new_status[slot, row]


@inline
def _text_bytes(pool: Pool, columns: StoredColumns, cells: Cells, status: Statuses, count: int) -> int:
    size = 0
    for column in columns:
        slot = column["slot"]
        for row in range(count if column["tag"] & layout.IS_POOLED and slot != TIME_SLOT else 0):
            if status[slot, row] == VALID:
                size += pool.offsets[cells[slot, row] + 1] - pool.offsets[cells[slot, row]]
    return size


@Kernel
def _extend_tails(
    pool: Pool,
    first: int,
    old: FrozenInts,
    old_bounds: Ints,
    words: Ints,
    new_bounds: Ints,
    new_cells: Cells,
    new_status: Statuses,
    order: Ints,
    bounds: Ints,
    columns: StoredColumns,
    schema_id: int,
    row_bytes: int,
    max_row_bytes: int,
    max_tail_bytes: int,
    cells: Cells,
    status: Statuses,
    renumbered: Ints,
    scratch: Ints,
) -> int:
    """Writes the new heads of the keys from `first` on into `words`. Returns the key at which the pool became full.

    A key that is left to `add_rows` gets an empty one. Its rows are `order[bounds[key]:bounds[key + 1]]`. `cells` has
    room for a full tail, and a row takes `row_bytes` without its text.
    """
    for key in range(first, len(new_bounds) - 1):
        head, rows = old[old_bounds[key] : old_bounds[key + 1]], order[bounds[key] : bounds[key + 1]]
        new_bounds[key + 1] = new_bounds[key]
        closed = _count_closed(head, schema_id or len(columns), new_cells, rows, cells.shape[1]) if len(head) else 0
        if closed < 0 or len(rows) > cells.shape[1]:
            continue
        count, tail = 0, head[max(0, checked_tail_at(head)) :]
        if len(tail):
            for moment in times_of(tail):
                cells[TIME_SLOT, count], status[TIME_SLOT, count] = moment, VALID
                count += 1
            for column in columns:
                slot = column["slot"]
                if slot != TIME_SLOT:
                    read_column(pool, tail, column["tag"], 0, cells[slot][:count], status[slot][:count], scratch)
            if pool.counters[FULL]:
                return key
        for row in rows:
            _insert(cells, status, count, new_cells, new_status, row)
            count += 1
        text_bytes, new = _text_bytes(pool, columns, cells, status, count), words[new_bounds[key] :]
        tail_at = 1 + (closed + 1) * HEAD_ENTRY_WORDS if closed else 0
        if text_bytes > min(max_tail_bytes - count * row_bytes, count * max_row_bytes):
            continue
        if tail_at + max_words(1, count, len(columns), text_bytes) > len(new):
            continue
        chunk = new[tail_at:]
        size = write_chunk(chunk, cells, status, 0, count, columns, schema_id, pool, renumbered, scratch)
        new_bounds[key + 1] += tail_at + size
        if closed:
            new[0] = closed + 1
            for place in range(1, tail_at - HEAD_ENTRY_WORDS):
                new[place] = head[place]
            entry = new[tail_at - HEAD_ENTRY_WORDS :]
            entry[FIRST_TIME], entry[LAST_TIME] = cells[TIME_SLOT, 0], cells[TIME_SLOT, count - 1]
            entry[ROWS], entry[ID], entry[LAST_SEQUENCE] = count, TAIL_ID, last_sequence_of(chunk[:size])
    return len(new_bounds) - 1


class FrameLayout:
    """The slots of a batch: the time, the sequence number, the columns, and one for the code of each row's key."""

    def __init__(self, columns: tuple[tuple[str, DType], ...], schema: Schema | None) -> None:
        self.types = dict(columns)
        stored = layout.stored_columns([(SEQUENCE, DType.INT), *columns], _SEQUENCE_SLOT)
        self.stored, self.schema_id = (stored, 0) if schema is None else (schema.arrange(stored), schema.id)
        self.slots = {name: slot for slot, name in enumerate(self.types, _SEQUENCE_SLOT + 1)}
        self.loaded = [(TIME, TIME_SLOT, DType.INT), (SEQUENCE, _SEQUENCE_SLOT, DType.INT)]
        self.loaded += [(name, self.slots[name], dtype) for name, dtype in self.types.items()]
        self.key_parts = lru_cache(self._key_parts)

    def _key_parts(self, key: tuple[str, ...]) -> KeyParts:
        return key_parts([self.slots[name] for name in key], [self.types[name] for name in key])


_layout_of = lru_cache(maxsize=1024)(FrameLayout)


class SmallBatch:
    """Stored rows in sequence order. They are loaded once for all indexes that have these columns."""

    def __init__(
        self, count: int, values: Mapping[str, Values], columns: Mapping[str, DType], schema: Schema | None
    ) -> None:
        """`values` has TIME, SEQUENCE and those of the columns that are not null."""
        self._layout, self._strings = _layout_of(tuple(columns.items()), schema), Strings()
        shape = len(self._layout.loaded) + 1, count
        self._cells, self._status = np.zeros(shape, np.int64), np.full(shape, VALID, np.uint8)
        self._load(values)

    def _load(self, values: Mapping[str, Values]) -> None:
        plain = []
        for name, slot, dtype in self._layout.loaded:
            column = values.get(name)
            if column is None:
                self._status[slot] = NULL
            elif isinstance(column, int | range):
                self._cells[slot] = column
            elif dtype in _KINDS and column.num_chunks == 1 and (dtype is not DType.STR or column.type == _STRING):
                array = column.chunk(0)
                addresses = [0 if buffer is None else buffer.address for buffer in array.buffers()]
                plain.append([slot, _KINDS[dtype], array.offset, *addresses, 0][:6])
            else:
                load_column(column, self._cells[slot], self._status[slot], self._strings)
        if plain:
            self._strings.fill(_load_plain.run, np.array(plain, np.int64), self._cells, self._status)

    def add_to_tails(self, reader: SlabReader, *, is_table: bool = False) -> list[int]:
        """Returns the places of the rows that are left for `add_rows`, in order. A null key's rows are not stored."""
        cells, status, pool = self._cells, self._status, Strings()
        parts = self._layout.key_parts(reader.index.key)
        pool.fill(number_keys.run, self._strings.pool, cells, status, parts, len(cells) - 1)
        keys = list(map(stored_key, pool.to_list()))
        order, bounds = np.empty(cells.shape[1], np.int64), np.zeros(len(keys) + 1, np.int64)
        _group_rows.run(cells, status, order, bounds)
        left: list[int] = []
        start = 0
        while start < len(keys):
            heads = self._extended(reader, reader.first_stored_heads(keys[start:]), order, bounds[start:], is_table)
            if written := sorted(filter(itemgetter(1), zip(keys[start:], heads, strict=False))):
                reader.records.write(Changes(written, [], []))
            if len(written) < len(heads):
                for key in (key for key, head in enumerate(heads, start) if not head):
                    left += order[bounds[key] : bounds[key + 1]].tolist()
            start += len(heads)
        return sorted(left)

    def _extended(
        self, reader: SlabReader, heads: list[bytes | None], order: Ints, bounds: Ints, is_table: bool
    ) -> list[bytes]:
        """The new heads as they are stored. An empty one stands for a key that is left to `add_rows`."""
        strings, stored, tail_rows = self._strings, self._layout.stored, index.TAIL_ROWS
        sizes = [0 if head is None else len(head) for head in heads]
        if b"" in heads or reduce(or_, sizes) % WORD_BYTES:
            raise DamagedRecordError
        old = np.frombuffer(b"".join(filter(None, heads)), np.int64)
        old_bounds, new_bounds = np.array([0, *accumulate(sizes)]) // WORD_BYTES, np.zeros(len(heads) + 1, np.int64)
        # This is nearly always room enough. The keys that find none are left.
        room = max_words(len(heads), len(order) + tail_rows, len(stored), len(strings.pool.heap))
        words, shape = np.empty(2 * len(old) + room, np.int64), (len(self._layout.loaded), tail_rows)
        given = old, old_bounds, words, new_bounds, self._cells, self._status, order, bounds
        limits = reader.fixed_row_bytes, index.WIDE_ROW_BYTES if is_table else index.TAIL_BYTES, index.TAIL_BYTES
        frame, done = (np.empty(shape, np.int64), np.empty(shape, np.uint8)), 0
        while done < len(heads):
            strings.grow_if_full()
            scratch = np.full(len(strings.pool.offsets), NO_CODE), np.empty(tail_rows, np.int64)
            done = _extend_tails.run(
                strings.pool, done, *given, stored, self._layout.schema_id, *limits, *frame, *scratch
            )
        ends = (new_bounds * WORD_BYTES).tolist()
        data = words.data.cast("B")[: ends[-1]].tobytes()
        return list(map(data.__getitem__, map(slice, ends, ends[1:])))
