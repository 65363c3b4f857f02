import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulmen.operators.types import DType
from fulmen.planner.arrow import ARROW_TYPES
from fulmen.planner.buffer import Strings
from fulmen.planner.chunks import decode_chunks, encode_chunks, encode_key_part, encode_keys, text_bytes_of_chunks
from fulmen.planner.layout import SEQUENCE, TIME, DamagedRecordError, register_schema, stored_columns, summary

COLUMNS = {dtype.value: dtype for dtype in ARROW_TYPES}
SCHEMA = register_schema(
    stored_columns([(SEQUENCE, DType.INT), ("other", DType.STR), *reversed(COLUMNS.items())], 0)["tag"].tobytes()
)
WIDTHS = st.sampled_from(
    [
        0,
        1,
        127,
        128,
        -128,
        -129,
        2**39,
        2**47,
        -(2**55),
        255,
        256,
        65535,
        65536,
        2**32 - 1,
        2**32,
        2**63 - 1,
        -(2**63),
        -1,
    ]
)
ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "int": st.none() | WIDTHS,
            "float": st.none() | st.floats(allow_nan=False, allow_infinity=False),
            "bool": st.none() | st.booleans(),
            "str": st.none() | st.text(max_size=12),
            "datetime": st.none() | st.integers(-(10**15), 10**15),
        }
    ),
    max_size=12,
)


def table_of(rows):
    table = pa.Table.from_pylist(rows, pa.schema({name: ARROW_TYPES[dtype] for name, dtype in COLUMNS.items()}))
    numbers = pa.array(range(len(rows)), pa.int64())
    return table.append_column(TIME, numbers).append_column(SEQUENCE, numbers)


@given(ROWS, st.integers(1, 12), st.sampled_from([None, SCHEMA]))
def test_rows_come_back_as_they_went_in(rows, chunk_rows, schema):
    table = table_of(rows)
    data, offsets = encode_chunks(table, np.array([*range(0, len(rows), chunk_rows), len(rows)]), schema)
    assert decode_chunks(data.tobytes(), COLUMNS).equals(table)
    for number in range(len(offsets) - 1):
        alone = decode_chunks(data[offsets[number] : offsets[number + 1]].tobytes(), COLUMNS)
        assert alone.equals(table.slice(number * chunk_rows, chunk_rows))


@pytest.mark.parametrize("lengths", [range(300), range(65_400, 65_560)])
def test_chunks_and_texts_of_every_size_at_which_offsets_widen(lengths):
    texts = [text for length in lengths for text in ("x" * length, "y")]
    numbers = np.arange(len(texts))
    table = pa.table({"str": texts, "int": numbers, TIME: numbers, SEQUENCE: numbers})
    data, _ = encode_chunks(table, np.arange(0, len(texts) + 1, 2))
    assert decode_chunks(data.tobytes(), {"str": DType.STR, "int": DType.INT}).equals(table)


def test_values_and_nulls_that_take_as_much_as_plain_cells_are_told_apart():
    values = [value for base in range(8, 62) for value in (2**base, 2**base + 2**17, None, 2**base, None, 2**base)]
    numbers = np.arange(len(values))
    table = pa.table({"int": values, TIME: numbers, SEQUENCE: numbers})
    for rows in (1, 2, 3):
        data, _ = encode_chunks(table, np.arange(0, len(values) + 1, rows))
        assert decode_chunks(data.tobytes(), {"int": DType.INT}).equals(table)


@pytest.mark.parametrize("rows", [1, 2, 16, 17])
@pytest.mark.parametrize("schema", [None, SCHEMA])
def test_numbers_of_every_spread_and_size_come_back_and_the_last_sequence_is_known(rows, schema):
    steps = np.random.default_rng(0).permutation(rows) % 2
    lows = [0, *(2**bits - 1 for bits in range(7, 62, 8))]
    numbers = np.concatenate(
        [low + steps * (2**bits - less) for low in lows for bits in range(0, 62, 8) for less in (0, 1)]
    )
    table = pa.table({"int": -numbers, TIME: np.arange(len(numbers)), SEQUENCE: numbers})
    data, offsets = encode_chunks(table, np.arange(0, len(numbers) + 1, rows), schema)
    assert decode_chunks(data.tobytes(), {"int": DType.INT}).equals(table)
    for first, chunk in zip(range(0, len(numbers), rows), np.split(data, offsets[1:-1]), strict=True):
        assert summary(chunk.tobytes()) == (first, first + rows - 1, rows, numbers[first : first + rows].max())


def test_the_text_of_a_chunk_is_measured_as_if_its_longest_were_the_one_that_repeats():
    texts = ["a", "bb", "cccc", *["ddd"] * 3, "ee", "f", "f", "g", "hh", "g"]
    table = pa.table({"str": texts, TIME: range(12), SEQUENCE: range(12)})
    data, offsets = encode_chunks(table, np.arange(0, 13, 3))
    assert text_bytes_of_chunks([chunk.tobytes() for chunk in np.split(data, offsets[1:-1])]).tolist() == [7, 9, 5, 5]


def test_a_chunk_whose_schema_is_unknown_is_refused_and_not_read_as_nulls():
    table = pa.table({"int": [1], TIME: [5], SEQUENCE: [1]})
    data, _ = encode_chunks(table, np.array([0, 1]), SCHEMA._replace(id=SCHEMA.id + 1))
    with pytest.raises(DamagedRecordError, match="unknown columns"):
        decode_chunks(data.tobytes(), {"int": DType.INT})


def test_many_rows_of_distinct_long_texts():
    numbers = np.arange(150_000)
    table = pa.table({"str": [f"text number {n} " * (n % 5) for n in numbers], TIME: numbers, SEQUENCE: numbers})
    data, _ = encode_chunks(table, np.array([0, 65_535, *range(70_000, 150_001, 1000)]))
    assert decode_chunks(data.tobytes(), {"str": DType.STR}).equals(table)


def test_a_column_that_a_chunk_lacks_is_null():
    data, _ = encode_chunks(pa.table({"old": [1, 2], TIME: [5, 6], SEQUENCE: [1, 2]}), np.array([0, 2]))
    rows = decode_chunks(data.tobytes(), {"old": DType.INT, "new": DType.STR})
    assert rows.select(["old", "new"]).to_pydict() == {"old": [1, 2], "new": [None, None]}


def test_the_stored_form_of_a_key_is_fixed():
    keys = encode_keys([pa.array([1, -1, None]), pa.array(["é", "", "x"])])
    assert keys.to_pylist() == [b"\0\0\0\0\0\0\0\1\2\xc3\xa9", b"\xff" * 8 + b"\0", None]
    texts = ["x" * 254, "x" * 255, "x" * 256]
    lengths = [b"\xfe", b"\xff\0\0\0\xff", b"\xff\0\0\1\0"]
    expected = [length + text.encode() for length, text in zip(lengths, texts, strict=True)]
    assert encode_keys([pa.array(texts)]).to_pylist() == list(map(encode_key_part, texts)) == expected


def test_keys_tell_apart_what_differs_and_nothing_else():
    left, right = encode_keys([pa.array(["a", "ab"]), pa.array(["bc", "c"])]).to_pylist()
    assert left != right
    zero, negative_zero = encode_keys([pa.array([0.0, -0.0])]).to_pylist()
    assert zero == negative_zero


def test_short_texts_keep_their_own_codes_while_the_pool_grows():
    random = np.random.default_rng(0)
    texts = [bytes(random.choice([0, 1, 255], size).tolist()) for size in random.integers(0, 10, 5000)]
    strings = Strings()
    codes = strings.add_list(texts)
    assert strings.take(codes.tolist()) == texts
    assert len(strings) == len(set(texts))
