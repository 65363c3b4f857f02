"""Reads one Parquet file: as it is, or as the table that it belongs to sees it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fulmen.platform.ingest.rows import MAX_BLOCK_ROWS

FIELD_ID = b"PARQUET:field_id"

_PROBE_ROWS = 256
_READ_BUFFER_BYTES = 2**20


def metadata_of(field: pa.Field, key: bytes) -> str | None:
    value = (field.metadata or {}).get(key)
    return None if value is None else str(value.decode())


@dataclass(frozen=True)
class Projection:
    """Maps a file to its table's schema, whose fields may have been renamed, added, dropped or widened since."""

    schema: pa.Schema
    #: Whether a field of the table is stored as a field of the file.
    is_stored_as: Callable[[pa.Field, pa.Field], bool]
    #: By column, the value that the file's partition gives to all of its rows.
    partition: Mapping[str, object]
    #: The value of any other field that the file does not store.
    default: Callable[[pa.Field], object] = lambda _: None

    def find(self, field: pa.Field, stored: Any) -> pa.Field | None:
        """`stored` is the file's schema, or a struct type in it."""
        return next((other for other in stored if self.is_stored_as(field, other)), None)

    def column(self, batch: pa.RecordBatch, title: str, stored: pa.Field | None) -> pa.Array:
        field = self.schema.field(title)
        if stored is not None:
            return self._cast(batch[stored.name], field.type)
        return _repeated(self.partition[title] if title in self.partition else self.default(field), field, len(batch))

    def _cast(self, array: pa.Array, kind: pa.DataType) -> pa.Array:
        """Arrow's own cast would match the fields of structs by name."""
        if pa.types.is_struct(kind):
            children = [
                _repeated(self.default(field), field, len(array))
                if (stored := self.find(field, array.type)) is None
                else self._cast(array.field(stored.name), field.type)
                for field in kind
            ]
            return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
        if pa.types.is_map(kind):
            array = pa.concat_arrays([array])
            keys, items = self._cast(array.keys, kind.key_type), self._cast(array.items, kind.item_type)
            return pa.MapArray.from_arrays(array.offsets, keys, items, kind, mask=array.is_null())
        if pa.types.is_nested(kind):
            # Concatenating restarts the offsets of a slice, which could not be given a mask.
            array = pa.concat_arrays([array.cast(pa.large_list(array.type.value_field))])
            values = self._cast(array.values, kind.value_type)
            return pa.LargeListArray.from_arrays(array.offsets, values, mask=array.is_null()).cast(kind)
        # Nanoseconds are cut, as the tables' own libraries cut them.
        return array.cast(kind, safe=getattr(array.type, "unit", None) != "ns")


def _repeated(value: object, field: pa.Field, count: int) -> pa.Array:
    return pa.nulls(count, field.type) if value is None else pa.array([value], field.type).take(np.zeros(count, int))


class ParquetReader:
    """Its methods raise OSError or one of Arrow's errors if the file is damaged."""

    def __init__(
        self,
        stream: pa.NativeFile,
        projection: Projection | None = None,
        deleted: NDArray[np.int64] | None = None,
        folder_columns: Mapping[str, str | None] | None = None,
    ) -> None:
        """`deleted` are the positions of the rows to leave out. `folder_columns` are what the file's path gives."""
        self._file = pq.ParquetFile(
            stream,
            # Spark's 96-bit times wrap around outside 1677 to 2262 when they are read as nanoseconds.
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
            # Otherwise a row group is held whole, and it may be the whole file.
            buffer_size=_READ_BUFFER_BYTES,
            pre_buffer=False,
        )
        self._projection, self._stored_schema = projection, self._file.schema_arrow
        self._deleted = np.empty(0, np.int64) if deleted is None else np.unique(deleted)
        self._groups = [self._file.metadata.row_group(group) for group in range(self._file.num_row_groups)]
        self.schema: pa.Schema = self._stored_schema if projection is None else projection.schema
        self.folder_columns = folder_columns or {}
        #: The position of each row group's first row, and then the number of rows. Deleted ones count.
        self.starts = list(accumulate((group.num_rows for group in self._groups), initial=0))

    def batches(
        self, titles: Sequence[str], rows: int, group: int | None = None
    ) -> Iterator[tuple[dict[str, pa.Array], int]]:
        """The columns and the length of each batch of the file, or of one row group. None is empty."""
        stored = {title: self._stored(title) for title in titles}
        names = [field.name for field in stored.values() if field is not None]
        start = self.starts[group or 0]
        for batch in self._file.iter_batches(rows, None if group is None else [group], names, group is None):
            count = len(batch)
            columns = {title: self._column(batch, title, field) for title, field in stored.items()}
            if len(deleted := self._deleted_in(start, start + count)):
                kept = np.delete(np.arange(count), deleted - start)
                columns, count = {title: column.take(kept) for title, column in columns.items()}, len(kept)
            start += len(batch)
            if count:
                yield columns, count

    def batch_rows(self, titles: Sequence[str], batch_bytes: int) -> int:
        """How many rows of these columns take about so much memory."""
        # The sizes in the footer are of encoded values, and a dictionary makes long text look short.
        probe, count = next(self.batches(titles, _PROBE_ROWS), ({}, 1))
        sizes = [group.total_byte_size // max(1, group.num_rows) for group in self._groups]
        row_bytes = max(8, sum(column.nbytes for column in probe.values()) // count, *sizes)
        return max(1, min(MAX_BLOCK_ROWS, batch_bytes // row_bytes))

    def time_bounds(self, title: str, group: int) -> pa.Array | None:
        """The least and the greatest value of a column of times with no null, if the footer tells them exactly."""
        field, metadata = self._stored(title), self._groups[group]
        if field is None or not (pa.types.is_timestamp(field.type) or pa.types.is_date32(field.type)):
            return None
        chunks = (metadata.column(number) for number in range(metadata.num_columns))
        stated = next((chunk.statistics for chunk in chunks if chunk.path_in_schema == field.name), None)
        if stated is None or not stated.has_min_max or stated.null_count != 0 or not isinstance(stated.min_raw, int):
            return None
        has_deletes = len(self._deleted_in(self.starts[group], self.starts[group + 1]))
        return None if has_deletes else pa.array([stated.min_raw, stated.max_raw], field.type)

    def _deleted_in(self, start: int, stop: int) -> NDArray[np.int64]:
        return self._deleted[self._deleted.searchsorted(start) : self._deleted.searchsorted(stop)]

    def _stored(self, title: str) -> pa.Field | None:
        field, projection = self.schema.field(title), self._projection
        if projection is None:
            return field
        return None if title in projection.partition else projection.find(field, self._stored_schema)

    def _column(self, batch: pa.RecordBatch, title: str, stored: pa.Field | None) -> pa.Array:
        return batch[title] if self._projection is None else self._projection.column(batch, title, stored)
