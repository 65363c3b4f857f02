"""Stable sorts of rows: by time, and by a small number such as that of their key or their partition."""

import numpy as np
import pyarrow as pa

from fulmen.operators.jit import FrozenInts, Ints, Kernel, Slots
from fulmen.planner.layout import TIME

_FEW_ROWS = 4096
_SAMPLE_STRIDE = 512
_SAMPLED_FOR_A_DESCENT = 64


def _is_nearly_sorted(times: Ints) -> bool:
    """A log mostly is. A stable sort merges the runs that it finds, and so has little to do."""
    sample = times[::_SAMPLE_STRIDE]
    return int(np.count_nonzero(sample[1:] < sample[:-1])) <= len(sample) // _SAMPLED_FOR_A_DESCENT


def time_order(rows: pa.Table) -> Ints:
    """The positions of rows by time. Rows of one time keep their order."""
    times: Ints = rows[TIME].to_numpy()
    if len(times) < _FEW_ROWS or _is_nearly_sorted(times):
        return np.argsort(times, kind="stable")
    # Sorting (time, rank) as one integer uses NumPy's vectorised sort, several times as fast as a stable argsort.
    rank_bits = len(times).bit_length()
    packed: Ints = times - times.min()
    dropped = max(0, int(packed.max()).bit_length() + rank_bits - 63)
    if dropped:
        packed >>= dropped
    packed <<= rank_bits
    packed |= np.arange(len(times))
    packed.sort()
    if not dropped:
        packed &= (1 << rank_bits) - 1
        return packed
    # Only the leading bits of a time fit beside its rank, so the rows that share those are put right.
    is_tied = np.zeros(len(times) + 1, np.bool_)
    is_tied[1:-1] = (packed[1:] ^ packed[:-1]) < 1 << rank_bits
    tied = np.flatnonzero(is_tied[1:] | is_tied[:-1])
    packed &= (1 << rank_bits) - 1
    packed[tied] = packed[tied][np.argsort(times[packed[tied]], kind="stable")]
    return packed


@Kernel
def _counting_sort(numbers: FrozenInts, given: FrozenInts, sizes: Ints, ends: Ints, order: Ints) -> None:
    """Sorts the rows as they stand if `given` is empty, and else in that order."""
    for row in range(len(numbers)):
        sizes[np.uint64(numbers[row])] += 1
    for number in range(1, len(sizes)):
        ends[number] = ends[number - 1] + sizes[number - 1]
    for place in range(len(order)):
        row = given[place] if len(given) else place
        own = np.uint64(numbers[np.uint64(row)])
        order[np.uint64(ends[own])] = row
        ends[own] += 1


def order_by(numbers: FrozenInts, count: int, given: Ints | None = None) -> tuple[Ints, Ints]:
    """The stable order of numbers below `count`, and how many there are of each. Equal ones keep a `given` order."""
    order, (sizes, ends) = np.empty(len(numbers), np.int64), np.zeros((2, count), np.int64)
    _counting_sort.run(numbers, order[:0] if given is None else given, sizes, ends, order)
    return order, sizes


@Kernel
def _number_distinct(hashes: FrozenInts, buckets: Slots, numbers: Ints) -> int:
    """A bucket holds one more than the first row of its hash, or 0."""
    count, last = 0, len(buckets) - 1
    for row in range(len(hashes)):
        bucket = np.uint64(hashes[row] & last)
        while buckets[bucket] and hashes[np.uint64(buckets[bucket] - 1)] != hashes[row]:
            bucket = np.uint64(np.int64(bucket) + 1 & last)
        if buckets[bucket]:
            numbers[row] = numbers[np.uint64(buckets[bucket] - 1)]
        else:
            buckets[bucket], numbers[row] = row + 1, count
            count += 1
    return count


def number_distinct(hashes: FrozenInts) -> tuple[Ints, int]:
    """Gives equal hashes one number, counting from 0 as they first come. Also returns how many numbers there are."""
    numbers = np.empty(len(hashes), np.int64)
    return numbers, _number_distinct.run(hashes, np.zeros(2 << len(hashes).bit_length(), np.uint32), numbers)
