"""The fluent expression that authors write. Each method checks its types and wraps a new node."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta, timezone, tzinfo
from typing import Any, NoReturn

import numpy as np

from fulmen.errors import DefinitionError
from fulmen.operators import collections, scalar, temporal, text, vectors
from fulmen.operators.elementwise import Elementwise
from fulmen.operators.hashing import BUCKETIZE, HASH_BUCKET
from fulmen.operators.node import LITERAL, Node, make_node
from fulmen.operators.types import (
    MAX_PADDED_LENGTH,
    DType,
    Kind,
    Scalar,
    list_of,
)
from fulmen.operators.values import widens
from fulmen.planner.spelling import spell
from fulmen.platform.authoring.constants import (
    as_whole_number,
    fit_constant,
    literal,
    read_constant,
    read_count,
    read_duration,
    read_type,
    sequence_literal,
)
from fulmen.platform.authoring.diagnostics import card, no_such_method
from fulmen.platform.ingest.times import parse_offset
from fulmen.platform.source import Source

_MONTHS_IN = {"mo": 1, "q": 3, "y": 12}
_WIDEST_FIRST = (DType.DATETIME, DType.FLOAT, DType.INT, DType.STR, DType.BOOL)

Sources = tuple[Source, ...]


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
            fits = types[0].length in (None, len(value))
            return sequence_literal(value, types[0] if fits else list_of(types[0].element))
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


def _type_of(operand: object) -> DType | None:
    return operand._node.type if isinstance(operand, Expression) else read_constant(operand)[1]


def _add(left: object, right: object) -> "Expression":
    is_text = any(isinstance(side, str | Expression) and _type_of(side) is DType.STR for side in (left, right))
    return apply(text.CONCAT if is_text else scalar.ADD, left, right)


def _replace(value: "Expression", mapping: Mapping[Any, object], default: object) -> "Expression":
    given = [_type_of(result) for result in (*mapping.values(), default)]
    key_type, gives = value._node.type, next((dtype for dtype in _WIDEST_FIRST if dtype in given), value._node.type)
    entries: dict[Any, Scalar] = {}
    for key, result in mapping.items():
        fitted, dtype = fit_constant(*read_constant(result), gives)
        if fitted is not None and dtype is not gives:
            raise DefinitionError(f"replace() gives values of one type, and {result!r} is no {gives}")
        entries |= dict.fromkeys([None] if key is None else _members([key], "replace()", key_type), fitted)
    otherwise = as_operand(default, gives)
    if otherwise._node.type is not gives and widens([otherwise._node.type], [gives]):
        otherwise = otherwise.cast(float if gives is DType.FLOAT else int)
    elif otherwise._node.type is not gives:
        raise DefinitionError(f"replace() gives values of one type, and its default is no {gives}")
    keys = sorted(entries.keys() - {None})
    replaced = apply(scalar.REPLACE, value, otherwise, keys=keys, values=[entries[key] for key in keys])
    if None not in entries:
        return replaced
    return apply(scalar.WHEN, value.is_null(), Expression(literal(entries[None], gives)), replaced, conditions=1)


def _members(values: object, what: str, dtype: DType) -> list[Any]:
    """Those of the constants that a value of `dtype` can equal, in order."""
    members = set[Any]()
    for value, given_type in _constants(values, what, dtype):
        if given_type is DType.FLOAT and dtype is DType.INT:
            value = as_whole_number(value)
        elif given_type is not dtype and value is not None:
            raise DefinitionError(f"{what} on {dtype} takes values of that type, not {value!r}")
        members.add(value + 0.0 if isinstance(value, float) else value)
    return sorted(members - {None})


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
        self._refuse_shift(other)
        return _add(self, other)

    def __sub__(self, other: object) -> "Expression":
        """A datetime minus a datetime is float seconds."""
        self._refuse_shift(other)
        return self + -other if isinstance(other, timedelta) else apply(scalar.SUBTRACT, self, other)

    def _refuse_shift(self, other: object) -> None:
        is_length = isinstance(other, int | float) or (isinstance(other, str) and re.fullmatch(r"\d+[a-z]+", other))
        if is_length and self._node.type is DType.DATETIME:
            raise DefinitionError(f"a datetime moves by a timedelta, as in x - timedelta(days=1), not by {other!r}")

    def __mul__(self, other: object) -> "Expression":
        return apply(scalar.MULTIPLY, self, other)

    def __truediv__(self, other: object) -> "Expression":
        """Always a float. Null on zero."""
        return apply(scalar.DIVIDE, self, other)

    def __floordiv__(self, other: object) -> "Expression":
        """Rounds towards minus infinity. Null on zero."""
        return apply(scalar.FLOOR_DIVIDE, self, other)

    def __mod__(self, other: object) -> "Expression":
        """Has the sign of the divisor. Null on zero."""
        return apply(scalar.REMAINDER, self, other)

    def __pow__(self, other: object) -> "Expression":
        power = apply(scalar.POWER, self, other)
        exponent = power._node.inputs[1]
        if power._node.type is DType.INT and exponent.op is LITERAL and (exponent.params["value"] or 0) < 0:
            raise DefinitionError(f"an int to a negative power is no int. Write the power as a float: ** {other}.0")
        return power

    def __radd__(self, other: object) -> "Expression":
        return self + other if isinstance(other, timedelta) else _add(other, self)

    __rmul__ = __mul__

    def __rsub__(self, other: object) -> "Expression":
        return apply(scalar.SUBTRACT, other, self)

    def __rtruediv__(self, other: object) -> "Expression":
        return apply(scalar.DIVIDE, other, self)

    def __rfloordiv__(self, other: object) -> "Expression":
        return apply(scalar.FLOOR_DIVIDE, other, self)

    def __rmod__(self, other: object) -> "Expression":
        return apply(scalar.REMAINDER, other, self)

    def __rpow__(self, other: object) -> "Expression":
        return apply(scalar.POWER, other, self)

    def __neg__(self) -> "Expression":
        return self * -1.0 if self._node.type.kind is Kind.VECTOR else apply(scalar.NEGATE, self)

    def __eq__(self, other: object) -> "Expression":  # type: ignore[override]
        return _compare(scalar.EQUAL, self, other)

    def __ne__(self, other: object) -> "Expression":  # type: ignore[override]
        return _compare(scalar.NOT_EQUAL, self, other)

    def __lt__(self, other: object) -> "Expression":
        return _compare(scalar.LESS, self, other)

    def __le__(self, other: object) -> "Expression":
        return _compare(scalar.LESS_EQUAL, self, other)

    def __gt__(self, other: object) -> "Expression":
        return _compare(scalar.LESS, other, self)

    def __ge__(self, other: object) -> "Expression":
        return _compare(scalar.LESS_EQUAL, other, self)

    def __and__(self, other: object) -> "Expression":
        """As in SQL: false & null is false."""
        return apply(scalar.AND, self, other)

    def __or__(self, other: object) -> "Expression":
        """As in SQL: true | null is true."""
        return apply(scalar.OR, self, other)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> "Expression":
        return apply(scalar.NOT, self)

    def is_null(self) -> "Expression":
        return apply(scalar.IS_NULL, self)

    def fill_null(self, value: object) -> "Expression":
        """Replaces null. A value that is not ready stays not ready."""
        return apply(scalar.FILL_NULL, self, value)

    def is_in(self, values: Iterable[object]) -> "Expression":
        """Null for null. A None among the values matches nothing."""
        if isinstance(values, Expression) and values._node.type.kind is Kind.LIST:
            return values.contains(self)
        return apply(scalar.IS_IN, self, values=_members(values, "is_in()", self._node.type))

    def replace(self, mapping: Mapping[Any, object], default: object = None) -> "Expression":
        """The mapping's value for this key. Any other key, null too, gives `default`, which may be an expression."""
        if not isinstance(mapping, Mapping) or any(isinstance(result, Expression) for result in mapping.values()):
            raise DefinitionError('replace() takes a dict of constants, as in {"gold": 2}. For more, use fm.when()')
        return _replace(self, mapping, default)

    def cast(self, type: type) -> "Expression":
        """A float loses its fraction, and a datetime is microseconds. A value that does not convert is not ready."""
        dtype = read_type(type, "the argument of cast()")
        if dtype is self._node.type:
            return self
        if dtype not in scalar.CASTS:
            raise DefinitionError(f"nothing casts to {dtype}: declare the column or field as that type")
        return apply(scalar.CASTS[dtype], self)

    def abs(self) -> "Expression":
        return apply(scalar.ABS, self)

    __abs__ = abs

    def floor(self) -> "Expression":
        """Of the value's own type. For a datetime, use `.dt.floor`."""
        return apply(scalar.ROUND_DOWN, self)

    def ceil(self) -> "Expression":
        return apply(scalar.ROUND_UP, self)

    def round(self, digits: int = 0) -> "Expression":
        """Keeps so many digits after the point. A half goes to the even neighbour."""
        count, given_type = read_constant(digits)
        if given_type is not DType.INT:
            raise DefinitionError(f"round() takes a whole number of digits, not {digits!r}")
        return apply(scalar.ROUND, self, digits=count)

    __round__ = round

    def log(self) -> "Expression":
        """The natural logarithm. Null at 0 and below."""
        return apply(scalar.LOG, self)

    def log1p(self) -> "Expression":
        """Null at -1 and below."""
        return apply(scalar.LOG1P, self)

    def sqrt(self) -> "Expression":
        """Null below 0."""
        return apply(scalar.SQRT, self)

    def exp(self) -> "Expression":
        return apply(scalar.EXP, self)

    def sin(self) -> "Expression":
        return apply(scalar.SIN, self)

    def cos(self) -> "Expression":
        return apply(scalar.COS, self)

    def clip(self, lo: object = None, hi: object = None) -> "Expression":
        """A bound that is None or null does not bind."""
        if isinstance(lo, int | float) and isinstance(hi, int | float) and lo > hi:
            raise DefinitionError(f"clip() takes the lower bound first, and {lo} is above {hi}")
        return apply(scalar.CLIP, self, lo, hi)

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
        return apply(collections.LEN, self)

    def contains(self, value: object) -> "Expression":
        """Whether a list has the item, or a map the key. Null for a null value."""
        return apply(collections.CONTAINS, self, as_operand(value, getattr(self._node.type, "element", DType.STR)))

    def get(self, key: object) -> "Expression":
        """A map's value for a key, or the item at an index, where -1 is the last. Null if there is none."""
        dtype = self._node.type
        return apply(collections.GET, self, as_operand(key, dtype.element if dtype.kind is Kind.MAP else DType.INT))

    def sum(self) -> "Expression":
        """Of a list's items, skipping nulls. 0 over none."""
        return apply(collections.LIST_SUM, self)

    def mean(self) -> "Expression":
        """Of a list's items, skipping nulls. Null over none, as `min` and `max` are."""
        return apply(collections.LIST_MEAN, self)

    def min(self) -> "Expression":
        return apply(collections.LIST_MIN, self)

    def max(self) -> "Expression":
        return apply(collections.LIST_MAX, self)

    def pad(self, n: int, value: object) -> "Expression":
        """A list of exactly `n` items: cut or filled at its end, and with `value` for nulls. A null list is empty.

        For a list of vectors, `value` is a vector or one number for all its places.
        """
        length, element = (
            read_count(n, "the n of pad()", MAX_PADDED_LENGTH),
            getattr(self._node.type, "element", DType.FLOAT),
        )
        if element.kind is Kind.VECTOR and isinstance(value, int | float):
            value = [value] * element.width
        elif element is DType.INT and isinstance(value, float) and as_whole_number(value) is not None:
            value = int(value)
        if isinstance(value, list | tuple | np.ndarray) and element.kind is not Kind.PLAIN:
            value = Expression(sequence_literal(value, element))
        return apply(collections.PAD, self, as_operand(value, element), n=length)

    def dot(self, other: object) -> "Expression":
        """`other` is a vector of the same length, or a list of numbers."""
        return apply(vectors.DOT, self, other)

    def cosine(self, other: object) -> "Expression":
        """From -1 to 1. Null if either vector is all zeros."""
        return apply(vectors.COSINE, self, other)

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

    def __getitem__(self, key: object) -> NoReturn:
        raise DefinitionError(
            "an expression takes no [...]. Use .get(key), .pad(n, value) or .str.slice(offset, length)"
        )

    __iter__ = None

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

    def __init__(self, value: Expression) -> None:
        self._text = value

    def len(self) -> Expression:
        return apply(text.TEXT_LEN, self._text)

    def starts_with(self, prefix: object) -> Expression:
        return apply(text.STARTS_WITH, self._text, as_operand(prefix, DType.STR))

    def ends_with(self, suffix: object) -> Expression:
        return apply(text.ENDS_WITH, self._text, as_operand(suffix, DType.STR))

    def lower(self) -> Expression:
        """By Unicode's rules, in no particular language."""
        return apply(text.LOWER, self._text)

    def slice(self, offset: object, length: object = None) -> Expression:
        """`length` characters from `offset`, or else all the rest. A negative offset counts from the end."""
        if isinstance(length, int) and length < 0:
            raise DefinitionError(f".str.slice() takes an offset and a length, and a length cannot be {length}")
        return apply(text.SLICE, self._text, as_operand(offset, DType.INT), as_operand(length, DType.INT))

    def split(self, by: object = " ") -> Expression:
        """A list of the pieces between separators, empty ones too. Splitting by "" gives the characters."""
        return apply(text.SPLIT, self._text, as_operand(by, DType.STR))

    def contains(self, pattern: object, *, literal: bool = True) -> Expression:
        """Whether the text has this part. With `literal=False` it is a constant regular expression, in RE2's syntax."""
        if literal:
            return apply(text.HAS_PART, self._text, as_operand(pattern, DType.STR))
        if not isinstance(pattern, str):
            raise DefinitionError(f"a regular expression is constant text, not {pattern!r}")
        return apply(text.MATCHES, self._text, pattern=read_constant(pattern)[0])

    def __getattr__(self, name: str) -> NoReturn:
        raise no_such_method(".str", TextMethods, name)


class DatetimeMethods:
    """Each reads the clock of the zone `tz`, such as "America/New_York" or "+02:00". The default is UTC."""

    def __init__(self, time: Expression) -> None:
        self._time = time

    def minute(self, tz: str | tzinfo | None = None) -> Expression:
        """From 0 to 59."""
        return apply(temporal.MINUTE, self._time, tz=_zone_name(tz))

    def hour(self, tz: str | tzinfo | None = None) -> Expression:
        """From 0 to 23."""
        return apply(temporal.HOUR_OF_DAY, self._time, tz=_zone_name(tz))

    def weekday(self, tz: str | tzinfo | None = None) -> Expression:
        """From 1 for Monday to 7 for Sunday."""
        return apply(temporal.WEEKDAY, self._time, tz=_zone_name(tz))

    def day(self, tz: str | tzinfo | None = None) -> Expression:
        """The day of the month, from 1."""
        return apply(temporal.DAY_OF_MONTH, self._time, tz=_zone_name(tz))

    def month(self, tz: str | tzinfo | None = None) -> Expression:
        """From 1 to 12."""
        return apply(temporal.MONTH, self._time, tz=_zone_name(tz))

    def year(self, tz: str | tzinfo | None = None) -> Expression:
        return apply(temporal.YEAR, self._time, tz=_zone_name(tz))

    def floor(self, every: str | timedelta, tz: str | tzinfo | None = None) -> Expression:
        """The start of the period. Periods count from 1970, but those written in weeks start on a Monday.

        `every` is a length of time, or calendar months, quarters or years: "1mo", "1q", "1y".
        """
        if isinstance(every, str) and (period := re.fullmatch(r"([0-9]{1,9})(mo|q|y)", every)):
            months = int(period[1]) * _MONTHS_IN[period[2]]
            return apply(temporal.FLOOR_MONTHS, self._time, months=months, tz=_zone_name(tz))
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
