"""Keeps the rows that were left out for their ids, so that they can count once the row before them is undone.

Such a repeat has a sequence number like any row, and so belongs to its batch and its load. No reader sees it.

- A *copy* equals a row that is stored, its *original*. Only the two numbers and its time of ingest are kept, which is
  next to nothing for a run of rows. A copy whose original has been erased or purged stands for no row.
- Any other repeat is *shadowed*. It is kept whole, in files that the manifest lists beside those of its source, and
  has an entry in the index of ids. The versions of an event are never shadowed.

Of the rows with one id, the one with the lowest *rank* counts. That is its sequence number, unless `Ranks` has another.
`promotion.py` keeps this true when rows go or come back.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from fulmen.errors import StorageError
from fulmen.planner.layout import SEQUENCE
from fulmen.platform.eventlog import schema
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex
from fulmen.platform.eventlog.files import FILE_BYTES, LogFile, LogFolder, shadow_of, split_into_files
from fulmen.platform.eventlog.manifest import Contents, ManifestTransaction
from fulmen.platform.eventlog.pending import PendingFiles
from fulmen.platform.eventlog.spans import Numbers, Spans
from fulmen.platform.source import INGESTED

#: A row for each copy, with these columns.
Copies = Numbers
OWN, ORIGINAL, INGESTED_AT = range(3)
NO_COPIES: Copies = np.empty((0, 3), np.int64)

_WORD = np.dtype("<i8")
_copies, _ranks = schema.copies.c, schema.ranks.c


class CopyTable:
    """The copies of one source, in pieces."""

    def __init__(self, manifest: ManifestTransaction, source: str) -> None:
        self._connection, self._source = manifest.connection, source

    def add(self, copies: Copies) -> None:
        """They are in order."""
        if len(copies):
            row = {
                "source": self._source,
                "first_sequence": int(copies[0, OWN]),
                "last_sequence": int(copies[-1, OWN]),
                "first_original": int(copies[:, ORIGINAL].min()),
                "last_original": int(copies[:, ORIGINAL].max()),
                "copies": zlib.compress(np.diff(copies.T, prepend=0).astype(_WORD).tobytes()),
            }
            self._connection.execute(schema.copies.insert(), row)

    def among(self, spans: Spans, column: int = OWN) -> Iterator[Copies]:
        """The copies whose own number, or whose original, is in the spans."""
        for piece in self._pieces(spans, column):
            yield piece[spans.contains(piece[:, column])]

    def change(self, spans: Spans, column: int, changed: Callable[[Copies], Copies]) -> None:
        """Puts `changed(piece)` in place of each piece that has any of those."""
        for piece in self._pieces(spans, column):
            self._delete(_copies.last_sequence == int(piece[-1, OWN]))
            self.add(changed(piece))

    def check(self) -> None:
        """Raises StorageError if a piece cannot be read."""
        query = sa.select(_copies.copies).where(_copies.source == self._source)
        for data in self._connection.scalars(query):
            self._decoded(data)

    def forget_before(self, sequence: int) -> None:
        """The source has no row before this one any more."""
        self._delete(_copies.last_original < sequence)

    def _delete(self, condition: sa.ColumnElement[bool]) -> None:
        self._connection.execute(schema.copies.delete().where(_copies.source == self._source, condition))

    def _pieces(self, spans: Spans, column: int) -> Iterator[Copies]:
        if not spans:
            return
        by_original = _copies.first_original, _copies.last_original
        first, last = (_copies.first_sequence, _copies.last_sequence) if column == OWN else by_original
        query = sa.select(_copies.last_sequence, first, last).where(_copies.source == self._source)
        near = query.where(first < int(spans.edges[-1]), last >= int(spans.edges[0]))
        for key, *bounds in self._connection.execute(near.order_by(_copies.last_sequence)).all():
            if spans.meets(*bounds):
                stored = query.with_only_columns(_copies.copies).where(_copies.last_sequence == key)
                piece = self._decoded(self._connection.execute(stored).scalar_one())
                if spans.contains(piece[:, column]).any():
                    yield piece

    def _decoded(self, data: bytes) -> Copies:
        try:
            steps = np.frombuffer(zlib.decompress(data), _WORD)
        except zlib.error:
            raise StorageError(
                f"The manifest's record of repeats of {self._source} is damaged. Restore it from a backup."
            ) from None
        copies: Copies = steps.reshape(3, -1).cumsum(axis=1).T
        return copies


def copied_rows(pieces: Iterable[Copies], read: Callable[[Spans], Iterable[pa.Table]]) -> Iterator[pa.Table]:
    """The rows that copies stand for. `read` gives the stored rows in some spans, with SEQUENCE and INGESTED."""
    copies = np.concatenate([NO_COPIES, *pieces])
    copies = copies[copies[:, ORIGINAL].argsort(kind="stable")]
    originals = np.ascontiguousarray(copies[:, ORIGINAL])
    for rows in read(Spans.of(originals)):
        if not len(numbers := rows[SEQUENCE].to_numpy()):
            continue
        near = copies[slice(*originals.searchsorted([numbers[0], numbers[-1] + 1]))]
        near = near[near[:, OWN].argsort(kind="stable")]
        places = numbers.searchsorted(near[:, ORIGINAL])
        is_here = numbers[places] == near[:, ORIGINAL]
        copied = rows.take(places[is_here])
        for name, column in (SEQUENCE, OWN), (INGESTED, INGESTED_AT):
            values = pa.array(near[is_here, column]).view(rows[name].type)
            copied = copied.set_column(rows.column_names.index(name), name, values)
        yield copied


class Ranks:
    """The rows of one source whose turn among those with their id is not that of their sequence number."""

    def __init__(self, manifest: ManifestTransaction, source: str) -> None:
        self._connection, self._source = manifest.connection, source
        query = sa.select(_ranks.rank, _ranks.rows).where(_ranks.source == source).order_by(_ranks.piece)
        self._given = [(rank, Spans.from_bytes(rows)) for rank, rows in self._connection.execute(query)]

    def give(self, rows: Spans, rank: int) -> None:
        if rows:
            self._given.append((rank, rows))
            row = {"source": self._source, "rank": rank, "rows": rows.to_bytes()}
            self._connection.execute(schema.ranks.insert(), row)

    def ranked(self) -> Spans:
        return Spans.union(rows for _, rows in self._given)

    def of(self, sequences: Numbers) -> Numbers:
        ranks = sequences.copy()
        for rank, rows in self._given:
            ranks[rows.contains(sequences)] = rank
        return ranks


class ShadowedRows:
    """Those of one source, within a transaction that writes. Their entries in the index of ids change with them."""

    def __init__(self, manifest: ManifestTransaction, pending: PendingFiles, contents: Contents) -> None:
        self._manifest, self._pending, self._contents = manifest, pending, contents
        self._name, self._index = shadow_of(contents.source), IdIndex(manifest.connection, contents.source)

    def files(self, spans: Spans | None = None) -> list[LogFile]:
        return self._manifest.files(self._name) if spans is None else files_with(self._manifest, self._name, spans)

    def add(self, tables: Iterable[pa.Table]) -> None:
        with BatchIds.of(self._contents) as ids:
            for rows in tables:
                insert_rows(self._manifest, self._pending, self._name, rows, self._contents.time)
                ids.add(rows, is_shadowed=True)
            self._index.insert(ids)

    def remove(self, spans: Spans) -> list[LogFile]:
        """Returns the files that had any of the rows. They can still be read."""
        changed = []
        with BatchIds.of(self._contents) as ids:
            for file in self.files(spans):
                rows = self._pending.folder.read(file)
                if (goes := spans.contains(rows[SEQUENCE].to_numpy())).any():
                    ids.add(rows.filter(goes), is_shadowed=True)
                    left = [] if goes.all() else [self._pending.write(rows.filter(~goes), self._contents.time)]
                    self._manifest.replace_files(self._name, [file], left)
                    self._pending.keep(self._manifest, left)
                    changed.append(file)
            self._index.remove(ids)
        return changed


def files_with(manifest: ManifestTransaction, name: str, spans: Spans) -> list[LogFile]:
    """The whole files that may have rows in the spans."""
    between = manifest.files(name, int(spans.edges[0]) - 1, int(spans.edges[-1]) - 1) if spans else []
    return [replace(file, clip=None) for file in between if spans.meets(*file.span)]


def rows_in(folder: LogFolder, files: Sequence[LogFile], spans: Spans) -> Iterator[pa.Table]:
    """With every column, in tables that are not empty."""
    for rows in (folder.read(file) for file in files if spans.meets(*file.span)):
        if (is_wanted := spans.contains(rows[SEQUENCE].to_numpy())).any():
            yield rows.filter(is_wanted)


def insert_rows(
    manifest: ManifestTransaction, pending: PendingFiles, name: str, rows: pa.Table, time: str | None
) -> None:
    """Lists rows under the sequence numbers that they have. A file among whose rows some lie is written again."""
    numbers = rows[SEQUENCE].to_numpy()
    if not len(numbers):
        return

    def write(joined: pa.Table) -> list[LogFile]:
        written = [pending.write(piece, time) for piece in split_into_files([joined], FILE_BYTES)]
        pending.keep(manifest, written)
        return written

    done = 0
    for file in manifest.files(name, int(numbers[0]) - 1, int(numbers[-1])):
        start, stop = numbers.searchsorted([file.first_sequence, file.last_sequence + 1])
        manifest.add_files(name, write(rows[done:start]))
        if start < stop:
            both = pa.concat_tables([pending.folder.read(file), rows[start:stop]], promote_options="default")
            manifest.replace_files(name, [file], write(both.sort_by(SEQUENCE)))
        done = stop
    manifest.add_files(name, write(rows[done:]))
