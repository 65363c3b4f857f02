"""Reads the event log for a sync, in steps that fit in the writer's budget of memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MAX, INT_MIN, DType, Kind
from fulmen.planner.arrow import arrow_type
from fulmen.planner.chunks import encode_keys
from fulmen.planner.layout import SEQUENCE, STATIC_TIME, TIME, WORD_BYTES
from fulmen.planner.reader import Index
from fulmen.platform.eventlog.deletion import Removal, removed_rows
from fulmen.platform.eventlog.files import LogFile
from fulmen.platform.eventlog.hashing import hash_rows
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Contents
from fulmen.platform.eventlog.spans import Spans
from fulmen.platform.online.index import row_bytes, spans_within

#: A step is a stretch of the log that is sorted at once. It has this share of the budget, and is that large because
#: every further step writes most heads again. The merge has the rest, and what the sorting gives back.
_STEP_SHARE = 7 / 8
#: A column of a step is then below the 2 GiB that an Arrow array of text holds.
_MAX_STEP_BYTES = 3 * 2**30
#: Steps are made of pieces of log files, each with rows of at most this share of the budget.
_PIECE_SHARE = 1 / 32
#: What a row takes while it is sorted, beyond its own columns, its time and its sequence number.
_SORTING_BYTES = 40
#: Joining a column copies it, and the allocator cannot use the gaps that its pieces leave for the next step's copy.
_JOINING_COPIES = 3
#: What a distinct key takes while rows are grouped: hash tables, and copies of its values.
_KEY_BYTES = 192
_KEY_COPIES = 8
#: What a row with only its keys and times takes, while it is found out when the row holds.
_NARROW_ROW_BYTES = 320
#: Measuring so few rows would take longer than storing them.
_FEW_ROWS, _FEW_BYTES, _SMALL_SHARE = 4096, 2**20, 1 / 1024


class LostRecordError(StorageError):
    """The rows of a removal can no longer be read, so only a rebuild can take them out."""


@dataclass(frozen=True)
class LogPieces:
    """A source's rows in pieces that suit the budget. Each has the columns asked for, TIME and SEQUENCE."""

    log: EventLog
    contents: Contents
    sync_bytes: int

    def of(
        self,
        files: Iterable[LogFile],
        columns: Mapping[str, DType],
        since: int | None = None,
        until: int | None = None,
    ) -> Iterator[pa.Table]:
        """The files' rows between two times, in sequence order."""

        def lacking(file: LogFile) -> list[str]:
            # A vector column that was added later may be far larger, all null, than the file. A file that is too small
            # to have it is read without it, and the nulls are made for one piece at a time.
            vectors = ((name, dtype.width) for name, dtype in columns.items() if dtype.kind is Kind.VECTOR)
            return [name for name, width in vectors if file.rows * width * WORD_BYTES > file.memory_bytes]

        times = INT_MIN if since is None else since, INT_MAX if until is None else until
        for absent, alike in groupby(files, lacking):
            present = {name: dtype for name, dtype in columns.items() if name not in absent}
            for rows in self.log.tables(self.contents, list(alike), present, times):
                yield from self._cut(rows, columns)

    def with_keys(
        self, files: Iterable[LogFile], columns: Mapping[str, DType], key: Sequence[str], keys: pa.Array
    ) -> Iterator[pa.Table]:
        """The files' rows that have one of some encoded keys. Of a file that has none, only the key is read."""

        def is_wanted(rows: pa.Table) -> pa.Array:
            return pc.is_in(encode_keys([rows[name] for name in key]), keys, skip_nulls=True)

        for file in files:
            if any(is_wanted(rows).true_count for rows in self.of([file], {name: columns[name] for name in key})):
                yield from filter(len, (rows.filter(is_wanted(rows)) for rows in self.of([file], columns)))

    def among(
        self, files: Iterable[LogFile], columns: Mapping[str, DType], spans: Spans, since: int | None = None
    ) -> Iterator[pa.Table]:
        """The files' rows that have one of some sequence numbers."""
        pieces = self.of([file for file in files if spans.meets(*file.span)], columns, since)
        return filter(len, (rows.filter(spans.contains(rows[SEQUENCE].to_numpy())) for rows in pieces))

    def removed(self, removals: Iterable[Removal], columns: Mapping[str, DType]) -> Iterator[pa.Table]:
        time = self.contents.time
        try:
            for removal in removals:
                for rows in removed_rows(self.log.folder, removal, {*columns, time or TIME}):
                    times = pa.repeat(STATIC_TIME, len(rows)) if time is None else rows[time].cast(pa.int64())
                    times = times.fill_null(STATIC_TIME)
                    rows = _with_nulls(rows.append_column(TIME, times), columns)
                    yield from self._cut(rows, columns)
        except StorageError as error:
            raise LostRecordError(str(error)) from error

    def partitions(self, read: Callable[[], Iterable[pa.Table]], key: Sequence[str], rows: int) -> Iterator[pa.Table]:
        """Some narrow rows, with all those of one key in one table. They are read again for each table."""
        count = self.partition_count(rows)
        for number in range(count):
            parts = [part if count == 1 else part.filter(hash_rows(part, key) % count == number) for part in read()]
            if sum(map(len, parts)):
                yield _joined(parts)

    def partition_count(self, rows: int) -> int:
        return math.ceil(rows * _NARROW_ROW_BYTES / self.sync_bytes)

    def _cut(self, rows: pa.Table, columns: Mapping[str, DType]) -> Iterator[pa.Table]:
        if rows.schema.names == [*columns, TIME, SEQUENCE] and is_small(rows, self.sync_bytes):
            yield rows
            return
        for start, stop in spans_within(row_bytes(rows, columns), int(self.sync_bytes * _PIECE_SHARE)):
            yield _with_nulls(rows[start:stop], columns).select([*columns, TIME, SEQUENCE])


def is_small(rows: pa.Table, sync_bytes: int) -> bool:
    return len(rows) <= _FEW_ROWS and rows.get_total_buffer_size() <= sync_bytes * _SMALL_SHARE


def _with_nulls(rows: pa.Table, columns: Mapping[str, DType]) -> pa.Table:
    for name in columns.keys() - rows.column_names:
        rows = rows.append_column(name, pa.nulls(len(rows), arrow_type(columns[name])))
    return rows


def for_each_step(
    pieces: Iterable[pa.Table], indexes: Sequence[Index], sync_bytes: int, apply: Callable[[pa.Table], None]
) -> None:
    """Joins the pieces into as few steps as can be grouped by the keys of each index."""
    for step in _steps(filter(len, pieces), indexes, sync_bytes) if indexes else ():
        rows = _joined(step)
        apply(rows)
        is_large = not is_small(rows, sync_bytes) and rows.nbytes > sync_bytes * _PIECE_SHARE
        del rows
        if is_large:
            pa.default_memory_pool().release_unused()


def _steps(pieces: Iterable[pa.Table], indexes: Sequence[Index], sync_bytes: int) -> Iterator[list[pa.Table]]:
    pieces = iter(pieces)
    first = list(islice(pieces, 1))
    if first and is_small(first[0], sync_bytes):
        first += islice(pieces, 1)
        if len(first) == 1:
            yield first
            return
    limit = min(_MAX_STEP_BYTES, sync_bytes * _STEP_SHARE)
    step: list[pa.Table] = []
    #: What the step's rows take, its keys as they were last counted, and the keys of each piece since then.
    size = counted_keys = later_keys = 0
    # The list gives its pieces up, so that they are freed with their step.
    for piece in chain((first.pop(0) for _ in range(len(first))), pieces):
        # A column is joined before the rows are sorted, so the two share their room.
        joining = max(column.nbytes for column in piece.columns) * _JOINING_COPIES
        piece_size, piece_keys = piece.nbytes + max(joining, len(piece) * _SORTING_BYTES), _key_bytes(piece, indexes)
        room = limit - size - piece_size - piece_keys
        if counted_keys + later_keys > room and later_keys > limit * _PIECE_SHARE:
            # Pieces often have the same keys, so the step may be less full than it seems.
            counted_keys, later_keys = _key_bytes(pa.concat_tables(step), indexes), 0
        if step and counted_keys + later_keys > room:
            yield step
            step, size, counted_keys, later_keys = [], 0, 0, 0
        step.append(piece)
        size, later_keys = size + piece_size, later_keys + piece_keys
    if step:
        yield step


def _key_bytes(rows: pa.Table, indexes: Sequence[Index]) -> int:
    """The most that the distinct keys of some rows take while they are grouped, for one index at a time."""
    sizes = []
    for index in indexes:
        distinct = [pc.unique(rows[name]) for name in index.key]
        count = min(len(rows), math.prod(map(len, distinct)))
        sizes.append(count * (_KEY_BYTES + _KEY_COPIES * sum(int(values.nbytes) // len(values) for values in distinct)))
    return max(sizes)


def _joined(pieces: list[pa.Table]) -> pa.Table:
    """In one piece, which is far quicker to take rows from. It empties the list, to free each column as it goes."""
    rows = pa.concat_tables(pieces)
    pieces.clear()
    if len(rows) <= _FEW_ROWS and rows.get_total_buffer_size() <= _FEW_BYTES:
        return rows.combine_chunks()
    for number, field in enumerate(rows.schema):
        if rows.column(number).num_chunks > 1:
            rows = rows.set_column(number, field, rows.column(number).combine_chunks())
            pa.default_memory_pool().release_unused()
    return rows
