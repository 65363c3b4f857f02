"""What a rollback or a retirement asks for. Neither brings anything new, so they skip validation and checks."""

import time
from collections.abc import Sequence

from fulmen.errors import InputError, NotFoundError
from fulmen.jobs.release.conflicts import misfits
from fulmen.jobs.release.report import ReleaseReport
from fulmen.jobs.release.standing import live_one
from fulmen.platform.descriptions import checked_name, unknown_name
from fulmen.platform.registry import Action, Change, Move, Reading, State, Version
from fulmen.platform.registry.releases import COMMITTED

Plan = tuple[list[Change], ReleaseReport]

_MOST_NUMBER = 2**31


def plan_rollback(registry: Reading, name: str | None, to: int | None, release: int | None) -> Plan:
    if (name is None) == (release is None) or (release is not None and to is not None):
        raise InputError("Roll back either one name, perhaps to a version, or one release.")
    for number in (to, release):
        if number is not None and not (type(number) is int and 0 < number < _MOST_NUMBER):
            raise InputError(f"Versions and releases are whole numbers from 1, not {number!r}.")
    return _of_name(registry, checked_name(name), to) if release is None else _of_release(registry, release)


def plan_retirement(registry: Reading, name: str) -> Plan:
    versions = _versions(registry, checked_name(name))
    if live_one(versions) is None:
        return [], ReleaseReport(unchanged=[name])
    return _alone(registry, _revert(Action.RETIRE, name, versions, None), "retired"), ReleaseReport()


def _of_name(registry: Reading, name: str, to: int | None) -> Plan:
    versions = _versions(registry, name)
    live, moves = live_one(versions), registry.releases.moves_to(name)
    to = to or _previous(name, live, moves)
    if to > len(versions):
        raise NotFoundError(f"{name} has no version {to}: its last is {len(versions)}.")
    if live and live.number == to:
        return [], ReleaseReport(unchanged=[name])
    changes = _alone(registry, _revert(Action.ROLLBACK, name, versions, to), "rolled back")
    if live is None:
        return changes, ReleaseReport()
    others, history = _moves_with(registry, live.release)
    same = sorted(move.name for move in others if move.name != name and _stands(move, history[move.name]))
    return changes, ReleaseReport(same_change=same, same_change_release=live.release if same else None)


def _previous(name: str, live: Version | None, moves: Sequence[Move]) -> int:
    """What the live version replaced when it first came, so that rolling back twice goes back twice."""
    if live is None:
        assert moves[-1].old_version is not None
        return moves[-1].old_version
    replaced = next(move.old_version for move in moves if move.release == live.release)
    if replaced is None and live.number == 1:
        raise InputError(f"{name} has no earlier version to go back to. To take it out, retire it.")
    return replaced or live.number - 1


def _of_release(registry: Reading, number: int) -> Plan:
    if registry.releases.state(number) != COMMITTED:
        raise NotFoundError(f"There is no release {number}. `fulmen status` lists the latest.")
    moves, history = _moves_with(registry, number)
    changes: list[Change] = []
    report = ReleaseReport()
    for move in moves:
        versions = history[move.name]
        if _stands(move, versions):
            changes.append(_revert(Action.ROLLBACK, move.name, versions, move.old_version)._replace(id=len(changes)))
        elif _number(live_one(versions)) == move.old_version:
            report.unchanged.append(move.name)
        else:
            report.rejected[move.name] = f"{move.name}: it has changed again since. Roll it back by name."
    causes = misfits(registry, changes)
    report.rejected.update({one.name: one.because(causes[one.id]) for one in changes if one.id in causes})
    return [change for change in changes if change.id not in causes], report


def _moves_with(registry: Reading, number: int) -> tuple[list[Move], dict[str, list[Version]]]:
    """All that one command changed, though its slow changes went out in later releases than its quick ones."""
    release = registry.releases.get(number)
    assert release is not None
    moves = registry.releases.moves_of(release.submission)
    return moves, registry.versions(move.name for move in moves)


def _stands(move: Move, versions: Sequence[Version]) -> bool:
    return _number(live_one(versions)) == move.new_version


def _number(version: Version | None) -> int | None:
    return version.number if version else None


def _versions(registry: Reading, name: str) -> list[Version]:
    versions = registry.versions([name]).get(name)
    if versions is None:
        raise unknown_name(registry, name)
    return versions


def _revert(action: Action, name: str, versions: Sequence[Version], to: int | None) -> Change:
    dtype = None if to is None else versions[to - 1].type
    base = _number(live_one(versions))
    return Change(
        name, versions[0].kind, action, State.ROLLING_OUT, base=base, version=to, type=dtype, ready_at=time.time()
    )


def _alone(registry: Reading, change: Change, done: str) -> list[Change]:
    if cause := misfits(registry, [change]).get(change.id):
        raise InputError(f"{change.name} cannot be {done}: {cause}")
    return [change]
