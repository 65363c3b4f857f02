"""What would become of changes, found by the queue's own checks but with nothing queued or stored."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fulmen.jobs.release.checks.worker_tasks import check_models, validate
from fulmen.jobs.release.conflicts import lacking_columns
from fulmen.jobs.release.docket import models_under_check, open_docket, sources_as_proposed
from fulmen.jobs.release.redefinition import with_meaning_of
from fulmen.jobs.release.verdict import Verdict
from fulmen.platform.fleet import Workers
from fulmen.platform.queue_order import OpenQueue
from fulmen.platform.registry import Change, Reading, State
from fulmen.platform.stores import Stores


def foresee(stores: Stores, workers: Workers, verdict: Verdict) -> list[Change]:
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
        change._replace(state=State.REJECTED, reason=change.because(faults[change.id]))
        if change.id in faults
        else change._replace(
            state=State.LIVE, version=len(history.get(change.name, ())) + 1, accepted=accepted.get(change.id)
        )
        for change in changes
    ]


def _readers_left(registry: Reading, changes: Sequence[Change]) -> dict[str, list[str]]:
    """A model that drops or pins a feature is released before it, and then has no say."""
    readers = registry.readers([change.name for change in changes])
    first = OpenQueue(changes, {}, readers, now=0).models_going_first()
    return {
        change.name: left
        for change in changes
        if (left := [model for model in readers.get(change.name, ()) if model not in first.get(change.id, ())])
    }
