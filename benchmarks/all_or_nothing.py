"""The baseline for `queue_trace`: a release that ships all of its changes or none.

It loads, validates and checks with Fulmen's own code, and differs in having one verdict. It is given every benefit.
It stops at the first stage that fails, so a broken change never wastes a model check. Different models' checks run at
once. It starts again the moment it is free, and the changes that broke it are withdrawn with nobody having to look.
"""

import time

from fulmen.jobs.release.api import finish
from fulmen.jobs.release.definitions import definition_files
from fulmen.jobs.release.diff import judge
from fulmen.jobs.release.fleet import ServerFleet
from fulmen.jobs.release.loader import load_selection
from fulmen.jobs.release.report import ReleaseOptions, Ticket
from fulmen.jobs.release.validate import models_under_check, open_docket, sources_as_proposed
from fulmen.jobs.release.worker import check_models, validate
from fulmen.platform.registry.records import ChangeState
from fulmen.platform.runtime.executor import DaemonThreads


def release_together(stores, files):
    """Returns the names that failed. Unless there are none, nothing has shipped."""
    settings, workers = stores.settings, DaemonThreads()
    selection = load_selection(settings, files, workers)
    with stores.registry.read() as registry:
        every = definition_files(settings.root)
        verdict = judge(
            selection, registry, ReleaseOptions(), files=every, settings=settings, is_purged=stores.is_purged
        )
    if failed := set(verdict.report.rejected) or _failed_on_data(stores, workers, verdict):
        return failed
    with stores.registry.write() as registry:
        # They have just been judged, so they go straight to the rollout.
        ready = {"state": ChangeState.ROLLING_OUT, "judged_at": registry.live_release(), "ready_at": time.time()}
        changes = [change._replace(**ready) for change in verdict.changes]
        ticket = Ticket(registry.queue.add(verdict.submission, changes, verdict.configs), verdict.report)
    assert not finish(stores, ServerFleet(settings), workers, ticket).rejected
    return set()


def _failed_on_data(stores, workers, verdict):
    changes = [change._replace(id=number) for number, change in enumerate(verdict.changes)]
    configs = {change.id: verdict.configs[change.name] for change in changes}
    with stores.registry.read() as registry:
        docket = open_docket(registry, verdict.submission, changes, configs, registry.readers(verdict.configs))
        sources = sources_as_proposed(registry, verdict.submission, changes)
        models = {id: models_under_check(registry, names) for id, names in docket.checked_by.items()}
    faults = docket.faults or validate(stores.settings, sources, docket.cases, False, False).faults
    if not faults:
        checks = [
            workers.submit(check_models, stores.settings, sources, models[id], {id: configs[id]}) for id in models
        ]
        faults = [id for check in checks for id in check.result().faults]
    return {changes[id].name for id in faults}
