"""The index of the ids that a source has stored. It is in the manifest, so it changes with the rows or not at all.

An entry is three words: 128 bits of the id's hash, and a hash of its whole row. The first bits choose a bucket, and a
bucket is a few pieces of packed entries. A batch reads only the buckets of its own ids and adds one piece to each, so a
small one costs little however many ids are stored, and a large one costs a statement per bucket, not per id.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.planner.chunks import SEQUENCE
from fulmen.platform.eventlog import schema
from fulmen.platform.eventlog.fingerprints import hash_rows, hash_values
from fulmen.platform.source import INGESTED

#: A row of words for each id. ROW, its place in the batch, is not stored.
Entries = NDArray[np.uint64]
HIGH, LOW, CONTENT, ROW = range(4)

_WORD = np.dtype("<u8")
_BUCKET_BITS = 17
_MOST_PIECES = 8
#: A batch's ids are dealt out by their first byte, and worked through a few such shares at a time.
_SHARES = 256
_IDS_AT_ONCE = 2048
_SPILL_BYTES = 32 * 2**20

_ids = schema.ids.c
_IN_BUCKETS = _ids.source == sa.bindparam("name"), _ids.bucket.in_(sa.bindparam("buckets", expanding=True))
_PIECES = sa.select(_ids.bucket, _ids.entries).where(*_IN_BUCKETS)
_DELETE = schema.ids.delete().where(*_IN_BUCKETS)
_INSERT = schema.ids.insert()


@dataclass(frozen=True)
class Repeats:
    #: Places in the batch, sorted.
    rows: NDArray[np.int64]
    differs: NDArray[np.bool_]


class BatchIds:
    """The entries of any number of rows, in a temporary file once they are many. A null id has none."""

    def __init__(self, column: str | None) -> None:
        self._column = column
        self._file = tempfile.SpooledTemporaryFile(_SPILL_BYTES)  # noqa: SIM115  (closed in __exit__)
        self._runs: list[NDArray[np.int64]] = []
        self._count = self._rows = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, rows: pa.Table) -> None:
        first, self._rows = self._rows, self._rows + rows.num_rows
        if self._column not in rows.column_names:
            return
        ids = rows[self._column]
        content = hash_rows(rows, set(rows.column_names) - {SEQUENCE, INGESTED})
        places = np.arange(first, self._rows, dtype=np.uint64)
        entries = np.column_stack([hash_values(ids, "high"), hash_values(ids, "low"), content, places])
        shares = (entries[:, HIGH] >> np.uint64(56)).astype(np.uint8)
        order = np.argsort(shares, kind="stable")
        order = order[ids.is_valid().to_numpy()[order]]
        try:
            self._file.write(entries.take(order, axis=0).tobytes())
            self._file.flush()
        except OSError as error:
            raise StorageError(f"Cannot set a batch's ids aside in {tempfile.gettempdir()}: {error}") from error
        self._runs.append(self._count + np.searchsorted(shares[order], np.arange(_SHARES + 1)))
        self._count += len(order)

    def in_shares(self) -> Iterator[Entries]:
        """All entries of one bucket come together, in the order of their rows."""
        size = (ROW + 1) * _WORD.itemsize
        steps = min(_SHARES, 1 + self._count // _IDS_AT_ONCE) if self._count else 0
        for first, end in pairwise(np.linspace(0, _SHARES, steps + 1).astype(int)):
            parts = []
            for run in self._runs:
                self._file.seek(int(run[first]) * size)
                parts.append(self._file.read(int(run[end] - run[first]) * size))
            yield np.frombuffer(b"".join(parts), np.uint64).reshape(-1, ROW + 1)


class IdIndex:
    def __init__(self, connection: sa.Connection, source: str) -> None:
        self._connection, self._source = connection, source

    def add(self, batch: BatchIds, skipped: NDArray[np.int64]) -> Repeats:
        """Adds the ids that are new, and tells of the other rows. `skipped` has starts and stops of rows to omit."""
        rows, differs = [np.empty(0, np.int64)], [np.empty(0, np.bool_)]
        for entries in batch.in_shares():
            if len(skipped):
                entries = entries[skipped.searchsorted(entries[:, ROW].astype(np.int64), "right") % 2 == 0]
            stored, crowded = self._read(entries)
            entries, firsts, is_new = _match(stored, entries)
            rows.append(entries[~is_new, ROW].astype(np.int64))
            differs.append((entries[:, CONTENT] != firsts)[~is_new])
            new = entries[is_new, :ROW]
            if len(crowded):
                self._delete(crowded)
                new = np.concatenate([new, stored[np.isin(_buckets(stored), crowded)]])
            self._insert(new)
        order = np.argsort(np.concatenate(rows))
        return Repeats(np.concatenate(rows)[order], np.concatenate(differs)[order])

    def refill(self, batch: BatchIds) -> None:
        """For rows that were stored before their column became the id. Those that share one have an entry each."""
        self._connection.execute(schema.ids.delete().where(_ids.source == self._source))
        for entries in batch.in_shares():
            self._insert(entries[:, :ROW])

    def remove(self, batch: BatchIds) -> None:
        """By id and content, so an id stays for as long as any row has it. Equal rows always go together."""
        for entries in batch.in_shares():
            stored, _ = self._read(entries)
            self._delete(_distinct_buckets(entries))
            kept, _, is_other = _match(_toggle_content(entries), _toggle_content(stored))
            self._insert(_toggle_content(kept[is_other]))

    def count_missing(self, entries: Entries) -> int:
        return int(_match(self._read(entries)[0], entries)[2].sum())

    def _read(self, entries: Entries) -> tuple[Entries, NDArray[np.int64]]:
        """What the entries' buckets hold, and which of them are in too many pieces."""
        wanted = {"name": self._source, "buckets": _distinct_buckets(entries).tolist()}
        pieces = self._connection.execute(_PIECES, wanted).all()
        buckets, counts = np.unique(np.array([piece[0] for piece in pieces], np.int64), return_counts=True)
        stored = np.frombuffer(b"".join([piece[1] for piece in pieces]), _WORD).reshape(-1, ROW)
        return stored, buckets[counts >= _MOST_PIECES]

    def _delete(self, buckets: NDArray[np.int64]) -> None:
        self._connection.execute(_DELETE, {"name": self._source, "buckets": buckets.tolist()})

    def _insert(self, entries: Entries) -> None:
        if not len(entries):
            return
        entries = entries.take(np.argsort(entries[:, HIGH]), axis=0)
        every = _buckets(entries)
        starts = np.flatnonzero(np.diff(every, prepend=-1))
        buckets = every[starts]
        data, size = entries.astype(_WORD).tobytes(), ROW * _WORD.itemsize
        spans = pairwise([*(starts * size).tolist(), len(data)])
        pieces = [
            {"source": self._source, "bucket": bucket, "entries": data[start:stop]}
            for bucket, (start, stop) in zip(buckets.tolist(), spans, strict=True)
        ]
        self._connection.execute(_INSERT, pieces)


def _buckets(entries: Entries) -> NDArray[np.int64]:
    return (entries[:, HIGH] >> np.uint64(64 - _BUCKET_BITS)).astype(np.int64)


def _distinct_buckets(entries: Entries) -> NDArray[np.int64]:
    return np.flatnonzero(np.bincount(_buckets(entries)))


def _toggle_content(entries: Entries) -> Entries:
    """Mixes each row's content into its id, or takes it out again."""
    mixed = entries[:, :ROW].copy()
    mixed[:, LOW] ^= mixed[:, CONTENT]
    return mixed


def _match(earlier: Entries, entries: Entries) -> tuple[Entries, Entries, NDArray[np.bool_]]:
    """The entries in another order, the content of the first row with each one's id, and whether it is that row."""
    # Most stored entries share only a bucket with a new one.
    rough = np.zeros(2**20, np.bool_)
    rough[entries[:, LOW] & np.uint64(len(rough) - 1)] = True
    earlier = earlier[rough[earlier[:, LOW] & np.uint64(len(rough) - 1)]]
    both = np.concatenate([earlier[:, :ROW], entries[:, :ROW]])
    order = np.argsort(both[:, HIGH])
    high, low = both[order, HIGH], both[order, LOW]
    if (high[1:] == high[:-1]).any():
        # Far slower, but it keeps the rows of one id in their order.
        order = np.lexsort((both[:, LOW], both[:, HIGH]))
        high, low = both[order, HIGH], both[order, LOW]
    is_first = np.ones(len(order), np.bool_)
    is_first[1:] = (high[1:] != high[:-1]) | (low[1:] != low[:-1])
    firsts = both[order[is_first], CONTENT][np.cumsum(is_first) - 1]
    own = order >= len(earlier)
    return entries.take(order[own] - len(earlier), axis=0), firsts[own], is_first[own]
