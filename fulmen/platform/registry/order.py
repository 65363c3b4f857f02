"""The order of the open changes: which goes first, which waits for another, and which go together."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from fulmen.planner.references import split_reference
from fulmen.platform.registry.records import Action, Change, ItemKind, Submission
from fulmen.platform.registry.registry import RegistryReader

#: A change gains one point of priority each time that it has waited this long, so that nothing starves.
AGEING_SECONDS = 60


@dataclass(frozen=True)
class OpenQueue:
    """The open changes at one moment."""

    #: Oldest first.
    changes: Sequence[Change]
    submissions: Mapping[int, Submission]
    #: The live models that follow each feature.
    readers: Mapping[str, Sequence[str]]
    now: float

    @classmethod
    def read(cls, registry: RegistryReader, now: float) -> Self:
        changes = registry.queue.open_changes()
        submissions = registry.queue.submissions(change.submission for change in changes)
        return cls(changes, submissions, registry.readers({change.name for change in changes}), now)

    def priority(self, change: Change) -> int:
        submission = self.submissions[change.submission]
        return submission.priority + int(max(0, self.now - submission.created_at) // AGEING_SECONDS)

    def in_order(self) -> list[Change]:
        """Rollbacks, then priority, then more models waiting, then fewer models reading, then less cost."""
        waiting = Counter(feature for model in self._models() for feature in _features_of(model))

        def rank(change: Change) -> tuple[float, ...]:
            risk = len(self.readers.get(change.name, ())), change.cost
            return change.action != Action.ROLLBACK, -self.priority(change), -waiting[change.name], *risk, change.id

        return sorted(self.changes, key=rank)

    def waits(self) -> dict[int, str]:
        """The changes that cannot be judged yet, each with the name of one that it waits for."""
        by_name = self._by_name()
        # Changes to one name take turns, so that each is judged against what the one before left.
        waits = {
            later.id: name for name, turns in by_name.items() for later in turns[1:] if later.action == Action.RELEASE
        }

        awaited = self._awaited(by_name)
        group_of = {change.id: number for number, group in enumerate(change_groups(self.changes)) for change in group}
        for model in self._models():
            # It does not wait for the changes of its own group, but ships with them.
            own = group_of.get(model.id, -1)
            if first := next((change for change in awaited[model.id] if group_of.get(change.id) != own), None):
                waits[model.id] = first.name
        return {id: models[0] for id, models in self._going_first(awaited).items()} | waits

    def models_going_first(self) -> dict[int, list[str]]:
        """For each change, the models that drop or pin its feature before it is judged, and so do not check it."""
        return self._going_first(self._awaited(self._by_name()))

    def _by_name(self) -> dict[str, list[Change]]:
        by_name: dict[str, list[Change]] = defaultdict(list)
        for change in self.changes:
            by_name[change.name].append(change)
        return by_name

    def _awaited(self, by_name: Mapping[str, Sequence[Change]]) -> dict[int, list[Change]]:
        """A model goes after the features that came with it, or before it."""
        awaited = {}
        for model in self._models():
            needed = (change for name in _features_of(model) for change in by_name.get(name, ()))
            # A retirement comes last in its submission.
            needed = (
                change for change in needed if (change.submission, change.action) != (model.submission, Action.RETIRE)
            )
            pins = {split_reference(reference) for reference in model.reads.columns}
            awaited[model.id] = [
                change for change in needed if change.submission <= model.submission and _is_needed(change, pins)
            ]
        return awaited

    def _going_first(self, awaited: Mapping[int, Sequence[Change]]) -> dict[int, list[str]]:
        dropping: dict[int, list[Change]] = defaultdict(list)
        grouped = {change.id for group in change_groups(self.changes) for change in group}
        for model in self._models():
            followed = set(model.reads.columns)
            # If the model waits for a group or is in one, no change in a group may wait for the model.
            is_tied = not grouped.isdisjoint(change.id for change in (model, *awaited[model.id]))
            for change in self.changes:
                is_dropped = model.name in self.readers.get(change.name, ()) and change.name not in followed
                if is_dropped and change.submission == model.submission and not (is_tied and change.id in grouped):
                    dropping[change.id].append(model)
        # Without this, two models that swap features would wait for each other.
        stuck = {id for id, changes in awaited.items() if any(change.id in dropping for change in changes)}
        first = {id: [model.name for model in models if model.id not in stuck] for id, models in dropping.items()}
        return {id: names for id, names in first.items() if names}

    def _models(self) -> list[Change]:
        return [change for change in self.changes if change.kind == ItemKind.MODEL and change.action == Action.RELEASE]


def change_groups(changes: Sequence[Change]) -> list[list[Change]]:
    """The changes that go live together or not at all.

    New weights form a group with the changed features that they were trained on. So do all changes that give a field
    another type. Those take in the other groups of their submission, which might otherwise wait for each other.
    """
    retyping = {(change.submission, change.name) for change in changes if change.reads.retypes}
    groups = [{member for member in retyping if member[0] == id} for id in sorted({id for id, _ in retyping})]
    for model in changes:
        if model.kind == ItemKind.MODEL and model.reads.trained_on:
            members = {(model.submission, name) for name in (model.name, *model.reads.trained_on)}
            members |= {member for member in retyping if member[0] == model.submission}
            joined = members.union(*(group for group in groups if group & members))
            groups = [*(group for group in groups if not group & members), joined]
    return [[change for change in changes if (change.submission, change.name) in group] for group in groups]


def _features_of(model: Change) -> set[str]:
    return {split_reference(reference)[0] for reference in model.reads.columns}


def _is_needed(change: Change, pins: set[tuple[str, int | None]]) -> bool:
    """A pin needs the change only if it names a version that is yet to come."""
    if (change.name, None) in pins:
        return True
    return any(name == change.name and pin is not None and pin > (change.base or 0) for name, pin in pins)
