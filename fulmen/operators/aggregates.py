"""Sums, means, spreads and extremes. Each window is folded from its own events alone, so others leave no trace."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fulmen.operators.folds import fold
from fulmen.operators.jit import inline
from fulmen.operators.machine import add_checked
from fulmen.operators.status import NULL, OVERFLOW, VALID
from fulmen.operators.text import Pool, compare, text_of
from fulmen.operators.types import INT_MAX, INT_MIN, DType
from fulmen.operators.vectors import mean_of_vectors
from fulmen.operators.windows import Aggregate, Fold, Form, Running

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
