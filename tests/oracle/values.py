"""A value is a Python value, with a datetime as microseconds, None for null and FAILED for not ready."""

import math
from datetime import UTC, datetime, timedelta

BOOL, INT, FLOAT, STR, TIME = TYPES = "bool", "int", "float", "str", "datetime"

INT_MIN, INT_MAX = -(2**63), 2**63 - 1
SECOND = 10**6
DAY = 86_400 * SECOND
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
FAILED = Ellipsis


def to_micros(time):
    return (time - EPOCH) // timedelta(microseconds=1)


def to_datetime(micros):
    return EPOCH + timedelta(microseconds=micros)


TIME_MIN = to_micros(datetime.min.replace(tzinfo=UTC))
TIME_MAX = to_micros(datetime.max.replace(tzinfo=UTC))


def as_type(value, dtype):
    """Widens a value, and gives what does not fit its type the meaning that the documentation does."""
    if value is None or value is FAILED or dtype == STR:
        return value
    if dtype == FLOAT:
        return float(value) if math.isfinite(value) else None
    if dtype == BOOL:
        return bool(value)
    low, high = (INT_MIN, INT_MAX) if dtype == INT else (TIME_MIN, TIME_MAX)
    return int(value) if low <= int(value) <= high else FAILED
