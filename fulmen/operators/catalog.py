"""Every operator, by the name that configs use."""

from fulmen.operators import (
    aggregates,
    arithmetic,
    buckets,
    casts,
    comparison,
    containers,
    hashes,
    leaves,
    logic,
    streams,
    temporal,
    text_functions,
    udf,
    vectors,
)
from fulmen.operators.node import Operator

_FAMILIES = (
    aggregates,
    arithmetic,
    buckets,
    casts,
    comparison,
    containers,
    hashes,
    leaves,
    logic,
    streams,
    temporal,
    text_functions,
    udf,
    vectors,
)

OPERATORS = {op.name: op for family in _FAMILIES for op in vars(family).values() if isinstance(op, Operator)}
