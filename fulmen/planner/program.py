"""A program: the flat list of steps, over dense slots, that computes one list of features.

`schedule.py` lays the steps out. Nodes that vary by candidate have a frame of their own, and all others run once for
the request. Every pair in this module is indexed by `Node.per_candidate`.
"""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from itertools import compress, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.elementwise import UdfCode, code_of
from fulmen.operators.jit import Blob, Cells, Kernel, Statuses
from fulmen.operators.joins import lags_of, time_of
from fulmen.operators.machine import address_of, cell_from_float, words_at
from fulmen.operators.node import Node
from fulmen.operators.streams import ALL_HISTORY, LOOKUP
from fulmen.operators.types import NULL, VALID, DType, Kind, Scalar
from fulmen.operators.values import WORD_BYTES, Pool, intern
from fulmen.planner.arrow import dtype_of, load_column, read_entries
from fulmen.planner.buffer import (
    BUDGET,
    BUFFER_KERNELS,
    FIRST_JOIN,
    NO_SLOTS,
    REQUESTS,
    Buffer,
    JoinFrame,
    Meter,
    UdfExecutor,
    give_back,
    take_buffer,
    work_of_row,
)
from fulmen.planner.config import Needs, index_of, needs_of
from fulmen.planner.fetch import FetchStep, OpeningFetch
from fulmen.planner.join_steps import BatchTooLargeError
from fulmen.planner.outputs import OUTPUT_KERNELS, Columns, Outputs, RunResult, RunResults
from fulmen.planner.reader import Index, Reader
from fulmen.planner.result import row_offsets
from fulmen.planner.scan.step import Scan, ScanStep
from fulmen.planner.schedule import Schedule
from fulmen.planner.steps import Field as Field
from fulmen.planner.steps import Step, is_recorded
from fulmen.planner.tape import TAPE_KERNELS, Recorder, Tape

_CELLS_PER_BATCH = 1 << 22
# A guess at the size of a list, map or vector: the pool keeps each row's until the batch ends.
_CELLS_PER_PACKED_VALUE = 512
_MAX_BATCH_ROWS = 100_000
_MAX_JOIN_BYTES = 128 << 20
#: Recording a tape costs about as much as so many requests without one.
RUNS_BEFORE_TAPE = 8

_POOLED = str, bytes
_WORDS_OF_A_TEXT = 4
_BYTE = np.dtype(np.uint8)

T = TypeVar("T")


class Candidates(NamedTuple):
    size: int
    #: The fields that any candidate has, each already of its type.
    columns: Mapping[Field, pa.Array]
    #: For a field that only some have, which candidates lack it.
    lacking: Mapping[Field, NDArray[np.bool_]]


class ReadRequest(NamedTuple):
    """One request of many, as `Program.run_one` takes its parts."""

    values: Mapping[Field, Scalar | bytes]
    candidates: Candidates | None
    at: int


@Kernel
def _load_texts(
    pool: Pool, count: int, packed: Blob, cells: Cells, status: Statuses, varying: Cells, varying_status: Statuses
) -> None:
    """`packed` has the frame, the slot, the row and the length of each text, and then their bytes."""
    words, start = words_at(address_of(packed), _WORDS_OF_A_TEXT * count), _WORDS_OF_A_TEXT * count * WORD_BYTES
    for first in range(0, len(words), _WORDS_OF_A_TEXT):
        slot, row, stop = words[first + 1], words[first + 2], start + words[first + 3]
        code, start = intern(pool, packed[start:stop]), stop
        if words[first] == REQUESTS:
            cells[slot, row], status[slot, row] = code, VALID
        else:
            varying[slot, row], varying_status[slot, row] = code, VALID


class _Recording(NamedTuple):
    tape: Tape
    opening: OpeningFetch | None
    #: Once the opening fetch has its keys: the fields that other steps read, and the slots that are just set to zero.
    fields: Sequence[Field]
    zeroed: NDArray[np.uint32]


class Program:
    """Thread-safe: every run takes a buffer of its own from the pool."""

    def __init__(self, plan_id: str, features: Mapping[str, Node], earlier: "Program | None" = None) -> None:
        """It takes over what it can of the steps of an `earlier` program."""
        self.outputs = tuple(features.values())
        schedule = earlier._schedule.updated(self.outputs) if earlier else Schedule(self.outputs)
        self.nodes, self.fields, self.steps, self._reach = (
            schedule.nodes,
            schedule.fields,
            schedule.steps,
            schedule.reach,
        )
        self._schedule: Schedule = schedule
        self._texts = [text.encode() for text in schedule.constants.texts]
        frame_slots = schedule.slots[:FIRST_JOIN]
        self._slot_counts = [slots.size for slots in frame_slots]
        #: The lookup of each join, by the ID that it runs under.
        self._joined = {join.lookup.id: join.original for join in schedule.joins}
        types, varies, output_slots = schedule.outputs
        self.names, self.types = tuple(features), tuple(types.tolist())
        #: The features that vary by candidate.
        self.per_candidate = tuple(compress(self.names, varies.tolist()))
        self._outputs = [
            Outputs(np.flatnonzero(in_frame), types[in_frame], output_slots[in_frame], slots.size)
            for slots, in_frame in zip(frame_slots, (~varies, varies), strict=True)
        ]
        self._columns = Columns(plan_id, self.names, self.types, self.per_candidate)
        self.layout, self.node_count = self._columns.layout, len(self.nodes)
        self._runs = 0

    def updated(self, plan_id: str, features: Mapping[str, Node]) -> "Program":
        """The program for the same selection in a later plan. Only what differs is built."""
        if len(features) != len(self.names) or (tuple(features), tuple(features.values())) != (
            self.names,
            self.outputs,
        ):
            return Program(plan_id, features, self)
        same = copy(self)
        same._columns = copy(self._columns)
        same._columns.plan_id = plan_id
        return same

    @cached_property
    def needs(self) -> Needs:
        return needs_of(self.nodes)

    @cached_property
    def reach(self) -> dict[Index, tuple[int, int]]:
        """How far back and ahead of a request each index is read, in microseconds. A table goes all the way back."""
        reach: dict[Index, tuple[int, int]] = {}
        lookups, lags = {node.id: node for node in self.nodes if node.op is LOOKUP}, lags_of(self.nodes, ALL_HISTORY)
        for id, windows in self._reach.items():
            lookup = self._joined.get(id) or lookups[id]
            back, ahead = reach.get(index_of(lookup), (0, 0))
            lag = lags.get(lookup.id, ALL_HISTORY) if time_of(lookup) else 0
            reach[index_of(lookup)] = max(back, min(windows.longest + lag, ALL_HISTORY)), max(ahead, windows.ahead)
        return reach

    @cached_property
    def _ran_as(self) -> dict[str, list[str]]:
        """For each lookup among `nodes` that runs as a join, the IDs of the joins that read its index."""
        lookups = [node for node in self.nodes if node.op is LOOKUP and node.id not in self._reach]
        return {
            node.id: [id for id, other in self._joined.items() if index_of(other) == index_of(node)] for node in lookups
        }

    @cached_property
    def udfs(self) -> tuple[UdfCode, ...]:
        """If there are any, a run waits on other processes and does not belong on an event loop."""
        return tuple(dict.fromkeys(code_of(node) for node in self._schedule.udf_calls))

    @cached_property
    def batch_rows(self) -> int:
        """How many rows fill a buffer of modest size. Odd, so that the slots of one row spread over the cache."""
        cuts = max((step.bound_count for step, _ in self.steps if isinstance(step, Scan | ScanStep)), default=0)
        packed = sum(node.type.kind is not Kind.PLAIN for node in self.nodes) * _CELLS_PER_PACKED_VALUE
        return min(_MAX_BATCH_ROWS, _CELLS_PER_BATCH // (sum(self._slot_counts) + cuts + packed)) | 1

    @cached_property
    def _work_of_candidate(self) -> int:
        """Apart from the events that its scans read."""
        return work_of_row(
            node for node in self.nodes if node.per_candidate and not node.row_source and node.type is not DType.EVENTS
        )

    @cached_property
    def _recording(self) -> _Recording:
        tape, opening = Recorder(self._slot_counts), None
        for step, frame in self.steps:
            if isinstance(step, FetchStep):
                # Only the first fetch can have nothing but fields in its keys.
                if self._joined or opening or not (opening := step.opening(self.fields, tape)):
                    step.record(tape)
                continue
            if frame < FIRST_JOIN and is_recorded(step):
                step.record(tape.candidates if frame else tape.requests, tape)
            tape.end_step(partial(_run_step, step, frame))
        unread = self._only_read_by(opening) if opening else []
        zeroed = np.array([*(opening.slots if opening else ()), *(field.slot for field in unread)], np.uint32)
        return _Recording(tape.finish(), opening, [field for field in self.fields if field not in unread], zeroed)

    def _only_read_by(self, fetch: OpeningFetch) -> list[Field]:
        """Those of its fields that need no loading."""
        read = {name for name, lookup_id in self._schedule.field_uses if lookup_id not in fetch.lookup_ids}
        return [field for field in fetch.fields if field.name not in read]

    def warm(self, runner: UdfExecutor | None = None) -> None:
        """Compiles or loads every kernel that a run may call, and readies its UDFs."""
        if self.udfs and runner:
            runner.warm(self.udfs)
        kernels: list[Kernel[Any]] = [_load_texts, *BUFFER_KERNELS, *OUTPUT_KERNELS, *TAPE_KERNELS]
        if any(dtype.kind in (Kind.LIST, Kind.MAP) for dtype in self._schedule.types):
            kernels.append(read_entries)
        for kernel in kernels + [kernel for step, _ in self.steps for kernel in step.kernels()]:
            kernel.load()

    def run_one(
        self,
        values: Mapping[Field, Scalar | bytes],
        at: int,
        reader: Reader,
        candidates: Candidates | None = None,
        runner: UdfExecutor | None = None,
    ) -> RunResult:
        """Runs one request. `values` has the fields that were given, each already of its type.

        Without `candidates` it also holds the fields of the one candidate.
        """
        buffer = self._compute_one(values, at, reader, candidates, runner, None)
        return self._result(buffer, at, candidates.size if candidates else None)

    def _compute_one(
        self,
        values: Mapping[Field, Scalar | bytes],
        at: int,
        reader: Reader,
        candidates: Candidates | None,
        runner: UdfExecutor | None,
        owners: NDArray[np.int64] | None,
    ) -> Buffer:
        candidate_rows = candidates.size if candidates else 1
        if self._runs < RUNS_BEFORE_TAPE:
            self._runs += 1
            buffer = self._take_buffer(1, candidate_rows, at, reader, runner, owners)
            self._load(buffer, self.fields, values, candidates, 0, 0)
            self.run_steps(buffer)
            return buffer
        tape, opening, fields, zeroed = self._recording
        buffer = self._take_buffer(1, candidate_rows, at, reader, runner, owners, zeroed)
        registers = tape.take_registers()
        if opening and (keys := opening.keys_of(values)):
            if fields:
                self._load(buffer, fields, values, candidates, 0, 0)
            opening.read_keys(buffer, registers, keys)
        else:
            self._load(buffer, self.fields, values, candidates, 0, 0)
            if opening:
                opening.run(buffer, registers)
        tape.play(buffer, registers)
        return buffer

    def run_many(self, requests: Sequence[ReadRequest], reader: Reader, runner: UdfExecutor | None) -> RunResults:
        """Runs the requests as one batch, in which each gets the values that `run_one` would give it."""
        times = [request.at for request in requests]
        counts = [request.candidates.size if request.candidates else None for request in requests]
        offsets = row_offsets(counts)
        owners = np.arange(len(requests)).repeat(np.diff(offsets))
        if len(requests) == 1:
            buffer = self._compute_one(requests[0].values, times[0], reader, requests[0].candidates, runner, owners)
        else:
            at = times[0] if len(set(times)) == 1 else np.array(times, np.int64)
            buffer = self._take_buffer(len(requests), len(owners), at, reader, runner, owners)
            for row, (request, start) in enumerate(zip(requests, offsets.tolist(), strict=False)):
                self._load(buffer, self.fields, request.values, request.candidates, row, start)
            self.run_steps(buffer)
        return RunResults(self._result(buffer, 0, None), times, counts)

    def _load(
        self,
        buffer: Buffer,
        fields: Sequence[Field],
        values: Mapping[Field, Scalar | bytes],
        candidates: Candidates | None,
        row: int,
        start: int,
    ) -> None:
        """Writes one request's fields. Its candidates take the rows from `start` on."""
        frames, texts = buffer.frames, []
        places: list[int] = []
        for field in fields:
            if field.per_candidate and candidates:
                rows = slice(start, start + candidates.size)
                _load_field(buffer, field, candidates.columns.get(field), candidates.lacking.get(field), rows)
                continue
            value, place = values.get(field), start if field.per_candidate else row
            if isinstance(value, _POOLED):
                texts.append(text := value.encode() if isinstance(value, str) else value)
                places += field.per_candidate, field.slot, place, len(text)
                continue
            if value is None:
                cell, state = 0, NULL if field in values else buffer.status_for(_missing(field))
            else:
                cell, state = cell_from_float(value) if isinstance(value, float) else value, VALID
            frame = frames[field.per_candidate]
            frame.cells[field.slot, place], frame.status[field.slot, place] = cell, state
        if texts:
            packed = np.frombuffer(array("q", places).tobytes() + b"".join(texts), _BYTE)
            shared, varying = buffer.requests, buffer.candidates
            buffer.strings.fill(
                _load_texts.run, len(texts), packed, shared.cells, shared.status, varying.cells, varying.status
            )

    def run_batch(
        self,
        fields: Mapping[str, pa.Array],
        times: NDArray[np.int64],
        reader: Reader,
        runner: UdfExecutor | None = None,
        max_join_bytes: int | None = None,
    ) -> RunResult:
        """Runs a request with one candidate for each time. The fields are columns of their own Arrow types."""
        buffer = self._take_buffer(len(times), len(times), times, reader, runner)
        buffer.max_join_bytes = max_join_bytes
        for field in self.fields:
            _load_field(buffer, field, fields.get(field.name), None, slice(None))
        self.run_steps(buffer)
        return self._result(buffer, int(times.max()) if len(times) else 0, None)

    def run_batches(
        self, fields: Mapping[str, pa.Array], times: NDArray[np.int64], reader: Reader, runner: UdfExecutor | None
    ) -> Iterator[tuple[int, RunResult]]:
        """As `run_batch`, in pieces that take modest memory. Each comes with the number of its first row."""

        def run(rows: slice) -> RunResult:
            some = {name: values[rows] for name, values in fields.items()}
            return self.run_batch(some, times[rows], reader, runner, _MAX_JOIN_BYTES)

        return run_what_fits(run, [*range(0, len(times), self.batch_rows), len(times)])

    @contextmanager
    def batch(self, times: NDArray[np.int64], reader: Reader, runner: UdfExecutor | None) -> Iterator[Buffer]:
        """For a program with no candidates: the caller fills the slots of `fields`, and then calls `run_steps`."""
        buffer = self._take_buffer(len(times), 0, times, reader, runner)
        yield buffer
        give_back(buffer)

    def run_steps(self, buffer: Buffer) -> NDArray[np.uint32]:
        """Returns the slot of each feature in the frame of the requests."""
        frames = buffer.frames
        for step, frame in self.steps:
            step.run(frames[frame], buffer)
        return self._outputs[False].slots

    def _take_buffer(
        self,
        rows: int,
        candidate_rows: int,
        times: int | NDArray[np.int64],
        reader: Reader,
        runner: UdfExecutor | None,
        owners: NDArray[np.int64] | None = None,
        zeroed: NDArray[np.uint32] = NO_SLOTS,
    ) -> Buffer:
        meter = None
        if budget := BUDGET.get():
            meter, (shared, varying) = Meter(budget), self._outputs
            meter.add_to_answer(rows * shared.row_bytes + candidate_rows * varying.row_bytes)
            if self.per_candidate:
                meter.add_work(candidate_rows * self._work_of_candidate)
        buffer = take_buffer(self._texts)
        buffer.meter = buffer.strings.meter = buffer.keys.meter = meter
        buffer.reader, buffer.runner, buffer.at = reader, runner, times if isinstance(times, int) else None
        buffer.owners, buffer.slides = owners, rows > 1 and owners is None
        buffer.requests.prepare(self._slot_counts[False], rows, times, zeroed)
        if self.per_candidate:
            own_times = times if owners is None or isinstance(times, int) else times[owners]
            buffer.candidates.prepare(self._slot_counts[True], candidate_rows, own_times)
        if self._joined:
            buffer.frames += [JoinFrame() for _ in self._joined]
        return buffer

    def _result(self, buffer: Buffer, at: int, candidate_count: int | None) -> RunResult:
        shared = self._outputs[False].gather(buffer.requests, buffer.strings)
        varying = self._outputs[True].gather(buffer.candidates, buffer.strings) if self.per_candidate else None
        watermarks = buffer.histories.watermarks()
        if self._joined:
            joined = {id: max(map(watermarks.__getitem__, ran)) for id, ran in self._ran_as.items()}
            watermarks = {**watermarks, **joined}
        result = RunResult(self._columns, shared, varying, buffer.causes, at, candidate_count, watermarks)
        give_back(buffer)
        return result


def _run_step(step: Step, frame: int, buffer: Buffer, _: object) -> None:
    step.run(buffer.frames[frame], buffer)


def run_what_fits(run: Callable[[slice], T], bounds: Sequence[int]) -> Iterator[tuple[int, T]]:
    """Runs the batches between the bounds, in smaller pieces where their joins do not fit. Gives each one's start."""
    max_rows = bounds[-1]
    for start, stop in pairwise(bounds):
        done, max_rows = start, min(2 * max_rows, bounds[-1])
        while done < stop:
            end = min(stop, done + max_rows)
            try:
                result = run(slice(done, end))
            except BatchTooLargeError:
                max_rows = (end - done) // 2
                continue
            yield done, result
            done = end


def _load_field(
    buffer: Buffer, field: Field, column: pa.Array | None, lacking: NDArray[np.bool_] | None, rows: slice
) -> None:
    frame = buffer.candidates if field.per_candidate else buffer.requests
    cells, status = frame.cells[field.slot, rows], frame.status[field.slot, rows]
    if column is None or dtype_of(column) is not field.type:
        cells[:], status[:] = 0, buffer.status_for(_missing(field))
        return
    load_column(column, cells, status, buffer.strings)
    if lacking is not None:
        status[lacking] = buffer.status_for(_missing(field))


def _missing(field: Field) -> str:
    return f'{"a candidate" if field.per_candidate else "the request"} has no {field.type} field "{field.name}"'
