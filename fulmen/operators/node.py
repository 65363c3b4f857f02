"""The node and its stable ID, and the operators that have no inputs.

Every operator has this one shape. A node's ID is a hash of its meaning, so equal work merges across features.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import NoneType
from typing import Any

from fulmen.errors import DefinitionError
from fulmen.operators.types import INT_MAX, INT_MIN, TIME_MAX, TIME_MIN, DType, Kind, Scalar

Params = Mapping[str, Any]

_ID_DIGITS = 32


@dataclass(frozen=True, kw_only=True, eq=False)
class Operator:
    """A kind of node. Subclasses add the type rule and what the planner needs to run it."""

    name: str
    #: Part of every ID. A change of meaning is a new version, so that old and new nodes never merge.
    version: int = 1
    #: Each parameter's name and its Python type, or types.
    params: Mapping[str, type | tuple[type, ...]] = field(default_factory=dict)
    #: The same for those that a node may lack. One that it lacks is no part of its ID.
    optional: Mapping[str, type | tuple[type, ...]] = field(default_factory=dict)
    #: Whether its nodes vary by candidate even though no input does.
    reads_candidate: bool = False

    def result_type(self, inputs: tuple["Node", ...], params: Params, declared: DType | None) -> DType:
        """The type rule: raises DefinitionError for inputs that do not fit. Only leaves heed `declared`."""
        raise NotImplementedError

    def row_source(self, inputs: tuple["Node", ...], params: Params) -> str | None:
        """The source over whose rows the result varies, if it has a value for each stored row."""
        return None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """One operator applied to its inputs. Nodes with one ID have one meaning. Made by `make_node`."""

    id: str
    op: Operator
    type: DType
    inputs: tuple["Node", ...]
    params: Params
    #: See `Operator.row_source`. None for a node that has one value for each request.
    row_source: str | None
    per_candidate: bool

    def __repr__(self) -> str:
        return f"Node({self.op.name}, {self.type}, {self.id})"


def make_node(op: Operator, inputs: Iterable[Node] = (), declared: DType | None = None, /, **params: Any) -> Node:
    """Checks the types and derives the ID."""
    inputs = tuple(inputs)
    if (params or op.params) and not _takes(op, params):
        raise DefinitionError(f"{op.name} does not take the parameters {params}")
    dtype = op.result_type(inputs, params, declared)
    head = _encode_kind(op, dtype) + (_encode(params) if params else _NO_PARAMS)
    digest = hashlib.sha256(head + "".join([node.id for node in inputs]).encode())
    per_candidate = op.reads_candidate or True in [node.per_candidate for node in inputs]
    return Node(
        digest.hexdigest()[:_ID_DIGITS], op, dtype, inputs, params, op.row_source(inputs, params), per_candidate
    )


def _takes(op: Operator, params: Params) -> bool:
    types = {**op.optional, **op.params} if op.optional else op.params
    return op.params.keys() <= params.keys() and all(isinstance(params[name], types.get(name, ())) for name in params)


@cache
def _encode_kind(op: Operator, dtype: DType) -> bytes:
    return _encode(op.name) + _encode(op.version) + _encode(dtype.value)


def _encode(value: object) -> bytes:
    """Tagged and length-prefixed, so that no two values share an encoding: 1, 1.0, True and "1" all differ."""
    if isinstance(value, str):
        text = value.encode()
        return b"s%d:%b" % (len(text), text)
    if isinstance(value, bool):
        return b"T" if value else b"F"
    if isinstance(value, int):
        return b"i%d;" % value
    if isinstance(value, dict):
        return b"m%d:%b" % (len(value), b"".join([_encode(key) + _encode(value[key]) for key in sorted(value)]))
    if isinstance(value, float):
        return b"f" + struct.pack(">d", value)
    if isinstance(value, list):
        return b"l%d:%b" % (len(value), b"".join([_encode(item) for item in value]))
    if value is None:
        return b"N"
    raise DefinitionError(f"a {type(value).__name__} cannot be the parameter of a node")


_NO_PARAMS = _encode({})


def in_order(outputs: Iterable[Node], descend: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node that the outputs need, once, each after its inputs. No recursion: a graph may be very deep.

    A node for which `descend` is false is listed without its inputs.
    """
    ordered: dict[str, Node] = {}
    # The nodes on the way down, each with those of its neighbours that are yet to be visited.
    above: list[tuple[Node, Iterator[Node]]] = []
    waiting = iter(outputs)
    while True:
        for node in waiting:
            if node.id in ordered:
                continue
            if descend is None or descend(node):
                for source in node.inputs:
                    if source.id not in ordered:
                        break
                else:
                    ordered[node.id] = node
                    continue
                above.append((node, waiting))
                waiting = iter(node.inputs)
                break
            ordered[node.id] = node
        else:
            if not above:
                break
            node, waiting = above.pop()
            ordered[node.id] = node
    return list(ordered.values())


# The nodes without inputs: constants, request and candidate fields, the request's time and stored columns.


@dataclass(frozen=True, kw_only=True, eq=False)
class Leaf(Operator):
    only_type: DType | None = None

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        dtype = self.only_type or declared
        if inputs or dtype is None or dtype is DType.EVENTS:
            raise DefinitionError(f"{self.name} takes no inputs and needs a column type")
        if "value" in params:
            check_constant(params["value"], dtype)
        return dtype

    def row_source(self, inputs: tuple[Node, ...], params: Params) -> str | None:
        return params.get("source")


def check_constant(value: Scalar | list[Scalar], dtype: DType) -> None:
    match dtype:
        case _ if dtype.kind is not Kind.PLAIN:
            items = value if isinstance(value, list) else []
            is_whole_vector = dtype.kind is Kind.VECTOR and len(items) == dtype.width and None not in items
            fits = items is value and (dtype.kind is Kind.LIST or is_whole_vector)
            for item in items:
                check_constant(item, dtype.element)
        case DType.INT:
            fits = type(value) is int and INT_MIN <= value <= INT_MAX
        case DType.DATETIME:
            fits = type(value) is int and TIME_MIN <= value <= TIME_MAX
        case DType.FLOAT:
            fits = type(value) is float and math.isfinite(value)
        case _:
            fits = type(value) is (bool if dtype is DType.BOOL else str)
    if not fits and value is not None:
        raise DefinitionError(f"{value!r:.200} does not fit {'a 64-bit int' if dtype is DType.INT else dtype}")


LITERAL = Leaf(name="literal", params={"value": (int, float, str, list, NoneType)})
FIELD = Leaf(name="field", params={"name": str})
CANDIDATE = Leaf(name="candidate", params={"name": str}, reads_candidate=True)
NOW = Leaf(name="now", only_type=DType.DATETIME)
COLUMN = Leaf(name="column", params={"source": str, "name": str})
ROW_TIME = Leaf(name="row_time", params={"source": str}, only_type=DType.DATETIME)


def is_field(node: Node) -> bool:
    """Whether it is a field of the request or of a candidate."""
    return node.op is FIELD or node.op is CANDIDATE
