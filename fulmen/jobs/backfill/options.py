"""What a backfill is asked for, and what it reports."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from fulmen.jobs.backfill.output.manifest import Manifest
from fulmen.jobs.backfill.progress import Watcher
from fulmen.operators.node import Node, in_order
from fulmen.platform.ingest import ReadOptions
from fulmen.platform.source import Source


@dataclass(frozen=True)
class Selection:
    """The columns to compute, in their order."""

    outputs: Mapping[str, Node]
    sources: Mapping[str, Source]
    #: Of those that have been released.
    versions: Mapping[str, int] = field(default_factory=dict)
    #: Of the run that this one is to repeat.
    repeated: Manifest | None = None

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.outputs.values())


@dataclass(frozen=True)
class Options:
    time: str = "ts"
    out: str | os.PathLike[str] | None = None
    strict: bool = True
    overwrite: bool = False
    #: None: the log as it stands.
    position: int | None = None
    #: None: if the job is large and the project has a Ray.
    ray: bool | None = None
    progress: Watcher | None = None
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
