"""What each aggregate means. Floats are computed exactly, then rounded once."""

import math
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from tests.oracle.operators import hash_of
from tests.oracle.values import (
    BOOL,
    FAILED,
    FLOAT,
    INT,
    SECOND,
    STR,
    TIME,
    TYPES,
    VECTOR,
    About,
    AboutEach,
    list_of,
    map_of,
)

TOLERANCE = 1e-9
#: Past this, a sum of values or of their squares may overflow on the way, and is then null.
_HUGE = 1e300


@dataclass(frozen=True)
class Aggregator:
    name: str
    #: None if it takes no value. It then gets each event's age.
    takes: str | None
    gives: str
    #: Gets a value for each event in the window, oldest first.
    meaning: Callable
    #: Python source for the arguments after the value.
    arguments: str = ""
    #: The meaning gets each event's age too, as a second list.
    sees_ages: bool = False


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


def quantile(q, rounding=float):
    def meaning(values):
        ordered = sorted(map(rounding, values))
        below, fraction = divmod(Fraction(q * (len(ordered) - 1)), 1)
        low, high = ordered[below], ordered[below + (fraction > 0)]
        exact = Fraction(low) + (Fraction(high) - Fraction(low)) * fraction
        return About(float(exact), TOLERANCE * max(abs(low), abs(high)) + 1e-320 if fraction else 0.0)

    return skipping_nulls(meaning, fewest=1)


def to_seven_bits(value):
    """The nearest float with seven significant bits, a half going away from zero."""
    step = Fraction(2) ** (max(math.frexp(value)[1], sys.float_info.min_exp) - 7)
    return math.copysign(math.floor(abs(Fraction(float(value))) / step + Fraction(1, 2)) * step, value)


def hyperloglog(values):
    """Ertl's improved estimator ("New cardinality estimation algorithms for HyperLogLog sketches", 2017)."""
    size, registers = 4096, {}
    for word in map(hash_of, values):
        rest = word // size | 2**48
        registers[word % size] = max(registers.get(word % size, 0), (rest & -rest).bit_length())
    if not registers:
        return 0
    empty = 1 - len(registers) / size
    sigma = empty + sum(empty ** (2**k) * 2 ** (k - 1) for k in range(1, 40))
    return round(size**2 / (2 * math.log(2)) / (size * sigma + sum(2.0**-rank for rank in registers.values())))


def decayed_sum(half_life):
    def meaning(values, ages):
        if FAILED in values:
            return FAILED
        terms = [
            math.ldexp(value * 0.5 ** (age % half_life / half_life), -(age // half_life))
            for value, age in zip(values, ages, strict=True)
            if value is not None
        ]
        about = rounded(exact_sum)(terms)
        # Weighed as of a newer event than the request's time, the sum may overflow on the way.
        on_the_way = sum(abs(float(value)) for value in values if value is not None) > _HUGE
        return About(about.value, about.slack + 1e-300, on_the_way)

    return meaning


def last_n(count):
    return lambda values: FAILED if FAILED in values[-count:] else values[::-1][:count]


def counts_by(values):
    # -0.0 counts as 0.0.
    return sorted(Counter(value + 0.0 if isinstance(value, float) else value for value in values).items())


def top_k(count):
    return skipping_nulls(lambda values: [key for key, _ in sorted(counts_by(values), key=lambda e: -e[1])[:count]])


def mean_of_vectors(vectors):
    return AboutEach([rounded(statistics.mean)(numbers) for numbers in zip(*vectors, strict=True)])


def _for_ranking():
    for dtype, q in ((INT, 0.5), (FLOAT, 0.0), (FLOAT, 0.5), (FLOAT, 0.9), (FLOAT, 1.0)):
        yield Aggregator("quantile", dtype, FLOAT, quantile(q), f", {q}")
    for dtype, q in ((INT, 0.25), (FLOAT, 0.5), (FLOAT, 1.0)):
        yield Aggregator("approx_quantile", dtype, FLOAT, quantile(q, to_seven_bits), f", {q}")
    for dtype in (INT, FLOAT, STR):
        yield Aggregator("approx_n_unique", dtype, INT, skipping_nulls(hyperloglog))
    for dtype, spelled, micros in ((INT, "5s", 5 * SECOND), (FLOAT, "5s", 5 * SECOND), (FLOAT, "2ms", 2000)):
        yield Aggregator("decayed_sum", dtype, FLOAT, decayed_sum(micros), f", '{spelled}'", sees_ages=True)
    for dtype, count in ((BOOL, 2), (INT, 1), (INT, 3), (FLOAT, 3), (STR, 4), (STR, 1500), (TIME, 2), (VECTOR, 2)):
        yield Aggregator("last_n", dtype, list_of(dtype), last_n(count), f", {count}")
    for dtype, count in ((INT, 1), (INT, 3), (FLOAT, 2), (STR, 3), (TIME, 50)):
        yield Aggregator("top_k", dtype, list_of(dtype), top_k(count), f", {count}")
    for dtype in TYPES:
        yield Aggregator("counts_by", dtype, map_of(dtype), skipping_nulls(counts_by))
    yield Aggregator("mean", VECTOR, VECTOR, skipping_nulls(mean_of_vectors, fewest=1))


def _aggregators():
    yield Aggregator("count", None, INT, len)
    yield Aggregator("seconds_since_last", None, FLOAT, lambda ages: float(ages[-1]) / SECOND if ages else None)
    for dtype in (*TYPES, VECTOR, list_of(STR)):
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


AGGREGATORS = [*_aggregators(), *_for_ranking()]
