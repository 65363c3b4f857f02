"""SQL's three-valued logic, and the other operators that can turn a null into a value."""

from collections.abc import Callable
from typing import Any

from fulmen.operators.elementwise import Elementwise, Overload
from fulmen.operators.jit import inline
from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import VALUE_TYPES, DType

BOOL = DType.BOOL

_NEEDS_CONDITIONS = "It works on conditions, and binds tighter than a comparison: write (a > 1) & (b < 2)."
_NEEDS_ONE_TYPE = "The values need one type: write the constant as that type, or use .cast()."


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
        *takes, gives = signature(given[-1])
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
    advice=_NEEDS_ONE_TYPE,
    sees_nulls=True,
    overloads=[Overload((dtype, dtype), dtype, _fill_null) for dtype in VALUE_TYPES],
    generic=_for_any_pooled(lambda dtype: (dtype, dtype, dtype), _fill_null),
)
WHEN = Elementwise(
    name="when",
    spelling="when().then().otherwise()",
    advice=f"It starts with a condition. {_NEEDS_ONE_TYPE}",
    sees_nulls=True,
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
