"""What a verification finds."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.jobs.release.checks.shift import distance

MOST_EXAMPLES = 3
_MOST_VALUES_KEPT = 2048


@dataclass(frozen=True)
class Example:
    fields: dict[str, Any]
    at: datetime
    release: int
    served: Any
    backfilled: Any


@dataclass
class FeatureReport:
    #: Logged, one for each request or candidate.
    values: int = 0
    #: Served and backfilled differ, and no late row explains it.
    mismatches: int = 0
    #: They differ because of rows that were stored after the request, with a time before it.
    late: int = 0
    #: The rows behind them have been purged, erased or rewritten since.
    unverifiable: int = 0
    null_rate: float = 0
    #: The share that was not ready.
    failure_rate: float = 0
    examples: list[Example] = field(default_factory=list)
    late_examples: list[Example] = field(default_factory=list)
    #: Against the baseline period: in its standard deviations, or for text the share that moved to other values.
    drift: float | None = None
    baseline_null_rate: float | None = None
    baseline_failure_rate: float | None = None


@dataclass
class VerifyReport:
    requests: int = 0
    baseline_requests: int = 0
    features: dict[str, FeatureReport] = field(default_factory=dict)
    #: How many requests had a value that was not ready, by its cause.
    causes: Counter[str] = field(default_factory=Counter)
    #: How many requests could not be replayed, by why not.
    skipped: Counter[str] = field(default_factory=Counter)

    @property
    def mismatched(self) -> list[str]:
        return [name for name, feature in self.features.items() if feature.mismatches]

    def to_dict(self) -> dict[str, Any]:
        features = {name: asdict(feature) for name, feature in self.features.items()}
        return vars(self) | {"features": features, "mismatched": self.mismatched}


class Distribution:
    """One feature's served values in one period: counted whole, and kept as an evenly thinned sample."""

    def __init__(self) -> None:
        self.count = self._nulls = self._failures = 0
        self._sample: pa.Array | None = None
        self._stride = 1

    def add(self, values: pa.Array, ready: NDArray[np.bool_]) -> None:
        failures = len(ready) - int(ready.sum())
        self._failures += failures
        self._nulls += values.null_count - failures
        parts = [values.take(np.arange(-self.count % self._stride, len(values), self._stride))]
        self.count += len(values)
        # A release may have changed the feature's type. The values of one type are all that can be compared.
        if self._sample is not None and self._sample.type == values.type:
            parts.insert(0, self._sample)
        sample = pa.concat_arrays(parts)
        while len(sample) > _MOST_VALUES_KEPT:
            sample, self._stride = sample.take(np.arange(0, len(sample), 2)), 2 * self._stride
        self._sample = sample

    @property
    def null_rate(self) -> float:
        return self._nulls / max(self.count, 1)

    @property
    def failure_rate(self) -> float:
        return self._failures / max(self.count, 1)

    def drift_from(self, baseline: "Distribution") -> float | None:
        old, new = baseline._sample, self._sample
        return None if old is None or new is None or old.type != new.type else distance(old, new)[0]
