"""Reads inputs by a source's declared types, and loads them into the event log and then the online store."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError, StorageError
from fulmen.operators.types import DAY, DType
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.records import BatchPart
from fulmen.platform.ingest.coerce import BadValue, RawColumn, flag, read_column
from fulmen.platform.ingest.folders import DUCKDB_NULL, HIVE_NULL, folder_columns, missing_columns
from fulmen.platform.ingest.formats import ColumnFormats, ReadOptions
from fulmen.platform.ingest.http import Body, read_body
from fulmen.platform.ingest.readers import FolderHeaders, InputFile, files_in, from_memory
from fulmen.platform.ingest.rejects import Reject, Rejects, cells_of
from fulmen.platform.ingest.rows import PROBLEM_COLUMN, Input, RawRows, Wanted, lacks_columns, misspelling_of
from fulmen.platform.ingest.values import show
from fulmen.platform.online.staleness import unacknowledged
from fulmen.platform.online.store import OnlineStore
from fulmen.platform.source import Source

# Reads one input by its declared types, block by block, and stops at a bad row or sets it aside.


@dataclass(frozen=True)
class Block:
    raw: RawRows
    #: Every declared column in its canonical type, for each row of `raw`. One that is absent is null.
    columns: dict[str, pa.ChunkedArray]
    #: The rows that were not set aside, unless that is all.
    kept: pa.Array | None

    def good(self, table: pa.Table) -> pa.Table:
        return table if self.kept is None else table.filter(self.kept)


def read_blocks(
    source: Input,
    blocks: Iterator[RawRows],
    types: Mapping[str, DType],
    never_null: Collection[str],
    options: ReadOptions,
    set_aside: Callable[[list[Reject]], None] | None,
) -> Iterator[Block]:
    """`blocks` are those of `source`. Gives only the ones that have a good row."""
    conventions = ColumnFormats(source, types, options)
    for raw in blocks:
        if not (raw.count or raw.broken):
            continue
        columns = {}
        problems: dict[int, dict[str, str]] = defaultdict(dict)
        for name, dtype in types.items():
            given = raw.columns[name] if name in raw.columns else pa.chunked_array([pa.nulls(raw.count)])
            found: dict[int, str] = {}
            try:
                collected = None if set_aside is None else found
                columns[name] = read_column(given, dtype, conventions.spelling(raw, name), collected)
                if name in never_null and columns[name].null_count:
                    flag(collected, columns[name].is_null(), partial(_missing_time, given))
            except BadValue as bad:
                found[bad.row] = str(bad)
            for row, text in found.items():
                problems[row][name] = text
        if not problems and not raw.broken:
            yield Block(raw, columns, None)
            continue
        if set_aside is None:
            raise _first_error(source.name, raw, problems)
        set_aside(_rejected(source.name, raw, columns, problems))
        if len(problems) < raw.count:
            yield Block(raw, columns, pa.array(np.isin(np.arange(raw.count), list(problems), invert=True)))


def _missing_time(given: RawColumn, row: int) -> str:
    (value,) = cells_of(given, [row])
    cause = f": {show(value)} counts as null" if isinstance(value, str) and value else ""
    return f"the time is missing, and every row needs one{cause}"


def _first_error(name: str, raw: RawRows, problems: Mapping[int, Mapping[str, str]]) -> InputError:
    errors = [(row.number, f"{name}, {raw.unit} {row.number}: {row.problem}") for row in raw.broken]
    errors += [(raw.number(row), _describe(name, raw, row, texts)) for row, texts in sorted(problems.items())]
    return InputError(min(errors, key=lambda error: error[0])[1])


def _rejected(
    name: str, raw: RawRows, columns: Mapping[str, pa.ChunkedArray], problems: Mapping[int, Mapping[str, str]]
) -> list[Reject]:
    rows = sorted(problems)
    given = {column: cells_of(values, rows) for column, values in raw.columns.items()}
    read = {column: cells_of(values, rows) for column, values in columns.items()}
    found = [
        (row.number, Reject(f"{name}, {raw.unit} {row.number}: {row.problem}. It reads: {row.text}", {}, {}))
        for row in raw.broken
    ]
    for position, row in enumerate(rows):
        good = {column: cells[position] for column, cells in read.items() if column not in problems[row]}
        others = {column: cells[position] for column, cells in given.items() if column not in good}
        found.append((raw.number(row), Reject(_describe(name, raw, row, problems[row]), good, others)))
    return [reject for _, reject in sorted(found, key=lambda each: each[0])]


def _describe(name: str, raw: RawRows, row: int, texts: Mapping[str, str]) -> str:
    causes = "; ".join(f'column "{column}": {text}' for column, text in texts.items())
    return f"{name}, {raw.unit} {raw.number(row)}, {causes}"


def names_in(source: Input, first: RawRows, sought: Collection[str]) -> list[str] | None:
    """The input's columns, or None if it is empty. Records are read on for as long as a `sought` field is missing."""
    names = dict.fromkeys(first.names)
    has_rows = bool(first.count)
    if first.form == "records" and not all(name in names for name in sought):
        for block in source.blocks():
            names |= dict.fromkeys(block.names)
            has_rows |= bool(block.count)
            if all(name in names for name in sought):
                break
    return list(names) if names or has_rows else None


# Makes each input into a part of a batch: a source's rows, and the receipt by which they count once.

SetAside = Callable[[list[Reject]], None] | None

_NO_OPTIONS = ReadOptions()
#: Senders make a key for every batch, so these cannot be kept for ever.
_HTTP_KEY_LIFETIME = 7 * DAY


class SourceRows:
    """One input as tables of a source's columns. `ignored` and `absent` are complete once all have been read."""

    def __init__(
        self,
        source: Source,
        given: Input,
        optional: Collection[str],
        options: ReadOptions,
        set_aside: SetAside,
        folder_headers: Iterable[Collection[str]] = (),
    ) -> None:
        self.input, self._folder_headers = given, folder_headers
        self.ignored: list[str] = []
        self.absent: list[str] = []
        self._source, self._optional, self._options, self._set_aside = source, optional, options, set_aside

    def __iter__(self) -> Iterator[pa.Table]:
        source, declared = self._source, self._source.input_columns
        blocks = self.input.blocks()
        first = next(blocks)
        required = [name for name in declared if name not in self._optional]
        names = names_in(self.input, first, required)
        if first.form == "records":
            # Records may leave a field out. But a row is useless without these, and a near miss is a typo.
            essential = essential_columns(source)
            lacking = [name for name in required if name not in (names or ())]
            required = [name for name in lacking if name in essential or misspelling_of(name, names or (), declared)]
        if names is not None and (missing := missing_columns(required, names, self._folder_headers, source)):
            raise lacks_columns(self.input.name, missing, f"by {source.name}", names, declared)

        seen = dict.fromkeys(first.names)
        blocks = chain([first], blocks)
        del first
        times = [name for name in (source.time, source.available_at) if name in declared]
        for block in read_blocks(self.input, blocks, declared, times, self._options, self._set_aside):
            seen |= dict.fromkeys(block.raw.names)
            self.absent = [name for name in declared if name not in seen]
            yield block.good(pa.table(block.columns))
        self.ignored = [name for name in seen if name not in declared and name != PROBLEM_COLUMN]


def essential_columns(source: Source) -> set[str]:
    return set(filter(None, [source.time, source.id, source.available_at, *chain.from_iterable(source.keys)]))


@dataclass(frozen=True)
class Prepared:
    part: BatchPart
    ignored: list[str]
    absent: list[str]
    notes: list[str]


def prepare(
    source: Source,
    data: object,
    *,
    optional: Collection[str] = (),
    options: ReadOptions | None = None,
    idempotency_key: str | None = None,
    set_aside: SetAside = None,
) -> Prepared:
    """Reads and checks all of a `Body`, or of rows in memory. Touches no store."""
    options = options or _NO_OPTIONS
    rows = SourceRows(source, open_in_memory(source, data, options), optional, options, set_aside)
    tables = list(rows)
    part = BatchPart(pa.concat_tables(tables) if tables else [])
    if idempotency_key is not None:
        part = BatchPart(part.rows, key_receipt(idempotency_key), _digest(tables))
        if isinstance(data, Body):
            # The same bytes give other values once a column that they hold has been released.
            bytes_digest = hashlib.sha256(data.content).hexdigest()
            part = replace(part, receipt_lifetime=_HTTP_KEY_LIFETIME, bytes_digest=bytes_digest)
    return Prepared(part, rows.ignored, rows.absent, list(rows.input.notes))


def open_in_memory(source: Source, data: object, options: ReadOptions) -> Input:
    wanted = Wanted(source.input_columns)
    return read_body(data, wanted, options.encoding) if isinstance(data, Body) else from_memory(data, wanted)


def key_receipt(idempotency_key: object) -> str:
    if not isinstance(idempotency_key, str) or not idempotency_key or not idempotency_key.isprintable():
        raise InputError("An idempotency key is printable text, and not empty.")
    return f"key:{idempotency_key}"


def _digest(tables: Sequence[pa.Table]) -> str:
    """Of the values alone: not of how they are chunked, what lies under a null, or a column that is all null."""
    digest = hashlib.sha256()
    table = pa.concat_tables(tables) if tables else pa.table({})
    for name in sorted(table.column_names):
        values = table[name].drop_null()
        if not len(values):
            continue
        digest.update(repr(name).encode() + table[name].is_null().to_numpy().tobytes())
        if pa.types.is_string(values.type):
            digest.update(pc.binary_length(values).to_numpy().tobytes())
            for chunk in values.chunks:
                digest.update("".join(chunk.to_pylist()).encode())
        else:
            digest.update((pc.list_flatten(values) if pa.types.is_nested(values.type) else values).to_numpy().tobytes())
    return digest.hexdigest()


# Loads rows into the event log, and from there into the online store.

#: Hears how many good rows have been read, and what share of the files' bytes (0 for other data), then 1 at the end.
Progress = Callable[[int, float], None]


@dataclass(frozen=True)
class IngestReport:
    source: str
    #: Added by this call.
    rows: int
    #: In the input, but not declared.
    ignored_columns: list[str]
    #: Lacking in an input that may leave them out, and so stored as null.
    absent_columns: list[str]
    #: Their content had been loaded before.
    skipped_files: list[str]
    #: Rows left out because an earlier one has their `id`.
    repeated_ids: int = 0
    #: Those of them whose other values differ from that row's, and the first few of their IDs.
    differing_ids: int = 0
    differing_examples: list[Any] = field(default_factory=list)
    #: Set aside in the file of rejects.
    rejected_rows: int = 0
    #: The idempotency key had been used for the same content, so nothing was added.
    replayed: bool = False
    #: How the input was read, where that is not plain.
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def ingest(
    source: Source,
    data: object,
    log: EventLog,
    store: OnlineStore,
    before_commit: Callable[[Collection[str]], None] | None = None,
    optional: Collection[str] = (),
    *,
    options: ReadOptions | None = None,
    rejects: object = None,
    idempotency_key: str | None = None,
    progress: Progress | None = None,
) -> IngestReport:
    """Stores all of `data` as one batch, or none of it. With `rejects`, bad rows go to that file and the rest count.

    `before_commit` runs once the input has proved good, and gets the columns that will be ignored. Any input may lack
    the `optional` columns.
    """
    options = options or ReadOptions()
    files = files_in(data, Wanted(source.input_columns), options)
    aside = None if rejects is None else Rejects(rejects, [file.path for file in files or ()], options)
    batch = _BatchLoader(source, optional, options, aside, progress)

    def finish_reading() -> None:
        if before_commit is not None:
            before_commit(set(batch.ignored))
        # First, so that no crash leaves a file counted as loaded while its bad rows are nowhere.
        if aside is not None:
            aside.publish()
        if progress is not None:
            progress(batch.rows_read, 1.0)

    try:
        parts = batch.of_memory(data, idempotency_key) if files is None else batch.of_files(files, idempotency_key, log)
        appended = log.append(source, [part for _, part in parts], before_commit=finish_reading)
    finally:
        if aside is not None:
            aside.close()
    # The log has the last word: another process may have loaded a file meanwhile.
    repeats = [path for (path, _), outcome in zip(parts, appended.parts, strict=True) if not outcome.counted]
    try:
        with unacknowledged(log, source.name, appended.batch):
            store.catch_up(log, [source])
    except StorageError as error:
        raise StorageError(
            f"The rows are safe in the event log, so do not load them again, but they are not served yet. {error}"
        ) from error
    return IngestReport(
        source.name,
        rows=appended.rows,
        ignored_columns=list(batch.ignored),
        absent_columns=list(batch.absent),
        skipped_files=[str(path) for path in (*batch.skipped, *repeats) if path is not None],
        repeated_ids=appended.repeated_ids,
        differing_ids=appended.differing_ids,
        differing_examples=list(appended.differing_examples),
        rejected_rows=0 if aside is None else aside.count,
        replayed=None in repeats,
        notes=[*batch.notes, *(() if aside is None else aside.notes)],
    )


class _BatchLoader:
    """Makes one call's parts, each with its file if it has one, and gathers what is learnt as the log reads them."""

    def __init__(
        self,
        source: Source,
        optional: Collection[str],
        options: ReadOptions,
        aside: Rejects | None,
        progress: Progress | None,
    ) -> None:
        self._source, self._optional, self._options, self._progress = source, optional, options, progress
        self._set_aside = None if aside is None else aside.add
        if aside is not None:
            aside.columns = list(source.input_columns)
        self._bytes_read = self._bytes = 0
        self.rows_read = 0
        self.skipped: list[Path] = []
        self.ignored: dict[str, None] = {}
        self.absent: dict[str, None] = {}
        self.notes: list[str] = []

    def of_memory(self, data: object, key: str | None) -> list[tuple[Path | None, BatchPart]]:
        source, optional, options = self._source, self._optional, self._options
        if key is None:
            rows = SourceRows(source, open_in_memory(source, data, options), optional, options, self._set_aside)
            return [(None, BatchPart(self._tables(rows, None)))]
        ready = prepare(
            source, data, optional=optional, options=options, idempotency_key=key, set_aside=self._set_aside
        )
        self._learn(ready.ignored, ready.absent, ready.notes)
        self.rows_read = ready.part.rows.num_rows if isinstance(ready.part.rows, pa.Table) else 0
        return [(None, ready.part)]

    def of_files(
        self, files: Mapping[InputFile, FolderHeaders], key: str | None, log: EventLog
    ) -> list[tuple[Path | None, BatchPart]]:
        parts: list[tuple[Path | None, BatchPart]] = []
        receipts: dict[str, InputFile] = {}
        for file, headers in files.items():
            receipt, *earlier = (f"file:{digest}" for digest in self._digests(file))
            if receipt in receipts or any(log.has_receipt(self._source.name, one) for one in (receipt, *earlier)):
                self.skipped.append(file.path)
            else:
                self._bytes += file.size
                parts.append((file.path, self._part(file, headers, receipt)))
            twin = receipts.setdefault(receipt, file)
            if twin is not file and files[twin] is headers and file.format is not None:
                self.notes.append(f"{file.path} has the same content as {twin.path}, so their rows count once.")
        if key is not None:
            digest = hashlib.sha256(" ".join(receipts).encode()).hexdigest()
            parts.insert(0, (None, BatchPart([], key_receipt(key), digest)))
        return parts

    def _digests(self, file: InputFile) -> list[str]:
        """The first is the one to record. The log may know the file by any of them."""
        wanted, path = Wanted(self._source.input_columns), file.path.as_posix()
        digests = file.digests(wanted)
        if f"={DUCKDB_NULL}/" in path:
            # Stored receipts may have this folder's value as text, and their files must not count twice.
            digests += InputFile(file.path, folder_columns(path, [HIVE_NULL])).digests(wanted)
        return digests

    def _part(self, file: InputFile, headers: FolderHeaders, receipt: str) -> BatchPart:
        given = file.input(Wanted(self._source.input_columns), self._options)
        rows = SourceRows(self._source, given, self._optional, self._options, self._set_aside, headers)
        if self._set_aside is not None:
            trial = SourceRows(self._source, given, self._optional, self._options, lambda _: None, headers)
            if next(iter(trial), None) is None:
                # A file whose every row is bad was most likely read with a wrong option, and will be tried again.
                return BatchPart(self._tables(rows, file))
        return BatchPart(self._tables(rows, file), receipt)

    def _tables(self, rows: SourceRows, file: InputFile | None) -> Iterator[pa.Table]:
        for table in rows:
            self.rows_read += table.num_rows
            if self._progress is not None:
                share = 0.0 if file is None else (self._bytes_read + file.done * file.size) / max(1, self._bytes)
                self._progress(self.rows_read, min(share, 0.99))
            yield table
        self._bytes_read += 0 if file is None else file.size
        self._learn(rows.ignored, rows.absent, rows.input.notes)

    def _learn(self, ignored: Collection[str], absent: Collection[str], notes: Collection[str]) -> None:
        self.ignored |= dict.fromkeys(ignored)
        self.absent |= dict.fromkeys(absent)
        self.notes += notes
