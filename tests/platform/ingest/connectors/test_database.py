"""Queries on a real PostgreSQL and on SQLite, as the input of an ingest."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.operators.types import DType
from fulmen.platform.ingest.connectors.tables import table_input
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.pipeline import read_blocks
from fulmen.platform.ingest.rows import ColumnSelection
from tests.support.backends import PASSWORD

pytest.importorskip("adbc_driver_manager")

INT, FLOAT, STR, BOOL, DATETIME = DType.INT, DType.FLOAT, DType.STR, DType.BOOL, DType.DATETIME


def read(url, query, types, **options):
    options = ReadOptions(**options)
    given = table_input(url, query).input(ColumnSelection(types), options)
    tables = [pa.table(block.columns) for block in read_blocks(given, given.blocks(), types, [], options, None)]
    return pa.concat_tables(tables).to_pydict() if tables else {}


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


def test_postgres_types_keep_their_values(postgres_url):
    id = "6b1f2c1e-9d0a-4c55-8a3e-0f6d2f1f7a11"
    cases = [
        ("1.234::numeric", FLOAT, 1.234),
        ("'NaN'::numeric", FLOAT, None),
        ("9007199254740993.000", INT, 9007199254740993),
        ("12.50::numeric(6, 2)", STR, "12.50"),
        ("12.5::money", FLOAT, 12.5),
        ("0.1::float8 + 0.2", FLOAT, 0.1 + 0.2),
        (f"'{id}'::uuid", STR, id),
        ("""'{"a":  1}'::json""", STR, '{"a":  1}'),
        ("""'{"a":  "ü"}'::jsonb""", STR, '{"a": "ü"}'),
        ("'10.0.0.1/8'::inet", STR, "10.0.0.1/8"),
        ("'a'::char(3)", STR, "a"),
        ("''::text", STR, ""),
        ("true", BOOL, True),
        ("NULL", INT, None),
        ("date '2024-07-01'", DATETIME, utc(2024, 6, 30, 22)),
        ("timestamp '2024-07-01 12:00:00.000001'", DATETIME, utc(2024, 7, 1, 10, 0, 0, 1)),
        ("timestamptz '1969-07-01 12:00+05'", DATETIME, utc(1969, 7, 1, 7)),
        ("timestamptz 'infinity'", DATETIME, None),
        ("ARRAY[1.5, 2]", fm.vector(2), [1.5, 2.0]),
    ]
    columns = ", ".join(f"{sql} AS v{number}" for number, (sql, _, _) in enumerate(cases))
    query = f"WITH one AS (SELECT 1) SELECT {columns}, interval '1 day' AS other, '%s $1' FROM one -- a comment\n;"
    types = {f"v{number}": dtype for number, (_, dtype, _) in enumerate(cases)}
    found = read(postgres_url, query, types, timezone="Europe/Paris", decimal_mark=",")
    assert list(found.values()) == [[value] for _, _, value in cases]
    with pytest.raises(fm.InputError, match=r'row 1, column "n": .1\.234'):
        read(postgres_url, "SELECT 1.234 AS n", {"n": INT}, decimal_mark=",")
    ordered = read(postgres_url, "SELECT n FROM generate_series(1, 5) AS n ORDER BY n DESC", {"n": INT})
    assert ordered == {"n": [5, 4, 3, 2, 1]}
    assert read(postgres_url, "SELECT 1 AS n WHERE false", {"n": INT}) == {}


def test_a_query_cannot_write_and_no_error_has_the_password(postgres_server, postgres_url):
    with postgres_server.connect(postgres_url) as connection:
        connection.execute("CREATE TABLE t AS SELECT 1 AS n; CREATE SEQUENCE s")
        for url, query, cause in [
            (postgres_url, "DELETE FROM t RETURNING n", "SELECT"),
            (postgres_url, "SELECT 1; DROP TABLE t", "syntax error"),
            (postgres_url, "SELECT nextval('s') AS n", "read-only"),
            (postgres_url, "SELECT 1 / (3 - n) AS n FROM generate_series(1, 5) AS n", "division by zero"),
            (postgres_url, "SELECT * FROM missing", '"missing" does not exist'),
            (postgres_url, None, "--query"),
            (postgres_url.replace(PASSWORD, f"{PASSWORD}2"), "SELECT 1", "authentication failed"),
            (postgres_url.replace(PASSWORD, f"{PASSWORD}%zz"), "SELECT 1", "percent-encoded"),
            (postgres_url.replace(PASSWORD, f"a@{PASSWORD}"), "SELECT 1", "%40"),
            (postgres_url.replace("postgresql", "mysql"), "SELECT 1", "runs on postgresql://"),
        ]:
            with pytest.raises(fm.InputError, match=cause) as error:
                read(url, query, {"n": INT})
            assert PASSWORD not in str(error.value)
        assert connection.execute("SELECT n, nextval('s') FROM t").fetchall() == [(1, 1)]
    in_options = f"{postgres_url.replace(f':{PASSWORD}', '')}?password={PASSWORD}&sslmode=disable"
    assert PASSWORD not in table_input(in_options, "SELECT 1").path + table_input(postgres_url, "SELECT 1").path


def test_sqlite_values_do_not_depend_on_the_first_rows(tmp_path):
    path, count = tmp_path / "a shop?.db", 20_000
    last = (2**53 + 1, 0.1 + 0.2, "", "2024-07-01 12:00:00", 1)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE t (n, x, name, at, paid, other DEFAULT x'ff')")
        values = [(number, 1, None, None, None) for number in range(count)]
        connection.executemany("INSERT INTO t (n, x, name, at, paid) VALUES (?, ?, ?, ?, ?)", [*values, last])
    types = {"n": INT, "x": FLOAT, "name": STR, "at": DATETIME, "paid": BOOL}
    found = read(f"sqlite:///{path}", "SELECT * FROM t;", types)
    assert [column[-1] for column in found.values()] == [*last[:3], utc(2024, 7, 1, 12), True]
    assert [column[0] for column in found.values()] == [0, 1.0, None, None, None]
    assert read(str(path), "SELECT n FROM t WHERE n < 3 ORDER BY n DESC", {"n": INT}) == {"n": [2, 1, 0]}
    assert read(str(path), "SELECT n FROM t WHERE false", {"n": INT}) == {}
    for url, query, cause in [(path, "DELETE FROM t", "SELECT"), (tmp_path / "none.db", "SELECT 1", "no SQLite")]:
        with pytest.raises(fm.InputError, match=cause):
            read(f"sqlite:///{url}", query, types)
    assert list(tmp_path.iterdir()) == [path]
