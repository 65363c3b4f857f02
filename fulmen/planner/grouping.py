"""Groups a table's rows by their key, and cuts runs of rows into chunks, for the online store and for a backfill."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.planner.arrow import bounds_of, whole
from fulmen.planner.chunks import encode_keys
from fulmen.planner.ordering import order_by


@dataclass(frozen=True)
class KeyGroups:
    """The rows of key `k` are `order[bounds[k]:bounds[k + 1]]`, by (time, sequence). A null key is in no group."""

    keys: pa.LargeBinaryArray
    order: NDArray[np.int64]
    bounds: NDArray[np.int64]


def group_by_key(rows: pa.Table, key: Sequence[str], by_time: NDArray[np.int64]) -> KeyGroups:
    """`by_time` is `time_order(rows)`, which all keys of a source share. A dictionary column may give empty groups."""
    if not key:
        # `all()`: every row has the empty key.
        keys = pa.array([b""][: len(rows)], pa.large_binary())
        return KeyGroups(keys, by_time, bounds_of([len(rows)] * len(keys)))
    values, distinct = _distinct([rows[name] for name in key])
    # Values that differ may still be one key, as 0.0 and -0.0 are, or none.
    encoded = encode_keys(distinct).dictionary_encode()
    key_order = pc.sort_indices(encoded.dictionary).to_numpy()
    # Keys are numbered from 1 in sorted order, which a B-tree takes fastest. Null keys are 0, and so come first.
    numbers = np.empty(len(key_order), np.int64)
    numbers[key_order] = np.arange(1, len(key_order) + 1)
    codes = pa.array(numbers).take(encoded.indices).fill_null(0).take(values).to_numpy()
    del values
    order, sizes = order_by(codes, len(numbers) + 1, by_time)
    return KeyGroups(encoded.dictionary.take(key_order), order[sizes[0] :], bounds_of(sizes[1:]))


def _distinct(columns: list[pa.ChunkedArray]) -> tuple[NDArray[np.integer], list[pa.Array]]:
    """Each row's number among the distinct rows of some columns, and those rows. Only they are then spelled as keys."""
    numbers, first = _distinct_values(columns[0])
    distinct = [first]
    for column in columns[1:]:
        own, values = _distinct_values(column)
        limit = len(distinct[0]) * len(values)
        pairs: NDArray[np.integer] = numbers.astype(np.int32 if limit < 2**31 else np.int64)
        pairs *= len(values)
        pairs += own
        numbers, present = _distinct_numbers(pairs, limit)
        earlier, latest = np.divmod(present, max(1, len(values)))
        distinct = [*(known.take(earlier) for known in distinct), values.take(latest)]
    return numbers, distinct


def _distinct_values(column: pa.ChunkedArray) -> tuple[NDArray[np.integer], pa.Array]:
    """Of a dictionary column, the values may include some that no row has."""
    # Large strings, since the pieces of a column may add up to more than a plain string array holds.
    array = whole(column.cast(pa.large_string()) if column.num_chunks > 1 and column.type == pa.string() else column)
    if pa.types.is_dictionary(array.type):
        values = array.dictionary
        indices = array.indices.fill_null(len(values)) if array.null_count else array.indices
        return indices.to_numpy(), pa.concat_arrays([values, pa.nulls(1, values.type)])
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary


def _distinct_numbers(numbers: NDArray[np.integer], limit: int) -> tuple[NDArray[np.integer], NDArray[np.int64]]:
    """All are below `limit`. Where that is low, a table is quicker than hashing."""
    if limit > len(numbers):
        encoded = pa.array(numbers).dictionary_encode()
        return encoded.indices.to_numpy(), encoded.dictionary.to_numpy()
    is_present = np.zeros(limit, np.bool_)
    is_present[numbers] = True
    return pa.array(is_present.cumsum(dtype=np.int32) - 1).take(numbers).to_numpy(), np.flatnonzero(is_present)


def cut(bounds: NDArray[np.int64], steps: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Cuts each run of rows into chunks of its step.

    Returns the chunks' bounds among the rows, and the runs' bounds among the chunks.
    """
    counts = -(-np.diff(bounds) // steps)
    run_bounds = bounds_of(counts)
    runs = np.repeat(np.arange(len(counts)), counts)
    starts = bounds[runs] + (np.arange(len(runs)) - run_bounds[runs]) * steps[runs]
    return np.append(starts, bounds[-1]), run_bounds
