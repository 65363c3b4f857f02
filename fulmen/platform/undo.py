"""Takes back what was ingested: `undo` removes one batch of a source, and `drop` the whole source."""

from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any

from fulmen.errors import InputError, StorageError, listed
from fulmen.platform.eventlog.deletion import remove_source
from fulmen.platform.eventlog.pending import PendingFiles
from fulmen.platform.eventlog.undoing import undo_batch
from fulmen.platform.online.staleness import unacknowledged
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.registry.served import served_lookups
from fulmen.platform.registry.views import registered_source
from fulmen.platform.stores import Stores
from fulmen.platform.streams.offsets import forget_stream


@dataclass(frozen=True)
class UndoReport:
    source: str
    batch: int
    #: How many left the event log.
    rows: int
    #: What it means for other batches.
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def undo(stores: Stores, name: str, batch: int) -> UndoReport:
    source, log = registered_source(stores.registered_sources(), name), stores.log
    if isinstance(batch, bool) or not isinstance(batch, Integral):
        hint = " An ingest that stored nothing has no batch." if batch is None else ""
        raise InputError(f"A batch is given by its number, as in report.batch, not by {batch!r:.60}.{hint}")
    stores.apply_schema_change([source])
    with log.manifest.transaction() as begun:
        pending = PendingFiles(log.manifest, log.folder, name, begun)
    with pending, log.manifest.transaction(write=True) as manifest:
        undone = undo_batch(manifest, pending, source, int(batch))
    try:
        with unacknowledged(log, undone.contents.latest):
            stores.online.catch_up(log, [source])
    except StorageError as error:
        raise StorageError(
            f"Batch {batch} of {name} is undone in the event log, but the online store has not caught up yet. {error}"
        ) from error
    return UndoReport(name, int(batch), undone.removed_rows, undone.notes)


@dataclass(frozen=True)
class DropReport:
    source: str
    #: How many the event log had.
    rows: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def drop(stores: Stores, name: str) -> DropReport:
    """The rows go before the name does, so a source that later takes the name never has any of them."""
    log, online = stores.log, stores.online
    # A source that is no longer registered may have been left in a store by a drop that was killed.
    if not (isinstance(name, str) and (log.contents(name) or online.state(name))):
        registered_source(stores.registered_sources(), name)
    with stores.registry.write() as registry:
        _refuse_if_read(registry, name)
        with log.manifest.transaction(write=True) as manifest:
            contents = manifest.contents(name)
            remove_source(manifest, name)
            forget_stream(manifest.connection, name)
        if name in registry.sources():
            registry.drop_source(name)
    try:
        online.drop(name)
    except StorageError as error:
        raise StorageError(
            f"{name} is dropped, but the online store still has its rows. Drop it again. {error}"
        ) from error
    return DropReport(name, 0 if contents is None else contents.rows)


def _refuse_if_read(registry: RegistryReader, name: str) -> None:
    readers = list(
        dict.fromkeys(served.feature for served in served_lookups(registry) if served.lookup.params["source"] == name)
    )
    if readers:
        pins = " A name with @ is a version that a live model pins." if any("@" in one for one in readers) else ""
        raise InputError(f"{name} cannot be dropped while it is read by {listed(readers)}. Retire those first.{pins}")
    if queued := [change.name for change in registry.queue.open_changes() if name in change.reads.sources]:
        raise InputError(f"{name} cannot be dropped while changes that read it are queued: {listed(queued)}.")
