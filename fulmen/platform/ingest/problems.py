"""What becomes of the values in a column that are not of its type."""

from collections.abc import Callable
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

#: Collects, by row, a text that quotes the value and gives the reason. With None, the first bad value raises.
Problems: TypeAlias = dict[int, str] | None


class BadValue(Exception):
    """The first value of a column that is not of its type. The text quotes the value and gives the reason."""

    def __init__(self, row: int, text: str) -> None:
        super().__init__(text)
        self.row = row


def flag(problems: Problems, is_bad: pa.ChunkedArray, describe: Callable[[int], str]) -> None:
    """A row keeps the first problem that it was given."""
    if not pc.any(is_bad).as_py():
        return
    if problems is None:
        row = pc.index(is_bad, True).as_py()
        raise BadValue(row, describe(row))
    for row in pc.indices_nonzero(is_bad).to_pylist():
        problems.setdefault(row, describe(row))
