"""Puts log rows in the order that chunks need, and cuts them up. The online store and backfill share this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.planner.chunks import TIME
from fulmen.planner.keys import encode_keys

CHUNK_ROWS = 1024

_RANK_BITS = 32
_FEW_ROWS = 4096


@dataclass(frozen=True)
class Groups:
    """The rows of key `k` are `order[bounds[k]:bounds[k + 1]]`, by (time, sequence). A null key is in no group."""

    keys: pa.LargeBinaryArray
    order: NDArray[np.int64]
    bounds: NDArray[np.int64]


def time_order(rows: pa.Table) -> NDArray[np.int64]:
    """The positions of rows by time. Rows of one time keep their order."""
    times = rows[TIME].to_numpy()
    if len(times) < _FEW_ROWS or (times[1:] >= times[:-1]).all():
        return np.argsort(times, kind="stable")
    # As in `regroup`, but only the leading bits of a time fit beside its rank. Rows that share those are put right.
    rank_bits = len(times).bit_length()
    packed = times - times.min()
    dropped = max(0, int(packed.max()).bit_length() + rank_bits - 63)
    packed >>= dropped
    packed <<= rank_bits
    packed |= np.arange(len(times))
    packed.sort()
    is_tied = np.zeros(len(times) + 1, np.bool_)
    if dropped:
        is_tied[1:-1] = (packed[1:] ^ packed[:-1]) < 1 << rank_bits
    tied = np.flatnonzero(is_tied[1:] | is_tied[:-1])
    packed &= (1 << rank_bits) - 1
    packed[tied] = packed[tied][np.argsort(times[packed[tied]], kind="stable")]
    order: NDArray[np.int64] = packed
    return order


def group_by_key(rows: pa.Table, key: Sequence[str], by_time: NDArray[np.int64]) -> Groups:
    """`by_time` is `time_order(rows)`, which all keys of a source share."""
    if not key:
        # `all()`: every row has the empty key.
        keys = pa.array([b""][: len(rows)], pa.large_binary())
        return Groups(keys, by_time, bounds_of([len(rows)] * len(keys)))
    values, distinct = _distinct([rows[name] for name in key])
    # Values that differ may still be one key, as 0.0 and -0.0 are, or none.
    encoded = encode_keys(distinct).dictionary_encode()
    key_order = pc.sort_indices(encoded.dictionary).to_numpy()
    # Keys are numbered from 1 in sorted order, which a B-tree takes fastest. Null keys are 0, and so come first.
    numbers = np.empty(len(key_order), np.int32)
    numbers[key_order] = np.arange(1, len(key_order) + 1)
    codes = pa.array(numbers).take(encoded.indices).fill_null(0).to_numpy().take(values)
    del values
    sizes = np.bincount(codes, minlength=len(numbers) + 1)
    return Groups(encoded.dictionary.take(key_order), regroup(codes, by_time)[sizes[0] :], bounds_of(sizes[1:]))


def _distinct(columns: list[pa.ChunkedArray]) -> tuple[NDArray[np.int32], list[pa.Array]]:
    """Each row's number among the distinct rows of some columns, and those rows. Only they are then spelled as keys."""
    # Large strings, since the pieces of a column may add up to more than a plain string array holds.
    whole = (one.cast(pa.large_string()) if one.num_chunks > 1 and one.type == pa.string() else one for one in columns)
    first, *others = (
        (one.chunk(0) if one.num_chunks == 1 else one.combine_chunks()).dictionary_encode(null_encoding="encode")
        for one in whole
    )
    numbers, distinct = first.indices.to_numpy(), [first.dictionary]
    for other in others:
        width = max(1, len(other.dictionary))
        pairs = pa.array(numbers.astype(np.int64) * width + other.indices.to_numpy()).dictionary_encode()
        earlier, own = np.divmod(pairs.dictionary.to_numpy(), width)
        distinct = [*(column.take(earlier) for column in distinct), other.dictionary.take(own)]
        numbers = pairs.indices.to_numpy()
    return numbers, distinct


def regroup(codes: NDArray[np.integer], order: NDArray[np.int64]) -> NDArray[np.int64]:
    """`order`, sorted stably by the code of each row."""
    # Sorting (code, rank) as one integer uses NumPy's vectorised sort, several times as fast as a stable argsort.
    packed = codes.take(order).astype(np.int64, copy=False)
    packed <<= _RANK_BITS
    packed |= np.arange(len(order))
    packed.sort()
    packed &= (1 << _RANK_BITS) - 1
    return order.take(packed)


def bounds_of(sizes: NDArray[np.int64 | np.bool_] | Sequence[int]) -> NDArray[np.int64]:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def cut(bounds: NDArray[np.int64], steps: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Cuts each run of rows into chunks of its step.

    Returns the chunks' bounds among the rows, and the runs' bounds among the chunks.
    """
    counts = -(-np.diff(bounds) // steps)
    run_bounds = bounds_of(counts)
    runs = np.repeat(np.arange(len(counts)), counts)
    starts = bounds[runs] + (np.arange(len(runs)) - run_bounds[runs]) * steps[runs]
    return np.append(starts, bounds[-1]), run_bounds
