"""A plan joined to the online store: what a replica holds."""

import time
from collections.abc import Mapping, Sequence
from datetime import datetime

import pyarrow as pa

from fulmen.errors import InputError, NotFoundError
from fulmen.operators.types import DType
from fulmen.planner.plan import Plan
from fulmen.planner.result import Result
from fulmen.platform.candidates import read_candidates
from fulmen.platform.online import OnlineStore
from fulmen.platform.udf.runner import UdfRunner
from fulmen.platform.values import read_value


class Engine:
    """Thread-safe. It sees rows ingested later, and keeps the plan that it was built with."""

    def __init__(self, plan: Plan, store: OnlineStore, udfs: UdfRunner | None = None) -> None:
        self.plan = plan
        self._store = store
        self.udfs = udfs or UdfRunner()

    def get(
        self,
        request: Mapping[str, object],
        candidates: Sequence[Mapping[str, object]] | pa.Table | None = None,
        at: datetime | str | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
    ) -> Result:
        """Computes the features (names or globs, or else all) from the rows before `at`, which defaults to now.

        `candidates` is a list of dicts or an Arrow table. Without any, one candidate's fields may stand in the request.
        A field that is left out makes the features that read it not ready. Fields that they do not read are ignored.
        """
        if model is not None:
            raise NotFoundError(f'there is no model "{model}"')
        if not isinstance(request, Mapping):
            raise InputError(f'a request is a dict of fields, as in {{"user_id": 7}}, not a {type(request).__name__}')
        program = self.plan.select(features)
        listed = None if candidates is None else read_candidates(candidates, program.fields)
        if (
            listed
            and not listed.size
            and any(field.per_candidate and field.name in request for field in program.fields)
        ):
            listed = None
        values = {
            field: read_value(request[field.name], field.type, f'the request field "{field.name}"')
            for field in program.fields
            if field.name in request and not (listed and field.per_candidate)
        }
        micros = time.time_ns() // 1000 if at is None else read_value(at, DType.DATETIME, '"at"')
        if not isinstance(micros, int):
            raise InputError(f'"at" is a datetime or ISO text, not {at!r}')
        with self._store.snapshot() as reader:
            return program.run_one(values, micros, reader, listed, self.udfs)
