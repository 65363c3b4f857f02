"""A result, the engine's or the client's, as a short table for a terminal or a notebook. It loads no kernels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from html import escape
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import InputError
from fulmen.operators.types import DType, Kind
from fulmen.planner.spelling import spell_constant

# What the engine's result and the client's have to agree on. It loads no kernels.

#: In the dense form, starts the name of a list of features that vary by candidate.
CANDIDATES_PREFIX = "candidates."


def not_a_number(name: str, dtype: DType) -> InputError:
    what, fix = ("text", ".hash_bucket(n)") if dtype is DType.STR else (dtype, ".len() or .get(...)")
    return InputError(
        f'to_numpy() holds only numbers, and "{name}" is {what}: use to_dict() or to_arrow(), '
        f"leave it out with features=, or define it with {fix}"
    )


# A result, the engine's or the client's, as a short table for a terminal or a notebook. It loads no kernels.

_MAX_FEATURES = 20
_MAX_CANDIDATES = 5
_MAX_CAUSES = 3
_WIDEST_CELL = 48
_LONGEST_CAUSE = 300
_NOT_READY = "not ready"

#: For each list of the dense form, the places of its features among the names.
Places = Mapping[str, NDArray[np.integer]]


class Printable(Protocol):
    candidate_count: int | None

    @property
    def names(self) -> list[str]: ...
    @property
    def at(self) -> datetime: ...
    @property
    def errors(self) -> dict[str, str]: ...
    @property
    def ready(self) -> NDArray[np.bool_]: ...
    def to_dense(self) -> pa.RecordBatch: ...


class _Preview(NamedTuple):
    title: str
    #: The heading comes first. A value of the request stands once, in a row that is shorter for it.
    rows: list[list[str]]
    notes: list[str]


def as_text(result: Printable, places: Places) -> str:
    title, rows, notes = _preview(result, places)
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([title, *(lines if len(rows) > 1 else ()), *notes])


def as_html(result: Printable, places: Places) -> str:
    title, (heading, *rows), notes = _preview(result, places)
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


def _preview(result: Printable, places: Places) -> _Preview:
    names, errors, count = result.names, result.errors, result.candidate_count
    half = _MAX_FEATURES // 2
    is_cut = len(names) > _MAX_FEATURES
    shown = [*range(half), *range(len(names) - half, len(names))] if is_cut else list(range(len(names)))
    varies = count is not None and any(name.startswith(CANDIDATES_PREFIX) for name in places)
    headings = [f"candidate {number}" for number in range(min(count or 0, _MAX_CANDIDATES))] if varies else []
    cells = _cells(result, places, shown)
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
        notes.append(f"Not ready: {_short(first)}{others}: {_short(cause, _LONGEST_CAUSE)}")
    if len(causes) > _MAX_CAUSES:
        notes.append(f"{len(causes) - _MAX_CAUSES:,} more causes are in .errors.")
    candidates = "" if count is None else f" for {_counted(count, 'candidate')}"
    title = f"Result: {_counted(len(names), 'feature')}{candidates} at {result.at.isoformat()}"
    return _Preview(title + (f", {len(errors):,} not ready" if errors else ""), rows, notes)


def _cells(result: Printable, places: Places, shown: Sequence[int]) -> dict[int, list[str]]:
    """Each feature's type and values. Only these become Python objects."""
    dense, ready, cells = result.to_dense(), result.ready, {}
    for name, own in places.items():
        dtype, values = DType(name.removeprefix(CANDIDATES_PREFIX)), dense[name].flatten()
        rows = 1
        if name.startswith(CANDIDATES_PREFIX):
            rows, values = min(len(values), _MAX_CANDIDATES), values.flatten()
        for number in np.flatnonzero(np.isin(own, shown)).tolist():
            place = int(own[number])
            is_ready = ready[:rows, place] if len(ready) else [result.names[place] not in result.errors] * rows
            texts = (_short(_spelt_value(values[row * len(own) + number].as_py(), dtype)) for row in range(rows))
            cells[place] = [
                dtype.value,
                *(text if ok else _NOT_READY for text, ok in zip(texts, is_ready, strict=True)),
            ]
    return cells


def _spelt_value(value: object, dtype: DType) -> str:
    if isinstance(value, list):
        items = value[:_WIDEST_CELL]
        if dtype.kind is Kind.MAP:
            return "{" + ", ".join(f"{_spelt_value(key, dtype.element)}: {count}" for key, count in items) + "}"
        return "[" + ", ".join(_spelt_value(item, dtype.element) for item in items) + "]"
    if isinstance(value, float):
        return repr(float(f"{value:.6g}"))
    return value.isoformat() if isinstance(value, datetime) else spell_constant(value, dtype)


def _short(text: str, width: int = _WIDEST_CELL) -> str:
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[: width + 1])
    return shown if len(shown) <= width else shown[: width - 3] + "..."


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
