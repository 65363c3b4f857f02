"""Files as people save and type them give the clean file's rows, or an error that names the cause and the option."""

import bz2
import gzip
import json
import lzma
import os
import threading
import uuid

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fulmen as fm
from fulmen.jobs.backfill.inputs import stream_rows
from fulmen.operators.types import DType, to_micros
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.pipeline import prepare
from fulmen.platform.ingest.readers import InputFile
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.ingest.values import read_value
from fulmen.platform.source import Source
from tests.support.reading import COLUMNS, SALES, as_backfill, as_ingest, read, refusal, utc, written
from tests.support.storage import Storage

HEADER = "user_id,count,price,ts\n"
BODY = 'Zoë,17850,1.125,2025-04-03 09:30:00\n"a\n""b""",,1234.5,2025-04-17 21:05:00\n'
CSV = HEADER + BODY
ROWS = [
    {"user_id": "Zoë", "count": 17850, "price": 1.125, "ts": utc(2025, 4, 3, 9, 30)},
    {"user_id": 'a\n"b"', "count": None, "price": 1234.5, "ts": utc(2025, 4, 17, 21, 5)},
]
RECORDS = [row | {"ts": row["ts"].isoformat()} for row in ROWS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SEMICOLONS = CSV.replace(",", ";")

SAVED = {
    "utf-8-mark.csv": CSV.encode("utf-8-sig"),
    "utf-16-be.csv": ("\ufeff" + CSV).encode("utf-16-be"),
    "json-in-utf-16.txt": LINES.encode("utf-16"),
    "spark.csv": CSV.replace('""b""', r"\"b\""),
    "excel-unicode.txt": CSV.replace(",", "\t").encode("utf-16"),
    "title.csv": 'Sales of 5" disks,,,\n[draft]\nExported,2025-05-01\n\n' + CSV,
    "bracketed-title": "[draft]\n" + CSV,
    "title-that-names-a-column.csv": "Price\n" + CSV,
    "sep-line.csv": "sep=;\n" + SEMICOLONS,
    "header-case.csv": " User ID ,COUNT,Price,TS\n" + BODY,
    "header-over-two-lines.csv": '"User\nID",count,price,ts\n' + BODY,
    "decimal-commas.csv": SEMICOLONS.replace(".", ","),
    "thousands-points.csv": SEMICOLONS.replace(".", ",").replace("1234", "1.234").replace("17850", "17.850"),
    "thousands-spaces.csv": SEMICOLONS.replace(".", ",").replace("1234", "1\u00a0234").replace("17850", "17 850"),
    "thousands-commas.csv": CSV.replace("1234.5", '"1,234.5"').replace("17850", '"17,850"'),
    "null-words.csv": CSV.replace(",,", ", #N/A ,").replace("17850", "17850.0"),
    "spaces-after-quotes.csv": CSV.replace('""",', '"""  ,'),
    "rows.csv.bz2": bz2.compress(CSV.encode()),
    "padded.csv.gz": gzip.compress(HEADER.encode()) + gzip.compress(BODY.encode()) + bytes(512),
    "rows.csv.xz": lzma.compress(CSV.encode(), preset=0),
    "rows.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "rows.jsonl.gz": gzip.compress(LINES.encode("utf-16")),
    "field-case.jsonl": LINES.replace("user_id", "userId", 1).replace('"price"', '"Price"'),
    "text-numbers.jsonl": LINES.replace("17850", '"17850"').replace("null", '"NA"'),
    "jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_it_is_saved_gives_the_clean_rows(tmp_path, name):
    assert read(written(tmp_path, SAVED[name], name)) == ROWS


def column(folder, name, cells):
    """A file that varies one column."""
    rows = [{"user_id": "a", "count": "1", "price": "1", "ts": "2025-01-01"} | {name: f'"{cell}"'} for cell in cells]
    return written(folder, "".join(",".join(cells) + "\n" for cells in [rows[0], *map(dict.values, rows)]))


TIMES = [
    "2025-04-17T21:05:00.000Z",
    "20250417T210500Z",
    "20250417T2305+0200",
    "20250417210500",
    "2025/4/17 21:05",
    "2025-W16-4T21:05",
    "17.04.2025 21:05:00",
    "4/17/2025, 9:05\u202fPM",
    "17-Apr-2025 21:05",
    "April 17th, 2025 at 9:05 p.m.",
    "Thu, 17 Apr 2025 21:05:00 GMT",
    "Thu Apr 17 21:05:00 UTC 2025",
    "17/Apr/2025:16:05:00 -0500",
    "2025-04-17 21:05:00 +0000 UTC",
    "2025-04-17T23:05+02:00[Europe/Paris]",
    "Thu Apr 17 2025 23:05:00 GMT+0200 (Central European Summer Time)",
]


def test_the_usual_spellings_of_a_time_in_files_and_requests(tmp_path):
    for text in TIMES:
        assert read_value(text, DType.DATETIME, "at") == to_micros(ROWS[1]["ts"]), text
        assert as_ingest(column(tmp_path, "ts", [text]), 2**20, ReadOptions())[0]["ts"] == ROWS[1]["ts"], text
    for text in ("03/04/2025", "17/04/25", "2025-04-17 21:05 CST", "17 Avril 2025", "4/17/2025 13:05 PM"):
        with pytest.raises(fm.InputError, match=r"is not a (clear )?datetime"):
            read_value(text, DType.DATETIME, "at")


APRIL_3, MARCH_4 = utc(2025, 4, 3), utc(2025, 3, 4)
PARIS = {"timezone": "Europe/Paris"}
SETTLED = [
    ("ts", ["03/04/2025", "03/04/2025", "13/04/2025"], {}, [APRIL_3, APRIL_3, utc(2025, 4, 13)]),
    ("ts", ["3/4/2025", "2025-04-03", "4/13/2025"], {}, [MARCH_4, APRIL_3, utc(2025, 4, 13)]),
    ("ts", ["04/04/2025"], {}, [utc(2025, 4, 4)]),
    ("ts", ["03/04/2025"], {"time_format": "day-first"}, [APRIL_3]),
    ("ts", ["03/04/2025"], {"time_format": "month-first"}, [MARCH_4]),
    ("ts", ["03/04/25", "2025-03-04T00:00:00Z"], {"time_format": "%d/%m/%y"}, [APRIL_3, MARCH_4]),
    ("ts", ["2025-03-04"], {"time_format": "%Y-%d-%m"}, [APRIL_3]),
    ("ts", ["0", "1743638400.25"], PARIS, [utc(1970, 1, 1), utc(2025, 4, 3, 0, 0, 0, 250_000)]),
    ("ts", ["1743638400000", "2025-03-04"], {}, [APRIL_3, MARCH_4]),
    ("ts", ["1743638400000001"], {}, [utc(2025, 4, 3, 0, 0, 0, 1)]),
    ("ts", ["1743638400000001999"], {}, [utc(2025, 4, 3, 0, 0, 0, 1)]),
    ("ts", ["1.7436384E9", "1.7436384e+09"], {"epoch_unit": "s"}, [APRIL_3, APRIL_3]),
    ("ts", ["1.74096E12", "1743638400000"], {}, [utc(2025, 3, 3), APRIL_3]),
    ("ts", ["20250403"], {}, [APRIL_3]),
    ("ts", ["2504030000"], {"time_format": "%y%m%d%H%M"}, [APRIL_3]),
    ("ts", ["1704030000"], {"epoch_unit": "s"}, [utc(2023, 12, 31, 13, 40)]),
    ("ts", ["1704030000"] * 101 + ["1743638400"], {}, [utc(2023, 12, 31, 13, 40)] * 101 + [APRIL_3]),
    (
        "ts",
        ["5", "-0.0005"],
        {"epoch_unit": "ms"},
        [utc(1970, 1, 1, 0, 0, 0, 5000), utc(1969, 12, 31, 23, 59, 59, 999_999)],
    ),
    ("ts", ["45750.3958333333"], {"epoch_unit": "excel"} | PARIS, [utc(2025, 4, 3, 7, 30)]),
    ("ts", ["2025-04-03 02:00", "2025-04-03 00:00Z"], {"timezone": "+02:00"}, [APRIL_3, APRIL_3]),
    ("ts", ["2025-03-30 01:59", "2025-03-30 03:00"], PARIS, [utc(2025, 3, 30, 0, 59), utc(2025, 3, 30, 1)]),
    ("ts", ["2025-10-26 02:30+01:00", "2090-07-01"], PARIS, [utc(2025, 10, 26, 1, 30), utc(2090, 6, 30, 22)]),
    ("price", ["1.234", "7"], {}, [1.234, 7]),
    ("price", ["1.234", "7", "2,5"], {}, [1234, 7, 2.5]),
    ("price", ["1,234", "7", "\u22122.5"], {}, [1234, 7, -2.5]),
    ("price", ["1,234", "0,125"], {}, [1.234, 0.125]),
    ("price", ["1,234"], {"decimal_mark": ","}, [1.234]),
    ("price", ["1.234"], {"decimal_mark": ","}, [1234]),
    ("count", ["250.000", "17.000"], {}, [250, 17]),
    ("count", ["1.000", "1.000.000"], {}, [1000, 10**6]),
]


@pytest.mark.parametrize(("name", "cells", "options", "values"), SETTLED)
def test_the_whole_column_or_an_option_settles_a_spelling(tmp_path, name, cells, options, values):
    assert [row[name] for row in read(column(tmp_path, name, cells), **options)] == values


UNSETTLED = [
    ("ts", ["2025-01-01", "03/04/2025", "05/04/2025"], {}, 3, "--time-format"),
    ("ts", ["13/04/2025", "03/04/2025", "04/13/2025"], {}, 4, "'13/04/2025' (line 2) has the day first"),
    ("ts", ["13/04/2025"], {"time_format": "month-first"}, 2, "month must be in"),
    ("ts", ["13/04/2025"], {"time_format": "%m/%d/%Y"}, 2, "--time-format '%m/%d/%Y'"),
    ("ts", ["31/02/2025"], {}, 2, "is not a datetime"),
    ("ts", ["13/04/25"], {}, 2, "--time-format"),
    ("ts", ["86400", "45750"], {}, 2, "--epoch-unit"),
    ("ts", ["100000000000"], {}, 2, "--epoch-unit"),
    ("ts", ["2025040309"], {}, 2, "--time-format"),
    ("ts", ["2504030930", "2512312359"], {}, 2, "or the digits of a date"),
    ("ts", ["2025040323", "2025040324"], {}, 2, "or the digits of a date"),
    ("ts", ["1704250930"], {}, 2, "or the digits of a date"),
    ("ts", ["417250930"], {}, 2, "or the digits of a date"),
    ("ts", ["990403093000"], {}, 2, "or the digits of a date"),
    ("ts", ["1743638400", "1743638400000"], {}, 3, "(line 2) has seconds"),
    ("ts", ["1743638400000"], {"epoch_unit": "s"}, 2, "outside the years"),
    ("ts", ["2025-01-01", "42"], {}, 3, "a number has no unit"),
    ("ts", ["1.74364E+12"], {}, 2, "lost its last digits"),
    ("ts", ["1.74364e+09"], {"epoch_unit": "s"}, 2, "lost its last digits"),
    ("ts", ["2025-03-30 01:00", "2025-03-30 02:30"], PARIS, 3, "does not exist in Europe/Paris"),
    ("ts", ["26.10.2025 02:30"], PARIS, 2, "occurs twice in Europe/Paris"),
    ("ts", ["2025-04-03 09:00 IST"], {}, 2, "--timezone"),
    ("price", ["7", "1,234"], {}, 3, "--decimal-mark"),
    ("price", ["1.5", "1.234", "2,5"], {}, 4, "--decimal-mark"),
    ("price", ["1.5"], {"decimal_mark": ","}, 2, "is not a float"),
    ("price", ["1,23,4"], {}, 2, "is not a float"),
    ("count", ["250", "17.000"], {}, 3, "--decimal-mark"),
    ("count", ["1", "7.125"], {}, 3, "has a fraction"),
]


@pytest.mark.parametrize(("name", "cells", "options", "line", "cause"), UNSETTLED)
def test_what_is_unclear_is_not_guessed(tmp_path, name, cells, options, line, cause):
    text = refusal(column(tmp_path, name, cells), **options)
    assert f'line {line}, column "{name}": {cells[line - 2]!r}' in text
    assert cause in text


ROW = "a,1,1,2025-01-01\n"
UNREADABLE = [
    ("Title\r\n\r\n" + CSV.replace("\n", "\r\n") + ",,,\r\n \r\nb,x,1,2025-01-01", """line 9, column "count": 'x'"""),
    (CSV.replace("\n", "\r") + "b,1\r", "line 5: 2 values"),
    (CSV + '"b"c,1,1,2025-01-01\n' + ROW, "line 5: a quote is not closed, or text follows it"),
    (HEADER + "a,1,x,2025-01-01\n" + "a,x,1,2025-01-01\n", 'line 2, column "price"'),
    ("user_id;count;price;ts\na;1;1.234;2025-01-01", "--decimal-mark"),
    (ROW + CSV, "line 1: this looks like a row, but the header is on line 2"),
    ("User_ID,user id,count,price,ts\n", '"User_ID" and "user id"'),
    (CSV.encode() + "é,1,1,2025-01-01".encode("cp1252"), "line 5: this is not UTF-8"),
    ((HEADER + ROW + "Москва" + ROW).encode("cp1251"), "line 3: this is not UTF-8"),
    (("\ufeff" + HEADER + ROW).encode() + b"\xe9" + ROW.encode(), "line 3: this is not UTF-8"),
    (b"\x89PNG\0\0\0", "is not text"),
]


@pytest.mark.parametrize(("content", "cause"), UNREADABLE, ids=range(len(UNREADABLE)))
def test_an_error_has_the_real_line(tmp_path, content, cause):
    assert cause in refusal(written(tmp_path, content))


@pytest.mark.parametrize(("last", "user"), [('"a","1","1","2025-01-01"', None), (',"1","1","2025-01-01"', "")])
def test_empty_quotes_are_null_only_if_the_file_has_no_other_way(tmp_path, last, user):
    assert read(written(tmp_path, HEADER + '"","1","","2025-01-01"\n\n' + last))[0]["user_id"] == user


@pytest.mark.parametrize(
    ("user", "encoding"),
    [
        ("Łódź", "cp1250"),
        ("Zoë", "cp1252"),
        ("Москва", "cp1251"),
        ("a", "utf-16-le"),
        ("Łódź", "utf-32"),
        ("a", "utf-32-be"),
    ],
)
def test_text_that_is_not_utf8_is_never_guessed(tmp_path, user, encoding):
    for name, text in [("a.csv", HEADER + user + ROW[1:]), ("a.jsonl", LINES.replace("Zoë", user))]:
        path = written(tmp_path, text.encode(encoding), name)
        assert "--encoding" in refusal(path)
        assert read(path, encoding=encoding)[0]["user_id"] == user


def test_a_byte_order_mark_goes_before_the_named_encoding(tmp_path):
    assert read(written(tmp_path, CSV.encode("utf-8-sig")), encoding="cp1252") == ROWS


@pytest.mark.parametrize(
    "options",
    [
        {"timezone": "Paris"},
        {"timezone": "../x"},
        {"timezone": 2},
        {"time_format": "dd/mm/yyyy"},
        {"time_format": "%d/%M/%Y"},
        {"time_format": "%Y %Q"},
        {"time_format": "%F %T %Z"},
        {"epoch_unit": "days"},
        {"decimal_mark": ";"},
        {"encoding": "base64"},
        {"null_values": "NA"},
        {"null_values": [None]},
        {"quoting": "all"},
    ],
)
def test_a_bad_option_is_named(options):
    (name,) = options
    with pytest.raises(fm.InputError, match=name.replace("_", "[-_]")):
        ReadOptions(**options)


def test_a_file_reads_the_same_on_any_day(tmp_path, monkeypatch):
    for now in (1701010930.0, 1801010930.0):
        monkeypatch.setattr("time.time", lambda now=now: now)
        assert "--epoch-unit" in refusal(column(tmp_path, "ts", ["1801010900"]))


@pytest.mark.parametrize("now", [1701010930.0, 1801010930.0, 2504030930.0])
def test_rows_in_memory_read_the_same_on_any_day(monkeypatch, now):
    monkeypatch.setattr("time.time", lambda: now)
    rows = [ROWS[0] | {"ts": count} for count in (1801010900, 2504030930)]
    prepared = prepare(SALES, rows[:1])
    assert prepared.part.rows["ts"][0].as_py().timestamp() == 1801010900
    assert "1801010900 was read as seconds since 1970" in prepared.notes[0]
    with pytest.raises(fm.InputError, match="row 2"):
        prepare(SALES, rows)
    with pytest.raises(fm.InputError, match=r"row 1.*--epoch-unit"):
        prepare(SALES, pa.Table.from_pylist(rows[:1]))


def test_typed_times_take_the_zone_and_the_unit(tmp_path):
    def parquet(times):
        pq.write_table(pa.Table.from_pylist([ROWS[0] | {"ts": time} for time in times]), tmp_path / "rows.parquet")
        return tmp_path / "rows.parquet"

    naive = [utc(2025, 4, 3, 2).replace(tzinfo=None), utc(2025, 10, 26, 2, 30).replace(tzinfo=None)]
    assert read(parquet(naive[:1]), **PARIS)[0]["ts"] == APRIL_3
    assert read(parquet([APRIL_3]), **PARIS)[0]["ts"] == APRIL_3
    assert """row 2, column "ts": '2025-10-26 02:30:00' occurs twice""" in refusal(parquet(naive), **PARIS)
    assert [row["ts"] for row in read(parquet([0, 1743638400000]))] == [utc(1970, 1, 1), APRIL_3]
    assert read(parquet([1743638400.123]))[0]["ts"] == utc(2025, 4, 3, 0, 0, 0, 123_000)
    assert "--epoch-unit" in refusal(parquet([5]))


def test_json_lines_read_the_same_through_either_parser(tmp_path):
    plain = {"User ID": "a", "price": 1, "ts": 1743638400, "tags": ["x"]}
    for last, changes in [
        ({}, {}),
        ({"count": 2.0}, {"count": 2}),
        ({"count": 3, "ts": "2025-03-04"}, {"count": 3, "ts": MARCH_4}),
    ]:
        text = "\n".join(map(json.dumps, [plain] * 60 + [plain | {"count": None} | last]))
        row = {"user_id": "a", "count": None, "price": 1.0, "ts": APRIL_3}
        path = written(tmp_path, text, "rows.jsonl")
        assert (
            as_ingest(path, 2**20, ReadOptions())
            == as_ingest(path, 4000, ReadOptions())
            == [row] * 60 + [row | changes]
        )
    path = written(tmp_path, "\n\n".join(map(json.dumps, [plain] * 60 + [plain | {"ts": None}])), "rows.jsonl")
    with pytest.raises(fm.InputError, match='line 121, column "ts": the time is missing'):
        as_ingest(path, 2**20, ReadOptions())


@settings(max_examples=60)
@given(
    st.lists(st.text('a,;"\r\n \ufeffé', max_size=5), min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 400),
)
def test_quoted_text_survives_any_block_end(tmp_path_factory, texts, line_end, block_bytes):
    lines = [HEADER.strip(), *('"{}",1,1,2025-01-01'.format(text.replace('"', '""')) for text in texts)]
    path = written(tmp_path_factory.getbasetemp(), line_end.join(lines), "quoted.csv")
    assert [row["user_id"] for row in as_ingest(path, block_bytes, ReadOptions())] == texts


@pytest.mark.parametrize("batch_bytes", [1, 2**20])
def test_other_columns_of_backfill_rows_get_one_type_from_all_their_values(tmp_path, batch_bytes):
    def shown(*files):
        paths = [written(tmp_path, text, name) for name, text in files]
        stream = stream_rows(paths, "ts", {}, None, batch_bytes)
        table = pa.concat_tables(rows.table for rows in stream)
        assert (table.schema, len(table)) == (stream.schema, stream.count)
        return table.drop_columns("ts").to_pydict()

    text = "TS;label;score;zip;unclear;\n2025-01-01;;1;12;1.234;\n2025-01-01;1;0,5;012;2;\n"
    assert shown(("a.csv", text)) == {
        "label": [None, 1],
        "score": [1, 0.5],
        "zip": ["12", "012"],
        "unclear": ["1.234", "2"],
    }
    lines = '{"ts": "2025-01-01", "label": 1}\n{"ts": "2025-01-01", "label": 0.5, "late": {"a": 1}}\n'
    assert shown(("a.jsonl", lines), ("b.csv", "ts,label\n2025-01-01,2")) == {
        "label": [1, 0.5, 2],
        "late": [None, {"a": 1}, None],
    }


def test_a_stream_of_batches_is_settled_over_all_of_them():
    for times in (["03/04/2025", "13/04/2025"], [APRIL_3, utc(2025, 4, 13)]):
        table = pa.table({"ts": times})
        stream = stream_rows(table.to_reader(max_chunksize=1), "ts", {}, None, 1)
        assert [rows.times.tolist() for rows in stream] == [[to_micros(APRIL_3)], [to_micros(utc(2025, 4, 13))]]


def test_a_pipe_can_be_read_ahead(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    text = HEADER + "a,1,1,03/04/2025\na,1,1,13/04/2025\n"
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[text], daemon=True).start()
    assert as_ingest(tmp_path / "pipe", 1, ReadOptions())[0]["ts"] == APRIL_3


def test_a_file_that_grows_while_it_is_read_is_refused(tmp_path):
    path = written(tmp_path, HEADER + ROW * 300)
    blocks = InputFile(path).input(ColumnSelection(COLUMNS, block_bytes=8000), ReadOptions()).blocks()
    next(blocks)
    with path.open("a") as file:
        file.write(ROW)
    with pytest.raises(fm.InputError, match="changed while it was being read"):
        list(blocks)


@pytest.mark.parametrize("count", ["1.23457E+11", "-1.2345678901234568e+17", "1E+15"])
def test_an_int_that_was_saved_without_its_last_digits_is_refused(tmp_path, count):
    text = "user_id,count,price,ts\na,1e+05,1,2024-05-17\na,1.23456789012E+11,1,2024-05-17\n"
    assert [row["count"] for row in read(written(tmp_path, text))] == [100_000, 123_456_789_012]
    assert "lost its last digits" in refusal(written(tmp_path, f"{text}a,{count},1,2024-05-17\n"))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('user_id,count,price,ts\na,17.000,"2,5",2024-05-17\n', (17_000, 2.5)),
        ('user_id,count,price,ts\na,"17,000","2,5",2024-05-17\n', (17, 2.5)),
        ("user_id;count;price;ts\na;17850.0;1,250;2024-05-17\n", None),
    ],
)
def test_a_mark_is_not_taken_for_thousands_or_decimals_against_the_signs(tmp_path, text, values):
    path = written(tmp_path, text)
    assert "--decimal-mark" in refusal(path)
    if values:
        assert [(row["count"], row["price"]) for row in read(path, decimal_mark=",")] == [values]


@pytest.mark.parametrize(("count", "user"), [("NA", None), ("NULL", "NA"), ("", "NA")])
def test_a_file_that_quotes_everything_shows_its_null_under_its_numbers(tmp_path, count, user):
    text = f'"user_id","count","price","ts"\n"NA","1","1","2024-05-17"\n"b","{count}","1","2024-05-17"\n'
    assert [(row["user_id"], row["count"]) for row in read(written(tmp_path, text))] == [(user, 1), ("b", None)]


def test_columns_that_are_ignored_may_share_a_name(tmp_path):
    path = written(tmp_path, "note,user_id,note,count,price,ts\nx,a,y,1,2.5,2024-05-17\n")
    assert as_ingest(path, 2**20, ReadOptions()) == [{"user_id": "a", "count": 1, "price": 2.5, "ts": utc(2024, 5, 17)}]


def users(path, **options):
    return [row["user_id"] for row in read(path, **options)]


def with_users(folder, cells, separator=","):
    """The cells stand in the file as they are given."""
    return written(folder, (HEADER + "".join(f"{{}}{ROW[1:]}" for _ in cells)).replace(",", separator).format(*cells))


@pytest.mark.parametrize("others", [["FR"], ['"Windhoek, Khomas"'], ['"FR"', "DE"], [""]])
def test_na_with_nothing_to_explain_it_is_not_guessed(tmp_path, others):
    text = refusal(with_users(tmp_path, [*others, "NA"]))
    assert f'line {len(others) + 2}, column "user_id": NA may be null' in text
    assert "--null-values" in text


NA_AS_NULL = {
    "under a number": HEADER + "NA,1,1,2025-01-01\n" + ROW * 9 + "a,NA,1,2025-01-01",
    "under an undeclared number": f"delay,{HEADER}-3,NA,1,1,2025-01-01\nNA,{ROW}",
    "as R quotes": '"user_id","count","price","ts"\nNA,1,1.5,2025-01-01\n"New York",1,-Inf,2025-01-01 10:00:00',
    "beside quoted words": HEADER + 'NA,1,1,2025-01-01\n"FR",1,1,2025-01-01',
    "as readr quotes": HEADER + 'NA,1,1,2025-01-01\nFR,1,1,2025-01-01\n"NA",1,1,2025-01-01',
}


@pytest.mark.parametrize("name", NA_AS_NULL)
def test_na_is_null_where_the_file_shows_it(tmp_path, name):
    first, *others = users(written(tmp_path, NA_AS_NULL[name]))
    assert first is None
    assert None not in others


@pytest.mark.parametrize("other", ["", '"Korea, South"' + ROW[1:]])
def test_a_quoted_header_does_not_show_that_na_is_null(tmp_path, other):
    path = written(tmp_path, f'"user_id","count","price","ts"\nNA{ROW[1:]}{other}')
    assert 'line 2, column "user_id": NA may be null' in refusal(path)


def test_a_column_that_turns_out_to_be_text_does_not_explain_na(tmp_path):
    start = f"zip,{HEADER}NA,NA,1,1,2025-01-01\n" + f"10001,{ROW}" * 120
    assert users(written(tmp_path, start))[0] is None
    assert 'line 2, column "user_id": NA may be null' in refusal(written(tmp_path, f"{start}SW1A,{ROW}"))


def test_a_row_of_nothing_but_na_is_blank(tmp_path):
    assert users(written(tmp_path, f"{HEADER}{ROW}NA,NA,NA,NA\n{ROW}")) == ["a", "a"]


def test_null_in_a_text_column_is_noted(tmp_path):
    storage = Storage(tmp_path / "data")
    (note,) = storage.ingest(with_users(tmp_path, ["", '"null"', "NULL", "NULL"]), SALES).notes
    assert 'line 4, column "user_id": NULL was read as null' in note
    assert storage.ingest(written(tmp_path, f'{HEADER},NULL,1,2025-01-01\n"NULL"{ROW[1:]}'), SALES).notes == []
    assert storage.ingest(with_users(tmp_path, ["NULL"]), SALES, options=ReadOptions(null_values=["NULL"])).notes == []


def test_na_in_other_text_shows_nothing(tmp_path):
    assert "--null-values" in refusal(written(tmp_path, f"region,{HEADER}NA,NA,1,1,2025-01-01\nEU,{ROW}"))


@pytest.mark.parametrize("separator", ",\t")
def test_the_null_of_databases_is_null_in_text(tmp_path, separator):
    cells = [r"\N", "NULL", r'"\N"', r"\n", r"a\N"]
    assert users(with_users(tmp_path, cells, separator)) == [None, None, r"\N", r"\n", r"a\N"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], ["NA", "NULL", r"\N", "?", None, "0"]),
        (["NA"], [None, "NULL", r"\N", "?", None, "0"]),
        (["?", "0", "NULL"], ["NA", None, r"\N", None, None, None]),
    ],
)
def test_null_values_lists_the_words_that_are_null_in_text(tmp_path, words, expected):
    cells = ["NA", "NULL", r"\N", '"?"', "", "0"]
    assert users(with_users(tmp_path, cells), null_values=words) == expected
    records = [RECORDS[0] | {"user_id": cell.strip('"') or None} for cell in cells]
    assert users(written(tmp_path, json.dumps(records), "rows.json"), null_values=words) == expected
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "rows.parquet")
    assert users(tmp_path / "rows.parquet", null_values=words) == expected


def test_a_listed_word_that_is_a_number_stays_one(tmp_path):
    rows = read(column(tmp_path, "count", ["?", "0", "NA"]), null_values=["?", "0"])
    assert [row["count"] for row in rows] == [None, 0, None]


@pytest.mark.parametrize("separator", "\t,")
def test_stray_quotes_do_not_swallow_rows(tmp_path, separator):
    cells = ['"red shoes', "socks", 'tv 55"']
    path = with_users(tmp_path, cells, separator)
    assert "line 2: a quote opens here and closes on line 4" in refusal(path)
    assert "--quoting none" in refusal(path)
    assert users(path, quoting="none") == cells
    assert len(users(path, quoting="standard")) == 1
    cells = ['"Hello" she said', '"Quoted"', '""', r'"27\" monitor"']
    path = with_users(tmp_path, cells, separator)
    assert "--quoting none" in refusal(path)
    assert users(path, quoting="none") == cells


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ("1\t1\tJan 5 24", {"time_format": "%b %d %y"}),
        ("1\t1\t5", {"epoch_unit": "s"}),
        ("?\t1\t2025-01-01", {"null_values": ["?"]}),
    ],
)
def test_stray_quotes_are_found_among_values_that_only_an_option_explains(tmp_path, cells, options):
    names = ['"red shoes', "socks", 'tv 55"']
    path = written(tmp_path, HEADER.replace(",", "\t") + "".join(f"{name}\t{cells}\n" for name in names))
    assert "--quoting none" in refusal(path, **options)
    assert users(path, quoting="none", **options) == names


def test_prose_over_several_lines_is_one_cell(tmp_path):
    text = "Good.\nCheap, light, 2 days, fine"
    assert users(written(tmp_path, f'count,price,ts,user_id\n1,1,2025-01-01,"{text}"')) == [text]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([r'"a\\b,c"', r"d\\e", r'"27\" monitor"'], [r"a\b,c", r"d\\e", '27" monitor']),
        ([r'"27\", black"', '""'], ['27", black', ""]),
        ([r'"tv 55\""', "socks", r'"tv 65\""'], ['tv 55"', "socks", 'tv 65"']),
        ([r'"C:\"', r'"\\host\"'], ["C:\\", "\\\\host\\"]),
        ([r'"{""a"": ""x\""y""}"'], [r'{"a": "x\"y"}']),
    ],
)
def test_a_backslash_escapes_only_where_the_file_needs_that(tmp_path, cells, expected):
    assert users(with_users(tmp_path, cells)) == expected


def test_the_quoting_can_be_named(tmp_path):
    path = with_users(tmp_path, [r'"a\\b,c"'])
    assert (users(path), users(path, quoting="backslash")) == ([r"a\\b,c"], [r"a\b,c"])
    assert "line 2: a quote" in refusal(with_users(tmp_path, [r'"27\" monitor"']), quoting="standard")


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
@pytest.mark.parametrize("kind", ["TIMESTAMP", "DATE"])
def test_an_infinite_time_is_null(tmp_path, name, kind):
    source = Source("plans", "events", {"user_id": DType.STR, "ends": DType.DATETIME}, "ts", (("user_id",),))
    path, ends = tmp_path / name, f"unnest(['infinity', '-infinity', '2025-04-03'])::{kind}"
    duckdb.sql(f"COPY (SELECT 'a' AS user_id, {ends} AS ends, '2025-01-01' AS ts) TO '{path}'")
    assert [row["ends"] for row in as_ingest(path, 2**20, ReadOptions(), source)] == [None, None, APRIL_3]
    duckdb.sql(f"COPY (SELECT 'a' AS user_id, NULL AS ends, {ends} AS ts) TO '{path}'")
    with pytest.raises(fm.InputError, match=r'"ts": the time is missing.*counts as null'):
        as_ingest(path, 2**20, ReadOptions(), source)


def test_uuid_and_json_columns_are_text(tmp_path):
    ids = [uuid.UUID(int=0), None, uuid.UUID(int=2**128 - 12345)]
    texts = [None if value is None else str(value) for value in ids]
    path = tmp_path / "rows.parquet"
    for kind, values in [("UUID", texts), ("JSON", ['{"a": 1}', None])]:
        select = f"SELECT unnest(?)::{kind} AS user_id, 1 AS count, 1 AS price, '2025-01-01' AS ts"
        duckdb.execute(f"COPY ({select}) TO '{path}'", [values])
        assert users(path) == values
    table = pa.Table.from_pylist([ROWS[0]] * 3).set_column(
        0, "user_id", [pa.array([value and value.bytes for value in ids], pa.uuid())]
    )
    assert prepare(SALES, table[1:]).part.rows["user_id"].to_pylist() == texts[1:]
    assert prepare(SALES, [ROWS[0] | {"user_id": value} for value in ids]).part.rows["user_id"].to_pylist() == texts


SHARDS = {
    "part-{}.csv.gz": lambda user: gzip.compress(f"user_id,price,ts\n{user},1,2025-01-01".encode("cp1250")),
    "part-{}": lambda user: f'{{"user_id": "{user}", "price": 1, "ts": "2025-01-01"}}'.encode("cp1250"),
}


@pytest.mark.parametrize("name", SHARDS)
def test_a_folder_of_text_shards(tmp_path, name):
    folder, storage, options = tmp_path / "out", Storage(tmp_path / "data"), ReadOptions(encoding="cp1250")
    for count in (1, 2):
        (folder / f"count={count}").mkdir(parents=True)
        for number, content in enumerate([SHARDS[name]("Łódź"), b""]):
            written(folder / f"count={count}", content, name.format(number))
    written(folder, "", "_SUCCESS")
    assert [(row["user_id"], row["count"]) for row in as_backfill(folder, 2**20, options)] == [("Łódź", 1), ("Łódź", 2)]
    assert [storage.ingest(folder, SALES, options=options).rows for _ in range(2)] == [2, 0]
    assert storage.logged(SALES)["count"].to_pylist() == [1, 2]
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "copy.parquet")
    with pytest.raises(fm.InputError, match=r"one format.*copy\.parquet is Parquet"):
        storage.ingest(folder, SALES, options=options)
