"""Decides the partition of each row and event, by the hash of its key.

Two keys with one hash merely end up in one partition, where events are grouped by the key itself. A hot key, which has
too many rows or events for one partition, is split into time ranges. Samples tell which keys are hot.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fulmen.jobs.backfill.records import AT, HEADER_WORDS, ROW, FrozenCells, Records, empty_cells, status_in
from fulmen.operators.jit import Blob, Bytes, FrozenInts, Ints, Kernel, inline
from fulmen.operators.machine import add_checked, float_from_cell, shift_right
from fulmen.operators.scalar import count_below
from fulmen.operators.types import VALID, DType
from fulmen.operators.values import canonical_float, hash_bytes, mix
from fulmen.planner.arrow import Mask, dtype_of, is_valid, parts_of_binary, words_of
from fulmen.planner.chunks import KeyParts, key_parts, read_key_number

#: A sample holds about this many rows or events of each partition.
_SAMPLED_OF_A_PARTITION = 128
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


class ShuffleKeys(NamedTuple):
    """What decides the partition of each row or event."""

    hashes: FrozenInts
    times: FrozenInts
    #: The row's number or the event's sequence, which orders those that have the same time.
    ties: FrozenInts

    def to_table(self) -> pa.Table:
        return pa.table(self._asdict())

    def take(self, places: Ints) -> "ShuffleKeys":
        return ShuffleKeys(*(values[places] for values in self))

    @staticmethod
    def of(samples: list[pa.Table]) -> "ShuffleKeys":
        none = np.empty(0, np.int64)
        return ShuffleKeys(
            *(np.concatenate([none, *(sample[name].to_numpy() for sample in samples)]) for name in ShuffleKeys._fields)
        )


def stride_for(partition_size: int) -> int:
    return max(1, partition_size // _SAMPLED_OF_A_PARTITION)


def sampled(ties: FrozenInts, stride: int) -> Ints:
    """The places of one in `stride` rows or events. The choice does not depend on how they are batched."""
    return np.flatnonzero((ties * _GOLDEN_RATIO).view(np.uint64) <= np.uint64((2**64 - 1) // stride))


def sampled_range(first: int, count: int, stride: int) -> Ints:
    """The same for `count` numbers from `first` on, without visiting each. It picks one from every `stride` of them."""
    stretches = np.arange(first // stride, (first + count) // stride + 1)
    places: Ints = stretches * stride + (stretches * _GOLDEN_RATIO >> 32) % stride - first
    return places[(places >= 0) & (places < count)]


# A key is hashed in three forms, which have to agree: as records, as Arrow's columns, and as `encode_keys` spells it.
# A null key matches nothing, so it may go anywhere. It is hashed by its row, or many would look like a hot key.


@inline
def _add_part(state: int, cell: int, is_float: bool) -> int:
    """The cell of a text is its `hash_bytes`."""
    word = canonical_float(float_from_cell(cell)) if is_float else cell
    return mix(add_checked(state ^ word, _GOLDEN_RATIO)[0])


class _NewKeys(NamedTuple):
    hashes: Ints
    times: Ints
    rows: Ints


@Kernel
def _hash_records(
    words: FrozenCells, values: int, parts: KeyParts, offsets: FrozenInts, data: Blob, known: Ints, keys: _NewKeys
) -> None:
    """`known` has the hash of each of the records' strings, or 0 until it is needed."""
    for row in range(len(words)):
        record, state = words[row], 0
        for part in parts:
            cell = record[np.uint64(HEADER_WORDS + part["slot"])]
            if status_in(record, values, np.int64(part["slot"])) != VALID:
                state = mix(~record[ROW])
                break
            if part["is_text"]:
                if not known[np.uint64(cell)]:
                    known[cell] = hash_bytes(data[offsets[cell] : offsets[cell + 1]])
                cell = known[np.uint64(cell)]
            state = _add_part(state, cell, part["is_float"])
        keys.hashes[row], keys.times[row], keys.rows[row] = state, record[AT], record[ROW]


def keys_of_records(sections: Sequence[Records], key: Sequence[tuple[str, DType]]) -> ShuffleKeys:
    """Of some stored sections in turn. `key` has the ID and the type of each of its values."""
    layout, start = sections[0].layout, 0
    keys = empty_cells(len(ShuffleKeys._fields), sum(len(records.words) for records in sections))
    parts = key_parts([layout.places[id] for id, _ in key], [dtype for _, dtype in key])
    for records in sections:
        (strings,) = records.strings or [pa.array([], pa.large_binary())]
        known, own = np.zeros(len(strings), np.int64), _NewKeys(*keys[:, start : (start := start + len(records.words))])
        _hash_records.run(records.words, len(layout.ids), parts, *parts_of_binary(strings), known, own)
    return ShuffleKeys(*keys)


@Kernel
def _hash_texts(offsets: FrozenInts, data: Blob, hashes: Ints) -> None:
    for row in range(len(hashes)):
        hashes[row] = hash_bytes(data[offsets[row] : offsets[row + 1]])


def _cells_of(array: pa.Array) -> tuple[Ints, Mask]:
    """Also returns which are valid. Text is hashed where it lies, and a dictionary's values only once."""
    if pa.types.is_dictionary(array.type):
        return words_of(pa.array(_cells_of(array.dictionary)[0]).take(array.indices))
    if dtype_of(array) is not DType.STR:
        return words_of(array)
    hashes = np.empty(len(array), np.int64)
    _hash_texts.run(*parts_of_binary(array.cast(pa.large_binary())), hashes)
    return hashes, is_valid(array)


@Kernel
def _add_column(cells: FrozenInts, is_float: bool, hashes: Ints) -> None:
    for row in range(len(cells)):
        hashes[row] = _add_part(hashes[row], cells[row], is_float)


def hash_columns(columns: list[pa.ChunkedArray], ties: FrozenInts) -> Ints:
    hashes = np.zeros(len(ties), np.int64)
    for column in columns:
        start = 0
        for chunk in column.chunks:
            (cells, valid), rows = _cells_of(chunk), slice(start, start := start + len(chunk))
            cells = cells if valid.all() else np.where(valid, cells, ties[rows] * _GOLDEN_RATIO)
            _add_column.run(cells, pa.types.is_floating(chunk.type), hashes[rows])
    return hashes


@Kernel
def _hash_encoded_keys(offsets: FrozenInts, data: Blob, is_text: Bytes, hashes: Ints) -> None:
    for row in range(len(hashes)):
        state, place = 0, offsets[row]
        for part in range(len(is_text)):
            cell, place = read_key_number(data, place, is_text[part] != 0)
            if is_text[part]:
                cell, place = hash_bytes(data[place : place + cell]), place + cell
            state = _add_part(state, cell, False)
        hashes[row] = state


def hash_encoded_keys(keys: pa.Array, types: Sequence[DType]) -> Ints:
    """What `hash_columns` gives for the columns that `encode_keys` made these keys from."""
    hashes, is_text = np.empty(len(keys), np.int64), np.array([dtype is DType.STR for dtype in types], np.uint8)
    _hash_encoded_keys.run(*parts_of_binary(keys), is_text, hashes)
    return hashes


@Kernel
def _assign(
    keys: ShuffleKeys, cold: int, hot: Ints, firsts: Ints, cut_times: Ints, cut_ties: Ints, numbers: Ints
) -> None:
    hashes, times, ties = keys
    for row in range(len(numbers)):
        key = count_below(hot, hashes[row]) if len(hot) else 0
        if key == len(hot) or hot[key] != hashes[row]:
            numbers[row] = shift_right(hashes[row], 32) * cold >> 32
            continue
        low, high = firsts[key], firsts[key + 1] - 1
        while low < high:
            middle = (low + high + 1) >> 1
            if times[row] > cut_times[middle] or (times[row] == cut_times[middle] and ties[row] >= cut_ties[middle]):
                low = middle
            else:
                high = middle - 1
        numbers[row] = cold + low


@dataclass(frozen=True)
class Partitioner:
    """The cold partitions come first, and then the time ranges of each hot key, in order."""

    cold: int
    #: The hashes of the hot keys, sorted. Hot key `k` has the time ranges from `firsts[k]` up to `firsts[k + 1]`.
    hot: tuple[int, ...] = ()
    firsts: tuple[int, ...] = (0,)
    #: Where each time range begins. The start of a key's first range is ignored.
    cut_times: tuple[int, ...] = ()
    cut_ties: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return self.cold + self.firsts[-1]

    def time_ranges_of(self, key: int) -> range:
        return range(self.cold + self.firsts[key], self.cold + self.firsts[key + 1])

    def assign(self, keys: ShuffleKeys) -> Ints:
        numbers = np.empty(len(keys.hashes), np.int64)
        hot, firsts = np.array(self.hot, np.int64), np.array(self.firsts, np.int64)
        times, ties = np.array(self.cut_times, np.int64), np.array(self.cut_ties, np.int64)
        _assign.run(keys, self.cold, hot, firsts, times, ties, numbers)
        return numbers


def choose_partitioners(samples: Sequence[tuple[ShuffleKeys, int]]) -> list[Partitioner]:
    """A partitioner for each side of a shuffle, such as its rows and its events. They agree on each key's partition.

    Each sample comes with how many its side may have in one partition, and was taken with `stride_for` that size.
    """
    sides = [(sample, size / stride_for(size)) for sample, size in samples]
    hot = np.empty(0, np.int64)
    for sample, limit in sides:
        hashes, counts = np.unique(sample.hashes, return_counts=True)
        hot = np.union1d(hot, hashes[counts > limit])
    cold = max(1, *(math.ceil(np.count_nonzero(~np.isin(sample.hashes, hot)) / limit) for sample, limit in sides))
    return [_partitioner(sample, limit, cold, hot) for sample, limit in sides]


def _partitioner(sample: ShuffleKeys, limit: float, cold: int, hot: Ints) -> Partitioner:
    sample = sample.take(np.flatnonzero(np.isin(sample.hashes, hot)))
    order = np.lexsort((sample.ties, sample.times, sample.hashes))
    starts, stops = sample.hashes[order].searchsorted(hot), sample.hashes[order].searchsorted(hot, "right")
    firsts, times, ties = [0], list[int](), list[int]()
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        count = max(1, math.ceil((stop - start) / limit))
        cuts = order[start + np.arange(1, count) * (stop - start) // count]
        times += [0, *sample.times[cuts].tolist()]
        ties += [0, *sample.ties[cuts].tolist()]
        firsts.append(len(times))
    return Partitioner(cold, tuple(hot.tolist()), tuple(firsts), tuple(times), tuple(ties))
