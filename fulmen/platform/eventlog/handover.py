"""Passes the rows of an undone batch to the later loads that have them too, as a file does that has grown since.

Such a load would have stored the rows itself. So each row moves to the sequence number that the first of them reserved
for it, and gets that load's times. A snapshot also has a delete for each key that it lacks, but only if the table had
that key, which may be so only by the undone batch.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from fulmen.operators.types import INT_MAX
from fulmen.planner.layout import SEQUENCE, TOMBSTONE
from fulmen.platform.eventlog.files import LogFile, LogFolder
from fulmen.platform.eventlog.hashing import hash_rows
from fulmen.platform.eventlog.loads import Load, LoadTable, with_time
from fulmen.platform.eventlog.manifest import ManifestTransaction
from fulmen.platform.eventlog.spans import Numbers, Renumbering, Spans
from fulmen.platform.source import AS_OF, INGESTED, Source
from fulmen.platform.versions import is_delete, times_in

#: A row for each of a table's rows: the hash of its key, its number, whether it is a delete, and one that was implied.
_KeyedRows = Numbers
_KEY, _NUMBER, _IS_DELETE, _IS_IMPLIED = range(4)


class Handover:
    def __init__(self, source: Source, rows: Spans, loads: Iterable[Load]) -> None:
        """Those of the rows pass that any of the loads has. The loads come oldest first."""
        self._time = source.time
        self.by_load: dict[Load, Renumbering] = {}
        for load in loads:
            if kept := load.rows & rows:
                rows, self.by_load[load] = rows - kept, load.reservations().within(kept)
        self.numbers = Renumbering.union(self.by_load.values())
        #: The rows that pass or are stored again, under their old numbers.
        self.rows = self.numbers.old
        self._times: list[tuple[str, Numbers, Numbers]] = []
        self._stamps: list[tuple[Spans, list[int], int, int | None]] = []

    def store_again(self, rows: Spans) -> None:
        """Adds rows that need not pass. Like the two methods below, it takes their new numbers."""
        self.rows |= self.numbers.inverse().of(rows)

    def restamp(self, rows: Spans, old: list[int], ingested_at: int, as_of: int | None) -> None:
        """Those of the rows that were ingested at an `old` time get another time of ingest, and this `as_of`."""
        self._stamps.append((rows, old, ingested_at, as_of))
        self.store_again(rows)

    def set_times(self, column: str, numbers: Numbers, times: Numbers) -> None:
        """Changes a column of some rows. `numbers` are in order."""
        if len(numbers):
            self._times.append((column, numbers, times))
            self.store_again(Spans.of(numbers))

    def record(self, table: LoadTable) -> None:
        """Gives the rows their new numbers in every load that has them."""
        for load in table.counting() if self.rows else ():
            if load.rows & self.rows:
                reserved = load.reservations().after(self.numbers).to_bytes()
                table.change(load, rows=self.numbers.of(load.rows), reserved=reserved)

    def moved(self, rows: pa.Table) -> pa.Table:
        """Some rows as they are to be stored, in order. Those that do not pass stay as they are."""
        if not self.rows:
            return rows
        numbers = self.numbers(rows[SEQUENCE].to_numpy())
        rows = rows.set_column(rows.column_names.index(SEQUENCE), SEQUENCE, pa.array(numbers))
        for load, move in self.by_load.items():
            is_passed = move.new.contains(numbers)
            rows = with_time(rows, INGESTED, is_passed, load.ingested_at)
            if self._time is None:
                rows = with_time(rows, AS_OF, is_passed, load.as_of)
            elif "still_missing" in load.reading:
                is_implied = Spans.from_hex(load.reading["still_missing"]).contains(numbers)
                rows = with_time(rows, self._time, is_passed & is_implied, load.snapshot_at)
        for spans, old, ingested_at, as_of in self._stamps:
            is_changed = spans.contains(numbers) & np.isin(times_in(rows, INGESTED), old)
            rows = with_time(rows, INGESTED, is_changed, ingested_at)
            rows = with_time(rows, AS_OF, is_changed & (self._time is None), as_of)
        for column, changed, times in self._times:
            nearest = changed.searchsorted(numbers).clip(max=len(changed) - 1)
            rows = with_time(rows, column, changed[nearest] == numbers, times[nearest])
        return rows.take(numbers.argsort(kind="stable"))


def release_needless_deletes(
    manifest: ManifestTransaction, folder: LogFolder, source: Source, going: Spans, batch: int
) -> Spans:
    """Takes from the snapshots after a batch their deletes of keys that have no earlier row without that batch.

    Returns those deletes that the snapshots had stored themselves, and that have to go with the batch's rows.
    """
    table, key = LoadTable(manifest, source.name), source.keys[-1]
    if not going or (table.last_snapshot() or [0])[0] <= batch:
        return Spans()
    columns, files = [*key, TOMBSTONE, *(source.deleted or ())[:1]], manifest.files(source.name)

    def read(chosen: Iterable[LogFile]) -> Iterator[_KeyedRows]:
        for rows in (folder.read(file, columns) for file in chosen):
            is_implied = rows[TOMBSTONE].fill_null(False) if TOMBSTONE in rows.column_names else np.zeros(len(rows))
            hashes = hash_rows(rows, set(key) & set(rows.column_names)).view(np.int64)
            yield np.column_stack([hashes, rows[SEQUENCE], is_delete(source, rows), np.asarray(is_implied, np.bool_)])

    own = (rows[going.contains(rows[:, _NUMBER])] for rows in read(file for file in files if going.meets(*file.span)))
    later = read(file for file in files if file.last_sequence >= going.edges[0])
    deletes = _joined(rows[rows[:, _IS_DELETE] > 0] for rows in later)
    deletes = deletes[np.isin(deletes[:, _KEY], _joined(own)[:, _KEY])]
    if not len(deletes):
        return Spans()

    # For each of those deletes, the number that its key's first row will have.
    handover = Handover(source, going, (load for load in table.counting() if load.batch > batch))
    keys, places = np.unique(deletes[:, _KEY], return_inverse=True)
    firsts, removed = np.full(len(keys), INT_MAX), going - handover.rows
    for rows in read(files):
        stays = rows[np.isin(rows[:, _KEY], keys) & (rows[:, _IS_DELETE] == 0) & ~removed.contains(rows[:, _NUMBER])]
        np.minimum.at(firsts, keys.searchsorted(stays[:, _KEY]), handover.numbers(stays[:, _NUMBER]))

    numbers, stored = deletes[:, _NUMBER], []
    for load in table.counting():
        if load.batch > batch and "still_missing" in load.reading:
            reserved = load.reservations()
            in_load, was_known = reserved(numbers), reserved.old.contains(numbers)
            is_missing = Spans.from_hex(load.reading["still_missing"]).contains(in_load)
            is_implied = np.where(was_known, is_missing, deletes[:, _IS_IMPLIED] > 0)
            if (is_needless := is_implied & load.rows.contains(numbers) & (in_load < firsts[places])).any():
                table.change(load, rows=load.rows - Spans.of(numbers[is_needless]))
                stored.append(Spans.of(numbers[is_needless & (in_load == numbers)]))
    return Spans.union(stored)


def _joined(parts: Iterable[_KeyedRows]) -> _KeyedRows:
    return np.concatenate([np.empty((0, 4), np.int64), *parts])
