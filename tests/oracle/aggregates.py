"""What each aggregate means. Floats are computed exactly, then rounded once."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from tests.oracle.values import BOOL, FAILED, FLOAT, INT, SECOND, STR, TIME, TYPES

TOLERANCE = 1e-9
#: Past this, a sum of values or of their squares may overflow on the way, and is then null.
_HUGE = 1e300


@dataclass(frozen=True)
class About:
    """A float that depends on the order of rounding."""

    value: float
    slack: float
    may_overflow: bool = False

    def admits(self, found):
        if found is None:
            return self.may_overflow
        return isinstance(found, float) and abs(found - self.value) <= self.slack


@dataclass(frozen=True)
class Aggregator:
    name: str
    #: None if it takes no value. It then gets each event's age.
    takes: str | None
    gives: str
    #: Gets a value for each event in the window, oldest first.
    meaning: Callable


def skipping_nulls(function, fewest=0):
    def meaning(values):
        present = [value for value in values if value is not None]
        if FAILED in present:
            return FAILED
        return function(present) if len(present) >= fewest else None

    return meaning


def rounded(function, power=1, squares=False):
    def meaning(values):
        total = sum(abs(float(value)) for value in values)
        largest = max((abs(float(value)) for value in values), default=0.0)
        slack = TOLERANCE * largest * (largest if power == 2 else 1)
        # Squares of very small values vanish.
        slack += 1e-150 if squares else 1e-320
        try:
            value = float(function(values))
        except OverflowError:
            value = math.inf
        return About(value, slack, may_overflow=(total * total if squares else total) > _HUGE)

    return meaning


def exact_sum(values):
    return sum(map(Fraction, values))


def _aggregators():
    yield Aggregator("count", None, INT, len)
    yield Aggregator("seconds_since_last", None, FLOAT, lambda ages: float(ages[-1]) / SECOND if ages else None)
    for dtype in TYPES:
        yield Aggregator("first", dtype, dtype, lambda values: values[0] if values else None)
        yield Aggregator("last", dtype, dtype, lambda values: values[-1] if values else None)
    for dtype in (INT, FLOAT, STR):
        yield Aggregator("n_unique", dtype, INT, skipping_nulls(lambda values: len(set(values))))
    for function in (min, max):
        for dtype in (BOOL, INT, STR, TIME):
            yield Aggregator(function.__name__, dtype, dtype, skipping_nulls(function, fewest=1))
        # Either zero will do where there are both.
        either = skipping_nulls(lambda values, function=function: About(function(values), 0.0), fewest=1)
        yield Aggregator(function.__name__, FLOAT, FLOAT, either)
    for dtype in (BOOL, INT):
        yield Aggregator("sum", dtype, INT, skipping_nulls(sum))
    yield Aggregator("sum", FLOAT, FLOAT, skipping_nulls(rounded(exact_sum)))
    for dtype in (BOOL, INT, FLOAT):
        yield Aggregator("mean", dtype, FLOAT, skipping_nulls(rounded(statistics.mean), fewest=1))
    for dtype in (INT, FLOAT):
        variance = rounded(statistics.variance, power=2, squares=True)
        yield Aggregator("var", dtype, FLOAT, skipping_nulls(variance, fewest=2))
        yield Aggregator("std", dtype, FLOAT, skipping_nulls(rounded(statistics.stdev, squares=True), fewest=2))


AGGREGATORS = list(_aggregators())
