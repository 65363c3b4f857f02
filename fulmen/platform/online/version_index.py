"""Finds the versions of an event by its id, wherever their keys and times have put them.

A source with `updated_at` has one more index, which no request reads. It has a narrow row for every version and delete:
what orders them, and the keys and time under which the other indexes hold them. Its key is a bucket, the first bits of
the id's hash, since a head for each id would take many times the room of the events themselves.

Its rows are dated by the later of their time and their `updated_at`, and are trimmed like all others. A trimmed version
matters only to one whose time is after the cut and whose `updated_at` is before it, as that of a booking may be. The
versions of such an id are read from the log.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.operators.types import INT_MIN, DType
from fulmen.planner.arrow import arrow_type
from fulmen.planner.chunks import encode_keys
from fulmen.planner.grouping import group_by_key
from fulmen.planner.layout import SEQUENCE, SUPERSEDED, TIME
from fulmen.planner.ordering import time_order
from fulmen.planner.reader import Index
from fulmen.platform import versions
from fulmen.platform.eventlog.hashing import hash_values
from fulmen.platform.online.editing import Mask, delete_rows
from fulmen.platform.online.index import SlabReader
from fulmen.platform.online.merging import add_rows
from fulmen.platform.online.store import SourceState, SourceWriter
from fulmen.platform.source import Source
from fulmen.platform.versions import times_in

_BUCKET, _EVENT_TIME = "__bucket", "__event_time"
_BUCKET_BITS = 18

#: Reads from the log the rows that have some ids, encoded as keys.
LogLookup = Callable[[pa.Array], Iterator[pa.Table]]


def stored_versions(source: Source, rows: pa.Table, columns: Mapping[str, DType], ends: versions.Times) -> pa.Table:
    """As `versions.stored_rows`, but with the versions that no request can see too, which a removal may bring back."""
    stored = versions.with_ends(source, rows, np.full(len(rows), versions.NEVER))
    superseded = _as_column(ends[~versions.is_delete(source, rows)])
    stored = stored.set_column(stored.column_names.index(SUPERSEDED), SUPERSEDED, superseded)
    return stored.select([*versions.stored_columns(source, columns), TIME, SEQUENCE])


class VersionIndex:
    """It takes and gives rows of the log with `log_columns`. It leaves out those dated before `since`."""

    def __init__(
        self, writer: SourceWriter, state: SourceState, source: Source, columns: Mapping[str, DType], since: int | None
    ) -> None:
        self._source, self._id, self._since = source, str(source.id), INT_MIN if since is None else since
        self._updated = TIME if source.updated_at == source.time else str(source.updated_at)
        keys = {name: columns[name] for key in state.keys for name in key if name in columns}
        self.log_columns = versions.deciding_columns(source) | keys
        self.index = Index(source.name, (_BUCKET,))
        stored = self.log_columns | {_BUCKET: DType.INT, _EVENT_TIME: DType.INT}
        self.reader = SlabReader(writer.records(state.space, self.index), self.index, stored, None, writer.sync_bytes)
        #: By bucket: whether it has been given a row, and whether it has been given one too old to keep.
        self._is_touched, self._has_older = np.zeros((2, 1 << _BUCKET_BITS), np.bool_)

    def narrowed(self, rows: pa.Table) -> pa.Table:
        """The rows as this index stores them."""
        if rows[self._id].null_count:
            rows = rows.filter(rows[self._id].is_valid())
        buckets, dates = self._buckets(rows), np.maximum(times_in(rows, TIME), times_in(rows, self._updated))
        added = {_BUCKET: buckets, _EVENT_TIME: rows[TIME], TIME: dates, SEQUENCE: rows[SEQUENCE]}
        narrow = pa.table({name: rows[name] for name in self.log_columns} | added)
        is_older = dates < self._since
        self._is_touched[buckets], self._has_older[buckets[is_older]] = True, True
        return narrow.filter(~is_older) if is_older.any() else narrow

    def add(self, narrow: pa.Table) -> None:
        add_rows(self.reader, narrow, group_by_key(narrow, self.index.key, time_order(narrow)))

    def delete(self, narrow: pa.Table) -> None:
        delete_rows(self.reader, narrow, time_order(narrow))

    def ends_after(self, applied: int, from_log: LogLookup) -> Iterator[pa.Table]:
        """The versions whose SUPERSEDED is another since the rows after the watermark `applied` have been added."""

        def is_affected(rows: pa.Table) -> Mask:
            is_new: Mask = rows[SEQUENCE].to_numpy() > applied
            return is_new | self._has_older[self._buckets(rows)] if self._has_older.any() else is_new

        for rows in self._versions(np.flatnonzero(self._is_touched), is_affected, from_log):
            ends, earlier = versions.version_ends(self._source, rows), np.full(len(rows), versions.NEVER)
            if (is_old := rows[SEQUENCE].to_numpy() <= applied).any():
                earlier[is_old] = versions.version_ends(self._source, rows.filter(is_old))
            yield self._with_ends(rows, ends, ends != earlier)

    def ends_among(self, rows: pa.Table) -> pa.Table:
        """As `ends_after` the watermark 0, from all rows of the log and with no read of this index."""
        rows = rows.filter(rows[self._id].is_valid()) if rows[self._id].null_count else rows
        ends = versions.version_ends(self._source, rows)
        return self._with_ends(rows, ends, ends != versions.NEVER)

    def ends_beside(self, changed: pa.Table, from_log: LogLookup) -> Iterator[pa.Table]:
        """All versions of the ids of some rows that were removed or added, with SUPERSEDED."""
        ids = changed[self._id].combine_chunks()

        def is_affected(rows: pa.Table) -> Mask:
            return np.asarray(pc.is_in(rows[self._id], ids))

        for rows in self._versions(np.unique(self._buckets(changed)), is_affected, from_log):
            yield self._with_ends(rows, versions.version_ends(self._source, rows), np.ones(len(rows), np.bool_))

    def _versions(
        self, buckets: NDArray[np.int64], is_affected: Callable[[pa.Table], Mask], from_log: LogLookup
    ) -> Iterator[pa.Table]:
        """All versions of the ids that have an affected row in the buckets. Those of one id are in one table."""
        incomplete = []
        for _, heads in self.reader.heads_of(encode_keys([pa.array(buckets)])):
            for _, _, narrow in self.reader.rows_of(heads, whole_keys=True):
                rows = narrow.select([*self.log_columns, _EVENT_TIME, SEQUENCE]).rename_columns({_EVENT_TIME: TIME})
                if not (affected := is_affected(rows)).all():
                    rows = rows.filter(self._shares_id(rows, affected))
                is_ahead = (times_in(rows, self._updated) < self._since) & (times_in(rows, TIME) >= self._since)
                if is_ahead.any():
                    incomplete.append(encode_keys([rows[self._id].filter(is_ahead)]))
                    rows = rows.filter(~self._shares_id(rows, is_ahead))
                if len(rows):
                    yield rows
        if incomplete and (logged := list(from_log(pa.concat_arrays(incomplete)))):
            yield pa.concat_tables(logged)

    def _shares_id(self, rows: pa.Table, chosen: Mask) -> Mask:
        return np.asarray(pc.is_in(rows[self._id], rows[self._id].filter(chosen).combine_chunks()))

    def _with_ends(self, rows: pa.Table, ends: versions.Times, is_wanted: Mask) -> pa.Table:
        is_stored = ~versions.is_delete(self._source, rows) & (times_in(rows, TIME) >= self._since)
        return rows.append_column(SUPERSEDED, _as_column(ends)).filter(is_wanted & is_stored)

    def _buckets(self, rows: pa.Table) -> NDArray[np.int64]:
        return (hash_values(rows[self._id], "bucket") >> np.uint64(64 - _BUCKET_BITS)).astype(np.int64)


def _as_column(ends: versions.Times) -> pa.Array:
    return pa.array(ends, mask=ends == versions.NEVER).view(arrow_type(DType.DATETIME))
