"""Splits the features' graph into stages, and runs a stage's graphs over records.

A stage computes the aggregates of the lookups that have one key, so that its rows and events can be partitioned by that
key, and the rows are shuffled once for all of them. An aggregate is placed in the stage of its lookup. Any other node
is placed with the aggregates that it reads, if those are all in one stage. A node that is not placed is computed on
blocks of rows in their input order: just before a stage that needs it, or after the last stage. A join belongs to the
aggregates that read it, and runs in their stage (`joins.py`).
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson

from fulmen.errors import ConfigError
from fulmen.jobs.backfill.records import (
    CauseNumbering,
    FieldLoader,
    Headers,
    RecordLayout,
    Records,
    RecordView,
    RecordWriter,
)
from fulmen.operators.aggregator import Aggregate, aggregator_of
from fulmen.operators.jit import Ints
from fulmen.operators.joins import is_value, key_of
from fulmen.operators.node import COLUMN, FIELD, LITERAL, NOW, Node, in_order, is_field
from fulmen.operators.streams import LOOKUP, parts_of
from fulmen.operators.types import DType
from fulmen.planner.buffer import UdfExecutor
from fulmen.planner.config import OPERATORS, collector_paused, index_of
from fulmen.planner.program import Program, run_what_fits
from fulmen.planner.reader import Index, Reader
from fulmen.platform.memory_store import ChunkedEvents, MemoryReader, SourceStats

_DIGEST_DIGITS = 32
_GRAPHS_KEPT_BY_A_WORKER = 8

_NO_EVENTS = MemoryReader.of(
    ChunkedEvents.of([], ()), SourceStats(unavailable="events are read only after the shuffle")
)


def digest_of(*parts: object) -> str:
    """Hashes anything that JSON can hold, and dataclasses and graphs."""
    text = orjson.dumps(parts, _plain, orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS)
    return hashlib.sha256(text).hexdigest()[:_DIGEST_DIGITS]


def _plain(value: Any) -> object:
    if isinstance(value, Graph):
        return value.id
    return list(value) if isinstance(value, tuple) else [getattr(value, field.name) for field in fields(value)]


class Graph:
    """A part of the features' graph that runs as a program of its own.

    Its nodes keep their IDs. What other parts compute comes in as fields, each named by the ID of its node.
    """

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.nodes, self.outputs = nodes, outputs
        self.inputs = [node.id for node in nodes if node.op is FIELD]
        self.layout = RecordLayout.of(outputs)
        self.id = digest_of(self.layout.ids, self.inputs)

    @classmethod
    def cut(cls, outputs: Iterable[Node], is_given: Callable[[Node], bool]) -> "Graph":
        """All that the outputs need, down to the fields and to the nodes that are given."""
        distinct = {node.id: node for node in outputs}
        copies: dict[str, Node] = {}
        for node in in_order(distinct.values(), lambda node: not is_given(node)):
            # A row is a request with one candidate, so request and candidate fields share one frame.
            if is_field(node) or is_given(node):
                copies[node.id] = Node(node.id, FIELD, node.type, (), {"name": node.id}, None, False)
            else:
                inputs = tuple([copies[source.id] for source in node.inputs])
                copies[node.id] = Node(node.id, node.op, node.type, inputs, node.params, node.row_source, False)
        return cls(list(copies.values()), [copies[id] for id in distinct])

    @cached_property
    @collector_paused()
    def program(self) -> Program:
        return Program(self.id, {node.id: node for node in self.outputs})

    @cached_property
    def row_bytes(self) -> int:
        """About what one row takes in a batch."""
        return RecordLayout.of([node for node in self.nodes if is_value(node)]).nbytes

    def unread(self, index: Index) -> list[str]:
        """Those of the key's columns that serve only to find the events."""
        read = {node.params["name"] for node in self.nodes if node.op is COLUMN}
        lookups = (node.params for node in self.nodes if node.op is LOOKUP)
        read.update(params.get(option) for params in lookups for option in ("available_at", "updated_at"))
        return [column for column in index.key if column not in read]

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_json, (self._json,)

    @cached_property
    def _json(self) -> bytes:
        places = {node.id: place for place, node in enumerate(self.nodes)}
        nodes = [
            (
                node.id,
                node.op.name,
                node.op.version,
                node.type,
                [places[source.id] for source in node.inputs],
                node.params,
            )
            for node in self.nodes
        ]
        return orjson.dumps([nodes, [places[node.id] for node in self.outputs]])


@lru_cache(_GRAPHS_KEPT_BY_A_WORKER)
@collector_paused()
def _from_json(text: bytes) -> Graph:
    entries, outputs = orjson.loads(text)
    nodes: list[Node] = []
    for id, name, version, dtype, places, params in entries:
        op = OPERATORS.get(name)
        if op is None or op.version != version:
            raise ConfigError(f'A Ray worker\'s Fulmen lacks version {version} of the operator "{name}". Upgrade it.')
        inputs = tuple([nodes[place] for place in places])
        nodes.append(Node(id, op, DType(dtype), inputs, params, op.row_source(inputs, params), False))
    return Graph(nodes, [nodes[place] for place in outputs])


class _Placement(NamedTuple):
    #: A stage runs after all stages of a lower depth.
    depth: int
    #: The ID of the first of the stage's lookups. Empty for a node that is not placed.
    lookup: str


_NO_AGGREGATE = _Placement(0, "")


@dataclass(frozen=True)
class Stage:
    #: The ID and the type of each of the key's values, which are among the outputs of `before_shuffle`.
    key: tuple[tuple[str, DType], ...]
    #: Computes each row's key, and the other values that the row needs in its partition.
    before_shuffle: Graph
    #: Computes the aggregates of a partition, and what depends on them alone.
    after_shuffle: Graph

    @property
    def id(self) -> str:
        return digest_of(self.before_shuffle.id, self.after_shuffle.id)

    @property
    def all_indexes(self) -> list[Index]:
        return sorted({*self.indexes, *self.joined})

    @property
    def indexes(self) -> list[Index]:
        """Those that it looks up by its key."""
        lookups = (node for node in self.after_shuffle.nodes if node.op is LOOKUP)
        return sorted({index_of(node) for node in lookups if not node.row_source})

    @property
    def joined(self) -> list[Index]:
        """The indexes that it looks up by the columns of events."""
        return sorted({index_of(node) for node in self.after_shuffle.nodes if node.op is LOOKUP and node.row_source})


@dataclass(frozen=True)
class Stages:
    in_order: Sequence[Stage]
    #: Computes the outputs that are placed in no stage.
    last: Graph


@collector_paused()
def split_into_stages(outputs: Sequence[Node]) -> Stages:
    nodes = in_order(outputs)
    by_id, placements = {node.id: node for node in nodes}, _place_nodes(nodes)
    wanted: dict[_Placement, dict[str, Node]] = defaultdict(dict)

    def is_placed(node: Node) -> bool:
        return bool(placements[node.id].lookup)

    def want(ids: Iterable[str]) -> None:
        for id in ids:
            if placements[id].lookup:
                wanted[placements[id]][id] = by_id[id]

    last = Graph.cut([node for node in outputs if not is_placed(node)], is_placed)
    want([*(node.id for node in outputs), *last.inputs])
    stages = []
    while wanted:
        placement = max(wanted)
        key = key_of(by_id[placement.lookup]).values()
        after_shuffle = _graph_of_stage(wanted.pop(placement).values(), placement, placements)
        before_shuffle = Graph.cut([*key, *map(by_id.__getitem__, after_shuffle.inputs)], is_placed)
        want(before_shuffle.inputs)
        stages.append(Stage(tuple((part.id, part.type) for part in key), before_shuffle, after_shuffle))
    return Stages(stages[::-1], last)


def _graph_of_stage(outputs: Iterable[Node], placement: _Placement, placements: dict[str, _Placement]) -> Graph:
    def is_given(node: Node) -> bool:
        return is_value(node) and node.op not in (LITERAL, NOW) and placements[node.id] != placement

    return Graph.cut(outputs, is_given)


def merges_sketches(node: Node) -> bool:
    """Whether it is an aggregate whose tiles are lists or sketches."""
    return isinstance(node.op, Aggregate) and bool((own := aggregator_of(node)).merge and own.has_large_tiles)


def _first_lookups(nodes: Sequence[Node]) -> dict[str, str]:
    """For the ID of each lookup, that of the first lookup that may share a stage with it."""
    # Sketches of a hot key are merged in tiny batches, and any other lookup would read its windows anew for each.
    alone = {parts_of(node.inputs[0]).lookup.id for node in nodes if merges_sketches(node)}
    by_key: dict[tuple[str, ...], str] = {}
    return {
        node.id: node.id if node.id in alone else by_key.setdefault(tuple(v.id for v in key_of(node).values()), node.id)
        for node in nodes
        if node.op is LOOKUP
    }


def _place_nodes(nodes: Sequence[Node]) -> dict[str, _Placement]:
    first_lookups = _first_lookups(nodes)
    placements: dict[str, _Placement] = {}
    #: For a node that is not a value, the placements of the values that it reads.
    beneath: dict[str, frozenset[_Placement]] = {}
    for node in nodes:
        read = {placements[source.id] for source in node.inputs}.union(
            *[beneath.get(source.id, ()) for source in node.inputs]
        )
        read.discard(_NO_AGGREGATE)
        if isinstance(node.op, Aggregate) and is_value(node):
            lookup = first_lookups[parts_of(node.inputs[0]).lookup.id]
            placements[node.id] = _Placement(
                max([other.depth + (other.lookup != lookup) for other in read], default=1), lookup
            )
        elif not is_value(node):
            placements[node.id], beneath[node.id] = _NO_AGGREGATE, frozenset(read)
        elif len(read) > 1:
            placements[node.id] = _Placement(max(read).depth, "")
        else:
            placements[node.id] = read.pop() if read else _NO_AGGREGATE
    return placements


def run_graph(
    graph: Graph,
    inputs: Sequence[RecordView],
    headers: Headers,
    udfs: UdfExecutor,
    *,
    reader: Reader = _NO_EVENTS,
    bounds: Sequence[int] | None = None,
    positions: Ints | None = None,
    max_join_bytes: int | None = None,
) -> Records:
    """Computes the graph's outputs. `inputs` hold the same rows in the same order, and `bounds` cut them into batches.

    Row `i` goes to the record at `positions[i]`.
    """
    program, layout, (rows, times) = graph.program, graph.layout, headers
    positions = np.arange(len(rows)) if positions is None else positions
    loaders, causes = [FieldLoader(given, program.fields) for given in inputs], CauseNumbering()
    writer = RecordWriter(layout, len(rows))

    def run_batch(batch: slice) -> None:
        with program.batch(times[batch], reader, udfs) as buffer:
            buffer.max_join_bytes = max_join_bytes
            for loader in loaders:
                loader.load(batch, buffer)
            slots, frame = program.run_steps(buffer), buffer.requests
            if (renumbered := causes.adopt(buffer.causes)) is not None:
                frame.status[slots] = renumbered[frame.status[slots]]
            writer.write(positions[batch], Headers(rows[batch], times[batch]), frame, slots, buffer.strings)

    for _ in run_what_fits(run_batch, bounds or [*range(0, len(rows), program.batch_rows), len(rows)]):
        pass
    return writer.records(causes.known)
