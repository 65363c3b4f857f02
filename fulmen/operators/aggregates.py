"""The aggregates. Each window is computed from its own events alone, so a value that has left it leaves no trace."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fulmen.operators.cells import canonical_float
from fulmen.operators.jit import Slots, inline
from fulmen.operators.machine import add_checked, float_from_cell
from fulmen.operators.status import NULL, OVERFLOW, VALID
from fulmen.operators.text import Pool, compare, mix, text_of
from fulmen.operators.types import INT_MAX, INT_MIN, SECOND, VALUE_TYPES, DType
from fulmen.operators.windows import TIME_SLOT, Aggregate, Chains, Form, Scanned, by_edges, fold

BOOL, INT, FLOAT, STR, DATETIME = DType.BOOL, DType.INT, DType.FLOAT, DType.STR, DType.DATETIME


@inline
def _count(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[int, int]:
    return near - far, VALID


@inline
def _seconds_since_last(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[float, int]:
    if near == far:
        return 0.0, NULL
    return (scan.at[row] - scan.cells[TIME_SLOT, scan.selected[near - 1]]) / SECOND, VALID


@inline
def _first(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[int, int]:
    if near == far:
        return 0, NULL
    event = scan.selected[far]
    return scan.cells[value, event], int(scan.status[value, event])


@inline
def _last(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[int, int]:
    return _first(scan, row, value, max(far, near - 1), near)


COUNT = Aggregate(name="count", forms={None: by_edges(INT, _count)})
SECONDS_SINCE_LAST = Aggregate(name="seconds_since_last", forms={None: by_edges(FLOAT, _seconds_since_last)})
FIRST = Aggregate(name="first", forms={dtype: by_edges(dtype, _first) for dtype in VALUE_TYPES})
LAST = Aggregate(name="last", forms={dtype: by_edges(dtype, _last) for dtype in VALUE_TYPES})


@inline
def _add_exactly(state: tuple[int, int], value: int, count: int, pool: Pool) -> tuple[int, int]:
    """The true sum is `total + carries * 2**64`, so it may leave 64 bits on the way and come back."""
    total, carries = state
    total, overflowed = add_checked(total, value)
    if overflowed:
        carries += 1 if value > 0 else -1
    return total, carries


@inline
def _exact_sum(state: tuple[int, int], count: int) -> tuple[int, int]:
    total, carries = state
    return total, OVERFLOW if carries else VALID


@inline
def _exact_mean(state: tuple[int, int], count: int) -> tuple[float, int]:
    total, carries = state
    return (total + carries * 2.0**64) / count, VALID


_add = inline(lambda total, value, count, pool: total + value)

SUM = Aggregate(
    name="sum",
    forms={
        INT: fold(INT, (0, 0), _add_exactly, _exact_sum),
        FLOAT: fold(FLOAT, 0.0, _add, inline(lambda total, count: (total, VALID))),
    },
)
MEAN = Aggregate(
    name="mean",
    forms={
        INT: fold(FLOAT, (0, 0), _add_exactly, _exact_mean),
        FLOAT: fold(FLOAT, 0.0, _add, inline(lambda total, count: (total / count, VALID))),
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
def _variance(state: tuple[float, float], count: int) -> tuple[float, int]:
    return state[1] / (count - 1), VALID if count > 1 else NULL


@inline
def _deviation(state: tuple[float, float], count: int) -> tuple[float, int]:
    variance, status = _variance(state, count)
    return math.sqrt(variance), status


VAR = Aggregate(name="var", forms={FLOAT: fold(FLOAT, (0.0, 0.0), _add_to_moments, _variance)})
STD = Aggregate(name="std", forms={FLOAT: fold(FLOAT, (0.0, 0.0), _add_to_moments, _deviation)})


@inline
def _if_any(best: Any, count: int) -> tuple[Any, int]:
    return best, VALID if count else NULL


def _extreme(name: str, sign: int, worst_word: int, better: Callable[..., Any]) -> Aggregate:
    @inline
    def better_text(best: int, code: int, count: int, pool: Pool) -> int:
        return code if count == 1 or compare(text_of(pool, code), text_of(pool, best)) * sign > 0 else best

    inline(better)
    return Aggregate(
        name=name,
        forms={
            **{dtype: fold(dtype, worst_word, better, _if_any) for dtype in (BOOL, INT, DATETIME)},
            FLOAT: fold(FLOAT, -sign * math.inf, better, _if_any),
            STR: fold(STR, 0, better_text, _if_any),
        },
    )


MIN = _extreme("min", -1, INT_MAX, lambda best, value, count, pool: value if value < best else best)
MAX = _extreme("max", 1, INT_MIN, lambda best, value, count, pool: value if value > best else best)


def _build_n_unique(given: DType, form: Form, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
    is_float = given is FLOAT

    def count_distinct(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
        for position in range(len(scan.rows)):
            row = scan.rows[position]
            for chain in chains:
                cells, status = scan.cells[chain["value"]], scan.status[chain["value"]]
                rank = np.int64(scan.ranks[position, chain["near_cut"]])
                size = 2
                while size < 2 * (rank - scan.ranks[position, far_cuts[chain["stop"] - 1]]):
                    size *= 2
                members, occupied = scan.scratch[:size], scan.scratch[size : 2 * size]
                for bucket in range(size):
                    occupied[bucket] = 0
                count, worst = 0, VALID
                for window in range(chain["start"], chain["stop"]):
                    while rank > scan.ranks[position, far_cuts[window]]:
                        rank -= 1
                        event = scan.selected[rank]
                        if status[event] != VALID:
                            worst = max(worst, status[event] if status[event] > NULL else VALID)
                            continue
                        cell = canonical_float(float_from_cell(cells[event])) if is_float else cells[event]
                        bucket = mix(cell) & (size - 1)
                        while occupied[bucket] and members[bucket] != cell:
                            bucket = (bucket + 1) & (size - 1)
                        count += 1 - occupied[bucket]
                        members[bucket], occupied[bucket] = cell, 1
                    scan.results[first_slot + window, row] = count if worst == VALID else 0
                    scan.result_status[first_slot + window, row] = worst

    return count_distinct


N_UNIQUE = Aggregate(name="n_unique", forms=dict.fromkeys(VALUE_TYPES, Form(INT, _build_n_unique)))
