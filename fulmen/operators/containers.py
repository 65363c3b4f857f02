"""Reading lists and maps."""

from collections.abc import Callable
from functools import cache
from typing import Any

from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.jit import Bytes, inline
from fulmen.operators.machine import float_from_cell
from fulmen.operators.packed import WORD_BYTES, bytes_at, count_at, entry_count, item_at, number_at
from fulmen.operators.status import NULL, VALID
from fulmen.operators.text import Pool, compare, intern
from fulmen.operators.types import VALUE_TYPES, DType, Kind, list_of, map_of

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
