"""Bounds the work and the answer of one request. Each is counted before it is computed or allocated.

A unit of work is one value of one event that is read, computed or aggregated, which takes a few nanoseconds. Other
costs are converted to that unit. Nothing is counted unless the caller has set a budget, as a server does.
"""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from fulmen.errors import InputError, UnavailableError
from fulmen.operators.node import Node
from fulmen.operators.types import DType, Kind

#: Memory that is filled on the way counts as work too, so that a bound on the work also bounds the memory.
BYTES_PER_UNIT = 4
_FLOATS_PER_UNIT = 2


class Budget(NamedTuple):
    """What each run of a program may take."""

    work: int
    answer_bytes: int
    #: The work of summarising long histories for the cache, which later requests are spared.
    cached_work: float = math.inf
    #: On the monotonic clock.
    deadline: float = math.inf


#: The budget of the runs in this thread. It does not have to be passed through the engine.
BUDGET: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def limited_to(budget: Budget) -> Iterator[None]:
    token = BUDGET.set(budget)
    try:
        yield
    finally:
        BUDGET.reset(token)


class OverBudgetError(InputError):
    """A run was stopped. Its whole cost is at least what had been counted by then."""

    def __init__(self, work: int, answer_bytes: int) -> None:
        size = f"{answer_bytes / 2**20:,.1f} MB"
        super().__init__(f"it is over the limits on a request, with {work:,} units of work and an answer of {size}")
        self.work, self.answer_bytes = work, answer_bytes


class Meter:
    """Counts what one run takes, and stops it where that passes its budget."""

    __slots__ = ("_answer_bytes", "_budget", "_cached_work", "_is_caching", "_work")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._work = self._cached_work = self._answer_bytes = 0
        self._is_caching = False

    def add_work(self, units: int) -> None:
        budget = self._budget
        if self._is_caching:
            self._cached_work += units
        else:
            self._work += units
        if self._work > budget.work or self._cached_work > budget.cached_work:
            raise OverBudgetError(self._work, self._answer_bytes)
        if time.monotonic() > budget.deadline:
            raise UnavailableError("The request's deadline passed while it was being computed.")

    def add_to_answer(self, size: int) -> None:
        self._answer_bytes += size
        if self._answer_bytes > self._budget.answer_bytes:
            raise OverBudgetError(self._work, self._answer_bytes)

    @contextmanager
    def caching(self) -> Iterator[None]:
        """The work in this block counts as `Budget.cached_work`."""
        self._is_caching = True
        try:
            yield
        finally:
            self._is_caching = False


def work_of_value(dtype: DType) -> int:
    """The work of reading or writing one value."""
    return 1 + dtype.width // _FLOATS_PER_UNIT if dtype.kind is Kind.VECTOR else 1


def work_of_row(nodes: Iterable[Node]) -> int:
    """The work of computing these nodes for one event or one candidate."""
    return sum(work_of_value(node.inputs[0].type if node.inputs else node.type) for node in nodes)
