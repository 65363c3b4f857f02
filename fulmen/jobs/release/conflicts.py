"""Whether changes fit the registry as it is now, which may not be as it was when they were queued."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from fulmen.jobs.release.sources import Settlement, field_conflict, settle_again
from fulmen.jobs.release.standing import live_one
from fulmen.planner.config import ConfigLoader, load_config
from fulmen.planner.references import split_reference
from fulmen.platform.registry import Action, Change, ItemKind, ModelColumn, Reading, Submission, Version
from fulmen.platform.source import Source
from fulmen.platform.source_users import lookups_in, states_otherwise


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
    registry: Reading, submission: Submission, changes: Sequence[Change], config_of: Callable[[Change], str]
) -> dict[int, str]:
    """The changes that read a column or field which someone else has since registered differently."""
    causes = {}
    for name, settlement in settle_sources(submission, changes, registry.sources()).items():
        for dispute in settlement.disputes:
            for change in changes:
                if name in change.reads.sources and _reads(config_of(change), name, dispute.column):
                    causes[change.id] = dispute.cause
    registered = registry.request_fields()
    for name, field in submission.fields.items():
        if cause := field_conflict(name, field, registered.get(name, field)):
            causes |= {change.id: cause for change in changes if name in change.reads.fields}
    return causes


def _reads(config: str, source: str, column: str | None) -> bool:
    lookups = load_config(config).needs().lookups
    return column is None or any(index.source == source and column in read for index, read in lookups.items())


def outdated_reverts(registry: Reading, reverts: Sequence[Change]) -> dict[int, str]:
    """The rollbacks to a version that would now read its source in another way than its config says."""
    features = [change for change in reverts if change.kind == ItemKind.FEATURE]
    configs = registry.configs({change.name: change.version for change in features if change.version is not None})
    sources, loader, causes = registry.sources(), ConfigLoader(), {}
    for change in features:
        for lookup, _ in lookups_in(loader, configs[change.name]) if change.name in configs else ():
            if cause := states_otherwise(lookup, sources[lookup.params["source"]]):
                causes[change.id] = f"version {change.version} was {cause}. Put its definition back and release that."
    return causes


def misfits(registry: Reading, batch: Sequence[Change]) -> dict[int, str]:
    """The changes to leave out, so that every live model keeps all its columns and their types."""
    causes: dict[int, str] = {}
    while True:
        rest = [change for change in batch if change.id not in causes]
        features = {change.name: change for change in rest if change.kind == ItemKind.FEATURE}
        models = {change: _columns(registry, change) for change in rest if change.kind == ItemKind.MODEL}
        found = _feature_misfits(registry, features, models) or lacking_columns(registry, rest)
        if not found:
            return causes
        causes |= found


def lacking_columns(registry: Reading, batch: Sequence[Change]) -> dict[int, str]:
    """The models that would lack a column even with the batch's features live."""
    features = {change.name: change for change in batch if change.kind == ItemKind.FEATURE}
    models = {change: _columns(registry, change) for change in batch if change.kind == ItemKind.MODEL}
    causes: dict[int, str] = {}
    for model, columns in models.items():
        history = registry.versions({column.feature for column in columns})
        for reference, name, pin in columns:
            versions = [version for version in history.get(name, ()) if version.kind == ItemKind.FEATURE]
            coming = name in features and not _leaves(features[name])
            if pin is None and not (live_one(versions) or coming):
                causes.setdefault(model.id, f"it lists {reference}, which is not live.")
            elif pin is not None and pin > len(versions) + (coming and features[name].action == Action.RELEASE):
                causes.setdefault(model.id, f"it lists {reference}, and the feature {name} has no such version.")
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


def _columns(registry: Reading, model: Change) -> list[ModelColumn]:
    if model.action == Action.RELEASE:
        return [ModelColumn(reference, *split_reference(reference)) for reference in model.reads.columns]
    return [] if model.version is None else registry.model_columns(model.name, model.version)


def _readers(
    registry: Reading, names: Collection[str], models: Mapping[Change, list[ModelColumn]], *, pinned_too: bool
) -> dict[str, list[str]]:
    """As they will be once the models have changed."""
    changing = {model.name for model in models}
    readers: dict[str, list[str]] = defaultdict(list)
    for name, live in registry.readers(names, pinned_too=pinned_too).items():
        readers[name] = [model for model in live if model not in changing]
    for model, columns in models.items():
        for name in {column.feature for column in columns if pinned_too or column.pin is None}:
            readers[name].append(model.name)
    return {name: own for name, own in readers.items() if own and name in names}


def _feature_misfits(
    registry: Reading, features: Mapping[str, Change], models: Mapping[Change, list[ModelColumn]]
) -> dict[int, str]:
    causes = {}
    leaving = {name for name, change in features.items() if _leaves(change)}
    for name, readers in _readers(registry, leaving, models, pinned_too=True).items():
        causes[features[name].id] = f"{_models(readers)} it. Release each without it, or retire each, first."
    following = _readers(registry, features.keys() - leaving, models, pinned_too=False)
    for name, versions in registry.versions(following).items():
        if cause := type_conflict(features[name], live_one(versions), following[name]):
            causes[features[name].id] = cause
    return causes


def _models(names: Sequence[str]) -> str:
    return f"the model {names[0]} reads" if len(names) == 1 else f"the models {', '.join(names)} read"
