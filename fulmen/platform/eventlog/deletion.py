"""Takes rows out of the log: those past their retention, and those of an entity that is erased."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import StorageError
from fulmen.operators.types import DAY, HOUR, INT_MIN
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex
from fulmen.platform.eventlog.files import folder_of
from fulmen.platform.eventlog.log import EventLog, PendingFiles, drafting, sweep, unlisted_files
from fulmen.platform.eventlog.manifest import ManifestTransaction, new_generation
from fulmen.platform.eventlog.records import Contents, Erasure, LogFile
from fulmen.platform.source import Source

#: From announcing a purge to removing its rows, so that a backfill under way can finish.
PURGE_DELAY = HOUR
_WRITE_SECONDS = 2

#: Which of some rows go, as a mask. None if that is none of them.
_Test = Callable[[pa.Table], pa.ChunkedArray | None]


def purge(
    log: EventLog, source: Source, delay: int = PURGE_DELAY, is_retimed: Callable[[], bool] = lambda: False
) -> int:
    """Moves `purged_before` on if retention allows, and removes rows that it passed `delay` ago. Returns how many.

    `is_retimed` is asked under the writers' lock, whether a release has since changed the source's time column.
    """
    now = time.time_ns() // 1000
    with log.manifest.transaction() as manifest:
        contents, files = manifest.contents(source.name), manifest.files(source.name)
    if contents is None or contents.time is None or not files or not contents.has_shape_of(source):
        return 0
    oldest = min(file.min_time for file in files if file.min_time is not None)
    horizon = INT_MIN
    if source.retention is not None and contents.newest is not None:
        # From the newest row, so that history loaded long afterwards is not all past its time.
        horizon = (min(now, contents.newest) - source.retention - DAY) // DAY * DAY
    if contents.purged_before not in (None, contents.dropped_before) and horizon < contents.whole_since:
        contents = _call_off(log, contents)
    if oldest < horizon and contents.whole_since < horizon:
        contents = _announce(log, contents, horizon, now, is_retimed)
    before, column = contents.purged_before, contents.time
    if before is None or contents.purged_at is None or oldest >= before or now < contents.purged_at + delay:
        return 0

    def finish(latest: Contents) -> Contents:
        if latest.whole_since < before:
            raise StorageError(f"The retention of {source.name} was lengthened during a purge. Nothing was removed.")
        is_further = latest.dropped_before is None or latest.dropped_before < before
        return replace(latest, dropped_before=before) if is_further else latest

    def test(rows: pa.Table) -> pa.ChunkedArray:
        return pc.less(rows[column].cast(pa.int64()), before)

    return _remove(log, contents, lambda file: file.min_time is not None and file.min_time < before, test, finish)


def _call_off(log: EventLog, seen: Contents) -> Contents:
    """The retention has been lengthened since a purge was announced, and the rows are still there."""
    with log.manifest.transaction(write=True) as manifest:
        contents = _still(manifest, seen)
        contents = replace(contents, purged_before=contents.dropped_before)
        manifest.put_contents(contents)
    return contents


def _announce(log: EventLog, seen: Contents, horizon: int, now: int, is_retimed: Callable[[], bool]) -> Contents:
    with log.manifest.transaction(write=True) as manifest:
        contents = _still(manifest, seen)
        if contents.whole_since < horizon and not is_retimed():
            contents = replace(contents, purged_before=horizon, purged_at=now)
            manifest.put_contents(contents)
    return contents


@contextmanager
def erasing(log: EventLog, source: str, entity: Mapping[str, pa.Scalar]) -> Iterator[None]:
    """The manifest lists the erasure as unfinished until a block for the same source and entity has ended well."""
    erasure = Erasure(source, {name: str(value.as_py()) for name, value in entity.items()})
    with log.manifest.transaction(write=True) as manifest:
        manifest.add_erasure(erasure)
    yield
    with log.manifest.transaction(write=True) as manifest:
        manifest.drop_erasure(erasure)


def erase_rows(log: EventLog, source: str, entity: Mapping[str, pa.Scalar]) -> int:
    """Removes, all at once, the rows that have all these values, and returns how many."""
    test = partial(_matching, entity)

    def finish(latest: Contents) -> Contents:
        # Even if no row was found: the online store may hold some that the log has already purged.
        return replace(latest, generation=new_generation())

    contents = log.contents(source)
    erased = 0 if contents is None else _remove(log, contents, _holding(log, entity, test), test, finish)
    _sweep_entity(log, source, entity, None if contents is None else contents.time)
    return erased


def _matching(entity: Mapping[str, pa.Scalar], rows: pa.Table) -> pa.ChunkedArray | None:
    if not set(entity) <= set(rows.column_names):
        return None
    return reduce(pc.and_, [pc.equal(rows[name], value).fill_null(False) for name, value in entity.items()])


def count_erasure(log: EventLog) -> None:
    with log.manifest.transaction(write=True) as manifest:
        manifest.set_head(erasures=manifest.head.erasures + 1)


def _holding(log: EventLog, entity: Mapping[str, pa.Scalar], test: _Test) -> Callable[[LogFile], bool]:
    return lambda file: _any(test(log.folder.read(file, entity)))


def _any(mask: pa.ChunkedArray | None) -> bool:
    return mask is not None and bool(pc.any(mask).as_py())


def _sweep_entity(log: EventLog, source: str, entity: Mapping[str, pa.Scalar], time_column: str | None) -> None:
    """Deletes the source's unlisted files that have the entity, and those that were cut short, which may have it.

    That includes replaced files, whatever is left of their grace period.
    """
    unlisted = unlisted_files(log.manifest, log.folder)
    with log.manifest.transaction() as manifest:
        replaced = set(manifest.replaced_paths())
    # A file from before a change of the time column has the same rows under other times.
    timeless = {name: value for name, value in entity.items() if name != time_column}
    doomed: set[str] = set()
    for path, written in unlisted.items():
        if not path.startswith(folder_of(source)):
            continue
        wanted = timeless if path in replaced else entity
        # A writer may be in the middle of it.
        for is_last in (False, True):
            try:
                if not wanted or _any(_matching(wanted, log.folder.read_stored(path, wanted))):
                    doomed.add(path)
                break
            except (StorageError, pa.ArrowNotImplementedError):
                if is_last:
                    doomed.add(path)
                elif log.folder.exists(path):
                    time.sleep(min(_WRITE_SECONDS, max(0, written + _WRITE_SECONDS - time.time())))
    log.folder.delete(doomed & replaced)
    sweep(log.manifest, log.folder, doomed - replaced)


def _remove(
    log: EventLog,
    seen: Contents,
    concerns: Callable[[LogFile], bool],
    test: _Test,
    finish: Callable[[Contents], Contents],
) -> int:
    """Files are written again while others go on writing, and only those that came meanwhile under the lock."""
    source = seen.source
    with log.manifest.transaction() as begun:
        _still(begun, seen)
        files = begun.files(source)
    with drafting(log.manifest, log.folder, source, begun) as draft, BatchIds(seen.id) as ids:
        done: dict[LogFile, list[LogFile]] = {}
        for file in files:
            # If it has been merged away, its successor is met below. If it is damaged, that is raised there.
            with suppress(StorageError):
                done[file] = _filtered(draft, seen, file, test, ids) if concerns(file) else [file]
        with log.manifest.transaction(write=True) as manifest:
            contents = _still(manifest, seen)
            changes = {}
            for file in manifest.files(source):
                if file not in done:
                    done[file] = _filtered(draft, seen, file, test, ids) if concerns(file) else [file]
                if done[file] != [file]:
                    changes[file] = done[file]
                    manifest.replace_files(source, [file], done[file])
            kept = [file for files in changes.values() for file in files]
            removed = sum(file.rows for file in changes) - sum(file.rows for file in kept)
            IdIndex(manifest.connection, source).remove(ids)
            manifest.put_contents(finish(replace(contents, rows=contents.rows - removed)))
            draft.keep(manifest, kept)
    return removed


def _filtered(draft: PendingFiles, contents: Contents, file: LogFile, test: _Test, ids: BatchIds) -> list[LogFile]:
    rows = draft.folder.read(file)
    going = test(rows)
    if not _any(going):
        return [file]
    ids.add(rows.filter(going))
    rows = rows.filter(pc.invert(going))
    return [draft.write(rows, contents.time)] if rows.num_rows else []


def _still(manifest: ManifestTransaction, seen: Contents) -> Contents:
    contents = manifest.contents(seen.source)
    if contents is None or (contents.time, contents.id) != (seen.time, seen.id):
        raise StorageError(f"The time or id of {seen.source} was changed meanwhile. Try again.")
    return contents
