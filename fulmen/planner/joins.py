"""Rewrites the joins of a graph into nodes that ordinary steps can run. `join_steps.py` has the steps between them.

A joined value becomes three things:

- an aggregate over a plain lookup, in a frame of the join's own, whose key and request values are fields;
- in its place among the row expressions, a node that reads that aggregate's value for each event;
- for each window that needs it, an aggregate that only lists the keys of the window's events.

A join is fetched one stage after its key is known. The windows that list its keys have only the conditions that are
known by then. A lookup with `as_of` and no row expression is a join too, of the requests themselves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Protocol

from fulmen.operators.aggregator import Aggregate, Aggregator, Reads, aggregator_of
from fulmen.operators.joins import evaluated_for, is_joined_value, is_value, joined_in, stays_in_scope, time_of
from fulmen.operators.node import COLUMN, FIELD, LITERAL, NOW, ROW_TIME, Node, Operator, in_order, make_node
from fulmen.operators.scalar import LESS
from fulmen.operators.streams import (
    AFTER,
    ALL_HISTORY,
    LOOKUP,
    PREVIOUS,
    SINCE,
    TAIL,
    WHERE,
    WITHIN,
    lookup_of,
    parts_of,
)
from fulmen.operators.types import DType
from fulmen.planner.join_steps import Join, ReadJoined
from fulmen.planner.steps import PlannedOperator

REQUEST_TIME = make_node(NOW)
#: The request's time in a join's frame, whose own time may be earlier.
NOW_FIELD = make_node(FIELD, (), DType.DATETIME, name="__now")
READ_JOINED = PlannedOperator(name="joined", spelling="a joined value", steps=ReadJoined.for_each_join)
_JOINED_AT = Operator(name="joined_at")

#: Whether these keep an event does not depend on any other event.
_PLAIN_FILTERS = (WHERE, WITHIN, AFTER, SINCE)
#: What these keep changes only when a row passes an edge of a window.
_PLAIN_STREAMS = (LOOKUP, WHERE, WITHIN, TAIL, SINCE)


class Placer(Protocol):
    """Gives the nodes of a frame their places in a program."""

    def place_of(self, node: Node) -> tuple[int, int]:
        """Its stage and its depth. The node and its inputs are placed, if that has not been done."""

    def place_no_earlier(self, node: Node, place: tuple[int, int]) -> None:
        """For a node that is yet to be placed, and that reads more than its inputs."""

    def open_join(self, make: Callable[[int, int], Join]) -> tuple[Join, "Placer"]:
        """Adds what `make` gives for a new frame's number and this one's. Also returns the placer of the new frame."""


@dataclass
class _Scope:
    """The events that some aggregates share, with the joins to them."""

    #: The stage in which the events, and the values that choose among them, are at hand.
    stage: int = 0
    looks_ahead: bool = False
    rewritten: dict[str, Node] = field(default_factory=dict)
    #: By the IDs of the lookup and of the request's values that its aggregates read.
    joins: dict[tuple[str, ...], tuple[Join, Placer]] = field(default_factory=dict)


class JoinRewriter:
    """For one frame. `now` is the node that has the request's time there."""

    def __init__(self, placer: Placer, now: Node = REQUEST_TIME) -> None:
        self._placer, self._now = placer, now
        self._scopes: dict[tuple[str, int, bool], _Scope] = {}
        self._requests = _Scope()

    def _stage_of(self, node: Node) -> int:
        return self._placer.place_of(node)[0]

    def rewrite(self, aggregate: Node) -> Node:
        """A node with the same ID and value that holds no join. Its inputs are placed."""
        if time_of(lookup_of(aggregate)):
            node = self._read(aggregate, self._requests)
        else:
            scope = self._scope_of(aggregate.inputs[0])
            node = replace(aggregate, inputs=tuple([self._rewritten(source, scope) for source in aggregate.inputs]))
            evaluated = list(evaluated_for(node))
            reads_own_events = not any(part.op is PREVIOUS for part, _ in evaluated)
            for part, stream in evaluated:
                if part.op is READ_JOINED:
                    self._list_keys(part.params["join"], stream, node if reads_own_events else None)
        for source in node.inputs:
            self._stage_of(source)
        return node

    def _scope_of(self, stream: Node) -> _Scope:
        choosing = [source for link in _chain(stream)[1:] for source in link.inputs[1:] if not joined_in(source)]
        lookup, looks_ahead = lookup_of(stream), parts_of(stream).newest < 0
        stage = max(map(self._stage_of, [lookup, *choosing]))
        return self._scopes.setdefault((lookup.id, stage, looks_ahead), _Scope(stage, looks_ahead))

    def _rewritten(self, root: Node, scope: _Scope) -> Node:
        return _substitute(root, scope.rewritten, lambda joined: self._read(joined, scope))

    def _read(self, aggregate: Node, scope: _Scope) -> Node:
        """Adds the aggregate to the frame of its join, and returns the node that reads its value."""
        lookup = lookup_of(aggregate)
        availability = {node.id: node for node in _availability_conditions(aggregate)}
        values = _request_values(aggregate, availability)
        identity = (lookup.id, *(value.id for value in values))
        if identity not in scope.joins:
            scope.joins[identity] = self._open(lookup, values, scope)
        join, placer = scope.joins[identity]

        inner = _rebuilt(aggregate, {lookup.id: join.lookup, REQUEST_TIME.id: NOW_FIELD, **availability})
        ages = _ages_of(aggregate)
        join.ages = None if ages is None or join.ages is None else join.ages | ages
        read = Node(
            aggregate.id if is_value(aggregate) else f"{inner.id}@{join.number}",
            READ_JOINED,
            aggregate.type,
            (join.joined_at, *join.parts),
            {"join": join, "value": inner.id},
            aggregate.row_source,
            any(part.per_candidate for part in join.parts),
        )
        self._placer.place_no_earlier(read, placer.place_of(inner))
        return read

    def _open(self, lookup: Node, values: Sequence[Node], scope: _Scope) -> tuple[Join, Placer]:
        parts = [self._now if part.op is NOW else self._rewritten(part, scope) for part in (*lookup.inputs, *values)]
        fields = [make_node(FIELD, (), part.type, name=f"__{place}") for place, part in enumerate(lookup.inputs)]
        # A field keeps the ID of the value that it holds, so the nodes that read it need not be rewritten.
        for value in values:
            fields.append(NOW_FIELD if value.op is NOW else Node(value.id, FIELD, value.type, (), {}, None, False))
        params = {name: value for name, value in lookup.params.items() if name != "as_of"}
        plain = make_node(LOOKUP, fields[: len(params["key"])], **params)
        stage, time = 1 + max(scope.stage, *map(self._stage_of, [self._now, *parts])), time_of(lookup)
        return self._placer.open_join(
            lambda number, home: Join(
                number=number,
                stage=stage,
                original=lookup,
                lookup=replace(plain, id=f"{lookup.id}@{number}"),
                parts=parts,
                fields=fields,
                now=self._now,
                joined_at=Node(f"joined at@{number}", _JOINED_AT, DType.DATETIME, (), {}, None, False),
                home=home,
                is_at_event=time is not None and time.op is ROW_TIME and not scope.looks_ahead,
                ages=set(),
            )
        )

    def _list_keys(self, join: Join, stream: Node, aggregate: Node | None) -> None:
        """`aggregate` is the one over this stream, if it takes the joined value from the events that it reads."""
        known = self._known_before(join.stage, stream)
        reads, count = Reads.ALL, 0
        if aggregate is not None and known is stream:
            assert isinstance(aggregate.op, Aggregate)
            reads = aggregator_of(aggregate).reads
            count = aggregate.op.param(aggregate.params) if aggregate.op.param and reads is Reads.NEWEST_N else 0
        inputs = (known, *join.parts)
        name = f"keys of {known.id} {reads.name} {count}@{join.number}"
        varies = any(source.per_candidate for source in inputs)
        join.listings.append(
            Node(name, _listing(len(join.parts), reads), DType.INT, inputs, {"join": join, "n": count}, None, varies)
        )
        self._placer.place_of(join.listings[-1])

    def _known_before(self, stage: int, stream: Node) -> Node:
        """A stream that needs nothing from this stage on. It has every event that this one keeps or has to look at."""
        known, *links = _chain(stream)
        for link in links:
            if known is not link.inputs[0] and link.op not in _PLAIN_FILTERS:
                # Which events are the last few is not known yet, and any newer event may decide it.
                return _no_older_than(known, parts_of(stream).oldest)
            given = [source for source in link.inputs[1:] if self._stage_of(source) < stage]
            if known is link.inputs[0] and len(given) == len(link.inputs) - 1:
                known = link
            elif given or link.op is not WHERE:
                known = make_node(link.op, [known, *given], **link.params)
        return known


def _no_older_than(stream: Node, oldest: int) -> Node:
    if oldest == ALL_HISTORY or oldest <= 0 or stream.op in (WITHIN, AFTER):
        return stream
    return make_node(WITHIN, [stream], window=oldest, offset=0)


@cache
def _listing(arity: int, reads: Reads) -> Aggregate:
    """An aggregate that `ListKeys` runs. It has the traits by which a scan is planned, and nothing to compute."""

    def not_called(*arguments: object) -> tuple[int, int]:
        raise NotImplementedError

    def aggregator(*given: DType) -> Aggregator:
        return Aggregator(takes=given, gives=DType.INT, initial=(), update=not_called, finalize=not_called, reads=reads)

    return Aggregate(name="keys", arity=arity, generic=cache(aggregator), param=lambda params: int(params["n"]))


def _chain(stream: Node) -> list[Node]:
    """The lookup, and then each stream that is made from the one before."""
    chain = [stream]
    while chain[-1].op is not LOOKUP:
        chain.append(chain[-1].inputs[0])
    return chain[::-1]


def _substitute(root: Node, known: dict[str, Node], for_joined: Callable[[Node], Node]) -> Node:
    """Rebuilds the nodes of one scope over what `known` has for their IDs, and adds them to it."""
    for node in in_order([root], lambda node: node.id not in known and stays_in_scope(node)):
        if node.id in known:
            continue
        inputs = tuple([known[source.id] for source in node.inputs]) if stays_in_scope(node) else node.inputs
        if is_joined_value(node):
            known[node.id] = for_joined(node)
        else:
            known[node.id] = node if inputs == node.inputs else make_node(node.op, inputs, node.type, **node.params)
    return known[root.id]


def _rebuilt(aggregate: Node, known: dict[str, Node]) -> Node:
    """The aggregate over what `known` has for some nodes of its scope. That includes the keys of its own joins."""

    def rebuild_joined(joined: Node) -> Node:
        lookup = lookup_of(joined)
        inputs = [_substitute(source, known, rebuild_joined) for source in lookup.inputs]
        return _rebuilt(joined, {lookup.id: make_node(LOOKUP, inputs, **lookup.params)})

    inputs = [_substitute(source, known, rebuild_joined) for source in aggregate.inputs]
    return make_node(aggregate.op, inputs, **aggregate.params)


def _availability_conditions(aggregate: Node) -> list[Node]:
    """Authoring compares `available_at` with the request's time. Under `as_of`, that stands for the lookup's time."""
    params = lookup_of(aggregate).params
    if "available_at" not in params or parts_of(aggregate.inputs[0]).newest < 0:
        return []
    column = make_node(COLUMN, (), DType.DATETIME, source=params["source"], name=params["available_at"])
    return [make_node(LESS, [column, REQUEST_TIME])]


def _request_values(aggregate: Node, left_out: dict[str, Node]) -> list[Node]:
    """What the aggregate reads of the request, apart from its key. A join inside it also needs the request's time."""
    values: dict[str, Node] = {}
    for node in in_order(aggregate.inputs, lambda node: node.id not in left_out and stays_in_scope(node)):
        if is_joined_value(node):
            beneath = in_order([node], lambda part: not is_value(part))
            values |= {part.id: part for part in (*beneath, REQUEST_TIME) if is_value(part)}
        elif is_value(node):
            values[node.id] = node
    return [values[id] for id in sorted(values) if values[id].op is not LITERAL]


def _ages_of(aggregate: Node) -> set[int] | None:
    """See `Join.ages`."""
    if aggregator_of(aggregate).reads_time:
        return None
    ages = {0}
    for node, _ in evaluated_for(aggregate):
        if node.type is DType.EVENTS and node.op not in _PLAIN_STREAMS:
            return None
        if node.op is WITHIN:
            ages |= {node.params["offset"], node.params["offset"] + node.params["window"]}
    return ages
