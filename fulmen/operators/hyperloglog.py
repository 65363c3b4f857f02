"""`approx_n_unique`: HyperLogLog over the documented hash, so the estimate depends on the set of values alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fulmen.operators.accumulators import Accumulator, Mergeable, accumulate
from fulmen.operators.hashes import HASHES
from fulmen.operators.jit import inline
from fulmen.operators.machine import shift_right, trailing_zeros
from fulmen.operators.packed import WORD_BYTES
from fulmen.operators.status import VALID
from fulmen.operators.text import Pool, intern, reserve, text_of
from fulmen.operators.types import DType
from fulmen.operators.windows import Aggregate, Form, Scanned

_INDEX_BITS = 12
#: A byte each, at the start of the working space.
_REGISTERS = 1 << _INDEX_BITS
_MOST_ZEROS = 48
#: Sums of 2 ** -register are kept as whole multiples of 1 / _ONE. They are then exact, in whatever order they are made.
_ONE = 1 << (_MOST_ZEROS + 2)
#: 1 / (2 ln 2)
_ALPHA = 0.7213475204444817

#: How many registers are not zero, and that sum over those.
Totals = tuple[int, int]


@inline
def _begin(scan: Scanned, most: int) -> Totals:
    for word in range(_REGISTERS // WORD_BYTES if most else 0):
        scan.scratch[word] = 0
    return 0, 0


@inline
def _weight(register: int) -> int:
    return _ONE >> register if register else 0


@inline
def _add_hash(scan: Scanned, totals: Totals, hashed: int) -> Totals:
    registers, place = scan.scratch.view(np.uint8), hashed & (_REGISTERS - 1)
    old, new = int(registers[place]), 1 + min(trailing_zeros(shift_right(hashed, _INDEX_BITS)), _MOST_ZEROS)
    if new <= old:
        return totals
    registers[place] = new
    return totals[0] + (old == 0), totals[1] + _weight(new) - _weight(old)


@inline
def _estimate(totals: Totals) -> tuple[int, int]:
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
def _save(scan: Scanned, totals: Totals) -> tuple[int, int]:
    return intern(scan.pool, scan.scratch.view(np.uint8)[:_REGISTERS]), 0


@inline
def _merge(a: int, b: int, count: int, c: int, d: int, older: int, param: int, pool: Pool) -> tuple[int, int]:
    left, right, draft = text_of(pool, a), text_of(pool, c), reserve(pool, _REGISTERS)
    if min(len(left), len(right), len(draft)) < _REGISTERS:
        return 0, 0
    for place in range(_REGISTERS):
        draft[place] = max(left[place], right[place])
    return intern(pool, draft), 0


@inline
def _estimate_saved(code: int, b: int, count: int, at: int, param: int, pool: Pool) -> tuple[int, int]:
    registers, filled, weights = text_of(pool, code if count else 0), 0, 0
    for place in range(len(registers)):
        filled, weights = filled + (registers[place] != 0), weights + _weight(int(registers[place]))
    return _estimate((filled, weights))


_finish = inline(lambda scan, totals, count, at, param: _estimate(totals))


def _form(dtype: DType, hash_value: Callable[[Any], int]) -> Form:
    read = text_of if dtype.is_pooled else inline(lambda pool, value: value)

    @inline
    def take(scan: Scanned, totals: Totals, value: Any, event: int, count: int, param: int) -> Totals:
        return _add_hash(scan, totals, hash_value(read(scan.pool, value)))

    mergeable = Mergeable(_save, _merge, _estimate_saved, pooled=True)
    return accumulate(DType.INT, Accumulator(_begin, take, _finish), mergeable)


APPROX_N_UNIQUE = Aggregate(name="approx_n_unique", forms={dtype: _form(dtype, HASHES[dtype]) for dtype in HASHES})
