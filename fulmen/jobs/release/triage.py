"""Sorting the selected definitions into changed, unchanged, held and rejected."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from fulmen.jobs.release.loading.definitions import FeatureDefinition
from fulmen.jobs.release.standing import Standing, kind_conflict, live_one, standing_of
from fulmen.platform.registry import Version


@dataclass
class Triage:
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
) -> Triage:
    found = Triage()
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
