"""Arithmetic. Integers stay exact or fail; a float that is not finite becomes null in the loop around these rules."""

import math
from collections.abc import Callable

import numpy as np

from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.jit import inline
from fulmen.operators.machine import add_checked, multiply_checked, subtract_checked
from fulmen.operators.status import NEGATIVE_POWER, NULL, OVERFLOW, VALID
from fulmen.operators.types import SECOND, DType

INT, FLOAT, DATETIME = DType.INT, DType.FLOAT, DType.DATETIME

_NEEDS_NUMBERS = "It works on numbers: convert with .cast(int) or .cast(float)."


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
    overloads = (*exact, *others, Overload((FLOAT,) * arity, FLOAT, inline(on_floats)))
    return Elementwise(
        name=name, spelling=spelling, overloads=overloads, advice=_NEEDS_NUMBERS, commutative=commutative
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
