"""Reads one value as its declared type.

These are the rules for requests and for columns alike: `coerce` takes a faster way only where it gives the same values.
"""

import json
import math
import re
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from types import NoneType
from typing import Any
from uuid import UUID

import numpy as np

from fulmen.errors import InputError
from fulmen.operators.types import INT_MAX, INT_MIN, MAX_LIST_LENGTH, DType, Kind, Scalar
from fulmen.platform.ingest.lists import TOO_LONG, pack_list, parse_list
from fulmen.platform.ingest.times import (
    IN_REQUEST,
    ParseError,
    ParseOptions,
    read_time,
    read_time_number,
)

#: In lower case. In rows, these are null in any column that is not text.
NULL_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n")
#: PostgreSQL and DuckDB write these for a time with no bound. In rows they are null, as an infinite number is.
INFINITE_TIMES = ("infinity", "+infinity", "-infinity")

#: What may stand between thousands whatever the decimal mark is: spaces of three widths, and two apostrophes.
GROUP_MARKS = " \u00a0\u202f\u2009'\u2019"
OTHER_MARK = {".": ",", ",": "."}
MINUS = "\u2212"

_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}{GROUP_MARKS}])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?", re.ASCII)
    for mark, other in OTHER_MARK.items()
}
# Python's own parsers take more than this, such as "1_000".
_NUMBER = re.compile(r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|nan|inf|infinity)", re.ASCII | re.IGNORECASE)

#: From these on, floats of that many bytes skip whole numbers, so one of them may be a rounded ID.
EXACT_INTEGER_LIMITS = {2: 2**11, 4: 2**24, 8: 2**53}
#: From here on, a spreadsheet saves a whole number as 1.23457E+11.
_SHORTENED_FROM = 10**11

_BOOLS = {"true": True, "false": False, "1": True, "0": False}
_BOOLS_IN_ROWS = _BOOLS | dict.fromkeys(["t", "yes", "y", "1.0"], True) | dict.fromkeys(["f", "no", "n", "0.0"], False)

#: The Python types that the items of a list may have as they are.
PLAIN_ITEMS: dict[DType, set[type]] = {
    DType.INT: {int, NoneType},
    DType.FLOAT: {float, int, NoneType},
    DType.STR: {str, NoneType},
}

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60


@dataclass(frozen=True)
class NoObject:
    """Stands for a nested field whose parent has this value, which is no object."""

    value: object
    parent: str


@dataclass(frozen=True)
class GivenTwice:
    """Stands for a field that a row has both flat and nested."""

    value: object
    other: object


def read_value(value: object, dtype: DType, what: str) -> Scalar:
    """The value as `dtype`, or None for null. Raises an InputError that names `what`."""
    try:
        return convert(value, dtype)
    except ParseError as reason:
        raise InputError(f"{what}: {show(value)} {reason}") from None


def convert(value: object, dtype: DType, options: ParseOptions = IN_REQUEST) -> Scalar:
    """`read_value` for callers that name the place themselves. Raises ParseError."""
    if value is None:
        return None
    if type(value) not in (int, str):
        if is_missing(value):
            return None
        if type(value) is NoObject:
            raise ParseError(f'is the value of "{value.parent}", which has to be an object with fields')
        if type(value) is GivenTwice:
            return _read_agreed(value, dtype, options)
    if dtype is DType.STR:
        text = _read_str(value)
        return None if text in options.null_values else text
    if options.in_rows and isinstance(value, str) and value.strip().lower() in NULL_WORDS:
        return None
    try:
        if dtype.kind is Kind.PLAIN:
            return _READERS[dtype](value, options)
        return _read_vector(value, dtype.width) if dtype.kind is Kind.VECTOR else _read_list(value, dtype.element)
    except ParseError:
        if isinstance(value, str) and value in options.null_values:
            return None
        raise


def show(value: object) -> str:
    """A value as an error quotes it: short, and with control characters escaped."""
    if isinstance(value, NoObject | GivenTwice):
        return show(value.value)
    if isinstance(value, int) and value.bit_length() > 256:
        return f"a number of {value.bit_length()} bits"
    return _short.repr(value.item() if isinstance(value, np.number | np.bool_) else value)


def _read_agreed(given: GivenTwice, dtype: DType, options: ParseOptions) -> Scalar:
    first = convert(given.value, dtype, options)
    with suppress(ParseError):
        second = convert(given.other, dtype, options)
        if first is None or second is None or first == second:
            return second if first is None else first
    raise ParseError(f"differs from {show(given.other)}, and the field is given twice: flat and nested. Keep one")


def is_missing(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return not math.isfinite(value)
    if isinstance(value, Decimal):
        return not value.is_finite()
    if isinstance(value, np.datetime64):
        return bool(np.isnat(value))
    # pandas' nulls are known by name, because importing pandas would cost every command a third of a second.
    return type(value).__name__ in ("NAType", "NaTType")


def _is_number(value: object) -> bool:
    is_numeric = isinstance(value, int | float | Decimal | np.integer | np.floating)
    return is_numeric and not isinstance(value, bool | np.timedelta64)


def _plain_number(text: str, options: ParseOptions) -> str | None:
    """The number as Python spells it, or None if the text is not one. Raises ParseError if it may be two."""
    text = text.strip()
    if not options.in_rows:
        return text if _NUMBER.fullmatch(text) else None
    number = _with_mark(text, options.decimal_mark)
    if not options.per_value or (with_comma := _with_mark(text, ",")) is None:
        return number
    if number is not None and "," in text:
        raise ParseError("has a comma that may stand for thousands or decimals. Write it as in 1234 or 1.234")
    return number or with_comma


def _with_mark(text: str, mark: str) -> str | None:
    text = text.replace(MINUS, "-")
    if grouped := _GROUPED[mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    if OTHER_MARK[mark] in text:
        return None
    text = text.replace(mark, ".")
    return text if _NUMBER.fullmatch(text) else None


def _read_int(value: Any, options: ParseOptions) -> int | None:
    if type(value) is int and INT_MIN <= value <= INT_MAX:
        return value
    if isinstance(value, str) and (text := _plain_number(value, options)):
        try:
            value = Decimal(text)
        except InvalidOperation:
            raise ParseError("does not fit in a 64-bit int") from None
        if not value.is_finite():
            return None
        if options.in_rows and INT_MIN <= value <= INT_MAX and _lacks_digits(value):
            raise ParseError("has lost its last digits, as long numbers do in a spreadsheet. Export it in full")
    if not _is_number(value):
        raise ParseError("is not an int")
    is_float = isinstance(value, float | np.floating)
    if is_float and abs(float(value)) >= EXACT_INTEGER_LIMITS[min(getattr(value, "itemsize", 8), 8)]:
        raise ParseError("is a float too large to be an exact int. Give it as an integer or as text")
    if not is_float and not INT_MIN <= value <= INT_MAX:
        raise ParseError("does not fit in a 64-bit int")
    if int(value) != value:
        raise ParseError("is not an int: it has a fraction")
    return int(value)


def _lacks_digits(number: Decimal) -> bool:
    return int(number.as_tuple().exponent) > 0 and abs(number) >= _SHORTENED_FROM


def _read_float(value: Any, options: ParseOptions) -> float | None:
    if isinstance(value, str) and (text := _plain_number(value, options)):
        value = text
    elif not _is_number(value):
        raise ParseError("is not a float")
    try:
        number = float(value)
    except OverflowError:
        return None
    return number if math.isfinite(number) else None


def _read_bool(value: Any, options: ParseOptions) -> bool:
    if isinstance(value, bool | np.bool_) or (_is_number(value) and value in (0, 1)):
        return bool(value)
    words = _BOOLS_IN_ROWS if options.in_rows else _BOOLS
    if isinstance(value, str) and value.strip().lower() in words:
        return words[value.strip().lower()]
    raise ParseError("is not a bool (true, false, 1 or 0)")


def _read_str(value: Any) -> str:
    try:
        if isinstance(value, str):
            # The round trip finds lone surrogates, and gives the plain text of a subclass such as an enum.
            return value if type(value) is str and value.isascii() else value.encode().decode()
        if isinstance(value, bytes):
            return value.decode()
    except UnicodeError:
        raise ParseError("is not valid Unicode text") from None
    if isinstance(value, UUID):
        return str(value)
    raise ParseError("is not a str")


def _read_vector(value: Any, width: int) -> bytes | None:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ParseError("is not a vector. Write it as a JSON list, like [0.5, 1.0]") from None
        if value is None:
            return None
    if isinstance(value, np.ndarray) and value.dtype.kind not in "mM":
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise ParseError(f"is not a vector: give a list of {width} numbers")
    if len(value) != width:
        raise ParseError(f"has length {len(value)}, and the vector is declared with {width}")
    if set(map(type, value)) != {float}:
        value = [_read_element(element) for element in value]
    numbers = np.array(value, np.float64)
    return numbers.tobytes() if np.isfinite(numbers).all() else None


def _read_element(element: object) -> Scalar:
    try:
        return convert(element, DType.FLOAT)
    except ParseError:
        raise ParseError(f"is not a vector: {show(element)} is not a float") from None


def _read_list(value: Any, element: DType) -> bytes | None:
    if isinstance(value, str) and (value := parse_list(value, element)) is None:
        return None
    if not (isinstance(value, list | tuple) or is_flat_array(value)):
        raise ParseError(f"is not a list of {element}")
    if len(value) > MAX_LIST_LENGTH:
        raise ParseError(TOO_LONG)
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if (kinds := set(map(type, items))) <= PLAIN_ITEMS[element]:
        with suppress(OverflowError, UnicodeError):
            return pack_list(items, element, NoneType in kinds)
    read = []
    for item in items:
        try:
            read.append(convert(item, element))
        except ParseError as reason:
            raise ParseError(f"has a bad item: {show(item)} {reason}") from None
    return pack_list(read, element, has_nulls=True)


def is_flat_array(value: object) -> bool:
    """An array of times does not count, since its `tolist` may give ints."""
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind not in "mM"


def _read_datetime(value: Any, options: ParseOptions) -> int | None:
    if options.in_rows and isinstance(value, str) and value.strip().lower() in INFINITE_TIMES:
        return None
    return read_time_number(value, options) if _is_number(value) else read_time(value, options)


_READERS: dict[DType, Callable[[Any, ParseOptions], Scalar]] = {
    DType.INT: _read_int,
    DType.FLOAT: _read_float,
    DType.BOOL: _read_bool,
    DType.DATETIME: _read_datetime,
}
