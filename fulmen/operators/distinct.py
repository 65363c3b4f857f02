"""The number of distinct values in a window: exact, by a hash table, or estimated, by HyperLogLog.

Both keep the bulk of their state in the scratch space. The estimate's can also be saved in the pool and merged exactly,
so it is served from tiles. In a backfill both slide over a `Multiset`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fulmen.operators.aggregator import Aggregate, Aggregator, Context, SlidingAggregator, State, keyed
from fulmen.operators.hashing import HASHES
from fulmen.operators.jit import inline
from fulmen.operators.machine import (
    multiply_checked,
    shift_right,
    trailing_zeros,
)
from fulmen.operators.multisets import (
    CELL,
    COUNT,
    OWN_TOTALS,
    Multiset,
    change_count,
    has_changes,
    number_of,
    take_change,
)
from fulmen.operators.types import VALID, VALUE_TYPES, DType
from fulmen.operators.values import (
    WORD_BYTES,
    Pool,
    canonical_float,
    intern,
    key_reader,
    reserve,
    text_of,
)

# `n_unique`: an open-addressing hash table of the values.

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


_count_distinct = inline(lambda state, count, context: (state[0], VALID))


def _n_unique(dtype: DType) -> Aggregator:
    cell_of = key_reader(dtype)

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
        update=keyed(_add_to_set, canonical_float) if dtype is DType.FLOAT else _add_to_set,
        finalize=_count_distinct,
        prepare=_prepare_set,
        slide_with=SlidingAggregator(slide, inline(lambda window, count, context: (window.totals[OWN_TOTALS], VALID))),
    )


N_UNIQUE = Aggregate(name="n_unique", overloads=[*map(_n_unique, VALUE_TYPES)])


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
