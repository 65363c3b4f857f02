"""How often each value occurs: `counts_by`, `top_k` and `entropy`, and with a total for each, `sum_by` and `mean_by`.

A walk keeps a *tally*. It divides the scratch space into its distinct cells, their counts, a copy of both to sort, and
their totals, each `capacity` words long, and then a hash table of their places. A backfill slides over a `Multiset`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from fulmen.operators.aggregator import Aggregate, Aggregator, Context, SlidingAggregator, State, count_param, keyed
from fulmen.operators.jit import Ints, inline
from fulmen.operators.machine import (
    add_checked,
    cell_from_float,
    float_from_cell,
    subtract_checked,
)
from fulmen.operators.multisets import (
    CELL,
    COUNT,
    LOWER,
    MEMBER,
    OWN_ROWS,
    OWN_TOTALS,
    PLAIN_HEAPS,
    UPPER,
    Heaps,
    Multiset,
    change_count,
    has_changes,
    heaps_with,
    take_change,
)
from fulmen.operators.types import NULL, OVERFLOW, VALID, VALUE_TYPES, DType, list_of, map_of
from fulmen.operators.values import (
    Pool,
    canonical_float,
    compare,
    intern_entries,
    key_reader,
    mix,
    text_of,
)

#: Its capacity, the size of its hash table, and the number of distinct values so far.
Tally = tuple[int, int, int]
#: `(pool, cell, count, other_cell, other_count)`: whether an entry comes before another.
Order = Callable[[Pool, int, int, int, int], bool]

_FREE = -1


@inline
def prepare_tally(previous: Tally, capacity: int, context: Context) -> Tally:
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
def add_to_tally(tally: Tally, values: State, count: int, context: Context) -> Tally:
    tally, place = _place_in_tally(tally, values[0], context.scratch)
    context.scratch[tally[0] + place] += 1
    return tally


_add_float_to_tally = keyed(add_to_tally, canonical_float)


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


#: Saves a tally as a map from each word to its count, in the words' order. It has no more entries than its count.
save_tally = _intern_in_order(_by_word, is_pooled=False, as_list=False)


def _order_of(dtype: DType) -> Order:
    return _by_text if dtype is DType.STR else _by_float if dtype is DType.FLOAT else _by_word


# In a slide, the values that the result needs are kept in the lower heap. They are copied out as a tally, from which
# the walk's own `finalize` makes the result.

_SUM, _CARRIES = OWN_ROWS, OWN_ROWS + 1


@cache
def _counter(dtype: DType) -> Callable[..., None]:
    cell_of = key_reader(dtype)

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
    (insert, remove, divide_at), is_top = top or PLAIN_HEAPS, top is not None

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
        update=_add_float_to_tally if dtype is DType.FLOAT else add_to_tally,
        finalize=finalize,
        prepare=prepare_tally,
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
    cell_of = key_reader(key)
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
        prepare=prepare_tally,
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
