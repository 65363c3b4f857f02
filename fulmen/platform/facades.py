"""`fm.Engine` and `fm.Result`: all that users see of an engine and of an answer, so that the rest is free to change."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.planner.printing import Printable

# The client holds results too, and loads no kernels.
if TYPE_CHECKING:
    from fulmen.platform.engine import PlanEngine


class _Answer(Printable, Protocol):
    """The planner's result, or what the client decodes."""

    @property
    def plan(self) -> str: ...
    def to_dict(self) -> dict[str, Any]: ...
    def to_numpy(self) -> NDArray[np.float64]: ...
    def to_arrow(self) -> pa.Table: ...
    def _repr_html_(self) -> str: ...


class Result:
    """The features of one request, from an engine or a client. It owns its memory: later calls do not change it."""

    __slots__ = ("_inner", "_replica")

    def __init__(self, inner: _Answer, replica: str | None = None) -> None:
        self._inner, self._replica = inner, replica

    @property
    def names(self) -> list[str]:
        return self._inner.names

    @property
    def plan(self) -> str:
        """The ID of the plan that computed it."""
        return self._inner.plan

    @property
    def replica(self) -> str | None:
        """The name of the replica that answered a client. None from an engine."""
        return self._replica

    @property
    def at(self) -> datetime:
        """The request's time, in UTC."""
        return self._inner.at

    @property
    def errors(self) -> dict[str, str]:
        """The cause for each feature that is not ready, for one candidate or more."""
        return self._inner.errors

    @property
    def ready(self) -> NDArray[np.bool_]:
        """Shaped like `to_numpy()`: false where a value could not be computed. A null that was computed is ready."""
        return self._inner.ready

    def to_dict(self) -> dict[str, Any]:
        """Each feature's value, with None for null, or a list of values where it varies by candidate."""
        return self._inner.to_dict()

    def to_numpy(self) -> NDArray[np.float64]:
        """A row for each candidate, or one row. Null is NaN, and a datetime is seconds since 1970."""
        return self._inner.to_numpy()

    def to_arrow(self) -> pa.Table:
        """A column for each feature, and a row for each candidate or else one row."""
        return self._inner.to_arrow()

    def __repr__(self) -> str:
        return repr(self._inner)

    def _repr_html_(self) -> str:
        return self._inner._repr_html_()


class Engine:
    """The live features as one plan, in this process. It is thread-safe, and sees later ingests but not releases."""

    def __init__(self, inner: "PlanEngine") -> None:
        self._inner = inner

    @property
    def release(self) -> int:
        """The number of the release that it serves: 0 before the first."""
        return self._inner.release

    def warm(self) -> None:
        """Does now what would slow the first requests: lays out the steps, loads kernels and starts UDF workers."""
        self._inner.warm()

    def get(
        self,
        request: Mapping[str, object],
        candidates: Sequence[Mapping[str, object]] | pa.Table | None = None,
        at: datetime | str | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
    ) -> Result:
        """Computes a model's features, or some by name, glob or `name@3`, or all, from the rows before `at` (now).

        `candidates` is a list of dicts, an Arrow table or a DataFrame. Without it, one candidate's fields may stand in
        the request. A field that is left out makes the features that read it not ready. Other fields are ignored.
        """
        return Result(self._inner.get(request, candidates, at, features, model))

    def __repr__(self) -> str:
        return f"<engine of release {self.release}, with {len(self._inner.plan.names):,} features>"
