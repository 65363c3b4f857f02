"""Queues rollbacks and retirements. They bring nothing new, so their changes are ready to roll out at once."""

import time
from collections.abc import Sequence

from fulmen.errors import InputError, NotFoundError
from fulmen.jobs.release.report import ReleaseReport, Ticket
from fulmen.jobs.release.validate import live_number, live_version, misfits
from fulmen.platform.registry.records import Action, Change, ChangeState, Move, PastMove, Submission, Version
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.registry.releases import COMMITTED
from fulmen.platform.registry.views import checked_name, unknown_name
from fulmen.platform.stores import Stores

_MAX_NUMBER = 2**31


def submit_rollback(stores: Stores, name: str | None, to: int | None, release: int | None, author: str) -> Ticket:
    if (name is None) == (release is None) or (release is not None and to is not None):
        raise InputError("Roll back either one name, perhaps to a version, or one release.")
    for number in (to, release):
        if number is not None and not (type(number) is int and 0 < number < _MAX_NUMBER):
            raise InputError(f"Versions and releases are whole numbers from 1, not {number!r}.")
    with stores.registry.read() as registry:
        if release is None:
            changes, report = _rollback_of_name(registry, checked_name(name), to)
        else:
            changes, report = _rollback_of_release(registry, release)
    return _submit_reverts(stores, changes, report, author)


def submit_retirement(stores: Stores, name: str, author: str) -> Ticket:
    with stores.registry.read() as registry:
        versions = _versions(registry, checked_name(name))
        if live_version(versions) is None:
            return Ticket(None, ReleaseReport(unchanged=[name]))
        changes = _unless_misfit(registry, revert_to(Action.RETIRE, name, versions, None), "retired")
    return _submit_reverts(stores, changes, ReleaseReport(), author)


def _submit_reverts(stores: Stores, changes: Sequence[Change], report: ReleaseReport, author: str) -> Ticket:
    if not changes:
        return Ticket(None, report)
    with stores.registry.write() as registry:
        return Ticket(registry.queue.add(Submission(author), changes, {}), report)


def _rollback_of_name(registry: RegistryReader, name: str, to: int | None) -> tuple[list[Change], ReleaseReport]:
    versions = _versions(registry, name)
    live, moves = live_version(versions), registry.releases.moves_to([name]).get(name, [])
    to = to or _previous(name, live, moves)
    if to > len(versions):
        raise NotFoundError(f"{name} has no version {to}: its last is {len(versions)}.")
    if live and live.number == to:
        return [], ReleaseReport(unchanged=[name])
    changes = _unless_misfit(registry, revert_to(Action.ROLLBACK, name, versions, to), "rolled back")
    if live is None:
        return changes, ReleaseReport()
    others, history = _moves_with(registry, live.release)
    same = sorted(move.name for move in others if move.name != name and _is_in_effect(move, history[move.name]))
    return changes, ReleaseReport(same_change=same, same_change_release=live.release if same else None)


def _previous(name: str, live: Version | None, moves: Sequence[PastMove]) -> int:
    """What the live version replaced when it first came, so that rolling back twice goes back twice."""
    if not moves:
        raise InputError(f"{name} was never live here: it only came as a model's pin. Release its definition.")
    if live is None:
        assert moves[-1].old_version is not None
        return moves[-1].old_version
    replaced = next(move.old_version for move in moves if move.new_version == live.number)
    if replaced is None and live.number == 1:
        raise InputError(f"{name} has no earlier version to go back to. To take it out, retire it.")
    return replaced or live.number - 1


def _rollback_of_release(registry: RegistryReader, number: int) -> tuple[list[Change], ReleaseReport]:
    if registry.releases.state(number) != COMMITTED:
        raise NotFoundError(f"There is no release {number}. `fulmen status` lists the latest.")
    moves, history = _moves_with(registry, number)
    changes: list[Change] = []
    report = ReleaseReport()
    for move in moves:
        versions = history[move.name]
        if _is_in_effect(move, versions):
            changes.append(revert_to(Action.ROLLBACK, move.name, versions, move.old_version)._replace(id=len(changes)))
        elif live_number(versions) == move.old_version:
            report.unchanged.append(move.name)
        else:
            report.rejected[move.name] = f"{move.name}: it has changed again since. Roll it back by name."
    causes = misfits(registry, changes)
    report.rejected.update(
        {change.name: change.because(causes[change.id]) for change in changes if change.id in causes}
    )
    return [change for change in changes if change.id not in causes], report


def _moves_with(registry: RegistryReader, number: int) -> tuple[list[Move], dict[str, list[Version]]]:
    """All that one command changed, though its slow changes went out in later releases than its quick ones."""
    release = registry.releases.get(number)
    assert release is not None
    moves = registry.releases.moves_of(release.submission)
    return moves, registry.versions(move.name for move in moves)


def _is_in_effect(move: Move, versions: Sequence[Version]) -> bool:
    return live_number(versions) == move.new_version


def _versions(registry: RegistryReader, name: str) -> list[Version]:
    versions = registry.versions([name]).get(name)
    if versions is None:
        raise unknown_name(registry, name)
    return versions


def revert_to(action: Action, name: str, versions: Sequence[Version], to: int | None) -> Change:
    dtype = None if to is None else versions[to - 1].type
    base = live_number(versions)
    return Change(
        name, versions[0].kind, action, ChangeState.ROLLING_OUT, base=base, version=to, type=dtype, ready_at=time.time()
    )


def _unless_misfit(registry: RegistryReader, change: Change, done: str) -> list[Change]:
    if cause := misfits(registry, [change]).get(change.id):
        raise InputError(f"{change.name} cannot be {done}: {cause}")
    return [change]
