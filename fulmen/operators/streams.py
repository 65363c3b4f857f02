"""Sets of events. Their one canonical form is `within(where(lookup))`, so the author's order does not matter."""

from dataclasses import dataclass
from types import NoneType
from typing import NamedTuple

from fulmen.errors import DefinitionError
from fulmen.operators.node import Node, Operator, Params
from fulmen.operators.types import TIME_MAX, TIME_MIN, DType

#: The age of the far edge of a stream with no window: older than any row, yet safe to subtract from any time.
ALL_HISTORY = 2**62
LONGEST_WINDOW = TIME_MAX - TIME_MIN


class StreamParts(NamedTuple):
    lookup: Node
    #: The `where` node, or the lookup again if there is no filter.
    filtered: Node
    #: The window, as the ages of its edges in microseconds: [t - oldest, t - newest). A label's are negative.
    newest: int
    oldest: int

    @property
    def predicates(self) -> tuple[Node, ...]:
        return () if self.filtered is self.lookup else self.filtered.inputs[1:]


def parts_of(stream: Node) -> StreamParts:
    newest, oldest = 0, ALL_HISTORY
    if stream.op is WITHIN:
        newest = stream.params["offset"]
        oldest = newest + stream.params["window"]
        stream = stream.inputs[0]
    elif stream.op is AFTER:
        newest, oldest = -stream.params["window"], 0
        stream = stream.inputs[0]
    return StreamParts(stream.inputs[0] if stream.op is WHERE else stream, stream, newest, oldest)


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
        if len(inputs) < 2 or inputs[0].op is not LOOKUP:
            raise DefinitionError("where takes a lookup and at least one condition")
        for predicate in inputs[1:]:
            check_row_expression(predicate, inputs[0])
            if predicate.type is not DType.BOOL:
                raise DefinitionError(f"where takes conditions, not {predicate.type}: compare it, as in x > 0")
        return DType.EVENTS


@dataclass(frozen=True, kw_only=True, eq=False)
class Window(Operator):
    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        if len(inputs) != 1 or inputs[0].op not in (LOOKUP, WHERE):
            raise DefinitionError(f"{self.name} takes a lookup, filtered or not")
        if not all(0 <= length <= LONGEST_WINDOW for length in params.values()):
            raise DefinitionError("a window and its offset are between 0 and 9,999 years long")
        return DType.EVENTS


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
