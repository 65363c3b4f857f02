"""Adds a small batch to the tails of its keys, without the way through Arrow that `index.add_rows` takes.

Most rows of a live stream are the newest of their key, and fit in its tail. One kernel reads each such tail, puts the
rows in their places and writes it again. The rows of all other keys are left to `add_rows`.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Cells, Ints, Kernel, Statuses, inline
from fulmen.operators.machine import float_from_cell, words_at
from fulmen.operators.types import NULL, VALID, DType
from fulmen.operators.values import FULL, NO_CODE, SIZE, Pool, intern
from fulmen.planner import layout
from fulmen.planner.arrow import load_column
from fulmen.planner.buffer import Strings
from fulmen.planner.chunks import (
    KeyParts,
    chunk_at,
    key_parts,
    max_words,
    number_keys,
    read_column,
    times_of,
    write_chunk,
)
from fulmen.planner.layout import SEQUENCE, TIME, WORD_BYTES, Schema, StoredColumns, locate
from fulmen.platform.online import index
from fulmen.platform.online.index import (
    ENTRY_BYTES,
    FIRST_TIME,
    HEAD_ENTRY_WORDS,
    ID,
    LAST_SEQUENCE,
    LAST_TIME,
    ROWS,
    TAIL_ID,
    WORD,
    SlabReader,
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
def _extend_tails(
    pool: Pool,
    words: Ints,
    ends: Ints,
    tails: Ints,
    new_cells: Cells,
    new_status: Statuses,
    order: Ints,
    bounds: Ints,
    columns: StoredColumns,
    schema_id: int,
    cells: Cells,
    status: Statuses,
    renumbered: Ints,
    scratch: Ints,
) -> None:
    """Writes each key's entry and new tail into `words`, and where they end into `ends`.

    `tails` has the address of each old tail, or 0. The key's rows are `order[bounds[key]:bounds[key + 1]]`.
    """
    end = 0
    for key in range(len(tails)):
        count = 0
        if tails[key]:
            old = chunk_at(tails[key])
            for moment in times_of(old):
                cells[TIME_SLOT, count], status[TIME_SLOT, count] = moment, VALID
                count += 1
            for column in columns:
                slot = column["slot"]
                if slot != TIME_SLOT:
                    read_column(pool, old, column["tag"], 0, cells[slot][:count], status[slot][:count], scratch)
            if pool.counters[FULL]:
                return
        for row in order[bounds[key] : bounds[key + 1]]:
            place = count
            # A row goes after those of its own time.
            while place and cells[TIME_SLOT, place - 1] > new_cells[TIME_SLOT, row]:
                for other in range(len(cells)):
                    cells[other, place], status[other, place] = cells[other, place - 1], status[other, place - 1]
                place -= 1
            for other in range(len(cells)):
                cells[other, place], status[other, place] = new_cells[other, row], new_status[other, row]
            count += 1
        entry, chunk = words[end:], words[end + HEAD_ENTRY_WORDS :]
        end += HEAD_ENTRY_WORDS + write_chunk(
            chunk, cells, status, 0, count, columns, schema_id, pool, renumbered, scratch
        )
        entry[FIRST_TIME], entry[LAST_TIME] = cells[TIME_SLOT, 0], cells[TIME_SLOT, count - 1]
        entry[ROWS], entry[ID], entry[LAST_SEQUENCE] = count, TAIL_ID, chunk[layout.LAST_SEQUENCE]
        ends[key] = end


@Kernel
def _longest(pool: Pool) -> int:
    longest = 0
    for code in range(pool.counters[SIZE]):
        longest = max(longest, pool.offsets[code + 1] - pool.offsets[code])
    return longest


class FrameLayout:
    """The slots of a batch: the time, the sequence number, the columns, and one for the code of each row's key."""

    def __init__(self, columns: tuple[tuple[str, DType], ...], schema: Schema | None) -> None:
        self.types = dict(columns)
        stored = layout.stored_columns([(SEQUENCE, DType.INT), *columns], _SEQUENCE_SLOT)
        self.stored, self.schema_id = (stored, 0) if schema is None else (schema.arrange(stored), schema.id)
        self.slots = {name: slot for slot, name in enumerate(self.types, _SEQUENCE_SLOT + 1)}
        self.loaded = [(TIME, TIME_SLOT, DType.INT), (SEQUENCE, _SEQUENCE_SLOT, DType.INT)]
        self.loaded += [(name, self.slots[name], dtype) for name, dtype in self.types.items()]
        self.pooled_count = sum(dtype.is_pooled for dtype in self.types.values())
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
        self._times, self._sequences = self._cells[: _SEQUENCE_SLOT + 1].tolist()
        self._text_bytes = self._longest_text() * self._layout.pooled_count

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

    def add_to_tails(self, reader: SlabReader, *, is_table: bool = False) -> Sequence[int]:
        """Returns the places of the rows that are left for `add_rows`, in order."""
        if (is_table and self._text_bytes > index.WIDE_ROW_BYTES) or not _fits(reader, self._text_bytes):
            return range(len(self._times))
        keys, places = self._by_key(reader.index.key)
        heads = reader.first_heads(keys)
        chosen: list[tuple[bytes, bytes, memoryview | None, list[int]]] = []
        left = places[len(heads) :]
        for key, head, rows in zip(keys, heads, places, strict=False):
            if (parts := self._split(head, rows)) is None:
                left.append(rows)
            else:
                chosen.append((key, *parts, rows))
        if chosen:
            chosen_keys, closed, tails, chosen_places = zip(*chosen, strict=True)
            if (extended := self._extended(reader, list(tails), list(chosen_places))) is None:
                return range(len(self._times))
            counts = (WORD.pack(len(entries) // ENTRY_BYTES + 1) for entries in closed)
            new_heads = map(b"".join, zip(counts, closed, extended, strict=True))
            reader.write(Changes(list(zip(chosen_keys, new_heads, strict=True)), [], []))
        return sorted(chain.from_iterable(left))

    def _by_key(self, key: tuple[str, ...]) -> tuple[list[bytes], list[list[int]]]:
        """The distinct keys, and the places of the rows of each. A row with a null key is among none."""
        cells, status, pool = self._cells, self._status, Strings()
        pool.fill(number_keys.run, self._strings.pool, cells, status, self._layout.key_parts(key), len(cells) - 1)
        places: list[list[int]] = [[] for _ in range(len(pool))]
        for row, (code, state) in enumerate(zip(cells[-1].tolist(), status[-1].tolist(), strict=True)):
            if state == VALID:
                places[code].append(row)
        return list(map(stored_key, pool.to_list())), places

    def _split(self, head: bytes | None, rows: list[int]) -> tuple[bytes, memoryview | None] | None:
        """The entries of a key's chunks, and its tail if it has one. None unless the rows all belong in that tail."""
        if len(rows) > index.TAIL_ROWS:
            return None
        if head is None:
            return b"", None
        words = memoryview(head).cast("q")
        end = 1 + words[0] * HEAD_ENTRY_WORDS
        if max(words[1 + LAST_SEQUENCE : end : HEAD_ENTRY_WORDS]) >= self._sequences[rows[0]]:
            # A writer that was killed may have given it some of the rows.
            return None
        tail = None
        if words[end - HEAD_ENTRY_WORDS + ID] == TAIL_ID:
            if words[end + layout.ROW_COUNT] + len(rows) > index.TAIL_ROWS:
                return None
            tail, end = memoryview(head)[end * WORD_BYTES :], end - HEAD_ENTRY_WORDS
        if end > 1 and min(self._times[row] for row in rows) < words[end - HEAD_ENTRY_WORDS + LAST_TIME]:
            return None
        return head[WORD_BYTES : end * WORD_BYTES], tail

    def _extended(
        self, reader: SlabReader, tails: list[memoryview | None], places: list[list[int]]
    ) -> list[memoryview] | None:
        """Each key's entry with its new tail. None if some tail might be too large."""
        strings, stored, tail_rows = self._strings, self._layout.stored, index.TAIL_ROWS
        located = locate([tail for tail in tails if tail is not None])
        found = iter(located.addresses.tolist())
        addresses = np.array([0 if tail is None else next(found) for tail in tails], np.int64)
        order = np.array(list(chain.from_iterable(places)), np.int64)
        bounds = np.array([0, *accumulate(map(len, places))], np.int64)
        old_rows = sum(WORD.unpack_from(tail, layout.ROW_COUNT * WORD_BYTES)[0] for tail in tails if tail is not None)
        text_bytes = sum(len(tail) for tail in tails if tail is not None) + self._text_bytes * len(order)
        size = len(tails) * HEAD_ENTRY_WORDS + max_words(len(tails), old_rows + len(order), len(stored), text_bytes)
        shape, ends = (len(self._layout.loaded), tail_rows), np.empty(len(tails), np.int64)
        new = self._cells, self._status, order, bounds, stored, self._layout.schema_id
        scratch = np.empty(shape, np.int64), np.empty(shape, np.uint8)
        while True:
            words, renumbered = np.empty(size, np.int64), np.full(len(strings.pool.offsets), NO_CODE)
            texts = np.empty(tail_rows, np.int64)
            _extend_tails.run(strings.pool, words, ends, addresses, *new, *scratch, renumbered, texts)
            if not strings.grow_if_full():
                break
        if not _fits(reader, self._longest_text() * self._layout.pooled_count):
            return None
        stops = ends.tolist()
        return [words.data[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]

    def _longest_text(self) -> int:
        return _longest.run(self._strings.pool)


def _fits(reader: SlabReader, text_bytes: int) -> bool:
    """Whether a full tail of such rows is within the limit on its bytes."""
    return (reader.fixed_row_bytes + text_bytes) * index.TAIL_ROWS <= index.TAIL_BYTES
