"""`Project.backfill` and `Project.write_backfill`: from their arguments to a run."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pyarrow import fs

from fulmen.errors import DefinitionError, InputError, NotFoundError, suggestion
from fulmen.jobs.backfill.cluster import dataset_of, is_dataset, require_ray, stream_of
from fulmen.jobs.backfill.manifest import read_manifest
from fulmen.jobs.backfill.options import BackfillOptions, BackfillReport, FeatureSelection, Watcher
from fulmen.jobs.backfill.run import backfill, write_backfill
from fulmen.jobs.release.definitions import Definitions, SourceDefinition, definition_files
from fulmen.jobs.release.diff import columns_of
from fulmen.jobs.release.loader import load_definitions, unloaded_note
from fulmen.jobs.release.sources import settle_source
from fulmen.operators.node import in_order
from fulmen.planner.config import Config, ConfigLoader, needs_of
from fulmen.planner.plan import Plan
from fulmen.planner.references import split_reference
from fulmen.platform.ingest.formats import ReadArguments, ReadOptions
from fulmen.platform.registry.records import ItemKind, Version
from fulmen.platform.runtime.fs import Location
from fulmen.platform.source import ModelSpec, Source
from fulmen.platform.stores import Stores

# Which features a backfill computes: released ones, drafts from the definition files, or those of an earlier run.

Names = Sequence[str] | None

_logger = logging.getLogger("fulmen.backfill")


def select(
    stores: Stores,
    features: Names = None,
    model: str | None = None,
    labels: Names = None,
    *,
    draft: bool = False,
    repeat: str | os.PathLike[str] | None = None,
) -> FeatureSelection:
    if repeat is not None:
        if draft or (features, model, labels) != (None, None, None):
            raise InputError(
                "A run that is repeated has its own features: leave out features, model, labels and draft."
            )
        return _repeated(stores, repeat)
    drafts = _Drafts(stores) if draft else None
    configs = drafts.choose(features, model, labels) if drafts else stores.plan().for_training(features, model, labels)
    if features is None and not configs:
        what = "is defined" if draft else "is live"
        raise NotFoundError(
            f"No feature {what}, so there is nothing to backfill.{'' if draft else ' Release some first.'}"
        )
    with stores.registry.read() as registry:
        sources, history = registry.sources(), registry.versions({split_reference(column)[0] for column in configs})
    if drafts:
        drafts.refuse_unloaded(configs, history)
        sources |= drafts.sources(configs, sources)
    versions = {column: _version(column, config.output.id, history) for column, config in configs.items()}
    outputs = {column: config.output for column, config in configs.items()}
    return FeatureSelection(
        outputs, sources, {column: number for column, number in versions.items() if number is not None}
    )


def _version(column: str, id: str, history: Mapping[str, Sequence[Version]]) -> int | None:
    name, pin = split_reference(column)
    same = [(version.live, version.number) for version in history.get(name, ()) if version.output_id == id]
    return pin or (max(same)[1] if same else None)


def _repeated(stores: Stores, earlier: object) -> FeatureSelection:
    """A manifest names its features and holds none, since a config can hold code."""
    if not isinstance(earlier, str | os.PathLike):
        raise InputError(f"repeat= is the path of an earlier result. It cannot be {type(earlier).__name__}.")
    place = Location.of(earlier, Path.cwd())
    if place.info().type != fs.FileType.File or (manifest := read_manifest(place)) is None:
        raise InputError(f"{place} is no result of a backfill, so there is no run to repeat.")
    loader, configs = ConfigLoader(), dict[str, Config]()
    with stores.registry.read() as registry:
        history = registry.versions({split_reference(column)[0] for column in manifest.features})
        sources = registry.sources()
        versions = {
            column: number
            for column, made in manifest.features.items()
            if (number := _version(column, made.id, history))
        }
        texts = registry.configs({column: number for column, number in versions.items() if "@" not in column})
        for column in (column for column in versions if "@" in column):
            name = split_reference(column)[0]
            if text := registry.configs({name: versions[column]}).get(name):
                texts[column] = text
    configs = {column: loader.load(text)[0] for column, text in texts.items()}
    if unreleased := [column for column in manifest.features if column not in configs]:
        drafts = _Drafts(stores)
        found = {column: drafts.configs[column] for column in unreleased if column in drafts.configs}
        configs, sources = configs | found, sources | drafts.sources(found, sources)
    for column, made in manifest.features.items():
        if column not in configs or configs[column].output.id != made.id:
            raise NotFoundError(f'{place} was made with a "{column}" that is neither in the registry nor defined now.')
    versions |= {column: made.version for column, made in manifest.features.items() if made.version}
    return FeatureSelection(
        {column: configs[column].output for column in manifest.features}, sources, versions, manifest
    )


class _Drafts:
    """The definition files as they are. A live feature that they do not define stays as it was released."""

    def __init__(self, stores: Stores) -> None:
        self._stores, loader = stores, ConfigLoader()
        self._found: Definitions = load_definitions(stores.settings, definition_files(stores.settings.root))
        self.configs: dict[str, Config] = {}
        self._models: dict[str, ModelSpec] = {}
        self._faults: dict[str, str] = {}
        for one in self._found.features:
            if one.fault:
                self._faults[one.name] = one.fault
            elif one.kind == ItemKind.MODEL:
                self._models[one.name] = ModelSpec.from_json(one.config)
            elif self.configs.setdefault(one.name, loader.load(one.config)[0]).output.id != one.output_id:
                self._faults[one.name] = one.reason("it is defined twice, in different ways.")

    def choose(self, features: Names, model: str | None, labels: Names) -> dict[str, Config]:
        live, faults = self._stores.plan(), self._faults
        configs = {name: one for name, one in (live.configs | live.labels | self.configs).items() if name not in faults}
        plan, models = Plan(configs, live.skipped | faults, archive=live.archive), {}
        try:
            if isinstance(model, str) and model not in faults:
                models[model] = self._columns(model, plan, live)
            chosen = Plan(configs, plan.skipped, models, live.archive).for_training(features, model, labels)
        except NotFoundError as error:
            raise NotFoundError(f"{error}{unloaded_note(self._found)}") from None
        for reason in (*self._found.failures.values(), *faults.values()):
            _logger.warning("Left out of the draft: %s", reason)
        return chosen

    def _columns(self, model: str, plan: Plan, live: Plan) -> dict[str, Config]:
        if model in self._models:
            columns = columns_of(self._models[model], plan.names, self._faults, plan.labels)
            if isinstance(columns, str):
                raise DefinitionError(f"The model {model} cannot be backfilled: {columns}")
            return {column: plan.config(column) for column in columns}
        released = live.for_training(model=model)
        return {
            column: plan.config(column)
            if column in live.configs and live.configs[column].output.id == config.output.id
            else config
            for column, config in released.items()
        }

    def refuse_unloaded(self, configs: Mapping[str, Config], history: Mapping[str, Sequence[Version]]) -> None:
        """Or its live version would silently stand in for the draft."""
        for name in configs.keys() - self.configs.keys():
            for version in history.get(name, ()):
                if version.live and (reason := self._found.failures.get(version.place.file)):
                    raise DefinitionError(f"The draft of {name} cannot be loaded: {reason}")

    def sources(self, configs: Mapping[str, Config], registered: Mapping[str, Source]) -> dict[str, Source]:
        """Those that the features read, as a release would leave them."""
        declared: dict[str, list[SourceDefinition]] = defaultdict(list)
        for definition in self._found.sources:
            declared[definition.source.name].append(definition)
        settled = {}
        for index, columns in needs_of(in_order(config.output for config in configs.values())).lookups.items():
            settlement = settle_source(declared[index.source], registered.get(index.source))
            if disputes := [one for one in settlement.disputes if one.column is None or one.column in columns]:
                raise DefinitionError(disputes[0].cause)
            if settlement.source:
                settled[index.source] = settlement.source
        return settled


# `Project.backfill` and `Project.write_backfill`: from their arguments to a run.


class BackfillArguments(ReadArguments, total=False):
    labels: Sequence[str] | None
    draft: bool
    repeat: str | os.PathLike[str] | None
    overwrite: bool
    position: int | None
    ray: bool | None
    progress: Watcher | None
    rejects: str | os.PathLike[str] | None


class BackfillRequest(NamedTuple):
    rows: object
    time: str
    features: Sequence[str] | None
    model: str | None
    out: str | os.PathLike[str] | None
    strict: bool
    more: BackfillArguments


def for_result(stores: Stores, asked: BackfillRequest, *, dataset: bool | None) -> Any:
    """An Arrow table or, if `dataset`, a Ray Dataset. None: as the rows came."""
    if dataset:
        require_ray()
    table = backfill(stores.settings, stores.log, *_understood(stores, asked))
    return dataset_of(table) if dataset or (dataset is None and is_dataset(asked.rows)) else table


def for_report(stores: Stores, asked: BackfillRequest, *, submit: bool, wait: bool) -> BackfillReport:
    if asked.out is None:
        raise InputError("out= is the path of a Parquet file. It cannot be None.")
    if submit:
        from fulmen.jobs.backfill.submission import submit_backfill

        return submit_backfill(stores.settings, stores.log, *_understood(stores, asked), wait=wait)
    if not wait:
        raise InputError("Only a backfill that is submitted goes on by itself: add --submit (submit=True).")
    return write_backfill(stores.settings, stores.log, *_understood(stores, asked))


def _understood(stores: Stores, asked: BackfillRequest) -> tuple[FeatureSelection, object, BackfillOptions]:
    more: dict[str, Any] = dict(asked.more)
    if unknown := sorted(more.keys() - BackfillArguments.__optional_keys__):
        hint = suggestion(unknown[0], [*BackfillArguments.__optional_keys__, *BackfillRequest._fields[:-1]])
        raise InputError(f'A backfill has no argument "{unknown[0]}".{hint}')

    def taken(*names: str) -> dict[str, Any]:
        return {name: more.pop(name) for name in names if name in more}

    reading = ReadOptions(**taken(*ReadArguments.__optional_keys__))
    selection = select(stores, asked.features, asked.model, **taken("labels", "draft", "repeat"))
    rows = stream_of(asked.rows) if is_dataset(asked.rows) else asked.rows
    return selection, rows, BackfillOptions(asked.time, asked.out, asked.strict, reading=reading, **more)
