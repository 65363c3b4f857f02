"""What a user says about input that does not explain itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from functools import cached_property
from typing import TypedDict
from zoneinfo import ZoneInfoNotFoundError

from fulmen.errors import InputError, suggestion
from fulmen.operators.types import DType
from fulmen.operators.zones import load_zone, zone_names
from fulmen.platform.input_spelling import OTHER_MARK, Spelling
from fulmen.platform.time_text import DAY_FIRST, MONTH_FIRST, parse_offset
from fulmen.platform.time_values import EXCEL, NANOSECONDS
from fulmen.platform.values import read_value, show

STANDARD_QUOTES, BACKSLASH_QUOTES, NO_QUOTES = "standard", "backslash", "none"

#: Directives that `date` and C know, and Python's strptime does not.
_SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%e": "%d"}
_DIRECTIVE = re.compile(r"%-?(.)")
_EPOCH_SECONDS = "%s"
_SAMPLE = datetime(2024, 5, 17, 9, 30, tzinfo=UTC)


class ReadArguments(TypedDict, total=False):
    """`ReadOptions` as keyword arguments."""

    time_format: str | None
    timezone: str | None
    epoch_unit: str | None
    decimal_mark: str | None
    encoding: str | None
    null_values: Sequence[str] | None
    quoting: str | None


@dataclass(frozen=True)
class ReadOptions:
    #: "day-first", "month-first" or a strptime pattern.
    time_format: str | None = None
    #: Of the times that name none: "Europe/Paris" or "+02:00". UTC by default.
    timezone: str | None = None
    #: Of times that are numbers: "s", "ms", "us", "ns" or "excel".
    epoch_unit: str | None = None
    #: "." or ",".
    decimal_mark: str | None = None
    encoding: str | None = None
    #: The words that are null in text columns, in place of the usual ones of CSV.
    null_values: Sequence[str] | None = None
    #: How CSV writes a quote inside a cell: "standard" (doubled), "backslash", or "none" if no cell is quoted.
    quoting: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "null_values" and not isinstance(value, str | None):
                raise InputError(f"{name} is text, not {type(value).__name__}.")
        if (words := self.null_values) is not None:
            if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
                raise InputError(f'null_values is a list of words, as in ["NA"] or [], not {show(words)}.')
            object.__setattr__(
                self, "null_values", tuple(read_value(word, DType.STR, "--null-values") for word in words)
            )
        if self.quoting not in (None, STANDARD_QUOTES, BACKSLASH_QUOTES, NO_QUOTES):
            raise InputError(f"--quoting is standard, backslash or none, not {self.quoting!r}.")
        if self.epoch_unit not in (None, *NANOSECONDS, EXCEL):
            raise InputError(f"--epoch-unit is s, ms, us, ns or excel, not {self.epoch_unit!r}.")
        if self.decimal_mark not in (None, *OTHER_MARK):
            raise InputError(f"--decimal-mark is '.' or ',', not {self.decimal_mark!r}.")
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise InputError(f"--encoding: there is no text encoding {self.encoding!r}. Try utf-8 or cp1252.") from None
        # Refuses a bad format or zone before any file is read.
        _ = self.spelling

    @cached_property
    def spelling(self) -> Spelling:
        given = self.time_format
        order = given if given in (DAY_FIRST, MONTH_FIRST) else None
        return Spelling(
            in_rows=True,
            decimal_mark=self.decimal_mark or ".",
            date_order=order,
            time_pattern=None if given is None or given in (order, _EPOCH_SECONDS) else _pattern(given),
            time_numbers=self.epoch_unit or ("s" if given == _EPOCH_SECONDS else None),
            zone=UTC if self.timezone is None else _zone(self.timezone),
            null_values=tuple(self.null_values or ()),
        )


def _pattern(given: str) -> str:
    pattern = _DIRECTIVE.sub(lambda found: _SHORTHANDS.get(f"%{found[1]}", f"%{found[1]}"), given)
    directives = set(_DIRECTIVE.findall(pattern))
    try:
        if "Z" in directives:
            raise ValueError("%Z would drop the zone, so use %z, or its letters and --timezone")
        if "I" in directives and "p" not in directives:
            raise ValueError("%I needs %p")
        if not directives & set("YyG"):
            raise ValueError("it has no year")
        if directives & set("d") and not directives & set("mbB"):
            raise ValueError("it has no month, which is %m")
        datetime.strptime(_SAMPLE.strftime(pattern), pattern)  # noqa: DTZ007
    except (ValueError, re.error) as error:
        raise InputError(
            f"--time-format {given!r} cannot be used: {error}. "
            "Give day-first, month-first or a pattern such as '%d/%m/%Y %H:%M'. For numbers, use --epoch-unit."
        ) from None
    return pattern


def _zone(name: str) -> tzinfo:
    try:
        return parse_offset(name) or load_zone(name)
    except ZoneInfoNotFoundError:
        nearest = suggestion(name, zone_names())
        raise InputError(f"--timezone {name!r} is neither a zone, like Europe/Paris, nor an offset.{nearest}") from None
