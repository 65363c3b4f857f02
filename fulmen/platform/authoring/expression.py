"""The fluent expression that authors touch. Each method checks its types and wraps a new node."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from fulmen.errors import DefinitionError
from fulmen.operators import arithmetic, buckets, comparison, containers, logic, temporal, vectors
from fulmen.operators.casts import CASTS
from fulmen.operators.elementwise import Elementwise
from fulmen.operators.leaves import LITERAL
from fulmen.operators.node import Node
from fulmen.operators.types import DType, Kind, Scalar
from fulmen.planner.spelling import spell
from fulmen.platform.authoring.cards import card
from fulmen.platform.authoring.constants import as_whole_number, fit_constant, literal, read_constant, read_type
from fulmen.platform.authoring.mistakes import no_such_method
from fulmen.platform.authoring.operands import as_node, node_for
from fulmen.platform.source import Source

if TYPE_CHECKING:
    from fulmen.platform.authoring.namespaces import DatetimeMethods, TextMethods

Sources = tuple[Source, ...]


def merge_sources(*groups: Sources) -> Sources:
    merged = groups[0] if groups else ()
    for group in groups[1:]:
        merged += tuple(source for source in group if source not in merged)
    return merged


def as_expression(value: object) -> "Expression":
    """An expression as it is, or a constant of its own type. None is a float."""
    if isinstance(value, Expression):
        return value
    constant, own = read_constant(value)
    return Expression(literal(constant, own or DType.FLOAT))


def as_operand(value: object, dtype: DType) -> "Expression":
    """An expression as it is, or a constant as `dtype` if it fits that."""
    return value if isinstance(value, Expression) else Expression(as_node(value, dtype))


def apply(op: Elementwise, *operands: object, conditions: int = 0, **params: Any) -> "Expression":
    """Constants take the type of the other operands, leaving out the first `conditions`."""
    nodes = [operand._node if isinstance(operand, Expression) else operand for operand in operands]
    sources = merge_sources(*(operand._sources for operand in operands if isinstance(operand, Expression)))
    return Expression(node_for(op, nodes, conditions, params), sources)


def _compare(op: Elementwise, left: object, right: object) -> "Expression":
    if left is None or right is None:
        raise DefinitionError("a comparison with None is always null. Use .is_null(), or ~x.is_null()")
    # A datetime minus a datetime is seconds.
    left, right = (side.total_seconds() if isinstance(side, timedelta) else side for side in (left, right))
    for side in (left, right):
        if not isinstance(side, Expression) and read_constant(side)[0] is None:
            raise DefinitionError(f"{side} is null here, so a comparison with it is always null. Leave that bound out")
    return apply(op, left, right)


def _constants(values: object, what: str, dtype: DType) -> list[tuple[Scalar, DType]]:
    if isinstance(values, str | bytes | Expression) or not isinstance(values, Iterable):
        raise DefinitionError(f"{what} takes a list of constants, not {values!r}")
    return [fit_constant(*read_constant(value), dtype) for value in values]


class Expression:
    """A value for each request or, if it reads a source's column, for each stored row."""

    __slots__ = ("_node", "_sources")
    # Makes a NumPy number on the left hand the operation over to this class.
    __array_ufunc__ = None

    def __init__(self, node: Node, sources: Sources = ()) -> None:
        self._node = node
        self._sources = sources

    def __add__(self, other: object) -> "Expression":
        if isinstance(other, timedelta):
            return apply(temporal.SHIFT, self, by=other // timedelta(microseconds=1))
        return apply(arithmetic.ADD, self, other)

    def __sub__(self, other: object) -> "Expression":
        """A datetime minus a datetime is float seconds."""
        return self + -other if isinstance(other, timedelta) else apply(arithmetic.SUBTRACT, self, other)

    def __mul__(self, other: object) -> "Expression":
        return apply(arithmetic.MULTIPLY, self, other)

    def __truediv__(self, other: object) -> "Expression":
        """Always a float. Null on zero."""
        return apply(arithmetic.DIVIDE, self, other)

    def __floordiv__(self, other: object) -> "Expression":
        """Rounds towards minus infinity. Null on zero."""
        return apply(arithmetic.FLOOR_DIVIDE, self, other)

    def __mod__(self, other: object) -> "Expression":
        """Has the sign of the divisor. Null on zero."""
        return apply(arithmetic.REMAINDER, self, other)

    def __pow__(self, other: object) -> "Expression":
        power = apply(arithmetic.POWER, self, other)
        exponent = power._node.inputs[1]
        if power._node.type is DType.INT and exponent.op is LITERAL and (exponent.params["value"] or 0) < 0:
            raise DefinitionError(f"an int to a negative power is no int. Write the power as a float: ** {other}.0")
        return power

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: object) -> "Expression":
        return apply(arithmetic.SUBTRACT, other, self)

    def __rtruediv__(self, other: object) -> "Expression":
        return apply(arithmetic.DIVIDE, other, self)

    def __rfloordiv__(self, other: object) -> "Expression":
        return apply(arithmetic.FLOOR_DIVIDE, other, self)

    def __rmod__(self, other: object) -> "Expression":
        return apply(arithmetic.REMAINDER, other, self)

    def __rpow__(self, other: object) -> "Expression":
        return apply(arithmetic.POWER, other, self)

    def __neg__(self) -> "Expression":
        return apply(arithmetic.NEGATE, self)

    def __eq__(self, other: object) -> "Expression":  # type: ignore[override]
        return _compare(comparison.EQUAL, self, other)

    def __ne__(self, other: object) -> "Expression":  # type: ignore[override]
        return _compare(comparison.NOT_EQUAL, self, other)

    def __lt__(self, other: object) -> "Expression":
        return _compare(comparison.LESS, self, other)

    def __le__(self, other: object) -> "Expression":
        return _compare(comparison.LESS_EQUAL, self, other)

    def __gt__(self, other: object) -> "Expression":
        return _compare(comparison.LESS, other, self)

    def __ge__(self, other: object) -> "Expression":
        return _compare(comparison.LESS_EQUAL, other, self)

    def __and__(self, other: object) -> "Expression":
        """As in SQL: false & null is false."""
        return apply(logic.AND, self, other)

    def __or__(self, other: object) -> "Expression":
        """As in SQL: true | null is true."""
        return apply(logic.OR, self, other)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> "Expression":
        return apply(logic.NOT, self)

    def is_null(self) -> "Expression":
        return apply(logic.IS_NULL, self)

    def fill_null(self, value: object) -> "Expression":
        """Replaces null. A value that is not ready stays not ready."""
        return apply(logic.FILL_NULL, self, value)

    def is_in(self, values: Iterable[object]) -> "Expression":
        """Null for null. A None among the values matches nothing."""
        if isinstance(values, Expression) and values._node.type.kind is Kind.LIST:
            return values.contains(self)
        dtype, members = self._node.type, set[Any]()
        for value, own in _constants(values, "is_in()", dtype):
            if own is DType.FLOAT and dtype is DType.INT:
                value = as_whole_number(value)
            elif own is not dtype and value is not None:
                raise DefinitionError(f"is_in() on {dtype} takes values of that type, not {value!r}")
            members.add(value + 0.0 if isinstance(value, float) else value)
        return apply(comparison.IS_IN, self, values=sorted(members - {None}))

    def cast(self, type: type) -> "Expression":
        """A float loses its fraction, and a datetime is microseconds. A value that does not convert is not ready."""
        dtype = read_type(type, "the argument of cast()")
        if dtype is self._node.type:
            return self
        if dtype not in CASTS:
            raise DefinitionError(f"nothing casts to {dtype}: declare the column or field as that type")
        return apply(CASTS[dtype], self)

    def abs(self) -> "Expression":
        return apply(arithmetic.ABS, self)

    __abs__ = abs

    def log1p(self) -> "Expression":
        """Null at -1 and below."""
        return apply(arithmetic.LOG1P, self)

    def sqrt(self) -> "Expression":
        """Null below 0."""
        return apply(arithmetic.SQRT, self)

    def exp(self) -> "Expression":
        return apply(arithmetic.EXP, self)

    def sin(self) -> "Expression":
        return apply(arithmetic.SIN, self)

    def cos(self) -> "Expression":
        return apply(arithmetic.COS, self)

    def clip(self, lo: object = None, hi: object = None) -> "Expression":
        """A bound that is None or null does not bind."""
        if isinstance(lo, int | float) and isinstance(hi, int | float) and lo > hi:
            raise DefinitionError(f"clip() takes the lower bound first, and {lo} is above {hi}")
        return apply(logic.CLIP, self, lo, hi)

    def bucketize(self, edges: Sequence[object]) -> "Expression":
        """How many of the ascending edges are at or below the value: from 0 to len(edges)."""
        value = self.cast(int) if self._node.type is DType.BOOL else self
        read = _constants(edges, "bucketize()", value._node.type)
        if value._node.type is DType.INT and any(own is DType.FLOAT for _, own in read):
            value, read = value.cast(float), [fit_constant(edge, own, DType.FLOAT) for edge, own in read]
        if any(edge is None for edge, _ in read):
            raise DefinitionError("bucketize() takes finite edges: the first and last buckets are open-ended already")
        return apply(buckets.BUCKETIZE, value, edges=[edge for edge, _ in read])

    def hash_bucket(self, n: int) -> "Expression":
        """An int from 0 to n - 1 that is the same on every machine and in every release. Null for null."""
        count, own = read_constant(n)
        if own is not DType.INT:
            raise DefinitionError(f"hash_bucket() takes a whole number of buckets, not {n!r}")
        return apply(buckets.HASH_BUCKET, self, buckets=count)

    def normalize(self, mean: object, std: object) -> "Expression":
        """(x - mean) / std, as a float."""
        is_number = self._node.type in (DType.BOOL, DType.INT)
        return ((self.cast(float) if is_number else self) - mean) / std

    def len(self) -> "Expression":
        """The items of a list, nulls included, or the keys of a map."""
        return apply(containers.LEN, self)

    def contains(self, value: object) -> "Expression":
        """Whether a list has the item, or a map the key. Null for a null value."""
        return apply(containers.CONTAINS, self, as_operand(value, getattr(self._node.type, "element", DType.STR)))

    def get(self, key: object) -> "Expression":
        """A map's count for a key, or the item at an index, where -1 is the last. Null if there is none."""
        dtype = self._node.type
        return apply(containers.GET, self, as_operand(key, dtype.element if dtype.kind is Kind.MAP else DType.INT))

    def dot(self, other: object) -> "Expression":
        """`other` is a vector of the same length, or a list of numbers."""
        return apply(vectors.DOT, self, other)

    def cosine(self, other: object) -> "Expression":
        """From -1 to 1. Null if either vector is all zeros."""
        return apply(vectors.COSINE, self, other)

    @property
    def dt(self) -> "DatetimeMethods":
        from fulmen.platform.authoring.namespaces import DatetimeMethods

        return DatetimeMethods(self)

    def __bool__(self) -> NoReturn:
        raise DefinitionError(
            "an expression has no value yet, so if, and, or, not, in and a < x < b cannot test it. "
            "Use &, |, ~, .is_in() or fm.when(...).then(...).otherwise(...)"
        )

    def __float__(self) -> NoReturn:
        raise DefinitionError("an expression has no value yet. Use its own methods, such as .log1p() or .cast(float)")

    __int__ = __float__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise no_such_method(f"a value of type {self._node.type}", Expression, name)

    def __repr__(self) -> str:
        return f"<{self._node.type} expression: {spell(self._node)}>"

    def _repr_html_(self) -> str:
        return card("expression", self._node)

    # Last, since from here on the class would take `str` to mean this property.
    @property
    def str(self) -> "TextMethods":
        from fulmen.platform.authoring.namespaces import TextMethods

        return TextMethods(self)
