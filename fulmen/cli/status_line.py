"""Shows how far a long command has come."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

_SECONDS_BETWEEN_LINES = 5


@contextmanager
def status_line(first: str) -> Iterator[Callable[[str], None]]:
    """On stderr: a line that changes on a terminal, and elsewhere a new one every few seconds."""
    console, last_said = Console(stderr=True), time.monotonic()

    def show(text: str) -> None:
        nonlocal last_said
        status.update(Text(text))
        if not console.is_terminal and time.monotonic() - last_said >= _SECONDS_BETWEEN_LINES:
            last_said = time.monotonic()
            console.out(text, highlight=False)

    with console.status(first) as status:
        yield show
