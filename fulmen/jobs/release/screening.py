"""The last look at ready changes, in the transaction that proposes them."""

from collections import defaultdict
from collections.abc import Sequence

from fulmen.jobs.release.conflicts import declaration_conflicts, misfits, outdated_reverts, settle_sources
from fulmen.jobs.release.docket import specs_of_readers
from fulmen.jobs.release.sources import field_conflict
from fulmen.platform.registry import Action, Change, ItemKind, Move, RequestField, State, Writing


def screen(registry: Writing, batch: Sequence[Change]) -> list[Change]:
    """Those that can go live together. It ends or sends back the others, and registers the sources that these read."""
    reverts = [change for change in batch if change.action != Action.RELEASE]
    batch = _current_reverts(registry, reverts) if reverts else _still_judged(registry, batch)
    batch = _without(registry, batch, misfits(registry, batch))

    by_submission: dict[int, list[Change]] = defaultdict(list)
    for change in batch:
        by_submission[change.submission].append(change)
    passed: list[Change] = []
    fields: dict[str, RequestField] = {}
    for id, submission in registry.queue.submissions(by_submission).items():
        own = by_submission[id]
        if any(field_conflict(name, one, fields.get(name, one)) for name, one in submission.fields.items()):
            continue  # the next rollout finds out whether the other's field was registered
        conflicts = declaration_conflicts(
            registry, submission, own, lambda change: registry.queue.configs([change.id])[change.id]
        )
        own = _without(registry, own, conflicts)
        registered = registry.sources()
        settled = [settlement.source for settlement in settle_sources(submission, own, registered).values()]
        registry.add_sources(source for source in settled if source and source != registered.get(source.name))
        fields |= submission.fields
        passed += own
    # A model may have counted on a feature that has just dropped out.
    return passed if len(passed) == len(batch) else _without(registry, passed, misfits(registry, passed))


def _without(registry: Writing, batch: Sequence[Change], causes: dict[int, str]) -> list[Change]:
    registry.queue.reject(batch, causes)
    return [change for change in batch if change.id not in causes]


def _current_reverts(registry: Writing, reverts: Sequence[Change]) -> list[Change]:
    names = [change.name for change in reverts]
    live = registry.live_versions(ItemKind.FEATURE, names) | registry.live_versions(ItemKind.MODEL, names)
    done = {change.id for change in reverts if live.get(change.name) == change.version}
    registry.queue.update(done, reason="the same had been done meanwhile")
    registry.queue.finish(done, State.LIVE)
    cause = "it was changed again while this waited. See its history, and ask again."
    moved = {one.id: cause for one in reverts if one.id not in done and live.get(one.name) != one.base}
    outdated = outdated_reverts(registry, reverts)
    return _without(registry, [change for change in reverts if change.id not in done], outdated | moved)


def _still_judged(registry: Writing, batch: Sequence[Change]) -> list[Change]:
    """A verdict stands while nothing that it rested on has changed, or is about to in the same rollout."""
    since = min(change.judged_at or 0 for change in batch)
    moves: dict[str, Move] = {move.name: move for move in registry.releases.moves(since, registry.live_release())}
    readers = registry.readers([change.name for change in batch])
    specs = specs_of_readers(registry, readers)
    checked = {name for name, spec in specs.items() if spec.check}
    # For each model with a check: the releases that changed its columns, and the trials that those came from.
    siblings: dict[str, list[tuple[int, int | None]]] = defaultdict(list)
    if checked:
        trials = {change.id: change.trial for change in registry.queue.changes(move.change for move in moves.values())}
        for name, models in registry.readers(moves).items():
            for model in checked.intersection(models):
                siblings[model].append((moves[name].release, trials[moves[name].change]))

    def replaced(change: Change) -> str | None:
        judged_at, models = change.judged_at or 0, readers.get(change.name, ())
        for name in (change.name, *models):
            if name in moves and moves[name].release > judged_at:
                return name
        for model in models if change.trial else ():
            if any(release > judged_at and trial != change.trial for release, trial in siblings[model]):
                return f"another column of {model}"
        return None

    standing: list[Change] = []
    trial_of: dict[str, int] = {}
    for change in batch:
        if what := replaced(change):
            registry.queue.judge_again([change.id], f"judged again, since {what} changed")
        elif change.trial is None:
            standing.append(change)
        # Of two trials before one model the second waits, to be judged again once the first has shipped.
        elif all(trial_of.get(model, change.trial) == change.trial for model in readers.get(change.name, ())):
            trial_of |= dict.fromkeys(checked.intersection(readers.get(change.name, ())), change.trial)
            standing.append(change)

    # A model waits for the next rollout if one of its columns is in this one, unchecked by it.
    features = {change.name for change in standing if change.kind == ItemKind.FEATURE}
    return [change for change in standing if features.isdisjoint(change.reads.columns)]
