"""The form in which values pass between a backfill's graphs: one record for each row.

Moving a row is then one copy, however many values it has. A record is 64-bit words: the row's number, its time, a
cell for each value, and then their status bytes.

Text, lists, maps and vectors travel beside the records as byte strings, and their cell is the string's number. Rows
share a string that they repeat, so a key is copied and pooled once for many rows. Each section of a stored table has
strings of its own, listed with its first row.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.aggregator import Aggregate
from fulmen.operators.jit import Blob, Bytes, Cells, Ints, Kernel, Slots, Statuses, inline
from fulmen.operators.machine import address_of, prefetch, words_at
from fulmen.operators.node import Node
from fulmen.operators.scalar import count_below
from fulmen.operators.types import CAUSES, LAST_STATUS, NULL, VALID, DType, Kind
from fulmen.operators.values import FULL, Pool, copy_bytes, intern
from fulmen.planner.arrow import bits, bounds_of, parts_of_binary, pool_to_arrow
from fulmen.planner.buffer import Buffer, Frame, Strings
from fulmen.planner.program import Field

#: Work that an earlier run has left is reused only if it has the same.
RECORD_FORMAT = 2
ROW, AT = range(2)
HEADER_WORDS = 2
WORD_BYTES = 8

# Guesses, for sizing the work before any value is known.
_TEXT_BYTES = 64
_ENTRY_BYTES = 16
_ENTRIES = 64

#: Records are transposed this many rows at a time, so that both they and the slots are used a cache line at a time.
_TRANSPOSED_ROWS = 64
_CODE_BITS = 32
#: Records that are visited out of order are prefetched so many rows ahead.
_ROWS_AHEAD = 16

FrozenCells = Annotated[NDArray[np.int64], np.int64, 2, False]


@dataclass(frozen=True)
class RecordLayout:
    """Which values a record holds."""

    ids: tuple[str, ...]
    #: The places, among `ids`, of those that are byte strings.
    pooled: tuple[int, ...]
    #: About what one row takes.
    nbytes: int

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> Self:
        pooled = tuple(place for place, node in enumerate(nodes) if node.type.is_pooled)
        nbytes = _words_for(len(nodes)) * WORD_BYTES + sum(_packed_bytes(nodes[place]) for place in pooled)
        return cls(tuple(node.id for node in nodes), pooled, nbytes)

    @property
    def words(self) -> int:
        return _words_for(len(self.ids))

    @cached_property
    def places(self) -> dict[str, int]:
        return {id: place for place, id in enumerate(self.ids)}


@inline
def _words_for(values: int) -> int:
    return HEADER_WORDS + values + -(-values // WORD_BYTES)


def _packed_bytes(node: Node) -> int:
    counted = isinstance(node.op, Aggregate) and node.type.kind is Kind.LIST
    return _bytes_of(node.type, min(next(iter(node.params.values()), _ENTRIES), 1 << 16) if counted else _ENTRIES)


def _bytes_of(dtype: DType, entries: int) -> int:
    if dtype.kind is Kind.VECTOR:
        return dtype.width * WORD_BYTES
    if dtype.kind is Kind.PLAIN:
        return _TEXT_BYTES if dtype.is_pooled else 0
    return (dtype.length or entries) * (_ENTRY_BYTES + _bytes_of(dtype.element, _ENTRIES))


class CauseNumbering:
    """Each run of a program numbers its own causes of failure. This gives those of several runs one numbering."""

    def __init__(self, known: Sequence[str] = CAUSES) -> None:
        self.known = tuple(known)

    def adopt(self, causes: Sequence[str]) -> Bytes | None:
        """The new status for each old one, or None if all stay as they are."""
        if tuple(causes) == self.known[: len(causes)]:
            return None
        statuses = np.arange(LAST_STATUS + 1, dtype=np.uint8)
        for status, cause in enumerate(causes[len(CAUSES) :], len(CAUSES)):
            if cause not in self.known and len(self.known) < LAST_STATUS:
                self.known = (*self.known, cause)
            elif cause not in self.known:
                self.known, cause = (*self.known[:LAST_STATUS], "one of many causes"), "one of many causes"
            statuses[status] = self.known.index(cause)
        return statuses


def statuses_in(words: Cells, layout: RecordLayout) -> Bytes:
    """Indexed [row, value]. It shares the records' memory."""
    start = (HEADER_WORDS + len(layout.ids)) * WORD_BYTES
    return words.view(np.uint8)[:, start : start + len(layout.ids)]


def empty_cells(rows: int, columns: int) -> Cells:
    """From Arrow's pool, which reuses the pages that NumPy would give back to the system and fault in again."""
    return np.frombuffer(pa.allocate_buffer(rows * columns * WORD_BYTES), np.int64).reshape(rows, columns)


class Headers(NamedTuple):
    rows: Ints
    times: Ints


@inline
def status_in(record: Ints, values: int, place: Any) -> int:
    return int(record[np.uint64(HEADER_WORDS + values + (place >> 3))] >> ((place & 7) << 3) & LAST_STATUS)


@inline
def _prefetch_record(address: int, words: int) -> None:
    """Its first and last word. The processor itself foresees the rest of a long record."""
    prefetch(address)
    prefetch(address + (words - 1) * WORD_BYTES)


@inline
def _bytes_at(address: int, length: int) -> Blob:
    return words_at(address, length // WORD_BYTES + 1).view(np.uint8)[:length]


@Kernel
def _copy_strings(addresses: Ints, offsets: Ints, target: Bytes) -> None:
    for number in range(len(addresses)):
        copy_bytes(_bytes_at(addresses[number], offsets[number + 1] - offsets[number]), target[offsets[number] :])


class ByteStrings(NamedTuple):
    """The strings of several arrays, numbered as one, where they lie."""

    addresses: Ints
    lengths: Ints
    owners: Sequence[pa.Array]

    @staticmethod
    def of(arrays: Sequence[pa.Array]) -> "ByteStrings":
        parts, none = list(map(parts_of_binary, arrays)), np.empty(0, np.int64)
        addresses = np.concatenate([none, *(offsets[:-1] + data.ctypes.data for offsets, data in parts)])
        return ByteStrings(
            addresses, np.concatenate([none, *(offsets[1:] - offsets[:-1] for offsets, _ in parts)]), arrays
        )

    def take(self, numbers: Ints, valid: np.ndarray | None = None) -> pa.Array:
        """A copy as large binary. With `valid`, the numbers are those of the places where it is true."""
        offsets = bounds_of(self.lengths.take(numbers))
        data = pa.allocate_buffer(int(offsets[-1]))
        _copy_strings.run(self.addresses.take(numbers), offsets, np.frombuffer(data, np.uint8))
        if valid is not None:
            offsets = offsets.take(bounds_of(valid))
        buffers = [None if valid is None else bits(valid), pa.py_buffer(offsets), data]
        return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


@Kernel
def _renumber(
    words: Cells, rows: Ints, bounds: Ints, values: int, pooled: Slots, first: int, seen: Ints, used: Ints
) -> None:
    """Also turns `bounds` into those of each section's strings in `used`."""
    count = 0
    for section in range(len(bounds) - 1):
        own, start, bounds[section] = rows[bounds[section] : bounds[section + 1]], count, count
        for row in own:
            record = words[np.uint64(row)]
            for place in pooled:
                if status_in(record, values, np.int64(place)) == VALID:
                    old = np.uint64(record[np.uint64(HEADER_WORDS + place)])
                    if seen[old] < start:
                        seen[old], used[count] = count, old
                        count += 1
                    record[np.uint64(HEADER_WORDS + place)] = first + seen[old] - start
    bounds[-1] = count


def _number_strings(
    layout: RecordLayout, words: Cells, rows: Ints, sizes: Sequence[int], strings: int, first: int = 0
) -> tuple[Ints, Ints]:
    """Numbers the strings of each section of some rows anew, from `first` on. There were so many to choose from.

    Returns their old numbers, and the bounds of the sections among those.
    """
    bounds, pooled = bounds_of(sizes), np.array(layout.pooled, np.uint32)
    used = np.empty(len(rows) * len(pooled), np.int64)
    _renumber.run(words, rows, bounds, len(layout.ids), pooled, first, np.full(strings, -1), used)
    return used[: bounds[-1]], bounds


@Kernel
def _project(source: FrozenCells, values: int, places: Slots, rows: Ints, words: Cells) -> None:
    for position in range(len(rows)):
        given, record, statuses = source[np.uint64(rows[position])], words[position], 0
        record[ROW], record[AT] = given[ROW], given[AT]
        for number in range(len(places)):
            status = status_in(given, values, np.int64(places[number]))
            statuses = (statuses if number & 7 else 0) | status << ((number & 7) << 3)
            record[np.uint64(HEADER_WORDS + number)] = given[np.uint64(HEADER_WORDS + places[number])]
            record[np.uint64(HEADER_WORDS + len(places) + (number >> 3))] = statuses


_read_causes = lru_cache(lambda text: tuple(json.loads(text)))


@dataclass(frozen=True)
class Records:
    layout: RecordLayout
    #: Indexed [row, word].
    words: Cells
    #: Large binary, numbered through.
    strings: Sequence[pa.Array]
    causes: tuple[str, ...]
    #: False if it is known that no value has failed.
    may_have_failed: bool = True

    def select(self, layout: RecordLayout, rows: Ints) -> "Records":
        """A copy of some rows, with only the values of `layout`."""
        places = np.array([self.layout.places[id] for id in layout.ids], np.uint32)
        words = empty_cells(len(rows), layout.words)
        _project.run(self.words, len(self.layout.ids), places, rows, words)
        return replace(self, layout=layout, words=words)

    def to_table(self, sizes: Sequence[int] | None = None) -> pa.Table:
        """For a store, in sections of these sizes. It takes the words over, and changes the cells of their strings."""
        layout, count = self.layout, len(self.words)
        kind, sizes = pa.binary(layout.words * WORD_BYTES), sizes or [count]
        columns = {"words": pa.Array.from_buffers(kind, count, [None, pa.py_buffer(self.words)])}
        if layout.pooled:
            strings = ByteStrings.of(self.strings)
            known = len(strings.lengths)
            if (strings.lengths.sum() + known * WORD_BYTES) * len(sizes) < count:
                # These are so few that every section may have them all.
                filled = np.minimum(sizes, 1)
                used, bounds = np.tile(np.arange(known), filled.sum()), bounds_of(filled * known)
            else:
                used, bounds = _number_strings(layout, self.words, np.arange(count), sizes, known)
            columns["strings"] = pa.LargeListArray.from_arrays(bounds.repeat([1, *sizes]), strings.take(used))
        return pa.table(columns, metadata={"causes": json.dumps(self.causes)})

    @classmethod
    def from_table(cls, layout: RecordLayout, table: pa.Table) -> Self:
        """Of one section. It shares the table's memory, which is not to be written to."""
        records = table.column(0).chunk(0)
        start = records.offset * layout.words * WORD_BYTES
        words = np.frombuffer(records.buffers()[1], np.int64, len(records) * layout.words, start)
        strings = [table.column(1).chunk(0)[0].values] if layout.pooled else []
        return cls(layout, words.reshape(-1, layout.words), strings, _read_causes(table.schema.metadata[b"causes"]))


@Kernel
def _to_records(cells: Cells, status: Statuses, slots: Slots, headers: Headers, positions: Ints, words: Cells) -> bool:
    """Returns whether a value has failed."""
    worst = VALID
    for row in range(len(positions)):
        if row + _ROWS_AHEAD < len(positions):
            _prefetch_record(address_of(words[np.uint64(positions[row + _ROWS_AHEAD])]), words.shape[1])
        record, statuses = words[np.uint64(positions[row])], 0
        record[ROW], record[AT] = headers.rows[row], headers.times[row]
        for number in range(len(slots)):
            own = int(np.int64(status[slots[number], row]))
            statuses, worst = (statuses if number & 7 else 0) | own << ((number & 7) << 3), max(worst, own)
            record[np.uint64(HEADER_WORDS + number)] = cells[slots[number], row]
            record[np.uint64(HEADER_WORDS + len(slots) + (number >> 3))] = statuses
    return worst > NULL


class RecordWriter:
    """Makes records of frames, a batch at a time."""

    def __init__(self, layout: RecordLayout, count: int) -> None:
        self._layout, self._words = layout, empty_cells(count, layout.words)
        self._strings, self._string_count = list[pa.Array](), 0
        self._has_failed = False

    def write(self, positions: Ints, headers: Headers, frame: Frame, slots: Slots, pool: Strings) -> None:
        """Row `i` of the frame goes to the record at `positions[i]`."""
        self._has_failed |= _to_records.run(frame.cells, frame.status, slots, headers, positions, self._words)
        if self._layout.pooled:
            used, _ = _number_strings(
                self._layout, self._words, positions, [len(positions)], len(pool), self._string_count
            )
            self._strings.append(pool_to_arrow(pool, pa.large_binary()).take(used))
            self._string_count += len(used)

    def records(self, causes: tuple[str, ...] = CAUSES) -> Records:
        return Records(self._layout, self._words, self._strings, causes, self._has_failed)


@Kernel
def _read_headers(pointers: Ints, headers: Headers) -> None:
    for row in range(len(pointers)):
        record = words_at(pointers[row], HEADER_WORDS)
        headers.rows[row], headers.times[row] = record[ROW], record[AT]


@Kernel
def _point_by_row(words: FrozenCells, first_row: int, first_string: int, pointers: Ints, first_strings: Ints) -> None:
    for record in words:
        place = np.uint64(record[ROW] - first_row)
        pointers[place] = address_of(record)
        if len(first_strings):
            first_strings[place] = first_string


@Kernel
def _point_in_order(order: Ints, sections: Cells, step: int, pointers: Ints, first_strings: Ints) -> None:
    """`sections` has where each one ends among the rows, the address of that end, and where its strings begin."""
    for row in range(len(order)):
        section = np.uint64(count_below(sections[0], order[row] + 1))
        pointers[row] = sections[1, section] - (sections[0, section] - order[row]) * step
        if len(first_strings):
            first_strings[row] = sections[2, section]


@Kernel
def _to_slots(pointers: Ints, values: int, places: Slots, slots: Slots, cells: Cells, status: Statuses) -> None:
    for first in range(0, len(pointers), _TRANSPOSED_ROWS):
        records = pointers[first : first + _TRANSPOSED_ROWS]
        for address in pointers[first + _TRANSPOSED_ROWS : first + 2 * _TRANSPOSED_ROWS]:
            _prefetch_record(address, _words_for(values))
        for number in range(len(places)):
            place, slot_cells, slot_status = places[number], cells[slots[number]][first:], status[slots[number]][first:]
            for row in range(len(records)):
                record = words_at(records[row], HEADER_WORDS + 2 * values)
                slot_cells[row] = record[np.uint64(HEADER_WORDS + place)]
                slot_status[row] = status_in(record, values, np.int64(place))


def _share_causes(sections: Sequence[Records]) -> tuple[list[Cells], tuple[str, ...]]:
    """The words of each, and the one list of causes that their statuses now refer to."""
    causes, owners = CauseNumbering(), []
    for records in sections:
        words = records.words
        if (renumbered := causes.adopt(records.causes)) is not None:
            words = words.copy()
            statuses = statuses_in(words, records.layout)
            statuses[:] = renumbered[statuses]
        owners.append(words)
    return owners, causes.known


@dataclass(frozen=True)
class RecordView:
    """Records of one layout in some order, where they lie."""

    layout: RecordLayout
    #: For each row, a pointer to its record, and where the strings of its section begin among `strings`.
    pointers: Ints
    first_strings: Ints
    strings: ByteStrings
    causes: tuple[str, ...]
    #: Keeps the records alive.
    owners: Sequence[Cells]

    @classmethod
    def of(cls, sections: Sequence[Records], order: Ints | None = None) -> Self:
        """Without an order, it goes by the rows' numbers. Those have to be consecutive, and rise in each section."""
        layout, (owners, causes) = sections[0].layout, _share_causes(sections)
        ends = list(accumulate(map(len, owners)))
        firsts = list(accumulate((sum(map(len, records.strings)) for records in sections[:-1]), initial=0))
        (pointers,), (first_strings,) = empty_cells(1, ends[-1]), empty_cells(1, ends[-1] if layout.pooled else 0)
        if order is None:
            first_row = min(int(words[0, ROW]) for words in owners)
            for words, first_string in zip(owners, firsts, strict=True):
                _point_by_row.run(words, first_row, first_string, pointers, first_strings)
        else:
            described = np.array([ends, [address_of(words) + words.nbytes for words in owners], firsts], np.int64)
            _point_in_order.run(order, described, layout.words * WORD_BYTES, pointers, first_strings)
        strings = ByteStrings.of([array for records in sections for array in records.strings])
        return cls(layout, pointers, first_strings, strings, causes, owners)

    def __len__(self) -> int:
        return len(self.pointers)

    def headers(self) -> Headers:
        headers = Headers(*np.empty((len(Headers._fields), len(self)), np.int64))
        _read_headers.run(self.pointers, headers)
        return headers

    def columns(self, ids: Sequence[str]) -> tuple[Cells, Statuses]:
        """Both are indexed [value, row]."""
        places = np.array([self.layout.places[id] for id in ids], np.uint32)
        cells, status = empty_cells(len(ids), len(self)), np.empty((len(ids), len(self)), np.uint8)
        _to_slots.run(self.pointers, len(self.layout.ids), places, np.arange(len(ids), dtype=np.uint32), cells, status)
        return cells, status

    def strings_of(self, cells: Ints, status: Bytes) -> pa.Array:
        """One of the `columns` as large binary."""
        valid = status == VALID
        return self.strings.take((cells + self.first_strings)[valid], valid)


@Kernel
def _pool_strings(
    pool: Pool,
    numbers: Cells,
    first_strings: Ints,
    addresses: Ints,
    lengths: Ints,
    known: Ints,
    batch: int,
    slots: Slots,
    cells: Cells,
    status: Statuses,
) -> None:
    """`known` has the code of each string, and above it the last batch that has pooled the string."""
    for field in range(len(slots)):
        own_numbers, own_cells, own_status = numbers[field], cells[slots[field]], status[slots[field]]
        for row in range(len(first_strings)):
            if own_status[row] == VALID:
                number = np.uint64(first_strings[row] + own_numbers[row])
                if known[number] >> _CODE_BITS != batch:
                    code = intern(pool, _bytes_at(addresses[number], lengths[number]))
                    if pool.counters[FULL]:
                        return
                    known[number] = batch << _CODE_BITS | code
                own_cells[row] = known[number] & (1 << _CODE_BITS) - 1


class FieldLoader:
    """Loads those of a program's fields that some records hold, a batch at a time."""

    def __init__(self, rows: RecordView, fields: Iterable[Field]) -> None:
        held = [field for field in fields if field.name in rows.layout.places]
        self._rows, self._known, self._batches = rows, np.zeros(len(rows.strings.lengths), np.int64), 0
        self._places = np.array([rows.layout.places[field.name] for field in held], np.uint32)
        self._slots = np.array([field.slot for field in held], np.uint32)
        self._pooled = np.array([field.slot for field in held if field.type.is_pooled], np.uint32)

    def load(self, batch: slice, buffer: Buffer) -> None:
        rows, frame, slots, causes = self._rows, buffer.requests, self._slots, CauseNumbering(buffer.causes)
        if not len(slots):
            return
        _to_slots.run(rows.pointers[batch], len(rows.layout.ids), self._places, slots, frame.cells, frame.status)
        if (renumbered := causes.adopt(rows.causes)) is not None:
            frame.status[slots], buffer.causes = renumbered[frame.status[slots]], causes.known
        if len(self._pooled):
            self._batches += 1
            # The numbers are copied, since the kernel starts over when the pool has had to grow.
            strings = (
                frame.cells[self._pooled],
                rows.first_strings[batch],
                *rows.strings[:2],
                self._known,
                self._batches,
            )
            buffer.strings.fill(_pool_strings.run, *strings, self._pooled, frame.cells, frame.status)
