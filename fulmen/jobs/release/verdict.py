"""Deciding, for each selected definition alone, whether it joins the queue. Nothing here writes or reads rows."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from pathlib import Path

from fulmen.jobs.release.columns import columns_of
from fulmen.jobs.release.loading.definitions import FeatureDefinition
from fulmen.jobs.release.redefinition import describe, is_redefined
from fulmen.jobs.release.report import Options, ReleaseReport
from fulmen.jobs.release.selection import Selection
from fulmen.jobs.release.unread import unread_sources
from fulmen.jobs.release.validation import LABEL_SUFFIX, Sound, Validator
from fulmen.planner.collector import collector_paused
from fulmen.planner.cost import cost_of
from fulmen.platform.models import ModelSpec
from fulmen.platform.readers import touched_by
from fulmen.platform.registry import Action, Change, ChangeNeeds, ItemKind, Place, Reading, State, Submission, Version
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source


class Standing(Enum):
    CHANGED = auto()
    UNCHANGED = auto()
    HELD = auto()


def standing_of(output_id: str | None, digest: str | None, versions: Sequence[Version], force: bool) -> Standing:
    live = live_one(versions)
    if live and live.digest == digest:
        return Standing.UNCHANGED
    if live and live.output_id == output_id:
        # Only the description, owner, tags or the body of a check change, and those may be stale too.
        was_replaced = any(version.digest == digest for version in versions)
    else:
        was_replaced = any(version.output_id == output_id for version in versions)
    return Standing.HELD if was_replaced and not force else Standing.CHANGED


def live_one(versions: Sequence[Version]) -> Version | None:
    return next((version for version in versions if version.live), None)


@dataclass
class Verdict:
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


@dataclass
class _Sorted:
    """The selected definitions, by what becomes of them."""

    changed: dict[str, FeatureDefinition] = field(default_factory=dict)
    unchanged: dict[str, FeatureDefinition] = field(default_factory=dict)
    held: list[str] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)
    causes: set[str] = field(default_factory=set)

    def reject(self, definition: FeatureDefinition, cause: str) -> None:
        self.rejected[definition.name] = definition.reason(cause)
        self.causes.add(cause)


@collector_paused()
def judge(
    selection: Selection,
    registry: Reading,
    options: Options,
    *,
    files: Collection[str],
    settings: Settings,
    is_purged: Callable[[str], bool],
) -> Verdict:
    """`files` is every definition file of the project, loaded or not."""
    by_name: dict[str, list[FeatureDefinition]] = defaultdict(list)
    for definition in selection.definitions.features:
        by_name[definition.name].append(definition)
    selected = {name: by_name[name] for name in sorted(selection.features)}
    # The name of a feature that did not compile may be no text that a database takes.
    history = registry.versions(name for name in selected if name.isprintable())
    found = _sort(selected, history, options.force, set(files) - selection.definitions.files)

    registered = registry.sources()
    touched: dict[str, list[str]] = {}

    def touch(old: Source, new: Source) -> list[str]:
        touched[old.name] = touched_by(registry, old, new)
        return touched[old.name]

    validator = Validator(selection.definitions, registered, registry.request_fields(), options.force, touch, is_purged)
    changes, nodes = _feature_changes(found, validator, registry, settings)
    _refuse_missing_holdouts(found, settings.root)
    changes += _model_changes(found, selected, changes, history, registry)
    for number, change in enumerate(changes):
        if live := live_one(history.get(change.name, ())):
            changes[number] = change._replace(base=live.number)

    # What only failed features read is not registered: a type is for ever, and a wrong one may be why they failed.
    settled = {name: settlement.source for name, settlement in validator.settlements.items() if settlement.source}
    needs = {change.reads for change in changes}
    sources = {name: settled[name] for one in needs for name in one.sources}
    fields = {name: validator.fields[name] for one in needs for name in one.fields}
    read_as_live = {source.name for definition in found.unchanged.values() for source in definition.sources}
    unread = {name for name in unread_sources(selection, settings.root) if not validator.settlements[name].disputes}
    # Stored rows cannot have two meanings, so a forced one comes first and the changes are judged under it.
    wanted = (read_as_live | unread | sources.keys()) & settled.keys() & registered.keys()
    redefined = {name: registered[name] for name in sorted(wanted) if is_redefined(registered[name], settled[name])}
    for name, old in redefined.items():
        touch(old, settled[name])
    due = sorted((read_as_live | unread | redefined.keys()) & settled.keys())
    at_once = [settled[name] for name in due if settled[name] != registered.get(name)]
    extended = {name for name, source in sources.items() if source != registered.get(name)}

    models: dict[str, list[str]] = defaultdict(list)
    for feature, readers in sorted(registry.readers([change.name for change in changes]).items()):
        for model in readers:
            models[model].append(feature)
    report = ReleaseReport(
        unchanged=list(found.unchanged),
        held=found.held,
        rejected=found.rejected | _file_faults(selection, validator, found.causes),
        models=dict(sorted(models.items())),
        nodes=nodes,
        sources=sorted(extended.union(source.name for source in at_once)),
        redefined={name: describe(old, settled[name]) for name, old in redefined.items()},
        touched=touched,
    )
    refused = [
        _change(selected[name][0], state=State.REJECTED, reason=reason.encode(errors="backslashreplace").decode())
        for name, reason in found.rejected.items()
        if name.isprintable()
    ]
    submission = Submission(options.author, options.priority, options.force, options.accept, sources, fields)
    configs = {change.name: found.changed[change.name].config for change in changes}
    return Verdict(submission, changes, configs, refused, at_once, redefined, report)


def _sort(
    selected: dict[str, list[FeatureDefinition]], history: dict[str, list[Version]], force: bool, unloaded: set[str]
) -> _Sorted:
    found = _Sorted()
    for name, (definition, *others) in selected.items():
        versions = history.get(name, [])
        if reason := _clash(definition, others) or definition.fault:
            found.rejected[name] = reason
        elif cause := kind_conflict(definition.kind, versions):
            found.reject(definition, cause)
        elif (standing := standing_of(definition.output_id, definition.digest, versions, force)) is Standing.UNCHANGED:
            found.unchanged[name] = definition
        elif standing is Standing.HELD:
            found.held.append(name)
        elif not force and (cause := _takeover(live_one(versions), unloaded)):
            found.reject(definition, cause)
        else:
            found.changed[name] = definition
    return found


def _feature_changes(
    found: _Sorted, validator: Validator, registry: Reading, settings: Settings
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
            changes.append(_change(found.changed[name], cost=cost, type=recorded_type, needs=as_json(needs)))
            used.update(node.id for node in nodes)
    return changes, {"new": len(used - live), "shared": len(used & live)}


def _refuse_missing_holdouts(found: _Sorted, root: Path) -> None:
    """Such a model would reject every change to its features."""
    for model in [definition for definition in found.changed.values() if definition.kind == ItemKind.MODEL]:
        holdout = ModelSpec.from_json(model.config).holdout
        if holdout is not None and not os.path.exists(root / holdout):  # noqa: PTH110  (Path.exists raises on some)
            found.reject(found.changed.pop(model.name), f"its holdout, {root / holdout}, does not exist.")


def _model_changes(
    found: _Sorted,
    selected: dict[str, list[FeatureDefinition]],
    coming: Sequence[Change],
    history: dict[str, list[Version]],
    registry: Reading,
) -> list[Change]:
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
            labels: list[str] | str = [column.label for column in registry.model_columns(model.name, live.number)]
        else:
            labels = columns_of(ModelSpec.from_json(model.config), known, broken, training_labels)
        if isinstance(labels, str):
            found.reject(model, labels)
        else:
            changes.append(_change(model, needs=ChangeNeeds(labels=tuple(labels)).to_json()))
    return changes


def _change(definition: FeatureDefinition, **values: object) -> Change:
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


def _clash(feature: FeatureDefinition, others: Sequence[FeatureDefinition]) -> str | None:
    def where(one: FeatureDefinition) -> str:
        return str(one.place) if one.place.file == one.file else f"{one.place} (for {one.file})"

    for other in others:
        if other.digest != feature.digest:
            places = f"at {where(feature)} and at {where(other)}"
            return feature.reason(f"it is declared twice, differently: {places}. Rename or remove one.")
    return None


def kind_conflict(kind: str, versions: Sequence[Version]) -> str | None:
    if versions and versions[-1].kind != kind:
        return f"that is the name of a {versions[-1].kind}, from {versions[-1].place}. Give the {kind} another."
    return None


def _takeover(live: Version | None, unloaded: Collection[str]) -> str | None:
    """A clash with a file that did not run shows only in the registry."""
    if live is None or live.place.file not in unloaded:
        return None
    return (
        f"another definition of it is live, from {live.place}, and that file was not loaded. Rename this one; "
        "or, if it has moved here, release both files together or use --force."
    )


def _file_faults(selection: Selection, validator: Validator, causes_told: Collection[str]) -> dict[str, str]:
    """The selected files that did not run, and the refused declarations that no feature's reason has told of."""
    reasons: dict[str, list[str]] = defaultdict(list)
    for file, reason in selection.definitions.failures.items():
        reasons[file].append(reason)
    for definition, cause in validator.declaration_faults():
        if cause not in causes_told:
            reasons[definition.file].append(f"{definition.place}  {cause}")
    return {file: "\n".join(lines) for file, lines in reasons.items() if file in selection.files}
