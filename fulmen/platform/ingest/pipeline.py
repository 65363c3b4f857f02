"""The one way in which rows enter a source, whether they come from files, from memory or over HTTP.

1. A reader splits an `Input` into blocks of raw columns.
2. `read_blocks` gives each column its declared type, and stops at a bad row or sets it aside.
3. An `IngestBatch` makes one caller's inputs into parts of the event log, each with the key by which it counts once.
4. `commit` appends batches to the log, syncs the online store, and reports on each batch.

`ingest` runs all four steps. A server reads each request with `prepare`, and commits those that arrived together.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError, StorageError
from fulmen.operators.types import DAY, DType
from fulmen.platform.eventlog.append import Appended, BatchPart
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import ManifestTransaction
from fulmen.platform.ingest.coerce import BadValue, RawColumn, flag, read_column
from fulmen.platform.ingest.folders import DUCKDB_NULL, HIVE_NULL, folder_columns, missing_columns
from fulmen.platform.ingest.formats import ColumnFormats, ReadOptions
from fulmen.platform.ingest.http import Body, read_body
from fulmen.platform.ingest.readers import FolderHeaders, InputFile, files_in, from_memory
from fulmen.platform.ingest.rejects import Reject, Rejects, cells_of
from fulmen.platform.ingest.rows import PROBLEM_COLUMN, ColumnSelection, Input, RawRows, lacks_columns, misspelling_of
from fulmen.platform.ingest.values import show
from fulmen.platform.online.staleness import unacknowledged
from fulmen.platform.online.store import OnlineStore
from fulmen.platform.source import Source

SetAside = Callable[[list[Reject]], None] | None
#: Gets the count of good rows read so far, and their share of the files' bytes (0 for other data), then 1 at the end.
Progress = Callable[[int, float], None]

_DEFAULT_OPTIONS = ReadOptions()
#: Senders make a key for every batch, so these cannot be kept for ever.
_HTTP_KEY_LIFETIME = 7 * DAY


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
    set_aside: SetAside,
) -> Iterator[Block]:
    """`blocks` are those of `source`. Gives only the ones that have a good row."""
    formats = ColumnFormats(source, types, options)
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
                columns[name] = read_column(given, dtype, formats.infer(raw, name), collected)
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
    return [reject for _, reject in sorted(found, key=lambda numbered: numbered[0])]


def _describe(name: str, raw: RawRows, row: int, texts: Mapping[str, str]) -> str:
    causes = "; ".join(f'column "{column}": {text}' for column, text in texts.items())
    return f"{name}, {raw.unit} {raw.number(row)}, {causes}"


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


class IngestBatch:
    """One caller's rows for a source. What its inputs ignore, lack or note is known once they have been read."""

    def __init__(
        self,
        source: Source,
        optional: Collection[str] = (),
        options: ReadOptions | None = None,
        rejects: Rejects | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Any input may lack the `optional` columns."""
        self._source, self._optional, self._options = source, optional, options or _DEFAULT_OPTIONS
        self._rejects, self._progress = rejects, progress
        self._wanted = ColumnSelection(source.input_columns)
        self.parts: list[BatchPart] = []
        self.rows_read = 0
        self.ignored: list[str] = []
        self.absent: list[str] = []
        self.notes: list[str] = []
        #: By its position in `parts`, the file that a part is read from.
        self._paths: dict[int, Path] = {}
        self._skipped: list[Path] = []
        self._bytes_read = self._total_bytes = 0

    @property
    def part(self) -> BatchPart:
        """The only part of a batch that names no files."""
        (part,) = self.parts
        return part

    def add_rows(self, data: object, key: str | None, *, read_now: bool = False) -> None:
        """Adds a `Body`, or rows in memory. Without a key or `read_now`, they are read as the log takes them."""
        given = read_body(data, self._wanted) if isinstance(data, Body) else from_memory(data, self._wanted)
        tables = self._counted(self.read(given))
        if key is None and not read_now:
            self.parts.append(BatchPart(tables))
            return
        read = list(tables)
        part = BatchPart(pa.concat_tables(read) if read else [])
        if key is not None:
            part = BatchPart(part.rows, _checked_key(key), _digest(read))
            if isinstance(data, Body):
                # The same bytes give other values once a column that they hold has been released.
                bytes_digest = hashlib.sha256(data.content).hexdigest()
                part = replace(part, load_key_lifetime=_HTTP_KEY_LIFETIME, bytes_digest=bytes_digest)
        self.parts.append(part)

    def add_files(self, files: Mapping[InputFile, FolderHeaders], key: str | None, log: EventLog) -> None:
        """Adds the files whose content the log does not have. They are read as it takes them."""
        identities = {file: [f"file:{digest}" for digest in self._digests(file)] for file in files}
        first_with: dict[str, InputFile] = {}
        for file, (identity, *_) in identities.items():
            first_with.setdefault(identity, file)
        if key is not None:
            digest = hashlib.sha256(" ".join(first_with).encode()).hexdigest()
            self.parts.append(BatchPart([], _checked_key(key), digest))
        for file, headers in files.items():
            identity = identities[file][0]
            first = first_with[identity]
            if first is not file and files[first] is headers and file.format is not None:
                self.notes.append(f"{file.path} has the same content as {first.path}, so their rows count once.")
            if first is not file or any(log.has_load_key(self._source.name, known) for known in identities[file]):
                self._skipped.append(file.path)
                continue
            given = file.input(self._wanted, self._options)
            # A file whose every row is bad was most likely read with a wrong option, and will be tried again.
            counts = self._rejects is None or self._has_good_row(given, headers)
            self._paths[len(self.parts)] = file.path
            self._total_bytes += file.size
            self.parts.append(BatchPart(self._counted(self.read(given, headers), file), identity if counts else None))

    def read(self, given: Input, folder_headers: Iterable[Collection[str]] = ()) -> Iterator[pa.Table]:
        """The good rows of one input, as tables of the source's columns."""
        declared = self._source.input_columns
        seen: dict[str, None] = {}
        has_rows = False
        for block in self._blocks(given, folder_headers, self._rejects.add if self._rejects else None, seen):
            seen |= dict.fromkeys(block.raw.names)
            has_rows = True
            yield block.good(pa.table(block.columns))
        ignored = (name for name in seen if name not in declared and name != PROBLEM_COLUMN)
        absent = (name for name in declared if has_rows and name not in seen)
        self.ignored = list(dict.fromkeys(chain(self.ignored, ignored)))
        self.absent = list(dict.fromkeys(chain(self.absent, absent)))
        self.notes += given.notes

    def report(self, appended: Appended) -> IngestReport:
        """`appended` has the outcomes of this batch's parts."""
        # The log has the last word: another process may have loaded a file meanwhile.
        repeats = [self._paths.get(position) for position, outcome in enumerate(appended.parts) if not outcome.counted]
        return IngestReport(
            self._source.name,
            rows=appended.rows,
            ignored_columns=self.ignored,
            absent_columns=self.absent,
            skipped_files=[str(path) for path in (*self._skipped, *repeats) if path is not None],
            repeated_ids=appended.repeated_ids,
            differing_ids=appended.differing_ids,
            differing_examples=appended.differing_examples,
            rejected_rows=self._rejects.count if self._rejects else 0,
            replayed=None in repeats,
            notes=[*self.notes, *(self._rejects.notes if self._rejects else ())],
        )

    def _blocks(
        self, given: Input, folder_headers: Iterable[Collection[str]], set_aside: SetAside, names: dict[str, None]
    ) -> Iterator[Block]:
        """Checks that the input has the columns that it needs, and adds those of its first block to `names`."""
        source, declared = self._source, self._source.input_columns
        blocks = given.blocks()
        first = next(blocks)
        names |= dict.fromkeys(first.names)
        required = [name for name in declared if name not in self._optional]
        present = _column_names(given, first, required)
        if first.form == "records":
            # Records may leave a field out. But a row is useless without an essential one, and a near miss is a typo.
            essential = essential_columns(source)
            lacking = [name for name in required if name not in (present or ())]
            required = [name for name in lacking if name in essential or misspelling_of(name, present or (), declared)]
        if present is not None and (missing := missing_columns(required, present, folder_headers, source)):
            raise lacks_columns(given.name, missing, f"by {source.name}", present, declared)
        times = [name for name in (source.time, source.available_at) if name in declared]
        return read_blocks(given, chain([first], blocks), declared, times, self._options, set_aside)

    def _has_good_row(self, given: Input, folder_headers: FolderHeaders) -> bool:
        return next(self._blocks(given, folder_headers, lambda _: None, {}), None) is not None

    def _digests(self, file: InputFile) -> list[str]:
        """The first is the one to record. The log may know the file by any of them."""
        digests, path = file.digests(self._wanted), file.path.as_posix()
        if f"={DUCKDB_NULL}/" in path:
            # A stored project may have loaded this folder's value as text, and its files must not count twice.
            digests += InputFile(file.path, folder_columns(path, [HIVE_NULL])).digests(self._wanted)
        return digests

    def _counted(self, tables: Iterator[pa.Table], file: InputFile | None = None) -> Iterator[pa.Table]:
        """Passes the tables on, and reports the progress."""
        for table in tables:
            self.rows_read += table.num_rows
            if self._progress is not None:
                bytes_read = 0.0 if file is None else self._bytes_read + file.done * file.size
                self._progress(self.rows_read, min(bytes_read / max(1, self._total_bytes), 0.99))
            yield table
        self._bytes_read += 0 if file is None else file.size


def essential_columns(source: Source) -> set[str]:
    """The columns without which a row of the source is useless."""
    return set(filter(None, [source.time, source.id, source.available_at, *chain.from_iterable(source.keys)]))


def _column_names(given: Input, first: RawRows, sought: Collection[str]) -> list[str] | None:
    """The input's columns, or None if it is empty. Records are read on for as long as a `sought` field is missing."""
    names = dict.fromkeys(first.names)
    has_rows = bool(first.count)
    if first.form == "records" and not all(name in names for name in sought):
        for block in given.blocks():
            names |= dict.fromkeys(block.names)
            has_rows |= bool(block.count)
            if all(name in names for name in sought):
                break
    return list(names) if names or has_rows else None


def _checked_key(idempotency_key: object) -> str:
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


def prepare(
    source: Source, data: object, *, optional: Collection[str] = (), idempotency_key: str | None = None
) -> IngestBatch:
    """Reads and checks all of a `Body`, or of rows in memory. Touches no store."""
    batch = IngestBatch(source, optional)
    batch.add_rows(data, idempotency_key, read_now=True)
    return batch


class CommittedBatch(NamedTuple):
    report: IngestReport
    #: The rows that it added when it first arrived, which for a replay was in an earlier call.
    first_rows: int
    #: Why the online store does not have the rows yet, although they are durable.
    sync_error: Exception | None


def commit(
    source: Source,
    batches: Sequence[IngestBatch],
    log: EventLog,
    open_store: Callable[[], OnlineStore],
    before_commit: Callable[[], None] | None = None,
    in_transaction: Callable[[ManifestTransaction], object] | None = None,
) -> list[CommittedBatch]:
    """Appends all the batches to the log or none of them, and then syncs the online store.

    A failure to sync is returned and not raised, so that no caller takes it for a reason to send the rows again.
    """
    appended = log.append(source, [part for batch in batches for part in batch.parts], before_commit, in_transaction)
    sync_error = None
    try:
        with unacknowledged(log, appended.batch):
            open_store().catch_up(log, [source])
    except Exception as error:
        sync_error = error
    committed, remaining = [], iter(appended.parts)
    for batch in batches:
        outcomes = list(islice(remaining, len(batch.parts)))
        first_rows = sum(outcome.first_rows for outcome in outcomes)
        committed.append(CommittedBatch(batch.report(Appended(outcomes)), first_rows, sync_error))
    return committed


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
    options = options or _DEFAULT_OPTIONS
    files = files_in(data, ColumnSelection(source.input_columns), options)
    bad_rows = None if rejects is None else Rejects(rejects, [file.path for file in files or ()], options)
    if bad_rows is not None:
        bad_rows.columns = list(source.input_columns)
    batch = IngestBatch(source, optional, options, bad_rows, progress)

    def finish_reading() -> None:
        if before_commit is not None:
            before_commit(set(batch.ignored))
        # This precedes the commit, so that no crash leaves a file counted as loaded while its bad rows are nowhere.
        if bad_rows is not None:
            bad_rows.publish()
        if progress is not None:
            progress(batch.rows_read, 1.0)

    try:
        if files is None:
            batch.add_rows(data, idempotency_key)
        else:
            batch.add_files(files, idempotency_key, log)
        ((report, _, sync_error),) = commit(source, [batch], log, lambda: store, finish_reading)
    finally:
        if bad_rows is not None:
            bad_rows.close()
    if isinstance(sync_error, StorageError):
        raise StorageError(
            f"The rows are safe in the event log, so do not load them again, but they are not served yet. {sync_error}"
        ) from sync_error
    if sync_error is not None:
        raise sync_error
    return report
