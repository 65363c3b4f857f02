"""The memory of one run. It is pooled, so a request allocates only its result."""

from collections.abc import Sequence
from typing import Annotated, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.jit import Cells, Ints, Statuses
from fulmen.operators.status import CAUSES, LAST_STATUS, VALID
from fulmen.operators.windows import TIME_SLOT
from fulmen.planner.budget import BYTES_PER_UNIT, Meter
from fulmen.planner.reader import History, Reader
from fulmen.planner.runner import Runner
from fulmen.planner.strings import Strings

T = TypeVar("T", bound=np.generic)

#: Requests that read the same events: those of the chunks in `chunks[start:stop]` with a time in [since, until).
#: `first_event` and `first_position` count the events and the requests of the groups before. A list of groups ends
#: with one more record, which holds only those two totals.
GROUP = np.dtype([(name, np.int64) for name in ("start", "stop", "since", "until", "first_event", "first_position")])
Groups = Annotated[NDArray[np.void], GROUP, 1, True]

_CELL, _STATUS = np.dtype(np.int64), np.dtype(np.uint8)
_NO_CELLS, _NO_STATUSES = np.empty((0, 0), _CELL), np.empty((0, 0), _STATUS)


class Space(Generic[T]):
    """An array that takes any shape and keeps its memory. Its contents are lost when the shape changes."""

    __slots__ = ("_memory", "_shape", "_view", "nbytes")

    def __init__(self, dtype: type[T] | np.dtype[T]) -> None:
        self._memory: NDArray[T] = np.empty(0, dtype)
        self._view, self.nbytes = self._memory, 0
        self._shape: tuple[int, ...] = (0,)

    def shaped(self, *shape: int) -> NDArray[T]:
        if shape != self._shape:
            size = shape[0] if len(shape) == 1 else shape[0] * shape[1]
            self._view, self._shape = self.at_least(size)[:size].reshape(shape), shape
        return self._view

    def at_least(self, size: int) -> NDArray[T]:
        if size > len(self._memory):
            self._memory = np.empty(size + size // 2, self._memory.dtype)
            self._view, self._shape, self.nbytes = self._memory, self._memory.shape, self._memory.nbytes
        return self._memory


class Frame:
    """A column for each slot: 64-bit cells as Arrow lays them out, and a status beside each."""

    __slots__ = ("_cells", "_status", "cells", "status")

    def __init__(self, slots: int = 0, rows: int = 0) -> None:
        self._cells, self._status = Space(_CELL), Space(_STATUS)
        self.resize(slots, rows)

    def resize(self, slots: int, rows: int) -> None:
        self.cells = self._cells.shaped(slots, rows)
        self.status = self._status.shaped(slots, rows)

    def prepare(self, slots: int, rows: int, times: int | Ints) -> None:
        """For a run. One row gets new memory, which `give_away` passes on: that is quicker than copying from it."""
        if rows == 1:
            self.cells, self.status = np.empty((slots, 1), _CELL), np.empty((slots, 1), _STATUS)
            self.cells[TIME_SLOT, 0] = times if isinstance(times, int) else times[0]
            self.status[TIME_SLOT, 0] = VALID
        else:
            self.resize(slots, rows)
            self.cells[TIME_SLOT], self.status[TIME_SLOT] = times, VALID

    def give_away(self) -> tuple[Cells, Statuses]:
        own = self.cells, self.status
        self.cells, self.status = _NO_CELLS, _NO_STATUSES
        return own

    @property
    def nbytes(self) -> int:
        return self._cells.nbytes + self._status.nbytes


class Buffer:
    """Everything that a program writes while it runs on one batch."""

    #: Set for the length of a run.
    reader: Reader
    runner: Runner | None
    #: The time of the one request. None for a batch.
    at: int | None

    def __init__(self) -> None:
        #: A row for each request of the batch, for each candidate, and for each event of the scan in progress.
        self.requests, self.candidates, self.events = Frame(), Frame(), Frame()
        #: The program's own texts come first, so that their codes are known when it is built.
        self.strings = Strings()
        self.constants: Sequence[bytes] = ()
        self.keys = Strings()
        self.masks, self.scratch, self.matches = Space(np.int64), Space(np.int64), Space(np.int64)
        self.selected, self.ranks = Space(np.uint32), Space(np.uint32)
        self.groups = Space(GROUP)
        #: What each lookup fetched, by its ID.
        self.histories: dict[str, History] = {}
        #: Why a value is not ready, by its status.
        self.causes = CAUSES
        #: None in a run that has no budget.
        self.meter: Meter | None = None

    def count_copy(self, frame: Frame, slots: Ints) -> None:
        """Call it before the text, lists, maps or vectors in these slots are copied out of the pool."""
        if self.meter:
            self.meter.add_work(self.strings.bytes_of(frame.cells[slots], frame.status[slots]) // BYTES_PER_UNIT)

    def status_for(self, cause: str) -> int:
        if cause not in self.causes:
            if len(self.causes) > LAST_STATUS:
                self.causes = (*self.causes[:-1], f"{self.causes[-1]}, or {cause}")
                return LAST_STATUS
            self.causes = (*self.causes, cause)
        return self.causes.index(cause)

    @property
    def nbytes(self) -> int:
        frames = self.requests.nbytes + self.candidates.nbytes + self.events.nbytes
        lists = self.masks.nbytes + self.matches.nbytes + self.selected.nbytes + self.ranks.nbytes + self.groups.nbytes
        return frames + lists + self.scratch.nbytes + self.strings.nbytes + self.keys.nbytes


# One pool for all programs: callers choose how many of those there are, but not how many runs overlap.
_idle: list[Buffer] = []
_MOST_IDLE = 4
# A buffer that a large batch or a long history has stretched past this is dropped after use.
_MOST_POOLED_BYTES = 32 << 20


def take_buffer(constants: Sequence[bytes]) -> Buffer:
    try:
        buffer = _idle.pop()
    except IndexError:
        buffer = Buffer()
    if buffer.constants is not constants:
        buffer.strings.forget_after(0)
        buffer.strings.add_list(constants)
        buffer.constants = constants
    return buffer


def give_back(buffer: Buffer) -> None:
    if len(_idle) < _MOST_IDLE and buffer.nbytes <= _MOST_POOLED_BYTES:
        buffer.strings.forget_after(len(buffer.constants))
        buffer.histories.clear()
        del buffer.reader, buffer.runner
        buffer.causes = CAUSES
        _idle.append(buffer)
