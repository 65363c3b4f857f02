"""Takes out of an online store the rows that the log has purged."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fulmen.operators.types import DType
from fulmen.planner.chunks import TIME, decode_chunks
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
from fulmen.platform.online.protocol import Changes, OnlineStore, Records
from fulmen.platform.online.state import State
from fulmen.platform.online.writer import encode, read_chunks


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
            records = writer.records(state.space, index)
            for keys in records.keys():  # noqa: SIM118
                _trim_keys(records, index, contents.columns, keys, before)
                writer.flush()
        writer.put_state(replace(state, trimmed_before=before))
        writer.flush()


def _cut_off(state: State | None, contents: Contents | None) -> int | None:
    if state is None or contents is None or contents.dropped_before in (None, state.trimmed_before):
        return None
    is_known = (state.purged_before, state.generation) == (contents.purged_before, contents.generation)
    return contents.dropped_before if is_known else None


def _trim_keys(records: Records, index: Index, columns: Mapping[str, DType], keys: list[bytes], before: int) -> None:
    heads: dict[bytes, bytes | None] = {}
    removed, added = [], []
    #: The heads whose first chunk has rows on both sides of the cut.
    split: dict[bytes, bytes] = {}
    for key, head in zip(keys, records.heads(keys), strict=True):
        if head is None or (listed := entries(head))[0, FIRST_TIME] >= before:
            continue
        first = int(listed[:, LAST_TIME].searchsorted(before))
        removed += [(key, chunk_id) for chunk_id in listed[:first, ID].tolist() if chunk_id != TAIL_ID]
        rest = WORD.pack(len(listed) - first) + head[WORD.size + first * ENTRY_BYTES :]
        heads[key] = rest if first < len(listed) else None
        if first < len(listed) and listed[first, FIRST_TIME] < before:
            split[key] = rest
    if split:
        firsts = np.array([entries(head)[0] for head in split.values()])
        is_tail = firsts[:, ID] == TAIL_ID
        wanted = [
            (key, chunk_id) for key, chunk_id in zip(split, firsts[:, ID].tolist(), strict=True) if chunk_id != TAIL_ID
        ]
        stored = iter(read_chunks(records, index, wanted))
        pieces = [tail(head) if own else next(stored) for head, own in zip(split.values(), is_tail, strict=True)]
        rows = decode_chunks(b"".join(pieces), columns)
        kept = rows[TIME].to_numpy() >= before
        chunks = encode(records, rows.filter(kept), np.diff(bounds_of(kept)[bounds_of(firsts[:, ROWS])]), is_tail)
        for number, (key, head) in enumerate(split.items()):
            entry = chunks.entries[number]
            rest = chunks.blob(number) if is_tail[number] else head[WORD.size + ENTRY_BYTES :]
            heads[key] = head[: WORD.size] + entry.tobytes() + rest
            if not is_tail[number]:
                added.append((key, int(entry[ID]), chunks.blob(number)))
        removed += wanted
    if heads:
        records.write(Changes(list(heads.items()), added, removed))
