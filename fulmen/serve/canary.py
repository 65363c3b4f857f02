"""The canary, by which a replica decides whether a new plan passes the gate.

The old and the new plan answer the same requests, and only what the new one does worse counts: errors or time.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from statistics import median

from fulmen.errors import FulmenError, NotFoundError
from fulmen.operators.elementwise import UdfOperator
from fulmen.operators.node import in_order
from fulmen.planner.config import Config
from fulmen.planner.outputs import RunResult
from fulmen.planner.references import split_reference
from fulmen.platform.engine import Engine
from fulmen.platform.ingest.nested import has_field
from fulmen.platform.plans import scorer_of
from fulmen.platform.registry.replicas import GateFailure, GateRules
from fulmen.platform.udf import SWITCHED_OFF
from fulmen.serve.schemas import Query, QuerySelection
from fulmen.serve.service import compute

#: A stray request or two rejects nothing, unless there were no others.
_MIN_FAILURES = 3
#: Slow requests get fewer tries, so that the gate itself stays short.
_SECONDS_FOR_ERRORS = 1
_SECONDS_FOR_LATENCY = 2
_KINDS_TIMED = 8
_QUERIES_TIMED = 3
_MIN_ROUNDS = 3
_SLOWDOWN_ALLOWED = 1.5


def judge(
    old: Engine, new: Engine, queries: Sequence[Query], changed: Collection[str], rules: GateRules
) -> GateFailure | None:
    changed = frozenset(changed)
    if unloadable := {name: cause for name, cause in new.plan.skipped.items() if name in changed}:
        return GateFailure(f"its config does not load there: {next(iter(unloadable.values()))}", tuple(unloadable))
    for model in new.plan.weights:
        if (name := split_reference(model)[0]) in changed:
            try:
                scorer_of(new.plan, model)
            except FulmenError as error:
                return GateFailure(f"its weights do not load there: {error}", (name,))
    calling = [name for name in sorted(changed & new.plan.configs.keys()) if _calls_a_udf(new.plan.configs[name])]
    if not calling:
        return _compare(old, new, queries, changed, rules)
    # A UDF that a changed feature crashes must stay on for the live ones that call it, and for the old plan here.
    with new.udfs.another() as udfs:
        new.plan.select(calling).warm(udfs)
        return _compare(old, Engine(new.plan, new.store, udfs, new.release), queries, changed, rules)


def _calls_a_udf(config: Config) -> bool:
    return any(isinstance(node.op, UdfOperator) for node in in_order([config.output]))


def _compare(
    old: Engine, new: Engine, queries: Sequence[Query], changed: frozenset[str], rules: GateRules
) -> GateFailure | None:
    comparison = _CanaryComparison(old, new, changed)
    deadline = time.monotonic() + _SECONDS_FOR_ERRORS
    for query in queries:
        comparison.add(query)
        if comparison.tried >= _MIN_FAILURES and time.monotonic() > deadline:
            break
    return comparison.failure(rules.error_rate) or _slowdown(old, new, comparison.answered, rules)


class _CanaryComparison:
    def __init__(self, old: Engine, new: Engine, changed: frozenset[str]) -> None:
        self._old, self._new, self._changed = old, new, changed
        self._fields_of = cache(lambda name: frozenset(new.plan.config(name).needs().fields))
        #: How many requests each feature failed. None stands for the request as a whole.
        self._failures: Counter[str | None] = Counter()
        self._causes: dict[str | None, str] = {}
        self.tried = 0
        #: The queries that both plans answer.
        self.answered: list[Query] = []

    def add(self, query: Query) -> None:
        new, old = _attempt(self._new, query), _attempt(self._old, query)
        if isinstance(new, RunResult) and isinstance(old, RunResult):
            self.answered.append(query)
        faults = self._new_faults(query, old, new)
        if faults:
            # A store that faltered for a moment may have caught one plan and missed the other.
            again = self._new_faults(query, _attempt(self._old, query), _attempt(self._new, query))
            faults = {name: cause for name, cause in faults.items() if name in again}
        self.tried += 1
        self._failures.update(faults.keys())
        self._causes |= faults

    def _new_faults(
        self, query: Query, old: RunResult | Exception, new: RunResult | Exception
    ) -> dict[str | None, str]:
        if isinstance(new, Exception):
            # A name goes missing only because someone took it away on purpose.
            return {} if isinstance(old, Exception) or isinstance(new, NotFoundError) else {None: str(new)}
        if not new.errors:
            return {}
        old_errors = old.errors if isinstance(old, RunResult) else {}
        was_ready = set(old.names).difference(old_errors) if isinstance(old, RunResult) else set()
        old_causes = set(old_errors.values())
        return {
            name: cause
            for name, cause in new.errors.items()
            if name in self._changed
            and name not in old_errors
            and (name in was_ready or cause not in old_causes)
            # Callers cannot send a new field before a feature asks for it.
            and all(_is_sent(query, field) for field in self._fields_of(name))
        }

    def failure(self, rate: float) -> GateFailure | None:
        failed = [
            name
            for name, count in self._failures.most_common()
            if count > rate * self.tried and count >= min(_MIN_FAILURES, self.tried)
        ]
        if not failed:
            return None
        worst = failed[0]
        share = f"{self._failures[worst]} of {self.tried} requests"
        if worst is None:
            return GateFailure(f"the new plan refuses {share} that the old one answers: {self._causes[worst]}")
        # Features that fail in another way are found by the next attempt, and get their own cause.
        guilty = tuple(name for name in failed if name is not None and self._causes[name] == self._causes[worst])
        if len(guilty) > 1 and SWITCHED_OFF in self._causes[worst]:
            # One may have switched off a UDF that the others only share. Bisection tells which.
            guilty = ()
        return GateFailure(f"not ready in {share}: {self._causes[worst]}", guilty)


def _attempt(engine: Engine, query: Query) -> RunResult | Exception:
    try:
        result = compute(engine, query)
        # A value that is not ready is its feature's fault, which the result tells.
        if query.wants_score and not result.errors:
            scorer_of(engine.plan, query.model).predict(result)
        return result
    except Exception as error:
        return error


def _slowdown(old: Engine, new: Engine, queries: Sequence[Query], rules: GateRules) -> GateFailure | None:
    """Each kind of request is judged apart, so that many quick ones cannot hide a kind that has become slow."""
    kinds: dict[tuple[QuerySelection, bool, bool], list[Query]] = defaultdict(list)
    for query in queries:
        kinds[query.selection, bool(query.candidates), query.wants_score].append(query)
    for alike in sorted(kinds.values(), key=len, reverse=True)[:_KINDS_TIMED]:
        if failure := _time(old, new, alike[:_QUERIES_TIMED], rules.latency_ms):
            return failure
    return None


def _time(old: Engine, new: Engine, queries: Sequence[Query], allowance: float) -> GateFailure | None:
    """Noise only adds time, so each query counts at its best. A plan fails only if it is too slow in every round."""
    best_old, best_new = [math.inf] * len(queries), [math.inf] * len(queries)
    deadline, rounds = time.monotonic() + _SECONDS_FOR_LATENCY, 0
    while rounds < _MIN_ROUNDS or time.monotonic() < deadline:
        for number, query in enumerate(queries):
            best_old[number] = min(best_old[number], _milliseconds(old, query))
            best_new[number] = min(best_new[number], _milliseconds(new, query))
        before, after = median(best_old), median(best_new)
        if after <= before * _SLOWDOWN_ALLOWED + allowance:
            return None
        rounds += 1
    return GateFailure(
        f"a request takes {after:.3g} ms with the new plan and {before:.3g} ms with the old. "
        "If that is intended, raise the gate_latency_ms setting."
    )


def _milliseconds(engine: Engine, query: Query) -> float:
    started = time.perf_counter()
    _attempt(engine, query)
    return (time.perf_counter() - started) * 1e3


def _is_sent(query: Query, field: str) -> bool:
    return has_field(query.request, field) or all(has_field(candidate, field) for candidate in query.candidates or [{}])
