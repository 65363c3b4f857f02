"""Runs changed features on sampled requests. They run merged, but each is judged by its own values alone."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice

import numpy as np
import pyarrow as pa

from fulmen.errors import ConfigError, StorageError
from fulmen.jobs.backfill.reader import LogReader
from fulmen.jobs.release.checks.holdout import compare_on_holdouts
from fulmen.jobs.release.checks.sample import Recipe, Requests, Sampler
from fulmen.jobs.release.checks.shift import Comparison
from fulmen.jobs.release.docket import Case, Findings
from fulmen.jobs.release.report import WARNED
from fulmen.operators.node import Node, in_order
from fulmen.operators.types import from_micros
from fulmen.planner.collector import collector_paused
from fulmen.planner.config import ConfigLoader
from fulmen.planner.plan import build_plan
from fulmen.planner.program import Program
from fulmen.planner.reader import Fetch, History, Reader, Unavailable
from fulmen.planner.result import Result
from fulmen.platform.registry import ItemKind
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores
from fulmen.platform.udf.runner import SWITCHED_OFF, UdfRunner

_FEATURES_WARMED = 200
#: Each costs a process, or a UDF's whole timeout, and thousands of features may share one bad UDF.
_MOST_OUTAGES_TRACED = 8


class _Watched:
    """Notes what the store could not answer, which is no fault of a feature's."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.excuses: set[str] = set()

    def read(self, fetches: Sequence[Fetch]) -> Sequence[History | Unavailable]:
        answers = self._reader.read(fetches)
        self.excuses.update(answer.cause for answer in answers if isinstance(answer, Unavailable))
        return answers

    def __getattr__(self, name: str) -> object:
        return getattr(self._reader, name)


class _Trial:
    def __init__(self, stores: Stores, sources: Mapping[str, Source], is_indexed: bool) -> None:
        self._stores, self._sources, self._is_indexed = stores, sources, is_indexed
        self._outages_traced = 0
        self.sampler = Sampler(stores.log, sources, stores.settings.sample_size)
        self.faults: dict[int, str] = {}

    def run(self, outputs: Mapping[int, Node], recipe: Recipe) -> None:
        """Notes the features that fail."""
        requests = self.sampler.requests(recipe)
        try:
            for start, result, excuses in self._results({str(id): node for id, node in outputs.items()}, requests):
                failed = {name: cause for name, cause in result.errors.items() if cause not in excuses}
                ready = result.ready if failed else np.empty((0, 0))
                for column, name in enumerate(result.names if failed else ()):
                    if name in failed:
                        request = _spelled(requests, start + int(np.argmin(ready[:, column])))
                        self.faults.setdefault(int(name), f"it fails on stored rows ({request}): {failed[name]}")
        except StorageError:
            raise
        except Exception as error:
            if len(outputs) == 1:
                self.faults[next(iter(outputs))] = f"it cannot be run: {type(error).__name__}: {error}"
                return
            self._run_halves(outputs, recipe)
            return
        # One feature's arguments may have switched off a UDF that the others only share.
        suspects = {id: node for id, node in outputs.items() if SWITCHED_OFF in self.faults.get(id, "")}
        if len(suspects) > 1 and self._outages_traced < _MOST_OUTAGES_TRACED:
            self._outages_traced += 1
            self.faults = {id: cause for id, cause in self.faults.items() if id not in suspects}
            self._run_halves(suspects, recipe)

    def _run_halves(self, outputs: Mapping[int, Node], recipe: Recipe) -> None:
        items = list(outputs.items())
        self.run(dict(items[: len(items) // 2]), recipe)
        self.run(dict(items[len(items) // 2 :]), recipe)

    def compare(self, comparisons: Sequence[Comparison], recipe: Recipe) -> None:
        """A sample that the store could not answer is left out."""
        for requests in self.sampler.samples(recipe):
            if not (undecided := [one for one in comparisons if not one.is_decided]):
                return
            outputs = {name: node for one in undecided for name, node in one.outputs.items()}
            batches = list(self._results(outputs, requests))
            if not any(excuses for _, _, excuses in batches):
                table = pa.concat_tables([result.to_arrow() for _, result, _ in batches])
                for comparison in undecided:
                    comparison.add(table)

    def _results(self, outputs: Mapping[str, Node], requests: Requests) -> Iterator[tuple[int, Result, set[str]]]:
        with collector_paused():
            program = Program("sample", outputs)
        # A runner for each run, so that none meets a UDF that an earlier one switched off.
        with self._reader(program) as reader, UdfRunner(self._stores.settings.udf_timeout, for_backfill=True) as udfs:
            for start in range(0, len(requests.times), program.batch_rows):
                rows = slice(start, start + program.batch_rows)
                fields = {name: values[rows] for name, values in requests.fields.items()}
                watched = _Watched(reader)
                yield start, program.run_batch(fields, requests.times[rows], watched, udfs), watched.excuses

    def _reader(self, program: Program) -> AbstractContextManager[Reader]:
        """A dry run may not index a new key, and reads the log instead."""
        stores, lookups = self._stores, program.needs.lookups
        if not self._is_indexed:
            with stores.registry.read() as registry:
                registered = registry.sources()
            if any(
                index.source not in registered or index not in registered[index.source].indexes for index in lookups
            ):
                return nullcontext(LogReader(stores.log, self._sources, lookups))
            stores.online.catch_up(stores.log, [registered[index.source] for index in lookups])
        return stores.online.snapshot()


def try_on_sample(
    stores: Stores, sources: Mapping[str, Source], cases: Sequence[Case], *, accept: bool, is_indexed: bool
) -> Findings:
    trial, loader = _Trial(stores, sources, is_indexed), ConfigLoader()
    groups: dict[Recipe, dict[int, Node]] = defaultdict(dict)
    with collector_paused():
        outputs = {case.id: loader.load(case.config)[0].output for case in cases}
        for id, output in outputs.items():
            if recipe := trial.sampler.recipe(in_order([output])):
                groups[recipe][id] = output
    for recipe, group in groups.items():
        trial.run(group, recipe)

    comparisons = []
    for case in cases:
        if case.live_config is not None and case.id not in trial.faults:
            try:
                old = loader.load(case.live_config)[0].output
            except ConfigError:
                continue  # it serves nothing, so nothing can shift
            comparisons += [Comparison(case.id, old, outputs[case.id], limits) for limits in case.limits]
    compare_on_holdouts(stores, sources, comparisons)
    by_recipe: dict[Recipe, list[Comparison]] = defaultdict(list)
    for comparison in comparisons:
        if recipe := trial.sampler.recipe(in_order(comparison.outputs.values())):
            by_recipe[recipe].append(comparison)
    for recipe, alike in by_recipe.items():
        trial.compare(alike, recipe)

    moved = _joined((one.change, shift) for one in comparisons for shift in one.shifts)
    warnings = _joined((one.change, warning) for one in comparisons for warning in one.warnings())
    warned = {id: WARNED + warning for id, warning in warnings.items() if id not in moved}
    if accept:
        return Findings(trial.faults, moved | warned)
    advice = "If that is intended, release it with --accept."
    return Findings(trial.faults | {id: f"{cause} {advice}" for id, cause in moved.items()}, warned)


def _joined(remarks: Iterable[tuple[int, str]]) -> dict[int, str]:
    """One text for each change, with each remark once."""
    by_change: dict[int, list[str]] = defaultdict(list)
    for id, remark in dict.fromkeys(remarks):
        by_change[id].append(remark)
    return {id: " And ".join(texts) for id, texts in by_change.items()}


def _spelled(requests: Requests, row: int) -> str:
    fields = [f"{name}={values[row].as_py()!r:.60}" for name, values in requests.fields.items()]
    return " ".join([*fields, f"at {from_micros(int(requests.times[row])).isoformat()}"])


def warm_kernels(stores: Stores) -> None:
    with stores.registry.read() as registry:
        some = dict(islice(registry.live_versions(ItemKind.FEATURE).items(), _FEATURES_WARMED))
        configs = registry.configs(some)
    build_plan(configs).select().warm()
