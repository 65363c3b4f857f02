"""Derives the rows that requests read from the rows of the event log, for sources whose rows change.

The log holds rows as they came. The online store, backfill and `fm.testing` all pass them through `stored_rows`, so
they cannot disagree.

- Events with `updated_at`: each version gets SUPERSEDED, the time from which a later version holds, or null if it is
  the last. A request at `t` sees it if `updated_at < t <= SUPERSEDED` and its time is before `t`. A delete only ends
  the version before it, and is not stored. Neither is a version that no request can see.
- A table: a delete is a row with TOMBSTONE true, its key and null values. With no time column, a row's time is its
  batch's `as_of`, or else STATIC_TIME in its key's first batch and the time of ingest in a later one.
- Other events are stored as they came.

Rows are tables as the log gives them: some columns, TIME and SEQUENCE. They may be in any order, and keep it.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.operators.types import INT_MAX, INT_MIN, DType
from fulmen.planner.arrow import arrow_type
from fulmen.planner.chunks import encode_keys
from fulmen.planner.layout import SEQUENCE, STATIC_TIME, SUPERSEDED, TIME, TOMBSTONE
from fulmen.platform.source import AS_OF, INGESTED, Source

Times = NDArray[np.int64]
Mask = NDArray[np.bool_]

#: See `find_bounds`.
BOUND = "__bound"

#: The end of an event's last version.
NEVER = INT_MAX


def stored_columns(source: Source, columns: Mapping[str, DType]) -> dict[str, DType]:
    """The columns of the stored rows, beside TIME and SEQUENCE, for a reader that wants `columns`."""
    wanted = {name: dtype for name, dtype in columns.items() if name != AS_OF}
    if source.kind == "table":
        return wanted | {TOMBSTONE: DType.BOOL}
    if source.updated_at is None:
        return wanted
    return wanted | {source.updated_at: DType.DATETIME, SUPERSEDED: DType.DATETIME}


def log_columns(source: Source, columns: Mapping[str, DType]) -> dict[str, DType]:
    """What to read of the log, so that `stored_rows` can give `columns`."""
    return part_columns(source, columns) | bounding_columns(source)


def deciding_columns(source: Source) -> dict[str, DType]:
    """The columns of the log that say whether and when a row holds, beside TIME and SEQUENCE."""
    return log_columns(source, {})


def bounding_columns(source: Source) -> dict[str, DType]:
    """What `find_bounds` reads of the log. Empty if every row stands alone."""
    if not (ids := linking_columns(source)):
        return {}
    if source.kind == "table":
        return _declared(source, *ids) | {AS_OF: DType.DATETIME, INGESTED: DType.DATETIME}
    return _declared(source, *ids, source.updated_at, source.available_at)


def part_columns(source: Source, columns: Mapping[str, DType]) -> dict[str, DType]:
    """What to read of the log, so that `stored_part` can give `columns`."""
    wanted = {name: dtype for name, dtype in columns.items() if name not in (SUPERSEDED, source.time)}
    wanted |= _declared(source, source.deleted[0] if source.deleted else None)
    if source.kind == "table":
        return wanted | {TOMBSTONE: DType.BOOL}
    return wanted if source.updated_at is None else wanted | _declared(source, source.updated_at, source.available_at)


def stored_rows(source: Source, rows: pa.Table, columns: Mapping[str, DType], known: Mask | None = None) -> pa.Table:
    """The stored form of rows that have `log_columns(source, columns)`. It has `stored_columns(source, columns)`.

    `rows` has every version of each of its ids. Of a table with no time, it has every row of each of its keys, or else
    `known` marks the rows whose key had an earlier batch that is not among them.
    """
    return _stored(source, rows, columns, _bounds(source, rows, known) if linking_columns(source) else None)


def linking_columns(source: Source) -> tuple[str, ...]:
    """Rows that agree in these columns decide when each other holds. Empty if every row stands alone."""
    if source.kind == "table":
        return () if source.time else source.keys[-1]
    return () if source.updated_at is None else (str(source.id),)


def find_bounds(source: Source, rows: pa.Table) -> pa.Table:
    """The first of two passes, for rows that do not fit in memory together.

    `rows` is whole as for `stored_rows`. Returns SEQUENCE and BOUND of the rows that others bound: the end of a version
    that is not the last, or the time of a table's row that does not hold from the beginning.
    """
    bounds = _bounds(source, rows, None)
    places = np.flatnonzero(bounds != _unbounded(source))
    return pa.table({SEQUENCE: rows[SEQUENCE].take(places), BOUND: bounds[places]})


def stored_part(source: Source, rows: pa.Table, columns: Mapping[str, DType], found: pa.Table | None) -> pa.Table:
    """The second pass: the stored form of any of the rows. They and what was `found` are in sequence order."""
    if not linking_columns(source):
        return _stored(source, rows, columns, None)
    numbers, bounds = rows[SEQUENCE].to_numpy(), np.full(len(rows), _unbounded(source))
    if found is not None and len(rows):
        start, stop = found[SEQUENCE].to_numpy().searchsorted([numbers[0], numbers[-1] + 1])
        bounded, values = (found[name][start:stop].to_numpy() for name in (SEQUENCE, BOUND))
        places = numbers.searchsorted(bounded)
        is_here = numbers[places] == bounded
        bounds[places[is_here]] = values[is_here]
    return _stored(source, rows, columns, bounds)


def is_delete(source: Source, rows: pa.Table) -> Mask:
    """Which rows are deletes: by the source's `deleted`, or because a snapshot implied them."""
    deletes = np.zeros(len(rows), np.bool_)
    for column, value in filter(None, [source.deleted, (TOMBSTONE, True)]):
        if column in rows.column_names and rows[column].null_count < len(rows):
            deletes |= pc.equal(rows[column], value).fill_null(False).to_numpy()
    return deletes


def holds_before(source: Source, rows: pa.Table, until: int) -> bool:
    """Whether any of these versions or deletes takes effect before `until`, whatever the time of its event."""
    return bool((_starts(source, rows) < until).any())


def _unbounded(source: Source) -> int:
    return STATIC_TIME if source.kind == "table" else NEVER


def _bounds(source: Source, rows: pa.Table, known: Mask | None) -> Times:
    return _table_times(source, rows, known) if source.kind == "table" else version_ends(source, rows)


def _stored(source: Source, rows: pa.Table, columns: Mapping[str, DType], bounds: Times | None) -> pa.Table:
    if source.kind == "table":
        rows = _with_tombstones(source, rows if bounds is None else _with_column(rows, TIME, pa.array(bounds)))
    elif bounds is not None:
        rows = with_ends(source, rows, bounds)
    return rows.select([*stored_columns(source, columns), TIME, SEQUENCE])


def version_ends(source: Source, rows: pa.Table) -> Times:
    """For each version, the first moment from which a later one of its id holds, or NEVER.

    Versions are ordered by `updated_at`, and then by ingest. One with no `updated_at` was stored before the source had
    that column, and comes first. A row with a null id is an event of its own.
    """
    ends = np.full(len(rows), NEVER)
    ids = _codes(rows[source.id])
    shared = np.flatnonzero((np.bincount(ids)[ids] > 1) & (ids > 0))
    if not len(shared):
        return ends
    updated = times_in(rows, _updated_column(source))
    order = shared[np.lexsort((rows[SEQUENCE].to_numpy()[shared], updated[shared], ids[shared]))]
    ids, starts = ids[order], _starts(source, rows)[order]
    if source.available_at is not None:
        # A version may become available before an earlier one does, and then ends all before it.
        starts = _least_from_here(starts, ids)
    has_next = ids[1:] == ids[:-1]
    ends[order[:-1][has_next]] = starts[1:][has_next]
    return ends


def with_ends(source: Source, rows: pa.Table, ends: Times) -> pa.Table:
    """The versions that some request can see, with SUPERSEDED. `ends` is their part of `version_ends`."""
    moment = arrow_type(DType.DATETIME)
    is_seen = (np.maximum(_starts(source, rows), times_in(rows, TIME)) < ends) & ~is_delete(source, rows)
    rows = _with_column(rows, SUPERSEDED, pa.array(ends, mask=ends == NEVER).view(moment))
    rows = rows if is_seen.all() else rows.filter(is_seen)
    updated = rows[_updated_column(source)].cast(moment)
    if updated.null_count:
        updated = pc.coalesce(updated, rows[TIME].cast(moment))
    return _with_column(rows, str(source.updated_at), updated)


def _with_tombstones(source: Source, rows: pa.Table) -> pa.Table:
    deletes = is_delete(source, rows)
    if deletes.any():
        places = pa.array(np.arange(len(rows)), mask=deletes)
        for name in set(rows.column_names) - {*source.keys[-1], TIME, SEQUENCE, TOMBSTONE}:
            rows = _with_column(rows, name, rows[name].take(places))
    return _with_column(rows, TOMBSTONE, pa.array(deletes, mask=~deletes))


def _table_times(source: Source, rows: pa.Table, known: Mask | None) -> Times:
    """The times of the rows of a table with no time column. The rows of one batch share their time of ingest."""
    ingested = times_in(rows, INGESTED, STATIC_TIME)
    is_first = np.ones(len(rows), np.bool_) if known is None else ~known
    if is_first.any() and ingested.min() < ingested.max():
        keys = _codes(pa.chunked_array([encode_keys([rows[name] for name in source.keys[-1]])]))
        firsts = np.full(keys.max() + 1, INT_MAX)
        np.minimum.at(firsts, keys, ingested)
        is_first &= ingested == firsts[keys]
    as_of = times_in(rows, AS_OF)
    return np.where(as_of > INT_MIN, as_of, np.where(is_first, STATIC_TIME, ingested))


def _updated_column(source: Source) -> str:
    return TIME if source.updated_at == source.time else str(source.updated_at)


def _starts(source: Source, rows: pa.Table) -> Times:
    """From when each version takes the place of those before it. Until it is available, it hides none of them."""
    starts = times_in(rows, _updated_column(source))
    return starts if source.available_at is None else np.maximum(starts, times_in(rows, source.available_at))


def _least_from_here(values: Times, groups: NDArray[np.int32]) -> Times:
    """The least of each value and those after it in its group. `groups` is sorted."""
    distinct, ranks = np.unique(values, return_inverse=True)
    # Each group's ranks are lifted above those of the groups before it, so one running minimum serves them all.
    lifts = groups.astype(np.int64) * len(distinct)
    least: Times = distinct[np.minimum.accumulate((ranks + lifts)[::-1])[::-1] - lifts]
    return least


def _codes(column: pa.ChunkedArray) -> NDArray[np.int32]:
    """A number from 1 up for each distinct value, and 0 for null."""
    indices = pa.chunked_array([chunk.indices for chunk in column.dictionary_encode().chunks], pa.int32())
    codes: NDArray[np.int32] = indices.fill_null(-1).to_numpy() + 1
    return codes


def times_in(rows: pa.Table, name: str, missing: int = INT_MIN) -> Times:
    """A column as microseconds, with `missing` for a null, or for all rows if they lack it."""
    if name not in rows.column_names:
        return np.full(len(rows), missing)
    column = rows[name].cast(pa.int64())
    times: Times = (column.fill_null(missing) if column.null_count else column).to_numpy()
    return times


def _declared(source: Source, *names: str | None) -> dict[str, DType]:
    """Those of the names that are among the source's columns, which its time column is not."""
    return {name: source.columns[name] for name in names if name is not None and name in source.columns}


def _with_column(rows: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    if name not in rows.column_names:
        return rows.append_column(name, values)
    return rows.set_column(rows.column_names.index(name), name, values)
