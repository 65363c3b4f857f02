"""The nodes without inputs: constants, request and candidate fields, the request's time and stored columns."""

import math
from dataclasses import dataclass
from types import NoneType

from fulmen.errors import DefinitionError
from fulmen.operators.node import Node, Operator, Params
from fulmen.operators.types import INT_MAX, INT_MIN, TIME_MAX, TIME_MIN, DType, Kind, Scalar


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
