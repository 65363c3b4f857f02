"""Runs a model's ONNX file on the values of its columns, in the same way for a request, a backfill and a release.

A `Scorer` matches the file's inputs with the columns when it is made, and tries the file on a few made-up rows. So one
that exists fits its columns, and knows the types and shapes of its outputs.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import ConfigError, DefinitionError, FulmenError, NotFoundError, NotReadyError, listed, suggestion
from fulmen.operators.types import CAUSES, DType, Kind
from fulmen.planner.references import split_reference
from fulmen.planner.result import Result
from fulmen.planner.tensors import from_tensor, to_tensors
from fulmen.platform.runtime.process import Channel
from fulmen.platform.settings import require_extra

Tensors = dict[str, NDArray[Any]]
Shape = tuple[int, ...]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMPY_NAMES = {"float": "float32", "double": "float64", "float16": "float16", "bool": "bool", "string": "object"}
_TENSOR_TYPES = {f"tensor({name})": np.dtype(_NUMPY_NAMES.get(name, name)) for name in (*_NUMPY_NAMES, *_INTEGERS)}
#: What a classifier's ZipMap gives: for each row, a dict from each class to its probability.
_CLASS_MAPS = ("seq(map(int64,tensor(float)))", "seq(map(string,tensor(float)))")
#: By NumPy's kind of an input, the values that it takes without losing their meaning.
_TAKES = {
    "f": (DType.FLOAT, DType.INT, DType.BOOL, DType.DATETIME),
    "i": (DType.INT, DType.BOOL),
    "u": (DType.INT, DType.BOOL),
    "b": (DType.BOOL,),
    "O": (DType.STR,),
}
#: An odd number, which an axis that is not the rows' is unlikely to have.
_PROBE_ROWS = 7
#: The most values in one call on a table, and in one batch of a file that fixes its batch size.
_VALUES_AT_ONCE = 1 << 20
_MAX_BATCH_VALUES = 1 << 26
_LOG_FATAL_ONLY = 4
_MAX_CAUSE_CHARACTERS = 400
#: How onnxruntime's messages begin, and where they name its own source code.
_RUNTIME_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h):\d+ ")


class NoScoreError(NotReadyError):
    """`causes` has the columns at fault, or else the model."""

    def __init__(self, model: str, causes: Mapping[str, str], *, is_lasting: bool) -> None:
        first, *others = causes
        also = f" Also: {listed(others)}." if others else ""
        super().__init__(f'The model {model} gives no score, since "{first}" {causes[first].rstrip(".")}.{also}')
        self.model, self.causes = model, dict(causes)
        #: The same request would fail again.
        self.is_lasting = is_lasting

    def __reduce__(self) -> tuple[Any, ...]:
        return NotReadyError, self.args


def no_weights(model: str) -> NotFoundError:
    return NotFoundError(f'the model "{model}" has no ONNX file, and so no score. Name one with onnx=.')


class Weights(NamedTuple):
    """A model's ONNX file with the types of its columns, from which another process can make a `Scorer`."""

    model: str
    content: bytes
    columns: Mapping[str, DType]

    def load(self) -> "Scorer":
        try:
            return Scorer(self)
        except DefinitionError as error:
            raise ConfigError(f"The ONNX file of the model {self.model} {error}") from None


class _ModelInput(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    #: Their values stand side by side in it.
    columns: tuple[str, ...]
    #: Of one row.
    shape: Shape


class Scorer:
    """Thread-safe. Making one raises DefinitionError if the file is no ONNX model, or does not fit the columns."""

    def __init__(self, weights: Weights) -> None:
        self.model, content, columns = weights
        self._session = _open_session(self.model, content)
        declared = self._session.get_inputs()
        self._inputs = _match_inputs(declared, columns)
        #: None if the file takes any number of rows.
        self._batch = _batch_size(declared)
        #: Plain numbers into floats of one type, which is the usual case, are taken from one matrix.
        self._takes_floats = (
            len({entry.dtype for entry in self._inputs}) == 1
            and self._inputs[0].dtype.kind == "f"
            and not any(dtype.is_pooled for dtype in columns.values())
        )
        self._places = {name: place for place, name in enumerate(columns)}
        self._read = list(dict.fromkeys(name for entry in self._inputs for name in entry.columns))
        self._never_null = {name: entry for entry in self._inputs if entry.dtype.kind != "f" for name in entry.columns}
        #: How many values the inputs and the outputs have for one row.
        self.width = sum(math.prod(entry.shape) for entry in self._inputs)
        if (self._batch or _PROBE_ROWS) * self.width > _MAX_BATCH_VALUES:
            raise DefinitionError(f"takes more than {_MAX_BATCH_VALUES:,} values in one batch.")
        #: The outputs for no rows. An axis whose length is not known has none.
        self._empty = {output.name: _declared_output(output) for output in self._session.get_outputs()}
        self._probe()
        self.width += sum(math.prod(empty.shape[1:]) for empty in self._empty.values())

    def _probe(self) -> None:
        try:
            for rows in (1, _PROBE_ROWS):
                feeds = {
                    entry.name: np.full((rows, *entry.shape), "1" if entry.dtype.kind == "O" else 1, entry.dtype)
                    for entry in self._inputs
                }
                self._empty = {name: values[:0] for name, values in self._run(feeds, rows).items()}
        except NoScoreError as error:
            # An encoder that takes only the categories that it was trained on refuses any made-up row.
            if "Unknown Category" not in (cause := error.causes[self.model]):
                raise DefinitionError(f"was tried on rows of ones, and {cause}") from None

    def predict(self, result: Result) -> Tensors:
        """Each output, with a row for each of the result's. Raises NoScoreError unless every row gets a score."""
        if result.candidate_count == 0:
            return {name: empty.copy() for name, empty in self._empty.items()}
        if result.errors:
            causes = {name: f"is not ready: {cause}" for name, cause in result.errors.items()}
            raise NoScoreError(self.model, causes, is_lasting=all(map(_is_the_requests_fault, result.errors.values())))
        rows = result.candidate_count or 1
        if self._takes_floats:
            return self._run(self._float_feeds(result.to_numpy()), rows)
        # A column that no input reads may be no tensor.
        reads_all = len(self._read) == len(self._places)
        tensors = result.to_tensors() if reads_all else to_tensors(result.to_arrow().select(self._read))
        return self._predict_tensors(tensors, rows)

    def score_table(self, table: pa.Table, ready: NDArray[np.bool_] | None = None) -> list[pa.ChunkedArray]:
        """A column for each of `fields`. With `ready`, the rows that are not, or have a null that the file cannot take,
        get null. Without, such a null raises NoScoreError, as any other row that gets no score does either way.
        """
        table = table.select(self._read)
        scored = np.ones(len(table), np.bool_) if ready is None else ready.copy()
        for name in () if ready is None else self._never_null:
            scored &= table[name].is_valid().to_numpy(zero_copy_only=False)
        usable, step = table if scored.all() else table.filter(scored), max(1, _VALUES_AT_ONCE // self.width)
        pieces = (usable.slice(start, step) for start in range(0, len(usable), step))
        parts = [self._predict_tensors(to_tensors(piece), len(piece)) for piece in pieces]
        columns = [
            pa.chunked_array([from_tensor(part[name]).cast(field.type) for part in parts], field.type)
            for name, field in zip(self._empty, self.fields, strict=True)
        ]
        if usable is table:
            return columns
        places = pa.array(scored.cumsum() - 1, mask=~scored)
        return [column.take(places) for column in columns]

    def scorable(self, table: pa.Table, ready: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Those of the `ready` rows on which `score_table` does not raise. It finds the others by halving."""
        try:
            self.score_table(table, ready)
        except NoScoreError:
            if (half := len(table) // 2) == 0:
                return np.zeros(1, np.bool_)
            return np.hstack([self.scorable(table[:half], ready[:half]), self.scorable(table[half:], ready[half:])])
        return ready

    @property
    def fields(self) -> list[pa.Field]:
        """The columns that a backfill adds, named as in "ranker.probabilities"."""
        fields = []
        for name, empty in self._empty.items():
            kind = pa.string() if empty.dtype.kind == "O" else pa.from_numpy_dtype(empty.dtype)
            for length in reversed(empty.shape[1:]):
                kind = pa.list_(kind, length or -1)
            fields.append(pa.field(f"{split_reference(self.model)[0]}.{name}", kind))
        return fields

    def _predict_tensors(self, tensors: Tensors, rows: int) -> Tensors:
        if nulls := [name for name in self._never_null if _has_null(tensors[name])]:
            advice = "which has no NaN. Define the feature with fill_null()"
            causes = {name: f"is null, and {_described(self._never_null[name])}, {advice}" for name in nulls}
            raise NoScoreError(self.model, causes, is_lasting=True)
        return self._run(self._feeds(tensors, rows), rows)

    # A number beyond the range of a float32 becomes infinite, as it does in training.
    @np.errstate(over="ignore")
    def _float_feeds(self, matrix: NDArray[np.float64]) -> Tensors:
        first, rows = self._inputs[0], len(matrix)
        if len(self._inputs) == 1:
            return {first.name: matrix.astype(first.dtype, copy=False).reshape(rows, *first.shape)}
        columns, places = matrix.T.astype(first.dtype, "C"), self._places
        return {name: columns[places[column]].reshape(rows, *shape) for name, _, (column,), shape in self._inputs}

    @np.errstate(over="ignore")
    def _feeds(self, tensors: Tensors, rows: int) -> Tensors:
        feeds = {}
        for entry in self._inputs:
            values = tensors[entry.columns[0]]
            if len(entry.columns) > 1:
                values = np.hstack([tensors[name].reshape(rows, -1) for name in entry.columns])
            converted = values.astype(entry.dtype, "C", copy=False)
            if converted is not values and entry.dtype.kind in "iu" and not np.array_equal(converted, values):
                cause = f"has a value that is out of range, as {_described(entry)}"
                raise NoScoreError(self.model, {listed(entry.columns): cause}, is_lasting=True)
            feeds[entry.name] = converted.reshape(rows, *entry.shape)
        return feeds

    def _run(self, feeds: Tensors, rows: int) -> Tensors:
        if self._batch in (None, rows):
            return self._run_batch(feeds, rows)
        assert self._batch is not None
        parts = []
        for start in range(0, rows, self._batch):
            # The last batch is filled up with copies of the last row.
            taken = np.arange(start, start + self._batch).clip(max=rows - 1)
            parts.append(self._run_batch({name: values[taken] for name, values in feeds.items()}, self._batch))
        return {name: np.concatenate([part[name] for part in parts])[:rows] for name in parts[0]}

    def _run_batch(self, feeds: Tensors, rows: int) -> Tensors:
        try:
            answers = self._session.run(None, feeds)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise NoScoreError(self.model, {self.model: f"failed: {_cause(error)}"}, is_lasting=True) from None
        outputs = {}
        for name, values in zip(self._empty, answers, strict=True):
            if isinstance(values, list):
                flat = np.fromiter(chain.from_iterable(map(dict.values, values)), np.float32)
                values = flat.reshape(len(values), -1)
            if values.shape[:1] != (rows,):
                if rows != 1:
                    cause = (
                        f'gave its output "{name}" the shape {list(values.shape)} for {rows} rows, not one for each.'
                    )
                    raise NoScoreError(self.model, {self.model: cause}, is_lasting=True)
                # The file squeezes out an axis of length one.
                values = values[np.newaxis]
            outputs[name] = values
        return outputs


def try_weights(parent: Channel, model: str, content: bytes, columns: Mapping[str, DType]) -> None:
    """For a release's child process. It says that it has started, and then why the file does not fit, or None."""
    parent.send(None)
    try:
        Scorer(Weights(model, content, columns))
    except FulmenError as error:
        parent.send(str(error))
    else:
        parent.send(None)


def _open_session(model: str, content: bytes) -> Any:
    require_extra("onnxruntime", "onnx", model, "The ONNX file of the model")
    # onnxruntime reports to its makers unless this is set before it starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # It runs in the caller's thread. A pool would spin between requests, and compete with the other replicas.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _LOG_FATAL_ONLY
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # A release puts external data into the file. By default, any that was left would be read from the working folder.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    with refusing_as_no_model():
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)


@contextmanager
def refusing_as_no_model() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DefinitionError(f"is no ONNX model that onnxruntime can load: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    text = " ".join(_RUNTIME_NOISE.sub("", str(error)).split())
    return text if len(text) <= _MAX_CAUSE_CHARACTERS else f"...{text[-_MAX_CAUSE_CHARACTERS:]}"


def _is_the_requests_fault(cause: str) -> bool:
    return cause in CAUSES or cause.startswith(("the request has no ", "a candidate has no "))


def _has_null(tensor: NDArray[Any]) -> bool:
    """For a column of ints, bools or text. `to_tensors` makes floats of the first two if one is null."""
    return tensor.dtype.kind == "f" or (tensor.dtype.kind == "O" and None in tensor.ravel().tolist())


def _described(entry: _ModelInput) -> str:
    return f'the input "{entry.name}" is {"text" if entry.dtype.kind == "O" else entry.dtype}'


def _match_inputs(declared: Sequence[Any], columns: Mapping[str, DType]) -> list[_ModelInput]:
    if not declared:
        raise DefinitionError("has no input.")
    if len(declared) == 1:
        return [_fitted(declared[0], columns)]
    inputs = []
    for entry in declared:
        if (column := _column_named(entry.name, columns)) is None:
            raise DefinitionError(
                f'has several inputs, so each has to be named after a column, and "{entry.name}" is not.'
                f"{suggestion(entry.name, columns)}"
            )
        inputs.append(_fitted(entry, {column: columns[column]}))
    return inputs


def _column_named(name: str, columns: Mapping[str, DType]) -> str | None:
    """A pinned column may go without its version, and exporters put "_" for the punctuation in a name."""
    if name in columns:
        return name
    found = [column for column in columns if name in (split_reference(column)[0], re.sub(r"\W", "_", column))]
    return found[0] if len(found) == 1 else None


def _fitted(declared: Any, columns: Mapping[str, DType]) -> _ModelInput:
    if (dtype := _TENSOR_TYPES.get(declared.type)) is None:
        raise DefinitionError(f'has an input "{declared.name}" of the type {declared.type}, which no feature has.')
    entry, shapes = _ModelInput(declared.name, dtype, tuple(columns), ()), []
    for column, column_type in columns.items():
        element, shape = _as_tensor(column, column_type)
        if element not in _TAKES[dtype.kind]:
            raise DefinitionError(f'cannot take the column "{column}", which is {column_type}: {_described(entry)}.')
        shapes.append(shape)
    width = sum(map(math.prod, shapes))
    natural = shapes[0] if len(shapes) == 1 and shapes[0] else (width,)
    if not declared.shape:
        return entry._replace(shape=natural)
    lengths = [length if isinstance(length, int) else None for length in declared.shape[1:]]
    known = math.prod(length for length in lengths if length is not None)
    if len(lengths) == len(natural) and lengths.count(None) > 1:
        shape = tuple(own if length is None else length for length, own in zip(lengths, natural, strict=True))
    else:
        shape = tuple(width // max(known, 1) if length is None else length for length in lengths)
    if math.prod(shape) != width:
        has = f'the column "{entry.columns[0]}" has' if len(columns) == 1 else f"the {len(columns):,} columns have"
        raise DefinitionError(
            f'has an input "{entry.name}" of the shape {declared.shape}, which takes {known:,} for each row, '
            f"and {has} {width:,} {'value' if width == 1 else 'values'}."
        )
    return entry._replace(shape=shape)


def _as_tensor(column: str, dtype: DType) -> tuple[DType, Shape]:
    """The type of a column's single values, and their shape in one row."""
    shape, element = [], dtype
    while element.kind is not Kind.PLAIN:
        if (length := element.width if element.kind is Kind.VECTOR else element.length) is None:
            raise DefinitionError(
                f'cannot take the column "{column}", which is {dtype} and differs in length from row to row. '
                "Define a list with .pad(n, value), or take a map's values with .get(key)."
            )
        shape.append(length)
        element = element.element
    return element, tuple(shape)


def _batch_size(declared: Sequence[Any]) -> int | None:
    sizes = {entry.shape[0] for entry in declared if entry.shape and isinstance(entry.shape[0], int)}
    if len(sizes) > 1 or 0 in sizes:
        raise DefinitionError(f"has inputs for {' and '.join(map(str, sorted(sizes)))} rows, which no batch fits.")
    return next(iter(sizes), None)


def _declared_output(output: Any) -> NDArray[Any]:
    if output.type in _CLASS_MAPS:
        return np.empty((0, 0), np.float32)
    if output.type not in _TENSOR_TYPES:
        raise DefinitionError(f'has an output "{output.name}" of the type {output.type}, which is no array.')
    lengths = [length if isinstance(length, int) else 0 for length in output.shape[1:]]
    return np.empty((0, *lengths), _TENSOR_TYPES[output.type])
