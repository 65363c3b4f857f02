"""What a join is in a graph. It has no operator of its own.

A *join* is a lookup whose key or `as_of` time is a row expression. An aggregate over it, a *joined value*, is then a
row expression of the same source. The conditions and values of that aggregate read the rows that were looked up, so
each aggregate opens a *scope* of its own, and in a self-join one column node can stand for two rows.
"""

from collections.abc import Iterable, Iterator, Sequence

from fulmen.operators.aggregator import Aggregate
from fulmen.operators.node import ROW_TIME, Node, in_order
from fulmen.operators.streams import ALL_HISTORY, LOOKUP, PREVIOUS, lookup_of, parts_of
from fulmen.operators.types import DType


def key_of(lookup: Node) -> dict[str, Node]:
    """The value of each of the key's columns."""
    return dict(zip(lookup.params["key"], lookup.inputs, strict=False))


def time_of(lookup: Node) -> Node | None:
    """What was given to `as_of`."""
    return lookup.inputs[-1] if "as_of" in lookup.params else None


def is_value(node: Node) -> bool:
    """Whether it has one value for each request, unlike a set of events or an expression over them."""
    return node.row_source is None and node.type is not DType.EVENTS


def is_joined_value(node: Node) -> bool:
    return node.row_source is not None and isinstance(node.op, Aggregate)


def stays_in_scope(node: Node) -> bool:
    """Whether its inputs are about the same rows as it is."""
    return not (is_value(node) or node.op is LOOKUP or isinstance(node.op, Aggregate))


def joined_in(root: Node) -> list[Node]:
    """The joined values that a row expression or a set of events reads in its own scope."""
    return list(filter(is_joined_value, in_order([root], stays_in_scope)))


def evaluated_for(aggregate: Node) -> Iterator[tuple[Node, Node]]:
    """Each node in an aggregate's scope, the keys of its joins too, with the stream whose events need that node."""
    waiting: list[tuple[Iterable[Node], Node]] = [(aggregate.inputs, aggregate.inputs[0])]
    while waiting:
        roots, stream = waiting.pop()
        for node in in_order(roots, lambda node: stays_in_scope(node) and node.op is not PREVIOUS):
            if is_joined_value(node):
                waiting.append((lookup_of(node).inputs, stream))
            elif node.op is PREVIOUS:
                waiting.append((node.inputs, node.inputs[0]))
            yield node, stream


def lags_of(nodes: Sequence[Node], unknown: int) -> dict[str, int]:
    """By the ID of each lookup with `as_of`, how long before the request its time may be, in microseconds.

    That is known for the time of an event in a window. `nodes` is a whole graph, each node after its inputs.
    """
    lags = {node.id: 0 for node in nodes if node.op is LOOKUP and time_of(node)}
    of_aggregates: dict[str, int] = {}
    for node in reversed(nodes if lags else ()):
        if not isinstance(node.op, Aggregate):
            continue
        lookup, lag = lookup_of(node), 0
        if time := time_of(lookup):
            lag = of_aggregates.get(node.id, ALL_HISTORY) if time.op is ROW_TIME else ALL_HISTORY
            lag = lag if lag < ALL_HISTORY else unknown
            lags[lookup.id] = max(lags[lookup.id], lag)
        for joined, stream in evaluated_for(node):
            if is_joined_value(joined):
                oldest = parts_of(stream).oldest
                age = lag + oldest if oldest < ALL_HISTORY else unknown
                of_aggregates[joined.id] = max(of_aggregates.get(joined.id, 0), age)
    return lags
