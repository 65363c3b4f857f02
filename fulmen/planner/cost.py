"""An estimate of what nodes cost a request. A release needs it, and so this module imports no step of a program."""

from collections.abc import Iterable

from fulmen.operators.aggregator import Aggregate, aggregator_of
from fulmen.operators.elementwise import UDF, call_of
from fulmen.operators.joins import is_joined_value
from fulmen.operators.node import LITERAL, Node
from fulmen.operators.streams import AFTER, LOOKUP, WHERE, WITHIN

# What nodes cost a request, in about nanoseconds for a key with 1,000 events.
_VALUE = 5
_LOOKUP = 50_000
# A join reads a key for each event that its windows keep, which is taken to be one in five.
_JOIN = 200_000
_JOINED_VALUE = 10_000
_FILTER = 200
# Only the trip to a worker can be known. A UDF's nodes share one if they have the same constants.
_UDF = 200_000
_FOR_EVERY_EVENT = 1_000
# Windows of one aggregate share a walk, and most filters keep few events.
_AGGREGATE = 50
_SCANNING_AGGREGATE = 500


def cost_of(nodes: Iterable[Node]) -> int:
    """A node that varies by candidate is counted for one candidate."""
    nodes = list(nodes)
    calls = {call_of(node) for node in nodes if node.op is UDF}
    return sum(map(_node_cost, nodes)) + _UDF * len(calls)


def _node_cost(node: Node) -> int:
    if node.row_source and node.op is LOOKUP:
        return _JOIN
    if is_joined_value(node):
        return _JOINED_VALUE
    if isinstance(node.op, Aggregate):
        return _AGGREGATE if aggregator_of(node).merge else _SCANNING_AGGREGATE
    if node.row_source:
        return _FOR_EVERY_EVENT
    return {LOOKUP: _LOOKUP, WHERE: _FILTER, WITHIN: 0, AFTER: 0, LITERAL: 0}.get(node.op, _VALUE)
