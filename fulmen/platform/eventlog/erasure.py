"""Erases entities from the event log's files: from those that it lists, and from those that it does not.

Entities are a table with a row for each. A row of the log is an entity's if it has all the values of one of them.
"""

import hashlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MAX
from fulmen.platform.eventlog.compaction import apply_deletion_vectors
from fulmen.platform.eventlog.deletion import ERASE, forget_traces, remove_selected, traces
from fulmen.platform.eventlog.erased import ErasedEntities
from fulmen.platform.eventlog.files import ORPHANS_FOLDER, LogFile, Sequences, folder_of
from fulmen.platform.eventlog.hashing import hash_rows
from fulmen.platform.eventlog.loads import redact_names
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Erasure
from fulmen.platform.runtime.fs import DRAFT_SUFFIX
from fulmen.platform.source import Source

#: In an unfinished erasure of many entities, the one column. Its value is a digest of them.
MANY = ""
#: How long an erase waits for a file that may be in the middle of being written.
_WRITE_SECONDS = 2
#: What Arrow raises for a column of another type, as in a file of a source that was dropped.
_INCOMPARABLE = (pa.ArrowNotImplementedError, pa.ArrowTypeError, pa.ArrowInvalid)

#: Several tables of entities, each with its own columns.
Targets = Sequence[pa.Table]
#: By file, the rows of the first of them.
Searched = dict[LogFile, Sequences]


@contextmanager
def erasing(log: EventLog, source: str, entities: pa.Table) -> Iterator[None]:
    """The manifest lists the erasure as unfinished until a block for the same source and entities has ended well."""
    if entities.num_rows == 1:
        erasure = Erasure(source, {name: str(value) for name, value in entities.to_pylist()[0].items()})
    else:
        hashes = hash_rows(entities, entities.column_names)
        hashes.sort()
        erasure = Erasure(source, {MANY: hashlib.sha256(hashes.tobytes()).hexdigest()})
    with log.manifest.transaction(write=True) as manifest:
        manifest.add_erasure(erasure)
    yield
    log.manifest.scrub()
    with log.manifest.transaction(write=True) as manifest:
        manifest.drop_erasure(erasure)
    # The journal now has the record of the erasure, with its values.
    log.manifest.empty_journal()


def targets_of(log: EventLog, source: Source, entities: pa.Table, searched: Searched) -> Targets:
    """The entities, and the ids of their events: a version or a repeat of one may have other values.

    It notes in `searched` what it finds of the entities, so that `erase_rows` need not read their columns again.
    """
    contents = log.contents(source.name)
    if contents is None or source.id is None or entities.column_names == [source.id]:
        return [entities]
    files, found = log.files(source.name, position=INT_MAX), []
    try:
        for file in files:
            searched[file] = sequences = _find(log, file, [entities])
            if len(sequences):
                rows = log.folder.read_some(file, sequences)
                found += [rows.select([source.id]).drop_null()] if source.id in rows.column_names else []
    except StorageError:
        if set(files) <= set(log.files(source.name, position=INT_MAX)):
            raise
        # A file was replaced and deleted meanwhile.
        return targets_of(log, source, entities, searched)
    if not any(map(len, found)):
        return [entities]
    return [entities, pa.concat_tables(found).group_by(source.id, use_threads=False).aggregate([])]


def _find(log: EventLog, file: LogFile, targets: Targets) -> Sequences:
    return log.folder.find(file, _columns(targets), partial(matching, targets))


def erase_rows(log: EventLog, source: str, targets: Targets, searched: Searched) -> int:
    """Removes the targets' rows from the listed files, all at once, and returns how many."""
    contents = log.contents(source)
    if contents is None:
        return 0
    with log.manifest.transaction(write=True) as manifest:
        # This comes first, so that a reload at the same time cannot bring the rows back.
        for entities in targets:
            ErasedEntities(manifest, source).add(manifest, entities)
            redact_names(manifest, source, entities)

    def select(file: LogFile) -> Sequences:
        if file not in searched:
            return _find(log, file, targets)
        return np.union1d(searched[file], _find(log, file, targets[1:])) if targets[1:] else searched[file]

    return remove_selected(log.manifest, log.folder, contents, select, ERASE)


def remove_traces(log: EventLog, catch_up: Callable[[Collection[str]], object], *, rewrite: bool) -> None:
    """Deletes the files that still have erased rows. Those that are listed stay, unless `rewrite` is given.

    The online store reads the record of those rows, so `catch_up` is first called with the names of their sources.
    """
    with log.manifest.transaction() as manifest:
        unfinished = traces(manifest)
    if unfinished:
        catch_up({erase.source for erase in unfinished})
    for erase in unfinished:
        if rewrite:
            apply_deletion_vectors(log, erase.source, erase.paths)
        with log.manifest.transaction() as manifest:
            left = {file.path for file in manifest.files(erase.source)}.intersection(erase.paths)
        if unlisted := set(erase.paths) - left:
            log.folder.delete(unlisted)
            with log.manifest.transaction(write=True) as manifest:
                forget_traces(manifest, erase, left)


def has_traces(log: EventLog) -> bool:
    with log.manifest.transaction() as manifest:
        return bool(traces(manifest))


def count_erasure(log: EventLog) -> None:
    """Raises `EventLog.erasures`, which replicas watch."""
    with log.manifest.transaction(write=True) as manifest:
        manifest.set_head(erasures=manifest.head.erasures + 1)


def matching(targets: Targets, rows: pa.Table) -> pa.ChunkedArray | None:
    """Which rows are those of any target. None if they lack the columns to tell."""
    masks = [_among(entities, rows) for entities in targets if set(entities.column_names) <= set(rows.column_names)]
    return reduce(pc.or_, masks) if masks else None


def _among(entities: pa.Table, rows: pa.Table) -> pa.ChunkedArray:
    names = entities.column_names
    if entities.num_rows == 1:
        return reduce(pc.and_, [pc.equal(rows[name], entities[name][0]).fill_null(False) for name in names])
    mask = reduce(pc.and_, [pc.is_in(rows[name], entities[name]) for name in names])
    if len(names) == 1:
        return mask
    # A row may have one entity's value in one column, and another's in the next.
    candidates = rows.select(names).filter(mask)
    is_whole = pc.is_in(pa.array(hash_rows(candidates, names)), pa.array(hash_rows(entities, names)))
    return pa.chunked_array([pc.replace_with_mask(mask.combine_chunks(), mask.combine_chunks(), is_whole)])


def _columns(targets: Targets) -> set[str]:
    return {name for entities in targets for name in entities.column_names}


def _any(mask: pa.ChunkedArray | None) -> bool:
    return mask is not None and bool(pc.any(mask).as_py())


def erase_unlisted(log: EventLog, source: Source, targets: Targets) -> None:
    """Deletes the replaced files that may have a target, even in their grace period, and sets such orphans aside."""
    _rewrite_undone(log, source.name, targets)
    orphans = erase_replaced(log, source, targets)
    log.sweep(path for path, written in orphans.items() if _may_have(log, path, targets, written))
    _erase_set_aside(log, source, targets)


def erase_replaced(log: EventLog, source: Source, targets: Targets) -> dict[str, float]:
    """Deletes the replaced files that may have a target. Returns the source's other unlisted files, its orphans."""
    folder = folder_of(source.name)
    unlisted = {path: written for path, written in log.unlisted_files().items() if path.startswith(folder)}
    with log.manifest.transaction() as manifest:
        replaced = unlisted.keys() & manifest.replaced_paths()
    # A file from before a change of the time column has the same rows under other times.
    timeless = [_without_column(entities, source.time) for entities in targets]
    is_any_row = not all(entities.num_columns for entities in timeless)
    log.folder.delete(path for path in replaced if is_any_row or _may_have(log, path, timeless, 0))
    return {path: written for path, written in unlisted.items() if path not in replaced}


def _rewrite_undone(log: EventLog, source: str, targets: Targets) -> None:
    """A listed file may have a target among rows that an undo removed. One that an erase has marked is due anyway."""
    with log.manifest.transaction() as manifest:
        paths = {file.path for file in manifest.files(source) if file.deleted is not None}
        paths.difference_update(*(erase.paths for erase in traces(manifest)))
    if due := {path for path in paths if _may_have(log, path, targets, 0)}:
        apply_deletion_vectors(log, source, due)


def _without_column(entities: pa.Table, column: str | None) -> pa.Table:
    return entities.select([name for name in entities.column_names if name != column])


def _may_have(log: EventLog, path: str, targets: Targets, written_at: float) -> bool:
    """True also for a file that cannot be read. If it is new, its writer first gets a moment to finish it."""
    for is_last_try in (False, True):
        with suppress(StorageError, *_INCOMPARABLE):
            return _any(matching(targets, log.folder.read_stored(path, _columns(targets))))
        if not is_last_try and not log.folder.absent([path]):
            time.sleep(min(_WRITE_SECONDS, max(0, written_at + _WRITE_SECONDS - time.time())))
    return True


def _erase_set_aside(log: EventLog, source: Source, targets: Targets) -> None:
    """Takes the targets' rows out of the orphans that were set aside, which may be the only copy of their other rows.

    Those files change only under the writers' lock, so two erases cannot each keep a copy of the other's entity.
    """
    folder = folder_of(source.name, ORPHANS_FOLDER)
    with log.manifest.transaction(write=True):
        paths = {path for path in log.folder.listing(ORPHANS_FOLDER) if path.startswith(folder)}
        # An erase that was killed in the middle of a file has left these.
        drafts = {path for path in paths if path.endswith(DRAFT_SUFFIX)}
        log.folder.delete(drafts)
    for path in paths - drafts:
        with log.manifest.transaction(write=True):
            rows = log.folder.read_if_intact(path)
            kept = None if rows is None else _without_targets(rows, targets, source.time)
            if kept is None or not kept.num_rows:
                log.folder.delete([path])
            elif kept is not rows:
                log.folder.put(path, kept)


def _without_targets(rows: pa.Table, targets: Targets, time_column: str | None) -> pa.Table | None:
    """The same table if it has no row of a target. None if its columns have types that cannot be compared."""
    if time_column not in rows.column_names:
        targets = [_without_column(table, time_column) if table.num_columns > 1 else table for table in targets]
    try:
        matches = matching(targets, rows)
    except _INCOMPARABLE:
        return None
    return rows.filter(pc.invert(matches)) if _any(matches) else rows
