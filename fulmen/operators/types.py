"""The types of values, how a time is held and spelled, and the status byte beside each value."""

import re
from datetime import UTC, datetime, timedelta
from enum import Enum, StrEnum
from typing import Any

INT_MIN = -(2**63)
INT_MAX = 2**63 - 1

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


MAX_VECTOR_WIDTH = 32_768
MAX_PADDED_LENGTH = 32_768
#: Of a list in a column or a field.
MAX_LIST_LENGTH = 65_536
_COMPOSITE = re.compile(r"(list|map|vector)\[(.+?)(?:,([1-9][0-9]{0,5}|float))?\]")


class Kind(Enum):
    PLAIN = "plain"
    LIST = "list"
    MAP = "map"
    VECTOR = "vector"


class DType(StrEnum):
    """What a node yields. The spellings are part of configs and IDs.

    These are members too, each made when it is first spelled: `list[T]`, `list[T,n]` (padded to exactly n items),
    `map[T]` (from T to an int), `map[T,float]` and `vector[n]`.
    """

    kind: Kind
    #: Its cell is the code of a byte string in the pool.
    is_pooled: bool
    #: Only of a list, a map or a vector: the type of its items, keys or numbers.
    element: "DType"
    #: Only of a vector.
    width: int
    #: Of a padded list. None for any other type.
    length: int | None
    #: Only of a map: the type of its values.
    mapped: "DType"

    INT = "int"
    FLOAT = "float"
    BOOL = "bool"
    STR = "str"
    DATETIME = "datetime"
    EVENTS = "events"

    def __init__(self, spelling: str) -> None:
        self.kind, self.is_pooled, self.length = Kind.PLAIN, spelling == "str", None

    @classmethod
    def _missing_(cls, value: object) -> Any:
        parts = _COMPOSITE.fullmatch(value) if isinstance(value, str) else None
        if parts is None:
            return None
        member = str.__new__(cls, parts[0])
        member._name_ = member._value_ = parts[0]
        member.kind, member.is_pooled, member.length = Kind(parts[1]), True, None
        if member.kind is Kind.VECTOR:
            member.element, member.width = cls.FLOAT, int(parts[2])
            is_sound = str(member.width) == parts[2] and 1 <= member.width <= MAX_VECTOR_WIDTH and not parts[3]
        elif member.kind is Kind.MAP:
            member.element, member.mapped = cls(parts[2]), cls(parts[3] or "int")
            is_sound = member.element in VALUE_TYPES
        else:
            member.element, member.length = cls(parts[2]), int(parts[3]) if parts[3] else None
            is_sound = member.element is not cls.EVENTS and (member.length or 0) <= MAX_PADDED_LENGTH
        return cls._value2member_map_.setdefault(parts[0], member) if is_sound else None

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return DType, (self.value,)


def list_of(element: DType, length: int | None = None) -> DType:
    return DType(f"list[{element}]" if length is None else f"list[{element},{length}]")


def map_of(key: DType, value: DType = DType.INT) -> DType:
    return DType(f"map[{key}]" if value is DType.INT else f"map[{key},{value}]")


def vector_of(width: int) -> DType:
    return DType(f"vector[{width}]")


#: The plain types of values, each before those that it widens to.
VALUE_TYPES = (DType.BOOL, DType.INT, DType.FLOAT, DType.STR, DType.DATETIME)

#: One value outside the engine. A datetime is its UTC microseconds, a vector or a list is its bytes, and None is null.
Scalar = int | float | bool | str | bytes | None


def to_micros(time: datetime) -> int:
    """UTC microseconds since 1970. A time with no zone is UTC, whatever the machine's zone."""
    if time.tzinfo is not UTC and time.utcoffset() is None:
        time = time.replace(tzinfo=UTC)
    # Dividing by a microsecond takes twice as long.
    elapsed = time - _EPOCH
    return elapsed.days * DAY + elapsed.seconds * SECOND + elapsed.microseconds


def from_micros(micros: int) -> datetime:
    return _EPOCH + timedelta(microseconds=micros)


#: Every datetime lies in the years 1 to 9999, so that Python can hold it and sums with windows cannot overflow.
TIME_MIN = to_micros(datetime.min.replace(tzinfo=UTC))
TIME_MAX = to_micros(datetime.max.replace(tzinfo=UTC))


def spell_duration(micros: int) -> str:
    """As an author would write it: "7d"."""
    for unit, length in (("d", DAY), ("h", HOUR), ("m", 60 * SECOND)):
        if micros % length == 0:
            return f"{micros // length}{unit}"
    return f"{micros / SECOND:.15g}s"


# The byte beside each value: Arrow's validity and the ready vector in one.
#
# The order matters. A value is as bad as its worst input, so null and failure both spread with one `max`.

VALID = 0
NULL = 1
OVERFLOW = 2
BAD_CAST = 3
NEGATIVE_POWER = 4

#: The cause of each status that kernels set. A run numbers its other causes, such as a missing field, after these.
CAUSES: tuple[str, ...] = (
    "",
    "",
    "overflow: the result does not fit its type",
    "a value cannot be cast to the type asked for",
    "an integer was raised to a negative power; cast it to float first",
)

LAST_STATUS = 255


# How reports, answers and logs spell a time: in ISO form, ending in "Z".


def utc_text(moment: datetime, timespec: str = "auto") -> str:
    """Spells a time that is in UTC."""
    return moment.isoformat(timespec=timespec).replace("+00:00", "Z")


def epoch_text(seconds: float | None, timespec: str = "microseconds") -> str | None:
    """Spells seconds since 1970. All texts of one `timespec` are equally long, so they sort as their times do."""
    return None if seconds is None else utc_text(datetime.fromtimestamp(seconds, UTC), timespec)
