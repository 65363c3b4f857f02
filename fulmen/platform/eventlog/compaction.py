"""Rewrites the log's files without losing a row: merges small ones, applies a changed schema, and cleans up.

A merge always writes Parquet, so it is also what takes write-ahead files out of the manifest.

The manifest can go back in time, as when a standby that lags is promoted. So a replaced file stays for a grace period,
an orphan is set aside and not deleted, and neither is touched while a listed file is missing.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, groupby

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import StorageError
from fulmen.operators.types import HOUR, SECOND, TIME_MIN, DType, Kind
from fulmen.planner.arrow import arrow_type
from fulmen.planner.layout import WORD_BYTES
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex
from fulmen.platform.eventlog.files import (
    FILE_BYTES,
    ORPHANS_FOLDER,
    LogFile,
    null_row_bytes,
    shadow_of,
    split_into_files,
)
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import BATCHES_KEPT, Contents, ManifestTransaction, new_generation
from fulmen.platform.eventlog.pending import PendingFiles
from fulmen.platform.runtime.process import release_free_memory
from fulmen.platform.source import INGESTED, Source

#: How many small neighbours make a merge worth its while.
FILES_TO_MERGE = 16

#: A server leaves a source's write-ahead files in the manifest until they are this many, this large or this old.
FLUSH_FILES, FLUSH_BYTES, FLUSH_SECONDS = 4096, 4 * 2**20, 300

_MAX_FILES = 1024
#: No writer is expected to take longer from its first file to its commit.
_ORPHAN_SECONDS = 24 * 3600
#: How many rows one transaction deletes from the manifest, while writers wait.
_DELETES_AT_ONCE = 5000

_logger = logging.getLogger("fulmen.storage")


def compact(log: EventLog, source: str, *, fully: bool = False) -> int:
    """Merges a source's small files, and returns how many fewer there are. Several processes may do so at once.

    Unless `fully`, it merges only where enough files have gathered.
    """
    return sum(_compact(log, source, name, fully) for name in (source, shadow_of(source)))


def _compact(log: EventLog, source: str, name: str, fully: bool) -> int:
    """Merges the source's files that are listed under `name`."""
    saved = 0
    while True:
        with log.manifest.transaction() as begun:
            contents, files = begun.contents(source), begun.files(name)
        group = None if contents is None else next(_groups(contents, files, fully), None)
        if contents is None or group is None:
            return saved
        merged = _merge(log, begun, replace(contents, source=name), group)
        release_free_memory()
        if merged is None:
            return saved
        saved += len(group) - len(merged)
        # Writers may add files as fast as they are merged.
        if group[-1] == files[-1]:
            return saved


def is_gathering(log: EventLog, source: str) -> bool:
    """Whether it is too early to merge the source's write-ahead files. Each merge adds a file to the disk."""
    with log.manifest.transaction() as manifest:
        count, size, oldest = manifest.written_ahead(source)
    return 0 < count < FLUSH_FILES and size < FLUSH_BYTES and abs(time.time() - oldest / SECOND) < FLUSH_SECONDS


def apply_deletion_vectors(log: EventLog, source: str, paths: Collection[str] | None = None) -> None:
    """Writes again, without the removed rows, the files that have a deletion vector: all, or those among `paths`."""
    while True:
        with log.manifest.transaction() as begun:
            contents, files = begun.contents(source), begun.files(source)
        due = [file for file in files if file.deleted is not None and (paths is None or file.path in paths)]
        # One that another process has changed meanwhile is met again in the next round.
        if contents is None or None not in [_merge(log, begun, contents, [file]) for file in due]:
            return


def _merge(log: EventLog, begun: ManifestTransaction, contents: Contents, group: list[LogFile]) -> list[LogFile] | None:
    """Returns the files that take the group's place, or None if another process has changed it first."""
    source = contents.source
    with PendingFiles(log.manifest, log.folder, source, begun) as pending:
        try:
            rows = log.folder.read_many(group).combine_chunks()
        except StorageError:
            with log.manifest.transaction() as manifest:
                if manifest.lists(source, group):
                    raise
            return None
        merged = [pending.write(piece, contents.time) for piece in split_into_files([rows], FILE_BYTES)]
        with log.manifest.transaction(write=True) as manifest:
            if not manifest.lists(source, group):
                return None
            manifest.replace_files(source, group, merged)
            manifest.forget_batches(source, BATCHES_KEPT)
            pending.keep(manifest, merged)
    return merged


def _groups(contents: Contents, files: Sequence[LogFile], fully: bool) -> Iterator[list[LogFile]]:
    """Runs of neighbouring files that are worth merging."""
    row_bytes = null_row_bytes(dtype for dtype in contents.columns.values() if dtype.kind is Kind.VECTOR)

    def merged_bytes(file: LogFile) -> int:
        # A merge gives a file nulls for the vectors that it lacks, and stores each row's number and time of ingest.
        added = 0 if file.ingested_at is None else 2 * WORD_BYTES * file.rows
        return max(file.memory_bytes, file.rows * row_bytes) + added

    for is_small, neighbours in groupby(files, lambda file: merged_bytes(file) < FILE_BYTES // 2):
        run = list(neighbours) if is_small else []
        # A file joins only what is at least as large as itself, so a row is written again only a few times in all.
        rest = sum(map(merged_bytes, run))
        while run and not fully and run[0].content is None and 2 * merged_bytes(run[0]) > rest:
            rest -= merged_bytes(run.pop(0))
        if len(run) >= (2 if fully else FILES_TO_MERGE) or (fully and run and run[0].content is not None):
            totals = accumulate(map(merged_bytes, run[: _MAX_FILES + sum(file.content is not None for file in run)]))
            yield [file for file, total in zip(run, totals, strict=False) if total <= FILE_BYTES]


def remove_orphans(log: EventLog) -> int:
    """Sets aside the orphans that no writer can still be waiting to commit, and returns how many there were."""
    oldest = time.time() - _ORPHAN_SECONDS
    old = [path for path, written in log.orphans().items() if written < oldest]
    if not old or log.missing_files():
        return 0
    count = log.sweep(old)
    if count and any(path.endswith(".parquet") for path in old):
        place = log.folder.root / ORPHANS_FOLDER
        _logger.warning("Files that the event log has no record of were set aside in %s. See `fulmen doctor`.", place)
    return count


def remove_replaced(log: EventLog, grace_seconds: float, *, fully: bool = False) -> None:
    """Deletes the files whose grace period is over.

    It first checks every listed file, so unless `fully` it waits until more are due. A reader that still has a deleted
    file on its list finds the rows again by their sequence numbers.
    """
    now = time.time_ns() // 1000
    grace = int(min(grace_seconds * SECOND, now))
    slack = 0 if fully else min(grace // 10, HOUR)
    with log.manifest.transaction() as manifest:
        is_due = bool(manifest.replaced_paths(now - grace - slack, limit=1))
    if not is_due or log.missing_files():
        return
    while True:
        with log.manifest.transaction() as manifest:
            paths = manifest.replaced_paths(now - grace, _DELETES_AT_ONCE)
        if not paths:
            return
        # No writer ever lists such a file again, so none has to wait for this.
        log.folder.delete(paths)
        with log.manifest.transaction(write=True) as manifest:
            manifest.forget_replaced(paths)


def forget_expired_load_keys(log: EventLog) -> None:
    now = time.time_ns() // 1000
    while True:
        with log.manifest.transaction() as manifest:
            last = manifest.last_expiry(now, _DELETES_AT_ONCE)
        if last is None:
            return
        with log.manifest.transaction(write=True) as manifest:
            manifest.forget_loads(last)


def claim_maintenance(log: EventLog, seconds: float) -> bool:
    """True for one caller in so many seconds. It only saves work: nothing depends on it for safety."""
    now, length = time.time_ns() // 1000, int(seconds * 1e6)
    for write in (False, True):
        with log.manifest.transaction(write=write) as manifest:
            # A claim that reaches far ahead was made by a wrong clock, and is ignored.
            if now < manifest.head.claimed_until <= now + 2 * length:
                return False
            if write:
                manifest.set_head(claimed_until=now + length)
    return True


def lags_behind(contents: Contents | None, source: Source) -> bool:
    """Whether the stored rows are not yet under the source's `time`, `id`, `available_at` and versioning."""
    if contents is None:
        return False
    return not contents.has_shape_of(source) or (INGESTED in source.columns and INGESTED not in contents.columns)


def rewrite_for_schema(log: EventLog, name: str, registered: Callable[[], Mapping[str, Source]]) -> None:
    """Brings the stored rows under the registered source, all at once, while writers wait. No row is dropped.

    The source is read under the lock, so that a process with an older declaration cannot undo the change.
    """
    with ExitStack() as cleaning, log.manifest.transaction(write=True) as manifest:
        source, contents = registered().get(name), manifest.contents(name)
        if source is None or contents is None or not lags_behind(contents, source):
            return
        if not contents.has_shape_of(source):
            contents.with_shape_of(source).check(source)
            pending = cleaning.enter_context(PendingFiles(log.manifest, log.folder, name, manifest))
            contents = _rewrite(manifest, pending, contents, source)
        manifest.put_contents(contents.with_columns_of(source))


def _rewrite(manifest: ManifestTransaction, pending: PendingFiles, contents: Contents, source: Source) -> Contents:
    """Only a new time needs new files. The generation changes in any case, so that the online store is rebuilt."""
    is_retimed, written = source.time != contents.time, []
    shadow, has_other_ids = shadow_of(source.name), (source.id, source.updated_at) != (contents.id, contents.updated_at)
    if has_other_ids and (shadowed := manifest.files(shadow)):
        # They were repeats only by the old id. A reload has to find that the log lacks them.
        manifest.replace_files(shadow, shadowed, [])
    if is_retimed or has_other_ids:
        with BatchIds.of(source) as ids:
            for name in source.name, shadow:
                for file in manifest.files(name):
                    rows = _retimed(pending.folder.read(file), contents.time, source.time)
                    ids.add(rows, is_shadowed=name == shadow)
                    if is_retimed:
                        written.append(pending.write(rows, source.time))
                        manifest.replace_files(name, [file], written[-1:])
            index = IdIndex(manifest.connection, source.name)
            index.clear()
            index.insert(ids)
    pending.keep(manifest, written)
    changed = replace(contents.with_shape_of(source), generation=new_generation())
    if not is_retimed:
        return changed
    return replace(
        changed,
        columns=contents.columns | ({} if contents.time is None else {contents.time: DType.DATETIME}),
        newest=None if source.time is None else pending.folder.newest(manifest.files(source.name), source.time),
    )


def _retimed(rows: pa.Table, old: str | None, new: str | None) -> pa.Table:
    """A row with no value in the new column keeps the time that it had, so renaming the column moves nothing."""
    if new is None or new == old:
        return rows
    before = pa.repeat(pa.scalar(TIME_MIN, arrow_type(DType.DATETIME)), rows.num_rows) if old is None else rows[old]
    if new not in rows.column_names:
        return rows.append_column(new, before)
    return rows.set_column(rows.column_names.index(new), new, pc.coalesce(rows[new], before))
