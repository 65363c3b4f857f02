"""Arithmetic on vectors, and how alike two of them are."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.jit import Bytes, inline
from fulmen.operators.machine import cell_from_float, store_word
from fulmen.operators.types import NULL, VALID, DType, Kind
from fulmen.operators.values import WORD_BYTES, Pool, intern, number_at, reserve

#: Squared lengths between these have lost nothing to overflow or underflow, and nor does their product.
_MIN_SAFE, _MAX_SAFE = 1e-150, 1e150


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
    if not (_MIN_SAFE < left_square < _MAX_SAFE and _MIN_SAFE < right_square < _MAX_SAFE):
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


@inline
def _same_number(number: float, place: int) -> float:
    return number


@cache
def _place_by_place(rule: Callable[..., Any], left_is_vector: bool, right_is_vector: bool) -> Callable[..., Any]:
    left_at: Callable[..., float] = number_at if left_is_vector else _same_number
    right_at: Callable[..., float] = number_at if right_is_vector else _same_number
    size_of: Callable[[Any, Any], int] = inline(lambda left, right: len(left))
    if not left_is_vector:
        size_of = inline(lambda left, right: len(right))
    elif right_is_vector:
        size_of = inline(lambda left, right: min(len(left), len(right)))

    @inline
    def combine(left: Any, right: Any, pool: Pool) -> tuple[int, int]:
        draft = reserve(pool, size_of(left, right))
        if len(draft) < size_of(left, right):
            return 0, VALID
        for place in range(len(draft) // WORD_BYTES):
            number = rule(left_at(left, place), right_at(right, place))[0]
            if not abs(number) < math.inf:
                return 0, NULL
            store_word(draft, place * WORD_BYTES, cell_from_float(number))
        return intern(pool, draft), VALID

    return combine


def on_vectors(rule: Callable[..., Any]) -> Callable[[tuple[DType, ...]], Overload | None]:
    """Extends a rule on two floats to two vectors of one length, or to a vector and a number."""

    def overload(given: tuple[DType, ...]) -> Overload | None:
        are_vectors = [dtype.kind is Kind.VECTOR for dtype in given]
        if len(given) != 2 or not any(are_vectors):
            return None
        vector = given[are_vectors.index(True)]
        takes = tuple(vector if is_vector else DType.FLOAT for is_vector in are_vectors)
        return Overload(takes, vector, _place_by_place(rule, *are_vectors), reads_bytes=True, writes_bytes=True)

    return overload
