"""Stores a release's diff: it registers the sources that wait for no change, and queues the changes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from fulmen.errors import InputError
from fulmen.jobs.release.diff import ReleaseDiff
from fulmen.jobs.release.report import Ticket
from fulmen.jobs.release.sources import (
    settle_again,
)
from fulmen.platform.registry.records import (
    Change,
    GitRevision,
    ItemKind,
)
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.registry.views import (
    RECENT,
)
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores


def submit_release(stores: Stores, diff: ReleaseDiff) -> Ticket:
    """Registers the sources that wait for no change, queues the changes, and records the rejections."""
    _register(stores, diff.sources_at_once, diff.redefined, diff.submission.revision)
    with stores.registry.read() as reading:
        refused = [change._replace(finished_at=time.time()) for change in _not_yet_recorded(reading, diff.refused)]
    changes = diff.changes + diff.retirements
    if not (changes or refused):
        return Ticket(None, diff.report)
    with stores.registry.write() as registry:
        if held := diff.overtaken(registry):
            return Ticket(None, held)
        _require_room(registry, len(changes), stores.settings.max_queued_changes)
        for sha256, content in diff.files.items():
            registry.model_files.add(sha256, content)
        return Ticket(registry.queue.add(diff.submission, changes + refused, diff.configs), diff.report)


def _not_yet_recorded(registry: RegistryReader, refused: Sequence[Change]) -> list[Change]:
    """The next run with the same fault adds nothing to the history.

    Nothing records that a file was mended, so a file's fault counts as recorded only while `status` still shows it.
    """
    earlier = registry.queue.changes_to(change.name for change in refused if change.kind != ItemKind.FILE)
    earlier += [change for change in reversed(registry.queue.last_finished(RECENT)) if change.kind == ItemKind.FILE]
    last_reasons = {change.name: change.reason for change in earlier}
    return [change for change in refused if last_reasons.get(change.name) != change.reason]


def _require_room(registry: RegistryReader, new: int, most: int) -> None:
    if new and (waiting := registry.queue.depth()) + new > most:
        raise InputError(
            f"Nothing was queued: {new:,} changes and the {waiting:,} that are waiting pass the max_queued_changes "
            f"setting of {most:,}. Release fewer at a time, or wait for the queue, which `fulmen status` shows."
        )


def _register(
    stores: Stores, sources: Sequence[Source], redefined: Mapping[str, Source], revision: GitRevision | None
) -> None:
    if not sources:
        return

    stores.online.catch_up(stores.log, sources)
    with _holding_off_writers(stores, sources, redefined), stores.registry.write() as registry:
        registered = registry.sources()
        for source in sources:
            now = registered.get(source.name)
            if source.name in redefined and now != redefined[source.name]:
                raise InputError(f"Nothing was released, since {source.name} was changed meanwhile. Run it again.")
            settled = source if source.name in redefined else settle_again(source, now).source
            if settled is not None and settled != now:
                registry.add_sources([settled], revision)
    forced = [source for source in sources if source.name in redefined]
    stores.apply_schema_change(forced)
    stores.online.catch_up(stores.log, forced)


@contextmanager
def _holding_off_writers(stores: Stores, sources: Sequence[Source], redefined: Mapping[str, Source]) -> Iterator[None]:
    """A type may change only with no rows, and the time may move only with none purged. Both are checked again."""
    changes = [(redefined[source.name], source) for source in sources if source.name in redefined]
    retimed = [old.name for old, new in changes if new.time in old.columns]
    retyped = [new for old, new in changes if old.changed_types(new.columns)]
    if not (retimed or retyped):
        yield
        return
    with stores.log.manifest.transaction(write=True) as manifest:
        for name in retimed:
            if (contents := manifest.contents(name)) is not None and contents.purged_before is not None:
                raise InputError(f"Nothing was released, since rows of {name} were purged meanwhile. Run it again.")
        for new in retyped:
            if (contents := manifest.contents(new.name)) and contents.rows and new.changed_types(contents.columns):
                raise InputError(f"Nothing was released, since {new.name} got rows meanwhile. Run it again.")
        yield
