"""Judging queued changes against what is live now, and gathering all that a worker needs to try them on data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fulmen.jobs.release.conflicts import declaration_conflicts, settle_sources, type_conflict
from fulmen.jobs.release.report import HELD
from fulmen.jobs.release.standing import Standing, kind_conflict, live_one, standing_of
from fulmen.platform.models import ModelSpec
from fulmen.platform.registry import Change, ItemKind, Reading, Submission, Version
from fulmen.platform.source import Source


class Limits(NamedTuple):
    model: str
    max_null_change: float
    max_shift: float
    #: The file of requests on which shifts are measured, if the model has one, and its time column.
    holdout: str | None = None
    time: str = "ts"


class Case(NamedTuple):
    """A changed feature, to run on a sample."""

    id: int
    name: str
    config: str
    #: Only if a model reads it.
    live_config: str | None
    limits: tuple[Limits, ...]


class Findings(NamedTuple):
    """By the ID of the change."""

    faults: dict[int, str]
    #: What was let through: a shift, or a warning.
    accepted: dict[int, str]


class ModelUnderCheck(NamedTuple):
    spec: ModelSpec
    #: The live config of each column, by reference.
    configs: dict[str, str]


@dataclass
class Docket:
    """Each change stands in one of the first four."""

    faults: dict[int, str] = field(default_factory=dict)
    #: Live already, since someone else asked for the same.
    redundant: list[int] = field(default_factory=list)
    #: With nothing to run: models, and features that compute what they did before.
    passed: list[int] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)
    #: The cases that models with a `check=` read, and those models.
    checked_by: dict[int, tuple[str, ...]] = field(default_factory=dict)


def open_docket(
    registry: Reading,
    submission: Submission,
    changes: Sequence[Change],
    configs: Mapping[int, str],
    readers: Mapping[str, Sequence[str]],
) -> Docket:
    """`readers` has the models that follow each feature."""
    docket = Docket()
    history = registry.versions(change.name for change in changes)
    docket.faults = declaration_conflicts(registry, submission, changes, lambda change: configs[change.id])
    for change in changes:
        versions = history.get(change.name, [])
        standing = standing_of(change.output_id, change.digest, versions, submission.force)
        if standing is Standing.UNCHANGED:
            docket.faults.pop(change.id, None)
            docket.redundant.append(change.id)
        elif standing is Standing.HELD:
            docket.faults[change.id] = HELD
        elif cause := kind_conflict(change.kind, versions) or _overtaken(change, live_one(versions), submission):
            docket.faults[change.id] = cause
    decided = {*docket.faults, *docket.redundant}
    rest = [change for change in changes if change.id not in decided]

    specs = specs_of_readers(registry, readers)
    live_configs = registry.configs(registry.live_versions(ItemKind.FEATURE, readers))
    for change in rest:
        live = live_one(history.get(change.name, ()))
        if cause := type_conflict(change, live, readers.get(change.name, ())):
            docket.faults[change.id] = cause
            continue
        if change.kind == ItemKind.MODEL or (live and live.output_id == change.output_id):
            docket.passed.append(change.id)
            continue
        models = [specs[model] for model in readers.get(change.name, ())]
        limits = tuple(
            Limits(spec.name, spec.max_null_change, spec.max_shift, spec.holdout, spec.time) for spec in models
        )
        docket.cases.append(Case(change.id, change.name, configs[change.id], live_configs.get(change.name), limits))
        if checking := tuple(spec.name for spec in models if spec.check):
            docket.checked_by[change.id] = checking
    return docket


def _overtaken(change: Change, live: Version | None, submission: Submission) -> str | None:
    if live is None or live.number == change.base or live.place.file == change.file or submission.force:
        return None
    return f"while it waited, another definition of it went live, from {live.place}. Rename this one, or use --force."


def sources_as_proposed(registry: Reading, submission: Submission, changes: Sequence[Change]) -> dict[str, Source]:
    registered = registry.sources()
    settlements = settle_sources(submission, changes, registered)
    return registered | {name: settlement.source for name, settlement in settlements.items() if settlement.source}


def specs_of_readers(registry: Reading, readers: Mapping[str, Sequence[str]]) -> dict[str, ModelSpec]:
    return _live_specs(registry, sorted({model for models in readers.values() for model in models}))


def _live_specs(registry: Reading, models: Sequence[str]) -> dict[str, ModelSpec]:
    configs = registry.configs(registry.live_versions(ItemKind.MODEL, models))
    return {name: ModelSpec.from_json(text) for name, text in configs.items()}


def models_under_check(registry: Reading, names: Sequence[str]) -> list[ModelUnderCheck]:
    """Those that are still live, and still have a check."""
    specs = _live_specs(registry, names)
    models = []
    for name, version in sorted(registry.live_versions(ItemKind.MODEL, names).items()):
        columns = registry.model_columns(name, version)
        followed = [column.feature for column in columns if column.pin is None]
        live = registry.configs(registry.live_versions(ItemKind.FEATURE, followed))
        configs = {
            reference: live[feature] if pin is None else registry.configs({feature: pin})[feature]
            for reference, feature, pin in columns
        }
        if specs[name].check:
            models.append(ModelUnderCheck(specs[name], configs))
    return models
