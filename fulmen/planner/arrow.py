"""Moves columns between Arrow and a frame.

Numbers, bools and times are cells. Text, lists, maps and vectors are packed into the byte strings that
`operators/values.py` describes, and their cells are codes in the run's pool.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.operators.jit import Blob, Bytes, FrozenInts, Ints, Kernel
from fulmen.operators.types import NULL, VALID, DType, Kind, list_of, map_of, vector_of
from fulmen.operators.values import (
    ENTRY_BYTES,
    LENGTH_BITS,
    WORD_BYTES,
    bytes_at,
    copy_bytes,
    count_at,
    entry_count,
    item_at,
)
from fulmen.planner.buffer import Frame, Strings

Mask = NDArray[np.bool_]

#: The types that are not made of others. `arrow_type` knows them all.
ARROW_TYPES = {
    DType.INT: pa.int64(),
    DType.FLOAT: pa.float64(),
    DType.BOOL: pa.bool_(),
    DType.STR: pa.string(),
    DType.DATETIME: pa.timestamp("us", "UTC"),
}

TEXT_DICTIONARY = pa.dictionary(pa.int32(), pa.string())

_DTYPES = {**{known: dtype for dtype, known in ARROW_TYPES.items()}, pa.large_string(): DType.STR}


@cache
def arrow_type(dtype: DType) -> pa.DataType:
    match dtype.kind:
        case Kind.LIST:
            return pa.list_(arrow_type(dtype.element), dtype.length or -1)
        case Kind.MAP:
            return pa.map_(arrow_type(dtype.element), arrow_type(dtype.mapped))
        case Kind.VECTOR:
            return pa.list_(pa.float64(), dtype.width)
    return ARROW_TYPES[dtype]


def is_valid(array: pa.Array) -> Mask:
    valid: Mask = array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else np.ones(len(array), np.bool_)
    return valid


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """As one array. `combine_chunks` would copy even a single chunk."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def decode_dictionaries(table: pa.Table, max_values: int = -1) -> pa.Table:
    """With plain values in each dictionary column, unless its dictionaries have at most `max_values` in all."""
    for place, column in enumerate(table.columns):
        if pa.types.is_dictionary(column.type) and sum(len(chunk.dictionary) for chunk in column.chunks) > max_values:
            table = table.set_column(place, table.field(place).name, column.cast(column.type.value_type))
    return table


def concat_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """For tables whose text may be dictionary-encoded. It stays so only if they all agree."""
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    return pa.concat_tables(map(decode_dictionaries, tables))


def bits(mask: Mask) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


def words_of(array: pa.Array) -> tuple[Ints, Mask]:
    """The cells of numbers, bools or times, and which are valid. The cells may share the array's memory."""
    if pa.types.is_boolean(array.type):
        return array.fill_null(False).to_numpy(zero_copy_only=False).astype(np.int64), is_valid(array)
    cells = np.frombuffer(array.buffers()[1] or b"", np.int64, array.offset + len(array))[array.offset :]
    if pa.types.is_floating(array.type):
        finite = np.isfinite(cells.view(np.float64))
        return cells, finite & is_valid(array) if array.null_count else finite
    return cells, is_valid(array)


def from_words(dtype: DType, cells: Ints, valid: Mask) -> pa.Array:
    body = bits(cells != 0) if dtype is DType.BOOL else pa.py_buffer(cells)
    return pa.Array.from_buffers(ARROW_TYPES[dtype], len(cells), [bits(valid), body])


def parts_of_binary(binary: pa.Array) -> tuple[Ints, Bytes]:
    """The offsets and the data of a large-binary array."""
    _, offsets, data = binary.buffers()
    stop = binary.offset + len(binary) + 1
    bounds = np.frombuffer(offsets, np.int64, stop)[binary.offset :] if len(binary) else np.zeros(1, np.int64)
    return bounds, np.frombuffer(data or b"", np.uint8)


def _binary(offsets: Ints, data: NDArray[np.generic], valid: Mask | None = None) -> pa.Array:
    buffers = [None if valid is None else bits(valid), pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def bounds_of(sizes: NDArray[np.int64 | np.bool_] | Sequence[int]) -> NDArray[np.int64]:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def _word_at_each_byte(data: Bytes) -> Ints:
    return np.ndarray(max(len(data) - WORD_BYTES + 1, 0), np.int64, data, strides=(1,))


def pack(dtype: DType, array: pa.Array) -> pa.Array:
    """The values of a pooled type as large binary, null where they are null."""
    if dtype is DType.STR:
        return array.cast(pa.large_binary())
    if dtype.kind is Kind.VECTOR:
        numbers, finite = words_of(array.values.slice(array.offset * dtype.width, len(array) * dtype.width))
        valid = is_valid(array) & finite.reshape(-1, dtype.width).all(axis=1)
        return _binary(np.arange(len(array) + 1) * dtype.width * WORD_BYTES, numbers, valid)
    if dtype.kind is Kind.MAP:
        lengths, items, counts = _sorted_entries(dtype, array)
    else:
        lengths, items, counts = pc.list_value_length(array).fill_null(0).to_numpy(), array.flatten(), None
    return _pack_entries(dtype.element, lengths.astype(np.int64), items, counts, is_valid(array))


def varies_in_size(dtype: DType) -> bool:
    """Of the types that a column may have."""
    return dtype is DType.STR or dtype.kind is Kind.LIST


def packed_sizes(dtype: DType, column: pa.ChunkedArray) -> Ints:
    """The most that each value of a column of text or lists takes in a pool. In Arrow it takes no more."""
    if pa.types.is_dictionary(column.type):
        array = whole(column)
        column_lengths: Ints = pc.binary_length(array.dictionary).take(array.indices).fill_null(0).to_numpy()
        return column_lengths
    measure = pc.binary_length if dtype is DType.STR else pc.list_value_length
    lengths: Ints = measure(column).fill_null(0).to_numpy()
    if dtype is DType.STR:
        return lengths
    sizes: Ints = WORD_BYTES + lengths.astype(np.int64) * ENTRY_BYTES
    if dtype.element.is_pooled:
        sizes += np.diff(bounds_of(packed_sizes(dtype.element, pc.list_flatten(column)))[bounds_of(lengths)])
    return sizes


def packed_bytes(dtype: DType, column: pa.ChunkedArray) -> int:
    """The most that a column of a pooled type takes in a pool."""
    if dtype.kind is Kind.VECTOR:
        return len(column) * dtype.width * WORD_BYTES
    return int(packed_sizes(dtype, column).sum())


def _sorted_entries(dtype: DType, maps: pa.Array) -> tuple[Ints, pa.Array, Ints]:
    """Each map's entries by key. Of a repeated key the last holds, and an entry with a null in it is left out."""
    lists = maps.cast(pa.list_(pa.struct([maps.type.key_field, maps.type.item_field])))
    keys, counts = lists.flatten().flatten()
    owners = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    kept = is_valid(counts)
    if dtype.element is DType.FLOAT:
        keys, kept = pc.add(keys, 0.0), kept & words_of(keys)[1]
    entries = pa.table({"owner": owners, "key": keys, "count": counts}).filter(kept)
    entries = entries.group_by(["owner", "key"], use_threads=False).aggregate([("count", "last")])
    entries = entries.sort_by([("owner", "ascending"), ("key", "ascending")])
    lengths = np.bincount(entries["owner"].to_numpy(), minlength=len(lists))
    return lengths, entries["key"].combine_chunks(), entries["count_last"].to_numpy().view(np.int64)


def _pack_entries(element: DType, lengths: Ints, items: pa.Array, counts: Ints | None, valid: Mask) -> pa.Array:
    firsts, heads = bounds_of(lengths), np.where(lengths, WORD_BYTES + lengths * ENTRY_BYTES, 0)
    if element.is_pooled:
        binary = pack(element, items)
        present, (bounds, source) = is_valid(binary), parts_of_binary(binary.fill_null(b""))
        tails = np.diff(bounds[firsts])
    else:
        (words, present), tails = words_of(items), np.zeros_like(heads)
    offsets = bounds_of(heads + tails)
    data = np.empty(offsets[-1], np.uint8)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    places = offsets[owners] + WORD_BYTES + (np.arange(len(owners)) - firsts[owners]) * ENTRY_BYTES
    if element.is_pooled:
        shifts = heads - bounds[firsts[:-1]]
        item_bytes = np.arange(bounds[0], bounds[-1])
        data[item_bytes + np.repeat(offsets[:-1] + shifts, tails)] = source[bounds[0] : bounds[-1]]
        words = (bounds[:-1] + shifts[owners]) << LENGTH_BITS | np.diff(bounds)
    else:
        words = np.where(present, words, 0)
    target = _word_at_each_byte(data)
    target[offsets[:-1][lengths > 0]] = lengths[lengths > 0]
    target[places], target[places + WORD_BYTES] = words, present if counts is None else counts
    return _binary(offsets, data, valid)


@Kernel
def read_entries(
    offsets: FrozenInts, data: Blob, is_pooled: bool, firsts: Ints, words: Ints, counts: Ints, heap: Bytes
) -> None:
    """Pooled items are copied to `heap`, and `words` then holds their offsets in it."""
    firsts[0] = words[0] = total = 0
    for value in range(len(offsets) - 1):
        packed = data[offsets[value] : offsets[value + 1]]
        for entry in range(entry_count(packed)):
            counts[total] = count_at(packed, entry)
            if is_pooled:
                item = bytes_at(packed, entry)
                copy_bytes(item, heap[words[total] :])
                words[total + 1] = words[total] + len(item)
            else:
                words[total] = item_at(packed, entry)
            total += 1
        firsts[value + 1] = total


def unpack(dtype: DType, binary: pa.Array) -> pa.Array:
    """The reverse of `pack`, for an array whose nulls are empty, as those of a `take` are."""
    if dtype is DType.STR:
        return binary.view(pa.large_string()).cast(pa.string())
    kind, (offsets, data) = arrow_type(dtype), parts_of_binary(binary)
    validity = bits(is_valid(binary)) if binary.null_count else None
    if dtype.kind is Kind.VECTOR:
        numbers, filled = np.zeros((len(binary), dtype.width)), offsets[1:] > offsets[:-1]
        numbers[filled] = data[offsets[0] : offsets[-1]].view(np.float64).reshape(-1, dtype.width)
        return pa.Array.from_buffers(kind, len(binary), [validity], children=[pa.array(numbers.ravel())])

    element, max_entries = dtype.element, len(data) // ENTRY_BYTES
    firsts, words, counts = (
        np.empty(len(offsets), np.int64),
        np.empty(max_entries + 1, np.int64),
        np.empty(max_entries, np.int64),
    )
    heap = np.empty(len(data) if element.is_pooled else 0, np.uint8)
    read_entries.run(offsets, data, element.is_pooled, firsts, words, counts, heap)
    counts = counts[: firsts[-1]]
    present = counts != 0 if dtype.kind is Kind.LIST else np.ones(len(counts), np.bool_)
    if element.is_pooled:
        items = unpack(element, _binary(words[: len(counts) + 1], heap, present))
    else:
        items = from_words(element, words[: len(counts)], present)
    if dtype.kind is Kind.MAP:
        values = from_words(dtype.mapped, counts, present)
        items = pa.StructArray.from_arrays([items, values], fields=[kind.key_field, kind.item_field])
    if dtype.length is not None:
        if binary.null_count:
            # A fixed-size list has its items' places even where it is null.
            filled = is_valid(binary).repeat(dtype.length)
            items = items.take(pa.array(filled.cumsum() - 1, mask=~filled))
        return pa.Array.from_buffers(kind, len(binary), [validity], children=[items])
    return pa.Array.from_buffers(kind, len(binary), [validity, pa.py_buffer(firsts.astype(np.int32))], children=[items])


def dtype_of(column: pa.Array | pa.ChunkedArray) -> DType:
    """The reverse of `arrow_type`, for which large types and dictionaries count too. Raises KeyError for any other."""
    return _dtype_for(column.type)


def _dtype_for(given: pa.DataType) -> DType:
    if pa.types.is_list(given) or pa.types.is_large_list(given):
        return list_of(_dtype_for(given.value_type))
    if pa.types.is_map(given) and given.item_type == pa.int64():
        return map_of(_DTYPES[given.key_type])
    if pa.types.is_fixed_size_list(given) and given.value_type == pa.float64():
        return vector_of(given.list_size)
    return _DTYPES[given.value_type if given == TEXT_DICTIONARY else given]


def load_column(column: pa.Array | pa.ChunkedArray, cells: Ints, status: Bytes, strings: Strings) -> None:
    """Copies a column of a type that `dtype_of` knows into a slot. NaN is null, and so is a vector with one in it."""
    if not len(cells):
        return
    valid: Mask | None
    dtype = dtype_of(column)
    array = whole(column.cast(pa.large_string()) if column.type == pa.string() else column)
    if array.type == TEXT_DICTIONARY:
        codes = np.empty(len(array.dictionary), np.int64)
        strings.add_all(*parts_of_binary(pack(dtype, array.dictionary)), codes)
        cells[:], valid = words_of(pa.array(codes).take(array.indices))
    elif dtype.is_pooled:
        array = pack(dtype, array)
        strings.add_all(*parts_of_binary(array), cells)
        valid = is_valid(array) if array.null_count else None
    else:
        cells[:], valid = words_of(array)
    status[:] = VALID
    if valid is not None and not valid.all():
        cells[~valid], status[~valid] = 0, NULL


def load_frame(columns: Sequence[pa.Array | pa.ChunkedArray], rows: int, strings: Strings) -> Frame:
    frame = Frame(len(columns), rows)
    for slot, column in enumerate(columns):
        load_column(column, frame.cells[slot], frame.status[slot], strings)
    return frame


def pool_to_arrow(strings: Strings, kind: pa.DataType) -> pa.Array:
    """The pool as a large-binary or large-string array, by code. It shares the pool's memory: take from it at once."""
    buffers = [None, pa.py_buffer(strings.pool.offsets), pa.py_buffer(strings.pool.heap)]
    return pa.Array.from_buffers(kind, len(strings), buffers)


def take_pooled(cells: Ints, status: Bytes, pool: pa.Array) -> pa.Array:
    """A copy of the byte strings that the cells stand for."""
    return pool.take(from_words(DType.INT, cells, status == VALID))


def to_array(dtype: DType, cells: Ints, status: Bytes, pool: pa.Array | None = None) -> pa.Array:
    """Cells as an array of `arrow_type(dtype)`, null where not valid.

    Numbers and times share the cells' memory. Pooled values are copied out of `pool`, which is from `pool_to_arrow`.
    """
    if dtype.is_pooled:
        return unpack(dtype, take_pooled(cells, status, pool))
    return from_words(dtype, cells, status == VALID)
