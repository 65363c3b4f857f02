"""The conventions by which text spells numbers and times."""

import re
from dataclasses import dataclass
from datetime import UTC, tzinfo

#: In lower case. In rows, these are null in any column that is not text.
NULL_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n")
#: PostgreSQL and DuckDB write these for a time with no bound. In rows they are null, as an infinite number is.
INFINITE_TIMES = ("infinity", "+infinity", "-infinity")

#: What may stand between thousands whatever the decimal mark is: spaces of three widths, and two apostrophes.
GROUP_MARKS = " \u00a0\u202f\u2009'\u2019"
OTHER_MARK = {".": ",", ",": "."}
MINUS = "\u2212"

_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}{GROUP_MARKS}])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?", re.ASCII)
    for mark, other in OTHER_MARK.items()
}
# Python's own parsers take more than this, such as "1_000".
NUMBER = re.compile(r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|nan|inf|infinity)", re.ASCII | re.IGNORECASE)


class Refused(Exception):
    """A value is not of the declared type. The text continues a sentence that starts with the value."""


@dataclass(frozen=True)
class Spelling:
    """What an option or the rest of a column has settled. Without it, a value has to speak for itself."""

    #: Rows may hold what spreadsheets and databases write, such as `N/A`, `yes` and `1,234.5`. A request may not.
    in_rows: bool = False
    decimal_mark: str = "."
    #: "day-first" or "month-first".
    date_order: str | None = None
    #: For strptime.
    time_pattern: str | None = None
    #: An epoch unit, "excel", or "digits" for the likes of 20240517.
    time_numbers: str | None = None
    zone: tzinfo = UTC
    #: The user's words for null. They are null in text, and in other columns unless they spell a value there.
    null_values: tuple[str, ...] = ()
    #: Each value shows its own decimal mark and epoch unit, so that no row depends on its neighbours.
    per_value: bool = False


IN_REQUEST = Spelling()


def plain_number(text: str, spelling: Spelling) -> str | None:
    """The number as Python spells it, or None if the text is not one. Raises Refused if it may be two."""
    text = text.strip()
    if not spelling.in_rows:
        return text if NUMBER.fullmatch(text) else None
    number = _with_mark(text, spelling.decimal_mark)
    if not spelling.per_value or (with_comma := _with_mark(text, ",")) is None:
        return number
    if number is not None and "," in text:
        raise Refused("has a comma that may stand for thousands or decimals. Write it as in 1234 or 1.234")
    return number or with_comma


def _with_mark(text: str, mark: str) -> str | None:
    text = text.replace(MINUS, "-")
    if grouped := _GROUPED[mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    if OTHER_MARK[mark] in text:
        return None
    text = text.replace(mark, ".")
    return text if NUMBER.fullmatch(text) else None
