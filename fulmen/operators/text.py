"""Text inside kernels. A text value is its code in a pool, so that equal texts are equal integers."""

from typing import NamedTuple

from fulmen.operators.jit import Blob, Bytes, Ints, inline
from fulmen.operators.machine import load_word, multiply_checked, shift_right

# The places in `Pool.counters`.
SIZE = 0
FULL = 1

NO_CODE = -1

FNV_OFFSET = 0xCBF29CE484222325 - 2**64
FNV_PRIME = 0x100000001B3
_MIX_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_MIX_SECOND = 0x94D049BB133111EB - 2**64


class Pool(NamedTuple):
    """Distinct byte strings in Arrow's layout, with a hash table over them."""

    offsets: Ints
    heap: Bytes
    #: Open addressing, a power of two long, and at most half full.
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
    """Users' `hash_bucket` values rest on this: it must never change."""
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
    """A word at a time, since a vector or a list is long. Nothing stored or served depends on it."""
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
