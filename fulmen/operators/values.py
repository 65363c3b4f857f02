"""How kernels hold values.

Every value is one 64-bit cell. A number, a bool or a time is the cell itself. Text, lists, maps and vectors are byte
strings in a pool, which stores each distinct string once, and their cell is the string's code. So equal texts are equal
integers. A cell that is not valid holds zero, which is safe to use as a code and equals every other such cell.

A byte string contains no codes, so it means the same in any pool:

- Text is UTF-8, and a vector is its floats.
- A list or a map is a word that counts its entries, the entries, and then the bytes of its items if they are pooled.
  An entry is two words: an item and a count. A pooled item is the offset of its bytes and their length. A map is sorted
  by item, and its counts are the cells of its values. In a list the count is 1, or 0 for a null.
- The empty string is an empty list or map. Kernels get it from a full pool, so it is also safe to read as a vector.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fulmen.operators.jit import Blob, Bytes, Ints, inline
from fulmen.operators.machine import (
    cell_from_float,
    float_from_cell,
    load_word,
    multiply_checked,
    shift_right,
    store_word,
)
from fulmen.operators.types import NULL, VALID, DType, list_of

_FRACTION_BITS, _EXPONENT_BITS = 52, 11
_MAX_EXPONENT = (1 << _EXPONENT_BITS) - 1

_WIDER = {DType.BOOL: (DType.INT, DType.FLOAT), DType.INT: (DType.FLOAT,)}


def widens(given: Sequence[DType], taken: Sequence[DType]) -> bool:
    """Whether values of the given types may stand where the others are taken.

    A bool widens to an int, both of those to a float, and a padded list to a list of any length.
    """
    return len(given) == len(taken) and all(
        a is b or b in _WIDER.get(a, ()) or (a.length is not None and b is list_of(a.element))
        for a, b in zip(given, taken, strict=True)
    )


@inline
def _read_word(cell: int) -> int:
    return cell


@inline
def _read_float(cell: int) -> float:
    return float_from_cell(cell)


@inline
def _read_word_as_float(cell: int) -> float:
    return float(cell)


def reader_for(given: DType, taken: DType) -> Callable[[int], Any]:
    if taken is not DType.FLOAT:
        return _read_word
    return _read_float if given is DType.FLOAT else _read_word_as_float


@inline
def _write_word(value: int, status: int) -> tuple[int, int]:
    return (int(value) if status == VALID else 0), status


@inline
def _write_float(value: float, status: int) -> tuple[int, int]:
    """What is not finite becomes null. Each test is a carry, since a comparison would be compiled to a branch.

    Such a branch is often mispredicted, and learns so only after the division or the root that gave the value.
    """
    cell = cell_from_float(value)
    not_finite = ((cell >> _FRACTION_BITS & _MAX_EXPONENT) + 1) >> _EXPONENT_BITS
    not_valid: Any = (np.int64(status) + 0xFF) >> 8
    return cell & ((not_finite | not_valid) - 1), np.int64(status) + NULL * (not_finite & ~not_valid)


def writer_for(dtype: DType) -> Callable[[Any, int], tuple[int, int]]:
    return _write_float if dtype is DType.FLOAT else _write_word


@inline
def canonical_float(value: float) -> int:
    """The cell by which a float is matched or hashed: adding zero turns -0.0 into 0.0."""
    return cell_from_float(value + 0.0)


def key_reader(dtype: DType) -> Callable[[Any], int]:
    """Gives the word by which a value is counted."""
    return canonical_float if dtype is DType.FLOAT else reader_for(dtype, dtype)


# The places in `Pool.counters`.
SIZE = 0
FULL = 1
#: The address of the process's schemas of chunks. A kernel that is cached on disk cannot hold an address itself.
SCHEMAS = 2

NO_CODE = -1

FNV_OFFSET = 0xCBF29CE484222325 - 2**64
FNV_PRIME = 0x100000001B3
_MIX_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_MIX_SECOND = 0x94D049BB133111EB - 2**64


class Pool(NamedTuple):
    """Distinct byte strings in Arrow's layout, with a hash table over them."""

    offsets: Ints
    heap: Bytes
    #: A hash table with open addressing. Its length is a power of two, and it is at most half full.
    buckets: Ints
    counters: Ints


@inline
def text_of(pool: Pool, code: int) -> Bytes:
    return pool.heap[pool.offsets[code] : pool.offsets[code + 1]]


@inline
def absorb(state: int, byte: int) -> int:
    """One round of FNV-1a."""
    return multiply_checked(state ^ byte, FNV_PRIME)[0]


@inline
def mix(word: int) -> int:
    """The finaliser of SplitMix64: every bit of the result depends on every bit of the word."""
    word = multiply_checked(word ^ shift_right(word, 30), _MIX_FIRST)[0]
    word = multiply_checked(word ^ shift_right(word, 27), _MIX_SECOND)[0]
    return word ^ shift_right(word, 31)


@inline
def hash_bytes(text: Blob) -> int:
    """The values of `hash_bucket` depend on this function, so it must never change."""
    state = FNV_OFFSET
    for place in range(len(text)):
        state = absorb(state, text[place])
    return mix(state)


@inline
def compare(left: Blob, right: Blob) -> int:
    """Negative, zero or positive. The order of UTF-8 bytes is the order of code points."""
    for place in range(min(len(left), len(right))):
        if left[place] != right[place]:
            return -1 if left[place] < right[place] else 1
    return len(left) - len(right)


@inline
def same_bytes(left: Blob, right: Blob) -> bool:
    if len(left) != len(right):
        return False
    place = 0
    while place + 8 <= len(left) and load_word(left, place) == load_word(right, place):
        place += 8
    while place < len(left) and left[place] == right[place]:
        place += 1
    return place == len(left)


@inline
def copy_bytes(source: Blob, target: Bytes) -> None:
    for place in range(len(source)):
        target[place] = source[place]


@inline
def _hash_for_pool(text: Blob) -> int:
    """Hashes a word at a time, since vectors and lists are long. Nothing stored or served depends on it."""
    state, place = len(text), 0
    while place + 8 <= len(text):
        state = multiply_checked(state ^ load_word(text, place), _MIX_FIRST)[0]
        state, place = state ^ shift_right(state, 32), place + 8
    while place < len(text):
        state, place = absorb(state, text[place]), place + 1
    return mix(state)


@inline
def find_bucket(pool: Pool, text: Blob) -> int:
    """The bucket that holds the text's code, or else the empty one where it belongs."""
    last = len(pool.buckets) - 1
    bucket = _hash_for_pool(text) & last
    while pool.buckets[bucket] != NO_CODE and not same_bytes(text_of(pool, pool.buckets[bucket]), text):
        bucket = (bucket + 1) & last
    return bucket


@inline
def reserve(pool: Pool, size: int) -> Bytes:
    """Free space in which to draft one value for `intern`. If it is shorter than asked for, the pool is full."""
    start = pool.offsets[pool.counters[SIZE]]
    if start + size > len(pool.heap):
        pool.counters[FULL] = 1
    return pool.heap[start : start + size]


@inline
def intern(pool: Pool, text: Blob) -> int:
    """The text's code. A kernel cannot allocate, so a full pool is only marked: the caller grows it and runs again."""
    bucket = find_bucket(pool, text)
    code: int = pool.buckets[bucket]
    if code != NO_CODE:
        return code
    code = pool.counters[SIZE]
    start = pool.offsets[code]
    if code + 1 >= len(pool.offsets) or start + len(text) > len(pool.heap):
        pool.counters[FULL] = 1
        return 0
    copy_bytes(text, pool.heap[start:])
    pool.offsets[code + 1] = start + len(text)
    pool.buckets[bucket] = code
    pool.counters[SIZE] = code + 1
    return int(code)


WORD_BYTES = 8
ENTRY_BYTES = 2 * WORD_BYTES
LENGTH_BITS = 32
LENGTH_MASK = (1 << LENGTH_BITS) - 1


@inline
def entry_count(packed: Bytes) -> int:
    return load_word(packed, 0) if len(packed) else 0


@inline
def head_bytes(entries: int) -> int:
    """The size of a list or map without the bytes of its pooled items."""
    return WORD_BYTES + entries * ENTRY_BYTES if entries else 0


@inline
def item_at(packed: Bytes, entry: int) -> int:
    return load_word(packed, WORD_BYTES + entry * ENTRY_BYTES)


@inline
def count_at(packed: Bytes, entry: int) -> int:
    return load_word(packed, 2 * WORD_BYTES + entry * ENTRY_BYTES)


@inline
def bytes_at(packed: Bytes, entry: int) -> Bytes:
    item = item_at(packed, entry)
    start = item >> LENGTH_BITS
    return packed[start : start + (item & LENGTH_MASK)]


@inline
def number_at(vector: Bytes, place: int) -> float:
    return float_from_cell(load_word(vector, place * WORD_BYTES))


@inline
def put_entry(draft: Bytes, entry: int, item: int, count: int) -> None:
    """Entries are put in order, so the last one leaves their number in the first word."""
    store_word(draft, 0, entry + 1)
    store_word(draft, WORD_BYTES + entry * ENTRY_BYTES, item)
    store_word(draft, 2 * WORD_BYTES + entry * ENTRY_BYTES, count)


@inline
def put_pooled_entry(draft: Bytes, entry: int, item: Bytes, count: int, end: int) -> int:
    """Puts the item's bytes at `end`, and returns where they stop."""
    put_entry(draft, entry, end << LENGTH_BITS | len(item), count)
    copy_bytes(item, draft[end:])
    return end + len(item)


@inline
def intern_entries(pool: Pool, cells: Ints, counts: Ints, is_pooled: bool) -> int:
    """The code of the list or map with these items and counts."""
    end = size = head_bytes(len(cells))
    if is_pooled:
        for cell in cells:
            size += len(text_of(pool, cell))
    draft = reserve(pool, size)
    if len(draft) < size:
        return 0
    for entry in range(len(cells)):
        if is_pooled:
            end = put_pooled_entry(draft, entry, text_of(pool, cells[entry]), counts[entry], end)
        else:
            put_entry(draft, entry, cells[entry], counts[entry])
    return intern(pool, draft)
