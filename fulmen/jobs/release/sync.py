"""What `--sync` adds to a release, so that the registry ends up as the commit would leave an empty one."""

from collections.abc import Collection, Mapping, Sequence

from fulmen.jobs.release.checkout import Checkout
from fulmen.jobs.release.classify import Classification
from fulmen.jobs.release.holds import LaterReleases, retirement_hold
from fulmen.jobs.release.loader import DefinitionSelection, FeatureDefinition
from fulmen.jobs.release.report import ReleaseOptions
from fulmen.jobs.release.reverts import revert_to
from fulmen.jobs.release.validate import frozen_columns
from fulmen.platform.registry.records import Action, Change, ItemKind, Version
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.source import ModelSpec


def find_undeclared(registry: RegistryReader, selection: DefinitionSelection) -> dict[str, list[Version]]:
    """The versions of each live name that no file declares. One whose own file did not load is not among them."""
    if not selection.is_everything:
        return {}
    live = registry.live_versions(ItemKind.FEATURE) | registry.live_versions(ItemKind.MODEL)
    return {
        name: versions
        for name, versions in sorted(registry.versions(live.keys() - selection.features).items())
        if versions[live[name] - 1].place.file not in selection.definitions.failures
    }


def sync_retirements(
    registry: RegistryReader,
    undeclared: Mapping[str, Sequence[Version]],
    selection: DefinitionSelection,
    options: ReleaseOptions,
    checkout: Checkout,
    later: LaterReleases,
) -> tuple[list[Change], dict[str, str]]:
    """What a sync retires, and why the rest is held."""
    if not options.sync:
        return [], {}
    if broken := min(selection.definitions.failures, default=None):
        return [], dict.fromkeys(undeclared, f"it may have moved to {broken}, which does not load.")
    if undeclared and (absent := checkout.absent_part()):
        return [], dict.fromkeys(undeclared, f"it may be declared in {absent}, which is not checked out.")
    live = {name: version for name, versions in undeclared.items() for version in versions if version.live}
    moves = registry.releases.moves_to(live)
    held = {
        name: cause
        for name, version in live.items()
        if not options.force and (cause := retirement_hold(version, moves[name], checkout, later.hold(name)))
    }
    return [revert_to(Action.RETIRE, name, undeclared[name], None) for name in live if name not in held], held


def hold_frozen_models(
    found: Classification, selected: Mapping[str, Sequence[FeatureDefinition]], registry: RegistryReader, force: bool
) -> None:
    """Holds each unchanged model that keeps another version of a feature than is declared. `force` releases it anew."""
    for model in [definition for definition in found.unchanged.values() if definition.kind == ItemKind.MODEL]:
        frozen = frozen_columns(registry, model.name)
        history = registry.versions(frozen)
        stale = [
            f"{name}@{pin}"
            for name, pin in frozen.items()
            if name not in selected or history[name][pin - 1].output_id != selected[name][0].output_id
        ]
        if not stale:
            continue
        del found.unchanged[model.name]
        if force:
            found.changed[model.name] = model
        else:
            found.held[model.name] = (
                f"it was rolled back to a version that keeps {stale[0]}, which is not what the files declare. "
                "Pin that in its list, or retrain it."
            )


def find_removers(
    registry: RegistryReader, changed: Mapping[str, FeatureDefinition], leaving: Collection[str]
) -> dict[str, set[str]]:
    """For each retired feature and each pin that no model keeps, the names whose changes take it out."""
    removers, kept = {name: {name} for name in leaving}, set()
    for model, version in registry.live_versions(ItemKind.MODEL).items():
        is_replaced = model in leaving or model in changed
        listed = ModelSpec.from_json(changed[model].config).features if model in changed else []
        for column, feature, pin in registry.model_columns(model, version):
            reference = feature if pin is None else f"{feature}@{pin}"
            if not is_replaced or column in listed:
                kept.add(reference)
            elif pin is not None or feature in leaving:
                removers.setdefault(reference, set()).add(model)
    return {reference: names for reference, names in removers.items() if reference not in kept}
