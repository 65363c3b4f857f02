"""Classifies each selected definition as changed, unchanged, held or rejected."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fulmen.jobs.release.checkout import Checkout
from fulmen.jobs.release.holds import LaterReleases, definition_hold, hold_source
from fulmen.jobs.release.loader import FeatureDefinition, SourceDefinition
from fulmen.jobs.release.sources import Settlement
from fulmen.jobs.release.validate import equal_earlier, is_live, kind_conflict, live_version
from fulmen.platform.registry.records import ChangeNeeds, Version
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
    later: LaterReleases,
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
        elif name in moves and (
            cause := definition_hold(name, earlier[name], live_version(versions), moves[name], checkout)
        ):
            found.held[name] = cause
        elif not force and (cause := later.hold(name, {definition.file, definition.place.file})):
            found.held[name] = f"{cause}."
        elif not force and (cause := _unloaded_rival(live_version(versions), unloaded)):
            found.reject(definition, cause)
        else:
            found.changed[name] = definition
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
    settlements: dict[str, Settlement],
    declarations: Sequence[SourceDefinition],
    found: Classification,
    registry: RegistryReader,
    checkout: Checkout,
    later: LaterReleases,
) -> dict[str, str]:
    """Puts what is held back into the settlements, and returns the reasons."""
    held, registered = {}, registry.sources()
    needed = {source.name for definition in found.changed.values() for source in definition.sources}
    for name, settlement in settlements.items():
        if settlement.source and settlement.source != registered.get(name):
            files = {declared.file for declared in declarations if declared.source.name == name}
            outdated = later.hold_source(name, files)
            source: Source | None
            source, cause = hold_source(settlement.source, registry.source_history(name), checkout, outdated)
            # An old checkout adds a column or a key only for a change that is not held.
            if outdated and name not in needed and source != registered.get(name):
                source, cause = registered.get(name), f"{outdated}."
            if cause:
                settlements[name], held[name] = replace(settlement, source=source), cause
    return held
