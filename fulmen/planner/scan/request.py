"""Finds the values of the request that an aggregate's work on events reads."""

from typing import NamedTuple

from fulmen.operators.comparison import EQUAL
from fulmen.operators.leaves import COLUMN, LITERAL
from fulmen.operators.node import Node, in_order
from fulmen.operators.streams import StreamParts, parts_of
from fulmen.operators.types import DType


class Match(NamedTuple):
    """A condition `column == value`. Events are grouped by the column once, and each request gathers its own."""

    condition: Node
    column: Node
    value: Node


class Inputs(NamedTuple):
    stream: StreamParts
    match: Match | None
    #: Those that the other conditions and the aggregate's own expression read.
    values: tuple[Node, ...]

    @property
    def any(self) -> bool:
        return bool(self.match or self.values)

    @property
    def conditions(self) -> tuple[Node, ...]:
        return tuple(node for node in self.stream.predicates if not self.match or node.id != self.match.condition.id)


def _as_match(condition: Node) -> Match | None:
    if condition.op is not EQUAL:
        return None
    column, value = condition.inputs if condition.inputs[0].op is COLUMN else condition.inputs[::-1]
    if column.op is not COLUMN or value.row_source or value.op is LITERAL:
        return None
    return Match(condition, column, value) if column.type is value.type is not DType.FLOAT else None


class RequestInputs:
    """Remembers what it finds, since thousands of aggregates share a few expressions."""

    def __init__(self) -> None:
        self._of_expression: dict[str, tuple[Node, ...]] = {}
        self._of_stream: dict[str, Inputs] = {}
        self._of_filter: dict[str, Inputs] = {}

    def of(self, aggregate: Node) -> Inputs:
        stream = aggregate.inputs[0]
        inputs = self._of_stream.get(stream.id)
        if inputs is None:
            parts = parts_of(stream)
            if parts.filtered.id not in self._of_filter:
                self._of_filter[parts.filtered.id] = self._read_filter(parts)
            inputs = self._of_stream[stream.id] = Inputs(parts, *self._of_filter[parts.filtered.id][1:])
        more = self._values(aggregate.inputs[1]) if len(aggregate.inputs) > 1 else ()
        return inputs._replace(values=inputs.values + more) if more else inputs

    def _read_filter(self, stream: StreamParts) -> Inputs:
        matches = filter(None, map(_as_match, stream.predicates))
        # A candidate's value differs from row to row, and so gains the most.
        inputs = Inputs(stream, max(matches, key=lambda match: match.value.per_candidate, default=None), ())
        return inputs._replace(values=tuple(value for node in inputs.conditions for value in self._values(node)))

    def _values(self, expression: Node) -> tuple[Node, ...]:
        if expression.id not in self._of_expression:
            nodes = in_order([expression], lambda node: node.row_source is not None)
            values = tuple(node for node in nodes if node.row_source is None and node.op is not LITERAL)
            self._of_expression[expression.id] = values
        return self._of_expression[expression.id]
