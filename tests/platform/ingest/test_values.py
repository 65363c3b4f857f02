"""One value and a whole column follow the same rules."""

import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fulmen as fm
from fulmen.operators.types import TIME_MAX, TIME_MIN, DType
from fulmen.planner.arrow import ARROW_TYPES
from fulmen.platform.ingest.coerce import FEW_VALUES, BadValue, read_column
from fulmen.platform.ingest.times import ParseError, ParseOptions
from fulmen.platform.ingest.values import convert, read_value

INT, FLOAT, BOOL, STR, DATETIME = DType.INT, DType.FLOAT, DType.BOOL, DType.STR, DType.DATETIME
NOON = 1_715_947_200_000_000  # 2024-05-17T12:00:00Z
REFUSED = "refused"


def alone(value, dtype):
    try:
        return read_value(value, dtype, "x")
    except fm.InputError:
        return REFUSED


def in_column(column, dtype):
    if isinstance(column, pa.Array):
        column = pa.chunked_array([column])
    read = read_column(column, dtype)
    assert read.type == ARROW_TYPES[dtype]
    return (read.cast(pa.int64()) if dtype is DATETIME else read).to_pylist()


ACCEPTED = [
    *[(INT, seven, 7) for seven in (7, 7.0, "7", " 7 ", "+7", "007", "7.0", "0.7e1", Decimal("7.00"), np.int8(7))],
    (INT, 2**63 - 1, 2**63 - 1),
    (INT, "-9223372036854775808", -(2**63)),
    (INT, "9007199254740993.0", 2**53 + 1),
    *[(dtype, nothing, None) for dtype in (INT, FLOAT) for nothing in ("NaN", "-inf", float("inf"), Decimal("NaN"))],
    *[(dtype, nothing, None) for dtype in ARROW_TYPES for nothing in (None, float("nan"), pd.NA, pd.NaT)],
    (FLOAT, 3, 3.0),
    (FLOAT, "1e-3", 0.001),
    (FLOAT, "1e999", None),
    (FLOAT, Decimal("0.1"), 0.1),
    (FLOAT, np.float32(0.5), 0.5),
    *[(BOOL, yes, True) for yes in (True, "true", "TRUE", 1, "1", np.True_)],
    (BOOL, "False", False),
    *[(STR, text, text) for text in ("", "007", " a ", "NA", "é\0")],
    (STR, "é".encode(), "é"),
    (STR, UUID(int=0xABC), "00000000-0000-0000-0000-000000000abc"),
    (DATETIME, "2024-05-17T12:00:00Z", NOON),
    (DATETIME, "2024-05-17 12:00", NOON),
    (DATETIME, "2024-05-17 12:00:00 UTC", NOON),
    (DATETIME, "2024-05-17T17:30:00+05:30", NOON),
    (DATETIME, "2024-05-17T07:00:00-0500", NOON),
    (DATETIME, "2024-05-17T12:00:00.000001999", NOON + 1),
    (DATETIME, "1969-12-31T23:59:59.9999995Z", -1),
    (DATETIME, "0001-01-01", TIME_MIN),
    (DATETIME, "9999-12-31T23:59:59.999999", TIME_MAX),
    (DATETIME, datetime.fromisoformat("2024-05-17T12:00"), NOON),
    (DATETIME, datetime(2024, 5, 17, 14, tzinfo=timezone(timedelta(hours=2))), NOON),
    (DATETIME, date(1969, 12, 31), -86_400_000_000),
    (DATETIME, pd.Timestamp(-1, unit="ns"), -1),
    (DATETIME, np.datetime64(-1, "ns"), -1),
    (DATETIME, np.datetime64("2024-05-17T12", "h"), NOON),
]

REJECTED = [
    *[(INT, bad) for bad in (7.5, "7.5", True, "true", "", "0x10", "1_000", "1,000", "\uff17", 2**63, "1e99999999999")],
    (INT, 2.0**53),
    (INT, np.float32(2**24)),
    (INT, "9223372036854775808"),
    (INT, [7]),
    *[(FLOAT, bad) for bad in (True, "1,5", "$3", "", date(2024, 1, 1))],
    *[(BOOL, bad) for bad in (2, "maybe", "")],
    *[(STR, bad) for bad in (7, 7.5, True, "\ud800", b"\xff", {"a": 1})],
    *[(DATETIME, bad) for bad in (1715947200, "1715947200", "1701011200000", "03/04/2025", "2023-02-29", True)],
    (DATETIME, "0000-12-31"),
    (DATETIME, "0001-01-01T00:00+01:00"),
    (DATETIME, np.datetime64(10**15, "s")),
]


@pytest.mark.parametrize(("dtype", "value", "expected"), ACCEPTED)
def test_a_value_is_read_as_its_declared_type(dtype, value, expected):
    read = read_value(value, dtype, "x")
    assert (read, type(read)) == (expected, type(expected))
    assert in_column([None, value] * FEW_VALUES, dtype) == [None, expected] * FEW_VALUES


@pytest.mark.parametrize(("dtype", "value"), REJECTED)
def test_a_value_of_another_type_is_refused(dtype, value):
    with pytest.raises(fm.InputError, match=r"^the field: "):
        read_value(value, dtype, "the field")
    with pytest.raises(BadValue) as caught:
        in_column([None, None, value, value] * FEW_VALUES, dtype)
    assert caught.value.row == 2


def check_column_agrees(values, column, dtype):
    expected = [alone(value, dtype) for value in values]
    if REFUSED in expected:
        with pytest.raises(BadValue) as caught:
            in_column(column, dtype)
        assert caught.value.row == expected.index(REFUSED)
    else:
        assert in_column(column, dtype) == expected


NUMBER_TEXTS = st.from_regex(r" ?[+-]{0,2}(0[xX])?[0-9]{0,20}(\.[05]{0,2})?([eE][+-]?[0-9]{0,3})?", fullmatch=True)
WORDS = st.sampled_from(["nan", "nan(1)", "Inf", "-infinity", "true", "fAlse", "t", "1", "0", "1f", "1d", "1L", ""])
TIME_TEXTS = st.from_regex(
    r"(0000|0001|1969|2024|9999)-(01|02|12|13)-(01|29|31)"
    r"([T ](00|23|24)(:?(00|59)(:?(00|59|60)(\.[0-9]{0,10})?)?)?)?(Z|[+-](00|05|23|24)(:?(00|30|60))?)?",
    fullmatch=True,
)


@settings(max_examples=250)
@given(st.lists(NUMBER_TEXTS | WORDS, min_size=1, max_size=2), st.sampled_from([INT, FLOAT, BOOL]))
def test_arrow_parses_numbers_as_the_rules_do(texts, dtype):
    check_column_agrees(texts, pa.array(texts), dtype)


@settings(max_examples=250)
@given(st.lists(TIME_TEXTS, min_size=1, max_size=2))
def test_arrow_parses_times_as_the_rules_do(texts):
    check_column_agrees(texts, pa.array(texts), DATETIME)


def spelled(draw):
    mark, small = draw.choice("/.-"), ["0", "1", "01", "02", "12", "12", "13", "31"]
    clock = " " + draw.choice([*small, "24"]) + draw.choice([":00", ":59:60", ":30:15.5"])
    clocks = ["", clock, f"{clock} AM", f",{clock}PM", f"{clock}Z"]
    time = [small, [mark], small, [mark, mark, "/"], ["2024", "2023", "2024", "0000"], clocks]
    number = [["", "-"], ["", "0", "1", "1234"], ["", ".", ",", " "], ["", "0", "000"], ["", ".", ","], ["", "5", "e3"]]
    dtype, choices = draw.choice([(DATETIME, time), (INT, number), (FLOAT, number)])
    return dtype, "".join(map(draw.choice, choices))


def test_arrow_parses_what_files_spell_as_the_rules_do():
    draw, accepted = random.Random(0), 0
    for _ in range(2000):
        dtype, text = spelled(draw)
        options = ParseOptions(True, draw.choice(".,"), draw.choice(["day-first", "month-first"]))
        if draw.random() < 0.3:
            options = ParseOptions(True, per_value=True)
        try:
            expected = convert(text, dtype, options)
        except ParseError:
            expected = REFUSED
        problems = {}
        read = read_column(pa.chunked_array([[text]]), dtype, options, problems)
        value = (read.cast(pa.int64()) if dtype is DATETIME else read)[0].as_py()
        assert (REFUSED if problems else value) == expected, (text, options)
        accepted += dtype is DATETIME and not problems
    assert accepted > 50


@given(
    st.lists(st.floats() | st.integers(-3, 3).map(float) | st.none(), max_size=4)
    | st.lists(st.integers(-(2**63), 2**63 - 1) | st.none(), max_size=4)
    | st.lists(st.booleans() | st.none(), max_size=4)
    | st.lists(st.decimals(-(10**20), 10**20, places=1), max_size=4),
    st.sampled_from(list(ARROW_TYPES)),
)
def test_typed_columns_follow_the_rules(values, dtype):
    check_column_agrees(values, pa.array(values), dtype)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([-1, 1999, -1000, -(2**63) + 1], pa.timestamp("ns")), [-1, 1, -1, -9223372036854776]),
        (pa.array([-1, None], pa.timestamp("ms", "Asia/Tokyo")), [-1000, None]),
        (pa.array([2], pa.timestamp("s")), [2_000_000]),
        (pa.array([-1], pa.date32()), [-86_400_000_000]),
        (pa.array([86_400_000], pa.date64()), [86_400_000_000]),
        (pa.array([datetime(2024, 5, 17, 12, tzinfo=UTC)]).dictionary_encode(), [NOON]),
    ],
)
def test_times_of_any_unit_are_floored_to_microseconds(column, expected):
    assert in_column(column, DATETIME) == expected


@pytest.mark.parametrize(
    ("column", "dtype"),
    [
        (pa.array([0, 2**62], pa.timestamp("s")), DATETIME),
        (pa.array([0, TIME_MAX + 1], pa.timestamp("us")), DATETIME),
        (pa.array([0, 2**31 - 1], pa.date32()), DATETIME),
        (pa.array([0, 2**63], pa.uint64()), INT),
        (pa.array([0, 2**24], pa.float32()), INT),
        (pa.array([0, 0.5], pa.float16()), INT),
        (pa.array([None, 5], pa.duration("s")), INT),
        (pa.array([None, [1]]), FLOAT),
        (pa.array([b"a", b"\xff"]), STR),
    ],
)
def test_what_a_type_cannot_hold_is_refused_by_row(column, dtype):
    with pytest.raises(BadValue) as caught:
        in_column(column, dtype)
    assert caught.value.row == 1


@pytest.mark.parametrize("kind", [pa.large_string(), pa.string_view(), pa.binary(), pa.binary_view()])
@pytest.mark.parametrize("encoded", [False, True])
def test_every_layout_of_text_is_text(kind, encoded):
    texts = ["007", None, "", "a longer text than a view holds inline"]
    column = pa.array(texts, kind)
    if encoded:
        column = pa.DictionaryArray.from_arrays(pa.array([0, None, 2, 3], pa.int8()), column)
    assert in_column(pa.chunked_array([column[:1], column[1:]]), STR) == texts


def test_mixed_objects_are_not_blended():
    assert in_column([2**53 + 1, 1.0, "3"] * FEW_VALUES, INT) == [2**53 + 1, 1, 3] * FEW_VALUES
    assert in_column([date(2024, 5, 17), datetime(2024, 5, 17, 12, tzinfo=UTC)] * FEW_VALUES, DATETIME)[1] == NOON
    with pytest.raises(BadValue, match="True is not a float"):
        in_column([1.5, True] * FEW_VALUES, FLOAT)
