"""Cuts the features' graph into stages, each of which reads one lookup, so that its rows can be divided by one key.

A node's *home* is the stage that computes it: for an aggregate, that of its lookup, and for any other node, the one
home of all the aggregates that it reads. A node that reads none, or those of several stages, has no home. It is
computed on blocks of rows in their own order: before a stage that needs it, or after the last.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fulmen.jobs.backfill.sweeps.graphs import Graph, digest_of
from fulmen.operators.leaves import LITERAL, NOW
from fulmen.operators.node import Node, in_order
from fulmen.operators.streams import parts_of
from fulmen.operators.types import DType
from fulmen.operators.windows import Aggregate
from fulmen.planner.collector import collector_paused
from fulmen.planner.config import index_of
from fulmen.planner.reader import Index


class _Home(NamedTuple):
    #: A stage runs after those of all earlier waves.
    wave: int
    #: Empty for a node that has no home.
    lookup: str


_NO_AGGREGATE = _Home(0, "")


@dataclass(frozen=True)
class Stage:
    index: Index
    #: The IDs of the key's values, which are among the outputs of `before`.
    key: tuple[str, ...]
    #: Computes what a row brings along to its key's events.
    before: Graph
    sweep: Graph

    @property
    def id(self) -> str:
        return digest_of(self.before.id, self.sweep.id)


@dataclass(frozen=True)
class Stages:
    in_order: Sequence[Stage]
    #: Computes the outputs that have no home.
    last: Graph


@collector_paused()
def cut_into_stages(outputs: Sequence[Node]) -> Stages:
    nodes = in_order(outputs)
    by_id, homes = {node.id: node for node in nodes}, _find_homes(nodes)
    wanted: dict[_Home, dict[str, Node]] = defaultdict(dict)

    def has_home(node: Node) -> bool:
        return bool(homes[node.id].lookup)

    def want(ids: Iterable[str]) -> None:
        for id in ids:
            if homes[id].lookup:
                wanted[homes[id]][id] = by_id[id]

    last = Graph.cut([node for node in outputs if not has_home(node)], has_home)
    want([*(node.id for node in outputs), *last.inputs])
    stages = []
    while wanted:
        home = max(wanted)
        lookup = by_id[home.lookup]
        sweep = _sweep_of(wanted.pop(home).values(), home, homes)
        before = Graph.cut([*lookup.inputs, *map(by_id.__getitem__, sweep.inputs)], has_home)
        want(before.inputs)
        stages.append(Stage(index_of(lookup), tuple(part.id for part in lookup.inputs), before, sweep))
    return Stages(stages[::-1], last)


def _sweep_of(outputs: Iterable[Node], home: _Home, homes: dict[str, _Home]) -> Graph:
    def is_given(node: Node) -> bool:
        return _is_value(node) and node.op not in (LITERAL, NOW) and homes[node.id] != home

    return Graph.cut(outputs, is_given)


def _is_value(node: Node) -> bool:
    """Whether it has one value for each request, unlike a set of events or an expression over them."""
    return node.row_source is None and node.type is not DType.EVENTS


def _find_homes(nodes: Sequence[Node]) -> dict[str, _Home]:
    homes: dict[str, _Home] = {}
    #: For a node that is no value, the homes of the values that it reads.
    beneath: dict[str, frozenset[_Home]] = {}
    for node in nodes:
        read = {homes[source.id] for source in node.inputs}.union(*[beneath.get(one.id, ()) for one in node.inputs])
        read.discard(_NO_AGGREGATE)
        if isinstance(node.op, Aggregate):
            lookup = parts_of(node.inputs[0]).lookup.id
            homes[node.id] = _Home(max([other.wave + (other.lookup != lookup) for other in read], default=1), lookup)
        elif not _is_value(node):
            homes[node.id], beneath[node.id] = _NO_AGGREGATE, frozenset(read)
        elif len(read) > 1:
            homes[node.id] = _Home(max(read).wave, "")
        else:
            homes[node.id] = read.pop() if read else _NO_AGGREGATE
    return homes
