"""What a backfill is asked for, how far it has come, and what it reports."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from fulmen.jobs.backfill.manifest import BackfillManifest
from fulmen.operators.node import Node, in_order
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.scoring import Weights
from fulmen.platform.source import Source


@dataclass(frozen=True)
class Progress:
    activity: str
    #: How much of the work is done, expressed in rows. While the input is read, the rows read so far.
    rows: int
    #: None while the input is read.
    total: int | None
    #: Counts only this run's work, not what an earlier run had finished.
    rows_per_second: float | None = None
    seconds_left: float | None = None


ProgressCallback = Callable[[Progress], None]


class ProgressMeter:
    """Work is counted in any unit, the same for `total` and for `advance`."""

    def __init__(self, on_progress: ProgressCallback | None, rows: int, total: float) -> None:
        self._on_progress, self._rows, self._total = on_progress, rows, total
        self._started, self._done, self._resumed, self.activity = time.monotonic(), 0.0, 0.0, ""

    def begin(self, activity: str) -> None:
        self.activity = activity
        self.advance(0)

    def advance(self, work: float, *, resumed: bool = False) -> None:
        self._done += work
        self._resumed += work if resumed else 0
        if self._on_progress is None:
            return
        rows = min(self._rows, round(self._rows * self._done / self._total))
        rate = self._rows * (self._done - self._resumed) / self._total / (time.monotonic() - self._started)
        left = (self._rows - rows) / rate if rate else None
        self._on_progress(Progress(self.activity, rows, self._rows, rate or None, left))


@dataclass(frozen=True)
class FeatureSelection:
    """The columns to compute, in their order."""

    outputs: Mapping[str, Node]
    sources: Mapping[str, Source]
    #: The version of each column that has been released.
    versions: Mapping[str, int] = field(default_factory=dict)
    #: The manifest of the run that this one repeats.
    repeated: BackfillManifest | None = None
    #: Those whose outputs are added after the columns.
    weights: Weights | None = None

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.outputs.values())


@dataclass(frozen=True)
class BackfillOptions:
    time: str = "ts"
    out: str | os.PathLike[str] | None = None
    strict: bool = True
    overwrite: bool = False
    #: None reads the log as it stands.
    position: int | None = None
    #: None uses Ray if the job is large and the project has a Ray.
    ray: bool | None = None
    progress: ProgressCallback | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)
    rejects: str | os.PathLike[str] | None = None


@dataclass(frozen=True)
class BackfillReport:
    out: str | None
    rows: int
    columns: list[str]
    #: The values are those of the event log at this position.
    position: int
    #: The features that this run computed, and those that it kept from the result that was at `out`.
    computed: list[str]
    kept: list[str]
    #: How many values of each feature are null because they were not ready.
    not_ready: dict[str, int]
    on_ray: bool
    #: The tasks that it ran, and those whose work it took over from a run that had not finished.
    tasks: int = 0
    resumed_tasks: int = 0
    rejected_rows: int = 0
    notes: list[str] = field(default_factory=list)
    #: The ID of the job, if it was submitted.
    job: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
