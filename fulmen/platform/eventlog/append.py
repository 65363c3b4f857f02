"""Appends a batch to the log, all or nothing.

1. With no lock held, the batch's rows are written to files, and their ids are hashed. A part whose load key the source
   has already taken is not read. The caller's rules may then revise the batch by what the log holds.
2. One transaction on the manifest decides what counts. It looks up the load keys again, has the rules revise the batch
   again if the source has changed, removes the rows that the batch replaces, and looks up the ids. A file that has
   repeats is written again without them, and they are kept as `repeats.py` says.
3. The same transaction numbers all the rows and lists the files. Its commit makes them part of the log.

With `append_ahead`, a small batch is a write-ahead file, and that transaction is all that is synced.
"""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from fulmen.errors import ConflictError
from fulmen.operators.types import INT_MAX, DType
from fulmen.planner.arrow import arrow_type
from fulmen.planner.layout import SEQUENCE, TOMBSTONE
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex, Repeats
from fulmen.platform.eventlog.deletion import REPLACE
from fulmen.platform.eventlog.files import (
    FILE_BYTES,
    WRITE_AHEAD_BYTES,
    LogFile,
    LogFolder,
    shadow_of,
    split_into_files,
    write_ahead_file,
)
from fulmen.platform.eventlog.manifest import Batch, Contents, LoadRecord, LogManifest, ManifestTransaction, hashed
from fulmen.platform.eventlog.pending import PendingFiles, WriteAheadFiles
from fulmen.platform.eventlog.promotion import RowChange
from fulmen.platform.eventlog.repeats import CopyTable
from fulmen.platform.eventlog.spans import Numbers, Renumbering, Spans
from fulmen.platform.source import AS_OF, INGESTED, Source

MAX_EXAMPLES = 10

_NO_SPANS, _NO_RENUMBERING = Spans(), Renumbering()
_OPTIONAL_FIELDS = pa.field(TOMBSTONE, pa.bool_()), pa.field(AS_OF, arrow_type(DType.DATETIME))


@dataclass
class PlainRows:
    """A few rows as Python's values. Arrow takes as long for one row as for twenty, so parts are converted together."""

    row_type: pa.StructType
    values: list[tuple[Any, ...]]

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[pa.Table]:
        yield self.table()

    def table(self) -> pa.Table:
        return pa.Table.from_batches([pa.RecordBatch.from_struct_array(pa.array(self.values, self.row_type))])


@dataclass(frozen=True)
class BatchPart:
    """Some rows of a batch: the source's `input_columns`, in their canonical types, perhaps with TOMBSTONE or AS_OF."""

    #: An exception from an iterable aborts the whole batch.
    rows: pa.Table | Iterable[pa.Table]
    #: Names an idempotency key. A source takes the rows of one load key once. With None they always count.
    load_key: str | None = None
    #: A digest of the content. A known load key with another digest is a conflict.
    digest: str | None = None
    #: For how many microseconds, at least, the load key is remembered. None is for ever.
    load_key_lifetime: int | None = None
    #: A digest of the bytes that the rows were read from. If it equals the remembered one, `digest` may differ.
    bytes_digest: str | None = None


@dataclass(frozen=True)
class PartOutcome:
    """What became of one part of a batch."""

    #: False if its load key was known.
    counted: bool
    #: The rows that this call added.
    rows: int = 0
    #: Rows left out, since an earlier one has their id.
    repeated_ids: int = 0
    #: Those of them that do not equal that earlier row.
    differing_ids: int = 0
    differing_examples: list[Any] = field(default_factory=list)
    #: What the part added when it first counted.
    first_rows: int = 0
    #: The sequence numbers that it took, and those of the batch under which nothing is kept.
    span: tuple[int, int] = field(default=(0, 0), compare=False)
    unused: Spans = field(default=_NO_SPANS, compare=False)

    @property
    def sequences(self) -> Spans:
        """Those of the rows that this call added, and of its repeats that were kept."""
        return Spans(self.span) - self.unused


class Listing(NamedTuple):
    """What one commit added to the manifest."""

    #: The source's batch before this one.
    previous: Batch | None
    contents: Contents
    files: list[LogFile]


@dataclass(frozen=True)
class Appended:
    """The outcome of an append."""

    parts: list[PartOutcome]
    #: None if it changed nothing.
    batch: Batch | None = None
    #: Which of the source's batches it is, counted from 1.
    number: int | None = None
    committed_at: int = 0
    #: The rows of the log that it took the place of.
    removed_rows: int = 0
    #: The earlier repeats that count since then.
    promoted_rows: int = 0
    #: The first sequence number that it took. One that changed nothing may still have reserved some.
    first_sequence: int = field(default=0, compare=False)
    #: Enough for an online store that has all earlier batches to apply this one.
    listing: Listing | None = field(default=None, repr=False, compare=False)

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def repeated_ids(self) -> int:
        return sum(part.repeated_ids for part in self.parts)

    @property
    def differing_ids(self) -> int:
        return sum(part.differing_ids for part in self.parts)

    @property
    def differing_examples(self) -> list[Any]:
        return [example for part in self.parts for example in part.differing_examples][:MAX_EXAMPLES]


class StagedBatch:
    """A batch's rows in files that are not listed yet. A row's place is its number among them, from 0.

    Its offset is how far its sequence number will be from the batch's first. No row gets an offset in `gaps`.
    """

    def __init__(self, folder: LogFolder, ids: BatchIds, gaps: Spans = _NO_SPANS) -> None:
        self.files: list[LogFile] = []
        #: The first place of each part, and the one after its last.
        self.spans: list[tuple[int, int]] = []
        self.ids, self.count, self.gaps = ids, 0, gaps
        self.offsets = Renumbering.packing(Spans([0, INT_MAX // 2]) - gaps).inverse() if gaps else _NO_RENUMBERING
        #: Whether some rows have a time of ingest already.
        self.is_stamped = False
        self._folder = folder

    @cached_property
    def _read(self) -> Callable[[str], pa.Table]:
        return lru_cache(maxsize=1)(self._folder.read_stored)

    def write(self, pending: PendingFiles, source: Source, parts: Iterable[Iterable[pa.Table]]) -> None:
        start = 0
        for names, alike in groupby(self._counted(parts), lambda rows: rows.column_names):
            self.is_stamped |= INGESTED in names
            for rows in split_into_files(alike, FILE_BYTES):
                self.files.append(pending.write(rows, source.time))
                self.ids.add(rows.append_column(SEQUENCE, [self.offsets(np.arange(start, start + len(rows)))]))
                start += len(rows)

    def write_ahead(self, source: Source, rows: pa.Table, part_rows: Iterable[int]) -> None:
        self.spans, self.count = list(pairwise(accumulate(part_rows, initial=0))), rows.num_rows
        if rows.num_rows:
            self.files.append(write_ahead_file(rows, source.time))
            self.ids.add(rows)

    def span(self, start: int, stop: int, first: int) -> tuple[int, int]:
        """The sequence numbers that the rows between two places reach over, if the batch starts at `first`."""
        if self.offsets is _NO_RENUMBERING:
            return first + start, first + stop
        low, high = (first + self.offsets(np.array([start, max(start, stop - 1)]))).tolist()
        return low, high + (start < stop)

    def tables(self, part: int) -> Iterator[tuple[Numbers, pa.Table]]:
        """A part's rows, each table after its places."""
        first, end = self.spans[part]
        for offset, file in _with_offsets(self.files):
            start, stop = max(first, offset), min(end, offset + file.rows)
            if start < stop:
                yield np.arange(start, stop), self._read(file.path).slice(start - offset, stop - start)

    def _counted(self, parts: Iterable[Iterable[pa.Table]]) -> Iterator[pa.Table]:
        for tables in parts:
            start = self.count
            for rows in tables:
                self.count += rows.num_rows
                yield rows
            self.spans.append((start, self.count))


class Revision(NamedTuple):
    """What some rules make of a batch."""

    #: The rows to store for each part. None if they are those that were staged.
    parts: Sequence[Iterable[pa.Table]] | None
    #: The offsets that those leave free, for rows that the log has already.
    gaps: Spans
    #: The rows of the log that the batch takes the place of.
    removed: Spans
    #: Whether it is a batch even if it adds no row.
    is_batch: bool
    #: Runs last in the transaction that commits.
    record: Callable[[ManifestTransaction, Appended], None]


class BatchRules(Protocol):
    """Decides what a batch stores, by what the log has already."""

    def look(self, manifest: ManifestTransaction) -> bool:
        """Reads what it needs of the manifest. False if nothing of that has changed since it last looked."""

    def revise(self, staged: StagedBatch) -> Revision: ...


def append_batch(
    manifest: LogManifest,
    folder: LogFolder,
    source: Source,
    parts: Sequence[BatchPart],
    before_commit: Callable[[], object] | None,
    in_transaction: Callable[[ManifestTransaction], object] | None,
    rules: BatchRules | None,
) -> Appended:
    with manifest.transaction() as begun:
        _checked_contents(begun, source)
        earlier_loads = _earlier_loads(begun, source.name, parts, rules)
    with PendingFiles(manifest, folder, source.name, begun) as pending, ExitStack() as stack:

        def stage(tables: Iterable[Iterable[pa.Table]], gaps: Spans = _NO_SPANS) -> StagedBatch:
            staged = StagedBatch(folder, stack.enter_context(BatchIds.of(source)), gaps)
            staged.write(pending, source, tables)
            return staged

        def revise() -> tuple[StagedBatch, Revision | None]:
            revision = None if rules is None or any(earlier_loads) else rules.revise(read)
            if revision is None or revision.parts is None:
                return read, revision
            return stage(revision.parts, revision.gaps), revision

        schema = input_schema(source)
        read = stage(
            () if earlier else _tables_of(part, schema) for part, earlier in zip(parts, earlier_loads, strict=True)
        )
        staged, revision = revise()
        if before_commit is not None:
            before_commit()
        with manifest.transaction(write=True) as writing:
            if in_transaction is not None:
                in_transaction(writing)
            contents = _checked_contents(writing, source)
            # Another writer may have committed the same load key while the files were written.
            unread, earlier_loads = earlier_loads, _earlier_loads(writing, source.name, parts, rules)
            # A part that was not read stays a repeat, even if its key has been undone or has expired since.
            earlier_loads = [now or before for now, before in zip(earlier_loads, unread, strict=True)]
            if rules is not None and (any(earlier_loads) or rules.look(writing)):
                staged, revision = revise()
            return _commit(writing, pending, source, contents, parts, earlier_loads, staged, revision)


def append_ahead(
    manifest: LogManifest,
    folder: LogFolder,
    source: Source,
    parts: Sequence[BatchPart],
    in_transaction: Callable[[ManifestTransaction], object] | None,
) -> Appended:
    """A batch that is too large for a write-ahead file, or is not read yet, is appended in the usual way."""
    given = [part.rows for part in parts if isinstance(part.rows, PlainRows | pa.Table)]
    if not 0 < len(given) == len(parts) or (rows := _joined_if_small(given, input_schema(source))) is None:
        return append_batch(manifest, folder, source, parts, None, in_transaction, None)
    with BatchIds.of(source) as ids:
        staged = StagedBatch(folder, ids)
        staged.write_ahead(source, rows, map(len, given))
        with manifest.transaction(write=True) as writing:
            if in_transaction is not None:
                in_transaction(writing)
            contents = _checked_contents(writing, source)
            earlier_loads = _earlier_loads(writing, source.name, parts, None)
            pending = WriteAheadFiles(manifest, folder, source.name, writing)
            return _commit(writing, pending, source, contents, parts, earlier_loads, staged, None)


def _joined_if_small(parts: Sequence[PlainRows | pa.Table], schema: pa.Schema) -> pa.Table | None:
    """None if the rows are too many for a write-ahead file, or have other columns than the schema."""
    tables: list[pa.Table] = []
    for row_type, alike in groupby(parts, lambda rows: rows.row_type if isinstance(rows, PlainRows) else None):
        if row_type is None:
            tables += alike
        else:
            tables.append(PlainRows(row_type, [row for rows in alike for row in rows.values]).table())
    # This size is quick to tell, and too large if the rows are a slice of others.
    size = sum([rows.get_total_buffer_size() for rows in tables])
    if size > WRITE_AHEAD_BYTES or any(rows.schema != schema for rows in tables):
        return None
    return (tables[0] if len(tables) == 1 else pa.concat_tables(tables)).combine_chunks()


def input_schema(source: Source) -> pa.Schema:
    return _schema_of(tuple(source.input_columns.items()))


@lru_cache(maxsize=1024)
def _schema_of(columns: tuple[tuple[str, DType], ...]) -> pa.Schema:
    return pa.schema({name: arrow_type(dtype) for name, dtype in columns})


def _tables_of(part: BatchPart, schema: pa.Schema) -> Iterator[pa.Table]:
    for rows in [part.rows] if isinstance(part.rows, pa.Table) else part.rows:
        wanted = schema
        if rows.num_columns > len(schema):
            wanted = pa.schema([*schema, *(field for field in _OPTIONAL_FIELDS if field.name in rows.column_names)])
        chosen = rows.select(wanted.names).replace_schema_metadata()
        yield chosen if chosen.schema == wanted else chosen.cast(wanted)


def _commit(
    manifest: ManifestTransaction,
    pending: PendingFiles,
    source: Source,
    contents: Contents | None,
    parts: Sequence[BatchPart],
    earlier_loads: list[LoadRecord | None],
    staged: StagedBatch,
    revision: Revision | None,
) -> Appended:
    position, change = manifest.head.position, None
    if contents is not None and revision is not None and revision.removed:
        change = RowChange(manifest, pending, contents, REPLACE)
        change.remove(revision.removed)
        contents, position = change.contents, max(position, change.contents.latest.last_sequence)
    first, now = position + 1, _commit_time(source, contents)
    spans, count = [staged.span(*places, first) for places in staged.spans], staged.count + len(staged.gaps)
    skipped = Spans([span for span, earlier in zip(spans, earlier_loads, strict=True) if earlier is not None])
    gaps = Spans(first + staged.gaps.edges) if count > staged.count else _NO_SPANS
    starts = np.array([first, *(span[0] for span in spans[1:])])
    repeats = IdIndex(manifest.connection, source.name).add(staged.ids, starts, skipped)
    repeated = _repeated_in_parts(pending.folder, source, staged, first, spans, repeats)
    files = _store_rows(manifest, pending, source, staged, first, now, skipped, repeats)
    unused = Spans.of(repeats.sequences[repeats.originals == 0]) | gaps if len(repeats.sequences) else gaps

    is_batch = bool(files or len(repeats.sequences) or change or (revision is not None and revision.is_batch))
    number = (1 if contents is None else contents.batch_count + 1) if is_batch else None
    outcomes, new_loads = [], dict[str, LoadRecord]()
    for part, earlier, places, span, (repeated_ids, differing_ids, shown) in zip(
        parts, earlier_loads, staged.spans, spans, repeated, strict=True
    ):
        if earlier is not None:
            outcomes.append(PartOutcome(False, first_rows=new_loads.get(part.load_key or "", earlier).rows))
            continue
        added = places[1] - places[0] - repeated_ids
        outcomes.append(PartOutcome(True, added, repeated_ids, differing_ids, shown, added, span, unused))
        if part.load_key is not None:
            expires_at = None if part.load_key_lifetime is None else now + part.load_key_lifetime
            new_loads[part.load_key] = LoadRecord(_digest(part), added, expires_at, number)
    manifest.add_loads(source.name, new_loads)
    appended = Appended(outcomes, committed_at=now, first_sequence=first)
    if is_batch:
        listing = _list_files(manifest, pending.folder, source, contents, files, position, count, now)
        appended = Appended(outcomes, listing.contents.latest, number, now, first_sequence=first, listing=listing)
        if change is not None:
            change.contents = listing.contents
            change.finish(replacing=Spans([first, first + count]))
            removed, promoted = change.removed_rows, len(change.added)
            appended = replace(appended, removed_rows=removed, promoted_rows=promoted, listing=None)
    elif gaps:
        manifest.set_head(position=position + count)
    if revision is not None:
        revision.record(manifest, appended)
    pending.keep(manifest, files)
    return appended


def _repeated_in_parts(
    folder: LogFolder, source: Source, staged: StagedBatch, first: int, spans: list[tuple[int, int]], repeats: Repeats
) -> list[tuple[int, int, list[Any]]]:
    """Of each part: how many rows repeat an id, how many of those differ, and the first few of their ids."""
    if not len(repeats.sequences):
        return [(0, 0, []) for _ in spans]
    differing, place_of = repeats.sequences[repeats.differs], staged.offsets.inverse()
    by_part = [place_of(differing[slice(*differing.searchsorted(span))] - first) for span in spans]
    ids = _ids_at(folder, source, staged.files, [row for rows in by_part for row in rows[:MAX_EXAMPLES].tolist()])
    counts = np.diff(repeats.sequences.searchsorted(spans)).ravel().tolist()
    return [
        (count, len(rows), [ids[row] for row in rows[:MAX_EXAMPLES].tolist()])
        for count, rows in zip(counts, by_part, strict=True)
    ]


def _commit_time(source: Source, contents: Contents | None) -> int:
    """Where the time of ingest orders the rows, it rises from batch to batch even if the writers' clocks differ."""
    now = time.time_ns() // 1000
    if contents is None or contents.ingested_at is None or not (source.time is None or source.updated_at == INGESTED):
        return now
    return max(now, contents.ingested_at + 1)


def _checked_contents(manifest: ManifestTransaction, source: Source) -> Contents | None:
    contents = manifest.contents(source.name)
    if contents is not None:
        contents.check(source)
    return contents


def _earlier_loads(
    manifest: ManifestTransaction, source: str, parts: Sequence[BatchPart], rules: BatchRules | None
) -> list[LoadRecord | None]:
    """For each part, the load that it repeats, in the log or earlier in the batch. None for a part that is new.

    A batch with rules is one caller's, so a key stands for all of its parts.
    """
    seen: dict[str, LoadRecord] = {}
    loads: list[LoadRecord | None] = []
    for part in parts:
        earlier = None
        if part.load_key is not None:
            earlier = seen.get(part.load_key) or manifest.load(source, part.load_key)
            seen[part.load_key] = earlier or LoadRecord(_digest(part), 0)
        if earlier is not None and not _has_same_content(part, earlier):
            raise ConflictError(
                f"{source} has already taken other rows under this idempotency key, so these were not stored. "
                "Send new rows under a new key."
            )
        loads.append(earlier)
    if rules is not None and any(loads):
        return [earlier or LoadRecord(None, 0) for earlier in loads]
    return loads


def _has_same_content(part: BatchPart, earlier: LoadRecord) -> bool:
    return earlier.digest == _digest(part) or any(digest in (earlier.digest or b"") for digest in _hashes(part))


def _digest(part: BatchPart) -> bytes | None:
    return b"".join(_hashes(part)) or None


def _hashes(part: BatchPart) -> list[bytes]:
    return [hashed(digest) for digest in (part.digest, part.bytes_digest) if digest is not None]


def _with_offsets(files: list[LogFile]) -> Iterator[tuple[int, LogFile]]:
    """Each file, with the place of its first row in the batch."""
    start = 0
    for file in files:
        yield start, file
        start += file.rows


def _ids_at(folder: LogFolder, source: Source, files: list[LogFile], rows: list[int]) -> dict[int, Any]:
    """The ids of some rows, by their places in the batch."""
    values: dict[int, Any] = {}
    for start, file in _with_offsets(files):
        inside = [row for row in rows if start <= row < start + file.rows]
        if inside and source.id is not None:
            column = folder.stored(file, [source.id])[source.id]
            values |= {row: column[row - start].as_py() for row in inside}
    return values


def _store_rows(
    manifest: ManifestTransaction,
    pending: PendingFiles,
    source: Source,
    staged: StagedBatch,
    first: int,
    now: int,
    skipped: Spans,
    repeats: Repeats,
) -> list[LogFile]:
    """Numbers the rows from `first`, and keeps the repeats. Returns files with the rows that count, to be listed.

    The manifest has one run of numbers and one time of ingest for a batch's own file. So a file is written again if it
    loses rows, if numbers are reserved among them, or if they bring their own times.
    """
    files = []
    for place, file in _with_offsets(staged.files):
        start, stop = staged.span(place, place + file.rows, first)
        here = slice(*repeats.sequences.searchsorted([start, stop]))
        is_one_run = here.start == here.stop and stop - start == file.rows and not skipped.meets(start, stop - 1)
        if is_one_run and not staged.is_stamped:
            files.append(replace(file, first_sequence=start, last_sequence=stop - 1, ingested_at=now))
            continue
        numbers = first + staged.offsets(np.arange(place, place + file.rows))
        sequences, originals = repeats.sequences[here], repeats.originals[here]
        rows, places = _numbered(pending.folder.stored(file), numbers, now), numbers.searchsorted(sequences)
        counts = ~skipped.contains(numbers)
        counts[places] = False
        if counts.any():
            files.append(pending.write(rows.filter(counts), source.time))
        if (is_shadowed := originals == sequences).any():
            shadowed = [pending.write(rows.take(places[is_shadowed]), source.time)]
            manifest.add_files(shadow_of(source.name), shadowed)
            pending.keep(manifest, shadowed)
        copies = np.column_stack([sequences, originals, rows[INGESTED].cast(pa.int64()).to_numpy()[places]])
        CopyTable(manifest, source.name).add(copies[(originals > 0) & ~is_shadowed])
    return files


def _numbered(rows: pa.Table, numbers: Numbers, now: int) -> pa.Table:
    """With SEQUENCE, and with INGESTED for the rows that have none."""
    moment = pa.scalar(now, arrow_type(DType.DATETIME))
    ingested = rows[INGESTED].fill_null(moment) if INGESTED in rows.column_names else pa.repeat(moment, len(rows))
    rows = rows.select([name for name in rows.column_names if name != INGESTED])
    return rows.append_column(SEQUENCE, pa.array(numbers)).append_column(INGESTED, ingested)


def _list_files(
    manifest: ManifestTransaction,
    folder: LogFolder,
    source: Source,
    contents: Contents | None,
    files: list[LogFile],
    position: int,
    count: int,
    now: int,
) -> Listing:
    """Lists the files as one batch, which takes `count` sequence numbers after `position`, and at least one."""
    added = sum(file.rows for file in files)
    batch = Batch(secrets.token_hex(16), position + max(1, count))
    stored, previous = contents, None if contents is None else contents.latest
    contents = contents or Contents(source.name, source.time, source.columns, batch).with_shape_of(source)
    number = contents.batch_count + 1
    manifest.add_files(source.name, files)
    manifest.add_batch(source.name, batch, now, number, added, count - added)
    newest = None if source.time is None else folder.newest(files, source.time, contents.newest)
    contents = replace(
        contents.with_columns_of(source),
        latest=batch,
        batch_count=number,
        ingested_at=now,
        rows=contents.rows + added,
        newest=newest,
    )
    manifest.put_contents(contents, stored)
    return Listing(previous, contents, files)
