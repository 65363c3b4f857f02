"""Finds repeated rows by their ids.

The index of a source's stored ids is in the manifest, so it changes in the same transaction as the rows. An entry is
three words: 128 bits of the id's hash, and a hash of its whole row. The index stores these hashes, so the functions
that compute them are part of the log's format.

In a source with `updated_at`, the id and that column together stand for the id. Of rows that agree in both, the later
wins, so a row is a repeat only if it equals the last of them. Each such row that is stored has an entry, and a bucket
keeps them in the order in which they came. With `fm.INGESTED` no row is a repeat, and there is no entry.

An entry's first bits choose a bucket, and a bucket is a few segments of packed entries. A batch reads only the buckets
of its own ids and adds one segment to each. So a small batch costs little however many ids are stored, and a large one
costs a statement for each bucket, not for each id.
"""

import hashlib
import math
import struct
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.operators.types import DType
from fulmen.planner.arrow import ARROW_TYPES, dtype_of, is_valid, pack, parts_of_binary, words_of
from fulmen.planner.layout import SEQUENCE
from fulmen.platform.eventlog.manifest import Contents
from fulmen.platform.eventlog.schema import ids
from fulmen.platform.runtime.sql import Prepared
from fulmen.platform.source import INGESTED, Source

Hashes = NDArray[np.uint64]
#: A row of words for each id. ROW, its place in the batch, is not stored.
Entries = NDArray[np.uint64]
HIGH, LOW, CONTENT, ROW = range(4)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ALL_BITS = np.uint64(2**64 - 1)
#: Bounds the arrays that a column passes through, and keeps them in the processor's cache.
_BYTES_AT_ONCE = 2**17
_WORD = np.dtype("<u8")
_BUCKET_BITS = 17
_MAX_SEGMENTS = 8
#: A batch's ids are partitioned by the first byte of their hash, and are looked up a few partitions at a time.
_PARTITIONS = 256
_IDS_AT_ONCE = 2048
_FEW_IDS = 256
_FEW_VALUES, _FEW_BYTES = 16, 512
_SPILL_BYTES = 32 * 2**20
#: The content of an entry that no row is a repeat of.
_UNKNOWN = 0

_ids = ids.c
_IN_BUCKETS = _ids.source == sa.bindparam("name"), _ids.bucket.in_(sa.bindparam("buckets", expanding=True))
_SEGMENTS = sa.select(_ids.bucket, _ids.entries).where(*_IN_BUCKETS).order_by(_ids.bucket, _ids.piece)
_DELETE = ids.delete().where(*_IN_BUCKETS)
_SEGMENTS_OF_ONE = Prepared(
    sa.select(_ids.bucket, _ids.entries).where(_IN_BUCKETS[0], _ids.bucket == sa.bindparam("one")).order_by(_ids.piece)
)
_INSERT = Prepared(ids.insert())


def hash_values(column: pa.ChunkedArray, seed: str) -> Hashes:
    """64 bits for each value, unrelated to those under any other seed. A null has 0."""
    start = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little")
    if (values := _few_plain_values(column)) is not None:
        return np.array([_hash_value(value, start) for value in values], np.uint64)
    hashes = [np.empty(0, np.uint64)]
    for chunk in column.chunks:
        step = max(1, len(chunk) * _BYTES_AT_ONCE // max(1, chunk.nbytes))
        hashes += [_hash_array(chunk.slice(first, step), np.uint64(start)) for first in range(0, len(chunk), step)]
    return np.concatenate(hashes)


def hash_rows(rows: pa.Table, names: Iterable[str]) -> Hashes:
    """The order of the columns does not count, and a column that is null counts as one that is not there."""
    total = np.zeros(rows.num_rows, np.uint64)
    for name in names:
        total += hash_values(rows[name], f"column {name}")
    return total


def _few_plain_values(column: pa.ChunkedArray) -> list[Any] | None:
    """Python's values, with ints for times, if hashing them one by one is quicker than calling NumPy."""
    if len(column) > _FEW_VALUES or (kind := column.type) not in ARROW_TYPES.values():
        return None
    if kind == ARROW_TYPES[DType.DATETIME]:
        return [moment.value for moment in column]
    return column.to_pylist() if column.get_total_buffer_size() <= _FEW_BYTES else None


def _hash_value(value: int | float | str | None, seed: int) -> int:
    """What `_hash_each` gives for it."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return 0
    if isinstance(value, str):
        data, golden = value.encode(), int(_GOLDEN)
        words = enumerate((int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8)), 1)
        value = sum(_mix_word(word ^ _mix_word(place * golden + seed)) for place, word in words) + len(data) * golden
    elif isinstance(value, float):
        value = int.from_bytes(struct.pack("<d", value + 0.0), "little")
    return _mix_word(_mix_word(value ^ seed) + seed)


def _hash_array(array: pa.Array, seed: np.uint64) -> Hashes:
    if not pa.types.is_string(array.type):
        return _hash_each(array, seed)
    # Most text columns have few values.
    encoded = array.dictionary_encode(null_encoding="encode")
    hashes: Hashes = _hash_each(encoded.dictionary, seed).take(encoded.indices.to_numpy())
    return hashes


def _hash_each(array: pa.Array, seed: np.uint64) -> Hashes:
    dtype = dtype_of(array)
    if dtype.is_pooled:
        binary = pack(dtype, array)
        words, valid = _fold_bytes(*parts_of_binary(binary), seed), is_valid(binary)
    else:
        cells, valid = words_of(array)
        # Adding zero turns -0.0 into 0.0.
        words = (cells.view(np.float64) + 0.0 if pa.types.is_floating(array.type) else cells).view(np.uint64)
    return _mix(_mix(words ^ seed) + seed) * valid


def _fold_bytes(offsets: NDArray[np.int64], data: NDArray[np.uint8], seed: np.uint64) -> Hashes:
    """The sum, over each eight bytes of a value, of their hash under a key for their place."""
    lengths = np.diff(offsets)
    counts = (lengths + 7) // 8
    ends = np.cumsum(counts)
    places = np.arange(ends[-1]) - np.repeat(ends - counts, counts)
    padded = np.concatenate([data[offsets[0] : offsets[-1]], np.zeros(8, np.uint8)])
    word_at: Hashes = np.ndarray(len(padded) - 7, np.dtype("<u8"), padded, strides=(1,))
    words = word_at[np.repeat(offsets[:-1] - offsets[0], counts) + 8 * places]
    filled = counts > 0
    words[ends[filled] - 1] &= _ALL_BITS >> (-lengths[filled] % 8 * 8).astype(np.uint64)
    keys = _mix(np.arange(1, counts.max() + 1, dtype=np.uint64) * _GOLDEN + seed)
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_mix(words ^ keys[places]))])
    folded: Hashes = sums[ends] - sums[ends - counts] + lengths.astype(np.uint64) * _GOLDEN
    return folded


def _mix(words: Hashes) -> Hashes:
    """The finaliser of SplitMix64, which is one to one."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def _mix_word(word: int) -> int:
    """`_mix` of an int's lowest 64 bits."""
    word %= 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


@dataclass(frozen=True)
class Repeats:
    """The rows of a batch whose id an earlier row has, or that repeat a version."""

    #: Places in the batch, sorted.
    rows: NDArray[np.int64]
    #: For each of them, whether its values differ from those of the earlier row.
    differs: NDArray[np.bool_]


_NO_REPEATS = Repeats(np.empty(0, np.int64), np.empty(0, np.bool_))


class HashPartitions:
    """Any number of entries, partitioned by their first word, and in a temporary file once they are many."""

    def __init__(self, width: int) -> None:
        """An entry has `width` words."""
        self._width = width
        self._runs: list[NDArray[np.int64]] = []
        self._count = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.SpooledTemporaryFile(_SPILL_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "_file" in vars(self):
            self._file.close()

    def __len__(self) -> int:
        return self._count

    def write(self, entries: Entries) -> None:
        first_bytes = (entries[:, HIGH] >> np.uint64(56)).astype(np.uint8)
        order = np.argsort(first_bytes, kind="stable")
        try:
            self._file.write(entries.take(order, axis=0).tobytes())
            self._file.flush()
        except OSError as error:
            raise StorageError(f"Cannot set a batch's hashes aside in {tempfile.gettempdir()}: {error}") from error
        self._runs.append(self._count + np.searchsorted(first_bytes[order], np.arange(_PARTITIONS + 1)))
        self._count += len(order)

    def partitions(self, at_once: int = _IDS_AT_ONCE) -> Iterator[Entries]:
        """The entries, some at a time. Those whose first byte is equal come together, in the order of their writing."""
        size = self._width * _WORD.itemsize
        steps = min(_PARTITIONS, 1 + self._count // at_once) if self._count else 0
        for first, end in pairwise(step * _PARTITIONS // max(1, steps) for step in range(steps + 1)):
            parts = []
            for run in self._runs:
                self._file.seek(int(run[first]) * size)
                parts.append(self._file.read(int(run[end] - run[first]) * size))
            yield np.frombuffer(b"".join(parts), np.uint64).reshape(-1, self._width)


class BatchIds(HashPartitions):
    """The entries of the rows of a batch. A null id has none."""

    def __init__(self, column: str | None, updated_at: str | None = None) -> None:
        super().__init__(ROW + 1)
        self._column, self.updated_at = None if updated_at == INGESTED else column, updated_at
        self._rows = 0

    @classmethod
    def of(cls, source: Source | Contents) -> Self:
        return cls(source.id, source.updated_at)

    def add(self, rows: pa.Table) -> None:
        first, self._rows = self._rows, self._rows + rows.num_rows
        if self._column is None or self._column not in rows.column_names:
            return
        ids = rows[self._column]
        high, low = hash_values(ids, "high"), hash_values(ids, "low")
        if self.updated_at in rows.column_names:
            high += hash_values(rows[self.updated_at], "high version")
            low += hash_values(rows[self.updated_at], "low version")
        content = hash_rows(rows, set(rows.column_names) - {SEQUENCE, INGESTED})
        entries = np.column_stack([high, low, content, np.arange(first, self._rows, dtype=np.uint64)])
        self.write(entries[ids.is_valid().to_numpy()] if ids.null_count else entries)


class IdIndex:
    def __init__(self, connection: sa.Connection, source: str) -> None:
        self._connection, self._source = connection, source

    def add(self, batch: BatchIds, skipped: NDArray[np.int64]) -> Repeats:
        """Adds the ids that are new, and returns the other rows. `skipped` has starts and stops of rows to omit."""
        if not len(batch):
            return _NO_REPEATS
        rows, differs = [_NO_REPEATS.rows], [_NO_REPEATS.differs]
        for entries in batch.partitions():
            if len(skipped):
                entries = entries[skipped.searchsorted(entries[:, ROW].astype(np.int64), "right") % 2 == 0]
            stored, crowded = self._read(entries)
            entries, earlier, is_new = _match(stored, entries, are_versions=batch.updated_at is not None)
            rows.append(entries[~is_new, ROW].astype(np.int64))
            differs.append((entries[:, CONTENT] != earlier)[~is_new])
            new = entries[is_new, :ROW]
            if len(crowded):
                self._delete(crowded)
                new = np.concatenate([stored[np.isin(_buckets(stored), crowded)], new])
            self._insert(new)
        order = np.argsort(np.concatenate(rows))
        return Repeats(np.concatenate(rows)[order], np.concatenate(differs)[order])

    def refill(self, batch: BatchIds) -> None:
        """Builds the index anew, after the id column has changed. Rows that share an id have an entry each."""
        self._connection.execute(ids.delete().where(_ids.source == self._source))
        for entries in batch.partitions():
            self._insert(entries[:, :ROW])

    def remove(self, batch: BatchIds) -> None:
        """Matches by id and content, so an id stays for as long as any row has it. Equal rows always go together."""
        for entries in batch.partitions():
            stored, _ = self._read(entries)
            self._delete(_distinct_buckets(entries))
            if batch.updated_at is not None:
                self._insert(_without_versions(stored, entries))
                continue
            kept, _, is_other = _match(_toggle_content(entries), _toggle_content(stored))
            self._insert(_toggle_content(kept[is_other]))

    def count_missing(self, entries: Entries) -> int:
        return int(_match(self._read(entries)[0], entries)[2].sum())

    def _read(self, entries: Entries) -> tuple[Entries, NDArray[np.int64]]:
        """What the entries' buckets hold, and which of them are in too many segments."""
        name, buckets = self._source, _distinct_buckets(entries).tolist()
        if len(buckets) == 1:
            segments = _SEGMENTS_OF_ONE.run(self._connection, {"name": name, "one": buckets[0]}).fetchall()
        else:
            segments = self._connection.execute(_SEGMENTS, {"name": name, "buckets": buckets}).all()
        stored = np.frombuffer(b"".join([segment[1] for segment in segments]), _WORD).reshape(-1, ROW)
        counts = Counter([segment[0] for segment in segments])
        return stored, np.array([bucket for bucket, count in counts.items() if count >= _MAX_SEGMENTS], np.int64)

    def _delete(self, buckets: NDArray[np.int64]) -> None:
        self._connection.execute(_DELETE, {"name": self._source, "buckets": buckets.tolist()})

    def _insert(self, entries: Entries) -> None:
        if not len(entries):
            return
        entries = entries.take(entries[:, HIGH].argsort(kind="stable"), axis=0)
        all_buckets = _buckets(entries)
        (starts,) = np.concatenate([[True], all_buckets[1:] != all_buckets[:-1]]).nonzero()
        buckets = all_buckets[starts]
        data, size = entries.astype(_WORD).tobytes(), ROW * _WORD.itemsize
        spans = pairwise([*(starts * size).tolist(), len(data)])
        segments = [
            {"source": self._source, "bucket": bucket, "entries": data[start:stop]}
            for bucket, (start, stop) in zip(buckets.tolist(), spans, strict=True)
        ]
        _INSERT.run(self._connection, segments)


def _buckets(entries: Entries) -> NDArray[np.int64]:
    return (entries[:, HIGH] >> np.uint64(64 - _BUCKET_BITS)).astype(np.int64)


def _distinct_buckets(entries: Entries) -> NDArray[np.int64]:
    buckets = _buckets(entries)
    return np.unique(buckets) if len(buckets) < _FEW_IDS else np.flatnonzero(np.bincount(buckets))


def _toggle_content(entries: Entries) -> Entries:
    """Mixes each row's content into its id, or takes it out again."""
    mixed = entries[:, :ROW].copy()
    mixed[:, LOW] ^= mixed[:, CONTENT]
    return mixed


def _without_versions(stored: Entries, removed: Entries) -> Entries:
    """The stored entries, less one for each removed row. Which row of its version is then the last is not known."""
    both = np.concatenate([removed[:, :ROW], stored])
    order = np.lexsort((both[:, LOW], both[:, HIGH]))
    both, is_stored = both[order], order >= len(removed)
    is_first = np.r_[True, (both[1:, :CONTENT] != both[:-1, :CONTENT]).any(axis=1)][: len(both)]
    groups, starts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
    gone = np.bincount(groups[~is_stored], minlength=len(starts))[groups]
    both[gone > 0, CONTENT] = _UNKNOWN
    kept: Entries = both[np.arange(len(both)) - starts[groups] >= 2 * gone]
    return kept


def _match(
    earlier: Entries, entries: Entries, *, are_versions: bool = False
) -> tuple[Entries, Entries, NDArray[np.bool_]]:
    """The entries in another order, the content of the row that each is compared with, and whether it is new.

    That row is the first with its id, or for a version the one before it.
    """
    if len(entries) == 1 and not (earlier[:, LOW] == entries[0, LOW]).any():
        return entries, entries[:, CONTENT], np.ones(1, np.bool_)
    # Most stored entries only share a bucket with a new one, and this filter drops them before the sort.
    rough = np.zeros(2**12 if len(entries) < _FEW_IDS else 2**20, np.bool_)
    rough[entries[:, LOW] & np.uint64(len(rough) - 1)] = True
    earlier = earlier[rough[earlier[:, LOW] & np.uint64(len(rough) - 1)]]
    both = np.concatenate([earlier[:, :ROW], entries[:, :ROW]])
    order = np.argsort(both[:, HIGH])
    high, low = both[order, HIGH], both[order, LOW]
    if (high[1:] == high[:-1]).any():
        # This sort is far slower, but it keeps the rows of one id in their order.
        order = np.lexsort((both[:, LOW], both[:, HIGH]))
        high, low = both[order, HIGH], both[order, LOW]
    is_first = np.ones(len(order), np.bool_)
    is_first[1:] = (high[1:] != high[:-1]) | (low[1:] != low[:-1])
    if are_versions:
        contents = both[order, CONTENT]
        firsts = np.roll(contents, 1)
        is_first |= contents != firsts
    else:
        firsts = both[order[is_first], CONTENT][np.cumsum(is_first) - 1]
    is_new = order >= len(earlier)
    return entries.take(order[is_new] - len(earlier), axis=0), firsts[is_new], is_first[is_new]
