"""Arithmetic, comparisons, three-valued logic and casts.

An operation on integers is exact or fails. A float that is not finite becomes null, in the loop around these rules.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from fulmen.errors import DefinitionError
from fulmen.operators.elementwise import ArrowOverload, Elementwise, Overload, ToCell
from fulmen.operators.jit import Bytes, Ints, inline
from fulmen.operators.machine import add_checked, float_from_cell, multiply_checked, subtract_checked
from fulmen.operators.node import Node, Params, check_constant
from fulmen.operators.types import (
    BAD_CAST,
    NEGATIVE_POWER,
    NULL,
    OVERFLOW,
    SECOND,
    TIME_MAX,
    TIME_MIN,
    VALID,
    VALUE_TYPES,
    DType,
    list_of,
)
from fulmen.operators.values import Pool, canonical_float, compare, intern, reader_for
from fulmen.operators.vectors import on_vectors

if TYPE_CHECKING:
    import pyarrow as pa

BOOL, INT, FLOAT, STR, DATETIME = DType.BOOL, DType.INT, DType.FLOAT, DType.STR, DType.DATETIME

_NEEDS_NUMBERS = "It works on numbers: convert with .cast(int) or .cast(float)."
_FOR_VECTORS_TOO = ("add", "subtract", "multiply", "divide")

#: The mean radius of the Earth, in kilometres.
EARTH_RADIUS = 6371.0088
MAX_DIGITS = 300


@inline
def _exact(result: tuple[int, bool]) -> tuple[int, int]:
    value, overflowed = result
    return value, OVERFLOW if overflowed else VALID


def _floor_divide(a: int, b: int) -> tuple[int, int]:
    if b == -1:
        return _exact(subtract_checked(0, a))
    return (0, NULL) if b == 0 else (a // b, VALID)


def _remainder(a: int, b: int) -> tuple[int, int]:
    if b == -1:
        return 0, VALID
    return (0, NULL) if b == 0 else (a % b, VALID)


def _power(base: int, exponent: int) -> tuple[int, int]:
    if exponent < 0:
        return 0, NEGATIVE_POWER
    result, overflowed = 1, False
    while exponent and not overflowed:
        if exponent & 1:
            result, overflowed = multiply_checked(result, base)
        exponent >>= 1
        if exponent and not overflowed:
            base, overflowed = multiply_checked(base, base)
    return _exact((result, overflowed))


def _numeric(
    name: str,
    spelling: str,
    arity: int,
    on_floats: Callable[..., tuple[float, int]],
    on_ints: Callable[..., tuple[int, int]] | None = None,
    *others: Overload,
    commutative: bool = False,
) -> Elementwise:
    exact = [Overload((INT,) * arity, INT, inline(on_ints))] if on_ints else []
    rule, takes_vectors = inline(on_floats), name in _FOR_VECTORS_TOO
    return Elementwise(
        name=name,
        spelling=spelling,
        overloads=(*exact, *others, Overload((FLOAT,) * arity, FLOAT, rule)),
        generic=on_vectors(rule) if takes_vectors else None,
        advice=_NEEDS_NUMBERS + (" Two vectors need one length." if takes_vectors else ""),
        commutative=commutative,
    )


_SECONDS_BETWEEN = Overload((DATETIME, DATETIME), FLOAT, inline(lambda a, b: ((a - b) / SECOND, VALID)))

# Most logarithms are of small counts, or of the sum of nothing. Looking one up takes a tenth as long.
_SMALL_LOGS = np.array([math.log1p(count) for count in range(1024)])
_LOG_OF_A_COUNT = Overload(
    (INT,), FLOAT, inline(lambda a: (_SMALL_LOGS[a] if 0 <= a < len(_SMALL_LOGS) else math.log1p(float(a)), VALID))
)

ADD = _numeric("add", "+", 2, lambda a, b: (a + b, VALID), lambda a, b: _exact(add_checked(a, b)), commutative=True)
SUBTRACT = _numeric(
    "subtract", "-", 2, lambda a, b: (a - b, VALID), lambda a, b: _exact(subtract_checked(a, b)), _SECONDS_BETWEEN
)
MULTIPLY = _numeric(
    "multiply", "*", 2, lambda a, b: (a * b, VALID), lambda a, b: _exact(multiply_checked(a, b)), commutative=True
)
DIVIDE = _numeric("divide", "/", 2, lambda a, b: (a / b, VALID))

# On floats these two are Polars' formulas, which round differently from Python's: 1.0 // 0.1 is 10.0.
FLOOR_DIVIDE = _numeric("floor_divide", "//", 2, lambda a, b: (np.floor(a / b), VALID), _floor_divide)
REMAINDER = _numeric("remainder", "%", 2, lambda a, b: (a - b * np.floor(a / b), VALID), _remainder)

POWER = _numeric("power", "**", 2, lambda a, b: (a**b, VALID), _power)
NEGATE = _numeric("negate", "negation", 1, lambda a: (-a, VALID), lambda a: _exact(subtract_checked(0, a)))
ABS = _numeric(
    "abs", "abs()", 1, lambda a: (abs(a), VALID), lambda a: _exact(subtract_checked(0, a)) if a < 0 else (a, VALID)
)
LOG1P = _numeric("log1p", "log1p()", 1, lambda a: (math.log1p(a) if a else a, VALID), None, _LOG_OF_A_COUNT)
SQRT = _numeric("sqrt", "sqrt()", 1, lambda a: (math.sqrt(a), VALID))
EXP = _numeric("exp", "exp()", 1, lambda a: (math.exp(a), VALID))
SIN = _numeric("sin", "sin()", 1, lambda a: (math.sin(a), VALID))
COS = _numeric("cos", "cos()", 1, lambda a: (math.cos(a), VALID))
ATAN2 = _numeric("atan2", "atan2()", 2, lambda y, x: (math.atan2(y, x), VALID))
LOG = _numeric("log", "log()", 1, lambda a: (math.log(a), VALID))
ROUND_DOWN = _numeric("round_down", "floor()", 1, lambda a: (np.floor(a), VALID), lambda a: (a, VALID))
ROUND_UP = _numeric("round_up", "ceil()", 1, lambda a: (np.ceil(a), VALID), lambda a: (a, VALID))


@inline
def _round(value: float, table: Ints) -> tuple[float, int]:
    """Polars' formula, with halves going to the even neighbour. A value too large to scale has no digits to lose."""
    scale = float_from_cell(table[0])
    rounded = np.rint(value * scale) / scale
    return rounded if abs(rounded) < math.inf else value, VALID


def _check_digits(params: Params, dtype: DType) -> None:
    if not 0 <= params["digits"] <= MAX_DIGITS:
        raise DefinitionError(f"round() keeps 0 to {MAX_DIGITS} digits. For tens, write (x / 10).round() * 10")


ROUND = Elementwise(
    name="round",
    spelling="round()",
    advice=_NEEDS_NUMBERS,
    params={"digits": int},
    check_params=_check_digits,
    table=lambda node, to_cell: [to_cell(float(10 ** node.params["digits"]), FLOAT)],
    overloads=[Overload((INT,), INT, inline(lambda value, table: (value, VALID))), Overload((FLOAT,), FLOAT, _round)],
)


def _haversine(from_latitude: float, to_latitude: float, eastward: float) -> tuple[float, int]:
    """An operator has at most three inputs, so this one takes the difference of the longitudes."""
    start, end = math.radians(from_latitude), math.radians(to_latitude)
    across = math.cos(start) * math.cos(end) * math.sin(math.radians(eastward) / 2) ** 2
    half_chord = math.sqrt(min(1.0, max(0.0, math.sin((end - start) / 2) ** 2 + across)))
    return 2 * EARTH_RADIUS * math.asin(half_chord), VALID


HAVERSINE = _numeric("haversine", "fm.haversine()", 3, _haversine)


# Comparisons and membership. `a > b` is written as `b < a`, so that the two merge.

# The words of an `is_in` table. Members that lie close together are a bitmap of `span` bits, starting at the lowest.
# Otherwise the span is 0, and the body is the members in order.
_SPAN, _LOWEST, _BODY = range(3)
_BITS_FOR_A_MEMBER = 256

_NEEDS_ONE_TYPE = "Both sides need one type: write the constant as that type, or use .cast()."


def _comparison(
    name: str, spelling: str, rule: Callable[..., Any], on_bytes: Callable[..., Any] | None = None
) -> Elementwise:
    """Text is compared by code unless `on_bytes` is given: equal texts have equal codes, but codes have no order."""
    inline(rule)
    overloads = [Overload((dtype, dtype), DType.BOOL, rule) for dtype in VALUE_TYPES]
    if on_bytes:
        overloads.insert(0, Overload((DType.STR, DType.STR), DType.BOOL, inline(on_bytes), reads_bytes=True))
    return Elementwise(
        name=name, spelling=spelling, overloads=overloads, advice=_NEEDS_ONE_TYPE, commutative=on_bytes is None
    )


EQUAL = _comparison("equal", "==", lambda a, b: (a == b, VALID))
NOT_EQUAL = _comparison("not_equal", "!=", lambda a, b: (a != b, VALID))
LESS = _comparison("less", "< or >", lambda a, b: (a < b, VALID), lambda a, b: (compare(a, b) < 0, VALID))
LESS_EQUAL = _comparison(
    "less_equal", "<= or >=", lambda a, b: (a <= b, VALID), lambda a, b: (compare(a, b) <= 0, VALID)
)


@inline
def count_below(ordered: Ints, value: int) -> int:
    """How many of the sorted integers are less than the value."""
    low, size = 0, len(ordered)
    while size:
        half = size >> 1
        # This multiplies, because a branch here would be mispredicted every other time.
        low += (size - half) * (ordered[np.uint64(low + half)] < value)
        size = half
    return low


@inline
def _is_in(cell: int, table: Ints) -> tuple[bool, int]:
    if table[_SPAN]:
        # A cell outside the span, even one that wraps around, lands on the spare bit past its end.
        bit = np.int64(min(np.uint64(subtract_checked(cell, table[_LOWEST])[0]), np.uint64(table[_SPAN])))
        return (table[np.uint64(_BODY + (bit >> 6))] >> (bit & 63)) & 1 == 1, VALID
    members = table[_BODY:]
    place = count_below(members, cell)
    return place < len(members) and members[place] == cell, VALID


def _check_members(params: Params, dtype: DType) -> None:
    for value in params["values"]:
        check_constant(value, dtype)


def _members(node: Node, to_cell: ToCell) -> list[int]:
    cells = sorted({to_cell(value, node.inputs[0].type) for value in node.params["values"] if value is not None})
    span = cells[-1] - cells[0] + 1 if cells else 0
    if not 0 < span <= _BITS_FOR_A_MEMBER * len(cells):
        return [0, 0, *cells]
    flags = np.zeros((span // 64 + 1) * 64, np.bool_)
    flags[[cell - cells[0] for cell in cells]] = True
    return [span, cells[0], *np.packbits(flags, bitorder="little").view(np.int64).tolist()]


_is_float_in = inline(lambda value, members: _is_in(canonical_float(value), members))

IS_IN = Elementwise(
    name="is_in",
    spelling="is_in()",
    params={"values": list},
    check_params=_check_members,
    table=_members,
    overloads=[
        Overload((dtype,), DType.BOOL, _is_float_in if dtype is DType.FLOAT else _is_in) for dtype in VALUE_TYPES
    ],
)


# SQL's three-valued logic, and the other operators that can turn a null into a value.

_NEEDS_CONDITIONS = "It works on conditions, and binds tighter than a comparison: write (a > 1) & (b < 2)."
_VALUES_NEED_ONE_TYPE = "The values need one type: write the constant as that type, or use .cast()."


@inline
def _and(a: int, a_valid: bool, b: int, b_valid: bool) -> tuple[bool, int]:
    if (a_valid and not a) or (b_valid and not b):
        return False, VALID
    return True, VALID if a_valid and b_valid else NULL


@inline
def _or(a: int, a_valid: bool, b: int, b_valid: bool) -> tuple[bool, int]:
    if (a_valid and a) or (b_valid and b):
        return True, VALID
    return False, VALID if a_valid and b_valid else NULL


@inline
def _is_null(value: Any, valid: bool) -> tuple[bool, int]:
    return not valid, VALID


@inline
def _fill_null(value: Any, valid: bool, fill: Any, fill_valid: bool) -> tuple[Any, int]:
    return (value, VALID) if valid else (fill, VALID if fill_valid else NULL)


@inline
def _when(test: int, test_valid: bool, yes: Any, yes_valid: bool, no: Any, no_valid: bool) -> tuple[Any, int]:
    if test_valid and test:
        return yes, VALID if yes_valid else NULL
    return no, VALID if no_valid else NULL


@inline
def _clip(value: Any, valid: bool, low: Any, low_valid: bool, high: Any, high_valid: bool) -> tuple[Any, int]:
    if low_valid and value < low:
        value = low
    elif high_valid and value > high:
        value = high
    return value, VALID if valid else NULL


def _for_any_pooled(signature: Callable[[DType], tuple[DType, ...]], rule: Any) -> Any:
    """Lists, maps and vectors are passed on by their codes. `signature` gives the types taken, then the one given."""

    def overload(given: tuple[DType, ...]) -> Overload | None:
        # A padded list beside one of another length is a plain list.
        is_mixed = given[-1].length is not None and len({dtype for dtype in given if dtype.is_pooled}) > 1
        *takes, gives = signature(list_of(given[-1].element) if is_mixed else given[-1])
        return Overload(tuple(takes), gives, rule) if given[-1].is_pooled else None

    return overload


def _connective(name: str, spelling: str, rule: Any) -> Elementwise:
    overloads = [Overload((BOOL, BOOL), BOOL, rule)]
    return Elementwise(
        name=name, spelling=spelling, overloads=overloads, advice=_NEEDS_CONDITIONS, commutative=True, sees_nulls=True
    )


AND = _connective("and", "&", _and)
OR = _connective("or", "|", _or)
NOT = Elementwise(
    name="not",
    spelling="~",
    advice=_NEEDS_CONDITIONS,
    overloads=[Overload((BOOL,), BOOL, inline(lambda a: (a == 0, VALID)))],
)
IS_NULL = Elementwise(
    name="is_null",
    spelling="is_null()",
    sees_nulls=True,
    overloads=[Overload((dtype,), BOOL, _is_null) for dtype in VALUE_TYPES],
    generic=_for_any_pooled(lambda dtype: (dtype, BOOL), _is_null),
)
FILL_NULL = Elementwise(
    name="fill_null",
    spelling="fill_null()",
    advice=_VALUES_NEED_ONE_TYPE,
    sees_nulls=True,
    overloads=[Overload((dtype, dtype), dtype, _fill_null) for dtype in VALUE_TYPES],
    generic=_for_any_pooled(lambda dtype: (dtype, dtype, dtype), _fill_null),
)
WHEN = Elementwise(
    name="when",
    spelling="when().then().otherwise()",
    advice=f"It starts with a condition. {_VALUES_NEED_ONE_TYPE}",
    sees_nulls=True,
    chooses=True,
    overloads=[Overload((BOOL, dtype, dtype), dtype, _when) for dtype in VALUE_TYPES],
    generic=_for_any_pooled(lambda dtype: (BOOL, dtype, dtype, dtype), _when),
)
CLIP = Elementwise(
    name="clip",
    spelling="clip()",
    advice="It works on numbers, or on datetimes.",
    sees_nulls=True,
    overloads=[Overload((dtype,) * 3, dtype, _clip) for dtype in (DType.INT, DType.FLOAT, DType.DATETIME)],
)


def _extreme_of_two(name: str, sign: int) -> Elementwise:
    """The lesser value for a `sign` of -1, and the greater for 1. A null is skipped."""

    @inline
    def of_numbers(a: Any, a_valid: bool, b: Any, b_valid: bool) -> tuple[Any, int]:
        takes_b = b_valid and (not a_valid or (b > a if sign > 0 else b < a))
        return b if takes_b else a, VALID if a_valid or b_valid else NULL

    @inline
    def of_texts(a: Bytes, a_valid: bool, b: Bytes, b_valid: bool, pool: Pool) -> tuple[int, int]:
        takes_b = b_valid and (not a_valid or compare(b, a) * sign > 0)
        return intern(pool, b if takes_b else a), VALID if a_valid or b_valid else NULL

    overloads = [Overload((dtype, dtype), dtype, of_numbers) for dtype in VALUE_TYPES if dtype is not STR]
    overloads.append(Overload((STR, STR), STR, of_texts, reads_bytes=True, writes_bytes=True))
    return Elementwise(
        name=name, spelling=f"fm.{name}()", advice=_VALUES_NEED_ONE_TYPE, sees_nulls=True, overloads=overloads
    )


LEAST = _extreme_of_two("least", -1)
GREATEST = _extreme_of_two("greatest", 1)


@dataclass(frozen=True, kw_only=True, eq=False)
class Replace(Elementwise):
    """Its inputs are a value and the default, which has the type of the result."""

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        gives = super().result_type(inputs, params, declared)
        if len(params["keys"]) != len(params["values"]) or None in params["keys"]:
            raise DefinitionError("replace takes as many values as keys, and no key is null")
        for key, value in zip(params["keys"], params["values"], strict=True):
            check_constant(key, inputs[0].type)
            check_constant(value, gives)
        return gives


def _replacements(node: Node, to_cell: ToCell) -> list[int]:
    """The keys' cells in order, then their values' cells, and then their values' statuses."""
    entries = sorted(
        (to_cell(key, node.inputs[0].type), to_cell(value, node.type), NULL if value is None else VALID)
        for key, value in zip(node.params["keys"], node.params["values"], strict=True)
    )
    return [word for column in zip(*entries, strict=True) for word in column]


@cache
def _replace_rule(has_float_keys: bool, read: Callable[[int], Any]) -> Callable[..., Any]:
    cell_of: Callable[[Any], int] = canonical_float if has_float_keys else reader_for(INT, INT)

    @inline
    def replace(value: Any, valid: bool, default: Any, default_valid: bool, table: Ints) -> tuple[Any, int]:
        count, cell = len(table) // 3, cell_of(value)
        place = count_below(table[:count], cell)
        if valid and place < count and table[place] == cell:
            return read(table[count + place]), table[2 * count + place]
        return default, VALID if default_valid else NULL

    return replace


REPLACE = Replace(
    name="replace",
    spelling="replace()",
    advice="It works on numbers, text, bools and datetimes.",
    params={"keys": list, "values": list},
    sees_nulls=True,
    table=_replacements,
    overloads=[
        Overload((key, value), value, _replace_rule(key is FLOAT, reader_for(value, value)))
        for key in VALUE_TYPES
        for value in VALUE_TYPES
    ],
)


# Casts, as Polars does them: a value that does not convert is a failure, not a null.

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
    # The value is built up as a negative number, since the negation of the least int overflows.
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
