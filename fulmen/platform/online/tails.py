"""Adds a small batch to the tails of its keys, without the way through Arrow that `index.add_rows` takes.

Most rows of a live stream are the newest of their key, and fit in its tail. One kernel reads each such tail, puts the
rows in their places and writes it again. The rows of all other keys are left to `add_rows`.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate, chain

import numpy as np
import pyarrow as pa

from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Cells, Ints, Kernel, Statuses
from fulmen.operators.types import VALID, DType
from fulmen.operators.values import FULL, NO_CODE, Pool
from fulmen.planner import layout
from fulmen.planner.arrow import load_frame
from fulmen.planner.buffer import Strings
from fulmen.planner.chunks import KeyParts, chunk_at, key_parts, number_keys, read_column, times_of, write_chunk
from fulmen.planner.layout import SEQUENCE, SUPERSEDED, TIME, TOMBSTONE, WORD_BYTES, StoredColumns, locate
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
    check_head,
    stored_key,
)
from fulmen.platform.online.store import Changes

_SEQUENCE_SLOT = TIME_SLOT + 1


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
    is_last_optional: bool,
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
        is_unused = is_last_optional
        for row in range(count):
            is_unused &= status[len(status) - 1, row] != VALID
        entry, chunk = words[end:], words[end + HEAD_ENTRY_WORDS :]
        used = columns[: len(columns) - int(is_unused)]
        end += HEAD_ENTRY_WORDS + write_chunk(chunk, cells, status, 0, count, used, pool, renumbered, scratch)
        entry[FIRST_TIME], entry[LAST_TIME] = cells[TIME_SLOT, 0], cells[TIME_SLOT, count - 1]
        entry[ROWS], entry[ID], entry[LAST_SEQUENCE] = count, TAIL_ID, chunk[layout.LAST_SEQUENCE]
        ends[key] = end


class FrameLayout:
    """The slots of a batch: the time, the sequence number, the columns, and one for the code of each row's key."""

    def __init__(self, columns: tuple[tuple[str, DType], ...]) -> None:
        # A chunk leaves these out if they are null throughout. No source has both.
        self.types = dict(sorted(columns, key=lambda column: column[0] in (SUPERSEDED, TOMBSTONE)))
        self.is_last_optional = SUPERSEDED in self.types or TOMBSTONE in self.types
        self.stored = layout.stored_columns([(SEQUENCE, DType.INT), *self.types.items()], _SEQUENCE_SLOT)
        self.slots = {name: slot for slot, name in enumerate(self.types, _SEQUENCE_SLOT + 1)}
        self.pooled_count = sum(dtype.is_pooled for dtype in self.types.values())
        self.key_parts = lru_cache(self._key_parts)

    def _key_parts(self, key: tuple[str, ...]) -> KeyParts:
        return key_parts([self.slots[name] for name in key], [self.types[name] for name in key])


_layout_of = lru_cache(maxsize=1024)(FrameLayout)


class SmallBatch:
    """Stored rows in sequence order. They are loaded once for all indexes that have these columns."""

    def __init__(self, rows: pa.Table, columns: Mapping[str, DType]) -> None:
        self._rows, self._layout, self._strings = rows, _layout_of(tuple(columns.items())), Strings()
        loaded = [rows[name] for name in (TIME, SEQUENCE, *self._layout.types, TIME)]
        self._frame = load_frame(loaded, len(rows), self._strings)
        self._times, self._sequences = self._frame.cells[: _SEQUENCE_SLOT + 1].tolist()
        self._text_bytes = self._longest_text() * self._layout.pooled_count

    def add_to_tails(self, reader: SlabReader, *, is_table: bool = False) -> pa.Table | None:
        """Returns the rows that are left for `add_rows`, if there are any."""
        if is_table and self._text_bytes > index.WIDE_ROW_BYTES:
            return self._rows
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
                return self._rows
            counts = (WORD.pack(len(entries) // ENTRY_BYTES + 1) for entries in closed)
            new_heads = map(b"".join, zip(counts, closed, extended, strict=True))
            reader.records.write(Changes(list(zip(chosen_keys, new_heads, strict=True)), [], []))
        return self._rows.take(sorted(chain.from_iterable(left))) if left else None

    def _by_key(self, key: tuple[str, ...]) -> tuple[list[bytes], list[list[int]]]:
        """The distinct keys, and the places of the rows of each. A row with a null key is among none."""
        cells, status, pool = self._frame.cells, self._frame.status, Strings()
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
        check_head(head)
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
        # At worst a cell, a null flag and a dictionary offset for each value, and some slack for each column.
        max_words = (
            (3 * len(stored) + 1) * (old_rows + len(order))
            + (sum(len(tail) for tail in tails if tail is not None) + self._text_bytes * len(order)) // WORD_BYTES
            + len(tails) * (HEAD_ENTRY_WORDS + layout.HEADER_WORDS + len(stored) * (layout.ENTRY_WORDS + 4))
        )
        if (reader.fixed_row_bytes + self._text_bytes) * tail_rows > index.TAIL_BYTES:
            return None
        shape, ends = (len(stored) + 1, tail_rows), np.empty(len(tails), np.int64)
        new = self._frame.cells, self._frame.status, order, bounds, stored, self._layout.is_last_optional
        scratch = np.empty(shape, np.int64), np.empty(shape, np.uint8)
        while True:
            words, renumbered = np.zeros(max_words, np.int64), np.full(len(strings.pool.offsets), NO_CODE)
            texts = np.empty(tail_rows, np.int64)
            _extend_tails.run(strings.pool, words, ends, addresses, *new, *scratch, renumbered, texts)
            if not strings.grow_if_full():
                break
        if (reader.fixed_row_bytes + self._longest_text() * self._layout.pooled_count) * tail_rows > index.TAIL_BYTES:
            return None
        stops = ends.tolist()
        return [words.data[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]

    def _longest_text(self) -> int:
        offsets = self._strings.pool.offsets[: len(self._strings) + 1]
        return int((offsets[1:] - offsets[:-1]).max(initial=0))
