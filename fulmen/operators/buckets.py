"""Operators that put a value into one of a few numbered buckets."""

from itertools import pairwise

from fulmen.errors import DefinitionError
from fulmen.operators.cells import canonical_float
from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.jit import Bytes, Ints, inline
from fulmen.operators.leaves import check_constant
from fulmen.operators.machine import float_from_cell, unsigned_remainder
from fulmen.operators.node import Params
from fulmen.operators.status import VALID
from fulmen.operators.text import FNV_OFFSET, absorb, hash_bytes, mix
from fulmen.operators.types import INT_MAX, DType

INT, FLOAT, STR, DATETIME = DType.INT, DType.FLOAT, DType.STR, DType.DATETIME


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


@inline
def _hash_word(word: int, buckets: Ints) -> tuple[int, int]:
    state = FNV_OFFSET
    for shift in range(0, 64, 8):
        state = absorb(state, (word >> shift) & 0xFF)
    return unsigned_remainder(mix(state), buckets[0]), VALID


@inline
def _hash_text(text: Bytes, buckets: Ints) -> tuple[int, int]:
    return unsigned_remainder(hash_bytes(text), buckets[0]), VALID


HASH_BUCKET = Elementwise(
    name="hash_bucket",
    spelling="hash_bucket()",
    params={"buckets": int},
    check_params=_check_bucket_count,
    table=lambda node, to_cell: [node.params["buckets"]],
    overloads=[
        Overload((INT,), INT, _hash_word),
        Overload((DATETIME,), INT, _hash_word),
        Overload((FLOAT,), INT, inline(lambda value, buckets: _hash_word(canonical_float(value), buckets))),
        Overload((STR,), INT, _hash_text, reads_text=True),
    ],
)
