"""Quantiles, by linear interpolation between the two nearest values.

The approximate one is the exact quantile of values rounded to seven significant bits. That leaves 64 values between
one power of two and the next, so a tile is a map from each to its count, and merging is exact. In a backfill both slide
over the two heaps of a `Multiset`.
"""

import sys
from collections.abc import Callable
from dataclasses import replace

from fulmen.errors import DefinitionError
from fulmen.operators.aggregator import Aggregate, Aggregator, Context, SlidingAggregator, State, keyed
from fulmen.operators.frequencies import add_to_tally, prepare_tally, save_tally
from fulmen.operators.jit import Bytes, Ints, inline
from fulmen.operators.machine import (
    cell_from_float,
    float_from_cell,
    unsigned_remainder,
)
from fulmen.operators.multisets import (
    LOWER,
    PLAIN_HEAPS,
    UPPER,
    Multiset,
    root_key,
)
from fulmen.operators.node import Params
from fulmen.operators.types import INT_MAX, NULL, VALID, DType
from fulmen.operators.values import (
    count_at,
    entry_count,
    head_bytes,
    intern,
    item_at,
    mix,
    put_entry,
    reserve,
    text_of,
)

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
    insert, remove, divide_at = PLAIN_HEAPS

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
    update=keyed(_append_key, _key),
    finalize=_quantile_of_keys,
    slide_with=_sliding_quantile(_key),
)
_ROUNDED_QUANTILE = Aggregator(
    takes=(DType.FLOAT,),
    gives=DType.FLOAT,
    initial=(0, 0, 0),
    update=keyed(add_to_tally, _rounded_key),
    merge=_merge_counts,
    finalize=_quantile_of_counts,
    prepare=prepare_tally,
    save=save_tally,
    walk_with=replace(_EXACT_QUANTILE, update=keyed(_append_key, _rounded_key), slide_with=None),
    slide_with=_sliding_quantile(_rounded_key),
)


def _read_q(params: Params) -> int:
    if not 0 <= params["q"] <= 1:
        raise DefinitionError(f"a quantile is from 0 to 1, such as 0.95, not {params['q']}")
    return cell_from_float(params["q"])


QUANTILE = Aggregate(name="quantile", params={"q": float}, param=_read_q, overloads=[_EXACT_QUANTILE])
APPROX_QUANTILE = Aggregate(name="approx_quantile", params={"q": float}, param=_read_q, overloads=[_ROUNDED_QUANTILE])
