"""Makes a change of each changed definition that passes the checks that need no data.

A feature passes if its config loads, reads only sources and fields that stand, and is within the budgets. A model
passes if its columns can be had, and its ONNX file fits them.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fulmen.errors import ConfigError
from fulmen.jobs.release.classify import Classification
from fulmen.jobs.release.fields import field_conflict
from fulmen.jobs.release.loader import Definitions, FeatureDefinition, FieldDefinition, SourceDefinition
from fulmen.jobs.release.lock import columns_of
from fulmen.jobs.release.sources import Settlement, SourceUse, settle_source
from fulmen.jobs.release.validate import kind_conflict, live_version
from fulmen.jobs.release.weights import fit_weights, moved_column
from fulmen.operators.node import Node, in_order
from fulmen.operators.types import DType
from fulmen.planner.config import ConfigLoader, needs_of
from fulmen.planner.cost import cost_of
from fulmen.planner.reader import Index
from fulmen.platform.registry.records import (
    LABEL_SUFFIX,
    Action,
    Change,
    ChangeNeeds,
    ItemKind,
    Place,
    RequestField,
    Version,
)
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.registry.served import lookups_in, passes_online_retention, states_otherwise
from fulmen.platform.settings import Settings
from fulmen.platform.source import ModelSpec, Source


class CheckedFeature(NamedTuple):
    """A feature that passed the checks that need no data."""

    #: Its output comes last.
    nodes: list[Node]
    needs: ChangeNeeds
    #: As the registry records it.
    type: str


class Validator:
    """Holds the sources and fields as settled, and judges each feature against them alone."""

    def __init__(
        self,
        definitions: Definitions,
        sources: Mapping[str, Source],
        fields: Mapping[str, RequestField],
        force: bool,
        use: SourceUse,
    ) -> None:
        by_name: dict[str, list[SourceDefinition]] = defaultdict(list)
        for definition in definitions.sources:
            by_name[definition.source.name].append(definition)
        self.settlements = {
            name: settle_source(group, sources.get(name), force=force, use=use) for name, group in by_name.items()
        }

        self._registered, self._has_rows = sources, use.has_rows
        self._loader = ConfigLoader()
        self._field_definitions = definitions.fields
        self.fields = dict(fields)
        # A field is as it is registered, or else as it is first declared.
        for declared in definitions.fields:
            self.fields.setdefault(declared.name, declared.field)

    def inspect(self, feature: FeatureDefinition) -> CheckedFeature | str:
        """Returns why the feature cannot ship, if so. It is checked as a replica sees it: loaded from its config."""
        try:
            config, _ = self._loader.load(feature.config)
        except ConfigError as error:
            return f"its config does not load: {error}"
        nodes = in_order([config.output])
        needs = needs_of(nodes)
        for index, columns in needs.lookups.items():
            if cause := self._lookup_fault(feature, index, columns):
                return cause
        if cause := self._window_fault(feature, {index.source for index in needs.lookups}):
            return cause
        for name, dtype in needs.fields.items():
            read = RequestField(dtype, "candidate" if name in needs.per_candidate else "request", feature.place)
            if field_conflict(name, read, self.fields.setdefault(name, read)):
                return str(field_conflict(name, self._as_declared(name, read, feature), self.fields[name]))
        sources = sorted({index.source for index in needs.lookups})
        whole = sorted(index.source for index in needs.lookups if not index.key)
        recorded = config.output.type.value + (LABEL_SUFFIX if config.is_label else "")
        return CheckedFeature(nodes, ChangeNeeds(tuple(sources), tuple(whole), tuple(sorted(needs.fields))), recorded)

    def inspect_pinned(self, model: FeatureDefinition, config: str) -> CheckedFeature | str:
        """For a config from the lock file, which may read keys and columns that no file declares any longer."""
        for index, columns in self._loader.load(config)[0].needs().lookups.items():
            registered = self._registered.get(index.source)
            settlement = self.settlements.get(index.source, Settlement(registered, []))
            if (source := settlement.source) is None:
                return f"it reads the source {index.source}, which is neither registered nor soundly declared."
            for column, dtype in columns.items():
                if source.columns.get(column, dtype) != dtype:
                    return f'it reads "{column}" of {source.name} as {dtype}, which is now {source.columns[column]}.'
                if column not in source.columns and self._has_rows(source.name):
                    return (
                        f'it reads "{column}" of {source.name}, whose rows were stored without that. Declare it again.'
                    )
            keys = tuple(sorted({*source.keys, index.key} if index.key else source.keys))
            source = replace(source, columns=source.columns | columns, keys=keys)
            self.settlements[source.name] = replace(settlement, source=source)
        for lookup, _ in lookups_in(self._loader, config):
            if (source := self.settlements[lookup.params["source"]].source) and (
                cause := states_otherwise(lookup, source)
            ):
                return f"it was {cause}."
        return self.inspect(model._replace(config=config))

    def declaration_faults(self) -> Iterator[tuple[SourceDefinition | FieldDefinition, str]]:
        """Every refused declaration and its cause, whether or not a feature reads it."""
        for settlement in self.settlements.values():
            yield from ((dispute.definition, dispute.cause) for dispute in settlement.disputes)
        for definition in self._field_definitions:
            if cause := field_conflict(definition.name, definition.field, self.fields[definition.name]):
                yield definition, cause

    def _lookup_fault(self, feature: FeatureDefinition, index: Index, columns: Mapping[str, DType]) -> str | None:
        settlement = self.settlements.get(index.source)
        if settlement is not None:
            for dispute in settlement.disputes:
                is_read = dispute.column is None or dispute.column in columns
                if is_read and dispute.definition.source in feature.sources:
                    return dispute.cause
            source = settlement.source
            if source and (not index.key or index.key in source.keys) and columns.items() <= source.columns.items():
                return None
        return f"it reads {index.source} as declared in a file that is rejected."

    def _window_fault(self, feature: FeatureDefinition, read: Collection[str]) -> str | None:
        """A label is never served, so the online store does not bound it."""
        sources = {name: source for name in read if (source := self.settlements[name].source)}
        if any(source.online_retention for source in sources.values()):
            for lookup, reach in lookups_in(self._loader, feature.config, labels=False):
                if cause := passes_online_retention(sources[lookup.params["source"]], reach):
                    return (
                        f"it {cause}. Keep its window within that, or lengthen the online_retention. "
                        "A join, previous(), tail(), session() and since() need a within() too."
                    )
        return None

    def _as_declared(self, name: str, read: RequestField, feature: FeatureDefinition) -> RequestField:
        """Where the feature most likely got the field from: a config does not say."""
        found = [
            declared
            for declared in self._field_definitions
            if declared.name == name and not field_conflict(name, declared.field, read)
        ]
        in_its_file = [declared for declared in found if declared.file == feature.file]
        return next((declared.field for declared in in_its_file or found), read)


def feature_changes(
    found: Classification, validator: Validator, registry: RegistryReader, settings: Settings
) -> tuple[list[Change], dict[str, int]]:
    """The features that pass, and how many of their nodes are new and shared."""
    checked: dict[str, CheckedFeature] = {}
    for name, definition in found.changed.items():
        if definition.kind == ItemKind.FEATURE:
            outcome = validator.inspect(definition)
            if isinstance(outcome, str):
                found.reject(definition, outcome)
            elif len(outcome.nodes) > settings.max_feature_nodes:
                size = f"its graph has {len(outcome.nodes):,} nodes"
                found.reject(
                    definition, f"{size}, and the max_feature_nodes setting allows {settings.max_feature_nodes:,}."
                )
            else:
                checked[name] = outcome
    live = registry.live_nodes({node.id for feature in checked.values() for node in feature.nodes})
    as_json = cache(ChangeNeeds.to_json)
    changes, used, budget = [], set[str](), settings.cost_budget
    for name, (nodes, needs, recorded_type) in checked.items():
        cost = cost_of(node for node in nodes if node.id not in live)
        if cost > budget:
            cause = f"it adds a cost of {cost:,} to the plan, and the budget for one change is {budget:,}."
            found.reject(found.changed[name], f"{cause} Simplify it, or raise the cost_budget setting.")
        else:
            changes.append(change_for(found.changed[name], cost=cost, type=recorded_type, needs=as_json(needs)))
            used.update(node.id for node in nodes)
    return changes, {"new": len(used - live), "shared": len(used & live)}


def model_changes(
    found: Classification,
    selected: dict[str, list[FeatureDefinition]],
    coming: Sequence[Change],
    history: dict[str, list[Version]],
    registry: RegistryReader,
    root: Path,
    locked: Mapping[str, ChangeNeeds | str],
    leaving: Collection[str],
    validator: Validator,
) -> list[Change]:
    """The models whose columns can be had from the live features and those that are coming."""
    _refuse_missing_holdouts(found, root)
    models = [definition for definition in found.changed.values() if definition.kind == ItemKind.MODEL]
    if not models:
        return []
    queued = [change for change in registry.queue.open_changes() if change.action == Action.RELEASE]
    live_features = registry.versions(registry.live_versions(ItemKind.FEATURE))
    types = {name: version.type for name, versions in live_features.items() for version in versions if version.live}
    types |= {change.name: change.type for change in (*queued, *coming) if change.kind == ItemKind.FEATURE}
    known = types.keys() - leaving
    training_labels = {name for name, recorded in types.items() if str(recorded).endswith(LABEL_SUFFIX)}
    broken = {name for name in found.rejected if selected[name][0].kind == ItemKind.FEATURE} - known
    changes = []
    for model in models:
        live = live_version(history.get(model.name, ()))
        spec, needs = ModelSpec.from_json(model.config), locked.get(model.name)
        listed = needs.columns if isinstance(needs, ChangeNeeds) else spec.features
        if gone := next((name for name in listed if name in leaving), None):
            needs = f'it lists "{gone}", which no file declares.'
        elif needs is None and live and _declaration_of(registry, model.name, live) == spec.declaration_id:
            needs = registry.model_needs(model.name, live.number)
        elif isinstance(
            columns := columns_of(replace(spec, features=list(listed)), known, broken, training_labels), str
        ):
            needs = columns
        elif isinstance(needs, ChangeNeeds):
            needs = _with_reads_of_pins(model, needs, validator, registry)
        else:
            needs = ChangeNeeds(columns=tuple(columns))
        if isinstance(needs, str):
            found.reject(model, needs)
        else:
            changes.append(change_for(model, needs=needs.to_json()))
    return changes


def _declaration_of(registry: RegistryReader, model: str, version: Version) -> str | None:
    # A damaged config must not keep its model from being replaced.
    with suppress(ValueError, TypeError):
        return ModelSpec.from_json(registry.configs({model: version.number})[model]).declaration_id
    return None


def _with_reads_of_pins(
    model: FeatureDefinition, needs: ChangeNeeds, validator: Validator, registry: RegistryReader
) -> ChangeNeeds | str:
    """The registry may never have had a version from the lock file, so the model registers what that reads."""
    sources, whole, fields = set[str](), set[str](), set[str]()
    for reference, config in needs.pins.items():
        name = reference.partition("@")[0]
        conflict = kind_conflict(ItemKind.FEATURE, registry.versions([name]).get(name, ()))
        if isinstance(checked := conflict or validator.inspect_pinned(model, config), str):
            return f"its column {reference} cannot be served: {checked}"
        sources.update(checked.needs.sources)
        whole.update(checked.needs.whole)
        fields.update(checked.needs.fields)
    return needs._replace(sources=tuple(sorted(sources)), whole=tuple(sorted(whole)), fields=tuple(sorted(fields)))


def change_for(definition: FeatureDefinition, **values: object) -> Change:
    # The file that has to be released to change it, even if a helper in another one declares it.
    home = definition.place if definition.place.file == definition.file else Place(definition.file)
    return Change(
        definition.name,
        definition.kind,
        Action.RELEASE,
        output_id=definition.output_id,
        digest=definition.digest,
        file=home.file,
        line=home.line,
        **values,  # type: ignore[arg-type]
    )


def _refuse_missing_holdouts(found: Classification, root: Path) -> None:
    """A model whose holdout is missing would reject every change to its features."""
    for model in [definition for definition in found.changed.values() if definition.kind == ItemKind.MODEL]:
        holdout = ModelSpec.from_json(model.config).holdout
        if holdout is not None and not os.path.exists(root / holdout):  # noqa: PTH110  (Path.exists raises on some)
            found.reject(found.changed.pop(model.name), f"its holdout, {root / holdout}, does not exist.")


def fitting_weights(
    changes: Sequence[Change],
    found: Classification,
    files: Mapping[str, bytes],
    registry: RegistryReader,
    settings: Settings,
    accept: bool,
) -> tuple[list[Change], dict[str, bytes]]:
    """Rejects the models whose ONNX files do not fit. Returns the other changes, and the files that they need."""
    coming, needed = {change.name: change for change in changes}, {}
    for model in (change for change in changes if change.kind == ItemKind.MODEL):
        spec = ModelSpec.from_json(found.changed[model.name].config)
        if (sha256 := spec.onnx_sha256) is None:
            continue
        left_out = dict.fromkeys(found.held, "held") | dict.fromkeys(found.rejected, "rejected")
        fitted = fit_weights(model, spec, files[sha256], coming, left_out, registry, settings)
        if not (isinstance(fitted, str) or accept):
            fitted = moved_column(model, spec, files[sha256], registry) or fitted
        if isinstance(fitted, str):
            found.reject(found.changed[coming.pop(model.name).name], fitted)
        else:
            coming[model.name], needed[sha256] = fitted, files[sha256]
    return list(coming.values()), needed
