"""The process that runs UDFs. Columns pass between it and its parent in Arrow's IPC format.

to the worker                                  from the worker
                                               "ready", once it has started
("load", number, name, source, result type)    "ready"
("call", number, seconds, arguments)           (each row's value and the number of its cause, the causes)
                                               "importing", whenever a module is imported for the first time
"""

import __future__

import ast
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.operators.types import TIME_MAX, TIME_MIN
from fulmen.platform.runtime.process import Channel

# A message may quote each row's value, but a run has only a few status codes for causes, so their number is bounded.
_MAX_MESSAGES = 16
_MAX_CAUSES = 32
_MAX_MESSAGE_LENGTH = 300


def encode(columns: Sequence[pa.Array]) -> pa.Buffer:
    batch = pa.RecordBatch.from_arrays(columns, names=[str(place) for place in range(len(columns))])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return sink.getvalue()


def decode(body: pa.Buffer) -> list[pa.Array]:
    # Through a read-only view: a function that wrote to its arguments would change what a second try is given.
    return list(pa.ipc.open_stream(pa.py_buffer(memoryview(body).toreadonly())).read_next_batch().columns)


class WrongResultError(Exception):
    """Its text follows the UDF's name."""


class WrongLengthError(WrongResultError):
    """No row is to blame. Smaller batches are not tried, since for some the length may be right by chance."""


def _as_declared(result: object, wanted: pa.DataType, rows: int) -> pa.Array:
    """Checks what a function returned, and gives it the declared type."""
    array = _as_array(result)
    if len(array) != rows:
        raise WrongLengthError(f"returned the wrong length: {len(array)} values for {rows} rows")
    if not _fits(array.type, wanted):
        raise WrongResultError(f"returned the wrong type: {array.type}, where {wanted} is declared")
    if array.null_count == rows:
        return pa.nulls(rows, wanted)
    array.validate(full=True)
    if pa.types.is_timestamp(array.type) and array.type.unit == "ns":
        array = pc.floor_temporal(array.cast(pa.timestamp("ns")), unit="microsecond")
    # An int too large for a float to hold exactly is rounded, as everywhere else.
    array = array.cast(wanted, safe=not pa.types.is_floating(wanted))
    _check_times(array)
    return array


def _as_array(result: object) -> pa.Array:
    if isinstance(result, np.ndarray) and result.ndim == 1:
        result = pa.array(result)
    elif isinstance(result, np.ndarray) and result.ndim == 2 and result.shape[1]:
        result = pa.FixedSizeListArray.from_arrays(pa.array(result.ravel()), result.shape[1])
    elif isinstance(result, pa.ChunkedArray):
        result = result.combine_chunks()
    if not isinstance(result, pa.Array):
        raise WrongResultError(f"returned the wrong type: {type(result).__name__}, not an Arrow array")
    return result.dictionary_decode() if pa.types.is_dictionary(result.type) else result


def _fits(given: pa.DataType, wanted: pa.DataType) -> bool:
    """By type alone, so that no value decides it: a float is never an int, even if it is whole."""
    types = pa.types
    if types.is_null(given) or given == wanted:
        return True
    if types.is_integer(given):
        return bool(types.is_integer(wanted) or types.is_floating(wanted))
    if types.is_map(given) and types.is_map(wanted):
        return _fits(given.key_type, wanted.key_type) and _fits(given.item_type, wanted.item_type)
    if types.is_fixed_size_list(given) and types.is_fixed_size_list(wanted) and given.list_size != wanted.list_size:
        return False
    if _is_list(given) and _is_list(wanted):
        return _fits(given.value_type, wanted.value_type)
    return any(kind(given) and kind(wanted) for kind in (types.is_floating, types.is_timestamp, _is_text))


def _is_text(given: pa.DataType) -> bool:
    return given in (pa.string(), pa.large_string(), pa.string_view())


def _is_list(given: pa.DataType) -> bool:
    return isinstance(given, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _check_times(array: pa.Array) -> None:
    while pa.types.is_nested(array.type):
        array = array.keys if pa.types.is_map(array.type) else array.flatten()
    if pa.types.is_timestamp(array.type) and array.null_count < len(array):
        extremes = pc.min_max(array.cast(pa.int64())).as_py()
        if extremes["min"] < TIME_MIN or extremes["max"] > TIME_MAX:
            raise OverflowError("the result is a time outside the years 1 to 9999")


def _describe(error: BaseException) -> str:
    """What follows the UDF's name in a cause."""
    if isinstance(error, WrongResultError):
        return str(error)
    message = str(error)[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
    return f"raised {type(error).__name__}: {message}".removesuffix(": ")


class Evaluation:
    """Calls a function on a batch and, if it raises, finds the rows that are to blame.

    `run` gives each row's value and the number of its cause, counted from 1 in `causes`, or else 0.
    """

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
            return _as_declared(self._function(*columns), self._returns, len(columns[0]))
        except BaseException as error:  # sys.exit() too
            return error.with_traceback(None)

    def _fails_for_any_row(self, error: BaseException, columns: Sequence[pa.Array]) -> bool:
        if isinstance(error, WrongLengthError):
            return True
        # An empty batch is tried only for these errors, since a function that checks its values may refuse one too.
        suspect = isinstance(error, ImportError | NameError | WrongResultError)
        return suspect and repr(self._attempt([column[:0] for column in columns])) == repr(error)

    def _halve(self, columns: Sequence[pa.Array], first_error: BaseException) -> tuple[pa.Array, NDArray[np.uint8]]:
        """Searches the last rows first, since those are the newest events, which most windows hold."""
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
        if cause not in self.causes and len(self.causes) >= _MAX_MESSAGES:
            kind = type(error).__name__ if len(self.causes) < _MAX_CAUSES else "an exception"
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


class _UdfServer:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._functions: dict[int, tuple[Callable[..., Any], pa.DataType]] = {}
        self._imported: set[str] = set()
        self._in_progress: Evaluation | None = None
        self._identity = os.getpid(), threading.get_ident()

    def serve(self) -> None:
        self._channel.send("ready")
        while True:
            kind, *arguments = self._channel.receive()
            self._channel.send(self._load(*arguments) if kind == "load" else self._call(*arguments))

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As an import hook it finds nothing, and only restarts the clock: libraries import much on first use."""
        if self._in_progress and name not in self._imported and self._identity == (os.getpid(), threading.get_ident()):
            self._imported.add(name)
            self._in_progress.restart_clock()
            self._channel.send("importing")

    def _load(self, number: int, name: str, source: str, returns: pa.DataType) -> str:
        self._functions[number] = _define(name, source), returns
        return "ready"

    def _call(self, number: int, seconds: float, arguments: pa.Buffer) -> tuple[pa.Buffer, list[str]]:
        evaluation = self._in_progress = Evaluation(*self._functions[number], seconds)
        values, failures = evaluation.run(decode(arguments))
        self._in_progress = None
        return encode([values, pa.array(failures)]), evaluation.causes


def _define(name: str, source: str) -> Callable[..., Any]:
    """The function, with its imports done ahead. One that cannot be defined is tried again by each call."""

    def run_source() -> Callable[..., Any]:
        namespace: dict[str, Any] = {"__name__": "__main__"}
        # Annotations are not evaluated, as the author's file may have asked.
        exec(compile(source, f"<udf {name}>", "exec", __future__.annotations.compiler_flag), namespace)
        function: Callable[..., Any] = namespace[name]
        return function

    try:
        for statement in ast.walk(ast.parse(source)):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                # The call reports a missing module, if it gets that far.
                with suppress(Exception):
                    exec(ast.unparse(statement), {})
        return run_source()
    except BaseException:
        return lambda *columns: run_source()(*columns)


def serve(parent: Channel) -> None:
    # Arrow imports pandas on its first conversion, which no request should wait for.
    pa.array([0])
    server = _UdfServer(parent)
    sys.meta_path.insert(0, server)
    server.serve()
