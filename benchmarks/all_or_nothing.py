"""The baseline for `queue_trace`: a release that ships all of its changes or none.

It loads, validates and checks with Fulmen's own code, and differs in having one verdict. It is given every benefit.
It stops at the first stage that fails, so a broken change never wastes a model check. Different models' checks run at
once. It starts again the moment it is free, and the changes that broke it are withdrawn with nobody having to look.
"""

import time

from fulmen.jobs.release.api import compile_changes, finish
from fulmen.jobs.release.report import ReleaseOptions, Ticket
from fulmen.jobs.release.validate import models_under_check, plan_validation, sources_as_proposed
from fulmen.jobs.release.worker import check_models, validate
from fulmen.platform.registry.records import ChangeState
from fulmen.platform.runtime.executor import DaemonThreads


def release_together(stores, files):
    """Returns the names that failed. Unless there are none, nothing has shipped."""
    executor = DaemonThreads()
    _, diff = compile_changes(stores.settings, executor, files, ReleaseOptions())
    if failed := set(diff.report.rejected) or _failed_on_data(stores, executor, diff):
        return failed
    with stores.registry.write() as registry:
        # They have just been judged, so they go straight to the rollout.
        ready = {"state": ChangeState.ROLLING_OUT, "judged_at": registry.live_release(), "ready_at": time.time()}
        changes = [change._replace(**ready) for change in diff.changes]
        ticket = Ticket(registry.queue.add(diff.submission, changes, diff.configs), diff.report)
    assert not finish(stores, executor, ticket).rejected
    return set()


def _failed_on_data(stores, executor, diff):
    changes = [change._replace(id=number) for number, change in enumerate(diff.changes)]
    configs = {change.id: diff.configs[change.name] for change in changes}
    with stores.registry.read() as registry:
        plan = plan_validation(registry, diff.submission, changes, configs, registry.readers(diff.configs))
        sources = sources_as_proposed(registry, diff.submission, changes)
        models = {id: models_under_check(registry, names) for id, names in plan.checked_by.items()}
    faults = plan.faults or validate(stores.settings, sources, plan.cases, False, False).faults
    if not faults:
        checks = [
            executor.submit(check_models, stores.settings, sources, models[id], {id: configs[id]}, False)
            for id in models
        ]
        faults = [id for check in checks for id in check.result().faults]
    return {changes[id].name for id in faults}
