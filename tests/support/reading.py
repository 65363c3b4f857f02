"""Reads a file as ingest does and as backfill does, with no store, in blocks of several sizes."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.jobs.backfill.inputs import stream_rows
from fulmen.operators.types import DType
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.pipeline import IngestBatch
from fulmen.platform.ingest.readers import InputFile
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.source import Source

COLUMNS = {"user_id": DType.STR, "count": DType.INT, "price": DType.FLOAT}
SALES = Source("sales", "events", COLUMNS, "ts", (("user_id",),))
#: A block for each line, one for a few lines, and one for all.
BLOCK_BYTES = (1, 600, 2**20)


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


def written(folder, content, name="rows.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def as_ingest(path, block_bytes, options, source=SALES):
    given = InputFile(path).input(ColumnSelection(source.input_columns, block_bytes=block_bytes), options)
    return [row for table in IngestBatch(source, options=options).read(given) for row in table.to_pylist()]


def as_backfill(path, block_bytes, options, source=SALES):
    stream = stream_rows(path, "ts", source.columns, options, block_bytes)
    rows = []
    for batch in stream:
        assert batch.table.schema == stream.schema
        rows += pa.table(batch.fields | {"ts": pa.array(batch.times, pa.timestamp("us", "UTC"))}).to_pylist()
    return rows


def read(path, **options):
    """The rows, on which both paths agree wherever their blocks end."""
    results = [way(path, size, ReadOptions(**options)) for way in (as_ingest, as_backfill) for size in BLOCK_BYTES]
    assert all(result == results[0] for result in results)
    return results[0]


def refusal(path, **options):
    """The error, on which both paths agree wherever their blocks end."""
    texts = set()
    for way in (as_ingest, as_backfill):
        for size in BLOCK_BYTES:
            with pytest.raises(fm.InputError) as caught:
                way(path, size, ReadOptions(**options))
            texts.add(str(caught.value))
    (text,) = texts
    assert text.startswith(str(path))
    return text
