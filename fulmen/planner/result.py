"""The values of one run, and their forms for Python, NumPy, Arrow and the wire."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import DType, from_micros
from fulmen.planner.forms import CANDIDATES_PREFIX, not_a_number
from fulmen.planner.outputs import Values
from fulmen.planner.printing import Places, as_html, as_text

_LAYOUT_DIGITS = 16


class Columns:
    """What all results of one program have in common."""

    def __init__(
        self, plan_id: str, names: tuple[str, ...], types: tuple[DType, ...], per_candidate: Sequence[str]
    ) -> None:
        self.plan_id, self.names, self.types = plan_id, names, types
        self.layout = hashlib.sha256(orjson.dumps([names, types, per_candidate])).hexdigest()[:_LAYOUT_DIGITS]
        self.name_array = np.array(names, object)
        self.first_pooled = next((place for place, dtype in enumerate(types) if dtype.is_pooled), None)


class Result:
    """The features of one request. It owns its memory: later calls do not change it."""

    def __init__(
        self,
        columns: Columns,
        once: Values,
        each: Values | None,
        causes: tuple[str, ...],
        at: int,
        candidate_count: int | None,
        watermarks: Mapping[str, int],
    ) -> None:
        self._columns = columns
        # The values of the request are held once, however many candidates there are.
        self._once, self._each = once, each
        self._parts = (once,) if each is None else (once, each)
        self._causes = causes
        self._at = at
        #: None if the request had no list of candidates.
        self.candidate_count = candidate_count
        #: How far into the event log each lookup could see, by its node's ID.
        self.watermarks = watermarks
        self._rows = once.rows if candidate_count is None else candidate_count

    @property
    def names(self) -> list[str]:
        return list(self._columns.names)

    @property
    def plan(self) -> str:
        """The ID of the plan that computed it."""
        return self._columns.plan_id

    @property
    def layout(self) -> str:
        """The same for all results with these names and types."""
        return self._columns.layout

    @property
    def at(self) -> datetime:
        return from_micros(self._at)

    @property
    def nbytes(self) -> int:
        return sum([part.nbytes for part in self._parts])

    @property
    def ready(self) -> NDArray[np.bool_]:
        """Shaped like `to_numpy()`: false where a value could not be computed. A null that was computed is ready."""
        return self._side_by_side([part.status.T <= NULL for part in self._parts])

    @cached_property
    def errors(self) -> dict[str, str]:
        """The cause for each feature that is not ready, for one candidate or more."""
        if not (self._once.may_have_failed() or (self._each is not None and self._each.may_have_failed())):
            return {}
        worst = np.empty(len(self._columns.names), np.uint8)
        for part in self._parts:
            worst[part.outputs.positions] = part.status.max(axis=1, initial=VALID)
        failed = worst > NULL
        return dict(zip(self._columns.name_array[failed], np.array(self._causes, object)[worst[failed]], strict=True))

    def _side_by_side(self, matrices: Sequence[NDArray[Any]]) -> NDArray[Any]:
        if self._each is None and len(matrices[0]) == self._rows:
            return matrices[0]
        if not matrices[0].shape[-1] and self._each is not None:
            return matrices[1]
        whole = np.empty((self._rows, len(self._columns.names)), matrices[0].dtype)
        for part, matrix in zip(self._parts, matrices, strict=True):
            whole[:, part.outputs.positions] = matrix
        return whole

    def to_numpy(self) -> NDArray[np.float64]:
        """A row for each candidate, or one row. Null is NaN, and a datetime is seconds since 1970."""
        if (place := self._columns.first_pooled) is not None:
            raise not_a_number(self._columns.names[place], self._columns.types[place])
        return self._side_by_side([part.to_floats() for part in self._parts])

    def to_dict(self) -> dict[str, Any]:
        """Each feature's value, with None for null, or a list of values where it varies by candidate."""
        listed = np.empty(len(self._columns.names), object)
        for part in self._parts:
            objects = part.to_objects()
            is_single = part.rows == 1 and (part is self._once or self.candidate_count is None)
            listed[part.outputs.positions] = objects[:, 0] if is_single else np.fromiter(objects.tolist(), object)
        return dict(zip(self._columns.names, listed.tolist(), strict=True))

    def to_dict_in_pieces(self, piece_bytes: int, join: Callable[[Iterator[list[Any]]], Any]) -> dict[str, Any]:
        """`to_dict` for a request with candidates, in which `join` makes each list by candidate from its pieces.

        A `join` that encodes them never has more than about `piece_bytes` of those values as Python's objects.
        """
        listed = np.empty(len(self._columns.names), object)
        listed[self._once.outputs.positions] = self._once.to_objects()[:, 0]
        if self._each is not None:
            for place, pieces in groupby(self._each.to_object_pieces(piece_bytes), itemgetter(0)):
                listed[self._each.outputs.positions[place]] = join(map(itemgetter(1), pieces))
        return dict(zip(self._columns.names, listed.tolist(), strict=True))

    def to_arrow(self) -> pa.Table:
        """A column for each feature, and a row for each candidate or else one row."""
        rows, arrays = self._rows, [None] * len(self._columns.names)
        for part in self._parts:
            for dtype, places in part.outputs.places.items():
                values = part.of_type(dtype, "C")
                if part.rows != rows:
                    values = values.take(np.arange(len(places)).repeat(rows))
                for number, position in enumerate(part.outputs.positions[places].tolist()):
                    arrays[position] = values.slice(number * rows, rows)
        return pa.Table.from_arrays(arrays, names=self.names)

    def to_dense(self) -> pa.RecordBatch:
        """A row for the request, with one fixed-size list for each type, its features in the order of `names`.

        Features that vary by candidate stand apart, in a list that holds such a list for each candidate.
        """
        lists = {}
        for part in self._parts:
            for dtype, places in part.outputs.places.items():
                values = pa.FixedSizeListArray.from_arrays(part.of_type(dtype, "F"), len(places))
                if part is self._once:
                    lists[dtype.value] = values
                else:
                    offsets = np.arange(self._once.rows + 1, dtype=np.int32) * (part.rows // max(self._once.rows, 1))
                    lists[CANDIDATES_PREFIX + dtype] = pa.ListArray.from_arrays(offsets, values)
        return pa.RecordBatch.from_arrays(list(lists.values()), names=list(lists))

    def dense_buffers(self) -> list[tuple[NDArray[np.int64], NDArray[np.uint8]]] | None:
        """The values and validity bits of each list of `to_dense`, if those hold one request's numbers and times."""
        once = self._once
        if self._each is not None or once.rows != 1 or once.pooled or DType.BOOL in once.outputs.places:
            return None
        return list(map(once.dense_buffers, once.outputs.places))

    def dense_ready(self) -> dict[str, NDArray[np.bool_]]:
        """For each list of `to_dense`, which of its values are ready, in their order."""
        return {
            ("" if part is self._once else CANDIDATES_PREFIX) + dtype: part.status[places].ravel("F") <= NULL
            for part in self._parts
            for dtype, places in part.outputs.places.items()
        }

    def _dense_places(self) -> Places:
        return {
            ("" if part is self._once else CANDIDATES_PREFIX) + dtype: part.outputs.positions[places]
            for part in self._parts
            for dtype, places in part.outputs.places.items()
        }

    def __repr__(self) -> str:
        return as_text(self, self._dense_places())

    def _repr_html_(self) -> str:
        return as_html(self, self._dense_places())
