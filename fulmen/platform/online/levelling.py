"""Brings an online store level with the event log. Each step can be cut short by a kill and taken again."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from fulmen.operators.types import SECOND
from fulmen.planner.reader import Index
from fulmen.platform.eventlog import Contents, EventLog, LogFile
from fulmen.platform.grouping import group_by_key, time_order
from fulmen.platform.online.protocol import OnlineStore, Writer
from fulmen.platform.online.state import NO_BATCH, State
from fulmen.platform.online.writer import add_rows
from fulmen.platform.source import Source

#: How much of the log is sorted at once. Every further step writes most heads again.
STEP_BYTES = 1100 * 2**20
#: What a row takes while it is sorted, beyond its own columns.
_SORTING_BYTES = 56

_Keys = tuple[tuple[str, ...], ...]


def is_level(state: State | None, contents: Contents | None, source: Source) -> bool:
    return state is not None and state == _levelled(state, contents, source)


def lag_seconds(store: OnlineStore, log: EventLog, source: str) -> float:
    """How long the oldest batch that is in the log and is not served has waited. 0 if there is none."""
    state = store.state(source)
    with log.manifest.transaction() as manifest:
        committed_at = manifest.next_commit_time(source, 0 if state is None else state.applied.last_sequence)
    return 0 if committed_at is None else max(0, time.time() - committed_at / SECOND)


def catch_up(store: OnlineStore, log: EventLog, sources: Iterable[Source]) -> None:
    for source in sources:
        if not is_level(store.state(source.name), log.contents(source.name), source):
            with store.writing(source.name) as writer:
                catch_up_source(writer, log, source)


def rebuild(writer: Writer, log: EventLog, source: Source) -> None:
    old = writer.state()
    writer.keep_only(None if old is None else old.space)
    with log.manifest.transaction() as manifest:
        contents, files = manifest.contents(source.name), manifest.files(source.name)
    state = _levelled(
        State(secrets.token_hex(8), NO_BATCH, NO_BATCH, () if old is None else old.keys), contents, source
    )
    _feed(writer, log, contents, state.space, state.keys, files)
    writer.put_state(replace(state, trimmed_before=None if contents is None else contents.dropped_before))
    writer.flush()
    writer.keep_only(state.space)
    writer.flush()


def _levelled(state: State, contents: Contents | None, source: Source) -> State:
    # The store's own keys stay: another process may know a newer declaration, and what it added must not fall behind.
    keys = tuple(sorted({*state.keys, *source.keys}))
    if contents is None:
        return State(state.space, NO_BATCH, NO_BATCH, keys, is_elsewhere=source.path is not None)
    return State(
        state.space,
        applied=contents.latest,
        begun=contents.latest,
        keys=keys,
        generation=contents.generation,
        purged_before=contents.purged_before,
        trimmed_before=state.trimmed_before,
        newest=contents.newest,
    )


def catch_up_source(writer: Writer, log: EventLog, source: Source) -> None:
    state, name = writer.state(), source.name
    if state is None:
        rebuild(writer, log, source)
        return
    with log.manifest.transaction() as manifest:
        contents = manifest.contents(name)
        level = _levelled(state, contents, source)
        if level == state:
            return
        # Otherwise the rows here are another log's, or have since been erased or changed.
        is_sound = level.generation == state.generation and (
            state.begun == NO_BATCH or manifest.has_batch(name, state.begun)
        )
        missing = tuple(key for key in level.keys if key not in state.keys)
        old_files = manifest.files(name, 0, state.applied.last_sequence) if missing else []
        new_files = manifest.files(name, state.applied.last_sequence)
    if not is_sound:
        rebuild(writer, log, source)
        return
    writer.put_state(replace(state, begun=level.begun))
    _feed(writer, log, contents, state.space, missing, old_files)
    if missing:
        writer.flush()
    _feed(writer, log, contents, state.space, level.keys, new_files)
    writer.put_state(level)
    writer.flush()


def _feed(
    writer: Writer, log: EventLog, contents: Contents | None, space: str, keys: _Keys, files: Sequence[LogFile]
) -> None:
    if contents is None:
        return
    # A key with a column that no batch has had is null in every row.
    indexes = [Index(contents.source, key) for key in keys if set(key) <= set(contents.columns)]
    for number, step in enumerate(_steps(files) if indexes else ()):
        if number:
            writer.flush()
        rows = _read(log, contents, step)
        by_time = time_order(rows)
        for index in indexes:
            add_rows(
                writer.records(space, index), index, contents.columns, rows, group_by_key(rows, index.key, by_time)
            )
        del rows, by_time


def _read(log: EventLog, contents: Contents, files: list[LogFile]) -> pa.Table:
    """In one piece, which is far quicker to take rows from. A column's pieces are freed before the next is joined."""
    rows = log.read(contents, files, contents.columns)
    for number, field in enumerate(rows.schema):
        if rows.column(number).num_chunks > 1:
            rows = rows.set_column(number, field, rows.column(number).combine_chunks())
            pa.default_memory_pool().release_unused()
    return rows


def _steps(files: Sequence[LogFile]) -> Iterator[list[LogFile]]:
    step: list[LogFile] = []
    size = 0
    for file in files:
        # Joining a column holds it twice, and one column may be nearly all there is.
        cost = file.memory_bytes + max(file.rows * _SORTING_BYTES, file.memory_bytes)
        if step and size + cost > STEP_BYTES:
            yield step
            step, size = [], 0
        step.append(file)
        size += cost
    if step:
        yield step
