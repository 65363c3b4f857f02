"""Brings the stored rows under the registered sources, merges small files, and purges."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from fulmen.errors import StorageError
from fulmen.platform.eventlog import compaction, removal
from fulmen.platform.eventlog.reshaping import lags_behind, reshape
from fulmen.platform.online.trimming import trim
from fulmen.platform.source import Source

if TYPE_CHECKING:
    from fulmen.platform.stores import Stores

_logger = logging.getLogger("fulmen.storage")


@dataclass(frozen=True)
class CompactReport:
    files_before: int
    files_after: int
    #: By source, the rows that were past their retention.
    purged_rows: dict[str, int]
    #: Left by writers that were killed.
    orphans_deleted: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def registered_sources(stores: "Stores") -> dict[str, Source]:
    with stores.registry.read() as registry:
        return registry.sources()


def conform(stores: "Stores", sources: Iterable[Source]) -> None:
    """The log follows the registry where a source's time, id or availability has changed. Cheap where none has."""
    for source in sources:
        if lags_behind(stores.log.contents(source.name), source):
            reshape(stores.log, source.name, partial(_registered, stores, source.name))


def _registered(stores: "Stores", name: str) -> Source | None:
    return registered_sources(stores).get(name)


def tidy(stores: "Stores", source: Source, *, fully: bool) -> int:
    """Returns how many rows it purged. Unless `fully`, it does only what is worth the work and disturbs no backfill."""
    delay = 0 if fully else removal.PURGE_DELAY
    purged = removal.purge(
        stores.log, source, delay, lambda: (_registered(stores, source.name) or source).time != source.time
    )
    compaction.compact(stores.log, source.name, fully=fully)
    compaction.remove_replaced(stores.log, stores.settings.log_grace_seconds, fully=fully)
    contents = stores.log.contents(source.name)
    if fully or (contents is not None and contents.purged_before is not None):
        stores.online.catch_up(stores.log, [source])
        trim(stores.online, stores.log, source.name)
    return purged


def compact_if_due(stores: "Stores", source: str) -> None:
    """After an ingest, for projects that run no server. The rows are stored by then, so a failure is only told of."""
    try:
        compaction.compact(stores.log, source)
        compaction.remove_replaced(stores.log, stores.settings.log_grace_seconds)
    except StorageError as error:
        _logger.warning("The rows are stored, but the small files of %s could not be merged. %s", source, error)


def compact(stores: "Stores") -> CompactReport:
    sources = registered_sources(stores)
    conform(stores, sources.values())
    before = _count_files(stores)
    purged = {name: rows for name, source in sources.items() if (rows := tidy(stores, source, fully=True))}
    compaction.forget_expired_receipts(stores.log)
    if purged:
        stores.online.scrub()
    return CompactReport(before, _count_files(stores), purged, compaction.remove_orphans(stores.log))


def _count_files(stores: "Stores") -> int:
    with stores.log.manifest.transaction() as manifest:
        return len(manifest.paths())
