"""The result of a query on PostgreSQL or SQLite, through ADBC.

Ingest reads an input more than once, so the result is streamed to a temporary Parquet file, whose digest is the
snapshot. The query is wrapped in another that selects each column in a type which the driver reads without loss.
"""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fulmen.errors import InputError, StorageError
from fulmen.masking import HIDDEN, masked, masked_url
from fulmen.platform.ingest.connectors.connector import Connector, Split
from fulmen.platform.ingest.connectors.parquet import ParquetReader
from fulmen.platform.settings import require_extra

#: In a field's metadata, marks text that holds a database's exact numbers.
NUMERIC = b"fulmen.numeric"
DATABASE_SCHEMES = ("postgresql", "postgres", "sqlite")

_CONNECT_SECONDS = 10
_SQLITE_BATCH_ROWS = 16_384
_PLAIN_TYPES = ("smallint", "integer", "bigint", "real", "double precision", "boolean", "text", "character varying")
#: How a column of each PostgreSQL type is selected. Any other is selected as its text.
_POSTGRES_COLUMNS = {
    **dict.fromkeys([*_PLAIN_TYPES, *(f"{name}[]" for name in _PLAIN_TYPES), "bytea"], "{0}"),
    # As in files, an infinite time is null.
    **dict.fromkeys(
        ["date", "timestamp without time zone", "timestamp with time zone"], "CASE WHEN isfinite({0}) THEN {0} END"
    ),
    "money": "{0}::numeric::text",
    "numeric[]": "{0}::float8[]",
    "uuid[]": "{0}::text[]",
}
#: SQLite types each value, and the driver would guess a column's type from its first rows. So every value comes as
#: text behind one letter, and a null as no text at all. `quote` writes a float with all its digits.
_SQLITE_COLUMN = (
    "coalesce('v' || CASE typeof({0}) WHEN 'real' THEN quote({0}) WHEN 'blob' THEN hex({0}) ELSE {0} END, '')"
)


class DatabaseConnector(Connector):
    def __init__(self, url: str, query: object) -> None:
        """Runs the query, in a transaction that cannot write."""
        if not isinstance(query, str) or not (query := query.strip().rstrip("; \t\r\n")):
            raise InputError("query= is a SELECT statement, as text.")
        is_postgres = url.startswith(("postgresql://", "postgres://"))
        require_extra(f"adbc_driver_{'postgresql' if is_postgres else 'sqlite'}", "sql", "query", "The option")
        from adbc_driver_manager import Error

        where = _checked_postgres(url) if is_postgres else f"sqlite:///{_sqlite_file(url)}"
        self._name = f"{where} ({masked(query)})"
        self._folder = tempfile.TemporaryDirectory(prefix="fulmen-")
        self._path = Path(self._folder.name, "result.parquet")
        try:
            with _query_postgres(url, query) if is_postgres else _query_sqlite(_sqlite_file(url), query) as result:
                self._schema = self._save(result)
        except (Error, OSError, pa.ArrowException) as error:
            cause = " ".join(str(error).partition("Query was:")[0].split())
            hint = " A query is one SELECT statement." if "syntax error" in cause else ""
            raise InputError(f"The query on {where} failed: {_without_password(cause, url)}{hint}") from None
        with self._path.open("rb") as file:
            self.snapshot = f"query:{hashlib.file_digest(file, 'sha256').hexdigest()}"

    def __str__(self) -> str:
        return self._name

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def splits(self, whose: str = "") -> list[Split]:
        return [Split("", self._path.stat().st_size, None)]

    @contextmanager
    def _open(self, split: Split) -> Iterator[ParquetReader]:
        with pa.OSFile(str(self._path)) as stream:
            yield ParquetReader(stream)

    def _save(self, result: pa.RecordBatchReader) -> pa.Schema:
        with pq.ParquetWriter(self._path, result.schema) as writer:
            for batch in result:
                try:
                    writer.write_batch(batch)
                except OSError as error:
                    raise StorageError(f"Cannot write the query's result to {self._path}: {error}") from None
        return pq.read_schema(self._path)


def _checked_postgres(url: str) -> str:
    """The URL as it may be shown. Its options are left out: they do not say which rows these are."""
    if any(mark in url.partition("://")[2].rpartition("@")[0] for mark in "@/?#"):
        # The driver would take the rest of such a password for the host, and print it.
        raise InputError(f"In {masked_url(url)}, write @ / ? # in a user name or password as %40 %2F %3F %23.")
    address, _, options = masked_url(url).partition("?")
    naming = [option for option in options.split("&") if option.startswith(("host=", "port=", "dbname=", "options="))]
    return f"{address}?{'&'.join(naming)}" if naming else address


def _without_password(text: str, url: str) -> str:
    """A driver quotes the part of a URL that it cannot parse."""
    user, _, _ = url.partition("://")[2].rpartition("@")
    options = [option.partition("=") for option in url.partition("?")[2].split("&")]
    for password in filter(None, [user.partition(":")[2], *(value for key, _, value in options if "password" in key)]):
        text = text.replace(password, HIDDEN).replace(unquote(password), HIDDEN)
    return text


def _sqlite_file(url: str) -> Path:
    """As in SQLAlchemy, sqlite:///shop.db is relative and sqlite:////data/shop.db is not. A path will do too."""
    if "://" in url and not url.startswith("sqlite:///"):
        raise InputError(
            f"A query runs on postgresql://USER@HOST/DATABASE or sqlite:///FILE, not on {masked_url(url)}."
        )
    given = url.removeprefix("sqlite:///")
    for path in (given, url.removeprefix("sqlite://")):
        if Path(path).is_file():
            return Path(path).resolve()
    raise InputError(f"There is no SQLite database {given}.")


def _wrapped(query: str, columns: Sequence[str]) -> str:
    """Selects an expression of each of the query's columns, which are taken by position."""
    names = [f"c{number}" for number in range(len(columns))]
    selected = ", ".join(f"{column.format(name)} AS {name}" for column, name in zip(columns, names, strict=True))
    return f"WITH fulmen_query ({', '.join(names)}) AS (\n{query}\n) SELECT {selected} FROM fulmen_query"


def _titles(cursor: Any, query: str) -> list[str]:
    cursor.execute(f"SELECT * FROM (\n{query}\n) AS fulmen_query LIMIT 0")
    return list(cursor.fetch_arrow_table().column_names)


@contextmanager
def _query_postgres(url: str, query: str) -> Iterator[pa.RecordBatchReader]:
    from adbc_driver_postgresql.dbapi import connect  # type: ignore[import-untyped]

    if "connect_timeout" not in dict(parse_qsl(url.partition("?")[2])):
        url += f"{'&' if '?' in url else '?'}connect_timeout={_CONNECT_SECONDS}"
    with connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        for statement in ("SET client_encoding = 'UTF8'", "SET DateStyle = ISO", "BEGIN READ ONLY"):
            cursor.executescript(statement)
        titles = _titles(cursor, query)
        # The driver's schema does not tell all types apart, so the server names those of one row of nulls.
        nulls = f"SELECT b.* FROM (SELECT) AS a LEFT JOIN (SELECT * FROM (\n{query}\n) AS q LIMIT 0) AS b ON true"
        cursor.execute(_wrapped(nulls, ["pg_typeof({0})::text"] * len(titles)))
        types = cursor.fetchall()[0]
        cursor.execute(_wrapped(query, [_POSTGRES_COLUMNS.get(name, "{0}::text") for name in types]))
        result = cursor.fetch_record_batch()
        schema = pa.schema(
            pa.field(title, kind, metadata={NUMERIC: b"true"} if name in ("numeric", "money") else None)
            for title, kind, name in zip(titles, result.schema.types, types, strict=True)
        )
        yield pa.RecordBatchReader.from_batches(schema, (pa.record_batch(batch.columns, schema) for batch in result))


@contextmanager
def _query_sqlite(path: Path, query: str) -> Iterator[pa.RecordBatchReader]:
    from adbc_driver_sqlite import StatementOptions
    from adbc_driver_sqlite.dbapi import connect

    def values(text: pa.Array) -> pa.Array:
        return pc.if_else(pc.equal(text, ""), None, pc.utf8_slice_codeunits(text, 1))

    with connect(f"{path.as_uri()}?mode=ro") as connection, connection.cursor() as cursor:
        titles = _titles(cursor, query)
        cursor.adbc_statement.set_options(**{StatementOptions.BATCH_ROWS.value: _SQLITE_BATCH_ROWS})
        cursor.execute(_wrapped(query, [_SQLITE_COLUMN] * len(titles)))
        schema = pa.schema((title, pa.string()) for title in titles)
        batches = (batch.columns for batch in cursor.fetch_record_batch() if len(batch))
        yield pa.RecordBatchReader.from_batches(
            schema, (pa.record_batch([*map(values, text)], schema) for text in batches)
        )
