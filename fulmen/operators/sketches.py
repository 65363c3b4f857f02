"""The aggregates over a window's distribution: distinct values, frequencies and quantiles."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fulmen.errors import DefinitionError
from fulmen.operators.aggregator import (
    Accumulator,
    Aggregate,
    AggregateKernels,
    Chains,
    Mergeable,
    Scanned,
    accumulate,
    count_param,
)
from fulmen.operators.hashing import HASHES
from fulmen.operators.jit import Bytes, Ints, Slots, inline
from fulmen.operators.machine import (
    cell_from_float,
    float_from_cell,
    multiply_checked,
    shift_right,
    trailing_zeros,
    unsigned_remainder,
)
from fulmen.operators.node import Params
from fulmen.operators.types import INT_MAX, NULL, VALID, VALUE_TYPES, DType, list_of, map_of
from fulmen.operators.values import (
    WORD_BYTES,
    Pool,
    canonical_float,
    compare,
    count_at,
    entry_count,
    head_bytes,
    intern,
    intern_entries,
    item_at,
    mix,
    put_entry,
    reserve,
    text_of,
)

# `n_unique`: the exact number of distinct values, by a hash table.

#: 2**64 over the golden ratio. Multiplying by it spreads neighbouring cells evenly.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIN_BUCKET_BITS = 8


def _build_n_unique(
    given: DType, form: AggregateKernels, taken: DType
) -> Callable[[Scanned, int, Chains, Slots], None]:
    is_float = given is DType.FLOAT

    def count_distinct(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
        # A bucket is a cell and the number of the walk that put it there, so no walk has to empty the table.
        buckets, cleared, walks = scan.scratch, 0, 0
        for position in range(len(scan.rows)):
            row, ranks = np.uint32(scan.rows[position]), scan.ranks[position]
            for chain in chains:
                cells, status = scan.cells[chain["value"]], scan.status[chain["value"]]
                rank, bits = np.int64(ranks[chain["near_cut"]]), _MIN_BUCKET_BITS
                while 1 << bits < 2 * (rank - ranks[far_cuts[chain["stop"] - 1]]):
                    bits += 1
                while cleared < 1 << bits:
                    buckets[2 * cleared + 1] = 0
                    cleared += 1
                count, worst, walks = 0, 0, walks + 1
                for window in range(chain["start"], chain["stop"]):
                    far = np.int64(ranks[far_cuts[np.uint32(window)]])
                    while rank > far:
                        rank -= 1
                        event = scan.selected[np.uint64(rank)]
                        if status[event] != VALID:
                            worst = max(worst, status[event] if status[event] > NULL else VALID)
                            continue
                        cell = canonical_float(float_from_cell(cells[event])) if is_float else cells[event]
                        place = 2 * shift_right(multiply_checked(cell ^ shift_right(cell, 32), _GOLDEN)[0], 64 - bits)
                        while (buckets[np.uint64(place + 1)] == walks) & (buckets[np.uint64(place)] != cell):
                            place = (place + 2) & ((2 << bits) - 1)
                        count += buckets[np.uint64(place + 1)] != walks
                        buckets[np.uint64(place)], buckets[np.uint64(place + 1)] = cell, walks
                    slot = np.uint32(first_slot + window)
                    scan.results[slot, row], scan.result_status[slot, row] = count if worst == VALID else 0, worst

    return count_distinct


N_UNIQUE = Aggregate(name="n_unique", forms=dict.fromkeys(VALUE_TYPES, AggregateKernels(DType.INT, _build_n_unique)))


# How often each value occurs: `counts_by` and `top_k`.
#
# A tally of at most `most` values divides the working space into its distinct cells, their counts and a copy of both to
# sort, each `most` words long, and then a hash table of their places.

#: The most values that it may take, the size of its hash table, and the number of distinct values so far.
Tally = tuple[int, int, int]
#: `(pool, cell, count, other_cell, other_count)`: whether an entry comes before another.
Order = Callable[[Pool, int, int, int, int], bool]

_FREE = -1


@inline
def begin_tally(scan: Scanned, most: int) -> Tally:
    size = 2
    while size < 2 * most:
        size *= 2
    table = scan.scratch[4 * most :]
    for bucket in range(size):
        table[bucket] = _FREE
    return most, size, 0


@inline
def add_to_tally(scan: Scanned, tally: Tally, cell: int, event: int, count: int, param: int) -> Tally:
    most, size, distinct = tally
    cells, counts, table = scan.scratch, scan.scratch[most:], scan.scratch[4 * most :]
    bucket = mix(cell) & (size - 1)
    while table[bucket] != _FREE and cells[table[bucket]] != cell:
        bucket = (bucket + 1) & (size - 1)
    if table[bucket] == _FREE:
        table[bucket], cells[distinct], counts[distinct] = distinct, cell, 0
        distinct += 1
    counts[table[bucket]] += 1
    return most, size, distinct


@inline
def _add_float(scan: Scanned, tally: Tally, value: float, event: int, count: int, param: int) -> Tally:
    return add_to_tally(scan, tally, canonical_float(value), event, count, param)


def intern_in_order(before: Order, is_pooled: bool, as_list: bool) -> Callable[[Scanned, Tally, int], int]:
    """Makes `(scan, tally, wanted)`, which gives the code of a tally's first so many entries, by a heap sort."""

    @inline
    def sink(pool: Pool, cells: Ints, counts: Ints, size: int, place: int, cell: int, count: int) -> None:
        """Puts an entry at or below a place of the heap, whose root is its last entry in the order."""
        while 2 * place + 1 < size:
            child = 2 * place + 1
            if child + 1 < size and before(pool, cells[child], counts[child], cells[child + 1], counts[child + 1]):
                child += 1
            if not before(pool, cell, count, cells[child], counts[child]):
                break
            cells[place], counts[place], place = cells[child], counts[child], child
        cells[place], counts[place] = cell, count

    @inline
    def intern_first(scan: Scanned, tally: Tally, wanted: int) -> int:
        most, _, distinct = tally
        size, found, pool = min(wanted, distinct), scan.scratch, scan.pool
        cells, counts = found[2 * most : 2 * most + size], found[3 * most : 3 * most + size]
        for place in range(size - 1, -1, -1):
            sink(pool, cells, counts, size, place, found[place], found[most + place])
        for place in range(size, distinct):
            if before(pool, found[place], found[most + place], cells[0], counts[0]):
                sink(pool, cells, counts, size, 0, found[place], found[most + place])
        for last in range(size - 1, -1, -1):
            cell, count = cells[last], counts[last]
            cells[last], counts[last] = cells[0], 1 if as_list else counts[0]
            if last:
                sink(pool, cells, counts, last, 0, cell, count)
        return intern_entries(pool, cells, counts, is_pooled)

    return intern_first


@inline
def by_word(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
    return cell < other


@inline
def _by_float(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
    return float_from_cell(cell) < float_from_cell(other)


@inline
def _by_text(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
    return compare(text_of(pool, cell), text_of(pool, other)) < 0


def _frequency_kernels(dtype: DType, is_top: bool) -> AggregateKernels:
    by_value = _by_text if dtype is DType.STR else _by_float if dtype is DType.FLOAT else by_word

    @inline
    def by_frequency(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
        return count > other_count or (count == other_count and by_value(pool, cell, count, other, other_count))

    intern_first = intern_in_order(by_frequency if is_top else by_value, dtype.is_pooled, as_list=is_top)

    @inline
    def finish(scan: Scanned, tally: Tally, count: int, at: int, k: int) -> tuple[int, int]:
        return intern_first(scan, tally, k if is_top else count), VALID

    take: Callable[..., Any] = _add_float if dtype is DType.FLOAT else add_to_tally
    return accumulate(list_of(dtype) if is_top else map_of(dtype), Accumulator(begin_tally, take, finish))


COUNTS_BY = Aggregate(name="counts_by", forms={dtype: _frequency_kernels(dtype, is_top=False) for dtype in VALUE_TYPES})
TOP_K = Aggregate(
    name="top_k",
    params={"k": int},
    param=count_param,
    forms={dtype: _frequency_kernels(dtype, is_top=True) for dtype in VALUE_TYPES},
)


# `approx_n_unique`: HyperLogLog over the documented hash, so the estimate depends on the set of values alone.

_INDEX_BITS = 12
#: A byte each, at the start of the working space.
_REGISTERS = 1 << _INDEX_BITS
_MAX_ZEROS = 48
#: Sums of 2 ** -register are kept as whole multiples of 1 / _ONE. They are then exact, in whatever order they are made.
_ONE = 1 << (_MAX_ZEROS + 2)
#: 1 / (2 ln 2)
_ALPHA = 0.7213475204444817

#: How many registers are not zero, and that sum over those.
Totals = tuple[int, int]


@inline
def _begin(scan: Scanned, most: int) -> Totals:
    for word in range(_REGISTERS // WORD_BYTES if most else 0):
        scan.scratch[word] = 0
    return 0, 0


@inline
def _weight(register: int) -> int:
    return _ONE >> register if register else 0


@inline
def _add_hash(scan: Scanned, totals: Totals, hashed: int) -> Totals:
    registers, place = scan.scratch.view(np.uint8), hashed & (_REGISTERS - 1)
    old, new = int(registers[place]), 1 + min(trailing_zeros(shift_right(hashed, _INDEX_BITS)), _MAX_ZEROS)
    if new <= old:
        return totals
    registers[place] = new
    return totals[0] + (old == 0), totals[1] + _weight(new) - _weight(old)


@inline
def _estimate(totals: Totals) -> tuple[int, int]:
    """Ertl's improved estimator, which needs no table of corrections for small counts."""
    filled, weights = totals
    if filled == 0:
        return 0, VALID
    sigma = power = 1 - filled / _REGISTERS
    factor, previous = 1.0, -1.0
    while sigma != previous:
        power *= power
        previous, sigma, factor = sigma, sigma + power * factor, 2 * factor
    return int(_ALPHA * _REGISTERS * _REGISTERS / (_REGISTERS * sigma + weights / _ONE) + 0.5), VALID


@inline
def _save(scan: Scanned, totals: Totals) -> tuple[int, int]:
    return intern(scan.pool, scan.scratch.view(np.uint8)[:_REGISTERS]), 0


@inline
def _merge(a: int, b: int, count: int, c: int, d: int, older: int, param: int, pool: Pool) -> tuple[int, int]:
    left, right, draft = text_of(pool, a), text_of(pool, c), reserve(pool, _REGISTERS)
    if min(len(left), len(right), len(draft)) < _REGISTERS:
        return 0, 0
    for place in range(_REGISTERS):
        draft[place] = max(left[place], right[place])
    return intern(pool, draft), 0


@inline
def _estimate_saved(code: int, b: int, count: int, at: int, param: int, pool: Pool) -> tuple[int, int]:
    registers, filled, weights = text_of(pool, code if count else 0), 0, 0
    for place in range(len(registers)):
        filled, weights = filled + (registers[place] != 0), weights + _weight(int(registers[place]))
    return _estimate((filled, weights))


_finish = inline(lambda scan, totals, count, at, param: _estimate(totals))


def _sketch_kernels(dtype: DType, hash_value: Callable[[Any], int]) -> AggregateKernels:
    read = text_of if dtype.is_pooled else inline(lambda pool, value: value)

    @inline
    def take(scan: Scanned, totals: Totals, value: Any, event: int, count: int, param: int) -> Totals:
        return _add_hash(scan, totals, hash_value(read(scan.pool, value)))

    mergeable = Mergeable(_save, _merge, _estimate_saved, pooled=True)
    return accumulate(DType.INT, Accumulator(_begin, take, _finish), mergeable)


APPROX_N_UNIQUE = Aggregate(
    name="approx_n_unique", forms={dtype: _sketch_kernels(dtype, HASHES[dtype]) for dtype in HASHES}
)


# Quantiles, by linear interpolation between the two nearest values.
#
# The approximate one is the exact quantile of values rounded to seven significant bits. That leaves 64 values between
# one power of two and the next, so a long history is summed up in a map from each to its count, and merging is exact.

#: Of the 53 significant bits of a float.
_DROPPED_BITS = 46
_HALF_STEP = 1 << (_DROPPED_BITS - 1)
_LARGEST = cell_from_float(sys.float_info.max)


@inline
def _key(value: float) -> int:
    """An int that is ordered as the floats are. Both zeros are 0."""
    size = cell_from_float(value) & INT_MAX
    return -size if value < 0 else size


@inline
def _rounded_key(value: float) -> int:
    size = min((cell_from_float(value) & INT_MAX) + _HALF_STEP, _LARGEST) >> _DROPPED_BITS << _DROPPED_BITS
    return -size if value < 0 else size


@inline
def _value(key: int) -> float:
    return -float_from_cell(-key) if key < 0 else float_from_cell(key)


@inline
def _position(count: int, q: int) -> tuple[int, float]:
    """The rank at or below a quantile, and how far the quantile lies towards the next."""
    position = float_from_cell(q) * (count - 1)
    return int(position), position - int(position)


@inline
def _between(low_key: int, high_key: int, fraction: float) -> tuple[int, int]:
    low, high = _value(low_key), _value(high_key)
    # Across zero the difference may overflow. Elsewhere it is the more exact form.
    value = low * (1 - fraction) + high * fraction if low < 0 < high else low + (high - low) * fraction
    return cell_from_float(min(value, high)), VALID


@inline
def _select(keys: Ints, rank: int) -> None:
    """Hoare's selection: puts the key of this rank in its place, with none greater before it or less after it."""
    start, last = 0, len(keys) - 1
    while start < last:
        # A scattered pivot, so that no usual order of events is the slow one.
        pivot = keys[start + unsigned_remainder(mix(start * len(keys) + last), last - start + 1)]
        left, right = start, last
        while left <= right:
            while keys[left] < pivot:
                left += 1
            while keys[right] > pivot:
                right -= 1
            if left <= right:
                keys[left], keys[right] = keys[right], keys[left]
                left, right = left + 1, right - 1
        start, last = left if right < rank else start, right if rank < left else last


@inline
def _quantile_of_keys(scan: Scanned, state: int, count: int, at: int, q: int) -> tuple[int, int]:
    if count == 0:
        return 0, NULL
    keys = scan.scratch[:count]
    rank, fraction = _position(count, q)
    _select(keys, rank)
    above = keys[count - 1]
    for place in range(rank + 1, count):
        above = min(above, keys[place])
    return _between(keys[rank], above, fraction)


def _listing(key: Any) -> Accumulator:
    @inline
    def take(scan: Scanned, state: int, value: float, event: int, count: int, q: int) -> int:
        scan.scratch[count - 1] = key(value)
        return state

    return Accumulator(inline(lambda scan, most: 0), take, _quantile_of_keys)


@inline
def _tally_rounded(scan: Scanned, tally: Tally, value: float, event: int, count: int, q: int) -> Tally:
    return add_to_tally(scan, tally, _rounded_key(value), event, count, q)


_intern_tally = intern_in_order(by_word, is_pooled=False, as_list=False)


@inline
def _merge_counts(a: int, b: int, count: int, c: int, d: int, older: int, q: int, pool: Pool) -> tuple[int, int]:
    left, right = text_of(pool, a), text_of(pool, c)
    left_entries, right_entries = entry_count(left), entry_count(right)
    draft = reserve(pool, len(left) + len(right))
    if len(draft) < len(left) + len(right):
        return 0, 0
    on_left = on_right = entries = 0
    while on_left < left_entries or on_right < right_entries:
        left_key = item_at(left, on_left) if on_left < left_entries else INT_MAX
        right_key = item_at(right, on_right) if on_right < right_entries else INT_MAX
        total = 0
        if left_key <= right_key:
            total, on_left = total + count_at(left, on_left), on_left + 1
        if right_key <= left_key:
            total, on_right = total + count_at(right, on_right), on_right + 1
        put_entry(draft, entries, min(left_key, right_key), total)
        entries += 1
    return intern(pool, draft[: head_bytes(entries)]), 0


@inline
def _key_of_rank(counts: Bytes, rank: int) -> int:
    entry = 0
    while entry + 1 < entry_count(counts) and rank >= count_at(counts, entry):
        entry, rank = entry + 1, rank - count_at(counts, entry)
    return item_at(counts, entry)


@inline
def _quantile_of_counts(code: int, b: int, count: int, at: int, q: int, pool: Pool) -> tuple[int, int]:
    counts = text_of(pool, code)
    if count == 0 or entry_count(counts) == 0:
        return 0, NULL
    rank, fraction = _position(count, q)
    return _between(_key_of_rank(counts, rank), _key_of_rank(counts, rank + 1), fraction)


_SKETCH = Mergeable(
    save=inline(lambda scan, tally: (_intern_tally(scan, tally, INT_MAX), 0)),
    merge=_merge_counts,
    finish=_quantile_of_counts,
    pooled=True,
    intake=(begin_tally, _tally_rounded),
)


def _read_q(params: Params) -> int:
    if not 0 <= params["q"] <= 1:
        raise DefinitionError(f"a quantile is from 0 to 1, such as 0.95, not {params['q']}")
    return cell_from_float(params["q"])


def _quantile(name: str, form: AggregateKernels) -> Aggregate:
    return Aggregate(name=name, params={"q": float}, param=_read_q, forms={DType.FLOAT: form})


QUANTILE = _quantile("quantile", accumulate(DType.FLOAT, _listing(_key)))
APPROX_QUANTILE = _quantile("approx_quantile", accumulate(DType.FLOAT, _listing(_rounded_key), _SKETCH))
