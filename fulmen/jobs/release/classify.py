"""Classifies each selected definition as changed, unchanged, held or rejected."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fulmen.jobs.release.checkout import Checkout
from fulmen.jobs.release.holds import definition_hold, hold_source, superseded
from fulmen.jobs.release.loader import (
    FeatureDefinition,
)
from fulmen.jobs.release.sources import (
    Settlement,
)
from fulmen.jobs.release.validate import equal_earlier, is_live, kind_conflict, live_version
from fulmen.platform.registry.records import (
    ChangeNeeds,
    Version,
)
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.source import Source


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


def hold_sources(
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
