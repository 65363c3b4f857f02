"""`fm.Result` and `fm.Results`: what an engine and a client return, and how it is shown in a terminal or a notebook.

The client imports this module, so it loads no kernels.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from html import escape
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import InputError, counted
from fulmen.operators.types import DType, Kind
from fulmen.planner.spelling import spell_constant
from fulmen.planner.tensors import to_tensors

#: In the dense form, starts the name of a list of features that vary by candidate.
CANDIDATES_PREFIX = "candidates."


_MAX_FEATURES = 20
_MAX_CANDIDATES = 5
_MAX_CAUSES = 3
_MAX_CELL_WIDTH = 48
_MAX_CAUSE_LENGTH = 300
_NOT_READY = "not ready"

#: For each list of the dense form, the places of its features among the names.
Places = Mapping[str, NDArray[np.integer]]


class Result(ABC):
    """The features of one request, from an engine or a client. It owns its memory: later calls do not change it."""

    #: The name of the replica that answered a client. None from an engine.
    replica: str | None = None
    #: None if the request had no list of candidates.
    candidate_count: int | None

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The features, in the order of the columns."""

    @property
    @abstractmethod
    def plan(self) -> str:
        """The ID of the plan that computed it."""

    @property
    @abstractmethod
    def at(self) -> datetime:
        """The request's time, in UTC."""

    @property
    @abstractmethod
    def errors(self) -> dict[str, str]:
        """The cause for each feature that is not ready, for one candidate or more."""

    @property
    @abstractmethod
    def ready(self) -> NDArray[np.bool_]:
        """Shaped like `to_numpy()`: false where a value could not be computed. A null that was computed is ready."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Each feature's value, with None for null, or a list of values where it varies by candidate."""

    @abstractmethod
    def to_numpy(self) -> NDArray[np.float64]:
        """A row for each candidate, or one row. Null is NaN, and a datetime is seconds since 1970."""

    @abstractmethod
    def to_arrow(self) -> pa.Table:
        """A column for each feature, and a row for each candidate or else one row."""

    def to_tensors(self) -> dict[str, NDArray[Any]]:
        """An array for each feature, with a row for each candidate or else one row. See `fm.to_tensors`."""
        return to_tensors(self.to_arrow())

    @abstractmethod
    def _dense_form(self) -> tuple[pa.RecordBatch, Places]:
        """The values as one list for each type, and which features each list holds."""

    def __repr__(self) -> str:
        return _as_text(_preview(self, *self._dense_form()))

    def _repr_html_(self) -> str:
        return _as_html(_preview(self, *self._dense_form()))


class Results(Sequence[Result]):
    """A `Result` for each request of a `get_many`, in their order.

    The `to_` methods and `ready` stack those of all requests: a row for each candidate, or for a request with none.
    """

    def __init__(self, candidate_counts: Sequence[int | None]) -> None:
        #: For each request. None for one that had no list of candidates.
        self.candidate_counts = candidate_counts
        #: Request `i` has the rows from `offsets[i]` up to `offsets[i + 1]`.
        self.offsets = row_offsets(candidate_counts)

    @abstractmethod
    def result(self, number: int) -> Result:
        """One request's. Indexing gives the same."""

    @abstractmethod
    def _stack(self, owners: NDArray[np.int64]) -> Result:
        """The values of all rows, given the request of each."""

    @property
    @abstractmethod
    def errors(self) -> dict[int, dict[str, str]]:
        """By a request's number, the cause for each of its features that is not ready. Other requests are left out."""

    @cached_property
    def _stacked(self) -> Result:
        return self._stack(np.arange(len(self)).repeat(np.diff(self.offsets)))

    @property
    def names(self) -> list[str]:
        """The features, in the order of the columns."""
        return self._stacked.names

    @property
    def ready(self) -> NDArray[np.bool_]:
        """Shaped like `to_numpy()`: false where a value could not be computed."""
        ready = np.ones((self.offsets[-1], len(self.names)), np.bool_)
        for number in self.errors:
            ready[self.offsets[number] : self.offsets[number + 1]] = self[number].ready
        return ready

    def to_dicts(self) -> list[dict[str, Any]]:
        """Each request's `to_dict()`."""
        return [result.to_dict() for result in self]

    def to_numpy(self) -> NDArray[np.float64]:
        return self._stacked.to_numpy()

    def to_arrow(self) -> pa.Table:
        return self._stacked.to_arrow()

    def to_tensors(self) -> dict[str, NDArray[Any]]:
        return self._stacked.to_tensors()

    def __len__(self) -> int:
        return len(self.candidate_counts)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        numbers = range(len(self))[index]
        return self.result(numbers) if isinstance(numbers, int) else list(map(self.result, numbers))

    def __repr__(self) -> str:
        failed = f", {len(self.errors):,} of them with values that are not ready" if self.errors else ""
        return f"Results: {counted(len(self.names), 'feature')} for {counted(len(self), 'request')}{failed}"


def row_offsets(candidate_counts: Sequence[int | None]) -> NDArray[np.int64]:
    """Where each request's rows start, and where the last one's end. With no list of candidates, it has one row."""
    return np.cumsum([0, *(1 if count is None else count for count in candidate_counts)])


def not_a_number(name: str, dtype: DType) -> InputError:
    what, fix = ("text", ".hash_bucket(n)") if dtype is DType.STR else (dtype, ".len() or .get(...)")
    return InputError(
        f'to_numpy() holds only numbers, and "{name}" is {what}: use to_dict(), to_arrow() or to_tensors(), '
        f"leave it out with features=, or define it with {fix}"
    )


class _Preview(NamedTuple):
    title: str
    #: The heading comes first. A value of the request stands once, in a row that is shorter for it.
    rows: list[list[str]]
    notes: list[str]


def _as_text(preview: _Preview) -> str:
    title, rows, notes = preview
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([title, *(lines if len(rows) > 1 else ()), *notes])


def _as_html(preview: _Preview) -> str:
    title, (heading, *rows), notes = preview
    lines = ["<tr>" + "".join(f'<th style="text-align:left">{escape(cell)}</th>' for cell in heading) + "</tr>"]
    for row in rows:
        spans = [*[1] * (len(row) - 1), len(heading) - len(row) + 1]
        lines.append("<tr>" + "".join(map(_html_cell, row, spans)) + "</tr>")
    below = "".join(f"<div><small>{escape(note)}</small></div>" for note in notes)
    # The classes keep a notebook from reading text between dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(title)}</b><table>{"".join(lines)}</table>{below}</div>'
    )


def _html_cell(text: str, span: int) -> str:
    look = {_NOT_READY: "color:#d1453b", "None": "opacity:.6"}.get(text, "")
    return f'<td colspan="{span}" style="text-align:left;font-family:monospace;{look}">{escape(text)}</td>'


def _preview(result: Result, dense: pa.RecordBatch, places: Places) -> _Preview:
    names, errors, count = result.names, result.errors, result.candidate_count
    half = _MAX_FEATURES // 2
    is_cut = len(names) > _MAX_FEATURES
    shown = [*range(half), *range(len(names) - half, len(names))] if is_cut else list(range(len(names)))
    varies = count is not None and any(name.startswith(CANDIDATES_PREFIX) for name in places)
    headings = [f"candidate {number}" for number in range(min(count or 0, _MAX_CANDIDATES))] if varies else []
    cells = _cells(result, dense, places, shown)
    rows = [["feature", "type", *(headings or ["value"])], *([_short(names[at]), *cells[at]] for at in shown)]
    notes = []
    if is_cut:
        rows.insert(1 + half, ["...", "", "..."])
        notes.append(f"{len(names) - _MAX_FEATURES:,} more features are not shown.")
    if varies and (count or 0) > _MAX_CANDIDATES:
        notes.append(f"{(count or 0) - _MAX_CANDIDATES:,} more candidates are not shown.")
    causes = Counter(errors.values())
    for cause, times in causes.most_common(_MAX_CAUSES):
        first = next(name for name, its_cause in errors.items() if its_cause == cause)
        others = f" and {times - 1:,} more" if times > 1 else ""
        notes.append(f"Not ready: {_short(first)}{others}: {_short(cause, _MAX_CAUSE_LENGTH)}")
    if len(causes) > _MAX_CAUSES:
        notes.append(f"{len(causes) - _MAX_CAUSES:,} more causes are in .errors.")
    candidates = "" if count is None else f" for {counted(count, 'candidate')}"
    title = f"Result: {counted(len(names), 'feature')}{candidates} at {result.at.isoformat()}"
    return _Preview(title + (f", {len(errors):,} not ready" if errors else ""), rows, notes)


def _cells(result: Result, dense: pa.RecordBatch, places: Places, shown: Sequence[int]) -> dict[int, list[str]]:
    """Each feature's type and values. Only these become Python objects."""
    ready, cells = result.ready, {}
    for name, positions in places.items():
        dtype, values = DType(name.removeprefix(CANDIDATES_PREFIX)), dense[name].flatten()
        rows = 1
        if name.startswith(CANDIDATES_PREFIX):
            rows, values = min(len(values), _MAX_CANDIDATES), values.flatten()
        for number in np.flatnonzero(np.isin(positions, shown)).tolist():
            place = int(positions[number])
            is_ready = ready[:rows, place] if len(ready) else [result.names[place] not in result.errors] * rows
            texts = (_short(_spelt_value(values[row * len(positions) + number].as_py(), dtype)) for row in range(rows))
            cells[place] = [
                dtype.value,
                *(text if ok else _NOT_READY for text, ok in zip(texts, is_ready, strict=True)),
            ]
    return cells


def _spelt_value(value: object, dtype: DType) -> str:
    if isinstance(value, list):
        items = value[:_MAX_CELL_WIDTH]
        if dtype.kind is Kind.MAP:
            return "{" + ", ".join(f"{_spelt_value(key, dtype.element)}: {count}" for key, count in items) + "}"
        return "[" + ", ".join(_spelt_value(item, dtype.element) for item in items) + "]"
    if isinstance(value, float):
        return repr(float(f"{value:.6g}"))
    return value.isoformat() if isinstance(value, datetime) else spell_constant(value, dtype)


def _short(text: str, width: int = _MAX_CELL_WIDTH) -> str:
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[: width + 1])
    return shown if len(shown) <= width else shown[: width - 3] + "..."
