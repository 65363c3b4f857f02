"""What each aggregate means. Floats are computed exactly, then rounded once."""

import math
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from tests.oracle.operators import add_up, hash_of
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
    as_type,
    list_of,
    map_of,
)

TOLERANCE = 1e-9
#: Past this, a sum of values or of their squares may overflow on the way, and is then null.
_HUGE = 1e300
#: Values that vary less than this have no shape and no correlation.
_TINY = 1e-150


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
    #: The type of a second value. The meaning then gets a pair for each event.
    also_takes: str | None = None

    @property
    def value_types(self):
        return tuple(filter(None, [self.takes, self.also_takes]))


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


def extreme_by(function):
    def meaning(pairs):
        if any(by is FAILED for _, by in pairs):
            return FAILED
        newest_first = [pair for pair in reversed(pairs) if pair[1] is not None]
        return function(newest_first, key=lambda pair: pair[1])[0] if newest_first else None

    return meaning


def central_moment(rows, *powers):
    """The mean product of the deviations in each column of the rows, each raised to its power."""
    counts = [([Fraction(float(value)) for value in row], count) for row, count in Counter(rows).items()]
    means = [sum(row[column] * count for row, count in counts) / len(rows) for column in range(len(powers))]
    terms = (
        count * math.prod((value - mean) ** power for value, mean, power in zip(row, means, powers, strict=True))
        for row, count in counts
    )
    return sum(terms) / len(rows)


def over_root(numerator, squared_denominator):
    return math.sqrt(numerator**2 / squared_denominator) * (-1 if numerator < 0 else 1)


def shape(power, less=0):
    def meaning(values):
        rows = [(value,) for value in values]
        variance = central_moment(rows, 2)
        floor = max((Fraction(sys.float_info.epsilon) * exact_sum(values) / len(values)) ** 2, Fraction(_TINY))
        if variance < floor / 2:
            return None
        value = over_root(central_moment(rows, power), variance**power)
        may_be_null = variance < 2 * floor or variance**power > Fraction(_HUGE / 1e20) ** 2
        return About(value - less, TOLERANCE * max(1, abs(value)), may_be_null)

    return skipping_nulls(meaning, fewest=2)


def corr(pairs):
    if any(FAILED in pair for pair in pairs):
        return FAILED
    rows = [pair for pair in pairs if None not in pair]
    if not rows:
        return None
    xx, yy, xy = (len(rows) * central_moment(rows, *powers) for powers in ((2, 0), (0, 2), (1, 1)))
    if min(xx, yy) < _TINY:
        return None
    return About(over_root(xy, xx * yy), TOLERANCE, may_overflow=max(xx, yy, xx * yy) > _HUGE)


def last_n(count):
    return lambda values: FAILED if FAILED in values[-count:] else values[::-1][:count]


def counts_by(values):
    # -0.0 counts as 0.0.
    return sorted(Counter(value + 0.0 if isinstance(value, float) else value for value in values).items())


def entropy(values):
    shares = [count / len(values) for count in Counter(values).values()]
    return About(-math.fsum(share * math.log(share) for share in shares), TOLERANCE)


def by_group(is_mean):
    """Floats are added newest first, and so have one result."""

    def meaning(pairs):
        if any(FAILED in pair for pair in pairs):
            return FAILED
        groups = {}
        for value, key in reversed(pairs):
            if key is not None and not (is_mean and value is None):
                groups.setdefault(key, []).append(value or 0)
        if is_mean:
            means = {key: add_up(map(float, values)) / len(values) for key, values in groups.items()}
            return sorted(means.items()) if all(map(math.isfinite, means.values())) else None
        sums = {key: as_type(sum(values), INT) for key, values in groups.items()}
        return FAILED if FAILED in sums.values() else sorted(sums.items())

    return meaning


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
    yield Aggregator("entropy", STR, FLOAT, skipping_nulls(entropy, fewest=1))
    yield Aggregator("sum_by", INT, map_of(STR), by_group(is_mean=False), also_takes=STR)
    yield Aggregator("mean_by", FLOAT, "map[int,float]", by_group(is_mean=True), also_takes=INT)
    yield Aggregator("median", FLOAT, FLOAT, quantile(0.5))
    yield Aggregator("any", BOOL, BOOL, skipping_nulls(any))
    yield Aggregator("all", BOOL, BOOL, skipping_nulls(all))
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
    for dtype in (INT, FLOAT):
        yield Aggregator("skew", dtype, FLOAT, shape(3))
    yield Aggregator("kurtosis", FLOAT, FLOAT, shape(4, less=3))
    for dtype in (INT, FLOAT):
        yield Aggregator("corr", FLOAT, FLOAT, corr, also_takes=dtype)
    for function, dtype, by in (
        (max, STR, FLOAT),
        (max, FLOAT, INT),
        (max, VECTOR, TIME),
        (min, INT, STR),
        (min, BOOL, FLOAT),
    ):
        yield Aggregator(f"{function.__name__}_by", dtype, dtype, extreme_by(function), also_takes=by)


AGGREGATORS = [*_aggregators(), *_for_ranking()]
