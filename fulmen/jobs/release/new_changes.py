"""Turning changed definitions into changes for the queue, and rejecting those that cannot become one."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from fulmen.jobs.release.columns import columns_of
from fulmen.jobs.release.loading.definitions import FeatureDefinition
from fulmen.jobs.release.standing import live_one
from fulmen.jobs.release.triage import Triage
from fulmen.jobs.release.validation import LABEL_SUFFIX, Sound, Validator
from fulmen.planner.cost import cost_of
from fulmen.platform.models import ModelSpec
from fulmen.platform.registry import Action, Change, ChangeNeeds, ItemKind, Place, Reading, Version
from fulmen.platform.settings import Settings


def feature_changes(
    found: Triage, validator: Validator, registry: Reading, settings: Settings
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
    found: Triage,
    selected: dict[str, list[FeatureDefinition]],
    coming: Sequence[Change],
    history: dict[str, list[Version]],
    registry: Reading,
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


def _refuse_missing_holdouts(found: Triage, root: Path) -> None:
    """Such a model would reject every change to its features."""
    for model in [definition for definition in found.changed.values() if definition.kind == ItemKind.MODEL]:
        holdout = ModelSpec.from_json(model.config).holdout
        if holdout is not None and not os.path.exists(root / holdout):  # noqa: PTH110  (Path.exists raises on some)
            found.reject(found.changed.pop(model.name), f"its holdout, {root / holdout}, does not exist.")
