"""How far a feature's values have moved, on the same requests."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from fulmen.jobs.release.docket import Limits


def shifts(old: pa.Array, new: pa.Array, limits: Sequence[Limits]) -> Iterator[str]:
    """What exceeds each model's thresholds."""
    before, after = old.null_count / len(old), new.null_count / len(new)
    shift, unit = distance(old, new)
    empty_before, empty_after = _count_empty(old), _count_empty(new)
    for model, max_null_change, max_shift in limits:
        requests = f"on {len(old):,} sampled requests"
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
