"""How alike two vectors are."""

import math
from collections.abc import Callable

from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.jit import Bytes, inline
from fulmen.operators.packed import WORD_BYTES, number_at
from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import DType, Kind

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
