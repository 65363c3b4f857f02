"""Reads rows from the body of a request: JSON, CSV or Arrow IPC, plain or in gzip.

The sender is not trusted. A body may be built to grow when it is decompressed or decoded, and Arrow IPC may lie about
its buffers, so each step is charged to a size budget before it is taken.
"""

import gzip
import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError
from fulmen.operators.types import Kind
from fulmen.platform.ingest.coerce import LIST_TYPES
from fulmen.platform.ingest.csv import Lines, read_csv, read_lines
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.nested import with_nested
from fulmen.platform.ingest.readers import ARROW_FILE, ARROW_STREAM, DAMAGE, GZIP, read_json
from fulmen.platform.ingest.rows import ColumnSelection, Input, RawRows, from_table

_NAME = "the body"
_TEXT_BLOCK_BYTES = 2**20
#: The numbers of fields in Arrow's Message.fbs.
_MESSAGE_HEADER, _DICTIONARY_DATA, _BATCH_BUFFERS, _BATCH_COMPRESSION = 2, 1, 2, 3
_OLD_COMPRESSION = b"ARROW:experimental_compression"
_CELL_BYTES = 8
#: What Arrow and Python keep for each array, however short.
_ARRAY_BYTES = 512


class TooLargeError(InputError):
    """Input that passes its limit once it is decompressed or decoded."""


class _SizeBudget:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = self._left = max_bytes

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise TooLargeError(
                f"The rows take more than {self.max_bytes:,} bytes once unpacked. Send fewer at a time."
            )


@dataclass(frozen=True)
class Body:
    content: bytes
    #: As in a Content-Type header.
    media_type: str
    #: How large the content may become once it is decompressed and decoded.
    max_bytes: int = 256 * 2**20


def read_body(body: Body, wanted: ColumnSelection) -> Input:
    content = unpacked(body)
    form = _form_of(content, body.media_type)
    budget = _SizeBudget(body.max_bytes)
    notes: dict[str, None] = {}
    found: Iterable[RawRows]
    if form == "arrow":
        try:
            found = [_read_arrow(content, wanted, budget)]
        except DAMAGE as error:
            raise InputError(f"{_NAME} is not readable as Arrow: {error}") from error
    elif form == "csv":
        found = read_csv(_NAME, lambda: _lines(content), wanted, ReadOptions(), notes, is_whole=False)
    else:
        lines = _lines(content)
        found = read_json(_NAME, lines, ColumnSelection(wanted.types, block_bytes=_TEXT_BLOCK_BYTES))
    # Even `{}` takes a cell in every declared column.
    row_bytes = sum(8 * (dtype.width if dtype.kind is Kind.VECTOR else 1) for dtype in wanted.types.values())
    blocks = []
    for block in found:
        budget.spend(block.count * row_bytes)
        blocks.append(with_nested(block, wanted))
        if block.broken:
            break
    return Input(_NAME, blocks.__iter__, notes, "request")


def _lines(content: bytes) -> Iterator[Lines]:
    return read_lines(_NAME, io.BytesIO(content), None, _TEXT_BLOCK_BYTES)


def is_json(body: Body) -> bool:
    """Whether a body that is not compressed is read as JSON."""
    return _form_of(body.content, body.media_type) == "json"


def _form_of(content: bytes, content_type: str) -> str:
    media_type = content_type.partition(";")[0].strip().lower()
    if content and ("arrow" in media_type or content.startswith((ARROW_FILE, ARROW_STREAM))):
        return "arrow"
    return "csv" if media_type in ("text/csv", "text/tab-separated-values") else "json"


def unpacked(body: Body) -> bytes:
    if not body.content.startswith(GZIP):
        return body.content
    try:
        with gzip.open(io.BytesIO(body.content)) as packed:
            content = packed.read(body.max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{_NAME} is not readable as gzip: {error}") from error
    _SizeBudget(body.max_bytes).spend(len(content))
    return content


def _read_arrow(content: bytes, wanted: ColumnSelection, budget: _SizeBudget) -> RawRows:
    """Only the wanted columns are checked, and only those are given out. Raises Arrow's errors too."""
    # A file is a stream and a footer. The footer could point anywhere, so it is not used.
    start = max(0, content.find(ARROW_STREAM)) if content.startswith(ARROW_FILE) else 0
    stream = pa.py_buffer(content).slice(start)
    packed = _SizeBudget(budget.max_bytes)
    for message in pa.ipc.MessageReader.open_stream(stream):
        packed.spend(_decompressed_bytes(message))

    reader = pa.ipc.open_stream(stream)
    head = from_table(_NAME, pa.Table.from_batches([], reader.schema), wanted)
    positions = {column: position for position, column in enumerate(head.names) if column in head.columns}
    chunks: dict[str, list[pa.Array]] = {column: [] for column in positions}
    decoded, count = _SizeBudget(budget.max_bytes), 0
    for batch in reader:
        batch.validate()
        count += batch.num_rows
        # A dictionary that grows by deltas is copied for each batch, wanted or not.
        decoded.spend(sum(array.dictionary.nbytes for array in batch.columns if pa.types.is_dictionary(array.type)))
        for column, position in positions.items():
            array = batch.column(position)
            decoded.spend(_ARRAY_BYTES + len(array))
            place = f'{_NAME}, column "{column}"'
            if wanted.parent_named(column) is None and _is_composite(array.type):
                raise _unreadable_type(place, array.type)
            _check(place, array, decoded)
            chunks[column].append(array)
    columns = {column: pa.chunked_array(chunks[column], reader.schema.types[at]) for column, at in positions.items()}
    return replace(head, columns=columns, count=count)


def _is_composite(kind: pa.DataType) -> bool:
    """Whether it is more than a plain value or a list of those."""
    kind = kind.value_type if isinstance(kind, LIST_TYPES) else kind
    return bool(pa.types.is_nested(kind)) and not pa.types.is_run_end_encoded(kind)


def _unreadable_type(place: str, kind: pa.DataType) -> InputError:
    return InputError(f"{place}: no declared type can hold the Arrow type {str(kind)[:200]}.")


def _check(place: str, array: pa.Array, budget: _SizeBudget) -> int:
    """Validates the array and charges its size once decoded. Returns the size of its largest value."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _check(place, array.storage, budget)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        values = array.dictionary if pa.types.is_dictionary(kind) else array.values
        budget.spend(len(values))
        largest = _check(place, values, budget)
        array.validate(full=True)
        if pa.types.is_dictionary(kind) and largest > _CELL_BYTES and _has_offsets(values.type):
            budget.spend(pc.sum(pc.binary_length(values).take(array.indices)).as_py() or 0)
        else:
            budget.spend(len(array) * largest)
        return largest
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        # Views may overlap, so even validating them may read far more than the body holds.
        views = np.frombuffer(array.buffers()[1] or b"", np.uint32, 4 * (array.offset + len(array)))
        budget.spend(int(views[::4].sum(dtype=np.uint64)))
        array.validate(full=True)
        return int(views[::4].max(initial=0))
    if pa.types.is_struct(kind):
        budget.spend(kind.num_fields * (_ARRAY_BYTES + len(array)))
        largest = sum(_check(place, array.field(number), budget) for number in range(kind.num_fields))
        array.validate(full=True)
        return max(_CELL_BYTES, largest)
    if pa.types.is_union(kind):
        raise _unreadable_type(place, kind)
    item_bytes = max(_CELL_BYTES, _check(place, array.values, budget)) if pa.types.is_nested(kind) else 0
    array.validate(full=True)
    if item_bytes:
        lengths = pc.pairwise_diff(array.offsets) if pa.types.is_map(kind) else pc.list_value_length(array)
        lengths = lengths.cast(pa.float64(), safe=False)
        budget.spend(int(pc.sum(lengths).as_py() or 0) * item_bytes)
        return int(pc.max(lengths).as_py() or 0) * item_bytes
    if _has_offsets(kind):
        # Buffers may overlap too, and so be counted only once in the body's size.
        budget.spend(array.nbytes)
        return int(pc.max(pc.binary_length(array)).as_py() or 0)
    return _CELL_BYTES if pa.types.is_null(kind) else max(_CELL_BYTES, kind.bit_width // 8)


def _has_offsets(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _decompressed_bytes(message: pa.Message) -> int:
    """What Arrow will allocate for a message. It takes each buffer's word for that, and offers no limit."""
    metadata = message.metadata.to_pybytes()
    if message.type not in ("record batch", "dictionary"):
        return 0
    if _OLD_COMPRESSION in metadata:
        raise ValueError("it is compressed in the way of Arrow before 1.0")
    try:
        batch = _field(metadata, _follow(metadata, 0), _MESSAGE_HEADER)
        if message.type == "dictionary":
            batch = _field(metadata, batch, _DICTIONARY_DATA)
        if not _field(metadata, batch, _BATCH_COMPRESSION):
            return 0
        buffers = _field(metadata, batch, _BATCH_BUFFERS)
        (count,) = struct.unpack_from("<I", metadata, buffers)
        spans = struct.iter_unpack("<QQ", metadata[buffers + 4 : buffers + 4 + 16 * count])
        return sum(max(0, struct.unpack_from("<q", message.body, start)[0]) for start, length in spans if length)
    except (struct.error, TypeError) as error:
        raise ValueError(f"a batch points outside itself ({error})") from None


def _field(flatbuffer: bytes, table: int, number: int) -> int:
    """Where the table or vector in a table's field starts, or 0 if the field is not set."""
    index = table - struct.unpack_from("<i", flatbuffer, table)[0]
    slot = 4 + 2 * number
    is_listed = slot < struct.unpack_from("<H", flatbuffer, index)[0]
    offset = struct.unpack_from("<H", flatbuffer, index + slot)[0] if is_listed else 0
    return _follow(flatbuffer, table + offset) if offset else 0


def _follow(flatbuffer: bytes, position: int) -> int:
    return position + int(struct.unpack_from("<I", flatbuffer, position)[0])
