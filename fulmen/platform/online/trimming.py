"""Takes out of an online store the rows that the log has purged."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from fulmen.planner.chunks import TIME
from fulmen.planner.reader import Index
from fulmen.platform.eventlog import Contents, EventLog
from fulmen.platform.grouping import bounds_of
from fulmen.platform.online.heads import (
    ENTRY_BYTES,
    FIRST_TIME,
    ID,
    LAST_TIME,
    ROWS,
    TAIL_ID,
    WORD,
    entries,
    tail,
)
from fulmen.platform.online.protocol import Changes, OnlineStore
from fulmen.platform.online.slabs import ChunkRef, SlabReader
from fulmen.platform.online.state import State
from fulmen.platform.online.writer import encode


def trim(store: OnlineStore, log: EventLog, source: str) -> None:
    """The store must have caught up, so that its readers already know what is gone."""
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


def _cut_off(state: State | None, contents: Contents | None) -> int | None:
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
