"""A value is a Python value, with a datetime as microseconds, None for null and FAILED for not ready.

A vector is a list, and a map is a sorted list of pairs.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

BOOL, INT, FLOAT, STR, TIME = TYPES = "bool", "int", "float", "str", "datetime"
WIDTH = 3
VECTOR = f"vector[{WIDTH}]"

INT_MIN, INT_MAX = -(2**63), 2**63 - 1
SECOND = 10**6
DAY = 86_400 * SECOND
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
FAILED = Ellipsis


def list_of(dtype):
    return f"list[{dtype}]"


def map_of(dtype):
    return f"map[{dtype}]"


def to_micros(time):
    return (time - EPOCH) // timedelta(microseconds=1)


def to_datetime(micros):
    return EPOCH + timedelta(microseconds=micros)


TIME_MIN = to_micros(datetime.min.replace(tzinfo=UTC))
TIME_MAX = to_micros(datetime.max.replace(tzinfo=UTC))


def as_type(value, dtype):
    """Widens a value, and gives what does not fit its type the meaning that the documentation does."""
    if isinstance(value, About | AboutEach):
        return value
    if value is None or value is FAILED or dtype == STR or dtype.startswith(("list", "map")):
        return value
    if dtype == VECTOR:
        return value if all(number is not None and math.isfinite(number) for number in value) else None
    if dtype == FLOAT:
        return float(value) if math.isfinite(value) else None
    if dtype == BOOL:
        return bool(value)
    low, high = (INT_MIN, INT_MAX) if dtype == INT else (TIME_MIN, TIME_MAX)
    return int(value) if low <= int(value) <= high else FAILED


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
class AboutEach:
    """A vector of such floats."""

    numbers: list[About]

    def admits(self, found):
        if found is None:
            return any(number.may_overflow for number in self.numbers)
        return all(number.admits(each) for number, each in zip(self.numbers, found, strict=True))
