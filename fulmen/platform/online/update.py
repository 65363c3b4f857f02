"""Brings the rows of a source from one state to the next: takes out what the log has removed, and adds what is new.

An undo or a replaced load may also have made rows before the watermark count. Those are added among the others.

Whatever it writes has its final value, or is invisible until the watermark moves. So a writer that takes over after a
kill starts again from the same watermark, and skips what it finds done.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.operators.types import INT_MIN, DType
from fulmen.planner.arrow import bounds_of
from fulmen.planner.chunks import encode_keys
from fulmen.planner.grouping import KeyGroups, group_by_key
from fulmen.planner.layout import SEQUENCE, STATIC_TIME, SUPERSEDED, TIME
from fulmen.planner.ordering import time_order
from fulmen.planner.reader import Index
from fulmen.platform import versions
from fulmen.platform.eventlog.deletion import REPLACE, Removal
from fulmen.platform.eventlog.files import LogFile
from fulmen.platform.eventlog.spans import Spans
from fulmen.platform.online.editing import Mask, delete_keys, delete_rows, find, update_rows
from fulmen.platform.online.index import FIRST_TIME, LAST_TIME, ROWS, SlabReader, entries, spans_within
from fulmen.platform.online.merging import add_rows
from fulmen.platform.online.steps import LogPieces, for_each_step, is_small
from fulmen.platform.online.store import NO_BATCH, SourceState, SourceWriter
from fulmen.platform.online.tails import SmallBatch, Values
from fulmen.platform.online.version_index import VersionIndex, stored_versions
from fulmen.platform.source import INGESTED, Source

#: The ends of new versions are held for as many rows at a time as there are this many bytes in the budget.
_BYTES_OF_AN_END = 256

_Read = Callable[[Mapping[str, DType]], Iterable[pa.Table]]


def index_readers(
    writer: SourceWriter, state: SourceState, source: Source, columns: Mapping[str, DType]
) -> list[SlabReader]:
    """Those of the indexes that requests read. `columns` are the log's: a key that it lacks is null in every row."""
    stored = versions.stored_columns(source, columns)
    indexes = [Index(source.name, key) for key in state.keys if set(key) <= set(columns)]
    schema = state.schema_for(stored)
    return [
        SlabReader(writer.records(state.space, index), index, stored, schema, writer.sync_bytes) for index in indexes
    ]


def reloads_keys(source: Source, state: SourceState) -> bool:
    """Whether a removal may have to load some keys anew from the log. That cannot be taken over after a kill."""
    return source.kind == "table" and (source.time is None or state.horizon is not None)


class Update:
    """`old_files` gives the log's files up to the watermark of `state`. Most updates never call it.

    With `is_live`, the writer is a server or a stream, for which a kernel that extends tails is worth compiling.
    """

    def __init__(
        self,
        writer: SourceWriter,
        source: Source,
        log: LogPieces,
        state: SourceState,
        target: SourceState,
        old_files: Callable[[], Sequence[LogFile]],
        *,
        is_live: bool = False,
    ) -> None:
        self._writer, self._source, self._log, self._old_files = writer, source, log, old_files
        self._state, self._target, self._is_live = state, target, is_live
        self._columns = columns = log.contents.columns
        self._readers = index_readers(writer, target, source, columns)
        self._since = target.loaded_since

    @cached_property
    def _log_columns(self) -> dict[str, DType]:
        return self._columns | versions.log_columns(self._source, self._columns)

    def run(self, removals: Sequence[Removal], files: Sequence[LogFile]) -> None:
        if not self._readers:
            return
        if self._source.kind == "table":
            self._update_table(removals, files)
        elif self._source.updated_at is not None:
            self._update_versions(removals, files)
        else:
            self._update_events(removals, files)

    def _added(
        self,
        removals: Sequence[Removal],
        files: Sequence[LogFile],
        columns: Mapping[str, DType],
        since: int | None = None,
    ) -> Iterable[pa.Table]:
        """The rows that have come to count among those that may be stored. Later ones are new rows like any others."""
        if not any(removal.added for removal in removals):
            return ()
        added = Spans.union(removal.added for removal in removals) & Spans([0, self._state.begun.last_sequence + 1])
        return self._log.among([*self._old_files(), *files], columns, added, since)

    def _update_events(self, removals: Sequence[Removal], files: Sequence[LogFile]) -> None:
        log, columns, state = self._log, self._columns, self._state
        if removals:
            self._each_step(log.removed(removals, self._key_columns()), delete_rows)
        built = [reader for reader in self._readers if reader.index.key in state.keys]
        if missing := [reader for reader in self._readers if reader not in built]:
            self._each_step(log.of(self._old_files(), columns, self._since), self._add, missing)
        if state.horizon is not None and (self._since is None or self._since < state.horizon):
            self._each_step(log.of(self._old_files(), columns, self._since, state.horizon), self._add, built)
        if removals:
            self._each_step(self._added(removals, files, columns, self._since), self._add, built)
        if not (len(files) == 1 and self._add_from_memory(files[0])):
            self._add_new(log.of(files, columns, self._since))

    def _add_from_memory(self, file: LogFile) -> bool:
        """For events that this process has just written ahead. False if they have to be read in the usual way."""
        rows, time, (first, last) = file.in_memory, self._source.time, file.span
        if rows is None or file.min_time is None or file.ingested_at is None or time is None:
            return False
        if (self._since is not None and file.min_time < self._since) or not is_small(rows, self._writer.sync_bytes):
            return False
        values = dict(zip(rows.schema.names, rows.columns, strict=True))
        values |= {TIME: values[time], SEQUENCE: range(first, last + 1), INGESTED: file.ingested_at}
        self._add_small(len(rows), values, lambda: pa.concat_tables(self._log.of([file], self._columns)))
        return True

    def _update_versions(self, removals: Sequence[Removal], files: Sequence[LogFile]) -> None:
        """The index by id is brought up to date first, and then says where every version ends."""
        source, log, sync_bytes = self._source, self._log, self._writer.sync_bytes
        by_id = VersionIndex(self._writer, self._target, source, self._columns, self._since)
        removed = partial(log.removed, removals, by_id.log_columns)
        self._each_step((rows.filter(~versions.is_delete(source, rows)) for rows in removed()), delete_rows)
        for_each_step(map(by_id.narrowed, removed()), [by_id.index], sync_bytes, by_id.delete)
        added = partial(self._added, removals, files)
        for pieces in added(by_id.log_columns), log.of(files, by_id.log_columns):
            for_each_step(map(by_id.narrowed, pieces), [by_id.index], sync_bytes, by_id.add)
        if removals:
            self._each_step(self._with_ends(added(self._log_columns, self._since), []), self._add)

        def from_log(ids: pa.Array) -> Iterator[pa.Table]:
            return log.with_keys([*self._old_files(), *files], by_id.log_columns, [str(source.id)], ids)

        # A writer that was killed may have stored versions up to `begun`, with the ends that they had then.
        applied, begun = self._state.applied.last_sequence, self._state.begun.last_sequence
        set_ends = partial(update_rows, column=SUPERSEDED)
        restored = (
            ends for rows in chain(removed(), added(by_id.log_columns)) for ends in by_id.ends_beside(rows, from_log)
        )
        self._each_step((_between(ends, 0, begun) for ends in restored), set_ends)

        def changed_ends() -> Iterator[pa.Table]:
            count = sum(file.rows for file in files)
            if applied or log.partition_count(count) > 1:
                return by_id.ends_after(applied, from_log)
            # A first load that fits in memory is read again far sooner than every bucket of the index is.
            whole = log.partitions(partial(log.of, files, by_id.log_columns), [str(source.id)], count)
            return map(by_id.ends_among, whole)

        def stored_only(first: int, last: int, new: list[pa.Table], stored_until: int) -> Iterator[pa.Table]:
            for ends in changed_ends():
                new.append(_between(ends.select([SEQUENCE, SUPERSEDED]), first, last))
                yield _between(ends, 0, stored_until)

        for start, stop in spans_within(np.array([file.rows for file in files]), sync_bytes // _BYTES_OF_AN_END):
            new: list[pa.Table] = []
            span = files[start].span[0], files[stop - 1].span[1]
            self._each_step(stored_only(*span, new, 0 if start else begun), set_ends)
            pieces = log.of(files[start:stop], self._log_columns, self._since)
            self._add_new(self._with_ends(pieces, new))

    def _with_ends(self, pieces: Iterable[pa.Table], found: list[pa.Table]) -> Iterator[pa.Table]:
        # No row has the sequence number 0, which stands here so that there is always one to search.
        numbers = np.concatenate([[0], *(rows[SEQUENCE].to_numpy() for rows in found)])
        ends = np.concatenate([[0], *(rows[SUPERSEDED].cast(pa.int64()).to_numpy() for rows in found)])
        order = np.argsort(numbers)
        numbers, ends = numbers[order], ends[order]
        for rows in pieces:
            places, is_found = find(numbers, rows)
            yield stored_versions(self._source, rows, self._columns, np.where(is_found, ends[places], versions.NEVER))

    def _update_table(self, removals: Sequence[Removal], files: Sequence[LogFile]) -> None:
        source, log, reader = self._source, self._log, self._readers[-1]
        key, deciding = reader.index.key, versions.deciding_columns(source) | self._key_columns()
        self._each_step(chain.from_iterable(map(self._places, log.removed(removals, deciding))), delete_rows)
        reloaded = self._keys_to_reload(removals, files, deciding)
        old_files = self._old_files() if len(reloaded) else []
        delete_keys(reader, reloaded)

        def read(columns: Mapping[str, DType]) -> Iterable[pa.Table]:
            return chain(log.with_keys(old_files, columns, key, reloaded), log.of(files, columns))

        firsts = None if source.time else self._first_rows(read, [*old_files, *files], deciding)
        stored = (
            versions.stored_rows(source, rows, self._columns, None if firsts is None else ~find(firsts, rows)[1])
            for rows in read(self._log_columns)
        )
        self._add_new(stored)
        # A table with no time has had the keys of such rows reloaded.
        if removals and source.time is not None:
            added = self._added(removals, files, self._log_columns)
            self._each_step((versions.stored_rows(source, rows, self._columns) for rows in added), self._add)

    def _places(self, removed: pa.Table) -> Iterator[pa.Table]:
        """A table's rows at each time at which they may be stored."""
        keys = self._key_columns()
        later = versions.stored_rows(self._source, removed, keys, np.ones(len(removed), np.bool_))
        yield later.select([*keys, TIME, SEQUENCE])
        if self._source.time is None:
            yield removed.select([*keys, TIME, SEQUENCE])

    def _keys_to_reload(
        self, removals: Sequence[Removal], files: Sequence[LogFile], deciding: Mapping[str, DType]
    ) -> pa.LargeBinaryArray:
        """The keys of a table that may now have another first batch, or need a row that has been trimmed."""
        source, horizon, reader = self._source, self._state.horizon, self._readers[-1]
        found = [pa.array([], pa.large_binary())]

        def keys_of(rows: pa.Table) -> pa.LargeBinaryArray:
            return pc.unique(encode_keys([rows[name] for name in reader.index.key])).drop_null()

        for rows in self._log.removed(removals if reloads_keys(source, self._state) else [], deciding):
            if source.time is not None:
                found.append(keys_of(rows.filter(pc.less(rows[TIME], horizon))))
            elif horizon is not None:
                found.append(keys_of(rows))
            else:
                keys, ingested = keys_of(rows), pc.min(rows[INGESTED].cast(pa.int64())).as_py()
                for places, heads in reader.heads_of(keys):
                    # A row that becomes its key's first is stored at its ingest, which came after the removed row's.
                    times = ((listed[0, FIRST_TIME], listed[-1, LAST_TIME]) for listed in map(entries, heads.values()))
                    is_due = [first != STATIC_TIME and last > ingested for first, last in times]
                    found.append(keys.take(np.array(places, np.int64)[np.array(is_due, np.bool_)]))
        if source.time is None:
            found += map(keys_of, self._added(removals, files, deciding))
        if source.time is None and any(removal.cause == REPLACE for removal in removals):
            # A file that is read again keeps its time of ingest, so its rows may come before those that are stored.
            found += map(keys_of, self._log.of(files, deciding))
        return pc.unique(pa.concat_arrays(found))

    def _first_rows(
        self, read: _Read, files: Sequence[LogFile], deciding: Mapping[str, DType]
    ) -> NDArray[np.int64] | None:
        """The sequence numbers of the new rows that hold from the beginning of time. None if all may."""
        is_empty, ingests = self._state.applied == NO_BATCH, {file.ingested_at for file in files}
        if is_empty and len(ingests) == 1 and None not in ingests:
            return None
        key, firsts = self._readers[-1].index.key, [np.zeros(1, np.int64)]
        for rows in self._log.partitions(partial(read, deciding), key, sum(file.rows for file in files)):
            stored = versions.stored_rows(self._source, rows, {}, None if is_empty else self._has_old_rows(rows))
            firsts.append(stored[SEQUENCE].to_numpy()[stored[TIME].to_numpy() == STATIC_TIME])
        return np.sort(np.concatenate(firsts))

    def _has_old_rows(self, rows: pa.Table) -> Mask:
        """Whether each row's key has a row up to the watermark."""
        reader, applied = self._readers[-1], self._state.applied.last_sequence
        keys = encode_keys([rows[name] for name in reader.index.key]).dictionary_encode()
        # The last place stands for a null key.
        is_known = np.zeros(len(keys.dictionary) + 1, np.bool_)
        for places, heads in reader.heads_of(keys.dictionary):
            if self._state.begun == self._state.applied:
                is_known[places] = True
                continue
            # A writer that was killed may have given a key all that it has.
            for owners, listed, stored in reader.rows_of(heads):
                is_old = stored[SEQUENCE].to_numpy() <= applied
                is_known[np.take(places, np.repeat(owners, listed[:, ROWS])[is_old])] = True
        known: Mask = is_known[keys.indices.fill_null(-1).to_numpy()]
        return known

    def _key_columns(self) -> dict[str, DType]:
        return {name: self._columns[name] for reader in self._readers for name in reader.index.key}

    def _each_step(
        self,
        pieces: Iterable[pa.Table],
        apply: Callable[[SlabReader, pa.Table, NDArray[np.int64]], None],
        readers: Sequence[SlabReader] | None = None,
    ) -> None:
        """Applies each step to each index. It comes with its `time_order`."""
        chosen = self._readers if readers is None else readers

        def apply_to_all(rows: pa.Table) -> None:
            by_time = time_order(rows)
            for reader in chosen:
                apply(reader, rows, by_time)

        for_each_step(pieces, [reader.index for reader in chosen], self._writer.sync_bytes, apply_to_all)

    def _add_new(self, pieces: Iterable[pa.Table]) -> None:
        """Adds rows that are in sequence order to every index. A live writer's go straight to their keys' tails."""
        if not self._is_live:
            return self._each_step(pieces, self._add)
        is_table, horizon, first = self._source.kind == "table", self._target.horizon, self._readers[0]

        def add(rows: pa.Table) -> None:
            # Of a table's rows before the horizon, only some are stored.
            has_old_rows = is_table and horizon is not None and pc.min(rows[TIME]).as_py() < horizon
            if has_old_rows or rows.nbytes + len(rows) * first.fixed_row_bytes > first.slab_bytes:
                by_time = time_order(rows)
                for reader in self._readers:
                    self._add(reader, rows, by_time)
                return
            self._add_small(len(rows), dict(zip(rows.schema.names, rows.columns, strict=True)), lambda: rows)

        for_each_step(pieces, [reader.index for reader in self._readers], self._writer.sync_bytes, add)

    def _add_small(self, count: int, values: Mapping[str, Values], as_table: Callable[[], pa.Table]) -> None:
        batch = SmallBatch(count, values, self._readers[0].columns, self._readers[0].schema)
        for reader in self._readers:
            if places := batch.add_to_tails(reader, is_table=self._source.kind == "table"):
                left = as_table().take(np.array(places))
                self._add(reader, left, time_order(left))

    def _add(self, reader: SlabReader, rows: pa.Table, by_time: NDArray[np.int64]) -> None:
        groups, is_table = group_by_key(rows, reader.index.key, by_time), self._source.kind == "table"
        if is_table and self._target.horizon is not None:
            groups = _from_horizon(groups, rows[TIME].to_numpy(), self._target.horizon)
        add_rows(reader, rows, groups, is_table=is_table)


def _between(rows: pa.Table, first: int, last: int) -> pa.Table:
    numbers = rows[SEQUENCE].to_numpy()
    return rows.filter((numbers >= first) & (numbers <= last))


def _from_horizon(groups: KeyGroups, times: NDArray[np.int64], horizon: int) -> KeyGroups:
    """Without the rows that a later one has replaced before the horizon.

    Rows of one time stay or go together, so that they still reach their key in order if the sync is repeated.
    """
    if not len(groups.order):
        return groups
    times = times[groups.order]
    last_times = np.maximum.reduceat(np.where(times < horizon, times, INT_MIN), groups.bounds[:-1])
    stays = times >= np.repeat(last_times, np.diff(groups.bounds))
    return KeyGroups(groups.keys, groups.order[stays], bounds_of(stays)[groups.bounds])
