"""Comparisons and membership. `a > b` is written as `b < a`, so that the two merge."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fulmen.operators.cells import canonical_float
from fulmen.operators.elementwise import Elementwise, Overload, ToCell
from fulmen.operators.jit import Ints, inline
from fulmen.operators.leaves import check_constant
from fulmen.operators.machine import subtract_checked
from fulmen.operators.node import Node, Params
from fulmen.operators.status import VALID
from fulmen.operators.text import compare
from fulmen.operators.types import VALUE_TYPES, DType

# The table of an `is_in`. Its body is a bit for each cell of the span, or with a span of 0 the members in order.
_SPAN, _LOWEST, _BODY = range(3)
_BITS_FOR_A_MEMBER = 256

_NEEDS_ONE_TYPE = "Both sides need one type: write the constant as that type, or use .cast()."


def _comparison(
    name: str, spelling: str, rule: Callable[..., Any], on_bytes: Callable[..., Any] | None = None
) -> Elementwise:
    """Text is compared by code unless `on_bytes` is given: codes tell equality, but have no order."""
    inline(rule)
    overloads = [Overload((dtype, dtype), DType.BOOL, rule) for dtype in VALUE_TYPES]
    if on_bytes:
        overloads.insert(0, Overload((DType.STR, DType.STR), DType.BOOL, inline(on_bytes), reads_bytes=True))
    return Elementwise(
        name=name, spelling=spelling, overloads=overloads, advice=_NEEDS_ONE_TYPE, commutative=on_bytes is None
    )


EQUAL = _comparison("equal", "==", lambda a, b: (a == b, VALID))
NOT_EQUAL = _comparison("not_equal", "!=", lambda a, b: (a != b, VALID))
LESS = _comparison("less", "< or >", lambda a, b: (a < b, VALID), lambda a, b: (compare(a, b) < 0, VALID))
LESS_EQUAL = _comparison(
    "less_equal", "<= or >=", lambda a, b: (a <= b, VALID), lambda a, b: (compare(a, b) <= 0, VALID)
)


@inline
def count_below(ordered: Ints, value: int) -> int:
    """How many of the sorted integers are less than the value."""
    low, size = 0, len(ordered)
    while size:
        half = size >> 1
        # Arithmetic, since a branch here would be mispredicted every other time.
        low += (size - half) * (ordered[np.uint64(low + half)] < value)
        size = half
    return low


@inline
def _is_in(cell: int, table: Ints) -> tuple[bool, int]:
    if table[_SPAN]:
        # A cell outside the span, even one that wraps around, lands on the spare bit past its end.
        bit = np.int64(min(np.uint64(subtract_checked(cell, table[_LOWEST])[0]), np.uint64(table[_SPAN])))
        return (table[np.uint64(_BODY + (bit >> 6))] >> (bit & 63)) & 1 == 1, VALID
    members = table[_BODY:]
    place = count_below(members, cell)
    return place < len(members) and members[place] == cell, VALID


def _check_members(params: Params, dtype: DType) -> None:
    for value in params["values"]:
        check_constant(value, dtype)


def _members(node: Node, to_cell: ToCell) -> list[int]:
    cells = sorted({to_cell(value, node.inputs[0].type) for value in node.params["values"] if value is not None})
    span = cells[-1] - cells[0] + 1 if cells else 0
    if not 0 < span <= _BITS_FOR_A_MEMBER * len(cells):
        return [0, 0, *cells]
    flags = np.zeros((span // 64 + 1) * 64, np.bool_)
    flags[[cell - cells[0] for cell in cells]] = True
    return [span, cells[0], *np.packbits(flags, bitorder="little").view(np.int64).tolist()]


_is_float_in = inline(lambda value, members: _is_in(canonical_float(value), members))

IS_IN = Elementwise(
    name="is_in",
    spelling="is_in()",
    params={"values": list},
    check_params=_check_members,
    table=_members,
    overloads=[
        Overload((dtype,), DType.BOOL, _is_float_in if dtype is DType.FLOAT else _is_in) for dtype in VALUE_TYPES
    ],
)
