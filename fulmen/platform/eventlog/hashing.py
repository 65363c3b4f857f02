"""Hashes values and rows, and partitions any number of hashes.

The index of ids and the record of erased entities store these hashes, so the functions are part of the log's format.
"""

import hashlib
import math
import struct
import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MIN, DType
from fulmen.planner.arrow import ARROW_TYPES, dtype_of, is_valid, pack, parts_of_binary, words_of
from fulmen.planner.layout import WORD_BYTES
from fulmen.platform.eventlog.spans import Numbers

Hashes = NDArray[np.uint64]
#: A row of words for each of some things. The first word is a hash.
Entries = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ALL_BITS = np.uint64(2**64 - 1)
#: Bounds the arrays that a column passes through, and keeps them in the processor's cache.
_BYTES_AT_ONCE = 2**17
_FEW_VALUES, _FEW_BYTES = 16, 512
#: Entries are partitioned by the first byte of their hash, and are read a few partitions at a time.
_PARTITIONS = 256
_ENTRIES_AT_ONCE = 2048
_SPILL_BYTES = 32 * 2**20


def hash_values(column: pa.ChunkedArray, seed: str) -> Hashes:
    """64 bits for each value, unrelated to those under any other seed. A null has 0."""
    start = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little")
    if (values := _few_plain_values(column)) is not None:
        return np.array([_hash_value(value, start) for value in values], np.uint64)
    hashes = [np.empty(0, np.uint64)]
    for chunk in column.chunks:
        step = max(1, len(chunk) * _BYTES_AT_ONCE // max(1, chunk.nbytes))
        hashes += [_hash_array(chunk.slice(first, step), np.uint64(start)) for first in range(0, len(chunk), step)]
    return np.concatenate(hashes)


def hash_rows(rows: pa.Table, names: Iterable[str]) -> Hashes:
    """The order of the columns does not count, and a column that is null counts as one that is not there."""
    total = np.zeros(rows.num_rows, np.uint64)
    for name in names:
        total += hash_values(rows[name], f"column {name}")
    return total


def starts_run(values: Numbers) -> NDArray[np.bool_]:
    """Which values differ from the one before them."""
    is_first = np.ones(len(values), np.bool_)
    is_first[1:] = values[1:] != values[:-1]
    return is_first


def pair_equal(values: Numbers, numbers: Numbers, is_stored: NDArray[np.bool_]) -> tuple[Numbers, Numbers]:
    """Pairs the first stored entry of each value with its first new one, and so on, in the order of their numbers."""
    order = np.argsort(np.where(is_stored, numbers + INT_MIN, numbers))
    order = order[np.argsort(values[order], kind="stable")]
    is_first, is_stored = starts_run(values[order]), is_stored[order]
    groups, starts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
    counts = np.bincount(groups[is_stored], minlength=len(starts))[groups]
    new = np.flatnonzero(~is_stored & (np.arange(len(order)) - starts[groups] < 2 * counts))
    return order[new - counts[new]], order[new]


def _few_plain_values(column: pa.ChunkedArray) -> list[Any] | None:
    """Python's values, with ints for times, if hashing them one by one is quicker than calling NumPy."""
    if len(column) > _FEW_VALUES or (kind := column.type) not in ARROW_TYPES.values():
        return None
    if kind == ARROW_TYPES[DType.DATETIME]:
        return [moment.value for moment in column]
    return column.to_pylist() if column.get_total_buffer_size() <= _FEW_BYTES else None


def _hash_value(value: int | float | str | None, seed: int) -> int:
    """What `_hash_each` gives for it."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return 0
    if isinstance(value, str):
        data, golden = value.encode(), int(_GOLDEN)
        words = enumerate((int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8)), 1)
        value = sum(_mix_word(word ^ _mix_word(place * golden + seed)) for place, word in words) + len(data) * golden
    elif isinstance(value, float):
        value = int.from_bytes(struct.pack("<d", value + 0.0), "little")
    return _mix_word(_mix_word(value ^ seed) + seed)


def _hash_array(array: pa.Array, seed: np.uint64) -> Hashes:
    if not pa.types.is_string(array.type):
        return _hash_each(array, seed)
    # Most text columns have few values.
    encoded = array.dictionary_encode(null_encoding="encode")
    hashes: Hashes = _hash_each(encoded.dictionary, seed).take(encoded.indices.to_numpy())
    return hashes


def _hash_each(array: pa.Array, seed: np.uint64) -> Hashes:
    dtype = dtype_of(array)
    if dtype.is_pooled:
        binary = pack(dtype, array)
        words, valid = _fold_bytes(*parts_of_binary(binary), seed), is_valid(binary)
    else:
        cells, valid = words_of(array)
        # Adding zero turns -0.0 into 0.0.
        words = (cells.view(np.float64) + 0.0 if pa.types.is_floating(array.type) else cells).view(np.uint64)
    return _mix(_mix(words ^ seed) + seed) * valid


def _fold_bytes(offsets: NDArray[np.int64], data: NDArray[np.uint8], seed: np.uint64) -> Hashes:
    """The sum, over each eight bytes of a value, of their hash under a key for their place."""
    lengths = np.diff(offsets)
    counts = (lengths + 7) // 8
    ends = np.cumsum(counts)
    places = np.arange(ends[-1]) - np.repeat(ends - counts, counts)
    padded = np.concatenate([data[offsets[0] : offsets[-1]], np.zeros(8, np.uint8)])
    word_at: Hashes = np.ndarray(len(padded) - 7, np.dtype("<u8"), padded, strides=(1,))
    words = word_at[np.repeat(offsets[:-1] - offsets[0], counts) + 8 * places]
    filled = counts > 0
    words[ends[filled] - 1] &= _ALL_BITS >> (-lengths[filled] % 8 * 8).astype(np.uint64)
    keys = _mix(np.arange(1, counts.max() + 1, dtype=np.uint64) * _GOLDEN + seed)
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_mix(words ^ keys[places]))])
    folded: Hashes = sums[ends] - sums[ends - counts] + lengths.astype(np.uint64) * _GOLDEN
    return folded


def _mix(words: Hashes) -> Hashes:
    """The finaliser of SplitMix64, which is one to one."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def _mix_word(word: int) -> int:
    """`_mix` of an int's lowest 64 bits."""
    word %= 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


class HashPartitions:
    """Any number of entries, partitioned by their first word, and in a temporary file once they are many."""

    def __init__(self, width: int) -> None:
        """An entry has `width` words."""
        self._width = width
        self._runs: list[NDArray[np.int64]] = []
        self._count = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.SpooledTemporaryFile(_SPILL_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "_file" in vars(self):
            self._file.close()

    def __len__(self) -> int:
        return self._count

    def write(self, entries: Entries) -> None:
        first_bytes = (entries[:, 0] >> np.uint64(56)).astype(np.uint8)
        order = np.argsort(first_bytes, kind="stable")
        try:
            self._file.write(entries.take(order, axis=0).tobytes())
            self._file.flush()
        except OSError as error:
            raise StorageError(f"Cannot set a batch's hashes aside in {tempfile.gettempdir()}: {error}") from error
        self._runs.append(self._count + np.searchsorted(first_bytes[order], np.arange(_PARTITIONS + 1)))
        self._count += len(order)

    def partitions(self, at_once: int = _ENTRIES_AT_ONCE) -> Iterator[Entries]:
        """The entries, some at a time. Those whose first byte is equal come together, in the order of their writing."""
        size = self._width * WORD_BYTES
        steps = min(_PARTITIONS, 1 + self._count // at_once) if self._count else 0
        for first, end in pairwise(step * _PARTITIONS // max(1, steps) for step in range(steps + 1)):
            parts = []
            for run in self._runs:
                self._file.seek(int(run[first]) * size)
                parts.append(self._file.read(int(run[end] - run[first]) * size))
            yield np.frombuffer(b"".join(parts), np.uint64).reshape(-1, self._width)
