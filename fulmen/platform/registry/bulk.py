"""Statements over more rows than one statement takes."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, Executable, Select

#: Keeps a statement below every database's limit on parameters, and a bulk write's memory small.
_BATCH = 5_000

T = TypeVar("T")


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, _BATCH)):
        yield batch


def rows_among(
    connection: Connection, query: "Select[*tuple[Any, ...]]", column: ColumnElement[Any], values: Iterable[Any] | None
) -> list[Any]:
    """The rows whose `column` is among `values`; all of them for None."""
    if values is None:
        return list(connection.execute(query).all())
    return [row for batch in batches(values) for row in connection.execute(query.where(column.in_(batch))).all()]


def execute_for_each(connection: Connection, statement: Executable, rows: Iterable[Mapping[str, Any]]) -> None:
    for batch in batches(rows):
        connection.execute(statement, batch)
