"""A span of requests' own times."""

import time
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fulmen.errors import DefinitionError, InputError
from fulmen.operators.types import INT_MAX, INT_MIN, DType
from fulmen.platform.authoring.constants import read_duration
from fulmen.platform.values import read_value


class Period(NamedTuple):
    """In microseconds, from `since` up to but excluding `until`."""

    since: int
    until: int

    @classmethod
    def read(cls, since: object, until: object) -> Self:
        """Each end is a time, a length before now, or None for no end."""
        now = time.time_ns() // 1000
        period = cls(_moment(since, now, INT_MIN), _moment(until, now, INT_MAX))
        if period.since >= period.until:
            raise InputError(f"The period from {since} until {until} is empty: it has to start before it ends.")
        return period

    def holds(self, times: NDArray[np.int64]) -> NDArray[np.bool_]:
        return (self.since <= times) & (times < self.until)


def _moment(given: object, now: int, default: int) -> int:
    with suppress(DefinitionError):
        return now - read_duration(given, "the length")
    try:
        moment = read_value(given, DType.DATETIME, "An end of the period")
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. Give a time, or a length before now such as 7d.") from None
    return moment if isinstance(moment, int) else default
