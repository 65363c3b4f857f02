"""Keeps an old checkout from undoing what a newer one has released, and lets a revert through.

Both bring back something that was replaced. Only the revert descends from the commit that replaced it.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from fulmen.jobs.release.checkout import Checkout
from fulmen.platform.registry.records import Action, PastMove, Revision, Version
from fulmen.platform.source import Source

#: All else that a declaration could take back either stays registered or needs `--force`.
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


def _revision_of(live: Version, moves: Sequence[PastMove]) -> Revision | None:
    return next((move.revision for move in moves if move.release == live.release), None)


def retirement_hold(live: Version, moves: Sequence[PastMove], checkout: Checkout) -> str | None:
    """Why something that no file declares has to stay, if it does."""
    if moves[-1].action == Action.ROLLBACK and moves[-1].old_version is None:
        return "no file declares it, but a rollback brought it back."
    revision = _revision_of(live, moves)
    cause = revision and checkout.lacks(revision.commit)
    return f"no file declares it, but {cause}, which released it." if cause else None


def hold_source(
    settled: Source, history: Sequence[tuple[Source, Revision | None]], checkout: Checkout
) -> tuple[Source, str | None]:
    """The source with the registered options in place of those that are held, and why they are."""
    causes = []
    for option in _SOURCE_OPTIONS if history else ():
        values = [getattr(source, option) for source, _ in history]
        declared = getattr(settled, option)
        if declared == values[-1] or declared not in (None, *values):
            continue
        since = max((position + 1 for position, value in enumerate(values) if value != values[-1]), default=0)
        if (revision := history[since][1]) and (cause := checkout.is_behind(revision)):
            settled = replace(settled, **{option: values[-1]})
            causes.append(f"the source keeps its {option}: {cause}.")
    return settled, " ".join(causes) or None
