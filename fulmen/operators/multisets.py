"""The values of a sliding window, in two structures from which any value can be taken out again.

The *counts* say how often each distinct value occurs. The *heaps* divide some members at one place of their order, as
a quantile and a top k need. Both hold whole numbers only, so a value that has left leaves no trace.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fulmen.operators.jit import Cells, Ints, inline
from fulmen.operators.values import Pool, mix

#: The two heaps. No member of the upper one comes before a member of the lower one.
LOWER, UPPER = range(2)

# The places in `Multiset.totals`. The sizes of the heaps come first, and the last OWN_TOTALS are an aggregator's own.
_VALUES, _BUCKETS, _CHANGED, OWN_TOTALS = range(2, 6)
_TOTALS = OWN_TOTALS + 3

# The rows of `Multiset.table`. These are indexed by a value's number, and the last two are an aggregator's own.
CELL, COUNT, _SETTLED_COUNT, _CHANGED_NUMBER, _HEAP_PLACE, OWN_ROWS = range(6)
# Each heap has a row of keys and one of members.
_KEY = OWN_ROWS + 2
MEMBER = _KEY + 2
_ROWS = MEMBER + 2

_MIN_BUCKETS = 64
_FREE = -1


class Multiset(NamedTuple):
    """It is empty when all of `totals` are zero."""

    totals: Ints
    table: Cells
    #: A hash table of the values' numbers. Only as much of it is used as the values need, to stay in the cache.
    buckets: Ints


def multiset_for(events: int) -> Multiset:
    """Room for so many events to pass through."""
    buckets = np.empty(_MIN_BUCKETS + 4 * events, np.int64)
    return Multiset(np.zeros(_TOTALS, np.int64), np.empty((_ROWS, events), np.int64), buckets)


# The counts. Values are numbered as they first come, and keep their numbers when their counts fall to zero.


@inline
def _bucket_of(values: Multiset, cell: int) -> int:
    last = int(values.totals[_BUCKETS]) - 1
    bucket = mix(cell) & last
    while True:
        number = values.buckets[np.uint64(bucket)]
        if number == _FREE or values.table[CELL, np.uint64(number)] == cell:
            return bucket
        bucket = (bucket + 1) & last


@inline
def number_of(values: Multiset, cell: int) -> Any:
    """Adds the value if it is new, with a count of zero."""
    totals, table, buckets = values
    if 2 * totals[_VALUES] >= totals[_BUCKETS]:
        totals[_BUCKETS] = max(_MIN_BUCKETS, 2 * totals[_BUCKETS])
        for bucket in range(totals[_BUCKETS]):
            buckets[bucket] = _FREE
        for known in range(totals[_VALUES]):
            buckets[_bucket_of(values, table[CELL, known])] = known
    place = np.uint64(_bucket_of(values, cell))
    if buckets[place] == _FREE:
        new = buckets[place] = totals[_VALUES]
        table[CELL, new], table[COUNT, new], table[_SETTLED_COUNT, new] = cell, 0, 0
        totals[_VALUES] += 1
    return np.uint64(buckets[place])


@inline
def change_count(values: Multiset, cell: int, sign: int) -> Any:
    """Returns the value's number, and notes it for `take_change`."""
    totals, table, _ = values
    number = number_of(values, cell)
    table[COUNT, number] += sign
    # The settled count of a value that has been noted is inverted.
    if table[_SETTLED_COUNT, number] >= 0:
        table[_SETTLED_COUNT, number] = ~table[_SETTLED_COUNT, number]
        table[_CHANGED_NUMBER, totals[_CHANGED]] = number
        totals[_CHANGED] += 1
    return number


@inline
def has_changes(values: Multiset) -> bool:
    return bool(values.totals[_CHANGED] > 0)


@inline
def take_change(values: Multiset) -> tuple[int, int, int]:
    """A value's number, its count when it was last taken, and its count now.

    What follows from a count is so brought up to date once for each window, and not once for each event.
    """
    totals, table, _ = values
    totals[_CHANGED] -= 1
    number = table[_CHANGED_NUMBER, totals[_CHANGED]]
    old, table[_SETTLED_COUNT, number] = ~table[_SETTLED_COUNT, number], table[COUNT, number]
    return number, old, table[COUNT, number]


# The heaps. A member is the number of a value or of an event. Each heap has the member that is next to the other heap
# at its root. The keys in the lower heap are inverted, so that both have their least key there.

#: `(values, pool, member, other)`: whether a member comes before another that has the same key.
TieBreak = Callable[[Multiset, Pool, int, int], bool]


class Heaps(NamedTuple):
    #: `(values, pool, key, member)`
    insert: Callable[[Multiset, Pool, int, int], None]
    #: `(values, pool, member)`
    remove: Callable[[Multiset, Pool, int], None]
    #: `(values, pool, size)` moves members across until the lower heap has so many.
    divide_at: Callable[[Multiset, Pool, int], None]


@inline
def root_key(values: Multiset, side: int) -> int:
    key = int(values.table[_KEY + side, 0])
    return key if side == UPPER else ~key


def heaps_with(tie_break: TieBreak | None) -> Heaps:
    breaks_ties = tie_break is not None
    comes_first: Any = tie_break

    @inline
    def is_above(values: Multiset, pool: Pool, side: int, key: int, member: int, other_key: int, other: int) -> bool:
        if breaks_ties:  # noqa: SIM102
            if key == other_key:
                return bool(comes_first(values, pool, member, other) == (side == UPPER))
        return key < other_key

    @inline
    def put(values: Multiset, pool: Pool, side: int, place: int, key: int, member: int) -> None:
        """Fills a vacant place, from which the member moves up or down as far as it has to."""
        keys, members, places = values.table[_KEY + side], values.table[MEMBER + side], values.table[_HEAP_PLACE]
        size, rises = values.totals[side], True
        while True:
            other = (place - 1) >> 1
            if rises:
                rises = place > 0 and is_above(values, pool, side, key, member, keys[other], members[other])
            if not rises:
                other = 2 * place + 1
                if other + 1 < size:
                    right = keys[other + 1], members[other + 1]
                    other += is_above(values, pool, side, right[0], right[1], keys[other], members[other])
                if other >= size or not is_above(values, pool, side, keys[other], members[other], key, member):
                    break
            keys[place], members[place] = keys[other], members[other]
            places[members[place]], place = place << 1 | side, other
        keys[place], members[place], places[member] = key, member, place << 1 | side

    @inline
    def push(values: Multiset, pool: Pool, side: int, key: int, member: int) -> None:
        values.totals[side] += 1
        put(values, pool, side, values.totals[side] - 1, key if side == UPPER else ~key, member)

    @inline
    def insert(values: Multiset, pool: Pool, key: int, member: int) -> None:
        totals, table, _ = values
        is_low = totals[LOWER] > 0 and is_above(
            values, pool, UPPER, key, member, root_key(values, LOWER), table[MEMBER + LOWER, 0]
        )
        push(values, pool, LOWER if is_low else UPPER, key, member)

    @inline
    def remove(values: Multiset, pool: Pool, member: int) -> None:
        totals, table, _ = values
        place, side = table[_HEAP_PLACE, member] >> 1, table[_HEAP_PLACE, member] & 1
        last = totals[side] = totals[side] - 1
        if place < last:
            put(values, pool, side, place, table[_KEY + side, last], table[MEMBER + side, last])

    @inline
    def divide_at(values: Multiset, pool: Pool, size: int) -> None:
        while values.totals[LOWER] != size:
            side = int(values.totals[LOWER] < size)
            key, member = root_key(values, side), values.table[MEMBER + side, 0]
            remove(values, pool, member)
            push(values, pool, 1 - side, key, member)

    return Heaps(insert, remove, divide_at)


#: For values whose keys alone order them.
PLAIN_HEAPS = heaps_with(None)
