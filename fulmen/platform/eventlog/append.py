"""Appends a batch to the log, all or nothing.

1. With no lock held, the batch's rows are written to files, and their ids are hashed. A part whose load key the source
   has already taken is not read.
2. One transaction on the manifest decides what counts: it looks up the load keys again, and then the ids. A file that
   has repeats is written again without them.
3. The same transaction numbers the rows and lists the files. Its commit makes them part of the log.
"""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import ConflictError
from fulmen.planner.arrow import arrow_type
from fulmen.planner.layout import TOMBSTONE
from fulmen.platform.eventlog.dedup import BatchIds, IdIndex, Repeats
from fulmen.platform.eventlog.files import FILE_BYTES, LogFile, LogFolder, split_into_files
from fulmen.platform.eventlog.manifest import Batch, Contents, LoadRecord, LogManifest, ManifestTransaction, hashed
from fulmen.platform.eventlog.pending import PendingFiles
from fulmen.platform.source import INGESTED, Source

MAX_EXAMPLES = 10


@dataclass(frozen=True)
class BatchPart:
    """Some rows of a batch: the source's `input_columns`, in their canonical types, and perhaps TOMBSTONE."""

    #: An exception from an iterable aborts the whole batch.
    rows: pa.Table | Iterable[pa.Table]
    #: Names a file or an idempotency key. A source takes the rows of one load key once. With None they always count.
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


@dataclass(frozen=True)
class Appended:
    """The outcome of an append."""

    parts: list[PartOutcome]
    #: None if it added no row.
    batch: Batch | None = None
    #: Which of the source's batches it is, counted from 1.
    number: int | None = None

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


def append_batch(
    manifest: LogManifest,
    folder: LogFolder,
    source: Source,
    parts: Sequence[BatchPart],
    before_commit: Callable[[], object] | None,
    in_transaction: Callable[[ManifestTransaction], object] | None,
) -> Appended:
    with manifest.transaction() as begun:
        _checked_contents(begun, source)
        earlier_loads = _earlier_loads(begun, source.name, parts)
    with PendingFiles(manifest, folder, source.name, begun) as pending, BatchIds.of(source) as ids:
        # Part `p` has the batch's rows from `bounds[p]` up to `bounds[p + 1]`.
        bounds = [0]
        files = []
        for _, alike in groupby(_read_parts(source, parts, earlier_loads, bounds), lambda rows: rows.num_columns):
            for rows in split_into_files(alike, FILE_BYTES):
                files.append(pending.write(rows, source.time))
                ids.add(rows)
        if before_commit is not None:
            before_commit()
        with manifest.transaction(write=True) as writing:
            if in_transaction is not None:
                in_transaction(writing)
            return _commit(writing, pending, source, parts, list(pairwise(bounds)), files, ids)


def _read_parts(
    source: Source, parts: Sequence[BatchPart], earlier_loads: list[LoadRecord | None], bounds: list[int]
) -> Iterator[pa.Table]:
    """The rows of the parts that are new. As each part ends, the number of rows so far is added to `bounds`."""
    schema = pa.schema({name: arrow_type(dtype) for name, dtype in source.input_columns.items()})
    with_tombstone = schema.append(pa.field(TOMBSTONE, pa.bool_()))
    count = 0
    for part, earlier in zip(parts, earlier_loads, strict=True):
        if earlier is None:
            for rows in [part.rows] if isinstance(part.rows, pa.Table) else part.rows:
                count += rows.num_rows
                wanted = with_tombstone if TOMBSTONE in rows.column_names else schema
                chosen = rows.select(wanted.names).replace_schema_metadata()
                yield chosen if chosen.schema == wanted else chosen.cast(wanted)
        bounds.append(count)


def _commit(
    manifest: ManifestTransaction,
    pending: PendingFiles,
    source: Source,
    parts: Sequence[BatchPart],
    spans: list[tuple[int, int]],
    files: list[LogFile],
    ids: BatchIds,
) -> Appended:
    contents = _checked_contents(manifest, source)
    # Another writer may have committed the same load key while the files were written.
    earlier_loads = _earlier_loads(manifest, source.name, parts)
    skipped_spans = [span for span, earlier in zip(spans, earlier_loads, strict=True) if earlier is not None]
    skipped = np.array(skipped_spans, np.int64).ravel()
    repeats = IdIndex(manifest.connection, source.name).add(ids, skipped)
    differing = repeats.rows[repeats.differs]
    examples = [differing[slice(*differing.searchsorted(span))][:MAX_EXAMPLES].tolist() for span in spans]
    example_ids = _ids_at(pending.folder, source, files, [row for rows in examples for row in rows])
    files = _drop_repeats(pending, source, files, skipped, repeats)

    now = _commit_time(source, contents)
    number = (1 if contents is None else contents.batch_count + 1) if files else None
    outcomes, new_loads = [], dict[str, LoadRecord]()
    for part, earlier, span, example_rows in zip(parts, earlier_loads, spans, examples, strict=True):
        if earlier is not None:
            outcomes.append(PartOutcome(False, first_rows=new_loads.get(part.load_key or "", earlier).rows))
            continue
        first, end = repeats.rows.searchsorted(span).tolist()
        added, differing_ids = span[1] - span[0] - (end - first), int(repeats.differs[first:end].sum())
        shown = [example_ids[row] for row in example_rows]
        outcomes.append(PartOutcome(True, added, end - first, differing_ids, shown, first_rows=added))
        if part.load_key is not None:
            expires_at = None if part.load_key_lifetime is None else now + part.load_key_lifetime
            new_loads[part.load_key] = LoadRecord(_digest(part), added, expires_at, number)
    manifest.add_loads(source.name, new_loads)
    batch = _list_files(manifest, pending.folder, source, contents, files, now) if files else None
    pending.keep(manifest, files)
    return Appended(outcomes, batch, number)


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


def _earlier_loads(manifest: ManifestTransaction, source: str, parts: Sequence[BatchPart]) -> list[LoadRecord | None]:
    """For each part, the load that it repeats, in the log or earlier in the batch. None for a part that is new."""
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
            column = folder.read_stored(file.path, [source.id])[source.id]
            values |= {row: column[row - start].as_py() for row in inside}
    return values


def _drop_repeats(
    pending: PendingFiles, source: Source, files: list[LogFile], skipped: NDArray[np.int64], repeats: Repeats
) -> list[LogFile]:
    """The files without the repeated rows and the spans in `skipped`. A file that loses some is written again."""
    if not (len(skipped) or len(repeats.rows)):
        return files
    kept_files = []
    for start, file in _with_offsets(files):
        kept = skipped.searchsorted(np.arange(start, start + file.rows), "right") % 2 == 0
        kept[repeats.rows[slice(*repeats.rows.searchsorted([start, start + file.rows]))] - start] = False
        if kept.all():
            kept_files.append(file)
        elif kept.any():
            kept_files.append(pending.write(pending.folder.read_stored(file.path).filter(kept), source.time))
    return kept_files


def _list_files(
    manifest: ManifestTransaction,
    folder: LogFolder,
    source: Source,
    contents: Contents | None,
    files: list[LogFile],
    now: int,
) -> Batch:
    """Numbers the files' rows on from the log's position, and lists them as one batch."""
    first = manifest.head.position + 1
    numbered = [
        replace(file, first_sequence=first + start, last_sequence=first + start + file.rows - 1, ingested_at=now)
        for start, file in _with_offsets(files)
    ]
    batch = Batch(uuid.uuid4().hex, numbered[-1].last_sequence)
    manifest.add_files(source.name, numbered)
    contents = contents or Contents(source.name, source.time, source.columns, batch).with_shape_of(source)
    contents = replace(contents, batch_count=contents.batch_count + 1, ingested_at=now)
    added = sum(file.rows for file in files)
    manifest.add_batch(source.name, batch, now, contents.batch_count, added)
    newest = None if source.time is None else folder.newest(numbered, source.time, contents.newest)
    rows = contents.rows + added
    manifest.put_contents(replace(contents.with_columns_of(source), latest=batch, rows=rows, newest=newest))
    return batch
