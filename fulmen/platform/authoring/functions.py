"""The functions that make expressions: `fm.now`, `fm.when`, `fm.coalesce` and their like."""

from functools import partial, reduce

import numpy as np

from fulmen.errors import DefinitionError
from fulmen.operators.elementwise import Elementwise
from fulmen.operators.hashing import HASH, HASH_NEXT
from fulmen.operators.node import NOW, make_node
from fulmen.operators.scalar import ATAN2, FILL_NULL, GREATEST, HAVERSINE, LEAST, SUBTRACT, WHEN
from fulmen.operators.types import VALUE_TYPES, DType, list_of
from fulmen.platform.authoring.constants import read_constant, sequence_literal
from fulmen.platform.authoring.diagnostics import NotAValue
from fulmen.platform.authoring.expression import Expression, apply, as_expression, as_operand

Branches = tuple[tuple[object, object], ...]


def lit(value: object) -> Expression:
    """A constant as an expression: a number, text, a bool, a datetime, or a list of one of those."""
    if not isinstance(value, list | tuple | np.ndarray):
        return as_expression(value)
    given = {read_constant(item)[1] for item in value}
    element = next((dtype for dtype in reversed(VALUE_TYPES) if dtype in given), DType.FLOAT)
    return Expression(sequence_literal(value, list_of(element)))


def _fold(op: Elementwise, name: str, values: tuple[object, ...]) -> Expression:
    if not values:
        raise DefinitionError(f"fm.{name}() takes one or more values")
    if len(values) == 1 and isinstance(values[0], list | tuple):
        values = tuple(values[0]) or (None,)
    # All three skip nulls, and a None that is left out cannot lend the result a type.
    first, *others = [value for value in values if value is not None] or [None]
    return as_expression(reduce(partial(apply, op), others, first))


def coalesce(*values: object) -> Expression:
    """The first value that is not null."""
    return _fold(FILL_NULL, "coalesce", values)


def least(*values: object) -> Expression:
    """The least of the values that are not null. Null if all are."""
    return _fold(LEAST, "least", values)


def greatest(*values: object) -> Expression:
    """The greatest of the values that are not null. Null if all are."""
    return _fold(GREATEST, "greatest", values)


def haversine(lat1: object, lon1: object, lat2: object, lon2: object) -> Expression:
    """The kilometres between two places, given in degrees, on a sphere with a radius of 6371.0088 km."""
    starts_at_zero = isinstance(lon1, int | float) and lon1 == 0
    eastward = lon2 if starts_at_zero else apply(SUBTRACT, as_operand(lon2, DType.FLOAT), lon1)
    return apply(HAVERSINE, lat1, lat2, eastward)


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
    """Starts `when(p).then(a).otherwise(b)`. A null condition counts as false. A branch not taken cannot fail."""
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
