"""What the queue gives to its workers. Each task imports the engine only where, and if, it has rows to run on."""

from collections.abc import Mapping, Sequence

from fulmen.jobs.release.docket import Case, Findings, ModelUnderCheck
from fulmen.jobs.release.report import NOT_SAMPLED, WARNED
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores


def validate(
    settings: Settings, sources: Mapping[str, Source], cases: Sequence[Case], accept: bool, dry_run: bool
) -> Findings:
    """Runs the cases on a sample of stored rows, and compares those that models read with their live versions."""
    stores = Stores(settings)
    if not dry_run:
        # A new key is indexed before a feature can ask for it. That can take long, so the coordinator does not do it.
        stores.online.catch_up(stores.log, sources.values())
    if not settings.sample_size:
        return Findings({}, {})
    # A holdout needs no stored rows: its features may read only the request, or a source in place.
    if not (stores.has_rows() or any(limits.holdout for case in cases for limits in case.limits)):
        return Findings({}, {case.id: WARNED + NOT_SAMPLED for case in cases if case.live_config})
    from fulmen.jobs.release.checks.trial import try_on_sample

    return try_on_sample(stores, sources, cases, accept=accept, is_indexed=not dry_run)


def check_models(
    settings: Settings, sources: Mapping[str, Source], models: Sequence[ModelUnderCheck], configs: Mapping[int, str]
) -> Findings:
    """Puts each changed feature, given by the ID of its change, before the `check=` of each model."""
    from fulmen.jobs.release.checks.holdout import run_checks

    return Findings(run_checks(Stores(settings), sources, models, configs), {})
