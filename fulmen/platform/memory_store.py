"""Rows held in memory and read as a store's are, for `fm.testing`."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError, suggestion
from fulmen.operators.types import DType
from fulmen.planner.chunks import encode_chunks
from fulmen.planner.layout import SEQUENCE, STATIC_TIME, TIME, Located, locate
from fulmen.planner.packing import arrow_type
from fulmen.planner.reader import Fetch, History, Reader
from fulmen.platform.eventlog.records import progress_of
from fulmen.platform.ingest.pipeline import prepare
from fulmen.platform.online.index import CHUNK_ROWS, cut, group_by_key, time_order
from fulmen.platform.source import INGESTED, Source


class MemoryStore:
    """Has the reading side of an online store. The rows are checked as `ingest` checks them."""

    def __init__(self, sources: Mapping[str, Source], rows: Mapping[str, object]) -> None:
        self._rows = {name: _stored(source, rows[name]) for name, source in sources.items()}

    def snapshot(self) -> AbstractContextManager[Reader]:
        return nullcontext(self)

    def read(self, fetches: Sequence[Fetch]) -> list[History]:
        return [self._history(fetch) for fetch in fetches]

    def _history(self, fetch: Fetch) -> History:
        rows, newest = self._rows[fetch.lookup.source]
        groups = group_by_key(rows, fetch.lookup.key, time_order(rows)) if len(rows) else None
        if groups is None or not len(groups.keys):
            return History(locate([]), np.zeros((len(fetch.keys), 2), np.int64), len(rows), newest=newest)
        bounds, key_bounds = cut(groups.bounds, np.full(len(groups.keys), CHUNK_ROWS))
        data, offsets = encode_chunks(rows.take(groups.order), bounds)
        known = {key: key_bounds[number : number + 2] for number, key in enumerate(groups.keys.to_pylist())}
        spans = np.array([known.get(key, (0, 0)) for key in fetch.keys], np.int64).reshape(-1, 2)
        return History(Located(data.ctypes.data + offsets[:-1], data), spans, len(rows), newest=newest)


@dataclass(frozen=True)
class _WithArrival(Source):
    """Its rows may say when they were ingested."""

    @property
    def input_columns(self) -> dict[str, DType]:
        return super().input_columns | {INGESTED: DType.DATETIME}


def _stored(source: Source, given: object) -> tuple[pa.Table, int | None]:
    """The rows as the event log would give them back, and how far they take the source."""
    has_arrival = source.available_at == INGESTED
    read_as = _WithArrival(**vars(replace(source, available_at=None))) if has_arrival else source
    prepared = prepare(read_as, given, optional=[INGESTED])
    if prepared.ignored and isinstance(given, list | tuple):
        stray = prepared.ignored[0]
        raise InputError(f'{source.name} has no column "{stray}".{suggestion(stray, source.input_columns)}')
    rows = prepared.part.rows
    if not isinstance(rows, pa.Table):
        rows = pa.schema({name: arrow_type(dtype) for name, dtype in read_as.input_columns.items()}).empty_table()
    if source.id is not None:
        rows = rows.take(pa.array(_first_of_each(rows[source.id].to_pylist()), pa.int64()))
    columns = {name: rows[name] for name in source.columns}
    # For the source's progress, a row that does not say when it was ingested is ingested now.
    ingested = pa.repeat(pa.scalar(time.time_ns() // 1000, arrow_type(DType.DATETIME)), len(rows))
    if has_arrival:
        ingested = pc.coalesce(rows[INGESTED], ingested)
        columns[INGESTED] = pc.coalesce(rows[INGESTED], rows[source.time])
    times = np.full(len(rows), STATIC_TIME) if source.time is None else rows[source.time].cast(pa.int64())
    newest = None if source.time is None else progress_of(rows[source.time], ingested)
    return pa.table(columns | {TIME: times, SEQUENCE: np.arange(1, len(rows) + 1)}), newest


def _first_of_each(ids: Sequence[object]) -> list[int]:
    """A row with no id repeats none."""
    firsts: dict[object, int] = {}
    return [row for row, id in enumerate(ids) if id is None or firsts.setdefault(id, row) == row]
