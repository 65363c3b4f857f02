"""Commits a batch: its files are written first, and one transaction then decides what counts and lists them."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import ConflictError
from fulmen.planner.arrow import arrow_type
from fulmen.platform.eventlog.draft import Draft, drafting
from fulmen.platform.eventlog.folder import FILE_BYTES, Folder
from fulmen.platform.eventlog.ids import BatchIds, IdIndex, Repeats
from fulmen.platform.eventlog.manifest import Manifest, Receipt, Transaction, hashed, new_generation
from fulmen.platform.eventlog.records import MOST_EXAMPLES, Appended, Batch, Contents, LogFile, Part, PartOutcome
from fulmen.platform.source import INGESTED, Source


def append(
    manifest: Manifest,
    folder: Folder,
    source: Source,
    parts: Sequence[Part],
    before_commit: Callable[[], object] | None,
) -> Appended:
    with manifest.transaction() as begun:
        _checked_contents(begun, source)
        known = _known_parts(begun, source.name, parts)
    with drafting(manifest, folder, source.name, begun) as draft, BatchIds(source.id) as ids:
        #: Part `p` has the batch's rows from `bounds[p]` up to `bounds[p + 1]`.
        bounds = [0]
        files = []
        for rows in _in_files(_tables(source, parts, known, bounds)):
            files.append(draft.write(rows, source.time))
            ids.add(rows)
        if before_commit is not None:
            before_commit()
        with manifest.transaction(write=True) as writing:
            return _commit(writing, draft, source, parts, bounds, files, ids)


def _commit(
    manifest: Transaction,
    draft: Draft,
    source: Source,
    parts: Sequence[Part],
    bounds: list[int],
    files: list[LogFile],
    ids: BatchIds,
) -> Appended:
    contents = _checked_contents(manifest, source)
    # Looked up again, since another writer may have brought the same receipt meanwhile.
    known = _known_parts(manifest, source.name, parts)
    spans = list(pairwise(bounds))
    skipped = np.array([span for span, was in zip(spans, known, strict=True) if was is not None], np.int64).ravel()
    repeats = IdIndex(manifest.connection, source.name).add(ids, skipped)
    differing = repeats.rows[repeats.differs]
    examples = [differing[slice(*differing.searchsorted(span))][:MOST_EXAMPLES].tolist() for span in spans]
    values = _ids_at(draft.folder, source, files, [row for rows in examples for row in rows])
    files = _without(draft, source, files, skipped, repeats)

    now = time.time_ns() // 1000
    outcomes, receipts = [], dict[str, Receipt]()
    for part, was, span, shown in zip(parts, known, spans, examples, strict=True):
        if was is not None:
            outcomes.append(PartOutcome(False, first_rows=receipts.get(part.receipt or "", was).rows))
            continue
        first, end = repeats.rows.searchsorted(span).tolist()
        rows, differ = span[1] - span[0] - (end - first), int(repeats.differs[first:end].sum())
        outcomes.append(PartOutcome(True, rows, end - first, differ, [values[row] for row in shown], rows))
        if part.receipt is not None:
            expires_at = None if part.receipt_lifetime is None else now + part.receipt_lifetime
            receipts[part.receipt] = Receipt(_digest(part), rows, expires_at)
    manifest.add_receipts(source.name, receipts)
    batch = _list(manifest, draft.folder, source, contents, files, now) if files else None
    draft.keep(manifest, files)
    return Appended(outcomes, batch)


def _checked_contents(manifest: Transaction, source: Source) -> Contents | None:
    contents = manifest.contents(source.name)
    if contents is not None:
        contents.check(source)
    return contents


def _digest(part: Part) -> bytes | None:
    return b"".join(_hashes(part)) or None


def _hashes(part: Part) -> list[bytes]:
    return [hashed(digest) for digest in (part.digest, part.bytes_digest) if digest is not None]


def _is_repeat(part: Part, was: Receipt) -> bool:
    return was.digest == _digest(part) or any(one in (was.digest or b"") for one in _hashes(part))


def _known_parts(manifest: Transaction, source: str, parts: Sequence[Part]) -> list[Receipt | None]:
    seen: dict[str, Receipt] = {}
    known: list[Receipt | None] = []
    for part in parts:
        was = None
        if part.receipt is not None:
            was = seen.get(part.receipt) or manifest.receipt(source, part.receipt)
            seen[part.receipt] = was or Receipt(_digest(part), 0)
        if was is not None and not _is_repeat(part, was):
            raise ConflictError(
                f"{source} has already taken other rows under this idempotency key, so these were not stored. "
                "Send new rows under a new key."
            )
        known.append(was)
    return known


def _tables(
    source: Source, parts: Sequence[Part], known: list[Receipt | None], bounds: list[int]
) -> Iterator[pa.Table]:
    """Adds to `bounds` as each part ends."""
    schema = pa.schema({name: arrow_type(dtype) for name, dtype in source.input_columns.items()})
    count = 0
    for part, was in zip(parts, known, strict=True):
        if was is None:
            for rows in [part.rows] if isinstance(part.rows, pa.Table) else part.rows:
                count += rows.num_rows
                chosen = rows.select(schema.names).replace_schema_metadata()
                yield chosen if chosen.schema == schema else chosen.cast(schema)
        bounds.append(count)


def _in_files(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Small tables share a file, and a large one is cut up."""
    held: list[pa.Table] = []
    size = 0
    for rows in tables:
        step = max(1, rows.num_rows * FILE_BYTES // max(1, rows.nbytes))
        for start in range(0, rows.num_rows, step):
            piece = rows.slice(start, step)
            if held and size + piece.nbytes > FILE_BYTES:
                yield pa.concat_tables(held)
                held, size = [], 0
            held.append(piece)
            size += piece.nbytes
    if held:
        yield pa.concat_tables(held)


def _placed(files: list[LogFile]) -> Iterator[tuple[int, LogFile]]:
    """Each file, after the place in the batch of its first row."""
    start = 0
    for file in files:
        yield start, file
        start += file.rows


def _ids_at(folder: Folder, source: Source, files: list[LogFile], rows: list[int]) -> dict[int, Any]:
    values: dict[int, Any] = {}
    for start, file in _placed(files):
        own = [row for row in rows if start <= row < start + file.rows]
        if own and source.id is not None:
            column = folder.read_stored(file.path, [source.id])[source.id]
            values |= {row: column[row - start].as_py() for row in own}
    return values


def _without(
    draft: Draft, source: Source, files: list[LogFile], skipped: NDArray[np.int64], repeats: Repeats
) -> list[LogFile]:
    """Writes again each file that has both rows that count and rows that do not."""
    if not (len(skipped) or len(repeats.rows)):
        return files
    kept_files = []
    for start, file in _placed(files):
        kept = skipped.searchsorted(np.arange(start, start + file.rows), "right") % 2 == 0
        kept[repeats.rows[slice(*repeats.rows.searchsorted([start, start + file.rows]))] - start] = False
        if kept.all():
            kept_files.append(file)
        elif kept.any():
            kept_files.append(draft.write(draft.folder.read_stored(file.path).filter(kept), source.time))
    return kept_files


def _list(
    manifest: Transaction, folder: Folder, source: Source, contents: Contents | None, files: list[LogFile], now: int
) -> Batch:
    """Numbers the files' rows on from the log's position."""
    first = manifest.head.position + 1
    numbered = [
        replace(file, first_sequence=first + start, last_sequence=first + start + file.rows - 1, ingested_at=now)
        for start, file in _placed(files)
    ]
    batch = Batch(uuid.uuid4().hex, numbered[-1].last_sequence)
    manifest.add_files(source.name, numbered)
    manifest.add_batch(source.name, batch, now)
    contents = widened(contents or Contents(source.name, source.time, source.columns, batch, source.id), source)
    newest = None if source.time is None else folder.newest(numbered, source.time, contents.newest)
    rows = contents.rows + sum(file.rows for file in files)
    manifest.put_contents(replace(contents, latest=batch, rows=rows, newest=newest))
    return batch


def widened(contents: Contents, source: Source) -> Contents:
    """Any other new column is null in old rows, but the log knows when it took them, and the online store does not."""
    gains_ingested = INGESTED in source.columns and INGESTED not in contents.columns
    generation = new_generation() if gains_ingested else contents.generation
    return replace(contents, columns=contents.columns | source.columns, generation=generation)
