"""Reads one value as its declared type. Requests and columns both follow these rules."""

import json
import math
import reprlib
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any
from uuid import UUID

import numpy as np

from fulmen.errors import InputError
from fulmen.operators.types import INT_MAX, INT_MIN, DType, Kind, Scalar
from fulmen.platform.ingest.times import (
    IN_REQUEST,
    INFINITE_TIMES,
    NULL_WORDS,
    ParseOptions,
    Refused,
    plain_number,
    read_time,
    read_time_number,
)

#: From these on, floats of that many bytes skip whole numbers, so one of them may be a rounded ID.
EXACT_INTEGER_LIMITS = {2: 2**11, 4: 2**24, 8: 2**53}
#: From here on, a spreadsheet saves a whole number as 1.23457E+11.
_SHORTENED_FROM = 10**11

_BOOLS = {"true": True, "false": False, "1": True, "0": False}
_BOOLS_IN_ROWS = _BOOLS | dict.fromkeys(["t", "yes", "y", "1.0"], True) | dict.fromkeys(["f", "no", "n", "0.0"], False)

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60


def read_value(value: object, dtype: DType, what: str) -> Scalar:
    """The value as `dtype`, or None for null. Raises an InputError that names `what`."""
    try:
        return convert(value, dtype)
    except Refused as reason:
        raise InputError(f"{what}: {show(value)} {reason}") from None


def convert(value: object, dtype: DType, spelling: ParseOptions = IN_REQUEST) -> Scalar:
    """`read_value` for callers that name the place themselves. Raises Refused."""
    if value is None:
        return None
    if type(value) not in (int, str) and _is_missing(value):
        return None
    if dtype is DType.STR:
        text = _read_str(value)
        return None if text in spelling.null_values else text
    if spelling.in_rows and isinstance(value, str) and value.strip().lower() in NULL_WORDS:
        return None
    try:
        return _read_vector(value, dtype.width) if dtype.kind is Kind.VECTOR else _READERS[dtype](value, spelling)
    except Refused:
        if isinstance(value, str) and value in spelling.null_values:
            return None
        raise


def show(value: object) -> str:
    """A value as an error quotes it: short, and with control characters escaped."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"a number of {value.bit_length()} bits"
    return _short.repr(value.item() if isinstance(value, np.number | np.bool_) else value)


def _is_missing(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return not math.isfinite(value)
    if isinstance(value, Decimal):
        return not value.is_finite()
    if isinstance(value, np.datetime64):
        return bool(np.isnat(value))
    # By name, because importing pandas would cost every command a third of a second.
    return type(value).__name__ in ("NAType", "NaTType")


def _is_number(value: object) -> bool:
    is_numeric = isinstance(value, int | float | Decimal | np.integer | np.floating)
    return is_numeric and not isinstance(value, bool | np.timedelta64)


def _read_int(value: Any, spelling: ParseOptions) -> int | None:
    if type(value) is int and INT_MIN <= value <= INT_MAX:
        return value
    if isinstance(value, str) and (text := plain_number(value, spelling)):
        try:
            value = Decimal(text)
        except InvalidOperation:
            raise Refused("does not fit in a 64-bit int") from None
        if not value.is_finite():
            return None
        if spelling.in_rows and INT_MIN <= value <= INT_MAX and _lacks_digits(value):
            raise Refused("has lost its last digits, as long numbers do in a spreadsheet. Export it in full")
    if not _is_number(value):
        raise Refused("is not an int")
    is_float = isinstance(value, float | np.floating)
    if is_float and abs(float(value)) >= EXACT_INTEGER_LIMITS[min(getattr(value, "itemsize", 8), 8)]:
        raise Refused("is a float too large to be an exact int. Give it as an integer or as text")
    if not is_float and not INT_MIN <= value <= INT_MAX:
        raise Refused("does not fit in a 64-bit int")
    if int(value) != value:
        raise Refused("is not an int: it has a fraction")
    return int(value)


def _lacks_digits(number: Decimal) -> bool:
    return int(number.as_tuple().exponent) > 0 and abs(number) >= _SHORTENED_FROM


def _read_float(value: Any, spelling: ParseOptions) -> float | None:
    if isinstance(value, str) and (text := plain_number(value, spelling)):
        value = text
    elif not _is_number(value):
        raise Refused("is not a float")
    try:
        number = float(value)
    except OverflowError:
        return None
    return number if math.isfinite(number) else None


def _read_bool(value: Any, spelling: ParseOptions) -> bool:
    if isinstance(value, bool | np.bool_) or (_is_number(value) and value in (0, 1)):
        return bool(value)
    words = _BOOLS_IN_ROWS if spelling.in_rows else _BOOLS
    if isinstance(value, str) and value.strip().lower() in words:
        return words[value.strip().lower()]
    raise Refused("is not a bool (true, false, 1 or 0)")


def _read_str(value: Any) -> str:
    try:
        if isinstance(value, str):
            # The round trip finds lone surrogates, and gives the plain text of a subclass such as an enum.
            return value if type(value) is str and value.isascii() else value.encode().decode()
        if isinstance(value, bytes):
            return value.decode()
    except UnicodeError:
        raise Refused("is not valid Unicode text") from None
    if isinstance(value, UUID):
        return str(value)
    raise Refused("is not a str")


def _read_vector(value: Any, width: int) -> bytes | None:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise Refused("is not a vector. Write it as a JSON list, like [0.5, 1.0]") from None
        if value is None:
            return None
    if isinstance(value, np.ndarray) and value.dtype.kind not in "mM":
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise Refused(f"is not a vector: give a list of {width} numbers")
    if len(value) != width:
        raise Refused(f"has length {len(value)}, and the vector is declared with {width}")
    if set(map(type, value)) != {float}:
        value = [_read_element(element) for element in value]
    numbers = np.array(value, np.float64)
    return numbers.tobytes() if np.isfinite(numbers).all() else None


def _read_element(element: object) -> Scalar:
    try:
        return convert(element, DType.FLOAT)
    except Refused:
        raise Refused(f"is not a vector: {show(element)} is not a float") from None


def _read_datetime(value: Any, spelling: ParseOptions) -> int | None:
    if spelling.in_rows and isinstance(value, str) and value.strip().lower() in INFINITE_TIMES:
        return None
    return read_time_number(value, spelling) if _is_number(value) else read_time(value, spelling)


_READERS: dict[DType, Callable[[Any, ParseOptions], Scalar]] = {
    DType.INT: _read_int,
    DType.FLOAT: _read_float,
    DType.BOOL: _read_bool,
    DType.DATETIME: _read_datetime,
}
