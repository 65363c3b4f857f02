"""A config is one feature compiled alone, as JSON that holds all its nodes in order and borrows nothing."""

import gc
import operator
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import chain, compress
from pkgutil import iter_modules
from typing import Any, NamedTuple

import orjson

from fulmen import operators
from fulmen.errors import ConfigError, DefinitionError
from fulmen.operators.aggregator import Aggregate
from fulmen.operators.joins import is_value, key_of
from fulmen.operators.node import COLUMN, Node, Operator, in_order, is_field, make_node
from fulmen.operators.streams import AFTER, LOOKUP, parts_of
from fulmen.operators.types import DType
from fulmen.planner.reader import Index

#: Every operator that a module of `fulmen.operators` defines, by the name that configs use.
OPERATORS = {
    op.name: op
    for module in iter_modules(operators.__path__)
    # Those modules load Numba, which authoring must not.
    if module.name not in ("linking", "native")
    for op in vars(import_module(f"{operators.__name__}.{module.name}")).values()
    if isinstance(op, Operator)
}


#: One token for each block that has switched the collector off.
_pauses: set[object] = set()

CONFIG_FORMAT = 1

_ID_OF = operator.itemgetter("id")
_read_type = cache(DType)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector. Building a plan makes many objects and no cycles, so collections would be wasted.

    A block that finds the collector off leaves it alone, so it ends up on however the threads interleave.
    """
    if not gc.isenabled():
        yield
        return
    _pauses.add(token := object())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pauses.discard(token)


def _end_pauses() -> None:
    """A forked child lacks the thread that would have ended the pause."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_end_pauses)


class Needs(NamedTuple):
    """What some features read."""

    #: The fields of the request and of its candidates.
    fields: dict[str, DType]
    #: The columns read through each index: its key's too, but never the time column.
    lookups: dict[Index, dict[str, DType]]
    #: The fields that are the candidates'.
    per_candidate: set[str]


@dataclass(frozen=True, slots=True)
class Config:
    name: str
    output: Node
    description: str = ""
    owner: str | None = None
    tags: tuple[str, ...] = ()
    #: A label may read what happens after the request, and so is never served.
    is_label: bool = False

    def to_json(self) -> str:
        """Equal definitions give equal text, wherever and whenever they are compiled."""
        document = {
            "format": CONFIG_FORMAT,
            "name": self.name,
            "description": self.description,
            "owner": self.owner,
            "tags": self.tags,
            "output": self.output.id,
            "nodes": [_node_to_json(node) for node in in_order([self.output])],
        }
        if self.is_label:
            document["label"] = True
        return orjson.dumps(document, option=orjson.OPT_SORT_KEYS).decode()

    def needs(self) -> Needs:
        return needs_of(in_order([self.output]))


def _node_to_json(node: Node) -> dict[str, Any]:
    entry: dict[str, Any] = {"id": node.id, "op": node.op.name, "type": node.type.value}
    if node.inputs:
        entry["inputs"] = [source.id for source in node.inputs]
    if node.params:
        entry["params"] = node.params
    return entry


def index_of(lookup: Node) -> Index:
    return Index(lookup.params["source"], tuple(lookup.params["key"]))


def needs_of(nodes: Iterable[Node]) -> Needs:
    """`nodes` is a whole graph, each node after its inputs."""
    needs = Needs({}, {}, set())
    seen: set[tuple[str, str]] = set()
    for node in nodes:
        if is_field(node):
            needs.fields[node.params["name"]] = node.type
            if node.per_candidate:
                needs.per_candidate.add(node.params["name"])
        elif node.op is LOOKUP:
            columns = needs.lookups.setdefault(index_of(node), {})
            columns.update({column: value.type for column, value in key_of(node).items()})
        elif isinstance(node.op, Aggregate):
            stream = parts_of(node.inputs[0])
            for expression in (*stream.predicates, *node.inputs[1:]):
                if expression.row_source and (stream.lookup.id, expression.id) not in seen:
                    seen.add((stream.lookup.id, expression.id))
                    needs.lookups[index_of(stream.lookup)].update(_columns_in(expression))
    return needs


def columns_read(nodes: Iterable[Node]) -> set[tuple[str, str, DType]]:
    """Each source, column and type. Two versions of a feature may read one column with two types."""
    read: set[tuple[str, str, DType]] = set()
    for node in nodes:
        if node.op is COLUMN:
            read.add((str(node.row_source), node.params["name"], node.type))
        elif node.op is LOOKUP:
            read.update((node.params["source"], column, value.type) for column, value in key_of(node).items())
    return read


def _columns_in(expression: Node) -> dict[str, DType]:
    """What a row expression reads of its own source, the keys of its joins included."""
    parts = in_order([expression], lambda part: not is_value(part))
    columns = (part for part in parts if part.op is COLUMN and part.row_source == expression.row_source)
    return {column.params["name"]: column.type for column in columns}


class ConfigLoader:
    """Loads configs into one graph. A node's type and ID are checked when it is first met, and it is built once."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._entries: dict[str, dict[str, Any]] = {}
        self._inputs: dict[str, list[str]] = {}
        self._looking_ahead: set[str] = set()

    def __len__(self) -> int:
        return len(self._nodes)

    def keep_only(self, nodes: Iterable[Node]) -> None:
        """Forgets all others. `nodes` is a whole graph."""
        ids = self._nodes.keys() & {node.id for node in nodes}
        self._nodes = {id: self._nodes[id] for id in ids}
        self._entries = {id: self._entries[id] for id in ids}
        self._inputs = {id: self._inputs[id] for id in ids}
        self._looking_ahead &= ids

    def load(self, text: str | bytes) -> tuple[Config, int]:
        """The config, and how many nodes it holds."""
        try:
            return self._load(orjson.loads(text))
        except orjson.JSONDecodeError as error:
            raise ConfigError(f"the config is not JSON: {error}") from None
        except DefinitionError as error:
            raise ConfigError(f"the config holds a node that is not valid: {error}") from None
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ConfigError(f"the config is malformed ({type(error).__name__}: {error})") from None

    def _load(self, document: dict[str, Any]) -> tuple[Config, int]:
        if document["format"] != CONFIG_FORMAT:
            raise ConfigError(
                f"the config has format {document['format']}, and this Fulmen reads format {CONFIG_FORMAT}: upgrade it"
            )
        # Most entries are known from other configs, so the work for each is left to loops in C.
        entries = document["nodes"]
        ids = list(map(_ID_OF, entries))
        for entry in compress(entries, map(operator.ne, map(self._entries.get, ids), entries)):
            node = _node_from_json(entry, self._nodes)
            self._nodes[node.id], self._entries[node.id] = node, entry
            self._inputs[node.id] = entry.get("inputs", ())
            if node.op is AFTER:
                self._looking_ahead.add(node.id)
        held, is_label = set(ids), document.get("label") is True
        if not is_label and not held.isdisjoint(self._looking_ahead):
            raise ConfigError("the config reads rows from after the request, and is no label")
        if not held.issuperset(chain.from_iterable(map(self._inputs.__getitem__, ids))):
            raise ConfigError("the config reads a node that it does not hold")
        output = self._nodes[document["output"]] if document["output"] in held else None
        if output is None or output.row_source or output.type is DType.EVENTS:
            raise ConfigError("the config's output is not one of its nodes that has one value for each request")
        about = document["description"], document["owner"], tuple(document["tags"])
        return Config(document["name"], output, *about, is_label), len(held)


def _node_from_json(entry: dict[str, Any], earlier: dict[str, Node]) -> Node:
    op = OPERATORS.get(entry["op"])
    if op is None:
        raise ConfigError(f'this Fulmen has no operator "{entry["op"]}": the config may come from a newer one')
    try:
        inputs = [earlier[source] for source in entry.get("inputs", ())]
    except KeyError as error:
        raise ConfigError(f"node {entry['id']} reads node {error}, which does not come before it") from None
    node = make_node(op, inputs, _read_type(entry["type"]), **entry.get("params", {}))
    if node.id != entry["id"] or node.type != entry["type"]:
        raise ConfigError(f"node {entry['id']} ({op.name}) does not match its ID: the config was altered")
    return node


def load_config(text: str | bytes) -> Config:
    return ConfigLoader().load(text)[0]
