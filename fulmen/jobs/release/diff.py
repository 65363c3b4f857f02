"""Compares the definitions with the registry, and says all that a release would store. No row is read here.

`classify.py` finds what has changed, `changes.py` judges that, and `submit.py` stores the result.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fulmen.jobs.release.changes import Validator, change_for, feature_changes, fitting_weights, model_changes
from fulmen.jobs.release.checkout import Checkout
from fulmen.jobs.release.classify import classify, hold_sources
from fulmen.jobs.release.fields import freed_fields, standing_fields, with_retyped_fields
from fulmen.jobs.release.holds import LaterReleases
from fulmen.jobs.release.loader import DefinitionSelection, FeatureDefinition, definition_files
from fulmen.jobs.release.lock import locked_columns, with_columns
from fulmen.jobs.release.report import ReleaseOptions, ReleaseReport
from fulmen.jobs.release.sources import SourceUse, describe, due_sources, obstacle_to_type, unread_sources
from fulmen.jobs.release.sync import find_removers, find_undeclared, hold_frozen_models, sync_retirements
from fulmen.jobs.release.validate import live_number, live_version
from fulmen.jobs.release.weights import with_weights
from fulmen.planner.config import collector_paused
from fulmen.platform.registry.diffs import diff_of, feature_outline, model_outline, stored_outline
from fulmen.platform.registry.records import Action, Change, ChangeNeeds, ChangeState, ItemKind, Submission, Version
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.registry.served import touched_by
from fulmen.platform.source import ModelSpec, Source
from fulmen.platform.stores import Stores

#: These go with a submission, so that its worker follows the command's settings wherever it runs.
_COMMAND_SETTINGS = {
    "sample_size",
    "check_timeout",
    "udf_timeout",
    "gate_seconds",
    "gate_error_rate",
    "gate_latency_ms",
}
_MAX_DIFFS = 50


@dataclass
class ReleaseDiff:
    submission: Submission
    changes: list[Change]
    configs: dict[str, str]
    #: Rejected already. They are stored for the history.
    refused: list[Change]
    #: Extended, and read by a feature that is live as it is, or by none. So they wait for no change.
    sources_at_once: list[Source]
    #: Those among them that are forced to another meaning or get another type, as they were registered.
    redefined: dict[str, Source]
    report: ReleaseReport
    #: Of what no file declares. They go after the changes, one of which may take a model off such a feature.
    retirements: list[Change]
    #: The ONNX files of the changed models, by their SHA-256.
    files: dict[str, bytes]
    #: The submissions in the queue that would undo what this one finds live. It has to be made anew after them.
    earlier: list[int]
    checkout: Checkout
    #: The later commits that had been released when it was made.
    later: Collection[str]

    @property
    def retypes_a_read_column(self) -> bool:
        new = {source.name: source.columns for source in self.sources_at_once}
        return any(old.changed_types(new[name]) and self.report.touched[name] for name, old in self.redefined.items())

    def overtaken(self, registry: RegistryReader) -> ReleaseReport | None:
        """A report that holds all its changes, if a later commit has since decided on one of them."""
        later, changes = LaterReleases(registry, self.checkout), self.changes + self.retirements
        if self.submission.force or later.scopes.keys() <= set(self.later):
            return None
        causes = (later.hold(change.name, [change.file] if change.file else []) for change in changes)
        if (cause := next(filter(None, causes), None)) is None:
            return None
        held = self.report.held_reasons | {change.name: f"{cause} meanwhile." for change in changes}
        return replace(self.report, held=sorted(held), held_reasons=held)


@collector_paused()
def diff_definitions(
    stores: Stores,
    selection: DefinitionSelection,
    options: ReleaseOptions,
    checkout: Checkout,
    failing: Mapping[str, str],
) -> ReleaseDiff:
    """`failing` has the reasons of the changes that a dry run has rejected."""
    with stores.registry.read() as registry:
        return _diff(stores, registry, selection, options, checkout, failing)


def _diff(
    stores: Stores,
    registry: RegistryReader,
    selection: DefinitionSelection,
    options: ReleaseOptions,
    checkout: Checkout,
    failing: Mapping[str, str],
) -> ReleaseDiff:
    settings = stores.settings
    unloaded = set(definition_files(settings.root)) - selection.definitions.files
    by_name: dict[str, list[FeatureDefinition]] = defaultdict(list)
    for definition in selection.definitions.features:
        by_name[definition.name].append(definition)
    selected = {name: by_name[name] for name in sorted(selection.features)}
    onnx_files = with_weights(selected, settings, checkout)
    # The name of a feature that did not compile may be no text that a database takes.
    history = registry.versions(name for name in selected if name.isprintable())
    models = [first for first, *_ in selected.values() if first.kind == ItemKind.MODEL and not first.fault]
    locked = locked_columns(settings.root, [ModelSpec.from_json(model.config) for model in models])
    for model in models:
        if isinstance(columns := locked.get(model.name), ChangeNeeds) and model.name in history:
            history[model.name] = with_columns(registry, model.name, model.output_id, columns, history[model.name])
    later = LaterReleases(registry, checkout)
    found = classify(selected, history, locked, registry, checkout, later, options.force, unloaded)
    undeclared = find_undeclared(registry, selection)
    retirements, staying = sync_retirements(registry, undeclared, selection, options, checkout, later)
    failed = {name: reason for name, reason in failing.items() if found.changed.pop(name, None) or name in undeclared}
    found.rejected |= {name: reason for name, reason in failed.items() if name in selected}
    retirements = [change for change in retirements if change.name not in failed]
    leaving = {change.name for change in retirements}
    declared = [(definition.name, definition.field) for definition in selection.definitions.fields]
    if options.sync:
        hold_frozen_models(found, selected, registry, options.force)
    may_retype = options.sync or options.force
    removers = find_removers(registry, found.changed, leaving) if may_retype else {}
    freed = freed_fields(registry, found.changed, removers, declared) if may_retype else {}

    registered = registry.sources()
    touched: dict[str, list[str]] = {}

    def touch(old: Source, new: Source) -> list[str]:
        features = touched_by(registry, old, new)
        touched[old.name] = sorted({*touched.get(old.name, ()), *features})
        return features

    def has_rows(name: str) -> bool:
        contents = stores.log.contents(name) if stores.has_rows() else None
        return contents is not None and contents.rows > 0

    replaced = {*found.changed, *removers}
    obstacle = partial(obstacle_to_type, stores, registry, replaced, force=options.force)
    use = SourceUse(touch, replaced, has_rows, stores.is_purged, obstacle)
    standing = {name: field for name, field in standing_fields(registry, declared).items() if name not in freed}
    validator = Validator(selection.definitions, registered, standing, options.force, use)
    held_sources = (
        {}
        if options.force
        else hold_sources(validator.settlements, selection.definitions.sources, found, registry, checkout, later)
    )
    changes, nodes = feature_changes(found, validator, registry, settings)
    changes += model_changes(found, selected, changes, history, registry, settings.root, locked, leaving, validator)
    release = registry.live_release()
    changes = [change._replace(base=live_number(history.get(change.name, ())), judged_at=release) for change in changes]
    changes, onnx_files = fitting_weights(changes, found, onnx_files, registry, settings, options.accept)

    needs = {change.reads for change in changes}
    fields = {name: validator.fields[name] for reads in needs for name in reads.fields}
    freed = {name: names for name, names in freed.items() if name in fields}
    changes, retirements = with_retyped_fields(changes, freed), with_retyped_fields(retirements, freed)
    sources, at_once, redefined = due_sources(
        validator.settlements,
        registered,
        read_by_changes={name for reads in needs for name in reads.sources},
        read_as_live={source.name for definition in found.unchanged.values() for source in definition.sources},
        unread=unread_sources(selection, settings.root),
    )
    for name, old in redefined.items():
        touch(old, at_once[name])
    file_faults = _file_faults(selection, validator, found.causes)
    held = dict(sorted((held_sources | staying | found.held).items()))
    compared = {name: ChangeNeeds() for name in found.held} | {change.name: change.reads for change in changes}
    compared |= {
        name: columns for name, columns in locked.items() if name in found.held and not isinstance(columns, str)
    }
    report = ReleaseReport(
        unchanged=list(found.unchanged),
        held=list(held),
        held_reasons=held,
        undeclared=list(undeclared),
        diffs=_diffs(registry, compared, selected, history),
        rejected=failed | found.rejected | file_faults,
        models=_features_by_model(registry, changes),
        nodes=nodes,
        sources=sorted(name for name, source in (sources | at_once).items() if source != registered.get(name)),
        redefined={name: describe(old, at_once[name]) for name, old in redefined.items()},
        touched=touched,
    )
    refused = [
        change_for(selected[name][0], state=ChangeState.REJECTED, reason=_storable(reason))
        for name, reason in found.rejected.items()
        if name.isprintable()
    ]
    refused += [
        Change(_storable(file), ItemKind.FILE, Action.RELEASE, ChangeState.REJECTED, _storable(reason))
        for file, reason in file_faults.items()
    ]
    overrides = settings.model_dump(include=_COMMAND_SETTINGS)
    asked = options.author, options.priority, options.force, options.accept
    submission = Submission(*asked, sources, fields, overrides, checkout.revision, options.sync)
    configs = {change.name: found.changed[change.name].config for change in changes}
    earlier = _earlier_submissions(registry, selected.keys(), found.unchanged, checkout, options.sync)
    return ReleaseDiff(
        submission,
        changes,
        configs,
        refused,
        list(at_once.values()),
        redefined,
        report,
        retirements,
        onnx_files,
        earlier,
        checkout,
        later.scopes.keys(),
    )


def _earlier_submissions(
    registry: RegistryReader, declared: Collection[str], unchanged: Collection[str], checkout: Checkout, sync: bool
) -> list[int]:
    """A revert finds nothing to do while the commit that it reverts is still queued, as after a cancelled job."""
    queued = registry.queue.open_changes()
    ids = {change.submission for change in queued if change.name in unchanged or (sync and change.name not in declared)}
    return sorted(
        id
        for id, submission in registry.queue.submissions(ids).items()
        if sync or (submission.revision and not checkout.is_behind(submission.revision))
    )


def _diffs(
    registry: RegistryReader,
    compared: Mapping[str, ChangeNeeds],
    selected: Mapping[str, Sequence[FeatureDefinition]],
    history: Mapping[str, Sequence[Version]],
) -> dict[str, str]:
    """`compared` has the columns of each model, if they are known."""
    live = {name: version for name in sorted(compared) if (version := live_version(history.get(name, ())))}
    diffs = {}
    for name, version in list(live.items())[:_MAX_DIFFS]:
        config, needs = selected[name][0].config, compared[name]
        if version.kind == ItemKind.FEATURE:
            new = feature_outline(config)
        else:
            stored = registry.model_needs(name, version.number)
            new = model_outline(config, needs.columns or stored.columns, stored.pins | needs.pins)
        diffs[name] = diff_of(stored_outline(registry, name, version.kind, version.number), new)
    return diffs


def _storable(text: str) -> str:
    """A database takes no lone surrogate."""
    return text.encode(errors="backslashreplace").decode()


def _features_by_model(registry: RegistryReader, changes: Sequence[Change]) -> dict[str, list[str]]:
    features: dict[str, list[str]] = defaultdict(list)
    for feature, readers in sorted(registry.readers([change.name for change in changes]).items()):
        for model in readers:
            features[model].append(feature)
    return dict(sorted(features.items()))


def _file_faults(selection: DefinitionSelection, validator: Validator, causes_told: Collection[str]) -> dict[str, str]:
    """The selected files that did not run, and the refused declarations that no feature's reason has told of."""
    reasons: dict[str, list[str]] = defaultdict(list)
    for file, reason in selection.definitions.failures.items():
        reasons[file].append(reason)
    for definition, cause in validator.declaration_faults():
        if cause not in causes_told:
            reasons[definition.file].append(f"{definition.place}  {cause}")
    return {file: "\n".join(lines) for file, lines in reasons.items() if file in selection.files}
