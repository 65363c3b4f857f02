"""Dates the rows of later snapshots anew when a batch of a table with a time column is undone.

A snapshot gives its own time to a changed row that is dated before the row or the delete that it follows, and keeps the
row's first time in AS_OF. An undo can take that earlier row away, or move a delete to a later snapshot. So each later
snapshot's rows are compared once more with what comes before them, for the keys of the undone rows.
"""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import InputError
from fulmen.operators.types import INT_MAX
from fulmen.planner.layout import SEQUENCE, TOMBSTONE
from fulmen.platform.eventlog.files import LogFile, LogFolder
from fulmen.platform.eventlog.handover import Handover
from fulmen.platform.eventlog.hashing import hash_rows
from fulmen.platform.eventlog.loads import Load, LoadTable
from fulmen.platform.eventlog.manifest import ManifestTransaction
from fulmen.platform.eventlog.spans import Numbers, Spans
from fulmen.platform.source import AS_OF, Source
from fulmen.platform.versions import is_delete, times_in


def redate_snapshots(
    manifest: ManifestTransaction, folder: LogFolder, source: Source, going: Spans, handover: Handover, batch: int
) -> None:
    """Gives the handover the new times. It has been recorded, so the loads have its new numbers."""
    table, time, key = LoadTable(manifest, source.name), source.time, source.keys[-1]
    if time is None or not going or (table.last_snapshot() or [0])[0] <= batch:
        return
    files, removed = manifest.files(source.name), going - handover.rows

    def snapshots() -> Iterator[Load]:
        return (load for load in table.counting() if load.batch > batch and load.reading.get("time") == time)

    def hashes(rows: pa.Table, names: Collection[str] = key) -> Numbers:
        return hash_rows(rows, set(names) & set(rows.column_names)).view(np.int64)

    def read(file: LogFile, columns: Collection[str] | None) -> pa.Table:
        rows = folder.read(file, columns)
        return handover.moved(rows.filter(~removed.contains(rows[SEQUENCE].to_numpy())))

    # Most keys have no row that was redated and no delete that moves, and their values need not be read.
    misdated = Spans.union(Spans.from_hex(load.reading["misdated"]) for load in snapshots())
    passed, own, suspects = handover.numbers.new, [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for file in (file for file in files if file.last_sequence >= going.edges[0]):
        if going.meets(*file.span):
            rows = folder.read(file, key)
            own.append(hashes(rows)[going.contains(rows[SEQUENCE].to_numpy())])
        rows = read(file, [*key, AS_OF, TOMBSTONE, *(source.deleted or ())[:1]])
        numbers, is_redated = rows[SEQUENCE].to_numpy(), times_in(rows, AS_OF, INT_MAX) < INT_MAX
        is_moved = passed.contains(numbers) & (is_delete(source, rows) | misdated.contains(numbers))
        suspects.append(hashes(rows)[is_redated | is_moved])
    keys = np.intersect1d(np.concatenate(own), np.concatenate(suspects))
    if not len(keys):
        return

    values, parts = source.input_columns.keys() - {time}, []
    for rows in (read(file, None) for file in files):
        rows = rows.filter(np.isin(hashes(rows), keys))
        contents = (hashes(rows, values) | 1) * ~is_delete(source, rows)
        times = times_in(rows, time), times_in(rows, AS_OF, INT_MAX)
        parts.append(np.stack([keys.searchsorted(hashes(rows)), rows[SEQUENCE].to_numpy(), contents, *times]))
    history = _KeyHistories(np.concatenate(parts, axis=1))
    for load in snapshots():
        if not history.redate(load):
            raise InputError(
                f"Batch {load.batch} of {source.name} is a snapshot that left out rows which it would have stored "
                f"without batch {batch}. Undo batch {load.batch} first, and load that snapshot again afterwards."
            )
    changed = history.times != history.stored_times
    handover.set_times(time, history.numbers[changed], history.times[changed])
    handover.set_times(AS_OF, history.numbers[changed], history.first_times[changed])


class _KeyHistories:
    """All the rows that some keys will have, in the order of their numbers."""

    def __init__(self, words: Numbers) -> None:
        """`words` has a column for each row. The keys are numbered from 0, and a delete's contents are 0."""
        self._keys, self.numbers, self._contents, self.stored_times, first_times = words[:, words[1].argsort()]
        self.times, self.first_times = self.stored_times.copy(), np.minimum(first_times, self.stored_times)

    def redate(self, load: Load) -> bool:
        """Applies the rule of `matching.compare_snapshot`. False if that takes a row which the snapshot left out."""
        assert load.snapshot_at is not None
        at, times, contents = load.snapshot_at, self.times, self._contents
        places, is_its = load.reservations()(self.numbers), load.rows.contains(self.numbers)
        is_stored = is_its & (places == self.numbers)
        is_misdated = is_its & Spans.from_hex(load.reading["misdated"]).contains(places)
        if (is_misdated & (is_stored | (times != self.stored_times))).any():
            return False
        is_implied = Spans.from_hex(load.reading["still_missing"]).contains(places)
        dates = np.where(is_implied, times, self.first_times)
        # For each row: the one of its key that the snapshot makes hold, and the one that holds without the snapshot.
        holding = self._last(is_its & (dates <= at), dates)
        current = self._last(~is_stored & (self.numbers < places[holding]) & (times <= at), times)
        holds, is_same = holding == np.arange(len(times)), contents == contents[current]
        is_late = (current >= 0) & (dates < times[current])
        if (holds & ~is_stored & (current >= 0) & ~is_same).any():
            return False
        # A row that only repeats the one before it takes that one's time, and so changes nothing.
        new_times = np.where(is_late, np.where(is_same, times[current], at), dates)
        self.times = np.where(holds & is_stored, new_times, times)
        return True

    def _last(self, among: NDArray[np.bool_], times: Numbers) -> Numbers:
        """For each row, the latest of its key that is among those, or -1."""
        order = np.flatnonzero(among)[np.lexsort((times[among], self._keys[among]))]
        order = order[np.diff(self._keys[order], append=-1) != 0]
        lasts = np.full(self._keys.max(initial=0) + 1, -1)
        lasts[self._keys[order]] = order
        found: Numbers = lasts[self._keys]
        return found
