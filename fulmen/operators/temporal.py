"""Parts of a datetime, as a clock in some zone shows it."""

from collections.abc import Callable

from fulmen.errors import DefinitionError
from fulmen.operators.casts import checked_time
from fulmen.operators.elementwise import Elementwise, Overload, ToCell
from fulmen.operators.jit import Ints, inline
from fulmen.operators.node import Node, Params
from fulmen.operators.status import VALID
from fulmen.operators.streams import LONGEST_WINDOW
from fulmen.operators.types import DAY, HOUR, DType
from fulmen.operators.zones import find_zone, last_change, utc_offset, zone_table

#: 5 January 1970, from which weeks are counted.
FIRST_MONDAY = 4 * DAY

_NEEDS_DATETIME = "It works on a datetime, such as fm.now() or a source's time column."


def _check(params: Params, dtype: DType) -> None:
    if "tz" in params:
        find_zone(params["tz"])
    lengths = [value for value in params.values() if isinstance(value, int)]
    if params.get("every", 1) <= 0 or any(abs(length) > LONGEST_WINDOW for length in lengths):
        raise DefinitionError("a length of time is more than 0 and at most 9,999 years")


def _zone(node: Node, to_cell: ToCell) -> tuple[int, ...]:
    return zone_table(node.params["tz"])


@inline
def _hour(time: int, zone: Ints) -> tuple[int, int]:
    return (time + utc_offset(time, zone)) % DAY // HOUR, VALID


@inline
def _weekday(time: int, zone: Ints) -> tuple[int, int]:
    return (time + utc_offset(time, zone) - FIRST_MONDAY) // DAY % 7 + 1, VALID


@inline
def _floor(time: int, table: Ints) -> tuple[int, int]:
    every, origin, zone = table[0], table[1], table[2:]
    local = time + utc_offset(time, zone)
    local -= (local - origin) % every
    # The period starts when the clock shows `local`. No offset reaches a day, so these lie on both sides of that.
    before, after = utc_offset(local - DAY, zone), utc_offset(local + DAY, zone)
    if before == after:
        return checked_time(local - before)
    first, second = local - before, local - after
    shows_first, shows_second = utc_offset(first, zone) == before, utc_offset(second, zone) == after
    if shows_first and shows_second:
        # The clock was set back and showed it twice. Only a part of a day that was repeated whole starts again.
        starts_again = every < DAY and every <= before - after and second <= time
        return checked_time(second if starts_again else first)
    # If the clock skipped it, the period starts with the change.
    return checked_time(first if shows_first else second if shows_second else last_change(first, zone))


def _temporal(
    name: str,
    gives: DType,
    rule: Callable[[int, Ints], tuple[int, int]],
    table: Callable[[Node, ToCell], tuple[int, ...]],
    **params: type,
) -> Elementwise:
    return Elementwise(
        name=name,
        spelling=f"dt.{name}()",
        advice=_NEEDS_DATETIME,
        params=params,
        check_params=_check,
        table=table,
        overloads=[Overload((DType.DATETIME,), gives, rule)],
    )


HOUR_OF_DAY = _temporal("hour", DType.INT, _hour, _zone, tz=str)
WEEKDAY = _temporal("weekday", DType.INT, _weekday, _zone, tz=str)
FLOOR = _temporal(
    "floor",
    DType.DATETIME,
    _floor,
    lambda node, to_cell: (node.params["every"], node.params["origin"], *_zone(node, to_cell)),
    every=int,
    origin=int,
    tz=str,
)
SHIFT = _temporal(
    "shift",
    DType.DATETIME,
    inline(lambda time, table: checked_time(time + table[0])),
    lambda node, to_cell: (node.params["by"],),
    by=int,
)
