"""A user's function over Arrow arrays. Its node holds its source as text, which nothing here runs."""

from dataclasses import dataclass
from typing import NamedTuple

from fulmen.errors import DefinitionError
from fulmen.operators.elementwise import Elementwise
from fulmen.operators.leaves import LITERAL
from fulmen.operators.node import Node, Params
from fulmen.operators.types import DType


class Code(NamedTuple):
    """One UDF, whatever it is applied to. `source` is a module that defines the function `name`."""

    name: str
    source: str
    returns: DType


@dataclass(frozen=True, kw_only=True, eq=False)
class Udf(Elementwise):
    """Takes any values, and gives the type that its author declared."""

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        if not inputs or declared is None or DType.EVENTS in (declared, *(node.type for node in inputs)):
            raise DefinitionError("a UDF takes one or more values, and returns a value")
        return declared


UDF = Udf(name="udf", params={"name": str, "code": str}, spelling="a UDF")


def code_of(node: Node) -> Code:
    return Code(node.params["name"], node.params["code"], node.type)


def call_of(node: Node) -> tuple[Code, tuple[str | None, ...]]:
    """Equal for nodes that may share a call. Their constants are the same, so a function may read one from any row."""
    return code_of(node), tuple(source.id if source.op is LITERAL else None for source in node.inputs)
