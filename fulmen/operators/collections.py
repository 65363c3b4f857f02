"""Reading lists, maps and vectors, reducing a list to one value, and padding it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from fulmen.errors import DefinitionError
from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.jit import Bytes, Ints, inline
from fulmen.operators.machine import add_checked, float_from_cell
from fulmen.operators.node import Node, Params
from fulmen.operators.types import MAX_PADDED_LENGTH, NULL, OVERFLOW, VALID, VALUE_TYPES, DType, Kind, list_of, map_of
from fulmen.operators.values import (
    WORD_BYTES,
    Pool,
    bytes_at,
    compare,
    count_at,
    entry_count,
    head_bytes,
    intern,
    item_at,
    number_at,
    put_entry,
    put_pooled_entry,
    reader_for,
    reserve,
    writer_for,
)

BOOL, INT, FLOAT, STR = DType.BOOL, DType.INT, DType.FLOAT, DType.STR

_count_entries = inline(lambda packed: (entry_count(packed), VALID))


def _len_of(given: tuple[DType, ...]) -> Overload | None:
    return Overload(given, INT, _count_entries, reads_bytes=True) if given[0].kind in (Kind.LIST, Kind.MAP) else None


LEN = Elementwise(
    name="len", spelling="len()", advice="It works on lists and maps. For text, use .str.len().", generic=_len_of
)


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
def _float_in_map(order: Callable[[Bytes, int, Any], int]) -> Callable[..., tuple[float, int]]:
    count_in_map = _count_in_map(order)

    @inline
    def float_in_map(packed: Bytes, key: Any) -> tuple[float, int]:
        cell, status = count_in_map(packed, key)
        return float_from_cell(cell), status

    return float_in_map


@cache
def _search_map(order: Callable[[Bytes, int, Any], int]) -> Callable[..., tuple[bool, int]]:
    count_in_map = _count_in_map(order)
    return inline(lambda packed, key: (count_in_map(packed, key)[1] == VALID, VALID))


CONTAINS = Elementwise(
    name="contains",
    spelling="contains()",
    advice="It looks for a value of their own type in a list, or among a map's keys. For text, use .str.contains().",
    overloads=[
        Overload((container, element), BOOL, search(_order_for(element)), reads_bytes=True)
        for element in VALUE_TYPES
        for container, search in (
            (list_of(element), _search_list),
            (map_of(element), _search_map),
            (map_of(element, FLOAT), _search_map),
        )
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
        Overload((map_of(key, value), key), value, find(_order_for(key)), reads_bytes=True)
        for key in VALUE_TYPES
        for value, find in ((INT, _count_in_map), (FLOAT, _float_in_map))
    ],
    generic=_get_by_index,
)


@inline
def _sum_exactly(packed: Bytes) -> tuple[int, int]:
    """The true sum is `total + carries * 2**64`. A null item holds zero."""
    total = carries = 0
    for entry in range(entry_count(packed)):
        total, overflowed = add_checked(total, item_at(packed, entry))
        if overflowed:
            carries += 1 if item_at(packed, entry) > 0 else -1
    return total, carries


@inline
def _sum_floats(packed: Bytes) -> float:
    total = 0.0
    for entry in range(entry_count(packed)):
        total += float_from_cell(item_at(packed, entry))
    return total


@inline
def _count_valid(packed: Bytes) -> int:
    count = 0
    for entry in range(entry_count(packed)):
        count += count_at(packed, entry)
    return count


@inline
def _sum_ints(packed: Bytes) -> tuple[int, int]:
    total, carries = _sum_exactly(packed)
    return total, OVERFLOW if carries else VALID


@inline
def _mean_of_ints(packed: Bytes) -> tuple[float, int]:
    total, carries = _sum_exactly(packed)
    return (total + carries * 2.0**64) / _count_valid(packed), VALID


def _reduction(name: str, advice: str, overloads: list[Overload]) -> Elementwise:
    advice = f"{advice} To aggregate events, call {name}() on them, as in events.lookup(...).{name}(x)."
    return Elementwise(name=f"list_{name}", spelling=f"{name}()", advice=advice, overloads=overloads)


def _over_numbers(name: str, of_ints: DType, on_ints: Callable[..., Any], on_floats: Callable[..., Any]) -> Elementwise:
    overloads = [Overload((list_of(element),), of_ints, on_ints, reads_bytes=True) for element in (BOOL, INT)]
    overloads.append(Overload((list_of(FLOAT),), FLOAT, inline(on_floats), reads_bytes=True))
    return _reduction(name, "It works on a list of numbers.", overloads)


@cache
def _extreme_rule(element: DType, sign: int) -> Callable[..., Any]:
    """Gives the first of the least items for a `sign` of -1, and of the greatest for 1."""
    order, read = _order_for(element), reader_for(element, element)
    value_at = bytes_at if element is STR else inline(lambda packed, entry: read(item_at(packed, entry)))

    @inline
    def find(packed: Bytes) -> int:
        best = -1
        for entry in range(entry_count(packed)):
            if count_at(packed, entry) and (best < 0 or order(packed, entry, value_at(packed, best)) * sign > 0):
                best = entry
        # An index past the end gives null.
        return entry_count(packed) if best < 0 else best

    if element is STR:
        return inline(lambda packed, pool: _get_pooled(packed, find(packed), pool))
    get = _get_float if element is FLOAT else _get_word
    return inline(lambda packed: get(packed, find(packed)))


def _extreme(name: str, sign: int) -> Elementwise:
    overloads = [
        Overload((list_of(item),), item, _extreme_rule(item if item in (FLOAT, STR) else INT, sign), True, item is STR)
        for item in VALUE_TYPES
    ]
    return _reduction(name, "It works on a list. Of several values, use fm.least() or fm.greatest().", overloads)


LIST_SUM = _over_numbers("sum", INT, _sum_ints, lambda packed: (_sum_floats(packed), VALID))
LIST_MEAN = _over_numbers(
    "mean", FLOAT, _mean_of_ints, lambda packed: (_sum_floats(packed) / _count_valid(packed), VALID)
)
LIST_MIN = _extreme("min", -1)
LIST_MAX = _extreme("max", 1)


@cache
def _pad_cells(write: Callable[[Any, int], tuple[int, int]]) -> Callable[..., tuple[int, int]]:
    @inline
    def pad(packed: Bytes, valid: bool, fill: Any, fill_valid: bool, table: Ints, pool: Pool) -> tuple[int, int]:
        length, entries, fill_cell = table[0], entry_count(packed) if valid else 0, write(fill, VALID)[0]
        draft = reserve(pool, head_bytes(length))
        if len(draft) < head_bytes(length):
            return 0, VALID
        for entry in range(length):
            if entry < entries and count_at(packed, entry):
                put_entry(draft, entry, item_at(packed, entry), 1)
            else:
                put_entry(draft, entry, fill_cell, int(fill_valid))
        return intern(pool, draft), VALID

    return pad


@inline
def _pad_pooled(packed: Bytes, valid: bool, fill: Bytes, fill_valid: bool, table: Ints, pool: Pool) -> tuple[int, int]:
    length, entries, fill_bytes = table[0], entry_count(packed) if valid else 0, len(fill) if fill_valid else 0
    end = size = head_bytes(length)
    for entry in range(length):
        size += len(bytes_at(packed, entry)) if entry < entries and count_at(packed, entry) else fill_bytes
    draft = reserve(pool, size)
    if len(draft) < size:
        return 0, VALID
    for entry in range(length):
        if entry < entries and count_at(packed, entry):
            end = put_pooled_entry(draft, entry, bytes_at(packed, entry), 1, end)
        else:
            end = put_pooled_entry(draft, entry, fill[:fill_bytes], int(fill_valid), end)
    return intern(pool, draft), VALID


def _pad_overload(given: tuple[DType, ...]) -> Overload | None:
    if given[0].kind is not Kind.LIST:
        return None
    element = given[0].element
    rule = _pad_pooled if element.is_pooled else _pad_cells(writer_for(element))
    return Overload((given[0], element), list_of(element), rule, reads_bytes=True, writes_bytes=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class Pad(Elementwise):
    """Its length is a part of its type, so that Arrow gets a fixed-size list."""

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        if isinstance(params["n"], bool) or not 1 <= params["n"] <= MAX_PADDED_LENGTH:
            raise DefinitionError(f"a padded list has from 1 to {MAX_PADDED_LENGTH:,} items")
        return list_of(super().result_type(inputs, params, declared).element, params["n"])


PAD = Pad(
    name="pad",
    spelling="pad()",
    advice="It works on a list, such as that of last_n(), and fills it with a value of the type of its items.",
    params={"n": int},
    sees_nulls=True,
    table=lambda node, to_cell: [node.params["n"]],
    generic=_pad_overload,
)
