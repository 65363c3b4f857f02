"""How far a feature's values have moved, on the same requests."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.jobs.release.docket import Limits
from fulmen.jobs.release.report import NOT_SAMPLED
from fulmen.operators.node import Node


@dataclass
class Comparison:
    """A changed feature against its live version, for one model.

    It is given samples in turn, and the first on which the live version varies decides. A constant one gives no
    spread to measure by and hides a change of scale, so a shift on it counts only if no other sample varies. The
    exception is a holdout, whose requests are known to be real.
    """

    change: int
    old: Node
    new: Node
    limits: Limits
    is_decided: bool = False
    shifts: list[str] = field(default_factory=list)
    holdout_warning: str | None = None
    _constant_requests: int = 0

    @property
    def outputs(self) -> dict[str, Node]:
        return {f"old {self.change}": self.old, f"new {self.change}": self.new}

    def add(self, table: pa.Table, *, is_holdout: bool = False) -> None:
        """The table has the columns of `outputs`."""
        old, new = (table[name].combine_chunks() for name in self.outputs)
        requests = "rows of the holdout" if is_holdout else "sampled requests"
        found = list(shifts(old, new, [self.limits], requests))
        if varies(old) or (is_holdout and found):
            self.is_decided, self.shifts = True, found
        elif is_holdout:
            self.holdout_warning = f"it is constant on the holdout of the model {self.limits.model}."
        else:
            self.shifts, self._constant_requests = self.shifts or found, len(old)

    def warnings(self) -> Iterator[str]:
        if self.holdout_warning:
            yield self.holdout_warning
        if not self.is_decided and self._constant_requests:
            yield f"it is constant on {self._constant_requests:,} sampled requests, so a shift may have gone unseen."
        elif not self.is_decided:
            yield NOT_SAMPLED


def varies(values: pa.Array) -> bool:
    """Whether a sample has two different values, not counting null."""
    return len(pc.unique(_plain(values))) > 1


def shifts(old: pa.Array, new: pa.Array, limits: Sequence[Limits], sample: str = "sampled requests") -> Iterator[str]:
    """What exceeds each model's thresholds."""
    before, after = old.null_count / len(old), new.null_count / len(new)
    shift, unit = distance(old, new)
    empty_before, empty_after = _count_empty(old), _count_empty(new)
    requests = f"on {len(old):,} {sample}"
    for model, max_null_change, max_shift, *_ in limits:
        if abs(new.null_count - old.null_count) > max_null_change * len(old):
            yield (
                f"its null rate goes from {before:.0%} to {after:.0%} {requests}, "
                f"and the model {model} allows a change of {max_null_change:.0%}."
            )
        if abs(empty_after - empty_before) > max_null_change * len(old):
            yield (
                f"its share of empty values goes from {empty_before / len(old):.0%} to {empty_after / len(new):.0%} "
                f"{requests}, and the model {model} allows a change of {max_null_change:.0%}."
            )
        if shift > max_shift:
            yield (
                f"its distribution shifts by {shift:.3g} {unit} {requests}, and the model {model} allows {max_shift:g}."
            )


def _count_empty(values: pa.Array) -> int:
    """Over no rows a list or a map is empty, where another value is null. It then has no items that could shift."""
    return values.to_pylist().count([]) if pa.types.is_nested(values.type) else 0


def _plain(values: pa.Array) -> pa.Array:
    """The values that are not null: of lists and vectors their items, and of maps their counts."""
    values = values.drop_null()
    if pa.types.is_map(values.type):
        return pa.array([count for entries in values.to_pylist() for _, count in entries], pa.int64())
    return _plain(values.flatten()) if pa.types.is_nested(values.type) else values


def distance(old: pa.Array, new: pa.Array) -> tuple[float, str]:
    """How far apart two samples of a feature are, and in what unit."""
    old, new = _plain(old), _plain(new)
    if len(old) == 0 or len(new) == 0:
        # Nulls and empty values have a threshold of their own.
        return 0.0, ""
    if pa.types.is_string(old.type) or pa.types.is_large_string(old.type):
        before, after = Counter(old.to_pylist()), Counter(new.to_pylist())
        moved = sum(abs(before[text] / len(old) - after[text] / len(new)) for text in before | after) / 2
        return moved, "(the share of its values that are other texts)"
    return _wasserstein(_numbers(old), _numbers(new)), "standard deviations"


def _numbers(values: pa.Array) -> np.ndarray:
    plain = values.cast(pa.int64()) if pa.types.is_timestamp(values.type) else values
    return np.sort(plain.to_numpy(zero_copy_only=False).astype(np.float64))


def _wasserstein(old: np.ndarray, new: np.ndarray) -> float:
    """The mean distance between equal quantiles, over the old values' spread; or over their size, if all are equal.

    Unlike a distance between ranks, it overlooks a tiny change to many equal values, and sees a large one to a few.
    """
    # Scaled first, so that squares of huge values stay finite.
    largest = max(np.abs(old).max(), np.abs(new).max(), 1.0)
    count = max(len(old), len(new))
    places = (np.arange(count) + 0.5) / count
    before, after = (values[(places * len(values)).astype(np.int64)] / largest for values in (old, new))
    size = np.abs(old).max() or 1.0
    spread = size * (old / size).std() if old[0] != old[-1] else size
    return float(np.abs(after - before).mean()) * float(largest) / float(spread)
