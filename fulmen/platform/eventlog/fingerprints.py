"""Hashes of values and of whole rows, a column at a time. The id index stores them, so they are part of its format."""

import hashlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.planner.arrow import dtype_of
from fulmen.planner.packing import is_valid, pack, parts_of_binary, words_of

Hashes = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ALL_BITS = np.uint64(2**64 - 1)
#: Bounds the arrays that a column passes through, and keeps them in the processor's cache.
_BYTES_AT_ONCE = 2**17


def hash_values(column: pa.ChunkedArray, seed: str) -> Hashes:
    """64 bits for each value, unrelated to those under any other seed. A null has 0."""
    start = np.uint64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little"))
    hashes = [np.empty(0, np.uint64)]
    for chunk in column.chunks:
        step = max(1, len(chunk) * _BYTES_AT_ONCE // max(1, chunk.nbytes))
        hashes += [_hash_array(chunk.slice(first, step), start) for first in range(0, len(chunk), step)]
    return np.concatenate(hashes)


def hash_rows(rows: pa.Table, names: Iterable[str]) -> Hashes:
    """The order of the columns does not count, and a column that is null counts as one that is not there."""
    total = np.zeros(rows.num_rows, np.uint64)
    for name in names:
        total += hash_values(rows[name], f"column {name}")
    return total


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
