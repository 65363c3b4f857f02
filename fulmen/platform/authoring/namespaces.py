"""The methods under an expression's `.dt` and `.str`."""

from datetime import timedelta, timezone, tzinfo
from typing import NoReturn

from fulmen.errors import DefinitionError
from fulmen.operators import temporal, text_functions
from fulmen.operators.types import DType
from fulmen.platform.authoring.constants import read_constant, read_duration
from fulmen.platform.authoring.expression import Expression, apply, as_operand
from fulmen.platform.authoring.mistakes import no_such_method
from fulmen.platform.time_text import parse_offset


class TextMethods:
    """Each argument is a constant or an expression. Places and lengths count characters."""

    def __init__(self, text: Expression) -> None:
        self._text = text

    def lower(self) -> Expression:
        """By Unicode's rules, in no particular language."""
        return apply(text_functions.LOWER, self._text)

    def slice(self, offset: object, length: object = None) -> Expression:
        """`length` characters from `offset`, or else all the rest. A negative offset counts from the end."""
        if isinstance(length, int) and length < 0:
            raise DefinitionError(f".str.slice() takes an offset and a length, and a length cannot be {length}")
        return apply(text_functions.SLICE, self._text, as_operand(offset, DType.INT), as_operand(length, DType.INT))

    def split(self, by: object = " ") -> Expression:
        """A list of the pieces between separators, empty ones too. Splitting by "" gives the characters."""
        return apply(text_functions.SPLIT, self._text, as_operand(by, DType.STR))

    def contains(self, pattern: object, *, literal: bool = True) -> Expression:
        """Whether the text has this part. With `literal=False` it is a constant regular expression, in RE2's syntax."""
        if literal:
            return apply(text_functions.HAS_PART, self._text, as_operand(pattern, DType.STR))
        if not isinstance(pattern, str):
            raise DefinitionError(f"a regular expression is constant text, not {pattern!r}")
        return apply(text_functions.MATCHES, self._text, pattern=read_constant(pattern)[0])

    def __getattr__(self, name: str) -> NoReturn:
        raise no_such_method(".str", TextMethods, name)


class DatetimeMethods:
    """Each reads the clock of the zone `tz`, such as "America/New_York" or "+02:00". The default is UTC."""

    def __init__(self, time: Expression) -> None:
        self._time = time

    def hour(self, tz: str | tzinfo | None = None) -> Expression:
        """From 0 to 23."""
        return apply(temporal.HOUR_OF_DAY, self._time, tz=_zone_name(tz))

    def weekday(self, tz: str | tzinfo | None = None) -> Expression:
        """From 1 for Monday to 7 for Sunday."""
        return apply(temporal.WEEKDAY, self._time, tz=_zone_name(tz))

    def floor(self, every: str | timedelta, tz: str | tzinfo | None = None) -> Expression:
        """The start of the period. Periods count from 1970, but those written in weeks start on a Monday."""
        origin = temporal.FIRST_MONDAY if isinstance(every, str) and every.endswith("w") else 0
        length = read_duration(every, "the period")
        return apply(temporal.FLOOR, self._time, every=length, origin=origin, tz=_zone_name(tz))

    def __getattr__(self, name: str) -> NoReturn:
        raise no_such_method(".dt", DatetimeMethods, name)


def _zone_name(tz: object) -> str:
    """An offset has one spelling, so that equal ones merge."""
    if tz is None:
        return "UTC"
    fixed = parse_offset(tz) if isinstance(tz, str) else tz
    if not isinstance(fixed, timezone):
        return str(tz)
    # Not by its own name: one that is called "CET" has no summer time.
    return str(timezone(fixed.utcoffset(None))).removeprefix("UTC") or "UTC"
