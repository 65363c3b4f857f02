"""A static estimate of what nodes cost a request, in about nanoseconds for a key with 1,000 events."""

from collections.abc import Iterable

from fulmen.operators.leaves import LITERAL
from fulmen.operators.node import Node
from fulmen.operators.streams import AFTER, LOOKUP, WHERE, WITHIN, parts_of
from fulmen.operators.summaries import summary_kernels
from fulmen.operators.udf import UDF, call_of
from fulmen.operators.windows import Aggregate, value_type
from fulmen.planner.scan.request import RequestInputs

_VALUE = 5
_LOOKUP = 50_000
_FILTER = 200
# The trip to a worker, which a UDF's nodes share if their constants do. What the function takes cannot be known.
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
    if isinstance(node.op, Aggregate):
        return _AGGREGATE if summary_kernels(node.op, value_type(node)) else _SCANNING_AGGREGATE
    if node.row_source:
        return _FOR_EVERY_EVENT
    return {LOOKUP: _LOOKUP, WHERE: _FILTER, WITHIN: 0, AFTER: 0, LITERAL: 0}.get(node.op, _VALUE)


def why_it_scans(aggregate: Node) -> str | None:
    """Why an aggregate reads every event of its window even on a long history, if it does."""
    assert isinstance(aggregate.op, Aggregate)
    source = parts_of(aggregate.inputs[0]).lookup.params
    if source["kind"] == "table" or aggregate.inputs[0].op is AFTER:
        return None
    if "available_at" in source:
        return f"{source['source']} has available_at, so each request sees other rows and no summary can be kept"
    if summary_kernels(aggregate.op, value_type(aggregate)) is None:
        cheaper = {"n_unique": "approx_n_unique", "quantile": "approx_quantile"}.get(aggregate.op.name)
        return f"{aggregate.op.name}() is exact and has no summary" + (f"; {cheaper}() has one" if cheaper else "")
    if RequestInputs().of(aggregate).any:
        return f"the events that {aggregate.op.name}() takes depend on the request, so no summary can be kept"
    return None
