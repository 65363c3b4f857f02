"""Casts, as Polars does them: a value that does not convert is a failure, not a null."""

from typing import TYPE_CHECKING

from fulmen.operators.elementwise import ArrowOverload, Elementwise, Overload
from fulmen.operators.jit import Bytes, inline
from fulmen.operators.machine import multiply_checked, subtract_checked
from fulmen.operators.status import BAD_CAST, OVERFLOW, VALID
from fulmen.operators.types import TIME_MAX, TIME_MIN, DType

if TYPE_CHECKING:
    import pyarrow as pa

BOOL, INT, FLOAT, STR, DATETIME = DType.BOOL, DType.INT, DType.FLOAT, DType.STR, DType.DATETIME

_PLUS, _MINUS, _ZERO, _NINE = b"+-09"
_FLOAT_TEXT = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)$"


@inline
def _same(value: float) -> tuple[float, int]:
    return value, VALID


@inline
def _truncate(value: float) -> tuple[int, int]:
    return (int(value), VALID) if -(2.0**63) <= value < 2.0**63 else (0, OVERFLOW)


@inline
def checked_time(micros: int) -> tuple[int, int]:
    return micros, VALID if TIME_MIN <= micros <= TIME_MAX else OVERFLOW


@inline
def _float_to_time(value: float) -> tuple[int, int]:
    micros, status = _truncate(value)
    return checked_time(micros) if status == VALID else (0, status)


@inline
def _parse_int(text: Bytes) -> tuple[int, int]:
    start = 1 if len(text) and (text[0] == _PLUS or text[0] == _MINUS) else 0
    if start == len(text):
        return 0, BAD_CAST
    # Built up as a negative number, since the least int has no positive twin.
    value = 0
    for place in range(start, len(text)):
        value, too_long = multiply_checked(value, 10)
        value, too_low = subtract_checked(value, text[place] - _ZERO)
        if too_long or too_low or not _ZERO <= text[place] <= _NINE:
            return 0, BAD_CAST
    if text[0] == _MINUS:
        return value, VALID
    value, too_high = subtract_checked(0, value)
    return value, BAD_CAST if too_high else VALID


def _parse_floats(texts: "pa.Array") -> "pa.Array":
    import pyarrow as pa
    import pyarrow.compute as pc

    return pc.if_else(pc.match_substring_regex(texts, _FLOAT_TEXT), texts, None).cast(pa.float64())


def _format(values: "pa.Array") -> "pa.Array":
    import pyarrow as pa

    return values.cast(pa.string())


def _format_floats(values: "pa.Array") -> "pa.Array":
    import orjson
    import pyarrow as pa
    import pyarrow.compute as pc

    # orjson spells a float as Polars does ("1.0", "1e+16"). Arrow's own cast does not.
    listed = orjson.dumps(values.fill_null(0.0).to_numpy(), option=orjson.OPT_SERIALIZE_NUMPY)
    return pc.split_pattern(pa.array([listed[1:-1]], pa.large_string()), ",").values[: len(values)]


def _format_times(times: "pa.Array") -> "pa.Array":
    import pyarrow as pa
    import pyarrow.compute as pc

    return pc.binary_join_element_wise(times.cast(pa.timestamp("us")).cast(pa.string()), "+00:00", "")


def _cast(target: DType, advice: str, *overloads: Overload | ArrowOverload) -> Elementwise:
    return Elementwise(name=f"to_{target}", spelling=f"cast({target})", advice=advice, overloads=overloads)


TO_BOOL = _cast(
    BOOL, 'Compare instead, as in x == "true".', Overload((FLOAT,), BOOL, inline(lambda value: (value != 0, VALID)))
)
TO_INT = _cast(
    INT,
    "",
    Overload((INT,), INT, _same),
    Overload((DATETIME,), INT, _same),
    Overload((FLOAT,), INT, _truncate),
    Overload((STR,), INT, _parse_int, reads_bytes=True),
)
TO_FLOAT = _cast(
    FLOAT,
    "",
    Overload((FLOAT,), FLOAT, _same),
    Overload((DATETIME,), FLOAT, inline(lambda micros: (float(micros), VALID))),
    ArrowOverload((STR,), FLOAT, _parse_floats),
)
TO_STR = _cast(
    STR,
    "",
    ArrowOverload((BOOL,), STR, _format),
    ArrowOverload((INT,), STR, _format),
    ArrowOverload((FLOAT,), STR, _format_floats),
    ArrowOverload((DATETIME,), STR, _format_times),
)
TO_DATETIME = _cast(
    DATETIME,
    "Declare the column or field as datetime, and its text is read as a time.",
    Overload((INT,), DATETIME, checked_time),
    Overload((FLOAT,), DATETIME, _float_to_time),
)

CASTS = {BOOL: TO_BOOL, INT: TO_INT, FLOAT: TO_FLOAT, STR: TO_STR, DATETIME: TO_DATETIME}
