"""Turns what a command asks for into changes, and queues them. No row is read here.

For a release, each selected definition is classified against the registry as changed, unchanged, held or rejected. A
changed one joins the queue if its config loads, reads only sources and fields that stand, and is within the budgets.
A rollback or a retirement brings nothing new, so its changes are queued as ready to roll out.
"""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from fulmen.errors import ConfigError, InputError, NotFoundError
from fulmen.jobs.release.checkout import Checkout
from fulmen.jobs.release.holds import definition_hold, hold_source, retirement_hold, superseded
from fulmen.jobs.release.loader import (
    Definitions,
    DefinitionSelection,
    FeatureDefinition,
    FieldDefinition,
    SourceDefinition,
    definition_files,
)
from fulmen.jobs.release.lock import columns_of, locked_columns, with_columns
from fulmen.jobs.release.report import ReleaseOptions, ReleaseReport, Ticket
from fulmen.jobs.release.sources import (
    Settlement,
    SourceUse,
    describe,
    due_sources,
    field_conflict,
    obstacle_to_type,
    settle_again,
    settle_source,
    standing_fields,
    unread_sources,
)
from fulmen.jobs.release.validate import equal_earlier, is_live, kind_conflict, live_version, misfits
from fulmen.jobs.release.weights import fit_weights, with_weights
from fulmen.operators.node import Node, in_order
from fulmen.operators.types import DType
from fulmen.planner.config import ConfigLoader, collector_paused, needs_of
from fulmen.planner.cost import cost_of
from fulmen.planner.reader import Index
from fulmen.platform.registry.diffs import diff_of, feature_outline, model_outline, stored_outline
from fulmen.platform.registry.records import (
    LABEL_SUFFIX,
    Action,
    Change,
    ChangeNeeds,
    ChangeState,
    GitRevision,
    ItemKind,
    Move,
    PastMove,
    Place,
    RequestField,
    Submission,
    Version,
)
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.registry.releases import COMMITTED
from fulmen.platform.registry.views import (
    RECENT,
    checked_name,
    lookups_in,
    passes_online_retention,
    states_otherwise,
    touched_by,
    unknown_name,
)
from fulmen.platform.settings import Settings
from fulmen.platform.source import ModelSpec, Source
from fulmen.platform.stores import Stores

#: These go with a submission, so that its worker follows the command's settings wherever it runs.
_COMMAND_SETTINGS = {
    "sample_size",
    "check_timeout",
    "udf_timeout",
    "gate_seconds",
    "gate_error_rate",
    "gate_latency_ms",
}
_MAX_NUMBER = 2**31
_MAX_DIFFS = 50


@dataclass
class Classification:
    """The selected definitions, by what becomes of them."""

    changed: dict[str, FeatureDefinition] = field(default_factory=dict)
    unchanged: dict[str, FeatureDefinition] = field(default_factory=dict)
    #: With the reason.
    held: dict[str, str] = field(default_factory=dict)
    rejected: dict[str, str] = field(default_factory=dict)
    causes: set[str] = field(default_factory=set)

    def reject(self, definition: FeatureDefinition, cause: str) -> None:
        self.rejected[definition.name] = definition.reason(cause)
        self.causes.add(cause)


def classify(
    selected: dict[str, list[FeatureDefinition]],
    history: dict[str, list[Version]],
    locked: Mapping[str, ChangeNeeds | str],
    registry: RegistryReader,
    checkout: Checkout,
    force: bool,
    unloaded: set[str],
) -> Classification:
    found = Classification()
    earlier = {
        name: numbers
        for name, (definition, *_) in selected.items()
        if not force and (numbers := equal_earlier(definition.output_id, definition.digest, history.get(name, ())))
    }
    moves = registry.releases.moves_to(earlier)
    for name, (definition, *others) in selected.items():
        versions = history.get(name, [])
        if reason := _clash(definition, others) or definition.fault:
            found.rejected[name] = reason
        elif cause := kind_conflict(definition.kind, versions):
            found.reject(definition, cause)
        elif isinstance(lock_fault := locked.get(name), str):
            found.reject(definition, lock_fault)
        elif is_live(definition.digest, versions):
            found.unchanged[name] = definition
        elif name in moves and (cause := definition_hold(earlier[name], live_version(versions), moves[name], checkout)):
            found.held[name] = cause
        elif not force and (cause := _unloaded_rival(live_version(versions), unloaded)):
            found.reject(definition, cause)
        else:
            found.changed[name] = definition
    replaced = {name: live for name in found.changed if not force and (live := live_version(history.get(name, ())))}
    for name, reason in superseded(replaced, registry, checkout).items():
        del found.changed[name]
        found.held[name] = reason
    return found


def _clash(feature: FeatureDefinition, others: Sequence[FeatureDefinition]) -> str | None:
    def where(declared: FeatureDefinition) -> str:
        return (
            str(declared.place) if declared.place.file == declared.file else f"{declared.place} (for {declared.file})"
        )

    for other in others:
        if other.digest != feature.digest:
            places = f"at {where(feature)} and at {where(other)}"
            return feature.reason(f"it is declared twice, differently: {places}. Rename or remove one.")
    return None


def _unloaded_rival(live: Version | None, unloaded: Collection[str]) -> str | None:
    """A clash with a file that did not run shows only in the registry."""
    if live is None or live.place.file not in unloaded:
        return None
    return (
        f"another definition of it is live, from {live.place}, and that file was not loaded. Rename this one; "
        "or, if it has moved here, release both files together or use --force."
    )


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


@dataclass
class ReleaseDiff:
    submission: Submission
    changes: list[Change]
    configs: dict[str, str]
    #: Rejected already. They are stored for the history.
    refused: list[Change]
    #: Extended, and read by a feature that is live as it is, or by none. So they wait for no change.
    sources_at_once: list[Source]
    #: Those among them that are forced to another meaning or get another type, as they were registered.
    redefined: dict[str, Source]
    report: ReleaseReport
    #: Of what no file declares. They go after the changes, one of which may take a model off such a feature.
    retirements: list[Change]
    #: The ONNX files of the changed models, by their SHA-256.
    files: dict[str, bytes]


@collector_paused()
def diff_definitions(
    stores: Stores, selection: DefinitionSelection, options: ReleaseOptions, checkout: Checkout
) -> ReleaseDiff:
    with stores.registry.read() as registry:
        return _diff(stores, registry, selection, options, checkout)


def _diff(
    stores: Stores,
    registry: RegistryReader,
    selection: DefinitionSelection,
    options: ReleaseOptions,
    checkout: Checkout,
) -> ReleaseDiff:
    settings = stores.settings
    unloaded = set(definition_files(settings.root)) - selection.definitions.files
    by_name: dict[str, list[FeatureDefinition]] = defaultdict(list)
    for definition in selection.definitions.features:
        by_name[definition.name].append(definition)
    selected = {name: by_name[name] for name in sorted(selection.features)}
    onnx_files = with_weights(selected, settings)
    # The name of a feature that did not compile may be no text that a database takes.
    history = registry.versions(name for name in selected if name.isprintable())
    models = [first for first, *_ in selected.values() if first.kind == ItemKind.MODEL and not first.fault]
    locked = locked_columns(settings.root, [ModelSpec.from_json(model.config) for model in models])
    for model in models:
        if isinstance(columns := locked.get(model.name), ChangeNeeds) and model.name in history:
            history[model.name] = with_columns(registry, model.name, model.output_id, columns, history[model.name])
    found = classify(selected, history, locked, registry, checkout, options.force, unloaded)
    undeclared = _undeclared(registry, selection)
    retirements, staying = _retirements(registry, undeclared, selection, options, checkout)

    registered = registry.sources()
    touched: dict[str, list[str]] = {}

    def touch(old: Source, new: Source) -> list[str]:
        features = touched_by(registry, old, new)
        touched[old.name] = sorted({*touched.get(old.name, ()), *features})
        return features

    def has_rows(name: str) -> bool:
        contents = stores.log.contents(name) if stores.has_rows() else None
        return contents is not None and contents.rows > 0

    obstacle = partial(obstacle_to_type, stores, registry, found.changed, force=options.force)
    use = SourceUse(touch, found.changed, has_rows, stores.is_purged, obstacle)
    declared = [(definition.name, definition.field) for definition in selection.definitions.fields]
    standing = standing_fields(registry, declared, found.changed if options.force else ())
    validator = Validator(selection.definitions, registered, standing, options.force, use)
    held_sources = {} if options.force else _hold_sources(validator.settlements, registered, registry, checkout)
    changes, nodes = feature_changes(found, validator, registry, settings)
    leaving = {change.name for change in retirements}
    changes += model_changes(found, selected, changes, history, registry, settings.root, locked, leaving, validator)
    release = registry.live_release()
    changes = [
        change._replace(base=_number(live_version(history.get(change.name, ()))), judged_at=release)
        for change in changes
    ]
    changes, onnx_files = _fitting_weights(changes, found, onnx_files, registry, settings)

    needs = {change.reads for change in changes}
    fields = {name: validator.fields[name] for reads in needs for name in reads.fields}
    sources, at_once, redefined = due_sources(
        validator.settlements,
        registered,
        read_by_changes={name for reads in needs for name in reads.sources},
        read_as_live={source.name for definition in found.unchanged.values() for source in definition.sources},
        unread=unread_sources(selection, settings.root),
    )
    for name, old in redefined.items():
        touch(old, at_once[name])
    file_faults = _file_faults(selection, validator, found.causes)
    held = dict(sorted((held_sources | staying | found.held).items()))
    compared = {name: ChangeNeeds() for name in found.held} | {change.name: change.reads for change in changes}
    compared |= {
        name: columns for name, columns in locked.items() if name in found.held and not isinstance(columns, str)
    }
    report = ReleaseReport(
        unchanged=list(found.unchanged),
        held=list(held),
        held_reasons=held,
        undeclared=list(undeclared),
        diffs=_diffs(registry, compared, selected, history),
        rejected=found.rejected | file_faults,
        models=_features_by_model(registry, changes),
        nodes=nodes,
        sources=sorted(name for name, source in (sources | at_once).items() if source != registered.get(name)),
        redefined={name: describe(old, at_once[name]) for name, old in redefined.items()},
        touched=touched,
    )
    refused = [
        change_for(selected[name][0], state=ChangeState.REJECTED, reason=_storable(reason))
        for name, reason in found.rejected.items()
        if name.isprintable()
    ]
    refused += [
        Change(_storable(file), ItemKind.FILE, Action.RELEASE, ChangeState.REJECTED, _storable(reason))
        for file, reason in file_faults.items()
    ]
    overrides = settings.model_dump(include=_COMMAND_SETTINGS)
    asked = options.author, options.priority, options.force, options.accept
    submission = Submission(*asked, sources, fields, overrides, checkout.revision, options.sync)
    configs = {change.name: found.changed[change.name].config for change in changes}
    return ReleaseDiff(
        submission, changes, configs, refused, list(at_once.values()), redefined, report, retirements, onnx_files
    )


def _fitting_weights(
    changes: Sequence[Change],
    found: Classification,
    files: Mapping[str, bytes],
    registry: RegistryReader,
    settings: Settings,
) -> tuple[list[Change], dict[str, bytes]]:
    """Rejects the models whose ONNX files do not fit. Returns the other changes, and the files that they need."""
    coming, needed = {change.name: change for change in changes}, {}
    for model in (change for change in changes if change.kind == ItemKind.MODEL):
        spec = ModelSpec.from_json(found.changed[model.name].config)
        if (sha256 := spec.onnx_sha256) is None:
            continue
        fitted = fit_weights(model, spec, files[sha256], coming, found.rejected, registry, settings)
        if isinstance(fitted, str):
            found.reject(found.changed[coming.pop(model.name).name], fitted)
        else:
            coming[model.name], needed[sha256] = fitted, files[sha256]
    return list(coming.values()), needed


def _undeclared(registry: RegistryReader, selection: DefinitionSelection) -> dict[str, list[Version]]:
    """The versions of each live name that no file declares. One whose own file did not load is not among them."""
    if not selection.is_everything:
        return {}
    live = registry.live_versions(ItemKind.FEATURE) | registry.live_versions(ItemKind.MODEL)
    return {
        name: versions
        for name, versions in sorted(registry.versions(live.keys() - selection.features).items())
        if versions[live[name] - 1].place.file not in selection.definitions.failures
    }


def _retirements(
    registry: RegistryReader,
    undeclared: Mapping[str, Sequence[Version]],
    selection: DefinitionSelection,
    options: ReleaseOptions,
    checkout: Checkout,
) -> tuple[list[Change], dict[str, str]]:
    """What a sync retires, and why the rest is held."""
    if not options.sync:
        return [], {}
    if broken := min(selection.definitions.failures, default=None):
        return [], dict.fromkeys(undeclared, f"it may have moved to {broken}, which does not load.")
    live = {name: version for name, versions in undeclared.items() for version in versions if version.live}
    moves = registry.releases.moves_to(live)
    held = {
        name: cause
        for name, version in live.items()
        if not options.force and (cause := retirement_hold(version, moves[name], checkout))
    }
    return [_revert(Action.RETIRE, name, undeclared[name], None) for name in live if name not in held], held


def _hold_sources(
    settlements: dict[str, Settlement], registered: Mapping[str, Source], registry: RegistryReader, checkout: Checkout
) -> dict[str, str]:
    """Puts the options that are held back into the settlements, and returns the reasons."""
    held = {}
    for name, settlement in settlements.items():
        if settlement.source and name in registered and settlement.source != registered[name]:
            source, cause = hold_source(settlement.source, registry.source_history(name), checkout)
            if cause:
                settlements[name], held[name] = replace(settlement, source=source), cause
    return held


def _diffs(
    registry: RegistryReader,
    compared: Mapping[str, ChangeNeeds],
    selected: Mapping[str, Sequence[FeatureDefinition]],
    history: Mapping[str, Sequence[Version]],
) -> dict[str, str]:
    """`compared` has the columns of each model, if they are known."""
    live = {name: version for name in sorted(compared) if (version := live_version(history.get(name, ())))}
    diffs = {}
    for name, version in list(live.items())[:_MAX_DIFFS]:
        config, needs = selected[name][0].config, compared[name]
        if version.kind == ItemKind.FEATURE:
            new = feature_outline(config)
        else:
            stored = registry.model_needs(name, version.number)
            new = model_outline(config, needs.columns or stored.columns, stored.pins | needs.pins)
        diffs[name] = diff_of(stored_outline(registry, name, version.kind, version.number), new)
    return diffs


def _storable(text: str) -> str:
    """A database takes no lone surrogate."""
    return text.encode(errors="backslashreplace").decode()


def _features_by_model(registry: RegistryReader, changes: Sequence[Change]) -> dict[str, list[str]]:
    features: dict[str, list[str]] = defaultdict(list)
    for feature, readers in sorted(registry.readers([change.name for change in changes]).items()):
        for model in readers:
            features[model].append(feature)
    return dict(sorted(features.items()))


def _file_faults(selection: DefinitionSelection, validator: Validator, causes_told: Collection[str]) -> dict[str, str]:
    """The selected files that did not run, and the refused declarations that no feature's reason has told of."""
    reasons: dict[str, list[str]] = defaultdict(list)
    for file, reason in selection.definitions.failures.items():
        reasons[file].append(reason)
    for definition, cause in validator.declaration_faults():
        if cause not in causes_told:
            reasons[definition.file].append(f"{definition.place}  {cause}")
    return {file: "\n".join(lines) for file, lines in reasons.items() if file in selection.files}


def submit_release(stores: Stores, diff: ReleaseDiff) -> Ticket:
    """Registers the sources that wait for no change, queues the changes, and records the rejections."""
    _register(stores, diff.sources_at_once, diff.redefined, diff.submission.revision)
    with stores.registry.read() as reading:
        refused = [change._replace(finished_at=time.time()) for change in _not_yet_recorded(reading, diff.refused)]
    changes = diff.changes + diff.retirements
    if not (changes or refused):
        return Ticket(None, diff.report)
    with stores.registry.write() as registry:
        _require_room(registry, len(changes), stores.settings.max_queued_changes)
        for sha256, content in diff.files.items():
            registry.model_files.add(sha256, content)
        return Ticket(registry.queue.add(diff.submission, changes + refused, diff.configs), diff.report)


def _not_yet_recorded(registry: RegistryReader, refused: Sequence[Change]) -> list[Change]:
    """The next run with the same fault adds nothing to the history.

    Nothing records that a file was mended, so a file's fault counts as recorded only while `status` still shows it.
    """
    earlier = registry.queue.changes_to(change.name for change in refused if change.kind != ItemKind.FILE)
    earlier += [change for change in reversed(registry.queue.last_finished(RECENT)) if change.kind == ItemKind.FILE]
    last_reasons = {change.name: change.reason for change in earlier}
    return [change for change in refused if last_reasons.get(change.name) != change.reason]


def _require_room(registry: RegistryReader, new: int, most: int) -> None:
    if new and (waiting := registry.queue.depth()) + new > most:
        raise InputError(
            f"Nothing was queued: {new:,} changes and the {waiting:,} that are waiting pass the max_queued_changes "
            f"setting of {most:,}. Release fewer at a time, or wait for the queue, which `fulmen status` shows."
        )


def _register(
    stores: Stores, sources: Sequence[Source], redefined: Mapping[str, Source], revision: GitRevision | None
) -> None:
    if not sources:
        return

    stores.online.catch_up(stores.log, sources)
    with _holding_off_writers(stores, sources, redefined), stores.registry.write() as registry:
        registered = registry.sources()
        for source in sources:
            now = registered.get(source.name)
            if source.name in redefined and now != redefined[source.name]:
                raise InputError(f"Nothing was released, since {source.name} was changed meanwhile. Run it again.")
            settled = source if source.name in redefined else settle_again(source, now).source
            if settled is not None and settled != now:
                registry.add_sources([settled], revision)
    forced = [source for source in sources if source.name in redefined]
    stores.apply_schema_change(forced)
    stores.online.catch_up(stores.log, forced)


@contextmanager
def _holding_off_writers(stores: Stores, sources: Sequence[Source], redefined: Mapping[str, Source]) -> Iterator[None]:
    """A type may change only with no rows, and the time may move only with none purged. Both are checked again."""
    changes = [(redefined[source.name], source) for source in sources if source.name in redefined]
    retimed = [old.name for old, new in changes if new.time in old.columns]
    retyped = [new for old, new in changes if old.changed_types(new.columns)]
    if not (retimed or retyped):
        yield
        return
    with stores.log.manifest.transaction(write=True) as manifest:
        for name in retimed:
            if (contents := manifest.contents(name)) is not None and contents.purged_before is not None:
                raise InputError(f"Nothing was released, since rows of {name} were purged meanwhile. Run it again.")
        for new in retyped:
            if (contents := manifest.contents(new.name)) and contents.rows and new.changed_types(contents.columns):
                raise InputError(f"Nothing was released, since {new.name} got rows meanwhile. Run it again.")
        yield


def submit_rollback(stores: Stores, name: str | None, to: int | None, release: int | None, author: str) -> Ticket:
    if (name is None) == (release is None) or (release is not None and to is not None):
        raise InputError("Roll back either one name, perhaps to a version, or one release.")
    for number in (to, release):
        if number is not None and not (type(number) is int and 0 < number < _MAX_NUMBER):
            raise InputError(f"Versions and releases are whole numbers from 1, not {number!r}.")
    with stores.registry.read() as registry:
        if release is None:
            changes, report = _rollback_of_name(registry, checked_name(name), to)
        else:
            changes, report = _rollback_of_release(registry, release)
    return _submit_reverts(stores, changes, report, author)


def submit_retirement(stores: Stores, name: str, author: str) -> Ticket:
    with stores.registry.read() as registry:
        versions = _versions(registry, checked_name(name))
        if live_version(versions) is None:
            return Ticket(None, ReleaseReport(unchanged=[name]))
        changes = _unless_misfit(registry, _revert(Action.RETIRE, name, versions, None), "retired")
    return _submit_reverts(stores, changes, ReleaseReport(), author)


def _submit_reverts(stores: Stores, changes: Sequence[Change], report: ReleaseReport, author: str) -> Ticket:
    if not changes:
        return Ticket(None, report)
    with stores.registry.write() as registry:
        return Ticket(registry.queue.add(Submission(author), changes, {}), report)


def _rollback_of_name(registry: RegistryReader, name: str, to: int | None) -> tuple[list[Change], ReleaseReport]:
    versions = _versions(registry, name)
    live, moves = live_version(versions), registry.releases.moves_to([name]).get(name, [])
    to = to or _previous(name, live, moves)
    if to > len(versions):
        raise NotFoundError(f"{name} has no version {to}: its last is {len(versions)}.")
    if live and live.number == to:
        return [], ReleaseReport(unchanged=[name])
    changes = _unless_misfit(registry, _revert(Action.ROLLBACK, name, versions, to), "rolled back")
    if live is None:
        return changes, ReleaseReport()
    others, history = _moves_with(registry, live.release)
    same = sorted(move.name for move in others if move.name != name and _is_in_effect(move, history[move.name]))
    return changes, ReleaseReport(same_change=same, same_change_release=live.release if same else None)


def _previous(name: str, live: Version | None, moves: Sequence[PastMove]) -> int:
    """What the live version replaced when it first came, so that rolling back twice goes back twice."""
    if not moves:
        raise InputError(f"{name} was never live here: it only came as a model's pin. Release its definition.")
    if live is None:
        assert moves[-1].old_version is not None
        return moves[-1].old_version
    replaced = next(move.old_version for move in moves if move.new_version == live.number)
    if replaced is None and live.number == 1:
        raise InputError(f"{name} has no earlier version to go back to. To take it out, retire it.")
    return replaced or live.number - 1


def _rollback_of_release(registry: RegistryReader, number: int) -> tuple[list[Change], ReleaseReport]:
    if registry.releases.state(number) != COMMITTED:
        raise NotFoundError(f"There is no release {number}. `fulmen status` lists the latest.")
    moves, history = _moves_with(registry, number)
    changes: list[Change] = []
    report = ReleaseReport()
    for move in moves:
        versions = history[move.name]
        if _is_in_effect(move, versions):
            changes.append(_revert(Action.ROLLBACK, move.name, versions, move.old_version)._replace(id=len(changes)))
        elif _number(live_version(versions)) == move.old_version:
            report.unchanged.append(move.name)
        else:
            report.rejected[move.name] = f"{move.name}: it has changed again since. Roll it back by name."
    causes = misfits(registry, changes)
    report.rejected.update(
        {change.name: change.because(causes[change.id]) for change in changes if change.id in causes}
    )
    return [change for change in changes if change.id not in causes], report


def _moves_with(registry: RegistryReader, number: int) -> tuple[list[Move], dict[str, list[Version]]]:
    """All that one command changed, though its slow changes went out in later releases than its quick ones."""
    release = registry.releases.get(number)
    assert release is not None
    moves = registry.releases.moves_of(release.submission)
    return moves, registry.versions(move.name for move in moves)


def _is_in_effect(move: Move, versions: Sequence[Version]) -> bool:
    return _number(live_version(versions)) == move.new_version


def _number(version: Version | None) -> int | None:
    return version.number if version else None


def _versions(registry: RegistryReader, name: str) -> list[Version]:
    versions = registry.versions([name]).get(name)
    if versions is None:
        raise unknown_name(registry, name)
    return versions


def _revert(action: Action, name: str, versions: Sequence[Version], to: int | None) -> Change:
    dtype = None if to is None else versions[to - 1].type
    base = _number(live_version(versions))
    return Change(
        name, versions[0].kind, action, ChangeState.ROLLING_OUT, base=base, version=to, type=dtype, ready_at=time.time()
    )


def _unless_misfit(registry: RegistryReader, change: Change, done: str) -> list[Change]:
    if cause := misfits(registry, [change]).get(change.id):
        raise InputError(f"{change.name} cannot be {done}: {cause}")
    return [change]
