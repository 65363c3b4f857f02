"""The aggregates. Each window is computed from its own events alone, so a value that has left it leaves no trace."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fulmen.operators.cells import canonical_float
from fulmen.operators.edges import by_edges
from fulmen.operators.folds import fold
from fulmen.operators.jit import Slots, inline
from fulmen.operators.machine import add_checked, cell_from_float, float_from_cell, multiply_checked, shift_right
from fulmen.operators.status import NULL, OVERFLOW, VALID
from fulmen.operators.text import Pool, compare, text_of
from fulmen.operators.types import INT_MAX, INT_MIN, SECOND, VALUE_TYPES, DType
from fulmen.operators.vectors import mean_of_vectors
from fulmen.operators.windows import TIME_SLOT, Aggregate, Chains, Fold, Form, Running, Scanned, Summary

BOOL, INT, FLOAT, STR, DATETIME = DType.BOOL, DType.INT, DType.FLOAT, DType.STR, DType.DATETIME

_NULL = 0, NULL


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


def _one_event(rule: Callable[..., tuple[int, int]], merge: Callable[..., tuple[int, int]], pooled: bool) -> Summary:
    """A summary that holds one event's cell and status."""

    @inline
    def of_events(scan: Scanned, chain: Any, far: int, near: int) -> tuple[int, int, int, int]:
        cell, status = rule(scan, 0, chain["value"], far, near)
        return near - far, VALID, cell, status

    finish = inline(lambda cell, status, count, at, param, pool: (cell, status) if count else (0, NULL))
    return Summary(of_events, merge, finish, pooled)


@inline
def _seconds_since(time: int, status: int, count: int, at: int, param: int, pool: Pool) -> tuple[int, int]:
    return (cell_from_float((at - time) / SECOND), VALID) if count else (0, NULL)


# An aggregate without a value has the events' times in its place.
_NEWEST_TIME = _one_event(_last, _keep_newer, pooled=False)
_COUNTED = replace(_NEWEST_TIME, finish=inline(lambda a, b, count, at, param, pool: (count, VALID)))

COUNT = Aggregate(name="count", forms={None: by_edges(INT, _count, (0, VALID), _COUNTED)})
SECONDS_SINCE_LAST = Aggregate(
    name="seconds_since_last",
    forms={None: by_edges(FLOAT, _seconds_since_last, _NULL, replace(_NEWEST_TIME, finish=_seconds_since))},
)
FIRST = Aggregate(
    name="first",
    generic=lambda dtype: by_edges(dtype, _first, _NULL, _one_event(_first, _keep_older, dtype.is_pooled)),
)
LAST = Aggregate(
    name="last",
    generic=lambda dtype: by_edges(dtype, _last, _NULL, _one_event(_last, _keep_newer, dtype.is_pooled)),
)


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


_EXACT_TOTAL = Running((0, 0), _add_exactly)
_TOTAL = Running(0.0, inline(lambda total, value, count, pool: total + value))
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


_MOMENTS = Running((0.0, 0.0), _add_to_moments)
_SPREAD = Running((0.0, 0.0, 0.0), _add_to_spread, kept=inline(lambda state: state[2]), costly=True)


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

    def form(dtype: DType, worst: float, update: Callable[..., Any]) -> Form:
        merge = inline(lambda best, count, older, older_count, pool: update(best, older, count + 1, pool))
        return fold(dtype, Running(worst, update, costly=dtype is STR), merge, _if_any)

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


#: 2**64 over the golden ratio. Multiplying by it spreads neighbouring cells evenly.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FEWEST_BUCKET_BITS = 8


def _build_n_unique(given: DType, form: Form, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
    is_float = given is FLOAT

    def count_distinct(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
        # A bucket is a cell and the number of the walk that put it there, so no walk has to empty the table.
        buckets, cleared, walks = scan.scratch, 0, 0
        for position in range(len(scan.rows)):
            row, ranks = np.uint32(scan.rows[position]), scan.ranks[position]
            for chain in chains:
                cells, status = scan.cells[chain["value"]], scan.status[chain["value"]]
                rank, bits = np.int64(ranks[chain["near_cut"]]), _FEWEST_BUCKET_BITS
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


N_UNIQUE = Aggregate(name="n_unique", forms=dict.fromkeys(VALUE_TYPES, Form(INT, _build_n_unique)))
