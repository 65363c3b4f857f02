"""Loads rows into the event log, and from there into the online store."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.platform.eventlog import EventLog, Part
from fulmen.platform.ingest.files import File
from fulmen.platform.ingest.folders import DUCKDB_NULL, HIVE_NULL, folder_columns
from fulmen.platform.ingest.inputs import FolderHeaders, files_in
from fulmen.platform.ingest.options import ReadOptions
from fulmen.platform.ingest.parts import SourceRows, key_receipt, open_in_memory, prepare
from fulmen.platform.ingest.rejects import Rejects
from fulmen.platform.ingest.rows import Wanted
from fulmen.platform.online import OnlineStore
from fulmen.platform.online.staleness import unacknowledged
from fulmen.platform.source import Source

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
    batch = _Batch(source, optional, options, aside, progress)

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


class _Batch:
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

    def of_memory(self, data: object, key: str | None) -> list[tuple[Path | None, Part]]:
        source, optional, options = self._source, self._optional, self._options
        if key is None:
            rows = SourceRows(source, open_in_memory(source, data, options), optional, options, self._set_aside)
            return [(None, Part(self._tables(rows, None)))]
        ready = prepare(
            source, data, optional=optional, options=options, idempotency_key=key, set_aside=self._set_aside
        )
        self._learn(ready.ignored, ready.absent, ready.notes)
        self.rows_read = ready.part.rows.num_rows if isinstance(ready.part.rows, pa.Table) else 0
        return [(None, ready.part)]

    def of_files(
        self, files: Mapping[File, FolderHeaders], key: str | None, log: EventLog
    ) -> list[tuple[Path | None, Part]]:
        parts: list[tuple[Path | None, Part]] = []
        receipts: dict[str, None] = {}
        for file, headers in files.items():
            receipt, *earlier = (f"file:{digest}" for digest in self._digests(file))
            if receipt in receipts or any(log.has_receipt(self._source.name, one) for one in (receipt, *earlier)):
                self.skipped.append(file.path)
            else:
                self._bytes += file.size
                parts.append((file.path, self._part(file, headers, receipt)))
            receipts[receipt] = None
        if key is not None:
            digest = hashlib.sha256(" ".join(receipts).encode()).hexdigest()
            parts.insert(0, (None, Part([], key_receipt(key), digest)))
        return parts

    def _digests(self, file: File) -> list[str]:
        """The first is the one to record. The log may know the file by any of them."""
        wanted, path = Wanted(self._source.input_columns), file.path.as_posix()
        digests = file.digests(wanted)
        if f"={DUCKDB_NULL}/" in path:
            # Stored receipts may have this folder's value as text, and their files must not count twice.
            digests += File(file.path, folder_columns(path, [HIVE_NULL])).digests(wanted)
        return digests

    def _part(self, file: File, headers: FolderHeaders, receipt: str) -> Part:
        given = file.input(Wanted(self._source.input_columns), self._options)
        rows = SourceRows(self._source, given, self._optional, self._options, self._set_aside, headers)
        if self._set_aside is not None:
            trial = SourceRows(self._source, given, self._optional, self._options, lambda _: None, headers)
            if next(iter(trial), None) is None:
                # A file whose every row is bad was most likely read with a wrong option, and will be tried again.
                return Part(self._tables(rows, file))
        return Part(self._tables(rows, file), receipt)

    def _tables(self, rows: SourceRows, file: File | None) -> Iterator[pa.Table]:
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
