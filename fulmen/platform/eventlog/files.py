"""The log's Parquet files, on a disk or on S3. None is ever changed, or read before the manifest lists it."""

import os
import uuid
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qs, quote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as fs
import pyarrow.parquet as pq

from fulmen.errors import StorageError
from fulmen.masking import masked_url
from fulmen.operators.types import DType, Kind
from fulmen.planner.layout import SEQUENCE, WORD_BYTES
from fulmen.platform.eventlog.records import MAX_CLOCK_SKEW, LogFile, progress_of
from fulmen.platform.runtime.fs import sync_folder
from fulmen.platform.settings import bad_url, check_url
from fulmen.platform.source import INGESTED

#: Of rows in memory. A file is read whole, so this bounds every reader.
FILE_BYTES = 64 * 2**20
ROWS_FOLDER = "rows"

_LONGEST_FOLDER_NAME = 100
_TIMESTAMP = pa.timestamp("us", "UTC")
#: Below this, threads cost more than they save.
_THREADED_BYTES = 2**20


def locate(url: str) -> tuple[fs.FileSystem, str]:
    """The file system of `log_url`, and the log's path in it."""
    check_url(url, "log_url", ("s3", "file"))
    try:
        parts = urlsplit(url)
        if (
            parts.scheme == "s3"
            and "endpoint_override" in (options := parse_qs(parts.query))
            and "region" not in options
        ):
            # Arrow would ask Amazon for the region of a bucket that is not there.
            url += "&region=us-east-1"
        if parts.scheme == "file" and parts.netloc:
            raise bad_url(url, "log_url", "a folder takes three slashes, as in file:///mnt/log")
        system, path = fs.FileSystem.from_uri(url)
    except (ValueError, pa.ArrowException):
        # Its own words may quote a secret.
        raise bad_url(url, "log_url", "Arrow cannot read it: check its options") from None
    except OSError as error:
        raise StorageError(f"Cannot reach the event log at {masked_url(url)}: {error}") from None
    return system, path.rstrip("/")


def folder_of(source: str) -> str:
    """Two long names may share one: only the manifest says whose a file is."""
    name = f"source={quote(source, safe='')}"[:_LONGEST_FOLDER_NAME]
    return f"{ROWS_FOLDER}/{name}/"


def split_into_files(tables: Iterable[pa.Table], limit: int) -> Iterator[pa.Table]:
    """Joins small tables and cuts large ones, into tables of at most `limit` bytes. A larger row stands alone."""
    held: list[pa.Table] = []
    size = 0
    for rows in tables:
        while rows.num_rows:
            piece = _first_rows_within(rows, limit)
            if held and size + piece.nbytes > limit:
                yield pa.concat_tables(held)
                held, size = [], 0
            held.append(piece)
            size += piece.nbytes
            rows = rows.slice(piece.num_rows)
    if held:
        yield pa.concat_tables(held)


def _first_rows_within(rows: pa.Table, limit: int) -> pa.Table:
    if rows.nbytes <= limit:
        return rows
    count = bisect_right(range(1, rows.num_rows), limit, key=lambda length: rows.slice(0, length).nbytes)
    return rows.slice(0, max(1, count))


def null_row_bytes(types: Iterable[DType]) -> int:
    """What a row of nulls takes in memory, at most. A null vector is as large as any other."""
    widths = [dtype.width if dtype.kind is Kind.VECTOR else 1 for dtype in types]
    # Each number has a bit for its validity, and so has the vector.
    return sum(width * WORD_BYTES + width // 8 + 1 for width in widths)


class LogFolder:
    def __init__(self, path: Path, url: str | None) -> None:
        self.name = str(path) if url is None else masked_url(url)
        self._system, self._base = (fs.LocalFileSystem(), path.as_posix()) if url is None else locate(url)

    def write(self, log_id: str, source: str, rows: pa.Table, time: str | None) -> LogFile:
        """The file is durable on return. If the rows have sequence numbers, it is ready to be listed."""
        path = f"{folder_of(source)}{log_id}-{uuid.uuid4().hex}.parquet"
        try:
            self._put(f"{self._base}/{path}", _encode(rows, time))
        except OSError as error:
            self.discard([path])
            raise StorageError(f"Cannot write to the event log at {self.name}: {error}") from error
        times = {"min": None, "max": None} if time is None else pc.min_max(rows[time].cast(pa.int64())).as_py()
        numbers = rows[SEQUENCE] if SEQUENCE in rows.column_names else None
        span = (0, 0) if numbers is None else (numbers[0].as_py(), numbers[-1].as_py())
        return LogFile(path, rows.num_rows, rows.nbytes, times["min"], times["max"], *span)

    def _put(self, path: str, content: pa.Buffer) -> None:
        if self._is_remote:
            with self._system.open_output_stream(path, compression=None) as stream:
                stream.write(content)
            return
        target = Path(path)
        if not target.parent.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
            for folder in target.parents[1:4]:
                sync_folder(folder)
        with target.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(target.parent)

    def read_stored(self, path: str, columns: Collection[str] | None = None, *, threads: bool = False) -> pa.Table:
        """Those of the columns that the file has."""
        try:
            with self._system.open_input_file(f"{self._base}/{path}") as stream:
                parquet = pq.ParquetFile(stream, page_checksum_verification=True, pre_buffer=self._is_remote)
                names = [name for name in parquet.schema_arrow.names if columns is None or name in columns]
                # Arrow takes a name with a point in it for a path, and may bring more columns than were asked for.
                return parquet.read(columns=names, use_threads=threads).select(names)
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"Cannot read {path} of the event log at {self.name}: {error}") from error

    def read(self, file: LogFile, columns: Collection[str] | None = None) -> pa.Table:
        """A listed file, whole: those of the columns that it has, INGESTED if that is among them, and SEQUENCE."""
        wanted = None if columns is None else {*columns, SEQUENCE}
        rows = self.read_stored(file.path, wanted, threads=file.memory_bytes > _THREADED_BYTES)
        if rows.num_columns and rows.num_rows != file.rows:
            raise StorageError(
                f"{file.path} of the event log has {rows.num_rows} rows, but {file.rows} were committed."
            )
        if file.ingested_at is None:
            return rows
        added = {SEQUENCE: pa.array(np.arange(file.first_sequence, file.first_sequence + file.rows, dtype=np.int64))}
        if wanted is None or INGESTED in wanted:
            added[INGESTED] = pa.array(np.full(file.rows, file.ingested_at)).view(_TIMESTAMP)
        return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | added)

    def newest(self, files: Iterable[LogFile], time: str, known: int | None = None) -> int | None:
        """How far some committed files take their source, or `known` if that is further. See `progress_of`.

        The manifest's figures mostly settle it, so that few files are read, or none.
        """
        for file in sorted(files, key=lambda file: file.max_time or 0, reverse=True):
            if file.max_time is None or (known is not None and file.max_time <= known):
                break
            if (
                file.clip is None
                and file.ingested_at is not None
                and file.max_time <= file.ingested_at + MAX_CLOCK_SKEW
            ):
                reached = min(file.max_time, file.ingested_at)
                known = reached if known is None else max(known, reached)
            else:
                rows = file.clipped(self.read(file, [time, INGESTED]))
                known = progress_of(rows[time], rows[INGESTED], known)
        return known

    def listing(self) -> dict[str, fs.FileInfo]:
        """Every Parquet file that is there, listed or not, by its path."""
        selector = fs.FileSelector(f"{self._base}/{ROWS_FOLDER}", allow_not_found=True, recursive=True)
        try:
            found = self._system.get_file_info(selector)
        except OSError as error:
            raise StorageError(f"Cannot list the event log at {self.name}: {error}") from error
        return {one.path.removeprefix(f"{self._base}/"): one for one in found if one.path.endswith(".parquet")}

    def exists(self, path: str) -> bool:
        return not self.absent([path])

    def absent(self, paths: Collection[str]) -> set[str]:
        try:
            found = self._system.get_file_info([f"{self._base}/{path}" for path in paths])
        except OSError as error:
            raise StorageError(f"Cannot reach the event log at {self.name}: {error}") from error
        return {path for path, info in zip(paths, found, strict=True) if not info.is_file}

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            try:
                with suppress(FileNotFoundError):
                    self._system.delete_file(f"{self._base}/{path}")
            except OSError as error:
                if self.exists(path):
                    raise StorageError(f"Cannot delete {path} of the event log at {self.name}: {error}") from error

    def discard(self, paths: Iterable[str]) -> None:
        """For files that are not listed. One that will not go now is left to a later sweep."""
        with suppress(StorageError):
            self.delete(paths)

    @property
    def _is_remote(self) -> bool:
        return not isinstance(self._system, fs.LocalFileSystem)


def _encode(rows: pa.Table, time: str | None) -> pa.Buffer:
    # Only the time has statistics: they would repeat other values in the footer, and nothing reads them.
    timed = [] if time is None else [time]
    rising = [name for name in (SEQUENCE, INGESTED) if name in rows.column_names]
    sink = pa.BufferOutputStream()
    pq.write_table(
        rows,
        sink,
        use_dictionary=[field.name for field in rows.schema if pa.types.is_string(field.type)],
        column_encoding=dict.fromkeys(rising, "DELTA_BINARY_PACKED"),
        write_statistics=timed,
        write_page_checksum=True,
    )
    return sink.getvalue()
