"""The steps of `check`, `release`, `rollback` and `retire`."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace

from fulmen.errors import InputError, NotFoundError
from fulmen.jobs.release.definitions import Target, definition_files
from fulmen.jobs.release.diff import ReleaseDiff
from fulmen.jobs.release.loader import load_selection
from fulmen.jobs.release.report import HELD, WARNED, ReleaseOptions, ReleaseReport, Ticket
from fulmen.jobs.release.rollout import needs_a_runner
from fulmen.jobs.release.sources import settle_again, with_meaning_of
from fulmen.jobs.release.validate import (
    lacking_columns,
    live_one,
    misfits,
    models_under_check,
    open_docket,
    sources_as_proposed,
)
from fulmen.jobs.release.worker import check_models, validate
from fulmen.platform.registry.records import Action, Change, ChangeState, Move, Submission, Version
from fulmen.platform.registry.releases import COMMITTED
from fulmen.platform.registry.transactions import RegistryReader
from fulmen.platform.registry.views import OpenQueue, checked_name, unknown_name
from fulmen.platform.replicas import Fleet
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores

# Completing a command's report with what came of its changes.


def report_of(stores: Stores, ticket: Ticket) -> ReleaseReport:
    """How the ticket's changes stand now."""
    if ticket.submission is None:
        return ticket.report
    with stores.registry.read() as registry:
        changes = registry.queue.changes_of(ticket.submission)
        report = completed(ticket.report, changes, _registered(registry, ticket.submission, ticket.report.sources))
        return replace(report, release=registry.releases.last_of(ticket.submission))


def completed(first: ReleaseReport, changes: Sequence[Change], registered: Collection[str]) -> ReleaseReport:
    """Adds what came of the changes to what was decided before they were queued."""
    unchanged, held, rejected = list(first.unchanged), list(first.held), dict(first.rejected)
    shipped: dict[str, Change] = {}
    queued = []
    for change in changes:
        if change.is_open:
            queued.append(change.name)
        elif change.reason == change.because(HELD):
            held.append(change.name)
        elif change.state == ChangeState.REJECTED:
            rejected.setdefault(change.name, change.reason or "")
        elif change.reason is not None:
            unchanged.append(change.name)
        else:
            shipped[change.name] = change
    shipped = dict(sorted(shipped.items()))
    read = {name for change in shipped.values() for name in change.reads.sources}
    remarks = {name: change.accepted for name, change in shipped.items() if change.accepted}
    return replace(
        first,
        released=list(shipped),
        unchanged=sorted(unchanged),
        held=sorted(held),
        rejected=dict(sorted(rejected.items())),
        queued=sorted(queued),
        versions={name: change.version for name, change in shipped.items()},
        accepted={name: remark for name, remark in remarks.items() if not remark.startswith(WARNED)},
        warnings={name: remark.removeprefix(WARNED) for name, remark in remarks.items() if remark.startswith(WARNED)},
        sources=[name for name in first.sources if name in read or name in registered or name in first.redefined],
    )


def _registered(registry: RegistryReader, submission: int, names: Collection[str]) -> set[str]:
    """Those among the sources that have all that the submission declared."""
    declared, registered = registry.queue.submissions([submission])[submission].sources, registry.sources()
    return {name for name in names if name in registered and _holds(registered[name], declared.get(name))}


def _holds(registered: Source, declared: Source | None) -> bool:
    if declared is None:
        return True
    return declared.columns.items() <= registered.columns.items() and set(declared.keys) <= set(registered.keys)


# What a rollback or a retirement asks for. Neither brings anything new, so they skip validation and checks.

Plan = tuple[list[Change], ReleaseReport]

_MAX_NUMBER = 2**31


def plan_rollback(registry: RegistryReader, name: str | None, to: int | None, release: int | None) -> Plan:
    if (name is None) == (release is None) or (release is not None and to is not None):
        raise InputError("Roll back either one name, perhaps to a version, or one release.")
    for number in (to, release):
        if number is not None and not (type(number) is int and 0 < number < _MAX_NUMBER):
            raise InputError(f"Versions and releases are whole numbers from 1, not {number!r}.")
    return _of_name(registry, checked_name(name), to) if release is None else _of_release(registry, release)


def plan_retirement(registry: RegistryReader, name: str) -> Plan:
    versions = _versions(registry, checked_name(name))
    if live_one(versions) is None:
        return [], ReleaseReport(unchanged=[name])
    return _alone(registry, _revert(Action.RETIRE, name, versions, None), "retired"), ReleaseReport()


def _of_name(registry: RegistryReader, name: str, to: int | None) -> Plan:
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


def _of_release(registry: RegistryReader, number: int) -> Plan:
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


def _moves_with(registry: RegistryReader, number: int) -> tuple[list[Move], dict[str, list[Version]]]:
    """All that one command changed, though its slow changes went out in later releases than its quick ones."""
    release = registry.releases.get(number)
    assert release is not None
    moves = registry.releases.moves_of(release.submission)
    return moves, registry.versions(move.name for move in moves)


def _stands(move: Move, versions: Sequence[Version]) -> bool:
    return _number(live_one(versions)) == move.new_version


def _number(version: Version | None) -> int | None:
    return version.number if version else None


def _versions(registry: RegistryReader, name: str) -> list[Version]:
    versions = registry.versions([name]).get(name)
    if versions is None:
        raise unknown_name(registry, name)
    return versions


def _revert(action: Action, name: str, versions: Sequence[Version], to: int | None) -> Change:
    dtype = None if to is None else versions[to - 1].type
    base = _number(live_one(versions))
    return Change(
        name, versions[0].kind, action, ChangeState.ROLLING_OUT, base=base, version=to, type=dtype, ready_at=time.time()
    )


def _alone(registry: RegistryReader, change: Change, done: str) -> list[Change]:
    if cause := misfits(registry, [change]).get(change.id):
        raise InputError(f"{change.name} cannot be {done}: {cause}")
    return [change]


# What would become of changes, found by the queue's own checks but with nothing queued or stored.


def foresee(stores: Stores, workers: Executor, verdict: ReleaseDiff) -> list[Change]:
    """The verdict's changes, as they would end. Only a rollout's gate cannot be foreseen."""
    changes = [change._replace(id=number) for number, change in enumerate(verdict.changes, 1)]
    configs = {change.id: verdict.configs[change.name] for change in changes}
    # The stored rows keep their meaning in a dry run, so a forced source is tried as they have it.
    as_stored = {
        name: with_meaning_of(source, verdict.redefined.get(name, source))
        for name, source in verdict.submission.sources.items()
    }
    settings, submission = stores.settings, replace(verdict.submission, sources=as_stored)
    with stores.registry.read() as registry:
        docket = open_docket(registry, submission, changes, configs, _readers_left(registry, changes))
        sources = sources_as_proposed(registry, submission, changes)
        models = {names: models_under_check(registry, names) for names in set(docket.checked_by.values())}
        history = registry.versions(change.name for change in changes)

    faults = docket.faults
    accepted: dict[int, str] = {}
    if docket.cases:
        found, accepted = workers.submit(validate, settings, sources, docket.cases, submission.accept, True).result()
        faults |= found
    groups: dict[tuple[str, ...], dict[int, str]] = defaultdict(dict)
    for change in sorted(changes, key=lambda change: change.cost):
        if change.id in docket.checked_by and change.id not in faults:
            groups[docket.checked_by[change.id]][change.id] = configs[change.id]
    for future in [
        workers.submit(check_models, settings, sources, models[names], own) for names, own in groups.items()
    ]:
        faults |= future.result().faults
    with stores.registry.read() as registry:
        faults |= lacking_columns(registry, [change for change in changes if change.id not in faults])

    return [
        change._replace(state=ChangeState.REJECTED, reason=change.because(faults[change.id]))
        if change.id in faults
        else change._replace(
            state=ChangeState.LIVE, version=len(history.get(change.name, ())) + 1, accepted=accepted.get(change.id)
        )
        for change in changes
    ]


def _readers_left(registry: RegistryReader, changes: Sequence[Change]) -> dict[str, list[str]]:
    """A model that drops or pins a feature is released before it, and then has no say."""
    readers = registry.readers([change.name for change in changes])
    first = OpenQueue(changes, {}, readers, now=0).models_going_first()
    return {
        change.name: left
        for change in changes
        if (left := [model for model in readers.get(change.name, ()) if model not in first.get(change.id, ())])
    }


# The steps of `check`, `release`, `rollback` and `retire`.
#
# Arguments and results pickle, so each step may run in another process than the last.

# Each step imports the operators itself: a command that hands its steps to a server starts sooner without them.


def check(stores: Stores, workers: Executor, targets: Sequence[Target], options: ReleaseOptions) -> ReleaseReport:
    """What a release would report. Stores nothing."""

    verdict = _judge(stores, workers, targets, options)
    registered = {source.name for source in verdict.sources_at_once}
    return completed(verdict.report, foresee(stores, workers, verdict), registered)


def submit_release(stores: Stores, workers: Executor, targets: Sequence[Target], options: ReleaseOptions) -> Ticket:
    """Loads the targets, and queues each change that is sound as far as its definition can show."""
    verdict = _judge(stores, workers, targets, options)
    _register(stores, verdict.sources_at_once, verdict.redefined)
    with stores.registry.read() as reading:
        # The next run of the same broken file adds nothing to the history.
        last = {change.name: change.reason for change in reading.queue.changes_to(one.name for one in verdict.refused)}
    now = time.time()
    refused = [change._replace(finished_at=now) for change in verdict.refused if last.get(change.name) != change.reason]
    if not (verdict.changes or refused):
        return Ticket(None, verdict.report)
    with stores.registry.write() as registry:
        _require_room(registry, len(verdict.changes), stores.settings.max_queued_changes)
        return Ticket(
            registry.queue.add(verdict.submission, verdict.changes + refused, verdict.configs), verdict.report
        )


def submit_rollback(stores: Stores, name: str | None, to: int | None, release: int | None, author: str) -> Ticket:

    with stores.registry.read() as registry:
        plan = plan_rollback(registry, name, to, release)
    return _submit_reverts(stores, plan, author)


def submit_retirement(stores: Stores, name: str, author: str) -> Ticket:

    with stores.registry.read() as registry:
        plan = plan_retirement(registry, name)
    return _submit_reverts(stores, plan, author)


def finish(stores: Stores, fleet: Fleet, workers: Executor, ticket: Ticket) -> ReleaseReport:
    """Returns once each of the ticket's changes is rejected, or live on every replica. Safe to call again."""
    from fulmen.jobs.release.worker import QueueWorker

    if ticket.submission is not None:
        QueueWorker(stores, fleet, workers).run(ticket.submission)
    return report_of(stores, ticket)


def resume(stores: Stores, fleet: Fleet, workers: Executor) -> None:
    """Takes over whatever nobody attends to, and sees it through. Cheap if there is nothing."""
    if not stores.registry.exists():
        return
    with stores.registry.read() as registry:
        if not needs_a_runner(registry, grace=0):
            return
    from fulmen.jobs.release.worker import QueueWorker

    QueueWorker(stores, fleet, workers).run()


def _judge(stores: Stores, workers: Executor, targets: Sequence[Target], options: ReleaseOptions) -> "ReleaseDiff":
    from fulmen.jobs.release.diff import judge

    settings = stores.settings
    selection = load_selection(settings, targets, workers)
    with stores.registry.read() as registry:
        files = definition_files(settings.root)
        return judge(selection, registry, options, files=files, settings=settings, is_purged=stores.is_purged)


def _require_room(registry: RegistryReader, new: int, most: int) -> None:
    if new and (waiting := registry.queue.depth()) + new > most:
        raise InputError(
            f"Nothing was queued: {new:,} changes and the {waiting:,} that are waiting pass the max_queued_changes "
            f"setting of {most:,}. Release fewer at a time, or wait for the queue, which `fulmen status` shows."
        )


def _register(stores: Stores, sources: Sequence[Source], redefined: Mapping[str, Source]) -> None:
    if not sources:
        return
    from fulmen.platform.maintenance import apply_schema_change

    stores.online.catch_up(stores.log, sources)
    with _holding_off_purges(stores, sources, redefined), stores.registry.write() as registry:
        registered = registry.sources()
        for source in sources:
            now = registered.get(source.name)
            if source.name in redefined and now != redefined[source.name]:
                raise InputError(f"Nothing was released, since {source.name} was changed meanwhile. Run it again.")
            settled = source if source.name in redefined else settle_again(source, now).source
            if settled is not None and settled != now:
                registry.add_sources([settled])
    forced = [source for source in sources if source.name in redefined]
    apply_schema_change(stores, forced)
    stores.online.catch_up(stores.log, forced)


@contextmanager
def _holding_off_purges(stores: Stores, sources: Sequence[Source], redefined: Mapping[str, Source]) -> Iterator[None]:
    """The time may move to another column only if no row was purged, and a purge may have come since the check."""
    retimed = [one.name for one in sources if one.name in redefined and one.time in redefined[one.name].columns]
    if not retimed:
        yield
        return
    with stores.log.manifest.transaction(write=True) as manifest:
        for name in retimed:
            if (contents := manifest.contents(name)) is not None and contents.purged_before is not None:
                raise InputError(f"Nothing was released, since rows of {name} were purged meanwhile. Run it again.")
        yield


def _submit_reverts(stores: Stores, plan: tuple[list[Change], ReleaseReport], author: str) -> Ticket:
    changes, report = plan
    if not changes:
        return Ticket(None, report)
    with stores.registry.write() as registry:
        return Ticket(registry.queue.add(Submission(author), changes, {}), report)
