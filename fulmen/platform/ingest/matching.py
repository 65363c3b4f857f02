"""Compares the rows of a batch with rows of the log, by hashes of their values.

`match_rows` pairs equal rows, as multisets. `compare_snapshot` finds what a snapshot changes in a table. Both write a
few words for each row into partitions, and work through those one at a time. What they find is kept as runs of numbers:
sequence numbers for the log's rows, and places in the batch for the batch's.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.operators.types import INT_MAX, INT_MIN, DType
from fulmen.planner.layout import SEQUENCE, STATIC_TIME, TIME
from fulmen.platform.eventlog.append import StagedBatch
from fulmen.platform.eventlog.files import LogFile, shadow_of
from fulmen.platform.eventlog.hashing import Entries, HashPartitions, hash_rows, hash_values, pair_equal, starts_run
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Contents
from fulmen.platform.eventlog.repeats import CopyTable, copied_rows
from fulmen.platform.eventlog.spans import Numbers, Renumbering, Spans
from fulmen.platform.source import AS_OF, INGESTED, Source
from fulmen.platform.versions import deciding_columns, is_delete

Mask = NDArray[np.bool_]
#: Marks the rows of a table that take no part in a comparison.
Exclude = Callable[[pa.Table], Mask]
#: A row's time of ingest, and its batch's `as_of`.
Stamp = tuple[int, int | None]

_ENTRIES_AT_ONCE = 2**18
_STAMP_COLUMNS = {INGESTED: DType.DATETIME, AS_OF: DType.DATETIME}
#: In place of the number of a batch's part, for a row of the log.
_STORED = -1
_DROPPED, _RETIMED, _EXCLUDED = range(3)
_RELIED_ON, _MISSING, _CHANGED, _STILL_MISSING, _MISDATED = range(5)
#: A table with this many times the rows of a snapshot is compared in two passes.
_LONG_HISTORY = 2


@dataclass(frozen=True)
class StoredRows:
    """A source's rows, as one transaction listed them."""

    log: EventLog
    contents: Contents | None
    files: Sequence[LogFile]

    def tables(
        self, columns: Mapping[str, DType], spans: Spans | None = None, times: tuple[int, int] = (INT_MIN, INT_MAX)
    ) -> Iterator[pa.Table]:
        if self.contents is not None:
            files = [file for file in self.files if spans is None or spans.meets(*file.span)]
            for rows in self.log.tables(self.contents, files, columns, times):
                is_wanted = None if spans is None else spans.contains(rows[SEQUENCE].to_numpy())
                yield rows if is_wanted is None or is_wanted.all() else rows.filter(is_wanted)

    def with_repeats(self, columns: Mapping[str, DType], spans: Spans) -> Iterator[pa.Table]:
        """As `tables`, followed by the rows in the spans that were left out for their ids."""
        if self.contents is None:
            return
        name = self.contents.source
        with self.log.manifest.transaction() as manifest:
            files, copies = manifest.files(shadow_of(name)), list(CopyTable(manifest, name).among(spans))
        shadowed = StoredRows(self.log, replace(self.contents, source=shadow_of(name)), files)

        def read(wanted: Spans) -> Iterator[pa.Table]:
            return chain(self.tables(columns, wanted), shadowed.tables(columns, wanted))

        yield from chain(read(spans), copied_rows(copies, read))

    @property
    def end(self) -> int:
        """No row or repeat has this sequence number, or a higher one."""
        return 1 if self.contents is None else self.contents.latest.last_sequence + 1


class _SpanSorter(HashPartitions):
    """Takes distinct numbers in any order, each with a label, and gives the numbers of each label."""

    def __init__(self, start: int, stop: int) -> None:
        super().__init__(3)
        self._start, self._step = start, (stop - start) // 256 + 1

    def add(self, numbers: Numbers, labels: Numbers | int) -> None:
        self.write(_entries((numbers - self._start) // self._step << 56, numbers, labels))

    def by_label(self) -> dict[int, Spans]:
        edges = defaultdict(list)
        for entries in self.partitions(_ENTRIES_AT_ONCE):
            _, numbers, labels = entries.view(np.int64).T
            order = np.lexsort((numbers, labels))
            for start, stop in pairwise([*np.flatnonzero(starts_run(labels[order])), len(order)]):
                edges[int(labels[order[start]])].append(Spans.of(numbers[order[start:stop]]).edges)
        return defaultdict(Spans, {label: Spans(np.concatenate(parts)) for label, parts in edges.items()})

    def as_shifts(self) -> Renumbering:
        """It adds to each number its label."""
        parts = []
        for entries in filter(len, self.partitions(_ENTRIES_AT_ONCE)):
            _, numbers, labels = entries[entries[:, 1].argsort()].view(np.int64).T
            is_first = starts_run(numbers - np.arange(len(numbers))) | starts_run(labels)
            runs = numbers[is_first], numbers[np.roll(is_first, -1)] + 1, labels[is_first]
            parts.append(Renumbering(np.column_stack(runs)))
        return Renumbering.union(parts)


@dataclass(frozen=True)
class Matches:
    #: The log's rows that took part.
    compared: Spans = field(default_factory=Spans)
    #: For each of the batch's rows that equals one of those, its sequence number.
    found: Renumbering = field(default_factory=Renumbering)
    #: The batch's rows that equal one of the log which is to stay.
    known: Spans = field(default_factory=Spans)
    #: Those that equal one which is to be read again, by its stamp.
    again: dict[Stamp, Spans] = field(default_factory=dict)


def match_rows(
    stored: Iterator[pa.Table],
    staged: StagedBatch,
    parts: Collection[int],
    columns: Collection[str],
    exclude: Exclude,
    read_again: Spans,
) -> Matches:
    """Pairs each row with at most one that has the same values in `columns`.

    The stored rows have the columns that `exclude` reads, INGESTED and AS_OF.
    """
    compared, as_of = [], dict[int, int | None]()
    with HashPartitions(4) as hashes, _SpanSorter(0, staged.count) as found, _SpanSorter(0, staged.count) as places:
        for rows in stored:
            rows = rows.filter(~exclude(rows))
            numbers, ingested = rows[SEQUENCE].to_numpy(), _micros(rows[INGESTED])
            compared.append(Spans.of(numbers))
            hashes.write(_entries(hash_rows(rows, columns), numbers, _STORED, ingested))
            firsts = np.flatnonzero(starts_run(ingested))
            as_of |= zip(ingested[firsts].tolist(), rows[AS_OF].take(firsts).cast(pa.int64()).to_pylist(), strict=True)
        if not any(compared):
            return Matches()
        for part in parts:
            for numbers, rows in staged.tables(part):
                hashes.write(_entries(hash_rows(rows, columns), numbers, part, 0)[~exclude(rows)])
        for entries in hashes.partitions(_ENTRIES_AT_ONCE):
            values, numbers, origins, ingested = entries.view(np.int64).T
            old, new = pair_equal(values, numbers, origins == _STORED)
            found.add(numbers[new], numbers[old] - numbers[new])
            places.add(numbers[new], np.where(read_again.contains(numbers[old]), ingested[old], INT_MIN))
        by_time = places.by_label()
        known = by_time.pop(INT_MIN, Spans())
        again = {(moment, as_of[moment]): spans for moment, spans in by_time.items()}
        return Matches(Spans.union(compared), found.as_shifts(), known, again)


def stamped_columns(source: Source) -> dict[str, DType]:
    """What `match_rows` needs of the log."""
    return source.input_columns | _STAMP_COLUMNS


@dataclass(frozen=True)
class SnapshotChanges:
    #: The batch's rows that the table has already, or that a later row of the batch hides.
    unchanged: Spans
    #: Those that are dated before the row or the delete that they follow, and so hold from the snapshot's time.
    retimed: Spans
    excluded: Spans
    #: The log's rows and deletes that the snapshot would have stored, had they not been there.
    relied_on: Spans
    #: The last row of each key that the snapshot lacks.
    missing: Spans
    #: The rows of the log that a row of the batch was compared with, and differs from.
    changed: Spans
    #: Those of `relied_on` that are deletes of keys which the snapshot lacks.
    still_missing: Spans
    #: Those of `relied_on` that came with another time than the snapshot has for them.
    misdated: Spans


def compare_snapshot(
    source: Source, stored: StoredRows, staged: StagedBatch, at: int, exclude: Exclude
) -> SnapshotChanges:
    """Compares all of a batch with the table as of `at`. A key whose rows are excluded stays as it is."""
    needed = None
    if stored.contents is not None and stored.contents.rows > staged.count * _LONG_HISTORY:
        # Without their values all rows are equal, so this finds those that matter, and no others are read in full.
        changes = _compare_table(source, stored, None, staged, at, exclude, [])
        needed = changes.changed | changes.relied_on | changes.missing
    values = [name for name in source.input_columns if name != source.time]
    return _compare_table(source, stored, needed, staged, at, exclude, values)


def _compare_table(
    source: Source,
    stored: StoredRows,
    spans: Spans | None,
    staged: StagedBatch,
    at: int,
    exclude: Exclude,
    values: list[str],
) -> SnapshotChanges:
    def entries_of(rows: pa.Table, numbers: Numbers, origin: Numbers | int, *times: Numbers | int) -> Entries:
        low = np.sum([hash_values(rows[name], f"key {name}") for name in source.keys[-1]], axis=0)
        # A delete has no values.
        content = (hash_rows(rows, values) | np.uint64(1)) * ~is_delete(source, rows)
        return _entries(hash_rows(rows, source.keys[-1]), low, content, numbers, origin, *times)

    with HashPartitions(7) as hashes, _SpanSorter(0, stored.end) as old, _SpanSorter(0, staged.count) as new:
        columns = {name: source.columns[name] for name in (*source.keys[-1], *values)} | deciding_columns(source)
        for rows in stored.tables(columns | {AS_OF: DType.DATETIME}, spans):
            as_of = _micros(rows[AS_OF])
            times = (rows[TIME].to_numpy(), as_of) if source.time else (as_of, _micros(rows[INGESTED]))
            hashes.write(entries_of(rows, rows[SEQUENCE].to_numpy(), _STORED, *times))
        for part in range(len(staged.spans)):
            for numbers, rows in staged.tables(part):
                moments = _micros(rows[source.time]) if source.time else at
                hashes.write(entries_of(rows, numbers, exclude(rows).astype(np.int64), moments, 0))
        for entries in hashes.partitions(_ENTRIES_AT_ONCE):
            if len(entries):
                _compare_keys(entries.view(np.int64), at, source.time is not None, old, new)
        places, sequences = new.by_label(), old.by_label()
    return SnapshotChanges(
        places[_DROPPED],
        places[_RETIMED],
        places[_EXCLUDED],
        sequences[_RELIED_ON] | sequences[_STILL_MISSING],
        sequences[_MISSING],
        sequences[_CHANGED],
        sequences[_STILL_MISSING],
        sequences[_MISDATED],
    )


def _compare_keys(entries: Numbers, at: int, has_time: bool, old: _SpanSorter, new: _SpanSorter) -> None:
    """Compares all the rows of some keys. The stored entries come first, and both kinds are in their order."""
    entries = entries[np.lexsort((entries[:, 1], entries[:, 0]))]
    high, low, contents, numbers, origins, times, ingested = entries.T
    is_first = starts_run(high) | starts_run(low)
    keys, is_stored, is_new = np.cumsum(is_first) - 1, origins == _STORED, origins == 0
    if not has_time:
        # These are the times that `versions.stored_rows` gives.
        firsts = np.minimum.reduceat(np.where(is_stored, ingested, INT_MAX), np.flatnonzero(is_first))
        times = np.where(times > INT_MIN, times, np.where(ingested == firsts[keys], STATIC_TIME, ingested))
    order = np.lexsort((times, keys))
    moments = np.empty_like(keys)
    moments[order] = np.cumsum(starts_run(keys[order]) | starts_run(times[order])) - 1

    def last(groups: Numbers, among: Mask) -> Numbers:
        """For each entry, the last of its group that is among those, or -1."""
        chosen, lasts = order[among[order]], np.full(len(groups), -1)
        chosen = chosen[starts_run(groups[chosen][::-1])[::-1]]
        lasts[groups[chosen]] = chosen
        return lasts[groups]

    itself, current = np.arange(len(keys)), last(keys, is_stored & (times <= at))
    holds, is_hidden = last(keys, is_new & (times <= at)) == itself, is_new & (last(moments, is_new) != itself)
    # The row that is to hold is compared with the one that does, and any other with the stored row of its own time.
    other = np.where(holds, current, last(moments, is_stored))
    has_other = is_new & ~is_hidden & (other >= 0)
    is_same = has_other & (contents == contents[other]) & ((times <= times[other]) | (not has_time))
    new.add(numbers[is_same | is_hidden], _DROPPED)
    new.add(numbers[has_other & ~is_same & (times < times[other])], _RETIMED)
    new.add(numbers[origins > 0], _EXCLUDED)
    is_missing = (current == itself) & (last(keys, ~is_stored) < 0)
    old.add(numbers[other[has_other]], np.where(is_same[has_other], _RELIED_ON, _CHANGED))
    if has_time:
        # Here the last word is AS_OF, the time that a redated row came with.
        first_times = np.where(ingested > INT_MIN, ingested, times)
        old.add(numbers[other[is_same & (times != first_times[other])]], _MISDATED)
    old.add(numbers[is_missing], np.where(contents[is_missing] == 0, _STILL_MISSING, _MISSING))


def _entries(*words: NDArray[np.integer] | int) -> Entries:
    return np.column_stack([word.astype(np.uint64) for word in np.broadcast_arrays(*words)])


def _micros(times: pa.ChunkedArray) -> Numbers:
    micros: Numbers = times.cast(pa.int64()).fill_null(INT_MIN).to_numpy()
    return micros
