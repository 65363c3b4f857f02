"""The one way in which rows enter a source, whether they come from files, from memory or over HTTP.

1. A reader splits an `Input` into blocks of raw columns.
2. `read_blocks` gives each column its declared type, and stops at a bad row or sets it aside.
3. An `IngestBatch` makes one caller's inputs into parts of the event log. For files, tables and snapshots,
   `reloads.LoadRules` decides which of their rows are new.
4. The parts are appended to the log, the online store is synced, and each batch gets its report.

`ingest` runs all four steps. A server reads each request with `prepare`, and `commit`s those that came together.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError, StorageError
from fulmen.operators.types import DAY, DType
from fulmen.planner.arrow import arrow_type, dtype_of, pack, parts_of_binary
from fulmen.platform.eventlog.append import Appended, BatchPart, PlainRows
from fulmen.platform.eventlog.loads import with_time
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import ManifestTransaction
from fulmen.platform.ingest.coerce import BadValue, RawColumn, cells_of, flag, read_column
from fulmen.platform.ingest.connectors.tables import TableInput
from fulmen.platform.ingest.flat import FlatRows, read_flat
from fulmen.platform.ingest.folders import missing_columns
from fulmen.platform.ingest.formats import ColumnFormats, ReadOptions
from fulmen.platform.ingest.http import Body, read_body
from fulmen.platform.ingest.identity import NamedInput, folders_in
from fulmen.platform.ingest.readers import FolderHeaders, InputFile, files_in, from_memory
from fulmen.platform.ingest.rejects import Reject, Rejects
from fulmen.platform.ingest.reloads import LoadOptions, LoadOutcome, LoadRules
from fulmen.platform.ingest.rows import PROBLEM_COLUMN, ColumnSelection, Input, RawRows, lacks_columns, misspelling_of
from fulmen.platform.ingest.values import show
from fulmen.platform.online.staleness import unacknowledged
from fulmen.platform.online.store import OnlineStore
from fulmen.platform.source import AS_OF, Source

SetAside = Callable[[list[Reject]], None] | None
#: Gets the count of good rows read so far, and their share of the files' bytes (0 for other data), then 1 at the end.
Progress = Callable[[int, float], None]

_DEFAULT_OPTIONS = ReadOptions()
_PLAIN_LOAD = LoadOptions()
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


class Deletes(NamedTuple):
    """Which rows are deletes, which may leave out what other rows need."""

    column: str
    value: object
    #: The columns that they need too.
    needed: Collection[str | None]
    #: Makes the error for any other row, if the input has only the columns of deletes.
    refusal: Callable[[], InputError] | None


def read_blocks(
    source: Input,
    blocks: Iterator[RawRows],
    types: Mapping[str, DType],
    never_null: Collection[str],
    options: ReadOptions,
    set_aside: SetAside,
    deletes: Deletes | None = None,
) -> Iterator[Block]:
    """`blocks` are those of `source`. Gives only the ones that have a good row."""
    formats = ColumnFormats(source, types, options)
    # What the other columns need depends on the one that marks deletes.
    in_order = sorted(types.items(), key=lambda column: deletes is None or column[0] != deletes.column)
    for raw in blocks:
        if not (raw.count or raw.broken):
            continue
        columns = {}
        problems: dict[int, dict[str, str]] = defaultdict(dict)
        is_ordinary = None
        for name, dtype in in_order:
            given = raw.columns[name] if name in raw.columns else pa.chunked_array([pa.nulls(raw.count)])
            found: dict[int, str] = {}
            try:
                collected = None if set_aside is None else found
                columns[name] = read_column(given, dtype, formats.infer(raw, name), collected)
                if deletes is not None and name == deletes.column:
                    is_ordinary = pc.not_equal(columns[name], deletes.value).fill_null(True)
                    if deletes.refusal is not None and pc.any(is_ordinary).as_py():
                        raise deletes.refusal()
                if name in never_null and columns[name].null_count:
                    is_missing = columns[name].is_null()
                    if deletes is not None and is_ordinary is not None and name not in deletes.needed:
                        is_missing = pc.and_(is_missing, is_ordinary)
                    flag(collected, is_missing, partial(_missing, "time" if dtype is DType.DATETIME else "id", given))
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


def _missing(noun: str, given: RawColumn, row: int) -> str:
    (value,) = cells_of(given, [row])
    cause = f": {show(value)} counts as null" if isinstance(value, str) and value else ""
    return f"the {noun} is missing, and every row needs one{cause}"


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
        Reject(f"{name}, {raw.unit} {row.number}: {row.problem}. It reads: {row.text}", {}, {}, row.number)
        for row in raw.broken
    ]
    for position, row in enumerate(rows):
        good = {column: cells[position] for column, cells in read.items() if column not in problems[row]}
        others = {column: cells[position] for column, cells in given.items() if column not in good}
        found.append(Reject(_describe(name, raw, row, problems[row]), good, others, raw.number(row)))
    return sorted(found, key=lambda reject: reject.number)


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
    #: Rows left out because an earlier one has their `id`, or with `updated_at` because they repeat a version.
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
    #: Which of the source's batches this is, for `undo`. None if the call changed nothing.
    batch: int | None = None
    #: Rows left out because an earlier load of their file had them, or because a snapshot did not change them.
    skipped_rows: int = 0
    #: Rows of earlier loads that were removed, since this one takes their place.
    replaced_rows: int = 0
    #: Keys of the table that a snapshot lacked.
    deleted_keys: int = 0
    #: Rows left out because their entity has been erased.
    erased_rows: int = 0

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
        as_of: int | None = None,
    ) -> None:
        """Any input may lack the `optional` columns."""
        self._source, self._optional, self._options = source, optional, options or _DEFAULT_OPTIONS
        self._rejects, self._progress, self._as_of = rejects, progress, as_of
        self._wanted = ColumnSelection(source.input_columns)
        self.parts: list[BatchPart] = []
        self.rows_read = 0
        self.ignored: list[str] = []
        self.absent: list[str] = []
        self.notes: list[str] = []
        self._bytes_read = self._total_bytes = 0

    @property
    def part(self) -> BatchPart:
        """The only part of a batch that names no files."""
        (part,) = self.parts
        return replace(part, rows=part.rows.table()) if isinstance(part.rows, PlainRows) else part

    def add_rows(self, data: object, key: str | None, *, read_now: bool = False) -> None:
        """Adds a `Body`, or rows in memory. Without a key or `read_now`, they are read as the log takes them."""
        digest: Callable[[], str]
        if isinstance(data, Body) and (flat := self._read_flat(data)) is not None:
            part, digest = (
                BatchPart(self._completed(flat.rows.table()) if self._source.deleted else flat.rows),
                flat.digest,
            )
        else:
            given = read_body(data, self._wanted) if isinstance(data, Body) else from_memory(data, self._wanted)
            tables = self._counted(self.read(given))
            if key is None and not read_now:
                self.parts.append(BatchPart(tables))
                return
            read = list(tables)
            part, digest = BatchPart(pa.concat_tables(read) if read else []), partial(_digest, read)
        if key is not None and isinstance(data, Body):
            # The same bytes give other values once a column that they hold has been released.
            bytes_digest = hashlib.sha256(data.content).hexdigest()
            part = BatchPart(part.rows, _checked_key(key), digest(), _HTTP_KEY_LIFETIME, bytes_digest)
        elif key is not None:
            part = BatchPart(part.rows, _checked_key(key), digest())
        self.parts.append(part)

    def _read_flat(self, body: Body) -> FlatRows | None:
        declared = self._wanted.types
        if self._options is not _DEFAULT_OPTIONS or self._rejects or self._progress or self._as_of is not None:
            return None
        if (flat := read_flat(body, self._wanted, essential_columns(self._source))) is None:
            return None
        absent = [name for name in declared if name not in flat.fields]
        if any(name not in self._optional for name in absent):
            return None
        self.absent += absent
        self.ignored += [name for name in flat.fields if name not in declared and name != PROBLEM_COLUMN]
        self.rows_read += len(flat.rows)
        return flat

    def add_input(self, given: Input, set_aside: SetAside) -> None:
        """Reads an input now, and adds its good rows."""
        read = list(self._counted(self.read(given, set_aside=set_aside)))
        self.parts.append(BatchPart(pa.concat_tables(read) if read else self._no_rows()))

    def add_files(self, files: Mapping[NamedInput, FolderHeaders], key: str | None, rules: LoadRules) -> None:
        """Adds the files and tables that the rules choose. They are read as the log takes them."""
        if key is not None:
            identities = dict.fromkeys(given.identities[0] for given in files)
            digest = hashlib.sha256(" ".join(identities).encode()).hexdigest()
            self.parts.append(BatchPart([], _checked_key(key), digest))
        for named in rules.choose():
            named.part = len(self.parts)
            self._total_bytes += named.file.size
            given = named.file.input(self._wanted, self._options)
            # A file that was loaded in format 1 is read to find its rows, and may be older than some columns.
            is_old = rules.unrecorded_rows(named) is not None
            optional = self._source.columns.keys() - essential_columns(self._source) if is_old else ()
            tables = self.read(given, files[named], named.columns, optional=optional)
            self.parts.append(BatchPart(self._counted(tables, named.file)))

    def has_columns(self, named: NamedInput, columns: Collection[str]) -> bool:
        """Whether a file or a table has any of some declared columns."""
        given = named.file.input(self._wanted, self._options)
        return not set(columns).isdisjoint(_column_names(given, next(given.blocks()), columns) or ())

    def read(
        self,
        given: Input,
        folder_headers: Iterable[Collection[str]] = (),
        seen: dict[str, None] | None = None,
        *,
        set_aside: SetAside = None,
        optional: Collection[str] = (),
    ) -> Iterator[pa.Table]:
        """The good rows of one input, as tables of the source's columns. Its own columns are added to `seen`."""
        declared, seen = self._source.input_columns, {} if seen is None else seen
        has_rows = False
        for block in self._blocks(
            given, folder_headers, self._rejects.add if self._rejects else set_aside, seen, optional
        ):
            seen |= dict.fromkeys(block.raw.names)
            has_rows = True
            yield self._completed(block.good(pa.table({name: block.columns[name] for name in declared})))
        ignored = (name for name in seen if name not in declared and name != PROBLEM_COLUMN)
        absent = (name for name in declared if has_rows and name not in seen)
        self.ignored = list(dict.fromkeys(chain(self.ignored, ignored)))
        self.absent = list(dict.fromkeys(chain(self.absent, absent)))
        self.notes += given.notes

    def report(self, appended: Appended, outcome: LoadOutcome | None = None) -> IngestReport:
        """`appended` has the outcomes of this batch's parts."""
        outcome = outcome or LoadOutcome()
        # To a source with an id, a row that an earlier load had is one more repeat.
        repeats = outcome.skipped_rows if self._source.id is not None else 0
        return IngestReport(
            self._source.name,
            rows=appended.rows - outcome.deleted_keys,
            ignored_columns=self.ignored,
            absent_columns=self.absent,
            skipped_files=outcome.skipped_files,
            repeated_ids=appended.repeated_ids + repeats,
            differing_ids=appended.differing_ids,
            differing_examples=appended.differing_examples,
            rejected_rows=self._rejects.count if self._rejects else 0,
            replayed=not all(part.counted for part in appended.parts),
            notes=[*self.notes, *outcome.notes, *(self._rejects.notes if self._rejects else ())],
            batch=appended.number,
            skipped_rows=outcome.skipped_rows - repeats,
            replaced_rows=appended.removed_rows,
            deleted_keys=outcome.deleted_keys,
            erased_rows=outcome.erased_rows,
        )

    def _blocks(
        self,
        given: Input,
        folder_headers: Iterable[Collection[str]],
        set_aside: SetAside,
        names: dict[str, None],
        optional: Collection[str],
    ) -> Iterator[Block]:
        """Checks that the input has the columns that it needs, and adds those of its first block to `names`."""
        source, declared = self._source, self._source.input_columns
        blocks = given.blocks()
        first = next(blocks)
        names |= dict.fromkeys(first.names)
        required = [name for name in declared if name not in self._optional and name not in optional]
        present = _column_names(given, first, required)
        if first.form == "records":
            # Records may leave a field out. But a row is useless without an essential one, and a near miss is a typo.
            essential = essential_columns(source)
            lacking = [name for name in required if name not in (present or ())]
            required = [name for name in lacking if name in essential or misspelling_of(name, present or (), declared)]
        elif first.unseen:
            # So may the objects in a column of a table.
            required = [name for name in required if name not in first.unseen or name in essential_columns(source)]
        missing = [] if present is None else missing_columns(required, present, folder_headers, source)
        lacks = partial(lacks_columns, given.name, missing, f"by {source.name}", present or (), declared)
        in_deletes = self._needed_in_deletes()
        if missing and (source.deleted is None or not {source.deleted[0], *in_deletes}.isdisjoint(missing)):
            raise lacks()
        versioned = [source.id, source.updated_at] if source.updated_at else []
        never_null = [name for name in (source.time, source.available_at, *versioned) if name in declared]
        if source.deleted is None:
            return read_blocks(given, chain([first], blocks), declared, never_null, self._options, set_aside)
        deletes = Deletes(*source.deleted, in_deletes, lacks if missing else None)
        return read_blocks(given, chain([first], blocks), declared, never_null, self._options, set_aside, deletes)

    def _needed_in_deletes(self) -> set[str | None]:
        source = self._source
        if source.kind == "events":
            return {source.id, source.updated_at}
        return {*source.keys[-1], source.time if self._as_of is None else None}

    def _completed(self, rows: pa.Table) -> pa.Table:
        """The rows with the batch's `as_of`, and with a time from which each delete of a table's key is available."""
        source, as_of = self._source, self._as_of
        if source.time is None:
            rows = rows if as_of is None else with_time(rows, AS_OF, np.ones(len(rows), np.bool_), as_of)
        elif as_of is not None:
            rows = with_time(rows, source.time, rows[source.time].is_null().to_numpy(), as_of)
        if source.kind == "table" and source.deleted and source.time and source.available_at in rows.column_names:
            available = pc.coalesce(rows[source.available_at], rows[source.time])
            rows = rows.set_column(rows.column_names.index(source.available_at), source.available_at, available)
        return rows

    def _no_rows(self) -> pa.Table:
        return pa.schema({name: arrow_type(dtype) for name, dtype in self._source.input_columns.items()}).empty_table()

    def _counted(self, tables: Iterator[pa.Table], file: InputFile | TableInput | None = None) -> Iterator[pa.Table]:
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
    return set(filter(None, [source.time, source.id, source.available_at, source.updated_at, *chain(*source.keys)]))


def _column_names(given: Input, first: RawRows, sought: Collection[str]) -> list[str] | None:
    """The input's columns, or None if it is empty. Objects are read on for as long as a `sought` field is missing."""
    names = dict.fromkeys(first.names)
    has_rows = bool(first.count)
    if (first.form == "records" or first.unseen) and not all(name in names for name in sought):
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
        elif pa.types.is_list(values.type):
            offsets, data = parts_of_binary(pack(dtype_of(values), values.combine_chunks()))
            digest.update(offsets.tobytes() + data.tobytes())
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
    in_transaction: Callable[[ManifestTransaction], object] | None = None,
) -> list[CommittedBatch]:
    """For servers and streams. Appends all the batches to the log or none of them, and then syncs the online store.

    A failure to sync is returned and not raised, so that no caller takes it for a reason to send the rows again.
    """
    appended = log.append_ahead(source, [part for batch in batches for part in batch.parts], in_transaction)
    return _sync(batches, appended, log, lambda: open_store().catch_up(log, [source], appended.listing))


def _sync(
    batches: Sequence[IngestBatch],
    appended: Appended,
    log: EventLog,
    catch_up: Callable[[], None],
    rules: LoadRules | None = None,
) -> list[CommittedBatch]:
    sync_error = None
    try:
        with unacknowledged(log, appended.batch):
            catch_up()
    except Exception as error:
        sync_error = error
    committed, remaining = [], iter(appended.parts)
    for batch in batches:
        outcomes = list(islice(remaining, len(batch.parts)))
        first_rows = sum(outcome.first_rows for outcome in outcomes)
        is_replay = not all(outcome.counted for outcome in outcomes)
        own = Appended(outcomes) if is_replay else appended if len(batches) == 1 else replace(appended, parts=outcomes)
        outcome = None if rules is None else rules.replayed() if is_replay else rules.outcome
        committed.append(CommittedBatch(batch.report(own, outcome), first_rows, sync_error))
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
    loading: LoadOptions = _PLAIN_LOAD,
    query: str | None = None,
) -> IngestReport:
    """Stores all of `data` as one batch, or none of it. With `rejects`, bad rows go to that file and the rest count.

    `before_commit` runs once the input has proved good, and gets the columns that will be ignored. Any input may lack
    the `optional` columns.
    """
    options = options or _DEFAULT_OPTIONS
    wanted = ColumnSelection(source.input_columns)
    files = files_in(data, wanted, options, query)
    if files is None and loading.replace and not loading.snapshot:
        raise InputError("replace takes the place of a file's earlier load, and these rows are in memory. Undo theirs.")
    paths = [file.path for file in files or () if isinstance(file, InputFile)]
    bad_rows = None if rejects is None else Rejects(rejects, paths, options)
    if bad_rows is not None:
        bad_rows.columns = list(source.input_columns)
    batch = IngestBatch(source, optional, options, bad_rows, progress, loading.as_of)
    if loading.as_of is not None and source.time is not None and not (loading.snapshot or source.deleted):
        batch.notes.append(
            f"as_of changed nothing: the rows of {source.name} have their own time, and none is a delete."
        )

    def finish_reading() -> None:
        if before_commit is not None:
            before_commit(set(batch.ignored))
        # This precedes the commit, so that no crash leaves a file counted as loaded while its bad rows are nowhere.
        if bad_rows is not None:
            bad_rows.publish()
        if progress is not None:
            progress(batch.rows_read, 1.0)

    try:
        rules = None
        if files is not None or loading.snapshot:
            folders = folders_in(data) if files else {}
            inputs = {NamedInput(file, wanted, folders): headers for file, headers in (files or {}).items()}
            rules = LoadRules(
                log,
                source,
                loading,
                options,
                list(inputs),
                batch.has_columns,
                lambda: bool(bad_rows and bad_rows.count),
            )
        if files is None or rules is None:
            batch.add_rows(data, idempotency_key)
        else:
            batch.add_files(inputs, idempotency_key, rules)
        if loading.snapshot:
            # The rules put the deletes here.
            batch.parts.append(BatchPart([]))
        appended = log.append(source, batch.parts, finish_reading, rules=rules)
        ((report, _, sync_error),) = _sync([batch], appended, log, lambda: store.catch_up(log, [source]), rules)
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
