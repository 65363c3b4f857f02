"""What a user says about input that does not explain itself."""

from dataclasses import dataclass
from typing import TypedDict


class ReadArguments(TypedDict, total=False):
    """`ReadOptions` as keyword arguments."""

    time_format: str | None
    timezone: str | None
    epoch_unit: str | None
    decimal_mark: str | None
    encoding: str | None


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
