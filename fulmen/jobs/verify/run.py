"""Goes through the request log: replays one period, and measures it against another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError, NotFoundError
from fulmen.jobs.verify.period import Period
from fulmen.jobs.verify.replaying import Replayer
from fulmen.jobs.verify.report import Distribution, FeatureReport, VerifyReport
from fulmen.planner.config import Config
from fulmen.planner.plan import Plan
from fulmen.planner.program import Program
from fulmen.platform.plans import load_plan
from fulmen.platform.request_log import Logged, RequestLog, Session
from fulmen.platform.stores import Stores

#: Each replay reads the event log once, so requests are gathered up to this size first.
_BYTES_REPLAYED_AT_ONCE = 128 << 20


def verify(stores: Stores, period: Period, baseline: Period | None, features: Sequence[str] | None) -> VerifyReport:
    report = VerifyReport()
    replayer, programs = Replayer(stores, report), _Programs(stores)
    served: dict[str, Distribution] = defaultdict(Distribution)
    before: dict[str, Distribution] = defaultdict(Distribution)
    for session, rows in _gathered(RequestLog(stores.settings), [period, *([baseline] if baseline else [])]):
        times = rows["at"].cast(pa.int64()).to_numpy()
        own, earlier = rows.filter(period.holds(times)), rows.filter((baseline or Period(0, 0)).holds(times))
        try:
            program, configs = programs.of(session)
        except NotFoundError as error:
            report.skipped[str(error)] += len(own)
            continue
        configs = {name: config for name, config in configs.items() if _is_chosen(name, features)}
        report.requests += len(own)
        report.baseline_requests += len(earlier)
        report.causes.update(pc.list_flatten(own["causes"]).to_pylist())
        for per_candidate in (False, True):
            scope = {name: config for name, config in configs.items() if config.output.per_candidate == per_candidate}
            for some, distributions in ((own, served), (earlier, before)):
                if not scope or not len(some):
                    continue
                logged = Logged.read(some, program, per_candidate)
                for name in scope:
                    distributions[name].add(logged.values[name], logged.ready[name])
                if some is own and len(logged.times):
                    replayer.check(session, some, logged, scope)
    _refuse_emptiness(report, baseline, features, served)
    report.features = {name: _summed_up(report, name, served[name], before.get(name)) for name in sorted(served)}
    return report


def _is_chosen(name: str, features: Sequence[str] | None) -> bool:
    return features is None or any(fnmatchcase(name, glob) for glob in features)


def _gathered(log: RequestLog, periods: Sequence[Period]) -> Iterator[tuple[Session, pa.Table]]:
    waiting: list[tuple[Session, list[pa.Table]]] = []
    size = 0
    for session, rows in filter(None, map(log.read, log.files())):
        times = rows["at"].cast(pa.int64()).to_numpy()
        rows = rows.filter(np.logical_or.reduce([period.holds(times) for period in periods]))
        if not len(rows):
            continue
        if (tables := next((tables for known, tables in waiting if known == session), None)) is None:
            waiting.append((session, tables := []))
        tables.append(rows)
        size += rows.nbytes
        if size > _BYTES_REPLAYED_AT_ONCE:
            yield from ((session, pa.concat_tables(tables)) for session, tables in waiting)
            waiting, size = [], 0
    yield from ((session, pa.concat_tables(tables)) for session, tables in waiting)


class _Programs:
    """Selects each session's features again, at the versions that served it. One plan is held at a time."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._plan: Plan | None = None
        self._loaded_for: tuple[int, tuple[str, ...]] | None = None

    def of(self, session: Session) -> tuple[Program, dict[str, Config]]:
        if self._plan is None or self._loaded_for != (session.release, session.only):
            self._plan = load_plan(self._stores.registry, session.release, self._plan, session.only)[0]
            self._loaded_for = session.release, session.only
        program = self._plan.select(session.features, session.model)
        if (self._plan.id, program.layout) != (session.plan, session.layout):
            raise NotFoundError(f"The plan {session.plan} that served them is not release {session.release}'s here.")
        return program, self._plan.for_training(None if session.model else program.names, session.model)


def _refuse_emptiness(
    report: VerifyReport, baseline: Period | None, features: Sequence[str] | None, served: dict[str, Distribution]
) -> None:
    """A check of nothing must not look like a check that passed."""
    if not report.requests:
        skipped = "".join(f" {count} cannot be replayed: {why}" for why, count in report.skipped.items())
        raise InputError(
            "There is no logged request to verify in that period. A server logs the share of its requests that "
            f"request_log_share sets, every request_log_seconds.{skipped}"
        )
    if baseline and not report.baseline_requests:
        raise InputError("No request was logged in the baseline period, so there is nothing to measure drift against.")
    if unmatched := [glob for glob in features or () if not any(_is_chosen(name, [glob]) for name in served)]:
        raise NotFoundError(f'No logged request asked for "{unmatched[0]}".')


def _summed_up(report: VerifyReport, name: str, served: Distribution, before: Distribution | None) -> FeatureReport:
    found = report.features.get(name, FeatureReport())
    found = replace(found, values=served.count, null_rate=served.null_rate, failure_rate=served.failure_rate)
    if before is None:
        return found
    rates = {"baseline_null_rate": before.null_rate, "baseline_failure_rate": before.failure_rate}
    return replace(found, drift=served.drift_from(before), **rates)  # type: ignore[arg-type]
