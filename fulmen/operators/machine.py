"""Single machine instructions that Numba has no spelling for.

The bodies here say what each means. In a kernel, `native.py` puts the instruction in their place.
"""

import ctypes
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_ALL_BITS = 2**64 - 1


def _wrap(exact: int) -> tuple[int, bool]:
    wrapped = ((exact + 2**63) & _ALL_BITS) - 2**63
    return wrapped, wrapped != exact


def add_checked(a: int, b: int) -> tuple[int, bool]:
    """The sum wrapped to 64 bits, and whether it overflowed. Plain `+` is undefined there once compiled."""
    return _wrap(a + b)


def subtract_checked(a: int, b: int) -> tuple[int, bool]:
    return _wrap(a - b)


def multiply_checked(a: int, b: int) -> tuple[int, bool]:
    return _wrap(a * b)


def shift_right(word: int, places: int) -> int:
    """Shifts zeros in, where `>>` would copy the sign."""
    return _wrap((word & _ALL_BITS) >> places)[0]


def unsigned_remainder(word: int, divisor: int) -> int:
    return (word & _ALL_BITS) % divisor


def count_ones(word: int) -> int:
    return (word & _ALL_BITS).bit_count()


def trailing_zeros(word: int) -> int:
    return (word & -word).bit_length() - 1 if word else 64


def load_word(data: NDArray[np.uint8], place: int) -> int:
    """The eight bytes from `place` on, which need not be aligned."""
    word: int = struct.unpack_from("=q", data.data, place)[0]
    return word


def store_word(data: NDArray[np.uint8], place: int, word: int) -> None:
    struct.pack_into("=q", data.data, place, word)


def float_from_cell(cell: int) -> float:
    value: float = struct.unpack("=d", struct.pack("=q", cell))[0]
    return value


def cell_from_float(value: float) -> int:
    cell: int = struct.unpack("=q", struct.pack("=d", value))[0]
    return cell


def words_at(address: int, count: int) -> NDArray[np.int64]:
    """The memory at an address as an array. Whoever gave the address keeps that memory alive."""
    return np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(address))


def prefetch(address: int) -> None:
    """Starts to load the memory at an address into the processor's cache. Any address will do, valid or not."""


def address_of(array: NDArray[Any]) -> int:
    return array.ctypes.data


# One kernel can call another that is known only by its address. Numba passes a kernel each int as one word, and each
# array as its fields in turn: an owner, a Python object, the number of items, the size of one, the address, the shape
# and the strides. Two pointers come first, for the result and for an exception. The caller clears the stack, so a
# kernel never notices that it was given more words than it takes.

#: The words that pass an array, before its shape and its strides.
ARRAY_WORDS = 5
MAX_CALL_WORDS = 136


class Parameter(NamedTuple):
    """An array that a kernel takes."""

    dtype: np.dtype[Any]
    dimensions: int


class Entry(NamedTuple):
    """Where a kernel's machine code starts, and what it takes, with tuples taken apart. None stands for an int."""

    address: int
    parameters: tuple[Parameter | None, ...]


def call_kernel(address: int, result: int, words: NDArray[np.int64]) -> bool:
    """Calls a kernel with MAX_CALL_WORDS words, and returns whether it ended without an exception.

    What it returns is written at the address `result`: a word for each int, and a byte for a bool.
    """
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * (MAX_CALL_WORDS + 2))(address)
    exception = ctypes.c_int64()
    return function(result, ctypes.addressof(exception), *words[:MAX_CALL_WORDS].tolist()) in (0, -2)
