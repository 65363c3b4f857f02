"""The steps of `check`, `release`, `rollback` and `retire`.

Arguments and results pickle, so each step may run in another process than the last.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fulmen.errors import InputError
from fulmen.jobs.release.lease import needs_a_runner
from fulmen.jobs.release.loading.files import definition_files
from fulmen.jobs.release.outcome import completed, report_of
from fulmen.jobs.release.report import Options, ReleaseReport, Ticket
from fulmen.jobs.release.selection import load_selection
from fulmen.jobs.release.sources import settle_again
from fulmen.jobs.release.targets import Target
from fulmen.platform.fleet import Fleet, Workers
from fulmen.platform.registry import Change, Reading, Submission
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores

# Each step imports the operators itself: a command that hands its steps to a server starts sooner without them.
if TYPE_CHECKING:
    from fulmen.jobs.release.verdict import Verdict


def check(stores: Stores, workers: Workers, targets: Sequence[Target], options: Options) -> ReleaseReport:
    """What a release would report. Stores nothing."""
    from fulmen.jobs.release.dry_run import foresee

    verdict = _judge(stores, workers, targets, options)
    registered = {source.name for source in verdict.sources_at_once}
    return completed(verdict.report, foresee(stores, workers, verdict), registered)


def submit_release(stores: Stores, workers: Workers, targets: Sequence[Target], options: Options) -> Ticket:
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
    from fulmen.jobs.release.reverts import plan_rollback

    with stores.registry.read() as registry:
        plan = plan_rollback(registry, name, to, release)
    return _submit_reverts(stores, plan, author)


def submit_retirement(stores: Stores, name: str, author: str) -> Ticket:
    from fulmen.jobs.release.reverts import plan_retirement

    with stores.registry.read() as registry:
        plan = plan_retirement(registry, name)
    return _submit_reverts(stores, plan, author)


def finish(stores: Stores, fleet: Fleet, workers: Workers, ticket: Ticket) -> ReleaseReport:
    """Returns once each of the ticket's changes is rejected, or live on every replica. Safe to call again."""
    from fulmen.jobs.release.queue_runner import Runner

    if ticket.submission is not None:
        Runner(stores, fleet, workers).run(ticket.submission)
    return report_of(stores, ticket)


def resume(stores: Stores, fleet: Fleet, workers: Workers) -> None:
    """Takes over whatever nobody attends to, and sees it through. Cheap if there is nothing."""
    if not stores.registry.exists():
        return
    with stores.registry.read() as registry:
        if not needs_a_runner(registry, grace=0):
            return
    from fulmen.jobs.release.queue_runner import Runner

    Runner(stores, fleet, workers).run()


def _judge(stores: Stores, workers: Workers, targets: Sequence[Target], options: Options) -> "Verdict":
    from fulmen.jobs.release.verdict import judge

    settings = stores.settings
    selection = load_selection(settings, targets, workers)
    with stores.registry.read() as registry:
        files = definition_files(settings.root)
        return judge(selection, registry, options, files=files, settings=settings, is_purged=stores.is_purged)


def _require_room(registry: Reading, new: int, most: int) -> None:
    if new and (waiting := registry.queue.depth()) + new > most:
        raise InputError(
            f"Nothing was queued: {new:,} changes and the {waiting:,} that are waiting pass the max_queued_changes "
            f"setting of {most:,}. Release fewer at a time, or wait for the queue, which `fulmen status` shows."
        )


def _register(stores: Stores, sources: Sequence[Source], redefined: Mapping[str, Source]) -> None:
    if not sources:
        return
    from fulmen.platform.maintenance import conform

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
    conform(stores, forced)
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
