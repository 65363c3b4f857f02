"""Operators over lists, maps and vectors."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.jit import Bytes, inline
from fulmen.operators.machine import float_from_cell
from fulmen.operators.types import NULL, VALID, VALUE_TYPES, DType, Kind, list_of, map_of
from fulmen.operators.values import (
    WORD_BYTES,
    Pool,
    bytes_at,
    compare,
    count_at,
    entry_count,
    intern,
    item_at,
    number_at,
)

# Reading lists and maps.

BOOL, INT, FLOAT, STR = DType.BOOL, DType.INT, DType.FLOAT, DType.STR

_count_entries = inline(lambda packed: (entry_count(packed), VALID))


def _len_of(given: tuple[DType, ...]) -> Overload | None:
    return Overload(given, INT, _count_entries, reads_bytes=True) if given[0].kind in (Kind.LIST, Kind.MAP) else None


LEN = Elementwise(name="len", spelling="len()", advice="It works on lists and maps.", generic=_len_of)


# Each of these is negative, zero or positive as an entry's item is below, at or above the value.


@inline
def _order_words(packed: Bytes, entry: int, value: int) -> int:
    return int(item_at(packed, entry) > value) - int(item_at(packed, entry) < value)


@inline
def _order_floats(packed: Bytes, entry: int, value: float) -> int:
    item = float_from_cell(item_at(packed, entry))
    return int(item > value) - int(item < value)


@inline
def _order_texts(packed: Bytes, entry: int, value: Bytes) -> int:
    return compare(bytes_at(packed, entry), value)


def _order_for(element: DType) -> Callable[[Bytes, int, Any], int]:
    return _order_texts if element is STR else _order_floats if element is FLOAT else _order_words


@cache
def _search_list(order: Callable[[Bytes, int, Any], int]) -> Callable[..., tuple[bool, int]]:
    @inline
    def search_list(packed: Bytes, value: Any) -> tuple[bool, int]:
        entry, entries = 0, entry_count(packed)
        while entry < entries and (order(packed, entry, value) or not count_at(packed, entry)):
            entry += 1
        return entry < entries, VALID

    return search_list


@cache
def _count_in_map(order: Callable[[Bytes, int, Any], int]) -> Callable[..., tuple[int, int]]:
    @inline
    def count_in_map(packed: Bytes, key: Any) -> tuple[int, int]:
        low, high = 0, entry_count(packed)
        while low < high:
            middle = (low + high) >> 1
            side = order(packed, middle, key)
            if side == 0:
                return count_at(packed, middle), VALID
            low, high = (middle + 1, high) if side < 0 else (low, middle)
        return 0, NULL

    return count_in_map


@cache
def _search_map(order: Callable[[Bytes, int, Any], int]) -> Callable[..., tuple[bool, int]]:
    count_in_map = _count_in_map(order)
    return inline(lambda packed, key: (count_in_map(packed, key)[1] == VALID, VALID))


CONTAINS = Elementwise(
    name="contains",
    spelling="contains()",
    advice="It looks for a value of their own type in a list, or among a map's keys. For text, use .str.contains().",
    overloads=[
        Overload((container(element), element), BOOL, search(_order_for(element)), reads_bytes=True)
        for container, search in ((list_of, _search_list), (map_of, _search_map))
        for element in VALUE_TYPES
    ],
)


@inline
def _entry_for(packed: Bytes, index: int) -> int:
    """The entry of a list at an index, which counts from the end if negative. -1 if there is none, or it is null."""
    entry = index + entry_count(packed) if index < 0 else index
    return entry if 0 <= entry < entry_count(packed) and count_at(packed, entry) else -1


@inline
def _get_word(packed: Bytes, index: int) -> tuple[int, int]:
    entry = _entry_for(packed, index)
    return (0, NULL) if entry < 0 else (item_at(packed, entry), VALID)


@inline
def _get_float(packed: Bytes, index: int) -> tuple[float, int]:
    cell, status = _get_word(packed, index)
    return float_from_cell(cell), status


@inline
def _get_pooled(packed: Bytes, index: int, pool: Pool) -> tuple[int, int]:
    entry = _entry_for(packed, index)
    return (0, NULL) if entry < 0 else (intern(pool, bytes_at(packed, entry)), VALID)


@inline
def _get_number(vector: Bytes, index: int) -> tuple[float, int]:
    width = len(vector) // WORD_BYTES
    return (number_at(vector, index % width), VALID) if -width <= index < width else (0.0, NULL)


def _get_by_index(given: tuple[DType, ...]) -> Overload | None:
    whole = given[0]
    if whole.kind is Kind.VECTOR:
        return Overload((whole, INT), FLOAT, _get_number, reads_bytes=True)
    if whole.kind is not Kind.LIST:
        return None
    if whole.element.is_pooled:
        return Overload((whole, INT), whole.element, _get_pooled, reads_bytes=True, writes_bytes=True)
    return Overload((whole, INT), whole.element, _get_float if whole.element is FLOAT else _get_word, reads_bytes=True)


GET = Elementwise(
    name="get",
    spelling="get()",
    advice="A list or a vector takes an int, and a map takes a key of its own type.",
    overloads=[
        Overload((map_of(key), key), INT, _count_in_map(_order_for(key)), reads_bytes=True) for key in VALUE_TYPES
    ],
    generic=_get_by_index,
)


# How alike two vectors are.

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
