"""What one run holds: its frames of cells, its pool of text, its budget, and whatever runs its UDFs.

Buffers are pooled, so a request allocates only its result.

A budget bounds the work and the answer of one request. Each is counted before it is computed or allocated. A unit of
work is one value of one event that is read, computed or aggregated, which takes a few nanoseconds. Other costs are
converted to that unit. Nothing is counted unless the caller has set a budget, as a server does.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, Generic, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import InputError, UnavailableError
from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.elementwise import UdfCode
from fulmen.operators.jit import Blob, Cells, FrozenInts, Ints, Kernel, Slots, Statuses
from fulmen.operators.machine import load_word
from fulmen.operators.node import Node
from fulmen.operators.types import CAUSES, LAST_STATUS, VALID, DType, Kind
from fulmen.operators.values import FULL, NO_CODE, SIZE, WORD_BYTES, Pool, find_bucket, intern, mix, text_of
from fulmen.planner.layout import SCHEMAS_ADDRESS
from fulmen.planner.reader import History, Reader, RequestHistories

#: Memory that is filled on the way counts as work too, so that a bound on the work also bounds the memory.
BYTES_PER_UNIT = 4
_FLOATS_PER_UNIT = 2

_Returned = TypeVar("_Returned")

_FIRST_CAPACITY = 64
_FIRST_HEAP_BYTES = 1024
_GROWTH = 4
_RECENT_TEXTS = 1024

T = TypeVar("T", bound=np.generic)

#: Requests that read the same events: those of the chunks in `chunks[start:stop]` with a time in [since, until).
#: `first_event` and `first_position` count the events and the requests of the groups before. A list of groups ends
#: with one more record, which holds only those two totals.
GROUP = np.dtype([(name, np.int64) for name in ("start", "stop", "since", "until", "first_event", "first_position")])
Groups = Annotated[NDArray[np.void], GROUP, 1, True]

_CELL, _STATUS = np.dtype(np.int64), np.dtype(np.uint8)
_NO_CELLS, _NO_STATUSES = np.empty((0, 0), _CELL), np.empty((0, 0), _STATUS)
NO_SLOTS = np.empty(0, np.uint32)

#: The numbers of a run's frames.
REQUESTS, CANDIDATES, FIRST_JOIN = range(3)

_MAX_IDLE = 4
# A buffer that a large batch or a long history has stretched past this is dropped after use.
_MAX_POOLED_BYTES = 32 << 20


class Budget(NamedTuple):
    """What each run of a program may take."""

    work: int
    answer_bytes: int
    #: The work of making tiles for the cache, which later requests are spared.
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

    @property
    def work_left(self) -> int:
        return self._budget.work - self._work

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


class UdfResult(NamedTuple):
    #: Of the declared type, and null for a row that failed.
    values: pa.Array
    #: For each row, 0 or else the number of its cause, counted from 1.
    failures: NDArray[np.uint8]
    causes: Sequence[str]


class UdfExecutor(Protocol):
    """What a program asks of whatever runs its UDFs."""

    def warm(self, codes: Iterable[UdfCode]) -> None:
        """Does ahead what the first calls would have to wait for."""

    def run(self, code: UdfCode, columns: Sequence[pa.Array]) -> UdfResult:
        """Calls the UDF on columns of one length, which is not zero. Nothing that the UDF does makes this raise."""


@Kernel
def _intern_many(pool: Pool, offsets: FrozenInts, data: Blob, recent: Cells, codes: Ints) -> None:
    """A text of under eight bytes fits in a word with its length, and `recent` caches the codes of such words."""
    for place in range(len(codes)):
        start, size = offsets[place], offsets[place + 1] - offsets[place]
        is_short = size < WORD_BYTES and start + WORD_BYTES <= len(data)
        word = (load_word(data, start) & (1 << 8 * size) - 1) | (size + 1) << 56 if is_short else 0
        entry = recent[np.uint64(mix(word) & len(recent) - 1)]
        if not is_short or entry[0] != word:
            code = intern(pool, data[start : start + size])
            if pool.counters[FULL]:
                return
            entry[0], entry[1] = word, code
        codes[place] = entry[1]


@Kernel
def forget_after(pool: Pool, keep: int) -> None:
    # Newest first, which leaves the buckets just as they were before each was added.
    for code in range(pool.counters[SIZE] - 1, keep - 1, -1):
        pool.buckets[find_bucket(pool, text_of(pool, code))] = NO_CODE
    pool.counters[SIZE] = keep


@Kernel
def _fill_buckets(pool: Pool) -> None:
    for code in range(pool.counters[SIZE]):
        pool.buckets[find_bucket(pool, text_of(pool, code))] = code


@Kernel
def _start_row(cells: Cells, status: Statuses, at: int, zeroed: Slots) -> None:
    cells[TIME_SLOT, 0], status[TIME_SLOT, 0] = at, VALID
    for slot in zeroed:
        cells[slot, 0], status[slot, 0] = 0, VALID


BUFFER_KERNELS: tuple[Kernel[Any], ...] = (_intern_many, forget_after, _fill_buckets, _start_row)


def _empty_pool(capacity: int, heap_bytes: int) -> Pool:
    offsets = np.zeros(capacity + 1, np.int64)
    counters = np.array([0, 0, SCHEMAS_ADDRESS], np.int64)
    return Pool(offsets, np.empty(heap_bytes, np.uint8), np.full(2 * capacity, NO_CODE), counters)


class MemoryUse:
    """The bytes that some pools and arenas hold together. They add to it as they grow."""

    nbytes = 0


class Strings:
    """Distinct byte strings, numbered from zero in the order they were added.

    Kernels fill the pool but cannot allocate, so this class owns its memory and grows it.
    """

    def __init__(self, use: MemoryUse | None = None) -> None:
        self._memory_use, self.nbytes = use or MemoryUse(), 0
        #: Counts the pool's growth, for the length of a run that has a budget.
        self.meter: Meter | None = None
        self._use(_empty_pool(_FIRST_CAPACITY, _FIRST_HEAP_BYTES))

    def _use(self, pool: Pool) -> None:
        nbytes = pool.offsets.nbytes + pool.heap.nbytes + pool.buckets.nbytes
        self._memory_use.nbytes += nbytes - self.nbytes
        self.pool, self.nbytes = pool, nbytes
        # Python reads single values from these several times as fast as from the arrays.
        self._offsets, self._heap, self._counters = pool.offsets.data, pool.heap.data, pool.counters.data

    def __len__(self) -> int:
        return self._counters[SIZE]

    def fill(self, kernel: Callable[..., _Returned], *arguments: object) -> _Returned:
        """Runs `kernel(pool, *arguments)`, and again with more room for as long as it finds the pool full."""
        while True:
            result = kernel(self.pool, *arguments)
            if not self._counters[FULL]:
                return result
            self._grow()

    def grow_if_full(self) -> bool:
        """Whether a kernel found the pool full, and so has to run again with the new one."""
        if not self._counters[FULL]:
            return False
        self._grow()
        return True

    def add_all(self, offsets: FrozenInts, data: Blob, codes: Ints) -> None:
        """Writes to `codes` the code of each string of an Arrow large-binary array."""
        recent = np.zeros((min(_RECENT_TEXTS, 1 << len(codes).bit_length()), 2), np.int64)
        self.fill(_intern_many.run, offsets, data, recent, codes)

    def add_list(self, texts: Sequence[bytes]) -> Ints:
        codes = np.empty(len(texts), np.int64)
        self.add_all(np.cumsum([0, *map(len, texts)]), np.frombuffer(b"".join(texts), np.uint8), codes)
        return codes

    def forget_after(self, keep: int) -> None:
        if self._counters[SIZE] != keep:
            forget_after.run(self.pool, keep)

    def text_of(self, code: int) -> str:
        """A copy for an answer, which counts towards its size."""
        start, stop = self._offsets[code], self._offsets[code + 1]
        if self.meter:
            self.meter.add_to_answer(stop - start)
        return str(self._heap[start:stop], "utf-8")

    def to_list(self) -> list[bytes]:
        size = self._counters[SIZE]
        heap = self._heap[: self._offsets[size]].tobytes()
        if size == 1:
            return [heap]
        offsets = self._offsets[: size + 1].tolist()
        return list(map(heap.__getitem__, map(slice, offsets, offsets[1:])))

    def take(self, codes: list[int]) -> list[bytes]:
        offsets = self._offsets
        heap = self._heap[: offsets[self._counters[SIZE]]].tobytes()
        return [heap[offsets[code] : offsets[code + 1]] for code in codes]

    def bytes_of(self, cells: Cells, status: Statuses) -> int:
        """The size of a copy of the valid values among these. The pool holds each only once."""
        codes, offsets = cells[status == VALID], self.pool.offsets
        return int((offsets[codes + 1] - offsets[codes]).sum())

    def _grow(self) -> None:
        old, size = self.pool, len(self)
        capacity = len(old.offsets) - 1
        if size == capacity:
            new = _empty_pool(capacity * _GROWTH, len(old.heap))
        else:
            if self.meter:
                self.meter.add_work(len(old.heap) // BYTES_PER_UNIT)
            new = _empty_pool(capacity, len(old.heap) * _GROWTH)
        used = old.offsets[size]
        new.offsets[: size + 1], new.heap[:used], new.counters[SIZE] = old.offsets[: size + 1], old.heap[:used], size
        _fill_buckets.run(new)
        self._use(new)


class Arena(Generic[T]):
    """An array that takes any shape and keeps its memory. Its contents are lost when the shape changes."""

    __slots__ = ("_memory_use", "_shape", "_view", "memory")

    def __init__(self, dtype: type[T] | np.dtype[T], use: MemoryUse) -> None:
        self.memory: NDArray[T] = np.empty(0, dtype)
        self._view, self._memory_use = self.memory, use
        self._shape: tuple[int, ...] = (0,)

    def shaped(self, *shape: int) -> NDArray[T]:
        if shape != self._shape:
            size = shape[0] if len(shape) == 1 else shape[0] * shape[1]
            self._view, self._shape = self.at_least(size)[:size].reshape(shape), shape
        return self._view

    def at_least(self, size: int) -> NDArray[T]:
        if size > len(self.memory):
            memory = np.empty(size + size // 2, self.memory.dtype)
            self._memory_use.nbytes += memory.nbytes - self.memory.nbytes
            self.memory, self._view, self._shape = memory, memory, memory.shape
        return self.memory


class Frame:
    """A column for each slot: 64-bit cells as Arrow lays them out, and a status beside each."""

    __slots__ = ("cell_arena", "cells", "status", "status_arena")

    def __init__(self, slots: int = 0, rows: int = 0, use: MemoryUse | None = None) -> None:
        use = use or MemoryUse()
        self.cell_arena, self.status_arena = Arena(_CELL, use), Arena(_STATUS, use)
        self.resize(slots, rows)

    def resize(self, slots: int, rows: int) -> None:
        self.cells = self.cell_arena.shaped(slots, rows)
        self.status = self.status_arena.shaped(slots, rows)

    def prepare(self, slots: int, rows: int, times: int | Ints, zeroed: Slots = NO_SLOTS) -> None:
        """Readies the frame for a run.

        A single row gets new memory, which its result takes over instead of a copy, and zeros in the `zeroed` slots.
        """
        if rows == 1:
            shape = slots, 1
            self.cells, self.status = np.empty(shape, _CELL), np.empty(shape, _STATUS)
            _start_row.run(self.cells, self.status, times if isinstance(times, int) else times.item(0), zeroed)
        else:
            self.resize(slots, rows)
            self.cells[TIME_SLOT], self.status[TIME_SLOT] = times, VALID

    def part(self, slots: slice) -> "Frame":
        """Some slots as a frame that shares their memory, and cannot be resized."""
        part = Frame.__new__(Frame)
        part.cells, part.status = self.cells[slots], self.status[slots]
        return part

    def give_away(self) -> tuple[Cells, Statuses]:
        memory = self.cells, self.status
        self.cells, self.status = _NO_CELLS, _NO_STATUSES
        return memory


class JoinFrame(Frame):
    """A row for each distinct record of one join, in one run. `join_steps.py` explains the words."""

    __slots__ = ("at", "buckets", "listed", "position_count", "positions", "records", "rows", "span")

    #: A hash table over the records, and the row of each listed event.
    records: Cells
    buckets: Ints
    rows: Ints

    def __init__(self) -> None:
        super().__init__()
        #: From each slice of a scan: the events that it has listed, and the request at each of its positions.
        self.listed: list[Cells] = []
        self.positions: list[Ints] = []
        self.position_count = 0
        #: The time of all rows, if they have the same.
        self.at: int | None = None
        #: How much later than its time a row may yet be joined.
        self.span = 0


class Histories(dict[str, History]):
    """What each lookup has fetched, by its ID."""

    def __init__(self) -> None:
        super().__init__()
        #: Answers that a tape has read whole, each after its lookups' watermarks by ID. They are taken apart only for
        #: a step in Python.
        self.whole: list[tuple[Mapping[str, int], RequestHistories]] = []

    def __missing__(self, lookup_id: str) -> History:
        (history,) = (answers[list(ids).index(lookup_id)] for ids, answers in self.whole if lookup_id in ids)
        return cast(History, history)

    def watermarks(self) -> Mapping[str, int]:
        if not self and len(self.whole) == 1:
            return self.whole[0][0]
        watermarks = {lookup_id: history.watermark for lookup_id, history in self.items()}
        for some, _ in self.whole:
            watermarks.update(some)
        return watermarks


class Buffer:
    """Everything that a program writes while it runs on one batch."""

    #: Set for the length of a run.
    reader: Reader
    runner: UdfExecutor | None
    #: The time of all requests. None if each has its own.
    at: int | None
    #: Whether many rows share their work by sliding windows, as a backfill's do. Served requests do not, even in a
    #: batch, so that each gets the values that it would get alone.
    slides: bool

    def __init__(self) -> None:
        self.memory_use = use = MemoryUse()
        #: A row for each request of the batch, for each candidate, and for each event of the scan in progress.
        self.requests, self.candidates, self.events = Frame(use=use), Frame(use=use), Frame(use=use)
        #: By their numbers. Those of joins last for one run.
        self.frames = [self.requests, self.candidates]
        #: The request of each candidate. None if there is one request, or one candidate for each.
        self.owners: Ints | None = None
        #: What the joins of a batch may still take, if it can be run again in smaller pieces.
        self.max_join_bytes: int | None = None
        #: The program's own texts come first, so that their codes are known when it is built.
        self.strings = Strings(use)
        self.constants: Sequence[bytes] = ()
        self.keys = Strings(use)
        self.masks, self.scratch, self.matches = Arena(_CELL, use), Arena(_CELL, use), Arena(_CELL, use)
        self.selected, self.ranks = Arena(np.uint32, use), Arena(np.uint32, use)
        self.groups = Arena(GROUP, use)
        self.histories = Histories()
        #: Why a value is not ready, by its status.
        self.causes = CAUSES
        #: None in a run that has no budget.
        self.meter: Meter | None = None

    def memory(self) -> tuple[Any, ...]:
        """All arrays that a tape works on, in the order in which it takes them."""
        requests, candidates, events = self.requests, self.candidates, self.events
        return (
            self.strings.pool,
            self.keys.pool,
            requests.cells,
            requests.status,
            candidates.cells,
            candidates.status,
            events.cell_arena.memory,
            events.status_arena.memory,
            self.masks.memory,
            self.scratch.memory,
            self.matches.memory,
            self.selected.memory,
            self.ranks.memory,
            self.groups.memory,
        )

    def join_frame(self, number: int) -> JoinFrame:
        return cast(JoinFrame, self.frames[number])

    def requests_of(self, frame: Frame, rows: Ints) -> Ints:
        """For rows of candidates that have owners, the rows of their requests. Other rows stay as they are."""
        return self.owners[rows] if self.owners is not None and frame is self.candidates else rows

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


# All programs share one pool, since callers can create any number of programs but only a few runs overlap.
_idle: list[Buffer] = []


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
    if len(_idle) < _MAX_IDLE and buffer.memory_use.nbytes <= _MAX_POOLED_BYTES:
        buffer.strings.forget_after(len(buffer.constants))
        buffer.histories.clear()
        buffer.histories.whole.clear()
        del buffer.reader, buffer.runner, buffer.frames[FIRST_JOIN:]
        buffer.causes, buffer.max_join_bytes, buffer.owners = CAUSES, None, None
        _idle.append(buffer)
