"""Keeps an old checkout from undoing what a newer one has released, and lets a revert through.

Both bring back something that was replaced. Only the revert descends from the commit that replaced it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from fulmen.jobs.release.checkout import Checkout
from fulmen.platform.registry.records import Action, GitRevision, PastMove, Version
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.source import Source

SourceHistory = Sequence[tuple[Source, GitRevision | None]]

#: A declaration can take these back without `--force`. So it can a column's type, while the source has no rows.
_SOURCE_OPTIONS = ("retention", "online_retention", "path")


def definition_hold(
    equal: Collection[int], live: Version | None, moves: Sequence[PastMove], checkout: Checkout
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
    cause = checkout.is_behind(revision)
    return cause and f"{said}: {cause}."


def _ends(move: PastMove, number: int) -> bool:
    """A rollback also gives up the versions that it goes past."""
    if move.action == Action.ROLLBACK and move.old_version and move.new_version:
        return number == move.old_version or move.new_version < number < move.old_version
    return number == move.old_version


def _revision_of(live: Version, moves: Sequence[PastMove]) -> GitRevision | None:
    return next((move.revision for move in moves if move.release == live.release), None)


def superseded(live: Mapping[str, Version], registry: RegistryReader, checkout: Checkout) -> dict[str, str]:
    """The names whose live version came from a later commit, as when CI runs two jobs out of order, with the reason.

    This registry may have skipped the checkout's definition, which then equals no version.
    """
    if not (live and checkout.later_commits):
        return {}
    revisions = registry.releases.revisions(version.release for version in live.values())
    return {
        name: f"version {version.number} is live, and its commit {revision.commit[:10]} is later than this checkout."
        for name, version in live.items()
        if (revision := revisions[version.release]) and revision.commit in checkout.later_commits
    }


def retirement_hold(live: Version, moves: Sequence[PastMove], checkout: Checkout) -> str | None:
    """Why something that no file declares has to stay, if it does."""
    if moves[-1].action == Action.ROLLBACK and moves[-1].old_version is None:
        return "no file declares it, but a rollback brought it back."
    revision = _revision_of(live, moves)
    cause = revision and checkout.lacks(revision.commit)
    return f"no file declares it, but {cause}, which released it." if cause else None


def hold_source(settled: Source, history: SourceHistory, checkout: Checkout) -> tuple[Source, str | None]:
    """The source with the registered options in place of those that are held, and why they are."""
    causes = []
    for option in _SOURCE_OPTIONS:
        if cause := source_hold(settled, attrgetter(option), history, checkout):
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
