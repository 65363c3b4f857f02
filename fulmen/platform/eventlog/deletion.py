"""Takes rows out of the log. An undo, a replaced load, an erase and a purge all do it in the same way.

1. Each file that has such rows gets a successor. If all of its rows go, it has none. If it is small or loses many, it
   is written again. Otherwise it stays, with the rows in its deletion vector, until a compaction writes it again.
2. The rows that go are kept in files of their own, so that an online store can take out just those.
3. One transaction lists the successors, forgets the rows' ids, and records the removal. The record takes the next
   sequence number, as a batch with no rows, so an online store's watermark says whether it has applied it.

An erase and a purge also remove the shadowed rows that they match, and those that a removed row had kept from counting.
A purge has no record, since the online store drops the same rows by their time.
"""

import json
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MAX
from fulmen.planner.layout import SEQUENCE
from fulmen.platform.eventlog import schema
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex
from fulmen.platform.eventlog.files import LogFile, LogFolder, Sequences, shadow_of
from fulmen.platform.eventlog.manifest import Batch, Contents, LogManifest, ManifestTransaction
from fulmen.platform.eventlog.pending import PendingFiles
from fulmen.platform.eventlog.repeats import CopyTable, ShadowedRows, files_with
from fulmen.platform.eventlog.spans import Spans

UNDO, REPLACE, ERASE, DROP, PURGE = "undo", "replace", "erase", "drop", "purge"

_FATES = {UNDO: "undone", REPLACE: "replaced by a later load", ERASE: "erased", DROP: "dropped with their source"}

#: A file up to this size is written again at once, and so is one that loses at least this share of its rows.
SMALL_FILE_BYTES = 4 * 2**20
_LARGE_SHARE = 1 / 8

#: Gives the sequence numbers of a file's rows that are to go, in order.
Selector = Callable[[LogFile], Sequences]
NO_ROWS = np.empty(0, np.int64)
_NO_SPANS = Spans()

_removals = schema.removals.c
_AFTER = (
    sa.select(_removals.sequence, _removals.cause, _removals.first_removed, _removals.files, _removals.added)
    .where(_removals.source == sa.bindparam("name"), _removals.sequence > sa.bindparam("after"))
    .order_by(_removals.sequence)
)


@dataclass(frozen=True)
class Removal:
    """The record of one commit that removed rows, or made earlier ones count in their place."""

    #: Its own position in the log.
    sequence: int
    cause: str
    #: The lowest sequence number among all those rows.
    first_removed: int
    #: They have exactly the removed rows, and have a grace period like replaced files. None once an erase deleted them.
    files: tuple[LogFile, ...] | None
    #: The rows that have come to count. They are in the source's own files.
    added: Spans

    @property
    def fate(self) -> str:
        """What became of the rows, as in "rows were erased"."""
        return _FATES[self.cause]

    def changes(self, positions: int | Sequences) -> NDArray[np.bool_]:
        """Whether reading the log at each position gave other rows before this removal."""
        return np.logical_and(self.first_removed <= positions, positions < self.sequence)


def removals(manifest: ManifestTransaction, source: str, after: int = 0) -> list[Removal]:
    """Those past a position, oldest first."""
    return [
        Removal(
            row.sequence,
            row.cause,
            row.first_removed,
            None if row.files is None else tuple(map(_from_json, json.loads(row.files))),
            _NO_SPANS if row.added is None else Spans.from_bytes(row.added),
        )
        for row in manifest.connection.execute(_AFTER, {"name": source, "after": after})
    ]


def removed_rows(folder: LogFolder, removal: Removal, columns: Collection[str] | None = None) -> Iterator[pa.Table]:
    """As `LogFolder.read` gives them. Raises StorageError if they are no longer kept."""
    if removal.files is None:
        raise StorageError("The event log no longer has the rows that were removed from it.")
    for file in removal.files:
        yield folder.read(file, columns)


class Removed(NamedTuple):
    #: Those of the source afterwards.
    contents: Contents
    #: They have exactly the rows that went. There are none in a purge.
    files: list[LogFile]
    #: The shadowed rows that have the id of any of those.
    uncovered: Spans


def remove_spans(
    manifest: ManifestTransaction,
    pending: PendingFiles,
    contents: Contents,
    going: Spans,
    cause: str,
) -> Removed:
    """Removes rows that count, within the caller's transaction.

    The source's progress goes back with their rows. If any row went, the removal is
    the latest batch of the result.
    """
    if not going:
        return Removed(contents, [], going)

    def select(file: LogFile) -> Sequences:
        numbers: Sequences = pending.folder.read(file, [])[SEQUENCE].to_numpy()
        return numbers[going.contains(numbers)]

    with BatchIds.of(contents) as ids:
        change = _Deletion(pending, contents, select, cause, ids)
        contents, record, uncovered = change.commit(manifest, contents, files_with(manifest, contents.source, going))
    latest = max((file.max_time for file in record if file.max_time is not None), default=None)
    if contents.time is not None and contents.newest is not None and latest is not None and latest >= contents.newest:
        newest = pending.folder.newest(manifest.files(contents.source), contents.time)
        # A purge that those rows brought about is called off. The next compaction announces what is still due.
        contents = replace(contents, newest=newest, purged_before=contents.dropped_before)
    manifest.put_contents(contents)
    return Removed(contents, record, uncovered)


def remove_selected(
    log_manifest: LogManifest,
    folder: LogFolder,
    seen: Contents,
    select: Selector,
    cause: str,
    finish: Callable[[Contents], Contents] = lambda contents: contents,
) -> int:
    """Removes rows in one commit, and returns how many. `finish` gives the source's contents after that commit.

    Files are read and written while others go on writing. Only those that came meanwhile are handled under the lock.
    """
    source = seen.source
    with log_manifest.transaction() as begun:
        current_contents(begun, seen)
        files, shadowed = begun.files(source), begun.files(shadow_of(source))
    with PendingFiles(log_manifest, folder, source, begun) as pending, BatchIds.of(seen) as ids:
        change, select_shadowed = _Deletion(pending, seen, select, cause, ids), cache(select)
        for file in files:
            # If it has been merged away, the merged file is met below. If it is damaged, that is raised there.
            with suppress(StorageError):
                change.prepare(file)
        for file in shadowed:
            with suppress(StorageError):
                select_shadowed(file)
        with log_manifest.transaction(write=True) as manifest:
            before = current_contents(manifest, seen)
            after, _, uncovered = change.commit(manifest, before, manifest.files(source))
            repeats = ShadowedRows(manifest, pending, before)
            old = repeats.remove(Spans.union([uncovered, *map(Spans.of, map(select_shadowed, repeats.files()))]))
            if cause == ERASE and after.latest != before.latest:
                _add_traces(manifest, after, [file.path for file in old if file.content is None])
            firsts = [file.first_sequence for file in [*manifest.files(source)[:1], *repeats.files()[:1]]]
            CopyTable(manifest, source).forget_before(min(firsts, default=INT_MAX))
            manifest.put_contents(finish(after))
    return before.rows - after.rows


def current_contents(manifest: ManifestTransaction, seen: Contents) -> Contents:
    contents = manifest.contents(seen.source)
    if contents is None or _shape(contents) != _shape(seen):
        raise StorageError(f"{seen.source} was dropped meanwhile, or its declaration was changed. Try again.")
    return contents


def _shape(contents: Contents) -> tuple[object, ...]:
    return contents.time, contents.id, contents.versioning


class _FileChange(NamedTuple):
    #: None if no row is left.
    successor: LogFile | None
    #: The rows that go. None in a purge.
    removed: LogFile | None


class _Deletion:
    """One removal, from its first file to its commit."""

    def __init__(self, pending: PendingFiles, seen: Contents, select: Selector, cause: str, ids: BatchIds) -> None:
        self._pending, self._seen, self._select, self._cause, self._ids = pending, seen, select, cause, ids
        self._changes: dict[LogFile, _FileChange | None] = {}

    def prepare(self, file: LogFile) -> _FileChange | None:
        """None if the file stays as it is. It needs no lock."""
        if file not in self._changes:
            sequences = self._select(file)
            self._changes[file] = self._cut(file, sequences) if len(sequences) else None
        return self._changes[file]

    def _cut(self, file: LogFile, sequences: Sequences) -> _FileChange:
        pending, folder, time_column = self._pending, self._pending.folder, self._seen.time
        is_recorded = self._cause != PURGE
        # The record can name the file itself, unless its bytes go with its listing.
        if len(sequences) == file.rows and not (is_recorded and file.content is not None):
            if self._seen.id is not None:
                self._ids.add(folder.read(file))
            return _FileChange(None, file if is_recorded else None)
        is_large = file.memory_bytes > SMALL_FILE_BYTES and file.content is None
        successor: LogFile | None
        if is_recorded and is_large and len(sequences) < file.rows * _LARGE_SHARE:
            going, successor = folder.read_some(file, sequences), file.without(sequences)
        else:
            rows = folder.read(file)
            goes = np.zeros(file.rows, np.bool_)
            goes[rows[SEQUENCE].to_numpy().searchsorted(sequences)] = True
            going = rows.filter(goes)
            successor = None if goes.all() else pending.write(rows.filter(~goes), time_column)
        self._ids.add(going)
        return _FileChange(successor, pending.write(going, time_column) if is_recorded else None)

    def commit(self, manifest: ManifestTransaction, contents: Contents, files: Sequence[LogFile]) -> Removed:
        """The caller stores the new contents."""
        source = contents.source
        changes = {file: change for file in files if (change := self.prepare(file))}
        successors = [change.successor for change in changes.values() if change.successor]
        record = [change.removed for change in changes.values() if change.removed]
        for file, (successor, _) in changes.items():
            if successor is not None and successor.path == file.path:
                is_it = schema.files.c.source == source, schema.files.c.last_sequence == file.last_sequence
                vector = {"rows": successor.rows, "deleted": successor.deleted}
                manifest.connection.execute(schema.files.update().where(*is_it), vector)
            else:
                manifest.replace_files(source, [file], [successor] if successor else [])
        uncovered = IdIndex(manifest.connection, source).remove(self._ids)
        removed = sum(file.rows for file in changes) - sum(file.rows for file in successors)
        contents = replace(contents, rows=contents.rows - removed)
        old_paths = {file.path for file in changes if file.content is None}
        if record:
            contents = take_position(manifest, contents)
            record_removal(manifest, source, contents.latest.last_sequence, self._cause, record, old_paths)
            if self._cause == ERASE:
                _add_traces(manifest, contents, old_paths | {file.path for file in record})
        self._pending.keep(manifest, [file for file in successors + record if file.path not in old_paths])
        return Removed(contents, record, uncovered)


def take_position(manifest: ManifestTransaction, contents: Contents) -> Contents:
    """Adds a batch with no number and no rows. The caller stores the contents, which have it as their latest."""
    batch = Batch(uuid.uuid4().hex, _next_sequence(manifest))
    manifest.add_batch(contents.source, batch, time.time_ns() // 1000)
    return replace(contents, latest=batch)


def record_removal(
    manifest: ManifestTransaction,
    name: str,
    sequence: int,
    cause: str,
    files: Sequence[LogFile],
    were_listed: Collection[str] = (),
    added: Spans = _NO_SPANS,
) -> None:
    """Starts the grace period of the files that were written for the record."""
    now = time.time_ns() // 1000
    if written := [{"path": file.path, "replaced_at": now} for file in files if file.path not in were_listed]:
        manifest.connection.execute(schema.replaced.insert(), written)
    row = {
        "source": name,
        "sequence": sequence,
        "cause": cause,
        "first_removed": min([*(file.first_sequence for file in files), *added.edges[:1].tolist()]),
        "files": json.dumps([_to_json(file) for file in files]),
        "added": added.to_bytes() if added else None,
    }
    manifest.connection.execute(schema.removals.insert(), row)


def _add_traces(manifest: ManifestTransaction, contents: Contents, paths: Collection[str]) -> None:
    """Notes files that have rows of the erase which is the latest batch of `contents`."""
    is_it = _removals.source == contents.source, _removals.sequence == contents.latest.last_sequence
    known = json.loads(manifest.connection.scalar(sa.select(_removals.traces).where(*is_it)) or "[]")
    manifest.connection.execute(
        schema.removals.update().where(*is_it), {"traces": json.dumps(sorted({*known, *paths}))}
    )


def _next_sequence(manifest: ManifestTransaction) -> int:
    # `manifest.head` is from the start of the transaction, which may have removed rows once already.
    return int(manifest.connection.execute(sa.select(schema.head.c.position)).scalar_one()) + 1


def _to_json(file: LogFile) -> dict[str, Any]:
    return vars(file) | {"deleted": file.deleted and file.deleted.hex()}


def _from_json(fields: dict[str, Any]) -> LogFile:
    return replace(LogFile(**fields), deleted=fields["deleted"] and bytes.fromhex(fields["deleted"]))


class Traces(NamedTuple):
    """The files that still have the rows of one erase."""

    source: str
    sequence: int
    paths: list[str]


def traces(manifest: ManifestTransaction) -> list[Traces]:
    query = sa.select(_removals.source, _removals.sequence, _removals.traces).where(_removals.traces.is_not(None))
    rows = manifest.connection.execute(query)
    return [Traces(source, sequence, json.loads(paths)) for source, sequence, paths in rows]


def forget_traces(manifest: ManifestTransaction, erase: Traces, left: Collection[str]) -> None:
    """Notes that an erase's record has been deleted, and all other files with its rows but those that are `left`."""
    is_it = _removals.source == erase.source, _removals.sequence == erase.sequence
    values = {"files": None, "traces": json.dumps(sorted(left)) if left else None}
    manifest.connection.execute(schema.removals.update().where(*is_it), values)


def remove_source(manifest: ManifestTransaction, source: str) -> None:
    """Forgets all of a source. Only a record stays, which tells its past from that of a new source of its name."""
    for name in source, shadow_of(source):
        if files := manifest.files(name):
            manifest.replace_files(name, files, [])
    # An erase that is under way still has files to delete.
    for table in set(schema.tables.sorted_tables) - {schema.removals, schema.erasures}:
        if "source" in table.c:
            manifest.connection.execute(table.delete().where(table.c.source == source))
    sequence = _next_sequence(manifest)
    manifest.set_head(position=sequence)
    row = {"source": source, "sequence": sequence, "cause": DROP, "first_removed": 1}
    manifest.connection.execute(schema.removals.insert(), row)
