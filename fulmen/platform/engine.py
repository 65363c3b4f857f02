"""A plan joined to the online store: what a replica holds."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Protocol

import pyarrow as pa

from fulmen.errors import InputError
from fulmen.operators.types import TIME_MAX, TIME_MIN, DType, to_micros
from fulmen.planner.plan import Plan
from fulmen.planner.program import Program
from fulmen.planner.reader import Reader
from fulmen.planner.result import Result
from fulmen.platform.candidates import read_candidates
from fulmen.platform.udf.runner import UdfRunner
from fulmen.platform.values import read_value


class ReadableStore(Protocol):
    def snapshot(self) -> AbstractContextManager[Reader]: ...


class Engine:
    """Thread-safe. It sees rows ingested later, and keeps the plan that it was built with."""

    def __init__(self, plan: Plan, store: ReadableStore, udfs: UdfRunner | None = None, release: int = 0) -> None:
        self.plan = plan
        self.release = release
        self._store = store
        self.udfs = udfs or UdfRunner()

    def select(self, features: Sequence[str] | None = None, model: str | None = None) -> Program:
        return self.plan.select(features, model)

    def cached(self, features: Sequence[str] | None = None, model: str | None = None) -> Program | None:
        """The program, if `select` would return it without building it."""
        return self.plan.cached(features, model)

    def warm(self) -> None:
        """Builds the programs for all features and for each live model, and loads their kernels."""
        for model in (None, *self.plan.models):
            self.select(model=model).warm(self.udfs)

    def with_udfs(self, udfs: UdfRunner) -> "Engine":
        return Engine(self.plan, self._store, udfs, self.release)

    def get(
        self,
        request: Mapping[str, object],
        candidates: Sequence[Mapping[str, object]] | pa.Table | None = None,
        at: datetime | str | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
    ) -> Result:
        """What `fm.Engine.get` documents."""
        if type(request) is not dict and not isinstance(request, Mapping):
            raise InputError(f'a request is a dict of fields, as in {{"user_id": 7}}, not a {type(request).__name__}')
        program = self.plan.select(features, model)
        listed = None if candidates is None else read_candidates(candidates, program.fields)
        values = {}
        for field in program.fields:
            if field.name not in request:
                continue
            if not (listed and field.per_candidate):
                values[field] = read_value(request[field.name], field.type, f'the request field "{field.name}"')
            # An older version of a feature, which a model still pins, may read that name from the request.
            elif listed.size and not any(
                other.name == field.name and not other.per_candidate for other in program.fields
            ):
                raise InputError(
                    f'"{field.name}" is a field of each candidate, but the request has it beside `candidates`. '
                    "Move it into every candidate, or leave `candidates` out to ask for this one alone."
                )
        micros = _read_at(at)
        with self._store.snapshot() as reader:
            return program.run_one(values, micros, reader, listed, self.udfs)


def _read_at(at: object) -> int:
    if at is None:
        return time.time_ns() // 1000
    # The same value as below, without the general reader's checks, which every request would pay for.
    if type(at) is datetime and TIME_MIN <= (plain := to_micros(at)) <= TIME_MAX:
        return plain
    micros = read_value(at, DType.DATETIME, '"at"')
    if not isinstance(micros, int):
        raise InputError(f'"at" is a datetime or ISO text, not {at!r}')
    return micros
