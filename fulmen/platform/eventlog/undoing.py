"""Undoes a batch, within one transaction on the manifest.

1. Its rows are removed, except for those that a later load has too, as when a file has grown or a snapshot repeats a
   row. Those pass to the later load, which would have stored them itself: see `handover.py`.
   A delete that a later snapshot implied goes too, if only this batch had given its key a row before that.
   Rows that a later snapshot had dated to follow its rows get their own times back: see `redating.py`.
   Loads that went on from it or replaced it lose what they owe to it: see `successors.py`.
2. If it took the place of other rows, they are put back under their own sequence numbers, from the files that their
   removal left. So that works only during those files' grace period.
3. Later rows that its ids had kept out take their place: see `promotion.py`.
"""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from fulmen.errors import InputError, NotFoundError
from fulmen.planner.arrow import arrow_type
from fulmen.platform.eventlog import schema
from fulmen.platform.eventlog.deletion import REPLACE, UNDO, removals, take_position
from fulmen.platform.eventlog.files import shadow_of
from fulmen.platform.eventlog.handover import Handover, release_needless_deletes
from fulmen.platform.eventlog.loads import Load, LoadTable, Replaced, rows_of, start_of, uses_ingest_time
from fulmen.platform.eventlog.manifest import BATCHES_KEPT, Contents, ManifestTransaction
from fulmen.platform.eventlog.pending import PendingFiles
from fulmen.platform.eventlog.promotion import RowChange
from fulmen.platform.eventlog.redating import redate_snapshots
from fulmen.platform.eventlog.repeats import rows_in
from fulmen.platform.eventlog.spans import Spans
from fulmen.platform.eventlog.successors import disinherit, release_duplicates
from fulmen.platform.source import Source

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

    # A load that changed nothing has reserved its numbers outside the batch that it goes with.
    going = Spans.union([rows_of(batch), *(load.reservations().new for load in own)])
    duplicates = release_duplicates(manifest, pending.folder, source, number, own)
    going |= duplicates
    if source.kind == "table":
        going |= release_needless_deletes(manifest, pending.folder, source, going, number)
    handover = Handover(source, going, (load for load in table.counting() if load.batch > number))
    for load in table.counting():
        if load.batch == number or (load.batch < number and load.rows & (going - handover.rows)):
            table.change(load, counts=False)
        if load.followed_by == number:
            table.change(load, followed_by=None)
    handover.record(table)
    disinherit(manifest, source, handover, number)
    redate_snapshots(manifest, pending.folder, source, going, handover, number)
    is_it = _batches.source == name, _batches.last_sequence == batch.last_sequence
    connection.execute(schema.batches.update().where(*is_it), {"undone_at": time.time_ns() // 1000})
    connection.execute(schema.receipts.delete().where(_receipts.source == name, _receipts.batch == number))
    if batch.last_sequence <= manifest.head.upgraded_at:
        _forget_unrecorded(manifest, name, batch.rows)

    change = RowChange(manifest, pending, before, UNDO)
    change.remove(going | handover.rows, handover)
    restored = Spans() if restoration is None else restoration.run(change)
    after = change.finish()
    if after.latest == before.latest:
        # No row went, but whoever watches the log's position has to see that it has changed.
        manifest.put_contents(after := take_position(manifest, after))

    heirs = Counter[int]()
    for load, move in handover.by_load.items():
        heirs[load.batch] += len(move.old)
    notes = [
        f"Rows that batch {heir} has too were kept, and are now part of it: {count:,}."
        for heir, count in sorted(heirs.items())
    ]
    if duplicates:
        notes.append(
            f"Rows that later loads had stored twice because it lacked them now count once: {len(duplicates):,}."
        )
    if back := len(change.added & restored):
        notes.append(f"Rows that it had taken the place of are back: {back:,}.")
    if promoted := len(change.promoted - restored):
        notes.append(f"Rows of other batches that had been left out as repeats of its own now count: {promoted:,}.")
    return Undone(after, change.removed_rows, notes)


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


def _forget_unrecorded(manifest: ManifestTransaction, source: str, rows: int) -> None:
    """Format 1 did not say which batch a file or a key came with, but the count of their rows mostly tells."""
    alike = _receipts.source == source, _receipts.batch.is_(None), _receipts.rows == rows
    if manifest.connection.scalar(sa.select(sa.func.count()).where(*alike)) == 1:
        manifest.connection.execute(schema.receipts.delete().where(*alike))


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
        undone = {row.number: row for row in manifest.connection.execute(query)}
        self._undone_times = [row.committed_at for row in undone.values()]
        earlier = table.with_ids(map(int, replaced["by_load"]))
        #: The rows that each earlier load gets back.
        self._by_load = {
            load: Spans.from_hex(replaced["by_load"][str(load.id)]) for load in earlier if load.batch not in undone
        }
        reserved = (load.reservations().new for load in earlier if load.batch in undone)
        self._of_undone = Spans.union([*map(rows_of, undone.values()), *reserved])
        self._rows = Spans.union([Spans.from_hex(replaced["rows"]) - self._of_undone, *self._by_load.values()])
        # The rows that counted and the repeats have a record each, at the sequence number before the batch's own.
        sequence, names = start_of(batch) - 1, (source.name, shadow_of(source.name)) if self._rows else ()
        found = [removal for name in names for removal in removals(manifest, name, sequence - 1)[:1]]
        self._removals = [removal for removal in found if (removal.sequence, removal.cause) == (sequence, REPLACE)]
        if not self._removals:
            return
        if later := [load.batch for load in table.counting() if self._builds_on(load, own)]:
            raise self._refusal(f"batch {max(later)} has built on that", f"Undo batch {max(later)} first")
        if any(erasure.source == source.name for erasure in manifest.unfinished_erasures()):
            raise self._refusal("an erase has not finished", "Try again after it")
        for files in (removal.files for removal in self._removals):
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

    def run(self, change: RowChange) -> Spans:
        """Returns the rows that were to come back."""
        table = self._table
        for load, rows in self._by_load.items():
            followed_by = None if load.followed_by == self._number else load.followed_by
            table.change(load, rows=load.rows | rows, followed_by=followed_by, counts=True)
        # A row whose own batch has been undone meanwhile passes to the first load that has it.
        revived = table.with_ids(load.id for load in self._by_load)
        handover = Handover(self._source, self._rows & self._of_undone, revived)
        handover.record(table)
        # Rows that had replaced those of such a batch still have its time of ingest.
        for load, rows in self._by_load.items() if self._undone_times and uses_ingest_time(self._source) else ():
            handover.restamp(rows, self._undone_times, load.ingested_at, load.as_of)
        files = [file for removal in self._removals for file in removal.files or ()]
        tables = rows_in(self._pending.folder, files, self._rows)
        change.put_back(handover.moved(self._checked(rows)) for rows in tables)
        return handover.numbers.of(self._rows)

    def _checked(self, rows: pa.Table) -> pa.Table:
        for name in self._source.retyped:
            if name in rows.column_names and rows[name].type != arrow_type(self._source.input_columns[name]):
                raise self._refusal(f'the type of "{name}" has changed since')
        return rows
