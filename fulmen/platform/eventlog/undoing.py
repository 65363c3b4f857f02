"""Undoes a batch, within one transaction on the manifest.

1. Its rows are removed, except for those that a later load has too, as when a file has grown or a snapshot repeats a
   row. Those pass to the later load, which would have stored them itself, and get its times.
2. If it took the place of other rows, they are put back under their own sequence numbers, from the files that their
   removal left. So that works only during those files' grace period.

Rows that get other times or come back give the source a new generation, and the online store is rebuilt.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from fulmen.errors import InputError, NotFoundError
from fulmen.planner.arrow import arrow_type
from fulmen.planner.layout import SEQUENCE
from fulmen.platform.eventlog import schema
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex
from fulmen.platform.eventlog.deletion import NO_ROWS, REPLACE, UNDO, removals, remove_spans, removed_rows
from fulmen.platform.eventlog.files import FILE_BYTES, LogFile, split_into_files
from fulmen.platform.eventlog.loads import Load, LoadTable, Replaced, uses_ingest_time, with_time
from fulmen.platform.eventlog.manifest import BATCHES_KEPT, Contents, ManifestTransaction, new_generation
from fulmen.platform.eventlog.pending import PendingFiles
from fulmen.platform.eventlog.spans import Spans
from fulmen.platform.source import AS_OF, INGESTED, Source

_batches, _receipts = schema.batches.c, schema.receipts.c


class Undone(NamedTuple):
    #: As they are stored after the undo.
    contents: Contents
    removed_rows: int
    notes: list[str]


def undo_batch(manifest: ManifestTransaction, pending: PendingFiles, source: Source, number: int) -> Undone:
    """The batch's files and idempotency keys are forgotten too."""
    name, connection, table = source.name, manifest.connection, LoadTable(manifest, source.name)
    batch, before = _batch_to_undo(manifest, name, number), manifest.contents(name)
    assert before is not None
    before.check(source)
    own = table.of_batch(number)
    replaced = next((load.replaced for load in own if load.replaced), None)
    restoration = None if replaced is None else _Restoration(manifest, pending, source, batch, own, replaced)

    removed = Spans.union([_rows_of(batch), *(load.inherited for load in own if load.counts)])
    passed = {}
    for load in table.counting():
        if load.batch > number and (kept := load.rows & removed):
            removed, passed[load] = removed - kept, kept
            table.change(load, inherited=load.inherited | kept)
    for load in table.counting():
        if load.batch == number or (load.batch < number and load.rows & removed):
            table.change(load, counts=False)
        elif load.has_repeats and removed and (load.batch > number or load.ingested_at > batch.committed_at):
            # Its input is read again the next time, since the ids that kept rows out may be free now.
            table.change(load, digest=None, version=None)
        if load.followed_by == number:
            table.change(load, followed_by=None)
    is_it = _batches.source == name, _batches.last_sequence == batch.last_sequence
    connection.execute(schema.batches.update().where(*is_it), {"undone_at": time.time_ns() // 1000})
    connection.execute(schema.receipts.delete().where(_receipts.source == name, _receipts.batch == number))
    if batch.last_sequence <= manifest.head.upgraded_at:
        _forget_unrecorded(manifest, name, batch.rows)

    left = _restamp(manifest, pending, source, remove_spans(manifest, pending, before, removed.pairs, UNDO), passed)
    after = left if restoration is None else restoration.run(left)
    manifest.put_contents(after)

    notes = [
        f"Rows that batch {heir} has too were kept, and are now part of it: {len(Spans.union(parts)):,}."
        for heir in sorted({load.batch for load in passed})
        if (parts := [spans for load, spans in passed.items() if load.batch == heir])
    ]
    if after.rows > left.rows:
        notes.append(f"Rows that it had taken the place of are back: {after.rows - left.rows:,}.")
    # A call that brings only repeats leaves no record, so nothing tells whether there was one.
    if left.rows < before.rows and source.id is not None and source.updated_at != INGESTED:
        repeats = "its ids" if source.updated_at is None else "the same values"
        notes.append(
            f"If rows with {repeats} came after batch {number}, they were left out as repeats. To have them, send them "
            "or load their files again."
        )
    return Undone(after, before.rows - left.rows, notes)


def _batch_to_undo(manifest: ManifestTransaction, source: str, number: int) -> sa.Row[Any]:
    query = sa.select(schema.batches).where(_batches.source == source, _batches.number == number)
    contents = manifest.contents(source)
    if contents is None or not 0 < number <= contents.batch_count:
        raise NotFoundError(f"{source} has no batch {number}. `fulmen batches {source}` lists those that it has.")
    if (batch := manifest.connection.execute(query).first()) is None:
        raise InputError(
            f"Batch {number} of {source} is too old to undo: only the last {BATCHES_KEPT:,} are remembered. "
            "`fulmen erase` removes rows by their values."
        )
    if batch.undone_at is not None:
        raise InputError(f"Batch {number} of {source} has already been undone.")
    return batch


def _rows_of(batch: sa.Row[Any]) -> Spans:
    return Spans([batch.last_sequence - batch.rows + 1, batch.last_sequence + 1])


def _forget_unrecorded(manifest: ManifestTransaction, source: str, rows: int) -> None:
    """Format 1 did not say which batch a file or a key came with, but the count of their rows mostly tells."""
    alike = _receipts.source == source, _receipts.batch.is_(None), _receipts.rows == rows
    if manifest.connection.scalar(sa.select(sa.func.count()).where(*alike)) == 1:
        manifest.connection.execute(schema.receipts.delete().where(*alike))


def _restamp(
    manifest: ManifestTransaction,
    pending: PendingFiles,
    source: Source,
    contents: Contents,
    passed: Mapping[Load, Spans],
) -> Contents:
    """Gives the rows that pass to later loads the times that those would have given them."""
    if not (uses_ingest_time(source) or any(load.snapshot_at is not None for load in passed)):
        return contents
    spans, written = Spans.union(passed.values()), []
    for file in manifest.files(source.name):
        if spans.meets(*file.span):
            rows = pending.folder.read(file)
            if (restamped := _restamped(source, rows, passed)) is not rows:
                written.append(pending.write(restamped, contents.time))
                manifest.replace_files(source.name, [file], written[-1:])
    return _rewritten(manifest, pending, contents, written)


def _restamped(source: Source, rows: pa.Table, passed: Mapping[Load, Spans]) -> pa.Table:
    for load, spans in passed.items():
        is_passed = spans.contains(rows[SEQUENCE].to_numpy())
        if uses_ingest_time(source):
            rows = with_time(rows, INGESTED, is_passed, load.ingested_at)
        if source.time is None:
            rows = with_time(rows, AS_OF, is_passed, load.as_of)
        elif "still_missing" in load.reading:
            is_implied = _spans(load.reading["still_missing"]).contains(rows[SEQUENCE].to_numpy())
            rows = with_time(rows, source.time, is_passed & is_implied, load.snapshot_at)
    return rows


def _rewritten(
    manifest: ManifestTransaction, pending: PendingFiles, contents: Contents, written: Sequence[LogFile]
) -> Contents:
    """The contents once some files with other rows than before have been listed."""
    if not written:
        return contents
    pending.keep(manifest, written)
    newest = contents.time and pending.folder.newest(manifest.files(contents.source), contents.time)
    return replace(contents, generation=new_generation(), newest=newest or None)


class _Restoration:
    """Brings back what a batch took the place of. It is made before the batch is undone, and refuses if it cannot."""

    def __init__(
        self,
        manifest: ManifestTransaction,
        pending: PendingFiles,
        source: Source,
        batch: sa.Row[Any],
        own: Sequence[Load],
        replaced: Replaced,
    ) -> None:
        self._manifest, self._pending, self._source, self._number = manifest, pending, source, batch.number
        self._table = table = LoadTable(manifest, source.name)
        query = sa.select(schema.batches).where(_batches.source == source.name, _batches.undone_at.is_not(None))
        undone = {row.number: _rows_of(row) for row in manifest.connection.execute(query)}
        #: The rows that each earlier load gets back.
        self._by_load = {
            load: _spans(replaced["by_load"][str(load.id)])
            for load in table.with_ids(map(int, replaced["by_load"]))
            if load.batch not in undone
        }
        self._of_undone = Spans.union(undone.values())
        self._rows = Spans.union([_spans(replaced["rows"]) - self._of_undone, *self._by_load.values()])
        # The removal took the sequence number before the batch's own.
        sequence = batch.last_sequence - max(1, batch.rows)
        found = removals(manifest, source.name, sequence - 1)[:1] if self._rows else []
        self._removal = next((one for one in found if (one.sequence, one.cause) == (sequence, REPLACE)), None)
        if self._removal is None:
            return
        if later := [load.batch for load in table.counting() if self._builds_on(load, own)]:
            raise self._refusal(f"batch {max(later)} has built on that", f"Undo batch {max(later)} first")
        if any(erasure.source == source.name for erasure in manifest.unfinished_erasures()):
            raise self._refusal("an erase has not finished", "Try again after it")
        files = self._removal.files
        if files is None or pending.folder.absent([file.path for file in files]):
            raise self._refusal("those are gone, by an erase or because log_grace_seconds have passed")
        if replaced["time"] != source.time:
            raise self._refusal("the source's time has changed since")

    def _builds_on(self, load: Load, own: Sequence[Load]) -> bool:
        """Whether a load would have stored other rows, had the batch not replaced any."""
        if load.batch <= self._number:
            return False
        if load.snapshot_at is not None or any(one.followed_by == load.batch or one.rows & load.rows for one in own):
            return True
        marks = {load.place, load.digest, load.head} - {None}
        return self._source.kind == "events" and any(
            marks & {one.place, one.digest, one.head} for one in (*own, *self._by_load)
        )

    def _refusal(self, cause: str, remedy: str = "To get them, load the earlier file with replace") -> InputError:
        batches = sorted({load.batch for load, rows in self._by_load.items() if rows})
        both = f" To be rid of both, undo batch {', '.join(map(str, batches))} first." if batches else ""
        return InputError(
            f"Batch {self._number} of {self._source.name} took the place of earlier rows, and an undo cannot bring "
            f"them back: {cause}. {remedy}.{both}"
        )

    def run(self, contents: Contents) -> Contents:
        unowned = self._rows & self._of_undone
        for load, rows in self._by_load.items():
            # A row whose own batch has been undone meanwhile passes to the first load that has it.
            followed_by = None if load.followed_by == self._number else load.followed_by
            inherited, unowned = load.inherited | (rows & unowned), unowned - rows
            self._table.change(load, rows=load.rows | rows, inherited=inherited, followed_by=followed_by, counts=True)
        if self._removal is None:
            return contents
        count, written = 0, []
        with BatchIds.of(contents) as ids:
            for rows in removed_rows(self._pending.folder, self._removal):
                if len(rows := rows.filter(self._rows.contains(rows[SEQUENCE].to_numpy()))):
                    self._refuse_other_types(rows)
                    written += self._put_back(rows)
                    count += len(rows)
                    ids.add(rows)
            self._index(ids)
        return _rewritten(self._manifest, self._pending, replace(contents, rows=contents.rows + count), written)

    def _refuse_other_types(self, rows: pa.Table) -> None:
        for name in self._source.retyped:
            if name in rows.column_names and rows[name].type != arrow_type(self._source.input_columns[name]):
                raise self._refusal(f'the type of "{name}" has changed since')

    def _put_back(self, rows: pa.Table) -> list[LogFile]:
        """Merges rows with the files among whose sequence numbers they lie."""
        manifest, name, numbers = self._manifest, self._source.name, rows[SEQUENCE]
        around = [
            replace(file, clip=None) for file in manifest.files(name, numbers[0].as_py() - 1, numbers[-1].as_py())
        ]
        merged = pa.concat_tables([rows, *map(self._pending.folder.read, around)], promote_options="default")
        pieces = split_into_files([merged.sort_by(SEQUENCE)], FILE_BYTES)
        written = [self._pending.write(piece, self._source.time) for piece in pieces]
        if around:
            manifest.replace_files(name, around, written)
        else:
            manifest.add_files(name, written)
        return written

    def _index(self, ids: BatchIds) -> None:
        index = IdIndex(self._manifest.connection, self._source.name)
        if ids.updated_at is None:
            if len(index.add(ids, NO_ROWS).rows):
                raise self._refusal("later batches have some of their ids")
            return
        # The entries of equal versions have to stand in the order of their rows.
        with BatchIds.of(self._source) as every_id:
            for file in self._manifest.files(self._source.name):
                every_id.add(self._pending.folder.read(file))
            index.refill(every_id)


def _spans(text: str) -> Spans:
    return Spans.from_bytes(bytes.fromhex(text))
