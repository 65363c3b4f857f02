"""Finds repeated rows by their ids.

The index of a source's stored ids is in the manifest, so it changes in the same transaction as the rows. Each row with
an id has an entry of four words: 128 bits of the id's hash, a hash of the whole row, and its sequence number, with a
mark if the row is shadowed (see `repeats.py`). An entry of format 1 has 0 for that number.

In a source with `updated_at`, the id and that column together stand for the id. Of rows that agree in both, the later
wins, so a row is a repeat only if it equals the last of them. With `fm.INGESTED` no row is a repeat, and there is no
entry.

An entry's first bits choose a bucket, and a bucket is a few segments of packed entries. A batch reads only the buckets
of its own ids and adds one segment to each. So a small batch costs little however many ids are stored, and a large one
costs a statement for each bucket, not for each id.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from numpy.typing import NDArray

from fulmen.planner.layout import SEQUENCE
from fulmen.platform.eventlog.hashing import Entries, HashPartitions, hash_rows, hash_values
from fulmen.platform.eventlog.manifest import Contents
from fulmen.platform.eventlog.schema import ids
from fulmen.platform.eventlog.spans import Numbers, Spans
from fulmen.platform.runtime.sql import Prepared
from fulmen.platform.source import INGESTED, Source

#: The words of an entry. Until its batch is numbered, ROW is a place in the batch.
HIGH, LOW, CONTENT, ROW = range(4)

_WORD = np.dtype("<u8")
_BUCKET_BITS = 17
_MAX_SEGMENTS = 8
_FEW_IDS = 256
_FULL_SHARE = 3 / 4
_SHADOWED = np.uint64(2**63)

_ids = ids.c
_IN_BUCKETS = _ids.source == sa.bindparam("name"), _ids.bucket.in_(sa.bindparam("buckets", expanding=True))
_SELECT = sa.select(_ids.bucket, _ids.entries, _ids.sequences)
_SEGMENTS = _SELECT.where(*_IN_BUCKETS)
_DELETE = ids.delete().where(*_IN_BUCKETS)
_IN_RANGE = _IN_BUCKETS[0], _ids.bucket.between(sa.bindparam("first"), sa.bindparam("last"))
_SEGMENTS_IN_RANGE, _DELETE_RANGE = Prepared(_SELECT.where(*_IN_RANGE)), Prepared(ids.delete().where(*_IN_RANGE))
_INSERT = Prepared(ids.insert())


class Repeats(NamedTuple):
    """The rows of a batch whose id an earlier row has, or that repeat a version."""

    #: In order.
    sequences: Numbers
    #: For each of them, whether its values differ from those of the row that counts.
    differs: NDArray[np.bool_]
    #: The first stored row that it equals, or itself if there is none. It is 0 if an earlier row of its own part has
    #: its id: those two only ever go together, so it can never count. That is never so of a version.
    originals: Numbers


_NO_REPEATS = Repeats(np.empty(0, np.int64), np.empty(0, np.bool_), np.empty(0, np.int64))


class Rivals(NamedTuple):
    """All the rows that have some ids, by id and then in order."""

    #: A number from 0 up for each id.
    groups: Numbers
    sequences: Numbers
    is_shadowed: NDArray[np.bool_]
    #: A hash of each row's values.
    contents: NDArray[np.uint64]


class BatchIds(HashPartitions):
    """The entries of some rows. A null id has none."""

    def __init__(self, column: str | None, updated_at: str | None = None) -> None:
        super().__init__(ROW + 1)
        self._column, self.updated_at = None if updated_at == INGESTED else column, updated_at
        self._rows = 0

    @classmethod
    def of(cls, source: Source | Contents) -> Self:
        return cls(source.id, source.updated_at)

    def add(self, rows: pa.Table, *, is_shadowed: bool = False) -> None:
        first, self._rows = self._rows, self._rows + rows.num_rows
        if self._column is None or self._column not in rows.column_names:
            return
        ids = rows[self._column]
        high, low = hash_values(ids, "high"), hash_values(ids, "low")
        if self.updated_at in rows.column_names:
            high += hash_values(rows[self.updated_at], "high version")
            low += hash_values(rows[self.updated_at], "low version")
        content = hash_rows(rows, set(rows.column_names) - {SEQUENCE, INGESTED})
        numbers = rows[SEQUENCE].to_numpy() if SEQUENCE in rows.column_names else np.arange(first, self._rows)
        words = numbers.astype(np.uint64)
        entries = np.column_stack([high, low, content, words | _SHADOWED if is_shadowed else words])
        self.write(entries[ids.is_valid().to_numpy()] if ids.null_count else entries)


class IdIndex:
    def __init__(self, connection: sa.Connection, source: str) -> None:
        self._connection, self._source = connection, source

    def add(self, batch: BatchIds, part_starts: Numbers, skipped: Spans) -> Repeats:
        """Adds a new batch, whose parts start at these sequence numbers. Its `skipped` rows are passed over."""
        found = []
        for placed in batch.partitions():
            entries = placed.copy()
            entries[:, ROW] += np.uint64(part_starts[0])
            if len(skipped.edges):
                entries = entries[~skipped.contains(_sequences(entries))]
            stored, crowded = self._read(entries)
            if len(earlier := _with_ids_of(entries, stored)) or _shares_an_id(entries):
                entries, repeats = _match(earlier, entries, part_starts, are_versions=batch.updated_at is not None)
                found.append(repeats)
            if len(crowded):
                self._delete(crowded)
                entries = np.concatenate([stored[np.isin(_buckets(stored), crowded)], entries])
            self._insert(entries)
        if not found:
            return _NO_REPEATS
        sequences, differs, originals = (np.concatenate(parts) for parts in zip(*found, strict=True))
        order = np.argsort(sequences)
        return Repeats(sequences[order], differs[order], originals[order])

    def insert(self, batch: BatchIds) -> None:
        """Adds rows that have their sequence numbers, whatever their ids."""
        for entries in batch.partitions():
            self._insert(entries)

    def clear(self) -> None:
        self._connection.execute(ids.delete().where(_ids.source == self._source))

    def remove(self, batch: BatchIds) -> Spans:
        """Returns the shadowed rows that the removed ones had kept from counting."""
        uncovered = [np.empty(0, np.int64)]
        for entries in batch.partitions():
            stored, counted = self._read(entries)[0], entries[entries[:, ROW] < _SHADOWED]
            goes = np.isin(stored[:, ROW], entries[:, ROW])
            # An entry of format 1 is known only by its hashes.
            old = np.flatnonzero(stored[:, ROW] == 0)
            goes[old] = np.isin(stored[old, LOW] ^ stored[old, CONTENT], counted[:, LOW] ^ counted[:, CONTENT])
            self._delete(_buckets_to_read(entries))
            self._insert(left := stored[~goes])
            uncovered.append(_sequences(_with_ids_of(counted, left[left[:, ROW] >= _SHADOWED])))
        return Spans.of(np.sort(np.concatenate(uncovered)))

    def rivals(self, batch: BatchIds) -> Iterator[Rivals]:
        """The stored rows that have the ids of a batch, for some ids at a time."""
        for entries in batch.partitions():
            found = _with_ids_of(entries, self._read(entries)[0])
            found = found[np.lexsort((_sequences(found), found[:, LOW], found[:, HIGH]))]
            groups = np.cumsum(_is_first_of_id(found)) - 1
            yield Rivals(groups, _sequences(found), found[:, ROW] >= _SHADOWED, found[:, CONTENT])

    def count_missing(self, entries: Entries) -> int:
        """How many of the entries have an id that no row which counts has here."""
        stored = self._read(entries)[0]
        return len(entries) - len(_with_ids_of(stored[stored[:, ROW] < _SHADOWED], entries))

    def _read(self, entries: Entries) -> tuple[Entries, NDArray[np.int64]]:
        """What the entries' buckets hold, and which of them are in too many segments."""
        buckets = _buckets_to_read(entries)
        if span := self._range_of(buckets):
            segments = _SEGMENTS_IN_RANGE.run(self._connection, span).fetchall()
        else:
            segments = self._connection.execute(_SEGMENTS, {"name": self._source, "buckets": buckets.tolist()}).all()
        hashes = np.frombuffer(b"".join([segment[1] for segment in segments]), _WORD).reshape(-1, ROW)
        stored = np.empty((len(hashes), ROW + 1), np.uint64)
        stored[:, :ROW] = hashes
        numbers = [segment[2] or bytes(len(segment[1]) // ROW) for segment in segments]
        stored[:, ROW] = np.frombuffer(b"".join(numbers), _WORD)
        counts = Counter([segment[0] for segment in segments])
        return stored, np.array(sorted(bucket for bucket, count in counts.items() if count >= _MAX_SEGMENTS), np.int64)

    def _delete(self, buckets: NDArray[np.int64]) -> None:
        if span := self._range_of(buckets):
            _DELETE_RANGE.run(self._connection, span)
        else:
            self._connection.execute(_DELETE, {"name": self._source, "buckets": buckets.tolist()})

    def _range_of(self, buckets: NDArray[np.int64]) -> dict[str, str | int] | None:
        """None unless the buckets, which are in order, are neighbours."""
        if not len(buckets) or buckets[-1] - buckets[0] >= len(buckets):
            return None
        return {"name": self._source, "first": int(buckets[0]), "last": int(buckets[-1])}

    def _insert(self, entries: Entries) -> None:
        if not len(entries):
            return
        entries = entries.take(entries[:, HIGH].argsort(kind="stable"), axis=0)
        all_buckets = _buckets(entries)
        (starts,) = np.concatenate([[True], all_buckets[1:] != all_buckets[:-1]]).nonzero()
        buckets = all_buckets[starts]
        hashes, numbers = entries[:, :ROW].astype(_WORD).tobytes(), entries[:, ROW].astype(_WORD).tobytes()
        spans = pairwise([*(starts * _WORD.itemsize).tolist(), len(numbers)])
        segments = [
            {
                "source": self._source,
                "bucket": bucket,
                "entries": hashes[ROW * start : ROW * stop],
                "sequences": numbers[start:stop],
            }
            for bucket, (start, stop) in zip(buckets.tolist(), spans, strict=True)
        ]
        _INSERT.run(self._connection, segments)


def _buckets(entries: Entries) -> NDArray[np.int64]:
    return (entries[:, HIGH] >> np.uint64(64 - _BUCKET_BITS)).astype(np.int64)


def _buckets_to_read(entries: Entries) -> NDArray[np.int64]:
    """Theirs, in order. If those nearly fill a range, then all of it, since a range is far quicker to ask for."""
    buckets = _buckets(entries)
    if len(buckets) < _FEW_IDS:
        return np.unique(buckets)
    buckets = np.flatnonzero(np.bincount(buckets - (first := buckets.min()))) + first
    return np.arange(first, buckets[-1] + 1) if len(buckets) > _FULL_SHARE * (buckets[-1] - first) else buckets


def _sequences(entries: Entries) -> Numbers:
    return (entries[:, ROW] & ~_SHADOWED).astype(np.int64)


def _with_ids_of(sought: Entries, entries: Entries) -> Entries:
    """Those of the entries whose id is sought."""
    if len(sought) == 1:
        is_sought = (entries[:, HIGH] == sought[0, HIGH]) & (entries[:, LOW] == sought[0, LOW])
        return entries.compress(is_sought, axis=0)
    # Most entries only share a bucket with one that is sought, and this filter drops them before any sort.
    rough = np.zeros(2**12 if len(sought) < _FEW_IDS else 2**20, np.bool_)
    rough[sought[:, LOW] & np.uint64(len(rough) - 1)] = True
    entries = entries.compress(rough[entries[:, LOW] & np.uint64(len(rough) - 1)], axis=0)
    for word in HIGH, LOW:
        if len(entries):
            known = np.sort(sought[:, word])
            nearest = known.take(known.searchsorted(entries[:, word]), mode="clip")
            entries = entries.compress(nearest == entries[:, word], axis=0)
    return entries


def _shares_an_id(entries: Entries) -> bool:
    """It is true, very rarely, of entries that do not."""
    return len(entries) > 1 and not np.diff(np.sort(entries[:, HIGH])).all()


def _is_first_of_id(entries: Entries) -> NDArray[np.bool_]:
    is_first = np.ones(len(entries), np.bool_)
    is_first[1:] = (entries[1:, HIGH] != entries[:-1, HIGH]) | (entries[1:, LOW] != entries[:-1, LOW])
    return is_first


def _match(earlier: Entries, entries: Entries, part_starts: Numbers, *, are_versions: bool) -> tuple[Entries, Repeats]:
    """Compares new entries with each other and with the earlier ones of their ids. Returns those that are to be stored.

    A row is compared with the first that has its id, or a version with the one before it.
    """
    both = np.concatenate([earlier, entries])
    # Within an id come the earlier rows that count, then the new ones, then the shadowed ones.
    order = np.lexsort((both[:, ROW], both[:, LOW], both[:, HIGH]))
    both, is_new = both[order], order >= len(earlier)
    sequences, contents, is_first = _sequences(both), both[:, CONTENT], _is_first_of_id(both)
    if are_versions:
        is_first[1:] |= contents[1:] != contents[:-1]
    firsts = np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
    is_repeat, parts = is_new & ~is_first, part_starts.searchsorted(sequences, "right")
    # An undo may move another version between two equal ones, and the second then counts.
    is_futile = is_repeat & (parts == np.roll(parts, 1)) & (not are_versions)

    originals = np.zeros(len(both), np.int64)
    kept = np.flatnonzero(~is_futile & (sequences > 0))
    kept = kept[np.lexsort((is_new[kept], contents[kept], firsts[kept]))]
    is_original = np.ones(len(kept), np.bool_)
    is_original[1:] = (firsts[kept[1:]] != firsts[kept[:-1]]) | (contents[kept[1:]] != contents[kept[:-1]])
    originals[kept] = sequences[kept[is_original]][np.cumsum(is_original) - 1]

    is_shadowed = is_repeat & (originals == sequences)
    both[is_shadowed, ROW] |= _SHADOWED
    repeats = Repeats(sequences[is_repeat], (contents != contents[firsts])[is_repeat], originals[is_repeat])
    return both[(is_new & is_first) | is_shadowed], repeats
