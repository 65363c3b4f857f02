"""What an aggregate reads of its events and of the request, which decides the scan that computes it."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from fulmen.operators.aggregator import aggregator_of
from fulmen.operators.elementwise import Elementwise
from fulmen.operators.node import COLUMN, LITERAL, NOW, Node, in_order, make_node
from fulmen.operators.scalar import EQUAL, IS_NULL, LESS
from fulmen.operators.streams import LOOKUP, PREVIOUS, SINCE, StreamParts, parts_of
from fulmen.operators.types import DType
from fulmen.planner.fetch import TimeRange
from fulmen.planner.layout import SUPERSEDED

# How many events are read at first where their number is not known. A wrong guess costs only another try.
_ROWS_FOR_PREVIOUS = 4
_ROWS_FOR_SESSION = 256
_ROWS_FOR_FILTER = 1024
_MAX_ROWS_GUESSED = 1 << 32
#: A filter is taken to keep one event in so many.
_FILTER_RATIO = 8


class Match(NamedTuple):
    """A condition `column == value`. Events are grouped by the column once, and each request gathers its own."""

    condition: Node
    #: Any row expression.
    column: Node
    value: Node
    #: Whether the events are grouped as soon as they are read. Otherwise, row expressions and cuts come first.
    is_early: bool


class Inputs(NamedTuple):
    """What one aggregate reads. Its stream is as `visible_parts` gives it."""

    stream: StreamParts
    match: Match | None
    #: The request's values that the other conditions and the aggregate's own expressions read.
    values: tuple[Node, ...]
    #: The streams from which those take `previous` values.
    earlier: tuple[StreamParts, ...] = ()
    #: Whether the aggregate can merge.
    merges: bool = True
    #: The constants and values that the scan takes from the frame of the requests, one row at a time.
    arguments: tuple[Node, ...] = ()
    #: Aggregates share a scan if they agree in this. Those that read no value of the request can use tiles.
    scan_key: Hashable = None

    @property
    def any(self) -> bool:
        return bool(self.match or self.values)

    @property
    def conditions(self) -> tuple[Node, ...]:
        return tuple(node for node in self.stream.predicates if not self.match or node.id != self.match.condition.id)

    @property
    def cuts(self) -> tuple[Node, ...]:
        return self.stream.cuts + tuple(cut for stream in self.earlier for cut in stream.cuts)

    @property
    def is_positional(self) -> bool:
        """Whether the events that it needs are known only once they are read."""
        return bool(self.stream.cuts or self.earlier)

    @property
    def allows_tiles(self) -> bool:
        """Whether its scan may use tiles: each event adds the same for any request, and the edges are known times."""
        if self.any or self.earlier:
            return False
        return not self.stream.cuts or (self.merges and all(cut.op is SINCE for cut in self.stream.cuts))

    @property
    def needs_one_time(self) -> bool:
        """Whether requests can share their events only if they have the same time."""
        return any(stream.cuts or stream.newest for stream in self.earlier)

    def completed(self) -> "Inputs":
        """With the `arguments` and the `scan_key` that follow from the rest."""
        stream, match, values, earlier, merges, _, _ = self
        arguments: tuple[Node, ...] = (match.value,) if match else ()
        kind: Hashable = stream.newest < 0
        if self.is_positional:
            arguments += tuple(cut.inputs[1] for cut in self.cuts)
            kind = self.allows_tiles, self.needs_one_time
        key = stream.lookup.id, bool(values), match and (match.condition.id, match.is_early), kind
        return Inputs(stream, match, values, earlier, merges, arguments, key)

    @property
    def last_rows(self) -> int:
        """A guess at how many events it needs from before those that its window is known to hold."""
        guess = _ROWS_FOR_PREVIOUS if self.earlier else 0
        if counted := [cut.inputs[1] for cut in self.cuts if cut.op is not SINCE]:
            lengths = [node.params["value"] for node in counted if node.op is LITERAL and node.type is DType.INT]
            guess += min(_MAX_ROWS_GUESSED, max(lengths) or 0) if len(lengths) == len(counted) else _ROWS_FOR_SESSION
        streams = [*self.earlier, *(parts_of(cut.inputs[0]) for cut in self.cuts)]
        if any(stream.predicates for stream in streams):
            return max(guess * _FILTER_RATIO, _ROWS_FOR_FILTER) if guess else 0
        return 2 * guess if visibility_columns(self.stream) else guess

    def cover(self, reach: TimeRange) -> None:
        """Widens what is fetched of the lookup to what the aggregate needs."""
        stream = self.stream
        if stream.cuts or self.earlier:
            reach.cover(stream, by_rows=not stream.cuts)
            for earlier in self.earlier:
                reach.cover(earlier, by_rows=False)
            reach.last_rows = max(reach.last_rows, self.last_rows)
        else:
            reach.cover(stream, bool(self.match or self.values) or not self.merges)
            if stream.oldest > reach.by_rows_in_batch and visibility_columns(stream):
                reach.by_rows_in_batch = stream.oldest


def visibility_columns(stream: StreamParts) -> list[str]:
    """The columns whose times have to pass before a request sees an event. A label waits for none."""
    params = stream.lookup.params
    if stream.newest < 0 or ("available_at" not in params and "updated_at" not in params):
        return []
    return [params[option] for option in ("available_at", "updated_at") if option in params]


def visible_parts(stream: Node) -> StreamParts:
    """Without the condition on `available_at`, which `visibility.py` applies. A label keeps only last versions."""
    parts = parts_of(stream)
    params, predicates = parts.lookup.params, parts.predicates
    if parts.newest < 0 and "updated_at" in params:
        superseded = make_node(COLUMN, (), DType.DATETIME, source=params["source"], name=SUPERSEDED)
        return parts._replace(predicates=(*predicates, make_node(IS_NULL, [superseded])))
    if parts.newest >= 0 and "available_at" in params:
        others = (node for node in predicates if not _has_passed(node, params["available_at"]))
        return parts._replace(predicates=tuple(others))
    return parts


def _has_passed(condition: Node, name: str) -> bool:
    if condition.op is not LESS:
        return False
    column, time = condition.inputs
    return column.op is COLUMN and column.params["name"] == name and time.op is NOW


def needed_by_every_event(expressions: Iterable[Node]) -> list[Node]:
    """The request's values in some row expressions, but for those that only a branch of `when` reads."""
    found, waiting, seen = [], list(expressions), set[str]()
    while waiting:
        if (node := waiting.pop()).id not in seen:
            seen.add(node.id)
            if is_request_value(node):
                found.append(node)
            elif _is_about_events(node):
                waiting += node.inputs[:1] if isinstance(node.op, Elementwise) and node.op.chooses else node.inputs
    return found


def row_nodes(expressions: Iterable[Node]) -> list[Node]:
    """What is computed for each event, in order and with the streams of `previous`, down to the request's values."""
    return in_order(expressions, _is_about_events)


def _is_about_events(node: Node) -> bool:
    return node.row_source is not None or (node.type is DType.EVENTS and node.op is not LOOKUP)


def is_request_value(node: Node) -> bool:
    return node.row_source is None and node.op is not LITERAL and node.type is not DType.EVENTS


def _as_match(condition: Node, stream: StreamParts, has_previous: bool) -> Match | None:
    if condition.op is not EQUAL:
        return None
    column, value = condition.inputs if condition.inputs[0].row_source else condition.inputs[::-1]
    if not column.row_source or column.per_candidate or not is_request_value(value):
        return None
    if column.type is not value.type or value.type is DType.FLOAT:
        return None
    # A cut that counts events has to see either all of them, or only those that match.
    counted = (parts_of(cut.inputs[0]).predicates for cut in stream.cuts if cut.op is not SINCE)
    comes_first = [any(node.id == condition.id for node in predicates) for predicates in counted]
    if all(comes_first) and column.op is COLUMN and not has_previous:
        return Match(condition, column, value, is_early=True)
    return None if any(comes_first) else Match(condition, column, value, is_early=False)


class RequestInputs:
    """Remembers what it finds, since thousands of aggregates share a few expressions."""

    def __init__(self) -> None:
        self._of_expression: dict[str, tuple[tuple[Node, ...], tuple[StreamParts, ...]]] = {}
        self._of_operands: dict[Hashable, tuple[tuple[Node, ...], tuple[StreamParts, ...], bool]] = {}
        self._of_stream: dict[tuple[str, bool, bool], Inputs] = {}
        self._of_filter: dict[tuple[str, bool, bool, bool], Inputs] = {}

    def of(self, aggregate: Node) -> Inputs:
        stream, operands = aggregate.inputs[0], (aggregate.op, aggregate.inputs[1:])
        if (read := self._of_operands.get(operands)) is None:
            merges = aggregator_of(aggregate).merge is not None
            read = self._of_operands[operands] = *self._read(operands[1]), merges
        values, earlier, merges = read
        if values or earlier:
            own = self._of_events(stream, bool(earlier), merges)
            return own._replace(values=own.values + values, earlier=own.earlier + earlier).completed()
        return self._of_stream.get((stream.id, False, merges)) or self._of_events(stream, False, merges)

    def _of_events(self, stream: Node, has_previous: bool, merges: bool) -> Inputs:
        if (inputs := self._of_stream.get((stream.id, has_previous, merges))) is None:
            parts = visible_parts(stream)
            key = parts.filtered.id, parts.newest < 0, has_previous, merges
            if key not in self._of_filter:
                self._of_filter[key] = self._read_filter(parts, has_previous)._replace(merges=merges).completed()
            inputs = self._of_stream[stream.id, has_previous, merges] = Inputs(parts, *self._of_filter[key][1:])
        return inputs

    def _read_filter(self, stream: StreamParts, has_previous: bool) -> Inputs:
        earlier = self._read(stream.predicates)[1]
        matches = filter(None, (_as_match(node, stream, has_previous or bool(earlier)) for node in stream.predicates))
        # A candidate's value differs from row to row, and so gains the most.
        match = max(matches, key=lambda match: (match.value.per_candidate, match.is_early), default=None)
        values = self._read([*Inputs(stream, match, ()).conditions, *([match.column] if match else [])])[0]
        return Inputs(stream, match, values, earlier)

    def _read(self, expressions: Iterable[Node]) -> tuple[tuple[Node, ...], tuple[StreamParts, ...]]:
        """The request's values in some row expressions, and the streams of their `previous` nodes."""
        values: tuple[Node, ...] = ()
        earlier: tuple[StreamParts, ...] = ()
        for expression in expressions:
            if expression.id not in self._of_expression:
                nodes = row_nodes([expression])
                streams = tuple(visible_parts(node.inputs[0]) for node in nodes if node.op is PREVIOUS)
                self._of_expression[expression.id] = tuple(filter(is_request_value, nodes)), streams
            own_values, own_streams = self._of_expression[expression.id]
            values, earlier = values + own_values, earlier + own_streams
        return values, earlier
