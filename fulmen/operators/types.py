"""The types of values, and how a time is held."""

from datetime import UTC, datetime, timedelta
from enum import StrEnum

INT_MIN = -(2**63)
INT_MAX = 2**63 - 1

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class DType(StrEnum):
    """What a node yields. The spellings are part of configs and IDs."""

    INT = "int"
    FLOAT = "float"
    BOOL = "bool"
    STR = "str"
    DATETIME = "datetime"
    EVENTS = "events"


#: The types of values, each before those that it widens to.
VALUE_TYPES = (DType.BOOL, DType.INT, DType.FLOAT, DType.STR, DType.DATETIME)

#: One value outside the engine. A datetime is its UTC microseconds, and None is null.
Scalar = int | float | bool | str | None


def to_micros(time: datetime) -> int:
    """UTC microseconds since 1970. A time with no zone is UTC, whatever the machine's zone."""
    if time.utcoffset() is None:
        time = time.replace(tzinfo=UTC)
    return (time - _EPOCH) // _MICROSECOND


def from_micros(micros: int) -> datetime:
    return _EPOCH + timedelta(microseconds=micros)


#: Every datetime lies in the years 1 to 9999, so that Python can hold it and sums with windows cannot overflow.
TIME_MIN = to_micros(datetime.min.replace(tzinfo=UTC))
TIME_MAX = to_micros(datetime.max.replace(tzinfo=UTC))
