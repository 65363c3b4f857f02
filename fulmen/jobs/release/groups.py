"""Keeps together the changes that go live in one release or not at all, which `change_groups` finds."""

from collections.abc import Collection, Mapping, Sequence

from fulmen.errors import listed
from fulmen.platform.registry.order import change_groups
from fulmen.platform.registry.records import Action, Change, ItemKind
from fulmen.platform.registry.registry import RegistryReader, RegistryWriter


def judging_readers(
    registry: RegistryReader, readers: Mapping[str, Sequence[str]], submitted: Sequence[Change]
) -> dict[str, Sequence[str]]:
    """Leaves out each model that never meets a feature's change, since it is replaced in the same group.

    It has new weights and no `check=`, or it is retired, or it drops the feature.
    """
    coming = [change for change in submitted if change.is_open]
    retrained = {change.name: change.reads.trained_on for change in coming if change.reads.trained_on}
    specs = registry.live_specs(retrained)
    excused = {name: set(retrained[name]) for name, spec in specs.items() if spec.onnx_sha256 and not spec.check}
    for group in change_groups(coming):
        for model in (change for change in group if change.kind == ItemKind.MODEL and change.reads.retypes):
            excused.setdefault(model.name, set()).update({change.name for change in group} - {*model.reads.columns})
    left = {name: [model for model in models if name not in excused.get(model, ())] for name, models in readers.items()}
    return {name: models for name, models in left.items() if models}


def group_faults(submitted: Sequence[Change], rejected: Collection[int]) -> dict[int, str]:
    """The other changes of each group in which one is rejected."""
    causes: dict[int, str] = {}
    for group in change_groups(submitted):
        if failed := next((change for change in group if change.id in rejected), None):
            cause = f"{_why_together(group)}, and {failed.name} is rejected."
            causes |= {change.id: cause for change in group if change.id not in rejected}
    return causes


def _why_together(group: Sequence[Change]) -> str:
    if fields := sorted({f'"{field}"' for change in group for field in change.reads.retypes}):
        return f"all that reads {listed(fields)} changes together with its type"
    models = " and ".join(change.name for change in group if change.kind == ItemKind.MODEL)
    return f"the new weights of {models} ship with their changed features"


def whole_groups(registry: RegistryWriter, offered: Sequence[Change], passed: Sequence[Change]) -> list[Change]:
    """Those of the `passed` changes whose whole group has passed. The rest of a group ends, or is judged again."""
    involved = {
        change.submission
        for change in offered
        if change.kind == ItemKind.MODEL or change.base is not None or change.reads.retypes
    }
    submitted = [change for submission in involved for change in registry.queue.changes_of(submission)]
    # Only these may be touched, since a task may be at work on any other.
    ready = {change.id for change in offered} & {change.id for change in submitted if change.is_open}
    causes = group_faults(submitted, {change.id for change in submitted if change.is_rejected})
    registry.queue.reject([change for change in offered if change.id in ready], causes)
    left_out, going = set(causes), {change.id for change in passed}
    for group in change_groups([change for change in submitted if change.is_open and change.id not in causes]):
        if not going.issuperset(ids := {change.id for change in group}):
            # Judged at one time, they go before the other models' checks together, and so can ship together.
            judged = ready.intersection(change.id for change in group if change.action == Action.RELEASE)
            registry.queue.judge_again(judged, "judged again, along with the changes that it has to ship with")
            left_out |= ids
    return [change for change in passed if change.id not in left_out]
