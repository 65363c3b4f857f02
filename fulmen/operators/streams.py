"""Sets of events.

Their canonical form is `within(where(lookup))`, so the author's order does not matter. A *cut* (`tail`, `session` or
`since`) drops the events before some point of a stream, and may take the lookup's place in that form. So every stream
is the events that pass all its conditions, between two points of their order.
"""

from dataclasses import dataclass
from types import NoneType
from typing import NamedTuple

from fulmen.errors import DefinitionError
from fulmen.operators.node import Node, Operator, Params, in_order
from fulmen.operators.types import TIME_MAX, TIME_MIN, DType

#: The age of the far edge of a stream with no window: older than any row, yet safe to subtract from any time.
ALL_HISTORY = 2**62
LONGEST_WINDOW = TIME_MAX - TIME_MIN

NOT_AHEAD = "{}() looks back from the request, so it does not go with after()"


class StreamParts(NamedTuple):
    lookup: Node
    #: The stream without its last window: a `where` node, a cut or the lookup.
    filtered: Node
    #: What lies in all its windows, as the ages of the edges in microseconds: [t - oldest, t - newest). A label's are
    #: negative.
    newest: int
    oldest: int
    #: All its conditions, before and after its cuts.
    predicates: tuple[Node, ...]
    #: In the order in which they apply.
    cuts: tuple[Node, ...] = ()


def split_window(stream: Node) -> tuple[Node, int, int]:
    """The stream without its last window, and the ages of that window's newest and oldest edge."""
    if stream.op is WITHIN:
        return stream.inputs[0], stream.params["offset"], stream.params["offset"] + stream.params["window"]
    if stream.op is AFTER:
        return stream.inputs[0], -stream.params["window"], 0
    return stream, 0, ALL_HISTORY


def parts_of(stream: Node) -> StreamParts:
    filtered, newest, oldest = split_window(stream)
    base, predicates = (filtered.inputs[0], filtered.inputs[1:]) if filtered.op is WHERE else (filtered, ())
    if base.op not in CUTS:
        return StreamParts(base, filtered, newest, oldest, predicates)
    inner = parts_of(base.inputs[0])
    newest = max(newest, inner.newest)
    oldest = max(newest, min(oldest, inner.oldest))
    return StreamParts(inner.lookup, filtered, newest, oldest, inner.predicates + predicates, (*inner.cuts, base))


def check_row_expression(expression: Node, lookup: Node) -> None:
    source = lookup.params["source"]
    if expression.type is DType.EVENTS:
        raise DefinitionError("a set of events is not a value: aggregate it first, as in .count()")
    if expression.row_source not in (None, source):
        other = expression.row_source
        raise DefinitionError(
            f"these are rows of {source}, so they have no column of {other}. "
            f"To join it, look it up by one of their columns, as in {other}.lookup(key={source}.column)"
        )
    if any(lookup_of(node).id != lookup.id for node in previous_in(expression)):
        raise DefinitionError(
            f"previous() has to be taken from the same lookup of {source} as these events. For the events of another "
            f"key, join them, as in {source}.as_of({source}.{lookup.params['time']}).lookup(...).last(...)"
        )


def previous_in(expression: Node) -> list[Node]:
    """The `previous` nodes that a row expression reads, itself or through the keys of its joins."""
    if not expression.inputs or not expression.row_source:
        return []
    found = []
    for node in in_order([expression], lambda node: bool(node.row_source) and not _takes_events(node)):
        if node.op is PREVIOUS:
            found.append(node)
        elif node.row_source and _takes_events(node):
            found += [previous for key in lookup_of(node).inputs for previous in previous_in(key)]
    return found


def _takes_events(node: Node) -> bool:
    return bool(node.inputs) and node.inputs[0].type is DType.EVENTS


def lookup_of(node: Node) -> Node:
    """The lookup that a set of events starts from, or that of an aggregate's events."""
    while node.op is not LOOKUP:
        node = node.inputs[0]
    return node


@dataclass(frozen=True, kw_only=True, eq=False)
class Lookup(Operator):
    """The rows of one key. Its inputs are the key's values, in the order of the key's columns. `all()` has none.

    With `as_of`, one more input is a time. If an input is a row expression, this is a join: see `joins.py`.
    """

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        key, times = params["key"], [DType.DATETIME] if "as_of" in params else []
        is_sorted = key == sorted(map(str, key))
        if params["kind"] not in ("events", "table") or len(inputs) != len(key) + len(times) or not is_sorted:
            raise DefinitionError("a lookup reads events or a table, with one value for each sorted key column")
        if any(value.type is DType.EVENTS for value in inputs):
            raise DefinitionError("a set of events is not a key: aggregate it first, as in .last(...)")
        if [value.type for value in inputs[len(key) :]] != times:
            raise DefinitionError(f"as_of() takes a datetime, not {inputs[-1].type}")
        return DType.EVENTS

    def row_source(self, inputs: tuple[Node, ...], params: Params) -> str | None:
        sources = sorted({value.row_source for value in inputs if value.row_source})
        if len(sources) > 1:
            raise DefinitionError(
                f"{params['source']} is looked up by columns of {' and '.join(sources)}. "
                "Its key and its as_of() come from one source, and from the request"
            )
        return sources[0] if sources else None


@dataclass(frozen=True, kw_only=True, eq=False)
class Where(Operator):
    """The rows of a lookup for which all the other inputs are true."""

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        if len(inputs) < 2 or inputs[0].op not in (LOOKUP, *CUTS):
            raise DefinitionError("where takes a lookup and at least one condition")
        for predicate in inputs[1:]:
            check_row_expression(predicate, lookup_of(inputs[0]))
            if predicate.type is not DType.BOOL:
                raise DefinitionError(f"where takes conditions, not {predicate.type}: compare it, as in x > 0")
        return DType.EVENTS


@dataclass(frozen=True, kw_only=True, eq=False)
class Window(Operator):
    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        if len(inputs) != 1 or inputs[0].op not in (LOOKUP, WHERE, *CUTS):
            raise DefinitionError(f"{self.name} takes a lookup, filtered or not")
        if self is AFTER:
            parts = parts_of(inputs[0])
            if looking_back := [*parts.cuts, *(node for own in parts.predicates for node in previous_in(own))]:
                raise DefinitionError(NOT_AHEAD.format(looking_back[0].op.name))
        if not all(0 <= length <= LONGEST_WINDOW for length in params.values()):
            raise DefinitionError("a window and its offset are between 0 and 9,999 years long")
        return DType.EVENTS


def _check_stream(op: Operator, inputs: tuple[Node, ...]) -> None:
    if len(inputs) != 2 or inputs[0].type is not DType.EVENTS:
        raise DefinitionError(f"{op.name}() takes a set of events and one value")
    if inputs[0].op is AFTER:
        raise DefinitionError(NOT_AHEAD.format(op.name))


@dataclass(frozen=True, kw_only=True, eq=False)
class Cut(Operator):
    """Its inputs are a stream and a value of the request. With a null value it keeps nothing."""

    takes: DType
    #: What that value is, for errors.
    argument: str

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        _check_stream(self, inputs)
        if inputs[1].row_source:
            raise DefinitionError(
                f"{self.name}() needs one value for the request, not one for each row. "
                "Use a constant, a field, or an aggregate such as .last(...)"
            )
        if inputs[1].type is not self.takes:
            raise DefinitionError(f"{self.name}() takes {self.argument}, not {inputs[1].type}")
        return DType.EVENTS


@dataclass(frozen=True, kw_only=True, eq=False)
class Previous(Operator):
    """A row expression: its second input, as the latest event of the stream before this one has it."""

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        _check_stream(self, inputs)
        check_row_expression(inputs[1], lookup_of(inputs[0]))
        return inputs[1].type

    def row_source(self, inputs: tuple[Node, ...], params: Params) -> str | None:
        return str(lookup_of(inputs[0]).params["source"])


LOOKUP = Lookup(
    name="lookup",
    params={"source": str, "kind": str, "time": (str, NoneType), "key": list},
    # With `updated_at`, the rows are the versions that a request sees, and for a label the last ones. `deleted` is a
    # column and the value in it that marks a delete.
    optional={"id": str, "available_at": str, "updated_at": str, "deleted": list, "as_of": bool},
)
WHERE = Where(name="where")
WITHIN = Window(name="within", params={"window": int, "offset": int})
#: [t, t + window). Only a label may hold one.
AFTER = Window(name="after", params={"window": int})

TAIL = Cut(name="tail", takes=DType.INT, argument="a whole number of events")
SESSION = Cut(name="session", takes=DType.FLOAT, argument='a length of time such as "30m", or a number of seconds')
SINCE = Cut(name="since", takes=DType.DATETIME, argument="a datetime")
CUTS = (TAIL, SESSION, SINCE)
PREVIOUS = Previous(name="previous")
