"""A server's answer, in the forms that the engine's result has."""

import base64
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import InputError
from fulmen.operators.types import SECOND, DType
from fulmen.planner.forms import CANDIDATES_PREFIX, not_a_number
from fulmen.planner.printing import as_html, as_text
from fulmen.serve.api.dense import DenseAnswer


class RemoteResult:
    """The features of one request. It owns its memory: later calls do not change it."""

    def __init__(self, answer: DenseAnswer) -> None:
        self._answer = answer
        #: The ID of the plan that computed it.
        self.plan: str = answer.plan
        self.at: datetime = answer.at
        #: The cause for each feature that is not ready, for one candidate or more.
        self.errors: dict[str, str] = answer.errors
        #: The same for all results with these names and types.
        self.layout: str = answer.layout.id
        #: None if the request had no list of candidates.
        self.candidate_count: int | None = answer.candidates
        self._shape = 1 if answer.candidates is None else answer.candidates, len(answer.layout.types)

    @property
    def names(self) -> list[str]:
        return list(self._answer.layout.types)

    @property
    def ready(self) -> NDArray[np.bool_]:
        """Shaped like `to_numpy()`: false where a value could not be computed. A null that was computed is ready."""
        ready, layout = np.ones(self._shape, np.bool_), self._answer.layout
        if self.errors:
            ready[:] = ~np.fromiter(map(self.errors.__contains__, layout.types), np.bool_)
        for name, bits in self._answer.ready_bits.items():
            places = layout.places[name]
            cells = np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8), count=len(ready) * len(places))
            ready[:, places] = cells.reshape(len(ready), len(places))
        return ready

    def to_dict(self) -> dict[str, Any]:
        """Each feature's value, with None for null, or a list of values where it varies by candidate."""
        return self._answer.to_dict()

    def to_numpy(self) -> NDArray[np.float64]:
        """A row for each candidate, or one row. Null is NaN, and a datetime is seconds since 1970."""
        lists = [(_known_type(name), places, values) for name, places, values in self._lists()]
        if pooled := [(places[0], dtype) for dtype, places, _ in lists if dtype.is_pooled]:
            place, dtype = min(pooled)
            raise not_a_number(self.names[place], dtype)
        matrix = np.empty(self._shape)
        for dtype, places, values in lists:
            plain = values.view(pa.int64()) if dtype is DType.DATETIME else values
            numbers = plain.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False).reshape(-1, len(places))
            matrix[:, places] = numbers / SECOND if dtype is DType.DATETIME else numbers
        return matrix

    def to_arrow(self) -> pa.Table:
        """A column for each feature, and a row for each candidate or else one row."""
        rows, arrays = self._shape[0], [None] * self._shape[1]
        for _, places, values in self._lists():
            by_row = np.arange(len(values)).reshape(-1, len(places))
            by_feature = values.take(np.broadcast_to(by_row, (rows, len(places))).ravel("F"))
            for number, place in enumerate(places.tolist()):
                arrays[place] = by_feature.slice(number * rows, rows)
        return pa.Table.from_arrays(arrays, names=self.names)

    def to_dense(self) -> pa.RecordBatch:
        """As it came: one fixed-size list for each type, its features in the order of `names`."""
        return self._answer.lists.replace_schema_metadata()

    def _lists(self) -> Iterator[tuple[str, NDArray[np.intp], pa.Array]]:
        for name, places in self._answer.layout.places.items():
            yield name, places, self._answer.values(name)

    def __repr__(self) -> str:
        return as_text(self, self._answer.layout.places)

    def _repr_html_(self) -> str:
        return as_html(self, self._answer.layout.places)


def _known_type(list_name: str) -> DType:
    spelling = list_name.removeprefix(CANDIDATES_PREFIX)
    try:
        return DType(spelling)
    except ValueError:
        raise InputError(
            f'The type "{spelling}" is newer than this client. Use to_dict() or to_arrow(), or upgrade Fulmen.'
        ) from None
