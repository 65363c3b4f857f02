"""Compares the definitions with the registry, and decides for each alone whether it joins the queue."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fulmen.errors import ConfigError, suggestion
from fulmen.jobs.release.definitions import Definitions, FeatureDefinition, FieldDefinition, SourceDefinition
from fulmen.jobs.release.loader import DefinitionSelection
from fulmen.jobs.release.report import ReleaseOptions, ReleaseReport
from fulmen.jobs.release.sources import Touched, describe, due_sources, field_conflict, settle_source, unread_sources
from fulmen.jobs.release.validate import ChangeStatus, kind_conflict, live_one, standing_of
from fulmen.operators.node import Node, in_order
from fulmen.operators.types import DType
from fulmen.planner.config import ConfigLoader, collector_paused, needs_of
from fulmen.planner.explain import cost_of
from fulmen.planner.reader import Index
from fulmen.planner.references import is_glob, matching, split_reference
from fulmen.platform.registry.records import (
    Action,
    Change,
    ChangeNeeds,
    ChangeState,
    ItemKind,
    Place,
    RequestField,
    Submission,
    Version,
)
from fulmen.platform.registry.transactions import RegistryReader
from fulmen.platform.registry.views import touched_by
from fulmen.platform.settings import Settings
from fulmen.platform.source import ModelSpec, Source

# Turning a model's list of features into its columns, once and for all.


def columns_of(
    spec: ModelSpec, known: Collection[str], broken: Collection[str], training_labels: Collection[str]
) -> list[str] | str:
    """The columns, or why there are none. `known` features are live or on their way, and `broken` were rejected."""
    names = sorted(name for name in known if name not in training_labels)
    references: list[str] = []
    for pattern in spec.features:
        name, pin = split_reference(pattern)
        # A glob that froze without a feature that was meant for it would lack the column for ever.
        if missing := matching(name, sorted(broken)) if pin is None else None:
            return f"it lists {missing[0]}, which is rejected."
        if name in training_labels:
            return f'it lists "{name}", which is a label. A model is served, and a label cannot be.'
        if is_glob(pattern):
            if not (matches := matching(pattern, names)):
                return f'no feature that is live or in this release matches "{pattern}".'
            references += matches
        elif pin is None and name not in known:
            return f'it lists "{name}", which is neither live nor in this release.{suggestion(name, names)}'
        else:
            references.append(pattern)
    return list(dict.fromkeys(references))


# Sorting the selected definitions into changed, unchanged, held and rejected.


@dataclass
class Classification:
    """The selected definitions, by what becomes of them."""

    changed: dict[str, FeatureDefinition] = field(default_factory=dict)
    unchanged: dict[str, FeatureDefinition] = field(default_factory=dict)
    held: list[str] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)
    causes: set[str] = field(default_factory=set)

    def reject(self, definition: FeatureDefinition, cause: str) -> None:
        self.rejected[definition.name] = definition.reason(cause)
        self.causes.add(cause)


def triage(
    selected: dict[str, list[FeatureDefinition]], history: dict[str, list[Version]], force: bool, unloaded: set[str]
) -> Classification:
    found = Classification()
    for name, (definition, *others) in selected.items():
        versions = history.get(name, [])
        if reason := _clash(definition, others) or definition.fault:
            found.rejected[name] = reason
        elif cause := kind_conflict(definition.kind, versions):
            found.reject(definition, cause)
        elif (
            standing := standing_of(definition.output_id, definition.digest, versions, force)
        ) is ChangeStatus.UNCHANGED:
            found.unchanged[name] = definition
        elif standing is ChangeStatus.HELD:
            found.held.append(name)
        elif not force and (cause := _takeover(live_one(versions), unloaded)):
            found.reject(definition, cause)
        else:
            found.changed[name] = definition
    return found


def _clash(feature: FeatureDefinition, others: Sequence[FeatureDefinition]) -> str | None:
    def where(one: FeatureDefinition) -> str:
        return str(one.place) if one.place.file == one.file else f"{one.place} (for {one.file})"

    for other in others:
        if other.digest != feature.digest:
            places = f"at {where(feature)} and at {where(other)}"
            return feature.reason(f"it is declared twice, differently: {places}. Rename or remove one.")
    return None


def _takeover(live: Version | None, unloaded: Collection[str]) -> str | None:
    """A clash with a file that did not run shows only in the registry."""
    if live is None or live.place.file not in unloaded:
        return None
    return (
        f"another definition of it is live, from {live.place}, and that file was not loaded. Rename this one; "
        "or, if it has moved here, release both files together or use --force."
    )


# The checks that need no data: a config loads, and reads only sources and fields that stand.

#: Ends a label's type in the registry, so that a model is kept from labels as it is from a change of type.
LABEL_SUFFIX = " label"


class Sound(NamedTuple):
    """A feature that passed."""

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
        touched: Touched,
        is_purged: Callable[[str], bool],
    ) -> None:
        by_name: dict[str, list[SourceDefinition]] = defaultdict(list)
        for definition in definitions.sources:
            by_name[definition.source.name].append(definition)
        self.settlements = {
            name: settle_source(group, sources.get(name), force=force, touched=touched, is_purged=is_purged)
            for name, group in by_name.items()
        }

        self._loader = ConfigLoader()
        self._field_definitions = definitions.fields
        self.fields = dict(fields)
        # What is registered wins, and else the first declared. Any other is a newcomer.
        for declared in definitions.fields:
            self.fields.setdefault(declared.name, declared.field)

    def inspect(self, feature: FeatureDefinition) -> Sound | str:
        """Or why the feature cannot ship. It is judged as a replica will see it: loaded from its config."""
        try:
            config, _ = self._loader.load(feature.config)
        except ConfigError as error:
            return f"its config does not load: {error}"
        nodes = in_order([config.output])
        needs = needs_of(nodes)
        for index, columns in needs.lookups.items():
            if cause := self._lookup_fault(feature, index, columns):
                return cause
        for name, dtype in needs.fields.items():
            read = RequestField(dtype, "candidate" if name in needs.per_candidate else "request", feature.place)
            if field_conflict(name, read, self.fields.setdefault(name, read)):
                return str(field_conflict(name, self._as_declared(name, read, feature), self.fields[name]))
        sources = sorted({index.source for index in needs.lookups})
        whole = sorted(index.source for index in needs.lookups if not index.key)
        recorded = config.output.type.value + (LABEL_SUFFIX if config.is_label else "")
        return Sound(nodes, ChangeNeeds(tuple(sources), tuple(whole), tuple(sorted(needs.fields))), recorded)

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

    def _as_declared(self, name: str, read: RequestField, feature: FeatureDefinition) -> RequestField:
        """Where the feature most likely got the field from: a config does not say."""
        found = [
            one for one in self._field_definitions if one.name == name and not field_conflict(name, one.field, read)
        ]
        own = [one for one in found if one.file == feature.file]
        return next((one.field for one in own or found), read)


# Turning changed definitions into changes for the queue, and rejecting those that cannot become one.


def feature_changes(
    found: Classification, validator: Validator, registry: RegistryReader, settings: Settings
) -> tuple[list[Change], dict[str, int]]:
    """The features that pass, and how many of their nodes are new and shared."""
    sound: dict[str, Sound] = {}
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
                sound[name] = outcome
    live = registry.live_nodes({node.id for feature in sound.values() for node in feature.nodes})
    as_json = cache(ChangeNeeds.to_json)
    changes, used, budget = [], set[str](), settings.cost_budget
    for name, (nodes, needs, recorded_type) in sound.items():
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
) -> list[Change]:
    """The models whose columns can be had from the live features and those that are coming."""
    _refuse_missing_holdouts(found, root)
    models = [definition for definition in found.changed.values() if definition.kind == ItemKind.MODEL]
    if not models:
        return []
    queued = [one for one in registry.queue.open_changes() if one.action == Action.RELEASE]
    live_features = registry.versions(registry.live_versions(ItemKind.FEATURE))
    types = {name: one.type for name, versions in live_features.items() for one in versions if one.live}
    types |= {change.name: change.type for change in (*queued, *coming) if change.kind == ItemKind.FEATURE}
    known = set(types)
    training_labels = {name for name, recorded in types.items() if str(recorded).endswith(LABEL_SUFFIX)}
    broken = {name for name in found.rejected if selected[name][0].kind == ItemKind.FEATURE} - known
    changes = []
    for model in models:
        live = live_one(history.get(model.name, ()))
        if live and live.output_id == model.output_id:
            references: list[str] | str = [
                column.reference for column in registry.model_columns(model.name, live.number)
            ]
        else:
            references = columns_of(ModelSpec.from_json(model.config), known, broken, training_labels)
        if isinstance(references, str):
            found.reject(model, references)
        else:
            changes.append(change_for(model, needs=ChangeNeeds(columns=tuple(references)).to_json()))
    return changes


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
    """Such a model would reject every change to its features."""
    for model in [definition for definition in found.changed.values() if definition.kind == ItemKind.MODEL]:
        holdout = ModelSpec.from_json(model.config).holdout
        if holdout is not None and not os.path.exists(root / holdout):  # noqa: PTH110  (Path.exists raises on some)
            found.reject(found.changed.pop(model.name), f"its holdout, {root / holdout}, does not exist.")


# Deciding, for each selected definition alone, whether it joins the queue. Nothing here writes or reads rows.


@dataclass
class ReleaseDiff:
    submission: Submission
    changes: list[Change]
    configs: dict[str, str]
    #: Rejected already. They are stored for the history.
    refused: list[Change]
    #: Extended, and read by a feature that is live as it is, or by none. So they wait for no change.
    sources_at_once: list[Source]
    #: Those among them that are forced to another meaning, as they were registered.
    redefined: dict[str, Source]
    report: ReleaseReport


@collector_paused()
def judge(
    selection: DefinitionSelection,
    registry: RegistryReader,
    options: ReleaseOptions,
    *,
    files: Collection[str],
    settings: Settings,
    is_purged: Callable[[str], bool],
) -> ReleaseDiff:
    """`files` is every definition file of the project, loaded or not."""
    by_name: dict[str, list[FeatureDefinition]] = defaultdict(list)
    for definition in selection.definitions.features:
        by_name[definition.name].append(definition)
    selected = {name: by_name[name] for name in sorted(selection.features)}
    # The name of a feature that did not compile may be no text that a database takes.
    history = registry.versions(name for name in selected if name.isprintable())
    found = triage(selected, history, options.force, set(files) - selection.definitions.files)

    registered = registry.sources()
    touched: dict[str, list[str]] = {}

    def touch(old: Source, new: Source) -> list[str]:
        touched[old.name] = touched_by(registry, old, new)
        return touched[old.name]

    validator = Validator(selection.definitions, registered, registry.request_fields(), options.force, touch, is_purged)
    changes, nodes = feature_changes(found, validator, registry, settings)
    changes += model_changes(found, selected, changes, history, registry, settings.root)
    for number, change in enumerate(changes):
        if live := live_one(history.get(change.name, ())):
            changes[number] = change._replace(base=live.number)

    needs = {change.reads for change in changes}
    fields = {name: validator.fields[name] for one in needs for name in one.fields}
    sources, at_once, redefined = due_sources(
        validator.settlements,
        registered,
        read_by_changes={name for one in needs for name in one.sources},
        read_as_live={source.name for definition in found.unchanged.values() for source in definition.sources},
        unread=unread_sources(selection, settings.root),
    )
    for name, old in redefined.items():
        touch(old, at_once[name])
    report = ReleaseReport(
        unchanged=list(found.unchanged),
        held=found.held,
        rejected=found.rejected | _file_faults(selection, validator, found.causes),
        models=_features_by_model(registry, changes),
        nodes=nodes,
        sources=sorted(name for name, source in (sources | at_once).items() if source != registered.get(name)),
        redefined={name: describe(old, at_once[name]) for name, old in redefined.items()},
        touched=touched,
    )
    refused = [
        change_for(
            selected[name][0], state=ChangeState.REJECTED, reason=reason.encode(errors="backslashreplace").decode()
        )
        for name, reason in found.rejected.items()
        if name.isprintable()
    ]
    submission = Submission(options.author, options.priority, options.force, options.accept, sources, fields)
    configs = {change.name: found.changed[change.name].config for change in changes}
    return ReleaseDiff(submission, changes, configs, refused, list(at_once.values()), redefined, report)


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
