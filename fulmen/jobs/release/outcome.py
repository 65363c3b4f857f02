"""Completing a command's report with what came of its changes."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from fulmen.jobs.release.report import HELD, WARNED, ReleaseReport, Ticket
from fulmen.platform.registry import Change, Reading, State
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores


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
        elif change.state == State.REJECTED:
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


def _registered(registry: Reading, submission: int, names: Collection[str]) -> set[str]:
    """Those among the sources that have all that the submission declared."""
    declared, registered = registry.queue.submissions([submission])[submission].sources, registry.sources()
    return {name for name in names if name in registered and _holds(registered[name], declared.get(name))}


def _holds(registered: Source, declared: Source | None) -> bool:
    if declared is None:
        return True
    return declared.columns.items() <= registered.columns.items() and set(declared.keys) <= set(registered.keys)
