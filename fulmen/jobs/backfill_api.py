"""Turns the arguments of `Project.backfill` and `Project.write_backfill` into a run.

The features to compute are released ones, drafts from the definition files or from objects, or those of an earlier run.
"""

import logging
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

from fulmen.errors import DefinitionError, InputError, NotFoundError, suggestion
from fulmen.jobs.backfill.manifest import read_manifest
from fulmen.jobs.backfill.options import BackfillOptions, BackfillReport, FeatureSelection, ProgressCallback
from fulmen.jobs.backfill.run import backfill, submit_backfill, write_backfill
from fulmen.jobs.release.loader import Definitions, SourceDefinition, definition_files, load_definitions, unloaded_note
from fulmen.jobs.release.lock import columns_of, locked_columns
from fulmen.jobs.release.source_finder import SourceFinder
from fulmen.jobs.release.sources import obstacle_in_log, settle_source
from fulmen.jobs.release.weights import file_fault, read_onnx
from fulmen.operators.node import in_order
from fulmen.planner.config import Config, ConfigLoader, load_config, needs_of
from fulmen.planner.plan import Plan
from fulmen.planner.references import split_reference
from fulmen.platform.authoring.expression import Expression
from fulmen.platform.authoring.features import Feature
from fulmen.platform.authoring.objects import config_of, features_by_name, merged_sources
from fulmen.platform.ingest.formats import ReadArguments, ReadOptions
from fulmen.platform.plans import ReleaseArchive
from fulmen.platform.registry.records import ChangeNeeds, ItemKind, Place, Version
from fulmen.platform.runtime.executor import is_ray_connected
from fulmen.platform.runtime.fs import Location
from fulmen.platform.scoring import Weights, no_weights
from fulmen.platform.source import ModelSpec, Source
from fulmen.platform.stores import Stores

Names = Sequence[str] | None
#: Names, globs and features that need not be released.
Wanted = Sequence[str | Feature] | None

_logger = logging.getLogger("fulmen.backfill")


class BackfillArguments(ReadArguments, total=False):
    labels: Wanted
    score: bool
    draft: bool
    repeat: str | os.PathLike[str] | None
    overwrite: bool
    position: int | None
    ray: bool | None
    progress: ProgressCallback | None
    rejects: str | os.PathLike[str] | None


class BackfillRequest(NamedTuple):
    rows: object
    time: str
    features: Wanted
    model: str | None
    out: str | os.PathLike[str] | None
    strict: bool
    more: BackfillArguments


def backfill_to_table(stores: Stores, request: BackfillRequest, *, dataset: bool | None) -> Any:
    """Returns an Arrow table or, if `dataset`, a Ray Dataset. With None it returns a Dataset if the rows are one."""
    if dataset and not is_ray_connected():
        raise InputError("A Ray Dataset lives in this process's Ray: call ray.init() first.")
    table = backfill(stores.settings, stores.log, *_parse_request(stores, request))
    return _to_dataset(table) if dataset or (dataset is None and _is_dataset(request.rows)) else table


def backfill_to_file(stores: Stores, request: BackfillRequest, *, submit: bool, wait: bool) -> BackfillReport:
    if request.out is None:
        raise InputError("out= is the path of a Parquet file. It cannot be None.")
    if submit:
        return submit_backfill(stores.settings, stores.log, *_parse_request(stores, request), wait=wait)
    if not wait:
        raise InputError("Only a backfill that is submitted goes on by itself: add --submit (submit=True).")
    return write_backfill(stores.settings, stores.log, *_parse_request(stores, request))


def _parse_request(stores: Stores, request: BackfillRequest) -> tuple[FeatureSelection, object, BackfillOptions]:
    more: dict[str, Any] = dict(request.more)
    if unknown := sorted(more.keys() - BackfillArguments.__optional_keys__):
        hint = suggestion(unknown[0], [*BackfillArguments.__optional_keys__, *BackfillRequest._fields[:-1]])
        raise InputError(f'A backfill has no argument "{unknown[0]}".{hint}')

    def take(*names: str) -> dict[str, Any]:
        return {name: more.pop(name) for name in names if name in more}

    reading = ReadOptions(**take(*ReadArguments.__optional_keys__))
    selection = select_features(stores, request.features, request.model, **take("labels", "score", "draft", "repeat"))
    rows = _from_dataset(request.rows) if _is_dataset(request.rows) else request.rows
    return selection, rows, BackfillOptions(request.time, request.out, request.strict, reading=reading, **more)


def select_features(
    stores: Stores,
    wanted: Wanted = None,
    model: str | None = None,
    labels: Wanted = None,
    *,
    score: bool = False,
    draft: bool = False,
    repeat: str | os.PathLike[str] | None = None,
) -> FeatureSelection:
    (features, objects), (label_names, label_objects) = _split(wanted), _split(labels)
    objects = features_by_name([*objects.values(), *label_objects.values()])
    if repeat is not None:
        if draft or (features, model, label_names) != (None, None, None):
            raise InputError(
                "A run that is repeated has its own features: leave out features, model, labels and draft."
            )
        repeated = _repeated(stores, repeat)
        if score and repeated.weights is None:
            raise InputError("The run that is to be repeated added no score, so this one cannot.")
        return repeated
    if score and model is None:
        raise InputError("A score needs a model: name one with --model (model=).")
    drafts = _Drafts(stores, objects, with_files=draft) if draft or objects else None
    plan = stores.plan()
    configs = (
        drafts.choose(plan, features, model, label_names) if drafts else plan.for_training(features, model, label_names)
    )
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
    weights = None
    if score and model is not None:
        columns = {column: config.output.type for column, config in configs.items() if not config.is_label}
        weights = Weights(model, (drafts and drafts.onnx_file(model)) or _released_file(stores, plan, model), columns)
    released = {column: number for column, number in versions.items() if number is not None}
    return FeatureSelection(outputs, sources, released, weights=weights)


def _released_file(stores: Stores, plan: Plan, model: str) -> bytes:
    assert isinstance(plan.archive, ReleaseArchive)
    sha256 = plan.archive.sha256_of(model)
    with stores.registry.read() as registry:
        return registry.model_files.get(sha256)


def _split(wanted: Wanted) -> tuple[Names, dict[str, Feature]]:
    """The names and globs, in which each object stands by its name, and the objects."""
    if isinstance(wanted, Feature | Expression):
        wanted = [wanted]
    if isinstance(wanted, str) or not isinstance(wanted, Iterable):
        return wanted, {}
    listed = list(wanted)
    # Of a dict only the keys would count, and so a live feature would stand in for the definition beside its name.
    values = list(wanted.values()) if isinstance(wanted, Mapping) else []
    if any(isinstance(entry, Expression) for entry in listed) or any(
        isinstance(value, Expression) or callable(value) for value in values
    ):
        raise InputError(
            "A project's backfill takes a list of names, globs and features, and no dict or bare expression. "
            'Make a feature of one with fm.feature(lambda: ..., name="...").'
        )
    objects = features_by_name(entry for entry in listed if isinstance(entry, Feature))
    if both := [entry for entry in listed if isinstance(entry, str) and entry in objects]:
        raise InputError(
            f'"{both[0]}" is listed by name and as an object, and there is one column for it. To compare the two, give '
            f'the object another name, or list a released version such as "{both[0]}@1".'
        )
    return [entry.name if isinstance(entry, Feature) else entry for entry in listed], objects


def _version(column: str, id: str, history: Mapping[str, Sequence[Version]]) -> int | None:
    name, pinned_version = split_reference(column)
    # With a lock file, a pinned column may be served from a version of another number.
    same = [(version.live, version.number) for version in history.get(name, ()) if version.output_id == id]
    if any(number == pinned_version for _, number in same):
        return pinned_version
    return max(same)[1] if same else None


def _repeated(stores: Stores, earlier: object) -> FeatureSelection:
    """Looks the features up by name and ID. A manifest holds no configs, since a config can contain code."""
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
            for column, feature in manifest.features.items()
            if (number := _version(column, feature.id, history))
        }
        texts = registry.configs({column: number for column, number in versions.items() if "@" not in column})
        for column in (column for column in versions if "@" in column):
            name = split_reference(column)[0]
            if text := registry.configs({name: versions[column]}).get(name):
                texts[column] = text
    configs = {column: loader.load(text)[0] for column, text in texts.items()}
    if unreleased := [column for column in manifest.features if column not in configs]:
        drafts = _Drafts(stores, {}, with_files=True)
        found = {column: drafts.configs[column] for column in unreleased if column in drafts.configs}
        configs, sources = configs | found, sources | drafts.sources(found, sources)
    for column, feature in manifest.features.items():
        if column not in configs or configs[column].output.id != feature.id:
            raise NotFoundError(f'{place} was made with a "{column}" that is neither in the registry nor defined now.')
    versions |= {column: feature.version for column, feature in manifest.features.items() if feature.version}
    outputs, weights = {column: configs[column].output for column in manifest.features}, None
    if score := manifest.score:
        with stores.registry.read() as registry:
            if registry.model_files.size(score.sha256) is None:
                raise NotFoundError(f"{place} was scored with weights of {score.model} that were never released here.")
            content = registry.model_files.get(score.sha256)
        weights = Weights(score.model, content, {column: outputs[column].type for column in score.columns})
    return FeatureSelection(outputs, sources, versions, manifest, weights)


class _Drafts:
    """Feature objects, and under them the definition files as they are. Any other live feature stays as released."""

    def __init__(self, stores: Stores, objects: Mapping[str, Feature], *, with_files: bool) -> None:
        self._stores, loader = stores, ConfigLoader()
        settings = stores.settings
        self._found = load_definitions(settings, definition_files(settings.root)) if with_files else Definitions()
        self.configs: dict[str, Config] = {}
        self._models: dict[str, ModelSpec] = {}
        self._faults: dict[str, str] = {}
        for definition in self._found.features:
            if definition.fault:
                self._faults[definition.name] = definition.fault
            elif definition.kind == ItemKind.MODEL:
                self._models[definition.name] = ModelSpec.from_json(definition.config)
            elif (
                self.configs.setdefault(definition.name, loader.load(definition.config)[0]).output.id
                != definition.output_id
            ):
                self._faults[definition.name] = definition.reason("it is defined twice, in different ways.")
        self.configs |= {name: config_of(feature) for name, feature in objects.items()}
        self._faults = {name: fault for name, fault in self._faults.items() if name not in objects}
        self._of_objects = merged_sources(source for feature in objects.values() for source in feature._sources)

    def choose(self, live: Plan, features: Names, model: str | None, labels: Names) -> dict[str, Config]:
        faults = self._faults
        configs = {
            name: config for name, config in (live.configs | live.labels | self.configs).items() if name not in faults
        }
        plan, models = Plan(configs, live.skipped | faults, archive=live.archive), {}
        try:
            if isinstance(model, str) and model not in faults:
                models[model] = self._columns(model, plan, live)
                if label := next((name for name, config in models[model].items() if config.is_label), None):
                    raise InputError(f'The label "{label}" has the name of a column of the model {model}. Rename it.')
            chosen = Plan(configs, plan.skipped, models, live.archive).for_training(features, model, labels)
        except NotFoundError as error:
            raise NotFoundError(f"{error}{unloaded_note(self._found)}") from None
        for reason in (*self._found.failures.values(), *faults.values()):
            _logger.warning("Left out of the draft: %s", reason)
        return chosen

    def _columns(self, model: str, plan: Plan, live: Plan) -> dict[str, Config]:
        if model in self._models:
            spec = self._models[model]
            locked = locked_columns(self._stores.settings.root, [spec]).get(model) or self._kept_columns(spec)
            if isinstance(locked, str):
                raise DefinitionError(f"The model {model} cannot be backfilled: {locked}")
            spec, pins = replace(spec, features=list(locked.columns) or spec.features), locked.pins
            if isinstance(columns := columns_of(spec, plan.names, self._faults, plan.labels), str):
                raise DefinitionError(f"The model {model} cannot be backfilled: {columns}")
            return {column: load_config(pins[column]) if column in pins else plan.config(column) for column in columns}
        released = live.for_training(model=model)
        return {
            column: plan.config(column)
            if column in live.configs and live.configs[column].output.id == config.output.id
            else config
            for column, config in released.items()
        }

    def _kept_columns(self, spec: ModelSpec) -> ChangeNeeds:
        """A release expands no glob again while the declaration stays the same, so new weights get these columns."""
        # A model whose stored config is damaged is released anew.
        with self._stores.registry.read() as registry, suppress(ValueError, TypeError):
            for name, version in registry.live_versions(ItemKind.MODEL, [spec.name]).items():
                if registry.live_specs([name])[name].declaration_id == spec.declaration_id:
                    return registry.model_needs(name, version)
        return ChangeNeeds()

    def onnx_file(self, model: str) -> bytes | None:
        """None if no file declares the model."""
        if (spec := self._models.get(model)) is None:
            return None
        if spec.onnx is None:
            raise no_weights(model)
        try:
            return read_onnx(self._stores.settings, spec).content
        except DefinitionError as error:
            raise DefinitionError(f"The model {model} cannot be scored: {file_fault(spec, error)}") from None

    def refuse_unloaded(self, configs: Mapping[str, Config], history: Mapping[str, Sequence[Version]]) -> None:
        """Raises if a feature's file does not load, or else its live version would silently stand in for the draft."""
        for name in configs.keys() - self.configs.keys():
            for version in history.get(name, ()):
                if version.live and (reason := self._found.failures.get(version.place.file)):
                    raise DefinitionError(f"The draft of {name} cannot be loaded: {reason}")

    def sources(self, configs: Mapping[str, Config], registered: Mapping[str, Source]) -> dict[str, Source]:
        """The sources that the features read, as a release would leave them."""
        declared: dict[str, list[SourceDefinition]] = defaultdict(list)
        for definition in self._found.sources:
            declared[definition.source.name].append(definition)
        for name, source in self._of_objects.items():
            if source.path is None and not declared[name]:
                # This raises for a source that the project does not know, which would otherwise read as empty.
                known = registered.get(name) or SourceFinder(self._stores).find(name).source
                source = replace(source, path=known.path)
            declared[name].append(SourceDefinition(source, "", Place("a feature object")))
        settled, obstacle = {}, partial(obstacle_in_log, self._stores)
        for index, columns in needs_of(in_order(config.output for config in configs.values())).lookups.items():
            settlement = settle_source(declared[index.source], registered.get(index.source), type_obstacle=obstacle)
            if disputes := [
                dispute for dispute in settlement.disputes if dispute.column is None or dispute.column in columns
            ]:
                raise DefinitionError(disputes[0].cause)
            if settlement.source:
                settled[index.source] = settlement.source
        return settled


def _is_dataset(rows: object) -> bool:
    """Loads no Ray: whoever has a Dataset has imported it already."""
    return "ray.data" in sys.modules and isinstance(rows, sys.modules["ray.data"].Dataset)


def _from_dataset(dataset: Any) -> pa.RecordBatchReader | list[object]:
    """Streams a Dataset's blocks in their order."""
    # A copy has a context of its own, so the caller's dataset keeps its options.
    ordered = type(dataset).copy(dataset)
    ordered.context.execution_options.preserve_order = True
    tables = (table for table in ordered.iter_batches(batch_size=None, batch_format="pyarrow") if table.num_columns)
    if (first := next(tables, None)) is None:
        return []

    def batches() -> Iterator[pa.RecordBatch]:
        for table in chain([first], tables):
            try:
                yield from table.select(first.column_names).cast(first.schema).to_batches()
            except (KeyError, pa.ArrowException) as error:
                raise InputError(
                    f"The blocks of the dataset do not all have the columns of its first: {error}"
                ) from None

    return pa.RecordBatchReader.from_batches(first.schema, batches())


def _to_dataset(table: pa.Table) -> Any:
    """A block at a time goes to the object store, which spills what it cannot hold."""
    import ray.data

    dataset = ray.data.from_arrow([pa.Table.from_batches([batch]) for batch in table.to_batches()] or [table])
    dataset.context.execution_options.preserve_order = True
    return dataset
