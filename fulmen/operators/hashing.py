"""The documented hash of a value, and the operators that put a value into a bucket.

Users' models rest on these hashes, so they must never change.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from fulmen.errors import DefinitionError
from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.jit import Ints, inline
from fulmen.operators.machine import add_checked, float_from_cell, multiply_checked, unsigned_remainder
from fulmen.operators.node import Params, check_constant
from fulmen.operators.types import INT_MAX, VALID, DType
from fulmen.operators.values import FNV_OFFSET, FNV_PRIME, absorb, canonical_float, hash_bytes, mix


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


# Operators that put a value into one of a few numbered buckets.

INT, FLOAT, DATETIME = DType.INT, DType.FLOAT, DType.DATETIME


def _check_edges(params: Params, dtype: DType) -> None:
    edges = params["edges"]
    for edge in edges:
        check_constant(edge, INT if dtype is DType.BOOL else dtype)
    if not edges or None in edges or any(low >= high for low, high in pairwise(edges)):
        raise DefinitionError("bucketize() needs at least one edge, each greater than the one before")


@inline
def _bucket_of_word(value: int, edges: Ints) -> tuple[int, int]:
    passed = 0
    for place in range(len(edges)):
        passed += edges[place] <= value
    return passed, VALID


@inline
def _bucket_of_float(value: float, edges: Ints) -> tuple[int, int]:
    passed = 0
    for place in range(len(edges)):
        passed += float_from_cell(edges[place]) <= value
    return passed, VALID


BUCKETIZE = Elementwise(
    name="bucketize",
    spelling="bucketize()",
    advice="For text, use hash_bucket().",
    params={"edges": list},
    check_params=_check_edges,
    table=lambda node, to_cell: [to_cell(edge, node.inputs[0].type) for edge in node.params["edges"]],
    overloads=[
        Overload((INT,), INT, _bucket_of_word),
        Overload((DATETIME,), INT, _bucket_of_word),
        Overload((FLOAT,), INT, _bucket_of_float),
    ],
)


def _check_bucket_count(params: Params, dtype: DType) -> None:
    if isinstance(params["buckets"], bool) or not 1 <= params["buckets"] <= INT_MAX:
        raise DefinitionError(f"hash_bucket() needs a positive number of buckets, not {params['buckets']}")


def _hash_to_bucket(dtype: DType) -> Overload:
    hash_value = HASHES[dtype]
    rule = inline(lambda value, buckets: (unsigned_remainder(hash_value(value), buckets[0]), VALID))
    return Overload((dtype,), INT, rule, reads_bytes=True)


HASH_BUCKET = Elementwise(
    name="hash_bucket",
    spelling="hash_bucket()",
    params={"buckets": int},
    check_params=_check_bucket_count,
    table=lambda node, to_cell: [node.params["buckets"]],
    overloads=[_hash_to_bucket(dtype) for dtype in HASHES],
)
