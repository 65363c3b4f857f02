"""The aggregates over a window's distribution: distinct values, frequencies and quantiles.

Each is an `Aggregator` that keeps the bulk of its state in the scratch space. The approximate ones can also save it in
the pool and merge it exactly, so they are served from tiles. In a backfill they slide over a `Multiset`.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from fulmen.errors import DefinitionError
from fulmen.operators.aggregator import Aggregate, Aggregator, Context, SlidingAggregator, State, count_param
from fulmen.operators.hashing import HASHES
from fulmen.operators.jit import Bytes, Ints, inline
from fulmen.operators.machine import (
    add_checked,
    cell_from_float,
    float_from_cell,
    multiply_checked,
    shift_right,
    subtract_checked,
    trailing_zeros,
    unsigned_remainder,
)
from fulmen.operators.multisets import (
    CELL,
    COUNT,
    LOWER,
    MEMBER,
    OWN_ROWS,
    OWN_TOTALS,
    UPPER,
    Heaps,
    Multiset,
    change_count,
    has_changes,
    heaps_with,
    number_of,
    root_key,
    take_change,
)
from fulmen.operators.node import Params
from fulmen.operators.types import INT_MAX, NULL, OVERFLOW, VALID, VALUE_TYPES, DType, list_of, map_of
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
    reader_for,
    reserve,
    text_of,
)

# `n_unique`: the exact number of distinct values, by a hash table.

#: 2**64 over the golden ratio. Multiplying by it spreads neighbouring cells evenly.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIN_BUCKET_BITS = 8


@inline
def _prepare_set(previous: State, max_count: int, context: Context) -> State:
    """A bucket is a cell and the number of the walk that put it there, so no walk has to empty the table."""
    _, _, cleared, walk = previous
    bits = _MIN_BUCKET_BITS
    while 1 << bits < 2 * max_count:
        bits += 1
    while cleared < 1 << bits:
        context.scratch[2 * cleared + 1] = 0
        cleared += 1
    return 0, bits, cleared, walk + 1


@inline
def _add_to_set(state: State, values: State, count: int, context: Context) -> State:
    (distinct, bits, cleared, walk), cell, buckets = state, values[0], context.scratch
    place = 2 * shift_right(multiply_checked(cell ^ shift_right(cell, 32), _GOLDEN)[0], 64 - bits)
    while (buckets[np.uint64(place + 1)] == walk) & (buckets[np.uint64(place)] != cell):
        place = (place + 2) & ((2 << bits) - 1)
    distinct += buckets[np.uint64(place + 1)] != walk
    buckets[np.uint64(place)], buckets[np.uint64(place + 1)] = cell, walk
    return distinct, bits, cleared, walk


def _keyed(update: Callable[..., State], key: Callable[[float], int]) -> Callable[..., State]:
    """An update for floats, from one for the words that stand for them."""
    return inline(lambda state, values, count, context: update(state, (key(values[0]),), count, context))


_count_distinct = inline(lambda state, count, context: (state[0], VALID))


def _cell_reader(dtype: DType) -> Callable[[Any], int]:
    """Gives the word by which a value is counted."""
    return canonical_float if dtype is DType.FLOAT else reader_for(dtype, dtype)


def _n_unique(dtype: DType) -> Aggregator:
    cell_of = _cell_reader(dtype)

    @inline
    def slide(window: Multiset, values: State, event: int, sign: int, context: Context) -> None:
        number = number_of(window, cell_of(values[0]))
        old = window.table[COUNT, number]
        window.table[COUNT, number] = old + sign
        window.totals[OWN_TOTALS] += min(old + sign, 1) - min(old, 1)

    return Aggregator(
        takes=(dtype,),
        gives=DType.INT,
        initial=(0, 0, 0, 0),
        update=_keyed(_add_to_set, canonical_float) if dtype is DType.FLOAT else _add_to_set,
        finalize=_count_distinct,
        prepare=_prepare_set,
        slide_with=SlidingAggregator(slide, inline(lambda window, count, context: (window.totals[OWN_TOTALS], VALID))),
    )


N_UNIQUE = Aggregate(name="n_unique", overloads=[*map(_n_unique, VALUE_TYPES)])


# How often each value occurs: `counts_by`, `top_k` and `entropy`, and with a total for each, `sum_by` and `mean_by`.
#
# A tally divides the scratch space into its distinct cells, their counts, a copy of both to sort, and their totals,
# each `capacity` words long, and then a hash table of their places.

#: Its capacity, the size of its hash table, and the number of distinct values so far.
Tally = tuple[int, int, int]
#: `(pool, cell, count, other_cell, other_count)`: whether an entry comes before another.
Order = Callable[[Pool, int, int, int, int], bool]

_FREE = -1


@inline
def _prepare_tally(previous: Tally, capacity: int, context: Context) -> Tally:
    size = 2
    while 2 * size < 3 * capacity:
        size *= 2
    table = context.scratch[5 * capacity :]
    for bucket in range(size):
        table[bucket] = _FREE
    return capacity, size, 0


@inline
def _place_in_tally(tally: Tally, cell: int, scratch: Ints) -> tuple[Tally, int]:
    """Adds the cell if it is new, with a count and a total of zero."""
    capacity, size, distinct = tally
    cells, counts, table = scratch, scratch[capacity:], scratch[5 * capacity :]
    bucket = mix(cell) & (size - 1)
    while table[bucket] != _FREE and cells[table[bucket]] != cell:
        bucket = (bucket + 1) & (size - 1)
    if table[bucket] == _FREE:
        table[bucket], cells[distinct], counts[distinct], scratch[4 * capacity + distinct] = distinct, cell, 0, 0
        distinct += 1
    return (capacity, size, distinct), table[bucket]


@inline
def _add_to_tally(tally: Tally, values: State, count: int, context: Context) -> Tally:
    tally, place = _place_in_tally(tally, values[0], context.scratch)
    context.scratch[tally[0] + place] += 1
    return tally


_add_float_to_tally = _keyed(_add_to_tally, canonical_float)


@inline
def _count_at(scratch: Ints, capacity: int, place: int) -> int:
    return int(scratch[capacity + place])


def _intern_in_order(
    before: Order, is_pooled: bool, as_list: bool, word_at: Callable[[Ints, int, int], int] = _count_at
) -> Callable[[Tally, int, Context], int]:
    """Makes `(tally, wanted, context)`, which gives the code of a tally's first so many entries, by a heap sort.

    `word_at` gives what stands beside each cell.
    """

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
    def intern_first(tally: Tally, wanted: int, context: Context) -> int:
        capacity, _, distinct = tally
        size, found, pool = min(wanted, distinct), context.scratch, context.pool
        cells, counts = found[2 * capacity : 2 * capacity + size], found[3 * capacity : 3 * capacity + size]
        for place in range(size - 1, -1, -1):
            sink(pool, cells, counts, size, place, found[place], word_at(found, capacity, place))
        for place in range(size, distinct):
            if before(pool, found[place], found[capacity + place], cells[0], counts[0]):
                sink(pool, cells, counts, size, 0, found[place], found[capacity + place])
        for last in range(size - 1, -1, -1):
            cell, count = cells[last], counts[last]
            cells[last], counts[last] = cells[0], 1 if as_list else counts[0]
            if last:
                sink(pool, cells, counts, last, 0, cell, count)
        return intern_entries(pool, cells, counts, is_pooled)

    return intern_first


@inline
def _by_word(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
    return cell < other


@inline
def _by_float(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
    return float_from_cell(cell) < float_from_cell(other)


@inline
def _by_text(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
    return compare(text_of(pool, cell), text_of(pool, other)) < 0


def _order_of(dtype: DType) -> Order:
    return _by_text if dtype is DType.STR else _by_float if dtype is DType.FLOAT else _by_word


# In a slide, the values that the result needs are kept in the lower heap. They are copied out as a tally, from which
# the walk's own `finalize` makes the result.

_SUM, _CARRIES = OWN_ROWS, OWN_ROWS + 1
_PLAIN_HEAPS = heaps_with(None)


@cache
def _counter(dtype: DType) -> Callable[..., None]:
    cell_of = _cell_reader(dtype)

    @inline
    def count_value(window: Multiset, values: State, event: int, sign: int, context: Context) -> None:
        change_count(window, cell_of(values[0]), sign)

    return count_value


def _heaps_by(by_value: Order) -> Heaps:
    @inline
    def tie_break(window: Multiset, pool: Pool, number: int, other: int) -> bool:
        return by_value(pool, window.table[CELL, number], 0, window.table[CELL, other], 0)

    return heaps_with(tie_break)


def _through_tally(finalize: Callable[..., Any], top: Heaps | None = None, has_sums: bool = False) -> Any:
    """With `top`, only the most frequent values are needed."""
    (insert, remove, divide_at), is_top = top or _PLAIN_HEAPS, top is not None

    @inline
    def finalize_window(window: Multiset, count: int, context: Context) -> Any:
        (totals, table, _), pool, tally = window, context.pool, context.scratch
        while has_changes(window):
            number, old, new = take_change(window)
            if old != new and (is_top or min(old, new) == 0):
                if old:
                    remove(window, pool, number)
                if new:
                    insert(window, pool, -new if is_top else 0, number)
        distinct = totals[LOWER] + totals[UPPER]
        size = min(context.param, distinct) if is_top else distinct
        divide_at(window, pool, size)
        for place in range(size):
            number = table[MEMBER + LOWER, place]
            tally[place], tally[size + place] = table[CELL, number], table[_CARRIES if has_sums else COUNT, number]
            if has_sums:
                tally[4 * size + place] = table[_SUM, number]
        return finalize((size, 0, size), count, context)

    return finalize_window


def _frequencies(dtype: DType, is_top: bool) -> Aggregator:
    by_value = _order_of(dtype)

    @inline
    def by_frequency(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
        return count > other_count or (count == other_count and by_value(pool, cell, count, other, other_count))

    intern_first = _intern_in_order(by_frequency if is_top else by_value, dtype.is_pooled, as_list=is_top)

    @inline
    def finalize(tally: Tally, count: int, context: Context) -> tuple[int, int]:
        return intern_first(tally, context.param if is_top else count, context), VALID

    return Aggregator(
        takes=(dtype,),
        gives=list_of(dtype) if is_top else map_of(dtype),
        initial=(0, 0, 0),
        update=_add_float_to_tally if dtype is DType.FLOAT else _add_to_tally,
        finalize=finalize,
        prepare=_prepare_tally,
        slide_with=SlidingAggregator(
            _counter(dtype), _through_tally(finalize, _heaps_by(by_value) if is_top else None)
        ),
    )


COUNTS_BY = Aggregate(
    name="counts_by", overloads=[_frequencies(dtype, is_top=False) for dtype in VALUE_TYPES], quotes_events=True
)
TOP_K = Aggregate(
    name="top_k",
    params={"k": int},
    param=count_param,
    overloads=[_frequencies(dtype, is_top=True) for dtype in VALUE_TYPES],
    quotes_events=True,
)


# The entropy of counts `c` that add up to `n` is `(n log n - sum(c log c)) / n`. Each term is a multiple of 2 ** -52,
# and they are added as two whole numbers. So the sum is exact, in whatever order it is made.

_HIGH_UNIT, _LOW_UNIT = 2.0**20, 2.0**32


@inline
def _entropy_term(count: int) -> tuple[int, int]:
    scaled = count * math.log(count) * _HIGH_UNIT if count > 1 else 0.0
    return int(scaled), int((scaled - int(scaled)) * _LOW_UNIT)


@inline
def _entropy_of_terms(high: int, low: int, count: int) -> tuple[float, int]:
    all_high, all_low = _entropy_term(count)
    return (all_high - high + (all_low - low) / _LOW_UNIT) / _HIGH_UNIT / count, VALID if count else NULL


@inline
def _entropy(tally: Tally, count: int, context: Context) -> tuple[float, int]:
    capacity, _, distinct = tally
    high = low = 0
    for place in range(distinct):
        term = _entropy_term(context.scratch[capacity + place])
        high, low = high + term[0], low + term[1]
    return _entropy_of_terms(high, low, count)


@inline
def _entropy_of_window(window: Multiset, count: int, context: Context) -> tuple[float, int]:
    totals = window.totals[OWN_TOTALS:]
    while has_changes(window):
        _, old, new = take_change(window)
        (old_high, old_low), (high, low) = _entropy_term(old), _entropy_term(new)
        totals[0] += high - old_high
        totals[1] += low - old_low
    return _entropy_of_terms(totals[0], totals[1], count)


def _entropy_for(counted: Aggregator) -> Aggregator:
    sliding = SlidingAggregator(_counter(counted.takes[0]), _entropy_of_window)
    return replace(counted, gives=DType.FLOAT, finalize=_entropy, slide_with=sliding)


ENTROPY = Aggregate(name="entropy", overloads=[*map(_entropy_for, COUNTS_BY.overloads)])


@inline
def _add_int_at(scratch: Ints, capacity: int, place: int, value: int) -> None:
    """The count holds the carries, so that the true sum is `total + count * 2**64`."""
    total, overflowed = add_checked(scratch[4 * capacity + place], value)
    scratch[4 * capacity + place] = total
    if overflowed:
        scratch[capacity + place] += 1 if value > 0 else -1


@inline
def _add_float_at(scratch: Ints, capacity: int, place: int, value: float) -> None:
    scratch[4 * capacity + place] = cell_from_float(float_from_cell(scratch[4 * capacity + place]) + value)
    scratch[capacity + place] += 1


@inline
def _total_at(scratch: Ints, capacity: int, place: int) -> int:
    return int(scratch[4 * capacity + place])


@inline
def _mean_at(scratch: Ints, capacity: int, place: int) -> int:
    return cell_from_float(float_from_cell(scratch[4 * capacity + place]) / scratch[capacity + place])


def _by_group(value: DType, key: DType, word_at: Callable[[Ints, int, int], int]) -> Aggregator:
    """The key comes first, since that is the value which the result quotes."""
    is_exact = value is DType.INT
    add: Callable[..., None] = _add_int_at if is_exact else _add_float_at
    cell_of = _cell_reader(key)
    intern_all = _intern_in_order(_order_of(key), key.is_pooled, as_list=False, word_at=word_at)

    @inline
    def update(tally: Tally, values: State, count: int, context: Context) -> Tally:
        tally, place = _place_in_tally(tally, cell_of(values[0]), context.scratch)
        add(context.scratch, tally[0], place, values[1])
        return tally

    @inline
    def finalize(tally: Tally, count: int, context: Context) -> tuple[int, int]:
        capacity, _, distinct = tally
        for place in range(distinct):
            if is_exact and context.scratch[capacity + place]:
                return 0, OVERFLOW
            if not is_exact and not abs(float_from_cell(context.scratch[4 * capacity + place])) < math.inf:
                return 0, NULL
        return intern_all(tally, distinct, context), VALID

    @inline
    def slide(window: Multiset, values: State, event: int, sign: int, context: Context) -> None:
        table, number = window.table, change_count(window, cell_of(values[0]), sign)
        if sign > 0 and table[COUNT, number] == 1:
            table[_SUM, number] = table[_CARRIES, number] = 0
        total, overflowed = (
            add_checked(table[_SUM, number], values[1])
            if sign > 0
            else subtract_checked(table[_SUM, number], values[1])
        )
        table[_SUM, number] = total
        if overflowed:
            table[_CARRIES, number] += sign if values[1] > 0 else -sign

    return Aggregator(
        takes=(key, value),
        gives=map_of(key, value),
        initial=(0, 0, 0),
        update=update,
        finalize=finalize,
        prepare=_prepare_tally,
        # A float that was subtracted again would leave its rounding behind.
        slide_with=SlidingAggregator(slide, _through_tally(finalize, has_sums=True)) if is_exact else None,
    )


SUM_BY = Aggregate(
    name="sum_by",
    arity=2,
    overloads=[_by_group(value, key, _total_at) for key in VALUE_TYPES for value in (DType.INT, DType.FLOAT)],
    quotes_events=True,
)
MEAN_BY = Aggregate(
    name="mean_by",
    arity=2,
    overloads=[_by_group(DType.FLOAT, key, _mean_at) for key in VALUE_TYPES],
    quotes_events=True,
)


# `approx_n_unique`: HyperLogLog over the documented hash, so the estimate depends on the set of values alone.

_INDEX_BITS = 12
#: A byte each, at the start of the scratch space.
_REGISTERS = 1 << _INDEX_BITS
_MAX_ZEROS = 48
#: Sums of 2 ** -register are kept as whole multiples of 1 / _ONE. They are then exact, in whatever order they are made.
_ONE = 1 << (_MAX_ZEROS + 2)
#: 1 / (2 ln 2)
_ALPHA = 0.7213475204444817

#: How many registers are not zero, and that sum over those.
Totals = tuple[int, int]


@inline
def _clear_registers(previous: Totals, max_count: int, context: Context) -> Totals:
    for word in range(_REGISTERS // WORD_BYTES if max_count else 0):
        context.scratch[word] = 0
    return 0, 0


@inline
def _weight(register: int) -> int:
    return _ONE >> register if register else 0


@inline
def _register_for(hashed: int) -> tuple[int, int]:
    """Its place, and the least that it holds from now on."""
    return hashed & (_REGISTERS - 1), 1 + min(trailing_zeros(shift_right(hashed, _INDEX_BITS)), _MAX_ZEROS)


@inline
def _add_hash(totals: Totals, hashed: int, context: Context) -> Totals:
    registers, (place, new) = context.scratch.view(np.uint8), _register_for(hashed)
    old = int(registers[place])
    if new <= old:
        return totals
    registers[place] = new
    return totals[0] + (old == 0), totals[1] + _weight(new) - _weight(old)


@inline
def _estimate(totals: Totals, count: int, context: Context) -> tuple[int, int]:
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
def _save_registers(totals: Totals, count: int, context: Context) -> int:
    return intern(context.pool, context.scratch.view(np.uint8)[:_REGISTERS])


@inline
def _merge_registers(newer: State, newer_count: int, older: State, older_count: int, context: Context) -> State:
    left, right = text_of(context.pool, newer[0]), text_of(context.pool, older[0])
    draft = reserve(context.pool, _REGISTERS)
    if min(len(left), len(right), len(draft)) < _REGISTERS:
        return (0,)
    for place in range(_REGISTERS):
        draft[place] = max(left[place], right[place])
    return (intern(context.pool, draft),)


@inline
def _estimate_saved(state: State, count: int, context: Context) -> tuple[int, int]:
    registers, filled, weights = text_of(context.pool, state[0]), 0, 0
    for place in range(len(registers)):
        filled, weights = filled + (registers[place] != 0), weights + _weight(int(registers[place]))
    return _estimate((filled, weights), count, context)


@inline
def _greatest_held(held: int) -> int:
    return _MAX_ZEROS + 1 - trailing_zeros(held) if held else 0


@inline
def _estimate_of_window(window: Multiset, count: int, context: Context) -> tuple[int, int]:
    """It counts pairs of a register and a value. A word of the scratch space has a bit for each that a register has."""
    totals, held = window.totals[OWN_TOTALS:], context.scratch
    if not totals[2]:
        totals[2] = 1
        for place in range(_REGISTERS):
            held[place] = 0
    while has_changes(window):
        number, old_count, new_count = take_change(window)
        if (old_count == 0) != (new_count == 0):
            place, value = window.table[CELL, number] & (_REGISTERS - 1), window.table[CELL, number] >> _INDEX_BITS
            old = _greatest_held(held[place])
            held[place] ^= 1 << (_MAX_ZEROS + 1 - value)
            new = _greatest_held(held[place])
            totals[0] += min(new, 1) - min(old, 1)
            totals[1] += _weight(new) - _weight(old)
    return _estimate((totals[0], totals[1]), count, context)


def _hyperloglog(dtype: DType, hash_value: Callable[[Any], int]) -> Aggregator:
    is_pooled = dtype.is_pooled
    hash_of: Callable[[Any, Pool], int] = inline(
        lambda value, pool: hash_value(text_of(pool, value) if is_pooled else value)
    )

    @inline
    def update(totals: Totals, values: State, count: int, context: Context) -> Totals:
        return _add_hash(totals, hash_of(values[0], context.pool), context)

    @inline
    def slide(window: Multiset, values: State, event: int, sign: int, context: Context) -> None:
        place, value = _register_for(hash_of(values[0], context.pool))
        change_count(window, value << _INDEX_BITS | place, sign)

    walked = Aggregator(
        takes=(dtype,), gives=DType.INT, initial=(0, 0), update=update, finalize=_estimate, prepare=_clear_registers
    )
    return replace(
        walked,
        save=_save_registers,
        merge=_merge_registers,
        finalize=_estimate_saved,
        walk_with=walked,
        slide_with=SlidingAggregator(slide, _estimate_of_window),
    )


APPROX_N_UNIQUE = Aggregate(name="approx_n_unique", overloads=[*map(_hyperloglog, HASHES, HASHES.values())])


# Quantiles, by linear interpolation between the two nearest values.
#
# The approximate one is the exact quantile of values rounded to seven significant bits. That leaves 64 values between
# one power of two and the next, so a tile is a map from each to its count, and merging is exact.

#: Of the 53 significant bits of a float.
_DROPPED_BITS = 46
_HALF_STEP = 1 << (_DROPPED_BITS - 1)
_LARGEST = cell_from_float(sys.float_info.max)
_EVENTS_BETWEEN_DIVISIONS = 512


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
def _between(low_key: int, high_key: int, fraction: float) -> tuple[float, int]:
    low, high = _value(low_key), _value(high_key)
    # Across zero the difference may overflow. Elsewhere it is the more exact form.
    value = low * (1 - fraction) + high * fraction if low < 0 < high else low + (high - low) * fraction
    return min(value, high), VALID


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
def _quantile_of_keys(state: State, count: int, context: Context) -> tuple[float, int]:
    if count == 0:
        return 0.0, NULL
    keys = context.scratch[:count]
    rank, fraction = _position(count, context.param)
    _select(keys, rank)
    above = keys[count - 1]
    for place in range(rank + 1, count):
        above = min(above, keys[place])
    return _between(keys[rank], above, fraction)


@inline
def _append_key(state: State, values: State, count: int, context: Context) -> State:
    context.scratch[count - 1] = values[0]
    return state


@inline
def _merge_counts(newer: State, newer_count: int, older: State, older_count: int, context: Context) -> State:
    pool = context.pool
    left, right = text_of(pool, newer[0]), text_of(pool, older[0])
    left_entries, right_entries = entry_count(left), entry_count(right)
    draft = reserve(pool, len(left) + len(right))
    if len(draft) < len(left) + len(right):
        return (0,)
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
    return (intern(pool, draft[: head_bytes(entries)]),)


@inline
def _key_of_rank(counts: Bytes, rank: int) -> int:
    entry = 0
    while entry + 1 < entry_count(counts) and rank >= count_at(counts, entry):
        entry, rank = entry + 1, rank - count_at(counts, entry)
    return item_at(counts, entry)


@inline
def _quantile_of_counts(state: State, count: int, context: Context) -> tuple[float, int]:
    counts = text_of(context.pool, state[0])
    if entry_count(counts) == 0:
        return 0.0, NULL
    rank, fraction = _position(count, context.param)
    return _between(_key_of_rank(counts, rank), _key_of_rank(counts, rank + 1), fraction)


def _sliding_quantile(key: Callable[[float], int]) -> SlidingAggregator:
    """The lower heap has the events up to the quantile, so the two nearest values are the heaps' roots."""
    insert, remove, divide_at = _PLAIN_HEAPS

    @inline
    def update(window: Multiset, values: State, event: int, sign: int, context: Context) -> None:
        if sign < 0:
            remove(window, context.pool, event)
            return
        insert(window, context.pool, key(values[0]), event)
        # A long window that is being filled is divided now and then, so that most events go straight to their heap.
        count = window.totals[LOWER] + window.totals[UPPER]
        if event % _EVENTS_BETWEEN_DIVISIONS == 0:
            divide_at(window, context.pool, _position(count, context.param)[0] + 1)

    @inline
    def finalize(window: Multiset, count: int, context: Context) -> tuple[float, int]:
        if count == 0:
            return 0.0, NULL
        rank, fraction = _position(count, context.param)
        divide_at(window, context.pool, rank + 1)
        return _between(root_key(window, LOWER), root_key(window, UPPER if rank + 1 < count else LOWER), fraction)

    return SlidingAggregator(update, finalize)


_EXACT_QUANTILE = Aggregator(
    takes=(DType.FLOAT,),
    gives=DType.FLOAT,
    initial=(),
    update=_keyed(_append_key, _key),
    finalize=_quantile_of_keys,
    slide_with=_sliding_quantile(_key),
)
_ROUNDED_QUANTILE = Aggregator(
    takes=(DType.FLOAT,),
    gives=DType.FLOAT,
    initial=(0, 0, 0),
    update=_keyed(_add_to_tally, _rounded_key),
    merge=_merge_counts,
    finalize=_quantile_of_counts,
    prepare=_prepare_tally,
    # A tally has no more entries than its count, so this saves them all.
    save=_intern_in_order(_by_word, is_pooled=False, as_list=False),
    walk_with=replace(_EXACT_QUANTILE, update=_keyed(_append_key, _rounded_key), slide_with=None),
    slide_with=_sliding_quantile(_rounded_key),
)


def _read_q(params: Params) -> int:
    if not 0 <= params["q"] <= 1:
        raise DefinitionError(f"a quantile is from 0 to 1, such as 0.95, not {params['q']}")
    return cell_from_float(params["q"])


QUANTILE = Aggregate(name="quantile", params={"q": float}, param=_read_q, overloads=[_EXACT_QUANTILE])
APPROX_QUANTILE = Aggregate(name="approx_quantile", params={"q": float}, param=_read_q, overloads=[_ROUNDED_QUANTILE])
