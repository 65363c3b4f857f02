"""Calls a function on a batch and, if it raises, finds the rows that are to blame."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.platform.udf.results import WrongLengthError, WrongResultError, conform

# A run has few statuses to give out, and a message may quote each row's own value.
_MOST_MESSAGES = 16
_MOST_CAUSES = 32
_LONGEST_MESSAGE = 300


def _describe(error: BaseException) -> str:
    """What follows the UDF's name in a cause."""
    if isinstance(error, WrongResultError):
        return str(error)
    message = str(error)[:_LONGEST_MESSAGE].encode(errors="replace").decode()
    return f"raised {type(error).__name__}: {message}".removesuffix(": ")


class Evaluation:
    """One call. `run` gives each row's value and the number of its cause, counted from 1 in `causes`, or else 0."""

    def __init__(self, function: Callable[..., Any], returns: pa.DataType, seconds: float) -> None:
        self._function, self._returns = function, returns
        self._seconds = seconds
        self.causes: list[str] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self._give_up_at = time.monotonic() + self._seconds

    def run(self, columns: Sequence[pa.Array]) -> tuple[pa.Array, NDArray[np.uint8]]:
        rows = len(columns[0])
        outcome = self._attempt(columns)
        if not isinstance(outcome, BaseException):
            return outcome, np.zeros(rows, np.uint8)
        if rows == 1 or self._fails_for_any_row(outcome, columns):
            return pa.nulls(rows, self._returns), np.full(rows, self._number(outcome), np.uint8)
        distinct, places = _distinct_rows(columns)
        values, failures = self._halve([column.take(distinct) for column in columns], outcome)
        return values.take(places), failures[places]

    def _attempt(self, columns: Sequence[pa.Array]) -> pa.Array | BaseException:
        try:
            return conform(self._function(*columns), self._returns, len(columns[0]))
        except BaseException as error:  # sys.exit() too
            return error.with_traceback(None)

    def _fails_for_any_row(self, error: BaseException, columns: Sequence[pa.Array]) -> bool:
        if isinstance(error, WrongLengthError):
            return True
        # Only for these: a function that checks its values may well refuse an empty batch in the same words.
        suspect = isinstance(error, ImportError | NameError | WrongResultError)
        return suspect and repr(self._attempt([column[:0] for column in columns])) == repr(error)

    def _halve(self, columns: Sequence[pa.Array], first_error: BaseException) -> tuple[pa.Array, NDArray[np.uint8]]:
        """Last rows first: of events those are the newest, which most windows hold."""
        failures = np.zeros(len(columns[0]), np.uint8)
        parts, pending = [], [(0, len(failures), first_error)]
        while pending:
            start, stop, error = pending.pop()
            in_time = time.monotonic() < self._give_up_at
            outcome = self._attempt([column[start:stop] for column in columns]) if in_time else error
            if not isinstance(outcome, BaseException):
                parts.append(outcome)
            elif in_time and stop - start > 1 and not isinstance(outcome, WrongLengthError):
                middle = (start + stop) // 2
                pending += [(start, middle, outcome), (middle, stop, outcome)]
            else:
                parts.append(pa.nulls(stop - start, self._returns))
                note = "" if in_time else " (for some row of a batch that there was no time to search)"
                failures[start:stop] = self._number(outcome, note)
        return pa.concat_arrays(parts[::-1]), failures

    def _number(self, error: BaseException, note: str = "") -> int:
        cause = _describe(error) + note
        if cause not in self.causes and len(self.causes) >= _MOST_MESSAGES:
            kind = type(error).__name__ if len(self.causes) < _MOST_CAUSES else "an exception"
            cause = f"raised {kind}{note}"
        if cause not in self.causes:
            self.causes.append(cause)
        return self.causes.index(cause) + 1


def _distinct_rows(columns: Sequence[pa.Array]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The first of each distinct row, in order, and where every row stands among those."""
    rows = len(columns[0])
    if any(pa.types.is_nested(column.type) for column in columns):
        return np.arange(rows), np.arange(rows)
    combined = np.zeros(rows, np.int64)
    for column in columns:
        # Floats by their bits, since a function can tell 0.0 from -0.0.
        exact = column.view(pa.int64()) if column.type == pa.float64() else column
        codes = exact.dictionary_encode(null_encoding="encode").indices.to_numpy()
        combined = pa.array(combined * rows + codes).dictionary_encode().indices.to_numpy().astype(np.int64)
    return np.unique(combined, return_index=True)[1], combined
