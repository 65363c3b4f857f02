"""Compaction across the stores: it applies changed sources, purges old rows and merges small files."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

from fulmen.errors import StorageError
from fulmen.platform.erase import resume_erasures
from fulmen.platform.eventlog import compaction
from fulmen.platform.eventlog.erasure import has_traces
from fulmen.platform.eventlog.retention import PURGE_DELAY, purge
from fulmen.platform.scrub import is_scrub_due, scrub
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores

_logger = logging.getLogger("fulmen.storage")


@dataclass(frozen=True)
class CompactReport:
    files_before: int
    files_after: int
    #: By source, the rows that were past their retention.
    purged_rows: dict[str, int]
    #: The orphans that left the folder of the rows. Those that are whole were set aside, and only drafts are gone.
    orphans_deleted: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def compact_source(stores: Stores, source: Source, *, fully: bool) -> int:
    """Purges and merges one source, and returns how many rows it purged.

    Unless `fully`, it does only what is worth the work and disturbs no backfill.
    """
    delay = 0 if fully else PURGE_DELAY

    def is_retimed() -> bool:
        return stores.registered_sources().get(source.name, source).time != source.time

    if not fully:
        resume_erasures(stores)
    purged = purge(stores.log, source, delay, is_retimed)
    if fully or not compaction.is_gathering(stores.log, source.name):
        compaction.compact(stores.log, source.name, fully=fully)
    compaction.apply_deletion_vectors(stores.log, source.name)
    compaction.remove_replaced(stores.log, stores.settings.log_grace_seconds, fully=fully)
    contents = stores.log.contents(source.name)
    if fully or (contents is not None and contents.purged_before is not None):
        stores.online.catch_up(stores.log, [source])
    return purged


def compact_if_due(stores: Stores, source: str) -> None:
    """Runs after an ingest, for projects with no server. The rows are stored by then, so a failure is only logged."""
    try:
        resume_erasures(stores)
        compaction.compact(stores.log, source)
        compaction.remove_replaced(stores.log, stores.settings.log_grace_seconds)
    except StorageError as error:
        _logger.warning("The rows are stored, but the small files of %s could not be merged. %s", source, error)


def compact(stores: Stores) -> CompactReport:
    sources = stores.registered_sources()
    stores.apply_schema_change(sources.values())
    before = _count_files(stores)
    purged = {name: rows for name, source in sources.items() if (rows := compact_source(stores, source, fully=True))}
    compaction.forget_expired_load_keys(stores.log)
    if purged or is_scrub_due(stores) or has_traces(stores.log):
        scrub(stores)
    return CompactReport(before, _count_files(stores), purged, compaction.remove_orphans(stores.log))


def _count_files(stores: Stores) -> int:
    with stores.log.manifest.transaction() as manifest:
        return manifest.file_count()
