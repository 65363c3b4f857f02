"""The documented hash of a value, and `fm.hash`. Users' models rest on these: they must never change."""

from collections.abc import Callable
from typing import Any

from fulmen.operators.cells import canonical_float
from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.jit import inline
from fulmen.operators.machine import add_checked, multiply_checked
from fulmen.operators.status import VALID
from fulmen.operators.text import FNV_OFFSET, FNV_PRIME, absorb, hash_bytes, mix
from fulmen.operators.types import DType


@inline
def _hash_word(word: int) -> int:
    state = FNV_OFFSET
    for shift in range(0, 64, 8):
        state = absorb(state, (word >> shift) & 0xFF)
    return mix(state)


#: By the type taken, in the order to try them. Text is taken as its bytes.
HASHES: dict[DType, Callable[[Any], int]] = {
    DType.INT: _hash_word,
    DType.DATETIME: _hash_word,
    DType.FLOAT: inline(lambda value: _hash_word(canonical_float(value))),
    DType.STR: hash_bytes,
}


def _start(dtype: DType) -> Overload:
    hash_value = HASHES[dtype]
    return Overload((dtype,), DType.INT, inline(lambda value: (hash_value(value), VALID)), reads_bytes=True)


def _extend(dtype: DType) -> Overload:
    hash_value = HASHES[dtype]

    @inline
    def extend(state: int, value: Any) -> tuple[int, int]:
        return mix(add_checked(multiply_checked(state, FNV_PRIME)[0], hash_value(value))[0]), VALID

    return Overload((DType.INT, dtype), DType.INT, extend, reads_bytes=True)


_ADVICE = "It takes numbers, text, bools and datetimes."

HASH = Elementwise(name="hash", spelling="fm.hash()", advice=_ADVICE, overloads=[*map(_start, HASHES)])
#: Takes one more value into a hash.
HASH_NEXT = Elementwise(name="hash_next", spelling="fm.hash()", advice=_ADVICE, overloads=[*map(_extend, HASHES)])
