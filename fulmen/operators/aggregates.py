"""The aggregates that keep a few values of a window: its edges, sums, moments and extremes, and its newest events.

Each is an `Aggregator`, whose docstring has the contract. A window's state comes from its own events alone, so a value
that has left the window leaves no trace.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fulmen.errors import DefinitionError
from fulmen.operators.aggregator import Aggregate, Aggregator, Context, Reads, State, count_param
from fulmen.operators.jit import Bytes, inline
from fulmen.operators.machine import add_checked, cell_from_float, store_word
from fulmen.operators.node import Params
from fulmen.operators.streams import LONGEST_WINDOW
from fulmen.operators.types import INT_MAX, INT_MIN, NULL, OVERFLOW, SECOND, VALID, VALUE_TYPES, DType, Kind, list_of
from fulmen.operators.values import (
    WORD_BYTES,
    Pool,
    bytes_at,
    compare,
    count_at,
    entry_count,
    head_bytes,
    intern,
    intern_entries,
    item_at,
    number_at,
    put_entry,
    put_pooled_entry,
    reserve,
    text_of,
)

INT, FLOAT, STR = DType.INT, DType.FLOAT, DType.STR

_EPSILON = sys.float_info.epsilon
#: Below this, the square of a number loses digits to underflow.
_MIN_SQUARABLE = 1e-150
#: After so many half-lives nothing is left even of the largest float.
_MAX_HALF_LIVES = 2100

_keep_newer = inline(lambda newer, newer_count, older, older_count, context: newer)
_keep_older = inline(lambda newer, newer_count, older, older_count, context: older)


# `count`, `seconds_since_last`, `first` and `last` read only the edges of a window.

COUNT = Aggregate(
    name="count",
    arity=0,
    overloads=[
        Aggregator(
            takes=(),
            gives=INT,
            initial=(),
            update=inline(lambda state, values, count, context: state),
            merge=_keep_newer,
            finalize=inline(lambda state, count, context: (count, VALID)),
            reads=Reads.NONE,
        )
    ],
)
SECONDS_SINCE_LAST = Aggregate(
    name="seconds_since_last",
    arity=0,
    overloads=[
        Aggregator(
            takes=(),
            gives=FLOAT,
            initial=(0,),
            update=inline(lambda state, values, count, context: values),
            merge=_keep_newer,
            finalize=inline(lambda state, count, context: ((context.at - state[0]) / SECOND, VALID if count else NULL)),
            reads_time=True,
            reads=Reads.NEWEST,
        )
    ],
)

_take_event = inline(lambda state, values, count, context: values[0])
_give_event = inline(lambda state, count, context: (state[0], state[1]))


def _edge(name: str, reads: Reads, merge: Callable[..., State]) -> Aggregate:
    """The state is one event's cell and status."""

    def aggregator(dtype: DType) -> Aggregator:
        return Aggregator(
            takes=(dtype,),
            gives=dtype,
            initial=(0, NULL),
            update=_take_event,
            merge=merge,
            finalize=_give_event,
            keeps_nulls=True,
            codes=(0,) if dtype.is_pooled else (),
            reads=reads,
        )

    return Aggregate(name=name, generic=aggregator, quotes_events=True)


FIRST = _edge("first", Reads.OLDEST, _keep_older)
LAST = _edge("last", Reads.NEWEST, _keep_newer)


# `sum` and `mean`. The state of ints is (total, carries), and their true sum is `total + carries * 2**64`. So it may
# leave 64 bits on the way and come back.


@inline
def _add_exactly(state: State, values: State, count: int, context: Context) -> State:
    total, carries = state
    total, overflowed = add_checked(total, values[0])
    if overflowed:
        carries += 1 if values[0] > 0 else -1
    return total, carries


@inline
def _merge_exactly(newer: State, newer_count: int, older: State, older_count: int, context: Context) -> State:
    return _add_exactly((newer[0], newer[1] + older[1]), (older[0],), newer_count, context)


_INT_SUM = Aggregator(
    takes=(INT,),
    gives=INT,
    initial=(0, 0),
    update=_add_exactly,
    merge=_merge_exactly,
    finalize=inline(lambda state, count, context: (state[0], OVERFLOW if state[1] else VALID)),
    fused=True,
)
_FLOAT_SUM = Aggregator(
    takes=(FLOAT,),
    gives=FLOAT,
    initial=(0.0,),
    update=inline(lambda state, values, count, context: (state[0] + values[0],)),
    merge=inline(lambda newer, newer_count, older, older_count, context: (newer[0] + older[0],)),
    finalize=inline(lambda state, count, context: (state[0], VALID)),
    fused=True,
)
_int_mean = inline(lambda state, count, context: ((state[0] + state[1] * 2.0**64) / count, VALID))
_float_mean = inline(lambda state, count, context: (state[0] / count, VALID))


@inline
def _add_vector(state: State, values: State, count: int, context: Context) -> State:
    """The sums are at the start of the scratch space, and the state is their number."""
    vector, sums = text_of(context.pool, values[0]), context.scratch.view(np.float64)
    for place in range(len(vector) // WORD_BYTES):
        sums[place] = number_at(vector, place) + (sums[place] if count > 1 else 0.0)
    return (len(vector) // WORD_BYTES,)


@inline
def _vector_sums(state: State, context: Context) -> Bytes:
    return context.scratch[: state[0]].view(np.uint8)


@inline
def _merge_vectors(newer: State, newer_count: int, older: State, older_count: int, context: Context) -> State:
    left, right = text_of(context.pool, newer[0]), text_of(context.pool, older[0])
    draft = reserve(context.pool, len(left))
    if min(len(draft), len(right)) < len(left):
        return (0,)
    for place in range(len(left) // WORD_BYTES):
        store_word(draft, place * WORD_BYTES, cell_from_float(number_at(left, place) + number_at(right, place)))
    return (intern(context.pool, draft),)


@inline
def _divide_vector(sums: Bytes, count: int, pool: Pool) -> tuple[int, int]:
    draft = reserve(pool, len(sums))
    if count == 0 or len(draft) < len(sums):
        return 0, NULL
    for place in range(len(sums) // WORD_BYTES):
        if not abs(number_at(sums, place)) < math.inf:
            return 0, NULL
        store_word(draft, place * WORD_BYTES, cell_from_float(number_at(sums, place) / count))
    return intern(pool, draft), VALID


def _vector_mean(dtype: DType) -> Aggregator | None:
    if dtype.kind is not Kind.VECTOR:
        return None
    walked = Aggregator(
        takes=(dtype,),
        gives=dtype,
        initial=(0,),
        update=_add_vector,
        finalize=inline(
            lambda state, count, context: _divide_vector(_vector_sums(state, context), count, context.pool)
        ),
    )
    return replace(
        walked,
        save=inline(lambda state, count, context: intern(context.pool, _vector_sums(state, context))),
        merge=_merge_vectors,
        finalize=inline(
            lambda state, count, context: _divide_vector(text_of(context.pool, state[0]), count, context.pool)
        ),
        walk_with=walked,
    )


SUM = Aggregate(name="sum", overloads=[_INT_SUM, _FLOAT_SUM])
MEAN = Aggregate(
    name="mean",
    overloads=[replace(_INT_SUM, gives=FLOAT, finalize=_int_mean), replace(_FLOAT_SUM, finalize=_float_mean)],
    generic=_vector_mean,
)


# `var`, `std`, `skew`, `kurtosis` and `corr` measure every value from an origin, which is the newest of them. So a
# large offset costs no digits, and equal values give exactly zero.


@inline
def _add_to_spread(state: State, values: State, count: int, context: Context) -> State:
    """Youngs and Cramer's update. It is as stable as Welford's, and each value waits for only one addition."""
    squares, origin, total = state
    origin = values[0] if count == 1 else origin
    size = float(count)
    total += values[0] - origin
    gap = (values[0] - origin) * size - total
    return squares + gap * (gap / max(size * (size - 1.0), 1.0)), origin, total


@inline
def _merge_spreads(newer: State, newer_count: int, older: State, older_count: int, context: Context) -> State:
    """Chan's formula, written for totals."""
    squares, origin, total = newer
    size, older_size = float(newer_count), float(older_count)
    older_total = older[2] + (older[1] - origin) * older_size
    gap = older_total * size - total * older_size
    return squares + older[0] + gap * (gap / (size * older_size * (size + older_size))), origin, total + older_total


_VARIANCE = Aggregator(
    takes=(FLOAT,),
    gives=FLOAT,
    initial=(0.0, 0.0, 0.0),
    update=_add_to_spread,
    merge=_merge_spreads,
    finalize=inline(lambda state, count, context: (state[0] / (count - 1), VALID if count > 1 else NULL)),
    fused=True,
    costly=True,
    final_words=1,
)
_deviation = inline(lambda state, count, context: (math.sqrt(state[0] / (count - 1)), VALID if count > 1 else NULL))

VAR = Aggregate(name="var", overloads=[_VARIANCE])
STD = Aggregate(name="std", overloads=[replace(_VARIANCE, finalize=_deviation)])


@inline
def _merge_moments(newer: State, newer_count: int, older: State, older_count: int, context: Context) -> State:
    """Pébay's formulas. After the origin and the mean come the sums of the deviations' powers, second to fourth."""
    origin, mean, m2, m3, m4 = newer
    older_origin, older_mean, older_m2, older_m3, older_m4 = older
    share, older_share = newer_count / (newer_count + older_count), older_count / (newer_count + older_count)
    gap = (older_origin - origin) + (older_mean - mean)
    between = gap * gap * newer_count * older_share

    m4 += older_m4 + between * gap * gap * (share * share - share * older_share + older_share * older_share)
    m4 += 6 * gap * gap * (share * share * older_m2 + older_share * older_share * m2)
    m4 += 4 * gap * (share * older_m3 - older_share * m3)
    m3 += older_m3 + between * gap * (share - older_share) + 3 * gap * (share * older_m2 - older_share * m2)
    return origin, mean + gap * older_share, m2 + older_m2 + between, m3, m4


@inline
def _add_to_moments(state: State, values: State, count: int, context: Context) -> State:
    alone = values[0], 0.0, 0.0, 0.0, 0.0
    return _merge_moments(state, count - 1, alone, 1, context) if count > 1 else alone


@inline
def _shape_status(state: State, count: int) -> int:
    """As in Polars, values that differ only by the rounding of their mean have no shape."""
    origin, mean, m2, _, _ = state
    noise = _EPSILON * (origin + mean)
    return VALID if max(noise * noise, _MIN_SQUARABLE) < m2 / count < math.inf else NULL


@inline
def _skew(state: State, count: int, context: Context) -> tuple[float, int]:
    _, _, m2, m3, _ = state
    return m3 / m2 * math.sqrt(count / m2), _shape_status(state, count)


@inline
def _kurtosis(state: State, count: int, context: Context) -> tuple[float, int]:
    _, _, m2, _, m4 = state
    return m4 / m2 / m2 * count - 3, _shape_status(state, count)


_SKEW = Aggregator(
    takes=(FLOAT,), gives=FLOAT, initial=(0.0,) * 5, update=_add_to_moments, merge=_merge_moments, finalize=_skew
)

SKEW = Aggregate(name="skew", overloads=[_SKEW])
KURTOSIS = Aggregate(name="kurtosis", overloads=[replace(_SKEW, finalize=_kurtosis)])


@inline
def _merge_pairs(newer: State, newer_count: int, older: State, older_count: int, context: Context) -> State:
    """Chan's formula. After the origins and the means come the sums of the products of the deviations."""
    x_origin, y_origin, x_mean, y_mean, xx, yy, xy = newer
    older_x_origin, older_y_origin, older_x_mean, older_y_mean, older_xx, older_yy, older_xy = older
    older_share = older_count / (newer_count + older_count)
    x_gap = (older_x_origin - x_origin) + (older_x_mean - x_mean)
    y_gap = (older_y_origin - y_origin) + (older_y_mean - y_mean)
    weight = newer_count * older_share
    xx += older_xx + x_gap * x_gap * weight
    yy += older_yy + y_gap * y_gap * weight
    xy += older_xy + x_gap * y_gap * weight
    return x_origin, y_origin, x_mean + x_gap * older_share, y_mean + y_gap * older_share, xx, yy, xy


@inline
def _add_pair(state: State, values: State, count: int, context: Context) -> State:
    alone = values[0], values[1], 0.0, 0.0, 0.0, 0.0, 0.0
    return _merge_pairs(state, count - 1, alone, 1, context) if count > 1 else alone


@inline
def _correlation(state: State, count: int, context: Context) -> tuple[float, int]:
    _, _, _, _, xx, yy, xy = state
    if not (xx > _MIN_SQUARABLE and yy > _MIN_SQUARABLE and xx * yy < math.inf):
        return 0.0, NULL
    return max(-1.0, min(1.0, xy / math.sqrt(xx * yy))), VALID


_CORRELATION = Aggregator(
    takes=(FLOAT, FLOAT), gives=FLOAT, initial=(0.0,) * 7, update=_add_pair, merge=_merge_pairs, finalize=_correlation
)

CORR = Aggregate(name="corr", arity=2, overloads=[_CORRELATION])


# `min`, `max`, `min_by` and `max_by`. An older value has to be strictly better, so the newest of equal ones stays.

#: `(value, best, pool)`: whether the value is better than the best so far.
Better = Callable[[Any, Any, Pool], bool]

_less = inline(lambda value, best, pool: value < best)
_greater = inline(lambda value, best, pool: value > best)
_less_text = inline(lambda code, best, pool: compare(text_of(pool, code), text_of(pool, best)) < 0)
_greater_text = inline(lambda code, best, pool: compare(text_of(pool, code), text_of(pool, best)) > 0)
_best_if_any = inline(lambda state, count, context: (state[0], VALID if count else NULL))


def _extreme(dtype: DType, better: Better, worst: float) -> Aggregator:
    is_text = dtype is STR

    @inline
    def update(state: State, values: State, count: int, context: Context) -> State:
        # No text is worse than all others, so the first one is taken without a comparison.
        return values if (is_text and count == 1) or better(values[0], state[0], context.pool) else state

    @inline
    def merge(newer: State, newer_count: int, older: State, older_count: int, context: Context) -> State:
        return older if better(older[0], newer[0], context.pool) else newer

    return Aggregator(
        takes=(dtype,),
        gives=dtype,
        initial=(worst,),
        update=update,
        merge=merge,
        finalize=_best_if_any,
        codes=(0,) if is_text else (),
        fused=True,
        costly=is_text,
    )


def _extremes(name: str, better: Better, better_text: Better, worst_word: int, worst_float: float) -> Aggregate:
    of_words = _extreme(INT, better, worst_word)
    overloads = [replace(of_words, takes=(dtype,), gives=dtype) for dtype in (DType.BOOL, INT, DType.DATETIME)]
    overloads += [_extreme(FLOAT, better, worst_float), _extreme(STR, better_text, 0)]
    return Aggregate(name=name, overloads=overloads, quotes_events=True)


MIN = _extremes("min", _less, _less_text, INT_MAX, math.inf)
MAX = _extremes("max", _greater, _greater_text, INT_MIN, -math.inf)


def _extreme_by(name: str, better_number: Better, better_text: Better) -> Aggregate:
    """The state is the chosen event's cell and status, and its value of `by`."""

    def aggregator(dtype: DType, by_type: DType) -> Aggregator | None:
        if by_type not in VALUE_TYPES:
            return None
        better = better_text if by_type is STR else better_number

        @inline
        def update(state: State, values: State, count: int, context: Context) -> State:
            (cell, status), by = values
            return (cell, status, by) if count == 1 or better(by, state[2], context.pool) else state

        @inline
        def merge(newer: State, newer_count: int, older: State, older_count: int, context: Context) -> State:
            return older if better(older[2], newer[2], context.pool) else newer

        return Aggregator(
            takes=(dtype, by_type),
            gives=dtype,
            initial=(0, NULL, 0.0 if by_type is FLOAT else 0),
            update=update,
            merge=merge,
            finalize=_give_event,
            keeps_nulls=True,
            codes=tuple(place for place, held in ((0, dtype), (2, by_type)) if held.is_pooled),
        )

    return Aggregate(name=name, arity=2, generic=aggregator, quotes_events=True)


MIN_BY = _extreme_by("min_by", _less, _less_text)
MAX_BY = _extreme_by("max_by", _greater, _greater_text)


# `decayed_sum`. The state is the sum as of its newest event, and that event's time. No weight is then above 1, however
# far apart the events are.


@inline
def _decay(value: float, age: int, half_life: int) -> float:
    half_lives = age / half_life
    if half_lives > _MAX_HALF_LIVES:
        return value * 0.0
    # In two steps, since the whole weight may underflow where the product does not.
    root: float = 2.0 ** (-0.5 * half_lives)
    return value * root * root


@inline
def _merge_decayed(newer: State, newer_count: int, older: State, older_count: int, context: Context) -> State:
    newest = newer[1] if newer_count else older[1]
    return newer[0] + _decay(older[0], newest - older[1], context.param), newest


@inline
def _decayed_now(state: State, count: int, context: Context) -> tuple[float, int]:
    return _decay(state[0], context.at - state[1], context.param) + 0.0 if count else 0.0, VALID


def _read_half_life(params: Params) -> int:
    if not 0 < params["half_life"] <= LONGEST_WINDOW:
        raise DefinitionError("a half-life is longer than zero, and at most 9,999 years")
    return int(params["half_life"])


DECAYED_SUM = Aggregate(
    name="decayed_sum",
    params={"half_life": int},
    param=_read_half_life,
    overloads=[
        Aggregator(
            takes=(FLOAT,),
            gives=FLOAT,
            initial=(0.0, 0),
            update=inline(lambda state, values, count, context: _merge_decayed(state, count - 1, values, 1, context)),
            merge=_merge_decayed,
            finalize=_decayed_now,
            reads_time=True,
        )
    ],
)


# `last_n`. The state is the list's length, and the scratch space has its cells and then their counts. Until the list is
# finalized, an item's count is NULL minus its status: 1 if valid, 0 if null, and negative if it failed. So a failure
# matters only if it is among the last n.

_prepare_list = inline(lambda previous, max_count, context: (max_count,))


@inline
def _add_item(state: State, values: State, count: int, context: Context) -> State:
    cell, status = values[0]
    context.scratch[count - 1], context.scratch[state[0] + count - 1] = cell, NULL - status
    return state


@inline
def _finalize_list(state: State, count: int, context: Context) -> tuple[int, int]:
    items, lowest = text_of(context.pool, state[0]), 0
    for entry in range(entry_count(items)):
        lowest = min(lowest, count_at(items, entry))
    return state[0], NULL - lowest if lowest < 0 else VALID


def _last_n(dtype: DType) -> Aggregator:
    is_pooled = dtype.is_pooled

    @inline
    def save(state: State, count: int, context: Context) -> int:
        size = state[0]
        return intern_entries(context.pool, context.scratch[:size], context.scratch[size : 2 * size], is_pooled)

    @inline
    def merge(newer: State, newer_count: int, older: State, older_count: int, context: Context) -> State:
        if newer_count >= context.param:
            return newer
        newer_items, older_items = text_of(context.pool, newer[0]), text_of(context.pool, older[0])
        draft = reserve(context.pool, len(newer_items) + len(older_items))
        if len(draft) < len(newer_items) + len(older_items):
            return (0,)
        first_older = entry_count(newer_items)
        size = min(context.param, first_older + entry_count(older_items))
        end = head_bytes(size)
        for entry in range(size):
            items, place = (newer_items, entry) if entry < first_older else (older_items, entry - first_older)
            if is_pooled:
                end = put_pooled_entry(draft, entry, bytes_at(items, place), count_at(items, place), end)
            else:
                put_entry(draft, entry, item_at(items, place), count_at(items, place))
        return (intern(context.pool, draft[:end]),)

    return Aggregator(
        takes=(dtype,),
        gives=list_of(dtype),
        initial=(0,),
        update=_add_item,
        merge=merge,
        finalize=_finalize_list,
        keeps_nulls=True,
        prepare=_prepare_list,
        save=save,
        reads=Reads.NEWEST_N,
    )


LAST_N = Aggregate(name="last_n", params={"n": int}, param=count_param, generic=_last_n, quotes_events=True)
