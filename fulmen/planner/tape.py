"""Runs the steps of one request with no Python between their kernels.

A small step spends most of its time in Python, on the way to its kernel. So a program that is used often records its
steps once, as a *tape*: a table of kernel calls, of the arithmetic that sizes their arrays, and of requirements. One
kernel plays the tape, and calls the very kernels that `Step.run` would.

1. A tape works on numbered *registers*. These hold constants, the addresses and lengths of the buffer's arrays, what
   the store has answered, and what kernels return.
2. A step records only its usual course, and requires whatever that takes for granted: that an array is large enough,
   that no value has failed, that the budget lasts.
3. Where a requirement is not met, or a pool is full, the native run ends. `Step.run` does that whole step again in
   Python, which also grows what was too small, and the tape goes on at the next step. A step that records nothing,
   such as a UDF or a join, always runs that way.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Bytes, Cells, Ints, Kernel, Slots, Statuses, inline
from fulmen.operators.machine import ARRAY_WORDS, MAX_CALL_WORDS, Parameter, address_of, call_kernel
from fulmen.operators.types import INT_MAX
from fulmen.operators.values import FULL, Pool
from fulmen.planner.buffer import CANDIDATES, GROUP, REQUESTS, Buffer, Groups
from fulmen.planner.layout import WORD_BYTES

# An instruction is a row of its kind and five numbers.
#: The register for the result, the kernel's address, and the range of its operands.
_CALL = 0
#: The register for the result, and those of `a`, `b`, `shift` and `c` in `(a * b >> shift) + c`.
_COMPUTE = 1
#: Two registers, of which the first may not be greater.
_REQUIRE = 2
_INSTRUCTION_WORDS = 6

#: An int has no dimensions, and stands in the register that would hold an array's address.
_OPERAND = np.dtype(
    [(name, np.uint32) for name in ("dimensions", "item_bytes", "address", "offset", "rows", "columns")]
)
Operands = Annotated[NDArray[np.void], _OPERAND, 1, True]

# The first registers are the words of the call in progress. The arrays follow, each as its address and its length.
_FIRST_ARRAY = MAX_CALL_WORDS
_ARRAY_COUNT = 20
_REGISTERS_ADDRESS, _AT, _WORK, _WORK_LEFT, _HAS_BUDGET, _CANDIDATE_ROWS, _FIRST_FREE = range(
    _FIRST_ARRAY + 2 * _ARRAY_COUNT, _FIRST_ARRAY + 2 * _ARRAY_COUNT + 7
)
_MAX_RESULTS = 3

_CELL, _STATUS, _SLOT = np.dtype(np.int64), np.dtype(np.uint8), np.dtype(np.uint32)


@inline
def _bind(registers: Ints, number: int, array: Any) -> None:
    registers[_FIRST_ARRAY + 2 * number], registers[_FIRST_ARRAY + 2 * number + 1] = address_of(array), array.size


@inline
def _bind_pool(registers: Ints, number: int, pool: Pool) -> None:
    _bind(registers, number, pool.offsets)
    _bind(registers, number + 1, pool.heap)
    _bind(registers, number + 2, pool.buckets)
    _bind(registers, number + 3, pool.counters)


@inline
def _pass_operand(registers: Any, operand: Any, word: int) -> int:
    """Writes it to the words of the call from this one on, and returns the next. The registers are flat."""
    dimensions, value = np.int64(operand["dimensions"]), registers[operand["address"]]
    if not dimensions:
        registers[word] = value
        return word + 1
    size, rows, columns = np.int64(operand["item_bytes"]), registers[operand["rows"]], registers[operand["columns"]]
    address, shape = value + np.int64(operand["offset"]), word + ARRAY_WORDS
    registers[word], registers[word + 1], registers[word + 2], registers[word + 3] = 0, 0, rows * columns, size
    registers[word + 4], registers[shape], registers[shape + 1] = address, rows, columns
    registers[shape + dimensions], registers[shape + 2 * dimensions - 1] = size * columns, size
    return int(shape + 2 * dimensions)


@Kernel
def _play(
    instructions: Cells,
    operands: Operands,
    registers: Ints,
    start: int,
    has_budget: int,
    work_left: int,
    strings: Pool,
    keys: Pool,
    request_cells: Cells,
    request_status: Statuses,
    candidate_cells: Cells,
    candidate_status: Statuses,
    event_cells: Ints,
    event_status: Bytes,
    masks: Ints,
    scratch: Ints,
    matches: Ints,
    selected: Slots,
    ranks: Slots,
    groups: Groups,
) -> int:
    """Returns the instruction at which it stopped. `Recorder` has the arrays in the same order."""
    registers[_AT], registers[_WORK], registers[_WORK_LEFT] = request_cells[TIME_SLOT, 0], 0, work_left
    registers[_HAS_BUDGET] = has_budget
    _bind_pool(registers, 0, strings)
    _bind_pool(registers, 4, keys)
    _bind(registers, 8, request_cells)
    _bind(registers, 9, request_status)
    _bind(registers, 10, candidate_cells)
    _bind(registers, 11, candidate_status)
    _bind(registers, 12, event_cells)
    _bind(registers, 13, event_status)
    _bind(registers, 14, masks)
    _bind(registers, 15, scratch)
    _bind(registers, 16, matches)
    _bind(registers, 17, selected)
    _bind(registers, 18, ranks)
    _bind(registers, 19, groups)
    registers[_REGISTERS_ADDRESS], registers[_CANDIDATE_ROWS] = address_of(registers), candidate_cells.shape[1]
    # A flat view spares each index a test for being negative.
    words: Any
    values, words = registers.flat, instructions.flat
    for number in range(start, len(instructions)):
        at = number * _INSTRUCTION_WORDS
        kind, first, second, third, fourth = words[at], words[at + 1], words[at + 2], words[at + 3], words[at + 4]
        if kind == _COMPUTE:
            values[first] = (values[second] * values[third] >> values[fourth]) + values[words[at + 5]]
        elif kind == _REQUIRE:
            if values[first] > values[second]:
                return number
        else:
            word = 0
            for operand in range(third, fourth):
                word = _pass_operand(values, operands[np.uint64(operand)], word)
            succeeded = call_kernel(second, address_of(registers) + WORD_BYTES * first, registers)
            if not succeeded or strings.counters[FULL] or keys.counters[FULL]:
                return number
    return len(instructions)


class Register(NamedTuple):
    """An int that is known only when the tape is played."""

    number: int


Number = int | Register


class View(NamedTuple):
    """An array that is known only when the tape is played. It starts `offset` bytes after its address."""

    dtype: np.dtype[Any]
    address: Number
    shape: tuple[Number, ...]
    offset: int = 0


class FrameView(NamedTuple):
    cells: View
    status: View

    def slot(self, number: int) -> "FrameView":
        """Of a frame with one row."""
        return self._from(number, (1,))

    def part(self, slots: slice) -> "FrameView":
        """Of a frame with one row."""
        return self._from(slots.start, (slots.stop - slots.start, 1))

    def _from(self, slot: int, shape: tuple[int, ...]) -> "FrameView":
        return FrameView(*(own._replace(shape=shape, offset=own.offset + slot * own.dtype.itemsize) for own in self))


class HistoryView(NamedTuple):
    """The answer for the one key of a lookup. `fetch.py` writes these registers."""

    chunks: View
    spans: View
    watermark: Register
    purged_before: Register
    #: 0 if the key is null.
    key_count: Register
    #: 1 if it was answered with an outline.
    outline_count: Register


_FACT_WORDS = len(HistoryView._fields) - 2

#: What Python does where the native run ends. It also gets the registers.
Exit = Callable[[Buffer, Ints], None]


class Recorder:
    """What a step's `record` works with. Its arrays stand for those of the `Buffer` that have the same names."""

    def __init__(self, slot_counts: Sequence[int]) -> None:
        self._initial = [0] * _FIRST_FREE
        self._constants: dict[int, int] = {}
        self._instructions: list[tuple[int, ...]] = []
        self._operands: list[tuple[int, ...]] = []
        #: Keeps alive the tables whose addresses are on the tape.
        self._tables: list[NDArray[Any]] = []
        self._exits: list[tuple[Exit, int]] = []
        self._work: Register | None = None

        pool = _CELL, _STATUS, _CELL, _CELL
        types: tuple[Any, ...] = *pool, *pool, *(_CELL, _STATUS) * 3, _CELL, _CELL, _CELL, _SLOT, _SLOT, GROUP
        places = range(_FIRST_ARRAY, _FIRST_ARRAY + 2 * len(types), 2)
        arrays = [View(dtype, Register(at), (Register(at + 1),)) for dtype, at in zip(types, places, strict=True)]
        self.strings, self.keys, self._events = tuple(arrays[:4]), tuple(arrays[4:8]), arrays[12:14]
        shapes = (slot_counts[REQUESTS], 1), (slot_counts[CANDIDATES], Register(_CANDIDATE_ROWS))
        self.requests = FrameView(*(array._replace(shape=shapes[REQUESTS]) for array in arrays[8:10]))
        self.candidates = FrameView(*(array._replace(shape=shapes[CANDIDATES]) for array in arrays[10:12]))
        self.masks, self.scratch, self.matches, self.selected, self.ranks, self.groups = arrays[14:]
        self.at, self.has_budget = Register(_AT), Register(_HAS_BUDGET)
        self.histories: dict[str, HistoryView] = {}

    def call(self, kernel: Kernel[Any], *arguments: object) -> list[Register]:
        """Gives the registers that receive what the kernel returns."""
        entry, first, result = kernel.entry, len(self._operands), self._allocate(_MAX_RESULTS)
        for argument, parameter in zip(_flattened(arguments), entry.parameters, strict=True):
            self._operands.append(self._operand(argument, parameter))
        self._add(_CALL, result, entry.address, first, len(self._operands))
        return [Register(result + place) for place in range(_MAX_RESULTS)]

    def compute(self, value: Number, times: Number = 1, shift: int = 0, plus: Number = 0) -> Register:
        """`(value * times >> shift) + plus`."""
        result = self._allocate(1)
        self._add(_COMPUTE, result, *map(self._register_of, (value, times, shift, plus)))
        return Register(result)

    def require_at_most(self, value: Number, limit: Number) -> None:
        self._add(_REQUIRE, self._register_of(value), self._register_of(limit))

    def at_least(self, arena: View, size: Number) -> View:
        self.require_at_most(size, arena.shape[0])
        return arena

    def shaped(self, arena: View, *shape: Number) -> View:
        size = shape[0] if len(shape) == 1 else self.compute(shape[0], shape[1])
        return self.at_least(arena, size)._replace(shape=shape)

    def events(self, slots: int, count: Number) -> FrameView:
        return FrameView(*(self.shaped(arena, slots, count) for arena in self._events))

    def add_work(self, units: Number) -> None:
        """Once in a step. It counts only if the step gets to its end, since `Step.run` counts for itself."""
        self._work = self.compute(units, plus=Register(_WORK))
        self.require_at_most(self._work, Register(_WORK_LEFT))

    def add_words(self, count: int) -> tuple[View, slice]:
        """Registers for a kernel to fill: as its array, and as their place for Python to read."""
        first = self._allocate(count)
        return View(_CELL, Register(_REGISTERS_ADDRESS), (count,), first * WORD_BYTES), slice(first, first + count)

    def add_histories(self, lookup_ids: Sequence[str]) -> int:
        """Returns their first register. All their addresses come first, then their spans, and then their facts."""
        count = len(lookup_ids)
        addresses, spans, facts = (self._allocate(count * words) for words in (1, 2, _FACT_WORDS))
        for number, lookup_id in enumerate(lookup_ids):
            span, first = spans + 2 * number, facts + _FACT_WORDS * number
            self.histories[lookup_id] = HistoryView(
                View(_CELL, Register(addresses + number), (Register(span + 1),)),
                View(_CELL, Register(_REGISTERS_ADDRESS), (1, 2), span * WORD_BYTES),
                *map(Register, range(first, first + _FACT_WORDS)),
            )
        return addresses

    def end_step(self, instead: Exit, afterwards: Exit | None = None) -> None:
        """Python runs `instead` if the step has recorded nothing or cannot get to its end, and else `afterwards`."""
        if self._work is not None:
            self._add(_COMPUTE, _WORK, self._work.number, *map(self._register_of, (1, 0, 0)))
        own = len(self._instructions) - len(self._exits)
        if afterwards or not own:
            self.require_at_most(1, 0)
        following, self._work = len(self._instructions), None
        self._exits += [(instead, following)] * own
        self._exits += [(afterwards or instead, following)] * (following - len(self._exits))

    def finish(self) -> "Tape":
        instructions = np.array(self._instructions, _CELL).reshape(-1, _INSTRUCTION_WORDS)
        operands = np.array(self._operands, _OPERAND)
        never = _REQUIRE, self._register_of(1), self._register_of(0)
        always_ends = [instruction[: len(never)] == never for instruction in self._instructions]
        return Tape(instructions, operands, np.array(self._initial, _CELL), self._exits, always_ends, self._tables, [])

    def _add(self, *instruction: int) -> None:
        self._instructions.append(instruction + (0,) * (_INSTRUCTION_WORDS - len(instruction)))

    def _allocate(self, count: int) -> int:
        self._initial += [0] * count
        return len(self._initial) - count

    def _register_of(self, value: Number) -> int:
        if isinstance(value, Register):
            return value.number
        if value not in self._constants:
            self._constants[value] = len(self._initial)
            self._initial.append(value)
        return self._constants[value]

    def _operand(self, argument: Any, parameter: Parameter | None) -> tuple[int, ...]:
        if parameter is None:
            return 0, 0, self._register_of(argument), 0, 0, 0
        if isinstance(argument, np.ndarray):
            assert argument.flags.c_contiguous
            self._tables.append(argument)
            argument = View(argument.dtype, address_of(argument), argument.shape)
        dtype, address, shape, offset = argument
        # A kernel that is called by its address checks nothing itself.
        assert (dtype, len(shape)) == parameter
        rows, columns = map(self._register_of, (*shape, 1)[:2])
        return len(shape), dtype.itemsize, self._register_of(address), offset, rows, columns


def _flattened(arguments: Sequence[object]) -> Iterator[object]:
    for argument in arguments:
        if isinstance(argument, tuple) and not isinstance(argument, View | Register):
            yield from _flattened(argument)
        else:
            yield argument


class Tape(NamedTuple):
    """Thread-safe: each run has registers of its own."""

    instructions: Cells
    operands: Operands
    initial_registers: Ints
    #: For each instruction: what Python does if the native run ends there, and the instruction to go on with.
    exits: list[tuple[Exit, int]]
    #: For each instruction: whether it does nothing but end the native run.
    always_ends: list[bool]
    tables: list[NDArray[Any]]
    #: Those of earlier runs. A run writes each register but the constants before it reads it, so any of them will do.
    idle_registers: list[Ints]

    def take_registers(self) -> Ints:
        try:
            return self.idle_registers.pop()
        except IndexError:
            return self.initial_registers.copy()

    def play(self, buffer: Buffer, registers: Ints) -> None:
        """For one request, whose fields are in the frames. It takes the registers back."""
        instructions, operands, _, exits, always_ends, _, idle_registers = self
        meter, place, end = buffer.meter, 0, len(exits)
        while place < end:
            if not always_ends[place]:
                work_left = min(meter.work_left, INT_MAX) if meter else INT_MAX
                place = _play.run(
                    instructions, operands, registers, place, meter is not None, work_left, *buffer.memory()
                )
                if meter:
                    meter.add_work(registers.item(_WORK))
                if place == end:
                    break
                if not always_ends[place]:
                    buffer.strings.grow_if_full()
                    buffer.keys.grow_if_full()
            in_python, place = exits[place]
            in_python(buffer, registers)
        idle_registers.append(registers)


TAPE_KERNELS: tuple[Kernel[Any], ...] = (_play,)
