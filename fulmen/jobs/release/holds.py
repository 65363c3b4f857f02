"""Keeps an old checkout from undoing what a newer one has released, and lets a revert through.

Both bring back something that was replaced. Only the revert descends from the commit that replaced it. An old checkout
may also have something that this registry never got, which `LaterReleases` holds.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from operator import attrgetter

from fulmen.jobs.release.checkout import Checkout
from fulmen.jobs.release.loader import DefinitionSelection
from fulmen.platform.registry.commits import MAX_ANCESTORS
from fulmen.platform.registry.records import Action, GitRevision, PastMove, Version
from fulmen.platform.registry.registry import Registry, RegistryReader
from fulmen.platform.source import Source

SourceHistory = Sequence[tuple[Source, GitRevision | None]]

#: A declaration can take these back without `--force`. So it can a column's type, while the source has no rows.
_SOURCE_OPTIONS = ("retention", "online_retention", "path")


def definition_hold(
    name: str, equal: Collection[int], live: Version | None, moves: Sequence[PastMove], checkout: Checkout
) -> str | None:
    """Why a definition is held that equals these earlier versions, if it is."""
    # A version that came from the lock file may never have been live, and then nothing replaced it.
    were_live = {move.new_version for move in moves}.intersection(equal)
    ended = [(number, move) for move in moves for number in equal if number in were_live and _ends(move, number)]
    if not ended:
        return None
    number, ending = ended[-1]
    if ending.action == Action.ROLLBACK:
        return f"it equals version {number}, which was rolled back."
    revision = moves[-1].revision if live is None else _revision_of(live, moves)
    if live is None:
        said = f"it equals version {number}, which was {'retired' if ending.action == Action.RETIRE else 'replaced'}"
    else:
        said = f"it equals version {number}, and version {live.number} is live"
    if revision is None:
        return f"{said}. No commit is on record for that."
    cause = checkout.is_behind(revision, name)
    return cause and f"{said}: {cause}."


def _ends(move: PastMove, number: int) -> bool:
    """A rollback also gives up the versions that it goes past."""
    if move.action == Action.ROLLBACK and move.old_version and move.new_version:
        return number == move.old_version or move.new_version < number < move.old_version
    return number == move.old_version


def _revision_of(live: Version, moves: Sequence[PastMove]) -> GitRevision | None:
    return next((move.revision for move in moves if move.release == live.release), None)


def record_commit(registry: Registry, selection: DefinitionSelection, checkout: Checkout) -> None:
    """Notes that the checkout has decided on what is selected, even if that turns out to change nothing."""
    if checkout.revision is None:
        return
    scope, definitions = None, selection.definitions
    if not selection.is_everything:
        sources = [declared.source for declared in definitions.sources if declared.file in selection.files]
        sources += [
            read for feature in definitions.features if feature.name in selection.features for read in feature.sources
        ]
        scope = {*selection.features, *selection.files, *(_in_scope(source.name) for source in sources)}
    ancestors = checkout.recent_ancestors(MAX_ANCESTORS)
    with registry.write(is_news=False) as writing:
        writing.commits.add(checkout.folder, checkout.revision.commit, ancestors, scope)


def _in_scope(source: str) -> str:
    """A source may have the name of a feature."""
    return f"source {source}"


class LaterReleases:
    """The releases of commits that descend from the checkout, as when CI runs an old job again or two out of order.

    They have decided on all that they were asked for, unless it is declared in a file that has been edited here.
    """

    def __init__(self, registry: RegistryReader, checkout: Checkout) -> None:
        self._edited, revision = checkout.edited_files, checkout.revision
        self.scopes = registry.commits.after(checkout.folder, revision.commit, checkout.precedes) if revision else {}

    def hold(self, name: str, files: Collection[str] = ()) -> str | None:
        """Why a change to the feature or model is held, if it is. `files` declare it."""
        if self._edited.isdisjoint(files):
            for commit, scope in self.scopes.items():
                if scope is None or not scope.isdisjoint([name, *files]):
                    return f"commit {commit[:10]}, which is later than this checkout, has been released"
        return None

    def hold_source(self, name: str, files: Collection[str]) -> str | None:
        return self.hold(_in_scope(name), files)


def retirement_hold(live: Version, moves: Sequence[PastMove], checkout: Checkout, later: str | None) -> str | None:
    """Why something that no file declares has to stay, if it does."""
    if moves[-1].action == Action.ROLLBACK and moves[-1].old_version is None:
        return "no file declares it, but a rollback brought it back."
    revision = _revision_of(live, moves)
    if cause := revision and checkout.lacks(revision.commit):
        return f"no file declares it, but {cause}, which released it."
    return later and f"no file declares it, but {later}."


def hold_source(
    settled: Source, history: SourceHistory, checkout: Checkout, later: str | None
) -> tuple[Source, str | None]:
    """The source with the registered options in place of those that are held, and why. `later` holds them all."""
    causes = []
    for option in _SOURCE_OPTIONS:
        if not history or getattr(settled, option) == getattr(history[-1][0], option):
            continue
        if cause := source_hold(settled, attrgetter(option), history, checkout) or later:
            settled = replace(settled, **{option: getattr(history[-1][0], option)})
            causes.append(f"the source keeps its {option}: {cause}.")
    return settled, " ".join(causes) or None


def source_hold(
    declared: Source, part: Callable[[Source], object], history: SourceHistory, checkout: Checkout
) -> str | None:
    """Why one part of a source may not be removed or go back to an earlier value, if that is what is declared."""
    values = [part(source) for source, _ in history]
    if not values or part(declared) == values[-1] or part(declared) not in (None, *values):
        return None
    since = max((position + 1 for position, value in enumerate(values) if value != values[-1]), default=0)
    revision = history[since][1]
    return checkout.is_behind(revision) if revision else None
