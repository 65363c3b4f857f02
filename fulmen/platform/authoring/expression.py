"""The fluent expression that authors write. Each method checks its types and wraps a new node.

The plain Python values in a definition are read here too: types, lengths of time, and constants. A constant takes the
type of the value beside it, so that equal meanings give equal nodes.
"""

import math
import re
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from fractions import Fraction
from typing import Any, NoReturn, get_args, get_origin

import numpy as np

from fulmen.errors import DefinitionError
from fulmen.operators import temporal
from fulmen.operators.collections import CONTAINS, COSINE, DOT, GET, LEN
from fulmen.operators.elementwise import Elementwise
from fulmen.operators.hashing import BUCKETIZE, HASH, HASH_BUCKET, HASH_NEXT
from fulmen.operators.node import LITERAL, NOW, Node, make_node
from fulmen.operators.scalar import (
    ABS,
    ADD,
    AND,
    ATAN2,
    CASTS,
    CLIP,
    COS,
    DIVIDE,
    EQUAL,
    EXP,
    FILL_NULL,
    FLOOR_DIVIDE,
    IS_IN,
    IS_NULL,
    LESS,
    LESS_EQUAL,
    LOG1P,
    MULTIPLY,
    NEGATE,
    NOT,
    NOT_EQUAL,
    OR,
    POWER,
    REMAINDER,
    SIN,
    SQRT,
    SUBTRACT,
    WHEN,
)
from fulmen.operators.text import HAS_PART, LOWER, MATCHES, SLICE, SPLIT
from fulmen.operators.types import (
    DAY,
    HOUR,
    INT_MAX,
    INT_MIN,
    MAX_VECTOR_WIDTH,
    SECOND,
    DType,
    Kind,
    Scalar,
    list_of,
    map_of,
    to_micros,
    vector_of,
)
from fulmen.planner.spelling import spell
from fulmen.platform.authoring.diagnostics import NotAValue, card, no_such_method
from fulmen.platform.ingest.times import parse_offset
from fulmen.platform.source import Source

_TYPES: dict[object, DType] = {
    int: DType.INT,
    float: DType.FLOAT,
    bool: DType.BOOL,
    str: DType.STR,
    datetime: DType.DATETIME,
}
_UNITS = {"ms": 1000, "s": SECOND, "m": 60 * SECOND, "h": HOUR, "d": DAY, "w": 7 * DAY}
_PRINTED_EXPRESSION = re.compile(r"<(\S+ expression|feature \S+): .+>")
_DURATION_PART = r"(\d+(?:\.\d+)?)(ms|s|m|h|d|w)"

_WIDEST_FIRST = (DType.DATETIME, DType.FLOAT, DType.INT, DType.STR, DType.BOOL)

Sources = tuple[Source, ...]

Branches = tuple[tuple[object, object], ...]


def read_type(given: object, what: str) -> DType:
    """A type that a column or a field may have."""
    if isinstance(given, type) and given in _TYPES:
        return _TYPES[given]
    if isinstance(given, DType) and given.kind is Kind.VECTOR:
        return given
    raise DefinitionError(
        f"{what} is {given!r}, which is not a type here. Use int, float, bool, str or datetime "
        "(from datetime import datetime), without quotes, or fm.vector(n)"
    )


def read_result_type(given: object, what: str) -> DType:
    """As `read_type`, and also `list[T]`, or `dict[T, int]` for a map."""
    origin, arguments = get_origin(given), get_args(given)
    if origin is list and len(arguments) == 1:
        return list_of(read_result_type(arguments[0], f"the type of the items in {what}"))
    if origin is dict and len(arguments) == 2:
        if arguments[0] not in _TYPES or arguments[1] is not int:
            raise DefinitionError(f"{what} is {given!r}, but a map is from a plain type to int, as in dict[str, int]")
        return map_of(_TYPES[arguments[0]])
    return read_type(given, what)


def read_count(given: object, what: str, most: int) -> int:
    if isinstance(given, bool) or not isinstance(given, int | np.integer) or not 1 <= given <= most:
        limit = "up" if most == INT_MAX else f"to {most:,}"
        raise DefinitionError(f"{what} is a whole number from 1 {limit}, not {given!r}")
    return int(given)


def vector(n: int) -> DType:
    """The type of a column or field that holds `n` floats. A vector with a null or NaN in it is null."""
    return vector_of(read_count(n, "the length of a vector", MAX_VECTOR_WIDTH))


def read_duration(given: object, what: str, allow_zero: bool = False) -> int:
    """Microseconds, from "90s", "15m", "6h", "7d", "2w", a run of those such as "1d12h", or a timedelta."""
    if isinstance(given, timedelta):
        micros = given // timedelta(microseconds=1)
    elif isinstance(given, str) and re.fullmatch(f"(?:{_DURATION_PART})+", given, re.ASCII):
        micros = int(sum(Fraction(count) * _UNITS[unit] for count, unit in re.findall(_DURATION_PART, given)))
    else:
        raise DefinitionError(f'{what} is {given!r}. Write it as "90s", "15m", "6h", "7d", "2w" or a timedelta')
    if micros < 0 or (micros == 0 and not allow_zero):
        raise DefinitionError(f"{what} has to be longer than zero, and is {given!r}")
    return micros


def read_constant(given: object) -> tuple[Scalar, DType | None]:
    """The value and its own type. None has no type until it meets another value."""
    if isinstance(given, np.datetime64):
        given = given.astype("M8[us]")
    if isinstance(given, np.generic) and not isinstance(given, np.timedelta64):
        given = given.item()
    match given:
        case None:
            return None, None
        case bool():
            return given, DType.BOOL
        case int():
            return int(given), DType.INT
        case float():
            return float(given) if math.isfinite(given) else None, DType.FLOAT
        case str() if _PRINTED_EXPRESSION.search(given):
            raise DefinitionError(
                f"{given!r} was made by printing an expression, which has no value yet. "
                "Use .cast(str), or a key of several columns"
            )
        case str():
            return str.__str__(given), DType.STR
        case datetime():
            return to_micros(given), DType.DATETIME
        case date():
            return to_micros(datetime.combine(given, time())), DType.DATETIME
        case NotAValue():
            given._refuse()
    raise DefinitionError(f"{given!r:.60} is not a constant. Use a number, text, a bool or a datetime")


def fit_constant(value: Scalar, given_type: DType | None, beside: DType) -> tuple[Scalar, DType]:
    """The constant as the type that it stands beside, where that changes no result: so `x > 1` is `x > 1.0`."""
    if value is None:
        return None, beside if given_type is None else given_type
    if given_type in (DType.BOOL, DType.INT) and beside is DType.FLOAT:
        return float(value), beside
    if given_type is DType.BOOL and beside is DType.INT:
        return int(value), beside
    if isinstance(value, str) and beside is DType.DATETIME:
        try:
            return to_micros(datetime.fromisoformat(value)), beside
        except ValueError:
            raise DefinitionError(f'"{value}" is not a time. Write it as "2026-01-31T12:00:00Z"') from None
    return value, given_type or beside


def as_whole_number(value: Scalar) -> int | None:
    """The 64-bit int that equals a float, if there is one."""
    return int(value) if isinstance(value, float) and value.is_integer() and INT_MIN <= value <= INT_MAX else None


def sequence_literal(given: object, dtype: DType) -> Node:
    """A Python list, a tuple or an array as a constant of a list or vector type."""
    items = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(items, list | tuple):
        raise DefinitionError(f"{given!r:.60} is not a {dtype}")
    return literal([fit_constant(*read_constant(item), dtype.element)[0] for item in items], dtype)


def literal(value: Scalar | list[Scalar], dtype: DType) -> Node:
    return make_node(LITERAL, (), dtype, value=value)


def node_for(op: Elementwise, operands: Sequence[object], conditions: int, params: dict[str, Any]) -> Node:
    """Each operand is a node or a constant. The first `conditions` are bools, and lend the others no type."""
    values = _with_sequences(operands[conditions:], op)
    shared = _shared_type(values, op)
    inputs = [as_node(condition, DType.BOOL) for condition in operands[:conditions]]
    inputs += [as_node(value, shared) for value in values]
    # Checked in the author's order first, so that an error lists the types as they were written.
    op.overload_for(tuple(node.type for node in inputs))
    if op.commutative:
        inputs.sort(key=lambda node: node.id)
    return make_node(op, inputs, **params)


def as_node(operand: object, dtype: DType) -> Node:
    """A node as it is, or a constant as `dtype` if it fits that."""
    return operand if isinstance(operand, Node) else literal(*fit_constant(*read_constant(operand), dtype))


def _shared_type(values: Sequence[object], op: Elementwise) -> DType:
    if op.overloads and all(overload.takes[-1] is DType.FLOAT for overload in op.overloads):
        return DType.FLOAT
    types = [value.type if isinstance(value, Node) else read_constant(value)[1] for value in values]
    return next((dtype for dtype in _WIDEST_FIRST if dtype in types), DType.FLOAT)


def _with_sequences(values: Sequence[object], op: Elementwise) -> Sequence[object]:
    """Beside a list, a map or a vector, None and Python's own lists are constants of that type."""
    types = [value.type for value in values if isinstance(value, Node) and value.type.kind is not Kind.PLAIN]
    if not types or op.generic is None:
        return values

    def fit(value: object) -> object:
        if isinstance(value, list | tuple | np.ndarray):
            return sequence_literal(value, types[0])
        return literal(None, types[0]) if value is None else value

    return [fit(value) for value in values]


def merge_sources(*groups: Sources) -> Sources:
    merged = groups[0] if groups else ()
    for group in groups[1:]:
        merged += tuple(source for source in group if source not in merged)
    return merged


def as_expression(value: object) -> "Expression":
    """An expression as it is, or a constant of its own type. None is a float."""
    if isinstance(value, Expression):
        return value
    constant, given_type = read_constant(value)
    return Expression(literal(constant, given_type or DType.FLOAT))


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
        return apply(ADD, self, other)

    def __sub__(self, other: object) -> "Expression":
        """A datetime minus a datetime is float seconds."""
        return self + -other if isinstance(other, timedelta) else apply(SUBTRACT, self, other)

    def __mul__(self, other: object) -> "Expression":
        return apply(MULTIPLY, self, other)

    def __truediv__(self, other: object) -> "Expression":
        """Always a float. Null on zero."""
        return apply(DIVIDE, self, other)

    def __floordiv__(self, other: object) -> "Expression":
        """Rounds towards minus infinity. Null on zero."""
        return apply(FLOOR_DIVIDE, self, other)

    def __mod__(self, other: object) -> "Expression":
        """Has the sign of the divisor. Null on zero."""
        return apply(REMAINDER, self, other)

    def __pow__(self, other: object) -> "Expression":
        power = apply(POWER, self, other)
        exponent = power._node.inputs[1]
        if power._node.type is DType.INT and exponent.op is LITERAL and (exponent.params["value"] or 0) < 0:
            raise DefinitionError(f"an int to a negative power is no int. Write the power as a float: ** {other}.0")
        return power

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: object) -> "Expression":
        return apply(SUBTRACT, other, self)

    def __rtruediv__(self, other: object) -> "Expression":
        return apply(DIVIDE, other, self)

    def __rfloordiv__(self, other: object) -> "Expression":
        return apply(FLOOR_DIVIDE, other, self)

    def __rmod__(self, other: object) -> "Expression":
        return apply(REMAINDER, other, self)

    def __rpow__(self, other: object) -> "Expression":
        return apply(POWER, other, self)

    def __neg__(self) -> "Expression":
        return apply(NEGATE, self)

    def __eq__(self, other: object) -> "Expression":  # type: ignore[override]
        return _compare(EQUAL, self, other)

    def __ne__(self, other: object) -> "Expression":  # type: ignore[override]
        return _compare(NOT_EQUAL, self, other)

    def __lt__(self, other: object) -> "Expression":
        return _compare(LESS, self, other)

    def __le__(self, other: object) -> "Expression":
        return _compare(LESS_EQUAL, self, other)

    def __gt__(self, other: object) -> "Expression":
        return _compare(LESS, other, self)

    def __ge__(self, other: object) -> "Expression":
        return _compare(LESS_EQUAL, other, self)

    def __and__(self, other: object) -> "Expression":
        """As in SQL: false & null is false."""
        return apply(AND, self, other)

    def __or__(self, other: object) -> "Expression":
        """As in SQL: true | null is true."""
        return apply(OR, self, other)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> "Expression":
        return apply(NOT, self)

    def is_null(self) -> "Expression":
        return apply(IS_NULL, self)

    def fill_null(self, value: object) -> "Expression":
        """Replaces null. A value that is not ready stays not ready."""
        return apply(FILL_NULL, self, value)

    def is_in(self, values: Iterable[object]) -> "Expression":
        """Null for null. A None among the values matches nothing."""
        if isinstance(values, Expression) and values._node.type.kind is Kind.LIST:
            return values.contains(self)
        dtype, members = self._node.type, set[Any]()
        for value, given_type in _constants(values, "is_in()", dtype):
            if given_type is DType.FLOAT and dtype is DType.INT:
                value = as_whole_number(value)
            elif given_type is not dtype and value is not None:
                raise DefinitionError(f"is_in() on {dtype} takes values of that type, not {value!r}")
            members.add(value + 0.0 if isinstance(value, float) else value)
        return apply(IS_IN, self, values=sorted(members - {None}))

    def cast(self, type: type) -> "Expression":
        """A float loses its fraction, and a datetime is microseconds. A value that does not convert is not ready."""
        dtype = read_type(type, "the argument of cast()")
        if dtype is self._node.type:
            return self
        if dtype not in CASTS:
            raise DefinitionError(f"nothing casts to {dtype}: declare the column or field as that type")
        return apply(CASTS[dtype], self)

    def abs(self) -> "Expression":
        return apply(ABS, self)

    __abs__ = abs

    def log1p(self) -> "Expression":
        """Null at -1 and below."""
        return apply(LOG1P, self)

    def sqrt(self) -> "Expression":
        """Null below 0."""
        return apply(SQRT, self)

    def exp(self) -> "Expression":
        return apply(EXP, self)

    def sin(self) -> "Expression":
        return apply(SIN, self)

    def cos(self) -> "Expression":
        return apply(COS, self)

    def clip(self, lo: object = None, hi: object = None) -> "Expression":
        """A bound that is None or null does not bind."""
        if isinstance(lo, int | float) and isinstance(hi, int | float) and lo > hi:
            raise DefinitionError(f"clip() takes the lower bound first, and {lo} is above {hi}")
        return apply(CLIP, self, lo, hi)

    def bucketize(self, edges: Sequence[object]) -> "Expression":
        """How many of the ascending edges are at or below the value: from 0 to len(edges)."""
        value = self.cast(int) if self._node.type is DType.BOOL else self
        read = _constants(edges, "bucketize()", value._node.type)
        if value._node.type is DType.INT and any(given_type is DType.FLOAT for _, given_type in read):
            value, read = value.cast(float), [fit_constant(edge, given_type, DType.FLOAT) for edge, given_type in read]
        if any(edge is None for edge, _ in read):
            raise DefinitionError("bucketize() takes finite edges: the first and last buckets are open-ended already")
        return apply(BUCKETIZE, value, edges=[edge for edge, _ in read])

    def hash_bucket(self, n: int) -> "Expression":
        """An int from 0 to n - 1 that is the same on every machine and in every release. Null for null."""
        count, given_type = read_constant(n)
        if given_type is not DType.INT:
            raise DefinitionError(f"hash_bucket() takes a whole number of buckets, not {n!r}")
        return apply(HASH_BUCKET, self, buckets=count)

    def normalize(self, mean: object, std: object) -> "Expression":
        """(x - mean) / std, as a float."""
        is_number = self._node.type in (DType.BOOL, DType.INT)
        return ((self.cast(float) if is_number else self) - mean) / std

    def len(self) -> "Expression":
        """The items of a list, nulls included, or the keys of a map."""
        return apply(LEN, self)

    def contains(self, value: object) -> "Expression":
        """Whether a list has the item, or a map the key. Null for a null value."""
        return apply(CONTAINS, self, as_operand(value, getattr(self._node.type, "element", DType.STR)))

    def get(self, key: object) -> "Expression":
        """A map's count for a key, or the item at an index, where -1 is the last. Null if there is none."""
        dtype = self._node.type
        return apply(GET, self, as_operand(key, dtype.element if dtype.kind is Kind.MAP else DType.INT))

    def dot(self, other: object) -> "Expression":
        """`other` is a vector of the same length, or a list of numbers."""
        return apply(DOT, self, other)

    def cosine(self, other: object) -> "Expression":
        """From -1 to 1. Null if either vector is all zeros."""
        return apply(COSINE, self, other)

    @property
    def dt(self) -> "DatetimeMethods":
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

    # This comes last, since any annotation below it would take `str` to mean this property.
    @property
    def str(self) -> "TextMethods":
        return TextMethods(self)


class TextMethods:
    """Each argument is a constant or an expression. Places and lengths count characters."""

    def __init__(self, text: Expression) -> None:
        self._text = text

    def lower(self) -> Expression:
        """By Unicode's rules, in no particular language."""
        return apply(LOWER, self._text)

    def slice(self, offset: object, length: object = None) -> Expression:
        """`length` characters from `offset`, or else all the rest. A negative offset counts from the end."""
        if isinstance(length, int) and length < 0:
            raise DefinitionError(f".str.slice() takes an offset and a length, and a length cannot be {length}")
        return apply(SLICE, self._text, as_operand(offset, DType.INT), as_operand(length, DType.INT))

    def split(self, by: object = " ") -> Expression:
        """A list of the pieces between separators, empty ones too. Splitting by "" gives the characters."""
        return apply(SPLIT, self._text, as_operand(by, DType.STR))

    def contains(self, pattern: object, *, literal: bool = True) -> Expression:
        """Whether the text has this part. With `literal=False` it is a constant regular expression, in RE2's syntax."""
        if literal:
            return apply(HAS_PART, self._text, as_operand(pattern, DType.STR))
        if not isinstance(pattern, str):
            raise DefinitionError(f"a regular expression is constant text, not {pattern!r}")
        return apply(MATCHES, self._text, pattern=read_constant(pattern)[0])

    def __getattr__(self, name: str) -> NoReturn:
        raise no_such_method(".str", TextMethods, name)


class DatetimeMethods:
    """Each reads the clock of the zone `tz`, such as "America/New_York" or "+02:00". The default is UTC."""

    def __init__(self, time: Expression) -> None:
        self._time = time

    def hour(self, tz: str | tzinfo | None = None) -> Expression:
        """From 0 to 23."""
        return apply(temporal.HOUR_OF_DAY, self._time, tz=_zone_name(tz))

    def weekday(self, tz: str | tzinfo | None = None) -> Expression:
        """From 1 for Monday to 7 for Sunday."""
        return apply(temporal.WEEKDAY, self._time, tz=_zone_name(tz))

    def floor(self, every: str | timedelta, tz: str | tzinfo | None = None) -> Expression:
        """The start of the period. Periods count from 1970, but those written in weeks start on a Monday."""
        origin = temporal.FIRST_MONDAY if isinstance(every, str) and every.endswith("w") else 0
        length = read_duration(every, "the period")
        return apply(temporal.FLOOR, self._time, every=length, origin=origin, tz=_zone_name(tz))

    def __getattr__(self, name: str) -> NoReturn:
        raise no_such_method(".dt", DatetimeMethods, name)


def _zone_name(tz: object) -> str:
    """An offset has one spelling, so that equal ones merge."""
    if tz is None:
        return "UTC"
    fixed = parse_offset(tz) if isinstance(tz, str) else tz
    if not isinstance(fixed, timezone):
        return str(tz)
    # Its name is not used, since a fixed offset that is called "CET" still has no summer time.
    return str(timezone(fixed.utcoffset(None))).removeprefix("UTC") or "UTC"


def now() -> Expression:
    """The request's time: `at` when serving, the row's time in a backfill."""
    return Expression(make_node(NOW))


def atan2(y: object, x: object) -> Expression:
    return apply(ATAN2, y, x)


def hash(*values: object) -> Expression:
    """A 64-bit int for a cross of values, the same on every machine. Their order counts. Null if any is null."""
    if not values:
        raise DefinitionError("fm.hash() takes one or more values")
    state = apply(HASH, as_expression(values[0]))
    for value in values[1:]:
        state = apply(HASH_NEXT, state, as_expression(value))
    return state


def when(condition: object) -> "When":
    """Starts `when(p).then(a).otherwise(b)`. A null condition counts as false."""
    return When((), condition)


class When(NotAValue):
    __slots__ = ("_condition", "_earlier")
    _advice = "Finish it with .then(value).otherwise(value)"

    def __init__(self, earlier: Branches, condition: object) -> None:
        self._earlier, self._condition = earlier, condition

    def then(self, value: object) -> "Then":
        return Then((*self._earlier, (self._condition, value)))

    def __repr__(self) -> str:
        return "fm.when(...)"


class Then(Expression):
    """Already an expression: without `otherwise`, it is null where no condition holds."""

    __slots__ = ("_branches",)

    def __init__(self, branches: Branches) -> None:
        self._branches = branches
        chosen = self.otherwise(None)
        super().__init__(chosen._node, chosen._sources)

    def when(self, condition: object) -> When:
        return When(self._branches, condition)

    def otherwise(self, value: object) -> Expression:
        branches = list(self._branches)
        # A null takes its type from another branch, even from one that is tested earlier.
        while value is None and len(branches) > 1 and branches[-1][1] is None:
            branches.pop()
        condition, last = branches.pop()
        chosen = apply(WHEN, condition, last, value, conditions=1)
        for condition, earlier in reversed(branches):
            chosen = apply(WHEN, condition, earlier, chosen, conditions=1)
        return chosen
