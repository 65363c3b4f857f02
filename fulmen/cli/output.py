"""What commands print: reports, and the progress of long work.

Users' text is never read as markup, and no line is wrapped, so that the output can be searched.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from fulmen.errors import listed
from fulmen.operators.types import utc_text

_MAX_NAMES_SHOWN = 10

_SECONDS_BETWEEN_LINES = 5


def _may_be_terminal(stream: TextIO) -> bool:
    """Rich is slow to import, and elsewhere it would print plain text. These variables make it take a file for one."""
    return stream.isatty() or "FORCE_COLOR" in os.environ or "TTY_COMPATIBLE" in os.environ


def say(text: str = "", style: str | None = None) -> None:
    # Rich takes a millisecond a line, which a report of 20,000 lines cannot afford.
    if style is None or not _may_be_terminal(sys.stdout):
        print(text)
    else:
        from rich.console import Console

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
    if not _may_be_terminal(sys.stderr):
        yield
        return
    from rich.console import Console

    with Console(stderr=True).status(activity):
        yield


def commit_of(entry: Mapping[str, Any]) -> str:
    """The short form of a version's or a change's commit, as `git describe --dirty` marks it."""
    return f"{(entry['commit'] or '')[:10]}{'-dirty' if entry['dirty'] else ''}"


def some(names: Sequence[str]) -> str:
    return listed(names, _MAX_NAMES_SHOWN)


@contextmanager
def status_line(first: str) -> Iterator[Callable[[str], None]]:
    """On stderr: a line that changes on a terminal, and elsewhere a new one every few seconds."""
    from rich.console import Console
    from rich.text import Text

    console, last_said = Console(stderr=True), time.monotonic()

    def show(text: str) -> None:
        nonlocal last_said
        status.update(Text(text))
        if not console.is_terminal and time.monotonic() - last_said >= _SECONDS_BETWEEN_LINES:
            last_said = time.monotonic()
            console.out(text, highlight=False)

    with console.status(first) as status:
        yield show
