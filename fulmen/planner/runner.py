"""What a plan asks of whatever runs its UDFs."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.udf import Code
from fulmen.planner.packing import arrow_type


class Outcome(NamedTuple):
    #: Of the declared type, and null for a row that failed.
    values: pa.Array
    #: For each row, 0 or else the number of its cause, counted from 1.
    failures: NDArray[np.uint8]
    causes: Sequence[str]


def all_failed(code: Code, rows: int, cause: str) -> Outcome:
    return Outcome(pa.nulls(rows, arrow_type(code.returns)), np.ones(rows, np.uint8), [cause])


class Runner(Protocol):
    def warm(self, codes: Iterable[Code]) -> None:
        """Does ahead what the first calls would have to wait for."""

    def run(self, code: Code, columns: Sequence[pa.Array]) -> Outcome:
        """Calls the UDF on columns of one length, which is not zero. Nothing that the UDF does makes this raise."""
