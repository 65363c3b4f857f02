"""Judges queued changes against what is live now, which may not be what was live when they were queued.

`plan_validation` decides which changes have to run on data, and before which models' checks. `screen` takes the last
look at the ready ones, in the transaction that proposes them.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from fulmen.errors import ConfigError
from fulmen.jobs.release.fields import field_conflict, standing_fields
from fulmen.jobs.release.groups import judging_readers, whole_groups
from fulmen.jobs.release.lock import with_columns
from fulmen.jobs.release.report import HELD
from fulmen.jobs.release.sources import Settlement, settle_again
from fulmen.jobs.release.weights import untrained_reverts
from fulmen.planner.config import Config, ConfigLoader, load_config
from fulmen.planner.references import split_reference
from fulmen.platform.registry.order import change_groups
from fulmen.platform.registry.records import (
    Action,
    Change,
    ChangeState,
    ItemKind,
    ModelColumn,
    Move,
    Place,
    RequestField,
    Submission,
    Version,
)
from fulmen.platform.registry.registry import RegistryReader, RegistryWriter
from fulmen.platform.registry.served import (
    lookups_in,
    mistyped_column,
    passes_online_retention,
    reading_dropped,
    states_otherwise,
)
from fulmen.platform.source import ModelSpec, Source


def is_live(digest: str | None, versions: Sequence[Version]) -> bool:
    return any(version.live and version.digest == digest for version in versions)


def equal_earlier(output_id: str | None, digest: str | None, versions: Sequence[Version]) -> list[int]:
    """The versions, other than the live one, that a definition would bring back."""
    live = live_version(versions)
    if live and live.output_id == output_id:
        # Only the description, owner, tags or the body of a check change, and those may be stale too.
        return [] if live.digest == digest else [version.number for version in versions if version.digest == digest]
    return [version.number for version in versions if version.output_id == output_id]


def live_version(versions: Sequence[Version]) -> Version | None:
    return next((version for version in versions if version.live), None)


def live_number(versions: Sequence[Version]) -> int | None:
    return next((version.number for version in versions if version.live), None)


def frozen_columns(registry: RegistryReader, model: str) -> dict[str, int]:
    """The features that a live model lists by name and yet keeps at one version, as it may after a rollback."""
    number = registry.live_versions(ItemKind.MODEL, [model]).get(model)
    columns = registry.model_columns(model, number) if number else []
    return {feature: pin for reference, feature, pin in columns if pin is not None and reference == feature}


def kind_conflict(kind: str, versions: Sequence[Version]) -> str | None:
    if versions and versions[-1].kind != kind:
        return f"that is the name of a {versions[-1].kind}, from {versions[-1].place}. Give the {kind} another."
    return None


def settle_sources(
    submission: Submission, changes: Sequence[Change], registered: Mapping[str, Source]
) -> dict[str, Settlement]:
    """What each source that the changes read would become."""
    whole = {name for change in changes for name in change.reads.whole}
    readers = {name: change for change in changes for name in change.reads.sources}
    settlements = {}
    for name, change in readers.items():
        source = submission.sources[name].with_all() if name in whole else submission.sources[name]
        settlements[name] = settle_again(source, registered.get(name), change.file or "")
    return settlements


def declaration_conflicts(
    registry: RegistryReader,
    submission: Submission,
    changes: Sequence[Change],
    config_of: Callable[[Change], str],
    others: Sequence[Change] = (),
) -> dict[int, str]:
    """The changes that read a column or field which is registered differently.

    A field changes if the group that retypes it, among these changes and `others`, replaces all that reads it.
    """
    causes = {}
    for name, settlement in settle_sources(submission, changes, registry.sources()).items():
        for dispute in settlement.disputes:
            for change in changes:
                configs = change.reads.pinned or [config_of(change)] if name in change.reads.sources else []
                if any(_reads(config, name, dispute.column) for config in configs):
                    causes[change.id] = dispute.cause
    # One that is rejected counts too, since `whole_groups` rejects the rest with it and names the cause.
    going = {c.name for c in (*changes, *others) if c.reads.retypes and (c.is_open or c.is_rejected)}
    registered = standing_fields(registry, submission.fields.items(), going)
    for name, field in submission.fields.items():
        if cause := field_conflict(name, field, registered.get(name, field)):
            causes |= {change.id: cause for change in changes if name in change.reads.fields}
    return causes


def _reads(config: str, source: str, column: str | None) -> bool:
    lookups = load_config(config).needs().lookups
    return column is None or any(index.source == source and column in read for index, read in lookups.items())


def outdated_reverts(registry: RegistryReader, reverts: Sequence[Change]) -> dict[int, str]:
    """The rollbacks to a version that would now read its source in another way than its config says."""
    features = [change for change in reverts if change.kind == ItemKind.FEATURE]
    configs = registry.configs({change.name: change.version for change in features if change.version is not None})
    sources, loader, causes = registry.sources(), ConfigLoader(), {}
    for change in features:
        if change.version is not None and (cause := reading_dropped(registry, change.name, change.version)):
            causes[change.id] = f"version {change.version} {cause}. Release its definition again."
            continue
        for lookup, _ in lookups_in(loader, configs[change.name]) if change.name in configs else ():
            if cause := states_otherwise(lookup, sources[lookup.params["source"]]):
                causes[change.id] = f"version {change.version} was {cause}. Put its definition back and release that."
        for lookup, reach in lookups_in(loader, configs[change.name], labels=False) if change.name in configs else ():
            if cause := passes_online_retention(sources[lookup.params["source"]], reach):
                causes[change.id] = f"version {change.version} {cause}. Release a longer online_retention first."
    return causes


def misfits(registry: RegistryReader, batch: Sequence[Change], *, sync: bool = False) -> dict[int, str]:
    """The changes to leave out, so that every live model keeps all its columns and their types.

    A sync retires a feature that models only pin, since it would not be live in an empty registry either.
    """
    causes: dict[int, str] = {}
    while True:
        rest = [change for change in batch if change.id not in causes]
        features = {change.name: change for change in rest if change.kind == ItemKind.FEATURE}
        models = {change: _columns(registry, change) for change in rest if change.kind == ItemKind.MODEL}
        found = _feature_misfits(registry, features, models, sync) or lacking_columns(registry, rest)
        found = found or mistyped_versions(registry, rest)
        if not found:
            return causes
        causes |= found


def lacking_columns(registry: RegistryReader, batch: Sequence[Change]) -> dict[int, str]:
    """The models that would lack a column even with the batch's features live."""
    features = {change.name: change for change in batch if change.kind == ItemKind.FEATURE}
    models = {change: _columns(registry, change) for change in batch if change.kind == ItemKind.MODEL}
    causes: dict[int, str] = {}
    for model, columns in models.items():
        history = registry.versions({column.feature for column in columns})
        for reference, name, pin in columns:
            versions = [version for version in history.get(name, ()) if version.kind == ItemKind.FEATURE]
            coming = name in features and not _leaves(features[name])
            if pin is None and not (live_version(versions) or coming):
                causes.setdefault(model.id, f"it lists {reference}, which is not live.")
            elif pin is not None and pin > len(versions) + (coming and features[name].action == Action.RELEASE):
                causes.setdefault(model.id, f"it lists {reference}, and the feature {name} has no such version.")
            elif pin is not None and (cause := reading_dropped(registry, name, pin)):
                causes.setdefault(model.id, f"it lists {reference}, and version {pin} of {name} {cause}.")
    return causes


def revived_versions(registry: RegistryReader, batch: Sequence[Change]) -> list[tuple[Change, str, Config]]:
    """The stored versions of features that the changes would serve, by a rollback or a model's pin, as `name@3`."""
    wanted: dict[int, list[tuple[Change, str]]] = defaultdict(list)
    for change in batch:
        if change.kind == ItemKind.MODEL:
            for _, name, pin in _columns(registry, change):
                if pin is not None:
                    wanted[pin].append((change, name))
        elif change.action != Action.RELEASE and change.version is not None:
            wanted[change.version].append((change, change.name))
    loader, revived = ConfigLoader(), []
    for number, named in wanted.items():
        configs = registry.configs({name: number for _, name in named})
        for change, name in named:
            # A version may be yet to come, and one that is damaged reads nothing.
            with suppress(KeyError, ConfigError):
                revived.append((change, f"{name}@{number}", loader.load(configs[name])[0]))
    return revived


def fields_of(reference: str, config: Config) -> list[tuple[str, RequestField]]:
    needs = config.needs()
    return [
        (name, RequestField(dtype, "candidate" if name in needs.per_candidate else "request", Place(reference)))
        for name, dtype in needs.fields.items()
    ]


def mistyped_versions(registry: RegistryReader, batch: Sequence[Change]) -> dict[int, str]:
    """The changes that would bring back a version from before a column or a field that it reads was declared anew."""
    if not (revived := revived_versions(registry, batch)):
        return {}
    read = [(change, *field) for change, reference, config in revived for field in fields_of(reference, config)]
    fields = standing_fields(registry, [(name, field) for _, name, field in read], {change.name for change in batch})
    for id, submission in registry.queue.submissions(change.submission for change in batch).items():
        names = {name for change in batch if change.submission == id for name in change.reads.fields}
        fields |= {name: submission.fields[name] for name in names}
    causes, sources = {}, registry.sources()
    for change, name, field in read:
        if field_conflict(name, field, now := fields.setdefault(name, field)):
            causes[change.id] = (
                f'{field.place} reads "{name}" as a {field.scope} field of type {field.type}, and it is now a '
                f"{now.scope} field of type {now.type}, from {now.place}. Retire what reads it that way first."
            )
    for change, reference, config in revived:
        if cause := mistyped_column(config, sources):
            causes[change.id] = f"{reference} {cause}."
    return causes


def type_conflict(change: Change, live: Version | None, readers: Sequence[str]) -> str | None:
    if not readers or live is None or live.type == change.type:
        return None
    return (
        f"its type would change from {live.type} to {change.type}, and {_models(readers)} it. "
        f'Use cast(), give it a new name, or pin "{change.name}@{live.number}" in each model.'
    )


def _leaves(change: Change) -> bool:
    return change.action != Action.RELEASE and change.version is None


def _columns(registry: RegistryReader, model: Change) -> list[ModelColumn]:
    if model.action == Action.RELEASE:
        # A pin that comes with its config needs nothing of the registry.
        pins = model.reads.pins
        return [ModelColumn(column, *split_reference(column)) for column in model.reads.columns if column not in pins]
    return [] if model.version is None else registry.model_columns(model.name, model.version)


def _readers(
    registry: RegistryReader, names: Collection[str], models: Mapping[Change, list[ModelColumn]], *, pinned_too: bool
) -> dict[str, list[str]]:
    """As they will be once the models have changed."""
    changing = {model.name for model in models}
    readers: dict[str, list[str]] = defaultdict(list)
    for name, live in registry.readers(names, pinned_too=pinned_too).items():
        readers[name] = [model for model in live if model not in changing]
    for model, columns in models.items():
        for name in {column.feature for column in columns if pinned_too or column.pin is None}:
            readers[name].append(model.name)
    return {name: readers[name] for name in readers if readers[name] and name in names}


def _feature_misfits(
    registry: RegistryReader, features: Mapping[str, Change], models: Mapping[Change, list[ModelColumn]], sync: bool
) -> dict[int, str]:
    causes = {}
    leaving = {name for name, change in features.items() if _leaves(change)}
    for name, readers in _readers(registry, leaving, models, pinned_too=not sync).items():
        causes[features[name].id] = f"{_models(readers)} it. Release each without it, or retire each, first."
    # A new version of a model is meant for the features as they come with it.
    earlier = {model: [] if model.action == Action.RELEASE else columns for model, columns in models.items()}
    following = _readers(registry, features.keys() - leaving, earlier, pinned_too=False)
    for name, versions in registry.versions(following).items():
        if cause := type_conflict(features[name], live_version(versions), following[name]):
            causes[features[name].id] = cause
    return causes | untrained_reverts(registry, features, following)


def _models(names: Sequence[str]) -> str:
    return f"the model {names[0]} reads" if len(names) == 1 else f"the models {', '.join(names)} read"


class ValidationLimits(NamedTuple):
    model: str
    max_null_change: float
    max_shift: float
    #: The file of requests on which shifts are measured, if the model has one, and its time column.
    holdout: str | None = None
    time: str = "ts"
    #: Where the feature varies on the holdout, how far it moves the score decides instead.
    by_score: bool = False


class Case(NamedTuple):
    """A changed feature, to run on a sample."""

    id: int
    name: str
    config: str
    #: Only if a model reads it.
    live_config: str | None
    limits: tuple[ValidationLimits, ...]


class ValidationResult(NamedTuple):
    """By the ID of the change."""

    faults: dict[int, str]
    #: What was let through: a shift, or a warning.
    accepted: dict[int, str]


class ModelUnderCheck(NamedTuple):
    spec: ModelSpec
    #: The live config of each column, by reference.
    configs: dict[str, str]


@dataclass
class ValidationPlan:
    """Each change stands in one of the first four."""

    faults: dict[int, str] = dataclasses.field(default_factory=dict)
    #: Live already, since someone else asked for the same.
    redundant: list[int] = dataclasses.field(default_factory=list)
    #: With nothing to run: models, and features that compute what they did before.
    passed: list[int] = dataclasses.field(default_factory=list)
    cases: list[Case] = dataclasses.field(default_factory=list)
    #: The cases that models check on their holdouts, and those models.
    checked_by: dict[int, tuple[str, ...]] = dataclasses.field(default_factory=dict)


def plan_validation(
    registry: RegistryReader,
    submission: Submission,
    changes: Sequence[Change],
    configs: Mapping[int, str],
    readers: Mapping[str, Sequence[str]],
    unqueued: Sequence[Change] = (),
) -> ValidationPlan:
    """`readers` has the models that follow each feature. In a dry run, `unqueued` has the retirements."""
    plan = ValidationPlan()
    history = registry.versions(change.name for change in changes)
    needs_others = readers or any(change.reads.retypes for change in changes)
    others = [*unqueued, *(registry.queue.changes_of(submission.id) if needs_others else ())]
    plan.faults = declaration_conflicts(registry, submission, changes, lambda change: configs[change.id], others)
    for change in changes:
        versions = history.get(change.name, [])
        if change.kind == ItemKind.MODEL:
            versions = with_columns(registry, change.name, change.output_id, change.reads, versions)
        is_forced_model = submission.force and change.kind == ItemKind.MODEL
        if is_live(change.digest, versions) and not (is_forced_model and frozen_columns(registry, change.name)):
            plan.faults.pop(change.id, None)
            plan.redundant.append(change.id)
        elif not submission.force and _is_held(registry, change, versions):
            plan.faults[change.id] = HELD
        elif cause := kind_conflict(change.kind, versions) or _overtaken(change, live_version(versions), submission):
            plan.faults[change.id] = cause
    decided = {*plan.faults, *plan.redundant}
    rest = [change for change in changes if change.id not in decided]

    submitted = [*changes, *others]
    readers = judging_readers(registry, readers, submitted)
    specs = specs_of_readers(registry, readers)
    live_configs = registry.configs(registry.live_versions(ItemKind.FEATURE, readers))
    for change in rest:
        live = live_version(history.get(change.name, ()))
        if cause := type_conflict(change, live, readers.get(change.name, ())):
            plan.faults[change.id] = cause
            continue
        if change.kind == ItemKind.MODEL or (live and live.output_id == change.output_id):
            plan.passed.append(change.id)
            continue
        models = [specs[model] for model in readers.get(change.name, ())]
        limits = tuple(
            ValidationLimits(
                spec.name, spec.max_null_change, spec.max_shift, spec.holdout, spec.time, spec.is_judged_by_score
            )
            for spec in models
        )
        plan.cases.append(Case(change.id, change.name, configs[change.id], live_configs.get(change.name), limits))
        if checking := tuple(spec.name for spec in models if spec.has_check):
            plan.checked_by[change.id] = checking
    # Changes that have to ship together go before the checks in one trial.
    for group in change_groups(submitted):
        ids = [change.id for change in group if change.id in plan.checked_by]
        plan.checked_by |= dict.fromkeys(ids, tuple(sorted({model for id in ids for model in plan.checked_by[id]})))
    return plan


def _is_held(registry: RegistryReader, change: Change, versions: Sequence[Version]) -> bool:
    """The command has judged the name's past by its checkout. A worker has none, so it holds on any later move."""
    if not equal_earlier(change.output_id, change.digest, versions):
        return False
    moves = registry.releases.moves_to([change.name]).get(change.name, ())
    return any(move.release > (change.judged_at or 0) for move in moves)


def _overtaken(change: Change, live: Version | None, submission: Submission) -> str | None:
    if live is None or live.number == change.base or live.place.file == change.file or submission.force:
        return None
    return f"while it waited, another definition of it went live, from {live.place}. Rename this one, or use --force."


def sources_as_proposed(
    registry: RegistryReader, submission: Submission, changes: Sequence[Change]
) -> dict[str, Source]:
    registered = registry.sources()
    settlements = settle_sources(submission, changes, registered)
    return registered | {name: settlement.source for name, settlement in settlements.items() if settlement.source}


def specs_of_readers(registry: RegistryReader, readers: Mapping[str, Sequence[str]]) -> dict[str, ModelSpec]:
    return registry.live_specs(sorted({model for models in readers.values() for model in models}))


def models_involved(registry: RegistryReader, submission: int) -> list[ModelSpec]:
    """The live models that read one of the submission's features, and the models that come with it."""
    changes = [change for change in registry.queue.changes_of(submission) if change.is_open]
    reading = specs_of_readers(registry, registry.readers([change.name for change in changes]))
    coming = registry.queue.configs(change.id for change in changes if change.kind == ItemKind.MODEL)
    return [*reading.values(), *map(ModelSpec.from_json, coming.values())]


def models_under_check(registry: RegistryReader, names: Sequence[str]) -> list[ModelUnderCheck]:
    """Those that are still live, and still have a check."""
    specs = registry.live_specs(names)
    models = []
    for name, version in sorted(registry.live_versions(ItemKind.MODEL, names).items()):
        columns = registry.model_columns(name, version)
        followed = [column.feature for column in columns if column.pin is None]
        live = registry.configs(registry.live_versions(ItemKind.FEATURE, followed))
        configs = {
            reference: live[feature] if pin is None else registry.configs({feature: pin})[feature]
            for reference, feature, pin in columns
        }
        if specs[name].has_check:
            models.append(ModelUnderCheck(specs[name], configs))
    return models


def screen(registry: RegistryWriter, batch: Sequence[Change]) -> list[Change]:
    """Returns the changes that can go live together, and registers their sources. Others end or are judged again."""
    offered, reverts = batch, [change for change in batch if change.action != Action.RELEASE]
    new = [change for change in batch if change.action == Action.RELEASE]
    batch = (_still_valid(registry, new) if new else []) + (_current_reverts(registry, reverts) if reverts else [])
    sync = any(asked.sync for asked in registry.queue.submissions(change.submission for change in reverts).values())
    batch = _without(registry, batch, misfits(registry, batch, sync=sync))

    by_submission: dict[int, list[Change]] = defaultdict(list)
    for change in batch:
        by_submission[change.submission].append(change)
    passed: list[Change] = []
    fields: dict[str, RequestField] = {}
    for id, submission in registry.queue.submissions(by_submission).items():
        changes = by_submission[id]
        if any(field_conflict(name, field, fields.get(name, field)) for name, field in submission.fields.items()):
            continue  # the next rollout finds out whether the other's field was registered
        others = registry.queue.changes_of(id) if any(change.reads.retypes for change in changes) else []
        conflicts = declaration_conflicts(
            registry, submission, changes, lambda change: registry.queue.configs([change.id])[change.id], others
        )
        changes = _without(registry, changes, conflicts)
        registered = registry.sources()
        settled = [settlement.source for settlement in settle_sources(submission, changes, registered).values()]
        extended = (source for source in settled if source and source != registered.get(source.name))
        registry.add_sources(extended, submission.revision)
        fields |= submission.fields
        passed += changes
    # A model may have counted on a feature that has just dropped out, and new weights take their features along.
    while len(passed := whole_groups(registry, offered, passed)) < len(batch):
        batch, passed = passed, _without(registry, passed, misfits(registry, passed, sync=sync))
    return passed


def _without(registry: RegistryWriter, batch: Sequence[Change], causes: dict[int, str]) -> list[Change]:
    registry.queue.reject(batch, causes)
    return [change for change in batch if change.id not in causes]


def _current_reverts(registry: RegistryWriter, reverts: Sequence[Change]) -> list[Change]:
    names = [change.name for change in reverts]
    live = registry.live_versions(ItemKind.FEATURE, names) | registry.live_versions(ItemKind.MODEL, names)
    done = {change.id for change in reverts if live.get(change.name) == change.version}
    registry.queue.update(done, reason="the same had been done meanwhile")
    registry.queue.finish(done, ChangeState.LIVE)
    cause = "it was changed again while this waited. See its history, and ask again."
    moved = {change.id: cause for change in reverts if change.id not in done and live.get(change.name) != change.base}
    outdated = outdated_reverts(registry, reverts)
    return _without(registry, [change for change in reverts if change.id not in done], outdated | moved)


def _still_valid(registry: RegistryWriter, batch: Sequence[Change]) -> list[Change]:
    """A validation holds while nothing that it rested on has changed, or is about to in the same rollout."""
    since = min(change.judged_at or 0 for change in batch)
    moves: dict[str, Move] = {move.name: move for move in registry.releases.moves(since, registry.live_release())}
    readers = registry.readers([change.name for change in batch])
    specs = specs_of_readers(registry, readers)
    checked = {name for name, spec in specs.items() if spec.has_check}
    # For each model with a check: the releases that changed its columns, and the trials that those came from.
    siblings: dict[str, list[tuple[int, int | None]]] = defaultdict(list)
    if checked:
        trials = {change.id: change.trial for change in registry.queue.changes(move.change for move in moves.values())}
        for name, models in registry.readers(moves).items():
            for model in checked.intersection(models):
                siblings[model].append((moves[name].release, trials[moves[name].change]))

    def replaced(change: Change) -> str | None:
        judged_at, models = change.judged_at or 0, readers.get(change.name, ())
        for name in (change.name, *models):
            if name in moves and moves[name].release > judged_at:
                return name
        for model in models if change.trial else ():
            if any(release > judged_at and trial != change.trial for release, trial in siblings[model]):
                return f"another column of {model}"
        return None

    valid: list[Change] = []
    trial_of: dict[str, int] = {}
    for change in batch:
        if what := replaced(change):
            registry.queue.judge_again([change.id], f"judged again, since {what} changed")
        elif change.trial is None:
            valid.append(change)
        # Of two trials before one model the second waits, to be judged again once the first has shipped.
        elif all(trial_of.get(model, change.trial) == change.trial for model in readers.get(change.name, ())):
            trial_of |= dict.fromkeys(checked.intersection(readers.get(change.name, ())), change.trial)
            valid.append(change)

    # A model waits for the next rollout if one of its columns is in this one, unchecked by it.
    features = {change.name for change in valid if change.kind == ItemKind.FEATURE}
    outside: dict[int, set[str]] = {}
    for group in change_groups(valid):
        outside |= dict.fromkeys((change.id for change in group), features - {change.name for change in group})
    return [change for change in valid if outside.get(change.id, features).isdisjoint(change.reads.columns)]
