"""A part of the features' graph that runs as a program of its own. What other parts compute comes in as fields."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from functools import cached_property, lru_cache
from typing import Any

import orjson

from fulmen.errors import ConfigError
from fulmen.jobs.backfill.sweeps.records import Form
from fulmen.operators.catalog import OPERATORS
from fulmen.operators.leaves import CANDIDATE, FIELD
from fulmen.operators.node import Node, in_order
from fulmen.operators.types import DType
from fulmen.planner.collector import collector_paused
from fulmen.planner.program import Program

_DIGITS = 32
_GRAPHS_KEPT_BY_A_WORKER = 8


def digest_of(*parts: object) -> str:
    """Of anything that JSON can hold, dataclasses and graphs."""
    text = orjson.dumps(parts, _plain, orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS)
    return hashlib.sha256(text).hexdigest()[:_DIGITS]


def _plain(value: Any) -> object:
    if isinstance(value, Graph):
        return value.id
    return list(value) if isinstance(value, tuple) else [getattr(value, field.name) for field in fields(value)]


def is_field(node: Node) -> bool:
    return node.op is FIELD or node.op is CANDIDATE


class Graph:
    """Its nodes keep their IDs, and each of its fields is named by the ID of the node that it stands for."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.nodes, self.outputs = nodes, outputs
        self.inputs = [node.id for node in nodes if node.op is FIELD]
        self.form = Form.of(outputs)
        self.id = digest_of(self.form.ids, self.inputs)

    @classmethod
    def cut(cls, outputs: Iterable[Node], is_given: Callable[[Node], bool]) -> "Graph":
        """All that the outputs need, down to the fields and to the nodes that are given."""
        distinct = {node.id: node for node in outputs}
        own: dict[str, Node] = {}
        for node in in_order(distinct.values(), lambda node: not is_given(node)):
            # A row is a request with one candidate, so one frame holds everything.
            if is_field(node) or is_given(node):
                own[node.id] = Node(node.id, FIELD, node.type, (), {"name": node.id}, None, False)
            else:
                inputs = tuple([own[source.id] for source in node.inputs])
                own[node.id] = Node(node.id, node.op, node.type, inputs, node.params, node.row_source, False)
        return cls(list(own.values()), [own[id] for id in distinct])

    @cached_property
    @collector_paused()
    def program(self) -> Program:
        return Program(self.id, {node.id: node for node in self.outputs})

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_json, (self._json,)

    @cached_property
    def _json(self) -> bytes:
        places = {node.id: place for place, node in enumerate(self.nodes)}
        nodes = [
            (node.id, node.op.name, node.op.version, node.type, [places[one.id] for one in node.inputs], node.params)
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
