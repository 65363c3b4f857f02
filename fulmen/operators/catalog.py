"""Every operator, by the name that configs use."""

from fulmen.operators import aggregates, arithmetic, buckets, casts, comparison, leaves, logic, streams, temporal
from fulmen.operators.node import Operator

_FAMILIES = (aggregates, arithmetic, buckets, casts, comparison, leaves, logic, streams, temporal)

OPERATORS = {op.name: op for family in _FAMILIES for op in vars(family).values() if isinstance(op, Operator)}
