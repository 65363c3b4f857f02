"""The state of a source that a backfill reads, and whether two such states give the same values."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from fulmen.errors import InputError, StorageError
from fulmen.jobs.backfill.sources.in_place import PinnedFile, check_unchanged, list_files, newest_time
from fulmen.operators.types import DType
from fulmen.platform.eventlog import Batch, EventLog
from fulmen.platform.locations import Location
from fulmen.platform.source import Source


@dataclass(frozen=True)
class Pin:
    #: The last of the source's rows in the log that is read.
    position: int = 0
    #: These two tell this log from another, or from a restored copy that went another way. None without rows.
    log: str | None = None
    batch: Batch | None = None
    generation: int = 0
    purged_before: int | None = None
    newest: int | None = None
    #: For a source that is read in place.
    path: str | None = None
    files: tuple[PinnedFile, ...] = ()


def pin_source(source: Source, columns: Mapping[str, DType], log: EventLog, position: int, root: Path) -> Pin:
    if source.path is not None:
        place = Location.of(source.path, root)
        files = list_files(source, place, columns)
        return Pin(newest=newest_time(source, place, files, time.time_ns() // 1000), path=str(place), files=files)
    contents = log.contents(source.name)
    if contents is None:
        return Pin()
    contents.check(source)
    own = min(position, contents.latest.last_sequence)
    with log.manifest.transaction() as manifest:
        log_id = manifest.head.id
    return Pin(own, log_id, contents.latest, contents.generation, contents.purged_before, log.newest(source.name, own))


def is_as_good(old: Pin, new: Pin, source: Source, log: EventLog, until: int, *, looks_ahead: bool) -> bool:
    """Whether rows that read events from before `until` get the same values from both."""
    if old == new:
        return True
    if looks_ahead and old.newest != new.newest and any(pin.newest is None or pin.newest < until for pin in (old, new)):
        return False
    if old.path is not None or new.path is not None:
        # A later file may hold the first row with some ID.
        edge = None if source.id else until
        old_files, new_files = ([file for file in pin.files if file.overlaps(None, edge)] for pin in (old, new))
        return old.path == new.path and old_files == new_files
    if old.batch is None or not _still_stands(old, new, source, log) or old.purged_before != new.purged_before:
        return False
    after, position = sorted((old.position, new.position))
    return not any(map(len, log.scan(source, {}, position=position, after=after, until=until)))


def _still_stands(old: Pin, new: Pin, source: Source, log: EventLog) -> bool:
    if old.batch is None:
        return True
    with log.manifest.transaction() as manifest:
        is_known = manifest.has_batch(source.name, old.batch) or manifest.has_forgotten(source.name, old.batch)
    return is_known and (old.log, old.generation) == (new.log, new.generation)


def pin_again(old: Pin, source: Source, log: EventLog, root: Path) -> Pin:
    """For repeating a run. Raises if the rows that it read are no longer there."""
    if source.path is not None and old.path is not None:
        for file in old.files:
            check_unchanged(source, Location.of(source.path, root), file)
        return old
    if source.path is not None or old.path is not None:
        raise InputError(f"The source {source.name} has gained or lost its path since, so the run cannot be repeated.")
    now = pin_source(source, {}, log, old.position, root)
    if not _still_stands(old, now, source, log):
        raise InputError(
            f"The event log no longer holds the rows of {source.name} that this run read: "
            "some were erased, or it is another log."
        )
    return replace(old, purged_before=now.purged_before)


def check_still_there(pin: Pin, source: Source, log: EventLog, since: int | None) -> None:
    """At the end of a run, whose tasks may have read some files before an erasure or a purge and some after."""
    if pin.batch is None:
        return
    contents = log.contents(source.name)
    if contents is None or contents.generation != pin.generation:
        raise StorageError(f"Rows of {source.name} were erased while the backfill read them. Run it again.")
    dropped = contents.dropped_before
    if dropped is not None and all(edge is None or edge < dropped for edge in (pin.purged_before, since)):
        raise StorageError(f"Rows of {source.name} were purged while the backfill read them. Run it again.")
