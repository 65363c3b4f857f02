"""The log's Parquet files, on a disk or on S3.

`rows/source=NAME/` has a source's files. None is ever changed, or read before the manifest lists it.
`orphans/source=NAME/` has files that were set aside, because the manifest has no record of them. The log never reads
those, but after a failover they may be the only copy of a batch.

A small batch from a server or a stream is a *write-ahead file*. It is listed and read like any other, but its bytes
are Arrow and lie in the manifest's own row, so that one commit makes it durable. Compaction turns it into Parquet.
"""

import secrets
import uuid
import zlib
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fulmen.errors import InputError, StorageError
from fulmen.operators.types import SECOND, DType, Kind
from fulmen.planner.layout import SEQUENCE, WORD_BYTES
from fulmen.platform.eventlog.spans import Spans
from fulmen.platform.runtime.fs import DRAFT_SUFFIX, Location
from fulmen.platform.settings import check_url
from fulmen.platform.source import INGESTED

#: The most that a file's rows take in memory. A file is read whole, so this bounds every reader.
FILE_BYTES = 64 * 2**20
#: How far a sender's clock may run ahead of the writer's.
MAX_CLOCK_SKEW = 60 * SECOND
ROWS_FOLDER, ORPHANS_FOLDER = "rows", "orphans"
#: The most that the rows of a write-ahead file take in memory, and how its path starts.
WRITE_AHEAD_BYTES, WRITE_AHEAD_PREFIX = 2**18, "write-ahead/"

_MAX_FOLDER_NAME = 100
#: No source has a slash in its name.
_SHADOW_SUFFIX = "/shadowed"
_CHECKSUM_BYTES = 4
_TIMESTAMP = pa.timestamp("us", "UTC")
#: Below this, threads cost more than they save.
_THREADED_BYTES = 2**20
#: A removal reads only the row groups that have its rows.
_ROW_GROUP_BYTES = 4 * 2**20
#: Text gets no dictionary if at least this share of the first so many rows is distinct.
_DICTIONARY_SAMPLE, _DISTINCT_SHARE = 4096, 0.93

Sequences = NDArray[np.int64]


@dataclass(frozen=True)
class LogFile:
    """A file as the manifest lists it."""

    #: Relative to the log, with forward slashes.
    path: str
    rows: int
    memory_bytes: int
    min_time: int | None
    max_time: int | None
    #: Zero until the file is committed.
    first_sequence: int = 0
    last_sequence: int = 0
    #: When a batch's own file was committed. Its row `i` has the sequence number `first_sequence + i`. None for a
    #: file that was merged or has lost rows, which has the times of ingest and the sequence numbers as columns.
    ingested_at: int | None = None
    #: The first and last sequence numbers to read, where that is not the whole file.
    clip: tuple[int, int] | None = None
    #: The deletion vector: the sequence numbers that have been removed, as `Spans.to_bytes` gives them. The file still
    #: has those rows, but they are never read and `rows` does not count them. Its other figures are bounds.
    deleted: bytes | None = None
    #: Of a write-ahead file, an Arrow stream and its CRC-32. They come with the listing, so no reader can miss them.
    content: bytes | None = field(default=None, repr=False, compare=False)
    #: The same rows, in the process that wrote them.
    in_memory: pa.Table | None = field(default=None, repr=False, compare=False)

    @property
    def span(self) -> tuple[int, int]:
        return self.clip or (self.first_sequence, self.last_sequence)

    def clipped(self, rows: pa.Table) -> pa.Table:
        """Of all the file's rows, those in its span."""
        if self.clip is None:
            return rows
        start, stop = rows[SEQUENCE].to_numpy().searchsorted([self.clip[0], self.clip[1] + 1])
        return rows.slice(start, stop - start)

    def keeps(self, sequences: Sequences) -> NDArray[np.bool_]:
        """Which of its rows are not in its deletion vector."""
        return ~self._deleted_spans.contains(sequences)

    def without(self, sequences: Sequences) -> "LogFile":
        """With some of its rows, in order, added to its deletion vector."""
        deleted = self._deleted_spans | Spans.of(sequences)
        return replace(self, rows=self.rows - len(sequences), deleted=deleted.to_bytes())

    @property
    def _deleted_spans(self) -> Spans:
        return Spans() if self.deleted is None else Spans.from_bytes(self.deleted)


def write_ahead_file(rows: pa.Table, time: str | None) -> LogFile:
    """It is nowhere but in memory until it is listed."""
    stream = b"".join([rows.schema.serialize(), *[batch.serialize() for batch in rows.to_batches()]])
    path = WRITE_AHEAD_PREFIX + secrets.token_hex(16)
    figures = rows.num_rows, rows.get_total_buffer_size(), *_time_range(rows, time), *_sequence_range(rows)
    return LogFile(path, *figures, content=stream + _checksum(stream), in_memory=rows)


def schema_bytes(content: bytes) -> bytes:
    """The first message of a write-ahead file, which is a marker, a length, and its schema."""
    return content[: 8 + int.from_bytes(content[4:8], "little")]


def _checksum(stream: bytes) -> bytes:
    return zlib.crc32(stream).to_bytes(_CHECKSUM_BYTES)


def _decoded(files: Sequence[LogFile], columns: Collection[str] | None) -> pa.Table:
    """The rows of write-ahead files that have one schema. Their streams have no end marker, and so can be joined."""
    messages = [schema_bytes(files[0].content or b"")]
    for file in files:
        content = file.content or b""
        stream = content[:-_CHECKSUM_BYTES]
        if _checksum(stream) != content[-_CHECKSUM_BYTES:]:
            raise StorageError(f"{file.path}, which is in the event log's manifest, fails its checksum.")
        messages.append(stream[len(messages[0]) :])
    rows = pa.ipc.open_stream(b"".join(messages)).read_all()
    return rows if columns is None else rows.select([name for name in rows.schema.names if name in columns])


def _time_range(rows: pa.Table, time: str | None) -> tuple[int | None, int | None]:
    if time is None:
        return None, None
    if rows.num_rows == 1:
        return (rows[time][0].value,) * 2
    extremes = pc.min_max(rows[time])
    return extremes[0].value, extremes[1].value


def _sequence_range(rows: pa.Table) -> tuple[int, int]:
    return (rows[SEQUENCE][0].as_py(), rows[SEQUENCE][-1].as_py()) if SEQUENCE in rows.schema.names else (0, 0)


def progress_of(times: pa.ChunkedArray, ingested: pa.ChunkedArray, known: int | None = None) -> int | None:
    """How far some rows take their source: the latest of their times, or `known` if that is later.

    No row takes it past the row's own ingest. One that is ahead by at most MAX_CLOCK_SKEW counts as dated at its
    ingest. One that is further ahead has a wrong date, says nothing of which rows have arrived, and is left out.
    """
    times, ingested = times.cast(pa.int64()), ingested.cast(pa.int64())
    is_plausible = pc.less_equal(times, pc.add(ingested, MAX_CLOCK_SKEW))
    newest = pc.max(pc.min_element_wise(times, ingested).filter(is_plausible)).as_py()
    return max((moment for moment in (known, newest) if moment is not None), default=None)


def split_into_files(tables: Iterable[pa.Table], limit: int) -> Iterator[pa.Table]:
    """Joins small tables and cuts large ones, into tables of at most `limit` bytes. A larger row stands alone."""
    held: list[pa.Table] = []
    size = 0
    for rows in tables:
        for piece, piece_bytes in _pieces_within(rows, limit):
            if held and size + piece_bytes > limit:
                yield pa.concat_tables(held)
                held, size = [], 0
            held.append(piece)
            size += piece_bytes
    if held:
        yield pa.concat_tables(held)


def _pieces_within(rows: pa.Table, limit: int) -> Iterator[tuple[pa.Table, int]]:
    """Each piece comes with its size, which Arrow is slow to count."""
    while (size := rows.nbytes) > limit and rows.num_rows > 1:
        piece = _first_rows_within(rows, limit)
        yield piece, piece.nbytes
        rows = rows.slice(piece.num_rows)
    if rows.num_rows:
        yield rows, size


def _first_rows_within(rows: pa.Table, limit: int) -> pa.Table:
    count = bisect_right(range(1, rows.num_rows), limit, key=lambda length: rows.slice(0, length).nbytes)
    return rows.slice(0, max(1, count))


def null_row_bytes(types: Iterable[DType]) -> int:
    """What a row of nulls takes in memory, at most. A null vector is as large as any other."""
    widths = [dtype.width if dtype.kind is Kind.VECTOR else 1 for dtype in types]
    # Each number has a bit for its validity, and so has the vector.
    return sum(width * WORD_BYTES + width // 8 + 1 for width in widths)


def log_location(url: str) -> Location:
    """The place that the setting `log_url` names."""
    check_url(url, "log_url", ("s3", "file"))
    try:
        return Location.of(url, Path())
    except InputError as error:
        raise InputError(f"The setting log_url is wrong. {error}") from None


def shadow_of(source: str) -> str:
    """The name under which the manifest lists the files of a source's shadowed rows. They lie in its folder."""
    return source + _SHADOW_SUFFIX


def folder_of(source: str, parent: str = ROWS_FOLDER) -> str:
    """Where a source's files are. Two long names may share a folder, so only the manifest says whose a file is."""
    name = f"source={quote(source.removesuffix(_SHADOW_SUFFIX), safe='')}"[:_MAX_FOLDER_NAME]
    return f"{parent}/{name}/"


class LogFolder:
    """Its methods take and give paths that are relative to the log."""

    def __init__(self, path: Path, url: str | None) -> None:
        self.root = Location(path.as_posix()) if url is None else log_location(url)
        self._filesystem = self.root.filesystem

    def write(self, log_id: str, source: str, rows: pa.Table, time: str | None) -> LogFile:
        """The file is durable on return. If the rows have sequence numbers, it is ready to be listed."""
        path = f"{folder_of(source)}{log_id}-{uuid.uuid4().hex}.parquet"
        try:
            self.put(path, rows, time)
        except StorageError:
            self.discard([path])
            raise
        return LogFile(path, rows.num_rows, rows.nbytes, *_time_range(rows, time), *_sequence_range(rows))

    def put(self, path: str, rows: pa.Table, time: str | None = None) -> None:
        with self.root.blamed("write to the event log at"):
            (self.root / path).write(_encode(rows, time))

    def read_stored(
        self, path: str, columns: Collection[str] | None = None, *, threads: bool = False, encoded: Collection[str] = ()
    ) -> pa.Table:
        """Those of the columns that the file has. Those in `encoded` keep their dictionary, if it is small."""
        with self._opened(path, encoded) as parquet:
            names = [name for name in parquet.schema_arrow.names if columns is None or name in columns]
            # Arrow takes a name with a point in it for a path, and may bring more columns than were asked for.
            return parquet.read(columns=names, use_threads=threads).select(names)

    def stored(self, file: LogFile, columns: Collection[str] | None = None, encoded: Collection[str] = ()) -> pa.Table:
        """As `read_stored`, also of a write-ahead file."""
        if file.content is not None:
            return _decoded([file], columns)
        return self.read_stored(file.path, columns, threads=file.memory_bytes > _THREADED_BYTES, encoded=encoded)

    def read_if_intact(self, path: str) -> pa.Table | None:
        """None if the file is damaged or gone. A failure to reach it is an error, and is not taken for damage."""
        with self._unless_gone(path), self.root.blamed(f"read {path} of the event log at"):
            with self._filesystem.open_input_file(self._absolute(path)) as stream:
                content = stream.read_buffer()
            with suppress(OSError, pa.ArrowInvalid):
                return pq.ParquetFile(content, page_checksum_verification=True).read()
        return None

    def read(self, file: LogFile, columns: Collection[str] | None = None, encoded: Collection[str] = ()) -> pa.Table:
        """A listed file, whole: those of the columns that it has, INGESTED if that is among them, and SEQUENCE."""
        wanted = None if columns is None else {*columns, SEQUENCE}
        rows = self.stored(file, wanted, encoded)
        if file.ingested_at is not None:
            numbers = np.arange(file.first_sequence, file.last_sequence + 1, dtype=np.int64)
            if rows.num_columns and rows.num_rows != len(numbers):
                raise _miscounted(file, rows.num_rows, len(numbers))
            rows = _numbered(rows, numbers, file.ingested_at if wanted is None or INGESTED in wanted else None)
        if file.deleted is not None:
            rows = rows.filter(file.keeps(rows[SEQUENCE].to_numpy()))
        if rows.num_columns and rows.num_rows != file.rows:
            raise _miscounted(file, rows.num_rows, file.rows)
        return rows

    def read_many(self, files: Iterable[LogFile], columns: Collection[str] | None = None) -> pa.Table:
        """As `read`, for neighbouring files. Write-ahead files may be thousands, so they are numbered together."""
        tables = []
        for schema, alike in groupby(files, lambda file: file.content and schema_bytes(file.content)):
            run = list(alike)
            if schema is None or run[0].ingested_at is None:
                tables += [self.read(file, columns) for file in run]
                continue
            rows, counts = _decoded(run, None).combine_chunks(), np.array([file.rows for file in run])
            if rows.num_rows != counts.sum():
                # Reading them one by one names the file.
                tables += [self.read(file, columns) for file in run]
                continue
            firsts = np.array([file.first_sequence for file in run])
            numbers = np.repeat(firsts - counts.cumsum() + counts, counts) + np.arange(rows.num_rows)
            ingested = None
            if columns is None or INGESTED in columns:
                ingested = np.repeat(np.array([file.ingested_at for file in run]), counts)
            if columns is not None:
                rows = rows.select([name for name in rows.schema.names if name in columns])
            tables.append(_numbered(rows, numbers, ingested))
        return tables[0] if len(tables) == 1 else pa.concat_tables(tables, promote_options="default")

    def find(
        self, file: LogFile, columns: Collection[str], matches: Callable[[pa.Table], pa.ChunkedArray | None]
    ) -> Sequences:
        """The sequence numbers of a listed file's rows that match in some stored columns. Only those are numbered."""
        mask = matches(self.stored(file, columns))
        places: Sequences = (
            np.empty(0, np.int64) if mask is None else pc.indices_nonzero(mask).to_numpy().view(np.int64)
        )
        if file.ingested_at is None and len(places):
            sequences: Sequences = self.stored(file, [SEQUENCE])[SEQUENCE].to_numpy()[places]
        else:
            sequences = places + file.first_sequence
        return sequences[file.keeps(sequences)]

    def read_some(self, file: LogFile, sequences: Sequences) -> pa.Table:
        """Some rows of a listed file, in order and with every column. Only their row groups are read."""
        if file.content is not None:
            rows = self.read(file)
            return rows.take(rows[SEQUENCE].to_numpy().searchsorted(sequences))
        if file.ingested_at is None:
            places = self.read_stored(file.path, [SEQUENCE])[SEQUENCE].to_numpy().searchsorted(sequences)
        else:
            places = sequences - file.first_sequence
        with self._opened(file.path) as parquet:
            sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
            starts = np.cumsum([0, *sizes])
            by_group = enumerate(np.split(places, places.searchsorted(starts[1:-1])))
            rows = pa.concat_tables(
                parquet.read_row_group(group, use_threads=False).take(inside - starts[group])
                for group, inside in by_group
                if len(inside)
            )
        return rows if file.ingested_at is None else _numbered(rows, sequences, file.ingested_at)

    def newest(self, files: Iterable[LogFile], time: str, known: int | None = None) -> int | None:
        """How far some committed files take their source, or `known` if that is further. See `progress_of`.

        The manifest's figures mostly settle it, so that few files are read, or none.
        """
        for file in sorted(files, key=lambda file: file.max_time or 0, reverse=True):
            if file.max_time is None or (known is not None and file.max_time <= known):
                continue
            if (
                file.clip is None
                and file.deleted is None
                and file.ingested_at is not None
                and file.max_time <= file.ingested_at + MAX_CLOCK_SKEW
            ):
                reached = min(file.max_time, file.ingested_at)
                known = reached if known is None else max(known, reached)
            else:
                rows = file.clipped(self.read(file, [time, INGESTED]))
                known = progress_of(rows[time], rows[INGESTED], known)
        return known

    def listing(self, parent: str = ROWS_FOLDER) -> dict[str, float]:
        """Every Parquet file and draft of one that is there, listed or not, with the time at which it was written."""
        with self.root.blamed("list the event log at"):
            found = (self.root / parent).files()
        return {
            f"{parent}/{path}": (info.mtime_ns or 0) / 1e9
            for path, info in found.items()
            if path.endswith((".parquet", DRAFT_SUFFIX))
        }

    def absent(self, paths: Collection[str]) -> set[str]:
        with self.root.blamed("reach the event log at"):
            found = self._filesystem.get_file_info([self._absolute(path) for path in paths])
        return {path for path, info in zip(paths, found, strict=True) if not info.is_file}

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            with self._unless_gone(path), self.root.blamed(f"delete {path} of the event log at"):
                self._filesystem.delete_file(self._absolute(path))

    def discard(self, paths: Iterable[str]) -> None:
        """Deletes files that are not listed. One that cannot be deleted now is left as an orphan."""
        with suppress(StorageError):
            self.delete(paths)

    def set_aside(self, paths: Iterable[str]) -> None:
        """Moves files to the folder of orphans. A draft was never part of a commit, so it is deleted."""
        for path in paths:
            if path.endswith(DRAFT_SUFFIX):
                self.delete([path])
                continue
            with self._unless_gone(path), self.root.blamed(f"move {path} of the event log at"):
                (self.root / path).move_to(self.root / (ORPHANS_FOLDER + path.removeprefix(ROWS_FOLDER)))

    def _absolute(self, path: str) -> str:
        return f"{self.root.path}/{path}"

    @contextmanager
    def _opened(self, path: str, encoded: Collection[str] = ()) -> Iterator[pq.ParquetFile]:
        with (
            self.root.blamed(f"read {path} of the event log at"),
            self._filesystem.open_input_file(self._absolute(path)) as stream,
        ):
            open_as = partial(pq.ParquetFile, stream, page_checksum_verification=True, pre_buffer=bool(self.root.url))
            parquet = open_as()
            if encoded and (small := _small_dictionaries(parquet.metadata, encoded)):
                parquet = open_as(metadata=parquet.metadata, read_dictionary=small)
            yield parquet

    @contextmanager
    def _unless_gone(self, path: str) -> Iterator[None]:
        """Ignores a failure that comes of another process having removed the file."""
        try:
            yield
        except StorageError:
            if not self.absent([path]):
                raise


def _small_dictionaries(metadata: pq.FileMetaData, names: Collection[str]) -> list[int]:
    """The numbers of the named columns whose dictionary takes at most a byte for each row, in the first row group."""
    if not metadata.num_row_groups:
        return []
    group = metadata.row_group(0)
    return [
        number
        for number, column in enumerate(map(group.column, range(group.num_columns)))
        if column.path_in_schema in names
        and column.has_dictionary_page
        and column.data_page_offset - column.dictionary_page_offset <= group.num_rows
    ]


def _numbered(rows: pa.Table, sequences: Sequences, ingested_at: int | NDArray[np.int64] | None) -> pa.Table:
    """Rows of a batch's own file, with the columns that the manifest keeps for it."""
    added = {SEQUENCE: pa.array(sequences)}
    if ingested_at is not None:
        added[INGESTED] = pa.array(np.full(len(sequences), ingested_at)).view(_TIMESTAMP)
    return pa.Table.from_arrays([*rows.columns, *added.values()], [*rows.schema.names, *added])


def _miscounted(file: LogFile, found: int, committed: int) -> StorageError:
    return StorageError(f"{file.path} of the event log has {found} rows, but {committed} were committed.")


def _encode(rows: pa.Table, time: str | None) -> pa.Buffer:
    # Only the time has statistics: they would repeat other values in the footer, and nothing reads them.
    timed = [] if time is None else [time]
    rising = [name for name in (SEQUENCE, INGESTED) if name in rows.column_names]
    group_rows = max(1, rows.num_rows * _ROW_GROUP_BYTES // max(rows.nbytes, _ROW_GROUP_BYTES))
    texts = [field.name for field in rows.schema if pa.types.is_string(field.type)]
    if group_rows < rows.num_rows:
        # Each row group would build a dictionary of ids anew, and then give it up.
        sample = rows.slice(0, _DICTIONARY_SAMPLE)
        texts = [name for name in texts if len(pc.unique(sample[name])) < _DISTINCT_SHARE * sample.num_rows]
    sink = pa.BufferOutputStream()
    pq.write_table(
        rows,
        sink,
        row_group_size=group_rows,
        use_dictionary=texts,
        column_encoding=dict.fromkeys(rising, "DELTA_BINARY_PACKED"),
        write_statistics=timed,
        write_page_checksum=True,
    )
    return sink.getvalue()
