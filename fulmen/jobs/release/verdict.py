"""Deciding, for each selected definition alone, whether it joins the queue. Nothing here writes or reads rows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from fulmen.jobs.release.due_sources import due_sources, unread_sources
from fulmen.jobs.release.loading.definitions import FeatureDefinition
from fulmen.jobs.release.new_changes import change_for, feature_changes, model_changes
from fulmen.jobs.release.redefinition import describe
from fulmen.jobs.release.report import Options, ReleaseReport
from fulmen.jobs.release.selection import Selection
from fulmen.jobs.release.standing import live_one
from fulmen.jobs.release.triage import triage
from fulmen.jobs.release.validation import Validator
from fulmen.planner.collector import collector_paused
from fulmen.platform.registry import Change, Reading, State, Submission
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source
from fulmen.platform.source_users import touched_by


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
        change_for(selected[name][0], state=State.REJECTED, reason=reason.encode(errors="backslashreplace").decode())
        for name, reason in found.rejected.items()
        if name.isprintable()
    ]
    submission = Submission(options.author, options.priority, options.force, options.accept, sources, fields)
    configs = {change.name: found.changed[change.name].config for change in changes}
    return Verdict(submission, changes, configs, refused, list(at_once.values()), redefined, report)


def _features_by_model(registry: Reading, changes: Sequence[Change]) -> dict[str, list[str]]:
    features: dict[str, list[str]] = defaultdict(list)
    for feature, readers in sorted(registry.readers([change.name for change in changes]).items()):
        for model in readers:
            features[model].append(feature)
    return dict(sorted(features.items()))


def _file_faults(selection: Selection, validator: Validator, causes_told: Collection[str]) -> dict[str, str]:
    """The selected files that did not run, and the refused declarations that no feature's reason has told of."""
    reasons: dict[str, list[str]] = defaultdict(list)
    for file, reason in selection.definitions.failures.items():
        reasons[file].append(reason)
    for definition, cause in validator.declaration_faults():
        if cause not in causes_told:
            reasons[definition.file].append(f"{definition.place}  {cause}")
    return {file: "\n".join(lines) for file, lines in reasons.items() if file in selection.files}
