"""The aggregates whose state has a fixed size, and those that read only a window's newest events."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fulmen.errors import DefinitionError
from fulmen.operators.aggregator import (
    TIME_SLOT,
    Accumulator,
    Aggregate,
    AggregateKernels,
    AggregateState,
    Chains,
    Fold,
    Mergeable,
    Scanned,
    TileKernelSpec,
    accumulate,
    count_param,
    fill_results,
    fold,
)
from fulmen.operators.collections import mean_of_vectors
from fulmen.operators.jit import Slots, inline
from fulmen.operators.machine import add_checked, cell_from_float, float_from_cell
from fulmen.operators.node import Params
from fulmen.operators.streams import LONGEST_WINDOW
from fulmen.operators.types import INT_MAX, INT_MIN, NULL, OVERFLOW, SECOND, VALID, DType, list_of
from fulmen.operators.values import (
    Pool,
    bytes_at,
    compare,
    count_at,
    entry_count,
    head_bytes,
    intern,
    intern_entries,
    item_at,
    put_entry,
    put_pooled_entry,
    reserve,
    text_of,
    writer_for,
)

# The aggregates that need only the edges of a window: `count`, `first`, `last` and `seconds_since_last`.

_NULL = 0, NULL


def _by_edges(
    gives: DType, rule: Callable[..., tuple[Any, int]], over_nothing: tuple[int, int], summary: TileKernelSpec
) -> AggregateKernels:
    """`rule(scan, row, value_slot, far_rank, near_rank)` gives (value, status) for a window that holds events."""

    def build(given: DType, form: AggregateKernels, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
        # A rule that passes on an event's value does so as a cell, whatever its type.
        write = writer_for(DType.INT if form.gives is taken else form.gives)

        def read_edges(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
            fill_results(scan, first_slot, first_slot + len(far_cuts), over_nothing)
            for position in range(len(scan.rows)):
                row, ranks = np.uint32(scan.rows[position]), scan.ranks[position]
                for chain in chains:
                    near, window = np.int64(ranks[chain["near_cut"]]), np.int64(chain["stop"]) - 1
                    while window >= chain["start"]:
                        far = np.int64(ranks[far_cuts[np.uint64(window)]])
                        if far == near:
                            break
                        value, outcome = rule(scan, row, chain["value"], far, near)
                        slot = np.uint64(first_slot + window)
                        scan.results[slot, row], scan.result_status[slot, row] = write(value, outcome)
                        window -= 1

        return read_edges

    return AggregateKernels(gives, build, lambda given, form, taken: summary, walks=False)


@inline
def _count(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[int, int]:
    return near - far, VALID


@inline
def _seconds_since_last(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[float, int]:
    return (scan.at[row] - scan.cells[TIME_SLOT, scan.selected[np.uint64(near - 1)]]) / SECOND, VALID


@inline
def _first(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[int, int]:
    if near == far:
        return 0, NULL
    event = scan.selected[far]
    return scan.cells[value, event], int(scan.status[value, event])


@inline
def _last(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[int, int]:
    return _first(scan, row, value, max(far, near - 1), near)


_keep_newer = inline(lambda a, b, count, older_a, older_b, older_count, param, pool: (a, b))
_keep_older = inline(lambda a, b, count, older_a, older_b, older_count, param, pool: (older_a, older_b))


def _one_event(
    rule: Callable[..., tuple[int, int]], merge: Callable[..., tuple[int, int]], pooled: bool
) -> TileKernelSpec:
    """A summary that holds one event's cell and status."""

    @inline
    def of_events(scan: Scanned, chain: Any, far: int, near: int) -> tuple[int, int, int, int]:
        cell, status = rule(scan, 0, chain["value"], far, near)
        return near - far, VALID, cell, status

    finish = inline(lambda cell, status, count, at, param, pool: (cell, status) if count else (0, NULL))
    return TileKernelSpec(of_events, merge, finish, pooled)


@inline
def _seconds_since(time: int, status: int, count: int, at: int, param: int, pool: Pool) -> tuple[int, int]:
    return (cell_from_float((at - time) / SECOND), VALID) if count else (0, NULL)


# An aggregate without a value has the events' times in its place.
_NEWEST_TIME = _one_event(_last, _keep_newer, pooled=False)
_COUNTED = replace(_NEWEST_TIME, finish=inline(lambda a, b, count, at, param, pool: (count, VALID)))

COUNT = Aggregate(name="count", forms={None: _by_edges(DType.INT, _count, (0, VALID), _COUNTED)})
SECONDS_SINCE_LAST = Aggregate(
    name="seconds_since_last",
    forms={None: _by_edges(DType.FLOAT, _seconds_since_last, _NULL, replace(_NEWEST_TIME, finish=_seconds_since))},
)
FIRST = Aggregate(
    name="first",
    generic=lambda dtype: _by_edges(dtype, _first, _NULL, _one_event(_first, _keep_older, dtype.is_pooled)),
)
LAST = Aggregate(
    name="last",
    generic=lambda dtype: _by_edges(dtype, _last, _NULL, _one_event(_last, _keep_newer, dtype.is_pooled)),
)


# Sums, means, spreads and extremes. Each window is folded from its own events alone, so others leave no trace.

BOOL, INT, FLOAT, STR, DATETIME = DType.BOOL, DType.INT, DType.FLOAT, DType.STR, DType.DATETIME


@inline
def _add_exactly(state: tuple[int, int], value: int, count: int, pool: Pool) -> tuple[int, int]:
    """The true sum is `total + carries * 2**64`, so it may leave 64 bits on the way and come back."""
    total, carries = state
    total, overflowed = add_checked(total, value)
    if overflowed:
        carries += 1 if value > 0 else -1
    return total, carries


@inline
def _merge_exactly(
    state: tuple[int, int], count: int, older: tuple[int, int], more: int, pool: Pool
) -> tuple[int, int]:
    return _add_exactly((state[0], state[1] + older[1]), older[0], count, pool)


@inline
def _exact_sum(state: tuple[int, int], count: int) -> tuple[int, int]:
    total, carries = state
    return total, OVERFLOW if carries else VALID


@inline
def _exact_mean(state: tuple[int, int], count: int) -> tuple[float, int]:
    total, carries = state
    return (total + carries * 2.0**64) / count, VALID


_EXACT_TOTAL = AggregateState((0, 0), _add_exactly)
_TOTAL = AggregateState(0.0, inline(lambda total, value, count, pool: total + value))
_merge_totals = inline(lambda total, count, older, older_count, pool: total + older)

SUM = Aggregate(
    name="sum",
    forms={
        INT: fold(INT, _EXACT_TOTAL, _merge_exactly, _exact_sum),
        FLOAT: fold(FLOAT, _TOTAL, _merge_totals, inline(lambda total, count: (total, VALID))),
    },
)
MEAN = Aggregate(
    name="mean",
    generic=mean_of_vectors,
    forms={
        INT: fold(FLOAT, _EXACT_TOTAL, _merge_exactly, _exact_mean),
        FLOAT: fold(FLOAT, _TOTAL, _merge_totals, inline(lambda total, count: (total / count, VALID))),
    },
)


@inline
def _add_to_moments(state: tuple[float, float], value: float, count: int, pool: Pool) -> tuple[float, float]:
    """Welford's update of the mean and of the sum of squared deviations from it."""
    mean, squares = state
    deviation = value - mean
    # The reciprocal does not wait for the previous event's result, as a division would.
    mean += deviation * (1.0 / count)
    return mean, squares + deviation * (value - mean)


@inline
def _merge_moments(
    state: tuple[float, float], count: int, older: tuple[float, float], older_count: int, pool: Pool
) -> tuple[float, float]:
    """Chan's formula for the moments of two sets together."""
    gap, share = older[0] - state[0], older_count / (count + older_count)
    return state[0] + gap * share, state[1] + older[1] + gap * gap * count * share


@inline
def _add_to_spread(state: tuple[float, float, float], value: float, count: int, pool: Pool) -> tuple[float, ...]:
    """Youngs and Cramer's update. It is as stable as Welford's, and each value waits for only one addition.

    Values are taken from the first, so that equal ones give exactly zero.
    """
    origin, total, squares = state
    origin = value if count == 1 else origin
    size = float(count)
    total += value - origin
    gap = (value - origin) * size - total
    return origin, total, squares + gap * (gap / max(size * (size - 1.0), 1.0))


@inline
def _variance(squares: float, count: int) -> tuple[float, int]:
    return squares / (count - 1), VALID if count > 1 else NULL


@inline
def _deviation(squares: float, count: int) -> tuple[float, int]:
    variance, status = _variance(squares, count)
    return math.sqrt(variance), status


_MOMENTS = AggregateState((0.0, 0.0), _add_to_moments)
_SPREAD = AggregateState((0.0, 0.0, 0.0), _add_to_spread, kept=inline(lambda state: state[2]), costly=True)


def _spread(name: str, finish: Callable[[float, int], tuple[float, int]]) -> Aggregate:
    """A summary has room for two numbers, so it keeps Welford's moments."""
    of_moments = inline(lambda moments, count: finish(moments[1], count))
    summed_up = fold(FLOAT, _MOMENTS, _merge_moments, of_moments)
    return Aggregate(name=name, forms={FLOAT: replace(summed_up, build=Fold(_SPREAD, finish))})


VAR, STD = _spread("var", _variance), _spread("std", _deviation)


@inline
def _if_any(best: Any, count: int) -> tuple[Any, int]:
    return best, VALID if count else NULL


def _extreme(name: str, sign: int, worst_word: int, better: Callable[..., Any]) -> Aggregate:
    @inline
    def better_text(best: int, code: int, count: int, pool: Pool) -> int:
        return code if count == 1 or compare(text_of(pool, code), text_of(pool, best)) * sign > 0 else best

    def form(dtype: DType, worst: float, update: Callable[..., Any]) -> AggregateKernels:
        merge = inline(lambda best, count, older, older_count, pool: update(best, older, count + 1, pool))
        return fold(dtype, AggregateState(worst, update, costly=dtype is STR), merge, _if_any)

    inline(better)
    return Aggregate(
        name=name,
        forms={
            **{dtype: form(dtype, worst_word, better) for dtype in (BOOL, INT, DATETIME)},
            FLOAT: form(FLOAT, -sign * math.inf, better),
            STR: form(STR, 0, better_text),
        },
    )


MIN = _extreme("min", -1, INT_MAX, lambda best, value, count, pool: value if value < best else best)
MAX = _extreme("max", 1, INT_MIN, lambda best, value, count, pool: value if value > best else best)


# Aggregates in which newer events count for more: `decayed_sum` and `last_n`.

#: After so many half-lives nothing is left even of the largest float.
_MAX_HALF_LIVES = 2100

#: A sum as of its newest event, and that event's time. No weight is then above 1, however far apart the events are.
Decayed = tuple[float, int]

_write_float = writer_for(DType.FLOAT)


@inline
def _decay(value: float, age: int, half_life: int) -> float:
    half_lives = age / half_life
    if half_lives > _MAX_HALF_LIVES:
        return value * 0.0
    # In two steps, since the whole weight may underflow where the product does not.
    root: float = 2.0 ** (-0.5 * half_lives)
    return value * root * root


@inline
def _add_decayed(scan: Scanned, state: Decayed, value: float, event: int, count: int, half_life: int) -> Decayed:
    time = scan.cells[TIME_SLOT, event]
    newest = time if count == 1 else state[1]
    return state[0] + _decay(value, newest - time, half_life), newest


@inline
def _merge_decayed(
    total: int, newest: int, count: int, older: int, older_time: int, older_count: int, half_life: int, pool: Pool
) -> tuple[int, int]:
    older_now = _decay(float_from_cell(older), newest - older_time, half_life)
    return cell_from_float(float_from_cell(total) + older_now), newest


@inline
def _decayed_at(total: int, newest: int, count: int, at: int, half_life: int, pool: Pool) -> tuple[int, int]:
    return _write_float(_decay(float_from_cell(total), at - newest, half_life) + 0.0 if count else 0.0, VALID)


@inline
def _finish_decayed(scan: Scanned, state: Decayed, count: int, at: int, half_life: int) -> tuple[int, int]:
    return _decayed_at(cell_from_float(state[0]), state[1], count, at, half_life, scan.pool)


def _read_half_life(params: Params) -> int:
    if not 0 < params["half_life"] <= LONGEST_WINDOW:
        raise DefinitionError("a half-life is longer than zero, and at most 9,999 years")
    return int(params["half_life"])


_save_decayed = inline(lambda scan, state: (cell_from_float(state[0]), state[1]))

DECAYED_SUM = Aggregate(
    name="decayed_sum",
    params={"half_life": int},
    param=_read_half_life,
    forms={
        DType.FLOAT: accumulate(
            DType.FLOAT,
            Accumulator(inline(lambda scan, most: (0.0, 0)), _add_decayed, _finish_decayed),
            Mergeable(_save_decayed, _merge_decayed, _decayed_at, pooled=False),
        )
    },
)


# Until a list is finished, an item's count is NULL minus its status: 1 if valid, 0 if null, and negative if it failed.
# So a failure counts only if it is among the last n.


@inline
def _finish_list(code: int, b: int, count: int, at: int, n: int, pool: Pool) -> tuple[int, int]:
    items, lowest = text_of(pool, code if count else 0), 0
    for entry in range(entry_count(items)):
        lowest = min(lowest, count_at(items, entry))
    return (0, NULL - lowest) if lowest < 0 else (code if count else 0, VALID)


def _last_n(dtype: DType) -> AggregateKernels:
    is_pooled = dtype.is_pooled

    @inline
    def of_events(scan: Scanned, chain: Any, far: Any, near: Any) -> tuple[int, int, int, int]:
        size = min(near - far, chain["param"])
        cells, counts = scan.scratch[:size], scan.scratch[size : 2 * size]
        for entry in range(size):
            event = scan.selected[near - 1 - entry]
            cells[entry], counts[entry] = scan.cells[chain["value"], event], NULL - scan.status[chain["value"], event]
        return size, VALID, intern_entries(scan.pool, cells, counts, is_pooled), 0

    @inline
    def merge(a: int, b: int, count: int, c: int, d: int, older_count: int, n: int, pool: Pool) -> tuple[int, int]:
        if count >= n:
            return a, 0
        newer, older = text_of(pool, a), text_of(pool, c)
        draft = reserve(pool, len(newer) + len(older))
        if len(draft) < len(newer) + len(older):
            return 0, 0
        first_older = entry_count(newer)
        size = min(n, first_older + entry_count(older))
        end = head_bytes(size)
        for entry in range(size):
            items, place = (newer, entry) if entry < first_older else (older, entry - first_older)
            if is_pooled:
                end = put_pooled_entry(draft, entry, bytes_at(items, place), count_at(items, place), end)
            else:
                put_entry(draft, entry, item_at(items, place), count_at(items, place))
        return intern(pool, draft[:end]), 0

    def build(given: DType, form: AggregateKernels, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
        def list_newest(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
            for position in range(len(scan.rows)):
                row, ranks = scan.rows[position], scan.ranks[position]
                for chain in chains:
                    for window in range(chain["start"], chain["stop"]):
                        far, near = np.int64(ranks[far_cuts[window]]), np.int64(ranks[chain["near_cut"]])
                        size, _, code, _ = of_events(scan, chain, far, near)
                        slot, outcome = first_slot + window, _finish_list(code, 0, size, 0, 0, scan.pool)
                        scan.results[slot, row], scan.result_status[slot, row] = outcome

        return list_newest

    return AggregateKernels(
        list_of(dtype), build, lambda given, form, taken: TileKernelSpec(of_events, merge, _finish_list, pooled=True)
    )


LAST_N = Aggregate(name="last_n", params={"n": int}, param=count_param, generic=_last_n)
