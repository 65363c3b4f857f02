"""Printing reports. Users' text is never read as markup, and no line is wrapped, so that it can be searched."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console

from fulmen.errors import listed
from fulmen.platform.utc_text import utc_text

_MOST_NAMES_SHOWN = 10


def say(text: str = "", style: str | None = None) -> None:
    # Rich takes a millisecond a line, which a report of 20,000 lines cannot afford.
    if style is None:
        print(text)
    else:
        Console().out(text, style=style, highlight=False)


def say_json(report: object) -> None:
    print(json.dumps(report, allow_nan=False, default=utc_text))


def say_table(rows: Iterable[Sequence[str]]) -> None:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


@contextmanager
def working(activity: str) -> Iterator[None]:
    """A spinner on stderr, if that is a terminal."""
    with Console(stderr=True).status(activity):
        yield


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str]) -> str:
    return listed(names, _MOST_NAMES_SHOWN)
