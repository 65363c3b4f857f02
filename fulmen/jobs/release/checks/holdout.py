"""A model's holdout, backfilled with the live and the proposed features: for its shift limits, and its own check."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

from fulmen.errors import DefinitionError, FulmenError, InputError, NotFoundError
from fulmen.jobs.backfill import NOT_READY_KEY, Options, Selection, backfill
from fulmen.jobs.backfill.rows.stream import stream_rows
from fulmen.jobs.release.checks.caller import CheckProcess
from fulmen.jobs.release.checks.sample import Sampler
from fulmen.jobs.release.checks.shift import Comparison, varies
from fulmen.jobs.release.docket import Limits, ModelUnderCheck
from fulmen.operators.node import Node, in_order
from fulmen.operators.types import DType
from fulmen.planner.arrow import arrow_type
from fulmen.planner.config import ConfigLoader, needs_of
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores


def compare_on_holdouts(stores: Stores, sources: Mapping[str, Source], comparisons: Sequence[Comparison]) -> None:
    """Those that read the same fields and sources run together, so a column that one lacks holds up no other."""
    groups: dict[tuple[Limits, frozenset[object]], list[Comparison]] = defaultdict(list)
    for comparison in comparisons:
        needs = needs_of(in_order(comparison.outputs.values()))
        read = frozenset([*needs.fields.items(), *(index.source for index in needs.lookups)])
        groups[comparison.limits, read].append(comparison)
    for (limits, _), group in groups.items():
        if limits.holdout is None:
            continue
        selection = Selection({name: node for one in group for name, node in one.outputs.items()}, sources)
        fields, options = needs_of(selection.nodes).fields, Options(limits.time, strict=False, ray=False)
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
    stores: Stores, sources: Mapping[str, Source], models: Sequence[ModelUnderCheck], configs: Mapping[int, str]
) -> dict[int, str]:
    """The cause for each change that fails.

    Changes go before the check one at a time, each on top of those that have passed, as if they had been released
    in turn. So a good one cannot cover for a bad one, and two that are only bad together do not both ship.
    """
    loader = ConfigLoader()
    changed = {id: loader.load(text)[0] for id, text in configs.items()}
    outputs = {config.name: config.output for config in changed.values()}
    faults = {}
    with ExitStack() as stack:
        processes = [stack.enter_context(CheckProcess(stores.settings, model.spec)) for model in models]
        holdouts = [_Holdout(stores, sources, model, outputs, loader) for model in models]
        for id, config in changed.items():
            for process, holdout in zip(processes, holdouts, strict=True):
                if cause := holdout.fault(config.name, process):
                    faults[id] = cause
                    break
            else:
                for holdout in holdouts:
                    holdout.adopt(config.name)
    return faults


class _Holdout:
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

    def fault(self, name: str, process: CheckProcess) -> str | None:
        if name not in self._changed:
            return None
        return self._faults.get(name) or process.fault(self._table, self._with(name))

    def adopt(self, name: str) -> None:
        if name in self._changed:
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
        selection, options = Selection(outputs, self._sources), Options(self._spec.time, strict=False, ray=False)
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
