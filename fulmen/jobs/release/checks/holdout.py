"""A model's own check: its holdout, backfilled with the live and the proposed features."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import pyarrow as pa

from fulmen.errors import FulmenError
from fulmen.jobs.backfill import NOT_READY_KEY, Options, Selection, backfill
from fulmen.jobs.release.checks.caller import CheckProcess
from fulmen.jobs.release.checks.sample import Sampler
from fulmen.jobs.release.docket import ModelUnderCheck
from fulmen.operators.node import Node, in_order
from fulmen.operators.types import DType
from fulmen.planner.arrow import arrow_type
from fulmen.planner.config import ConfigLoader, needs_of
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores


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
            self._rows = self._rows_for([*live.values(), *self._changed.values()])
            self._table, self._not_ready = self._backfill(live)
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

    def _rows_for(self, outputs: Sequence[Node]) -> object:
        """A model with a check and no holdout gets sampled requests, or no rows if there is nothing to sample."""
        settings = self._stores.settings
        if self._spec.holdout is not None:
            return settings.root / self._spec.holdout
        nodes, times = in_order(outputs), arrow_type(DType.DATETIME)
        sampler = Sampler(self._stores.log, self._sources, settings.sample_size)
        if settings.sample_size and (recipe := sampler.recipe(nodes)):
            requests = sampler.requests(recipe)
            return pa.table(requests.fields | {self._spec.time: pa.array(requests.times, times)})
        types = {name: arrow_type(dtype) for name, dtype in needs_of(nodes).fields.items()}
        return pa.schema(types | {self._spec.time: times}).empty_table()
