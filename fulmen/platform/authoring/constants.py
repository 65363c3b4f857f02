"""Reads the plain Python values in a definition: types, lengths of time, and constants.

A constant takes the type of the value beside it, so that equal meanings give equal nodes.
"""

import math
import re
from datetime import date, datetime, time, timedelta
from fractions import Fraction
from typing import get_args, get_origin

import numpy as np

from fulmen.errors import DefinitionError
from fulmen.operators.node import LITERAL, Node, make_node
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
from fulmen.platform.authoring.diagnostics import NotAValue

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


def read_type(given: object, what: str) -> DType:
    """A type that a column or a field may have."""
    if isinstance(given, type) and given in _TYPES:
        return _TYPES[given]
    if isinstance(given, DType) and given.kind is Kind.VECTOR:
        return given
    if get_origin(given) is list and get_args(given) in ((int,), (float,), (str,)):
        return list_of(_TYPES[get_args(given)[0]])
    if dict in (given, get_origin(given)):
        raise DefinitionError(f'{what} is {given!r}. Declare each field of an object by its path, as in "props.price"')
    raise DefinitionError(
        f"{what} is {given!r}, which is not a type here. Use int, float, bool, str or datetime "
        "(from datetime import datetime), without quotes, or list[int], list[float], list[str] or fm.vector(n)"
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
