"""Reads Parquet, Arrow IPC and tables in blocks of a bounded size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from fulmen.errors import InputError
from fulmen.platform.ingest.rows import RawRows, Wanted, from_table

ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
PARQUET = b"PAR1"
#: What Arrow raises for damaged data.
DAMAGE = (pa.ArrowException, OSError, ValueError, OverflowError)

_PROBE_ROWS = 256
_MOST_BLOCK_ROWS = 2**20
_READ_BUFFER_BYTES = 2**20


def open_parquet(source: pa.NativeFile) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        # Spark's 96-bit times wrap around outside 1677 to 2262 when they are read as nanoseconds.
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
        # Otherwise a row group is held whole, and it may be the whole file.
        buffer_size=_READ_BUFFER_BYTES,
        pre_buffer=False,
    )


def read_parquet(name: str, source: pa.NativeFile, wanted: Wanted, tell: Callable[[float], None]) -> Iterator[RawRows]:
    """`tell` hears what share of the file has been read."""
    try:
        parquet = open_parquet(source)
        schema = parquet.schema_arrow
        head = replace(from_table(name, _empty(schema), wanted), total=parquet.metadata.num_rows)
        yield head
        titles = {title: column for title, column in zip(schema.names, head.names, strict=True) if wanted.keeps(column)}
        done = 0
        for batch in parquet.iter_batches(_block_rows(parquet, list(titles), wanted), columns=list(titles)):
            columns = {column: pa.chunked_array([batch[title]]) for title, column in titles.items()}
            for column, values in columns.items():
                # Parquet does not check that text is UTF-8. Declared text is checked by row, later.
                if column not in wanted.types or values.type not in (pa.string(), pa.large_string()):
                    values.validate(full=True)
            first, done = done + 1, done + batch.num_rows
            tell(done / max(1, parquet.metadata.num_rows))
            yield replace(head, columns=columns, count=batch.num_rows, number=first.__add__)
    except DAMAGE as error:
        raise InputError(f"{name} is not a readable Parquet file: {error}") from error


def read_ipc(name: str, source: pa.NativeFile, is_file: bool, wanted: Wanted) -> Iterator[RawRows]:
    try:
        reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from read_batches(name, reader.schema, map(_validated, batches), wanted)
    except DAMAGE as error:
        raise InputError(f"{name} is not a readable Arrow file: {error}") from error


def read_batches(name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], wanted: Wanted) -> Iterator[RawRows]:
    """Joins small batches and cuts large ones."""
    yield from_table(name, _empty(schema), wanted)
    first = 1
    for table in _blocks(schema, batches, wanted.block_bytes):
        yield from_table(name, table, wanted, first)
        first += table.num_rows


def _blocks(schema: pa.Schema, batches: Iterable[pa.RecordBatch], block_bytes: int) -> Iterator[pa.Table]:
    pending, size = [], 0
    for batch in batches:
        row_bytes = max(8, batch.nbytes // max(1, batch.num_rows))
        step = max(1, min(_MOST_BLOCK_ROWS, block_bytes // row_bytes))
        for start in range(0, batch.num_rows, step):
            pending.append(batch.slice(start, step))
            size += pending[-1].num_rows * row_bytes
            if 2 * size >= block_bytes:
                yield pa.Table.from_batches(pending, schema)
                pending, size = [], 0
    if pending:
        yield pa.Table.from_batches(pending, schema)


def _block_rows(parquet: pq.ParquetFile, titles: list[str], wanted: Wanted) -> int:
    # The sizes in the footer are of encoded values, and a dictionary makes long text look short.
    probe = next(parquet.iter_batches(_PROBE_ROWS, columns=titles), None)
    row_bytes = 8 if probe is None else max(8, probe.nbytes // max(1, probe.num_rows))
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    row_bytes = max([row_bytes, *(group.total_byte_size // max(1, group.num_rows) for group in groups)])
    return max(1, min(_MOST_BLOCK_ROWS, wanted.block_bytes // row_bytes))


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)
    return batch


def _empty(schema: pa.Schema) -> pa.Table:
    # Not `empty_table`, which cannot build some types.
    return pa.Table.from_batches([], schema)
