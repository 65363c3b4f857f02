"""The engine: the plan of a release, joined to the online store. It is what a replica holds, and `fm.Engine`."""

import gc
import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from importlib import import_module
from typing import Protocol

import pyarrow as pa

from fulmen.errors import FulmenError
from fulmen.planner.outputs import RunResult, RunResults
from fulmen.planner.plan import Plan
from fulmen.planner.program import ReadRequest
from fulmen.planner.reader import Reader
from fulmen.planner.requests import Rows, Times, naming_request, split_requests
from fulmen.platform.fields import read_at, read_fields
from fulmen.platform.online.histories import READ_KERNELS
from fulmen.platform.plans import ReleaseArchive, scorer_of
from fulmen.platform.scoring import Tensors
from fulmen.platform.udf import UdfRunner

#: A plan that has loaded so many configs has made enough objects for the garbage collector to stall a request.
_MANY_CONFIGS = 1_000

_logger = logging.getLogger("fulmen.plan")


class ReadableStore(Protocol):
    def snapshot(self) -> AbstractContextManager[Reader]: ...


class Engine:
    """The live features as one plan, in this process. It is thread-safe, and sees later ingests but not releases."""

    #: The number of the release that it serves: 0 before the first.
    release: int = 0

    def __init__(self, plan: Plan, store: ReadableStore, udfs: UdfRunner | None = None, release: int = 0) -> None:
        self.plan, self.store, self.release = plan, store, release
        self.udfs = udfs or UdfRunner()

    def __repr__(self) -> str:
        return f"<engine of release {self.release}, with {len(self.plan.names):,} features>"

    def warm(self) -> None:
        """Does now what would slow the first requests: loads programs, kernels and weights, and starts UDF workers."""
        for kernel in READ_KERNELS:
            kernel.load()
        for model in (None, *self.plan.models):
            program = self.plan.select(model=model)
            program.warm(self.udfs)
            if program.per_candidate:
                # Arrow imports pandas when it first converts a list of candidates, which takes a third of a second.
                import_module("pandas")
        for model in self.plan.weights:
            try:
                scorer_of(self.plan, model)
            except FulmenError as error:
                _logger.warning("The model %s gives no scores: %s", model, error)
        archive = self.plan.archive
        if isinstance(archive, ReleaseArchive) and archive.loaded_configs >= _MANY_CONFIGS and gc.isenabled():
            # The collector was paused while the plan was built, and would otherwise walk it during the first requests.
            gc.collect()

    def get(
        self,
        request: Mapping[str, object],
        candidates: Sequence[Mapping[str, object]] | pa.Table | None = None,
        at: datetime | str | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
    ) -> RunResult:
        """Computes a model's features, or some by name, glob or `name@3`, or all, from the rows before `at` (now).

        `candidates` is a list of dicts, an Arrow table or a DataFrame. Without it, one candidate's fields may stand in
        the request. A field that is left out makes the features that read it not ready. Other fields are ignored.
        """
        program = self.plan.select(features, model)
        values, listed = read_fields(program, request, candidates)
        micros = read_at(at)
        with self.store.snapshot() as reader:
            return program.run_one(values, micros, reader, listed, self.udfs)

    def get_many(
        self,
        requests: Rows,
        candidates: Sequence[Rows | None] | None = None,
        at: Times | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
    ) -> RunResults:
        """As `get`, for a list or a table of requests, which run as one batch on one snapshot of the store.

        `candidates` has an entry for each request: its own candidates, or None. `at` is one time, or one for each.
        """
        program, now, read = self.plan.select(features, model), read_at(None), []
        for number, (request, own, own_time) in enumerate(split_requests(requests, candidates, at)):
            with naming_request(number):
                values, listed = read_fields(program, request, own)
                read.append(ReadRequest(values, listed, now if own_time is None else read_at(own_time)))
        with self.store.snapshot() as reader:
            return program.run_many(read, reader, self.udfs)

    def predict(
        self,
        request: Mapping[str, object],
        candidates: Sequence[Mapping[str, object]] | pa.Table | None = None,
        at: datetime | str | None = None,
        model: str | None = None,
    ) -> Tensors:
        """Runs a model's ONNX file on its features: an array for each output, with a row for each candidate.

        With no candidates it has one row. It raises NotReadyError if one of the model's values is not ready.
        """
        return scorer_of(self.plan, model).predict(self.get(request, candidates, at, model=model))
