"""Tries changed features on sampled requests, and models on their holdouts.

`try_on_sample` finds the features that fail on stored rows, and those whose values shift under a model. The features
run merged, but each is judged by its own values alone. `run_checks` then calls the models' own check functions, or
measures how far their scores move.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property
from itertools import compress, islice, repeat
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import ConfigError, DefinitionError, FulmenError, InputError, NotFoundError, StorageError
from fulmen.jobs.backfill.inputs import stream_rows
from fulmen.jobs.backfill.manifest import NOT_READY_KEY
from fulmen.jobs.backfill.options import BackfillOptions, FeatureSelection
from fulmen.jobs.backfill.run import backfill
from fulmen.jobs.release.fields import with_fields_of
from fulmen.jobs.release.loader import MODEL_CHECKER, definition_files
from fulmen.jobs.release.report import WARNED
from fulmen.jobs.release.sample import Comparison, Recipe, Requests, Sampler, varies
from fulmen.jobs.release.validate import Case, ModelUnderCheck, ValidationLimits, ValidationResult
from fulmen.operators.node import Node, in_order
from fulmen.operators.types import DType, from_micros
from fulmen.planner.arrow import arrow_type
from fulmen.planner.config import ConfigLoader, collector_paused, needs_of
from fulmen.planner.outputs import RunResult
from fulmen.planner.plan import build_plan
from fulmen.planner.program import Program
from fulmen.planner.reader import Fetch, History, Reader, Unavailable
from fulmen.platform.memory_store import LogReader
from fulmen.platform.registry.records import ItemKind
from fulmen.platform.registry.served import passes_online_retention
from fulmen.platform.request_log import RequestLog
from fulmen.platform.runtime.process import ChildExitedError, ChildProcess
from fulmen.platform.scoring import Scorer, Weights
from fulmen.platform.settings import Settings
from fulmen.platform.source import ModelSpec, Source
from fulmen.platform.stores import Stores
from fulmen.platform.udf import SWITCHED_OFF, UdfRunner

_SECONDS_TO_START = 120
_IF_INTENDED = "If that is intended, release it with --accept."
_NOT_COMPARABLE = "a field's new type cannot be cast to its old one, so a shift may have gone unseen."

_FEATURES_WARMED = 200
#: Finding the feature that switched a UDF off costs a process or a timeout each time, and thousands may share a UDF.
_MAX_OUTAGES_TRACED = 8


class CheckProcess:
    """Calls a model's check in a child process, so that a hang, an exit or a crash fails only that call.

    The child starts with the `with` block, and so loads while the holdout is backfilled. It restarts if it is lost.
    """

    def __init__(self, settings: Settings, spec: ModelSpec) -> None:
        self._settings, self._spec = settings, spec
        self._is_running = self._is_loaded = False
        self._load_fault: str | None = None

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._child.close()

    def fault(self, old: pa.Table, new: pa.Table) -> str | None:
        if not self._is_running and not self._load_fault:
            self._start()
        if not self._is_loaded and not self._load_fault:
            self._load_fault = self._answer(_SECONDS_TO_START + self._settings.load_timeout)
            self._is_loaded = True
        if self._load_fault:
            return f"the check of the model {self._spec.name} cannot be loaded: {self._load_fault}"
        self._child.send((old, new))
        cause = self._answer(self._settings.check_timeout)
        return cause and f"the check of the model {self._spec.name} {cause}"

    def _start(self) -> None:
        root = self._settings.root
        self._child = ChildProcess(MODEL_CHECKER, root, definition_files(root), self._spec)
        self._is_running, self._is_loaded = True, False

    def _answer(self, seconds: float) -> str | None:
        try:
            cause: str | None = self._child.receive(seconds)
            return cause
        except TimeoutError:
            cause = f"timed out after {seconds:g} seconds. If it needs longer, raise the check_timeout setting."
        except ChildExitedError as ending:
            cause = f"gave no answer: its process {ending}."
        self._child.close()
        self._is_running = False
        return cause


class ScoreCheck:
    """The check of a model that has weights and a holdout, and no check of its own: how far a change moves its score.

    Each row's score is compared with its own, so a change that swaps values between rows shows too.
    """

    def __init__(self, stores: Stores, model: ModelUnderCheck) -> None:
        self._stores, self._model = stores, model

    @cached_property
    def _scorer(self) -> Scorer:
        spec, loader = self._model.spec, ConfigLoader()
        assert spec.onnx_sha256 is not None
        with self._stores.registry.read() as registry:
            content = registry.model_files.get(spec.onnx_sha256)
        types = {reference: loader.load(text)[0].output.type for reference, text in self._model.configs.items()}
        return Weights(spec.name, content, types).load()

    def fault(self, old: pa.Table, new: pa.Table) -> str | None:
        spec, everywhere = self._model.spec, np.ones(len(old), np.bool_)
        try:
            fields = self._scorer.fields
            before, after = (self._scorer.score_table(table, everywhere) for table in (old, new))
        except FulmenError as error:
            return f"the holdout of the model {spec.name} cannot be scored: {error}"
        # A classifier's label follows from its probabilities, and jumps where they hardly move.
        is_float = [pa.types.is_floating(_items(column).type) for column in before]
        for field, then, now in compress(
            zip(fields, before, after, strict=True), is_float if any(is_float) else repeat(1)
        ):
            had, has = _has_score(then), _has_score(now)
            if lost := np.count_nonzero(had & ~has):
                return f"it leaves {lost:,} of the {len(old):,} rows in the holdout of {spec.name} with no score."
            shift, unit = _score_shift(then.filter(had), now.filter(had))
            if shift > spec.max_shift:
                return (
                    f"it moves the score {field.name} by {shift:.3g} {unit} on {len(old):,} rows of the holdout, "
                    f"and the model {spec.name} allows {spec.max_shift:g}."
                )
        return None


def _items(scores: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.list_flatten(scores, recursive=True) if pa.types.is_nested(scores.type) else scores


def _has_score(scores: pa.ChunkedArray) -> NDArray[np.bool_]:
    has: NDArray[np.bool_] = scores.is_valid().to_numpy().copy()
    if has.any() and pa.types.is_floating((items := _items(scores)).type):
        has[has.copy()] = np.isfinite(items.to_numpy().reshape(has.sum(), -1)).all(axis=1)
    return has


def _score_shift(old: pa.ChunkedArray, new: pa.ChunkedArray) -> tuple[float, str]:
    """The mean change of a row's score, over the old scores' spread; or over their size, if all are equal."""
    if not len(old):
        return 0, ""
    before, after = (_items(scores).to_numpy().reshape(len(old), -1) for scores in (old, new))
    if before.dtype.kind != "f":
        return float((before != after).mean()), "(the share of its values that change)"
    before, after = before.astype(np.float64), after.astype(np.float64)
    spread = before.std(axis=0).mean() if (before != before[0]).any() else np.abs(before).max() or 1
    return float(np.abs(after - before).mean() / spread), "standard deviations"


def compare_on_holdouts(stores: Stores, sources: Mapping[str, Source], comparisons: Sequence[Comparison]) -> None:
    """Features run in groups that read the same fields and sources, so that a missing column fails only its readers."""
    groups: dict[tuple[ValidationLimits, frozenset[object]], list[Comparison]] = defaultdict(list)
    for comparison in comparisons:
        needs = needs_of(in_order(comparison.outputs.values()))
        read = frozenset([*needs.fields.items(), *(index.source for index in needs.lookups)])
        groups[comparison.limits, read].append(comparison)
    for (limits, _), group in groups.items():
        if limits.holdout is None:
            continue
        selection = FeatureSelection(
            {name: node for comparison in group for name, node in comparison.outputs.items()}, sources
        )
        fields, options = needs_of(selection.nodes).fields, BackfillOptions(limits.time, strict=False, ray=False)
        try:
            rows = _sample_rows(stores.settings.root / limits.holdout, limits.time, fields, stores.settings.sample_size)
            table = backfill(stores.settings, stores.log, selection, rows, options)
        except (InputError, NotFoundError, DefinitionError) as error:
            for comparison in group:
                comparison.holdout_warning = f"the holdout of the model {limits.model} could not be used: {error}"
        else:
            for comparison in group:
                comparison.add(table, is_holdout=True)


def _sample_rows(path: Path, time: str, fields: Mapping[str, DType], size: int) -> pa.Table:
    """Gives each row a random rank and keeps the lowest, so the file is never in memory as a whole."""
    random, ranks = np.random.default_rng(0), np.empty(0)
    kept: list[pa.Table] = []
    for rows in stream_rows(path, time, fields):
        kept.append(pa.table(rows.fields | {time: pa.array(rows.times, arrow_type(DType.DATETIME))}))
        ranks = np.append(ranks, random.random(len(rows.times)))
        lowest = np.argsort(ranks)[:size]
        kept, ranks = [pa.concat_tables(kept).take(lowest)], ranks[lowest]
    if not kept:
        raise InputError("it has no rows.")
    return kept[0]


def run_checks(
    stores: Stores,
    sources: Mapping[str, Source],
    models: Sequence[ModelUnderCheck],
    configs: Mapping[int, str],
    *,
    accept: bool,
) -> ValidationResult:
    """`accept` passes what a `ScoreCheck` finds, but not what a model's own check does.

    Changes go before the check one at a time, each on top of those that have passed, as if they had been released
    in turn. So a good one cannot cover for a bad one, and two that are only bad together do not both ship.
    """
    loader = ConfigLoader()
    changed = {id: loader.load(text)[0] for id, text in configs.items()}
    outputs = {config.name: config.output for config in changed.values()}
    faults, accepted = {}, []
    with ExitStack() as stack:
        checks = [
            stack.enter_context(CheckProcess(stores.settings, model.spec))
            if model.spec.check
            else ScoreCheck(stores, model)
            for model in models
        ]
        holdouts = [_Holdout(stores, sources, model, outputs, loader) for model in models]
        for id, config in changed.items():
            for check, holdout in zip(checks, holdouts, strict=True):
                cause, may_accept = holdout.fault(config.name, check), isinstance(check, ScoreCheck)
                if cause and accept and may_accept:
                    accepted.append((id, cause))
                elif cause:
                    faults[id] = f"{cause} {_IF_INTENDED}" if may_accept else cause
                    break
            else:
                for holdout in holdouts:
                    holdout.adopt(config.name)
    return ValidationResult(faults, _joined((id, cause) for id, cause in accepted if id not in faults))


class _Holdout:
    """A model's holdout, backfilled with the live features, into which changed features are swapped one by one."""

    def __init__(
        self,
        stores: Stores,
        sources: Mapping[str, Source],
        model: ModelUnderCheck,
        changed: Mapping[str, Node],
        loader: ConfigLoader,
    ) -> None:
        self._stores, self._sources, self._spec = stores, sources, model.spec
        self._changed = {name: node for name, node in changed.items() if name in model.configs}
        self._columns: dict[str, pa.ChunkedArray] = {}
        self._faults: dict[str, str] = {}
        try:
            live = {reference: loader.load(text)[0].output for reference, text in model.configs.items()}
            for rows in self._inputs([*live.values(), *self._changed.values()]):
                self._rows = rows
                self._table, self._not_ready = self._backfill(live)
                if any(varies(self._table[name].combine_chunks()) for name in self._changed):
                    break
        except FulmenError as error:
            cause = f"the holdout of the model {self._spec.name} cannot be backfilled with the live features: {error}"
            self._faults = dict.fromkeys(self._changed, cause)
        else:
            self._compute(self._changed)

    def fault(self, name: str, check: CheckProcess | ScoreCheck) -> str | None:
        if name not in self._changed:
            return None
        return self._faults.get(name) or check.fault(self._table, self._with(name))

    def adopt(self, name: str) -> None:
        if name in self._columns:
            self._table = self._with(name)

    def _with(self, name: str) -> pa.Table:
        return self._table.set_column(self._table.column_names.index(name), name, self._columns[name])

    def _compute(self, outputs: Mapping[str, Node]) -> None:
        model = self._spec.name
        try:
            table, not_ready = self._backfill(outputs)
        except FulmenError as error:
            if len(outputs) == 1:
                self._faults[next(iter(outputs))] = (
                    f"it cannot be backfilled on the holdout of the model {model}: {error}"
                )
            else:
                for name, node in outputs.items():
                    self._compute({name: node})
            return
        for name in outputs:
            self._columns[name] = table[name]
            if (count := not_ready.get(name, 0)) > self._not_ready.get(name, 0):
                self._faults[name] = f"it is not ready in {count:,} rows of the holdout of the model {model}."

    def _backfill(self, outputs: Mapping[str, Node]) -> tuple[pa.Table, dict[str, int]]:
        selection, options = (
            FeatureSelection(outputs, self._sources),
            BackfillOptions(self._spec.time, strict=False, ray=False),
        )
        table = backfill(self._stores.settings, self._stores.log, selection, self._rows, options)
        return table.replace_schema_metadata(), json.loads(table.schema.metadata[NOT_READY_KEY])

    def _inputs(self, outputs: Sequence[Node]) -> list[object]:
        """The rows to try in turn. With no holdout they are sampled requests, or none if there is nothing to sample."""
        settings = self._stores.settings
        if self._spec.holdout is not None:
            return [settings.root / self._spec.holdout]
        nodes, time_type = in_order(outputs), arrow_type(DType.DATETIME)
        sampler = Sampler(self._stores.log, self._sources, settings.sample_size)
        if settings.sample_size and (recipe := sampler.recipe(nodes)):
            samples = sampler.samples(recipe)
            return [pa.table(fields | {self._spec.time: pa.array(times, time_type)}) for fields, times in samples]
        types = {name: arrow_type(dtype) for name, dtype in needs_of(nodes).fields.items()}
        return [pa.schema(types | {self._spec.time: time_type}).empty_table()]


class _RecordingReader:
    """Records what the store could not answer, so that no feature is blamed for it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.store_errors: set[str] = set()

    def read(self, fetches: Sequence[Fetch]) -> Sequence[History | Unavailable]:
        answers = self._reader.read(fetches)
        self.store_errors.update(answer.cause for answer in answers if isinstance(answer, Unavailable))
        return answers

    def __getattr__(self, name: str) -> object:
        return getattr(self._reader, name)


class _SampleRunner:
    def __init__(self, stores: Stores, sources: Mapping[str, Source], is_indexed: bool) -> None:
        self._stores, self._sources, self._is_indexed = stores, sources, is_indexed
        self._outages_traced = 0
        self.sampler = Sampler(stores.log, sources, stores.settings.sample_size, RequestLog(stores.settings))
        self.faults: dict[int, str] = {}

    def run(self, outputs: Mapping[int, Node], recipe: Recipe) -> None:
        """Adds the features that fail to `faults`."""
        requests = self.sampler.requests(recipe)
        try:
            for start, result, store_errors in self._results({str(id): node for id, node in outputs.items()}, requests):
                failed = {name: cause for name, cause in result.errors.items() if cause not in store_errors}
                ready = result.ready if failed else np.empty((0, 0))
                for column, name in enumerate(result.names if failed else ()):
                    if name in failed:
                        request = _describe_request(requests, start + int(np.argmin(ready[:, column])))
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
        if len(suspects) > 1 and self._outages_traced < _MAX_OUTAGES_TRACED:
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
            if not (undecided := [comparison for comparison in comparisons if not comparison.is_decided]):
                return
            outputs = {name: node for comparison in undecided for name, node in comparison.outputs.items()}
            batches = list(self._results(outputs, requests))
            if not any(store_errors for _, _, store_errors in batches):
                table = pa.concat_tables([result.to_arrow() for _, result, _ in batches])
                for comparison in undecided:
                    comparison.add(table, guesses=recipe.guesses)

    def _results(self, outputs: Mapping[str, Node], requests: Requests) -> Iterator[tuple[int, RunResult, set[str]]]:
        with collector_paused():
            program = Program("sample", outputs)
        # A runner for each run, so that none meets a UDF that an earlier one switched off.
        with self._reader(program) as reader, UdfRunner(self._stores.settings.udf_timeout, for_backfill=True) as udfs:
            recorder = _RecordingReader(reader)
            for start, result in program.run_batches(requests.fields, requests.times, recorder, udfs):
                yield start, result, recorder.store_errors

    def _reader(self, program: Program) -> AbstractContextManager[Reader]:
        """A dry run may not index a new key, and a label may reach past an online retention. Those read the log."""
        stores, lookups = self._stores, program.needs.lookups
        for index, (back, _) in program.reach.items():
            if index.source in self._sources and passes_online_retention(self._sources[index.source], back):
                return nullcontext(LogReader(stores.log, self._sources, lookups))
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
) -> ValidationResult:
    runner, loader = _SampleRunner(stores, sources, is_indexed), ConfigLoader()
    groups: dict[Recipe, dict[int, Node]] = defaultdict(dict)
    with collector_paused():
        outputs = {case.id: loader.load(case.config)[0].output for case in cases}
        for id, output in outputs.items():
            if recipe := runner.sampler.recipe(in_order([output])):
                groups[recipe][id] = output
    for recipe, group in groups.items():
        runner.run(group, recipe)

    comparisons, remarks = [], []
    for case in cases:
        if case.live_config is not None and case.id not in runner.faults:
            try:
                old = with_fields_of(loader.load(case.live_config)[0].output, outputs[case.id])
            except ConfigError:
                continue  # The live version serves nothing, so nothing can shift.
            if old is None:
                remarks.append((case.id, _NOT_COMPARABLE))
            else:
                comparisons += [Comparison(case.id, old, outputs[case.id], limits) for limits in case.limits]
    compare_on_holdouts(stores, sources, comparisons)
    by_recipe: dict[Recipe, list[Comparison]] = defaultdict(list)
    for comparison in comparisons:
        if recipe := runner.sampler.recipe(in_order(comparison.outputs.values()), may_guess=True):
            by_recipe[recipe].append(comparison)
    for recipe, alike in by_recipe.items():
        runner.compare(alike, recipe)

    moved = _joined((comparison.change, shift) for comparison in comparisons for shift in comparison.shifts)
    remarks += [(comparison.change, warning) for comparison in comparisons for warning in comparison.warnings()]
    warned = {id: WARNED + warning for id, warning in _joined(remarks).items() if id not in moved}
    if accept:
        return ValidationResult(runner.faults, moved | warned)
    return ValidationResult(runner.faults | {id: f"{cause} {_IF_INTENDED}" for id, cause in moved.items()}, warned)


def _joined(remarks: Iterable[tuple[int, str]]) -> dict[int, str]:
    """One text for each change, with each remark once."""
    by_change: dict[int, list[str]] = defaultdict(list)
    for id, remark in dict.fromkeys(remarks):
        by_change[id].append(remark)
    return {id: " And ".join(texts) for id, texts in by_change.items()}


def _describe_request(requests: Requests, row: int) -> str:
    fields = [f"{name}={values[row].as_py()!r:.60}" for name, values in requests.fields.items()]
    return " ".join([*fields, f"at {from_micros(int(requests.times[row])).isoformat()}"])


def warm_kernels(stores: Stores) -> None:
    with stores.registry.read() as registry:
        some = dict(islice(registry.live_versions(ItemKind.FEATURE).items(), _FEATURES_WARMED))
        configs = registry.configs(some)
    build_plan(configs).select().warm()
