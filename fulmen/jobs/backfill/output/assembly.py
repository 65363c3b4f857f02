"""Puts the values of all stages side by side, a block at a time, in the order of the rows."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from fulmen.jobs.backfill.sweeps.frames import to_slots
from fulmen.jobs.backfill.sweeps.records import Lineup
from fulmen.operators.jit import Cells, Statuses
from fulmen.operators.status import VALID
from fulmen.operators.types import DType
from fulmen.planner.packing import arrow_type, bits, unpack

T = TypeVar("T")
R = TypeVar("R")


class Column(NamedTuple):
    name: str
    #: Of its node.
    id: str
    type: DType


def by_column(rows: Lineup, columns: Sequence[Column]) -> tuple[Cells, Statuses]:
    """Both are indexed [column, row]."""
    places = np.array([rows.form.places[column.id] for column in columns], np.uint32)
    cells, status = np.empty((len(columns), len(rows)), np.int64), np.empty((len(columns), len(rows)), np.uint8)
    to_slots(rows, places, np.arange(len(columns), dtype=np.uint32), cells, status)
    return cells, status


def _arrays_from(rows: Lineup, wanted: Sequence[Column]) -> dict[str, pa.Array]:
    """Of those that the records hold."""
    own = [column for column in wanted if column.id in rows.form.places]
    cells, status = by_column(rows, own)
    validity, arrays = np.packbits(status == VALID, axis=1, bitorder="little"), {}
    for number, (name, id, dtype) in enumerate(own):
        if dtype.is_pooled:
            arrays[name] = unpack(dtype, rows.packed_at([rows.form.places[id]]))
        else:
            body = bits(cells[number] != 0) if dtype is DType.BOOL else pa.py_buffer(cells[number])
            arrays[name] = pa.Array.from_buffers(arrow_type(dtype), len(rows), [pa.py_buffer(validity[number]), body])
    return arrays


def assemble(schema: pa.Schema, columns: Sequence[Column], values: Iterable[Lineup], *given: pa.Table) -> pa.Table:
    """A feature that is just a request field takes the place of the rows' own column."""
    arrays: dict[str, pa.Array | pa.ChunkedArray] = {}
    for table in given:
        arrays.update(zip(table.column_names, table.columns, strict=True))
    for rows in values:
        arrays.update(_arrays_from(rows, columns))
    return pa.Table.from_arrays([arrays[name] for name in schema.names], schema=schema)


def schema_of(own: pa.Schema, types: Mapping[str, DType]) -> pa.Schema:
    return pa.schema(
        dict(zip(own.names, own.types, strict=True)) | {name: arrow_type(one) for name, one in types.items()}
    )


def ahead(threads: int, function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """`map`, working on only so many items at once."""
    with ThreadPoolExecutor(threads, "fulmen-backfill") as pool:
        started: deque[Future[R]] = deque()
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) == threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
