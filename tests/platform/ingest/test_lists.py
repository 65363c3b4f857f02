"""Reading list columns, in every spelling, by the fast ways and value by value."""

import json
import math
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.operators.types import MAX_LIST_LENGTH, DType
from fulmen.planner.arrow import arrow_type, pack
from fulmen.platform.ingest import coerce
from fulmen.platform.ingest.coerce import BadValue, read_column
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.pipeline import prepare
from fulmen.platform.ingest.values import read_value
from fulmen.platform.online.index import row_bytes
from fulmen.platform.source import Source
from tests.support.reading import as_ingest

INTS, FLOATS, TEXTS = DType("list[int]"), DType("list[float]"), DType("list[str]")
IN_ROWS = ReadOptions().parse_options
ID = uuid.UUID("6b1f2c1e-9d0a-4c55-8a3e-0f6d2f1f7a11")
SAMPLES = {
    INTS: [[1, 2**63 - 1, -3], None, [], [None, 0]],
    FLOATS: [[0.1, -2.0, 1e300], None, [], [None, 0.0]],
    TEXTS: [["a", "", "é, \"x\" 'y'\n\\"], None, [], [None, "null"]],
}


def forms_of(value):
    """The value alone, among many, and in Arrow if it is text."""
    return [[value], [value] * 20, *([pa.chunked_array([[value] * 20])] if isinstance(value, str) else [])]


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        *((dtype, spell(value), value) for dtype in SAMPLES for value in SAMPLES[dtype] for spell in (json.dumps, str)),
        *((dtype, value, value) for dtype in SAMPLES for value in SAMPLES[dtype]),
        (INTS, "", None),
        (INTS, (1, 2.0, "3", math.nan), [1, 2, 3, None]),
        (INTS, np.array([1, 2], np.uint8), [1, 2]),
        (INTS, np.array([1.0, math.nan]), [1, None]),
        (INTS, "[1.0, nan]", [1, None]),
        (INTS, str(np.arange(-1, 99)), list(range(-1, 99))),
        (INTS, "[np.int64(1), np.int64(2)]", [1, 2]),
        (INTS, "{1,NULL,-2}", [1, None, -2]),
        (INTS, "{}", []),
        (FLOATS, [1, 0.5, math.inf, 2**53 + 1], [1.0, 0.5, None, 2.0**53]),
        (FLOATS, "[1.  2.5 nan 1.e-07]", [1.0, 2.5, None, 1e-7]),
        (FLOATS, "{1.5,NaN,-Infinity}", [1.5, None, None]),
        (TEXTS, "['a', 'b c']", ["a", "b c"]),
        (TEXTS, "['a' 'b c'\n \"it's\"]", ["a", "b c", "it's"]),
        (TEXTS, '{a,"b, c",NULL,"NULL","\\"",""}', ["a", "b, c", None, "NULL", '"', ""]),
        (TEXTS, "{}", []),
        (TEXTS, np.array(["a", "b"]), ["a", "b"]),
        (TEXTS, [ID, None], [str(ID), None]),
    ],
)
def test_spellings(dtype, given, expected):
    for column in forms_of(given):
        found = read_column(column, dtype, IN_ROWS)
        assert found.type == arrow_type(dtype)
        assert found.to_pylist() == [expected] * len(column)


@pytest.mark.parametrize(
    ("dtype", "given", "cause"),
    [
        (INTS, [1, 1.5], "1.5 is not an int"),
        (INTS, [True], "True is not an int"),
        (INTS, [2**63], "does not fit"),
        (INTS, [[1]], "bad item"),
        (INTS, 7, "is not a list|cannot be read"),
        (INTS, "7", "is not a list"),
        (INTS, "1,2", "JSON list"),
        (INTS, "[1,5 2,5]", "JSON list"),
        (INTS, "[1,000]", "JSON list"),
        (INTS, '[1]}\n{"list":[2]', "JSON list"),
        (INTS, "{{1,2},{3,4}}", "JSON list"),
        (INTS, str(np.arange(2000)), "has lost items"),
        (INTS, {1, 2}, "is not a list"),
        (INTS, [0] * (MAX_LIST_LENGTH + 1), "65,536 items"),
        (FLOATS, [0.5, True], "True is not a float"),
        (TEXTS, "abc", "JSON list"),
        (TEXTS, "[a, b]", "JSON list"),
        (TEXTS, '{"a": "b"}', "is not a list"),
        (TEXTS, ["a", 1], "1 is not a str"),
        (TEXTS, ["\ud800"], "not valid Unicode"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_what_is_refused(dtype, given, cause):
    for column in forms_of(given):
        with pytest.raises(BadValue, match=cause):
            read_column(column, dtype, IN_ROWS)


def test_a_bad_item_sets_only_its_row_aside():
    column, problems = pa.chunked_array([[[9.0], [1.0], []], [None, [2.0, 2.5], [3.0]]])[1:], {}
    assert read_column(column, INTS, problems=problems).to_pylist() == [[1], [], None, None, [3]]
    assert problems == {3: "the list has a bad item: 2.5 is not an int: it has a fraction"}


@pytest.mark.parametrize("dtype", SAMPLES)
def test_usual_columns_are_read_without_python_for_each_value(dtype, monkeypatch):
    monkeypatch.setattr(coerce, "convert", None)
    values = SAMPLES[dtype] * 10
    typed = pa.chunked_array([values], pa.large_list(arrow_type(dtype.element)))
    for column in (values, typed, pa.chunked_array([map(json.dumps, values)])):
        assert read_column(column, dtype, IN_ROWS).to_pylist() == values


@pytest.mark.parametrize("dtype", SAMPLES)
def test_a_request_packs_a_list_as_a_column_does(dtype):
    packed = pack(dtype, pa.array(SAMPLES[dtype], arrow_type(dtype))).to_pylist()
    assert [read_value(value, dtype, "it") for value in SAMPLES[dtype]] == packed


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.parquet"])
def test_what_pandas_writes(tmp_path, name):
    columns = {"ids": [[1, 2], None, []] * 30, "tags": [["a", "b, c"], [], None] * 30}
    frame, path = pd.DataFrame(columns | {"user": 1, "ts": "2025-01-01"}), tmp_path / name
    frame.to_parquet(tmp_path / "rows.parquet")
    # What is read from Parquet holds NumPy's arrays.
    for written in (frame, pd.read_parquet(tmp_path / "rows.parquet")):
        written.to_csv(tmp_path / "rows.csv", index=False)
        written.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
        source = Source("clicks", "events", {"user": DType.INT, "ids": INTS, "tags": TEXTS}, "ts", (("user",),))
        for data in (path, written):
            rows = (
                as_ingest(path, 2**20, ReadOptions(), source)
                if data is path
                else prepare(source, data).part.rows.to_pylist()
            )
            assert {title: [row[title] for row in rows] for title in columns} == columns


def test_an_idempotency_key_tells_lists_apart():
    source = Source("clicks", "events", {"ids": INTS, "tags": TEXTS}, "ts", ((),))

    def digest(*ids):
        rows = [{"ids": row, "tags": ["a"], "ts": "2025-01-01"} for row in ids]
        return prepare(source, rows, idempotency_key="k").part.digest

    assert digest([1], [2, 3]) == digest([1.0], "[2, 3]")
    assert len({digest([1], [2, 3]), digest([1, 2], [3]), digest([1, 2, 3], []), digest([1, 2, 3], None)}) == 4


@pytest.mark.parametrize("dtype", SAMPLES)
def test_the_online_store_counts_what_each_list_takes(dtype):
    lists = pa.array([*SAMPLES[dtype], SAMPLES[dtype][0] * 1000], arrow_type(dtype))
    counted = row_bytes(pa.table({"items": pa.chunked_array([lists[:1], lists[1:]])}), {"items": dtype})
    stored = [len(packed or b"") for packed in pack(dtype, lists).to_pylist()]
    assert all(0 <= estimate - size <= 32 for estimate, size in zip(counted, stored, strict=True))


def test_declaring():
    with pytest.raises(fm.DefinitionError, match="is a list, so it cannot be part of a key"):
        fm.events("clicks", {"ids": list[int]}, time="ts", keys=["ids"])
    with pytest.raises(fm.DefinitionError, match="list, which cannot be a key"):
        fm.table("items", {"id": int}, key="id").lookup(id=fm.request({"ids": list[int]}).ids)
    for given in (list, list[bool], list[list[int]]):
        with pytest.raises(fm.DefinitionError, match=r"list\[int\], list\[float\], list\[str\]"):
            fm.request({"ids": given})
    with pytest.raises(fm.DefinitionError, match="by its path"):
        fm.request({"props": dict})
