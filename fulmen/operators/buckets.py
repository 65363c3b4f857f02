"""Operators that put a value into one of a few numbered buckets."""

from itertools import pairwise

from fulmen.errors import DefinitionError
from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.hashes import HASHES
from fulmen.operators.jit import Ints, inline
from fulmen.operators.leaves import check_constant
from fulmen.operators.machine import float_from_cell, unsigned_remainder
from fulmen.operators.node import Params
from fulmen.operators.status import VALID
from fulmen.operators.types import INT_MAX, DType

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
