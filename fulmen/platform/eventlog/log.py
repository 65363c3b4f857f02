"""Appends batches to the log and reads them back."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fulmen.errors import StorageError
from fulmen.operators.types import DType
from fulmen.planner.arrow import arrow_type
from fulmen.planner.chunks import SEQUENCE, STATIC_TIME, TIME
from fulmen.platform.eventlog.manifest import ROWS_FOLDER, Batch, Contents, LogFile, Manifest, Transaction
from fulmen.platform.eventlog.parquet import sync_folder, write_parquet
from fulmen.platform.source import Source

_FILE_BYTES = 256 * 2**20
_LONGEST_FOLDER_NAME = 100


@dataclass(frozen=True)
class Part:
    """Some rows of a batch: the source's columns and its time column, in their canonical types."""

    rows: pa.Table
    #: A source takes the rows of one receipt once. None: they always count.
    receipt: str | None = None


class EventLog:
    """Safe to share among threads, and to open in several processes at once."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._manifest = Manifest(self.path)
        # Creates the log, or refuses a newer format, before anyone depends on it.
        self.position()

    def position(self) -> int:
        """The sequence number of the last row committed to any source; 0 for an empty log."""
        with self._manifest.transaction() as manifest:
            return manifest.position()

    def contents(self, source: str) -> Contents | None:
        """None for a source with no rows."""
        with self._manifest.transaction() as manifest:
            return manifest.contents(source)

    def has_batch(self, source: str, batch: Batch) -> bool:
        with self._manifest.transaction() as manifest:
            return manifest.has_batch(source, batch)

    def has_receipt(self, source: str, receipt: str) -> bool:
        with self._manifest.transaction() as manifest:
            return manifest.has_receipt(source, receipt)

    def files(self, source: str, *, after: int = 0, position: int) -> list[LogFile]:
        """The files of the batches committed between two log positions, in order."""
        with self._manifest.transaction() as manifest:
            return manifest.files(source, after, position)

    def append(self, source: Source, parts: Sequence[Part]) -> list[bool]:
        """Commits the parts as one batch. Tells of each whether it counted, which a known receipt does not."""
        written: list[list[LogFile]] = [[] for _ in parts]
        listed: list[LogFile] = []
        try:
            for part, files in zip(parts, written, strict=True):
                for rows in _split(part.rows):
                    files.append(self._write(source, rows))
            with self._manifest.transaction(write=True) as manifest:
                counted = _count_once(manifest, source.name, parts)
                batch = list(chain.from_iterable(compress(written, counted)))
                if batch:
                    receipts = [part.receipt for part in compress(parts, counted) if part.receipt is not None]
                    manifest.add_batch(source, batch, receipts)
                # Kept from here on, since a commit that is interrupted may have happened all the same.
                listed = batch
            return counted
        finally:
            for unused in {file for files in written for file in files} - set(listed):
                (self.path / unused.path).unlink(missing_ok=True)

    def read(self, contents: Contents, files: Sequence[LogFile], columns: Mapping[str, DType]) -> pa.Table:
        """The files' rows in sequence order: `columns`, TIME and SEQUENCE. A column that a file lacks is null."""
        for name, dtype in columns.items():
            if contents.columns.get(name, dtype) != dtype:
                raise StorageError(
                    f'Column "{name}" of {contents.source} is stored as {contents.columns[name]}, not as {dtype}.'
                )
        types = {name: arrow_type(dtype) for name, dtype in columns.items()}
        schema = pa.schema(types | {TIME: pa.int64(), SEQUENCE: pa.int64()})
        tables = [self._read_file(file, types, contents.time) for file in files]
        return pa.concat_tables(tables or [schema.empty_table()])

    def _read_file(self, file: LogFile, types: Mapping[str, pa.DataType], time: str | None) -> pa.Table:
        try:
            with pq.ParquetFile(self.path / file.path, page_checksum_verification=True) as parquet:
                present = [name for name in parquet.schema_arrow.names if name in types or name == time]
                stored = parquet.read(columns=present)
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"Cannot read {self.path / file.path} of the event log: {error}") from error
        if present and stored.num_rows != file.rows:
            raise StorageError(f"{self.path / file.path} has {stored.num_rows} rows, but {file.rows} were committed.")
        columns = {name: stored[name] if name in present else pa.nulls(file.rows, kind) for name, kind in types.items()}
        columns[TIME] = np.full(file.rows, STATIC_TIME) if time is None else stored[time].cast(pa.int64())
        columns[SEQUENCE] = np.arange(file.first_sequence, file.first_sequence + file.rows, dtype=np.int64)
        return pa.table(columns)

    def _write(self, source: Source, rows: pa.Table) -> LogFile:
        # The folder is for people: only the manifest says whose a file is.
        folder = f"source={quote(source.name, safe='')}"[:_LONGEST_FOLDER_NAME]
        path = f"{ROWS_FOLDER}/{folder}/{uuid.uuid4().hex}.parquet"
        texts = [name for name, dtype in source.columns.items() if dtype is DType.STR]
        timed = [] if source.time is None else [source.time]
        try:
            write_parquet(
                rows, self.path / path, use_dictionary=texts, write_statistics=timed, write_page_checksum=True
            )
            sync_folder(self.path / ROWS_FOLDER)
        except OSError as error:
            raise StorageError(f"Cannot write to the event log at {self.path}: {error}") from error
        if source.time is None:
            return LogFile(path, rows.num_rows, rows.nbytes, None, None)
        times = pc.min_max(rows[source.time].cast(pa.int64())).as_py()
        return LogFile(path, rows.num_rows, rows.nbytes, times["min"], times["max"])


def _count_once(manifest: Transaction, source: str, parts: Sequence[Part]) -> list[bool]:
    seen = set()
    counted = []
    for part in parts:
        receipt = part.receipt
        counted.append(receipt is None or not (receipt in seen or manifest.has_receipt(source, receipt)))
        seen.add(receipt)
    return counted


def _split(rows: pa.Table) -> list[pa.Table]:
    if rows.num_rows == 0:
        return []
    size = max(1, rows.num_rows * _FILE_BYTES // max(1, rows.nbytes))
    return [rows.slice(start, size) for start in range(0, rows.num_rows, size)]
