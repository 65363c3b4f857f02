"""Rows in a request's body: a damaged one, or one that would swell, is a clean error."""

import gzip
import io
import json
import random
from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.operators.types import DType, vector_of
from fulmen.platform.ingest.http import Body, TooLargeError
from fulmen.platform.ingest.pipeline import prepare
from tests.support.reading import SALES, utc

JSON, ARROW = "application/json; charset=utf-8", "application/vnd.apache.arrow.stream"
ROWS = [{"user_id": user, "count": 7, "price": None, "ts": utc(2025, 1, 1)} for user in ("é", "b" * 20)]
TABLE = pa.Table.from_pylist(ROWS)
LIST = json.dumps(ROWS, default=str).encode()
LIMIT = 2**20


def ipc(table, new=pa.ipc.new_stream, **options):
    sink = io.BytesIO()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write(table)
    return sink.getvalue()


def with_users(users):
    nothing = pa.nulls(len(users))
    return pa.table({"user_id": users, "count": nothing, "price": nothing, "ts": nothing})


def read(content, media_type=ARROW, source=SALES):
    return prepare(source, Body(content, media_type, LIMIT)).part.rows


ENCODED = TABLE.set_column(0, "user_id", TABLE["user_id"].dictionary_encode())
GOOD = {
    "list": (LIST, JSON),
    "lines": ("\n".join(json.dumps(row, default=str) for row in ROWS).encode(), "application/x-ndjson"),
    "gzip": (gzip.compress(LIST), JSON),
    "csv": (pl.from_arrow(TABLE).write_csv().encode(), "text/csv"),
    "stream": (ipc(TABLE), ARROW),
    "file": (ipc(TABLE, pa.ipc.new_file), "application/vnd.apache.arrow.file"),
    "compressed dictionary": (ipc(ENCODED, compression="zstd"), ARROW),
    "polars": (pl.from_arrow(TABLE).write_ipc_stream(None, compression="lz4").getvalue(), ARROW),
}


@pytest.mark.parametrize("name", GOOD)
def test_each_form_of_a_body_gives_the_rows(name):
    assert read(*GOOD[name]).to_pylist() == ROWS


def overlapping_views():
    view = pa.array(["a" * 50_000], pa.string_view())
    views = pa.py_buffer(view.buffers()[1].to_pybytes()[:16] * 1000)
    return pa.Array.from_buffers(view.type, 1000, [None, views, view.buffers()[2]])


SWELLING = {
    "gzip": (gzip.compress(b" " * 2 * LIMIT), JSON),
    "empty objects": (b"[" + b"{}," * (LIMIT // 30) + b"{}]", JSON),
    "zstd": (ipc(TABLE.append_column("ignored", [["a" * LIMIT] * 2]), compression="zstd"), ARROW),
    "nulls": (ipc(with_users(pa.Array.from_buffers(pa.null(), 2**30, [None]))), ARROW),
    "dictionary": (ipc(with_users(pa.DictionaryArray.from_arrays(np.zeros(1000, np.int8), ["a" * 50_000]))), ARROW),
    "runs": (ipc(with_users(pa.RunEndEncodedArray.from_arrays([1000], ["a" * 50_000]))), ARROW),
    "views": (ipc(with_users(overlapping_views())), ARROW),
    "list views": (ipc(with_users(pa.ListViewArray.from_arrays([0] * 1000, [1000] * 1000, np.ones(1000)))), ARROW),
}


@pytest.mark.parametrize("name", SWELLING)
def test_a_small_body_cannot_become_a_large_one(name):
    assert len(SWELLING[name][0]) < LIMIT // 5
    with pytest.raises(TooLargeError):
        read(*SWELLING[name])


def test_wide_vectors_count_even_when_they_are_left_out():
    source = replace(SALES, columns={"user_id": DType.STR, "taste": vector_of(30_000)})
    with pytest.raises(TooLargeError):
        read(json.dumps(ROWS * 5, default=str).encode(), JSON, source)


@pytest.mark.parametrize(
    ("content", "media_type", "cause"),
    [
        (b"[" * 200_000, JSON, "nested too deeply"),
        ((b'{"a":' * 3000 + b"1" + b"}" * 3000 + b"\n") * 60, JSON, "nested too deeply"),
        (LIST[:-1] + b",]", JSON, "not valid JSON"),
        (LIST + b"[]", JSON, "not valid JSON"),
        (LIST.replace(b"7", b"9" * 5000), JSON, "cannot read the JSON"),
        (LIST.replace(b"7", b"7.5"), JSON, 'the body, row 1, column "count": 7.5'),
        (LIST.replace(b"u00e9", b"ud800"), JSON, "not valid Unicode"),
        (LIST.replace(b"2025", b"\\ud800"), JSON, 'column "ts"'),
        (b'[{"user_id": "\xff"}]', JSON, "not UTF-8"),
        (b"ts," * 60_000, "text/csv", "needs a header"),
        (b"[1]", JSON, "a row must be a dict"),
        (gzip.compress(LIST)[:-9], JSON, "gzip"),
        (LIST, ARROW, "not readable as Arrow"),
        (ipc(with_users(pa.array([{"a": 1}]))), ARROW, "no declared type can hold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_named_with_its_cause(content, media_type, cause):
    with pytest.raises(fm.InputError, match=cause):
        read(content, media_type)


@pytest.mark.parametrize("name", ["stream", "compressed dictionary", "polars", "list"])
def test_a_damaged_body_gives_sound_rows_or_an_input_error(name):
    content, media_type = GOOD[name]
    draw = random.Random(name)
    refused = 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[draw.randrange(len(content))] = draw.choice([0, 1, 0x7F, 0xFF, draw.randrange(256)])
        try:
            rows = read(bytes(damaged), media_type)
        except fm.InputError:
            refused += 1
        else:
            if len(rows):
                rows.validate(full=True)
    assert refused > 30
