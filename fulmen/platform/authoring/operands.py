"""Makes the node of an operator from expressions and plain Python values, each constant in the type that suits it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fulmen.operators.elementwise import Elementwise
from fulmen.operators.node import Node, make_node
from fulmen.operators.types import DType, Kind
from fulmen.platform.authoring.constants import fit_constant, literal, read_constant, sequence_literal

_WIDEST_FIRST = (DType.DATETIME, DType.FLOAT, DType.INT, DType.STR, DType.BOOL)


def node_for(op: Elementwise, operands: Sequence[object], conditions: int, params: dict[str, Any]) -> Node:
    """Each operand is a node or a constant. The first `conditions` are bools, and lend the others no type."""
    values = _with_sequences(operands[conditions:], op)
    shared = _shared_type(values, op)
    inputs = [as_node(one, DType.BOOL) for one in operands[:conditions]] + [as_node(one, shared) for one in values]
    # Checked in the author's order first, so that an error lists the types as they were written.
    op.overload_for(tuple(node.type for node in inputs))
    if op.commutative:
        inputs.sort(key=lambda node: node.id)
    return make_node(op, inputs, **params)


def as_node(operand: object, dtype: DType) -> Node:
    """A node as it is, or a constant as `dtype` if it fits that."""
    return operand if isinstance(operand, Node) else literal(*fit_constant(*read_constant(operand), dtype))


def _shared_type(values: Sequence[object], op: Elementwise) -> DType:
    if op.overloads and all(overload.takes[-1] is DType.FLOAT for overload in op.overloads):
        return DType.FLOAT
    types = [value.type if isinstance(value, Node) else read_constant(value)[1] for value in values]
    return next((dtype for dtype in _WIDEST_FIRST if dtype in types), DType.FLOAT)


def _with_sequences(values: Sequence[object], op: Elementwise) -> Sequence[object]:
    """Beside a list, a map or a vector, None and Python's own lists are constants of that type."""
    types = [value.type for value in values if isinstance(value, Node) and value.type.kind is not Kind.PLAIN]
    if not types or op.generic is None:
        return values

    def fit(value: object) -> object:
        if isinstance(value, list | tuple | np.ndarray):
            return sequence_literal(value, types[0])
        return literal(None, types[0]) if value is None else value

    return [fit(value) for value in values]
