"""How alike two vectors are, and the mean of many."""

import math
from collections.abc import Callable

import numpy as np

from fulmen.operators.accumulators import Accumulator, Mergeable, accumulate
from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.jit import Bytes, inline
from fulmen.operators.machine import cell_from_float, store_word
from fulmen.operators.packed import WORD_BYTES, number_at
from fulmen.operators.status import NULL, VALID
from fulmen.operators.text import Pool, intern, reserve, text_of
from fulmen.operators.types import DType, Kind
from fulmen.operators.windows import Form, Scanned

#: Squared lengths between these have lost nothing to overflow or underflow, and nor does their product.
_LEAST_SAFE, _MOST_SAFE = 1e-150, 1e150


@inline
def _dot(left: Bytes, right: Bytes) -> tuple[float, int]:
    total = 0.0
    for place in range(min(len(left), len(right)) // WORD_BYTES):
        total += number_at(left, place) * number_at(right, place)
    return total, VALID


@inline
def _products(left: Bytes, right: Bytes, left_unit: float, right_unit: float) -> tuple[float, float, float]:
    """The dot product and both squared lengths, with each vector measured in its unit."""
    product = left_square = right_square = 0.0
    for place in range(min(len(left), len(right)) // WORD_BYTES):
        a, b = number_at(left, place) / left_unit, number_at(right, place) / right_unit
        product, left_square, right_square = product + a * b, left_square + a * a, right_square + b * b
    return product, left_square, right_square


@inline
def _largest(vector: Bytes) -> float:
    largest = 0.0
    for place in range(len(vector) // WORD_BYTES):
        largest = max(largest, abs(number_at(vector, place)))
    return largest


@inline
def _cosine(left: Bytes, right: Bytes) -> tuple[float, int]:
    product, left_square, right_square = _products(left, right, 1.0, 1.0)
    if not (_LEAST_SAFE < left_square < _MOST_SAFE and _LEAST_SAFE < right_square < _MOST_SAFE):
        left_unit, right_unit = _largest(left), _largest(right)
        if left_unit == 0 or right_unit == 0:
            return 0.0, NULL
        product, left_square, right_square = _products(left, right, left_unit, right_unit)
    return max(-1.0, min(1.0, product / math.sqrt(left_square * right_square))), VALID


def _of_two_vectors(name: str, rule: Callable[[Bytes, Bytes], tuple[float, int]]) -> Elementwise:
    def overload(given: tuple[DType, ...]) -> Overload | None:
        is_vector = given[0].kind is Kind.VECTOR
        return Overload((given[0], given[0]), DType.FLOAT, rule, reads_bytes=True) if is_vector else None

    advice = "It takes two vectors of one length."
    return Elementwise(name=name, spelling=f"{name}()", advice=advice, commutative=True, generic=overload)


DOT = _of_two_vectors("dot", _dot)
COSINE = _of_two_vectors("cosine", _cosine)


# The mean keeps its sums at the start of the working space, and their number as its state.


@inline
def _add_vector(scan: Scanned, width: int, code: int, event: int, count: int, param: int) -> int:
    vector, sums = text_of(scan.pool, code), scan.scratch.view(np.float64)
    for place in range(len(vector) // WORD_BYTES):
        sums[place] = number_at(vector, place) + (sums[place] if count > 1 else 0.0)
    return len(vector) // WORD_BYTES


@inline
def _divide(sums: Bytes, count: int, pool: Pool) -> tuple[int, int]:
    draft = reserve(pool, len(sums))
    if count == 0 or len(draft) < len(sums):
        return 0, NULL
    for place in range(len(sums) // WORD_BYTES):
        if not abs(number_at(sums, place)) < math.inf:
            return 0, NULL
        store_word(draft, place * WORD_BYTES, cell_from_float(number_at(sums, place) / count))
    return intern(pool, draft), VALID


@inline
def _merge_sums(a: int, b: int, count: int, c: int, d: int, older: int, param: int, pool: Pool) -> tuple[int, int]:
    left, right = text_of(pool, a), text_of(pool, c)
    draft = reserve(pool, len(left))
    if min(len(draft), len(right)) < len(left):
        return 0, 0
    for place in range(len(left) // WORD_BYTES):
        store_word(draft, place * WORD_BYTES, cell_from_float(number_at(left, place) + number_at(right, place)))
    return intern(pool, draft), 0


_MEAN = Accumulator(
    begin=inline(lambda scan, most: 0),
    take=_add_vector,
    finish=inline(lambda scan, width, count, at, param: _divide(scan.scratch[:width].view(np.uint8), count, scan.pool)),
)
_MEAN_OF_PARTS = Mergeable(
    save=inline(lambda scan, width: (intern(scan.pool, scan.scratch[:width].view(np.uint8)), 0)),
    merge=_merge_sums,
    finish=inline(lambda code, b, count, at, param, pool: _divide(text_of(pool, code), count, pool)),
    pooled=True,
)


def mean_of_vectors(dtype: DType) -> Form | None:
    return accumulate(dtype, _MEAN, _MEAN_OF_PARTS) if dtype.kind is Kind.VECTOR else None
