"""Purges the rows that are past their source's retention.

A purge is announced first, so that readers stop trusting older times, and removes the rows later.
"""

import time
from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import StorageError
from fulmen.operators.types import DAY, HOUR, INT_MAX, INT_MIN
from fulmen.planner.arrow import arrow_type
from fulmen.planner.layout import SEQUENCE
from fulmen.platform.eventlog.deletion import NO_ROWS, PURGE, Selector, current_contents, remove_selected
from fulmen.platform.eventlog.files import LogFile, Sequences, shadow_of
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Contents
from fulmen.platform.source import Source

#: The time from announcing a purge to removing its rows, so that a backfill under way can finish.
PURGE_DELAY = HOUR


def purge(
    log: EventLog, source: Source, delay: int = PURGE_DELAY, is_retimed: Callable[[], bool] = lambda: False
) -> int:
    """Moves `purged_before` on if retention allows, and removes rows that it passed `delay` ago. Returns how many.

    `is_retimed` is called under the writers' lock, and says whether a release has since changed the time column.
    """
    now = time.time_ns() // 1000
    with log.manifest.transaction() as manifest:
        contents, files = manifest.contents(source.name), manifest.files(source.name)
        shadowed = manifest.files(shadow_of(source.name))
    if contents is None or contents.time is None or not files or not contents.has_shape_of(source):
        return 0
    oldest = min((file.min_time for file in files if file.min_time is not None), default=INT_MAX)
    horizon = INT_MIN
    if source.retention is not None and contents.newest is not None:
        # Counting back from the newest row keeps old history that has only just been loaded.
        horizon = (min(now, contents.newest) - source.retention - DAY) // DAY * DAY
    if contents.purged_before not in (None, contents.dropped_before) and horizon < contents.whole_since:
        contents = _cancel_purge(log, contents)
    if oldest < horizon and contents.whole_since < horizon:
        contents = _announce_purge(log, contents, horizon, now, is_retimed)
    before = contents.purged_before
    # A shadowed row is purged like any other, but no purge is announced for it.
    oldest = min([oldest, *(file.min_time for file in shadowed if file.min_time is not None)])
    if before is None or contents.purged_at is None or oldest >= before or now < contents.purged_at + delay:
        return 0
    # Old versions of events that are still in use stay, and are not worth reading again until the cut moves.
    if source.updated_at is not None and delay and contents.dropped_before == before:
        return 0

    def finish(latest: Contents) -> Contents:
        if latest.whole_since < before:
            raise StorageError(f"The retention of {source.name} was lengthened during a purge. Nothing was removed.")
        is_further = latest.dropped_before is None or latest.dropped_before < before
        return replace(latest, dropped_before=before) if is_further else latest

    expired = _expired_rows if source.updated_at is None else _expired_events
    return remove_selected(log.manifest, log.folder, contents, expired(log, source, before), PURGE, finish)


def _expired_rows(log: EventLog, source: Source, before: int) -> Selector:
    def select(file: LogFile) -> Sequences:
        if source.time is None or file.min_time is None or file.min_time >= before:
            return NO_ROWS
        return log.folder.find(file, [source.time], lambda rows: pc.less(rows[0].cast(pa.int64()), before))

    return select


def _expired_events(log: EventLog, source: Source, before: int) -> Selector:
    """The versions of an event go together, once all are old. Otherwise an earlier one could be seen again."""
    id_column, time_column, updated_at = source.id, source.time, source.updated_at
    assert id_column is not None
    assert time_column is not None
    assert updated_at is not None

    def read(file: LogFile) -> tuple[pa.Table, pa.ChunkedArray]:
        """Also returns which rows are old. A version counts by the later of its time and its `updated_at`."""
        rows = log.folder.read(file, [id_column, time_column, updated_at])
        if id_column not in rows.column_names:
            rows = rows.append_column(id_column, pa.nulls(len(rows), no_ids.type))
        times = pc.max_element_wise(
            *(rows[name].cast(pa.int64()) for name in (time_column, updated_at) if name in rows.column_names)
        )
        return rows, pc.less(times, before).fill_null(False)

    def ids_among(is_old: bool, known: pa.Array | None = None) -> pa.Array:
        found = [no_ids]
        for rows, old in map(read, files):
            ids = rows[id_column].filter(pc.equal(old, is_old)).drop_null()
            found.append(pc.unique(ids if known is None else ids.filter(pc.is_in(ids, known))))
        return pc.unique(pa.chunked_array(found))

    no_ids = pa.array([], arrow_type(source.input_columns[id_column]))
    files = log.files(source.name, position=log.position())
    old_ids = ids_among(True)
    expired_ids = old_ids.filter(pc.invert(pc.is_in(old_ids, ids_among(False, old_ids))))

    def select(file: LogFile) -> Sequences:
        rows, old = read(file)
        ids = rows[id_column]
        is_expired = pc.and_(old, pc.or_(ids.is_null(), pc.is_in(ids, expired_ids)))
        sequences: Sequences = rows[SEQUENCE].filter(is_expired).to_numpy()
        return sequences

    return select


def _cancel_purge(log: EventLog, seen: Contents) -> Contents:
    """The retention has been lengthened since a purge was announced, and the rows are still there."""
    with log.manifest.transaction(write=True) as manifest:
        contents = current_contents(manifest, seen)
        contents = replace(contents, purged_before=contents.dropped_before)
        manifest.put_contents(contents)
    return contents


def _announce_purge(log: EventLog, seen: Contents, horizon: int, now: int, is_retimed: Callable[[], bool]) -> Contents:
    with log.manifest.transaction(write=True) as manifest:
        contents = current_contents(manifest, seen)
        if contents.whole_since < horizon and not is_retimed():
            contents = replace(contents, purged_before=horizon, purged_at=now)
            manifest.put_contents(contents)
    return contents
