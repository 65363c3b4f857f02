"""Expressions that do not start from another: `fm.now`, `fm.when`, `fm.hash` and `fm.atan2`."""

from fulmen.errors import DefinitionError
from fulmen.operators import arithmetic, hashes, logic
from fulmen.operators.leaves import NOW
from fulmen.operators.node import make_node
from fulmen.platform.authoring.expression import Expression, apply, as_expression
from fulmen.platform.authoring.mistakes import NotAValue

Branches = tuple[tuple[object, object], ...]


def now() -> Expression:
    """The request's time: `at` when serving, the row's time in a backfill."""
    return Expression(make_node(NOW))


def atan2(y: object, x: object) -> Expression:
    return apply(arithmetic.ATAN2, y, x)


def hash(*values: object) -> Expression:
    """A 64-bit int for a cross of values, the same on every machine. Their order counts. Null if any is null."""
    if not values:
        raise DefinitionError("fm.hash() takes one or more values")
    state = apply(hashes.HASH, as_expression(values[0]))
    for value in values[1:]:
        state = apply(hashes.HASH_NEXT, state, as_expression(value))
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
        chosen = apply(logic.WHEN, condition, last, value, conditions=1)
        for condition, earlier in reversed(branches):
            chosen = apply(logic.WHEN, condition, earlier, chosen, conditions=1)
        return chosen
