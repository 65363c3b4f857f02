"""Syncs an online store with the event log. Each operation can be cut short by a kill and run again.

- Catching up applies the batches after the source's watermark, and builds the indexes that are missing.
- Rebuilding fills a new space from the whole log, and then switches the source's state to it.
- Trimming takes out the rows that the log has purged.

The log is read in steps that fit in the writer's budget of memory.
"""

import math
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.operators.types import INT_MAX, INT_MIN, SECOND, Kind
from fulmen.planner.arrow import arrow_type
from fulmen.planner.layout import SEQUENCE, TIME, WORD_BYTES
from fulmen.planner.reader import Index
from fulmen.platform.eventlog.files import LogFile
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Contents
from fulmen.platform.online.index import (
    ENTRY_BYTES,
    FIRST_TIME,
    ID,
    LAST_TIME,
    ROWS,
    TAIL_ID,
    WORD,
    ChunkRef,
    SlabReader,
    add_rows,
    bounds_of,
    encode,
    entries,
    group_by_key,
    row_bytes,
    spans_within,
    tail,
    time_order,
)
from fulmen.platform.online.store import NO_BATCH, Changes, OnlineStore, SourceState, SourceWriter
from fulmen.platform.source import Source

#: A step is a stretch of the log that is sorted at once. It has this share of the budget, and is that large because
#: every further step writes most heads again. The merge has the rest, and what the sorting gives back.
_STEP_SHARE = 7 / 8
#: A column of a step is then below the 2 GiB that an Arrow array of text holds.
_MAX_STEP_BYTES = 3 * 2**30
#: Steps are made of pieces of log files, each with rows of at most this share of the budget.
_PIECE_SHARE = 1 / 32
#: What a row takes while it is sorted, beyond its own columns, its time and its sequence number.
_SORTING_BYTES = 40
#: Joining a column copies it, and the allocator cannot use the gaps that its pieces leave for the next step's copy.
_JOINING_COPIES = 3
#: What a distinct key takes while rows are grouped: hash tables, and copies of its values.
_KEY_BYTES = 192
_KEY_COPIES = 8

_Keys = tuple[tuple[str, ...], ...]


def is_synced(state: SourceState | None, contents: Contents | None, source: Source) -> bool:
    return state is not None and state == _synced(state, contents, source)


def lag_seconds(store: OnlineStore, log: EventLog, source: str) -> float:
    """How long the oldest batch that is in the log and is not served has waited. 0 if there is none."""
    state = store.state(source)
    with log.manifest.transaction() as manifest:
        committed_at = manifest.next_commit_time(source, 0 if state is None else state.applied.last_sequence)
    return 0 if committed_at is None else max(0, time.time() - committed_at / SECOND)


def catch_up(store: OnlineStore, log: EventLog, sources: Iterable[Source]) -> None:
    for source in sources:
        if not is_synced(store.state(source.name), log.contents(source.name), source):
            with store.writing(source.name) as writer:
                catch_up_source(writer, log, source)


def rebuild(writer: SourceWriter, log: EventLog, source: Source) -> None:
    old = writer.state()
    writer.keep_only(None if old is None else old.space)
    with log.manifest.transaction() as manifest:
        contents, files = manifest.contents(source.name), manifest.files(source.name)
    state = _synced(
        SourceState(secrets.token_hex(8), NO_BATCH, NO_BATCH, () if old is None else old.keys), contents, source
    )
    _feed(writer, log, contents, state.space, state.keys, files)
    writer.put_state(replace(state, trimmed_before=None if contents is None else contents.dropped_before))
    writer.flush()
    writer.keep_only(state.space)
    writer.flush()


def _synced(state: SourceState, contents: Contents | None, source: Source) -> SourceState:
    """The state once the store has all that the log holds."""
    # The store's own keys stay: another process may know a newer declaration, and what it added must not fall behind.
    keys = tuple(sorted({*state.keys, *source.keys}))
    if contents is None:
        return SourceState(state.space, NO_BATCH, NO_BATCH, keys, is_elsewhere=source.path is not None)
    return SourceState(
        state.space,
        applied=contents.latest,
        begun=contents.latest,
        keys=keys,
        generation=contents.generation,
        purged_before=contents.purged_before,
        trimmed_before=state.trimmed_before,
        newest=contents.newest,
    )


def catch_up_source(writer: SourceWriter, log: EventLog, source: Source) -> None:
    state, name = writer.state(), source.name
    if state is None:
        rebuild(writer, log, source)
        return
    with log.manifest.transaction() as manifest:
        contents = manifest.contents(name)
        target = _synced(state, contents, source)
        if target == state:
            return
        # Otherwise the rows here are another log's, or have since been erased or changed.
        can_replay = target.generation == state.generation and (
            state.begun == NO_BATCH or manifest.has_batch(name, state.begun)
        )
        missing = tuple(key for key in target.keys if key not in state.keys)
        old_files = manifest.files(name, 0, state.applied.last_sequence) if missing else []
        new_files = manifest.files(name, state.applied.last_sequence)
    if not can_replay:
        rebuild(writer, log, source)
        return
    writer.put_state(replace(state, begun=target.begun))
    _feed(writer, log, contents, state.space, missing, old_files)
    if missing:
        writer.flush()
    _feed(writer, log, contents, state.space, target.keys, new_files)
    writer.put_state(target)
    writer.flush()


def _feed(
    writer: SourceWriter, log: EventLog, contents: Contents | None, space: str, keys: _Keys, files: Sequence[LogFile]
) -> None:
    if contents is None:
        return
    # A key with a column that no batch has had is null in every row.
    indexes = [Index(contents.source, key) for key in keys if set(key) <= set(contents.columns)]
    if not indexes:
        return
    for number, step in enumerate(
        _steps(log_pieces(log, contents, files, writer.sync_bytes), indexes, writer.sync_bytes)
    ):
        if number:
            writer.flush()
        rows = _joined(step)
        by_time = time_order(rows)
        for index in indexes:
            add_rows(writer, space, index, contents.columns, rows, group_by_key(rows, index.key, by_time))
        is_large = rows.nbytes > writer.sync_bytes * _PIECE_SHARE
        del rows, by_time
        if is_large:
            pa.default_memory_pool().release_unused()


def log_pieces(
    log: EventLog, contents: Contents, files: Sequence[LogFile], sync_bytes: int, since: int = INT_MIN
) -> Iterator[pa.Table]:
    """The files' rows from a time on, in sequence order and with every column, in pieces that suit the budget."""

    def lacking(file: LogFile) -> list[str]:
        # A vector column that was added later may be far larger, all null, than the file. A file that is too small to
        # have it is read without it, and the nulls are made for one piece at a time.
        vectors = ((name, dtype.width) for name, dtype in contents.columns.items() if dtype.kind is Kind.VECTOR)
        return [name for name, width in vectors if file.rows * width * WORD_BYTES > file.memory_bytes]

    for absent, alike in groupby(files, lacking):
        present = {name: dtype for name, dtype in contents.columns.items() if name not in absent}
        for rows in log.tables(contents, list(alike), present, (since, INT_MAX)):
            for start, stop in spans_within(row_bytes(rows, contents.columns), int(sync_bytes * _PIECE_SHARE)):
                piece = rows[start:stop]
                for name in absent:
                    piece = piece.append_column(name, pa.nulls(len(piece), arrow_type(contents.columns[name])))
                yield piece.select([*contents.columns, TIME, SEQUENCE])


def _steps(pieces: Iterable[pa.Table], indexes: Sequence[Index], sync_bytes: int) -> Iterator[list[pa.Table]]:
    limit = min(_MAX_STEP_BYTES, sync_bytes * _STEP_SHARE)
    step: list[pa.Table] = []
    #: What the step's rows take, its keys as they were last counted, and the keys of each piece since then.
    size = counted_keys = later_keys = 0
    for piece in pieces:
        # A column is joined before the rows are sorted, so the two share their room.
        joining = max(column.nbytes for column in piece.columns) * _JOINING_COPIES
        piece_size, piece_keys = piece.nbytes + max(joining, len(piece) * _SORTING_BYTES), _key_bytes(piece, indexes)
        room = limit - size - piece_size - piece_keys
        if counted_keys + later_keys > room and later_keys > limit * _PIECE_SHARE:
            # Pieces often have the same keys, so the step may be less full than it seems.
            counted_keys, later_keys = _key_bytes(pa.concat_tables(step), indexes), 0
        if step and counted_keys + later_keys > room:
            yield step
            step, size, counted_keys, later_keys = [], 0, 0, 0
        step.append(piece)
        size, later_keys = size + piece_size, later_keys + piece_keys
    if step:
        yield step


def _key_bytes(rows: pa.Table, indexes: Sequence[Index]) -> int:
    """The most that the distinct keys of some rows take while they are grouped, for one index at a time."""
    sizes = []
    for index in indexes:
        distinct = [pc.unique(rows[name]) for name in index.key]
        count = min(len(rows), math.prod(map(len, distinct)))
        sizes.append(count * (_KEY_BYTES + _KEY_COPIES * sum(int(values.nbytes) // len(values) for values in distinct)))
    return max(sizes)


def _joined(pieces: list[pa.Table]) -> pa.Table:
    """In one piece, which is far quicker to take rows from. It empties the list, to free each column as it goes."""
    rows = pa.concat_tables(pieces)
    pieces.clear()
    for number, field in enumerate(rows.schema):
        if rows.column(number).num_chunks > 1:
            rows = rows.set_column(number, field, rows.column(number).combine_chunks())
            pa.default_memory_pool().release_unused()
    return rows


def trim(store: OnlineStore, log: EventLog, source: str) -> None:
    """Deletes purged rows. The store must have caught up, so that its readers already know what is gone."""
    if _cut_off(store.state(source), log.contents(source)) is None:
        return
    with store.writing(source) as writer:
        state, contents = writer.state(), log.contents(source)
        before = _cut_off(state, contents)
        if state is None or contents is None or before is None:
            return
        for key in state.keys:
            index = Index(source, key)
            reader = SlabReader(writer.records(state.space, index), index, contents.columns, writer.sync_bytes)
            for heads in reader.all_heads():
                _trim_keys(reader, heads, before)
                writer.flush()
        writer.put_state(replace(state, trimmed_before=before))
        writer.flush()


def _cut_off(state: SourceState | None, contents: Contents | None) -> int | None:
    if state is None or contents is None or contents.dropped_before in (None, state.trimmed_before):
        return None
    is_known = (state.purged_before, state.generation) == (contents.purged_before, contents.generation)
    return contents.dropped_before if is_known else None


def _trim_keys(reader: SlabReader, heads: dict[bytes, bytes], before: int) -> None:
    shortened: dict[bytes, bytes | None] = {}
    removed = []
    #: The heads whose first chunk has rows on both sides of the cut.
    split: dict[bytes, bytes] = {}
    for key, head in heads.items():
        if (listed := entries(head))[0, FIRST_TIME] >= before:
            continue
        first = int(listed[:, LAST_TIME].searchsorted(before))
        rest = WORD.pack(len(listed) - first) + head[WORD.size + first * ENTRY_BYTES :]
        if first:
            removed += [(key, chunk_id) for chunk_id in listed[:first, ID].tolist() if chunk_id != TAIL_ID]
            shortened[key] = rest if first < len(listed) else None
        if first < len(listed) and listed[first, FIRST_TIME] < before:
            split[key] = rest
    if shortened:
        reader.records.write(Changes(list(shortened.items()), [], removed))
    if split:
        _trim_first_chunks(reader, split, before)


def _trim_first_chunks(reader: SlabReader, heads: dict[bytes, bytes], before: int) -> None:
    keys, firsts = list(heads), np.array([entries(head)[0] for head in heads.values()])
    reopened: list[ChunkRef] = [
        bytes(tail(heads[key])) if chunk_id == TAIL_ID else (key, chunk_id)
        for key, chunk_id in zip(keys, firsts[:, ID].tolist(), strict=True)
    ]
    for start, stop, rows in reader.decoded(reopened, firsts[:, ROWS]):
        assert rows is not None
        kept = rows[TIME].to_numpy() >= before
        sizes = np.diff(bounds_of(kept)[bounds_of(firsts[start:stop, ROWS])])
        chunks = encode(reader, rows.filter(kept), sizes, firsts[start:stop, ID] == TAIL_ID)
        changed = []
        for key, (first, end) in zip(keys[start:stop], pairwise(chunks.run_bounds.tolist()), strict=True):
            old = heads[key]
            if entries(old)[0, ID] != TAIL_ID:
                rest = old[WORD.size + ENTRY_BYTES :]
            else:
                rest = chunks.blob(end - 1) if chunks.entries[end - 1, ID] == TAIL_ID else b""
            count = len(entries(old)) - 1 + end - first
            changed.append((key, WORD.pack(count) + chunks.entries[first:end].tobytes() + rest))
        removed = [chunk for chunk in reopened[start:stop] if isinstance(chunk, tuple)]
        reader.records.write(Changes(changed, chunks.added(keys[start:stop]), removed))
