"""Deciding, for each selected feature alone, whether it ships. Nothing here writes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from fulmen.jobs.release.loading.definitions import FeatureDefinition
from fulmen.jobs.release.report import ReleaseReport
from fulmen.jobs.release.selection import Selection
from fulmen.jobs.release.validation import Validator
from fulmen.platform.registry import NewVersion, Place, Reading, RequestField, Version
from fulmen.platform.source import Source


@dataclass
class Verdict:
    #: The registry's count of edits when this was decided. The verdict holds for as long as the count does.
    edits: int
    shipping: list[NewVersion] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)
    #: The sources and request fields to register along with the features.
    sources: list[Source] = field(default_factory=list)
    fields: dict[str, RequestField] = field(default_factory=dict)

    def report(self, release: int | None = None) -> ReleaseReport:
        return ReleaseReport(
            released=[feature.name for feature in self.shipping],
            unchanged=self.unchanged,
            held=self.held,
            rejected=dict(sorted(self.rejected.items())),
            sources=[source.name for source in self.sources],
            release=release,
        )


def judge(selection: Selection, registry: Reading, *, force: bool, files: Collection[str]) -> Verdict:
    """`files` is every definition file of the project, loaded or not."""
    definitions = selection.definitions
    sources, fields = registry.sources(), registry.request_fields()
    validator = Validator(definitions, sources, fields)
    unloaded = set(files) - definitions.files
    by_name: dict[str, list[FeatureDefinition]] = defaultdict(list)
    for feature in definitions.features:
        by_name[feature.name].append(feature)
    # The name of a feature that did not compile may be no text that a database takes.
    history = registry.versions(sorted(name for name in selection.features if not by_name[name][0].fault))

    verdict = Verdict(registry.edits())
    sources_read: set[str] = set()
    causes_told: set[str] = set()
    for name in sorted(selection.features):
        feature, *others = by_name[name]
        if reason := _clash(feature, others) or feature.fault:
            verdict.rejected[name] = reason
            continue
        new = NewVersion(name, feature.config, feature.output_id, _home(feature))
        versions = history.get(name, [])
        live = next((version for version in versions if version.live), None)
        if live and live.digest == new.digest:
            verdict.unchanged.append(name)
        elif not force and _was_replaced(new, versions, live):
            verdict.held.append(name)
            continue
        elif cause := (None if force else _takeover(live, unloaded)) or validator.fault(feature):
            verdict.rejected[name] = feature.reason(cause)
            causes_told.add(cause)
            continue
        else:
            verdict.shipping.append(new)
        sources_read.update(source.name for source in feature.sources)

    # Only what a good feature reads is registered: a type is for ever, and a wrong one may be why the rest failed.
    for name, settlement in sorted(validator.settlements.items()):
        if name in sources_read and settlement.source and settlement.source != sources.get(name):
            verdict.sources.append(settlement.source)
    verdict.fields = {name: read for name, read in validator.fields_read.items() if name not in fields}
    verdict.rejected |= _file_faults(selection, validator, causes_told)
    return verdict


def _home(feature: FeatureDefinition) -> Place:
    """The file that has to be released to change the feature, even if a helper in another one declares it."""
    return feature.place if feature.place.file == feature.file else Place(feature.file)


def _clash(feature: FeatureDefinition, others: Sequence[FeatureDefinition]) -> str | None:
    def where(one: FeatureDefinition) -> str:
        return str(one.place) if one.place.file == one.file else f"{one.place} (for {one.file})"

    for other in others:
        if other.config != feature.config:
            places = f"at {where(feature)} and at {where(other)}"
            return feature.reason(f"it is declared twice, differently: {places}. Rename or remove one.")
    return None


def _was_replaced(new: NewVersion, versions: Sequence[Version], live: Version | None) -> bool:
    if live and live.output_id == new.output_id:
        # Only the description, owner or tags change, and those may be stale too.
        return any(version.digest == new.digest for version in versions)
    return any(version.output_id == new.output_id for version in versions)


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
