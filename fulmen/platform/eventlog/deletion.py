"""Takes rows out of the log: those past their retention, and those of an entity that is erased.

A purge is announced first, so that readers stop trusting older times, and removes the rows later. An erase removes them
at once, and also from every file that the log does not list.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import StorageError
from fulmen.operators.types import DAY, HOUR, INT_MIN
from fulmen.platform.eventlog.append import PendingFiles
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex
from fulmen.platform.eventlog.files import ORPHANS_FOLDER, LogFile, folder_of
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Contents, Erasure, ManifestTransaction, new_generation
from fulmen.platform.runtime.fs import DRAFT_SUFFIX
from fulmen.platform.source import Source

#: The time from announcing a purge to removing its rows, so that a backfill under way can finish.
PURGE_DELAY = HOUR
#: How long an erase waits for a file that may be in the middle of being written.
_WRITE_SECONDS = 2

#: Says which rows of a table are to be removed, as a mask. None means none of them.
_Predicate = Callable[[pa.Table], pa.ChunkedArray | None]
_Entity = Mapping[str, pa.Scalar]


def purge(
    log: EventLog, source: Source, delay: int = PURGE_DELAY, is_retimed: Callable[[], bool] = lambda: False
) -> int:
    """Moves `purged_before` on if retention allows, and removes rows that it passed `delay` ago. Returns how many.

    `is_retimed` is called under the writers' lock, and says whether a release has since changed the time column.
    """
    now = time.time_ns() // 1000
    with log.manifest.transaction() as manifest:
        contents, files = manifest.contents(source.name), manifest.files(source.name)
    if contents is None or contents.time is None or not files or not contents.has_shape_of(source):
        return 0
    oldest = min(file.min_time for file in files if file.min_time is not None)
    horizon = INT_MIN
    if source.retention is not None and contents.newest is not None:
        # Counting back from the newest row keeps old history that has only just been loaded.
        horizon = (min(now, contents.newest) - source.retention - DAY) // DAY * DAY
    if contents.purged_before not in (None, contents.dropped_before) and horizon < contents.whole_since:
        contents = _cancel_purge(log, contents)
    if oldest < horizon and contents.whole_since < horizon:
        contents = _announce_purge(log, contents, horizon, now, is_retimed)
    before, column = contents.purged_before, contents.time
    if before is None or contents.purged_at is None or oldest >= before or now < contents.purged_at + delay:
        return 0

    def finish(latest: Contents) -> Contents:
        if latest.whole_since < before:
            raise StorageError(f"The retention of {source.name} was lengthened during a purge. Nothing was removed.")
        is_further = latest.dropped_before is None or latest.dropped_before < before
        return replace(latest, dropped_before=before) if is_further else latest

    def is_expired(rows: pa.Table) -> pa.ChunkedArray:
        return pc.less(rows[column].cast(pa.int64()), before)

    return _remove(log, contents, lambda file: file.min_time is not None and file.min_time < before, is_expired, finish)


def _cancel_purge(log: EventLog, seen: Contents) -> Contents:
    """The retention has been lengthened since a purge was announced, and the rows are still there."""
    with log.manifest.transaction(write=True) as manifest:
        contents = _current_contents(manifest, seen)
        contents = replace(contents, purged_before=contents.dropped_before)
        manifest.put_contents(contents)
    return contents


def _announce_purge(log: EventLog, seen: Contents, horizon: int, now: int, is_retimed: Callable[[], bool]) -> Contents:
    with log.manifest.transaction(write=True) as manifest:
        contents = _current_contents(manifest, seen)
        if contents.whole_since < horizon and not is_retimed():
            contents = replace(contents, purged_before=horizon, purged_at=now)
            manifest.put_contents(contents)
    return contents


@contextmanager
def erasing(log: EventLog, source: str, entity: _Entity) -> Iterator[None]:
    """The manifest lists the erasure as unfinished until a block for the same source and entity has ended well."""
    erasure = Erasure(source, {name: str(value.as_py()) for name, value in entity.items()})
    with log.manifest.transaction(write=True) as manifest:
        manifest.add_erasure(erasure)
    yield
    with log.manifest.transaction(write=True) as manifest:
        manifest.drop_erasure(erasure)


def erase_rows(log: EventLog, source: str, entity: _Entity) -> int:
    """Removes, all at once, the rows that have all these values, and returns how many."""
    matches = partial(_matches, entity)

    def has_entity(file: LogFile) -> bool:
        return _any(matches(log.folder.read(file, entity)))

    def finish(latest: Contents) -> Contents:
        # The online store is rebuilt even if no row was found: it may hold some that the log has already purged.
        return replace(latest, generation=new_generation())

    contents = log.contents(source)
    erased = 0 if contents is None else _remove(log, contents, has_entity, matches, finish)
    time_column = None if contents is None else contents.time
    _erase_unlisted(log, source, entity, time_column)
    _erase_set_aside(log, source, entity, time_column)
    return erased


def count_erasure(log: EventLog) -> None:
    """Raises `EventLog.erasures`, which replicas watch."""
    with log.manifest.transaction(write=True) as manifest:
        manifest.set_head(erasures=manifest.head.erasures + 1)


def _matches(entity: _Entity, rows: pa.Table) -> pa.ChunkedArray | None:
    if not set(entity) <= set(rows.column_names):
        return None
    return reduce(pc.and_, [pc.equal(rows[name], value).fill_null(False) for name, value in entity.items()])


def _any(mask: pa.ChunkedArray | None) -> bool:
    return mask is not None and bool(pc.any(mask).as_py())


def _erase_unlisted(log: EventLog, source: str, entity: _Entity, time_column: str | None) -> None:
    """Deletes the replaced files that may have the entity, even in their grace period, and sets such orphans aside."""
    unlisted = {path: written for path, written in log.unlisted_files().items() if path.startswith(folder_of(source))}
    with log.manifest.transaction() as manifest:
        replaced = unlisted.keys() & manifest.replaced_paths()
    # A file from before a change of the time column has the same rows under other times.
    timeless = {name: value for name, value in entity.items() if name != time_column}
    log.folder.delete(path for path in replaced if not timeless or _may_have(log, path, timeless, 0))
    log.sweep(path for path in unlisted.keys() - replaced if _may_have(log, path, entity, unlisted[path]))


def _may_have(log: EventLog, path: str, entity: _Entity, written_at: float) -> bool:
    """True also for a file that cannot be read. If it is new, its writer first gets a moment to finish it."""
    for is_last_try in (False, True):
        with suppress(StorageError, pa.ArrowNotImplementedError):
            return _any(_matches(entity, log.folder.read_stored(path, entity)))
        if not is_last_try and not log.folder.absent([path]):
            time.sleep(min(_WRITE_SECONDS, max(0, written_at + _WRITE_SECONDS - time.time())))
    return True


def _erase_set_aside(log: EventLog, source: str, entity: _Entity, time_column: str | None) -> None:
    """Takes the entity's rows out of the orphans that were set aside, which may be the only copy of their other rows.

    Those files change only under the writers' lock, so two erases cannot each keep a copy of the other's entity.
    """
    with log.manifest.transaction(write=True):
        paths = {
            path for path in log.folder.listing(ORPHANS_FOLDER) if path.startswith(folder_of(source, ORPHANS_FOLDER))
        }
        # An erase that was killed in the middle of a file has left these.
        drafts = {path for path in paths if path.endswith(DRAFT_SUFFIX)}
        log.folder.delete(drafts)
    for path in paths - drafts:
        with log.manifest.transaction(write=True):
            rows = log.folder.read_if_intact(path)
            kept = None if rows is None else _without_entity(rows, entity, time_column)
            if kept is None or not kept.num_rows:
                log.folder.delete([path])
            elif kept is not rows:
                log.folder.put(path, kept)


def _without_entity(rows: pa.Table, entity: _Entity, time_column: str | None) -> pa.Table | None:
    """The same table if it has no row of the entity. None if its columns have types that cannot be compared."""
    if time_column not in rows.column_names and len(entity) > 1:
        entity = {name: value for name, value in entity.items() if name != time_column}
    try:
        matches = _matches(entity, rows)
    except pa.ArrowNotImplementedError:
        return None
    return rows.filter(pc.invert(matches)) if _any(matches) else rows


def _remove(
    log: EventLog,
    seen: Contents,
    may_match: Callable[[LogFile], bool],
    predicate: _Predicate,
    finish: Callable[[Contents], Contents],
) -> int:
    """Removes rows in one commit, and returns how many. `finish` gives the source's contents after that commit.

    Files are written again while others go on writing. Only those that came meanwhile are handled under the lock.
    """
    source = seen.source
    with log.manifest.transaction() as begun:
        _current_contents(begun, seen)
        files = begun.files(source)
    with PendingFiles(log.manifest, log.folder, source, begun) as pending, BatchIds(seen.id) as removed_ids:

        def successors_of(file: LogFile) -> list[LogFile]:
            return _filtered(pending, seen, file, predicate, removed_ids) if may_match(file) else [file]

        successors: dict[LogFile, list[LogFile]] = {}
        for file in files:
            # If it has been merged away, the merged file is met below. If it is damaged, that is raised there.
            with suppress(StorageError):
                successors[file] = successors_of(file)
        with log.manifest.transaction(write=True) as manifest:
            contents = _current_contents(manifest, seen)
            written, removed = [], 0
            for file in manifest.files(source):
                new_files = successors[file] if file in successors else successors_of(file)
                if new_files != [file]:
                    manifest.replace_files(source, [file], new_files)
                    written += new_files
                    removed += file.rows - sum(new.rows for new in new_files)
            IdIndex(manifest.connection, source).remove(removed_ids)
            manifest.put_contents(finish(replace(contents, rows=contents.rows - removed)))
            pending.keep(manifest, written)
    return removed


def _filtered(
    pending: PendingFiles, contents: Contents, file: LogFile, predicate: _Predicate, removed_ids: BatchIds
) -> list[LogFile]:
    """What takes a file's place: itself, a copy with fewer rows, or nothing."""
    rows = pending.folder.read(file)
    matches = predicate(rows)
    if not _any(matches):
        return [file]
    removed_ids.add(rows.filter(matches))
    rows = rows.filter(pc.invert(matches))
    return [pending.write(rows, contents.time)] if rows.num_rows else []


def _current_contents(manifest: ManifestTransaction, seen: Contents) -> Contents:
    contents = manifest.contents(seen.source)
    if contents is None or (contents.time, contents.id) != (seen.time, seen.id):
        raise StorageError(f"The time or id of {seen.source} was changed meanwhile. Try again.")
    return contents
